"""Spectrograms for display: a bounded number of columns, rows on the mel scale, and brightness linear in dB.

They are computed from the audio alone, so they also serve a model whose features are embeddings or the waveform.
"""

import math

import numpy as np
import scipy.fft

_MAX_RANGE_DB = 80.0
_MIN_RANGE_DB = 30.0
_NOISE_FLOOR_QUANTILE = 0.1
_WINDOW_SECONDS = 0.025
_HOPS_PER_WINDOW = 4
_BLOCK_FRAMES = 512
_MEL_BREAK_HZ = 700.0
_MIN_MAGNITUDE = 1e-10
_MIN_REFERENCE_DB = -70.0  # Digital silence and dither must stay dark.


def convert_hz_to_height(frequencies_hz: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return the height of each frequency in an image, from 0 at 0 Hz to 1 at the Nyquist frequency."""
    return np.log1p(frequencies_hz / _MEL_BREAK_HZ) / np.log1p(sample_rate / 2 / _MEL_BREAK_HZ)


def compute_image_magnitudes(
    waveform: np.ndarray, sample_rate: int, row_count: int, max_column_count: int
) -> np.ndarray:
    """Return spectral magnitudes, rows x columns, with the lowest frequency in row 0.

    A pixel takes the maximum of its frames and bins, so a short or narrow sound stays visible in a long recording.
    """
    window_size = 2 ** math.ceil(math.log2(_WINDOW_SECONDS * sample_rate))
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(waveform, window_size // 2), window_size)
    frames = frames[:: window_size // _HOPS_PER_WINDOW]
    window = np.hanning(window_size).astype("float32")
    bin_heights = convert_hz_to_height(scipy.fft.rfftfreq(window_size, 1 / sample_rate), sample_rate)
    first_bins = bin_heights.searchsorted(np.arange(row_count) / row_count)
    blocks = []
    for first_frame in range(0, len(frames), _BLOCK_FRAMES):
        magnitudes = np.abs(scipy.fft.rfft(frames[first_frame : first_frame + _BLOCK_FRAMES] * window))
        blocks.append(np.maximum.reduceat(magnitudes, first_bins, axis=1))

    column_count = min(len(frames), max_column_count)
    first_frames = np.arange(column_count) * len(frames) // column_count
    return np.maximum.reduceat(np.concatenate(blocks), first_frames, axis=0).T / window.sum()


def convert_to_brightness(magnitudes: np.ndarray) -> np.ndarray:
    """Return a whole image's magnitudes on a decibel scale from 0 at its noise floor to 1 at its peak."""
    levels_db = 20 * np.log10(np.maximum(magnitudes, _MIN_MAGNITUDE))
    peak_db = max(levels_db.max(), _MIN_REFERENCE_DB)
    range_db = np.clip(peak_db - np.quantile(levels_db, _NOISE_FLOOR_QUANTILE), _MIN_RANGE_DB, _MAX_RANGE_DB)
    return np.maximum(1 + (levels_db - peak_db) / range_db, 0)
