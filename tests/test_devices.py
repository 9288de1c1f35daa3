import multiprocessing
import os
import sys

import joblib
import pandas as pd
import pytest
import torch
from support import TINY_RECIPE, start_python, wait_for_output

import kagglekit as kk
from kagglekit import devices
from kagglekit.devices import CPU

GPUS = [torch.device("cuda", 0), torch.device("cuda", 1)]


@pytest.fixture
def four_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(original_count)


@pytest.fixture
def one_thread():
    original_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(original_count)


def assert_same_results(model, expected):
    pd.testing.assert_frame_equal(model.oof, expected.oof, check_exact=True)
    pd.testing.assert_frame_equal(model.history, expected.history)


@pytest.mark.parametrize(
    ("gpu_count", "requested", "expected"),
    [
        (0, None, [CPU]),
        (0, 2, [CPU, CPU]),
        (2, None, GPUS),
        (2, 1, GPUS[:1]),
        (2, "cuda", GPUS[:1]),
        (2, ["cuda:1", "cpu"], [GPUS[1], CPU]),
    ],
)
def test_resolve_devices_returns_one_device_per_worker(monkeypatch, gpu_count, requested, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    assert devices.resolve_devices(requested) == expected


@pytest.mark.parametrize("requested", [0, [], "gpu", "cuda:99"])
def test_resolve_devices_rejects_invalid_and_unavailable_devices(requested):
    with pytest.raises(ValueError, match=r"^devices="):
        devices.resolve_devices(requested)


@pytest.mark.parametrize("requested", [1.5, [None]])
def test_resolve_devices_names_the_parameter_of_the_wrong_type(requested):
    with pytest.raises(TypeError, match="devices must be a count"):
        devices.resolve_devices(requested)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_get_reduced_precision_avoids_emulated_bf16_on_a_gpu(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices.get_reduced_precision(GPUS[0]) == expected


@pytest.mark.parametrize(
    ("cpu_name", "has_amx", "expected"),
    [("znver5", False, "bf16"), ("sapphirerapids", True, "bf16"), ("sapphirerapids", False, "fp32")],
)
def test_get_reduced_precision_uses_bf16_only_on_cpus_where_it_is_faster(monkeypatch, cpu_name, has_amx, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_name", lambda: cpu_name)
    assert devices.get_reduced_precision(CPU) == expected


@pytest.mark.parametrize(("precision", "expected"), [("fp32", 257), ("bf16", 256)])
def test_run_with_precision_computes_at_that_precision_and_returns_float32(precision, expected):
    logits = devices.run_with_precision(lambda inputs: inputs @ torch.ones(1, 1), precision, torch.tensor([[257.0]]))
    assert (logits.item(), logits.dtype) == (expected, torch.float32)


@pytest.mark.parametrize("backend", ["sequential", "threading"])
def test_map_over_devices_keeps_the_order_and_the_callers_thread_count(four_threads, backend):
    with joblib.parallel_config(backend=backend):
        results = devices.map_over_devices(lambda item, device: (item**2, device), range(5), ["cpu", "cpu"])
    assert results == [(square, CPU) for square in (0, 1, 4, 9, 16)]
    assert torch.get_num_threads() == 4


def test_map_over_devices_divides_the_threads_among_processes_and_then_stops_them(four_threads):
    def describe_worker(item, device):
        nested_pids = devices.map_over_devices(lambda *arguments: os.getpid(), range(2), ["cpu", "cpu"])
        return item, torch.get_num_threads(), nested_pids == [os.getpid()] * 2

    def list_child_pids():
        return {process.pid for process in multiprocessing.active_children()}

    results = devices.map_over_devices(describe_worker, range(3), ["cpu", "cpu"], keep_workers=True)
    assert results == [(index, 2, True) for index in range(3)]
    assert torch.get_num_threads() == 4

    idle_pids = list_child_pids()
    worker_pids = set(devices.map_over_devices(lambda *arguments: os.getpid(), range(2), ["cpu", "cpu"]))
    assert worker_pids <= idle_pids
    assert worker_pids.isdisjoint(list_child_pids())


def test_map_over_devices_empties_the_cuda_cache_of_workers_that_stay_alive(monkeypatch):
    events = []
    monkeypatch.setattr(devices, "list_available_devices", lambda: GPUS)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("empty_cache"))
    with joblib.parallel_config(backend="sequential"):
        devices.map_over_devices(lambda item, device: events.append(device), range(2), None)
    assert events == [GPUS[0], "empty_cache", GPUS[1], "empty_cache"]


def test_map_over_devices_trains_on_two_workers_as_on_one_without_a_main_guard(competition_directory, tmp_path):
    code = """
import sys, torch, kagglekit as kk, support
class ScriptNetwork(support.SmallNetwork):
    pass
torch.set_num_threads(1)
data = kk.read_dataset(sys.argv[1])
for devices in (["cpu"], ["cpu", "cpu"]):
    out = f"{sys.argv[2]}/{len(devices)}"
    rows = []
    kk.train(data, support.TINY_RECIPE, out=out, network=ScriptNetwork, folds=3, devices=devices, callbacks=rows.append)
    assert sorted((row["fold"], row["epoch"]) for row in rows) == [(0, 1), (0, 2), (1, 1), (1, 2), (2, 1), (2, 2)]
"""
    wait_for_output(start_python(code, competition_directory / "train.csv", tmp_path))
    assert_same_results(kk.load(tmp_path / "2"), kk.load(tmp_path / "1"))


def test_map_over_devices_trains_on_a_dask_cluster_as_on_one_worker(data, tmp_path, one_thread):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        client.run(torch.set_num_threads, 1)
        rows = []
        with joblib.parallel_config(backend="dask"):
            model = kk.train(data, TINY_RECIPE, out=tmp_path / "dask", callbacks=[rows.append])
        received = pd.DataFrame(rows).sort_values(["fold", "epoch"], ignore_index=True)
        pd.testing.assert_frame_equal(received, model.history)
        assert any(client.run(lambda: "kagglekit.train_fold" in sys.modules).values())
    assert_same_results(model, kk.train(data, TINY_RECIPE, out=tmp_path / "local"))
