"""Find a competition's test audio, and the recording that each id of its sample submission refers to."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .audio_files import (
    AudioSource,
    ClipCollection,
    has_audio_suffix,
    list_audio_files,
    require_clips,
)
from .dataset_reader_audio import RecordingResolver

# Directories and zips whose audio is never the test set.
_OTHER_LOCATION_PATTERN = re.compile(r"train|unlabell?ed|^example|^\.|^__MACOSX$", re.IGNORECASE)


def list_audio_locations(directory: Path, word: str) -> list[Path]:
    """Return the subdirectories, then the zips, of `directory` whose lower-case names start with `word`.

    If there are none, return those in whose names a later word does, such as `audio_test`.
    """
    paths = sorted(directory.iterdir())
    locations = [path for path in paths if path.is_dir()] + [path for path in paths if path.suffix.lower() == ".zip"]
    matches = [path for path in locations if path.name.lower().startswith(word)]
    if matches:
        return matches
    # `train_test_audio` and `example_test_audio` are not the test set.
    return [
        path
        for path in locations
        if re.search(rf"[\W_]{word}", path.name.lower())
        and not _OTHER_LOCATION_PATTERN.search(path.name.lower().replace(word, ""))
    ]


def find_test_audio(directory: Path, names: Sequence[str]) -> RecordingResolver:
    """Return the resolver of the test location that matches most `names`; on a tie, of the largest."""
    best_resolver = RecordingResolver({}, str(directory / "test*"))
    best_rank = (-1, -1)
    for location in list_audio_locations(directory, "test"):
        resolver = RecordingResolver(list_audio_files(location), str(location))
        match_count = sum(1 for name in names if resolver.find_matches(name))
        rank = (match_count, len(resolver.files))
        if rank > best_rank:
            best_rank = rank
            best_resolver = resolver
        if names and match_count == len(names):
            break
    return best_resolver


def index_provided_audio(audio: AudioSource) -> RecordingResolver:
    """Return the resolver of the argument `audio`. The segments of a Dataset stand for their recordings."""
    location = str(audio) if isinstance(audio, str | os.PathLike) else "audio="
    if not isinstance(audio, ClipCollection):
        return RecordingResolver(list_audio_files(audio), location)
    clips = require_clips(audio)
    files = {clip_id if clip.end is None else clip.file.name: clip.file for clip_id, clip in clips.items()}
    return RecordingResolver(files, location)


def find_other_audio(directory: Path) -> Path | None:
    """Return a directory or zip under `directory` that has audio, and whose name does not rule out the test set."""
    visited_directories = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        real_directory = Path(parent).resolve()
        if real_directory in visited_directories:  # A symbolic link can form a cycle.
            subdirectories.clear()
        visited_directories.add(real_directory)
        subdirectories[:] = sorted(name for name in subdirectories if not _OTHER_LOCATION_PATTERN.search(name))
        for name in file_names:
            if has_audio_suffix(name) and not name.startswith("."):
                return Path(parent)
            is_candidate_zip = name.lower().endswith(".zip") and not _OTHER_LOCATION_PATTERN.search(name)
            if is_candidate_zip and list_audio_files(Path(parent, name)):
                return Path(parent, name)
    return None
