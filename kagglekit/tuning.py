"""`tune`: a particle swarm search over recipe keywords, whose trials share one feature cache."""

import json
import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ._deadline import Deadline, DeadlineExceeded
from ._messages import format_count, logger
from ._process_state import preserve_torch_cache_variable
from ._storage import PathLike, write_file
from ._validation import check_count, check_type, resolve_path
from .dataset import Dataset, drop_inferred_columns
from .devices import Devices, map_over_devices
from .presets import get_recipe
from .recipes import KEYWORDS, Recipe, get_callable_name
from .serializers import compute_digest
from .train_data import Role
from .train_history import SEARCH_KEY_COLUMNS, Callback, HistoryMonitor, HistoryRow, HistoryWriter, parse_callbacks
from .train_plan import create_training_plan
from .train_resume import acquire_run_directory, find_stored_identity, inherit_stored_recipe, reconcile_signatures
from .training import train

type SearchSpace = Mapping[str, Sequence[Any]]

# The four keywords that Gousseau searched. The report gives their best values, but no ranges.
DEFAULT_SEARCH_SPACE: SearchSpace = {
    "dropout": (0.0, 0.6),
    "l2": (1e-5, 1.0, "log"),
    "batch_size": (1, 32, "log"),
    "mixup": (0.05, 1.0),
}

_SEARCH_IDENTITY_NAME = "kagglekit-search.json"
_TRAIN_ARGUMENTS = (
    "valid", "noisy", "unlabelled", "background", "teacher", "network", "only_folds", "cache", "skip_bad",
)  # fmt: skip
# These errors mean that a trial's values cannot be trained.
_TRIAL_ERRORS = (ValueError, FloatingPointError)
_INERTIA = 0.5
_COGNITIVE_COEFFICIENT = 0.5
# The author's demo uses 0.5, which never carries a particle past the swarm's best position, so five particles stall
# inside their initial convex hull. 1.5 lets them overshoot it and search around it.
_SOCIAL_COEFFICIENT = 1.5


class Swarm:
    """Particle swarm optimisation on the unit cube (Gousseau, equations 1 and 2).

    Evaluate `positions`, pass the scores to `update`, and repeat. Higher is better, and NaN is worst.
    """

    def __init__(self, particle_count: int, dimension_count: int, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        # A Latin hypercube: in each dimension, every particle starts in a different stratum.
        strata = self._rng.permuted(np.tile(np.arange(particle_count)[:, None], dimension_count), axis=0)
        self.positions = (strata + self._rng.random(strata.shape)) / particle_count
        self._velocities = (self._rng.random(strata.shape) - self.positions) / 2
        self._best_positions = self.positions.copy()
        self._best_scores = np.full(particle_count, -np.inf)

    def update(self, scores: np.ndarray) -> None:
        """Take the scores of the current positions, and move the particles."""
        scores = np.asarray(scores)
        has_improved = scores > self._best_scores
        self._best_positions[has_improved] = self.positions[has_improved]
        self._best_scores[has_improved] = scores[has_improved]
        swarm_best_position = self._best_positions[self._best_scores.argmax()]
        cognitive_factors, social_factors = self._rng.random((2, *self.positions.shape))
        self._velocities *= _INERTIA
        self._velocities += _COGNITIVE_COEFFICIENT * cognitive_factors * (self._best_positions - self.positions)
        self._velocities += _SOCIAL_COEFFICIENT * social_factors * (swarm_best_position - self.positions)
        self.positions = np.clip(self.positions + self._velocities, 0, 1)


def _is_numeric_range(domain: Sequence[Any]) -> bool:
    return all(isinstance(bound, Real) and not isinstance(bound, bool) for bound in domain[:2])


def map_position_to_value(keyword: str, domain: Sequence[Any], position: float) -> Any:
    """Map a position from 0 to 1 into a keyword's range, or into its list of choices.

    >>> map_position_to_value("lr", (1e-4, 1e-2, "log"), 0.5)
    0.001
    >>> map_position_to_value("epochs", (1, 4), 1.0), map_position_to_value("loss", ["bce", "focal"], 0)
    (4, 'bce')
    """
    if not _is_numeric_range(domain):
        return domain[min(int(position * len(domain)), len(domain) - 1)]
    number_range = KEYWORDS[keyword].metadata["number_range"]
    is_integer = number_range is not None and number_range.is_integer
    low, high = domain[:2]
    upper_edge = high + 1 if is_integer else high  # Rounding down then gives `high` its full share.
    is_logarithmic = domain[-1] == "log"
    value = low * (upper_edge / low) ** position if is_logarithmic else low + (upper_edge - low) * position
    if is_integer:
        return int(min(math.floor(value), high))
    return float(np.clip(float(f"{value:.6g}"), low, high))


def _is_valid_domain(domain: object) -> bool:
    if not isinstance(domain, list | tuple) or len(domain) < 2:
        return False
    if not _is_numeric_range(domain):
        return True
    low, high, *scale = domain
    return low < high and (not scale or (scale == ["log"] and low > 0))


def check_space(space: SearchSpace, recipe: Recipe) -> None:
    """Refuse `space` unless every keyword's extreme values make a valid recipe."""
    check_type("space", space, Mapping, "a dict from recipe keywords to ranges")
    if not space:
        raise ValueError("space is empty. Map recipe keywords to (low, high) or (low, high, 'log').")
    for keyword, domain in space.items():
        if not _is_valid_domain(domain):
            raise ValueError(
                f"space[{keyword!r}]={domain!r} must be (low, high), (low, high, 'log') with low above 0, "
                "or a list of names."
            )
        for value in domain[:2] if _is_numeric_range(domain) else domain:
            recipe.replace(**{keyword: value})


def _serialize_space(value: object) -> object:
    """Return a search space as the nested lists of text whose digest a search stores."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [_serialize_space(item) for item in value]
    return get_callable_name(value) if callable(value) else repr(value)


@dataclass(frozen=True)
class SearchResult:
    """The result of `tune`.

    Attributes
    ----------
    best : Recipe
        The recipe of the best trial. Its score is optimistic, because it was selected on the same clips.
    trials : pandas.DataFrame
        One row per trial: its number, iteration, keyword values and score.
    finished : bool
        False if the time limit stopped the search.
    """

    best: Recipe
    trials: pd.DataFrame
    finished: bool


@dataclass(frozen=True)
class _Trial:
    number: int
    values: dict[str, Any]


@preserve_torch_cache_variable()
def tune(
    data: Dataset,
    recipe: str | Recipe = "default",
    space: SearchSpace | None = None,
    *,
    out: PathLike,
    particles: int = 5,
    iterations: int = 6,
    devices: Devices = None,
    time_limit: float | None = None,
    resume_from: PathLike | None = None,
    callbacks: Callback | Iterable[Callback] | None = (),
    **train_keywords: Any,
) -> SearchResult:
    """Search for the recipe keywords with the best out-of-fold score, by training `particles * iterations` models.

    Repeating a call resumes it.

    Parameters
    ----------
    data : Dataset
        The labelled clips.
    recipe : str or Recipe, default "default"
        The recipe that each trial modifies.
    space : dict, optional
        Maps a recipe keyword to `(low, high)`, `(low, high, "log")` or a list of names. By default the search covers
        `dropout`, `l2`, `batch_size` and `mixup`.
    out : path
        The directory that keeps `trials.csv`, every trial's epochs in `history.csv`, and the best trial's model.
    particles : int, default 5
        The number of trials per iteration.
    iterations : int, default 6
        The number of iterations, including the initial one.
    devices : int, str or list, optional
        One trial runs on each device at a time. By default every GPU, or else the CPU.
    time_limit : float, optional
        Seconds after which the search is saved and returns.
    resume_from : path, optional
        An earlier, possibly read-only `out` of the same search, whose work is copied first.
    callbacks : callable or list of callables, optional
        As for `train`. Each row also has the number of its `trial`.
    **train_keywords
        Other keywords of `train`, including recipe keywords.

    Returns
    -------
    SearchResult
        With `.best`, `.trials` and `.finished`.

    Examples
    --------
    >>> search = kk.tune(data, space={"lr": (1e-4, 1e-2, "log")}, out="runs/search", only_folds=0)  # doctest: +SKIP
    >>> model = kk.train(data, search.best, out="runs/tuned")  # doctest: +SKIP
    """
    deadline = Deadline.from_time_limit(time_limit)
    start_time = deadline.clock()
    callback_list = parse_callbacks(callbacks)
    check_count("particles", particles)
    check_count("iterations", iterations)
    train_arguments = {name: train_keywords.pop(name) for name in _TRAIN_ARGUMENTS if name in train_keywords}
    requested_recipe = get_recipe(recipe, **train_keywords)
    space = DEFAULT_SEARCH_SPACE if space is None else space
    check_space(space, requested_recipe)
    search_directory = resolve_path("out", out)
    stored_identity = find_stored_identity(search_directory, resume_from, _SEARCH_IDENTITY_NAME)
    recipe = inherit_stored_recipe(recipe, train_keywords, stored_identity)
    columns = ["trial", "iteration", *space, "score"]
    # Each trial fits its own values, because they can depend on the keywords that are searched.
    fitted_keywords = [name for name, field in KEYWORDS.items() if field.metadata["fitting"]]
    trial_recipe = recipe.replace(**{name: getattr(requested_recipe, name) for name in fitted_keywords})
    try:
        plan = create_training_plan(
            {role: train_arguments.get(role) for role in Role} | {Role.DATA: data},
            recipe,
            network_factory=train_arguments.get("network"),
            teacher=train_arguments.get("teacher"),
            skip_bad=train_arguments.get("skip_bad", False),
            explicit_keywords=train_keywords,
            stored_identity=stored_identity,
            deadline=deadline,
        )
    except DeadlineExceeded:
        logger.warning("Stopped at the time limit while reading the audio headers. Repeat this call, and it resumes.")
        return SearchResult(trial_recipe, pd.DataFrame(columns=columns), finished=False)
    if plan.data.is_format_1:  # New trials must get the folds of the stored ones.
        data = drop_inferred_columns(data)
    if not plan.data.has_held_out_clips:
        raise ValueError("tune needs a score, and folds=1 gives none. Use two or more folds, or pass valid=.")
    identity = plan.compute_identity() | {
        "space": compute_digest(_serialize_space(space)),
        "particles": particles,
        "only_folds": plan.select_folds(train_arguments.get("only_folds")),
    }
    identity = reconcile_signatures(identity, stored_identity)

    if plan.data.has_valid_folds:  # Beside `valid`, the folds of a recipe would be ignored.
        train_arguments["folds"] = trial_recipe.folds
    swarm = Swarm(particles, len(space), trial_recipe.seed)
    train_model = partial(train, data, trial_recipe, **train_arguments)
    records: list[dict[str, Any]] = []
    with (
        acquire_run_directory(search_directory, identity, resume_from, _SEARCH_IDENTITY_NAME),
        HistoryMonitor(
            search_directory,
            callback_list,
            previous_seconds=0.0,
            get_call_seconds=lambda: deadline.clock() - start_time,
            key_columns=SEARCH_KEY_COLUMNS,
        ) as monitor,
        suppress(DeadlineExceeded),
    ):
        run_trial = partial(_run_trial, train_model, search_directory, deadline, monitor)
        plan.check_network()
        plan.load_features(train_arguments.get("cache"), deadline)
        for iteration in range(iterations):
            trials = _create_trials(space, swarm.positions, first_number=iteration * particles)
            # Idle workers hold GPU memory, so they stay only if another iteration is certain to follow.
            will_continue = iteration < iterations - 1 and not deadline.is_finite
            scores = map_over_devices(run_trial, trials, devices, keep_workers=will_continue)
            for trial, score in zip(trials, scores, strict=True):
                if score is not None:
                    records.append({"trial": trial.number, "iteration": iteration, **trial.values, "score": score})
            _delete_inferior_models(search_directory, records)
            if None in scores:
                break
            swarm.update(np.array(scores))
        write_file(search_directory / "trials.csv", pd.DataFrame(records, columns=columns).to_csv(index=False).encode())

    is_finished = len(records) == particles * iterations
    if not is_finished:
        trial_text = format_count(len(records), "trial")
        logger.warning(f"Stopped at the time limit after {trial_text}. Repeat this call, and it resumes.")
    best_record = _find_best_record(records)
    if best_record is None and is_finished:
        raise ValueError("Every trial failed, and the log says why. Narrow space=.")
    best_recipe = trial_recipe
    if best_record is not None:
        logger.info(f"Best trial: {best_record}")
        best_recipe = trial_recipe.replace(**{keyword: best_record[keyword] for keyword in space})
    return SearchResult(best_recipe, pd.DataFrame(records, columns=columns), is_finished)


def _create_trials(space: SearchSpace, positions: np.ndarray, first_number: int) -> list[_Trial]:
    trials = []
    for number, position in enumerate(positions, first_number):
        values = {
            keyword: map_position_to_value(keyword, domain, coordinate)
            for (keyword, domain), coordinate in zip(space.items(), position, strict=True)
        }
        trials.append(_Trial(number, values))
    return trials


def _find_best_record(records: list[dict[str, Any]]) -> dict[str, Any] | None:
    scored_records = [record for record in records if not math.isnan(record["score"])]
    return max(scored_records, key=lambda record: record["score"], default=None)


def _delete_inferior_models(search_directory: Path, records: list[dict[str, Any]]) -> None:
    best_record = _find_best_record(records)
    for record in records:
        if record is not best_record:
            shutil.rmtree(search_directory / f"trial-{record['trial']}", ignore_errors=True)


def _publish_row(history_writer: HistoryWriter, trial_number: int, row: HistoryRow) -> None:
    """Send a trial's row to the callbacks of `tune`, from any process."""
    try:
        history_writer.write(trial_number, [({"trial": trial_number} | row, None)])
    except _TRIAL_ERRORS as error:  # `_run_trial` would otherwise record the trial as failed.
        raise RuntimeError(f"A function in callbacks= raised {error!r}. Repeat this call, and it resumes.") from error


def _run_trial(
    train_model: partial[Any],
    search_directory: Path,
    deadline: Deadline,
    history_writer: HistoryWriter,
    trial: _Trial,
    device: torch.device,
) -> float | None:
    """Return a trial's score: NaN if its values cannot be trained, and None if the deadline passes first."""
    result_path = search_directory / f"trial-{trial.number}.json"
    if result_path.exists():
        return float(json.loads(result_path.read_bytes())["score"])
    remaining_seconds = deadline.remaining_seconds
    if remaining_seconds <= 0:
        return None
    logger.info(f"Trial {trial.number}: {trial.values}")
    run_directory = search_directory / f"trial-{trial.number}"
    is_resuming = run_directory.exists()
    try:
        model = train_model(
            out=run_directory,
            devices=[device],
            time_limit=remaining_seconds,
            callbacks=partial(_publish_row, history_writer, trial.number),
            **trial.values,
        )
    except _TRIAL_ERRORS as error:
        if is_resuming:
            # The cause may be a damaged file of the earlier attempt, which says nothing about these values.
            logger.warning(f"Trial {trial.number} cannot resume, and starts again: {error}")
            shutil.rmtree(run_directory)
            return _run_trial(train_model, search_directory, deadline, history_writer, trial, device)
        logger.warning(f"Trial {trial.number} failed: {error}")
        score = math.nan
    else:
        if not model.finished:
            return None
        if model.score is None:
            raise ValueError("These trials have no unbiased score to compare. The previous log line says why.")
        score = model.score
    write_file(result_path, json.dumps({"score": score}).encode())
    return score
