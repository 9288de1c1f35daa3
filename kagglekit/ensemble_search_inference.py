"""The inference limit of `search_ensemble`: time a candidate's `predict`, and decide whether to optimize it."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from .audio_segments import sample_evenly
from .dataset import Dataset
from .devices import Devices, resolve_devices
from .ensemble import Ensemble
from .inference import predict
from .inference_autotune import MIN_AUTOTUNE_WINDOWS

BUDGET_SHARE = 0.7  # The rest of the limit absorbs the error of the timings.

_SAMPLE_GROWTH_FACTOR = 4
_MIN_SAMPLE_CLIP_COUNT = 16
# A sample is large enough once its time exceeds that of the first sample by this multiple of it, or by these seconds.
_SUFFICIENT_TIME_INCREASE_RATIO = 2
_SUFFICIENT_TIME_INCREASE_SECONDS = 5.0
# If loading dominates even the largest sample, the difference between two samples' times is noise.
_MAX_LOAD_TIME_SHARE = 0.5
_MAX_OPTIMIZATION_SPEEDUP = 4


@dataclass(frozen=True)
class InferenceLimit:
    """The user's `seconds` for `audio_seconds` of audio on `devices`."""

    seconds: float
    audio_seconds: float
    devices: Devices

    @property
    def budget_seconds(self) -> float:
        """The part of `seconds` that the blend may plan to use."""
        return BUDGET_SHARE * self.seconds


def has_exports(model: Ensemble) -> bool:
    """Return whether `optimize` has added an export to a member of `model`."""
    return any(member.forms for member in model.members)


def _count_export_clips(model: Ensemble, durations: Sequence[float], limit: InferenceLimit) -> int | None:
    """Return the fewest clips on which `predict` uses exports, or None if their speed cannot be measured or used."""
    clip_seconds = statistics.fmean(durations)
    windows_per_clip = max(1, clip_seconds // model.members[0].recipe.window_config.seconds)
    clip_count = math.ceil(MIN_AUTOTUNE_WINDOWS / windows_per_clip)
    has_second_sample = 2 * clip_count <= min(len(durations), limit.audio_seconds / clip_seconds)
    return clip_count if has_second_sample else None


def can_gain_from_exports(
    model: Ensemble, durations: Sequence[float], limit: InferenceLimit, *, fold_seconds: float
) -> bool:
    """Return whether `optimize` may make `model`, which takes `fold_seconds` per fold, more useful under `limit`."""
    return (
        model.finished
        and model.members[0].recipe.has_mel_features
        and resolve_devices(limit.devices)[0].type == "cpu"
        and fold_seconds <= _MAX_OPTIMIZATION_SPEEDUP * limit.budget_seconds
        and _count_export_clips(model, durations, limit) is not None
    )


def measure_inference_seconds(
    model: Ensemble, data: Dataset, durations: Sequence[float], limit: InferenceLimit
) -> float:
    """Return the time that `predict` needs to load `model` and score the limit's audio, in clips like those of `data`.

    The time is extrapolated linearly from two samples, so that loading counts only once.
    """

    def time_sample(clip_count: int) -> tuple[float, float]:
        rows = sample_evenly(range(len(data)), clip_count)
        start_time = time.perf_counter()
        predict(model, data[rows], devices=limit.devices, skip_bad=True)
        return time.perf_counter() - start_time, sum(durations[row] for row in rows)

    max_clip_count = min(len(data), math.ceil(limit.audio_seconds / statistics.fmean(durations)))
    clip_count = 1
    if has_exports(model):
        clip_count = _count_export_clips(model, durations, limit) or 1
    first_seconds, first_audio_seconds = time_sample(clip_count)
    sufficient_increase = min(_SUFFICIENT_TIME_INCREASE_RATIO * first_seconds, _SUFFICIENT_TIME_INCREASE_SECONDS)
    seconds = first_seconds
    audio_seconds = first_audio_seconds
    while clip_count < max_clip_count:
        clip_count = min(_SAMPLE_GROWTH_FACTOR * clip_count, max_clip_count)
        seconds, audio_seconds = time_sample(clip_count)
        if clip_count >= _MIN_SAMPLE_CLIP_COUNT and seconds - first_seconds >= sufficient_increase:
            break
    if audio_seconds >= limit.audio_seconds:
        return seconds
    seconds_per_audio_second = (1 - _MAX_LOAD_TIME_SHARE) * seconds / audio_seconds
    if audio_seconds > first_audio_seconds:
        slope = (seconds - first_seconds) / (audio_seconds - first_audio_seconds)
        seconds_per_audio_second = max(seconds_per_audio_second, slope)
    return seconds + seconds_per_audio_second * (limit.audio_seconds - audio_seconds)
