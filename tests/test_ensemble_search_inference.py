from dataclasses import replace
from types import SimpleNamespace

import pytest

from kagglekit import ensemble_search_inference
from kagglekit.ensemble_search_inference import InferenceLimit, can_gain_from_exports, measure_inference_seconds

CLIP_SECONDS = 1.0
EXPORT_CLIP_COUNT = 8


@pytest.fixture(autouse=True)
def simulate_predict(monkeypatch):
    """Simulate 1 s of loading and 0.4 s per clip, or on enough clips 2 s and 0.2 s per clip with exports."""
    clock = SimpleNamespace(seconds=0.0)

    def predict(model, data, **keywords):
        uses_exports = model.members[0].forms and len(data) >= EXPORT_CLIP_COUNT
        clock.seconds += 2 + 0.2 * len(data) if uses_exports else 1 + 0.4 * len(data)

    monkeypatch.setattr(ensemble_search_inference, "predict", predict)
    monkeypatch.setattr(ensemble_search_inference, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    monkeypatch.setattr(ensemble_search_inference, "MIN_AUTOTUNE_WINDOWS", EXPORT_CLIP_COUNT)


@pytest.mark.parametrize(
    ("forms", "clip_count", "expected_seconds"),
    [({}, 1, 1.4), ({}, 6, 3.4), ({}, 1000, 401), ({"int8": "a.onnx"}, 6, 3.4), ({"int8": "a.onnx"}, 1000, 202)],
)
def test_measure_inference_seconds_counts_loading_once(model, data, forms, clip_count, expected_seconds):
    model = replace(model, members=[replace(model.members[0], forms=forms)])
    limit = InferenceLimit(60, clip_count * CLIP_SECONDS, "cpu")
    assert measure_inference_seconds(model, data, [CLIP_SECONDS] * len(data), limit) == pytest.approx(expected_seconds)


@pytest.mark.parametrize(
    ("audio_seconds", "clip_count", "fold_seconds", "expected"),
    [(100, 100, 20, True), (10, 100, 20, False), (100, 10, 20, False), (100, 100, 50, False)],
)
def test_can_gain_from_exports_needs_enough_audio_and_a_reachable_limit(
    model, audio_seconds, clip_count, fold_seconds, expected
):
    limit = InferenceLimit(10, audio_seconds, "cpu")
    assert can_gain_from_exports(model, [CLIP_SECONDS] * clip_count, limit, fold_seconds=fold_seconds) == expected
