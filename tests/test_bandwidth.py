import math

import numpy as np
import pytest
import soundfile
import soxr
import torch
from support import TINY_RECIPE

from kagglekit.audio_files import Clip, require_audio_files
from kagglekit.bandwidth import estimate_bandwidth, warn_about_narrow_band
from kagglekit.demo import RATE, synthesize
from kagglekit.features import create_feature_extractor

RECIPE = TINY_RECIPE.replace(sample_rate=32_000, n_fft=1024, n_mels=64)


def estimate_waveform_bandwidth(waveform):
    return estimate_bandwidth(create_feature_extractor(RECIPE)(torch.from_numpy(waveform)), RECIPE)


@pytest.mark.parametrize("sample_rate", [8000, 16_000, 32_000])
def test_estimate_bandwidth_finds_the_nyquist_frequency_of_upsampled_noise(sample_rate):
    waveform = soxr.resample(np.random.default_rng(0).normal(0, 0.05, sample_rate), sample_rate, 32_000)
    assert estimate_waveform_bandwidth(waveform) == pytest.approx(sample_rate / 2, rel=0.08)


def test_estimate_bandwidth_is_unknown_for_silence():
    assert math.isnan(estimate_waveform_bandwidth(np.zeros(32_000)))


@pytest.mark.parametrize(
    ("content_rate", "file_rate", "expected"), [(RATE, RATE, False), (4000, 4000, True), (4000, 16_000, True)]
)
def test_warn_about_narrow_band_judges_by_content(model, tmp_path, caplog, content_rate, file_rate, expected):
    waveform = soxr.resample(synthesize(["beep"], 2, np.random.default_rng(0)), RATE, content_rate)
    soundfile.write(tmp_path / "a.wav", soxr.resample(waveform, content_rate, file_rate), file_rate)
    warn_about_narrow_band(model, [Clip(file) for file in require_audio_files(tmp_path).values()])
    assert ("instead of 4,000 Hz" in caplog.text) == expected
