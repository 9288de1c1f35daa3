"""`AudioIndex`: each audio file's header, digest and fingerprint, remembered between runs so that it is read once."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ._concurrency import map_in_threads
from ._deadline import NO_DEADLINE, Deadline
from ._storage import compute_crc32, explain_full_disk
from .audio_decoding import AudioHeader, read_headers
from .audio_files import AudioError, AudioFile, Clip, open_archive

_INDEX_FILE_NAME = "files.jsonl"
# Headers that format 1 remembered, with no prefix, are too short for joined or irregular streams.
_HEADER_KEY_PREFIX = "header-2|"
_FINGERPRINT_KEY_PREFIX = "fingerprint-2|"
# A file system's timestamps may be this coarse, so a newer file could change again without changing them.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_FILES_PER_DEADLINE_CHECK = 256


def get_default_cache_directory() -> Path:
    """Return $KAGGLEKIT_CACHE, or `kagglekit` in the user's cache directory, which Kaggle does not save as output."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KAGGLEKIT_CACHE") or user_cache_directory / "kagglekit").expanduser().absolute()


def is_writable_directory(directory: Path) -> bool:
    """Create `directory` if possible, and return whether files may be written to it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    has_write_bit = bool(directory.stat().st_mode & 0o222)  # `os.access` alone is always true for root.
    return has_write_bit and os.access(directory, os.W_OK)


def read_json_lines(path: Path) -> Iterator[Any]:
    """Yield the records of an append-only file, without those that a killed writer left incomplete."""
    for line in path.read_bytes().split(b"\n")[:-1]:
        try:
            yield json.loads(line)
        except ValueError:
            continue


def format_json_lines(records: Iterable[Any]) -> bytes:
    """Return one line of JSON per record."""
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@dataclass(frozen=True)
class AudioIndex:
    """The header and the path-independent digest of each usable file, and the error of each other file."""

    digests: dict[AudioFile, str]
    headers: dict[AudioFile, AudioHeader]
    errors: dict[AudioFile, AudioError]

    def get_duration(self, clip: Clip) -> float:
        """Return the duration of `clip` in seconds."""
        return clip.get_duration(self.headers[clip.file].duration_seconds)

    def compute_file_ids(self, clips: Sequence[Clip]) -> np.ndarray:
        """Return an int64 for the name and bytes of each clip's file. A member's `seen` array holds these values."""
        files = {clip.file for clip in clips}
        hashes = {file: hashlib.sha256(self.digests[file].encode()).digest()[:8] for file in files}
        return np.frombuffer(b"".join(hashes[clip.file] for clip in clips), "<i8").copy()


class _FileVersion(NamedTuple):
    """`key` changes whenever the file does, provided that `is_reliable` is true."""

    key: str
    is_reliable: bool


def _get_file_version(file: AudioFile) -> _FileVersion:
    if file.array is not None:  # Its header and digest cost nothing, so they are not remembered.
        return _FileVersion("", is_reliable=False)
    try:
        if file.is_zipped:
            info = open_archive(file.root).getinfo(file.name)
            return _FileVersion(f"{_HEADER_KEY_PREFIX}{file.name}|{info.file_size}|{info.CRC}", is_reliable=True)
        status = file.path.stat()
    except (OSError, KeyError):  # Reading the header reports the cause.
        return _FileVersion("", is_reliable=False)
    key = f"{_HEADER_KEY_PREFIX}{file.path}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}|{status.st_ino}"
    return _FileVersion(key, is_reliable=time.time_ns() - status.st_ctime_ns > _TIMESTAMP_RESOLUTION_NS)


def _compute_file_digest(file: AudioFile) -> str:
    if file.array is not None:
        return file.array.digest
    if file.is_zipped:
        info = open_archive(file.root).getinfo(file.name)
        size = info.file_size
        crc = info.CRC
    else:
        size = file.path.stat().st_size
        crc = compute_crc32(file.path)
    # Among 20,000 clips of equal size, two CRCs can collide. The name keeps them apart.
    return f"{PurePosixPath(file.name).name}|{size}|{crc:08x}"


def _read_records(directory: Path) -> dict[str, list[Any]]:
    index_path = directory / _INDEX_FILE_NAME
    return {record[0]: record[1:] for record in read_json_lines(index_path)} if index_path.is_file() else {}


def _append_records(directory: Path, records: Sequence[Sequence[object]]) -> None:
    if not records or not is_writable_directory(directory):
        return
    index_path = directory / _INDEX_FILE_NAME
    with explain_full_disk(index_path), index_path.open("ab") as index_file:
        # The leading newline ends a line that a killed writer may have left incomplete.
        index_file.write(b"\n" + format_json_lines(records))


def read_fingerprints(directory: Path) -> dict[str, bytes]:
    """Return the audio fingerprints that `directory` remembers, by file digest."""
    return {
        key.removeprefix(_FINGERPRINT_KEY_PREFIX): bytes.fromhex(values[0])
        for key, values in _read_records(directory).items()
        if key.startswith(_FINGERPRINT_KEY_PREFIX)
    }


def append_fingerprints(directory: Path, fingerprints: Mapping[str, bytes]) -> None:
    """Remember audio fingerprints by file digest, unless `directory` is read-only."""
    records = [[_FINGERPRINT_KEY_PREFIX + digest, value.hex()] for digest, value in fingerprints.items()]
    _append_records(directory, records)


def index_audio_files(files: Iterable[AudioFile], deadline: Deadline = NO_DEADLINE) -> AudioIndex:
    """Read the header and compute the digest of each file, unless the default cache directory remembers both.

    If `deadline` passes, the files that have been read are remembered, and DeadlineExceeded is raised.
    """
    records = _read_records(get_default_cache_directory())
    versions = {file: _get_file_version(file) for file in dict.fromkeys(files)}
    digests = {}
    headers = {}
    for file, version in versions.items():
        if not file.lookup_error and version.key in records:
            digests[file], sample_rate, duration_seconds = records[version.key]
            headers[file] = AudioHeader(sample_rate, duration_seconds)

    errors: dict[AudioFile, AudioError] = {}
    new_files = [file for file in versions if file not in headers]
    for batch_index, batch in enumerate(batched(new_files, _FILES_PER_DEADLINE_CHECK)):
        if batch_index:  # Every call makes progress.
            deadline.check()
        new_headers, new_errors = read_headers(batch)
        headers |= new_headers
        errors |= new_errors
        digests |= zip(new_headers, map_in_threads(_compute_file_digest, new_headers), strict=True)
        new_records = [
            [versions[file].key, digests[file], header.sample_rate, header.duration_seconds]
            for file, header in new_headers.items()
            if versions[file].is_reliable
        ]
        _append_records(get_default_cache_directory(), new_records)
    return AudioIndex(digests, headers, errors)
