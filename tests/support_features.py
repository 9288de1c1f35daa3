"""Cached features and sample pools that are built from arrays, for the tests of the training modules."""

import numpy as np
import torch

from kagglekit.feature_cache import CachedFeatures
from kagglekit.features import create_feature_extractor
from kagglekit.train_data import SamplePool


class ArrayFeatures(CachedFeatures):
    """The features of `waveforms`, kept in memory."""

    def __init__(self, recipe, waveforms):
        super().__init__(create_feature_extractor(recipe), entries=())
        clips = [self.extractor(torch.tensor(waveform, dtype=torch.float32)) for waveform in waveforms]
        self.arrays = self.extractor.storage.encode_clips(clips)

    def count_frames(self, row):
        return len(self.arrays[row])

    def _get_stored(self, row):
        return self.arrays[row]


def create_pool(targets):
    """Return a pool of equally weighted rows 0, 1, ... with these targets."""
    rows = np.arange(len(targets))
    return SamplePool(rows, np.ones(len(rows)), np.asarray(targets, "float32"), rows)
