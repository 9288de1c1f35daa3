import pickle

import numpy as np
from support_encoders import CLASS_NAMES, RATE, compute_graph_outputs, write_onnx

from kagglekit.encoder_features import EncoderExtractor, iterate_windows
from kagglekit.encoder_runtimes import resolve_encoder
from kagglekit.encoders import Encoder
from kagglekit.windows import compute_window_starts


def test_iterate_windows_is_independent_of_the_blocks():
    rng = np.random.default_rng(0)
    for sample_count in rng.integers(1, 700, 100):
        samples = np.arange(sample_count, dtype="float32")
        blocks = np.split(samples, np.sort(rng.integers(0, sample_count, 4)))
        expected = [samples[start : start + 100].tolist() for start in compute_window_starts(sample_count, 100)]
        assert [window.tolist() for window in iterate_windows(blocks, 100)] == expected


def test_extract_stream_pools_the_inputs_of_a_long_window(tmp_path):
    encoder = resolve_encoder(Encoder(write_onnx(tmp_path / "a.onnx"), class_names=CLASS_NAMES))
    extractor = pickle.loads(pickle.dumps(EncoderExtractor(encoder, 2.0)))
    samples = np.random.default_rng(0).standard_normal(2 * RATE).astype("float32")
    outputs = [compute_graph_outputs(samples[start : start + RATE]) for start in (0, RATE // 2, RATE)]
    embeddings, logits = zip(*outputs, strict=True)
    expected = np.concatenate([np.mean(embeddings, 0), np.max(embeddings, 0), np.max(logits, 0)])
    np.testing.assert_allclose(extractor.extract_stream([samples]), expected[None, :, None], atol=1e-4)


def test_extract_stream_repeats_a_clip_that_is_shorter_than_the_input(tmp_path):
    extractor = EncoderExtractor(resolve_encoder(Encoder(write_onnx(tmp_path / "bands.onnx"))), window_seconds=1)
    waveform = np.random.default_rng(0).standard_normal(RATE // 4).astype("float32")
    expected, _ = compute_graph_outputs(np.tile(waveform, 4))
    np.testing.assert_allclose(extractor.extract_stream(iter([waveform]))[0, :, 0], expected, rtol=1e-4)
