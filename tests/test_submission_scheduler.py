import shutil
import threading
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
from support import CLASSES, SlowNetwork, SmallNetwork, adopt_networks, start_python, wait_for_output

import kagglekit as kk
from kagglekit import features, submission_scheduler
from kagglekit._deadline import Deadline, DeadlineExceeded
from kagglekit.audio_files import AudioFile, Clip
from kagglekit.predictors import BatchResult, PredictorTimeout, ReadTimeout, WeightedPredictor
from kagglekit.submission_scheduler import PassScheduler

ROW_COUNT = 10
CLIPS = [Clip(AudioFile("test", f"{row}.wav")) for row in range(ROW_COUNT)]
FOREVER = float("inf")


@dataclass(eq=False)
class FakePredictor:
    """`events` maps a row to an exception, or to the seconds of a delay. Each finite delay happens once."""

    name: str
    row_seconds: float = 1.0
    weight: float = 1.0
    run_id: str = "run"
    cost_key: str = ""
    load_seconds: float = 0.0
    classes: tuple = ("a", "b", "c")
    events: dict = field(default_factory=dict)
    idle_time: float = 0.0

    def __post_init__(self):
        self.cost_key = self.cost_key or self.name

    def unload(self):
        pass


@dataclass
class FakePipeline:
    """Simulates one row per batch on `clock`. `read_seconds` holds the duration of slow files' reads, by name."""

    clock: SimpleNamespace
    clips: list
    read_seconds: dict
    read_timeout_seconds: float = 3.0
    stalled_files: set = field(default_factory=set)
    attempts: list = field(default_factory=list)

    def advance_clock(self, seconds, deadline):
        if seconds > deadline.remaining_seconds:
            self.clock.seconds = max(self.clock.seconds, deadline.end_time)
            raise DeadlineExceeded
        self.clock.seconds += seconds

    def estimate_encoder_seconds_by_key(self, predictor, deadline):
        return {}

    def load(self, predictors, deadline, workload_scale=1.0):
        (predictor,) = predictors
        predictor.idle_time = self.clock.seconds + predictor.load_seconds
        self.advance_clock(predictor.load_seconds, deadline)

    def run(self, predictors, deadline, *, predictor_timeout_seconds):
        (predictor,) = predictors
        self.attempts.append(predictor.name)
        for row, clip in enumerate(self.clips):
            read_seconds = self.read_seconds.get(clip.file.name, 0)
            if clip.file not in self.stalled_files:
                self.advance_clock(min(read_seconds, self.read_timeout_seconds), deadline)
            if read_seconds > self.read_timeout_seconds:
                self.stalled_files.add(clip.file)
                yield BatchResult([row], {predictor: np.nan}, {}, {clip.file: ReadTimeout()}, 0.0)
                continue
            event = predictor.events.pop(row, 0)
            if isinstance(event, BaseException):
                raise event
            seconds = predictor.row_seconds + event
            predictor.idle_time = self.clock.seconds + seconds
            self.advance_clock(min(seconds, predictor_timeout_seconds), deadline)
            if seconds > predictor_timeout_seconds:
                raise PredictorTimeout("blocked")
            yield BatchResult([row], {predictor: 0.5}, {}, {}, 0.0)

    def wait_until_idle(self, predictor, deadline):
        self.clock.seconds = max(self.clock.seconds, min(predictor.idle_time, deadline.end_time))
        return self.clock.seconds >= predictor.idle_time

    def create_retry_pipeline(self, rows, read_timeout_seconds):
        clips = [self.clips[row] for row in rows]
        return nullcontext(FakePipeline(self.clock, clips, self.read_seconds, read_timeout_seconds))

    def estimate_run_seconds(self, predictor, deadline):
        return predictor.row_seconds * len(self.clips)

    def estimate_batch_share(self, predictor):
        return 1 / len(self.clips)

    def ignore_call(self, *arguments, **keywords):
        pass

    def list_feature_keys(self, predictor):
        return (predictor.name,)

    def estimate_expensive_seconds(self, predictor, deadline):
        return {}

    has_features = retain_features = release_features = ignore_call
    prefetch_samples = restart_device_threads = ignore_call


@dataclass
class Receiver:
    """Records each added pass as its name and its number of scored rows."""

    passes: list = field(default_factory=list)
    flushed_passes: list | None = None

    def preview_pass(self, candidate, scores):
        pass

    def add_pass(self, candidate, scores, is_complete):
        self.passes.append((candidate.predictor.name, int(np.isfinite(scores[:, 0]).sum())))

    def flush(self):
        self.flushed_passes = list(self.passes)


def run_scheduler(*predictors, time_limit=100.0, read_seconds=None, receiver=None):
    clock = SimpleNamespace(seconds=0.0)
    deadline = Deadline(time_limit, clock=lambda: clock.seconds)
    pipeline = FakePipeline(clock, CLIPS, read_seconds or {})
    receiver = receiver or Receiver()
    candidates = [WeightedPredictor(item, np.array([item.weight]), item.run_id) for item in predictors]
    result = PassScheduler(pipeline, lambda: deadline, receiver).run(candidates)
    assert clock.seconds <= time_limit
    return SimpleNamespace(
        passes=receiver.passes,
        attempts=pipeline.attempts,
        seconds=clock.seconds,
        failures={name: type(error) for name, error in result.failures.items()},
        skipped=[candidate.predictor.name for candidate in result.skipped],
        unreadable=[file.name for file in result.file_errors],
    )


def test_run_orders_by_weight_per_second():
    outcome = run_scheduler(FakePredictor("slow", 3, weight=2), FakePredictor("light"), FakePredictor("heavy", 2, 3))
    assert outcome.attempts == ["heavy", "light", "slow"]


def test_run_alternates_between_families():
    predictors = [
        FakePredictor(name, weight=9 - index, run_id=name[0]) for index, name in enumerate(["a1", "a2", "b1"])
    ]
    assert run_scheduler(*predictors).attempts == ["a1", "b1", "a2"]


def test_run_prefers_a_pass_that_can_finish_and_skips_one_that_cannot():
    outcome = run_scheduler(FakePredictor("slow", 20, weight=1000), FakePredictor("fast"))
    assert (outcome.passes, outcome.attempts, outcome.skipped) == ([("fast", 10)], ["fast"], ["slow"])


def test_run_keeps_an_unfinished_first_pass():
    outcome = run_scheduler(FakePredictor("slow", 30))
    assert (outcome.passes, outcome.skipped) == ([("slow", 3)], [])


def test_run_keeps_an_unfinished_pass_beside_a_one_class_pass():
    outcome = run_scheduler(FakePredictor("slow", 20), FakePredictor("extra", classes=("a",)))
    assert outcome.passes == [("extra", 10), ("slow", 4)]


@pytest.mark.parametrize("error", [RuntimeError(), SystemExit()])
def test_run_discards_a_failed_pass_when_another_completes(error):
    outcome = run_scheduler(FakePredictor("broken", weight=2, events={5: error}), FakePredictor("healthy"))
    assert (outcome.passes, outcome.failures) == ([("healthy", 10)], {"broken": type(error)})


def test_run_keeps_the_longest_failed_pass_when_none_completes():
    predictors = [FakePredictor(f"fails at {row}", events={row: RuntimeError()}) for row in (2, 7, 0)]
    assert run_scheduler(*predictors).passes == [("fails at 7", 7)]


@pytest.mark.parametrize("time_limit", [100, 1e11, FOREVER])
@pytest.mark.parametrize("fault", [{"load_seconds": FOREVER}, {"events": {3: FOREVER}}])
def test_run_completes_the_others_beside_a_blocked_predictor(time_limit, fault):
    blocked = FakePredictor("blocked", weight=9, **fault | {"events": dict(fault.get("events", {}))})
    outcome = run_scheduler(blocked, FakePredictor("first"), FakePredictor("second"), time_limit=time_limit)
    assert (outcome.passes, outcome.failures) == ([("first", 10), ("second", 10)], {"blocked": PredictorTimeout})
    assert outcome.seconds < min(0.75 * time_limit, 400)


def test_run_postpones_the_architecture_of_a_blocked_predictor():
    folds = [FakePredictor(f"fold {index}", weight=9, cost_key="folds", events={0: FOREVER}) for index in range(3)]
    assert run_scheduler(*folds, FakePredictor("healthy")).attempts[:2] == ["fold 0", "healthy"]


@pytest.mark.parametrize("fault", [{"load_seconds": 36}, {"events": {3: 20}}])
def test_run_retries_a_predictor_that_was_only_slow(fault):
    outcome = run_scheduler(FakePredictor("slow", weight=9, **fault), FakePredictor("healthy"))
    assert (outcome.passes, outcome.failures) == ([("healthy", 10), ("slow", 10)], {})


def test_run_retries_a_slow_predictor_beside_a_blocked_one():
    slow = FakePredictor("slow", weight=9, events={0: 20})
    assert run_scheduler(slow, FakePredictor("blocked", events={0: FOREVER})).passes == [("slow", 10)]


def test_run_adds_a_slow_file_to_every_pass():
    outcome = run_scheduler(FakePredictor("first"), FakePredictor("second"), read_seconds={"4.wav": 8})
    assert outcome.passes == [("first", 9), ("second", 9), ("first", 1), ("second", 1)]
    assert outcome.unreadable == []


def test_run_waits_for_a_blocked_file_only_twice():
    predictors = [FakePredictor(name) for name in "abc"]
    outcome = run_scheduler(*predictors, time_limit=FOREVER, read_seconds={"4.wav": FOREVER})
    assert (outcome.passes, outcome.unreadable) == ([("a", 9), ("b", 9), ("c", 9)], ["4.wav"])
    assert outcome.seconds == 3 * 9 + 3 + 60


@pytest.mark.parametrize(("interrupted_index", "expected"), [(0, [("first", 6)]), (1, [("first", 10)])])
def test_run_flushes_the_passes_before_an_interrupt(interrupted_index, expected):
    predictors = [FakePredictor("first"), FakePredictor("second")]
    predictors[interrupted_index].events[6] = KeyboardInterrupt()
    receiver = Receiver()
    with pytest.raises(KeyboardInterrupt):
        run_scheduler(*predictors, receiver=receiver)
    assert receiver.flushed_passes == expected


@pytest.mark.parametrize("seed", range(30))
def test_run_scores_every_row_once_per_pass_under_random_faults(seed):
    rng = np.random.default_rng(seed)
    faults = [RuntimeError(), FOREVER, 25, 0]
    predictors = [FakePredictor(name, events={rng.integers(10): faults[rng.integers(4)]}) for name in "abc"]
    predictors.insert(rng.integers(4), FakePredictor("healthy"))
    outcome = run_scheduler(*predictors, time_limit=200, read_seconds={"1.wav": rng.choice([0, 5])})
    row_counts = {}
    for name, row_count in outcome.passes:
        row_counts[name] = row_counts.get(name, 0) + row_count
    assert "healthy" in row_counts
    assert set(row_counts.values()) == {ROW_COUNT}
    assert sorted([*row_counts, *outcome.failures, *outcome.skipped]) == ["a", "b", "c", "healthy"]


# The rest of this file runs `submit` with real members, on a clock that only a blocking call advances.


@pytest.fixture
def block(monkeypatch):
    """A function that advances the clock of `submit` beyond any timeout, and blocks until the test ends."""
    clock = SimpleNamespace(seconds=0.0)
    release = threading.Event()

    def block_forever(*arguments):
        clock.seconds += 1000
        release.wait()
        raise RuntimeError("released")

    monkeypatch.setattr(Deadline, "from_time_limit", lambda *arguments: Deadline(1e6, lambda: clock.seconds))
    monkeypatch.setattr(submission_scheduler, "_MAX_RETRY_WAIT_SECONDS", 0.01)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The jump of the clock would also time out a second worker.
    yield block_forever
    release.set()


@pytest.fixture(scope="module")
def expected_scores(model, competition_directory):
    return kk.predict(model, competition_directory / "test", devices="cpu")


@pytest.fixture
def submit(competition_directory, tmp_path):
    def submit_on_cpu(model, competition=competition_directory, **keywords):
        keywords = {"time_limit": 1e6} | keywords
        return kk.submit(model, competition, out=tmp_path / "submission.csv", devices="cpu", **keywords)

    return submit_on_cpu


@pytest.mark.parametrize(("blocked_read_count", "expected_ids"), [(FOREVER, ["test_0003.wav"]), (1, [])])
def test_submit_loses_at_most_the_row_of_a_blocked_read(
    model, submit, expected_scores, block, monkeypatch, caplog, blocked_read_count, expected_ids
):
    read_clips = features.read_clips
    blocked_reads = []

    def read_or_block(clips, *arguments):
        if clips[0].file.name == "test_0003.wav" and len(blocked_reads) < blocked_read_count:
            blocked_reads.append(clips)
            block()
        return read_clips(clips, *arguments)

    monkeypatch.setattr(features, "read_clips", read_or_block)
    report = submit(model)
    assert (report.fallback_ids, report.members_used) == (expected_ids, 2)
    assert ("test_0003.wav" in caplog.text) == bool(expected_ids)
    np.testing.assert_allclose(report.predictions.drop(expected_ids), expected_scores.drop(expected_ids), atol=1e-6)


def test_submit_scores_every_row_beside_a_blocked_member_and_extra(
    model, submit, expected_scores, block, tmp_path, monkeypatch
):
    class BlockingNetwork(SmallNetwork):
        def forward(self, windows):
            return block() if len(windows) == 8 else super().forward(windows)  # Only a pass has full batches.

    extra_calls = []

    def score_or_block(waveforms):
        extra_calls.append(waveforms)
        return block() if len(extra_calls) > 6 else np.full((len(waveforms), 6), 0.5)  # Timing takes fewer calls.

    models = [adopt_networks(tmp_path / "blocking", BlockingNetwork(6)), model]
    blended = kk.blend(models, out=tmp_path / "blend", weights=[9, 1])
    report = submit(blended, extra=[kk.Extra(score_or_block, 8000, CLASSES, weight=9)])
    assert [reason.partition(":")[0] for reason in report.left_out.values()] == ["PredictorTimeout"] * 2
    np.testing.assert_allclose(report.predictions, expected_scores, atol=1e-6)


def test_submit_reports_the_prior_classes_when_only_a_one_class_extra_runs(model, submit, tmp_path):
    damaged_directory = shutil.copytree(model.path, tmp_path / "damaged")
    for member in model.members:
        (damaged_directory / member.file).write_bytes(b"truncated")
    extra = kk.Extra(lambda waveforms: np.full((len(waveforms), 1), 0.75), 8000, CLASSES[:1])
    report = submit(damaged_directory, extra=[extra])
    assert report.fallback_classes == CLASSES[1:]
    np.testing.assert_allclose(report.predictions, np.tile([0.75, *model.priors[1:]], (24, 1)))


@pytest.mark.parametrize("time_limit", [9e9, 1e11, FOREVER])
def test_submit_accepts_a_huge_time_limit(model, submit, expected_scores, time_limit):
    report = submit(model, time_limit=time_limit, postprocess=lambda table: table / 2)
    np.testing.assert_allclose(report.predictions, expected_scores / 2, atol=1e-6)


def test_submit_lets_the_interpreter_exit_while_a_network_factory_is_blocked(competition_directory, tmp_path):
    models = [
        adopt_networks(tmp_path / "blocked", SlowNetwork(6)),
        adopt_networks(tmp_path / "healthy", SmallNetwork(6)),
    ]
    blended = kk.blend(models, out=tmp_path / "blend", weights=[9, 1])
    code = """
import sys, threading
import kagglekit as kk
from kagglekit import _concurrency, submission_scheduler
from support import SmallNetwork
submission_scheduler._MAX_TIMEOUT_SECONDS = submission_scheduler._MAX_RETRY_WAIT_SECONDS = 3
_concurrency._EXIT_TIMEOUT_SECONDS = 0.1
networks = {"SlowNetwork": lambda class_count: threading.Event().wait(), "SmallNetwork": SmallNetwork}
report = kk.submit(sys.argv[1], sys.argv[2], out=sys.argv[3], networks=networks, time_limit=1e6, devices="cpu")
print("outcome:", report.members_used, report.fallback_ids)
"""
    process = start_python(code, blended.path, competition_directory, tmp_path / "submission.csv")
    assert "outcome: 1 []" in wait_for_output(process)
