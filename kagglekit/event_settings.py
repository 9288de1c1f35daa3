"""The per-class settings that turn frame scores into events: their defaults, their selection and their stored form."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
import scipy  # Its submodules load on first use, so `blend` and `bundle` do not import `ndimage`.

from .aggregation import WeightedMean
from .ensemble import Ensemble, attach_file
from .metrics import POSITIVE_THRESHOLD
from .mounts import read_bundle_settings
from .postprocessing import remove_postprocessing

EVENT_SETTINGS_NAME = "events.json"
DEFAULT_THRESHOLD = 0.5
THRESHOLD_CANDIDATES = np.arange(1, 20) / 20

# A class that occurs in this many clips relies equally on its own F1 and on that of all classes together.
_SHRINKAGE_CLIP_COUNT = 30
# Events are much rarer among a recording's frames than among labelled clips, where a lower threshold can be best.
_MIN_CLIP_THRESHOLD = 0.4
# Among equally good candidates, this selects the one closest to the defaults.
_TIE_BREAK_PENALTY = 1e-6


@dataclass(frozen=True)
class EventSettings:
    """One value per class for each step of detection, in the order in which they apply.

    A median filter of `smoothing_seconds` precedes the threshold. Events under `min_event_seconds` are dropped, and
    `trim_seconds` are removed from both ends of the others.
    """

    smoothing_seconds: np.ndarray
    thresholds: np.ndarray
    min_event_seconds: np.ndarray
    trim_seconds: np.ndarray


def create_default_settings(class_count: int) -> EventSettings:
    """Return a threshold of 0.5 with no smoothing, minimum duration or trimming."""
    return EventSettings(
        smoothing_seconds=np.zeros(class_count),
        thresholds=np.full(class_count, DEFAULT_THRESHOLD),
        min_event_seconds=np.zeros(class_count),
        trim_seconds=np.zeros(class_count),
    )


def apply_median_filter(scores: np.ndarray, width: int) -> np.ndarray:
    """Filter each column of (steps, classes) over `width` steps. An even `width` is rounded up."""
    if width <= 1:
        return scores
    odd_width = width // 2 * 2 + 1  # An even filter would shift the scores in time.
    return scipy.ndimage.median_filter(scores, size=(odd_width, 1), mode="nearest")


def compute_levels(scores: np.ndarray) -> np.ndarray:
    """Return the number of `THRESHOLD_CANDIDATES` that each score reaches."""
    return np.searchsorted(THRESHOLD_CANDIDATES, scores, side="right").astype("uint8")


def count_detections(levels: np.ndarray, is_counted: np.ndarray | bool = True) -> np.ndarray:
    """Count the entries of (rows, classes) `levels` that reach each candidate threshold: (thresholds, classes)."""
    class_count = levels.shape[1]
    rows, columns = np.nonzero(is_counted & (levels > 0))
    bins = (levels[rows, columns].astype(int) - 1) * class_count + columns
    histogram = np.bincount(bins, minlength=len(THRESHOLD_CANDIDATES) * class_count)
    return histogram.reshape(len(THRESHOLD_CANDIDATES), class_count)[::-1].cumsum(axis=0)[::-1]


def select_candidates(
    match_counts: np.ndarray, detection_counts: np.ndarray, *, true_counts: np.ndarray, clip_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's filter index and threshold, from counts of shape (filters, thresholds, classes).

    A class maximises a mix of its own F1 and the F1 of all classes, so one in few clips gets the shared optimum.
    """
    class_f1 = 2 * match_counts / np.maximum(detection_counts + true_counts, 1)
    shared_f1 = 2 * match_counts.sum(axis=2) / np.maximum(detection_counts.sum(axis=2) + true_counts.sum(), 1)
    class_weights = clip_counts / (clip_counts + _SHRINKAGE_CLIP_COUNT)
    objective = class_weights * class_f1 + (1 - class_weights) * shared_f1[..., None]
    distances = np.arange(len(match_counts))[:, None] + np.abs(THRESHOLD_CANDIDATES - DEFAULT_THRESHOLD)
    objective -= _TIE_BREAK_PENALTY * distances[..., None]
    best_indices = objective.reshape(-1, len(true_counts)).argmax(axis=0)
    filter_indices, threshold_indices = np.divmod(best_indices, len(THRESHOLD_CANDIDATES))
    return filter_indices, THRESHOLD_CANDIDATES[threshold_indices]


def fit_clip_thresholds(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each class's threshold, from the targets and the out-of-fold scores of clips, both (clips, classes)."""
    is_known = ~np.isnan(truth) & ~np.isnan(scores)
    is_positive = is_known & (truth >= POSITIVE_THRESHOLD)
    levels = compute_levels(scores)
    positive_counts = is_positive.sum(axis=0)
    _, thresholds = select_candidates(
        count_detections(levels, is_positive)[None],
        count_detections(levels, is_known)[None],
        true_counts=positive_counts,
        clip_counts=positive_counts,
    )
    return np.maximum(thresholds, _MIN_CLIP_THRESHOLD)


def find_clip_thresholds(model: Ensemble) -> tuple[float, ...] | None:
    """Return each class's threshold from the out-of-fold clip scores, or None if the model has no such probabilities.

    A bundle lacks those scores, and stores the result.
    """
    # Frame scores are plain probabilities, so rescaled scores and ranks cannot set their thresholds.
    model = remove_postprocessing(model)
    if model.method == "rank":
        return None
    if model.oof is None or model.oof_truth is None:
        return read_bundle_settings(model.path).event_thresholds
    return tuple(fit_clip_thresholds(model.oof_truth.to_numpy(), model.oof.to_numpy()).tolist())


def load_event_settings(model: Ensemble) -> EventSettings | None:
    """Return the stored settings, or else thresholds from the out-of-fold clip scores, or None if it has neither."""
    content = model.read_attachment(EVENT_SETTINGS_NAME)
    if content is not None:
        stored = json.loads(content)
        return EventSettings(
            smoothing_seconds=np.array(stored["smoothing_seconds"], float),
            thresholds=np.array(stored["thresholds"], float),
            min_event_seconds=np.array(stored["min_event_seconds"], float),
            trim_seconds=np.array(stored["trim_seconds"], float),
        )
    thresholds = find_clip_thresholds(model)
    if thresholds is None:
        return None
    return replace(create_default_settings(len(model.classes)), thresholds=np.array(thresholds))


def save_event_settings(model: Ensemble, settings: EventSettings) -> Ensemble:
    """Attach `settings` to a saved model, and reopen it."""
    stored = {
        "smoothing_seconds": settings.smoothing_seconds.tolist(),
        "thresholds": settings.thresholds.tolist(),
        "min_event_seconds": settings.min_event_seconds.tolist(),
        "trim_seconds": settings.trim_seconds.tolist(),
    }
    return attach_file(model, EVENT_SETTINGS_NAME, json.dumps(stored, allow_nan=False).encode())


def blend_event_settings(
    models: Sequence[Ensemble], model_weights: np.ndarray, classes: Sequence[str]
) -> EventSettings | None:
    """Return the settings of a blend, or None if none of its `models` with a positive weight has stored settings.

    A threshold is the weighted mean of the models'. A blend's time resolution is that of its finest model, so each
    duration is the shortest that is stored for the class.
    """
    weighted_models = [(model, weight) for model, weight in zip(models, model_weights, strict=True) if weight > 0]
    if not any(EVENT_SETTINGS_NAME in model.attachments for model, _ in weighted_models):
        return None
    threshold_mean = WeightedMean(1, classes, "arithmetic")
    duration_tables = []
    for model, weight in weighted_models:
        settings = load_event_settings(model) or create_default_settings(len(model.classes))
        threshold_mean.add(settings.thresholds[np.newaxis], model.classes, weight)
        if EVENT_SETTINGS_NAME in model.attachments:
            duration_tables.append(pd.DataFrame(asdict(settings), index=model.classes))
    durations = pd.concat(duration_tables).groupby(level=0).min().reindex(classes, fill_value=0.0)
    return EventSettings(
        smoothing_seconds=durations["smoothing_seconds"].to_numpy(),
        thresholds=threshold_mean.compute(DEFAULT_THRESHOLD)[0],
        min_event_seconds=durations["min_event_seconds"].to_numpy(),
        trim_seconds=durations["trim_seconds"].to_numpy(),
    )
