import numpy as np
import pandas as pd
import pytest

from kagglekit import sonyc

FINE_TAGS = ["1-1_beep", "1-2_chirp", "1-X_other", "2-1_hiss"]
COARSE_TAGS = ["1_tone", "2_noise"]


@pytest.fixture
def taxonomy(tmp_path):
    path = tmp_path / "taxonomy.yaml"
    path.write_text("coarse: {1: tone, 2: noise}\nfine: {1: {1: beep, 2: chirp, X: other}, 2: {1: hiss}}")
    return path


@pytest.fixture
def sonyc_directory(real_data_directory):
    return real_data_directory / "sonyc"


@pytest.fixture
def real_tables(sonyc_directory):
    return sonyc_directory / "annotations.csv", sonyc_directory / "dcase-ust-taxonomy.yaml"


def create_annotations(rows, split="validate"):
    """Return annotations at the coarse level from (file name, annotator id, tone, noise) rows."""
    columns = ["audio_filename", "annotator_id", "1_tone_presence", "2_noise_presence"]
    return pd.DataFrame(rows, columns=columns).assign(split=split, sensor_id=1)


def count_confusions(truth, predicted):
    """Count one clip's true positives, false positives and false negatives. The last tag is the incomplete one."""
    complete_truth = truth[:-1]
    complete_predicted = predicted[:-1]
    true_positives = (complete_truth & complete_predicted).sum()
    false_negatives = (complete_truth & ~complete_predicted).sum()
    false_positives = 0
    if truth[-1]:
        if predicted.any() and true_positives == 0:
            true_positives = 1
        if not predicted.any() and not complete_truth.any():
            false_negatives = 1
    else:
        false_positives = (~complete_truth & complete_predicted).sum()
        if predicted[-1] and not complete_truth.any() and not complete_predicted.all():
            false_positives += 1
    return true_positives, false_positives, false_negatives


@pytest.mark.parametrize("seed", range(5))
def test_compute_category_curve_equals_a_loop_over_thresholds(seed):
    rng = np.random.default_rng(seed)
    truth = pd.DataFrame(rng.random((40, 3)) < 0.3, columns=["a", "b", "x"])
    scores = pd.DataFrame(rng.random((40, 3)).round(1), columns=truth.columns)
    curve = sonyc._compute_category_curve(truth, scores, ["a", "b"], incomplete_tag="x")
    expected = [
        np.sum(list(map(count_confusions, truth.to_numpy(), scores.to_numpy() >= threshold)), axis=0)
        for threshold in curve.thresholds
    ]
    actual = np.column_stack([curve.true_positives, curve.false_positives, curve.false_negatives])
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("level", "expected"), [("coarse", (0.846360, 0.716792, 0.755173)), ("fine", (0.771307, 0.691693, 0.672662))]
)
def test_evaluate_equals_the_official_implementation(sonyc_directory, level, expected):
    result = sonyc.evaluate(
        sonyc_directory / "predictions_442.csv",
        sonyc_directory / "annotations_442.csv",
        sonyc_directory / "dcase-ust-taxonomy.yaml",
        level=level,
    )
    assert (result.micro_auprc, result.micro_f1, result.macro_auprc) == pytest.approx(expected, abs=1e-4)


def test_evaluate_uses_only_verified_rows(taxonomy):
    annotations = create_annotations([("a.wav", 0, 1, 0), ("b.wav", 0, 0, 1), ("c.wav", 5, 1, 1)])
    scores = pd.DataFrame([[0.9, 0.6], [0.1, 0.8]], index=["a.wav", "b.wav"], columns=COARSE_TAGS)
    # At the threshold 0.5 there are two true positives and one false positive.
    assert sonyc.evaluate(scores, annotations, taxonomy).micro_f1 == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda scores: scores.iloc[:1], r"It lacks: b\.wav"),
        (lambda scores: pd.concat([scores, scores.iloc[:1].add_prefix("x/", axis=0)]), r"It repeats: a\.wav"),
        (lambda scores: scores[["1_tone"]], "no column for 2_noise"),
        (lambda scores: scores + 1, "scores outside 0 to 1"),
    ],
)
def test_evaluate_rejects_malformed_predictions(taxonomy, corrupt, message):
    annotations = create_annotations([("a.wav", 0, 1, 0), ("b.wav", 0, 0, 1)])
    scores = pd.DataFrame(0.5, index=["a.wav", "b.wav"], columns=COARSE_TAGS)
    with pytest.raises(ValueError, match=message):
        sonyc.evaluate(corrupt(scores), annotations, taxonomy)


@pytest.mark.parametrize(("votes", "expected_tone"), [("any", 1), ("share", 0.5)])
def test_read_dataset_aggregates_votes_unless_a_row_is_verified(taxonomy, votes, expected_tone):
    rows = [("b.wav", 1, 1, -1), ("b.wav", 1, 1, -1), ("b.wav", 2, 0, -1), ("a.wav", 1, 1, 1), ("a.wav", 0, 0, 1)]
    data = sonyc.read_dataset(create_annotations(rows, split="train"), taxonomy, votes=votes)
    assert list(data.ids) == ["b.wav", "a.wav"]
    np.testing.assert_array_equal(data.targets, [[expected_tone, np.nan], [0, 1]])


@pytest.mark.parametrize(
    ("split", "clip_count", "label_counts"),
    [("train", 2351, [1269, 848, 276, 244, 549, 125, 778, 151]), ("validate", 443, [223, 88, 73, 23, 86, 25, 199, 6])],
)
def test_read_dataset_has_the_published_label_counts(real_tables, split, clip_count, label_counts):
    data = sonyc.read_dataset(*real_tables, level="coarse", split=split)
    assert len(data) == clip_count
    assert np.nansum(data.targets, axis=0).tolist() == label_counts


def test_read_dataset_masks_the_category_of_an_incomplete_tag(real_tables):
    data = sonyc.read_dataset(*real_tables, level="fine", split="validate")
    verified = pd.read_csv(real_tables[0], low_memory=False).query("annotator_id == 0")
    incomplete = verified[verified["1-X_engine-of-uncertain-size_presence"] == 1]
    assert len(data.classes) == 23
    assert set(data[np.isnan(data.targets[:, :3]).all(axis=1)].ids) == set(incomplete.audio_filename)


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"annotations": 1}, TypeError, "annotations must be a DataFrame"),
        ({"taxonomy": 1}, TypeError, "taxonomy must be a path"),
        ({"level": "medium"}, ValueError, "level='medium'"),
        ({"votes": "all"}, ValueError, "votes='all'"),
        ({"split": "test"}, ValueError, "no rows with split='test'"),
        ({}, ValueError, r"a\.wav has 2 for 2_noise"),
    ],
)
def test_read_dataset_names_the_invalid_input(taxonomy, keywords, error_type, message):
    annotations = create_annotations([("a.wav", 1, 0, 2)], split="train")
    with pytest.raises(error_type, match=message):
        sonyc.read_dataset(**{"annotations": annotations, "taxonomy": taxonomy} | keywords)


def test_read_dataset_rejects_a_malformed_taxonomy(taxonomy):
    taxonomy.write_text("coarse: {1: tone}")
    with pytest.raises(ValueError, match="is not a SONYC taxonomy"):
        sonyc.read_dataset(create_annotations([]), taxonomy)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"2-1_hiss": 0.1, "1-1_beep": 0.25, "1-2_chirp": 0.75}, [0.25, 0.75, 0, 0.1, 0.75, 0.1]),
        ({"1_tone": 0.5, "2_noise": 0.25}, [0, 0, 0, 0, 0.5, 0.25]),
    ],
)
def test_write_predictions_derives_the_missing_columns(taxonomy, tmp_path, scores, expected):
    path = sonyc.write_predictions(pd.DataFrame(scores, index=["audio/a.wav"]), taxonomy, tmp_path / "new" / "out.csv")
    written = pd.read_csv(path, index_col="audio_filename")
    assert list(written.columns) == FINE_TAGS + COARSE_TAGS
    assert written.loc["a.wav"].tolist() == pytest.approx(expected)
