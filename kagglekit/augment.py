"""Data augmentation: of batches of features on their own device, and of waveforms with audiomentations.

Features are (batch, channels, mels, frames). Targets and masks are (batch, classes); a mask is 1 where a label is
known. With events they are (batch, classes, 1 + frames): the window's label, and then that of each frame.

Random numbers come from torch's global generator. Checkpoints resume from that generator's state, so changing the
order or the shape of the draws here changes the result of a resumed run.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ._process_state import seed_generators
from ._validation import check_type
from .audio_decoding import read_segments
from .audio_files import Clip
from .features import compute_delta
from .recipes import Recipe
from .windows import SILENCE_KNEE_DB, compute_level_db, normalize

type LabelledBatch = tuple[Tensor, Tensor, Tensor]  # features, targets, mask
type Transform = Callable[..., np.ndarray]  # (waveform, sample_rate) to a waveform

_LOG_POWER_PER_DB = math.log(10) / 10
_EQUALIZER_KNOT_COUNT = 5
_MAX_OVERLAY_GAIN_DB = 40
_BACKGROUND_LEVELS_DB = (-30, 0)
_FEATURE_FLOOR_DB = -100.0
_NOISE_MAX_DEVIATION_DB = 6.0
_NOISE_MAX_TILT_DB = 40.0
_NOISE_LEVEL_RANGE_DB = 80.0  # The lowest levels lie under the floor, which makes them digital silence.


def stretch(db: Tensor, width: int, time: float, frequency: float) -> Tensor:
    """Stretch each example by random factors along time and frequency, and crop it at a random offset.

    Parameters
    ----------
    db : Tensor
        Features in dB, (batch, channels, mels, frames).
    width : int
        The number of frames in the result. With fewer than ``width * exp(time)`` input frames, the last may repeat.
    time : float
        The playback speed is scaled by a factor between ``exp(-time)`` and ``exp(time)``.
    frequency : float
        The mel axis is scaled by a factor between ``exp(-frequency)`` and ``exp(frequency)``.

    Returns
    -------
    Tensor
        Bilinearly interpolated features, (batch, channels, mels, width).

    Examples
    --------
    >>> stretch(torch.zeros(2, 1, 40, 125), width=100, time=0.2, frequency=0.1).shape
    torch.Size([2, 1, 40, 100])
    """
    _check_features("db", db)
    _check_numbers(width=width, time=time, frequency=frequency)
    stretched_db, _ = _stretch(db, width, time, frequency)
    return stretched_db


def _stretch(db: Tensor, width: int, time: float, frequency: float) -> tuple[Tensor, Tensor]:
    """Implement `stretch`, and also return the position of each output frame in the input, (batch, width)."""
    _, _, mel_count, frame_count = db.shape

    speed = _sample_uniform(db, time).exp()
    max_offset = (frame_count - 1 - speed * (width - 1)).clamp_min(0)
    offset = torch.rand_like(max_offset) * max_offset
    frame_positions = offset + torch.arange(width, device=db.device) * speed

    mel_factor = _sample_uniform(db, frequency).exp()
    mel_positions = torch.arange(mel_count, device=db.device) * mel_factor

    # grid_sample takes (x, y) coordinates from -1 to 1.
    x = frame_positions[:, None, :] / max(frame_count - 1, 1)
    y = mel_positions[:, :, None] / max(mel_count - 1, 1)
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1) * 2 - 1
    return F.grid_sample(db, grid, padding_mode="border", align_corners=True), frame_positions


def equalize(db: Tensor, spread: float) -> Tensor:
    """Filter each example with a random frequency response, which is piecewise linear between five knots.

    Parameters
    ----------
    db : Tensor
        Features in dB, (batch, channels, mels, frames).
    spread : float
        The standard deviation of the gain at each knot, in dB.

    Returns
    -------
    Tensor
        Filtered features of the same shape.

    Examples
    --------
    >>> equalize(torch.zeros(2, 1, 40, 100), spread=6.0).shape
    torch.Size([2, 1, 40, 100])
    """
    _check_features("db", db)
    _check_numbers(spread=spread)
    knot_gains_db = torch.randn(len(db), 1, _EQUALIZER_KNOT_COUNT, device=db.device) * spread
    response_db = F.interpolate(knot_gains_db, size=db.shape[2], mode="linear", align_corners=True)
    return db + response_db.unsqueeze(-1)


def gain(db: Tensor, spread: float) -> Tensor:
    """Change the level of each example by a random gain.

    Parameters
    ----------
    db : Tensor
        Features in dB, (batch, channels, mels, frames).
    spread : float
        The gain is uniform between ``-spread`` and ``spread`` dB.

    Returns
    -------
    Tensor
        Features of the same shape.

    Examples
    --------
    >>> bool(gain(torch.zeros(2, 1, 40, 100), spread=6.0).abs().max() <= 6)
    True
    """
    _check_features("db", db)
    _check_numbers(spread=spread)
    return db + _reshape_per_example(_sample_uniform(db, spread))


def overlay(
    batch: LabelledBatch, other: LabelledBatch, share: float, levels: tuple[float, float] = (-10, 10)
) -> LabelledBatch:
    """Mix a second batch into random examples of the first by adding their power, and take the union of their labels.

    Parameters
    ----------
    batch : tuple of Tensor
        Features in dB, (batch, channels, mels, frames), then targets and mask, each (batch, classes).
    other : tuple of Tensor
        The batch to mix in, with the same shapes.
    share : float
        The probability that an example is mixed.
    levels : tuple of float, default (-10, 10)
        The range, in dB, of the peak of `other` relative to the peak of `batch`.

    Returns
    -------
    tuple of Tensor
        Features in dB, targets and mask. A mixed label is known if it is known in both examples or positive in either.

    Examples
    --------
    >>> db, mask = torch.zeros(1, 1, 40, 100), torch.ones(1, 2)
    >>> dog, owl = torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]])
    >>> mixed_db, targets, mask = overlay((db, dog, mask), (db, owl, mask), share=1.0, levels=(0, 0))
    >>> round(mixed_db.max().item(), 2), targets.tolist()
    (3.01, [[1.0, 1.0]])
    """
    _check_batch("batch", batch)
    _check_batch("other", other)
    _check_numbers(share=share)
    check_type("levels", levels, tuple | list, "a pair of levels in dB")
    db, targets, mask = batch
    other_db, other_targets, other_mask = other

    is_selected = torch.rand(len(db), 1, device=db.device) < share
    mixed_db = _add_power(db, _scale_to_random_level(other_db, db, levels))
    mixed_targets = torch.maximum(targets * mask, other_targets * other_mask)
    is_positive = (mixed_targets >= 1).to(mask.dtype)
    mixed_mask = torch.maximum(mask * other_mask, is_positive)
    return (
        torch.where(_reshape_per_example(is_selected), mixed_db, db),
        torch.where(_reshape_per_example(is_selected, targets.ndim), mixed_targets, targets),
        torch.where(_reshape_per_example(is_selected, mask.ndim), mixed_mask, mask),
    )


def mixup(
    features: Tensor,
    targets: Tensor,
    mask: Tensor | None = None,
    alpha: float = 0.2,
    partner: LabelledBatch | None = None,
) -> LabelledBatch:
    """Interpolate each example and its targets with a partner (Hong & Liu, equations 5 and 6).

    Parameters
    ----------
    features : Tensor
        Network input, (batch, channels, mels, frames).
    targets : Tensor
        Floating-point targets, (batch, classes).
    mask : Tensor, optional
        1 where a label is known, (batch, classes). By default every label is known.
    alpha : float, default 0.2
        Each example's weight is drawn from ``Beta(alpha, alpha)``.
    partner : tuple of Tensor, optional
        The features, targets and mask to interpolate with. By default each example's partner is the next one in the
        batch, so a batch of one needs this argument.

    Returns
    -------
    tuple of Tensor
        Features, targets and mask. A label is known only if it is known in both examples.

    Examples
    --------
    >>> features, targets, mask = mixup(torch.randn(2, 1, 40, 100), torch.eye(2), alpha=0.2)
    >>> torch.allclose(targets.sum(dim=1), torch.ones(2))
    True
    """
    _check_features("features", features)
    check_type("targets", targets, Tensor, "a tensor")
    check_type("mask", mask, Tensor | None, "a tensor or None")
    _check_numbers(alpha=alpha)
    if mask is None:
        mask = torch.ones_like(targets)
    if partner is None:
        partner = _roll_batch((features, targets, mask), shift=-1)
    _check_batch("partner", partner)
    partner_features, partner_targets, partner_mask = partner

    concentration = torch.full((len(features), 1), alpha, device=features.device)
    weight = torch.distributions.Beta(concentration, concentration, validate_args=False).sample()
    return (
        partner_features.lerp(features, _reshape_per_example(weight)),
        partner_targets.lerp(targets, _reshape_per_example(weight, targets.ndim)),
        mask * partner_mask,
    )


def spec_augment(features: Tensor, share: float = 0.15) -> Tensor:
    """Set one random span of mel bands and one random span of frames to zero in each example (SpecAugment).

    Parameters
    ----------
    features : Tensor
        Normalised network input, (batch, channels, mels, frames).
    share : float, default 0.15
        The maximum length of a span, as a fraction of its axis.

    Returns
    -------
    Tensor
        Masked features of the same shape.

    Examples
    --------
    >>> bool(spec_augment(torch.ones(2, 1, 40, 100), share=0.1).mean() > 0.8)
    True
    """
    _check_features("features", features)
    _check_numbers(share=share)
    masked_features, _ = _spec_augment(features, share)
    return masked_features


def _spec_augment(features: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Implement `spec_augment`, and also return which frames it has set to zero, (batch, frames)."""
    is_masked_band = _sample_span_mask(features, axis=2, max_fraction=share)
    is_masked_frame = _sample_span_mask(features, axis=3, max_fraction=share)
    is_masked = is_masked_band[:, None, :, None] | is_masked_frame[:, None, None, :]
    return features.masked_fill(is_masked, 0), is_masked_frame


def count_source_frames(recipe: Recipe) -> int:
    """Return the number of frames that `stretch` needs to fill a training window at the recipe's highest speed."""
    return math.ceil(recipe.window_config.crop_frames * math.exp(recipe.time_stretch))


def apply_label_preserving_transforms(db: Tensor, recipe: Recipe) -> Tensor:
    """Apply the recipe's augmentations that do not change the targets: `stretch`, `equalize` and `gain`."""
    transformed_db, _ = _transform_windows(db, recipe)
    return transformed_db


def _transform_windows(db: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor | None]:
    """Return the transformed windows, and the frame positions of `_stretch` if it was applied."""
    frame_positions = None
    frequency_stretch = recipe.fitted_frequency_stretch
    if recipe.time_stretch or frequency_stretch:
        width = recipe.window_config.crop_frames
        db, frame_positions = _stretch(db, width=width, time=recipe.time_stretch, frequency=frequency_stretch)
    if recipe.equalizer:
        db = equalize(db, recipe.equalizer)
    if recipe.gain:
        db = gain(db, recipe.gain)
    return db, frame_positions


def _transform_batch(batch: LabelledBatch, recipe: Recipe) -> LabelledBatch:
    """Transform the windows. Frame labels move with them, and then determine the windows' labels."""
    db, targets, mask = batch
    db, frame_positions = _transform_windows(db, recipe)
    if targets.ndim == 2:
        return db, targets, mask

    frame_targets = targets[:, :, 1:]
    frame_mask = mask[:, :, 1:]
    if frame_positions is not None:
        frame_targets = _resample_frame_labels(frame_targets, frame_positions)
        frame_mask = _resample_frame_labels(frame_mask, frame_positions)
    pooled_targets, pooled_mask = pool_frame_labels(frame_targets, frame_mask, step_count=1)
    # The frames of a tag are masked, so the window keeps the label of its clip.
    window_targets = torch.where(pooled_mask > 0, pooled_targets, targets[:, :, :1])
    window_mask = torch.maximum(pooled_mask, mask[:, :, :1])
    return db, torch.cat([window_targets, frame_targets], dim=2), torch.cat([window_mask, frame_mask], dim=2)


def _resample_frame_labels(labels: Tensor, frame_positions: Tensor) -> Tensor:
    """Return the maximum of the two frames around each position, so that no event is skipped at a high speed."""
    positions = frame_positions.clamp_max(labels.shape[2] - 1)[:, None, :].expand(-1, labels.shape[1], -1)
    return torch.maximum(labels.gather(2, positions.floor().long()), labels.gather(2, positions.ceil().long()))


def pool_frame_labels(targets: Tensor, mask: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
    """Reduce (batch, classes, frames) labels to `step_count` equal spans.

    A span is positive if any of its known frames is. Otherwise it is known only if all of its frames are.
    """
    pooled_targets = F.adaptive_max_pool1d(targets * mask, step_count)
    is_complete = F.adaptive_max_pool1d(1 - mask, step_count) == 0
    return pooled_targets, (is_complete | (pooled_targets > 0)).to(mask.dtype)


def _mask_hidden_events(targets: Tensor, mask: Tensor, is_hidden_frame: Tensor) -> Tensor:
    """Return `mask` without the positive labels that have no evidence once `is_hidden_frame` is set to zero."""
    is_positive = (targets * mask)[:, :, 1:] > 0
    is_hidden = is_positive & is_hidden_frame[:, None, :]
    is_all_hidden = is_hidden.any(dim=2, keepdim=True) & (is_hidden == is_positive).all(dim=2, keepdim=True)
    return mask.masked_fill(torch.cat([is_all_hidden, is_hidden], dim=2), 0)


def normalize_augmented(db: Tensor, recipe: Recipe, levels_changed: bool) -> Tensor:
    """Normalise augmented windows. `levels_changed` is whether other audio was mixed into them."""
    is_delta_stale = levels_changed or recipe.time_stretch or recipe.equalizer or recipe.gain
    if recipe.normalization_config.delta_channel_count and is_delta_stale:
        # A delta channel holds slopes, which cannot be mixed or filtered like levels, so it is recomputed.
        db = torch.cat([db[:, :-1], compute_delta(db[:, :1])], dim=1)
    return normalize(db, recipe)


def insert_silence(batch: LabelledBatch, recipe: Recipe, class_mask: Tensor) -> LabelledBatch:
    """Replace `silence_share` of a normalised batch by digital silence or by faint noise of a random spectrum.

    They become negative examples of the classes where `class_mask`, (classes,), is 1. Their other labels are masked.
    """
    features, targets, mask = batch
    config = recipe.normalization_config.silence
    assert config is not None
    deviation_db = _sample_uniform(features, _NOISE_MAX_DEVIATION_DB).abs()
    band_positions = torch.linspace(0, 1, features.shape[2], device=features.device)
    tilt_db = _sample_uniform(features, _NOISE_MAX_TILT_DB) * band_positions
    noise_db = torch.randn_like(features[:, :1]) * _reshape_per_example(deviation_db) + tilt_db[:, None, :, None]
    max_level_db = config.threshold_db - SILENCE_KNEE_DB / 2
    level_db = max_level_db - _NOISE_LEVEL_RANGE_DB * torch.rand(len(features), device=features.device)
    noise_db = noise_db + _reshape_per_example(level_db - compute_level_db(noise_db, config))
    noise_db = noise_db.clamp_min(_FEATURE_FLOOR_DB).expand_as(features)
    silence = normalize_augmented(noise_db, recipe, levels_changed=True)

    is_selected = torch.rand(len(features), 1, device=features.device) < recipe.silence_share
    is_selected_label = _reshape_per_example(is_selected, targets.ndim)
    if targets.ndim == 3:
        class_mask = class_mask[:, None]
    return (
        torch.where(_reshape_per_example(is_selected), silence, features),
        targets.masked_fill(is_selected_label, 0),
        torch.where(is_selected_label, class_mask, mask),
    )


def augment_batch(
    batch: LabelledBatch,
    recipe: Recipe,
    background: LabelledBatch | None = None,
    pseudo_labelled: LabelledBatch | None = None,
) -> LabelledBatch:
    """Augment and normalise windows in dB, each `count_source_frames(recipe)` long, into a training batch."""
    batch = _transform_batch(batch, recipe)
    if recipe.mix:
        batch = overlay(batch, _roll_batch(batch, shift=1), share=recipe.mix)
    if pseudo_labelled is not None:
        batch = overlay(batch, _transform_batch(pseudo_labelled, recipe), share=recipe.pseudo_mix)
    if background is not None:
        background = _transform_batch(background, recipe)
        batch = overlay(batch, background, share=recipe.background_share, levels=_BACKGROUND_LEVELS_DB)

    db, targets, mask = batch
    levels_changed = recipe.mix > 0 or background is not None or pseudo_labelled is not None
    features = normalize_augmented(db, recipe, levels_changed)
    if recipe.mixup:
        features, targets, mask = mixup(features, targets, mask, alpha=recipe.mixup)
    if recipe.spec_augment:
        features, is_hidden_frame = _spec_augment(features, recipe.spec_augment)
        if targets.ndim == 3:
            mask = _mask_hidden_events(targets, mask, is_hidden_frame)
    return features, targets, mask


def create_default_transform() -> Transform:
    """Return the transform for `waveform_augment=True`: noise, a high-pass filter, a pitch shift and gain."""
    try:
        import audiomentations
    except ImportError as error:
        raise ImportError(
            f"waveform_augment=True needs audiomentations ({error}). Install the extra kagglekit[augment]: in "
            "kagglekit's source directory, pip install '.[augment]'. On Kaggle, where that would replace soxr, run: "
            "pip install --no-deps audiomentations numpy-minmax numpy-rms python-stretch"
        ) from None
    return audiomentations.Compose(
        [
            audiomentations.AddGaussianSNR(min_snr_db=10, max_snr_db=40, p=0.5),
            audiomentations.HighPassFilter(min_cutoff_freq=20, max_cutoff_freq=400, p=0.25),
            audiomentations.PitchShift(min_semitones=-2, max_semitones=2, p=0.25),
            audiomentations.Gain(min_gain_db=-6, max_gain_db=6, p=0.5),
        ]
    )


def read_augmented_crops(
    transform: Transform, sample_rate: int, sample_count: int, job: tuple[Sequence[Clip], int]
) -> np.ndarray:
    """Decode and transform the crops of a (crops, seed) job into a float32 array, (crops, sample_count).

    The result is the same in any process. This seeds the global generators, which audiomentations draws from.
    """
    crops, seed = job
    seed_generators(seed, torch.device("cpu"))
    waveforms = []
    for crop in crops:
        for segment in read_segments([crop], sample_rate):
            transformed = transform(np.resize(segment, sample_count), sample_rate)
            waveforms.append(np.resize(transformed, sample_count))
    return np.stack(waveforms).astype("float32")


def _sample_uniform(features: Tensor, bound: float) -> Tensor:
    """Return one random number between -`bound` and `bound` for each example, (batch, 1)."""
    return (torch.rand(len(features), 1, device=features.device) * 2 - 1) * bound


def _sample_span_mask(features: Tensor, axis: int, max_fraction: float) -> Tensor:
    """Return a boolean mask, (batch, size of `axis`), that is True in one random span of each example."""
    size = features.shape[axis]
    length = torch.rand(len(features), 1, device=features.device) * max_fraction * size
    start = torch.rand_like(length) * (size - length)
    offset = torch.arange(size, device=features.device) - start
    return (offset >= 0) & (offset < length)


def _scale_to_random_level(db: Tensor, reference_db: Tensor, levels_db: tuple[float, float]) -> Tensor:
    """Shift each example so that its peak, relative to the peak of `reference_db`, is uniform within `levels_db`."""
    low_db, high_db = levels_db
    level_db = _sample_uniform(reference_db, (high_db - low_db) / 2) + (low_db + high_db) / 2
    reference_peak_db = reference_db.amax(dim=(1, 2, 3), keepdim=True)
    peak_db = db.amax(dim=(1, 2, 3), keepdim=True)
    gain_db = reference_peak_db + _reshape_per_example(level_db) - peak_db
    # Without the limit, a near-silent reference would take the labels of audio attenuated to the -100 dB floor.
    return db + gain_db.clamp(-_MAX_OVERLAY_GAIN_DB, _MAX_OVERLAY_GAIN_DB)


def _add_power(first_db: Tensor, second_db: Tensor) -> Tensor:
    """Return the sum of two powers, all in dB."""
    return torch.logaddexp(first_db * _LOG_POWER_PER_DB, second_db * _LOG_POWER_PER_DB) / _LOG_POWER_PER_DB


def _reshape_per_example(values: Tensor, axis_count: int = 4) -> Tensor:
    """Reshape one value per example so that it broadcasts against features, or a tensor of `axis_count` axes."""
    return values.view(-1, *[1] * (axis_count - 1))


def _roll_batch(batch: LabelledBatch, shift: int) -> LabelledBatch:
    """Rotate the order of a batch's examples by `shift`."""
    features, targets, mask = batch
    return features.roll(shift, dims=0), targets.roll(shift, dims=0), mask.roll(shift, dims=0)


def _check_features(name: str, features: Tensor) -> None:
    check_type(name, features, Tensor, "a tensor")
    if features.ndim != 4:
        raise ValueError(f"{name} must have shape (batch, channels, mels, frames), not {tuple(features.shape)}.")


def _check_batch(name: str, batch: LabelledBatch) -> None:
    check_type(name, batch, tuple | list, "a tuple of features, targets and mask")
    if len(batch) != 3:
        raise ValueError(f"{name} must hold 3 tensors (features, targets and mask), not {len(batch)}.")
    _check_features(f"{name}[0]", batch[0])
    check_type(f"{name}[1]", batch[1], Tensor, "a tensor")
    check_type(f"{name}[2]", batch[2], Tensor, "a tensor")


def _check_numbers(**arguments: float) -> None:
    for name, value in arguments.items():
        check_type(name, value, Real | Tensor, "a number")
