"""Measure `search_ensemble`: its scores, its two time limits, and its score on shuffled labels.

    python benchmarks/search.py esc50 DIRECTORY --minutes 60 [--encoder SOURCE ...]
    python benchmarks/search.py esc50 DIRECTORY --minutes 5 [--encoder SOURCE ...]
    python benchmarks/search.py nips4b DIRECTORY --minutes 60 [--encoder SOURCE ...]
    python benchmarks/search.py limits DIRECTORY --minutes 2 [--clips COUNT] [--runs 10]
    python benchmarks/search.py shuffled DIRECTORY --minutes 2 [--clips COUNT] [--runs 3]

DIRECTORY holds `labels.csv` with a `fold` column, `audio/` and, for NIPS4B, `unlabelled/`. A SOURCE is a hub name, or a
JSON object with the keywords of `Encoder`. Without --encoder the search uses "auto". Unless --cache is passed, every
search starts with an empty feature cache. --keywords is a JSON object with other keywords of the search.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import kagglekit as kk
from kagglekit.audio_segments import sample_evenly
from kagglekit.cli import parse_value

# The limits of the runs lie between these multiples of --minutes, and of the time that a first search's model needs.
TIME_LIMIT_FACTORS = (0.3, 1.0)
INFERENCE_LIMIT_FACTORS = (0.5, 2.0)
PERMUTATION_COUNT = 500


def read_data(options):
    data = kk.read_dataset(options.directory / "labels.csv", options.directory / "audio")
    return data[sample_evenly(range(len(data)), options.clips)] if options.clips else data


def run_search(options, data, directory, **keywords):
    """Return the model of a new search in `directory`, and the seconds that the call took."""
    search_ensemble = kk.search_ensemble  # This imports torch, which is not part of the call.
    defaults = {
        "time_limit": 60 * options.minutes,
        "encoders": options.encoder or "auto",
        "cache": options.cache or directory / "cache",
    }
    start_time = time.perf_counter()
    model = search_ensemble(data, out=directory / "model", **defaults | keywords | options.keywords)
    return model, time.perf_counter() - start_time


def measure_prediction_seconds(model, data):
    start_time = time.perf_counter()
    kk.predict(model.path, data)
    return time.perf_counter() - start_time


def measure_esc50(options, directory):
    model, seconds = run_search(options, read_data(options), directory, metric="accuracy")
    print(model.leaderboard.to_string())
    print(f"accuracy {model.score:.4f} in {seconds:.0f} s, {time.process_time():.0f} CPU s")


def measure_nips4b(options, directory):
    model, seconds = run_search(options, read_data(options), directory, unlabelled=options.directory / "unlabelled")
    pooled_auc = kk.metrics.macro_auc(model.oof_truth.to_numpy().ravel(), model.oof.to_numpy().ravel())
    print(model.leaderboard.to_string())
    print(f"lwlrap {model.score:.4f}, pooled AUC {pooled_auc:.4f} in {seconds:.0f} s, {time.process_time():.0f} CPU s")


def measure_limits(options, directory):
    """Draw both limits at random, and time the search and then `predict` on the same audio."""
    data = read_data(options)
    reference_model, _ = run_search(options, data, directory / "reference")
    reference_seconds = measure_prediction_seconds(reference_model, data)
    rng = np.random.default_rng(0)
    training_overrun_count = inference_overrun_count = model_count = 0
    for run_index in range(options.runs or 10):
        time_limit = 60 * options.minutes * rng.uniform(*TIME_LIMIT_FACTORS)
        inference_limit = reference_seconds * rng.uniform(*INFERENCE_LIMIT_FACTORS)
        start_time = time.perf_counter()
        try:
            model, seconds = run_search(
                options, data, directory / str(run_index), time_limit=time_limit, inference_time_limit=inference_limit
            )
        except (TimeoutError, ValueError) as error:
            seconds = time.perf_counter() - start_time
            result = f"no model ({error})"
        else:
            inference_seconds = measure_prediction_seconds(model, data)
            inference_overrun_count += inference_seconds > inference_limit
            model_count += 1
            result = f"inference {inference_seconds:.1f} of {inference_limit:.1f} s; {model!r}"
        training_overrun_count += seconds > time_limit
        print(f"run {run_index}: search {seconds:.1f} of {time_limit:.1f} s; {result}", flush=True)
    print(f"time_limit exceeded {training_overrun_count} times")
    print(f"inference_time_limit exceeded by {inference_overrun_count} of {model_count} models")


def shuffle_within_folds(targets, folds, rng):
    """Permute the rows of each fold, which keeps every fold's class frequencies.

    A class that is frequent in one fold is rare in the others, so any model scores under a shuffle across folds.
    """
    shuffled = targets.copy()
    for fold in np.unique(folds):
        shuffled[folds == fold] = rng.permutation(targets[folds == fold])
    return shuffled


def measure_shuffled(options, directory):
    """Compare `.score` with its distribution when the same predictions are paired with other clips' labels."""
    data = read_data(options)
    for run_index in range(options.runs or 3):
        rng = np.random.default_rng(run_index)
        shuffled = replace(data, targets=shuffle_within_folds(data.targets, data.folds, rng), events=None)
        model, _ = run_search(options, shuffled, directory / str(run_index))
        metric = kk.metrics.resolve_metric(model.metric)
        truth = model.oof_truth.to_numpy()
        folds = model.oof_folds["fold"].to_numpy()
        scores = model.oof.to_numpy()
        chance_scores = [metric(shuffle_within_folds(truth, folds, rng), scores) for _ in range(PERMUTATION_COUNT)]
        chance = np.mean(chance_scores)
        standard_error = np.std(chance_scores)
        print(
            f"run {run_index}: {metric.name} {model.score:.4f}, chance {chance:.4f} +- {standard_error:.4f}, "
            f"{(model.score - chance) / standard_error:+.2f} standard errors, "
            f"{model.leaderboard['score'].count()} candidates",
            flush=True,
        )


def main():
    benchmarks = {
        "esc50": measure_esc50,
        "nips4b": measure_nips4b,
        "limits": measure_limits,
        "shuffled": measure_shuffled,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--encoder", nargs="+", type=parse_value)
    parser.add_argument("--clips", type=int, help="use only this many clips, evenly spaced")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--cache")
    parser.add_argument("--keywords", type=json.loads, default={})
    parser.add_argument("--out", type=Path, help="keep the searches here, where they resume")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[options.benchmark](options, options.out or Path(directory))


if __name__ == "__main__":
    main()
