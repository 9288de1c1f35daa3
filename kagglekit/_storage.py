"""Write files and directories atomically, so that a crash or a full disk never leaves a partial result."""

import ctypes
import errno
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

type PathLike = str | os.PathLike[str]

UNFINISHED_PREFIX = "unfinished-"
LOCK_FILE_NAME = f"{UNFINISHED_PREFIX}lock"
_TEMPORARY_PREFIX = f"{UNFINISHED_PREFIX}write-"
_READ_BLOCK_BYTES = 1 << 20
# Arguments of Linux's renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def _create_temporary_path(path: Path) -> Path:
    """Return a unique sibling of `path`. A rename is atomic only within one file system."""
    return path.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex[:12]}.tmp")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds. Missing parents are created."""
    temporary_path = _create_temporary_path(path)
    with explain_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with explain_full_disk(path):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes) -> None:
    """Atomically replace `path` with `content`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def copy_file(source: Path, path: Path) -> None:
    """Atomically replace `path` with a writable copy of `source`."""
    with write_atomically(path) as temporary_path:
        shutil.copyfile(source, temporary_path)


@contextmanager
def explain_full_disk(path: Path) -> Iterator[None]:
    """Add `path` and a remedy to an ENOSPC error raised in the block."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        message = f"The disk is full, with no space left for {path}. Finished work is kept: free some space and rerun"
        raise OSError(errno.ENOSPC, message) from error


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, except its lock file and temporary files. It need not exist."""
    if not directory.exists():
        return []
    if not directory.is_dir():
        raise FileExistsError(f"{directory} is a file, not a directory. Choose another out=.")
    return [
        path
        for path in sorted(directory.iterdir())
        if path.name != LOCK_FILE_NAME and not path.name.startswith(_TEMPORARY_PREFIX)
    ]


def check_directory_unused(directory: Path) -> None:
    """Raise FileExistsError unless `directory` is missing or empty."""
    if list_directory(directory):
        raise FileExistsError(
            f"{directory} is not empty, and kagglekit never overwrites a directory. Choose another out=."
        )


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose contents appear in `directory` only if the block succeeds."""
    check_directory_unused(directory)
    directory = directory.resolve()
    staging_directory = _create_temporary_path(directory)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        check_directory_unused(directory)
        if directory.exists():
            # It may be the working directory or a mount point, so it cannot be replaced.
            # JSON manifests move last, because they mark the directory as complete.
            for path in sorted(staging_directory.iterdir(), key=lambda path: path.suffix == ".json"):
                shutil.move(path, directory)
        else:
            staging_directory.rename(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def replace_directory_atomically(directory: Path, check_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """Like `create_directory_atomically`, but replace a non-empty `directory` unless `check_replaceable` raises."""
    if not list_directory(directory):
        with create_directory_atomically(directory) as staging_directory:
            yield staging_directory
        return

    check_replaceable(directory)
    directory = directory.resolve()
    # The working directory and a mount point must stay, so their entries are exchanged one by one.
    must_stay = directory == Path.cwd() or directory.is_mount()
    staging_directory = _create_temporary_path(directory / "entry" if must_stay else directory)
    staging_directory.mkdir()
    try:
        yield staging_directory
        check_replaceable(directory)
        if must_stay:
            for path in list(staging_directory.iterdir()):
                _exchange_paths(path, directory / path.name)
        else:
            _exchange_paths(staging_directory, directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _exchange_paths(new_path: Path, path: Path) -> None:
    """Swap two existing paths: in one step where the system can, and otherwise by renames that an error undoes."""
    if sys.platform == "linux":
        rename = getattr(ctypes.CDLL(None), "renameat2", None)
        if rename and rename(_AT_FDCWD, os.fsencode(new_path), _AT_FDCWD, os.fsencode(path), _RENAME_EXCHANGE) == 0:
            return
    previous_path = _create_temporary_path(path)
    path.rename(previous_path)
    try:
        new_path.rename(path)
    except BaseException:
        previous_path.rename(path)
        raise
    previous_path.rename(new_path)


@contextmanager
def lock_file(path: Path, message: str) -> Iterator[None]:
    """Hold the lock file `path`, or raise FileExistsError with `message`. It is released if this process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FileExistsError(message) from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` and delete its stale temporary files."""
    message = f"Another process is writing to {directory}. Wait for it, or choose another out=."
    with lock_file(directory / LOCK_FILE_NAME, message):
        for stale_path in directory.glob(f"{_TEMPORARY_PREFIX}*.tmp"):
            if stale_path.is_file():
                stale_path.unlink(missing_ok=True)
        yield


def compute_crc32(path: Path) -> int:
    """Return the CRC-32 of a file, the checksum that a zip archive also stores for its members."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
