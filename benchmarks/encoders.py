"""Measure the probe, `embedding_teacher=` and `extract_embeddings`.

    python benchmarks/encoders.py probe TABLE --metric accuracy --encoder openai/whisper-tiny '{"source": ...}'
    python benchmarks/encoders.py teacher TABLE --encoder SOURCE [--epochs COUNT]
    python benchmarks/encoders.py speed TABLE --encoder openai/whisper-tiny
    python benchmarks/encoders.py scale
    python benchmarks/encoders.py offline --encoder SOURCE... --python PYTHON...

TABLE is a label table with a `fold` column, beside its audio. Without --cache, every feature is computed anew.
PYTHON is the interpreter of a Kaggle replica, which `benchmarks/replica.sh 3.13 build` creates.
"""

import argparse
import resource
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from offline import execute_kernel, print_difference

import kagglekit as kk
from kagglekit.cli import parse_value
from kagglekit.demo import write_competition
from kagglekit.probe import NO_COLUMN, EncoderColumns
from kagglekit.probe_fitting import ProbeSamples, fit_probe

LIBRARY_BATCH_SIZE = 8
LIBRARY_CLIP_COUNT = 16
SPEED_CLIP_COUNT = 64
SCALE_WINDOW_COUNT = 130_000
SCALE_DIMENSION_COUNT = 1536
SCALE_CLASS_COUNT = 234
SCALE_WINDOWS_PER_CLIP = 4
FOLD_COUNT = 5
OFFLINE_TRAINING_CLIP_COUNT = 36
OFFLINE_TEST_CLIP_COUNT = 12


@contextmanager
def report_time(title):
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    yield
    print(f"{title}: {time.process_time() - cpu_start:.1f} CPU s, {time.perf_counter() - wall_start:.1f} s", flush=True)


def measure_probe(options, directory):
    with report_time("probe"):
        data = kk.read_dataset(options.table)
        cache = options.cache or directory / "cache"
        model = kk.train(
            data, "probe", encoder=options.encoder, metric=options.metric, cache=cache, out=directory / "out"
        )
        print(f"{options.metric} {model.score:.4f}")


def measure_teacher(options, directory):
    """Train the first fold of the default recipe, with and without the teacher."""
    data = kk.read_dataset(options.table)
    keywords = {"metric": options.metric, "epochs": options.epochs, "only_folds": int(data.table["fold"].min())}
    for name, teacher in {"with teacher": options.encoder, "without teacher": None}.items():
        with report_time(name):
            cache = options.cache or directory / "cache"
            model = kk.train(data, embedding_teacher=teacher, cache=cache, out=directory / name, **keywords)
            print(f"{name}: {options.metric} {model.score:.4f}")


def measure_speed(options, directory):
    """Compare the CPU time per clip with that of a batched loop over the library's own classes."""
    from transformers import AutoFeatureExtractor, AutoModel

    (source,) = options.encoder
    paths = [clip.file.path for clip in kk.read_dataset(options.table).clips[:SPEED_CLIP_COUNT]]
    preprocessor = AutoFeatureExtractor.from_pretrained(source)
    encoder = AutoModel.from_pretrained(source, use_kernels=False).encoder
    rate = preprocessor.sampling_rate
    with report_time(f"transformers, {LIBRARY_CLIP_COUNT} clips, without loading"), torch.inference_mode():
        for start in range(0, LIBRARY_CLIP_COUNT, LIBRARY_BATCH_SIZE):
            batch_paths = paths[start : start + LIBRARY_BATCH_SIZE]
            waveforms = [soxr.resample(*soundfile.read(path, dtype="float32"), rate) for path in batch_paths]
            features = preprocessor(waveforms, sampling_rate=rate, return_tensors="pt").input_features
            encoder(features).last_hidden_state.mean(dim=1)
    extract_embeddings = kk.extract_embeddings
    with report_time(f"extract_embeddings, {len(paths)} clips, with loading"):
        extract_embeddings(paths, source, cache=directory / "cache")


def measure_scale(options, directory):
    """Fit one fold's head on synthetic embeddings, which are memory-mapped as the feature cache's are."""
    rng = np.random.default_rng(0)
    clip_count = SCALE_WINDOW_COUNT // SCALE_WINDOWS_PER_CLIP
    labels = rng.integers(SCALE_CLASS_COUNT, size=clip_count)
    centers = rng.standard_normal((SCALE_CLASS_COUNT, SCALE_DIMENSION_COUNT), "float32") / 4
    shape = (clip_count, SCALE_WINDOWS_PER_CLIP, SCALE_DIMENSION_COUNT)
    vectors = np.memmap(directory / "vectors", "float32", "w+", shape=shape)
    for clip, label in enumerate(labels):
        vectors[clip] = centers[label] + rng.standard_normal(shape[1:], "float32")
    training_count = clip_count * (FOLD_COUNT - 1) // FOLD_COUNT
    samples = ProbeSamples(
        read_vectors=lambda clips: torch.from_numpy(np.asarray(vectors[clips])).flatten(0, 1),
        window_counts=np.full(training_count, SCALE_WINDOWS_PER_CLIP),
        targets=np.eye(SCALE_CLASS_COUNT, dtype="float32")[labels[:training_count]],
        weights=np.ones(training_count),
        groups=np.arange(training_count),
    )
    layout = EncoderColumns([range(SCALE_DIMENSION_COUNT)], candidates=[(0,)], scores=range(0))
    with report_time(f"one fold of {FOLD_COUNT}"):
        head = fit_probe(samples, [layout], np.full((SCALE_CLASS_COUNT, 1), NO_COLUMN), seed=[0]).head
        held_out = torch.from_numpy(np.asarray(vectors[training_count:])).flatten(0, 1)
        predictions = torch.cat([head(windows).argmax(dim=1) for windows in held_out.split(1024)]).numpy()
    print(f"window accuracy {np.mean(predictions == labels[training_count:].repeat(SCALE_WINDOWS_PER_CLIP)):.3f}")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


def measure_offline(options, directory):
    """Run a bundled probe's kernel in each replica, with no package index and an empty hub cache."""
    competition_directory = directory / "input" / "competitions" / "tagging"
    write_competition(competition_directory, n_train=OFFLINE_TRAINING_CLIP_COUNT, n_test=OFFLINE_TEST_CLIP_COUNT)
    data = kk.read_dataset(competition_directory / "train.csv")
    model = kk.train(data, "probe", encoder=options.encoder, folds=2, cache=options.cache, out=directory / "model")
    dataset_directory, kernel_directory = kk.bundle(
        model, out=directory / "bundle", user="someone", competition="tagging", time_limit=3600
    )
    print("wheels:", *sorted(path.name for path in dataset_directory.glob("*.whl")))
    dataset_directory.rename(directory / "input" / "any-name")
    for python in options.python:
        submission = execute_kernel(python, kernel_directory, directory)
        print_difference(submission, model, competition_directory / "test")
        (directory / "submission.csv").unlink()


def main():
    benchmarks = {
        "probe": measure_probe,
        "teacher": measure_teacher,
        "speed": measure_speed,
        "scale": measure_scale,
        "offline": measure_offline,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("table", nargs="?")
    parser.add_argument("--encoder", nargs="+", type=parse_value)
    parser.add_argument("--metric", default="lwlrap")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--cache")
    parser.add_argument("--python", nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[options.benchmark](options, Path(directory))


if __name__ == "__main__":
    main()
