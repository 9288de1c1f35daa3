"""`SubmissionWriter`: keep the best valid submission file on disk while passes run, and reserve time to write it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ._concurrency import call_with_deadline
from ._deadline import Deadline, DeadlineExceeded
from ._messages import format_count, logger
from ._storage import lock_file
from .aggregation import WeightedMean
from .kaggle_competition import Competition
from .postprocessing import DEFAULT_THRESHOLD, Postprocessing
from .predictors import WeightedPredictor
from .submission_file import arrange_submission, read_existing_submission, write_submission_csv
from .submission_layouts import FileLayout

type Postprocess = Callable[[pd.DataFrame], Any]

_PREVIEW_INTERVAL_SECONDS = 5.0
_MAX_WRITE_TIME_SHARE = 0.1
_MIN_RESERVE_SECONDS = 0.7
_RESERVE_SHARE = 0.01
_MAX_RESERVE_SECONDS = 20.0
_SLOWDOWN_TOLERANCE = 3
_POSTPROCESS_TIME_SHARE = 0.1
_MIN_POSTPROCESS_TIMEOUT_SECONDS = 1.0
_MAX_POSTPROCESS_TIMEOUT_SECONDS = 600.0
_MAX_POSTPROCESS_RESERVE_SHARE = 0.5
_BLOCKED_POSTPROCESS_TIME_SHARE = 0.5
# A complete pass may lack a few unreadable files. One with fewer scores than this share of an earlier file's is worse.
_MIN_REPLACEMENT_SHARE = 0.5
_CSV_RELATIVE_TOLERANCE = 1e-9


@contextmanager
def lock_submission(path: Path) -> Iterator[None]:
    """Hold the exclusive right to write `path`. The operating system releases it if this process dies."""
    message = f"Another submit call is writing {path}. Wait for it, or choose another out=."
    with lock_file(path.with_name(f".{path.name}.lock"), message):
        yield


@dataclass(frozen=True)
class _Coverage:
    """Masks of the sample's rows and classes that hold scores, as opposed to priors."""

    rows: np.ndarray
    classes: np.ndarray

    @property
    def score_count(self) -> int:
        return int(self.rows.sum() * self.classes.sum())

    def compute_mask(self) -> np.ndarray:
        """Return the mask of shape (rows, classes)."""
        return np.outer(self.rows, self.classes)


@dataclass(frozen=True)
class _Content:
    """A file's answers, and the part of them that comes from scores."""

    table: pd.DataFrame
    coverage: _Coverage


@dataclass(frozen=True)
class _Passes:
    """The mean of some passes. It is replaced as a whole, so that an interrupt cannot leave it half updated."""

    mean: WeightedMean
    coverage: _Coverage


def _infer_coverage(answers: pd.DataFrame, prior_answers: pd.DataFrame, layout: FileLayout) -> _Coverage:
    """Return the coverage of a file from an earlier call. Another model's priors show as its most repeated row."""
    row_codes = pd.factorize(pd.util.hash_pandas_object(answers, index=False))[0]
    code_counts = np.bincount(row_codes)
    if layout.has_text_cells:
        # Scored rows often have equal answers, so only a file with one answer throughout is taken for priors.
        has_scores = len(code_counts) > 1 or (len(answers) == 1 and (answers != prior_answers).to_numpy().any())
        return _Coverage(np.full(len(answers), has_scores), np.full(len(layout.classes), has_scores))
    is_most_repeated = (row_codes == code_counts.argmax()) & (code_counts.max() > 1)
    is_score = ~np.isclose(answers, prior_answers, rtol=_CSV_RELATIVE_TOLERANCE, atol=0)
    is_score[is_most_repeated] = False
    return _Coverage(is_score.any(axis=1), is_score.any(axis=0))


class _Postprocessor:
    """Calls the user's `postprocess`, which may fail or block.

    `seconds` is the duration of the latest call that returned, even if it had been abandoned. `is_blocked` says
    whether an abandoned call is still running, and `error` why the latest call gave no result.
    """

    def __init__(self, function: Postprocess | None) -> None:
        self._function = function
        self.seconds = 0.0
        self.is_blocked = False
        self.error: str | None = None

    def apply(self, table: pd.DataFrame, deadline: Deadline) -> pd.DataFrame:
        """Return the function's result for `table`. If there is none by `deadline`, record why and return `table`."""
        function = self._function
        if function is None:
            return table

        def call_function() -> Any:
            start_time = deadline.clock()
            self.is_blocked = True
            try:
                result = function(table.copy())
            finally:
                self.is_blocked = False
            self.seconds = deadline.clock() - start_time
            return result

        try:
            result = call_with_deadline(deadline, call_function)
            if isinstance(result, pd.DataFrame):
                result = result.loc[table.index, table.columns]
            values = np.asarray(result, dtype=float)
            if values.shape != table.shape or not np.isfinite(values).all():
                raise ValueError("it must return finite scores for the same rows and columns")
        except DeadlineExceeded:
            self.error = "timed out"
            return table
        except (Exception, SystemExit) as error:  # A user's function can raise anything, and the scores are still good.
            self.error = f"failed ({type(error).__name__}: {error})"
            return table
        self.error = None
        return pd.DataFrame(values, table.index, table.columns)


class SubmissionWriter:
    """Accumulates passes, and writes their mean. Creating it leaves a valid file at `path`.

    That file holds class priors, unless `path` already holds scores for this competition. Those stay until this call
    has more scores, or until `finish` has a complete pass. Even then, no earlier score is replaced by a prior.

    `table` holds the file's answers, and `has_kept_existing_file` says whether it is still the earlier file. `scores`
    are those of this call's latest write, or else the priors.
    """

    def __init__(
        self,
        competition: Competition,
        path: Path,
        *,
        class_indices: dict[str, int],
        priors: pd.Series,
        method: str,
        postprocess: Postprocess | None,
        deadline: Deadline,
        stored_postprocessing: Postprocessing | None = None,
    ) -> None:
        self.path = path
        self._competition = competition
        self._class_indices = class_indices
        self._priors = priors
        self._method = method
        self._stored_postprocessing = stored_postprocessing or Postprocessing()
        self._postprocessor = _Postprocessor(postprocess)
        self._deadline = deadline
        self._clock = deadline.clock
        self._reserve_seconds = _MIN_RESERVE_SECONDS + deadline.compute_timeout(_RESERVE_SHARE, 0, _MAX_RESERVE_SECONDS)
        self._max_postprocess_reserve_seconds = _MAX_POSTPROCESS_RESERVE_SHARE * max(0.0, deadline.remaining_seconds)
        self._has_complete_pass = False
        self._write_seconds = 0.0
        self._last_write_time = self._clock()
        self._written_passes: _Passes | None = None
        self._thresholds = np.full(len(competition.classes), DEFAULT_THRESHOLD)
        self.set_pass_rows([])

        self.scores = self._create_table(self._passes)
        prior_answers = self._compute_answers(self.scores, self._passes.coverage)
        self._earlier_file = self._read_earlier_file(prior_answers)
        self._file = self._earlier_file or _Content(prior_answers, self._passes.coverage)
        if self._earlier_file is None:
            self._write(self.scores, self._passes.coverage)

    @property
    def table(self) -> pd.DataFrame:
        return self._file.table

    @property
    def is_scored(self) -> np.ndarray:
        """A mask of the rows that were scored by the call that wrote the file."""
        return self._file.coverage.rows

    @property
    def has_kept_existing_file(self) -> bool:
        return self._file is self._earlier_file

    def set_pass_rows(self, rows: Sequence[int]) -> None:
        """Declare the indices of the competition's rows that each pass scores."""
        self._pass_rows = list(rows)
        clips = list(self._competition.rows.values())
        self._pass_clips = [clips[row] for row in rows]
        mean = WeightedMean(len(rows), list(self._priors.index), self._method)
        coverage = _Coverage(np.zeros(len(self._competition.rows), bool), self._mark_classes([]))
        self._passes = _Passes(mean, coverage)

    def set_thresholds(self, thresholds: np.ndarray) -> None:
        """Set the threshold of each of the model's classes, for the writes that follow."""
        for column, name in enumerate(self._competition.classes):
            self._thresholds[column] = thresholds[self._class_indices[name]] if name in self._class_indices else np.inf

    def get_pass_deadline(self) -> Deadline:
        """Return when passes must end, so that the final write fits even if the machine has slowed down."""
        write_seconds = (1 + _SLOWDOWN_TOLERANCE) * self._write_seconds
        postprocess_seconds = _SLOWDOWN_TOLERANCE * self._postprocessor.seconds
        postprocess_seconds = min(postprocess_seconds, self._max_postprocess_reserve_seconds)
        return self._deadline.with_reserve(self._reserve_seconds + write_seconds + postprocess_seconds)

    def list_fallback_classes(self) -> list[str]:
        """Return the sample's classes that the model has, but that the call that wrote the file has not scored."""
        is_fallback = self._mark_classes(self._priors.index) & ~self._file.coverage.classes
        return [name for name, fallback in zip(self._competition.classes, is_fallback, strict=True) if fallback]

    def profile_postprocess(self) -> None:
        """Call `postprocess` once under a time limit, to learn how much time to reserve for it."""
        if self._deadline.is_finite:
            self._postprocessor.apply(self.scores, self._get_intermediate_postprocess_deadline())

    def preview_pass(self, candidate: WeightedPredictor, scores: np.ndarray) -> None:
        """Write a growing pass from time to time."""
        if not self._is_write_due(_PREVIEW_INTERVAL_SECONDS):
            return
        if self._extend_coverage(candidate, scores).score_count > self._file.coverage.score_count:
            self._try_intermediate_write(self._extend_passes(candidate, scores))

    def add_pass(self, candidate: WeightedPredictor, scores: np.ndarray, is_complete: bool) -> None:
        """Add a pass to the mean, and write the result unless writing would take too large a share of the time."""
        self._passes = self._extend_passes(candidate, scores)
        self._has_complete_pass |= is_complete
        added_count = self._passes.coverage.score_count - self._file.coverage.score_count
        is_refinement = added_count == 0 and not self.has_kept_existing_file
        if added_count > 0 or (is_refinement and self._is_write_due(0.0)):
            self._try_intermediate_write(self._passes)

    def flush(self) -> None:
        """Write the passes that are not on disk yet, without a long wait. An earlier file with as many scores stays."""
        if not self._should_write_passes(min_share=1.0):
            return
        table = self._create_table(self._passes)
        if not self._postprocessor.is_blocked:
            deadline = self._deadline.with_timeout(self._get_min_postprocess_timeout())
            table = self._postprocessor.apply(table, deadline)
        self._write_passes(table, self._passes)

    def finish(self) -> None:
        """Write the passes that are not on disk yet."""
        if self._should_write_passes(min_share=_MIN_REPLACEMENT_SHARE if self._has_complete_pass else 1.0):
            self._write_final_table()
        if self._earlier_file and not self.has_kept_existing_file:
            kept_row_count = int(self._mark_kept_scores(self._earlier_file, self._file.coverage).any(axis=1).sum())
            if kept_row_count:
                logger.warning(
                    f"{self.path} keeps its earlier scores instead of priors in {format_count(kept_row_count, 'row')}."
                )

    def _write_final_table(self) -> None:
        table = self._create_table(self._passes)
        was_blocked = self._postprocessor.is_blocked
        if was_blocked:  # Secure the scores before waiting for it again.
            self._write_passes(table, self._passes)
        deadline = self._deadline.with_reserve(self._reserve_seconds / 2 + _SLOWDOWN_TOLERANCE * self._write_seconds)
        if was_blocked:
            deadline = deadline.with_share(_BLOCKED_POSTPROCESS_TIME_SHARE)
        try:
            table = self._postprocessor.apply(table, deadline.with_timeout(_MAX_POSTPROCESS_TIMEOUT_SECONDS))
        except BaseException:  # KeyboardInterrupt above all.
            self._write_passes(table, self._passes)
            raise
        if not (was_blocked and self._postprocessor.error):
            self._write_passes(table, self._passes)
        if self._postprocessor.error:
            logger.warning(f"postprocess {self._postprocessor.error}, so the file holds the scores without it.")

    def _should_write_passes(self, min_share: float) -> bool:
        """Return whether the file lacks a pass. An earlier file yields to more than `min_share` of its score count."""
        if self._written_passes is self._passes:
            return False
        earlier_count = 0
        if self.has_kept_existing_file:
            # Scores of classes that this model lacks are kept by every write, so they do not count against it.
            shared_classes = self._file.coverage.classes & self._mark_classes(self._priors.index)
            earlier_count = _Coverage(self._file.coverage.rows, shared_classes).score_count
        return self._passes.coverage.score_count > min_share * earlier_count

    def _read_earlier_file(self, prior_answers: pd.DataFrame) -> _Content | None:
        start_time = self._clock()
        table = read_existing_submission(self.path, self._competition)
        if table is None:
            return None
        coverage = _infer_coverage(table, prior_answers, self._competition.layout)
        # A write formats the table and reads it back, which takes several times as long as this read.
        self._write_seconds = _SLOWDOWN_TOLERANCE * (self._clock() - start_time)
        return _Content(table, coverage) if coverage.score_count else None

    def _mark_classes(self, model_classes: Sequence[str]) -> np.ndarray:
        """Return a mask of the sample's classes that match one of `model_classes`."""
        is_listed = self._priors.index.isin(model_classes)
        indices = self._class_indices
        return np.array([name in indices and is_listed[indices[name]] for name in self._competition.classes], bool)

    def _extend_coverage(self, candidate: WeightedPredictor, scores: np.ndarray) -> _Coverage:
        rows = self._passes.coverage.rows.copy()
        rows[self._pass_rows] |= np.isfinite(scores[:, 0])
        return _Coverage(rows, self._passes.coverage.classes | self._mark_classes(candidate.predictor.classes))

    def _extend_passes(self, candidate: WeightedPredictor, scores: np.ndarray) -> _Passes:
        mean = copy.deepcopy(self._passes.mean)
        mean.add(scores, candidate.predictor.classes, candidate.class_weights)
        return _Passes(mean, self._extend_coverage(candidate, scores))

    def _create_table(self, passes: _Passes) -> pd.DataFrame:
        priors = self._priors.to_numpy()
        values = np.tile(priors, (len(self._competition.rows), 1))
        scores = self._stored_postprocessing.apply(passes.mean.compute(), self._pass_clips, list(self._priors.index))
        values[self._pass_rows] = np.where(np.isnan(scores), priors, scores)
        return arrange_submission(values, self._class_indices, self._competition)

    def _compute_answers(self, table: pd.DataFrame, coverage: _Coverage) -> pd.DataFrame:
        layout = self._competition.layout
        if not layout.uses_thresholds:
            return layout.compute_answers(table, self._thresholds)
        # A prior is no detection, however low the threshold is.
        return layout.compute_answers(table, np.where(coverage.compute_mask(), self._thresholds, np.inf))

    def _estimate_write_seconds(self) -> float:
        return self._write_seconds + self._postprocessor.seconds

    def _is_write_due(self, min_interval_seconds: float) -> bool:
        interval_seconds = min_interval_seconds + self._estimate_write_seconds() / _MAX_WRITE_TIME_SHARE
        return self._clock() - self._last_write_time >= interval_seconds

    def _get_min_postprocess_timeout(self) -> float:
        return max(_MIN_POSTPROCESS_TIMEOUT_SECONDS, _SLOWDOWN_TOLERANCE * self._postprocessor.seconds)

    def _get_intermediate_postprocess_deadline(self) -> Deadline:
        deadline = self.get_pass_deadline()
        timeout_seconds = deadline.compute_timeout(
            _POSTPROCESS_TIME_SHARE, self._get_min_postprocess_timeout(), _MAX_POSTPROCESS_TIMEOUT_SECONDS
        )
        return deadline.with_timeout(timeout_seconds)

    def _try_intermediate_write(self, passes: _Passes) -> None:
        if self.get_pass_deadline().with_reserve(self._estimate_write_seconds()).has_expired:
            return
        table = self._create_table(passes)
        if not self._postprocessor.is_blocked:
            table = self._postprocessor.apply(table, self._get_intermediate_postprocess_deadline())
        try:
            self._write_passes(table, passes)
        except OSError:  # The file is still valid, and the final write runs after the stored features are deleted.
            self._last_write_time = self._clock()

    def _write_passes(self, table: pd.DataFrame, passes: _Passes) -> None:
        """Write the table of `passes`. If it lacks `postprocess`, the final write still has to try that."""
        self._write(table, passes.coverage)
        self._written_passes = None if self._postprocessor.error else passes

    def _mark_kept_scores(self, earlier_file: _Content, coverage: _Coverage) -> np.ndarray:
        """Return a mask of the earlier file's answers that lie outside `coverage`."""
        if self._competition.layout.has_class_columns:
            is_kept = earlier_file.coverage.compute_mask() & ~coverage.compute_mask()
        else:
            is_kept = (earlier_file.coverage.rows & ~coverage.rows)[:, None]
        for row, clip in enumerate(self._competition.rows.values()):
            header = self._competition.headers.get(clip.file)
            if header and clip.start >= header.duration_seconds:  # No call can have scored a segment past the end.
                is_kept[row] = False
        return is_kept

    def _write(self, table: pd.DataFrame, coverage: _Coverage) -> None:
        start_time = self._clock()
        answers = self._compute_answers(table, coverage)
        if self._earlier_file:
            answers = answers.mask(self._mark_kept_scores(self._earlier_file, coverage), self._earlier_file.table)
        write_submission_csv(answers, self._competition, self.path)
        self._file = _Content(answers, coverage)
        self.scores = table
        self._last_write_time = self._clock()
        self._write_seconds = self._last_write_time - start_time
