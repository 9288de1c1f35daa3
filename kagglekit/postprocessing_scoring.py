"""Score labelled clips for `fit_postprocessing`: under several window settings, and by leak-free members only."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ._messages import create_progress_bar, logger
from .aggregation import WeightedMean
from .audio_files import AudioError, AudioFile
from .ensemble import Ensemble
from .feature_cache import FeatureCache
from .inference_autotune import Autotuner
from .inference_pipeline import InferencePipeline, aggregate_scores
from .inference_predictors import MemberPredictor
from .members import load_feature_extractor
from .postprocessing import Postprocessing
from .postprocessing_selection import WindowChoice
from .predictors import BatchResult
from .train_data import TrainingData, report_file_errors
from .train_provenance import read_provenance
from .windows import FixedWindowSplitter


def link_copies_in_data(model: Ensemble, data: TrainingData) -> TrainingData:
    """Return `data` with its files' fingerprints, which reveal copies of a member's training clips."""
    extractor = load_feature_extractor(model, model.members[0]).parts[0]
    fingerprints = FeatureCache(extractor, window_seconds=0.0).load_fingerprints(data.list_files(), data.audio_index)
    return data.link_recordings(fingerprints, seed=0)


def find_seen_clips(model: Ensemble, data: TrainingData) -> tuple[np.ndarray, bool]:
    """Return the mask, clips x members, of the clips that each member trained on, and whether all record theirs."""
    provenances = [read_provenance(model, member) for member in model.members]
    is_seen = np.zeros((len(data.clips), len(provenances)), bool)
    for index, provenance in enumerate(provenances):
        if provenance is not None:
            is_seen[:, index] = data.find_seen_rows(provenance)
    is_known = all(provenance is not None for provenance in provenances)
    if not is_known:
        logger.warning(
            "The model has adopted members, whose training clips are unknown, so the result has no score. "
            "Make sure that they were not trained on data."
        )
    return is_seen, is_known


@dataclass(frozen=True)
class _MemberVariants:
    """A member's predictor for each window choice. Those with the same shifts share the logits of their `source`."""

    base: MemberPredictor
    predictors: dict[WindowChoice, MemberPredictor]
    sources: dict[WindowChoice, MemberPredictor]
    class_weights: np.ndarray


def _create_variants(
    model: Ensemble, member_index: int, choices: Sequence[WindowChoice], autotuner: Autotuner
) -> _MemberVariants:
    member = model.members[member_index]
    base = MemberPredictor(model, member, autotuner)
    source_by_shift_count = {member.recipe.window_config.tta: base}
    variants = _MemberVariants(base, {}, {}, model.weights[member_index])
    for aggregate, tta in choices:
        config = Postprocessing(aggregate=aggregate, tta=tta).configure_windows(member.recipe)
        predictor = copy.copy(base)  # A shallow copy shares the engines that `base` loads.
        predictor.splitter = FixedWindowSplitter(config)
        variants.predictors[aggregate, tta] = predictor
        variants.sources[aggregate, tta] = source_by_shift_count.setdefault(config.tta, predictor)
    return variants


def _compute_batch_mean(
    model: Ensemble, members: Sequence[_MemberVariants], batch: BatchResult, choice: WindowChoice
) -> np.ndarray:
    """Return the mean of `members` for the rows of a batch."""
    mean = WeightedMean(len(batch.rows), model.classes, model.method)
    for member in members:
        predictor = member.predictors[choice]
        scores = np.full((len(batch.rows), len(predictor.classes)), np.nan)
        logits = batch.window_logits.get(member.sources[choice])
        if logits is not None:
            scores[np.isin(batch.rows, logits.rows)] = aggregate_scores(predictor, logits, len(logits.rows))
        mean.add(scores, predictor.classes, member.class_weights)
    return mean.compute(model.priors)


def score_unseen_clips(
    model: Ensemble,
    data: TrainingData,
    *,
    is_seen: np.ndarray,
    choices: Sequence[WindowChoice],
    devices: Sequence[torch.device],
    skip_bad: bool,
) -> tuple[dict[WindowChoice, np.ndarray], np.ndarray]:
    """Return the scores, clips x classes, of each window choice, and the mask of the clips that have been scored."""
    scores = {choice: np.zeros((len(data.clips), len(model.classes))) for choice in choices}
    is_scored = ~is_seen.all(axis=1)
    errors: dict[AudioFile, AudioError] = {}
    autotuner = Autotuner("fp32")
    # The clips of one fold have the same leak-free members, and so form one pass.
    patterns, pattern_indices = np.unique(is_seen, axis=0, return_inverse=True)
    with create_progress_bar(int(is_scored.sum()), "Scoring", "row") as progress_bar:
        for pattern_index in np.flatnonzero(~patterns.all(axis=1)):
            rows = np.flatnonzero(pattern_indices.ravel() == pattern_index)
            clips = [data.clips[row] for row in rows]
            member_indices = np.flatnonzero(~patterns[pattern_index]).tolist()
            members = [_create_variants(model, index, choices, autotuner) for index in member_indices]
            sources = list(dict.fromkeys(source for member in members for source in member.sources.values()))
            with InferencePipeline(clips, list(map(data.audio_index.get_duration, clips)), devices) as pipeline:
                pipeline.load([member.base for member in members])
                for batch in pipeline.run(sources):
                    for choice in choices:
                        scores[choice][rows[batch.rows]] = _compute_batch_mean(model, members, batch, choice)
                    errors |= batch.errors
                    progress_bar.update(len(batch.rows))
    report_file_errors(errors, skip_bad)
    return scores, is_scored & [clip.file not in errors for clip in data.clips]
