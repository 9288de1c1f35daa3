import numpy as np
import pandas as pd
import pytest

import kagglekit as kk
from kagglekit.dataset_inspection_leaks import find_related_clips, iterate_leaking_columns


def create_table(seed):
    rng = np.random.default_rng(seed)
    sessions = np.arange(600) // 6
    labels = rng.integers(10, size=100)[sessions]
    columns = {
        "fname": [f"{row}.wav" for row in range(600)],
        "labels": [f"class{label}" for label in labels],
        "scientific_name": [f"Genus {label}" for label in labels],
        "family": labels // 3,
        "rating": rng.integers(5, size=600),
        "notes": [[] if row % 2 else None for row in range(600)],
        "outing": sessions,
    }
    return pd.DataFrame(columns)


def list_leaks(data):
    return [name for name, _ in iterate_leaking_columns(data, find_related_clips(data))]


@pytest.mark.parametrize("seed", range(5))
def test_iterate_leaking_columns_ignores_aliases_of_the_label_and_noise(seed):
    assert list_leaks(kk.read_dataset(create_table(seed))) == ["outing"]


def test_iterate_leaking_columns_accepts_a_column_that_folds_respect():
    table = create_table(0)
    assert list_leaks(kk.read_dataset(table, group_column="outing")) == []
    assert list_leaks(kk.read_dataset(table.assign(fold=table["outing"] % 5))) == []
    assert list_leaks(kk.read_dataset(table.assign(fold=table.index % 5))) == ["outing"]


def test_iterate_leaking_columns_finds_the_author_in_real_metadata(real_data_directory):
    leaks = list_leaks(kk.read_dataset(real_data_directory / "birdclef" / "train_metadata_2022_sample.csv"))
    assert "author" in leaks
    assert not {"primary_label", "scientific_name", "common_name", "filename"} & set(leaks)
