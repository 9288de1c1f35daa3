"""Assemble the finished folds of a run into an Ensemble, with its tables and scores."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ._deadline import Deadline, DeadlineExceeded
from ._process_state import fork_random_state
from .clip_locations import attach_clip_locations
from .devices import CPU
from .encoder_features import write_encoder_files
from .ensemble import Ensemble, Member, OutOfFold, save_ensemble
from .evaluation import compute_source_scores
from .members import fingerprint_layers, read_tensors
from .metrics import resolve_metric
from .recipes import get_callable_name
from .serializers import compute_digest
from .train_data import Role, TrainingData
from .train_fold import delete_checkpoint, format_member_name, format_result_name
from .train_history import HistoryMonitor, HistoryRow, create_history_row
from .train_plan import TrainingPlan
from .train_pseudo_labels import TEACHER_SCORES_PREFIX, compute_model_scores

type FoldResult = Mapping[str, np.ndarray]


def _read_fold_results(run_directory: Path, folds: Sequence[int]) -> dict[int, FoldResult]:
    results: dict[int, FoldResult] = {}
    for fold in folds:
        path = run_directory / format_result_name(fold)
        if path.exists():
            results[fold] = {name: tensor.numpy() for name, tensor in read_tensors(path).items()}
    return results


def _collect_out_of_fold(data: TrainingData, results: Sequence[FoldResult], scores_key: str) -> OutOfFold | None:
    """Join the folds' held-out scores, unless a fold lacks them or may have leaked."""
    results = [result for result in results if len(result["rows"])]
    if not results or not all(scores_key in result and result["honest"] for result in results):
        return None
    rows = np.concatenate([result["rows"] for result in results])
    scores = np.concatenate([result[scores_key] for result in results])[np.argsort(rows)]
    rows = np.sort(rows)
    ids = [data.ids[row] for row in rows]
    return OutOfFold(
        scores=pd.DataFrame(scores, ids, data.classes),
        truth=pd.DataFrame(data.samples.select(rows).gather_targets(), ids, data.classes),
        folds=data.folds[rows],
        groups=data.components[rows],
    )


def _collect_history(results: Mapping[int, FoldResult], live_rows: Sequence[HistoryRow]) -> pd.DataFrame | None:
    """Return the finished folds' stored rows, and the live rows of the others."""
    rows = [row for row in live_rows if row["fold"] not in results]
    for fold, result in results.items():
        rows += [create_history_row(fold, epoch, values) for epoch, values in enumerate(result["history"].tolist(), 1)]
    return pd.DataFrame(rows).sort_values(["fold", "epoch"]) if rows else None


def assemble_ensemble(
    run_directory: Path,
    plan: TrainingPlan,
    identity: dict[str, Any],
    *,
    is_finished: bool,
    monitor: HistoryMonitor,
    previous: Ensemble | None,
    device: torch.device,
    deadline: Deadline,
) -> Ensemble:
    """Write the manifest for the finished folds. It replaces `previous`, unless that is finished and has them all."""
    data = plan.data
    results = _read_fold_results(run_directory, data.fold_numbers)
    model = _create_ensemble(run_directory, plan, identity, results)
    if previous is not None and _list_member_files(previous) == _list_member_files(model):
        if previous.finished and is_finished:
            return replace(previous, metric=model.metric, networks=model.networks)
        model = replace(model, attachments=previous.attachments)
    if not data.is_format_1:  # Such a run did not record the time of its first calls.
        model = replace(model, training_seconds=monitor.get_training_seconds())
    out_of_fold = _collect_out_of_fold(data, list(results.values()), "scores")
    if out_of_fold is not None:
        rows = np.sort(np.concatenate([result["rows"] for result in results.values()]))
        model = replace(model, source_scores=compute_source_scores(out_of_fold, model.metric, data.sources[rows]))
    history = _collect_history(results, monitor.rows)

    # A fold stores `valid_rows` only if it has not seen them. The model is saved first, so that it can be scored.
    should_score_valid = is_finished and all("valid_rows" in result for result in results.values())
    model = save_ensemble(replace(model, finished=is_finished and not should_score_valid), out_of_fold, history)
    if should_score_valid:
        valid_rows = next(iter(results.values()))["valid_rows"]
        with suppress(DeadlineExceeded):
            valid_score = _score_rows(model, data, valid_rows, device=device, deadline=deadline)
            model = save_ensemble(replace(model, valid_score=valid_score, finished=True), out_of_fold, history)
    held_out_rows = np.flatnonzero(np.isin(data.folds, list(results)))
    return attach_clip_locations(model, {data.ids[row]: data.clips[row] for row in held_out_rows})


def _list_member_files(model: Ensemble) -> list[str]:
    return [member.file for member in model.members]


def _create_ensemble(
    run_directory: Path, plan: TrainingPlan, identity: dict[str, Any], results: Mapping[int, FoldResult]
) -> Ensemble:
    """Return the unsaved model of the folds in `results`, and write the encoder files that it needs."""
    data = plan.data
    network_name = None
    layers_digest = None
    networks = {}
    if plan.network_factory:
        network_name = get_callable_name(plan.network_factory)
        networks[network_name] = plan.network_factory
        with fork_random_state(CPU):
            layers_digest = fingerprint_layers(plan.network_factory(len(data.classes)))
    members = [
        Member(
            file=format_member_name(fold, index),
            recipe=plan.recipe,
            classes=data.classes,
            run=compute_digest(identity),
            fold=fold,
            network=network_name,
            layers=layers_digest,
        )
        for fold, result in results.items()
        for index in range(len(result["weights"]))
    ]
    if members:
        write_encoder_files(plan.frozen_encoders, run_directory)
    member_weights = [row for result in results.values() for row in result["weights"]]
    targets = data.select_roles(Role.DATA).gather_targets()
    optimistic = _collect_out_of_fold(data, list(results.values()), "selected")
    return Ensemble(
        path=run_directory,
        classes=data.classes,
        members=members,
        weights=np.array(member_weights, dtype=float).reshape(len(members), len(data.classes)),
        priors=np.nansum(targets, axis=0, dtype=float) / np.maximum(np.isfinite(targets).sum(axis=0), 1),
        metric=plan.recipe.metric,
        selected_score=optimistic.compute_score(plan.recipe.metric) if optimistic else None,
        identity=identity,
        networks=networks,
    )


def _score_rows(
    model: Ensemble, data: TrainingData, rows: np.ndarray, *, device: torch.device, deadline: Deadline
) -> float | None:
    """Return the saved model's metric on `rows`, or None if it is undefined. An interrupted call resumes."""
    members_digest = compute_digest(_list_member_files(model))
    scores = compute_model_scores(
        model,
        [data.clips[row] for row in rows],
        data.audio_index,
        path=model.path / f"{TEACHER_SCORES_PREFIX}valid-{members_digest}.safetensors",
        description="Scoring valid",
        device=device,
        deadline=deadline,
    )
    score = resolve_metric(model.metric)(data.samples.select(rows).gather_targets(), scores)
    return None if math.isnan(score) else score


def delete_obsolete_files(model: Ensemble) -> None:
    """Delete the checkpoints of finished folds, and a finished run's scores of its teacher and of `valid`."""
    for member in model.members:
        if member.fold is not None:
            delete_checkpoint(model.path, member.fold)
    if model.finished:
        for path in model.path.glob(f"{TEACHER_SCORES_PREFIX}*"):
            path.unlink(missing_ok=True)
