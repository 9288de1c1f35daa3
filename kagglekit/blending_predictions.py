"""The out-of-fold predictions of several training runs, aligned by id and class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from ._concurrency import map_in_threads
from .aggregation import WeightedMean
from .blending_ranks import convert_to_ranks
from .cross_fitting import ensure_several_folds
from .ensemble import Ensemble, OutOfFold, get_out_of_fold

_NO_FOLD = -1


@dataclass
class _Run:
    """A training run, with the folds of the models that were assigned to it so far."""

    identity: dict[str, Any] | None
    folds: set[int | None]


def assign_run_indices(models: Sequence[Ensemble]) -> np.ndarray:
    """Return each model's run index. Models that hold disjoint folds of one training run share an index."""
    runs: list[_Run] = []
    run_indices = []
    for model in models:
        folds = get_folds(model)
        for run_index, run in enumerate(runs):
            if run.identity and run.identity == _get_run_key(model) and run.folds.isdisjoint(folds):
                run.folds.update(folds)
                run_indices.append(run_index)
                break
        else:
            run_indices.append(len(runs))
            runs.append(_Run(_get_run_key(model), folds))
    return np.array(run_indices)


def _get_run_key(model: Ensemble) -> dict[str, Any] | None:
    """Return the run's identity without the outputs of its callables, whose last digits differ between machines."""
    if model.identity is None:
        return None
    return {
        key: value["source"] if isinstance(value, dict) and "outputs" in value else value
        for key, value in model.identity.items()
    }


def get_folds(model: Ensemble) -> set[int | None]:
    """Return the folds that the members have held out."""
    return {member.fold for member in model.members}


def align_columns(values: np.ndarray, source_classes: Sequence[str], target_classes: Sequence[str]) -> np.ndarray:
    """Reorder the columns from `source_classes` to `target_classes`, with zeros for the missing classes."""
    table = pd.DataFrame(values, columns=list(source_classes))
    return table.reindex(columns=list(target_classes), fill_value=0).to_numpy(float)


@dataclass(frozen=True, kw_only=True)
class RunPredictions:
    """The out-of-fold predictions of every run, over the union of their ids and classes."""

    scores: np.ndarray  # runs x ids x classes; NaN where a run has no prediction
    has_weight: np.ndarray  # runs x ids x classes; False where the members that predicted a score have no weight
    truth: pd.DataFrame
    folds: np.ndarray
    groups: np.ndarray
    method: str
    is_aligned: bool  # whether every run has the same ids in the same folds

    def compute_mean(self, run_weights: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the weighted mean of the runs' scores for the selected `rows`."""
        classes = list(self.truth.columns)
        mean = WeightedMean(len(self.folds[rows]), classes, self.method)
        for scores, has_weight, run_weight in zip(self.scores, self.has_weight, run_weights, strict=True):
            mean.add(scores[rows], classes, np.where(has_weight[rows], run_weight, 0.0))
        return mean.compute(0.0)

    def compute_cross_fitted_mean(self, fit_weights: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return each fold's mean, with the weights that `fit_weights` returns for the mask of the other folds."""
        folds = ensure_several_folds(self.folds, self.groups)
        scores = np.empty(self.truth.shape)
        for fold in np.unique(folds):
            is_held_out = folds == fold
            scores[is_held_out] = self.compute_mean(fit_weights(~is_held_out), is_held_out)
        return scores

    def convert_to_ranks(self, quantiles: Sequence[np.ndarray]) -> Self:
        """Return these predictions as ranks, given the quantiles of each run."""
        ranks = [convert_to_ranks(*pair) for pair in zip(self.scores, quantiles, strict=True)]
        return replace(self, scores=np.stack(ranks))

    def create_out_of_fold(self, scores: np.ndarray) -> OutOfFold:
        """Return the out-of-fold tables for the blended `scores`."""
        table = pd.DataFrame(scores, index=self.truth.index, columns=self.truth.columns)
        return OutOfFold(scores=table, truth=self.truth, folds=self.folds, groups=self.groups)


def stack_run_predictions(
    models: Sequence[Ensemble], run_indices: np.ndarray, classes: list[str], method: str
) -> RunPredictions | None:
    """Align the models' out-of-fold predictions. Return None if a model has none, or has duplicate ids."""
    tables = []
    all_ids = []
    for out_of_fold in map_in_threads(get_out_of_fold, models):  # The CSV parser releases the GIL.
        if out_of_fold is None or out_of_fold.scores.index.has_duplicates:
            return None
        tables.append(out_of_fold)
        all_ids.extend(out_of_fold.scores.index)
    ids = pd.Index(all_ids, name="id").unique()

    run_count = run_indices.max() + 1
    scores = np.full((run_count, len(ids), len(classes)), np.nan)
    has_weight = np.zeros(scores.shape, dtype=bool)
    truth = np.full((len(ids), len(classes)), np.nan)
    folds_by_run = np.full((run_count, len(ids)), _NO_FOLD)
    groups = np.zeros(len(ids), dtype=int)
    # Reverse order gives precedence to the first model's truth and groups.
    for model, out_of_fold, run_index in reversed(list(zip(models, tables, run_indices, strict=True))):
        rows = ids.get_indexer(out_of_fold.scores.index)
        model_truth = out_of_fold.truth.reindex(columns=classes).to_numpy()
        truth[rows] = np.where(np.isnan(model_truth), truth[rows], model_truth)
        groups[rows] = out_of_fold.groups
        scores[run_index, rows] = out_of_fold.scores.reindex(columns=classes).to_numpy()
        folds_by_run[run_index, rows] = out_of_fold.folds
        for fold in np.unique(out_of_fold.folds):
            has_weight[run_index, rows[out_of_fold.folds == fold]] = _find_weighted_classes(model, fold, classes)

    # Each id takes its fold from the first run that predicts it.
    first_run_indices = (folds_by_run >= 0).argmax(axis=0)
    folds = folds_by_run[first_run_indices, np.arange(len(ids))]
    return RunPredictions(
        scores=scores,
        has_weight=has_weight,
        truth=pd.DataFrame(truth, index=ids, columns=classes),
        folds=folds,
        groups=groups,
        method=method,
        is_aligned=bool((folds_by_run == folds).all()),
    )


def _find_weighted_classes(model: Ensemble, fold: int, classes: Sequence[str]) -> np.ndarray:
    """Return a 1 x classes mask of the classes for which a member of `fold` has a positive weight."""
    is_in_fold = [member.fold == fold for member in model.members]
    fold_weights = model.weights[is_in_fold].sum(axis=0, keepdims=True)
    return align_columns(fold_weights, model.classes, classes) > 0
