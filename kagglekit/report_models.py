"""The sections of a report on one model or several: scores, the comparison, training curves and members."""

from collections.abc import Mapping
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd

from . import plots
from ._messages import format_count, logger
from .dataset import Dataset
from .ensemble import Ensemble
from .metrics import POSITIVE_THRESHOLD, Metric, get_metric_name
from .model_comparison import (
    SharedPredictions,
    check_trained,
    collect_out_of_fold_predictions,
    collect_predictions,
    create_comparison_table,
    select_metric,
)
from .prediction_errors import resolve_display_metric
from .report_errors import ErrorSections
from .report_html import (
    MISSING_TEXT,
    create_element,
    create_notice,
    create_section,
    create_statistics,
    create_table,
    embed_figure,
    format_duration,
    format_number,
)

# Unrelated clips may have the same ids as the held-out ones, whereas corrected labels still mostly agree.
_MIN_LABEL_AGREEMENT = 0.8
_NO_PREDICTIONS_TEXT = "This model has no out-of-fold predictions. To see its errors, pass data=, a labelled Dataset."
_NO_MEMBERS_TEXT = "This run has no finished fold, and so no predictions. Repeat the call to train to resume it."


def create_model_sections(models: Mapping[str, Ensemble], data: Dataset | None, *, skip_bad: bool) -> list[Element]:
    """Return the body of the report. With several models, the errors are those of the best."""
    name = next(iter(models))
    if data is None and len(models) == 1 and "oof" not in models[name].tables:
        text = _NO_PREDICTIONS_TEXT if models[name].members else _NO_MEMBERS_TEXT
        logger.warning(text)
        return [create_notice(text), *_create_training_sections(models, name)]

    check_trained(models)
    metric_source = select_metric(models)
    metric = resolve_display_metric(metric_source)
    predictions = _select_predictions(models, data, metric, skip_bad=skip_bad)
    comparison_sections = []
    if len(models) > 1:
        comparison = create_comparison_table(models, predictions, metric)
        name = comparison.index[0]
        comparison_sections.append(_create_comparison_section(comparison, metric))
    errors = ErrorSections(predictions.truth, predictions.scores[name], predictions.clips)
    error_sections = [
        errors.create_confusion_section(),
        errors.create_class_section(metric),
        errors.create_worst_section(),
        errors.create_doubt_section(),
    ]

    notices = _list_notices(models, predictions, errors.renderer.errors_by_id)
    if metric.name != get_metric_name(metric_source):
        notices.append(
            f"The metric {get_metric_name(metric_source)} is a function, which is not stored, so this page shows "
            f"{metric.name}. Pass it to load(path, metric=...)."
        )
    source_text = "Out-of-fold predictions" if predictions.seen_counts is None else "Predictions for the clips of data="
    if len(models) > 1:
        source_text += f". The figures and the errors are those of the best model, {name}"
    return [
        create_element("p", f"{source_text}.", class_="muted"),
        _create_summary(models[name], predictions.truth, predictions.scores[name], metric),
        *map(create_notice, notices),
        *comparison_sections,
        *error_sections,
        *_create_training_sections(models, name),
    ]


def _select_predictions(
    models: Mapping[str, Ensemble], data: Dataset | None, metric: Metric, *, skip_bad: bool
) -> SharedPredictions:
    """Return the out-of-fold predictions, unless `data` holds other clips than those that were held out."""
    if data is None:
        return collect_out_of_fold_predictions(models)
    if not all(_has_held_out_clips(data, model) for model in models.values()):
        return collect_predictions(models, data, metric, skip_bad=skip_bad)
    predictions = collect_out_of_fold_predictions(models)
    return replace(predictions, clips=predictions.clips | dict(zip(data.ids, data.clips, strict=True)))


def _has_held_out_clips(data: Dataset, model: Ensemble) -> bool:
    """Return whether `data` has ids that `model` held out, with about the same labels."""
    if model.oof_truth is None:
        return False
    data = data[pd.Index(data.ids).isin(model.oof_truth.index)]
    stored_truth = model.oof_truth[~model.oof_truth.index.duplicated()].loc[data.ids].to_numpy()
    is_equal = (stored_truth >= POSITIVE_THRESHOLD) == (data.align_targets(model.classes) >= POSITIVE_THRESHOLD)
    return len(data) > 0 and is_equal.all(axis=1).mean() >= _MIN_LABEL_AGREEMENT


def _list_notices(
    models: Mapping[str, Ensemble], predictions: SharedPredictions, audio_errors: Mapping[str, str]
) -> list[str]:
    notices = [f"{name} is unfinished: it lacks some folds." for name, model in models.items() if not model.finished]
    for name, count in (predictions.seen_counts or {}).items():
        if count:
            notices.append(
                f"{name} was trained on {count:,} of these {format_count(len(predictions.truth), 'clip')}, on copies "
                "of them or on their groups, so its scores are optimistic."
            )
    if audio_errors:
        clip_id, reason = min(audio_errors.items())
        text = (
            f"The audio of {format_count(len(audio_errors), 'clip')} is unavailable ({clip_id}: {reason}). "
            "To supply it, pass the training Dataset: write_report(model, out, data=data)."
        )
        logger.warning(text)
        notices.append(text)
    return notices


def _create_summary(model: Ensemble, truth: pd.DataFrame, scores: pd.DataFrame, metric: Metric) -> Element:
    statistics = {metric.name: format_number(metric(truth, scores))}
    if model.valid_score is not None:
        statistics[f"{get_metric_name(model.metric)} on valid="] = format_number(model.valid_score)
    statistics["clips"] = f"{len(truth):,}"
    statistics["classes"] = f"{truth.shape[1]:,}"
    statistics["member" if len(model.members) == 1 else "members"] = f"{len(model.members):,}"
    if model.training_seconds is not None:
        statistics["of training"] = format_duration(model.training_seconds)
    return create_statistics(statistics)


def _create_comparison_section(table: pd.DataFrame, metric: Metric) -> Element:
    intervals = [MISSING_TEXT]
    verdicts = ["best"]
    for row in table.iloc[1:].itertuples():
        if np.isnan(row.gap_low):
            intervals.append(MISSING_TEXT)
            verdicts.append("too few groups")
        else:
            intervals.append(f"{row.gap_low:+.4f} to {row.gap_high:+.4f}")
            verdicts.append("worse" if row.is_worse else "within noise")
    columns = {
        "model": table.index,
        metric.name: map(format_number, table["score"]),
        "gap": [MISSING_TEXT, *map("{:+.4f}".format, table["gap"].iloc[1:])],
        "95% interval": intervals,
        "verdict": verdicts,
        "blend gain": [MISSING_TEXT, *map("{:+.4f}".format, table["blend_gain"].iloc[1:])],
        "training": map(format_duration, table["training_seconds"]),
        "inference per clip": map(format_duration, table["inference_seconds"]),
        "keywords": table["keywords"],
    }
    explanation = (
        "The gap to the best model, with its paired bootstrap interval over groups of related clips. The blend gain "
        "is the change in the best score when this model is averaged with the best."
    )
    return create_section("Comparison", explanation, create_table(columns, ["verdict", "keywords"]))


def _create_training_sections(models: Mapping[str, Ensemble], name: str) -> list[Element]:
    """Return the training curves of all `models`, and the members of the model `name`."""
    model = models[name]
    sections = []
    if any(item.history["loss"].notna().any() for item in models.values() if "loss" in item.history):
        figure = plots.history(model if len(models) == 1 else models)
        explanation = "By epoch." if len(models) == 1 else "By epoch, as the mean of each run's folds."
        sections.append(create_section("Training curves", explanation, embed_figure(figure, "training curves")))
    if not model.members:
        return sections

    summary = model.summary().astype(object).fillna(MISSING_TEXT)
    tables = [create_table({column: map(str, values) for column, values in summary.items()}, ["input", "forms"])]
    if model.source_scores:
        source_scores = map(format_number, model.source_scores.values())
        tables.append(create_table({"source": model.source_scores, "out-of-fold score": source_scores}))
    explanation = " ".join(dict.fromkeys(member.recipe.describe() for member in model.members))
    sections.append(create_section("Members", explanation, create_element("div", *tables, class_="columns")))
    return sections
