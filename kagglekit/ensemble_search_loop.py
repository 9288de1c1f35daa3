"""The loop of `search_ensemble`: time or train the next candidate, and update the blend."""

import math
import shutil
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from ._concurrency import call_with_deadline
from ._deadline import Deadline, DeadlineExceeded
from ._messages import logger
from ._storage import UNFINISHED_PREFIX
from .dataset import Dataset
from .devices import resolve_devices
from .encoders import Encoder
from .ensemble import LEADERBOARD_NAME, MANIFEST_NAME, Ensemble, attach_file, open_model
from .ensemble_search_candidates import SearchSpace, Trial, compute_encoder_key, read_trials, write_trials
from .ensemble_search_costs import CostModel
from .ensemble_search_inference import BUDGET_SHARE, InferenceLimit, can_gain_from_exports, measure_inference_seconds
from .ensemble_search_output import BlendPart, build_model, install_model, list_member_units, select_units
from .ensemble_search_schedule import Proposal, list_proposals, select_proposal
from .ensemble_search_timing import measure_encoder, measure_network
from .optimization import optimize
from .train_data import Role, TrainingData
from .training import train

_STAGING_PREFIX = f"{UNFINISHED_PREFIX}blend-"
_LEADERBOARD_COLUMNS = (
    "name",
    "status",
    "score",
    "weight",
    "epochs",
    "training_seconds",
    "inference_seconds",
    "reason",
)
_MIN_UPDATE_SECONDS = 1.0
_UPDATE_RESERVE_FACTOR = 2.0  # The next update has one more candidate, and the machine may have slowed down.
_TIMING_TIME_SHARE = 0.7
_OPTIMIZED_SUFFIX = "-optimized"
_OPTIMIZATION_SECONDS_PER_MEMBER = 60.0  # `optimize` cannot be interrupted, so this is generous.


def list_durations(data: TrainingData, *roles: Role) -> list[float]:
    """Return the seconds of each clip of `roles`."""
    return [data.audio_index.get_duration(data.clips[row]) for row in data.select_roles(*roles).rows]


class Search:
    """The state of one call: the trials by directory name, their models, and the blend that `out` holds."""

    def __init__(
        self,
        data: Dataset,
        space: SearchSpace,
        *,
        clip_table: TrainingData,
        costs: CostModel,
        work_directory: Path,
        inference_limit: InferenceLimit | None,
        are_encoders_required: bool,
        deadline: Deadline,
    ) -> None:
        self._data = data
        self._space = space
        self._clip_table = clip_table
        self._costs = costs
        self._work_directory = work_directory
        self._inference_limit = inference_limit
        self._are_encoders_required = are_encoders_required
        self._unchecked_encoders = list(space.encoders) if are_encoders_required else []
        self._deadline = deadline
        self._devices = space.keywords.get("devices")
        self._trials = {trial.directory_name: trial for trial in read_trials(work_directory)}
        self._models: dict[str, Ensemble] = {}
        self._inference_seconds: dict[str, float] = {}
        self._optimized_names: set[str] = set()  # including those for which `optimize` has failed
        self._errors: dict[str, Exception] = {}  # by candidate name
        self._update_seconds = _MIN_UPDATE_SECONDS
        self._blend: Ensemble | None = None

    def run(self) -> None:
        """Train candidates until none fits. DeadlineExceeded leaves a consistent state."""
        for path in self._work_directory.glob(f"{_STAGING_PREFIX}*"):
            shutil.rmtree(path, ignore_errors=True)
        for trial in self._list_allowed_trials():
            self._load_model(trial)
        self._update_blend()
        self._optimize_networks()
        while proposal := self._select_proposal():
            try:
                if proposal.is_timed:
                    self._train(proposal)
                else:
                    self._time_candidate(proposal)
            except Exception as error:  # One candidate's missing weights or lack of memory must not end the search.
                self._deadline.check()
                is_encoder_error = bool(self._costs.list_untimed_encoders(proposal.candidate))
                if self._are_encoders_required and is_encoder_error and not isinstance(error, DeadlineExceeded):
                    raise
                self._errors[proposal.candidate.name] = error
                logger.warning(f"Skipping {proposal.candidate.name}: {_describe_error(error)}")
                continue
            if not proposal.is_timed:
                continue
            is_finished = self._trials[proposal.trial.directory_name].is_finished
            if is_finished or self._blend is None or not self._blend.finished:
                self._update_blend()
            if not is_finished:  # It has used all the time.
                return
            self._optimize_networks()
            self._check_required_encoders()

    def finish(self) -> Ensemble | None:
        """Return the blend with its final leaderboard, or None if this call has not built one."""
        if self._blend is None:
            return None
        return attach_file(self._blend, LEADERBOARD_NAME, self._format_leaderboard())

    def explain_missing_model(self) -> Exception | None:
        """Return the reason why there is no blend, unless it is a lack of time."""
        limit = self._inference_limit
        if limit and self._inference_seconds and not self._list_blend_parts():
            return ValueError(
                f"No candidate fits inference_time_limit={limit.seconds:g} s. The fastest needs a limit of "
                f"{min(self._inference_seconds.values()) / BUDGET_SHARE:.3g} s. Raise it, or pass a smaller "
                "backbone= with another out=."
            )
        errors = list(self._errors.values())
        if self._list_proposals() or any(isinstance(error, DeadlineExceeded) for error in errors):
            return None
        return errors[-1] if errors else None

    def _list_allowed_trials(self) -> list[Trial]:
        """Return the trials without those that use an encoder which an earlier call had, but this one lacks."""
        encoder_keys = set(map(compute_encoder_key, self._space.encoders))
        return [trial for trial in self._trials.values() if encoder_keys.issuperset(trial.encoder_keys)]

    def _get_work_deadline(self) -> Deadline:
        """Return when a candidate must end, so that the blend can still be updated with it."""
        return self._deadline.with_reserve(_UPDATE_RESERVE_FACTOR * self._update_seconds)

    def _list_proposals(self) -> list[Proposal]:
        trials = self._list_allowed_trials()
        candidates = self._space.list_candidates(
            trials, self._errors, list(filter(self._is_slow, self._space.encoders))
        )
        return list_proposals(
            candidates,
            trials,
            self._costs,
            remaining_seconds=self._get_work_deadline().remaining_seconds,
            has_model=self._blend is not None,
        )

    def _select_proposal(self) -> Proposal | None:
        deadline = self._get_work_deadline()
        deadline.check()
        has_model = self._blend is not None
        return select_proposal(
            self._list_proposals(), remaining_seconds=deadline.remaining_seconds, has_model=has_model
        )

    def _is_slow(self, encoder: Encoder) -> bool:
        """Return whether `encoder` alone is known to exceed the inference limit."""
        limit = self._inference_limit
        if limit is None:
            return False
        probe_name = self._space.create_probe([encoder]).create_trial().directory_name
        if probe_name in self._inference_seconds:
            return self._inference_seconds[probe_name] > limit.budget_seconds
        durations = self._costs.workload.labelled_durations
        seconds = self._costs.estimate_embedding_seconds(encoder, durations) * limit.audio_seconds / sum(durations)
        return encoder in self._costs.encoder_timings and seconds > limit.budget_seconds

    def _check_required_encoders(self) -> None:
        """Load each of the user's encoders once, so that a wrong name fails early and not after hours."""
        while self._unchecked_encoders:
            encoder = self._unchecked_encoders.pop(0)
            if encoder not in self._costs.encoder_timings:
                with suppress(DeadlineExceeded):
                    self._time_encoder(encoder)

    def _time_encoder(self, encoder: Encoder) -> None:
        deadline = self._get_work_deadline().with_share(_TIMING_TIME_SHARE)
        measure = partial(measure_encoder, encoder, self._clip_table, resolve_devices(self._devices)[0], deadline)
        self._costs.encoder_timings[encoder] = call_with_deadline(deadline, measure)

    def _time_candidate(self, proposal: Proposal) -> None:
        for encoder in self._costs.list_untimed_encoders(proposal.candidate):
            self._time_encoder(encoder)
        if network := self._costs.find_untimed_network(proposal.candidate):
            logger.info(f"Timing {network.name} on a few clips.")
            deadline = self._get_work_deadline().with_share(_TIMING_TIME_SHARE)
            self._costs.network_timings[network.name] = measure_network(network, self._data, self._devices, deadline)

    def _train(self, proposal: Proposal) -> None:
        candidate = proposal.candidate
        trial = proposal.trial
        keywords = dict(candidate.keywords)
        if trial.epochs:
            keywords["epochs"] = trial.epochs
        if candidate.teacher:
            keywords["teacher"] = self._work_directory / candidate.teacher.directory_name
        deadline = self._get_work_deadline().with_reserve(proposal.cost.overrun_seconds)
        deadline.check()
        logger.info(
            f"Training {candidate.name}: about {proposal.seconds:.0f} s, of {deadline.remaining_seconds:.0f} s left."
        )
        self._store_trials([trial])
        start_time = time.perf_counter()
        try:
            directory = self._work_directory / trial.directory_name
            model = train(self._data, candidate.recipe, out=directory, time_limit=deadline.timeout, **keywords)
        finally:
            seconds = time.perf_counter() - start_time
            trial = replace(trial, seconds=trial.seconds + seconds)
            self._store_trials([trial])
        if model.finished and model.oof is None:
            raise ValueError("It has no unbiased score, because its training clips are related to the held-out ones.")
        trial = replace(trial, is_finished=model.finished)
        self._store_trials([trial])
        if model.finished and not proposal.is_started:
            self._costs.correct(candidate.family, estimated_seconds=proposal.seconds, actual_seconds=seconds)
        self._add_model(trial, model)

    def _store_trials(self, trials: Sequence[Trial]) -> None:
        self._trials |= {trial.directory_name: trial for trial in trials}
        write_trials(self._work_directory, self._trials.values())

    def _load_model(self, trial: Trial) -> None:
        """Add the model that an earlier call has left for `trial`, if there is one, with any exports."""
        directory = self._get_optimized_directory(trial.directory_name)
        if (directory / MANIFEST_NAME).exists():
            self._optimized_names.add(trial.directory_name)
        else:
            directory = self._work_directory / trial.directory_name
        if (directory / MANIFEST_NAME).exists():
            model = open_model(directory, self._space.keywords.get("network"))
            self._add_model(trial, replace(model, metric=self._space.keywords["metric"]))

    def _add_model(self, trial: Trial, model: Ensemble) -> None:
        if "oof" in model.tables:
            self._models[trial.directory_name] = model

    def _time_inference(self, name: str, limit: InferenceLimit) -> None:
        measure = partial(
            measure_inference_seconds,
            select_units(self._models[name], 1),
            self._clip_table.datasets[Role.DATA],
            list_durations(self._clip_table, Role.DATA),
            limit,
        )
        self._inference_seconds[name] = call_with_deadline(self._deadline, measure)

    def _get_optimized_directory(self, name: str) -> Path:
        return self._work_directory / f"{name}{_OPTIMIZED_SUFFIX}"

    def _should_optimize(self, name: str, limit: InferenceLimit) -> bool:
        """Return whether exports may help a network whose folds do not all fit beside the rest of the blend."""
        model = self._models[name]
        required_seconds = _OPTIMIZATION_SECONDS_PER_MEMBER * len(model.members)
        if name in self._optimized_names or required_seconds > self._get_work_deadline().remaining_seconds:
            return False
        blend_seconds = sum(
            self._inference_seconds[other_name] * len(list_member_units(other_model))
            for other_name, other_model in self._models.items()
            if other_name == name or self._trials[other_name].weight > 0
        )
        durations = list_durations(self._clip_table, Role.DATA)
        return blend_seconds > limit.budget_seconds and can_gain_from_exports(
            model, durations, limit, fold_seconds=self._inference_seconds[name]
        )

    def _optimize_networks(self) -> None:
        """Replace each network that the inference limit restricts with its optimized copy, and update the blend."""
        limit = self._inference_limit
        if limit is None:
            return
        for name in sorted(self._models, key=lambda name: -self._trials[name].weight):
            if not self._should_optimize(name, limit):
                continue
            self._optimized_names.add(name)
            logger.info(f"Optimizing {self._trials[name].name} for inference_time_limit={limit.seconds:g} s.")
            data = self._clip_table.datasets[Role.DATA]
            create_copy = partial(optimize, self._models[name], data, out=self._get_optimized_directory(name))
            try:
                self._models[name] = call_with_deadline(self._get_work_deadline(), create_copy)
            except Exception as error:  # For example, the `fast` extra is missing. The network itself is still usable.
                self._get_work_deadline().check()
                logger.warning(f"Cannot optimize {self._trials[name].name}: {_describe_error(error)}")
                continue
            del self._inference_seconds[name]
            self._update_blend()

    def _list_blend_parts(self) -> dict[str, BlendPart]:
        """Return the finished models that fit the inference limit, or else the first folds of one that is not."""
        limit_seconds = self._inference_limit.budget_seconds if self._inference_limit else math.inf
        parts = {
            name: BlendPart(model, self._trials[name].weight, self._inference_seconds.get(name, 0.0))
            for name, model in self._models.items()
            if self._inference_seconds.get(name, 0.0) <= limit_seconds
        }
        finished_parts = {name: part for name, part in parts.items() if part.model.finished}
        return finished_parts or dict(list(parts.items())[:1])

    def _update_blend(self) -> None:
        """Replace the model in `out` with the best blend of the current models."""
        start_time = time.perf_counter()
        limit = self._inference_limit
        for name in self._models:
            if limit and name not in self._inference_seconds:
                self._time_inference(name, limit)
        parts = self._list_blend_parts()
        if not parts:
            return
        clip_table = self._clip_table
        staging_directory = self._work_directory / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
        build = partial(
            build_model,
            list(parts.values()),
            dict(zip(clip_table.ids, clip_table.clips, strict=False)),
            staging_directory,
            inference_budget=limit.budget_seconds if limit else math.inf,
            training_seconds=sum(trial.seconds for trial in self._trials.values()),
            deadline=self._deadline,
        )
        model, weights = call_with_deadline(self._deadline, build)
        weight_by_name = dict(zip(parts, weights.tolist(), strict=True))
        self._store_trials([replace(item, weight=weight_by_name.get(name, 0.0)) for name, item in self._trials.items()])
        model = attach_file(model, LEADERBOARD_NAME, self._format_leaderboard())
        self._blend = install_model(model, self._work_directory.parent)
        shutil.rmtree(staging_directory)
        self._update_seconds = max(time.perf_counter() - start_time, _MIN_UPDATE_SECONDS)
        logger.info(f"{self._blend.path} now holds {self._blend!r}.")

    def _format_leaderboard(self) -> bytes:
        """Return the CSV of every trial, best first, followed by the candidates that were not started."""
        rows: list[Mapping[str, object]] = []
        for trial in self._list_allowed_trials():
            model = self._models.get(trial.directory_name)
            if trial.is_finished or trial.name not in self._errors:
                row = {
                    "name": trial.name,
                    "status": "finished" if trial.is_finished else "unfinished",
                    "score": model.score if model and trial.is_finished else None,
                    "weight": trial.weight,
                    "epochs": trial.epochs,
                    "training_seconds": round(trial.seconds, 1),
                    "inference_seconds": self._inference_seconds.get(trial.directory_name),
                }
                rows.append(row)
        for name, error in self._errors.items():
            rows.append({"name": name, "status": "failed", "reason": _describe_error(error)})
        listed_names = {row["name"] for row in rows}
        for proposal in self._list_proposals():
            if proposal.candidate.name not in listed_names:
                reason = f"needs about {proposal.cost.compute_seconds(proposal.cost.epochs):.0f} s"
                rows.append({"name": proposal.candidate.name, "status": "not started", "reason": reason})
        table = pd.DataFrame(rows, columns=list(_LEADERBOARD_COLUMNS)).astype({"score": float, "weight": float})
        table = table.fillna({"weight": 0.0}).sort_values("score", ascending=False, kind="stable")
        return table.to_csv(index=False).encode()


def _describe_error(error: Exception) -> str:
    if isinstance(error, DeadlineExceeded):
        return "loading and timing it would not fit in the remaining time."
    return f"{type(error).__name__}: {error}"
