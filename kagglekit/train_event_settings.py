"""Fit a model's event settings to the frame scores that each fold gives its held-out, annotated recordings."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy import ndimage

from ._deadline import Deadline, DeadlineExceeded
from ._messages import logger
from .audio_files import Clip
from .audio_segments import sample_evenly
from .ensemble import Ensemble
from .event_settings import (
    EVENT_SETTINGS_NAME,
    THRESHOLD_CANDIDATES,
    EventSettings,
    apply_median_filter,
    compute_levels,
    count_detections,
    save_event_settings,
    select_candidates,
)
from .inference_frames import ChunkScores, FrameScorer
from .metrics import POSITIVE_THRESHOLD
from .train_data import Role, TrainingData

# The audio that is scored is limited, so that fitting stays cheap beside training on any amount of it.
_MAX_TOTAL_SECONDS = 3600.0
_MAX_EXCERPT_SECONDS = 60.0
_SMOOTHING_STEP_COUNTS = (1, 3, 7, 15, 31)
_MIN_EVENT_STEP_COUNTS = (1, 2, 4, 8, 16)
_FILTERS = list(product(_SMOOTHING_STEP_COUNTS, _MIN_EVENT_STEP_COUNTS))


@dataclass(frozen=True)
class AnnotatedExcerpt:
    """A held-out `clip` of `fold`. Event times are in seconds from its start, and may lie outside it.

    `is_known` says, for each class, whether the events are all of its occurrences.
    """

    clip: Clip
    duration: float
    fold: int
    onsets: np.ndarray
    offsets: np.ndarray
    class_indices: np.ndarray
    is_known: np.ndarray


def attach_event_settings(model: Ensemble, data: TrainingData, *, device: torch.device, deadline: Deadline) -> Ensemble:
    """Fit and store the settings of `detect_events`, if `data` has held-out events and `model` has no settings yet."""
    if EVENT_SETTINGS_NAME in model.attachments or all(dataset.events is None for dataset in data.datasets.values()):
        return model
    # For a probe, the overlapping windows would cost twice as much as training did.
    if model.oof_folds is None or model.members[0].recipe.frozen_encoders:
        return model
    excerpts = list(_iterate_held_out_excerpts(model.oof_folds["fold"], data))
    total_seconds = sum(excerpt.duration for excerpt in excerpts)
    if total_seconds > _MAX_TOTAL_SECONDS:
        excerpts = sample_evenly(excerpts, math.ceil(len(excerpts) * _MAX_TOTAL_SECONDS / total_seconds))
    try:
        settings = fit_event_settings(model, excerpts, device, deadline)
    except DeadlineExceeded:
        logger.warning("Stopped at the time limit before fitting the event thresholds. Repeat this call to fit them.")
        return model
    if settings is None:
        return model
    logger.info(
        "Fitted the event thresholds on held-out recordings. The model's score rates the classes of whole recordings. "
        "To rate event times, use metrics.segment_f1 or metrics.event_f1."
    )
    return save_event_settings(model, settings)


def _iterate_held_out_excerpts(folds_by_id: pd.Series, data: TrainingData) -> Iterator[AnnotatedExcerpt]:
    """Yield the parts of the clips with out-of-fold scores, except those that have tags but no event."""
    held_out = set(folds_by_id.items())
    for role in (Role.DATA, Role.VALID):
        dataset = data.datasets.get(role)
        if dataset is None or dataset.events is None:
            continue
        events = dataset.events[dataset.events["label"].isin(data.classes)]
        event_rows_by_id = events.groupby("id").indices
        onsets = events["onset"].to_numpy(float)
        offsets = events["offset"].to_numpy(float)
        class_indices = pd.Index(data.classes).get_indexer(events["label"])
        for row, targets in enumerate(dataset.align_targets(data.classes), data.role_rows[role].start):
            event_rows = event_rows_by_id.get(data.ids[row], [])
            is_tags_only = len(event_rows) == 0 and (targets >= POSITIVE_THRESHOLD).any()
            if (data.ids[row], data.folds[row]) not in held_out or is_tags_only:
                continue
            is_known = targets < POSITIVE_THRESHOLD
            is_known[class_indices[event_rows]] = ~np.isnan(targets[class_indices[event_rows]])
            clip = data.clips[row]
            file_seconds = data.audio_index.headers[clip.file].duration_seconds
            recording = AnnotatedExcerpt(
                clip=clip,
                duration=min(clip.end or math.inf, file_seconds) - clip.start,
                fold=int(data.folds[row]),
                onsets=onsets[event_rows],
                offsets=offsets[event_rows],
                class_indices=class_indices[event_rows],
                is_known=is_known,
            )
            yield from _split_excerpt(recording)


def _split_excerpt(excerpt: AnnotatedExcerpt) -> Iterator[AnnotatedExcerpt]:
    part_count = math.ceil(excerpt.duration / _MAX_EXCERPT_SECONDS)
    part_seconds = excerpt.duration / part_count
    for index in range(part_count):
        shift = index * part_seconds
        start = excerpt.clip.start + shift
        yield replace(
            excerpt,
            clip=Clip(excerpt.clip.file, start, start + part_seconds),
            duration=part_seconds,
            onsets=excerpt.onsets - shift,
            offsets=excerpt.offsets - shift,
        )


def fit_event_settings(
    model: Ensemble, excerpts: Sequence[AnnotatedExcerpt], device: torch.device, deadline: Deadline
) -> EventSettings | None:
    """Score each excerpt with the members of its fold, and return the best settings, or None if no event was scored."""
    counter = _StepCounter(len(model.classes))
    for fold in sorted({excerpt.fold for excerpt in excerpts}):
        deadline.check()
        rows = [row for row, member in enumerate(model.members) if member.fold == fold]
        fold_model = replace(model, members=[model.members[row] for row in rows], weights=model.weights[rows])
        fold_excerpts = [excerpt for excerpt in excerpts if excerpt.fold == fold]
        clips = [excerpt.clip for excerpt in fold_excerpts]
        durations = [excerpt.duration for excerpt in fold_excerpts]
        scorer = FrameScorer(fold_model, devices=[device])
        with closing(scorer.iterate_scores(clips, durations, deadline)) as chunks:
            for chunk in chunks:
                deadline.check()
                if isinstance(chunk, ChunkScores):
                    counter.add(chunk, fold_excerpts[chunk.recording_index], scorer.max_window_seconds)
    return counter.select_settings()


class _StepCounter:
    """Counts the true, detected and matched steps of each class, for every candidate filter and threshold."""

    def __init__(self, class_count: int) -> None:
        self._match_counts = np.zeros((len(_FILTERS), len(THRESHOLD_CANDIDATES), class_count), int)
        self._detection_counts = np.zeros_like(self._match_counts)
        self._true_counts = np.zeros(class_count, int)
        self._clips_by_class: list[set[Clip]] = [set() for _ in range(class_count)]
        self._step_seconds = 0.0

    def add(self, chunk: ChunkScores, excerpt: AnnotatedExcerpt, window_seconds: float) -> None:
        """Count the core steps of `chunk`. A step is true if an event overlaps it."""
        self._step_seconds = chunk.step_seconds
        is_true = np.zeros(chunk.scores.shape, bool)
        first_steps = np.searchsorted(chunk.edges[1:], excerpt.onsets, side="right")
        end_steps = np.searchsorted(chunk.edges[:-1], excerpt.offsets)
        for first_step, end_step, class_index in zip(first_steps, end_steps, excerpt.class_indices, strict=True):
            is_true[first_step:end_step, class_index] = excerpt.is_known[class_index]
        is_true = is_true[chunk.core]
        self._true_counts += is_true.sum(axis=0)
        for class_index in np.flatnonzero(is_true.any(axis=0)):
            self._clips_by_class[class_index].add(excerpt.clip)

        columns = np.flatnonzero(excerpt.is_known & (chunk.scores.max(axis=0) >= THRESHOLD_CANDIDATES[0]))
        if len(columns) == 0:
            return
        # Both filters commute with thresholding, so one pass over the levels serves every threshold.
        levels = compute_levels(chunk.scores[:, columns])
        window_steps = round(window_seconds / chunk.step_seconds)
        smoothed = {width: apply_median_filter(levels, width) for width in _SMOOTHING_STEP_COUNTS}
        for index, (width, min_step_count) in enumerate(_FILTERS):
            if max(width, 2 * min_step_count) > max(window_steps, 2):  # It would reach past a chunk's context.
                continue
            opened = ndimage.grey_opening(smoothed[width], size=(min_step_count, 1), mode="constant")[chunk.core]
            self._match_counts[index][:, columns] += count_detections(opened, is_true[:, columns])
            self._detection_counts[index][:, columns] += count_detections(opened)

    def select_settings(self) -> EventSettings | None:
        """Return the settings that are best for these counts, or None if no step was true."""
        if not self._true_counts.any():
            return None
        filter_indices, thresholds = select_candidates(
            self._match_counts,
            self._detection_counts,
            true_counts=self._true_counts,
            clip_counts=np.array([len(clips) for clips in self._clips_by_class]),
        )
        step_counts = np.array(_FILTERS)[filter_indices]
        smoothing_seconds, min_event_seconds = np.where(step_counts > 1, step_counts * self._step_seconds, 0.0).T
        return EventSettings(
            smoothing_seconds=smoothing_seconds,
            thresholds=thresholds,
            min_event_seconds=min_event_seconds,
            # An event fills half of its first and last true steps on average.
            trim_seconds=np.full(len(thresholds), self._step_seconds / 2),
        )
