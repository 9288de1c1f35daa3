"""The types that declare a verb and its arguments, and the conversion of an argument's text to a value."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_PYTHON_LITERALS = {"True": True, "False": False, "None": None}


def parse_value(text: str) -> object:
    """Convert an option's text to a number, a boolean, None or a JSON value. Any other text stays a string.

    >>> [parse_value(text) for text in ("3", ".5", "false", "None", '{"a": 1}', "cuda:0")]
    [3, 0.5, False, None, {'a': 1}, 'cuda:0']
    """
    if text in _PYTHON_LITERALS:
        return _PYTHON_LITERALS[text]
    with contextlib.suppress(ValueError):
        return json.loads(text)
    with contextlib.suppress(ValueError):
        return float(text)
    return text


def parse_optional_column(text: str) -> str | bool:
    """Return False for "False" or "false". Any other text stays a string, even if it looks like a number."""
    return False if parse_value(text) is False else text


@dataclass(frozen=True)
class Argument:
    """A positional argument, or an option if `name` starts with "--". It is required if `default` is None.

    `default` and `choices` only document the library's behaviour: the library applies the default and validates the
    value, so that the command and the function cannot disagree. The other fields are those of argparse.
    """

    name: str
    description: str
    default: str | None = None
    choices: tuple[str, ...] = ()
    metavar: str | None = None
    nargs: str | None = None
    type: Callable[[str], object] | None = None
    is_switch: bool = False

    def format_help(self) -> str:
        """Return the description, followed by the choices and the default."""
        sentences = [self.description]
        if self.choices:
            sentences.append(f"Choices: {', '.join(self.choices)}.")
        sentences.append("Required." if self.default is None else f"Default: {self.default}.")
        return " ".join(sentences)


@dataclass(frozen=True)
class Command:
    """A verb. `run` receives the parsed arguments as keywords, and returns the text for standard output, if any."""

    run: Callable[..., str | None]
    description: str
    arguments: Sequence[Argument]
    reads_dataset: bool = False
    takes_recipe_keywords: bool = False
