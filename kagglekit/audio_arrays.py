"""Convert a `(samples, sample_rate)` pair to the mono float32 samples that decoding a file of them would give."""

import hashlib
import numbers
import os
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from ._messages import logger

type AudioPair = tuple[ArrayLike, float]

# More channels than 7.1 surround has are almost always a batch of clips, which must not be mixed.
MAX_CHANNEL_COUNT = 8
INT16_SCALE = np.float32(1 / 32768)
_MAX_PCM_BYTES = 4
# Floating-point audio may exceed 1 after mixing or resampling, but not by this much.
_MAX_EXPECTED_PEAK = 100.0


@dataclass(frozen=True)
class AudioArray:
    """A private copy of mono float32 samples. Two are equal if their `digest` of the samples and the rate is.

    `peak` is the largest absolute sample, which is NaN if any sample is.
    """

    digest: str
    sample_rate: int
    samples: np.ndarray = field(compare=False, repr=False)
    peak: float = field(compare=False, repr=False)


def average_channels(block: np.ndarray) -> np.ndarray:
    """Return the float32 channel mean of an int16 or float32 `block`, (frames, channels)."""
    channel_count = block.shape[1]
    if channel_count == 1:
        samples = block[:, 0]
    else:
        channel_weights = np.full(channel_count, 1 / channel_count, "float32")
        samples = block @ channel_weights
    if block.dtype == np.int16:
        return np.multiply(samples, INT16_SCALE, dtype="float32")
    return samples


def convert_to_float32(samples: np.ndarray) -> np.ndarray:
    """Return int16 or float32 `samples` as float32, whose full scale is 1. The conversion is exact."""
    if samples.dtype == np.int16:
        return np.multiply(samples, INT16_SCALE, dtype="float32")
    return samples


def concatenate_samples(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Join blocks of samples, as int16 if all that are not empty are int16, and otherwise as float32."""
    filled_blocks = [block for block in blocks if len(block)]
    if not filled_blocks:
        return np.zeros(0, "float32")
    if len(filled_blocks) == 1:
        return filled_blocks[0]
    if all(block.dtype == np.int16 for block in filled_blocks):
        return np.concatenate(filled_blocks)
    return np.concatenate([convert_to_float32(block) for block in filled_blocks])


def _is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def is_audio_pair(value: object) -> TypeGuard[AudioPair]:
    """Return whether `value` is meant as `(samples, sample_rate)`, even if it is swapped or otherwise invalid."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    is_scalar = [_is_scalar(item) and not isinstance(item, str) for item in value]
    has_array = any(getattr(item, "ndim", 0) > 0 for item in value)
    return is_scalar[0] != is_scalar[1] or has_array


def is_sample_array(value: object) -> bool:
    """Return whether `value` is an array, a tensor or a list of floats: samples without their rate."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and isinstance(value[0], float | np.floating)
    dtype_kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return dtype_kind in "fiu" or hasattr(value, "detach")


def create_audio_array(pair: AudioPair, parameter: str) -> AudioArray:
    """Convert `pair`, or raise an error that calls it `parameter`. Its content is checked when it is read."""
    samples, sample_rate = pair
    if _is_scalar(samples) and not _is_scalar(sample_rate):
        raise TypeError(
            f"{parameter} must be (samples, sample_rate), but its first item is the number {samples!s}. Swap the two."
        )
    sample_rate = _parse_sample_rate(sample_rate, parameter)
    frames = _orient_frames(_convert_to_array(samples, parameter), parameter)
    # This copies: if the caller modified a shared array, new features would be cached under the old digest.
    frames = _scale_pcm(frames, parameter)
    with np.errstate(invalid="ignore", over="ignore"):
        mono = np.ascontiguousarray(average_channels(frames))
    mono.flags.writeable = False
    peak = float(np.maximum(mono.max(initial=0), -mono.min(initial=0)))
    if _MAX_EXPECTED_PEAK < peak < np.inf:
        logger.warning(
            f"{parameter} has floating-point samples up to {peak:.0f}, where full scale is 1. "
            "If they are PCM values, pass them with their integer dtype."
        )
    digest = f"array|{sample_rate}|{hashlib.sha256(mono.data).hexdigest()}"
    return AudioArray(digest=digest, sample_rate=sample_rate, samples=mono, peak=peak)


def _parse_sample_rate(value: Any, parameter: str) -> int:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not float(number).is_integer():
        raise TypeError(
            f"{parameter} must be (samples, sample_rate) with an integer rate in Hz, not {reprlib.repr(value)}."
        )
    return int(number)


def _convert_to_array(samples: Any, parameter: str) -> np.ndarray:
    if hasattr(samples, "detach"):  # A torch tensor, which may need gradients, be on a GPU, or be bfloat16.
        samples = samples.detach().cpu()
        samples = (samples.float() if samples.is_floating_point() else samples).numpy()
    message = f"The samples of {parameter} must be an array of real numbers, not {reprlib.repr(samples)}."
    if isinstance(samples, str | os.PathLike):
        raise TypeError(f"{message} Pass a path without a sample rate.")
    try:
        array = np.asarray(samples)
    except ValueError:
        raise ValueError(f"{message} Its channels differ in length.") from None
    if array.dtype.kind not in "fiu":
        raise TypeError(message)
    return array


def _orient_frames(array: np.ndarray, parameter: str) -> np.ndarray:
    """Return a view of shape (frames, channels). The shorter axis holds the channels."""
    if array.size == 0 or array.ndim == 1:
        return array.reshape(array.size, 1)
    if array.ndim != 2 or min(array.shape) > MAX_CHANNEL_COUNT:
        raise ValueError(
            f"The samples of {parameter} have the shape {array.shape}. Expected (frames,), (frames, channels) or "
            f"(channels, frames), with at most {MAX_CHANNEL_COUNT} channels. Pass several clips as a dict of pairs."
        )
    return array.T if array.shape[0] < array.shape[1] else array


def _scale_pcm(frames: np.ndarray, parameter: str) -> np.ndarray:
    """Return a C-ordered copy that is int16, or float32 with a full scale of 1."""
    dtype = frames.dtype
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return frames.astype("float32", order="C")
    if dtype.itemsize > _MAX_PCM_BYTES:
        raise TypeError(
            f"The samples of {parameter} are {dtype.name}, which does not tell their bit depth. "
            "Pass PCM values as int16 or int32, or floating-point values from -1 to 1."
        )
    if dtype.name == "int16":
        return frames.astype("int16", order="C")
    full_scale = 2 ** (8 * dtype.itemsize - 1)
    scaled = frames.astype("float32", order="C") / np.float32(full_scale)
    return scaled - 1 if dtype.kind == "u" else scaled
