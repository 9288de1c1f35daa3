"""A frozen encoder as a `FeatureExtractor`, whose frames are windows: (1, features, windows)."""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._storage import write_file
from .audio_files import AudioError
from .encoder_runtimes import MIN_INPUT_SECONDS, EncoderFunction, ResolvedEncoder, load_encoder_function
from .features import Blocks, FeatureExtractor, FeatureStorage, JoinedExtractor
from .serializers import compute_digest, serialize_encoder
from .windows import compute_window_starts

_LAYOUT_VERSION = 1
_CPU_WINDOWS_PER_BATCH = 2
_GPU_WINDOWS_PER_BATCH = 32
# With more class scores than this, they are most of the cache, so it is kept in float16.
_MAX_FLOAT32_SCORE_COUNT = 1000


def iterate_windows(blocks: Blocks, window_samples: int) -> Iterator[np.ndarray]:
    """Yield the windows of `compute_window_starts` from a stream of samples. A shorter clip is yielded whole."""
    samples = np.zeros(0, "float32")
    for block in blocks:
        samples = np.concatenate([samples, block])
        while len(samples) >= 2 * window_samples:  # The last window may overlap the one before it.
            yield samples[:window_samples]
            samples = samples[window_samples:]
    for start in compute_window_starts(len(samples), window_samples):
        yield samples[start : start + window_samples]


class EncoderExtractor(FeatureExtractor):
    """One vector per `window_seconds`, as `EncoderConfig.count_features` describes it.

    The encoder is loaded on first use, so a process whose features are all cached never runs it.
    """

    is_expensive = True
    _device_marker: Tensor

    def __init__(self, encoder: ResolvedEncoder, window_seconds: float) -> None:
        super().__init__()
        config = encoder.config
        self.sample_rate = config.sample_rate
        self.frame_rate = 1 / window_seconds
        self.frame_shape = (1, config.count_features(window_seconds))
        digest = compute_digest(
            _LAYOUT_VERSION, serialize_encoder(replace(config, name="", is_length_set=True)), float(window_seconds)
        )
        self.cache_key = f"embeddings-{digest}"
        dtype = torch.float16 if config.score_count > _MAX_FLOAT32_SCORE_COUNT else torch.float32
        self.storage = FeatureStorage(dtype, scale=1)
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)
        self._encoder = replace(encoder, class_names=())
        self._window_seconds = window_seconds
        self._function: EncoderFunction | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return EncoderExtractor, (self._encoder, self._window_seconds)

    def __deepcopy__(self, memo: dict[int, object]) -> "EncoderExtractor":
        return EncoderExtractor(self._encoder, self._window_seconds)

    def extract_stream(self, blocks: Blocks) -> Tensor:
        device = self._device_marker.device
        windows = map(
            self._repeat_short_window, iterate_windows(blocks, round(self._window_seconds * self.sample_rate))
        )
        batch_size = _CPU_WINDOWS_PER_BATCH if device.type == "cpu" else _GPU_WINDOWS_PER_BATCH
        vectors = [self._encode_windows(torch.from_numpy(np.stack(batch))) for batch in batched(windows, batch_size)]
        features = torch.cat(vectors).to(device).T.unsqueeze(0)
        if not features.isfinite().all():
            raise AudioError(f"the encoder {self._encoder.config.name} returns NaN or infinite values for it")
        return features

    def _repeat_short_window(self, window: np.ndarray) -> np.ndarray:
        """Repeat `window` up to the encoder's minimum length. Padding with silence would dilute its embedding."""
        config = self._encoder.config
        min_samples = config.input_samples if config.is_input_fixed else int(MIN_INPUT_SECONDS * self.sample_rate)
        return np.resize(window, min_samples) if len(window) < min_samples else window

    def _encode_windows(self, windows: Tensor) -> Tensor:
        """Convert (windows, samples) to (windows, features)."""
        config = self._encoder.config
        inputs = self._split_into_inputs(windows)
        vectors = self._load_function()(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        if not config.needs_pooling(self._window_seconds):
            return vectors[:, 0]
        return torch.cat([vectors[..., : sum(config.block_sizes)].mean(dim=1), vectors.amax(dim=1)], dim=1)

    def _split_into_inputs(self, windows: Tensor) -> Tensor:
        """Cover each window with evenly spaced inputs that overlap by at least half: (windows, inputs, samples)."""
        config = self._encoder.config
        last_start = max(0, windows.shape[1] - config.input_samples)
        input_count = 1 + math.ceil(2 * last_start / config.input_samples)
        starts = np.linspace(0, last_start, input_count).round().astype(int)
        return torch.stack([windows[:, start : start + config.input_samples] for start in starts], dim=1)

    def _load_function(self) -> EncoderFunction:
        with self._lock:
            if self._function is None:
                content = self._encoder.read_content()
                self._function = load_encoder_function(self._encoder.config, content, self._device_marker.device)
            return self._function


def create_encoder_extractor(encoders: Sequence[ResolvedEncoder], window_seconds: float) -> FeatureExtractor:
    """Return the extractor that concatenates the vectors of `encoders`."""
    parts = [EncoderExtractor(encoder, window_seconds) for encoder in encoders]
    return parts[0] if len(parts) == 1 else JoinedExtractor(parts)


def write_encoder_files(encoders: Sequence[ResolvedEncoder], directory: Path) -> None:
    """Write the weights of each encoder to a model directory, unless it has them."""
    for encoder in encoders:
        path = directory / encoder.config.file_name
        if not path.exists():
            write_file(path, encoder.read_content())
