"""Split recordings into fixed-length segments, with BirdCLEF's row ids: `<stem>_<end second>`."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from .audio_decoding import AudioHeader
from .audio_files import AudioFile, Clip, strip_audio_suffix

MIN_SEGMENT_SECONDS = 0.01
ROW_ID_PATTERN = re.compile(r"(?P<stem>.+)_(?P<end>\d+(?:\.\d+)?)")
_TIME_DECIMALS = 6
_MAX_COUNTED_DECIMALS = 3
_EXACT_DIVISION_TOLERANCE = 0.01
_MICROSECONDS_PER_SECOND = 1e6
_ROUNDING_TOLERANCE = 1e-9


def format_seconds(seconds: float) -> str:
    """Format a time to the microsecond, without trailing zeros.

    >>> format_seconds(5.0), format_seconds(0.1 * 3)
    ('5', '0.3')
    """
    return f"{seconds:.{_TIME_DECIMALS}f}".rstrip("0").rstrip(".")


def format_row_id(file_name: str, end_seconds: float) -> str:
    """Return the row id of the segment of `file_name` that ends at `end_seconds`."""
    return f"{strip_audio_suffix(file_name)}_{format_seconds(end_seconds)}"


def parse_row_ids(ids: Iterable[str]) -> list[tuple[str, float]] | None:
    """Return the file stem and end time of each id, or None if any id is not a segment's row id.

    >>> parse_row_ids(["BC_S05_20250227_10"])
    [('BC_S05_20250227', 10.0)]
    """
    segments = []
    for row_id in ids:
        match = ROW_ID_PATTERN.fullmatch(row_id)
        if match is None or float(match["end"]) == 0:
            return None
        segments.append((match["stem"], float(match["end"])))
    return segments


def infer_segment_seconds(end_times: Iterable[float]) -> float:
    """Return the longest segment length that divides all `end_times`, in seconds.

    >>> infer_segment_seconds([10, 15, 60])
    5.0
    """
    microseconds = [round(seconds * _MICROSECONDS_PER_SECOND) for seconds in end_times]
    return math.gcd(*microseconds) / _MICROSECONDS_PER_SECOND


def infer_counted_segment_seconds(
    recordings: Sequence[tuple[float, int]], candidate_seconds: float | None = None
) -> float | None:
    """Return the roundest segment length that gives most (duration, segment count) pairs their count, or None.

    With `candidate_seconds`, only that length is tried. A recording's remainder may have a segment or not.

    >>> infer_counted_segment_seconds([(60.02, 12), (57.0, 12)]), infer_counted_segment_seconds([(60, 12)], 1.0)
    (5.0, None)
    """
    duration_seconds, segment_count = max(recordings, key=lambda recording: recording[1])
    mean_seconds = duration_seconds / segment_count
    candidates = [round(mean_seconds, decimals) for decimals in range(_MAX_COUNTED_DECIMALS + 1)]
    half_seconds = round(2 * mean_seconds) / 2
    if math.isclose(half_seconds, mean_seconds, rel_tol=_EXACT_DIVISION_TOLERANCE):
        candidates.insert(0, half_seconds)  # 10 s in 4 segments is 2.5 s each, although 3 s gives 4 too.
    for seconds in filter(None, [candidate_seconds] if candidate_seconds else candidates):
        fitting_count = sum(abs(duration / seconds - count) < 1 for duration, count in recordings)
        if 2 * fitting_count > len(recordings):
            return float(seconds)
    return None


def count_segments(duration_seconds: float, segment_seconds: float, hop_seconds: float | None = None) -> int:
    """Return the segment count of a recording, at least 1. The last may overhang by half a segment or half a hop.

    >>> count_segments(62.4, 5), count_segments(62.5, 5), count_segments(1, 5)
    (12, 13, 1)
    """
    hop_seconds = hop_seconds or segment_seconds
    last_start_seconds = duration_seconds - segment_seconds + min(segment_seconds, hop_seconds) / 2
    return max(1, 1 + math.floor(last_start_seconds / hop_seconds + _ROUNDING_TOLERANCE))


def create_segment(file: AudioFile, end_seconds: float, segment_seconds: float) -> Clip:
    """Return the segment of `file` that ends at `end_seconds`."""
    start_seconds = max(0.0, end_seconds - segment_seconds)
    return Clip(file, round(start_seconds, _TIME_DECIMALS), round(end_seconds, _TIME_DECIMALS))


def split_recording(
    file: AudioFile, duration_seconds: float, segment_seconds: float, hop_seconds: float | None = None
) -> list[Clip]:
    """Return the segments of one recording in time order. They start `hop_seconds` apart, by default end to end."""
    segment_count = count_segments(duration_seconds, segment_seconds, hop_seconds)
    end_times = [segment_seconds + index * (hop_seconds or segment_seconds) for index in range(segment_count)]
    return [create_segment(file, end_seconds, segment_seconds) for end_seconds in end_times]


def split_recordings(
    files: Mapping[str, AudioFile],
    headers: Mapping[AudioFile, AudioHeader],
    segment_seconds: float,
    hop_seconds: float | None = None,
) -> dict[str, Clip]:
    """Return the segments of all files by row id. Files that are not in `headers` are skipped."""
    clips: dict[str, Clip] = {}
    for name, file in files.items():
        if file not in headers:
            continue
        for clip in split_recording(file, headers[file].duration_seconds, segment_seconds, hop_seconds):
            row_id = format_row_id(name, clip.end or 0)
            if row_id in clips:
                raise ValueError(
                    f"{clips[row_id].file.name} and {file.name} would get the same row ids. Rename one of them."
                )
            clips[row_id] = clip
    return clips


def select_readable_clips(
    clips_by_id: Mapping[str, Clip],
    headers: Mapping[AudioFile, AudioHeader],
    segment_seconds: float | None = None,
    hop_seconds: float | None = None,
) -> dict[str, Clip]:
    """Return the clips whose files are in `headers`. With `segment_seconds`, return their segments by row id."""
    if segment_seconds is None:
        return {clip_id: clip for clip_id, clip in clips_by_id.items() if clip.file in headers}
    if any(clip.end is not None for clip in clips_by_id.values()):
        raise ValueError(f"segment_seconds={segment_seconds:g} cannot split a Dataset of segments. Omit it.")
    files = {clip_id: clip.file for clip_id, clip in clips_by_id.items()}
    return split_recordings(files, headers, segment_seconds, hop_seconds)


def group_clips_into_batches(clips: Sequence[Clip], costs: Sequence[float], budget: float) -> list[list[int]]:
    """Return batches of indices into `clips`, whose `costs` sum to about `budget`.

    The segments of a long recording span several batches, unless it is a zip member: each would extract it again.
    """
    indices_by_file: dict[AudioFile, list[int]] = {}
    for index, clip in enumerate(clips):
        indices_by_file.setdefault(clip.file, []).append(index)

    batches: list[list[int]] = []
    batch_cost = 0.0
    for file, indices in indices_by_file.items():
        file_cost = sum(costs[index] for index in indices)
        indices.sort(key=lambda index: clips[index].start)
        for index in indices:
            if index == indices[0]:
                # An underfull batch is cheaper than a short file that is split across two.
                starts_batch = not batches or batch_cost >= budget or batch_cost + file_cost > budget
            else:
                starts_batch = batch_cost >= budget and not file.is_zipped
            if starts_batch:
                batches.append([])
                batch_cost = 0.0
            batches[-1].append(index)
            batch_cost += costs[index]
    return batches


def sample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` items, evenly spaced.

    >>> sample_evenly(range(10), 3)
    [0, 3, 6]
    """
    count = min(count, len(items))
    return [items[len(items) * index // count] for index in range(count)]
