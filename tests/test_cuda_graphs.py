import numpy as np
import pytest
import torch
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit import cuda_graphs

pytestmark = pytest.mark.gpu


@pytest.fixture
def captured_functions(monkeypatch):
    """One entry for each graph that a GraphedStep captures."""
    functions = []
    graph_class = cuda_graphs.CapturedGraph

    def capture(function, *arguments):
        functions.append(function)
        return graph_class(function, *arguments)

    monkeypatch.setattr(cuda_graphs, "CapturedGraph", capture)
    return functions


@pytest.mark.parametrize("case", ["default", "fp16", "ict", "background", "batch of one"])
def test_graphed_step_trains_the_same_as_eager_steps(data, noisy, tmp_path, monkeypatch, captured_functions, case):
    keywords = {
        "default": {},
        "fp16": {"precision": "fp16"},
        "ict": {"unlabelled": noisy, "semi": "ict", "laplacian": 1e-3},
        "background": {"background": noisy, "loss": "ranking"},
        "batch of one": {"batch_size": 1, "mixup": 0.8, "epochs": 1, "l2": 0.01},
    }[case]
    recipe = TINY_RECIPE.replace(epochs=4, batch_size=5)
    data = data[:47]  # Gives batches of two sizes.
    graphed_model = kk.train(data, recipe, out=tmp_path / "graphed", devices=1, **keywords)
    graph_count = len(captured_functions)

    monkeypatch.setattr(cuda_graphs, "_MAX_MEMORY_FRACTION", 0)
    eager_model = kk.train(data, recipe, out=tmp_path / "eager", devices=1, **keywords)
    assert len(captured_functions) == graph_count >= 2
    np.testing.assert_allclose(graphed_model.oof, eager_model.oof, atol=1e-6)


def test_graphed_step_does_not_capture_a_function_that_synchronizes(captured_functions):
    step = cuda_graphs.GraphedStep(lambda values: values * values.sum().item())
    assert [step(torch.full((2,), value, device="cuda:0"))[0].item() for value in range(5)] == [0, 2, 8, 18, 32]
    assert not captured_functions


def test_graphed_step_does_not_count_memory_that_was_reserved_before(monkeypatch, captured_functions):
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    monkeypatch.setattr(cuda_graphs, "_MAX_MEMORY_FRACTION", (256 << 20) / total_bytes)
    resident = torch.ones(512 << 20, dtype=torch.uint8, device="cuda:0")
    step = cuda_graphs.GraphedStep(lambda values: values + resident[:2])
    assert [step(torch.full((2,), value, device="cuda:0"))[0].item() for value in range(4)] == [1, 2, 3, 4]
    assert len(captured_functions) == 1


def test_graphed_step_is_not_used_for_user_code(data, tmp_path, captured_functions):
    kk.train(data, TINY_RECIPE, out=tmp_path / "network", network=SmallNetwork, epochs=4, devices=1)
    kk.train(data, TINY_RECIPE, out=tmp_path / "augment", augment=lambda *batch: batch, epochs=4, devices=1)
    assert not captured_functions
