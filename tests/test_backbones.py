import pytest
import torch

from kagglekit.backbones import BACKBONES


@pytest.mark.parametrize(
    ("name", "expected_shape"), [("freesound-vgg", (2, 512, 3, 2)), ("freesound-crnn", (2, 256, 1, 17))]
)
def test_backbones_round_pooled_sizes_up(name, expected_shape):
    assert BACKBONES[name](3)(torch.zeros(2, 3, 40, 17)).shape == expected_shape


def test_crnn_has_a_residual_connection_around_the_gru():
    backbone = BACKBONES["freesound-crnn"](1).eval()
    for parameter in backbone.gru.parameters():
        torch.nn.init.zeros_(parameter)
    features = torch.randn(1, 1, 40, 5)
    torch.testing.assert_close(backbone(features), backbone.convolutions(features))
