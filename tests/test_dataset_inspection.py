import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from support import RATE, write_audio

import kagglekit as kk


def list_problems(inspection):
    return set(inspection.problems[["problem", "subject"]].itertuples(index=False, name=None))


def test_inspect_dataset_finds_each_fault_and_nothing_else(tmp_path):
    noise = np.random.default_rng(0).normal(size=(4, 2 * RATE))
    soundfile.write(tmp_path / "good.wav", noise[0] / 10, RATE)
    soundfile.write(tmp_path / "copy.flac", soxr.resample(noise[0], RATE, 22_050) / 20, 22_050)
    soundfile.write(tmp_path / "clipped.wav", noise[1].clip(-1, 1), RATE)
    soundfile.write(tmp_path / "low-rate.wav", noise[2] / 10, 4_000)
    soundfile.write(tmp_path / "truncated.wav", noise[3] / 10, RATE)
    (tmp_path / "truncated.wav").write_bytes((tmp_path / "truncated.wav").read_bytes()[: 44 + 2 * RATE])
    for name in ("silent.wav", "silent-too.wav"):
        soundfile.write(tmp_path / name, np.zeros(RATE), RATE)
    (tmp_path / "text.wav").write_text("not audio")
    names = ["good.wav", "absent.wav", *sorted(path.name for path in tmp_path.iterdir() if path.name != "good.wav")]
    table = pd.DataFrame({"fname": names, "labels": ["owl" if name == "copy.flac" else "dog" for name in names]})

    inspection = kk.inspect_dataset(kk.read_dataset(table, tmp_path, classes=["dog", "owl", "cat"]))
    assert list_problems(inspection) == {
        ("missing", "absent.wav"),
        ("unreadable", "text.wav"),
        ("truncated", "truncated.wav"),
        ("silent", "silent.wav"),
        ("silent", "silent-too.wav"),
        ("clipped", "clipped.wav"),
        ("duplicate", "copy.flac"),
        ("conflicting labels", "copy.flac"),
        ("rare class", "owl"),
        ("rare class", "cat"),
    }
    assert inspection.files["duplicate_of"].dropna().to_dict() == {"copy.flac": "good.wav"}
    assert inspection.files.loc["clipped.wav", "clipped_share"] == pytest.approx(0.3173, abs=0.02)  # beyond one sigma
    assert inspection.classes["clips"].to_dict() == {"dog": 8, "owl": 1, "cat": 0}


def test_inspect_dataset_counts_a_file_once_for_its_segments(tmp_path):
    write_audio(tmp_path / "long.wav", seconds=2)
    table = pd.DataFrame({"row_id": ["long_1", "long_2", "long_3"], "labels": "dog"})
    inspection = kk.inspect_dataset(kk.read_dataset(table, tmp_path, segment_seconds=1))
    assert inspection.files[["seconds", "clips"]].to_numpy().tolist() == [[2, 3]]
    assert list_problems(inspection) == {("segment past end", "long_3"), ("rare class", "dog")}


def test_inspect_dataset_matches_soundfile_on_real_audio(real_data_directory):
    data = kk.read_dataset(real_data_directory / "esc10" / "labels.csv")[::20]
    files = kk.inspect_dataset(data).files
    for clip, row in zip(data.clips, files.itertuples(), strict=True):
        waveform, sample_rate = soundfile.read(clip.file.path)
        assert (row.sample_rate, row.seconds) == (sample_rate, len(waveform) / sample_rate)
        assert row.peak == pytest.approx(np.abs(waveform).max(), abs=1e-6)


def test_inspect_dataset_names_the_speaker_column(digits):
    assert ("leaking column", "speaker") in list_problems(kk.inspect_dataset(digits))
