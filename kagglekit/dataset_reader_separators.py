"""Split the cells of a label column into labels, and decide from the whole table which characters separate them."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from ._messages import logger
from .tables import match_names

LABEL_LIST_TYPES = (list, tuple, set, np.ndarray)
NO_CLASS_LABEL = "nocall"

# The share of the parts of compound labels that also occur as whole labels. A share in between is ambiguous.
_MIN_SHARE_FOR_SEPARATOR = 0.75
_MAX_SHARE_FOR_NAMES = 0.25
# In a large vocabulary a few names consist of other names, such as "car horn".
_MAX_COINCIDENCE_SHARE = 0.1
_MIN_ROW_COUNT_FOR_NAME = 3


def _strip_labels(items: Iterable[object]) -> list[str]:
    labels = [str(item).strip() for item in items]
    return [label for label in labels if label]


def is_label_list(cell: object) -> bool:
    """Return whether `cell` is a list, or the text of a list of strings."""
    return isinstance(cell, LABEL_LIST_TYPES) or str(cell).startswith(("['", '["', "[]"))


def split_at_separator(cell: object, separator: str | Literal[False]) -> list[str]:
    """Return the labels in one cell, which is one label if `separator` is False. A space means any white space."""
    if is_label_list(cell):
        return split_labels(cell)
    if separator is False:
        return _strip_labels([cell])
    return _strip_labels(str(cell).split(None if separator == " " else separator))


def split_labels(cell: object, known_classes: frozenset[str] = frozenset()) -> list[str]:
    """Return the labels in one cell. A cell that equals one of `known_classes` is not split.

    >>> split_labels("a, b"), split_labels("a;b"), split_labels("['a', 'b']"), split_labels("")
    (['a', 'b'], ['a', 'b'], ['a', 'b'], [])
    """
    if isinstance(cell, LABEL_LIST_TYPES):
        return _strip_labels(cell)
    text = str(cell)
    if text in known_classes:
        return [text]
    if text.startswith("[") and text.endswith("]"):
        return _parse_list_literal(text, known_classes)
    if text.startswith("['"):
        raise ValueError(f"{text!r} is an incomplete list. Enclose the cell in double quotes.")

    parts = [part.strip() for part in re.split(r"[;\n]", text)]
    if len(parts) == 1:
        return _strip_labels(text.split(","))
    if any("," in part and part not in known_classes for part in parts):
        raise ValueError(f"{text!r} mixes commas and semicolons. Pass the one between labels as label_separator=.")
    return _strip_labels(parts)


def _parse_list_literal(text: str, known_classes: frozenset[str]) -> list[str]:
    if "'" not in text and '"' not in text:
        return split_labels(text[1:-1].strip(), known_classes)
    # NumPy prints ['a' 'b'], which Python would parse as the single label 'ab'.
    literal = re.sub(r"""(['"])\s+(['"])""", r"\1, \2", text)
    try:
        return split_labels(ast.literal_eval(literal))
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        raise ValueError(f"{text!r} is not a valid list. Write it as ['a', 'b'] or a,b.") from None


def _is_phrase(words: Sequence[str]) -> bool:
    """Return whether `words` are capitalised like "Dog bark". The labels of a list share one style."""
    return words[0][0].isupper() and any(word[0].islower() for word in words[1:])


def _are_recurring_names(compounds: dict[str, list[str]], row_counts: Mapping[str, int]) -> bool:
    """Return whether most `compounds` recur and have a word that no other label has, as "car horn" beside "car" does.

    If that word were a class, it would also occur alone or with other classes.
    """
    label_counts = Counter(word for label in row_counts for word in set(label.split(" ")))
    name_count = sum(
        row_counts[label] >= _MIN_ROW_COUNT_FOR_NAME and any(label_counts[word] == 1 for word in words)
        for label, words in compounds.items()
    )
    return name_count > len(compounds) / 2


def _is_separator(
    separator: str, compounds: dict[str, list[str]], row_counts: Mapping[str, int], *, has_events: bool, table_name: str
) -> bool:
    """Return whether `separator` joins the parts of `compounds`, or raise ValueError if the table is ambiguous."""
    labels = row_counts.keys()
    parts = {part for compound_parts in compounds.values() for part in compound_parts}
    share = sum(part in labels for part in parts) / len(parts)
    if has_events and separator == " ":  # An event has one label as a rule, so only certain evidence counts.
        return share == 1
    complete_count = sum(all(part in labels for part in compound_parts) for compound_parts in compounds.values())
    if share >= _MIN_SHARE_FOR_SEPARATOR and complete_count:
        return True
    if separator == "|" and not has_events:  # Names rarely contain a vertical bar.
        if share > 0:
            return True
    elif share <= _MAX_SHARE_FOR_NAMES and complete_count <= _MAX_COINCIDENCE_SHARE * len(compounds):
        return False
    # Tables with this label list several species codes in a cell.
    if NO_CLASS_LABEL in labels and all(map(str.islower, compounds)):
        return True
    example = max(compounds, key=lambda label: sum(part in labels for part in compounds[label]))
    hint = f"Pass label_separator={separator!r} to split such cells"
    if separator == " " and not complete_count and _are_recurring_names(compounds, row_counts):
        logger.info(f"{table_name}: {example!r} is one class. {hint}.")
        return False
    if separator != ",":
        hint += ", or label_separator=',' to split at commas only"
    raise ValueError(
        f"{table_name}: {example!r} could be one class or several. {hint}, or label_separator=False to split nothing."
    )


def split_compound_labels(
    row_counts: Mapping[str, int], separator: str, *, classes: list[str] | None, has_events: bool, table_name: str
) -> dict[str, list[str]]:
    """Return the parts of each label in which `separator` joins several classes. `row_counts` has every label.

    >>> row_counts = {"owl": 5, "wren": 4, "owl wren": 1, "Dog bark": 2}
    >>> split_compound_labels(row_counts, " ", classes=None, has_events=False, table_name="")
    {'owl wren': ['owl', 'wren']}
    """
    compounds = {label: _strip_labels(label.split(separator)) for label in sorted(row_counts) if separator in label}
    compounds = {label: parts for label, parts in compounds.items() if parts}
    if classes is not None:
        whole_labels = match_names(compounds, classes)
        known_parts = match_names({part for parts in compounds.values() for part in parts}, classes)
        return {
            label: parts
            for label, parts in compounds.items()
            if label not in whole_labels and any(part in known_parts for part in parts)
        }

    if separator == " ":
        compounds = {
            label: parts
            for label, parts in compounds.items()
            if not _is_phrase(parts) or all(part in row_counts for part in parts)
        }
    if not compounds:
        return {}
    if not _is_separator(separator, compounds, row_counts, has_events=has_events, table_name=table_name):
        return {}
    logger.info(
        f"{table_name}: cells such as {next(iter(compounds))!r} are split at {separator!r}. "
        "Pass label_separator=False to keep them whole."
    )
    return compounds
