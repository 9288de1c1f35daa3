"""Reports based on a model's out-of-fold predictions: its scores, and the clips that are probably mislabelled."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from ._messages import format_list, logger
from .dataset import Dataset, check_dataset
from .ensemble import Ensemble, ModelSource, OutOfFold, get_out_of_fold, open_model
from .metrics import POSITIVE_THRESHOLD, MetricSource, get_metric_name
from .prediction_errors import compute_doubts

_SUGGESTION_THRESHOLD = 0.5  # probability


def audit(model: ModelSource, data: Dataset) -> pd.DataFrame:
    """Rank clips by how much their labels disagree with the model's out-of-fold predictions.

    Parameters
    ----------
    model : Ensemble, str or Path
        A model with out-of-fold predictions, or its directory.
    data : Dataset
        The clips and their labels. Clips without an out-of-fold prediction are ignored.

    Returns
    -------
    DataFrame
        One row per id, in descending order of `doubt`. `given` holds the labels in `data` and `suggested` those that
        the model predicts, separated by commas. `doubt`, from 0 to 1, is the mean of two errors: 1 minus the lowest
        score of a positive class, and the highest score of a negative class. A swapped label increases both.

    Examples
    --------
    >>> data = kk.read_dataset("train.csv")  # doctest: +SKIP
    >>> kk.audit("model", data).head(20)  # doctest: +SKIP
    """
    model = open_model(model)
    check_dataset("data", data)
    if model.oof is None:
        raise ValueError(f"{model.path} has no out-of-fold predictions to audit with. Train it with two or more folds.")
    data = data[pd.Index(data.ids).isin(model.oof.index)]
    if len(data) == 0:
        raise ValueError(f"No id in data was held out by {model.path}. Pass the Dataset that the model was trained on.")

    scores = model.oof.loc[data.ids].to_numpy()
    targets = data.align_targets(model.classes)
    is_positive = targets >= POSITIVE_THRESHOLD

    # A labelled clip always gets a suggestion, even if no score reaches the threshold.
    is_top_score = scores == scores.max(axis=1, keepdims=True)
    is_labelled = is_positive.any(axis=1, keepdims=True)
    is_suggested = (scores >= _SUGGESTION_THRESHOLD) | (is_top_score & is_labelled)

    report = pd.DataFrame(
        {
            "given": _format_labels(is_positive, model.classes),
            "suggested": _format_labels(is_suggested, model.classes),
            "doubt": compute_doubts(targets, scores),
        },
        index=pd.Index(data.ids, name="id"),
    )
    return report.sort_values("doubt", ascending=False, kind="stable")


def _format_labels(label_mask: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Return the comma-separated class names for each row of a clips x classes mask."""
    class_names = np.array(classes, dtype=object)
    return [",".join(class_names[row_mask]) for row_mask in label_mask]


def compute_source_scores(out_of_fold: OutOfFold, metric: MetricSource, sources: np.ndarray) -> dict[str, float]:
    """Return the score of each source for which it is defined, given each row's source. One source gives none."""
    names = pd.unique(sources)
    scores = {}
    for name in names if len(names) > 1 else ():
        with suppress(ValueError):  # A user's metric may reject a subset, such as one that lacks a class.
            score = out_of_fold.compute_score(metric, sources == name)
            if score is not None:
                scores[str(name)] = score
    return scores


def log_out_of_fold_scores(model: Ensemble) -> None:
    """Log the score of each fold, of each source if there are several, and of all held-out clips.

    Nothing is logged for a model without out-of-fold tables.
    """
    out_of_fold = get_out_of_fold(model)
    if out_of_fold is None:
        return
    for fold in np.unique(out_of_fold.folds):
        fold_score = out_of_fold.compute_score(model.metric, out_of_fold.folds == fold)
        logger.info(f"Fold {fold}: {_format_score(model.metric, fold_score)}")

    for source, source_score in model.source_scores.items():
        logger.info(f"Source {source}: {_format_score(model.metric, source_score)}")

    has_positives = (out_of_fold.truth >= POSITIVE_THRESHOLD).any()
    if not has_positives.all():
        class_names = format_list(out_of_fold.truth.columns[~has_positives])
        logger.info(f"Classes with no held-out positives, which macro averages exclude: {class_names}.")

    message = f"Out-of-fold {_format_score(model.metric, model.score)}"
    if model.selected_score is not None:
        message += f" ({model.selected_score:.4f} if the same clips select the epochs)"
    logger.info(message)


def _format_score(metric: MetricSource, score: float | None) -> str:
    score_text = "undefined" if score is None else f"{score:.4f}"
    return f"{get_metric_name(metric)} {score_text}"
