"""Choose crops of long clips, whose labels may describe only a short event."""

import math

import numpy as np
import torch

from .augment import count_source_frames
from .devices import CPU
from .feature_cache import CachedFeatures
from .recipes import Recipe
from .train_events import EventTable

_BLOCKS_PER_CROP = 8
_BLOCKS_PER_READ = 512
# Stationary noise stays under this contrast. The maximum stops one loud event from hiding the others.
_MIN_CONTRAST_DB = 2.0
_MAX_CONTRAST_DB = 15.0
# An event stays this fraction of a crop away from its edges, which time stretching may cut off.
_EDGE_MARGIN = 0.2
# The other crops of an annotated clip are uniform, so that its background is also trained on.
_ANNOTATED_EVENT_SHARE = 0.75
_ANNOTATED_EDGE_MARGIN = 0.1
# Without this limit, the only event of an hour-long recording would be drawn hundreds of times per epoch.
_MAX_EPOCH_DRAWS_PER_EVENT = 6


def compute_event_weights(features: CachedFeatures, row: int, block_frames: int, edge_frames: int) -> np.ndarray:
    """Return a weight for each block of `block_frames` frames: how far it exceeds the clip's background in any band.

    A steady sound has weights of zero. The `edge_frames` at either end are ignored: an abrupt cut looks like a click.
    """
    frame_count = features.count_frames(row)
    frames_per_read = block_frames * _BLOCKS_PER_READ
    parts = []
    for start in range(0, frame_count, frames_per_read):
        frames = torch.arange(start, min(start + frames_per_read, frame_count))
        db = features.read_windows([row], [start], len(frames), CPU)[0, 0]
        db[:, (frames < edge_frames) | (frames >= frame_count - edge_frames)] = db.min()
        power = torch.nn.functional.avg_pool1d((db * (math.log(10) / 10)).exp(), block_frames, ceil_mode=True)
        parts.append(10 * power.log10().numpy())
    block_db = np.concatenate(parts, axis=1)
    excess_db = (block_db - np.median(block_db, axis=1, keepdims=True)).max(axis=0)
    contrast_db = np.minimum(excess_db - np.median(excess_db), _MAX_CONTRAST_DB)
    return np.maximum(contrast_db - _MIN_CONTRAST_DB, 0) ** 2


class EventCropSampler:
    """Moves crops onto events: the annotated ones in `events`, if a clip has any.

    In another long clip, `event_share` of the crops go to loud sounds, which are found when the clip is first drawn.
    """

    def __init__(self, features: CachedFeatures, recipe: Recipe, events: EventTable | None = None) -> None:
        self._features = features
        self._recipe = recipe
        self._events = events
        self._crop_frames = count_source_frames(recipe)
        self._block_frames = max(1, self._crop_frames // _BLOCKS_PER_CROP)
        self._cumulative_weights: dict[int, np.ndarray] = {}

    def sample_positions(self, rows: np.ndarray, uniform_positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `uniform_positions`, with some replaced. A position runs from 0 at a clip's start to 1 at its end."""
        positions = uniform_positions.copy()
        for index, row in enumerate(rows.tolist()):
            last_start = self._features.count_frames(row) - self._crop_frames
            if last_start <= 0:
                continue
            if self._events is not None and self._events.has_events(row):
                start = self._sample_annotated_start(self._events, row, rng)
            else:
                start = self._sample_loud_start(row, last_start, rng)
            if start is not None:
                positions[index] = (min(max(start, 0), last_start) + 0.5) / (last_start + 1)
        return positions

    def _sample_annotated_start(self, events: EventTable, row: int, rng: np.random.Generator) -> float | None:
        """Return the first frame of a crop that holds an annotated event, or None for a uniform crop."""
        max_share = _MAX_EPOCH_DRAWS_PER_EVENT * events.count_events(row) / events.epoch_window_counts[row]
        if rng.random() >= min(_ANNOTATED_EVENT_SHARE, max_share):
            return None
        event_frame = events.sample_time(row, self._recipe.window_config.seconds, rng) / self._recipe.frame_seconds
        return event_frame - rng.uniform(_ANNOTATED_EDGE_MARGIN, 1 - _ANNOTATED_EDGE_MARGIN) * self._crop_frames

    def _sample_loud_start(self, row: int, last_start: int, rng: np.random.Generator) -> float | None:
        """Return the first frame of a crop that holds a loud sound, or None for a uniform crop."""
        if last_start < self._crop_frames or rng.random() >= self._recipe.event_share:
            return None
        cumulative_weights = self._get_cumulative_weights(row)
        if not cumulative_weights[-1]:
            return None
        block_index = cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1], side="right")
        event_frame = (block_index + 0.5) * self._block_frames
        return float(event_frame - rng.uniform(_EDGE_MARGIN, 1 - _EDGE_MARGIN) * self._crop_frames)

    def _get_cumulative_weights(self, row: int) -> np.ndarray:
        if row not in self._cumulative_weights:
            config = self._recipe.feature_config
            edge_frames = math.ceil(config.n_fft / 2 / config.hop_length)
            weights = compute_event_weights(self._features, row, self._block_frames, edge_frames)
            self._cumulative_weights[row] = np.cumsum(weights, dtype=float)
        return self._cumulative_weights[row]
