"""`SndfileDecoder`: mono float32 samples from libsndfile, with exact seeks."""

import io
import os
import re
from contextlib import nullcontext

import numpy as np
import soundfile

from . import audio_containers, limits
from .audio_arrays import average_channels
from .audio_files import AudioError, ByteStream

_MAX_AMPLITUDE = 1e12  # above this, the power spectrum overflows float32
_UNKNOWN_FRAME_COUNT = 2**63 - 1
# An mp3 frame may keep its data in earlier frames (the bit reservoir). These spans hold at the lowest bit rates.
_MPEG_1_PREROLL_FRAMES = 12 * 1152
_MPEG_2_PREROLL_FRAMES = 96 * 576
_MPEG_1_MIN_SAMPLE_RATE = 32000
_VORBIS_MAX_BLOCK_FRAMES = 8192
_SKIP_BLOCK_FRAMES = 1 << 16

# libsndfile reports damage only in its log.
_LOG_START_OFFSET_PATTERN = re.compile(r"(?:PCM|Granule pos) offset +: (\d+)")
_LOG_WRONG_SIZE_PATTERN = re.compile(r": (\d+) \(should be ([1-9]\d*)\)")
_OPUS_TIMESTAMP_RATE = 48000  # Hz
_MAX_DAMAGED_START_SECONDS = 60  # A later start is the position in a broadcast.
_MIN_PLACEHOLDER_SIZE = 0x7F000000  # Programs that write to a pipe declare a size near 2 or 4 GiB.


def check_sample_rate(sample_rate: int) -> None:
    """Raise AudioError if `sample_rate` is outside the limits."""
    if sample_rate not in limits.SAMPLE_RATES:
        raise AudioError(
            f"sample rate of {sample_rate:,} Hz, outside the limits of "
            f"{limits.SAMPLE_RATES[0]:,} to {limits.SAMPLE_RATES[-1]:,} Hz"
        )


def create_duration_error() -> AudioError:
    """Return the error for a file that exceeds the duration limit."""
    return AudioError(f"longer than the limit of {limits.AUDIO_SECONDS // 3600} hours; split it")


def check_peak(peak: float) -> None:
    """Raise AudioError unless the largest absolute sample, `peak`, is finite and small enough for a spectrum."""
    if not peak < _MAX_AMPLITUDE:  # the comparison is false for NaN
        raise AudioError("contains NaN or infinite samples")


def mix_to_mono(block: np.ndarray) -> np.ndarray:
    """Return the float32 channel mean of an int16 or float32 `block`, (frames, channels), or raise AudioError."""
    samples = average_channels(block)
    if block.dtype != np.int16 and len(samples):
        check_peak(np.abs(samples).max())
    return samples


class SndfileDecoder(soundfile.SoundFile):
    """A SoundFile that seeks only on request. The position of `stream` shows how far it has read.

    The format is detected from the content: given a path, libsndfile would decode any file named .mp3 as MPEG audio.
    """

    # SoundFile's own __setattr__ exists for metadata strings, and is slow.
    __setattr__ = object.__setattr__
    # soundfile holds this lock during every open, so one stalled file would block all others.
    # It guards only the text of the error, which is not used.
    _sf_error_lock = nullcontext()  # type: ignore[assignment]

    def __init__(self, stream: ByteStream) -> None:
        stream.seek(0)
        # A duplicate descriptor shares the position, and some versions of libsndfile close it even if told not to.
        super().__init__(os.dup(stream.fileno()) if isinstance(stream, io.FileIO) else stream)
        self._stream = stream
        # SoundFile computes these on every access.
        self.container: str = self.format
        self.encoding: str = self.subtype
        self.sample_rate: int = self.samplerate
        self.channel_count: int = self.channels

    @property
    def has_known_length(self) -> bool:
        return 0 <= self.frames < _UNKNOWN_FRAME_COUNT

    def seekable(self) -> bool:
        # soundfile seeks after every read of a seekable file, which resets the MP3 decoder and causes a click.
        return False

    def read_mono(self, frame_count: int, keep_int16: bool = False) -> np.ndarray:
        """Read up to `frame_count` samples. Fewer means that the decodable part of the file has ended.

        They are float32, unless `keep_int16` is set and the file holds one channel of 16-bit PCM.
        """
        # NumPy converts 16-bit integers faster than libsndfile does, and they need no check for NaN.
        dtype = "int16" if self.encoding == "PCM_16" else "float32"
        block: np.ndarray = np.empty((frame_count, self.channel_count), dtype)
        start_frame = self._get_position()
        try:
            block = self.read(out=block)
        except soundfile.SoundFileError:
            block = block[: max(0, self._get_position() - start_frame)]
        if keep_int16 and block.dtype == np.int16 and self.channel_count == 1:
            return block[:, 0]
        return mix_to_mono(block)

    def _get_position(self) -> int:
        try:
            return self.tell()
        except soundfile.SoundFileError:  # Some codecs, such as GSM 6.10, cannot seek at all.
            return 0

    def has_skipped_pages(self) -> bool:
        """Return whether a damaged Ogg page was skipped, which shifts later samples."""
        return self.container == "OGG" and "reports a hole" in self.extra_info

    def _convert_timestamp(self, timestamp: int) -> float:
        return timestamp / (_OPUS_TIMESTAMP_RATE if self.encoding == "OPUS" else self.sample_rate)

    def _get_start_seconds(self) -> float:
        match = _LOG_START_OFFSET_PATTERN.search(self.extra_info)
        return self._convert_timestamp(int(match[1])) if match else 0.0

    def count_skipped_start_frames(self) -> int:
        """Return the frame count of damaged first Ogg pages, which `frames` omits. Call it before any read."""
        if self.container != "OGG" or "Corrupted bitstream" not in self.extra_info:
            return 0
        start_seconds = self._get_start_seconds()
        return round(start_seconds * self.sample_rate) if start_seconds < _MAX_DAMAGED_START_SECONDS else 0

    def measure_missing_end(self) -> float:
        """Return the seconds that the file declares beyond `frames`, which libsndfile fits to the data present."""
        log = self.extra_info
        duration_seconds = self.frames / self.sample_rate
        if self.container == "OGG":
            if "Junk after the last page" not in log:
                return 0.0
            end_seconds = self._convert_timestamp(next(audio_containers.read_last_ogg_timestamps(self._stream), 0))
            return max(0.0, end_seconds - self._get_start_seconds() - duration_seconds)
        # The last wrong size is that of the audio data; an earlier one is that of the whole file.
        sizes = _LOG_WRONG_SIZE_PATTERN.findall(log)
        if not sizes or int(sizes[-1][0]) >= _MIN_PLACEHOLDER_SIZE:
            return 0.0
        declared_size, actual_size = map(int, sizes[-1])
        return max(0.0, duration_seconds * (declared_size / actual_size - 1))

    def lacks_end_marker(self) -> bool:
        """Return whether an Ogg stream stops before its last page. Ogg stores no total length."""
        return self.container == "OGG" and "lacks an end-of-stream bit" in self.extra_info

    def _count_preroll_frames(self, frame_index: int) -> int:
        """Return how many frames before `frame_index` decoding must start for the samples to be correct."""
        if self.container == "MP3":
            is_mpeg_1 = self.sample_rate >= _MPEG_1_MIN_SAMPLE_RATE
            return min(frame_index, _MPEG_1_PREROLL_FRAMES if is_mpeg_1 else _MPEG_2_PREROLL_FRAMES)
        if self.encoding == "VORBIS":
            # libsndfile misses a target in the last page, whose timestamp excludes the encoder's padding.
            timestamps = audio_containers.read_last_ogg_timestamps(self._stream)
            last_page_start = next((timestamp for timestamp in timestamps if timestamp < self.frames), 0)
            if frame_index >= last_page_start:
                return frame_index - max(0, last_page_start - _VORBIS_MAX_BLOCK_FRAMES)
        return 0

    def try_seek(self, frame_index: int) -> bool:
        """Seek to `frame_index`, and return whether that succeeded."""
        preroll_frames = self._count_preroll_frames(frame_index)
        try:
            self.seek(frame_index - preroll_frames)
        except soundfile.SoundFileError:
            return False
        return self.try_skip(preroll_frames)

    def try_skip(self, frame_count: int) -> bool:
        """Decode and discard `frame_count` samples, and return whether that many exist."""
        for start_frame in range(0, frame_count, _SKIP_BLOCK_FRAMES):
            block_frames = min(_SKIP_BLOCK_FRAMES, frame_count - start_frame)
            if len(self.read_mono(block_frames)) < block_frames:
                return False
        return True

    def can_decode_frame(self, frame_index: int) -> bool:
        """Return whether the sample at `frame_index` exists."""
        try:
            self.seek(frame_index)
            return len(self.read_mono(1)) == 1
        except soundfile.SoundFileError:
            return False
