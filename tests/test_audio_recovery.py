import io
import re
import shutil
import sys

import numpy as np
import pytest
import soundfile

from kagglekit.audio_decoding import read_header, read_segments, stream_file
from kagglekit.audio_files import AudioError, Clip, require_single_file

SAMPLE_RATE = 32000
ID3V1_TAG = b"TAG" + bytes(125)


def generate_noise(seconds, sample_rate=SAMPLE_RATE, seed=0):
    return np.random.default_rng(seed).uniform(-0.3, 0.3, round(seconds * sample_rate)).astype("float32")


def encode_audio(samples, audio_format, sample_rate=SAMPLE_RATE, **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, sample_rate, format=audio_format, **options)
    return buffer.getvalue()


def encode_with_pyav(samples, container_format, codec):
    av = pytest.importorskip("av")
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=SAMPLE_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        frame.pts = 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()


def encode_mp3_without_xing_frame(is_start_loud=True):
    """Return 10 s of VBR mp3. Decoders estimate its length from the bit rate of the first frame."""
    parts = [generate_noise(1), np.zeros(9 * SAMPLE_RATE)]
    content = encode_audio(np.concatenate(parts if is_start_loud else parts[::-1]), "MP3")
    return content[content.index(b"\xff\xfb", content.index(b"Xing") + 150) :]


def damage_content(content, fraction, byte_count=64):
    offset = int(len(content) * fraction)
    return content[:offset] + np.random.default_rng(1).bytes(byte_count) + content[offset + byte_count :]


def write_content(path, content):
    path.write_bytes(content)
    return require_single_file(path)


def decode_file(file):
    return np.concatenate(list(stream_file(file, SAMPLE_RATE)))


def decode_content(content):
    return soundfile.read(io.BytesIO(content), dtype="float32")[0]


def parse_lost_seconds(caplog, name):
    return float(re.search(rf"{name} is damaged or truncated: ([\d.]+) s", caplog.text)[1])


def assert_whole_recording(file, expected_seconds):
    """Assert that the header, the stream and the last segment all cover `expected_seconds`."""
    samples = decode_file(file)
    assert len(samples) / SAMPLE_RATE == pytest.approx(expected_seconds, abs=0.2)
    assert read_header(file).duration_seconds == len(samples) / SAMPLE_RATE
    start_seconds = expected_seconds - 1
    (segment,) = read_segments([Clip(file, start_seconds, start_seconds + 0.5)], SAMPLE_RATE)
    np.testing.assert_allclose(segment, samples[start_seconds * SAMPLE_RATE :][: SAMPLE_RATE // 2], atol=1e-5)
    return samples


@pytest.fixture
def without_pyav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)


@pytest.fixture
def with_pyav():
    pytest.importorskip("av")


@pytest.mark.parametrize("is_start_loud", [True, False])
def test_recover_audio_decodes_mp3_without_xing_frame(tmp_path, caplog, with_pyav, is_start_loud):
    assert_whole_recording(write_content(tmp_path / "a.mp3", encode_mp3_without_xing_frame(is_start_loud)), 10)
    assert "are lost" not in caplog.text


@pytest.mark.parametrize("second_rate", [SAMPLE_RATE, 44100, 16000])
def test_recover_audio_decodes_joined_mp3_streams(tmp_path, with_pyav, second_rate):
    first = encode_audio(generate_noise(2), "MP3")
    second = encode_audio(generate_noise(3, second_rate), "MP3", second_rate)
    write_content(tmp_path / "a.mp3", first + ID3V1_TAG + second)
    assert_whole_recording(require_single_file(tmp_path), 5)
    assert_whole_recording(require_single_file(shutil.make_archive(tmp_path / "a", "zip", tmp_path, "a.mp3")), 5)


@pytest.mark.parametrize("audio_format", ["WAV", "FLAC", "OGG"])
@pytest.mark.parametrize(("second_seconds", "second_rate"), [(None, None), (1, SAMPLE_RATE), (6, 44100)])
def test_recover_audio_decodes_joined_streams(tmp_path, without_pyav, audio_format, second_seconds, second_rate):
    first = encode_audio(generate_noise(4), audio_format)
    second = first
    if second_seconds:
        second = encode_audio(generate_noise(second_seconds, second_rate, seed=1), audio_format, second_rate)
    file = write_content(tmp_path / f"a.{audio_format}", first + second)
    samples = assert_whole_recording(file, 4 + (second_seconds or 4))
    np.testing.assert_array_equal(samples[: 4 * SAMPLE_RATE], decode_content(first))


@pytest.mark.parametrize("declared_size", [0, 3000])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_recover_audio_repairs_the_size_fields_of_a_wav_file(tmp_path, without_pyav, declared_size, subtype):
    content = encode_audio(generate_noise(2), "WAV", subtype=subtype)
    offset = content.index(b"data") + 4
    broken = content[:4] + bytes(4) + content[8:offset] + declared_size.to_bytes(4, "little") + content[offset + 4 :]
    samples = assert_whole_recording(write_content(tmp_path / "a.wav", broken), 2)
    np.testing.assert_array_equal(samples, decode_content(content))


@pytest.mark.parametrize(("audio_format", "fraction"), [("FLAC", 0.1), ("FLAC", 0.8), ("OGG", 0.06), ("OGG", 0.6)])
def test_recover_audio_keeps_the_times_after_damage(tmp_path, caplog, with_pyav, audio_format, fraction):
    content = encode_audio(generate_noise(10), audio_format)
    file = write_content(tmp_path / f"a.{audio_format}", damage_content(content, fraction))
    samples = assert_whole_recording(file, 10)
    changed_seconds = np.sum(np.abs(samples - decode_content(content)) > 1e-6) / SAMPLE_RATE
    assert 0 < changed_seconds < 1
    assert parse_lost_seconds(caplog, file.name) == pytest.approx(changed_seconds, abs=0.1)


def test_recover_audio_continues_after_damage_in_an_mp3_file(tmp_path, caplog, with_pyav):
    content = damage_content(encode_audio(generate_noise(10), "MP3"), 0.1, byte_count=3000)
    file = write_content(tmp_path / "a.mp3", content)
    assert len(decode_file(file)) > 9.5 * SAMPLE_RATE
    assert parse_lost_seconds(caplog, "a.mp3") == pytest.approx(10 * 3000 / len(content), abs=0.1)


@pytest.mark.parametrize("audio_format", ["WAV", "FLAC", "MP3", "AIFF", "W64"])
@pytest.mark.parametrize("pyav_fixture", ["with_pyav", "without_pyav"])
def test_read_header_reports_the_seconds_lost_by_truncation(tmp_path, caplog, request, audio_format, pyav_fixture):
    request.getfixturevalue(pyav_fixture)
    content = encode_audio(generate_noise(10), audio_format)
    file = write_content(tmp_path / f"a.{audio_format}", content[: len(content) * 3 // 10])
    assert read_header(file).duration_seconds == pytest.approx(3, abs=0.2)
    assert parse_lost_seconds(caplog, file.name) == pytest.approx(7, abs=0.2)
    assert [len(segment) for segment in read_segments([Clip(file, 8, 9), Clip(file, 1, 2)], 8000)] == [0, 8000]


def test_read_header_reports_a_truncated_ogg_file(tmp_path, caplog):
    content = encode_audio(generate_noise(10), "OGG")
    header = read_header(write_content(tmp_path / "a.ogg", content[: len(content) // 2]))
    assert re.search(rf"a.ogg .* truncated after {header.duration_seconds:.2f} s: at least 0\.[1-9]", caplog.text)


@pytest.mark.parametrize(
    ("name", "container_format", "codec"),
    [("a.m4a", "ipod", "aac"), ("a.mp3", "ipod", "aac"), ("a.m4a", "ipod", "alac"), ("a.aac", "adts", "aac")],
)
def test_recover_audio_decodes_other_codecs_whatever_the_extension(tmp_path, caplog, name, container_format, codec):
    tone = 0.3 * np.sin(np.arange(3 * SAMPLE_RATE, dtype="float32") / 10)
    samples = assert_whole_recording(write_content(tmp_path / name, encode_with_pyav(tone, container_format, codec)), 3)
    assert samples.std() == pytest.approx(tone.std(), rel=0.03)
    assert "are lost" not in caplog.text


@pytest.mark.parametrize(
    ("name", "create_content", "message"),
    [
        ("a.mp3", lambda: encode_audio(generate_noise(3), "MP3") * 2, r"lose 3\.\d+ s of its 6\.\d+ s"),
        ("a.mp3", encode_mp3_without_xing_frame, r"lose [5-8]\.\d+ s of its 10\.\d+ s"),
        ("a.flac", lambda: damage_content(encode_audio(generate_noise(10), "FLAC"), 0.1), r"lose 9\.\d+ s of its 10"),
        ("a.mp3", lambda: b"\0\0\0\x18ftypM4A " + np.random.default_rng(0).bytes(99_999), "not decodable"),
    ],
)
def test_recover_audio_raises_without_pyav(tmp_path, without_pyav, name, create_content, message):
    with pytest.raises(AudioError, match=f"{message}.*pip install av"):
        decode_file(write_content(tmp_path / name, create_content()))


@pytest.mark.parametrize(
    ("audio_format", "prefix", "suffix"),
    [
        ("MP3", b"", ID3V1_TAG),
        ("MP3", b"", b"APETAGEX" + np.random.default_rng(0).bytes(200_000)),
        ("MP3", bytes(700), b""),
        ("WAV", b"", b"LIST" + (2000).to_bytes(4, "little") + b"INFO" + bytes(1996)),
        ("WAV", b"", bytes(4096)),
        ("FLAC", b"", ID3V1_TAG),
        ("OGG", b"", ID3V1_TAG),
    ],
    ids=["mp3-id3", "mp3-ape", "mp3-padding", "wav-list", "wav-padding", "flac-id3", "ogg-id3"],
)
def test_stream_file_ignores_tags_and_padding(tmp_path, caplog, without_pyav, audio_format, prefix, suffix):
    content = encode_audio(generate_noise(2), audio_format)
    samples = assert_whole_recording(write_content(tmp_path / f"a.{audio_format}", prefix + content + suffix), 2)
    np.testing.assert_allclose(samples, decode_content(content), atol=1e-6)
    assert not caplog.records


@pytest.mark.parametrize("audio_format", ["WAV", "FLAC", "OGG", "MP3"])
@pytest.mark.parametrize("pyav_fixture", ["with_pyav", "without_pyav"])
def test_stream_file_never_loses_audio_silently(tmp_path, caplog, request, audio_format, pyav_fixture):
    request.getfixturevalue(pyav_fixture)
    content = encode_audio(generate_noise(4), audio_format)
    rng = np.random.default_rng(0)
    for index in range(10):
        caplog.clear()
        damaged = damage_content(content, rng.uniform(0.2, 0.95), byte_count=int(rng.choice([1, 64, 2000])))
        file = write_content(tmp_path / f"{index}.{audio_format}", damaged)
        try:
            read_header(file)
            seconds = len(decode_file(file)) / SAMPLE_RATE
        except AudioError as error:
            assert pyav_fixture == "without_pyav"
            assert "would lose" in str(error)
            continue
        # Without its last page header, an Ogg file has no declared length.
        if seconds < 3.95 and f"truncated after {seconds:.2f} s" not in caplog.text:
            assert parse_lost_seconds(caplog, audio_format) >= 3.95 - seconds
