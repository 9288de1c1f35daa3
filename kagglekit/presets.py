"""The named recipes, and the rules that fit a recipe's unset keywords to the data.

docs/papers.md says how each value that the two reports omit was chosen.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np

from ._messages import format_suggestion
from ._validation import check_type
from .recipes import HIGH_RESOLUTION_BACKBONE, MAX_FFT_SIZE, MIN_FFT_SIZE, Recipe, RecipeKeywords

# The command line imports this module for --help, which must not wait for the audio libraries.
if TYPE_CHECKING:
    import pandas as pd

    from .audio_decoding import AudioHeader
    from .audio_files import AudioFile, Clip
    from .dataset import Dataset

AUDIO_SETTINGS = ("sample_rate", "window_seconds", "hop_length", "n_fft", "n_mels")

_MAX_SAMPLE_RATE = 48_000
# A few outliers do not raise the sample rate, which would leave most mel filters empty for all other clips.
_SAMPLE_RATE_QUANTILE = 0.98
_SIMILAR_RATE_RATIO = 0.9  # 44.1 kHz serves for 48 kHz.
_DURATION_QUANTILE = 0.9
# The hop follows from the window, so few choices let similar datasets, such as subsets, share cached features.
_WINDOW_SECONDS_CHOICES = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0, 5.0)
_MAX_WINDOW_SECONDS = _WINDOW_SECONDS_CHOICES[-1]
_DURATION_TOLERANCE = 1.05  # Codecs pad a clip of a nominal duration.
_WINDOW_FRAMES = 128
# The default network has 8 output steps per window, so a step then lasts about 1.5 events.
_EVENTS_PER_WINDOW = 12
# A shorter window would lack context, and the time of inference is inversely proportional to the window.
_MIN_EVENT_WINDOW_SECONDS = 1.0
_FFT_HOPS = 4
_FFT_SECONDS = 0.05
_MAX_MEL_COUNT = 64
_HIGH_RESOLUTION_WINDOW_FRAMES = 256
_HIGH_RESOLUTION_MIN_HOP_SECONDS = 0.005  # A shorter hop only interpolates between overlapping FFT windows.
_HIGH_RESOLUTION_MEL_COUNT = 128
_HIGH_RESOLUTION_MIN_SAMPLE_RATE = 16_000
# On few, short or narrow-band clips, the base backbone is far more accurate.
_HIGH_RESOLUTION_MIN_CLIPS = 500
_HIGH_RESOLUTION_MIN_WINDOW_SECONDS = 3.0

_MIN_EPOCHS = 20
_USUAL_EPOCHS = 60
_MAX_EPOCHS = 150
# A small dataset gets enough epochs to sample this many windows.
_MIN_TRAINING_WINDOWS = 7200
# A large dataset gets this many epochs divided by the square root of its clip count.
_EPOCH_SCALE = 1800
_MAX_LONG_CLIP_EPOCH_FACTOR = 2.0
# An epoch draws one window from this much of an annotated recording.
_ANNOTATED_SECONDS_PER_DRAW = 10.0
_SMALL_BATCH_SIZE = 16
_LARGE_BATCH_SIZE = 32
_LARGE_BATCH_MIN_CLIPS = 4000

# Every setting that the default recipe may change is explicit, so that `plain` and the papers' recipes never change.
PLAIN = Recipe(
    sample_rate=44_100,
    n_fft=2048,
    hop_length=1024,
    n_mels=128,
    window_seconds=5.0,
    normalize="window",
    silence_db=None,
    aggregate="mean",
    backbone="resnet18.a1_in1k",
    backbone_version=1,
    drop_stages=0,
    head="linear",
    dropout=0.0,
    epochs=20,
    batch_size=16,
    optimizer="adamw",
    lr=1e-3,
    weight_decay=0.01,
    loss="bce",
    event_share=0.0,
    mixup=0.2,
    mix=0.0,
    time_stretch=0.0,
    frequency_stretch=0.0,
    equalizer=0.0,
    gain=0.0,
    spec_augment=0.0,
    silence_share=0.0,
    noisy_labels="given",
    quiet_share=0.0,
    verify_quiet=False,
)

# Hong & Liu 2019, tables 1 to 3. The report gives no epoch count: after 60 the rate is 4% of its start.
_FREESOUND_VGG = PLAIN.replace(
    channels="copies",
    window_seconds=127 * 1024 / 44_100,
    backbone="freesound-vgg",
    pretrained=False,
    head="meanmax",
    dropout=0.4,
    epochs=60,
    batch_size=32,
    optimizer="adam",
    lr=3e-3,
    lr_decay=0.9,
    lr_decay_epochs=2,
    weight_decay=0.0,
    laplacian=1e-5,
    keep_best=1,
)
_FREESOUND_TIMM = _FREESOUND_VGG.replace(head="linear", dropout=0.0)

_PROBE = Recipe(
    encoder_mode="probe",
    aggregate="max",
    event_share=0.0,
    mix=0.0,
    time_stretch=0.0,
    frequency_stretch=0.0,
    equalizer=0.0,
    spec_augment=0.0,
    silence_share=0.0,
    quiet_share=0.0,
    rounds=1,
)

RECIPES = {
    "default": Recipe(),
    "plain": PLAIN,
    "probe": _PROBE,
    "finetune": _PROBE.replace(
        encoder_mode="finetune", aggregate=Recipe.aggregate, epochs=10, lr=1e-3, mixup=0.2, rounds=Recipe.rounds
    ),
    # The settings that the leading teams of BirdCLEF 2025 and 2026 have in common.
    "birdclef": Recipe(
        sample_rate=32_000,
        n_fft=2048,
        hop_length=512,
        n_mels=128,
        window_seconds=5.0,
        backbone="tf_efficientnet_b0.ns_jft_in1k",
        backbone_args={"drop_path_rate": 0.15},
        head="attention",
        frame_max_weight=1.0,
        average_weights=True,
        frequency_stretch=0.0,
        pseudo_mix=1.0,
        max_label_sum=3.0,
        balance_sites=True,
        metric="macro_auc",
    ),
    "freesound-vgg": _FREESOUND_VGG,
    "freesound-vgg-long": _FREESOUND_VGG.replace(channels="mel", window_seconds=511 * 1024 / 44_100),
    "freesound-resnet": _FREESOUND_TIMM.replace(backbone="resnet18"),
    "freesound-seresnet": _FREESOUND_TIMM.replace(backbone="seresnet18"),
    "freesound-densenet": _FREESOUND_TIMM.replace(backbone="densenet121"),
    "freesound-crnn": _FREESOUND_VGG.replace(
        n_fft=1764,
        hop_length=882,
        n_mels=40,
        channels="mel",
        window_seconds=511 * 882 / 44_100,
        backbone="freesound-crnn",
        head="concat",
        lr=1e-4,
    ),
    # lr_decay_epochs=None spreads the 30 decays over the run, so that any length ends at the same 4%.
    "freesound-ict": _FREESOUND_VGG.replace(semi="ict", ict_weight=3.0, epochs=200, lr_decay_epochs=None, keep_best=0),
    # Gousseau 2019, sections 2.1 to 2.6.
    "sonyc-vgg16": PLAIN.replace(
        sample_rate=22_050,
        hop_length=512,
        n_mels=64,
        channels="hpss",
        window_seconds=10.0,
        backbone="vgg16.tv_in1k",
        head="dense",
        dropout=0.3,
        epochs=100,
        batch_size=1,
        optimizer="adam",
        lr=1e-5,
        lr_decay=1.0,
        weight_decay=0.0,
        l2=0.1,
        mixup=0.85,
        metric="auprc",
        keep_best=4,
    ),
}


def get_recipe(recipe: str | Recipe = "default", **overrides: Unpack[RecipeKeywords]) -> Recipe:
    """Return a named recipe, or a copy of a `Recipe`, with some keywords changed.

    Parameters
    ----------
    recipe : str or Recipe, default "default"
        "default" has the settings that measure best, and may change between releases. "plain" never changes: it is
        a stock ResNet-18 on 5 s of 128 mels. "freesound-vgg", "freesound-vgg-long", "freesound-resnet",
        "freesound-seresnet", "freesound-densenet", "freesound-crnn" and "freesound-ict" follow Hong & Liu (2019),
        and "sonyc-vgg16" follows Gousseau (2019). "probe" trains heads on a frozen `encoder`, and
        "finetune" trains all of it. "birdclef" has the usual network and pseudo-label guards of BirdCLEF's winners.
    **overrides
        Any keywords of `Recipe`. `help(kagglekit.Recipe)` describes them.

    Returns
    -------
    Recipe
        The validated recipe.

    Examples
    --------
    >>> recipe = get_recipe("freesound-vgg", epochs=3)
    >>> recipe.epochs, recipe.frames
    (3, 128)
    """
    check_type("recipe", recipe, str | Recipe, "a recipe name or a Recipe")
    if isinstance(recipe, str):
        if recipe not in RECIPES:
            suggestion = format_suggestion(recipe, RECIPES)
            raise ValueError(f"There is no recipe {recipe!r}.{suggestion} Choose from {', '.join(RECIPES)}.")
        recipe = RECIPES[recipe]
    return recipe.replace(**overrides)


def suits_high_resolution(recipe: Recipe, clips: "Sequence[Clip]", headers: "Mapping[AudioFile, AudioHeader]") -> bool:
    """Return whether the recipe leaves its network open, and the clips suit `HIGH_RESOLUTION_BACKBONE`."""
    if recipe.pretrained is not True or not recipe.has_mel_features or len(clips) < _HIGH_RESOLUTION_MIN_CLIPS:
        return False
    # Each of these keywords is chosen for one architecture.
    if recipe.backbone or recipe.backbone_args or recipe.drop_stages is not None or recipe.n_mels or recipe.hop_length:
        return False
    fitted = fit_audio_settings(recipe, clips, headers)
    is_wide_band = fitted.feature_config.sample_rate >= _HIGH_RESOLUTION_MIN_SAMPLE_RATE
    return is_wide_band and fitted.window_config.seconds >= _HIGH_RESOLUTION_MIN_WINDOW_SECONDS


def fit_network_settings(recipe: Recipe, use_high_resolution: bool) -> Recipe:
    """Return `recipe` with its `backbone`, `loss` and `frequency_stretch` filled in where they are unset."""
    backbone = HIGH_RESOLUTION_BACKBONE if use_high_resolution else recipe.backbone_name
    default_loss = "softmax_bce" if backbone == HIGH_RESOLUTION_BACKBONE else "bce"
    recipe = recipe.replace(backbone=backbone, loss=default_loss if recipe.loss is None else recipe.loss)
    return recipe.replace(frequency_stretch=recipe.fitted_frequency_stretch)


def fit_audio_settings(
    recipe: Recipe,
    clips: "Sequence[Clip]",
    headers: "Mapping[AudioFile, AudioHeader]",
    events: "pd.DataFrame | None" = None,
) -> Recipe:
    """Return `recipe` with each unset keyword of `AUDIO_SETTINGS` fitted to the clips' sample rates and durations.

    Short `events` shorten the window, and with it the hop. That refines the time resolution of any backbone.
    """
    sample_rates = [headers[clip.file].sample_rate for clip in clips]
    durations = [clip.get_duration(headers[clip.file].duration_seconds) for clip in clips]
    if not recipe.has_mel_features:
        return _fit_encoder_settings(recipe, durations)
    sample_rate = recipe.sample_rate or _fit_sample_rate(sample_rates, recipe.fmax)
    max_seconds = _MAX_WINDOW_SECONDS
    if events is not None and len(events) and recipe.hop_length is None:
        event_seconds = float((events["offset"] - events["onset"]).median())
        max_seconds = max(_EVENTS_PER_WINDOW * event_seconds, _MIN_EVENT_WINDOW_SECONDS)
    window_seconds = recipe.window_seconds or _fit_window_seconds(
        np.minimum(durations, max_seconds), recipe.crop_seconds
    )
    recipe = recipe.replace(sample_rate=sample_rate, window_seconds=window_seconds)

    hop_length = recipe.hop_length or _fit_hop_length(recipe, sample_rate, window_seconds)
    n_fft = recipe.n_fft or _fit_fft_size(recipe, sample_rate, hop_length)
    if recipe.hop_length is None:
        # A hop longer than the FFT would skip samples.
        hop_length = min(hop_length, n_fft)
    n_mels = recipe.n_mels or _fit_mel_count(recipe, sample_rate, n_fft)
    return recipe.replace(hop_length=hop_length, n_fft=n_fft, n_mels=n_mels)


def _fit_encoder_settings(recipe: Recipe, durations: Sequence[float]) -> Recipe:
    """Take the sample rate from the first encoder, and fit a window that fills every input of a set length."""
    configs = recipe.encoder_configs
    if recipe.sample_rate not in (None, configs[0].sample_rate):
        raise ValueError(
            f"sample_rate={recipe.sample_rate} is not the {configs[0].sample_rate} Hz of {configs[0].name}. Omit it."
        )
    min_seconds = [config.input_seconds for config in configs if config.is_length_set]
    window_seconds = recipe.window_seconds or max([_fit_window_seconds(durations, recipe.crop_seconds), *min_seconds])
    if recipe.encoder_mode == "finetune":  # A window is one input of the encoder.
        max_seconds = configs[0].input_seconds
        if round((recipe.window_seconds or 0) * configs[0].sample_rate) > configs[0].input_samples:
            raise ValueError(
                f"window_seconds={window_seconds:g} exceeds the encoder's input of {max_seconds:g} s. Lower it, or "
                "pass Encoder(..., window_seconds=)."
            )
        window_seconds = min(window_seconds, max_seconds)
    return recipe.replace(sample_rate=configs[0].sample_rate, window_seconds=window_seconds)


def _fit_sample_rate(sample_rates: Sequence[int], fmax: float | None) -> int:
    """Return the most common of the rates that keep nearly every clip's content, capped, but enough for `fmax`."""
    required_rate = np.quantile(sample_rates, _SAMPLE_RATE_QUANTILE, method="higher")
    min_rate = _SIMILAR_RATE_RATIO * min(required_rate, _MAX_SAMPLE_RATE)
    counts = Counter(rate for rate in sample_rates if min_rate <= rate <= required_rate)
    most_common_rate = max(counts, key=lambda rate: (counts[rate], rate))
    sample_rate = min(most_common_rate, _MAX_SAMPLE_RATE)
    if fmax is not None:
        sample_rate = max(sample_rate, math.ceil(2 * fmax))
    return sample_rate


def _fit_window_seconds(durations: Sequence[float] | np.ndarray, crop_seconds: float | None) -> float:
    """Return a window that covers most clips entirely, and is no shorter than `crop_seconds`."""
    required_seconds = np.quantile(durations, _DURATION_QUANTILE) / _DURATION_TOLERANCE
    sufficient_choices = [seconds for seconds in _WINDOW_SECONDS_CHOICES if seconds >= required_seconds]
    window_seconds = min(sufficient_choices, default=_MAX_WINDOW_SECONDS)
    return max(window_seconds, crop_seconds or 0)


def _fit_hop_length(recipe: Recipe, sample_rate: int, window_seconds: float) -> int:
    """Return the hop that gives the backbone its number of frames. A longer window than usual gets more instead."""
    sample_count = round(min(window_seconds, _MAX_WINDOW_SECONDS) * sample_rate)
    hop_length = max(1, sample_count // (_WINDOW_FRAMES - 1))
    if recipe.backbone != HIGH_RESOLUTION_BACKBONE:
        return hop_length
    min_hop_length = min(hop_length, round(_HIGH_RESOLUTION_MIN_HOP_SECONDS * sample_rate))
    hop_length = sample_count // (_HIGH_RESOLUTION_WINDOW_FRAMES - 1)
    if hop_length * _HIGH_RESOLUTION_WINDOW_FRAMES <= sample_count:  # A surplus frame would add a whole output step.
        hop_length += 1
    return max(min_hop_length, hop_length)


def _get_max_mel_count(recipe: Recipe, sample_rate: int) -> int:
    if recipe.backbone == HIGH_RESOLUTION_BACKBONE and sample_rate >= _HIGH_RESOLUTION_MIN_SAMPLE_RATE:
        return _HIGH_RESOLUTION_MEL_COUNT
    return _MAX_MEL_COUNT


def _fit_fft_size(recipe: Recipe, sample_rate: int, hop_length: int) -> int:
    """Return a power of two near four hops or 50 ms, whichever is shorter, that leaves no mel filter empty."""
    target_size = min(_FFT_HOPS * hop_length, _FFT_SECONDS * sample_rate)
    n_fft = max(MIN_FFT_SIZE, 2 ** round(math.log2(target_size)))
    min_size = recipe.win_length or hop_length
    n_mels = recipe.n_mels or _get_max_mel_count(recipe, sample_rate)
    while n_fft < MAX_FFT_SIZE and (n_fft < min_size or recipe.count_empty_mel_filters(n_fft, n_mels)):
        n_fft *= 2
    return n_fft


def _fit_mel_count(recipe: Recipe, sample_rate: int, n_fft: int) -> int:
    """Return the largest number of mel filters, up to the backbone's maximum, of which none is empty."""
    n_mels = _get_max_mel_count(recipe, sample_rate)
    while n_mels > 1 and recipe.count_empty_mel_filters(n_fft, n_mels):
        n_mels -= 1
    return n_mels


def count_epoch_windows(dataset: "Dataset", headers: "Mapping[AudioFile, AudioHeader]") -> np.ndarray:
    """Return the number of windows that an epoch draws from each clip: 1, or more from a long annotated recording.

    In a Dataset with events, a recording counts as annotated unless it has tags and no event.
    """
    if dataset.events is None or dataset.events.empty:
        return np.ones(len(dataset), int)
    durations = np.array([clip.get_duration(headers[clip.file].duration_seconds) for clip in dataset.clips])
    counts = np.maximum(1, np.round(durations / _ANNOTATED_SECONDS_PER_DRAW)).astype(int)
    ids_with_events = set(dataset.events["id"])
    has_events = np.array([clip_id in ids_with_events for clip_id in dataset.ids])
    has_tags = (dataset.targets > 0).any(axis=1)
    return np.where(has_tags & ~has_events, 1, counts)


def fit_schedule_to_dataset(recipe: Recipe, dataset: "Dataset", headers: "Mapping[AudioFile, AudioHeader]") -> Recipe:
    """Apply `fit_schedule` to the labelled clips. A long annotated recording counts as several clips."""
    window_counts = count_epoch_windows(dataset, headers)
    durations = [clip.get_duration(headers[clip.file].duration_seconds) for clip in dataset.clips]
    median_seconds = np.median(np.repeat(durations / window_counts, window_counts))
    windows_per_clip = max(1, int(median_seconds / recipe.window_config.seconds))
    return fit_schedule(recipe, int(window_counts.sum()), windows_per_clip)


def fit_schedule(recipe: Recipe, clip_count: int, windows_per_clip: int = 1) -> Recipe:
    """Return `recipe` with `epochs` and `batch_size`, where unset, fitted to the labelled clips' count and length."""
    if recipe.encoder_mode == "probe":
        return recipe
    batch_size = _SMALL_BATCH_SIZE if clip_count < _LARGE_BATCH_MIN_CLIPS else _LARGE_BATCH_SIZE
    epochs = _fit_epochs(clip_count, windows_per_clip)
    return recipe.replace(epochs=recipe.epochs or epochs, batch_size=recipe.batch_size or batch_size)


def _fit_epochs(clip_count: int, windows_per_clip: int) -> int:
    """Return the number of epochs. A small dataset needs more to take enough steps, and a large one fewer."""
    small_dataset_epochs = min(_MIN_TRAINING_WINDOWS / clip_count, _MAX_EPOCHS)
    large_dataset_epochs = min(_EPOCH_SCALE / math.sqrt(clip_count), _USUAL_EPOCHS)
    short_clip_epochs = max(small_dataset_epochs, large_dataset_epochs, _MIN_EPOCHS)
    # An epoch samples one window per clip, which covers only a part of a long clip.
    long_clip_factor = min(math.sqrt(windows_per_clip), _MAX_LONG_CLIP_EPOCH_FACTOR)
    return round(min(short_clip_epochs * long_clip_factor, _MAX_EPOCHS))
