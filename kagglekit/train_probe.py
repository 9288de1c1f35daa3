"""Train one fold of a probe: fit a head on cached encoder output, and refit it with pseudo-labelled audio."""

from contextlib import suppress
from itertools import batched

import numpy as np
import torch

from ._deadline import DeadlineExceeded
from ._messages import logger
from .devices import CPU
from .inference_pipeline import score_features
from .inference_predictors import ModulePredictor
from .probe import ProbeHead, locate_columns
from .probe_fitting import FittedProbe, fit_probe
from .probe_ridge import ALWAYS_FITTED
from .train_data import SamplePool, concatenate_pools
from .train_fold import FoldTask, write_fold_results
from .train_probe_samples import create_probe_samples
from .train_pseudo_labels import convert_to_pseudo_labels
from .windows import FixedWindowSplitter

_CLIPS_PER_READ = 256
_UNTRUSTED_WEIGHT = 0.5  # of a clip whose targets are unreliable, relative to a labelled one


def train_probe_fold(task: FoldTask, device: torch.device) -> None:
    """Write a fold's member and results, unless its deadline passes first. A fold is short, so it has no checkpoint.

    It runs on the CPU, whatever `device` is.
    """
    with torch.no_grad(), suppress(DeadlineExceeded):
        task.deadline.check()
        history = task.create_history()
        pseudo_label_round_count = task.recipe.rounds if len(task.pseudo_label_pool) else 0
        round_count = int(task.has_supervised_stage) + pseudo_label_round_count
        head = None
        for round_index in range(round_count):
            untrusted = task.split.noisy
            if round_index > 0 or not task.has_supervised_stage:
                untrusted = _label_pool(task, head)
                if task.recipe.noisy_labels == "given":
                    untrusted = concatenate_pools(task.split.noisy, untrusted)
            probe = _fit_round(task, untrusted)
            head = probe.head
            scores = _score_rows(task, head, task.split.held_out.rows)
            history.add_epoch(round_index, probe.loss)
            history.add_validation(scores)
            history.publish(ends_round=True, ends_fold=round_index == round_count - 1)
        assert head is not None
        write_fold_results(
            task,
            [head.state_dict() | {"landmarks": head.landmarks.half()}],
            results={"scores": scores},
            member_weights=np.ones((1, len(task.classes))),
            history=history.values,
        )


def _fit_round(task: FoldTask, untrusted: SamplePool) -> FittedProbe:
    """Fit on the labelled clips and on `untrusted`, which together weigh at most as much as the labelled clips."""
    recipe = task.recipe
    labelled = task.split.labelled.balance_classes() if recipe.balanced else task.split.labelled
    untrusted_weight = min(_UNTRUSTED_WEIGHT * len(untrusted), len(labelled))
    pool = concatenate_pools(labelled.scale_weights(len(labelled)), untrusted.scale_weights(untrusted_weight))
    groups = np.concatenate([task.labelled_components, np.full(len(untrusted), ALWAYS_FITTED)])
    samples = create_probe_samples(pool, groups, task.features, recipe.window_config.seconds)
    assert task.score_columns is not None
    layouts = locate_columns(recipe.frozen_encoders, recipe.window_config.seconds)
    probe = fit_probe(samples, layouts, task.score_columns, seed=[recipe.seed, task.fold], deadline=task.deadline)
    logger.debug(f"Fold {task.fold} chose {probe.choice} and the penalty {probe.penalty:g}.")
    return probe


def _label_pool(task: FoldTask, head: ProbeHead | None) -> SamplePool:
    """Return the pseudo-label pool with targets from `head`, or from the teacher if there is no head yet."""
    pool = task.pseudo_label_pool
    scores = np.array(task.teacher_scores) if head is None else _score_rows(task, head, pool.rows).astype("float32")
    convert_to_pseudo_labels(
        pool,
        scores,
        is_tagged=np.isin(pool.rows, task.split.noisy.rows),
        labels_per_clip=float(np.nansum(task.split.labelled.gather_targets(), axis=1).mean()),
        sharpen=task.recipe.sharpen,
        max_label_sum=task.recipe.max_label_sum,
    )
    return pool.replace_targets(scores)


def _score_rows(task: FoldTask, head: ProbeHead, rows: np.ndarray) -> np.ndarray:
    predictor = ModulePredictor(
        head,
        classes=task.classes,
        extractor=task.features.extractor,
        splitter=FixedWindowSplitter(task.recipe.window_config),
        precision="fp32",
    )
    parts = [np.empty((0, len(task.classes)))]
    for chunk in batched(rows.tolist(), _CLIPS_PER_READ):
        parts.append(score_features(predictor, task.features.read_clips(chunk, CPU), task.deadline))
    return np.concatenate(parts)
