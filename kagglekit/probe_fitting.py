"""Fit a probe's head. Every choice is made by cross-validation within the clips that it is given.

1. On a sample of the clips, choose each encoder's layers, pooling and weight, a compression, the whitening and
   the kernel's width.
2. Map every window to its kernel with at most `_MAX_LANDMARK_COUNT` landmarks (Nyström's method), so that time and
   memory grow only linearly with the windows.
3. Choose the ridge penalty, and calibrate on the out-of-fold predictions.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ._deadline import NO_DEADLINE, Deadline
from .probe import (
    EncoderColumns,
    ProbeHead,
    compress_values,
    compute_norm_factors,
    convert_distances_to_kernel,
    gather_own_logits,
)
from .probe_calibration import calibrate, calibrate_classes, calibrate_own_logits, compute_clip_maxima
from .probe_ridge import ALWAYS_FITTED, RidgeProblem
from .probe_whitening import fit_components, remove_components, whiten_gram

_INNER_FOLD_COUNT = 5
_MAX_SELECTION_WINDOWS = 1600
_MAX_SELECTION_WINDOWS_PER_CLIP = 4
_MAX_LANDMARK_COUNT = 2048
_MAX_CALIBRATION_ENTRIES = 2_000_000
_WINDOWS_PER_READ = 2048
_GAMMAS = (0.5, 0.15, 1.5)
_EXPONENTS = (1.0, 0.5)
_MAX_VARIANCE_SHARES = (0.003, 1.0)
_NORM_STRENGTHS = (0.0, 0.9)
_ENCODER_WEIGHTS = (1.0, 0.4, 2.5)
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_DEFAULT_PENALTY = 0.1
# A rarely active unit is scaled as if it had at least this share of its block's mean variance.
_VARIANCE_FLOOR_SHARE = 0.1
_MIN_VARIANCE = 1e-12
_KERNEL_JITTER = 1e-3
_MIN_EVIDENCE_SCORE = 0.1


@dataclass(frozen=True, kw_only=True)
class ProbeSamples:
    """The clips to fit on. `read_vectors` returns the vectors of all windows of some clips, (windows, features).

    `targets` is (clips, classes), where NaN is masked. Clips with equal `groups` share an inner fold. A clip in the
    group ALWAYS_FITTED has unreliable targets, so it never judges a choice.
    """

    read_vectors: Callable[[np.ndarray], Tensor]
    window_counts: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    def iterate_vectors(self, clips: np.ndarray, deadline: Deadline) -> Iterator[Tensor]:
        """Yield the vectors of `clips` in chunks of bounded size."""
        chunk_indices = np.cumsum(self.window_counts[clips]) // _WINDOWS_PER_READ
        for chunk in np.split(clips, np.flatnonzero(np.diff(chunk_indices)) + 1):
            deadline.check()
            yield self.read_vectors(chunk)

    def compute_priors(self) -> Tensor:
        """Return the mean known target of each class."""
        return torch.from_numpy(self.targets).nanmean(dim=0).nan_to_num(0.0)

    def compute_weights(self) -> Tensor:
        """Return the weight of each window of each clip. A long clip counts more, but less than in proportion."""
        weights = self.weights / np.sqrt(self.window_counts)
        return torch.from_numpy(weights / np.average(weights, weights=self.window_counts)).float()


@dataclass(frozen=True)
class ProbeChoice:
    """The blocks and the weight of each encoder, the exponent of `compress_values`, and the kernel's width.

    Whitening caps each principal component at `max_variance_share` of the total variance. A share of 1 disables it.
    `norm_strength` is the argument of `compute_norm_factors`.
    """

    blocks: tuple[tuple[int, ...], ...]
    encoder_weights: tuple[float, ...]
    exponent: float
    gamma: float
    max_variance_share: float
    norm_strength: float


@dataclass(frozen=True)
class FittedProbe:
    """A head with its choices, and the log loss of its inner cross-validation."""

    head: ProbeHead
    choice: ProbeChoice
    penalty: float
    loss: float


@dataclass(frozen=True)
class _WindowSample:
    """Some windows of the `clips`. `clip_indices` gives each window's position in `clips`."""

    vectors: Tensor
    clips: np.ndarray
    clip_indices: Tensor


def fit_probe(
    samples: ProbeSamples,
    layouts: Sequence[EncoderColumns],
    score_columns: np.ndarray,
    *,
    seed: Sequence[int],
    deadline: Deadline = NO_DEADLINE,
) -> FittedProbe:
    """Return the head for `samples`. `score_columns` is the result of `probe.match_classes`."""
    rng = np.random.default_rng(seed)
    folds = _assign_inner_folds(samples.groups, rng)
    order = rng.permutation(len(folds))
    validated_clips = order[folds[order] != ALWAYS_FITTED]
    selection_sample = _sample_windows(samples, validated_clips, _MAX_SELECTION_WINDOWS, deadline)
    choice = _select_choice(selection_sample, samples, folds, layouts, deadline)
    del selection_sample

    head = ProbeHead(samples.targets.shape[1], layouts)
    head.score_columns = torch.from_numpy(score_columns)
    _set_landmarks(head, _sample_windows(samples, order, _MAX_LANDMARK_COUNT, deadline).vectors, choice, layouts)
    head.gamma = torch.tensor(choice.gamma)
    head.bias = samples.compute_priors()
    penalty, loss = _fit_regression(head, samples, folds, validated_clips, deadline)
    return FittedProbe(head, choice, penalty, loss)


def _assign_inner_folds(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Assign random folds by group, or by clip if there are too few groups."""
    is_validated = groups != ALWAYS_FITTED
    _, group_indices = np.unique(groups[is_validated], return_inverse=True)
    if group_indices.max() + 1 < _INNER_FOLD_COUNT:
        group_indices = np.arange(len(group_indices))
    folds = np.full(len(groups), ALWAYS_FITTED)
    folds[is_validated] = (rng.permutation(group_indices.max() + 1) % _INNER_FOLD_COUNT)[group_indices]
    return folds


def _take_clips(clips: np.ndarray, window_counts: np.ndarray, max_window_count: int) -> np.ndarray:
    """Return the first of `clips` that have at most `max_window_count` windows in all, at least one, in order."""
    clip_count = np.searchsorted(np.cumsum(window_counts[clips]), max_window_count, side="right")
    return np.sort(clips[: max(1, clip_count)])


def _sample_windows(samples: ProbeSamples, clips: np.ndarray, max_count: int, deadline: Deadline) -> _WindowSample:
    """Return up to `max_count` windows of the first of `clips`. A long clip contributes a few evenly spaced ones."""
    max_per_clip = max(_MAX_SELECTION_WINDOWS_PER_CLIP, max_count // len(clips))
    kept_counts = np.minimum(samples.window_counts, max_per_clip)
    clips = _take_clips(clips, kept_counts, max_count)
    parts = []
    for clip in clips:
        deadline.check()
        indices = np.linspace(0, samples.window_counts[clip] - 1, kept_counts[clip]).round().astype(int)
        parts.append(samples.read_vectors(np.array([clip]))[indices])
    return _WindowSample(torch.cat(parts), clips, torch.repeat_interleave(torch.from_numpy(kept_counts[clips])))


def _compute_standardization(block: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean, and the factors that give the block a total variance of 1."""
    variance, mean = torch.var_mean(block, dim=0, correction=0)
    floored = variance + _VARIANCE_FLOOR_SHARE * variance.mean() + _MIN_VARIANCE
    return mean, (floored * (variance / floored).sum().clamp_min(1.0)).rsqrt()


def _compute_block_shares(choice: ProbeChoice, layouts: Sequence[EncoderColumns]) -> dict[range, float]:
    """Return the share of the total variance that each chosen block gets."""
    return {
        layout.blocks[index]: weight / sum(choice.encoder_weights) / len(indices)
        for layout, indices, weight in zip(layouts, choice.blocks, choice.encoder_weights, strict=True)
        for index in indices
    }


def _set_landmarks(head: ProbeHead, vectors: Tensor, choice: ProbeChoice, layouts: Sequence[EncoderColumns]) -> None:
    """Give `head` the chosen columns, whitened to a total variance of 1, and `vectors` as its landmarks."""
    shares = _compute_block_shares(choice, layouts)
    means = []
    scales = []
    for block, share in shares.items():
        mean, scale = _compute_standardization(compress_values(vectors[:, block.start : block.stop], choice.exponent))
        means.append(mean)
        scales.append(scale * share**0.5)
    head.columns = torch.tensor([column for block in shares for column in block])
    head.exponent = torch.tensor(choice.exponent)
    head.mean = torch.cat(means)
    head.scale = torch.cat(scales)
    features = head.standardize(vectors)
    head.components = fit_components(features, choice.max_variance_share)
    total_variance = remove_components(features, head.components).square_().sum(dim=1).mean()
    head.scale /= total_variance.clamp_min(_MIN_VARIANCE).sqrt()
    head.norm_strength = torch.tensor(choice.norm_strength)
    # Landmarks are stored in float16, so they are rounded before anything is fitted.
    head.landmarks = head.project(vectors).half().float()


def _select_choice(
    sample: _WindowSample,
    samples: ProbeSamples,
    folds: np.ndarray,
    layouts: Sequence[EncoderColumns],
    deadline: Deadline,
) -> ProbeChoice:
    """Improve one setting at a time, by the calibrated log loss of exact kernel ridge regression on `sample`."""
    priors = samples.compute_priors()
    clip_targets = torch.from_numpy(samples.targets[sample.clips])
    residuals = (clip_targets - priors).nan_to_num(0.0)[sample.clip_indices]
    window_folds = torch.from_numpy(folds[sample.clips])[sample.clip_indices]
    penalties = _DEFAULT_PENALTY / samples.compute_weights()[sample.clips][sample.clip_indices]
    no_own_logits = torch.full_like(residuals, torch.nan)

    @cache
    def compute_block_gram(block: range, exponent: float) -> Tensor:
        values = compress_values(sample.vectors[:, block.start : block.stop], exponent)
        mean, scale = _compute_standardization(values)
        values = values.sub_(mean).mul_(scale)
        return values @ values.T

    @cache
    def compute_loss(choice: ProbeChoice) -> float:
        deadline.check()
        gram = torch.zeros(len(residuals), len(residuals))
        for block, share in _compute_block_shares(choice, layouts).items():
            gram.add_(compute_block_gram(block, choice.exponent), alpha=share)
        distances = _compute_normalized_distances(whiten_gram(gram, choice.max_variance_share), choice.norm_strength)
        kernel = convert_distances_to_kernel(distances, choice.gamma)
        kernel.diagonal().add_(penalties.clamp_min(_KERNEL_JITTER * 10))
        scores = _predict_out_of_fold(kernel, residuals, window_folds) + priors
        return calibrate(scores, no_own_logits, sample.clip_indices, clip_targets).loss

    def replace_item[Item](items: tuple[Item, ...], index: int, item: Item) -> tuple[Item, ...]:
        return (*items[:index], item, *items[index + 1 :])

    best = ProbeChoice(
        blocks=tuple(layout.candidates[0] for layout in layouts),
        encoder_weights=(1.0,) * len(layouts),
        exponent=_EXPONENTS[0],
        gamma=_GAMMAS[0],
        max_variance_share=_MAX_VARIANCE_SHARES[0],
        norm_strength=_NORM_STRENGTHS[0],
    )
    best = min([replace(best, max_variance_share=share) for share in _MAX_VARIANCE_SHARES], key=compute_loss)
    best = min([replace(best, exponent=exponent) for exponent in _EXPONENTS], key=compute_loss)
    for index, layout in enumerate(layouts):
        choices = [replace(best, blocks=replace_item(best.blocks, index, blocks)) for blocks in layout.candidates]
        best = min(choices, key=compute_loss)
    for index in range(1, len(layouts)):
        weights = [replace_item(best.encoder_weights, index, weight) for weight in _ENCODER_WEIGHTS]
        best = min([replace(best, encoder_weights=item) for item in weights], key=compute_loss)
    best = min([replace(best, norm_strength=strength) for strength in _NORM_STRENGTHS], key=compute_loss)
    return min([replace(best, gamma=gamma) for gamma in _GAMMAS], key=compute_loss)


def _compute_normalized_distances(gram: Tensor, norm_strength: float) -> Tensor:
    """Return the squared distances between the rows after `compute_norm_factors`. This overwrites `gram`."""
    factors = compute_norm_factors(gram.diag(), norm_strength)
    squared_norms = gram.mul_(factors).mul_(factors[:, None]).diag()
    return gram.mul_(-2).add_(squared_norms).add_(squared_norms[:, None]).clamp_min_(0)


def _predict_out_of_fold(penalized_kernel: Tensor, targets: Tensor, folds: Tensor) -> Tensor:
    """Return kernel ridge regression's predictions for each fold from the other folds."""
    predictions = torch.zeros_like(targets)
    for fold in folds.unique():
        is_held_out = folds == fold
        fitted_rows = penalized_kernel[~is_held_out]
        factor = torch.linalg.cholesky(fitted_rows[:, ~is_held_out])
        predictions[is_held_out] = fitted_rows[:, is_held_out].T @ torch.cholesky_solve(targets[~is_held_out], factor)
    return predictions


def _map_windows(head: ProbeHead, samples: ProbeSamples, factor: Tensor, deadline: Deadline) -> tuple[Tensor, Tensor]:
    """Return features whose inner products approximate the kernel, and the encoders' own logits, for every window."""
    window_count = int(samples.window_counts.sum())
    features = torch.empty(window_count, len(factor))
    own_logits = torch.empty(window_count, samples.targets.shape[1])
    offset = 0
    for vectors in samples.iterate_vectors(np.arange(len(samples.targets)), deadline):
        rows = slice(offset, offset + len(vectors))
        features[rows] = torch.linalg.solve_triangular(factor.T, head.compute_kernel(vectors), upper=True, left=False)
        own_logits[rows] = gather_own_logits(vectors, head.score_columns)
        offset = rows.stop
    return features, own_logits


def _fit_regression(
    head: ProbeHead, samples: ProbeSamples, folds: np.ndarray, validated_clips: np.ndarray, deadline: Deadline
) -> tuple[float, float]:
    """Set the `weight` and the `coefficients` of `head`. Return the penalty, and its out-of-fold log loss."""
    landmarks = head.landmarks.double()
    landmark_kernel = convert_distances_to_kernel(torch.cdist(landmarks, landmarks).square_(), head.gamma)
    landmark_kernel.diagonal().add_(_KERNEL_JITTER)
    factor = torch.linalg.cholesky(landmark_kernel).float()
    del landmarks, landmark_kernel
    features, own_logits = _map_windows(head, samples, factor, deadline)
    clip_indices = torch.repeat_interleave(torch.from_numpy(samples.window_counts))
    window_folds = torch.from_numpy(folds)[clip_indices]
    problem = RidgeProblem(features, samples.compute_weights()[clip_indices], window_folds, deadline)
    targets = torch.from_numpy(samples.targets)[clip_indices]
    problem.set_targets(targets - head.bias)

    calibration_clips = _take_clips(
        validated_clips, samples.window_counts, _MAX_CALIBRATION_ENTRIES // targets.shape[1]
    )
    is_calibration_window = torch.isin(clip_indices, torch.from_numpy(calibration_clips))
    calibration_indices = torch.repeat_interleave(torch.from_numpy(samples.window_counts[calibration_clips]))
    calibration_targets = torch.from_numpy(samples.targets[calibration_clips])
    own_logits = own_logits[is_calibration_window]

    @cache
    def compute_loss(penalty: float) -> float:
        scores = problem.predict_out_of_fold(penalty, is_calibration_window, is_exact=False) + head.bias
        return calibrate(scores, own_logits, calibration_indices, calibration_targets).loss

    penalty = _select_penalty(compute_loss)
    if len(targets) > len(samples.targets):
        is_validated = window_folds != ALWAYS_FITTED
        scores = problem.predict_out_of_fold(penalty, is_validated, is_exact=False).add_(head.bias)
        targets[is_validated] *= _compute_evidence_shares(scores, clip_indices[is_validated], len(samples.targets))
        problem.set_targets(targets.sub_(head.bias))

    scores = problem.predict_out_of_fold(penalty, is_calibration_window) + head.bias
    calibration = calibrate_classes(scores, own_logits, calibration_indices, calibration_targets)
    has_positives = torch.from_numpy((samples.targets[folds != ALWAYS_FITTED] > 0).any(axis=0))  # Not pseudo-labels.
    needs_own_logits = ~has_positives & own_logits.isfinite().all(dim=0)
    head.coefficients = calibration.coefficients
    if needs_own_logits.any():
        head.coefficients[needs_own_logits] = calibrate_own_logits(own_logits, calibration_indices, calibration_targets)
    head.weight = torch.linalg.solve_triangular(factor.T, problem.solve(penalty), upper=True)
    return penalty, calibration.loss


def _select_penalty(compute_loss: Callable[[float], float]) -> float:
    """Move along `_PENALTIES` from the default while the loss falls."""
    index = _PENALTIES.index(_DEFAULT_PENALTY)
    for step in (1, -1):
        while 0 <= index + step < len(_PENALTIES):
            if compute_loss(_PENALTIES[index + step]) >= compute_loss(_PENALTIES[index]):
                break
            index += step
    return _PENALTIES[index]


def _compute_evidence_shares(scores: Tensor, clip_indices: Tensor, clip_count: int) -> Tensor:
    """Return each window's out-of-fold score as a share of its clip's best, or 1 if that best is no evidence.

    A long clip's label may describe only one of its windows, so the targets of the others are lowered.
    """
    best_scores = compute_clip_maxima(scores, clip_indices, clip_count)[clip_indices]
    return (scores / best_scores).clamp_(0, 1).masked_fill_(best_scores < _MIN_EVIDENCE_SCORE, 1.0)
