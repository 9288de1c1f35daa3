"""Measure scores on real audio. Usage: python benchmarks/scores.py EXPERIMENT [name=value ...]

EXPERIMENTS, at the end of this file, lists the experiments. Each value is a Python literal. Names that are not
parameters of the experiment's function are passed to `train`.
"""

import ast
import hashlib
import json
import sys
import time
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from common import DATA_DIRECTORY, WORK_DIRECTORY, prepare_competition

import kagglekit as kk

SOURCES = ("fsdd", "esc10")
ESC10_LABELS_PATH = DATA_DIRECTORY / "esc10" / "labels.csv"
SMALL_FEATURE_SETTINGS = {"sample_rate": 8000, "n_fft": 256, "hop_length": 128, "n_mels": 40, "window_seconds": 1.0}
RESNET_SETTINGS = SMALL_FEATURE_SETTINGS | {"backbone": "resnet18", "head": "linear", "channels": "mel", "folds": 1}


def hash_settings(*settings):
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=repr).encode()).hexdigest()[:12]


def train_model(name, data, recipe="default", additional_data=None, **settings):
    """Train into a directory named after the settings, so that experiments share runs and can be resumed.

    `additional_data` holds the `noisy` or `unlabelled` argument. It is not hashed, so `name` must reflect it.
    """
    run_directory = WORK_DIRECTORY / "runs" / f"{name}-{hash_settings(asdict(kk.get_recipe(recipe)), settings)}"
    start_time = time.monotonic()
    model = kk.train(data, recipe, out=run_directory, **(additional_data or {}), **settings)
    print(f"{run_directory.name}: {time.monotonic() - start_time:.0f} s in this call")
    return model


def score_on_test_set(model, competition_directory, metric=kk.metrics.lwlrap):
    truth = pd.read_csv(competition_directory / "solution.csv", index_col=0)
    report = kk.submit(model, competition_directory / "input", out=WORK_DIRECTORY / "submission.csv")
    return metric(truth, report.predictions)


def train_on_competition(source, data_seed, *, noisy_as=None, recipe="default", **settings):
    """Train on the curated clips, and pass the noisy ones as the keyword `noisy_as`, if that is given.

    Return the model and the competition directory.
    """
    directory = prepare_competition(source, data_seed)
    curated = kk.read_dataset(directory / "input" / "train_curated.csv")
    additional_data = {}
    if noisy_as is not None:
        additional_data[noisy_as] = kk.read_dataset(directory / "input" / "train_noisy.csv")
    model = train_model(f"{source}{data_seed}-{noisy_as}", curated, recipe, additional_data, **settings)
    return model, directory


def measure_curated(source="fsdd", data_seed=0, **settings):
    """Score the three-line example of the README."""
    model, directory = train_on_competition(source, data_seed, **settings)
    print(f"RESULT curated {source} {data_seed} {settings}: {score_on_test_set(model, directory):.4f}")


def measure_noisy(source="fsdd", data_seed=0, **settings):
    """Score a model that is also trained on the clips with noisy labels."""
    model, directory = train_on_competition(source, data_seed, noisy_as="noisy", **settings)
    print(f"RESULT noisy {source} {data_seed} {settings}: {score_on_test_set(model, directory):.4f}")


def measure_esc10(**settings):
    """Measure the out-of-fold accuracy on ESC-10's official folds."""
    model = train_model("esc10", kk.read_dataset(ESC10_LABELS_PATH), **settings)
    print(f"RESULT esc10 {settings}: accuracy {kk.metrics.accuracy(model.oof_truth, model.oof):.4f}")


def measure_birdclef(source="esc10", data_seed=0, **settings):
    """Measure the share of the macro AUC error that training on unlabelled soundscapes removes."""
    directory = prepare_competition(source, data_seed, "birdclef")
    data = kk.read_dataset(directory / "input" / "train.csv")
    scores = []
    for additional_data in ({}, {"unlabelled": directory / "input" / "train_soundscapes"}):
        name = f"birdclef-{source}{data_seed}-{bool(additional_data)}"
        model = train_model(name, data, additional_data=additional_data, **settings)
        scores.append(score_on_test_set(model, directory, kk.metrics.macro_auc))
    before, after = scores
    error_reduction = (after - before) / (1 - before)
    print(f"RESULT birdclef {source} {data_seed} {settings}: {before:.4f} -> {after:.4f}, {error_reduction:.0%}")


def time_prediction(model, audio):
    start_time = time.perf_counter()
    kk.predict(model, audio)
    return time.perf_counter() - start_time


def measure_student(source="fsdd", data_seed=0, **settings):
    """Compare a distilled model's score and speed with its teacher's."""
    teacher, directory = train_on_competition(source, data_seed)
    data = kk.read_dataset(directory / "input" / "train_curated.csv")
    audio = directory / "input" / "train_noisy.zip"
    student_directory = f"{teacher.path}-student-{hash_settings(settings)}"
    student = kk.distill(teacher, data, out=student_directory, unlabelled=audio, **settings)
    teacher_score = score_on_test_set(teacher, directory)
    student_score = score_on_test_set(student, directory)
    speedup = time_prediction(teacher, audio) / time_prediction(student, audio)
    print(f"RESULT student {source} {settings}: {teacher_score:.4f} -> {student_score:.4f}, {speedup:.1f}x speed")


def measure_audit(data_seed=0, **settings):
    """Corrupt a tenth of the labels, and measure how many of them `audit` ranks in its top tenth."""
    data = kk.read_dataset(ESC10_LABELS_PATH)
    rng = np.random.default_rng(data_seed)
    corrupted_indices = rng.choice(len(data), len(data) // 10, replace=False)
    targets = data.targets.copy()
    for index in corrupted_indices:
        targets[index] = np.roll(targets[index], rng.integers(1, len(data.classes)))
    data = replace(data, targets=targets)

    model = train_model(f"audit{data_seed}", data, **settings)
    top_ids = kk.audit(model, data).index[: len(corrupted_indices)]
    recall = top_ids.isin(data[corrupted_indices].ids).mean()
    print(f"RESULT audit {settings}: {recall:.1%} of the corrupted labels are in the top tenth")


def measure_ict(data_seed=0, epochs=300, lengths=(100, 300, 600), **settings):
    """Compare the ICT recipe with the same network trained on only the labelled clips, for `lengths` epochs each."""
    settings = RESNET_SETTINGS | {"recipe": "freesound-ict"} | settings
    for control_epochs in lengths:
        model, directory = train_on_competition("fsdd", data_seed, semi="none", epochs=control_epochs, **settings)
        print(f"RESULT ict control, {control_epochs} epochs: {score_on_test_set(model, directory):.4f}")
    model, directory = train_on_competition("fsdd", data_seed, noisy_as="unlabelled", epochs=epochs, **settings)
    print(f"RESULT ict, {epochs} epochs: {score_on_test_set(model, directory):.4f}")


def compare_variants(title, variants, *, recipe, seeds, sources=SOURCES, metric=kk.metrics.lwlrap, **settings):
    """Train one model on all curated clips for each variant, source and seed, and print the mean test scores."""
    for variant_name, overrides in variants.items():
        for source in sources:
            scores = []
            for seed in seeds:
                run_settings = {"folds": 1, "seed": seed} | settings | overrides
                model, directory = train_on_competition(source, seed, recipe=recipe, **run_settings)
                scores.append(score_on_test_set(model, directory, metric))
            print(f"RESULT {title}, {variant_name}, {source}: mean {np.mean(scores):.4f} of {np.round(scores, 4)}")


def measure_ranking_loss(seeds=(0, 1, 2), **settings):
    """Compare the ranking loss with binary cross-entropy."""
    variants = {"bce": {}, "ranking": {"loss": "ranking"}}
    compare_variants("micro AUPRC", variants, recipe="default", seeds=seeds, metric=kk.metrics.auprc, **settings)


def measure_paper_ablations(seeds=(0, 1, 2), **settings):
    """Toggle each of Hong & Liu's three additions."""
    variants = {
        "as the report": {},
        "no Laplacian": {"laplacian": 0},
        "no mixup": {"mixup": 0},
        "with SpecAugment": {"spec_augment": 0.15},
    }
    settings = RESNET_SETTINGS | {"lr_decay_epochs": None} | settings
    compare_variants("lwlrap", variants, recipe="freesound-resnet", seeds=seeds, sources=["fsdd"], **settings)


def measure_default_ablations(seeds=(0,), **settings):
    """Remove one component of the default recipe at a time."""
    variants = {
        "default": {},
        "no additive mixing": {"mix": 0},
        "no stretch": {"time_stretch": 0, "frequency_stretch": 0},
        "no equalizer": {"equalizer": 0},
        "no masks": {"spec_augment": 0},
        "standardization instead of peak normalization": {"normalize": "window"},
        "with the last stage": {"drop_stages": 0},
    }
    compare_variants("lwlrap", variants, recipe="default", seeds=seeds, **settings)


EXPERIMENTS = {
    "curated": measure_curated,
    "noisy": measure_noisy,
    "esc10": measure_esc10,
    "birdclef": measure_birdclef,
    "student": measure_student,
    "audit": measure_audit,
    "ict": measure_ict,
    "ranking": measure_ranking_loss,
    "paper_parts": measure_paper_ablations,
    "ingredients": measure_default_ablations,
}


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in EXPERIMENTS:
        sys.exit(f"The first argument must be an experiment: {', '.join(EXPERIMENTS)}.")
    keywords = {}
    for argument in sys.argv[2:]:
        name, literal = argument.split("=", 1)
        keywords[name] = ast.literal_eval(literal)
    EXPERIMENTS[sys.argv[1]](**keywords)


if __name__ == "__main__":
    main()
