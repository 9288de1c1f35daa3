import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import SmallNetwork, adopt_networks, start_python, wait_for_output, write_audio

import kagglekit as kk
from kagglekit import optimization

# Importing OpenVINO here would import its converter, which sends a usage event.
pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="needs the extra kagglekit[fast]")

# Runs the three calls in a process in which every connection fails and OpenVINO's converter is a stub.
SCRIPT = """
import contextlib, importlib.machinery, io, json, logging, os, pickle, random, sys, threading

network_events = []

def refuse_network(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto", "urllib.Request"):
        network_events.append(event)
        raise OSError("this test allows no connection")

class ConverterStub:
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name == "openvino.tools.ovc" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.convert_model = "the converter"

sys.addaudithook(refuse_network)
sys.meta_path.insert(0, ConverterStub())

import numpy as np, torch
import kagglekit as kk
from kagglekit import inference_autotune, inference_engines

def read_process_state():
    new_thread_counts = []
    thread = threading.Thread(target=lambda: new_thread_counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    return {
        "random": random.getstate(),
        "numpy": pickle.dumps(np.random.get_state()),
        "torch": torch.get_rng_state().tolist(),
        "threads": (torch.get_num_threads(), new_thread_counts),
        "gradients": torch.is_grad_enabled(),
        "root logger": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        **os.environ,
    }

changes = {}

@contextlib.contextmanager
def record_changes(name):
    before = read_process_state()
    yield
    after = read_process_state()
    changes[name] = [key for key in before | after if before.get(key) != after.get(key)]

model, competition, output_directory = sys.argv[1:]
torch.set_num_threads(3)
list_candidates = inference_engines.EngineFactory.list_candidates
select_engine = inference_autotune.Autotuner.select_engine
selected_kinds = []

def record_engine(*arguments):
    engine = select_engine(*arguments)
    selected_kinds.append(engine.spec.kind)
    return engine

with contextlib.redirect_stdout(io.StringIO()) as stdout:
    with record_changes("predict"):
        expected = kk.predict(model, f"{competition}/test", devices="cpu")
    with record_changes("optimize"):
        optimized = kk.optimize(model, f"{competition}/train", out=f"{output_directory}/optimized")
    inference_autotune.MIN_AUTOTUNE_WINDOWS = 1
    inference_autotune.Autotuner.select_engine = record_engine
    inference_engines.EngineFactory.list_candidates = lambda *arguments: [
        spec for spec in list_candidates(*arguments) if spec.kind == "openvino"
    ]
    with record_changes("submit"):
        report = kk.submit(optimized, competition, out=f"{output_directory}/submission.csv", devices="cpu")

reporters = [name for name in sys.modules if "openvino_telemetry" in name or name == "openvino.tools.ovc"]
from openvino import convert_model

outcome = {
    "changes": changes,
    "stdout": stdout.getvalue(),
    "network_events": network_events,
    "reporters": reporters,
    "convert_model": convert_model,
    "selected_kinds": selected_kinds,
    "mean_error": float(np.abs(report.predictions.to_numpy() - expected.to_numpy()).mean()),
}
with open(f"{output_directory}/outcome.json", "w") as file:
    json.dump(outcome, file)
"""


@pytest.fixture(scope="module")
def output_directory(model, competition_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("optimization")
    environment = {"HOME": str(directory), "OMP_NUM_THREADS": "2"}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # torch may have set it in this process.
        process = start_python(SCRIPT, model.path, competition_directory, directory, env=environment)
    wait_for_output(process)
    return directory


@pytest.fixture(scope="module")
def outcome(output_directory):
    return json.loads((output_directory / "outcome.json").read_text())


def test_optimize_adds_exports_that_submit_uses(model, output_directory, outcome):
    optimized = kk.load(output_directory / "optimized")
    assert ["onnx" in member.forms for member in optimized.members] == [True, True]
    assert optimized.score == model.score
    assert outcome["selected_kinds"] == ["openvino", "openvino"]
    assert outcome["mean_error"] < 0.01


def test_optimize_stores_no_absolute_path(output_directory):
    prefixes = [sys.prefix, str(Path(kk.__file__).parent), str(output_directory.parent)]
    for path in (output_directory / "optimized").iterdir():
        assert [prefix for prefix in prefixes if prefix.encode() in path.read_bytes()] == [], path.name


def test_predict_optimize_and_submit_leave_the_process_unchanged(outcome):
    assert outcome["changes"] == {"predict": [], "optimize": [], "submit": []}
    assert outcome["convert_model"] == "the converter"
    assert outcome["stdout"] == ""


def test_predict_optimize_and_submit_send_no_usage_event(outcome):
    assert outcome["network_events"] == []
    assert outcome["reporters"] == []


class SensitiveNetwork(SmallNetwork):
    def __init__(self, n_classes):
        super().__init__(n_classes)
        self[0] = torch.nn.Sequential(torch.nn.Conv2d(1, 16, 3), torch.nn.Conv2d(16, 8, 3, 2))

    def forward(self, windows):
        return super().forward(windows * 50).mul(100).sin() * 5


class UnexportableNetwork(SmallNetwork):
    def forward(self, windows):
        return super().forward(torch.special.i0e(windows))


@pytest.mark.parametrize(("network_class", "expected"), [(SensitiveNetwork, {"onnx"}), (UnexportableNetwork, set())])
def test_optimize_omits_an_export_that_disagrees_or_fails(data, tmp_path, caplog, network_class, expected):
    torch.manual_seed(0)
    optimized = kk.optimize(adopt_networks(tmp_path / "model", network_class(6)), data, out=tmp_path / "optimized")
    assert set(optimized.members[0].forms) == expected
    assert ("int8 rejected" if expected else "no onnx export") in caplog.text


def test_optimize_needs_two_readable_clips(model, tmp_path):
    with pytest.raises(ValueError, match="at least two readable clips"):
        kk.optimize(model, write_audio(tmp_path / "a.wav"), out=tmp_path / "optimized")
    assert not (tmp_path / "optimized").exists()


def test_optimize_names_the_missing_packages(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(optimization, "find_spec", lambda name: name != "onnxscript")
    with pytest.raises(ImportError, match=r"pip install onnxscript$"):
        kk.optimize(model, data, out=tmp_path / "optimized")
