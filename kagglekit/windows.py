"""Cut features into the windows that a predictor receives, and normalise each window on its own."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ._validation import check_count, check_type
from .configs import NormalizationConfig, SilenceConfig, WindowConfig
from .features import limit_dynamic_range
from .recipes import Recipe

_MIN_REMAINDER_DIVISOR = 10  # A remainder under 10% of a window does not justify another forward pass.
_FIXED_CENTER_DB = -30.0
_PEAK_OFFSET_DB = 40.0
_SCALE_DB = 20.0
_DEVIATION_EPSILON_DB = 1e-2
# Within this range under `silence_db`, a window's attenuation grows from none to the maximum.
SILENCE_KNEE_DB = 3.0
_MAX_SILENCE_ATTENUATION_DB = 120.0
# Between these ratios of a clip's typical to its largest deviation, `adaptive` moves from the maximum towards the mean.
_DEVIATION_RATIOS = (0.15, 0.25)
_STEADY_MAX_WEIGHT = 0.25
_FEW_WINDOWS_MAX_WEIGHT = 1.5  # divided by the window count
_WHOLE_CLIP_BATCH_SIZE = 16
# Overlapping windows omit a remainder under 1/50 of a window, which rounding to whole frames can leave.
_MIN_OVERLAP_REMAINDER_DIVISOR = 50
_WHOLE_CLIP_SECONDS_PER_WINDOW = 2.5


def compute_window_starts(frame_count: int, window_frames: int, shift_count: int = 1) -> list[int]:
    """Return the first frame index of each window. The last window is aligned with the end of the clip.

    With `shift_count` above 1, windows overlap that many times, and a clip that fits one window is rotated instead.

    >>> compute_window_starts(frame_count=300, window_frames=128)
    [0, 128, 172]
    >>> compute_window_starts(frame_count=100, window_frames=128, shift_count=2)
    [0, 50]
    """
    last_start = max(frame_count - window_frames, 0)
    min_new_frames = window_frames / _MIN_REMAINDER_DIVISOR
    if last_start < min_new_frames:
        return sorted({frame_count * shift // shift_count for shift in range(shift_count)})
    hop_frames = max(1, window_frames // shift_count)
    starts = list(range(0, last_start + 1, hop_frames))
    if last_start - starts[-1] >= min_new_frames:
        starts.append(last_start)
    return starts


def compute_overlapping_starts(frame_count: int, window_frames: int) -> list[int]:
    """Return the first frame index of windows that overlap by half. The last is aligned with the end of the clip.

    >>> compute_overlapping_starts(frame_count=200, window_frames=128)
    [0, 64, 72]
    """
    last_start = max(frame_count - window_frames, 0)
    starts = list(range(0, last_start + 1, math.ceil(window_frames / 2)))
    if last_start - starts[-1] > window_frames / _MIN_OVERLAP_REMAINDER_DIVISOR:
        starts.append(last_start)
    return starts


def slice_rows(features: np.ndarray, start: int, width: int) -> np.ndarray:
    """Return `width` rows of (frames, ...) features from `start`. The clip repeats where it ends."""
    if start + width <= len(features):
        return features[start : start + width]
    return features[np.arange(start, start + width) % len(features)]


def tile(features: np.ndarray, width: int, shifts: int = 1) -> list[np.ndarray]:
    """Cut one clip's features into the windows that are scored.

    A short clip repeats. The last window of a long clip is aligned with its end.

    Parameters
    ----------
    features : numpy.ndarray
        An array of shape (frames, ...).
    width : int
        The number of frames in a window.
    shifts : int, default 1
        The number of overlapping windows per window length.

    Returns
    -------
    list of numpy.ndarray
        Windows of shape (width, ...).

    Examples
    --------
    >>> [window.tolist() for window in tile(np.arange(5), width=3)]
    [[0, 1, 2], [2, 3, 4]]
    """
    check_type("features", features, np.ndarray | Tensor, "an array of shape (frames, ...)")
    check_count("width", width)
    check_count("shifts", shifts)
    return [slice_rows(features, start, width) for start in compute_window_starts(len(features), width, shifts)]


def normalize(db: Tensor, recipe: Recipe) -> Tensor:
    """Turn windows in dB into network input. No window's result depends on another window.

    Parameters
    ----------
    db : torch.Tensor
        Windows of shape (batch, channels, mels, frames), as `features.FrontEnd` returns them.
    recipe : Recipe
        The recipe whose `normalize`, `top_db`, `silence_db` and `channels` apply.

    Returns
    -------
    torch.Tensor
        Network input of shape (batch, the network's channels, mels, frames).

    Examples
    --------
    >>> normalize(torch.tensor([[[[-10.0, -50.0]]]]), Recipe(normalize="peak"))
    tensor([[[[2., 0.]]]])
    """
    check_type("db", db, Tensor, "a tensor of shape (batch, channels, mels, frames)")
    check_type("recipe", recipe, Recipe, "a Recipe")
    return normalize_windows(db, recipe.normalization_config)


def normalize_windows(db: Tensor, config: NormalizationConfig) -> Tensor:
    """Implement `normalize` for a resolved config."""
    attenuation = None
    if config.silence is not None and config.method in ("peak", "window"):
        # These methods discard the level, so the noise floor of a recorder would look like heavy rain.
        # The attenuation puts silence outside the range of every audible window, which even a small network learns.
        deficit_db = config.silence.threshold_db - compute_level_db(db, config.silence)
        attenuation = (deficit_db / SILENCE_KNEE_DB).clamp(0, 1) * (_MAX_SILENCE_ATTENUATION_DB / _SCALE_DB)
    if config.delta_channel_count:
        levels, deltas = db.tensor_split([-config.delta_channel_count], dim=1)
        db = torch.cat([limit_dynamic_range(levels, config.top_db), deltas], dim=1)
    else:
        db = limit_dynamic_range(db, config.top_db)
    if config.method == "window":
        db = db - db.mean(dim=(2, 3), keepdim=True)
        db = db / (db.square().mean(dim=(2, 3), keepdim=True).sqrt() + _DEVIATION_EPSILON_DB)
    elif config.method == "peak":
        db = (db - db.amax(dim=(2, 3), keepdim=True) + _PEAK_OFFSET_DB) / _SCALE_DB
    elif config.method == "fixed":
        db = (db - _FIXED_CENTER_DB) / _SCALE_DB
    if attenuation is not None:
        db = db - attenuation.to(db.dtype).view(-1, 1, 1, 1)
    return db.expand(-1, config.in_channels, -1, -1).contiguous()


def compute_level_db(db: Tensor, config: SilenceConfig) -> Tensor:
    """Return the level in dBFS of the loudest frame of each window in (batch, channels, mels, frames)."""
    power = (db[:, 0].detach().float() * (math.log(10) / 10)).exp_()
    frame_power = power.mul_(_get_band_weights(config.band_offsets_db, db.device)).sum(dim=1)
    return 10 * frame_power.amax(dim=1).log10()


@cache
def _get_band_weights(band_offsets_db: tuple[float, ...], device: torch.device) -> Tensor:
    """Return the bands' power factors, (mels, 1). They are cached because a CUDA graph cannot capture an upload."""
    return (10 ** (torch.tensor(band_offsets_db) / 10)).unsqueeze(1).to(device)


@dataclass(frozen=True)
class WindowBatch:
    """A predictor's input, with the index of each window's clip and its first frame in that clip."""

    inputs: Tensor
    clip_indices: Sequence[int]
    start_frames: Sequence[int]


class WindowSplitter(Hashable, Protocol):
    """Cuts clips into a predictor's input, and combines the scores. Predictors with equal splitters share input."""

    @property
    def window_seconds(self) -> float | None:
        """The duration of a window, or None if the predictor takes clips of any duration."""

    def estimate_window_count(self, clip_seconds: float) -> float:
        """Return the cost of a clip, in windows."""

    def split(self, clips: Sequence[Tensor], batch_size: int) -> Iterator[WindowBatch]:
        """Yield the windows of clips, each (channels, bins, frames). A clip's windows are consecutive."""

    def aggregate(self, window_scores: np.ndarray, first_rows: np.ndarray) -> np.ndarray:
        """Combine the rows of (windows, classes) probabilities into one row per clip, given each clip's first row."""


@dataclass(frozen=True)
class FixedWindowSplitter:
    """Cuts clips into normalised windows of one width."""

    config: WindowConfig

    @property
    def window_seconds(self) -> float:
        return self.config.seconds

    def estimate_window_count(self, clip_seconds: float) -> float:
        return max(1, math.ceil(clip_seconds / self.config.seconds - 1 / _MIN_REMAINDER_DIVISOR)) * self.config.tta

    def split(self, clips: Sequence[Tensor], batch_size: int) -> Iterator[WindowBatch]:
        locations = [
            (clip_index, start)
            for clip_index, clip in enumerate(clips)
            for start in self._compute_starts(clip.shape[-1])
        ]
        for batch in batched(locations, batch_size):
            windows = torch.stack([self._slice_window(clips[clip_index], start) for clip_index, start in batch])
            clip_indices, start_frames = zip(*batch, strict=True)
            yield WindowBatch(normalize_windows(windows, self.config.normalization), clip_indices, start_frames)

    def _compute_starts(self, frame_count: int) -> list[int]:
        return compute_window_starts(frame_count, self.config.frames, self.config.tta)

    def _slice_window(self, clip: Tensor, start: int) -> Tensor:
        end = start + self.config.frames
        if end > clip.shape[-1]:
            clip = clip.repeat(1, 1, math.ceil(end / clip.shape[-1]))
        return clip[..., start:end]

    def aggregate(self, window_scores: np.ndarray, first_rows: np.ndarray) -> np.ndarray:
        maximum = np.maximum.reduceat(window_scores, first_rows)
        if self.config.aggregate == "max":
            return maximum
        window_counts = np.diff(first_rows, append=len(window_scores))
        mean = np.add.reduceat(window_scores, first_rows) / window_counts[:, None]
        if self.config.aggregate == "mean":
            return mean
        for clip_index in np.flatnonzero(window_counts > 1):
            first_row = first_rows[clip_index]
            max_weight = _compute_max_weight(window_scores[first_row : first_row + window_counts[clip_index]])
            mean[clip_index] += max_weight * (maximum[clip_index] - mean[clip_index])
        return mean


@dataclass(frozen=True)
class OverlappingWindowSplitter(FixedWindowSplitter):
    """Cuts clips into windows that overlap by half and reach the end of the clip, for scores over time."""

    def estimate_window_count(self, clip_seconds: float) -> float:
        return max(1, math.ceil(2 * clip_seconds / self.config.seconds) - 1)

    def _compute_starts(self, frame_count: int) -> list[int]:
        return compute_overlapping_starts(frame_count, self.config.frames)


def create_waveform_splitter(window_seconds: float, sample_rate: int) -> OverlappingWindowSplitter:
    """Return a splitter that cuts waveforms into overlapping windows, and leaves their samples unchanged."""
    sample_count = round(window_seconds * sample_rate)
    config = WindowConfig(
        seconds=window_seconds,
        frames=sample_count,
        crop_frames=sample_count,
        tta=1,
        aggregate="max",
        normalization=NormalizationConfig(method="none", top_db=math.inf, in_channels=1, delta_channel_count=0),
    )
    return OverlappingWindowSplitter(config)


def _compute_max_weight(window_scores: np.ndarray) -> float:
    """Return the weight of the maximum against the mean, for one clip's (windows, classes) probabilities.

    A few windows that differ from an otherwise uniform clip are events, which the mean would dilute. If all windows
    vary alike, the sound is steady and the variation is error, which the mean reduces.
    """
    deviations = np.abs(window_scores - np.median(window_scores, axis=0)).sum(axis=1)
    if not deviations.any():
        return 1.0
    # Few windows cannot show which of them are typical.
    steady_weight = max(_STEADY_MAX_WEIGHT, _FEW_WINDOWS_MAX_WEIGHT / len(window_scores))
    return float(np.interp(np.median(deviations) / deviations.max(), _DEVIATION_RATIOS, (1.0, steady_weight)))


@dataclass(frozen=True)
class WholeClipSplitter:
    """Makes each clip one window, and batches the clips of equal length."""

    window_seconds: None = None

    def estimate_window_count(self, clip_seconds: float) -> float:
        return clip_seconds / _WHOLE_CLIP_SECONDS_PER_WINDOW

    def split(self, clips: Sequence[Tensor], batch_size: int) -> Iterator[WindowBatch]:
        indices_by_length = defaultdict(list)
        for clip_index, clip in enumerate(clips):
            indices_by_length[clip.shape[-1]].append(clip_index)
        for indices in indices_by_length.values():
            for batch in batched(indices, min(batch_size, _WHOLE_CLIP_BATCH_SIZE)):
                yield WindowBatch(torch.stack([clips[clip_index] for clip_index in batch]), batch, [0] * len(batch))

    def aggregate(self, window_scores: np.ndarray, first_rows: np.ndarray) -> np.ndarray:
        return window_scores
