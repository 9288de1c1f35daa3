"""`embedding_teacher`: the vectors that a network learns to reproduce, and the loss on them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .devices import CPU
from .feature_cache import CachedFeatures
from .probe import locate_columns
from .recipes import Recipe
from .train_data import FoldSplit, SamplePool, concatenate_pools
from .transfers import move_to_device

_STATISTICS_CLIP_COUNT = 1024
_TEST_BATCH_SIZE = 2
_VARIANCE_FLOOR_SHARE = 0.1
_MIN_VARIANCE = 1e-12


@dataclass(frozen=True)
class EmbeddingTargets:
    """The teacher's `features`, one frame per window. A target is `columns` of a frame, standardised.

    Without that, the mean embedding alone would nearly minimise the loss. If `shares_labelled_pass` is set, the loss
    applies to each step's labelled batch. The clips of `separate_pool` need a batch and a forward pass of their own.
    """

    features: CachedFeatures
    shares_labelled_pass: bool
    separate_pool: SamplePool
    columns: Tensor
    mean: Tensor
    scale: Tensor

    def read(self, rows: np.ndarray, crop_starts: np.ndarray, crop_length: float, device: torch.device) -> Tensor:
        """Return the targets of crops whose starts and length are measured in windows.

        A crop that overlaps two windows gets their mean, weighted by the overlap.
        """
        last_indices = np.array([self.features.count_frames(row) - 1 for row in rows.tolist()])
        first_indices = np.minimum(crop_starts.astype(int), last_indices)
        second_shares = ((crop_starts + crop_length - first_indices - 1) / crop_length).clip(0, 1)
        second_shares[first_indices == last_indices] = 0
        pairs = self.features.read_windows(rows.tolist(), first_indices.tolist(), 2, CPU)[:, 0, self.columns]
        vectors = pairs[..., 0].lerp(pairs[..., 1], torch.from_numpy(second_shares).float()[:, None])
        return move_to_device(((vectors - self.mean) * self.scale).numpy(), device)


def create_embedding_targets(features: CachedFeatures, split: FoldSplit, recipe: Recipe) -> EmbeddingTargets:
    """Return the targets of the clips that a fold may train on."""
    others = concatenate_pools(split.noisy, split.unlabelled)
    labelled_count = len(split.labelled)
    pool = concatenate_pools(
        split.labelled.scale_weights(labelled_count), others.scale_weights(min(len(others), labelled_count))
    )
    # The user's augmentation may mix or reorder the batch, and a compiled network does not run hooks reliably.
    shares_labelled_pass = recipe.augment is None and not recipe.compile
    layouts = locate_columns(recipe.embedding_teacher, recipe.window_config.seconds)
    blocks = [block for layout in layouts for block in layout.blocks]
    rows = pool.sample_independently(_STATISTICS_CLIP_COUNT, np.random.default_rng(recipe.seed)).rows.tolist()
    vectors = features.read_windows(rows, [0] * len(rows), 1, CPU).flatten(1)
    variance, mean = torch.var_mean(vectors, dim=0, correction=0)
    scales = []
    for layout in layouts:  # Each encoder gets the same total variance.
        column_count = sum(map(len, layout.blocks))
        for block in layout.blocks:
            block_variance = variance[block.start : block.stop]
            floored = block_variance + _VARIANCE_FLOOR_SHARE * block_variance.mean() + _MIN_VARIANCE
            scales.append((floored * column_count).rsqrt())
    columns = torch.tensor([column for block in blocks for column in block])
    return EmbeddingTargets(
        features=features,
        shares_labelled_pass=shares_labelled_pass,
        separate_pool=split.unlabelled if shares_labelled_pass else pool,
        columns=columns,
        mean=mean[columns],
        scale=torch.cat(scales),
    )


@contextmanager
def record_embeddings(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that receives the input of the last dense layer of `network` in each call, (batch, dimensions).

    These are the features that the classifier uses. Any axes between the batch and the features are averaged.
    """
    dense_layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    embeddings: list[Tensor] = []

    def record_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].float()
        embeddings.append(values.reshape(len(values), -1, values.shape[-1]).mean(dim=1))

    with dense_layers[-1].register_forward_pre_hook(record_input) if dense_layers else nullcontext():
        yield embeddings


def count_embedding_dimensions(network: nn.Module, recipe: Recipe) -> int:
    """Return the length of the embeddings of `record_embeddings`, or raise ValueError if `network` has none."""
    inputs = torch.zeros(_TEST_BATCH_SIZE, *recipe.input_shape)
    with torch.no_grad(), record_embeddings(network) as embeddings:
        network.eval()(inputs)
    if not embeddings or len(embeddings[0]) != len(inputs):
        raise ValueError(
            f"embedding_teacher= trains the input of a network's last dense layer, but {type(network).__name__} has "
            "no such layer with the batch as its first axis. End the network with a torch.nn.Linear."
        )
    return embeddings[0].shape[1]


def create_projection(network: nn.Module, targets: EmbeddingTargets, recipe: Recipe) -> nn.Linear:
    """Return the layer from the embeddings of `network` to the targets. It is discarded after training."""
    return nn.Linear(count_embedding_dimensions(network, recipe), len(targets.columns))


def compute_embedding_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cosine distance."""
    return 1 - F.cosine_similarity(predictions, targets, dim=1).mean()
