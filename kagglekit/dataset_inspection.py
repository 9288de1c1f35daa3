"""`inspect_dataset`: what a Dataset's audio and labels contain, and what is wrong with them."""

import html
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
import pandas as pd

from ._concurrency import map_in_threads
from ._messages import create_progress_bar, format_count
from .audio_decoding import AudioHeader, AudioReader
from .audio_files import AudioError, AudioFile
from .audio_fingerprints import (
    NULL_FINGERPRINT,
    SpectrumAccumulator,
    fingerprint_whole_files,
    link_copies,
    stack_fingerprints,
)
from .dataset import Dataset, check_dataset
from .dataset_inspection_leaks import find_related_clips, iterate_leaking_columns
from .metrics import POSITIVE_THRESHOLD

_SILENT_PEAK = 1e-4  # -80 dBFS, or three steps of 16-bit audio
_FULL_SCALE = 0.999
_MAX_CLIPPED_SHARE = 0.001
_BATCH_FILE_COUNT = 32
_MIN_CLASS_GROUP_COUNT = 2  # one to train on and one to score
_HTML_MAX_ROWS = 20

type _Problem = tuple[str, str, str]


@dataclass(frozen=True, eq=False, repr=False)
class Inspection:
    """The result of `inspect_dataset`.

    Parameters
    ----------
    files : DataFrame
        One row per audio file, indexed by name: `seconds`, `sample_rate`, the `peak` amplitude, the `clipped_share`
        of samples at full scale, the number of `clips`, `duplicate_of` an earlier file, and `path`.
    classes : DataFrame
        One row per class: its positive `clips`, the independent `groups` that they form, and their `seconds`.
    problems : DataFrame
        One row per finding: the kind of `problem`, its `subject` and a `detail`. The kinds are "missing",
        "unreadable", "truncated", "silent", "clipped", "duplicate", "conflicting labels", "segment past end",
        "rare class" and "leaking column".

    Examples
    --------
    >>> kk.inspect_dataset(data).problems["problem"].value_counts()  # doctest: +SKIP
    """

    files: pd.DataFrame
    classes: pd.DataFrame
    problems: pd.DataFrame

    def __repr__(self) -> str:
        counts = self.problems["problem"].value_counts(sort=False)
        problem_text = ", ".join(f"{kind}: {count:,}" for kind, count in counts.items()) or "no problems"
        return f"Inspection({format_count(len(self.files), 'file')}, {len(self.classes)} classes; {problem_text})"

    def _repr_html_(self) -> str:
        table = self.problems.to_html(max_rows=_HTML_MAX_ROWS) if len(self.problems) else ""
        return f"<div><p><b>{html.escape(repr(self))}</b></p>{table}</div>"


class _Measurement(NamedTuple):
    """What decoding one file has shown. The values are NaN if there is an `error`."""

    seconds: float = math.nan
    sample_rate: int | None = None
    peak: float = math.nan
    clipped_share: float = math.nan
    lost_seconds: float = 0.0
    error: str | None = None


def inspect_dataset(data: Dataset) -> Inspection:
    """Decode every file of a Dataset once, and list its contents and its problems.

    Parameters
    ----------
    data : Dataset
        The clips and their labels. Missing and unreadable files are reported, and raise no error.

    Returns
    -------
    Inspection
        Three DataFrames. `.files` has each file's duration, sample rate and level, and `.classes` each class's
        counts. `.problems` lists missing, damaged, silent, clipped and duplicate files, classes that are too rare to
        score, and the table's columns that would leak between folds.

    Examples
    --------
    >>> import kagglekit as kk
    >>> data = kk.read_dataset(pd.DataFrame({"fname": ["a.wav", "b.wav"], "labels": ["owl", "owl"]}))
    >>> kk.inspect_dataset(data)
    Inspection(2 files, 1 classes; missing: 2)
    """
    check_dataset("data", data)
    index_by_file: dict[AudioFile, int] = {}
    file_indices = np.array([index_by_file.setdefault(clip.file, len(index_by_file)) for clip in data.clips])
    files = list(index_by_file)
    measurements, fingerprints = _measure_files(files)
    _, first_indices, recordings = np.unique(link_copies(fingerprints), return_index=True, return_inverse=True)
    original_indices = first_indices[recordings]
    components = find_related_clips(data, recordings[file_indices].tolist())

    file_table = _create_file_table(files, measurements, file_indices, original_indices)
    file_seconds = file_table["seconds"].to_numpy()[file_indices]
    class_table = _create_class_table(data, file_seconds, components)
    problems = [
        *_iterate_file_problems(files, measurements),
        *_iterate_duplicates(data, files, file_indices, original_indices),
        *_iterate_late_segments(data, file_seconds),
        *_iterate_rare_classes(class_table),
        *(("leaking column", name, detail) for name, detail in iterate_leaking_columns(data, components)),
    ]
    return Inspection(file_table, class_table, pd.DataFrame(problems, columns=["problem", "subject", "detail"]))


def _measure_files(files: Sequence[AudioFile]) -> tuple[list[_Measurement], np.ndarray]:
    """Return a measurement and a row of fingerprints for each file."""
    measurements = []
    fingerprints = []
    with create_progress_bar(len(files), "Inspecting", "file") as progress_bar:
        for batch_measurements, batch_fingerprints in map_in_threads(_measure_batch, batched(files, _BATCH_FILE_COUNT)):
            measurements += batch_measurements
            fingerprints += batch_fingerprints
            progress_bar.update(len(batch_measurements))
    return measurements, stack_fingerprints(fingerprints)


def _measure_batch(files: Sequence[AudioFile]) -> tuple[list[_Measurement], list[bytes]]:
    measurements = []
    decoded_files = []
    for file in files:
        try:
            measurement, header, accumulator = _measure_file(file)
            decoded_files.append((file, header, accumulator))
        except AudioError as error:
            measurement = _Measurement(error=str(error))
        measurements.append(measurement)
    fingerprints = iter(fingerprint_whole_files(decoded_files))
    return measurements, [NULL_FINGERPRINT if item.error else next(fingerprints) for item in measurements]


def _measure_file(file: AudioFile) -> tuple[_Measurement, AudioHeader, SpectrumAccumulator]:
    """Decode `file` in blocks at its own sample rate. Also return what its fingerprint is computed from."""
    sample_count = 0
    clipped_count = 0
    peak = 0.0
    with closing(AudioReader(file)) as reader:
        accumulator = SpectrumAccumulator(reader.sample_rate)
        for block in reader.read_blocks():
            accumulator.add(block)
            sample_count += len(block)
            # Decoding PCM costs little more than a copy, so this avoids np.abs and its temporary array.
            highest = float(block.max())
            lowest = float(block.min())
            peak = max(peak, highest, -lowest)
            if highest >= _FULL_SCALE:
                clipped_count += int(np.count_nonzero(block >= _FULL_SCALE))
            if lowest <= -_FULL_SCALE:
                clipped_count += int(np.count_nonzero(block <= -_FULL_SCALE))
    if sample_count == 0:
        raise AudioError("contains no samples")
    header = AudioHeader(reader.sample_rate, sample_count / reader.sample_rate)
    measurement = _Measurement(
        seconds=header.duration_seconds,
        sample_rate=header.sample_rate,
        peak=peak,
        clipped_share=clipped_count / sample_count,
        lost_seconds=reader.lost_seconds,
    )
    return measurement, header, accumulator


def _create_file_table(
    files: Sequence[AudioFile],
    measurements: Sequence[_Measurement],
    file_indices: np.ndarray,
    original_indices: np.ndarray,
) -> pd.DataFrame:
    names = pd.Index([file.name for file in files], name="file")
    table = pd.DataFrame(measurements, names).drop(columns=["lost_seconds", "error"])
    return table.astype({"sample_rate": "Int64"}).assign(
        clips=np.bincount(file_indices),
        duplicate_of=names[original_indices].where(original_indices != np.arange(len(files))),
        path=[os.path.join(file.root, file.stored_name or file.name) for file in files],
    )


def _create_class_table(data: Dataset, file_seconds: np.ndarray, components: np.ndarray) -> pd.DataFrame:
    clip_seconds = [clip.get_duration(seconds) for clip, seconds in zip(data.clips, file_seconds.tolist(), strict=True)]
    rows, columns = np.nonzero(data.targets >= POSITIVE_THRESHOLD)
    labels = pd.DataFrame({"group": components[rows], "seconds": np.array(clip_seconds)[rows]}).groupby(columns)
    table = labels.agg(clips=("group", "size"), groups=("group", "nunique"), seconds=("seconds", "sum"))
    return table.reindex(range(len(data.classes)), fill_value=0).set_axis(pd.Index(data.classes, name="class"))


def _iterate_file_problems(files: Sequence[AudioFile], measurements: Sequence[_Measurement]) -> Iterator[_Problem]:
    for file, measurement in zip(files, measurements, strict=True):
        if measurement.error:
            is_missing = file.lookup_error or not (file.is_zipped or file.array is not None or file.path.exists())
            yield "missing" if is_missing else "unreadable", file.name, measurement.error
        if measurement.lost_seconds > 0:
            yield "truncated", file.name, f"{measurement.lost_seconds:.2f} s of audio are lost"
        if measurement.peak < _SILENT_PEAK:
            yield "silent", file.name, f"the peak amplitude is {measurement.peak:.2g}"
        if measurement.clipped_share > _MAX_CLIPPED_SHARE:
            yield "clipped", file.name, f"{measurement.clipped_share:.1%} of the samples are at full scale"


def _iterate_duplicates(
    data: Dataset, files: Sequence[AudioFile], file_indices: np.ndarray, original_indices: np.ndarray
) -> Iterator[_Problem]:
    copy_indices = np.flatnonzero(original_indices != np.arange(len(files)))
    rows = np.flatnonzero(np.isin(original_indices[file_indices], original_indices[copy_indices]))
    file_labels = pd.DataFrame(data.targets[rows] >= POSITIVE_THRESHOLD).groupby(file_indices[rows]).any()
    is_different = (
        file_labels.loc[copy_indices].to_numpy() != file_labels.loc[original_indices[copy_indices]].to_numpy()
    )
    for index, has_conflict in zip(copy_indices.tolist(), is_different.any(axis=1), strict=True):
        name = files[original_indices[index]].name
        yield "duplicate", files[index].name, f"the same audio as {name}"
        if has_conflict:
            yield "conflicting labels", files[index].name, f"the same audio as {name}, with other labels"


def _iterate_late_segments(data: Dataset, file_seconds: np.ndarray) -> Iterator[_Problem]:
    starts = np.array([clip.start for clip in data.clips])
    for row in np.flatnonzero(starts >= file_seconds):
        yield "segment past end", data.ids[row], f"starts at {starts[row]:g} s in a file of {file_seconds[row]:.2f} s"


def _iterate_rare_classes(class_table: pd.DataFrame) -> Iterator[_Problem]:
    for name, clip_count in class_table["clips"][class_table["groups"] < _MIN_CLASS_GROUP_COUNT].items():
        if clip_count == 0:
            yield "rare class", name, "no clip has this class"
        else:
            clip_text = format_count(clip_count, "clip")
            yield "rare class", name, f"{clip_text} of one recording or group: no fold can both train on and score it"
