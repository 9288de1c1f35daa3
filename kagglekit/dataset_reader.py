"""`read_dataset`: read labels from a table, from event files or from a directory per class, and find their audio."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pandas as pd

from ._messages import logger
from ._validation import check_type
from .audio_files import AudioSource
from .dataset import EVENT_COLUMNS, Dataset
from .dataset_reader_joins import add_absences, add_events
from .dataset_reader_options import ReadOptions, resolve_class_names, resolve_secondary_target
from .dataset_reader_rows import build_dataset
from .dataset_reader_sources import AudioSearch, LabelSource, LabelTable, load_label_table
from .tables import find_column, find_columns, parse_text_column

# Rainforest Connection's names for its tables of true and false positives.
_PRESENCE_SUFFIX = "_tp"
_ABSENCE_SUFFIX = "_fp"
_NO_EVENTS_TYPES = {"id": str, "onset": float, "offset": float, "label": str}


def read_dataset(
    table: LabelSource,
    audio: AudioSource | None = None,
    *,
    id_column: str | None = None,
    label_column: str | None = None,
    group_column: str | Literal[False] | None = None,
    fold_column: str | Literal[False] | None = None,
    weight_column: str | None = None,
    start_column: str | Literal[False] | None = None,
    end_column: str | None = None,
    label_separator: str | Literal[False] | None = None,
    classes: Sequence[str] | None = None,
    secondary: float | str = 1.0,
    segment_seconds: float | None = None,
    missing_targets: str | None = None,
    events: LabelSource | Dataset | None = None,
    absences: LabelSource | Dataset | None = None,
) -> Dataset:
    """Read labelled clips, segments or sound events.

    The labels are either in one column, as ``a,b``, ``a;b`` or ``['a', 'b']``, or in one numeric column per class.
    A row is a segment if the table has ``start`` and ``end`` columns, or if its id is ``<stem>_<end second>``. With
    other time columns, such as ``onset`` and ``offset``, it is an event. The labels of rows with one id are joined.
    Column names are case-insensitive. A missing audio file is not an error until its samples are needed.

    Parameters
    ----------
    table : path, pandas.DataFrame or list of paths
        A label table: CSV in UTF-8, Excel or Parquet. Or Raven selection tables or Audacity label files: one, a list
        or a directory. Or a directory or zip archive of audio, with one subdirectory per class.
    audio : path, list of paths or dict, optional
        A directory, a zip archive, one file, a list of files or ``{id: (samples, sample_rate)}``. By default, a
        directory or zip archive next to the table, such as ``train``, ``train_audio`` or ``audio`` for ``train.csv``,
        or else the ids as paths.
    id_column : str, optional
        The column of file names or row ids. By default, a column with a conventional name such as ``fname``,
        ``filename`` or ``row_id``, or else the first column.
    label_column : str, optional
        The column of labels. By default, a column with a conventional name such as ``labels`` or
        ``primary_label``. Without one, each remaining column is a class.
    group_column : str or False, optional
        A column of group keys, such as the recordist. No fold trains on a group that it is scored on. Columns that
        name the source recording, such as ``src_file`` or ``fsID``, always count too, and by default so does
        ``group``. False ignores groups.
    fold_column : str or False, optional
        The column of fold numbers, where -1 means always trained on. By default ``fold`` or ``kfold``.
        False ignores the table's folds.
    weight_column : str, optional
        A column of sampling weights. A clip of weight 2 is sampled twice as often as a clip of weight 1.
    start_column : str or False, optional
        The column of onsets in seconds, which makes the rows events. False ignores all time columns.
    end_column : str, optional
        The column of offsets in seconds. It holds lengths if its name is ``duration`` or ``length``.
    label_separator : str or False, optional
        The text between the labels in a cell. False keeps each cell as one label. By default, commas and semicolons,
        and also spaces or vertical bars if the parts occur as whole labels too.
    classes : sequence of str, optional
        The class names, in order. By default, the sorted labels except ``nocall``, or the class columns in table order.
    secondary : float or "mask", default 1.0
        The target, from 0 to 1, of the labels in a ``secondary_labels`` column. "mask" excludes them from the loss.
    segment_seconds : float, optional
        The length of segments whose ids are ``<stem>_<number>``. By default, the greatest common divisor of
        the end times, or the length that fits the audio if the numbers count segments.
    missing_targets : {"negative", "mask"}, optional
        The meaning of an empty cell in a class column, and, with `absences`, of a class that neither table lists
        for a recording. By default they are masked, but a table with empty cells and no zeros raises an error.
    events : path, pandas.DataFrame, list of paths or Dataset, optional
        Event times for the recordings of `table`. A label with no event stays a tag. The column keywords apply to
        `table` only: if `events` needs them, pass the Dataset that `read_dataset` returns for it.
    absences : path, pandas.DataFrame, list of paths or Dataset, optional
        A table whose labels are confirmed to be absent. Each is negative for its whole recording, unless `table`
        lists it there. Recordings that `table` lacks are added. It is read with the same column keywords.

    Returns
    -------
    Dataset
        One clip per distinct id, in table order. An event table gives one clip per recording, and fills ``.events``.

    Examples
    --------
    >>> import kagglekit as kk
    >>> tags = pd.DataFrame({"fname": ["a.wav", "b.wav"], "labels": ["dog,owl", "owl"]})
    >>> data = kk.read_dataset(tags)
    >>> data.classes, data.targets.tolist()
    (['dog', 'owl'], [[1.0, 1.0], [0.0, 1.0]])
    >>> times = pd.DataFrame({"fname": ["a.wav"], "onset": [1.5], "offset": [2.0], "label": ["dog"]})
    >>> kk.read_dataset(tags, events=times).events
          id  onset  offset label
    0  a.wav    1.5     2.0   dog
    >>> data = kk.read_dataset("input/train.csv", "input/train_audio", group_column="author")  # doctest: +SKIP
    """
    options = ReadOptions(
        id_column=id_column,
        label_column=label_column,
        group_column=group_column,
        fold_column=fold_column,
        weight_column=weight_column,
        start_column=start_column,
        end_column=end_column,
        label_separator=label_separator,
        classes=resolve_class_names(classes),
        secondary_target=resolve_secondary_target(secondary),
        segment_seconds=segment_seconds,
        missing_targets=missing_targets,
    )
    for parameter, value in (("events", events), ("absences", absences)):
        expected_types = str | os.PathLike | pd.DataFrame | list | tuple | Dataset | None
        check_type(parameter, value, expected_types, "a path, a DataFrame, a list of event files or a Dataset")

    label_table = load_label_table(table, AudioSearch(audio), options)
    data = _build_named_dataset(label_table, table)
    search = AudioSearch(audio, label_table.resolver)
    if events is not None:
        data = _join_events(data, events, search, options)
    if absences is None:
        _mention_absence_table(table)
        return data
    if not isinstance(absences, Dataset):
        absence_options = replace(options, classes=None, weight_column=None)
        absences = _build_named_dataset(load_label_table(absences, search, absence_options), absences)
    masks_unlisted = missing_targets != "negative"
    return add_absences(data, absences, has_fixed_classes=classes is not None, masks_unlisted=masks_unlisted)


def _build_named_dataset(label_table: LabelTable, table: LabelSource) -> Dataset:
    source = Path(table).stem if isinstance(table, str | os.PathLike) else "table"
    return build_dataset(label_table, source, converts_text=not isinstance(table, pd.DataFrame))


def _has_no_events(table: LabelTable) -> bool:
    """Return whether `table` lists no event, as `write_events` does if nothing was detected."""
    if table.frame.empty:
        return True
    if find_column(table.frame, ["label"]) is None:
        return False
    return not any(any(parse_text_column(table.frame[name])) for name in find_columns(table.frame, ["label", "onset"]))


def _read_event_dataset(source: LabelSource, search: AudioSearch) -> Dataset | None:
    """Read a table whose rows are events, whatever its time columns are called. Return None if it lists none."""
    table = load_label_table(source, search, ReadOptions(group_column=False, fold_column=False, has_events=True))
    if _has_no_events(table):
        logger.warning(f"{table.name} lists no events.")
        return None
    return _build_named_dataset(table, source)


def _create_empty_events() -> pd.DataFrame:
    return pd.DataFrame(columns=list(EVENT_COLUMNS)).astype(_NO_EVENTS_TYPES)


def read_events(source: LabelSource) -> pd.DataFrame:
    """Return the events of a table, or of Raven or Audacity files, as in `Dataset.events`. There may be none."""
    data = _read_event_dataset(source, AudioSearch(None))
    if data is None:
        return _create_empty_events()
    if data.events is None:
        raise ValueError(f"{source} has no event times. It needs columns such as onset and offset.")
    return data.events


def _join_events(data: Dataset, events: LabelSource | Dataset, search: AudioSearch, options: ReadOptions) -> Dataset:
    event_data = events if isinstance(events, Dataset) else _read_event_dataset(events, search)
    if event_data is None:
        return data if data.events is not None else replace(data, events=_create_empty_events())
    return add_events(data, event_data, has_fixed_classes=options.classes is not None)


def _mention_absence_table(table: LabelSource) -> None:
    """Log how to use a table whose name says that it lists false positives."""
    if not isinstance(table, str | os.PathLike):
        return
    path = Path(table).expanduser()
    if path.stem.endswith(_ABSENCE_SUFFIX):
        logger.warning(f"{path}: its labels are read as present. If they are false positives, pass it as absences=.")
    elif path.stem.endswith(_PRESENCE_SUFFIX):
        absence_path = path.with_stem(path.stem.removesuffix(_PRESENCE_SUFFIX) + _ABSENCE_SUFFIX)
        if absence_path.is_file():
            logger.info(f"{absence_path} is not read. If it lists confirmed absences, pass it as absences=.")
