import numpy as np
import pandas as pd
import pytest
from support import write_audio
from support_features import create_pool

import kagglekit as kk
from kagglekit.train_sites import balance_sites, find_sites, parse_site


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("Train_0001_S08_20250606_030007.ogg", "Train_S08"),
        ("11254_COR_20190904.ogg", "COR"),
        ("01/2024-05-01 06-00-00.wav", "01"),
        ("1000170626.ogg", "."),
    ],
)
def test_parse_site_drops_serial_numbers_dates_and_times(file_name, expected):
    assert parse_site(file_name) == expected


def test_find_sites_prefers_a_site_column(tmp_path):
    table = pd.DataFrame(
        {"fname": [write_audio(tmp_path / name).name for name in ("a_1.wav", "a_2.wav")], "label": "x"}
    )
    assert find_sites(kk.read_dataset(table, tmp_path)) == ["a", "a"]
    assert find_sites(kk.read_dataset(table.assign(site=["north", "south"]), tmp_path)) == ["north", "south"]


def test_balance_sites_equalizes_sites_but_limits_the_weight_of_a_tiny_one():
    site_indices = np.repeat([0, 1, 3], [500, 99, 1])
    pool = create_pool(np.zeros((600, 1)))
    balanced = balance_sites(pool, site_indices)
    large_weight, small_weight, _, tiny_weight = np.bincount(site_indices, balanced.weights)
    assert small_weight == pytest.approx(large_weight)
    assert tiny_weight == pytest.approx(large_weight / 20)  # It is weighted as a tenth of the mean of 200 windows.
    assert balanced.weights.sum() == pytest.approx(pool.weights.sum())
