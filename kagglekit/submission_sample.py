"""Read a sample submission, and infer its layout from its columns, its ids and its placeholder answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ._messages import format_list
from .audio_files import strip_audio_suffix
from .submission_layouts import LAYOUT_KINDS, FileLayout, LabelLayout, LongLayout, ProbabilityLayout, SubmissionLayout
from .tables import (
    ID_COLUMN_NAMES,
    contains_targets,
    find_columns,
    find_first_rows,
    find_id_column,
    match_names,
    parse_text_column,
    read_table,
)

# NIPS4B refers to a class by its position in the training table.
CLASS_NUMBER_PATTERN = re.compile(r"class_?number_?(?P<number>\d+)", re.IGNORECASE)

_CLASS_NUMBER_ID_PATTERN = re.compile(rf"(?P<row_id>.+)_(?P<name>{CLASS_NUMBER_PATTERN.pattern})", re.IGNORECASE)
_END_SECOND_PATTERN = re.compile(r"\d+(\.\d+)?")
_NONE_LABEL_PATTERN = re.compile(r"|none|no[ _-]?(call|bird|event|label)s?", re.IGNORECASE)
# Speech Commands has these two answers besides the words, so a model need not have them as classes.
_CATCH_ALL_LABELS = ("silence", "unknown")
# Names of the one answer column of a detection task. Those in the first pattern rule out class names.
_PROBABILITY_COLUMN_PATTERN = re.compile(r"prob(a|ability)?|score|confidence", re.IGNORECASE)
_ANSWER_COLUMN_PATTERN = re.compile(r"pred(icted|iction)?|target|label", re.IGNORECASE)
_BINARY_CLASSES = (["0", "1"], ["false", "true"])
_SEPARATORS = (",", ";", "|")  # Without any of these, it is a space.
_LABEL_PATTERN = re.compile(rf"[^\s{''.join(_SEPARATORS)}]+")
_DEFAULT_TOP_K = 3
_MAX_INSPECTED_IDS = 1000
_MAX_LISTED_EXAMPLES = 3


@dataclass(frozen=True)
class Sample:
    """A sample submission's distinct `ids`. If it has one answer column, `answers` are that column's distinct cells.

    `metadata` has the columns that hold neither ids nor answers, as text by id.
    """

    path: Path
    columns: list[str]
    id_column: str
    ids: list[str]
    answers: list[str]
    metadata: pd.DataFrame

    @property
    def answer_columns(self) -> list[str]:
        return [name for name in self.columns if name != self.id_column and name not in self.metadata]

    @property
    def is_boolean(self) -> bool:
        return bool(self.answers) and all(answer.lower() in ("true", "false") for answer in self.answers)

    @property
    def is_numeric(self) -> bool:
        return bool(pd.to_numeric(pd.Series(self.answers, dtype=object), errors="coerce").notna().all())


def read_sample(path: Path, classes: Sequence[str]) -> Sample:
    """Read the sample submission at `path` for a model with `classes`, or raise ValueError."""
    table = read_table(path)
    id_column = _find_unique_id_column(table)
    # An id column named like an audio file means that the header line is missing.
    has_header = strip_audio_suffix(id_column) == id_column
    if not has_header or len(table.columns) < 2 or "" in table.columns:
        raise ValueError(
            f"{path} needs a header with an id column and the classes. It has {format_list(table.columns)}."
        )
    row_ids = parse_text_column(table[id_column])
    if not row_ids:
        raise ValueError(f"{path} has no rows.")
    first_rows = find_first_rows(row_ids, [], str(path))
    distinct_ids = [row_ids[index] for index in first_rows]
    cells = table.drop(columns=id_column)
    metadata_columns = _list_metadata_columns(cells, classes)
    metadata = {name: parse_text_column(cells[name].iloc[first_rows]) for name in metadata_columns}
    answers = []
    if len(cells.columns) == len(metadata_columns) + 1:
        answers = parse_text_column(cells.drop(columns=metadata_columns).iloc[:, 0].drop_duplicates())
    return Sample(
        path=path,
        columns=list(table.columns),
        id_column=id_column,
        ids=distinct_ids,
        answers=answers,
        metadata=pd.DataFrame(metadata, index=distinct_ids, dtype=object),
    )


def _find_unique_id_column(table: pd.DataFrame) -> str:
    """Return the usual id column, unless it repeats and another does not, as `filename` does beside `row_id`."""
    default_column = find_id_column(table)
    if table[default_column].is_unique:
        return default_column
    for column in find_columns(table, ID_COLUMN_NAMES):
        if table[column].is_unique and not contains_targets(table[column]):
            return column
    return default_column


def _may_hold_answers(name: str, column: pd.Series, classes: Sequence[str]) -> bool:
    """Return whether a column is named like an answer, or holds probabilities, booleans or labels."""
    if _PROBABILITY_COLUMN_PATTERN.fullmatch(name) or _ANSWER_COLUMN_PATTERN.fullmatch(name):
        return True
    if contains_targets(column):
        return True
    cells = set(parse_text_column(column.drop_duplicates().head(_MAX_INSPECTED_IDS)))
    labels = cells.union(*map(_LABEL_PATTERN.findall, cells)) - {""}
    has_reserved_label = any(
        _NONE_LABEL_PATTERN.fullmatch(text) or text.lower() in _CATCH_ALL_LABELS for text in labels
    )
    return has_reserved_label or bool(match_names(labels, classes))


def _list_metadata_columns(cells: pd.DataFrame, classes: Sequence[str]) -> list[str]:
    """Return the columns that cannot hold answers, such as a site or an end time, provided that another one can."""
    class_columns = list(match_names(cells.columns, classes))
    other_columns = [name for name in cells.columns if name not in class_columns]
    if class_columns:
        # A class that the model lacks has the same placeholders as the others, even if they are not probabilities.
        placeholders = cells[class_columns[0]]
        return [
            name for name in other_columns if not (cells[name].equals(placeholders) or contains_targets(cells[name]))
        ]
    metadata_columns = [name for name in other_columns if not _may_hold_answers(name, cells[name], classes)]
    return metadata_columns if len(metadata_columns) < len(other_columns) else []


def resolve_layout(sample: Sample, classes: Sequence[str], requested: SubmissionLayout | None = None) -> FileLayout:
    """Return the layout of `sample` for a model with `classes`. What `requested` sets is not inferred."""
    requested = requested or SubmissionLayout(_infer_kind(sample, classes))
    if requested.kind == "probabilities":
        return ProbabilityLayout(classes=sample.answer_columns)
    if len(sample.answer_columns) > 1:
        raise ValueError(
            f"layout={requested.kind!r} needs one answer column, but {sample.path} has "
            f"{format_list(sample.answer_columns)}. Omit layout=."
        )
    if requested.kind in ("long_probability", "long_boolean"):
        return _create_long_layout(sample, classes, requested.kind)
    return _create_label_layout(sample, classes, requested)


def find_positive_class(sample_classes: Sequence[str], classes: Sequence[str]) -> int | None:
    """Return the index of the only class, or of 1 beside 0, if the sample has one column such as `probability`.

    >>> find_positive_class(["probability"], ["0", "1"]), find_positive_class(["probability"], ["dog", "owl"])
    (1, None)
    """
    patterns = (_PROBABILITY_COLUMN_PATTERN, _ANSWER_COLUMN_PATTERN)
    if len(sample_classes) > 1 or not any(pattern.fullmatch(sample_classes[0]) for pattern in patterns):
        return None
    names = [name.lower() for name in classes]
    if len(names) == 1 or sorted(names) in _BINARY_CLASSES:
        return names.index(max(names))
    return None


def list_missing_catch_all_labels(sample: Sample, layout: FileLayout) -> list[str]:
    """Return the sample's answers `silence` and `unknown`, where `layout` has no such class to write."""
    if not isinstance(layout, LabelLayout):
        return []
    answers = [answer for answer in sample.answers if answer.lower() in _CATCH_ALL_LABELS]
    class_indices = match_names(answers, layout.classes)
    return [answer for answer in answers if answer not in class_indices and answer != layout.none_label]


def list_alternative_kinds(sample: Sample, layout: FileLayout) -> list[str]:
    """Return the other kinds of layout that `sample` could also be an example of."""
    if layout.kind == "one_class" and find_positive_class(sample.answer_columns, layout.classes) is not None:
        return ["probabilities"]
    if layout.kind == "one_class":
        return ["top_k", "threshold"]
    if layout.kind == "long_probability" and set(sample.answers) <= {"0", "1"}:
        return ["long_boolean"]
    return []


def _infer_kind(sample: Sample, classes: Sequence[str]) -> str:
    if len(sample.answer_columns) > 1 or match_names(sample.answer_columns, classes):
        return "probabilities"
    if not sample.is_boolean and not sample.is_numeric:
        return _infer_label_kind(sample, classes)

    answers_are_classes = len(match_names(sample.answers, classes)) == len(sample.answers)
    if _CLASS_NUMBER_ID_PATTERN.fullmatch(sample.ids[0]) or (
        not answers_are_classes and _has_long_ids(sample, classes)
    ):
        return "long_boolean" if sample.is_boolean else "long_probability"
    has_decimals = any("." in answer for answer in sample.answers)
    expects_probability = has_decimals or _PROBABILITY_COLUMN_PATTERN.fullmatch(sample.answer_columns[0])
    if expects_probability and find_positive_class(sample.answer_columns, classes) is not None:
        return "probabilities"
    return "one_class" if answers_are_classes else "probabilities"


def _has_long_ids(sample: Sample, classes: Sequence[str]) -> bool:
    """Return whether the ids contain classes. Where those are numbers, an id such as clip_3 may have one by chance."""
    ids = sample.ids[:_MAX_INSPECTED_IDS]
    min_count = len(ids) / 2 if all(map(str.isdigit, classes)) else 0
    return max(_count_ids_with_class(ids, classes)) > min_count


def _split_answers(sample: Sample, classes: Sequence[str], separator: str | None = None) -> tuple[str, list[list[str]]]:
    """Return the separator, and the labels in each distinct answer. A class name that contains it stays whole."""
    whole_answers = set(match_names(sample.answers, classes)) | set(
        filter(_NONE_LABEL_PATTERN.fullmatch, sample.answers)
    )
    joined_text = "".join(answer for answer in sample.answers if answer not in whole_answers)
    separator = separator or next((text for text in _SEPARATORS if text in joined_text), " ")
    label_lists = []
    for answer in sample.answers:
        if answer in whole_answers:
            label_lists.append([answer])
        else:
            labels = answer.split(None if separator == " " else separator)
            label_lists.append([label.strip() for label in labels if label.strip()])
    return separator, label_lists


def _infer_label_kind(sample: Sample, classes: Sequence[str]) -> str:
    _, label_lists = _split_answers(sample, classes)
    labels = {label for label_list in label_lists for label in label_list}
    label_counts = {len(label_list) for label_list in label_lists}
    if sample.answers != [""] and any(map(_NONE_LABEL_PATTERN.fullmatch, labels)):
        return "threshold"
    has_catch_all_label = any(label.lower() in _CATCH_ALL_LABELS for label in labels)
    if not match_names(labels, classes) and not has_catch_all_label:
        raise ValueError(
            f"The layout of {sample.path} cannot be inferred: its column {sample.answer_columns[0]!r} holds "
            f"{format_list(map(repr, sample.answers), _MAX_LISTED_EXAMPLES)}, and the classes are "
            f"{format_list(classes, _MAX_LISTED_EXAMPLES)}. Check that the model was trained for this competition, "
            f"and pass layout= with one of {', '.join(map(repr, LAYOUT_KINDS))}."
        )
    if len(label_counts) > 1:
        return "threshold"
    return "one_class" if label_counts == {1} else "top_k"


def _create_label_layout(sample: Sample, classes: Sequence[str], requested: SubmissionLayout) -> LabelLayout:
    separator, label_lists = _split_answers(sample, classes, requested.separator)
    sample_labels = list(dict.fromkeys(label for label_list in label_lists for label in label_list))
    class_indices = match_names(sample_labels, classes)
    top_k = len(classes)
    none_label = requested.none_label
    if requested.kind == "one_class":
        top_k = 1
    elif requested.kind == "top_k":
        sample_count = max(map(len, label_lists))
        top_k = requested.top_k or (sample_count if sample_count > 1 else _DEFAULT_TOP_K)
    elif none_label is None:
        none_label = next(filter(_NONE_LABEL_PATTERN.fullmatch, sample_labels), None)
        if none_label is None and len(sample_labels) == 1 and not class_indices:
            none_label = sample_labels[0]

    labels = _spell_like_sample(classes, class_indices)
    if requested.kind != "one_class":
        labels = [_remove_separator(label, separator) for label in labels]
    if none_label:
        for index in match_names([none_label], classes).values():
            labels[index] = none_label
    return LabelLayout(
        kind=requested.kind,
        classes=list(classes),
        column=sample.answer_columns[0],
        labels=labels,
        separator=separator,
        top_k=top_k,
        none_label=none_label,
    )


def _spell_like_sample(classes: Sequence[str], class_indices: Mapping[str, int]) -> list[str]:
    """Return `classes` with underscores or with spaces, if the sample's labels differ from them in that.

    Letter case is not adopted: Freesound 2018's sample has "Hi-Hat" for the class "Hi-hat".
    """
    for label, index in class_indices.items():
        if label in _CATCH_ALL_LABELS and classes[index] == f"_{label}_":  # the names of Speech Commands' directories
            return [name.strip("_") for name in classes]
        if "_" in label and "_" not in classes[index]:
            return [re.sub(r"\s", "_", name) for name in classes]
        if " " in label and "_" in classes[index] and "_" not in label:
            return [name.replace("_", " ") for name in classes]
    return list(classes)


def _remove_separator(label: str, separator: str) -> str:
    """Return `label` such that it stays one label in a list."""
    if separator == " ":
        return re.sub(r"\s", "_", label)
    if separator in label:
        raise ValueError(
            f"The class {label!r} contains {separator!r}, which separates the classes of a row. "
            "Rename it, or pass layout=SubmissionLayout(..., separator=...)."
        )
    return label


def _split_off_classes(texts: Sequence[str], classes: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return the stem and the class of each of `texts` that ends with `_<class>`. The longest class name wins."""
    max_field_count = max((len(re.split(r"[\s_]", name)) for name in classes), default=1)
    endings_by_text = {}
    for text in dict.fromkeys(texts):
        fields = text.split("_")
        first_start = max(1, len(fields) - max_field_count)
        endings_by_text[text] = ["_".join(fields[start:]) for start in range(first_start, len(fields))]
    known_endings = match_names({ending for endings in endings_by_text.values() for ending in endings}, classes)
    pairs = {}
    for text, endings in endings_by_text.items():
        name = next((ending for ending in endings if ending in known_endings), None)
        if name is not None:
            pairs[text] = (text.removesuffix(f"_{name}"), name)
    return pairs


def _count_ids_with_class(ids: Sequence[str], classes: Sequence[str]) -> tuple[int, int]:
    """Return how many of `ids` have the form `<id>_<class>`, and how many `<stem>_<class>_<end second>`."""
    heads = [
        head for head, _, end in (file_id.rpartition("_") for file_id in ids) if _END_SECOND_PATTERN.fullmatch(end)
    ]
    head_pairs = _split_off_classes(heads, classes)
    return len(_split_off_classes(ids, classes)), sum(head in head_pairs for head in heads)


def _split_all_texts(texts: Sequence[str], classes: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Extend `_split_off_classes` to the classes that the model lacks, by the stems that the other texts have."""
    pairs = _split_off_classes(texts, classes)
    known_stems = {stem for stem, _ in pairs.values()}
    for text in set(texts) - pairs.keys():
        stems = [text[: match.start()] for match in re.finditer("_", text)] or [text]
        stem = next((stem for stem in reversed(stems) if stem in known_stems), stems[-1])
        pairs[text] = (stem, text[len(stem) + 1 :])
    return pairs


def _parse_long_ids(sample: Sample, classes: Sequence[str]) -> tuple[dict[str, tuple[str, str]], bool]:
    """Return the row id and the class of each of the sample's ids, and whether the class comes last."""
    ids = sample.ids
    if all(map(_CLASS_NUMBER_ID_PATTERN.fullmatch, ids)):
        matches = filter(None, map(_CLASS_NUMBER_ID_PATTERN.fullmatch, ids))
        return {match[0]: (match["row_id"], match["name"]) for match in matches}, True
    last_count, before_end_count = _count_ids_with_class(ids[:_MAX_INSPECTED_IDS], classes)
    if not last_count and not before_end_count:
        raise ValueError(
            f"The ids of {sample.path} contain none of the classes: {format_list(ids, _MAX_LISTED_EXAMPLES)} versus "
            f"{format_list(classes, _MAX_LISTED_EXAMPLES)}. Check layout=, and that the model is for this competition."
        )
    if last_count > before_end_count:
        pairs = _split_all_texts(ids, classes)
        return {file_id: pairs[file_id] for file_id in ids}, True

    pairs = _split_all_texts([file_id.rpartition("_")[0] for file_id in ids], classes)
    cells = {}
    for file_id in ids:
        head, _, end = file_id.rpartition("_")
        stem, name = pairs[head]
        cells[file_id] = (f"{stem}_{end}", name)
    return cells, False


def _choose_boolean_texts(sample: Sample) -> tuple[str, str]:
    """Return false and true in the sample's spelling."""
    if sample.is_numeric:
        return "0", "1"
    if sample.answers[0].isupper():
        return "FALSE", "TRUE"
    return ("false", "true") if sample.answers[0].islower() else ("False", "True")


def _create_long_layout(sample: Sample, classes: Sequence[str], kind: str) -> LongLayout:
    cells, is_class_last = _parse_long_ids(sample, classes)
    return LongLayout(
        kind=kind,
        classes=list(dict.fromkeys(name for _, name in cells.values())),
        column=sample.answer_columns[0],
        cells=cells,
        is_class_last=is_class_last,
        boolean_texts=_choose_boolean_texts(sample),
    )
