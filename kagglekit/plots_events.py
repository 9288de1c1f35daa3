"""`plots.events`: a recording's spectrogram above a timeline of its events."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ._messages import format_list, logger
from ._validation import check_count
from .audio_files import AudioFile, AudioSource, require_single_file, strip_audio_suffix
from .event_metrics import check_events
from .plots_base import create_figure, draw_spectrogram, format_label

_WIDTH_INCHES = 12.0
_SPECTROGRAM_INCHES = 3.0
_LANE_INCHES = 0.3
_MIN_LANE_COUNT = 3
_LANE_FILL = 0.8  # the share of a class's lane that its bars cover
_COLORS = {"detected": "tab:blue", "true": "tab:orange"}


def events(
    audio: AudioSource | AudioFile,
    events: pd.DataFrame,
    *,
    true_events: pd.DataFrame | None = None,
    start: float = 0.0,
    end: float | None = None,
    top: int = 20,
) -> Figure:
    """Plot a recording's spectrogram above its events, with one lane per class.

    Parameters
    ----------
    audio : path or tuple
        One audio file, `(samples, sample_rate)`, or a Dataset's `clips[row].file`.
    events : DataFrame
        The result of `detect_events`. The events of other recordings are ignored.
    true_events : DataFrame, optional
        Annotations, such as `Dataset.events`, which are drawn under the detections.
    start, end : float, optional
        The part of the recording to draw, in seconds. By default it is drawn whole.
    top : int, default 20
        The largest number of classes to draw, those whose events last longest in total.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> detections = kk.detect_events(model, "field/dawn.wav")  # doctest: +SKIP
    >>> kk.plots.events("field/dawn.wav", detections).savefig("dawn.png")  # doctest: +SKIP
    """
    check_count("top", top)
    file = require_single_file(audio)
    tables = {"detected": _select_recording("events", events, file)}
    if true_events is not None:
        tables["true"] = _select_recording("true_events", true_events, file)

    figure, (spectrogram_axes, event_axes) = create_figure(2, 1, size=(_WIDTH_INCHES, _SPECTROGRAM_INCHES), sharex=True)
    draw_spectrogram(spectrogram_axes, file, start, end)
    spectrogram_axes.set(title=format_label(file.name, 80))
    start, end = spectrogram_axes.get_xlim()
    all_events = pd.concat(tables.values(), ignore_index=True)
    visible = all_events[(all_events["offset"] >= start) & (all_events["onset"] <= end)]
    total_seconds = (visible["offset"] - visible["onset"]).groupby(visible["label"]).sum()
    labels = sorted(total_seconds.nlargest(top).index)
    _draw_lanes(event_axes, tables, labels)
    event_axes.set(xlabel="seconds", xlim=(start, end))

    lane_inches = _LANE_INCHES * max(len(labels), _MIN_LANE_COUNT)
    event_axes.get_gridspec().set_height_ratios([_SPECTROGRAM_INCHES, lane_inches])
    figure.set_figheight(_SPECTROGRAM_INCHES + lane_inches + 1)
    return figure


def _select_recording(name: str, table: pd.DataFrame, file: AudioFile) -> pd.DataFrame:
    """Return the events of `file`, whose id is its name or the end of its path, with or without the extension."""
    table = check_events(name, table)
    ids = table["file"].unique().tolist()
    path = file.path.as_posix()
    paths = (path, strip_audio_suffix(path))
    matches = [item for item in ids if any(f"/{spelling}".endswith(f"/{item}") for spelling in paths)]
    if ids and not matches:
        logger.info(f"{name} has no event in {file.name}. Its recordings are {format_list(ids)}.")
    return table[table["file"] == max(matches, key=len, default="")]


def _draw_lanes(axes: Axes, tables: dict[str, pd.DataFrame], labels: list[str]) -> None:
    bar_height = _LANE_FILL / len(tables)
    for table_index, (kind, table) in enumerate(tables.items()):
        for lane, label in enumerate(labels):
            rows = table[table["label"] == label]
            spans = list(zip(rows["onset"], rows["offset"] - rows["onset"], strict=True))
            bottom = lane - _LANE_FILL / 2 + table_index * bar_height
            # The outline keeps an event visible that is narrower than a pixel.
            axes.broken_barh(spans, (bottom, bar_height), color=_COLORS[kind], linewidth=1)
    axes.set_yticks(np.arange(len(labels)), [format_label(label) for label in labels])
    axes.set_ylim(max(len(labels), 1) - 0.5, -0.5)
    if len(tables) > 1:
        handles = [Patch(color=_COLORS[kind], label=kind) for kind in tables]
        axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))
