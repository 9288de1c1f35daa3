"""Fit the logistic calibration of a probe's scores, on predictions for clips that the regression has not seen."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .probe import CONSTANT_TERM, EVIDENCE_TERM, OWN_LOGIT_TERM, TERM_COUNT, compute_terms

# With no evidence, a score of 0.5 is a probability of 0.5.
_PRIOR_COEFFICIENTS = (8.5, 0.0, 0.0, 0.0, -6.0)
_PRIOR_PRECISION = 0.05
_MAX_NEWTON_STEPS = 25
_MIN_STEP_SHARE = 1e-3
_LOSS_TOLERANCE = 1e-5
_MAX_LOG_SPREAD = 2.0
_MIN_SPREAD = 1e-6


class Calibration(NamedTuple):
    """The coefficients of `probe.compute_terms`, and the log loss that they reach, including their prior."""

    coefficients: Tensor
    loss: float


def fit_logistic(terms: Tensor, targets: Tensor, prior: Tensor) -> Calibration:
    """Minimise the log loss of soft `targets` by Newton's method, with a weak Gaussian prior centred on `prior`."""
    terms = terms.double()
    targets = targets.double()
    prior = prior.double()

    def compute_loss(coefficients: Tensor) -> float:
        log_loss = F.binary_cross_entropy_with_logits(terms @ coefficients, targets, reduction="sum")
        return float(log_loss + _PRIOR_PRECISION / 2 * (coefficients - prior).square().sum())

    coefficients = prior
    loss = compute_loss(coefficients)
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = (terms @ coefficients).sigmoid()
        gradient = terms.T @ (probabilities - targets) + _PRIOR_PRECISION * (coefficients - prior)
        hessian = (terms.T * (probabilities * (1 - probabilities))) @ terms + _PRIOR_PRECISION * torch.eye(len(prior))
        step = torch.linalg.solve(hessian, gradient)
        step_share = 1.0
        while (new_loss := compute_loss(coefficients - step_share * step)) > loss and step_share > _MIN_STEP_SHARE:
            step_share /= 2
        coefficients = coefficients - step_share * step
        has_converged = loss - new_loss <= _LOSS_TOLERANCE * loss
        loss = new_loss
        if has_converged:
            break
    return Calibration(coefficients.float(), loss / max(len(targets), 1))


def calibrate(scores: Tensor, own_logits: Tensor, clip_indices: Tensor, targets: Tensor) -> Calibration:
    """Calibrate each clip's best window, which is its score under `aggregate="max"`.

    `scores` and `own_logits` are (windows, classes). `targets` is (clips, classes), where NaN is masked.
    """
    terms = compute_terms(scores, own_logits)
    prior = torch.tensor(_PRIOR_COEFFICIENTS)
    calibration = _fit_best_windows(terms, terms @ prior, clip_indices, targets, prior)
    if len(scores) > len(targets) and own_logits.isfinite().any():  # The own logits change which window is best.
        calibration = _fit_best_windows(terms, terms @ calibration.coefficients, clip_indices, targets, prior)
    return calibration


def calibrate_classes(scores: Tensor, own_logits: Tensor, clip_indices: Tensor, targets: Tensor) -> Calibration:
    """Like `calibrate`, with coefficients (classes, TERM_COUNT) that depend on the spread of each class's scores.

    Ridge regression shrinks the scores of a rare or difficult class more, so the same score is stronger evidence.
    A class has too few positives for coefficients of its own, so the dependence is fitted on all classes together.
    """
    shared = calibrate(scores, own_logits, clip_indices, targets).coefficients
    spreads = scores.std(dim=0, correction=0)
    log_spreads = spreads.log().masked_fill_(spreads < _MIN_SPREAD, torch.nan)
    log_spreads = (log_spreads - log_spreads.nanmean()).nan_to_num(0.0).clamp(-_MAX_LOG_SPREAD, _MAX_LOG_SPREAD)
    terms = compute_terms(scores, own_logits)
    varying_terms = [EVIDENCE_TERM, CONSTANT_TERM]
    all_terms = torch.cat([terms, terms[..., varying_terms] * log_spreads[:, None]], dim=2)
    prior = F.pad(torch.tensor(_PRIOR_COEFFICIENTS), (0, len(varying_terms)))
    fitted = _fit_best_windows(all_terms, terms @ shared, clip_indices, targets, prior)
    coefficients = fitted.coefficients[:TERM_COUNT].repeat(len(spreads), 1)
    coefficients[:, varying_terms] += log_spreads[:, None] * fitted.coefficients[TERM_COUNT:]
    # A negative slope would reverse the ranking of a class's clips.
    coefficients[coefficients[:, EVIDENCE_TERM] <= 0] = shared
    return Calibration(coefficients, fitted.loss)


def calibrate_own_logits(own_logits: Tensor, clip_indices: Tensor, targets: Tensor) -> Tensor:
    """Return the coefficients for a class that has no training clip, as fitted on the classes that have some."""
    terms = compute_terms(torch.zeros_like(own_logits), own_logits)
    prior = F.one_hot(torch.tensor(OWN_LOGIT_TERM), TERM_COUNT).float()
    is_usable = own_logits.isfinite().all(dim=0) & (targets > 0).any(dim=0)
    targets = targets.masked_fill(~is_usable, torch.nan)
    return _fit_best_windows(terms, terms @ prior, clip_indices, targets, prior).coefficients


def compute_clip_maxima(values: Tensor, clip_indices: Tensor, clip_count: int) -> Tensor:
    """Return the maximum of (windows, classes) over each clip's windows."""
    maxima = values.new_zeros(clip_count, values.shape[1])
    return maxima.scatter_reduce_(0, clip_indices[:, None].expand_as(values), values, "amax", include_self=False)


def _fit_best_windows(
    terms: Tensor, logits: Tensor, clip_indices: Tensor, targets: Tensor, prior: Tensor
) -> Calibration:
    if len(terms) > len(targets):
        is_best = logits == compute_clip_maxima(logits, clip_indices, len(targets))[clip_indices]
        best_windows = compute_clip_maxima(torch.arange(len(terms))[:, None] * is_best, clip_indices, len(targets))
        terms = terms[best_windows, torch.arange(terms.shape[1])]
    is_known = targets.isfinite()
    return fit_logistic(terms[is_known], targets[is_known], prior)
