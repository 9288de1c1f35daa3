import numpy as np
import pytest
import torch

from kagglekit._deadline import NO_DEADLINE
from kagglekit.inference_pipeline import score_features
from kagglekit.inference_predictors import ExtraPredictor
from kagglekit.predictors import Extra


def create_extra_predictor(function):
    return ExtraPredictor(Extra(function, 8000, ["a", "b", "c"]), 1)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, np.ndarray.tolist])
def test_extra_predictor_preserves_probabilities_and_clip_order(convert):
    def score_length(waveforms):
        return convert(np.tile([0.0, waveforms.shape[1] / 100, 1.0], (len(waveforms), 1)))

    clips = [torch.zeros(1, 1, length) for length in (10, 20, 10)]
    scores = score_features(create_extra_predictor(score_length), clips)
    np.testing.assert_allclose(scores, [[0, 0.1, 1], [0, 0.2, 1], [0, 0.1, 1]], rtol=1e-12)


@pytest.mark.parametrize("result", [[[0.5, 0.5]], [[0.5, 0.5, 2]], [[0.5, 0.5, -0.1]], [[0.5, 0.5, np.nan]], None])
def test_extra_predictor_rejects_anything_but_probabilities(result):
    with pytest.raises(ValueError, match=r"probabilities from 0 to 1 of shape \(1, 3\)"):
        create_extra_predictor(lambda waveforms: result).predict(torch.zeros(1, 1, 1, 10), NO_DEADLINE)


def test_extra_predictor_passes_a_copy_of_the_waveforms():
    def overwrite_input(waveforms):
        waveforms[:] = 1
        return np.zeros((1, 3))

    windows = torch.zeros(1, 1, 1, 10)
    create_extra_predictor(overwrite_input).predict(windows, NO_DEADLINE)
    assert not windows.any()
