"""Find the recording site of unlabelled audio, and balance the sampling weights between sites."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from .dataset import Dataset
from .tables import find_column, parse_text_column
from .train_data import Role, SamplePool, TrainingData

_SITE_COLUMN_NAMES = ("site", "site_id", "location", "sensor_id")
_WORD_SEPARATOR_PATTERN = re.compile(r"[\W_]+")
_COUNTER_PATTERN = re.compile(r"\d+(T\d+)?Z?")  # a serial number, a date or a time
# A site is weighted as if it had at least this share of the mean site's audio, or its few windows would be memorised.
_MIN_SITE_SIZE_SHARE = 0.1


def parse_site(file_name: str) -> str:
    """Return a file's directory and name without serial numbers, dates and times, which recorders add to a site's name.

    >>> parse_site("H02_20230420_074000.ogg"), parse_site("north/20240101T0300.wav")
    ('H02', 'north')
    """
    path = PurePosixPath(file_name)
    words = [word for word in _WORD_SEPARATOR_PATTERN.split(path.stem) if not _COUNTER_PATTERN.fullmatch(word)]
    return str(path.parent / "_".join(words))


def find_sites(dataset: Dataset) -> list[str]:
    """Return each clip's site: from a site column if the table has one, and otherwise from its file's name."""
    column = find_column(dataset.table, _SITE_COLUMN_NAMES)
    if column is not None:
        return parse_text_column(dataset.table[column])
    return [parse_site(clip.file.name) for clip in dataset.clips]


def compute_site_indices(data: TrainingData) -> np.ndarray:
    """Return an index of its site for each row of `data`. It is -1 outside the `unlabelled` audio."""
    dataset = data.datasets[Role.UNLABELLED]
    site_by_file = {clip.file: site for clip, site in zip(dataset.clips, find_sites(dataset), strict=True)}
    rows = data.role_rows[Role.UNLABELLED]
    site_indices = np.full(len(data.clips), -1)
    site_indices[rows], _ = pd.factorize(pd.Series([site_by_file[clip.file] for clip in data.clips[rows]]))
    return site_indices


def balance_sites(pool: SamplePool, site_indices: np.ndarray) -> SamplePool:
    """Give every site the same share of the pool's total weight. `site_indices` has one entry per sample."""
    if not len(pool):
        return pool
    site_weights = np.bincount(site_indices, pool.weights)
    min_weight = _MIN_SITE_SIZE_SHARE * site_weights[site_weights > 0].mean()
    weights = pool.weights / np.maximum(site_weights, min_weight)[site_indices]
    return replace(pool, weights=weights).scale_weights(pool.weights.sum())
