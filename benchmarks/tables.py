"""Time and memory on competition-sized tables: python benchmarks/tables.py [blend] [lwlrap] [reading]"""

import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from common import select_experiments
from scipy.special import expit
from torch import nn

import kagglekit as kk
from kagglekit.ensemble import OutOfFold, save_ensemble

CLASS_COUNT = 234


def create_network(class_count):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, class_count))


def measure_blend(row_count=30_000):
    rng = np.random.default_rng(0)
    classes = [f"class{index}" for index in range(CLASS_COUNT)]
    ids = [f"clip{index}" for index in range(row_count)]
    logits = rng.normal(-7, 2, (row_count, CLASS_COUNT))
    truth = pd.DataFrame((rng.random(logits.shape) < expit(logits)).astype(float), ids, classes)
    folds = np.arange(row_count) % 5
    with tempfile.TemporaryDirectory() as directory:
        paths = []
        for noise in (0.8, 1.0, 1.5):
            paths.append(Path(directory, f"model-{noise}"))
            networks = [create_network(CLASS_COUNT) for _ in range(5)]
            model = kk.adopt(networks, "plain", classes, out=paths[-1], network=create_network)
            members = [replace(member, fold=fold) for fold, member in enumerate(model.members)]
            scores = pd.DataFrame(expit(logits + rng.normal(0, noise, logits.shape)), ids, classes)
            save_ensemble(replace(model, members=members), OutOfFold(scores, truth, folds, np.arange(row_count)))
        start_time = time.perf_counter()
        kk.blend(paths, out=Path(directory, "blend"), weights="fit")
        print(f"RESULT blend, 3 models x {row_count:,} x {CLASS_COUNT}: {time.perf_counter() - start_time:.1f} s")


def measure_lwlrap(row_count=300_000):
    rng = np.random.default_rng(0)
    scores = rng.random((row_count, CLASS_COUNT), dtype="float32")
    truth = (rng.random(scores.shape, dtype="float32") < 0.01).astype("float32")
    tracemalloc.start()
    start_time = time.perf_counter()
    kk.metrics.lwlrap(truth, scores)
    seconds = time.perf_counter() - start_time
    peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    input_megabytes = (truth.nbytes + scores.nbytes) / 1e6
    print(f"RESULT lwlrap on {input_megabytes:.0f} MB: {seconds:.1f} s, {peak_megabytes:.0f} MB of additional memory")


def measure_reading(row_counts=(2_000, 200_000)):
    """Time `read_dataset` on a table of tags and on a table of events, without audio."""
    rng = np.random.default_rng(0)
    for row_count in row_counts:
        labels = [f"class{index}" for index in rng.integers(CLASS_COUNT, size=row_count)]
        onsets = rng.uniform(0, 60, row_count).round(3)
        tags = pd.DataFrame({"fname": [f"{index}.wav" for index in range(row_count)], "label": labels})
        events = tags.assign(
            fname=[f"{index // 20}.wav" for index in range(row_count)], onset=onsets, offset=onsets + 1
        )
        for name, table in (("tags", tags), ("events", events)):
            with tempfile.TemporaryDirectory() as directory:
                table.to_csv(Path(directory, "train.csv"), index=False)
                start_time = time.process_time()
                kk.read_dataset(Path(directory, "train.csv"))
                print(
                    f"RESULT read_dataset, {row_count:,} rows of {name}: {time.process_time() - start_time:.2f} CPU s"
                )


EXPERIMENTS = {"blend": measure_blend, "lwlrap": measure_lwlrap, "reading": measure_reading}

if __name__ == "__main__":
    for experiment in select_experiments(EXPERIMENTS):
        experiment()
