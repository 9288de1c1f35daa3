import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
from support import CLASSES, RATE, SmallNetwork, adopt_networks
from support_encoders import CLASS_NAMES, write_onnx
from support_events import STEP_SECONDS, adopt_loudness_model, create_bursts

import kagglekit as kk
from kagglekit import inference_autotune, inference_frames
from kagglekit.audio_files import Clip
from kagglekit.demo import SOUNDS
from kagglekit.event_settings import EventSettings, create_default_settings, save_event_settings
from kagglekit.inference_autotune import Autotuner
from kagglekit.inference_engines import EngineKind

# The first chunk of the loudness model ends near 32 s, and the second near 64 s.
INTERVALS = [(0.0, 0.5), (10.0, 10.3), (20.0, 70.0), (79.8, 80.0)]
TOLERANCE_SECONDS = 1.5 * STEP_SECONDS


@pytest.fixture(scope="module")
def loudness_model(tmp_path_factory):
    return adopt_loudness_model(tmp_path_factory.mktemp("loudness"))


def measure_level(waveforms):
    return (waveforms.std(axis=1, keepdims=True) ** 2 / 0.04).clip(0, 1)


def create_hum(seconds, onset, offset):
    samples = np.random.default_rng(0).normal(0, 0.01, seconds * RATE)
    times = np.arange((offset - onset) * RATE) / RATE
    samples[onset * RATE : offset * RATE] += 0.1 * SOUNDS["hum"](times, 1.0, times)
    return samples, RATE


def assert_intervals(events, expected, tolerance=TOLERANCE_SECONDS):
    np.testing.assert_allclose(events[["onset", "offset"]], expected, atol=tolerance)


def test_detect_events_finds_bursts_across_windows_and_chunks(loudness_model):
    audio = {"b": create_bursts(80, INTERVALS), "quiet": create_bursts(3, []), "a": create_bursts(0.4, [(0.2, 0.4)])}
    events = kk.detect_events(loudness_model, audio)
    assert list(events.columns) == ["file", "onset", "offset", "label", "score"]
    assert list(events["file"]) == ["b", "b", "b", "b", "a"]
    assert_intervals(events, [*INTERVALS, (0.2, 0.4)])
    assert list(events["offset"][3:]) == [80, 0.4]


@pytest.mark.parametrize("seconds", [31.9, 32.768, 32.8, 33.9, 64.6])
def test_detect_events_equals_thresholded_frame_scores(loudness_model, seconds):
    onsets = np.random.default_rng(0).uniform(0, seconds, 30)
    audio = create_bursts(seconds, [(onset, onset + 0.2) for onset in onsets])
    scores = kk.frame_scores(loudness_model, audio, overlap=True, networks=loudness_model.networks)["noise"]
    np.testing.assert_allclose(scores.index[:-1], (np.arange(round(seconds / STEP_SECONDS) - 1) + 0.5) * STEP_SECONDS)
    is_active = scores >= 0.6
    runs = scores[is_active].groupby((~is_active).cumsum()[is_active])
    events = kk.detect_events(loudness_model, audio, thresholds=0.6)
    np.testing.assert_allclose(events["score"], runs.max())
    np.testing.assert_allclose(events["onset"], [run.index[0] - STEP_SECONDS / 2 for _, run in runs], atol=1e-6)


def test_detect_events_returns_a_typed_empty_table(loudness_model):
    events = kk.detect_events(loudness_model, create_bursts(2, []))
    assert len(events) == 0
    assert events.dtypes.equals(kk.detect_events(loudness_model, create_bursts(2, [(0, 1)])).dtypes)


def test_detect_events_applies_the_stored_settings_and_thresholds(tmp_path):
    model = adopt_loudness_model(tmp_path, classes=["plain", "smoothed", "long", "strict"])
    settings = EventSettings(
        smoothing_seconds=np.array([0, 15 * STEP_SECONDS, 0, 0]),
        thresholds=np.array([0.5, 0.5, 0.5, 1.0]),
        min_event_seconds=np.array([0, 0, 1.5, 0]),
        trim_seconds=np.zeros(4),
    )
    model = save_event_settings(model, settings)
    audio = create_bursts(40, [(1.0, 2.0), (2.15, 3.0), (31.3, 33.3)])
    events = kk.detect_events(model, audio)
    assert events["label"].value_counts().to_dict() == {"plain": 3, "smoothed": 2, "long": 1}
    assert_intervals(events[events["label"] == "long"], [(31.3, 33.3)])
    events = kk.detect_events(model, audio, thresholds={"strict": 0.5, "plain": 1})
    assert events["label"].value_counts().to_dict() == {"strict": 3, "smoothed": 2, "long": 1}


def test_detect_events_trims_events_except_at_the_ends_of_the_recording(tmp_path):
    model = adopt_loudness_model(tmp_path)
    model = save_event_settings(model, replace(create_default_settings(1), trim_seconds=np.array([0.5])))
    events = kk.detect_events(model, create_bursts(40, [(0, 2), (5, 5.6), (30, 35), (38, 40)]))
    assert_intervals(events, [(0, 1.5), (5.2, 5.4), (30.5, 34.5), (38.5, 40)])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"thresholds": 50}, "thresholds=50 must be a probability"),
        ({"thresholds": {"noise": "high"}}, r"thresholds\['noise'\]='high'"),
        ({"thresholds": {"nose": 0.5}}, "Did you mean 'noise'"),
        ({"window_seconds": 2}, "window_seconds=2 is for an Extra"),
    ],
)
def test_detect_events_rejects_an_invalid_argument(loudness_model, keywords, message):
    with pytest.raises(ValueError, match=message):
        kk.detect_events(loudness_model, create_bursts(1, []), **keywords)


def test_detect_events_names_an_unreadable_file_or_skips_it(loudness_model, tmp_path):
    soundfile.write(tmp_path / "a.wav", *create_bursts(2, [(1, 2)]))
    (tmp_path / "b.wav").write_text("not audio")
    with pytest.raises(ValueError, match=r"b\.wav"):
        kk.detect_events(loudness_model, tmp_path)
    assert list(kk.detect_events(loudness_model, tmp_path, skip_bad=True)["file"]) == ["a.wav"]


def test_detect_events_times_a_short_segment_from_its_own_start(loudness_model, tmp_path):
    soundfile.write(tmp_path / "a.wav", *create_bursts(10, [(5.2, 5.4)]))
    data = kk.read_dataset(pd.DataFrame({"fname": ["a.wav"], "labels": ["noise"]}), tmp_path)
    data = replace(data, clips=[Clip(data.clips[0].file, 5.0, 5.6)])
    assert_intervals(kk.detect_events(loudness_model, data), [(0.2, 0.4)])


@pytest.mark.parametrize("is_zipped", [False, True])
def test_detect_events_memory_does_not_grow_with_the_recording(tmp_path, monkeypatch, is_zipped):
    monkeypatch.setattr(inference_frames, "_MAX_ZIPPED_CHUNK_COUNT", 1)
    monkeypatch.setattr("kagglekit.audio_files._MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("kagglekit.audio_decoding.BLOCK_VALUES", 1 << 16)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    peaks = []
    for seconds in (100, 600):
        path = tmp_path / f"{seconds}.wav"
        soundfile.write(path, *create_bursts(seconds, [(seconds - 20, seconds - 10)]))
        if is_zipped:
            with zipfile.ZipFile(path.with_suffix(".zip"), "w") as archive:
                archive.write(path, f"site/{path.name}")
            path = path.with_suffix(".zip")
        tracemalloc.start()
        events = kk.detect_events(kk.Extra(measure_level, RATE, ["noise"]), path, window_seconds=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert_intervals(events, [(seconds - 20, seconds - 10)], tolerance=0.01)
    assert peaks[1] < 1.5 * peaks[0]


def test_detect_events_finds_the_same_events_in_a_decoded_copy_of_an_mp3(loudness_model, tmp_path, monkeypatch):
    soundfile.write(tmp_path / "a.mp3", *create_bursts(80, INTERVALS))
    expected = kk.detect_events(loudness_model, tmp_path)
    monkeypatch.setattr(inference_frames, "_MAX_MP3_CHUNK_COUNT", 1)
    pd.testing.assert_frame_equal(kk.detect_events(loudness_model, tmp_path), expected, atol=1e-3)
    assert_intervals(expected, INTERVALS, tolerance=0.1)


def test_detect_events_keeps_a_steady_sound_whole_with_a_model_trained_on_tags(model):
    events = kk.detect_events(model, create_hum(50, 5, 45))
    assert_intervals(events[events["label"] == "hum"], [(5, 45)], tolerance=0.6)


def test_detect_events_on_a_fast_engine_agrees_with_float32(model, monkeypatch):
    audio = create_hum(10, 3, 7)
    expected = kk.detect_events(model, audio)
    kinds = []
    select_engine = Autotuner.select_engine

    def record_engine(*arguments):
        engine = select_engine(*arguments)
        kinds.append(engine.spec.kind)
        return engine

    monkeypatch.setattr(inference_autotune, "MIN_AUTOTUNE_WINDOWS", 1)
    monkeypatch.setattr(Autotuner, "select_engine", record_engine)
    pd.testing.assert_frame_equal(kk.detect_events(model, audio, precision="fp32", devices="cpu"), expected, atol=1e-4)
    assert kinds == [EngineKind.PACKED] * 2


def test_detect_events_uses_window_scores_without_frame_outputs(tmp_path):
    model = adopt_networks(tmp_path, SmallNetwork(len(CLASSES)))
    audio = create_bursts(1, [(0.2, 0.6)])
    events = kk.detect_events(model, audio, thresholds=0)
    assert_intervals(events, [(0, 1)] * len(CLASSES), tolerance=0)
    np.testing.assert_allclose(events["score"], kk.predict(model, audio).iloc[0], atol=1e-6)


def test_detect_events_works_for_a_probe_and_a_blend(data, model, tmp_path):
    encoder = kk.Encoder(write_onnx(tmp_path / "bands.onnx", 4000), class_names=CLASS_NAMES)
    probe = kk.train(data, "probe", encoder=encoder, folds=2, out=tmp_path / "probe")
    audio = create_hum(50, 25, 45)
    for detector in (probe, kk.blend([probe, model], out=tmp_path / "blend")):
        events = kk.detect_events(detector, audio)
        assert_intervals(events[events["label"] == "hum"], [(25, 45)], tolerance=0.6)
