"""Checks of the public functions' arguments. Each error names the parameter and the value received."""

import numbers
import os
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def check_type(name: str, value: object, expected_type: Any, description: str) -> None:
    """Raise TypeError unless `value` is an instance of `expected_type`, which `description` puts into words.

    >>> check_type("classes", "owl", list | tuple, "a list of class names")
    Traceback (most recent call last):
    TypeError: classes must be a list of class names, not str ('owl').
    """
    if not isinstance(value, expected_type):
        raise TypeError(f"{name} must be {description}, not {type(value).__name__} ({reprlib.repr(value)}).")


def resolve_path(name: str, value: Any) -> Path:
    """Return the argument `name` as an absolute path with `~` expanded, or raise TypeError."""
    check_type(name, value, str | os.PathLike, "a path")
    return Path(value).expanduser().absolute()


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    allowed = list(choices)
    is_array = getattr(value, "ndim", 0) > 0  # An array's comparison is elementwise.
    if is_array or value not in allowed:
        raise ValueError(f"{name}={value!r} is not known. Choose from {', '.join(map(repr, allowed))}.")


def check_seconds(name: str, value: float, minimum: float = 0.0) -> float:
    """Return `value` as a float, or raise ValueError unless it is a positive number of at least `minimum`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and value > 0 and value >= minimum):
        bound = f"at least {minimum:g}" if minimum else "more than 0"
        raise ValueError(f"{name}={value!r} must be a number of seconds, {bound}.")
    return float(value)


def check_count(name: str, value: int | None, *, allow_none: bool = False) -> None:
    """Raise ValueError unless `value` is an integer of at least 1, or is None with `allow_none`."""
    if value is None and allow_none:
        return
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name}={value!r} must be an integer of at least 1.")
