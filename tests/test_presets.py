from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from kagglekit.audio_decoding import AudioHeader
from kagglekit.audio_files import AudioFile, Clip
from kagglekit.dataset_reader import read_dataset
from kagglekit.presets import (
    AUDIO_SETTINGS,
    RECIPES,
    count_epoch_windows,
    fit_audio_settings,
    fit_network_settings,
    fit_schedule,
    fit_schedule_to_dataset,
    get_recipe,
    suits_high_resolution,
)
from kagglekit.recipes import Recipe
from kagglekit.serializers import ADDED_RECIPE_KEYWORDS


def fit_to_files(recipe, sample_rates, durations):
    headers = {}
    for index, (sample_rate, duration) in enumerate(zip(sample_rates, durations, strict=True)):
        headers[AudioFile("audio", f"{index}.wav")] = AudioHeader(sample_rate, duration)
    return fit_audio_settings(recipe, [Clip(file) for file in headers], headers)


def test_get_recipe_applies_overrides_to_a_copy():
    assert get_recipe("plain", epochs=3).epochs == 3
    assert get_recipe("plain").epochs == 20
    assert get_recipe(Recipe(seed=7), epochs=3) == Recipe(seed=7, epochs=3)
    assert get_recipe() == Recipe()


def test_get_recipe_suggests_the_closest_name():
    with pytest.raises(ValueError, match=r"no recipe 'plane'\. Did you mean 'plain'"):
        get_recipe("plane")


def test_get_recipe_names_the_parameter_of_a_wrong_type():
    with pytest.raises(TypeError, match="recipe must be a recipe name or a Recipe, not dict"):
        get_recipe({"epochs": 3})


def test_get_recipe_documents_every_name():
    assert [name for name in RECIPES if f'"{name}"' not in get_recipe.__doc__] == []


@pytest.mark.parametrize(
    ("name", "input_shape"),
    [
        ("plain", (1, 128, 216)),
        ("freesound-vgg", (3, 128, 128)),
        ("freesound-vgg-long", (1, 128, 512)),
        ("freesound-crnn", (1, 40, 512)),
        ("sonyc-vgg16", (3, 64, 431)),
    ],
)
def test_get_recipe_gives_the_input_shape_of_each_preset(name, input_shape):
    recipe = get_recipe(name)
    assert (recipe.in_channels, recipe.n_mels, recipe.frames) == input_shape


@pytest.mark.parametrize(
    ("overrides", "sample_rates", "expected"),
    [
        ({}, [8000] * 60 + [32_000] * 40, 32_000),
        ({}, [8000] * 95 + [32_000] * 5, 32_000),
        ({}, [8000] * 199 + [48_000], 8000),
        ({}, [44_100, 44_100, 48_000], 44_100),
        ({}, [8000, 44_100], 44_100),
        ({}, [96_000], 48_000),
        ({"fmax": 6000}, [8000], 12_000),
        ({"sample_rate": 16_000}, [44_100], 16_000),
    ],
)
def test_fit_audio_settings_selects_the_sample_rate(overrides, sample_rates, expected):
    assert fit_to_files(Recipe(**overrides), sample_rates, [1.0] * len(sample_rates)).sample_rate == expected


@pytest.mark.parametrize(
    ("overrides", "durations", "expected"),
    [
        ({}, [1.0, 2.0], 2.0),
        ({}, [1.02], 1.0),
        ({}, [0.01], 0.25),
        ({}, [60.0], 5.0),
        ({"crop_seconds": 3}, [1.0], 3.0),
    ],
)
def test_fit_audio_settings_selects_the_window(overrides, durations, expected):
    assert fit_to_files(Recipe(**overrides), [16_000] * len(durations), durations).window_seconds == expected


def test_fit_audio_settings_gives_128_frames_of_64_mels():
    recipe = fit_to_files(Recipe(), [44_100], [5.0])
    assert (recipe.hop_length, recipe.n_fft, recipe.n_mels, recipe.frames) == (1736, 2048, 64, 128)


def test_fit_audio_settings_keeps_explicit_values():
    assert fit_to_files(get_recipe("plain"), [8000], [1.0]) == get_recipe("plain")


def test_fit_audio_settings_skips_no_sample_and_leaves_no_filter_empty():
    random = np.random.default_rng(0)
    for _ in range(100):
        n_fft = [None, 64, 512][random.integers(3)]
        sample_rate = int(random.integers(4000, 100_000))
        recipe = fit_to_files(Recipe(n_fft=n_fft), [sample_rate], [random.uniform(0.05, 8)])
        assert None not in [getattr(recipe, name) for name in AUDIO_SETTINGS]
        assert recipe.hop_length <= recipe.n_fft
        assert recipe.count_empty_mel_filters(recipe.n_fft, recipe.n_mels) == 0


@pytest.mark.parametrize(
    ("clip_count", "epochs", "batch_size"),
    [(10, 150, 16), (80, 90, 16), (120, 60, 16), (900, 60, 16), (3999, 28, 16), (4000, 28, 32), (100_000, 20, 32)],
)
def test_fit_schedule_follows_the_clip_count(clip_count, epochs, batch_size):
    assert fit_schedule(Recipe(), clip_count) == Recipe(epochs=epochs, batch_size=batch_size)


@pytest.mark.parametrize(
    ("clip_count", "windows_per_clip", "epochs"), [(500, 2, 85), (500, 20, 120), (10, 20, 150), (100_000, 6, 40)]
)
def test_fit_schedule_gives_long_clips_more_epochs(clip_count, windows_per_clip, epochs):
    assert fit_schedule(Recipe(), clip_count, windows_per_clip).epochs == epochs


def test_fit_schedule_to_dataset_uses_the_median_duration():
    data, headers = create_annotated_dataset([1, 12, 600] * 100, ["owl"] * 300, [])
    fitted = fit_schedule_to_dataset(get_recipe("plain", epochs=None), replace(data, events=None), headers)
    assert fitted.epochs == round(60 * 2**0.5)


def test_fit_audio_settings_gives_subsets_the_same_features():
    durations = np.random.default_rng(0).uniform(0.7, 1.0, 100)
    assert len({fit_to_files(Recipe(), [8000] * count, durations[:count]) for count in (10, 30, 100)}) == 1


def test_plain_keeps_the_format_1_value_of_every_added_keyword():
    for name in RECIPES.keys() - {"default", "birdclef", "probe", "finetune"}:
        assert {keyword: getattr(RECIPES[name], keyword) for keyword in ADDED_RECIPE_KEYWORDS} == ADDED_RECIPE_KEYWORDS


def test_fit_schedule_keeps_explicit_values():
    recipe = Recipe(epochs=3, batch_size=5)
    assert fit_schedule(recipe, 100) == recipe


def create_annotated_dataset(durations, labels, event_ids, event_seconds=0.09):
    names = [f"{index}.wav" for index in range(len(durations))]
    data = read_dataset(pd.DataFrame({"fname": names, "labels": labels}))
    events = pd.DataFrame({"id": event_ids, "onset": 0.0, "offset": event_seconds, "label": "owl"})
    headers = {clip.file: AudioHeader(32_000, seconds) for clip, seconds in zip(data.clips, durations, strict=True)}
    return replace(data, events=events), headers


@pytest.mark.parametrize(
    ("event_seconds", "overrides", "expected"),
    [
        (0.01, {}, 1.0),
        (0.09, {}, 1.5),
        (0.25, {}, 3.0),
        (2.0, {}, 5.0),
        (0.09, {"window_seconds": 4}, 4.0),
        (0.09, {"hop_length": 512}, 5.0),
    ],
)
def test_fit_audio_settings_shortens_the_window_for_short_events(event_seconds, overrides, expected):
    data, headers = create_annotated_dataset([60], ["owl"], ["0.wav"], event_seconds)
    assert fit_audio_settings(Recipe(**overrides), data.clips, headers, data.events).window_seconds == expected


def test_count_epoch_windows_follows_the_duration_of_annotated_recordings():
    data, headers = create_annotated_dataset([5, 600, 600, 60], ["owl", "owl", "owl", ""], ["0.wav", "1.wav"])
    assert count_epoch_windows(data, headers).tolist() == [1, 60, 1, 6]
    assert count_epoch_windows(replace(data, events=None), headers).tolist() == [1] * 4


def test_fit_schedule_to_dataset_counts_a_long_annotated_recording_as_many_clips():
    data, headers = create_annotated_dataset([3600] * 10, ["owl"] * 10, [f"{index}.wav" for index in range(10)])
    recipe = fit_audio_settings(Recipe(), data.clips, headers, data.events)
    fitted = fit_schedule_to_dataset(recipe, data, headers)
    assert (fitted.epochs, fitted.batch_size) == (60, 16)


def test_fit_schedule_to_dataset_adds_epochs_when_events_shorten_the_window():
    data, headers = create_annotated_dataset([5] * 300, ["owl"] * 300, [f"{index}.wav" for index in range(300)])
    recipe = fit_audio_settings(Recipe(), data.clips, headers, data.events)
    assert fit_schedule_to_dataset(recipe, data, headers).epochs == round(60 * 3**0.5)


@pytest.mark.parametrize(
    ("keywords", "clip_count", "sample_rate", "duration", "expected"),
    [
        ({}, 500, 44_100, 5.0, True),
        ({}, 500, 16_000, 2.5, True),
        ({}, 499, 44_100, 5.0, False),
        ({}, 500, 8000, 5.0, False),
        ({}, 500, 44_100, 1.0, False),
        ({"window_seconds": 1.0}, 500, 44_100, 5.0, False),
        ({"pretrained": False}, 500, 44_100, 5.0, False),
        ({"pretrained": "weights.safetensors"}, 500, 44_100, 5.0, False),
        ({"drop_stages": 0}, 500, 44_100, 5.0, False),
        ({"n_mels": 40}, 500, 44_100, 5.0, False),
        ({"backbone": "resnet34"}, 500, 44_100, 5.0, False),
    ],
)
def test_suits_high_resolution_needs_open_keywords_and_enough_audio(
    keywords, clip_count, sample_rate, duration, expected
):
    headers = {AudioFile("audio", f"{index}.wav"): AudioHeader(sample_rate, duration) for index in range(clip_count)}
    assert suits_high_resolution(Recipe(**keywords), [Clip(file) for file in headers], headers) == expected


@pytest.mark.parametrize(
    ("keywords", "use_high_resolution", "expected"),
    [
        ({}, True, ("mobilenetv3_large_100.ra_in1k", "softmax_bce", (128, 256))),
        ({"loss": "focal"}, True, ("mobilenetv3_large_100.ra_in1k", "focal", (128, 256))),
        ({}, False, ("resnet18.a1_in1k", "bce", (64, 128))),
        ({"backbone": "resnet34"}, False, ("resnet34", "bce", (64, 128))),
    ],
)
def test_fit_network_settings_sets_the_loss_and_the_input_size(keywords, use_high_resolution, expected):
    recipe = fit_to_files(fit_network_settings(Recipe(**keywords), use_high_resolution), [44_100], [5.0])
    assert (recipe.backbone, recipe.loss, recipe.input_shape[1:]) == expected


@pytest.mark.parametrize(
    ("keywords", "use_high_resolution", "expected"),
    [({}, True, 0.02), ({}, False, 0.1), ({"frequency_stretch": 0}, True, 0), ({"frequency_stretch": 0.3}, True, 0.3)],
)
def test_fit_network_settings_fills_only_an_unset_frequency_stretch(keywords, use_high_resolution, expected):
    assert fit_network_settings(Recipe(**keywords), use_high_resolution).frequency_stretch == expected


@pytest.mark.parametrize("sample_rate", [8000, 16_000, 22_050, 32_000, 48_000])
def test_fit_audio_settings_gives_mobilenet_at_most_256_frames(sample_rate):
    assert 250 < fit_to_files(fit_network_settings(Recipe(), True), [sample_rate], [5.0]).frames <= 256


def test_fit_audio_settings_limits_the_resolution_of_short_narrow_band_clips():
    recipe = fit_to_files(fit_network_settings(Recipe(), True), [8000], [0.7])
    assert (recipe.hop_length, recipe.n_mels) == (40, 64)
