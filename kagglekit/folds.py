"""Split clips into cross-validation folds that are stratified by class and never divide a group."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ._messages import format_list
from ._validation import check_type
from .dataset import ALWAYS_TRAINED, NO_FOLD, Dataset

# Stored runs recompute their folds, so these values, the order of the random draws and the order of the
# floating-point operations in this module must not change.
_POSITIVE_THRESHOLD = 0.5
_MAX_ITERATIONS = 4
_RARE_STRATUM_WEIGHT = 100.0
_TIE_BREAK_SCALE = 1e-9


@dataclass(frozen=True)
class _StratumCounts:
    """The clip count of each group in each stratum, as a groups x strata matrix in compressed sparse row form.

    The entries of group `g` are `strata[offsets[g]:offsets[g + 1]]` and the same slice of `counts`.
    `totals` has the clip count of each stratum.
    """

    offsets: np.ndarray
    strata: np.ndarray
    counts: np.ndarray
    totals: np.ndarray


def make_folds(
    targets: ArrayLike, n_folds: int = 5, *, groups: Collection[Hashable] | None = None, seed: int = 0
) -> np.ndarray:
    """Assign each clip to a cross-validation fold by iterative multi-label stratification.

    Groups are assigned greedily, the largest first and then those with the rarest classes, each to the fold that has
    the fewest clips of its classes. Further iterations reassign each group, which corrects the greedy order's bias.

    Parameters
    ----------
    targets : array-like of shape (n_clips, n_classes)
        The label matrix. A value of 0.5 or more is a positive.
    n_folds : int, default 5
        The number of folds, from 1 to the number of groups.
    groups : array-like of shape (n_clips,), optional
        A group key for each clip. Clips with equal keys get the same fold. A clip whose key is None or NaN is a
        group of its own, as is every clip by default.
    seed : int, default 0
        The seed that breaks ties.

    Returns
    -------
    numpy.ndarray of shape (n_clips,)
        The fold index of each clip, from 0 to ``n_folds - 1``.

    Examples
    --------
    >>> import kagglekit as kk
    >>> folds = kk.make_folds([[1, 0]] * 6 + [[0, 1]] * 3, n_folds=3)
    >>> sorted(folds[:6].tolist()), sorted(folds[6:].tolist())
    ([0, 0, 1, 1, 2, 2], [0, 1, 2])
    """
    is_positive = _binarize_targets(targets)
    clip_count = len(is_positive)
    group_indices = _encode_groups(groups, clip_count)
    group_count = group_indices.max(initial=-1) + 1
    if not isinstance(n_folds, int | np.integer) or not 1 <= n_folds <= group_count:
        noun = "clips" if group_count == clip_count else "groups"
        raise ValueError(
            f"Cannot make {n_folds!r} folds from {group_count} {noun}. "
            f"n_folds must be an integer from 1 to {group_count}."
        )
    try:
        generator = np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise type(error)(f"seed must be a non-negative integer, not {seed!r}.") from None

    stratum_counts = _count_strata(is_positive, group_indices, group_count)
    group_folds = _stratify_groups(stratum_counts, n_folds, generator)
    return group_folds[group_indices]


def _binarize_targets(targets: ArrayLike) -> np.ndarray:
    try:
        matrix = np.asarray(targets, dtype="float32")
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"targets must be a numeric matrix of clips x classes, such as Dataset.targets: {error}"
        ) from None
    if matrix.ndim != 2:
        raise ValueError(f"targets must be a matrix of clips x classes, but its shape is {matrix.shape}.")
    return matrix >= _POSITIVE_THRESHOLD


def _encode_groups(groups: Collection[Hashable] | None, clip_count: int) -> np.ndarray:
    """Return a consecutive group index for each clip. Clips with a missing key get the last indices, one each."""
    if groups is None:
        return np.arange(clip_count)
    check_type("groups", groups, Collection, "a sequence with one key per clip")
    if len(groups) != clip_count:
        raise ValueError(f"groups has {len(groups)} entries for {clip_count} clips. Pass one entry per clip.")
    group_indices, keys = pd.factorize(pd.Series(list(groups), dtype=object))
    is_missing = group_indices < 0
    group_indices[is_missing] = len(keys) + np.arange(is_missing.sum())
    return group_indices


def _count_strata(is_positive: np.ndarray, group_indices: np.ndarray, group_count: int) -> _StratumCounts:
    # The strata are the classes, the clips without a label, and all clips. The last one balances the fold sizes.
    is_unlabelled = ~is_positive.any(axis=1)
    membership = np.column_stack([is_positive, is_unlabelled, np.ones(len(is_positive), bool)])
    stratum_count = membership.shape[1]

    clip_indices, clip_strata = np.nonzero(membership)
    flat_indices, counts = np.unique(group_indices[clip_indices] * stratum_count + clip_strata, return_counts=True)
    entry_groups, entry_strata = np.divmod(flat_indices, stratum_count)
    return _StratumCounts(
        offsets=np.searchsorted(entry_groups, np.arange(group_count + 1)),
        strata=entry_strata,
        counts=counts,
        totals=membership.sum(axis=0),
    )


def _order_groups(matrix: _StratumCounts, generator: np.random.Generator) -> list[int]:
    """Return the group indices by descending size, then by the size of their rarest stratum, then at random."""
    starts = matrix.offsets[:-1]
    group_sizes = np.add.reduceat(matrix.counts, starts)
    rarest_totals = np.minimum.reduceat(matrix.totals[matrix.strata], starts)
    order: list[int] = np.lexsort((generator.random(len(starts)), rarest_totals, -group_sizes)).tolist()
    return order


def _stratify_groups(matrix: _StratumCounts, n_folds: int, generator: np.random.Generator) -> np.ndarray:
    """Return the fold index of each group."""
    # A stratum with no more clips than folds has priority, so that each of its clips gets a different fold.
    priorities = np.where(matrix.totals <= n_folds, _RARE_STRATUM_WEIGHT, 1.0)
    stratum_weights = priorities / np.maximum(matrix.totals, 1)
    entry_weights = matrix.counts * stratum_weights[matrix.strata]

    order = _order_groups(matrix, generator)
    tie_breakers = generator.random((len(order), n_folds)) * _TIE_BREAK_SCALE
    fold_counts = np.zeros((n_folds, len(matrix.totals)))
    group_folds = [NO_FOLD] * len(order)
    for _ in range(_MAX_ITERATIONS):
        previous_folds = list(group_folds)
        for group in order:
            entries = slice(matrix.offsets[group], matrix.offsets[group + 1])
            strata = matrix.strata[entries]
            counts = matrix.counts[entries]
            if group_folds[group] != NO_FOLD:
                fold_counts[group_folds[group], strata] -= counts
            fold_costs = fold_counts[:, strata] @ entry_weights[entries] + tie_breakers[group]
            group_folds[group] = int(fold_costs.argmin())
            fold_counts[group_folds[group], strata] += counts
        if group_folds == previous_folds:
            break
    return np.array(group_folds)


def find_connected_rows(*key_columns: Sequence[Hashable]) -> np.ndarray:
    """Return each row's connected component. Rows are adjacent if they share a key other than "" in any column.

    >>> find_connected_rows(["a", "a", "", ""], [1, 2, 2, 3]).tolist()
    [0, 0, 0, 1]
    """
    from scipy.sparse import coo_array, csgraph  # slow to import, and only training needs it

    edges = []
    for keys in key_columns:
        first_row_by_key: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            neighbor = row if key == "" else first_row_by_key.setdefault(key, row)
            edges.append((row, neighbor))

    row_count = len(key_columns[0])
    rows, neighbors = np.array(edges, dtype="int32").T
    graph = coo_array((np.ones(len(edges)), (rows, neighbors)), shape=(row_count, row_count))
    _, components = csgraph.connected_components(graph, directed=False)
    return components


def _check_explicit_groups(data: Dataset) -> None:
    """Raise ValueError if the fold column contradicts a `group_column` argument."""
    rows = np.flatnonzero((data.folds != NO_FOLD) & (data.groups != "") & ~data.is_group_inferred)
    distinct_counts = pd.Series(data.folds[rows]).groupby(data.groups[rows]).nunique()
    split_groups = distinct_counts.index[distinct_counts > 1]
    if len(split_groups):
        ids = [data.ids[row] for row in rows[data.groups[rows] == split_groups[0]]]
        raise ValueError(
            f"The fold column splits clips of one group of group_column ({format_list(ids, 4)}), which would leak "
            "into the score. Assign them to one fold, or remove the column."
        )


def _propagate_table_folds(data: Dataset, groups: np.ndarray) -> np.ndarray:
    """Return for each clip its fold in the table, or else that of the first clip of its group with one, or NO_FOLD."""
    has_fold = data.folds != NO_FOLD
    folds_by_group = pd.Series(data.folds[has_fold]).groupby(groups[has_fold]).first()
    group_folds = pd.Series(groups).map(folds_by_group).fillna(NO_FOLD).to_numpy(int)
    return np.where(has_fold, data.folds, group_folds)


def assign_folds(data: Dataset, groups: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Return each clip's fold: the one in the table if its group has one, and otherwise a stratified one.

    `n_folds` applies only if the table has no folds. Otherwise the remaining clips join the table's folds.
    """
    _check_explicit_groups(data)
    folds = _propagate_table_folds(data, groups)
    is_unassigned = folds == NO_FOLD
    if not is_unassigned.any():
        return folds

    unassigned_targets = data.targets[is_unassigned]
    unassigned_groups = list(groups[is_unassigned])
    fold_numbers = np.unique(folds[folds > ALWAYS_TRAINED])
    if len(fold_numbers):
        fold_count = min(len(fold_numbers), len(set(unassigned_groups)))
        fold_indices = make_folds(unassigned_targets, fold_count, groups=unassigned_groups, seed=seed)
        folds[is_unassigned] = fold_numbers[fold_indices]
    else:
        folds[is_unassigned] = make_folds(unassigned_targets, n_folds, groups=unassigned_groups, seed=seed)
    return folds


def count_unassigned_groups(data: Dataset, groups: np.ndarray) -> int | None:
    """Return the largest `n_folds` that `assign_folds` accepts, or None if the table's folds apply instead."""
    folds = _propagate_table_folds(data, groups)
    is_unassigned = folds == NO_FOLD
    if (folds > ALWAYS_TRAINED).any() or not is_unassigned.any():
        return None
    return len(np.unique(groups[is_unassigned]))


def split_groups_in_half(groups: np.ndarray) -> np.ndarray:
    """Return 0 or 1 for each row, alternating by group. The split does not depend on the labels."""
    group_indices, _ = pd.factorize(groups)
    return group_indices % 2
