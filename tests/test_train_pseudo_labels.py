import tracemalloc

import numpy as np
import pytest
from support import TINY_RECIPE
from support_features import ArrayFeatures, create_pool

from kagglekit._deadline import NO_DEADLINE
from kagglekit.demo import RATE
from kagglekit.train_pseudo_labels import (
    convert_to_pseudo_labels,
    find_silent_classes,
    mix_teacher_scores,
    select_quiet_windows,
    verify_quiet_windows,
)


def convert_scores(tags, scores, is_tagged=True, **keywords):
    scores = np.array(scores, "float32")
    is_tagged = np.full(len(scores), is_tagged)
    convert_to_pseudo_labels(
        create_pool(tags), scores, is_tagged=is_tagged, labels_per_clip=1.0, sharpen=2.0, **keywords
    )
    return scores


def create_noise_features(levels_db):
    noise = np.random.default_rng(0).normal(size=RATE // 4)
    return ArrayFeatures(TINY_RECIPE, [noise * 10 ** (level_db / 20) for level_db in levels_db])


def test_convert_to_pseudo_labels_squares_the_odds():
    targets = convert_scores([[0, 0, 0]], [[0.25, 0.5, 0.75]], is_tagged=False)
    np.testing.assert_allclose(targets, [[0.1, 0.5, 0.9]], atol=1e-6)


def test_convert_to_pseudo_labels_scales_down_only_the_rows_over_the_maximum_sum():
    scores = [[0.75, 0.75, 0.25, np.nan], [0.25, 0.5, 0.25, 0.25]]
    targets = convert_scores(np.zeros((2, 4)), scores, is_tagged=False, max_label_sum=0.95)
    np.testing.assert_allclose(targets, [[0.45, 0.45, 0.05, np.nan], [0.1, 0.5, 0.1, 0.1]], atol=1e-6)


def test_convert_to_pseudo_labels_lets_a_tag_override_only_an_uncertain_score():
    targets = convert_scores([[1, 0], [1, 0]], [[0.4, 0.4], [0.01, 0.99]])
    assert (targets > 0.5).tolist() == [[True, False], [False, True]]


def test_convert_to_pseudo_labels_limits_each_class_to_its_share_of_the_tags():
    scores = np.random.default_rng(0).uniform([0.6, 0.05], [0.9, 0.3], (5000, 2))
    targets = convert_scores(np.eye(2)[np.arange(5000) % 2], scores)
    assert (targets > 0.5).sum(axis=0).tolist() == [2500, 2500]


def test_convert_to_pseudo_labels_does_not_copy_the_matrix():
    scores = np.full((50_000, 40), 0.3, "float32")
    pool = create_pool(np.ones_like(scores))
    tracemalloc.start()
    convert_to_pseudo_labels(pool, scores, is_tagged=np.ones(len(pool), bool), labels_per_clip=1.0, sharpen=2.0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < scores.nbytes / 2


def test_mix_teacher_scores_takes_the_known_value_whole():
    pool = mix_teacher_scores(create_pool([[1, np.nan, 1]]), np.array([[0.2, 0.3, np.nan]]), teacher_share=0.25)
    np.testing.assert_allclose(pool.gather_targets(), [[0.8, 0.3, 1]], atol=1e-6)


def test_select_quiet_windows_requires_a_long_recording_of_varying_level():
    features = create_noise_features([-10, -40, -20, -30, -10, -15, -13, -11, -10, -50])
    recording_keys = np.repeat(["varying", "steady", "short"], [4, 4, 2])
    assert select_quiet_windows(create_pool(np.zeros((10, 2))), features, recording_keys).rows.tolist() == [1]


def test_verify_quiet_windows_masks_a_score_above_the_class_frequency():
    labelled = create_pool(np.eye(2)[[0] * 9 + [1]])
    targets = verify_quiet_windows(np.array([[0.2, 0.2], [0.6, 0.05]]), labelled)
    np.testing.assert_array_equal(targets, [[0, np.nan], [np.nan, 0]])


@pytest.mark.parametrize(("silent_count", "expected"), [(0, False), (1, False), (6, True)])
def test_find_silent_classes_ignores_an_occasional_silent_clip(silent_count, expected):
    features = create_noise_features([-80] * silent_count + [-55] * (24 - silent_count))
    labelled = create_pool(np.repeat(np.eye(3)[:2], 12, axis=0))
    is_silent = find_silent_classes(labelled, features, TINY_RECIPE.normalization_config.silence, NO_DEADLINE)
    assert is_silent.tolist() == [expected, False, False]
