"""Resolve an `Encoder` to its stored configuration, and load that as a function from waveforms to vectors."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ._messages import format_list, format_suggestion, logger
from ._process_state import preserve_random_state
from .devices import CPU
from .encoder_graphs import EncoderGraph, GraphFunction, parse_graph
from .encoder_sources import read_class_names, read_encoder_content, read_transformers_settings
from .encoder_transformers import TransformersEncoder, create_transformers_encoder
from .encoders import Encoder, EncoderConfig, EncoderFormat

# Maps waveforms (batch, samples) to the vectors that `EncoderConfig` describes, (batch, features).
type EncoderFunction = Callable[[Tensor], Tensor]

DEFAULT_INPUT_SECONDS = 5.0
MIN_INPUT_SECONDS = 0.1
_DIGEST_LENGTH = 16
_EMBEDDING_OUTPUT_NAMES = ("embedding", "embeddings")
_TEST_NOISE_LEVELS = (0.001, 0.05, 0.5)
_PROBABILITY_EPSILON = 1e-7


@dataclass(frozen=True)
class ResolvedEncoder:
    """An encoder's configuration, a picklable function that reads its weights, and the names of its class scores."""

    config: EncoderConfig
    read_content: Callable[[], bytes]
    class_names: Sequence[str] = ()


def resolve_encoder(encoder: Encoder) -> ResolvedEncoder:
    """Read or download `encoder`, and run it once to find the sizes of its outputs."""
    content = read_encoder_content(encoder)
    config = EncoderConfig(
        name=encoder.name,
        format=encoder.format,
        digest=_compute_content_digest(content),
        sample_rate=0,
        input_samples=0,
        is_input_fixed=False,
    )
    resolve = _resolve_transformers if encoder.format is EncoderFormat.TRANSFORMERS else _resolve_graph
    config, class_names = resolve(encoder, config, content)
    logger.info(f"Using the pretrained encoder {config.name}. Check that the competition's rules allow it.")
    return ResolvedEncoder(config, partial(_read_unchanged_content, encoder, config.digest), class_names)


def _compute_content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _read_unchanged_content(encoder: Encoder, expected_digest: str) -> bytes:
    content = read_encoder_content(encoder)
    if _compute_content_digest(content) != expected_digest:
        raise ValueError(f"The encoder {encoder.name} changed during this call. Restore it, or choose another out=.")
    return content


def resolve_encoders(name: str, encoders: Sequence[Encoder | EncoderConfig] | None) -> list[ResolvedEncoder]:
    """Resolve the recipe keyword `name`. A recipe that was read from a model directory has lost its sources."""
    resolved = []
    for encoder in encoders or ():
        if isinstance(encoder, EncoderConfig):
            raise ValueError(f"A stored recipe omits the source of its encoder {encoder.name}. Pass {name}= again.")
        resolved.append(resolve_encoder(encoder))
    return resolved


def load_encoder_function(config: EncoderConfig, content: bytes, device: torch.device) -> EncoderFunction:
    """Return a thread-safe function that takes waveforms on the CPU, and returns vectors on any device."""
    if config.format is EncoderFormat.TRANSFORMERS:
        network = load_transformers_encoder(config.settings, content).to(device)
        return lambda waveforms: torch.cat(_compute_blocks(network, waveforms.to(device)), dim=1)
    tensor_names = [*config.embedding_outputs, *filter(None, [config.score_output])]
    run_graph = parse_graph(config.name, config.format, content).compile(tensor_names, device)

    def compute_vectors(waveforms: Tensor) -> Tensor:
        blocks = _compute_graph_blocks(run_graph, waveforms.numpy())
        if config.has_probabilities:
            blocks[-1] = blocks[-1].logit(_PROBABILITY_EPSILON)
        return torch.cat(blocks, dim=1)

    return compute_vectors


def load_transformers_encoder(settings: str, content: bytes) -> TransformersEncoder:
    """Build a `transformers` encoder with the weights in `content`."""
    with preserve_random_state(CPU):
        return create_transformers_encoder(settings, safetensors.torch.load(content))


def _compute_blocks(network: TransformersEncoder, waveforms: Tensor) -> list[Tensor]:
    """Return the embedding, the mean and the standard deviation over time of each hidden state, and any logits."""
    with torch.no_grad():
        output = network(waveforms)
    blocks = [output.embedding]
    for state in output.hidden_states:
        mean = state.mean(dim=1)
        blocks += [mean, (state - mean[:, None]).square_().mean(dim=1).sqrt_()]
    return blocks if output.logits is None else [*blocks, output.logits]


def _compute_graph_blocks(run_graph: GraphFunction, waveforms: np.ndarray) -> list[Tensor]:
    """Return each tensor as (batch, channels): its last axis longer than 1, averaged over the others."""
    blocks = []
    for values in run_graph(waveforms):
        channel_count = next((size for size in reversed(values.shape[1:]) if size > 1), 1)
        blocks.append(torch.from_numpy(values).float().reshape(len(values), -1, channel_count).mean(dim=1))
    return blocks


def _resolve_transformers(encoder: Encoder, config: EncoderConfig, content: bytes) -> tuple[EncoderConfig, list[str]]:
    for keyword in ("embedding_output", "score_output"):
        if getattr(encoder, keyword) is not None:
            raise ValueError(f"{keyword}= names a tensor of an .onnx or .tflite file, which {config.name} is not.")
    settings = json.dumps(read_transformers_settings(encoder), sort_keys=True)
    network = load_transformers_encoder(settings, content)
    sample_rate = network.sample_rate
    if encoder.sample_rate not in (None, sample_rate):
        raise ValueError(f"sample_rate={encoder.sample_rate} is not the {sample_rate} Hz of {config.name}. Omit it.")
    input_samples = network.max_samples
    if encoder.window_seconds is not None:
        input_samples = round(encoder.window_seconds * sample_rate)
    elif not network.pads_input:
        input_samples = min(input_samples, DEFAULT_INPUT_SECONDS * sample_rate)
    if input_samples > network.max_samples:
        raise ValueError(
            f"window_seconds={encoder.window_seconds:g} exceeds the {network.max_samples / sample_rate:g} s that "
            f"{config.name} accepts. Lower it."
        )
    sizes = [block.shape[1] for block in _compute_blocks(network, torch.zeros(1, int(MIN_INPUT_SECONDS * sample_rate)))]
    score_count = sizes.pop() if network.class_names else 0
    class_names = read_class_names(encoder) or network.class_names
    _check_class_count(config.name, class_names, score_count)
    config = replace(config, sample_rate=sample_rate, input_samples=int(input_samples), settings=settings)
    config = replace(config, is_length_set=encoder.window_seconds is not None)
    return replace(config, block_sizes=tuple(sizes), score_count=score_count), class_names


def _resolve_graph(encoder: Encoder, config: EncoderConfig, content: bytes) -> tuple[EncoderConfig, list[str]]:
    graph = parse_graph(config.name, config.format, content)
    config = _resolve_graph_input(encoder, config, graph)
    embedding_outputs = _select_embedding_outputs(encoder, graph)
    class_names = read_class_names(encoder)
    score_candidates = [encoder.score_output] if encoder.score_output else []
    if class_names and not score_candidates:
        score_candidates = graph.output_names
    tensor_names = [*embedding_outputs, *score_candidates]
    for name in tensor_names:
        if name not in graph.tensor_names:
            raise ValueError(
                f"The encoder {config.name} has no tensor {name!r}.{format_suggestion(name, graph.tensor_names)} "
                f"Its outputs are {format_list(graph.output_names)}."
            )

    noise = np.random.default_rng(0).standard_normal(config.input_samples)
    try:
        waveforms = np.outer(_TEST_NOISE_LEVELS, noise).astype("float32")
        blocks = dict(
            zip(tensor_names, _compute_graph_blocks(graph.compile(tensor_names, CPU), waveforms), strict=True)
        )
    except Exception as error:  # The runtimes' errors share no type.
        raise ValueError(
            f"The encoder {config.name} fails on a float32 waveform of {config.input_samples:,} samples: {error}"
        ) from error
    block_sizes = tuple(blocks[name].shape[1] for name in embedding_outputs)
    config = replace(config, embedding_outputs=embedding_outputs, block_sizes=block_sizes)
    if not score_candidates:
        return config, []

    def rank_candidate(name: str) -> tuple[int, bool]:
        return abs(blocks[name].shape[1] - len(class_names)), name in embedding_outputs

    score_output = min(score_candidates, key=rank_candidate)
    scores = blocks[score_output]
    class_names = class_names or [str(index) for index in range(scores.shape[1])]
    _check_class_count(config.name, class_names, scores.shape[1])
    has_probabilities = bool(((scores >= 0) & (scores <= 1)).all())
    config = replace(config, score_output=score_output, score_count=len(class_names))
    return replace(config, has_probabilities=has_probabilities), class_names


def _resolve_graph_input(encoder: Encoder, config: EncoderConfig, graph: EncoderGraph) -> EncoderConfig:
    sample_rate = encoder.sample_rate or graph.sample_rate
    if sample_rate is None:
        raise ValueError(
            f"The encoder {config.name} does not state its sample rate. "
            f"Pass Encoder({str(encoder.source)!r}, sample_rate=...)."
        )
    shape = graph.input_shapes[0]
    fixed_samples = next(size for size in shape[1:] or shape if size != 1)
    requested_samples = round((encoder.window_seconds or DEFAULT_INPUT_SECONDS) * sample_rate)
    if fixed_samples and encoder.window_seconds and requested_samples != fixed_samples:
        raise ValueError(
            f"window_seconds={encoder.window_seconds:g} is not the {fixed_samples / sample_rate:g} s that "
            f"{config.name} takes at sample_rate={sample_rate}. Omit it."
        )
    # A graph with a dynamic length may still have a minimum, so every input is padded.
    input_samples = fixed_samples or requested_samples
    return replace(config, sample_rate=int(sample_rate), input_samples=input_samples, is_input_fixed=True)


def _select_embedding_outputs(encoder: Encoder, graph: EncoderGraph) -> tuple[str, ...]:
    if isinstance(encoder.embedding_output, str):
        return (encoder.embedding_output,)
    if encoder.embedding_output:
        return tuple(encoder.embedding_output)
    for name in graph.output_names:
        if name.lower() in _EMBEDDING_OUTPUT_NAMES:
            return (name,)
    if graph.dense_input_name in graph.tensor_names:
        return (str(graph.dense_input_name),)
    if len(graph.output_names) == 1:
        return (graph.output_names[0],)
    raise ValueError(
        f"The encoder {encoder.name} has the outputs {format_list(graph.output_names)}. Pass one as embedding_output=."
    )


def _check_class_count(name: str, class_names: Sequence[str], score_count: int) -> None:
    if len(class_names) != score_count:
        raise ValueError(
            f"class_names has {len(class_names):,} names, but the encoder {name} has {score_count:,} class scores. "
            "Pass one name per score, without a header."
        )
