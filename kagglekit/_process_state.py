"""Manage state that the whole process shares: the global random generators, the allocator and the environment."""

import ctypes
import os
import platform
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

# Parameter numbers of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_MEBIBYTE = 1 << 20
_TORCH_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

# Dask may run tasks as threads of one process, which would otherwise draw from the same generators.
_RANDOM_STATE_LOCK = threading.RLock()


@cache
def configure_allocator() -> None:
    """Make glibc keep freed memory for reuse, up to 256 MiB per thread's heap, for the rest of the process.

    By default each batch's activations are returned to the system and page-fault again, which costs up to 25%.
    """
    library_name, _ = platform.libc_ver()
    if library_name != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MEBIBYTE)
    # Before version 2.35, glibc ignores a threshold above the previous one.
    libc.mallopt(_M_MMAP_THRESHOLD, 128 * _MEBIBYTE)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 * _MEBIBYTE)
    libc.mallopt(_M_TOP_PAD, 64 * _MEBIBYTE)


@contextmanager
def preserve_torch_cache_variable() -> Iterator[None]:
    """Unset TORCHINDUCTOR_CACHE_DIR on exit if it was unset. timm and the optimizers make torch set its default."""
    was_set = _TORCH_CACHE_VARIABLE in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_TORCH_CACHE_VARIABLE, None)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed torch on the CPU and on `device`, and also `random` and NumPy, which user code is likely to draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore on exit every generator that `seed_generators` seeds. Overlapping threads need an enclosing block."""
    cuda_devices = [device] if device.type == "cuda" else []
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=cuda_devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def fork_random_state(device: torch.device) -> Iterator[None]:
    """Like `preserve_random_state`, for one thread at a time. Inside the block, cuDNN is deterministic."""
    with _RANDOM_STATE_LOCK, preserve_random_state(device):
        was_deterministic = torch.backends.cudnn.deterministic
        torch.backends.cudnn.deterministic = True
        try:
            yield
        finally:
            torch.backends.cudnn.deterministic = was_deterministic
