"""Find the audio of a label table."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from .audio_files import AudioFile, AudioSource, FileResolver, has_audio_suffix, list_audio_files, strip_audio_suffix
from .audio_segments import ROW_ID_PATTERN, sample_evenly
from .tables import Table

# BirdCLEF 2021's row `11_XYZ_5` belongs to `11_XYZ_20170701.ogg`, and Cornell's `site_1_abc_5` to `abc.mp3`.
SITE_PREFIX_PATTERN = re.compile(r"^site_\d+_")
_DATED_STEM_PATTERN = re.compile(r"(?P<stem>.+)_(19|20)\d\d-?\d\d-?\d\d(_\d{6})?")
# A table in a directory of such a name has its audio one level up, as ESC-50's meta/esc50.csv does.
_METADATA_DIRECTORY_PATTERN = re.compile(r"meta|annotation|label|table|selection|csv|ground_?truth", re.IGNORECASE)
_PROBED_PATH_COUNT = 100


class RecordingResolver(FileResolver):
    """A FileResolver whose ids may also omit a file's trailing date, add a site, or be paths from `base_directory`."""

    def __init__(self, files: Mapping[str, AudioFile], location: str, base_directory: Path | None = None) -> None:
        super().__init__(files, location)
        self.files = files
        self._base_directory = base_directory

    @cached_property
    def _files_by_undated_stem(self) -> dict[str, list[AudioFile]]:
        files_by_stem: dict[str, list[AudioFile]] = {}
        for name, file in self.files.items():
            match = _DATED_STEM_PATTERN.fullmatch(strip_audio_suffix(name).rpartition("/")[2])
            if match:
                files_by_stem.setdefault(match["stem"], []).append(file)
        return files_by_stem

    def find_matches(self, name: str) -> list[AudioFile]:
        """Return the files that match the id `name` most closely."""
        if self._base_directory is not None and has_audio_suffix(name):
            path = os.path.join(self._base_directory, os.path.expanduser(name))
            if os.path.isfile(path):
                return list(list_audio_files([path]).values())
        matches = super().find_matches(name) or self._files_by_undated_stem.get(name, [])
        if not matches and SITE_PREFIX_PATTERN.match(name):
            return super().find_matches(SITE_PREFIX_PATTERN.sub("", name))
        return matches

    def matches_any(self, names: Iterable[str]) -> bool:
        """Return whether any of `names` matches a file."""
        return any(self.find_matches(name) for name in names)

    def has_audio_for(self, ids: Sequence[str]) -> bool:
        """Return whether any of `ids` denotes a file, or a numbered segment of one."""
        if not self.files and self._base_directory is None:
            return False
        matches = map(ROW_ID_PATTERN.fullmatch, ids)
        return self.matches_any(ids) or self.matches_any(match["stem"] for match in matches if match)


def _list_audio_candidates(table_path: Path) -> Iterator[Path]:
    """Yield the existing directories and zip archives near a table that have conventional names, best first."""
    stem = table_path.stem
    base_name = re.sub(r"_(labels|metadata|meta)$", "", stem)
    first_word = stem.split("_")[0]
    names = [stem, base_name, f"{base_name}_audio", f"{first_word}_audio", first_word, "audio"]
    names += [f"{base_name}s", f"audio_{first_word}", "recordings", "wav"]
    directories = [table_path.parent]
    if _METADATA_DIRECTORY_PATTERN.search(table_path.parent.name):
        directories.append(table_path.parent.parent)
    for directory in directories:
        for name in filter(None, dict.fromkeys(names)):
            yield from filter(Path.exists, [directory / name, directory / f"{name}.zip"])


def _list_sibling_files(directory: Path) -> dict[str, AudioFile]:
    """Return the audio files directly in `directory`. Its subdirectories may be too large to list."""
    names = [name for name in sorted(os.listdir(directory)) if has_audio_suffix(name) and not name.startswith(".")]
    return list_audio_files([directory / name for name in names])


def create_file_resolver(table: Table, audio: AudioSource | None, names: list[str]) -> RecordingResolver:
    """Return a resolver for `audio`, or by default for the first source near `table` that matches any of `names`."""
    if audio is not None:
        location = str(audio) if isinstance(audio, str | os.PathLike) else "the listed files"
        return RecordingResolver(list_audio_files(audio), location)
    if isinstance(table, pd.DataFrame):
        location = "any audio: a DataFrame needs the paths of existing files, or read_dataset(table, audio=...)"
        has_paths = any(os.path.dirname(name) for name in sample_evenly(names, _PROBED_PATH_COUNT))
        return RecordingResolver({}, location, base_directory=Path.cwd() if has_paths else None)

    table_path = Path(table).expanduser().absolute()
    for candidate in _list_audio_candidates(table_path):
        resolver = RecordingResolver(list_audio_files(candidate), str(candidate))
        if resolver.has_audio_for(names):
            return resolver
    location = f"{table_path.with_suffix('')}/ or .zip (pass audio= to read_dataset if the files are elsewhere)"
    return RecordingResolver(_list_sibling_files(table_path.parent), location, base_directory=table_path.parent)
