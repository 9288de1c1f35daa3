import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from support_encoders import RATE, compute_graph_outputs, write_onnx

import kagglekit as kk
from kagglekit import cli
from kagglekit.encoder_features import EncoderExtractor
from kagglekit.members import load_network

SAMPLES = np.random.default_rng(0).standard_normal(2 * RATE).astype("float32") / 10


@pytest.fixture
def audio_directory(tmp_path):
    directory = tmp_path / "audio"
    directory.mkdir()
    soundfile.write(directory / "long.wav", SAMPLES, RATE, "FLOAT")
    soundfile.write(directory / "short.wav", SAMPLES[: RATE // 2], RATE, "FLOAT")
    return directory


def test_extract_embeddings_embeds_each_segment(tmp_path, audio_directory):
    embeddings = kk.extract_embeddings(audio_directory, write_onnx(tmp_path / "a.onnx"), segment_seconds=1)
    assert embeddings.index.tolist() == ["long_1", "long_2", "short_1"]
    waveforms = [SAMPLES[:RATE], SAMPLES[RATE:], np.tile(SAMPLES[: RATE // 2], 2)]  # A short clip repeats.
    np.testing.assert_allclose(embeddings, [compute_graph_outputs(waveform)[0] for waveform in waveforms], atol=1e-4)


def test_extract_embeddings_computes_only_what_the_cache_lacks(tmp_path, audio_directory, monkeypatch):
    path = write_onnx(tmp_path / "a.onnx")
    first = kk.extract_embeddings(audio_directory / "long.wav", path, cache=tmp_path / "cache")
    calls = []
    extract_stream = EncoderExtractor.extract_stream
    monkeypatch.setattr(EncoderExtractor, "extract_stream", lambda *items: calls.append(1) or extract_stream(*items))
    moved_cache = (tmp_path / "cache").rename(tmp_path / "moved")
    second = kk.extract_embeddings(audio_directory, path.rename(tmp_path / "b.onnx"), cache=moved_cache)
    assert len(calls) == 1
    pd.testing.assert_frame_equal(second.iloc[:1], first)


def test_extract_embeddings_skips_unreadable_files_on_request(tmp_path, audio_directory):
    path = write_onnx(tmp_path / "a.onnx")
    (audio_directory / "broken.wav").write_text("no audio")
    with pytest.raises(ValueError, match=r"broken\.wav"):
        kk.extract_embeddings(audio_directory, path)
    assert len(kk.extract_embeddings(audio_directory, path, skip_bad=True)) == 2


def test_extract_embeddings_concatenates_the_members_of_a_model(model, tmp_path):
    recipe = model.members[0].recipe
    soundfile.write(tmp_path / "clip.wav", SAMPLES[: recipe.sample_rate], recipe.sample_rate, "FLOAT")
    db = kk.features.FrontEnd(recipe)(torch.from_numpy(SAMPLES[None, : recipe.sample_rate]))
    with torch.no_grad():
        windows = kk.windows.normalize(db, recipe)
        maps = [load_network(model, member).forward_features(windows) for member in model.members]
    expected = torch.cat(maps, dim=1).mean(dim=(2, 3))
    np.testing.assert_allclose(kk.extract_embeddings(tmp_path / "clip.wav", model.path), expected, atol=2e-3)


def test_main_writes_embeddings(tmp_path, audio_directory):
    path = write_onnx(tmp_path / "a.onnx")
    arguments = [audio_directory, "--encoder", path, "--out", tmp_path / "embeddings.csv"]
    assert cli.main(["extract-embeddings", *map(str, arguments)]) == 0
    written = pd.read_csv(tmp_path / "embeddings.csv", index_col=0)
    np.testing.assert_allclose(written, kk.extract_embeddings(audio_directory, path), atol=1e-6)
