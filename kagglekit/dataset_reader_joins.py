"""Join a Dataset with a second one of the same recordings: its events, or its confirmed absences."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from ._messages import format_count, format_list, logger
from .audio_files import AudioFile, FileResolver
from .dataset import EVENT_COLUMNS, Dataset, concat
from .tables import match_names

_TIME_DECIMALS = 9


def _match_recordings(data: Dataset, other: Dataset, parameter: str) -> list[list[int]]:
    """Return, for each clip of `other`, the indices of the clips of `data` that belong to the same recording."""
    if any(clip.end is not None for clip in other.clips):
        raise ValueError(f"{parameter} must have one clip per recording, not segments. Read it with start_column=.")
    indices_by_file: dict[AudioFile, list[int]] = {}
    for index, clip in enumerate(data.clips):
        indices_by_file.setdefault(clip.file, []).append(index)
    files_by_path = {file.path: file for file in indices_by_file}
    resolver = FileResolver({file.name: file for file in indices_by_file}, location="")

    matches = []
    for clip in other.clips:
        file = files_by_path.get(clip.file.path)
        if file is None:
            # Two files that were both found are different recordings, even if their names are equal.
            candidate = resolver.resolve(clip.file.name)
            file = candidate if candidate.lookup_error or clip.file.lookup_error else clip.file
        matches.append(indices_by_file.get(file, []))
    return matches


def _share_classes(data: Dataset, other: Dataset, has_fixed_classes: bool, parameter: str) -> tuple[Dataset, list[int]]:
    """Return `data` with the classes of `other` too, and the index there of each class of `other`."""
    known_names = match_names(other.classes, data.classes)
    new_classes = [name for name in other.classes if name not in known_names]
    if new_classes and has_fixed_classes:
        raise ValueError(f"{parameter} has labels that are not in classes=: {format_list(new_classes)}. Add them.")
    if new_classes:
        logger.warning(f"{parameter} adds classes that the label table lacks: {format_list(new_classes)}.")
    classes = data.classes + new_classes
    indices = match_names(other.classes, classes)
    extended = replace(data, classes=classes, targets=data.align_targets(classes))
    return extended, [indices[name] for name in other.classes]


def _cut_events(events: pd.DataFrame, data: Dataset) -> pd.DataFrame:
    """Return the part of each event inside the clip at its `clip_index`, with times from the start of that clip."""
    indices = events["clip_index"].to_numpy(int)
    starts = np.array([clip.start for clip in data.clips])[indices]
    ends = np.array([math.inf if clip.end is None else clip.end for clip in data.clips])[indices]
    onsets = events["onset"].to_numpy()
    offsets = events["offset"].to_numpy()
    is_inside = (onsets < ends) & ((offsets > starts) | (onsets == starts))
    cut_events = events.assign(
        id=[data.ids[index] for index in indices],
        onset=np.round(np.maximum(onsets, starts) - starts, _TIME_DECIMALS),
        offset=np.round(np.minimum(offsets, ends) - starts, _TIME_DECIMALS),
    )
    return cut_events[is_inside]


def add_events(data: Dataset, other: Dataset, has_fixed_classes: bool) -> Dataset:
    """Return `data` with the events of `other`. The class of each event becomes positive for its clip."""
    if other.events is None:
        raise ValueError(
            "events has no time columns. Pass events=read_dataset(table, start_column=..., end_column=...)."
        )
    matches = _match_recordings(data, other, "events")
    unmatched_ids = [clip_id for clip_id, indices in zip(other.ids, matches, strict=True) if not indices]
    if len(unmatched_ids) == len(other):
        raise ValueError(
            f"events has no recording in common with the label table: {format_list(other.ids, 3)} versus "
            f"{format_list(data.ids, 3)}. Use the same file names in both."
        )
    if unmatched_ids:
        count = format_count(len(unmatched_ids), "recording")
        logger.warning(f"Ignoring the events of {count} that the label table lacks: {format_list(unmatched_ids, 3)}.")

    data, columns = _share_classes(data, other, has_fixed_classes, "events")
    events = other.events.assign(
        clip_index=other.events["id"].map(dict(zip(other.ids, matches, strict=True))),
        class_index=other.events["label"].map(dict(zip(other.classes, columns, strict=True))),
    )
    events = _cut_events(events.explode("clip_index").dropna(subset="clip_index"), data)
    class_indices = events["class_index"].to_numpy(int)
    targets = data.targets.copy()
    targets[events["clip_index"].to_numpy(int), class_indices] = 1
    for indices, row in zip(matches, other.targets, strict=True):  # The rows with no times are tags.
        whole_file_indices = [index for index in indices if data.clips[index].end is None]
        targets[np.ix_(whole_file_indices, np.array(columns)[row == 1])] = 1
    added_count = int(((targets == 1) & (data.targets != 1)).sum())
    if added_count:
        logger.info(f"events adds {format_count(added_count, 'label')} that the label table lacks for their clips.")
    events = events.assign(label=[data.classes[index] for index in class_indices])[list(EVENT_COLUMNS)]
    return replace(data, targets=targets, events=pd.concat([data.events, events]).drop_duplicates(ignore_index=True))


def add_absences(data: Dataset, other: Dataset, *, has_fixed_classes: bool, masks_unlisted: bool) -> Dataset:
    """Return `data` in which the labels of `other` are negative. The recordings that only `other` lists are added."""
    if any(clip.end is not None for clip in data.clips):
        raise ValueError("absences applies to whole recordings, but the table has segments. Pass start_column=.")
    matches = _match_recordings(data, other, "absences")
    data, columns = _share_classes(data, other, has_fixed_classes, "absences")
    unlisted_target = math.nan if masks_unlisted else 0.0
    absences = np.full((len(other), len(data.classes)), unlisted_target, "float32")
    absences[:, columns] = np.where(other.targets > 0, 0, unlisted_target)

    targets = np.where(data.targets == 0, np.float32(unlisted_target), data.targets)
    for indices, row in zip(matches, absences, strict=True):
        # A class that is absent at one time and present at another is present in the recording.
        targets[indices] = np.fmax(targets[indices], row)
    data = replace(data, targets=targets)
    if masks_unlisted:
        logger.info("Classes that are neither present nor in absences are masked. See missing_targets=.")

    new_clips = replace(other, classes=data.classes, targets=absences, events=None)[[not rows for rows in matches]]
    if len(new_clips) == 0:
        return data
    joined = concat([data, replace(new_clips, ignores_groups=data.ignores_groups)])
    return replace(joined, sources=np.full(len(joined), data.sources[0], dtype=object))
