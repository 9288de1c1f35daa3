"""Models whose frame scores are known, and recordings with bursts of noise at known times."""

import numpy as np
import pandas as pd
import torch
from support import RATE, TINY_RECIPE
from torch import nn

import kagglekit as kk

STEP_SECONDS = 256 / RATE


class LoudnessNetwork(nn.Module):
    """Each frame's logit is its mean normalised level."""

    def __init__(self, n_classes):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(n_classes))

    def frame_logits(self, windows):
        return windows.mean(dim=(1, 2))[..., None] * self.scale

    def forward(self, windows):
        return self.frame_logits(windows).amax(dim=1)


def adopt_loudness_model(out, classes=("noise",), **overrides):
    """Return a model that scores a burst of `create_bursts` above 0.5, and its background below."""
    recipe = TINY_RECIPE.replace(normalize="fixed", **overrides)
    return kk.adopt(LoudnessNetwork(len(classes)), recipe, list(classes), out=out, network=LoudnessNetwork)


def create_bursts(seconds, intervals):
    """Return `(samples, sample_rate)` of faint noise, which is loud within each `(onset, offset)`."""
    samples = np.random.default_rng(0).normal(0, 1e-3, round(seconds * RATE)).astype("float32")
    for onset, offset in intervals:
        samples[round(onset * RATE) : round(offset * RATE)] *= 200
    return samples, RATE


def create_events(*rows):
    return pd.DataFrame(list(rows), columns=["file", "onset", "offset", "label"])
