"""Check a run's arguments, fit its recipe, and turn it into one task per fold."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import torch

from ._deadline import NO_DEADLINE, Deadline
from ._messages import format_count, format_list, logger
from ._process_state import fork_random_state, seed_generators
from ._storage import PathLike, compute_crc32
from ._validation import check_type
from .augment import create_default_transform
from .blending_ranks import remove_ranks
from .dataset import ALWAYS_TRAINED
from .devices import CPU
from .encoder_features import create_encoder_extractor
from .encoder_finetuning import load_encoder_state
from .encoder_keywords import check_unused_keywords
from .encoder_runtimes import ResolvedEncoder, resolve_encoders
from .ensemble import Ensemble, Member, ModelSource, NetworkFactory, log_encoders, open_trained_model
from .feature_cache import CachedFeatures, load_cached_features
from .members import StateDict, check_network, create_network, create_recipe_extractor, read_member, select_prefix
from .metrics import METRICS, get_metric_name
from .models import load_pretrained_weights, resolve_network_settings, select_learning_rate
from .predictors import Extra
from .presets import (
    AUDIO_SETTINGS,
    fit_audio_settings,
    fit_network_settings,
    fit_schedule_to_dataset,
    suits_high_resolution,
)
from .pretrained_weights import has_reachable_weights, remap_class_rows, require_weights_file, transfer_weights
from .probe import locate_columns, match_classes
from .recipes import BASE_BACKBONE, CUSTOM_PREFIX, HIGH_RESOLUTION_BACKBONE, Recipe
from .serializers import ADDED_RECIPE_KEYWORDS, compute_digest, serialize_recipe
from .train_callables import compute_signature
from .train_data import (
    FoldSplit,
    Role,
    TrainingData,
    TrainingInputs,
    check_inputs,
    concatenate_pools,
    create_training_data,
    is_format_1_run,
    report_file_errors,
)
from .train_embedding_targets import count_embedding_dimensions, create_embedding_targets
from .train_fold import FoldTask
from .train_history import HistoryWriter
from .train_provenance import EMPTY_PROVENANCE, Provenance, read_provenance, unite_provenances
from .train_pseudo_labels import (
    compute_model_scores,
    get_teacher_scores_path,
    mix_teacher_scores,
    select_quiet_windows,
)
from .train_sites import balance_sites, compute_site_indices

_CALLABLE_KEYWORDS = ("loss", "augment", "waveform_augment")
_CUSTOM_BACKBONE_NAME = "own-network"
_BACKBONE_KEYWORDS = ("backbone", "backbone_args", "backbone_version", "drop_stages")
_READ_BLOCK_ROWS = 4096


def compute_model_digest(model: Ensemble) -> str:
    """Identify a teacher or a warm start by its members' content."""
    member_checksums = [model.files[member.file] for member in model.members]
    # An attachment's file is named by its checksum. Tables do not affect the scores.
    attachment_names = [name for key, name in sorted(model.attachments.items()) if not key.endswith(".csv")]
    return compute_digest(member_checksums, model.weights, model.classes, model.method, *attachment_names)


@dataclass(frozen=True)
class _SourceMember:
    """A member of a teacher or a warm start. `is_seen` marks the rows that are related to its training clips.

    An Extra has no `member`.
    """

    member: Member | None
    provenance: Provenance | None
    is_seen: np.ndarray

    def has_seen(self, rows: np.ndarray) -> bool:
        return bool(self.is_seen[rows].any())


def _list_source_members(model: Ensemble | Extra | None, data: TrainingData) -> list[_SourceMember]:
    if model is None:
        return []
    if isinstance(model, Extra):
        provenance = EMPTY_PROVENANCE if model.is_leak_free else None
        return [_SourceMember(None, provenance, data.find_seen_rows(provenance))]
    provenances = [read_provenance(model, member) for member in model.members]
    return [
        _SourceMember(member, provenance, data.find_seen_rows(provenance))
        for member, provenance in zip(model.members, provenances, strict=True)
    ]


@dataclass(frozen=True)
class StoredTeacherScores:
    """Part of a file of teacher scores, which `np.asarray` reads. A task that waits therefore holds no matrix.

    `row_indices` are ascending. `column_indices` has the file's column for each class, or -1 for NaN.
    """

    path: Path
    row_indices: np.ndarray
    column_indices: np.ndarray

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        scores = np.empty((len(self.row_indices), len(self.column_indices)), "float32")
        with safetensors.safe_open(self.path, "numpy") as file:
            stored = file.get_slice("values")
            for start in range(0, len(scores), _READ_BLOCK_ROWS):
                indices = self.row_indices[start : start + _READ_BLOCK_ROWS]
                block = stored[int(indices[0]) : int(indices[-1]) + 1]
                scores[start : start + len(indices)] = block[np.ix_(indices - indices[0], self.column_indices)]
        scores[:, self.column_indices < 0] = np.nan
        return scores


@dataclass(frozen=True, kw_only=True)
class WeightInitializer:
    """The source of a fold's initial weights: none, pretrained weights, or a member of the `warm_start` model.

    `requested_recipe` still has the user's `backbone` and `pretrained`; `recipe` is resolved.
    """

    requested_recipe: Recipe
    recipe: Recipe
    network_factory: NetworkFactory | None
    warm_start: Ensemble | None
    finetuned_encoder: ResolvedEncoder | None = None

    def compute_identity(self) -> str:
        """Return a digest of the initial weights."""
        pretrained = self.requested_recipe.pretrained
        if self.warm_start:
            return compute_model_digest(self.warm_start)
        if isinstance(pretrained, bool):
            return str(pretrained)
        return compute_digest(compute_crc32(require_weights_file(pretrained)))

    @cached_property
    def _pretrained_state(self) -> StateDict | None:
        pretrained = self.requested_recipe.pretrained
        if self.finetuned_encoder:
            return load_encoder_state(self.finetuned_encoder)
        if self.network_factory and pretrained is True:  # A user's network brings its own weights.
            return None
        state = load_pretrained_weights(self.requested_recipe, self.recipe)
        if state:
            name = self.requested_recipe.backbone if pretrained is True else pretrained
            logger.info(f"Starting from the pretrained weights {name}. If the rules ban them, pass pretrained=False.")
        return state

    def list_candidates(self) -> list[Member]:
        """Return the members of the warm start that a fold may start from: those with the run's backbone, if any."""
        members = self.warm_start.members if self.warm_start else []
        return [member for member in members if member.recipe.backbone == self.recipe.backbone] or members

    def load_initial_state(self, member: Member | None, classes: Sequence[str]) -> StateDict | None:
        """Return a fold's initial tensors: those of the warm start's `member`, or else the pretrained ones."""
        model = self.warm_start
        if model is None or member is None:
            return self._pretrained_state
        state = select_prefix("network", read_member(model, member))
        if member.classes != list(classes):
            with fork_random_state(CPU):
                seed_generators(self.recipe.seed, CPU)
                network = create_network(self.recipe, len(classes), self.network_factory)
                wider_network = create_network(self.recipe, len(classes) + 1, self.network_factory)
            state = remap_class_rows(state, member.classes, classes, network, wider_network)
        return state


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """A run whose inputs have passed their checks, and whose recipe is fitted and resolved.

    A probe has `frozen_encoders`, and `score_columns` locates their own logit for each class. `load_features` sets
    `teacher_embeddings`, the output of the `embedding_teachers`. `site_indices`, by row, are for `balance_sites`.
    """

    data: TrainingData
    recipe: Recipe
    network_factory: NetworkFactory | None
    initializer: WeightInitializer
    teacher: Ensemble | Extra | None
    skip_bad: bool
    frozen_encoders: Sequence[ResolvedEncoder] = ()
    score_columns: np.ndarray | None = None
    embedding_teachers: Sequence[ResolvedEncoder] = ()
    teacher_embeddings: CachedFeatures | None = None
    site_indices: np.ndarray | None = None

    def select_folds(self, only_folds: int | Sequence[int] | Set[int] | None) -> list[int]:
        """Validate `train`'s `only_folds` argument, and return the folds to train."""
        known_folds = self.data.fold_numbers
        if only_folds is None:
            return known_folds
        fold_values = list(only_folds) if isinstance(only_folds, Set) else only_folds
        requested_folds = set(np.atleast_1d(fold_values).tolist())
        if not requested_folds or not requested_folds <= set(known_folds):
            raise ValueError(f"only_folds={only_folds!r} must name folds of this run: {format_list(known_folds, 20)}.")
        return sorted(int(fold) for fold in requested_folds)

    def get_user_callables(self) -> dict[str, Callable[..., Any]]:
        """Return the user's functions and classes by keyword."""
        values = {name: getattr(self.recipe, name) for name in _CALLABLE_KEYWORDS} | {"network": self.network_factory}
        return {name: value for name, value in values.items() if callable(value)}

    def compute_identity(self) -> dict[str, Any]:
        """Return everything that determines the result, as JSON values without any path."""
        identity = serialize_recipe(self.recipe) | self.data.compute_identity()
        identity["pretrained"] = self.initializer.compute_identity()
        if self.score_columns is not None:  # These depend on the encoder's class names, which its digest omits.
            identity["score_columns"] = compute_digest(self.score_columns)
        if self.site_indices is not None:
            identity["sites"] = compute_digest(self.site_indices)
        for keyword, function in self.get_user_callables().items():
            identity[keyword] = compute_signature(keyword, function, self.recipe, len(self.data.classes))
        if isinstance(self.teacher, Extra):
            extra = self.teacher
            identity["teacher"] = compute_digest(extra.classes, int(extra.sample_rate), extra.is_leak_free)
            window_recipe = Recipe(sample_rate=extra.sample_rate, window_seconds=self.recipe.window_seconds)
            identity["extra_teacher"] = compute_signature("extra_teacher", extra.function, window_recipe, 0)
        elif self.teacher:
            identity["teacher"] = compute_model_digest(self.teacher)
        return identity

    def check_network(self) -> None:
        """Load the initial weights and run the network once, so that either fails before any long work."""
        class_count = len(self.data.classes)
        with fork_random_state(CPU):
            member = next(iter(self.initializer.list_candidates()), None)
            state = self.initializer.load_initial_state(member, self.data.classes)
            network = create_network(self.recipe, class_count, self.network_factory)
            check_network(network, self.recipe, class_count)
            if self.embedding_teachers:
                count_embedding_dimensions(network, self.recipe)
            if state:
                transfer_weights(network, state, f"pretrained={self.initializer.requested_recipe.pretrained}")

    def load_features(
        self, cache: PathLike | None, deadline: Deadline = NO_DEADLINE, device: torch.device = CPU
    ) -> tuple[Self, CachedFeatures]:
        """Fill the feature cache. Return this plan, with copies linked and undecodable clips excluded, and features."""
        window_seconds = self.recipe.window_config.seconds
        load = partial(
            load_cached_features,
            clips=self.data.clips,
            audio_index=self.data.audio_index,
            window_seconds=window_seconds,
            directory=cache,
            device=device,
            deadline=deadline,
        )
        feature_cache, features, errors = load(create_recipe_extractor(self.recipe, self.frozen_encoders))
        teacher_embeddings = None
        if self.embedding_teachers:
            _, teacher_embeddings, teacher_errors = load(
                create_encoder_extractor(self.embedding_teachers, window_seconds)
            )
            errors |= teacher_errors
        report_file_errors({self.data.clips[row].file: error for row, error in errors.items()}, self.skip_bad)
        fingerprints = feature_cache.load_fingerprints(self.data.list_files(), self.data.audio_index, deadline)
        data = self.data.exclude_rows(list(errors)).link_recordings(fingerprints, self.recipe.seed)
        return replace(self, data=data, teacher_embeddings=teacher_embeddings), features

    @cached_property
    def _warm_start_members(self) -> list[_SourceMember]:
        candidates = self.initializer.list_candidates()
        sources = _list_source_members(self.initializer.warm_start, self.data)
        return [source for source in sources if source.member in candidates]

    @cached_property
    def _teacher_members(self) -> list[_SourceMember]:
        return _list_source_members(self.teacher, self.data)

    def create_fold_task(
        self,
        fold: int,
        features: CachedFeatures,
        *,
        run_directory: Path,
        device: torch.device,
        deadline: Deadline,
        history_writer: HistoryWriter | None = None,
    ) -> FoldTask:
        """Return one fold's task, with initial weights and teacher scores that have not seen its held-out clips."""
        data = self.data
        recipe = self.recipe
        split = data.split(fold)
        if self.site_indices is not None:
            split = replace(split, unlabelled=balance_sites(split.unlabelled, self.site_indices[split.unlabelled.rows]))
        held_out_rows = data.get_held_out_rows(fold)
        valid_rows = data.valid_rows
        warm_start = min(
            self._warm_start_members,
            key=lambda source: (
                source.has_seen(held_out_rows),
                source.has_seen(valid_rows),
                getattr(source.member, "fold", None) != fold,
            ),
            default=None,
        )
        sources = [warm_start] if warm_start else []
        relabelled = split.noisy if recipe.noisy_labels == "relabel" else split.noisy.clear()
        unlabelled = split.unlabelled if recipe.semi == "pseudo" else split.unlabelled.clear()
        pseudo_label_pool = concatenate_pools(relabelled, unlabelled)
        quiet_candidates = unlabelled if recipe.quiet_share else unlabelled.clear()

        teacher_scores = None
        is_teacher_class = np.zeros(len(data.classes), bool)
        if self.teacher:
            teacher, teacher_sources = self._select_teacher(self.teacher, held_out_rows)
            sources += teacher_sources
            self._score_with_teacher(teacher, run_directory, device, deadline)
            teacher_scores = self._select_teacher_scores(teacher, pseudo_label_pool.rows, run_directory)
            if len(pseudo_label_pool) or recipe.teacher_share:
                is_teacher_class = teacher_scores.column_indices >= 0
            if recipe.teacher_share:
                scores = self._select_teacher_scores(teacher, split.labelled.rows, run_directory)
                labelled = mix_teacher_scores(split.labelled, np.asarray(scores), recipe.teacher_share)
                split = replace(split, labelled=labelled)
        provenance = unite_provenances([self._get_provenance(split), *(source.provenance for source in sources)])
        is_source_leaked = any(source.has_seen(held_out_rows) for source in sources)
        is_valid_leaked = split.is_valid_leaked or any(source.has_seen(valid_rows) for source in sources)
        _log_leaks(fold, split, is_source_leaked, is_valid_leaked)
        embedding_targets = None
        if self.teacher_embeddings:
            embedding_targets = create_embedding_targets(self.teacher_embeddings, split, recipe)

        return FoldTask(
            fold=fold,
            run_directory=run_directory,
            recipe=recipe,
            classes=data.classes,
            network_factory=self.network_factory,
            initial_state=self.initializer.load_initial_state(warm_start.member if warm_start else None, data.classes),
            features=features,
            clips=data.list_bounded_clips() if recipe.waveform_augment else [],
            split=split,
            pseudo_label_pool=pseudo_label_pool,
            teacher_scores=teacher_scores,
            is_teacher_class=is_teacher_class,
            quiet_pool=select_quiet_windows(quiet_candidates, features, data.file_indices[quiet_candidates.rows]),
            score_columns=self.score_columns,
            embedding_targets=embedding_targets,
            labelled_components=data.components[split.labelled.rows],
            held_out_components=data.components[split.held_out.rows],
            seen_fingerprints=provenance.file_ids if provenance else None,
            seen_arrays=provenance.get_content_arrays() if provenance else {},
            is_unbiased=provenance is not None and not (split.is_leaked or is_source_leaked),
            deadline=deadline,
            history_writer=history_writer or HistoryWriter(run_directory),
            unbiased_valid_rows=valid_rows[:0] if is_valid_leaked else valid_rows[data.is_usable[valid_rows]],
        )

    def _get_provenance(self, split: FoldSplit) -> Provenance:
        """Return the provenance of the clips whose own labels a fold trains on."""
        has_labels = np.nansum(split.background.gather_targets(), axis=1) > 0
        rows = np.concatenate([split.labelled.rows, split.noisy.rows, split.background.rows[has_labels]])
        return self.data.get_provenance(rows)

    def _select_teacher(
        self, teacher: Ensemble | Extra, held_out_rows: np.ndarray
    ) -> tuple[Ensemble | Extra, list[_SourceMember]]:
        """Return the members that have not seen the held-out clips, or the whole teacher if all of them have.

        Of those members, the ones that have not seen `valid_rows` are preferred.
        """
        sources = self._teacher_members
        indices = [index for index, source in enumerate(sources) if not source.has_seen(held_out_rows)]
        indices = [index for index in indices if not sources[index].has_seen(self.data.valid_rows)] or indices
        if not indices or isinstance(teacher, Extra):
            return teacher, sources
        members = [teacher.members[index] for index in indices]
        return replace(teacher, members=members, weights=teacher.weights[indices]), [
            sources[index] for index in indices
        ]

    @cached_property
    def _teacher_rows(self) -> np.ndarray:
        """The rows that a teacher scores: every clip that any fold needs."""
        roles = [Role.NOISY, Role.UNLABELLED]
        if self.recipe.teacher_share:
            roles.append(Role.DATA)
        return self.data.select_roles(*roles).rows

    def _score_with_teacher(
        self, teacher: Ensemble | Extra, run_directory: Path, device: torch.device, deadline: Deadline
    ) -> None:
        """Complete the file of this teacher's scores."""
        clips = [self.data.clips[row] for row in self._teacher_rows]
        compute_model_scores(
            teacher,
            clips,
            self.data.audio_index,
            path=get_teacher_scores_path(teacher, run_directory),
            description="Labelling",
            device=device,
            deadline=deadline,
        )

    def _select_teacher_scores(
        self, teacher: Ensemble | Extra, rows: np.ndarray, run_directory: Path
    ) -> StoredTeacherScores:
        """Return the scores of `rows`, with NaN for a class that none of the teacher's members has learned."""
        is_learned = np.ones(len(teacher.classes), bool)
        if isinstance(teacher, Ensemble) and not self.data.is_format_1:
            is_learned &= teacher.weights.any(axis=0)
        columns = {name: index for index, name in enumerate(teacher.classes) if is_learned[index]}
        return StoredTeacherScores(
            path=get_teacher_scores_path(teacher, run_directory),
            row_indices=np.searchsorted(self._teacher_rows, rows),
            column_indices=np.array([columns.get(name, -1) for name in self.data.classes]),
        )


def _log_leaks(fold: int, split: FoldSplit, is_source_leaked: bool, is_valid_leaked: bool) -> None:
    if split.excluded_count:
        logger.info(
            f"Fold {fold} does not train on {format_count(split.excluded_count, 'clip')} from the groups and "
            "recordings that it is scored on."
        )
    if split.is_leaked:
        logger.warning(
            f"Fold {fold} has no unbiased score: its held-out clips share a group or a recording with too many "
            "training clips to exclude them."
        )
    if is_source_leaked:
        logger.warning(
            f"Fold {fold} has no unbiased score: teacher= or pretrained= may have been trained on its held-out clips, "
            "on copies of them or on their groups."
        )
    if is_valid_leaked:
        logger.warning(
            f"There is no valid_score: in fold {fold}, teacher= or pretrained= may have been trained on the clips of "
            "valid, or those share a group or a recording with too many training clips to exclude them."
        )


def create_training_plan(
    inputs: TrainingInputs,
    recipe: Recipe,
    *,
    network_factory: NetworkFactory | None = None,
    teacher: ModelSource | Extra | None = None,
    skip_bad: bool = False,
    explicit_keywords: Collection[str] = (),
    stored_identity: Mapping[str, Any] | None = None,
    deadline: Deadline = NO_DEADLINE,
) -> TrainingPlan:
    """Check a run's inputs and fit its recipe, without writing to its directory.

    `explicit_keywords` are the recipe keywords that the call names. `stored_identity` is the run that it continues.
    DeadlineExceeded is raised if `deadline` passes while the audio files' headers are read.
    """
    check_type("teacher", teacher, Ensemble | Extra | str | os.PathLike | None, "an Ensemble, its path or an Extra")
    teacher_model = (
        teacher if teacher is None or isinstance(teacher, Extra) else remove_ranks(open_trained_model(teacher))
    )
    warm_start = _open_warm_start(recipe)
    _check_callables(recipe, network_factory)
    if get_metric_name(recipe.metric) in METRICS:  # A function of `metrics` is stored as its name.
        recipe = recipe.replace(metric=get_metric_name(recipe.metric))
    _check_label_sources(inputs, recipe, has_teacher=teacher_model is not None)
    _check_encoder_arguments(inputs, recipe, network_factory)
    check_unused_keywords(recipe)
    checked_inputs = check_inputs(inputs, skip_bad, deadline)
    dataset = checked_inputs.datasets[Role.DATA]
    if isinstance(teacher_model, Ensemble):
        teacher_model.check_factories()
        log_encoders(teacher_model)
    if teacher_model and set(teacher_model.classes).isdisjoint(dataset.classes):
        raise ValueError(f"teacher= has no class in common with data. It has {format_list(teacher_model.classes)}.")

    encoders = resolve_encoders("encoder", recipe.encoder)
    if encoders:
        recipe = recipe.replace(encoder=[encoder.config for encoder in encoders])
    embedding_teachers = resolve_encoders("embedding_teacher", recipe.embedding_teacher)
    if embedding_teachers:
        recipe = recipe.replace(embedding_teacher=[encoder.config for encoder in embedding_teachers])
    if warm_start and network_factory is None:
        recipe = _inherit_network_settings(recipe, warm_start, explicit_keywords, stored_identity)
    if warm_start:
        recipe = _inherit_audio_settings(recipe, warm_start)
    headers = checked_inputs.audio_index.headers
    use_high_resolution = network_factory is None and suits_high_resolution(recipe, dataset.clips, headers)
    recipe = fit_network_settings(recipe, use_high_resolution and _has_high_resolution_weights())
    recipe = fit_audio_settings(recipe, dataset.clips, headers, dataset.events)
    recipe = fit_schedule_to_dataset(recipe, dataset, headers)
    has_valid = Role.VALID in checked_inputs.datasets
    data = create_training_data(
        checked_inputs,
        recipe,
        is_format_1=is_format_1_run(stored_identity),
        has_valid_folds=has_valid and _has_valid_folds(recipe, explicit_keywords, stored_identity),
    )
    if "folds" in explicit_keywords:
        _warn_about_table_folds(data, recipe.folds)
    resolved_recipe = _resolve_recipe(recipe, len(data.fold_numbers), is_custom_network=network_factory is not None)
    initializer = WeightInitializer(
        requested_recipe=recipe,
        recipe=resolved_recipe,
        network_factory=network_factory,
        warm_start=warm_start,
        finetuned_encoder=encoders[0] if recipe.encoder_mode == "finetune" else None,
    )
    score_columns = None
    if recipe.frozen_encoders:
        layouts = locate_columns(recipe.frozen_encoders, recipe.window_config.seconds)
        score_columns = match_classes(data.classes, [item.class_names for item in encoders], layouts, recipe.class_map)
    return TrainingPlan(
        data=data,
        recipe=resolved_recipe,
        network_factory=network_factory,
        initializer=initializer,
        teacher=teacher_model,
        skip_bad=skip_bad,
        frozen_encoders=encoders if recipe.frozen_encoders else (),
        score_columns=score_columns,
        embedding_teachers=embedding_teachers,
        site_indices=compute_site_indices(data) if recipe.balance_sites and Role.UNLABELLED in data.datasets else None,
    )


def _has_high_resolution_weights() -> bool:
    """Return whether those weights can be loaded, and warn if not. An offline cache may hold only the base backbone."""
    name = HIGH_RESOLUTION_BACKBONE
    if has_reachable_weights(name):
        return True
    logger.warning(
        f"The weights of {name} are not cached and cannot be downloaded, so this run uses the less accurate "
        f"{BASE_BACKBONE}. To use a file of those weights, pass backbone={name!r} and pretrained=<file>."
    )
    return False


def _has_valid_folds(
    recipe: Recipe, explicit_keywords: Collection[str], stored_identity: Mapping[str, Any] | None
) -> bool:
    """Return whether a run with `valid` also has folds: if this call or the one that began the run names `folds`."""
    if recipe.folds == 1 or is_format_1_run(stored_identity):  # Format 1 ignored `folds` beside `valid`.
        return False
    if "folds" in explicit_keywords:
        return True
    return stored_identity is not None and Role.VALID in stored_identity and stored_identity["folds"] > 1


def _warn_about_table_folds(data: TrainingData, requested_count: int) -> None:
    """Warn if the table's fold column overrides an explicit `folds`. It does not apply to a single fold."""
    if data.is_valid_held_out or requested_count == 1:
        return
    has_table_folds = (data.datasets[Role.DATA].folds > ALWAYS_TRAINED).any()
    fold_count = len(data.fold_numbers)
    if has_table_folds and fold_count != requested_count:
        logger.warning(
            f"folds={requested_count} is ignored, because the table's fold column has "
            f"{format_count(fold_count, 'fold')}. Pass fold_column=False to read_dataset to assign new folds."
        )


def _resolve_recipe(recipe: Recipe, fold_count: int, is_custom_network: bool) -> Recipe:
    """Return the recipe as a member stores it: with a final backbone and rate, and `pretrained` reduced to a name."""
    stored_pretrained = serialize_recipe(recipe)["pretrained"]
    if is_custom_network:
        resolved = recipe.replace(backbone=_CUSTOM_BACKBONE_NAME)
        if stored_pretrained is True:
            stored_pretrained = False
    else:
        resolved = resolve_network_settings(recipe)
    if resolved.lr is None and not recipe.frozen_encoders:
        has_pretrained_backbone = bool(recipe.pretrained) and not is_custom_network
        resolved = resolved.replace(lr=select_learning_rate(resolved if has_pretrained_backbone else None))
    return resolved.replace(pretrained=stored_pretrained, folds=fold_count)


def _open_warm_start(recipe: Recipe) -> Ensemble | None:
    """Return the model that `pretrained` names, if it names one."""
    pretrained = recipe.pretrained
    is_path = isinstance(pretrained, str | os.PathLike)
    if isinstance(pretrained, Ensemble) or (is_path and Path(pretrained).expanduser().is_dir()):
        return open_trained_model(pretrained)
    if not (is_path or isinstance(pretrained, bool)) or str(pretrained).startswith(CUSTOM_PREFIX):
        raise ValueError(f"pretrained={pretrained!r} must be True, False, a weights file or a trained model.")
    return None


def _inherit_network_settings(
    recipe: Recipe, warm_start: Ensemble, explicit_keywords: Collection[str], stored_identity: Mapping[str, Any] | None
) -> Recipe:
    """Take from `warm_start` the network settings that the call leaves at their defaults."""
    default_recipe = Recipe()

    def is_open(keyword: str) -> bool:
        return keyword not in explicit_keywords and getattr(recipe, keyword) == getattr(default_recipe, keyword)

    sources = [member.recipe for member in warm_start.members if member.network is None]
    matching_sources = [source for source in sources if source.backbone == recipe.backbone_name]
    if matching_sources:
        source = matching_sources[0]
        keywords = [*_BACKBONE_KEYWORDS]
    elif sources and is_open("backbone"):
        source = sources[0]
        keywords = [*_BACKBONE_KEYWORDS, "head", "channels"]
    else:
        return recipe
    inherited = {keyword: getattr(source, keyword) for keyword in keywords if is_open(keyword)}
    if stored_identity is not None:  # A run keeps the settings that it began with.
        stored_values = {**ADDED_RECIPE_KEYWORDS, **stored_identity}
        inherited = {key: value for key, value in inherited.items() if value == stored_values.get(key)}
    if inherited.get("head", recipe.head) == "linear":
        inherited.pop("drop_stages", None)  # That head allows none.
    return recipe.replace(**inherited)


def _inherit_audio_settings(recipe: Recipe, warm_start: Ensemble) -> Recipe:
    """Fill the audio settings that `recipe` leaves open from `warm_start`, whose weights expect those features."""
    source = warm_start.members[0].recipe
    if any(getattr(recipe, name) not in (None, getattr(source, name)) for name in ("sample_rate", "window_seconds")):
        return recipe
    return recipe.replace(**{name: getattr(recipe, name) or getattr(source, name) for name in AUDIO_SETTINGS})


def _check_callables(recipe: Recipe, network_factory: NetworkFactory | None) -> None:
    if network_factory is not None and (not callable(network_factory) or isinstance(network_factory, torch.nn.Module)):
        raise TypeError(
            "network must be a function or class that builds a new module from the number of classes, "
            f"not an instance of {type(network_factory).__name__}."
        )
    for name in (*_CALLABLE_KEYWORDS, "metric"):
        value = getattr(recipe, name)
        if isinstance(value, str) and value.startswith(CUSTOM_PREFIX):
            raise ValueError(
                f"This recipe's {name} was your own code ({value}), which is not saved. Pass {name}= again."
            )
    if recipe.waveform_augment is True:
        create_default_transform()  # Raises ImportError if audiomentations is missing.


def _check_encoder_arguments(inputs: TrainingInputs, recipe: Recipe, network_factory: NetworkFactory | None) -> None:
    if recipe.has_mel_features:
        return
    if recipe.encoder is None:
        raise ValueError(f"The {recipe.encoder_mode} recipe needs encoder=, such as encoder='openai/whisper-tiny'.")
    for name, value in {"network": network_factory, "background": inputs.get(Role.BACKGROUND)}.items():
        if value is not None:
            raise ValueError(f"{name}= needs log-mel features, which the {recipe.encoder_mode} recipe lacks. Omit it.")


def _check_label_sources(inputs: TrainingInputs, recipe: Recipe, has_teacher: bool) -> None:
    has_unlabelled = inputs.get(Role.UNLABELLED) is not None
    has_noisy = inputs.get(Role.NOISY) is not None
    if recipe.semi == "ict" and not has_unlabelled:
        raise ValueError("semi='ict' needs unlabelled= audio. For a supervised control, pass semi='none'.")
    if recipe.semi == "none" and has_unlabelled and not recipe.embedding_teacher:
        raise ValueError("unlabelled= would be unused with semi='none'. Pass semi='pseudo' or semi='ict'.")
    labels_unlabelled = has_unlabelled and recipe.semi == "pseudo"
    relabels_noisy = has_noisy and recipe.noisy_labels == "relabel"
    if has_teacher and not (labels_unlabelled or relabels_noisy or recipe.teacher_share):
        raise ValueError("teacher= has nothing to label. Pass unlabelled= or noisy=, or call distill.")
    if recipe.teacher_share and not has_teacher:
        raise ValueError(f"teacher_share={recipe.teacher_share} needs a teacher=.")
