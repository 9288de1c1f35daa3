"""Shared by the benchmarks: directories, subprocesses, and generated competitions, audio files and models.

Environment variables:

KAGGLEKIT_DATA
    The directory with the real audio.
KAGGLEKIT_WORK
    The directory for generated files and models, which later runs reuse.
KAGGLEKIT_BENCHMARK_SCALE
    A factor for the clip counts and training epochs of the speed benchmarks. The default is 1.
"""

import io
import math
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import soxr

import kagglekit as kk

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
DATA_DIRECTORY = Path(os.environ.get("KAGGLEKIT_DATA") or REPOSITORY_ROOT.parent / "shared" / "data")
WORK_DIRECTORY = Path(os.environ.get("KAGGLEKIT_WORK") or Path(tempfile.gettempdir(), "kagglekit-benchmarks"))
WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
USE_PRETRAINED = not os.environ.get("HF_HUB_OFFLINE")
SCALE = float(os.environ.get("KAGGLEKIT_BENCHMARK_SCALE") or 1)
if not SCALE > 0:
    sys.exit(f"KAGGLEKIT_BENCHMARK_SCALE={SCALE:g} must be greater than 0.")

ESC10_CLIP_COUNT = 400
ESC10_CLIP_SECONDS = 5
RESNET18_BACKBONE = "resnet18.a1_in1k"

# These offsets make every generated file distinct, so that no cache can serve one file for another.
_PART_STRIDE_CLIPS = 37
_REPETITION_SHIFT_SAMPLES = 999


def scale_count(count, *, minimum=1, multiple=1):
    """Return a clip or epoch count times $KAGGLEKIT_BENCHMARK_SCALE, rounded up to a multiple of `multiple`."""
    scaled_count = max(minimum, round(count * SCALE))
    return math.ceil(scaled_count / multiple) * multiple


def run_python(*arguments, python=sys.executable, environment=None):
    """Run Python in a new process with additional `environment` variables, and return its standard output.

    kagglekit logs to standard error, which is shown only if the process fails.
    """
    command = [python, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | (environment or {}), capture_output=True, text=True)
    if process.returncode != 0:
        raise RuntimeError(process.stdout[-2000:] + process.stderr[-4000:])
    return process.stdout


def select_experiments(experiments):
    """Return the functions in `experiments` that the command line names, or all of them if it names none."""
    names = sys.argv[1:] or list(experiments)
    for name in names:
        if name not in experiments:
            sys.exit(f"Unknown experiment {name!r}. Choose from {', '.join(experiments)}.")
    return [experiments[name] for name in names]


def create_temporary_directory():
    """Return a TemporaryDirectory inside the work directory."""
    return tempfile.TemporaryDirectory(dir=WORK_DIRECTORY)


def prepare_competition(source, seed, layout="freesound"):
    """Return the directory of a competition built from real recordings, with `input/` and `solution.csv`."""
    directory = WORK_DIRECTORY / f"{layout}-{source}-{seed}"
    if not (directory / "solution.csv").exists():
        script = DATA_DIRECTORY.parent / "tools" / "make_competition.py"
        run_python(script, directory, "--source", source, "--layout", layout, "--seed", seed)
    return directory


def read_esc10(sample_rate):
    """Return ESC-10's label table, and its clips as five-second mono waveforms at `sample_rate`."""
    table = pd.read_csv(DATA_DIRECTORY / "esc10" / "labels.csv")
    waveforms = []
    for file_name in table.fname:
        waveform, file_sample_rate = soundfile.read(DATA_DIRECTORY / "esc10" / "audio" / file_name, dtype="float32")
        if waveform.ndim > 1:
            waveform = waveform.mean(axis=1)
        waveform = soxr.resample(waveform, file_sample_rate, sample_rate)
        waveforms.append(np.resize(waveform, ESC10_CLIP_SECONDS * sample_rate).clip(-1, 1))
    return table, waveforms


def prepare_audio_files(file_count, *, seconds=5, extension="wav", sample_rate=44_100):
    """Return a directory of distinct files made of ESC-10's clips. Its label table is `<directory>.csv`."""
    directory = WORK_DIRECTORY / f"{file_count}x{seconds}s-{sample_rate}-{extension}"
    table_path = directory.with_suffix(".csv")
    if table_path.exists():
        return directory

    directory.mkdir(exist_ok=True)
    table, waveforms = read_esc10(sample_rate)
    rows = []
    for file_index in range(file_count):
        repetition, clip_index = divmod(file_index, len(waveforms))
        file_name = f"clip{file_index:05d}.{extension}"
        rows.append(table.iloc[clip_index].to_dict() | {"fname": file_name})
        with soundfile.SoundFile(directory / file_name, "w", samplerate=sample_rate, channels=1) as file:
            for part_index in range(seconds // ESC10_CLIP_SECONDS):
                waveform = waveforms[(clip_index + _PART_STRIDE_CLIPS * part_index) % len(waveforms)]
                file.write(np.roll(waveform, _REPETITION_SHIFT_SAMPLES * repetition))
    pd.DataFrame(rows)[["fname", "labels", "fold"]].to_csv(table_path, index=False)
    return directory


def prepare_plain_models(backbone=RESNET18_BACKBONE, *, sample_rate=44_100, epochs=8, optimize=True):
    """Train a five-fold `plain` model on ESC-10 and optimize it. Return the entries of job.json that describe both."""
    # The scale applies only to the epochs, because a subset of the clips would lack some folds or classes.
    data = kk.read_dataset(prepare_audio_files(ESC10_CLIP_COUNT).with_suffix(".csv"))
    scaled_epochs = scale_count(epochs)
    name = backbone if scaled_epochs == epochs else f"{backbone}-{scaled_epochs}-epochs"
    model_directory = WORK_DIRECTORY / f"plain-{name}"
    optimized_directory = WORK_DIRECTORY / f"optimized-{name}"
    kk.train(
        data,
        "plain",
        out=model_directory,
        backbone=backbone,
        sample_rate=sample_rate,
        epochs=scaled_epochs,
        pretrained=USE_PRETRAINED,
    )
    if optimize and not optimized_directory.exists():
        kk.optimize(model_directory, data, out=optimized_directory)
    return {
        "model": str(model_directory),
        "optimized": str(optimized_directory),
        "backbone": backbone,
        "rate": sample_rate,
    }


def write_zip(path, file_names, waveforms, sample_rate):
    """Write a zip of 16-bit wav files."""
    with zipfile.ZipFile(path, "w") as archive:
        for file_name, waveform in zip(file_names, waveforms, strict=True):
            buffer = io.BytesIO()
            soundfile.write(buffer, waveform, sample_rate, format="WAV")
            archive.writestr(file_name, buffer.getvalue())


def write_sample_submission(directory, ids, classes, id_column="fname"):
    """Write `directory`/sample_submission.csv, filled with zeros."""
    directory.mkdir(parents=True, exist_ok=True)
    sample = pd.DataFrame(0, index=pd.Index(ids, name=id_column), columns=classes)
    sample.to_csv(directory / "sample_submission.csv")
