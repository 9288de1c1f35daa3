"""Measure feature extraction against librosa, fold assignment, and the SONYC metric. Run it on an idle machine."""

import time
from functools import partial

import librosa
import numpy as np
from common import DATA_DIRECTORY, prepare_audio_files

import kagglekit as kk

FOLD_COUNT = 5
SEED_COUNT = 20


def time_call(function, repeat_count=1):
    """Return the result of `function()` and its shortest duration. Nothing is cached between repetitions."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return result, min(durations)


def compute_log_mel(waveform, sample_rate, *, hop_length, n_mels):
    mel = librosa.feature.melspectrogram(y=waveform, sr=sample_rate, n_fft=2048, hop_length=hop_length, n_mels=n_mels)
    return librosa.power_to_db(mel)


def compute_plain_reference(path):
    waveform, sample_rate = librosa.load(path, sr=44_100)
    return compute_log_mel(waveform, sample_rate, hop_length=1024, n_mels=128)[None]


def compute_sonyc_reference(path):
    waveform, sample_rate = librosa.load(path, sr=22_050)
    harmonic, percussive = librosa.effects.hpss(waveform)
    to_log_mel = partial(compute_log_mel, sample_rate=sample_rate, hop_length=512, n_mels=64)
    log_mel = to_log_mel(waveform)
    hpss_mean = (to_log_mel(harmonic) + to_log_mel(percussive)) / 2
    return np.stack([log_mel, hpss_mean, librosa.feature.delta(log_mel)])


def measure_extraction(recipe, compute_reference, *, file_count, seconds, repeat_count):
    paths = sorted(prepare_audio_files(file_count, seconds=seconds).iterdir())
    # Both libraries import and compile on first use.
    compute_reference(paths[0])
    kk.extract(paths[0], recipe)

    expected, librosa_seconds = time_call(lambda: [compute_reference(path) for path in paths], repeat_count)
    features, kagglekit_seconds = time_call(lambda: kk.extract(paths, recipe), repeat_count)
    pairs = zip(expected, features.values(), strict=True)
    max_difference = max(np.abs(reference - actual).max() for reference, actual in pairs)
    print(
        f"extract {recipe}: {kagglekit_seconds:.2f} s, librosa {librosa_seconds:.2f} s, "
        f"{librosa_seconds / kagglekit_seconds:.1f}x, maximum difference {max_difference:.4f} dB"
    )


def measure_folds():
    """Print the largest difference between two folds in the clip count of a class, and in total size."""
    targets = kk.read_dataset(DATA_DIRECTORY / "fat2019" / "train_curated.csv").targets
    class_count_ranges = []
    size_ranges = []
    durations = []
    for seed in range(SEED_COUNT):
        folds, seconds = time_call(partial(kk.make_folds, targets, seed=seed))
        class_counts = [targets[folds == fold].sum(axis=0) for fold in range(FOLD_COUNT)]
        fold_sizes = [(folds == fold).sum() for fold in range(FOLD_COUNT)]
        class_count_ranges.append(np.ptp(class_counts, axis=0).max())
        size_ranges.append(np.ptp(fold_sizes))
        durations.append(seconds)
    print(
        f"make_folds, {SEED_COUNT} seeds: class counts differ by at most {max(class_count_ranges):g} "
        f"and sizes by at most {max(size_ranges)}, in at most {max(durations):.2f} s"
    )


def measure_sonyc_metric():
    file_names = ("predictions_442.csv", "annotations_442.csv", "dcase-ust-taxonomy.yaml")
    paths = [DATA_DIRECTORY / "sonyc" / name for name in file_names]
    for level in ("coarse", "fine"):
        result, seconds = time_call(partial(kk.sonyc.evaluate, *paths, level=level))
        print(
            f"sonyc {level}: micro AUPRC {result.micro_auprc:.6f}, micro F1 {result.micro_f1:.6f}, "
            f"macro AUPRC {result.macro_auprc:.6f} in {seconds:.3f} s"
        )


if __name__ == "__main__":
    measure_extraction("plain", compute_plain_reference, file_count=400, seconds=5, repeat_count=3)
    measure_extraction("sonyc-vgg16", compute_sonyc_reference, file_count=40, seconds=10, repeat_count=1)
    measure_folds()
    measure_sonyc_metric()
