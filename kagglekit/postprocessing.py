"""A model's stored post-processing, and its application to scores. `postprocessing_fitting` chooses it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ._messages import format_list
from ._validation import check_choice, check_count
from .aggregation import smooth_adjacent_rows
from .audio_files import Clip
from .configs import WindowConfig
from .ensemble import Ensemble, OutOfFold, attach_file, save_ensemble
from .recipes import CHOICES, Recipe
from .serializers import NewerFormatError

POSTPROCESSING_NAME = "postprocessing.json"
# The attachments that keep a model's tables from before its post-processing was fitted, by table name.
_UNPROCESSED_TABLE_NAMES = {"oof": "unprocessed-oof.csv", "truth": "unprocessed-truth.csv"}
DEFAULT_THRESHOLD = 0.5

_MAX_GAP_SECONDS = 1e-3  # Row ids round their times.
_STORED_KEYS = frozenset({"aggregate", "tta", "smoothing", "file_weight", "thresholds", "centers_scores"})


@dataclass(frozen=True)
class SegmentOrder:
    """The distinct clips of some rows, sorted by file and then by time.

    `rows` holds one row of each such clip, and `positions` the index of each row's clip. `is_adjacent[i]` links the
    clips i and i + 1, and `file_starts` holds the index of each file's first clip.
    """

    rows: np.ndarray
    positions: np.ndarray
    is_adjacent: np.ndarray
    file_starts: np.ndarray

    @classmethod
    def from_clips(cls, clips: Sequence[Clip]) -> Self:
        """Sort `clips`, of which there must be at least one."""
        file_indices = {file: index for index, file in enumerate(dict.fromkeys(clip.file for clip in clips))}
        keys = [(file_indices[clip.file], clip.start, clip.end or math.inf) for clip in clips]
        distinct_keys, rows, positions = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        files, starts, ends = distinct_keys.T
        is_adjacent = (files[1:] == files[:-1]) & (starts[1:] <= ends[:-1] + _MAX_GAP_SECONDS)
        return cls(rows, positions.ravel(), is_adjacent, np.flatnonzero(np.diff(files, prepend=-1)))


@dataclass(frozen=True, kw_only=True)
class Postprocessing:
    """The steps between a network's window scores and a model's result. The default value changes nothing.

    `aggregate` replaces that keyword of every member's recipe, and `tta` raises it. `smoothing` is a kernel over
    adjacent segments. `file_weight` is the weight of a class's top score in the file, in a geometric mean with the
    segment's score. `thresholds` are by class name. With `centers_scores`, the scores are rescaled to put each at 0.5.
    """

    aggregate: str | None = None
    tta: int | None = None
    smoothing: tuple[float, ...] | None = None
    file_weight: float = 0.0
    thresholds: Mapping[str, float] = field(default_factory=dict, hash=False)
    centers_scores: bool = False

    def configure_windows(self, recipe: Recipe) -> WindowConfig:
        """Return the window settings of a member that has `recipe`."""
        config = recipe.window_config
        if self.tta and recipe.encoder_mode != "probe":  # A probe's frames are whole windows, which cannot shift.
            config = replace(config, tta=max(self.tta, config.tta))
        return replace(config, aggregate=self.aggregate or config.aggregate)

    def get_thresholds(self, classes: Sequence[str]) -> np.ndarray:
        """Return, for each class, the lowest result of `apply` that counts as a detection."""
        if self.centers_scores:
            return np.full(len(classes), DEFAULT_THRESHOLD)
        return self._list_stored_thresholds(classes)

    def apply(self, scores: np.ndarray, clips: Sequence[Clip], classes: Sequence[str]) -> np.ndarray:
        """Return the final scores for the mean of the members, clips x classes. No file affects another.

        NaN marks a score that no member has computed. It stays NaN, and does not affect its neighbours.
        """
        if clips and (self.smoothing or self.file_weight):
            scores = self.combine_segments(scores, SegmentOrder.from_clips(clips))
        if self.centers_scores:
            scores = center_scores(scores, self._list_stored_thresholds(classes))
        return scores

    def combine_segments(self, scores: np.ndarray, order: SegmentOrder) -> np.ndarray:
        """Apply the smoothing and the file-level scaling."""
        scores = scores[order.rows]
        if self.smoothing:
            scores = _smooth_known_scores(scores, order.is_adjacent, self.smoothing)
        if self.file_weight:
            file_maxima = np.fmax.reduceat(scores, order.file_starts)
            segment_counts = np.diff(order.file_starts, append=len(scores))
            scores = scores ** (1 - self.file_weight) * np.repeat(file_maxima**self.file_weight, segment_counts, axis=0)
        return scores[order.positions]

    def describe(self) -> str:
        """Return the steps that are in use, for a message."""
        steps = {
            f"aggregate={self.aggregate!r}": self.aggregate,
            f"tta={self.tta}": self.tta,
            f"smoothing {self.smoothing}": self.smoothing,
            f"file-level scaling with weight {self.file_weight:g}": self.file_weight,
            "thresholds": self.thresholds,
        }
        return ", ".join(text for text, value in steps.items() if value) or "no step"

    def _list_stored_thresholds(self, classes: Sequence[str]) -> np.ndarray:
        return np.array([self.thresholds.get(name, DEFAULT_THRESHOLD) for name in classes])


def _smooth_known_scores(scores: np.ndarray, is_adjacent: np.ndarray, kernel: Sequence[float]) -> np.ndarray:
    is_known = ~np.isnan(scores)
    if is_known.all():
        return smooth_adjacent_rows(scores, is_adjacent, kernel)
    sums = smooth_adjacent_rows(np.nan_to_num(scores), is_adjacent, kernel)
    known_shares = smooth_adjacent_rows(is_known, is_adjacent, kernel)
    return np.divide(sums, known_shares, out=np.full(scores.shape, np.nan), where=is_known)


def center_scores(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Scale each class's odds, so that its threshold becomes 0.5.

    >>> center_scores(np.array([[0.0, 0.2, 1.0]]), np.full(3, 0.2)).tolist()
    [[0.0, 0.5, 1.0]]
    """
    scaled_scores = scores * (1 - thresholds)
    return scaled_scores / (scaled_scores + (1 - scores) * thresholds)


def _serialize_postprocessing(postprocessing: Postprocessing) -> bytes:
    """Return the content of the attachment `POSTPROCESSING_NAME`."""
    values = {
        "aggregate": postprocessing.aggregate,
        "tta": postprocessing.tta,
        "smoothing": postprocessing.smoothing,
        "file_weight": postprocessing.file_weight,
        "thresholds": dict(postprocessing.thresholds),
        "centers_scores": postprocessing.centers_scores,
    }
    return json.dumps(values, allow_nan=False).encode()


def read_postprocessing(model: Ensemble) -> Postprocessing:
    """Return the model's post-processing, which changes nothing unless `fit_postprocessing` has stored one."""
    content = model.read_attachment(POSTPROCESSING_NAME)
    if content is None:
        return Postprocessing()
    values = json.loads(content)
    unknown_keys = sorted(values.keys() - _STORED_KEYS)
    if unknown_keys:
        raise NewerFormatError(
            f"{model.path} has post-processing steps that this version does not support: "
            f"{format_list(unknown_keys)}. Upgrade kagglekit."
        )
    check_choice("aggregate", values["aggregate"], (None, *CHOICES["aggregate"]))
    check_count("tta", values["tta"], allow_none=True)
    return Postprocessing(
        aggregate=values["aggregate"],
        tta=values["tta"],
        smoothing=tuple(values["smoothing"]) if values["smoothing"] else None,
        file_weight=values["file_weight"],
        thresholds=values["thresholds"],
        centers_scores=values["centers_scores"],
    )


def remove_postprocessing(model: Ensemble) -> Ensemble:
    """Return a view of `model` with the scores and the out-of-fold tables that it had before `fit_postprocessing`."""
    if POSTPROCESSING_NAME not in model.attachments:
        return model
    attachments = dict(model.attachments)
    del attachments[POSTPROCESSING_NAME]
    tables = {name: file_name for name, file_name in model.tables.items() if name not in _UNPROCESSED_TABLE_NAMES}
    for table_name, attachment_name in _UNPROCESSED_TABLE_NAMES.items():
        if attachment_name in attachments:
            tables[table_name] = attachments.pop(attachment_name)
    return replace(model, tables=tables, attachments=attachments, score=None)


def save_postprocessing(model: Ensemble, postprocessing: Postprocessing, out_of_fold: OutOfFold | None) -> Ensemble:
    """Add `postprocessing` to a saved model that has none, with the `out_of_fold` scores that result from it."""
    history = model.history
    for table_name, attachment_name in _UNPROCESSED_TABLE_NAMES.items():
        if table_name in model.tables:
            model = attach_file(model, attachment_name, model.read_file(model.tables[table_name]))
    model = attach_file(model, POSTPROCESSING_NAME, _serialize_postprocessing(postprocessing))
    # These scores were measured without the post-processing.
    model = replace(model, selected_score=None, valid_score=None, source_scores={})
    return save_ensemble(model, out_of_fold, history)
