import numpy as np
import pytest
from support import TINY_RECIPE
from support_features import ArrayFeatures

from kagglekit.demo import RATE
from kagglekit.train_crops import EventCropSampler, compute_event_weights

CROP_FRAMES = 40
CLIP_SECONDS = 20


def create_features(event_second=None, seconds=CLIP_SECONDS):
    """Return noise under a louder steady tone, with a faint 0.25 s beep at `event_second`."""
    times = np.arange(seconds * RATE) / RATE
    waveform = np.random.default_rng(0).normal(0, 0.01, len(times)) + 0.3 * np.sin(2 * np.pi * 200 * times)
    if event_second is not None:
        is_event = (times >= event_second) & (times < event_second + 0.25)
        waveform[is_event] += 0.02 * np.sin(2 * np.pi * 2000 * times[is_event])
    return ArrayFeatures(TINY_RECIPE, [waveform])


def sample_starts(features, share):
    rng = np.random.default_rng(0)
    sampler = EventCropSampler(features, TINY_RECIPE.replace(event_share=share))
    positions = sampler.sample_positions(np.zeros(400, int), rng.random(400), rng)
    assert ((positions >= 0) & (positions < 1)).all()
    return (positions * (features.count_frames(0) - CROP_FRAMES + 1)).astype(int)


@pytest.mark.parametrize("event_second", [0, 7.3, CLIP_SECONDS - 0.25])
def test_event_crop_sampler_finds_an_event_under_a_louder_background(event_second):
    event_frame = TINY_RECIPE.frames_in(event_second + 0.125)
    starts = sample_starts(create_features(event_second), share=0.9)
    assert ((starts <= event_frame) & (event_frame < starts + CROP_FRAMES)).mean() > 0.7


def test_event_crop_sampler_covers_a_steady_sound_evenly():
    counts, _ = np.histogram(sample_starts(create_features(), share=0.9), bins=5)
    assert counts.min() > 40


def test_event_crop_sampler_leaves_a_short_clip_unchanged():
    features = create_features(event_second=0.5, seconds=2)
    np.testing.assert_array_equal(sample_starts(features, share=1), sample_starts(features, share=0))


def test_compute_event_weights_locates_an_event_beyond_the_first_read():
    weights = compute_event_weights(create_features(event_second=80, seconds=90), row=0, block_frames=5, edge_frames=1)
    assert len(weights) == 563
    assert weights.argmax() in (500, 501)
