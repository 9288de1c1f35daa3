"""Read a CSV, Excel or Parquet file into a DataFrame, from its header on. CSV and Excel cells stay text."""

import csv
import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from . import limits
from ._messages import logger
from .audio_files import decode_name, has_audio_suffix

_EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30
_MAX_METADATA_COLUMNS = 100
_MAX_CACHED_NAMES = 4096
_LINE_PATTERN = re.compile(r".*\n|.+")
_DOS_END_OF_FILE = "\x1a"
_TOTALS_ROW_NAMES = ("total", "totals", "grand total")
_COMMENT_PREFIX = "#"
_DECIMAL_PATTERN = re.compile(r"\d+[.,]\d+")


@dataclass(frozen=True)
class _CsvLayout:
    header_line_index: int
    delimiter: str
    column_count: int


@lru_cache(maxsize=_MAX_CACHED_NAMES)
def normalize_column_name(name: str) -> str:
    """Return the form in which column names are compared: lower case, with underscores between words."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def format_cell(cell: object) -> str:
    """Return `cell` as stripped text. A missing value becomes "", and the float 7.0 becomes "7"."""
    if isinstance(cell, str):
        return decode_name(cell.strip())  # File names from `os.listdir` may hold surrogate escapes.
    if isinstance(cell, np.ndarray):
        return str(cell.tolist())
    if cell is None or cell is pd.NA or cell != cell:  # only NaN and NaT differ from themselves
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return decode_name(str(cell).strip())


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. Pass the path of a table, or a DataFrame.")
    if path.stat().st_size > limits.TABLE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {limits.TABLE_BYTES >> 30} GiB for a table. Split it.")


def read_text(path: Path) -> str:
    """Return the content of a UTF-8 file that is within the limits for a table."""
    _check_file(path)
    encoding_error = ValueError(f"{path} is not UTF-8 text. Save it again with that encoding (in Excel: 'CSV UTF-8').")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise encoding_error from None
    if "\0" in text:  # UTF-16 without a byte order mark can be valid UTF-8
        raise encoding_error
    if text.count("\n") > limits.TABLE_ROWS + _HEADER_SEARCH_LINES:
        raise ValueError(f"{path} has more than the limit of {limits.TABLE_ROWS:,} rows. Split it.")
    return text.rstrip(_DOS_END_OF_FILE)


def _is_data_row(cells: Sequence[str]) -> bool:
    """Return whether a cell is an audio file name or a decimal number, neither of which is usual in a header."""
    return any(has_audio_suffix(cell.strip()) or _DECIMAL_PATTERN.fullmatch(cell.strip()) for cell in cells)


def _is_comment_row(cells: Sequence[str]) -> bool:
    return cells[0].startswith(_COMMENT_PREFIX)


def _remove_comment_prefix(cells: Sequence[str]) -> list[str]:
    return [cells[0].lstrip(_COMMENT_PREFIX).strip(), *cells[1:]]


def _read_first_lines(text: str) -> list[str]:
    """Return the lines that may be the header: the leading comments, and a fixed number of other lines."""
    lines: list[str] = []
    comment_count = 0
    for match in _LINE_PATTERN.finditer(text):
        line = match[0]
        if line.startswith(_COMMENT_PREFIX) and comment_count == len(lines):
            comment_count += 1
        lines.append(line)
        if len(lines) == comment_count + _HEADER_SEARCH_LINES:
            break
    return lines


def _rank_headers(lines: Sequence[str], delimiter: str, id_names: set[str]) -> dict[_CsvLayout, tuple[int, ...]]:
    """Return a sort key for each line as the header. The best has several values, an id name and no empty cell."""
    all_rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
    value_counts = [len([cell for cell in row if cell.strip()]) for row in all_rows]
    rows = {index: row for index, row in enumerate(all_rows) if value_counts[index]}
    if not rows:
        return {}
    body_indices = [index for index, row in rows.items() if not _is_comment_row(row)] or list(rows)
    typical_width, _ = Counter(len(rows[index]) for index in body_indices).most_common(1)[0]
    max_value_count = max(value_counts[index] for index in body_indices)

    ranks: dict[_CsvLayout, tuple[int, ...]] = {}
    for (index, row), next_row in zip(rows.items(), [*rows.values(), [""]][1:], strict=True):
        names = map(normalize_column_name, _remove_comment_prefix(row))
        lacks_id_name = _is_data_row(row) or id_names.isdisjoint(names)
        # AudioSet and NumPy write the header as the last comment line.
        is_remark = _is_comment_row(row) and (_is_comment_row(next_row) or not _is_data_row(next_row))
        # One header cell may be empty: that of an index column.
        is_incomplete = len(row) != typical_width or value_counts[index] < max_value_count - 1
        rank = (value_counts[index] == 1, lacks_id_name, is_remark, is_incomplete, index, -len(row), ord(delimiter))
        ranks[_CsvLayout(index, delimiter, len(row))] = rank
    return ranks


def _detect_layout(lines: Sequence[str], id_column_names: Iterable[str], delimiters: str) -> _CsvLayout:
    """Find the delimiter and the header: the first line with an id column name, or else the first complete line."""
    id_names = {normalize_column_name(name) for name in id_column_names}
    ranks: dict[_CsvLayout, tuple[int, ...]] = {}
    # Every delimiter that is absent gives the same rows, so only the one that wins their tie is ranked.
    absent_delimiters = sorted(set(delimiters).difference(*lines))
    for delimiter in set(delimiters).difference(absent_delimiters[1:]):
        ranks |= _rank_headers(lines, delimiter, id_names)
    if not ranks:
        return _CsvLayout(header_line_index=0, delimiter=",", column_count=1)
    return min(ranks, key=lambda layout: ranks[layout])


def _check_column_count(layout: _CsvLayout, path: Path) -> None:
    if layout.column_count > limits.CLASSES + _MAX_METADATA_COLUMNS:
        raise ValueError(f"{path} has {layout.column_count:,} columns, above the limit of {limits.CLASSES:,} classes.")


def _parse_text_cells(text: str, layout: _CsvLayout) -> pd.DataFrame | None:
    """Return the stripped cells of CSV text from its header on, without blank rows and columns, or None if empty."""
    # Title lines are blanked instead of removed, so that parser errors report the correct line number.
    text = "\n" * layout.header_line_index + text.split("\n", layout.header_line_index)[-1]
    try:
        frame = pd.read_csv(
            io.StringIO(text), sep=layout.delimiter, header=None, dtype=object, na_filter=False, skipinitialspace=True
        )
    except pd.errors.EmptyDataError:
        return None
    cells = np.frompyfunc(str.strip, 1, 1)(frame.to_numpy())
    has_value = cells != ""
    if not has_value.any():
        return None
    cells = cells[has_value.any(axis=1)][:, has_value.any(axis=0)]
    header = cells[0]
    rows = cells[1:]
    is_repeated_header = (rows == header).all(axis=1)  # concatenated files repeat the header
    return pd.DataFrame(rows[~is_repeated_header], columns=_remove_comment_prefix(header), dtype=object)


def _parse_number_cells(text: str, layout: _CsvLayout, id_column_names: Iterable[str]) -> pd.DataFrame | None:
    """Return a table of unquoted ids followed by plain numbers, or None if it is any other table.

    This creates no string per number. NumPy rounds each correctly, which pandas' fast parser does not.
    """
    header_line, _, body = text.split("\n", layout.header_line_index)[-1].partition("\n")
    header = _remove_comment_prefix([name.strip() for name in header_line.split(layout.delimiter)])
    id_names = set(map(normalize_column_name, id_column_names))
    if '"' in text or "" in header or not body.strip() or id_names.intersection(map(normalize_column_name, header[1:])):
        return None
    row_dtype = np.dtype([("id", object), ("values", "float64", (len(header) - 1,))])
    try:
        rows = np.loadtxt(body.split("\n"), row_dtype, comments=None, delimiter=layout.delimiter, ndmin=1)
    except ValueError:
        return None
    ids = [row_id.strip() for row_id in rows["id"]]
    if header[0] in ids:  # The class names are numbers, and the header may be repeated.
        return None
    frame = pd.DataFrame(rows["values"], columns=header[1:])
    frame.insert(0, header[0], pd.Series(ids, dtype=object), allow_duplicates=True)
    return frame


def _parse_csv(
    text: str, path: Path, id_column_names: Sequence[str], *, delimiters: str, expects_numbers: bool = False
) -> pd.DataFrame:
    try:
        layout = _detect_layout(_read_first_lines(text), id_column_names, delimiters)
        _check_column_count(layout, path)
        frame = _parse_number_cells(text, layout, id_column_names) if expects_numbers else None
        if frame is None:
            frame = _parse_text_cells(text, layout)
    except (pd.errors.ParserError, csv.Error) as error:
        cause = str(error).split("error: ")[-1].strip()
        raise ValueError(f'{path} is not valid CSV: {cause}. Quote cells that contain commas: "a,b".') from None
    if frame is None:
        raise ValueError(f"{path} is empty. A table needs a header row and at least one row below it.")
    if len(frame) > 1 and (last_id := str(frame.iloc[-1, 0])).casefold().rstrip(":") in _TOTALS_ROW_NAMES:
        raise ValueError(
            f"{path} ends with a row of totals, {last_id!r}. Delete it, or add the extension if it is a file name."
        )
    return frame


def _has_id_name(sheet: pd.DataFrame, id_column_names: Iterable[str]) -> bool:
    cells = {normalize_column_name(str(cell)) for cell in sheet.head(_HEADER_SEARCH_LINES).to_numpy().ravel()}
    return not cells.isdisjoint(map(normalize_column_name, id_column_names))


def _convert_excel_to_csv(path: Path, id_column_names: Sequence[str]) -> str:
    """Return one sheet as CSV text: the first with an id column name, or else the first with a value."""
    try:
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    except (ValueError, KeyError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a readable workbook: {error} Save it again, or export it as CSV.") from None
    names = [name for name, sheet in sheets.items() if not sheet.empty]
    if not names:
        return ""
    names.sort(key=lambda name: not _has_id_name(sheets[name], id_column_names))
    if len(names) > 1:
        logger.warning(
            f"{path} has {len(names)} sheets, and only {names[0]!r} is read. "
            "For another, pass pandas.read_excel(path, sheet_name=...)."
        )
    return str(sheets[names[0]].map(format_cell).to_csv(header=False, index=False))


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None


def read_table_file(path: Path, id_column_names: Sequence[str], *, expects_numbers: bool = False) -> pd.DataFrame:
    """Return the table in `path`, whose extension gives the format. `id_column_names` identify the header line."""
    _check_file(path)
    suffix = path.suffix.lower()
    if suffix in _PARQUET_SUFFIXES:
        return _read_parquet(path)
    if suffix in _EXCEL_SUFFIXES:
        return _parse_csv(_convert_excel_to_csv(path, id_column_names), path, id_column_names, delimiters=",")
    return _parse_csv(read_text(path), path, id_column_names, delimiters=_DELIMITERS, expects_numbers=expects_numbers)
