"""Turn each kind of `table` argument into one label table, and find its id column and its audio."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import pandas as pd

from ._messages import format_count, format_list, logger
from ._storage import PathLike
from ._validation import check_type, resolve_path
from .audio_files import AudioSource, list_audio_files
from .dataset_reader_audio import RecordingResolver, create_file_resolver
from .dataset_reader_columns import list_file_name_columns, resolve_id_column
from .dataset_reader_directories import create_directory_table
from .dataset_reader_options import ReadOptions
from .dataset_reader_times import find_time_columns
from .event_tables import (
    find_event_files,
    get_recording_name,
    is_audacity_file,
    is_recording_table,
    normalize_event_table,
    read_event_files,
    unescape_field,
)
from .tables import Table, describe_table, parse_text_column, read_table

type LabelSource = Table | Sequence[PathLike]


@dataclass(frozen=True)
class LabelTable:
    """A table with its id column, its audio and the options that apply to it. `name` starts its messages."""

    frame: pd.DataFrame
    id_column: str
    resolver: RecordingResolver
    options: ReadOptions
    name: str


@dataclass(frozen=True)
class AudioSearch:
    """Where to look for audio: the argument `audio`, or the `resolver` of a table that was read before."""

    audio: AudioSource | None
    resolver: RecordingResolver | None = None

    def create_resolver(self, table: Table, names: list[str]) -> RecordingResolver:
        """Return the resolver for the ids `names` of `table`."""
        return self.resolver or create_file_resolver(table, self.audio, names)


def _match_recording(resolver: RecordingResolver, name: str) -> str:
    """Return the id of the recording `name`, whose directories may be those of its event file or of another machine."""
    for candidate in (name, PureWindowsPath(name).name):
        matches = resolver.find_matches(candidate)
        if len(matches) == 1:
            return matches[0].name if matches[0].name in resolver.files else candidate
    return name


def _create_event_table(
    frame: pd.DataFrame, table: Table, search: AudioSearch, options: ReadOptions, *, name: str
) -> LabelTable:
    """Return the result of `read_event_files`, with the names of the audio files as ids."""
    recordings = [str(unescape_field(cell)) for cell in frame["file"].tolist()]
    distinct_recordings = list(dict.fromkeys(recordings))
    base_names = [PureWindowsPath(recording).name for recording in distinct_recordings]
    resolver = search.create_resolver(table, distinct_recordings + base_names)
    ids = {recording: _match_recording(resolver, recording) for recording in distinct_recordings}
    if search.audio is not None and len(ids) == len(resolver.files) == 1 and not resolver.matches_any(ids.values()):
        ids = dict(zip(ids, resolver.files, strict=True))
        logger.info(f"{name} is taken to annotate {next(iter(resolver.files))}, the only audio file.")

    frame = frame.assign(file=[ids[recording] for recording in recordings])
    if options.start_column is not False:
        options = replace(options, start_column="onset", end_column="offset")
    return LabelTable(frame, "file", resolver, replace(options, label_column="label"), name)


def _load_file_list(paths: Sequence[PathLike], search: AudioSearch, options: ReadOptions) -> LabelTable:
    files = [resolve_path("Each item of table", path) for path in paths]
    if not files:
        raise ValueError("table is an empty list. Pass at least one Raven or Audacity file.")
    directory = Path(os.path.commonpath([path.parent for path in files]))
    frame = read_event_files({path.relative_to(directory).as_posix(): path for path in files}, options)
    return _load_event_directory(frame, directory, search, options)


def _load_event_directory(
    frame: pd.DataFrame, directory: Path, search: AudioSearch, options: ReadOptions
) -> LabelTable:
    if search.audio is None and search.resolver is None and (files := list_audio_files(directory)):
        search = AudioSearch(None, RecordingResolver(files, str(directory)))
    table = _create_event_table(frame, directory, search, options, name=str(directory))
    unannotated_names = sorted(set(table.resolver.files) - set(table.frame["file"]))
    if unannotated_names:
        logger.info(
            f"{directory} has no event file for {format_count(len(unannotated_names), 'recording')}: "
            f"{format_list(unannotated_names, 3)}. An empty file marks a recording that has no events."
        )
    return table


def _load_directory(path: Path, search: AudioSearch, options: ReadOptions) -> LabelTable:
    event_paths = find_event_files(path) if path.is_dir() else {}
    if event_paths:
        return _load_event_directory(read_event_files(event_paths, options), path, search, options)
    if options.has_events:
        frame = pd.DataFrame(columns=["file", "onset", "offset", "label"])
        return _create_event_table(frame, path, search, options, name=str(path))
    if search.audio is not None:
        raise ValueError(f"{path} has no Raven or Audacity files. For one directory per class, omit audio=.")
    files = list_audio_files(path, "table")
    frame = create_directory_table(path, files, options.classes)
    options = replace(options, label_column="label", label_separator=options.label_separator or False)
    return LabelTable(frame, "fname", RecordingResolver(files, str(path)), options, str(path))


def _select_id_column(frame: pd.DataFrame, table: Table, search: AudioSearch, options: ReadOptions) -> LabelTable:
    """Use the default id column, unless it matches no audio and a column of file names does."""
    name = describe_table(table)
    default_column = resolve_id_column(frame, options.id_column, name)
    other_columns = [] if options.id_column else list_file_name_columns(frame)
    tables = []
    for column in dict.fromkeys([default_column, *other_columns]):
        ids = parse_text_column(frame[column])
        tables.append(LabelTable(frame, column, search.create_resolver(table, ids), options, name))
        if set(other_columns) <= {default_column}:
            break
        if tables[-1].resolver.has_audio_for(ids):
            if column != default_column:
                logger.info(f"{name}: column {column!r} gives the ids, because {default_column!r} matches no audio.")
            return tables[-1]
    return tables[0]


def load_label_table(table: LabelSource, search: AudioSearch, options: ReadOptions) -> LabelTable:
    """Return a DataFrame, a table file, a directory, a zip archive or a list of event files as one table."""
    expected_types = str | os.PathLike | pd.DataFrame | list | tuple
    check_type("table", table, expected_types, "a path, a DataFrame or a list of Raven or Audacity files")
    if not isinstance(table, str | os.PathLike | pd.DataFrame):
        return _load_file_list(table, search, options)

    recording = ""
    if not isinstance(table, pd.DataFrame):
        path = resolve_path("table", table)
        recording = get_recording_name(path.name)
        if path.is_dir() or (path.suffix.lower() == ".zip" and path.is_file()):
            return _load_directory(path, search, options)
        if is_audacity_file(path):
            frame = read_event_files({path.name: path}, options)
            return _create_event_table(frame, table, search, options, name=str(table))

    name = describe_table(table)
    frame = read_table(table, options.id_column)
    times = None if options.id_column else find_time_columns(frame, options, name)
    if is_recording_table(frame, times):
        frame = normalize_event_table(frame, recording, options, name)
        return _create_event_table(frame, table, search, options, name=name)
    return _select_id_column(frame, table, search, options)
