"""Reject the recipe keywords that `probe` and `finetune` would ignore.

This is checked when training starts and not by `Recipe`, because a stored recipe may hold an older release's defaults.
"""

from .presets import RECIPES
from .recipes import Recipe

_MEL_NETWORK_KEYWORDS = (
    "win_length",
    "mel_scale",
    "top_db",
    "normalize",
    "silence_db",
    "backbone",
    "backbone_args",
    "backbone_version",
    "drop_stages",
    "head",
    "frame_weight",
    "background_share",
    "verify_quiet",
)
_OPTIMIZATION_KEYWORDS = (
    "dropout",
    "encoder_lr_share",
    "embedding_weight",
    "batch_size",
    "optimizer",
    "lr_decay",
    "lr_decay_epochs",
    "weight_decay",
    "precision",
    "compile",
    "ict_weight",
)
_UNUSED_KEYWORDS_BY_MODE = {
    "probe": (*_MEL_NETWORK_KEYWORDS, *_OPTIMIZATION_KEYWORDS),
    "finetune": _MEL_NETWORK_KEYWORDS,
}
# `models.resolve_network_settings` writes these into a member's recipe, which can be trained again.
_RESOLVED_VALUES = {"backbone": "encoder", "drop_stages": 0}


def check_unused_keywords(recipe: Recipe) -> None:
    """Raise ValueError if `recipe` changes a keyword that has no effect with its `encoder_mode`."""
    mode = recipe.encoder_mode
    for name in _UNUSED_KEYWORDS_BY_MODE.get(mode, ()):
        value = getattr(recipe, name)
        default = getattr(RECIPES[mode], name)
        if value not in (default, _RESOLVED_VALUES.get(name, default)):
            raise ValueError(
                f"{name}={value!r} has no effect on the recipe {mode!r}, whose network is built on encoder=. Omit it."
            )
