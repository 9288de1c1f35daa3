from dataclasses import replace

import numpy as np
import pytest
import torch
from support import CLASSES, TINY_RECIPE
from support_features import ArrayFeatures, create_pool

from kagglekit.demo import RATE, synthesize
from kagglekit.devices import CPU
from kagglekit.train_batches import TrainingStage, iterate_batches
from kagglekit.train_data import SamplePool

RECIPE = TINY_RECIPE.replace(batch_size=4, epochs=3, lr=0.01)


@pytest.fixture(scope="module")
def stage():
    rng = np.random.default_rng(0)
    waveforms = [np.pad(synthesize([name], 0.8, rng), (0, index * RATE)) for index, name in enumerate(CLASSES)]
    return TrainingStage(
        recipe=RECIPE,
        features=ArrayFeatures(RECIPE, waveforms),
        clips=[],
        samples=create_pool(np.eye(6)),
        epoch_size=6,
        seed=(0, 1),
    )


def list_augmented_batches(stage, first_step=0):
    return [batch.augment(stage.recipe)[0] for batch in iterate_batches(stage, first_step, CPU)]


@pytest.mark.parametrize("first_step", [1, 2, 5])
def test_iterate_batches_depends_only_on_the_seed_and_the_step(stage, first_step):
    stage = replace(stage, background=stage.samples, is_absent_in_silence=np.ones(6, bool))
    expected = list_augmented_batches(stage)[first_step:]
    torch.testing.assert_close(list_augmented_batches(stage, first_step), expected, rtol=0, atol=0)


def test_iterate_batches_draws_each_clip_once_per_epoch(stage):
    targets = torch.cat([batch.targets for batch in iterate_batches(stage, 0, CPU)])
    assert targets.view(3, 6, 6).sum(dim=1).tolist() == [[1] * 6] * 3


def test_iterate_batches_gives_a_batch_of_one_a_partner(stage):
    stage = replace(stage, recipe=RECIPE.replace(batch_size=1))
    batch = next(iterate_batches(stage, 0, CPU))
    assert len(batch.windows) == 2
    assert batch.targets.argmax() != batch.partner_targets.argmax()
    assert batch.augment(stage.recipe)[0][0].shape == (1, 1, 24, 32)


def test_iterate_batches_follows_the_weights_of_a_large_pool_without_shuffling_it(stage, monkeypatch):
    rows = np.repeat([0, 1], [10, 99_990])
    weights = np.where(rows == 0, 1 / 10, 3 / 99_990)
    stage = replace(stage, samples=SamplePool(rows, weights, np.eye(6, dtype="float32"), rows), epoch_size=40)
    monkeypatch.delattr(SamplePool, "sample_indices")
    targets = torch.cat([batch.targets for batch in iterate_batches(stage, 0, CPU)])
    assert targets.sum(dim=0)[:2].tolist() == [30, 90]


def test_batch_augment_makes_silence_a_negative_of_the_marked_classes(stage):
    is_absent = np.arange(6) > 0
    recipe = RECIPE.replace(silence_share=1, spec_augment=0)
    for features, targets, mask in list_augmented_batches(
        replace(stage, recipe=recipe, is_absent_in_silence=is_absent)
    ):
        assert features.max() <= -1 + 1e-3  # Any audible window peaks at 2.
        assert not targets.any()
        assert (mask.numpy() == is_absent).all()


def test_batch_augment_masks_unknown_targets(stage):
    targets = np.eye(6)
    targets[:, 0] = np.nan
    for _, batch_targets, mask in list_augmented_batches(replace(stage, samples=create_pool(targets))):
        assert batch_targets.isfinite().all()
        assert (mask.numpy() == (np.arange(6) > 0)).all()
