import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import TINY_RECIPE, write_audio

from kagglekit import features, inference_pipeline
from kagglekit._deadline import NO_DEADLINE, Deadline
from kagglekit.audio_files import AudioFile, Clip
from kagglekit.devices import CPU
from kagglekit.inference_pipeline import InferencePipeline, score_features
from kagglekit.predictors import NetworkOutput, Predictor, PredictorTimeout, ReadTimeout
from kagglekit.windows import FixedWindowSplitter

CLIP_COUNT = 5
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = [CPU, pytest.param(torch.device("cuda", 0), marks=[pytest.mark.gpu, requires_gpu])]


class FunctionPredictor(Predictor):
    """By default, its two logits are the mean levels of the lowest and the highest band."""

    def __init__(self, function=lambda windows: windows[:, 0, [0, -1]].mean(dim=-1)):
        self.name = "function"
        self.classes = ["low", "high"]
        self.extractor = features.create_feature_extractor(TINY_RECIPE)
        self.splitter = FixedWindowSplitter(TINY_RECIPE.window_config)
        self.cost_key = "function"
        self.function = function

    def predict(self, windows, deadline):
        return NetworkOutput(self.function(windows))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    paths = [write_audio(directory / f"{index}.wav", 2, seed=index) for index in range(CLIP_COUNT)]
    return [Clip(AudioFile(str(directory), path.name)) for path in paths]


@pytest.fixture(scope="module")
def expected_scores(clips):
    predictor = FunctionPredictor()
    return np.concatenate([score_features(predictor, predictor.extractor.extract_clips([clip], 0)) for clip in clips])


@pytest.fixture
def blocker():
    """`block` advances the clock of `deadline` by 100 s, and then waits for `release`."""
    state = SimpleNamespace(seconds=0.0, release=threading.Event())

    def block(*arguments):
        state.seconds += 100
        state.release.wait()

    state.block = block
    state.deadline = Deadline(clock=lambda: state.seconds)
    yield state
    state.release.set()


def create_pipeline(clips, device=CPU, **keywords):
    return InferencePipeline(clips, [2.0] * len(clips), [device], **keywords)


def collect_results(pipeline, predictor, *arguments, **keywords):
    scores = np.zeros((len(pipeline.clips), 2))
    errors = {}
    for batch in pipeline.run([predictor], *arguments, **keywords):
        scores[batch.rows] = batch.scores[predictor]
        errors |= batch.errors
    return scores, errors


def intercept_reads(monkeypatch, callback):
    read_clips = features.read_clips

    def read_after_callback(clips, *arguments):
        callback(clips[0].file)
        return read_clips(clips, *arguments)

    monkeypatch.setattr(features, "read_clips", read_after_callback)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("isolate_files", [False, True])
def test_run_equals_scoring_each_clip_alone(clips, expected_scores, device, isolate_files):
    with create_pipeline(clips, device, isolate_files=isolate_files) as pipeline:
        scores, errors = collect_results(pipeline, FunctionPredictor())
    assert errors == {}
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_run_reads_retained_features_instead_of_the_audio(clips, monkeypatch, device):
    read_files = []
    intercept_reads(monkeypatch, read_files.append)
    predictor = FunctionPredictor()
    with create_pipeline(clips, device) as pipeline:
        pipeline.retain_features(predictor)
        first_scores, _ = collect_results(pipeline, predictor)
        (feature_key,) = pipeline.list_feature_keys(predictor)
        assert pipeline.has_features(feature_key)
        np.testing.assert_allclose(collect_results(pipeline, predictor)[0], first_scores, atol=1e-6)
        pipeline.release_features([feature_key])
        assert not pipeline.has_features(feature_key)
    assert len(read_files) == CLIP_COUNT


def test_run_loses_only_the_file_whose_read_blocks(clips, expected_scores, blocker, monkeypatch):
    intercept_reads(monkeypatch, lambda file: blocker.block() if file == clips[2].file else None)
    with create_pipeline(clips, read_timeout_seconds=10) as pipeline:
        scores, errors = collect_results(pipeline, FunctionPredictor(), blocker.deadline)
        collect_results(pipeline, FunctionPredictor(), blocker.deadline)
    assert blocker.seconds == 100  # The second run does not open the file again.
    assert {file: type(error) for file, error in errors.items()} == {clips[2].file: ReadTimeout}
    assert np.isnan(scores[2]).all()
    np.testing.assert_allclose(np.delete(scores, 2, axis=0), np.delete(expected_scores, 2, axis=0), atol=1e-6)


def test_run_does_not_count_a_slow_predictor_against_the_read_timeout(clips, blocker):
    blocker.release.set()

    def predict_slowly(windows):
        blocker.block()
        threading.Event().wait(0.25)  # The watchdog is polled at least once.
        return torch.zeros(len(windows), 2)

    with create_pipeline(clips, read_timeout_seconds=10) as pipeline:
        scores, errors = collect_results(pipeline, FunctionPredictor(predict_slowly), blocker.deadline)
    assert errors == {}
    assert (scores == 0.5).all()


@pytest.mark.parametrize("device", DEVICES)
def test_run_abandons_a_blocked_predictor_and_serves_the_next(clips, expected_scores, blocker, device):
    blocked_predictor = FunctionPredictor(blocker.block)
    with create_pipeline(clips, device) as pipeline:
        with pytest.raises(PredictorTimeout, match="within 10 s"):
            collect_results(pipeline, blocked_predictor, blocker.deadline, predictor_timeout_seconds=10)
        pipeline.restart_device_threads()
        np.testing.assert_allclose(collect_results(pipeline, FunctionPredictor())[0], expected_scores, atol=1e-4)
        assert not pipeline.wait_until_idle(blocked_predictor, Deadline.after(0))
        blocker.release.set()
        assert pipeline.wait_until_idle(blocked_predictor, NO_DEADLINE)


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda windows: torch.zeros(len(windows), 3), ValueError, r"shape \(3,\) per window, but has 2 classes"),
        (lambda windows: torch.full((len(windows), 2), torch.nan), FloatingPointError, "NaN or infinite"),
    ],
)
def test_run_rejects_invalid_logits(clips, function, error_type, message):
    with create_pipeline(clips) as pipeline, pytest.raises(error_type, match=message):
        collect_results(pipeline, FunctionPredictor(function))


def test_score_features_distinguishes_confident_probabilities():
    predictor = FunctionPredictor(lambda windows: torch.tensor([[20.0, 21.0]]))
    ((lower, higher),) = score_features(predictor, [torch.zeros(1, 24, 32)])
    assert lower < higher < 1


def test_load_restores_the_torch_generator(clips):
    predictors = [FunctionPredictor() for _ in range(4)]
    for predictor in predictors:
        predictor.load = lambda *arguments: torch.rand(10)
    state = torch.get_rng_state()
    with create_pipeline(clips) as pipeline:
        pipeline.load(predictors)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("is_expensive", "expected"), [(False, 8), (True, 1)])
def test_run_adds_waiting_workers_for_gpus_unless_an_encoder_runs_in_them(clips, monkeypatch, is_expensive, expected):
    monkeypatch.setattr(inference_pipeline, "get_worker_count", lambda: 4)
    monkeypatch.setattr(inference_pipeline, "map_with_watchdog", lambda *arguments, min_worker_count: min_worker_count)
    predictor = FunctionPredictor()
    predictor.extractor.is_expensive = is_expensive
    gpus = [torch.device("cuda", 0), torch.device("cuda", 1)]
    with InferencePipeline(2 * clips, [3600] * 2 * CLIP_COUNT, gpus) as pipeline:
        assert pipeline.run([predictor]) == expected
