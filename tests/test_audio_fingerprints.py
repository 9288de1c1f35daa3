import numpy as np
import pytest
import soundfile
import soxr

from kagglekit.audio_files import list_audio_files
from kagglekit.audio_fingerprints import SpectrumAccumulator, compute_fingerprints, link_copies, stack_fingerprints
from kagglekit.audio_index import index_audio_files
from kagglekit.demo import RATE as DEMO_RATE
from kagglekit.demo import synthesize

RATE = 22_050


def create_steady_sound(seed, seconds=2.0):
    times = np.arange(round(seconds * RATE)) / RATE
    hum = sum(np.sin(2 * np.pi * frequency * times) for frequency in (120, 240, 360))
    return 0.05 * hum + np.random.default_rng(seed).normal(0, 0.03, len(times))


def link_paths(paths):
    return link_files(list(list_audio_files(paths).values()))


def link_files(files):
    audio_index = index_audio_files(files)
    fingerprints = compute_fingerprints(dict.fromkeys(files, ()), audio_index)
    return link_copies(stack_fingerprints(fingerprints.values())).tolist()


def link_waveforms(directory, waveforms, sample_rate=RATE):
    paths = [directory / f"{index}.wav" for index in range(len(waveforms))]
    for path, waveform in zip(paths, waveforms, strict=True):
        soundfile.write(path, waveform, sample_rate)
    return link_paths(paths)


@pytest.mark.parametrize("sample_rate", [8_000, 11_127])
def test_spectrum_accumulator_equals_the_fourier_sum_for_any_blocks(sample_rate):
    samples = np.random.default_rng(0).normal(size=12_345).astype("float32")
    accumulator = SpectrumAccumulator(sample_rate)
    for block in np.split(samples, [1, 1, 700, 9_000]):
        accumulator.add(block)
    times = 0.33 + np.arange(len(samples)) / sample_rate
    expected = np.exp(-2j * np.pi * np.outer([100, 105, 2_660], times)) @ samples / sample_rate
    np.testing.assert_allclose(accumulator.compute_spectrum(0.33)[[0, 1, -1]], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("suffix", "sample_rate", "gain", "delay_seconds"),
    [("flac", RATE, 1, 0), ("ogg", RATE, 1, 0), ("mp3", 44_100, 1, 0.025), ("wav", 8_000, -0.1, 1.7)],
)
def test_link_copies_links_a_copy_and_no_other_excerpt(tmp_path, suffix, sample_rate, gain, delay_seconds):
    paths = [tmp_path / "a.wav", tmp_path / "b.wav", tmp_path / f"copy.{suffix}"]
    soundfile.write(paths[0], create_steady_sound(0), RATE)
    soundfile.write(paths[1], create_steady_sound(1), RATE)
    copy = gain * np.pad(create_steady_sound(0), (round(delay_seconds * RATE), 0))
    soundfile.write(paths[2], soxr.resample(copy, RATE, sample_rate), sample_rate)
    assert link_paths(paths) == [0, 1, 0]


def test_link_copies_links_no_sounds_that_share_only_a_repetition_rate(tmp_path):
    rng = np.random.default_rng(0)
    chirps = [synthesize(["chirp"], 1.0, rng) for _ in range(40)]
    assert link_waveforms(tmp_path, chirps, DEMO_RATE) == list(range(40))


def test_link_copies_links_no_digital_silence(tmp_path):
    assert link_waveforms(tmp_path, [np.zeros(RATE)] * 2) == [0, 1]


def test_link_copies_links_smooth_spectra_only_if_their_samples_are_equal(tmp_path):
    decays = [0.5 * factor ** np.arange(100) for factor in (0.5, 0.6, 0.5)]
    assert link_waveforms(tmp_path, decays) == [0, 1, 0]


@pytest.mark.parametrize("silence_seconds", [0, 61])
def test_link_copies_links_lossless_copies_of_a_smooth_spectrum(tmp_path, silence_seconds):
    times = np.arange(8_000) / 8_000
    paths = [tmp_path / name for name in ("a.wav", "b.wav", "copy.flac")]
    for path, frequency in zip(paths, (700, 710, 700), strict=True):
        tone = (16_000 * np.sin(2 * np.pi * frequency * times) * np.exp(-30 * times)).astype("int16")
        soundfile.write(path, np.pad(tone, (silence_seconds * 8_000, 0)), 8_000)
    assert link_paths(paths) == [0, 1, 0]


def test_link_copies_separates_recordings_with_a_very_low_sample_rate(tmp_path):
    waveforms = [create_steady_sound(seed, seconds=0.2) for seed in (0, 1, 0)]
    assert link_waveforms(tmp_path, waveforms, sample_rate=1_000) == [0, 1, 0]


def test_link_copies_finds_noisy_copies_among_random_fingerprints():
    rng = np.random.default_rng(0)
    originals = rng.integers(256, size=(2_000, 64), dtype="uint8")
    copies = originals[:200] ^ np.packbits(rng.random((200, 512)) < 0.12, axis=1)
    assert link_copies(np.concatenate([originals, copies])).tolist() == [*range(2_000), *range(200)]


def test_link_copies_links_no_two_spoken_digits(digits):
    assert link_files([clip.file for clip in digits.clips]) == list(range(60))
