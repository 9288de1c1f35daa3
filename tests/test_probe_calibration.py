import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit

from kagglekit.probe import compute_terms
from kagglekit.probe_calibration import calibrate_classes, fit_logistic


def test_fit_logistic_equals_scipy():
    rng = np.random.default_rng(0)
    terms = rng.standard_normal((500, 3))
    targets = rng.random(500) < expit(terms @ [2, -1, 0])

    def compute_loss(coefficients):
        logits = terms @ coefficients
        return np.sum(np.logaddexp(0, logits) - targets * logits) + 0.025 * np.sum((coefficients - 1) ** 2)

    calibration = fit_logistic(torch.from_numpy(terms), torch.from_numpy(targets), prior=torch.ones(3))
    np.testing.assert_allclose(calibration.coefficients, minimize(compute_loss, np.zeros(3)).x, atol=1e-3)


def test_calibrate_classes_compensates_for_the_shrinkage_of_each_class():
    generator = torch.Generator().manual_seed(0)
    unshrunk_scores = torch.rand(3000, 6, generator=generator)
    expected = (8 * unshrunk_scores.sqrt() - 6).sigmoid()
    targets = torch.bernoulli(expected, generator=generator)
    scores = unshrunk_scores * torch.linspace(0.4, 1, 6)
    own_logits = torch.full_like(scores, torch.nan)
    coefficients = calibrate_classes(scores, own_logits, torch.arange(3000), targets).coefficients
    probabilities = (compute_terms(scores, own_logits) * coefficients).sum(dim=2).sigmoid()
    np.testing.assert_allclose(probabilities.mean(dim=0), expected.mean(dim=0), atol=0.025)
