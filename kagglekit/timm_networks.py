"""Build timm's networks for spectrograms, whose sizes are arbitrary and whose edges matter.

A stored member is rebuilt by these rules, so a change to what they build needs a new `backbone_version`.
"""

import math
import threading
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .configs import NetworkConfig
from .pretrained_weights import convert_to_timm_arguments

type Size = tuple[int, int]

# The (mels, frames) of the input that measures a backbone, where any size will work.
PROBE_INPUT_SIZE = (128, 128)
# timm's networks raise any of these for an input size or an argument that they do not support.
TIMM_ERRORS = (RuntimeError, AssertionError, IndexError, TypeError, AttributeError, ValueError, ZeroDivisionError)
# Networks that merge patches or attend within windows need their input to be a multiple of one of these.
_SIZE_MULTIPLES = (1, 8, 16, 32, 64)


@dataclass(frozen=True)
class _SizeRule:
    """The sizes `offset + n * multiple`, for positive `n`, on each axis."""

    multiple: Size = (1, 1)
    offset: Size = (0, 0)

    def round_up(self, size: Size) -> Size:
        """Return the smallest size that follows the rule and is at least `size`."""
        mel_count, frame_count = (
            offset + multiple * max(1, math.ceil((length - offset) / multiple))
            for length, multiple, offset in zip(size, self.multiple, self.offset, strict=True)
        )
        return mel_count, frame_count

    def extend(self, stride: Size) -> "_SizeRule":
        """Return the rule whose multiples `stride` also divides."""
        return replace(self, multiple=(math.lcm(self.multiple[0], stride[0]), math.lcm(self.multiple[1], stride[1])))

    def pad_input(self, network: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """Append zeros after the top band and the last frame. As a forward pre-hook, it changes no tensor's name."""
        (features,) = inputs
        mel_count, frame_count = features.shape[-2:]
        padded_mel_count, padded_frame_count = self.round_up((int(mel_count), int(frame_count)))
        if (padded_mel_count, padded_frame_count) == (mel_count, frame_count):
            return features
        return nn.functional.pad(features, (0, padded_frame_count - frame_count, 0, padded_mel_count - mel_count))


class _ThreadLocalOutputs(threading.local):
    """Replaces the dict in which timm's hooks leave feature maps, where one thread would read another's batch."""

    def __init__(self) -> None:
        self._outputs: defaultdict[torch.device, dict[str, Tensor]] = defaultdict(OrderedDict)

    def __getitem__(self, device: torch.device) -> dict[str, Tensor]:
        return self._outputs[device]

    def __setitem__(self, device: torch.device, outputs: dict[str, Tensor]) -> None:
        self._outputs[device] = outputs

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Make a copy start empty. `threading.local` itself cannot be copied."""
        return type(self), ()


def create_timm_network(config: NetworkConfig, n_classes: int) -> nn.Module:
    """Return timm's classifier if `config.head` is "linear", and otherwise a backbone that returns a feature map."""
    network = _create_unpadded_network(config, n_classes)
    if config.backbone_version == 1:
        return network
    if needs_img_size(config.backbone):
        rule = _SizeRule(multiple=tuple(config.backbone_args["img_size"]))
    else:
        rule = _derive_size_rule(network, config.in_channels)
    if rule != _SizeRule():
        network.register_forward_pre_hook(rule.pad_input)
    return network


def needs_img_size(name: str) -> bool:
    """Return whether the timm model `name` is built for one input size, as vision transformers are."""
    import timm

    pretrained_config = timm.models.get_pretrained_cfg(name)
    return pretrained_config is not None and pretrained_config.fixed_input_size


def select_img_size(config: NetworkConfig, input_size: Size) -> Size:
    """Return the size to which a fixed-size network's input is padded, so that it runs and drops no band or frame.

    If no candidate works, the result is `input_size`, and building the network reports the cause.
    """
    if config.backbone_version == 1:
        return input_size
    with torch.random.fork_rng(devices=[]):
        try:
            stem_rule = _get_stem_rule(_create_unpadded_network(config, n_classes=1))
        except TIMM_ERRORS:
            return input_size
        candidates = [stem_rule.extend((multiple, multiple)).round_up(input_size) for multiple in _SIZE_MULTIPLES]
        for size in dict.fromkeys(candidates):
            if _is_img_size_supported(config, size):
                return size
    return input_size


def _create_unpadded_network(config: NetworkConfig, n_classes: int) -> nn.Module:
    import timm

    arguments = convert_to_timm_arguments(config.backbone_args, config.in_channels)
    if config.head == "linear":
        arguments = {"drop_rate": config.dropout, **arguments, "num_classes": n_classes}
        return timm.create_model(config.backbone, **arguments)

    stage_index = -1 - config.drop_stages
    backbone = timm.create_model(config.backbone, features_only=True, out_indices=(stage_index,), **arguments)
    for value in vars(backbone).values():
        if isinstance(value, timm.models.FeatureHooks):
            value._feature_outputs = _ThreadLocalOutputs()  # type: ignore[assignment]
    if config.backbone_version > 1:
        _remove_unused_blocks(backbone)
    return backbone


def _remove_unused_blocks(backbone: Any) -> None:
    """Remove the blocks after the requested stage of an EfficientNet or a MobileNet, which timm would still run."""
    from timm.models.efficientnet import EfficientNetFeatures
    from timm.models.mobilenetv3 import MobileNetV3Features

    if isinstance(backbone, EfficientNetFeatures | MobileNetV3Features):
        (feature_info,) = backbone.feature_info.get_dicts()
        backbone.blocks = backbone.blocks[: feature_info["stage"]]


def _is_unpadded_downsampling(layer: nn.Module) -> bool:
    """Return whether `layer` is a convolution that ignores whatever does not fill its last stride."""
    # timm's Conv2dSame and its variants pad inside `forward`.
    if not isinstance(layer, nn.Conv2d) or type(layer).__name__.endswith("Same"):
        return False
    return layer.padding == (0, 0) and max(layer.stride) > 1 and max(layer.kernel_size) > 1


def _get_stem_rule(network: nn.Module) -> _SizeRule:
    """Return the input sizes that the network's first convolution covers completely."""
    stem = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    if stem is None or not _is_unpadded_downsampling(stem):
        return _SizeRule()
    mel_stride, frame_stride = stem.stride
    mel_kernel, frame_kernel = stem.kernel_size
    return _SizeRule(multiple=(mel_stride, frame_stride), offset=(mel_kernel - mel_stride, frame_kernel - frame_stride))


def _derive_size_rule(network: nn.Module, in_channels: int) -> _SizeRule:
    """Return the input sizes that the stem and all later patch-merging convolutions, such as ConvNeXt's, cover."""
    rule = _get_stem_rule(network)
    if not any(_is_unpadded_downsampling(layer) and layer.kernel_size == layer.stride for layer in network.modules()):
        return rule
    for conv, (mel_count, frame_count) in _trace_downsampling(network, in_channels, PROBE_INPUT_SIZE):
        if conv.kernel_size == conv.stride:
            mel_stride = conv.stride[0] * round(PROBE_INPUT_SIZE[0] / mel_count)
            frame_stride = conv.stride[1] * round(PROBE_INPUT_SIZE[1] / frame_count)
            rule = rule.extend((mel_stride, frame_stride))
    return rule


def _is_img_size_supported(config: NetworkConfig, size: Size) -> bool:
    """Return whether the network that is built for `size` runs, and its convolutions leave no remainder."""
    sized_config = replace(config, backbone_args={**config.backbone_args, "img_size": size})
    try:
        calls = _trace_downsampling(_create_unpadded_network(sized_config, n_classes=1), config.in_channels, size)
    except TIMM_ERRORS:
        return False
    for conv, input_size in calls:
        for length, kernel_size, stride in zip(input_size, conv.kernel_size, conv.stride, strict=True):
            if (length - kernel_size) % stride:
                return False
    return True


def _trace_downsampling(network: nn.Module, in_channels: int, size: Size) -> list[tuple[nn.Conv2d, Size]]:
    """Run `network` on input of `size`, and return each unpadded, strided convolution with the size of its input."""
    calls: list[tuple[nn.Conv2d, Size]] = []

    def record_call(conv: nn.Conv2d, inputs: tuple[Tensor]) -> None:
        calls.append((conv, (inputs[0].shape[-2], inputs[0].shape[-1])))

    convs = [layer for layer in network.modules() if _is_unpadded_downsampling(layer)]
    hooks = [conv.register_forward_pre_hook(record_call) for conv in convs]
    network.eval()  # The trace must not update batch norm statistics.
    with torch.no_grad():
        network(torch.zeros(1, in_channels, *size))
    network.train()
    for hook in hooks:
        hook.remove()
    return calls
