"""Train one fold: a supervised stage, then stages on pseudo-labelled audio, with checkpoints throughout."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ._deadline import Deadline, DeadlineExceeded
from ._messages import create_progress_bar
from ._process_state import configure_allocator, fork_random_state, seed_generators
from ._storage import UNFINISHED_PREFIX
from .audio_files import Clip
from .augment import count_source_frames
from .bandwidth import BANDWIDTH_ARRAY_NAME, estimate_training_bandwidth
from .devices import resolve_training_precision
from .ensemble import NetworkFactory
from .feature_cache import CachedFeatures
from .inference_predictors import ModulePredictor
from .members import StateDict, add_prefix, create_network, read_tensors, select_prefix, write_member, write_tensors
from .pretrained_weights import copy_matching_weights
from .probe import NO_COLUMN
from .recipes import Recipe
from .train_batches import TrainingStage
from .train_data import FoldSplit, SamplePool, concatenate_pools
from .train_embedding_targets import EmbeddingTargets, create_projection
from .train_history import STORED_COLUMNS, FoldHistory, HistoryWriter
from .train_loop import EpochSelector, Trainer, compute_learning_rate
from .train_pseudo_labels import (
    convert_to_pseudo_labels,
    find_silent_classes,
    verify_quiet_windows,
)
from .train_scoring import ResumableScorer, compute_validation_interval, count_windows, write_arrays
from .windows import FixedWindowSplitter

_MIN_CHECKPOINT_INTERVAL_SECONDS = 5.0
_MAX_CHECKPOINT_TIME_SHARE = 0.05
# After this many steps, the network, the optimizer and a CUDA graph have reserved their memory.
_MEMORY_WARM_UP_STEPS = 3
_PSEUDO_LABELLED_PER_LABELLED = 3
_LATER_STAGE_EPOCH_SHARE = 0.3
_QUIET_STAGE_EPOCH_FACTOR = 2
_LATER_STAGE_LR_SHARE = 0.5


def format_result_name(fold: int) -> str:
    """Return the name of the file that is written last for a fold, and so marks it as finished."""
    return f"fold-{fold}.safetensors"


def format_checkpoint_name(fold: int) -> str:
    """Return the name of an unfinished fold's checkpoint."""
    return f"{UNFINISHED_PREFIX}fold-{fold}.safetensors"


def delete_checkpoint(run_directory: Path, fold: int) -> None:
    """Delete a finished fold's checkpoint, and the scores that were saved with it."""
    (run_directory / format_checkpoint_name(fold)).unlink(missing_ok=True)
    for path in run_directory.glob(f"{UNFINISHED_PREFIX}fold-{fold}-*.safetensors"):
        path.unlink()


def format_member_name(fold: int, index: int) -> str:
    """Return the name of a member's file. A fold has several members if it keeps several epochs."""
    return f"member-{fold}-{index}.safetensors"


@dataclass(frozen=True, kw_only=True)
class FoldTask:
    """Everything that a worker process needs to train one fold.

    `pseudo_label_pool` is the audio that a model labels, with its noisy tags or zeros as targets. `teacher_scores`
    are a teacher's scores for it; without them, a supervised stage comes first. `quiet_pool` holds negative samples.
    `seen_fingerprints` identifies the files whose labels shape the result, and is None if they are unknown.
    `seen_arrays` are stored with them in each member. `is_teacher_class` marks the classes that the teacher scores.
    A probe cross-validates by `labelled_components`, and finds its encoders' own logits at `score_columns`.
    `unbiased_valid_rows` are the clips that the whole ensemble is scored on, or none if this fold has seen any.
    """

    fold: int
    run_directory: Path
    recipe: Recipe
    classes: list[str]
    network_factory: NetworkFactory | None
    initial_state: StateDict | None
    features: CachedFeatures
    clips: Sequence[Clip]
    split: FoldSplit
    pseudo_label_pool: SamplePool
    teacher_scores: ArrayLike | None
    quiet_pool: SamplePool
    held_out_components: np.ndarray
    seen_fingerprints: np.ndarray | None
    is_unbiased: bool
    deadline: Deadline
    history_writer: HistoryWriter
    unbiased_valid_rows: np.ndarray
    seen_arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    is_teacher_class: np.ndarray | bool = False
    labelled_components: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    score_columns: np.ndarray | None = None
    embedding_targets: EmbeddingTargets | None = None

    @property
    def has_supervised_stage(self) -> bool:
        """Whether the first stage trains without pseudo-labels."""
        return self.teacher_scores is None or not len(self.pseudo_label_pool)

    @property
    def has_quiet_stage(self) -> bool:
        """Whether a second supervised stage adds the quiet windows, after the first one's network has verified them."""
        return self.has_supervised_stage and self.recipe.verify_quiet and len(self.quiet_pool) > 0

    def create_history(self) -> FoldHistory:
        """Return an empty history, which reports its rows to the caller."""
        return FoldHistory(self.fold, self.history_writer, self.recipe.metric, self.split.held_out.gather_targets())


def plan_stages(task: FoldTask) -> list[TrainingStage]:
    """Return the fold's stages, without the pseudo-labelled samples that are added as each stage starts."""
    recipe = task.recipe
    split = task.split
    labelled = split.labelled.repeat_long_recordings()
    clean = labelled.balance_classes() if recipe.balanced else labelled
    clean = clean.scale_weights(len(clean))
    quiet = task.quiet_pool.scale_weights(recipe.quiet_share * len(clean))
    # Tags that are trusted get one draw per clip. Tags that are relabelled later get at most as many as clean clips.
    trusts_tags = recipe.noisy_labels == "given"
    noisy_count = len(split.noisy) if trusts_tags else min(len(split.noisy), len(clean))
    noisy = split.noisy.scale_weights(noisy_count)
    supervised_stage = TrainingStage(
        recipe=recipe,
        features=task.features,
        clips=task.clips,
        samples=concatenate_pools(clean, noisy, quiet),
        epoch_size=len(clean) + noisy_count,
        seed=(),
        background=split.background or quiet,
        unlabelled=split.unlabelled if recipe.semi == "ict" else None,
        embedding_targets=task.embedding_targets,
    )
    schedule = recipe.schedule_config
    later_recipe = recipe.replace(
        epochs=math.ceil(schedule.epochs * _LATER_STAGE_EPOCH_SHARE), lr=schedule.lr * _LATER_STAGE_LR_SHARE
    )
    stages = []
    if task.has_quiet_stage:
        # The first stage's network decides which classes the quiet windows lack, so it is not trained on them. The
        # second stage adds them before any pseudo-label is made, or the site's noise would be labelled as a class.
        stages.append(replace(supervised_stage, samples=concatenate_pools(clean, noisy), background=split.background))
        epoch_size = supervised_stage.epoch_size * _QUIET_STAGE_EPOCH_FACTOR
        stages.append(replace(supervised_stage, recipe=later_recipe, epoch_size=epoch_size))
    elif task.has_supervised_stage:
        stages.append(supervised_stage)

    if len(task.pseudo_label_pool):
        trusted = supervised_stage.samples if trusts_tags else concatenate_pools(clean, quiet)
        epoch_size = (len(trusted) - len(quiet)) * (1 + _PSEUDO_LABELLED_PER_LABELLED)
        for _ in range(recipe.rounds):
            stage_recipe = later_recipe if stages else recipe
            stages.append(replace(supervised_stage, recipe=stage_recipe, samples=trusted, epoch_size=epoch_size))
    return [replace(stage, seed=(recipe.seed, task.fold, index)) for index, stage in enumerate(stages)]


class _FoldTrainer:
    """Runs a fold's stages, from its checkpoint if it has one."""

    def __init__(self, task: FoldTask, device: torch.device) -> None:
        self._task = task
        self._device = device
        self._clock = task.deadline.clock
        self._checkpoint_path = task.run_directory / format_checkpoint_name(task.fold)
        self._last_checkpoint_time = self._clock()
        self._checkpoint_seconds = 0.0
        self._history = task.create_history()
        self._last_epoch_scores: np.ndarray | None = None
        self._stage_index = 0
        self._is_last_stage = False
        self._quiet_targets: np.ndarray | None = None
        self._projection: nn.Module | None = None
        self._selector = None
        if task.recipe.keep_best and len(task.split.held_out):
            held_out_targets = task.split.held_out.gather_targets()
            self._selector = EpochSelector(held_out_targets, task.recipe.metric, task.recipe.keep_best)

    def train(self) -> None:
        task = self._task
        step_counts = [stage.step_count for stage in plan_stages(task)]
        network = self._create_network()
        if task.embedding_targets:
            self._projection = create_projection(network, task.embedding_targets, task.recipe)
        checkpoint = self._read_checkpoint()
        first_stage_index = int(checkpoint.get("round", 0))
        finished_steps = sum(step_counts[:first_stage_index]) + int(checkpoint.get("trainer.step", 0))
        with create_progress_bar(sum(step_counts), f"Fold {task.fold}", "step", finished_steps) as progress_bar:
            for stage_index in range(first_stage_index, len(step_counts)):
                self._stage_index = stage_index
                self._is_last_stage = stage_index == len(step_counts) - 1
                network = self._train_stage(network, checkpoint, progress_bar)
                checkpoint = {}
        delete_checkpoint(task.run_directory, task.fold)

    def _get_scores_path(self, name: str) -> Path:
        return self._task.run_directory / f"{UNFINISHED_PREFIX}fold-{self._task.fold}-{name}.safetensors"

    def _read_checkpoint(self) -> dict[str, Tensor]:
        """Restore the fold's own state, and return the whole checkpoint, which is empty if there is none."""
        if not self._checkpoint_path.exists():
            return {}
        checkpoint = read_tensors(self._checkpoint_path)
        self._history.restore(checkpoint["history"].tolist())
        if "quiet_targets" in checkpoint:
            self._quiet_targets = checkpoint["quiet_targets"].numpy()
        if "scores" in checkpoint:  # A checkpoint of format 1 holds its stage's scores itself.
            scores = checkpoint.pop("scores").numpy()
            path = self._get_scores_path(f"round-{int(checkpoint['round'])}")
            write_arrays(path, {"scores": scores, "pending": scores[:0]})
        return checkpoint

    def _train_stage(self, network: nn.Module, checkpoint: dict[str, Tensor], progress_bar: Any) -> nn.Module:
        """Run the current stage, and return the network that it produces. The last stage writes the results."""
        task = self._task
        if checkpoint:  # If the file of the stage's scores was deleted, these weights compute them again.
            network.to(self._device).load_state_dict(select_prefix("trainer.network", checkpoint))
        stage = self._create_stage(network)
        trainer = Trainer(
            network,
            stage,
            self._device,
            is_custom_network=task.network_factory is not None,
            projection=self._projection,
        )
        if checkpoint:
            trainer.load_state_dict(select_prefix("trainer", checkpoint))
            if self._selector and self._is_last_stage:
                self._selector.load_state_dict(select_prefix("selection", checkpoint))
        try:
            self._run_steps(trainer, progress_bar)
            if self._is_last_stage:
                self._write_results(trainer.result_network)
                return trainer.result_network
            self._get_work_deadline().check()
        except DeadlineExceeded:
            self._write_checkpoint(trainer)
            raise
        self._write_checkpoint(trainer)  # The deadline may pass while the next stage's labels are made.
        self._get_scores_path(f"round-{self._stage_index - 1}").unlink(missing_ok=True)
        if trainer.result_network is not network:
            for result, source in zip(trainer.result_network.parameters(), network.parameters(), strict=True):
                result.requires_grad_(source.requires_grad)
        return trainer.result_network

    def _create_stage(self, network: nn.Module) -> TrainingStage:
        task = self._task
        if self._stage_index == 0 and task.has_supervised_stage:
            stage = plan_stages(task)[0]
        elif self._stage_index == 1 and task.has_quiet_stage:
            stage = self._create_quiet_stage(network)
        else:
            stage = self._create_pseudo_label_stage(network)
        return replace(stage, is_absent_in_silence=self._is_absent_in_silence)

    @cached_property
    def _is_absent_in_silence(self) -> np.ndarray | None:
        task = self._task
        config = task.recipe.normalization_config.silence
        if config is None or not task.recipe.silence_share:
            return None
        return ~find_silent_classes(task.split.labelled, task.features, config, task.deadline)

    def _create_quiet_stage(self, network: nn.Module) -> TrainingStage:
        task = self._task
        if self._quiet_targets is None:
            scores = np.empty((len(task.quiet_pool), len(task.classes)), "float32")
            self._label_pool(network, task.quiet_pool, scores)
            self._quiet_targets = verify_quiet_windows(scores, task.split.labelled)
        task = replace(task, quiet_pool=task.quiet_pool.replace_targets(self._quiet_targets))
        return plan_stages(task)[self._stage_index]

    def _create_pseudo_label_stage(self, network: nn.Module) -> TrainingStage:
        """Return the current stage with the pseudo-label pool added. Its targets are one matrix, never copied."""
        task = self._task
        pool = task.pseudo_label_pool
        trusted_count = len(plan_stages(task)[self._stage_index].samples)
        targets = np.empty((trusted_count + len(pool), len(task.classes)), "float32")
        scores = targets[trusted_count:]
        self._label_pool(network, pool, scores)
        if task.recipe.verify_quiet and len(task.quiet_pool):
            if self._quiet_targets is None:  # There was no supervised stage, so these are the teacher's scores.
                quiet_indices = pd.Index(pool.rows).get_indexer(pd.Index(task.quiet_pool.rows))
                self._quiet_targets = verify_quiet_windows(scores[quiet_indices], task.split.labelled)
            task = replace(task, quiet_pool=task.quiet_pool.replace_targets(self._quiet_targets))
        convert_to_pseudo_labels(
            pool,
            scores,
            is_tagged=np.isin(pool.rows, task.split.noisy.rows),
            labels_per_clip=float(np.nansum(task.split.labelled.gather_targets(), axis=1).mean()),
            sharpen=task.recipe.sharpen,
            max_label_sum=task.recipe.max_label_sum,
        )
        stage = plan_stages(task)[self._stage_index]
        if task.recipe.pseudo_mix:
            return replace(stage, pseudo_labelled=pool.replace_targets(scores))
        targets[:trusted_count] = stage.samples.gather_targets()
        samples = concatenate_pools(stage.samples.scale_weights(1), pool.scale_weights(_PSEUDO_LABELLED_PER_LABELLED))
        return replace(stage, samples=samples.replace_targets(targets))

    def _create_network(self) -> nn.Module:
        task = self._task
        seed_generators(int(np.random.default_rng([task.recipe.seed, task.fold]).integers(2**32)), self._device)
        network = create_network(task.recipe, len(task.classes), task.network_factory)
        if task.initial_state:
            copy_matching_weights(network, task.initial_state, "pretrained=")
        return network

    def _run_steps(self, trainer: Trainer, progress_bar: Any) -> None:
        self._finish_epoch(trainer)  # A deadline may have interrupted it.
        for step_count, epoch_loss in enumerate(trainer.iterate_steps(), 1):
            progress_bar.update()
            if epoch_loss is not None:
                self._record_epoch(trainer, epoch_loss)
                if trainer.step < trainer.stage.step_count:
                    self._finish_epoch(trainer)
                progress_bar.set_postfix_str(self._history.format_progress(), refresh=False)
            self._get_work_deadline().check()
            if step_count == _MEMORY_WARM_UP_STEPS:
                self._copy_features_to_device(trainer)
            interval = max(_MIN_CHECKPOINT_INTERVAL_SECONDS, self._checkpoint_seconds / _MAX_CHECKPOINT_TIME_SHARE)
            if self._clock() - self._last_checkpoint_time > interval:
                self._write_checkpoint(trainer)
        self._check_finite(trainer.compute_parameter_sum(), trainer)
        # The last epoch's scores are the fold's result, so no deadline check may come between the two.
        self._finish_epoch(trainer)

    def _copy_features_to_device(self, trainer: Trainer) -> None:
        """Keep the features in the memory that training has left free. The batches are the same either way."""
        stage = trainer.stage
        window_count = (stage.step_count - trainer.step) * stage.recipe.schedule_config.batch_size
        read_frame_count = window_count * count_source_frames(stage.recipe)
        stage.features.copy_to_device(self._device, read_frame_count, self._get_work_deadline())

    def _get_work_deadline(self) -> Deadline:
        """Return the deadline that leaves time to write a checkpoint."""
        return self._task.deadline.with_reserve(self._checkpoint_seconds)

    def _record_epoch(self, trainer: Trainer, loss: float) -> None:
        self._check_finite(loss, trainer)
        stage = trainer.stage
        learning_rate = compute_learning_rate(stage.recipe.schedule_config, trainer.step - 1, stage.step_count)
        self._history.add_epoch(self._stage_index, loss, learning_rate)
        self._last_epoch_scores = None

    def _finish_epoch(self, trainer: Trainer) -> None:
        """Validate the epoch that has just ended, if that is due and not yet done, and publish its row."""
        stage = trainer.stage
        epoch, step_in_epoch = divmod(trainer.step, stage.steps_per_epoch)
        is_round_end = trainer.step == stage.step_count
        if epoch and not step_in_epoch and len(self._task.split.held_out):
            network = trainer.result_network
            if self._selector and self._is_last_stage and self._selector.epoch_count < epoch:
                scores = self._score_last_epoch(network)
                self._history.update_last_epoch("score", self._selector.record_epoch(network, scores))
                self._history.add_validation(scores)
            is_due = is_round_end or epoch % self._compute_validation_interval(stage) == 0
            if is_due and not self._history.is_last_epoch_validated:
                self._history.add_validation(self._score_last_epoch(network))
        self._history.publish(ends_round=is_round_end, ends_fold=is_round_end and self._is_last_stage)

    @cached_property
    def _held_out_window_count(self) -> int:
        task = self._task
        return count_windows(task.features, task.split.held_out.rows, task.recipe.window_config)

    def _compute_validation_interval(self, stage: TrainingStage) -> int:
        config = stage.recipe.window_config
        return compute_validation_interval(
            validation_frames=self._held_out_window_count * config.frames,
            epoch_frames=stage.epoch_size * config.crop_frames,
            precision=resolve_training_precision(stage.recipe.precision, self._device),
        )

    def _check_finite(self, value: float, trainer: Trainer) -> None:
        if not math.isfinite(value):
            raise FloatingPointError(
                f"The loss is not finite in fold {self._task.fold}, epoch {len(self._history) + 1}, by step "
                f"{trainer.step}. Lower lr (now {trainer.stage.recipe.lr:g}), try precision='fp32', or check your "
                "own loss."
            )

    def _write_checkpoint(self, trainer: Trainer) -> None:
        self._check_finite(trainer.epoch_loss.item(), trainer)
        start_time = self._clock()
        state = {"round": torch.tensor(self._stage_index), "history": _create_history_tensor(self._history.values)}
        state |= add_prefix("trainer", trainer.state_dict())
        if self._quiet_targets is not None:
            state["quiet_targets"] = torch.from_numpy(self._quiet_targets)
        if self._selector:
            state |= add_prefix("selection", self._selector.state_dict())
        write_tensors(self._checkpoint_path, state)
        self._last_checkpoint_time = self._clock()
        self._checkpoint_seconds = self._last_checkpoint_time - start_time

    def _label_pool(self, network: nn.Module, pool: SamplePool, scores: np.ndarray) -> None:
        """Fill in the `scores` of `pool`, from which the current stage's targets are made."""
        task = self._task
        if self._stage_index == 0:
            scores[:] = np.asarray(task.teacher_scores)
            return
        # These scores only serve as targets, so the training precision and a single shift are enough.
        scorer = ResumableScorer(
            scores,
            features=task.features,
            rows=pool.rows,
            config=replace(task.recipe.window_config, tta=1, aggregate="max"),
            path=self._get_scores_path(f"round-{self._stage_index}"),
        )
        if not scorer.is_finished:
            precision = resolve_training_precision(task.recipe.precision, self._device)
            scorer.run(self._create_predictor(network, precision), self._device, task.deadline)
            scorer.save()  # The stage changes the network, so a resumed run could not compute these scores again.

    def _score_last_epoch(self, network: nn.Module) -> np.ndarray:
        """Return the held-out scores of `network` at the end of the last epoch, which are computed only once."""
        if self._last_epoch_scores is not None:
            return self._last_epoch_scores
        task = self._task
        scores = np.empty((len(task.split.held_out), len(task.classes)))
        scorer = ResumableScorer(
            scores,
            features=task.features,
            rows=task.split.held_out.rows,
            config=task.recipe.window_config,
            path=self._get_scores_path(f"epoch-{len(self._history)}"),
        )
        scorer.run(self._create_predictor(network, "fp32"), self._device, self._get_work_deadline())
        self._last_epoch_scores = scores
        return scores

    def _create_predictor(self, network: nn.Module, precision: str) -> ModulePredictor:
        task = self._task
        return ModulePredictor(
            network,
            classes=task.classes,
            extractor=task.features.extractor,
            splitter=FixedWindowSplitter(replace(task.recipe.window_config, tta=1)),  # The scorer shifts the windows.
            precision=precision,
        )

    def _write_results(self, network: nn.Module) -> None:
        task = self._task
        results = {}
        states: list[StateDict]
        if self._selector:
            states = list(self._selector.kept_states.values())
            member_weights, results["selected"] = self._selector.select()
            results["scores"] = self._selector.compute_cross_fitted_scores(task.held_out_components)
        else:
            states = [network.state_dict()]
            member_weights = np.ones((1, len(task.classes)))
            results["scores"] = self._score_last_epoch(network)
        write_fold_results(task, states, results=results, member_weights=member_weights, history=self._history.values)


def _create_history_tensor(history: list[list[float]]) -> Tensor:
    return torch.tensor(history, dtype=torch.float64).reshape(-1, len(STORED_COLUMNS))


def write_fold_results(
    task: FoldTask,
    states: Sequence[StateDict],
    *,
    results: Mapping[str, np.ndarray],
    member_weights: np.ndarray,
    history: list[list[float]],
) -> None:
    """Write one member per item of `states`, and then the fold's result file. `results` holds the held-out scores."""
    split = task.split
    # A member gets no weight on a class of which it has seen no positive.
    targets = concatenate_pools(split.labelled, split.noisy, split.background).gather_targets()
    is_learned = (targets > 0).any(axis=0) | task.is_teacher_class
    if task.score_columns is not None:
        is_learned |= task.score_columns[:, 0] != NO_COLUMN
    results = {
        **results,
        "rows": split.held_out.rows,
        "honest": np.array(task.is_unbiased),
        "weights": np.where(is_learned, member_weights, 0.0),
    }
    if len(task.unbiased_valid_rows):
        results["valid_rows"] = task.unbiased_valid_rows

    bandwidth = estimate_training_bandwidth(task.features, split.labelled.rows, task.recipe)
    arrays = {**task.seen_arrays, BANDWIDTH_ARRAY_NAME: np.array([bandwidth])}
    # A new instance, as `load` builds it, computes the logits that are stored to detect edited code.
    custom_network = None
    if task.network_factory:
        custom_network = create_network(task.recipe, len(task.classes), task.network_factory)
    for index, state in enumerate(states):
        member_path = task.run_directory / format_member_name(task.fold, index)
        write_member(member_path, state, task.recipe, task.seen_fingerprints, arrays, custom_network=custom_network)
    tensors = {name: torch.tensor(values) for name, values in results.items()}
    tensors["history"] = _create_history_tensor(history)
    write_tensors(task.run_directory / format_result_name(task.fold), tensors)


def train_fold(task: FoldTask, device: torch.device) -> None:
    """Write a fold's members and results, or a checkpoint if its deadline passes first."""
    configure_allocator()
    cuda_device = device if device.type == "cuda" else -1  # -1 makes the context a no-op.
    with fork_random_state(device), torch.enable_grad(), torch.cuda.device(cuda_device), suppress(DeadlineExceeded):
        task.deadline.check()
        _FoldTrainer(task, device).train()
