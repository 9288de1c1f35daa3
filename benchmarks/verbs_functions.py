"""The calls of public functions that verbs.py times, and the calls of other libraries that do the same job."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import librosa
import numpy as np
import pandas as pd
import sklearn.metrics
import soundfile
import torch
from sklearn.model_selection import StratifiedKFold
from verbs_inputs import ENCODER_CLASSES, FREESOUND_SETTINGS, SONYC_TAXONOMY, TINY_FEATURES, TINY_SETTINGS

import kagglekit as kk

# Relative to the directory of the inputs. verbs.py deletes it after each call.
OUTPUT_PATH = "output/result"
SEARCH_TIME_LIMIT_SECONDS = 60
TUNE_SPACE = {"lr": [0.001, 0.01]}

_FEATURE_SHAPE = (1, 128, 500)
_SMOOTHING_WEIGHTS = (0.15, 0.7, 0.15)


@dataclass(frozen=True)
class Case:
    """A call to time. `peer_call` does the same job with the library `peer_name`, without validating its input."""

    call: Callable[[], object]
    peer_name: str = ""
    peer_call: Callable[[], object] | None = None


def create_cases(size):
    """Return the cases by name, for the inputs in the working directory."""
    data = kk.read_dataset("train.csv")
    return (
        _create_table_cases()
        | _create_metric_cases()
        | _create_audio_cases(data)
        | _create_training_cases(data)
        | _create_model_cases(data)
        | _create_plot_cases(data)
        | _create_tensor_cases(size)
    )


def _read_labels_with_pandas():
    return pd.read_csv("tables/labels.csv")["labels"].str.get_dummies(",")


def _read_raven_with_pandas():
    return pd.concat(pd.read_csv(path, sep="\t") for path in Path("raven").iterdir())


def _average_with_pandas(paths):
    return np.exp(sum(np.log(pd.read_csv(path, index_col=0)) for path in paths) / len(paths))


def _smooth_with_pandas(scores):
    groups = scores.groupby(scores.index.str.rpartition("_").get_level_values(0))
    previous_weight, weight, next_weight = _SMOOTHING_WEIGHTS
    neighbours = previous_weight * groups.shift(1).fillna(scores) + next_weight * groups.shift(-1).fillna(scores)
    return weight * scores + neighbours


def _write_submission_with_pandas(scores):
    sample = pd.read_csv("tables/sample_submission.csv", index_col=0)
    scores.loc[sample.index, sample.columns].to_csv(OUTPUT_PATH)


def _write_raven_with_pandas(events):
    for file_name, rows in events.groupby("file"):
        rows.to_csv(f"{OUTPUT_PATH}-{file_name}.txt", sep="\t", float_format="%.6f")


def _create_table_cases():
    labels = kk.read_dataset("tables/labels.csv")
    halves = [labels[: len(labels) // 2], labels[len(labels) // 2 :]]
    scores = pd.read_csv("tables/scores.csv", index_col=0)
    events = pd.read_csv("tables/detections.csv")
    score_paths = ["tables/scores.csv"] * 2
    splitter = StratifiedKFold(2, shuffle=True, random_state=0)
    sonyc_scores = pd.read_csv("sonyc/scores.csv", index_col=0)
    return {
        "read_dataset": Case(partial(kk.read_dataset, "tables/labels.csv"), "pandas", _read_labels_with_pandas),
        "read_dataset:audio": Case(partial(kk.read_dataset, "train.csv")),
        "read_dataset:columns": Case(
            partial(kk.read_dataset, "tables/truth.csv"), "pandas", partial(pd.read_csv, "tables/truth.csv")
        ),
        "read_dataset:events": Case(
            partial(kk.read_dataset, "tables/annotations.csv"), "pandas", partial(pd.read_csv, "tables/annotations.csv")
        ),
        "read_dataset:raven": Case(partial(kk.read_dataset, "raven"), "pandas", _read_raven_with_pandas),
        "Dataset": Case(partial(labels.select, classes=labels.classes[::2])),
        "concat": Case(partial(kk.concat, halves)),
        "make_folds": Case(
            partial(kk.make_folds, labels.targets, 2),
            "scikit-learn, one label per row",
            lambda: list(splitter.split(labels.targets, labels.targets.argmax(axis=1))),
        ),
        "average": Case(partial(kk.average, score_paths), "pandas", partial(_average_with_pandas, score_paths)),
        "smooth": Case(partial(kk.smooth, scores), "pandas", partial(_smooth_with_pandas, scores)),
        "write_submission": Case(
            partial(kk.write_submission, scores, "tables", out=OUTPUT_PATH),
            "pandas",
            partial(_write_submission_with_pandas, scores),
        ),
        "write_events": Case(
            partial(kk.write_events, events, OUTPUT_PATH),
            "pandas",
            partial(events.to_csv, OUTPUT_PATH, float_format="%.6f"),
        ),
        "write_events:raven": Case(
            partial(kk.write_events, events, OUTPUT_PATH, format="raven"),
            "pandas",
            partial(_write_raven_with_pandas, events),
        ),
        "sonyc.read_dataset": Case(partial(kk.sonyc.read_dataset, "sonyc/annotations.csv", SONYC_TAXONOMY)),
        "sonyc.write_predictions": Case(partial(kk.sonyc.write_predictions, sonyc_scores, SONYC_TAXONOMY, OUTPUT_PATH)),
        "sonyc.evaluate": Case(
            partial(kk.sonyc.evaluate, "sonyc/predictions.csv", "sonyc/annotations.csv", SONYC_TAXONOMY)
        ),
        "get_recipe": Case(partial(kk.get_recipe, "plain", epochs=3)),
        "Recipe": Case(partial(kk.Recipe, epochs=3)),
        "Encoder": Case(partial(kk.Encoder, "encoder.onnx")),
        "SubmissionLayout": Case(partial(kk.SubmissionLayout, "top_k", top_k=3)),
    }


def _create_metric_cases():
    truth = pd.read_csv("tables/truth.csv", index_col=0).to_numpy()
    scores = pd.read_csv("tables/scores.csv", index_col=0).to_numpy()
    peers = {
        "lwlrap": partial(sklearn.metrics.label_ranking_average_precision_score, sample_weight=truth.sum(axis=1)),
        "lrap": sklearn.metrics.label_ranking_average_precision_score,
        "auprc": partial(sklearn.metrics.average_precision_score, average="micro"),
        "macro_auc": sklearn.metrics.roc_auc_score,
        "padded_cmap": sklearn.metrics.average_precision_score,
        "f1": lambda truth, scores: sklearn.metrics.f1_score(truth, scores >= 0.5, average="samples", zero_division=1),
    }
    cases = {}
    for name, peer in peers.items():
        call = partial(getattr(kk.metrics, name), truth, scores)
        cases[f"metrics.{name}"] = Case(call, "scikit-learn", partial(peer, truth, scores))
    for name in ("accuracy", "map_at_k", "per_class"):
        cases[f"metrics.{name}"] = Case(partial(getattr(kk.metrics, name), truth, scores))
    true_events = pd.read_csv("tables/annotations.csv")
    events = pd.read_csv("tables/detections.csv")
    for name in ("segment_f1", "event_f1"):
        cases[f"metrics.{name}"] = Case(partial(getattr(kk.metrics, name), true_events, events))
    return cases


def _decode_with_soundfile(directory):
    return [soundfile.read(entry.path, dtype="float32")[0] for entry in os.scandir(directory)]


def _extract_with_librosa():
    settings = {name: TINY_FEATURES[name] for name in ("n_fft", "hop_length", "n_mels")}
    for waveform in _decode_with_soundfile("test"):
        librosa.power_to_db(librosa.feature.melspectrogram(y=waveform, sr=TINY_FEATURES["sample_rate"], **settings))


def _compute_mean_amplitude(waveforms):
    return np.abs(waveforms).mean(axis=1, keepdims=True)


def _create_audio_cases(data):
    extra = kk.Extra(_compute_mean_amplitude, TINY_FEATURES["sample_rate"], ["loud"])
    decoding_peer = {"peer_name": "soundfile, decoding only", "peer_call": partial(_decode_with_soundfile, "test")}
    return {
        "extract": Case(partial(kk.extract, "test", **TINY_FEATURES), "librosa", _extract_with_librosa),
        "extract_embeddings": Case(partial(kk.extract_embeddings, "test", "encoder.onnx"), **decoding_peer),
        "inspect_dataset": Case(partial(kk.inspect_dataset, data), **decoding_peer),
        "write_report:dataset": Case(partial(kk.write_report, data, f"{OUTPUT_PATH}.html")),
        "predict": Case(partial(kk.predict, "model0", "test"), **decoding_peer),
        "predict:segments": Case(partial(kk.predict, "model0", "recording.wav", segment_seconds=5)),
        "frame_scores": Case(partial(kk.frame_scores, "model0", "recording.wav")),
        "detect_events": Case(partial(kk.detect_events, "model0", "recording.wav")),
        "Extra": Case(partial(kk.detect_events, extra, "recording.wav")),
        "submit": Case(partial(kk.submit, "model0", ".", out=OUTPUT_PATH)),
    }


def _create_training_cases(data):
    settings = TINY_SETTINGS | {"out": OUTPUT_PATH, "folds": 2}
    search_settings = TINY_FEATURES | {"out": OUTPUT_PATH, "folds": 2, "pretrained": False}
    return {
        "train": Case(partial(kk.train, data, **settings)),
        "train:probe": Case(partial(kk.train, data, "probe", encoder="encoder.onnx", out=OUTPUT_PATH, folds=2)),
        "distill": Case(partial(kk.distill, "model0", data, out=OUTPUT_PATH, **TINY_SETTINGS)),
        "tune": Case(partial(kk.tune, data, space=TUNE_SPACE, particles=2, iterations=1, **settings)),
        "train_freesound": Case(partial(kk.train_freesound, "freesound", out=OUTPUT_PATH, **FREESOUND_SETTINGS)),
        "search_ensemble": Case(
            partial(
                kk.search_ensemble,
                data,
                time_limit=SEARCH_TIME_LIMIT_SECONDS,
                **search_settings,
            )
        ),
    }


def _create_model_cases(data):
    models = ["model0", "model1"]
    recipe = kk.load("model0").members[0].recipe
    network = kk.models.create(recipe, len(data.classes))
    encoder = kk.Encoder("encoder.onnx", class_names=ENCODER_CLASSES)
    return {
        "load": Case(partial(kk.load, "model0")),
        "Ensemble": Case(lambda: kk.load("model0").oof),
        "adopt": Case(partial(kk.adopt, [network], recipe, data.classes, out=OUTPUT_PATH)),
        "adopt_encoder": Case(partial(kk.adopt_encoder, encoder, ENCODER_CLASSES, out=OUTPUT_PATH)),
        "blend": Case(partial(kk.blend, models, out=OUTPUT_PATH)),
        "blend:fit": Case(partial(kk.blend, models, out=OUTPUT_PATH, weights="fit")),
        "fit_postprocessing": Case(partial(kk.fit_postprocessing, "model0", data, out=OUTPUT_PATH)),
        "optimize": Case(partial(kk.optimize, "model0", data, out=OUTPUT_PATH)),
        "bundle": Case(
            partial(kk.bundle, "model0", out=OUTPUT_PATH, user="your-username", competition="birdclef-2026")
        ),
        "audit": Case(partial(kk.audit, "model0", data)),
        "evaluate_model": Case(partial(kk.evaluate_model, "model0", data)),
        "compare_models": Case(partial(kk.compare_models, models)),
        "write_report": Case(partial(kk.write_report, models, f"{OUTPUT_PATH}.html")),
    }


def _render_plot(plot, *arguments):
    plot(*arguments).savefig(io.BytesIO(), format="png")


def _create_plot_cases(data):
    events = pd.read_csv("tables/detections.csv").assign(file="recording.wav")
    arguments_by_plot = {
        "batch": (data, kk.Recipe(**TINY_SETTINGS)),
        "cooccurrence": (data,),
        "history": ("model0",),
        "class_scores": ("model0",),
        "confusion": ("model0",),
        "precision_recall": ("model0",),
        "clip": ("model0", "recording.wav"),
        "events": ("recording.wav", events),
    }
    return {
        f"plots.{name}": Case(partial(_render_plot, getattr(kk.plots, name), *arguments))
        for name, arguments in arguments_by_plot.items()
    }


def _create_tensor_cases(size):
    """Return the functions for a user's own training loop, on one batch."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn((size.batch_size, *_FEATURE_SHAPE), generator=generator)
    logits = torch.randn((size.batch_size, size.class_count), generator=generator)
    targets = (torch.randn(logits.shape, generator=generator) > 1).float()
    batch = (features, targets, torch.ones_like(targets))
    recipe = kk.load("model0").members[0].recipe
    network = kk.models.create(recipe, size.class_count)
    windows = torch.randn((size.batch_size, *recipe.input_shape), generator=generator)
    waveforms = torch.randn((size.batch_size, recipe.sample_rate), generator=generator)
    laplacian = kk.losses.graph_laplacian(targets)
    calls = {
        "augment.stretch": partial(kk.augment.stretch, features, width=400, time=0.2, frequency=0.1),
        "augment.equalize": partial(kk.augment.equalize, features, spread=6.0),
        "augment.gain": partial(kk.augment.gain, features, spread=6.0),
        "augment.overlay": partial(kk.augment.overlay, batch, batch, share=0.5),
        "augment.mixup": partial(kk.augment.mixup, features, targets),
        "augment.spec_augment": partial(kk.augment.spec_augment, features),
        "features.FrontEnd": partial(kk.features.FrontEnd(recipe), waveforms),
        "ict.ramp": partial(kk.ict.ramp, 0.1),
        "ict.consistency": partial(kk.ict.consistency, network, kk.ict.Teacher(network, total_steps=1000), windows),
        "losses.graph_laplacian": partial(kk.losses.graph_laplacian, targets),
        "losses.laplacian_term": partial(kk.losses.laplacian_term, logits, laplacian),
        "losses.dense_l2": partial(kk.losses.dense_l2, network),
        "models.create": partial(kk.models.create, recipe, size.class_count),
        "windows.tile": partial(kk.windows.tile, features.numpy(), width=100),
        "windows.normalize": partial(kk.windows.normalize, windows, recipe),
    }
    for name in ("bce", "focal", "asymmetric", "ranking", "softmax_bce"):
        calls[f"losses.{name}"] = partial(getattr(kk.losses, name), logits, targets)
    return {name: Case(call) for name, call in calls.items()}
