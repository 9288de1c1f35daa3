import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kagglekit as kk
from kagglekit._storage import UNFINISHED_PREFIX
from kagglekit.ensemble import (
    MANIFEST_NAME,
    OutOfFold,
    attach_file,
    copy_for_scoring,
    copy_member,
    get_out_of_fold,
    open_model,
    open_trained_model,
    save_ensemble,
)
from kagglekit.serializers import NewerFormatError

FORMAT_1_DIRECTORY = Path(__file__).with_name("format1")
WEIGHTS_FILE = "member-0-0.safetensors"


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY / "model", tmp_path / "copy")


def read_manifest(directory):
    return json.loads((directory / MANIFEST_NAME).read_text())


def set_manifest_value(directory, keys, value):
    manifest = read_manifest(directory)
    container = manifest
    for key in keys[:-1]:
        container = container[key]
    container[keys[-1]] = value
    (directory / MANIFEST_NAME).write_text(json.dumps(manifest))


def test_load_opens_a_format_1_model_with_unchanged_predictions():
    model = kk.load(FORMAT_1_DIRECTORY / "model")
    expected = pd.read_csv(FORMAT_1_DIRECTORY / "expected.csv", index_col=0)
    predictions = kk.predict(model, FORMAT_1_DIRECTORY / "audio")
    np.testing.assert_allclose(predictions.loc[expected.index, expected.columns], expected, atol=1e-3)
    assert model.score == pytest.approx(kk.metrics.lwlrap(model.oof_truth, model.oof))
    assert model.history.groupby("fold").size().to_dict() == {0: 12, 1: 12}


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["format"], 3, "format 3, newer than"),
        (["members", 0, "future_key"], 1, "future_key"),
        (["members", 0, "recipe", "future_keyword"], 1, "future_keyword"),
    ],
)
def test_load_requests_an_upgrade_for_a_newer_manifest(model_directory, keys, value, message):
    set_manifest_value(model_directory, keys, value)
    with pytest.raises(NewerFormatError, match=f"{message}.* Upgrade kagglekit"):
        kk.load(model_directory)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["members", 0, "file"], "../x.safetensors", "not the name of a file inside the directory"),
        (["members", 0, "file"], "x.safetensors", "no recorded size"),
        (["members", 0, "classes"], ["zebra"], "classes that the model does not have"),
        (["members", 0, "recipe", "backbone"], "hf-hub:x/y", "external backbone"),
        (["members", 0, "recipe", "n_mels"], None, "n_mels"),
        (["members", 0, "recipe", "window_seconds"], None, "window_seconds"),
        (["weights", 0, 0], -1, "weights has a negative"),
        (["priors", 0], None, "priors has a negative or non-finite"),
        (["method"], "median", "method='median'"),
    ],
)
def test_load_rejects_an_invalid_manifest_value(model_directory, keys, value, message):
    set_manifest_value(model_directory, keys, value)
    with pytest.raises(ValueError, match=f"is damaged: .*{re.escape(message)}"):
        kk.load(model_directory)


def test_load_rejects_a_manifest_without_a_required_key(model_directory):
    manifest = read_manifest(model_directory)
    del manifest["weights"]
    (model_directory / MANIFEST_NAME).write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="KeyError: 'weights'"):
        kk.load(model_directory)


def test_load_rejects_a_truncated_manifest(model_directory):
    (model_directory / MANIFEST_NAME).write_text("{")
    with pytest.raises(ValueError, match=r"is damaged: .*JSONDecodeError"):
        kk.load(model_directory)


def test_load_rejects_a_missing_file(model_directory):
    (model_directory / WEIGHTS_FILE).unlink()
    with pytest.raises(ValueError, match=f"{WEIGHTS_FILE} is missing"):
        kk.load(model_directory)


def test_load_rejects_a_flipped_bit(model_directory):
    content = bytearray((model_directory / WEIGHTS_FILE).read_bytes())
    content[-5] ^= 1
    (model_directory / WEIGHTS_FILE).write_bytes(content)
    with pytest.raises(ValueError, match=f"{WEIGHTS_FILE} has changed"):
        kk.load(model_directory)


def test_load_rejects_a_link_to_another_directory(model_directory, tmp_path):
    target = (model_directory / WEIGHTS_FILE).rename(tmp_path / WEIGHTS_FILE)
    (model_directory / WEIGHTS_FILE).symlink_to(target)
    with pytest.raises(ValueError, match="is a link to a file outside"):
        kk.load(model_directory)


def test_load_distinguishes_an_empty_directory_from_an_unfinished_run(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a model directory"):
        kk.load(tmp_path)
    (tmp_path / f"{UNFINISHED_PREFIX}run.json").touch()
    with pytest.raises(ValueError, match="contains an unfinished run"):
        kk.load(tmp_path)


def test_load_names_the_parameter_with_a_wrong_type(model_directory):
    with pytest.raises(TypeError, match=r"^path must be"):
        kk.load(3)
    with pytest.raises(TypeError, match=r"^networks must be"):
        kk.load(model_directory, networks="Network")
    with pytest.raises(TypeError, match=r"^Each factory in networks"):
        kk.load(model_directory, networks={"Network": 3})


@pytest.mark.parametrize("networks", [abs, [abs], {"abs": abs}])
def test_open_model_resolves_factories_by_name(model_directory, networks):
    set_manifest_value(model_directory, ["members", 0, "network"], "abs")
    with pytest.raises(ValueError, match=r"networks=\{'abs': factory\}"):
        open_model(model_directory).check_factories()
    model = open_model(model_directory, networks)
    assert [model.get_factory(member) for member in model.members] == [abs, None]


def test_open_model_accepts_a_single_factory_with_another_name(model_directory):
    set_manifest_value(model_directory, ["members", 0, "network"], "Network")
    assert open_model(model_directory, abs).networks == {"Network": abs}


def test_open_trained_model_rejects_a_model_without_members(model_directory):
    with pytest.raises(ValueError, match="has no finished fold"):
        open_trained_model(replace(open_model(model_directory), members=[]))


def test_save_ensemble_keeps_the_format_1_keys_and_values(model_directory):
    original = read_manifest(model_directory)
    model = kk.load(model_directory)
    saved = save_ensemble(model, get_out_of_fold(model), model.history)
    manifest = read_manifest(model_directory)
    assert list(manifest) == list(original)
    for key in original.keys() - {"members", "tables", "files"}:
        assert manifest[key] == original[key], key
    assert list(manifest["members"][0]) == list(original["members"][0])
    assert saved.members == model.members
    pd.testing.assert_frame_equal(saved.oof, model.oof)


def test_save_ensemble_replaces_tables_and_preserves_ambiguous_ids(model_directory):
    model = kk.load(model_directory)
    truth = pd.DataFrame(np.eye(2, 6), index=pd.Index(["007", "NA"], name="id"), columns=model.classes)
    scores = truth / 2
    truth.iloc[0, 3] = np.nan
    saved = save_ensemble(model, OutOfFold(scores, truth, np.array([0, 1]), np.array([5, 6])))
    np.testing.assert_array_equal(saved.oof_truth, truth)
    assert saved.score == 1
    assert saved.oof_folds.to_dict("index") == {"007": {"fold": 0, "group": 5}, "NA": {"fold": 1, "group": 6}}
    assert {path.name for path in model_directory.glob("*.csv")} == set(saved.tables.values())


def test_save_ensemble_writes_only_data_files_and_no_paths(model):
    assert {path.suffix for path in model.path.iterdir()} == {".json", ".safetensors", ".csv"}
    assert "/" not in (model.path / MANIFEST_NAME).read_text()


def test_copy_member_renames_weights_and_exports(model_directory, tmp_path):
    model = kk.load(model_directory)
    export_source = model.members[1].file
    copied = copy_member(model, replace(model.members[0], forms={"int8": export_source}), tmp_path, "renamed")
    assert copied.forms == {"int8": "renamed-int8.onnx"}
    assert (tmp_path / "renamed.safetensors").read_bytes() == model.read_file(WEIGHTS_FILE)
    assert (tmp_path / "renamed-int8.onnx").read_bytes() == model.read_file(export_source)


def test_summary_describes_each_member():
    summary = kk.load(FORMAT_1_DIRECTORY / "model").summary()
    expected = {"network": "test_resnet", "input": "24 x 32 at 8000 Hz", "weight": 0.5, "forms": "torch"}
    assert summary.to_dict("records") == [expected | {"fold": 0}, expected | {"fold": 1}]


def test_repr_shows_the_score_and_the_state():
    model = replace(kk.load(FORMAT_1_DIRECTORY / "model"), score=0.5)
    assert repr(model) == "Ensemble(2 members, 6 classes, out-of-fold lwlrap 0.5000)"
    assert repr(replace(model, score=None, finished=False)) == "Ensemble(2 members, 6 classes, no score, unfinished)"


def test_repr_html_escapes_class_names():
    page = replace(kk.load(FORMAT_1_DIRECTORY / "model"), classes=["<script>"])._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<table" in page


def test_attach_file_replaces_the_previous_content(model_directory):
    model = open_model(model_directory)
    assert model.read_attachment("settings.json") is None
    attach_file(attach_file(model, "settings.json", b"1"), "settings.json", b"2")
    assert kk.load(model_directory).read_attachment("settings.json") == b"2"
    assert len(list(model_directory.glob("settings-*"))) == 1
    assert read_manifest(model_directory)["format"] == 2


def test_copy_for_scoring_keeps_attachments_except_tables(model_directory, tmp_path):
    model = attach_file(open_model(model_directory), "settings.json", b"1")
    model = attach_file(model, "leaderboard.csv", b"name,score\nprobe,0.5\n")
    assert model.leaderboard.to_dict("records") == [{"name": "probe", "score": 0.5}]
    for max_file_count in (2, 50):
        output_directory = tmp_path / f"copy-{max_file_count}"
        output_directory.mkdir()
        copy_for_scoring(model, output_directory, max_file_count)
        copied = kk.load(output_directory)
        assert copied.read_attachment("settings.json") == b"1"
        assert copied.leaderboard is None
