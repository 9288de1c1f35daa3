import numpy as np
import pandas as pd
import pytest

import kagglekit as kk

TAGS = pd.DataFrame({"fname": ["a.wav", "b.wav", "c.wav"], "labels": ["owl,jay", "owl", ""], "fold": [0, 1, 0]})


def create_events(*rows):
    return pd.DataFrame(rows, columns=["file", "start", "end", "label"])


@pytest.mark.parametrize("has_audio", [False, True])
def test_add_events_keeps_the_tags_and_folds(has_audio, caplog):
    audio = dict.fromkeys(["a.wav", "b.wav", "c.wav", "d.wav"], (np.zeros(9000), 1000)) if has_audio else None
    events = create_events(("a", 1, 2, "owl"), ("c", 3, 4, "pie"), ("d", 0, 1, "owl"), ("b", None, None, "jay"))
    data = kk.read_dataset(TAGS, audio, events=events)
    assert (data.classes, data.folds.tolist()) == (["jay", "owl", "pie"], [0, 1, 0])
    assert data.targets.tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    assert data.events.to_numpy().tolist() == [["a.wav", 1, 2, "owl"], ["c.wav", 3, 4, "pie"]]
    assert "Ignoring the events of 1 recording that the label table lacks: d" in caplog.text


def test_add_events_cuts_events_to_segments():
    segments = pd.DataFrame({"fname": "a.wav", "start": [0, 5, 10], "end": [5, 10, 15], "labels": ["owl", "", ""]})
    data = kk.read_dataset(segments, events=create_events(("a.wav", 4, 10, "owl")))
    assert data.events.to_numpy().tolist() == [["a_5", 4, 5, "owl"], ["a_10", 0, 5, "owl"]]
    assert data.targets.tolist() == [[1], [1], [0]]


def test_add_events_takes_a_dataset():
    table = pd.DataFrame({"file": ["b.wav"], "from": [1], "to": [2], "label": ["owl"]})
    with pytest.raises(ValueError, match=r"^events has no time columns"):
        kk.read_dataset(TAGS, events=table)
    events = kk.read_dataset(table, start_column="from", end_column="to")
    assert kk.read_dataset(TAGS, events=events).events.to_numpy().tolist() == [["b.wav", 1, 2, "owl"]]


@pytest.mark.parametrize(
    ("row", "message"), [(("z", 1, 2, "owl"), "no recording in common"), (("a", 1, 2, "pie"), "not in classes=: pie")]
)
def test_add_events_rejects_events_of_other_data(row, message):
    with pytest.raises(ValueError, match=message):
        kk.read_dataset(TAGS, classes=["jay", "owl"], events=create_events(row))


@pytest.mark.parametrize(("missing_targets", "unlisted"), [(None, np.nan), ("negative", 0)])
def test_add_absences_reads_rainforest_tables(tmp_path, missing_targets, unlisted, caplog):
    header = "recording_id,species_id,songtype_id,t_min,f_min,t_max,f_max\n"
    (tmp_path / "train_tp.csv").write_text(header + "a,0,1,1.5,900,2.5,2000\nb,1,1,4,900,5,2000\n")
    (tmp_path / "train_fp.csv").write_text(header + "a,0,1,7,900,8,2000\na,1,1,7,900,8,2000\nc,1,4,0,900,2,2000\n")
    (tmp_path / "train").mkdir()
    for name in "abc":
        (tmp_path / "train" / f"{name}.flac").touch()
    data = kk.read_dataset(
        tmp_path / "train_tp.csv", absences=tmp_path / "train_fp.csv", missing_targets=missing_targets
    )
    assert repr(data) == "Dataset(3 clips, 2 classes, 2 events)"
    np.testing.assert_array_equal(data.targets, [[1, 0], [unlisted, 1], [unlisted, 0]])
    assert data.events.to_numpy().tolist() == [["a", 1.5, 2.5, "0"], ["b", 4, 5, "1"]]

    kk.read_dataset(tmp_path / "train_fp.csv")
    assert "its labels are read as present" in caplog.text
