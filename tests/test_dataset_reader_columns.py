import numpy as np
import pandas as pd
import pytest

import kagglekit as kk


def read_columns(keywords=None, **columns):
    return kk.read_dataset(pd.DataFrame({"fname": ["a", "b"], **columns}), **keywords or {})


@pytest.mark.parametrize(
    "vectors", [["[0, 1]", "[1, 0]"], ["[0.2 0.8]", "[1. 0.]"], ["0 0 1", "1 0 0"], list(np.eye(2)), [[0, 1], [1, 0]]]
)
def test_detect_label_column_skips_vectors(vectors):
    assert read_columns(label=vectors, species=["owl", "jay"]).classes == ["jay", "owl"]
    with pytest.raises(ValueError, match=r"'label' holds vectors.*Pass label_column="):
        read_columns(label=vectors, sound=["owl", "jay"])


def test_detect_label_column_keeps_lists_of_numbered_classes():
    assert read_columns(labels=["[3, 7]", "[0, 3]"]).classes == ["0", "3", "7"]


def test_detect_label_column_names_the_keywords_if_label_may_be_a_class():
    columns = {"label": [1, 0], "owl": [0, 1]}
    with pytest.raises(ValueError, match="Pass label_column='label', or classes="):
        read_columns(**columns)
    assert read_columns({"label_column": "label"}, **columns).classes == ["0", "1"]
    assert read_columns({"classes": ["label", "owl"]}, **columns).targets.tolist() == [[1, 0], [0, 1]]


def test_resolve_id_column_skips_a_class_called_file():
    data = kk.read_dataset(pd.DataFrame({"clip": ["a", "b"], "file": [1, 0], "saw": [0, 1]}))
    assert (data.ids, data.classes) == (["a", "b"], ["file", "saw"])


def test_detect_event_label_column_skips_measurements():
    times = {"t_min": [0, 1], "t_max": [2, 3], "f_min": [900, 800]}
    assert read_columns(**times, species_id=[1, 0], songtype_id=[1, 4]).classes == ["0", "1"]
    assert read_columns(**times, sound=["owl", "jay"], score=[0.5, 0.9]).classes == ["jay", "owl"]
    with pytest.raises(ValueError, match=r"labels of the events. Pass label_column="):
        read_columns(**times, sound=["owl", "jay"], note=["far", "near"])


@pytest.mark.parametrize(
    ("name", "cells", "classes"),
    [("birds", [1, 0], ["birds"]), ("target", [0.9, 0.2], ["target"]), ("target", [1, 0], ["0", "1"])],
)
def test_detect_label_column_tells_a_single_class_column_from_numbered_classes(name, cells, classes):
    assert read_columns(**{name: cells}).classes == classes
