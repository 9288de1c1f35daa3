"""Load pretrained weights from the Hugging Face hub or a file, and transfer them into a network."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.error import URLError

import safetensors.torch
import torch
from torch import Tensor, nn

from ._concurrency import call_with_deadline
from ._deadline import Deadline
from ._messages import logger
from ._storage import PathLike
from ._validation import resolve_path

_HUB_TIMEOUT_SECONDS = 6
_IMAGE_CHANNEL_COUNT = 3
# The prefixes that DataParallel, torch.compile, timm's feature extractors and training wrappers add to tensor names.
_WRAPPER_PREFIXES = re.compile(r"^((module|model|backbone|encoder|_orig_mod)\.)+")
# timm's feature extractors that use hooks keep the whole model under this name.
_HOOKED_MODEL_PREFIX = "backbone.body."
# The keys under which training checkpoints commonly nest their weights.
_CHECKPOINT_STATE_KEYS = ("state_dict", "model")


def resolve_hub_architecture(name: str) -> tuple[str, dict[str, Any]]:
    """Return the timm architecture and the model arguments of an `hf-hub:` or `local-dir:` name."""
    from timm.models import _hub, parse_model_name

    source, location = parse_model_name(name)
    if source == "local-dir":
        _, architecture, arguments = _hub.load_model_config_from_path(location)
    else:
        _, architecture, arguments = _request_from_hub(name, lambda: _hub.load_model_config_from_hf(location))
    return architecture, dict(arguments or {})


def convert_to_timm_arguments(backbone_args: Mapping[str, Any], in_channels: int) -> dict[str, Any]:
    """Return keywords for `timm.create_model`. A recipe stores `img_size` as a JSON list, and timm needs a tuple."""
    arguments = {**backbone_args, "in_chans": in_channels}
    if "img_size" in arguments:
        arguments["img_size"] = tuple(arguments["img_size"])
    return arguments


def download_weights(name: str, in_channels: int, backbone_args: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return a timm model's published weights without its classifier, from the hub's local cache if possible."""
    config_overlay = {} if ":" in name else _locate_published_weights(name)
    arguments = convert_to_timm_arguments(backbone_args, in_channels) | {"num_classes": 0}
    try:
        return _load_with_timm(name, arguments, config_overlay)
    except URLError as error:  # A few older models have their weights outside the hub.
        raise OSError(
            f"Cannot download the weights of {name} ({error.reason}). With no internet, download them elsewhere and "
            "pass pretrained=<file>, or pass pretrained=False."
        ) from error


def has_reachable_weights(name: str) -> bool:
    """Return whether a timm model's published weights are in the local cache, or the hub answers for them."""
    try:
        _locate_published_weights(name)
    except OSError:
        return False
    return True


def adapt_timm_weights(
    state: Mapping[str, Tensor], name: str, in_channels: int, backbone_args: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Return a weights file's tensors as timm's loader converts them, which is what `download_weights` returns.

    The loader resizes position tensors and renames the tensors of older layouts. If it rejects `state`, or `name` is
    not a timm model, the tensors are unchanged, and `transfer_weights` reports those that do not fit.
    """
    import timm

    if not timm.is_model(name):
        return dict(state)
    arguments = convert_to_timm_arguments(backbone_args, in_channels) | {"num_classes": 0}
    for load_state in (_load_complete_state, _load_partial_state):
        with suppress(Exception), torch.random.fork_rng(devices=[]):  # Each family's conversion fails in its own way.
            return {**state, **load_state(name, arguments, state)}
    return dict(state)


def require_weights_file(path: PathLike) -> Path:
    """Return `path` with `~` expanded, or raise FileNotFoundError if it is not a file."""
    resolved_path = resolve_path("pretrained", path)
    if not resolved_path.is_file():
        raise FileNotFoundError(f"pretrained={str(path)!r} is not a file. Pass True, False, a weights file or a model.")
    return resolved_path


def read_weights_file(path: PathLike) -> dict[str, Tensor]:
    """Return the tensors in a safetensors file or a torch checkpoint, without running any code from the file."""
    path = require_weights_file(path)
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return _extract_state(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        raise ValueError(f"pretrained={str(path)!r} is not a safetensors file or a torch state dict.") from error


def transfer_weights(network: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    """Call `copy_matching_weights`, and log a warning that lists the backbone's tensors that were not loaded."""
    unloaded_names = copy_matching_weights(network, state, source)
    backbone_names = [name for name in unloaded_names if not name.startswith(_list_head_prefixes(network))]
    if backbone_names:
        logger.warning(
            f"{source} has no tensor of the same name and shape for {len(backbone_names)} of the network's tensors, "
            f"which keep their initial values: {', '.join(backbone_names)}."
        )


def copy_matching_weights(network: nn.Module, state: Mapping[str, Tensor], source: str) -> list[str]:
    """Copy into `network` each tensor of `state` that matches by name and shape, and return the other names.

    Raises ValueError, with `source` as the description of `state`, unless over half of the network's tensors match.
    """
    source_tensors = {_normalize_tensor_name(name): tensor for name, tensor in state.items()}
    target_tensors = {name: tensor for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
    matched_tensors = {}
    for name, target_tensor in target_tensors.items():
        source_tensor = source_tensors.get(_normalize_tensor_name(name))
        if source_tensor is None:
            source_tensor = source_tensors.get(_normalize_tensor_name(name.removeprefix(_HOOKED_MODEL_PREFIX)))
        if source_tensor is None:
            continue
        source_tensor = _adapt_input_channels(source_tensor, target_tensor.shape)
        if source_tensor.shape == target_tensor.shape:
            matched_tensors[name] = source_tensor

    if len(matched_tensors) <= len(target_tensors) / 2:
        raise ValueError(
            f"{source} matches only {len(matched_tensors)} of the network's {len(target_tensors)} tensors. "
            "Pass the backbone that these weights belong to."
        )
    network.load_state_dict(matched_tensors, strict=False)
    return [name for name in target_tensors if name not in matched_tensors]


def remap_class_rows(
    state: Mapping[str, Tensor],
    old_classes: Sequence[str],
    new_classes: Sequence[str],
    network: nn.Module,
    wider_network: nn.Module,
) -> dict[str, Tensor]:
    """Return `state` with the rows of its per-class tensors reordered from `old_classes` to `new_classes`.

    A class that is not in `old_classes` gets its initial row from `network`. `wider_network` is the same network
    built for one more class, which identifies the per-class tensors: they are those whose shapes differ.
    """
    old_row_by_class = {name: row for row, name in enumerate(old_classes)}
    new_rows = [row for row, name in enumerate(new_classes) if name in old_row_by_class]
    old_rows = [old_row_by_class[new_classes[row]] for row in new_rows]

    wider_state = wider_network.state_dict()
    remapped_state = dict(state)
    for name, initial_tensor in network.state_dict().items():
        if name not in state or initial_tensor.shape == wider_state[name].shape:
            continue
        remapped_state[name] = initial_tensor.clone()
        has_one_row_per_class = state[name].shape == (len(old_classes), *initial_tensor.shape[1:])
        if has_one_row_per_class:
            remapped_state[name][new_rows] = state[name][old_rows]
    return remapped_state


def _request_from_hub[Result](name: str, request: Callable[[], Result]) -> Result:
    """Make a small request with a timeout. When offline, the hub's client would otherwise retry for a minute."""
    try:
        return call_with_deadline(Deadline.after(_HUB_TIMEOUT_SECONDS), request)
    except Exception as error:
        raise OSError(
            f"Cannot fetch {name} from the Hugging Face hub ({type(error).__name__}). With no internet, download its "
            "model.safetensors elsewhere and pass pretrained=<file>, or pass pretrained=False."
        ) from error


def _locate_published_weights(name: str) -> dict[str, Any]:
    """Return a `pretrained_cfg_overlay` that points timm at cached weights, or check that the hub is reachable."""
    import huggingface_hub
    import timm

    config = timm.models.get_pretrained_cfg(name)
    if config is None or not config.has_weights:
        raise ValueError(f"timm has no published weights for {name!r}. Pass pretrained=False or pretrained=<file>.")
    if not config.hf_hub_id:
        return {}
    cached_path = huggingface_hub.try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
    if isinstance(cached_path, str):
        return {"file": cached_path, "custom_load": False}
    config_url = huggingface_hub.hf_hub_url(config.hf_hub_id, "config.json")
    _request_from_hub(name, lambda: huggingface_hub.get_hf_file_metadata(config_url))
    return {}


def _load_with_timm(name: str, arguments: Mapping[str, Any], config_overlay: dict[str, Any]) -> dict[str, Tensor]:
    """Return the state of a timm model after timm has loaded it from the source in `config_overlay`."""
    import timm

    network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=config_overlay, **arguments)
    return dict(network.state_dict())


def _load_complete_state(name: str, arguments: Mapping[str, Any], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that timm loads from `state`, in any layout that the model's family can convert."""
    import timm

    unwrapped_state = {_WRAPPER_PREFIXES.sub("", tensor_name): tensor for tensor_name, tensor in state.items()}
    random_state = torch.get_rng_state()
    loaded_state = _load_with_timm(name, arguments, {"state_dict": dict(unwrapped_state), "custom_load": False})
    other_names = loaded_state.keys() - unwrapped_state.keys()
    if other_names:
        # These were either renamed or left as initialised: some families accept a state with missing tensors.
        torch.set_rng_state(random_state)
        initial_state = timm.create_model(name, **arguments).state_dict()
        for tensor_name in other_names:
            if torch.equal(loaded_state[tensor_name], initial_state[tensor_name]):
                del loaded_state[tensor_name]
    return loaded_state


def _load_partial_state(name: str, arguments: Mapping[str, Any], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that timm loads from a `state` with missing, extra or flattened names, which it rejects."""
    import timm

    source_tensors = {_normalize_tensor_name(tensor_name): tensor for tensor_name, tensor in state.items()}
    # The loader expects the channel count of the published weights.
    template = timm.create_model(name, **{**arguments, "in_chans": _IMAGE_CHANNEL_COUNT})
    complete_state = {}
    for tensor_name, template_tensor in template.state_dict().items():
        source_tensor = source_tensors.get(_normalize_tensor_name(tensor_name))
        if source_tensor is not None:
            complete_state[tensor_name] = _adapt_input_channels(source_tensor, template_tensor.shape)
        elif template_tensor.is_floating_point():
            # NaN survives any conversion, so it marks the tensors to leave out afterwards.
            complete_state[tensor_name] = torch.full_like(template_tensor, math.nan)
        else:
            complete_state[tensor_name] = template_tensor
    loaded_state = _load_with_timm(name, arguments, {"state_dict": complete_state, "custom_load": False})
    return {tensor_name: tensor for tensor_name, tensor in loaded_state.items() if not tensor.isnan().any()}


def _extract_state(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of a state dict, or of the one that a training checkpoint contains."""
    state = checkpoint
    for key in _CHECKPOINT_STATE_KEYS:
        if isinstance(checkpoint.get(key), dict):
            state = checkpoint[key]
            break
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _list_head_prefixes(network: nn.Module) -> tuple[str, ...]:
    """Return the name prefixes of the tensors that depend on the classes, and so are expected to be new."""
    classifier_names = getattr(network, "pretrained_cfg", {}).get("classifier") or "head"
    if isinstance(classifier_names, str):
        classifier_names = [classifier_names]
    return tuple(f"{name}." for name in classifier_names)


def _normalize_tensor_name(name: str) -> str:
    """Remove wrapper prefixes, and replace dots with underscores as timm's feature extractors do."""
    return _WRAPPER_PREFIXES.sub("", name).replace(".", "_")


def _adapt_input_channels(weight: Tensor, target_shape: torch.Size) -> Tensor:
    """Convert a convolution weight between 1 and 3 input channels. Any other tensor is returned unchanged.

    timm's `adapt_input_conv` cannot replace this: in the older releases that we support, it needs a 3-channel source.
    """
    if weight.ndim != 4 or len(target_shape) != 4:
        return weight
    channel_count = target_shape[1]
    if {weight.shape[1], channel_count} != {1, 3}:
        return weight
    return weight.sum(dim=1, keepdim=True).expand(-1, channel_count, -1, -1) / channel_count
