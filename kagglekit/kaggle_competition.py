"""Describe a Kaggle competition: its time limits, and the audio clip behind each row of its sample submission."""

import json
import logging
import math
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from ._concurrency import DaemonThreadPool
from ._deadline import NO_DEADLINE, Deadline
from ._messages import format_list, logger
from ._storage import PathLike
from ._validation import check_seconds, resolve_path
from .audio_decoding import AudioHeader, read_header
from .audio_files import AudioError, AudioFile, AudioSource, Clip, ClipCollection, require_clips, strip_audio_suffix
from .audio_segments import (
    MIN_SEGMENT_SECONDS,
    ROW_ID_PATTERN,
    count_segments,
    create_segment,
    format_seconds,
    infer_counted_segment_seconds,
    infer_segment_seconds,
    sample_evenly,
)
from .dataset_reader_audio import SITE_PREFIX_PATTERN, RecordingResolver
from .kaggle_test_audio import (
    find_other_audio,
    find_test_audio,
    index_provided_audio,
)
from .mounts import SAMPLE_SUBMISSION_NAME
from .predictors import ReadTimeout
from .submission_layouts import FileLayout, LongLayout, SubmissionLayout
from .submission_sample import (
    Sample,
    list_alternative_kinds,
    list_missing_catch_all_labels,
    read_sample,
    resolve_layout,
)

# The share of a competition's time limit that Kaggle needs to start the notebook and save its output.
RESERVE_SHARE = 0.05
MIN_TIME_LIMIT_SECONDS = 10.0

# BirdCLEF's layout, assumed where neither the sample submission nor the audio implies another.
_DEFAULT_SEGMENT_SECONDS = 5.0
_DEFAULT_SEGMENT_COUNT = 12
_STUB_ROW_COUNT = 3
_MAX_MEASURED_RECORDINGS = 16
# BirdCLEF 2022 lists the classes that have rows in this file, and its stub shows only three of them.
_SCORED_CLASSES_NAME = "scored_birds.json"

# The timeouts of all stalled files overlap, so this is spent once, and can be long enough for a file that is only slow.
_HEADER_TIME_SHARE = 0.15
_MIN_HEADER_TIMEOUT_SECONDS = 1.5
_MAX_HEADER_TIMEOUT_SECONDS = 60.0
_HEADER_POLL_SECONDS = 0.02
_MAX_HEADER_THREAD_COUNT = 64

# BirdCLEF 2021's row `11_XYZ_5` belongs to `11_XYZ_20170701.ogg`.
_DATE_SUFFIX_PATTERN = re.compile(r"_(19|20)\d{6}$")
_ROW_ID_COLUMN_PATTERN = re.compile(r"row[\s_-]+id", re.IGNORECASE)
_BIRDCLEF_NAME_PATTERN = re.compile(r"birdclef\D*(?P<year>\d{4})")
_LATEST_BIRDCLEF_YEAR = 2026

_NVIDIA_DEVICE_PATH = Path("/dev/nvidiactl")
# Indices of the fields that follow the command name in /proc/<pid>/stat.
_STAT_PARENT_ID_INDEX = 1
_STAT_START_TICKS_INDEX = 19
# The launcher module is among a kernel's first arguments, as in `python -Xflag -m ipykernel_launcher`.
_LAUNCHER_ARGUMENT_COUNT = 4


@dataclass(frozen=True)
class CompetitionRules:
    """A competition's time limits in seconds, and the size of its hidden test set.

    `gpu_limit` is None if GPUs are not allowed. `file_seconds` is None if the test files differ in duration.
    """

    cpu_limit: float
    gpu_limit: float | None
    hidden_files: int
    file_seconds: float | None = None

    def get_time_limit(self) -> float:
        """Return the time limit for this machine, in seconds."""
        # Importing torch to detect a GPU would delay the first write of submission.csv.
        if self.gpu_limit and _NVIDIA_DEVICE_PATH.exists():
            return self.gpu_limit
        return self.cpu_limit


COMPETITION_RULES = {
    "freesound-audio-tagging-2019": CompetitionRules(cpu_limit=4 * 3600, gpu_limit=3600, hidden_files=3361),
    "birdclef-2023": CompetitionRules(cpu_limit=7200, gpu_limit=None, hidden_files=200, file_seconds=600),
    "birdclef-2024": CompetitionRules(cpu_limit=7200, gpu_limit=None, hidden_files=1100, file_seconds=240),
    "birdclef-2025": CompetitionRules(cpu_limit=5400, gpu_limit=None, hidden_files=700, file_seconds=60),
    "birdclef-2026": CompetitionRules(cpu_limit=5400, gpu_limit=None, hidden_files=700, file_seconds=60),
}


def find_competition_rules(name: str) -> CompetitionRules | None:
    """Return the rules of the competition `name`, if they are known. A later BirdCLEF inherits the latest rules.

    >>> find_competition_rules("birdclef-2031").cpu_limit, find_competition_rules("whales")
    (5400, None)
    """
    name = name.lower()
    match = _BIRDCLEF_NAME_PATTERN.fullmatch(name)
    if match and int(match["year"]) > _LATEST_BIRDCLEF_YEAR:
        name = f"birdclef-{_LATEST_BIRDCLEF_YEAR}"
    return COMPETITION_RULES.get(name)


def is_batch_run() -> bool:
    """Return whether Kaggle is running this notebook to save or score it."""
    return os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"


def get_notebook_age_seconds() -> float:
    """Return the age of the notebook kernel, which is this process or one of its ancestors.

    Outside a notebook, return the age of this process; without /proc, return 0.
    """
    ages_seconds = []
    process_id = os.getpid()
    while process_id:
        process_directory = Path(f"/proc/{process_id}")
        if not process_directory.exists():
            break
        # The command name, in parentheses, may itself contain spaces and parentheses.
        stat_fields = (process_directory / "stat").read_text().rpartition(")")[2].split()
        start_seconds = int(stat_fields[_STAT_START_TICKS_INDEX]) / os.sysconf("SC_CLK_TCK")
        ages_seconds.append(time.clock_gettime(time.CLOCK_BOOTTIME) - start_seconds)
        arguments = (process_directory / "cmdline").read_bytes().split(b"\0")
        if any(b"kernel_launcher" in argument for argument in arguments[:_LAUNCHER_ARGUMENT_COUNT]):
            return ages_seconds[-1]
        process_id = int(stat_fields[_STAT_PARENT_ID_INDEX])
    return ages_seconds[0] if ages_seconds else 0.0


def get_remaining_time_limit(rules: CompetitionRules | None, bundle_time_limit: float | None = None) -> float:
    """Return and log the seconds that `submit` has when it is called without a time limit, which may be infinity.

    In a Kaggle batch run, the limit of `bundle`, or else of `rules`, counts from the notebook's start.
    Anywhere else only the limit of `bundle` applies, and counts from now.
    """
    if bundle_time_limit == math.inf:
        logger.info("There is no time limit, as the bundle specifies.")
        return math.inf
    if bundle_time_limit is not None:
        limit_seconds = bundle_time_limit
    elif rules is not None and is_batch_run():
        limit_seconds = rules.get_time_limit()
    else:
        reason = "the competition's limit is not known" if rules is None else "this is not a Kaggle batch run"
        level = logging.WARNING if is_batch_run() else logging.INFO
        logger.log(level, f"There is no time limit, because {reason}. Pass time_limit= to set one.")
        return math.inf
    if not is_batch_run():
        logger.info(f"Time limit: the bundle's {limit_seconds:.0f} s.")
        return limit_seconds

    reserve_seconds = limit_seconds * RESERVE_SHARE
    elapsed_seconds = get_notebook_age_seconds()
    remaining_seconds = limit_seconds - reserve_seconds - elapsed_seconds
    if remaining_seconds <= 0:
        logger.warning(
            f"The competition's time limit of {limit_seconds:.0f} s has already expired, so every member runs in full."
        )
        return math.inf
    logger.info(
        f"Time limit: the competition's {limit_seconds:.0f} s, minus {elapsed_seconds:.0f} s elapsed "
        f"and a reserve of {reserve_seconds:.0f} s."
    )
    return remaining_seconds


@dataclass
class Competition:
    """The rows and columns that a submission must have.

    Attributes
    ----------
    sample : pathlib.Path
        The sample submission.
    columns : list of str
        Its columns in order, including `id_column`.
    id_column : str
        The column that holds the row ids.
    layout : FileLayout
        How scores become the file's cells.
    rows : dict
        The clip to score for each row id, in submission order. A long layout has several ids in the file per row id.
    metadata : pandas.DataFrame
        The sample's columns that hold neither ids nor answers, by the file's ids. They are copied to the submission.
    has_provided_audio : bool
        Whether the test audio comes from the argument `audio`, and not from `directory`.
    segment_seconds : float or None
        The duration of each row's segment, or None if each row is a whole file.
    is_stub : bool
        Whether the sample has segments of at most one recording, so that `rows` is derived from the test audio.
    headers, errors : dict
        The result of `read_headers` for each file that it has opened.
    """

    sample: Path
    columns: list[str]
    id_column: str
    layout: FileLayout
    rows: dict[str, Clip]
    metadata: pd.DataFrame = field(default_factory=pd.DataFrame)
    has_provided_audio: bool = False
    segment_seconds: float | None = None
    is_stub: bool = False
    headers: dict[AudioFile, AudioHeader] = field(default_factory=dict)
    errors: dict[AudioFile, AudioError] = field(default_factory=dict)

    @property
    def directory(self) -> Path:
        return self.sample.parent

    @property
    def classes(self) -> list[str]:
        """The columns of the scores that `layout` takes."""
        return self.layout.classes

    @property
    def answer_columns(self) -> list[str]:
        return [name for name in self.columns if name != self.id_column and name not in self.metadata]

    def read_headers(self, files: list[AudioFile], deadline: Deadline) -> None:
        """Add the unread `files` to `headers` or `errors`. Stop without an error at `deadline`.

        A file whose open or read blocks gets an error after a timeout.
        """
        unread = [file for file in dict.fromkeys(files) if file not in self.headers and file not in self.errors]
        if not unread:
            return
        headers, errors = read_headers_with_timeout(unread, deadline)
        self.headers |= headers
        self.errors |= errors

    def find_misplaced_audio(self) -> Path | None:
        """Return a directory or zip that may hold the test audio, if the sample is a stub and none was found."""
        if self.has_provided_audio or not self.is_stub:
            return None
        is_missing = all(clip.file.lookup_error for clip in self.rows.values())
        return find_other_audio(self.directory) if is_missing else None

    def check_audio(self) -> None:
        """Raise FileNotFoundError if most files are missing, which indicates a wrong path. A few are tolerated."""
        files = {clip.file for clip in self.rows.values()}
        missing_names = sorted(file.name for file in files if file.lookup_error)
        if not self.is_stub and len(missing_names) > len(files) / 2:
            location = "audio=" if self.has_provided_audio else f"the test* directory or zip in {self.directory}"
            raise FileNotFoundError(
                f"{len(missing_names)} of the {len(files)} files that {self.sample.name} lists are missing from "
                f"{location}: {format_list(missing_names)}. "
                "Check that competition= is the right directory, or pass the test audio as audio=."
            )


@dataclass(frozen=True)
class _SegmentNumbering:
    """The meaning of the number that ends a segment's id: a position or a time. A zero-based one marks the start."""

    segment_seconds: float
    is_position: bool
    is_zero_based: bool

    @property
    def unit_seconds(self) -> float:
        return self.segment_seconds if self.is_position else 1.0

    def compute_end_seconds(self, number: float) -> float:
        return number * self.unit_seconds + (self.segment_seconds if self.is_zero_based else 0.0)

    def format_number(self, segment: Clip) -> str:
        seconds = segment.start if self.is_zero_based else (segment.end or 0)
        return format_seconds(seconds / self.unit_seconds)

    def describe(self) -> str:
        if self.is_position:
            meaning = f"its position, from {0 if self.is_zero_based else 1}"
        else:
            meaning = "its start second" if self.is_zero_based else "its end second"
        return f"Each segment lasts {self.segment_seconds:g} s, and its id ends with {meaning}."


def read_headers_with_timeout(
    files: list[AudioFile], deadline: Deadline
) -> tuple[dict[AudioFile, AudioHeader], dict[AudioFile, AudioError]]:
    """Return the header or the error of each of the distinct `files`, except those not reached by `deadline`.

    One thread reads, because more would only contend for the GIL. Whenever every thread is blocked another one starts,
    so the timeouts of stalled files overlap instead of adding up, as they would in `map_with_watchdog`.
    """
    timeout_seconds = deadline.compute_timeout(
        _HEADER_TIME_SHARE, _MIN_HEADER_TIMEOUT_SECONDS, _MAX_HEADER_TIMEOUT_SECONDS
    )
    read_deadlines: dict[AudioFile, Deadline] = {}

    def read_timed_header(file: AudioFile) -> AudioHeader:
        read_deadlines[file] = Deadline.after(timeout_seconds)
        return read_header(file)

    stalled_files = set()
    thread_count = 1
    with DaemonThreadPool(thread_count) as pool:
        futures = {file: pool.submit(read_timed_header, file) for file in files}
        try:
            for file, future in futures.items():
                while not future.done() and not deadline.has_expired:
                    if read_deadlines.get(file, NO_DEADLINE).has_expired:
                        stalled_files.add(file)
                        break
                    started_count = len(read_deadlines)
                    wait([future], _HEADER_POLL_SECONDS)
                    is_blocked = not future.done() and started_count == len(read_deadlines) < len(files)
                    if is_blocked and thread_count - len(stalled_files) < _MAX_HEADER_THREAD_COUNT:
                        pool.add_worker()
                        thread_count += 1
        finally:
            for future in futures.values():
                future.cancel()

    headers = {}
    errors = {}
    for file, future in futures.items():
        if future.done() and not future.cancelled():
            try:
                headers[file] = future.result()
            except AudioError as error:
                errors[file] = error
            except Exception as error:  # One file must not stop the others, whatever its decoder raises.
                errors[file] = AudioError(f"cannot be read ({type(error).__name__}: {error})")
        elif file in stalled_files:
            errors[file] = ReadTimeout(f"timed out: its header was not read within {timeout_seconds:.3g} s")
    return headers, errors


def read_competition(
    path: PathLike,
    segment_seconds: float | None = None,
    deadline: Deadline = NO_DEADLINE,
    *,
    classes: Sequence[str] = (),
    layout: SubmissionLayout | None = None,
    audio: AudioSource | None = None,
) -> Competition:
    """Read a competition from `path`, which is its directory or its sample submission, for a model with `classes`.

    `segment_seconds`, `layout` and `audio` override what `path` implies. `deadline` limits the reading of headers.
    """
    sample = read_sample(_find_sample_submission(path), classes)
    file_layout = resolve_layout(sample, classes, layout)
    _log_layout(sample, file_layout, is_inferred=layout is None)
    competition = Competition(
        sample=sample.path,
        columns=sample.columns,
        id_column=sample.id_column,
        layout=file_layout,
        rows={},
        metadata=sample.metadata,
        has_provided_audio=audio is not None,
    )
    row_ids = sample.ids
    if isinstance(file_layout, LongLayout):
        row_ids = list(dict.fromkeys(row_id for row_id, _ in file_layout.cells.values()))
    if isinstance(audio, ClipCollection) and segment_seconds is None and set(row_ids) <= set(audio.ids):
        clips = require_clips(audio)
        competition.rows = {row_id: clips[row_id] for row_id in row_ids}
        return competition

    if audio is None:
        recordings = dict.fromkeys(recording for recording, _ in _parse_segment_ids(row_ids))
        resolver = find_test_audio(competition.directory, [*row_ids, *recordings])
    else:
        resolver = index_provided_audio(audio)
    _add_rows(competition, row_ids, resolver, segment_seconds=segment_seconds, deadline=deadline)
    if isinstance(file_layout, LongLayout) and competition.is_stub and resolver.files:
        scored_classes = dict.fromkeys([*file_layout.classes, *_read_scored_classes(competition.directory)])
        competition.layout = file_layout.with_rows(list(competition.rows), list(scored_classes))
    if competition.is_stub and not sample.metadata.empty:
        logger.warning(
            f"{sample.path.name} is a stub, so its columns {format_list(sample.metadata.columns)} stay empty in the "
            "rows that are derived from the audio. Pass a complete sample submission if the competition reads them."
        )
    return competition


def _log_layout(sample: Sample, layout: FileLayout, is_inferred: bool) -> None:
    alternatives = list_alternative_kinds(sample, layout) if is_inferred else []
    origin = f", inferred from {sample.path.name}" if is_inferred else ""
    message = f"Layout {layout.kind!r}{origin}: {layout.describe()}."
    if not sample.metadata.empty:
        message += f" The sample's other columns are copied: {format_list(sample.metadata.columns)}."
    if alternatives:
        arguments = " or ".join(f"layout={kind!r}" for kind in alternatives)
        logger.warning(f"{message} The sample also fits {arguments}; pass that if the competition expects it.")
    else:
        logger.info(message)
    if missing_labels := list_missing_catch_all_labels(sample, layout):
        logger.warning(
            f"{sample.path.name} has the answers {format_list(map(repr, missing_labels))}, which are never written "
            "because there is no such class. Train on a table with the competition's classes, such as 'unknown' for "
            "the words that it does not score."
        )


def _read_scored_classes(directory: Path) -> list[str]:
    path = directory / _SCORED_CLASSES_NAME
    return [str(name) for name in json.loads(path.read_bytes())] if path.is_file() else []


def _add_rows(
    competition: Competition,
    row_ids: list[str],
    resolver: RecordingResolver,
    *,
    segment_seconds: float | None,
    deadline: Deadline,
) -> None:
    """Set the rows of `competition`, which are whole files or segments, and the attributes that describe them."""
    # Cornell scores the recordings of one site whole, and those of the others in segments.
    site_ids = filter(SITE_PREFIX_PATTERN.match, row_ids)
    whole_ids = {row_id for row_id in site_ids if resolver.find_matches(row_id) or not _parse_segment_ids([row_id])}
    segment_ids = [row_id for row_id in row_ids if row_id not in whole_ids]
    segments = _parse_segment_ids(segment_ids)
    recordings = list(dict.fromkeys(recording for recording, _ in segments))

    # An id such as clip_5 is ambiguous. It names a whole file if that file exists, or if nothing suggests segments.
    has_row_id_column = any(_ROW_ID_COLUMN_PATTERN.fullmatch(name) for name in competition.columns)
    # Whole files are often numbered from 0, so for such ids the name of the column is not enough.
    has_segment_column = has_row_id_column and not (_is_zero_based(segments) and _are_positions(segments))
    expects_segments = segment_seconds or has_segment_column or any(map(resolver.find_matches, recordings))
    if not segments or not expects_segments or any(map(resolver.find_matches, segment_ids)):
        if segment_seconds is not None:
            raise ValueError(
                f"segment_seconds={segment_seconds!r} does not apply: "
                f"{competition.sample} has no rows named <file stem>_<end second>."
            )
        competition.rows = {row_id: Clip(resolver.resolve(row_id)) for row_id in row_ids}
        return

    files = {recording: resolver.resolve(recording) for recording in recordings}
    numbering = _infer_numbering(competition, segments, files, segment_seconds=segment_seconds, deadline=deadline)
    logger.info(numbering.describe())

    clips = {row_id: Clip(resolver.resolve(row_id)) for row_id in whole_ids}
    for row_id, (recording, number) in zip(segment_ids, segments, strict=True):
        clips[row_id] = create_segment(
            files[recording], numbering.compute_end_seconds(number), numbering.segment_seconds
        )
    competition.rows = {row_id: clips[row_id] for row_id in row_ids}
    competition.segment_seconds = numbering.segment_seconds
    competition.is_stub = len(recordings) == 1 and not whole_ids
    if not competition.is_stub or not resolver.files:
        return
    names = _create_recording_names(list(dict.fromkeys(resolver.files.values())))
    stub_file = files[recordings[0]]
    if stub_file in names and SITE_PREFIX_PATTERN.sub("", recordings[0]) == names[stub_file] != recordings[0]:
        competition.is_stub = False  # The file names do not tell the sites, so no other ids can be derived.
        return
    if SITE_PREFIX_PATTERN.match(recordings[0]) and not any(map(SITE_PREFIX_PATTERN.match, names.values())):
        logger.warning(
            f"The ids of {competition.sample.name} start with a site, which the file names lack, so the ids that are "
            "derived from the audio have none. Pass a complete sample submission if the competition expects sites."
        )
    competition.read_headers(list(names), deadline)
    if stub_file in names or not competition.layout.has_class_columns:
        names = _remove_omitted_dates(names, recordings[0])
    competition.rows = _create_rows_from_audio(competition, names, numbering)


def _parse_segment_ids(row_ids: Sequence[str]) -> list[tuple[str, float]]:
    """Return the recording and the number of each id, or an empty list if any id is not `<stem>_<number>`."""
    matches = list(filter(None, map(ROW_ID_PATTERN.fullmatch, row_ids)))
    return [(match["stem"], float(match["end"])) for match in matches] if len(matches) == len(row_ids) else []


def _is_zero_based(segments: list[tuple[str, float]]) -> bool:
    return any(number == 0 for _, number in segments)


def _are_positions(segments: list[tuple[str, float]]) -> bool:
    """Return whether each recording's numbers are consecutive integers, from 0 or from 1."""
    counts = Counter(recording for recording, _ in segments)
    first_number = 0 if _is_zero_based(segments) else 1
    return all(number.is_integer() and number - first_number < counts[recording] for recording, number in segments)


def _infer_numbering(
    competition: Competition,
    segments: list[tuple[str, float]],
    files: dict[str, AudioFile],
    *,
    segment_seconds: float | None,
    deadline: Deadline,
) -> _SegmentNumbering:
    """Return what the numbers of `segments` mean, or raise ValueError if their duration is ambiguous."""
    is_zero_based = _is_zero_based(segments)
    counted_seconds = None
    if _are_positions(segments):
        counted_seconds = _find_counted_segment_seconds(
            competition, segments, files, segment_seconds=segment_seconds, deadline=deadline
        )
        if is_zero_based and not competition.headers:
            if segment_seconds is None:
                raise ValueError(
                    f"The ids of {competition.sample} number the segments from 0, and the sample has no complete "
                    "recording whose audio would give their duration. Pass segment_seconds=."
                )
            counted_seconds = segment_seconds
    segment_seconds = counted_seconds or segment_seconds or _infer_sample_segment_seconds(segments)
    return _SegmentNumbering(
        segment_seconds=check_seconds("segment_seconds", segment_seconds, MIN_SEGMENT_SECONDS),
        is_position=counted_seconds is not None,
        is_zero_based=is_zero_based,
    )


def _find_counted_segment_seconds(
    competition: Competition,
    segments: list[tuple[str, float]],
    files: dict[str, AudioFile],
    *,
    segment_seconds: float | None,
    deadline: Deadline,
) -> float | None:
    """Return the segment duration if the consecutive numbers of `segments` are positions, or None for seconds."""
    counts = Counter(recording for recording, _ in segments)
    if segment_seconds is None and len(counts) == 1 and len(segments) <= _STUB_ROW_COUNT:
        return None  # A stub omits most segments of its recording, so their count says nothing.
    recordings = sample_evenly([name for name in counts if not files[name].lookup_error], _MAX_MEASURED_RECORDINGS)
    competition.read_headers([files[name] for name in recordings], deadline.with_share(0.5))
    headers = competition.headers
    measurements = [
        (headers[files[name]].duration_seconds, counts[name]) for name in recordings if files[name] in headers
    ]
    if not measurements or infer_counted_segment_seconds(measurements, 1.0):
        return None
    if segment_seconds is not None:
        return segment_seconds
    counted_seconds = infer_counted_segment_seconds(measurements)
    if counted_seconds is None:
        raise ValueError(
            f"The ids of {competition.sample} number each recording's segments, but no segment duration fits "
            f"the audio: {measurements[0][1]} rows for {measurements[0][0]:g} s, for example. Pass segment_seconds=."
        )
    return counted_seconds


def _find_sample_submission(competition: PathLike) -> Path:
    """Return the sample submission, given its own path or its directory."""
    path = resolve_path("competition", competition)
    if not path.is_file():
        path /= SAMPLE_SUBMISSION_NAME
    if not path.is_file():
        raise FileNotFoundError(
            f"competition={str(competition)!r} has no {SAMPLE_SUBMISSION_NAME}. "
            "Pass the competition directory, or the path of its sample submission."
        )
    return path


def _infer_sample_segment_seconds(segments: list[tuple[str, float]]) -> float:
    """Return the segment duration that these (recording, end time) pairs imply."""
    final_end_by_recording = dict(sorted(segments))
    # The final segment of a recording may be truncated, so its end time is used only if there are too few others.
    end_times = {end for recording, end in segments if end != final_end_by_recording[recording]}
    if len(end_times) <= 1:
        end_times = {end for _, end in segments}
    return infer_segment_seconds(end_times) or _DEFAULT_SEGMENT_SECONDS


def _create_rows_from_audio(
    competition: Competition, names: dict[AudioFile, str], numbering: _SegmentNumbering
) -> dict[str, Clip]:
    """Return a row for every segment of the files in `names`. Rows that the stub has for them keep their ids."""
    segment_seconds = numbering.segment_seconds
    segment_counts = {
        file: count_segments(header.duration_seconds, segment_seconds) for file, header in competition.headers.items()
    }
    # A file whose header was not read is assumed to have the most common duration.
    fallback_count = _DEFAULT_SEGMENT_COUNT
    if segment_counts:
        fallback_count = Counter(segment_counts.values()).most_common(1)[0][0]
    stub_ids = {clip: row_id for row_id, clip in competition.rows.items()}

    rows: dict[str, Clip] = {}
    for file, recording_name in names.items():
        segment_count = segment_counts.get(file, fallback_count)
        clips = {create_segment(file, (index + 1) * segment_seconds, segment_seconds) for index in range(segment_count)}
        clips.update(clip for clip in stub_ids if clip.file == file)
        for clip in sorted(clips, key=lambda clip: clip.end or 0):
            row_id = stub_ids.get(clip) or f"{recording_name}_{numbering.format_number(clip)}"
            rows[row_id] = clip
    return rows


def _create_recording_names(files: list[AudioFile]) -> dict[AudioFile, str]:
    """Return each file's shortest distinct name: its stem, else its path without the extension, else its path."""
    paths = {file: strip_audio_suffix(file.name) for file in files}
    stems = {file: path.rpartition("/")[2] for file, path in paths.items()}
    path_counts = Counter(paths.values())
    stem_counts = Counter(stems.values())
    names = {}
    for file in files:
        if stem_counts[stems[file]] == 1:
            names[file] = stems[file]
        elif path_counts[paths[file]] == 1:
            names[file] = paths[file]
        else:
            names[file] = file.name
    return names


def _remove_omitted_dates(names: dict[AudioFile, str], stub_recording: str) -> dict[AudioFile, str]:
    """Return `names` without their final dates, if that gives all of them as many fields as the stub's recording."""
    undated_names = {file: _DATE_SUFFIX_PATTERN.sub("", name) for file, name in names.items()}
    field_counts = {name.count("_") for name in [*undated_names.values(), stub_recording]}
    is_distinct = len(set(undated_names.values())) == len(names)
    return undated_names if is_distinct and len(field_counts) == 1 else names
