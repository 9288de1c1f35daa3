"""Competition metrics. Each takes `(truth, scores)`, both clips x classes, and returns a float; higher is better.

`segment_f1` and `event_f1` take two tables of sound events instead.
"""

import math
import numbers
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ._messages import format_list
from ._validation import check_choice, check_count, check_type
from .event_metrics import event_f1 as event_f1
from .event_metrics import segment_f1 as segment_f1
from .recipes import CUSTOM_PREFIX, get_callable_name

type MetricFunction = Callable[[np.ndarray, np.ndarray], float]
type MetricSource = str | MetricFunction

POSITIVE_THRESHOLD = 0.5  # the lowest target that counts as positive
CMAP_PADDING = 5  # rows
_DEFAULT_F1_THRESHOLD = 0.5  # the lowest score that counts as a prediction
_DEFAULT_MAP_CLASS_COUNT = 3
_BLOCK_ENTRIES = 1 << 15


def lwlrap(truth: ArrayLike, scores: ArrayLike) -> float:
    """Compute label-weighted label-ranking average precision, the Freesound Audio Tagging 2019 metric.

    Parameters
    ----------
    truth : array-like or DataFrame of shape (clips, classes)
        Targets from 0 to 1. A value of at least 0.5 is positive, and NaN entries are ignored.
    scores : array-like or DataFrame of shape (clips, classes)
        Predicted scores. Two DataFrames are aligned by id and class.

    Returns
    -------
    float
        The mean, over all positive labels, of the precision at the label's rank within its clip. NaN if there are
        no positive labels.

    Examples
    --------
    >>> round(lwlrap([[1, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.2, 0.7, 0.1]]), 3)
    0.889
    """
    is_positive, precisions = _compute_label_precisions(truth, scores)
    if not is_positive.any():
        return np.nan
    return float(precisions.sum() / is_positive.sum())


def lrap(truth: ArrayLike, scores: ArrayLike) -> float:
    """Compute label-ranking average precision (Hong & Liu, equation 7).

    Parameters
    ----------
    truth : array-like or DataFrame of shape (clips, classes)
        Targets from 0 to 1. A value of at least 0.5 is positive, and NaN entries are ignored.
    scores : array-like or DataFrame of shape (clips, classes)
        Predicted scores. Two DataFrames are aligned by id and class.

    Returns
    -------
    float
        The mean of the clips' average precisions. As in scikit-learn, a clip with no positive label scores 1.

    Examples
    --------
    >>> round(lrap([[1, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.2, 0.7, 0.1]]), 3)
    0.917
    """
    return float(_compute_clip_lrap(truth, scores).mean())


def auprc(truth: ArrayLike, scores: ArrayLike, average: str = "micro") -> float:
    """Compute the area under the precision-recall curve by the trapezoidal rule.

    Parameters
    ----------
    truth : array-like or DataFrame of shape (clips, classes)
        Targets from 0 to 1. A value of at least 0.5 is positive, and NaN entries are ignored.
    scores : array-like or DataFrame of shape (clips, classes)
        Predicted scores. Two DataFrames are aligned by id and class.
    average : {"micro", "macro"}, default "micro"
        "micro" computes one curve from all entries. "macro" averages the areas of the classes that have positives.

    Returns
    -------
    float
        The area, or NaN if there are no positive labels.

    Examples
    --------
    >>> round(auprc([0, 0, 1, 1], [0.01, 0.8, 0.2, 0.99]), 2)
    0.79
    """
    check_choice("average", average, ("micro", "macro"))
    if average == "macro":
        return _compute_nan_mean(per_class(truth, scores, "auprc"))
    is_positive, score_matrix, is_known = _prepare_inputs(truth, scores)
    return _compute_precision_recall_area(is_positive[is_known], score_matrix[is_known])


def macro_auc(truth: ArrayLike, scores: ArrayLike) -> float:
    """Compute the macro-averaged area under the ROC curve, the BirdCLEF metric.

    Parameters
    ----------
    truth : array-like or DataFrame of shape (clips, classes)
        Targets from 0 to 1. A value of at least 0.5 is positive, and NaN entries are ignored.
    scores : array-like or DataFrame of shape (clips, classes)
        Predicted scores. Two DataFrames are aligned by id and class.

    Returns
    -------
    float
        The mean area of the classes that have both positives and negatives, or NaN if no class has both.

    Examples
    --------
    >>> macro_auc([[0, 0], [0, 0], [1, 0], [1, 0]], [[0.1, 0.5], [0.4, 0.5], [0.3, 0.5], [0.8, 0.5]])
    0.75
    """
    return _compute_nan_mean(per_class(truth, scores, "macro_auc"))


def padded_cmap(truth: ArrayLike, scores: ArrayLike, padding: int = CMAP_PADDING) -> float:
    """Compute padded class-wise mean average precision, the BirdCLEF 2023 metric.

    Parameters
    ----------
    truth : array-like or DataFrame of shape (clips, classes)
        Targets from 0 to 1. A value of at least 0.5 is positive, and NaN entries are ignored.
    scores : array-like or DataFrame of shape (clips, classes)
        Predicted scores. Two DataFrames are aligned by id and class.
    padding : int, default 5
        Number of rows to add in which every class is positive and has the score 1.

    Returns
    -------
    float
        The mean of the classes' average precisions.

    Examples
    --------
    >>> round(padded_cmap([0, 1], [0.9, 0.2], padding=1), 3)
    0.833
    """
    check_type("padding", padding, int | np.integer, "an integer")
    if padding < 0:
        raise ValueError(f"padding={padding!r} must be at least 0.")
    padding_values = np.ones(padding, dtype=bool)
    class_precisions = []
    for is_positive, class_scores in _iterate_classes(truth, scores):
        padded_truth = np.concatenate([padding_values, is_positive])
        padded_scores = np.concatenate([padding_values, class_scores])
        class_precisions.append(_compute_average_precision(padded_truth, padded_scores))
    return _compute_nan_mean(class_precisions)


def accuracy(truth: ArrayLike, scores: ArrayLike) -> float:
    """Compute top-1 accuracy.

    Parameters
    ----------
    truth : array-like or DataFrame of shape (clips, classes)
        Targets from 0 to 1. A value of at least 0.5 is positive, and NaN entries are ignored.
    scores : array-like or DataFrame of shape (clips, classes)
        Predicted scores. Two DataFrames are aligned by id and class.

    Returns
    -------
    float
        The fraction of the labelled clips whose highest score is for a positive class. NaN if no clip is labelled.

    Examples
    --------
    >>> accuracy([[1, 0], [0, 1]], [[0.9, 0.1], [0.6, 0.4]])
    0.5
    """
    return _compute_nan_mean(_compute_clip_accuracy(truth, scores))


def f1(
    truth: ArrayLike, scores: ArrayLike, threshold: ArrayLike = _DEFAULT_F1_THRESHOLD, average: str = "samples"
) -> float:
    """Compute the F1 score of thresholded scores. By default it is the metric of Cornell 2020 and BirdCLEF 2021.

    Parameters
    ----------
    truth : array-like or DataFrame of shape (clips, classes)
        Targets from 0 to 1. A value of at least 0.5 is positive, and NaN entries are ignored.
    scores : array-like or DataFrame of shape (clips, classes)
        Predicted scores. Two DataFrames are aligned by id and class.
    threshold : float or array-like of shape (classes,), default 0.5
        The lowest score that predicts a class. Several thresholds are in the column order of `truth`.
    average : {"samples", "micro", "macro"}, default "samples"
        "samples" averages the clips' F1 scores. A clip with no positive and no prediction scores 1, as a correct
        `nocall` does. "micro" pools all entries. "macro" averages the classes that have a positive or a prediction.

    Returns
    -------
    float
        The score. "micro" and "macro" are NaN if there is no positive and no prediction.

    Examples
    --------
    >>> round(f1([[1, 1], [0, 0]], [[0.9, 0.2], [0.1, 0.3]]), 3)
    0.833
    """
    axes = {"samples": 1, "micro": None, "macro": 0}
    check_choice("average", average, axes)
    values = _compute_f1_values(truth, scores, threshold, axis=axes[average])
    if average == "samples":
        values = np.nan_to_num(values, nan=1.0)
    return _compute_nan_mean(values)


def map_at_k(truth: ArrayLike, scores: ArrayLike, k: int = _DEFAULT_MAP_CLASS_COUNT) -> float:
    """Compute the mean average precision of each clip's `k` highest scores. MAP@3 is the Freesound 2018 metric.

    Parameters
    ----------
    truth : array-like or DataFrame of shape (clips, classes)
        Targets from 0 to 1. A value of at least 0.5 is positive, and NaN entries are ignored.
    scores : array-like or DataFrame of shape (clips, classes)
        Predicted scores. Two DataFrames are aligned by id and class. Of equal scores, the first column ranks first.
    k : int, default 3
        Number of classes that are predicted for each clip.

    Returns
    -------
    float
        The mean over the labelled clips, or NaN if there are none. A clip's value is the sum of the precisions at its
        correct predictions, divided by the smaller of `k` and its number of positives.

    Examples
    --------
    >>> map_at_k([[1, 0, 0], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.7, 0.1]])
    0.75
    """
    check_count("k", k)
    return _compute_nan_mean(_compute_clip_map_at_k(truth, scores, k))


def per_class(truth: ArrayLike, scores: ArrayLike, metric: str = "lwlrap") -> np.ndarray:
    """Compute a metric separately for each class.

    Parameters
    ----------
    truth : array-like or DataFrame of shape (clips, classes)
        Targets from 0 to 1. A value of at least 0.5 is positive, and NaN entries are ignored.
    scores : array-like or DataFrame of shape (clips, classes)
        Predicted scores. Two DataFrames are aligned by id and class.
    metric : {"lwlrap", "auprc", "macro_auc", "f1"}, default "lwlrap"
        The metric.

    Returns
    -------
    ndarray of shape (classes,)
        The values in the column order of `truth`, with NaN for a class whose metric is undefined.

    Examples
    --------
    >>> per_class([[1, 0, 0], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.7, 0.1]]).tolist()
    [1.0, 0.5, nan]
    """
    if metric == "lwlrap":
        is_positive, precisions = _compute_label_precisions(truth, scores)
        positive_counts = is_positive.sum(axis=0)
        class_sums = np.bincount(is_positive.nonzero()[1], precisions, len(positive_counts))
        return class_sums / np.where(positive_counts > 0, positive_counts, np.nan)
    if metric == "f1":
        return _compute_f1_values(truth, scores, _DEFAULT_F1_THRESHOLD, axis=0)
    if metric == "auprc":
        compute_area = _compute_precision_recall_area
    elif metric == "macro_auc":
        compute_area = _compute_roc_area
    else:
        raise ValueError(f"metric={metric!r} is not defined per class. Choose 'lwlrap', 'auprc', 'macro_auc' or 'f1'.")
    areas = [compute_area(is_positive, class_scores) for is_positive, class_scores in _iterate_classes(truth, scores)]
    return np.array(areas)


# The keys are stored in recipes and manifests.
METRICS: dict[str, Callable[[ArrayLike, ArrayLike], float]] = {
    "lwlrap": lwlrap,
    "lrap": lrap,
    "auprc": auprc,
    "macro_auc": macro_auc,
    "padded_cmap": padded_cmap,
    "accuracy": accuracy,
    "f1": f1,
    "map_at_k": map_at_k,
}
# These metrics are a weighted mean of one value per clip. The others rank the clips against each other.
CLIP_METRICS = ("lwlrap", "lrap", "accuracy", "f1", "map_at_k")
# For each metric, the most similar one that `per_class` supports.
PER_CLASS_METRICS = {
    "lwlrap": "lwlrap",
    "lrap": "lwlrap",
    "auprc": "auprc",
    "macro_auc": "macro_auc",
    "padded_cmap": "auprc",
    "accuracy": "lwlrap",
    "f1": "f1",
    "map_at_k": "lwlrap",
}


class UnsavedMetricError(ValueError):
    """A model's metric is a user's function, of which a model directory holds only the name."""


@dataclass(frozen=True)
class Metric:
    """A resolved `metric=` argument. Call it with `(truth, scores)`; the result is NaN where it is undefined.

    `name` is the text that is stored and displayed, and `per_class_name` the most similar metric of `per_class`.
    """

    name: str
    function: MetricFunction
    per_class_name: str

    def __call__(self, truth: ArrayLike, scores: ArrayLike) -> float:
        if isinstance(truth, pd.DataFrame) and isinstance(scores, pd.DataFrame):
            scores = _align_scores(truth, scores)
        if self.name in METRICS:
            return self.function(np.asarray(truth), np.asarray(scores))
        # A user's function gets copies, because it may threshold its arguments in place.
        value = self.function(np.array(truth), np.array(scores))
        check_type(f"The result of metric={self.name}", value, numbers.Real, "one number")
        return float(value) if math.isfinite(value) else math.nan


def get_metric_name(metric: MetricSource) -> str:
    """Return the name under which a metric is stored. That of a user's function begins with "custom:".

    >>> get_metric_name("f1"), get_metric_name(f1), get_metric_name(np.dot)
    ('f1', 'f1', 'custom:dot')
    """
    if isinstance(metric, str):
        return metric
    name = get_callable_name(metric)
    return name if METRICS.get(name) is metric else CUSTOM_PREFIX + name


def resolve_metric(metric: MetricSource) -> Metric:
    """Return the Metric for a name or a function. The stored name of a user's function raises UnsavedMetricError.

    >>> resolve_metric("accuracy")([[1, 0]], [[0.9, 0.1]])
    1.0
    """
    check_type("metric", metric, str | Callable, "a metric's name or a function of (truth, scores)")
    name = get_metric_name(metric)
    if callable(metric):
        return Metric(name, metric, PER_CLASS_METRICS.get(name, "lwlrap"))
    if name.startswith(CUSTOM_PREFIX):
        raise UnsavedMetricError(
            f"This model's metric is your function {name.removeprefix(CUSTOM_PREFIX)}, and a model directory stores no "
            "code. Pass the function again, as in load(path, metric=...)."
        )
    check_choice("metric", name, METRICS)
    return Metric(name, METRICS[name], PER_CLASS_METRICS[name])


def compute_clip_values(truth: ArrayLike, scores: ArrayLike, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each clip's value and weight for one of CLIP_METRICS, which is their weighted mean.

    >>> values, weights = compute_clip_values([[1, 0], [0, 1], [0, 0]], [[0.9, 0.1], [0.6, 0.4], [0, 0]], "accuracy")
    >>> values.tolist(), weights.tolist()
    ([1.0, 0.0, 0.0], [1.0, 1.0, 0.0])
    """
    if metric == "lwlrap":
        is_positive, _, _ = _prepare_inputs(truth, scores)
        return _compute_clip_lrap(truth, scores), is_positive.sum(axis=1).astype(float)
    if metric == "lrap":
        values = _compute_clip_lrap(truth, scores)
    elif metric == "accuracy":
        values = _compute_clip_accuracy(truth, scores)
    elif metric == "f1":
        values = np.nan_to_num(_compute_f1_values(truth, scores, _DEFAULT_F1_THRESHOLD, axis=1), nan=1.0)
    else:
        values = _compute_clip_map_at_k(truth, scores, _DEFAULT_MAP_CLASS_COUNT)
    return np.nan_to_num(values), np.isfinite(values).astype(float)


def _compute_clip_lrap(truth: ArrayLike, scores: ArrayLike) -> np.ndarray:
    is_positive, precisions = _compute_label_precisions(truth, scores)
    positive_counts = is_positive.sum(axis=1)
    precision_sums = np.bincount(is_positive.nonzero()[0], precisions, len(is_positive))
    return np.where(positive_counts > 0, precision_sums / np.maximum(positive_counts, 1), 1.0)


def _compute_clip_accuracy(truth: ArrayLike, scores: ArrayLike) -> np.ndarray:
    is_positive, score_matrix, is_known = _prepare_inputs(truth, scores)
    top_classes = np.where(is_known, score_matrix, -np.inf).argmax(axis=1)
    is_correct = is_positive[np.arange(len(top_classes)), top_classes]
    return np.where(is_positive.any(axis=1), is_correct, np.nan)


def _compute_clip_map_at_k(truth: ArrayLike, scores: ArrayLike, k: int) -> np.ndarray:
    is_positive, score_matrix, is_known = _prepare_inputs(truth, scores)
    remaining_scores = np.ascontiguousarray(np.where(is_known, score_matrix, -np.inf))
    rows = np.arange(len(score_matrix))
    correct_counts = np.zeros(len(rows))
    precision_sums = np.zeros(len(rows))
    # For the usual small `k`, taking the maximum repeatedly is much faster than a stable sort.
    for rank in range(1, min(k, score_matrix.shape[1]) + 1):
        top_classes = remaining_scores.argmax(axis=1)
        is_correct = is_positive[rows, top_classes] & np.isfinite(remaining_scores[rows, top_classes])
        remaining_scores[rows, top_classes] = -np.inf
        correct_counts += is_correct
        precision_sums += is_correct * correct_counts / rank
    max_correct_counts = np.minimum(is_positive.sum(axis=1), k)
    return precision_sums / np.where(max_correct_counts > 0, max_correct_counts, np.nan)


def _prepare_inputs(truth: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Validate the arguments. Return the positive mask, the scores and the known-truth mask, each clips x classes."""
    if isinstance(truth, pd.DataFrame) and isinstance(scores, pd.DataFrame):
        scores = _align_scores(truth, scores)
    truth_matrix = _convert_to_array("truth", truth)
    score_matrix = _convert_to_array("scores", scores)
    if truth_matrix.shape != score_matrix.shape or truth_matrix.ndim not in (1, 2) or truth_matrix.size == 0:
        raise ValueError(
            "truth and scores must be non-empty and have the same shape, clips x classes, "
            f"but their shapes are {truth_matrix.shape} and {score_matrix.shape}."
        )
    if not np.isfinite(score_matrix).all():
        raise ValueError("scores contains NaN or infinite values.")
    if (truth_matrix < 0).any() or (truth_matrix > 1).any():
        raise ValueError("truth must be between 0 and 1. Check that truth and scores are not swapped.")
    if truth_matrix.ndim == 1:
        truth_matrix = truth_matrix[:, np.newaxis]
        score_matrix = score_matrix[:, np.newaxis]
    return truth_matrix >= POSITIVE_THRESHOLD, score_matrix, ~np.isnan(truth_matrix)


def _align_scores(truth: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    missing_names = [*truth.index.difference(scores.index), *truth.columns.difference(scores.columns)]
    if missing_names:
        raise ValueError(f"scores lacks these ids or classes of truth: {format_list(missing_names)}.")
    # Equal indexes may contain duplicate ids, whose rows `.loc` would repeat.
    if scores.index.equals(truth.index):
        return scores[truth.columns]
    return scores.loc[truth.index, truth.columns]


def _convert_to_array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
        return array if array.dtype.kind in "biuf" else array.astype("float64")  # A large table is not copied.
    except (TypeError, ValueError) as error:
        message = f"{name} must be a numeric array or DataFrame, not {reprlib.repr(values)}: {error}"
        if isinstance(error, TypeError):
            raise TypeError(message) from None
        raise ValueError(message) from None


def _iterate_classes(truth: ArrayLike, scores: ArrayLike) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each class's positive mask and scores, for the clips whose truth is known."""
    is_positive, score_matrix, is_known = _prepare_inputs(truth, scores)
    for column in range(score_matrix.shape[1]):
        known_rows = is_known[:, column]
        yield is_positive[known_rows, column], score_matrix[known_rows, column]


def _compute_f1_values(truth: ArrayLike, scores: ArrayLike, threshold: ArrayLike, axis: int | None) -> np.ndarray:
    """Return the F1 scores of the counts along `axis`, with NaN where there is no positive and no prediction."""
    is_positive, score_matrix, is_known = _prepare_inputs(truth, scores)
    thresholds = _convert_to_array("threshold", threshold)
    class_count = score_matrix.shape[1]
    if thresholds.shape not in ((), (class_count,)) or np.isnan(thresholds).any():
        raise ValueError(
            f"threshold={reprlib.repr(threshold)} must be one number, or one for each of the {class_count} classes."
        )
    # In a wider type, a float32 score of 0.7 would lie under a threshold of 0.7.
    is_predicted = is_known & (score_matrix >= thresholds.astype(np.result_type(score_matrix, np.float32)))
    true_positive_counts = (is_positive & is_predicted).sum(axis=axis)
    totals = is_positive.sum(axis=axis) + is_predicted.sum(axis=axis)
    return np.atleast_1d(2 * true_positive_counts / np.where(totals > 0, totals, np.nan))


def _compute_label_precisions(truth: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the positive mask, and the precision at each positive's rank within its clip, in row-major order."""
    is_positive, score_matrix, is_known = _prepare_inputs(truth, scores)
    # Ranking needs several temporary arrays, so it runs on blocks of rows that fit the CPU's cache.
    block_rows = max(1, _BLOCK_ENTRIES // score_matrix.shape[1])
    precisions = []
    for first_row in range(0, len(score_matrix), block_rows):
        rows = slice(first_row, first_row + block_rows)
        # Classes are ranked by descending score, and those with unknown truth come last.
        sort_keys = np.where(is_known[rows], -score_matrix[rows].astype(float), np.inf)
        ranks = _compute_ranks(sort_keys, is_positive[rows])
        ranks_among_positives = _compute_ranks(np.where(is_positive[rows], sort_keys, np.inf), is_positive[rows])
        precisions.append(ranks_among_positives / ranks)
    return is_positive, np.concatenate(precisions)


def _compute_ranks(sort_keys: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Return the rank of each selected entry within its row. Ties all take their worst rank, as in scikit-learn.

    >>> _compute_ranks(np.array([[2.0, 1.0, 2.0, 3.0]]), np.array([[True, True, False, True]])).tolist()
    [3, 1, 4]
    """
    # Complex numbers are ordered by their real part first, so one binary search serves all rows.
    sorted_pairs = np.empty(sort_keys.shape, dtype=complex)
    sorted_pairs.real = np.arange(len(sort_keys))[:, np.newaxis]
    sorted_pairs.imag = np.sort(sort_keys, axis=1)
    rows, columns = is_selected.nonzero()
    positions = np.searchsorted(sorted_pairs.ravel(), rows + 1j * sort_keys[rows, columns], side="right")
    return positions - rows * sort_keys.shape[1]


@dataclass(frozen=True)
class RecallSteps:
    """The points of a precision-recall curve at which recall changes: the positives' distinct scores, ascending.

    `positive_counts` are the positives with exactly that score. `true_positive_counts` and `predicted_counts` are the
    positives and the entries with at least that score, and `higher_counts` the entries with a higher one.
    """

    thresholds: np.ndarray
    positive_counts: np.ndarray
    true_positive_counts: np.ndarray
    predicted_counts: np.ndarray
    higher_counts: np.ndarray

    @property
    def precisions(self) -> np.ndarray:
        return self.true_positive_counts / self.predicted_counts


def compute_recall_steps(is_positive: np.ndarray, scores: np.ndarray) -> RecallSteps:
    """Return the steps of two vectors' precision-recall curve. Only values are sorted, which is faster than indices."""
    thresholds, positive_counts = np.unique(scores[is_positive], return_counts=True)
    sorted_scores = np.sort(scores)
    return RecallSteps(
        thresholds=thresholds,
        positive_counts=positive_counts,
        true_positive_counts=positive_counts[::-1].cumsum()[::-1],
        predicted_counts=len(scores) - sorted_scores.searchsorted(thresholds, side="left"),
        higher_counts=len(scores) - sorted_scores.searchsorted(thresholds, side="right"),
    )


def _compute_average_precision(is_positive: np.ndarray, scores: np.ndarray) -> float:
    if not is_positive.any():
        return 0.0  # as in scikit-learn
    steps = compute_recall_steps(is_positive, scores)
    return float(np.average(steps.precisions, weights=steps.positive_counts))


def _compute_precision_recall_area(is_positive: np.ndarray, scores: np.ndarray) -> float:
    if not is_positive.any():
        return np.nan
    steps = compute_recall_steps(is_positive, scores)
    higher_precisions = (steps.true_positive_counts - steps.positive_counts) / np.maximum(steps.higher_counts, 1)
    higher_precisions[steps.higher_counts == 0] = 1.0  # The curve starts at a precision of 1.
    return float(np.average((steps.precisions + higher_precisions) / 2, weights=steps.positive_counts))


def _compute_roc_area(is_positive: np.ndarray, scores: np.ndarray) -> float:
    if is_positive.all() or not is_positive.any():
        return np.nan
    negative_scores = np.sort(scores[~is_positive])
    # For each positive, the number of negatives under it, without and with ties. Their mean counts a tie as a half.
    lower_counts = [negative_scores.searchsorted(scores[is_positive], side) for side in ("left", "right")]
    return float(np.mean(lower_counts) / len(negative_scores))


def _compute_nan_mean(values: ArrayLike) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none. `np.nanmean` would warn then."""
    return float(pd.Series(values, dtype=float).mean())
