"""Engines: the ways in which a member's network can run on a device, such as eager, fused or through OpenVINO."""

import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._concurrency import get_worker_count
from ._deadline import NO_DEADLINE, Deadline
from .acceleration import fuse_network
from .cuda_graphs import CapturedGraph, use_capture_stream
from .devices import DTYPES, get_reduced_precision, run_with_precision
from .ensemble import Ensemble, Member
from .members import load_network, verify_custom_network

type Forward = Callable[[Tensor], Tensor]

_CPU_BATCH_SIZE = 16
_GPU_BATCH_SIZE = 64
# An ONNX file starts with the name of its producer. This one wrote the int8 exports of format 1.
_SATURATING_PRODUCER_NAME = b"onnx.quantize"
_ONNX_HEADER_BYTES = 32
_OPENVINO_CONVERTER_MODULE = "openvino.tools.ovc"
_OPENVINO_IMPORT_LOCK = threading.Lock()


class EngineKind(StrEnum):
    """How a network is executed. docs/speed.md describes each kind."""

    EAGER = "eager"
    FUSED = "fused"
    PACKED = "packed"
    GRAPH = "graph"
    OPENVINO = "openvino"

    @property
    def has_fixed_batch_size(self) -> bool:
        return self in (EngineKind.GRAPH, EngineKind.OPENVINO)


@dataclass(frozen=True)
class EngineSpec:
    """An engine's kind and its precision: fp32, bf16, fp16 or int8."""

    kind: EngineKind
    precision: str

    def __str__(self) -> str:
        return f"{self.kind} {self.precision}"


REFERENCE_ENGINE = EngineSpec(EngineKind.EAGER, "fp32")


@dataclass(eq=False)
class Engine:
    """Runs `forward`, which maps normalised windows to logits, in batches of at most `batch_size`.

    `may_saturate` marks an int8 export whose 16-bit sums can overflow, so that its accuracy depends on the CPU.
    """

    spec: EngineSpec
    forward: Forward
    batch_size: int
    may_saturate: bool = False

    def compute_logits(self, windows: Tensor, deadline: Deadline = NO_DEADLINE) -> Tensor:
        """Return float32 logits. Running out of memory halves `batch_size` permanently."""
        outputs = []
        offset = 0
        with torch.no_grad():
            while offset < len(windows):
                deadline.check()
                batch = windows[offset : offset + self.batch_size]
                try:
                    outputs.append(self.forward(batch).float())
                    offset += len(batch)
                except RuntimeError as error:
                    if len(batch) == 1 or not _is_out_of_memory(error):
                        raise
                    self.batch_size = len(batch) // 2
        return torch.cat(outputs)


def _is_out_of_memory(error: RuntimeError) -> bool:
    # cuDNN and cuBLAS report a failed allocation as a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|ALLOC_FAILED", str(error)))


def create_eager_engine(network: nn.Module, precision: str, batch_size: int) -> Engine:
    """Return an engine that calls `network` as it is, under autocast at `precision`."""
    forward = partial(run_with_precision, network, precision)
    return Engine(EngineSpec(EngineKind.EAGER, precision), forward, batch_size)


class EngineFactory:
    """Builds the engines of one member on one device. The torch network is loaded only if an engine needs it."""

    def __init__(self, model: Ensemble, member: Member, device: torch.device) -> None:
        self.model = model
        self.member = member
        self.device = device

    @cached_property
    def network(self) -> nn.Module:
        return load_network(self.model, self.member).to(self.device)

    def list_candidates(self, precision: str) -> list[EngineSpec]:
        """Return the engines worth trying for `predict`'s `precision` argument, the likeliest to be fastest first."""
        if precision == "auto":
            float_precisions = list(dict.fromkeys([get_reduced_precision(self.device), "fp32"]))
        else:
            float_precisions = [precision]
        candidates = []
        if self.device.type == "cuda":
            kinds = [EngineKind.FUSED, EngineKind.EAGER]
            if self.member.network is None:  # A user's network may not survive graph capture.
                kinds.insert(0, EngineKind.GRAPH)
        else:
            kinds = [EngineKind.PACKED, EngineKind.FUSED, EngineKind.EAGER]
            if self.member.forms and find_spec("openvino"):
                if "int8" in self.member.forms and precision == "auto":
                    candidates.append(EngineSpec(EngineKind.OPENVINO, "int8"))
                supported = _list_openvino_precisions()
                candidates += [EngineSpec(EngineKind.OPENVINO, name) for name in float_precisions if name in supported]
        return candidates + [EngineSpec(kind, name) for name in float_precisions for kind in kinds]

    def create_engine(self, spec: EngineSpec) -> Engine:
        """Build an engine. Whether its output agrees with float32 is for the caller to check."""
        batch_size = _CPU_BATCH_SIZE if self.device.type == "cpu" else _GPU_BATCH_SIZE
        if spec.kind is EngineKind.EAGER:
            return create_eager_engine(self.network, spec.precision, batch_size)
        if spec.kind is EngineKind.OPENVINO:
            verify_custom_network(self.model, self.member)  # An export would hide edited code.
            file_name = self.member.forms["int8" if spec.precision == "int8" else "onnx"]
            content = self.model.read_file(file_name)
            may_saturate = _SATURATING_PRODUCER_NAME in content[:_ONNX_HEADER_BYTES]
            return Engine(spec, compile_with_openvino(content, spec.precision), batch_size, may_saturate=may_saturate)
        example = torch.zeros(1, *self.member.recipe.input_shape, device=self.device)
        dtype = DTYPES[spec.precision]
        fused_network = fuse_network(self.network, example, dtype, spec.kind is EngineKind.PACKED)
        forward: Forward = partial(_run_channels_last, fused_network, dtype)
        if spec.kind is EngineKind.GRAPH:
            forward = _capture_graph(forward, example.repeat(batch_size, 1, 1, 1))
        return Engine(spec, forward, batch_size)


def _run_channels_last(network: nn.Module, dtype: torch.dtype, windows: Tensor) -> Tensor:
    # With one channel both layouts share their memory order, and only a new tensor gets channels_last strides.
    return network(torch.empty_like(windows, dtype=dtype, memory_format=torch.channels_last).copy_(windows))


def _capture_graph(forward: Forward, example_batch: Tensor) -> Forward:
    with torch.no_grad():
        with use_capture_stream(example_batch.device):
            forward(example_batch)
        graph = CapturedGraph(forward, [example_batch])
    return lambda windows: graph(windows)[: len(windows)]


def _import_openvino() -> Any:
    """Import OpenVINO without sending the usage event that importing its model converter sends.

    The converter is deferred until the user's own code asks for `openvino.convert_model`.
    """
    with _OPENVINO_IMPORT_LOCK:
        if "openvino" in sys.modules:
            return import_module("openvino")
        sys.modules[_OPENVINO_CONVERTER_MODULE] = None  # type: ignore[assignment]  # None makes the import fail.
        try:
            openvino = import_module("openvino")
        finally:
            del sys.modules[_OPENVINO_CONVERTER_MODULE]
        vars(openvino).setdefault("__getattr__", _import_converter_on_access)
        return openvino


def _import_converter_on_access(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_OPENVINO_CONVERTER_MODULE).convert_model


@cache
def _get_openvino_core() -> Any:
    return _import_openvino().Core()


def _list_openvino_precisions() -> list[str]:
    capabilities = _get_openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ["fp32", "bf16"] if "BF16" in capabilities else ["fp32"]


def compile_onnx_model(onnx_model: bytes, precision: str) -> Any:
    """Return an OpenVINO `CompiledModel` that runs each request on one thread, and one request per core at once."""
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "NUM_STREAMS": get_worker_count(),
        "INFERENCE_NUM_THREADS": get_worker_count(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    core = _get_openvino_core()
    return core.compile_model(core.read_model(onnx_model), "CPU", settings)


def compile_with_openvino(onnx_model: bytes, precision: str) -> Forward:
    """Return a thread-safe function from windows to logits. Each calling thread runs one window at a time."""
    compiled_model = compile_onnx_model(onnx_model, precision)
    thread_state = threading.local()

    def forward(windows: Tensor) -> Tensor:
        if not hasattr(thread_state, "request"):
            thread_state.request = compiled_model.create_infer_request()
        logits = [thread_state.request.infer(window[None], share_inputs=True)[0] for window in windows.numpy()]
        return torch.from_numpy(np.concatenate(logits))

    return forward
