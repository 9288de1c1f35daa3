"""SmallNetwork recipes, networks and files for the tests."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from torch import nn

import kagglekit as kk
from kagglekit.demo import RATE, SOUNDS, synthesize

FEATURE_SETTINGS = {"sample_rate": RATE, "n_fft": 256, "hop_length": 256, "n_mels": 24, "window_seconds": 1.0}
TINY_RECIPE = kk.Recipe(**FEATURE_SETTINGS, backbone="test_resnet", pretrained=False, drop_stages=2, epochs=2, folds=2)
CLASSES = list(SOUNDS)


class SmallNetwork(nn.Sequential):
    def __init__(self, n_classes):
        layers = nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d((4, 1)), nn.Flatten()
        super().__init__(*layers, nn.Dropout(0.1), nn.Linear(32, n_classes))


class SlowNetwork(SmallNetwork):
    delay = 0.0

    def forward(self, features):
        time.sleep(self.delay * len(features))
        return super().forward(features)


def adopt_networks(out, *modules, classes=CLASSES):
    return kk.adopt(modules, TINY_RECIPE, classes, out=out, network=type(modules[0]))


def write_audio(path, seconds=1.0, seed=0, gain=1.0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    wave = synthesize(CLASSES[seed % 5 :][:2], seconds, np.random.default_rng(seed)) * gain
    soundfile.write(path, wave, RATE, **options)
    return path


def write_sample_submission(directory, ids, classes=CLASSES, id_column="row_id"):
    directory.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(0.5, pd.Index(ids, name=id_column), classes).to_csv(directory / "sample_submission.csv")
    return directory


def start_python(code, *arguments, **options):
    """Start a script that can import this module."""
    paths = os.pathsep.join([str(Path(__file__).parent), str(Path(kk.__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths} | options.pop("env", {})
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_for_output(process):
    text = process.communicate(timeout=300)[0]
    assert process.returncode == 0, text
    return text
