import importlib
import importlib.util
import math
import sys
import types

import numpy as np
import pandas as pd
import pytest
from support_events import create_events

from kagglekit.metrics import event_f1, segment_f1

LABELS = ["owl", "wren", "frog", "rare"]
OWL = create_events(("a.wav", 1.0, 3.0, "owl"))


@pytest.fixture(scope="module")
def sound_event():
    """The metrics of sed_eval. It imports `pkg_resources`, which setuptools has removed and the metrics never call."""
    if importlib.util.find_spec("sed_eval") is None:
        pytest.skip("needs sed_eval")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "pkg_resources", types.ModuleType("pkg_resources"))
        return importlib.import_module("sed_eval").sound_event


def create_random_events(seed):
    """Return overlapping annotations on a 0.1 s grid, which provokes ties, and a perturbed selection of them."""
    rng = np.random.default_rng(seed)
    onsets = rng.integers(5, 80, 40) / 10
    columns = {"onset": onsets, "offset": onsets + rng.integers(1, 20, 40) / 10}
    true_events = pd.DataFrame({"file": rng.choice(["a", "b", "c"], 40), "label": rng.choice(LABELS[:3], 40)} | columns)
    events = true_events.sample(35, replace=True, random_state=seed)
    events["onset"] += rng.integers(-3, 4, 35) / 10
    events["offset"] = np.maximum(events["offset"] + rng.integers(-6, 7, 35) / 10, events["onset"] + 0.1)
    events["label"] = np.where(rng.random(35) < 0.2, rng.choice(LABELS, 35), events["label"])
    events["file"] = events["file"].replace("c", "d" if seed % 2 else "c")
    return true_events, events[events["label"] != ("frog" if seed % 3 == 0 else "")]


def evaluate_with_oracle(oracle, true_events, events):
    oracle.empty_system_output_handling = "zero_score"
    for file in "abcd":
        tables = [table[table["file"] == file] for table in (true_events, events)]
        oracle.evaluate(*(table.rename(columns={"label": "event_label"}).to_dict("records") for table in tables))
    results = {"micro": oracle.results_overall_metrics(), "macro": oracle.results_class_wise_average_metrics()}
    return {average: values["f_measure"]["f_measure"] for average, values in results.items()}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("segment_seconds", [0.2, 1.0])
def test_segment_f1_equals_sed_eval(sound_event, seed, segment_seconds):
    tables = create_random_events(seed)
    oracle = sound_event.SegmentBasedMetrics(LABELS, time_resolution=segment_seconds)
    for average, expected in evaluate_with_oracle(oracle, *tables).items():
        assert segment_f1(*tables, segment_seconds=segment_seconds, average=average) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("collar", "tolerance"), [(0.2, 0.5), (1.0, 0.2), (0.2, None)])
def test_event_f1_equals_sed_eval(sound_event, seed, collar, tolerance):
    tables = create_random_events(seed)
    oracle = sound_event.EventBasedMetrics(
        LABELS, t_collar=collar, evaluate_offset=tolerance is not None, percentage_of_length=tolerance or 0.0
    )
    for average, expected in evaluate_with_oracle(oracle, *tables).items():
        actual = event_f1(*tables, collar_seconds=collar, offset_tolerance=tolerance, average=average)
        assert actual == pytest.approx(expected)


def test_event_f1_finds_the_largest_matching():
    true_events = create_events(("a", 1.0, 3.0, "owl"), ("a", 0.8, 3.0, "owl"))
    assert event_f1(true_events, true_events.assign(onset=[0.9, 1.15])) == 1


@pytest.mark.parametrize("metric", [segment_f1, event_f1])
def test_metric_handles_empty_tables(metric):
    assert metric(OWL, OWL[:0]) == metric(OWL, OWL[:0], average="macro") == 0
    assert math.isnan(metric(OWL[:0], OWL))
    assert math.isnan(metric(OWL[:0], OWL[:0]))


@pytest.mark.parametrize("metric", [segment_f1, event_f1])
def test_metric_matches_an_id_without_its_extension(metric, capsys):
    assert metric(OWL.drop(columns="file").assign(id="a"), OWL) == metric(OWL, OWL.assign(file="a")) == 1
    assert metric(OWL, OWL.assign(file="a.mp3")) == 0
    assert "no recording in common" in capsys.readouterr().err


@pytest.mark.parametrize("changes", [{"offset": 0.5}, {"onset": -1}, {"onset": "0:01"}, {"label": None}])
def test_segment_f1_rejects_an_invalid_event(changes):
    with pytest.raises(ValueError, match="true_events has invalid events at the index 0"):
        segment_f1(OWL.assign(**changes), OWL)


def test_segment_f1_names_the_required_columns():
    with pytest.raises(ValueError, match=r"^events needs the columns"):
        segment_f1(OWL, OWL.drop(columns="onset"))
