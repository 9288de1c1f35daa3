from types import SimpleNamespace

import pytest

from kagglekit.predictors import Extra, parse_extras

FIELDS = {"function": abs, "sample_rate": 8000, "classes": ["owl"], "weight": 0.5}


@pytest.mark.parametrize("item", [Extra(**FIELDS), FIELDS, tuple(FIELDS.values()), SimpleNamespace(**FIELDS)])
def test_parse_extras_accepts_every_form(item):
    assert parse_extras([item]) == [Extra(abs, 8000, ["owl"], 0.5)]


def test_parse_extras_accepts_none_and_a_single_extra():
    assert parse_extras(None) == []
    assert parse_extras(FIELDS) == parse_extras(Extra(**FIELDS)) == [Extra(**FIELDS)]


@pytest.mark.parametrize("extra", [abs, [abs], [(abs, 8000)]])
def test_parse_extras_names_the_parameter(extra):
    with pytest.raises(TypeError, match="extra must be a list of Extra"):
        parse_extras(extra)


@pytest.mark.parametrize(
    ("name", "value"), [("function", 3), ("sample_rate", 32), ("classes", "owl"), ("classes", ()), ("weight", -1)]
)
def test_extra_names_an_invalid_field(name, value):
    with pytest.raises(ValueError, match=f"^{name}="):
        Extra(**FIELDS | {name: value})
