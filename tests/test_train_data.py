import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import TINY_RECIPE, write_audio

import kagglekit as kk
from kagglekit.audio_fingerprints import compute_fingerprints, stack_fingerprints
from kagglekit.serializers import compute_digest
from kagglekit.train_data import Role, check_inputs, create_training_data


@pytest.fixture(scope="module")
def read_clips(tmp_path_factory):
    """Return a reader of tables of the files 0.wav to 7.wav, and of their copies c0.flac to c7.flac."""
    directory = tmp_path_factory.mktemp("audio")
    for seed in range(8):
        write_audio(directory / f"{seed}.wav", seed=seed)
        write_audio(directory / f"c{seed}.flac", seed=seed, gain=0.5)

    def read_table(names, group_column=None, **columns):
        table = pd.DataFrame({"fname": names.split(), "labels": "owl", **columns})
        return kk.read_dataset(table, directory, group_column=group_column)

    return read_table


def create_linked_data(data, folds=2, is_format_1=False, **other_inputs):
    inputs = check_inputs({Role(name): value for name, value in {"data": data, **other_inputs}.items()}, skip_bad=False)
    unlinked = create_training_data(inputs, TINY_RECIPE.replace(folds=folds), is_format_1)
    fingerprints = compute_fingerprints(dict.fromkeys(unlinked.list_files(), ()), inputs.audio_index)
    return unlinked.link_recordings(stack_fingerprints(fingerprints.values()), seed=0)


def test_link_recordings_gives_copies_and_groups_one_fold(read_clips):
    data = read_clips("0 1 2 3 4 5 c0 c1 c2 c3 c4 c5", src_file=[*"aabcde", *[""] * 6])
    folds = create_linked_data(data, folds=3).folds
    assert folds[:6].tolist() == folds[6:].tolist()
    assert folds[0] == folds[1]
    assert np.bincount(folds).tolist() == [4, 4, 4]


def test_create_training_data_makes_no_more_folds_than_inferred_groups(read_clips):
    assert create_linked_data(read_clips("0 1 2 3 4 5", fsID=[*"aabbcc"]), folds=5).fold_numbers == [0, 1, 2]
    with pytest.raises(ValueError, match="5 folds from 3 independent clips or groups"):
        create_linked_data(read_clips("0 1 2 3 4 5", group_column="site", site=[*"aabbcc"]), folds=5)


@pytest.mark.parametrize(
    ("data_columns", "other_columns", "expected_count"),
    [
        ({"src_file": ["0", "1"]}, {"src_file": ["0.0", ""]}, 1),
        ({"group_column": "site", "site": ["0", "1"]}, {"group_column": "area", "area": ["0.0", ""]}, 1),
        ({"group_column": "site", "site": [0, 1]}, {"Site": [0, np.nan]}, 1),
        ({"group_column": "site", "site": [0, 1]}, {"group_column": False, "site": [0, 1]}, 0),
        ({"group_column": "site", "site": [0, 1]}, {"group": [0, 1]}, 0),
        ({"recording_id": [0, 1]}, {"group": [0, 1]}, 0),
        ({"recording_id": [0, 1]}, {"group_column": "recording_id", "recording_id": [0, 2]}, 1),
        ({"fsID": [100032, 100038]}, {"src_file": [100032, 100263]}, 1),
        ({"YTID": ["a", "b"]}, {"orig_file": ["c", "d"], "video_id": ["a", "e"]}, 1),
    ],
)
def test_split_matches_group_keys_across_roles(read_clips, data_columns, other_columns, expected_count):
    data = read_clips("0 1", fold=[0, 1], **data_columns)
    other = read_clips("2 3", **other_columns)
    assert create_linked_data(data, noisy=other).split(0).excluded_count == expected_count
    assert create_linked_data(data, valid=other).split(0).excluded_count == expected_count


@pytest.mark.parametrize(
    ("columns", "format_1_components"),
    [
        ({"recording_id": [*"abccde"], "group": [0, 0, 1, 2, 2, 3]}, [0, 1, 2, 3, 4, 5]),
        ({"group_column": "site", "site": [*"aabccd"], "src_file": [*"pqrrst"]}, [0, 0, 1, 2, 2, 3]),
    ],
)
def test_create_training_data_links_clips_by_every_group_column(read_clips, columns, format_1_components):
    data = read_clips("0 1 2 3 4 5", **columns)
    data = kk.concat([data[:3], data[3:]])
    assert create_linked_data(data).components.tolist() == [0, 0, 1, 1, 1, 2]
    assert create_linked_data(data, is_format_1=True).components.tolist() == format_1_components


def test_split_keeps_supplied_folds_and_excludes_siblings_and_copies(read_clips):
    data = create_linked_data(read_clips("0 1 2 c0 3 4", fold=[0, 0, 0, 1, 1, 1], src_file=[*"abcdbe"]))
    assert data.folds.tolist() == [0, 0, 0, 1, 1, 1]
    assert [data.split(fold).labelled.rows.tolist() for fold in (0, 1)] == [[5], [2]]
    assert not data.split(0).is_leaked


@pytest.mark.parametrize("role", ["noisy", "unlabelled", "background"])
def test_split_excludes_siblings_and_copies_from_other_roles(read_clips, role):
    other = read_clips("c0 2 3", src_file=[*"xay"])
    data = create_linked_data(read_clips("0 1", fold=[0, 1], src_file=[*"ab"]), **{role: other})
    assert [getattr(data.split(fold), role).rows.tolist() for fold in (0, 1)] == [[4], [2, 3, 4]]


@pytest.mark.parametrize(
    ("names", "sites", "expected_rows", "is_leaked"),
    [("c0 4", "xb", [2, 3], False), ("c0 c1 4", "xxc", [0, 1, 2, 3], True)],
)
def test_split_excludes_relatives_of_valid_unless_they_are_the_majority(
    read_clips, names, sites, expected_rows, is_leaked
):
    valid = read_clips(names, group_column="site", site=[*sites])
    split = create_linked_data(read_clips("0 1 2 3", group_column="site", site=[*"abcd"]), valid=valid).split(0)
    assert split.labelled.rows.tolist() == expected_rows
    assert split.is_leaked == is_leaked


def test_create_training_data_ignores_inferred_columns_and_copies_for_format_1(read_clips):
    names = "0 1 2 c0 c1 c2"
    expected = create_linked_data(read_clips(names), is_format_1=True)
    table = read_clips(names, src_file=[*"aaabbb"], kfold=[0, 1, 2, 0, 1, 2])
    data = create_linked_data(table, is_format_1=True)
    assert data.compute_identity() == expected.compute_identity()
    assert data.folds.tolist() == kk.make_folds(table.targets, 2).tolist()
    assert len(data.split(0).labelled) == 3


def test_compute_identity_digests_targets_without_copying_them(read_clips):
    labelled = read_clips("0 1")
    labelled = replace(labelled, classes=list(map(str, range(1_000))), targets=np.eye(2, 1_000, dtype="float32"))
    unlabelled = read_clips("2")[[0] * 10_000]
    data = create_linked_data(labelled, unlabelled=unlabelled)
    tracemalloc.start()
    try:
        identity = data.compute_identity()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    targets = np.zeros((10_000, 1_000), "float32")
    assert peak_bytes < targets.nbytes / 4
    file_ids = data.audio_index.compute_file_ids(unlabelled.clips)
    spans = [(0.0, None)] * 10_000
    assert identity["unlabelled"] == compute_digest(file_ids, spans, targets, unlabelled.weights, unlabelled.groups)


def test_check_inputs_rejects_a_role_with_no_common_class(read_clips):
    with pytest.raises(ValueError, match=r"noisy= has no class in common with data\. It has jay"):
        check_inputs({Role.DATA: read_clips("0"), Role.NOISY: read_clips("1", labels="jay")}, skip_bad=False)
