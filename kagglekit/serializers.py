"""Stored representations of recipes, run identities and cache keys.

Every key and format is explicit here, so that renaming or adding a field elsewhere cannot invalidate a model
directory, an unfinished run or a feature cache.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ._messages import format_list
from .audio_files import Clip
from .configs import FeatureConfig
from .encoders import EncoderConfig, EncoderFormat
from .recipes import CUSTOM_PREFIX, ENCODER_KEYWORDS, WARM_START, Recipe, get_callable_name

# The recipe keys of format 1, in stored order, each with the value that it takes when it is missing.
# This table is frozen: it does not follow changes to the defaults of Recipe.
FORMAT_1_RECIPE_KEYWORDS: Mapping[str, Any] = MappingProxyType(
    {
        "sample_rate": None,
        "n_fft": None,
        "win_length": None,
        "hop_length": None,
        "n_mels": None,
        "fmin": 0.0,
        "fmax": None,
        "mel_scale": "slaney",
        "channels": "mel",
        "window_seconds": None,
        "crop_seconds": None,
        "top_db": 80.0,
        "normalize": "peak",
        "aggregate": "mean",
        "tta": 1,
        "backbone": "resnet18.a1_in1k",
        "backbone_args": {},
        "pretrained": True,
        "drop_stages": None,
        "head": "meanmax",
        "dropout": 0.2,
        "epochs": None,
        "batch_size": None,
        "optimizer": "adamw",
        "lr": None,
        "lr_decay": None,
        "lr_decay_epochs": 2.0,
        "weight_decay": 0.01,
        "precision": "auto",
        "compile": False,
        "loss": "bce",
        "laplacian": 0.0,
        "l2": 0.0,
        "balanced": False,
        "mixup": 0.0,
        "mix": 0.5,
        "time_stretch": 0.2,
        "frequency_stretch": 0.1,
        "equalizer": 6.0,
        "gain": 0.0,
        "spec_augment": 0.15,
        "background_share": 0.5,
        "augment": None,
        "waveform_augment": False,
        "noisy_labels": "relabel",
        "semi": "pseudo",
        "rounds": 3,
        "sharpen": 2.0,
        "quiet_share": 0.1,
        "teacher_share": 0.0,
        "ict_weight": 3.0,
        "folds": 5,
        "metric": "lwlrap",
        "keep_best": 0,
        "seed": 0,
    }
)

# Each Recipe keyword added after format 1, with the JSON value that reproduces format 1 behaviour. That value may
# differ from the keyword's default. It is never stored, so that existing identities and their digests stay valid.
ADDED_RECIPE_KEYWORDS: dict[str, Any] = {
    "backbone_version": 1,
    "silence_db": None,
    "silence_share": 0.0,
    "event_share": 0.0,
    "verify_quiet": False,
    "pseudo_mix": 0.0,
    "max_label_sum": None,
    "balance_sites": False,
    "encoder_mode": "none",
    "encoder": None,
    "class_map": None,
    "encoder_lr_share": 0.05,
    "frozen_layers": 0,
    "embedding_teacher": None,
    "embedding_weight": 1.0,
    "frame_weight": 1.0,
    "frame_max_weight": 0.0,
    "average_weights": False,
}

_ENCODER_KEYS = (
    "name",
    "format",
    "digest",
    "sample_rate",
    "input_samples",
    "is_input_fixed",
    "is_length_set",
    "block_sizes",
    "score_count",
    "embedding_outputs",
    "score_output",
    "has_probabilities",
    "settings",
)
_DIGEST_LENGTH = 16  # hexadecimal digits
_FEATURE_CACHE_LAYOUT_VERSION = 1


class NewerFormatError(ValueError):
    """Stored data was written by a newer version of kagglekit."""


def compute_digest(*parts: Any) -> str:
    """Return a short hash of arrays and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != object:
            hasher.update(part.tobytes())
        else:
            hasher.update(json.dumps(part, sort_keys=True, default=list).encode())
    return hasher.hexdigest()[:_DIGEST_LENGTH]


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as JSON values. Callables, a weights file and a warm start are reduced to their names."""
    values = {keyword: _serialize_value(getattr(recipe, keyword)) for keyword in FORMAT_1_RECIPE_KEYWORDS}
    values["pretrained"] = _serialize_pretrained(recipe.pretrained)
    for keyword, format_1_value in ADDED_RECIPE_KEYWORDS.items():
        value = _serialize_value(getattr(recipe, keyword))
        if keyword in ENCODER_KEYWORDS and value is not None:
            encoders = getattr(recipe, keyword)
            value = [serialize_encoder(item) if isinstance(item, EncoderConfig) else item.name for item in encoders]
        if value != format_1_value:
            values[keyword] = value
    return values


def serialize_encoder(config: EncoderConfig) -> dict[str, Any]:
    """Return an encoder's configuration as JSON values."""
    return json.loads(json.dumps({key: getattr(config, key) for key in _ENCODER_KEYS}))


def _deserialize_encoder(values: Mapping[str, Any]) -> EncoderConfig:
    unknown_keys = sorted(values.keys() - set(_ENCODER_KEYS))
    if unknown_keys:
        raise NewerFormatError(
            f"The stored encoder has the unknown keys {format_list(unknown_keys)}. Upgrade kagglekit."
        )
    converted = {
        "format": EncoderFormat(values["format"]),
        "block_sizes": tuple(values["block_sizes"]),
        "embedding_outputs": tuple(values["embedding_outputs"]),
    }
    return EncoderConfig(**{**values, **converted})


def _serialize_value(value: object) -> object:
    if callable(value):
        return CUSTOM_PREFIX + get_callable_name(value)
    return value


def _serialize_pretrained(pretrained: object) -> bool | str:
    if isinstance(pretrained, bool):
        return pretrained
    if isinstance(pretrained, str | os.PathLike):
        return Path(pretrained).name
    return WARM_START


def deserialize_recipe(values: Mapping[str, Any]) -> Recipe:
    """Return the Recipe that `values` stores. A missing key takes its format 1 value, not the Recipe default."""
    format_1_values = _get_format_1_values()
    unknown_keys = sorted(values.keys() - format_1_values.keys())
    if unknown_keys:
        raise NewerFormatError(
            f"The stored recipe has keywords that this version does not support: {format_list(unknown_keys)}. "
            "Upgrade kagglekit."
        )
    encoders = {key: list(map(_deserialize_encoder, values[key])) for key in ENCODER_KEYWORDS if values.get(key)}
    return Recipe(**{**format_1_values, **values, **encoders})


def find_identity_differences(stored: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Return the keys on which two run identities differ. A missing recipe key counts as its format 1 value.

    >>> find_identity_differences({"seed": 0, "epochs": 5}, {"epochs": 6, "teacher": "0f3a"})
    ['epochs', 'teacher']
    """
    format_1_values = _get_format_1_values()
    differing_keys = []
    for key in {**stored, **expected}:
        default = format_1_values.get(key)
        if stored.get(key, default) != expected.get(key, default):
            differing_keys.append(key)
    return differing_keys


def _get_format_1_values() -> dict[str, Any]:
    return {**FORMAT_1_RECIPE_KEYWORDS, **ADDED_RECIPE_KEYWORDS}


def format_feature_cache_key(config: FeatureConfig) -> str:
    """Return the file name prefix of the cache shards that hold the features for `config`."""
    uses_hpss = config.hpss_top_db is not None
    # The order and the spelling of these fields are stored: changing either invalidates every existing cache.
    fields = [
        str(_FEATURE_CACHE_LAYOUT_VERSION),
        str(config.sample_rate),
        str(config.n_fft),
        str(config.hop_length),
        str(config.n_mels),
        str(config.win_length),
        _format_float(config.fmin),
        _format_float(config.fmax),
        f"'{config.mel_scale}'",
        str(uses_hpss),
        _format_float(config.hpss_top_db) if uses_hpss else "False",
    ]
    text = f"({', '.join(fields)})"
    return "features-" + hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def _format_float(value: float | None) -> str:
    return "None" if value is None else str(float(value))


def format_clip_cache_key(file_digest: str, clip: Clip, window_seconds: float) -> str:
    """Return the key of a clip in the feature cache.

    The key of a segment includes `window_seconds`, because a shorter segment is extended to that duration.
    """
    if clip.end is None:
        return file_digest
    return f"{file_digest}|{clip.start}|{clip.end}|{window_seconds}"
