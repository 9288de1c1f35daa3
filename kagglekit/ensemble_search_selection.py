"""Select a blend of candidates greedily within an inference budget, and cross-fit that selection."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ._deadline import NO_DEADLINE, Deadline
from .blending_predictions import RunPredictions
from .blending_weights import WeightEvaluator, compute_log_likelihood
from .cross_fitting import ensure_several_folds
from .metrics import Metric
from .postprocessing import Postprocessing, SegmentOrder
from .postprocessing_selection import DEFAULT_WINDOWS, PostprocessingSelector

_GREEDY_STEP_COUNT = 10
# The weights that maximize the metric are compared on the rows that selected them, which inflates their gain.
_MIN_METRIC_GAIN_STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class Selection:
    """The candidates' `weights`, the blend's post-processing, and cross-fitted scores without and with it."""

    weights: np.ndarray
    postprocessing: Postprocessing
    unprocessed_scores: np.ndarray
    scores: np.ndarray


def select_greedily(evaluator: WeightEvaluator, costs: np.ndarray, budget: float) -> np.ndarray:
    """Return weights by forward selection with replacement. The selected candidates' `costs` sum to at most `budget`.

    A later step counts only if its gain is reliable. At least one cost must be within `budget`.
    """
    counts = np.zeros(len(costs))
    best_weights = None
    for _ in range(_GREEDY_STEP_COUNT if len(costs) > 1 else 1):
        options = [counts + addition for addition in np.eye(len(costs))]
        counts = evaluator.select_best([option for option in options if costs[option > 0].sum() <= budget])
        weights = counts / counts.sum()
        if best_weights is None or evaluator.is_reliably_better(weights, best_weights):
            best_weights = weights
    assert best_weights is not None
    return best_weights


def select_weights(evaluator: WeightEvaluator, costs: np.ndarray, budget: float) -> np.ndarray:
    """Return the greedy weights for the log loss, unless those for the evaluator's metric are clearly better on it.

    A metric is a noisy step function of the weights, whereas the log loss misjudges a candidate that is miscalibrated.
    """
    log_loss_weights = select_greedily(replace(evaluator, objective=compute_log_likelihood), costs, budget)
    metric_weights = select_greedily(evaluator, costs, budget)
    if evaluator.is_reliably_better(metric_weights, log_loss_weights, _MIN_METRIC_GAIN_STANDARD_ERRORS):
        return metric_weights
    return log_loss_weights


def _is_better(evaluator: WeightEvaluator, weights: np.ndarray, previous_weights: np.ndarray) -> bool:
    """Return whether `weights` raise the metric, or lower the log loss without a clear loss in the metric."""
    if evaluator.evaluate(weights) > evaluator.evaluate(previous_weights):
        return True
    if evaluator.is_reliably_better(previous_weights, weights, _MIN_METRIC_GAIN_STANDARD_ERRORS):
        return False
    return replace(evaluator, objective=compute_log_likelihood).is_reliably_better(weights, previous_weights)


def select_blend(
    predictions: RunPredictions,
    metric: Metric,
    order: SegmentOrder,
    *,
    costs: np.ndarray,
    budget: float,
    previous_weights: np.ndarray,
    deadline: Deadline = NO_DEADLINE,
) -> Selection:
    """Select on all rows, and score each fold with the weights and the post-processing that the other folds select.

    The `previous_weights` stay unless the new ones are better on all rows. They are all 0 if there are none.
    """
    folds = ensure_several_folds(predictions.folds, predictions.groups)

    def create_selector(weights: np.ndarray) -> PostprocessingSelector:
        deadline.check()
        return PostprocessingSelector(
            scores={DEFAULT_WINDOWS: predictions.compute_mean(weights)},
            truth=predictions.truth.to_numpy(),
            classes=list(predictions.truth.columns),
            order=order,
            folds=folds,
            groups=predictions.groups,
            metric=metric,
        )

    unprocessed_scores = np.empty(predictions.truth.shape)
    scores = np.empty(predictions.truth.shape)
    for fold in np.unique(folds):
        is_held_out = folds == fold
        evaluator = WeightEvaluator.from_predictions(predictions, ~is_held_out, metric)
        selector = create_selector(select_weights(evaluator, costs, budget))
        unprocessed_scores[is_held_out] = selector.scores[DEFAULT_WINDOWS][is_held_out]
        scores[is_held_out] = selector.compute_scores(selector.select(~is_held_out))[is_held_out]

    all_rows = np.ones(len(folds), bool)
    evaluator = WeightEvaluator.from_predictions(predictions, all_rows, metric)
    weights = select_weights(evaluator, costs, budget)
    can_keep_previous = previous_weights.any() and costs[previous_weights > 0].sum() <= budget
    if can_keep_previous and not _is_better(evaluator, weights, previous_weights):
        weights = previous_weights / previous_weights.sum()
    return Selection(weights, create_selector(weights).select(all_rows), unprocessed_scores, scores)


def allocate_folds(weights: np.ndarray, costs: np.ndarray, max_counts: Sequence[int], budget: float) -> list[int]:
    """Return how many folds of each candidate fit in `budget`, at `costs` per fold. A candidate with weight gets one.

    >>> allocate_folds(np.array([0.7, 0.3, 0.0]), np.array([1.0, 1.0, 1.0]), [5, 5, 5], budget=5)
    [3, 2, 0]
    """
    counts = (weights > 0).astype(int)
    while True:
        can_grow = (counts > 0) & (counts < max_counts) & (counts @ costs + costs <= budget)
        if not can_grow.any():
            return counts.tolist()
        # One more fold lowers the variance of the blend in proportion to this.
        benefits = weights**2 / np.maximum(counts * (counts + 1), 1)
        counts[np.argmax(np.where(can_grow, benefits / np.maximum(costs, np.finfo(float).tiny), -1))] += 1
