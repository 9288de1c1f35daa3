"""Features on disk, so that audio is decoded once: the persistent cache of training, and `submit`'s temporary store.

The cache is a directory of append-only shards that folds, trials and processes share. A file is identified by its
name, size and CRC-32, so a cache stays valid when it or the audio moves. Each writer appends to its own shard, and
lists a clip in that shard's index only after the clip's bytes are written. Readers therefore never wait for a
writer, and a killed writer leaves at most an incomplete last line, which is ignored. The pass that decodes a file for
its features also computes its fingerprint.
"""

import copy
import errno
import io
import math
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._concurrency import map_in_threads
from ._deadline import NO_DEADLINE, Deadline
from ._messages import create_progress_bar
from ._storage import PathLike, explain_full_disk
from ._validation import resolve_path
from .audio_decoding import read_clips
from .audio_files import AudioError, AudioFile, Clip
from .audio_fingerprints import (
    DecodedClip,
    SpectrumAccumulator,
    can_reuse_samples,
    compute_fingerprints,
    stack_fingerprints,
)
from .audio_index import (
    AudioIndex,
    append_fingerprints,
    format_json_lines,
    get_default_cache_directory,
    is_writable_directory,
    read_fingerprints,
    read_json_lines,
)
from .audio_segments import group_clips_into_batches
from .devices import get_free_memory_bytes
from .feature_cache_device import DeviceFeatures
from .feature_cache_eviction import INDEX_SUFFIX, SHARD_SUFFIX, ShardLease, evict_shards, get_size_limit_bytes
from .features import FeatureExtractor, FeatureStorage
from .serializers import format_clip_cache_key
from .transfers import create_upload_buffer
from .windows import slice_rows

_DISK_RESERVE_BYTES = 1 << 20
_AUDIO_SECONDS_PER_BATCH = 120
# The rest is for validation, for later stages, and for another fold on the same GPU.
_MAX_FREE_DEVICE_MEMORY_SHARE = 1 / 3
_TIME_TOLERANCE_SECONDS = 1e-5
_DURATION_TOLERANCE_SECONDS = 0.05


class CacheEntry(NamedTuple):
    """The location of one clip's features."""

    shard_path: str
    first_frame: int
    frame_count: int


_MISSING_ENTRY = CacheEntry("", 0, 0)


class _Batch(NamedTuple):
    rows: list[int]
    files_to_fingerprint: set[AudioFile]


def _count_frame_bytes(extractor: FeatureExtractor) -> int:
    return extractor.storage.dtype.itemsize * math.prod(extractor.frame_shape)


class CachedFeatures:
    """The memory-mapped features of a list of clips, addressed by row. Pickling it copies no features.

    A pickled copy holds no `leases`, so the original must outlive it.
    """

    def __init__(
        self, extractor: FeatureExtractor, entries: Sequence[CacheEntry], leases: Iterable[ShardLease] = ()
    ) -> None:
        self.extractor = extractor
        self._leases = list(leases)
        self._entries = list(entries)
        self._shards: dict[str, np.ndarray] = {}
        self._device_features: DeviceFeatures | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedFeatures, (self.extractor, self._entries)

    def count_frames(self, row: int) -> int:
        return self._entries[row].frame_count

    def copy_to_device(self, device: torch.device, read_frame_count: int, deadline: Deadline = NO_DEADLINE) -> None:
        """Serve `read_windows` from the memory of `device` from now on, if all features fit there.

        `read_frame_count` is the number of frames that will be read. Fewer than are stored would not repay the upload.
        """
        if self._device_features is not None and self._device_features.device == device:
            return
        frame_count = sum(entry.frame_count for entry in self._entries)
        max_bytes = _MAX_FREE_DEVICE_MEMORY_SHARE * get_free_memory_bytes(device)
        if not 0 < frame_count <= min(read_frame_count, max_bytes / _count_frame_bytes(self.extractor)):
            return
        stored_clips = [self._get_stored(row) for row in range(len(self._entries))]
        with suppress(torch.OutOfMemoryError):  # Another process has taken the memory in the meantime.
            self._device_features = DeviceFeatures(stored_clips, self.extractor.storage, device, deadline)

    def compute_peak(self, row: int) -> float:
        """Return the largest feature value of a clip."""
        return float(self._get_stored(row).max()) / self.extractor.storage.scale

    def read_clips(self, rows: Sequence[int], device: torch.device) -> list[Tensor]:
        """Return each row's features, (channels, bins, frames)."""
        return self.extractor.storage.decode_clips([self._get_stored(row) for row in rows], device)

    def read_windows(self, rows: Sequence[int], starts: Sequence[int], width: int, device: torch.device) -> Tensor:
        """Return one window of each row, (rows, channels, bins, width). A clip repeats where it ends."""
        if self._device_features is not None and self._device_features.device == device:
            return self._device_features.read_windows(rows, starts, width)
        windows = [slice_rows(self._get_stored(row), start, width) for row, start in zip(rows, starts, strict=True)]
        buffer = create_upload_buffer((len(windows), *windows[0].shape), self.extractor.storage.dtype, device)
        np.stack(windows, out=buffer.numpy())
        return self.extractor.storage.decode(buffer.to(device, non_blocking=True))

    def read_frames(self, rows: Sequence[int]) -> Tensor:
        """Return the frames of all `rows` on the CPU, (frames, channels * bins)."""
        frames = torch.from_numpy(np.concatenate([self._get_stored(row) for row in rows]))
        return frames.flatten(1).float().div_(self.extractor.storage.scale)

    def _get_stored(self, row: int) -> np.ndarray:
        shard_path, first_frame, frame_count = self._entries[row]
        if not shard_path:  # The clip could not be decoded.
            return np.empty((0, *self.extractor.frame_shape), self.extractor.storage.numpy_dtype)
        if shard_path not in self._shards:
            shard_frame_count = os.path.getsize(shard_path) // _count_frame_bytes(self.extractor)
            shape = (shard_frame_count, *self.extractor.frame_shape)
            self._shards[shard_path] = np.asarray(
                np.memmap(shard_path, self.extractor.storage.numpy_dtype, "r", shape=shape)
            )
        return self._shards[shard_path][first_frame : first_frame + frame_count]


class JoinedFeatures(CachedFeatures):
    """The features of a `JoinedExtractor`, which are read from those of its parts."""

    def __init__(self, extractor: FeatureExtractor, parts: Sequence[CachedFeatures]) -> None:
        super().__init__(extractor, entries=())
        self._parts = list(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedFeatures, (self.extractor, self._parts)

    def count_frames(self, row: int) -> int:
        return min(part.count_frames(row) for part in self._parts)

    def _get_stored(self, row: int) -> np.ndarray:
        arrays = [part._get_stored(row)[: self.count_frames(row)] for part in self._parts]
        return np.concatenate(arrays, axis=-1, dtype="float32")


class FeatureCache:
    """One extractor's features in `directory`. If that is read-only, new features go to the default directory.

    A segment shorter than `window_seconds` is widened to that duration.
    """

    def __init__(self, extractor: FeatureExtractor, window_seconds: float, directory: PathLike | None = None) -> None:
        self._extractor = extractor
        self._window_seconds = window_seconds
        self._frame_bytes = _count_frame_bytes(extractor)
        requested_directory = resolve_path("cache", directory) if directory else get_default_cache_directory()
        if requested_directory.is_file():
            raise ValueError(f"cache={str(directory)!r} is a file. Pass a directory.")
        is_writable = is_writable_directory(requested_directory)
        self._write_directory = requested_directory if is_writable else get_default_cache_directory()
        self._search_directories = list(dict.fromkeys([requested_directory, self._write_directory]))
        self._size_limit_bytes = get_size_limit_bytes()
        self._entries: dict[str, CacheEntry] = {}
        self._leases: list[ShardLease] = []
        self._fingerprints: dict[str, bytes] = {}
        for search_directory in self._search_directories:
            self._fingerprints |= read_fingerprints(search_directory)

    def load(
        self, clips: Sequence[Clip], audio_index: AudioIndex, deadline: Deadline = NO_DEADLINE
    ) -> tuple[CachedFeatures, dict[int, AudioError]]:
        """Compute what is missing. Return the features of `clips`, and the errors of undecodable clips by row."""
        keys = [self._format_key(clip, audio_index) for clip in clips]
        missing = {key: clip for key, clip in zip(keys, clips, strict=True) if key not in self._entries}
        for search_directory in self._search_directories:
            for index_path in sorted(search_directory.glob(f"{self._extractor.cache_key}-*{INDEX_SUFFIX}")):
                with suppress(FileNotFoundError):  # Another process has evicted the shard.
                    self._lease_entries(index_path, missing, audio_index)
        errors = {}
        if missing:
            errors = self._write_shard(missing, audio_index, deadline)
        else:
            self._evict_shards(required_bytes=0)
        entries = [self._entries.get(key, _MISSING_ENTRY) for key in keys]
        features = CachedFeatures(self._extractor, entries, self._leases)
        return features, {row: errors[key] for row, key in enumerate(keys) if key in errors}

    def load_fingerprints(
        self, files: Sequence[AudioFile], audio_index: AudioIndex, deadline: Deadline = NO_DEADLINE
    ) -> np.ndarray:
        """Return one row per file. After `load`, only files that were cached without a fingerprint are decoded."""
        missing_files = [file for file in files if audio_index.digests[file] not in self._fingerprints]
        if missing_files:
            results = map_in_threads(lambda file: compute_fingerprints({file: ()}, audio_index), missing_files)
            with create_progress_bar(len(missing_files), "Fingerprinting", "file") as progress_bar:
                for fingerprints in results:
                    self._store_fingerprints(fingerprints)
                    progress_bar.update()
                    deadline.check()
        return stack_fingerprints(self._fingerprints[audio_index.digests[file]] for file in files)

    def _store_fingerprints(self, fingerprints: dict[str, bytes]) -> None:
        self._fingerprints |= fingerprints
        append_fingerprints(self._write_directory, fingerprints)

    def _format_key(self, clip: Clip, audio_index: AudioIndex) -> str:
        key = format_clip_cache_key(audio_index.digests[clip.file], clip, self._window_seconds)
        if clip.end is not None and clip.file.name.lower().endswith(".mp3"):
            return f"{key}|preroll"  # In a format 1 cache, a seek may have returned the wrong samples.
        return key

    def _covers_clip(self, frame_count: int, clip: Clip, audio_index: AudioIndex) -> bool:
        """Return whether an entry is as long as `clip`. A format 1 cache may hold only the start of a damaged file."""
        file_seconds = audio_index.headers[clip.file].duration_seconds
        end_seconds = file_seconds if clip.end is None else min(clip.end, file_seconds)
        cached_seconds = (frame_count + 1) / self._extractor.frame_rate
        return cached_seconds >= end_seconds - clip.start - _DURATION_TOLERANCE_SECONDS

    def _lease_entries(self, index_path: Path, missing: dict[str, Clip], audio_index: AudioIndex) -> None:
        """Remove from `missing` the clips that one shard holds, and lease that shard if it holds any."""
        if not missing:
            return
        shard_path = index_path.with_suffix(SHARD_SUFFIX)
        shard_frame_count = shard_path.stat().st_size // self._frame_bytes
        entries = {
            key: CacheEntry(str(shard_path), first_frame, frame_count)
            for key, first_frame, frame_count in read_json_lines(index_path)
            if key in missing
            and first_frame + frame_count <= shard_frame_count
            and self._covers_clip(frame_count, missing[key], audio_index)
        }
        if not entries:
            return
        self._leases.append(ShardLease(shard_path))
        if shard_path.parent == self._write_directory:
            with suppress(OSError):  # The modification time is the time of last use.
                os.utime(shard_path)
        self._entries |= entries
        for key in entries:
            del missing[key]

    def _evict_shards(self, required_bytes: int) -> None:
        if is_writable_directory(self._write_directory):
            evict_shards(self._write_directory, self._size_limit_bytes - required_bytes)

    def _reserve_disk_space(self, durations: Sequence[float]) -> None:
        frame_count = sum(1 + int(seconds * self._extractor.frame_rate) for seconds in durations)
        required_bytes = frame_count * self._frame_bytes
        self._evict_shards(required_bytes)
        free_bytes = shutil.disk_usage(self._write_directory).free
        if required_bytes + _DISK_RESERVE_BYTES > free_bytes:
            raise OSError(
                errno.ENOSPC,
                f"The feature cache needs {required_bytes / 1e6:,.0f} MB in {self._write_directory}, but the disk has "
                f"{free_bytes / 1e6:,.0f} MB of free space. Free some, or pass cache= a directory on another disk",
            )

    def _write_shard(
        self, clips_by_key: dict[str, Clip], audio_index: AudioIndex, deadline: Deadline
    ) -> dict[str, AudioError]:
        keys = list(clips_by_key)
        clips = list(clips_by_key.values())
        durations = [
            audio_index.get_duration(clip) if clip.end is None else max(clip.end - clip.start, self._window_seconds)
            for clip in clips
        ]
        self._write_directory.mkdir(parents=True, exist_ok=True)
        self._reserve_disk_space(durations)

        batches = self._plan_batches(clips, durations, audio_index)
        extract_batch = partial(self._extract_batch, clips=clips, audio_index=audio_index)
        shard_path = self._write_directory / f"{self._extractor.cache_key}-{uuid.uuid4().hex[:12]}{SHARD_SUFFIX}"
        errors = {}
        next_frame = 0
        with (
            explain_full_disk(shard_path),
            shard_path.open("wb") as shard_file,
            shard_path.with_suffix(INDEX_SUFFIX).open("wb") as index_file,
            create_progress_bar(len(clips), "Caching features", "clip") as progress_bar,
        ):
            self._leases.append(ShardLease(shard_path))
            for results, fingerprints in map_in_threads(extract_batch, batches):
                self._store_fingerprints(fingerprints)
                index_records = []
                for row, result in results.items():
                    key = keys[row]
                    if isinstance(result, AudioError):
                        errors[key] = result
                        continue
                    shard_file.write(result.data)
                    self._entries[key] = CacheEntry(str(shard_path), next_frame, len(result))
                    index_records.append([key, next_frame, len(result)])
                    next_frame += len(result)
                shard_file.flush()
                index_file.write(format_json_lines(index_records))
                index_file.flush()
                progress_bar.update(len(results))
                deadline.check()
        return errors

    def _plan_batches(self, clips: Sequence[Clip], durations: Sequence[float], audio_index: AudioIndex) -> list[_Batch]:
        """Group the clips into batches. A file is fingerprinted in its first batch, which holds its earliest clips."""
        known_digests = set(self._fingerprints)
        batches = []
        for rows in group_clips_into_batches(clips, durations, _AUDIO_SECONDS_PER_BATCH):
            files = {clips[row].file for row in rows if audio_index.digests[clips[row].file] not in known_digests}
            known_digests.update(audio_index.digests[file] for file in files)
            batches.append(_Batch(rows, files))
        return batches

    def _extract_batch(
        self, batch: _Batch, *, clips: Sequence[Clip], audio_index: AudioIndex
    ) -> tuple[dict[int, np.ndarray | AudioError], dict[str, bytes]]:
        """Decode a batch once. Return its stored features by row, and its new fingerprints by file digest."""
        extractor = self._extractor

        def extract_clip(blocks: Iterable[np.ndarray]) -> tuple[Tensor, SpectrumAccumulator]:
            accumulator = SpectrumAccumulator(extractor.sample_rate)
            return extractor.extract_stream(accumulator.observe(blocks)), accumulator

        batch_clips = [clips[row] for row in batch.rows]
        results = read_clips(batch_clips, extractor.sample_rate, self._window_seconds, extract_clip)
        features = [result if isinstance(result, AudioError) else result[0] for result in results]
        decoded_clips: dict[AudioFile, list[DecodedClip]] = {file: [] for file in batch.files_to_fingerprint}
        for clip, result in zip(batch_clips, results, strict=True):
            if clip.file in decoded_clips and not isinstance(result, AudioError) and self._is_exact(clip, audio_index):
                decoded_clips[clip.file].append(DecodedClip(clip, result[1]))
        fingerprints = compute_fingerprints(decoded_clips, audio_index)
        return dict(zip(batch.rows, _encode_results(extractor.storage, features), strict=True)), fingerprints

    def _is_exact(self, clip: Clip, audio_index: AudioIndex) -> bool:
        """Return whether the samples that are decoded for `clip` span its own time range and a fingerprint's band."""
        if not can_reuse_samples(self._extractor.sample_rate):
            return False
        if clip.end is None:
            return True
        available_seconds = min(clip.end, audio_index.headers[clip.file].duration_seconds) - clip.start
        return available_seconds > self._window_seconds - _TIME_TOLERANCE_SECONDS  # A shorter segment is widened.


def load_cached_features(
    extractor: FeatureExtractor,
    clips: Sequence[Clip],
    audio_index: AudioIndex,
    *,
    window_seconds: float,
    directory: PathLike | None,
    device: torch.device,
    deadline: Deadline,
) -> tuple[FeatureCache, CachedFeatures, dict[int, AudioError]]:
    """Call `FeatureCache.load` for each part of `extractor`. Also return the last cache, which has every fingerprint.

    Only an expensive part runs on `device`, because decoding limits the speed of the others.
    """
    parts = []
    errors: dict[int, AudioError] = {}
    for part in extractor.parts:
        cache = FeatureCache(copy.deepcopy(part).to(device) if part.is_expensive else part, window_seconds, directory)
        features, part_errors = cache.load(clips, audio_index, deadline)
        features.extractor = part  # This releases a loaded encoder.
        parts.append(features)
        errors |= part_errors
    return cache, parts[0] if len(parts) == 1 else JoinedFeatures(extractor, parts), errors


def _encode_results(storage: FeatureStorage, results: Sequence[Tensor | AudioError]) -> list[np.ndarray | AudioError]:
    encoded = iter(storage.encode_clips([result for result in results if isinstance(result, Tensor)]))
    return [result if isinstance(result, AudioError) else next(encoded) for result in results]


class _StoredArray(NamedTuple):
    offset: int
    shape: tuple[int, ...]


class TemporaryFeatureStore:
    """Features by row, in an anonymous file that is deleted with the process. It is thread-safe.

    If the disk fills up, the store empties itself and stays empty, because the submission needs that space more.
    """

    def __init__(self, storage: FeatureStorage) -> None:
        self._storage = storage
        self._file: io.BufferedRandom | None = None
        self._entries: dict[int, _StoredArray | AudioError] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    @property
    def row_count(self) -> int:
        return len(self._entries)

    def write(self, rows: Sequence[int], features: Sequence[Tensor | AudioError]) -> None:
        """Store each row's features, or the error that explains why it has none."""
        encoded = _encode_results(self._storage, features)
        with self._lock:
            if self._is_closed:
                return
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it.
                for row, result in zip(rows, encoded, strict=True):
                    if isinstance(result, AudioError):
                        self._entries[row] = result
                    else:
                        self._entries[row] = _StoredArray(self._file.seek(0, os.SEEK_END), result.shape)
                        self._file.write(result.data)
                self._file.flush()
            except OSError:
                self.close()

    def read(self, rows: Sequence[int], device: torch.device) -> list[Tensor | AudioError] | None:
        """Return the features of `rows` on `device`, or None unless all of them are stored."""
        with self._lock:
            if self._file is None or any(row not in self._entries for row in rows):
                return None
            entries = [self._entries[row] for row in rows]
            arrays = [entry for entry in entries if isinstance(entry, _StoredArray)]
            if not arrays:
                return [entry for entry in entries if isinstance(entry, AudioError)]
            frame_counts = [array.shape[0] for array in arrays]
            buffer = create_upload_buffer((sum(frame_counts), *arrays[0].shape[1:]), self._storage.dtype, device)
            for array, destination in zip(arrays, np.split(buffer.numpy(), np.cumsum(frame_counts[:-1])), strict=True):
                self._file.seek(array.offset)
                self._file.readinto(destination.data)
        features = iter(self._storage.decode(buffer.to(device, non_blocking=True)).split(frame_counts, dim=-1))
        return [entry if isinstance(entry, AudioError) else next(features) for entry in entries]

    def close(self) -> None:
        """Delete the stored features."""
        with self._lock:
            if self._file is not None:
                with suppress(OSError):
                    self._file.close()
            self._file = None
            self._entries = {}
            self._is_closed = True
