import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import TINY_RECIPE, write_audio

import kagglekit as kk
from kagglekit import audio_fingerprints, feature_cache
from kagglekit.audio_files import AudioError, Clip, list_audio_files
from kagglekit.audio_index import index_audio_files
from kagglekit.audio_segments import split_recording
from kagglekit.devices import CPU
from kagglekit.features import DECIBEL_STORAGE, create_feature_extractor


def load_clips(clips, directory, recipe=TINY_RECIPE):
    files = list(dict.fromkeys(clip.file for clip in clips))
    audio_index = index_audio_files(files)
    cache = feature_cache.FeatureCache(create_feature_extractor(recipe), recipe.window_seconds, directory)
    features, errors = cache.load(clips, audio_index)
    assert not errors
    return features, cache.load_fingerprints(files, audio_index)


def list_clips(audio):
    return [Clip(file) for file in list_audio_files(audio).values()]


def assert_cache_matches_extract(audio, directory):
    features, _ = load_clips(list_clips(audio), directory)
    for row, expected in enumerate(kk.extract(audio, TINY_RECIPE, top_db=500).values()):
        np.testing.assert_allclose(features.read_clips([row], CPU)[0], expected, atol=0.006)


@pytest.fixture
def decoded_clips(monkeypatch):
    """The clips that are decoded for features or for fingerprints."""
    clips = []
    read_clips = feature_cache.read_clips

    def record_clips(requested_clips, *arguments):
        clips.extend(requested_clips)
        return read_clips(requested_clips, *arguments)

    monkeypatch.setattr(feature_cache, "read_clips", record_clips)
    monkeypatch.setattr(audio_fingerprints, "read_clips", record_clips)
    return clips


def test_load_distinguishes_files_with_one_name(tmp_path):
    for seed, name in enumerate(["train", "test", "train"]):
        assert_cache_matches_extract(write_audio(tmp_path / name / "a.wav", seed=seed), tmp_path / "cache")


def test_load_reuses_a_moved_read_only_cache(tmp_path, decoded_clips, monkeypatch):
    assert_cache_matches_extract(write_audio(tmp_path / "audio/a.wav"), tmp_path / "cache")
    directory = (tmp_path / "cache").rename(tmp_path / "moved")
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    monkeypatch.setenv("KAGGLEKIT_CACHE", str(tmp_path / "default"))
    monkeypatch.setenv("KAGGLEKIT_CACHE_GB", "0")
    directory.chmod(0o555)
    try:
        assert_cache_matches_extract(shutil.make_archive(tmp_path / "audio", "zip", tmp_path / "audio"), directory)
        assert len(decoded_clips) == 1
        assert_cache_matches_extract(write_audio(tmp_path / "b.wav", seed=1), directory)
    finally:
        directory.chmod(0o755)
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents


def test_load_survives_two_writers_and_truncated_files(competition_directory, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(load_clips, [list_clips(competition_directory / "test")] * 2, [tmp_path] * 2))
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 - 1])
    assert_cache_matches_extract(competition_directory / "test", tmp_path)


def test_load_replaces_an_entry_that_is_shorter_than_its_audio(tmp_path):
    path = write_audio(tmp_path / "a.wav")
    load_clips(list_clips(path), tmp_path / "cache")
    (index_path,) = (tmp_path / "cache").glob("features-*.jsonl")
    index_path.write_text(index_path.read_text().replace(", 32]", ", 9]"))
    assert_cache_matches_extract(path, tmp_path / "cache")
    assert len(list((tmp_path / "cache").glob("*.i16"))) == 2


def test_load_checks_free_space_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="MB of free space"):
        load_clips(list_clips(write_audio(tmp_path / "a.wav")), tmp_path / "cache")


def test_load_evicts_the_least_recently_used_shard_that_is_not_in_use(tmp_path, monkeypatch, decoded_clips):
    clips = {name: list_clips(write_audio(tmp_path / f"{name}.wav", seed=seed)) for seed, name in enumerate("abcd")}
    features_in_use, _ = load_clips(clips["a"], tmp_path / "cache")
    for name in "bcb":
        time.sleep(0.02)  # Exceeds the resolution of modification times, which record the order of use.
        load_clips(clips[name], tmp_path / "cache")
    shard_bytes = next((tmp_path / "cache").glob("*.i16")).stat().st_size
    monkeypatch.setenv("KAGGLEKIT_CACHE_GB", str(3.5 * shard_bytes / 1e9))
    load_clips(clips["d"], tmp_path / "cache")
    assert features_in_use.read_clips([0], CPU)[0].shape == (1, 24, 32)
    decoded_clips.clear()
    for name in "abdc":
        load_clips(clips[name], tmp_path / "cache")
    assert decoded_clips == clips["c"]


def test_load_fingerprints_decodes_each_sample_once_for_any_front_end_or_segments(tmp_path, decoded_clips):
    (whole,) = list_clips(write_audio(tmp_path / "a.wav", seconds=3.25))
    _, expected = load_clips([whole], tmp_path / "whole")
    assert decoded_clips == [whole]

    windows = split_recording(whole.file, 3.25, 1.0)
    _, from_windows = load_clips(windows, tmp_path / "windows", TINY_RECIPE.replace(sample_rate=16_000, n_mels=16))
    assert decoded_clips == [whole, *windows, Clip(whole.file, 3.0, 3.25)]
    _, from_short_segment = load_clips([Clip(whole.file, 1.0, 1.2)], tmp_path / "short")
    _, from_low_rate = load_clips([whole], tmp_path / "low", TINY_RECIPE.replace(sample_rate=4_000))
    for fingerprints in (from_windows, from_short_segment, from_low_rate):
        assert np.bitwise_count(fingerprints ^ expected).sum() < 40


def test_load_fingerprints_completes_a_cache_that_lacks_them(tmp_path):
    clips = list_clips(write_audio(tmp_path / "a.wav"))
    _, expected = load_clips(clips, tmp_path / "cache")
    (tmp_path / "cache/files.jsonl").unlink()
    np.testing.assert_array_equal(load_clips(clips, tmp_path / "cache")[1], expected)
    assert len(list((tmp_path / "cache").glob("*.i16"))) == 1


def test_temporary_feature_store_returns_features_and_errors_by_row():
    store = feature_cache.TemporaryFeatureStore(DECIBEL_STORAGE)
    features = torch.arange(6.0).reshape(1, 2, 3)
    error = AudioError("contains no samples")
    store.write([4, 7], [features, error])
    stored_error, stored_features = store.read([7, 4], CPU)
    assert stored_error is error
    assert torch.equal(stored_features, features)
    assert store.read([4, 5], CPU) is None
    store.close()
    assert store.read([4], CPU) is None
