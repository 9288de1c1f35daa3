"""Where predictions are wrong: the score of each class, the classes that are confused, and the doubtful clips."""

import numpy as np
import pandas as pd

from . import metrics
from .metrics import POSITIVE_THRESHOLD, Metric, MetricSource, UnsavedMetricError, resolve_metric

_FALLBACK_METRIC = "lwlrap"
# A class's value of these metrics is the metric on the clips that have the class.
_CLIP_SUBSET_METRICS = ("accuracy", "lrap", "map_at_k")


def resolve_display_metric(metric: MetricSource) -> Metric:
    """Resolve a model's metric for a plot or a report. A function that was not stored is replaced by lwlrap."""
    try:
        return resolve_metric(metric)
    except UnsavedMetricError:
        return resolve_metric(_FALLBACK_METRIC)


def compute_class_scores(truth: pd.DataFrame, scores: pd.DataFrame, metric: Metric) -> pd.Series:
    """Return each class's value of `metric`, or NaN where it is undefined. The Series is named after the metric used.

    A user's function has no definition per class, so lwlrap stands in for it.
    """
    is_positive = truth.to_numpy() >= POSITIVE_THRESHOLD
    positive_counts = np.where(is_positive.any(axis=0), is_positive.sum(axis=0), np.nan)
    name = metric.name
    if name in _CLIP_SUBSET_METRICS:
        clip_values, _ = metrics.compute_clip_values(truth, scores, name)
        values = clip_values @ is_positive / positive_counts
    elif name == "padded_cmap":
        values = np.array([metric(truth[[column]], scores[[column]]) for column in truth.columns])
        values[np.isnan(positive_counts)] = np.nan
    else:
        name = metric.per_class_name
        values = metrics.per_class(truth, scores, name)
    return pd.Series(values, pd.Index(truth.columns, name="class"), name=name)


def list_label_outcomes(truth: np.ndarray, scores: np.ndarray) -> pd.DataFrame:
    """Return one row per positive label: its `row`, its `label` column, the `predicted` column and their `margin`.

    A label is confused with the clip's highest-scoring negative class if that ranks above it. Otherwise `predicted`
    is the label. `margin` is the score of that negative class minus the label's.

    >>> list_label_outcomes(np.array([[1, 1, 0]]), np.array([[0.9, 0.2, 0.5]]))["predicted"].tolist()
    [0, 2]
    """
    negative_scores = np.where(truth < POSITIVE_THRESHOLD, scores, -np.inf)
    rows, labels = np.nonzero(truth >= POSITIVE_THRESHOLD)
    rivals = negative_scores.argmax(axis=1)[rows]
    margins = negative_scores[rows, rivals] - scores[rows, labels]
    is_confused = (margins > 0) | ((margins == 0) & (rivals < labels))  # Ties go to the first class, as in argmax.
    predicted = np.where(is_confused, rivals, labels)
    return pd.DataFrame({"row": rows, "label": labels, "predicted": predicted, "margin": margins})


def rank_confused_pairs(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return the confused pairs of columns, most frequent first, with `first`, `second` and three counts.

    `forward` counts the labels `first` that were predicted as `second`, `backward` the reverse, and `total` both.
    `first` is the class that is mistaken more often.
    """
    errors = outcomes[outcomes["label"] != outcomes["predicted"]]
    counts = errors.groupby(["label", "predicted"]).size().to_dict()
    pairs = []
    for (first, second), forward in counts.items():
        backward = counts.get((second, first), 0)
        if (forward, second) > (backward, first):
            pairs.append((first, second, forward, backward, forward + backward))
    table = pd.DataFrame(pairs, columns=["first", "second", "forward", "backward", "total"], dtype=int)
    return table.sort_values("total", ascending=False, kind="stable", ignore_index=True)


def compute_confusion_matrix(outcomes: pd.DataFrame, class_count: int, max_class_count: int) -> pd.DataFrame:
    """Return label counts, true x predicted, indexed by column. Above `max_class_count`, the most confused are kept."""
    columns = list(range(class_count))
    if class_count > max_class_count:
        confused_columns = rank_confused_pairs(outcomes)[["first", "second"]].to_numpy().ravel().tolist()
        columns = list(dict.fromkeys([*confused_columns, *columns]))[:max_class_count]
    shown = outcomes[outcomes["label"].isin(columns) & outcomes["predicted"].isin(columns)]
    return pd.crosstab(shown["label"], shown["predicted"]).reindex(index=columns, columns=columns, fill_value=0)


def compute_doubts(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each clip's mean of two errors: 1 minus its lowest positive's score, and its highest negative's score."""
    # A NaN target is neither positive nor negative.
    false_negative_errors = np.where(truth >= POSITIVE_THRESHOLD, 1 - scores, 0).max(axis=1)
    false_positive_errors = np.where(truth < POSITIVE_THRESHOLD, scores, 0).max(axis=1)
    return (false_negative_errors + false_positive_errors) / 2
