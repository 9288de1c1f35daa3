import numpy as np
import pytest

from kagglekit.encoders import Encoder, parse_encoder


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"source": 3}, TypeError, "source must be a hub name"),
        ({"sample_rate": 32}, ValueError, "sample_rate=32 of the Encoder a.onnx"),
        ({"window_seconds": 0}, ValueError, "window_seconds=0 must"),
        ({"embedding_output": 1}, TypeError, "embedding_output must"),
        ({"class_names": 5}, TypeError, "class_names must"),
    ],
)
def test_encoder_rejects_invalid_keywords(keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        Encoder(**{"source": "a.onnx"} | keywords)


def test_parse_encoder_accepts_a_string_and_a_dict():
    assert parse_encoder("encoder", "a.onnx") == Encoder("a.onnx")
    parsed = parse_encoder("encoder", {"source": "a.onnx", "class_names": np.array([7, 8])})
    assert parsed == Encoder("a.onnx", class_names=["7", "8"])
    with pytest.raises(ValueError, match="must have `source`"):
        parse_encoder("encoder", {"path": "a.onnx"})
