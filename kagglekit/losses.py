"""Multi-label losses of (logits, targets, mask), and the regularisation terms of the two reproduced reports."""

from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._validation import check_type

type Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

# These two bounds keep logarithms finite.
_MAX_PROBABILITY = 1 - 1e-6
_MIN_WEIGHT = 1e-30
_POSITIVE_TARGET_THRESHOLD = 0.5
_MASKED_LOGIT = -1e4  # Finite, so that its product with a target of 0 is 0.
_SOFTMAX_WEIGHT = 4.0
# With few classes, a larger softmax term would outweigh `bce`, which alone learns whether any class is present.
_MAX_SOFTMAX_SHARE = 0.1


def bce(logits: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute the binary cross-entropy (Hong & Liu, equation 1).

    Parameters
    ----------
    logits : Tensor
        Network output before the sigmoid, (batch, classes).
    targets : Tensor
        Floating-point targets from 0 to 1, (batch, classes).
    mask : Tensor, optional
        1 where a label is known and 0 where it is ignored, (batch, classes). By default every label is known.

    Returns
    -------
    Tensor
        A scalar: the mean over the known labels.

    Examples
    --------
    >>> bce(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
    tensor(0.6931)
    """
    _check_loss_arguments(logits, targets, mask)
    return _compute_masked_mean(F.binary_cross_entropy_with_logits(logits, targets, reduction="none"), mask)


def focal(logits: Tensor, targets: Tensor, mask: Tensor | None = None, gamma: float = 2.0) -> Tensor:
    """Compute the focal loss (Lin et al. 2017), which down-weights labels that are already predicted well.

    Parameters
    ----------
    logits : Tensor
        Network output before the sigmoid, (batch, classes).
    targets : Tensor
        Floating-point targets from 0 to 1, (batch, classes).
    mask : Tensor, optional
        1 where a label is known and 0 where it is ignored, (batch, classes). By default every label is known.
    gamma : float, default 2.0
        The focusing exponent. 0 gives `bce`.

    Returns
    -------
    Tensor
        A scalar: the mean over the known labels.

    Examples
    --------
    >>> focal(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
    tensor(0.1733)
    """
    _check_loss_arguments(logits, targets, mask)
    check_type("gamma", gamma, Real | Tensor, "a number")
    log_probability = F.logsigmoid(logits)
    log_complement = F.logsigmoid(-logits)
    positive_loss = -targets * (gamma * log_complement).exp() * log_probability
    negative_loss = -(1 - targets) * (gamma * log_probability).exp() * log_complement
    return _compute_masked_mean(positive_loss + negative_loss, mask)


def asymmetric(
    logits: Tensor, targets: Tensor, mask: Tensor | None = None, gamma: float = 4.0, margin: float = 0.05
) -> Tensor:
    """Compute the asymmetric loss (Ridnik et al. 2021), which down-weights only easy negative labels.

    Parameters
    ----------
    logits : Tensor
        Network output before the sigmoid, (batch, classes).
    targets : Tensor
        Floating-point targets from 0 to 1, (batch, classes).
    mask : Tensor, optional
        1 where a label is known and 0 where it is ignored, (batch, classes). By default every label is known.
    gamma : float, default 4.0
        The focusing exponent of negative labels.
    margin : float, default 0.05
        Subtracted from the probability of a negative label. Below it, such a label has no loss.

    Returns
    -------
    Tensor
        A scalar: the mean over the known labels.

    Examples
    --------
    >>> asymmetric(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
    tensor(0.3588)
    """
    _check_loss_arguments(logits, targets, mask)
    check_type("gamma", gamma, Real | Tensor, "a number")
    check_type("margin", margin, Real | Tensor, "a number")
    shifted_probability = (logits.sigmoid() - margin).clamp(0, _MAX_PROBABILITY)
    positive_loss = -targets * F.logsigmoid(logits)
    negative_loss = -(1 - targets) * shifted_probability**gamma * torch.log1p(-shifted_probability)
    return _compute_masked_mean(positive_loss + negative_loss, mask)


def ranking(logits: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute a surrogate loss for micro AUPRC: `bce` plus each positive's smoothed log rank among the negatives.

    For a positive with logit s_i and the batch's negatives s_j, ``log(1 + sum_j exp(s_j - s_i))`` bounds the log of
    one plus the number of negatives that outrank it. Like precision, it is most sensitive to the top of the ranking.
    It is convex in the logits and costs one logsumexp, whereas a sum over pairs is quadratic. It is invariant to a
    common shift of the logits; the `bce` term fixes that shift, so the outputs remain probabilities.

    Parameters
    ----------
    logits : Tensor
        Network output before the sigmoid, (batch, classes).
    targets : Tensor
        Floating-point targets from 0 to 1, (batch, classes).
    mask : Tensor, optional
        1 where a label is known and 0 where it is ignored, (batch, classes). By default every label is known.

    Returns
    -------
    Tensor
        A scalar: `bce`, plus the mean log rank divided by the number of classes.

    Examples
    --------
    >>> ranking(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
    tensor(1.0397)
    """
    _check_loss_arguments(logits, targets, mask)
    if mask is None:
        mask = torch.ones_like(targets)
    positive_weights = targets * mask
    negative_weights = (1 - targets) * mask
    negative_logits = logits + negative_weights.clamp_min(_MIN_WEIGHT).log()
    negative_logsumexp = torch.logsumexp(negative_logits.flatten(), dim=0)
    mean_log_rank = _compute_masked_mean(F.softplus(negative_logsumexp - logits), positive_weights)
    class_count = logits.shape[1]
    return bce(logits, targets, mask) + mean_log_rank / class_count


def softmax_bce(logits: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute `bce` plus a softmax cross-entropy, which ranks each example's classes above its other classes.

    With many classes, nearly all terms of `bce` are easy negatives, so rare classes are learned late. The softmax term
    has the same size for any number of classes. It is zero for an example without a positive label, and is invariant
    to a common shift of the logits, which the `bce` term fixes.

    Parameters
    ----------
    logits : Tensor
        Network output before the sigmoid, (batch, classes).
    targets : Tensor
        Floating-point targets from 0 to 1, (batch, classes).
    mask : Tensor, optional
        1 where a label is known and 0 where it is ignored, (batch, classes). By default every label is known.

    Returns
    -------
    Tensor
        A scalar: `bce`, plus the mean cross-entropy times 4 / classes, or times 0.1 if that is less.

    Examples
    --------
    >>> softmax_bce(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
    tensor(0.7625)
    """
    _check_loss_arguments(logits, targets, mask)
    if mask is None:
        mask = torch.ones_like(targets)
    positive_weights = targets * mask
    log_probabilities = logits.masked_fill(mask == 0, _MASKED_LOGIT).log_softmax(dim=1)
    cross_entropy = -(positive_weights * log_probabilities).sum(dim=1) / positive_weights.sum(dim=1).clamp_min(1)
    softmax_share = min(_SOFTMAX_WEIGHT / logits.shape[1], _MAX_SOFTMAX_SHARE)
    return bce(logits, targets, mask) + softmax_share * cross_entropy.mean()


# The keys are the values of `Recipe.loss`, which saved models store.
LOSSES: dict[str, Loss] = {
    "bce": bce,
    "focal": focal,
    "asymmetric": asymmetric,
    "ranking": ranking,
    "softmax_bce": softmax_bce,
}


def graph_laplacian(targets: Tensor) -> Tensor:
    """Compute the Laplacian of the class co-occurrence graph (Hong & Liu, equations 2 and 3).

    Parameters
    ----------
    targets : Tensor
        The training targets, (clips, classes). Values of at least 0.5 are positive.

    Returns
    -------
    Tensor
        The degree matrix minus the adjacency matrix, (classes, classes). An edge's weight is the number of clips
        that have both classes.

    Examples
    --------
    >>> graph_laplacian(torch.tensor([[1.0, 1.0], [1.0, 0.0]])).tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    check_type("targets", targets, Tensor, "a tensor")
    is_positive = (targets >= _POSITIVE_TARGET_THRESHOLD).float()
    adjacency = (is_positive.T @ is_positive).fill_diagonal_(0)
    degree = torch.diag(adjacency.sum(dim=1))
    return degree - adjacency


def laplacian_term(logits: Tensor, laplacian: Tensor) -> Tensor:
    """Penalise different probabilities for classes that occur together (Hong & Liu, equation 4, without beta).

    Parameters
    ----------
    logits : Tensor
        Network output before the sigmoid, (batch, classes).
    laplacian : Tensor
        The result of `graph_laplacian`, (classes, classes).

    Returns
    -------
    Tensor
        A scalar: the mean of ``p @ laplacian @ p`` over the examples' probability vectors ``p``.

    Examples
    --------
    >>> laplacian = graph_laplacian(torch.ones(1, 2))
    >>> laplacian_term(torch.tensor([[0.9, 0.4]]).logit(), laplacian)
    tensor(0.2500)
    """
    check_type("logits", logits, Tensor, "a tensor")
    check_type("laplacian", laplacian, Tensor, "a tensor")
    probabilities = logits.sigmoid()
    return ((probabilities @ laplacian) * probabilities).sum(dim=1).mean()


def dense_l2(network: nn.Module) -> Tensor:
    """Sum the squared weights of a network's linear layers, as Keras's L2 regulariser does (Gousseau, section 2.2).

    Parameters
    ----------
    network : torch.nn.Module
        Any network. Biases and other types of layer are ignored.

    Returns
    -------
    Tensor
        A scalar, which is 0 if the network has no linear layer.

    Examples
    --------
    >>> layer = nn.Linear(3, 1)
    >>> _ = nn.init.constant_(layer.weight, 2.0)
    >>> dense_l2(layer).item()
    12.0
    """
    check_type("network", network, nn.Module, "a torch module")
    squared_norms = [layer.weight.square().sum() for layer in network.modules() if isinstance(layer, nn.Linear)]
    if not squared_norms:
        return torch.zeros(())
    return torch.stack(squared_norms).sum()


def _compute_masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean of `values` weighted by `mask`, or 0 if the mask is all zeros."""
    if mask is None:
        return values.mean()
    return (values * mask).sum() / mask.sum().clamp_min(1)


def _check_loss_arguments(logits: Tensor, targets: Tensor, mask: Tensor | None) -> None:
    check_type("logits", logits, Tensor, "a tensor")
    check_type("targets", targets, Tensor, "a tensor")
    check_type("mask", mask, Tensor | None, "a tensor or None")
