import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from support import FEATURE_SETTINGS, TINY_RECIPE
from torch.utils.flop_counter import FlopCounterMode

import kagglekit as kk
from kagglekit import models

# Arguments that make a family small.
BACKBONE_ARGS = {
    "vit_small_patch14_dinov2": {"embed_dim": 12, "depth": 1},
    "swin_tiny_patch4_window7_224": {"embed_dim": 12, "depths": [1, 1], "num_heads": [1, 1]},
    "maxvit_tiny_tf_224": {"embed_dim": (32,) * 4, "depths": (1,) * 4},
    "pit_ti_224": {"depth": [1, 1, 1], "base_dims": [4, 4, 4]},
}


def create_recipe(backbone, **overrides):
    settings = FEATURE_SETTINGS | {"backbone": backbone, "backbone_args": BACKBONE_ARGS.get(backbone, {})}
    return kk.Recipe(**settings | overrides, pretrained=False)


def create_network(backbone, **overrides):
    return models.create(create_recipe(backbone, **overrides), 3).eval()


def count_flops(network):
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 1, 64, 64))
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("backbone", "head"),
    [
        ("test_vit", "meanmax"),
        ("test_vit", "linear"),
        ("test_convnext", "attention"),
        ("test_convnext", "linear"),
        ("legacy_xception", "meanmax"),
        *((backbone, "meanmax") for backbone in BACKBONE_ARGS),
    ],
)
def test_create_timm_network_uses_every_band_and_frame(backbone, head):
    network = create_network(backbone, head=head, n_mels=42, window_seconds=1.18)
    features = torch.randn(2, 1, 42, 38, requires_grad=True)
    network(features).sum().backward()
    assert (features.grad != 0).any(dim=0).all()


@pytest.mark.parametrize(("size", "expected"), [((64, 96), (2, 3)), ((40, 97), (2, 4)), ((8, 8), (1, 1))])
def test_create_timm_network_pads_for_every_patch_merging_stage(size, expected):
    assert create_network("test_convnext").forward_features(torch.zeros(1, 1, *size)).shape[2:] == expected


@pytest.mark.parametrize(
    ("backbone", "version", "expected"),
    [
        ("test_vit", 2, [48, 32]),
        ("vit_small_patch14_dinov2", 2, [42, 42]),
        ("vit_small_patch14_dinov2", 1, [40, 32]),
        ("pit_ti_224", 2, [40, 32]),
    ],
)
def test_select_img_size_rounds_up_no_further_than_needed(backbone, version, expected):
    resolved = models.resolve_network_settings(create_recipe(backbone, n_mels=40, backbone_version=version))
    assert list(resolved.backbone_args["img_size"]) == expected
    assert models.resolve_network_settings(resolved) == resolved


@pytest.mark.parametrize(
    ("backbone", "version"), [("test_convnext", 1), ("test_efficientnet", 1), ("resnet18", 1), ("resnet18", 2)]
)
def test_create_timm_network_is_timms_own_in_version_1_and_for_resnet18(backbone, version):
    torch.manual_seed(0)
    network = create_network(backbone, backbone_version=version, drop_stages=1).backbone
    torch.manual_seed(0)
    expected = timm.create_model(backbone, features_only=True, out_indices=(-2,), in_chans=1).eval()
    features = torch.randn(1, 1, 42, 38)
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(network(features), expected(features), rtol=0, atol=0)


@pytest.mark.parametrize("backbone", ["efficientnet_b0", "mobilenetv3_small_050"])
@pytest.mark.parametrize("drop_stages", [1, 2])
def test_create_timm_network_removes_dropped_stages_without_changing_the_feature_map(backbone, drop_stages):
    stored_network = create_network(backbone, drop_stages=drop_stages, backbone_version=1)
    network = create_network(backbone, drop_stages=drop_stages)
    assert not network.load_state_dict(stored_network.state_dict(), strict=False).missing_keys
    features = torch.randn(1, 1, 64, 64)
    assert torch.equal(network.forward_features(features), stored_network.forward_features(features))
    assert count_flops(network) < 0.9 * count_flops(stored_network)


@pytest.mark.parametrize(("backbone", "version"), [("pit_ti_224", 2), ("legacy_xception", 1)])
def test_create_timm_network_keeps_the_feature_maps_of_two_threads_apart(backbone, version):
    network = copy.deepcopy(create_network(backbone, n_mels=32, backbone_version=version))
    features, other_features = torch.randn(2, 1, 1, 32, 32)
    expected = network(features)

    def run_other_thread(*arguments):
        hook.remove()
        with ThreadPoolExecutor(1) as executor:
            executor.submit(network, other_features).result()

    # This runs after timm's hook has stored the feature map, and before it is read.
    hook = network.backbone.body.register_forward_hook(run_other_thread)
    assert torch.equal(network(features), expected)


def test_create_timm_network_trains_and_predicts_a_padded_network_with_hooks(data, tmp_path):
    backbone_args = BACKBONE_ARGS["pit_ti_224"]
    torch.save(timm.create_model("pit_ti_224", **backbone_args).state_dict(), tmp_path / "weights.pt")
    recipe = TINY_RECIPE.replace(backbone="pit_ti_224", backbone_args=backbone_args, drop_stages=0, n_mels=20)
    model = kk.train(data, recipe, out=tmp_path / "model", pretrained=tmp_path / "weights.pt", only_folds=0)
    paths = [clip.file.path for clip in data[np.isin(data.ids, model.oof.index)].clips]
    np.testing.assert_allclose(kk.predict(model.path, paths, precision="fp32"), model.oof, atol=1e-3)
