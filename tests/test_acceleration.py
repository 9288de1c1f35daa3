import pytest
import timm
import torch
from support import SmallNetwork
from torch import nn

from kagglekit.acceleration import fuse_network


def count_batch_norms(network):
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())


@pytest.mark.parametrize("name", ["resnet18", "tf_efficientnet_b0", "densenet121"])
@pytest.mark.parametrize("pack", [False, True])
@torch.no_grad()
def test_fuse_network_preserves_the_logits(name, pack):
    network = timm.create_model(name, in_chans=1, num_classes=5, drop_rate=0)
    inputs = torch.randn(4, 1, 66, 71)
    network(inputs)  # Gives batch norm nontrivial statistics.
    fused = fuse_network(network.eval(), inputs[:1], torch.float32, pack)
    torch.testing.assert_close(fused(inputs), network(inputs), rtol=1e-3, atol=1e-4)
    assert count_batch_norms(fused) <= 0.55 * count_batch_norms(network)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 8)])
def test_fuse_network_replaces_the_max_pool_exactly(size):
    network = nn.Sequential(nn.MaxPool2d(3, stride=2, padding=1))
    inputs = torch.randn(2, 3, *size)
    fused = fuse_network(network, inputs, torch.float32, pack=True)
    assert not isinstance(fused[0], nn.MaxPool2d)
    assert torch.equal(fused(inputs), network(inputs))


@pytest.mark.parametrize("obstacle", ["in-place activation", "reused convolution"])
def test_fuse_network_keeps_a_batch_norm_that_cannot_be_folded(obstacle):
    conv = nn.Conv2d(2, 2, 1)
    middle_layer = conv if obstacle == "reused convolution" else nn.ReLU(inplace=True)
    network = nn.Sequential(conv, middle_layer, nn.BatchNorm2d(2)).eval()
    assert count_batch_norms(fuse_network(network, torch.randn(1, 2, 3, 3), torch.float32, pack=False)) == 1


def test_fuse_network_keeps_the_classifier_in_float32():
    network = SmallNetwork(3).eval()
    inputs = torch.randn(2, 1, 24, 32)
    fused = fuse_network(network, inputs, torch.bfloat16, pack=False)
    assert fused[0].weight.dtype == torch.bfloat16
    torch.testing.assert_close(fused[-1].weight, network[-1].weight, rtol=0, atol=0)
    torch.testing.assert_close(fused(inputs.bfloat16()), network(inputs), rtol=0, atol=0.02)
