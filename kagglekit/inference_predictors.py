"""The implementations of `Predictor`: a stored member, a network in memory, and a user's `Extra`."""

import copy
import threading
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._deadline import Deadline
from ._process_state import preserve_torch_cache_variable
from .blending_ranks import convert_to_ranks, read_quantiles
from .ensemble import Ensemble, Member
from .features import Blocks, FeatureExtractor, JoinedExtractor, WaveformExtractor
from .inference_autotune import Autotuner, get_architecture_key
from .inference_engines import REFERENCE_ENGINE, Engine, EngineFactory, create_eager_engine
from .members import load_feature_extractor, load_network
from .models import Tagger, compute_embeddings
from .postprocessing import read_postprocessing
from .predictors import Extra, NetworkOutput, Predictor
from .recipes import get_callable_name
from .windows import (
    FixedWindowSplitter,
    OverlappingWindowSplitter,
    WholeClipSplitter,
    WindowSplitter,
    compute_overlapping_starts,
)

_PROBABILITY_TOLERANCE = 1e-6
_MAX_LOGIT = 800.0  # Finite, and its sigmoid is exactly 0 or 1 in float64.
_MODULE_BATCH_SIZE = 128


def _import_timm() -> None:
    """Import timm without changing the environment."""
    with preserve_torch_cache_variable():
        import_module("timm")


class _StoredPredictor(Predictor):
    """The description of a stored member's input."""

    def __init__(self, model: Ensemble, member: Member) -> None:
        self.name = member.file
        self.classes = member.classes
        self.extractor = load_feature_extractor(model, member)
        self.splitter = FixedWindowSplitter(member.recipe.window_config)
        self.cost_key = get_architecture_key(member)
        self._model = model
        self._member = member
        # The import takes seconds, which must not count against the timeout of `load`.
        if member.network is None and member.recipe.has_mel_features:
            _import_timm()
        elif member.recipe.encoder_mode == "finetune":
            import_module("transformers.modeling_utils")


class MemberPredictor(_StoredPredictor):
    """A member of an Ensemble, on the engine that `autotuner` selects. Without one, it runs in eager float32."""

    def __init__(self, model: Ensemble, member: Member, autotuner: Autotuner | None = None) -> None:
        super().__init__(model, member)
        self.splitter = FixedWindowSplitter(read_postprocessing(model).configure_windows(member.recipe))
        self._quantiles = read_quantiles(model, member)
        # The other engines rewrite convolutions on log-mel input, and would round a probe's or a waveform's values.
        self._autotuner = autotuner if member.recipe.has_mel_features else None
        self._engines: dict[torch.device, Engine] = {}

    def transform_scores(self, scores: np.ndarray) -> np.ndarray:
        return scores if self._quantiles is None else convert_to_ranks(scores, self._quantiles)

    def count_sample_windows(self, workload_windows: float) -> int:
        if self._autotuner is None:
            return 0
        return self._autotuner.count_sample_windows(self._member, workload_windows)

    def _create_engine_factory(self, device: torch.device) -> EngineFactory:
        return EngineFactory(self._model, self._member, device)

    def load(self, device: torch.device, sample: Tensor | None, deadline: Deadline) -> None:
        factory = self._create_engine_factory(device)
        if self._autotuner is None:
            self._engines[device] = factory.create_engine(REFERENCE_ENGINE)
        else:
            self._engines[device] = self._autotuner.select_engine(factory, sample, deadline)

    def predict(self, windows: Tensor, deadline: Deadline) -> NetworkOutput:
        return NetworkOutput(self._engines[windows.device].compute_logits(windows, deadline))

    def use_float32(self, device: torch.device) -> None:
        if self._engines[device].spec.precision != "fp32":
            self._engines[device] = self._create_engine_factory(device).create_engine(REFERENCE_ENGINE)

    def unload(self) -> None:
        self._engines = {}


class _FrameNetwork(nn.Module):
    """Returns (batch, 1 + steps, classes): a window's logits, then its frames'. One tensor suits every engine."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        # The fused engines leave a layer that runs twice in reduced precision, so the frames get their own head.
        self.frame_head = copy.deepcopy(network.head) if isinstance(network, Tagger) else None

    def forward(self, windows: Tensor) -> Tensor:
        if self.frame_head is None:
            frame_logits = self.network.frame_logits(windows)
            clip_logits = frame_logits.amax(dim=1)  # The strongest frame saves a second forward pass.
        else:
            feature_map = self.network.forward_features(windows)
            clip_logits = self.network.head(feature_map)
            frame_logits = self.frame_head.frame_logits(feature_map)  # type: ignore[operator, union-attr]
        return torch.cat([clip_logits.unsqueeze(1), frame_logits], dim=1)


class _OverlappingEncoderExtractor(FeatureExtractor):
    """A frozen encoder whose windows overlap by half. A splitter cannot shift them, because each is a single frame."""

    is_expensive = True

    def __init__(self, encoder: FeatureExtractor) -> None:
        super().__init__()
        self.encoder = encoder
        self.sample_rate = encoder.sample_rate
        self.frame_rate = 2 * encoder.frame_rate
        self.frame_shape = encoder.frame_shape
        self.cache_key = f"{encoder.cache_key}-overlapping"
        self.storage = encoder.storage

    def extract_stream(self, blocks: Blocks) -> Tensor:
        samples = np.concatenate(list(blocks))
        window_samples = round(self.sample_rate / self.encoder.frame_rate)
        starts = compute_overlapping_starts(len(samples), window_samples)
        # The encoder cuts this stream into the same windows again.
        return self.encoder.extract_stream(samples[start : start + window_samples] for start in starts)


class FramePredictor(MemberPredictor):
    """A member that also returns frame logits, if its network has them. With `overlap`, windows overlap by half."""

    def __init__(self, model: Ensemble, member: Member, autotuner: Autotuner | None = None, *, overlap: bool) -> None:
        super().__init__(model, member, autotuner)
        # Test-time shifts would only repeat the same times.
        config = replace(member.recipe.window_config, tta=1, aggregate="max")
        self.splitter = OverlappingWindowSplitter(config) if overlap else FixedWindowSplitter(config)
        if overlap and member.recipe.frozen_encoders:
            self.extractor = JoinedExtractor([_OverlappingEncoderExtractor(part) for part in self.extractor.parts])

    def _create_engine_factory(self, device: torch.device) -> EngineFactory:
        factory = super()._create_engine_factory(device)
        network = factory.network
        head = network.head if isinstance(network, Tagger) else network
        if hasattr(head, "frame_logits"):
            factory.network = _FrameNetwork(network).eval()
            factory.member = replace(self._member, forms={})  # An export returns only clip logits.
        return factory

    def predict(self, windows: Tensor, deadline: Deadline) -> NetworkOutput:
        logits = super().predict(windows, deadline).clip_logits
        if logits.ndim == 2:
            return NetworkOutput(logits)
        return NetworkOutput(logits[:, 0], logits[:, 1:])


class EmbeddingPredictor(_StoredPredictor):
    """A member of an Ensemble that returns only its embeddings, in eager float32."""

    def __init__(self, model: Ensemble, member: Member) -> None:
        super().__init__(model, member)
        self.classes = []
        self.splitter = FixedWindowSplitter(replace(member.recipe.window_config, tta=1, aggregate="mean"))
        self._networks: dict[torch.device, nn.Module] = {}

    def load(self, device: torch.device, sample: Tensor | None, deadline: Deadline) -> None:
        self._networks[device] = load_network(self._model, self._member).to(device)

    def predict(self, windows: Tensor, deadline: Deadline) -> NetworkOutput:
        deadline.check()
        with torch.no_grad():
            embeddings = compute_embeddings(self._networks[windows.device], windows)
        return NetworkOutput(windows.new_empty(len(windows), 0), embeddings=embeddings)


def create_embedding_predictors(model: Ensemble) -> list[Predictor]:
    """Return one predictor for each distinct embedding of the members of `model`."""
    # The embedding of a probe is that of its encoders, which its folds share.
    members = {member.recipe.frozen_encoders or member.file: member for member in model.members}
    return [EmbeddingPredictor(model, member) for member in members.values()]


class ModulePredictor(Predictor):
    """A network that is being trained. It is switched to evaluation mode, and stays on its device."""

    def __init__(
        self,
        network: nn.Module,
        *,
        classes: list[str],
        extractor: FeatureExtractor,
        splitter: WindowSplitter,
        precision: str,
    ) -> None:
        self.name = "The network"
        self.classes = classes
        self.extractor = extractor
        self.splitter = splitter
        self.cost_key = id(network)
        self._network = network.eval()
        self._engine = create_eager_engine(network, precision, _MODULE_BATCH_SIZE)

    def predict(self, windows: Tensor, deadline: Deadline) -> NetworkOutput:
        return NetworkOutput(self._engine.compute_logits(windows, deadline))

    def use_float32(self, device: torch.device) -> None:
        self._engine = create_eager_engine(self._network, "fp32", self._engine.batch_size)


class ExtraPredictor(Predictor):
    """A user's function from waveforms to probabilities. `number` is its position in `extra`, from 1."""

    is_concurrent = False

    def __init__(self, extra: Extra, number: int, splitter: WindowSplitter | None = None) -> None:
        self.name = f"extra {number} ({get_callable_name(extra.function)})"
        self.classes = list(extra.classes)
        self.extractor = WaveformExtractor(int(extra.sample_rate))
        self.splitter = splitter or WholeClipSplitter()
        self.cost_key = self.name
        self._function = extra.function
        self._lock = threading.Lock()  # The function need not be thread-safe.

    def predict(self, windows: Tensor, deadline: Deadline) -> NetworkOutput:
        with self._lock:
            deadline.check()
            result = self._function(windows.flatten(1).numpy().copy())
        if isinstance(result, Tensor):
            result = result.detach().double().cpu()
        probabilities = np.array(np.asarray(result), dtype=float)
        expected_shape = (len(windows), len(self.classes))
        is_in_range = ((probabilities >= 0) & (probabilities <= 1 + _PROBABILITY_TOLERANCE)).all()
        if probabilities.shape != expected_shape or not is_in_range:
            raise ValueError(f"{self.name} must return probabilities from 0 to 1 of shape {expected_shape}.")
        logits = torch.from_numpy(probabilities).clamp_max(1).logit()
        return NetworkOutput(logits.clamp(-_MAX_LOGIT, _MAX_LOGIT))
