"""The `Predictor` interface, through which the inference pipeline runs every model, and the user-facing `Extra`."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from . import limits
from ._deadline import Deadline
from ._validation import check_choice
from .audio_files import AudioError, AudioFile
from .recipes import get_callable_name

if TYPE_CHECKING:  # `submit` imports this module before its first write, which must not wait for torch.
    import torch

    from .features import FeatureExtractor
    from .windows import WindowSplitter


@dataclass(frozen=True)
class NetworkOutput:
    """A predictor's output for a batch of windows, on their device.

    `clip_logits` is (windows, classes). Where requested, `frame_logits` is (windows, steps, classes), with the steps
    spread evenly over the window, and `embeddings` is (windows, dimensions).
    """

    clip_logits: torch.Tensor
    frame_logits: torch.Tensor | None = None
    embeddings: torch.Tensor | None = None


class Predictor(ABC):
    """Maps a batch of windows to a `NetworkOutput`. `extractor` and `splitter` describe the windows that it takes.

    Predictors with equal `cost_key` run equally fast, so one of them is timed for all. `is_concurrent` says whether
    several threads gain from calling it at once.
    """

    name: str
    classes: list[str]
    extractor: FeatureExtractor
    splitter: WindowSplitter
    cost_key: Hashable
    is_concurrent = True

    @abstractmethod
    def predict(self, windows: torch.Tensor, deadline: Deadline) -> NetworkOutput:
        """Run on the device of `windows`, without waiting for the result."""

    def transform_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return what joins the mean for these (clips, classes) probabilities. A rank blend's member returns ranks."""
        return scores

    def count_sample_windows(self, workload_windows: float) -> int:
        """Return how many real windows `load` needs for a workload of `workload_windows`."""
        return 0

    def load(self, device: torch.device, sample: torch.Tensor | None, deadline: Deadline) -> None:  # noqa: B027
        """Prepare to run on `device`. `sample` holds the windows that `count_sample_windows` asked for."""

    def use_float32(self, device: torch.device) -> None:  # noqa: B027
        """Stop using any reduced precision on `device`, because it has overflowed."""

    def unload(self) -> None:  # noqa: B027
        """Release what `load` allocated."""


class PredictorTimeout(Exception):
    """A predictor has blocked for longer than its timeout, and its thread is abandoned."""


class ReadTimeout(AudioError):
    """Reading a file has blocked for longer than its timeout. The file may only be slow."""


@dataclass(frozen=True)
class WindowLogits:
    """A `NetworkOutput` on the host, with each window's first frame and its clip's index among the readable clips.

    In a `BatchResult`, `rows` holds the pipeline's row of each readable clip.
    """

    clip_logits: np.ndarray
    frame_logits: np.ndarray | None
    clip_indices: np.ndarray
    start_frames: np.ndarray
    embeddings: np.ndarray | None = None
    rows: Sequence[int] = ()


@dataclass(frozen=True)
class BatchResult:
    """The pipeline's result for the clips at `rows`.

    `scores` holds each predictor's probabilities, (rows, classes), with NaN for the files in `errors`.
    `feature_time_share` is the share of the batch's time that went into decoding and features.
    """

    rows: list[int]
    scores: dict[Predictor, np.ndarray]
    window_logits: dict[Predictor, WindowLogits]
    errors: dict[AudioFile, AudioError]
    feature_time_share: float


@dataclass(frozen=True, eq=False)
class WeightedPredictor:
    """A predictor with its weight for each class of the ensemble. `run_id` names the training run it came from."""

    predictor: Predictor
    class_weights: np.ndarray
    run_id: str


@dataclass(frozen=True)
class Extra:
    """A model from outside kagglekit for `predict` and `submit` (`extra=[...]`), or for `train(teacher=...)`.

    Parameters
    ----------
    function : callable
        Maps float32 waveforms of shape (batch, samples) to probabilities of shape (batch, classes). It is never
        called from two threads at once.
    sample_rate : int
        The rate, in Hz, to which the waveforms are resampled.
    classes : list of str
        The class of each output column.
    weight : float, default 1.0
        Its weight in the mean, relative to the whole kagglekit model's weight of 1.
    is_leak_free : bool, default False
        Whether it is known not to have been trained on the labels of your clips. Only then does a model that has it
        as a teacher get an out-of-fold score.

    Examples
    --------
    >>> def score_loudness(waveforms):
    ...     return abs(waveforms).max(axis=1, keepdims=True).clip(0, 1)
    >>> Extra(score_loudness, 32_000, ["loud"], weight=0.5).classes
    ['loud']
    """

    function: Callable[[np.ndarray], Any]
    sample_rate: int
    classes: Sequence[str]
    weight: float = 1.0
    is_leak_free: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"function={self.function!r} of an Extra must map waveforms to probabilities.")
        name = get_callable_name(self.function)
        if not isinstance(self.sample_rate, numbers.Real) or self.sample_rate not in limits.SAMPLE_RATES:
            raise ValueError(f"sample_rate={self.sample_rate!r} of the Extra {name} must be a sample rate in Hz.")
        if isinstance(self.classes, str) or not hasattr(self.classes, "__len__") or not len(self.classes):
            raise ValueError(f"classes={self.classes!r} of the Extra {name} must be a non-empty list of class names.")
        if not isinstance(self.weight, numbers.Real) or not 0 <= self.weight < math.inf:
            raise ValueError(f"weight={self.weight!r} of the Extra {name} must be a number of at least 0.")
        check_choice("is_leak_free", self.is_leak_free, (True, False))
        object.__setattr__(self, "classes", [str(class_name) for class_name in self.classes])


def parse_extras(extra: Sequence[Any] | Extra | None) -> list[Extra]:
    """Convert an `extra` argument: Extras, their fields as tuples or dicts, or callables that carry them."""
    if extra is None:
        return []
    try:
        items = [extra] if isinstance(extra, Extra | Mapping) else extra
        return [_parse_extra(item) for item in items]
    except (TypeError, AttributeError) as error:
        raise TypeError(f"extra must be a list of Extra(function, sample_rate, classes, weight): {error}") from None


def _parse_extra(item: Any) -> Extra:
    if isinstance(item, Extra):
        return item
    if isinstance(item, Mapping):
        return Extra(**item)
    if hasattr(item, "sample_rate"):
        return Extra(getattr(item, "function", item), item.sample_rate, item.classes, getattr(item, "weight", 1.0))
    return Extra(*item)
