"""The Dataset: audio clips with their targets, groups, folds and sampling weights."""

import math
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from . import limits
from ._messages import format_count, format_list, format_suggestion, logger
from ._validation import check_choice, check_type
from .audio_files import Clip
from .tables import normalize_spelling

# Special values of Dataset.folds.
ALWAYS_TRAINED = -1
NO_FOLD = -2

EVENT_COLUMNS = ("id", "onset", "offset", "label")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Labelled audio clips, as returned by `read_dataset` and `concat`.

    ``len(data)`` is the clip count, and ``data[rows]`` selects clips by slice, indices or boolean mask.

    Parameters
    ----------
    ids : list of str
        The id of each clip.
    classes : list of str
        The class names, in the column order of `targets`.
    targets : numpy.ndarray of shape (n_clips, n_classes)
        Values from 0 to 1, with NaN where a label is masked.
    table : pandas.DataFrame
        The row of the label table for each clip, with all its columns. Of several rows, it is the first.
    clips : list of Clip
        The audio of each clip: ``.file.path``, and ``.start`` and ``.end`` in seconds. ``.end`` is None for a whole
        file.
    groups : numpy.ndarray of shape (n_clips,)
        The group key of each clip, or "" if it has none. A group is never split across folds.
    folds : numpy.ndarray of shape (n_clips,)
        The fold numbers from the table: -1 for a clip that is always trained on, and -2 if the table has none.
    weights : numpy.ndarray of shape (n_clips,)
        The relative sampling weight of each clip.
    sources : numpy.ndarray of shape (n_clips,)
        The name of the table that each clip comes from.
    is_group_inferred, is_fold_inferred : numpy.ndarray of shape (n_clips,)
        Whether a clip's group or fold comes from a column that no argument named, such as ``src_file`` or ``kfold``.
    inferred_groups : pandas.DataFrame
        The keys of every group column that no argument named. Clips that share any of them are related.
    group_columns : tuple of str
        The columns that `group_column` named. Those of `data` also apply to the other inputs of `train`.
    ignores_groups : bool
        Whether the table was read with ``group_column=False``.
    events : pandas.DataFrame or None
        One row per sound event: ``id``, ``onset``, ``offset`` and ``label``, in seconds from the start of that id's
        clip. A class that is positive in `targets` and has no event in a clip is a tag: its times are unknown.

    Examples
    --------
    >>> import kagglekit as kk
    >>> data = kk.read_dataset(pd.DataFrame({"fname": ["a.wav", "b.wav"], "labels": ["dog", "dog,owl"]}))
    >>> data
    Dataset(2 clips, 2 classes, 2 files not found)
    >>> data[data.targets[:, 1] == 1].ids
    ['b.wav']
    """

    ids: list[str]
    classes: list[str]
    targets: np.ndarray
    table: pd.DataFrame
    clips: list[Clip]
    groups: np.ndarray
    folds: np.ndarray
    weights: np.ndarray
    sources: np.ndarray
    is_group_inferred: np.ndarray
    is_fold_inferred: np.ndarray
    inferred_groups: pd.DataFrame
    group_columns: tuple[str, ...] = ()
    ignores_groups: bool = False
    events: pd.DataFrame | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | ArrayLike) -> "Dataset":
        """Select clips by slice, indices or boolean mask."""
        indices = _resolve_indices(rows, len(self))
        ids = [self.ids[index] for index in indices]
        return replace(
            self,
            ids=ids,
            events=_select_events(self.events, "id", ids),
            targets=self.targets[indices],
            table=self.table.iloc[indices].reset_index(drop=True),
            clips=[self.clips[index] for index in indices],
            groups=self.groups[indices],
            folds=self.folds[indices],
            weights=self.weights[indices],
            sources=self.sources[indices],
            is_group_inferred=self.is_group_inferred[indices],
            is_fold_inferred=self.is_fold_inferred[indices],
            inferred_groups=self.inferred_groups.iloc[indices].reset_index(drop=True),
        )

    def __repr__(self) -> str:
        parts = [f"{len(self)} clips", f"{len(self.classes)} classes"]
        if self.events is not None:
            parts.append(f"{len(self.events)} events")
        missing_files = {clip.file for clip in self.clips if clip.file.lookup_error}
        if missing_files:
            parts.append(f"{format_count(len(missing_files), 'file')} not found")
        return f"Dataset({', '.join(parts)})"

    def select(self, *, classes: Iterable[str] | None = None, ids: Iterable[str] | None = None) -> "Dataset":
        """Select classes, clips or both by name, with their events.

        Parameters
        ----------
        classes : list of str, optional
            The classes to keep, in order. Clips that have none of them stay, as negative samples.
        ids : list of str, optional
            The ids of the clips to keep, in order.

        Returns
        -------
        Dataset
            The selection.

        Examples
        --------
        >>> import kagglekit as kk
        >>> data = kk.read_dataset(pd.DataFrame({"fname": ["a.wav", "b.wav"], "labels": ["dog", "cat,owl"]}))
        >>> data.select(classes=["owl", "dog"], ids=["b.wav"]).targets.tolist()
        [[1.0, 0.0]]
        """
        data = self if ids is None else self[_find_indices("ids", ids, self.ids)]
        if classes is None:
            return data
        columns = _find_indices("classes", classes, self.classes)
        if not columns:
            raise ValueError("classes is empty. Name at least one class.")
        names = [self.classes[column] for column in columns]
        events = _select_events(data.events, "label", names)
        return replace(data, classes=names, targets=data.targets[:, columns], events=events)

    def align_targets(self, classes: Sequence[str], fill_value: float = 0.0) -> np.ndarray:
        """Return the targets with one column for each of `classes`.

        Parameters
        ----------
        classes : sequence of str
            The class names, in column order.
        fill_value : float, default 0.0
            The target of a class that is not in this Dataset: 0 is negative, and NaN is masked.

        Returns
        -------
        numpy.ndarray of shape (n_clips, len(classes))
            A float32 copy of the targets.

        Examples
        --------
        >>> import kagglekit as kk
        >>> data = kk.read_dataset(pd.DataFrame({"fname": ["a.wav"], "labels": ["dog"]}))
        >>> data.align_targets(["cat", "dog"]).tolist()
        [[0.0, 1.0]]
        """
        if isinstance(classes, str):
            raise TypeError(f"classes must be a list of class names, such as [{classes!r}].")
        table = pd.DataFrame(self.targets, columns=respell_classes(self.classes, classes))
        return table.reindex(columns=list(classes), fill_value=fill_value).to_numpy("float32", copy=True)


def respell_classes(names: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return `names` in the spelling of `classes`, where the two differ only in Unicode form or spaces."""
    other_classes = set(classes) - set(names)
    spellings = {normalize_spelling(str(name)): name for name in sorted(other_classes)}
    exact_names = set(classes)
    return [name if name in exact_names else spellings.pop(normalize_spelling(name), name) for name in names]


def _find_indices(parameter: str, names: Iterable[str], known_names: Sequence[str]) -> list[int]:
    """Return the index in `known_names` of each distinct name, or raise an error that names `parameter`."""
    if isinstance(names, str):
        raise TypeError(f"{parameter} must be a list of names, such as [{names!r}].")
    check_type(parameter, names, Iterable, "a list of names")
    requested_names = list(dict.fromkeys(map(str, names)))
    indices = {name: index for index, name in enumerate(known_names)}
    unknown_names = [name for name in requested_names if name not in indices]
    if unknown_names:
        suggestion = format_suggestion(unknown_names[0], known_names)
        raise ValueError(
            f"{parameter} contains names that the Dataset lacks: {format_list(unknown_names)}.{suggestion}"
        )
    return [indices[name] for name in requested_names]


def _select_events(events: pd.DataFrame | None, column: str, values: Collection[str]) -> pd.DataFrame | None:
    if events is None:
        return None
    return events[events[column].isin(values)].reset_index(drop=True)


def _resolve_indices(rows: slice | ArrayLike, clip_count: int) -> np.ndarray:
    all_indices = np.arange(clip_count)
    if isinstance(rows, slice):
        return all_indices[rows]
    selection = np.atleast_1d(rows)
    if selection.size == 0:  # NumPy gives an empty list a float dtype, which cannot be an index
        return all_indices[:0]
    if selection.dtype == object:  # such as a column of True and False from which missing values were removed
        selection = np.array(selection.tolist())
    if selection.dtype.kind not in "biu":
        raise TypeError(
            f"rows in data[rows] must be a slice, integer indices or a boolean mask, not {reprlib.repr(rows)}. "
            "Select by name with data.select(). The columns of the label table are in data.table."
        )
    return all_indices[selection]


def create_dataset(
    ids: list[str],
    classes: list[str],
    targets: np.ndarray,
    table: pd.DataFrame,
    clips: list[Clip],
    source: str,
    groups: Sequence[str] | np.ndarray | None = None,
    folds: np.ndarray | None = None,
) -> Dataset:
    """Return a Dataset with one source and unit weights. By default, the clips have no group and no fold."""
    clip_count = len(ids)
    if groups is None:
        groups = [""] * clip_count
    if folds is None:
        folds = np.full(clip_count, NO_FOLD)
    return Dataset(
        ids=ids,
        classes=classes,
        targets=targets,
        table=table,
        clips=clips,
        groups=np.array(groups, dtype=object),
        folds=folds,
        weights=np.ones(clip_count),
        sources=np.full(clip_count, source, dtype=object),
        is_group_inferred=np.zeros(clip_count, bool),
        is_fold_inferred=np.zeros(clip_count, bool),
        inferred_groups=pd.DataFrame(index=range(clip_count)),
    )


def drop_inferred_columns(data: Dataset) -> Dataset:
    """Return `data` without the groups and folds that were inferred from column names."""
    return replace(
        data,
        groups=np.where(data.is_group_inferred, "", data.groups),
        folds=np.where(data.is_fold_inferred, NO_FOLD, data.folds),
        is_group_inferred=np.zeros(len(data), bool),
        is_fold_inferred=np.zeros(len(data), bool),
        inferred_groups=pd.DataFrame(index=range(len(data))),
    )


def check_dataset(name: str, value: object) -> None:
    """Raise an error that names the parameter `name` unless `value` is a non-empty Dataset."""
    if not isinstance(value, Dataset):
        raise TypeError(f"{name} must be a Dataset, not {type(value).__name__}. Create one with read_dataset(table).")
    if len(value) == 0:
        raise ValueError(f"{name} has no clips.")


def check_target_size(row_count: int, classes: Sequence[str], table_name: str) -> None:
    """Raise ValueError if `classes` is empty or has duplicates, or if the target matrix would exceed the limits."""
    if not classes:
        raise ValueError(f"{table_name} has no class. Pass label_column=, or classes= if no row has a label.")
    if len(classes) > limits.CLASSES or row_count * len(classes) > limits.TABLE_CELLS:
        raise ValueError(
            f"{table_name} has {row_count:,} rows and {len(classes):,} classes, above the limit of "
            f"{limits.CLASSES:,} classes or {limits.TABLE_CELLS:,} targets. Check label_column=."
        )
    duplicates = [name for name, count in Counter(classes).items() if count > 1]
    if duplicates:
        raise ValueError(f"classes= contains {format_list(duplicates)} more than once.")


def check_weights(weights: Sequence[float] | None, count: int, noun: str) -> np.ndarray:
    """Return `weights` as an array of `count` non-negative numbers, all 1 by default. `noun` names the items."""
    if count == 0:
        raise ValueError(f"The list of {noun}s is empty.")
    if weights is None:
        return np.ones(count)
    message = f"weights={weights!r} must contain one number per {noun} ({count}), none negative and not all 0."
    try:
        values = np.asarray(weights, dtype=float)
    except (TypeError, ValueError) as error:
        raise type(error)(message) from None
    if values.shape != (count,) or not np.isfinite(values).all() or (values < 0).any() or not values.any():
        raise ValueError(message)
    return values


def join_classes(class_lists: Sequence[Sequence[str]]) -> list[str]:
    """Return the union of `class_lists`: in their order if they are all equal, and otherwise sorted."""
    first_classes = list(class_lists[0])
    if all(list(classes) == first_classes for classes in class_lists):
        return first_classes
    union = first_classes
    for classes in class_lists[1:]:
        union = sorted({*union, *respell_classes(classes, union)})
    return union


def concat(
    datasets: Sequence[Dataset], *, weights: Sequence[float] | None = None, missing_classes: str = "negative"
) -> Dataset:
    """Concatenate Datasets, matching their classes by name.

    Parameters
    ----------
    datasets : sequence of Dataset
        The Datasets to concatenate.
    weights : sequence of float, optional
        One sampling weight per Dataset, all 1 by default. A clip of weight 2 is sampled twice as often as a clip of
        weight 1.
    missing_classes : {"negative", "mask"}, default "negative"
        The target of a class for the clips of a Dataset that lacks it. "negative" is right if the class does not
        occur in them. "mask" excludes it from their loss and their score, which is right if nobody annotated it.

    Returns
    -------
    Dataset
        All the clips, in order. An id that occurs more than once becomes ``<source>/<id>``, where the source is the
        name of its table.

    Examples
    --------
    >>> import kagglekit as kk
    >>> curated = kk.read_dataset(pd.DataFrame({"fname": ["a.wav"], "labels": ["owl"]}))
    >>> noisy = kk.read_dataset(pd.DataFrame({"fname": ["b.wav"], "labels": ["dog"]}))
    >>> data = kk.concat([curated, noisy], weights=[2, 1])
    >>> data.classes, data.weights.tolist()
    (['dog', 'owl'], [2.0, 1.0])
    """
    check_type("datasets", datasets, Collection, "a list of Datasets")
    check_choice("missing_classes", missing_classes, ("negative", "mask"))
    dataset_weights = check_weights(weights, len(datasets), "dataset")
    for data in datasets:
        check_dataset("Each item of datasets", data)
    classes = join_classes([data.classes for data in datasets])
    check_target_size(sum(len(data) for data in datasets), classes, "The concatenated table")
    _log_missing_classes(datasets, classes, missing_classes)

    fill_value = math.nan if missing_classes == "mask" else 0.0
    sources = _concatenate_sources(datasets)
    ids = _prefix_duplicate_ids([clip_id for data in datasets for clip_id in data.ids], sources)
    clip_weights = [data.weights * weight for data, weight in zip(datasets, dataset_weights, strict=True)]
    return Dataset(
        ids=ids,
        classes=classes,
        targets=np.concatenate([data.align_targets(classes, fill_value) for data in datasets]),
        table=pd.concat([data.table for data in datasets], ignore_index=True),
        clips=[clip for data in datasets for clip in data.clips],
        groups=np.concatenate([data.groups for data in datasets]),
        folds=np.concatenate([data.folds for data in datasets]),
        weights=np.concatenate(clip_weights),
        sources=sources,
        is_group_inferred=np.concatenate([data.is_group_inferred for data in datasets]),
        is_fold_inferred=np.concatenate([data.is_fold_inferred for data in datasets]),
        inferred_groups=pd.concat([data.inferred_groups for data in datasets], ignore_index=True).fillna(""),
        group_columns=tuple(dict.fromkeys(name for data in datasets for name in data.group_columns)),
        ignores_groups=all(data.ignores_groups for data in datasets),
        events=_concatenate_events(datasets, ids, classes),
    )


def _concatenate_events(datasets: Sequence[Dataset], ids: Sequence[str], classes: Sequence[str]) -> pd.DataFrame | None:
    """Return the events of all `datasets`, with the `ids` and `classes` of their concatenation."""
    tables = []
    start_index = 0
    for data in datasets:
        end_index = start_index + len(data)
        if data.events is not None:
            new_ids = dict(zip(data.ids, ids[start_index:end_index], strict=True))
            new_labels = dict(zip(data.classes, respell_classes(data.classes, classes), strict=True))
            events = data.events
            tables.append(events.assign(id=events["id"].map(new_ids), label=events["label"].map(new_labels)))
        start_index = end_index
    return pd.concat(tables, ignore_index=True) if tables else None


def _log_missing_classes(datasets: Sequence[Dataset], classes: Sequence[str], missing_classes: str) -> None:
    for index, data in enumerate(datasets):
        names = sorted(set(classes) - set(respell_classes(data.classes, classes)))
        if not names:
            continue
        subject = f"datasets[{index}] ({data.sources[0]}) lacks {len(names)} of the classes: {format_list(names)}."
        if missing_classes == "mask":
            logger.info(f"{subject} They are masked for its clips.")
        else:
            logger.warning(
                f"{subject} They are negative for its clips. If they may occur there, pass missing_classes='mask'."
            )


def _concatenate_sources(datasets: Sequence[Dataset]) -> np.ndarray:
    """Return each clip's source. A Dataset that reuses an earlier source name gets its position as a suffix."""
    source_arrays = []
    used_names: set[str] = set()
    for position, data in enumerate(datasets, start=1):
        sources = data.sources
        if not used_names.isdisjoint(sources):
            sources = sources + f"-{position}"
        used_names.update(sources)
        source_arrays.append(sources)
    return np.concatenate(source_arrays)


def _prefix_duplicate_ids(ids: Sequence[str], sources: np.ndarray) -> list[str]:
    id_counts = Counter(ids)
    return [
        f"{source}/{clip_id}" if id_counts[clip_id] > 1 else clip_id
        for clip_id, source in zip(ids, sources, strict=True)
    ]
