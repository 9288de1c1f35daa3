"""Inspect a file's bytes for audio that libsndfile would ignore. These checks must work without PyAV.

Every function leaves the stream's position unchanged, because a decoder may be reading from it.
"""

import os
import re
import struct
from collections.abc import Iterator
from itertools import pairwise

from .audio_files import ByteStream

_WAV_CHUNK_HEADER_BYTES = 8
_SCAN_BYTES = 1 << 20
_SCAN_OVERLAP_BYTES = 64
_READ_AHEAD_BYTES = 16 << 10  # A decoder may have read this far beyond its last sample.

# Each pattern matches the first bytes of a stream.
_STREAM_PATTERNS = {
    "FLAC": re.compile(rb"fLaC[\x00\x80]\x00\x00\x22"),
    "OGG": re.compile(rb"OggS\x00\x02\x00{8}"),
    "WAV": re.compile(rb"RIFF.{4}WAVE", re.DOTALL),
}
# Searching for a literal is several times faster than for a pattern.
_STREAM_PREFIXES = {"FLAC": b"fLaC", "OGG": b"OggS\x00\x02" + bytes(8), "WAV": b"RIFF"}
_MIN_STREAM_BYTES = 256  # Ogg streams that start closer together play in parallel, such as video and its audio.

_WAV_HEADER_BYTES = 12
_WAV_CHUNK_ID_PATTERN = re.compile(rb"\x00?(?P<id>[A-Za-z_][ -~]{3})")  # after an optional padding byte
_WAV_MAX_PADDING_BYTES = 512
_WAV_MIN_PLACEHOLDER_SIZE = 0x7FFF0000  # Programs that write to a pipe declare a size near 2 or 4 GiB.

_FLAC_STREAM_INFO = struct.Struct(">8xH5x3s")  # smallest block in samples, largest block in bytes

_OGG_PAGE_MARKER = b"OggS\x00"
_OGG_PAGE_FIELDS = struct.Struct("<6xqII")  # end frame (the granule position), serial number, page index
_OGG_MAX_PAGE_BYTES = 1 << 16
_OGG_MAX_SEARCHED_BYTES = 128 << 10
_OGG_PAGE_SIZE_TOLERANCE = 1.05

# A Layer III frame header. The tables are indexed by its version field: MPEG 2.5, 2 and 1.
_MP3_HEADER_PATTERN = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]")
_MPEG_1_VERSION = 3
_MP3_SAMPLE_RATES = {0: (11025, 12000, 8000), 2: (22050, 24000, 16000), 3: (44100, 48000, 32000)}
_MPEG_1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MP3_MIN_RUN_FRAMES = 4  # Fewer consecutive frames are encoder padding, or a chance match in a tag.
_MP3_LENGTH_FRAME_PATTERN = re.compile(rb"\x00(Xing|Info)\x00")


def read_bytes(stream: ByteStream, offset: int, byte_count: int) -> bytes:
    """Return up to `byte_count` bytes from `offset`."""
    position = stream.tell()
    stream.seek(offset)
    content = stream.read(byte_count)
    stream.seek(position)
    return content or b""


def get_size(stream: ByteStream) -> int:
    """Return the size of `stream` in bytes."""
    position = stream.tell()
    size = stream.seek(0, os.SEEK_END)
    stream.seek(position)
    return size


def detect_container(stream: ByteStream) -> str | None:
    """Return "FLAC", "OGG" or "WAV", or None for any other format."""
    header = read_bytes(stream, 0, _SCAN_OVERLAP_BYTES)
    return next((container for container, pattern in _STREAM_PATTERNS.items() if pattern.match(header)), None)


def find_stream_offsets(stream: ByteStream, container: str, start_offset: int = 0) -> list[int]:
    """Return the offset of each stream from `start_offset` on. Concatenated files have several."""
    prefix = _STREAM_PREFIXES[container]
    offsets: list[int] = []
    for offset in range(start_offset, get_size(stream), _SCAN_BYTES):
        content = read_bytes(stream, offset, _SCAN_BYTES + _SCAN_OVERLAP_BYTES)
        index = content.find(prefix)
        while 0 <= index < _SCAN_BYTES:
            is_multiplexed = bool(offsets) and offset + index - offsets[-1] < _MIN_STREAM_BYTES
            if _STREAM_PATTERNS[container].match(content, index) and not is_multiplexed:
                offsets.append(offset + index)
            index = content.find(prefix, index + 1)
    return offsets


def has_following_stream(stream: ByteStream, container: str) -> bool:
    """Return whether another FLAC or Ogg stream follows the one that a decoder has just finished."""
    if container not in ("FLAC", "OGG"):
        return False
    search_offset = max(0, stream.tell() - _READ_AHEAD_BYTES)
    offsets = find_stream_offsets(stream, container, search_offset)
    # Near the start of the file, the first match is the finished stream itself.
    return len(offsets) > (1 if search_offset == 0 else 0)


def has_unread_data(stream: ByteStream) -> bool:
    """Return whether a decoder has stopped clearly before the end of `stream`."""
    return get_size(stream) - stream.tell() > _READ_AHEAD_BYTES


def is_chained_flac(stream: ByteStream, frame_count: int) -> bool:
    """Return whether a FLAC file holds several streams. It is searched only if it is too large for `frame_count`."""
    block_frames, max_block_bytes = _FLAC_STREAM_INFO.unpack(read_bytes(stream, 0, _FLAC_STREAM_INFO.size))
    block_count = frame_count // max(1, block_frames) + 1
    if get_size(stream) <= block_count * int.from_bytes(max_block_bytes):
        return False
    return len(find_stream_offsets(stream, "FLAC")) > 1


def read_last_ogg_timestamps(stream: ByteStream) -> Iterator[int]:
    """Yield the frame at which each of the last Ogg pages ends, last page first. Damaged pages are included."""
    tail_bytes = 2 * _OGG_MAX_PAGE_BYTES
    tail = read_bytes(stream, max(0, get_size(stream) - tail_bytes), tail_bytes)
    offset = len(tail) - _OGG_PAGE_FIELDS.size
    while (offset := tail.rfind(_OGG_PAGE_MARKER, 0, offset)) >= 0:
        end_frame, _, _ = _OGG_PAGE_FIELDS.unpack_from(tail, offset)
        if end_frame >= 0:
            yield end_frame


def _is_spanned_by_last_ogg_stream(stream: ByteStream, size: int) -> bool:
    """Return whether the first and last pages suggest that one stream fills all `size` bytes."""
    tail = read_bytes(stream, size - _READ_AHEAD_BYTES, _READ_AHEAD_BYTES)
    page_offsets = [match.start() for match in re.finditer(_OGG_PAGE_MARKER, tail[: -_OGG_PAGE_FIELDS.size])]
    if len(page_offsets) < 2:
        return False
    _, first_serial, _ = _OGG_PAGE_FIELDS.unpack(read_bytes(stream, 0, _OGG_PAGE_FIELDS.size))
    _, last_serial, last_page_index = _OGG_PAGE_FIELDS.unpack_from(tail, page_offsets[-1])
    # Streams may share a serial number. The last one then has too few pages to account for the file's size.
    page_bytes = max(end - start for start, end in pairwise(page_offsets))
    return last_serial == first_serial and size <= last_page_index * page_bytes * _OGG_PAGE_SIZE_TOLERANCE


def is_chained_ogg(stream: ByteStream) -> bool:
    """Return whether an Ogg file holds several streams. A large file is searched only if its ends disagree."""
    size = get_size(stream)
    if size > _OGG_MAX_SEARCHED_BYTES and _is_spanned_by_last_ogg_stream(stream, size):
        return False
    return len(find_stream_offsets(stream, "OGG")) > 1


def is_wav_size_exact(stream: ByteStream) -> bool:
    """Return whether `stream` is at the start of a data chunk that ends with the file. This is the quick check."""
    header_offset = stream.seek(-_WAV_CHUNK_HEADER_BYTES, os.SEEK_CUR)
    header = stream.read(_WAV_CHUNK_HEADER_BYTES) or b""
    data_offset = header_offset + _WAV_CHUNK_HEADER_BYTES
    data_size = stream.seek(0, os.SEEK_END) - data_offset
    stream.seek(data_offset)
    return header.startswith(b"data") and int.from_bytes(header[4:], "little") == data_size


def find_wav_data(stream: ByteStream) -> int | None:
    """Return the offset of the first sample of a wav file, or None if it has no data chunk."""
    offset = _WAV_HEADER_BYTES
    while len(header := read_bytes(stream, offset, _WAV_CHUNK_HEADER_BYTES)) == _WAV_CHUNK_HEADER_BYTES:
        chunk_id, size = struct.unpack("<4sI", header)
        offset += _WAV_CHUNK_HEADER_BYTES
        if chunk_id == b"data":
            return offset
        if not _WAV_CHUNK_ID_PATTERN.match(chunk_id):
            break
        offset += size + size % 2
    return None


def _read_wav_data_size(stream: ByteStream, data_offset: int) -> int:
    return int.from_bytes(read_bytes(stream, data_offset - 4, 4), "little")


def has_unlisted_wav_data(stream: ByteStream, data_offset: int) -> bool:
    """Return whether samples or another wav file, as opposed to metadata, follow the declared end of the data."""
    data_end = data_offset + _read_wav_data_size(stream, data_offset)
    trailing_bytes = get_size(stream) - data_end
    if trailing_bytes <= _WAV_MAX_PADDING_BYTES or detect_container(stream) != "WAV":
        return False
    header = read_bytes(stream, data_end, _SCAN_OVERLAP_BYTES)
    match = _WAV_CHUNK_ID_PATTERN.match(header)
    if match is None:
        # A preallocated file ends with zeros.
        offsets = range(data_end, data_end + trailing_bytes, _SCAN_BYTES)
        return any(read_bytes(stream, offset, _SCAN_BYTES).strip(b"\0") for offset in offsets)
    chunk_size = int.from_bytes(header[match.end() : match.end() + 4], "little")
    is_metadata = chunk_size <= trailing_bytes or match["id"].startswith((b"ID3", b"TAG", b"APET", b"LIST"))
    return not is_metadata or bool(find_stream_offsets(stream, "WAV", data_end))


def compute_missing_wav_ratio(stream: ByteStream, data_offset: int) -> float:
    """Return the ratio of the data that a truncated wav file lacks to the data that it has."""
    declared_size = _read_wav_data_size(stream, data_offset)
    actual_size = get_size(stream) - data_offset
    if not 0 < actual_size < declared_size < _WAV_MIN_PLACEHOLDER_SIZE or detect_container(stream) != "WAV":
        return 0.0
    return declared_size / actual_size - 1


def _parse_mp3_header(content: bytes, offset: int) -> tuple[int, float] | None:
    """Return the size in bytes and the duration in seconds of the frame at `offset`, if there is one."""
    if not _MP3_HEADER_PATTERN.match(content, offset):
        return None
    version = content[offset + 1] >> 3 & 3
    bit_rate_index = content[offset + 2] >> 4
    sample_rate_index = content[offset + 2] >> 2 & 3
    padding_bytes = content[offset + 2] >> 1 & 1
    if sample_rate_index >= len(_MP3_SAMPLE_RATES[version]):
        return None
    sample_rate = _MP3_SAMPLE_RATES[version][sample_rate_index]
    sample_count = 1152 if version == _MPEG_1_VERSION else 576
    kilobits = (_MPEG_1_KILOBITS if version == _MPEG_1_VERSION else _MPEG_2_KILOBITS)[bit_rate_index]
    return sample_count * kilobits * 1000 // (8 * sample_rate) + padding_bytes, sample_count / sample_rate


def _find_mp3_runs(stream: ByteStream, start_offset: int) -> Iterator[tuple[int, float]]:
    """Yield the offset and the duration in seconds of each run of consecutive mp3 frames."""
    for block_offset in range(start_offset, get_size(stream), _SCAN_BYTES):
        content = read_bytes(stream, block_offset, _SCAN_BYTES)
        offset = 0
        while match := _MP3_HEADER_PATTERN.search(content, offset):
            offset = match.start()
            durations = []
            while frame := _parse_mp3_header(content, offset):
                frame_bytes, frame_seconds = frame
                offset += frame_bytes
                durations.append(frame_seconds)
            if len(durations) >= _MP3_MIN_RUN_FRAMES:
                yield block_offset + match.start(), sum(durations)
            else:
                offset = match.start() + 1


def measure_mp3_seconds(stream: ByteStream, start_offset: int = 0) -> float:
    """Return the approximate duration of the mp3 frames from `start_offset` on."""
    return sum(seconds for _, seconds in _find_mp3_runs(stream, start_offset))


def find_first_mp3_frame(stream: ByteStream) -> int | None:
    """Return the offset of the first mp3 frame, or None if there is none or the file is an MP4 container."""
    if read_bytes(stream, 4, 4) == b"ftyp":
        return None
    return next((offset for offset, _ in _find_mp3_runs(stream, 0)), None)


def has_mp3_length_frame(stream: ByteStream) -> bool:
    """Return whether an mp3 file starts with a Xing frame. Without one, decoders only estimate its length."""
    offset = find_first_mp3_frame(stream) or 0
    return bool(_MP3_LENGTH_FRAME_PATTERN.search(read_bytes(stream, offset, _SCAN_OVERLAP_BYTES)))
