"""Decide which column of a label table holds the ids, the labels, the groups, the folds and the weights."""

import re
from dataclasses import dataclass

import pandas as pd

from ._messages import format_list, logger
from .audio_files import has_audio_suffix
from .dataset_reader_folds import GROUP_COLUMN_NAMES, INFERRED_FOLD_COLUMN_NAMES
from .dataset_reader_options import ReadOptions
from .dataset_reader_times import TimeColumns, list_unused_time_columns
from .tables import (
    ID_COLUMN_NAMES,
    SAMPLE_ROW_COUNT,
    contains_targets,
    find_column,
    find_columns,
    find_id_column,
    parse_numbers,
    parse_numeric_columns,
    parse_text_column,
    require_column,
)

_PRIMARY_LABEL_COLUMN_NAMES = ("labels", "label", "primary_label")
# These names could also be class names, in a table that has one column per class.
_OTHER_LABEL_COLUMN_NAMES = (
    "tags", "category", "class", "classes", "species", "target", "birds", "positive_labels", "event_label",
    "class_name", "annotation", "species_code", "species_id", "common_name", "scientific_name",
)  # fmt: skip
LABEL_COLUMN_NAMES = _PRIMARY_LABEL_COLUMN_NAMES + _OTHER_LABEL_COLUMN_NAMES
# Numbers that describe an event, and are not the targets of a class.
_EVENT_SCORE_COLUMN_NAMES = ("score", "confidence", "probability", "channel", "selection")
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d*)?(e[+-]?\d+)?")
_TIME_PATTERN = re.compile(r"\d{1,5}[.,]\d+")
_VECTOR_SEPARATOR_PATTERN = re.compile(r"[\s,;|()\[\]]+")


@dataclass(frozen=True)
class ColumnRoles:
    """The column of each role. `classes` has one column per class, and is empty if there is a `label` column.

    `metadata` are the columns that no keyword names, but that have the usual name of a group or fold column.
    """

    label: str | None
    classes: list[str]
    group: str | None
    fold: str | None
    weight: str | None
    metadata: list[str]


def resolve_id_column(frame: pd.DataFrame, id_column: str | None, table_name: str) -> str:
    """Return the column that `id_column` names, or else the default one."""
    column = require_column(frame, id_column, table_name) if id_column else find_id_column(frame)
    if has_audio_suffix(column):
        raise ValueError(f"{table_name} has no header: it starts with {column}. Add a first row such as fname,labels.")
    has_id_name = id_column or find_column(frame, ID_COLUMN_NAMES)
    if not has_id_name and any(map(_TIME_PATTERN.fullmatch, frame.columns[:2])):
        raise ValueError(
            f"{table_name} has no header: it starts with {format_list(frame.columns, 3)}. Add a first row such as "
            "onset,offset,label. In an Audacity file, each line must be two times and a label, separated by tabs."
        )
    return column


def list_file_name_columns(frame: pd.DataFrame) -> list[str]:
    """Return the columns whose first cell is the name of an audio file."""
    if frame.empty:
        return []
    cells = parse_text_column(frame.iloc[0])
    return [name for name, cell in zip(frame.columns, cells, strict=True) if has_audio_suffix(cell)]


def _contains_vectors(column: pd.Series) -> bool:
    """Return whether each cell is a vector of targets or features, as opposed to a list of numbered classes."""
    texts = parse_text_column(column.head(SAMPLE_ROW_COUNT))
    vectors = [_VECTOR_SEPARATOR_PATTERN.sub(" ", text).split() for text in texts if text]
    lengths = {len(vector) for vector in vectors}
    items = {item for vector in vectors for item in vector}
    if len(lengths) != 1 or max(lengths) < 2 or not all(map(_NUMBER_PATTERN.fullmatch, items)):
        return False
    return any(not item.isdigit() for item in items) or items <= {"0", "1"}


def _contains_numbers(column: pd.Series) -> bool:
    try:
        parse_numbers(column.to_numpy())
    except ValueError:
        return False
    return True


def _is_class_column(frame: pd.DataFrame, column: str, classes: list[str] | None, table_name: str) -> bool:
    """Return whether `column`, which has the usual name of a label column, holds the targets of one class instead."""
    if not contains_targets(frame[column]):
        return False
    if frame.shape[1] == 1:  # 0 and 1 are two classes, unless they mark the presence of birds.
        targets = parse_numeric_columns(frame, [column], [""] * len(frame), table_name)
        return column.casefold() == "birds" or bool(((targets > 0) & (targets < 1)).any())
    if column.casefold() not in _PRIMARY_LABEL_COLUMN_NAMES:
        return True
    if not all(contains_targets(frame[name]) for name in frame.columns):
        return False
    if classes is None:
        raise ValueError(
            f"{table_name}: column {column!r} holds numbers from 0 to 1, like the other columns, so it could be the "
            f"labels or one class. Pass label_column={column!r}, or classes= with the class columns."
        )
    return set(classes) <= set(frame.columns)


def detect_label_column(frame: pd.DataFrame, classes: list[str] | None, table_name: str) -> str | None:
    """Return the column of `frame` that contains labels, or None if each column contains the targets of one class."""
    candidates = find_columns(frame, LABEL_COLUMN_NAMES)
    if frame.shape[1] == 1 and not _contains_numbers(frame.iloc[:, 0]):
        candidates = list(frame.columns)
    vector_columns = [name for name in candidates if _contains_vectors(frame[name])]
    for column in candidates:
        if column not in vector_columns and not _is_class_column(frame, column, classes, table_name):
            return column
    if vector_columns and classes is None:
        raise ValueError(
            f"{table_name}: column {vector_columns[0]!r} holds vectors of numbers, not class names. Pass label_column= "
            "with the column of labels, or classes= with the class columns."
        )
    return None


def detect_event_label_column(frame: pd.DataFrame, classes: list[str] | None, table_name: str) -> str | None:
    """Like `detect_label_column`, for an event table. Its other columns are often measurements."""
    frame = frame.drop(columns=find_columns(frame, _EVENT_SCORE_COLUMN_NAMES))
    if frame.shape[1] > 1 and all(contains_targets(frame[name]) for name in frame.columns):
        return detect_label_column(frame, classes, table_name)
    candidates = find_columns(frame, LABEL_COLUMN_NAMES)
    candidates = [name for name in candidates if any(parse_text_column(frame[name].dropna()))] or candidates
    candidates = candidates or [name for name in frame.columns if not _contains_numbers(frame[name])]
    candidates = [name for name in candidates if not _contains_vectors(frame[name])]
    if len(candidates) == 1 or find_column(frame[candidates], LABEL_COLUMN_NAMES):
        return candidates[0]
    if classes is not None and set(classes) <= set(frame.columns):
        return None
    raise ValueError(
        f"{table_name}: it is unclear which column holds the labels of the events. "
        f"Pass label_column=, or add such a column. The candidates are: {format_list(frame.columns) or 'none'}."
    )


def _find_metadata_columns(frame: pd.DataFrame, options: ReadOptions, table_name: str) -> list[str]:
    """Return the columns that have the usual name of a group or fold column, and hold no labels or targets."""
    group_columns = find_columns(frame, GROUP_COLUMN_NAMES)
    candidates = find_columns(frame, INFERRED_FOLD_COLUMN_NAMES) + group_columns
    if options.label_column:
        return candidates
    if not candidates or len(candidates) == frame.shape[1]:
        return []
    if detect_label_column(frame.drop(columns=candidates), options.classes, table_name):
        return candidates
    if options.classes is not None:
        return [name for name in candidates if name not in options.classes]
    return [name for name in candidates if name not in group_columns or not contains_targets(frame[name])]


def assign_column_roles(
    frame: pd.DataFrame, options: ReadOptions, *, id_column: str, times: TimeColumns | None, table_name: str
) -> ColumnRoles:
    """Return the columns that the options name, and detect the others."""

    def find_named_column(name: str | bool | None) -> str | None:
        return require_column(frame, name, table_name) if isinstance(name, str) and name else None

    label = find_named_column(options.label_column)
    group = find_named_column(options.group_column)
    weight = find_named_column(options.weight_column)
    fold = find_named_column(options.fold_column) or find_column(frame, ["fold"])
    reserved_columns = {id_column, label, group, weight, fold}
    remaining = frame[[name for name in frame.columns if name not in reserved_columns]]
    time_columns = [times.start, times.end] if times else list_unused_time_columns(remaining, options, table_name)
    remaining = remaining.drop(columns=time_columns, errors="ignore")
    metadata = _find_metadata_columns(remaining, options, table_name)
    remaining = remaining.drop(columns=metadata)

    has_events = times is not None and times.has_events
    if label is None:
        detect = detect_event_label_column if has_events else detect_label_column
        label = detect(remaining, options.classes, table_name)
        if label and len(find_columns(remaining, LABEL_COLUMN_NAMES)) > 1:
            logger.info(f"{table_name}: column {label!r} gives the labels. Pass label_column= for another.")
    if has_events:
        remaining = remaining.drop(columns=find_columns(remaining, _EVENT_SCORE_COLUMN_NAMES))
    class_columns = [] if label else list(remaining.columns)
    return ColumnRoles(label=label, classes=class_columns, group=group, fold=fold, weight=weight, metadata=metadata)
