"""`Encoder`, the user's description of a model pretrained on audio, and the resolved form that a recipe stores."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Any

from . import limits
from ._messages import format_list
from ._storage import PathLike
from ._validation import check_seconds, check_type

_MIN_WINDOW_SECONDS = 0.1
_ENCODER_DESCRIPTION = "an Encoder, a hub name, a directory, or an .onnx or .tflite file"


class EncoderFormat(StrEnum):
    """The kind of an encoder's file. The value is its suffix. A `transformers` model is stored as safetensors."""

    TRANSFORMERS = "safetensors"
    ONNX = "onnx"
    TFLITE = "tflite"


@dataclass(frozen=True)
class Encoder:
    """A model pretrained on audio. Nothing is read or downloaded until a function uses it.

    Where no keyword is needed, the bare `source` works in place of an Encoder.

    Parameters
    ----------
    source : str or path
        A hub name or a directory for `transformers` (AST, CLAP, Whisper or the wav2vec 2.0 family), or an `.onnx` or
        `.tflite` file whose only input is float32 waveforms. No code from the source is run.
    sample_rate : int, optional
        The rate in Hz that a file expects. It is required, unless the file is Perch v2 or has a `sample_rate` entry
        in its ONNX metadata. A `transformers` model states its own.
    window_seconds : float, optional
        The duration of one input, for a model that accepts several. By default it is 10 s for AST and CLAP, and 5 s
        for the others.
    embedding_output : str or list of str, optional
        The name of a file's output or intermediate tensor. By default it is the output named `embedding`, or else
        the input of the last dense layer. A probe may use all tensors of a list, whose first is the embedding.
    score_output : str, optional
        The name of a file's tensor of class logits or probabilities. By default it is the output that has one value
        per item of `class_names`.
    class_names : list of str or path, optional
        The name of each class score, or a text file with one name per line. An AST classifier states its own.

    Examples
    --------
    >>> Encoder("openai/whisper-tiny").name
    'openai/whisper-tiny'
    >>> Encoder("models/birdnet.tflite", sample_rate=48_000, class_names="models/labels.txt").name
    'birdnet.tflite'
    """

    source: PathLike
    _: KW_ONLY
    sample_rate: int | None = None
    window_seconds: float | None = None
    embedding_output: str | Sequence[str] | None = None
    score_output: str | None = None
    class_names: Sequence[str] | PathLike | None = None

    def __post_init__(self) -> None:
        check_type("source", self.source, str | os.PathLike, "a hub name or a path")
        if self.sample_rate is not None and self.sample_rate not in limits.SAMPLE_RATES:
            raise ValueError(f"sample_rate={self.sample_rate!r} of the Encoder {self.name} must be a rate in Hz.")
        if self.window_seconds is not None:
            check_seconds("window_seconds", self.window_seconds, _MIN_WINDOW_SECONDS)
        check_type("embedding_output", self.embedding_output, str | list | tuple | None, "one or more tensor names")
        check_type("score_output", self.score_output, str | None, "a tensor name")
        if not isinstance(self.class_names, str | os.PathLike | None):
            if not hasattr(self.class_names, "__len__"):
                raise TypeError(f"class_names must be a list of names or a text file, not {self.class_names!r}.")
            object.__setattr__(self, "class_names", tuple(str(name) for name in self.class_names))

    @property
    def format(self) -> EncoderFormat:
        """The kind of model that `source` names."""
        suffix = Path(self.source).suffix.lower().removeprefix(".")
        if suffix in (EncoderFormat.ONNX, EncoderFormat.TFLITE):
            return EncoderFormat(suffix)
        return EncoderFormat.TRANSFORMERS

    @property
    def name(self) -> str:
        """The hub name, or the last component of the path."""
        path = Path(self.source).expanduser()
        if self.format is EncoderFormat.TRANSFORMERS and not path.is_dir():
            return str(self.source)
        return path.absolute().name

    def __repr__(self) -> str:
        values = {item.name: getattr(self, item.name) for item in fields(self)[1:]}
        keywords = [f"{name}={reprlib.repr(value)}" for name, value in values.items() if value is not None]
        return f"Encoder({', '.join([repr(str(self.source)), *keywords])})"


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """Everything but the weights that is needed to run an encoder. `digest` identifies the file of weights.

    One input has `input_samples` samples, or with `is_input_fixed=False` at most that many. `is_length_set` says
    that the file or the user requires that length, so that no shorter window is fitted. An input yields a vector of
    consecutive blocks of `block_sizes`, the first of which is the embedding, followed by `score_count` class logits.
    `settings` is the JSON of a `transformers` model's configuration and its preprocessor's.
    """

    name: str
    format: EncoderFormat
    digest: str
    sample_rate: int
    input_samples: int
    is_input_fixed: bool
    is_length_set: bool = True
    block_sizes: tuple[int, ...] = ()
    score_count: int = 0
    embedding_outputs: tuple[str, ...] = ()
    score_output: str | None = None
    has_probabilities: bool = False
    settings: str = ""

    @property
    def file_name(self) -> str:
        """The name of the weights in a model directory. Members that share an encoder therefore share its file."""
        return f"encoder-{self.digest}.{self.format}"

    @property
    def input_seconds(self) -> float:
        return self.input_samples / self.sample_rate

    def needs_pooling(self, window_seconds: float) -> bool:
        """Return whether a window spans several inputs, so that each block has a mean and a maximum over them."""
        return round(window_seconds * self.sample_rate) > self.input_samples

    def count_features(self, window_seconds: float) -> int:
        """Return the length of a window's vector: the blocks, their maxima if it needs pooling, and the logits."""
        pooling_count = 2 if self.needs_pooling(window_seconds) else 1
        return pooling_count * sum(self.block_sizes) + self.score_count


type EncoderSource = Encoder | PathLike | Mapping[str, Any]
type ClassMap = Mapping[str, str | Sequence[str]]


def parse_encoder(name: str, value: object) -> Encoder:
    """Convert the argument `name` to an Encoder. A dict holds its keywords, as the command line passes them."""
    if isinstance(value, Mapping):
        keywords = [item.name for item in fields(Encoder)]
        if "source" not in value or not value.keys() <= set(keywords):
            raise ValueError(f"{name}={reprlib.repr(value)} must have `source`, and only {format_list(keywords)}.")
        return Encoder(**value)
    check_type(name, value, Encoder | str | os.PathLike, _ENCODER_DESCRIPTION)
    return value if isinstance(value, Encoder) else Encoder(value)  # type: ignore[arg-type]


def parse_encoders(name: str, value: object) -> tuple[Encoder | EncoderConfig, ...]:
    """Convert the recipe keyword `name`, which is one encoder or a list of them. Resolved ones are unchanged."""
    items = value if isinstance(value, list | tuple) else [value]
    if not items:
        raise ValueError(f"{name}=[] must hold at least one encoder.")
    for item in items:
        if not isinstance(item, EncoderConfig | Encoder | Mapping | str | os.PathLike):
            raise ValueError(f"{name}={reprlib.repr(value)} must be {_ENCODER_DESCRIPTION}.")
    return tuple(item if isinstance(item, EncoderConfig) else parse_encoder(name, item) for item in items)


def parse_class_map(class_map: Any) -> dict[str, list[str]]:
    """Convert the recipe keyword `class_map`, a dict or a pandas Series, to JSON values."""
    if not hasattr(class_map, "items"):
        raise ValueError(f"class_map={class_map!r} must be a dict from your class names to the encoder's.")
    parsed = {}
    for class_name, value in class_map.items():
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"class_map[{class_name!r}]={value!r} must be a class name of the encoder, or a list.")
        parsed[str(class_name)] = list(names)
    return parsed
