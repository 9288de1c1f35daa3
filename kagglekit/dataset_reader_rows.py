"""Turn the rows of one label table into a Dataset, with one clip per distinct id."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ._messages import format_count, format_list, logger
from .audio_files import Clip
from .dataset import Dataset, create_dataset
from .dataset_reader_columns import ColumnRoles, assign_column_roles
from .dataset_reader_folds import infer_folds, infer_groups, parse_fold_column, parse_weight_column
from .dataset_reader_labels import parse_class_columns, parse_label_column
from .dataset_reader_segments import (
    create_clips_from_ids,
    create_segment_ids,
    has_source_times,
    join_overlapping_labels,
    resolve_files,
)
from .dataset_reader_sources import LabelTable
from .dataset_reader_times import TimeColumns, find_time_columns, parse_time_ranges
from .event_tables import unescape_field
from .tables import find_first_rows, parse_text_column

_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class _Rows:
    """The id and the clip of each row. `event_ranges` has their onsets and offsets if the rows are events."""

    ids: list[str]
    clips: list[Clip]
    event_ranges: np.ndarray | None = None


def _locate_rows(table: LabelTable, times: TimeColumns | None) -> _Rows:
    names = parse_text_column(table.frame[table.id_column])
    if times is None:
        return _Rows(names, create_clips_from_ids(table.resolver, names, table.options.segment_seconds, table.name))

    ranges = parse_time_ranges(table.frame, times, names, table.name)
    files = resolve_files(table.resolver, names)
    are_events_declared = table.options.has_events or bool(table.options.start_column or table.options.end_column)
    if has_source_times(files, ranges, times, may_be_cut=not are_events_declared, table_name=table.name):
        return _Rows(names, [Clip(file) for file in files])
    if times.has_events:
        return _Rows(names, [Clip(file) for file in files], ranges)
    clips = [Clip(file, start, end) for file, (start, end) in zip(files, ranges.tolist(), strict=True)]
    return _Rows(create_segment_ids(names, ranges), clips)


def _warn_about_unlabelled_events(table: LabelTable, column: str, rows: _Rows, has_times: np.ndarray) -> None:
    is_unlabelled = has_times & (np.array(parse_text_column(table.frame[column]), dtype=object) == "")
    if is_unlabelled.any():
        ids = dict.fromkeys(rows.ids[row] for row in np.flatnonzero(is_unlabelled))
        count = format_count(int(is_unlabelled.sum()), "event")
        logger.warning(f"{table.name}: ignoring {count} with no label, in {format_list(ids, 3)}.")


def _create_events(rows: _Rows, ranges: np.ndarray, classes: list[str], labels: np.ndarray) -> pd.DataFrame:
    """Return the distinct events. `labels` has (row index, class index) pairs, and a row with no times is a tag."""
    labels = labels[~np.isnan(ranges[labels[:, 0], 0])]
    events = pd.DataFrame(
        {
            "id": [rows.ids[row] for row in labels[:, 0].tolist()],
            "onset": ranges[labels[:, 0], 0],
            "offset": ranges[labels[:, 0], 1],
            "label": [classes[column] for column in labels[:, 1].tolist()],
        }
    )
    return events.drop_duplicates(ignore_index=True)  # Raven lists a selection once per view.


def _parse_targets(
    table: LabelTable, roles: ColumnRoles, rows: _Rows
) -> tuple[list[str], np.ndarray, pd.DataFrame | None]:
    """Return the classes, the targets of each distinct id, and the events."""
    ranges = rows.event_ranges
    options = replace(table.options, has_events=ranges is not None)
    clip_indices, _ = pd.factorize(np.array(rows.ids, dtype=object))
    if roles.label:
        labels = parse_label_column(table.frame, roles.label, options, table.name)
        targets = labels.compute_targets(clip_indices, options.secondary_target, table.name)
        if ranges is None:
            return labels.classes, targets, None
        _warn_about_unlabelled_events(table, roles.label, rows, ~np.isnan(ranges[:, 0]))
        return labels.classes, targets, _create_events(rows, ranges, labels.classes, labels.primary)

    classes, targets = parse_class_columns(table.frame, roles.classes, options, ids=rows.ids, table_name=table.name)
    if ranges is None:
        return classes, targets[find_first_rows(rows.ids, [targets], table.name)], None
    clip_targets = pd.DataFrame(targets).groupby(clip_indices).max().to_numpy("float32", copy=True)
    return classes, clip_targets, _create_events(rows, ranges, classes, np.argwhere(targets > 0))


def _convert_column(column: pd.Series) -> pd.Series:
    """Give a text column of numbers or of True and False that dtype, so that it can select clips."""
    if column.dtype != object:
        return column
    if str(column.iloc[0]).lower() in _BOOLEANS:
        values = column.astype(str).str.lower().map(_BOOLEANS)
        return values.astype(bool) if values.notna().all() else column
    try:
        codes, distinct_cells = pd.factorize(column.to_numpy(), use_na_sentinel=False)
        return pd.Series(pd.to_numeric(distinct_cells)[codes], index=column.index)
    except (TypeError, ValueError):
        return column


def _unescape_columns(table: LabelTable, columns: list[str]) -> LabelTable:
    """Restore the text that `write_events` escaped."""
    frame = table.frame.copy(deep=False)
    for column in columns:
        frame[column] = pd.Series([unescape_field(cell) for cell in frame[column].tolist()], dtype=object)
    return replace(table, frame=frame)


def build_dataset(table: LabelTable, source: str, converts_text: bool) -> Dataset:
    """Return the Dataset of `table`. With `converts_text`, columns of numbers or booleans get that dtype."""
    options = table.options
    if table.frame.empty:
        raise ValueError(f"{table.name} has no rows below its header.")
    times = find_time_columns(table.frame, options, table.name)
    roles = assign_column_roles(table.frame, options, id_column=table.id_column, times=times, table_name=table.name)
    text_columns = [table.id_column, roles.label] if roles.label else [table.id_column]
    if times and times.has_events:
        table = _unescape_columns(table, text_columns)
    rows = _locate_rows(table, times)

    frame = table.frame
    row_values = {}
    if roles.group:
        row_values["groups"] = np.array(parse_text_column(frame[roles.group]), dtype=object)
    if roles.fold and options.fold_column is not False:
        row_values["folds"] = parse_fold_column(frame, roles.fold, rows.ids, table.name)
    if roles.weight:
        row_values["weights"] = parse_weight_column(frame, roles.weight, rows.ids, table.name)
    first_rows = find_first_rows(rows.ids, row_values.values(), table.name)
    classes, targets, events = _parse_targets(table, roles, rows)

    clips = [rows.clips[row] for row in first_rows.tolist()]
    if times and roles.label and clips[0].end is not None:
        targets = join_overlapping_labels(clips, targets, table.name)
    frame = frame.iloc[first_rows].reset_index(drop=True)
    metadata = frame[roles.metadata]
    if converts_text:
        frame = pd.DataFrame(
            {name: frame[name] if name in text_columns else _convert_column(frame[name]) for name in frame}
        )
    ids = [rows.ids[row] for row in first_rows.tolist()]
    data = create_dataset(ids=ids, classes=classes, targets=targets, table=frame, clips=clips, source=source)
    clip_values = {name: values[first_rows] for name, values in row_values.items()}
    data = replace(
        data,
        groups=clip_values.get("groups", data.groups),
        folds=clip_values.get("folds", data.folds),
        weights=clip_values.get("weights", data.weights),
        group_columns=(roles.group,) if roles.group else (),
        ignores_groups=options.group_column is False,
        events=events,
    )
    if options.group_column is not False:
        data = infer_groups(data, metadata, table.name)
    if roles.fold is None and options.fold_column is not False:
        data = infer_folds(data, metadata, table.name)
    return data
