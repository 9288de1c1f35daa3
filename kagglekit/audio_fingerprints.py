"""Fingerprints of decoded audio, which identify a recording whatever its name, encoding, sample rate and gain.

A fingerprint describes the fine structure of the Fourier transform of a file's first minute, sampled every 5 Hz. Its
magnitudes do not change when an encoder delays the audio or pads it with silence, and they are unrelated for two
excerpts of one steady sound. Sampling a spectrum equals summing the signal's consecutive periods, so the cost is one
addition per sample and one short FFT.

Members store fingerprints, so the constants that define them must not change.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.fft

from .audio_decoding import AudioHeader, read_clips
from .audio_files import AudioError, AudioFile, Clip
from .audio_index import AudioIndex

FINGERPRINT_BYTES = 64
# The fingerprint of digital silence and of undecodable audio. It matches nothing.
NULL_FINGERPRINT = bytes(FINGERPRINT_BYTES)

_MAX_SECONDS = 60.0
_BIN_SPACING_HZ = 5
# From 100 Hz to 2,660 Hz, which every codec and a sample rate of 8 kHz preserve.
_FREQUENCIES_HZ = 100 + _BIN_SPACING_HZ * np.arange(8 * FINGERPRINT_BYTES + 1)
_MIN_SAMPLE_RATE = 6_000
_MIN_GAP_SECONDS = 1e-3
_EPSILON = 1e-30

# The slope of a noise spectrum changes sign about 340 times. A smooth spectrum resembles every other smooth one.
_MIN_SIGN_CHANGES = 96
_MAX_RIPPLE_TO_MEDIAN_RATIO = 2.0
# Of 512 bits, lossy encoding changes about 55, and two unrelated recordings differ in about 256.
_MAX_DISTANCE_BITS = 140
_MAX_SHARE_OF_SELF_DISTANCE = 0.63
_SORT_COUNT = 96
_SORT_KEY_BYTES = 4
_BLOCK_ROWS = 1024


class SpectrumAccumulator:
    """Accumulates the sampled spectrum of the first minute of a waveform that arrives in blocks."""

    def __init__(self, sample_rate: int) -> None:
        # Audio with a lower rate is treated as if it played faster, so it matches only copies at its own rate.
        sample_rate = max(sample_rate, _MIN_SAMPLE_RATE)
        self._sample_rate = sample_rate
        self._bin_spacing_hz = math.gcd(sample_rate, _BIN_SPACING_HZ)
        self._period_sum = np.zeros(sample_rate // self._bin_spacing_hz, "float32")
        self._max_sample_count = round(_MAX_SECONDS * sample_rate)
        self._sample_count = 0

    def observe(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield `blocks` unchanged, and add each to the spectrum."""
        for block in blocks:
            self.add(block)
            yield block

    def add(self, block: np.ndarray) -> None:
        """Add the waveform's next samples."""
        block = block[: self._max_sample_count - self._sample_count]
        period = len(self._period_sum)
        offset = self._sample_count % period
        self._sample_count += len(block)
        head = block[: period - offset]
        self._period_sum[offset : offset + len(head)] += head
        period_count, tail_length = divmod(len(block) - len(head), period)
        tail_start = len(block) - tail_length
        if period_count:
            self._period_sum += block[len(head) : tail_start].reshape(period_count, period).sum(axis=0)
        if tail_length:
            self._period_sum[:tail_length] += block[tail_start:]

    def compute_spectrum(self, start_seconds: float) -> np.ndarray:
        """Return the complex spectrum, with the phase of a waveform that starts `start_seconds` into its file."""
        spectrum = scipy.fft.rfft(self._period_sum)[_FREQUENCIES_HZ // self._bin_spacing_hz] / self._sample_rate
        if start_seconds:
            spectrum *= np.exp(-2j * np.pi * _FREQUENCIES_HZ * start_seconds)
        return spectrum

    @staticmethod
    def compute_magnitudes(accumulators: Sequence["SpectrumAccumulator"]) -> np.ndarray:
        """Return one magnitude spectrum per accumulator. An FFT of many rows is several times faster per row."""
        magnitudes = np.empty((len(accumulators), len(_FREQUENCIES_HZ)), "float32")
        sample_rates = np.array([accumulator._sample_rate for accumulator in accumulators])
        for sample_rate in np.unique(sample_rates).tolist():
            rows = np.flatnonzero(sample_rates == sample_rate).tolist()
            spectra = scipy.fft.rfft(np.array([accumulators[row]._period_sum for row in rows]))
            bins = _FREQUENCIES_HZ // accumulators[rows[0]]._bin_spacing_hz
            magnitudes[rows] = np.abs(spectra.take(bins, axis=1)) / sample_rate
        return magnitudes


class DecodedClip(NamedTuple):
    """A clip that was decoded for its features, and what its samples added to the spectrum."""

    clip: Clip
    accumulator: SpectrumAccumulator


def can_reuse_samples(sample_rate: int) -> bool:
    """Return whether audio that was resampled to `sample_rate` still contains the band of the fingerprint."""
    return sample_rate >= _MIN_SAMPLE_RATE


def compute_fingerprints(
    decoded_clips: Mapping[AudioFile, Sequence[DecodedClip]], audio_index: AudioIndex
) -> dict[str, bytes]:
    """Return the fingerprint of each file by its digest. Only what its `decoded_clips` lack is decoded."""
    if not decoded_clips:
        return {}
    spectra = [_complete_spectrum(file, audio_index.headers[file], clips) for file, clips in decoded_clips.items()]
    return {
        audio_index.digests[file]: code or _hash_samples(file, audio_index.headers[file])
        for file, code in zip(decoded_clips, _encode_spectra(np.abs(spectra)), strict=True)
    }


def fingerprint_whole_files(files: Sequence[tuple[AudioFile, AudioHeader, SpectrumAccumulator]]) -> list[bytes]:
    """Return the fingerprint of each file, whose accumulator has received all its samples at their own rate."""
    codes = _encode_spectra(SpectrumAccumulator.compute_magnitudes([accumulator for _, _, accumulator in files]))
    return [code or _hash_samples(file, header) for (file, header, _), code in zip(files, codes, strict=True)]


def _complete_spectrum(file: AudioFile, header: AudioHeader, decoded_clips: Sequence[DecodedClip]) -> np.ndarray:
    """Return the spectrum of the first minute of `file`, as the sum over disjoint clips and the gaps between them."""
    if not can_reuse_samples(header.sample_rate):
        decoded_clips = ()
    end_seconds = min(header.duration_seconds, _MAX_SECONDS)
    spectrum = np.zeros(len(_FREQUENCIES_HZ), "complex64")
    gaps = []
    position = 0.0
    for clip, accumulator in sorted(decoded_clips, key=lambda decoded: decoded.clip.start):
        clip_end = end_seconds if clip.end is None else min(clip.end, header.duration_seconds)
        if clip.start < position - _MIN_GAP_SECONDS or clip_end > end_seconds:
            continue
        if clip.start - position > _MIN_GAP_SECONDS:
            gaps.append(Clip(file, position, clip.start))
        spectrum += accumulator.compute_spectrum(clip.start)
        position = clip_end
    if end_seconds - position > _MIN_GAP_SECONDS:
        gaps.append(Clip(file, position, end_seconds))

    def accumulate(blocks: Iterable[np.ndarray]) -> SpectrumAccumulator:
        accumulator = SpectrumAccumulator(header.sample_rate)
        for block in blocks:
            accumulator.add(block)
        return accumulator

    for gap, result in zip(gaps, read_clips(gaps, header.sample_rate, 0.0, accumulate), strict=True):
        if not isinstance(result, AudioError):
            spectrum += result.compute_spectrum(gap.start)
    return spectrum


def _encode_spectra(magnitudes: np.ndarray) -> Iterator[bytes | None]:
    """Yield one bit per pair of adjacent bins, or None if those bits would identify nothing."""
    slopes = np.diff(magnitudes) / np.maximum(magnitudes[:, 1:] + magnitudes[:, :-1], _EPSILON)
    sign_change_counts = np.count_nonzero(np.diff(slopes > 0), axis=1)
    codes = np.packbits(_suppress_ripple(slopes) > 0, axis=1)
    for code, sign_change_count in zip(codes, sign_change_counts, strict=True):
        yield code.tobytes() if sign_change_count >= _MIN_SIGN_CHANGES else None


def _hash_samples(file: AudioFile, header: AudioHeader) -> bytes:
    """Return a hash of all the decoded samples of `file`, which only its lossless copies share."""

    def hash_blocks(blocks: Iterable[np.ndarray]) -> bytes:
        hasher = hashlib.shake_128()
        is_silent = True
        for block in blocks:
            hasher.update(block.tobytes())
            is_silent = is_silent and not block.any()
        return NULL_FINGERPRINT if is_silent else hasher.digest(FINGERPRINT_BYTES)

    (result,) = read_clips([Clip(file)], header.sample_rate, 0.0, hash_blocks)
    return NULL_FINGERPRINT if isinstance(result, AudioError) else result


def _suppress_ripple(slopes: np.ndarray) -> np.ndarray:
    """Limit the periodic components of each row, which all sounds with one repetition rate share."""
    components = scipy.fft.rfft(slopes)
    amplitudes = np.maximum(np.abs(components), _EPSILON)
    medians = np.sort(amplitudes)[:, amplitudes.shape[1] // 2, None]
    return scipy.fft.irfft(components * np.minimum(1, _MAX_RIPPLE_TO_MEDIAN_RATIO * medians / amplitudes))


def stack_fingerprints(fingerprints: Iterable[bytes]) -> np.ndarray:
    """Return the fingerprints as a uint8 matrix, with one row each."""
    return np.frombuffer(b"".join(fingerprints), "uint8").reshape(-1, FINGERPRINT_BYTES).copy()


def link_copies(fingerprints: np.ndarray) -> np.ndarray:
    """Return an index for each row of `fingerprints`, which is equal for the copies of one recording.

    The rows are sorted repeatedly by a few random bytes, and only neighbours are compared (Charikar, 2002), so the
    number of comparisons is linear.
    """
    from scipy.sparse import coo_array, csgraph  # slow to import, and only training needs it

    rows = np.flatnonzero(fingerprints.any(axis=1))
    candidates = fingerprints[rows]
    words = candidates.view("uint64")
    max_distances = np.minimum(_MAX_SHARE_OF_SELF_DISTANCE * _compute_self_distances(candidates), _MAX_DISTANCE_BITS)
    rng = np.random.default_rng(0)
    row_indices = np.arange(len(rows), dtype="uint64")
    edge_lists = []
    for _ in range(_SORT_COUNT):
        key_bytes = candidates.take(rng.choice(FINGERPRINT_BYTES, _SORT_KEY_BYTES, replace=False), axis=1)
        # Sorting keys that carry their row index is a stable argsort, at a fraction of its cost.
        order = np.sort(key_bytes.view("<u4")[:, 0].astype("uint64") << 32 | row_indices).astype("uint32")
        sorted_words = words.take(order, axis=0)
        distances = np.bitwise_count(sorted_words[1:] ^ sorted_words[:-1]) @ np.ones(words.shape[1], "float32")
        thresholds = max_distances.take(order)
        matches = np.flatnonzero(distances <= np.minimum(thresholds[1:], thresholds[:-1]))
        edge_lists.append(rows[np.stack([order[matches], order[matches + 1]])].astype("int32"))
    edges = np.concatenate(edge_lists, axis=1)
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(len(fingerprints), len(fingerprints)))
    _, components = csgraph.connected_components(graph, directed=False)
    return components


def _compute_self_distances(fingerprints: np.ndarray) -> np.ndarray:
    """Return each row's least Hamming distance to its own rotations. Regular patterns are that close by chance."""
    bit_count = 8 * FINGERPRINT_BYTES
    distances = np.empty(len(fingerprints))
    for start in range(0, len(fingerprints), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        signs = 2 * np.unpackbits(fingerprints[rows], axis=1).astype("float32") - 1
        autocorrelations = scipy.fft.irfft(np.abs(scipy.fft.rfft(signs)) ** 2).round()
        # Lag 1 is skipped, because adjacent slopes share a bin and are always correlated.
        distances[rows] = (bit_count - np.abs(autocorrelations[:, 2:-1]).max(axis=1)) / 2
    return distances
