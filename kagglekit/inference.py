"""`predict` and `frame_scores`: an Ensemble's probabilities for audio files."""

from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
import pandas as pd
import torch

from ._deadline import NO_DEADLINE, Deadline
from ._messages import create_progress_bar, logger
from ._process_state import configure_allocator
from ._validation import check_choice, check_count, check_seconds
from .aggregation import WeightedMean, normalize_class_weights
from .audio_decoding import read_headers
from .audio_files import (
    AudioError,
    AudioFile,
    AudioSource,
    Clip,
    format_file_errors,
    require_clips,
    require_single_file,
)
from .audio_segments import MIN_SEGMENT_SECONDS, select_readable_clips
from .bandwidth import warn_about_narrow_band
from .devices import Devices, resolve_devices
from .ensemble import Ensemble, ModelSource, Networks, log_encoders, open_trained_model
from .inference_autotune import Autotuner
from .inference_frames import compute_frame_scores
from .inference_pipeline import InferencePipeline
from .inference_predictors import ExtraPredictor, MemberPredictor
from .postprocessing import read_postprocessing
from .predictors import Extra, Predictor, parse_extras
from .recipes import CHOICES


def list_scored_classes(model: Ensemble | Extra, extras: Sequence[Extra] = ()) -> list[str]:
    """Return the classes of `model`, followed by those that only `extras` have."""
    return list(dict.fromkeys(name for source in (model, *extras) for name in source.classes))


def iterate_ensemble_scores(
    model: Ensemble | Extra,
    clips: Sequence[Clip],
    durations: Sequence[float],
    *,
    devices: Sequence[torch.device],
    extras: Sequence[Extra] = (),
    autotuner: Autotuner | None = None,
    deadline: Deadline = NO_DEADLINE,
) -> Generator[tuple[list[int], np.ndarray, dict[AudioFile, AudioError]], None, None]:
    """Yield, batch by batch, indices into `clips`, the weighted mean of their scores, and their unreadable files."""
    classes = list_scored_classes(model, extras)
    weights: dict[Predictor, np.ndarray] = {}
    priors = np.full(len(classes), np.nan)
    method = Ensemble.method
    if isinstance(model, Extra):
        extras = [model, *extras]
    else:
        priors[: len(model.classes)] = model.priors
        method = model.method
        # The weight of an Extra is relative to a total of 1 for the members.
        member_weights = normalize_class_weights(model.weights) if extras else model.weights
        for member, row in zip(model.members, member_weights, strict=True):
            weights[MemberPredictor(model, member, autotuner)] = np.pad(row, (0, len(classes) - len(row)))
    for number, extra in enumerate(extras, 1):
        weights[ExtraPredictor(extra, number)] = np.full(len(classes), extra.weight)

    with InferencePipeline(clips, durations, devices) as pipeline:
        pipeline.load(list(weights), deadline)
        for batch in pipeline.run(list(weights), deadline):
            mean = WeightedMean(len(batch.rows), classes, method)
            for predictor, class_weights in weights.items():
                mean.add(batch.scores[predictor], predictor.classes, class_weights)
            yield batch.rows, mean.compute(priors), batch.errors


def predict(
    model: ModelSource | Extra,
    audio: AudioSource,
    *,
    segment_seconds: float | None = None,
    hop_seconds: float | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
    networks: Networks = None,
    skip_bad: bool = False,
    devices: Devices = None,
    extra: Sequence[Extra] | Extra | None = None,
) -> pd.DataFrame:
    """Compute a model's class probabilities for audio files.

    Parameters
    ----------
    model : Ensemble, path or Extra
        A trained model, its directory, or a model from outside kagglekit.
    audio : path, list of paths, tuple, dict or Dataset
        A directory, a zip, an audio file, a list of audio files, `(samples, sample_rate)`, a dict of such pairs by id,
        or the clips of a Dataset.
    segment_seconds : float, optional
        Score each file in segments of this duration, with the row ids `<file stem>_<end second>`. By default each
        file is one row.
    hop_seconds : float, optional
        The time between the starts of consecutive segments. By default it is `segment_seconds`, so they do not overlap.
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
    extra : list of Extra, optional
        Models from outside kagglekit that join the mean, as in `submit`. Their other classes become further columns.

    Returns
    -------
    pandas.DataFrame
        Probabilities, with one row per file or segment and one column per class.

    Examples
    --------
    >>> scores = kk.predict("runs/base", "input/test")  # doctest: +SKIP
    >>> scores = kk.predict("runs/base", "input/test_soundscapes", segment_seconds=5)  # doctest: +SKIP
    """
    check_choice("precision", precision, CHOICES["precision"])
    check_count("batch_size", batch_size, allow_none=True)
    check_choice("skip_bad", skip_bad, (True, False))
    if segment_seconds is not None:
        check_seconds("segment_seconds", segment_seconds, MIN_SEGMENT_SECONDS)
    if hop_seconds is not None:
        check_seconds("hop_seconds", hop_seconds, MIN_SEGMENT_SECONDS)
        if segment_seconds is None:
            raise ValueError(f"hop_seconds={hop_seconds:g} is the time between segments. Pass segment_seconds too.")
    extras = parse_extras(extra)
    if not isinstance(model, Extra):
        model = open_trained_model(model, networks)
        model.check_factories()
        log_encoders(model)
    requested_clips = require_clips(audio)
    resolved_devices = resolve_devices(devices)
    configure_allocator()

    headers, errors = read_headers(clip.file for clip in requested_clips.values())
    if errors and not skip_bad:
        raise ValueError(format_file_errors(errors))
    if not headers:
        raise ValueError(format_file_errors(errors, "as no file of audio is left"))
    clips_by_id = select_readable_clips(requested_clips, headers, segment_seconds, hop_seconds)
    clips = list(clips_by_id.values())
    durations = [clip.get_duration(headers[clip.file].duration_seconds) for clip in clips]

    classes = list_scored_classes(model, extras)
    scores = np.empty((len(clips), len(classes)))
    autotuner = Autotuner(precision, batch_size)
    batches = iterate_ensemble_scores(
        model, clips, durations, devices=resolved_devices, extras=extras, autotuner=autotuner
    )
    with closing(batches), create_progress_bar(len(clips), "Predicting", "row") as progress_bar:
        for rows, batch_scores, batch_errors in batches:
            scores[rows] = batch_scores
            errors |= batch_errors
            if errors and not skip_bad:
                raise ValueError(format_file_errors(errors))
            progress_bar.update(len(rows))
    if errors:
        logger.warning("Skipped. " + format_file_errors(errors, ""))
    if isinstance(model, Ensemble):
        warn_about_narrow_band(model, [clip for clip in clips if clip.file not in errors])
        scores = read_postprocessing(model).apply(scores, clips, classes)
    index = pd.Index(list(clips_by_id), name="id" if segment_seconds is None else "row_id")
    is_readable = [clip.file not in errors for clip in clips]
    return pd.DataFrame(scores, index, classes)[is_readable]


def frame_scores(
    model: ModelSource, audio: AudioSource | AudioFile, *, overlap: bool = False, networks: Networks = None
) -> pd.DataFrame:
    """Compute one file's class probabilities over time.

    `head="attention"` trains a network for this. The `linear` and `dense` heads have no frame output, so they need
    `overlap=True`.

    Parameters
    ----------
    model : Ensemble or path
        A trained model or its directory.
    audio : path or tuple
        One audio file, `(samples, sample_rate)`, or a Dataset's `clips[row].file`.
    overlap : bool, default False
        Return the scores that `detect_events` thresholds: windows overlap by half and are crossfaded, and a window's
        score caps its frames. By default the windows are those of `predict`, and scores can dip between them.
    networks : dict, list or callable, optional
        The factories of your own networks. A network has frame outputs if it has a `frame_logits` method.

    Returns
    -------
    pandas.DataFrame
        Probabilities, indexed by the centre of each frame in seconds, with one column per class.

    Examples
    --------
    >>> scores = kk.frame_scores("runs/base", "input/test/0001.wav")  # doctest: +SKIP
    >>> scores["Bark"].idxmax()  # doctest: +SKIP
    2.35
    """
    check_choice("overlap", overlap, (True, False))
    model = open_trained_model(model, networks)
    log_encoders(model)
    file = require_single_file(audio)
    headers, errors = read_headers([file])
    if errors:
        raise ValueError(format_file_errors(errors, ""))
    times, scores = compute_frame_scores(model, file, headers[file].duration_seconds, overlap)
    return pd.DataFrame(scores, pd.Index(times, name="seconds"), model.classes)
