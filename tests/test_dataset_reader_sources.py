import numpy as np
import pandas as pd
import pytest

import kagglekit as kk

SILENCE = (np.zeros(8000, "float32"), 1000)


@pytest.mark.parametrize(("audio_name", "expected_id"), [("x.wav", "x.wav"), ("17.wav", "17")])
def test_load_label_table_takes_the_id_column_that_matches_the_audio(audio_name, expected_id):
    table = pd.DataFrame({"id": [17], "sound": ["x.wav"], "label": ["owl"]})
    assert kk.read_dataset(table, {audio_name: SILENCE}).ids == [expected_id]


def test_load_label_table_assigns_events_without_ids_to_the_only_recording():
    table = pd.DataFrame({"onset": [1], "offset": [2], "label": ["owl"]})
    assert kk.read_dataset(table, {"dawn": SILENCE}).events.to_numpy().tolist() == [["dawn", 1, 2, "owl"]]
    with pytest.raises(ValueError, match="row 1 below the header has no id"):
        kk.read_dataset(table, {"dawn": SILENCE, "dusk": SILENCE})
