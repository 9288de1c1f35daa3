from functools import partial

import numpy as np
import pytest
from support_blending import create_predictions, simulate_scores

from kagglekit import blending_weights, metrics
from kagglekit.blending_weights import WeightEvaluator, fit_log_loss_weights, fit_weights


@pytest.mark.parametrize("method", ["geometric", "logit", "arithmetic"])
@pytest.mark.parametrize("max_entry_count", [10**6, 20_000])
def test_fit_log_loss_weights_finds_the_minimum_of_a_grid_search(monkeypatch, method, max_entry_count):
    monkeypatch.setattr(blending_weights, "_MAX_ENTRIES_PER_STRATUM", max_entry_count)
    truth, scores = simulate_scores(noises=[1.0, 1.5], row_count=2000, class_count=30)
    predictions = create_predictions(truth, scores, method)
    predictions.has_weight[1, :, :5] = False
    grid = np.linspace(0.3, 0.95, 27)
    means = [predictions.compute_mean(np.array([weight, 1 - weight])) for weight in grid]
    losses = [-(truth * np.log(mean) + (1 - truth) * np.log1p(-mean)).sum() for mean in means]
    weights = fit_log_loss_weights(predictions, np.ones(2000, bool))
    assert weights[0] == pytest.approx(grid[np.argmin(losses)], abs=0.03)


@pytest.mark.parametrize("method", ["geometric", "logit", "arithmetic"])
def test_weight_evaluator_computes_the_same_mean_as_the_blend(method):
    predictions = create_predictions(*simulate_scores(noises=[1, 2, 3]), method)
    predictions.has_weight[0, :, :2] = False
    predictions.has_weight[:, :, 1] = False
    evaluator = WeightEvaluator.from_predictions(predictions, np.ones(500, bool), metrics.lwlrap)
    weights = np.array([0.5, 0.2, 0.3])
    np.testing.assert_allclose(evaluator.compute_mean(weights)[:, 2:], predictions.compute_mean(weights)[:, 2:])
    np.testing.assert_allclose(evaluator.compute_mean(weights)[:, 0], predictions.compute_mean(weights)[:, 0])


@pytest.mark.parametrize("seed", range(4))
def test_fit_weights_never_loses_to_equal_weights_or_a_single_run(seed):
    truth, scores = simulate_scores(noises=np.random.default_rng(seed).uniform(0.5, 4, 3), row_count=100, seed=seed)
    predictions = create_predictions(truth, scores)
    weights = fit_weights(predictions, np.ones(100, bool), metrics.lwlrap)
    alternatives = [metrics.lwlrap(truth, predictions.compute_mean(other)) for other in [np.ones(3), *np.eye(3)]]
    assert metrics.lwlrap(truth, predictions.compute_mean(weights)) >= max(alternatives)


def test_fit_weights_reaches_the_best_metric_of_a_grid_search_with_miscalibrated_runs():
    truth, scores = simulate_scores(noises=[2, 2], row_count=1500)
    scores[1] **= 0.1
    predictions = create_predictions(truth, scores)
    grid = [np.array([weight, 1 - weight]) for weight in np.linspace(0, 1, 51)]
    best_value = max(metrics.lwlrap(truth, predictions.compute_mean(weights)) for weights in grid)
    cross_fitted = predictions.compute_cross_fitted_mean(partial(fit_weights, predictions, objective=metrics.lwlrap))
    log_loss_mean = predictions.compute_mean(fit_log_loss_weights(predictions, np.ones(1500, bool)))
    assert metrics.lwlrap(truth, cross_fitted) > best_value - 0.005 > metrics.lwlrap(truth, log_loss_mean)
