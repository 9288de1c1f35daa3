"""The literal digests and cache keys here were computed with the release that defined format 1."""

import json
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from kagglekit import serializers
from kagglekit.audio_files import AudioFile, Clip
from kagglekit.recipes import Recipe
from kagglekit.serializers import (
    ADDED_RECIPE_KEYWORDS,
    FORMAT_1_RECIPE_KEYWORDS,
    NewerFormatError,
    compute_digest,
    deserialize_recipe,
    find_identity_differences,
    format_clip_cache_key,
    format_feature_cache_key,
    serialize_recipe,
)

DEFAULT_RECIPE_DIGEST = "099f35f3d6a9e29e"
RECIPE_FIELDS = {keyword.name: keyword for keyword in fields(Recipe)}
MANIFEST_PATH = Path(__file__).parent / "format1" / "model" / "kagglekit-model.json"


@dataclass(frozen=True, kw_only=True)
class ExtendedRecipe(Recipe):
    """A later version's Recipe, with a keyword whose default differs from format 1 behaviour."""

    warmup_epochs: int = field(default=3, metadata=RECIPE_FIELDS["seed"].metadata)


@pytest.fixture
def added_keyword(monkeypatch):
    monkeypatch.setattr(serializers, "Recipe", ExtendedRecipe)
    monkeypatch.setitem(ADDED_RECIPE_KEYWORDS, "warmup_epochs", 0)


def test_compute_digest_matches_the_release():
    parts = [np.arange(3, dtype="<i8"), {"b": 1, "a": None}, np.array(["x"], dtype=object)]
    assert compute_digest(*parts) == "4282f3763d53851c"


def test_keyword_tables_list_every_recipe_field_exactly_once():
    listed_keywords = sorted([*FORMAT_1_RECIPE_KEYWORDS, *ADDED_RECIPE_KEYWORDS])
    recipe_keywords = sorted(RECIPE_FIELDS)
    assert listed_keywords == recipe_keywords, "Add each new Recipe keyword to ADDED_RECIPE_KEYWORDS."


def test_format_1_keyword_table_matches_the_release():
    assert compute_digest(dict(FORMAT_1_RECIPE_KEYWORDS)) == DEFAULT_RECIPE_DIGEST
    assert compute_digest(serialize_recipe(deserialize_recipe({}))) == DEFAULT_RECIPE_DIGEST


def test_serialize_recipe_round_trips_through_json():
    recipe = Recipe(channels="hpss", epochs=7, fmax=4000, backbone_args={"depths": (1, 2)}, pretrained=False)
    assert deserialize_recipe(json.loads(json.dumps(serialize_recipe(recipe)))) == recipe


def test_serialize_recipe_reduces_callables_to_names():
    values = serialize_recipe(Recipe(loss=np.hypot, augment=partial(np.roll, shift=1)))
    assert values["loss"] == "custom:hypot"
    assert values["augment"] == "custom:roll"


@pytest.mark.parametrize(
    ("pretrained", "expected"),
    [(True, True), (False, False), ("weights/a.pt", "a.pt"), (Path("weights/a.pt"), "a.pt")],
)
def test_serialize_recipe_stores_no_directory_of_pretrained_weights(pretrained, expected):
    assert serialize_recipe(Recipe(pretrained=pretrained))["pretrained"] == expected


def test_serialize_recipe_omits_an_added_keyword_only_at_its_format_1_value(added_keyword):
    assert "warmup_epochs" not in serialize_recipe(ExtendedRecipe(warmup_epochs=0))
    assert serialize_recipe(ExtendedRecipe())["warmup_epochs"] == 3


def test_deserialize_recipe_gives_a_missing_key_its_format_1_value(added_keyword):
    recipe = deserialize_recipe({"epochs": 4})
    assert recipe.warmup_epochs == 0
    assert compute_digest(serialize_recipe(recipe.replace(epochs=None))) == DEFAULT_RECIPE_DIGEST


def test_deserialize_recipe_rejects_an_unknown_key():
    with pytest.raises(NewerFormatError, match=r"future_keyword\. Upgrade kagglekit"):
        deserialize_recipe({"future_keyword": 1})


def test_find_identity_differences_matches_a_released_identity_after_a_keyword_is_added(added_keyword):
    stored = json.loads(MANIFEST_PATH.read_text())["identity"]
    recipe = deserialize_recipe({key: stored[key] for key in stored.keys() & FORMAT_1_RECIPE_KEYWORDS.keys()})
    digests = {key: stored[key] for key in stored.keys() - FORMAT_1_RECIPE_KEYWORDS.keys()}
    assert find_identity_differences(stored, serialize_recipe(recipe) | digests) == []
    assert find_identity_differences(stored, stored | {"warmup_epochs": 0}) == []
    changed = serialize_recipe(replace(recipe, warmup_epochs=3)) | digests
    assert find_identity_differences(stored, changed) == ["warmup_epochs"]


def test_find_identity_differences_reports_changed_removed_and_added_keys():
    stored = {"epochs": 2, "data": "a", "noisy": "b", "seed": 0}
    expected = {"epochs": 3, "data": "a", "teacher": "c"}
    assert find_identity_differences(stored, expected) == ["epochs", "noisy", "teacher"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "features-7bbfee04c5f80c9e"),
        ({"channels": "copies", "top_db": 60}, "features-7bbfee04c5f80c9e"),
        ({"channels": "hpss", "top_db": 60}, "features-8773bad17e9f5027"),
        ({"win_length": 200, "fmin": 20, "fmax": 3500, "mel_scale": "htk"}, "features-4b36d72ab3f019b3"),
    ],
)
def test_format_feature_cache_key_matches_the_release(overrides, expected):
    recipe = Recipe(sample_rate=8000, n_fft=256, hop_length=128, n_mels=24, **overrides)
    assert format_feature_cache_key(recipe.feature_config) == expected


@pytest.mark.parametrize(("start", "end", "expected"), [(0.0, None, "abc"), (0.5, 2.25, "abc|0.5|2.25|1.0")])
def test_format_clip_cache_key_matches_the_release(start, end, expected):
    clip = Clip(AudioFile("audio", "a.wav"), start, end)
    assert format_clip_cache_key("abc", clip, window_seconds=1.0) == expected
