import pytest

import kagglekit as kk
from kagglekit.encoder_keywords import check_unused_keywords
from kagglekit.models import resolve_network_settings


@pytest.mark.parametrize(
    ("recipe", "name", "value"),
    [
        ("probe", "backbone", "resnet34"),
        ("probe", "batch_size", 4),
        ("finetune", "head", "dense"),
        ("finetune", "normalize", "fixed"),
    ],
)
def test_train_rejects_a_keyword_that_has_no_effect(data, tmp_path, recipe, name, value):
    with pytest.raises(ValueError, match=f"{name}={value!r} has no effect on the recipe {recipe!r}"):
        kk.train(data, recipe, encoder="openai/whisper-tiny", out=tmp_path / "model", **{name: value})
    assert not (tmp_path / "model").exists()


def test_check_unused_keywords_accepts_the_recipe_of_a_member():
    recipe = resolve_network_settings(kk.get_recipe("finetune", batch_size=4))
    check_unused_keywords(recipe)
    with pytest.raises(ValueError, match="drop_stages=1 has no effect"):
        check_unused_keywords(recipe.replace(drop_stages=1))
