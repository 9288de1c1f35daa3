"""`DeviceFeatures`: a copy of cached features in a device's memory, from which one operation gathers a batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ._deadline import NO_DEADLINE, Deadline
from .features import FeatureStorage
from .transfers import create_upload_buffer, move_to_device

_UPLOAD_CHUNK_BYTES = 32 << 20


class DeviceFeatures:
    """Holds `stored_clips`, each (frames, channels, bins) as `storage` encodes it, in one tensor on `device`."""

    def __init__(
        self,
        stored_clips: Sequence[np.ndarray],
        storage: FeatureStorage,
        device: torch.device,
        deadline: Deadline = NO_DEADLINE,
    ) -> None:
        self.device = device
        self._storage = storage
        self._frame_counts = np.array([len(clip) for clip in stored_clips])
        self._first_frames = np.cumsum(self._frame_counts) - self._frame_counts
        shape = (int(self._frame_counts.sum()), *stored_clips[0].shape[1:])
        self._frames = torch.empty(shape, dtype=storage.dtype, device=device)
        self._upload(stored_clips, deadline)

    def _upload(self, stored_clips: Sequence[np.ndarray], deadline: Deadline) -> None:
        """Upload consecutive clips in chunks, so that little host memory is pinned."""
        chunk_indices = self._first_frames * self._frames[0].nbytes // _UPLOAD_CHUNK_BYTES
        for rows in np.split(np.arange(len(stored_clips)), np.flatnonzero(np.diff(chunk_indices)) + 1):
            deadline.check()
            chunk = self._frames.narrow(0, int(self._first_frames[rows[0]]), int(self._frame_counts[rows].sum()))
            buffer = create_upload_buffer(chunk.shape, chunk.dtype, self.device)
            np.concatenate([stored_clips[row] for row in rows.tolist()], out=buffer.numpy())
            chunk.copy_(buffer)

    def read_windows(self, rows: Sequence[int], starts: Sequence[int], width: int) -> Tensor:
        """Return what `CachedFeatures.read_windows` returns. Only three integers per window are uploaded."""
        row_indices = np.asarray(rows)
        locations = np.stack([self._first_frames[row_indices], self._frame_counts[row_indices], np.asarray(starts)])
        first_frames, frame_counts, start_frames = move_to_device(locations, self.device).unsqueeze(2)
        frame_indices = first_frames + (start_frames + torch.arange(width, device=self.device)) % frame_counts
        windows = self._frames.index_select(0, frame_indices.flatten())
        return self._storage.decode(windows.unflatten(0, frame_indices.shape))
