import numpy as np
import pandas as pd
import pytest

import kagglekit as kk


def read_columns(columns, **keywords):
    return kk.read_dataset(pd.DataFrame({"fname": list("aab"), "label": ["owl", "jay", "owl"], **columns}), **keywords)


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("onset", "offset"),
        ("t_min", "t_max"),
        ("Begin Time (s)", "End Time (s)"),
        ("Start (s)", "End (s)"),
        ("Start \uff08s\uff09", "End \uff08s\uff09"),
        ("StartTime", "EndTime"),
        ("start_sec", "stop_sec"),
    ],
)
def test_find_time_columns_reads_events(start, end):
    data = read_columns({start: [1, 1.5, 5], end: [2, 33, 5]})
    assert (data.ids, data.targets.tolist()) == (["a", "b"], [[1, 1], [0, 1]])
    assert [clip.end for clip in data.clips] == [None, None]
    assert data.events.to_numpy().tolist() == [["a", 1, 2, "owl"], ["a", 1.5, 33, "jay"], ["b", 5, 5, "owl"]]


@pytest.mark.parametrize(
    ("columns", "keywords"),
    [
        ({"start": [0.1, 2, 4], "duration": [0.2, 1, 2]}, {}),
        ({"onset": [0.1, 2, 4], "Length (s)": [0.2, 1, 2]}, {}),
        ({"start_ms": [100, 2000, 4000], "end_ms": [300, 3000, 6000]}, {}),
        ({"onset": pd.to_timedelta([0.1, 2, 4], "s"), "offset": pd.to_timedelta([0.3, 3, 6], "s")}, {}),
        ({"start": [0.1, 2, 4], "end": [0.3, 3, 6]}, {"start_column": "start"}),
        ({"from": [0.1, 2, 4], "to": [0.3, 3, 6]}, {"start_column": "from", "end_column": "to"}),
    ],
)
def test_parse_time_ranges_converts_to_seconds(columns, keywords):
    assert read_columns(columns, **keywords).events[["onset", "offset"]].to_numpy().tolist() == [
        [0.1, 0.3],
        [2, 3],
        [4, 6],
    ]


def test_find_time_columns_is_disabled_by_false():
    table = pd.DataFrame({"fname": ["a"], "start": [3], "end": [7], "owl": [1]})
    data = kk.read_dataset(table, start_column=False)
    assert (data.ids, data.classes, data.clips[0].end, data.events) == (["a"], ["owl"], None, None)


def test_find_time_columns_leaves_classes_with_the_names_of_times():
    table = pd.DataFrame({"fname": list("abc"), "start": [1, 0, 0], "stop": [0, 1, 0], "go": [0, 0, 1]})
    assert kk.read_dataset(table).classes == ["start", "stop", "go"]


@pytest.mark.parametrize(
    "columns",
    [
        {"onset": [1, 2, 3]},
        {"start_sample": [0, 8, 9], "end_sample": 16},
        {"start": "2024-05-01 06:00", "duration": 60},
    ],
)
def test_list_unused_time_columns_warns(columns, caplog):
    assert read_columns(columns).events is None
    assert "are ignored, so labels apply to whole clips" in caplog.text


@pytest.mark.parametrize(
    ("columns", "keywords", "message"),
    [
        ({"start": 0, "end": 5, "onset": 1, "offset": 2}, {}, "several time columns.*Pass start_column="),
        ({"from": 2, "to": 5}, {"start_column": "from"}, "needs end_column="),
        ({"onset": 3, "offset": 2}, {}, "a has an event from '3' to '2'.*start_column=False"),
        ({"onset": [2, None, 2], "offset": 3}, {}, "a has an event from '' to '3'"),
    ],
)
def test_find_time_columns_names_the_keyword(columns, keywords, message):
    with pytest.raises(ValueError, match=message):
        read_columns(columns, **keywords)


def test_find_time_columns_leaves_soft_targets_of_spoken_commands():
    scores = pd.DataFrame({"yes": [0.9, 0.0], "start": [0.1, 0.2], "stop": [0.2, 0.8]}, index=["a", "b"])
    data = kk.read_dataset(scores)
    assert (data.classes, data.events) == (["yes", "start", "stop"], None)
    assert read_columns({"start": 0.1, "stop": 0.2}).events.offset.tolist() == [0.2] * 3


def test_find_time_columns_prefers_start_and_end_to_other_segment_columns():
    data = read_columns({"start_time": "06:00:00", "end_time": "06:01:00", "start": [0, 5, 0], "end": [5, 10, 5]})
    assert data.ids == ["a_5", "a_10", "b_5"]


def create_timedelta_table(onsets, offsets):
    times = {"onset": pd.to_timedelta(onsets, unit="s"), "offset": pd.to_timedelta(offsets, unit="s")}
    return pd.DataFrame({"fname": "a.wav", **times, "label": "owl"})


@pytest.mark.parametrize(
    ("onsets", "offsets"),
    [([0, 1.5], [0.25, 2]), ([9], [18]), ([100.123456, 3000], [101.7, 3599.5]), ([5, 7000], [6, 90_000])],
)
def test_parse_time_ranges_refuses_timedeltas_that_pandas_wrote_to_excel(tmp_path, onsets, offsets):
    pytest.importorskip("openpyxl")
    create_timedelta_table(onsets, offsets).to_excel(tmp_path / "events.xlsx", index=False)
    for table in (tmp_path / "events.xlsx", pd.read_excel(tmp_path / "events.xlsx")):
        with pytest.raises(ValueError, match="'onset' and 'offset' are fractions of a day"):
            kk.read_dataset(table)


def test_parse_time_ranges_reads_timedeltas_that_pandas_wrote_to_csv(tmp_path):
    create_timedelta_table([1.5, 86_399], [2, 90_000.25]).to_csv(tmp_path / "events.csv", index=False)
    events = kk.read_dataset(tmp_path / "events.csv").events
    assert events[["onset", "offset"]].to_numpy().tolist() == [[1.5, 2], [86_399, 90_000.25]]


@pytest.mark.parametrize("rate", [30, 1000, 44_100, 48_000, 256_000, 384_000, 10**6, 10**8, np.pi * 10**6])
def test_parse_time_ranges_accepts_short_events_within_one_second(rate):
    onsets = np.random.default_rng(0).integers(int(rate) // 2, size=3) / rate
    offsets = onsets + 1 / rate
    assert read_columns({"onset": onsets, "offset": offsets}).events["offset"].tolist() == offsets.tolist()
