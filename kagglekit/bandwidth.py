"""Estimate the frequency at which audio's content ends, and warn if test audio ends far below the training audio."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from ._deadline import NO_DEADLINE, Deadline
from ._messages import logger
from .audio_files import Clip
from .devices import CPU
from .ensemble import Ensemble
from .feature_cache import CachedFeatures
from .features import create_feature_extractor
from .members import read_member_array
from .recipes import Recipe

BANDWIDTH_ARRAY_NAME = "bandwidth"
_TRAINING_CLIP_COUNT = 64
_TRAINING_QUANTILE = 0.9
_TEST_CLIP_COUNT = 6
_SECONDS_PER_CLIP = 5.0
_FRAME_QUANTILE = 0.8  # This ignores the broadband edges of a clip, and most silent padding.
_EMPTY_BAND_DEPTH_DB = 35.0
_MIN_BAND_SHARE = 0.25
_SILENT_BAND_DB = -90.0
_MAX_WARNING_RATIO = 2 / 3


def estimate_bandwidth(db: Tensor, recipe: Recipe) -> float:
    """Return the frequency in Hz above which a clip's features, (channels, mels, frames), are empty.

    Content counts rather than the sample rate, so upsampled audio is recognised. A silent clip gives NaN.
    """
    band_levels = np.quantile(db[0].numpy(), _FRAME_QUANTILE, axis=1)
    if band_levels.max() < _SILENT_BAND_DB:
        return math.nan
    edges = recipe.compute_mel_edges()
    for band in range(math.ceil(_MIN_BAND_SHARE * len(band_levels)), len(band_levels)):
        if band_levels[band:].max() < np.median(band_levels[:band]) - _EMPTY_BAND_DEPTH_DB:
            return float(edges[band])
    return float(edges[-1])


def estimate_training_bandwidth(features: CachedFeatures, rows: np.ndarray, recipe: Recipe) -> float:
    """Return the bandwidth in Hz of the wider clips among `rows`, or NaN if they are silent or not log-mel."""
    if not recipe.has_mel_features:
        return math.nan
    bandwidths = []
    for row in rows[_select_indices(len(rows), _TRAINING_CLIP_COUNT)].tolist():
        width = min(features.count_frames(row), recipe.frames_in(_SECONDS_PER_CLIP))
        bandwidths.append(estimate_bandwidth(features.read_windows([row], [0], width, CPU)[0], recipe))
    if np.isnan(bandwidths).all():
        return math.nan
    return float(np.nanquantile(bandwidths, _TRAINING_QUANTILE))


def _select_indices(total: int, count: int) -> np.ndarray:
    """Return up to `count` of `total` indices. They are random, because even steps could skip one kind of clip."""
    return np.sort(np.random.default_rng(0).choice(total, min(count, total), replace=False))


def warn_about_narrow_band(model: Ensemble, clips: Sequence[Clip], deadline: Deadline = NO_DEADLINE) -> None:
    """Log a warning if a sample of `clips` all have a much narrower band than the audio that `model` was trained on.

    The sample is decoded again, so pass only clips that have been read. Adopted members store no bandwidth.
    """
    mel_members = [member for member in model.members if member.recipe.has_mel_features]
    if not mel_members:
        return
    member = max(mel_members, key=lambda item: item.recipe.compute_mel_edges()[-1])
    stored = read_member_array(model, member, BANDWIDTH_ARRAY_NAME)
    if stored is None or np.isnan(stored.item()):
        return
    training_hertz = stored.item()
    recipe = member.recipe.replace(channels="mel")
    extractor = create_feature_extractor(recipe, read_member_array(model, member, "mel_bank"))
    bandwidths = []
    for index in _select_indices(len(clips), _TEST_CLIP_COUNT).tolist():
        if deadline.has_expired:
            return
        clip = clips[index]
        excerpt = replace(clip, end=min(clip.end or math.inf, clip.start + _SECONDS_PER_CLIP))
        (db,) = extractor.extract_clips([excerpt], min_segment_seconds=0.0)
        hertz = estimate_bandwidth(db, recipe) if isinstance(db, Tensor) else math.nan
        if hertz > _MAX_WARNING_RATIO * training_hertz:
            return
        if not math.isnan(hertz):
            bandwidths.append(hertz)
    if bandwidths:
        logger.warning(
            f"The test audio has a narrower band than the training audio: its content ends near {max(bandwidths):,.0f} "
            f"Hz instead of {training_hertz:,.0f} Hz, so classes that rely on higher frequencies may be missed. "
            f"Use audio of the original sample rate, or train with fmax={round(max(bandwidths), -2):.0f}."
        )
