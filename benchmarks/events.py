"""Sound event detection: accuracy in a long recording, the effect of fitted settings, and time and memory.

    python benchmarks/events.py [soundscape] [settings] [scaling] [speed]

$KAGGLEKIT_BENCHMARK_DATA holds `esc50` and `nips4b`, each with `audio/` and `labels.csv`, and `nips4b/events.csv`.
Models are trained into the work directory on first use. Times are CPU seconds.
"""

import json
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from common import WORK_DIRECTORY, create_temporary_directory, run_python, select_experiments

import kagglekit as kk
from kagglekit._deadline import NO_DEADLINE
from kagglekit.demo import write_competition
from kagglekit.devices import CPU
from kagglekit.event_settings import fit_clip_thresholds, save_event_settings
from kagglekit.train_event_settings import AnnotatedExcerpt, fit_event_settings

BENCHMARK_DATA_DIRECTORY = Path(os.environ.get("KAGGLEKIT_BENCHMARK_DATA") or sys.exit(__doc__))
ESC50_FOLD = 1
NIPS4B_FOLD = 0
SOUNDSCAPE_SEEDS = range(100, 110)  # The detector was developed on the seeds below 100.
SOUNDSCAPE_SECONDS = 600
SOUNDSCAPE_EVENT_COUNT = 12
SAMPLE_RATE = 44_100
ESC50_CLIP_SECONDS = 5
FAINT_NOISE_DBFS = -80
AUDIBLE_NOISE_DBFS = -60  # above the default silence_db
SECONDS_PER_HOUR = 3600
TINY_SAMPLE_RATE = 8000

MEASURE_SCRIPT = """
import json, pathlib, re, sys, time
import kagglekit as kk
function, model, audio, warm_up_audio = getattr(kk, sys.argv[1]), *sys.argv[2:]
function(model, warm_up_audio)
start_time = time.process_time()
function(model, audio)
# ru_maxrss would include the peak of the parent process.
peak_megabytes = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024
print(json.dumps([time.process_time() - start_time, peak_megabytes]))
"""


def prepare_model(name, data, **keywords):
    """Return the model `name` in the work directory, which is trained unless it exists."""
    directory = WORK_DIRECTORY / name
    if (directory / "kagglekit-model.json").exists():
        return kk.load(directory)
    return kk.train(data, out=directory, **keywords)


def prepare_esc50():
    """Return the clips of one ESC-50 fold, and a default model that was trained on the other folds' tags."""
    data = kk.read_dataset(BENCHMARK_DATA_DIRECTORY / "esc50" / "labels.csv")
    return data[data.folds == ESC50_FOLD], prepare_model("esc50-default", data, only_folds=ESC50_FOLD)


def create_soundscape(clips, seed, noise_dbfs):
    """Return white noise with random clips of distinct classes at random times, and the table of those events."""
    rng = np.random.default_rng(seed)
    samples = rng.standard_normal(SOUNDSCAPE_SECONDS * SAMPLE_RATE, "float32") * 10 ** (noise_dbfs / 20)
    slot_seconds = SOUNDSCAPE_SECONDS / SOUNDSCAPE_EVENT_COUNT
    events = []
    for slot, class_index in enumerate(rng.choice(len(clips.classes), SOUNDSCAPE_EVENT_COUNT, replace=False)):
        row = rng.choice(np.flatnonzero(clips.targets[:, class_index]))
        waveform, sample_rate = soundfile.read(clips.clips[row].file.path, dtype="float32")
        assert sample_rate == SAMPLE_RATE
        onset = slot * slot_seconds + rng.uniform(0, slot_seconds - ESC50_CLIP_SECONDS)
        samples[round(onset * SAMPLE_RATE) :][: len(waveform)] += waveform
        events.append((clips.ids[row], onset, onset + len(waveform) / SAMPLE_RATE, clips.classes[class_index]))
    return samples, pd.DataFrame(events, columns=["clip", "onset", "offset", "label"])


def score_detections(true_events, events):
    """Return the number of events that a detection of their class overlaps, and all other detected seconds."""
    pairs = true_events.merge(events, on="label", suffixes=("_true", ""))
    overlaps = np.minimum(pairs.offset, pairs.offset_true) - np.maximum(pairs.onset, pairs.onset_true)
    false_seconds = (events.offset - events.onset).sum() - overlaps.clip(lower=0).sum()
    return pairs[overlaps > 0].label.nunique(), false_seconds


def measure_soundscape():
    """Detect held-out clips in ten minutes of noise. `clips_correct` counts those whose top class is right alone."""
    clips, model = prepare_esc50()
    rows = []
    trials = [(FAINT_NOISE_DBFS, seed) for seed in SOUNDSCAPE_SEEDS] + [(AUDIBLE_NOISE_DBFS, SOUNDSCAPE_SEEDS[0])]
    for noise_dbfs, seed in trials:
        samples, true_events = create_soundscape(clips, seed, noise_dbfs)
        # The default thresholds have seen these clips' labels, so they are fitted again without them.
        truth, scores = (table.drop(true_events["clip"]).to_numpy() for table in (model.oof_truth, model.oof))
        thresholds = dict(zip(model.classes, fit_clip_thresholds(truth, scores), strict=True))
        events = kk.detect_events(model, (samples, SAMPLE_RATE), thresholds=thresholds)
        top_labels = model.oof.loc[true_events["clip"]].idxmax(axis=1).to_numpy()
        rows.append((noise_dbfs, seed, (top_labels == true_events.label).sum(), *score_detections(true_events, events)))
    table = pd.DataFrame(rows, columns=["noise_dbfs", "seed", "clips_correct", "found", "false_seconds"])
    print(table.round(1).to_string(index=False))
    print(table.drop(columns="seed").groupby("noise_dbfs").mean().round(1))


def create_excerpts(data):
    """Return the clips of `data` in the form in which `train` passes them to `fit_event_settings`."""
    excerpts = []
    for clip_id, clip, targets in zip(data.ids, data.clips, data.targets, strict=True):
        events = data.events[data.events.id == clip_id]
        excerpt = AnnotatedExcerpt(
            clip=clip,
            duration=soundfile.info(clip.file.path).duration,
            fold=NIPS4B_FOLD,
            onsets=events.onset.to_numpy(),
            offsets=events.offset.to_numpy(),
            class_indices=pd.Index(data.classes).get_indexer(events.label),
            is_known=(targets == 0) | np.isin(data.classes, events.label),
        )
        excerpts.append(excerpt)
    return excerpts


def measure_settings():
    """Compare fitted settings with a threshold of 0.5 on NIPS4B. Each half of a fold uses the other half's settings."""
    directory = BENCHMARK_DATA_DIRECTORY / "nips4b"
    data = kk.read_dataset(directory / "labels.csv", events=directory / "events.csv")
    model = prepare_model("nips4b-events", data, only_folds=NIPS4B_FOLD)
    held_out = data[data.folds == NIPS4B_FOLD]
    detections = {"0.5": [kk.detect_events(replace(model, attachments={}), held_out, thresholds=0.5)], "fitted": []}
    fit_seconds = 0.0
    for half in (0, 1):
        start_time = time.process_time()
        settings = fit_event_settings(model, create_excerpts(held_out[half::2]), CPU, NO_DEADLINE)
        fit_seconds += time.process_time() - start_time
        with create_temporary_directory() as copy_directory:
            copy = kk.load(shutil.copytree(model.path, Path(copy_directory, "model")))
            detections["fitted"].append(kk.detect_events(save_event_settings(copy, settings), held_out[1 - half :: 2]))
    for name, tables in detections.items():
        events = pd.concat(tables)
        segment_f1 = kk.metrics.segment_f1(held_out.events, events, segment_seconds=0.2)
        print(f"{name}: segment F1 {segment_f1:.3f}, event F1 {kk.metrics.event_f1(held_out.events, events):.3f}")
    print(f"Fitting on {len(held_out)} clips took {fit_seconds:.1f} s.")


def write_noise(path, seconds, sample_rate):
    """Write faint noise with one loud second in every minute, without holding it in memory."""
    rng = np.random.default_rng(0)
    with soundfile.SoundFile(path, "w", samplerate=sample_rate, channels=1) as file:
        for offset in range(0, seconds, 60):
            samples = rng.standard_normal(min(60, seconds - offset) * sample_rate, "float32") * 1e-3
            samples[:sample_rate] *= 100
            file.write(samples)
    return path


def compare_with_predict(model, seconds):
    """Print the time and the peak memory of `predict` and `detect_events`, each in a new process."""
    sample_rate = model.members[0].recipe.sample_rate
    with create_temporary_directory() as directory:
        audio = write_noise(Path(directory, "long.wav"), seconds, sample_rate)
        warm_up_audio = write_noise(Path(directory, "short.wav"), 5, sample_rate)
        (predict_seconds, predict_megabytes), (detect_seconds, detect_megabytes) = (
            json.loads(run_python("-c", MEASURE_SCRIPT, name, model.path, audio, warm_up_audio))
            for name in ("predict", "detect_events")
        )
    print(
        f"{seconds / SECONDS_PER_HOUR:g} h: predict {predict_seconds:.1f} s, {predict_megabytes:.0f} MB; "
        f"detect_events {detect_seconds:.1f} s, {detect_megabytes:.0f} MB; ratio {detect_seconds / predict_seconds:.2f}"
    )


def measure_scaling():
    """One hour against ten, with a tiny network at 8 kHz."""
    directory = WORK_DIRECTORY / "events-demo"
    if not directory.exists():
        write_competition(directory, n_train=48, n_test=2)
    data = kk.read_dataset(directory / "train.csv")
    keywords = {"backbone": "test_resnet", "pretrained": False, "sample_rate": TINY_SAMPLE_RATE, "window_seconds": 5}
    model = prepare_model("events-tiny", data, epochs=10, folds=2, only_folds=0, **keywords)
    for hours in (1, 10):
        compare_with_predict(model, hours * SECONDS_PER_HOUR)


def measure_speed():
    """One hour with the default network at 44.1 kHz."""
    compare_with_predict(prepare_esc50()[1], SECONDS_PER_HOUR)


if __name__ == "__main__":
    experiments = {
        "soundscape": measure_soundscape,
        "settings": measure_settings,
        "scaling": measure_scaling,
        "speed": measure_speed,
    }
    for experiment in select_experiments(experiments):
        experiment()
