import pytest
import torch
from support import start_python, wait_for_output
from torch.nn import functional as F

from kagglekit.quantization_rounding import InputStatistics, quantize_convolution, round_with_compensation


def create_feature_maps(channel_count):
    """Return smooth maps whose channels differ tenfold in range."""
    maps = F.avg_pool2d(torch.randn(16, channel_count, 14, 14), 3, stride=1) + 0.2
    return maps * torch.logspace(0, 1, channel_count)[:, None, None]


def quantize(weight, bias, feature_maps):
    statistics = InputStatistics(weight.shape[2:])
    for feature_map in feature_maps:
        statistics.add_window(feature_map, padding=(1, 1, 1, 1))
    return quantize_convolution(weight, bias, statistics)


def run_quantized(layer, inputs):
    rounded = (inputs / layer.input_scales[:, None, None]).round().clamp(-layer.zero_point, 255 - layer.zero_point)
    return F.conv2d(rounded, layer.weight * layer.weight_scales[:, None, None, None], layer.bias, padding=1)


@pytest.mark.parametrize("channel_count", [17, 96])
@pytest.mark.parametrize("is_rectified", [False, True])
def test_quantize_convolution_is_accurate_on_other_inputs(channel_count, is_rectified):
    torch.manual_seed(0)
    weight, bias = torch.randn(8, channel_count, 3, 3), torch.randn(8)
    calibration_maps, check_maps = (create_feature_maps(channel_count) for _ in range(2))
    if is_rectified:
        calibration_maps, check_maps = calibration_maps.relu(), check_maps.relu()
    layer = quantize(weight, bias, calibration_maps)
    expected = F.conv2d(check_maps, weight, bias, padding=1)
    assert (run_quantized(layer, check_maps) - expected).norm() < 0.03 * expected.norm()
    assert (layer.zero_point == 0) == is_rectified


def test_quantize_convolution_keeps_pairs_of_weights_within_16_bit_sums():
    torch.manual_seed(0)
    layer = quantize(torch.rand(8, 32, 3, 3), torch.zeros(8), create_feature_maps(32))
    pair_sums = layer.weight.int().unflatten(1, (-1, 2)).sum(dim=2)
    assert 120 <= pair_sums.max() <= 131  # Rounding may add to the 128.


def test_quantize_convolution_returns_the_bias_for_silent_input_and_zero_weights():
    bias = torch.tensor([1.0, -2.0])
    layer = quantize(torch.zeros(2, 16, 3, 3), bias, torch.zeros(2, 16, 4, 4))
    assert torch.equal(run_quantized(layer, torch.ones(1, 16, 4, 4))[0, :, 0, 0], bias)


def test_round_with_compensation_beats_nearest_rounding_on_correlated_inputs():
    torch.manual_seed(0)
    weight = 20 * torch.randn(16, 32, 9)
    patches = torch.randn(4000, 32, 1) + 0.2 * torch.randn(4000, 32, 9)
    rounded = round_with_compensation(weight, patches[:2000])

    def compute_error(candidate):
        return (patches[2000:].flatten(1) @ (candidate - weight).flatten(1).T).norm()

    assert torch.equal(rounded, rounded.round())
    assert compute_error(rounded) < 0.6 * compute_error(weight.round())


def test_round_with_compensation_handles_several_blocks_on_several_threads():
    script = """
import torch
from kagglekit.quantization_rounding import round_with_compensation

torch.set_num_threads(2)
torch.manual_seed(0)
weight = 20 * torch.randn(4, 128, 9)
print(float((round_with_compensation(weight, torch.randn(2000, 128, 9)) - weight).abs().mean()))
"""
    assert float(wait_for_output(start_python(script, env={"OMP_NUM_THREADS": "2"}))) < 0.4
