"""Helpers for choices that are made on scores: split the rows into folds, and tell a gain from noise."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd

# Maps (truth, scores), both rows x classes, to a value for which higher is better, or to NaN.
type Objective = Callable[[np.ndarray, np.ndarray], float]

_FOLD_COUNT = 5
_MIN_GAIN = 1e-12  # A smaller difference is rounding.


def ensure_several_folds(folds: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `folds` if there are several. Otherwise split the rows by group, or one group into consecutive parts.

    >>> ensure_several_folds(np.zeros(4), groups=np.array([7, 7, 8, 9])).tolist()
    [0, 0, 1, 2]
    """
    if len(np.unique(folds)) > 1:
        return folds
    group_indices, distinct_groups = pd.factorize(groups)
    if len(distinct_groups) > 1:
        return group_indices % _FOLD_COUNT
    return np.arange(len(folds)) * _FOLD_COUNT // max(len(folds), 1)


def is_reliable_gain(
    objective: Objective,
    truth: np.ndarray,
    *,
    scores: np.ndarray,
    baseline: np.ndarray,
    folds: np.ndarray,
    min_standard_errors: float = 1.0,
) -> bool:
    """Return whether `scores` beat `baseline` on all rows, and by over `min_standard_errors` of the folds' gains."""
    if not objective(truth, scores) - objective(truth, baseline) > _MIN_GAIN:
        return False
    gains = []
    for fold in np.unique(folds):
        rows = folds == fold
        gain = objective(truth[rows], scores[rows]) - objective(truth[rows], baseline[rows])
        if not math.isnan(gain):
            gains.append(gain)
    # A metric such as AUC can be undefined within a fold, and then only the pooled gain is known.
    if len(gains) < 2:
        return True
    standard_error = np.std(gains, ddof=1) / math.sqrt(len(gains))
    return bool(np.mean(gains) > min_standard_errors * standard_error)


def find_best_index(values: list[float]) -> int:
    """Return the index of the first highest value. NaN counts as the lowest."""
    return int(np.argmax(np.nan_to_num(values, nan=-np.inf)))
