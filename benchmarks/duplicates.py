"""Measure duplicate detection: recall on re-encoded copies, links between different files, and CPU time.

    python benchmarks/duplicates.py AUDIO_DIRECTORY [AUDIO_DIRECTORY ...]

A tenth of the wav files under each directory are added again, renamed, once in each of `ENCODINGS`. Links between the
original files are printed with the peak of their waveforms' normalised cross-correlation, because a public data set
may contain copies of its own. Unrelated recordings correlate by less than about 0.2.
"""

import argparse
import os
import tempfile
import time
from contextlib import AbstractContextManager, ExitStack
from itertools import combinations
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import scipy.signal
import soundfile
import soxr
import torch

import kagglekit as kk
from kagglekit import feature_cache
from kagglekit.audio_files import Clip, list_audio_files
from kagglekit.audio_fingerprints import FINGERPRINT_BYTES, SpectrumAccumulator, link_copies
from kagglekit.audio_index import index_audio_files
from kagglekit.features import create_feature_extractor
from kagglekit.presets import fit_audio_settings

COPIED_SHARE = 0.1


class Encoding(NamedTuple):
    suffix: str
    sample_rate: int | None = None
    gain: float = 1.0
    delay_seconds: float = 0.0


ENCODINGS = {
    "flac": Encoding("flac"),
    "ogg": Encoding("ogg"),
    "mp3": Encoding("mp3"),
    "mp3-16kHz-half-gain-delayed": Encoding("mp3", sample_rate=16_000, gain=0.5, delay_seconds=0.025),
}


class CpuTimer:
    """Sums the CPU time that threads spend in the functions that it wraps."""

    def __init__(self) -> None:
        self.durations: list[float] = []

    def wrap(self, owner: object, name: str) -> AbstractContextManager[object]:
        function = getattr(owner, name)

        def call_timed(*arguments: object) -> object:
            start_time = time.thread_time()
            result = function(*arguments)
            self.durations.append(time.thread_time() - start_time)
            return result

        return patch.object(owner, name, call_timed)


def write_copy(source: Path, path: Path, encoding: Encoding) -> None:
    samples, sample_rate = soundfile.read(source, dtype="float32")
    samples = encoding.gain * np.pad(samples, (round(encoding.delay_seconds * sample_rate), 0))
    if encoding.sample_rate:
        samples = soxr.resample(samples, sample_rate, encoding.sample_rate)
    soundfile.write(path, samples, encoding.sample_rate or sample_rate)


def compute_peak_correlation(first_path: Path, second_path: Path) -> float:
    first, _ = soundfile.read(first_path)
    second, _ = soundfile.read(second_path)
    return float(np.abs(scipy.signal.correlate(first, second)).max() / np.sqrt((first @ first) * (second @ second)))


def link_files(paths: list[Path]) -> np.ndarray:
    """Fill an empty cache with the default recipe's features, print the CPU time, and return each file's recording."""
    files = list(list_audio_files(paths).values())
    assert [file.path for file in files] == paths
    clips = [Clip(file) for file in files]
    audio_index = index_audio_files(files)
    recipe = fit_audio_settings(kk.get_recipe(), clips, audio_index.headers)
    cache = feature_cache.FeatureCache(create_feature_extractor(recipe), recipe.window_config.seconds)
    timer = CpuTimer()
    with ExitStack() as stack:
        stack.enter_context(timer.wrap(SpectrumAccumulator, "__init__"))
        stack.enter_context(timer.wrap(SpectrumAccumulator, "add"))
        stack.enter_context(timer.wrap(feature_cache, "compute_fingerprints"))
        stack.enter_context(timer.wrap(feature_cache, "append_fingerprints"))
        start_time = time.process_time()
        cache.load(clips, audio_index)
        fingerprint_seconds = sum(timer.durations)
        caching_seconds = time.process_time() - start_time - fingerprint_seconds
    start_time = time.process_time()
    recordings = link_copies(cache.load_fingerprints(files, audio_index))
    linking_seconds = time.process_time() - start_time
    share = (fingerprint_seconds + linking_seconds) / caching_seconds
    print(
        f"  CPU seconds: caching {caching_seconds:.2f}, fingerprints {fingerprint_seconds:.2f}, "
        f"linking {linking_seconds:.2f} ({share:.1%} of caching)"
    )
    return recordings


def measure_directory(audio_directory: Path, work_directory: Path) -> None:
    originals = sorted(audio_directory.absolute().rglob("*.wav"))
    copy_count = round(COPIED_SHARE * len(originals))
    source_indices = np.random.default_rng(0).choice(len(originals), copy_count, replace=False)
    print(f"{audio_directory}: {len(originals)} files, {copy_count} copies in each encoding")
    copies = []
    for name, encoding in ENCODINGS.items():
        for index in source_indices:
            copies.append(work_directory / f"copy-{len(copies)}-{name}.{encoding.suffix}")
            write_copy(originals[index], copies[-1], encoding)

    recordings = link_files(originals + copies)
    original_recordings = recordings[: len(originals)]
    copy_recordings = recordings[len(originals) :].reshape(len(ENCODINGS), copy_count)
    is_linked = copy_recordings == original_recordings[source_indices]
    for name, row in zip(ENCODINGS, is_linked, strict=True):
        print(f"  {name}: {row.sum()} of {copy_count} copies linked")
    print(f"  copies linked to a wrong file: {(np.isin(copy_recordings, original_recordings) & ~is_linked).sum()}")
    for recording in np.flatnonzero(np.bincount(original_recordings) > 1):
        paths = [originals[index] for index in np.flatnonzero(original_recordings == recording)]
        for first, second in combinations(paths, 2):
            print(f"  linked {first.name} and {second.name}: correlation {compute_peak_correlation(first, second):.2f}")


def measure_scaling() -> None:
    """Link random fingerprints, a tenth of which have a copy with 12% of its bits flipped, as ogg does."""
    rng = np.random.default_rng(0)
    for count in (2_000, 20_000, 200_000):
        fingerprints = rng.integers(256, size=(count, FINGERPRINT_BYTES), dtype="uint8")
        copy_count = round(COPIED_SHARE * count)
        copies = fingerprints[:copy_count] ^ np.packbits(rng.random((copy_count, 8 * FINGERPRINT_BYTES)) < 0.12, axis=1)
        start_time = time.process_time()
        recordings = link_copies(np.concatenate([fingerprints, copies]))
        microseconds = 1e6 * (time.process_time() - start_time) / len(recordings)
        recall = (recordings[:copy_count] == recordings[count:]).mean()
        false_count = count - len(np.unique(recordings[:count]))
        print(f"{count} fingerprints: {microseconds:.0f} us each, recall {recall:.2%}, {false_count} false links")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("audio_directories", type=Path, nargs="+")
    torch.set_num_threads(1)
    for audio_directory in parser.parse_args().audio_directories:
        with tempfile.TemporaryDirectory() as work_directory:
            os.environ["KAGGLEKIT_CACHE"] = str(Path(work_directory, "cache"))
            measure_directory(audio_directory, Path(work_directory))
    measure_scaling()


if __name__ == "__main__":
    main()
