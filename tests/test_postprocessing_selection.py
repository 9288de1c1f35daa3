import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score

from kagglekit import metrics
from kagglekit.audio_files import AudioFile, Clip
from kagglekit.postprocessing import SegmentOrder
from kagglekit.postprocessing_selection import DEFAULT_WINDOWS, PostprocessingSelector, fit_threshold

FILES = np.repeat(np.arange(30), 12)
CLIPS = [Clip(AudioFile("root", f"{file}.wav"), row % 12, row % 12 + 1) for row, file in enumerate(FILES)]
CLASSES = ["x", "y", "z"]
ALL_ROWS = np.ones(len(FILES), bool)


def simulate_soundscapes(sound_segments):
    """Return the truth, in which a sound lasts `sound_segments`, and noisy scores."""
    rng = np.random.default_rng(0)
    truth = np.repeat(rng.random((len(FILES) // sound_segments, 3)) < 0.3, sound_segments, axis=0).astype(float)
    return truth, expit(2 * truth - 4 + rng.normal(0, 1, truth.shape))


def create_selector(truth, scores, metric="macro_auc", variants=()):
    return PostprocessingSelector(
        scores={DEFAULT_WINDOWS: scores, **dict(variants)},
        truth=truth,
        classes=CLASSES,
        order=SegmentOrder.from_clips(CLIPS),
        folds=FILES % 3,
        groups=FILES,
        metric=metrics.resolve_metric(metric),
    )


def test_select_smooths_long_sounds_but_not_short_ones():
    truth, scores = simulate_soundscapes(sound_segments=6)
    selector = create_selector(truth, scores)
    assert selector.select(ALL_ROWS).smoothing
    assert metrics.macro_auc(truth, selector.compute_cross_fitted_scores()) > metrics.macro_auc(truth, scores) + 0.03
    selected = create_selector(*simulate_soundscapes(sound_segments=1)).select(ALL_ROWS)
    assert (selected.smoothing, selected.file_weight) == (None, 0)


def test_select_takes_the_better_aggregation_and_no_shifts_without_a_gain():
    truth, scores = simulate_soundscapes(sound_segments=1)
    better_scores = scores * (1 + truth) / 2
    variants = {("max", None): better_scores, ("max", 2): better_scores, (None, 2): scores}
    selected = create_selector(truth, scores, variants=variants).select(ALL_ROWS)
    assert (selected.aggregate, selected.tta) == ("max", None)


@pytest.mark.parametrize(("metric", "centers_scores"), [("f1", True), ("lwlrap", False)])
def test_select_fits_thresholds_and_rescales_only_for_f1(metric, centers_scores):
    truth, scores = simulate_soundscapes(sound_segments=1)
    scores *= [1, 0.1, 0.01]
    selector = create_selector(truth, scores, metric)
    selected = selector.select(ALL_ROWS)
    final_scores = selected.apply(scores, CLIPS, CLASSES)
    assert selected.centers_scores is centers_scores
    assert selected.thresholds["x"] > 3 * selected.thresholds["y"] > 9 * selected.thresholds["z"]
    assert metrics.f1(truth, final_scores, selected.get_thresholds(CLASSES), "macro") > 0.65
    np.testing.assert_allclose(selector.compute_scores(selected), final_scores)


def test_compute_cross_fitted_scores_ignores_the_labels_of_the_scored_fold():
    truth, scores = simulate_soundscapes(sound_segments=6)
    is_changed = FILES % 3 == 0
    changed_truth = np.where(is_changed[:, np.newaxis], 1 - truth, truth)
    before = create_selector(truth, scores, "f1").compute_cross_fitted_scores()
    after = create_selector(changed_truth, scores, "f1").compute_cross_fitted_scores()
    np.testing.assert_array_equal(after[is_changed], before[is_changed])
    assert not np.allclose(after[~is_changed], before[~is_changed])


@pytest.mark.parametrize("seed", range(3))
def test_fit_threshold_reaches_the_best_f1_of_an_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(1, 12, 60) / 12
    truth = rng.random(60) < scores
    best_value = max(f1_score(truth, scores >= threshold) for threshold in np.unique(scores))
    assert f1_score(truth, scores >= fit_threshold(truth, scores)) == pytest.approx(best_value)
