import pandas as pd
import pytest

import kagglekit as kk


def create_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("table_name", "row_id", "audio_name"),
    [
        ("meta/esc50.csv", "a.wav", "audio/a.wav"),
        ("metadata/UrbanSound8K.csv", "a.wav", "audio/fold1/a.wav"),
        ("train.csv", "a.wav", "audio_train/a.wav"),
        ("train_tp.csv", "a", "train/a.flac"),
        ("labels.csv", "a", "a.wav"),
        ("labels.csv", "site_1_abc_5", "audio/abc.mp3"),
        ("labels.csv", "x/y/a.wav", "x/y/a.wav"),
        ("train_soundscape_labels.csv", "11_XYZ_5", "train_soundscapes/11_XYZ_20170701.ogg"),
    ],
)
def test_create_file_resolver_finds_audio_near_the_table(tmp_path, table_name, row_id, audio_name):
    audio_path = create_file(tmp_path / audio_name)
    data = kk.read_dataset(create_file(tmp_path / table_name, f"id,label\n{row_id},owl\n"))
    assert (data.clips[0].file.path, data.clips[0].file.lookup_error) == (audio_path, None)


def test_recording_resolver_reports_two_dates_for_one_id(tmp_path):
    create_file(tmp_path / "11_XYZ_20170701.ogg")
    create_file(tmp_path / "11_XYZ_20170702.ogg")
    data = kk.read_dataset(pd.DataFrame({"row_id": ["11_XYZ_5"], "birds": ["owl"]}), tmp_path)
    assert "could be any of 11_XYZ_20170701.ogg, 11_XYZ_20170702.ogg" in data.clips[0].file.lookup_error


def test_create_file_resolver_takes_the_paths_of_a_data_frame(tmp_path):
    paths = [create_file(tmp_path / site / "a.wav") for site in ("x", "y")] + [tmp_path / "b.wav"]
    table = pd.DataFrame({"file": paths, "start_time": 0, "end_time": 2, "owl": [1, 0, 1], "wren": [0, 1, 1]})
    data = kk.read_dataset(table.set_index(["file", "start_time", "end_time"]))
    assert [clip.file.path for clip in data.clips[:2]] == paths[:2]
    assert repr(data) == "Dataset(3 clips, 2 classes, 1 file not found)"
