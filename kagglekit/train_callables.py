"""Identify a user's loss, augmentation and network by their output on fixed, seeded input.

A signature survives what leaves behaviour alone, such as a new docstring or another Python version. It changes with
whatever alters behaviour, even a constant in another module. Signatures are JSON values in a run's identity.
"""

import ast
import copy
import inspect
import pickle
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from joblib import wrap_non_picklable_objects
from torch import Tensor

from ._process_state import fork_random_state, seed_generators
from .devices import CPU, list_available_devices
from .recipes import Recipe
from .serializers import compute_digest

type UserCallable = Callable[..., Any]

_PROJECTION_COUNT = 8
_RELATIVE_TOLERANCE = 5e-4  # Covers float32 differences between CPUs and torch versions.
_SEED_COUNT = 16  # Enough to reach most random branches of an augmentation.
_MAX_BATCH_SIZE = 32
_PARAMETER_NOISE = 0.1


@dataclass(frozen=True)
class _CallableRunner:
    """Calls a user's callable on seeded input of the shapes that training uses, and yields the outputs."""

    recipe: Recipe
    class_count: int
    device: torch.device

    @property
    def batch_size(self) -> int:
        return min(self.recipe.schedule_config.batch_size, _MAX_BATCH_SIZE)

    def _convert(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def _create_labels(self, rng: np.random.RandomState) -> tuple[Tensor, Tensor]:
        """Return hard and soft targets, and a mask with some zeros."""
        shape = (self.batch_size, self.class_count)
        targets = rng.choice([0.0, 0.3, 0.8, 1.0], shape, p=[0.6, 0.05, 0.05, 0.3])
        return self._convert(targets), self._convert(rng.random_sample(shape) > 0.1)

    def _create_windows(self, rng: np.random.RandomState, count: int) -> Tensor:
        recipe = self.recipe
        shape = (count, *recipe.input_shape[:2], recipe.window_config.crop_frames)
        return self._convert(rng.standard_normal(shape))

    def run_loss(self, loss: UserCallable, rng: np.random.RandomState) -> Iterator[Tensor]:
        for seed in range(_SEED_COUNT):
            seed_generators(seed, self.device)
            logits = self._convert(3 * rng.standard_normal((self.batch_size, self.class_count))).requires_grad_()
            value = loss(logits.clone(), *self._create_labels(rng))
            yield value
            yield torch.autograd.grad(value, logits)[0]

    def run_augment(self, augment: UserCallable, rng: np.random.RandomState) -> Iterator[Tensor]:
        windows = self._create_windows(rng, self.batch_size)
        for seed in range(_SEED_COUNT):
            seed_generators(seed, self.device)
            yield from augment(windows.clone(), *self._create_labels(rng))

    def run_waveform_augment(self, transform: UserCallable, rng: np.random.RandomState) -> Iterator[Tensor]:
        sample_rate = self.recipe.feature_config.sample_rate
        sample_count = round(self.recipe.window_config.seconds * sample_rate)
        samples = (0.1 * rng.standard_normal(sample_count)).astype("float32")
        for seed in range(_SEED_COUNT):
            seed_generators(seed, CPU)
            yield torch.tensor(np.array(transform(samples.copy(), sample_rate)))

    def run_network(self, factory: UserCallable, rng: np.random.RandomState) -> Iterator[Tensor]:
        seed_generators(0, self.device)
        network = copy.deepcopy(factory(self.class_count)).to(self.device)  # The factory may return a shared module.
        windows = self._create_windows(rng, 2)
        with torch.no_grad():
            parameters = list(network.parameters())
            yield torch.stack([parameter.abs().mean() for parameter in parameters])
            yield torch.tensor([parameter.requires_grad for parameter in parameters])
            for parameter in parameters:  # A layer that is initialised to zero would hide the layers before it.
                fan_in = max(1, parameter[0].numel()) if parameter.ndim else 1
                parameter += torch.randn_like(parameter) * _PARAMETER_NOISE / fan_in**0.5
            yield network.eval()(windows)
            yield network.train()(windows)

    def run_extra_teacher(self, function: UserCallable, rng: np.random.RandomState) -> Iterator[Tensor]:
        sample_count = round((self.recipe.window_seconds or 0) * (self.recipe.sample_rate or 0))
        waveforms = rng.standard_normal((2, sample_count)) * [[0.01], [0.1]]
        yield torch.as_tensor(function(waveforms.astype("float32")))


_RUNNER_METHODS = {
    "loss": _CallableRunner.run_loss,
    "augment": _CallableRunner.run_augment,
    "waveform_augment": _CallableRunner.run_waveform_augment,
    "network": _CallableRunner.run_network,
    "extra_teacher": _CallableRunner.run_extra_teacher,
}
# Outputs are compared in this many interleaved groups, so that a large output cannot hide a change in a small one.
_OUTPUT_GROUP_COUNTS = {"loss": 2, "augment": 3, "waveform_augment": 1, "network": 4, "extra_teacher": 1}


def _project(outputs: list[Tensor]) -> list[float]:
    """Reduce tensors to a few signed sums, whose distances approximate the distances between the tensors."""
    values = np.nan_to_num(torch.cat([output.detach().cpu().double().flatten() for output in outputs]).numpy())
    rng = np.random.RandomState(0)  # Unlike `default_rng`, its stream is fixed across NumPy versions.
    signed_values = values * rng.choice([-1.0, 1.0], len(values))
    sums = np.bincount(np.arange(len(values)) % _PROJECTION_COUNT, signed_values, _PROJECTION_COUNT)
    return [float(f"{value:.7g}") for value in sums]


def _compute_outputs(
    keyword: str, function: UserCallable, recipe: Recipe, class_count: int
) -> list[list[float]] | None:
    """Return the projected outputs of `function`, or None if it fails on the probe's input."""
    # The callable may hold tensors on a GPU, and then cannot run on the CPU.
    for device in dict.fromkeys([CPU, list_available_devices()[0]]):
        runner = _CallableRunner(recipe, class_count, device)
        # If the callable is at fault, training raises the same error with the real input.
        with suppress(Exception), fork_random_state(device), torch.enable_grad():
            outputs = list(_RUNNER_METHODS[keyword](runner, function, np.random.RandomState(0)))
            group_count = _OUTPUT_GROUP_COUNTS[keyword]
            return [_project(outputs[group::group_count]) for group in range(group_count)]
    return None


def _copy_callable(function: UserCallable) -> UserCallable:
    """Return a copy with its own closure and attributes, so that probing does not advance a counter in the original."""
    try:
        return pickle.loads(pickle.dumps(wrap_non_picklable_objects([function], keep_wrapper=False)))[0]
    except Exception:  # It holds something that cannot be copied, such as an open file.
        return function


def _find_implementation(function: UserCallable) -> UserCallable:
    """Return the function or class whose source defines what `function` does."""
    if isinstance(function, partial):
        return _find_implementation(function.func)
    if inspect.isroutine(function) or inspect.isclass(function):
        return function
    return type(function).forward if isinstance(function, torch.nn.Module) else type(function).__call__


def _read_source(function: UserCallable) -> str | None:
    """Return the source without comments and docstrings, or None if it is not available."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(_find_implementation(function))))
    except (OSError, TypeError, SyntaxError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)


def _collect_numbers(function: UserCallable) -> dict[str, str]:
    """Return the numbers that `function` can read: its arguments, attributes, variables and their attributes."""
    values: dict[str, object] = {}
    if isinstance(function, partial):
        values |= {str(index): value for index, value in enumerate(function.args)} | function.keywords
        function = function.func
    values |= {f"self.{name}": value for name, value in getattr(function, "__dict__", {}).items()}
    implementation = _find_implementation(function)
    if inspect.isfunction(implementation):
        variables = inspect.getclosurevars(implementation)
        for name, value in {**variables.globals, **variables.nonlocals}.items():
            values[name] = value
            attributes = getattr(value, "__dict__", {})
            values |= {
                f"{name}.{key}": attributes[key] for key in implementation.__code__.co_names if key in attributes
            }
    return {name: repr(value) for name, value in values.items() if isinstance(value, int | float)}


def compute_signature(keyword: str, function: UserCallable, recipe: Recipe, class_count: int) -> dict[str, Any]:
    """Return the signature of the callable that was passed as `keyword`, for a fitted recipe.

    A callable with state of its own, such as a step counter or a private generator, is not repeatable. Its source and
    its constant settings identify it instead.
    """
    probed_copy = _copy_callable(function)
    initial_numbers = _collect_numbers(probed_copy)
    outputs = _compute_outputs(keyword, probed_copy, recipe, class_count)
    is_repeatable = _are_outputs_close(outputs, _compute_outputs(keyword, probed_copy, recipe, class_count))
    constants = sorted(initial_numbers.items() & _collect_numbers(probed_copy).items())  # This leaves out counters.
    return {
        "outputs": outputs,
        "repeatable": is_repeatable,
        "source": compute_digest(_read_source(function), constants),
    }


def _are_outputs_close(first: list[list[float]] | None, second: list[list[float]] | None) -> bool:
    if first is None or second is None:
        return False
    distances = np.linalg.norm(np.subtract(first, second), axis=1)
    return bool((distances <= _RELATIVE_TOLERANCE * np.linalg.norm(first, axis=1)).all())


def is_signature(value: object) -> bool:
    """Return whether a value of a run's identity came from `compute_signature`."""
    return isinstance(value, Mapping) and value.keys() == {"outputs", "repeatable", "source"}


def is_same_callable(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Compare two signatures: by output, or by source if either callable is not repeatable."""
    if _are_outputs_close(first["outputs"], second["outputs"]):
        return True
    return not (first["repeatable"] and second["repeatable"]) and first["source"] == second["source"]
