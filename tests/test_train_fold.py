"""A fold is trained through `train`, which builds its task. Time comes from a clock that counts scored windows."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
from support import CLASSES, TINY_RECIPE, SmallNetwork, write_audio

import kagglekit as kk
from kagglekit import train_fold, train_loop
from kagglekit._deadline import Deadline
from kagglekit.demo import RATE, SOUNDS, synthesize


def write_waveforms(directory, waveforms):
    directory.mkdir()
    names = [f"{index:03d}.wav" for index in range(len(waveforms))]
    for name, waveform in zip(names, waveforms, strict=True):
        soundfile.write(directory / name, waveform, RATE, subtype="FLOAT")
    return names


def write_dataset(directory, waveforms, labels):
    return kk.read_dataset(pd.DataFrame({"fname": write_waveforms(directory, waveforms), "labels": labels}), directory)


def predict_waveforms(model, directory, waveforms):
    write_waveforms(directory, waveforms)
    return kk.predict(model, directory)


def synthesize_each(labels, rng):
    return [synthesize([label], 1.0, rng) for label in labels]


@pytest.fixture(scope="module")
def short_clip_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("short_clips")
    labels = CLASSES * 12
    data = write_dataset(directory / "audio", synthesize_each(labels, np.random.default_rng(0)), labels)
    return kk.train(data, TINY_RECIPE, out=directory / "model", folds=1, epochs=40)


def test_train_fold_scores_silence_and_faint_noise_low(short_clip_model, tmp_path):
    white = np.random.default_rng(0).normal(0, 1e-4, RATE)
    low_pass = np.convolve(white, np.ones(16) / 4, "same")
    scores = predict_waveforms(short_clip_model, tmp_path / "test", [np.zeros(RATE), white, low_pass])
    assert scores.max(axis=None) < 0.1


def test_train_fold_scores_quiet_events_like_loud_ones(short_clip_model, tmp_path):
    waveforms = synthesize_each(CLASSES, np.random.default_rng(1))
    loud = predict_waveforms(short_clip_model, tmp_path / "loud", waveforms)
    quiet = predict_waveforms(short_clip_model, tmp_path / "quiet", [0.05 * waveform for waveform in waveforms])
    np.testing.assert_allclose(quiet, loud, atol=0.01)


def test_train_fold_learns_a_class_that_labels_faint_noise(tmp_path):
    rng = np.random.default_rng(0)
    waveforms = synthesize_each(["beep"] * 12, rng) + list(rng.normal(0, 1e-4, (12, RATE)))
    data = write_dataset(tmp_path / "audio", waveforms, ["beep"] * 12 + ["room"] * 12)
    model = kk.train(data, TINY_RECIPE, out=tmp_path / "model", folds=1, epochs=40, silence_share=0.4)
    assert predict_waveforms(model, tmp_path / "test", rng.normal(0, 1e-4, (3, RATE))).room.min() > 0.7


def test_train_fold_learns_short_events_in_long_clips(short_clip_model, tmp_path):
    rng = np.random.default_rng(1)
    labels = CLASSES * 12
    waveforms = rng.normal(0, 0.01, (len(labels), 20 * RATE))
    for waveform, event in zip(waveforms, synthesize_each(labels, rng), strict=True):
        start = rng.integers(19 * RATE)
        waveform[start : start + RATE] = event
    data = write_dataset(tmp_path / "audio", waveforms, labels)
    long_clip_model = kk.train(data, TINY_RECIPE, out=tmp_path / "model", folds=1, epochs=40)
    test_data = write_dataset(tmp_path / "test", synthesize_each(labels, rng), labels)
    short_score, long_score = (
        kk.metrics.lwlrap(test_data.targets, kk.predict(model, tmp_path / "test").to_numpy())
        for model in (short_clip_model, long_clip_model)
    )
    assert long_score > short_score - 0.1 > 0.8


def test_train_fold_keeps_a_class_that_never_stops_in_unlabelled_audio(short_clip_model, data, tmp_path):
    rng = np.random.default_rng(0)
    times = np.arange(4 * RATE) / RATE
    recordings = rng.normal(0, 0.001, (8, len(times))) + 0.02 * SOUNDS["hum"](times, 1.0, None)
    recordings[:, :RATE] += 0.3 * SOUNDS["beep"](times[:RATE], 1.0, None)
    write_waveforms(tmp_path / "site", recordings)
    keywords = {"unlabelled": tmp_path / "site", "teacher": short_clip_model, "quiet_share": 1, "rounds": 1}
    scores = {}
    for verify_quiet in (True, False):
        directory = tmp_path / str(verify_quiet)
        model = kk.train(data, TINY_RECIPE, out=directory, folds=1, epochs=6, verify_quiet=verify_quiet, **keywords)
        scores[verify_quiet] = predict_waveforms(model, tmp_path / f"test-{verify_quiet}", recordings[:, -RATE:]).hum
    assert scores[True].mean() > 0.9
    assert scores[True].min() > scores[False].max()


class WindowCountingNetwork(SmallNetwork):
    scored_window_count = 0

    def forward(self, features):
        if not self.training and len(features) > 2:  # Smaller batches only probe the network.
            WindowCountingNetwork.scored_window_count += len(features)
        return super().forward(features)


@pytest.mark.parametrize("variant", ["supervised", "keep_best", "pseudo_labels"])
def test_train_fold_stops_scoring_at_the_time_limit_and_resumes_exactly(data, tmp_path, monkeypatch, variant):
    rng = np.random.default_rng(0)
    valid = write_dataset(tmp_path / "valid", [synthesize([name], 80, rng) for name in CLASSES[:2]], CLASSES[:2])
    site_path = tmp_path / "site.wav"
    soundfile.write(site_path, np.append(rng.normal(0, 0.001, 79 * RATE), synthesize(["beep"], 1, rng)), RATE)
    keywords = {
        "supervised": {},
        "keep_best": {"keep_best": 1},
        "pseudo_labels": {"unlabelled": site_path, "rounds": 2},
    }[variant] | {"valid": valid, "network": WindowCountingNetwork, "devices": "cpu"}
    expected = kk.train(data, TINY_RECIPE, out=tmp_path / "expected", **keywords)

    def get_window_count():
        return WindowCountingNetwork.scored_window_count

    monkeypatch.setattr(Deadline, "from_time_limit", lambda limit: Deadline.after(limit, clock=get_window_count))
    call_count = 0
    model = None
    while model is None or not model.finished:
        start_count = get_window_count()
        model = kk.train(data, TINY_RECIPE, out=tmp_path / "resumed", time_limit=50, **keywords)
        call_count += 1
        assert get_window_count() - start_count <= 50 + 32  # at most one batch late
        assert call_count < 20
    assert call_count >= 3
    pd.testing.assert_frame_equal(model.oof, expected.oof, check_exact=True)
    pd.testing.assert_frame_equal(model.history, expected.history)
    assert not list(model.path.glob("unfinished-*"))


@pytest.fixture(scope="module")
def soundscapes(tmp_path_factory):
    """Recordings of four windows: nine of a tone from one site, and one of a hum from another."""
    directory = tmp_path_factory.mktemp("soundscapes")
    rng = np.random.default_rng(0)
    times = np.arange(4 * RATE) / RATE
    for index in range(10):
        site, frequency = ("south", 100) if index == 0 else ("north", 3000)
        waveform = 0.3 * np.sin(2 * np.pi * frequency * times) + rng.normal(0, 0.001, len(times))
        soundfile.write(directory / f"{site}_2026010{index}.wav", waveform, RATE)
    return directory


def label_by_pitch(waveforms):
    """Give a high tone the first three classes, and a low one only the last."""
    is_high = np.abs(np.fft.rfft(waveforms)).argmax(axis=1, keepdims=True) > 1000
    return np.where(is_high, [1.0, 1, 1, 0], [0.0, 0, 0, 1])


@pytest.mark.parametrize("has_guards", [False, True])
def test_train_fold_guards_the_targets_of_a_pseudo_label_round(data, soundscapes, tmp_path, monkeypatch, has_guards):
    augment = train_loop.Batch.augment
    batch_targets = []

    def record_targets(batch, recipe):
        result = augment(batch, recipe)
        batch_targets.append(result[0][1].numpy())
        return result

    monkeypatch.setattr(train_loop.Batch, "augment", record_targets)
    classes = ["high1", "high2", "high3", "low", "labelled"]
    labelled = replace(data[:16], classes=classes, targets=np.tile(np.float32([0, 0, 0, 0, 1]), (16, 1)))
    teacher = kk.Extra(label_by_pitch, classes=classes[:4], sample_rate=RATE)
    keywords = {"network": SmallNetwork, "folds": 1, "epochs": 8, "rounds": 1, "mix": 0, "silence_share": 0}
    if has_guards:
        keywords |= {"pseudo_mix": 1, "max_label_sum": 1.5, "balance_sites": True}
    kk.train(labelled, TINY_RECIPE, out=tmp_path, unlabelled=soundscapes, teacher=teacher, devices="cpu", **keywords)

    targets = np.concatenate(batch_targets)
    pseudo_label_sums = targets[:, :4].sum(axis=1)
    is_pseudo_labelled = pseudo_label_sums > 0.5
    assert targets[:, 4].mean() == pytest.approx(1 if has_guards else 0.25)
    assert is_pseudo_labelled.mean() == pytest.approx(1 if has_guards else 0.75)
    assert pseudo_label_sums.max() == pytest.approx(1.5 if has_guards else 3, abs=1e-3)
    assert targets[is_pseudo_labelled, 3].mean() == pytest.approx(0.5 if has_guards else 0.1, abs=0.07)


def test_train_fold_runs_the_birdclef_recipe(data, noisy, soundscapes, tmp_path, caplog):
    keywords = {"backbone": "test_efficientnet", "pretrained": False, "window_seconds": 1.0, "epochs": 2, "rounds": 2}
    model = kk.train(data[:16], "birdclef", out=tmp_path, valid=noisy, folds=2, unlabelled=soundscapes, **keywords)
    assert "Balancing the unlabelled audio over 2 sites" in caplog.text
    assert model.history["round"].tolist() == [0, 0, 1, 2] * 2
    scores = kk.predict(model, [clip.file.path for clip in noisy.clips], precision="fp32")
    assert model.valid_score == pytest.approx(kk.metrics.macro_auc(noisy.targets, scores.to_numpy()), abs=0.01)


def test_train_fold_holds_one_copy_of_the_pseudo_labels(tmp_path, monkeypatch):
    class_count = 2000
    table = pd.DataFrame(np.random.default_rng(0).integers(2, size=(4, class_count))).add_prefix("class")
    table.insert(0, "fname", [write_audio(tmp_path / "audio" / f"{index}.wav", seed=index).name for index in range(4)])
    data = kk.read_dataset(table, tmp_path / "audio")
    unlabelled = write_audio(tmp_path / "site.wav", seconds=150, seed=9)
    train_stages = train_fold._FoldTrainer.train
    peak_bytes = []

    def measure_peak(trainer):
        tracemalloc.start()
        train_stages(trainer)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    keywords = {"network": SmallNetwork, "window_seconds": 0.1, "folds": 1, "rounds": 2}
    kk.train(data, TINY_RECIPE, out=tmp_path / "warm-up", **keywords)
    monkeypatch.setattr(train_fold._FoldTrainer, "train", measure_peak)
    kk.train(data, TINY_RECIPE, out=tmp_path / "model", unlabelled=unlabelled, **keywords)
    assert peak_bytes[0] < 1.5 * 1500 * class_count * 4


def test_train_fold_reports_a_non_finite_loss(data, tmp_path):
    with pytest.raises(FloatingPointError, match="fold 0, epoch 1"):
        kk.train(data, TINY_RECIPE, out=tmp_path, loss=lambda logits, *_: logits.sum() * np.nan)
    assert not list(tmp_path.iterdir())
