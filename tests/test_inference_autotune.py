from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

from kagglekit import inference_autotune
from kagglekit._deadline import Deadline
from kagglekit.devices import CPU
from kagglekit.inference_autotune import Autotuner, is_within_tolerance
from kagglekit.inference_engines import REFERENCE_ENGINE, Engine, EngineFactory, EngineKind, EngineSpec

INT8 = EngineSpec(EngineKind.OPENVINO, "int8")
OPENVINO = EngineSpec(EngineKind.OPENVINO, "fp32")
PACKED = EngineSpec(EngineKind.PACKED, "fp32")
FUSED = EngineSpec(EngineKind.FUSED, "fp32")
GRAPH = EngineSpec(EngineKind.GRAPH, "fp32")
SAMPLE = torch.arange(32.0)[:, None]


@dataclass
class FakeFactory:
    """Engines that advance `clock` by their cost. An engine's logits are wrong for its first few windows."""

    member: object
    clock: SimpleNamespace
    seconds_per_window: dict
    wrong_window_counts: dict = field(default_factory=dict)
    broken_specs: tuple = ()
    saturating_specs: tuple = ()
    created_specs: list = field(default_factory=list)
    device = CPU

    def list_candidates(self, precision):
        return list(self.seconds_per_window)

    def create_engine(self, spec):
        if spec in self.broken_specs:
            raise RuntimeError("unsupported operator")
        self.created_specs.append(spec)

        def forward(windows):
            self.clock.seconds += len(windows) * self.seconds_per_window.get(spec, 1.0)
            return torch.where(windows < self.wrong_window_counts.get(spec, 0), 0.25, 0.0)

        return Engine(spec, forward, batch_size=8, may_saturate=spec in self.saturating_specs)


@pytest.fixture
def create_factory(model, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(inference_autotune, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    return lambda *arguments, **keywords: FakeFactory(model.members[0], clock, *arguments, **keywords)


def test_is_within_tolerance_detects_errors_among_rare_classes():
    reference, noise = torch.randn(2, 8, 200, generator=torch.Generator().manual_seed(0))
    reference -= 9
    assert is_within_tolerance(reference + 0.02 * noise, reference)
    assert not is_within_tolerance(reference + noise, reference)
    assert not is_within_tolerance(reference[:1], reference)
    assert not is_within_tolerance(reference * torch.nan, reference)


@pytest.mark.parametrize(("openvino_seconds", "expected"), [(0.4, OPENVINO), (0.6, PACKED)])
def test_select_engine_returns_the_fastest_backend(create_factory, openvino_seconds, expected):
    factory = create_factory({OPENVINO: openvino_seconds, PACKED: 0.5})
    assert Autotuner().select_engine(factory, SAMPLE).spec == expected


def test_select_engine_skips_inaccurate_and_broken_engines(create_factory):
    factory = create_factory({OPENVINO: 0.1, PACKED: 0.2, FUSED: 0.9}, {OPENVINO: 32}, broken_specs=(PACKED,))
    assert Autotuner().select_engine(factory, SAMPLE).spec == FUSED


@pytest.mark.parametrize(("wrong_window_count", "expected"), [(1, INT8), (32, REFERENCE_ENGINE)])
def test_select_engine_does_not_reject_int8_for_one_outlier(create_factory, wrong_window_count, expected):
    factory = create_factory({INT8: 0.1}, {INT8: wrong_window_count})
    assert Autotuner().select_engine(factory, SAMPLE).spec == expected


def test_select_engine_reuses_timings_but_checks_each_member(create_factory):
    autotuner = Autotuner()
    autotuner.select_engine(create_factory({GRAPH: 0.1, FUSED: 0.5}), SAMPLE)
    assert autotuner.select_engine(create_factory({GRAPH: 0.9, FUSED: 0.5}), SAMPLE).spec == GRAPH
    assert autotuner.select_engine(create_factory({GRAPH: 0.1, FUSED: 0.5}, {GRAPH: 32}), SAMPLE).spec == FUSED


@pytest.mark.parametrize(
    ("saturating_specs", "wrong_window_count", "expected_specs"),
    [((), 0, [INT8]), ((INT8,), 1, [INT8, REFERENCE_ENGINE]), ((INT8,), 32, [INT8, REFERENCE_ENGINE, OPENVINO])],
)
def test_select_engine_checks_a_later_export_only_if_it_may_saturate(
    create_factory, saturating_specs, wrong_window_count, expected_specs
):
    autotuner = Autotuner()
    costs = {INT8: 0.1, OPENVINO: 0.5}
    autotuner.select_engine(create_factory(costs), SAMPLE)
    factory = create_factory(costs, {INT8: wrong_window_count}, saturating_specs=saturating_specs)
    engine = autotuner.select_engine(factory, SAMPLE)
    assert factory.created_specs == expected_specs
    assert engine.spec == (OPENVINO if OPENVINO in expected_specs else INT8)


def test_select_engine_cut_short_by_a_deadline_does_not_affect_a_later_call(create_factory):
    factory = create_factory({OPENVINO: 0.9, PACKED: 0.5})
    deadline = Deadline.after(50, clock=lambda: factory.clock.seconds)
    assert Autotuner().select_engine(factory, SAMPLE, deadline).spec == OPENVINO
    assert PACKED not in factory.created_specs
    assert Autotuner().select_engine(factory, SAMPLE).spec == PACKED


@pytest.mark.parametrize(("workload_windows", "expected"), [(200, [OPENVINO]), (10**7, [OPENVINO, PACKED])])
def test_select_engine_tries_fewer_engines_for_a_small_workload(create_factory, workload_windows, expected):
    factory = create_factory({OPENVINO: 0.6, PACKED: 0.5})
    autotuner = Autotuner()
    autotuner.count_sample_windows(factory.member, workload_windows)
    assert autotuner.select_engine(factory, SAMPLE).spec == expected[-1]
    assert factory.created_specs == [REFERENCE_ENGINE, *expected]


@pytest.mark.parametrize(("precision", "expected"), [("auto", "eager fp32"), ("bf16", "eager bf16")])
def test_select_engine_without_a_sample_is_eager(create_factory, precision, expected):
    assert str(Autotuner(precision).select_engine(create_factory({PACKED: 0.1}), None).spec) == expected


@pytest.mark.parametrize(("spec", "batch_size", "expected"), [(FUSED, 20, 20), (GRAPH, 20, 8), (GRAPH, 3, 3)])
def test_select_engine_applies_batch_size_up_to_a_captured_size(create_factory, spec, batch_size, expected):
    assert Autotuner(batch_size=batch_size).select_engine(create_factory({spec: 0.5}), SAMPLE).batch_size == expected


def test_count_sample_windows_is_zero_for_a_small_workload(model):
    assert [Autotuner().count_sample_windows(model.members[0], count) for count in (199, 200)] == [0, 8]


def test_select_engine_accelerates_a_real_member(model):
    factory = EngineFactory(model, model.members[0], CPU)
    assert Autotuner("fp32").select_engine(factory, torch.randn(8, 1, 24, 32)).spec == PACKED


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_select_engine_accelerates_a_real_member_on_a_gpu(model):
    factory = EngineFactory(model, model.members[0], torch.device("cuda", 0))
    engine = Autotuner().select_engine(factory, torch.randn(8, 1, 24, 32))
    assert engine.spec.kind in (EngineKind.GRAPH, EngineKind.FUSED)
