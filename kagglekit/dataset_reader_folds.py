"""Read the groups, folds and sampling weights of a label table."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ._messages import format_list, logger
from .dataset import ALWAYS_TRAINED, Dataset
from .tables import find_column, parse_numeric_columns, parse_text_column

# Columns that name the recording from which a clip was cut. The generic name may also hold a taxon, such as "frog".
_GENERIC_GROUP_COLUMN_NAME = "group"
GROUP_COLUMN_NAMES = (
    "src_file",
    "source_file",
    "source_recording",
    "source_id",
    "original_file",
    "orig_file",
    "original_filename",
    "fsID",
    "freesound_id",
    "YTID",
    "youtube_id",
    "video_id",
    "recording_id",
    "group_id",
    _GENERIC_GROUP_COLUMN_NAME,
)
INFERRED_FOLD_COLUMN_NAMES = ("kfold", "k_fold")
_MIN_TAXON_PURITY = 0.9
_FOLD_NUMBER_LIMIT = 1_000_000


def infer_groups(data: Dataset, metadata: pd.DataFrame, table_name: str) -> Dataset:
    """Return `data` with the keys of each column that names the source recording. The first is the default `groups`."""
    keys_by_name = {}
    for name in GROUP_COLUMN_NAMES:
        column = find_column(metadata, [name])
        is_generic = name == _GENERIC_GROUP_COLUMN_NAME
        if column is None or (is_generic and data.group_columns):
            continue
        keys = np.array(parse_text_column(metadata[column]), dtype=object)
        if is_generic and _is_taxonomy(keys, data.targets):
            logger.info(f"{table_name}: column {column!r} groups classes and not recordings, so folds ignore it.")
            continue
        logger.info(
            f"{table_name}: column {column!r} gives the groups, and no fold trains on a group that it is scored on. "
            "Pass group_column=False to ignore groups."
        )
        keys_by_name[name] = keys
    if not keys_by_name:
        return data
    data = replace(data, inferred_groups=pd.DataFrame(keys_by_name, dtype=object))
    if data.group_columns:
        return data
    return replace(data, groups=next(iter(keys_by_name.values())), is_group_inferred=np.ones(len(data), bool))


def _is_taxonomy(groups: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether `groups` partition the classes. Holding such a group out would leave its classes untrained."""
    if len(set(groups)) >= targets.shape[1]:
        return False
    positive_counts = pd.DataFrame(targets > 0).groupby(groups).sum().to_numpy()
    return bool(positive_counts.max(axis=0).sum() > _MIN_TAXON_PURITY * positive_counts.sum())


def infer_folds(data: Dataset, metadata: pd.DataFrame, table_name: str) -> Dataset:
    """Return `data` with the folds of a `kfold` column, if it has one that holds fold numbers."""
    column = find_column(metadata, INFERRED_FOLD_COLUMN_NAMES)
    if column is None:
        return data
    try:
        folds = parse_fold_column(metadata, column, data.ids, table_name)
    except ValueError as error:
        logger.warning(f"{error} The column is ignored.")
        return data
    if len(np.unique(folds)) < 2:  # Notebooks fill the column with -1 before they assign folds.
        return data
    logger.info(f"{table_name}: column {column!r} gives the folds.")
    return replace(data, folds=folds, is_fold_inferred=np.ones(len(data), bool))


def parse_fold_column(frame: pd.DataFrame, column: str, ids: list[str], table_name: str) -> np.ndarray:
    """Return the fold number of each row."""
    folds = parse_numeric_columns(frame, [column], ids, table_name)[:, 0]
    is_valid = (folds >= ALWAYS_TRAINED) & (folds < _FOLD_NUMBER_LIMIT) & (folds == np.round(folds))
    if not is_valid.all():
        invalid_ids = [ids[row] for row in np.flatnonzero(~is_valid)]
        raise ValueError(
            f"{table_name}: column {column!r} has no valid fold number for {format_list(invalid_ids)}. "
            "Use integers from 0 or 1, and -1 for rows that are always trained on."
        )
    return folds.astype(int)


def parse_weight_column(frame: pd.DataFrame, column: str, ids: list[str], table_name: str) -> np.ndarray:
    """Return the sampling weight of each row."""
    weights = parse_numeric_columns(frame, [column], ids, table_name)[:, 0]
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        invalid_ids = [ids[row] for row in np.flatnonzero(~is_valid)]
        raise ValueError(
            f"{table_name}: weight_column={column!r} has no valid weight for {format_list(invalid_ids)}. "
            "Use finite numbers of at least 0."
        )
    if not weights.any():
        raise ValueError(f"{table_name}: weight_column={column!r} is 0 in every row, so no clip could be sampled.")
    return weights
