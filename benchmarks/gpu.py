"""Compare kagglekit with a well-written GPU notebook, on four CPU cores as on Kaggle. Run it on an idle machine.

Usage: python benchmarks/gpu.py [tests] [inference] [training] [sharing] [freesound] [host] [decoding] [loading]

Without a GPU, the same code runs on the CPU. `host` is meant for such a machine: it measures the CPU time that remains
when the networks cost nothing. $KAGGLEKIT_BENCHMARK_SCALE multiplies the clip counts and the epochs.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import time
import timeit
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import soundfile
import torch
from common import (
    ESC10_CLIP_COUNT,
    REPOSITORY_ROOT,
    RESNET18_BACKBONE,
    WORK_DIRECTORY,
    create_temporary_directory,
    prepare_audio_files,
    run_python,
    scale_count,
    select_experiments,
    write_sample_submission,
    write_zip,
)

import kagglekit as kk
from kagglekit import members
from kagglekit._process_state import configure_allocator
from kagglekit.audio_decoding import read_clips, read_headers
from kagglekit.audio_files import require_clips
from kagglekit.audio_segments import select_readable_clips
from kagglekit.features import create_feature_extractor

PEERS_SCRIPT = Path(__file__).with_name("gpu_peers.py")
KAGGLE_CORE_COUNT = 4
CLASS_COUNT = 10
CLASS_NAMES = [f"class{index}" for index in range(CLASS_COUNT)]
FOLD_COUNT = 5
BATCH_SIZE = 64
TRAINING_CLIP_COUNT = 2000
# Training needs every class and fold in the label table, and ESC-10's table is sorted by fold.
MIN_TRAINING_CLIP_COUNT = ESC10_CLIP_COUNT

# A transformer without any block, which costs about 0.01 ms per window.
FREE_NETWORK_KEYWORDS = {"backbone": "test_vit", "backbone_args": {"depth": 0, "embed_dim": 2, "patch_size": 8}}
# With so few bands, the operations that a GPU would run on the features cost little more than their dispatch.
FREE_MEL_COUNT = 8
HOST_CLIP_COUNTS = (400, 3400)
HOST_EPOCH_COUNTS = (2, 42)

FREESOUND_MEMBER_COUNTS = {"vgg": 5, "vgg-long": 5, "resnet": 5, "densenet": 5, "seresnet": 5, "crnn": 1, "ict": 1}
FREESOUND_CLASS_COUNT = 80
FREESOUND_TEST_CLIP_COUNT = 3361
FREESOUND_SAMPLE_RATE = 44_100

SUBMIT_SCRIPT = "import sys, kagglekit; print(kagglekit.submit(sys.argv[1], sys.argv[2], out=sys.argv[3]))"


@dataclass(frozen=True)
class Measurement:
    """The wall time and the CPU time of one implementation, and its scores if it returns any."""

    seconds: float
    cpu_seconds: float
    scores: np.ndarray | None


def limit_cores():
    """Limit this process and its children to as many cores as Kaggle has."""
    cores = sorted(os.sched_getaffinity(0))[:KAGGLE_CORE_COUNT]
    os.sched_setaffinity(0, cores)
    thread_count = min(len(cores), int(os.environ.get("OMP_NUM_THREADS") or len(cores)))
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    torch.set_num_threads(thread_count)


def measure_implementation(name, job):
    """Run one implementation of gpu_peers.py in a new process, with an empty feature cache."""
    with create_temporary_directory() as directory:
        job_path = Path(directory, "job.json")
        job_path.write_text(json.dumps({"scratch": directory, "backbone": RESNET18_BACKBONE} | job, default=str))
        output = run_python(PEERS_SCRIPT, name, job_path, environment={"KAGGLEKIT_CACHE": f"{directory}/cache"})
        scores_path = Path(directory, f"{name}.npy")
        scores = np.load(scores_path) if scores_path.exists() else None
    return Measurement(**json.loads(output.splitlines()[-1]), scores=scores)


def prepare_linked_files(file_count):
    """Return a directory of hard links to ESC-10's wav files. Prediction caches nothing, so each link is decoded."""
    source_paths = sorted(prepare_audio_files(ESC10_CLIP_COUNT).iterdir())
    directory = WORK_DIRECTORY / f"{file_count}-links"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for index in range(file_count):
        (directory / f"clip{index:05d}.wav").hardlink_to(source_paths[index % len(source_paths)])
    return directory


def prepare_random_model(name, **keywords):
    """Return the directory of five `plain` members. Their weights are random, which does not change their speed."""
    directory = WORK_DIRECTORY / f"random-{name}"
    if not directory.exists():
        recipe = kk.get_recipe("plain", pretrained=False, **keywords)
        networks = [kk.models.create(recipe, CLASS_COUNT) for _ in range(FOLD_COUNT)]
        kk.adopt(networks, recipe, CLASS_NAMES, out=directory)
    return directory


def run_tests():
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=REPOSITORY_ROOT, check=True)


def measure_inference():
    model_directory = prepare_random_model("resnet18")
    for clip_count in map(scale_count, (1200, 8400)):
        job = {"model": model_directory, "audio": prepare_linked_files(clip_count)}
        peer = measure_implementation("peer_predict", job)
        own = measure_implementation("kagglekit_predict", job)
        print(
            f"RESULT 5 ResNet-18, {clip_count:,} wav clips: peer {peer.seconds:.2f} s, kagglekit {own.seconds:.2f} s, "
            f"{peer.seconds / own.seconds:.2f}x; maximum score difference {np.abs(own.scores - peer.scores).max():.4f}"
        )


def measure_training():
    clip_count = scale_count(TRAINING_CLIP_COUNT, minimum=MIN_TRAINING_CLIP_COUNT)
    job = {"audio": prepare_audio_files(clip_count), "epochs": scale_count(20)}
    truth = pd.read_csv(job["audio"].with_suffix(".csv")).labels.str.get_dummies(",").to_numpy()
    peer = measure_implementation("peer_train", job)
    own = measure_implementation("kagglekit_train", job)
    print(
        f"RESULT {FOLD_COUNT} folds of ResNet-18, {clip_count:,} wav clips, {job['epochs']} epochs: "
        f"peer {peer.seconds:.2f} s, kagglekit {own.seconds:.2f} s, {peer.seconds / own.seconds:.2f}x; out-of-fold "
        f"lwlrap {kk.metrics.lwlrap(truth, peer.scores):.3f} and {kk.metrics.lwlrap(truth, own.scores):.3f}"
    )


def measure_shared_device():
    """Compare one and two folds at a time on one device, on the shortest run of small steps that several GPUs share."""
    clip_count = scale_count(TRAINING_CLIP_COUNT, minimum=MIN_TRAINING_CLIP_COUNT)
    job = {"audio": prepare_audio_files(clip_count), "epochs": scale_count(40)}
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    serial, shared = (
        measure_implementation(
            "kagglekit_train", job | {"keywords": {"batch_size": 16, "n_mels": 64, "devices": devices}}
        )
        for devices in ([device], [device, device])
    )
    print(
        f"RESULT one fold at a time {serial.seconds:.2f} s, two {shared.seconds:.2f} s; "
        f"maximum score difference {np.abs(shared.scores - serial.scores).max():.1e}"
    )


def measure_marginal_cpu_seconds(name, small_job, large_job):
    """Return the CPU time that the large job takes beyond the small one, which excludes start-up."""
    return measure_implementation(name, large_job).cpu_seconds - measure_implementation(name, small_job).cpu_seconds


def measure_host_inference():
    """Print the host's cost per clip, and return the peer's in milliseconds."""
    free_model = prepare_random_model("free", n_mels=FREE_MEL_COUNT, **FREE_NETWORK_KEYWORDS)
    models = {
        "peer_loader": free_model,
        "kagglekit_predict_without_transform": free_model,
        "kagglekit_predict": prepare_random_model("free-128-mels", **FREE_NETWORK_KEYWORDS),
    }
    audio_directories = [prepare_linked_files(clip_count) for clip_count in HOST_CLIP_COUNTS]
    milliseconds = {}
    for name, model_directory in models.items():
        jobs = [{"model": model_directory, "audio": directory} for directory in audio_directories]
        cpu_seconds = measure_marginal_cpu_seconds(name, *jobs)
        milliseconds[name] = 1000 * cpu_seconds / (HOST_CLIP_COUNTS[1] - HOST_CLIP_COUNTS[0])
        print(f"RESULT {name}: {milliseconds[name]:.2f} CPU-ms per 5 s wav clip")
    return milliseconds["peer_loader"]


def measure_host_training():
    keywords = {"n_mels": FREE_MEL_COUNT, "backbone_args": FREE_NETWORK_KEYWORDS["backbone_args"]}
    job = {
        "audio": prepare_audio_files(ESC10_CLIP_COUNT),
        "backbone": FREE_NETWORK_KEYWORDS["backbone"],
        "keywords": keywords,
    }
    jobs = [job | {"epochs": epochs} for epochs in HOST_EPOCH_COUNTS]
    cpu_seconds = measure_marginal_cpu_seconds("kagglekit_train_without_steps", *jobs)
    steps_per_epoch = math.ceil(ESC10_CLIP_COUNT * (FOLD_COUNT - 1) / FOLD_COUNT / BATCH_SIZE)
    step_count = FOLD_COUNT * steps_per_epoch * (HOST_EPOCH_COUNTS[1] - HOST_EPOCH_COUNTS[0])
    print(f"RESULT kagglekit_train_without_steps: {1000 * cpu_seconds / step_count:.2f} CPU-ms per step")


def measure_cpu_milliseconds(function):
    """Return the least CPU time of several calls."""
    durations = timeit.repeat(function, timer=time.process_time, repeat=5, number=1)
    return 1000 * min(durations)


def measure_loading():
    """Compare the loading of one stored member with that of a randomly initialised network."""
    for recipe_name in ("plain", "birdclef", "freesound-densenet"):
        recipe = kk.get_recipe(recipe_name, pretrained=False)
        with create_temporary_directory() as directory:
            model = kk.adopt(kk.models.create(recipe, CLASS_COUNT), recipe, CLASS_NAMES, out=directory)
            load_member = partial(members.load_network, model, model.members[0])
            milliseconds = measure_cpu_milliseconds(load_member)
            with mock.patch.object(members, "_SkipInitialization", nullcontext):
                initialized_milliseconds = measure_cpu_milliseconds(load_member)
        print(
            f"RESULT loading {recipe.backbone}: {milliseconds:.0f} CPU-ms, "
            f"with a random initialisation {initialized_milliseconds:.0f}"
        )


def measure_decoding():
    """Print the CPU time of decoding, with and without the log-mel features, and that of libsndfile alone."""
    cases = {
        "5 s wav clip": (prepare_audio_files(ESC10_CLIP_COUNT), 44_100, None),
        "one-minute ogg file": (prepare_audio_files(4, seconds=60, extension="ogg", sample_rate=32_000), 32_000, 5),
    }
    for name, (directory, sample_rate, segment_seconds) in cases.items():
        paths = sorted(directory.iterdir())[:BATCH_SIZE]
        for step, function in create_decoding_steps(paths, sample_rate, segment_seconds).items():
            print(f"RESULT {step}: {measure_cpu_milliseconds(function) / len(paths):.2f} CPU-ms per {name}")


def create_decoding_steps(paths, sample_rate, segment_seconds):
    files = require_clips(paths)
    headers, _ = read_headers(clip.file for clip in files.values())
    clips = list(select_readable_clips(files, headers, segment_seconds).values())
    extractor = create_feature_extractor(kk.get_recipe("plain", sample_rate=sample_rate))
    return {
        "soundfile.read": lambda: [len(soundfile.read(path, dtype="float32")[0]) for path in paths],
        "decoding": lambda: read_clips(clips, sample_rate, 0.0, lambda blocks: sum(map(len, blocks)), keep_int16=True),
        "decoding and features": lambda: extractor.extract_clips(clips, 0.0),
    }


def measure_host():
    peer_milliseconds = measure_host_inference()
    print(f"RESULT peer_loader: {BATCH_SIZE * peer_milliseconds:.1f} CPU-ms per step of {BATCH_SIZE} clips")
    measure_host_training()


def prepare_freesound_competition():
    """Return a directory with Hong & Liu's 27 members (random weights) and as many clips as the hidden test set."""
    directory = WORK_DIRECTORY / "27-members"
    if (directory / "blend").exists():
        return directory
    shutil.rmtree(directory, ignore_errors=True)

    classes = [f"class{index}" for index in range(FREESOUND_CLASS_COUNT)]
    ids = [f"{index}.wav" for index in range(FREESOUND_TEST_CLIP_COUNT)]
    write_sample_submission(directory, ids, classes)
    rng = np.random.default_rng(0)
    durations = rng.exponential(10, len(ids)).clip(0.3, 30)
    noise = rng.normal(0, 0.05, FREESOUND_SAMPLE_RATE * 31)
    waveforms = (noise[index:][: round(FREESOUND_SAMPLE_RATE * seconds)] for index, seconds in enumerate(durations))
    write_zip(directory / "test.zip", ids, waveforms, FREESOUND_SAMPLE_RATE)

    models = []
    for name, member_count in FREESOUND_MEMBER_COUNTS.items():
        recipe = f"freesound-{name}"
        networks = [kk.models.create(recipe, len(classes)) for _ in range(member_count)]
        models.append(kk.adopt(networks, recipe, classes, out=directory / name))
    kk.blend(models, out=directory / "blend")
    return directory


def measure_freesound_submission():
    directory = prepare_freesound_competition()
    report = run_python("-c", SUBMIT_SCRIPT, directory / "blend", directory, directory / "submission.csv")
    print("RESULT", report.strip())


EXPERIMENTS = {
    "tests": run_tests,
    "inference": measure_inference,
    "training": measure_training,
    "sharing": measure_shared_device,
    "freesound": measure_freesound_submission,
    "host": measure_host,
    "decoding": measure_decoding,
    "loading": measure_loading,
}

if __name__ == "__main__":
    limit_cores()
    configure_allocator()  # as `predict` does
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{device_name}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}")
    for experiment in select_experiments(EXPERIMENTS):
        experiment()
