import numpy as np
import torch
from sklearn.linear_model import Ridge

from kagglekit.probe_ridge import RidgeProblem


def test_predict_out_of_fold_equals_scikit_learn_on_the_unmasked_rows():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((90, 12)).astype("float32")
    targets = rng.random((90, 3)).astype("float32")
    targets[rng.random(targets.shape) < [0.0, 0.1, 0.8]] = np.nan
    weights = rng.uniform(0.5, 2, 90).astype("float32")
    folds = np.arange(90) % 3 - 1
    problem = RidgeProblem(*map(torch.from_numpy, (features, weights, folds)))
    problem.set_targets(torch.from_numpy(targets))
    predictions = problem.predict_out_of_fold(0.7, torch.from_numpy(folds == 1))
    for column, values in enumerate(targets.T):
        rows = (folds != 1) & np.isfinite(values)
        expected = Ridge(0.7, fit_intercept=False).fit(features[rows], values[rows], weights[rows])
        np.testing.assert_allclose(predictions[:, column], expected.predict(features[folds == 1]), atol=2e-3)
