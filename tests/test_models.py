import math

import pytest
import timm
import torch
from support import FEATURE_SETTINGS, TINY_RECIPE, SmallNetwork
from torch import nn

import kagglekit as kk
from kagglekit import models

# One channel and two bands. The means over frequency are 0, 1 and 5.
FEATURE_MAP = torch.tensor([[[[0.0, 0, 4], [0, 2, 6]]]])


def set_unit_weights(head):
    for name, parameter in head.named_parameters():
        nn.init.constant_(parameter, 1.0 if name.endswith("weight") else 0.0)
    return head


@pytest.mark.parametrize(
    ("recipe", "class_count", "expected"),
    [("freesound-vgg", 80, 4_730_256), ("freesound-crnn", 80, 3_919_440), ("sonyc-vgg16", 8, 30_188_360)],
)
def test_create_has_the_parameter_counts_of_the_reports(recipe, class_count, expected):
    network = models.create(recipe, class_count, pretrained=False)
    assert sum(parameter.numel() for parameter in network.parameters()) == expected


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_convnext", "test_vit"])
@pytest.mark.parametrize("head", ["linear", "meanmax", "attention"])
def test_create_combines_timm_families_with_each_head(backbone, head):
    settings = FEATURE_SETTINGS | {"n_mels": 32, "backbone": backbone, "head": head, "pretrained": False}
    assert models.create("default", 3, **settings)(torch.randn(2, 1, 32, 32)).shape == (2, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone": "resnet81"}, "is not a timm model. Did you mean 'resnet"),
        ({"backbone": "resnet18.unknown"}, "weights tag .* resnet18.a1_in1k"),
        ({"head": "linear"}, "Pass drop_stages=0"),
        ({"head": "dense", "crop_seconds": 0.5}, "Leave crop_seconds unset"),
        ({"head": "dense", "n_mels": None}, "Pass n_mels="),
        ({"backbone": "freesound-crnn", "pretrained": True}, "has no published weights"),
    ],
)
def test_create_rejects_inconsistent_settings(overrides, message):
    with pytest.raises(ValueError, match=message):
        models.create(TINY_RECIPE, 3, **overrides)


def test_create_names_the_parameter_of_the_wrong_type():
    with pytest.raises(TypeError, match="n_classes must be an integer, not list"):
        models.create(TINY_RECIPE, ["dog", "owl"])


def test_create_loads_a_weights_file_into_a_truncated_backbone(tmp_path):
    state = models.create(TINY_RECIPE, 1000, head="linear", drop_stages=0).state_dict()
    torch.save(state, tmp_path / "weights.pt")
    network = models.create(TINY_RECIPE, 3, pretrained=tmp_path / "weights.pt")
    assert torch.equal(network.backbone.conv1[0].weight, state["conv1.0.weight"])


def test_create_loads_a_local_dir_backbone_and_resolves_it_to_its_architecture(tmp_path):
    source = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(source, tmp_path, safe_serialization=True)
    recipe = TINY_RECIPE.replace(backbone=f"local-dir:{tmp_path}", pretrained=True)
    assert models.resolve_network_settings(recipe).backbone == "test_resnet"
    assert torch.equal(models.create(recipe, 3).backbone.layer1[0].conv1.weight, source.layer1[0].conv1.weight)


@pytest.mark.parametrize(
    ("backbone", "head", "expected"),
    [("resnet18", "meanmax", 1), ("resnet18", "linear", 0), ("resnet34", "meanmax", 0)],
)
def test_resolve_network_settings_drops_the_last_stage_of_resnet18_only(backbone, head, expected):
    assert models.resolve_network_settings(kk.Recipe(backbone=backbone, head=head)).drop_stages == expected


@pytest.mark.parametrize("concat", [False, True])
def test_mean_max_head_pools_the_mean_and_the_maximum(concat):
    head = set_unit_weights(models.MeanMaxHead(1, 1, dropout=0, concat=concat))
    assert head(FEATURE_MAP).item() == 2 + 5
    assert head.frame_logits(FEATURE_MAP).flatten().tolist() == [0, 2, 10]


def test_attention_head_weights_frames_by_a_softmax():
    head = set_unit_weights(models.AttentionHead(1, 1, dropout=0))
    weights = [math.exp(logit + math.tanh(logit)) for logit in (0, 1, 5)]
    assert head(FEATURE_MAP).item() == pytest.approx((weights[1] + 5 * weights[2]) / sum(weights))
    assert head.frame_logits(FEATURE_MAP).flatten().tolist() == [0, 1, 5]


def test_tagger_starts_with_a_negative_bias_and_untouched_batch_norm_statistics():
    network = models.create(TINY_RECIPE, 3)
    assert network.training
    assert network.head.classifier.bias.tolist() == [-2, -2, -2]
    assert network.backbone.bn1.num_batches_tracked == 0


def test_frame_logits_rejects_the_dense_head():
    with pytest.raises(ValueError, match="head='dense' has no frame logits"):
        models.create(TINY_RECIPE, 3, head="dense").frame_logits(torch.zeros(1, 1, 24, 32))


@pytest.mark.parametrize(
    ("backbone", "expected"), [("resnet18.a1_in1k", 6e-3), ("test_resnet", 2e-3), ("test_vit", 3e-4)]
)
def test_select_learning_rate_depends_on_the_backbone_and_draws_no_random_numbers(backbone, expected):
    random_state = torch.get_rng_state()
    assert models.select_learning_rate(kk.Recipe(backbone=backbone)) == expected
    assert torch.equal(torch.get_rng_state(), random_state)


def test_copy_to_cpu_unwraps_and_converts_only_the_copy():
    network = SmallNetwork(3).double()
    network_copy = models.copy_to_cpu(nn.DataParallel(network))
    assert type(network_copy) is SmallNetwork
    assert (network_copy[0].weight.dtype, network_copy.training) == (torch.float32, False)
    assert (network[0].weight.dtype, network.training) == (torch.float64, True)
