"""Decide which candidate `search_ensemble` trains next, and for how many epochs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .ensemble_search_candidates import Candidate, Trial
from .ensemble_search_costs import Cost, CostModel

# An unfinished candidate is worth nothing, so one starts only if it fits with this margin.
_SAFETY_FACTOR = 1.25
_MIN_EPOCH_SHARE = 0.2  # A shorter schedule rarely adds to a blend.
_MIN_EPOCH_GROWTH = 2  # for a second run of a network, unless it then has its whole schedule
_MIN_FINAL_EPOCH_GROWTH = 1.25
_MIN_UNSPENT_SHARE = 0.1
# Until a model exists, a network gets a short schedule, and a slow probe waits.
_FIRST_NETWORK_SECONDS = 120.0
_FIRST_NETWORK_TIME_SHARE = 0.2
_FIRST_MODEL_SECONDS = 300.0
_PRIOR_ERROR_FACTOR = 4  # A machine can be this much faster than the priors, so only a timing can rule a candidate out.


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A new or unfinished `trial` of a candidate, with its remaining `seconds`. Unless `is_timed`, they are a prior."""

    candidate: Candidate
    trial: Trial
    cost: Cost
    seconds: float
    is_timed: bool
    is_started: bool

    @property
    def gain_per_second(self) -> float:
        """A shortened schedule has a proportionally smaller gain, so this is the ratio of the whole schedule."""
        if self.is_started:
            return self.candidate.gain / self.seconds
        return self.candidate.gain / self.cost.compute_seconds(self.cost.epochs)

    def can_finish(self, remaining_seconds: float) -> bool:
        """Return whether it is expected to finish in time, or may be once it is timed."""
        required_seconds = _SAFETY_FACTOR * self.seconds + self.cost.overrun_seconds
        return required_seconds <= remaining_seconds * (1 if self.is_timed else _PRIOR_ERROR_FACTOR)


def list_proposals(
    candidates: Sequence[Candidate],
    trials: Collection[Trial],
    costs: CostModel,
    *,
    remaining_seconds: float,
    has_model: bool,
) -> list[Proposal]:
    """Return a proposal for each candidate that has work left, by descending gain per second."""
    proposals = []
    for candidate in candidates:
        cost = costs.estimate(candidate)
        is_timed = not costs.list_untimed_encoders(candidate) and costs.find_untimed_network(candidate) is None
        encoder_keys = candidate.create_trial().encoder_keys
        earlier_trials = [trial for trial in trials if trial.name == candidate.name]
        same_trials = [trial for trial in earlier_trials if trial.encoder_keys == encoder_keys]
        started_trial = next((trial for trial in same_trials if not trial.is_finished), None)
        if started_trial:
            trial = started_trial
        elif cost.epochs is None:
            if same_trials:
                continue
            trial = candidate.create_trial()
        else:
            finished_epochs = max((trial.epochs or 0 for trial in earlier_trials if trial.is_finished), default=0)
            epochs = _select_epochs(cost, finished_epochs, remaining_seconds, has_model)
            if epochs is None and is_timed:
                continue
            trial = candidate.create_trial(epochs or 1)
        total_seconds = cost.compute_seconds(trial.epochs)
        proposal = Proposal(
            candidate=candidate,
            trial=trial,
            cost=cost,
            seconds=max(total_seconds - trial.seconds, _MIN_UNSPENT_SHARE * total_seconds),
            is_timed=is_timed,
            is_started=started_trial is not None,
        )
        proposals.append(proposal)
    return sorted(proposals, key=lambda proposal: -proposal.gain_per_second)


def _select_epochs(cost: Cost, finished_epochs: int, remaining_seconds: float, has_model: bool) -> int | None:
    """Return the longest schedule that fits, but none too short to be useful. None means that no run would be."""
    assert cost.epochs is not None
    if cost.epochs < _MIN_FINAL_EPOCH_GROWTH * finished_epochs:
        return None
    available_seconds = (remaining_seconds - cost.overrun_seconds) / _SAFETY_FACTOR
    if finished_epochs:
        min_epochs = _MIN_EPOCH_GROWTH * finished_epochs
    elif has_model:
        min_epochs = math.ceil(_MIN_EPOCH_SHARE * cost.epochs)
    else:
        min_epochs = 1
        available_seconds = min(_FIRST_NETWORK_TIME_SHARE * available_seconds, _FIRST_NETWORK_SECONDS)
    affordable_epochs = (available_seconds - cost.fixed_seconds) / cost.epoch_seconds
    return math.floor(min(max(affordable_epochs, min_epochs), cost.epochs))


def select_proposal(proposals: Sequence[Proposal], *, remaining_seconds: float, has_model: bool) -> Proposal | None:
    """Return the proposal to time or train next, or None if the search is over. `proposals` are in order."""
    if has_model:
        feasible = [proposal for proposal in proposals if proposal.can_finish(remaining_seconds)]
        # What an earlier call has begun continues last, because the next call can use that progress.
        started = [proposal for proposal in proposals if proposal.is_started]
        choices = feasible + [proposal for proposal in started if 2 * proposal.cost.overrun_seconds < remaining_seconds]
    else:
        # The first folds of a candidate are better than no model, so it needs no margin, and need not even finish.
        max_seconds = min(remaining_seconds, _FIRST_MODEL_SECONDS)
        quick = [proposal for proposal in proposals if proposal.seconds <= max_seconds]
        choices = quick + sorted(proposals, key=lambda proposal: proposal.seconds)
    return choices[0] if choices else None
