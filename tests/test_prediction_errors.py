import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, recall_score
from stored_predictions import simulate_scores

import kagglekit as kk
from kagglekit import prediction_errors as errors

LABELS = np.random.default_rng(0).integers(6, size=300)
TRUTH = np.eye(7)[LABELS]
SCORES = simulate_scores(TRUTH, 1.5, seed=1).round(1)  # with ties


def test_compute_confusion_matrix_matches_scikit_learn():
    matrix = errors.compute_confusion_matrix(errors.list_label_outcomes(TRUTH, SCORES), 7, 20)
    np.testing.assert_array_equal(matrix, confusion_matrix(LABELS, SCORES.argmax(axis=1), labels=range(7)))


def test_rank_confused_pairs_counts_both_directions_once():
    expected = confusion_matrix(LABELS, SCORES.argmax(axis=1), labels=range(7))
    pairs = errors.rank_confused_pairs(errors.list_label_outcomes(TRUTH, SCORES))
    assert pairs["forward"].tolist() == expected[pairs["first"], pairs["second"]].tolist()
    assert pairs["backward"].tolist() == expected[pairs["second"], pairs["first"]].tolist()
    assert pairs["total"].sum() == expected.sum() - expected.trace()
    assert pairs["total"].is_monotonic_decreasing


def test_list_label_outcomes_ignores_other_labels_and_masked_classes():
    outcomes = errors.list_label_outcomes(np.array([[1, 1, np.nan, 0]]), np.array([[0.3, 0.6, 0.9, 0.1]]))
    assert outcomes["predicted"].tolist() == [0, 1]


def test_compute_class_scores_of_accuracy_are_recalls():
    metric = kk.metrics.resolve_metric("accuracy")
    scores = errors.compute_class_scores(pd.DataFrame(TRUTH), pd.DataFrame(SCORES), metric)
    expected = recall_score(LABELS, SCORES.argmax(axis=1), labels=range(7), average=None, zero_division=np.nan)
    np.testing.assert_allclose(scores, expected)
    assert scores.name == "accuracy"


@pytest.mark.parametrize("name", ["macro_auc", "padded_cmap"])
def test_compute_class_scores_average_to_a_macro_metric(name):
    metric = kk.metrics.resolve_metric(name)
    truth, scores = pd.DataFrame(TRUTH[:, :6]), pd.DataFrame(SCORES[:, :6])
    assert errors.compute_class_scores(truth, scores, metric).mean() == pytest.approx(metric(truth, scores))


def test_compute_doubts_ignores_masked_classes():
    doubts = errors.compute_doubts(np.array([[1, 0, np.nan], [0, 0, 0]]), np.array([[0.25, 0.5, 1], [0.5, 0, 0]]))
    assert doubts.tolist() == [0.625, 0.25]
