"""The generated inputs of verbs.py, in two sizes. They are written once, and later runs reuse them."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import soundfile
from common import DATA_DIRECTORY, WORK_DIRECTORY, write_sample_submission

import kagglekit as kk
from kagglekit.demo import RATE, SOUNDS, synthesize, write_competition

# A network and features that cost little, so that kagglekit's own overhead shows.
TINY_FEATURES = {"sample_rate": RATE, "n_fft": 256, "hop_length": 256, "n_mels": 24, "window_seconds": 1.0}
TINY_SETTINGS = TINY_FEATURES | {"backbone": "test_resnet", "pretrained": False, "drop_stages": 2, "epochs": 1}
# The papers' heads need the whole backbone.
FREESOUND_SETTINGS = TINY_SETTINGS | {"drop_stages": 0, "channels": "mel", "folds": 2}
SONYC_TAXONOMY = "sonyc/dcase-ust-taxonomy.yaml"
ENCODER_CLASSES = ["low", "middle", "high"]

_SEGMENTS_PER_RECORDING = 12
_SEGMENT_SECONDS = 5
_EVENTS_PER_RECORDING = 70
_EMBEDDING_WIDTH = 400
_ENCODER_GRAPH = f"""
<ir_version: 9, opset_import: ["" : 17], metadata_props: ["sample_rate" : "{RATE}"]>
encoder (float[batch, {RATE}] inputs) => (float[batch, {_EMBEDDING_WIDTH}] embedding, float[batch, 3] label) {{
    shape = Constant <value_ints = [0, -1, {_EMBEDDING_WIDTH}]> ()
    frames = Reshape(inputs, shape)
    embedding = ReduceL2 <axes = [1], keepdims = 0> (frames)
    columns = Constant <value_ints = [0, 1, 2]> ()
    label = Gather <axis = 1> (embedding, columns)
}}
"""


@dataclass(frozen=True)
class InputSize:
    """The dimensions of the inputs. `clip_count` applies to the training clips and to the test clips."""

    clip_count: int
    class_count: int
    label_row_count: int
    score_row_count: int
    event_count: int
    recording_seconds: int
    sonyc_file_count: int
    batch_size: int


SIZES = {
    "small": InputSize(
        clip_count=40,
        class_count=6,
        label_row_count=40,
        score_row_count=48,
        event_count=70,
        recording_seconds=10,
        sonyc_file_count=20,
        batch_size=4,
    ),
    # The tables have about the dimensions of BirdCLEF 2025, and the clip count is close to Freesound 2019's.
    "large": InputSize(
        clip_count=3000,
        class_count=204,
        label_row_count=28_000,
        score_row_count=8400,
        event_count=49_000,
        recording_seconds=3600,
        sonyc_file_count=2794,
        batch_size=64,
    ),
}


def prepare_inputs(size_name):
    """Return the directory with every input of one size."""
    directory = WORK_DIRECTORY / f"verbs-{size_name}"
    completion_marker = directory / "complete"
    if completion_marker.exists():
        return directory
    shutil.rmtree(directory, ignore_errors=True)
    size = SIZES[size_name]
    rng = np.random.default_rng(0)
    classes = [f"{sound}{index}" for sound in SOUNDS for index in range(size.class_count // len(SOUNDS))]
    _write_audio_competition(directory, size, classes, rng)
    _write_tables(directory, size, classes, rng)
    _write_events(directory, size, classes, rng)
    _write_sonyc(directory, size, rng)
    onnx.save(onnx.parser.parse_model(_ENCODER_GRAPH), directory / "encoder.onnx")
    data = kk.read_dataset(directory / "train.csv")
    for index, learning_rate in enumerate((0.001, 0.003)):
        settings = TINY_SETTINGS | {"lr": learning_rate, "folds": 2}
        kk.train(data, out=directory / f"model{index}", cache=directory / "cache", **settings)
    completion_marker.touch()
    return directory


def _write_audio_competition(directory, size, classes, rng):
    """Write clips of up to 1 s in the layout of Freesound 2019, and one long recording."""
    truth = write_competition(directory, n_train=size.clip_count, n_test=size.clip_count)
    table = pd.read_csv(directory / "train.csv")
    variant_count = len(classes) // len(SOUNDS)
    table["labels"] = [
        ",".join(f"{sound}{rng.integers(variant_count)}" for sound in labels.split(",")) for labels in table["labels"]
    ]
    table.to_csv(directory / "train.csv", index=False)
    write_sample_submission(directory, truth.index, classes)

    freesound_directory = directory / "freesound"
    freesound_directory.mkdir()
    table.to_csv(freesound_directory / "train_curated.csv", index=False)
    noisy_table = table.assign(fname=truth.index)
    noisy_table.to_csv(freesound_directory / "train_noisy.csv", index=False)
    (freesound_directory / "train_curated").symlink_to(directory / "train")
    (freesound_directory / "train_noisy").symlink_to(directory / "test")

    with soundfile.SoundFile(directory / "recording.wav", "w", samplerate=RATE, channels=1) as file:
        for _ in range(size.recording_seconds // _SEGMENT_SECONDS):
            file.write(synthesize([rng.choice(list(SOUNDS))], _SEGMENT_SECONDS, rng))


def _write_tables(directory, size, classes, rng):
    """Write a label table with no audio, and a score table of segments with its truth and its sample submission."""
    tables_directory = directory / "tables"
    row_ids = [
        f"soundscape{index // _SEGMENTS_PER_RECORDING}_{(index % _SEGMENTS_PER_RECORDING + 1) * _SEGMENT_SECONDS}"
        for index in range(size.score_row_count)
    ]
    write_sample_submission(tables_directory, row_ids, classes, id_column="row_id")
    scores = pd.DataFrame(rng.random((len(row_ids), len(classes))), pd.Index(row_ids, name="row_id"), classes)
    scores.to_csv(tables_directory / "scores.csv", float_format="%.9g")
    (scores * rng.random(scores.shape) > 0.5).astype(int).to_csv(tables_directory / "truth.csv")

    labels = {
        "filename": [f"XC{index}.ogg" for index in range(size.label_row_count)],
        "labels": [",".join(rng.choice(classes, 2, replace=False)) for _ in range(size.label_row_count)],
        "rating": rng.integers(6, size=size.label_row_count),
    }
    pd.DataFrame(labels).to_csv(tables_directory / "labels.csv", index=False)


def _write_events(directory, size, classes, rng):
    onsets = rng.uniform(0, 55, size.event_count)
    events = pd.DataFrame(
        {
            "file": [f"soundscape{index // _EVENTS_PER_RECORDING}.ogg" for index in range(size.event_count)],
            "onset": onsets,
            "offset": onsets + rng.uniform(0.5, 3, size.event_count),
            "label": rng.choice(classes, size.event_count),
        }
    )
    kk.write_events(events, directory / "tables" / "annotations.csv")
    delays = rng.uniform(0, 0.4, size.event_count)
    detections = events.assign(onset=events["onset"] + delays, offset=events["offset"] + delays)
    kk.write_events(detections, directory / "tables" / "detections.csv")
    kk.write_events(detections, directory / "raven", format="raven")


def _write_sonyc(directory, size, rng):
    """Write a part of SONYC's real annotations, with generated clips as their audio and random scores."""
    sonyc_directory = directory / "sonyc"
    (sonyc_directory / "audio").mkdir(parents=True)
    shutil.copyfile(DATA_DIRECTORY / SONYC_TAXONOMY, directory / SONYC_TAXONOMY)
    annotations = pd.read_csv(DATA_DIRECTORY / "sonyc" / "annotations.csv", dtype=str)
    file_names = annotations["audio_filename"].drop_duplicates().sample(frac=1, random_state=0)[: size.sonyc_file_count]
    annotations_path = sonyc_directory / "annotations.csv"
    annotations[annotations["audio_filename"].isin(file_names)].to_csv(annotations_path, index=False)
    for file_name, clip_path in zip(file_names, sorted(Path(directory, "train").iterdir()), strict=False):
        os.link(clip_path, sonyc_directory / "audio" / file_name)

    data = kk.sonyc.read_dataset(annotations_path, directory / SONYC_TAXONOMY, level="fine", split="validate")
    scores = pd.DataFrame(rng.random(data.targets.shape), pd.Index(data.ids, name="audio_filename"), data.classes)
    scores.to_csv(sonyc_directory / "scores.csv")
    kk.sonyc.write_predictions(scores, directory / SONYC_TAXONOMY, sonyc_directory / "predictions.csv")
