"""Cap the variance of the strongest principal components of a probe's features.

A few directions, such as loudness or the amount of silence, can hold most of an embedding's variance, and would then
dominate every distance. Everything here works on the Gram matrix, whose size does not depend on the features.
"""

import torch
from torch import Tensor

_MAX_COMPONENT_COUNT = 64
# With fewer rows per component, the components would describe those rows and not new ones.
_MIN_ROWS_PER_COMPONENT = 8
_POWER_ITERATION_COUNT = 4


def find_excess_components(gram: Tensor, max_variance_share: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the eigenvectors (rows, components) of `gram` that exceed the cap, their eigenvalues, and the cap.

    The cap is `max_variance_share` of the trace, or the smallest computed eigenvalue if that is larger.
    """
    cap = max_variance_share * gram.trace()
    component_count = min(_MAX_COMPONENT_COUNT, len(gram) // _MIN_ROWS_PER_COMPONENT)
    if max_variance_share >= 1 or not component_count:
        return gram.new_zeros(len(gram), 0), gram.new_zeros(0), cap
    # Subspace iteration is ten times as fast as a full decomposition. torch.svd_lowrank would use the global generator.
    basis = torch.randn(len(gram), component_count, generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_ITERATION_COUNT):
        basis = torch.linalg.qr(gram @ basis).Q
    eigenvalues, rotation = torch.linalg.eigh(basis.T @ gram @ basis)
    cap = torch.maximum(cap, eigenvalues[0])
    is_excess = eigenvalues > cap
    return basis @ rotation[:, is_excess], eigenvalues[is_excess], cap


def whiten_gram(gram: Tensor, max_variance_share: float) -> Tensor:
    """Return the Gram matrix of the same rows after `remove_components`, scaled to a mean squared norm of 1."""
    eigenvectors, eigenvalues, cap = find_excess_components(gram, max_variance_share)
    whitened = torch.addmm(gram, eigenvectors * (eigenvalues - cap), eigenvectors.T, alpha=-1)
    return whitened.div_(whitened.diag().mean().clamp_min(torch.finfo().eps))


def fit_components(features: Tensor, max_variance_share: float) -> Tensor:
    """Return the argument of `remove_components`, (components, features), for centred `features`."""
    eigenvectors, eigenvalues, cap = find_excess_components(features @ features.T, max_variance_share)
    removed_shares = 1 - (cap / eigenvalues).sqrt()
    return (eigenvectors * (removed_shares / eigenvalues).sqrt()).T @ features


def remove_components(features: Tensor, components: Tensor) -> Tensor:
    """Subtract the excess part of each component. The squared norm of a component is the share that is removed."""
    return torch.addmm(features, features @ components.T, components, alpha=-1)
