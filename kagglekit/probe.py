"""A probe's head: the network from frozen encoders' vectors to calibrated logits, and its use of their own scores."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._messages import format_list, format_suggestion, logger
from .encoders import EncoderConfig
from .probe_whitening import remove_components

NO_COLUMN = -1
# The terms of a logit: the class's ridge score, the best other class's, the encoder's own logit, whether the class has
# one, and a constant.
TERM_COUNT = 5
EVIDENCE_TERM = 0
OWN_LOGIT_TERM = 2
CONSTANT_TERM = 4
_SOFTPLUS_SHARPNESS = 20.0


def compress_values(values: Tensor, exponent: float) -> Tensor:
    """Raise magnitudes to `exponent`. A square root suits sparse activations, which a few large values dominate."""
    return values.abs().pow_(exponent).copysign_(values)


def compute_norm_factors(squared_norms: Tensor, strength: float | Tensor) -> Tensor:
    """Return the factors that move vectors towards unit length. A `strength` of 0 keeps them, and 1 reaches it."""
    return (strength * squared_norms + (1 - strength)).rsqrt()


def compute_kernel(features: Tensor, landmarks: Tensor, gamma: float | Tensor) -> Tensor:
    """Return the Gaussian kernel, (rows, landmarks), divided by `gamma` so that its slope does not depend on it."""
    squared_distances = torch.addmm(
        torch.linalg.vector_norm(landmarks, dim=1).square(), features, landmarks.T, alpha=-2
    )
    squared_distances += features.square().sum(dim=1, keepdim=True)
    return convert_distances_to_kernel(squared_distances, gamma)


def convert_distances_to_kernel(squared_distances: Tensor, gamma: float | Tensor) -> Tensor:
    """Implement `compute_kernel`, given the squared distances."""
    return (squared_distances * (-gamma / 2)).exp_().div_(gamma)


def gather_own_logits(vectors: Tensor, score_columns: Tensor) -> Tensor:
    """Return the maximum over each class's `score_columns`, (rows, classes), or NaN for a class that has none."""
    logits = vectors[:, score_columns.clamp_min(0)].amax(dim=2)
    return logits.masked_fill(score_columns[:, 0] == NO_COLUMN, torch.nan)


def compute_terms(scores: Tensor, own_logits: Tensor) -> Tensor:
    """Return the terms of each logit, (rows, classes, TERM_COUNT).

    With the best other score as a term, calibration can learn that classes exclude each other.
    """
    best_other_scores = torch.zeros_like(scores)
    if scores.shape[1] > 1:
        best, second = scores.topk(2, dim=1).values.split(1, dim=1)
        best_other_scores = torch.where(scores == best, second, best)
    has_own_logit = own_logits.isfinite().to(scores.dtype)
    # The log odds of a class rise steeply over small positive scores, and then more slowly.
    evidence = nn.functional.softplus(scores, beta=_SOFTPLUS_SHARPNESS).sqrt()
    return torch.stack(
        [evidence, best_other_scores, own_logits.nan_to_num(0.0), has_own_logit, torch.ones_like(scores)], 2
    )


class ProbeHead(nn.Module):
    """Kernel ridge regression on whitened `columns` of a window's vector, followed by a logistic calibration.

    Its tensors take their sizes from the state that is loaded. A new head scores by the encoders' own logits alone.
    """

    columns: Tensor
    exponent: Tensor
    mean: Tensor
    scale: Tensor
    components: Tensor
    norm_strength: Tensor
    landmarks: Tensor
    gamma: Tensor
    weight: Tensor
    bias: Tensor
    score_columns: Tensor
    coefficients: Tensor

    def __init__(self, class_count: int, layouts: Sequence["EncoderColumns"]) -> None:
        super().__init__()
        self._embedding_columns = [column for layout in layouts for column in layout.blocks[0]]
        coefficients = torch.zeros(class_count, TERM_COUNT)
        coefficients[:, OWN_LOGIT_TERM] = 1
        self.register_buffer("columns", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("exponent", torch.tensor(1.0))
        self.register_buffer("mean", torch.zeros(0))
        self.register_buffer("scale", torch.zeros(0))
        self.register_buffer("components", torch.zeros(0, 0))
        self.register_buffer("norm_strength", torch.tensor(0.0))
        self.register_buffer("landmarks", torch.zeros(0, 0))
        self.register_buffer("gamma", torch.tensor(1.0))
        self.register_buffer("weight", torch.zeros(0, class_count))
        self.register_buffer("bias", torch.zeros(class_count))
        self.register_buffer("score_columns", torch.full((class_count, 1), NO_COLUMN))
        self.register_buffer("coefficients", coefficients)

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        for name, buffer in self.named_buffers():
            if prefix + name in state_dict:
                buffer.resize_(state_dict[prefix + name].shape)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def standardize(self, vectors: Tensor) -> Tensor:
        """Return the compressed, centred and scaled `columns` of vectors (rows, features)."""
        return (compress_values(vectors[:, self.columns], float(self.exponent)) - self.mean) * self.scale

    def project(self, vectors: Tensor) -> Tensor:
        """Convert vectors (rows, features) to the space of the landmarks."""
        features = remove_components(self.standardize(vectors), self.components)
        return features * compute_norm_factors(features.square().sum(dim=1, keepdim=True), self.norm_strength)

    def compute_kernel(self, vectors: Tensor) -> Tensor:
        """Convert vectors (rows, features) to their kernel with the landmarks."""
        return compute_kernel(self.project(vectors), self.landmarks, self.gamma)

    def forward(self, windows: Tensor) -> Tensor:
        """Convert (batch, 1, features, 1) to logits, (batch, classes)."""
        vectors = windows.flatten(1)
        scores = self.compute_kernel(vectors) @ self.weight + self.bias
        return (compute_terms(scores, gather_own_logits(vectors, self.score_columns)) * self.coefficients).sum(dim=2)

    def frame_logits(self, windows: Tensor) -> Tensor:
        """Return (batch, 1, classes): a window is the finest step that a probe resolves."""
        return self(windows).unsqueeze(1)

    def compute_embeddings(self, windows: Tensor) -> Tensor:
        """Return the embeddings of the encoders."""
        return windows.flatten(1)[:, self._embedding_columns]


@dataclass(frozen=True)
class EncoderColumns:
    """Where one encoder's values lie in a window's vector.

    `candidates` are the sets of `blocks` that a probe chooses from, as indices. The first is the default.
    """

    blocks: list[range]
    candidates: list[tuple[int, ...]]
    scores: range


def locate_columns(configs: Sequence[EncoderConfig], window_seconds: float) -> list[EncoderColumns]:
    """Return the columns of each encoder, whose vectors are concatenated."""
    layouts = []
    offset = 0
    for config in configs:
        pooling_count = 2 if config.needs_pooling(window_seconds) else 1
        edges = np.cumsum([offset, *config.block_sizes * pooling_count]).tolist()
        offset = edges[-1] + config.score_count
        blocks = [range(start, end) for start, end in pairwise(edges)]
        layouts.append(EncoderColumns(blocks, _list_candidates(config, pooling_count), range(edges[-1], offset)))
    return layouts


def _list_candidates(config: EncoderConfig, pooling_count: int) -> list[tuple[int, ...]]:
    """Return sets of blocks that differ in their layers and in their pooling over time."""
    block_count = len(config.block_sizes)
    selections = [tuple(range(block_count)), (0,)]
    if config.settings:  # After the embedding, each hidden state has a mean and a standard deviation.
        means = list(range(1, block_count, 2))
        for layer_means in (means, means[len(means) // 2 :], means[: len(means) // 2 + 1], means[-1:]):
            selections.append((0, *layer_means))
            selections.append((0, *layer_means, *(index + 1 for index in layer_means)))
    candidates = []
    for selection in selections:
        if pooling_count == 2:
            maxima = tuple(index + block_count for index in selection)
            candidates += [selection + maxima, maxima]
        candidates.append(selection)
    return list(dict.fromkeys(tuple(sorted(candidate)) for candidate in candidates))


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def match_classes(
    classes: Sequence[str],
    encoder_classes: Sequence[Sequence[str]],
    layouts: Sequence[EncoderColumns],
    class_map: Mapping[str, Any] | None,
) -> np.ndarray:
    """Return the columns of each class's own logits, (classes, matches), or NO_COLUMN for a class that has none.

    A name matches whatever its case, and with an underscore for a space. A row with fewer matches repeats its first.
    """
    columns_by_name: dict[str, list[int]] = {}
    for names, layout in zip(encoder_classes, layouts, strict=True):
        for name, column in zip(names, layout.scores, strict=True):
            columns_by_name.setdefault(_normalize_class_name(name), []).append(column)
    if class_map and not columns_by_name:
        raise ValueError("class_map= needs an encoder with class scores. Pass Encoder(..., class_names=...).")

    matches = []
    for class_name in classes:
        mapped = (class_map or {}).get(class_name)
        if mapped is None:
            matches.append(columns_by_name.get(_normalize_class_name(class_name), []))
            continue
        matches.append([])
        for name in mapped:
            if _normalize_class_name(name) not in columns_by_name:
                suggestion = format_suggestion(name, [item for names in encoder_classes for item in names])
                raise ValueError(f"class_map maps {class_name!r} to {name!r}, which the encoder lacks.{suggestion}")
            matches[-1] += columns_by_name[_normalize_class_name(name)]
    unmatched = [name for name, columns in zip(classes, matches, strict=True) if not columns]
    if columns_by_name:
        matched_text = f"The encoder has its own score for {len(classes) - len(unmatched)} of {len(classes)} classes."
        logger.info(f"{matched_text} It has none for {format_list(unmatched)}." if unmatched else matched_text)
    width = max(1, *map(len, matches))
    return np.array(
        [[*columns, *[columns[0] if columns else NO_COLUMN] * (width - len(columns))] for columns in matches]
    )
