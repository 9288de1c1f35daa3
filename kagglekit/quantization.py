"""Rewrite the convolutions of an ONNX model for int8 arithmetic.

Only the inputs and the weights of convolutions without groups are quantized. Residual sums, depthwise convolutions and
the head need little arithmetic, and rounding them would cost accuracy.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .inference_engines import compile_onnx_model
from .quantization_rounding import InputStatistics, QuantizedConvolution, quantize_convolution

# With fewer input channels, as in a network's first layer, int8 kernels are no faster.
_MIN_CHANNEL_COUNT = 16


class Int8Quantizer:
    """Calibrates a float32 model once, and then exports it with any number of its first layers left in float32."""

    def __init__(self, onnx_model: bytes, calibration_windows: Tensor) -> None:
        import onnx

        self._onnx_model = onnx_model
        graph = onnx.load_from_string(onnx_model).graph
        constants = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        nodes = {index: node for index, node in enumerate(graph.node) if _is_quantizable(node, constants)}
        statistics = self._collect_statistics(nodes, constants, calibration_windows) if nodes else {}
        self._layers: dict[int, QuantizedConvolution] = {}
        for index in list(statistics):  # Each layer's statistics are freed as soon as they are used.
            _, weight_name, *bias_names = nodes[index].input
            weight = constants[weight_name]
            bias = constants[bias_names[0]] if bias_names else torch.zeros(len(weight))
            self._layers[index] = quantize_convolution(weight, bias, statistics.pop(index))

    @property
    def layer_count(self) -> int:
        """The number of convolutions that can run in int8."""
        return len(self._layers)

    def _collect_statistics(
        self, nodes: dict[int, Any], constants: dict[str, Tensor], windows: Tensor
    ) -> dict[int, InputStatistics]:
        """Return the statistics of each node's input, by node index."""
        import onnx

        model = onnx.load_from_string(self._onnx_model)
        input_names = dict.fromkeys(node.input[0] for node in nodes.values())
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in input_names)
        compiled_model = compile_onnx_model(model.SerializeToString(), "fp32")
        statistics: dict[int, InputStatistics] = {}
        for window in windows.numpy():
            outputs = compiled_model(window[None])
            for index, node in nodes.items():
                feature_maps = torch.from_numpy(outputs[node.input[0]])
                if feature_maps[0, 0].numel() == 1:  # A gate of squeeze-and-excitation, which costs nothing.
                    continue
                if index not in statistics:
                    statistics[index] = InputStatistics(constants[node.input[1]].shape[2:])
                top, left, bottom, right = _read_attributes(node).get("pads", (0, 0, 0, 0))
                for feature_map in feature_maps:
                    statistics[index].add_window(feature_map, padding=(left, right, top, bottom))
        return statistics

    def export(self, float_layer_count: int = 0) -> bytes:
        """Return the model, in which the first `float_layer_count` of `layer_count` convolutions stay in float32."""
        import onnx

        model = onnx.load_from_string(self._onnx_model)
        graph = model.graph
        # Inserting nodes moves those after them, so the last layer is rewritten first.
        for index, layer in reversed(list(self._layers.items())[float_layer_count:]):
            _insert_quantization(graph, index, layer)
        used_names = {name for node in graph.node for name in node.input}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used_names:
                del graph.initializer[index]
        return bytes(model.SerializeToString())


def _read_attributes(node: Any) -> dict[str, Any]:
    import onnx

    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _is_quantizable(node: Any, constants: dict[str, Tensor]) -> bool:
    """Return whether `node` is a 2-D convolution with constant weights, enough channels, no groups and no dilation."""
    if node.op_type != "Conv" or not all(name in constants for name in node.input[1:]):
        return False
    attributes = _read_attributes(node)
    weight = constants[node.input[1]]
    is_dense = attributes.get("group", 1) == 1 and set(attributes.get("dilations", [1])) == {1}
    return is_dense and weight.ndim == 4 and weight.shape[1] >= _MIN_CHANNEL_COUNT


def _insert_quantization(graph: Any, node_index: int, layer: QuantizedConvolution) -> None:
    """Give a convolution quantized operands, in the quantize-dequantize form that runtimes fuse into int8 kernels."""
    from onnx import helper, numpy_helper

    node = graph.node[node_index]
    prefix = f"int8_{node_index}"

    def add_constant(name: str, value: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), f"{prefix}_{name}"))
        return f"{prefix}_{name}"

    input_scales = add_constant("input_scales", layer.input_scales.numpy())
    zero_points = add_constant("zero_points", np.full(len(layer.input_scales), layer.zero_point, np.uint8))
    # The weights include the input's scales, so the input is only shifted back by its zero point.
    unit_scale = add_constant("unit_scale", np.float32(1))
    zero_point = add_constant("zero_point", np.uint8(layer.zero_point))
    weight = add_constant("weight", layer.weight.numpy())
    weight_scales = add_constant("weight_scales", layer.weight_scales.numpy())
    rounded, inputs, weights = f"{prefix}_rounded", f"{prefix}_inputs", f"{prefix}_weights"
    new_nodes = [
        helper.make_node("QuantizeLinear", [node.input[0], input_scales, zero_points], [rounded], axis=1),
        helper.make_node("DequantizeLinear", [rounded, unit_scale, zero_point], [inputs]),
        helper.make_node("DequantizeLinear", [weight, weight_scales], [weights], axis=0),
    ]
    node.input[:] = [inputs, weights, add_constant("bias", layer.bias.numpy())]
    for offset, new_node in enumerate(new_nodes):
        graph.node.insert(node_index + offset, new_node)
