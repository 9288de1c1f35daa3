"""What all plots share: figures that pyplot does not keep, labels that stay text, and a spectrogram with units."""

import math
import numbers
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .audio_decoding import read_header, read_segments
from .audio_files import AudioError, AudioFile, Clip, format_file_errors
from .spectrogram_images import compute_image_magnitudes, convert_hz_to_height, convert_to_brightness

_SPECTROGRAM_ROW_COUNT = 160
_MAX_SPECTROGRAM_COLUMN_COUNT = 1500
_MAX_PIECE_SECONDS = 60
_FREQUENCY_TICKS_HZ = np.array([0, *(500 * 2**octave for octave in range(9))])


def create_figure(*grid: int, size: tuple[float, float], **options: Any) -> tuple[Figure, Any]:
    """Return a figure of `size` inches and its axes, as `plt.subplots` does."""
    figure, axes = plt.subplots(*grid, figsize=size, layout="constrained", **options)
    plt.close(figure)  # Otherwise a notebook shows it twice, and a script never frees it.
    return figure, axes


def format_label(name: object, max_length: int = 28) -> str:
    """Return `name` as text of at most `max_length` characters, which matplotlib draws literally."""
    text = str(name)
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return text.replace("$", r"\$")  # matplotlib would parse it as mathematics.


def draw_spectrogram(
    axes: Axes, file: AudioFile, start: float = 0.0, end: float | None = None, sample_rate: int | None = None
) -> None:
    """Draw `file` from `start` to `end` seconds, with axes in seconds and Hz. By default it keeps its sample rate."""
    for name, value in {"start": start, "end": 0 if end is None else end}.items():
        if not isinstance(value, numbers.Real) or not value >= 0:
            raise ValueError(f"{name}={value!r} must be a number of seconds, at least 0.")
    try:
        header = read_header(file)
        stop = header.duration_seconds if end is None else min(end, header.duration_seconds)
        if start >= stop:
            raise ValueError(
                f"start={start!r} and end={end!r} select nothing of {file.name}, which lasts "
                f"{header.duration_seconds:.2f} s. start must be before both end and the end of the file."
            )
        sample_rate = sample_rate or header.sample_rate
        image = _compute_image(file, start, stop, sample_rate)
    except AudioError as error:
        raise ValueError(format_file_errors({file: error}, "")) from None

    axes.imshow(image, origin="lower", aspect="auto", extent=(start, stop, 0, 1), vmin=0, vmax=1, cmap="magma")
    ticks_hz = _FREQUENCY_TICKS_HZ[sample_rate / 2 >= _FREQUENCY_TICKS_HZ]
    axes.set_yticks(convert_hz_to_height(ticks_hz, sample_rate), [str(tick) for tick in ticks_hz])
    axes.set(ylabel="frequency (Hz)", xlim=(start, stop))


def _compute_image(file: AudioFile, start: float, end: float, sample_rate: int) -> np.ndarray:
    """Decode the time range in pieces of equal length, so that a recording of hours need not fit in memory."""
    piece_count = math.ceil((end - start) / _MAX_PIECE_SECONDS)
    pieces = [Clip(file, *bounds) for bounds in pairwise(np.linspace(start, end, piece_count + 1).tolist())]
    column_count = math.ceil(_MAX_SPECTROGRAM_COLUMN_COUNT / piece_count)
    magnitudes = [
        compute_image_magnitudes(waveform, sample_rate, _SPECTROGRAM_ROW_COUNT, column_count)
        for waveform in read_segments(pieces, sample_rate)
    ]
    return convert_to_brightness(np.concatenate(magnitudes, axis=1))
