import sys

import numpy as np
import pytest
import soundfile
import torch
from scipy.ndimage import map_coordinates
from support import TINY_RECIPE, write_audio

from kagglekit import augment
from kagglekit._process_state import fork_random_state
from kagglekit.audio_files import AudioFile, Clip
from kagglekit.devices import CPU
from kagglekit.features import compute_delta
from kagglekit.windows import normalize

NO_AUGMENTATION = TINY_RECIPE.replace(mix=0, time_stretch=0, frequency_stretch=0, equalizer=0, spec_augment=0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def create_batch(level_db, targets, mask=None):
    """Return a batch of one example at a constant level."""
    targets = torch.tensor([targets], dtype=torch.float32)
    mask = torch.ones_like(targets) if mask is None else torch.tensor([mask], dtype=torch.float32)
    return torch.full((1, 1, 2, 2), float(level_db)), targets, mask


def test_stretch_matches_scipy_interpolation():
    db = torch.randn(3, 1, 12, 30, generator=torch.Generator().manual_seed(1))
    stretched = augment.stretch(db, width=20, time=0.3, frequency=0.2)

    torch.manual_seed(0)
    speed_draws, offset_draws, mel_draws = (torch.rand(3).numpy() for _ in range(3))
    for index in range(3):
        speed = np.exp(0.3 * (2 * speed_draws[index] - 1))
        frames = offset_draws[index] * (29 - 19 * speed) + np.arange(20) * speed
        mels = np.arange(12) * np.exp(0.2 * (2 * mel_draws[index] - 1))
        grid = np.meshgrid(mels, frames, indexing="ij")
        expected = map_coordinates(db[index, 0].numpy(), grid, order=1, mode="nearest")
        np.testing.assert_allclose(stretched[index, 0], expected, atol=1e-4)


def test_equalize_adds_a_piecewise_linear_response_to_every_frame():
    response_db = augment.equalize(torch.full((2, 1, 9, 3), -20.0), spread=6.0) + 20

    torch.manual_seed(0)
    for index, knots_db in enumerate(6 * torch.randn(2, 5)):
        expected = np.interp(np.arange(9), [0, 2, 4, 6, 8], knots_db.numpy())
        np.testing.assert_allclose(response_db[index, 0], np.tile(expected[:, None], 3), atol=1e-5)


def test_gain_adds_one_uniform_offset_per_example():
    db = torch.arange(24.0).view(4, 1, 2, 3)
    offsets_db = augment.gain(db, spread=6.0) - db

    torch.manual_seed(0)
    expected = 12 * torch.rand(4, 1, 1, 1) - 6
    torch.testing.assert_close(offsets_db, expected.expand_as(db))


@pytest.mark.parametrize(
    ("other_db", "level_db", "expected_power"),
    [(0, 0, 2.0), (-25, -10, 1.1), (50, 0, 11.0)],  # The last is attenuated by the maximum of 40 dB.
)
def test_overlay_adds_power_at_the_requested_level(other_db, level_db, expected_power):
    db, _, _ = augment.overlay(create_batch(0, [1]), create_batch(other_db, [1]), 1.0, (level_db, level_db))
    np.testing.assert_allclose(db, 10 * np.log10(expected_power), atol=1e-5)


def test_overlay_takes_the_union_of_known_labels():
    batch = create_batch(0, targets=[1, 0, 0, 0, 1, 1], mask=[1, 1, 1, 1, 1, 0])
    other = create_batch(0, targets=[0, 1, 0, 0, 0, 0], mask=[1, 1, 1, 0, 0, 1])
    _, targets, mask = augment.overlay(batch, other, share=1.0)
    assert targets.tolist() == [[1, 1, 0, 0, 1, 0]]
    assert mask.tolist() == [[1, 1, 1, 0, 1, 0]]


def test_overlay_mixes_the_requested_share_of_examples():
    zeros = torch.zeros(2000, 1)
    db = zeros.view(-1, 1, 1, 1)
    mixed_db, targets, _ = augment.overlay((db, zeros, zeros + 1), (db, zeros + 1, zeros + 1), share=0.3)
    assert targets.mean() == pytest.approx(0.3, abs=0.03)
    assert torch.equal(mixed_db.flatten() > 0, targets.flatten() == 1)


def test_mixup_interpolates_with_the_next_example_by_a_beta_weight():
    targets = torch.eye(4)
    features, mixed_targets, mask = augment.mixup(targets.view(4, 1, 2, 2), targets, 1 - targets, alpha=0.7)

    torch.manual_seed(0)
    weights = torch.distributions.Beta(0.7, 0.7).sample((4, 1))
    next_targets = targets[[1, 2, 3, 0]]
    expected = weights * targets + (1 - weights) * next_targets
    torch.testing.assert_close(mixed_targets, expected)
    torch.testing.assert_close(features.view(4, 4), expected)
    assert torch.equal(mask, 1 - targets - next_targets)


def test_mixup_uses_the_provided_partner():
    features, targets, _ = augment.mixup(*create_batch(10, [1, 0]), alpha=5.0, partner=create_batch(30, [0, 1]))
    assert 0.05 < targets[0, 0] < 0.95
    np.testing.assert_allclose(features, 10 * targets[0, 0] + 30 * targets[0, 1], rtol=1e-6)


def test_spec_augment_zeroes_one_span_on_each_axis():
    masked = augment.spec_augment(torch.ones(8, 1, 40, 100), share=0.2)

    torch.manual_seed(0)
    expected = np.ones((8, 1, 40, 100))
    for axis, size in ((2, 40), (3, 100)):
        lengths = torch.rand(8).numpy() * 0.2 * size
        starts = torch.rand(8).numpy() * (size - lengths)
        for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            np.moveaxis(expected, axis, 1)[index, int(np.ceil(start)) : int(np.ceil(start + length))] = 0
    np.testing.assert_array_equal(masked, expected)
    assert 0.6 <= masked.mean(dim=(1, 2, 3)).min() < masked.mean() < 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda db: augment.gain(db.numpy(), 1.0), TypeError, "db must be a tensor"),
        (lambda db: augment.equalize(db, "6"), TypeError, "spread must be a number"),
        (lambda db: augment.spec_augment(db[0]), ValueError, r"features must have shape .* not \(1, 2, 2\)"),
        (lambda db: augment.mixup(db, [[1.0]]), TypeError, "targets must be a tensor"),
        (lambda db: augment.overlay(db, db, 0.5), TypeError, "batch must be a tuple"),
    ],
)
def test_augmentations_name_the_invalid_parameter(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.zeros(1, 1, 2, 2))


def test_count_source_frames_covers_the_highest_speed():
    assert NO_AUGMENTATION.frames == augment.count_source_frames(NO_AUGMENTATION) == 32
    assert augment.count_source_frames(NO_AUGMENTATION.replace(time_stretch=0.2)) == 40  # 32 * exp(0.2) is 39.08.


def test_augment_batch_only_normalizes_when_augmentation_is_disabled():
    db = torch.randn(4, 1, 24, 32)
    features, targets, _ = augment.augment_batch((db, torch.eye(4), torch.ones(4, 4)), NO_AUGMENTATION)
    assert torch.equal(features, normalize(db, NO_AUGMENTATION))
    assert torch.equal(targets, torch.eye(4))


def test_augment_batch_keeps_the_order_of_random_draws():
    """Released checkpoints resume to the same result only with this order."""
    recipe = TINY_RECIPE.replace(gain=3, mixup=0.4)
    db, background_db = 10 * torch.randn(2, 4, 1, 24, 40)
    labels = (torch.eye(4), torch.ones(4, 4))
    torch.manual_seed(1)
    actual = augment.augment_batch((db, *labels), recipe, background=(background_db, *labels))

    def transform(db):
        return augment.gain(augment.equalize(augment.stretch(db, 32, 0.2, 0.1), 6), 3)

    torch.manual_seed(1)
    batch = (transform(db), *labels)
    batch = augment.overlay(batch, [tensor.roll(1, 0) for tensor in batch], 0.5)
    db, targets, mask = augment.overlay(batch, (transform(background_db), *labels), 0.5, (-30, 0))
    features, targets, mask = augment.mixup(normalize(db, recipe), targets, mask, 0.4)
    torch.testing.assert_close(actual, (augment.spec_augment(features), targets, mask), rtol=0, atol=0)


def test_normalize_augmented_recomputes_the_delta_channel_after_mixing():
    recipe = NO_AUGMENTATION.replace(channels="hpss", normalize="none")
    db = torch.randn(2, 3, 24, 32)
    assert torch.equal(augment.normalize_augmented(db, recipe, levels_changed=False), db)
    assert torch.equal(augment.normalize_augmented(db, recipe, levels_changed=True)[:, 2:], compute_delta(db[:, :1]))


def test_create_default_transform_explains_how_to_install_audiomentations(monkeypatch):
    monkeypatch.setitem(sys.modules, "audiomentations", None)
    with pytest.raises(ImportError, match=r"kagglekit\[augment\]"):
        augment.create_default_transform()


def test_create_default_transform_applies_noise_a_filter_a_pitch_shift_and_gain():
    pytest.importorskip("audiomentations")
    names = [type(transform).__name__ for transform in augment.create_default_transform().transforms]
    assert names == ["AddGaussianSNR", "HighPassFilter", "PitchShift", "Gain"]


def test_read_augmented_crops_depends_only_on_the_seed(tmp_path):
    path = write_audio(tmp_path / "clip.wav", seconds=0.5)
    waveform, sample_rate = soundfile.read(path)

    def scale_randomly(samples, sample_rate):
        return samples * np.random.random()

    job = ([Clip(AudioFile(root=str(tmp_path), name=path.name))] * 2, 7)
    with fork_random_state(CPU):
        crops = augment.read_augmented_crops(scale_randomly, sample_rate, sample_rate, job)
    expected = np.outer(np.random.RandomState(7).random(2), np.tile(waveform, 2))
    np.testing.assert_allclose(crops, expected, atol=1e-6)


def test_pool_frame_labels_keeps_a_single_positive_frame_and_masks_incomplete_negatives():
    targets = torch.tensor([[[0.0, 1, 0, 0, 0, 0, 1, 0]]])
    mask = torch.tensor([[[1.0, 1, 1, 1, 1, 0, 1, 0]]])
    pooled_targets, pooled_mask = augment.pool_frame_labels(targets, mask, step_count=4)
    assert pooled_targets.flatten().tolist() == [1, 0, 0, 1]
    assert pooled_mask.flatten().tolist() == [1, 1, 0, 1]


def create_batch_with_one_event(recipe):
    """Return 64 windows, each with an event in frame 10 that is 20 dB above the rest."""
    torch.manual_seed(0)
    db = torch.full((64, *recipe.input_shape), -30.0)
    db[..., 10] = -10
    targets = torch.zeros(64, 1, 1 + recipe.frames)
    targets[:, 0, [0, 11]] = 1
    return db, targets, torch.ones_like(targets)


def test_augment_batch_masks_an_event_that_spec_augment_hides():
    recipe = NO_AUGMENTATION.replace(normalize="none", spec_augment=0.9)
    features, _, mask = augment.augment_batch(create_batch_with_one_event(recipe), recipe)
    is_visible = features[:, 0, :, 10].any(dim=1)
    assert 0 < is_visible.sum() < 64
    assert torch.equal(mask[:, 0, 0] > 0, is_visible)
    assert torch.equal(mask[:, 0, 11] > 0, is_visible)
    assert mask[:, 0, 12:].all()


def test_augment_batch_interpolates_frame_targets_like_the_features():
    recipe = NO_AUGMENTATION.replace(normalize="none", mixup=1.0)
    db, targets, mask = create_batch_with_one_event(recipe)
    db[::2] = -30
    targets[::2] = 0
    features, targets, _ = augment.augment_batch((db, targets, mask), recipe)
    torch.testing.assert_close(targets[:, 0, 1:], (features[:, 0, 0] + 30) / 20)


def test_insert_silence_makes_every_frame_negative():
    recipe = NO_AUGMENTATION.replace(silence_db=-66, silence_share=1.0)
    db, targets, mask = create_batch_with_one_event(recipe)
    batch = (db, targets.repeat(1, 2, 1), mask.repeat(1, 2, 1))
    _, targets, mask = augment.insert_silence(batch, recipe, class_mask=torch.tensor([1.0, 0.0]))
    assert not targets.any()
    assert mask.mean(dim=(0, 2)).tolist() == [1, 0]
