import numpy as np
import pytest
import torch
from support import TINY_RECIPE

from kagglekit.features import create_feature_extractor
from kagglekit.presets import get_recipe
from kagglekit.windows import (
    FixedWindowSplitter,
    WholeClipSplitter,
    compute_level_db,
    compute_window_starts,
    normalize,
    tile,
)


def extract_noise(recipe, level_db):
    noise = np.random.default_rng(0).normal(0, 10 ** (level_db / 20), (1, recipe.sample_rate))
    return create_feature_extractor(recipe)(torch.from_numpy(noise))


@pytest.mark.parametrize(
    ("frame_count", "shift_count", "expected"),
    [(40, 1, [0]), (109, 1, [0]), (110, 1, [0, 10]), (205, 1, [0, 100]), (200, 2, [0, 50, 100]), (40, 2, [0, 20])],
)
def test_compute_window_starts_matches_known_values(frame_count, shift_count, expected):
    assert compute_window_starts(frame_count, 100, shift_count) == expected


def test_tile_covers_all_but_a_tenth_of_a_window():
    for frame_count, width in np.random.default_rng(0).integers(1, 200, (200, 2)).tolist():
        windows = tile(np.arange(frame_count), width)
        assert {len(window) for window in windows} == {width}
        assert frame_count - len(np.unique(windows)) < width / 10


def test_tile_repeats_a_short_clip():
    assert tile(np.arange(2), 5)[0].tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("method", "expected"),
    [("peak", [2, -2]), ("window", [1, -1]), ("fixed", [1.5, -2.5]), ("none", [0, -80])],
)
def test_normalize_matches_known_values(method, expected):
    result = normalize(torch.tensor([[[[0.0, -95.0]]]]), get_recipe(normalize=method))
    assert result.flatten().tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("method", ["peak", "window"])
@pytest.mark.parametrize(("level_db", "attenuation"), [(-20, 0), (-60, 0), (-80, 6), (-200, 6)])
def test_normalize_attenuates_only_windows_under_silence_db(method, level_db, attenuation):
    recipe = TINY_RECIPE.replace(normalize=method)
    db = extract_noise(recipe, level_db)
    unbounded = normalize(db, recipe.replace(silence_db=None))
    torch.testing.assert_close(normalize(db, recipe), unbounded - attenuation)


def test_normalize_is_independent_of_the_batch():
    db = torch.cat([extract_noise(TINY_RECIPE, level_db) for level_db in (-10, -70, -90)])
    separate = torch.cat([normalize(window[None], TINY_RECIPE) for window in db])
    torch.testing.assert_close(normalize(db, TINY_RECIPE), separate)


@pytest.mark.parametrize(
    "recipe", [TINY_RECIPE, get_recipe(sample_rate=44_100, n_fft=2048, hop_length=512, n_mels=64, mel_scale="htk")]
)
@pytest.mark.parametrize("frequency", [300, 1000, 3000])
def test_compute_level_db_is_the_rms_level_of_a_tone(recipe, frequency):
    tone = 0.01 * np.sqrt(2) * np.sin(2 * np.pi * frequency * np.arange(recipe.sample_rate) / recipe.sample_rate)
    db = create_feature_extractor(recipe)(torch.from_numpy(tone[None]))
    assert compute_level_db(db, recipe.normalization_config.silence).item() == pytest.approx(-40, abs=0.2)


@pytest.mark.parametrize(("method", "expected"), [("mean", [0.3, 0.4]), ("max", [0.9, 0.4]), ("adaptive", [0.9, 0.4])])
def test_fixed_window_splitter_aggregates_each_clip(method, expected):
    splitter = FixedWindowSplitter(TINY_RECIPE.replace(aggregate=method).window_config)
    scores = splitter.aggregate(np.array([[0.0], [0.9], [0.0], [0.4]]), first_rows=np.array([0, 3]))
    assert scores.ravel().tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("method", "expected"), [("mean", [1, 0]), ("max", [0, 1]), ("adaptive", [0, 0])])
def test_fixed_window_splitter_adapts_to_short_events_and_steady_sounds(method, expected):
    rng = np.random.default_rng(0)
    event = rng.uniform([0, 0.45], [0.05, 0.55], (30, 2))  # The background resembles class 1.
    event[7] = [0.9, 0.1]
    steady = rng.uniform([0.4, 0], [0.8, 0.6], (30, 2))  # Class 1 has one false detection.
    steady[7, 1] = 0.85
    splitter = FixedWindowSplitter(TINY_RECIPE.replace(aggregate=method).window_config)
    scores = splitter.aggregate(np.concatenate([event, steady]), first_rows=np.array([0, 30]))
    assert scores.argmax(axis=1).tolist() == expected


def test_fixed_window_splitter_locates_each_window():
    clips = [torch.zeros(1, 24, 80), torch.zeros(1, 24, 5)]
    batches = list(FixedWindowSplitter(TINY_RECIPE.window_config).split(clips, batch_size=3))
    assert [batch.inputs.shape for batch in batches] == [(3, 1, 24, 32), (1, 1, 24, 32)]
    assert [(batch.clip_indices, batch.start_frames) for batch in batches] == [((0, 0, 0), (0, 32, 48)), ((1,), (0,))]


def test_whole_clip_splitter_batches_equal_lengths():
    clips = [torch.zeros(1, 1, length) for length in (5, 9, 5)]
    assert [batch.clip_indices for batch in WholeClipSplitter().split(clips, batch_size=8)] == [(0, 2), (1,)]
