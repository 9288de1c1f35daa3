"""The columns of a label table that relate clips in different folds, and so make a score optimistic."""

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pandas as pd

from .dataset import NO_FOLD, Dataset
from .folds import find_connected_rows
from .metrics import POSITIVE_THRESHOLD
from .tables import find_column

# Clips that share such a value are alike, but only the user knows whether the test set shares them too.
LINKING_COLUMN_NAMES = (
    "author",
    "recordist",
    "uploader",
    "username",
    "site",
    "site_id",
    "location",
    "sensor_id",
    "speaker",
    "speaker_id",
    "patient",
    "patient_id",
)
_MIN_EXCESS_AGREEMENT = 0.1  # as a fraction of the distance from chance to perfect agreement
_MIN_STANDARD_ERRORS = 4
_MIN_PAIR_COUNT = 10
# If clips with the same labels agree on a column this often, it restates the labels, as a scientific name does.
_MIN_ALIAS_AGREEMENT = 0.9
_BLANK = -1  # the code of `pd.factorize` for a missing value


def find_related_clips(data: Dataset, recordings: Sequence[Hashable] | None = None) -> np.ndarray:
    """Return an index per clip, equal for clips that share a group or a recording. By default that is their file."""
    if recordings is None:
        recordings = [clip.file for clip in data.clips]
    inferred_keys = [keys.tolist() for _, keys in data.inferred_groups.items()]
    return find_connected_rows(recordings, data.groups.tolist(), *inferred_keys)


def iterate_leaking_columns(data: Dataset, components: np.ndarray) -> Iterator[tuple[str, str]]:
    """Yield each column that leaks, with an explanation. `components` are the clips that folds keep together.

    A column leaks if clips in different folds share its values, and either its name means a source of recordings or
    those clips share a class more often than chance.
    """
    linking_columns = {find_column(data.table, [name]) for name in LINKING_COLUMN_NAMES}
    label_bits = np.packbits(data.targets >= POSITIVE_THRESHOLD, axis=1)
    label_codes, _ = pd.factorize(np.array([row.tobytes() for row in label_bits], dtype=object))
    same_label_pairs = _sample_pairs(label_codes, components, data.folds)
    random_pairs = _sample_pairs(np.zeros(len(data), int), components, data.folds)

    def measure_agreement(pairs: np.ndarray) -> float:
        return float((label_bits[pairs[0]] & label_bits[pairs[1]]).any(axis=1).mean())

    for name in data.table.columns.difference(data.classes, sort=False):
        codes = _encode_column(data.table[name])
        pairs = _sample_pairs(codes, components, data.folds)
        if pairs.size == 0 or codes.max() == 0:
            continue
        text = f"Clips in different folds share a value of {name!r}"
        if name not in linking_columns:
            if min(pairs.shape[1], random_pairs.shape[1]) < _MIN_PAIR_COUNT or _is_alias(codes, same_label_pairs):
                continue
            agreement = measure_agreement(pairs)
            chance = measure_agreement(random_pairs)
            if not _exceeds_chance(agreement, chance, pairs.shape[1]):
                continue
            text += f". Two such clips share a class in {agreement:.0%} of cases, against {chance:.0%} by chance"
        yield str(name), f"{text}. If the test set has other values, pass group_column={name!r} to read_dataset."


def _encode_column(column: pd.Series) -> np.ndarray:
    """Return a code per cell, or _BLANK. Cells are compared as text, because they may be lists."""
    text = column.astype(str)
    codes, _ = pd.factorize(text.mask(column.isna() | (text == "")))
    return codes


def _sample_pairs(codes: np.ndarray, components: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return random pairs of rows, 2 x pairs, that have equal `codes` and can be in different folds."""
    shuffled_rows = np.random.default_rng(0).permutation(np.flatnonzero(codes != _BLANK))
    rows = shuffled_rows[np.argsort(codes[shuffled_rows], kind="stable")]
    first, second = rows[:-1], rows[1:]
    is_separable = (components[first] != components[second]) & (
        (folds[first] != folds[second]) | (folds[first] == NO_FOLD)
    )
    return np.stack([first, second])[:, is_separable & (codes[first] == codes[second])]


def _is_alias(codes: np.ndarray, same_label_pairs: np.ndarray) -> bool:
    first_codes, second_codes = codes[same_label_pairs]
    return len(first_codes) == 0 or (first_codes == second_codes).mean() >= _MIN_ALIAS_AGREEMENT


def _exceeds_chance(agreement: float, chance: float, pair_count: int) -> bool:
    chance = max(chance, 1 / pair_count)
    standard_error = math.sqrt(chance * (1 - chance) / pair_count)
    return agreement - chance > max(_MIN_EXCESS_AGREEMENT * (1 - chance), _MIN_STANDARD_ERRORS * standard_error)
