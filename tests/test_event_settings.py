from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import f1_score
from support_events import adopt_loudness_model

import kagglekit as kk
from kagglekit.event_settings import (
    THRESHOLD_CANDIDATES,
    EventSettings,
    apply_median_filter,
    fit_clip_thresholds,
    load_event_settings,
    save_event_settings,
)


def test_fit_clip_thresholds_maximises_the_f1_of_a_single_class():
    rng = np.random.default_rng(0)
    scores = rng.random((500, 1))
    truth = (rng.random((500, 1)) < scores**3).astype(float)
    expected = max(THRESHOLD_CANDIDATES, key=lambda threshold: f1_score(truth, scores >= threshold))
    assert fit_clip_thresholds(truth, scores) == [expected]


def test_fit_clip_thresholds_shrinks_only_a_rare_class_to_the_shared_value():
    truth = np.zeros((1000, 4))
    truth[:600, 0] = truth[:200, 1] = truth[:2, 2] = 1
    scores = np.where(truth, [0.47, 0.92, 0.92, 0], [0.42, 0.72, 0.02, 0.02])
    scores[2:5, 2] = 0.72
    scores[400:, 1] = 0.02
    np.testing.assert_allclose(fit_clip_thresholds(truth, scores), [0.45, 0.75, 0.45, 0.45])


def test_fit_clip_thresholds_ignores_masked_labels_and_defaults_without_evidence():
    truth = np.array([[1.0], [np.nan], [0.0]])
    assert fit_clip_thresholds(truth, np.array([[0.9], [0.7], [0.1]])) == pytest.approx([0.5])
    assert fit_clip_thresholds(truth * 0, np.array([[0.9], [0.7], [0.1]])) == pytest.approx([0.5])


def test_fit_clip_thresholds_has_a_lower_bound():
    assert fit_clip_thresholds(np.array([[1.0], [0.0]]), np.array([[0.12], [0.01]])) == pytest.approx([0.4])


def test_load_event_settings_uses_the_clip_scores_of_a_model_trained_on_tags(model):
    expected = fit_clip_thresholds(model.oof_truth.to_numpy(), model.oof.to_numpy())
    np.testing.assert_array_equal(load_event_settings(model).thresholds, expected)
    assert load_event_settings(replace(model, tables={})) is None
    assert load_event_settings(replace(model, method="rank")) is None


def test_load_event_settings_finds_the_thresholds_of_a_bundle(model, tmp_path, monkeypatch):
    monkeypatch.setattr("kagglekit.kaggle_bundle.download_wheels", lambda names, directory: None)
    dataset_directory, _ = kk.bundle(model, out=tmp_path, user="someone", competition="whales", time_limit=600)
    bundled = kk.load(dataset_directory)
    assert bundled.oof is None
    np.testing.assert_equal(vars(load_event_settings(bundled)), vars(load_event_settings(model)))


def create_fitted_model(directory, classes, *, threshold, seconds):
    durations = np.full(len(classes), seconds)
    settings = EventSettings(
        smoothing_seconds=3 * durations,
        thresholds=np.full(len(classes), threshold),
        min_event_seconds=2 * durations,
        trim_seconds=durations,
    )
    return save_event_settings(adopt_loudness_model(directory, classes), settings)


def test_blend_event_settings_combines_each_class_over_the_models_that_have_it(tmp_path):
    coarse = create_fitted_model(tmp_path / "coarse", ["a", "b"], threshold=0.2, seconds=0.5)
    fine = create_fitted_model(tmp_path / "fine", ["c", "b"], threshold=0.8, seconds=0.1)
    unweighted = create_fitted_model(tmp_path / "unweighted", ["a"], threshold=0.9, seconds=0.01)
    unfitted = adopt_loudness_model(tmp_path / "unfitted", ["c", "d"])
    blended = kk.blend([coarse, fine, unweighted, unfitted], weights=[3, 1, 0, 1], out=tmp_path / "blend")
    settings = load_event_settings(kk.load(blended.path))
    assert blended.classes == list("abcd")
    np.testing.assert_allclose(settings.thresholds, [0.2, 0.35, 0.65, 0.5])
    np.testing.assert_allclose(settings.trim_seconds, [0.5, 0.1, 0.1, 0])
    np.testing.assert_allclose(settings.min_event_seconds, 2 * settings.trim_seconds)
    np.testing.assert_allclose(settings.smoothing_seconds, 3 * settings.trim_seconds)
    assert load_event_settings(kk.blend([unweighted, unfitted], weights=[0, 1], out=tmp_path / "other")) is None


@pytest.mark.parametrize("width", [3, 4])
def test_apply_median_filter_does_not_move_an_event(width):
    scores = np.repeat([[0.0], [1.0], [0.0]], 6, axis=0)
    np.testing.assert_array_equal(apply_median_filter(scores, width), scores)
