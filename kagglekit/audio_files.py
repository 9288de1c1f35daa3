"""Resolve an `audio` argument to files and clips, and open files in directories and zip archives as byte streams."""

import io
import os
import shutil
import tempfile
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Buffer, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Protocol, runtime_checkable

from . import limits
from ._messages import format_count, format_list
from ._storage import PathLike
from ._validation import check_type, resolve_path
from .audio_arrays import AudioArray, AudioPair, create_audio_array, is_audio_pair, is_sample_array

type AudioSource = PathLike | Sequence[PathLike] | AudioPair | Mapping[str, AudioPair] | ClipCollection
type ByteStream = IO[bytes] | io.RawIOBase

_LIBSNDFILE_SUFFIXES = {".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".w64", ".wav"}
# These formats need PyAV. They are listed even without it, so that they cause an error instead of being ignored.
_FFMPEG_ONLY_SUFFIXES = {".aac", ".m4a", ".mp4", ".webm", ".wma"}
AUDIO_SUFFIXES = _LIBSNDFILE_SUFFIXES | _FFMPEG_ONLY_SUFFIXES

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_ZIP_UTF8_FLAG = 0x800
_CP437_LETTER_BYTES = range(0x80, 0xA6)  # Latin-1 has only control characters and symbols in this range.
_MAX_IN_MEMORY_BYTES = 32 << 20
_MAX_REPORTED_ITEMS = 20
_MEMORY_ROOT = "<memory>"
_SINGLE_PAIR_ID = "audio"


class AudioError(ValueError):
    """One audio file cannot be used. The message states the cause, without the file name."""


@dataclass(frozen=True)
class AudioFile:
    """An audio file at the relative path `name` inside `root`, which is a directory or a zip archive.

    `lookup_error` is set if an id matched no file or several. Opening the file then raises it as an AudioError.
    `stored_name` is the file system's spelling of `name`, and is set only if that is not valid UTF-8.
    `array` is set for audio in memory, which has no location: `name` is then its id.
    """

    root: str
    name: str
    is_zipped: bool = False
    lookup_error: str | None = None
    stored_name: str | None = None
    array: AudioArray | None = None

    @property
    def path(self) -> Path:
        """The path `root/name`. For a zip member or audio in memory, it does not exist on the file system."""
        return Path(self.root, self.stored_name or self.name)


@dataclass(frozen=True)
class Clip:
    """The segment of `file` from `start` to `end` seconds, or the whole file if `end` is None."""

    file: AudioFile
    start: float = 0.0
    end: float | None = None

    def get_duration(self, file_seconds: float) -> float:
        """Return the duration of the clip in seconds, given the duration of its file."""
        return file_seconds if self.end is None else self.end - self.start


@runtime_checkable
class ClipCollection(Protocol):
    """Clips with ids, such as a Dataset, whose module imports this one."""

    @property
    def ids(self) -> Sequence[str]: ...

    @property
    def clips(self) -> Sequence[Clip]: ...


def _decode_path(content: bytes, fallback_encoding: str) -> str:
    """Decode each component of a path as UTF-8, or else with `fallback_encoding`."""
    components = []
    for component in content.split(b"/"):
        try:
            components.append(component.decode())
        except UnicodeDecodeError:
            components.append(component.decode(fallback_encoding))
    return "/".join(components)


def decode_name(name: str) -> str:
    r"""Return `name` as valid text. Bytes that Python escaped because they are not UTF-8 are decoded as Latin-1.

    >>> decode_name("caf\udce9.wav")
    'café.wav'
    """
    if name.isascii():
        return name
    return _decode_path(name.encode(errors="surrogateescape"), "latin-1")


def normalize_name(name: str) -> str:
    """Return the form in which file names are compared: valid text in NFC. macOS stores names in NFD."""
    return unicodedata.normalize("NFC", decode_name(name))


def strip_audio_suffix(name: str) -> str:
    """Remove an audio file extension from `name`. Any other suffix stays.

    >>> strip_audio_suffix("a/XC1.OGG"), strip_audio_suffix("take.2")
    ('a/XC1', 'take.2')
    """
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in AUDIO_SUFFIXES else name


def has_audio_suffix(name: str) -> bool:
    """Return whether `name` ends with an audio file extension."""
    return strip_audio_suffix(name) != name


def _is_hidden(path_component: str) -> bool:
    return path_component.startswith(".") or path_component == "__MACOSX"


def _is_visible_audio_file(name: str) -> bool:
    return has_audio_suffix(name) and not any(map(_is_hidden, PurePosixPath(name).parts))


def _decode_member_names(archive: zipfile.ZipFile) -> None:
    """Rename the members that lack the UTF-8 flag. zipfile assumes CP437, but many programs write UTF-8 or Latin-1."""
    for info in archive.infolist():
        has_unicode_path_field = info.filename != info.orig_filename
        if info.flag_bits & _ZIP_UTF8_FLAG or info.filename.isascii() or has_unicode_path_field:
            continue
        content = info.filename.encode("cp437")
        is_cp437 = any(byte in _CP437_LETTER_BYTES for byte in content)
        name = _decode_path(content, "cp437" if is_cp437 else "latin-1")
        if name not in archive.NameToInfo:
            info.filename = name
            archive.NameToInfo[name] = info


@lru_cache(maxsize=8)
def _open_cached_archive(path: str, cache_key: tuple[int, ...]) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a complete zip file ({error}). Download or create it again.") from None
    _decode_member_names(archive)
    return archive


def open_archive(path: str) -> zipfile.ZipFile:
    """Return this process's cached handle to a zip archive."""
    status = os.stat(path)
    # The process id is in the key because a forked child must not share its parent's file offset.
    cache_key = (os.getpid(), status.st_ino, status.st_size, status.st_ctime_ns)
    return _open_cached_archive(path, cache_key)


def _walk_directory(root: Path) -> Iterator[str]:
    """Yield the POSIX path of each file under `root`, relative to it. Symbolic links are followed."""
    for directory, subdirectories, file_names in os.walk(root, followlinks=True):
        real_directory = Path(directory).resolve()
        # A symbolic link to an ancestor directory would cause infinite recursion.
        subdirectories[:] = [
            name
            for name in subdirectories
            if not _is_hidden(name) and not real_directory.is_relative_to((real_directory / name).resolve())
        ]
        relative_directory = Path(directory).relative_to(root).as_posix()
        prefix = "" if relative_directory == "." else f"{relative_directory}/"
        for name in file_names:
            yield prefix + name


def _create_audio_file(root: str, stored_name: str) -> AudioFile:
    name = decode_name(stored_name)
    if name == stored_name:
        return AudioFile(root, name)
    if os.path.exists(os.path.join(root, name)):
        # The same name also exists in UTF-8, and each file needs its own id.
        name = os.fsencode(stored_name).decode(errors="backslashreplace").replace("\\x", "%")
    return AudioFile(root, name, stored_name=stored_name)


def _index_by_file_name(paths: Sequence[Path]) -> dict[str, AudioFile]:
    files = [_create_audio_file(str(path.parent), path.name) for path in paths]
    name_counts = Counter(file.name for file in files)
    duplicates = [name for name, count in name_counts.items() if count > 1]
    if duplicates:
        raise ValueError(
            f"audio lists the file name {format_list(duplicates)} more than once, but file names are used as ids. "
            "Pass the common parent directory instead."
        )
    return {file.name: file for file in files}


def _wrap_audio_pairs(pairs: Mapping[str, AudioPair], parameter: str) -> dict[str, AudioFile]:
    files = {}
    for key, pair in pairs.items():
        item_name = f"{parameter}[{key!r}]"
        if not is_audio_pair(pair):
            raise TypeError(f"{item_name} must be a (samples, sample_rate) pair, not {type(pair).__name__}.")
        name = str(key)
        if name in files:
            raise ValueError(f"{parameter} has two keys that give the id {name!r}. Use distinct strings.")
        files[name] = AudioFile(_MEMORY_ROOT, name, array=create_audio_array(pair, item_name))
    return files


def _list_whole_files(collection: ClipCollection, parameter: str) -> dict[str, AudioFile]:
    if any(clip.end is not None for clip in collection.clips):
        raise ValueError(f"{parameter} is a Dataset of segments, but whole recordings are needed. Pass their files.")
    return {clip_id: clip.file for clip_id, clip in zip(collection.ids, collection.clips, strict=True)}


def _resolve_listed_path(item: object, parameter: str) -> Path:
    if is_audio_pair(item):
        raise TypeError(f"{parameter} is a list of pairs, which have no ids. Pass {{id: (samples, sample_rate)}}.")
    return resolve_path(f"Each item of {parameter}", item)


def list_audio_files(audio: AudioSource, parameter: str = "audio") -> dict[str, AudioFile]:
    """Return the whole recordings of `audio` by id. `parameter` is the name that errors give to `audio`.

    `audio` is a directory, a zip, a file, a list of files, `(samples, sample_rate)`, a dict of those, or a Dataset.
    """
    if isinstance(audio, str | os.PathLike):
        return _list_files_at_path(audio, parameter)
    if hasattr(audio, "columns"):  # Iterating over a DataFrame yields its column names.
        raise TypeError(
            f"{parameter} must be a path or a list of paths, not {type(audio).__name__}. Pass its column of paths."
        )
    if isinstance(audio, ClipCollection):
        return _list_whole_files(audio, parameter)
    if isinstance(audio, Mapping):
        return _wrap_audio_pairs(audio, parameter)
    if is_audio_pair(audio):
        return {_SINGLE_PAIR_ID: AudioFile(_MEMORY_ROOT, _SINGLE_PAIR_ID, array=create_audio_array(audio, parameter))}
    if is_sample_array(audio):
        raise TypeError(f"{parameter} holds samples without their rate. Pass (samples, sample_rate).")
    description = "a path or a list of paths, (samples, sample_rate), a dict of such pairs or a Dataset"
    check_type(parameter, audio, Iterable, description)
    return _index_by_file_name([_resolve_listed_path(item, parameter) for item in audio])


def _list_files_at_path(audio: PathLike, parameter: str) -> dict[str, AudioFile]:
    path = resolve_path(parameter, audio)
    if not path.exists():
        raise FileNotFoundError(
            f"{audio} does not exist. Pass a directory, a zip archive, an audio file or a list of files as {parameter}."
        )
    is_zipped = path.is_file() and path.suffix.lower() == ".zip"
    if path.is_file() and not is_zipped:
        return _index_by_file_name([path])
    names = open_archive(str(path)).namelist() if is_zipped else _walk_directory(path)
    audio_names = sorted(filter(_is_visible_audio_file, names))
    if is_zipped:
        return {name: AudioFile(str(path), name, is_zipped) for name in audio_names}
    files = [_create_audio_file(str(path), name) for name in audio_names]
    return {file.name: file for file in files}


def require_audio_files(audio: AudioSource, parameter: str = "audio") -> dict[str, AudioFile]:
    """Return `list_audio_files(audio)`, or raise ValueError if it is empty."""
    files = list_audio_files(audio, parameter)
    if not files and not isinstance(audio, str | os.PathLike):
        raise ValueError(f"{parameter} is empty, so it contains no audio files.")
    if not files:
        suffixes = " ".join(sorted(AUDIO_SUFFIXES))
        raise ValueError(f"{audio} contains no audio files. The recognised extensions are: {suffixes}.")
    return files


def require_clips(audio: AudioSource, parameter: str = "audio") -> dict[str, Clip]:
    """Return the clips of `audio` by id: those of a Dataset, which may be segments, or else one per file."""
    if isinstance(audio, ClipCollection) and audio.clips:
        return dict(zip(audio.ids, audio.clips, strict=True))
    return {file_id: Clip(file) for file_id, file in require_audio_files(audio, parameter).items()}


def require_single_file(audio: AudioSource | AudioFile) -> AudioFile:
    """Return the one recording that `audio` denotes, which may also be a Dataset's `clips[index].file`."""
    if isinstance(audio, AudioFile):
        return audio
    files = list(require_audio_files(audio).values())
    if len(files) > 1:
        name = audio if isinstance(audio, str | os.PathLike) else "audio"
        raise ValueError(f"{name} contains {len(files)} audio files. Pass one file.")
    return files[0]


class FileResolver:
    """Match the ids of a table to `files`. An id may omit the extension or the leading directories.

    Names are compared in NFC. `location` describes the audio source in error messages.
    """

    def __init__(self, files: Mapping[str, AudioFile], location: str) -> None:
        self._files = files
        self._location = location
        self._files_by_normalized_name = {normalize_name(name): file for name, file in files.items()}
        # "a/b/c.wav" is indexed under "a/b/c", "b/c" and "c".
        self._files_by_partial_path: dict[str, list[AudioFile]] = {}
        for name, file in files.items():
            components = strip_audio_suffix(normalize_name(name)).split("/")
            for start_index in range(len(components)):
                partial_path = "/".join(components[start_index:])
                self._files_by_partial_path.setdefault(partial_path, []).append(file)

    def find_matches(self, name: str) -> list[AudioFile]:
        """Return the files that match the id `name` most closely."""
        name = decode_name(name).replace("\\", "/").removeprefix("./")
        if name in self._files:
            return [self._files[name]]
        name = normalize_name(name)
        stem = strip_audio_suffix(name)
        matches = self._files_by_partial_path.get(stem, [])
        if not matches and "/" in name:
            matches = self._match_longer_path(name)
        if len(matches) > 1:
            same_extension = [file for file in matches if normalize_name(file.name).lower().endswith(name.lower())]
            matches = same_extension or matches
            same_directory = [file for file in matches if strip_audio_suffix(normalize_name(file.name)) == stem]
            matches = same_directory or matches
        return matches

    def _match_longer_path(self, name: str) -> list[AudioFile]:
        """Match an id that includes part of the root path, such as "train/a.wav" for the root "train"."""
        if name.startswith("~/"):
            name = normalize_name(Path(name).expanduser().as_posix())
        components = name.split("/")
        expected_ending = "/" + name.lstrip("/")
        matches = []
        for start_index in range(1, len(components)):
            file = self._files_by_normalized_name.get("/".join(components[start_index:]))
            if file is not None and normalize_name(f"/{file.path.as_posix()}").endswith(expected_ending):
                matches.append(file)
        return matches

    def resolve(self, name: str) -> AudioFile:
        """Return the only match of the id `name`, or else an AudioFile whose `lookup_error` is set."""
        matches = self.find_matches(name)
        if len(matches) == 1:
            return matches[0]
        if matches:
            lookup_error = f"could be any of {format_list(file.name for file in matches)}; use the full path as its id"
        else:
            lookup_error = f"not found in {self._location}"
        return AudioFile(self._location, name, lookup_error=lookup_error)


class _LazySeekReader(io.RawIOBase):
    """A zip member that defers each seek to the next read, so that reading a header does not decompress the rest."""

    def __init__(self, member: IO[bytes], size: int) -> None:
        self._member = member
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._size
        self._position = offset
        return offset

    def readinto(self, buffer: Buffer) -> int:
        if not 0 <= self._position < self._size:
            return 0
        view = memoryview(buffer)
        try:
            self._member.seek(self._position)
            data = self._member.read(len(view))
        except _ZIP_ERRORS:
            # An exception cannot propagate through libsndfile's callback. A short read makes the file fail instead.
            return 0
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


def _check_zip_member_size(info: zipfile.ZipInfo) -> None:
    size = info.file_size
    exceeds_ratio = size > limits.ZIP_RATIO_FROM_BYTES and size > limits.ZIP_RATIO * info.compress_size
    if exceeds_ratio or size > limits.ZIP_MEMBER_BYTES:
        raise AudioError(
            f"expands from {info.compress_size:,} to {size:,} bytes, above the limit for a zip member "
            f"({limits.ZIP_MEMBER_BYTES >> 30} GiB, or a ratio of {limits.ZIP_RATIO}); extract the archive first"
        )


def open_zip_member(file: AudioFile, header_only: bool) -> ByteStream:
    """Return a zip member as a seekable stream, which the caller closes. Unless `header_only`, its CRC is checked."""
    archive = open_archive(file.root)
    try:
        info = archive.getinfo(file.name)
        _check_zip_member_size(info)
        if header_only:
            return _LazySeekReader(archive.open(info), info.file_size)
        if info.file_size <= _MAX_IN_MEMORY_BYTES:
            return io.BytesIO(archive.read(info))
        temporary_file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
        with archive.open(info) as member:
            shutil.copyfileobj(member, temporary_file)
        temporary_file.seek(0)
        return temporary_file
    except (KeyError, *_ZIP_ERRORS) as error:
        raise AudioError(f"cannot be extracted ({error})") from None


def open_audio_file(file: AudioFile, header_only: bool = False) -> ByteStream:
    """Return `file` as a seekable stream, which the caller closes, or raise AudioError."""
    if file.lookup_error:
        raise AudioError(file.lookup_error)
    if file.is_zipped:
        return open_zip_member(file, header_only)
    try:
        return io.FileIO(os.path.join(file.root, file.stored_name or file.name))
    except IsADirectoryError:
        raise AudioError("is a directory, not a file; pass a directory by itself, not in a list") from None
    except (FileNotFoundError, NotADirectoryError):
        raise AudioError(f"not found in {file.root}") from None
    except OSError as error:
        raise AudioError(f"cannot be opened ({error.strerror})") from None


def format_file_errors(
    errors: Mapping[AudioFile, AudioError], hint: str = "or pass skip_bad=True to continue without them"
) -> str:
    """Describe unusable files in one message, grouped by cause. An empty `hint` omits the closing remedy."""
    names_by_cause: dict[str, list[str]] = {}
    for file, error in errors.items():
        names_by_cause.setdefault(str(error), []).append(file.name)

    lines = [f"{format_count(len(errors), 'audio file')} cannot be used:"]
    for cause, names in list(names_by_cause.items())[:_MAX_REPORTED_ITEMS]:
        lines.append(f"  {format_list(names, _MAX_REPORTED_ITEMS)}: {cause}")
    if hint:
        lines.append(f"Fix them, {hint}.")
    return "\n".join(lines)
