"""`submit`: write a valid submission at once, and improve it pass by pass until the work or the time runs out.

Nothing at the top of this module may import torch, which takes seconds: the first write comes before it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ._concurrency import call_with_deadline
from ._deadline import NO_DEADLINE, Deadline, DeadlineExceeded
from ._messages import format_count, format_list, logger
from ._storage import PathLike
from ._validation import check_choice, check_count, check_seconds, resolve_path
from .aggregation import normalize_class_weights
from .audio_files import AudioError, AudioFile, AudioSource, Clip, format_file_errors, list_audio_files
from .audio_segments import MIN_SEGMENT_SECONDS, sample_evenly, split_recording
from .ensemble import Ensemble, ModelSource, Networks, log_encoders, open_trained_model
from .kaggle_code import CODE_FILE_NAME, CodeExecution, CodeValue
from .kaggle_competition import (
    MIN_TIME_LIMIT_SECONDS,
    Competition,
    CompetitionRules,
    find_competition_rules,
    get_remaining_time_limit,
    is_batch_run,
    read_competition,
    read_headers_with_timeout,
)
from .kaggle_test_audio import list_audio_locations
from .mounts import find_competition, find_model, read_bundle_settings
from .postprocessing import DEFAULT_THRESHOLD, read_postprocessing
from .predictors import Extra, ReadTimeout, WeightedPredictor, parse_extras
from .recipes import CHOICES
from .submission_file import check_output_path, find_class_indices, match_classes
from .submission_layouts import LabelLayout, LayoutSource, SubmissionLayout, parse_layout
from .submission_sample import read_sample, resolve_layout
from .submission_scheduler import PassScheduler, ScheduleResult
from .submission_thresholds import select_thresholds
from .submission_writer import Postprocess, SubmissionWriter, lock_submission

if TYPE_CHECKING:
    import torch

    from .devices import Devices

_IMPORT_TIME_SHARE = 0.8
_THRESHOLD_TIME_SHARE = 0.25
_CODE_TIME_SHARE = 1 / 3
_MAX_CODE_TIMEOUT_SECONDS = 300.0
_BANDWIDTH_TIMEOUT_SECONDS = 2.0
_BANDWIDTH_MIN_REMAINING_SECONDS = 5.0
_READ_TIME_SHARE = 0.03
_MIN_READ_TIMEOUT_SECONDS = 1.0
_MAX_READ_TIMEOUT_SECONDS = 60.0
_MAX_HEADER_RETRY_SHARE = 0.25
_ASSUMED_CLIP_SECONDS = 10.0  # For a file whose header there was no time to read.
_ASSUMED_FILE_SECONDS = 60.0
_CALIBRATION_FILE_COUNT = 30
_CALIBRATION_CLIP_COUNT = 360
_CALIBRATION_CLIP_SECONDS = 5.0
_NO_TIME_REASON = "no time was left"


@dataclass(frozen=True)
class Forecast:
    """The expected `seconds` for all `members` on `hidden_size` files, and how many fit in `limit` seconds."""

    hidden_size: int
    seconds: float
    members: int
    members_that_fit: int
    limit: float

    def __str__(self) -> str:
        member_text = format_count(self.members, "member")
        text = f"Forecast for {self.hidden_size:,} hidden files: {self.seconds:.0f} s with {member_text}"
        if self.limit < math.inf:
            text += f"; {self.members_that_fit} will fit in {self.limit:.0f} s"
        return text + "."


@dataclass(frozen=True, repr=False)
class SubmissionReport:
    """What `submit` left on disk.

    Attributes
    ----------
    path : pathlib.Path
        The submission file.
    predictions : pandas.DataFrame
        Its content: ids x classes, with booleans for "long_boolean", or the one column of a layout of class names.
    seconds : float
        The duration of the call.
    members_used : int
        The number of members and extras whose scores are in the file.
    fallback_ids : list of str
        The rows that hold class priors.
    fallback_classes : list of str
        The classes that hold priors in every row, because nothing that scores them has run.
    left_out : dict of str to str
        Why each unused member was left out.
    kept_previous : bool
        Whether the file is still an earlier call's, because this call produced nothing better.
    forecast : Forecast or None
        The expected time on the hidden test set, if its size is known.
    code_error : str or None
        Why nothing that `code` defines was used, if that file failed or timed out.
    scores : pandas.DataFrame
        The probabilities behind this call's answers, ids x classes, in any layout.
    """

    path: Path
    predictions: pd.DataFrame
    seconds: float
    members_used: int
    fallback_ids: list[str]
    fallback_classes: list[str]
    left_out: dict[str, str]
    kept_previous: bool
    forecast: Forecast | None
    scores: pd.DataFrame
    code_error: str | None = None

    def __repr__(self) -> str:
        if self.kept_previous:
            return f"Kept the earlier {self.path}: this call completed no better pass in {self.seconds:.1f} s."
        member_count = self.members_used + len(self.left_out)
        text = (
            f"Wrote {self.path}: {len(self.predictions)} rows from {self.members_used} of {member_count} members "
            f"in {self.seconds:.1f} s; {format_count(len(self.fallback_ids), 'row')} fell back to class priors"
        )
        if self.fallback_ids:
            text += f": {format_list(self.fallback_ids)}"
        if self.fallback_classes and self.members_used:
            text += f"; these classes hold priors in every row: {format_list(self.fallback_classes)}"
        if self.code_error:
            text += f"; the code was not used ({self.code_error})"
        return text + "."


@dataclass(frozen=True)
class _Sources:
    """What produces the scores: the model with its factories, and the user's functions."""

    model: Ensemble
    extras: list[Extra]
    postprocess: Postprocess | None

    @property
    def classes(self) -> list[str]:
        extra_classes = [name for item in self.extras for name in item.classes]
        return list(dict.fromkeys([*self.model.classes, *extra_classes]))


@dataclass(frozen=True)
class _Workload:
    """The clips that each pass scores. `rows` are their indices in the competition, or empty for calibration clips.

    The hidden test set is `hidden_scale` times as large.
    """

    clips: list[Clip]
    durations: list[float]
    rows: list[int]
    hidden_scale: float


def submit(
    model: ModelSource | None = None,
    competition: PathLike | None = None,
    *,
    out: PathLike = "submission.csv",
    time_limit: float | None = None,
    precision: str = "auto",
    networks: Networks = None,
    extra: Sequence[Any] | None = None,
    postprocess: Postprocess | None = None,
    code: PathLike | CodeExecution | None = None,
    segment_seconds: float | None = None,
    hidden_size: int | None = None,
    devices: "Devices" = None,
    audio: AudioSource | None = None,
    layout: LayoutSource = None,
) -> SubmissionReport:
    """Score a competition's test audio, and write a checked submission within a time limit.

    A valid file exists from the first second, and is replaced atomically as members finish. A file, member or user
    function that fails or blocks costs only its own share of the result.

    Parameters
    ----------
    model : Ensemble or path, optional
        A trained model or its directory. By default, the only one under /kaggle/input or $KAGGLEKIT_INPUT.
    competition : path, optional
        The directory that holds `sample_submission.csv` and the test audio. It is found like `model` by default.
    out : path, default "submission.csv"
        The file to write. If it holds scores for the same sample, they stay until this call has a complete pass.
    time_limit : float, optional
        Seconds from this call, at least 10. By default, the limit stored in a bundle applies, and a Kaggle batch run
        gets what remains of it or of a known competition's limit. Any other run has none, and logs that.
    precision : {"auto", "fp32", "bf16", "fp16"}, default "auto"
        "auto" allows a faster number format whose probabilities stay within 0.01 of float32 on average.
    networks : dict, list or callable, optional
        The factories of your own networks, if the model was trained with any.
    extra : list of Extra, optional
        Outside models that join the mean.
    postprocess : callable, optional
        Maps the table of scores to another, such as `kk.smooth`. It may be called several times.
    code : path, optional
        A Python file that defines any of `networks`, `extra` and `postprocess`, for those that are not passed. If it
        fails or blocks, the members that do not need it are submitted. A bundle's code runs only if it is passed here.
    segment_seconds : float, optional
        The duration of a row's segment, where the sample's ids do not determine it.
    hidden_size : int, optional
        The number of files in the hidden test set, for the forecast.
    devices : int, str or list, optional
        The devices to use, such as `["cuda:0"]`. By default every GPU, or else the CPU.
    audio : path, list of paths, dict or Dataset, optional
        The test audio, if it is not in the competition's test directory or zip: a directory, a zip, a list of files, a
        dict of `(samples, sample_rate)` pairs by file name, or a Dataset, whose ids may be those of the sample.
    layout : str or SubmissionLayout, optional
        "probabilities", "one_class", "top_k", "threshold", "long_probability" or "long_boolean". By default it is the
        bundle's, or is inferred from the sample and logged. Thresholds come from the model's post-processing, or else
        are fitted on its out-of-fold scores, or else are 0.5.

    Returns
    -------
    SubmissionReport
        With `path`, `predictions`, `seconds`, `members_used`, `fallback_ids`, `fallback_classes`, `left_out`,
        `kept_previous`, `forecast`, `scores` and `code_error`.

    Raises
    ------
    ValueError
        If `model` is a bundle with code that was not passed; or, after priors are written, if no member can run, no
        test file is readable, or the test audio is not in a test directory or zip.

    Examples
    --------
    >>> report = kk.submit("runs/base", "input", time_limit=3600)  # doctest: +SKIP
    >>> report.fallback_ids  # doctest: +SKIP
    []
    """
    deadline = Deadline.from_time_limit(time_limit, MIN_TIME_LIMIT_SECONDS)
    start_time = deadline.clock()
    check_choice("precision", precision, CHOICES["precision"])
    check_count("hidden_size", hidden_size, allow_none=True)
    layout = parse_layout(layout)
    if segment_seconds is not None:
        check_seconds("segment_seconds", segment_seconds, MIN_SEGMENT_SECONDS)
    if code is not None and not isinstance(code, CodeExecution):
        code = resolve_path("code", code)
        if not code.is_file():
            raise FileNotFoundError(f"code={str(code)!r} does not exist. Pass the path of a Python file.")
    arguments = {"networks": networks, "extra": extra, "postprocess": postprocess}
    provided_arguments: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    sources = _create_sources(find_model() if model is None else model, **provided_arguments)
    model = sources.model
    if code is None:
        has_code_run = any(isinstance(value, CodeValue) for value in provided_arguments.values())
        is_opt_out = extra is not None and not sources.extras
        _check_runs_without_code(model, may_skip_code=has_code_run or is_opt_out)

    competition_path = resolve_path("competition", find_competition() if competition is None else competition)
    competition_directory = competition_path.parent if competition_path.is_file() else competition_path
    settings = read_bundle_settings(model.path)
    rules = find_competition_rules(competition_directory.name) or find_competition_rules(settings.competition)
    if time_limit is None:
        deadline = Deadline.after(get_remaining_time_limit(rules, settings.time_limit))
    hidden_size = hidden_size or settings.hidden_size
    if hidden_size is None and rules:
        hidden_size = rules.hidden_files
    layout = layout or settings.layout
    test_set = read_competition(
        competition_path, segment_seconds, deadline.with_share(0.5), classes=sources.classes, layout=layout, audio=audio
    )
    test_set.check_audio()
    output_path = check_output_path(out, test_set)

    with lock_submission(output_path):
        code_error = None
        if code is not None:
            # A valid file must exist before the code runs, because the code may end the process.
            model_class_indices = find_class_indices(test_set.classes, sources.classes)
            _create_writer(sources, test_set, output_path, class_indices=model_class_indices, deadline=deadline)
            sources, code_error = _add_code(sources, code, provided_arguments, deadline)
            if isinstance(test_set.layout, LabelLayout):  # The code's extras may have added classes.
                sample = read_sample(test_set.sample, test_set.classes)
                test_set.layout = resolve_layout(sample, sources.classes, layout)
        class_indices = match_classes(test_set, sources.classes, "The model")
        writer = _create_writer(sources, test_set, output_path, class_indices=class_indices, deadline=deadline)
        _check_audio_location(test_set, writer)
        if test_set.layout.uses_thresholds:
            _set_thresholds(writer, sources, layout)
        result = ScheduleResult()
        forecast = None
        with suppress(DeadlineExceeded):
            writer.profile_postprocess()
            setup = partial(_create_predictors, sources, precision, devices)
            candidates, setup_failures, resolved_devices = call_with_deadline(writer.get_pass_deadline(), setup)
            workload = _create_workload(test_set, hidden_size, rules, writer.get_pass_deadline())
            result, pass_estimates = _run_passes(candidates, workload, resolved_devices, writer)
            result.failures |= setup_failures
            if hidden_size and result.pass_seconds and workload.clips:
                fixed_seconds = deadline.clock() - start_time - sum(result.pass_seconds.values())
                limit = rules.get_time_limit() if rules and not deadline.is_finite else deadline.end_time - start_time
                hidden_estimates = [seconds * workload.hidden_scale for seconds in pass_estimates]
                forecast = compute_forecast(hidden_size, fixed_seconds, hidden_estimates, limit)
        writer.finish()

    file_errors = _collect_file_errors(test_set, result)
    _check_any_member_scored(sources, test_set, result, file_errors, writer)
    if file_errors:
        logger.warning(format_file_errors(file_errors, ""))
    _warn_about_bandwidth(model, test_set, writer, deadline)
    report = _create_report(model, writer, result, forecast, deadline.clock() - start_time)
    report = replace(report, code_error=code_error)
    logger.info(repr(report))
    if forecast:
        logger.info(str(forecast))
    return report


def _create_sources(
    model: ModelSource,
    networks: Networks = None,
    extra: Sequence[Any] | None = None,
    postprocess: Postprocess | None = None,
) -> _Sources:
    """Validate these arguments of `submit`, and open the model."""
    if postprocess is not None and not callable(postprocess):
        raise TypeError(f"postprocess={postprocess!r} must be a function from a table to a table, such as kk.smooth.")
    extras = parse_extras(extra)
    return _Sources(open_trained_model(model, networks), extras, postprocess)


def _check_runs_without_code(model: Ensemble, may_skip_code: bool) -> None:
    """Raise ValueError if `model` is a bundle whose code would be ignored, or if every member lacks its factory."""
    code_path = model.path / CODE_FILE_NAME
    if code_path.is_file() and not may_skip_code:
        raise ValueError(
            f"{model.path} is a bundle with code. Loading a model runs no code, so the submission would differ from "
            f"the kernel's. If you trust it, pass code={str(code_path)!r} (--code on the command line). "
            "Pass extra=[] to submit without it."
        )
    if all(member.network and member.network not in model.networks for member in model.members):
        model.check_factories()


def _add_code(
    sources: _Sources, code: Path | CodeExecution, provided_arguments: dict[str, Any], deadline: Deadline
) -> tuple[_Sources, str | None]:
    """Return `sources` with what `code` defines. If that fails or times out, return them unchanged, with the reason."""
    try:
        if isinstance(code, Path):
            # The members need torch anyway, so the seconds of its import must not count against the code's timeout.
            call_with_deadline(deadline.with_share(_IMPORT_TIME_SHARE), _import_pipeline)
            code = CodeExecution(code)
        timeout_seconds = deadline.compute_timeout(_CODE_TIME_SHARE, 0, _MAX_CODE_TIMEOUT_SECONDS)
        code_arguments = code.get_result(deadline.with_timeout(timeout_seconds))
        return _create_sources(sources.model, **code_arguments | provided_arguments), None
    except (Exception, SystemExit) as error:  # The user's code can raise anything, and the other members are good.
        reason = f"{type(error).__name__}: {error}"
        logger.warning(f"code= failed, so its networks, extra and postprocess are not used: {reason}")
        return sources, reason


def _create_writer(
    sources: _Sources, competition: Competition, path: Path, *, class_indices: dict[str, int], deadline: Deadline
) -> SubmissionWriter:
    """Return a writer, which has already left a valid file at `path`."""
    model = sources.model
    return SubmissionWriter(
        competition,
        path,
        class_indices=class_indices,
        priors=pd.Series(model.priors, model.classes).reindex(sources.classes, fill_value=0.0),
        method=model.method,
        postprocess=sources.postprocess,
        deadline=deadline,
        stored_postprocessing=read_postprocessing(model),
    )


def _set_thresholds(writer: SubmissionWriter, sources: _Sources, layout: SubmissionLayout | None) -> None:
    """Give `writer` its thresholds. Reading out-of-fold scores may take seconds, so this follows the first write."""
    if layout and layout.threshold:
        logger.info(f"Threshold: {layout.threshold:g}, from layout=.")
        writer.set_thresholds(np.full(len(sources.classes), layout.threshold))
        return
    deadline = writer.get_pass_deadline().with_share(_THRESHOLD_TIME_SHARE)
    try:
        writer.set_thresholds(call_with_deadline(deadline, partial(select_thresholds, sources.model, sources.classes)))
    except (DeadlineExceeded, OSError, ValueError) as error:  # The members can score without their tables.
        logger.warning(f"Threshold: the default {DEFAULT_THRESHOLD:g}, as none could be fitted ({error!r}).")


def _check_audio_location(competition: Competition, writer: SubmissionWriter) -> None:
    """Raise ValueError if a stub sample has no test audio, while a location of another name has audio."""
    location = competition.find_misplaced_audio()
    if location is None:
        return
    message = (
        f"No test* directory or zip in {competition.directory} has audio, so {writer.path} has no new scores. "
        f"{location} has audio. If that is the test set, pass it as audio=."
    )
    # Kaggle empties the test directory when it saves a notebook, and a notebook that fails cannot be submitted.
    if is_batch_run() and list_audio_locations(competition.directory, "test"):
        logger.warning(message)
    else:
        raise ValueError(message)


def _warn_about_bandwidth(
    model: Ensemble, competition: Competition, writer: SubmissionWriter, deadline: Deadline
) -> None:
    """Warn if the scored audio has a much narrower band than the training audio, if there is time to measure it."""
    clips = [clip for clip, is_scored in zip(competition.rows.values(), writer.is_scored, strict=True) if is_scored]
    if not clips or writer.has_kept_existing_file or deadline.remaining_seconds < _BANDWIDTH_MIN_REMAINING_SECONDS:
        return
    from .bandwidth import warn_about_narrow_band

    check_deadline = deadline.with_timeout(_BANDWIDTH_TIMEOUT_SECONDS)
    with suppress(Exception):  # A damaged member or a stalled file must not fail a finished submission.
        call_with_deadline(check_deadline, partial(warn_about_narrow_band, model, clips, check_deadline))


def _import_pipeline() -> None:
    """Import the inference pipeline, and with it torch, which takes seconds."""
    import_module(".inference_pipeline", __package__)


def _create_predictors(
    sources: _Sources, precision: str, devices: "Devices"
) -> tuple[list[WeightedPredictor], dict[str, BaseException], list["torch.device"]]:
    """Import torch. Return the predictors, the error of each member that cannot become one, and the devices."""
    from ._process_state import configure_allocator
    from .devices import resolve_devices
    from .inference_autotune import Autotuner
    from .inference_predictors import ExtraPredictor, MemberPredictor

    resolved_devices = resolve_devices(devices)
    configure_allocator()
    model = sources.model
    classes = sources.classes
    # This import must not count against the timeout of whichever member loads first.
    _import_pipeline()

    log_encoders(model)
    autotuner = Autotuner(precision)
    member_weights = np.pad(normalize_class_weights(model.weights), ((0, 0), (0, len(classes) - len(model.classes))))
    candidates = []
    failures: dict[str, BaseException] = {}
    for member, class_weights in zip(model.members, member_weights, strict=True):
        try:
            candidates.append(WeightedPredictor(MemberPredictor(model, member, autotuner), class_weights, member.run))
        except Exception as error:  # One damaged file must not stop the other members.
            failures[member.file] = error
            logger.warning(f"{member.file} failed and is left out: {type(error).__name__}: {error}")
    for number, item in enumerate(sources.extras, 1):
        predictor = ExtraPredictor(item, number)
        candidates.append(WeightedPredictor(predictor, item.weight * np.isin(classes, item.classes), predictor.name))
    return candidates, failures, resolved_devices


def _create_workload(
    competition: Competition, hidden_size: int | None, rules: CompetitionRules | None, deadline: Deadline
) -> _Workload:
    """Return the readable test clips. If there are none, return training clips on which to time the forecast."""
    all_clips = list(competition.rows.values())
    competition.read_headers([clip.file for clip in all_clips], deadline.with_share(0.5))
    _clear_header_timeouts(competition, deadline)
    rows = [row for row, clip in enumerate(all_clips) if clip.file not in competition.errors]
    if rows:
        clips = [all_clips[row] for row in rows]
        file_seconds = {file: header.duration_seconds for file, header in competition.headers.items()}
        durations = [clip.get_duration(file_seconds.get(clip.file, _ASSUMED_CLIP_SECONDS)) for clip in clips]
        file_count = len({clip.file for clip in clips})
        return _Workload(clips, durations, rows, hidden_size / file_count if hidden_size else 1.0)

    clips = []
    if hidden_size:
        sampling_deadline = deadline.with_share(0.5)
        clips = call_with_deadline(sampling_deadline, partial(sample_calibration_clips, competition, sampling_deadline))
    if not clips or not hidden_size:
        return _Workload([], [], [], 1.0)
    hidden_file_seconds = rules.file_seconds if rules and rules.file_seconds else _ASSUMED_FILE_SECONDS
    rows_per_file = hidden_file_seconds / (competition.segment_seconds or _ASSUMED_FILE_SECONDS)
    durations = [clip.get_duration(_ASSUMED_CLIP_SECONDS) for clip in clips]
    return _Workload(clips, durations, [], hidden_size * rows_per_file / len(clips))


def _compute_read_timeout_seconds(deadline: Deadline) -> float:
    return deadline.compute_timeout(_READ_TIME_SHARE, _MIN_READ_TIMEOUT_SECONDS, _MAX_READ_TIMEOUT_SECONDS)


def _clear_header_timeouts(competition: Competition, deadline: Deadline) -> None:
    """Let the pipeline retry the files whose header timed out, as they may only be slow, if that takes little time.

    The pipeline's timeouts add up, so retrying many stalled files would cost the rows of the healthy ones.
    """
    files = [file for file, error in competition.errors.items() if isinstance(error, ReadTimeout)]
    retry_seconds = len(files) * _compute_read_timeout_seconds(deadline)
    if deadline.is_finite and retry_seconds <= _MAX_HEADER_RETRY_SHARE * deadline.remaining_seconds:
        for file in files:
            del competition.errors[file]


def sample_calibration_clips(competition: Competition, deadline: Deadline = NO_DEADLINE) -> list[Clip]:
    """Return some training audio, cut as the test audio would be. Soundscapes resemble it most."""
    clip_seconds = competition.segment_seconds or _CALIBRATION_CLIP_SECONDS
    locations = list_audio_locations(competition.directory, "train")
    for location in sorted(locations, key=lambda path: "soundscape" not in path.name):
        files = sample_evenly(list(list_audio_files(location).values()), _CALIBRATION_FILE_COUNT)
        headers, _ = read_headers_with_timeout(files, deadline)
        clips = []
        for file, header in headers.items():
            clips += split_recording(file, header.duration_seconds, clip_seconds)
        if clips:
            return clips[:_CALIBRATION_CLIP_COUNT]
    return []


def _run_passes(
    candidates: list[WeightedPredictor], workload: _Workload, devices: list["torch.device"], writer: SubmissionWriter
) -> tuple[ScheduleResult, list[float]]:
    """Return the scheduler's result, and the measured or estimated seconds of each pass that did not fail."""
    from .inference_pipeline import InferencePipeline

    writer.set_pass_rows(workload.rows)
    read_timeout_seconds = _compute_read_timeout_seconds(writer.get_pass_deadline())
    with InferencePipeline(
        workload.clips, workload.durations, devices, read_timeout_seconds=read_timeout_seconds
    ) as pipeline:
        receiver = writer if workload.rows else None
        scheduler = PassScheduler(pipeline, writer.get_pass_deadline, receiver, workload.hidden_scale)
        result = scheduler.run(candidates)
        skipped_estimates = [scheduler.estimate_pass_seconds(candidate.predictor) for candidate in result.skipped]
    return result, [*result.pass_seconds.values(), *skipped_estimates]


def compute_forecast(hidden_size: int, fixed_seconds: float, pass_seconds: Sequence[float], limit: float) -> Forecast:
    """Add up the passes on the hidden set. `fixed_seconds` is the time that does not grow with it.

    >>> print(compute_forecast(700, fixed_seconds=10, pass_seconds=[100, 100, 100], limit=250))
    Forecast for 700 hidden files: 310 s with 3 members; 2 will fit in 250 s.
    """
    end_times = [fixed_seconds + seconds for seconds in accumulate(pass_seconds)]
    fitting_count = sum(end_time <= limit for end_time in end_times)
    return Forecast(hidden_size, end_times[-1], len(pass_seconds), fitting_count, limit)


def _collect_file_errors(competition: Competition, result: ScheduleResult) -> dict[AudioFile, AudioError]:
    """Return the errors of the test files. The recording that a stub sample names is not expected to exist."""
    errors = competition.errors | result.file_errors
    test_files = {clip.file for clip in competition.rows.values()}
    return {
        file: error
        for file, error in errors.items()
        if file in test_files and not (competition.is_stub and file.lookup_error)
    }


def _check_any_member_scored(
    sources: _Sources,
    competition: Competition,
    result: ScheduleResult,
    file_errors: dict[AudioFile, AudioError],
    writer: SubmissionWriter,
) -> None:
    """Raise if every member failed or every test file is unreadable. The file on disk is valid in both cases."""
    content = "keeps its earlier scores" if writer.has_kept_existing_file else "holds only class priors"
    if len(result.failures) == len(sources.model.members) + len(sources.extras):
        first_error = next(iter(result.failures.values()))
        raise ValueError(
            f"No member could run, so {writer.path} {content}. The first error: {first_error}"
        ) from first_error
    is_any_scored = writer.is_scored.any() and not writer.has_kept_existing_file
    if file_errors and not is_any_scored and all(clip.file in file_errors for clip in competition.rows.values()):
        raise ValueError(f"No test file is readable, so {writer.path} {content}. {format_file_errors(file_errors, '')}")


def _create_report(
    model: Ensemble, writer: SubmissionWriter, result: ScheduleResult, forecast: Forecast | None, seconds: float
) -> SubmissionReport:
    left_out = {member.file: _NO_TIME_REASON for member in model.members if member.file not in result.pass_seconds}
    left_out |= {candidate.predictor.name: _NO_TIME_REASON for candidate in result.skipped}
    left_out |= {name: f"{type(error).__name__}: {error}" for name, error in result.failures.items()}
    if writer.has_kept_existing_file:
        left_out |= dict.fromkeys(result.pass_seconds, "the earlier file has more scored rows")
    elif not writer.is_scored.any():
        left_out |= dict.fromkeys(result.pass_seconds, "it loads, but there is no test audio")
    return SubmissionReport(
        path=writer.path,
        predictions=writer.table,
        seconds=seconds,
        members_used=len(result.pass_seconds.keys() - left_out.keys()),
        fallback_ids=writer.table.index[~writer.is_scored].tolist(),
        fallback_classes=writer.list_fallback_classes(),
        left_out=left_out,
        kept_previous=writer.has_kept_existing_file,
        forecast=forecast,
        scores=writer.scores,
    )
