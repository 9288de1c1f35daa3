"""Weighted means of scores: over ensemble members, over prediction tables and over adjacent segments."""

import os
import reprlib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ._messages import format_list
from ._validation import check_choice, check_type
from .audio_segments import parse_row_ids
from .dataset import check_weights, join_classes
from .tables import Table, describe_table, match_names, read_scores

# "rank" is the arithmetic mean of scores that the caller has converted to ranks.
MEAN_METHODS = ("geometric", "logit", "arithmetic", "rank")
# A probability of 0 has no logarithm, and would force the geometric mean to 0 whatever the other members predict.
_MIN_PROBABILITY = 1e-30
_MAX_PROBABILITY = 1 - 2**-24  # the largest float32 with a finite logit
# Added to every weight, so that members count equally where all their weights are 0.
_WEIGHT_EPSILON = 1e-200
_STEP_TOLERANCE = 0.01  # row ids round their times


def apply_link(probabilities: np.ndarray, method: str) -> np.ndarray:
    """Convert float64 `probabilities`, in place, to the scale on which the mean of `method` is arithmetic."""
    if method == "geometric":
        np.log(np.maximum(probabilities, _MIN_PROBABILITY, out=probabilities), out=probabilities)
    elif method == "logit":
        np.clip(probabilities, _MIN_PROBABILITY, _MAX_PROBABILITY, out=probabilities)
        probabilities /= 1 - probabilities
        np.log(probabilities, out=probabilities)
    return probabilities


def invert_link(values: np.ndarray, method: str) -> np.ndarray:
    """Convert a mean of results of `apply_link`, in place, to probabilities."""
    if method in ("geometric", "logit"):
        np.exp(values, out=values)
    if method == "logit":
        values /= 1 + values
    return values


class WeightedMean:
    """A running mean over members, in float64, normalized per row and class (Hong & Liu, equation 8).

    >>> mean = WeightedMean(1, ["a", "b"], "geometric")
    >>> mean.add([[0.1, 0.5]], ["a", "b"], 1.0)
    >>> mean.add([[0.4]], ["a"], 1.0)
    >>> mean.compute().round(3).tolist()
    [[0.2, 0.5]]
    """

    def __init__(self, row_count: int, classes: Sequence[str], method: str) -> None:
        self._column_by_class = {name: column for column, name in enumerate(classes)}
        self._method = method
        self._weighted_sum = np.zeros((row_count, len(classes)))
        self._weight_sum = np.zeros((row_count, len(classes)))

    def add(self, scores: np.ndarray, classes: Sequence[str], weights: np.ndarray | float) -> None:
        """Add one member's `scores`, rows x `classes`. NaN scores and classes that the mean lacks are ignored.

        `weights` is broadcast to the shape of the mean, not to that of `scores`.
        """
        source_columns = [column for column, name in enumerate(classes) if name in self._column_by_class]
        target_columns = [self._column_by_class[classes[column]] for column in source_columns]
        values = np.full(self._weighted_sum.shape, np.nan)
        values[:, target_columns] = np.asarray(scores)[:, source_columns]
        # The operations are in place, because a submission can have millions of scores.
        apply_link(values, self._method)
        has_score = ~np.isnan(values)
        weights = np.asarray(weights, dtype="float64") + _WEIGHT_EPSILON
        values *= weights
        np.add(self._weighted_sum, values, out=self._weighted_sum, where=has_score)
        np.add(self._weight_sum, weights, out=self._weight_sum, where=has_score)

    def compute(self, missing: np.ndarray | float = np.nan) -> np.ndarray:
        """Return the mean, with the value `missing` where no member provided a score."""
        has_score = self._weight_sum > 0
        mean = np.zeros_like(self._weighted_sum)
        np.divide(self._weighted_sum, self._weight_sum, out=mean, where=has_score)
        invert_link(mean, self._method)
        np.copyto(mean, missing, where=~has_score)
        return mean


def normalize_class_weights(weights: np.ndarray) -> np.ndarray:
    """Scale a members x classes matrix so that each class's weights sum to 1, unless all are 0."""
    class_totals = weights.sum(axis=0)
    return weights / np.where(class_totals > 0, class_totals, 1)


def check_weight_types(weights: Sequence[float] | None) -> None:
    """Raise TypeError unless the argument `weights` is None or converts to an array of numbers."""
    if weights is None:
        return
    try:
        np.asarray(weights, dtype=float)
    except (TypeError, ValueError):
        raise TypeError(f"weights must be a sequence of numbers, not {reprlib.repr(weights)}.") from None


def average(
    tables: Sequence[Table], *, weights: Sequence[float] | None = None, method: str = "geometric"
) -> pd.DataFrame:
    """Return the weighted mean of prediction tables, aligned by id and class.

    Parameters
    ----------
    tables : list of DataFrame, str or Path
        Tables or CSV files of scores, ids x classes. All must have the same ids, in any order.
    weights : sequence of float, optional
        One non-negative weight per table. By default the weights are equal.
    method : {"geometric", "logit", "arithmetic", "rank"}, default "geometric"
        The type of mean. "logit" averages the log odds. "rank" averages the ranks within each class, scaled to
        (0, 1], which suits a metric that is computed per class.

    Returns
    -------
    DataFrame
        The ids of the first table x the union of the classes. Each class is averaged over the tables that have it.

    Examples
    --------
    >>> first = pd.DataFrame({"owl": [0.1]}, index=["a.wav"])
    >>> second = pd.DataFrame({"owl": [0.4], "wren": [0.7]}, index=["a.wav"])
    >>> average([first, second]).loc["a.wav"].round(3).to_dict()
    {'owl': 0.2, 'wren': 0.7}
    """
    check_choice("method", method, MEAN_METHODS)
    check_type("tables", tables, list | tuple, "a list of paths or DataFrames")
    for table in tables:
        check_type("Each item of tables", table, pd.DataFrame | str | os.PathLike, "a path or a DataFrame")
    check_weight_types(weights)
    table_weights = check_weights(weights, len(tables), "table")

    score_tables = [read_scores(table) for table in tables]
    for scores in score_tables[1:]:
        scores.columns = _match_class_spelling(list(scores.columns), list(score_tables[0].columns))
    ids = score_tables[0].index
    classes = join_classes([list(scores.columns) for scores in score_tables])

    mean = WeightedMean(len(ids), classes, method)
    for index, scores in enumerate(score_tables):
        description = f"{describe_table(tables[index])} (tables[{index}])"
        mismatched_ids = ids.symmetric_difference(scores.index)
        if len(mismatched_ids) > 0:
            raise ValueError(
                f"{description} and tables[0] differ in these ids: {format_list(mismatched_ids)}. "
                "Pass tables with the same ids."
            )
        if method == "geometric" and (scores < 0).any(axis=None):
            raise ValueError(f"{description} has negative scores, which have no geometric mean. Pass method='rank'.")
        if method == "logit" and ((scores < 0) | (scores > 1)).any(axis=None):
            raise ValueError(f"{description} has scores outside [0, 1], which have no logit. Pass method='rank'.")
        if method == "rank":
            scores = scores.rank(pct=True)
        mean.add(scores.loc[ids].to_numpy(), list(scores.columns), table_weights[index])
    return pd.DataFrame(mean.compute(), index=ids, columns=classes)


def _match_class_spelling(classes: Sequence[str], reference_classes: Sequence[str]) -> list[str]:
    """Return `classes`, with each name that matches one of `reference_classes` spelled as it is there."""
    renamed_classes = list(classes)
    for reference_name, index in match_names(reference_classes, classes).items():
        renamed_classes[index] = reference_name
    return renamed_classes


def _infer_segment_step(recordings: np.ndarray, end_times: np.ndarray) -> float:
    """Return the seconds between adjacent segments, from rows that are sorted by recording and time.

    It is the commonest step within a recording, but no more than the earliest end time: a segment cannot be longer.
    """
    steps = np.diff(end_times)[recordings[1:] == recordings[:-1]].round(6)
    if len(steps) == 0:
        return 0.0
    values, counts = np.unique(steps, return_counts=True)
    return float(min(values[counts.argmax()], end_times.min()))


def smooth(table: pd.DataFrame, weights: Sequence[float] = (0.15, 0.7, 0.15)) -> pd.DataFrame:
    """Average each segment's scores with those of the adjacent segments of the same recording.

    Parameters
    ----------
    table : DataFrame
        Scores, segments x classes, in any row order. Each row id is ``<file stem>_<end second>``.
    weights : sequence of float, default (0.15, 0.7, 0.15)
        An odd number of non-negative weights in time order, of which the middle one applies to the segment itself.
        Next to a gap or an end of a recording, the weights of the segments that exist are normalized to sum to 1.

    Returns
    -------
    DataFrame
        The smoothed scores, with the rows and columns of `table`.

    Examples
    --------
    >>> table = pd.DataFrame({"owl": [0.0, 1.0, 0.0]}, index=["a_5", "a_10", "b_5"])
    >>> smooth(table, weights=(1, 3, 1))["owl"].tolist()
    [0.25, 0.75, 0.0]
    """
    check_type("table", table, pd.DataFrame, "a DataFrame of segment scores")
    segments = parse_row_ids([str(row_id) for row_id in table.index])
    if segments is None:
        raise ValueError(
            f"table must have segment rows, named <file stem>_<end second>, but has {format_list(table.index, 3)}."
        )
    check_weight_types(weights)
    kernel = np.asarray(weights, dtype=float)
    radius = kernel.size // 2
    if kernel.ndim != 1 or kernel.size % 2 == 0 or kernel.min() < 0 or kernel[radius] == 0:
        raise ValueError(f"weights={weights!r} must be an odd count of non-negative numbers, the middle one above 0.")

    row_count = len(segments)
    # Row indices of `table`, sorted by recording and then by time.
    sorted_rows = np.array(sorted(range(row_count), key=lambda row: segments[row]), dtype=int)
    recordings = np.array([segments[row][0] for row in sorted_rows])
    end_times = np.array([segments[row][1] for row in sorted_rows])
    max_step = _infer_segment_step(recordings, end_times) * (1 + _STEP_TOLERANCE)
    try:
        scores = table.to_numpy(float)
    except (TypeError, ValueError):
        text_columns = format_list(table.select_dtypes(exclude=["number", "bool"]).columns)
        raise ValueError(f"table must contain only scores, but has the non-numeric columns {text_columns}.") from None
    is_adjacent = (recordings[1:] == recordings[:-1]) & (np.diff(end_times) <= max_step)
    smoothed = np.empty(scores.shape)
    smoothed[sorted_rows] = smooth_adjacent_rows(scores[sorted_rows], is_adjacent, kernel.tolist())
    return pd.DataFrame(smoothed, index=table.index, columns=table.columns)


def smooth_adjacent_rows(scores: np.ndarray, is_adjacent: np.ndarray, kernel: Sequence[float]) -> np.ndarray:
    """Filter `scores`, which are in time order, with `kernel`. `is_adjacent[i]` links the rows i and i + 1."""
    row_count = len(scores)
    sequence_ids = np.concatenate([[0], np.cumsum(~is_adjacent)])
    weighted_sum = np.zeros(scores.shape)
    weight_sum = np.zeros((row_count, 1))
    for offset, weight in enumerate(kernel, start=-(len(kernel) // 2)):
        rows = np.arange(max(0, -offset), min(row_count, row_count - offset))
        rows = rows[sequence_ids[rows] == sequence_ids[rows + offset]]
        weighted_sum[rows] += weight * scores[rows + offset]
        weight_sum[rows] += weight
    return weighted_sum / weight_sum
