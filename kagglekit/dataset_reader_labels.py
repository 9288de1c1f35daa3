"""Turn a label column, or one column per class, into class names and targets."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ._messages import format_count, format_list, logger
from .dataset import check_target_size
from .dataset_reader_options import ReadOptions
from .dataset_reader_separators import (
    LABEL_LIST_TYPES,
    NO_CLASS_LABEL,
    is_label_list,
    split_at_separator,
    split_compound_labels,
    split_labels,
)
from .tables import find_column, match_names, normalize_spelling, parse_numeric_columns, parse_text_column
from .tables_files import normalize_column_name

# Each distinct cell is parsed once.
type _LabelsByCell = dict[Hashable, list[str]]

# Characters that may also be part of a name. An event has one label as a rule, so there that includes commas.
_POSSIBLE_SEPARATORS = "| "
_POSSIBLE_EVENT_SEPARATORS = ";|, "
_PRESENCE_COLUMN_NAMES = ("present", "presence", "is_present")
_PRESENT_CELLS = {"1", "1.0", "true", "yes", "pos", "positive", "present"}
_ABSENT_CELLS = {"0", "0.0", "false", "no", "neg", "negative", "absent", "not_present"}


@dataclass(frozen=True)
class RowLabels:
    """The labels of a table. `primary` and `secondary` have one (row index, class index) pair per label."""

    classes: list[str]
    primary: np.ndarray
    secondary: np.ndarray

    def compute_targets(self, clip_indices: np.ndarray, secondary_target: float, table_name: str) -> np.ndarray:
        """Return the targets of each clip, given the clip index of each row. The labels of its rows are joined."""
        clip_count = int(clip_indices.max()) + 1
        check_target_size(clip_count, self.classes, table_name)
        targets = np.zeros((clip_count, len(self.classes)), "float32")
        # Primary labels are written last, so that they take precedence.
        for pairs, target in ((self.secondary, secondary_target), (self.primary, 1.0)):
            targets[clip_indices[pairs[:, 0]], pairs[:, 1]] = target
        return targets


def _list_hashable_cells(column: pd.Series) -> list[Hashable]:
    return [
        tuple(cell) if isinstance(cell, LABEL_LIST_TYPES) else text
        for cell, text in zip(column.tolist(), parse_text_column(column), strict=True)
    ]


def _split_cells(cells: Iterable[Hashable], options: ReadOptions, location: str) -> _LabelsByCell:
    """Return the labels of each distinct cell, split only where the cell by itself shows how."""
    separator = options.label_separator
    known_classes = frozenset(options.classes or ())
    try:
        if separator is None and not options.has_events:
            return {cell: split_labels(cell, known_classes) for cell in dict.fromkeys(cells)}
        return {cell: split_at_separator(cell, separator or False) for cell in dict.fromkeys(cells)}
    except ValueError as error:
        raise ValueError(f"{location}: {error}") from None


def _replace_labels(labels_by_cell: _LabelsByCell, replacements: Mapping[str, list[str]]) -> _LabelsByCell:
    return {
        cell: [new_label for label in labels for new_label in replacements.get(label, [label]) if new_label]
        for cell, labels in labels_by_cell.items()
    }


def _collect_labels(labels_by_cell: _LabelsByCell) -> set[str]:
    return {label for labels in labels_by_cell.values() for label in labels}


def _warn_about_unsplit_labels(labels: set[str], options: ReadOptions, table_name: str) -> None:
    compounds = sorted(label for label in labels if " " in label and labels.issuperset(label.split(" ")))
    if compounds and options.classes is None:
        logger.warning(
            f"{table_name}: {compounds[0]!r} is one class, although its words are classes too, because other cells "
            "use another separator. Pass label_separator= to settle this."
        )


def _count_rows(labels_by_cell: _LabelsByCell, cell_counts: Counter[Hashable]) -> Counter[str]:
    """Return the number of rows that have each label."""
    row_counts: Counter[str] = Counter()
    for cell, labels in labels_by_cell.items():
        for label in labels:
            row_counts[label] += cell_counts[cell]
    return row_counts


def _split_compounds(
    labels_by_cell: _LabelsByCell, cell_counts: Counter[Hashable], options: ReadOptions, table_name: str
) -> _LabelsByCell:
    """Split labels at each further separator that the table as a whole shows."""
    for separator in _POSSIBLE_EVENT_SEPARATORS if options.has_events else _POSSIBLE_SEPARATORS:
        has_other_separator = any(len(labels) > 1 or is_label_list(cell) for cell, labels in labels_by_cell.items())
        if separator == " " and has_other_separator:
            _warn_about_unsplit_labels(_collect_labels(labels_by_cell), options, table_name)
            continue
        compounds = split_compound_labels(
            _count_rows(labels_by_cell, cell_counts),
            separator,
            classes=options.classes,
            has_events=options.has_events,
            table_name=table_name,
        )
        if compounds:
            labels_by_cell = _replace_labels(labels_by_cell, compounds)
    return labels_by_cell


def _resolve_labels(
    labels_by_cell: _LabelsByCell, cell_counts: Counter[Hashable], options: ReadOptions, table_name: str
) -> _LabelsByCell:
    """Merge the spellings of each label, split compound labels, and remove the label that means no class."""
    normalized_labels = {label: normalize_spelling(label) for label in _collect_labels(labels_by_cell)}
    labels_by_cell = _replace_labels(labels_by_cell, {label: [key] for label, key in normalized_labels.items()})
    if options.label_separator is None:
        labels_by_cell = _split_compounds(labels_by_cell, cell_counts, options, table_name)

    # A class with only one spelling keeps it, because stored models and submissions use the table's names.
    spelling_counts = Counter(normalized_labels.values())
    replacements = {key: [label] for label, key in normalized_labels.items() if spelling_counts[key] == 1}
    for label in sorted(_collect_labels(labels_by_cell)):
        if label.casefold() == NO_CLASS_LABEL and not match_names([label], options.classes or []):
            logger.info(f"{table_name}: {label!r} means no class. List it in classes= to make it one.")
            replacements[label] = []
    return _replace_labels(labels_by_cell, replacements)


def _find_conflicts(keys: Mapping[str, str]) -> list[str]:
    """Return the labels that share their key with another label, ordered by key."""
    key_counts = Counter(keys.values())
    return sorted((label for label, key in keys.items() if key_counts[key] > 1), key=keys.__getitem__)


def _check_spellings(labels: Sequence[str], table_name: str) -> None:
    """Raise ValueError if `labels` differ only in case, and warn if they differ only in punctuation or width."""
    keys = {label: normalize_spelling(label).casefold() for label in labels}
    if conflicts := _find_conflicts(keys):
        raise ValueError(
            f"{table_name} has labels that differ only in case: {format_list(conflicts)}. "
            "Use one spelling per class, or pass classes= if they are different classes."
        )
    loose_keys = {label: normalize_column_name(key).rstrip(".") for label, key in keys.items()}
    if conflicts := _find_conflicts(loose_keys):
        logger.warning(f"{table_name}: these similar labels are separate classes: {format_list(map(repr, conflicts))}.")


def _read_secondary_cells(frame: pd.DataFrame, label_column: str, options: ReadOptions, name: str) -> list[Hashable]:
    """Return the cells of `secondary_labels`, in the names that `label_column` uses."""
    column = find_column(frame, ["secondary_labels"])
    if column is None or column == label_column:
        return []
    cells = _list_hashable_cells(frame[column])
    labels_by_cell = _split_cells(cells, options, f"{name}, column {column!r}")
    primary_column = find_column(frame, ["primary_label"])
    if primary_column is None or primary_column == label_column:
        return cells
    # Secondary labels use the names of `primary_label`, such as species codes instead of common names.
    names = dict(zip(parse_text_column(frame[primary_column]), parse_text_column(frame[label_column]), strict=True))
    if _collect_labels(labels_by_cell).isdisjoint(names):
        return cells
    return [tuple(names[label] for label in labels_by_cell[cell] if label in names) for cell in cells]


def _index_labels(cells: list[Hashable], labels_by_cell: _LabelsByCell, class_indices: Mapping[str, int]) -> np.ndarray:
    """Return a (row index, class index) pair for each label that is a class."""
    pairs = [
        (row, class_indices[label])
        for row, cell in enumerate(cells)
        for label in labels_by_cell[cell]
        if label in class_indices
    ]
    return np.array(pairs, dtype=int).reshape(-1, 2)


def _mark_absent_rows(frame: pd.DataFrame, label_column: str, table_name: str) -> np.ndarray:
    """Return a mask of the rows whose labels a column such as `present` denies, if it confirms those of other rows."""
    no_rows = np.zeros(len(frame), bool)
    column = find_column(frame, _PRESENCE_COLUMN_NAMES)
    if column is None or column == label_column:
        return no_rows
    cells = pd.Series(parse_text_column(frame[column]), dtype=object).map(normalize_column_name)
    is_absent = cells.isin(_ABSENT_CELLS).to_numpy()
    # A table that is passed as `absences` may have only absent rows.
    if not is_absent.any() or not cells.isin(_PRESENT_CELLS).any():
        return no_rows
    count = format_count(int(is_absent.sum()), "row")
    logger.info(f"{table_name}: column {column!r} marks the labels of {count} as absent, so they are negative.")
    return is_absent


def parse_label_column(frame: pd.DataFrame, column: str, options: ReadOptions, table_name: str) -> RowLabels:
    """Return the labels in `column` and in `secondary_labels`. Secondary labels outside `classes=` are ignored."""
    primary_cells = _list_hashable_cells(frame[column])
    secondary_cells = _read_secondary_cells(frame, column, options, table_name)
    cell_counts = Counter(primary_cells + secondary_cells)
    labels_by_cell = _split_cells(cell_counts, options, f"{table_name}, column {column!r}")
    labels_by_cell = _resolve_labels(labels_by_cell, cell_counts, options, table_name)
    all_labels = sorted(_collect_labels(labels_by_cell))

    classes = options.classes
    if classes is None:
        _check_spellings(all_labels, table_name)
        classes = all_labels
    class_indices = match_names(all_labels, classes)
    primary_labels = {label for cell in set(primary_cells) for label in labels_by_cell[cell]}
    unknown_labels = sorted(primary_labels - set(class_indices))
    if unknown_labels:
        raise ValueError(
            f"{table_name} has labels that are not in classes=: {format_list(unknown_labels)}. "
            "Add them, or read every class and call select(classes=...) on the Dataset."
        )
    primary = _index_labels(primary_cells, labels_by_cell, class_indices)
    is_absent = _mark_absent_rows(frame, column, table_name)
    return RowLabels(
        classes=classes,
        primary=primary[~is_absent[primary[:, 0]]],
        secondary=_index_labels(secondary_cells, labels_by_cell, class_indices),
    )


def _select_class_columns(columns: list[str], classes: list[str], table_name: str) -> list[str]:
    column_indices = match_names(classes, columns)
    missing_classes = [name for name in classes if name not in column_indices]
    if missing_classes:
        raise ValueError(f"{table_name} has no column for {format_list(missing_classes)}, listed in classes=.")
    return [columns[column_indices[name]] for name in classes]


def parse_class_columns(
    frame: pd.DataFrame, columns: list[str], options: ReadOptions, *, ids: list[str], table_name: str
) -> tuple[list[str], np.ndarray]:
    """Return the classes and each row's targets, for a table with one numeric column per class."""
    classes = options.classes
    if classes is None:
        classes = columns
        if len(set(map(normalize_spelling, columns))) < len(columns):
            raise ValueError(f"{table_name} has class columns that differ only in Unicode form or spaces. Merge them.")
    else:
        columns = _select_class_columns(columns, classes, table_name)
    check_target_size(len(frame), classes, table_name)
    if "" in classes:
        raise ValueError(f"{table_name} has a column with no header. Add its class name, or delete it.")

    hint = "Pass label_column= if one column contains the labels, or classes= to select the class columns."
    try:
        targets = parse_numeric_columns(frame, columns, ids, table_name)
    except ValueError as error:
        raise ValueError(f"{error} {hint}") from None
    is_out_of_range = (targets < 0) | (targets > 1)
    if is_out_of_range.any():
        row, column = np.argwhere(is_out_of_range)[0]
        raise ValueError(
            f"{table_name}: {targets[row, column]:g} in column {columns[column]!r}, row {ids[row]}, is not a target "
            f"from 0 to 1. {hint}"
        )

    if options.missing_targets == "negative":
        return classes, np.nan_to_num(targets).astype("float32")
    is_empty = frame[columns].to_numpy(dtype=object, na_value=None) == ""
    if is_empty.any() and options.missing_targets is None:
        if not (targets == 0).any():
            raise ValueError(
                f"{table_name} has empty cells and no zeros, so an empty cell could mean 'absent' or 'unknown'. "
                "Pass missing_targets='negative' for absent, or missing_targets='mask' for unknown."
            )
        logger.info(f"{table_name}: {is_empty.sum()} empty cells are masked: they are neither positive nor negative.")
    return classes, targets.astype("float32")
