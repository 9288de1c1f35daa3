"""`train` and `distill`: plan a run, train its folds, and assemble them into an Ensemble."""

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from ._deadline import Deadline, DeadlineExceeded
from ._messages import format_count, logger
from ._process_state import configure_allocator, preserve_torch_cache_variable
from ._storage import PathLike
from ._validation import check_choice, resolve_path
from .audio_files import AudioSource
from .dataset import Dataset, check_dataset
from .dataset_inspection_leaks import LINKING_COLUMN_NAMES
from .devices import Devices, map_over_devices, resolve_devices
from .ensemble import (
    MANIFEST_NAME,
    Ensemble,
    ModelSource,
    NetworkFactory,
    Networks,
    open_model,
    open_trained_model,
)
from .evaluation import log_out_of_fold_scores
from .loading import load
from .members import read_tensors, write_tensors
from .metrics import get_metric_name
from .predictors import Extra
from .presets import get_recipe
from .recipes import CUSTOM_PREFIX, WARM_START, Recipe, RecipeKeywords
from .tables import find_column, parse_text_column
from .train_assembly import assemble_ensemble, delete_obsolete_files
from .train_data import Role, TrainingData
from .train_devices import select_fold_devices
from .train_event_settings import attach_event_settings
from .train_fold import (
    FoldTask,
    format_checkpoint_name,
    format_result_name,
    train_fold,
)
from .train_history import Callback, HistoryMonitor, parse_callbacks
from .train_plan import TrainingPlan, create_training_plan
from .train_probe import train_probe_fold
from .train_resume import (
    acquire_run_directory,
    find_stored_identity,
    get_preset_entry,
    inherit_stored_recipe,
    reconcile_signatures,
)

_SPLIT_FILE_NAME = "split.safetensors"


@preserve_torch_cache_variable()
def train(
    data: Dataset,
    recipe: str | Recipe = "default",
    *,
    out: PathLike,
    valid: Dataset | None = None,
    noisy: Dataset | None = None,
    unlabelled: AudioSource | Dataset | None = None,
    background: AudioSource | Dataset | None = None,
    teacher: ModelSource | Extra | None = None,
    network: NetworkFactory | None = None,
    only_folds: int | Sequence[int] | Set[int] | None = None,
    devices: Devices = None,
    cache: PathLike | None = None,
    time_limit: float | None = None,
    resume_from: PathLike | None = None,
    skip_bad: bool = False,
    callbacks: Callback | Iterable[Callback] | None = (),
    **overrides: Unpack[RecipeKeywords],
) -> Ensemble:
    """Train one network per fold, and log the unbiased out-of-fold score.

    Repeating a call resumes it, after any interruption. If `out` already holds a run, omitted keywords are that run's.

    Parameters
    ----------
    data : Dataset
        The labelled clips, from `read_dataset`. Its fold column sets the folds; otherwise they are stratified.
        No fold trains on a group that it is scored on, or on a copy of such a clip under any name or encoding.
    recipe : str or Recipe, default "default"
        The settings of the features, the network and its training. "probe" trains heads on the frozen `encoder=`,
        and "finetune" trains all of it.
    out : path
        The model's directory. It must be new, empty, or hold this same run.
    valid : Dataset, optional
        Train one network on all of `data`, and score it on these clips instead of on folds. Clips of `data` that
        share a group or a recording with them are excluded. If most do, all are kept and `.score` is None.
        With `folds=` passed too, those folds are trained, and `.valid_score` is their ensemble's score on these clips.
    noisy : Dataset, optional
        Clips with unreliable tags, which each fold's network relabels between rounds.
    unlabelled : path, list of paths, tuple, dict or Dataset, optional
        Audio without labels, which each fold's network pseudo-labels window by window.
    background : path, list of paths, tuple, dict or Dataset, optional
        Audio that is mixed into the training windows at a lower level.
    teacher : Ensemble, path or Extra, optional
        A model that labels `noisy` and `unlabelled` for the first round.
    network : callable, optional
        Your own network: `network(n_classes)` returns a module from (batch, channels, mels, frames) to logits.
    only_folds : int, or list or set of int, optional
        The folds to train now. A later call can add the others.
    devices : int, str or list, optional
        One worker per device, such as `["cuda:0", "cuda:1"]`. By default every GPU, or else the CPU. With
        several GPUs, a long run of small steps then trains two folds at once on each, with the same result.
    cache : path, optional
        The feature cache's directory. By default $KAGGLEKIT_CACHE, or `~/.cache/kagglekit`. Above
        $KAGGLEKIT_CACHE_GB (default 20), the least recently used features that no process is using are deleted.
    time_limit : float, optional
        Seconds after which the run is saved, and the finished folds are returned.
    resume_from : path, optional
        An earlier, possibly read-only `out` of the same run, whose work is copied first.
    skip_bad : bool, default False
        Leave out unreadable files with a warning, instead of raising an error that lists them.
    callbacks : callable or list of callables, optional
        Each is called in this process after every epoch, with that epoch's row of `.history` as a dict. A resumed run
        repeats no row. The rows are also appended to `history.csv` in `out`.
    **overrides
        Recipe keywords, such as `epochs=30` or `backbone="efficientnet_b0.ra_in1k"`. See `help(kk.Recipe)`.

    Returns
    -------
    Ensemble
        The trained model, with `.score`, `.oof` and `.history`. `.finished` is False if the time limit stopped it.

    Examples
    --------
    >>> data = kk.read_dataset("input/train.csv")  # doctest: +SKIP
    >>> model = kk.train(data, out="runs/base", epochs=30)  # doctest: +SKIP
    """
    deadline = Deadline.from_time_limit(time_limit)
    start_time = deadline.clock()
    run_directory = resolve_path("out", out)
    callback_list = parse_callbacks(callbacks)
    check_choice("skip_bad", skip_bad, (True, False))
    first_device = resolve_devices(devices)[0]
    stored_identity = find_stored_identity(run_directory, resume_from)
    preset_entry = get_preset_entry(recipe, stored_identity)
    recipe = inherit_stored_recipe(recipe, overrides, stored_identity)
    configure_allocator()
    inputs = {
        Role.DATA: data,
        Role.VALID: valid,
        Role.NOISY: noisy,
        Role.UNLABELLED: unlabelled,
        Role.BACKGROUND: background,
    }
    try:
        plan = create_training_plan(
            inputs,
            recipe,
            network_factory=network,
            teacher=teacher,
            skip_bad=skip_bad,
            explicit_keywords=overrides,
            stored_identity=stored_identity,
            deadline=deadline,
        )
    except DeadlineExceeded:
        logger.warning("Stopped at the time limit while reading the audio headers. Repeat this call, and it resumes.")
        return _create_unstarted_model(run_directory, data.classes)
    requested_folds = plan.select_folds(only_folds)
    identity = reconcile_signatures(plan.compute_identity(), stored_identity) | preset_entry

    with acquire_run_directory(run_directory, identity, resume_from):
        # `load` refuses a damaged member, whose new checksum would otherwise be recorded.
        previous_model = load(run_directory) if (run_directory / MANIFEST_NAME).exists() else None
        pending_folds = _filter_unfinished(run_directory, requested_folds)
        monitor = HistoryMonitor(
            run_directory,
            callback_list,
            previous_seconds=_read_training_seconds(run_directory, resume_from),
            get_call_seconds=lambda: deadline.clock() - start_time if pending_folds else 0.0,
        )
        initial_data = plan.data
        with monitor, suppress(DeadlineExceeded):
            if pending_folds:
                plan.check_network()
                plan, features = plan.load_features(cache, deadline, first_device)
                plan = _restore_split(run_directory, plan, initial_data)
                tasks = [
                    plan.create_fold_task(
                        fold,
                        features,
                        run_directory=run_directory,
                        device=first_device,
                        deadline=deadline,
                        history_writer=monitor,
                    )
                    for fold in pending_folds
                ]
                _log_split(plan, tasks)
                if devices is None:
                    devices = select_fold_devices(tasks)
                with _store_split(run_directory, plan.data, initial_data):
                    map_over_devices(train_probe_fold if plan.frozen_encoders else train_fold, tasks, devices)
        plan = _restore_split(run_directory, plan, initial_data)
        unfinished_folds = _filter_unfinished(run_directory, requested_folds)
        if unfinished_folds:
            monitor.create_file()
        model = assemble_ensemble(
            run_directory,
            plan,
            identity,
            is_finished=not unfinished_folds,
            monitor=monitor,
            previous=previous_model,
            device=first_device,
            deadline=deadline,
        )
        model = attach_event_settings(model, plan.data, device=first_device, deadline=deadline)
        delete_obsolete_files(model)

    _log_scores(model, plan.data)
    if not model.finished:
        work_text = format_count(len(unfinished_folds), "fold") if unfinished_folds else "the scoring of valid"
        logger.warning(f"Stopped at the time limit with {work_text} unfinished. Repeat this call, and it resumes.")
    return model


def _create_unstarted_model(run_directory: Path, classes: list[str]) -> Ensemble:
    """Return a model with no members. It is not saved, because the run's identity is not known yet."""
    return Ensemble(
        path=run_directory,
        classes=classes,
        members=[],
        weights=np.zeros((0, len(classes))),
        priors=np.zeros(len(classes)),
        finished=False,
    )


def _read_training_seconds(run_directory: Path, resume_from: PathLike | None) -> float:
    """Return the training time that the manifests of earlier calls record."""
    directories = [run_directory] if resume_from is None else [run_directory, resolve_path("resume_from", resume_from)]
    models = [open_model(directory) for directory in directories if (directory / MANIFEST_NAME).exists()]
    return max((model.training_seconds or 0.0 for model in models), default=0.0)


def _filter_unfinished(run_directory: Path, folds: Sequence[int]) -> list[int]:
    return [fold for fold in folds if not (run_directory / format_result_name(fold)).exists()]


def _has_started_folds(run_directory: Path, data: TrainingData) -> bool:
    names = [name for fold in data.fold_numbers for name in (format_result_name(fold), format_checkpoint_name(fold))]
    return any((run_directory / name).exists() for name in names)


@contextmanager
def _store_split(run_directory: Path, data: TrainingData, initial_data: TrainingData) -> Iterator[None]:
    """Store a split that depends on decoded audio, because another decoder could link a borderline pair otherwise."""
    path = run_directory / _SPLIT_FILE_NAME
    if not np.array_equal(data.components, initial_data.components) and not path.exists():
        write_tensors(path, {"folds": torch.tensor(data.folds), "components": torch.tensor(data.components)})
    try:
        yield
    finally:
        if not _has_started_folds(run_directory, data):  # The file alone must not reserve the directory.
            path.unlink(missing_ok=True)


def _restore_split(run_directory: Path, plan: TrainingPlan, initial_data: TrainingData) -> TrainingPlan:
    """Return `plan` with the split that the run began with. `initial_data` has the split before copies are linked."""
    path = run_directory / _SPLIT_FILE_NAME
    if path.exists():
        stored = read_tensors(path)
        data = replace(plan.data, folds=stored["folds"].numpy(), components=stored["components"].numpy())
    elif _has_started_folds(run_directory, plan.data):
        data = replace(plan.data, folds=initial_data.folds, components=initial_data.components)
    else:
        return plan
    return replace(plan, data=data)


def _format_clip_counts(counts: Sequence[int]) -> str:
    largest_text = format_count(max(counts), "clip")
    return largest_text if min(counts) == max(counts) else f"{min(counts):,} to {largest_text}"


def _log_split(plan: TrainingPlan, tasks: Sequence[FoldTask]) -> None:
    data = plan.data
    copy_count = len(data.recordings) - len(np.unique(data.recordings))
    if copy_count:
        logger.info(
            f"Found {format_count(copy_count, 'file')} with the same audio as another. Copies count as one file."
        )
    training_text = _format_clip_counts([len(task.split.labelled) for task in tasks])
    validation_text = _format_clip_counts([len(task.split.held_out) for task in tasks])
    fold_text = format_count(len(tasks), "fold")
    logger.info(f"Training {fold_text} on {training_text}, validating on {validation_text}: {plan.recipe.describe()}")
    if plan.site_indices is not None:
        logger.info(f"Balancing the unlabelled audio over {format_count(int(plan.site_indices.max()) + 1, 'site')}.")
    for name in LINKING_COLUMN_NAMES:
        share = _compute_linked_share(data, tasks, name)
        if share and not any(task.split.is_leaked for task in tasks):
            logger.info(
                f"{share:.0%} of the held-out clips share their {name} with a training clip. If the test set does "
                f"not, the score is optimistic: pass group_column={name!r} to read_dataset."
            )


def _compute_linked_share(data: TrainingData, tasks: Sequence[FoldTask], column_name: str) -> float:
    """Return the share of held-out clips whose value in a table column also occurs in their fold's training clips."""
    values = []
    for role in (Role.DATA, Role.VALID):
        if role in data.datasets:
            table = data.datasets[role].table
            column = find_column(table, [column_name])
            is_metadata = column is not None and column not in data.classes
            values += parse_text_column(table[column]) if is_metadata else [""] * len(table)
    is_linked = []
    for task in tasks:
        training_values = {values[row] for row in task.split.labelled.rows} - {""}
        is_linked += [values[row] in training_values for row in task.split.held_out.rows]
    return sum(is_linked) / max(len(is_linked), 1)


def _log_scores(model: Ensemble, data: TrainingData) -> None:
    if model.oof is not None:
        log_out_of_fold_scores(model)
    elif model.members and data.has_held_out_clips:
        logger.warning(
            "No out-of-fold score: a teacher, a warm start or the training data has seen the held-out clips, "
            "their copies or their groups."
        )
    elif model.members:
        logger.info("No out-of-fold score: no clip was held out.")
    if model.valid_score is not None:
        logger.info(f"Ensemble on valid: {get_metric_name(model.metric)} {model.valid_score:.4f}")


def distill(
    model: ModelSource | Extra,
    data: Dataset,
    *,
    out: PathLike,
    unlabelled: AudioSource | Dataset | None = None,
    recipe: str | Recipe = "default",
    networks: Networks = None,
    **train_keywords: Any,
) -> Ensemble:
    """Train one small student network to imitate an ensemble.

    The student trains on all of `data`, half on its labels and half on the teacher's scores, so it has no
    out-of-fold score. It starts from pretrained weights only if its teacher did.

    Parameters
    ----------
    model : Ensemble, path or Extra
        The teacher.
    data : Dataset
        Labelled clips, usually those that the teacher was trained on.
    out : path
        The student's directory.
    unlabelled : path, list of paths or Dataset, optional
        More audio, whose targets are the teacher's scores for each window.
    recipe : str or Recipe, default "default"
        The student's recipe, which may have other features and another backbone than the teacher's.
    networks : dict, list or callable, optional
        The factories of your own networks, if the teacher was trained with any.
    **train_keywords
        Other keywords of `train`, including recipe keywords.

    Returns
    -------
    Ensemble
        A model with one member.

    Examples
    --------
    >>> student = kk.distill("runs/blend", data, out="runs/student", unlabelled="input/soundscapes")  # doctest: +SKIP
    """
    teacher = model if isinstance(model, Extra) else open_trained_model(model, networks)
    check_dataset("data", data)
    if set(teacher.classes).isdisjoint(data.classes):
        raise ValueError("data has no class in common with model. Pass the data that the model was trained on.")
    if train_keywords.get("folds", 1) != 1:
        raise ValueError(f"folds={train_keywords['folds']} is not for a student. For folds, call train(teacher=...).")
    keywords: dict[str, Any] = {
        "teacher_share": 0.5,
        "sharpen": 1.0,
        "rounds": 1,
        "folds": 1,
        "keep_best": 0,
        "semi": "pseudo",
    }
    stored_identity = find_stored_identity(resolve_path("out", out), train_keywords.get("resume_from")) or {}
    keywords |= {
        name: stored_identity[name] for name in ("teacher_share", "sharpen", "rounds") if name in stored_identity
    }
    if isinstance(teacher, Ensemble):
        is_metric_unsaved = isinstance(teacher.metric, str) and teacher.metric.startswith(CUSTOM_PREFIX)
        if not is_metric_unsaved:
            keywords["metric"] = teacher.metric
        is_teacher_from_scratch = all(member.recipe.pretrained in (False, WARM_START) for member in teacher.members)
        student_recipe = get_recipe(recipe)
        if is_teacher_from_scratch and student_recipe.pretrained is True and student_recipe.has_mel_features:
            keywords["pretrained"] = False
    classes = list(teacher.classes)
    aligned_data = replace(data, classes=classes, targets=data.align_targets(classes))
    return train(aligned_data, recipe, out=out, unlabelled=unlabelled, teacher=teacher, **keywords | train_keywords)
