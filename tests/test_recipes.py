import dataclasses
import functools
import inspect
import itertools
import math
import pickle
import typing

import librosa
import numpy as np
import pytest

from kagglekit.configs import FeatureConfig, ScheduleConfig
from kagglekit.metrics import METRICS
from kagglekit.recipes import CHOICES, Recipe, RecipeKeywords, describe_keywords, get_callable_name, is_custom

KEYWORD_DESCRIPTIONS = {keyword.name: keyword for keyword in describe_keywords()}
NUMERIC_KEYWORDS = [keyword for keyword in describe_keywords() if keyword.number_range is not None]


def test_recipe_keywords_equal_the_fields():
    assert typing.get_type_hints(RecipeKeywords) == typing.get_type_hints(Recipe)
    assert RecipeKeywords.__required_keys__ == frozenset()


def test_describe_keywords_covers_every_field_in_sentences():
    assert list(KEYWORD_DESCRIPTIONS) == [field.name for field in dataclasses.fields(Recipe)]
    for keyword in describe_keywords():
        assert keyword.description[0].isupper(), keyword.name
        assert keyword.description.endswith("."), keyword.name
        assert (keyword.default == "fitted") == ("It is fitted" in keyword.description), keyword.name


def test_describe_keywords_keeps_groups_adjacent():
    groups = [group for group, _ in itertools.groupby(keyword.group for keyword in describe_keywords())]
    assert len(groups) == len(set(groups))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("dropout", "0.2"), ("head", "meanmax"), ("epochs", "fitted"), ("fmax", "sample_rate / 2"), ("lr_decay", "None")],
)
def test_describe_keywords_gives_the_default_as_text(name, expected):
    assert KEYWORD_DESCRIPTIONS[name].default == expected


def test_choices_name_only_existing_metrics():
    assert set(CHOICES["metric"]) == set(METRICS)


def test_recipe_docstring_contains_every_description():
    docstring = " ".join(inspect.getdoc(Recipe).split())
    assert "aggregate : {'adaptive', 'mean', 'max'}, default: adaptive" in docstring
    for keyword in describe_keywords():
        assert f"\n{keyword.name} : " in inspect.getdoc(Recipe)
        assert keyword.description in docstring


@pytest.mark.parametrize("keyword", NUMERIC_KEYWORDS, ids=lambda keyword: keyword.name)
def test_recipe_rejects_values_outside_a_numeric_range(keyword):
    bounds = keyword.number_range
    for value in (bounds.minimum - 1, bounds.maximum + 1, math.nan, "3", [3]):
        with pytest.raises(ValueError, match=f"^{keyword.name}=.* must be (a number|an integer)"):
            Recipe(**{keyword.name: value})


@pytest.mark.parametrize("name", sorted(KEYWORD_DESCRIPTIONS.keys() - {"pretrained"}))
def test_recipe_names_the_keyword_of_a_wrong_type(name):
    with pytest.raises(ValueError, match=f"^{name}="):
        Recipe(**{name: object()})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sample_rate": 16_000, "n_fft": 256, "n_mels": 128}, "leaves 13 mel filters empty"),
        ({"sample_rate": 44_100, "fmax": 30_000}, "fmax=30000 is above the Nyquist frequency of 22050 Hz"),
        ({"fmin": 500, "fmax": 500}, "fmin=500 must lie below"),
        ({"n_fft": 256, "win_length": 512}, "win_length=512 exceeds n_fft=256"),
        ({"window_seconds": 1, "crop_seconds": 2}, "crop_seconds=2.0 exceeds window_seconds=1.0"),
        ({"sample_rate": 16_000, "hop_length": 1, "window_seconds": 10}, "160,001 frames"),
        ({"epochs": 2.5}, "epochs=2.5 must be an integer of at least 1"),
        ({"epochs": True}, "epochs=True"),
        ({"dropout": None}, "dropout=None"),
        ({"loss": "hinge"}, "loss='hinge'.*focal"),
        ({"pretrained": None}, "pretrained=None"),
        ({"pretrained": 3}, "pretrained=3"),
        ({"backbone_args": {"checkpoint_path": "weights.pt"}}, "may not hold 'checkpoint_path'"),
        ({"backbone_args": {"act_layer": print}}, "saved as JSON"),
    ],
)
def test_recipe_rejects_invalid_settings(overrides, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**overrides)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("normalize", True, "window"),
        ("normalize", False, "none"),
        ("normalize", None, "none"),
        ("semi", None, "none"),
        ("spec_augment", True, 0.15),
        ("spec_augment", False, 0.0),
        ("epochs", 3.0, 3),
        ("epochs", np.int64(3), 3),
        ("top_db", 60, 60.0),
        ("lr_decay_epochs", None, None),
        ("backbone_args", {"layers": (1, 2)}, {"layers": [1, 2]}),
    ],
)
def test_recipe_converts_values_to_one_representation(name, value, expected):
    actual = getattr(Recipe(**{name: value}), name)
    assert actual == expected
    assert type(actual) is type(expected)


def test_recipe_is_hashable_and_picklable():
    recipe = Recipe(backbone_args={"layers": [1, 2]})
    copy = pickle.loads(pickle.dumps(recipe))
    assert {recipe: "value"}[copy] == "value"
    assert recipe != Recipe()


def test_replace_suggests_the_closest_keyword():
    with pytest.raises(ValueError, match=r"'n_mel' is not a recipe keyword\. Did you mean 'n_mels'"):
        Recipe().replace(n_mel=3)


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize("mel_scale", ["slaney", "htk"])
def test_count_empty_mel_filters_matches_librosa(mel_scale):
    random = np.random.default_rng(0)
    for _ in range(40):
        sample_rate = int(random.choice([8000, 22_050, 44_100]))
        n_fft = int(random.choice([64, 256, 1024]))
        n_mels = int(random.integers(8, 200))
        fmin = float(random.integers(0, 300))
        filters = librosa.filters.mel(sr=sample_rate, n_fft=n_fft, n_mels=n_mels, fmin=fmin, htk=mel_scale == "htk")
        recipe = Recipe(sample_rate=sample_rate, fmin=fmin, mel_scale=mel_scale)
        assert recipe.count_empty_mel_filters(n_fft, n_mels) == np.count_nonzero(filters.max(axis=1) < 1e-12)


def test_configs_hold_the_recipe_values():
    recipe = Recipe(sample_rate=8000, n_fft=512, hop_length=80, n_mels=40, channels="hpss", drop_stages=1)
    recipe = recipe.replace(window_seconds=2, crop_seconds=1, epochs=3, batch_size=4, lr=0.1)
    assert recipe.feature_config == FeatureConfig(
        sample_rate=8000,
        n_fft=512,
        hop_length=80,
        n_mels=40,
        win_length=None,
        fmin=0.0,
        fmax=None,
        mel_scale="slaney",
        hpss_top_db=80.0,
    )
    assert recipe.window_config.frames == 201
    assert recipe.window_config.crop_frames == 101
    assert recipe.normalization_config.delta_channel_count == 1
    assert recipe.network_config.input_size == (40, 201)
    assert recipe.network_config.in_channels == 3
    assert recipe.schedule_config == ScheduleConfig(epochs=3, batch_size=4, lr=0.1, lr_decay=None, lr_decay_epochs=2)


@pytest.mark.parametrize(
    ("config_name", "keyword"),
    [
        ("feature_config", "sample_rate"),
        ("window_config", "window_seconds"),
        ("network_config", "drop_stages"),
        ("schedule_config", "epochs"),
    ],
)
def test_configs_name_the_keyword_that_is_not_fitted(config_name, keyword):
    with pytest.raises(ValueError, match=f"Pass {keyword}="):
        getattr(Recipe(), config_name)


def test_is_custom_accepts_callables_and_their_saved_names():
    assert [is_custom(value) for value in (print, "custom:loss", "bce", None)] == [True, True, False, False]


def test_get_callable_name_handles_partials_and_instances():
    assert get_callable_name(functools.partial(round, ndigits=2)) == "round"
    assert get_callable_name(Recipe()) == "Recipe"
