import multiprocessing
import shutil

import numpy as np
import pytest
import soundfile
import soxr
from support import TINY_RECIPE

import kagglekit as kk
from kagglekit import audio_decoding, limits
from kagglekit.audio_decoding import AudioHeader, read_clips, read_header, read_headers, read_segments, stream_file
from kagglekit.audio_files import AudioError, AudioFile, Clip, list_audio_files, require_single_file

SAMPLE_RATE = 8000


def write_samples(path, samples, sample_rate=SAMPLE_RATE, subtype="FLOAT"):
    soundfile.write(path, samples, sample_rate, subtype)
    return require_single_file(path)


def generate_noise(seconds, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, round(seconds * SAMPLE_RATE)).astype("float32")


def concatenate_blocks(blocks):
    return np.concatenate(list(blocks))


def decode_file(file):
    return concatenate_blocks(stream_file(file, SAMPLE_RATE))


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT"])
@pytest.mark.parametrize("channel_count", [1, 2])
def test_stream_file_matches_soundfile_in_directories_and_archives(tmp_path, monkeypatch, subtype, channel_count):
    monkeypatch.setattr(audio_decoding, "BLOCK_VALUES", 3000)
    (tmp_path / "clips").mkdir()
    file = write_samples(tmp_path / "clips" / "a.WAV", generate_noise(1).reshape(-1, channel_count), subtype=subtype)
    zip_member = require_single_file(shutil.make_archive(tmp_path / "clips", "zip", tmp_path / "clips"))
    expected = soundfile.read(file.path, always_2d=True)[0].mean(axis=1)
    for source in (file, zip_member):
        np.testing.assert_allclose(decode_file(source), expected, atol=1e-6)
        assert read_header(source) == AudioHeader(SAMPLE_RATE, 1 / channel_count)


def test_stream_file_resamples_across_block_boundaries(tmp_path, monkeypatch):
    monkeypatch.setattr(audio_decoding, "BLOCK_VALUES", 1000)
    samples = generate_noise(1)
    file = write_samples(tmp_path / "a.wav", samples, sample_rate=22050)
    np.testing.assert_allclose(decode_file(file), soxr.resample(samples, 22050, SAMPLE_RATE), atol=1e-5)


@pytest.mark.parametrize("suffix", ["m4a", "mp3", "ogg", "opus"])
def test_stream_file_decodes_lossy_formats_like_flac(real_data_directory, suffix):
    if suffix == "m4a":
        pytest.importorskip("av")
    expected = decode_file(require_single_file(real_data_directory / "formats" / "lena.flac"))
    samples = decode_file(require_single_file(real_data_directory / "formats" / f"lena.{suffix}"))
    assert len(samples) == pytest.approx(len(expected), rel=0.01)
    expected_spectrum, spectrum = (np.abs(np.fft.rfft(values, 1 << 17)) for values in (expected, samples))
    assert np.corrcoef(spectrum, expected_spectrum)[0, 1] > 0.95


def test_stream_file_decodes_unusual_and_truncated_files(real_data_directory, tmp_path):
    directory = real_data_directory / "formats"
    (tmp_path / "truncated.ogg").write_bytes((directory / "lena.ogg").read_bytes()[:10_000])
    files = list_audio_files([tmp_path / "truncated.ogg", directory / "party.mp3", *directory.glob("test-*.wav")])
    assert len(files) == 8
    for file in files.values():
        samples = decode_file(file)
        assert np.isfinite(samples).all()
        assert len(samples) == pytest.approx(read_header(file).duration_seconds * SAMPLE_RATE, abs=1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_stream_file_reads_one_archive_from_forked_workers(tmp_path):
    (tmp_path / "clips").mkdir()
    for seed in range(20):
        write_samples(tmp_path / "clips" / f"{seed}.wav", generate_noise(1, seed))
    files = list(list_audio_files(shutil.make_archive(tmp_path / "clips", "zip", tmp_path / "clips")).values()) * 10
    expected = [decode_file(file) for file in files]
    with multiprocessing.get_context("fork").Pool(3) as pool:
        np.testing.assert_array_equal(pool.map(decode_file, files, chunksize=1), expected)


def test_read_header_measures_a_truncated_flac_file(tmp_path):
    file = write_samples(tmp_path / "a.flac", generate_noise(10), subtype="PCM_16")
    content = file.path.read_bytes()
    file.path.write_bytes(content[: len(content) // 2])
    assert 4 < read_header(file).duration_seconds <= 5


def test_read_header_enforces_the_limits(tmp_path, monkeypatch):
    with pytest.raises(AudioError, match="sample rate of 2,000,000 Hz"):
        read_header(write_samples(tmp_path / "a.wav", np.zeros(10), sample_rate=2_000_000))
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 1)
    assert read_header(write_samples(tmp_path / "b.wav", np.zeros(SAMPLE_RATE))).duration_seconds == 1
    long_file = write_samples(tmp_path / "c.wav", np.zeros(SAMPLE_RATE + 1))
    for read in (read_header, decode_file):
        with pytest.raises(AudioError, match="longer than the limit"):
            read(long_file)


def test_read_headers_reports_the_cause_for_each_file(tmp_path):
    valid_file = write_samples(tmp_path / "valid.wav", generate_noise(0.5))
    write_samples(tmp_path / "nan.wav", np.full(100, np.nan))
    write_samples(tmp_path / "empty.wav", np.zeros(0))
    (tmp_path / "text.wav").write_text("not audio")
    headers, errors = read_headers([*list_audio_files(tmp_path).values(), AudioFile(str(tmp_path), "missing.wav")])
    assert headers == {valid_file: AudioHeader(SAMPLE_RATE, 0.5)}
    assert {file.name: str(error).split(" (")[0] for file, error in errors.items()} == {
        "empty.wav": "contains no samples",
        "missing.wav": f"not found in {tmp_path}",
        "nan.wav": "contains NaN or infinite samples",
        "text.wav": "not decodable as audio",
    }


@pytest.mark.parametrize("seed", range(5))
def test_read_segments_equals_slices_in_any_order(tmp_path, seed):
    samples = generate_noise(2)
    file = write_samples(tmp_path / "a.wav", samples)
    frame_ranges = np.sort(np.random.default_rng(seed).integers(20_000, size=(20, 2)), axis=1).tolist()
    clips = [Clip(file, start / SAMPLE_RATE, end / SAMPLE_RATE) for start, end in frame_ranges]
    for (start, end), waveform in zip(frame_ranges, read_segments(clips, SAMPLE_RATE), strict=True):
        np.testing.assert_array_equal(waveform, samples[start:end])


@pytest.mark.parametrize(("start", "end", "expected_frame"), [(0, 0.2, 0), (0.9, 1.1, 4000), (1.9, 5, 8000)])
def test_read_segments_extends_short_segments_within_the_file(tmp_path, start, end, expected_frame):
    samples = generate_noise(2)
    clip = Clip(write_samples(tmp_path / "a.wav", samples), start, end)
    (waveform,) = read_segments([clip], SAMPLE_RATE, min_seconds=1)
    np.testing.assert_array_equal(waveform, samples[expected_frame : expected_frame + SAMPLE_RATE])


def test_read_clips_returns_errors_at_the_index_of_their_clip(tmp_path):
    samples = generate_noise(1)
    file = write_samples(tmp_path / "a.wav", samples)
    clips = [Clip(file), Clip(file, 5, 6), Clip(AudioFile("root", "b", lookup_error="no match")), Clip(file, 0.5, 1)]
    results = read_clips(clips, SAMPLE_RATE, min_seconds=0, transform=concatenate_blocks)
    np.testing.assert_array_equal(results[0], samples)
    assert [str(error) for error in results[1:3]] == ["has a segment past its end", "no match"]
    np.testing.assert_array_equal(results[3], samples[4000:])


@pytest.mark.parametrize(("suffix", "sample_rate"), [("mp3", 22050), ("mp3", 8000), ("mp3", 44100), ("ogg", 22050)])
def test_read_segments_seeks_exactly_in_lossy_formats(tmp_path, suffix, sample_rate):
    times = np.arange(12 * sample_rate) / sample_rate
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, len(times))
    file = write_samples(tmp_path / f"a.{suffix}", noise * np.sin(3 * times) ** 4, sample_rate, subtype=None)
    expected = concatenate_blocks(stream_file(file, sample_rate))
    for start_frame in range(0, len(times) - 1000, len(times) // 60):
        clip = Clip(file, start_frame / sample_rate, (start_frame + 1000) / sample_rate)
        (waveform,) = read_segments([clip], sample_rate)
        np.testing.assert_allclose(waveform, expected[start_frame : start_frame + 1000], atol=1e-6)


def test_extract_names_undecodable_files(real_data_directory):
    with pytest.raises(ValueError, match=r"test1_empty\.wav.*no samples"):
        kk.extract(real_data_directory / "formats" / "test1_empty.wav", TINY_RECIPE)


def test_predict_scores_one_recording_alike_in_every_format(real_data_directory, model):
    pytest.importorskip("av")
    paths = [real_data_directory / "formats" / f"lena.{suffix}" for suffix in ("flac", "m4a", "mp3", "ogg", "opus")]
    assert np.ptp(kk.predict(model, paths).to_numpy(), axis=0).max() < 0.1


def test_predict_lists_or_skips_undecodable_files(tmp_path, model):
    write_samples(tmp_path / "valid.wav", generate_noise(1))
    write_samples(tmp_path / "nan.wav", np.full(100, np.nan))
    (tmp_path / "text.wav").write_text("not audio")
    with pytest.raises(ValueError, match=r"(?s)nan\.wav: contains NaN.*text\.wav.*skip_bad=True"):
        kk.predict(model, tmp_path)
    assert list(kk.predict(model, tmp_path, skip_bad=True).index) == ["valid.wav"]
