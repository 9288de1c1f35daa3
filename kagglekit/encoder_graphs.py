"""ONNX and TFLite files behind one interface: list their tensors, and compute any of them from waveforms."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import numpy as np
import torch

from .encoders import EncoderFormat

# Maps waveforms (batch, samples) to one array per requested tensor, each with the batch as its first axis.
type GraphFunction = Callable[[np.ndarray], list[np.ndarray]]

_PERCH_SAMPLE_RATE = 32_000
_PERCH_OUTPUT_NAMES = frozenset({"embedding", "spatial_embedding", "spectrogram", "label"})
_ORT_ERROR_SEVERITY = 3


class EncoderGraph(ABC):
    """A parsed file. `input_shapes` has None for a dynamic axis, and `sample_rate` is None unless the file states it.

    `dense_input_name` names the input of the last dense layer, if there is one.
    """

    input_shapes: list[list[int | None]]
    output_names: list[str]
    tensor_names: list[str]
    dense_input_name: str | None
    sample_rate: int | None = None

    @abstractmethod
    def compile(self, tensor_names: Sequence[str], device: torch.device) -> GraphFunction:
        """Return a thread-safe function that computes `tensor_names`. Each call uses one CPU thread."""

    def _reshape_input(self, waveforms: np.ndarray) -> np.ndarray:
        """Give (batch, samples) the rank of the graph's input, whose other axes have size 1."""
        shape = self.input_shapes[0]
        if len(shape) == 1:
            return waveforms[0]
        middle_axes = [1 if size == 1 else waveforms.shape[1] for size in shape[1:]]
        return waveforms.reshape(len(waveforms), *middle_axes)


def _run_one_by_one(function: GraphFunction, waveforms: np.ndarray) -> list[np.ndarray]:
    """Run a graph whose batch axis is fixed or missing."""
    results = [function(waveform[None]) for waveform in waveforms]
    return [np.stack(arrays) for arrays in zip(*results, strict=True)]


def _import_runtime(module_name: str, package: str, extra: str) -> Any:
    if not find_spec(module_name.partition(".")[0]):
        raise ImportError(f"This encoder needs the extra kagglekit[{extra}]. Run: pip install {package}")
    with mock.patch.dict(os.environ, ORT_DISABLE_TELEMETRY="1"):
        return import_module(module_name)


class OnnxGraph(EncoderGraph):
    """An ONNX file, run by ONNX Runtime."""

    def __init__(self, content: bytes) -> None:
        self._runtime = _import_runtime("onnxruntime", "onnx onnxruntime", "onnx")
        self._onnx = _import_runtime("onnx", "onnx onnxruntime", "onnx")
        self._model = self._onnx.load_from_string(content)
        graph = self._model.graph
        tensors = list(self._onnx.external_data_helper._get_all_tensors(self._model))
        tensors += [part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices)]
        if any(tensor.external_data for tensor in tensors):
            raise ValueError("its weights are in other files. Merge them: onnx.save(onnx.load(path), new_path)")
        weight_names = {tensor.name for tensor in graph.initializer}
        self._inputs = [value for value in graph.input if value.name not in weight_names]
        self.input_shapes = [
            [axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim]
            for value in self._inputs
        ]
        self.output_names = [value.name for value in graph.output]
        self.tensor_names = [name for node in graph.node for name in node.output]
        dense_nodes = [node for node in graph.node if node.op_type in ("Gemm", "MatMul")]
        self.dense_input_name = dense_nodes[-1].input[0] if dense_nodes else None
        metadata = {entry.key: entry.value for entry in self._model.metadata_props}
        if metadata.get("sample_rate", "").isdigit():
            self.sample_rate = int(metadata["sample_rate"])
        elif _PERCH_OUTPUT_NAMES.issubset(self.output_names):
            self.sample_rate = _PERCH_SAMPLE_RATE

    def compile(self, tensor_names: Sequence[str], device: torch.device) -> GraphFunction:
        # Without its other outputs, the runtime drops the layers that only they need, such as a large classifier.
        del self._model.graph.output[:]
        self._model.graph.output.extend(self._onnx.ValueInfoProto(name=name) for name in dict.fromkeys(tensor_names))
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _ORT_ERROR_SEVERITY
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in self._runtime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index}))
        session = self._runtime.InferenceSession(self._model.SerializeToString(), options, providers=providers)
        input_name = self._inputs[0].name

        def run_batch(waveforms: np.ndarray) -> list[np.ndarray]:
            return session.run(list(tensor_names), {input_name: self._reshape_input(waveforms)})

        shape = self.input_shapes[0]
        if len(providers) > 1 and len(shape) > 1 and shape[0] is None:
            return run_batch
        return lambda waveforms: _run_one_by_one(run_batch, waveforms)  # On a CPU, a batch only needs more memory.


class TfliteGraph(EncoderGraph):
    """A TFLite file, run by LiteRT on the CPU."""

    def __init__(self, content: bytes) -> None:
        self._runtime = _import_runtime("ai_edge_litert.interpreter", "ai-edge-litert", "tflite")
        schema = import_module("ai_edge_litert.schema_py_generated")
        if not schema.Model.ModelBufferHasIdentifier(content, 0):
            raise ValueError("it lacks the TFLite file identifier")
        self._model = schema.ModelT.InitFromPackedBuf(content, 0)
        graph = self._model.subgraphs[0]
        self.tensor_names = [tensor.name.decode() for tensor in graph.tensors]
        self.output_names = [self.tensor_names[index] for index in graph.outputs]
        self.input_shapes = []
        for index in graph.inputs:
            tensor = graph.tensors[index]
            shape = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
            self.input_shapes.append([int(size) if size > 0 else None for size in shape])
        self.dense_input_name = None
        for operator in graph.operators:
            code = self._model.operatorCodes[operator.opcodeIndex]
            if max(code.builtinCode, code.deprecatedBuiltinCode) == schema.BuiltinOperator.FULLY_CONNECTED:
                self.dense_input_name = self.tensor_names[operator.inputs[0]]

    def compile(self, tensor_names: Sequence[str], device: torch.device) -> GraphFunction:
        # An intermediate tensor must become an output, because its memory is reused and fast kernels skip it.
        indices = [self.tensor_names.index(name) for name in tensor_names]
        self._model.subgraphs[0].outputs = list(dict.fromkeys(indices))
        self._model.signatureDefs = None
        builder = import_module("flatbuffers").Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        content = bytes(builder.Output())
        thread_state = threading.local()  # An interpreter is not thread-safe.

        def run_single(waveforms: np.ndarray) -> list[np.ndarray]:
            inputs = self._reshape_input(waveforms)
            if getattr(thread_state, "shape", None) != inputs.shape:
                thread_state.interpreter = self._create_interpreter(content, inputs.shape)
                thread_state.shape = inputs.shape
            interpreter = thread_state.interpreter
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], inputs)
            interpreter.invoke()
            details = {output["index"]: output for output in interpreter.get_output_details()}
            return [_dequantize(interpreter.get_tensor(index), *details[index]["quantization"]) for index in indices]

        return lambda waveforms: _run_one_by_one(run_single, waveforms)

    def _create_interpreter(self, content: bytes, input_shape: tuple[int, ...]) -> Any:
        interpreter = self._runtime.Interpreter(model_content=content, num_threads=1)
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], input_shape)
        interpreter.allocate_tensors()
        return interpreter


def _dequantize(values: np.ndarray, scale: float, zero_point: int) -> np.ndarray:
    if values.dtype.kind == "f" or not scale:
        return values
    return (values.astype("float32") - zero_point) * scale


def parse_graph(name: str, file_format: EncoderFormat, content: bytes) -> EncoderGraph:
    """Parse the file of the encoder `name`, or raise ValueError unless its only input can be waveforms."""
    try:
        graph = OnnxGraph(content) if file_format is EncoderFormat.ONNX else TfliteGraph(content)
    except ImportError:
        raise
    except Exception as error:  # The parsers' errors share no type.
        raise ValueError(f"The encoder {name} is not a usable .{file_format} file: {error}.") from error
    shapes = graph.input_shapes
    if len(shapes) != 1 or not shapes[0] or sum(size != 1 for size in shapes[0][1:] or shapes[0]) != 1:
        raise ValueError(
            f"The encoder {name} has inputs of shapes {shapes}, but must take only waveforms, (batch, samples). "
            "Export it together with its front end."
        )
    return graph
