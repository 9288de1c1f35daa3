import numpy as np
import pandas as pd
import pytest
import soundfile
from sklearn.metrics import label_ranking_average_precision_score

from kagglekit.demo import RATE, SOUNDS, demo, synthesize, write_competition


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


@pytest.mark.parametrize(("class_name", "expected_hz"), [("beep", 1200), ("hum", 110)])
def test_sounds_scale_their_frequency_with_pitch(class_name, expected_hz):
    waveform = SOUNDS[class_name](np.arange(RATE) / RATE, 1.5, np.zeros(RATE))
    assert np.abs(np.fft.rfft(waveform)).argmax() == 1.5 * expected_hz


@pytest.mark.parametrize("class_name", SOUNDS)
def test_synthesize_mixes_one_sound_into_the_background(class_name):
    background = synthesize([], 2.0, np.random.default_rng(0))
    mixture = synthesize([class_name], 2.0, np.random.default_rng(0))
    assert background.shape == (2 * RATE,)
    assert background.std() == pytest.approx(0.01, rel=0.05)
    duration_share = np.ptp(np.flatnonzero(mixture - background)) / len(mixture)
    assert 0.3 < duration_share <= 0.9


def test_write_competition_writes_consistent_tables_and_audio(tmp_path):
    truth = write_competition(tmp_path, n_train=5, n_test=7)
    sample = pd.read_csv(tmp_path / "sample_submission.csv", index_col=0)
    pd.testing.assert_frame_equal(sample, truth * 0)
    assert list(truth.columns) == list(SOUNDS)
    assert truth.sum(axis=1).between(1, 3).all()
    assert sorted(path.name for path in (tmp_path / "test").iterdir()) == list(truth.index)
    file_names = pd.read_csv(tmp_path / "train.csv").fname
    assert file_names.tolist() == [f"train_000{index}.wav" for index in range(5)]
    assert all(0.7 <= soundfile.info(tmp_path / "train" / name).duration <= 1 for name in file_names)


def test_write_competition_is_determined_by_the_seed(tmp_path):
    for name, seed in (("first", 1), ("same", 1), ("different", 2)):
        write_competition(str(tmp_path / name), n_train=2, n_test=2, seed=seed)
    assert read_files(tmp_path / "first") == read_files(tmp_path / "same")
    assert read_files(tmp_path / "first") != read_files(tmp_path / "different")


def test_demo_returns_the_lwlrap_of_its_submission(tmp_path, monkeypatch):
    monkeypatch.setattr("kagglekit.demo._EPOCH_COUNT", 1)  # The command's test checks the score of a full run.
    score = demo(out=tmp_path / "demo")
    truth = write_competition(tmp_path / "copy")
    submission = pd.read_csv(tmp_path / "demo" / "submission.csv", index_col=0)
    expected = label_ranking_average_precision_score(truth, submission, sample_weight=truth.to_numpy().sum(axis=1))
    assert score == pytest.approx(expected)


def test_demo_rejects_an_unusable_output_directory(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="is not empty"):
        demo(out=tmp_path)
    with pytest.raises(TypeError, match="out must be a path"):
        demo(out=1)
