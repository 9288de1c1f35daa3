from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from support import CLASSES, TINY_RECIPE, SmallNetwork
from support_features import ArrayFeatures, create_pool
from torch import nn

from kagglekit import winograd
from kagglekit.configs import ScheduleConfig
from kagglekit.demo import synthesize
from kagglekit.devices import CPU
from kagglekit.members import copy_state_to_cpu
from kagglekit.models import create
from kagglekit.presets import get_recipe
from kagglekit.train_batches import TrainingStage
from kagglekit.train_loop import EpochSelector, Trainer, compute_learning_rate


def create_trainer(seed=0, uses_ict=False, create_network=SmallNetwork, **overrides):
    recipe = TINY_RECIPE.replace(batch_size=2, lr=0.02, precision="fp32", **overrides)
    rng = np.random.default_rng(0)
    pool = create_pool(np.eye(6))
    stage = TrainingStage(
        recipe=recipe,
        features=ArrayFeatures(recipe, [synthesize([name], 1.0, rng) for name in CLASSES]),
        clips=[],
        samples=pool,
        epoch_size=6,
        seed=(0,),
        unlabelled=pool if uses_ict else None,
    )
    torch.manual_seed(seed)
    return Trainer(create_network(6), stage, CPU)


def test_compute_learning_rate_warms_up_and_then_follows_a_cosine():
    schedule = ScheduleConfig(epochs=10, batch_size=1, lr=2.0, lr_decay=None, lr_decay_epochs=2)
    rates = [compute_learning_rate(schedule, step, 100) for step in (7, 57, 99)]
    assert rates == pytest.approx([1, 1, 0], abs=1e-3)


@pytest.mark.parametrize("name", ["freesound-vgg", "freesound-ict"])
def test_compute_learning_rate_ends_the_papers_schedules_after_29_decays(name):
    assert compute_learning_rate(get_recipe(name).schedule_config, 5999, 6000) == pytest.approx(3e-3 * 0.9**29)


def test_trainer_yields_the_mean_loss_at_the_end_of_each_epoch():
    step_losses = []

    def compute_loss(logits, targets, mask):
        loss = (logits - targets).square().mean()
        step_losses.append(loss.item())
        return loss

    results = list(create_trainer(loss=compute_loss).iterate_steps())
    assert results == pytest.approx([None, None, np.mean(step_losses[:3]), None, None, np.mean(step_losses[3:])])


@pytest.mark.parametrize("uses_ict", [False, True])
def test_trainer_resumes_exactly_within_an_epoch(uses_ict):
    uninterrupted = create_trainer(uses_ict=uses_ict)
    expected_losses = list(uninterrupted.iterate_steps())
    interrupted = create_trainer(uses_ict=uses_ict)
    losses = list(islice(interrupted.iterate_steps(), 2))
    resumed = create_trainer(seed=1, uses_ict=uses_ict)
    resumed.load_state_dict(copy_state_to_cpu(interrupted.state_dict()))
    assert losses + list(resumed.iterate_steps()) == expected_losses
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_trainer_with_average_weights_returns_the_moving_average_of_the_same_steps():
    plain_trainer = create_trainer(epochs=8)
    biases = [plain_trainer.result_network[-1].bias.detach().clone() for _ in plain_trainer.iterate_steps()]
    expected = biases[0]
    for bias in biases[1:]:
        expected = expected.lerp(bias, 12 / 24)

    trainer = create_trainer(epochs=8, average_weights=True)
    list(trainer.iterate_steps())
    torch.testing.assert_close(trainer.result_network[-1].bias, expected)


def test_trainer_with_frame_max_weight_adds_a_loss_on_the_highest_frame_logits():
    loss_inputs = []

    def compute_loss(logits, targets, mask):
        loss_inputs.append(logits.detach())
        return logits.mean()

    def create_network(class_count):
        return create(TINY_RECIPE, class_count, head="attention", dropout=0.0, drop_stages=2)

    trainer = create_trainer(create_network=create_network, loss=compute_loss, frame_max_weight=0.5)
    next(trainer.iterate_steps())
    pooled_logits, max_logits = loss_inputs
    assert (max_logits > pooled_logits).all()
    assert 3 * trainer.epoch_loss == pytest.approx(pooled_logits.mean() + 0.5 * max_logits.mean())


def test_trainer_with_winograd_convolutions_follows_the_direct_ones(monkeypatch):
    def create_network(class_count):
        layers = nn.Conv2d(1, 64, 3, 4), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, class_count))

    with mock.patch("kagglekit.winograd.convolve", wraps=winograd.convolve) as convolve:
        losses = list(create_trainer(create_network=create_network).iterate_steps())
    assert convolve.call_count == len(losses)
    monkeypatch.setattr("kagglekit.train_loop.is_suitable_layer", lambda layer: False)
    *_, expected_loss = create_trainer(create_network=create_network).iterate_steps()
    assert losses[-1] == pytest.approx(expected_loss, rel=1e-3)


class ViewingNetwork(nn.Module):
    """Calls `.view` on a feature map, which fails in the channels_last layout."""

    def __init__(self, class_count):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(1, 64, 3, 4), nn.Conv2d(64, 64, 3, padding=1))
        self.class_count = class_count

    def forward(self, windows):
        return self.convolutions(windows).view(len(windows), -1)[:, : self.class_count]


def test_trainer_trains_a_network_that_needs_the_contiguous_layout():
    *_, loss = create_trainer(create_network=ViewingNetwork).iterate_steps()
    assert np.isfinite(loss)


def create_selector(targets, epoch_scores):
    selector = EpochSelector(targets, "macro_auc", keep_count=2)
    for scores in epoch_scores:
        selector.record_epoch(torch.nn.Linear(1, 1), scores)
    return selector


def test_epoch_selector_selects_a_kept_epoch_per_class():
    targets = np.tile(np.eye(2), (2, 1))
    selector = create_selector(targets, [targets * [1, -1], -targets, targets * [-1, 1]])
    restored = EpochSelector(targets, "macro_auc", keep_count=2)
    restored.load_state_dict(selector.state_dict())
    weights, scores = restored.select()
    assert (list(restored.kept_states), restored.epoch_count) == ([2, 0], 3)
    assert weights.tolist() == [[0, 1], [1, 0]]
    assert scores.tolist() == targets.tolist()


def test_epoch_selector_never_scores_a_row_with_the_epoch_that_it_selected():
    targets = np.tile(np.eye(2), (2, 1))
    first_epoch_scores = targets * np.array([[1], [1], [-1], [-1]])  # right for group 0 and wrong for group 1
    selector = create_selector(targets, [first_epoch_scores, -first_epoch_scores])
    assert selector.compute_cross_fitted_scores(np.array([0, 0, 1, 1])).tolist() == (-targets).tolist()
