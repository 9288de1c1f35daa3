"""Rewrite a network for faster inference: fold batch norm into convolutions, and prepack their weights for the CPU.

Layers are paired by tracing one forward pass, so this accepts any network. The trace cannot prove that a rewrite is
correct, so callers must compare the result with the original network on real windows before using it.
"""

import copy
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from . import winograd

_ONEDNN_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "swish", nn.Hardswish: "hardswish"}
# Other subclasses of Conv2d standardise their weights in every forward pass, which would undo the folding.
_FOLDABLE_CONV_CLASS_NAMES = ("Conv2d", "Conv2dSame")


@dataclass(frozen=True)
class _LayerCall:
    """A call of `layer`. `producer` is the convolution whose unmodified output it received, if there is one."""

    layer: nn.Module
    producer: nn.Conv2d | None


@dataclass(frozen=True)
class _ConvOutput:
    """A convolution's output tensor, with the version counter that in-place operations increment."""

    conv: nn.Conv2d
    tensor: Tensor
    version: int


class _PackedConv2d(nn.Module):
    """A convolution and its activation as one oneDNN call, with weights that are reordered once and not per batch."""

    def __init__(self, conv: nn.Conv2d, activation: str) -> None:
        super().__init__()
        self._geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self._weight = conv.weight.detach().contiguous()
        self._bias = None if conv.bias is None else conv.bias.detach()
        self._activation = activation
        self._is_packed = False

    def forward(self, inputs: Tensor) -> Tensor:
        if not self._is_packed:  # The best weight layout depends on the input shape.
            self._weight = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *self._geometry, inputs.shape)
            self._is_packed = True
        return torch.ops.mkldnn._convolution_pointwise(
            inputs, self._weight, self._bias, *self._geometry, self._activation, [], ""
        )


class _WinogradConv2d(nn.Module):
    """A convolution that `winograd.is_suitable` accepts, with weights that are transformed once and not per batch."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self._kernel = winograd.transform_weight(conv.weight.detach())
        self._bias = None if conv.bias is None else conv.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        return winograd.convolve(inputs, self._kernel, self._bias)


class _SeparableMaxPool2d(nn.Module):
    """ResNet's `MaxPool2d(3, stride=2, padding=1)`. torch's kernel also computes indices, which triples its time."""

    def forward(self, inputs: Tensor) -> Tensor:
        pooled_rows = self._pool_axis(inputs[:, :, 0::2], inputs[:, :, 1::2], axis=2)
        return self._pool_axis(pooled_rows[:, :, :, 0::2], pooled_rows[:, :, :, 1::2], axis=3)

    @staticmethod
    def _pool_axis(even: Tensor, odd: Tensor, axis: int) -> Tensor:
        """Return the maximum of `odd[i - 1]`, `even[i]` and `odd[i]` for each index `i` along `axis`."""
        pooled = even.clone()
        with_successor = pooled.narrow(axis, 0, odd.shape[axis])
        torch.maximum(with_successor, odd, out=with_successor)

        predecessor_count = even.shape[axis] - 1
        with_predecessor = pooled.narrow(axis, 1, predecessor_count)
        torch.maximum(with_predecessor, odd.narrow(axis, 0, predecessor_count), out=with_predecessor)
        return pooled


def fuse_network(network: nn.Module, example: Tensor, dtype: torch.dtype, pack: bool) -> nn.Module:
    """Return a faster copy of `network` that takes channels-last input of `dtype`.

    `example` is a float32 input for tracing. `pack` selects prepacked and Winograd convolutions, which need the CPU.
    """
    network = copy.deepcopy(network).requires_grad_(False)
    _fold_batch_norms(network, example)

    calls = _trace_calls(network, example)
    replacements = _copy_classifier_in_float32(calls)
    network.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if pack:
        replacements |= _create_packed_layers(calls)
    _replace_layers(network, replacements)
    return network


def _trace_calls(network: nn.Module, example: Tensor) -> list[_LayerCall]:
    """Run `network` on `example`, and return in order the calls of the layers that ran exactly once."""
    # Holding the tensors prevents Python from reusing their ids.
    outputs_by_id: dict[int, _ConvOutput] = {}
    calls: list[_LayerCall] = []

    def record_call(layer: nn.Module, inputs: tuple[object, ...]) -> None:
        output = outputs_by_id.get(id(inputs[0])) if inputs else None
        if output is not None and output.tensor._version == output.version:
            calls.append(_LayerCall(layer, producer=output.conv))
        else:
            calls.append(_LayerCall(layer, producer=None))

    def record_output(conv: nn.Conv2d, inputs: tuple[object, ...], output: Tensor) -> None:
        outputs_by_id[id(output)] = _ConvOutput(conv, output, output._version)

    hooks = []
    for layer in network.modules():
        hooks.append(layer.register_forward_pre_hook(record_call))
        if isinstance(layer, nn.Conv2d):
            hooks.append(layer.register_forward_hook(record_output))
    with torch.no_grad():
        network(example)
    for hook in hooks:
        hook.remove()
    return _exclude_reused_layers(calls)


def _exclude_reused_layers(calls: list[_LayerCall]) -> list[_LayerCall]:
    """Remove every reference to a layer that ran more than once: rewriting it for one call would break the others."""
    call_counts = Counter(call.layer for call in calls)
    single_calls = []
    for call in calls:
        if call_counts[call.layer] > 1:
            continue
        if call.producer is not None and call_counts[call.producer] > 1:
            single_calls.append(_LayerCall(call.layer, producer=None))
        else:
            single_calls.append(call)
    return single_calls


def _fold_batch_norms(network: nn.Module, example: Tensor) -> None:
    """Merge each batch norm that directly follows a convolution into that convolution's weights, in place."""
    replacements: dict[nn.Module, nn.Module] = {}
    for call in _trace_calls(network, example):
        norm = call.layer
        conv = call.producer
        if conv is None or type(conv).__name__ not in _FOLDABLE_CONV_CLASS_NAMES:
            continue
        if not isinstance(norm, nn.BatchNorm2d) or norm.running_mean is None or norm.running_var is None:
            continue
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv_w=conv.weight,
            conv_b=conv.bias,
            bn_rm=norm.running_mean,
            bn_rv=norm.running_var,
            bn_eps=norm.eps,
            bn_w=norm.weight,
            bn_b=norm.bias,
        )
        replacements[norm] = getattr(norm, "act", nn.Identity())  # timm's norm layers include their activation.
    _replace_layers(network, replacements)


def _copy_classifier_in_float32(calls: list[_LayerCall]) -> dict[nn.Module, nn.Module]:
    """Map the last linear layer to a float32 copy. 16-bit logits would create ties that hurt ranking metrics."""
    linear_layers = [call.layer for call in calls if type(call.layer) is nn.Linear]
    if not linear_layers:
        return {}
    classifier = linear_layers[-1]
    float32_classifier = copy.deepcopy(classifier)
    float32_classifier.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return {classifier: float32_classifier}


def _create_packed_layers(calls: list[_LayerCall]) -> dict[nn.Module, nn.Module]:
    """Map convolutions, the activations that follow them, and max pools to their faster replacements for the CPU."""
    activation_by_conv = {call.producer: call.layer for call in calls if type(call.layer) in _ONEDNN_ACTIVATIONS}
    replacements: dict[nn.Module, nn.Module] = {}
    for call in calls:
        layer = call.layer
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            activation = activation_by_conv.get(layer)
            if winograd.is_suitable_layer(layer):
                replacements[layer] = _WinogradConv2d(layer)
            elif activation is None:
                replacements[layer] = _PackedConv2d(layer, "none")
            else:
                replacements[layer] = _PackedConv2d(layer, _ONEDNN_ACTIVATIONS[type(activation)])
                replacements[activation] = nn.Identity()
        elif type(layer) is nn.MaxPool2d and repr(layer) == repr(nn.MaxPool2d(3, stride=2, padding=1)):
            replacements[layer] = _SeparableMaxPool2d()
    return replacements


def _replace_layers(network: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    """Replace each submodule that is a key of `replacements`, in place."""
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if child in replacements:
                setattr(parent, name, replacements[child])
