"""Find and parse the columns of a table, match class names, and write CSV."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from . import limits
from ._messages import format_list, format_suggestion
from ._storage import PathLike
from ._validation import check_type
from .tables_files import format_cell, normalize_column_name, read_table_file

type Table = PathLike | pd.DataFrame

ID_COLUMN_NAMES = (
    "fname", "filename", "file_name", "audio_filename", "file", "filepath", "file_path", "path", "row_id",
    "recording_id", "clip_id", "id", "slice_file_name", "YTID",
)  # fmt: skip
# Rows that are inspected to tell what a column holds.
SAMPLE_ROW_COUNT = 200
_UNNAMED_COLUMN_NAMES = ("", "Unnamed: 0")
_NUMERIC_LITERALS = {"true": 1.0, "false": 0.0, "": np.nan}
_ZERO_WIDTH_PATTERN = re.compile("[\u200b\u2060\ufeff]")
_SPACE_PATTERN = re.compile("[ \u00a0\u2000-\u200a\u202f\u205f\u3000]+")


def describe_table(table: Table) -> str:
    """Return the name of `table` for the start of a message."""
    return "The table" if isinstance(table, pd.DataFrame) else str(table)


def _normalize_data_frame(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with stripped text column names. The levels of its index become the first columns."""
    if len(table) > limits.TABLE_ROWS:
        raise ValueError(f"The table has more than the limit of {limits.TABLE_ROWS:,} rows. Split it.")
    frame = table.reset_index(drop=True)
    frame.columns = pd.Index([str(name).strip() for name in table.columns.tolist()])
    index_columns: list[pd.Series] = []
    for level, name in enumerate(table.index.names):
        values = table.index.get_level_values(level)
        is_positional = name is None and pd.api.types.is_integer_dtype(values)
        if is_positional or name in table.columns:
            continue
        default_name = f"level_{level}" if index_columns else "id"
        index_columns.append(pd.Series(values, name=str(name or default_name)))
    return pd.concat([*index_columns, frame], axis=1) if index_columns else frame


def read_table(table: Table, id_column: str | None = None, *, expects_numbers: bool = False) -> pd.DataFrame:
    """Return a file or a DataFrame with unique text column names. `id_column` identifies a file's header line.

    With `expects_numbers`, the cells after a CSV file's id column may be floats instead of text, which is faster.
    """
    check_type("table", table, str | os.PathLike | pd.DataFrame, "a path or a DataFrame")
    if isinstance(table, pd.DataFrame):
        frame = table
    else:
        id_column_names = [id_column] if id_column else ID_COLUMN_NAMES
        frame = read_table_file(Path(table).expanduser(), id_column_names, expects_numbers=expects_numbers)
    frame = _normalize_data_frame(frame)

    if frame.shape[1] > 2 and frame.columns[0] in _UNNAMED_COLUMN_NAMES and find_column(frame, ID_COLUMN_NAMES):
        frame = frame.iloc[:, 1:]  # the positional index that DataFrame.to_csv writes by default
    duplicates = frame.columns[frame.columns.duplicated()]
    if len(duplicates):
        raise ValueError(f"{describe_table(table)} has several columns named {duplicates[0]!r}. Rename all but one.")
    return frame


def find_column(frame: pd.DataFrame, names: Iterable[str]) -> str | None:
    """Return the column that matches the earliest of `names`, ignoring case and word separators, or None."""
    return next(iter(find_columns(frame, names)), None)


def find_columns(frame: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """Return the column that matches each of `names`, where there is one. An exact match takes precedence."""
    columns = frame.columns.tolist()
    columns_by_key = {normalize_column_name(column): str(column) for column in reversed(columns)}
    matches = [name if name in columns else columns_by_key.get(normalize_column_name(name)) for name in names]
    return [column for column in dict.fromkeys(matches) if column is not None]


def require_column(frame: pd.DataFrame, name: str, table_name: str) -> str:
    """Return the column that matches `name`, or raise a ValueError that lists the columns."""
    column = find_column(frame, [name])
    if column is None:
        suggestion = format_suggestion(name, frame.columns)
        raise ValueError(f"{table_name} has no column {name!r}. It has {format_list(frame.columns)}.{suggestion}")
    return column


def contains_targets(column: pd.Series) -> bool:
    """Return whether `column` holds only numbers from 0 to 1 and empty cells, as the column of one class does."""
    # The sample rejects most columns without parsing all of their rows.
    for cells in (column.head(SAMPLE_ROW_COUNT), column):
        try:
            values = parse_numbers(cells.to_numpy())
        except ValueError:
            return False
        if ((values < 0) | (values > 1)).any():
            return False
    return True


def find_id_column(frame: pd.DataFrame) -> str:
    """Return the column that matches one of ID_COLUMN_NAMES and is not a class such as "file", or else the first."""
    for column in find_columns(frame, ID_COLUMN_NAMES):
        is_first = column == frame.columns[0]
        if is_first or frame.empty or not contains_targets(frame[column]):
            return column
    return str(frame.columns[0])


def parse_text_column(column: pd.Series) -> list[str]:
    """Return `column` as stripped text. A missing value becomes "", and the float 7.0 becomes "7"."""
    return [format_cell(cell) for cell in column.tolist()]


def _parse_number(cell: object) -> float:
    text = format_cell(cell).lower().replace(",", ".")
    return _NUMERIC_LITERALS[text] if text in _NUMERIC_LITERALS else float(text)


def _is_number(cell: object) -> bool:
    try:
        _parse_number(cell)
    except ValueError:
        return False
    return True


def parse_numbers(cells: np.ndarray) -> np.ndarray:
    """Return `cells` as float64, with NaN for empty ones, or raise ValueError. Decimal commas and TRUE are accepted."""
    try:
        return cells.astype("float64")
    except (TypeError, ValueError):
        return np.fromiter(map(_parse_number, cells.flat), "float64", cells.size).reshape(cells.shape)


def parse_numeric_columns(
    frame: pd.DataFrame, columns: Sequence[str], ids: Sequence[str], table_name: str
) -> np.ndarray:
    """Return `columns` as a matrix from `parse_numbers`, or raise a ValueError that names the first invalid cell."""
    cells = frame[list(columns)].to_numpy()
    try:
        return parse_numbers(cells)
    except ValueError:
        row, column = next(index for index, cell in np.ndenumerate(cells) if not _is_number(cell))
    text = format_cell(cells[row, column])
    raise ValueError(f"{table_name}: {text!r} in column {columns[column]!r}, row {ids[row]}, is not a number.")


def find_first_rows(ids: Sequence[str], values: Iterable[np.ndarray], table_name: str) -> np.ndarray:
    """Return the index of each id's first row. Raise ValueError if an id is empty or repeats with other `values`."""
    if "" in ids:
        row_number = list(ids).index("") + 1
        raise ValueError(f"{table_name}: row {row_number} below the header has no id. Add one, or delete the row.")
    id_codes, _ = pd.factorize(np.array(ids, dtype=object))
    _, first_rows = np.unique(id_codes, return_index=True)
    duplicate_rows = np.setdiff1d(np.arange(len(ids)), first_rows)
    if len(duplicate_rows) == 0:
        return first_rows

    original_rows = first_rows[id_codes[duplicate_rows]]
    for array in values:
        duplicates = array[duplicate_rows]
        originals = array[original_rows]
        is_equal = (duplicates == originals) | (pd.isna(duplicates) & pd.isna(originals))
        has_conflict = ~is_equal.reshape(len(duplicate_rows), -1).all(axis=1)
        if has_conflict.any():
            conflicting_ids = dict.fromkeys(ids[row] for row in duplicate_rows[has_conflict])
            raise ValueError(
                f"{table_name} lists {format_list(conflicting_ids)} more than once, with different values. "
                "Keep one row per id."
            )
    return first_rows


def read_scores(table: Table) -> pd.DataFrame:
    """Return a prediction table as finite numbers, ids x classes."""
    frame = read_table(table, expects_numbers=True)
    table_name = describe_table(table)
    id_column = find_id_column(frame)
    ids = parse_text_column(frame[id_column])
    classes = [name for name in frame.columns if name != id_column]
    if not classes or "" in classes:
        raise ValueError(
            f"{table_name} needs an id column and one named column per class. It has {format_list(frame.columns)}."
        )

    values = parse_numeric_columns(frame, classes, ids, table_name)
    is_finite = np.isfinite(values)
    if not is_finite.all():
        row, column = np.argwhere(~is_finite)[0]
        raise ValueError(
            f"{table_name} has an empty, NaN or infinite score in column {classes[column]!r}, row {ids[row]}."
        )
    scores = pd.DataFrame(values, index=pd.Index(ids, name=id_column), columns=classes)
    return scores.iloc[find_first_rows(ids, [values], table_name)]


def normalize_spelling(name: str) -> str:
    r"""Return `name` without invisible differences: in NFC, with plain single spaces and no zero-width characters.

    >>> normalize_spelling("Dog\u00a0bark\u200b")
    'Dog bark'
    """
    text = _ZERO_WIDTH_PATTERN.sub("", unicodedata.normalize("NFC", name))
    return _SPACE_PATTERN.sub(" ", text).strip()


def _normalize_class_name(name: str) -> str:
    """Remove the differences that other programs may introduce: case, Unicode form, underscores and integer format.

    >>> [_normalize_class_name(name) for name in ("Dog", "1139490.0", "1.13949E+06", "1 139 490")]
    ['dog', '1139490', '1139490', '1139490']
    """
    if re.fullmatch(r"\d+\.0+|\d\.\d+[eE]\+\d\d?", name):
        return f"{float(name):.0f}"
    if re.fullmatch(r"\d{1,3}([\s,]\d{3})+", name):
        return re.sub(r"\D", "", name)
    return normalize_spelling(name.replace("_", " ")).casefold()


def match_names(names: Iterable[str], known_names: Sequence[str]) -> Mapping[str, int]:
    """Return the index in `known_names` of each name that matches one: exactly, or else uniquely once normalized."""
    names = list(names)
    exact_indices = {name: index for index, name in enumerate(known_names)}
    candidates_by_key: dict[str, list[int]] = {}
    for name in set(known_names) - set(names):
        candidates_by_key.setdefault(_normalize_class_name(name), []).append(exact_indices[name])

    indices = {}
    for name in names:
        if name in exact_indices:
            indices[name] = exact_indices[name]
            continue
        candidates = candidates_by_key.get(_normalize_class_name(name), [])
        if len(candidates) == 1:
            indices[name] = candidates[0]
    return indices


def _quote_cell(value: object) -> str:
    text = str(value)
    if re.search(r'[,"\r\n]', text):
        return '"' + text.replace('"', '""') + '"'
    return text


def format_csv(table: pd.DataFrame, digits: int = 9, id_position: int = 0, header: bool = True) -> bytes:
    """Return a numeric table as CSV, several times faster than DataFrame.to_csv.

    Values have `digits` significant digits, and the index becomes the column at `id_position`.
    """
    lines = []
    if header:
        column_names = list(table.columns)
        column_names.insert(id_position, "id" if table.index.name is None else table.index.name)
        lines.append(",".join(map(_quote_cell, column_names)) + "\n")

    cell_formats = [f"%.{digits}g"] * table.shape[1]
    cell_formats.insert(id_position, "%s")
    row_format = ",".join(cell_formats) + "\n"
    for row_id, row in zip(table.index, table.to_numpy(), strict=True):
        cells = row.tolist()
        cells.insert(id_position, _quote_cell(row_id))
        lines.append(row_format % tuple(cells))
    return "".join(lines).encode()
