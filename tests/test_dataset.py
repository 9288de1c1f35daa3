from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import kagglekit as kk


def create_dataset(**labels_by_id):
    return kk.read_dataset(pd.DataFrame({"fname": list(labels_by_id), "labels": list(labels_by_id.values())}))


@pytest.mark.parametrize(
    ("rows", "expected_indices"),
    [(slice(1, None), [1, 2]), ([2, 0], [2, 0]), (-1, [2]), (pd.Series([True, False, True]), [0, 2]), ([], [])],
)
def test_getitem_selects_the_same_rows_of_every_field(rows, expected_indices):
    table = pd.DataFrame({"fname": list("abc"), "labels": list("xyz"), "site": list("pqr"), "fold": [0, 1, 2]})
    subset = kk.read_dataset(table, group_column="site")[rows]
    expected_ids = ["abc"[index] for index in expected_indices]
    assert subset.ids == subset.table.fname.tolist() == [clip.file.name for clip in subset.clips] == expected_ids
    assert subset.targets.argmax(axis=1).tolist() == subset.folds.tolist() == expected_indices
    assert subset.groups.tolist() == ["pqr"[index] for index in expected_indices]
    assert len(subset.weights) == len(subset.sources) == len(expected_indices)


def test_getitem_rejects_a_column_name():
    with pytest.raises(TypeError, match=r"^rows in data\[rows\].*'labels'"):
        create_dataset(a="dog")["labels"]


def test_concat_joins_classes_by_name():
    data = kk.concat([create_dataset(a="dog,owl", b="owl"), create_dataset(a="cat")], weights=[1, 3])
    assert data.classes == ["cat", "dog", "owl"]
    assert data.targets.tolist() == [[0, 1, 1], [0, 0, 1], [1, 0, 0]]
    assert data.weights.tolist() == [1, 1, 3]
    assert data.ids == ["table/a", "b", "table-2/a"]


def test_concat_keeps_a_shared_class_order():
    data = kk.read_dataset(pd.DataFrame({"fname": ["a"], "owl": [1], "dog": [0]}))
    assert kk.concat([data, data]).classes == ["owl", "dog"]


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], "equal"])
def test_concat_rejects_invalid_weights(weights):
    with pytest.raises(ValueError, match=r"^weights=.* one number per dataset \(2\)"):
        kk.concat([create_dataset(a="dog"), create_dataset(b="owl")], weights=weights)


def test_concat_rejects_invalid_datasets():
    data = create_dataset(a="dog")
    with pytest.raises(TypeError, match=r"^datasets must be a list of Datasets"):
        kk.concat(data)
    with pytest.raises(TypeError, match="item of datasets must be a Dataset, not str"):
        kk.concat([data, "train.csv"])
    with pytest.raises(ValueError, match="item of datasets has no clips"):
        kk.concat([data, data[:0]])
    with pytest.raises(ValueError, match="list of datasets is empty"):
        kk.concat([])


@pytest.mark.parametrize(("missing_classes", "expected"), [("negative", 0.0), ("mask", np.nan)])
def test_concat_fills_and_logs_missing_classes(missing_classes, expected, caplog):
    data = kk.concat([create_dataset(a="dog,owl"), create_dataset(b="dog")], missing_classes=missing_classes)
    np.testing.assert_array_equal(data.targets, [[1, 1], [1, expected]])
    assert "datasets[1] (table) lacks 1 of the classes: owl" in caplog.text
    assert "datasets[0]" not in caplog.text


def add_events(data, *rows):
    return replace(data, events=pd.DataFrame(rows, columns=["id", "onset", "offset", "label"]))


def test_getitem_keeps_the_events_of_the_selected_clips():
    data = add_events(create_dataset(a="dog", b="owl", c="owl"), ("a", 0.0, 1.0, "dog"), ("b", 2.0, 3.0, "owl"))
    assert data[1:].events.to_dict("index") == {0: {"id": "b", "onset": 2.0, "offset": 3.0, "label": "owl"}}
    assert data[2:].events.empty
    assert create_dataset(a="dog")[:1].events is None


def test_concat_renames_the_ids_of_events():
    first = add_events(create_dataset(a="dog", b="owl"), ("a", 0.0, 1.0, "dog"), ("b", 2.0, 3.0, "owl"))
    third = add_events(create_dataset(a="cat"), ("a", 4.0, 5.0, "cat"))
    data = kk.concat([first, create_dataset(c="dog"), third])
    assert data.ids == ["table/a", "b", "c", "table-3/a"]
    assert data.events[["id", "onset"]].to_numpy().tolist() == [["table/a", 0], ["b", 2], ["table-3/a", 4]]
    assert kk.concat([create_dataset(c="dog")]).events is None


def test_select_keeps_the_named_classes_and_ids_with_their_events():
    events = [("a", 0.0, 1.0, "dog"), ("a", 1.0, 2.0, "owl"), ("b", 2.0, 3.0, "owl")]
    data = add_events(create_dataset(a="dog,owl", b="owl", c="cat"), *events)
    selection = data.select(classes=["owl", "cat"], ids=["c", "a"])
    assert (selection.ids, selection.classes) == (["c", "a"], ["owl", "cat"])
    assert selection.targets.tolist() == [[0, 1], [1, 0]]
    assert selection.events.to_numpy().tolist() == [["a", 1.0, 2.0, "owl"]]


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"classes": ["dogs"]}, ValueError, "^classes contains names that the Dataset lacks: dogs. Did you mean 'dog'"),
        ({"ids": ["z"]}, ValueError, "^ids contains names"),
        ({"classes": "dog"}, TypeError, r"^classes must be a list of names, such as \['dog'\]"),
        ({"classes": []}, ValueError, "^classes is empty"),
    ],
)
def test_select_rejects_invalid_names(keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        create_dataset(a="dog").select(**keywords)


def test_repr_counts_events_and_missing_files(tmp_path):
    (tmp_path / "a.wav").touch()
    table = pd.DataFrame({"fname": list("abb"), "onset": [0, 0, 2], "offset": [1, 2, 3], "label": "owl"})
    data = kk.read_dataset(table, tmp_path)
    assert repr(data) == "Dataset(2 clips, 1 classes, 3 events, 1 file not found)"
    assert repr(data[:1]) == "Dataset(1 clips, 1 classes, 1 events)"


def test_concat_merges_the_spellings_of_a_class():
    second = add_events(create_dataset(b="cafe\u0301\u00a0noise,owl"), ("b", 0.0, 1.0, "cafe\u0301\u00a0noise"))
    data = kk.concat([create_dataset(a="caf\u00e9 noise"), second])
    assert data.classes == ["caf\u00e9 noise", "owl"]
    assert data.targets.tolist() == [[1, 0], [1, 1]]
    assert data.events["label"].tolist() == ["caf\u00e9 noise"]
