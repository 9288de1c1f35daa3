"""Save and load the networks of an ensemble's members, and `adopt` networks that were trained elsewhere.

A member is one safetensors file with the weights (`network.*`), the mel filter bank (`mel_bank`) and, if they are
known, the fingerprints of the audio files whose labels it was trained on (`seen`). A custom network's code is
not saved, so its member also has the logits that it computed on fixed input (`reference.*`).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._process_state import fork_random_state, preserve_random_state
from ._storage import PathLike, create_directory_atomically, write_file
from ._validation import check_type, resolve_path
from .dataset import check_target_size
from .devices import CPU
from .encoder_features import create_encoder_extractor
from .encoder_runtimes import ResolvedEncoder
from .ensemble import Ensemble, Member, NetworkFactory, open_model, save_ensemble
from .features import DeviceWaveformExtractor, FeatureExtractor, compute_mel_bank, create_feature_extractor
from .models import AttentionHead, DenseHead, MeanMaxHead, build_network, copy_to_cpu, resolve_network_settings
from .presets import get_recipe
from .recipes import Recipe, get_callable_name
from .serializers import compute_digest

type StateDict = Mapping[str, Tensor]

_WEIGHTS_PREFIX = "network"
_REFERENCE_PREFIX = "reference"
# Tolerances are fractions of a window's largest logit. float32 kernels differ by about 1e-5 between CPUs and releases.
_FLOAT32_TOLERANCE = 1e-3
_REDUCED_PRECISION_TOLERANCE = 5e-2
# Stored fingerprints of custom networks that contain one of our heads were computed with these class names.
_STORED_LAYER_NAMES: dict[type, str] = {MeanMaxHead: "MeanMax", AttentionHead: "Attention", DenseHead: "Dense"}
_RANDOM_INITIALIZERS = (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_, Tensor.uniform_, Tensor.normal_)


def adopt(
    modules: nn.Module | Sequence[nn.Module],
    recipe: str | Recipe,
    classes: Sequence[str],
    *,
    out: PathLike,
    network: NetworkFactory | None = None,
    **overrides: Any,
) -> Ensemble:
    """Save networks that you trained yourself as a model directory, with equal weights.

    Parameters
    ----------
    modules : torch.nn.Module or list of them
        Networks from (batch, channels, mels, frames) to logits. They are copied, and not modified.
    recipe : str or Recipe
        The recipe, or the name of one, that describes the features and windows that the modules were trained on.
    classes : list of str
        The class names, in the order of the logits.
    out : str or path
        The directory to create. It must be absent or empty.
    network : callable, optional
        A factory that builds the modules' architecture from the number of classes. A module that the recipe does not
        build is saved under the name of this factory, or else of its own class. `load` then needs it in `networks`.
    **overrides
        Recipe keywords that replace the recipe's values.

    Returns
    -------
    Ensemble
        A model with one member for each module. Its `score` is None.

    Examples
    --------
    >>> import tempfile
    >>> import kagglekit as kk
    >>> recipe = kk.get_recipe("plain", backbone="test_resnet", pretrained=False)
    >>> module = kk.models.create(recipe, n_classes=2)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     kk.adopt(module, recipe, ["dog", "owl"], out=directory).classes
    ['dog', 'owl']
    """
    modules = _list_modules(modules)
    class_names = list_class_names(classes)
    output_directory = resolve_path("out", out)
    if network is not None and not callable(network):
        raise TypeError(f"network must be a callable that builds a torch module, not {type(network).__name__}.")
    recipe = resolve_network_settings(get_recipe(recipe, **overrides))
    if not recipe.has_mel_features:
        raise ValueError(f"adopt takes networks on log-mel features, not encoder_mode={recipe.encoder_mode!r}.")
    if recipe.embedding_teacher:
        raise ValueError("embedding_teacher= applies only to training, so adopt does not take it.")
    class_count = len(class_names)

    members: list[Member] = []
    factories: dict[str, NetworkFactory] = {}
    with create_directory_atomically(output_directory) as staging_directory, fork_random_state(CPU):
        for index, module in enumerate(modules):
            module_copy = copy_to_cpu(module)
            check_network(module_copy, recipe, class_count)

            factory_name = None
            if network is not None or not _is_same_architecture(
                build_network(recipe, class_count), module_copy, recipe
            ):
                factory_name = get_callable_name(network or type(module))
                factory = factories.setdefault(factory_name, network or _create_copy_factory(module_copy))
                # A factory may return one of the caller's modules, and the comparison overwrites its weights.
                rebuilt_network = copy_to_cpu(create_network(recipe, class_count, factory))
                if not _is_same_architecture(rebuilt_network, module_copy, recipe):
                    raise ValueError(
                        f"modules[{index}] is not the network that {factory_name} builds. "
                        "Adopt it separately, with its own factory as network=."
                    )

            member = Member(
                file=f"member-{index}.safetensors",
                recipe=recipe,
                classes=class_names,
                run=compute_digest(str(out), class_names),
                network=factory_name,
                layers=fingerprint_layers(module_copy) if factory_name else None,
            )
            write_member(
                staging_directory / member.file,
                module_copy.state_dict(),
                recipe,
                seen=None,
                custom_network=module_copy if factory_name else None,
            )
            members.append(member)
        _save_with_equal_weights(staging_directory, members)
    return open_model(output_directory, factories)


def add_prefix(prefix: str, state: StateDict) -> dict[str, Tensor]:
    """Return `state` with `prefix` and a dot before each name."""
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def select_prefix(prefix: str, state: StateDict) -> dict[str, Tensor]:
    """Return the tensors that `add_prefix` gave this prefix, under their original names."""
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in state.items() if name.startswith(start)}


def copy_state_to_cpu(state: StateDict) -> dict[str, Tensor]:
    """Return contiguous copies on the CPU. safetensors rejects tensors that are strided or share memory."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in state.items()
    }


def write_tensors(path: Path, state: StateDict) -> None:
    """Write a safetensors file atomically."""
    write_file(path, safetensors.torch.save(copy_state_to_cpu(state)))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file that an unfinished run wrote, such as a checkpoint."""
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Delete only that file, and it will be recomputed.") from None


def write_member(
    path: Path,
    state: StateDict,
    recipe: Recipe,
    seen: np.ndarray | None,
    seen_arrays: Mapping[str, np.ndarray] | None = None,
    *,
    custom_network: nn.Module | None = None,
) -> None:
    """Write a member's file. `seen` holds the fingerprints of its training files, or is None if they are unknown.

    `seen_arrays` describe the same clips by content and by group, and are stored under their own names.
    `custom_network` is a spare instance of the user's network, if the member has one. `state` is loaded into it.
    """
    tensors = add_prefix(_WEIGHTS_PREFIX, state)
    if recipe.has_mel_features:
        tensors["mel_bank"] = torch.from_numpy(compute_mel_bank(recipe))
    if seen is not None:
        tensors["seen"] = torch.from_numpy(seen)
    for name, array in (seen_arrays or {}).items():
        tensors[name] = torch.from_numpy(array)
    if custom_network is not None:
        custom_network.load_state_dict(state)
        tensors |= add_prefix(_REFERENCE_PREFIX, _create_reference(custom_network.cpu().eval(), recipe))
    write_tensors(path, tensors)


def read_member(model: Ensemble, member: Member) -> dict[str, Tensor]:
    """Return all tensors in a member's file, after verifying its checksum."""
    return safetensors.torch.load(model.read_file(member.file))


def read_member_array(model: Ensemble, member: Member, name: str) -> np.ndarray | None:
    """Return an array such as `mel_bank` or `seen`, or None if the member lacks it, without reading the weights."""
    return model.read_array(member.file, name)


def create_recipe_extractor(
    recipe: Recipe, encoders: Sequence[ResolvedEncoder], mel_bank: np.ndarray | None = None
) -> FeatureExtractor:
    """Return the extractor of any fitted recipe. `encoders` are its frozen encoders, if it has any."""
    if recipe.frozen_encoders:
        return create_encoder_extractor(encoders, recipe.window_config.seconds)
    if not recipe.has_mel_features:  # A fine-tuned encoder's front end is its first layer.
        return DeviceWaveformExtractor(recipe.encoder_configs[0].sample_rate)
    return create_feature_extractor(recipe, mel_bank)


def load_feature_extractor(model: Ensemble, member: Member) -> FeatureExtractor:
    """Return the extractor that a member was trained with."""
    encoders = [
        ResolvedEncoder(config, partial(model.read_file, config.file_name)) for config in member.recipe.frozen_encoders
    ]
    return create_recipe_extractor(member.recipe, encoders, read_member_array(model, member, "mel_bank"))


def create_network(recipe: Recipe, n_classes: int, factory: NetworkFactory | None) -> nn.Module:
    """Return an untrained network from the user's `factory`, or from the recipe if `factory` is None."""
    if factory is None:
        return build_network(recipe, n_classes)
    network = factory(n_classes)
    if not isinstance(network, nn.Module):
        call = f"{get_callable_name(factory)}({n_classes})"
        raise TypeError(f"The network factory {call} must return a torch module, not {type(network).__name__}.")
    return network


class _SkipInitialization(TorchFunctionMode):
    """Makes this thread build a network cheaply, for weights that are loaded next.

    Parameters are filled with zeros instead of random numbers, and the forward passes that only measure the feature
    map compute no convolution. The meta device would also lose the buffers that a state dict omits.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_INITIALIZERS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                return nn.init.zeros_(tensor)
        if func is torch.conv2d and len(args) > 1 and isinstance(args[1], nn.Parameter) and args[0].ndim == 4:
            inputs, *other_arguments = args
            empty_output = func(inputs[:0], *other_arguments, **kwargs)
            return empty_output.new_zeros(len(inputs), *empty_output.shape[1:])
        return func(*args, **kwargs)


def load_network(model: Ensemble, member: Member) -> nn.Module:
    """Return a member's trained network on the CPU, in eval mode.

    Raises ValueError if a custom network does not fit the weights, or computes other logits than when it was saved.
    """
    factory = model.get_factory(member)
    tensors = read_member(model, member)
    # No lock is held, because a factory that never returns would block every other member.
    # A user's factory runs as it is, because it may derive unsaved state from its initial weights.
    with preserve_random_state(CPU), nullcontext() if factory else _SkipInitialization():
        network = create_network(member.recipe, len(member.classes), factory)
    try:
        network.load_state_dict(select_prefix(_WEIGHTS_PREFIX, tensors))
    except RuntimeError as error:
        network_name = member.network or member.recipe.network_name
        raise ValueError(f"{model.path / member.file} does not fit the network {network_name!r}: {error}") from None
    network.cpu().eval()

    reference = select_prefix(_REFERENCE_PREFIX, tensors)
    if reference and not _matches_reference(network, member.recipe, reference):
        raise ValueError(
            f"The network {member.network!r} in networks= computes other logits than it did when "
            f"{model.path / member.file} was saved, so its code has changed. Pass the original code, or train again."
        )
    return network


def verify_custom_network(model: Ensemble, member: Member) -> None:
    """Raise the ValueError of `load_network`, if the member has a custom network and its factory was provided."""
    if member.network in model.networks:
        load_network(model, member)


def fingerprint_layers(network: nn.Module) -> str:
    """Return a digest of the types and settings of a network's layers. Manifests store it, so it must not change."""
    _, *layers = network.modules()  # The first module is the network itself.
    descriptions = []
    for layer in layers:
        type_name = _STORED_LAYER_NAMES.get(type(layer), type(layer).__name__)
        descriptions.append((type_name, layer.extra_repr()))
    return compute_digest(descriptions)


def check_network(network: nn.Module, recipe: Recipe, n_classes: int) -> None:
    """Raise ValueError unless `network` maps the recipe's windows to one logit per class. Leaves it in eval mode."""
    batch_size = 2
    input_shape = _get_input_shape(recipe, batch_size)
    first_parameter = next(network.parameters(), None)
    device = CPU if first_parameter is None else first_parameter.device
    network.eval()
    try:
        with torch.no_grad():
            logits = network(torch.zeros(input_shape, device=device))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"The network fails on input of shape {input_shape}: (batch, channels, mels, frames). {error}"
        ) from error

    expected_shape = (batch_size, n_classes)
    if getattr(logits, "shape", None) != expected_shape:
        actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(
            f"The network must return logits for {n_classes} classes, shape {expected_shape}, not {actual}."
        )


def _get_input_shape(recipe: Recipe, batch_size: int) -> tuple[int, int, int, int]:
    return batch_size, *recipe.input_shape


def _create_reference_windows(recipe: Recipe) -> Tensor:
    """Return the input of the stored reference logits, which must never change.

    Bands and frames get levels of their own, because every kind of pooling gives similar results on white noise.
    """
    _, channel_count, mel_count, frame_count = _get_input_shape(recipe, batch_size=1)
    generator = np.random.RandomState(0)  # Unlike those of torch and `default_rng`, its stream is frozen.
    noise = generator.standard_normal((3, channel_count, mel_count, frame_count))
    band_levels = generator.standard_normal((3, 1, mel_count, 1))
    frame_levels = generator.standard_normal((3, 1, 1, frame_count))
    first, second, third = noise + band_levels + frame_levels
    # The windows are standardised, wider than that, and non-negative, which covers the usual normalisations.
    return torch.tensor(np.stack([first / 2, second * 2, np.abs(third) / 4]), dtype=torch.float32)


def _compute_reference_logits(network: nn.Module, recipe: Recipe) -> Tensor:
    """Run `network` on the reference windows. This is always on the CPU, so a GPU's rounding never matters."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return network(_create_reference_windows(recipe)).float()


def _get_reference_tolerance() -> float:
    """Return the tolerance for this process, in which `torch.set_float32_matmul_precision` may have enabled bf16."""
    backend = torch.backends.mkldnn
    precisions = {backend.matmul.fp32_precision, backend.conv.fp32_precision}  # type: ignore[attr-defined]
    return _FLOAT32_TOLERANCE if precisions <= {"none", "ieee"} else _REDUCED_PRECISION_TOLERANCE


def _create_reference(network: nn.Module, recipe: Recipe) -> dict[str, Tensor]:
    """Return the tensors for `_matches_reference`, or none if the network has no reproducible output on the CPU."""
    try:
        logits = _compute_reference_logits(network, recipe)
    except RuntimeError:  # The network needs a GPU. That must not discard a finished fold.
        return {}
    reference = {"logits": logits, "tolerance": torch.tensor(_get_reference_tolerance())}
    is_deterministic = _matches_reference(network, recipe, reference)
    return reference if is_deterministic else {}


def _matches_reference(network: nn.Module, recipe: Recipe, reference: StateDict) -> bool:
    """Return whether `network` computes the logits that `_create_reference` stored."""
    expected = reference["logits"]
    actual = _compute_reference_logits(network, recipe)
    if actual.shape != expected.shape:
        return False
    tolerance = max(reference["tolerance"].item(), _get_reference_tolerance())
    scale = expected.nan_to_num(0, 0, 0).abs().amax(dim=1, keepdim=True).clamp(min=1)
    return torch.allclose(actual / scale, expected / scale, rtol=0, atol=tolerance, equal_nan=True)


def _list_modules(modules: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    """Return the `modules` argument of `adopt` as a non-empty list, or raise TypeError."""
    check_type("modules", modules, nn.Module | Sequence, "a torch module or a list of them")
    if not isinstance(modules, Sequence | nn.ModuleList):
        return [modules]
    if len(modules) == 0:
        raise TypeError(f"modules must be a torch module or a list of them, not an empty {type(modules).__name__}.")
    for index, module in enumerate(modules):
        check_type(f"modules[{index}]", module, nn.Module, "a torch module")
    return list(modules)


def list_class_names(classes: Sequence[str]) -> list[str]:
    """Return the `classes` argument of `adopt` as a validated list of strings."""
    if isinstance(classes, str):
        raise TypeError(f"classes must be a list of class names, not str ({classes!r}).")
    check_type("classes", classes, Iterable, "a list of class names")
    class_names = [str(name) for name in classes]
    check_target_size(1, class_names, "classes")
    return class_names


def _create_copy_factory(module: nn.Module) -> NetworkFactory:
    """Return a factory that returns copies of `module`, for a class whose constructor arguments are unknown."""
    return lambda n_classes: copy_to_cpu(module)


def _is_same_architecture(candidate: nn.Module, module: nn.Module, recipe: Recipe) -> bool:
    """Load the weights of `module` into `candidate`, and return whether both then compute the same logits.

    Comparing tensor names and shapes is not enough, because a different stride or activation changes neither.
    """
    try:
        candidate.load_state_dict(module.state_dict())
    except RuntimeError:
        return False
    candidate.eval()
    features = torch.randn(_get_input_shape(recipe, batch_size=1), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return torch.allclose(candidate(features), module(features), rtol=1e-3, atol=1e-4)


def _save_with_equal_weights(directory: Path, members: list[Member]) -> None:
    """Write the manifest for members that share their recipe and classes, and whose training labels are unknown."""
    classes = members[0].classes
    model = Ensemble(
        path=directory,
        classes=classes,
        members=members,
        weights=np.ones((len(members), len(classes))),
        priors=np.full(len(classes), 1 / max(2, len(classes))),
        metric=members[0].recipe.metric,
    )
    save_ensemble(model)
