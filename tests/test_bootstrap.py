import numpy as np
import pytest
from scipy import stats
from stored_predictions import simulate_scores

from kagglekit import metrics
from kagglekit.bootstrap import Contributions, compute_contributions, compute_gap_margins


def create_truth(row_count):
    rng = np.random.default_rng(100)
    truth = (rng.random((row_count, 6)) < [0.5, 0.3, 0.2, 0.2, 0.1, 0]).astype(float)
    truth[rng.random(truth.shape) < 0.05] = np.nan
    return truth


def create_contributions(*columns):
    row_count = len(columns[0])
    return [Contributions(np.asarray(column) / row_count, np.full(row_count, 1 / row_count)) for column in columns]


@pytest.mark.parametrize("name", [*metrics.CLIP_METRICS, "macro_auc"])
def test_compute_contributions_sum_to_the_score(name):
    truth = create_truth(200)
    scores = simulate_scores(truth, 2, seed=0).round(1)
    parts = compute_contributions(truth, scores, np.arange(200) // 3 * 7, metrics.resolve_metric(name))
    assert len(parts.values) == 67
    assert parts.values.sum() == pytest.approx(metrics.METRICS[name](truth, scores))
    assert parts.shares.sum() == pytest.approx(1)


@pytest.mark.parametrize("name", ["lwlrap", "macro_auc", "auprc", "padded_cmap"])
def test_compute_contributions_predict_the_effect_of_removing_a_group(name):
    metric = metrics.resolve_metric(name)
    truth = create_truth(900)
    groups = np.arange(900) % 30
    first, second = (simulate_scores(truth, 2, seed) for seed in (0, 1))
    first_parts, second_parts = (compute_contributions(truth, scores, groups, metric) for scores in (first, second))
    differences = first_parts.values - second_parts.values
    predicted = (differences.sum() - differences) / (1 - first_parts.shares)
    masks = [groups != group for group in range(30)]
    expected = np.array([metric(truth[mask], first[mask]) - metric(truth[mask], second[mask]) for mask in masks])
    assert np.corrcoef(predicted, expected)[0, 1] > 0.95
    assert predicted.std() == pytest.approx(expected.std(), rel=0.1)


def test_compute_contributions_to_macro_auc_are_the_placements_among_all_pairs():
    truth = create_truth(60)[:, :1]
    scores = simulate_scores(truth, 1, seed=0).round(1)
    is_positive = truth[:, 0] == 1
    is_negative = truth[:, 0] == 0
    wins = (1 + np.sign(scores[is_positive] - scores[is_negative].T)) / 2
    values = compute_contributions(truth, scores, np.arange(60), metrics.resolve_metric("macro_auc")).values
    np.testing.assert_allclose(values[is_positive], wins.sum(axis=1) / wins.size)
    np.testing.assert_allclose(values[is_negative], (wins - wins.mean()).sum(axis=0) / wins.size, atol=1e-12)


def test_compute_contributions_of_a_function_equal_those_of_the_same_metric_by_name():
    truth = create_truth(120)
    groups = np.arange(120) // 6
    margins = []
    for metric in map(metrics.resolve_metric, ["lrap", lambda truth, scores: metrics.lrap(truth, scores)]):
        parts = [compute_contributions(truth, simulate_scores(truth, 2, seed), groups, metric) for seed in (0, 1)]
        margins.append(compute_gap_margins(parts, 0)[1])
    np.testing.assert_allclose(*margins, rtol=0.05)


def test_compute_gap_margins_match_the_paired_t_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 400))
    interval = stats.ttest_rel(second, first).confidence_interval()
    margins = compute_gap_margins(create_contributions(first, second), reference_index=0)
    assert margins[0].tolist() == [0, 0]
    np.testing.assert_allclose(margins[1], np.array(interval) - (second - first).mean(), rtol=0.05)


def test_compute_gap_margins_widen_for_more_models():
    parts = create_contributions(*np.random.default_rng(0).normal(size=(10, 400)))
    ratio = np.ptp(compute_gap_margins(parts, 0)[1]) / np.ptp(compute_gap_margins(parts[:2], 0)[1])
    assert ratio == pytest.approx(4.474 / 2.772, rel=0.1)  # from a table of the studentized range


@pytest.mark.parametrize(("group_count", "is_defined"), [(1, False), (5, False), (6, True)])
def test_compute_gap_margins_need_six_groups(group_count, is_defined):
    parts = create_contributions(*np.random.default_rng(0).normal(size=(2, group_count)))
    assert np.isfinite(compute_gap_margins(parts, 0)).all() == is_defined
