import numpy as np
import pandas as pd
import pytest

import kagglekit as kk


def create_audio(**seconds_by_name):
    return {name: (np.zeros(round(seconds * 1000), "float32"), 1000) for name, seconds in seconds_by_name.items()}


def list_ranges(data):
    return [(clip.start, clip.end) for clip in data.clips]


def read_ranges(ranges, audio=None, labels="owl", names="a"):
    starts, ends = zip(*ranges, strict=True)
    return kk.read_dataset(pd.DataFrame({"fname": names, "start": starts, "end": ends, "label": labels}), audio)


@pytest.mark.parametrize("last_seconds", [4, 2.5])
def test_has_source_times_detects_files_that_are_already_cut(last_seconds):
    audio = create_audio(a=4, b=4.02, c=last_seconds)
    data = read_ranges([(0, 4), (3.5, 7.5), (60, 64)], audio, names=list("abc"))
    assert (data.ids, list_ranges(data)) == (list("abc"), [(0, None)] * 3)


def test_has_source_times_keeps_the_segments_of_longer_files():
    ranges = [(0, 4), (3.5, 7.5)]
    assert list_ranges(read_ranges(ranges, create_audio(a=4, b=10), names=list("ab"))) == ranges


@pytest.mark.parametrize(("start", "end"), [(600, 605), (1, 5000)])
def test_has_source_times_warns_about_times_past_the_end(start, end, caplog):
    read_ranges([(0, 5), (start, end)], create_audio(a=10))
    assert f"a lasts 10 s and has a row from {start} to {end} s. Pass start_column=False" in caplog.text


def read_numbered_ids(numbers, seconds, **keywords):
    table = pd.DataFrame({"row_id": [f"a_{number}" for number in numbers], "label": "owl"})
    return list_ranges(kk.read_dataset(table, create_audio(a=seconds), **keywords))


@pytest.mark.parametrize(
    ("numbers", "seconds", "keywords", "length"),
    [
        (range(1, 13), 60, {}, 5),
        (range(1, 13), 59.3, {}, 5),
        (range(12), 60, {}, 5),
        (range(1, 13), 30, {}, 2.5),
        (range(1, 13), 12.4, {}, 1),
        (range(1, 13), 60, {"segment_seconds": 1}, 1),
        (range(1, 13), 600, {"segment_seconds": 5}, 5),
        (range(5, 65, 5), 60, {}, 5),
        (range(0, 60, 5), 60, {}, 5),
    ],
)
def test_create_clips_from_ids_checks_the_length_against_the_audio(numbers, seconds, keywords, length, caplog):
    assert read_numbered_ids(numbers, seconds, **keywords) == [(i * length, (i + 1) * length) for i in range(12)]
    assert f"each row is a segment of {length} s" in caplog.text


def test_create_clips_from_ids_warns_if_sparse_numbers_may_count_segments(caplog):
    assert read_numbered_ids([2, 7], 60) == [(1, 2), (6, 7)]
    assert "ends at 7 s, but the file lasts 60 s" in caplog.text
    assert read_numbered_ids([2, 7], 60, segment_seconds=5) == [(5, 10), (30, 35)]


def test_create_clips_from_ids_names_segment_seconds_if_no_length_fits():
    table = pd.DataFrame({"row_id": ["a_1", "a_2", "a_3", "b_1", "b_2", "b_3"], "label": "owl"})
    with pytest.raises(ValueError, match=r"no one segment length fits the audio. Pass segment_seconds="):
        kk.read_dataset(table, create_audio(a=10, b=90))


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ([(0, 3), (0, 3), (3, 6)], [[1, 1], [0, 1]]),
        ([(0, 3), (1, 4), (8, 9)], [[1, 1], [1, 1], [0, 1]]),
        ([(0, 3.01), (3, 6), (8, 9)], [[0, 1], [1, 0], [0, 1]]),
        ([(0, 4), (2, 6), (4, 8)], [[0, 1], [1, 0], [0, 1]]),
    ],
    ids=["equal", "overlapping", "imprecise", "sliding"],
)
def test_join_overlapping_labels_joins_events_but_not_windows(ranges, expected):
    assert read_ranges(ranges, labels=["owl", "jay", "owl"]).targets.tolist() == expected


def test_create_clips_from_ids_keeps_the_seconds_of_a_short_file():
    assert read_numbered_ids([1, 2], 2.4) == [(0, 1), (1, 2)]
