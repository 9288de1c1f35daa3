"""Interpolation consistency training (Verma et al. 2019; Hong & Liu, section 2.5)."""

import copy
import math
from collections.abc import Callable
from numbers import Real
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ._validation import check_type
from .augment import mixup

type Network = Callable[[Tensor], Tensor]

_MAX_DECAY = 0.999
# The moving average's time constant is at most the length of the run divided by this.
_MIN_TIME_CONSTANTS_PER_RUN = 12
_RAMP_UP_FRACTION = 0.25


class Teacher(nn.Module):
    """An exponential moving average of a student's weights and buffers. It is always in eval mode.

    Parameters
    ----------
    student : torch.nn.Module
        The network being trained. The teacher starts as a copy of it.
    total_steps : int
        The number of optimiser steps in the run. A shorter run gets a faster-moving average.

    Examples
    --------
    >>> teacher = Teacher(nn.Linear(4, 2), total_steps=1000)
    >>> teacher(torch.zeros(3, 4)).shape
    torch.Size([3, 2])
    """

    def __init__(self, student: nn.Module, total_steps: int) -> None:
        super().__init__()
        check_type("student", student, nn.Module, "a torch module")
        _check_step("total_steps", total_steps)
        self.network = copy.deepcopy(student).eval().requires_grad_(False)
        self.total_steps = total_steps
        # Such a layer may cache a function of its weights in eval mode, as LeViT's attention does in timm 1.0.
        self._caching_layers = [layer for layer in self.network.modules() if type(layer).train is not nn.Module.train]

    def train(self, mode: bool = True) -> Self:
        """Ignore `mode`, so that the averaged network stays in eval mode."""
        return self

    def forward(self, features: Tensor) -> Tensor:
        """Return the averaged network's logits."""
        return self.network(features)

    @torch.no_grad()
    def update(self, student: nn.Module, step: int) -> None:
        """Move the average towards the student. Call this after each optimiser step.

        Parameters
        ----------
        student : torch.nn.Module
            The network that this teacher was created from.
        step : int
            The number of optimiser steps taken so far, starting at 1.

        Returns
        -------
        None

        Examples
        --------
        >>> student = nn.Linear(1, 1)
        >>> teacher = Teacher(student, total_steps=1000)
        >>> _ = nn.init.zeros_(student.weight)
        >>> teacher.update(student, step=1)
        >>> teacher.network.weight.item()
        0.0
        """
        check_type("student", student, nn.Module, "a torch module")
        _check_step("step", step)
        update_average = get_ema_multi_avg_fn(compute_decay(step, self.total_steps))
        update_average(_list_float_tensors(self.network), _list_float_tensors(student), step)
        for layer in self._caching_layers:
            layer.train()  # Discards what it has cached for the previous weights.
            layer.eval()


def compute_decay(step: int, total_steps: int) -> float:
    """Return the teacher's decay: that of an unweighted mean at first, then a limit that depends on `total_steps`.

    >>> compute_decay(1, 1200), compute_decay(1000, 1200)
    (0.0, 0.99)
    """
    unweighted_mean_decay = 1 - 1 / step
    run_length_limit = 1 - _MIN_TIME_CONSTANTS_PER_RUN / total_steps
    return max(0.0, min(_MAX_DECAY, unweighted_mean_decay, run_length_limit))


def ramp(progress: float) -> float:
    """Compute the factor that ramps up the consistency weight over the first quarter of training.

    Parameters
    ----------
    progress : float
        The fraction of the training steps that are done, from 0 to 1.

    Returns
    -------
    float
        A factor that rises from ``exp(-5)`` to 1 along a Gaussian curve.

    Examples
    --------
    >>> round(ramp(0.0), 4), ramp(0.25)
    (0.0067, 1.0)
    """
    check_type("progress", progress, Real | Tensor, "a number")
    ramp_progress = min(1.0, progress / _RAMP_UP_FRACTION)
    return math.exp(-5 * (1 - ramp_progress) ** 2)


def consistency(student: Network, teacher: Network, unlabelled: Tensor, alpha: float = 0.2) -> Tensor:
    """Compute the consistency loss: the student's prediction for a mixup should be the mixup of the teacher's.

    Parameters
    ----------
    student : callable
        The network being trained, from features to logits.
    teacher : callable
        The network that provides the targets, usually a `Teacher`. It receives no gradient.
    unlabelled : Tensor
        Network input, (batch, channels, mels, frames).
    alpha : float, default 0.2
        The mixup weights are drawn from ``Beta(alpha, alpha)``.

    Returns
    -------
    Tensor
        A scalar: the mean squared error between the two sets of probabilities.

    Examples
    --------
    >>> student = nn.Sequential(nn.Flatten(), nn.Linear(40 * 100, 3))
    >>> consistency(student, Teacher(student, total_steps=1000), torch.randn(4, 1, 40, 100)).shape
    torch.Size([])
    """
    check_type("student", student, Callable, "a torch module or a function")
    check_type("teacher", teacher, Callable, "a torch module or a function")
    check_type("unlabelled", unlabelled, Tensor, "a tensor")
    with torch.no_grad():
        teacher_probabilities = teacher(unlabelled).float().sigmoid()
    mixed_features, mixed_targets, _ = mixup(unlabelled, teacher_probabilities, alpha=alpha)
    student_probabilities = student(mixed_features).float().sigmoid()
    return F.mse_loss(student_probabilities, mixed_targets)


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers that can be averaged, which excludes batch norm's integer counters."""
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]


def _check_step(name: str, value: int) -> None:
    check_type(name, value, Real, "a number of steps")
    if value < 1:
        raise ValueError(f"{name}={value!r} must be at least 1.")
