from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import kagglekit as kk
from kagglekit.dataset import ALWAYS_TRAINED, NO_FOLD
from kagglekit.folds import assign_folds, find_connected_rows, split_groups_in_half


def create_dataset(folds):
    data = kk.read_dataset(pd.DataFrame({"fname": [f"clip{index}" for index in range(len(folds))], "labels": "dog"}))
    return replace(data, folds=np.array(folds))


def test_make_folds_reproduces_the_folds_of_version_0_1():
    """Stored runs recompute their folds, so the assignment must never change."""
    targets = [[index % divisor == 0 for divisor in (2, 3, 5, 11)] for index in range(24)]
    groups = [None if index % 5 == 0 else index % 9 for index in range(24)]
    expected_folds = [3, 3, 3, 2, 2, 0, 0, 2, 3, 0, 0, 2, 1, 0, 1, 1, 1, 3, 2, 1, 2, 3, 0, 1]
    expected_grouped_folds = [1, 2, 0, 0, 2, 1, 2, 1, 0, 1, 2, 0, 0, 2, 1, 2, 1, 0, 1, 2, 0, 0, 2, 1]
    assert kk.make_folds(targets, 4, seed=1).tolist() == expected_folds
    assert kk.make_folds(targets, 3, groups=groups).tolist() == expected_grouped_folds


@pytest.mark.parametrize("seed", range(3))
def test_make_folds_balances_the_freesound_classes(real_data_directory, seed):
    targets = kk.read_dataset(real_data_directory / "fat2019" / "train_curated.csv").targets
    folds = kk.make_folds(targets, seed=seed)
    class_counts = [targets[folds == fold].sum(axis=0) for fold in range(5)]
    assert np.ptp(class_counts, axis=0).max() <= 3
    assert np.ptp(np.bincount(folds)) <= 30


@pytest.mark.parametrize("seed", range(20))
def test_make_folds_keeps_groups_together_and_fills_every_fold(seed):
    generator = np.random.default_rng(seed)
    targets = generator.random((80, 7)) < 0.2
    groups = generator.integers(15, size=80)
    fold_count = int(generator.integers(2, 7))
    folds = kk.make_folds(targets, fold_count, groups=groups, seed=seed)
    assert set(folds) == set(range(fold_count))
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    np.testing.assert_array_equal(folds, kk.make_folds(targets, fold_count, groups=groups, seed=seed))


@pytest.mark.parametrize("seed", range(20))
def test_make_folds_separates_the_two_clips_of_a_rare_class(seed):
    generator = np.random.default_rng(seed)
    common_targets = generator.random((60, 4)) < 0.3
    rare_columns = [generator.permutation(60) < 2 for _ in range(8)]
    folds = kk.make_folds(np.column_stack([common_targets, *rare_columns]), seed=seed)
    assert all(len(set(folds[column])) == 2 for column in rare_columns)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"n_folds": 3, "groups": list("aabb")}, ValueError, "3 folds from 2 groups"),
        ({"n_folds": "2"}, ValueError, "n_folds must be an integer"),
        ({"groups": [1, 2]}, ValueError, "groups has 2 entries for 4 clips"),
        ({"groups": 2}, TypeError, "^groups must be"),
        ({"seed": "one"}, TypeError, "^seed must be"),
        ({"targets": [0, 1]}, ValueError, r"^targets must be.*\(2,\)"),
        ({"targets": [["dog"]]}, ValueError, "^targets must be a numeric matrix"),
    ],
)
def test_make_folds_rejects_invalid_arguments(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        kk.make_folds(**{"targets": np.eye(4), "n_folds": 2} | arguments)


def test_assign_folds_extends_the_folds_of_the_table():
    data = create_dataset([3, NO_FOLD, 7, ALWAYS_TRAINED, NO_FOLD, NO_FOLD])
    folds = assign_folds(data, np.array([0, 0, 1, 2, 3, 4]), n_folds=5, seed=0)
    assert folds[:4].tolist() == [3, 3, 7, ALWAYS_TRAINED]
    assert sorted(folds[4:]) == [3, 7]


def test_assign_folds_stratifies_a_table_without_folds():
    folds = assign_folds(create_dataset([NO_FOLD] * 6), np.arange(6), n_folds=3, seed=0)
    assert np.bincount(folds).tolist() == [2, 2, 2]


def test_assign_folds_rejects_only_an_explicit_group_in_two_folds():
    data = replace(create_dataset([0, 0, 1]), groups=np.array(["a", "b", "a"], dtype=object))
    with pytest.raises(ValueError, match=r"splits clips of one group of group_column \(clip0, clip2\)"):
        assign_folds(data, np.array([0, 1, 0]), n_folds=2, seed=0)
    inferred = replace(data, is_group_inferred=np.ones(3, bool))
    assert assign_folds(inferred, np.array([0, 1, 0]), n_folds=2, seed=0).tolist() == [0, 0, 1]


def test_find_connected_rows_is_transitive_and_ignores_empty_keys():
    assert find_connected_rows(["a", "", "a", "", ""], ["", "", "x", "x", ""]).tolist() == [0, 1, 0, 0, 2]


def test_split_groups_in_half_alternates_by_group():
    assert split_groups_in_half(np.array([5, 5, 9, 2, 9])).tolist() == [0, 0, 1, 0, 1]
