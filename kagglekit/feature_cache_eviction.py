"""The feature cache's size limit: least recently used shards are deleted, unless a process holds a lease on them."""

import math
import os
import re
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from ._messages import format_count, logger

if sys.platform != "win32":
    import fcntl

SHARD_SUFFIX = ".i16"
INDEX_SUFFIX = ".jsonl"
DEFAULT_SIZE_LIMIT_GB = 20.0
_SIZE_LIMIT_VARIABLE = "KAGGLEKIT_CACHE_GB"
_BYTES_PER_GB = 1e9
# `cache=` may be a directory with other files, which are never deleted.
_SHARD_NAME_PATTERN = re.compile(rf".+-[0-9a-f]{{12}}{re.escape(SHARD_SUFFIX)}")


def get_size_limit_bytes() -> float:
    """Return the size limit of one cache directory: $KAGGLEKIT_CACHE_GB, or by default 20 GB."""
    text = os.environ.get(_SIZE_LIMIT_VARIABLE) or str(DEFAULT_SIZE_LIMIT_GB)
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:  # the comparison is false for NaN
        raise ValueError(f"{_SIZE_LIMIT_VARIABLE}={text!r} must be a number of gigabytes, or inf for no limit.")
    return gigabytes * _BYTES_PER_GB


class ShardLease:
    """A shared lock that protects a shard from eviction until this object is collected or its process ends.

    Raises FileNotFoundError if the shard was evicted first.
    """

    def __init__(self, shard_path: Path) -> None:
        descriptor = os.open(shard_path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        if sys.platform != "win32":  # Windows never deletes an open file.
            with suppress(OSError):  # Where locks are not supported, nothing is evicted either.
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        shard_path.stat()  # An eviction may have ended between opening and locking.


def evict_shards(directory: Path, max_bytes: float) -> None:
    """Delete unleased shards of a writable `directory`, least recently used first, until `max_bytes` remain."""
    statuses = {}
    for path in directory.glob(f"*{SHARD_SUFFIX}"):
        if _SHARD_NAME_PATTERN.fullmatch(path.name):
            with suppress(FileNotFoundError):
                statuses[path] = path.stat()
    excess_bytes = sum(status.st_size for status in statuses.values()) - max_bytes
    deleted_sizes = []
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns):
        if excess_bytes <= 0:
            break
        size = statuses[path].st_size
        # An empty shard may belong to a writer that has not taken its lease yet.
        if size and _try_delete_shard(path):
            excess_bytes -= size
            deleted_sizes.append(size)
    if deleted_sizes:
        logger.info(
            f"Evicted {format_count(len(deleted_sizes), 'unused shard')} ({sum(deleted_sizes) / 1e6:,.0f} MB) from the "
            f"feature cache {directory}. {_SIZE_LIMIT_VARIABLE} sets its size limit."
        )


def _try_delete_shard(shard_path: Path) -> bool:
    try:
        if sys.platform == "win32":
            shard_path.unlink()
        else:
            with shard_path.open("r+b") as shard_file:  # NFS grants an exclusive lock only to a writer.
                fcntl.flock(shard_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shard_path.unlink()
        shard_path.with_suffix(INDEX_SUFFIX).unlink(missing_ok=True)
    except OSError:
        return False
    return True
