"""Decode audio to mono float32 in blocks, so that memory use depends on neither a file's length nor its header.

libsndfile decodes regular files. Where it would stop before the end of the audio, `audio_recovery` takes over.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import soundfile
import soxr

from . import audio_containers, limits
from ._messages import logger
from .audio_arrays import AudioArray, concatenate_samples
from .audio_files import AudioError, AudioFile, ByteStream, Clip, open_audio_file
from .audio_recovery import RecoveredAudio, copy_bytes, is_pyav_installed, recover_audio
from .audio_sndfile import SndfileDecoder, check_peak, check_sample_rate, create_duration_error

BLOCK_VALUES = 1 << 20  # frames x channels decoded at a time
_WAV_FORMATS = ("WAV", "WAVEX")
_FLOAT_SUBTYPES = ("FLOAT", "DOUBLE")
# These formats store their length at the start of the file, so a truncated file overstates it.
_FORMATS_WITH_DECLARED_LENGTH = ("MP3", "FLAC")
# For these, libsndfile fits the length to the data that is present.
_FORMATS_WITH_FITTED_LENGTH = ("OGG", "AIFF", "AU", "W64", "RF64")
_LOSS_TOLERANCE_SECONDS = 0.03  # Encoders disagree about padding by up to one frame.


@dataclass(frozen=True)
class AudioHeader:
    """The native sample rate and the duration of an audio file."""

    sample_rate: int
    duration_seconds: float


class AudioReader:
    """The mono samples of one file. It switches to recovered audio as soon as libsndfile proves insufficient.

    `frame_count` is the header's value until then. `lost_seconds` is the damage that has been found so far.
    """

    sample_rate: int
    frame_count: int

    def __init__(self, file: AudioFile, header_only: bool = False) -> None:
        self._file = file
        self._position = 0
        self.lost_seconds = 0.0
        self._recovered: RecoveredAudio | None = None
        self._resources: list[ByteStream | SndfileDecoder] = []
        try:
            self._open(header_only)
        except OSError as error:
            self.close()
            raise AudioError(f"cannot be read ({error.strerror})") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self._resources:
            self._resources.pop().close()

    def _open_array(self, array: AudioArray) -> None:
        """Serve audio in memory like recovered audio, which is also decoded already."""
        check_sample_rate(array.sample_rate)
        check_peak(array.peak)
        self._recovered = RecoveredAudio(array.samples, array.sample_rate, lost_seconds=0.0)
        self.sample_rate = array.sample_rate
        self.frame_count = len(array.samples)

    def _open(self, header_only: bool) -> None:
        if self._file.array is not None:
            self._open_array(self._file.array)
            return
        self._stream = open_audio_file(self._file, header_only)
        self._resources.append(self._stream)
        try:
            self._decoder = self._open_decoder()
        except soundfile.SoundFileError:
            self.recover()
            return
        self._resources.append(self._decoder)
        self.sample_rate = self._decoder.sample_rate
        self.frame_count = self._decoder.frames
        check_sample_rate(self.sample_rate)
        if self._decoder.container in _WAV_FORMATS and not audio_containers.is_wav_size_exact(self._stream):
            self._check_wav_size()

    def _check_wav_size(self) -> None:
        """Compare the declared size of the data with the file's. libsndfile silently uses the smaller."""
        data_offset = audio_containers.find_wav_data(self._stream)
        if data_offset is None:
            return
        if audio_containers.has_unlisted_wav_data(self._stream, data_offset):
            self.recover()
            return
        missing_ratio = audio_containers.compute_missing_wav_ratio(self._stream, data_offset)
        self._report_loss(missing_ratio * self.frame_count / self.sample_rate)

    def _open_decoder(self) -> SndfileDecoder:
        try:
            return SndfileDecoder(self._stream)
        except soundfile.SoundFileError:
            # libsndfile does not recognise an mp3 stream that follows padding.
            is_named_mp3 = Path(self._file.name).suffix.lower() == ".mp3"
            offset = audio_containers.find_first_mp3_frame(self._stream) if is_named_mp3 else None
            if offset is None:
                raise
        self._stream = copy_bytes(self._stream, offset)
        self._resources.append(self._stream)
        return SndfileDecoder(self._stream)

    def recover(self) -> None:
        """Serve all further reads from the recovered audio, and warn about what it lacks."""
        self._recovered = recover_audio(self._file)
        self.sample_rate = self._recovered.sample_rate
        self.frame_count = len(self._recovered.samples)
        self._report_loss(self._recovered.lost_seconds)

    def _report_loss(self, lost_seconds: float) -> None:
        if lost_seconds > _LOSS_TOLERANCE_SECONDS:
            self.lost_seconds = max(self.lost_seconds, lost_seconds)
            logger.warning(
                f"{self._file.name} is damaged or truncated: {lost_seconds:.2f} s of audio are lost. The rest is used."
            )

    def _report_missing_end(self) -> None:
        lost_seconds = self._decoder.measure_missing_end()
        if self._decoder.lacks_end_marker():
            self.lost_seconds = max(self.lost_seconds, lost_seconds)
            logger.warning(
                f"{self._file.name} has no end-of-stream marker, so it may be truncated after "
                f"{self.frame_count / self.sample_rate:.2f} s: at least {lost_seconds:.2f} s of audio are lost."
            )
        else:
            self._report_loss(lost_seconds)

    def _has_unread_audio(self) -> bool:
        """Return whether audio follows the point at which libsndfile has stopped."""
        if self._decoder.container == "MP3":
            return audio_containers.measure_mp3_seconds(self._stream, self._stream.tell()) > 0
        return audio_containers.has_following_stream(self._stream, self._decoder.container)

    def _handle_early_end(self, end_frame: int) -> None:
        """Recover the audio after `end_frame`, at which libsndfile stopped short of `frame_count`, or report it."""
        lost_seconds = (self.frame_count - end_frame) / self.sample_rate
        container = self._decoder.container
        if container == "MP3":
            is_recoverable = self._has_unread_audio()
            if not audio_containers.has_mp3_length_frame(self._stream):
                lost_seconds = 0  # `frame_count` is only an estimate.
        elif container == "FLAC":
            is_recoverable = is_pyav_installed() or audio_containers.has_unread_data(self._stream)
        else:
            is_recoverable = container == "OGG"

        if is_recoverable:
            self.recover()
            return
        if self._decoder.has_known_length:
            self._report_loss(lost_seconds)
        self.frame_count = end_frame

    def _read(self, frame_count: int, keep_int16: bool) -> np.ndarray:
        if self._recovered is None:
            block = self._decoder.read_mono(frame_count, keep_int16)
            end_frame = self._position + len(block)
            declared_count = self.frame_count
            if self._decoder.has_skipped_pages():
                self.recover()
            elif len(block) < frame_count:
                self._handle_early_end(end_frame)
            elif end_frame == self.frame_count and self._has_unread_audio():
                self.recover()
            if self.frame_count > declared_count:
                logger.warning(
                    f"{self._file.name} holds {self.frame_count / self.sample_rate:.2f} s of audio, "
                    f"but its header declares {declared_count / self.sample_rate:.2f} s."
                )
        if self._recovered is not None:
            block = np.array(self._recovered.samples[self._position : self._position + frame_count])
        self._position += len(block)
        return block

    def read_blocks(self, frame_count: int | None = None, keep_int16: bool = False) -> Iterator[np.ndarray]:
        """Yield the next `frame_count` samples in blocks, or by default all that remain.

        With `keep_int16`, a block of mono 16-bit PCM stays int16. Recovered blocks of the same file are float32.
        """
        max_frames = limits.AUDIO_SECONDS * self.sample_rate
        end_frame = max_frames + 1 if frame_count is None else self._position + frame_count
        channel_count = self._decoder.channel_count if self._recovered is None else 1
        block_frames = max(1, BLOCK_VALUES // channel_count)
        while self._position < min(end_frame, self.frame_count):
            block = self._read(min(block_frames, min(end_frame, self.frame_count) - self._position), keep_int16)
            if self._position > max_frames:
                raise create_duration_error()
            if not len(block):
                return
            yield block

    def seek(self, frame_index: int) -> None:
        """Continue at `frame_index`. If the audio ends before it, the next read yields nothing."""
        if self._recovered is None and not self._decoder.try_seek(frame_index):
            # Only decoding from the start shows whether the file is truncated or damaged, and where.
            self._count_frames()
            if self._recovered is None:
                self._decoder.close()  # A failed seek leaves it unusable.
                self._decoder = SndfileDecoder(self._stream)
                self._resources.append(self._decoder)
                if frame_index < self.frame_count:
                    self._decoder.try_skip(frame_index)
        self._position = frame_index

    def _count_frames(self) -> None:
        with closing(AudioReader(self._file)) as reader:
            self.frame_count = sum(len(block) for block in reader.read_blocks())
            self._recovered = reader._recovered

    def _is_chained(self) -> bool:
        if self._decoder.container == "FLAC":
            return audio_containers.is_chained_flac(self._stream, self.frame_count)
        return self._decoder.container == "OGG" and audio_containers.is_chained_ogg(self._stream)

    def verify_frame_count(self) -> None:
        """Correct `frame_count`, decoding the file only if necessary. Call `seek` before any further read."""
        if self._recovered is not None:
            return
        container = self._decoder.container
        max_frames = limits.AUDIO_SECONDS * self.sample_rate
        if self._is_chained() or self._decoder.count_skipped_start_frames():
            self.recover()
            return
        if container in _FORMATS_WITH_FITTED_LENGTH and self._decoder.has_known_length:
            self._report_missing_end()
        if self.frame_count > max_frames and self._decoder.can_decode_frame(max_frames):
            raise create_duration_error()
        elif not 0 <= self.frame_count <= max_frames or self._decoder.encoding in _FLOAT_SUBTYPES:
            self._count_frames()  # Floating-point samples may be NaN.
        elif container in _FORMATS_WITH_DECLARED_LENGTH and self.frame_count > 0:
            if not self._decoder.can_decode_frame(self.frame_count - 1):
                self._count_frames()
            elif container == "MP3" and self._has_unread_audio():
                self.recover()

    @property
    def may_be_longer(self) -> bool:
        """Whether audio may follow `frame_count`, which `verify_frame_count` would find."""
        return self._recovered is None and self._decoder.container in ("MP3", "FLAC", "OGG")


def read_header(file: AudioFile) -> AudioHeader:
    """Return the sample rate and duration of `file`, or raise AudioError. It is decoded only if necessary."""
    with closing(AudioReader(file, header_only=True)) as reader:
        reader.verify_frame_count()
    if reader.frame_count == 0:
        raise AudioError("contains no samples")
    return AudioHeader(reader.sample_rate, reader.frame_count / reader.sample_rate)


def read_headers(files: Iterable[AudioFile]) -> tuple[dict[AudioFile, AudioHeader], dict[AudioFile, AudioError]]:
    """Return the header of each usable file, and the error of each other file."""
    headers = {}
    errors = {}
    # Single-threaded: opening a file is mostly Python code, so more threads would only contend for the GIL.
    for file in dict.fromkeys(files):
        try:
            headers[file] = read_header(file)
        except AudioError as error:
            errors[file] = error
    return headers, errors


def stream_file(file: AudioFile, sample_rate: int, keep_int16: bool = False) -> Iterator[np.ndarray]:
    """Yield the whole of `file` in blocks, resampled to `sample_rate`. `read_clips` describes `keep_int16`."""
    with closing(AudioReader(file)) as reader:
        resampler = None
        if reader.sample_rate != sample_rate:
            resampler = soxr.ResampleStream(reader.sample_rate, sample_rate, num_channels=1)
        is_empty = True
        for block in reader.read_blocks(keep_int16=keep_int16 and not resampler):
            is_empty = False
            yield resampler.resample_chunk(block) if resampler else block
        if is_empty:
            raise AudioError("contains no samples")
        if resampler:
            yield resampler.resample_chunk(np.zeros(0, "float32"), last=True)


def _compute_frame_range(clip: Clip, sample_rate: int, file_frames: int, min_seconds: float) -> tuple[int, int]:
    """Return the start and end frames of `clip`, extended to `min_seconds` if it starts inside the file."""
    start_frame = round(clip.start * sample_rate)
    end_frame = file_frames if clip.end is None else round(clip.end * sample_rate)
    min_frames = round(min_seconds * sample_rate)
    available_frames = min(end_frame, file_frames) - start_frame
    if start_frame < file_frames and available_frames < min_frames:
        centered_start = (start_frame + end_frame - min_frames) // 2
        start_frame = max(0, min(centered_start, file_frames - min_frames))
        end_frame = start_frame + min_frames
    return start_frame, end_frame


def read_segments(
    clips: Sequence[Clip], sample_rate: int, min_seconds: float = 0.0, keep_int16: bool = False
) -> Iterator[np.ndarray]:
    """Yield the waveform of each clip, all from one file. A clip that starts after the end of the file is empty.

    A clip shorter than `min_seconds` is extended around its center, within the bounds of the file.
    """
    with closing(AudioReader(clips[0].file)) as reader:
        native_rate = reader.sample_rate
        # Consecutive segments overlap and seeking backwards in Ogg is slow, so decoded samples are buffered.
        buffer = np.zeros(0, "float32")
        buffer_start = 0
        last_seconds = max(max(clip.end or math.inf, clip.start + min_seconds) for clip in clips)
        if reader.may_be_longer and last_seconds * native_rate > reader.frame_count:
            # A separate reader, because a seek to the end and back changes the state of a lossy decoder.
            with closing(AudioReader(clips[0].file, header_only=True)) as probe:
                probe.verify_frame_count()
            if probe.frame_count > reader.frame_count:
                reader.recover()
        for clip in clips:
            start_frame, end_frame = _compute_frame_range(clip, native_rate, reader.frame_count, min_seconds)
            if start_frame >= reader.frame_count:
                yield np.zeros(0, "float32")
                continue
            if buffer_start <= start_frame <= buffer_start + len(buffer):
                buffer = buffer[start_frame - buffer_start :]
            else:
                reader.seek(start_frame)
                buffer = buffer[:0]
            buffer_start = start_frame

            frame_count = end_frame - start_frame
            blocks = reader.read_blocks(frame_count - len(buffer), keep_int16 and native_rate == sample_rate)
            buffer = concatenate_samples([buffer, *blocks])
            waveform = buffer[:frame_count]
            if native_rate != sample_rate and len(waveform):
                waveform = soxr.resample(waveform, native_rate, sample_rate)
            yield waveform


def _read_clips_of_file[Result](
    clips: Sequence[Clip],
    sample_rate: int,
    *,
    min_seconds: float,
    transform: Callable[[Iterable[np.ndarray]], Result],
    keep_int16: bool,
) -> list[Result | AudioError]:
    segments = [clip for clip in clips if clip.end is not None]
    segment_waveforms = read_segments(segments, sample_rate, min_seconds, keep_int16)
    results: list[Result | AudioError] = []
    for clip in clips:
        if clip.end is None:
            results.append(transform(stream_file(clip.file, sample_rate, keep_int16)))
            continue
        waveform = next(segment_waveforms)
        if len(waveform):
            results.append(transform([waveform]))
        else:
            results.append(AudioError("has a segment past its end"))
    return results


def read_clips[Result](
    clips: Sequence[Clip],
    sample_rate: int,
    min_seconds: float,
    transform: Callable[[Iterable[np.ndarray]], Result],
    keep_int16: bool = False,
) -> list[Result | AudioError]:
    """Return `transform(waveform_blocks)` for each clip, or the AudioError that prevents reading it.

    Consecutive clips of one file share a reader, and a decoding error applies to all of them. With `keep_int16`,
    blocks of mono 16-bit PCM that need no resampling stay int16, which halves their size.
    """
    results: list[Result | AudioError] = []
    for _, group in groupby(clips, key=lambda clip: clip.file):
        file_clips = list(group)
        try:
            results += _read_clips_of_file(
                file_clips, sample_rate, min_seconds=min_seconds, transform=transform, keep_int16=keep_int16
            )
        except AudioError as error:
            results += [error] * len(file_clips)
    return results
