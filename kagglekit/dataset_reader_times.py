"""Find the time columns of a label table, and parse them into seconds."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ._messages import format_list, logger
from .dataset_reader_options import ReadOptions
from .tables import SAMPLE_ROW_COUNT, contains_targets, find_column, find_columns, parse_text_column, require_column
from .tables_files import normalize_column_name

# These names give segments. All other time columns give events.
_SEGMENT_START_NAMES = ("start", "start_time", "start_seconds")
_SEGMENT_END_NAMES = ("end", "end_time", "end_seconds")

_UNIT = r"(_?[(\[]?(?P<unit>s|secs?|seconds|ms|msec|milliseconds|samples?|frames?)[)\]]?)?"
_NAME_TEMPLATE = r"((event|segment|call|time)_?)?({words})(_?time)?" + _UNIT
_START_PATTERN = re.compile(_NAME_TEMPLATE.format(words="onset|start|begin|t_?min|t_?start"))
_END_PATTERN = re.compile(_NAME_TEMPLATE.format(words="offset|end|stop|t_?max|t_?end"))
_LENGTH_PATTERN = re.compile(_NAME_TEMPLATE.format(words="duration|length|dur|delta"))
_MILLISECONDS_PATTERN = re.compile(r".*[_(\[](ms|msec|milliseconds)[)\]]?")
_SAMPLE_UNITS = ("sample", "samples", "frame", "frames")
_MILLISECONDS_PER_SECOND = 1000
_TIME_DECIMALS = 9
_SECONDS_PER_DAY = 86_400
_MICROSECONDS_PER_DAY = _SECONDS_PER_DAY * 1_000_000
# Decimal times, and sample or frame times at rates such as 48,000 or 30 per second, are multiples of 1 / this.
_TICKS_PER_SECOND = 3e12
# The float64 rounding errors of a value under 1 that is converted to microseconds of a day, and to ticks.
_MICROSECOND_TOLERANCE = 1e-4
_TICK_TOLERANCE = 0.01
_MIN_RECORDING_SECONDS = 0.001

_TIME_PATTERN = re.compile(
    r"(?:(?:(?P<days>\d+) days?,? )?(?P<hours>\d+):(?P<minutes>\d+):)?"
    r"(?P<seconds>(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][+-]?\d\d?)?)"
)
_DATE_PATTERN = re.compile(r"\d+[-/.]\d+[-/.]\d+.*")
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2},\d{3}")
_CLASS_CELLS = {"0", "1", "0.0", "1.0", "true", "false", ""}
# Names of time columns that are also classes in keyword spotting.
_SPOKEN_COMMANDS = {"start", "begin", "stop"}


@dataclass(frozen=True)
class TimeColumns:
    """The columns of each row's start, and of its end or length. The rows are either events or segments."""

    start: str
    end: str
    has_events: bool


def _list_matching_columns(frame: pd.DataFrame, pattern: re.Pattern[str]) -> list[str]:
    """Return the columns whose name matches `pattern`, except those that count samples or hold dates."""
    columns = []
    for column in frame.columns.tolist():
        match = pattern.fullmatch(normalize_column_name(column))
        if match is None or match["unit"] in _SAMPLE_UNITS:
            continue
        if not any(map(_DATE_PATTERN.fullmatch, parse_text_column(frame[column].head(1)))):
            columns.append(column)
    return columns


def _are_class_columns(frame: pd.DataFrame, columns: Sequence[str]) -> bool:
    """Return whether `columns` are classes such as "start" and "stop", as opposed to times from 0 to 1 s."""
    cells_by_column = [parse_text_column(frame[name].head(SAMPLE_ROW_COUNT)) for name in columns]
    if any(cell.lower() not in _CLASS_CELLS for cells in cells_by_column for cell in cells):
        # Soft targets look like times, so the other columns must be targets too, as in a table from `predict`.
        are_commands = _SPOKEN_COMMANDS.issuperset(map(normalize_column_name, columns))
        return are_commands and all(contains_targets(frame[name]) for name in [*columns, *frame.columns[1:]])
    rows = [row for row in zip(*cells_by_column, strict=True) if any(row)]
    return any([_parse_seconds(cell) for cell in row] != [0, 1] for row in rows)


def _find_named_columns(frame: pd.DataFrame, options: ReadOptions, table_name: str) -> TimeColumns:
    """Return the event columns, of which the options name one or both."""
    starts = _list_matching_columns(frame, _START_PATTERN)
    ends = _list_matching_columns(frame, _END_PATTERN) or _list_matching_columns(frame, _LENGTH_PATTERN)
    if options.start_column:
        starts = [require_column(frame, options.start_column, table_name)]
    if options.end_column:
        ends = [require_column(frame, options.end_column, table_name)]
    ends = [column for column in ends if column not in starts] or _list_matching_columns(frame, _LENGTH_PATTERN)
    for parameter, columns in (("start_column", starts), ("end_column", ends)):
        if len(columns) != 1:
            raise ValueError(f"{table_name} needs {parameter}= too. Its columns are {format_list(frame.columns)}.")
    return TimeColumns(starts[0], ends[0], has_events=True)


def find_time_columns(frame: pd.DataFrame, options: ReadOptions, table_name: str) -> TimeColumns | None:
    """Return the time columns of `frame`, or None if it has none or the options disable them."""
    if options.start_column is False:
        return None
    if options.start_column or options.end_column:
        return _find_named_columns(frame, options, table_name)

    starts = _list_matching_columns(frame, _START_PATTERN)
    if not starts:
        return None
    ends = _list_matching_columns(frame, _END_PATTERN)
    # Of several pairs that all name segments, such as `start` and a clock's `start_time`, the plainest is used.
    has_event_names = len(find_columns(frame, _SEGMENT_START_NAMES + _SEGMENT_END_NAMES)) < len(starts + ends)
    if len(starts) > 1 and len(ends) > 1 and has_event_names:
        raise ValueError(
            f"{table_name} has several time columns: {format_list(starts + ends)}. "
            "Pass start_column= and end_column= for events, or start_column=False to ignore them all. "
            "For segments, keep only start and end."
        )
    segment_start = find_column(frame[starts], _SEGMENT_START_NAMES)
    segment_end = find_column(frame[ends], _SEGMENT_END_NAMES)
    ends = ends or _list_matching_columns(frame, _LENGTH_PATTERN)
    if not ends:
        return None
    if segment_start and segment_end:
        columns = TimeColumns(segment_start, segment_end, options.has_events)
    else:
        columns = TimeColumns(starts[0], ends[0], has_events=True)
    return None if _are_class_columns(frame, [columns.start, columns.end]) else columns


def list_unused_time_columns(frame: pd.DataFrame, options: ReadOptions, table_name: str) -> list[str]:
    """Return the columns of `frame` that have the name of a time, and warn unless the options disable times."""
    columns = []
    for name in frame.columns:
        key = normalize_column_name(name)
        is_time = _START_PATTERN.fullmatch(key) or _END_PATTERN.fullmatch(key)
        if is_time and not _are_class_columns(frame, [name]):
            columns.append(name)
    if options.start_column is False:
        return columns
    if columns:
        logger.warning(
            f"{table_name}: the times in {format_list(columns)} are ignored, so labels apply to whole clips. For "
            "events, pass start_column= and end_column= with columns in seconds. start_column=False confirms this."
        )
    return []


def _parse_seconds(text: str) -> float:
    """Parse seconds, hh:mm:ss or a timedelta's text. Anything else is NaN, such as 01:30: mm:ss or hh:mm."""
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    match = _TIME_PATTERN.fullmatch(text)
    if match is None:
        return math.nan
    days = int(match["days"] or 0)
    hours = int(match["hours"] or 0)
    minutes = int(match["minutes"] or 0)
    seconds = float(match["seconds"].replace(",", "."))
    return days * _SECONDS_PER_DAY + hours * 3600 + minutes * 60 + seconds


def _check_decimal_commas(time_texts: list[str], table_name: str) -> None:
    """Raise ValueError if a comma in `time_texts` could be a thousands separator, and none is a decimal comma."""
    texts_with_comma = [text for text in time_texts if "," in text]
    if texts_with_comma and all(_THOUSANDS_PATTERN.fullmatch(text) for text in texts_with_comma):
        raise ValueError(
            f"{table_name}: the comma in the time {texts_with_comma[0]!r} could be a decimal or a thousands separator. "
            "Write times with a decimal point and no thousands separator."
        )


def _are_integers(values: np.ndarray, tolerance: float) -> bool:
    return bool((np.abs(values - np.round(values)) < tolerance).all())


def _check_day_fractions(times: np.ndarray, columns: TimeColumns, table_name: str) -> None:
    """Raise ValueError if `times` are fractions of a day, which is how pandas writes a timedelta to a workbook.

    Such values are whole microseconds divided by 86,400, so their decimals recur in a way that those of seconds do not.
    """
    positive_times = times[times > 0]
    fractions = positive_times[positive_times < 1]
    if 2 * len(fractions) <= len(positive_times):
        return
    are_whole_microseconds = _are_integers(fractions * _MICROSECONDS_PER_DAY, _MICROSECOND_TOLERANCE)
    are_whole_ticks = _are_integers(fractions * _TICKS_PER_SECOND, _TICK_TOLERANCE)
    if (are_whole_microseconds and not are_whole_ticks) or positive_times.max() < _MIN_RECORDING_SECONDS:
        example = fractions.max()
        raise ValueError(
            f"{table_name}: the times in {columns.start!r} and {columns.end!r} are fractions of a day, as pandas "
            f"writes a timedelta to Excel: {example:.6g} stands for {example * _SECONDS_PER_DAY:.6g} s. "
            f"Multiply them by {_SECONDS_PER_DAY}, or write .dt.total_seconds() of each column instead."
        )


def _format_times(column: pd.Series) -> list[str]:
    if pd.api.types.is_timedelta64_dtype(column):
        column = column.dt.total_seconds()
    return parse_text_column(column)


def _convert_to_seconds(texts: list[str], column: str) -> np.ndarray:
    values_by_text = {text: _parse_seconds(text) for text in set(texts)}
    values = np.array([values_by_text[text] for text in texts], dtype=float)
    if _MILLISECONDS_PATTERN.fullmatch(normalize_column_name(column)):
        return values / _MILLISECONDS_PER_SECOND
    return values


def parse_time_ranges(frame: pd.DataFrame, columns: TimeColumns, names: Sequence[str], table_name: str) -> np.ndarray:
    """Return each row's start and end in seconds, shape (n_rows, 2). An event table may leave both empty: NaN."""
    start_texts = _format_times(frame[columns.start])
    end_texts = _format_times(frame[columns.end])
    _check_decimal_commas(start_texts + end_texts, table_name)
    starts = _convert_to_seconds(start_texts, columns.start)
    ends = _convert_to_seconds(end_texts, columns.end)
    _check_day_fractions(np.concatenate([starts, ends]), columns, table_name)
    if _LENGTH_PATTERN.fullmatch(normalize_column_name(columns.end)):
        ends = np.round(starts + ends, _TIME_DECIMALS)

    # An event may be a point in time. Comparisons with NaN are false.
    is_valid = starts <= ends if columns.has_events else starts < ends
    for row in np.flatnonzero(~is_valid).tolist():
        if columns.has_events and not start_texts[row] and not end_texts[row]:
            continue
        noun = "an event" if columns.has_events else "a segment"
        raise ValueError(
            f"{table_name}: {names[row]} has {noun} from {start_texts[row]!r} to {end_texts[row]!r}, in the columns "
            f"{columns.start!r} and {columns.end!r}. Times must be seconds or hh:mm:ss, with no unit or thousands "
            "separator, and with the start before the end. Pass start_column=False to ignore these columns."
        )
    return np.column_stack([starts, ends])
