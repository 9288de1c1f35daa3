"""Paired bootstrap intervals for the gaps between models' scores on the same clips.

A score is first written as a sum of one contribution per group of related clips, so that a resample costs one dot
product and no sort. That is exact for a mean over clips, and the first-order expansion for an area under a curve.

Each resample then keeps every group with probability 1/2: the double-or-nothing bootstrap. For two equal models, its
percentile interval has the nominal coverage even with few groups of unequal size (Hartigan, 1969), where resampling
with replacement gives intervals that are too narrow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .metrics import (
    CLIP_METRICS,
    CMAP_PADDING,
    POSITIVE_THRESHOLD,
    Metric,
    compute_clip_values,
    compute_recall_steps,
)

CONFIDENCE = 0.95
_RESAMPLE_COUNT = 10_000
_BLOCK_ENTRIES = 1 << 20
_TIE_DECIMALS = 12
_MAX_JACKKNIFE_BLOCK_COUNT = 50


@dataclass(frozen=True)
class Contributions:
    """The additive parts of a score. `values` sum to it, up to a constant, and `shares` sum to 1.

    `shares` are the parts' fractions of the test set. They depend only on the truth.
    """

    values: np.ndarray
    shares: np.ndarray


def compute_contributions(truth: np.ndarray, scores: np.ndarray, groups: np.ndarray, metric: Metric) -> Contributions:
    """Return the contribution of each group, or of each block of groups if `metric` is a user's function."""
    _, groups = np.unique(groups, return_inverse=True)
    if metric.name in CLIP_METRICS:
        clip_values, weights = compute_clip_values(truth, scores, metric.name)
        rows = Contributions(clip_values * weights / weights.sum(), weights / weights.sum())
    elif metric.name == "auprc":
        entries = _expand_average_precision(truth.ravel(), scores.ravel(), padding=0)
        rows = Contributions(
            entries.values.reshape(truth.shape).sum(axis=1), entries.shares.reshape(truth.shape).sum(axis=1)
        )
    elif metric.name in ("macro_auc", "padded_cmap"):
        rows = _expand_macro_average(truth, scores, metric.name)
    else:
        return _expand_by_jackknife(truth, scores, groups, metric)
    return Contributions(np.bincount(groups, rows.values), np.bincount(groups, rows.shares))


def _expand_macro_average(truth: np.ndarray, scores: np.ndarray, metric_name: str) -> Contributions:
    """Return each row's contribution to a mean over classes."""
    values = np.zeros(len(truth))
    shares = np.zeros(len(truth))
    class_count = 0
    for class_truth, class_scores in zip(np.asfortranarray(truth).T, np.asfortranarray(scores).T, strict=True):
        if metric_name == "padded_cmap":
            entries = _expand_average_precision(class_truth, class_scores, CMAP_PADDING)
        elif (class_truth >= POSITIVE_THRESHOLD).any() and (class_truth < POSITIVE_THRESHOLD).any():
            entries = _expand_roc_area(class_truth, class_scores)
        else:
            continue
        values += entries.values
        shares += entries.shares
        class_count += 1
    return Contributions(values / class_count, shares / (shares.sum() or 1))


def _expand_roc_area(truth: np.ndarray, scores: np.ndarray) -> Contributions:
    """Return each entry's placement value (DeLong et al., 1988). Those of the negatives are centered."""
    is_positive = truth >= POSITIVE_THRESHOLD
    negative_indices = np.flatnonzero(truth < POSITIVE_THRESHOLD)
    negative_indices = negative_indices[scores[negative_indices].argsort()]
    negative_scores = scores[negative_indices]
    # For each positive, the number of negatives under it, without and with ties. Their mean counts a tie as a half.
    lower_counts = np.array([negative_scores.searchsorted(scores[is_positive], side) for side in ("left", "right")])
    positive_placements = lower_counts.mean(axis=0) / len(negative_scores)
    # The negative at sorted index i lies under each positive whose count exceeds i.
    cumulative_counts = np.bincount(lower_counts.ravel(), minlength=len(negative_scores) + 1).cumsum()
    negative_placements = 1 - cumulative_counts[:-1] / lower_counts.size
    values = np.zeros(len(truth))
    values[is_positive] = positive_placements / len(positive_placements)
    values[negative_indices] = (negative_placements - negative_placements.mean()) / len(negative_placements)
    return Contributions(values, is_positive / len(positive_placements))


def _expand_average_precision(truth: np.ndarray, scores: np.ndarray, padding: int) -> Contributions:
    """Return each positive's precision, plus each entry's effect on the precisions of the positives below it."""
    is_known = ~np.isnan(truth)
    is_positive = truth >= POSITIVE_THRESHOLD
    steps = compute_recall_steps(
        np.pad(is_positive[is_known], (0, padding), constant_values=True),
        np.pad(scores[is_known], (0, padding), constant_values=1),
    )
    # Compared with leaving it out, an entry changes a precision by (is_positive - precision) / (predicted_count - 1).
    step_weights = steps.positive_counts / np.maximum(steps.predicted_counts - 1, 1)
    gains = np.cumsum([0, *step_weights])
    losses = np.cumsum([0, *(step_weights * steps.precisions)])
    step_counts = steps.thresholds.searchsorted(scores, side="right")
    values = np.where(is_known, -losses[step_counts], 0)
    values[is_positive] += gains[step_counts[is_positive]] + steps.precisions[step_counts[is_positive] - 1]
    positive_count = steps.positive_counts.sum()
    return Contributions(values / positive_count, is_positive / positive_count)


def _expand_by_jackknife(truth: np.ndarray, scores: np.ndarray, groups: np.ndarray, metric: Metric) -> Contributions:
    """Measure the contributions to any function, by leaving out one block of groups at a time."""
    blocks = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % _MAX_JACKKNIFE_BLOCK_COUNT
    shares = np.bincount(blocks) / len(blocks)
    if len(shares) == 1:
        return Contributions(np.zeros(1), shares)
    partial_scores = np.array([metric(truth[blocks != block], scores[blocks != block]) for block in range(len(shares))])
    return Contributions(metric(truth, scores) - (1 - shares) * partial_scores, shares)


def compute_gap_margins(contributions: Sequence[Contributions], reference_index: int) -> np.ndarray:
    """Return the distances from each model's gap to the reference to its lower and upper bounds, models x 2.

    The intervals hold for all pairs of models at once, so the reference may be chosen for being the best. They are
    NaN if there are too few groups to reach the confidence.
    """
    values = np.column_stack([model.values for model in contributions])
    shares = contributions[reference_index].shares
    tail_probability = _compute_tail_probability(len(contributions))
    if 0.5 ** np.count_nonzero(shares) > tail_probability:
        return np.full((len(contributions), 2), np.nan)

    differences = values - values[:, [reference_index]]
    residuals = differences - np.outer(shares, differences.sum(axis=0))
    sums = _sum_random_halves(np.column_stack([shares, residuals]))
    sums = sums[sums[:, 0] > 0]
    deviations = sums[:, 1:] / sums[:, :1]
    probabilities = [tail_probability, 1 - tail_probability]
    return np.array([_compute_mid_quantiles(column, probabilities) for column in deviations.T])


def _compute_mid_quantiles(values: np.ndarray, probabilities: Sequence[float]) -> np.ndarray:
    """Return quantiles in which equal values count half on each side. Ordinary ones are too wide for accuracy.

    >>> _compute_mid_quantiles(np.array([0, 0, 1, 1]), [0.25, 0.5]).tolist()
    [0.0, 0.5]
    """
    distinct_values, counts = np.unique(values.round(_TIE_DECIMALS), return_counts=True)
    return np.interp(probabilities, (counts.cumsum() - counts / 2) / len(values), distinct_values)


def _compute_tail_probability(model_count: int) -> float:
    """Return the probability beyond each bound, by Tukey's method for all pairs. For two models it is 2.5%."""
    if model_count <= 2:
        return (1 - CONFIDENCE) / 2
    from scipy import stats  # slow to import

    critical_range = stats.studentized_range.ppf(CONFIDENCE, model_count, np.inf)
    return float(stats.norm.sf(critical_range / math.sqrt(2)))


def _sum_random_halves(table: np.ndarray) -> np.ndarray:
    """Return the column sums of seeded random subsets of the rows, resamples x columns."""
    rng = np.random.default_rng(0)
    row_count = len(table)
    block_size = max(1, _BLOCK_ENTRIES // row_count)
    sums = []
    for first_index in range(0, _RESAMPLE_COUNT, block_size):
        shape = (min(block_size, _RESAMPLE_COUNT - first_index), math.ceil(row_count / 8))
        is_kept = np.unpackbits(rng.integers(256, size=shape, dtype="uint8"), axis=1, count=row_count)
        sums.append(is_kept.astype(float) @ table)
    return np.concatenate(sums)
