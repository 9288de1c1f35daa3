"""Build a recipe's network: a torch module from (batch, channels, mels, frames) to logits, (batch, classes).

Attribute names of the modules here are tensor names in saved models. Layers draw their initial weights as they are
constructed, so the order of construction determines the result of a seeded run.
"""

import copy
import os
import threading
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from ._messages import format_suggestion
from ._validation import check_count, check_type
from .backbones import BACKBONES
from .configs import NetworkConfig
from .encoder_finetuning import EncoderTagger
from .presets import get_recipe
from .pretrained_weights import (
    adapt_timm_weights,
    download_weights,
    read_weights_file,
    resolve_hub_architecture,
    transfer_weights,
)
from .probe import ProbeHead, locate_columns
from .recipes import BASE_BACKBONE, Recipe
from .timm_networks import PROBE_INPUT_SIZE, TIMM_ERRORS, create_timm_network, needs_img_size, select_img_size

_ENCODER_BACKBONE_NAME = "encoder"
_DENSE_LAYER_SIZES = (1024, 1024, 512, 512)
# Most labels are negative, so a classifier that starts with low probabilities trains more stably.
_INITIAL_CLASSIFIER_BIAS = -2.0

_DEFAULT_LEARNING_RATE = 6e-3
_BATCH_NORM_FINE_TUNING_LEARNING_RATE = 2e-3
_TRANSFORMER_FINE_TUNING_LEARNING_RATE = 3e-4


class MeanMaxHead(nn.Module):
    """Average over frequency, then classify the mean and the maximum over time, summed or concatenated."""

    def __init__(self, in_channels: int, n_classes: int, dropout: float, concat: bool = False) -> None:
        super().__init__()
        self.concat = concat
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(2 * in_channels if concat else in_channels, n_classes)

    def forward(self, feature_map: Tensor) -> Tensor:
        """Return clip logits, (batch, classes)."""
        sequence = feature_map.mean(dim=2)
        return self._classify(sequence.mean(dim=2), sequence.amax(dim=2))

    def frame_logits(self, feature_map: Tensor) -> Tensor:
        """Classify each frame as if it were a whole clip: (batch, frames, classes)."""
        sequence = feature_map.mean(dim=2).transpose(1, 2)
        return self._classify(sequence, sequence)

    def _classify(self, mean: Tensor, maximum: Tensor) -> Tensor:
        pooled = torch.cat([mean, maximum], dim=-1) if self.concat else mean + maximum
        return self.classifier(self.dropout(pooled))


class AttentionHead(nn.Module):
    """Classify each frame, then pool the frames with per-class attention weights. It needs only clip labels."""

    def __init__(self, in_channels: int, n_classes: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.attention = nn.Linear(in_channels, n_classes)
        self.classifier = nn.Linear(in_channels, n_classes)

    def forward(self, feature_map: Tensor) -> Tensor:
        """Return clip logits, (batch, classes)."""
        sequence = self.dropout(feature_map.mean(dim=2).transpose(1, 2))
        logits = self.classifier(sequence)
        # A frame's logit is part of its weight, so the frames that determine a clip's score also score high.
        weights = (logits + self.attention(sequence).tanh()).softmax(dim=1)
        return (logits * weights).sum(dim=1)

    def frame_logits(self, feature_map: Tensor) -> Tensor:
        """Return the logits before pooling, (batch, frames, classes)."""
        return self.classifier(feature_map.mean(dim=2).transpose(1, 2))


class DenseHead(nn.Module):
    """Gousseau's head: flatten the feature map, then apply dense layers of 1024, 1024, 512 and 512 units."""

    def __init__(self, in_features: int, n_classes: int, dropout: float) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Flatten()]
        for out_features in _DENSE_LAYER_SIZES:
            layers += [nn.Linear(in_features, out_features), nn.ReLU(), nn.Dropout(dropout)]
            in_features = out_features
        self.hidden = nn.Sequential(*layers)
        self.classifier = nn.Linear(in_features, n_classes)

    def forward(self, feature_map: Tensor) -> Tensor:
        """Return clip logits, (batch, classes)."""
        return self.classifier(self.hidden(feature_map))


type Head = MeanMaxHead | AttentionHead | DenseHead


class Tagger(nn.Module):
    """A backbone followed by the head that `config.head` names."""

    def __init__(self, backbone: nn.Module, config: NetworkConfig, n_classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self._is_channels_last = str(getattr(backbone, "output_fmt", "")).endswith("NHWC")

        input_size = _require_input_size(config) if _has_fixed_input_size(config) else PROBE_INPUT_SIZE
        self.eval()  # The probe must not update batch norm statistics.
        with torch.no_grad():
            feature_map = self.forward_features(torch.zeros(1, config.in_channels, *input_size))
        self.head = _create_head(config, feature_map.shape[1:], n_classes)
        nn.init.constant_(self.head.classifier.bias, _INITIAL_CLASSIFIER_BIAS)
        self.train()

    def forward_features(self, features: Tensor) -> Tensor:
        """Return the backbone's feature map, (batch, channels, bands, steps)."""
        feature_map = self.backbone(features)
        if isinstance(feature_map, list):  # timm returns one map for each requested stage.
            feature_map = feature_map[-1]
        if self._is_channels_last:
            feature_map = feature_map.permute(0, 3, 1, 2)
        return feature_map

    def forward(self, features: Tensor) -> Tensor:
        """Return clip logits, (batch, classes)."""
        return self.head(self.forward_features(features))

    def compute_embeddings(self, features: Tensor) -> Tensor:
        """Return the mean of the backbone's feature map, (batch, channels)."""
        return self.forward_features(features).mean(dim=(2, 3))

    def frame_logits(self, features: Tensor) -> Tensor:
        """Return frame logits, (batch, steps, classes). The steps are evenly spaced over the window."""
        if isinstance(self.head, DenseHead):
            raise ValueError("head='dense' has no frame logits. Train with head='meanmax', 'concat' or 'attention'.")
        return self.head.frame_logits(self.forward_features(features))


def create(recipe: str | Recipe, n_classes: int, **overrides: Any) -> nn.Module:
    """Create a recipe's network, for use in your own training loop.

    Parameters
    ----------
    recipe : str or Recipe
        A recipe or the name of one. Its `pretrained` must be True, False or the path of a weights file.
    n_classes : int
        The number of logits that the network returns for each example.
    **overrides
        Recipe keywords that replace the recipe's values.

    Returns
    -------
    torch.nn.Module
        A module in training mode, from (batch, channels, mels, frames) to logits, (batch, n_classes).

    Examples
    --------
    >>> network = create("default", n_classes=10, backbone="test_resnet", pretrained=False)
    >>> network(torch.zeros(2, 1, 64, 100)).shape
    torch.Size([2, 10])
    """
    check_type("n_classes", n_classes, Integral, "an integer")
    check_count("n_classes", n_classes)
    recipe = get_recipe(recipe, **overrides)
    if not recipe.has_mel_features:
        raise ValueError(
            f"create builds networks on log-mel features. For encoder_mode={recipe.encoder_mode!r}, train."
        )
    if not isinstance(recipe.pretrained, bool | str | os.PathLike):
        raise ValueError(
            f"pretrained must be True, False or a weights file, not {type(recipe.pretrained).__name__}. "
            "Only train accepts an Ensemble, as a warm start."
        )
    resolved = resolve_network_settings(recipe)
    network = build_network(resolved, n_classes)
    state = load_pretrained_weights(recipe, resolved)
    if state:
        transfer_weights(network, state, f"pretrained={recipe.pretrained}")
    return network


def resolve_network_settings(recipe: Recipe) -> Recipe:
    """Return the recipe with final network settings, so that `build_network` needs no defaults and no internet."""
    if not recipe.has_mel_features:
        return recipe.replace(backbone=_ENCODER_BACKBONE_NAME, drop_stages=0)
    if recipe.backbone in BACKBONES:
        head = "meanmax" if recipe.head == "linear" else recipe.head  # These have no classifier of their own.
        return recipe.replace(drop_stages=0, head=head)

    name = recipe.backbone_name
    backbone_args = dict(recipe.backbone_args)
    if ":" in name:
        name, hub_args = resolve_hub_architecture(name)
        backbone_args = hub_args | backbone_args
    _check_timm_name(name)
    resolved = recipe.replace(backbone=name, backbone_args=backbone_args, drop_stages=_select_drop_stages(recipe, name))

    if needs_img_size(name):
        config = resolved.network_config
        img_size = list(select_img_size(config, _require_input_size(config)))
        resolved = resolved.replace(backbone_args=backbone_args | {"img_size": img_size})
    if recipe.crop_seconds and _has_fixed_input_size(resolved.network_config):
        raise ValueError(
            f"backbone={name!r} with head={recipe.head!r} takes one input size, which "
            f"crop_seconds={recipe.crop_seconds:g} would change. Leave crop_seconds unset."
        )
    return resolved


def build_network(recipe: Recipe, n_classes: int) -> nn.Module:
    """Build the network of a recipe from `resolve_network_settings`, with random weights."""
    if recipe.frozen_encoders:
        return ProbeHead(n_classes, locate_columns(recipe.frozen_encoders, recipe.window_config.seconds))
    if not recipe.has_mel_features:
        return EncoderTagger(recipe, n_classes, _INITIAL_CLASSIFIER_BIAS)
    config = recipe.network_config
    if config.backbone in BACKBONES:
        backbone = BACKBONES[config.backbone](config.in_channels)
        return Tagger(backbone, config, n_classes)

    if config.head == "linear":
        return create_timm_network(config, n_classes)
    try:
        return Tagger(create_timm_network(config, n_classes), config, n_classes)
    except TIMM_ERRORS as error:
        raise ValueError(
            f"backbone={config.backbone!r} gives no feature map for head={config.head!r} ({error}). "
            "Pass head='linear' for timm's own classifier, or check backbone_args and the window size."
        ) from error


def load_pretrained_weights(recipe: Recipe, resolved: Recipe) -> dict[str, Tensor] | None:
    """Return the weights that `recipe.pretrained` names if it is True or a path, and otherwise None.

    `resolved` is the result of `resolve_network_settings(recipe)`, which no longer has the backbone's hub name.
    """
    if isinstance(recipe.pretrained, str | os.PathLike):
        state = read_weights_file(recipe.pretrained)
        return adapt_timm_weights(state, resolved.backbone_name, recipe.in_channels, resolved.backbone_args)
    if recipe.pretrained is not True or not recipe.has_mel_features:
        return None
    if recipe.backbone in BACKBONES:
        raise ValueError(f"backbone={recipe.backbone!r} has no published weights. Pass pretrained=False.")
    return download_weights(recipe.backbone_name, recipe.in_channels, resolved.backbone_args)


def select_learning_rate(resolved: Recipe | None) -> float:
    """Return the default peak learning rate. Pass None for random initial weights or a custom network.

    Those and the base backbone tolerate a high rate, which would destroy a pretrained transformer's weights.
    """
    if resolved is None or resolved.backbone == BASE_BACKBONE or resolved.backbone in BACKBONES:
        return _DEFAULT_LEARNING_RATE

    if not resolved.has_mel_features:
        return _TRANSFORMER_FINE_TUNING_LEARNING_RATE

    import timm

    with torch.random.fork_rng(devices=[]):
        network = timm.create_model(resolved.backbone_name)
    if any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        return _BATCH_NORM_FINE_TUNING_LEARNING_RATE
    return _TRANSFORMER_FINE_TUNING_LEARNING_RATE


def compute_embeddings(network: Any, features: Tensor) -> Tensor:
    """Return the embeddings of any member's network, (batch, dimensions).

    Those of a custom network without a `compute_embeddings` method are the input of its last dense layer.
    """
    if hasattr(network, "compute_embeddings"):
        return network.compute_embeddings(features)
    if hasattr(network, "forward_head"):  # A timm model with its own classifier.
        return network.forward_head(network.forward_features(features), pre_logits=True)
    dense_layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    inputs_by_thread: dict[int, Tensor] = {}  # The hook also sees the calls of other threads.
    if dense_layers:

        def record_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            inputs_by_thread[threading.get_ident()] = inputs[0]

        with dense_layers[-1].register_forward_pre_hook(record_input):
            network(features)
    embeddings = inputs_by_thread.get(threading.get_ident())
    if embeddings is None:
        raise ValueError(
            f"The custom network {type(network).__name__} does not end in a dense layer, so it has no embeddings. "
            "Give it a method compute_embeddings that maps its input to (batch, dimensions)."
        )
    return embeddings.reshape(len(features), -1, embeddings.shape[-1]).mean(dim=1)


def has_frame_logits(network: nn.Module) -> bool:
    """Return whether `compute_window_and_frame_logits` applies to the network."""
    return hasattr(network.head if isinstance(network, Tagger) else network, "frame_logits")


def compute_window_and_frame_logits(network: Any, features: Tensor) -> Tensor:
    """Return (batch, 1 + steps, classes): the logits of the whole window, and then those of each step.

    A custom network runs twice, because its two outputs come from separate methods.
    """
    if isinstance(network, Tagger):
        features = network.forward_features(features)
        network = network.head
    return torch.cat([network(features)[:, None], network.frame_logits(features)], dim=1)


def copy_to_cpu(network: nn.Module) -> nn.Module:
    """Return a float32 copy on the CPU in eval mode, without a DataParallel or torch.compile wrapper."""
    if isinstance(network, nn.DataParallel):
        network = network.module
    network = getattr(network, "_orig_mod", network)
    return copy.deepcopy(network).cpu().float().eval()


def _create_head(config: NetworkConfig, feature_map_shape: torch.Size, n_classes: int) -> Head:
    """Return the head for feature maps whose shape, without the batch axis, is `feature_map_shape`."""
    if config.head == "dense":
        return DenseHead(feature_map_shape.numel(), n_classes, config.dropout)
    channel_count = feature_map_shape[0]
    if config.head == "attention":
        return AttentionHead(channel_count, n_classes, config.dropout)
    return MeanMaxHead(channel_count, n_classes, config.dropout, concat=config.head == "concat")


def _has_fixed_input_size(config: NetworkConfig) -> bool:
    return config.head == "dense" or "img_size" in config.backbone_args


def _require_input_size(config: NetworkConfig) -> tuple[int, int]:
    """Return the (mels, frames) of a window, or raise ValueError if the recipe leaves them to the training data."""
    if config.input_size is None:
        raise ValueError(
            f"backbone={config.backbone!r} with head={config.head!r} takes one input size, which this recipe fits "
            "to the training data. Pass n_mels=, sample_rate=, hop_length= and window_seconds=."
        )
    return config.input_size


def _check_timm_name(name: str) -> None:
    """Raise ValueError unless timm knows `name`, which is `architecture` or `architecture.weights_tag`."""
    import timm

    architecture = name.split(".")[0]
    if not timm.is_model(architecture):
        suggestion = format_suggestion(architecture, [*timm.list_models(), *BACKBONES])
        raise ValueError(f"backbone={name!r} is not a timm model.{suggestion}")
    try:
        timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        known_names = ", ".join(timm.list_pretrained(f"{architecture}.*"))
        raise ValueError(
            f"backbone={name!r} has a weights tag that timm does not know. Choose from: {known_names}."
        ) from None


def _select_drop_stages(recipe: Recipe, name: str) -> int:
    """Return how many final stages to remove from the timm model `name`."""
    if recipe.drop_stages is None:
        # ResNet-18's last stage holds most of its weights, and on audio it makes the network slower and less accurate.
        is_resnet18 = name.split(".")[0] == "resnet18"
        return 1 if is_resnet18 and recipe.head not in ("linear", "dense") else 0
    if recipe.drop_stages and recipe.head == "linear":
        raise ValueError(
            f"drop_stages={recipe.drop_stages} cannot be used with head='linear': timm's own classifier needs the "
            "whole backbone. Pass drop_stages=0."
        )
    return recipe.drop_stages
