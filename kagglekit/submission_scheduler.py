"""Decide which predictors score the test clips before the deadline, and in which order.

A pass is one predictor's run over all clips. Passes run in order of weight per second. A predictor that fails or
blocks loses only its own pass. A timeout only postpones: the file or predictor gets a second attempt after the other
passes, because on a loaded machine it may only have been slow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ._deadline import Deadline, DeadlineExceeded
from ._messages import create_progress_bar, logger
from .audio_files import AudioError, AudioFile
from .predictors import Predictor, PredictorTimeout, ReadTimeout, WeightedPredictor

if TYPE_CHECKING:  # `submit` imports this module before its first write, which must not wait for torch.
    from .inference_pipeline import InferencePipeline

_PROFILING_TIME_SHARE = 0.25  # Spent at most on starting to time predictors before the first pass.
_LOAD_TIME_SHARE = 1 / 3
_BATCH_TIME_SHARE = 0.15
_MIN_TIMEOUT_SECONDS = 2.0
_MAX_TIMEOUT_SECONDS = 300.0
_BATCH_SLOWDOWN_TOLERANCE = 10
_PASS_SLOWDOWN_TOLERANCE = 3
# No step may take more of the remaining time while other predictors wait, unless it is expected to.
_MAX_STEP_TIME_SHARE = 0.5
_LAST_RESORT_TIMEOUT_SECONDS = 3600.0
_ABANDONED_CALL_TIME_SHARE = 0.25
_MAX_RETRY_WAIT_SECONDS = 60.0


class ScoreReceiver(Protocol):
    """Receives a predictor's probabilities, (clips, classes), with NaN for the clips that it has not scored."""

    def preview_pass(self, candidate: WeightedPredictor, scores: np.ndarray) -> None:
        """Take the scores so far of a pass that may still fail. This is called only for an essential pass."""

    def add_pass(self, candidate: WeightedPredictor, scores: np.ndarray, is_complete: bool) -> None:
        """Take a pass into the result. An incomplete one is essential, or holds the rows of retried files."""

    def flush(self) -> None:
        """Save the added passes without delay, because the call is being interrupted."""


@dataclass
class ScheduleResult:
    """What became of each predictor. `pass_seconds` holds the duration of the passes in the result, by name."""

    pass_seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, BaseException] = field(default_factory=dict)
    skipped: list[WeightedPredictor] = field(default_factory=list)
    file_errors: dict[AudioFile, AudioError] = field(default_factory=dict)


@dataclass(frozen=True)
class _PartialPass:
    candidate: WeightedPredictor
    scores: np.ndarray
    seconds: float

    @property
    def row_count(self) -> int:
        return int(np.isfinite(self.scores[:, 0]).sum())


def _list_stalled_files(errors: dict[AudioFile, AudioError]) -> list[AudioFile]:
    return [file for file, error in errors.items() if isinstance(error, ReadTimeout)]


class PassScheduler:
    """Runs as many passes on `pipeline` as fit.

    `get_deadline` is called before each step, because the time reserved for the final write can grow. Engines are
    selected for a workload `workload_scale` times the size of the pipeline's clips.
    """

    def __init__(
        self,
        pipeline: InferencePipeline,
        get_deadline: Callable[[], Deadline],
        receiver: ScoreReceiver | None,
        workload_scale: float = 1.0,
    ) -> None:
        self._pipeline = pipeline
        self._get_deadline = get_deadline
        self._clock = get_deadline().clock
        self._receiver = receiver
        self._workload_scale = workload_scale
        self._result = ScheduleResult()
        self._loaded: set[Predictor] = set()
        self._timed_out: list[WeightedPredictor] = []
        self._partial_passes: list[_PartialPass] = []
        self._scored_classes: set[str] = set()
        # The rows that each pass in the result lacks because a read timed out, and the files that timed out twice.
        self._stalled_rows: dict[WeightedPredictor, list[int]] = {}
        self._blocked_files: set[AudioFile] = set()
        self._network_seconds: dict[Hashable, float] = {}
        self._feature_seconds = 0.0
        self._encoder_seconds_by_key: dict[Hashable, float] = {}  # of each frozen encoder, by feature key

    def run(self, candidates: Sequence[WeightedPredictor]) -> ScheduleResult:
        """Run passes until every candidate has been attempted, or the deadline has passed."""
        try:
            self._run_first_attempts(candidates)
            self._retry_stalled_files()
            self._retry_timed_out_predictors()
            self._add_partial_passes()
            self._retry_stalled_files()
        except BaseException:  # KeyboardInterrupt above all.
            self._add_partial_passes()
            if self._receiver:
                self._receiver.flush()
            raise
        return self._result

    def _run_first_attempts(self, candidates: Sequence[WeightedPredictor]) -> None:
        by_weight = sorted(candidates, key=lambda candidate: -candidate.class_weights.sum())
        queue = self._sort_by_priority(self._profile_architectures(by_weight))
        while queue:
            # What has blocked one predictor is likely to block others of its architecture, so those go last.
            timed_out_cost_keys = {candidate.predictor.cost_key for candidate in self._timed_out}
            candidate = min(queue, key=lambda candidate: candidate.predictor.cost_key in timed_out_cost_keys)
            queue.remove(candidate)
            is_final_attempt = (
                not queue and not self._timed_out and self._has_mostly_unscored_classes(candidate.predictor)
            )
            self._attempt_pass(candidate, waiting=queue, is_final_attempt=is_final_attempt)

    def _retry_timed_out_predictors(self) -> None:
        """Run again each predictor whose abandoned call returns, which shows that it was slow and not blocked."""
        if not self._timed_out:
            return
        wait_deadline = self._get_deadline().with_share(_ABANDONED_CALL_TIME_SHARE)
        wait_deadline = wait_deadline.with_timeout(_MAX_RETRY_WAIT_SECONDS)
        queue = list(self._timed_out)
        while queue and not self._get_deadline().has_expired:
            # A predictor that is already idle goes first, so that none waits behind a blocked one.
            now = self._get_deadline().with_timeout(0)
            candidate = min(queue, key=lambda candidate: not self._pipeline.wait_until_idle(candidate.predictor, now))
            queue.remove(candidate)
            if self._pipeline.wait_until_idle(candidate.predictor, wait_deadline):
                logger.info(f"{candidate.predictor.name} was only slow, and runs again.")
                del self._result.failures[candidate.predictor.name]
                self._attempt_pass(candidate, waiting=queue, is_final_attempt=True)

    def _retry_stalled_files(self) -> None:
        """Read the files that timed out again, with a longer timeout, and add them to the passes that lack them."""
        clips = self._pipeline.clips
        stalled_rows = self._stalled_rows
        self._stalled_rows = {}
        all_rows = set().union(*stalled_rows.values())
        rows = sorted(row for row in all_rows if clips[row].file not in self._blocked_files)
        if not rows or self._get_deadline().has_expired:
            return
        read_timeout_seconds = self._get_deadline().compute_timeout(_MAX_STEP_TIME_SHARE, 0, _MAX_RETRY_WAIT_SECONDS)
        with self._pipeline.create_retry_pipeline(rows, read_timeout_seconds) as retry_pipeline:
            for candidate, missing_rows in stalled_rows.items():
                if all(clips[row].file in self._blocked_files for row in missing_rows):
                    continue
                scores = self._score_retried_rows(retry_pipeline, candidate.predictor, np.array(rows))
                is_missing = np.isin(np.arange(len(clips)), missing_rows)
                scores[~is_missing] = np.nan  # A file that stalled only in a later pass must not count twice.
                if self._receiver and np.isfinite(scores).any():
                    self._receiver.add_pass(candidate, scores, is_complete=False)

    def _score_retried_rows(self, pipeline: InferencePipeline, predictor: Predictor, rows: np.ndarray) -> np.ndarray:
        """Run `pipeline`, whose clips are those at `rows`. Return scores for all clips, with NaN for the others."""
        scores = np.full((len(self._pipeline.clips), len(predictor.classes)), np.nan)
        deadline = self._get_deadline()
        timeout_seconds = deadline.compute_timeout(_LOAD_TIME_SHARE, _MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS)
        pipeline.retain_features(predictor)
        try:
            deadline.check()
            pipeline.prefetch_samples(predictor, deadline, needs_timing=False)
            pipeline.load([predictor], deadline.with_timeout(timeout_seconds))
            for batch in pipeline.run([predictor], deadline, predictor_timeout_seconds=timeout_seconds):
                scores[rows[batch.rows]] = batch.scores[predictor]
                for row in batch.rows:
                    self._result.file_errors.pop(pipeline.clips[row].file, None)
                self._result.file_errors |= batch.errors
                self._blocked_files.update(_list_stalled_files(batch.errors))
        except (Exception, SystemExit) as error:  # The predictor's pass over the other files is still good.
            logger.debug(f"{predictor.name} failed on the retried files: {error!r}")
            pipeline.restart_device_threads()
        predictor.unload()
        return scores

    def _has_mostly_unscored_classes(self, predictor: Predictor) -> bool:
        """Return whether most classes of `predictor` have no pass yet, so that even a part of its pass is valuable."""
        return len(self._scored_classes.intersection(predictor.classes)) < len(predictor.classes) / 2

    def estimate_pass_seconds(self, predictor: Predictor) -> float:
        """Estimate a pass from the last pass or trial of its architecture, or else from the slowest one known."""
        slowest_seconds = max(self._network_seconds.values(), default=0.0)
        seconds = self._network_seconds.get(predictor.cost_key, slowest_seconds)
        for key in self._pipeline.list_feature_keys(predictor):
            if not self._pipeline.has_features(key):
                seconds += self._encoder_seconds_by_key.get(key, self._feature_seconds)
        return seconds

    def _profile_architectures(self, candidates: list[WeightedPredictor]) -> list[WeightedPredictor]:
        """Load and time one candidate of each architecture, if the order matters. Return those that did not fail."""
        representatives: dict[Hashable, WeightedPredictor] = {}
        for candidate in candidates:
            representatives.setdefault(candidate.predictor.cost_key, candidate)
        if len(representatives) < 2 or not self._get_deadline().is_finite:
            return candidates
        profiling_deadline = self._get_deadline().with_share(_PROFILING_TIME_SHARE)
        failed = []
        for candidate in representatives.values():
            if profiling_deadline.has_expired:
                break
            try:
                self._load(candidate.predictor, is_final_attempt=False)
            except (Exception, SystemExit) as error:
                self._record_error(candidate, error)
                failed.append(candidate)
        return [candidate for candidate in candidates if candidate not in failed]

    def _sort_by_priority(self, candidates: list[WeightedPredictor]) -> list[WeightedPredictor]:
        """Order by weight per second, alternating between runs. A candidate that can finish goes first."""
        if not candidates:
            return []
        seconds = {candidate: self.estimate_pass_seconds(candidate.predictor) for candidate in candidates}
        by_value = sorted(candidates, key=lambda item: -item.class_weights.sum() / max(seconds[item], 1e-9))
        run_counts: Counter[str] = Counter()
        rank_in_run = {}
        for candidate in by_value:
            rank_in_run[candidate] = run_counts[candidate.run_id]
            run_counts[candidate.run_id] += 1
        ordered = sorted(by_value, key=lambda candidate: rank_in_run[candidate])
        max_first_pass_seconds = _MAX_STEP_TIME_SHARE * self._get_deadline().remaining_seconds
        first = min(ordered, key=lambda candidate: max(seconds[candidate], max_first_pass_seconds))
        return [first, *(candidate for candidate in ordered if candidate is not first)]

    def _attempt_pass(
        self, candidate: WeightedPredictor, *, waiting: Sequence[WeightedPredictor], is_final_attempt: bool
    ) -> None:
        """Load and run `candidate`, and record the outcome. A last resort has no timeout but the deadline."""
        predictor = candidate.predictor
        feature_keys = set(self._pipeline.list_feature_keys(predictor))
        waiting_keys = {key for other in waiting for key in self._pipeline.list_feature_keys(other.predictor)}
        if feature_keys & waiting_keys:
            self._pipeline.retain_features(predictor)
        try:
            self._check_pass_fits(predictor)
            self._load(predictor, is_final_attempt)
            self._check_pass_fits(predictor)
            self._run_pass(candidate, has_waiting=bool(waiting), is_final_attempt=is_final_attempt)
        except (Exception, SystemExit) as error:  # A user's code can raise anything, and the others are still good.
            self._record_error(candidate, error)
        predictor.unload()
        self._loaded.discard(predictor)
        self._pipeline.release_features(feature_keys - waiting_keys)

    def _record_error(self, candidate: WeightedPredictor, error: BaseException) -> None:
        if isinstance(error, DeadlineExceeded | PredictorTimeout):
            self._pipeline.restart_device_threads()
        if isinstance(error, DeadlineExceeded):
            self._result.skipped.append(candidate)
            return
        if isinstance(error, PredictorTimeout):
            self._timed_out.append(candidate)
        self._result.failures[candidate.predictor.name] = error
        logger.warning(f"{candidate.predictor.name} failed and is left out: {type(error).__name__}: {error}")

    def _check_pass_fits(self, predictor: Predictor) -> None:
        """Raise DeadlineExceeded for a pass that cannot finish, unless it is essential."""
        deadline = self._get_deadline()
        deadline.check()
        is_known_cost = predictor.cost_key in self._network_seconds
        if is_known_cost and not self._has_mostly_unscored_classes(predictor):
            deadline.with_reserve(self.estimate_pass_seconds(predictor)).check()

    def _load(self, predictor: Predictor, is_final_attempt: bool) -> None:
        if predictor in self._loaded:
            return
        deadline = self._get_deadline()
        timeout_seconds = _LAST_RESORT_TIMEOUT_SECONDS
        if not is_final_attempt:
            timeout_seconds = deadline.compute_timeout(_LOAD_TIME_SHARE, _MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS)
        # Reading the sample has its own timeout per file, and must not count against the predictor.
        needs_timing = predictor.cost_key not in self._network_seconds
        self._pipeline.prefetch_samples(predictor, deadline, self._workload_scale, needs_timing=needs_timing)
        if needs_timing:
            self._encoder_seconds_by_key |= self._pipeline.estimate_encoder_seconds_by_key(predictor, deadline)
        load_deadline = deadline.with_timeout(timeout_seconds)
        try:
            self._pipeline.load([predictor], load_deadline, self._workload_scale)
            if needs_timing:
                self._network_seconds[predictor.cost_key] = self._pipeline.estimate_run_seconds(
                    predictor, load_deadline
                )
        except DeadlineExceeded:
            deadline.check()
            raise PredictorTimeout(f"it did not load and run within {timeout_seconds:.3g} s") from None
        self._loaded.add(predictor)

    def _compute_batch_timeout(self, predictor: Predictor, deadline: Deadline, has_waiting: bool) -> float:
        """Return the seconds for which `predictor` may block on one batch."""
        expected_seconds = self.estimate_pass_seconds(predictor) * self._pipeline.estimate_batch_share(predictor)
        timeout_seconds = max(
            deadline.compute_timeout(_BATCH_TIME_SHARE, _MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS),
            _BATCH_SLOWDOWN_TOLERANCE * expected_seconds,
        )
        if not has_waiting:
            return timeout_seconds
        max_step_seconds = _MAX_STEP_TIME_SHARE * deadline.remaining_seconds
        return min(timeout_seconds, max(max_step_seconds, 2 * expected_seconds, _MIN_TIMEOUT_SECONDS))

    def _run_pass(self, candidate: WeightedPredictor, *, has_waiting: bool, is_final_attempt: bool) -> None:
        predictor = candidate.predictor
        has_mostly_unscored_classes = self._has_mostly_unscored_classes(predictor)
        deadline = self._get_deadline()
        if (
            has_waiting and not has_mostly_unscored_classes
        ):  # A pass that is far slower than expected must leave time for the rest.
            tolerated_seconds = _PASS_SLOWDOWN_TOLERANCE * self.estimate_pass_seconds(predictor)
            deadline = deadline.with_timeout(max(tolerated_seconds, _MAX_STEP_TIME_SHARE * deadline.remaining_seconds))
        batch_timeout = _LAST_RESORT_TIMEOUT_SECONDS
        if not is_final_attempt:
            batch_timeout = self._compute_batch_timeout(predictor, deadline, has_waiting)

        clip_count = len(self._pipeline.clips)
        scores = np.full((clip_count, len(predictor.classes)), np.nan)
        feature_time_share = 0.0
        start_time = self._clock()
        try:
            with create_progress_bar(clip_count, f"Pass {len(self._result.pass_seconds) + 1}", "row") as progress_bar:
                for batch in self._pipeline.run([predictor], deadline, predictor_timeout_seconds=batch_timeout):
                    scores[batch.rows] = batch.scores[predictor]
                    feature_time_share += batch.feature_time_share * len(batch.rows) / clip_count
                    self._result.file_errors |= batch.errors
                    progress_bar.update(len(batch.rows))
                    if has_mostly_unscored_classes and self._receiver:
                        self._receiver.preview_pass(candidate, scores)
        except BaseException:
            if has_mostly_unscored_classes:
                self._partial_passes.append(_PartialPass(candidate, scores, self._clock() - start_time))
            raise

        seconds = self._clock() - start_time
        self._network_seconds[predictor.cost_key] = seconds * (1 - feature_time_share)
        if self._encoder_seconds_by_key.keys().isdisjoint(self._pipeline.list_feature_keys(predictor)):
            self._feature_seconds = max(self._feature_seconds, seconds * feature_time_share)
        self._add_pass(candidate, scores, seconds=seconds, is_complete=True)

    def _add_partial_passes(self) -> None:
        """Add the longest unfinished passes, where no complete pass has made them unnecessary."""
        partial_passes = sorted(self._partial_passes, key=lambda partial_pass: -partial_pass.row_count)
        self._partial_passes = []
        for partial_pass in partial_passes:
            candidate = partial_pass.candidate
            if partial_pass.row_count and self._has_mostly_unscored_classes(candidate.predictor):
                self._result.failures.pop(candidate.predictor.name, None)
                self._result.skipped = [other for other in self._result.skipped if other is not candidate]
                self._add_pass(candidate, partial_pass.scores, seconds=partial_pass.seconds, is_complete=False)

    def _add_pass(self, candidate: WeightedPredictor, scores: np.ndarray, *, seconds: float, is_complete: bool) -> None:
        self._result.pass_seconds[candidate.predictor.name] = seconds
        self._scored_classes.update(candidate.predictor.classes)
        stalled_files = set(_list_stalled_files(self._result.file_errors))
        unscored_rows = np.flatnonzero(np.isnan(scores[:, 0])).tolist()
        self._stalled_rows[candidate] = [
            row for row in unscored_rows if self._pipeline.clips[row].file in stalled_files
        ]
        if self._receiver:
            self._receiver.add_pass(candidate, scores, is_complete)
