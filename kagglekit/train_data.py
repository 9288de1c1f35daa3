"""A run's audio as one table of clips, and each fold's split of that table.

    inputs -> CheckedInputs -> TrainingData -> FoldSplit

Every value on this path is immutable.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ._deadline import NO_DEADLINE, Deadline
from ._messages import format_list, logger
from .audio_files import AudioError, AudioFile, AudioSource, Clip, format_file_errors, require_audio_files
from .audio_fingerprints import FINGERPRINT_BYTES, link_copies
from .audio_index import AudioIndex, index_audio_files
from .audio_segments import split_recording
from .dataset import ALWAYS_TRAINED, Dataset, check_dataset, create_dataset, drop_inferred_columns
from .folds import assign_folds, count_unassigned_groups, find_connected_rows
from .recipes import Recipe
from .serializers import compute_digest
from .train_events import EventTable, create_event_table
from .train_provenance import NO_GROUP, Provenance, compute_group_id_columns, compute_group_ids

_MIN_WINDOWS_TO_SPLIT = 1.5
_DIGEST_BLOCK_ROWS = 1024
# With `valid=`, a larger loss of training clips would cost more than the score is worth.
_MAX_EXCLUDED_SHARE = 0.5
_SPLIT_VERSION_KEY = "split_version"
_SPLIT_VERSION = 2


class Role(StrEnum):
    """The argument of `train` through which a clip came. Rows are numbered through the roles in this order."""

    DATA = "data"
    VALID = "valid"
    NOISY = "noisy"
    UNLABELLED = "unlabelled"
    BACKGROUND = "background"


type TrainingInputs = Mapping[Role, Dataset | AudioSource | None]

_SCORED_ROLES = (Role.DATA, Role.VALID)
_EVENT_ROLES = (Role.DATA, Role.NOISY, Role.BACKGROUND)  # The roles whose events are trained on.


@dataclass(frozen=True)
class SamplePool:
    """Rows of the clip table, with their sampling weights and targets.

    A sample's targets are `target_table[target_indices[index]]`, where NaN is masked. Pools share their table, so
    that selecting from a pool copies no targets. They also share the run's `events`, which are indexed by row.
    """

    rows: np.ndarray
    weights: np.ndarray
    target_table: np.ndarray
    target_indices: np.ndarray
    events: EventTable | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def gather_targets(self) -> np.ndarray:
        """Return a new matrix of the targets, (samples, classes)."""
        return self.target_table[self.target_indices]

    def select(self, indices: np.ndarray | slice) -> Self:
        """Return the samples at `indices`, which may also be a mask."""
        return replace(
            self, rows=self.rows[indices], weights=self.weights[indices], target_indices=self.target_indices[indices]
        )

    def clear(self) -> Self:
        """Return a pool with no samples."""
        return self.select(slice(0))

    def replace_targets(self, targets: np.ndarray) -> Self:
        """Return the same samples with one new row of targets each."""
        return replace(self, target_table=targets, target_indices=np.arange(len(targets)))

    def scale_weights(self, total: float) -> Self:
        """Return the same samples with weights that sum to `total`."""
        return replace(self, weights=self.weights * (total / max(self.weights.sum(), 1e-30)))

    def repeat_long_recordings(self) -> Self:
        """Return the pool with each sample repeated once for every window that an epoch draws from its clip."""
        if self.events is None:
            return self
        return self.select(np.repeat(np.arange(len(self)), self.events.epoch_window_counts[self.rows]))

    def balance_classes(self) -> Self:
        """Divide each sample's weight by the size of its rarest class."""
        is_positive = self.gather_targets() >= 0.5
        rarity = (is_positive / np.maximum(is_positive.sum(axis=0), 1)).max(axis=1)
        has_no_class = rarity == 0
        rarity[has_no_class] = 1 / max(1, has_no_class.sum())  # These samples count as one more class.
        return replace(self, weights=self.weights * rarity)

    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw by systematic sampling: each index as often as its weight implies, to within one."""
        order = rng.permutation(len(self))
        cumulative_weights = np.cumsum(self.weights[order]) / self.weights.sum()
        positions = (np.arange(count) + rng.uniform(0.01, 0.99)) / count
        return rng.permutation(order[np.searchsorted(cumulative_weights, positions)])

    def sample_independently(self, count: int, rng: np.random.Generator) -> Self:
        """Draw `count` samples with replacement, in a time that does not grow linearly with the pool."""
        return self.select(self._cumulative_distribution.searchsorted(rng.random(count), side="right"))

    @cached_property
    def _cumulative_distribution(self) -> np.ndarray:
        cumulative = np.cumsum(self.weights / self.weights.sum())
        return cumulative / cumulative[-1]


def concatenate_pools(*pools: SamplePool) -> SamplePool:
    """Join pools. Target tables are copied only if the pools have different ones."""
    tables = {id(pool.target_table): pool.target_table for pool in pools}
    offsets = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]), strict=False))
    return SamplePool(
        rows=np.concatenate([pool.rows for pool in pools]),
        weights=np.concatenate([pool.weights for pool in pools]),
        target_table=pools[0].target_table if len(tables) == 1 else np.concatenate(list(tables.values())),
        target_indices=np.concatenate([pool.target_indices + offsets[id(pool.target_table)] for pool in pools]),
        events=pools[0].events,
    )


@dataclass(frozen=True)
class CheckedInputs:
    """Each role's readable clips. Audio without labels is a Dataset with no classes."""

    datasets: dict[Role, Dataset]
    audio_index: AudioIndex


def check_inputs(inputs: TrainingInputs, skip_bad: bool, deadline: Deadline = NO_DEADLINE) -> CheckedInputs:
    """Check the type, the classes and the audio files of every input."""
    data = inputs[Role.DATA]
    check_dataset("data", data)
    assert isinstance(data, Dataset)
    datasets = {
        role: _convert_to_dataset(role, source, data.classes)
        for role in Role
        if (source := inputs.get(role)) is not None
    }
    audio_index = index_audio_files((clip.file for dataset in datasets.values() for clip in dataset.clips), deadline)
    errors = dict(audio_index.errors)
    readable_datasets = {}
    for role, dataset in datasets.items():
        readable_rows = []
        for row, clip in enumerate(dataset.clips):
            header = audio_index.headers.get(clip.file)
            if header and clip.start < header.duration_seconds:
                readable_rows.append(row)
            elif header:
                errors[clip.file] = AudioError("has a segment that starts past its end")
        if not readable_rows:
            raise ValueError(format_file_errors(errors, f"as no clip of {role} is left"))
        readable_datasets[role] = dataset[readable_rows]
    report_file_errors(errors, skip_bad)
    return CheckedInputs(readable_datasets, audio_index)


def report_file_errors(errors: Mapping[AudioFile, AudioError], skip_bad: bool) -> None:
    """Raise ValueError for unusable files, or only log them if `skip_bad` is set."""
    if errors and not skip_bad:
        raise ValueError(format_file_errors(errors))
    if errors:
        logger.warning("Skipped. " + format_file_errors(errors, ""))


def _convert_to_dataset(role: Role, source: Dataset | AudioSource, classes: list[str]) -> Dataset:
    if role in (Role.UNLABELLED, Role.BACKGROUND) and not isinstance(source, Dataset):
        files = require_audio_files(source, str(role))
        clips = [Clip(file) for file in files.values()]
        no_targets = np.zeros((len(clips), 0), "float32")
        table = pd.DataFrame(index=range(len(clips)))
        return create_dataset(list(files), [], no_targets, table, clips, str(role))
    check_dataset(str(role), source)
    assert isinstance(source, Dataset)
    if role is Role.UNLABELLED:
        return replace(source, classes=[], targets=source.targets[:, :0])
    if set(source.classes).isdisjoint(classes):
        raise ValueError(f"{role}= has no class in common with data. It has {format_list(source.classes)}.")
    unknown_classes = [name for name in source.classes if name not in classes]
    if unknown_classes:
        logger.warning(f"{role}= has classes that data lacks. They are ignored: {format_list(unknown_classes)}.")
    return source


@dataclass(frozen=True)
class FoldSplit:
    """The samples that one fold trains on, by role, and those that it is scored on.

    A clip is related to a held-out clip if they share a group or a recording. `excluded_count` is the number of
    related clips that are not trained on. `is_leaked` says that `labelled` contains related clips, and
    `is_valid_leaked` that it contains relatives of `TrainingData.valid_rows`.
    """

    labelled: SamplePool
    noisy: SamplePool
    unlabelled: SamplePool
    background: SamplePool
    held_out: SamplePool
    excluded_count: int
    is_leaked: bool
    is_valid_leaked: bool = False


def is_format_1_run(stored_identity: Mapping[str, Any] | None) -> bool:
    """Return whether a stored run was split without inferred columns and without fingerprints."""
    return stored_identity is not None and _SPLIT_VERSION_KEY not in stored_identity


@dataclass(frozen=True)
class TrainingData:
    """Every clip of a run. `clips`, `samples`, `groups`, `group_ids`, `file_indices` and `is_usable` are by row.

    `group_ids` has one column per key column, and a clip belongs to every group in its row.
    `file_indices` point into `file_ids`, `fingerprints` and `recordings`, which have one entry per distinct file.
    Copies have equal `recordings`, once `link_recordings` has been called.

    The rows of `data` and `valid` come first, and only they have `ids`, `sources`, `folds` and `components`. Rows in
    one component share a group or a recording, directly or not. They share a fold, unless the table or `valid=`
    separates them. A run that `is_format_1` relates clips only by their file ids and their explicit groups.

    `valid` is the held-out set of the only fold, unless the run `has_valid_folds`: then the folds divide `data`, and
    none of them trains on `valid` or is scored on it.
    """

    classes: list[str]
    audio_index: AudioIndex
    datasets: dict[Role, Dataset]
    role_rows: dict[Role, slice]
    clips: list[Clip]
    samples: SamplePool
    groups: np.ndarray
    group_ids: np.ndarray
    file_indices: np.ndarray
    is_usable: np.ndarray
    file_ids: np.ndarray
    fingerprints: np.ndarray
    recordings: np.ndarray
    ids: list[str]
    sources: np.ndarray
    folds: np.ndarray
    components: np.ndarray
    is_format_1: bool
    has_valid_folds: bool = False

    @property
    def valid_rows(self) -> np.ndarray:
        """The rows that only the whole ensemble is scored on."""
        return np.arange(len(self.clips))[self.role_rows[Role.VALID] if self.has_valid_folds else slice(0)]

    @property
    def is_valid_held_out(self) -> bool:
        """Whether `valid` is the held-out set of the only fold."""
        return Role.VALID in self.datasets and not self.has_valid_folds

    @property
    def fold_numbers(self) -> list[int]:
        """The folds to train. A run with nothing held out has the single fold 0."""
        return np.unique(self.folds[self.folds != ALWAYS_TRAINED]).tolist() or [0]

    @property
    def has_held_out_clips(self) -> bool:
        return bool((self.folds != ALWAYS_TRAINED).any())

    def select_roles(self, *roles: Role) -> SamplePool:
        """Return every sample of `roles`, in row order."""
        is_selected = np.zeros(len(self.clips), bool)
        for role in roles:
            is_selected[self.role_rows.get(role, slice(0))] = True
        return self.samples.select(is_selected)

    def exclude_rows(self, rows: Sequence[int]) -> Self:
        """Return a copy in which `rows` are never used. They keep their position, because stored results name rows."""
        is_usable = self.is_usable.copy()
        is_usable[list(rows)] = False
        return replace(self, is_usable=is_usable)

    def list_files(self) -> list[AudioFile]:
        """Return one file for each entry of `file_ids`."""
        _, first_rows = np.unique(self.file_indices, return_index=True)
        return [self.clips[row].file for row in first_rows]

    def link_recordings(self, fingerprints: np.ndarray, seed: int) -> Self:
        """Return a copy that knows the fingerprints of `list_files()`, with folds that keep copies together."""
        if self.is_format_1:
            return replace(self, fingerprints=fingerprints)
        recordings = link_copies(fingerprints)
        scored_rows = slice(len(self.ids))
        scored_recordings = recordings[self.file_indices[scored_rows]]
        components = _find_components(self.group_ids[scored_rows], scored_recordings)
        linked = replace(self, fingerprints=fingerprints, recordings=recordings, components=components)

        data = self.datasets[Role.DATA]
        fold_count = len(self.fold_numbers)
        if np.array_equal(components, self.components) or self.is_valid_held_out or not self.has_held_out_clips:
            return linked
        max_fold_count = count_unassigned_groups(data, components[: len(data)])
        if max_fold_count is not None and max_fold_count < fold_count:
            return linked
        folds = self.folds.copy()
        folds[: len(data)] = assign_folds(data, components[: len(data)], fold_count, seed)
        reassigned = replace(linked, folds=folds)
        # The run's identity already holds the fold count.
        return reassigned if reassigned.fold_numbers == self.fold_numbers else linked

    def get_held_out_rows(self, fold: int) -> np.ndarray:
        """Return the rows that `fold` is scored on, including unusable ones."""
        return np.flatnonzero(self.folds == fold)

    def find_related_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the mask of the clips that share a recording or a group with any of `rows`."""
        row_recordings = self.recordings[self.file_indices]
        shares_group = np.isin(self.group_ids, self.group_ids[rows]) & (self.group_ids != NO_GROUP)
        return shares_group.any(axis=1) | np.isin(row_recordings, row_recordings[rows])

    def get_provenance(self, rows: np.ndarray) -> Provenance:
        """Return the provenance of a network that is trained on the labels of `rows`."""
        file_indices = np.unique(self.file_indices[rows])
        group_ids = np.setdiff1d(self.group_ids[rows], [NO_GROUP])
        return Provenance(self.file_ids[file_indices], self.fingerprints[file_indices], group_ids)

    def find_seen_rows(self, provenance: Provenance | None) -> np.ndarray:
        """Return the mask of the clips that are, or may be, related to those that another network was trained on."""
        if provenance is None:
            return np.ones(len(self.clips), bool)
        is_seen_file = np.isin(self.file_ids, provenance.file_ids)
        if self.is_format_1:
            return is_seen_file[self.file_indices]
        recordings = link_copies(np.concatenate([self.fingerprints, provenance.fingerprints]))
        file_count = len(self.file_ids)
        is_seen_file |= np.isin(recordings[:file_count], recordings[file_count:])
        seen_rows = np.flatnonzero(is_seen_file[self.file_indices])
        is_seen_group = np.isin(self.group_ids, provenance.group_ids) & (self.group_ids != NO_GROUP)
        return self.find_related_rows(seen_rows) | is_seen_group.any(axis=1)

    def split(self, fold: int) -> FoldSplit:
        """Split the rows for `fold`. Clips that are related to held-out ones are excluded, in every role."""
        held_out_rows = self.get_held_out_rows(fold)
        is_trainable = self.is_usable & (self.samples.weights > 0)
        is_trainable[held_out_rows] = False
        is_trainable[self.valid_rows] = False
        is_labelled = is_trainable & (np.arange(len(self.clips)) < len(self.ids))
        if not is_labelled.any():
            raise ValueError(f"Fold {fold} leaves no clip to train on. Add another fold, or pass folds=1.")

        if self.is_format_1:
            is_excluded = self.find_related_rows(held_out_rows) & is_trainable & ~is_labelled
            is_leaked = bool(np.isin(self.file_indices[held_out_rows], self.file_indices[is_labelled]).any())
        else:
            is_excluded, is_leaked = self._exclude_relatives(held_out_rows, is_trainable, self.is_valid_held_out)
        is_valid_leaked = False
        if self.has_valid_folds:
            is_relative, is_valid_leaked = self._exclude_relatives(self.valid_rows, is_trainable & ~is_excluded, True)
            is_excluded |= is_relative

        def select_trained(*roles: Role) -> SamplePool:
            pool = self.select_roles(*roles)
            return pool.select((is_trainable & ~is_excluded)[pool.rows])

        return FoldSplit(
            labelled=select_trained(*_SCORED_ROLES),
            noisy=select_trained(Role.NOISY),
            unlabelled=select_trained(Role.UNLABELLED),
            background=select_trained(Role.BACKGROUND),
            held_out=self.samples.select(held_out_rows[self.is_usable[held_out_rows]]),
            excluded_count=int(is_excluded.sum()),
            is_leaked=is_leaked,
            is_valid_leaked=is_valid_leaked,
        )

    def _exclude_relatives(self, rows: np.ndarray, is_trainable: np.ndarray, is_valid: bool) -> tuple[np.ndarray, bool]:
        """Return the mask of the trainable relatives of `rows`, and whether it omits the labelled ones as too many."""
        is_labelled = is_trainable & (np.arange(len(self.clips)) < len(self.ids))
        component_rows = np.flatnonzero(np.isin(self.components, self.components[rows]))
        is_excluded = self.find_related_rows(component_rows) & is_trainable
        excluded_share = is_excluded[is_labelled].mean()
        is_leaked = bool(excluded_share > _MAX_EXCLUDED_SHARE if is_valid else excluded_share == 1)
        if is_leaked:
            is_excluded &= ~is_labelled
        return is_excluded, is_leaked

    def list_bounded_clips(self) -> list[Clip]:
        """Return every clip with an explicit end that lies inside its file."""
        return [
            replace(clip, end=min(clip.end or math.inf, self.audio_index.headers[clip.file].duration_seconds))
            for clip in self.clips
        ]

    def compute_identity(self) -> dict[str, str | int]:
        """Return path-independent digests of the classes, the split and each role. They are stored with the run.

        Call it before `link_recordings`: the identity must be known without decoding any audio.
        """
        identity: dict[str, str | int] = {
            "classes": compute_digest(self.classes),
            "ids": compute_digest(self.ids),
            "split": compute_digest(self.folds, self.components),
        }
        if not self.is_format_1:
            identity[_SPLIT_VERSION_KEY] = _SPLIT_VERSION
        if self.samples.events is not None:
            identity["events"] = self.samples.events.compute_digest()
        for role, rows in self.role_rows.items():
            spans = [(clip.start, clip.end) for clip in self.clips[rows]]
            identity[role.value] = compute_digest(
                self.file_ids[self.file_indices[rows]],
                spans,
                *self._list_target_blocks(role),
                self.samples.weights[rows],
                self.groups[rows],
            )
        return identity

    def _list_target_blocks(self, role: Role) -> list[np.ndarray]:
        """Return a role's target matrix as consecutive views, which have the same digest as the whole matrix."""
        table = self.samples.target_table
        indices = self.samples.target_indices[self.role_rows[role]]
        if self.datasets[role].classes:
            targets = table[indices[0] : indices[-1] + 1]
        else:
            targets = np.broadcast_to(table[0], (len(indices), len(self.classes)))
        return [targets[start : start + _DIGEST_BLOCK_ROWS] for start in range(0, len(targets), _DIGEST_BLOCK_ROWS)]


def create_training_data(
    inputs: CheckedInputs, recipe: Recipe, is_format_1: bool = False, has_valid_folds: bool = False
) -> TrainingData:
    """Join the inputs into one table, cut unlabelled audio into windows, and assign folds by group and file."""
    datasets = inputs.datasets
    if is_format_1:
        datasets = {role: drop_inferred_columns(dataset) for role, dataset in datasets.items()}
    data = datasets[Role.DATA]
    clips: list[Clip] = []
    role_rows = {}
    weights = []
    groups = []
    group_id_blocks = []
    target_tables = [np.zeros((1, len(data.classes)), "float32")]  # Row 0 serves all audio without labels.
    target_indices = []
    for role, dataset in datasets.items():
        role_clips = dataset.clips
        dataset_rows = np.arange(len(dataset))
        if role is Role.UNLABELLED:
            windows = [_split_into_windows(clip, inputs.audio_index, recipe) for clip in dataset.clips]
            role_clips = [window for clip_windows in windows for window in clip_windows]
            dataset_rows = np.repeat(dataset_rows, [len(clip_windows) for clip_windows in windows])
        role_rows[role] = slice(len(clips), len(clips) + len(role_clips))
        clips += role_clips
        weights.append(dataset.weights[dataset_rows])
        groups.append(dataset.groups[dataset_rows])
        if is_format_1:
            id_columns = [compute_group_ids(dataset.groups)]
        else:
            id_columns = compute_group_id_columns(dataset, data.group_columns)
        group_id_blocks.append(np.column_stack(id_columns)[dataset_rows])
        if dataset.classes:
            target_indices.append(sum(map(len, target_tables)) + dataset_rows)
            target_tables.append(dataset.align_targets(data.classes))
        else:
            target_indices.append(np.zeros(len(role_clips), int))

    scored_datasets = [datasets[role] for role in _SCORED_ROLES if role in datasets]
    ids = [clip_id for dataset in scored_datasets for clip_id in dataset.ids]
    all_groups = np.concatenate(groups)
    group_ids = _concatenate_group_ids(group_id_blocks)
    file_ids, file_indices = np.unique(inputs.audio_index.compute_file_ids(clips), return_inverse=True)
    components = _find_components(group_ids[: len(ids)], file_indices[: len(ids)])
    folds = np.full(len(ids), ALWAYS_TRAINED)
    data_rows = role_rows[Role.DATA]
    if Role.VALID in datasets and not has_valid_folds:
        folds[role_rows[Role.VALID]] = 0
    elif recipe.folds > 1:
        folds[data_rows] = _assign_initial_folds(data, components[data_rows], file_indices[data_rows], recipe)
    events = create_event_table(
        {role_rows[role].start: dataset for role, dataset in datasets.items() if role in _EVENT_ROLES},
        classes=data.classes,
        clips=clips,
        audio_index=inputs.audio_index,
        recipe=recipe,
    )
    samples = SamplePool(
        rows=np.arange(len(clips)),
        weights=np.concatenate(weights),
        target_table=np.concatenate(target_tables),
        target_indices=np.concatenate(target_indices),
        events=events,
    )
    return TrainingData(
        classes=data.classes,
        audio_index=inputs.audio_index,
        datasets=datasets,
        role_rows=role_rows,
        clips=clips,
        samples=samples,
        groups=all_groups,
        group_ids=group_ids,
        file_indices=file_indices,
        file_ids=file_ids,
        fingerprints=np.zeros((len(file_ids), FINGERPRINT_BYTES), "uint8"),
        recordings=np.arange(len(file_ids)),
        is_usable=np.ones(len(clips), bool),
        ids=ids,
        sources=np.concatenate([dataset.sources for dataset in scored_datasets]),
        folds=folds,
        components=components,
        is_format_1=is_format_1,
        has_valid_folds=has_valid_folds,
    )


def _concatenate_group_ids(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate matrices of group ids by row, padding the narrower ones with NO_GROUP."""
    column_count = max(block.shape[1] for block in blocks)
    return np.concatenate(
        [np.pad(block, [(0, 0), (0, column_count - block.shape[1])], constant_values=NO_GROUP) for block in blocks]
    )


def _find_components(group_ids: np.ndarray, recordings: np.ndarray) -> np.ndarray:
    """Return each row's connected component. Equal group ids link two rows even if they are in different columns."""
    column_count = group_ids.shape[1]
    keys = ["" if group_id == NO_GROUP else group_id for group_id in group_ids.ravel().tolist()]
    # Each cell is a node, and the cells of one row share its recording.
    return find_connected_rows(keys, recordings.repeat(column_count).tolist())[::column_count].copy()


def _assign_initial_folds(
    data: Dataset, components: np.ndarray, file_indices: np.ndarray, recipe: Recipe
) -> np.ndarray:
    """Assign folds by component. Too few inferred groups reduce the fold count, where explicit ones are an error."""
    group_count = count_unassigned_groups(data, components)
    if group_count is None or group_count >= recipe.folds:
        return assign_folds(data, components, recipe.folds, recipe.seed)
    explicit_components = find_connected_rows(drop_inferred_columns(data).groups.tolist(), file_indices.tolist())
    explicit_count = len(np.unique(explicit_components))
    if not data.is_group_inferred.any() and explicit_count < recipe.folds:
        raise ValueError(
            f"Cannot make {recipe.folds} folds from {explicit_count} independent clips or groups. "
            f"folds must be an integer from 1 to {explicit_count}."
        )
    if group_count > 1:
        logger.warning(f"Making {group_count} folds and not {recipe.folds}, because data has {group_count} groups.")
        return assign_folds(data, components, group_count, recipe.seed)
    return assign_folds(data, explicit_components, recipe.folds, recipe.seed)


def _split_into_windows(clip: Clip, audio_index: AudioIndex, recipe: Recipe) -> list[Clip]:
    window_seconds = recipe.window_config.seconds
    duration = audio_index.get_duration(clip)
    if clip.end is not None or duration < _MIN_WINDOWS_TO_SPLIT * window_seconds:
        return [clip]
    return split_recording(clip.file, duration, window_seconds)
