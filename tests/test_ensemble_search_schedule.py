"""The search's decisions, simulated with known timings: these tests also cover its candidates and its costs."""

from dataclasses import replace

import pytest

from kagglekit.encoders import Encoder
from kagglekit.ensemble_search_candidates import SearchSpace
from kagglekit.ensemble_search_costs import CostModel, Workload
from kagglekit.ensemble_search_schedule import list_proposals, select_proposal
from kagglekit.ensemble_search_timing import EncoderTiming, NetworkTiming

FAST = Encoder("fast.onnx")
SLOW = Encoder("slow.onnx")
WORKLOAD = Workload(
    labelled_durations=[5.0] * 2000,
    pseudo_label_durations=[5.0] * 1000,
    training_clip_count=1600,
    fold_count=5,
    worker_count=1,
    core_count=2,
    cpu_sharing_count=1,
    has_gpu=False,
)


def simulate_search(seconds, *, encoders=(SLOW, FAST), trials=(), slow_encoders=(), workload=WORKLOAD, **keywords):
    """Return the trials that a search finishes if every estimate is right, and its remaining seconds."""
    space = SearchSpace(
        encoders=encoders, pretrained=True, recipe="default", keywords=keywords, short_window_seconds=1.0
    )
    costs = CostModel(workload, {FAST: EncoderTiming(1, 5.0, 0.03), SLOW: EncoderTiming(5, 5.0, 0.3)})
    trials = {trial.directory_name: trial for trial in trials}
    while True:
        has_model = any(trial.is_finished for trial in trials.values())
        state = {"remaining_seconds": seconds, "has_model": has_model}
        candidates = space.list_candidates(trials.values(), (), slow_encoders)
        proposal = select_proposal(list_proposals(candidates, trials.values(), costs, **state), **state)
        if proposal is None or seconds < 0:
            return list(trials.values()), seconds
        if network := costs.find_untimed_network(proposal.candidate):
            costs.network_timings[network.name] = NetworkTiming(40, 5.0, 0.01)
        else:
            seconds -= proposal.seconds
            trials[proposal.trial.directory_name] = replace(proposal.trial, is_finished=True)


def test_select_proposal_trains_probes_first_and_shortens_the_network():
    trials, _ = simulate_search(3600)
    assert [trial.name for trial in trials[:5]] == [
        "probe fast.onnx",
        "probe slow.onnx",
        "probe slow.onnx + fast.onnx",
        "probe fast.onnx with 1 s windows",
        "cnn",
    ]
    assert 8 <= trials[4].epochs < 40


@pytest.mark.parametrize("seconds", [150, 300, 1000, 3600, 20_000])
def test_select_proposal_starts_only_what_can_finish(seconds):
    trials, remaining_seconds = simulate_search(seconds, unlabelled="audio")
    assert trials[0].name == "probe fast.onnx"
    assert remaining_seconds > 0


def test_select_proposal_trains_a_short_network_first_without_encoders():
    trials, _ = simulate_search(7200, encoders=())
    assert [(trial.name, trial.epochs) for trial in trials[:2]] == [("cnn", 1), ("cnn", 40)]


def test_select_proposal_trains_more_epochs_on_more_workers():
    epochs = [simulate_search(1500, encoders=(), workload=replace(WORKLOAD, worker_count=count))[0] for count in (1, 5)]
    assert max(trial.epochs for trial in epochs[0]) < 20
    assert max(trial.epochs for trial in epochs[1]) == 40


def test_select_proposal_continues_a_started_network_with_its_epochs():
    trials, _ = simulate_search(3600)
    started = replace(trials[4], is_finished=False, seconds=100.0)
    resumed, _ = simulate_search(2 * 3600, trials=[*trials[:4], started])
    assert resumed[4] == replace(started, is_finished=True)


def test_list_candidates_distills_an_encoder_that_is_too_slow_for_inference():
    names = [trial.name for trial in simulate_search(10**6, slow_encoders=[SLOW], unlabelled="audio")[0]]
    assert "probe slow.onnx + fast.onnx" not in names
    assert {"cnn distilled", "cnn with pseudo-labels", "probe fast.onnx with pseudo-labels"} <= set(names)


def test_list_candidates_uses_no_pretrained_weights_if_they_are_banned():
    space = SearchSpace(encoders=[], pretrained=False, recipe="default", keywords={"unlabelled": "audio"})
    assert [candidate.keywords["pretrained"] for candidate in space.list_candidates([], (), ())] == [False] * 3
