import errno
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from kagglekit import _storage


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_write_file_replaces_the_content(tmp_path):
    _storage.write_file(tmp_path / "a", b"old")
    _storage.write_file(tmp_path / "a", b"new")
    assert (tmp_path / "a").read_bytes() == b"new"
    assert list_names(tmp_path) == ["a"]


@pytest.mark.parametrize(("code", "message"), [(errno.ENOSPC, r"disk is full.*a\.bin"), (errno.EIO, "system text$")])
def test_write_atomically_keeps_the_old_file_after_an_error(tmp_path, code, message):
    path = tmp_path / "a.bin"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match=message) as raised, _storage.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"partial")
        raise OSError(code, "system text")
    assert raised.value.errno == code
    assert path.read_bytes() == b"old"
    assert list_names(tmp_path) == ["a.bin"]


def test_copy_file_makes_a_read_only_source_writable(tmp_path):
    (tmp_path / "source").write_bytes(b"content")
    (tmp_path / "source").chmod(0o444)
    _storage.copy_file(tmp_path / "source", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"content"
    assert (tmp_path / "copy").stat().st_mode & 0o200


def test_check_directory_unused_rejects_files_and_non_empty_directories(tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(FileExistsError, match="is not empty"):
        _storage.check_directory_unused(tmp_path)
    with pytest.raises(FileExistsError, match="is a file"):
        _storage.check_directory_unused(tmp_path / "a")


def test_create_directory_atomically_publishes_at_the_end(tmp_path):
    with _storage.create_directory_atomically(tmp_path / "out") as staging_directory:
        (staging_directory / "a").touch()
        assert not (tmp_path / "out").exists()
    assert list_names(tmp_path) == ["out"]
    assert list_names(tmp_path / "out") == ["a"]


def test_create_directory_atomically_reuses_an_empty_directory(tmp_path):
    inode = tmp_path.stat().st_ino
    with _storage.create_directory_atomically(tmp_path) as staging_directory:
        (staging_directory / "a").touch()
    assert tmp_path.stat().st_ino == inode
    assert list_names(tmp_path) == ["a"]


def test_create_directory_atomically_cleans_up_after_an_error(tmp_path):
    with pytest.raises(KeyError), _storage.create_directory_atomically(tmp_path / "out") as staging_directory:
        (staging_directory / "a").touch()
        raise KeyError
    assert list_names(tmp_path) == []


def test_lock_directory_excludes_a_second_writer(tmp_path):
    with _storage.lock_directory(tmp_path):
        assert _storage.list_directory(tmp_path) == []
        with pytest.raises(FileExistsError, match="Another process"), _storage.lock_directory(tmp_path):
            pass
    assert list_names(tmp_path) == []


def test_lock_directory_deletes_stale_temporary_files(tmp_path):
    (tmp_path / "unfinished-write-0123.tmp").touch()
    (tmp_path / "user.tmp").touch()
    assert _storage.list_directory(tmp_path) == [tmp_path / "user.tmp"]
    with _storage.lock_directory(tmp_path):
        pass
    assert list_names(tmp_path) == ["user.tmp"]


def test_compute_crc32_matches_zlib_across_blocks(tmp_path):
    content = np.random.default_rng(0).bytes(2_500_000)
    (tmp_path / "a").write_bytes(content)
    assert _storage.compute_crc32(tmp_path / "a") == zlib.crc32(content)


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_replace_directory_atomically_swaps_the_contents(tmp_path, monkeypatch, platform):
    directory = tmp_path / "output"
    directory.mkdir()
    (directory / "previous.txt").touch()
    monkeypatch.setattr(_storage, "sys", SimpleNamespace(platform=platform))
    with _storage.replace_directory_atomically(directory, lambda path: None) as staging_directory:
        (staging_directory / "new.txt").touch()
        assert list(directory.iterdir()) == [directory / "previous.txt"]
    assert sorted(tmp_path.rglob("*")) == [directory, directory / "new.txt"]


def test_write_file_creates_missing_parents(tmp_path):
    _storage.write_file(tmp_path / "a" / "b" / "file", b"content")
    assert (tmp_path / "a" / "b" / "file").read_bytes() == b"content"
