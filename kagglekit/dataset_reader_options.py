"""The keywords of `read_dataset`, checked and in one value."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from ._validation import check_choice, check_seconds, check_type

_COLUMN_PARAMETERS = ("id_column", "label_column", "weight_column", "end_column")
_OPTIONAL_COLUMN_PARAMETERS = ("group_column", "fold_column", "start_column")


@dataclass(frozen=True)
class ReadOptions:
    """How to read one table. The fields are described in `read_dataset`.

    `has_events` makes any time columns events, and `secondary_target` is NaN for "mask".
    """

    id_column: str | None = None
    label_column: str | None = None
    group_column: str | Literal[False] | None = None
    fold_column: str | Literal[False] | None = None
    weight_column: str | None = None
    start_column: str | Literal[False] | None = None
    end_column: str | None = None
    label_separator: str | Literal[False] | None = None
    classes: list[str] | None = None
    secondary_target: float = 1.0
    segment_seconds: float | None = None
    missing_targets: str | None = None
    has_events: bool = False

    def __post_init__(self) -> None:
        for parameter in _COLUMN_PARAMETERS + _OPTIONAL_COLUMN_PARAMETERS:
            value = getattr(self, parameter)
            is_disabled = value is False and parameter in _OPTIONAL_COLUMN_PARAMETERS
            if value is not None and not is_disabled:
                check_type(parameter, value, str, "a column name")
        if self.start_column is False and self.end_column:
            raise ValueError(f"end_column={self.end_column!r} has no use with start_column=False. Remove one of them.")
        if self.label_separator is not None and self.label_separator is not False:
            check_type("label_separator", self.label_separator, str, "a string, or False")
        if self.label_separator == "":
            raise ValueError("label_separator='' is empty. Pass False to keep each cell as one label.")
        if self.segment_seconds is not None:
            check_seconds("segment_seconds", self.segment_seconds)
        check_choice("missing_targets", self.missing_targets, (None, "negative", "mask"))


def resolve_class_names(classes: Sequence[str] | None) -> list[str] | None:
    """Return the argument `classes` as a list of text."""
    if classes is None:
        return None
    if isinstance(classes, str):
        raise TypeError(f"classes must be a list of class names, not str ({classes!r}).")
    check_type("classes", classes, Iterable, "a list of class names")
    return [str(name) for name in classes]


def resolve_secondary_target(secondary: float | str) -> float:
    """Return the target of a secondary label: NaN for "mask"."""
    check_type("secondary", secondary, str | numbers.Real, "a target from 0 to 1, or 'mask'")
    if secondary == "mask":
        return math.nan
    if isinstance(secondary, str) or not 0 <= secondary <= 1:
        raise ValueError(f"secondary={secondary!r} must be a target from 0 to 1, or 'mask'.")
    return float(secondary)
