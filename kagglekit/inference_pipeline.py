"""`InferencePipeline`: the one path from audio to scores.

Each worker thread takes a batch of clips, decodes it, computes its features once per extractor, runs every predictor
on the windows, and copies the logits to the host once. A GPU's predictors all run on that GPU's own thread.
"""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ._concurrency import (
    CallTracker,
    DaemonThreadPool,
    Watchdog,
    get_worker_count,
    map_in_threads,
    map_with_watchdog,
    wait_for_result,
)
from ._deadline import NO_DEADLINE, Deadline
from ._process_state import preserve_random_state
from .audio_files import AudioError, AudioFile, Clip
from .audio_segments import group_clips_into_batches, sample_evenly
from .devices import CPU
from .feature_cache import TemporaryFeatureStore
from .features import FeatureExtractor, WaveformExtractor, join_features
from .predictors import BatchResult, NetworkOutput, Predictor, PredictorTimeout, ReadTimeout, WindowLogits
from .transfers import move_to_host

# Enough windows to keep a device busy, and on a CPU few enough to stay in its cache.
_CPU_WINDOWS_PER_BATCH = 32
_GPU_WINDOWS_PER_BATCH = 128
# One batch runs on a GPU and one waits for it, while the other workers keep every core decoding.
_WAITING_WORKERS_PER_GPU = 2
_TIMING_CLIP_COUNT = 8
_SMALL_WORKLOAD_TIMING_CLIP_COUNT = 2
_SMALL_WORKLOAD_WINDOWS = 200
_TIMING_REPEAT_THRESHOLD_SECONDS = 1.0

type ClipFeatures = Tensor | AudioError
# Calls a function that runs predictors, on the thread on which they must run.
type Execute = Callable[[Callable[[], list[_DeviceOutput]]], list[_DeviceOutput]]


def get_windows_per_batch(device: torch.device) -> int:
    """Return the number of windows that the pipeline processes together on `device`."""
    return _CPU_WINDOWS_PER_BATCH if device.type == "cpu" else _GPU_WINDOWS_PER_BATCH


def _group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _call_directly[Result](function: Callable[[], Result]) -> Result:
    return function()


def _call_on_thread[Result](thread: DaemonThreadPool, deadline: Deadline, function: Callable[[], Result]) -> Result:
    return wait_for_result(thread.submit(function), deadline)


@dataclass(frozen=True)
class _DeviceOutput:
    """One predictor's output for every window of some clips, still on the device."""

    output: NetworkOutput
    clip_indices: list[int]
    start_frames: list[int]


def _run_predictors(
    predictors: Sequence[Predictor], clips: Sequence[Tensor], deadline: Deadline, on_start: Callable[[Predictor], None]
) -> list[_DeviceOutput]:
    """Run each predictor on all windows of `clips`. Predictors with equal splitters share those windows."""
    results = {}
    for group in _group_by(predictors, lambda predictor: predictor.splitter):
        outputs: dict[Predictor, list[NetworkOutput]] = {predictor: [] for predictor in group}
        clip_indices: list[int] = []
        start_frames: list[int] = []
        for batch in group[0].splitter.split(clips, get_windows_per_batch(clips[0].device)):
            clip_indices += batch.clip_indices
            start_frames += batch.start_frames
            for predictor in group:
                on_start(predictor)
                outputs[predictor].append(predictor.predict(batch.inputs, deadline))
        for predictor in group:
            results[predictor] = _DeviceOutput(_concatenate_outputs(outputs[predictor]), clip_indices, start_frames)
    return [results[predictor] for predictor in predictors]


def _concatenate_outputs(outputs: Sequence[NetworkOutput]) -> NetworkOutput:
    frame_logits = [output.frame_logits for output in outputs if output.frame_logits is not None]
    clip_logits = torch.cat([output.clip_logits for output in outputs])
    embeddings = [output.embeddings for output in outputs if output.embeddings is not None]
    return NetworkOutput(
        clip_logits, torch.cat(frame_logits) if frame_logits else None, torch.cat(embeddings) if embeddings else None
    )


def _copy_to_host(device_outputs: Sequence[_DeviceOutput]) -> list[WindowLogits]:
    """Copy all logits in one transfer, as float64: in float32, confident probabilities would tie at 1."""
    tensors = []
    for item in device_outputs:
        tensors.append(item.output.clip_logits)
        if item.output.frame_logits is not None:
            tensors.append(item.output.frame_logits)
        if item.output.embeddings is not None:
            tensors.append(item.output.embeddings)
    flat = move_to_host(torch.cat([tensor.flatten() for tensor in tensors])).double()
    parts = flat.split([tensor.numel() for tensor in tensors])
    arrays = (part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True))
    return [
        WindowLogits(
            clip_logits=next(arrays),
            frame_logits=None if item.output.frame_logits is None else next(arrays),
            embeddings=None if item.output.embeddings is None else next(arrays),
            clip_indices=np.array(item.clip_indices),
            start_frames=np.array(item.start_frames),
        )
        for item in device_outputs
    ]


def compute_window_logits(
    predictors: Sequence[Predictor],
    clips: Sequence[Tensor],
    deadline: Deadline = NO_DEADLINE,
    *,
    execute: Execute = _call_directly,
    on_start: Callable[[Predictor], None] = lambda predictor: None,
) -> list[WindowLogits]:
    """Run `predictors` on the features of `clips`, through `execute`. One that overflows is rerun in float32."""
    results = _copy_to_host(execute(partial(_run_predictors, predictors, clips, deadline, on_start)))

    def rerun_in_float32(predictor: Predictor) -> list[_DeviceOutput]:
        predictor.use_float32(clips[0].device)
        return _run_predictors([predictor], clips, deadline, on_start)

    for index, predictor in enumerate(predictors):
        output_shape = results[index].clip_logits.shape[1:]
        if output_shape != (len(predictor.classes),):
            raise ValueError(
                f"{predictor.name} returns logits of shape {output_shape} per window, "
                f"but has {len(predictor.classes)} classes."
            )
        if not np.isfinite(results[index].clip_logits).all():
            results[index] = _copy_to_host(execute(partial(rerun_in_float32, predictor)))[0]
        if not np.isfinite(results[index].clip_logits).all():
            raise FloatingPointError(f"{predictor.name} returned NaN or infinite logits.")
    return results


def aggregate_scores(predictor: Predictor, logits: WindowLogits, clip_count: int) -> np.ndarray:
    """Return probabilities of shape (clips, classes), with NaN for a clip that has no window."""
    window_scores = torch.from_numpy(logits.clip_logits).sigmoid().numpy()
    first_rows = np.flatnonzero(np.diff(logits.clip_indices, prepend=-1))
    scores = np.full((clip_count, len(predictor.classes)), np.nan)
    scores[logits.clip_indices[first_rows]] = predictor.splitter.aggregate(window_scores, first_rows)
    return predictor.transform_scores(scores)


def score_features(predictor: Predictor, clips: Sequence[Tensor], deadline: Deadline = NO_DEADLINE) -> np.ndarray:
    """Run the pipeline's scoring stage on features that are already computed, in the calling thread."""
    return aggregate_scores(predictor, compute_window_logits([predictor], clips, deadline)[0], len(clips))


class InferencePipeline:
    """Scores a list of clips, whose `durations` are in seconds, with any predictors. Use it as a context manager.

    A file whose read blocks for `read_timeout_seconds` is treated as unreadable. With `isolate_files`, each file has
    its own batches and its own worker, so that slow files wait in parallel. With `widen_segments`, a segment that is
    shorter than a predictor's window is extended with the audio around it.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        durations: Sequence[float],
        devices: Sequence[torch.device] = (CPU,),
        *,
        read_timeout_seconds: float = math.inf,
        isolate_files: bool = False,
        widen_segments: bool = True,
    ) -> None:
        self.clips = clips
        self._durations = durations
        self._devices = list(dict.fromkeys(CPU if device.type == "cpu" else device for device in devices))
        self._read_timeout_seconds = read_timeout_seconds
        self._isolate_files = isolate_files
        self._predictor_calls = CallTracker()
        self._widens_segments = widen_segments and any(clip.end is not None for clip in clips)
        self._stalled_files: set[object] = set()
        self._extractors: dict[tuple[str, torch.device], FeatureExtractor] = {}
        self._samples: dict[Hashable, list[Tensor]] = {}
        self._feature_stores: dict[Hashable, TemporaryFeatureStore] = {}
        self._device_threads: dict[torch.device, DaemonThreadPool] = {}
        self.restart_device_threads()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for thread in self._device_threads.values():
            thread.shutdown()
        for store in self._feature_stores.values():
            store.close()

    def create_retry_pipeline(self, rows: Sequence[int], read_timeout_seconds: float) -> "InferencePipeline":
        """Return a pipeline for the clips at `rows`, whose reads have timed out in this one."""
        return InferencePipeline(
            [self.clips[row] for row in rows],
            [self._durations[row] for row in rows],
            self._devices,
            read_timeout_seconds=read_timeout_seconds,
            isolate_files=True,
        )

    def wait_until_idle(self, predictor: Predictor, deadline: Deadline) -> bool:
        """Return whether every abandoned call of `predictor` returns before `deadline`."""
        return self._predictor_calls.wait_until_idle(predictor, deadline)

    def restart_device_threads(self) -> None:
        """Abandon each device's thread, in which a predictor may be stuck, and start a new one.

        A GPU keeps one long-lived thread because cuDNN plans are per thread. On the CPU that thread only loads and
        times predictors, with the single torch thread that each worker has.
        """
        for thread in self._device_threads.values():
            thread.shutdown()
        self._device_threads = {device: DaemonThreadPool(1, torch_thread_count=1) for device in self._devices}

    # Features

    def _get_feature_key(self, extractor: FeatureExtractor, predictor: Predictor) -> Hashable:
        return extractor.cache_key, predictor.splitter.window_seconds if self._widens_segments else None

    def list_feature_keys(self, predictor: Predictor) -> tuple[Hashable, ...]:
        """Return a key per part of the features, which predictors share with it. A segment is widened to the window."""
        return tuple(self._get_feature_key(part, predictor) for part in predictor.extractor.parts)

    def retain_features(self, predictor: Predictor) -> None:
        """Keep the features of `predictor` on disk from now on, so that later runs do not decode the audio again."""
        for part in predictor.extractor.parts:
            if not isinstance(part, WaveformExtractor):  # Waveforms are too large to be worth storing.
                key = self._get_feature_key(part, predictor)
                self._feature_stores.setdefault(key, TemporaryFeatureStore(part.storage))

    def release_features(self, keys: Iterable[Hashable]) -> None:
        """Delete what `retain_features` has stored under `keys`."""
        for key in keys:
            store = self._feature_stores.pop(key, None)
            if store is not None:
                store.close()

    def has_features(self, key: Hashable) -> bool:
        """Return whether the features with this key are stored for every clip."""
        store = self._feature_stores.get(key)
        return store is not None and store.row_count == len(self.clips)

    def _extract_features(
        self,
        extractor: FeatureExtractor,
        clips: Sequence[Clip],
        *,
        window_seconds: float | None,
        device: torch.device,
        watchdog: Watchdog,
    ) -> list[ClipFeatures]:
        def observe_read(file: AudioFile | None) -> None:
            if file is None:
                watchdog.disarm()
            else:
                watchdog.arm(file, self._read_timeout_seconds)

        key = (extractor.cache_key, device)
        if key not in self._extractors:
            self._extractors.setdefault(key, copy.deepcopy(extractor).to(device))  # The first thread's copy is kept.
        is_readable = [clip.file not in self._stalled_files for clip in clips]
        readable_clips = [clip for clip, readable in zip(clips, is_readable, strict=True) if readable]
        min_segment_seconds = window_seconds if window_seconds and self._widens_segments else 0.0
        features = iter(self._extractors[key].extract_clips(readable_clips, min_segment_seconds, observe_read))
        timeout_error = ReadTimeout(f"reading it blocked for more than {self._read_timeout_seconds:.3g} s")
        return [next(features) if readable else timeout_error for readable in is_readable]

    def _get_features(
        self,
        predictor: Predictor,
        rows: Sequence[int],
        *,
        known_parts: dict[Hashable, list[ClipFeatures]],
        device: torch.device,
        watchdog: Watchdog,
    ) -> list[ClipFeatures]:
        """Return the features of `rows`. `known_parts` collects the expensive parts, for other predictors."""
        parts = []
        for extractor in predictor.extractor.parts:
            key = self._get_feature_key(extractor, predictor)
            store = self._feature_stores.get(key)
            features = known_parts.get(key) or (store.read(rows, device) if store else None)
            if features is None:
                clips = [self.clips[row] for row in rows]
                features = self._extract_features(
                    extractor, clips, window_seconds=predictor.splitter.window_seconds, device=device, watchdog=watchdog
                )
                if store:
                    store.write(rows, features)
            if extractor.is_expensive:
                known_parts[key] = features
            parts.append(features)
        return [join_features(clip_parts) for clip_parts in zip(*parts, strict=True)]

    def sample_features(
        self, predictor: Predictor, clip_count: int, deadline: Deadline = NO_DEADLINE, windows_per_clip: int = 1
    ) -> list[Tensor]:
        """Return the features, on the CPU, of the beginning of up to `clip_count` evenly spaced readable clips."""
        window_seconds = predictor.splitter.window_seconds
        key = (predictor.extractor.cache_key, window_seconds, clip_count, windows_per_clip)
        if key in self._samples:
            return self._samples[key]
        clips = self._sample_excerpts(clip_count, window_seconds and windows_per_clip * window_seconds)

        def extract_clip(index: int, watchdog: Watchdog) -> tuple[int, ClipFeatures]:
            extract = partial(self._extract_features, window_seconds=window_seconds, device=CPU, watchdog=watchdog)
            return index, join_features([extract(part, [clips[index]])[0] for part in predictor.extractor.parts])

        results = dict(map_with_watchdog(extract_clip, range(len(clips)), self._stalled_files.add, deadline))
        self._samples[key] = [features for _, features in sorted(results.items()) if isinstance(features, Tensor)]
        return self._samples[key]

    def _sample_excerpts(self, clip_count: int, seconds: float | None) -> list[Clip]:
        """Return evenly spaced clips, each cut to its first `seconds`."""
        clips = sample_evenly(self.clips, clip_count)
        if seconds is None:
            return clips
        return [replace(clip, end=min(clip.end or math.inf, clip.start + seconds)) for clip in clips]

    # Loading and timing

    def estimate_encoder_seconds_by_key(self, predictor: Predictor, deadline: Deadline) -> dict[Hashable, float]:
        """Time each expensive part of the features on one window per worker, and extrapolate to all clips."""
        window_seconds = predictor.splitter.window_seconds
        clips = self._sample_excerpts(get_worker_count(), window_seconds)

        def measure_seconds(extractor: FeatureExtractor, clip: Clip, watchdog: Watchdog) -> float:
            extract = partial(self._extract_features, window_seconds=window_seconds, device=self._devices[0])
            extract(extractor, [clip], watchdog=watchdog)  # The first call in a thread includes initialisation.
            start_time = time.perf_counter()
            extract(extractor, [clip], watchdog=watchdog)
            return time.perf_counter() - start_time

        seconds_by_key = {}
        for part in predictor.extractor.parts:
            if part.is_expensive:
                timings = map_with_watchdog(partial(measure_seconds, part), clips, self._stalled_files.add, deadline)
                seconds = max(timings, default=0.0) * self.count_windows(predictor) / get_worker_count()
                seconds_by_key[self._get_feature_key(part, predictor)] = seconds
        return seconds_by_key

    def count_windows(self, predictor: Predictor) -> float:
        """Estimate the number of windows in all clips."""
        return sum(map(predictor.splitter.estimate_window_count, self._durations))

    def estimate_batch_share(self, predictor: Predictor) -> float:
        """Estimate the share of a run's duration that one batch can take, while every worker has one."""
        costs = [predictor.splitter.estimate_window_count(seconds) for seconds in self._durations]
        batch_cost = max([get_windows_per_batch(self._devices[0]), *costs])
        return min(1.0, batch_cost * get_worker_count() / max(sum(costs), 1))

    def _sample_windows(self, predictor: Predictor, workload_scale: float, deadline: Deadline) -> Tensor | None:
        """Return the sample that `predictor` asks for: the first window of each of several clips."""
        window_count = predictor.count_sample_windows(self.count_windows(predictor) * workload_scale)
        clips = self.sample_features(predictor, window_count, deadline) if window_count else []
        if not clips:
            return None
        return torch.cat([next(predictor.splitter.split([clip], 1)).inputs for clip in clips])

    def _sample_timing_clips(self, predictor: Predictor, deadline: Deadline) -> list[Tensor]:
        is_small = self.count_windows(predictor) < _SMALL_WORKLOAD_WINDOWS or not predictor.is_concurrent
        clip_count = _SMALL_WORKLOAD_TIMING_CLIP_COUNT if is_small else _TIMING_CLIP_COUNT
        return self.sample_features(predictor, clip_count, deadline)

    def prefetch_samples(
        self, predictor: Predictor, deadline: Deadline, workload_scale: float = 1.0, *, needs_timing: bool
    ) -> None:
        """Decode the clips that `load` needs, and with `needs_timing` those that `estimate_run_seconds` needs."""
        self._sample_windows(predictor, workload_scale, deadline)
        if needs_timing:
            self._sample_timing_clips(predictor, deadline)

    def load(
        self, predictors: Sequence[Predictor], deadline: Deadline = NO_DEADLINE, workload_scale: float = 1.0
    ) -> None:
        """Prepare `predictors` on every device, for a workload `workload_scale` times the size of these clips."""
        samples = {predictor: self._sample_windows(predictor, workload_scale, deadline) for predictor in predictors}
        # Building a network draws from the global generators, which overlapping threads cannot restore.
        with preserve_random_state(CPU):
            for device in self._devices:
                self._load_on_device(samples, device, deadline)

    def _load_on_device(
        self, samples: dict[Predictor, Tensor | None], device: torch.device, deadline: Deadline
    ) -> None:
        def load_predictor(predictor: Predictor) -> None:
            self._predictor_calls.call([predictor], partial(predictor.load, device, samples[predictor], deadline))

        # Nothing else may run during an engine trial or a graph capture. On the CPU, only the first predictor of each
        # architecture runs trials, so the others load in parallel.
        parallel_predictors = []
        for group in _group_by(samples, lambda predictor: predictor.cost_key):
            serial_count = 1 if device.type == "cpu" else len(group)
            for predictor in group[:serial_count]:
                _call_on_thread(self._device_threads[device], deadline, partial(load_predictor, predictor))
            parallel_predictors += group[serial_count:]
        if parallel_predictors:
            list(map_in_threads(load_predictor, parallel_predictors, deadline))

    def estimate_run_seconds(self, predictor: Predictor, deadline: Deadline) -> float:
        """Time a loaded predictor on a few clips, and extrapolate to all clips. Decoding is not included."""
        window_count = self.count_windows(predictor)
        clips = self._sample_timing_clips(predictor, deadline)
        if not clips:
            return 0.0
        device = CPU if isinstance(predictor.extractor, WaveformExtractor) else self._devices[0]

        def measure_seconds() -> float:
            start_time = time.perf_counter()
            device_clips = [clip.to(device) for clip in clips]
            self._predictor_calls.call([predictor], partial(score_features, predictor, device_clips, deadline))
            return time.perf_counter() - start_time

        device_thread = self._device_threads[self._devices[0]]
        seconds = _call_on_thread(device_thread, deadline, measure_seconds)
        if not predictor.is_concurrent or seconds < _TIMING_REPEAT_THRESHOLD_SECONDS:
            # The first call includes one-time initialisation.
            seconds = _call_on_thread(device_thread, deadline, measure_seconds)
        durations = [clip.shape[-1] / predictor.extractor.frame_rate for clip in clips]
        seconds_per_window = seconds / sum(map(predictor.splitter.estimate_window_count, durations))
        return seconds_per_window * window_count / self._get_concurrency(predictor)

    def _get_concurrency(self, predictor: Predictor) -> int:
        if not predictor.is_concurrent:
            return 1
        return get_worker_count() if self._devices[0].type == "cpu" else len(self._devices)

    # Scoring

    def run(
        self,
        predictors: Sequence[Predictor],
        deadline: Deadline = NO_DEADLINE,
        *,
        predictor_timeout_seconds: float = math.inf,
    ) -> Iterator[BatchResult]:
        """Score every clip with loaded predictors, and yield the batches as they complete.

        Raises PredictorTimeout if a predictor blocks on one batch of windows for `predictor_timeout_seconds`.
        """
        # A worker that outlives this run must not reach the threads that `restart_device_threads` creates later.
        device_threads = self._device_threads

        def handle_stall(subject: object) -> None:
            if isinstance(subject, Predictor):
                raise PredictorTimeout(f"it did not return within {predictor_timeout_seconds:.3g} s")
            self._stalled_files.add(subject)

        def execute(device: torch.device, function: Callable[[], list[_DeviceOutput]]) -> list[_DeviceOutput]:
            tracked_function = partial(self._predictor_calls.call, predictors, function)
            if device.type == "cpu":
                return tracked_function()
            return _call_on_thread(device_threads[device], deadline, tracked_function)

        def process_batch(job: tuple[int, list[int]], watchdog: Watchdog) -> BatchResult:
            batch_index, rows = job
            device = self._devices[batch_index % len(self._devices)]
            compute_logits = partial(
                compute_window_logits,
                deadline=deadline,
                execute=partial(execute, device),
                on_start=partial(watchdog.arm, timeout_seconds=predictor_timeout_seconds),
            )
            return self._process_batch(
                predictors, rows, device=device, watchdog=watchdog, compute_logits=compute_logits
            )

        batches = self._create_batches(predictors[0])
        min_worker_count = self._get_min_worker_count(predictors, len(batches))
        return map_with_watchdog(
            process_batch, enumerate(batches), handle_stall, deadline, min_worker_count=min_worker_count
        )

    def _get_min_worker_count(self, predictors: Sequence[Predictor], batch_count: int) -> int:
        """Return how many workers a run needs even on few cores, because some of them only wait."""
        if self._isolate_files:
            return max(1, batch_count)
        gpu_count = sum(device.type == "cuda" for device in self._devices)
        # A frozen encoder runs in the workers, so each further worker would hold its activations on the GPU too.
        has_encoder = any(part.is_expensive for predictor in predictors for part in predictor.extractor.parts)
        if not gpu_count or has_encoder:
            return 1
        return max(1, min(batch_count, get_worker_count() + _WAITING_WORKERS_PER_GPU * gpu_count))

    def _create_batches(self, predictor: Predictor) -> list[list[int]]:
        """Return the rows of each batch."""
        costs = [predictor.splitter.estimate_window_count(seconds) for seconds in self._durations]
        batches = group_clips_into_batches(self.clips, costs, get_windows_per_batch(self._devices[0]))
        if not self._isolate_files:
            return batches
        return [rows for batch in batches for rows in _group_by(batch, lambda row: self.clips[row].file)]

    def _process_batch(
        self,
        predictors: Sequence[Predictor],
        rows: list[int],
        *,
        device: torch.device,
        watchdog: Watchdog,
        compute_logits: Callable[[Sequence[Predictor], Sequence[Tensor]], list[WindowLogits]],
    ) -> BatchResult:
        start_time = time.perf_counter()
        feature_seconds = 0.0
        errors = {}
        window_logits = {}
        scores = {predictor: np.full((len(rows), len(predictor.classes)), np.nan) for predictor in predictors}
        known_parts: dict[Hashable, list[ClipFeatures]] = {}
        for group in _group_by(predictors, self.list_feature_keys):
            feature_start_time = time.perf_counter()
            readable = {}
            clips = self._get_features(group[0], rows, known_parts=known_parts, device=device, watchdog=watchdog)
            for index, features in enumerate(clips):
                if isinstance(features, AudioError):
                    errors[self.clips[rows[index]].file] = features
                else:
                    readable[index] = features
            feature_seconds += time.perf_counter() - feature_start_time
            if not readable:
                continue
            outputs = compute_logits(group, list(readable.values()))
            watchdog.disarm()
            for predictor, logits in zip(group, outputs, strict=True):
                scores[predictor][list(readable)] = aggregate_scores(predictor, logits, len(readable))
                window_logits[predictor] = replace(logits, rows=[rows[index] for index in readable])
        feature_time_share = feature_seconds / max(time.perf_counter() - start_time, 1e-9)
        return BatchResult(rows, scores, window_logits, errors, feature_time_share)
