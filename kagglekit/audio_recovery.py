"""Decode the files that libsndfile cannot read to their end: other codecs, joined streams and damaged data.

Seeks in such files are unreliable, so each is decoded whole into a temporary file. Wav and Ogg need only libsndfile;
the other formats need PyAV, which is optional.
"""

import importlib.util
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, pairwise
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
import soundfile
import soxr

from . import audio_containers, limits
from .audio_files import AudioError, AudioFile, ByteStream, open_audio_file
from .audio_sndfile import SndfileDecoder, check_sample_rate, create_duration_error, mix_to_mono

if TYPE_CHECKING:
    import av

_COPY_BYTES = 1 << 20
_BLOCK_FRAMES = 1024  # also the precision with which a damaged Ogg page is located
_CACHED_FILE_COUNT = 4
_MAX_WAV_DATA_BYTES = 0xFFFFFFFF
_MICROSECONDS_PER_SECOND = 1e6
_MAX_PADDING_SECONDS = 0.1  # A declared duration may include the encoder's delay.
_MIN_GAP_SECONDS = 0.03  # Timestamps of intact files jitter by less than this.
# A file may only be audio: FFmpeg's playlist formats would open other files and URLs.
_FFMPEG_OPTIONS = {"format_whitelist": "aac,aiff,asf,au,caf,flac,matroska,mov,mp3,ogg,w64,wav"}
_INSTALL_HINT = "install FFmpeg's decoders with `pip install av`, or convert it with `ffmpeg -i FILE out.flac`"


@dataclass(frozen=True)
class RecoveredAudio:
    """The memory-mapped mono samples of a file. `lost_seconds` of it could not be decoded."""

    samples: np.ndarray
    sample_rate: int
    lost_seconds: float


class _Block(NamedTuple):
    """Mono samples, and the duration of the audio that was lost before them."""

    samples: np.ndarray
    sample_rate: int
    lost_seconds: float = 0.0


def is_pyav_installed() -> bool:
    """Return whether PyAV is available, without importing it."""
    return importlib.util.find_spec("av") is not None


def copy_bytes(stream: ByteStream, start_offset: int, end_offset: int | None = None) -> IO[bytes]:
    """Return a range of `stream` as a temporary file, which the caller closes."""
    if end_offset is None:
        end_offset = audio_containers.get_size(stream)
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    for offset in range(start_offset, end_offset, _COPY_BYTES):
        copy.write(audio_containers.read_bytes(stream, offset, min(_COPY_BYTES, end_offset - offset)))
    return copy


def _create_silence(frame_count: int, sample_rate: int) -> Iterator[_Block]:
    """Yield silence in place of lost audio, so that later events keep their times."""
    for start_frame in range(0, frame_count, sample_rate):
        block_frames = min(sample_rate, frame_count - start_frame)
        yield _Block(np.zeros(block_frames, "float32"), sample_rate, lost_seconds=block_frames / sample_rate)


def _measure_with_libsndfile(stream: ByteStream) -> tuple[int, int]:
    """Return the decodable frame count, and the declared one. They are equal if the file declares none."""
    with SndfileDecoder(stream) as decoder:
        declared_count = decoder.frames + decoder.count_skipped_start_frames()
        decoded_count = 0
        while decoded_count <= limits.AUDIO_SECONDS * decoder.sample_rate:
            block_frames = len(decoder.read_mono(_BLOCK_FRAMES))
            decoded_count += block_frames
            if block_frames < _BLOCK_FRAMES:
                break
        return decoded_count, declared_count if decoder.has_known_length else decoded_count


def _decode_with_libsndfile(stream: ByteStream, decoded_count: int, declared_count: int) -> Iterator[_Block]:
    """Decode one stream. What it lacks is inserted as silence at the first damaged Ogg page."""
    lost_count = max(0, declared_count - decoded_count)
    with SndfileDecoder(stream) as decoder:
        for start_frame in range(0, decoded_count, _BLOCK_FRAMES):
            samples = decoder.read_mono(min(_BLOCK_FRAMES, decoded_count - start_frame))
            if lost_count and decoder.has_skipped_pages():
                yield from _create_silence(lost_count, decoder.sample_rate)
                lost_count = 0
            yield _Block(samples, decoder.sample_rate)
        yield _Block(np.zeros(0, "float32"), decoder.sample_rate, lost_seconds=lost_count / decoder.sample_rate)


def _repair_wav_header(copy: IO[bytes]) -> None:
    """Extend the data chunk to the end of the file if samples follow it, as after an interrupted recording."""
    data_offset = audio_containers.find_wav_data(copy)
    if data_offset is None or not audio_containers.has_unlisted_wav_data(copy, data_offset):
        return
    data_size = audio_containers.get_size(copy) - data_offset
    if data_size > _MAX_WAV_DATA_BYTES:
        raise AudioError("holds more than the 4 GiB that a wav header can declare; convert it to flac or w64")
    copy.seek(data_offset - 4)
    copy.write(data_size.to_bytes(4, "little"))


def _convert_frame(frame: "av.AudioFrame") -> np.ndarray:
    """Return the mono samples of a frame of any sample format."""
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    block = values.astype("float32", order="C")
    if values.dtype.kind in "iu":
        block /= 2 ** (frame.format.bits - 1)
    if values.dtype.kind == "u":
        block -= 1
    return mix_to_mono(block)


def _decode_packets(container: "av.container.InputContainer") -> Iterator["av.AudioFrame | float"]:
    """Yield the frames of the first audio stream, and the duration in seconds of each undecodable packet."""
    import av

    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from (frame for frame in packet.decode() if isinstance(frame, av.AudioFrame))
        except av.FFmpegError:
            yield float((packet.duration or 0) * (packet.time_base or 0))


def _decode_container(container: "av.container.InputContainer") -> Iterator[_Block]:
    """Decode the first audio stream. Undecodable packets and gaps between timestamps become silence."""
    # The timestamps of these formats are counted from packets, and are wrong after a change of sample rate.
    has_timestamps = container.format.name not in ("mp3", "aac")
    expected_time = None
    gap_seconds = 0.0
    for frame in _decode_packets(container):
        if isinstance(frame, float):
            gap_seconds += frame
            continue
        frame_time = frame.time if has_timestamps else None
        if frame_time is not None and expected_time is not None and frame_time - expected_time > _MIN_GAP_SECONDS:
            gap_seconds = frame_time - expected_time
        yield from _create_silence(round(gap_seconds * frame.sample_rate), frame.sample_rate)
        yield _Block(_convert_frame(frame), frame.sample_rate)

        if frame_time is not None:
            expected_time = frame_time + frame.samples / frame.sample_rate
        elif expected_time is not None:
            expected_time += gap_seconds + frame.samples / frame.sample_rate
        gap_seconds = 0.0


def _get_declared_seconds(container: "av.container.InputContainer", stream: ByteStream) -> float:
    """Return the duration in the header, or 0 if there is only an estimate."""
    if container.format.name == "mp3":
        if not audio_containers.has_mp3_length_frame(stream):
            return 0.0
        # FFmpeg replaces the declared length with an estimate if the file's size disagrees with it.
        position = stream.tell()
        try:
            with SndfileDecoder(stream) as decoder:
                return decoder.frames / decoder.sample_rate
        except soundfile.SoundFileError:
            return 0.0
        finally:
            stream.seek(position)
    audio_stream = container.streams.audio[0]
    if container.format.name in ("aac", "asf"):
        return 0.0
    if audio_stream.duration is None and len(container.streams) == 1:  # Matroska stores only the file's duration.
        return (container.duration or 0) / _MICROSECONDS_PER_SECOND
    return float((audio_stream.duration or 0) * (audio_stream.time_base or 0))


def _create_missing_pyav_error(stream: ByteStream) -> AudioError:
    try:
        decoded_count, declared_count = _measure_with_libsndfile(stream)
        with SndfileDecoder(stream) as decoder:
            decoded_seconds = decoded_count / decoder.sample_rate
            total_seconds = declared_count / decoder.sample_rate
            if decoder.container == "MP3":
                total_seconds = audio_containers.measure_mp3_seconds(stream)
    except soundfile.SoundFileError:
        return AudioError(f"not decodable as audio (libsndfile does not recognise it); {_INSTALL_HINT}")
    lost_seconds = total_seconds - decoded_seconds
    return AudioError(f"libsndfile would lose {lost_seconds:.2f} s of its {total_seconds:.2f} s; {_INSTALL_HINT}")


def _decode_with_ffmpeg(stream: ByteStream) -> Iterator[_Block]:
    try:
        import av
    except ImportError:
        raise _create_missing_pyav_error(stream) from None

    stream.seek(0)
    try:
        with av.open(_UnnamedStream(stream), "r", container_options=_FFMPEG_OPTIONS) as container:
            if not container.streams.audio:
                raise AudioError("contains no audio stream")
            remaining_seconds = _get_declared_seconds(container, stream)
            block = None
            for block in _decode_container(container):
                remaining_seconds -= len(block.samples) / block.sample_rate
                yield block
            if block is not None and remaining_seconds > _MAX_PADDING_SECONDS:
                yield _Block(block.samples[:0], block.sample_rate, lost_seconds=remaining_seconds)
    except av.FFmpegError as error:
        raise AudioError(f"not decodable as audio ({error.strerror})") from None


class _UnnamedStream:
    """A stream without a name, so that FFmpeg detects the format from the content and not from the extension."""

    def __init__(self, stream: ByteStream) -> None:
        self.read = stream.read
        self.tell = stream.tell
        self._stream = stream

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._stream.seek(offset, whence)
        except (OSError, ValueError):  # FFmpeg seeks before the start of an empty or damaged file.
            return -1


def _decode_stream(stream: ByteStream, container: str) -> Iterator[_Block]:
    """Decode one stream with libsndfile if that loses nothing that FFmpeg would recover."""
    try:
        decoded_count, declared_count = _measure_with_libsndfile(stream)
    except soundfile.SoundFileError:
        return _decode_with_ffmpeg(stream)
    if container == "FLAC" and decoded_count < declared_count:
        return _decode_with_ffmpeg(stream)
    return _decode_with_libsndfile(stream, decoded_count, declared_count)


def _decode_file(stream: ByteStream) -> Iterator[_Block]:
    container = audio_containers.detect_container(stream)
    if container is None:
        yield from _decode_with_ffmpeg(stream)
        return
    offsets = [*audio_containers.find_stream_offsets(stream, container), audio_containers.get_size(stream)]
    for start_offset, end_offset in pairwise(offsets):
        with copy_bytes(stream, start_offset, end_offset) as copy:
            if container == "WAV":
                _repair_wav_header(copy)
            yield from _decode_stream(copy, container)


def _store_blocks(blocks: Iterator[_Block], output: IO[bytes]) -> RecoveredAudio:
    """Write `blocks` to `output` at the sample rate of the first, and map them into memory."""
    sample_rate = 0
    total_seconds = 0.0
    lost_seconds = 0.0
    for block_rate, group in groupby(blocks, key=lambda block: block.sample_rate):
        check_sample_rate(block_rate)
        sample_rate = sample_rate or block_rate
        resampler = soxr.ResampleStream(block_rate, sample_rate, num_channels=1) if block_rate != sample_rate else None
        for block in group:
            total_seconds += len(block.samples) / block_rate
            lost_seconds += block.lost_seconds
            if total_seconds > limits.AUDIO_SECONDS:
                raise create_duration_error()
            samples = resampler.resample_chunk(block.samples) if resampler else block.samples
            output.write(samples.tobytes())
        if resampler:
            output.write(resampler.resample_chunk(np.zeros(0, "float32"), last=True).tobytes())
    if output.tell() == 0:
        raise AudioError("contains no samples")
    output.flush()
    return RecoveredAudio(np.memmap(output, "float32", "r"), sample_rate, lost_seconds)


@lru_cache(maxsize=_CACHED_FILE_COUNT)
def _recover_cached_audio(file: AudioFile, cache_key: tuple[int, ...]) -> RecoveredAudio:
    with open_audio_file(file) as stream, tempfile.TemporaryFile() as output:
        return _store_blocks(_decode_file(stream), output)


def recover_audio(file: AudioFile) -> RecoveredAudio:
    """Return all the decodable audio of `file`, or raise AudioError.

    The last few results are cached, because the segments of a long recording are read in many batches.
    """
    try:
        status = os.stat(file.root if file.is_zipped else file.path)
        return _recover_cached_audio(file, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise AudioError(f"cannot be decoded into {tempfile.gettempdir()} ({error.strerror})") from None
