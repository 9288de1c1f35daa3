"""`compare_models`: several runs' scores on the same clips, and whether the gaps between them exceed the noise."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from ._concurrency import map_in_threads
from ._messages import format_count, format_list, logger
from ._validation import check_type
from .audio_files import Clip
from .bootstrap import compute_contributions, compute_gap_margins
from .clip_locations import merge_clip_locations
from .dataset import Dataset, check_dataset
from .dataset_inspection_leaks import find_related_clips
from .ensemble import Ensemble, ModelSource, Networks, open_model, open_trained_model
from .folds import find_connected_rows
from .metrics import METRICS, Metric, MetricSource, get_metric_name, resolve_metric
from .recipes import Recipe

type ModelCollection = Sequence[ModelSource] | Mapping[str, ModelSource]

# Arguments of `train` that are not recipe keywords, and whose presence a run's identity records.
_OPTIONAL_INPUTS = ("valid", "noisy", "unlabelled", "background", "teacher")
_BOUND_DECIMALS = 10  # A bound that is zero must not exclude zero by a rounding error.


@dataclass(frozen=True)
class SharedPredictions:
    """Several models' scores for the same ids and classes, by model name.

    `groups` has one index per row. `clips` has the audio of the ids whose location is known. `seen_counts` has the
    number of these clips that each model was trained on, and is None for out-of-fold predictions.
    """

    truth: pd.DataFrame
    scores: dict[str, pd.DataFrame]
    groups: np.ndarray
    clips: dict[str, Clip]
    seen_counts: dict[str, int] | None = None


def compare_models(
    models: ModelCollection,
    data: Dataset | None = None,
    *,
    metric: MetricSource | None = None,
    networks: Networks = None,
    skip_bad: bool = False,
) -> pd.DataFrame:
    """Rank models on the same clips, and show which gaps are larger than the choice of clips explains.

    Parameters
    ----------
    models : list or dict of Ensemble or path
        The models or their directories. The keys of a dict name the rows; by default the directories do.
    data : Dataset, optional
        Labelled clips to score every model on, as `evaluate_model` does. By default the stored out-of-fold
        predictions are compared, on the ids and classes that all models have.
    metric : str or callable, optional
        A name in `kagglekit.metrics`, or a function of `(truth, scores)`. By default the first model's metric.
    networks : dict, list or callable, optional
        The factories of your own networks, if any model was trained with one.
    skip_bad : bool, default False
        Leave out the unreadable files of `data` with a warning, instead of raising an error that lists them.

    Returns
    -------
    DataFrame
        One row per model, best first.

        - `score`, and `gap`: the score minus the best score.
        - `gap_low`, `gap_high`: the gap's paired bootstrap interval over groups of related clips. All rows' intervals
          hold together with 95% confidence. They are NaN if there are too few groups.
        - `is_worse`: whether that interval excludes zero.
        - `blend_gain`: the score of the geometric mean of this model and the best, minus the best score.
        - `training_seconds`, and `inference_seconds` per clip on this machine. NaN if unknown.
        - `seen_clips`, only with `data`: how many of its clips the model was trained on.
        - `keywords`: the model's values of the keywords in which it differs from most models.

    Examples
    --------
    >>> kk.compare_models(["runs/base", "runs/mixup", "runs/longer"])  # doctest: +SKIP
    """
    named_models = open_named_models(models, networks)
    check_trained(named_models)
    if metric is None:
        metric = select_metric(named_models)
    resolved_metric = resolve_metric(metric)
    if data is None:
        predictions = collect_out_of_fold_predictions(named_models)
    else:
        predictions = collect_predictions(named_models, data, resolved_metric, skip_bad=skip_bad)
    return create_comparison_table(named_models, predictions, resolved_metric)


def open_named_models(models: ModelCollection, networks: Networks = None) -> dict[str, Ensemble]:
    """Open `models`, and name each by its key or its directory. Equal directory names get their parents as a prefix."""
    check_type("models", models, list | tuple | Mapping, "a list or dict of Ensembles or model directories")
    if not models:
        raise ValueError("models is empty. Pass at least one Ensemble or model directory.")
    if isinstance(models, Mapping):
        return {str(name): open_model(model, networks) for name, model in models.items()}
    ensembles = [open_model(model, networks) for model in models]
    names = [model.path.name for model in ensembles]
    if len(set(names)) < len(names):
        common_directory = os.path.commonpath([model.path.parent for model in ensembles])
        names = [model.path.relative_to(common_directory).as_posix() for model in ensembles]
    if len(set(names)) < len(names):
        names = [f"{name} ({index})" for index, name in enumerate(names)]
    return dict(zip(names, ensembles, strict=True))


def check_trained(models: Mapping[str, Ensemble]) -> None:
    """Raise ValueError if any of `models` has no finished fold."""
    for model in models.values():
        open_trained_model(model)


def select_metric(models: Mapping[str, Ensemble]) -> MetricSource:
    """Return the first model's metric, and log it if another model's differs."""
    metrics = [model.metric for model in models.values()]
    if len({get_metric_name(metric) for metric in metrics}) > 1:
        logger.info(f"The models have different metrics. All are scored with {get_metric_name(metrics[0])}.")
    return metrics[0]


def collect_predictions(
    models: Mapping[str, Ensemble], data: Dataset, metric: Metric, *, skip_bad: bool
) -> SharedPredictions:
    """Score `data` with every model. With `skip_bad`, the result has the clips that all of them could read."""
    from .model_evaluation import evaluate_model  # It imports torch, which stored predictions do not need.

    check_dataset("data", data)
    classes = _find_shared_classes(models)
    results = {}
    for name, model in models.items():
        results[name] = evaluate_model(model, data, metric=metric.function, skip_bad=skip_bad)
        data = data[pd.Index(data.ids).isin(results[name].predictions.index)]
    ids = pd.Index(data.ids, name="id")
    return SharedPredictions(
        truth=_select_rows(next(iter(results.values())).truth, ids)[classes],
        scores={name: _select_rows(result.predictions, ids)[classes] for name, result in results.items()},
        groups=find_related_clips(data),
        clips=dict(zip(data.ids, data.clips, strict=True)),
        seen_counts={name: int(result.is_seen.sum()) for name, result in results.items()},
    )


def collect_out_of_fold_predictions(models: Mapping[str, Ensemble]) -> SharedPredictions:
    """Read the models' stored predictions, and restrict them to the ids and classes that all have."""
    unscored_names = [name for name, model in models.items() if "oof" not in model.tables]
    if unscored_names:
        raise ValueError(
            f"These models have no out-of-fold predictions: {format_list(unscored_names)}. "
            "Pass data=, a labelled Dataset that they were not trained on."
        )
    classes = _find_shared_classes(models)
    tables = list(map_in_threads(lambda model: model.oof, models.values()))  # The CSV parser releases the GIL.
    ids = _find_shared_ids(tables)

    # A table's file is named by its checksum, so each distinct truth is parsed once.
    models_by_truth = {model.tables["truth"]: model for model in models.values()}
    truth, *other_truths = [_select_rows(model.oof_truth, ids)[classes] for model in models_by_truth.values()]
    if not all(truth.equals(other_truth) for other_truth in other_truths):
        logger.warning(f"The models' labels differ. All are scored against those of {next(iter(models))}.")
    group_columns = {tuple(_select_rows(model.oof_folds, ids)["group"].tolist()) for model in models.values()}
    return SharedPredictions(
        truth=truth,
        scores={name: _select_rows(table, ids)[classes] for name, table in zip(models, tables, strict=True)},
        groups=find_connected_rows(*group_columns),
        clips=merge_clip_locations(list(models.values())),
    )


def _select_rows(table: pd.DataFrame, ids: pd.Index) -> pd.DataFrame:
    return table if table.index.equals(ids) else table[~table.index.duplicated()].loc[ids]


def _find_shared_classes(models: Mapping[str, Ensemble]) -> list[str]:
    model_counts = Counter(name for model in models.values() for name in model.classes)
    classes = [name for name, count in model_counts.items() if count == len(models)]
    if not classes:
        raise ValueError(f"The models {format_list(models)} have no class in common, so they cannot be compared.")
    if len(classes) < len(model_counts):
        logger.warning(f"Comparing the {len(classes)} of {len(model_counts)} classes that all models have.")
    return classes


def _find_shared_ids(tables: Sequence[pd.DataFrame]) -> pd.Index:
    ids = tables[0].index
    if all(table.index.equals(ids) for table in tables):
        return ids
    for table in tables:
        ids = ids.intersection(table.index, sort=False)
    if len(ids) == 0:
        raise ValueError(
            "No id was held out by all models. Train them on the same folds, or pass data=, a labelled Dataset that "
            "they were not trained on."
        )
    if len(ids) < max(map(len, tables)):
        logger.warning(f"Comparing the {format_count(len(ids), 'clip')} that all models held out.")
    return ids


def create_comparison_table(
    models: Mapping[str, Ensemble], predictions: SharedPredictions, metric: Metric
) -> pd.DataFrame:
    """Return the table that `compare_models` documents."""
    from .model_comparison_timing import measure_seconds_per_clip  # It imports torch.

    table = compare_scores(predictions, metric)
    table["training_seconds"] = pd.Series({name: model.training_seconds for name, model in models.items()}, dtype=float)
    table["inference_seconds"] = pd.Series(measure_seconds_per_clip(models, list(predictions.clips.values())))
    if predictions.seen_counts is not None:
        table["seen_clips"] = pd.Series(predictions.seen_counts)
    table["keywords"] = pd.Series(_describe_differences(models))
    return table


def compare_scores(predictions: SharedPredictions, metric: Metric) -> pd.DataFrame:
    """Return the columns from `score` to `blend_gain`, best model first."""
    truth = predictions.truth.to_numpy()
    matrices = [table.to_numpy() for table in predictions.scores.values()]

    def map_over_models[Result](function: Callable[[np.ndarray], Result]) -> list[Result]:
        # NumPy's sorts release the GIL. A user's function need not be thread-safe.
        if metric.name in METRICS:
            return list(map_in_threads(function, matrices))
        return list(map(function, matrices))

    scores = np.array(map_over_models(lambda matrix: metric(truth, matrix)))
    if np.isnan(scores).any():
        raise ValueError(f"metric={metric.name!r} is undefined on these clips. Pass another metric= or other data=.")
    best_index = int(scores.argmax())
    gaps = scores - scores[best_index]

    contributions = map_over_models(lambda matrix: compute_contributions(truth, matrix, predictions.groups, metric))
    bounds = (gaps[:, np.newaxis] + compute_gap_margins(contributions, best_index)).round(_BOUND_DECIMALS)
    if np.isnan(bounds).any() and len(matrices) > 1:
        group_text = format_count(len(np.unique(predictions.groups)), "independent group")
        logger.warning(f"The clips form {group_text}, too few for an interval. No gap is known to be real.")
    blend_scores = np.array(map_over_models(lambda matrix: metric(truth, np.sqrt(matrix * matrices[best_index]))))
    blend_scores[best_index] = scores[best_index]
    columns = {
        "score": scores,
        "gap": gaps,
        "gap_low": bounds[:, 0],
        "gap_high": bounds[:, 1],
        "is_worse": bounds[:, 1] < 0,
        "blend_gain": blend_scores - scores[best_index],
    }
    table = pd.DataFrame(columns, pd.Index(list(predictions.scores), name="model"))
    return table.sort_values("score", ascending=False, kind="stable")


def _describe_differences(models: Mapping[str, Ensemble]) -> dict[str, str]:
    """Return each model's `keyword=value` pairs, without those that more than half of the models share."""
    settings = {name: _list_settings(model) for name, model in models.items()}
    model_counts = Counter(setting for model_settings in settings.values() for setting in model_settings)
    majority_count = len(models) // 2 + 1
    return {
        name: ", ".join(setting for setting in model_settings if model_counts[setting] < majority_count)
        for name, model_settings in settings.items()
    }


def _list_settings(model: Ensemble) -> list[str]:
    """Return `keyword=value` for each keyword of `train`. Members that disagree, as in a blend, are joined by "|"."""
    values = {field.name: [getattr(member.recipe, field.name) for member in model.members] for field in fields(Recipe)}
    values["network"] = [member.network for member in model.members]
    settings = [f"{name}={'|'.join(dict.fromkeys(map(_format_value, items)))}" for name, items in values.items()]
    identity = model.identity or {}
    return settings + [f"{name}=..." for name in _OPTIONAL_INPUTS if identity.get(name) is not None]


def _format_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return str(getattr(value, "name", value))  # An encoder's configuration has a name.
