"""Select devices and their floating-point precision, and run tasks on several devices in parallel."""

import gc
import os
import threading
import time
from collections.abc import Callable, Sequence

import joblib
import torch
from joblib.externals.loky import get_reusable_executor
from torch import Tensor

type Devices = int | str | torch.device | Sequence[int | str | torch.device] | None
type Task[Item, Result] = Callable[[Item, torch.device], Result]

CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_MIN_BF16_COMPUTE_CAPABILITY = 8
_PARENT_POLL_SECONDS = 0.2


class _WorkerState(threading.local):
    """Whether this thread is running a parallel task, in which case nested calls run serially."""

    is_running_task = False


_worker_state = _WorkerState()


def list_available_devices() -> list[torch.device]:
    """Return every CUDA device, or the CPU if there is none."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpu_count == 0:
        return [CPU]
    return [torch.device("cuda", index) for index in range(gpu_count)]


def resolve_devices(devices: Devices) -> list[torch.device]:
    """Return one device per worker. `devices` is None for all of them, a count, a name or a list of names."""
    available_devices = list_available_devices()
    if devices is None:
        return available_devices

    names: Sequence[int | str | torch.device]
    if isinstance(devices, int):
        names = [CPU] * devices if available_devices == [CPU] else range(devices)
    elif isinstance(devices, str | torch.device):
        names = [devices]
    else:
        names = devices

    try:
        selected_devices = [_parse_device(name) for name in names]
    except TypeError:
        raise TypeError(
            f"devices must be a count, a device name or a list of names, not {type(devices).__name__} ({devices!r})."
        ) from None
    except RuntimeError as error:
        raise ValueError(
            f"devices={devices!r} is not valid ({error}). Pass a list like ['cuda:0', 'cuda:1']."
        ) from None

    are_available = all(device.type == "cpu" or device in available_devices for device in selected_devices)
    if not selected_devices or not are_available:
        available_names = ", ".join(str(device) for device in available_devices)
        raise ValueError(f"devices={devices!r} must name devices of this machine: {available_names}.")
    return selected_devices


def get_reduced_precision(device: torch.device) -> str:
    """Return "bf16" or "fp16" if the device accelerates it in hardware, and otherwise "fp32"."""
    if device.type == "cuda":
        major_version, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major_version >= _MIN_BF16_COMPUTE_CAPABILITY else "fp16"
    return "bf16" if _has_fast_cpu_bf16() else "fp32"


def get_free_memory_bytes(device: torch.device) -> int:
    """Return the memory of a GPU that no process has reserved. A CPU has no memory of its own, so it gets 0."""
    if device.type != "cuda":
        return 0
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes


def resolve_training_precision(precision: str, device: torch.device) -> str:
    """Resolve "auto" from the device's capabilities. Timing is never used, so that a run is reproducible."""
    return get_reduced_precision(device) if precision == "auto" else precision


def run_with_precision(network: Callable[[Tensor], Tensor], precision: str, inputs: Tensor) -> Tensor:
    """Return a network's logits as float32, computed under autocast at `precision`."""
    use_autocast = precision != "fp32"
    dtype = DTYPES[precision] if use_autocast else None
    with torch.autocast(inputs.device.type, dtype=dtype, enabled=use_autocast):
        return network(inputs).float()


def map_over_devices[Item, Result](
    task: Task[Item, Result], items: Sequence[Item], devices: Devices, *, keep_workers: bool = False
) -> list[Result]:
    """Return `task(item, device)` for each item, in order.

    Each device gets one joblib worker. Under joblib's Dask backend, each item is a task on the cluster instead.
    Worker processes exit before this returns, unless `keep_workers` leaves them for a call that follows at once.
    """
    worker_devices = resolve_devices(devices)[: max(1, len(items))]
    if not _worker_state.is_running_task:
        if _is_dask_backend_active():
            return _map_on_cluster(task, items)
        if len(worker_devices) > 1:
            results = _map_in_processes(task, items, worker_devices)
            if not keep_workers:
                _stop_worker_processes()
            return results
    return [task(item, worker_devices[0]) for item in items]


def count_workers(devices: Devices) -> int:
    """Return how many tasks `map_over_devices` runs at once."""
    return joblib.effective_n_jobs(-1) if _is_dask_backend_active() else len(resolve_devices(devices))


def _parse_device(name: int | str | torch.device) -> torch.device:
    """Return the device `name`. A CUDA device always gets an index, so that equal devices compare equal."""
    device = torch.device(name)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", 0)
    return device


def _has_fast_cpu_bf16() -> bool:
    """Return whether bf16 is faster than float32 on this CPU. Emulated bf16 is slower."""
    # The oneDNN check honours ONEDNN_MAX_CPU_ISA, but alone it would accept AVX-512 CPUs that only emulate bf16.
    if not (torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False

    from llvmlite.binding import get_host_cpu_name  # Slow to import, and most CPUs have returned above.

    # AMD's bf16 instructions are faster than float32. Intel's need AMX to be, which many virtual machines hide.
    return torch.cpu._is_amx_tile_supported() or get_host_cpu_name().startswith("znver")


def _is_dask_backend_active() -> bool:
    backend, _ = joblib.parallel.get_active_backend()
    return type(backend).__name__.startswith("Dask")


def _map_on_cluster[Item, Result](task: Task[Item, Result], items: Sequence[Item]) -> list[Result]:
    parallel = joblib.Parallel(n_jobs=-1, batch_size=1)
    return parallel(joblib.delayed(_run_on_cluster_worker)(task, item) for item in items)


def _run_on_cluster_worker[Item, Result](task: Task[Item, Result], item: Item) -> Result:
    (result,) = _run_tasks(task, [item], list_available_devices()[0])
    return result


def _map_in_processes[Item, Result](
    task: Task[Item, Result], items: Sequence[Item], devices: Sequence[torch.device]
) -> list[Result]:
    """Assign the items round-robin to one worker per device, and divide this process's threads among the workers."""
    worker_count = len(devices)
    thread_count = max(1, torch.get_num_threads() // worker_count)
    run_worker = joblib.delayed(_run_local_worker)
    jobs = [
        run_worker(task, items[index::worker_count], device, thread_count=thread_count, parent_pid=os.getpid())
        for index, device in enumerate(devices)
    ]
    # max_nbytes=None disables joblib's memory-mapping of large arguments, which would fill /dev/shm.
    results_by_worker = joblib.Parallel(n_jobs=worker_count, batch_size=1, max_nbytes=None)(jobs)
    return [results_by_worker[index % worker_count][index // worker_count] for index in range(len(items))]


def _stop_worker_processes() -> None:
    """End joblib's idle workers, which would hold their GPU memory for 300 s. Only exiting frees a CUDA context."""
    backend, _ = joblib.parallel.get_active_backend()
    if isinstance(backend, joblib.parallel.LokyBackend):
        get_reusable_executor(reuse=True).shutdown(wait=True)


def _run_local_worker[Item, Result](
    task: Task[Item, Result], items: Sequence[Item], device: torch.device, *, thread_count: int, parent_pid: int
) -> list[Result]:
    """Run one worker's items. Only a child process is limited to `thread_count` threads."""
    if os.getppid() != parent_pid:  # joblib's threading and sequential backends run this in the caller's process.
        return _run_tasks(task, items, device)

    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        return _run_tasks(task, items, device)
    finally:
        torch.set_num_threads(original_thread_count)  # joblib may reuse this process for other jobs.


def _run_tasks[Item, Result](task: Task[Item, Result], items: Sequence[Item], device: torch.device) -> list[Result]:
    _worker_state.is_running_task = True
    try:
        return [task(item, device) for item in items]
    finally:
        _worker_state.is_running_task = False
        if device.type == "cuda":  # This worker may stay alive, as Dask's do.
            gc.collect()
            torch.cuda.empty_cache()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this process when its parent does. An orphan would keep writing to a directory that a new run may resume."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)
