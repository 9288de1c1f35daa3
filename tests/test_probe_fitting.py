import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from kagglekit import probe_fitting
from kagglekit.probe import NO_COLUMN, EncoderColumns
from kagglekit.probe_fitting import ProbeSamples, fit_probe

LAYOUT = EncoderColumns([range(4), range(4, 24)], candidates=[(0, 1), (1,), (0,)], scores=range(24, 27))


def create_vectors(count, seed):
    """Return vectors of which only the first block is informative, and the true probabilities of three classes."""
    vectors = np.random.default_rng(seed).standard_normal((count, 27)).astype("float32")
    return vectors, expit(3 * vectors[:, :3] - 2)


def fit_and_predict(vectors, targets, test_vectors, score_columns=(NO_COLUMN,) * 3):
    windows = torch.from_numpy(vectors).reshape(len(targets), -1, 27)
    samples = ProbeSamples(
        read_vectors=lambda clips: windows[clips].flatten(0, 1),
        window_counts=np.full(len(targets), windows.shape[1]),
        targets=targets.astype("float32"),
        weights=np.ones(len(targets)),
        groups=np.arange(len(targets)),
    )
    probe = fit_probe(samples, [LAYOUT], np.array(score_columns)[:, None], seed=[0])
    return probe, probe.head(torch.from_numpy(test_vectors)).sigmoid().numpy()


@pytest.mark.parametrize("kind", ["hard", "soft", "masked"])
def test_fit_probe_selects_the_informative_block_and_is_calibrated(kind, monkeypatch):
    monkeypatch.setattr(probe_fitting, "_MAX_LANDMARK_COUNT", 100)
    vectors, probabilities = create_vectors(500, seed=0)
    rng = np.random.default_rng(1)
    targets = probabilities if kind == "soft" else (rng.random(probabilities.shape) < probabilities).astype(float)
    if kind == "masked":
        targets[rng.random(500) < 0.7, 0] = np.nan
    test_vectors, expected = create_vectors(500, seed=2)
    probe, scores = fit_and_predict(vectors, targets, test_vectors)
    assert probe.choice.blocks == ((0,),)
    assert np.abs(scores - expected).mean(axis=0).max() < 0.08


def test_fit_probe_uses_own_logits_even_for_a_class_without_positives():
    vectors, _ = create_vectors(200, seed=0)
    test_vectors, _ = create_vectors(200, seed=1)
    targets = (vectors[:, 24:] > 1) & [True, True, False]
    _, scores = fit_and_predict(vectors, targets, test_vectors, score_columns=(24, 25, 26))
    assert ((scores > 0.5) == (test_vectors[:, 24:] > 1)).mean(axis=0).min() > 0.9


def test_fit_probe_finds_the_labelled_window_of_a_long_clip():
    vectors, _ = create_vectors(600, seed=0)
    is_event = np.random.default_rng(1).random((600, 3)) < 0.1
    vectors[:, :3] += 5 * is_event
    _, scores = fit_and_predict(vectors[:400], is_event[:400].reshape(-1, 4, 3).max(axis=1), vectors[400:])
    assert roc_auc_score(is_event[400:], scores) > 0.98
    assert scores[~is_event[400:]].mean() < 0.05


@pytest.mark.parametrize("clip_count", [1, 2, 6])
def test_fit_probe_is_finite_on_few_identical_clips(clip_count):
    vectors = np.zeros((clip_count, 27), "float32")
    _, scores = fit_and_predict(vectors, np.eye(6, 3)[:clip_count], create_vectors(3, seed=0)[0])
    assert np.isfinite(scores).all()
