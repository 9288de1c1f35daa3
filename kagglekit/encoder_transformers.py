"""The supported `transformers` families, each as a torch module from waveforms to an embedding and hidden states."""

import json
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ._messages import format_list
from .encoder_front_ends import ClapFrontEnd, KaldiFrontEnd, WaveformFrontEnd, WhisperFrontEnd

type Settings = Mapping[str, Any]

_WAV2VEC2_MODEL_TYPES = ("wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio", "unispeech-sat")
# Through such keys, a configuration could make the library download and run a kernel or other code.
_CODE_KEY_PARTS = ("implementation", "auto_map", "quantization", "kernels", "transformers_weights")
# It is used only to mask frames in pretraining, and checkpoints often lack it.
_OPTIONAL_TENSOR_NAME = "masked_spec_embed"


class EncoderOutput(NamedTuple):
    """`embedding` is (batch, dimensions), each hidden state (batch, tokens, width), and `logits` (batch, classes)."""

    embedding: Tensor
    hidden_states: list[Tensor]
    logits: Tensor | None = None


class TransformersEncoder(nn.Module, ABC):
    """A model with its front end. Without `state`, its weights are random.

    An input has at most `max_samples` samples. If `pads_input` is set, a shorter one costs as much as that.
    """

    preprocessor_class_name: ClassVar[str]
    pads_input: ClassVar[bool] = False
    model: Any
    front_end: nn.Module
    max_samples: float

    def __init__(self, settings: Settings, state: Mapping[str, Tensor] | None) -> None:
        super().__init__()
        if not find_spec("transformers"):
            raise ImportError("This encoder needs the extra kagglekit[transformers]. Run: pip install transformers")
        import transformers

        values = _remove_code_keys(settings["model"])
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        with warnings.catch_warnings(action="ignore"):  # AST's published filter bank has an empty filter.
            preprocessor = getattr(transformers, self.preprocessor_class_name)(**settings["preprocessor"])
            self.sample_rate = int(preprocessor.sampling_rate)
            self._build(config, preprocessor, state)
        self.eval()

    @staticmethod
    @abstractmethod
    def select_tensors(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors that this module loads, under the checkpoint's names, which every release can convert."""

    @abstractmethod
    def _build(self, config: Any, preprocessor: Any, state: Mapping[str, Tensor] | None) -> None:
        """Set `model`, `front_end` and `max_samples`."""

    @abstractmethod
    def encode(self, inputs: Tensor) -> EncoderOutput:
        """Run the model on the output of `front_end`."""

    @property
    def class_names(self) -> list[str]:
        """The name of each logit."""
        return []

    def forward(self, waveforms: Tensor) -> EncoderOutput:
        with torch.autocast(waveforms.device.type, enabled=False):  # The power of a loud bin overflows float16.
            inputs = self.front_end(waveforms.float())
        return self.encode(inputs)


def _remove_code_keys(values: Settings) -> dict[str, Any]:
    return {
        key: _remove_code_keys(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not any(part in key for part in _CODE_KEY_PARTS)
    }


def _create_model(model_class: Any, config: Any, state: Mapping[str, Tensor] | None) -> Any:
    """Build a model in float32. `from_pretrained` converts the tensor names of a checkpoint to this release's."""
    if state is None:
        return model_class(config).float()
    from transformers.utils import logging

    had_progress_bar = logging.is_progress_bar_enabled()
    verbosity = logging.get_verbosity()
    previous_hook = logging.set_tqdm_hook(_create_hidden_progress_bar) if had_progress_bar else None
    logging.set_verbosity_error()  # It would list the tensors of the heads that are left out on purpose.
    try:
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            dtype=torch.float32,
            use_kernels=False,
            output_loading_info=True,
        )
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.set_tqdm_hook(previous_hook)
    missing_names = sorted(name for name in report["missing_keys"] if not name.endswith(_OPTIONAL_TENSOR_NAME))
    if missing_names:
        raise ValueError(f"The encoder's weights do not fit its config.json. They lack {format_list(missing_names)}.")
    return model


def _create_hidden_progress_bar(factory: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return factory(*arguments, **keywords | {"disable": True})


class WhisperEncoder(TransformersEncoder):
    """Whisper's encoder, with its position embeddings cut to the input. Padding 5 s to 30 s costs six times as much."""

    preprocessor_class_name = "WhisperFeatureExtractor"

    @staticmethod
    def select_tensors(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = {name.removeprefix("model."): tensor for name, tensor in checkpoint.items()}
        return {name.removeprefix("encoder."): tensors[name] for name in tensors if name.startswith("encoder.")}

    def _build(self, config: Any, preprocessor: Any, state: Mapping[str, Tensor] | None) -> None:
        from transformers.models.whisper import modeling_whisper

        self.model = _create_model(modeling_whisper.WhisperEncoder, config, state)
        self.model.embed_positions.requires_grad_(False)
        self.front_end = WhisperFrontEnd(preprocessor)
        self.max_samples = config.max_source_positions * self.model.conv2.stride[0] * preprocessor.hop_length

    def encode(self, inputs: Tensor) -> EncoderOutput:
        model = self.model  # Its own forward method refuses any input that is not 30 s long.
        tokens = nn.functional.gelu(model.conv2(nn.functional.gelu(model.conv1(inputs)))).mT
        hidden_states = [tokens + model.embed_positions.weight[: tokens.shape[1]]]
        for layer in model.layers:
            output = layer(hidden_states[-1], None)
            hidden_states.append(output[0] if isinstance(output, tuple) else output)
        hidden_states[-1] = model.layer_norm(hidden_states[-1])
        return EncoderOutput(hidden_states[-1].mean(dim=1), hidden_states)


class AstEncoder(TransformersEncoder):
    """The Audio Spectrogram Transformer, with its classifier if the checkpoint has one."""

    preprocessor_class_name = "ASTFeatureExtractor"
    pads_input = True

    @staticmethod
    def select_tensors(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(checkpoint)

    def _build(self, config: Any, preprocessor: Any, state: Mapping[str, Tensor] | None) -> None:
        from transformers import ASTForAudioClassification, ASTModel

        self.classifier = None
        if "ASTForAudioClassification" in (config.architectures or ()):
            model = _create_model(ASTForAudioClassification, config, state)
            self.model = model.audio_spectrogram_transformer
            self.classifier = model.classifier
        else:
            self.model = _create_model(ASTModel, config, state)
        self.front_end = front_end = KaldiFrontEnd(preprocessor)
        self.max_samples = front_end.sample_count

    @property
    def class_names(self) -> list[str]:
        if self.classifier is None:
            return []
        return [name for _, name in sorted(self.model.config.id2label.items())]

    def encode(self, inputs: Tensor) -> EncoderOutput:
        output = self.model(inputs, output_hidden_states=True)
        logits = None if self.classifier is None else self.classifier(output.pooler_output)
        return EncoderOutput(output.pooler_output, list(output.hidden_states), logits)


class ClapEncoder(TransformersEncoder):
    """CLAP's audio tower, whose embedding is the projection into the space that it shares with text."""

    preprocessor_class_name = "ClapFeatureExtractor"
    pads_input = True

    @staticmethod
    def select_tensors(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in checkpoint.items() if name.startswith("audio_")}

    def _build(self, config: Any, preprocessor: Any, state: Mapping[str, Tensor] | None) -> None:
        from transformers import ClapAudioModelWithProjection

        self.model = _create_model(ClapAudioModelWithProjection, getattr(config, "audio_config", config), state)
        self.front_end = front_end = ClapFrontEnd(preprocessor)
        self.max_samples = front_end.sample_count

    def encode(self, inputs: Tensor) -> EncoderOutput:
        # The library marks a random clip of each batch as longer, which would make a score depend on its batch.
        is_longer = torch.zeros(len(inputs), 1, dtype=torch.bool, device=inputs.device)
        output = self.model(inputs, is_longer=is_longer, output_hidden_states=True)
        return EncoderOutput(output.audio_embeds, [state.flatten(2).mT for state in output.hidden_states])


class Wav2Vec2Encoder(TransformersEncoder):
    """wav2vec 2.0, and the models that share its interface, such as HuBERT and WavLM."""

    preprocessor_class_name = "Wav2Vec2FeatureExtractor"

    @staticmethod
    def select_tensors(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(checkpoint)

    def _build(self, config: Any, preprocessor: Any, state: Mapping[str, Tensor] | None) -> None:
        from transformers import MODEL_MAPPING

        # In training, both would draw from NumPy's generator in Python, which a CUDA graph does not replay.
        config.apply_spec_augment = False
        config.layerdrop = 0.0
        self.model = _create_model(MODEL_MAPPING[type(config)], config, state)
        self.front_end = WaveformFrontEnd(preprocessor)
        self.max_samples = math.inf

    def encode(self, inputs: Tensor) -> EncoderOutput:
        output = self.model(inputs, output_hidden_states=True)
        return EncoderOutput(output.last_hidden_state.mean(dim=1), list(output.hidden_states))


_FAMILIES: dict[str, type[TransformersEncoder]] = {
    "audio-spectrogram-transformer": AstEncoder,
    "clap": ClapEncoder,
    "clap_audio_model": ClapEncoder,
    "whisper": WhisperEncoder,
    **dict.fromkeys(_WAV2VEC2_MODEL_TYPES, Wav2Vec2Encoder),
}


def get_family(model_settings: Settings) -> type[TransformersEncoder]:
    """Return the class for a config.json, or raise ValueError if its model type is not supported."""
    model_type = model_settings.get("model_type")
    if model_type not in _FAMILIES:
        raise ValueError(
            f"The encoder has model_type={model_type!r}, which is not one of {', '.join(_FAMILIES)}. No remote code is "
            "run: export another model to an ONNX file that takes waveforms, and pass that."
        )
    return _FAMILIES[model_type]


def create_transformers_encoder(settings_json: str, state: Mapping[str, Tensor] | None) -> TransformersEncoder:
    """Build the encoder of `EncoderConfig.settings`, in eval mode on the CPU."""
    settings = json.loads(settings_json)
    return get_family(settings["model"])(settings, state)
