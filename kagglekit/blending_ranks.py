"""The ranks of a rank blend. They come from stored out-of-fold quantiles, so a score depends on no other file."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import safetensors.numpy

from .ensemble import Ensemble, Member

QUANTILES_NAME = "quantiles.safetensors"

_QUANTILE_COUNT = 129
# The levels lie strictly between 0 and 1, and are densest at the ends: a rare class's positives are in its top 1%.
_LEVELS = (1 - np.cos(np.pi * (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT)) / 2


def compute_quantiles(scores: np.ndarray) -> np.ndarray:
    """Return the quantiles of each class of `scores`, levels x classes. Rows of NaN are ignored."""
    return np.quantile(scores[~np.isnan(scores).all(axis=1)], _LEVELS, axis=0)


def convert_to_ranks(scores: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return the rank of each probability within its class, from 0 to 1. A higher score gets a higher rank.

    >>> quantiles = compute_quantiles(np.array([[0.0], [0.001], [0.002], [0.4], [0.8]]))
    >>> convert_to_ranks(np.array([[0.002], [0.4]]), quantiles).round(1).tolist()
    [[0.5], [0.7]]
    """
    # With the ends of the range as knots, scores beyond the extreme quantiles keep their order.
    levels = np.concatenate([[0.0], _LEVELS, [1.0]])
    ranks = np.full(scores.shape, np.nan)
    for column in np.flatnonzero(~np.isnan(quantiles[0])):
        knots = np.concatenate([[0.0], quantiles[:, column], [1.0]])
        # Equal knots give their last level in one direction and their first in the other, so ties get the mean rank.
        upper_ranks = np.interp(scores[:, column], knots, levels)
        lower_ranks = np.interp(-scores[:, column], -knots[::-1], levels[::-1])
        ranks[:, column] = (lower_ranks + upper_ranks) / 2
    return ranks


def _get_array_name(model: Ensemble, member: Member) -> str:
    """Name a member by its file's size and checksum, which stay the same when members are renamed or left out."""
    size, checksum = model.files[member.file]
    return f"{size}-{checksum:08x}"


def serialize_quantiles(models: Sequence[Ensemble], quantiles: Sequence[np.ndarray], classes: list[str]) -> bytes:
    """Return the attachment `QUANTILES_NAME`. Each model's members get its entry of `quantiles`, levels x `classes`."""
    column_by_class = {name: column for column, name in enumerate(classes)}
    arrays = {}
    for model, model_quantiles in zip(models, quantiles, strict=True):
        for member in model.members:
            columns = [column_by_class[name] for name in member.classes]
            arrays[_get_array_name(model, member)] = np.ascontiguousarray(model_quantiles[:, columns])
    return safetensors.numpy.save(arrays)


def read_quantiles(model: Ensemble, member: Member) -> np.ndarray | None:
    """Return the quantiles of a member of a rank blend, levels x its classes, or None for any other model."""
    if model.method != "rank":
        return None
    arrays = safetensors.numpy.load(model.read_file(model.attachments[QUANTILES_NAME]))
    return arrays[_get_array_name(model, member)]


def remove_ranks(model: Ensemble) -> Ensemble:
    """Return a view of `model` whose scores are probabilities, as a teacher's must be."""
    return replace(model, method="arithmetic") if model.method == "rank" else model
