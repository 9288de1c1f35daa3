import math

import pytest
import torch
from support import SmallNetwork
from torch import nn

from kagglekit import ict


def test_teacher_update_averages_weights_and_buffers():
    student = SmallNetwork(3)
    teacher = ict.Teacher(student, total_steps=1200)
    initial_weight = student[0].weight.detach().clone()
    student(torch.randn(4, 1, 24, 32))  # Moves the running mean away from zero.
    nn.init.ones_(student[0].weight)

    teacher.update(student, step=4)
    torch.testing.assert_close(teacher.network[0].weight, 0.75 * initial_weight + 0.25)
    torch.testing.assert_close(teacher.network[1].running_mean, 0.25 * student[1].running_mean)


class CachingLayer(nn.Linear):
    """Caches its weight until it returns to training mode."""

    cached_weight = None

    def train(self, mode=True):
        if mode:
            self.cached_weight = None
        return super().train(mode)

    def forward(self, inputs):
        if self.cached_weight is None:
            self.cached_weight = self.weight.clone()
        return inputs @ self.cached_weight.T


def test_teacher_update_discards_what_a_layer_has_cached_in_eval_mode():
    student = nn.Sequential(CachingLayer(1, 1))
    teacher = ict.Teacher(student, total_steps=1200)
    teacher(torch.ones(1, 1))
    nn.init.constant_(student[0].weight, 3)
    teacher.update(student, step=1)
    assert teacher(torch.ones(1, 1)).item() == 3
    assert not teacher.network[0].training


def test_teacher_stays_in_eval_mode_and_leaves_the_student_trainable():
    student = SmallNetwork(3)
    assert not ict.Teacher(student, total_steps=10).train().network.training
    assert student.training
    assert student[0].weight.requires_grad


def test_teacher_names_the_invalid_parameter():
    with pytest.raises(TypeError, match="student must be a torch module"):
        ict.Teacher("resnet18", total_steps=10)
    with pytest.raises(ValueError, match="step=0 must be at least 1"):
        ict.Teacher(nn.Linear(1, 1), total_steps=10).update(nn.Linear(1, 1), step=0)


@pytest.mark.parametrize(
    ("step", "total_steps", "expected"), [(4, 1200, 0.75), (1000, 1200, 0.99), (5000, 10**6, 0.999), (5, 6, 0.0)]
)
def test_compute_decay_is_limited_by_the_step_and_the_run_length(step, total_steps, expected):
    assert ict.compute_decay(step, total_steps) == pytest.approx(expected)


@pytest.mark.parametrize(("progress", "expected"), [(0, math.exp(-5)), (0.125, math.exp(-1.25)), (0.25, 1), (0.9, 1)])
def test_ramp_reaches_one_after_a_quarter_of_the_run(progress, expected):
    assert ict.ramp(progress) == pytest.approx(expected)


def test_consistency_compares_the_student_on_a_mixup_with_the_mixup_of_the_teacher():
    inputs = torch.tensor([[-2.0], [3.0]])
    student_scale = torch.tensor(1.0, requires_grad=True)
    teacher_scale = torch.tensor(2.0, requires_grad=True)
    torch.manual_seed(0)
    loss = ict.consistency(
        student=lambda features: student_scale * features.flatten(1),
        teacher=lambda features: teacher_scale * features.flatten(1),
        unlabelled=inputs.view(2, 1, 1, 1),
        alpha=2.0,
    )

    torch.manual_seed(0)
    weights = torch.distributions.Beta(2.0, 2.0).sample((2, 1))
    predictions = (weights * inputs + (1 - weights) * inputs.flip(0)).sigmoid()
    targets = weights * (2 * inputs).sigmoid() + (1 - weights) * (2 * inputs.flip(0)).sigmoid()
    torch.testing.assert_close(loss, (predictions - targets).square().mean())
    loss.backward()
    assert student_scale.grad is not None
    assert teacher_scale.grad is None
