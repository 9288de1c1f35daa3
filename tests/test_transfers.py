import numpy as np
import pytest
import torch

from kagglekit.transfers import create_upload_buffer, move_to_device, move_to_host

DEVICES = [torch.device("cpu"), pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_create_upload_buffer_is_not_reused_before_its_upload_ends(device):
    uploads = []
    for value in range(20):
        buffer = create_upload_buffer((1 << 20,), torch.int16, device)
        buffer.numpy()[:] = value
        uploads.append(buffer.to(device, non_blocking=True))
    assert [move_to_host(upload).unique().item() for upload in uploads] == list(range(20))


@pytest.mark.parametrize("device", DEVICES)
def test_move_to_host_waits_for_the_result(device):
    array = np.arange(1 << 20)
    np.testing.assert_array_equal(move_to_host(move_to_device(array, device).cumsum(0)), array.cumsum())
