"""Select each member's engine: the fastest one whose output agrees with float32 on real windows."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ._concurrency import get_worker_count
from ._deadline import NO_DEADLINE, Deadline, DeadlineExceeded
from ._messages import logger
from .audio_segments import sample_evenly
from .ensemble import Member
from .inference_engines import REFERENCE_ENGINE, Engine, EngineFactory, EngineKind, EngineSpec

MIN_AUTOTUNE_WINDOWS = 200  # On a smaller workload, the trials cost more than any engine saves.
_TRIAL_WINDOW_COUNT = 8
_INT8_TRIAL_WINDOW_COUNT = 32
_TRIAL_TIME_SHARE = 0.1
# Later candidates rarely gain much, so trials on a CPU end after this share of the job's expected duration.
_TRIAL_WORKLOAD_SHARE = 0.02
_WARM_UP_THRESHOLD_SECONDS = 0.25
# A graph retains memory, and a small batch wins short trials by chance, so either must be clearly faster.
_TIMING_PENALTY = 1.15

_MAX_PROBABILITY_ERROR = 0.008
_LOGIT_ABSOLUTE_TOLERANCE = 0.05
_LOGIT_RELATIVE_TOLERANCE = 0.08


def compute_probability_error(logits: Tensor, reference: Tensor) -> float:
    """Return the mean absolute difference between the probabilities of two sets of logits."""
    return float((logits.sigmoid() - reference.sigmoid()).abs().mean())


def is_within_tolerance(logits: Tensor, reference: Tensor) -> bool:
    """Compare probabilities, and logits too, because the probabilities of rare classes are all close to 0."""
    if logits.shape != reference.shape:
        return False
    logit_error = (logits - reference).square().mean().sqrt()
    logit_tolerance = _LOGIT_ABSOLUTE_TOLERANCE + _LOGIT_RELATIVE_TOLERANCE * reference.std(correction=0)
    probability_error = compute_probability_error(logits, reference)
    return probability_error <= _MAX_PROBABILITY_ERROR and bool(logit_error <= logit_tolerance)


def get_architecture_key(member: Member) -> Hashable:
    """Return the properties that determine a member's speed."""
    recipe = member.recipe
    network = (member.network, member.layers, recipe.network_name, repr(recipe.backbone_args), recipe.drop_stages)
    input_shape = (*recipe.input_shape, recipe.tta)
    encoders = tuple((config.digest, recipe.window_seconds) for config in recipe.encoder_configs)
    return network, encoders, recipe.head, len(member.classes), input_shape, frozenset(member.forms)


@dataclass(frozen=True)
class _Timing:
    seconds_per_window: float
    spec: EngineSpec
    batch_size: int


class Autotuner:
    """Selects engines for one call of `predict` or `submit`. Members of one architecture share their timings.

    Timings end with the call, so a search that a deadline has cut short never affects a later call.
    """

    def __init__(self, precision: str = "auto", batch_size: int | None = None) -> None:
        self._precision = precision
        self._batch_size = batch_size
        self._rankings: dict[Hashable, list[_Timing]] = {}
        self._workloads: defaultdict[Hashable, dict[str, float]] = defaultdict(dict)

    def count_sample_windows(self, member: Member, workload_windows: float) -> int:
        """Return how many real windows `select_engine` needs, which is none for a small workload.

        The workload is also recorded, because it limits the time of the trials.
        """
        self._workloads[get_architecture_key(member)][member.file] = workload_windows
        if workload_windows < MIN_AUTOTUNE_WINDOWS:
            return 0
        return _INT8_TRIAL_WINDOW_COUNT if "int8" in member.forms else _TRIAL_WINDOW_COUNT

    def select_engine(self, factory: EngineFactory, sample: Tensor | None, deadline: Deadline = NO_DEADLINE) -> Engine:
        """Return the fastest engine that is accurate on `sample`. Without a sample, return the eager engine."""
        engine = None
        if sample is not None:
            engine = self._find_fastest_engine(factory, sample.to(factory.device), deadline)
        if engine is None:
            precision = "fp32" if self._precision == "auto" else self._precision
            engine = factory.create_engine(EngineSpec(EngineKind.EAGER, precision))
        if self._batch_size and engine.spec.kind is EngineKind.GRAPH:
            engine.batch_size = min(self._batch_size, engine.batch_size)  # A graph cannot exceed its captured size.
        elif self._batch_size:
            engine.batch_size = self._batch_size
        logger.debug(f"{factory.member.file} runs on {factory.device} as {engine.spec}.")
        return engine

    def _find_fastest_engine(self, factory: EngineFactory, sample: Tensor, deadline: Deadline) -> Engine | None:
        architecture_key = get_architecture_key(factory.member)
        key = (architecture_key, factory.device)
        if key in self._rankings:
            return _follow_ranking(self._rankings[key], factory, sample, deadline)
        # A workload that was not recorded does not limit the trials.
        workload_windows = sum(self._workloads[architecture_key].values()) or math.inf
        windows_per_worker = workload_windows / get_worker_count()
        start_time = time.perf_counter()
        trials: list[tuple[_Timing, Engine]] = []
        for trial in _run_trials(factory, self._precision, sample, deadline):
            trials.append(trial)
            trials.sort(key=lambda item: item[0].seconds_per_window)
            fastest_timing, _ = trials[0]
            expected_seconds = fastest_timing.seconds_per_window * windows_per_worker
            elapsed_seconds = time.perf_counter() - start_time
            if factory.device.type == "cpu" and elapsed_seconds > _TRIAL_WORKLOAD_SHARE * expected_seconds:
                break
        self._rankings[key] = [timing for timing, _ in trials]
        if not trials:
            return None
        timing, engine = trials[0]
        engine.batch_size = timing.batch_size
        return engine


def _select_windows(sample: Tensor, count: int) -> Tensor:
    return sample[sample_evenly(range(len(sample)), count)]


def _follow_ranking(
    ranking: list[_Timing], factory: EngineFactory, sample: Tensor, deadline: Deadline
) -> Engine | None:
    """Return the best-ranked engine that is also accurate for this member."""
    windows = _select_windows(sample, _TRIAL_WINDOW_COUNT // 2)
    reference = None
    for timing in ranking:
        if timing.spec.kind is EngineKind.OPENVINO:
            export_engine = factory.create_engine(timing.spec)
            if _is_export_accurate(export_engine, factory, sample, deadline):
                return export_engine
            continue
        if reference is None:
            reference = factory.create_engine(REFERENCE_ENGINE).compute_logits(windows, deadline)
        engine = _create_accurate_engine(factory, timing.spec, windows, reference, deadline)
        if engine:
            engine.batch_size = timing.batch_size
            return engine
    return None


def _is_export_accurate(engine: Engine, factory: EngineFactory, sample: Tensor, deadline: Deadline) -> bool:
    """Return whether a member can run from its export, once the first member of its architecture has passed."""
    if not engine.may_saturate:
        # `optimize` has checked this member's export, and the first member has checked this machine.
        return True
    reference = factory.create_engine(REFERENCE_ENGINE).compute_logits(sample, deadline)
    return is_within_tolerance(engine.compute_logits(sample, deadline), reference)


def _create_accurate_engine(
    factory: EngineFactory, spec: EngineSpec, windows: Tensor, reference: Tensor, deadline: Deadline
) -> Engine | None:
    """Return the engine of `spec`, or None if it fails or its logits for `windows` differ from `reference`."""
    deadline.check()
    try:
        engine = factory.create_engine(spec)
        is_accurate = is_within_tolerance(engine.compute_logits(windows, deadline), reference)
    except DeadlineExceeded:
        raise
    except Exception as error:  # Backends raise many types, and the reference engine is known to work.
        logger.debug(f"{factory.member.file} cannot run as {spec}: {error!r}")
        return None
    return engine if is_accurate else None


def _run_trials(
    factory: EngineFactory, precision: str, sample: Tensor, deadline: Deadline
) -> Iterator[tuple[_Timing, Engine]]:
    """Yield accurate engines with their timings.

    Candidates are listed fastest first within a backend, so only each backend's first accurate float engine is timed.
    """
    autotune_deadline = deadline.with_share(_TRIAL_TIME_SHARE)
    windows = _select_windows(sample, _TRIAL_WINDOW_COUNT)
    reference_engine = factory.create_engine(REFERENCE_ENGINE)
    reference = reference_engine.compute_logits(windows, deadline)
    timed_backends = set()
    for spec in factory.list_candidates(precision):
        backend = spec.kind if spec.kind.has_fixed_batch_size else EngineKind.EAGER
        if backend in timed_backends:
            continue
        engine = _create_accurate_engine(factory, spec, windows, reference, deadline)
        if engine is None and spec.precision == "int8":
            # Its error lies near the tolerance, where a single window can decide a small sample.
            full_reference = reference_engine.compute_logits(sample, deadline)
            engine = _create_accurate_engine(factory, spec, sample, full_reference, deadline)
        if engine is None:
            continue
        if spec.precision != "int8":
            timed_backends.add(backend)
        for batch_size, penalty in _list_batch_sizes(engine):
            if autotune_deadline.has_expired:
                yield _Timing(math.inf, spec, engine.batch_size), engine
                return
            engine.batch_size = batch_size
            seconds = _measure_seconds_per_window(engine, windows, deadline)
            yield _Timing(seconds * penalty, spec, batch_size), engine


def _list_batch_sizes(engine: Engine) -> list[tuple[int, float]]:
    """Return the batch sizes to time, each with the factor by which its time is multiplied."""
    if engine.spec.kind is EngineKind.GRAPH:
        return [(engine.batch_size, _TIMING_PENALTY)]
    if engine.spec.kind is EngineKind.OPENVINO:
        return [(engine.batch_size, 1.0)]
    return [(engine.batch_size, 1.0), (max(1, engine.batch_size // 4), _TIMING_PENALTY)]


def _measure_seconds_per_window(engine: Engine, windows: Tensor, deadline: Deadline) -> float:
    """Time `engine` on at least one full batch."""
    batch = windows[torch.arange(max(len(windows), engine.batch_size)) % len(windows)]

    def measure_once() -> float:
        start_time = time.perf_counter()
        engine.compute_logits(batch, deadline).cpu()
        return (time.perf_counter() - start_time) / len(batch)

    seconds = measure_once()
    if seconds * len(windows) < _WARM_UP_THRESHOLD_SECONDS:
        # The first run also prepared kernels for this batch size, which dominates a short measurement.
        seconds = min(seconds, measure_once())
    return seconds
