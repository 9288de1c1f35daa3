"""Measure time and peak private memory at full size and at a tenth: python sizes.py [freesound] [birdclef] [limits]

The audio is generated at 8 kHz and the network is tiny, so that the results show kagglekit's own costs.
"""

import os
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import soundfile
from common import DATA_DIRECTORY, create_temporary_directory, select_experiments, write_sample_submission, write_zip

import kagglekit as kk

SAMPLE_RATE = 8000
TINY_SETTINGS = {
    "backbone": "test_resnet",
    "pretrained": False,
    "n_fft": 512,
    "hop_length": 320,
    "n_mels": 64,
    "window_seconds": 5,
}
NOISE = np.random.default_rng(0).normal(0, 0.05, SAMPLE_RATE * 200)
NOISE_STRIDE_SAMPLES = 37
POLL_INTERVAL_SECONDS = 0.02
FREESOUND_TEST_CLIP_COUNT = 3361

FREESOUND_SCRIPT = f"""
data = kk.concat([kk.read_dataset("train_curated.csv"), kk.read_dataset("train_noisy.csv")])
model = kk.train(data, out="model", epochs=1, only_folds=0, **{TINY_SETTINGS})
kk.submit(model, ".")
"""
REJECTION_SCRIPT_TEMPLATE = """
import resource, unittest
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
with unittest.TestCase().assertRaisesRegex(ValueError, "limit"):
    kk.{function_name}({file_name!r})
"""


def measure_script(script, directory):
    """Run `script` in a new process, and return its seconds and peak private memory as text.

    Memory-mapped files are not private.
    """
    command = [sys.executable, "-c", f"import kagglekit as kk\n{script}"]
    environment = os.environ | {"KAGGLEKIT_CACHE": "cache"}
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as log_file:
        start_time = time.monotonic()
        process = psutil.Popen(command, cwd=directory, env=environment, stdout=log_file, stderr=log_file)
        while process.poll() is None:
            memory = process.memory_info()
            peak_bytes = max(peak_bytes, memory.rss - memory.shared)
            time.sleep(POLL_INTERVAL_SECONDS)
        elapsed_seconds = time.monotonic() - start_time
        log_file.seek(0)
        assert process.returncode == 0, log_file.read()
    return f"{elapsed_seconds:.1f} s, {peak_bytes / 1e6:.0f} MB"


def get_noise(index, seconds):
    """Return a distinct excerpt of white noise for each `index`."""
    offset = index * NOISE_STRIDE_SAMPLES
    return NOISE[offset : offset + round(seconds * SAMPLE_RATE)]


def write_freesound_competition(directory, row_step):
    """Write every `row_step`-th row of Freesound 2019's tables, with noise of realistic durations as the audio."""
    rng = np.random.default_rng(0)
    table_names = {"train_curated": "train_curated", "train_noisy": "train_noisy", "test": "sample_submission"}
    for archive_name, table_name in table_names.items():
        table = pd.read_csv(DATA_DIRECTORY / "fat2019" / f"{table_name}.csv")
        if archive_name == "test":
            table = table.iloc[np.arange(FREESOUND_TEST_CLIP_COUNT) % len(table)]
            table = table.assign(fname=[f"{index}.wav" for index in range(len(table))])
        if archive_name == "train_noisy":
            durations = np.full(len(table), 15)
        else:
            durations = rng.exponential(7.6, len(table)).clip(0.3, 30)
        table = table[::row_step]
        table.to_csv(directory / f"{table_name}.csv", index=False)
        waveforms = (get_noise(index, durations[index]) for index in range(len(table)))
        write_zip(directory / f"{archive_name}.zip", table.fname, waveforms, SAMPLE_RATE)


def measure_freesound():
    for row_step in (10, 1):
        with create_temporary_directory() as directory:
            write_freesound_competition(Path(directory), row_step)
            print(f"RESULT Freesound at 1/{row_step}: {measure_script(FREESOUND_SCRIPT, directory)}")


def write_birdclef_competition(directory, classes, file_count, minutes):
    write_sample_submission(directory, ["x_5", "x_10"], classes, id_column="row_id")
    audio_directory = directory / "test_soundscapes"
    audio_directory.mkdir()
    for file_index in range(file_count):
        path = audio_directory / f"{file_index}.flac"
        with soundfile.SoundFile(path, "w", samplerate=SAMPLE_RATE, channels=1) as file:
            for minute in range(minutes):
                file.write(get_noise(file_index + minute, 60))


def measure_birdclef():
    classes = list(pd.read_csv(DATA_DIRECTORY / "birdclef" / "sample_submission_2025.csv").columns[1:])
    recipe = kk.get_recipe(sample_rate=SAMPLE_RATE, **TINY_SETTINGS)
    networks = [kk.models.create(recipe, len(classes)) for _ in range(2)]
    with create_temporary_directory() as directory:
        kk.adopt(networks, recipe, classes, out=Path(directory, "model"))
        for file_count, minutes in ((60, 1), (70, 1), (600, 1), (700, 1), (1, 120)):
            competition_name = f"{file_count}x{minutes}"
            write_birdclef_competition(Path(directory, competition_name), classes, file_count, minutes)
            result = measure_script(f"kk.submit('model', {competition_name!r})", directory)
            print(f"RESULT BirdCLEF, {file_count} files of {minutes} min: {result}")


def write_oversized_inputs(directory):
    """Write one file that exceeds each documented limit."""
    with (directory / "bytes.csv").open("wb") as file:
        file.truncate(2 << 30)
    (directory / "rows.csv").write_text("fname,labels\n" + "a,b\n" * 6_000_000)
    (directory / "classes.csv").write_text(
        "fname,labels\n" + "".join(f"{index},c{index}\n" for index in range(100_000))
    )
    soundfile.write(directory / "rate.wav", np.zeros(9), samplerate=2_000_000)
    with soundfile.SoundFile(directory / "hours.flac", "w", samplerate=1000, channels=1) as file:
        for _ in range(25):
            file.write(np.zeros(1000 * 3600, "int16"))
    with (
        zipfile.ZipFile(directory / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("a.wav", "w") as member,
    ):
        for _ in range(500):
            member.write(bytes(1 << 20))


def measure_limits():
    """Verify that each oversized input is rejected within 2 GB of memory."""
    with create_temporary_directory() as directory:
        write_oversized_inputs(Path(directory))
        for path in sorted(Path(directory).iterdir()):
            function_name = "read_dataset" if path.suffix == ".csv" else "extract"
            script = REJECTION_SCRIPT_TEMPLATE.format(function_name=function_name, file_name=path.name)
            print(f"RESULT {path.name} rejected in {measure_script(script, directory)}")


EXPERIMENTS = {"freesound": measure_freesound, "birdclef": measure_birdclef, "limits": measure_limits}

if __name__ == "__main__":
    for experiment in select_experiments(EXPERIMENTS):
        experiment()
