import numpy as np
import pytest
import torch
from support import TINY_RECIPE, write_audio

import kagglekit as kk
from kagglekit import feature_cache, feature_cache_device
from kagglekit._deadline import Deadline, DeadlineExceeded
from kagglekit.audio_files import Clip, list_audio_files
from kagglekit.audio_index import index_audio_files
from kagglekit.devices import CPU
from kagglekit.feature_cache_device import DeviceFeatures
from kagglekit.features import DECIBEL_STORAGE, create_feature_extractor
from kagglekit.windows import slice_rows

DEVICES = [CPU, pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)]


def simulate_free_memory(monkeypatch, byte_count):
    monkeypatch.setattr(feature_cache, "get_free_memory_bytes", lambda device: byte_count)


@pytest.fixture
def gathered_batches(monkeypatch):
    """The rows of each batch that is read from a device's memory."""
    batches = []
    read_windows = DeviceFeatures.read_windows

    def record_batch(self, rows, *arguments):
        batches.append(rows)
        return read_windows(self, rows, *arguments)

    monkeypatch.setattr(DeviceFeatures, "read_windows", record_batch)
    return batches


@pytest.fixture
def features(tmp_path):
    """Two clips of 32 frames and 3,072 bytes together, and between them one that cannot be decoded."""
    files = list(list_audio_files([write_audio(tmp_path / f"{seed}.wav", seed=seed) for seed in (0, 1)]).values())
    clips = [Clip(files[0]), Clip(files[0], 5.0, 6.0), Clip(files[1])]
    cache = feature_cache.FeatureCache(create_feature_extractor(TINY_RECIPE), 1.0, tmp_path / "cache")
    cached_features, errors = cache.load(clips, index_audio_files(files))
    assert list(errors) == [1]
    return cached_features


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk_bytes", [1, 500, 1 << 20])
def test_read_windows_equals_slicing_each_clip(monkeypatch, device, chunk_bytes):
    monkeypatch.setattr(feature_cache_device, "_UPLOAD_CHUNK_BYTES", chunk_bytes)
    rng = np.random.default_rng(0)
    clips = [rng.integers(-10_000, 5000, (count, 3, 4), dtype="int16") for count in (0, 1, 7, 0, 16, 100, 15, 0)]
    rows = rng.choice([1, 2, 4, 5, 6], 200)
    starts = [rng.integers(len(clips[row])) for row in rows]
    stored = np.stack([slice_rows(clips[row], start, 16) for row, start in zip(rows, starts, strict=True)])
    expected = DECIBEL_STORAGE.decode(torch.from_numpy(stored).to(device))
    assert torch.equal(DeviceFeatures(clips, DECIBEL_STORAGE, device).read_windows(rows, starts, 16), expected)


@pytest.mark.parametrize(
    ("free_bytes", "read_frame_count", "is_copied"), [(9300, 64, True), (9200, 64, False), (9300, 63, False)]
)
def test_copy_to_device_needs_enough_memory_and_enough_reads(
    features, monkeypatch, gathered_batches, free_bytes, read_frame_count, is_copied
):
    expected = features.read_windows([2, 0], [0, 30], 40, CPU)
    simulate_free_memory(monkeypatch, free_bytes)
    features.copy_to_device(CPU, read_frame_count)
    assert torch.equal(features.read_windows([2, 0], [0, 30], 40, CPU), expected)
    assert bool(gathered_batches) == is_copied


def test_copy_to_device_keeps_reading_the_cache_after_an_interruption(features, monkeypatch, gathered_batches):
    def run_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    simulate_free_memory(monkeypatch, 1 << 30)
    with pytest.raises(DeadlineExceeded):
        features.copy_to_device(CPU, 64, Deadline.after(-1))
    monkeypatch.setattr(DeviceFeatures, "_upload", run_out_of_memory)
    features.copy_to_device(CPU, 64)
    assert features.read_windows([0], [0], 32, CPU).shape == (1, 1, 24, 32)
    assert not gathered_batches


@pytest.mark.parametrize("device", DEVICES)
def test_train_gives_the_same_result_with_features_on_the_device(data, tmp_path, monkeypatch, gathered_batches, device):
    keywords = {"epochs": 4, "batch_size": 8, "devices": device}
    simulate_free_memory(monkeypatch, 0)
    expected = kk.train(data, TINY_RECIPE, out=tmp_path / "cache", **keywords)
    assert not gathered_batches
    simulate_free_memory(monkeypatch, 1 << 30)
    model = kk.train(data, TINY_RECIPE, out=tmp_path / "device", **keywords)
    assert gathered_batches
    assert model.oof.equals(expected.oof)
