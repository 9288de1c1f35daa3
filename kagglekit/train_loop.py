"""The training loop that every recipe runs, its learning-rate schedule, and the selection of its best epochs."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from . import ict, losses, metrics
from .augment import LabelledBatch, apply_label_preserving_transforms, normalize_augmented, pool_frame_labels
from .configs import ScheduleConfig
from .cuda_graphs import GraphedStep
from .devices import resolve_training_precision, run_with_precision
from .encoder_finetuning import EncoderTagger
from .folds import split_groups_in_half
from .members import StateDict, add_prefix, copy_state_to_cpu, select_prefix
from .models import compute_window_and_frame_logits, has_frame_logits
from .recipes import Recipe
from .train_batches import Batch, TrainingStage, drop_frame_labels, iterate_batches, split_source_classes
from .train_embedding_targets import compute_embedding_loss, record_embeddings
from .winograd import WinogradMode, is_suitable_layer

_WARM_UP_SHARE = 0.15
_DEFAULT_DECAY_COUNT = 30
_DEFAULT_ICT_ALPHA = 0.2
_OPTIMIZERS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}


def compute_learning_rate(schedule: ScheduleConfig, step: int, step_count: int) -> float:
    """Return the rate at `step`: a linear warm-up and a cosine decay, or with `lr_decay` a stepwise decay."""
    if schedule.lr_decay is not None:
        epoch = step * schedule.epochs // step_count
        epochs_per_decay = schedule.lr_decay_epochs or schedule.epochs / _DEFAULT_DECAY_COUNT
        return schedule.lr * schedule.lr_decay ** (epoch // epochs_per_decay)
    progress = (step + 0.5) / step_count
    if progress < _WARM_UP_SHARE:
        return schedule.lr * (progress / _WARM_UP_SHARE)
    return schedule.lr * ((1 + math.cos(math.pi * (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))) / 2)


class Trainer:
    """Trains `network` in place for one stage. Nothing within an epoch waits for a GPU.

    `projection` maps the network's embeddings to the stage's `embedding_targets`, and is trained with it.
    """

    def __init__(
        self,
        network: nn.Module,
        stage: TrainingStage,
        device: torch.device,
        is_custom_network: bool = False,
        projection: nn.Module | None = None,
    ) -> None:
        recipe = stage.recipe
        is_gpu = device.type == "cuda"
        self.stage = stage
        self.step = 0
        self.epoch_loss = torch.zeros((), device=device)
        self._recipe = recipe
        self._device = device
        self._network = network.to(device)
        self._memory_format = _select_memory_format(network, recipe, device)
        self._precision = resolve_training_precision(recipe.precision, device)
        compiled_network = torch.compile(network) if recipe.compile else network
        self._forward = partial(run_with_precision, compiled_network, self._precision)
        # Winograd convolutions return channels_last, and have no second derivative, which a custom network may need.
        accepts_winograd = self._memory_format == torch.channels_last and not is_custom_network
        is_eager_float32 = self._precision == "fp32" and not recipe.compile
        uses_winograd = accepts_winograd and is_eager_float32 and any(map(is_suitable_layer, network.modules()))
        self._convolution_mode = WinogradMode if uses_winograd else nullcontext
        self._forward_with_frames = None
        self._has_event_loss = _has_event_loss(network, stage)
        if self._has_event_loss or (recipe.frame_max_weight and has_frame_logits(network)):
            compute_logits = compute_window_and_frame_logits
            if recipe.compile:
                compute_logits = torch.compile(compute_logits)
            self._forward_with_frames = partial(run_with_precision, partial(compute_logits, network), self._precision)
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._projection = projection
        if projection is not None:
            self._parameters += projection.to(device).parameters()
        self._optimizer = _OPTIMIZERS[recipe.optimizer](
            [
                {"params": parameters, "lr_share": share, "lr": torch.zeros((), device=device) if is_gpu else 0.0}
                for share, parameters in _group_by_lr_share(network, self._parameters, recipe).items()
            ],
            weight_decay=recipe.weight_decay,
            fused=True,
            capturable=is_gpu,
        )
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._precision == "fp16")
        self._loss_function = recipe.loss if callable(recipe.loss) else losses.LOSSES[recipe.loss or "bce"]
        self._laplacian = None
        if recipe.laplacian:
            self._laplacian = losses.graph_laplacian(torch.from_numpy(stage.samples.gather_targets())).to(device)
        # The teacher of interpolation consistency training is the moving average that `average_weights` asks for.
        has_average = stage.unlabelled or recipe.average_weights
        self._teacher = ict.Teacher(network, stage.step_count) if has_average else None
        self._ict_weight = torch.zeros((), device=device)
        # A graph replay skips Python, so a user's code that counts steps or draws from NumPy would stop advancing.
        has_user_code = is_custom_network or callable(recipe.loss) or recipe.augment is not None
        self._can_use_graph = is_gpu and not has_user_code and not recipe.compile and recipe.has_mel_features

    @property
    def result_network(self) -> nn.Module:
        """The network that this stage produces. That is the moving average, if there is one."""
        return self._teacher.network if self._teacher else self._network

    def compute_parameter_sum(self) -> float:
        """Return the sum of all parameters, which is finite only if each of them is."""
        return float(sum(parameter.detach().sum() for parameter in self._parameters))

    def iterate_steps(self) -> Iterator[float | None]:
        """Run the remaining steps. After each, yield the epoch's mean loss if it ended an epoch, and else None."""
        run_step: Callable[..., Tensor] = GraphedStep(self._run_step) if self._can_use_graph else self._run_step
        for batch in iterate_batches(self.stage, self.step, self._device):
            if not self._network.training:  # The caller may have evaluated it.
                self._network.train()
            self._update_schedules()
            loss = run_step(*batch)
            self.step += 1
            if self._teacher:
                self._teacher.update(self._network, self.step)
            self.epoch_loss += loss / self.stage.steps_per_epoch
            if self.step % self.stage.steps_per_epoch:
                yield None
            else:
                mean_loss = self.epoch_loss.item()
                self.epoch_loss = torch.zeros_like(self.epoch_loss)
                yield mean_loss

    def _update_schedules(self) -> None:
        learning_rate = compute_learning_rate(self._recipe.schedule_config, self.step, self.stage.step_count)
        for parameter_group in self._optimizer.param_groups:
            if isinstance(parameter_group["lr"], Tensor):
                parameter_group["lr"].fill_(learning_rate * parameter_group["lr_share"])
            else:
                parameter_group["lr"] = learning_rate * parameter_group["lr_share"]
        if self._teacher:
            self._ict_weight.fill_(self._recipe.ict_weight * ict.ramp(self.step / self.stage.step_count))

    def _run_step(self, *batch_tensors: Tensor) -> Tensor:
        """Run one step. Whatever differs between steps must be in a tensor, because a graph may replay this."""
        with self._convolution_mode():
            supervised_loss, total_loss = self._compute_losses(Batch(*batch_tensors))
        self._optimizer.zero_grad()
        self._scaler.scale(total_loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        # The consistency weight ramps up, so that term would make the losses of different epochs incomparable.
        return supervised_loss.detach()

    def _compute_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the supervised loss, and its sum with all other terms."""
        if len(batch.source_embeddings):
            labelled, unlabelled = batch.append_source_classes().augment(self._recipe)
            supervised_loss, total_loss = self._compute_shared_losses(labelled, batch.source_embeddings)
        else:
            labelled, unlabelled = batch.augment(self._recipe)
            supervised_loss = self._compute_supervised_loss(labelled)
            total_loss = supervised_loss
        if unlabelled is not None:
            total_loss = total_loss + self._compute_consistency_loss(unlabelled)
        if len(batch.embedding_targets):
            total_loss = total_loss + self._compute_separate_embedding_loss(batch)
        return supervised_loss, total_loss

    def _compute_supervised_loss(self, batch: LabelledBatch) -> Tensor:
        features, targets, mask = drop_frame_labels(batch)
        features = features.to(memory_format=self._memory_format)
        if self._forward_with_frames is None:
            logits = self._forward(features)
            loss = self._loss_function(logits, targets, mask)
        else:
            all_logits = self._forward_with_frames(features)
            logits = all_logits[:, 0]
            frame_logits = all_logits[:, 1:]
            loss = self._loss_function(logits, targets, mask)
            if self._has_event_loss:
                loss = loss + self._recipe.frame_weight * self._compute_frame_loss(frame_logits, batch)
            if self._recipe.frame_max_weight:
                max_loss = self._loss_function(frame_logits.amax(dim=1), targets, mask)
                loss = loss + self._recipe.frame_max_weight * max_loss
        if self._laplacian is not None:
            loss = loss + self._recipe.laplacian * losses.laplacian_term(logits, self._laplacian)
        if self._recipe.l2:
            loss = loss + self._recipe.l2 * losses.dense_l2(self._network)
        return loss

    def _compute_frame_loss(self, frame_logits: Tensor, batch: LabelledBatch) -> Tensor:
        """Apply the recipe's loss to (batch, steps, classes) logits, with each step as one example."""
        _, targets, mask = batch
        step_targets, step_mask = pool_frame_labels(targets[:, :, 1:], mask[:, :, 1:], frame_logits.shape[1])
        return self._loss_function(
            frame_logits.flatten(0, 1), step_targets.mT.flatten(0, 1), step_mask.mT.flatten(0, 1)
        )

    def _compute_shared_losses(self, batch: LabelledBatch, source_embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the supervised loss, and its sum with the embedding loss of the same forward pass.

        The teacher's embedding of a mixture is approximated by the sum of its sources' embeddings.
        """
        batch, source_shares = split_source_classes(batch, len(source_embeddings))
        with record_embeddings(self._network) as embeddings:
            supervised_loss = self._compute_supervised_loss(batch)
        embedding_loss = self._compute_embedding_loss(embeddings[0], source_shares @ source_embeddings)
        return supervised_loss, supervised_loss + embedding_loss

    def _compute_separate_embedding_loss(self, batch: Batch) -> Tensor:
        transformed = apply_label_preserving_transforms(batch.embedding_windows, self._recipe)
        features = normalize_augmented(transformed, self._recipe, levels_changed=False)
        with record_embeddings(self._network) as embeddings:
            run_with_precision(self._network, self._precision, features.to(memory_format=self._memory_format))
        return self._compute_embedding_loss(embeddings[0], batch.embedding_targets)

    def _compute_embedding_loss(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        assert self._projection is not None
        return self._recipe.embedding_weight * compute_embedding_loss(self._projection(embeddings), targets)

    def _compute_consistency_loss(self, unlabelled: Tensor) -> Tensor:
        assert self._teacher
        teacher = partial(run_with_precision, self._teacher, self._precision)
        alpha = self._recipe.mixup or _DEFAULT_ICT_ALPHA
        return self._ict_weight * ict.consistency(self._forward, teacher, unlabelled, alpha)

    def state_dict(self) -> dict[str, Tensor]:
        """Return everything that `load_state_dict` needs to continue exactly from this step."""
        state = {"step": torch.tensor(self.step), "epoch_loss": self.epoch_loss}
        state |= add_prefix("network", self._network.state_dict())
        if self._teacher:
            state |= add_prefix("teacher", self._teacher.state_dict())
        if self._projection is not None:
            state |= add_prefix("projection", self._projection.state_dict())
        state |= add_prefix("scaler", {name: torch.tensor(value) for name, value in self._scaler.state_dict().items()})
        for index, parameter in enumerate(self._parameters):
            state |= add_prefix(f"moments.{index}", self._optimizer.state.get(parameter, {}))
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Continue from a saved state, which may come from another device."""
        self.step = int(state["step"])
        self.epoch_loss = state["epoch_loss"].to(self._device)
        self._network.load_state_dict(select_prefix("network", state))
        if self._teacher:
            self._teacher.load_state_dict(select_prefix("teacher", state))
        if self._projection is not None:
            self._projection.load_state_dict(select_prefix("projection", state))
        scaler_state = select_prefix("scaler", state)
        if scaler_state:
            self._scaler.load_state_dict({name: value.item() for name, value in scaler_state.items()})
        for index, parameter in enumerate(self._parameters):
            # The fused optimiser iterates over raw memory, so each moment needs its parameter's memory format.
            self._optimizer.state[parameter] = {
                name: value.to(self._device) if name == "step" else torch.empty_like(parameter).copy_(value)
                for name, value in select_prefix(f"moments.{index}", state).items()
            }


def _has_event_loss(network: nn.Module, stage: TrainingStage) -> bool:
    """Return whether the stage trains the network's frame outputs on events."""
    recipe = stage.recipe
    # The user's augmentation may move audio in time, and cannot move the frame targets with it.
    has_custom_augmentation = recipe.augment is not None or callable(recipe.waveform_augment)
    has_events = stage.samples.events is not None
    return has_events and recipe.frame_weight > 0 and has_frame_logits(network) and not has_custom_augmentation


def _group_by_lr_share(
    network: nn.Module, parameters: list[nn.Parameter], recipe: Recipe
) -> dict[float, list[nn.Parameter]]:
    """Group `parameters` by their fraction of the learning rate, which is under 1 for a fine-tuned encoder."""
    encoder_parameters = set(network.pretrained.parameters()) if isinstance(network, EncoderTagger) else set()
    groups: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(recipe.encoder_lr_share if parameter in encoder_parameters else 1.0, []).append(parameter)
    return groups


def _select_memory_format(network: nn.Module, recipe: Recipe, device: torch.device) -> torch.memory_format:
    """Convert `network` to channels_last, unless it then fails, as one that calls `.view` on a feature map does."""
    shape = (2, *recipe.input_shape[:2], recipe.window_config.crop_frames)
    example = torch.zeros(shape, device=device).to(memory_format=torch.channels_last)
    try:
        with torch.no_grad():
            network.eval().to(memory_format=torch.channels_last)(example)  # type: ignore[call-overload]
    except RuntimeError:
        network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return torch.contiguous_format
    return torch.channels_last


class EpochSelector:
    """Keeps the `keep_count` best epochs, and selects one of them per class (Gousseau, section 2.6)."""

    def __init__(self, targets: np.ndarray, metric: metrics.MetricSource, keep_count: int) -> None:
        self.kept_states: dict[int, StateDict] = {}
        self._targets = targets
        self._metric = metrics.resolve_metric(metric)
        self._keep_count = keep_count
        self._epoch_scores: list[np.ndarray] = []
        self._metric_values: list[float] = []

    @property
    def epoch_count(self) -> int:
        """The number of epochs that have been recorded."""
        return len(self._epoch_scores)

    def record_epoch(self, network: nn.Module, scores: np.ndarray) -> float:
        """Add an epoch with its held-out scores, and return its metric."""
        self._epoch_scores.append(scores)
        self._metric_values.append(self._metric(self._targets, scores))
        self.kept_states = {
            epoch: self.kept_states.get(epoch) or copy_state_to_cpu(network.state_dict())
            for epoch in self._rank_epochs(self._metric_values)
        }
        return self._metric_values[-1]

    def _rank_epochs(self, metric_values: list[float]) -> list[int]:
        """Return the best epochs, best first. The later epoch wins a tie."""
        ascending = np.argsort(np.nan_to_num(metric_values, nan=-np.inf), kind="stable")
        return ascending[::-1][: self._keep_count].tolist()

    def _select_epochs(self, row_mask: np.ndarray) -> np.ndarray:
        """Return the epoch that the rows in `row_mask` select for each class."""
        targets = self._targets[row_mask]
        if not len(targets):
            return np.full(self._targets.shape[1], len(self._epoch_scores) - 1)
        epoch_scores = [scores[row_mask] for scores in self._epoch_scores]
        best_epochs = self._rank_epochs([self._metric(targets, scores) for scores in epoch_scores])
        class_metric = self._metric.per_class_name
        class_values = [metrics.per_class(targets, epoch_scores[epoch], class_metric) for epoch in best_epochs]
        return np.array(best_epochs)[np.nan_to_num(class_values, nan=-1).argmax(axis=0)]

    def _gather_scores(self, class_epochs: np.ndarray) -> np.ndarray:
        return np.column_stack([self._epoch_scores[epoch][:, column] for column, epoch in enumerate(class_epochs)])

    def select(self) -> tuple[np.ndarray, np.ndarray]:
        """Select on all held-out rows. Return one-hot weights (kept epochs, classes), and their optimistic scores."""
        class_epochs = self._select_epochs(np.ones(len(self._targets), bool))
        weights = np.array([class_epochs == epoch for epoch in self.kept_states], dtype=float)
        return weights, self._gather_scores(class_epochs)

    def compute_cross_fitted_scores(self, groups: np.ndarray) -> np.ndarray:
        """Return unbiased scores, for which each half of the groups has its epochs selected by the other half."""
        is_second_half = split_groups_in_half(groups) == 1
        selected_by_first = self._gather_scores(self._select_epochs(~is_second_half))
        selected_by_second = self._gather_scores(self._select_epochs(is_second_half))
        return np.where(is_second_half[:, None], selected_by_first, selected_by_second)

    def state_dict(self) -> dict[str, Tensor]:
        """Return everything that `load_state_dict` needs."""
        state = {
            "scores": torch.from_numpy(np.array(self._epoch_scores)),
            "values": torch.from_numpy(np.array(self._metric_values)),
        }
        for epoch, network_state in self.kept_states.items():
            state |= add_prefix(str(epoch), network_state)
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Continue from a saved state."""
        self._epoch_scores = list(state["scores"].numpy())
        self._metric_values = state["values"].tolist()
        self.kept_states = {epoch: select_prefix(str(epoch), state) for epoch in self._rank_epochs(self._metric_values)}
