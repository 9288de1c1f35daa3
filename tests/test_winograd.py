import runpy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kagglekit import winograd
from kagglekit.acceleration import fuse_network

SHAPES = [(1, 64, 64, 1, 1), (3, 64, 80, 5, 7), (2, 96, 64, 8, 12), (5, 64, 64, 33, 54), (2, 512, 384, 3, 6)]


@pytest.mark.parametrize(("batch_size", "in_channels", "out_channels", "height", "width"), SHAPES)
def test_convolve_and_its_gradients_equal_conv2d(batch_size, in_channels, out_channels, height, width):
    torch.manual_seed(0)
    inputs = torch.randn(batch_size, in_channels, height, width, requires_grad=True)
    weight = torch.randn(out_channels, in_channels, 3, 3, requires_grad=True)
    bias = torch.randn(out_channels, requires_grad=True)
    output_gradient = torch.randn(batch_size, out_channels, height, width)

    def compute_results(output):
        return [output, *torch.autograd.grad(output, (inputs, weight, bias), output_gradient)]

    results = compute_results(winograd.convolve(inputs, winograd.transform_weight(weight), bias))
    expected_results = compute_results(F.conv2d(inputs.double(), weight.double(), bias.double(), padding=1).float())
    for result, expected in zip(results, expected_results, strict=True):
        assert (result - expected).norm() < 2e-5 * expected.norm()


def test_convolve_keeps_the_examples_of_a_batch_apart():
    torch.manual_seed(0)
    inputs = torch.randn(3, 64, 6, 9)
    kernel = winograd.transform_weight(torch.randn(64, 64, 3, 3))
    expected = winograd.convolve(inputs, kernel)[1]
    inputs[[0, 2]] = torch.nan
    assert torch.equal(winograd.convolve(inputs, kernel)[1], expected)


@pytest.mark.parametrize(
    ("keywords", "expected_call_count"),
    [
        ({}, 1),
        ({"bias": False}, 1),
        ({"stride": 2}, 0),
        ({"stride": (1, 2)}, 0),
        ({"padding": 0}, 0),
        ({"padding": "same"}, 0),
        ({"padding_mode": "reflect"}, 0),
        ({"dilation": 2}, 0),
        ({"groups": 2}, 0),
        ({"kernel_size": 5}, 0),
        ({"out_channels": 32}, 0),
    ],
)
def test_winograd_mode_replaces_only_suitable_convolutions(monkeypatch, keywords, expected_call_count):
    torch.manual_seed(0)
    layer = nn.Conv2d(**{"in_channels": 128, "out_channels": 64, "kernel_size": 3, "padding": 1} | keywords)
    inputs = torch.randn(2, 128, 7, 6)
    calls = []
    convolve = winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *arguments: calls.append(1) or convolve(*arguments))
    with winograd.WinogradMode():
        output = layer(inputs)
    assert len(calls) == expected_call_count
    torch.testing.assert_close(output, layer(inputs), atol=1e-4, rtol=0)


def test_winograd_mode_accepts_an_empty_batch():
    with winograd.WinogradMode():
        assert nn.Conv2d(64, 64, 3, padding=1)(torch.zeros(0, 64, 5, 7)).shape == (0, 64, 5, 7)


@pytest.mark.parametrize("frozen_name", ["weight", "bias"])
def test_winograd_mode_handles_a_frozen_parameter_and_an_in_place_activation(frozen_name):
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 64, 3, padding=1)
    getattr(layer, frozen_name).requires_grad_(False)
    inputs = torch.randn(2, 64, 5, 7, requires_grad=True)
    leaves = [inputs, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    expected = torch.autograd.grad(F.silu(layer(inputs), inplace=True).sum(), leaves)
    with winograd.WinogradMode():
        loss = F.silu(layer(inputs), inplace=True).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected, atol=1e-3, rtol=0)


def test_convolve_computes_its_gradients_in_float32_under_autocast():
    torch.manual_seed(0)
    inputs = torch.randn(2, 64, 5, 7, requires_grad=True)
    kernel = winograd.transform_weight(torch.randn(64, 64, 3, 3)).requires_grad_()
    loss = winograd.convolve(inputs, kernel).square().sum()
    expected = torch.autograd.grad(loss, (inputs, kernel), retain_graph=True)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        gradients = torch.autograd.grad(loss, (inputs, kernel))
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def test_transform_weight_is_differentiable_after_an_import_in_inference_mode():
    with torch.inference_mode():
        transform_weight = runpy.run_path(winograd.__file__)["transform_weight"]
    weight = torch.ones(64, 64, 3, 3, requires_grad=True)
    expected = torch.autograd.grad(winograd.transform_weight(weight).sum(), weight)
    torch.testing.assert_close(torch.autograd.grad(transform_weight(weight).sum(), weight), expected)


def test_fuse_network_with_winograd_convolutions_equals_the_network():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 64, 3), nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()).eval()
    inputs = torch.randn(3, 1, 12, 15)
    fused_network = fuse_network(network, inputs[:1], torch.float32, pack=True)
    assert "Winograd" in repr(fused_network)
    torch.testing.assert_close(fused_network(inputs), network(inputs), atol=1e-4, rtol=0)
