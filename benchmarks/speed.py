"""Compare kagglekit's speed with its peers', each in a new process with an empty cache. Run it on an idle machine.

Usage: python benchmarks/speed.py [inference] [agreement] [ogg] [student] [training] [accuracy]

kagglekit and its peers are limited to AVX2, as on Kaggle's CPUs.

Environment variables:

KAGGLEKIT_ESC50
    ESC-50's label table, with a `fold` column. `accuracy` needs it.
KAGGLEKIT_ENCODER
    A JSON object with the keywords of the `Encoder` for `accuracy`. The default is whisper-tiny.
OPENSOUNDSCAPE_PYTHON
    The Python of an environment with OpenSoundscape, timm and safetensors. It adds OpenSoundscape as a peer.
KAGGLEKIT_BASELINE
    Another checkout of kagglekit. Each kagglekit entry then runs twice with each checkout, in the order baseline,
    current, current, baseline, and the ratio of the mean durations is printed. Both checkouts load the same models.
KAGGLEKIT_BENCHMARK_SCALE
    A factor for the clip counts and training epochs, such as 0.25 for a shorter run. The default is 1.
"""

import json
import os
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from common import (
    ESC10_CLIP_COUNT,
    RESNET18_BACKBONE,
    USE_PRETRAINED,
    WORK_DIRECTORY,
    create_temporary_directory,
    prepare_audio_files,
    prepare_competition,
    prepare_plain_models,
    run_python,
    scale_count,
    select_experiments,
)

import kagglekit as kk

PEERS_SCRIPT = Path(__file__).with_name("peers.py")
OPENSOUNDSCAPE_PYTHON = os.environ.get("OPENSOUNDSCAPE_PYTHON")
BASELINE_CHECKOUT = os.environ.get("KAGGLEKIT_BASELINE")
AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}

EFFICIENTNET_BACKBONE = "efficientnet_b0.ra_in1k"
SOUNDSCAPE_SAMPLE_RATE = 32_000
PROBE_ENCODER = json.loads(os.environ.get("KAGGLEKIT_ENCODER") or '{"source": "openai/whisper-tiny"}')

KAGGLEKIT_PREDICTORS = ["kagglekit_predict", "kagglekit_optimized"]
NOTEBOOK_PREDICTORS = ["plain_predict", "openvino_export", "openvino_predict"]

# The peers need all ten classes in the label table, which takes this many of ESC-10's first clips.
MIN_CLIP_COUNT = 34
# The OpenVINO peer is compiled for a fixed batch size, so the window count must be a multiple of it.
OPENVINO_BATCH_SIZE = 16


@dataclass(frozen=True)
class Measurement:
    """The duration of one implementation, and its scores if it predicts."""

    seconds: float
    scores: np.ndarray | None


def create_baseline_environment():
    """Return the environment variables with which Python imports kagglekit from $KAGGLEKIT_BASELINE."""
    checkout = Path(BASELINE_CHECKOUT).expanduser().resolve()
    search_paths = [str(checkout), os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, search_paths))}
    # A wrong path would otherwise compare the installed package with itself. -P ignores the working directory.
    imported_path = run_python("-P", "-c", "import kagglekit; print(kagglekit.__file__)", environment=environment)
    if Path(imported_path.strip()).parent != checkout / "kagglekit":
        sys.exit(f"KAGGLEKIT_BASELINE={BASELINE_CHECKOUT!r} must be a checkout with a kagglekit directory.")
    return environment


def measure_implementation(name, job_path, environment):
    """Run one implementation of peers.py with an empty cache."""
    python = OPENSOUNDSCAPE_PYTHON if name.startswith("opensoundscape") else sys.executable
    with create_temporary_directory() as cache_directory:
        environment = environment | {"KAGGLEKIT_CACHE": cache_directory}
        output = run_python(PEERS_SCRIPT, name, job_path, python=python, environment=environment)
    for line in output.splitlines():
        if line.startswith("accuracy"):
            print(f"RESULT {name}: {line}")
    scores_path = job_path.with_name(f"{name}.npy")
    scores = np.load(scores_path) if scores_path.exists() else None
    return Measurement(float(output.split()[-1]), scores)


def measure_both_checkouts(name, job_path, environment):
    """Return the mean measurements of the current and the baseline checkout."""
    environments = {"current": environment, "baseline": environment | create_baseline_environment()}
    runs = {"current": [], "baseline": []}
    # The symmetric order cancels a steady drift in the machine's speed.
    for checkout in ("baseline", "current", "current", "baseline"):
        runs[checkout].append(measure_implementation(name, job_path, environments[checkout]))
    return average_measurements(runs["current"]), average_measurements(runs["baseline"])


def average_measurements(measurements):
    """Return the mean duration, with the scores of the first measurement."""
    return replace(measurements[0], seconds=statistics.mean(measurement.seconds for measurement in measurements))


def compare_implementations(title, names, job):
    """Run the implementations `names` of peers.py on `job`, and print their durations and kagglekit's speedups."""
    environment = AVX2_ENVIRONMENT
    measurements = {}
    baselines = {}
    with create_temporary_directory() as directory:
        job_path = Path(directory, "job.json")
        defaults = {"scratch": directory, "segment_seconds": None, "workers": 0}
        job_path.write_text(json.dumps(defaults | job, default=str))
        for name in names:
            if name.startswith("opensoundscape") and not OPENSOUNDSCAPE_PYTHON:
                continue
            if name.startswith("kagglekit") and BASELINE_CHECKOUT:
                measurements[name], baselines[name] = measure_both_checkouts(name, job_path, environment)
            else:
                measurements[name] = measure_implementation(name, job_path, environment)
    measurements.pop("openvino_export", None)

    durations = [f"{name} {measurement.seconds:.2f} s" for name, measurement in measurements.items()]
    print(f"RESULT {title}: {', '.join(durations)}")
    for name in measurements:
        if name.startswith("kagglekit"):
            print(f"RESULT   {name}: {format_peer_comparison(name, measurements)}")
        if name in baselines:
            print(f"RESULT   {name}: {format_baseline_comparison(measurements[name], baselines[name])}")


def format_peer_comparison(name, measurements):
    measurement = measurements[name]
    speedups = [
        f"{peer.seconds / measurement.seconds:.2f}x {peer_name}"
        for peer_name, peer in measurements.items()
        if not peer_name.startswith("kagglekit")
    ]
    text = ", ".join(speedups) or "no peer ran"
    if "plain_predict" in measurements:
        mean_difference = np.abs(measurement.scores - measurements["plain_predict"].scores).mean()
        text += f"; mean difference from plain_predict {mean_difference:.4f}"
    return text


def format_baseline_comparison(current, baseline):
    speedup = baseline.seconds / current.seconds
    text = f"{speedup:.2f}x the baseline's speed ({baseline.seconds:.2f} s before, {current.seconds:.2f} s after)"
    if current.scores is not None:
        text += f"; maximum score difference {np.abs(current.scores - baseline.scores).max():.1e}"
    return text


def measure_wav_inference():
    clip_count = scale_count(1200, multiple=OPENVINO_BATCH_SIZE)
    job = prepare_plain_models() | {"audio": prepare_audio_files(clip_count)}
    compare_implementations(f"5 ResNet-18, {clip_count:,} wav clips", NOTEBOOK_PREDICTORS + KAGGLEKIT_PREDICTORS, job)


def measure_agreement():
    """Print the out-of-fold lwlrap of the model and its optimized copy, with each fold predicted by its own member."""
    model_directories = prepare_plain_models()
    audio_directory = prepare_audio_files(ESC10_CLIP_COUNT)
    for variant in ("model", "optimized"):
        model = kk.load(model_directories[variant])
        fold_scores = []
        for member in model.members:
            single_member_model = replace(model, members=[member], weights=model.weights[:1])
            validation_ids = model.oof_folds.index[model.oof_folds.fold == member.fold]
            fold_scores.append(kk.predict(single_member_model, audio_directory).loc[validation_ids])
        score = kk.metrics.lwlrap(model.oof_truth, pd.concat(fold_scores))
        print(f"RESULT {variant}: lwlrap {score:.4f}, in float32 {model.score:.4f}")


def measure_ogg_inference():
    clip_count = scale_count(1200, minimum=MIN_CLIP_COUNT)
    job = prepare_plain_models() | {"audio": prepare_audio_files(clip_count, extension="ogg")}
    names = ["opensoundscape_predict", *KAGGLEKIT_PREDICTORS]
    compare_implementations(f"5 ResNet-18, {clip_count:,} ogg clips", names, job)


def prepare_student():
    """Train five EfficientNet-B0 on a BirdCLEF-shaped competition, and a student of them. Print both scores."""
    directory = prepare_competition("esc10", 0, "birdclef")
    data = kk.read_dataset(directory / "input" / "train.csv")
    settings = {"backbone": EFFICIENTNET_BACKBONE, "sample_rate": SOUNDSCAPE_SAMPLE_RATE, "pretrained": USE_PRETRAINED}
    teacher = kk.train(data, "plain", out=WORK_DIRECTORY / "teacher", **settings)
    soundscapes = directory / "input" / "train_soundscapes"
    student = kk.distill(teacher, data, out=WORK_DIRECTORY / "student", unlabelled=soundscapes)
    optimized_directory = WORK_DIRECTORY / "optimized-student"
    if not optimized_directory.exists():
        kk.optimize(student, soundscapes, out=optimized_directory)

    truth = pd.read_csv(directory / "solution.csv", index_col=0)
    for model_directory in (teacher.path, optimized_directory):
        scores = kk.predict(model_directory, directory / "input" / "test_soundscapes", segment_seconds=5)
        print(f"RESULT {model_directory.name}: macro AUC {kk.metrics.macro_auc(truth, scores):.4f}")
    return {"model": teacher.path, "optimized": optimized_directory}


def measure_student():
    file_count = scale_count(120, multiple=4)  # Four files have 48 windows, which fill three OpenVINO batches.
    job = prepare_student() | {"backbone": EFFICIENTNET_BACKBONE, "rate": SOUNDSCAPE_SAMPLE_RATE, "segment_seconds": 5}
    job["audio"] = prepare_audio_files(file_count, seconds=60, extension="ogg", sample_rate=SOUNDSCAPE_SAMPLE_RATE)
    title = f"5 EfficientNet-B0 and their student, {file_count} one-minute ogg files"
    compare_implementations(title, ["openvino_export", "openvino_predict", "kagglekit_optimized"], job)


def measure_training():
    clip_count = scale_count(ESC10_CLIP_COUNT, minimum=MIN_CLIP_COUNT)
    epochs = scale_count(8)
    job = {
        "audio": prepare_audio_files(clip_count),
        "backbone": RESNET18_BACKBONE,
        "rate": 44_100,
        "pretrained": USE_PRETRAINED,
        "epochs": epochs,
    }
    names = ["plain_train", "opensoundscape_train", "kagglekit_train"]
    compare_implementations(f"ResNet-18, {clip_count:,} wav clips, {epochs} epochs", names, job)


def measure_time_to_accuracy():
    """Compare the plain notebook with a probe. Each trains on ESC-50's folds 2 to 5, and scores the first."""
    table_path = Path(os.environ["KAGGLEKIT_ESC50"])
    job = {
        "audio": table_path.with_name("audio"),
        "table": table_path,
        "backbone": RESNET18_BACKBONE,
        "rate": 44_100,
        "pretrained": True,
        "epochs": scale_count(8),
        "encoder": PROBE_ENCODER,
    }
    compare_implementations("ESC-50, fold 1", ["plain_validate", "kagglekit_validate"], job)


EXPERIMENTS = {
    "inference": measure_wav_inference,
    "agreement": measure_agreement,
    "ogg": measure_ogg_inference,
    "student": measure_student,
    "training": measure_training,
    "accuracy": measure_time_to_accuracy,
}

if __name__ == "__main__":
    for experiment in select_experiments(EXPERIMENTS):
        experiment()
