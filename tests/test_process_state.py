import ctypes
import platform
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kagglekit._process_state import configure_allocator, fork_random_state, seed_generators
from kagglekit.devices import CPU


def draw_from_each_generator():
    return random.random(), np.random.random(), torch.rand(1).item()


def test_seed_generators_seeds_python_numpy_and_torch():
    seed_generators(7, CPU)
    assert draw_from_each_generator() == (
        random.Random(7).random(),
        np.random.RandomState(7).random(),
        torch.rand(1, generator=torch.Generator().manual_seed(7)).item(),
    )


def test_fork_random_state_restores_the_generators_and_cudnn_after_an_error(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    seed_generators(7, CPU)
    expected = draw_from_each_generator()

    seed_generators(7, CPU)
    with pytest.raises(KeyboardInterrupt), fork_random_state(CPU):
        assert torch.backends.cudnn.deterministic
        seed_generators(8, CPU)
        raise KeyboardInterrupt
    assert draw_from_each_generator() == expected
    assert not torch.backends.cudnn.deterministic


@pytest.mark.parametrize(("libc_name", "expected"), [("glibc", {-3: 2**27, -1: 2**28, -2: 2**26}), ("musl", {})])
def test_configure_allocator_calls_mallopt_only_with_glibc(monkeypatch, libc_name, expected):
    settings = {}
    monkeypatch.setattr(platform, "libc_ver", lambda: (libc_name, "1"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(mallopt=settings.__setitem__))
    configure_allocator.__wrapped__()
    assert settings == expected
