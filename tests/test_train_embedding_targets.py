from itertools import count
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from support import TINY_RECIPE, SmallNetwork
from support_encoders import write_onnx

import kagglekit as kk
from kagglekit import train_loop
from kagglekit._deadline import DeadlineExceeded
from kagglekit.devices import CPU
from kagglekit.train_batches import TrainingStage, drop_frame_labels, iterate_batches, split_source_classes
from kagglekit.train_data import Role
from kagglekit.train_embedding_targets import (
    compute_embedding_loss,
    count_embedding_dimensions,
    create_embedding_targets,
)
from kagglekit.train_plan import create_training_plan


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_onnx(tmp_path_factory.mktemp("encoder") / "bands.onnx")


def test_compute_embedding_loss_is_the_cosine_distance():
    predictions = torch.tensor([[2.0, 0.0], [0.0, 1.0], [-1.0, 0.0]])
    assert compute_embedding_loss(predictions, torch.tensor([[1.0, 0.0]] * 3)).item() == pytest.approx(1.0)


def create_stage(data, encoder, **keywords):
    plan, features = create_training_plan(
        {Role.DATA: data}, TINY_RECIPE.replace(embedding_teacher=encoder, **keywords)
    ).load_features(cache=None)
    pool = plan.data.select_roles(Role.DATA)
    split = SimpleNamespace(labelled=pool, noisy=pool.clear(), unlabelled=pool.clear())
    return TrainingStage(
        recipe=plan.recipe,
        features=features,
        clips=[],
        samples=pool,
        epoch_size=len(pool),
        seed=(0,),
        pseudo_labelled=pool,
        embedding_targets=create_embedding_targets(plan.teacher_embeddings, split, plan.recipe),
    )


def test_read_weights_two_windows_by_their_overlap(data, encoder):
    targets = create_stage(data, encoder, window_seconds=0.25).embedding_targets
    vectors = (targets.features.read_frames([0])[:, targets.columns] - targets.mean) * targets.scale
    starts = np.array([0, 0.25, len(vectors) - 0.5])
    expected = torch.stack([vectors[0], 0.75 * vectors[0] + 0.25 * vectors[1], vectors[-1]])
    np.testing.assert_allclose(targets.read(np.zeros(3, int), starts, 1.0, CPU), expected, atol=1e-5)


@pytest.mark.parametrize("has_frame_targets", [False, True])
def test_split_source_classes_returns_the_clips_that_each_window_mixes(data, encoder, has_frame_targets):
    stage = create_stage(data, encoder, mix=0.5, pseudo_mix=0.5)
    batch = next(iterate_batches(stage, 0, CPU))
    assert len(batch.embedding_windows) == 0
    source_targets = torch.cat([batch.targets, batch.pseudo_labelled_targets])
    if has_frame_targets:
        names = ("targets", "partner_targets", "pseudo_labelled_targets")
        column_count = 1 + batch.windows.shape[3]
        batch = batch._replace(**{name: getattr(batch, name)[:, :, None].repeat(1, 1, column_count) for name in names})
    augmented, _ = batch.append_source_classes().augment(stage.recipe.replace(mixup=0))
    labelled, shares = split_source_classes(augmented, len(batch.source_embeddings))
    assert shares.sum(dim=1).max() > 1
    assert torch.equal((shares @ source_targets).clamp_max(1), drop_frame_labels(labelled)[1])


def test_iterate_batches_draws_a_separate_batch_for_a_custom_augmentation(data, encoder):
    batch = next(iterate_batches(create_stage(data, encoder, augment=lambda *batch: batch), 0, CPU))
    assert len(batch.source_embeddings) == 0
    assert len(batch.embedding_targets) == len(batch.windows)


def test_count_embedding_dimensions_rejects_a_network_without_a_dense_layer():
    with pytest.raises(ValueError, match="Flatten has no such layer"):
        count_embedding_dimensions(torch.nn.Flatten(), TINY_RECIPE)


def test_train_learns_the_embeddings_and_stores_no_encoder(data, noisy, encoder, tmp_path, monkeypatch):
    losses = []

    def record_loss(predictions, targets):
        losses.append(compute_embedding_loss(predictions, targets))
        return losses[-1]

    monkeypatch.setattr(train_loop, "compute_embedding_loss", record_loss)
    keywords = {"unlabelled": noisy, "semi": "none", "epochs": 40, "only_folds": 0}
    model = kk.train(data, TINY_RECIPE, embedding_teacher=encoder, out=tmp_path, **keywords)
    assert losses[0] > 0.85
    assert torch.stack(losses[-8:]).mean() < 0.7
    assert [name for name in model.files if name.startswith("encoder")] == []
    assert kk.predict(tmp_path, data.clips[0].file.path).shape == (1, len(data.classes))


def test_train_resumes_a_custom_network_exactly(data, noisy, encoder, tmp_path, monkeypatch):
    keywords = {
        "embedding_teacher": encoder,
        "network": SmallNetwork,
        "unlabelled": noisy,
        "rounds": 1,
        "only_folds": 0,
    }
    expected = kk.train(data, TINY_RECIPE, out=tmp_path / "whole", **keywords)
    step_indices = count()
    iterate_steps = train_loop.Trainer.iterate_steps

    def interrupt_steps(trainer):
        for loss in iterate_steps(trainer):
            if next(step_indices) == 6:
                raise DeadlineExceeded
            yield loss

    monkeypatch.setattr(train_loop.Trainer, "iterate_steps", interrupt_steps)
    assert not kk.train(data, TINY_RECIPE, out=tmp_path / "resumed", **keywords).finished
    pd.testing.assert_frame_equal(kk.train(data, TINY_RECIPE, out=tmp_path / "resumed", **keywords).oof, expected.oof)
