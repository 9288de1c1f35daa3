"""The annotated events of a run's clips: the labels that they give to a span of audio, and where to place crops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .audio_files import Clip
from .audio_index import AudioIndex
from .dataset import Dataset
from .metrics import POSITIVE_THRESHOLD
from .presets import count_epoch_windows
from .recipes import Recipe
from .serializers import compute_digest


@dataclass(frozen=True, kw_only=True)
class EventTable:
    """Events sorted by clip row. Those of `row` are at `first_indices[row] : first_indices[row + 1]`.

    Times are seconds from the start of the clip. The last three arrays are by row. A segment that is shorter than a
    window is cached with surrounding audio: `cached_seconds` in all, of which `lead_seconds` precede it.
    """

    first_indices: np.ndarray
    onsets: np.ndarray
    offsets: np.ndarray
    class_indices: np.ndarray
    lead_seconds: np.ndarray
    cached_seconds: np.ndarray
    epoch_window_counts: np.ndarray

    def has_events(self, row: int) -> bool:
        """Return whether the clip has at least one event."""
        return self.count_events(row) > 0

    def get_cached_seconds(self, row: int) -> float:
        """Return the duration of the audio whose features are cached for the clip."""
        return float(self.cached_seconds[row])

    def compute_digest(self) -> str:
        """Return the events' part of the run's identity."""
        return compute_digest(self.first_indices, self.onsets, self.offsets, self.class_indices)

    def label_windows(self, row: int, targets: np.ndarray, starts: np.ndarray, window_seconds: float) -> np.ndarray:
        """Return the targets, (windows, classes), of windows that begin at `starts` seconds of the cached audio.

        A class with events has its value in `targets` where an event overlaps the window, and 0 elsewhere. A positive
        class without events is NaN, which is masked. If `targets` masks a class, only its events' windows are known.
        """
        untimed_targets = np.where(targets >= POSITIVE_THRESHOLD, np.nan, targets).astype("float32")
        labels = np.tile(untimed_targets, (len(starts), 1))
        if not self.has_events(row):
            return labels
        onsets, offsets, class_indices = self._get_events(row)
        timed_classes = np.unique(class_indices)
        labels[:, timed_classes] = np.where(np.isnan(targets[timed_classes]), np.nan, 0)

        starts = starts - self.lead_seconds[row]
        ends = starts + window_seconds
        positive_targets = np.nan_to_num(targets, nan=1)
        for index in np.flatnonzero((onsets < ends.max()) & (offsets >= starts.min())).tolist():
            # The second condition keeps an event of zero duration that lies on a window's start.
            has_not_ended = (offsets[index] > starts) | (onsets[index] == starts)
            is_overlapped = (onsets[index] < ends) & has_not_ended
            labels[is_overlapped, class_indices[index]] = positive_targets[class_indices[index]]
        return labels

    def sample_time(self, row: int, window_seconds: float, rng: np.random.Generator) -> float:
        """Return a time inside one of the clip's events, in seconds of the cached audio.

        The clip's classes are equally likely, and so are the events of a class that are shorter than a window.
        """
        onsets, offsets, class_indices = self._get_events(row)
        indices = np.flatnonzero(class_indices == rng.choice(np.unique(class_indices)))
        weights = np.maximum(offsets[indices] - onsets[indices], window_seconds)
        index = rng.choice(indices, p=weights / weights.sum())
        return float(self.lead_seconds[row] + rng.uniform(onsets[index], offsets[index]))

    def count_events(self, row: int) -> int:
        """Return the number of events in the clip."""
        return int(self.first_indices[row + 1] - self.first_indices[row])

    def _get_events(self, row: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        indices = slice(self.first_indices[row], self.first_indices[row + 1])
        return self.onsets[indices], self.offsets[indices], self.class_indices[indices]


def create_event_table(
    datasets_by_first_row: Mapping[int, Dataset],
    *,
    classes: Sequence[str],
    clips: Sequence[Clip],
    audio_index: AudioIndex,
    recipe: Recipe,
) -> EventTable | None:
    """Return the events of `classes` in Datasets whose clips are consecutive in `clips`, or None if there are none."""
    class_indices = {name: index for index, name in enumerate(classes)}
    epoch_window_counts = np.ones(len(clips), int)
    tables = []
    for first_row, dataset in datasets_by_first_row.items():
        if dataset.events is None:
            continue
        rows = {clip_id: first_row + index for index, clip_id in enumerate(dataset.ids)}
        events = dataset.events
        tables.append(events.assign(row=events["id"].map(rows), class_index=events["label"].map(class_indices)))
        epoch_window_counts[first_row : first_row + len(dataset)] = count_epoch_windows(dataset, audio_index.headers)
    if not tables:
        return None
    sort_columns = ["row", "onset", "offset", "class_index"]
    table = pd.concat([part[sort_columns].astype(float) for part in tables])
    table = table.dropna().sort_values(sort_columns)  # A label outside `classes` has no class index.
    if table.empty:
        return None

    window_seconds = recipe.window_config.seconds
    lead_seconds, cached_seconds = np.array(
        [_locate_cached_audio(clip, audio_index.headers[clip.file].duration_seconds, window_seconds) for clip in clips]
    ).T
    return EventTable(
        first_indices=table["row"].to_numpy().searchsorted(np.arange(len(clips) + 1)).astype("int64"),
        onsets=table["onset"].to_numpy(),
        offsets=table["offset"].to_numpy(),
        class_indices=table["class_index"].to_numpy("int64"),
        lead_seconds=lead_seconds,
        cached_seconds=cached_seconds,
        epoch_window_counts=epoch_window_counts,
    )


def _locate_cached_audio(clip: Clip, file_seconds: float, window_seconds: float) -> tuple[float, float]:
    """Return the seconds of cached audio before the start of `clip`, and in all, as `read_segments` extends it."""
    if clip.end is None:
        return 0.0, file_seconds
    end = min(clip.end, file_seconds)
    if end - clip.start >= window_seconds:
        return 0.0, end - clip.start
    centered_start = (clip.start + clip.end - window_seconds) / 2
    start = max(0.0, min(centered_start, file_seconds - window_seconds))
    return clip.start - start, min(window_seconds, file_seconds)
