import numpy as np
import pytest
import torch
from support import CLASSES, TINY_RECIPE, SmallNetwork
from support_features import ArrayFeatures

from kagglekit._deadline import NO_DEADLINE, Deadline, DeadlineExceeded
from kagglekit.demo import synthesize
from kagglekit.devices import CPU
from kagglekit.inference_pipeline import score_features
from kagglekit.inference_predictors import ModulePredictor
from kagglekit.train_scoring import ResumableScorer
from kagglekit.windows import FixedWindowSplitter

ROWS = np.array([3, 1, 0, 2])


@pytest.fixture(scope="module")
def features():
    rng = np.random.default_rng(0)
    return ArrayFeatures(TINY_RECIPE, [synthesize(["beep"], seconds, rng) for seconds in (0.5, 100, 1, 30.5)])


def create_predictor(features, recipe):
    torch.manual_seed(0)
    splitter = FixedWindowSplitter(recipe.window_config)
    network = SmallNetwork(len(CLASSES))
    return ModulePredictor(network, classes=CLASSES, extractor=features.extractor, splitter=splitter, precision="fp32")


def score_rows(features, recipe, path, deadline=NO_DEADLINE):
    scores = np.full((len(ROWS), len(CLASSES)), np.nan)
    scorer = ResumableScorer(scores, features=features, rows=ROWS, config=recipe.window_config, path=path)
    scorer.run(create_predictor(features, TINY_RECIPE), CPU, deadline)
    return scores


@pytest.mark.parametrize("overrides", [{}, {"tta": 3, "aggregate": "mean"}])
def test_resumable_scorer_equals_the_inference_pipeline(features, tmp_path, overrides):
    recipe = TINY_RECIPE.replace(**overrides)
    expected = score_features(create_predictor(features, recipe), features.read_clips(ROWS, CPU))
    np.testing.assert_allclose(score_rows(features, recipe, tmp_path / "scores"), expected, atol=1e-6)


def test_resumable_scorer_resumes_exactly_inside_a_clip(features, tmp_path):
    expired = Deadline.after(0, clock=lambda: 0.0)
    for _ in range(4):  # 130 windows in batches of 32
        with pytest.raises(DeadlineExceeded):
            score_rows(features, TINY_RECIPE, tmp_path / "scores", expired)
    resumed = score_rows(features, TINY_RECIPE, tmp_path / "scores", expired)
    np.testing.assert_array_equal(resumed, score_rows(features, TINY_RECIPE, tmp_path / "other"))


def test_resumable_scorer_reports_an_unreadable_file(features, tmp_path):
    (tmp_path / "scores").write_bytes(b"truncated")
    with pytest.raises(ValueError, match="scores is damaged"):
        score_rows(features, TINY_RECIPE, tmp_path / "scores")
