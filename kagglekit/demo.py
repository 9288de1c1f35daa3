"""`kagglekit demo`: synthesize a small competition, then train and submit, with no network access or data."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from . import metrics
from ._messages import logger
from ._storage import PathLike, check_directory_unused
from ._validation import resolve_path

RATE = 8000  # The sample rate of the synthetic audio, in Hz.

_BACKGROUND_NOISE_STD = 0.01
_MAX_SOUNDS_PER_CLIP = 3
# The bounds of uniform distributions.
_CLIP_SECONDS_RANGE = (0.7, 1.0)
_SOUND_DURATION_SHARE_RANGE = (0.4, 0.9)
_PITCH_FACTOR_RANGE = (0.75, 1.3)
_GAIN_RANGE = (0.02, 0.2)

_FOLD_COUNT = 3
_EPOCH_COUNT = 15
_SUBMIT_TIME_LIMIT_SECONDS = 60

# Maps the sample times in seconds, a frequency factor near 1 and white noise to a waveform.
type SoundGenerator = Callable[[np.ndarray, float, np.ndarray], np.ndarray]


def _generate_beep(times: np.ndarray, pitch: float, noise: np.ndarray) -> np.ndarray:
    """Return a 1200 Hz tone that is gated six times per second."""
    is_on = times * 6 * pitch % 1 < 0.5
    return np.where(is_on, np.sin(2 * np.pi * 1200 * pitch * times), 0.0)


def _generate_chirp(times: np.ndarray, pitch: float, noise: np.ndarray) -> np.ndarray:
    """Return a linear sweep upward from 600 Hz that restarts every 0.25 s."""
    sweep_times = times % 0.25
    return np.sin(2 * np.pi * pitch * (600 + 4000 * sweep_times) * sweep_times)


def _generate_hiss(times: np.ndarray, pitch: float, noise: np.ndarray) -> np.ndarray:
    """Return high-pass filtered noise."""
    return np.diff(noise, prepend=0) / 4


def _generate_hum(times: np.ndarray, pitch: float, noise: np.ndarray) -> np.ndarray:
    """Return a 110 Hz sawtooth wave."""
    return 2 * (110 * pitch * times % 1) - 1


def _generate_knock(times: np.ndarray, pitch: float, noise: np.ndarray) -> np.ndarray:
    """Return five exponentially decaying noise bursts per second."""
    return noise * np.exp(-12 * (times * 5 * pitch % 1))


def _generate_siren(times: np.ndarray, pitch: float, noise: np.ndarray) -> np.ndarray:
    """Return a 2000 Hz tone that is frequency-modulated at 4 Hz."""
    return np.sin(2 * np.pi * 2000 * pitch * times + 90 * np.sin(2 * np.pi * 4 * times))


SOUNDS: dict[str, SoundGenerator] = {
    "beep": _generate_beep,
    "chirp": _generate_chirp,
    "hiss": _generate_hiss,
    "hum": _generate_hum,
    "knock": _generate_knock,
    "siren": _generate_siren,
}


def synthesize(class_names: list[str], seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Return background noise with each class's sound mixed in at a random offset, pitch and gain."""
    waveform = rng.normal(0, _BACKGROUND_NOISE_STD, round(seconds * RATE))
    for class_name in class_names:
        sample_count = round(len(waveform) * rng.uniform(*_SOUND_DURATION_SHARE_RANGE))
        offset = rng.integers(len(waveform) - sample_count)
        pitch = rng.uniform(*_PITCH_FACTOR_RANGE)
        noise = rng.normal(size=sample_count)
        gain = rng.uniform(*_GAIN_RANGE)
        times = np.arange(sample_count) / RATE
        waveform[offset : offset + sample_count] += gain * SOUNDS[class_name](times, pitch, noise)
    return waveform.clip(-1, 1)


def write_competition(directory: PathLike, n_train: int = 150, n_test: int = 100, seed: int = 0) -> pd.DataFrame:
    """Write a synthetic tagging competition with six classes and clips of up to one second.

    Parameters
    ----------
    directory : str or path-like
        Where to write train.csv, train/, test/ and sample_submission.csv.
    n_train : int, default 150
        The number of training clips.
    n_test : int, default 100
        The number of test clips.
    seed : int, default 0
        The random seed.

    Returns
    -------
    pandas.DataFrame
        The labels of the test clips as 0 or 1, file names x classes.

    Examples
    --------
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_competition(directory, n_train=4, n_test=2).shape
    (2, 6)
    """
    directory = resolve_path("directory", directory)
    rng = np.random.default_rng(seed)
    train_labels = _write_clips(directory / "train", n_train, rng)
    test_labels = _write_clips(directory / "test", n_test, rng)
    train_labels.to_csv(directory / "train.csv")
    truth = test_labels.str.get_dummies(",").reindex(columns=list(SOUNDS), fill_value=0)
    pd.DataFrame(0, index=truth.index, columns=truth.columns).to_csv(directory / "sample_submission.csv")
    return truth


def demo(out: PathLike | None = None) -> float:
    """Synthesize a competition, train a model on it, write a submission and score it.

    Parameters
    ----------
    out : str or path-like, optional
        An empty or new directory in which to keep the audio, the model and the submission.
        By default they are written to a temporary directory.

    Returns
    -------
    float
        The lwlrap of the submission on the test clips.

    Examples
    --------
    >>> score = demo(out="demo")  # doctest: +SKIP
    """
    if out is None:
        with tempfile.TemporaryDirectory() as temporary_directory:
            score = _train_and_score(Path(temporary_directory))
        logger.info(f"Test lwlrap {score:.4f} (pass --out to keep the files)")
    else:
        score = _train_and_score(resolve_path("out", out))
        logger.info(f"Test lwlrap {score:.4f}")
    return score


def _write_clips(audio_directory: Path, clip_count: int, rng: np.random.Generator) -> pd.Series:
    """Write random clips into a new directory, and return their comma-separated labels by file name."""
    audio_directory.mkdir(parents=True)
    classes_by_file = {}
    for index in range(clip_count):
        file_name = f"{audio_directory.name}_{index:04d}.wav"
        sound_count = rng.integers(1, _MAX_SOUNDS_PER_CLIP + 1)
        classes_by_file[file_name] = rng.choice(list(SOUNDS), sound_count, replace=False).tolist()
    for file_name, class_names in classes_by_file.items():
        seconds = rng.uniform(*_CLIP_SECONDS_RANGE)
        soundfile.write(audio_directory / file_name, synthesize(class_names, seconds, rng), RATE)
    return pd.Series(classes_by_file, name="labels").str.join(",").rename_axis("fname")


def _train_and_score(output_directory: Path) -> float:
    """Run the demo in `output_directory`, and return the test lwlrap."""
    # Imported here, so that `write_competition` is usable without importing torch.
    from .dataset_reader import read_dataset
    from .submission import submit
    from .training import train

    check_directory_unused(output_directory)
    competition_directory = output_directory / "input"
    truth = write_competition(competition_directory)
    model = train(
        read_dataset(competition_directory / "train.csv"),
        out=output_directory / "model",
        cache=output_directory / "cache",
        pretrained=False,
        folds=_FOLD_COUNT,
        epochs=_EPOCH_COUNT,
    )
    report = submit(
        model, competition_directory, out=output_directory / "submission.csv", time_limit=_SUBMIT_TIME_LIMIT_SECONDS
    )
    return metrics.lwlrap(truth, pd.read_csv(report.path, index_col=0))
