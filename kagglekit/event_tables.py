"""Read the event files of single recordings: Raven selection tables and Audacity label files."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from ._messages import format_list, logger
from .audio_files import decode_name, strip_audio_suffix
from .dataset_reader_columns import LABEL_COLUMN_NAMES, detect_event_label_column, list_file_name_columns
from .dataset_reader_options import ReadOptions
from .dataset_reader_times import TimeColumns, find_time_columns, parse_time_ranges
from .tables import ID_COLUMN_NAMES, find_column, find_columns, parse_text_column, read_table, require_column
from .tables_files import read_text

EVENT_FILE_COLUMNS = ("file", "onset", "offset", "label")

_HEAD_BYTES = 4096
_TIME = r"\d[\d.,]*(?:[eE][+-]?\d+)?"
_AUDACITY_LINE_PATTERN = re.compile(rf" *(?P<onset>{_TIME}) *\t *(?P<offset>{_TIME}) *(?:\t(?P<label>.*))?")
_AUDACITY_FREQUENCY_PREFIX = "\\\t"
_RAVEN_HEADER_PATTERN = re.compile(r"begin[ _-]time", re.IGNORECASE)
_RAVEN_FILE_COLUMN_NAMES = ("Begin File", "Begin Path")
_RAVEN_TEXT_COLUMN_NAMES = (
    *_RAVEN_FILE_COLUMN_NAMES, "View", "End File", "End Path", "Begin Date", "Begin Clock Time", "End Clock Time",
    "Begin Date Time",
)  # fmt: skip
# What annotation programs append to the name of the recording.
_FILE_NAME_SUFFIX_PATTERN = re.compile(
    r"(\.Table\.\d+)?(\.BirdNET)?(\.selections|\.selection\.table|\.results|\.labels)?\.\w+$", re.IGNORECASE
)
_TIME_DECIMALS = 9

# A spreadsheet runs a cell that starts with one of these as a formula, and a parser pairs a leading quote.
_FORMULA_PATTERN = re.compile(r"""'*\s*[=+\-@"]""")
_TEXT_PREFIX = "'"
# Raven and Audacity have no quoting, so each control character is written as its Unicode symbol, such as U+2409.
_CONTROL_SYMBOLS = {code: 0x2400 + code for code in range(0x20)}
_CONTROL_CHARACTERS = {symbol: code for code, symbol in _CONTROL_SYMBOLS.items()}
_OTHER_LINE_BREAKS = dict.fromkeys([0x85, 0x2028, 0x2029], ord(" "))


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would not show it as text.

    >>> escape_formula("=1+1"), escape_formula("owl")
    ("'=1+1", 'owl')
    """
    return _TEXT_PREFIX + text if _FORMULA_PATTERN.match(text) else text


def escape_field(text: str) -> str:
    """Return `text` as one field of a tab-separated line that has no quoting."""
    return escape_formula(text.translate(_CONTROL_SYMBOLS | _OTHER_LINE_BREAKS))


def unescape_field(cell: object) -> object:
    """Undo `escape_field` or `escape_formula`. A cell that is not text is returned as it is."""
    if not isinstance(cell, str):
        return cell
    if _FORMULA_PATTERN.match(cell):
        cell = cell.removeprefix(_TEXT_PREFIX)
    return cell if cell.isascii() else cell.translate(_CONTROL_CHARACTERS)


def _read_head(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace").strip()


def is_audacity_file(path: Path) -> bool:
    """Return whether `path` is an empty .txt file, or starts with two times and a label, separated by tabs."""
    if not path.is_file():
        return False
    lines = _read_head(path).splitlines()
    return bool(_AUDACITY_LINE_PATTERN.fullmatch(lines[0])) if lines else path.suffix.lower() == ".txt"


def find_event_files(directory: Path) -> dict[str, Path]:
    """Return the Raven and Audacity files under `directory` by relative path, with empty files if there are any."""
    paths = {}
    empty_paths = {}
    other_names = []
    for path in sorted(directory.rglob("*.txt", case_sensitive=False)):
        name = decode_name(path.relative_to(directory).as_posix())
        if not path.is_file() or re.search(r"(^|/)(\.|__MACOSX/)", name):
            continue
        head = _read_head(path)
        if not head:
            empty_paths[name] = path
        elif is_audacity_file(path) or _RAVEN_HEADER_PATTERN.search(head) or "selection" in path.name.lower():
            paths[name] = path
        else:
            other_names.append(name)
    if not paths:
        return {}
    if other_names:
        logger.warning(f"{directory}: ignoring {format_list(other_names)}, in neither Raven's nor Audacity's format.")
    return dict(sorted((paths | empty_paths).items()))


def _read_audacity_file(path: Path) -> pd.DataFrame:
    rows = []
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip() or line.startswith(_AUDACITY_FREQUENCY_PREFIX):
            continue
        match = _AUDACITY_LINE_PATTERN.fullmatch(line)
        if match is None:
            raise ValueError(
                f"{path}, line {line_number}: {line!r} is not an Audacity label. "
                "Write the start and end in seconds and then the label, separated by tabs."
            )
        rows.append((match["onset"], match["offset"], (match["label"] or "").strip()))
    return pd.DataFrame(rows, columns=["onset", "offset", "label"], dtype=object)


def is_recording_table(frame: pd.DataFrame, times: TimeColumns | None) -> bool:
    """Return whether `frame` is a Raven table, or has times but no column that could name recordings."""
    if find_column(frame, ["Begin Time (s)"]) and find_column(frame, ["Selection", *_RAVEN_FILE_COLUMN_NAMES]):
        return True
    if times is None or find_column(frame, ID_COLUMN_NAMES) or list_file_name_columns(frame):
        return False
    return frame.columns[0] in (times.start, times.end, "", *find_columns(frame, LABEL_COLUMN_NAMES))


def _find_recording_column(frame: pd.DataFrame, options: ReadOptions, table_name: str) -> str | None:
    if options.id_column:
        return require_column(frame, options.id_column, table_name)
    columns = find_columns(frame, _RAVEN_FILE_COLUMN_NAMES) + list_file_name_columns(frame)
    return next(iter(columns), None)


def _parse_event_times(frame: pd.DataFrame, times: TimeColumns, names: list[str], table_name: str) -> np.ndarray:
    """Return each row's onset and offset from the start of its own file."""
    ranges = parse_time_ranges(frame, TimeColumns(times.start, times.end, has_events=True), names, table_name)
    # In a table of several files, Raven counts Begin Time from the start of the first.
    offset_column = find_column(frame, ["File Offset (s)"])
    if offset_column is None or find_column(frame, _RAVEN_FILE_COLUMN_NAMES) is None:
        if len(set(names)) > 1 and find_column(frame, _RAVEN_FILE_COLUMN_NAMES):
            raise ValueError(
                f"{table_name} covers several files, so its times count from the start of the first. "
                "Export it from Raven with the measurement 'File Offset (s)'."
            )
        return ranges
    offsets = parse_time_ranges(frame, TimeColumns(offset_column, offset_column, has_events=True), names, table_name)
    return np.round(ranges - ranges[:, :1] + offsets, _TIME_DECIMALS)


def normalize_event_table(frame: pd.DataFrame, recording: str, options: ReadOptions, table_name: str) -> pd.DataFrame:
    """Return `frame` with EVENT_FILE_COLUMNS first. A recording with no events gets one row that is otherwise empty."""
    if frame.empty:
        return pd.DataFrame({"file": [recording], "onset": np.nan, "offset": np.nan, "label": ""})
    times = find_time_columns(frame, ReadOptions(), table_name) if options.start_column is False else None
    times = times or find_time_columns(frame, options, table_name)
    if times is None:
        raise ValueError(
            f"{table_name} has no time columns among {format_list(frame.columns)}. Pass start_column= and end_column=."
        )
    recording_column = _find_recording_column(frame, options, table_name)
    names = parse_text_column(frame[recording_column]) if recording_column else [recording] * len(frame)
    # Raven's Begin File lacks the directory that tells site1/0600.wav from site2/0600.wav.
    directory, _, stem = recording.rpartition("/")
    if directory:
        names = [f"{directory}/{name}" if strip_audio_suffix(name) == stem else name for name in names]
    ranges = _parse_event_times(frame, times, names, table_name)

    used_columns = [times.start, times.end, recording_column, *find_columns(frame, _RAVEN_TEXT_COLUMN_NAMES)]
    others = frame[[name for name in frame.columns if name not in used_columns]]
    if options.label_column:
        label_column = require_column(frame, options.label_column, table_name)
    else:
        label_column = detect_event_label_column(others, options.classes, table_name) or ""
    if label_column not in frame.columns:
        raise ValueError(
            f"{table_name} has no column of labels among {format_list(frame.columns)}. Pass label_column=."
        )
    events = pd.DataFrame({"file": names, "onset": ranges[:, 0], "offset": ranges[:, 1], "label": frame[label_column]})
    return pd.concat([events, others.drop(columns=list(EVENT_FILE_COLUMNS), errors="ignore")], axis=1)


def get_recording_name(file_name: str) -> str:
    """Return the name of the recording that the event file `file_name` annotates.

    >>> get_recording_name("site/dawn.Table.1.selections.txt"), get_recording_name("dawn.wav.txt")
    ('site/dawn', 'dawn.wav')
    """
    return _FILE_NAME_SUFFIX_PATTERN.sub("", file_name)


def read_event_files(paths: Mapping[str, Path], options: ReadOptions) -> pd.DataFrame:
    """Return the events of all `paths` as one table. Each key is a file name that names its recording."""
    tables = []
    for name, path in paths.items():
        if is_audacity_file(path):
            frame = _read_audacity_file(path)
            file_options = ReadOptions(label_column="label", start_column="onset", end_column="offset")
        else:
            frame = read_table(path)
            file_options = options
        tables.append(normalize_event_table(frame, get_recording_name(name), file_options, str(path)))
    return pd.concat(tables, ignore_index=True)
