import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import torch
from support_encoders import write_checkpoint

from kagglekit.encoder_sources import read_encoder_content
from kagglekit.encoders import Encoder


def create_http_error(status_code):
    error = OSError("request failed")
    error.response = SimpleNamespace(status_code=status_code)
    return error


@pytest.mark.parametrize(
    ("error", "error_type", "message"),
    [
        (create_http_error(404), FileNotFoundError, "Check the name"),
        (create_http_error(401), FileNotFoundError, "Check the name"),
        (create_http_error(403), PermissionError, r"refuses access .*\(HTTP 403\)"),
        (TimeoutError(), ConnectionError, "Cannot reach the Hugging Face hub"),
    ],
)
def test_read_encoder_content_distinguishes_hub_errors(monkeypatch, error, error_type, message):
    def raise_error(url):
        raise error

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", raise_error)
    with pytest.raises(error_type, match=message):
        read_encoder_content(Encoder("owner/model"))


def test_read_encoder_content_reports_a_missing_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a file"):
        read_encoder_content(Encoder(tmp_path / "absent.onnx"))
    with pytest.raises(FileNotFoundError, match="is not a directory"):
        read_encoder_content(Encoder(str(tmp_path / "absent")))


def test_read_encoder_content_refuses_a_model_with_remote_code(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "ced", "auto_map": {"AutoModel": "ced.Model"}}))
    with pytest.raises(ValueError, match=r"model_type='ced'.*export another model"):
        read_encoder_content(Encoder(tmp_path))


def test_read_encoder_content_drops_the_decoder_in_any_checkpoint_layout(tmp_path):
    model, preprocessor = write_checkpoint(tmp_path / "single", "whisper")
    content = read_encoder_content(Encoder(tmp_path / "single"))
    assert safetensors.torch.load(content).keys() == model.model.encoder.state_dict().keys()
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    preprocessor.save_pretrained(tmp_path / "sharded")
    assert read_encoder_content(Encoder(tmp_path / "sharded")) == content
    (tmp_path / "single" / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "single" / "pytorch_model.bin")
    assert read_encoder_content(Encoder(tmp_path / "single")) == content
