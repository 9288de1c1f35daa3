"""Sound event detection metrics, as defined by Mesaros et al. (2016) and computed by `sed_eval`."""

import math
import numbers
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ._messages import format_list, logger
from ._validation import check_choice, check_seconds, check_type
from .audio_files import strip_audio_suffix

_RECORDING_COLUMNS = ("file", "id")
_EVENT_COLUMNS = ("onset", "offset", "label")
_AVERAGES = ("micro", "macro")
_SEARCH_MARGIN_SECONDS = 0.01  # covers the rounding of onsets that are shifted by their timeline's position


@dataclass(frozen=True)
class _IndexedEvents:
    """Events as arrays. A timeline is one class in one recording, and `timelines` holds each event's index of it."""

    timelines: np.ndarray
    class_indices: np.ndarray
    onsets: np.ndarray
    offsets: np.ndarray


def segment_f1(
    true_events: pd.DataFrame, events: pd.DataFrame, *, segment_seconds: float = 1.0, average: str = "micro"
) -> float:
    """Compute the F1 score of the classes that are active in each fixed segment of time.

    Parameters
    ----------
    true_events : DataFrame
        The annotations, such as `Dataset.events`: `file` or `id`, `onset` and `offset` in seconds, and `label`.
    events : DataFrame
        The detections, with the same columns, as `detect_events` returns them.
    segment_seconds : float, default 1.0
        The duration of a segment. A class is active in every segment that one of its events overlaps.
    average : {"micro", "macro"}, default "micro"
        "micro" pools all classes. "macro" is the mean over the classes that occur in `true_events`.

    Returns
    -------
    float
        The score from 0 to 1. It is 0 if nothing is detected, and NaN if `true_events` is empty.

    Examples
    --------
    >>> true_events = pd.DataFrame({"file": ["a.wav"], "onset": [0.0], "offset": [3.0], "label": ["owl"]})
    >>> segment_f1(true_events, true_events.assign(offset=1.5))
    0.8
    """
    check_seconds("segment_seconds", segment_seconds)
    check_choice("average", average, _AVERAGES)
    reference, detected = _index_events(true_events, events)
    true_segments = _list_active_segments(reference, segment_seconds)
    detected_segments = _list_active_segments(detected, segment_seconds)
    matched_segments = true_segments.merge(detected_segments)
    return _compute_f1(
        matched_segments["class_index"].to_numpy(),
        true_segments["class_index"].to_numpy(),
        detected_segments["class_index"].to_numpy(),
        average,
    )


def event_f1(
    true_events: pd.DataFrame,
    events: pd.DataFrame,
    *,
    collar_seconds: float = 0.2,
    offset_tolerance: float | None = 0.5,
    average: str = "micro",
) -> float:
    """Compute the F1 score of whole events, which are matched one to one by their label, onset and offset.

    Parameters
    ----------
    true_events : DataFrame
        The annotations, such as `Dataset.events`: `file` or `id`, `onset` and `offset` in seconds, and `label`.
    events : DataFrame
        The detections, with the same columns, as `detect_events` returns them.
    collar_seconds : float, default 0.2
        The largest accepted error of an onset or an offset.
    offset_tolerance : float or None, default 0.5
        An offset may also differ by this fraction of the true event's duration. None ignores offsets.
    average : {"micro", "macro"}, default "micro"
        "micro" pools all classes. "macro" is the mean over the classes that occur in `true_events`.

    Returns
    -------
    float
        The score from 0 to 1. It is 0 if nothing is detected, and NaN if `true_events` is empty.

    Examples
    --------
    >>> true_events = pd.DataFrame({"file": "a.wav", "onset": [0.0, 5.0], "offset": [3.0, 8.0], "label": "owl"})
    >>> event_f1(true_events, true_events.assign(onset=[0.1, 5.5]))
    0.5
    """
    from scipy.sparse import csgraph, csr_matrix  # Slow to import, and the other metrics do not need it.

    check_seconds("collar_seconds", collar_seconds)
    check_choice("average", average, _AVERAGES)
    if offset_tolerance is not None and not (isinstance(offset_tolerance, numbers.Real) and offset_tolerance >= 0):
        raise ValueError(f"offset_tolerance={offset_tolerance!r} must be a fraction of at least 0, or None.")
    reference, detected = _index_events(true_events, events)

    true_rows, detected_rows = _list_nearby_pairs(reference, detected, collar_seconds)
    is_match = np.abs(reference.onsets[true_rows] - detected.onsets[detected_rows]) <= collar_seconds
    if offset_tolerance is not None:
        max_errors = np.maximum(collar_seconds, offset_tolerance * (reference.offsets - reference.onsets))
        is_match &= np.abs(reference.offsets[true_rows] - detected.offsets[detected_rows]) <= max_errors[true_rows]
    graph = csr_matrix(
        (np.ones(is_match.sum()), (true_rows[is_match], detected_rows[is_match])),
        shape=(len(reference.onsets), len(detected.onsets)),
    )
    is_matched = csgraph.maximum_bipartite_matching(graph, perm_type="column") >= 0
    return _compute_f1(reference.class_indices[is_matched], reference.class_indices, detected.class_indices, average)


def check_events(name: str, events: pd.DataFrame) -> pd.DataFrame:
    """Validate the argument `name`, and return its `file` and `label` as strings, and `onset` and `offset`."""
    check_type(name, events, pd.DataFrame, "a DataFrame of events, such as Dataset.events or detect_events' result")
    recording_column = next((column for column in _RECORDING_COLUMNS if column in events), None)
    if recording_column is None or not all(column in events for column in _EVENT_COLUMNS):
        raise ValueError(
            f"{name} needs the columns file (or id), onset, offset and label, but has {format_list(events.columns)}."
        )
    onsets = pd.to_numeric(events["onset"], errors="coerce").to_numpy(float)
    offsets = pd.to_numeric(events["offset"], errors="coerce").to_numpy(float)
    is_valid = (onsets >= 0) & (offsets >= onsets) & np.isfinite(offsets)
    is_valid &= events[[recording_column, "label"]].notna().all(axis=1).to_numpy()
    if not is_valid.all():
        raise ValueError(
            f"{name} has invalid events at the index {format_list(events.index[~is_valid])}. Each needs a "
            f"{recording_column}, a label, and times in seconds with 0 <= onset <= offset."
        )
    files = events[recording_column].astype(str).to_numpy(object)
    labels = events["label"].astype(str).to_numpy(object)
    return pd.DataFrame({"file": files, "onset": onsets, "offset": offsets, "label": labels})


def _match_recordings(names: set[str], true_names: set[str]) -> dict[str, str]:
    """Map each of `names` to itself, or to the only true name that differs from it by an audio extension."""
    other_names = true_names - names
    stem_counts = Counter(strip_audio_suffix(name) for name in other_names)
    names_by_stem = {strip_audio_suffix(name): name for name in other_names}
    matches = {name: name for name in names}
    for name in names - true_names:
        stem = strip_audio_suffix(name)
        if stem_counts[stem] == 1 and stem in (name, names_by_stem[stem]):
            matches[name] = names_by_stem[stem]
    return matches


def _index_events(true_events: pd.DataFrame, events: pd.DataFrame) -> tuple[_IndexedEvents, _IndexedEvents]:
    """Validate both tables, and number their classes and timelines alike."""
    reference = check_events("true_events", true_events)
    detected = check_events("events", events)
    true_names = set(reference["file"])
    matches = _match_recordings(set(detected["file"]), true_names)
    if true_names and matches and true_names.isdisjoint(matches.values()):
        logger.warning(
            f"true_events and events have no recording in common: {format_list(sorted(true_names), 3)} against "
            f"{format_list(sorted(matches), 3)}. Pass the Dataset to detect_events, so that they have the same ids."
        )
    recording_indices, _ = pd.factorize(np.array([*reference["file"], *map(matches.get, detected["file"])], object))
    class_indices, classes = pd.factorize(np.array([*reference["label"], *detected["label"]], object))
    timelines, _ = pd.factorize(recording_indices * len(classes) + class_indices)

    def select_rows(table: pd.DataFrame, rows: slice) -> _IndexedEvents:
        onsets = table["onset"].to_numpy()
        return _IndexedEvents(timelines[rows], class_indices[rows], onsets, table["offset"].to_numpy())

    return select_rows(reference, slice(len(reference))), select_rows(detected, slice(len(reference), None))


def _expand_ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the value of every integer in the ranges from `starts` up to `ends`."""
    lengths = ends - starts
    rows = np.repeat(np.arange(len(starts)), lengths)
    return rows, np.arange(len(rows)) + (ends - np.cumsum(lengths))[rows]


def _list_active_segments(events: _IndexedEvents, segment_seconds: float) -> pd.DataFrame:
    first_segments = np.floor(events.onsets / segment_seconds).astype(int)
    end_segments = np.ceil(events.offsets / segment_seconds).astype(int)
    rows, segments = _expand_ranges(first_segments, end_segments)
    columns = {"timeline": events.timelines[rows], "class_index": events.class_indices[rows], "segment": segments}
    return pd.DataFrame(columns).drop_duplicates()


def _list_nearby_pairs(
    reference: _IndexedEvents, detected: _IndexedEvents, collar_seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the pairs of events on one timeline whose onsets may be within `collar_seconds`."""
    radius_seconds = collar_seconds + _SEARCH_MARGIN_SECONDS
    timeline_seconds = max(reference.onsets.max(initial=0), detected.onsets.max(initial=0)) + 2 * radius_seconds
    true_positions = reference.timelines * timeline_seconds + reference.onsets
    positions = detected.timelines * timeline_seconds + detected.onsets
    order = np.argsort(positions)
    starts = np.searchsorted(positions[order], true_positions - radius_seconds)
    ends = np.searchsorted(positions[order], true_positions + radius_seconds)
    true_rows, ranks = _expand_ranges(starts, ends)
    return true_rows, order[ranks]


def _compute_f1(matched: np.ndarray, reference: np.ndarray, detected: np.ndarray, average: str) -> float:
    """Return F1, given the class index of each matched, each true and each detected item."""
    if len(reference) == 0:
        return math.nan
    if average == "micro":
        return 2 * len(matched) / (len(reference) + len(detected))
    class_count = 1 + max(reference.max(), detected.max(initial=0))
    match_counts, true_counts, detected_counts = (
        np.bincount(class_indices, minlength=class_count) for class_indices in (matched, reference, detected)
    )
    is_annotated = true_counts > 0
    return float(np.mean(2 * match_counts[is_annotated] / (true_counts + detected_counts)[is_annotated]))
