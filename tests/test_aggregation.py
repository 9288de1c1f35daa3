import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from kagglekit.aggregation import WeightedMean, average, normalize_class_weights, smooth

SCORES = pd.DataFrame({"owl": [0.5]}, index=["a_5"])


def test_weighted_mean_ignores_nan_scores_and_unknown_classes():
    mean = WeightedMean(1, ["a", "b", "c"], "arithmetic")
    mean.add([[0.2, np.nan, 0.9]], ["a", "b", "unknown"], 1.0)
    mean.add([[0.4, 0.6]], ["b", "a"], 3.0)
    np.testing.assert_allclose(mean.compute(missing=0.05), [[0.5, 0.4, 0.05]])


def test_weighted_mean_of_logits_is_finite_for_scores_of_zero_and_one():
    mean = WeightedMean(1, ["a", "b"], "logit")
    mean.add([[0.0, 1.0]], ["a", "b"], 1.0)
    mean.add([[0.5, 0.5]], ["a", "b"], 1.0)
    np.testing.assert_allclose(mean.compute(), [[1e-15, 1 - 2**-12]], rtol=1e-6)


def test_weighted_mean_counts_members_equally_if_all_weights_are_zero():
    mean = WeightedMean(1, ["a"], "geometric")
    mean.add([[0.1]], ["a"], 0.0)
    mean.add([[0.4]], ["a"], 0.0)
    np.testing.assert_allclose(mean.compute(), [[0.2]])


def test_normalize_class_weights_keeps_an_all_zero_class():
    assert normalize_class_weights(np.array([[1.0, 0.0], [3.0, 0.0]])).tolist() == [[0.25, 0], [0.75, 0]]


@pytest.mark.parametrize("seed", range(10))
def test_average_matches_the_formulas_in_any_row_and_column_order(seed):
    rng = np.random.default_rng(seed)
    values = rng.random((3, 7, 4))
    weights = rng.random(3)
    tables = [pd.DataFrame(scores, index=list("abcdefg"), columns=list("wxyz")) for scores in values]
    tables[1] = tables[1].iloc[rng.permutation(7), rng.permutation(4)]
    ranks = (values.argsort(axis=1).argsort(axis=1) + 1) / 7
    expected_means = {
        "geometric": np.exp(np.average(np.log(values), axis=0, weights=weights)),
        "logit": expit(np.average(logit(values), axis=0, weights=weights)),
        "arithmetic": np.average(values, axis=0, weights=weights),
        "rank": np.average(ranks, axis=0, weights=weights),
    }
    for method, expected in expected_means.items():
        np.testing.assert_allclose(average(tables, weights=weights, method=method), expected)


def test_average_covers_the_union_of_classes():
    first = pd.DataFrame({"x": [0.0], "y": [0.1]}, index=["a"])
    second = pd.DataFrame({"y": [0.4], "z": [0.7]}, index=["a"])
    assert average([first, second]).loc["a"].to_dict() == pytest.approx({"x": 0, "y": 0.2, "z": 0.7})


def test_average_matches_class_names_in_a_csv_file_case_insensitively(tmp_path):
    (tmp_path / "scores.csv").write_text("id,Owl\na_5,0.1\n")
    result = average([SCORES, tmp_path / "scores.csv"], method="arithmetic")
    assert result.loc["a_5"].to_dict() == pytest.approx({"owl": 0.3})


@pytest.mark.parametrize(
    ("tables", "keywords", "error_type", "message"),
    [
        ([SCORES, SCORES.set_axis(["b_5"])], {}, ValueError, "differ in these ids: a_5, b_5"),
        ([SCORES, SCORES + 1], {"method": "logit"}, ValueError, r"scores outside \[0, 1\]"),
        ([SCORES, -SCORES], {}, ValueError, r"tables\[1\]\) has negative scores"),
        ([SCORES], {"method": "median"}, ValueError, "method='median'"),
        ([SCORES], {"weights": [1, 2]}, ValueError, r"weights=\[1, 2\]"),
        ([SCORES], {"weights": "fit"}, TypeError, "weights must be a sequence of numbers"),
        (SCORES, {}, TypeError, "tables must be a list"),
        ([3], {}, TypeError, "Each item of tables"),
    ],
)
def test_average_rejects_invalid_arguments(tables, keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        average(tables, **keywords)


def test_smooth_applies_the_default_weights_within_each_recording():
    table = pd.DataFrame({"owl": [1.0, 0.0, 0.4, 0.9]}, index=["a_5", "a_10", "a_15", "b_5"])
    expected = [0.7 / 0.85, 0.15 + 0.15 * 0.4, 0.7 * 0.4 / 0.85, 0.9]
    np.testing.assert_allclose(smooth(table)["owl"], expected)


def test_smooth_applies_asymmetric_weights_in_time_order():
    table = pd.DataFrame({"owl": [0.0, 0.7, 1.0]}, index=["a_10", "a_15", "a_5"])
    result = smooth(table, weights=(1, 2, 4))
    assert result.index.tolist() == ["a_10", "a_15", "a_5"]
    np.testing.assert_allclose(result["owl"], [(1 + 4 * 0.7) / 7, 2 * 0.7 / 3, 2 / 6])


def test_smooth_accepts_more_weights_than_segments():
    assert smooth(SCORES, weights=[1] * 5)["owl"].tolist() == [0.5]


@pytest.mark.parametrize(
    ("table", "weights", "error_type", "message"),
    [
        ("scores.csv", (1,), TypeError, "table must be a DataFrame"),
        (SCORES.set_axis(["a.wav"]), (1,), ValueError, "table must have segment rows"),
        (SCORES, (1, 1), ValueError, "weights="),
        (SCORES, (1, 0, 1), ValueError, "weights="),
        (SCORES, (-1, 3, 1), ValueError, "weights="),
        (SCORES, 3, ValueError, "weights=3"),
        (SCORES, "abc", TypeError, "weights must be a sequence of numbers"),
    ],
)
def test_smooth_rejects_invalid_arguments(table, weights, error_type, message):
    with pytest.raises(error_type, match=message):
        smooth(table, weights)


def test_smooth_does_not_average_across_a_gap():
    distant = pd.DataFrame({"owl": [1.0, 0.0]}, ["a_5", "a_600"])
    pd.testing.assert_frame_equal(smooth(distant), distant)
    with_gap = pd.DataFrame({"owl": [0.0, 1.0, 0.0, 0.0]}, ["a_10", "a_15", "a_30", "a_35"])
    assert smooth(with_gap, (1, 3, 1))["owl"].tolist() == [0.25, 0.75, 0.0, 0.0]
