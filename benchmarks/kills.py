"""Send SIGKILL at random times during caching, training and submitting, and make a write fail in each phase.

Usage: python benchmarks/kills.py [KILL_COUNT]

Each interrupted run is resumed, and its submission is compared with that of an uninterrupted run. A limit on the file
size simulates a full disk: in both cases a write fails partway.
"""

import multiprocessing
import os
import resource
import shutil
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from common import create_temporary_directory

import kagglekit as kk
from kagglekit.demo import SOUNDS, write_competition

TRAIN_SETTINGS = {"backbone": "test_resnet", "pretrained": False, "epochs": 4, "folds": 2, "rounds": 2, "n_mels": 24}
TRAIN_CLIP_COUNT = 60
TEST_CLIP_COUNT = 600
DEFAULT_KILL_COUNT = 50
FILE_SIZE_LIMIT_BYTES = 20_000
POLL_INTERVAL_SECONDS = 0.002
KILLS_PER_PHASE = {"caching": 2, "training": 4, "submitting": 4}
# The files whose modification shows that a phase has started to write.
OUTPUT_PATTERNS = {"caching": "cache/*.i16", "training": "model/unfinished-fold*", "submitting": "submission.csv"}
PRELOADED_MODULES = ["kagglekit.training", "kagglekit.submission_scheduler", "timm", "librosa.filters"]

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")


def run_phase(phase, directory, file_size_limit):
    """Train or submit in `directory`. This is the target of a child process."""
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    # Frequent checkpoints make kills occur during their writes. There is no public setting for the interval.
    frequent_checkpoints = mock.patch.multiple(
        "kagglekit.train_fold", _MIN_CHECKPOINT_INTERVAL_SECONDS=0, _MAX_CHECKPOINT_TIME_SHARE=0.5
    )
    competition_directory = directory.parent / "input"
    with open(os.devnull, "w") as devnull, redirect_stdout(devnull), redirect_stderr(devnull), frequent_checkpoints:
        data = kk.read_dataset(competition_directory / "train.csv")
        noisy = kk.read_dataset(competition_directory / "noisy.csv", competition_directory / "test")
        try:
            if phase == "submitting":
                kk.submit(
                    directory / "model", competition_directory, out=directory / "submission.csv", precision="fp32"
                )
            else:
                kk.train(data, out=directory / "model", cache=directory / "cache", noisy=noisy, **TRAIN_SETTINGS)
        except Exception:
            if file_size_limit:
                sys.exit(1)  # This failure is expected, so it needs no traceback.
            raise


def start_phase(phase, directory, file_size_limit=None):
    process = PROCESS_CONTEXT.Process(target=run_phase, args=(phase, directory, file_size_limit))
    process.start()
    return process


def complete_phase(phase, directory, file_size_limit=None):
    """Run a phase until it exits, and return its seconds. It must fail if and only if there is a file size limit."""
    start_time = time.monotonic()
    process = start_phase(phase, directory, file_size_limit)
    process.join()
    assert bool(process.exitcode) == bool(file_size_limit), (phase, file_size_limit, process.exitcode)
    return time.monotonic() - start_time


def read_valid_submission(directory):
    submission = pd.read_csv(directory / "submission.csv", index_col=0)
    assert submission.shape == (TEST_CLIP_COUNT, len(SOUNDS))
    assert np.isfinite(submission.to_numpy()).all()
    return submission


def read_modification_times(directory, pattern):
    return {(path, path.stat().st_mtime_ns) for path in directory.glob(pattern)}


def interrupt_phase(phase, directory, delay_seconds):
    """Kill a phase `delay_seconds` after its first write. Return whether it was still running."""
    pattern = OUTPUT_PATTERNS[phase]
    initial_times = read_modification_times(directory, pattern)
    finished_fold_files = {path: path.read_bytes() for path in directory.glob("model/fold-*")}
    process = start_phase(phase, directory)
    while process.is_alive() and read_modification_times(directory, pattern) <= initial_times:
        time.sleep(POLL_INTERVAL_SECONDS)
    process.join(delay_seconds)
    was_running = process.is_alive()
    process.kill()
    process.join()

    assert all(path.read_bytes() == content for path, content in finished_fold_files.items())
    if phase == "submitting":
        read_valid_submission(directory)
    return was_running


def run_with_interruptions(directory, max_delays_seconds, rng, simulate_full_disk):
    """Train and submit from scratch, with kills in every phase. Return how many kills hit a running process."""
    shutil.rmtree(directory, ignore_errors=True)
    kill_count = 0
    for phase, max_delay_seconds in max_delays_seconds.items():
        if phase == "submitting":
            complete_phase("training", directory)
        if simulate_full_disk:
            complete_phase(phase, directory, FILE_SIZE_LIMIT_BYTES)
        for _ in range(KILLS_PER_PHASE[phase]):
            if interrupt_phase(phase, directory, rng.uniform(0, max_delay_seconds)):
                kill_count += 1
    complete_phase("submitting", directory)
    return kill_count


def main():
    target_kill_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_KILL_COUNT
    PROCESS_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)
    rng = np.random.default_rng(0)
    with create_temporary_directory() as directory:
        reference_directory = Path(directory, "reference")
        interrupted_directory = Path(directory, "interrupted")
        truth = write_competition(Path(directory, "input"), n_train=TRAIN_CLIP_COUNT, n_test=TEST_CLIP_COUNT)
        truth.to_csv(Path(directory, "input", "noisy.csv"))
        complete_phase("training", Path(directory, "warm-up"))
        training_seconds = complete_phase("training", reference_directory)
        submitting_seconds = complete_phase("submitting", reference_directory)
        max_delays_seconds = {"caching": 0.15, "training": training_seconds / 6, "submitting": submitting_seconds}
        expected = read_valid_submission(reference_directory)

        kill_count = 0
        differences = []
        while kill_count < target_kill_count:
            is_first_run = not differences
            kill_count += run_with_interruptions(
                interrupted_directory, max_delays_seconds, rng, simulate_full_disk=is_first_run
            )
            differences.append((read_valid_submission(interrupted_directory) - expected).abs().max(axis=None))
    print(
        f"RESULT {kill_count} kills and {len(max_delays_seconds)} failed writes in {len(differences)} runs: "
        f"maximum difference {max(differences):.1e}"
    )


if __name__ == "__main__":
    main()
