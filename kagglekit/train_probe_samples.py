"""Convert a pool of clips to a probe's samples. A recording with events gives one labelled sample per window."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .feature_cache import CachedFeatures
from .probe_fitting import ProbeSamples
from .train_data import SamplePool
from .train_events import EventTable


class _Span(NamedTuple):
    """Consecutive windows of the clip at `pool_index`, which share `targets`."""

    pool_index: int
    first_window: int
    window_count: int
    targets: np.ndarray


def create_probe_samples(
    pool: SamplePool, groups: np.ndarray, features: CachedFeatures, window_seconds: float
) -> ProbeSamples:
    """Return the samples of `pool`, whose clips belong to `groups`."""
    rows = pool.rows.tolist()
    clip_window_counts = np.array([features.count_frames(row) for row in rows])
    spans = []
    for pool_index, targets in enumerate(pool.gather_targets()):
        clip = _Span(pool_index, 0, clip_window_counts[pool_index], targets)
        if pool.events is not None and pool.events.has_events(rows[pool_index]):
            spans += _split_into_windows(clip, rows[pool_index], pool.events, window_seconds)
        else:
            spans.append(clip)

    @lru_cache(maxsize=1)  # The spans of a clip are read one after another.
    def read_clip(pool_index: int) -> Tensor:
        return features.read_frames([rows[pool_index]])

    def read_vectors(span_indices: np.ndarray) -> Tensor:
        parts = []
        for span in (spans[index] for index in span_indices):
            parts.append(read_clip(span.pool_index)[span.first_window : span.first_window + span.window_count])
        return torch.cat(parts)

    pool_indices = np.array([span.pool_index for span in spans])
    window_counts = np.array([span.window_count for span in spans])
    # `ProbeSamples` divides a weight by the square root of its window count. Splitting a clip must not raise it.
    weight_factors = np.sqrt(window_counts / clip_window_counts[pool_indices])
    return ProbeSamples(
        read_vectors=read_vectors,
        window_counts=window_counts,
        targets=np.stack([span.targets for span in spans]),
        weights=pool.weights[pool_indices] * weight_factors,
        groups=groups[pool_indices],
    )


def _split_into_windows(clip: _Span, row: int, events: EventTable, window_seconds: float) -> list[_Span]:
    """Return one span per window, and the whole clip for the classes that it has as tags, without times."""
    last_start = max(0.0, events.get_cached_seconds(row) - window_seconds)
    starts = np.minimum(np.arange(clip.window_count) * window_seconds, last_start)
    window_targets = events.label_windows(row, clip.targets, starts, window_seconds)
    is_tag = np.isnan(window_targets).all(axis=0) & (clip.targets > 0)
    spans = [_Span(clip.pool_index, index, 1, targets) for index, targets in enumerate(window_targets)]
    if is_tag.any():
        spans.append(clip._replace(targets=np.where(is_tag, clip.targets, np.nan)))
    return spans
