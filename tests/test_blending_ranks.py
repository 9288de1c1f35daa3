import numpy as np
from scipy.stats import rankdata

from kagglekit.blending_ranks import compute_quantiles, convert_to_ranks


def test_convert_to_ranks_matches_exact_ranks_with_ties():
    scores = np.random.default_rng(0).random((1000, 2)) ** 8
    scores[:300, 1] = 0
    ranks = convert_to_ranks(scores, compute_quantiles(scores))
    np.testing.assert_allclose(ranks, rankdata(scores, axis=0) / 1000, atol=0.015)


def test_convert_to_ranks_keeps_the_order_of_scores_beyond_the_quantiles():
    quantiles = compute_quantiles(np.linspace(0.4, 0.6, 50)[:, np.newaxis])
    ranks = convert_to_ranks(np.array([[0.1], [0.2], [0.5], [0.8], [0.9], [np.nan]]), quantiles)[:, 0]
    assert (np.diff(ranks[:5]) > 0).all()
    assert np.isnan(ranks[5])
