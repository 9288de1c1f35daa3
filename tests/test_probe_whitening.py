import numpy as np
import pytest
import torch

from kagglekit.probe_whitening import fit_components, remove_components, whiten_gram


@pytest.fixture(scope="module")
def features():
    """Return 200 rows whose first three principal components hold nearly all of the variance."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((200, 40)) * [30, 20, 10, *[1] * 37]
    rotation, _ = np.linalg.qr(rng.standard_normal((40, 40)))
    return torch.from_numpy((values - values.mean(axis=0)) @ rotation).float()


def test_remove_components_caps_the_singular_values(features):
    singular_values = np.linalg.svdvals(features.numpy())
    expected = np.minimum(singular_values, np.sqrt(0.01 * np.sum(singular_values**2)))
    whitened = remove_components(features, fit_components(features, max_variance_share=0.01))
    np.testing.assert_allclose(np.linalg.svdvals(whitened.numpy()), expected, rtol=1e-3)


@pytest.mark.parametrize("max_variance_share", [0.003, 1.0])
def test_whiten_gram_equals_the_gram_matrix_of_whitened_features(features, max_variance_share):
    whitened = remove_components(features, fit_components(features, max_variance_share))
    expected = whitened @ whitened.T
    gram = whiten_gram(features @ features.T, max_variance_share)
    np.testing.assert_allclose(gram, expected / expected.diag().mean(), atol=0.01)
