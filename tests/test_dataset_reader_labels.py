import numpy as np
import pandas as pd
import pytest

import kagglekit as kk


def read_columns(keywords=None, **columns):
    return kk.read_dataset(pd.DataFrame(columns), **keywords or {})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Dog bark", "Dog\u00a0bark"], "Dog bark"),
        (["cafe\u0301", "caf\u00e9"], "caf\u00e9"),
        (["owl\u200b", "owl"], "owl"),
        (["cafe\u0301", "cafe\u0301"], "cafe\u0301"),
    ],
)
def test_parse_label_column_merges_spellings(cells, expected):
    data = read_columns(fname=["a", "b"], labels=cells)
    assert (data.classes, data.targets.tolist()) == ([expected], [[1], [1]])


def test_parse_label_column_reads_nocall_as_no_class_unless_it_is_listed():
    columns = {"fname": ["a", "b"], "birds": ["nocall", "owl"]}
    assert read_columns(**columns).targets.tolist() == [[0], [1]]
    assert read_columns({"classes": ["nocall", "owl"]}, **columns).targets.tolist() == [[1, 0], [0, 1]]


def test_compute_targets_joins_the_rows_of_an_id():
    labels = {"primary_label": ["owl", "jay", "wren"], "secondary_labels": ["['wren']", "['owl']", "['jay', 'owl']"]}
    data = read_columns({"secondary": 0.5}, fname=list("aba"), **labels)
    assert (data.ids, data.targets.tolist()) == (["a", "b"], [[0.5, 1, 1], [1, 0.5, 0]])


def test_parse_label_column_translates_secondary_labels_to_the_label_column():
    labels = {"primary_label": ["Strix", "Pica"], "secondary_labels": ["['Pica']", "[]"], "code": ["owl", "pie"]}
    data = read_columns({"label_column": "code"}, fname=["a", "b"], **labels)
    assert (data.classes, data.targets.tolist()) == (["owl", "pie"], [[1, 1], [0, 1]])


@pytest.mark.parametrize(("missing_targets", "expected"), [("negative", 0), ("mask", np.nan)])
def test_parse_class_columns_fills_empty_cells(missing_targets, expected):
    columns = {"fname": ["a", "b"], "dog": ["1", ""], "owl": ["", "1"]}
    with pytest.raises(ValueError, match="Pass missing_targets="):
        read_columns(**columns)
    data = read_columns({"missing_targets": missing_targets}, **columns)
    np.testing.assert_array_equal(data.targets, [[1, expected], [expected, 1]])


@pytest.mark.parametrize("spelling", ["bass drum.", "bass_drum", "\uff42ass drum"])
def test_parse_label_column_warns_about_similar_labels(spelling, caplog):
    assert len(read_columns(fname=["a", "b"], labels=["bass drum", spelling]).classes) == 2
    assert "these similar labels are separate classes" in caplog.text
