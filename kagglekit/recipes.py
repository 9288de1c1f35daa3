"""`Recipe`: every setting of the features, the network and its training, each described once and validated."""

# ruff: noqa: RUF009 - `_define_keyword` returns a dataclass field, not a shared default value.

import inspect
import json
import math
import numbers
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypedDict, Unpack

import numpy as np

from . import limits
from ._messages import format_suggestion
from ._validation import check_choice
from .configs import FeatureConfig, NetworkConfig, NormalizationConfig, ScheduleConfig, SilenceConfig, WindowConfig
from .encoders import EncoderConfig, EncoderFormat, parse_class_map, parse_encoders

CUSTOM_PREFIX = "custom:"
WARM_START = f"{CUSTOM_PREFIX}Ensemble"
ENCODER_KEYWORDS = ("encoder", "embedding_teacher")
BASE_BACKBONE = "resnet18.a1_in1k"
# It needs so few operations per input value that it can take four times the base backbone's input.
HIGH_RESOLUTION_BACKBONE = "mobilenetv3_large_100.ra_in1k"
MIN_FFT_SIZE = 16
MAX_FFT_SIZE = 65_536

_FEATURES = "Features and windows"
_NETWORK = "Network"
_ENCODERS = "Pretrained encoders"
_SCHEDULE = "Schedule and loss"
_AUGMENTATION = "Augmentation"
_SEMI_SUPERVISED = "Noisy and unlabelled audio"
_VALIDATION = "Validation"

_DEFAULT_SPEC_AUGMENT = 0.15
_BASE_FREQUENCY_STRETCH = 0.1
# On a wide-band mel axis, the base value would move 10 kHz by a third, and pitch separates many classes.
_HIGH_RESOLUTION_FREQUENCY_STRETCH = 0.02
# With these backbone_args, timm would read files or the network while a model directory loads.
_FORBIDDEN_BACKBONE_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir")
# Tolerance for an FFT bin that lies exactly on the edge of a mel filter, where its weight is zero.
_MEL_EDGE_TOLERANCE = 1e-9
_HANN_MEAN_SQUARE = 0.375
# These keywords work on levels in dB, so a recipe without log-mel features must leave them off.
_MEL_ONLY_KEYWORDS = (
    "event_share",
    "mix",
    "time_stretch",
    "frequency_stretch",
    "equalizer",
    "gain",
    "spec_augment",
    "silence_share",
    "waveform_augment",
    "quiet_share",
    "pseudo_mix",
)
# A probe is solved in closed form from cached vectors, so these keywords would have no effect on it.
_ITERATIVE_ONLY_KEYWORDS = (
    "epochs",
    "lr",
    "crop_seconds",
    "mixup",
    "augment",
    "laplacian",
    "l2",
    "keep_best",
    "average_weights",
    "frame_max_weight",
    "embedding_teacher",
)
_ENCODER_MODES_BY_KEYWORD = {"encoder": ("probe", "finetune"), "class_map": ("probe",), "frozen_layers": ("finetune",)}
_DOCSTRING_WIDTH = 110


@dataclass(frozen=True)
class NumberRange:
    """The inclusive range of a numeric keyword."""

    minimum: float
    maximum: float = math.inf
    is_integer: bool = False

    def __contains__(self, value: Any) -> bool:
        # False is accepted as 0, so that `mixup=False` disables mixup. True has no such meaning.
        if value is True or not isinstance(value, numbers.Real) or not math.isfinite(value):
            return False
        if self.is_integer and not float(value).is_integer():
            return False
        return self.minimum <= float(value) <= self.maximum

    def __str__(self) -> str:
        kind = "an integer" if self.is_integer else "a number"
        if self.maximum == math.inf:
            return f"{kind} of at least {self.minimum}"
        return f"{kind} from {self.minimum} to {self.maximum}"


@dataclass(frozen=True, kw_only=True)
class KeywordDescription:
    """The documentation of one `Recipe` keyword.

    `default` is text: a value, or "fitted" for a keyword whose `description` ends with how it is fitted. `choices` is
    empty unless the keyword takes one of several names, and `number_range` is None unless it takes a number.
    """

    name: str
    group: str
    description: str
    default: str
    choices: tuple[str, ...]
    number_range: NumberRange | None


class RecipeKeywords(TypedDict, total=False):
    """The keywords of `Recipe`, for functions that take `**overrides: Unpack[RecipeKeywords]`."""

    sample_rate: int | None
    n_fft: int | None
    win_length: int | None
    hop_length: int | None
    n_mels: int | None
    fmin: float
    fmax: float | None
    mel_scale: str
    channels: str
    window_seconds: float | None
    crop_seconds: float | None
    top_db: float
    normalize: str
    silence_db: float | None
    aggregate: str
    tta: int
    backbone: str | None
    backbone_args: Mapping[str, Any]
    backbone_version: int
    pretrained: Any
    drop_stages: int | None
    head: str
    dropout: float
    encoder_mode: str
    encoder: Any
    class_map: Mapping[str, Any] | None
    encoder_lr_share: float
    frozen_layers: int
    embedding_teacher: Any
    embedding_weight: float
    epochs: int | None
    batch_size: int | None
    optimizer: str
    lr: float | None
    lr_decay: float | None
    lr_decay_epochs: float | None
    weight_decay: float
    average_weights: bool
    precision: str
    compile: bool
    loss: str | Callable[..., Any] | None
    frame_weight: float
    frame_max_weight: float
    laplacian: float
    l2: float
    balanced: bool
    event_share: float
    mixup: float
    mix: float
    time_stretch: float
    frequency_stretch: float | None
    equalizer: float
    gain: float
    spec_augment: float
    background_share: float
    silence_share: float
    augment: Any
    waveform_augment: Any
    noisy_labels: str
    semi: str
    rounds: int
    sharpen: float
    pseudo_mix: float
    max_label_sum: float | None
    balance_sites: bool
    quiet_share: float
    verify_quiet: bool
    teacher_share: float
    ict_weight: float
    folds: int
    metric: str | Callable[..., float]
    keep_best: int
    seed: int


def _define_keyword(
    default: object,
    group: str,
    description: str,
    *,
    choices: tuple[str, ...] = (),
    number_range: NumberRange | None = None,
    fitting: str = "",
    default_text: str = "",
    allows_none: bool = False,
    is_hashed: bool = True,
) -> Any:
    """Return a dataclass field whose metadata documents and constrains one keyword.

    `fitting` says how a default of None is fitted. `default_text` is shown in place of the default value.
    """
    metadata = {
        "group": group,
        "description": description,
        "choices": choices,
        "number_range": number_range,
        "fitting": fitting,
        "default_text": "fitted" if fitting else default_text or str(default),
        "allows_none": allows_none or default is None,
    }
    if isinstance(default, dict):
        return field(default_factory=default.copy, hash=is_hashed, metadata=metadata)
    return field(default=default, hash=is_hashed, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Immutable settings for `train`, validated on construction. `Recipe()` is the default recipe.

    A keyword whose default is "fitted" is None until training derives it from the backbone, or from the clips'
    sample rates, durations and count, and the median duration of their events. `get_recipe` returns the named recipes.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> recipe = Recipe(n_mels=128, head="attention")
    >>> recipe.replace(epochs=30).epochs
    30
    """

    sample_rate: int | None = _define_keyword(
        None,
        _FEATURES,
        "Sample rate in Hz to which all audio is resampled.",
        number_range=NumberRange(limits.SAMPLE_RATES[0], limits.SAMPLE_RATES[-1], is_integer=True),
        fitting="It is fitted to a rate that keeps the content of 98% of the clips, at most 48 kHz.",
    )
    n_fft: int | None = _define_keyword(
        None,
        _FEATURES,
        "FFT size in samples.",
        number_range=NumberRange(MIN_FFT_SIZE, MAX_FFT_SIZE, is_integer=True),
        fitting="It is fitted to a power of two near four hops or 50 ms, whichever is shorter.",
    )
    win_length: int | None = _define_keyword(
        None,
        _FEATURES,
        "Length of the STFT window in samples, at most `n_fft`.",
        number_range=NumberRange(16, is_integer=True),
        default_text="n_fft",
    )
    hop_length: int | None = _define_keyword(
        None,
        _FEATURES,
        "Number of samples between consecutive frames.",
        number_range=NumberRange(1, is_integer=True),
        fitting="It is fitted so that a window of up to 5 s has about 128 frames. MobileNetV3-large gets "
        "up to 256, with a hop of at least 5 ms.",
    )
    n_mels: int | None = _define_keyword(
        None,
        _FEATURES,
        "Number of mel filters.",
        number_range=NumberRange(1, 2048, is_integer=True),
        fitting="It is fitted to 64, or to 128 for MobileNetV3-large at 16 kHz or more, and to fewer if "
        "a filter would be empty.",
    )
    fmin: float = _define_keyword(
        0.0, _FEATURES, "Lowest frequency of the mel filters in Hz.", number_range=NumberRange(0)
    )
    fmax: float | None = _define_keyword(
        None,
        _FEATURES,
        "Highest frequency of the mel filters in Hz.",
        number_range=NumberRange(1),
        default_text="sample_rate / 2",
    )
    mel_scale: str = _define_keyword("slaney", _FEATURES, "Formula of the mel scale.", choices=("slaney", "htk"))
    channels: str = _define_keyword(
        "mel",
        _FEATURES,
        "Input channels of the network. `mel` is one log-mel spectrogram, `copies` repeats it three times, "
        "and `hpss` gives the three channels of Gousseau's SONYC system.",
        choices=("mel", "copies", "hpss"),
    )
    window_seconds: float | None = _define_keyword(
        None,
        _FEATURES,
        "Duration in seconds of the window that the network scores.",
        number_range=NumberRange(0.01, 3600),
        fitting="It is fitted to the 90th percentile of the clip durations, rounded up to 0.25, 0.5, 0.75, 1, "
        "1.5, 2, 3, 4 or 5 s. Events limit it to 12 times their median duration, rounded up, but not under 1 s.",
    )
    crop_seconds: float | None = _define_keyword(
        None,
        _FEATURES,
        "Duration in seconds of a training window, at most `window_seconds`.",
        number_range=NumberRange(0.01, 3600),
        default_text="window_seconds",
    )
    top_db: float = _define_keyword(
        80.0, _FEATURES, "Dynamic range in dB that is kept below a window's peak.", number_range=NumberRange(1)
    )
    normalize: str = _define_keyword(
        "peak",
        _FEATURES,
        "Normalization of each window. `peak` is relative to the window's peak, `window` uses its mean and "
        "standard deviation, `fixed` keeps the absolute level, and `none` leaves the values in dB.",
        choices=("peak", "window", "fixed", "none"),
    )
    silence_db: float | None = _define_keyword(
        -66.0,
        _FEATURES,
        "Level in dBFS under which a window's loudest frame counts as silence. The `peak` and `window` "
        "normalizations do not amplify such a window to full range. `None` amplifies every window, and disables "
        "`silence_share`.",
        number_range=NumberRange(-120, 0),
        allows_none=True,
    )
    aggregate: str = _define_keyword(
        "adaptive",
        _FEATURES,
        "How the scores of a clip's windows are combined. `adaptive` takes the maximum if a few windows differ "
        "from the rest, as for a short event, and is close to the mean otherwise, as for a steady sound.",
        choices=("adaptive", "mean", "max"),
    )
    tta: int = _define_keyword(
        1,
        _FEATURES,
        "Test-time augmentation: the number of shifted windows that are scored per window.",
        number_range=NumberRange(1, 64, is_integer=True),
    )
    backbone: str | None = _define_keyword(
        None,
        _NETWORK,
        "Name of any timm model. The prefixes `hf-hub:` and `local-dir:` also work.",
        fitting=f"It is fitted to `{HIGH_RESOLUTION_BACKBONE}` for at least 500 clips at 16 kHz or more with a window "
        "of at least 3 s, if `pretrained` is True and none of `backbone_args`, `drop_stages`, `n_mels` and "
        f"`hop_length` is set. In every other case it is `{BASE_BACKBONE}`.",
    )
    backbone_args: Mapping[str, Any] = _define_keyword(
        {},
        _NETWORK,
        "Keyword arguments for the backbone's constructor. They must be serializable as JSON.",
        is_hashed=False,
    )
    backbone_version: int = _define_keyword(
        2,
        _NETWORK,
        "Version of the rules by which a timm backbone is built. 1 builds it as models of format 1 store it.",
        number_range=NumberRange(1, 2, is_integer=True),
    )
    pretrained: Any = _define_keyword(
        True,
        _NETWORK,
        "Initial weights: `True` for the backbone's pretrained weights, `False` for random weights, a weights "
        "file, or a trained model to continue from.",
        is_hashed=False,
    )
    drop_stages: int | None = _define_keyword(
        None,
        _NETWORK,
        "Number of final stages that are removed from the backbone.",
        number_range=NumberRange(0, 4, is_integer=True),
        fitting="It is fitted to 1 for ResNet-18 and to 0 for other backbones.",
    )
    head: str = _define_keyword(
        "meanmax",
        _NETWORK,
        "Classifier head. `meanmax` adds the mean and the maximum over time, `concat` concatenates them, "
        "`attention` weights the frames, `linear` is timm's classifier, and `dense` is Gousseau's fully "
        "connected head.",
        choices=("linear", "meanmax", "concat", "attention", "dense"),
    )
    dropout: float = _define_keyword(
        0.2, _NETWORK, "Dropout probability in the head.", number_range=NumberRange(0, 0.99)
    )
    encoder_mode: str = _define_keyword(
        "none",
        _ENCODERS,
        "Use of `encoder`, which the recipe of the same name sets. `probe` trains a head on the frozen encoder, "
        "and `finetune` trains all of it.",
        choices=("none", "probe", "finetune"),
    )
    encoder: Any = _define_keyword(
        None,
        _ENCODERS,
        "A model pretrained on audio: an `Encoder`, a hub name, a directory, or an .onnx or .tflite file. A probe "
        "also takes a list. It replaces the log-mel features and the backbone.",
        is_hashed=False,
    )
    class_map: Mapping[str, Any] | None = _define_keyword(
        None,
        _ENCODERS,
        "The encoder's name for each class that it calls differently, or a list of such names. A probe combines the "
        "encoder's own score of a class with what it learns.",
        is_hashed=False,
    )
    encoder_lr_share: float = _define_keyword(
        0.05,
        _ENCODERS,
        "Learning rate of a fine-tuned encoder, as a fraction of `lr`, which is that of its classifier.",
        number_range=NumberRange(0, 1),
    )
    frozen_layers: int = _define_keyword(
        0,
        _ENCODERS,
        "Number of a fine-tuned encoder's first layers that keep their weights, together with the input layers.",
        number_range=NumberRange(0, is_integer=True),
    )
    embedding_teacher: Any = _define_keyword(
        None,
        _ENCODERS,
        "An encoder, or a list of them, whose embeddings the network also learns to reproduce, on labelled, `noisy` "
        "and `unlabelled` audio. The trained model does not need it.",
        is_hashed=False,
    )
    embedding_weight: float = _define_keyword(
        1.0,
        _ENCODERS,
        "Weight of the cosine loss on the embeddings of `embedding_teacher`.",
        number_range=NumberRange(0),
    )
    epochs: int | None = _define_keyword(
        None,
        _SCHEDULE,
        "Number of epochs. An epoch samples one window per labelled clip. A recording that is annotated with events "
        "counts as one clip per 10 s.",
        number_range=NumberRange(1, is_integer=True),
        fitting="It is fitted to 60 for 120 to 900 clips, up to 150 for fewer clips, and down to 20 for more. "
        "Clips of several windows get up to twice as many.",
    )
    batch_size: int | None = _define_keyword(
        None,
        _SCHEDULE,
        "Number of windows in a training batch.",
        number_range=NumberRange(1, is_integer=True),
        fitting="It is fitted to 16, or to 32 from 4,000 clips.",
    )
    optimizer: str = _define_keyword("adamw", _SCHEDULE, "Optimization algorithm.", choices=("adamw", "adam"))
    lr: float | None = _define_keyword(
        None,
        _SCHEDULE,
        "Peak learning rate.",
        number_range=NumberRange(0),
        fitting="It is fitted to 0.006 for ResNet-18 and for random weights. Other pretrained backbones "
        "get 0.002, or 0.0003 if they have no batch normalization.",
    )
    lr_decay: float | None = _define_keyword(
        None,
        _SCHEDULE,
        "Factor that multiplies the learning rate every `lr_decay_epochs` epochs. 1.0 keeps the rate "
        "constant, and `None` selects a one-cycle schedule.",
        number_range=NumberRange(1e-9, 1),
    )
    lr_decay_epochs: float | None = _define_keyword(
        2.0,
        _SCHEDULE,
        "Number of epochs between learning-rate decays. `None` spreads 30 decays over the run.",
        number_range=NumberRange(1e-3),
        allows_none=True,
    )
    weight_decay: float = _define_keyword(
        0.01, _SCHEDULE, "Weight decay of the optimizer.", number_range=NumberRange(0)
    )
    average_weights: bool = _define_keyword(
        False,
        _SCHEDULE,
        "Whether the result is a moving average of the weights, with a time constant of a twelfth of the run and at "
        "most 1,000 steps.",
    )
    precision: str = _define_keyword(
        "auto",
        _SCHEDULE,
        "Floating-point precision of training. `auto` selects bf16 where the hardware is faster in it (recent "
        "GPUs and AMD CPUs, and Intel CPUs with AMX), fp16 on older GPUs, and fp32 otherwise.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    compile: bool = _define_keyword(
        False, _SCHEDULE, "Whether to use `torch.compile`, which repays its start-up time only on long runs."
    )
    loss: str | Callable[..., Any] | None = _define_keyword(
        None,
        _SCHEDULE,
        "Loss function, by name. Your own function is also accepted.",
        choices=("bce", "focal", "asymmetric", "ranking", "softmax_bce"),
        fitting=f"It is fitted to `softmax_bce` for `{HIGH_RESOLUTION_BACKBONE}`, and to `bce` otherwise.",
    )
    frame_weight: float = _define_keyword(
        1.0,
        _SCHEDULE,
        "Weight of the loss on frames, which applies if the data has events and the head has frame outputs.",
        number_range=NumberRange(0),
    )
    frame_max_weight: float = _define_keyword(
        0.0,
        _SCHEDULE,
        "Weight of a second loss on each class's highest frame logit. It needs only clip labels, and applies if the "
        "head has frame outputs.",
        number_range=NumberRange(0),
    )
    laplacian: float = _define_keyword(
        0.0, _SCHEDULE, "Weight of the loss term on the class co-occurrence graph.", number_range=NumberRange(0)
    )
    l2: float = _define_keyword(
        0.0, _SCHEDULE, "Weight of the L2 penalty on the dense layers.", number_range=NumberRange(0)
    )
    balanced: bool = _define_keyword(
        False, _SCHEDULE, "Whether to sample each clip according to the rarity of its rarest class."
    )
    event_share: float = _define_keyword(
        0.9,
        _SCHEDULE,
        "Fraction of a long clip's training windows that are centred near a sound that exceeds the clip's "
        "background. The others are sampled uniformly. It does not apply to a clip with annotated events.",
        number_range=NumberRange(0, 1),
    )
    mixup: float = _define_keyword(
        0.0,
        _AUGMENTATION,
        "Parameter of the Beta distribution of linear mixup. 0 disables mixup.",
        number_range=NumberRange(0),
    )
    mix: float = _define_keyword(
        0.5,
        _AUGMENTATION,
        "Fraction of windows to which another window is added in power, within 10 dB. The result has the "
        "labels of both.",
        number_range=NumberRange(0, 1),
    )
    time_stretch: float = _define_keyword(
        0.2,
        _AUGMENTATION,
        "Largest absolute logarithm of the random stretch factor along time.",
        number_range=NumberRange(0, 1),
    )
    frequency_stretch: float | None = _define_keyword(
        None,
        _AUGMENTATION,
        "Largest absolute logarithm of the random stretch factor along frequency.",
        number_range=NumberRange(0, 1),
        fitting=f"It is fitted to {_HIGH_RESOLUTION_FREQUENCY_STRETCH} for MobileNetV3-large, and to "
        f"{_BASE_FREQUENCY_STRETCH} otherwise.",
    )
    equalizer: float = _define_keyword(
        6.0, _AUGMENTATION, "Standard deviation in dB of a random equalizer curve.", number_range=NumberRange(0)
    )
    gain: float = _define_keyword(0.0, _AUGMENTATION, "Largest random gain in dB.", number_range=NumberRange(0))
    spec_augment: float = _define_keyword(
        _DEFAULT_SPEC_AUGMENT,
        _AUGMENTATION,
        "Largest fraction of each axis that SpecAugment masks.",
        number_range=NumberRange(0, 1),
    )
    background_share: float = _define_keyword(
        0.5,
        _AUGMENTATION,
        "Fraction of windows into which audio from `background` is mixed.",
        number_range=NumberRange(0, 1),
    )
    silence_share: float = _define_keyword(
        0.04,
        _AUGMENTATION,
        "Fraction of windows that are replaced by digital silence or by noise under `silence_db`. They are "
        "negative examples of every class, except those whose own clips are that faint.",
        number_range=NumberRange(0, 1),
    )
    augment: Any = _define_keyword(
        None,
        _AUGMENTATION,
        "Your own function of a batch's `(features, targets, mask)`, which returns those three. It is applied "
        "after the other augmentations.",
    )
    waveform_augment: Any = _define_keyword(
        False,
        _AUGMENTATION,
        "Augmentation of waveforms: `True` for noise, a filter, pitch shift and gain, or your own "
        "audiomentations `Compose`. Every training window is then decoded again. `True` needs the `augment` "
        "extra.",
    )
    noisy_labels: str = _define_keyword(
        "relabel",
        _SEMI_SUPERVISED,
        "Targets of the `noisy` clips. `relabel` lets a teacher model label them, and `given` uses the labels "
        "in their table.",
        choices=("relabel", "given"),
    )
    semi: str = _define_keyword(
        "pseudo",
        _SEMI_SUPERVISED,
        "Use of the `unlabelled` audio. `pseudo` trains on pseudo-labels, `ict` is interpolation consistency "
        "training, and `none` ignores the audio.",
        choices=("pseudo", "ict", "none"),
    )
    rounds: int = _define_keyword(
        3,
        _SEMI_SUPERVISED,
        "Number of training rounds on pseudo-labels.",
        number_range=NumberRange(1, 100, is_integer=True),
    )
    sharpen: float = _define_keyword(
        2.0,
        _SEMI_SUPERVISED,
        "Factor that multiplies the teacher's logits before they become pseudo-labels.",
        number_range=NumberRange(0.1, 100),
    )
    pseudo_mix: float = _define_keyword(
        0.0,
        _SEMI_SUPERVISED,
        "Fraction of a round's labelled windows into which a pseudo-labelled window is mixed, with the labels of "
        "both. Pseudo-labelled windows are then never trained on alone. With 0 they are three quarters of a batch.",
        number_range=NumberRange(0, 1),
    )
    max_label_sum: float | None = _define_keyword(
        None,
        _SEMI_SUPERVISED,
        "Largest sum of a window's pseudo-labels. A larger sum is scaled down to it.",
        number_range=NumberRange(0.1),
    )
    balance_sites: bool = _define_keyword(
        False, _SEMI_SUPERVISED, "Whether each recording site of the `unlabelled` audio is sampled equally often."
    )
    quiet_share: float = _define_keyword(
        0.1,
        _SEMI_SUPERVISED,
        "Number of quiet windows that are sampled as negative examples per labelled window. 0 disables them.",
        number_range=NumberRange(0, 1),
    )
    verify_quiet: bool = _define_keyword(
        True,
        _SEMI_SUPERVISED,
        "Whether a quiet window is a negative example only of the classes that a network trained without quiet "
        "windows does not detect in it. Otherwise it is one of every class, from the first round.",
    )
    teacher_share: float = _define_keyword(
        0.0,
        _SEMI_SUPERVISED,
        "Weight of the scores of `teacher` in the targets of the labelled clips.",
        number_range=NumberRange(0, 1),
    )
    ict_weight: float = _define_keyword(
        3.0, _SEMI_SUPERVISED, "Weight of the consistency loss when `semi` is `ict`.", number_range=NumberRange(0)
    )
    folds: int = _define_keyword(
        5,
        _VALIDATION,
        "Number of cross-validation folds. One network is trained per fold.",
        number_range=NumberRange(1, is_integer=True),
    )
    metric: str | Callable[..., float] = _define_keyword(
        "lwlrap",
        _VALIDATION,
        "Validation metric, or your own function of the arrays `(truth, scores)` for which higher is better.",
        choices=("lwlrap", "lrap", "auprc", "macro_auc", "padded_cmap", "accuracy", "f1", "map_at_k"),
    )
    keep_best: int = _define_keyword(
        0,
        _VALIDATION,
        "Number of best epochs to keep, of which one is selected per class. 0 keeps the last epoch.",
        number_range=NumberRange(0, 100, is_integer=True),
    )
    seed: int = _define_keyword(
        0,
        _VALIDATION,
        "Seed of the fold assignment, the initial weights and the augmentations.",
        number_range=NumberRange(0, 2**32 - 1, is_integer=True),
    )

    def __post_init__(self) -> None:
        self._expand_shorthands()
        for keyword in fields(self):
            self._set_field(keyword.name, _validate_value(keyword, getattr(self, keyword.name)))
        self._set_field("backbone_args", _validate_backbone_args(self.backbone_args))
        for name in ENCODER_KEYWORDS:
            if getattr(self, name) is not None:
                self._set_field(name, parse_encoders(name, getattr(self, name)))
        if self.class_map is not None:
            self._set_field("class_map", parse_class_map(self.class_map))
        self._check_types()
        self._check_encoder_keywords()
        self._check_frequencies()
        self._check_lengths()

    def _set_field(self, name: str, value: object) -> None:
        """Assign a field of this frozen dataclass during construction."""
        object.__setattr__(self, name, value)

    def _expand_shorthands(self) -> None:
        """Replace the True, False and None that some keywords accept by the values that they stand for."""
        if self.normalize is None or isinstance(self.normalize, bool):
            self._set_field("normalize", "window" if self.normalize else "none")
        if self.semi is None:
            self._set_field("semi", "none")
        if self.spec_augment is True:
            self._set_field("spec_augment", _DEFAULT_SPEC_AUGMENT)

    def _check_types(self) -> None:
        if not isinstance(self.backbone, str | None):
            raise ValueError(f"backbone={self.backbone!r} must be a timm name. Pass your own module as network=.")
        is_number = isinstance(self.pretrained, numbers.Number) and not isinstance(self.pretrained, bool)
        if self.pretrained is None or is_number:
            raise ValueError(f"pretrained={self.pretrained!r} must be True, False, a weights file or a trained model.")
        if self.augment is not None and not is_custom(self.augment):
            raise ValueError(
                f"augment={self.augment!r} must be a function of (features, targets, mask) that returns those three."
            )
        if not isinstance(self.waveform_augment, bool) and not is_custom(self.waveform_augment):
            raise ValueError(
                f"waveform_augment={self.waveform_augment!r} must be True, False or an audiomentations Compose."
            )

    def _check_encoder_keywords(self) -> None:
        for name, modes in _ENCODER_MODES_BY_KEYWORD.items():
            if getattr(self, name) and self.encoder_mode not in modes:
                raise ValueError(
                    f"{name}= needs the recipe {' or '.join(map(repr, modes))}, as in train(data, {modes[0]!r}, "
                    "encoder=...)."
                )
        if self.has_mel_features:
            return
        formats = [item.format for item in self.encoder or ()]
        if self.encoder_mode == "finetune" and formats not in ([], [EncoderFormat.TRANSFORMERS]):
            raise ValueError("finetune takes one transformers model as encoder=. For files or a list, train a probe.")
        unused_names = [*_MEL_ONLY_KEYWORDS, "n_fft", "hop_length", "n_mels", "fmin", "fmax"]
        required_values: dict[str, object] = {"channels": "mel", "pretrained": True}
        if self.encoder_mode == "probe":
            unused_names += _ITERATIVE_ONLY_KEYWORDS
            if self.loss is not None:
                required_values["loss"] = "bce"
            if self.semi == "ict":
                raise ValueError("semi='ict' does not apply to a probe. Pass semi='pseudo'.")
        invalid_names = [name for name in unused_names if getattr(self, name)]
        invalid_names += [name for name, value in required_values.items() if getattr(self, name) != value]
        if invalid_names:
            raise ValueError(
                f"{invalid_names[0]}={getattr(self, invalid_names[0])!r} does not apply to "
                f"encoder_mode={self.encoder_mode!r}. Start from the recipe {self.encoder_mode!r}, and omit it."
            )

    def _check_frequencies(self) -> None:
        nyquist = self.sample_rate / 2 if self.sample_rate else math.inf
        max_frequency = self.fmax or nyquist
        if max_frequency > nyquist:
            raise ValueError(
                f"fmax={self.fmax:g} is above the Nyquist frequency of {nyquist:g} Hz. Lower it or raise sample_rate."
            )
        if self.fmin >= max_frequency:
            raise ValueError(f"fmin={self.fmin:g} must lie below the highest frequency, {max_frequency:g} Hz.")
        if self.sample_rate and self.n_fft and self.n_mels:
            empty_count = self.count_empty_mel_filters(self.n_fft, self.n_mels)
            if empty_count:
                raise ValueError(
                    f"n_mels={self.n_mels} with n_fft={self.n_fft} at sample_rate={self.sample_rate} leaves "
                    f"{empty_count} mel filters empty. Lower n_mels or raise n_fft."
                )

    def _check_lengths(self) -> None:
        if self.n_fft and self.win_length and self.win_length > self.n_fft:
            raise ValueError(f"win_length={self.win_length} exceeds n_fft={self.n_fft}. Lower it or raise n_fft.")
        if self.crop_seconds and self.window_seconds and self.crop_seconds > self.window_seconds:
            raise ValueError(
                f"crop_seconds={self.crop_seconds} exceeds window_seconds={self.window_seconds}. "
                "Lower it or raise window_seconds."
            )
        if self.sample_rate and self.hop_length and self.window_seconds and self.frames > limits.WINDOW_FRAMES:
            raise ValueError(
                f"window_seconds={self.window_seconds:g} with hop_length={self.hop_length} is {self.frames:,} frames, "
                f"past the limit of {limits.WINDOW_FRAMES:,}. Lower window_seconds or raise hop_length."
            )

    def count_empty_mel_filters(self, n_fft: int, n_mels: int) -> int:
        """Count the mel filters that contain no FFT bin, at this recipe's sample rate and frequency range.

        Parameters
        ----------
        n_fft : int
            FFT size in samples.
        n_mels : int
            Number of mel filters.

        Returns
        -------
        int
            Number of filters whose weights would all be zero.

        Examples
        --------
        >>> Recipe(sample_rate=16_000).count_empty_mel_filters(n_fft=256, n_mels=128)
        13
        """
        # librosa could tell, but then loading any model would pay for importing it.
        sample_rate = _require("sample_rate", self.sample_rate)
        frequency_range = np.array([self.fmin, self.fmax or sample_rate / 2])
        min_mel, max_mel = _convert_hertz_to_mel(frequency_range, self.mel_scale)
        filter_edges = np.linspace(min_mel, max_mel, n_mels + 2)
        bin_mels = _convert_hertz_to_mel(np.fft.rfftfreq(n_fft, 1 / sample_rate), self.mel_scale)
        first_bins = np.searchsorted(bin_mels, filter_edges[:-2] + _MEL_EDGE_TOLERANCE)
        end_bins = np.searchsorted(bin_mels, filter_edges[2:] - _MEL_EDGE_TOLERANCE)
        return int(np.count_nonzero(end_bins <= first_bins))

    def compute_mel_edges(self) -> np.ndarray:
        """Return the frequencies that delimit the mel filters. Filter `k` spans edges `k` to `k + 2`.

        Returns
        -------
        numpy.ndarray
            `n_mels + 2` frequencies in Hz.

        Examples
        --------
        >>> Recipe(sample_rate=16_000, fmax=900, n_mels=2).compute_mel_edges().round().tolist()
        [0.0, 300.0, 600.0, 900.0]
        """
        frequency_range = np.array([self.fmin, self.fmax or _require("sample_rate", self.sample_rate) / 2])
        min_mel, max_mel = _convert_hertz_to_mel(frequency_range, self.mel_scale)
        edge_mels = np.linspace(min_mel, max_mel, _require("n_mels", self.n_mels) + 2)
        return _convert_mel_to_hertz(edge_mels, self.mel_scale)

    def frames_in(self, seconds: float) -> int:
        """Return the number of feature frames in a duration of audio.

        Parameters
        ----------
        seconds : float
            Duration of the audio.

        Returns
        -------
        int
            Number of frames.

        Examples
        --------
        >>> Recipe(sample_rate=16_000, hop_length=160).frames_in(2.0)
        201
        """
        if self.encoder_mode == "probe":  # A frame is a window.
            return max(1, math.ceil(seconds / self.frame_seconds))
        sample_count = round(seconds * _require("sample_rate", self.sample_rate))
        if self.encoder_mode == "finetune":  # A frame is a sample.
            return sample_count
        return int(1 + sample_count // _require("hop_length", self.hop_length))

    @property
    def has_mel_features(self) -> bool:
        """Whether the network takes kagglekit's log-mel features, and not those of an encoder."""
        return self.encoder_mode == "none"

    @property
    def encoder_configs(self) -> tuple[EncoderConfig, ...]:
        """The items of `encoder` that training has resolved."""
        return tuple(item for item in self.encoder or () if isinstance(item, EncoderConfig))

    @property
    def frozen_encoders(self) -> tuple[EncoderConfig, ...]:
        """The encoders that compute the features, and whose files a model directory holds."""
        return self.encoder_configs if self.encoder_mode == "probe" else ()

    @property
    def backbone_name(self) -> str:
        """The backbone's name, which is that of the base backbone until training has fitted it."""
        return BASE_BACKBONE if self.backbone is None else self.backbone

    @property
    def fitted_frequency_stretch(self) -> float:
        """`frequency_stretch`, or the value for the backbone if it is unset."""
        if self.frequency_stretch is not None:
            return self.frequency_stretch
        if not self.has_mel_features:
            return 0.0
        is_high_resolution = self.backbone == HIGH_RESOLUTION_BACKBONE
        return _HIGH_RESOLUTION_FREQUENCY_STRETCH if is_high_resolution else _BASE_FREQUENCY_STRETCH

    @property
    def network_name(self) -> str:
        """The name of the backbone, or those of the encoders."""
        if self.has_mel_features:
            return self.backbone_name
        return f"{self.encoder_mode} of {' + '.join(item.name for item in self.encoder or ())}"

    @property
    def frame_seconds(self) -> float:
        """Time between consecutive feature frames."""
        if self.encoder_mode == "probe":
            return _require("window_seconds", self.window_seconds)
        hop_length = _require("hop_length", self.hop_length) if self.has_mel_features else 1
        return hop_length / _require("sample_rate", self.sample_rate)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """Shape of a scoring window: (channels, bins, frames)."""
        if self.has_mel_features:
            return self.in_channels, self.feature_config.n_mels, self.frames
        configs = _require("encoder", self.encoder_configs or None)
        if self.encoder_mode == "finetune":
            return 1, 1, self.frames
        return 1, sum(config.count_features(self.frame_seconds) for config in configs), self.frames

    @property
    def frames(self) -> int:
        """Number of frames in a scoring window."""
        return self.frames_in(_require("window_seconds", self.window_seconds))

    @property
    def crop_frames(self) -> int:
        """Number of frames in a training window."""
        return self.frames_in(self.crop_seconds) if self.crop_seconds else self.frames

    @property
    def in_channels(self) -> int:
        """Number of channels that the network receives."""
        return 1 if self.channels == "mel" else 3

    @cached_property
    def feature_config(self) -> FeatureConfig:
        """The front end's settings. Raises ValueError if one of them is still to be fitted."""
        return FeatureConfig(
            sample_rate=_require("sample_rate", self.sample_rate),
            n_fft=_require("n_fft", self.n_fft),
            hop_length=_require("hop_length", self.hop_length),
            n_mels=_require("n_mels", self.n_mels),
            win_length=self.win_length,
            fmin=self.fmin,
            fmax=self.fmax,
            mel_scale=self.mel_scale,
            hpss_top_db=self.top_db if self.channels == "hpss" else None,
        )

    @cached_property
    def normalization_config(self) -> NormalizationConfig:
        """The settings of `windows.normalize`."""
        if not self.has_mel_features:
            return NormalizationConfig(method="none", top_db=math.inf, in_channels=1, delta_channel_count=0)
        return NormalizationConfig(
            method=self.normalize,
            top_db=self.top_db,
            in_channels=self.in_channels,
            delta_channel_count=1 if self.channels == "hpss" else 0,
            silence=self._create_silence_config(),
        )

    def _create_silence_config(self) -> SilenceConfig | None:
        """Return None if `silence_db` is, or if a setting that the level depends on is still to be fitted."""
        if self.silence_db is None or not (self.sample_rate and self.n_fft and self.n_mels):
            return None
        edges = self.compute_mel_edges()
        # A mel filter has unit area, so its output is a density: multiply by its width, and undo the FFT's gain.
        widths = (edges[2:] - edges[:-2]) / 2
        fft_gain = _HANN_MEAN_SQUARE * (self.win_length or self.n_fft) * self.n_fft / 2
        return SilenceConfig(
            threshold_db=self.silence_db, band_offsets_db=tuple((10 * np.log10(widths / fft_gain)).tolist())
        )

    @cached_property
    def window_config(self) -> WindowConfig:
        """The window's settings. Raises ValueError if one of them is still to be fitted."""
        return WindowConfig(
            seconds=_require("window_seconds", self.window_seconds),
            frames=self.frames,
            crop_frames=self.crop_frames,
            tta=self.tta,
            aggregate=self.aggregate,
            normalization=self.normalization_config,
        )

    @cached_property
    def network_config(self) -> NetworkConfig:
        """The network's settings. Raises ValueError unless `models.resolve_network_settings` has run."""
        input_size = None
        if self.n_mels and self.sample_rate and self.hop_length and self.window_seconds:
            input_size = (self.n_mels, self.frames)
        return NetworkConfig(
            backbone=self.backbone_name,
            backbone_args=self.backbone_args,
            backbone_version=self.backbone_version,
            drop_stages=_require("drop_stages", self.drop_stages),
            head=self.head,
            dropout=self.dropout,
            in_channels=self.in_channels,
            input_size=input_size,
        )

    @cached_property
    def schedule_config(self) -> ScheduleConfig:
        """The schedule's settings. Raises ValueError if one of them is still to be fitted."""
        return ScheduleConfig(
            epochs=_require("epochs", self.epochs),
            batch_size=_require("batch_size", self.batch_size),
            lr=_require("lr", self.lr),
            lr_decay=self.lr_decay,
            lr_decay_epochs=self.lr_decay_epochs,
        )

    def replace(self, **overrides: Unpack[RecipeKeywords]) -> "Recipe":
        """Return a validated copy with some keywords changed.

        Parameters
        ----------
        **overrides
            Any keywords of `Recipe`. An unknown one raises ValueError, which suggests the closest.

        Returns
        -------
        Recipe
            The copy. This recipe is unchanged.

        Examples
        --------
        >>> Recipe().replace(mixup=0.4).mixup
        0.4
        """
        for name in overrides:
            if name not in KEYWORDS:
                raise ValueError(f"{name!r} is not a recipe keyword.{format_suggestion(name, KEYWORDS)}")
        return replace(self, **overrides)

    def describe(self) -> str:
        """Summarize a fitted recipe in one line.

        Returns
        -------
        str
            The backbone, the sample rate, the window and the schedule.

        Examples
        --------
        >>> import kagglekit as kk
        >>> kk.get_recipe("plain").describe()
        'resnet18.a1_in1k, 44100 Hz, windows of 5 s (128 mels x 216 frames), 20 epochs, batches of 16, lr 0.001.'
        """
        frame_count = self.frames
        if self.encoder_mode == "probe":
            return f"{self.network_name}, windows of {self.window_seconds:g} s ({self.input_shape[1]:,} features)."
        epoch_text = "1 epoch" if self.epochs == 1 else f"{self.epochs} epochs"
        size_text = f"{self.n_mels} mels x {frame_count} frames" if self.has_mel_features else f"{frame_count} samples"
        return (
            f"{self.network_name}, {self.sample_rate} Hz, windows of {self.window_seconds:g} s "
            f"({size_text}), {epoch_text}, batches of {self.batch_size}, "
            f"lr {self.lr}."
        )


KEYWORDS = {keyword.name: keyword for keyword in fields(Recipe)}
CHOICES: dict[str, tuple[str, ...]] = {
    keyword.name: keyword.metadata["choices"] for keyword in fields(Recipe) if keyword.metadata["choices"]
}


def describe_keywords() -> list[KeywordDescription]:
    """Return the description of every `Recipe` keyword, in field order. Keywords of one group are adjacent.

    >>> keyword = describe_keywords()[0]
    >>> keyword.name, keyword.group, keyword.default
    ('sample_rate', 'Features and windows', 'fitted')
    """
    return [
        KeywordDescription(
            name=keyword.name,
            group=keyword.metadata["group"],
            description=f"{keyword.metadata['description']} {keyword.metadata['fitting']}".strip(),
            default=keyword.metadata["default_text"],
            choices=keyword.metadata["choices"],
            number_range=keyword.metadata["number_range"],
        )
        for keyword in fields(Recipe)
    ]


def is_custom(value: object) -> bool:
    """Return whether a keyword's value is the user's own code, or the name under which such code was saved."""
    return callable(value) or (isinstance(value, str) and value.startswith(CUSTOM_PREFIX))


def get_callable_name(function: object) -> str:
    """Return the name under which a user's function, class or callable object is saved."""
    function = getattr(function, "func", function)  # functools.partial
    return str(getattr(function, "__name__", type(function).__name__))


def _require[Value](name: str, value: Value | None) -> Value:
    """Return `value`, or raise ValueError if the keyword `name` has not been fitted."""
    if value is None:
        raise ValueError(f"This recipe fits {name} to the training data, and there is none here. Pass {name}=.")
    return value


def _validate_value(keyword: Field[Any], value: Any) -> object:
    """Check `value` against the keyword's range or choices. Return it, with a number converted to int or float."""
    if value is None and keyword.metadata["allows_none"]:
        return None
    number_range = keyword.metadata["number_range"]
    if number_range is not None:
        if value not in number_range:
            raise ValueError(f"{keyword.name}={value!r} must be {number_range}.")
        return int(value) if number_range.is_integer else float(value)
    is_custom_function = keyword.name in ("loss", "metric") and is_custom(value)
    if keyword.type is bool:
        check_choice(keyword.name, value, (True, False))
    elif keyword.metadata["choices"] and not is_custom_function:
        check_choice(keyword.name, value, keyword.metadata["choices"])
    return value


def _validate_backbone_args(backbone_args: Mapping[str, Any]) -> dict[str, Any]:
    """Return `backbone_args` as it will be after a JSON round trip, so that a loaded recipe equals the saved one."""
    try:
        arguments = json.loads(json.dumps(dict(backbone_args)))
    except (TypeError, ValueError):
        raise ValueError(
            f"backbone_args={backbone_args!r} must be a dict of numbers, strings and lists, to be saved as JSON."
        ) from None
    for name in arguments:
        if name.startswith(_FORBIDDEN_BACKBONE_ARGUMENTS):
            raise ValueError(f"backbone_args may not hold {name!r}. Pass weights as pretrained=.")
    return arguments


def _convert_hertz_to_mel(hertz: np.ndarray, mel_scale: str) -> np.ndarray:
    """Convert frequencies to mels, up to a constant factor."""
    if mel_scale == "htk":
        return np.log1p(hertz / 700)
    # Slaney's scale is linear below 1 kHz and logarithmic above.
    linear_mels = hertz * 0.015
    logarithmic_mels = 15 + np.log(np.maximum(hertz, 1) / 1000) * 27 / np.log(6.4)
    return np.where(hertz < 1000, linear_mels, logarithmic_mels)


def _convert_mel_to_hertz(mels: np.ndarray, mel_scale: str) -> np.ndarray:
    """Invert `_convert_hertz_to_mel`."""
    if mel_scale == "htk":
        return 700 * np.expm1(mels)
    return np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * np.log(6.4) / 27))


def _format_parameters_section() -> str:
    """Return the body of the numpydoc Parameters section of `Recipe`."""
    lines = []
    for keyword in describe_keywords():
        details = [f"default: {keyword.default}"]
        if keyword.choices:
            details.insert(0, "{" + ", ".join(map(repr, keyword.choices)) + "}")
        elif keyword.number_range is not None:
            details.insert(0, "int" if keyword.number_range.is_integer else "float")
        lines.append(f"{keyword.name} : {', '.join(details)}")
        lines += textwrap.wrap(keyword.description, _DOCSTRING_WIDTH, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines)


# The indentation is removed first because Python 3.12 keeps it in __doc__, and later versions do not.
Recipe.__doc__ = inspect.cleandoc(Recipe.__doc__ or "").replace("{parameters}", _format_parameters_section())
