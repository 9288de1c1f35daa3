"""`detect_events`: the onset, offset and class of each sound event in recordings of any length."""

import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd

from ._messages import create_progress_bar, format_suggestion, logger
from ._validation import check_choice, check_count, check_seconds
from .audio_decoding import read_headers
from .audio_files import AudioError, AudioFile, AudioSource, Clip, format_file_errors, require_clips
from .audio_segments import MIN_SEGMENT_SECONDS
from .bandwidth import warn_about_narrow_band
from .devices import Devices, resolve_devices
from .ensemble import Ensemble, ModelSource, Networks, log_encoders, open_trained_model
from .event_settings import (
    DEFAULT_THRESHOLD,
    EventSettings,
    apply_median_filter,
    create_default_settings,
    load_event_settings,
)
from .inference_autotune import Autotuner
from .inference_frames import DEFAULT_EXTRA_WINDOW_SECONDS, ChunkError, ChunkScores, FrameScorer
from .predictors import Extra
from .recipes import CHOICES

type Thresholds = float | Mapping[str, float] | pd.Series | None

_TIME_DECIMALS = 6
_MAX_TRIM_FRACTION = 1 / 3  # of an event's duration, at each end
# A run is a sequence of steps over the threshold. `min_seconds` is the duration that its event must reach.
_RUN_DTYPE = np.dtype(
    [
        ("recording_index", "int32"),
        ("class_index", "int32"),
        ("onset", "float64"),
        ("offset", "float64"),
        ("score", "float64"),
        ("min_seconds", "float64"),
    ]
)


def detect_events(
    model: ModelSource | Extra,
    audio: AudioSource,
    *,
    thresholds: Thresholds = None,
    window_seconds: float | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
    networks: Networks = None,
    skip_bad: bool = False,
    devices: Devices = None,
) -> pd.DataFrame:
    """Find when each class occurs in recordings of any length.

    An event is a period in which a class's score, as in `frame_scores(overlap=True)`, reaches its threshold. A model
    trained on events stores a threshold, a smoothing width and a minimum duration per class, fitted out of fold, and
    half an output frame is trimmed from each end of its events. Other models get only thresholds: from their
    out-of-fold clip scores, or 0.5 if they have none.

    Parameters
    ----------
    model : Ensemble, path or Extra
        A trained model, its directory, or a model from outside kagglekit. Times are as fine as its frame outputs, or
        half a window if it has none.
    audio : path, list of paths, tuple, dict or Dataset
        A directory, a zip, an audio file, a list of audio files, `(samples, sample_rate)`, a dict of such pairs by id,
        or the clips of a Dataset. As in `Dataset.events`, times are from the start of each clip.
    thresholds : float or mapping of str to float, optional
        The lowest probability of an event, for all classes or by class. Omitted classes keep the model's threshold.
    window_seconds : float, optional
        For an Extra, the duration of the waveforms that its function receives. The default is 5.
    precision : {"auto", "fp32", "bf16", "fp16"}, default "auto"
        "auto" allows a faster number format whose probabilities stay within 0.01 of float32 on average.
    batch_size : int, optional
        The largest number of windows in a forward pass. By default it is chosen by timing.
    networks : dict, list or callable, optional
        The factories of your own networks, if the model was trained with any.
    skip_bad : bool, default False
        Leave out unreadable files with a warning, instead of raising an error that lists them.
    devices : int, str or list, optional
        The devices to use, such as `["cuda:0"]`. By default every GPU, or else the CPU.

    Returns
    -------
    pandas.DataFrame
        One row per event, ordered by recording and onset: `file` (the recording's id), `onset` and `offset` in seconds
        from the start of the recording, `label`, and `score`, the event's highest probability.

    Examples
    --------
    >>> samples = np.zeros(80_000, "float32")
    >>> samples[24_000:48_000] = 0.9
    >>> meter = Extra(lambda waveforms: abs(waveforms).mean(axis=1, keepdims=True), 8000, ["loud"])
    >>> detect_events(meter, (samples, 8000), window_seconds=1).round(2)
        file  onset  offset label  score
    0  audio    3.0     6.0  loud    0.9
    """
    check_choice("precision", precision, CHOICES["precision"])
    check_count("batch_size", batch_size, allow_none=True)
    check_choice("skip_bad", skip_bad, (True, False))
    if window_seconds is not None:
        check_seconds("window_seconds", window_seconds, MIN_SEGMENT_SECONDS)
        if not isinstance(model, Extra):
            raise ValueError(f"window_seconds={window_seconds:g} is for an Extra. A trained model has its own window.")
    if not isinstance(model, Extra):
        model = open_trained_model(model, networks)
        model.check_factories()
        log_encoders(model)
    settings = _resolve_settings(model, thresholds)
    clips_by_id = require_clips(audio)
    durations_by_id, errors = _measure_recordings(clips_by_id)
    if errors and not skip_bad:
        raise ValueError(format_file_errors(errors))
    if not durations_by_id:
        raise ValueError(format_file_errors(errors, "as no file of audio is left"))
    recordings = [clips_by_id[recording_id] for recording_id in durations_by_id]
    durations = list(durations_by_id.values())

    scorer = FrameScorer(
        model,
        devices=resolve_devices(devices),
        autotuner=Autotuner(precision, batch_size),
        extra_window_seconds=window_seconds or DEFAULT_EXTRA_WINDOW_SECONDS,
    )
    runs = [np.empty(0, _RUN_DTYPE)]
    scored_seconds = 0.0
    chunks = scorer.iterate_scores(recordings, durations)
    with closing(chunks), create_progress_bar(round(sum(durations)), "Detecting", "s") as progress_bar:
        for chunk in chunks:
            if isinstance(chunk, ChunkError):
                errors[recordings[chunk.recording_index].file] = chunk.error
                if not skip_bad:
                    raise ValueError(format_file_errors(errors))
                continue
            runs.append(_find_runs(chunk, settings))
            scored_seconds += chunk.edges[chunk.core.stop] - chunk.edges[chunk.core.start]
            progress_bar.update(round(scored_seconds) - progress_bar.n)
    if errors:
        logger.warning("Skipped. " + format_file_errors(errors, ""))
    if isinstance(model, Ensemble):
        warn_about_narrow_band(model, [clip for clip in recordings if clip.file not in errors])

    events = _trim_events(_merge_runs(np.concatenate(runs)), settings, np.array(durations))
    is_readable = np.array([clip.file not in errors for clip in recordings])
    events = events[is_readable[events["recording_index"]]]
    return _create_event_table(events, list(durations_by_id), model.classes)


def _resolve_settings(model: Ensemble | Extra, thresholds: Thresholds) -> EventSettings:
    """Return the model's settings, with the argument `thresholds` applied."""
    classes = list(model.classes)
    settings = load_event_settings(model) if isinstance(model, Ensemble) else None
    if settings is None:
        settings = create_default_settings(len(classes))
        if thresholds is None:
            logger.info(f"The model has no out-of-fold probabilities, so every threshold is {DEFAULT_THRESHOLD}.")
    if thresholds is None:
        return settings
    if not isinstance(thresholds, Mapping | pd.Series):
        return replace(settings, thresholds=np.full(len(classes), _check_threshold("thresholds", thresholds)))
    values_by_class = dict(zip(classes, settings.thresholds, strict=True))
    for key, value in thresholds.items():
        name = str(key)
        if name not in values_by_class:
            suggestion = format_suggestion(name, classes)
            raise ValueError(f"thresholds has the class {name!r}, which the model lacks.{suggestion}")
        values_by_class[name] = _check_threshold(f"thresholds[{name!r}]", value)
    return replace(settings, thresholds=np.array([values_by_class[name] for name in classes]))


def _check_threshold(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name}={value!r} must be a probability from 0 to 1.")
    return float(value)


def _measure_recordings(clips_by_id: Mapping[str, Clip]) -> tuple[dict[str, float], dict[AudioFile, AudioError]]:
    """Return the seconds of audio in each readable clip by id, and the error of each other file."""
    headers, errors = read_headers(clip.file for clip in clips_by_id.values())
    durations_by_id = {}
    for clip_id, clip in clips_by_id.items():
        if clip.file not in headers:
            continue
        duration = min(clip.end or math.inf, headers[clip.file].duration_seconds) - clip.start
        if duration > 0:
            durations_by_id[clip_id] = duration
        else:
            errors[clip.file] = AudioError("has a segment that starts past its end")
    return durations_by_id, errors


def _find_runs(chunk: ChunkScores, settings: EventSettings) -> np.ndarray:
    """Return the runs in the core of `chunk`, after smoothing."""
    class_indices = np.flatnonzero(chunk.scores.max(axis=0) >= settings.thresholds)
    scores = chunk.scores[:, class_indices]
    widths = np.round(settings.smoothing_seconds[class_indices] / chunk.step_seconds).astype(int)
    for width in np.unique(widths):
        scores[:, widths == width] = apply_median_filter(scores[:, widths == width], width)
    # The padding ends every run inside its own class's row.
    padded_scores = np.pad(scores[chunk.core].T, [(0, 0), (1, 1)], constant_values=-1)
    is_active = padded_scores >= settings.thresholds[class_indices, None]
    changes = np.diff(is_active.astype("int8"))
    rows, first_steps = np.nonzero(changes > 0)
    _, end_steps = np.nonzero(changes < 0)

    runs = np.empty(len(rows), _RUN_DTYPE)
    runs["recording_index"] = chunk.recording_index
    runs["class_index"] = class_indices[rows]
    runs["onset"] = chunk.edges[chunk.core.start + first_steps]
    runs["offset"] = chunk.edges[chunk.core.start + end_steps]
    flat_first_steps = rows * padded_scores.shape[1] + first_steps + 1
    runs["score"] = np.maximum.reduceat(np.where(is_active, padded_scores, 0).ravel(), flat_first_steps)
    runs["min_seconds"] = settings.min_event_seconds[runs["class_index"]] - chunk.step_seconds / 2
    return runs


def _merge_runs(runs: np.ndarray) -> np.ndarray:
    """Join the runs that continue across chunks, and return those that are long enough."""
    runs = runs[np.lexsort([runs["onset"], runs["class_index"], runs["recording_index"]])]
    is_first = np.ones(len(runs), bool)
    is_first[1:] = (
        (runs["recording_index"][1:] != runs["recording_index"][:-1])
        | (runs["class_index"][1:] != runs["class_index"][:-1])
        | (runs["onset"][1:] > runs["offset"][:-1])
    )
    first_rows = np.flatnonzero(is_first)
    events = runs[first_rows]
    events["offset"] = np.maximum.reduceat(runs["offset"], first_rows)
    events["score"] = np.maximum.reduceat(runs["score"], first_rows)
    return events[events["offset"] - events["onset"] >= events["min_seconds"]]


def _trim_events(events: np.ndarray, settings: EventSettings, recording_durations: np.ndarray) -> np.ndarray:
    """Remove `trim_seconds` from the ends of each event, except where the recording itself begins or ends."""
    max_trim_seconds = _MAX_TRIM_FRACTION * (events["offset"] - events["onset"])
    trim_seconds = np.minimum(settings.trim_seconds[events["class_index"]], max_trim_seconds)
    trimmed = events.copy()
    trimmed["onset"] += np.where(events["onset"] > 0, trim_seconds, 0)
    trimmed["offset"] -= np.where(events["offset"] < recording_durations[events["recording_index"]], trim_seconds, 0)
    return trimmed


def _create_event_table(events: np.ndarray, ids: Sequence[str], classes: Sequence[str]) -> pd.DataFrame:
    events = events[np.lexsort([events["onset"], events["recording_index"]])]
    return pd.DataFrame(
        {
            "file": pd.Index(ids)[events["recording_index"]],
            "onset": events["onset"].round(_TIME_DECIMALS),
            "offset": events["offset"].round(_TIME_DECIMALS),
            "label": pd.Index(classes)[events["class_index"]],
            "score": events["score"],
        }
    )
