import numpy as np
import pytest

from kagglekit.audio_decoding import AudioHeader
from kagglekit.audio_files import AudioFile, Clip
from kagglekit.audio_segments import (
    format_row_id,
    group_clips_into_batches,
    infer_segment_seconds,
    parse_row_ids,
    sample_evenly,
    split_recording,
    split_recordings,
)

FILES = {name: AudioFile("root", name) for name in ("a.ogg", "a.wav", "b.ogg")}
HEADER = AudioHeader(sample_rate=8000, duration_seconds=8.0)


@pytest.mark.parametrize("segment_seconds", [0.1, 0.96, 2.5, 5, 100])
def test_parse_row_ids_inverts_format_row_id(segment_seconds):
    ids = [format_row_id("site_1.ogg", segment_seconds * count) for count in (2, 3, 7)]
    stems, end_times = zip(*parse_row_ids(ids), strict=True)
    assert set(stems) == {"site_1"}
    assert infer_segment_seconds(end_times) == segment_seconds


@pytest.mark.parametrize("invalid_id", ["a", "a_0", "a_5.wav", "_5"])
def test_parse_row_ids_returns_none_if_one_id_is_not_a_segment(invalid_id):
    assert parse_row_ids(["a_5", invalid_id]) is None


def test_split_recording_rounds_times_to_microseconds():
    clips = split_recording(FILES["a.ogg"], duration_seconds=0.35, segment_seconds=0.1)
    assert [(clip.start, clip.end) for clip in clips] == [(0, 0.1), (0.1, 0.2), (0.2, 0.3), (0.3, 0.4)]


def test_split_recordings_skips_files_without_a_header():
    file = FILES["b.ogg"]
    assert split_recordings(FILES, {file: HEADER}, 5) == {"b_5": Clip(file, 0, 5), "b_10": Clip(file, 5, 10)}


def test_split_recordings_rejects_colliding_row_ids():
    with pytest.raises(ValueError, match=r"a\.ogg and a\.wav would get the same row ids"):
        split_recordings(FILES, dict.fromkeys(FILES.values(), HEADER), 5)


@pytest.mark.parametrize(("is_zipped", "expected"), [(False, [[0], [3, 2], [1]]), (True, [[0], [3, 2, 1]])])
def test_group_clips_into_batches_splits_only_unzipped_files(is_zipped, expected):
    long_file = AudioFile("root", "long.ogg", is_zipped)
    clips = [Clip(FILES["a.ogg"]), *(Clip(long_file, start, start + 5) for start in (10, 5, 0))]
    assert group_clips_into_batches(clips, costs=[1, 1, 1, 1], budget=2) == expected


@pytest.mark.parametrize("seed", range(5))
def test_group_clips_into_batches_covers_each_clip_once(seed):
    generator = np.random.default_rng(seed)
    clips = [Clip(AudioFile("root", str(generator.integers(9))), start, start + 1) for start in range(50)]
    costs = generator.random(50)
    batches = group_clips_into_batches(clips, costs, budget=3)
    assert sorted(index for batch in batches for index in batch) == list(range(50))
    assert all(costs[batch[:-1]].sum() < 3 for batch in batches)


def test_sample_evenly_returns_all_items_of_a_short_sequence():
    assert sample_evenly("abc", 5) == ["a", "b", "c"]
    assert sample_evenly([], 5) == []
