"""Capture and replay CUDA graphs. On a small batch, launching kernels one by one takes longer than running them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

type TensorFunction = Callable[..., Tensor]

# A graph keeps its activations allocated, and validation needs memory in addition to them.
_MAX_MEMORY_FRACTION = 1 / 3
# The first call may synchronise while libraries initialise, so the second determines whether capture is possible.
_WARMUP_CALL_COUNT = 2


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Run a warm-up block on the capture stream, so that CUDA libraries create their handles before the capture."""
    capture_stream = _get_capture_stream(device)
    original_stream = torch.cuda.current_stream(device)
    capture_stream.wait_stream(original_stream)
    try:
        with torch.cuda.stream(capture_stream):
            yield
    finally:
        original_stream.wait_stream(capture_stream)


class CapturedGraph:
    """The kernels of a function that has been warmed up under `use_capture_stream`. Capturing does not run them.

    The graph shares the memory pool of `pool_owner`, if given. An input with fewer rows than its example overwrites
    only the first rows of the input buffer, so the remaining rows of the output are stale.
    """

    def __init__(
        self, function: TensorFunction, examples: Sequence[Tensor], pool_owner: "CapturedGraph | None" = None
    ) -> None:
        self._function = function  # Keeps the weights that the graph reads from being freed.
        self._input_buffers = [example.clone() for example in examples]
        self._graph = torch.cuda.CUDAGraph()
        self._device = examples[0].device
        memory_pool = None if pool_owner is None else pool_owner._graph.pool()
        with (
            torch.cuda.device(self._device),
            # A failed capture may not restore the thread's stream, whose later work would then race with its inputs.
            torch.cuda.stream(torch.cuda.current_stream(self._device)),
            torch.cuda.graph(
                self._graph,
                pool=memory_pool,
                stream=_get_capture_stream(self._device),
                capture_error_mode="thread_local",
            ),
        ):
            self._output_buffer = function(*self._input_buffers)

    def __call__(self, *inputs: Tensor) -> Tensor:
        with torch.cuda.device(self._device):
            for buffer, tensor in zip(self._input_buffers, inputs, strict=True):
                buffer[: len(tensor)] = tensor
            self._graph.replay()
            return self._output_buffer.clone()


class GraphedStep:
    """A function with side effects on a GPU, such as a training step. Each call has the effect of one eager call.

    After two eager warm-up calls, one graph is captured for each set of input shapes and then replayed. A function
    that synchronises with the host or reserves too much memory stays eager.
    """

    def __init__(self, function: TensorFunction) -> None:
        self._function = function
        self._call_count = 0
        self._is_capturable = False
        self._initial_reserved_bytes = 0
        self.graphs: dict[tuple[torch.Size, ...], CapturedGraph] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        self._call_count += 1
        if self._call_count <= _WARMUP_CALL_COUNT:
            return self._warm_up(inputs)
        if not self._is_capturable:
            return self._function(*inputs)
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self.graphs:
            first_graph = next(iter(self.graphs.values()), None)
            self.graphs[shapes] = CapturedGraph(self._function, inputs, first_graph)
        return self.graphs[shapes](*inputs)

    def _warm_up(self, inputs: Sequence[Tensor]) -> Tensor:
        """Call the function eagerly on the capture stream, and record whether it can be captured."""
        device = inputs[0].device
        original_debug_mode = torch.cuda.get_sync_debug_mode()
        if self._call_count == 1:
            torch.cuda.empty_cache()
            self._initial_reserved_bytes = torch.cuda.memory_reserved(device)
        with use_capture_stream(device), warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(original_debug_mode)
        has_synchronized = any("called a synchronizing" in str(warning.message) for warning in caught_warnings)
        # What was reserved before, such as features that stay on the GPU, counts as neither used nor available.
        step_bytes = torch.cuda.memory_reserved(device) - self._initial_reserved_bytes
        available_bytes = torch.cuda.get_device_properties(device).total_memory - self._initial_reserved_bytes
        self._is_capturable = not has_synchronized and step_bytes < _MAX_MEMORY_FRACTION * available_bytes
        return output
