from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit import train_devices, training
from kagglekit._deadline import Deadline

FIRST_GPU, SECOND_GPU = torch.device("cuda", 0), torch.device("cuda", 1)
BOTH_GPUS = [FIRST_GPU, SECOND_GPU]
T4_PROPERTIES = SimpleNamespace(total_memory=15 << 30, multi_processor_count=40)


class Intercepted(Exception):
    pass


def intercept_folds(data, directory, **keywords):
    """Return the tasks and the devices that `train` would map its folds over."""

    def intercept(function, tasks, devices):
        raise Intercepted(tasks, devices)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Intercepted) as caught:
        patch.setattr(training, "map_over_devices", intercept)
        kk.train(data, TINY_RECIPE, out=directory, folds=5, epochs=5000, batch_size=16, **keywords)
    return caught.value.args


@pytest.fixture(scope="module")
def tasks(data, tmp_path_factory):
    """Five folds of 15,000 small steps each."""
    fold_tasks, _ = intercept_folds(data, tmp_path_factory.mktemp("run"), devices="cpu")
    return fold_tasks


def simulate_machine(monkeypatch, gpus, core_count=4, free_bytes=14 << 30):
    monkeypatch.setattr(train_devices, "list_available_devices", lambda: gpus)
    monkeypatch.setattr(train_devices, "get_worker_count", lambda: core_count)
    monkeypatch.setattr(train_devices, "get_free_memory_bytes", lambda device: free_bytes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: T4_PROPERTIES)


@pytest.mark.parametrize(
    ("gpus", "core_count", "fold_count", "expected"),
    [
        ([FIRST_GPU], 4, 5, None),
        ([FIRST_GPU, SECOND_GPU], 4, 5, [FIRST_GPU, SECOND_GPU, FIRST_GPU, SECOND_GPU]),
        ([FIRST_GPU, SECOND_GPU], 4, 3, [FIRST_GPU, SECOND_GPU, FIRST_GPU]),
        ([FIRST_GPU, SECOND_GPU], 2, 5, None),
        ([FIRST_GPU, SECOND_GPU], 4, 2, None),
        ([torch.device("cpu")], 4, 5, None),
    ],
)
def test_select_fold_devices_is_limited_by_gpus_cores_and_folds(
    tasks, monkeypatch, gpus, core_count, fold_count, expected
):
    simulate_machine(monkeypatch, gpus, core_count)
    assert train_devices.select_fold_devices(tasks[:fold_count]) == expected


@pytest.mark.parametrize(
    "keywords",
    [
        {"epochs": 100},
        {"batch_size": 512, "epochs": 20_000},
        {"backbone": "resnet34", "drop_stages": 0},
        {"loss": lambda logits, targets, mask: logits.sum()},
        {"waveform_augment": True},
    ],
)
def test_select_fold_devices_does_not_share_for_short_large_or_custom_recipes(tasks, monkeypatch, keywords):
    simulate_machine(monkeypatch, BOTH_GPUS)
    changed_tasks = [replace(task, recipe=task.recipe.replace(**keywords)) for task in tasks]
    assert train_devices.select_fold_devices(changed_tasks) is None


@pytest.mark.parametrize("fields", [{"network_factory": SmallNetwork}, {"deadline": Deadline.after(3600)}])
def test_select_fold_devices_does_not_share_with_a_custom_network_or_a_time_limit(tasks, monkeypatch, fields):
    simulate_machine(monkeypatch, BOTH_GPUS)
    assert train_devices.select_fold_devices([replace(task, **fields) for task in tasks]) is None


def test_select_fold_devices_does_not_share_a_gpu_with_little_free_memory(tasks, monkeypatch):
    simulate_machine(monkeypatch, BOTH_GPUS, free_bytes=8 << 30)
    assert train_devices.select_fold_devices(tasks) is None


@pytest.mark.parametrize(("keywords", "expected"), [({}, 2 * BOTH_GPUS), ({"devices": "cpu"}, "cpu")])
def test_train_shares_a_gpu_only_without_devices(data, tmp_path, monkeypatch, keywords, expected):
    simulate_machine(monkeypatch, BOTH_GPUS)
    _, devices = intercept_folds(data, tmp_path, **keywords)
    assert devices == expected


@pytest.mark.gpu
def test_train_on_a_shared_gpu_equals_one_fold_at_a_time(data, tmp_path):
    shared = kk.train(data, TINY_RECIPE, out=tmp_path / "shared", epochs=4, devices=["cuda:0", "cuda:0"])
    serial = kk.train(data, TINY_RECIPE, out=tmp_path / "serial", epochs=4, devices="cuda:0")
    assert shared.oof.equals(serial.oof)
