from importlib.util import find_spec

import pytest
import torch
from torch import nn

from kagglekit.inference_engines import compile_with_openvino
from kagglekit.optimization import export_to_onnx
from kagglekit.quantization import Int8Quantizer

pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="needs the extra kagglekit[fast]")


class MixedNetwork(nn.Module):
    """Three convolutions that suit int8, of which two share their input, and four that do not."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 16, 3, padding=1)
        self.left = nn.Conv2d(16, 32, (3, 5), stride=2, padding=(1, 2))
        self.right = nn.Conv2d(16, 32, 1, stride=2, bias=False)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.dilated = nn.Conv2d(32, 32, 3, dilation=2)
        self.gate = nn.Conv2d(32, 32, 1)
        self.last = nn.Conv2d(32, 6, 3)

    def forward(self, windows):
        maps = self.stem(windows).relu()
        maps = self.dilated(self.depthwise(self.left(maps) + self.right(maps)))
        maps = maps * self.gate(maps.mean(dim=(2, 3), keepdim=True)).sigmoid()
        return self.last(maps).flatten(1)


@pytest.fixture(scope="module")
def calibrated():
    torch.manual_seed(0)
    network = MixedNetwork().eval()
    windows = torch.randn(32, 1, 24, 32)
    return Int8Quantizer(export_to_onnx(network, windows), windows[:24]), windows[24:], network(windows[24:]).detach()


@pytest.mark.parametrize("float_layer_count", [0, 2, 3])
def test_export_is_valid_onnx_with_the_requested_float_layers(calibrated, float_layer_count):
    import onnx

    quantizer, windows, expected = calibrated
    content = quantizer.export(float_layer_count)
    onnx.checker.check_model(content, full_check=True)
    operators = [node.op_type for node in onnx.load_from_string(content).graph.node]
    assert (quantizer.layer_count, operators.count("QuantizeLinear")) == (3, 3 - float_layer_count)
    assert (compile_with_openvino(content, "int8")(windows) - expected).norm() < 0.02 * expected.norm()


def test_int8_quantizer_finds_no_layer_in_a_network_without_convolutions():
    windows = torch.zeros(2, 1, 4, 4)
    content = export_to_onnx(nn.Sequential(nn.Flatten(), nn.Linear(16, 3)).eval(), windows)
    assert Int8Quantizer(content, windows).layer_count == 0


def test_export_runs_in_openvino_as_the_onnx_reference_defines_it(calibrated):
    from onnx.reference import ReferenceEvaluator

    quantizer, windows, _ = calibrated
    content = quantizer.export()
    (expected,) = ReferenceEvaluator(content).run(None, {"windows": windows[:1].numpy()})
    logits = compile_with_openvino(content, "int8")(windows[:1])
    assert (logits - torch.from_numpy(expected)).norm() < 0.005 * logits.norm()
