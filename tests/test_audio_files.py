import os
import shutil
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest
import soundfile

import kagglekit as kk
from kagglekit import audio_files, limits
from kagglekit.audio_files import AudioError, AudioFile, FileResolver, list_audio_files


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def create_zip_member(directory, content):
    with zipfile.ZipFile(directory / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.wav", content)
    return audio_files.require_single_file(directory / "a.zip")


def test_list_audio_files_skips_hidden_and_other_files(tmp_path):
    names = ["b.WAV", "a/c.ogg", "d.m4a", "._b.wav", "__MACOSX/e.wav", ".git/f.wav", "notes.txt"]
    directory = create_files(tmp_path / "clips", *names)
    archive_path = shutil.make_archive(directory, "zip", directory)
    assert list(list_audio_files(directory)) == ["a/c.ogg", "b.WAV", "d.m4a"]
    assert list(list_audio_files(archive_path)) == ["a/c.ogg", "b.WAV", "d.m4a"]


def test_list_audio_files_follows_symbolic_links_without_cycles(tmp_path):
    create_files(tmp_path, "clips/a.wav", "other/b.wav")
    (tmp_path / "clips" / "cycle").symlink_to(tmp_path / "clips")
    (tmp_path / "clips" / "link").symlink_to(tmp_path / "other")
    assert list(list_audio_files(tmp_path / "clips")) == ["a.wav", "link/b.wav"]


@pytest.mark.parametrize(
    ("audio", "error_type", "message"),
    [
        (3, TypeError, r"^audio must be a path.*not int"),
        (["a.wav", None], TypeError, "^Each item of audio must be a path"),
        (["x/a.wav", "y/a.wav"], ValueError, r"a\.wav more than once"),
        ("missing", FileNotFoundError, "does not exist"),
        ("broken.zip", ValueError, "not a complete zip file"),
        ("text", ValueError, "contains no audio files"),
        ("pair", ValueError, "contains 2 audio files"),
    ],
)
def test_require_single_file_rejects_invalid_sources(tmp_path, monkeypatch, audio, error_type, message):
    monkeypatch.chdir(create_files(tmp_path, "broken.zip", "text/a.txt", "pair/a.wav", "pair/b.wav"))
    with pytest.raises(error_type, match=message):
        audio_files.require_single_file(audio)


@pytest.mark.parametrize(
    ("clip_id", "expected_names"),
    [
        ("a", ["a.wav"]),
        ("./a.wav", ["a.wav"]),
        ("a.ogg", ["a.wav"]),
        ("train/a.wav", ["a.wav"]),
        ("test/a.wav", []),
        ("owl\\b.ogg", ["owl/b.ogg"]),
        ("b.wav", ["dog/b.wav"]),
        ("b", ["dog/b.wav", "owl/b.ogg"]),
    ],
)
def test_find_matches_returns_the_closest_files(clip_id, expected_names):
    files = {name: AudioFile("input/train", name) for name in ("a.wav", "dog/a.wav", "dog/b.wav", "owl/b.ogg")}
    assert [file.name for file in FileResolver(files, "train").find_matches(clip_id)] == expected_names


def test_resolve_records_missing_and_ambiguous_ids():
    resolver = FileResolver({name: AudioFile("train", name) for name in ("a.wav", "a.ogg")}, "train")
    assert resolver.resolve("a.wav") == AudioFile("train", "a.wav")
    assert resolver.resolve("b").lookup_error == "not found in train"
    assert resolver.resolve("a").lookup_error.startswith("could be any of a.wav, a.ogg")


@pytest.mark.parametrize(("header_only", "max_in_memory_bytes"), [(True, 1000), (False, 1000), (False, 10)])
def test_open_zip_member_returns_a_seekable_stream(tmp_path, monkeypatch, header_only, max_in_memory_bytes):
    monkeypatch.setattr(audio_files, "_MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    with audio_files.open_zip_member(create_zip_member(tmp_path, bytes(range(100))), header_only) as stream:
        assert stream.read(2) == bytes([0, 1])
        assert stream.seek(-10, 2) == 90
        assert stream.seek(8, 1) == 98
        assert stream.read(5) == bytes([98, 99])


@pytest.mark.parametrize("limit", ["ZIP_RATIO_FROM_BYTES", "ZIP_MEMBER_BYTES"])
def test_open_zip_member_enforces_the_size_limits(tmp_path, monkeypatch, limit):
    file = create_zip_member(tmp_path, bytes(1_000_000))
    monkeypatch.setattr(limits, limit, 1000)
    with pytest.raises(AudioError, match=r"expands from .* to 1,000,000 bytes"):
        audio_files.open_zip_member(file, header_only=True)


def test_format_file_errors_groups_by_cause():
    errors = {AudioFile("root", name): AudioError(cause) for name, cause in [("a", "x"), ("b", "y"), ("c", "x")]}
    expected = "3 audio files cannot be used:\n  a, c: x\n  b: y"
    assert audio_files.format_file_errors(errors, "") == expected
    assert audio_files.format_file_errors(errors, "or omit them") == expected + "\nFix them, or omit them."


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(("form", "encoding"), [("NFC", "utf-8"), ("NFD", "utf-8"), ("NFC", "latin-1")])
def test_resolve_finds_names_in_any_encoding(tmp_path, is_zipped, form, encoding):
    stored_name = unicodedata.normalize(form, "forêt/mésange.wav").encode(encoding)
    if is_zipped:
        # zipfile sets the UTF-8 flag for any name that is not ASCII, so the name is replaced afterwards.
        placeholder = "x" * len(stored_name)
        source = tmp_path / "audio.zip"
        with zipfile.ZipFile(source, "w") as archive:
            archive.writestr(placeholder, b"content")
        source.write_bytes(source.read_bytes().replace(placeholder.encode(), stored_name))
    else:
        source = create_files(tmp_path / "audio", os.fsdecode(stored_name))
        (source / os.fsdecode(stored_name)).write_bytes(b"content")
    files = list_audio_files(source)
    assert list(files) == [unicodedata.normalize(form, "forêt/mésange.wav")]
    for clip_id in ("forêt/mésange.wav", "mésange", "me\u0301sange.wav", "m\udce9sange.wav"):
        with audio_files.open_audio_file(FileResolver(files, "audio").resolve(clip_id)) as stream:
            assert stream.read() == b"content"


def test_list_audio_files_keeps_names_that_differ_only_in_encoding(tmp_path):
    create_files(tmp_path, "é.wav", "e\u0301.wav", "\udce9.wav")
    files = list_audio_files(tmp_path)
    assert set(files) == {"é.wav", "e\u0301.wav", "%e9.wav"}
    assert [FileResolver(files, "audio").resolve(name) for name in files] == list(files.values())


def test_list_audio_files_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(create_files(tmp_path, "audio/a.wav")))
    expected = AudioFile(str(tmp_path / "audio"), "a.wav")
    for audio in ("~/audio", "~/audio/a.wav", ["~/audio/a.wav"]):
        assert list_audio_files(audio) == {"a.wav": expected}
    assert FileResolver({"a.wav": expected}, "audio").resolve("~/audio/a.wav") == expected


def test_predict_and_submit_write_utf8_ids_for_any_file_name_encoding(tmp_path, model):
    (tmp_path / "test").mkdir()
    for stored_name in ("e\u0301te\u0301.wav", "for\udceat.wav"):
        with (tmp_path / "test" / stored_name).open("wb") as stream:
            soundfile.write(stream, np.random.default_rng(0).uniform(-0.5, 0.5, 8000), 8000, format="WAV")
    scores = kk.predict(model, tmp_path / "test")
    assert list(scores.index) == ["e\u0301te\u0301.wav", "forêt.wav"]
    scores.set_axis(["été.wav", "forêt.wav"]).to_csv(tmp_path / "sample_submission.csv", index_label="fname")
    report = kk.submit(model, tmp_path, out=tmp_path / "submission.csv")
    assert report.fallback_ids == []
    assert list(pd.read_csv(report.path)["fname"]) == ["été.wav", "forêt.wav"]


def test_list_audio_files_rejects_a_dataframe():
    with pytest.raises(TypeError, match="audio must be a path or a list of paths, not DataFrame"):
        list_audio_files(pd.DataFrame({"fname": ["a.wav"]}))
