import math
import shutil
import threading
import time
from pathlib import Path

import psutil
import pytest
from support import CLASSES, write_audio, write_sample_submission

from kagglekit import kaggle_competition
from kagglekit._deadline import Deadline
from kagglekit.kaggle_competition import COMPETITION_RULES, read_competition
from kagglekit.kaggle_test_audio import list_audio_locations


def list_segments(competition):
    return [(clip.file.name, clip.start, clip.end) for clip in competition.rows.values()]


@pytest.mark.parametrize(
    ("name", "has_gpu", "expected_seconds"),
    [
        ("freesound-audio-tagging-2019", True, 3600),
        ("freesound-audio-tagging-2019", False, 14400),
        ("birdclef-2026", True, 5400),
    ],
)
def test_get_time_limit_depends_on_the_gpu(tmp_path, monkeypatch, name, has_gpu, expected_seconds):
    monkeypatch.setattr(kaggle_competition, "_NVIDIA_DEVICE_PATH", tmp_path if has_gpu else tmp_path / "absent")
    assert COMPETITION_RULES[name].get_time_limit() == expected_seconds


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
def test_get_notebook_age_seconds_agrees_with_psutil(monkeypatch):
    start_since_boot = psutil.Process().create_time() - psutil.boot_time()
    monkeypatch.setattr(time, "clock_gettime", lambda clock_id: start_since_boot + 1000)
    assert kaggle_competition.get_notebook_age_seconds() == pytest.approx(1000, abs=2)


@pytest.mark.parametrize(
    ("run_type", "name", "age_seconds", "expected_seconds"),
    [
        ("Batch", "birdclef-2026", 1000, 5400 - 270 - 1000),
        ("Batch", "birdclef-2026", 6000, math.inf),
        ("Batch", "unknown", 1000, math.inf),
        ("Interactive", "birdclef-2026", 1000, math.inf),
    ],
)
def test_get_remaining_time_limit_applies_to_batch_runs(monkeypatch, run_type, name, age_seconds, expected_seconds):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", run_type)
    monkeypatch.setattr(kaggle_competition, "get_notebook_age_seconds", lambda: age_seconds)
    assert kaggle_competition.get_remaining_time_limit(COMPETITION_RULES.get(name)) == expected_seconds


def test_list_audio_locations_returns_directories_before_zips(tmp_path):
    for name in ("Test_b", "train"):
        (tmp_path / name).mkdir()
    for name in ("Test_a.zip", "test.csv"):
        (tmp_path / name).touch()
    assert list_audio_locations(tmp_path, "test") == [tmp_path / "Test_b", tmp_path / "Test_a.zip"]


def test_read_competition_selects_the_location_that_has_the_listed_files(tmp_path):
    for name in ("source/a", "source/b", "test_other/x", "test_other/y", "test_other/z"):
        write_audio(tmp_path / f"{name}.wav")
    shutil.make_archive(tmp_path / "test", "zip", tmp_path / "source")
    write_sample_submission(tmp_path, ["b", "a", "b"], id_column="fname")
    competition = read_competition(tmp_path / "sample_submission.csv")
    assert list(competition.rows) == ["b", "a"]
    assert list_segments(competition) == [("b.wav", 0, None), ("a.wav", 0, None)]
    assert competition.rows["a"].file.root == str(tmp_path / "test.zip")
    assert competition.classes == CLASSES
    assert competition.segment_seconds is None


def test_read_competition_prefers_a_whole_file_to_a_segment(tmp_path):
    write_audio(tmp_path / "test" / "a_5.wav")
    write_sample_submission(tmp_path, ["a_5"])
    assert list_segments(read_competition(tmp_path)) == [("a_5.wav", 0, None)]
    with pytest.raises(ValueError, match="segment_seconds=5 does not apply"):
        read_competition(tmp_path, segment_seconds=5)


def test_read_competition_infers_the_segment_duration_despite_a_truncated_segment(tmp_path):
    for name in ("a", "b"):
        write_audio(tmp_path / "test" / f"{name}.wav")
    competition = read_competition(write_sample_submission(tmp_path, ["b_3", "a_3", "a_6", "a_7"]))
    assert not competition.is_stub
    assert list_segments(competition) == [("b.wav", 0, 3), ("a.wav", 0, 3), ("a.wav", 3, 6), ("a.wav", 4, 7)]


def test_read_competition_derives_the_rows_of_a_stub_from_the_audio(tmp_path):
    write_sample_submission(tmp_path, ["absent_5", "absent_10", "absent_15"])
    assert list(read_competition(tmp_path).rows) == ["absent_5", "absent_10", "absent_15"]

    for name, seconds in (("a", 10), ("b", 12.4), ("c", 13)):
        write_audio(tmp_path / "test_soundscapes" / f"{name}.wav", seconds)
    (tmp_path / "test_soundscapes" / "d.wav").write_text("not audio")
    competition = read_competition(tmp_path)
    assert competition.is_stub
    assert list(competition.rows) == ["a_5", "a_10", "b_5", "b_10", "c_5", "c_10", "c_15", "d_5", "d_10"]
    assert [file.name for file in competition.errors] == ["d.wav"]


@pytest.mark.parametrize("year", [2025, 2026])
def test_read_competition_reads_the_birdclef_samples(real_data_directory, tmp_path, year):
    sample_path = real_data_directory / "birdclef" / f"sample_submission_{year}.csv"
    shutil.copy(sample_path, tmp_path / "sample_submission.csv")
    write_audio(tmp_path / "test_soundscapes" / "BC_Test_0002_S05.ogg", 60)
    competition = read_competition(tmp_path)
    assert competition.columns == sample_path.read_text().splitlines()[0].split(",")
    assert list(competition.rows) == [f"BC_Test_0002_S05_{end}" for end in range(5, 61, 5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [("fname\na.wav\n", "needs a header"), ("a.wav,0\nb.wav,0\n", "needs a header"), ("fname,owl\n", "has no rows")],
)
def test_read_competition_rejects_a_malformed_sample(tmp_path, content, message):
    (tmp_path / "sample_submission.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_competition(tmp_path)


def test_read_competition_names_the_parameter_of_a_wrong_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"competition=.* has no sample_submission\.csv"):
        read_competition(tmp_path)
    with pytest.raises(TypeError, match="competition must be a path"):
        read_competition(7)


def test_read_headers_reads_each_file_once(tmp_path):
    path = write_audio(tmp_path / "test" / "a.wav", seconds=2)
    competition = read_competition(write_sample_submission(tmp_path, ["a.wav"], id_column="fname"))
    file = competition.rows["a.wav"].file
    competition.read_headers([file], Deadline())
    write_audio(path, seconds=3)
    competition.read_headers([file], Deadline())
    assert competition.headers[file].duration_seconds == 2


def test_check_audio_tolerates_up_to_half_of_the_files_missing(tmp_path):
    write_audio(tmp_path / "test" / "a.wav")
    read_competition(write_sample_submission(tmp_path, ["a.wav", "b.wav"], id_column="fname")).check_audio()
    competition = read_competition(write_sample_submission(tmp_path, ["a.wav", "b.wav", "c.wav"], id_column="fname"))
    with pytest.raises(FileNotFoundError, match=r"2 of the 3 files.*b\.wav, c\.wav"):
        competition.check_audio()


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        ("birdclef-2024", "birdclef-2024"),
        ("birdclef-2027", "birdclef-2026"),
        ("birdclef-plus-2031", "birdclef-2026"),
        ("birdclef-2021", None),
        ("whales-2027", None),
    ],
)
def test_find_competition_rules_extends_only_to_a_later_birdclef(name, expected_name):
    assert kaggle_competition.find_competition_rules(name) is COMPETITION_RULES.get(expected_name)


def test_read_competition_keeps_recordings_that_share_a_stem(tmp_path):
    names = ["a.flac", "a.wav", "site1/0600.wav", "site1/0700.wav", "site2/0600.wav"]
    for name in names:
        write_audio(tmp_path / "test" / name, seconds=5)
    competition = read_competition(write_sample_submission(tmp_path, ["absent_5"]))
    assert list(competition.rows) == ["a.flac_5", "a.wav_5", "site1/0600_5", "0700_5", "site2/0600_5"]
    assert list_segments(competition) == [(name, 0, 5) for name in names]


def test_read_competition_loses_only_the_headers_of_stalled_files(tmp_path, monkeypatch):
    for index in range(12):
        write_audio(tmp_path / "test" / f"{index}-healthy.wav", seconds=10)
    # The deadline allows three timeouts in sequence, so these twelve must overlap.
    stalled_paths = [write_audio(tmp_path / "test" / f"{index}-blocked.wav") for index in range(12)]
    is_released = threading.Event()
    read_header = kaggle_competition.read_header

    def read_or_block(file):
        if file.path in stalled_paths:
            is_released.wait()
        return read_header(file)

    monkeypatch.setattr(kaggle_competition, "read_header", read_or_block)
    try:
        competition = read_competition(write_sample_submission(tmp_path, ["absent_5"]), deadline=Deadline.after(5))
    finally:
        is_released.set()
    assert [header.duration_seconds for header in competition.headers.values()] == [10] * 12
    assert {file.path for file in competition.errors} == set(stalled_paths)
    assert len(competition.rows) == 48


@pytest.mark.parametrize(
    ("name", "expected_location"),
    [
        ("soundscapes/a.wav", "soundscapes"),
        ("audio/test/a.wav", "audio/test"),
        ("a.wav", "."),
        ("test_soundscapes/a.wav", None),
        ("train_audio/owl/a.wav", None),
        ("audio/train/a.wav", None),
        ("unlabeled_soundscapes/a.wav", None),
    ],
)
def test_find_misplaced_audio_ignores_training_audio(tmp_path, name, expected_location):
    write_audio(tmp_path / name)
    competition = read_competition(write_sample_submission(tmp_path, ["absent_5"]))
    assert competition.find_misplaced_audio() == (expected_location and tmp_path / expected_location)


@pytest.mark.parametrize(
    ("run_type", "bundle_time_limit", "expected_seconds"),
    [("Batch", 2000, 2000 - 100 - 1000), ("Interactive", 2000, 2000), ("Batch", math.inf, math.inf)],
)
def test_get_remaining_time_limit_prefers_the_bundle_limit(monkeypatch, run_type, bundle_time_limit, expected_seconds):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", run_type)
    monkeypatch.setattr(kaggle_competition, "get_notebook_age_seconds", lambda: 1000)
    rules = COMPETITION_RULES["birdclef-2026"]
    assert kaggle_competition.get_remaining_time_limit(rules, bundle_time_limit) == expected_seconds


@pytest.mark.parametrize(
    ("numbers", "seconds"), [([0, 1, 2], 2), ([0, 2, 4], 2), (range(6), 1), ([0, 1.5, 3, 4.5], 1.5)]
)
def test_read_competition_accepts_zero_based_ids(tmp_path, numbers, seconds):
    for name in "ab":
        write_audio(tmp_path / "test" / f"{name}.wav", seconds=6)
    write_sample_submission(tmp_path, [f"{name}_{number}" for name in "ab" for number in numbers], id_column="id")
    expected = [
        (f"{name}.wav", index * seconds, (index + 1) * seconds) for name in "ab" for index in range(len(numbers))
    ]
    assert list_segments(read_competition(tmp_path)) == expected


@pytest.mark.parametrize(("numbers", "segment_seconds"), [([0, 2, 4], None), ([0, 1, 2], 2)])
def test_read_competition_continues_the_ids_of_a_zero_based_stub(tmp_path, numbers, segment_seconds):
    write_audio(tmp_path / "test" / "hidden.wav", seconds=6)
    write_sample_submission(tmp_path, [f"stub_{number}" for number in numbers])
    competition = read_competition(tmp_path, segment_seconds)
    assert list(competition.rows) == [f"hidden_{number}" for number in numbers]
    assert list_segments(competition) == [("hidden.wav", start, start + 2) for start in (0, 2, 4)]


def test_read_competition_refuses_zero_based_positions_of_unknown_duration(tmp_path):
    write_audio(tmp_path / "test" / "a.wav", seconds=60)
    write_sample_submission(tmp_path, ["a_0", "a_1", "a_2"])
    with pytest.raises(ValueError, match=r"number the segments from 0.*Pass segment_seconds="):
        read_competition(tmp_path)


def test_read_competition_keeps_whole_files_that_are_numbered_from_zero(tmp_path):
    row_ids = ["clip_0", "clip_1"]
    write_sample_submission(tmp_path, row_ids)
    assert read_competition(tmp_path).segment_seconds is None
    for row_id in row_ids:
        write_audio(tmp_path / "test" / f"{row_id}.wav")
    assert list_segments(read_competition(tmp_path)) == [("clip_0.wav", 0, None), ("clip_1.wav", 0, None)]
