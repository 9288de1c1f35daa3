"""Targets that no label table gives: pseudo-labels from a model, and negatives for quiet and silent audio."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit

from ._deadline import Deadline
from ._messages import create_progress_bar
from ._storage import UNFINISHED_PREFIX
from .audio_files import Clip
from .audio_index import AudioIndex
from .configs import SilenceConfig
from .devices import CPU
from .ensemble import Ensemble
from .feature_cache import CachedFeatures
from .inference import iterate_ensemble_scores
from .members import read_tensors
from .predictors import Extra
from .serializers import compute_digest
from .train_data import SamplePool
from .train_scoring import write_arrays
from .windows import compute_level_db

TEACHER_SCORES_PREFIX = f"{UNFINISHED_PREFIX}labels-"
_MIN_PROBABILITY = 1e-4
_TAG_LOGIT_BONUS = 2.0  # A tag multiplies the odds of its class by about 7.
_MIN_TAGGED_COUNT = 50
_MAX_LOGIT_SHIFT = 3.0
_MIN_WINDOWS_PER_RECORDING = 4
_MIN_PEAK_RANGE_DB = 15
_ROWS_PER_CHUNK = 4096
_SILENCE_CLIPS_PER_CLASS = 32
_MAX_SILENT_CLIP_SHARE = 0.1  # Up to this share, a class's silent clips are taken for faulty recordings.


def convert_to_pseudo_labels(
    pool: SamplePool,
    scores: np.ndarray,
    *,
    is_tagged: np.ndarray,
    labels_per_clip: float,
    sharpen: float,
    max_label_sum: float | None = None,
) -> None:
    """Turn a teacher's float32 `scores` for `pool` into sharpened targets, in place because the matrix may be huge.

    On the rows marked `is_tagged`, a noisy tag raises its class. Each class is then shifted to get as many positives
    as its share of the tags implies, which stops the classes that a teacher favours from growing with every round.
    Last, the targets of a row are scaled down to `max_label_sum` if their sum exceeds it.
    """
    logits = logit(np.clip(scores, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY, out=scores), out=scores)
    tagged_indices = np.flatnonzero(is_tagged)
    tagged_chunks = np.array_split(tagged_indices, len(tagged_indices) // _ROWS_PER_CHUNK + 1)
    tag_counts = np.zeros(scores.shape[1], "float32")
    for indices in tagged_chunks:
        tags = np.nan_to_num(pool.select(indices).gather_targets())
        logits[indices] += _TAG_LOGIT_BONUS * tags
        tag_counts += tags.sum(axis=0)
    if len(tagged_indices) >= _MIN_TAGGED_COUNT and tag_counts.any():
        positive_shares = np.clip(labels_per_clip * tag_counts / tag_counts.sum(), 0, 1)
        thresholds = [
            np.quantile(logits[tagged_indices, column], 1 - share) for column, share in enumerate(positive_shares)
        ]
        min_shifts = np.where(positive_shares > 0, -_MAX_LOGIT_SHIFT, 0.0)  # A class with no tag is never raised.
        for indices in tagged_chunks:
            logits[indices] -= np.clip(thresholds, min_shifts, _MAX_LOGIT_SHIFT)
    logits *= sharpen
    expit(logits, out=scores)
    if max_label_sum is not None:
        for start in range(0, len(scores), _ROWS_PER_CHUNK):
            chunk = scores[start : start + _ROWS_PER_CHUNK]
            chunk *= max_label_sum / np.maximum(np.nansum(chunk, axis=1, keepdims=True), max_label_sum)


def mix_teacher_scores(pool: SamplePool, scores: np.ndarray, teacher_share: float) -> SamplePool:
    """Interpolate the targets of `pool` towards `scores`. Where either is NaN, the other is taken whole."""
    targets = pool.gather_targets()
    scores = np.where(np.isnan(scores), targets, scores)
    mixed = np.where(np.isnan(targets), scores, (1 - teacher_share) * targets + teacher_share * scores)
    return pool.replace_targets(mixed.astype("float32"))


def get_teacher_scores_path(teacher: Ensemble | Extra, run_directory: Path) -> Path:
    """Return the file in which `compute_model_scores` keeps the scores of `teacher`, as the tensor `values`."""
    members_digest = compute_digest(
        [member.file for member in teacher.members] if isinstance(teacher, Ensemble) else []
    )
    return run_directory / f"{TEACHER_SCORES_PREFIX}{members_digest}.safetensors"


def compute_model_scores(
    model: Ensemble | Extra,
    clips: Sequence[Clip],
    audio_index: AudioIndex,
    *,
    path: Path,
    description: str,
    device: torch.device,
    deadline: Deadline,
) -> np.ndarray:
    """Return float32 scores, (clips, the model's classes). They are kept in `path`, from which a later call resumes."""
    if path.exists():
        saved = read_tensors(path)
        scores = saved["values"].numpy()
        is_done = saved["done"].numpy()
    else:
        scores = np.zeros((len(clips), len(model.classes)), "float32")
        is_done = np.zeros(len(clips), bool)
    pending_rows = np.flatnonzero(~is_done)
    if not len(pending_rows):
        return scores
    pending_clips = [clips[row] for row in pending_rows.tolist()]
    durations = [audio_index.get_duration(clip) for clip in pending_clips]
    batches = iterate_ensemble_scores(model, pending_clips, durations, devices=[device], deadline=deadline)
    try:
        with create_progress_bar(len(pending_clips), description, "clip") as progress_bar:
            for indices, batch_scores, _ in batches:
                scores[pending_rows[indices]] = batch_scores
                is_done[pending_rows[indices]] = True
                progress_bar.update(len(indices))
    finally:
        write_arrays(path, {"values": scores, "done": is_done})
    return scores


def select_quiet_windows(pool: SamplePool, features: CachedFeatures, recording_keys: np.ndarray) -> SamplePool:
    """Return the quietest window of each long recording, if its peak is well under that of the loudest window.

    Labelled clips seldom show a site's background noise, so a teacher mistakes it for some class. These windows
    serve as negative samples. A recording of one steady sound contributes none.
    """
    peaks = pd.Series([features.compute_peak(row) for row in pool.rows], dtype=float).groupby(recording_keys)
    is_eligible = (peaks.size() >= _MIN_WINDOWS_PER_RECORDING) & (peaks.max() - peaks.min() >= _MIN_PEAK_RANGE_DB)
    return pool.select(peaks.idxmin()[is_eligible].to_numpy(int))


def verify_quiet_windows(scores: np.ndarray, labelled: SamplePool) -> np.ndarray:
    """Return the targets of quiet windows, given their `scores` from a model that was trained without them.

    A score above the class's frequency in `labelled` is evidence for the class, such as an insect that never stops.
    That target is masked, and the others are 0.
    """
    targets = labelled.gather_targets()
    frequencies = np.nansum(targets, axis=0) / np.maximum(np.isfinite(targets).sum(axis=0), 1)
    return np.where(scores <= np.minimum(frequencies, 0.5), 0, np.nan).astype("float32")


def find_silent_classes(
    labelled: SamplePool, features: CachedFeatures, config: SilenceConfig, deadline: Deadline
) -> np.ndarray:
    """Return, for each class, whether the data gives its label to silent clips, judging by a sample of its clips."""

    @cache
    def is_silent(row: int) -> bool:
        deadline.check()
        # The peak is cheaper than the level, and bounds it from below.
        if features.compute_peak(row) + min(config.band_offsets_db) >= config.threshold_db:
            return False
        (db,) = features.read_clips([row], CPU)
        return bool(compute_level_db(db[None], config) < config.threshold_db)

    is_silent_class = []
    for is_positive in (labelled.gather_targets() >= 0.5).T:
        rows = labelled.rows[is_positive]
        sampled_rows = rows[:: len(rows) // _SILENCE_CLIPS_PER_CLASS + 1].tolist()
        silent_count = sum(map(is_silent, sampled_rows))
        is_silent_class.append(silent_count > _MAX_SILENT_CLIP_SHARE * len(sampled_rows))
    return np.array(is_silent_class)
