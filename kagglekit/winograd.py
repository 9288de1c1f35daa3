"""Compute 3 x 3 convolutions on a CPU with less arithmetic, by Winograd's minimal filtering (Lavin & Gray 2016).

torch's float32 convolution already runs near a CPU's peak rate. In a transformed basis, a tile of 4 x 4 outputs takes
36 multiplications per pair of channels instead of 144, and every step is a matrix product. The relative rounding
error is about 1e-5.

A tile `d` and a kernel `g` give the output tile `A @ ((G @ g @ G.T) * (B @ d @ B.T)) @ A.T`, summed over the input
channels. `B`, `G` and `A` are the input, kernel and output matrices of `_Transforms`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_KERNEL_SIZE = 3
_TILE_OVERLAP = _KERNEL_SIZE - 1
# With fewer channels, the transforms of the input and the output cost more than the product saves.
_MIN_CHANNEL_COUNT = 64
# Large tiles quadruple the weights, which must then be read from memory for every batch.
_MAX_LARGE_TILE_CHANNEL_PAIRS = 256 * 512
# A batch is processed in chunks of about this many input values, so that the temporary tensors stay in the cache.
_CHUNK_VALUE_COUNT = 250_000


@dataclass(frozen=True)
class _Transforms:
    """The matrices that transform an input tile and a kernel along one axis, and that restore an output tile."""

    tile_size: int
    input_matrix: Tensor
    kernel_matrix: Tensor
    output_matrix: Tensor


def _create_matrix(*rows: list[float]) -> Tensor:
    # The first import may happen under the caller's inference mode, whose tensors could never be used in training.
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=torch.float32, device="cpu")


_SMALL_TILE = _Transforms(
    tile_size=2,
    input_matrix=_create_matrix([1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]),
    kernel_matrix=_create_matrix([1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]),
    output_matrix=_create_matrix([1, 1, 1, 0], [0, 1, -1, -1]),
)
_LARGE_TILE = _Transforms(
    tile_size=4,
    input_matrix=_create_matrix(
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ),
    kernel_matrix=_create_matrix(
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ),
    output_matrix=_create_matrix([1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]),
)

type _Pair = int | tuple[int, ...]


def is_suitable(weight: Tensor, stride: _Pair, padding: _Pair | str, dilation: _Pair, groups: int) -> bool:
    """Return whether `convolve` computes the convolution with these arguments of `conv2d`, and in less time."""
    if weight.dtype != torch.float32 or weight.device.type != "cpu" or groups != 1:
        return False
    has_many_channels = min(weight.shape[:2]) >= _MIN_CHANNEL_COUNT
    keeps_size = all(value in (1, (1, 1)) for value in (stride, padding, dilation))
    return has_many_channels and keeps_size and weight.shape[2:] == (_KERNEL_SIZE, _KERNEL_SIZE)


def is_suitable_layer(layer: nn.Module) -> bool:
    """Apply `is_suitable` to any layer."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return is_suitable(layer.weight, layer.stride, layer.padding, layer.dilation, layer.groups)


def _select_transforms(out_channels: int, in_channels: int) -> _Transforms:
    return _LARGE_TILE if out_channels * in_channels <= _MAX_LARGE_TILE_CHANNEL_PAIRS else _SMALL_TILE


def transform_weight(weight: Tensor) -> Tensor:
    """Turn a convolution's weight into the kernel that `convolve` takes: (tile values, out channels, in channels)."""
    out_channels, in_channels = weight.shape[:2]
    kernel_matrix = _select_transforms(out_channels, in_channels).kernel_matrix
    return _multiply_tiles(kernel_matrix, weight.permute(2, 3, 0, 1)).view(-1, out_channels, in_channels)


def _multiply_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Return `matrix @ tile @ matrix.T` for tiles whose values come first in memory: (rows, columns, tiles)."""
    output_size, input_size = matrix.shape
    rows = (matrix @ tiles.reshape(input_size, -1)).view(output_size, input_size, -1)
    return torch.bmm(matrix.expand(output_size, -1, -1), rows)


def convolve(inputs: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve (batch, channels, height, width) with a `kernel` from `transform_weight`. The result is channels-last.

    >>> inputs, weight = torch.randn(2, 64, 5, 7), torch.randn(64, 64, 3, 3) / 24
    >>> torch.allclose(convolve(inputs, transform_weight(weight)), F.conv2d(inputs, weight, padding=1), atol=1e-3)
    True
    """
    output = _Convolution.apply(inputs, kernel)
    return output if bias is None else output.add_(bias[:, None, None])


def _split_batch(images: Tensor) -> list[slice]:
    """Return slices of the batch axis that have about `_CHUNK_VALUE_COUNT` values each."""
    chunk_count = math.ceil(images.numel() / _CHUNK_VALUE_COUNT)
    chunk_size = math.ceil(len(images) / chunk_count)
    return [slice(start, start + chunk_size) for start in range(0, len(images), chunk_size)]


def _transform_tiles(images: Tensor, matrix: Tensor, tile_size: int, margin: int) -> Tensor:
    """Cut (batch, height, width, channels) into tiles with a `margin`, and multiply each by `matrix`.

    The result has the shape (tile values, tiles, channels).
    """
    _, height, width, channel_count = images.shape
    padded = F.pad(images, (0, 0, margin, margin + -width % tile_size, margin, margin + -height % tile_size))
    span = tile_size + 2 * margin
    tiles = padded.unfold(1, span, tile_size).unfold(2, span, tile_size).permute(4, 5, 0, 1, 2, 3)
    return _multiply_tiles(matrix, tiles).view(len(matrix) ** 2, -1, channel_count)


def _restore_tiles(products: Tensor, transforms: _Transforms, output: Tensor) -> None:
    """Write (tile values, tiles, channels) in the transformed basis to `output`, (batch, height, width, channels)."""
    size = transforms.tile_size
    batch_size, height, width, channel_count = output.shape
    row_count, column_count = math.ceil(height / size), math.ceil(width / size)
    tiles = _multiply_tiles(transforms.output_matrix, products).view(
        size, size, batch_size, row_count, column_count, -1
    )
    images = tiles.permute(2, 3, 0, 4, 1, 5).reshape(batch_size, row_count * size, column_count * size, channel_count)
    output.copy_(images[:, :height, :width])


def _add_overlapping_tiles(gradients: Tensor, transforms: _Transforms, output: Tensor) -> None:
    """The adjoint of `_transform_tiles` for the input: overlap-add the tiles' gradients into `output`."""
    size = transforms.tile_size
    span = size + _TILE_OVERLAP
    batch_size, height, width, channel_count = output.shape
    row_count, column_count = math.ceil(height / size), math.ceil(width / size)
    tiles = _multiply_tiles(transforms.input_matrix.T, gradients).view(
        span, span, batch_size, row_count, column_count, -1
    )
    tiles = tiles.permute(2, 3, 0, 4, 1, 5)
    # Each tile covers its own cell of a grid, and the first rows and columns of the cells below and to its right.
    padded = output.new_zeros(batch_size, row_count + 1, size, column_count + 1, size, channel_count)
    padded[:, :-1, :, :-1] = tiles[:, :, :size, :, :size]
    padded[:, 1:, :_TILE_OVERLAP, :-1] += tiles[:, :, size:, :, :size]
    padded[:, :-1, :, 1:, :_TILE_OVERLAP] += tiles[:, :, :size, :, size:]
    padded[:, 1:, :_TILE_OVERLAP, 1:, :_TILE_OVERLAP] += tiles[:, :, size:, :, size:]
    output.copy_(padded.flatten(3, 4).flatten(1, 2)[:, 1 : 1 + height, 1 : 1 + width])


class _Convolution(torch.autograd.Function):
    """The convolution and its gradients. Autograd's own would keep every temporary tensor of every chunk."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(context: Any, inputs: Tensor, kernel: Tensor) -> Tensor:
        _, out_channels, in_channels = kernel.shape
        transforms = _select_transforms(out_channels, in_channels)
        images = inputs.permute(0, 2, 3, 1)
        output_shape = (len(inputs), out_channels, *inputs.shape[2:])
        output = torch.empty(output_shape, dtype=inputs.dtype, device="cpu", memory_format=torch.channels_last)
        saved_tiles = []
        for chunk in _split_batch(images):
            tiles = _transform_tiles(images[chunk], transforms.input_matrix, transforms.tile_size, margin=1)
            _restore_tiles(tiles @ kernel.mT, transforms, output.permute(0, 2, 3, 1)[chunk])
            if context.needs_input_grad[1]:
                saved_tiles.append(tiles)
        context.input_shape = images.shape
        context.save_for_backward(kernel, *saved_tiles)
        return output

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        kernel, *saved_tiles = context.saved_tensors
        transforms = _select_transforms(*kernel.shape[1:])
        output_images = output_gradient.permute(0, 2, 3, 1)
        input_gradient = output_gradient.new_empty(context.input_shape)
        kernel_gradient = torch.empty_like(kernel) if saved_tiles else None
        for index, chunk in enumerate(_split_batch(input_gradient)):
            tiles = _transform_tiles(output_images[chunk], transforms.output_matrix.T, transforms.tile_size, margin=0)
            _add_overlapping_tiles(tiles @ kernel, transforms, input_gradient[chunk])
            if kernel_gradient is not None:
                kernel_gradient.baddbmm_(tiles.mT, saved_tiles[index], beta=0 if index == 0 else 1)
        return input_gradient.permute(0, 3, 1, 2), kernel_gradient


class WinogradMode(TorchFunctionMode):
    """A context in which this thread's suitable calls of `conv2d` use `convolve`. No network needs to be changed."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # `nn.Conv2d` passes all seven arguments by position.
        if function is F.conv2d and len(args) == 7:
            inputs, weight, bias, *geometry = args
            if inputs.ndim == 4 and inputs.numel() > 0 and is_suitable(weight, *geometry):
                return convolve(inputs, transform_weight(weight), bias)
        return function(*args, **kwargs or {})
