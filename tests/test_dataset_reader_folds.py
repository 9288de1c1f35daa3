import pandas as pd
import pytest

import kagglekit as kk


def read_weights(weights):
    table = pd.DataFrame({"fname": ["a", "b"], "owl": [1, 0], "jay": [0, 1], "trust": weights})
    return kk.read_dataset(table, weight_column="trust")


def test_parse_weight_column_sets_the_sampling_weights():
    data = read_weights([0.5, 1])
    assert (data.classes, data.weights.tolist()) == (["owl", "jay"], [0.5, 1])


@pytest.mark.parametrize("weights", [[1, -1], [1, None], [1, float("inf")], [0, 0]])
def test_parse_weight_column_rejects_invalid_weights(weights):
    with pytest.raises(ValueError, match="weight_column='trust'"):
        read_weights(weights)
