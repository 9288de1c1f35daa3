"""Fit the weights of a blend to a metric."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .aggregation import apply_link, invert_link
from .blending_predictions import RunPredictions
from .cross_fitting import Objective, ensure_several_folds, find_best_index, is_reliable_gain
from .metrics import POSITIVE_THRESHOLD

_LOG_LOSS_EPSILON = 1e-7
_WEIGHT_LOGIT_BOUNDS = (-5, 5)
_MAX_ENTRIES_PER_STRATUM = 100_000
_MAX_METRIC_ENTRIES = 500_000  # A search evaluates the metric hundreds of times, so a larger table is sampled.
_WEIGHT_EPSILON = 1e-12
_MAX_MOVE_COUNT = 10
# A move gives one run a share of the total weight, or multiplies its weight by a factor.
_MOVE_SHARES = (0.1, 0.25, 0.5)
_MOVE_FACTORS = (0.5, 0.0)


@dataclass(frozen=True, kw_only=True)
class WeightEvaluator:
    """Some rows of `RunPredictions`, prepared so that each evaluation of the runs' weights is one matrix product."""

    objective: Objective
    truth: np.ndarray
    folds: np.ndarray
    values: np.ndarray  # runs x entries: the results of `apply_link`, with 0 outside `mask`
    mask: np.ndarray
    method: str

    @classmethod
    def from_predictions(cls, predictions: RunPredictions, is_selected: np.ndarray, objective: Objective) -> Self:
        """Prepare the rows in the mask `is_selected`, or a seeded sample of them."""
        rows = np.flatnonzero(is_selected)
        max_row_count = max(1, _MAX_METRIC_ENTRIES // predictions.truth.shape[1])
        if len(rows) > max_row_count:
            rows = np.sort(np.random.default_rng(0).choice(rows, max_row_count, replace=False))
        run_count = len(predictions.scores)
        scores = predictions.scores[:, rows].reshape(run_count, -1)
        has_weight = predictions.has_weight[:, rows].reshape(run_count, -1)
        mask = np.where(has_weight.any(axis=0), has_weight, ~np.isnan(scores))
        return cls(
            objective=objective,
            truth=predictions.truth.to_numpy()[rows],
            folds=ensure_several_folds(predictions.folds[rows], predictions.groups[rows]),
            values=np.where(mask, apply_link(scores.astype(float), predictions.method), 0.0),
            mask=mask.astype(float),
            method=predictions.method,
        )

    def compute_mean(self, run_weights: np.ndarray) -> np.ndarray:
        """Return the blend's scores, rows x classes. A class that only runs of weight 0 have gets their mean."""
        run_weights = run_weights + _WEIGHT_EPSILON
        weight_sums = run_weights @ self.mask
        has_score = weight_sums > 0
        mean = np.divide(run_weights @ self.values, weight_sums, out=np.zeros(len(weight_sums)), where=has_score)
        return np.where(has_score, invert_link(mean, self.method), 0.0).reshape(self.truth.shape)

    def evaluate(self, run_weights: np.ndarray) -> float:
        """Return the objective of the blend with these weights."""
        return self.objective(self.truth, self.compute_mean(run_weights))

    def is_reliably_better(
        self, run_weights: np.ndarray, baseline_weights: np.ndarray, min_standard_errors: float = 1.0
    ) -> bool:
        """Return whether `run_weights` beat `baseline_weights` by more than noise."""
        return is_reliable_gain(
            self.objective,
            self.truth,
            scores=self.compute_mean(run_weights),
            baseline=self.compute_mean(baseline_weights),
            folds=self.folds,
            min_standard_errors=min_standard_errors,
        )

    def select_best(self, candidates: list[np.ndarray]) -> np.ndarray:
        """Return the first of the candidate weights with the highest objective."""
        return candidates[find_best_index([self.evaluate(weights) for weights in candidates])]


def compute_log_likelihood(truth: np.ndarray, scores: np.ndarray) -> float:
    """Return the negative log loss, summed over the entries of `truth` that are not NaN, per row."""
    clipped = scores.clip(_LOG_LOSS_EPSILON, 1 - _LOG_LOSS_EPSILON)
    return float(np.nansum(truth * np.log(clipped) + (1 - truth) * np.log1p(-clipped))) / max(len(truth), 1)


def fit_weights(predictions: RunPredictions, is_selected: np.ndarray, objective: Objective) -> np.ndarray:
    """Return run weights that sum to 1. On the selected rows, neither equal weights nor one run has a higher objective.

    A metric is a noisy step function of the weights, so the smooth log loss proposes a start, and only a gain that
    the folds agree on moves away from the best start.
    """
    run_count = len(predictions.scores)
    equal_weights = np.full(run_count, 1 / run_count)
    if run_count == 1 or not is_selected.any():
        return equal_weights
    evaluator = WeightEvaluator.from_predictions(predictions, is_selected, objective)
    starts = [equal_weights, *np.eye(run_count)]
    if predictions.method != "rank":  # Ranks are no probabilities.
        starts.insert(0, fit_log_loss_weights(predictions, is_selected))
    weights = evaluator.select_best(starts)
    for _ in range(_MAX_MOVE_COUNT):
        moved_weights = evaluator.select_best(_list_moves(weights))
        if not evaluator.is_reliably_better(moved_weights, weights):
            break
        weights = moved_weights
    return weights


def _list_moves(weights: np.ndarray) -> list[np.ndarray]:
    moves = []
    for single_run in np.eye(len(weights)):
        moves += [weights + share * (single_run - weights) for share in _MOVE_SHARES]
        if 0 < weights @ single_run < weights.sum():
            moves += [np.where(single_run, factor * weights, weights) for factor in _MOVE_FACTORS]
    return [move / move.sum() for move in moves]


def fit_log_loss_weights(predictions: RunPredictions, is_selected: np.ndarray) -> np.ndarray:
    """Return the run weights, summing to 1, that minimize the log loss on the rows in the mask `is_selected`."""
    truth = predictions.truth.to_numpy()
    # An entry that no run has weight on does not depend on the weights.
    is_usable = is_selected[:, np.newaxis] & ~np.isnan(truth) & predictions.has_weight.any(axis=0)
    truth = truth.ravel()
    entries, entry_weights = _sample_entries(truth, is_usable.ravel())
    run_count = len(predictions.scores)
    if len(entries) == 0:
        return np.full(run_count, 1 / run_count)
    scores = predictions.scores.reshape(run_count, -1)[:, entries]
    has_weight = predictions.has_weight.reshape(run_count, -1)[:, entries]
    return _minimize_log_loss(scores, has_weight, truth[entries], entry_weights, predictions.method)


def _sample_entries(truth: np.ndarray, is_usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return indices into `truth` and their weights: a seeded, stratified sample if the table is large.

    A few run weights do not need millions of entries, nearly all of which are negative.
    """
    rng = np.random.default_rng(0)
    is_positive = truth >= POSITIVE_THRESHOLD
    indices = []
    weights = []
    for is_in_stratum in (is_positive, ~is_positive):
        candidates = np.flatnonzero(is_usable & is_in_stratum)
        sample = candidates
        if len(candidates) > _MAX_ENTRIES_PER_STRATUM:
            sample = np.sort(rng.choice(candidates, _MAX_ENTRIES_PER_STRATUM))
        indices.append(sample)
        weights.append(np.full(len(sample), len(candidates) / max(len(sample), 1)))
    return np.concatenate(indices), np.concatenate(weights)


def _minimize_log_loss(
    scores: np.ndarray, has_weight: np.ndarray, truth: np.ndarray, entry_weights: np.ndarray, method: str
) -> np.ndarray:
    """Return the run weights whose mean of `scores`, runs x entries, has the least weighted log loss."""
    from scipy.optimize import minimize

    values = np.where(has_weight, apply_link(scores.astype(float), method), 0.0)
    mask = has_weight.astype(float)
    # Scaling by the positives keeps the loss near 1 for any number of classes, as the stopping criteria assume.
    entry_weights = entry_weights / max(entry_weights @ truth, 1.0)

    def compute_loss_and_gradient(weight_logits: np.ndarray) -> tuple[float, np.ndarray]:
        run_weights = np.exp(weight_logits)
        weight_sums = run_weights @ mask
        mean = run_weights @ values / weight_sums
        probabilities = invert_link(mean.copy(), method)
        clipped = probabilities.clip(_LOG_LOSS_EPSILON, 1 - _LOG_LOSS_EPSILON)
        losses = -truth * np.log(clipped) - (1 - truth) * np.log1p(-clipped)
        # The chain rule: from the loss to the probability, to the mean, and to each run's weight.
        gradients = np.where(clipped == probabilities, (clipped - truth) / (clipped * (1 - clipped)), 0.0)
        if method == "geometric":
            gradients *= probabilities
        elif method == "logit":
            gradients *= probabilities * (1 - probabilities)
        gradients *= entry_weights / weight_sums
        return float(entry_weights @ losses), run_weights * (values @ gradients - mask @ (gradients * mean))

    run_count = len(scores)
    solution = minimize(
        compute_loss_and_gradient, np.zeros(run_count), jac=True, bounds=[_WEIGHT_LOGIT_BOUNDS] * run_count
    )
    run_weights = np.exp(solution.x)
    return run_weights / run_weights.sum()
