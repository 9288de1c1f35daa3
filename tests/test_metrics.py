import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sklearn_metrics

from kagglekit import metrics
from kagglekit.recipes import Recipe


def create_random_inputs(seed):
    """Return truth and scores with ties, an unlabelled clip and a class without positives."""
    rng = np.random.default_rng(seed)
    truth = (rng.random((40, 6)) < 0.25).astype(int)
    truth[0] = 0
    truth[1] = 1
    truth[:, 5] = 0
    return truth, rng.integers(6, size=(40, 6)) / 5


def compute_reference_auprc(truth, scores):
    precision, recall, _ = sklearn_metrics.precision_recall_curve(truth.ravel(), scores.ravel())
    return sklearn_metrics.auc(recall, precision)


@pytest.mark.parametrize("seed", range(15))
def test_metrics_match_scikit_learn(seed):
    truth, scores = create_random_inputs(seed)
    reference_lrap = sklearn_metrics.label_ranking_average_precision_score
    padding = np.ones((5, 6))
    expected_values = {
        "lrap": reference_lrap(truth, scores),
        "lwlrap": reference_lrap(truth, scores, sample_weight=truth.sum(axis=1)),
        "auprc": compute_reference_auprc(truth, scores),
        "macro_auc": sklearn_metrics.roc_auc_score(truth[:, :5], scores[:, :5]),
        "padded_cmap": sklearn_metrics.average_precision_score(np.r_[truth, padding], np.r_[scores, padding]),
    }
    for name, expected in expected_values.items():
        assert metrics.METRICS[name](truth, scores) == pytest.approx(expected, abs=1e-9), name


@pytest.mark.parametrize("seed", range(3))
def test_per_class_matches_the_reference_values(seed):
    truth, scores = create_random_inputs(seed)
    expected_areas = [compute_reference_auprc(truth[:, column], scores[:, column]) for column in range(5)]
    np.testing.assert_allclose(metrics.per_class(truth, scores, "auprc"), [*expected_areas, np.nan])
    assert metrics.auprc(truth, scores, average="macro") == pytest.approx(np.mean(expected_areas))
    weighted_mean = np.average(metrics.per_class(truth, scores)[:5], weights=truth.sum(axis=0)[:5])
    assert weighted_mean == pytest.approx(metrics.lwlrap(truth, scores))


@pytest.mark.parametrize("seed", range(5))
def test_f1_matches_scikit_learn(seed):
    truth, scores = create_random_inputs(seed)
    thresholds = np.linspace(0.3, 1.1, 6)  # The last class has no positive and no prediction.
    for average in ("micro", "macro"):
        expected = sklearn_metrics.f1_score(truth, scores >= thresholds, average=average, zero_division=np.nan)
        assert metrics.f1(truth, scores, thresholds, average) == pytest.approx(expected)
    expected_values = sklearn_metrics.f1_score(truth, scores >= 0.5, average=None)
    np.testing.assert_allclose(metrics.per_class(truth, scores, "f1"), expected_values)


@pytest.mark.parametrize("seed", range(5))
def test_f1_scores_a_clip_without_labels_as_the_class_nocall(seed):
    truth, scores = create_random_inputs(seed)
    scores[0] = 0
    is_predicted = scores >= 0.9
    truth_with_nocall = np.c_[truth, ~truth.any(axis=1)]
    predictions_with_nocall = np.c_[is_predicted, ~is_predicted.any(axis=1)]
    expected = sklearn_metrics.f1_score(truth_with_nocall, predictions_with_nocall, average="samples")
    assert metrics.f1(truth, scores, threshold=0.9) == pytest.approx(expected)


def test_f1_predicts_a_float32_score_that_equals_the_threshold():
    assert metrics.f1([[1]], np.float32([[0.7]]), threshold=0.7) == 1


@pytest.mark.parametrize(
    ("truth", "k", "expected"),
    [
        ([1, 0, 0, 0], 3, 1),
        ([0, 0, 1, 0], 3, 1 / 3),
        ([0, 0, 0, 1], 3, 0),
        ([1, 0, 1, 0], 3, (1 + 2 / 3) / 2),
        ([0, 1, 1, 1], 2, (1 / 2) / 2),
        ([0, 0, 0, 1], 10, 1 / 4),
    ],
)
def test_map_at_k_matches_hand_computed_values(truth, k, expected):
    assert metrics.map_at_k([truth], [[0.9, 0.5, 0.5, 0.1]], k) == pytest.approx(expected)


def test_resolve_metric_names_functions():
    assert metrics.resolve_metric(metrics.macro_auc) == metrics.resolve_metric("macro_auc")
    metric = metrics.resolve_metric(partial(metrics.f1, threshold=0.2))
    assert (metric.name, metric([[1]], [[0.3]])) == ("custom:f1", 1)


def test_resolve_metric_passes_aligned_copies_to_a_function():
    def count_matches(truth, scores):
        scores.round(out=scores)
        return (truth == scores).sum()

    truth = pd.DataFrame(np.eye(2), index=["a", "b"], columns=["x", "y"])
    metric = metrics.resolve_metric(count_matches)
    assert metric(truth, truth.iloc[::-1] * 0.8) == 4
    scores = np.eye(2) * 0.8
    metric(np.eye(2), scores)
    assert scores.max() == 0.8


@pytest.mark.parametrize(
    ("metric", "error_type", "message"),
    [
        ("custom:my_score", metrics.UnsavedMetricError, "your function my_score"),
        ("f2", ValueError, "metric='f2' is not known"),
        (3, TypeError, "metric must be"),
        (np.subtract, TypeError, "result of metric=custom:subtract must be one number"),
    ],
)
def test_resolve_metric_rejects_invalid_metrics(metric, error_type, message):
    with pytest.raises(error_type, match=message):
        metrics.resolve_metric(metric)(np.eye(2), np.eye(2))


def test_accuracy_ignores_unlabelled_clips_and_unknown_classes():
    truth = [[1, 0], [0, 1], [0, 0], [np.nan, 1]]
    assert metrics.accuracy(truth, [[0.9, 0.1]] * 4) == pytest.approx(2 / 3)


@pytest.mark.parametrize("name", list(metrics.METRICS))
def test_metrics_ignore_nan_truth(name):
    truth = [[np.nan, 1, 0], [1, 0, 0], [0, 0, 1]]
    scores = [[0.9, 0.5, 0.1], [0.6, 0.2, 0.1], [0.1, 0.2, 0.7]]
    assert metrics.METRICS[name](truth, scores) == pytest.approx(1)


@pytest.mark.parametrize("name", ["lwlrap", "auprc", "macro_auc", "accuracy", "map_at_k"])
def test_metrics_are_nan_without_positives(name):
    assert np.isnan(metrics.METRICS[name](np.zeros((2, 2)), np.eye(2)))


def test_metric_tables_use_the_recipe_names():
    for name, function in metrics.METRICS.items():
        assert Recipe(metric=name).metric == function.__name__
        assert metrics.per_class(np.eye(2), np.eye(2), metrics.PER_CLASS_METRICS[name]).tolist() == [1, 1]


def test_lwlrap_aligns_dataframes_by_id_and_class():
    truth = pd.DataFrame(np.eye(2), index=["a", "b"], columns=["x", "y"])
    assert metrics.lwlrap(truth, truth.iloc[::-1]) == 1
    assert metrics.lwlrap(truth, truth[["y", "x"]]) == 1
    with pytest.raises(ValueError, match="scores lacks these ids or classes of truth: b, y"):
        metrics.lwlrap(truth, truth.iloc[:1, :1])


@pytest.mark.parametrize(
    ("truth", "scores", "error_type", "message"),
    [
        ([[0, 1]], [[0.5]], ValueError, r"\(1, 2\) and \(1, 1\)"),
        ([], [], ValueError, "non-empty"),
        ([[0, 1]], [[np.nan, 1]], ValueError, "scores contains NaN"),
        ([[-2, 3]], [[0, 1]], ValueError, "truth must be between 0 and 1"),
        ("solution.csv", [[0, 1]], ValueError, "truth must be a numeric array"),
        ([[0, 1]], {"a": 1}, TypeError, "scores must be a numeric array"),
    ],
)
def test_lwlrap_rejects_malformed_arguments(truth, scores, error_type, message):
    with pytest.raises(error_type, match=message):
        metrics.lwlrap(truth, scores)


@pytest.mark.parametrize(
    ("function", "keywords", "error_type", "message"),
    [
        (metrics.auprc, {"average": "weighted"}, ValueError, "average='weighted'"),
        (metrics.per_class, {"metric": "lrap"}, ValueError, "metric='lrap'"),
        (metrics.f1, {"average": "weighted"}, ValueError, "average='weighted'"),
        (metrics.f1, {"threshold": [0.1, 0.2]}, ValueError, "one for each of the 1 classes"),
        (metrics.map_at_k, {"k": 0}, ValueError, "k=0"),
        (metrics.padded_cmap, {"padding": -1}, ValueError, "padding=-1"),
        (metrics.padded_cmap, {"padding": "5"}, TypeError, "padding must be an integer"),
    ],
)
def test_metrics_reject_invalid_options(function, keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        function([0, 1], [0.1, 0.9], **keywords)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_lwlrap_needs_less_memory_than_its_input(dtype):
    rng = np.random.default_rng(0)
    truth = (rng.random((10_000, 234)) < 0.01).astype(dtype)
    scores = rng.random(truth.shape).astype(dtype)
    tracemalloc.start()
    metrics.lwlrap(truth, scores)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < truth.nbytes + scores.nbytes
