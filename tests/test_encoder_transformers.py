import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support_encoders import CLASS_NAMES, write_checkpoint

from kagglekit.encoder_runtimes import load_transformers_encoder, resolve_encoder
from kagglekit.encoders import Encoder

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


def compute_library_embeddings(family, model, inputs):
    if family == "whisper":
        return model.model.encoder(inputs).last_hidden_state.mean(dim=1)
    if family == "ast":
        return model.audio_spectrogram_transformer(inputs).pooler_output
    if family == "clap":
        return model.audio_projection(model.audio_model(inputs).pooler_output)
    return model.wav2vec2(inputs).last_hidden_state.mean(dim=1)


def load_encoder(directory):
    resolved = resolve_encoder(Encoder(directory))
    return load_transformers_encoder(resolved.config.settings, resolved.read_content())


@pytest.mark.parametrize(
    ("family", "durations"), [("whisper", [30]), ("ast", [1.015, 0.4]), ("clap", [10, 3]), ("wav2vec2", [1])]
)
def test_forward_equals_the_library(tmp_path, family, durations):
    model, preprocessor = write_checkpoint(tmp_path, family)
    encoder = load_encoder(tmp_path)
    for seconds in durations:
        times = np.arange(round(seconds * encoder.sample_rate)) / encoder.sample_rate
        noise = np.random.default_rng(0).standard_normal((2, len(times))) * [[0.05], [0.01]]
        waveforms = (noise + 0.1 * np.sin(2 * np.pi * 900 * times**2)).astype("float32")
        batch = preprocessor(list(waveforms), sampling_rate=encoder.sample_rate, return_tensors="pt")
        inputs = batch[preprocessor.model_input_names[0]].float()
        with torch.no_grad():
            output = encoder(torch.from_numpy(waveforms))
            expected = compute_library_embeddings(family, model, inputs)
            if family == "ast":
                torch.testing.assert_close(output.logits, model(inputs).logits, atol=1e-4, rtol=0)
                assert encoder.class_names == CLASS_NAMES
        torch.testing.assert_close(encoder.front_end(torch.from_numpy(waveforms)), inputs, atol=1e-3, rtol=0)
        torch.testing.assert_close(output.embedding, expected, atol=1e-4, rtol=0)


def test_create_transformers_encoder_ignores_settings_that_name_code(tmp_path):
    write_checkpoint(tmp_path, "wav2vec2")
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"attn_implementation": "unknown"}))
    assert load_encoder(tmp_path).model.config._attn_implementation == "sdpa"


def test_create_transformers_encoder_reports_missing_weights(tmp_path):
    write_checkpoint(tmp_path, "whisper")
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del tensors["model.encoder.conv1.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"They lack conv1\.weight"):
        load_encoder(tmp_path)
