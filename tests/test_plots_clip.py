from dataclasses import replace

import numpy as np
import pytest
from support import SmallNetwork, adopt_networks

import kagglekit as kk


def test_clip_scores_an_id_with_the_member_that_held_it_out(model, data):
    clip_id = kk.audit(model, data).index[0]
    fold = model.oof_folds["fold"][clip_id]
    held_out_model = replace(model, members=[model.members[fold]], weights=model.weights[[fold]])
    expected = kk.frame_scores(held_out_model, data.clips[data.ids.index(clip_id)].file)
    spectrogram_axes, score_axes = kk.plots.clip(model.path, clip_id).axes
    np.testing.assert_allclose(score_axes.lines[0].get_ydata(), expected[expected.max().idxmax()])
    assert "1 of 2 members, not trained on it" in spectrogram_axes.get_title()


def test_clip_draws_a_time_range_with_axes_in_hz_and_seconds(model):
    sample_rate = 8000
    times = np.arange(130 * sample_rate) / sample_rate
    waveform = np.sin(2 * np.pi * 2000 * times) * (np.abs(times - 100) < 0.1)
    axes = kk.plots.clip(model, (waveform, sample_rate), start=20, end=125).axes[0]
    image = axes.images[0].get_array()
    row, column = np.unravel_index(image.argmax(), image.shape)
    heights = dict(zip([label.get_text() for label in axes.get_yticklabels()], axes.get_yticks(), strict=True))
    assert axes.get_xlim() == (20, 125)
    assert 20 + 105 * column / image.shape[1] == pytest.approx(100, abs=0.2)
    assert row / image.shape[0] == pytest.approx(heights["2000"], abs=0.02)


def test_clip_rejects_an_unknown_id_and_an_empty_range(model, data):
    with pytest.raises(FileNotFoundError, match="neither a file nor an id"):
        kk.plots.clip(model, "absent")
    with pytest.raises(ValueError, match="start=900 and end=None select nothing"):
        kk.plots.clip(model, data.ids[0], start=900, data=data)


def test_clip_draws_a_network_without_frame_outputs(data, tmp_path):
    model = adopt_networks(tmp_path, SmallNetwork(len(data.classes)))
    expected = kk.frame_scores(model, data.clips[0].file, overlap=True)
    score_axes = kk.plots.clip(model, data.clips[0].file, overlap=True).axes[1]
    np.testing.assert_allclose(score_axes.lines[0].get_ydata(), expected[expected.max().idxmax()])
