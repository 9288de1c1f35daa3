import pytest
import torch
from support import SmallNetwork, adopt_networks

from kagglekit._deadline import Deadline, DeadlineExceeded
from kagglekit.devices import CPU
from kagglekit.inference_autotune import is_within_tolerance
from kagglekit.inference_engines import REFERENCE_ENGINE, Engine, EngineFactory, EngineKind, EngineSpec

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def create_windows(count):
    return torch.randn(count, 1, 24, 32, generator=torch.Generator().manual_seed(0))


def list_operators(engine, windows):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.compute_logits(windows)
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("kind", [EngineKind.FUSED, EngineKind.PACKED])
def test_create_engine_folds_batch_norm_and_equals_the_reference(model, kind):
    factory = EngineFactory(model, model.members[0], CPU)
    windows = create_windows(11)
    reference_engine = factory.create_engine(REFERENCE_ENGINE)
    engine = factory.create_engine(EngineSpec(kind, "fp32"))
    expected = reference_engine.compute_logits(windows)
    torch.testing.assert_close(engine.compute_logits(windows), expected, atol=1e-4, rtol=1e-3)
    reference_count = list_operators(reference_engine, windows).count("aten::batch_norm")
    assert list_operators(engine, windows).count("aten::batch_norm") < reference_count / 2


def test_create_engine_applies_the_precision(model):
    factory = EngineFactory(model, model.members[0], CPU)
    windows = create_windows(4)
    reference = factory.create_engine(REFERENCE_ENGINE).compute_logits(windows)
    logits = factory.create_engine(EngineSpec(EngineKind.EAGER, "bf16")).compute_logits(windows)
    assert logits.dtype == torch.float32
    assert 1e-4 < (logits - reference).abs().max() < 0.3


def test_list_candidates_honours_an_explicit_precision(model):
    candidates = EngineFactory(model, model.members[0], CPU).list_candidates("fp32")
    assert list(map(str, candidates)) == ["packed fp32", "fused fp32", "eager fp32"]


def test_list_candidates_captures_no_graph_of_a_custom_network(model, tmp_path):
    device = torch.device("cuda", 0)
    custom_model = adopt_networks(tmp_path, SmallNetwork(6))
    assert EngineFactory(model, model.members[0], device).list_candidates("fp16")[0].kind is EngineKind.GRAPH
    candidates = EngineFactory(custom_model, custom_model.members[0], device).list_candidates("fp16")
    assert list(map(str, candidates)) == ["fused fp16", "eager fp16"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDNN_STATUS_ALLOC_FAILED")])
def test_compute_logits_halves_the_batch_when_out_of_memory(error):
    def forward(windows):
        if len(windows) > 3:
            raise error
        return windows

    engine = Engine(REFERENCE_ENGINE, forward, batch_size=16)
    windows = torch.arange(40.0).view(20, 2)
    assert torch.equal(engine.compute_logits(windows), windows)
    assert engine.batch_size == 2


@pytest.mark.parametrize("message", ["out of memory", "shape mismatch"])
def test_compute_logits_raises_what_a_smaller_batch_cannot_fix(message):
    def forward(windows):
        raise RuntimeError(message)

    with pytest.raises(RuntimeError, match=message):
        Engine(REFERENCE_ENGINE, forward, batch_size=4).compute_logits(torch.zeros(4, 1))


def test_compute_logits_checks_the_deadline_between_batches():
    batches = []

    def forward(windows):
        batches.append(windows)
        return windows

    deadline = Deadline(2, clock=lambda: len(batches))
    with pytest.raises(DeadlineExceeded):
        Engine(REFERENCE_ENGINE, forward, batch_size=1).compute_logits(torch.zeros(5, 1), deadline)
    assert len(batches) == 2


@pytest.mark.gpu
@requires_gpu
@pytest.mark.parametrize("window_count", [5, 150])
def test_create_engine_on_a_gpu_agrees_with_the_cpu_for_every_candidate(model, window_count):
    windows = create_windows(window_count)
    reference = EngineFactory(model, model.members[0], CPU).create_engine(REFERENCE_ENGINE).compute_logits(windows)
    factory = EngineFactory(model, model.members[0], torch.device("cuda", 0))
    candidates = factory.list_candidates("auto")
    assert {spec.kind for spec in candidates} == {EngineKind.GRAPH, EngineKind.FUSED, EngineKind.EAGER}
    for spec in candidates:
        logits = factory.create_engine(spec).compute_logits(windows.cuda())
        assert is_within_tolerance(logits.cpu(), reference), spec
