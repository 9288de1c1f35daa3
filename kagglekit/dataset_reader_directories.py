"""Make the label table of a directory that has one subdirectory per class."""

import posixpath
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd

from ._messages import format_list, logger

_TRAIN_DIRECTORY_PATTERN = re.compile(r"(audio_)?train(ing)?(_.+)?", re.IGNORECASE)
_HELD_OUT_DIRECTORY_PATTERN = re.compile(
    r"(audio_)?(test(ing)?|dev|val(id|idation)?|eval(uation)?)(_(audio|soundscapes|set|data))?|fold_?\d+", re.IGNORECASE
)
_NO_CLASS_DIRECTORY_PATTERN = re.compile(r"_.+_")  # such as _background_noise_
_SPEAKER_PATTERN = r"([^/]+)_nohash_\d+\.\w+$"  # the file names of Speech Commands
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def _find_top_directories(names: Collection[str]) -> dict[str, str]:
    """Return the first directory of each file below those that all files share, or "" if it has none."""
    shared_directory = posixpath.commonpath({posixpath.dirname(name) for name in names})
    depth = len(shared_directory.split("/")) if shared_directory else 0
    return {name: next(iter(name.split("/")[depth:-1]), "") for name in names}


def _describe_tables(directory: Path) -> str:
    names = sorted(path.name for path in directory.glob("*") if path.suffix.lower() in _TABLE_SUFFIXES)
    return f" Its tables are: {format_list(names)}." if names else ""


def _select_training_split(directories: dict[str, str], path: Path) -> dict[str, str]:
    """Return the class directories in the training split, if `directories` are splits such as train and test."""
    names = sorted(set(directories.values()))
    train_names = list(filter(_TRAIN_DIRECTORY_PATTERN.fullmatch, names))
    held_out_names = list(filter(_HELD_OUT_DIRECTORY_PATTERN.fullmatch, names))
    if not held_out_names or len(train_names + held_out_names) < 2:  # One such name may be a class.
        return directories
    if len(train_names) != 1:
        raise ValueError(
            f"{path} has directories that are splits and not classes: {format_list(train_names + held_out_names)}. "
            f"Pass one of them or a table, or pass classes= if they are classes.{_describe_tables(path)}"
        )
    logger.info(f"{path}: only {train_names[0]} is read, and not {format_list(sorted(set(names) - {*train_names}))}.")
    return _find_top_directories([name for name, directory in directories.items() if directory == train_names[0]])


def _warn_about_subdirectories(directories: dict[str, str], path: Path) -> None:
    """Warn if each class directory has the same several subdirectories, as in site/class/file.wav."""
    parents_by_class: dict[str, set[str]] = {}
    for name, directory in directories.items():
        parents_by_class.setdefault(directory, set()).add(posixpath.basename(posixpath.dirname(name)))
    shared_names = set.intersection(*parents_by_class.values())
    if len(shared_names) > 1:
        logger.warning(
            f"{path}: the classes are {format_list(sorted(parents_by_class), 3)}, and not their subdirectories "
            f"{format_list(sorted(shared_names), 3)}. If those are the classes, pass a table."
        )


def create_directory_table(path: Path, file_names: Iterable[str], classes: list[str] | None) -> pd.DataFrame:
    """Return `fname` and `label` for the audio files of `path`, which is a directory or a zip archive."""
    names = list(file_names)
    if not names:
        raise ValueError(
            f"{path} contains no audio, Raven or Audacity files. Pass the path of a table.{_describe_tables(path)}"
        )
    directories = _find_top_directories(names)
    if classes is None or set(classes).isdisjoint(directories.values()):
        directories = _select_training_split(directories, path)
    unlabelled_names = [name for name, directory in directories.items() if not directory]
    if unlabelled_names:
        raise ValueError(
            f"{path} needs one directory per class, and at least two. These files are in none: "
            f"{format_list(unlabelled_names, 3)}. Move them, or pass the path of a table.{_describe_tables(path)}"
        )

    _warn_about_subdirectories(directories, path)
    no_class_directories = set(filter(_NO_CLASS_DIRECTORY_PATTERN.fullmatch, directories.values())) - set(classes or ())
    if no_class_directories:
        logger.info(
            f"{path}: the files in {format_list(sorted(no_class_directories))} have no class, so they are negative "
            "samples. List a directory in classes= to make it a class."
        )
    labels = ["" if directory in no_class_directories else directory for directory in directories.values()]
    table = pd.DataFrame({"fname": list(directories), "label": labels}, dtype=object)
    speakers = table["fname"].str.extract(_SPEAKER_PATTERN, expand=False)
    if speakers.notna().any():
        table["speaker"] = speakers.fillna("")
    return table
