"""Measure the CPU seconds of every public function and every command, on a small and a competition-sized input.

    python verbs.py functions                   # in this process, after a warm-up, beside a peer where there is one
    python verbs.py commands                    # each in a new process, including start-up
    python verbs.py functions average --profile # only the cases whose names match, with the large input's profile

The networks are tiny, so that kagglekit's own overhead shows. Set OMP_NUM_THREADS=1, because idle threads spin.
"""

import argparse
import contextlib
import cProfile
import fnmatch
import json
import logging
import os
import pstats
import resource
import shutil
import time
from functools import partial
from pathlib import Path

from common import run_python
from verbs_functions import OUTPUT_PATH, SEARCH_TIME_LIMIT_SECONDS, TUNE_SPACE, create_cases
from verbs_inputs import (
    ENCODER_CLASSES,
    FREESOUND_SETTINGS,
    SIZES,
    SONYC_TAXONOMY,
    TINY_FEATURES,
    TINY_SETTINGS,
    prepare_inputs,
)

import kagglekit as kk
from kagglekit._messages import logger
from kagglekit.cli_verbs import COMMANDS

OUTPUT_DIRECTORY = Path(OUTPUT_PATH).parent
# A shorter call is repeated, and its fastest time counts.
MIN_MEASURED_SECONDS = 0.3
MAX_REPETITION_COUNT = 5
PROFILE_LINE_COUNT = 30


def format_json(value):
    """Return `value` as JSON that is one word of a command line."""
    return json.dumps(value, separators=(",", ":"))


def format_options(keywords):
    return " ".join(f"--{name} {value}" for name, value in keywords.items())


OUT = f"--out {OUTPUT_PATH}"
FEATURE_OPTIONS = format_options(TINY_FEATURES)
TRAIN_OPTIONS = f"{OUT} {format_options(TINY_SETTINGS)}"
SEARCH_OPTIONS = f"--time-limit {SEARCH_TIME_LIMIT_SECONDS} --pretrained false --folds 2"
ENCODER_JSON = format_json({"source": "encoder.onnx", "class_names": ENCODER_CLASSES})
COMMAND_ARGUMENTS = {
    "--help": "",
    "folds": f"train.csv {OUT}",
    "inspect-dataset": f"train.csv {OUT}",
    "score": "tables/truth.csv tables/scores.csv",
    "score-events": "tables/annotations.csv tables/detections.csv",
    "average": f"tables/scores.csv tables/scores.csv {OUT}",
    "write-submission": f"tables/scores.csv tables {OUT}",
    "sonyc-write": f"sonyc/scores.csv {SONYC_TAXONOMY} {OUT}",
    "sonyc-evaluate": f"sonyc/predictions.csv sonyc/annotations.csv {SONYC_TAXONOMY}",
    "info": "model0",
    "blend": f"model0 model1 --weights fit {OUT}",
    "audit": f"model0 train.csv {OUT}",
    "bundle": f"model0 --user your-username --competition birdclef-2026 {OUT}",
    "evaluate-model": "model0 train.csv",
    "compare-models": "model0 model1",
    "write-report": f"model0 model1 {OUT}.html",
    "extract": f"test {OUT} {FEATURE_OPTIONS}",
    "extract-embeddings": f"test --encoder encoder.onnx {OUT}",
    "adopt-encoder": f"--encoder {ENCODER_JSON} --classes {' '.join(ENCODER_CLASSES)} {OUT}",
    "predict": f"model0 test {OUT}",
    "detect-events": f"model0 recording.wav {OUT}",
    "submit": f"model0 . {OUT}",
    "fit-postprocessing": f"model0 train.csv {OUT}",
    "optimize": f"model0 train.csv {OUT}",
    "train": f"train.csv {TRAIN_OPTIONS} --folds 2",
    "distill": f"model0 train.csv {TRAIN_OPTIONS}",
    "tune": f"train.csv {TRAIN_OPTIONS} --folds 2 --particles 2 --iterations 1 --space {format_json(TUNE_SPACE)}",
    "search-ensemble": f"train.csv {OUT} {FEATURE_OPTIONS} {SEARCH_OPTIONS}",
    "freesound": f"freesound {OUT} {format_options(FREESOUND_SETTINGS)}",
    "sonyc-train": f"sonyc/annotations.csv {SONYC_TAXONOMY} sonyc/audio --recipe default {TRAIN_OPTIONS}",
    "demo": OUT,
}


def check_coverage(case_names):
    """Raise AssertionError if a command, a public function or a public module with functions has no case."""
    covered_names = {name.partition(":")[0].partition(".")[0] for name in case_names} | {"limits"}
    missing_names = (set(kk.__all__) - covered_names) | (COMMANDS.keys() - COMMAND_ARGUMENTS.keys())
    assert not missing_names, f"There is no case for {sorted(missing_names)}."


def get_cpu_seconds():
    """Return the CPU time of this process and of its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def time_call(call, directory):
    """Return the CPU seconds of one call in `directory`, with no earlier output and an empty feature cache."""
    with contextlib.chdir(directory):
        shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
        OUTPUT_DIRECTORY.mkdir()
        os.environ["KAGGLEKIT_CACHE"] = str(OUTPUT_DIRECTORY.resolve() / "cache")
        start_seconds = get_cpu_seconds()
        call()
        return get_cpu_seconds() - start_seconds


def time_repeatedly(call, directory):
    durations = [time_call(call, directory)]
    while sum(durations) < MIN_MEASURED_SECONDS and len(durations) < MAX_REPETITION_COUNT:
        durations.append(time_call(call, directory))
    return min(durations)


def select_names(names, patterns):
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def print_row(*cells):
    print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else cell for cell in cells) + " |", flush=True)


def print_profile(call, directory):
    with cProfile.Profile() as profile:
        time_call(call, directory)
    pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(PROFILE_LINE_COUNT)


def measure_functions(directories, patterns, prints_profile):
    cases = {}
    for size_name, directory in directories.items():
        with contextlib.chdir(directory):
            cases[size_name] = create_cases(SIZES[size_name])
    check_coverage(cases["small"])
    print_row("function", *directories, "peer", *directories)
    for name in select_names(cases["small"], patterns):
        small_case = cases["small"][name]
        for call in filter(None, (small_case.call, small_case.peer_call)):
            if name != "search_ensemble":  # Its time limit, and not its imports, sets its duration.
                time_call(call, directories["small"])
        cells = [time_repeatedly(cases[size][name].call, directories[size]) for size in directories]
        if small_case.peer_call:
            cells.append(small_case.peer_name)
            cells += [time_repeatedly(cases[size][name].peer_call, directories[size]) for size in directories]
        print_row(name, *cells)
        if prints_profile:
            size_name = list(directories)[-1]
            print_profile(cases[size_name][name].call, directories[size_name])


def measure_commands(directories, patterns):
    print_row("command", *directories)
    for module_name in ("kagglekit", "pandas", "torch"):
        call = partial(run_python, "-c", f"import {module_name}")
        print_row(f"import {module_name}", time_call(call, directories["small"]))
    for name in select_names(COMMAND_ARGUMENTS, patterns):
        call = partial(run_python, "-m", "kagglekit", name, *COMMAND_ARGUMENTS[name].split())
        size_names = ["small"] if name in ("--help", "demo") else directories
        print_row(name, *[time_call(call, directories[size_name]) for size_name in size_names])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["functions", "commands"])
    parser.add_argument("patterns", nargs="*", default=["*"], help="Names of cases, which may contain wildcards.")
    parser.add_argument("--small-only", action="store_true", help="Skip the competition-sized input.")
    parser.add_argument("--profile", action="store_true", help="Print each function's profile.")
    arguments = parser.parse_args()

    logger.setLevel(logging.ERROR)
    directories = {name: prepare_inputs(name) for name in (["small"] if arguments.small_only else SIZES)}
    if arguments.kind == "functions":
        measure_functions(directories, arguments.patterns, arguments.profile)
    else:
        measure_commands(directories, arguments.patterns)


if __name__ == "__main__":
    main()
