"""The `code=` file of the fixtures. Do not edit it: stored runs identify `CustomNetwork` by its bytecode."""

import numpy as np
from torch import nn

import kagglekit as kk


class CustomNetwork(nn.Module):
    def __init__(self, n_classes):
        super().__init__()
        self.convolution = nn.Conv2d(1, 8, 3, stride=2)
        self.pool = nn.AdaptiveAvgPool2d((4, 1))
        self.classifier = nn.Linear(32, n_classes)

    def forward(self, features):
        return self.classifier(self.pool(self.convolution(features).relu()).flatten(1))


def score_waveforms(waveforms):
    level = np.tanh(10 * waveforms.std(axis=1))
    return np.column_stack([level, 1 - level])


def postprocess(table):
    return table**0.5


networks = {"CustomNetwork": CustomNetwork}
extra = [kk.Extra(score_waveforms, 4000, ["hum", "beep"], weight=0.5)]
