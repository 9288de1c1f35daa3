"""Decide which part of its file each row of a label table denotes, and check that against the audio."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from ._messages import format_count, logger
from .audio_decoding import read_headers
from .audio_files import AudioFile, Clip
from .audio_segments import (
    ROW_ID_PATTERN,
    create_segment,
    format_row_id,
    format_seconds,
    infer_counted_segment_seconds,
    infer_segment_seconds,
    sample_evenly,
)
from .dataset_reader_audio import RecordingResolver
from .dataset_reader_times import TimeColumns

# Only a sample of headers is read, so that the time to read a table does not grow with its audio.
_CUT_CHECK_FILE_COUNT = 64
_LENGTH_CHECK_FILE_COUNT = 8
_DURATION_TOLERANCE_SECONDS = 0.1  # covers rounded times and the padding that mp3 encoders add
_MAX_LONGER_FILE_SHARE = 0.05
_MAX_END_FACTOR = 100  # times the duration; a later end is in milliseconds or samples
_MIN_OVERLAP_SHARE = 0.1  # of the shorter segment; less is taken for imprecise boundaries
_TIME_DECIMALS = 6


def _sample_durations(files: Iterable[AudioFile], count: int) -> dict[AudioFile, float]:
    """Return the duration in seconds of up to `count` readable files."""
    found_files = [file for file in files if not file.lookup_error]
    headers, _ = read_headers(sample_evenly(found_files, count))
    return {file: header.duration_seconds for file, header in headers.items()}


def _are_files_cut(ranges: np.ndarray, durations: np.ndarray) -> bool:
    """Return whether each file is as long as its row's range. A few downloads of any corpus are truncated or padded."""
    excess_seconds = durations - (ranges[:, 1] - ranges[:, 0])
    is_equal = np.abs(excess_seconds) <= _DURATION_TOLERANCE_SECONDS
    if is_equal.all():
        return True
    is_longer = excess_seconds > _DURATION_TOLERANCE_SECONDS
    is_past_end = ranges[:, 1] > durations + _DURATION_TOLERANCE_SECONDS
    return bool(is_equal.mean() > 0.5 and is_longer.mean() <= _MAX_LONGER_FILE_SHARE and (is_equal & is_past_end).any())


def has_source_times(
    files: Sequence[AudioFile], ranges: np.ndarray, columns: TimeColumns, *, may_be_cut: bool, table_name: str
) -> bool:
    """Return whether `ranges` refer to the sources from which `files` were cut. If not, warn if they exceed `files`."""
    ranges_by_file: dict[AudioFile, set[tuple[float, float]]] = {}
    for file, (start, end) in zip(files, ranges.tolist(), strict=True):
        if not file.lookup_error and not math.isnan(start):
            ranges_by_file.setdefault(file, set()).add((start, end))
    may_be_cut = may_be_cut and all(len(file_ranges) == 1 for file_ranges in ranges_by_file.values())
    file_count = _CUT_CHECK_FILE_COUNT if may_be_cut else _LENGTH_CHECK_FILE_COUNT
    durations_by_file = _sample_durations(ranges_by_file, file_count)
    if not durations_by_file:
        return False

    durations = np.array(list(durations_by_file.values()))
    last_ranges = np.array([max(ranges_by_file[file]) for file in durations_by_file])
    subject = f"{table_name}: the times in {columns.start!r} and {columns.end!r}"
    # Events that span their whole files are valid as they are.
    are_whole_file_events = columns.has_events and last_ranges[:, 0].max() <= _DURATION_TOLERANCE_SECONDS
    if may_be_cut and not are_whole_file_events and _are_files_cut(last_ranges, durations):
        logger.info(f"{subject} span the length of each file, which is therefore already cut and is used whole.")
        return True
    for (file, duration), (start, end) in zip(durations_by_file.items(), last_ranges, strict=True):
        if start > duration or end > _MAX_END_FACTOR * duration:
            logger.warning(
                f"{subject} lie past the end of the audio: {file.name} lasts {duration:g} s and has a row from "
                f"{start:g} to {end:g} s. Pass start_column=False if they are not seconds from the start of each file."
            )
            break
    return False


def create_segment_ids(file_names: list[str], ranges: np.ndarray) -> list[str]:
    """Return `<stem>_<end>` ids, or `<file name>_<start>_<end>` if those collide. An empty name stays empty."""
    segments = [(name, start, end) for name, (start, end) in zip(file_names, ranges.tolist(), strict=True)]
    ids = [format_row_id(name, end) if name else "" for name, _, end in segments]
    if len(set(ids)) == len(set(segments)):
        return ids
    return [format_row_id(f"{name}_{format_seconds(start)}", end) if name else "" for name, start, end in segments]


def _find_counted_length(
    numbers_by_file: Mapping[AudioFile, set[float]], segment_seconds: float | None, table_name: str
) -> float | None:
    """Return the segment length if the numbers, which rise in steps of 1, count segments. None means end times."""
    first_number = min(min(numbers) for numbers in numbers_by_file.values())
    is_zero_based = first_number == 0
    counts = {file: max(numbers) + is_zero_based for file, numbers in numbers_by_file.items()}
    durations = _sample_durations(numbers_by_file, _LENGTH_CHECK_FILE_COUNT)
    if segment_seconds is not None:
        fits_audio = all(counts[file] <= math.ceil(seconds / segment_seconds) for file, seconds in durations.items())
        is_counter = fits_audio if durations else first_number < segment_seconds
        return segment_seconds if is_counter or is_zero_based else None

    is_complete = all(len(numbers_by_file[file]) == counts[file] for file in durations)
    seconds = None
    if durations and is_complete:
        recordings = [(duration, int(counts[file])) for file, duration in durations.items()]
        # With 1 s, the numbers are also end times, as in the row ids that `predict` writes.
        seconds = infer_counted_segment_seconds(recordings, 1.0) or infer_counted_segment_seconds(recordings)
    if seconds is None and (is_zero_based or (durations and is_complete)):
        raise ValueError(
            f"{table_name}: the ids number the segments of each file, but no one segment length fits the audio. "
            "Pass segment_seconds=, which is 1 if the numbers are seconds."
        )
    return seconds


def _check_coverage(numbers_by_file: Mapping[AudioFile, set[float]], seconds: float, table_name: str) -> None:
    """Warn if segments that end at the numbers lie past the end of a file, or cover only the start of each file."""
    durations = _sample_durations(numbers_by_file, _LENGTH_CHECK_FILE_COUNT)
    late_files = [file for file, duration in durations.items() if max(numbers_by_file[file]) - seconds > duration]
    early_files = [file for file, duration in durations.items() if max(numbers_by_file[file]) <= duration / 2]
    if late_files or (durations and len(early_files) == len(durations)):
        file = (late_files or early_files)[0]
        logger.warning(
            f"{table_name}: the last segment of {file.name} ends at {max(numbers_by_file[file]):g} s, but the file "
            f"lasts {durations[file]:g} s. If the ids count segments, pass their length as segment_seconds=."
        )


def _create_numbered_segments(
    files: Sequence[AudioFile], numbers: Sequence[float], segment_seconds: float | None, table_name: str
) -> list[Clip]:
    """Return the segments of ids `<stem>_<number>`, where the number is the end time or counts the segments."""
    numbers_by_file: dict[AudioFile, set[float]] = {}
    for file, number in zip(files, numbers, strict=True):
        numbers_by_file.setdefault(file, set()).add(number)
    step = infer_segment_seconds(set(numbers))
    is_zero_based = min(numbers) == 0
    if is_zero_based and step > 1:
        seconds = segment_seconds or step
        ends = [number + seconds for number in numbers]
        meaning = "is its start time"
    elif step in (0, 1) and (counted_seconds := _find_counted_length(numbers_by_file, segment_seconds, table_name)):
        seconds = counted_seconds
        ends = [(number + is_zero_based) * seconds for number in numbers]
        meaning = "counts the segments of its file"
    elif is_zero_based:
        raise ValueError(f"{table_name}: an id ends with _0, which is no end time. Add start and end columns.")
    else:
        seconds = segment_seconds or step
        ends = list(numbers)
        meaning = "is its end time"
        _check_coverage(numbers_by_file, seconds, table_name)
    logger.info(
        f"{table_name}: each row is a segment of {seconds:g} s, and the number in its id {meaning}. "
        "Pass segment_seconds= for another length."
    )
    return [create_segment(file, end, seconds) for file, end in zip(files, ends, strict=True)]


def resolve_files(resolver: RecordingResolver, names: Sequence[str]) -> list[AudioFile]:
    """Return the file of each name. Each distinct name is resolved once."""
    files_by_name = {name: resolver.resolve(name) for name in dict.fromkeys(names)}
    return [files_by_name[name] for name in names]


def create_clips_from_ids(
    resolver: RecordingResolver, ids: list[str], segment_seconds: float | None, table_name: str
) -> list[Clip]:
    """Return the clip of each id: a whole file, or a segment if every id is `<stem>_<number>` and none is a file."""
    if all(map(ROW_ID_PATTERN.fullmatch, ids)) and not resolver.matches_any(ids):
        stems = [clip_id.rpartition("_")[0] for clip_id in ids]
        if resolver.matches_any(stems):
            numbers = [float(clip_id.rpartition("_")[2]) for clip_id in ids]
            return _create_numbered_segments(resolve_files(resolver, stems), numbers, segment_seconds, table_name)
    return [Clip(resolver.resolve(clip_id)) for clip_id in ids]


def _are_sliding_windows(ranges_by_file: Iterable[list[tuple[float, float, int]]], targets: np.ndarray) -> bool:
    """Return whether the segments are windows of one length, each of which was labelled by itself."""
    lengths = set()
    has_regular_hop = False
    for ranges in ranges_by_file:
        lengths |= {round(end - start, _TIME_DECIMALS) for start, end, _ in ranges}
        hops = [round(second[0] - first[0], _TIME_DECIMALS) for first, second in pairwise(ranges)]
        has_regular_hop |= any(hop == next_hop and hop < min(lengths) for hop, next_hop in pairwise(hops))
    return len(lengths) == 1 and (has_regular_hop or not targets.any(axis=1).all())


def join_overlapping_labels(clips: Sequence[Clip], targets: np.ndarray, table_name: str) -> np.ndarray:
    """Return `targets` in which each segment also has the labels of the segments that overlap it."""
    ranges_by_file: dict[AudioFile, list[tuple[float, float, int]]] = {}
    for index, clip in enumerate(clips):
        ranges_by_file.setdefault(clip.file, []).append((clip.start, clip.end or math.inf, index))
    for ranges in ranges_by_file.values():
        ranges.sort()
    if _are_sliding_windows(ranges_by_file.values(), targets):
        return targets

    joined = targets.copy()
    for ranges in ranges_by_file.values():
        open_ranges: list[tuple[float, float, int]] = []
        for start, end, index in ranges:
            open_ranges = [other for other in open_ranges if other[1] > start]
            for other_start, other_end, other_index in open_ranges:
                shorter_seconds = min(end - start, other_end - other_start)
                if min(end, other_end) - start >= _MIN_OVERLAP_SHARE * shorter_seconds:
                    joined[index, targets[other_index] == 1] = 1
                    joined[other_index, targets[index] == 1] = 1
            open_ranges.append((start, end, index))
    changed_count = int(((joined == 1) & (targets != 1)).any(axis=1).sum())
    if changed_count:
        logger.info(
            f"{table_name}: the labels of overlapping segments are joined, for {format_count(changed_count, 'clip')}. "
            "Pass start_column= to read the rows as events."
        )
    return joined
