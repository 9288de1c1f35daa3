from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support_encoders import CLASS_NAMES, RATE, compute_graph_outputs, write_checkpoint, write_onnx, write_tflite

from kagglekit import encoder_graphs
from kagglekit.devices import CPU
from kagglekit.encoder_runtimes import load_encoder_function, resolve_encoder
from kagglekit.encoders import Encoder


def check_outputs(encoder):
    resolved = resolve_encoder(encoder)
    waveforms = np.random.default_rng(0).standard_normal((2, resolved.config.input_samples)).astype("float32") / 10
    vectors = load_encoder_function(resolved.config, resolved.read_content(), CPU)(torch.from_numpy(waveforms))
    expected = [np.concatenate(compute_graph_outputs(waveform)) for waveform in waveforms]
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
    return resolved


def test_resolve_encoder_recognises_perch(tmp_path, caplog):
    outputs = ("embedding", "spatial_embedding", "spectrogram", "label")
    path = write_onnx(tmp_path / "birds.onnx", 160_000, outputs, sample_rate=None)
    config = check_outputs(Encoder(path, class_names=CLASS_NAMES)).config
    assert (config.sample_rate, config.input_seconds, config.score_output) == (32_000, 5.0, "label")
    assert "Using the pretrained encoder birds.onnx" in caplog.text


@pytest.mark.parametrize("embedding_output", [None, "spatial_embedding"])
@pytest.mark.parametrize("batch_shape", [(), (1,), ("batch", 1)])
def test_load_encoder_function_reads_intermediate_onnx_tensors(tmp_path, embedding_output, batch_shape):
    path = write_onnx(tmp_path / "a.onnx", outputs=["probabilities"], batch_shape=batch_shape)
    check_outputs(Encoder(path, embedding_output=embedding_output, class_names=CLASS_NAMES))


@pytest.mark.parametrize("embedding_output", [None, "roots"])
def test_load_encoder_function_reads_intermediate_tflite_tensors(tmp_path, embedding_output):
    (tmp_path / "names.txt").write_text("\n".join(CLASS_NAMES) + "\n")
    path = write_tflite(tmp_path / "a.tflite")
    encoder = Encoder(path, sample_rate=RATE, embedding_output=embedding_output, class_names=tmp_path / "names.txt")
    assert check_outputs(encoder).class_names == CLASS_NAMES


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sample_rate": None}, "does not state its sample rate"),
        ({"embedding_output": "embeding"}, "Did you mean 'embedding'"),
        ({"class_names": ["a", "b"]}, "class_names has 2 names, but the encoder a.onnx has 3"),
        ({"window_seconds": 2}, "window_seconds=2 is not the 1 s"),
    ],
)
def test_resolve_encoder_rejects_keywords_that_contradict_a_file(tmp_path, keywords, message):
    path = write_onnx(tmp_path / "a.onnx", sample_rate=None)
    with pytest.raises(ValueError, match=message):
        resolve_encoder(Encoder(path, **{"sample_rate": RATE} | keywords))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"sample_rate": 8000}, "is not the 16000 Hz"), ({"window_seconds": 31}, "exceeds the 30 s")],
)
def test_resolve_encoder_rejects_keywords_that_contradict_a_checkpoint(tmp_path, keywords, message):
    write_checkpoint(tmp_path, "whisper")
    with pytest.raises(ValueError, match=message):
        resolve_encoder(Encoder(tmp_path, **keywords))


@pytest.mark.parametrize(("suffix", "runtime"), [("onnx", "onnxruntime"), ("tflite", "ai_edge_litert")])
def test_resolve_encoder_reports_a_damaged_file_and_a_missing_runtime(tmp_path, monkeypatch, suffix, runtime):
    if not find_spec(runtime):
        pytest.skip(f"{runtime} is not installed")
    path = tmp_path / f"a.{suffix}"
    path.write_text("version https://git-lfs")
    with pytest.raises(ValueError, match=f"is not a usable .{suffix} file"):
        resolve_encoder(Encoder(path))
    monkeypatch.setattr(encoder_graphs, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=rf"kagglekit\[{suffix}\]"):
        resolve_encoder(Encoder(path))
