"""`fit_postprocessing`: choose a model's post-processing on labelled clips, and store it in a copy of the model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from ._messages import format_count, format_list, logger
from ._storage import PathLike, check_directory_unused, create_directory_atomically
from ._validation import check_choice, check_type, resolve_path
from .cross_fitting import ensure_several_folds
from .dataset import Dataset, check_dataset
from .devices import Devices, resolve_devices
from .ensemble import (
    Ensemble,
    ModelSource,
    Networks,
    OutOfFold,
    copy_member,
    get_out_of_fold,
    open_model,
    open_trained_model,
)
from .ensemble_copy import save_model_copy
from .metrics import MetricSource, resolve_metric
from .postprocessing import SegmentOrder, remove_postprocessing, save_postprocessing
from .postprocessing_scoring import find_seen_clips, link_copies_in_data, score_unseen_clips
from .postprocessing_selection import DEFAULT_WINDOWS, PostprocessingSelector, Step, WindowChoice
from .recipes import CHOICES
from .train_data import Role, check_inputs, create_training_data

_SHIFT_COUNT = 2
_MIN_CLIP_COUNT = 2
_PROBABILITY_RANGE = (1e-30, 1 - 1e-15)  # The logit is finite within it.
_MIN_SAME_CLIP_CORRELATION = 0.5


def fit_postprocessing(
    model: ModelSource,
    data: Dataset,
    *,
    out: PathLike,
    steps: Sequence[str] | None = None,
    metric: MetricSource | None = None,
    networks: Networks = None,
    skip_bad: bool = False,
    devices: Devices = None,
) -> Ensemble:
    """Choose a model's aggregation, test-time shifts, smoothing, file-level scaling and thresholds.

    A step is kept only if its cross-fitted gain is positive. `predict` and `submit` then apply the steps, and
    `bundle` and `optimize` keep them.

    Parameters
    ----------
    model : Ensemble or path
        A trained model or its directory. Any post-processing that it has is replaced.
    data : Dataset
        Labelled clips that resemble the test set. Smoothing and file-level scaling need segments of recordings. It
        may be the training data: a clip is scored only by the members that did not train on it, on a copy of it or
        on its group.
    out : path
        A new or empty directory for the result.
    steps : list of str, optional
        The steps to try, from "aggregation", "shifts", "smoothing", "file_scaling" and "thresholds". By default all.
        "shifts" doubles the time that a network takes to predict.
    metric : str or callable, optional
        The metric to maximize, which becomes that of the result. By default the model's.
    networks : dict, list or callable, optional
        The factories of your own networks, if the model was trained with any.
    skip_bad : bool, default False
        Leave out unreadable files with a warning, instead of raising an error that lists them.
    devices : int, str or list, optional
        The devices to use, such as `["cuda:0"]`. By default every GPU, or else the CPU.

    Returns
    -------
    Ensemble
        The same members with their post-processing. `.score` and `.oof` are cross-fitted on `data`.

    Examples
    --------
    >>> soundscapes = kk.read_dataset("input/train_soundscapes_labels.csv")  # doctest: +SKIP
    >>> final = kk.fit_postprocessing("runs/blend", soundscapes, out="runs/final")  # doctest: +SKIP
    """
    model = remove_postprocessing(open_trained_model(model, networks))
    model.check_factories()
    if metric is not None:
        model = replace(model, metric=metric)
    resolved_metric = resolve_metric(model.metric)
    check_dataset("data", data)
    if set(model.classes).isdisjoint(data.classes):
        raise ValueError(f"data has no class in common with model. It has {format_list(data.classes)}.")
    selected_steps = _parse_steps(steps)
    check_choice("skip_bad", skip_bad, (True, False))
    resolved_devices = resolve_devices(devices)
    output_directory = resolve_path("out", out)
    check_directory_unused(output_directory)

    inputs = check_inputs({Role.DATA: data}, skip_bad)
    split_recipe = model.members[0].recipe.replace(folds=1)  # One fold makes no demands on the groups.
    clip_table = link_copies_in_data(model, create_training_data(inputs, split_recipe))
    is_seen, is_leak_free = find_seen_clips(model, clip_table)
    _check_unseen_clips(is_seen)
    scores, is_scored = score_unseen_clips(
        model,
        clip_table,
        is_seen=is_seen,
        choices=_list_window_choices(model, selected_steps),
        devices=resolved_devices,
        skip_bad=skip_bad,
    )
    data = inputs.datasets[Role.DATA][is_scored]
    scores = {choice: table[is_scored] for choice, table in scores.items()}
    folds = data.folds
    stored = _match_out_of_fold(model, data.ids, scores[DEFAULT_WINDOWS], is_seen[is_scored].any(axis=1))
    if stored is not None:
        scores = _anchor_scores(scores, stored.scores.to_numpy())
        folds = np.where(np.isnan(stored.folds), folds, stored.folds).astype(int)
    selector = PostprocessingSelector(
        scores=scores,
        truth=data.align_targets(model.classes),
        classes=model.classes,
        order=SegmentOrder.from_clips(data.clips),
        folds=folds,
        groups=clip_table.components[is_scored],
        metric=resolved_metric,
        steps=selected_steps,
    )
    postprocessing = selector.select(np.ones(len(data), bool))
    out_of_fold = _create_out_of_fold(selector, data.ids) if is_leak_free else None

    with create_directory_atomically(output_directory) as staging_directory:
        fitted = save_postprocessing(_copy_model(model, data, staging_directory), postprocessing, out_of_fold)
    message = f"Post-processing keeps {postprocessing.describe()}."
    if fitted.score is not None:
        baseline = resolved_metric(selector.truth, scores[DEFAULT_WINDOWS])
        message += f" Cross-fitted {resolved_metric.name} {fitted.score:.4f}, against {baseline:.4f} without it."
    logger.info(message)
    return replace(open_model(output_directory, model.networks), metric=model.metric)


def _parse_steps(steps: Sequence[str] | None) -> list[Step]:
    if steps is None:
        return list(Step)
    check_type("steps", steps, list | tuple, "a list of step names")
    for name in steps:
        check_choice("steps", name, [step.value for step in Step])
    return [Step(name) for name in steps]


def _check_unseen_clips(is_seen: np.ndarray) -> None:
    """Raise ValueError unless some clips have a leak-free member, and log how many have none."""
    excluded_count = int(is_seen.all(axis=1).sum())
    if len(is_seen) - excluded_count < _MIN_CLIP_COUNT:
        raise ValueError(
            f"data has {format_count(len(is_seen), 'clip')}, and every member of model was trained on "
            f"{excluded_count:,} of them, their copies or their groups. Pass at least {_MIN_CLIP_COUNT} held-out clips."
        )
    if excluded_count:
        logger.info(f"Leaving out {format_count(excluded_count, 'clip')} on which every member was trained.")


def _list_window_choices(model: Ensemble, steps: Collection[Step]) -> list[WindowChoice]:
    """Return the window settings to compare, without those that the members already have."""
    recipes = [member.recipe for member in model.members]
    aggregates: list[str | None] = [None]
    if Step.AGGREGATION in steps:
        aggregates += [name for name in CHOICES["aggregate"] if any(recipe.aggregate != name for recipe in recipes)]
    shift_counts: list[int | None] = [None]
    if Step.SHIFTS in steps and any(recipe.tta == 1 and recipe.encoder_mode != "probe" for recipe in recipes):
        shift_counts.append(_SHIFT_COUNT)
    return list(product(aggregates, shift_counts))


def _match_out_of_fold(
    model: Ensemble, ids: Sequence[str], scores: np.ndarray, is_training_clip: np.ndarray
) -> OutOfFold | None:
    """Return the model's stored scores and folds for `ids`, with NaN where it has none. None means other clips."""
    stored = get_out_of_fold(model)
    if stored is None or stored.scores.index.has_duplicates:
        return None
    rows = stored.scores.index.get_indexer(pd.Index(ids))
    is_stored = rows >= 0
    if not is_stored.any():
        return None
    table = stored.scores.reindex(ids)
    # Other audio can have the same ids. With `valid=`, no member has trained on the stored clips, so only their scores
    # identify them.
    if not is_training_clip[is_stored].any():
        with np.errstate(invalid="ignore", divide="ignore"):
            correlation = np.corrcoef(table.to_numpy()[is_stored].ravel(), scores[is_stored].ravel())[0, 1]
        if not correlation > _MIN_SAME_CLIP_CORRELATION:
            return None
    return replace(stored, scores=table, folds=np.where(is_stored, stored.folds[rows], np.nan))


def _anchor_scores(scores: dict[WindowChoice, np.ndarray], stored: np.ndarray) -> dict[WindowChoice, np.ndarray]:
    """Shift the logits of every choice, so that those of the default choice are the `stored` ones, unless NaN.

    A model's blend weights or kept epochs may have been chosen with a clip's label, which its stored score excludes.
    """

    def compute_logits(probabilities: np.ndarray) -> np.ndarray:
        return logit(probabilities.clip(*_PROBABILITY_RANGE))

    offsets = np.nan_to_num(compute_logits(stored) - compute_logits(scores[DEFAULT_WINDOWS]))
    return {choice: expit(compute_logits(table) + offsets) for choice, table in scores.items()}


def _create_out_of_fold(selector: PostprocessingSelector, ids: Sequence[str]) -> OutOfFold:
    index = pd.Index(ids, name="id")
    return OutOfFold(
        scores=pd.DataFrame(selector.compute_cross_fitted_scores(), index, selector.classes),
        truth=pd.DataFrame(selector.truth, index, selector.classes),
        folds=ensure_several_folds(selector.folds, selector.groups),
        groups=selector.groups,
    )


def _copy_model(model: Ensemble, data: Dataset, output_directory: Path) -> Ensemble:
    members = [
        copy_member(model, member, output_directory, f"member-{index}") for index, member in enumerate(model.members)
    ]
    return save_model_copy(model, output_directory, members, dict(zip(data.ids, data.clips, strict=True)))
