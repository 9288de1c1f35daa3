"""Run `submit` with seeded random faults in files, members and user code, and check what it leaves on disk.

Usage: python benchmarks/isolation.py [--runs 50] [--first-seed 0] [--parallel 4]

Each run is a forked process with a few faults: a stall, a hang or an exception in a file, a member, an `Extra` or
`postprocess`. Some runs also get a SIGINT, and some start with a finished file at `out`. Every run must meet these:

- `submit` returns within its time limit, and the process exits.
- Unless it is interrupted, every row whose file can be read is scored, by every member that can finish.
- The passes that finished before an interrupt are in the file.
- The file is always valid, and no version of it has a prior where the previous version had a score.
"""

import argparse
import logging
import multiprocessing
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import create_temporary_directory
from torch import nn

import kagglekit as kk
from kagglekit import audio_decoding, features, submission_writer
from kagglekit.demo import RATE, SOUNDS, write_competition

TIME_LIMIT_SECONDS = 20
EXIT_TIMEOUT_SECONDS = 15
FILE_COUNT = 60
MEMBER_COUNT = 3
CLASSES = list(SOUNDS)
# A stall exceeds the first timeout of its target, but leaves enough time for a second attempt.
STALL_SECONDS = {"open": 1.5, "read": 1.5, "member": 3.5, "extra": 3.5, "postprocess": 2.5}
TARGETS = ["open", "read", "factory", "member", "extra", "postprocess"]
FAULT_KINDS = ["stall", "hang", "exception"]
MAX_FAULT_COUNT = 3
INTERRUPT_PROBABILITY = 0.25
EARLIER_FILE_PROBABILITY = 0.3
SCORE_TOLERANCE = 1e-5


@dataclass
class Fault:
    """Affects `target` from its call `first_call_index` on. A stall happens once, and the other kinds repeat."""

    target: str
    index: int
    kind: str
    first_call_index: int
    call_count: int = field(default=0, repr=False)

    def trigger(self):
        call_index = self.call_count
        self.call_count += 1
        if call_index < self.first_call_index:
            return
        if self.kind == "hang":
            threading.Event().wait()
        if self.kind == "exception":
            raise OSError("injected fault")
        if call_index == self.first_call_index:
            time.sleep(STALL_SECONDS.get(self.target, STALL_SECONDS["member"]))


@dataclass
class Scenario:
    faults: list[Fault]
    interrupt_call_index: int | None  # Counts the forward passes of all members.
    has_earlier_file: bool
    forward_count: int = field(default=0, repr=False)

    def trigger(self, target, index=0):
        for fault in self.faults:
            if (fault.target, fault.index) == (target, index):
                fault.trigger()

    def count_forward_pass(self):
        self.forward_count += 1
        if self.forward_count == self.interrupt_call_index:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def list_broken_indices(self, *targets):
        """Return the indices of the files or members that have a permanent fault."""
        return {fault.index for fault in self.faults if fault.target in targets and fault.kind != "stall"}


def create_scenario(seed):
    """Draw faults that leave at least one member healthy."""
    rng = random.Random(seed)
    faults = {}
    for target in rng.choices(TARGETS, k=rng.randint(1, MAX_FAULT_COUNT)):
        index = 0
        if target in ("open", "read"):
            index = rng.randrange(FILE_COUNT)
        elif target in ("factory", "member"):
            index = rng.randrange(MEMBER_COUNT - 1)
        first_call_index = rng.choice([0, 6]) if target in ("member", "extra") else 0
        faults[target, index] = Fault(target, index, rng.choice(FAULT_KINDS), first_call_index)
    interrupt_call_index = rng.randint(1, 70) if rng.random() < INTERRUPT_PROBABILITY else None
    return Scenario(list(faults.values()), interrupt_call_index, rng.random() < EARLIER_FILE_PROBABILITY)


class TinyNetwork(nn.Module):
    def __init__(self, class_count, index, scenario):
        super().__init__()
        self.linear = nn.Linear(24, class_count)
        self.index = index
        self.scenario = scenario

    def forward(self, windows):
        self.scenario.count_forward_pass()
        self.scenario.trigger("member", self.index)
        return self.linear(windows.mean(dim=(1, 3)))


def create_factories(scenario):
    def create_network(index, class_count):
        scenario.trigger("factory", index)
        return TinyNetwork(class_count, index, scenario)

    def create_factory(index):
        def factory(class_count):
            return create_network(index, class_count)

        factory.__name__ = factory.__qualname__ = f"network_{index}"
        return factory

    return {f"network_{index}": create_factory(index) for index in range(MEMBER_COUNT)}


def prepare_inputs(directory):
    """Write a competition, a model, and each member's own predictions."""
    write_competition(directory / "input", n_train=1, n_test=FILE_COUNT)
    recipe = kk.Recipe(sample_rate=RATE, n_fft=256, hop_length=256, n_mels=24, window_seconds=1.0, pretrained=False)
    torch.manual_seed(0)
    models = []
    for name, factory in create_factories(Scenario([], None, False)).items():
        models.append(kk.adopt(factory(len(CLASSES)), recipe, CLASSES, out=directory / name, network=factory))
        kk.predict(models[-1], directory / "input" / "test", devices="cpu").to_csv(directory / f"{name}.csv")
    model = kk.blend(models, out=directory / "model")
    kk.submit(model, directory / "input", out=directory / "finished.csv", devices="cpu")


def get_file_index(name):
    return int(Path(name).stem.removeprefix("test_"))


def inject_file_faults(scenario):
    """Make `open` faults affect every opening of a file, and `read` faults only the decoding of its samples."""
    open_reader = audio_decoding.AudioReader.__init__
    read_clips = features.read_clips

    def open_with_faults(self, file, *arguments, **keywords):
        scenario.trigger("open", get_file_index(file.name))
        open_reader(self, file, *arguments, **keywords)

    def read_with_faults(clips, *arguments):
        scenario.trigger("read", get_file_index(clips[0].file.name))
        return read_clips(clips, *arguments)

    audio_decoding.AudioReader.__init__ = open_with_faults
    features.read_clips = read_with_faults


def record_results(method, results, get_result):
    """Wrap `method`, so that `get_result` of its arguments is appended to `results` after each call."""

    def wrapper(*arguments, **keywords):
        method(*arguments, **keywords)
        results.append(get_result(*arguments, **keywords))

    return wrapper


def read_scores(path):
    return pd.read_csv(path, index_col=0).to_numpy()


def compute_expected_scores(directory, member_indices, has_extra):
    """Return the geometric mean of these members, in which the `Extra` scores 0.5 with a weight of 1."""
    log_scores = [np.log(read_scores(directory / f"network_{index}.csv")) for index in member_indices]
    weights = [1 / MEMBER_COUNT] * len(member_indices)
    if has_extra:
        log_scores.append(np.full((FILE_COUNT, len(CLASSES)), np.log(0.5)))
        weights.append(1)
    return np.exp(np.average(log_scores, axis=0, weights=weights))


def run_scenario(seed, directory, connection):
    """Run one `submit` in this process, and send back its duration and a list of the violated requirements."""
    logging.getLogger("kagglekit").setLevel(logging.ERROR)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    scenario = create_scenario(seed)
    path = directory / f"submission-{seed}.csv"
    model = kk.load(directory / "model")
    versions = []
    if scenario.has_earlier_file:
        path.write_bytes((directory / "finished.csv").read_bytes())
        versions.append(read_scores(path))

    def score_constant(waveforms):
        scenario.trigger("extra")
        return np.full((len(waveforms), len(CLASSES)), 0.5)

    def postprocess(table):
        scenario.trigger("postprocess")
        return table

    inject_file_faults(scenario)
    pass_names = []
    writer_class = submission_writer.SubmissionWriter
    writer_class.add_pass = record_results(
        writer_class.add_pass, pass_names, lambda writer, candidate, *rest, **keywords: candidate.predictor.name
    )
    submission_writer.write_submission_csv = record_results(
        submission_writer.write_submission_csv, versions, lambda *arguments: read_scores(path)
    )
    has_extra = any(fault.target == "extra" for fault in scenario.faults)
    report = None
    start_time = time.monotonic()
    with suppress(KeyboardInterrupt):
        report = kk.submit(
            model,
            directory / "input",
            out=path,
            time_limit=TIME_LIMIT_SECONDS,
            networks=create_factories(scenario),
            extra=[kk.Extra(score_constant, RATE, CLASSES)] if has_extra else None,
            postprocess=postprocess,
            devices="cpu",
        )
    seconds = time.monotonic() - start_time
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    violations = []
    if seconds > TIME_LIMIT_SECONDS:
        violations.append("overrun")
    scored_masks = [~np.isclose(scores, model.priors).all(axis=1) for scores in versions]
    if any((before & ~after).any() for before, after in pairwise(scored_masks)):
        violations.append("a score was replaced by a prior")
    readable_rows = sorted(set(range(FILE_COUNT)) - scenario.list_broken_indices("open", "read"))
    member_files = [member.file for member in model.members]
    used_indices = [index for index, name in enumerate(member_files) if name in pass_names]
    is_extra_used = any(name not in member_files for name in pass_names)
    if report:
        checked_rows = readable_rows
        if not scored_masks[-1][readable_rows].all():
            violations.append("a readable row is not scored")
        if set(range(MEMBER_COUNT)) - scenario.list_broken_indices("factory", "member") - set(used_indices):
            violations.append(f"a working member is left out: {report.left_out}")
    elif scenario.has_earlier_file:
        checked_rows = []
        if not np.array_equal(versions[-1], versions[0]):
            violations.append("an interrupted call replaced the finished file")
    else:
        checked_rows = np.flatnonzero(scored_masks[-1]).tolist()
        if pass_names and not checked_rows:
            violations.append("a pass before the interrupt is lost")
    if pass_names and checked_rows:
        errors = np.abs(read_scores(path) - compute_expected_scores(directory, used_indices, is_extra_used))
        if errors[checked_rows].max() > SCORE_TOLERANCE:
            violations.append("the scores are not the mean of the finished passes")
    connection.send((seconds, report is None, violations))


def run_in_process(context, directory, seed):
    """Return the duration of one run, whether it was interrupted, and its violations."""
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_scenario, args=(seed, directory, sender))
    process.start()
    process.join(TIME_LIMIT_SECONDS + EXIT_TIMEOUT_SECONDS)
    if process.is_alive():
        process.kill()
        outcome = (np.nan, False, ["the process did not exit"])
    elif process.exitcode != 0:
        outcome = (np.nan, False, [f"exit code {process.exitcode}"])
    else:
        outcome = receiver.recv()
    seconds, _, violations = outcome
    if violations:
        print(f"seed {seed}: {'; '.join(violations)} after {seconds:.1f} s in {create_scenario(seed)}", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=50, help="the number of runs (default: 50)")
    parser.add_argument("--first-seed", type=int, default=0, help="the seed of the first run (default: 0)")
    parser.add_argument("--parallel", type=int, default=4, help="the number of overlapping runs (default: 4)")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)

    logging.getLogger("kagglekit").setLevel(logging.ERROR)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kagglekit.inference", "kagglekit.submission", "kagglekit.demo"])
    start_time = time.monotonic()
    with create_temporary_directory() as directory, ThreadPoolExecutor(arguments.parallel) as pool:
        prepare_inputs(Path(directory))
        outcomes = list(pool.map(partial(run_in_process, context, Path(directory)), seeds))

    durations, interrupt_flags, violations = zip(*outcomes, strict=True)
    fault_counts = Counter(fault.kind for seed in seeds for fault in create_scenario(seed).faults)
    failure_count = sum(map(bool, violations))
    print(f"{len(seeds)} runs in {time.monotonic() - start_time:.0f} s")
    print(f"faults: {dict(fault_counts)}; interrupted runs: {sum(interrupt_flags)}")
    print(f"longest submit: {np.nanmax(durations):.1f} s of {TIME_LIMIT_SECONDS} s")
    print(f"runs with a violation: {failure_count}")
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
