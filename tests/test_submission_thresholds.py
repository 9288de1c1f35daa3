import numpy as np
import pytest
from sklearn.metrics import f1_score
from support import CLASSES, SmallNetwork, adopt_networks

from kagglekit.submission_thresholds import select_thresholds


def test_select_thresholds_maximizes_the_out_of_fold_f1(model):
    thresholds = select_thresholds(model, [*model.classes, "extra"])
    assert len(thresholds) == len(model.classes) + 1
    truth = model.oof_truth.to_numpy().ravel()
    scores = model.oof.to_numpy().ravel()
    best_f1 = max(f1_score(truth, scores >= value) for value in scores[truth == 1])
    assert f1_score(truth, scores >= thresholds[0]) == pytest.approx(best_f1)


def test_select_thresholds_has_a_default_without_out_of_fold_scores(tmp_path):
    model = adopt_networks(tmp_path / "model", SmallNetwork(len(CLASSES)))
    np.testing.assert_array_equal(select_thresholds(model, CLASSES), 0.5)
