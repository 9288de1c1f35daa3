import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from torch import nn
from torchvision.ops import sigmoid_focal_loss

from kagglekit import losses
from kagglekit.recipes import CHOICES

for_each_loss = pytest.mark.parametrize("loss", losses.LOSSES.values(), ids=losses.LOSSES)


@pytest.fixture
def batch():
    """Logits, binary targets and a mask."""
    rng = np.random.default_rng(0)
    arrays = (rng.normal(0, 3, (16, 5)), rng.random((16, 5)) < 0.3, rng.random((16, 5)) < 0.8)
    return [torch.tensor(array, dtype=torch.float64) for array in arrays]


def test_losses_has_every_recipe_choice():
    assert {name: getattr(losses, name) for name in CHOICES["loss"]} == losses.LOSSES


def test_bce_matches_the_reports_example():
    logits = torch.tensor([[0.01, 0.8, 0.2, 0.99]]).logit()
    assert 4 * losses.bce(logits, torch.tensor([[0.0, 0, 1, 1]])) == pytest.approx(3.24, abs=0.005)


def test_bce_matches_scikit_learn_on_the_known_labels(batch):
    logits, targets, mask = batch
    expected = log_loss(targets[mask == 1].numpy(), logits[mask == 1].sigmoid().numpy())
    assert losses.bce(logits, targets, mask).item() == pytest.approx(expected)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_matches_torchvision(batch, gamma):
    logits, targets, mask = batch
    expected = sigmoid_focal_loss(logits, targets, alpha=-1, gamma=gamma)[mask == 1].mean()
    torch.testing.assert_close(losses.focal(logits, targets, mask, gamma=gamma), expected)


@pytest.mark.parametrize(
    ("probability", "target", "expected"),
    [(0.8, 1.0, -np.log(0.8)), (0.55, 0.0, 0.5**4 * np.log(2)), (0.04, 0.0, 0.0)],
)
def test_asymmetric_matches_the_formula(probability, target, expected):
    loss = losses.asymmetric(torch.tensor([[probability]]).logit(), torch.tensor([[target]]))
    assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_ranking_matches_the_sum_over_pairs(batch):
    logits, targets, mask = batch
    positives = logits[(targets == 1) & (mask == 1)].numpy()
    negatives = logits[(targets == 0) & (mask == 1)].numpy()
    log_ranks = [np.log1p(np.exp(negatives - positive).sum()) for positive in positives]
    expected = losses.bce(logits, targets, mask).item() + np.mean(log_ranks) / 5
    assert losses.ranking(logits, targets, mask).item() == pytest.approx(expected)


@for_each_loss
def test_losses_have_finite_gradients_at_extreme_logits_and_none_at_masked_labels(loss):
    logits = torch.tensor([[200.0, -200, 1], [-200, 200, 1]], requires_grad=True)
    targets = torch.tensor([[1.0, 1, 0], [0, 0, 1]])
    mask = torch.tensor([[1.0, 1, 0], [1, 1, 1]])
    loss(logits, targets, mask).backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[0, 2] == pytest.approx(0, abs=1e-20)
    assert logits.grad[0, 1] < 0


@for_each_loss
def test_losses_default_to_a_full_mask_and_are_zero_for_an_empty_one(loss, batch):
    logits, targets, _ = batch
    torch.testing.assert_close(loss(logits, targets), loss(logits, targets, torch.ones_like(targets)))
    assert loss(logits, targets, torch.zeros_like(targets)) == 0


@for_each_loss
def test_losses_name_the_parameter_of_the_wrong_type(loss):
    with pytest.raises(TypeError, match="targets must be a tensor, not ndarray"):
        loss(torch.zeros(1, 2), np.zeros((1, 2)))


def test_graph_laplacian_counts_clips_with_both_classes():
    targets = torch.tensor([[1.0, 1, 0], [1, 0.5, 0.4], [0, 1, 1]])
    assert losses.graph_laplacian(targets).tolist() == [[2, -2, 0], [-2, 3, -1], [0, -1, 1]]


def test_laplacian_term_penalizes_only_classes_that_occur_together():
    logits = torch.tensor([[0.9, 0.4, 0.2]]).logit()
    assert losses.laplacian_term(logits, losses.graph_laplacian(torch.eye(3))) == 0
    targets = torch.tensor([[1.0, 1, 0], [1, 1, 0]])
    assert losses.laplacian_term(logits, losses.graph_laplacian(targets)) == pytest.approx(2 * 0.5**2)


def test_dense_l2_sums_only_the_weights_of_linear_layers():
    network = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Linear(2, 3), nn.Linear(3, 1))
    for parameter in network.parameters():
        nn.init.constant_(parameter, 2.0)
    assert losses.dense_l2(network) == (6 + 3) * 2**2
    assert losses.dense_l2(network[0]) == 0


@pytest.mark.parametrize(("class_count", "share"), [(5, 0.1), (80, 0.05)])
def test_softmax_bce_adds_the_cross_entropy_of_single_labels(class_count, share):
    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 3, (16, class_count)))
    labels = torch.arange(16) % class_count
    targets = nn.functional.one_hot(labels, class_count).double()
    expected = losses.bce(logits, targets) + share * nn.functional.cross_entropy(logits, labels)
    assert losses.softmax_bce(logits, targets).item() == pytest.approx(expected.item())


def test_softmax_bce_equals_bce_without_a_positive_label(batch):
    logits, targets, mask = batch
    targets = torch.zeros_like(targets)
    assert losses.softmax_bce(logits, targets, mask).item() == pytest.approx(losses.bce(logits, targets, mask).item())
