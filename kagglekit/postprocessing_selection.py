"""Choose post-processing steps from labelled scores. A step is kept only if its cross-fitted gain is reliable."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial

import numpy as np

from .cross_fitting import Objective, ensure_several_folds, find_best_index, is_reliable_gain
from .metrics import METRICS, POSITIVE_THRESHOLD, Metric
from .postprocessing import DEFAULT_THRESHOLD, Postprocessing, SegmentOrder, center_scores

# `Postprocessing.aggregate` and `.tta`, which determine the members' scores.
type WindowChoice = tuple[str | None, int | None]
# Returns the post-processing with one step fitted to the rows at the given indices.
type _StepFitter = Callable[[Postprocessing, np.ndarray], Postprocessing]

DEFAULT_WINDOWS: WindowChoice = (None, None)

_SMOOTHING_KERNELS = ((0.1, 0.8, 0.1), (0.25, 0.5, 0.25), (0.1, 0.2, 0.4, 0.2, 0.1))
_FILE_WEIGHTS = (0.2, 0.35, 0.5)
_THRESHOLD_RANGE = (1e-6, 1 - 1e-6)
# A class with this many positives gets the threshold halfway between its own and the common one.
_SHRINKAGE_POSITIVE_COUNT = 10
_MAX_CACHED_TABLE_COUNT = 8


class Step(StrEnum):
    """The steps of post-processing, in the order in which they are chosen."""

    AGGREGATION = "aggregation"
    SHIFTS = "shifts"
    SMOOTHING = "smoothing"
    FILE_SCALING = "file_scaling"
    THRESHOLDS = "thresholds"


@dataclass(frozen=True, kw_only=True)
class PostprocessingSelector:
    """Labelled rows, with the members' mean for each `WindowChoice` in `scores`. All tables are rows x `classes`."""

    scores: Mapping[WindowChoice, np.ndarray]
    truth: np.ndarray
    classes: Sequence[str]
    order: SegmentOrder
    folds: np.ndarray
    groups: np.ndarray
    metric: Metric
    steps: Collection[Step] = tuple(Step)
    _tables: dict[Postprocessing, np.ndarray] = field(default_factory=dict, init=False)

    def select(self, is_selected: np.ndarray) -> Postprocessing:
        """Return the steps that help the rows in the mask `is_selected`. No other row's labels are read."""
        rows = np.flatnonzero(is_selected)
        selected = Postprocessing()
        for alternatives in self._list_alternatives():
            selected = self._try_step(partial(self._select_alternative, alternatives), selected, rows, self.metric)
        if Step.THRESHOLDS in self.steps:
            # Rescaling the classes would change a ranking metric, so thresholds only serve F1 and lists of labels then.
            centers_scores = self.metric.name == "f1" or self.metric.name not in METRICS
            objective = self.metric if centers_scores else METRICS["f1"]
            for is_per_class in (False, True):
                selected = self._try_step(partial(self._fit_thresholds, is_per_class), selected, rows, objective)
            selected = replace(selected, centers_scores=centers_scores and bool(selected.thresholds))
        return selected

    def compute_scores(self, postprocessing: Postprocessing) -> np.ndarray:
        """Return the scores of all rows, as `predict` would with `postprocessing`."""
        if postprocessing.centers_scores:
            return self._compute_centered_scores(postprocessing, slice(None))
        return self._combine_segments(postprocessing)

    def compute_cross_fitted_scores(self) -> np.ndarray:
        """Return each fold's scores under the post-processing that the other folds select."""
        folds = ensure_several_folds(self.folds, self.groups)
        scores = np.empty(self.truth.shape)
        for fold in np.unique(folds):
            is_held_out = folds == fold
            scores[is_held_out] = self.compute_scores(self.select(~is_held_out))[is_held_out]
        return scores

    def _list_alternatives(self) -> list[list[dict[str, object]]]:
        """Return, for each step that has a few settings to choose from, the fields of each setting."""
        aggregates = dict.fromkeys(aggregate for aggregate, _ in self.scores if aggregate)
        shift_counts = dict.fromkeys(tta for _, tta in self.scores if tta)
        has_segments = len(self.order.file_starts) < len(self.order.rows)
        alternatives: dict[Step, list[dict[str, object]]] = {
            Step.AGGREGATION: [{"aggregate": aggregate} for aggregate in aggregates],
            Step.SHIFTS: [{"tta": tta} for tta in shift_counts],
            Step.SMOOTHING: [{"smoothing": kernel} for kernel in _SMOOTHING_KERNELS if self.order.is_adjacent.any()],
            Step.FILE_SCALING: [{"file_weight": weight} for weight in _FILE_WEIGHTS if has_segments],
        }
        return [settings for step, settings in alternatives.items() if settings and step in self.steps]

    def _try_step(
        self, fit_step: _StepFitter, current: Postprocessing, rows: np.ndarray, objective: Objective
    ) -> Postprocessing:
        """Return `current` with the step fitted to `rows` if its cross-fitted gain there is reliable."""
        if len(rows) < 2:
            return current
        folds = ensure_several_folds(self.folds[rows], self.groups[rows])
        scores = np.empty((len(rows), len(self.classes)))
        for fold in np.unique(folds):
            is_held_out = folds == fold
            fitted = fit_step(current, rows[~is_held_out])
            scores[is_held_out] = self._compute_centered_scores(fitted, rows[is_held_out])
        baseline = self._compute_centered_scores(current, rows)
        if is_reliable_gain(objective, self.truth[rows], scores=scores, baseline=baseline, folds=folds):
            return fit_step(current, rows)
        return current

    def _select_alternative(
        self, alternatives: Sequence[Mapping[str, object]], current: Postprocessing, rows: np.ndarray
    ) -> Postprocessing:
        candidates = [current, *(replace(current, **fields) for fields in alternatives)]  # type: ignore[arg-type]
        truth = self.truth[rows]
        values = [self.metric(truth, self._combine_segments(candidate)[rows]) for candidate in candidates]
        return candidates[find_best_index(values)]

    def _fit_thresholds(self, is_per_class: bool, current: Postprocessing, rows: np.ndarray) -> Postprocessing:
        truth = self.truth[rows]
        scores = self._combine_segments(current)[rows]
        thresholds = np.full(len(self.classes), fit_threshold(truth, scores))
        if is_per_class:
            class_thresholds = np.array([fit_threshold(*pair) for pair in zip(truth.T, scores.T, strict=True)])
            positive_counts = (truth >= POSITIVE_THRESHOLD).sum(axis=0)
            shares = positive_counts / (positive_counts + _SHRINKAGE_POSITIVE_COUNT)
            thresholds = thresholds ** (1 - shares) * class_thresholds**shares
        return replace(current, thresholds=dict(zip(self.classes, thresholds.tolist(), strict=True)))

    def _compute_centered_scores(self, postprocessing: Postprocessing, rows: np.ndarray | slice) -> np.ndarray:
        """Return the scores of `rows`, rescaled so that any threshold lies at 0.5."""
        scores = self._combine_segments(postprocessing)[rows]
        if not postprocessing.thresholds:
            return scores
        return center_scores(scores, np.array([postprocessing.thresholds[name] for name in self.classes]))

    def _combine_segments(self, postprocessing: Postprocessing) -> np.ndarray:
        """Return the scores of all rows before any threshold. They depend on no label, so all folds share them."""
        key = replace(postprocessing, thresholds={}, centers_scores=False)
        scores = self._tables.pop(key, None)
        if scores is None:
            scores = key.combine_segments(self.scores[key.aggregate, key.tta], self.order)
        self._tables[key] = scores
        if len(self._tables) > _MAX_CACHED_TABLE_COUNT:
            del self._tables[next(iter(self._tables))]  # the least recently used
        return scores


def fit_threshold(truth: np.ndarray, scores: np.ndarray) -> float:
    """Return the threshold with the highest F1 over all entries, or 0.5 if none is positive. NaN truth is ignored.

    >>> round(fit_threshold(np.array([0, 0, 1, 1]), np.array([0.01, 0.1, 0.2, 0.3])), 2)
    0.15
    """
    positives = np.sort(scores[truth >= POSITIVE_THRESHOLD])
    if len(positives) == 0:
        return DEFAULT_THRESHOLD
    negatives = np.sort(scores[truth < POSITIVE_THRESHOLD])
    # The best threshold lies just under a positive's score.
    true_positive_counts = len(positives) - np.searchsorted(positives, positives)
    true_negative_counts = np.searchsorted(negatives, positives)
    false_positive_counts = len(negatives) - true_negative_counts
    best = np.argmax(true_positive_counts / (true_positive_counts + false_positive_counts + len(positives)))
    next_negative = negatives[true_negative_counts[best] - 1] if true_negative_counts[best] else 0.0
    return float(np.clip((positives[best] + next_negative) / 2, *_THRESHOLD_RANGE))
