"""The layouts of a submission file: how scores, ids x classes, become its answers and its cells."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from ._validation import check_choice, check_count, check_type

LAYOUT_KINDS = ("probabilities", "one_class", "top_k", "threshold", "long_probability", "long_boolean")
# The kinds that each option of a SubmissionLayout applies to.
_KINDS_BY_OPTION = {
    "top_k": ("top_k",),
    "threshold": ("threshold", "long_boolean"),
    "none_label": ("threshold",),
    "separator": ("top_k", "threshold"),
}


@dataclass(frozen=True)
class SubmissionLayout:
    """What a competition expects in its submission, where the sample does not show it.

    Pass it as `layout=` to `submit`, `write_submission` or `bundle`. If no option is needed, pass `kind` by itself.
    An option that is None is inferred from the sample.

    Parameters
    ----------
    kind : {"probabilities", "one_class", "top_k", "threshold", "long_probability", "long_boolean"}
        One column of probabilities per class; one column with the best class, the best `top_k` classes, or the classes
        that reach their threshold; or one row per id and class, with a probability or a boolean.
    top_k : int, optional
        The number of classes per row. It is 3 if the sample has one.
    threshold : float, optional
        The lowest score that counts as present, for "threshold" and "long_boolean". By default it comes from the model.
    none_label : str, optional
        The answer for a row in which no class reaches its threshold, such as "nocall". If the sample has none either,
        such a row gets its best class.
    separator : str, optional
        The text between the classes of one row.

    Examples
    --------
    >>> SubmissionLayout("threshold", threshold=0.3, none_label="nocall").kind
    'threshold'
    """

    kind: str
    top_k: int | None = None
    threshold: float | None = None
    none_label: str | None = None
    separator: str | None = None

    def __post_init__(self) -> None:
        check_choice("layout", self.kind, LAYOUT_KINDS)
        for option, kinds in _KINDS_BY_OPTION.items():
            value = getattr(self, option)
            if value is not None and self.kind not in kinds:
                raise ValueError(f"{option}={value!r} applies to the layout {' or '.join(kinds)}, not {self.kind}.")
        check_count("top_k", self.top_k, allow_none=True)
        check_type("threshold", self.threshold, numbers.Real | None, "a number")
        if self.threshold is not None and not 0 < self.threshold < math.inf:
            raise ValueError(f"threshold={self.threshold!r} must be a finite score above 0.")
        check_type("none_label", self.none_label, str | None, "a string")
        check_type("separator", self.separator, str | None, "a string")
        if self.separator == "":
            raise ValueError("separator='' would join the class names. Pass a character such as ' '.")


type LayoutSource = str | SubmissionLayout | None


def parse_layout(layout: LayoutSource) -> SubmissionLayout | None:
    """Validate the argument `layout`, and convert the name of a kind."""
    check_type("layout", layout, str | SubmissionLayout | None, "the name of a layout or a SubmissionLayout")
    return SubmissionLayout(layout) if isinstance(layout, str) else layout


@dataclass(frozen=True, kw_only=True)
class FileLayout(ABC):
    """A layout whose options are all resolved. `classes` are the columns of the scores that it takes.

    Scores become *answers*, which have the same rows, and answers become the *file table*, which is what is written.
    """

    kind: str
    classes: list[str]
    # Whether the answers have one column per class.
    has_class_columns: ClassVar[bool] = True

    @property
    def uses_thresholds(self) -> bool:
        return self.kind in _KINDS_BY_OPTION["threshold"]

    @property
    def has_text_cells(self) -> bool:
        return self.kind not in ("probabilities", "long_probability")

    @abstractmethod
    def describe(self) -> str:
        """Return the layout in words, for the log."""

    def compute_answers(self, scores: pd.DataFrame, thresholds: np.ndarray | float) -> pd.DataFrame:
        """Return the answers for `scores`. `thresholds` broadcasts to them, and may be infinite."""
        return scores

    def list_file_ids(self, row_ids: Sequence[str]) -> list[str]:
        """Return the ids that the file has, given those of the scores."""
        return list(row_ids)

    def create_file_table(self, answers: pd.DataFrame) -> pd.DataFrame:
        """Return the cells to write, indexed by the file's ids."""
        return answers

    def parse_file_table(self, table: pd.DataFrame, row_ids: Sequence[str]) -> pd.DataFrame:
        """Invert `create_file_table`, or raise ValueError."""
        return table


@dataclass(frozen=True, kw_only=True)
class ProbabilityLayout(FileLayout):
    """One column of probabilities per class."""

    kind: str = "probabilities"

    def describe(self) -> str:
        return "one column of probabilities per class"


@dataclass(frozen=True, kw_only=True)
class LabelLayout(FileLayout):
    """One `column` of class names, best first. `labels` holds the file's spelling of each of `classes`."""

    column: str
    labels: list[str]
    separator: str
    top_k: int
    none_label: str | None
    has_class_columns: ClassVar[bool] = False

    def describe(self) -> str:
        if self.kind == "one_class":
            return f"the best class in column {self.column!r}"
        ending = f"in column {self.column!r}, joined by {self.separator!r}"
        if self.kind == "top_k":
            return f"the best {self.top_k} classes {ending}"
        fallback = "the best class" if self.none_label is None else repr(self.none_label)
        return f"the classes that reach their threshold {ending}, or else {fallback}"

    def compute_answers(self, scores: pd.DataFrame, thresholds: np.ndarray | float) -> pd.DataFrame:
        values = scores.to_numpy()
        labels = np.array(self.labels, dtype=object)
        # A model that was trained on a table with `none_label` may have it as a class, which is never listed.
        is_listable = labels != self.none_label
        is_candidate = np.broadcast_to(is_listable, values.shape)
        if self.uses_thresholds:
            is_candidate = is_candidate & (values >= thresholds)
        rankings = np.argsort(np.where(is_candidate, -values, np.inf), axis=1, kind="stable")
        counts = np.minimum(is_candidate.sum(axis=1), self.top_k)
        cells = []
        for ranking, count, best_index in zip(rankings, counts, values.argmax(axis=1), strict=True):
            if count:
                cells.append(self.separator.join(labels[ranking[:count]]))
            else:
                cells.append(labels[best_index] if self.none_label is None else self.none_label)
        return pd.DataFrame({self.column: cells}, index=scores.index, dtype=object)


@dataclass(frozen=True, kw_only=True)
class LongLayout(FileLayout):
    """One row per id and class, whose value is in `column`.

    `cells` gives the row id and the class of each of the file's ids. The class is last in an id if `is_class_last`,
    and otherwise precedes the end second. `boolean_texts` spells false and true.
    """

    column: str
    cells: dict[str, tuple[str, str]]
    is_class_last: bool
    boolean_texts: tuple[str, str]

    def describe(self) -> str:
        value = " or ".join(reversed(self.boolean_texts)) if self.uses_thresholds else "a probability"
        return f"one row per id and class, with {value} in column {self.column!r}"

    def with_rows(self, row_ids: Sequence[str], classes: Sequence[str]) -> "LongLayout":
        """Return the layout that has every one of `classes` for every segment in `row_ids`."""
        cells = {}
        for row_id in row_ids:
            stem, _, end = row_id.rpartition("_")
            for name in classes:
                cells[f"{row_id}_{name}" if self.is_class_last else f"{stem}_{name}_{end}"] = (row_id, name)
        return self if cells.keys() == self.cells.keys() else replace(self, cells=cells, classes=list(classes))

    def compute_answers(self, scores: pd.DataFrame, thresholds: np.ndarray | float) -> pd.DataFrame:
        if not self.uses_thresholds:
            return scores
        return pd.DataFrame(scores.to_numpy() >= thresholds, scores.index, scores.columns)

    def list_file_ids(self, row_ids: Sequence[str]) -> list[str]:
        return list(self.cells)

    def create_file_table(self, answers: pd.DataFrame) -> pd.DataFrame:
        values = answers.to_numpy()[self._locate_cells(list(answers.index))]
        if self.uses_thresholds:
            values = np.array(self.boolean_texts, dtype=object)[values.astype(int)]
        return pd.DataFrame({self.column: values}, index=pd.Index(list(self.cells), name=answers.index.name))

    def parse_file_table(self, table: pd.DataFrame, row_ids: Sequence[str]) -> pd.DataFrame:
        column = table[self.column]
        if self.uses_thresholds:
            if not column.isin(self.boolean_texts).all():
                raise ValueError(f"Column {self.column!r} has other values than {self.boolean_texts}.")
            column = column == self.boolean_texts[True]
        values = np.zeros((len(row_ids), len(self.classes)), bool if self.uses_thresholds else float)
        values[self._locate_cells(row_ids)] = column.to_numpy()
        return pd.DataFrame(values, pd.Index(row_ids, name=table.index.name), self.classes)

    def _locate_cells(self, row_ids: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the row index and the class index of each of the file's ids."""
        row_indices = {row_id: index for index, row_id in enumerate(row_ids)}
        class_indices = {name: index for index, name in enumerate(self.classes)}
        pairs = self.cells.values()
        return [row_indices[row_id] for row_id, _ in pairs], [class_indices[name] for _, name in pairs]
