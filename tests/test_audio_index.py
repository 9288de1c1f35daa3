import hashlib
import shutil
import zlib

import pytest
from support import write_audio

from kagglekit import audio_index
from kagglekit.audio_files import Clip, list_audio_files


def index_source(source):
    files = list(list_audio_files(source).values())
    return files, audio_index.index_audio_files(files)


def test_compute_file_ids_keeps_the_format_1_meaning(tmp_path):
    content = write_audio(tmp_path / "audio/a.wav").read_bytes()
    digest = hashlib.sha256(f"a.wav|{len(content)}|{zlib.crc32(content):08x}".encode()).digest()
    for source in (tmp_path / "audio", shutil.make_archive(tmp_path / "audio", "zip", tmp_path / "audio")):
        (file,), index = index_source(source)
        assert index.compute_file_ids([Clip(file)]).tolist() == [int.from_bytes(digest[:8], "little", signed=True)]


def test_index_audio_files_reads_a_header_again_only_if_the_file_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(audio_index, "_TIMESTAMP_RESOLUTION_NS", -(10**9))
    path = write_audio(tmp_path / "a.wav", seconds=1.0)
    index_source(path)
    with monkeypatch.context() as patch:
        patch.setattr(audio_index, "read_headers", lambda files: ({}, {}))
        (file,), index = index_source(path)
    assert index.get_duration(Clip(file)) == 1.0
    _, index = index_source(write_audio(path, seconds=2.0))
    assert index.get_duration(Clip(file)) == 2.0


def test_index_audio_files_reports_an_undecodable_file(tmp_path):
    (tmp_path / "a.wav").write_text("text")
    (file,), index = index_source(tmp_path)
    assert list(index.errors) == [file]
    assert not index.headers


def test_read_fingerprints_ignores_an_incomplete_line(tmp_path):
    audio_index.append_fingerprints(tmp_path, {"a": b"\x01", "b": b"\x02"})
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-4])
    audio_index.append_fingerprints(tmp_path, {"c": b"\x03"})
    assert audio_index.read_fingerprints(tmp_path) == {"a": b"\x01", "c": b"\x03"}


@pytest.mark.parametrize(("variable", "name"), [("KAGGLEKIT_CACHE", "x"), ("XDG_CACHE_HOME", "x/kagglekit")])
def test_get_default_cache_directory_expands_the_home_directory(variable, name, tmp_path, monkeypatch):
    monkeypatch.delenv("KAGGLEKIT_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/x")
    assert audio_index.get_default_cache_directory() == tmp_path / name
