"""Measure `submit`'s forecast and its adherence to time limits, in new processes. Run it on an idle machine."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from common import (
    create_temporary_directory,
    prepare_audio_files,
    prepare_plain_models,
    run_python,
    write_sample_submission,
)

import kagglekit as kk

FORECAST_CLIP_COUNT = 750
MAX_CLIP_COUNT = 1200
MIN_TIME_LIMIT_SECONDS = 10
LIMITED_RUN_COUNT = 20
BUSY_PROCESS_COUNT = 2
# The share of the time limit after which CPU contention starts, in rotation. None means no contention.
CONTENTION_START_SHARES = (0.2, None, 0.5, None)

SUBMIT_SCRIPT = """
import json, sys, time, kagglekit
model, competition, keywords = sys.argv[1:]
start_time = time.monotonic()
report = kagglekit.submit(model, competition, out=competition + "/out.csv", **json.loads(keywords))
print(json.dumps({
    "elapsed_seconds": time.monotonic() - start_time,
    "member_count": report.members_used,
    "fallback_row_count": len(report.fallback_ids),
    "forecast_seconds": report.forecast.seconds if report.forecast else None,
}))
"""


@dataclass(frozen=True)
class SubmitResult:
    elapsed_seconds: float
    member_count: int
    fallback_row_count: int
    forecast_seconds: float | None


@contextmanager
def create_cpu_contention(delay_seconds):
    """Run busy processes from `delay_seconds` after entry until exit. With None, run none."""
    if delay_seconds is None:
        yield
        return
    processes = []

    def start_processes():
        for _ in range(BUSY_PROCESS_COUNT):
            processes.append(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))

    timer = threading.Timer(delay_seconds, start_processes)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        for process in processes:
            process.kill()
            process.wait()


def run_submit(model, clip_count, contention_delay_seconds=None, **submit_keywords):
    """Run `submit` on `clip_count` clips in a new process, and verify the file that it writes."""
    audio_directory = prepare_audio_files(MAX_CLIP_COUNT)
    ids = sorted(path.name for path in audio_directory.iterdir())[:clip_count]
    with create_temporary_directory() as directory:
        competition_directory = Path(directory)
        (competition_directory / "test").symlink_to(audio_directory)
        write_sample_submission(competition_directory, ids, model.classes)
        with create_cpu_contention(contention_delay_seconds):
            output = run_python("-c", SUBMIT_SCRIPT, model.path, competition_directory, json.dumps(submit_keywords))
        submission = pd.read_csv(competition_directory / "out.csv", index_col=0)
    assert list(submission.index) == ids
    assert list(submission.columns) == model.classes
    assert np.isfinite(submission.to_numpy()).all()
    return SubmitResult(**json.loads(output.splitlines()[-1]))


def measure_overruns(model, max_time_limit):
    """Run `submit` under a range of time limits, half of them with CPU contention."""
    margins_seconds = []
    time_limits = np.linspace(MIN_TIME_LIMIT_SECONDS, max_time_limit, LIMITED_RUN_COUNT)
    for run_index, time_limit in enumerate(time_limits):
        start_share = CONTENTION_START_SHARES[run_index % len(CONTENTION_START_SHARES)]
        delay_seconds = None if start_share is None else start_share * time_limit
        result = run_submit(model, MAX_CLIP_COUNT, delay_seconds, time_limit=time_limit)
        margins_seconds.append(time_limit - result.elapsed_seconds)
        print(
            f"limit {time_limit:.1f} s, contention {start_share is not None}: {result.elapsed_seconds:.1f} s, "
            f"{result.member_count} members, {result.fallback_row_count} fallback rows"
        )
    overrun_count = sum(margin < 0 for margin in margins_seconds)
    print(
        f"RESULT {LIMITED_RUN_COUNT} limited runs: {overrun_count} overran; "
        f"the smallest margin was {min(margins_seconds):.2f} s"
    )


def main():
    model = kk.load(prepare_plain_models()["model"])
    full_seconds = run_submit(model, FORECAST_CLIP_COUNT).elapsed_seconds
    forecast_seconds = run_submit(model, FORECAST_CLIP_COUNT // 3, hidden_size=FORECAST_CLIP_COUNT).forecast_seconds
    print(
        f"RESULT full run {full_seconds:.1f} s; "
        f"forecast from a third of it {forecast_seconds:.1f} s ({forecast_seconds / full_seconds - 1:+.0%})"
    )
    for share in (0.8, 1.5):
        result = run_submit(model, FORECAST_CLIP_COUNT, time_limit=max(MIN_TIME_LIMIT_SECONDS, share * full_seconds))
        print(f"RESULT a limit of {share:.0%}: {result.member_count} members")
    measure_overruns(model, max_time_limit=1.5 * full_seconds)


if __name__ == "__main__":
    main()
