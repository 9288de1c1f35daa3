"""Harmonic-percussive source separation by median filtering (Fitzgerald 2010), with librosa's defaults."""

from collections.abc import Callable
from contextlib import suppress

import numba
import numpy as np
import torch
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from torch import Tensor

_KERNEL_SIZE = 31
_BLOCK_COLUMNS = 128  # The number of columns that are filtered together.
_EMPTY_SLOT = np.float32(3e38)  # Sorts after any real value. fastmath does not allow infinity.
_POWER_EPSILON = 1e-36  # Where both medians are zero, this makes each mask one half.


class _UserCacheImpl(CompileResultCacheImpl):
    """numba's cache locations without the package's `__pycache__`: $NUMBA_CACHE_DIR, or else `~/.cache/numba`.

    pip does not remove files that it did not install, and the directory that remains hides a later editable install.
    """

    _locator_classes = tuple(  # type: ignore[assignment]
        locator for locator in CompileResultCacheImpl._locator_classes if "InTree" not in locator.__name__
    )


class _UserCache(FunctionCache):
    _impl_class = _UserCacheImpl


def _compile_with_user_cache(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Like `numba.njit(cache=True)`, whose location can otherwise be changed only for the whole process."""
    dispatcher = numba.njit(nogil=True, fastmath=True)(function)
    with suppress(RuntimeError):  # With no writable directory, each process compiles the function.
        dispatcher._cache = _UserCache(function)
    return dispatcher


def compute_hpss_masks(spectrum: Tensor) -> tuple[Tensor, Tensor]:
    """Return the soft harmonic and percussive masks of a complex spectrum, each (..., frames, bins)."""
    # The median commutes with squaring and the masks use squared magnitudes, so no square root is needed.
    power = torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag).detach()
    spectrograms = power.reshape(-1, *power.shape[-2:]).cpu().numpy()
    time_medians = np.stack([median_filter_columns(spectrogram) for spectrogram in spectrograms])
    frequency_medians = np.stack([median_filter_columns(spectrogram.T).T for spectrogram in spectrograms])

    harmonic = torch.from_numpy(time_medians).to(power.device).reshape(power.shape)
    percussive = torch.from_numpy(frequency_medians).to(power.device).reshape(power.shape)
    harmonic += _POWER_EPSILON
    percussive += _POWER_EPSILON
    total = harmonic + percussive
    return harmonic / total, percussive / total


def median_filter_columns(values: np.ndarray) -> np.ndarray:
    """Median-filter each column of a float32 matrix, reflecting it at the edges as SciPy does."""
    padded_rows = np.pad(np.arange(len(values)), _KERNEL_SIZE // 2, mode="symmetric")
    return _compute_sliding_median(np.ascontiguousarray(values[padded_rows]))


@_compile_with_user_cache
def _compute_sliding_median(padded: np.ndarray) -> np.ndarray:
    """Return the median of every `_KERNEL_SIZE` consecutive rows, for each column.

    Each column's window is kept sorted. A step removes the oldest value and inserts the newest using only min, max
    and select operations, so the inner loops over columns have no branches and compile to SIMD instructions.
    """
    row_count, column_count = padded.shape
    medians = np.empty((row_count - _KERNEL_SIZE + 1, column_count), np.float32)
    for block_start in range(0, column_count, _BLOCK_COLUMNS):
        block_width = min(_BLOCK_COLUMNS, column_count - block_start)
        window = np.full((_KERNEL_SIZE + 1, _BLOCK_COLUMNS), _EMPTY_SLOT, np.float32)
        next_window = window.copy()
        outgoing = np.full(_BLOCK_COLUMNS, _EMPTY_SLOT, np.float32)
        incoming = np.zeros(_BLOCK_COLUMNS, np.float32)

        for row in range(row_count):
            for column in range(block_width):
                incoming[column] = padded[row, block_start + column]
                if row >= _KERNEL_SIZE:
                    outgoing[column] = padded[row - _KERNEL_SIZE, block_start + column]

            # Removing a value moves every larger one down a rank. `lower` and `upper` are then the values at
            # `rank - 1` and `rank`, and inserting a value leaves at `rank` that value clamped between the two.
            for column in range(block_width):
                current = window[0, column]
                following = window[1, column]
                upper = current if current < outgoing[column] else following
                next_window[0, column] = min(upper, incoming[column])
            for rank in range(1, _KERNEL_SIZE):
                for column in range(block_width):
                    previous = window[rank - 1, column]
                    current = window[rank, column]
                    following = window[rank + 1, column]
                    lower = previous if previous < outgoing[column] else current
                    upper = current if current < outgoing[column] else following
                    next_window[rank, column] = max(lower, min(upper, incoming[column]))
            window, next_window = next_window, window

            if row >= _KERNEL_SIZE - 1:
                for column in range(block_width):
                    medians[row - _KERNEL_SIZE + 1, block_start + column] = window[_KERNEL_SIZE // 2, column]
    return medians
