import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support_blending import create_predictions, simulate_scores

from kagglekit import metrics
from kagglekit.audio_files import AudioFile, Clip
from kagglekit.ensemble_search_selection import select_blend
from kagglekit.postprocessing import SegmentOrder


def select(predictions, metric="lwlrap", costs=None, budget=math.inf, previous_weights=None):
    run_count, row_count, _ = predictions.scores.shape
    return select_blend(
        predictions,
        metrics.resolve_metric(metric),
        SegmentOrder.from_clips([Clip(AudioFile("root", f"{row}.wav")) for row in range(row_count)]),
        costs=np.zeros(run_count) if costs is None else np.array(costs),
        budget=budget,
        previous_weights=np.zeros(run_count) if previous_weights is None else previous_weights,
    )


def test_select_blend_beats_each_candidate_and_omits_a_useless_one():
    truth, scores = simulate_scores(noises=[2, 2, 50])
    selection = select(create_predictions(truth, scores))
    assert selection.weights[2] == 0
    assert metrics.lwlrap(truth, selection.scores) > max(metrics.lwlrap(truth, table) for table in scores) + 0.01


def test_select_blend_stays_within_the_budget():
    predictions = create_predictions(*simulate_scores(noises=[0.5, 2, 2]))
    assert (select(predictions, costs=[5, 1, 1], budget=4).weights > 0).tolist() == [False, True, True]


def test_select_blend_keeps_previous_weights_only_if_they_fit_and_are_better():
    predictions = create_predictions(*simulate_scores(noises=[2, 2.5]))
    truth = predictions.truth.to_numpy()
    grid = [np.array([weight, 1 - weight]) for weight in np.linspace(0, 1, 101)]
    best = max(grid, key=lambda weights: metrics.lwlrap(truth, predictions.compute_mean(weights)))
    np.testing.assert_allclose(select(predictions, previous_weights=best).weights, best)
    assert select(predictions, previous_weights=best, costs=[1, 1], budget=1).weights.tolist() == [1, 0]


def test_select_blend_ignores_the_labels_of_the_scored_fold():
    truth, scores = simulate_scores(noises=[2, 2, 3], row_count=100)
    predictions = create_predictions(truth, scores)
    is_changed = predictions.folds == 0
    changed = replace(predictions, truth=pd.DataFrame(np.where(is_changed[:, np.newaxis], 1 - truth, truth)))
    before = select(predictions, "f1").scores
    after = select(changed, "f1").scores
    np.testing.assert_array_equal(after[is_changed], before[is_changed])
    assert not np.allclose(after[~is_changed], before[~is_changed])


def test_select_blend_scores_uninformative_candidates_at_chance():
    cross_fitted_values = []
    fitted_values = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        truth = np.eye(2)[rng.integers(2, size=100)]
        predictions = create_predictions(truth, rng.random((6, 100, 2)))
        selection = select(predictions, "accuracy")
        cross_fitted_values.append(metrics.accuracy(truth, selection.scores))
        fitted_values.append(metrics.accuracy(truth, predictions.compute_mean(selection.weights)))
    assert np.mean(cross_fitted_values) == pytest.approx(0.5, abs=0.04)
    assert np.mean(fitted_values) > 0.56


def test_select_blend_follows_the_metric_for_a_miscalibrated_candidate():
    truth, scores = simulate_scores(noises=[1, 4])
    predictions = create_predictions(truth, np.stack([1e-12 * scores[0], scores[1]]))
    assert select(predictions, "macro_auc").weights[0] >= 0.7
