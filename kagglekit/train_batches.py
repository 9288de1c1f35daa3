"""Draw training batches. Each depends only on a seed and its step index, so that a run can resume at any step."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch
from joblib.externals.loky import ProcessPoolExecutor
from torch import Tensor
from torch.nn import functional as F

from ._concurrency import get_worker_count, map_in_order
from ._process_state import seed_generators
from .audio_files import Clip
from .augment import (
    LabelledBatch,
    apply_label_preserving_transforms,
    augment_batch,
    count_source_frames,
    create_default_transform,
    insert_silence,
    normalize_augmented,
    read_augmented_crops,
)
from .feature_cache import CachedFeatures
from .recipes import Recipe
from .train_crops import EventCropSampler
from .train_data import SamplePool
from .train_embedding_targets import EmbeddingTargets
from .transfers import move_to_device

_PENDING_BATCHES_PER_WORKER = 2
# A pool is not shuffled in every epoch if it has this many samples, and an epoch draws under this share of them.
_LARGE_POOL_SIZE = 20_000
_LARGE_POOL_MAX_EPOCH_SHARE = 0.25
# The frames of a fine-tuned encoder are samples, so its window is labelled as this many spans.
_WAVEFORM_SPAN_COUNT = 16


@dataclass(frozen=True, kw_only=True)
class TrainingStage:
    """One learning-rate schedule over fixed pools. An epoch draws `epoch_size` samples from `samples`.

    `clips` holds each feature row's audio, and is needed only for waveform augmentation. `unlabelled` is for
    interpolation consistency training. `is_absent_in_silence` marks the classes of which silence is a negative example.
    `pseudo_labelled` windows are mixed into `pseudo_mix` of the samples.
    """

    recipe: Recipe
    features: CachedFeatures
    clips: Sequence[Clip]
    samples: SamplePool
    epoch_size: int
    seed: tuple[int, ...]
    background: SamplePool | None = None
    pseudo_labelled: SamplePool | None = None
    unlabelled: SamplePool | None = None
    is_absent_in_silence: np.ndarray | None = None
    embedding_targets: EmbeddingTargets | None = None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.recipe.schedule_config.batch_size)

    @property
    def step_count(self) -> int:
        return self.steps_per_epoch * self.recipe.schedule_config.epochs


class Batch(NamedTuple):
    """One step's windows in dB before augmentation, and their targets, where NaN is masked. Unused fields are empty.

    `windows` has a row for each row of `targets`, and then of `partner_targets`: a clip that is only mixed in.
    With events, targets are (batch, classes, 1 + frames): the clip's target, and then that of each frame.
    `source_embeddings` are an embedding teacher's targets for `windows`, and then for `pseudo_labelled_windows`.
    Every field is a tensor, so that a CUDA graph can replay the step.
    """

    windows: Tensor
    targets: Tensor
    partner_targets: Tensor
    background_windows: Tensor
    background_targets: Tensor
    pseudo_labelled_windows: Tensor
    pseudo_labelled_targets: Tensor
    unlabelled_windows: Tensor
    silence_mask: Tensor
    embedding_windows: Tensor
    embedding_targets: Tensor
    source_embeddings: Tensor

    def append_source_classes(self) -> "Batch":
        """Add a class for each row of `source_embeddings`, so that augmented targets mark the clips in each window."""
        identity = torch.eye(len(self.source_embeddings), device=self.windows.device)
        own, partner, pseudo_labelled = identity.tensor_split([len(self.targets), len(self.windows)])
        background = identity.new_zeros(len(self.background_targets), len(identity))
        return self._replace(
            targets=_append_classes(self.targets, own),
            partner_targets=_append_classes(self.partner_targets, partner),
            background_targets=_append_classes(self.background_targets, background),
            pseudo_labelled_targets=_append_classes(self.pseudo_labelled_targets, pseudo_labelled),
            silence_mask=F.pad(self.silence_mask, (0, len(identity))) if len(self.silence_mask) else self.silence_mask,
        )

    def augment(self, recipe: Recipe) -> tuple[LabelledBatch, Tensor | None]:
        """Return the network's input with its targets and mask, and the unlabelled input if there is any."""
        labelled = _split_mask(self.windows, torch.cat([self.targets, self.partner_targets]))
        background = None
        if len(self.background_windows):
            background = _split_mask(self.background_windows, self.background_targets)
        pseudo_labelled = None
        if len(self.pseudo_labelled_windows):
            pseudo_labelled = _split_mask(self.pseudo_labelled_windows, self.pseudo_labelled_targets)
        features, targets, mask = augment_batch(labelled, recipe, background, pseudo_labelled)
        batch_size = len(self.targets)
        batch = (features[:batch_size], targets[:batch_size], mask[:batch_size])
        if len(self.silence_mask):
            batch = insert_silence(batch, recipe, self.silence_mask)
        unlabelled = None
        if len(self.unlabelled_windows):
            transformed = apply_label_preserving_transforms(self.unlabelled_windows, recipe)
            unlabelled = normalize_augmented(transformed, recipe, False)
        if recipe.augment:
            batch = recipe.augment(*drop_frame_labels(batch))
        return batch, unlabelled


def drop_frame_labels(batch: LabelledBatch) -> LabelledBatch:
    """Return an augmented batch with only the labels of whole windows, (batch, classes)."""
    features, targets, mask = batch
    if targets.ndim == 2:
        return batch
    return features, targets[:, :, 0], mask[:, :, 0]


def _append_classes(targets: Tensor, new_targets: Tensor) -> Tensor:
    if targets.ndim == 1:  # An unused field.
        return targets
    if targets.ndim == 3:
        new_targets = new_targets[:, :, None].expand(-1, -1, targets.shape[2])
    return torch.cat([targets, new_targets], dim=1)


def split_source_classes(batch: LabelledBatch, source_count: int) -> tuple[LabelledBatch, Tensor]:
    """Undo `append_source_classes` after augmentation. Also return each window's share of each source."""
    features, targets, mask = batch
    class_count = targets.shape[1] - source_count
    _, window_targets, _ = drop_frame_labels(batch)
    return (features, targets[:, :class_count], mask[:, :class_count]), window_targets[:, class_count:]


def _split_mask(windows: Tensor, targets: Tensor) -> LabelledBatch:
    return windows, targets.nan_to_num(0.0), targets.isfinite().float()


@dataclass(frozen=True)
class _StepPlan:
    """One step's random choices. A crop position runs from 0 at a clip's start to 1 at its end.

    A batch of one gets a second sample to be mixed with, which `batch_size` does not count.
    """

    samples: SamplePool
    batch_size: int
    crop_positions: np.ndarray
    seed: int


def _create_epoch_sampler(stage: TrainingStage) -> Callable[[np.random.Generator], np.ndarray]:
    """Return a function that draws one epoch's sample indices, in a time that does not grow with a large pool."""
    pool = stage.samples
    if len(pool) < _LARGE_POOL_SIZE or stage.epoch_size > _LARGE_POOL_MAX_EPOCH_SHARE * len(pool):
        return partial(pool.sample_indices, stage.epoch_size)
    cumulative_weights = np.cumsum(pool.weights, dtype=float)

    def sample_stratified(rng: np.random.Generator) -> np.ndarray:
        positions = (np.arange(stage.epoch_size) + rng.random(stage.epoch_size)) / stage.epoch_size
        return rng.permutation(cumulative_weights.searchsorted(positions * cumulative_weights[-1]))

    return sample_stratified


def _plan_steps(stage: TrainingStage, first_step: int) -> Iterator[_StepPlan]:
    needs_partner = bool(stage.recipe.mixup or stage.recipe.mix)
    sample_epoch = _create_epoch_sampler(stage)
    crop_sampler = None
    if stage.recipe.event_share or stage.samples.events is not None:
        crop_sampler = EventCropSampler(stage.features, stage.recipe, stage.samples.events)
    for epoch in range(first_step // stage.steps_per_epoch, stage.recipe.schedule_config.epochs):
        rng = np.random.default_rng([*stage.seed, epoch])
        epoch_indices = sample_epoch(rng)
        for step_in_epoch, indices in enumerate(np.array_split(epoch_indices, stage.steps_per_epoch)):
            batch_size = len(indices)
            if batch_size == 1 and needs_partner:
                partner_offset = rng.integers(1, max(2, stage.epoch_size))
                indices = np.append(indices, epoch_indices[(step_in_epoch + partner_offset) % stage.epoch_size])
            crop_positions = rng.random(len(indices))
            seed = int(rng.integers(2**32))
            if epoch * stage.steps_per_epoch + step_in_epoch < first_step:
                continue
            samples = stage.samples.select(indices)
            if crop_sampler:
                # The generator belongs to this step, so that skipping earlier steps does not change its draws.
                crop_rng = np.random.default_rng([seed, 1])
                crop_positions = crop_sampler.sample_positions(samples.rows, crop_positions, crop_rng)
            yield _StepPlan(samples, batch_size, crop_positions, seed)


def _compute_start_frames(stage: TrainingStage, rows: np.ndarray, crop_positions: np.ndarray) -> list[int]:
    width = count_source_frames(stage.recipe)
    starts = []
    for row, position in zip(rows.tolist(), crop_positions.tolist(), strict=True):
        frame_count = stage.features.count_frames(row)
        # A clip that is shorter than the crop repeats, so it can start anywhere.
        start_count = frame_count - width + 1 if frame_count >= width else frame_count
        starts.append(int(position * start_count))
    return starts


def _read_crops(stage: TrainingStage, rows: np.ndarray, crop_positions: np.ndarray, device: torch.device) -> Tensor:
    starts = _compute_start_frames(stage, rows, crop_positions)
    return stage.features.read_windows(rows.tolist(), starts, count_source_frames(stage.recipe), device)


def _count_crop_samples(recipe: Recipe) -> int:
    """Return the length of the waveform that is decoded for one crop."""
    return max(1, (count_source_frames(recipe) - 1) * recipe.feature_config.hop_length)


def _select_audio_crop(stage: TrainingStage, row: int, position: float) -> Clip:
    """Return the audio that is decoded for a crop. It repeats if the clip is shorter than a crop."""
    crop_seconds = _count_crop_samples(stage.recipe) / stage.recipe.feature_config.sample_rate
    clip = stage.clips[row]
    assert clip.end is not None
    start = clip.start + position * max(0.0, clip.end - clip.start - crop_seconds)
    return Clip(clip.file, start, min(clip.end, start + crop_seconds))


def _create_targets(
    stage: TrainingStage, samples: SamplePool, crop_positions: np.ndarray, is_decoded: bool = False
) -> np.ndarray:
    """Return the crops' targets as `Batch` holds them. `is_decoded` says that they come from audio, not the cache."""
    clip_targets = samples.gather_targets()
    events = stage.samples.events
    if events is None:
        return clip_targets

    recipe = stage.recipe
    width = count_source_frames(recipe)
    span_count = width if recipe.has_mel_features else _WAVEFORM_SPAN_COUNT
    span_frames = width / span_count
    span_seconds = span_frames * recipe.frame_seconds
    center_frames = (np.arange(span_count) + 0.5) * span_frames - 0.5
    targets = np.empty((*clip_targets.shape, 1 + span_count), "float32")
    targets[:, :, 0] = clip_targets
    start_frames = _compute_start_frames(stage, samples.rows, crop_positions)
    for index, row in enumerate(samples.rows.tolist()):
        if is_decoded:
            clip = stage.clips[row]
            assert clip.end is not None
            start_seconds = _select_audio_crop(stage, row, crop_positions[index]).start - clip.start
            clip_times = start_seconds + center_frames * recipe.frame_seconds
            times = events.lead_seconds[row] + clip_times % (clip.end - clip.start)
        else:
            frames = (start_frames[index] + center_frames) % stage.features.count_frames(row)
            times = frames * recipe.frame_seconds
        targets[index, :, 1:] = events.label_windows(row, clip_targets[index], times - span_seconds / 2, span_seconds).T
    return targets


def _read_embeddings(
    stage: TrainingStage, rows: np.ndarray, crop_positions: np.ndarray, device: torch.device
) -> Tensor:
    """Return the embedding teacher's targets for some crops."""
    assert stage.embedding_targets is not None
    recipe = stage.recipe
    window_frames = recipe.window_config.seconds / recipe.frame_seconds
    width = count_source_frames(recipe)
    last_starts = np.array([max(0, stage.features.count_frames(row) - width) for row in rows.tolist()])
    # Time stretching keeps a random part of the source frames, which on average is their middle.
    starts = crop_positions * last_starts + (width - recipe.crop_frames) / 2
    return stage.embedding_targets.read(rows, starts / window_frames, recipe.crop_frames / window_frames, device)


def _iterate_augmented_audio(
    stage: TrainingStage, plans: Iterator[_StepPlan], device: torch.device
) -> Iterator[Tensor]:
    """Yield each step's windows in dB, computed from audio that is decoded and transformed anew."""
    recipe = stage.recipe
    config = recipe.feature_config
    extractor = copy.deepcopy(stage.features.extractor).to(device)
    sample_count = _count_crop_samples(recipe)
    select_crop = partial(_select_audio_crop, stage)
    jobs = ((list(map(select_crop, plan.samples.rows, plan.crop_positions)), plan.seed) for plan in plans)
    transform = create_default_transform() if recipe.waveform_augment is True else recipe.waveform_augment
    read_job = partial(read_augmented_crops, transform, config.sample_rate, sample_count)
    if device.type == "cpu":  # The network already keeps every core busy.
        for job in jobs:
            yield extractor(torch.from_numpy(read_job(job)))
        return
    with ProcessPoolExecutor(get_worker_count()) as pool:  # Results return through pipes, not through /dev/shm.
        for waveforms in map_in_order(pool, read_job, jobs, _PENDING_BATCHES_PER_WORKER * get_worker_count()):
            yield extractor(move_to_device(waveforms, device))


def iterate_batches(stage: TrainingStage, first_step: int, device: torch.device) -> Iterator[Batch]:
    """Yield the batch of each step from `first_step` on, after seeding the global generators for that step."""
    plans = _plan_steps(stage, first_step)
    augmented_audio = None
    if stage.recipe.waveform_augment:
        plans, prefetched_plans = tee(plans)
        augmented_audio = _iterate_augmented_audio(stage, prefetched_plans, device)
    empty = torch.empty(0, device=device)
    silence_mask = empty
    if stage.is_absent_in_silence is not None:
        silence_mask = move_to_device(stage.is_absent_in_silence.astype("float32"), device)
    teacher = stage.embedding_targets

    def read_source_embeddings(rows: np.ndarray, crop_positions: np.ndarray) -> Tensor:
        if teacher is None or not teacher.shares_labelled_pass:
            return empty
        return _read_embeddings(stage, rows, crop_positions, device)

    def sample_windows(pool: SamplePool | None, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        if not pool:
            return empty, empty, empty
        samples = pool.sample_independently(count, rng)
        crop_positions = rng.random(count)
        windows = _read_crops(stage, samples.rows, crop_positions, device)
        targets = move_to_device(_create_targets(stage, samples, crop_positions), device)
        return windows, targets, read_source_embeddings(samples.rows, crop_positions)

    def sample_embedding_windows(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        if teacher is None or not teacher.separate_pool:
            return empty, empty
        rows = teacher.separate_pool.sample_independently(count, rng).rows
        crop_positions = rng.random(count)
        return _read_crops(stage, rows, crop_positions, device), _read_embeddings(stage, rows, crop_positions, device)

    for plan in plans:
        if augmented_audio is None:
            windows = _read_crops(stage, plan.samples.rows, plan.crop_positions, device)
        else:
            windows = next(augmented_audio)
        seed_generators(plan.seed, device)
        rng = np.random.default_rng(plan.seed)
        is_decoded = augmented_audio is not None
        targets = move_to_device(_create_targets(stage, plan.samples, plan.crop_positions, is_decoded), device)
        background_windows, background_targets, _ = sample_windows(stage.background, len(windows), rng)
        unlabelled_windows, _, _ = sample_windows(stage.unlabelled, max(2, plan.batch_size), rng)
        embedding_windows, embedding_targets = sample_embedding_windows(max(2, plan.batch_size), rng)
        pseudo_labelled_windows, pseudo_labelled_targets, pseudo_labelled_embeddings = sample_windows(
            stage.pseudo_labelled, len(windows), rng
        )
        window_embeddings = read_source_embeddings(plan.samples.rows, plan.crop_positions)
        yield Batch(
            windows=windows,
            targets=targets[: plan.batch_size],
            partner_targets=targets[plan.batch_size :],
            background_windows=background_windows,
            background_targets=background_targets,
            pseudo_labelled_windows=pseudo_labelled_windows,
            pseudo_labelled_targets=pseudo_labelled_targets,
            unlabelled_windows=unlabelled_windows,
            silence_mask=silence_mask,
            embedding_windows=embedding_windows,
            embedding_targets=embedding_targets,
            source_embeddings=torch.cat([window_embeddings, pseudo_labelled_embeddings]),
        )
