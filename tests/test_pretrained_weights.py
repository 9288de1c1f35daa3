from urllib.error import URLError

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
from support import FEATURE_SETTINGS, SmallNetwork
from torch import nn

from kagglekit import models
from kagglekit.pretrained_weights import download_weights, read_weights_file, remap_class_rows, transfer_weights

# Arguments that make each family small.
BACKBONE_ARGS = {
    "test_vit": {},
    "swin_tiny_patch4_window7_224": {"embed_dim": 12, "depths": [1, 1], "num_heads": [1, 1]},
    "maxvit_tiny_tf_224": {"embed_dim": (32,) * 4, "depths": (1,) * 4},
    "pit_ti_224": {"depth": [1, 1, 1], "base_dims": [4, 4, 4]},
    "levit_128s": {"depth": [1, 1, 1]},
}


def create_image_state(backbone):
    state = timm.create_model(backbone, **BACKBONE_ARGS[backbone]).state_dict()
    return {name: torch.rand_like(tensor) if tensor.is_floating_point() else tensor for name, tensor in state.items()}


def create_audio_network(backbone, pretrained, **overrides):
    settings = FEATURE_SETTINGS | {"backbone": backbone, "backbone_args": BACKBONE_ARGS[backbone]} | overrides
    return models.create("default", 3, pretrained=pretrained, **settings)


def test_download_weights_uses_the_local_cache(tmp_path, monkeypatch):
    state = timm.create_model("test_resnet").state_dict()
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(state, path)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: str(path))
    weights = download_weights("test_resnet", 1, {})
    torch.testing.assert_close(weights["conv1.0.weight"], state["conv1.0.weight"].sum(dim=1, keepdim=True))
    assert "fc.weight" not in weights


def test_download_weights_explains_the_alternatives_when_offline(monkeypatch):
    def raise_connection_error(url):
        raise ConnectionError(url)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", raise_connection_error)
    with pytest.raises(OSError, match=r"\(ConnectionError\).*pretrained=<file>"):
        download_weights("resnet18.a1_in1k", 1, {})


def test_download_weights_explains_the_alternatives_for_weights_outside_the_hub(monkeypatch):
    def raise_url_error(*arguments, **keywords):
        raise URLError("offline")

    monkeypatch.setattr(timm, "create_model", raise_url_error)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: "model.safetensors")
    with pytest.raises(OSError, match=r"\(offline\).*pretrained=<file>"):
        download_weights("legacy_xception", 1, {})


@pytest.mark.parametrize("backbone", BACKBONE_ARGS)
def test_adapt_timm_weights_gives_a_file_the_same_weights_as_the_hub(tmp_path, monkeypatch, caplog, backbone):
    if backbone.startswith(("pit", "levit")):
        pytest.importorskip("timm", minversion="1.1", reason="older versions cannot resize these position tensors")
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(create_image_state(backbone), path)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: str(path))
    expected = create_audio_network(backbone, True).backbone.state_dict()
    torch.testing.assert_close(create_audio_network(backbone, path).backbone.state_dict(), expected, rtol=0, atol=0)
    assert "keep their initial values" not in caplog.text


@pytest.mark.parametrize("head", ["meanmax", "linear"])
def test_adapt_timm_weights_resizes_positions_in_a_partial_state_and_lists_the_missing_tensor(tmp_path, caplog, head):
    state = create_image_state("test_vit")
    torch.save(state, tmp_path / "complete.pt")
    del state["blocks.0.mlp.fc1.weight"]
    state["auxiliary.weight"] = torch.ones(1)
    torch.save({f"module.{name}": tensor for name, tensor in state.items()}, tmp_path / "partial.pt")

    prefix = "" if head == "linear" else "backbone.model."
    expected = create_audio_network("test_vit", tmp_path / "complete.pt", head=head).state_dict()
    actual = create_audio_network("test_vit", tmp_path / "partial.pt", head=head).state_dict()
    assert torch.equal(actual[f"{prefix}pos_embed"], expected[f"{prefix}pos_embed"])
    assert actual[f"{prefix}blocks.0.mlp.fc1.weight"].isfinite().all()
    assert f"keep their initial values: {prefix}blocks.0.mlp.fc1.weight.\n" in caplog.text


def test_adapt_timm_weights_does_not_pass_off_initial_values_for_a_family_that_loads_any_state(tmp_path):
    torch.save(SmallNetwork(3).state_dict(), tmp_path / "other.pt")
    with pytest.raises(ValueError, match="matches only 0 of"):
        create_audio_network("levit_128s", tmp_path / "other.pt")


def test_read_weights_file_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    state = {"weight": torch.arange(3.0)}
    torch.save(state, tmp_path / "weights.pt")
    torch.testing.assert_close(read_weights_file("~/weights.pt"), state)


@pytest.mark.parametrize("key", [None, "state_dict", "model"])
def test_read_weights_file_extracts_the_tensors_of_a_checkpoint(tmp_path, key):
    state = {"weight": torch.arange(3.0)}
    checkpoint = state if key is None else {key: state}
    torch.save(checkpoint | {"epoch": 3}, tmp_path / "weights.pt")
    torch.testing.assert_close(read_weights_file(tmp_path / "weights.pt"), state)


def test_read_weights_file_reads_safetensors(tmp_path):
    state = {"weight": torch.arange(3.0)}
    safetensors.torch.save_file(state, tmp_path / "weights.safetensors")
    torch.testing.assert_close(read_weights_file(tmp_path / "weights.safetensors"), state)


def test_read_weights_file_rejects_a_missing_file_and_a_pickled_module(tmp_path):
    path = tmp_path / "weights.pt"
    with pytest.raises(FileNotFoundError, match="is not a file"):
        read_weights_file(path)
    torch.save(nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match="is not a safetensors file or a torch state dict"):
        read_weights_file(path)


def test_transfer_weights_ignores_wrapper_prefixes_and_a_classifier_of_another_size():
    source = SmallNetwork(5)
    network = SmallNetwork(3)
    initial_classifier_weight = network[-1].weight.clone()
    transfer_weights(network, source.state_dict(prefix="module.model."), "source")
    assert torch.equal(network[0].weight, source[0].weight)
    assert torch.equal(network[-1].weight, initial_classifier_weight)


@pytest.mark.parametrize(("source_channels", "target_channels"), [(3, 1), (1, 3)])
def test_transfer_weights_preserves_the_response_to_identical_channels(source_channels, target_channels):
    source = nn.Conv2d(source_channels, 4, 3)
    network = nn.Conv2d(target_channels, 4, 3)
    transfer_weights(network, source.state_dict(), "source")
    features = torch.randn(1, 1, 5, 5)
    expected = source(features.expand(-1, source_channels, -1, -1))
    torch.testing.assert_close(network(features.expand(-1, target_channels, -1, -1)), expected)


def test_transfer_weights_rejects_a_state_that_matches_only_half():
    with pytest.raises(ValueError, match=r"other\.pt matches only 1 of the network's 2 tensors"):
        transfer_weights(nn.Linear(2, 2), nn.Linear(3, 2).state_dict(), "other.pt")


def test_remap_class_rows_matches_rows_by_class_name():
    state = SmallNetwork(3).state_dict()
    network = SmallNetwork(3)
    remapped = remap_class_rows(state, ["cat", "dog", "owl"], ["owl", "frog", "cat"], network, SmallNetwork(4))
    expected = torch.stack([state["6.weight"][2], network[6].weight[1], state["6.weight"][0]])
    assert torch.equal(remapped["6.weight"], expected)
    assert torch.equal(remapped["0.weight"], state["0.weight"])
