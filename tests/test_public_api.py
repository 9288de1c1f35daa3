"""The names, parameters and command-line options of commit ac843d0 still exist. Additions are allowed."""

import inspect
import json
import operator
import re
import shutil
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

import kagglekit as kk
from kagglekit import cli

FIXTURES = Path(__file__).with_name("format1_fixtures")
SNAPSHOT = json.loads((FIXTURES / "public_api.json").read_text())


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)


# The default recipe may change between releases, and the changelog lists each change.
CHANGED_DEFAULTS = {(":Recipe", name) for name in ("aggregate", "backbone", "loss", "frequency_stretch")}


def resolve_name(qualified_name):
    module_name, name = qualified_name.split(":")
    if module_name == "mounts":  # kernels import this module explicitly
        return getattr(import_module("kagglekit.mounts"), name)
    return operator.attrgetter(f"{module_name}.{name}".lstrip("."))(kk)


def assert_has_released_attributes(result, function_name):
    assert [name for name in SNAPSHOT["attributes"][function_name] if not hasattr(result, name)] == []


@pytest.mark.parametrize("qualified_name", SNAPSHOT["signatures"])
def test_signature_keeps_released_parameters(qualified_name):
    parameters = dict(inspect.signature(resolve_name(qualified_name)).parameters)
    positions = {name: position for position, name in enumerate(parameters)}
    for expected in SNAPSHOT["signatures"][qualified_name]:
        if expected["kind"] == "VAR_KEYWORD":  # callers never write its name
            assert any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            continue
        assert expected["name"] in parameters
        parameter = parameters.pop(expected["name"])
        actual = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            actual["position"] = positions[parameter.name]
        if parameter.default is not parameter.empty and "default" in expected:
            actual["default"] = repr(parameter.default)
        if (qualified_name, expected["name"]) in CHANGED_DEFAULTS:
            expected = expected | {"default": actual["default"]}
        assert actual == expected
    for parameter in parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert is_variadic or parameter.default is not parameter.empty, f"New parameter {parameter.name} is required."


@pytest.mark.parametrize("name", SNAPSHOT["recipes"])
def test_get_recipe_keeps_released_presets(name):
    recipe = kk.get_recipe(name)
    expected = SNAPSHOT["recipes"][name]
    assert {keyword: getattr(recipe, keyword) for keyword in expected} == expected


def test_limits_keeps_released_values():
    assert {name: repr(getattr(kk.limits, name)) for name in SNAPSHOT["limits"]} == SNAPSHOT["limits"]


@pytest.mark.parametrize("verb", SNAPSHOT["commands"])
def test_main_keeps_released_options(verb, capsys):
    try:
        exit_code = cli.main([verb, "--help"])
    except SystemExit as error:
        exit_code = error.code
    assert exit_code == 0
    options = set(re.findall(r"--[a-z][a-z0-9-]*", capsys.readouterr().out))
    assert set(SNAPSHOT["commands"][verb]) - options == set()


def test_read_dataset_returns_released_attributes():
    data = kk.read_dataset(FIXTURES / "audio/segments.csv", FIXTURES / "audio/unlabelled")
    assert isinstance(data, kk.Dataset)
    assert_has_released_attributes(data, "read_dataset")
    assert (len(data), len(data[:3])) == (4, 3)
    clip = data.clips[1]
    assert (clip.file.path.name, clip.start, clip.end) == ("first.flac", 1, 2)


def test_load_returns_released_attributes():
    model = kk.load(FIXTURES / "models/meanmax")
    assert isinstance(model, kk.Ensemble)
    assert_has_released_attributes(model, "load")
    assert isinstance(model.members[0].recipe, kk.Recipe)


def test_tune_returns_released_attributes(tmp_path):
    keywords = json.loads((FIXTURES / "metadata.json").read_text())["recipe_keywords"]
    data = kk.read_dataset(FIXTURES / "audio/train.csv")
    search = kk.tune(data, out=tmp_path / "search", particles=1, iterations=1, devices=["cpu"], **keywords)
    assert_has_released_attributes(search, "tune")


def test_submit_returns_released_attributes(tmp_path):
    competition_directory = tmp_path / "competition"
    shutil.copytree(FIXTURES / "audio/test", competition_directory / "test")
    shutil.copy(FIXTURES / "kernel/sample-clips.csv", competition_directory / "sample_submission.csv")
    report = kk.submit(FIXTURES / "models/meanmax", competition_directory, out=tmp_path / "submission.csv")
    assert_has_released_attributes(report, "submit")


def test_sonyc_evaluate_returns_released_attributes(tmp_path):
    taxonomy_path = tmp_path / "taxonomy.yaml"
    taxonomy_path.write_text("coarse: {1: tone}\nfine: {1: {1: beep}}")
    filenames = ["first.wav", "second.wav"]
    columns = {"split": "validate", "sensor_id": 1, "audio_filename": filenames, "annotator_id": 0}
    annotations = pd.DataFrame(columns | {"1-1_beep_presence": [1, 0], "1_tone_presence": [1, 0]})
    predictions = pd.DataFrame({"1_tone": [0.9, 0.1]}, pd.Index(filenames, name="audio_filename"))
    assert_has_released_attributes(kk.sonyc.evaluate(predictions, annotations, taxonomy_path), "sonyc.evaluate")
