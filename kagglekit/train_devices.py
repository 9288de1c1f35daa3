"""Decide how many folds train at once on each GPU. The rule uses sizes, never timing, and no result depends on it.

Processes take turns on a GPU, so a second fold only uses the time in which the first one's host prepares a step,
validates or writes a checkpoint. That time matters only if the steps are small.

A single GPU is not shared by default, because its folds would have to leave the caller's process. Workers lack the
caller's torch settings and registered timm models, and cannot open a GPU that is in exclusive-process mode.
"""

import math
from collections.abc import Sequence

import torch

from ._concurrency import get_worker_count
from ._process_state import fork_random_state
from .devices import CPU, Devices, get_free_memory_bytes, list_available_devices
from .models import build_network
from .train_fold import FoldTask, plan_stages

_FOLDS_PER_SHARED_GPU = 2
# A T4 has 40 multiprocessors, so this admits 32 windows of 64 mels and 128 frames.
_MAX_STEP_VALUES_PER_MULTIPROCESSOR = 8192
_MAX_PARAMETER_COUNT = 12_000_000  # ResNet-18
_MIN_GPU_BYTES_PER_FOLD = 6 << 30
# Starting a worker takes several seconds, which about a minute of training repays.
_MIN_STEPS_PER_GPU = 20_000


def select_fold_devices(tasks: Sequence[FoldTask]) -> Devices:
    """Return the workers' devices for `train(devices=None)`: each GPU twice if that pays, and otherwise None."""
    devices = list_available_devices()
    if len(devices) == 1 or not _can_run_in_more_workers(tasks[0]):
        return None
    worker_count = min(_FOLDS_PER_SHARED_GPU * len(devices), len(tasks), get_worker_count())
    if worker_count <= len(devices):
        return None
    step_count = len(tasks) * sum(stage.step_count for stage in plan_stages(tasks[0]))
    if step_count < _MIN_STEPS_PER_GPU * len(devices):
        return None
    if not all(_has_spare_capacity(device, tasks[0]) for device in devices) or not _is_network_small(tasks[0]):
        return None
    return (devices * _FOLDS_PER_SHARED_GPU)[:worker_count]


def _can_run_in_more_workers(task: FoldTask) -> bool:
    """Return whether more worker processes would change nothing but the speed."""
    recipe = task.recipe
    # The user's code may keep state, or may not be picklable.
    has_user_code = any(map(callable, (task.network_factory, recipe.loss, recipe.augment, recipe.metric)))
    needs_every_core = bool(recipe.waveform_augment or recipe.compile)
    # At a time limit, one finished fold is worth more than two unfinished ones.
    return recipe.has_mel_features and not (has_user_code or needs_every_core or task.deadline.is_finite)


def _has_spare_capacity(device: torch.device, task: FoldTask) -> bool:
    """Return whether one fold leaves enough of the memory and the multiprocessors of `device` for another."""
    recipe = task.recipe
    multiprocessor_count = torch.cuda.get_device_properties(device).multi_processor_count
    window_values = math.prod(recipe.input_shape[:2]) * recipe.window_config.crop_frames
    step_values = recipe.schedule_config.batch_size * window_values
    has_memory = get_free_memory_bytes(device) >= _FOLDS_PER_SHARED_GPU * _MIN_GPU_BYTES_PER_FOLD
    return has_memory and step_values <= _MAX_STEP_VALUES_PER_MULTIPROCESSOR * multiprocessor_count


def _is_network_small(task: FoldTask) -> bool:
    with fork_random_state(CPU):
        network = build_network(task.recipe, len(task.classes))
    return sum(parameter.numel() for parameter in network.parameters()) <= _MAX_PARAMETER_COUNT
