import pandas as pd
import pytest

import kagglekit as kk


def read_events(*rows):
    return kk.read_dataset(pd.DataFrame(rows, columns=["filename", "onset", "offset", "event_label"]))


def test_build_dataset_reads_rows_without_times_as_tags_or_as_no_class():
    data = read_events(("a", 1, 2, "owl"), ("a", None, None, "jay"), ("b", None, None, None), ("a", 1, 2, "owl"))
    assert (data.ids, data.targets.tolist()) == (["a", "b"], [[1, 1], [0, 0]])
    assert data.events.to_numpy().tolist() == [["a", 1, 2, "owl"]]


def test_build_dataset_warns_about_events_without_a_label(caplog):
    assert len(read_events(("a", 1, 2, "owl"), ("b", 3, 4, "")).events) == 1
    assert "ignoring 1 event with no label, in b" in caplog.text


def test_build_dataset_splits_an_event_label_only_if_its_parts_stand_alone():
    labels = ["owl", "jay", "owl;jay", "Bee, wasp", "owl call"]
    data = read_events(*(("a", index, index + 1, label) for index, label in enumerate(labels)))
    assert data.events["label"].tolist() == ["owl", "jay", "owl", "jay", "Bee, wasp", "owl call"]


def test_build_dataset_reads_events_with_one_column_per_class():
    table = pd.DataFrame({"fname": "a", "onset": [0, 4], "offset": [2, 5], "owl": [1, 0], "jay": [0, 1], "pie": 0})
    data = kk.read_dataset(table)
    assert data.targets.tolist() == [[1, 1, 0]]
    assert data.events.to_numpy().tolist() == [["a", 0, 2, "owl"], ["a", 4, 5, "jay"]]


def test_build_dataset_converts_columns_of_true_and_false(tmp_path):
    (tmp_path / "esc50.csv").write_text("filename,target,category,esc10\na,0,dog,True\nb,14,owl,FALSE\n")
    data = kk.read_dataset(tmp_path / "esc50.csv")
    assert data.classes == ["dog", "owl"]
    assert (data[data.table.esc10].ids, data[~data.table.esc10].ids) == (["a"], ["b"])


@pytest.mark.parametrize(("present", "absent"), [(1, 0), (True, False), ("PRESENT", "NOT_PRESENT"), ("POS", "NEG")])
def test_build_dataset_makes_absent_rows_negative(present, absent):
    table = pd.DataFrame({"fname": list("aab"), "label": ["owl", "jay", "owl"], "present": [present, absent, absent]})
    assert kk.read_dataset(table).targets.tolist() == [[0, 1], [0, 0]]
    assert kk.read_dataset(table.assign(onset=1, offset=2)).events.to_numpy().tolist() == [["a", 1, 2, "owl"]]
    assert kk.read_dataset(table[:1], absences=table[1:]).targets[0].tolist() == [1, 0]
