"""Score cached clips with a network that is being trained, in a way that a deadline can interrupt at any window."""

import errno
import math
from collections.abc import Iterator, Mapping
from itertools import batched
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import torch

from ._deadline import Deadline, DeadlineExceeded
from ._storage import write_atomically
from .configs import WindowConfig
from .feature_cache import CachedFeatures
from .inference_pipeline import get_windows_per_batch, score_features
from .predictors import Predictor
from .windows import FixedWindowSplitter, compute_window_starts

_ROWS_PER_READ = 4096
_MAX_VALIDATION_COST_SHARE = 0.1
# The cost of scoring a window in float32, relative to training on it in float32 and in a 16-bit format.
_RELATIVE_SCORING_COST = 1 / 3
_REDUCED_PRECISION_RELATIVE_SCORING_COST = 1.0


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a safetensors file atomically, without the copies that `members.write_tensors` makes."""
    with write_atomically(path) as temporary_path:
        try:
            safetensors.numpy.save_file(dict(arrays), temporary_path)
        except safetensors.SafetensorError as error:
            is_disk_full = f"os error {errno.ENOSPC}" in str(error) or "StorageFull" in str(error)
            raise OSError(errno.ENOSPC if is_disk_full else errno.EIO, str(error)) from error


def count_windows(features: CachedFeatures, rows: np.ndarray, config: WindowConfig) -> int:
    """Return the number of windows that scoring the clips at `rows` takes."""
    return sum(
        len(compute_window_starts(features.count_frames(row), config.frames, config.tta)) for row in rows.tolist()
    )


def compute_validation_interval(validation_frames: int, epoch_frames: int, precision: str) -> int:
    """Return the number of epochs between validations that keeps their cost within a tenth of the training's.

    It depends only on the frames that each processes, so the same epochs are validated in every repetition of a run.

    >>> compute_validation_interval(100, 400, "fp32"), compute_validation_interval(400, 400, "fp32")
    (1, 4)
    """
    relative_cost = _RELATIVE_SCORING_COST if precision == "fp32" else _REDUCED_PRECISION_RELATIVE_SCORING_COST
    return max(1, math.ceil(relative_cost * validation_frames / (_MAX_VALIDATION_COST_SHARE * epoch_frames)))


class ResumableScorer:
    """Fills `scores`, (clips, classes), in place with the probabilities of the clips at `rows` of `features`.

    Progress is saved to `path` if the deadline passes, and is continued from there. The windows are batched in the same
    way whether or not scoring was interrupted, so the result is identical.
    """

    def __init__(
        self, scores: np.ndarray, *, features: CachedFeatures, rows: np.ndarray, config: WindowConfig, path: Path
    ) -> None:
        self._scores = scores
        self._features = features
        self._rows = rows
        self._config = config
        self._path = path
        self._finished_count = 0
        self._pending_scores = np.empty((0, scores.shape[1]))  # of the first windows of the next clip
        if path.exists():
            self._load()

    @property
    def is_finished(self) -> bool:
        return self._finished_count == len(self._rows)

    def run(self, predictor: Predictor, device: torch.device, deadline: Deadline) -> None:
        """Score the remaining windows, each of which `predictor` receives as a clip, or raise DeadlineExceeded."""
        for batch in batched(self._iterate_windows(), get_windows_per_batch(device)):
            clip_indices, starts, is_last = zip(*batch, strict=True)
            rows = self._rows[list(clip_indices)].tolist()
            windows = self._features.read_windows(rows, starts, self._config.frames, device)
            self._record(score_features(predictor, windows.unbind()), np.array(is_last))
            # The deadline is checked after a batch, so that every call makes progress.
            if deadline.has_expired and not self.is_finished:
                self.save()
                raise DeadlineExceeded

    def _iterate_windows(self) -> Iterator[tuple[int, int, bool]]:
        """Yield each remaining window's clip index, its first frame, and whether it is the last of its clip."""
        skip_count = len(self._pending_scores)
        for clip_index in range(self._finished_count, len(self._rows)):
            frame_count = self._features.count_frames(int(self._rows[clip_index]))
            starts = compute_window_starts(frame_count, self._config.frames, self._config.tta)
            for start in starts[skip_count:]:
                yield clip_index, start, start == starts[-1]
            skip_count = 0

    def _record(self, batch_scores: np.ndarray, is_last: np.ndarray) -> None:
        window_scores = np.concatenate([self._pending_scores, batch_scores])
        boundaries = np.append(0, len(self._pending_scores) + np.flatnonzero(is_last) + 1)
        if is_last.any():
            clip_scores = FixedWindowSplitter(self._config).aggregate(window_scores[: boundaries[-1]], boundaries[:-1])
            self._scores[self._finished_count : self._finished_count + len(clip_scores)] = clip_scores
            self._finished_count += len(clip_scores)
        self._pending_scores = window_scores[boundaries[-1] :]

    def save(self) -> None:
        """Write the progress to `path`."""
        write_arrays(self._path, {"scores": self._scores[: self._finished_count], "pending": self._pending_scores})

    def _load(self) -> None:
        try:
            with safetensors.safe_open(self._path, "numpy") as file:
                self._pending_scores = file.get_tensor("pending")
                saved_scores = file.get_slice("scores")
                self._finished_count = saved_scores.get_shape()[0]
                for start in range(0, self._finished_count, _ROWS_PER_READ):
                    end = min(start + _ROWS_PER_READ, self._finished_count)
                    self._scores[start:end] = saved_scores[start:end]
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{self._path} is damaged ({error}). Delete only that file, and it will be recomputed."
            ) from None
