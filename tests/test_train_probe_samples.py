from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
from support_encoders import RATE, write_onnx

import kagglekit as kk
from kagglekit.train_data import Role
from kagglekit.train_plan import create_training_plan
from kagglekit.train_probe_samples import create_probe_samples


def test_create_probe_samples_labels_each_window_from_the_events(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("a.wav", "b.wav"):
        soundfile.write(tmp_path / name, rng.normal(0, 0.1, round(3.5 * RATE)), RATE)
    data = kk.read_dataset(pd.DataFrame({"fname": ["a.wav", "b.wav"], "labels": ["owl,rain", "owl"]}), tmp_path)
    # The windows start at 0, 1, 2 and 2.5 s, so only the last two contain this event. Rain has no times.
    data = replace(data, events=pd.DataFrame({"id": ["a.wav"], "onset": [2.6], "offset": [2.8], "label": ["owl"]}))
    recipe = kk.get_recipe("probe", encoder=write_onnx(tmp_path / "bands.onnx"), window_seconds=1, folds=1)
    plan, features = create_training_plan({Role.DATA: data}, recipe).load_features(cache=None)

    samples = create_probe_samples(plan.data.select_roles(Role.DATA), np.array([7, 9]), features, window_seconds=1)

    expected_targets = [[0, np.nan], [0, np.nan], [1, np.nan], [1, np.nan], [np.nan, 1], [1, 0]]
    np.testing.assert_array_equal(samples.targets, expected_targets)
    assert samples.window_counts.tolist() == [1, 1, 1, 1, 4, 4]
    assert samples.groups.tolist() == [7, 7, 7, 7, 7, 9]
    assert samples.compute_weights().tolist() == pytest.approx([1] * 6)
    np.testing.assert_array_equal(
        samples.read_vectors(np.array([1, 2, 5])), features.read_frames([0, 1])[[1, 2, 4, 5, 6, 7]]
    )
