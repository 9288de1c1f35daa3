"""Choose the int8 scales and weights of one convolution from the statistics of its input.

Rounding each weight to its nearest value leaves errors at the tolerance of `is_within_tolerance`. Three methods
reduce them: channel equalization (Xiao et al. 2023), rounding with error compensation (Frantar et al. 2023), and bias
correction (Nagel et al. 2019).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_ACTIVATION = 255
_MAX_WEIGHT = 127
# Without VNNI, a CPU adds the products of two adjacent channels in 16 bits, which saturates above 255 * 128.
_MAX_WEIGHT_PAIR_SUM = 128
# A channel that is nearly silent in the calibration windows may not be so in other audio.
_MIN_CHANNEL_RANGE_SHARE = 0.02
# The maximum of a small feature map is uncertain, so its range grows by this over the square root of its area.
_HEADROOM = 4.0
_MAX_BLOCK_SIZE = 576  # Rounding errors are compensated within blocks of this many weights.
_MAX_PATCHES_PER_WINDOW = 128
_DAMPING = 0.01
_EPSILON = 1e-12


@dataclass(frozen=True)
class QuantizedConvolution:
    """The convolution of `round(input / input_scales)`, times `weight_scales`, plus `bias`.

    `input_scales` has one value per input channel, and the other scales one per output channel. The rounded input
    plus `zero_point` is a uint8.
    """

    input_scales: Tensor
    zero_point: int
    weight: Tensor
    weight_scales: Tensor
    bias: Tensor


class InputStatistics:
    """Accumulates the range of each input channel of a convolution, and a sample of the patches under its kernel."""

    def __init__(self, kernel_size: Sequence[int]) -> None:
        self._kernel_size = kernel_size
        self._minimums: list[Tensor] = []
        self._maximums: list[Tensor] = []
        self._patches: list[Tensor] = []
        self._area = 1
        self._generator = torch.Generator().manual_seed(0)

    def add_window(self, feature_map: Tensor, padding: tuple[int, int, int, int]) -> None:
        """Record one input, (channels, height, width). `padding` is the convolution's, as `F.pad` takes it."""
        self._minimums.append(feature_map.amin(dim=(1, 2)))
        self._maximums.append(feature_map.amax(dim=(1, 2)))
        self._area = feature_map[0].numel()
        patches = F.pad(feature_map, padding).unfold(1, self._kernel_size[0], 1).unfold(2, self._kernel_size[1], 1)
        row_count, column_count = patches.shape[1:3]
        indices = torch.randperm(row_count * column_count, generator=self._generator)[:_MAX_PATCHES_PER_WINDOW]
        self._patches.append(patches[:, indices // column_count, indices % column_count].transpose(0, 1).flatten(2))

    def compute_range(self) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest value to represent in each channel. The range includes zero."""
        factor = 1 + _HEADROOM / math.sqrt(self._area)
        low = torch.stack(self._minimums).amin(dim=0).clamp_max(0)
        high = torch.stack(self._maximums).amax(dim=0).clamp_min(0)
        return factor * low, factor * high

    def gather_patches(self) -> Tensor:
        """Return the sample, (patches, channels, kernel values)."""
        return torch.cat(self._patches)


def quantize_convolution(weight: Tensor, bias: Tensor, statistics: InputStatistics) -> QuantizedConvolution:
    """Quantize a convolution without groups. `weight` is (out channels, in channels, height, width)."""
    input_scales, zero_point = _select_input_scales(weight, *statistics.compute_range())
    scaled_weight = weight.flatten(2) * input_scales[:, None]
    weight_scales = _select_weight_scales(scaled_weight)
    exact_weight = scaled_weight / weight_scales[:, None, None]

    patches = statistics.gather_patches() / input_scales[:, None]
    mean_patch = patches.mean(dim=0)
    rounded_weight = round_with_compensation(exact_weight, patches - mean_patch)
    mean_error = ((rounded_weight - exact_weight) * mean_patch).sum(dim=(1, 2)) * weight_scales
    return QuantizedConvolution(
        input_scales=input_scales,
        zero_point=zero_point,
        weight=rounded_weight.reshape(weight.shape).to(torch.int8),
        weight_scales=weight_scales,
        bias=bias - mean_error,
    )


def _select_input_scales(weight: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, int]:
    """Return each channel's step and the zero point. The input and the weights share any imbalance equally."""
    ranges = high - low
    ranges = ranges.clamp_min(_MIN_CHANNEL_RANGE_SHARE * ranges.max() + _EPSILON)
    magnitudes = weight.square().mean(dim=(0, 2, 3)).sqrt()
    magnitudes = magnitudes.clamp_min(_MIN_CHANNEL_RANGE_SHARE * magnitudes.max() + _EPSILON)
    channel_factors = (ranges / magnitudes).sqrt()
    lowest = (low / channel_factors).min()
    highest = (high / channel_factors).max()
    step = ((highest - lowest) / _MAX_ACTIVATION).clamp_min(_EPSILON)
    return step * channel_factors, int((-lowest / step).round())


def _select_weight_scales(weight: Tensor) -> Tensor:
    """Return each output channel's smallest step within both weight limits. `weight` is (out, in, kernel values)."""
    pairs = F.pad(weight, (0, 0, 0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    pair_scales = pairs.sum(dim=2).abs().amax(dim=(1, 2)) / _MAX_WEIGHT_PAIR_SUM
    single_scales = weight.abs().amax(dim=(1, 2)) / _MAX_WEIGHT
    return torch.maximum(pair_scales, single_scales).clamp_min(_EPSILON)


def round_with_compensation(weight: Tensor, patches: Tensor) -> Tensor:
    """Round `weight`, (out, in, kernel values), so that its products with the centred `patches` change least.

    Weights are rounded in turn. Each error is moved to the later weights whose inputs correlate with its own.
    """
    out_channels, in_channels, kernel_value_count = weight.shape
    max_block_channels = max(1, _MAX_BLOCK_SIZE // kernel_value_count)
    block_channels = max(count for count in range(1, max_block_channels + 1) if in_channels % count == 0)
    block_size = block_channels * kernel_value_count
    block_patches = patches.reshape(len(patches), -1, block_size).transpose(0, 1)
    compensations = _compute_compensations(block_patches)

    values = weight.reshape(out_channels, -1, block_size).permute(1, 2, 0).clone(memory_format=torch.contiguous_format)
    errors = torch.zeros_like(values)
    for index in range(block_size):
        target = values[:, index] - (compensations[:, None, index, :index] @ errors[:, :index])[:, 0]
        values[:, index] = target.round().clamp(-_MAX_WEIGHT, _MAX_WEIGHT)
        errors[:, index] = target - values[:, index]
    return values.permute(2, 0, 1).reshape(weight.shape)


def _compute_compensations(block_patches: Tensor) -> Tensor:
    """Return (blocks, size, size), where row `i` has the share of each earlier weight's error that weight `i` takes."""
    covariance = (block_patches.mT @ block_patches).double()
    variances = covariance.diagonal(dim1=1, dim2=2)
    variances += _DAMPING * variances.mean() + _EPSILON
    # `torch.linalg.inv` fails on a batch of large matrices in a process that has set torch's thread count.
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(covariance)))
    return (factor / factor.diagonal(dim1=1, dim2=2)[:, None, :]).float().contiguous()
