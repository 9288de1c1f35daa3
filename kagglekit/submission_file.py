"""Write submission.csv with the sample's ids and columns, and verify it before it replaces the previous file."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ._messages import format_list, logger
from ._storage import PathLike, write_atomically
from ._validation import resolve_path
from .audio_files import Clip, normalize_name, strip_audio_suffix
from .audio_segments import format_row_id
from .kaggle_competition import Competition, read_competition
from .postprocessing import DEFAULT_THRESHOLD
from .submission_layouts import LayoutSource, parse_layout
from .submission_sample import CLASS_NUMBER_PATTERN, find_positive_class
from .tables import Table, describe_table, format_csv, match_names, read_scores

_PREFIXED_NUMBER_PATTERN = re.compile(r"(?P<prefix>[^\W\d]\D*)(?P<number>\d+)")
_CELLS_PER_CHUNK = 200_000
_SIGNIFICANT_DIGITS = 12
_MAX_LISTED_EXAMPLE_CLASSES = 5
_MAX_LISTED_MISSING_CLASSES = 40


def write_submission(
    table: Table, competition: PathLike, *, out: PathLike = "submission.csv", layout: LayoutSource = None
) -> Path:
    """Write a table of scores as a submission, in the layout and the order of the competition's sample.

    Rows and classes are matched by name. A class of the sample that `table` lacks gets the score 0.

    Parameters
    ----------
    table : pandas.DataFrame, str or path-like
        Finite scores with one row per id and one column per class, or the path of such a CSV file.
    competition : str or path-like
        The competition directory, or the path of its sample submission.
    out : str or path-like, default "submission.csv"
        The file to write. An existing file is replaced only after the new one has been verified.
    layout : str or SubmissionLayout, optional
        "probabilities", "one_class", "top_k", "threshold", "long_probability" or "long_boolean". By default it is
        inferred from the sample, and logged. The threshold is 0.5 unless a `SubmissionLayout` sets it.

    Returns
    -------
    pathlib.Path
        The absolute path of the written file.

    Raises
    ------
    ValueError
        If `table` lacks a row of the sample, has none of its classes, or has a score that is not finite.

    Examples
    --------
    >>> import tempfile
    >>> scores = pd.DataFrame({"owl": [0.25, 0.75], "dog": [0.5, 0.125]}, index=["b.wav", "a.wav"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = Path(directory, "sample_submission.csv").write_text("fname,dog,owl\\na.wav,0,0\\nb.wav,0,0\\n")
    ...     path = write_submission(scores, directory, out=Path(directory, "submission.csv"))
    ...     path.read_text().splitlines()
    ['fname,dog,owl', 'a.wav,0.125,0.75', 'b.wav,0.5,0.25']
    """
    requested_layout = parse_layout(layout)
    scores = read_scores(table)
    parsed_competition = read_competition(competition, classes=list(scores.columns), layout=requested_layout)
    path = check_output_path(out, parsed_competition)
    aligned_scores = align_to_competition(scores, parsed_competition, describe_table(table))
    threshold = (requested_layout and requested_layout.threshold) or DEFAULT_THRESHOLD
    if parsed_competition.layout.uses_thresholds:
        logger.info(f"Threshold: {threshold:g}.")
    answers = parsed_competition.layout.compute_answers(aligned_scores, threshold)
    write_submission_csv(answers, parsed_competition, path)
    return path


def check_output_path(out: PathLike, competition: Competition) -> Path:
    """Return `out` as an absolute path. Raise ValueError if it is a directory or the sample submission."""
    path = resolve_path("out", out)
    if path.is_dir() or path.resolve() == competition.sample.resolve():
        raise ValueError(
            f"out={str(out)!r} is a directory or the sample submission. Pass a file name such as submission.csv."
        )
    return path


def find_class_indices(sample_classes: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """Return the index in `classes` of each of `sample_classes` that it has: by name, or else by role or number.

    >>> find_class_indices(["s0", "s1"], ["1", "0"])
    {'s0': 1, 's1': 0}
    >>> find_class_indices(["classnumber_1", "classnumber_2"], ["wren", "owl"])
    {'classnumber_1': 0, 'classnumber_2': 1}
    """
    class_indices = dict(match_names(sample_classes, classes))
    positive_index = find_positive_class(sample_classes, classes)
    if not class_indices and positive_index is not None:
        return {sample_classes[0]: positive_index}
    matches = list(filter(None, map(_PREFIXED_NUMBER_PATTERN.fullmatch, sample_classes)))
    if class_indices or len(matches) < len(sample_classes) or len({match["prefix"] for match in matches}) > 1:
        return class_indices
    numbers = {match[0]: int(match["number"]) for match in matches}
    indices_by_number = match_names(map(str, numbers.values()), classes)
    are_positions = all(map(CLASS_NUMBER_PATTERN.fullmatch, sample_classes)) and len(numbers) == len(classes)
    if are_positions and len(indices_by_number) < len(numbers):
        return {name: index for index, name in enumerate(sorted(numbers, key=numbers.__getitem__))}
    return {
        name: indices_by_number[str(number)] for name, number in numbers.items() if str(number) in indices_by_number
    }


def match_classes(competition: Competition, classes: Sequence[str], source: str) -> dict[str, int]:
    """Return the index in `classes` of each class of the sample, and warn of those that are missing.

    `source` names the model or table that `classes` belongs to, for messages.
    """
    class_indices = find_class_indices(competition.classes, classes)
    if not class_indices and CLASS_NUMBER_PATTERN.fullmatch(competition.classes[0]):
        raise ValueError(
            f"{source} has {len(classes)} classes, but the sample submission numbers {len(competition.classes)}. "
            "Pass classes= to read_dataset, with the competition's classes in its order."
        )
    if not class_indices:
        raise ValueError(
            f"{source} and the sample submission have no class in common: "
            f"{format_list(classes, _MAX_LISTED_EXAMPLE_CLASSES)} versus "
            f"{format_list(competition.classes, _MAX_LISTED_EXAMPLE_CLASSES)}. "
            "Check that the model was trained for this competition, or pass layout= if those are not classes."
        )
    if not match_names(competition.classes, classes):
        pairs = (f"{name} is {classes[index]}" for name, index in class_indices.items())
        logger.info(f"No class name matches the sample's, so {format_list(pairs, _MAX_LISTED_EXAMPLE_CLASSES)}.")
    missing_classes = [name for name in competition.classes if name not in class_indices]
    if missing_classes:
        logger.warning(
            f"{source} lacks {len(missing_classes)} of the sample's classes, which get the score 0: "
            f"{format_list(missing_classes, _MAX_LISTED_MISSING_CLASSES)}."
        )
    return class_indices


def arrange_submission(scores: np.ndarray, class_indices: dict[str, int], competition: Competition) -> pd.DataFrame:
    """Return `scores` (competition rows x model classes) as a table with the sample's ids and classes.

    `class_indices` is the result of `match_classes`.
    """
    classes = competition.classes
    # A missing class first selects column 0 and is then zeroed, so that `scores` is copied only once.
    arranged = scores[:, [class_indices.get(name, 0) for name in classes]]
    is_missing = [name not in class_indices for name in classes]
    arranged[:, is_missing] = 0
    row_ids = pd.Index(list(competition.rows), name=competition.id_column)
    return pd.DataFrame(arranged, index=row_ids, columns=classes, copy=False)


def align_to_competition(scores: pd.DataFrame, competition: Competition, table_name: str) -> pd.DataFrame:
    """Return `scores` with the sample's ids and classes, which are matched by name."""
    class_indices = match_classes(competition, list(scores.columns), table_name)
    index_by_id = _index_rows([normalize_name(row_id) for row_id in scores.index])
    padded_scores = np.vstack([scores.to_numpy(), np.zeros(scores.shape[1])])
    zero_row_index = len(scores)

    found_indices = [_find_row(index_by_id, row_id) for row_id in competition.rows]
    if None in found_indices:
        # The ids of `predict` come from the file names, from which a sample's may differ.
        clip_indices = [_find_row(index_by_id, _format_predict_id(clip)) for clip in competition.rows.values()]
        found_indices = min(found_indices, clip_indices, key=lambda indices: indices.count(None))

    row_indices = []
    missing_ids = []
    for (row_id, clip), row_index in zip(competition.rows.items(), found_indices, strict=True):
        if row_index is not None:
            row_indices.append(row_index)
        elif competition.is_stub and clip.file.lookup_error:
            # Kaggle's save run has no test audio, so no table can have scores for the stub's rows.
            row_indices.append(zero_row_index)
        else:
            missing_ids.append(row_id)
    if missing_ids:
        raise ValueError(
            f"{table_name} lacks {len(missing_ids)} of the sample's rows: {format_list(missing_ids)}. Predict them too."
        )
    return arrange_submission(padded_scores[row_indices], class_indices, competition)


def _format_predict_id(clip: Clip) -> str:
    return clip.file.name if clip.end is None else format_row_id(clip.file.name, clip.end)


def _find_row(index_by_id: Mapping[str, int], row_id: str) -> int | None:
    normalized_id = normalize_name(row_id)
    return index_by_id.get(normalized_id, index_by_id.get(strip_audio_suffix(normalized_id)))


def write_submission_csv(answers: pd.DataFrame, competition: Competition, path: Path) -> None:
    """Atomically replace `path` with the result of the layout's `compute_answers`, once it has been read back."""
    table = competition.layout.create_file_table(answers)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        if competition.layout.has_text_cells:
            _write_text_csv(table, competition, temporary_path)
            _verify_text_csv(temporary_path, table, competition, destination=path)
        elif not competition.metadata.empty:
            _write_text_csv(table, competition, temporary_path)
            _verify_numeric_csv(temporary_path, competition, destination=path)
        else:
            _write_numeric_csv(table, competition, temporary_path)
            _verify_numeric_csv(temporary_path, competition, destination=path)


def _count_rows_per_chunk(competition: Competition) -> int:
    return max(1, _CELLS_PER_CHUNK // len(competition.columns))


def _write_numeric_csv(table: pd.DataFrame, competition: Competition, path: Path) -> None:
    """Write `table` in chunks, which keep the memory use constant."""
    id_position = competition.columns.index(competition.id_column)
    chunk_size = _count_rows_per_chunk(competition)
    with path.open("wb") as file:
        file.write(format_csv(table.iloc[:0], id_position=id_position))
        for start in range(0, len(table), chunk_size):
            chunk = table.iloc[start : start + chunk_size]
            file.write(format_csv(chunk, digits=_SIGNIFICANT_DIGITS, id_position=id_position, header=False))


def _write_text_csv(table: pd.DataFrame, competition: Competition, path: Path) -> None:
    """Write `table` beside the sample's metadata, which is empty for an id that the sample lacks."""
    cells = pd.concat([table.reset_index(), competition.metadata.reindex(table.index).reset_index(drop=True)], axis=1)
    with path.open("wb") as file:
        cells[competition.columns].to_csv(
            file, index=False, float_format=f"%.{_SIGNIFICANT_DIGITS}g", lineterminator="\n"
        )


def _verify_ids(file_ids: list[str], competition: Competition, destination: Path) -> None:
    if file_ids != competition.layout.list_file_ids(list(competition.rows)):
        raise ValueError(f"The ids for {destination} do not read back as the sample's.")


def _verify_numeric_csv(path: Path, competition: Competition, destination: Path) -> None:
    """Raise ValueError, naming `destination`, unless `path` parses to the sample's layout with finite scores."""
    id_position = competition.columns.index(competition.id_column)
    file_ids: list[str] = []
    with pd.read_csv(path, converters={id_position: str}, chunksize=_count_rows_per_chunk(competition)) as chunks:
        for chunk in chunks:
            file_ids += chunk.pop(competition.id_column).tolist()
            chunk = chunk.drop(columns=competition.metadata.columns)
            if list(chunk.columns) != competition.answer_columns or not np.isfinite(chunk.to_numpy(float)).all():
                raise ValueError(
                    f"The scores for {destination} do not read back as finite numbers in the sample's columns."
                )
    _verify_ids(file_ids, competition, destination)


def _verify_text_csv(path: Path, table: pd.DataFrame, competition: Competition, destination: Path) -> None:
    """Raise ValueError, naming `destination`, unless `path` parses to the sample's ids and the cells of `table`."""
    written = pd.read_csv(path, dtype=object, na_filter=False)
    (column,) = competition.answer_columns
    if list(written.columns) != competition.columns or written[column].tolist() != table[column].tolist():
        raise ValueError(f"The answers for {destination} do not read back unchanged in the sample's columns.")
    _verify_ids(written[competition.id_column].tolist(), competition, destination)


def read_existing_submission(path: Path, competition: Competition) -> pd.DataFrame | None:
    """Return the answers in `path`, in the sample's order, if it has the ids and columns of `competition`."""
    layout = competition.layout
    file_ids = layout.list_file_ids(list(competition.rows))
    try:
        if layout.has_text_cells:
            table = pd.read_csv(path, dtype=object, na_filter=False)
        else:
            table = pd.read_csv(path, converters={competition.id_column: str})
        if sorted(table.columns) != sorted(competition.columns):
            return None
        if sorted(table[competition.id_column]) != sorted(file_ids):
            return None
        table = table.set_index(competition.id_column).reindex(index=file_ids, columns=competition.answer_columns)
        if not layout.has_text_cells:
            table = table.astype(float)
            if not np.isfinite(table.to_numpy()).all():
                return None
        return layout.parse_file_table(table, list(competition.rows))
    except (OSError, ValueError):
        return None


def _index_rows(row_ids: Sequence[str]) -> dict[str, int]:
    """Map each id to its row index. An id's file stem maps to it too, unless that stem is ambiguous."""
    stems = [strip_audio_suffix(row_id).rpartition("/")[2] for row_id in row_ids]
    stem_counts = Counter(stems)
    index_by_stem = {stem: index for index, stem in enumerate(stems) if stem_counts[stem] == 1}
    index_by_id = {row_id: index for index, row_id in enumerate(row_ids)}
    return index_by_stem | index_by_id
