"""Copy tensors between the host and a device, without stalling either of them."""

import numpy as np
import torch
from torch import Tensor


def create_upload_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised host tensor whose `.to(device, non_blocking=True)` neither waits nor copies twice.

    Do not write to it after that call. torch reuses its pinned memory only once the upload has ended.
    """
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def move_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. The host does not wait for an upload to a GPU."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def move_to_host(tensor: Tensor) -> Tensor:
    """Return `tensor.cpu()`. The thread sleeps until the GPU is done, where `.cpu()` would spin on a core."""
    if not tensor.is_cuda:
        return tensor
    with torch.cuda.device(tensor.device):
        host_tensor = tensor.to("cpu", non_blocking=True)
        copy_event = torch.cuda.Event(blocking=True)
        copy_event.record()
        copy_event.synchronize()
    return host_tensor
