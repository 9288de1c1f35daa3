import json

import numpy as np
import pytest
import soundfile
from scipy.special import expit
from support import TINY_RECIPE
from support_encoders import CLASS_NAMES, RATE, compute_graph_outputs, write_onnx

import kagglekit as kk
from kagglekit import cli


@pytest.fixture
def encoder(tmp_path):
    return kk.Encoder(write_onnx(tmp_path / "a.onnx", 5 * RATE), class_names=CLASS_NAMES)


def test_adopt_encoder_returns_the_scores_of_matched_classes(encoder, tmp_path):
    samples = np.random.default_rng(0).standard_normal(5 * RATE).astype("float32") / 10
    soundfile.write(tmp_path / "clip.wav", samples, RATE, "FLOAT")
    classes = ["High band", "unknown", "either", "low_band"]
    model = kk.adopt_encoder(encoder, classes, out=tmp_path / "model", class_map={"either": ["Other", "Low band"]})
    low, high, other = expit(compute_graph_outputs(samples)[1])
    expected = [[high, 1 / len(classes), max(low, other), low]]
    np.testing.assert_allclose(kk.predict(model.path, tmp_path / "clip.wav"), expected, atol=1e-5)


def test_adopt_encoder_is_a_leak_free_teacher(encoder, data, noisy, tmp_path):
    keywords = json.dumps({"source": str(encoder.source), "class_names": data.classes[:3]})
    out = tmp_path / "teacher"
    assert cli.main(["adopt-encoder", "--encoder", keywords, "--classes", *data.classes, "--out", str(out)]) == 0
    student = kk.train(data, TINY_RECIPE, teacher=out, unlabelled=noisy[:4], rounds=1, epochs=1, out=tmp_path / "model")
    assert student.oof.shape == data.targets.shape


@pytest.mark.parametrize(
    ("class_map", "message"), [(None, "None of classes is among"), ({"owl": "Othr"}, "Did you mean 'Other'")]
)
def test_adopt_encoder_reports_unmatched_classes(encoder, tmp_path, class_map, message):
    with pytest.raises(ValueError, match=message):
        kk.adopt_encoder(encoder, ["owl"], out=tmp_path / "model", class_map=class_map)
    with pytest.raises(ValueError, match="has no class scores"):
        kk.adopt_encoder(encoder.source, ["owl"], out=tmp_path / "model")
