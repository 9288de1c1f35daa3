"""`search_ensemble`: train candidates while time remains, and keep their best blend in one directory."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ._concurrency import call_with_deadline, get_worker_count
from ._deadline import Deadline, DeadlineExceeded
from ._messages import format_suggestion, logger
from ._storage import PathLike, create_directory_atomically, list_directory
from ._validation import check_choice, check_seconds, resolve_path
from .dataset import Dataset
from .devices import Devices, count_workers, resolve_devices
from .encoders import Encoder, EncoderSource, parse_encoder
from .ensemble import Ensemble
from .ensemble_search_candidates import AUTO_ENCODERS, SearchSpace, compute_encoder_key, fit_short_window_seconds
from .ensemble_search_costs import CostModel, Workload
from .ensemble_search_inference import InferenceLimit
from .ensemble_search_loop import Search, list_durations
from .presets import get_recipe
from .recipes import KEYWORDS
from .serializers import serialize_recipe
from .train_data import Role
from .train_plan import TrainingPlan, create_training_plan
from .train_resume import acquire_run_directory, read_stored_identity, reconcile_signatures

_CANDIDATES_DIRECTORY_NAME = "candidates"
_IDENTITY_NAME = "search.json"
_RUN_KEYWORDS = (
    "recipe",
    *(role.value for role in Role if role is not Role.DATA),
    "network",
    "only_folds",
    "devices",
    "cache",
    "skip_bad",
    "callbacks",
)
_RESERVED_KEYWORDS = ("teacher", "encoder", "encoder_mode", "embedding_teacher")

_MIN_EXIT_RESERVE_SECONDS = 1.0  # for writing the leaderboard and returning
_MAX_EXIT_RESERVE_SECONDS = 20.0
_EXIT_RESERVE_SHARE = 0.01


def search_ensemble(
    data: Dataset,
    *,
    out: PathLike,
    time_limit: float,
    inference_time_limit: float | None = None,
    encoders: str | EncoderSource | Sequence[EncoderSource] | None = "auto",
    pretrained: bool = True,
    inference_audio_seconds: float | None = None,
    inference_devices: Devices = None,
    resume_from: PathLike | None = None,
    **train_keywords: Any,
) -> Ensemble:
    """Train the best blend that fits a limit on training time, and one on inference time.

    Probes, CNNs, fine-tuned encoders, students and pseudo-label rounds are trained in order of expected gain per
    second. After each, `out` is updated with the best blend so far. Repeating the call resumes the search.

    Parameters
    ----------
    data : Dataset
        The labelled clips, from `read_dataset`.
    out : path
        The model's directory. It must be new, empty, or hold this same search. The candidates are kept in it.
    time_limit : float
        Seconds within which this call returns.
    inference_time_limit : float, optional
        Seconds within which `predict` must load the model and score `inference_audio_seconds` of audio.
    encoders : "auto", Encoder, str, path, a list of them, or None, default "auto"
        The encoders to try. "auto" tries public checkpoints of Whisper, CLAP, AST and wav2vec 2.0, and skips those
        that cannot be loaded. With any other value, such an encoder is an error.
    pretrained : bool, default True
        With False, no pretrained weights are used: there are no encoders, and CNNs start from random weights.
    inference_audio_seconds : float, optional
        The total duration of the audio that `inference_time_limit` applies to. By default that of `data`.
    inference_devices : int, str or list, optional
        The devices that `inference_time_limit` applies to, such as "cpu". By default those of training.
    resume_from : path, optional
        An earlier, possibly read-only `out` of the same search, whose candidates are copied first.
    **train_keywords
        Keywords of `train`, such as `metric`, `folds`, `unlabelled` or `devices`. `recipe`, `network` and the recipe
        keywords other than `metric`, `folds` and `seed` apply only to the CNNs.

    Returns
    -------
    Ensemble
        The blend. Its `.score` is cross-fitted, and `.leaderboard` lists the candidates.

    Raises
    ------
    TimeoutError
        If not even one fold finishes within `time_limit`. The work so far is kept.
    ValueError
        If no candidate fits `inference_time_limit`.

    Examples
    --------
    >>> model = kk.search_ensemble(data, out="runs/search", time_limit=3600)  # doctest: +SKIP
    >>> model.score, model.leaderboard  # doctest: +SKIP
    """
    deadline = Deadline.after(check_seconds("time_limit", time_limit))
    deadline = deadline.with_reserve(
        deadline.compute_timeout(_EXIT_RESERVE_SHARE, _MIN_EXIT_RESERVE_SECONDS, _MAX_EXIT_RESERVE_SECONDS)
    )
    output_directory = resolve_path("out", out)
    work_directory = output_directory / _CANDIDATES_DIRECTORY_NAME
    check_choice("pretrained", pretrained, (True, False))
    is_auto = isinstance(encoders, str) and encoders == "auto"
    parsed_encoders = _parse_encoders(encoders, is_auto, pretrained)
    keywords = _check_train_keywords(train_keywords)
    recipe = keywords.pop("recipe", "default")
    if inference_time_limit is not None:
        check_seconds("inference_time_limit", inference_time_limit)
    if inference_audio_seconds is not None:
        check_seconds("inference_audio_seconds", inference_audio_seconds)
    if inference_devices is None:
        inference_devices = keywords.get("devices")
    resolve_devices(inference_devices)
    has_other_files = any(path != work_directory for path in list_directory(output_directory))
    if has_other_files and not (work_directory / _IDENTITY_NAME).is_file():
        raise FileExistsError(f"{output_directory} holds other files, and is never overwritten. Choose another out=.")

    space = SearchSpace(encoders=parsed_encoders, pretrained=pretrained, recipe=recipe, keywords=keywords)
    try:
        plan, identity = call_with_deadline(deadline, partial(_plan_search, data, space))
    except DeadlineExceeded:
        raise _create_timeout_error(time_limit) from None
    if resume_from is not None:
        _copy_candidates(resolve_path("resume_from", resume_from), work_directory)
    identity = reconcile_signatures(identity, read_stored_identity(work_directory, _IDENTITY_NAME))
    workload = _describe_workload(plan, keywords)
    inference_limit = None
    if inference_time_limit is not None:
        audio_seconds = inference_audio_seconds or sum(list_durations(plan.data, Role.DATA))
        inference_limit = InferenceLimit(inference_time_limit, audio_seconds, inference_devices)

    with acquire_run_directory(work_directory, identity, None, _IDENTITY_NAME):
        search = Search(
            data,
            _fit_search_space(space, plan),
            clip_table=plan.data,
            costs=CostModel(workload),
            work_directory=work_directory,
            inference_limit=inference_limit,
            are_encoders_required=not is_auto,
            deadline=deadline,
        )
        with suppress(DeadlineExceeded):
            search.run()
        model = search.finish()
    if model is None:
        raise search.explain_missing_model() or _create_timeout_error(time_limit)
    logger.info(f"The search ended with {model!r}.")
    return model


def _parse_encoders(encoders: object, is_auto: bool, pretrained: bool) -> list[Encoder]:
    if is_auto:
        return [Encoder(name) for name in AUTO_ENCODERS] if pretrained else []
    if encoders is None:
        return []
    items = encoders if isinstance(encoders, list | tuple) else [encoders]
    if items and not pretrained:
        raise ValueError("pretrained=False allows no pretrained weights, but encoders= names some. Omit either.")
    parsed = [parse_encoder("encoders", item) for item in items]
    return list({compute_encoder_key(encoder): encoder for encoder in parsed}.values())


def _check_train_keywords(train_keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return `train_keywords` without the inputs that are None. Raise an error for a keyword that does not apply."""
    known_names = [*_RUN_KEYWORDS, *KEYWORDS]
    for name in train_keywords:
        if name in _RESERVED_KEYWORDS:
            raise ValueError(f"{name}= is chosen by the search. Omit it, and name any encoders with encoders=.")
        if name not in known_names:
            raise TypeError(f"search_ensemble has no keyword {name!r}.{format_suggestion(name, known_names)}")
    return {name: value for name, value in train_keywords.items() if value is not None or name in KEYWORDS}


def _plan_search(data: Dataset, space: SearchSpace) -> tuple[TrainingPlan, dict[str, Any]]:
    """Check the inputs as `train` would. Return the plan of a CNN on all of them, and the identity of the search."""
    keywords = space.keywords
    overrides = {name: value for name, value in keywords.items() if name in KEYWORDS}
    recipe = get_recipe(space.recipe, **overrides)
    if not recipe.has_mel_features or recipe.embedding_teacher:
        raise ValueError(f"recipe={space.recipe!r} must describe a CNN with no encoder. Pass encoders as encoders=.")
    if not space.pretrained:
        recipe = recipe.replace(pretrained=False)
    plan = create_training_plan(
        {role: keywords.get(role) for role in Role} | {Role.DATA: data},
        recipe,
        network_factory=keywords.get("network"),
        skip_bad=keywords.get("skip_bad", False),
        explicit_keywords=overrides,
    )
    if not plan.data.has_held_out_clips:
        raise ValueError("folds=1 holds out no clip, so the search cannot compare candidates. Pass more, or valid=.")
    # What is fitted to the data or the machine belongs to the identity of each candidate, not to that of the search.
    run_identity = plan.compute_identity()
    signatures = {name: run_identity[name] for name in plan.get_user_callables()}
    return plan, serialize_recipe(recipe) | plan.data.compute_identity() | signatures


def _fit_search_space(space: SearchSpace, plan: TrainingPlan) -> SearchSpace:
    """Give every candidate the folds and the metric of `plan`, which may come from the CNNs' recipe.

    The probes' short windows are fitted to the durations of its clips.
    """
    keywords = {**space.keywords, "seed": plan.recipe.seed, "metric": plan.recipe.metric}
    if len(plan.data.fold_numbers) > 1:
        keywords["folds"] = len(plan.data.fold_numbers)
    short_window_seconds = fit_short_window_seconds(list_durations(plan.data, Role.DATA))
    return replace(space, keywords=keywords, short_window_seconds=short_window_seconds)


def _copy_candidates(source_directory: Path, work_directory: Path) -> None:
    """Copy the candidates of an earlier search, unless this one has begun."""
    source_directory /= _CANDIDATES_DIRECTORY_NAME
    if not (source_directory / _IDENTITY_NAME).is_file():
        raise FileNotFoundError(f"resume_from={str(source_directory.parent)!r} holds no search. Pass its out=.")
    if list_directory(work_directory):
        return
    with create_directory_atomically(work_directory) as staging_directory:
        # The source may be read-only, so its permissions are not copied.
        for path in source_directory.rglob("*"):
            if path.is_file():
                target = staging_directory / path.relative_to(source_directory)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)


def _describe_workload(plan: TrainingPlan, keywords: Mapping[str, Any]) -> Workload:
    data = plan.data
    folds = plan.select_folds(keywords.get("only_folds"))
    is_held_out = data.folds[data.role_rows[Role.DATA]] == folds[0]
    devices = resolve_devices(keywords.get("devices"))
    has_gpu = devices[0].type != "cpu"
    return Workload(
        labelled_durations=list_durations(data, Role.DATA, Role.VALID),
        pseudo_label_durations=list_durations(data, Role.NOISY, Role.UNLABELLED),
        training_clip_count=int((~is_held_out).sum()),
        fold_count=len(folds),
        worker_count=count_workers(keywords.get("devices")),
        core_count=get_worker_count(),
        cpu_sharing_count=1 if has_gpu else min(len(devices), len(folds)),
        has_gpu=has_gpu,
    )


def _create_timeout_error(time_limit: float) -> TimeoutError:
    return TimeoutError(
        f"No model was ready within time_limit={time_limit:g} s. The work so far is kept: repeat the call to resume it."
    )
