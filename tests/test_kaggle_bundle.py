import json
import math
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from support import TINY_RECIPE, SmallNetwork, adopt_networks

import kagglekit as kk
from kagglekit import kaggle_bundle, mounts
from kagglekit.ensemble import copy_member, save_ensemble

REPOSITORY_ROOT = Path(__file__).parents[1]
KAGGLE_NAMES = {"user": "someone", "competition": "birdclef-2026"}
USER_CODE = """
from pathlib import Path
import onnx.reference
from support import SmallNetwork

session = onnx.reference.ReferenceEvaluator(str(Path(__file__).with_name("external.onnx")))
networks = {"SmallNetwork": SmallNetwork}
extra = [(lambda waveforms: session.run(None, {"waveforms": waveforms})[0], 4000, ["hum", "beep"], 1.0)]

def postprocess(table):
    return table / 2
"""


class ConstantScorer(torch.nn.Module):
    def forward(self, waveforms):
        return waveforms[:, :2] * 0 + 0.25


@pytest.fixture
def custom_model(tmp_path):
    return adopt_networks(tmp_path / "model", SmallNetwork(6))


@pytest.fixture(autouse=True)
def downloaded_requirements(monkeypatch):
    requirements = []
    monkeypatch.setattr(kaggle_bundle, "download_wheels", lambda names, directory: requirements.extend(names))
    return requirements


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def execute_kernel(notebook_path, working_directory, monkeypatch):
    """Execute the notebook offline, verify that it imported the bundled wheel, and return its submission."""
    monkeypatch.setenv("KAGGLEKIT_INPUT", str(working_directory / "input"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT / "tests"), prepend=":")
    notebook = nbformat.read(notebook_path, as_version=4)
    notebook.cells[-1].source += "\nassert kagglekit.__file__.startswith(install_directory)"
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": working_directory}}).execute()
    return pd.read_csv(working_directory / "submission.csv", index_col=0)


@pytest.mark.parametrize(
    ("competition", "gpu", "expected_gpu"),
    [
        ("birdclef-2026", None, False),
        ("birdclef-2099", None, False),
        ("birdclef-2026", True, True),
        ("freesound-audio-tagging-2019", None, True),
        ("a_long_name" * 8, False, False),
    ],
)
def test_bundle_writes_a_flat_dataset_and_an_offline_kernel(model, tmp_path, competition, gpu, expected_gpu):
    dataset, kernel = kk.bundle(model, out=tmp_path, user="someone", competition=competition, gpu=gpu, time_limit=600)
    assert all(path.is_file() and re.fullmatch(r"[\w.-]+", path.name) for path in dataset.iterdir())
    assert kk.load(dataset).files == {member.file: model.files[member.file] for member in model.members}
    assert kk.load(dataset).score == model.score
    assert list(dataset.glob("*.csv")) == []
    assert json.loads((dataset / "kagglekit-model.json").read_text())["format"] == 1
    dataset_metadata = json.loads((dataset / "dataset-metadata.json").read_text())
    assert re.fullmatch(r"[a-z0-9-]{6,50}", dataset_metadata["title"])
    kernel_metadata = json.loads((kernel / "kernel-metadata.json").read_text())
    assert kernel_metadata["enable_internet"] is False
    assert kernel_metadata["enable_gpu"] is expected_gpu
    assert ("machine_shape" in kernel_metadata) is expected_gpu
    assert kernel_metadata["dataset_sources"] == [dataset_metadata["id"]]
    assert kernel_metadata["competition_sources"] == [competition]


@pytest.mark.parametrize("parameter", KAGGLE_NAMES)
@pytest.mark.parametrize("value", ["a b", "x'); import os #", "a/b", "", "name\n", None])
def test_bundle_rejects_an_invalid_slug(tmp_path, parameter, value):
    with pytest.raises(ValueError, match=f"^{parameter}=.* must be the name in its Kaggle URL"):
        kk.bundle("model", out=tmp_path, **KAGGLE_NAMES | {parameter: value})


@pytest.mark.parametrize(
    ("parameter", "value"), [("out", 1), ("code", 1), ("files", "a.onnx"), ("files", [1]), ("packages", "onnx")]
)
def test_bundle_names_a_parameter_of_the_wrong_type(tmp_path, parameter, value):
    with pytest.raises(TypeError, match=f"{parameter} must be"):
        kk.bundle("model", **KAGGLE_NAMES | {"out": tmp_path, parameter: value})


@pytest.mark.parametrize("file_name", ["with space.txt", "weights.zip", "dataset-metadata.json"])
def test_bundle_rejects_a_file_that_an_upload_would_change(model, tmp_path, file_name):
    (tmp_path / file_name).touch()
    with pytest.raises(ValueError, match="would rename, extract or overwrite"):
        kk.bundle(model, out=tmp_path / "bundle", files=[tmp_path / file_name], **KAGGLE_NAMES)
    assert list(tmp_path.iterdir()) == [tmp_path / file_name]


def test_bundle_requires_code_for_a_bundle_with_code(model, tmp_path):
    (tmp_path / "custom.py").write_text("extra = []")
    arguments = KAGGLE_NAMES | {"out": tmp_path / "bundle"}
    dataset, _ = kk.bundle(model, code=tmp_path / "custom.py", **arguments)
    with pytest.raises(ValueError, match="which the new bundle would lack"):
        kk.bundle(dataset, **arguments)
    kk.bundle(dataset, code=dataset / "kagglekit_user_code.py", **arguments)
    assert (dataset / "kagglekit_user_code.py").read_text() == "extra = []"


def test_bundle_requires_code_for_a_custom_network(custom_model, tmp_path):
    with pytest.raises(ValueError, match=r"custom network SmallNetwork\. Pass code="):
        kk.bundle(custom_model, out=tmp_path / "bundle", **KAGGLE_NAMES)


@pytest.mark.parametrize(
    ("source", "message"),
    [("def (", "is not valid Python"), ("other = 1", "defines none of"), ("networks = {}", "lacks SmallNetwork")],
)
def test_bundle_rejects_unusable_code(custom_model, tmp_path, source, message):
    (tmp_path / "custom.py").write_text(source)
    with pytest.raises(ValueError, match=message):
        kk.bundle(custom_model, out=tmp_path / "bundle", code=tmp_path / "custom.py", **KAGGLE_NAMES)


def test_bundle_kernel_runs_user_code(custom_model, competition_directory, tmp_path, monkeypatch):
    pytest.importorskip("onnx")
    onnx_path = tmp_path / "external.onnx"
    torch.onnx.export(
        ConstantScorer(),
        (torch.zeros(1, 9),),
        onnx_path,
        input_names=["waveforms"],
        dynamic_axes={"waveforms": [0, 1]},
        dynamo=False,
    )
    (tmp_path / "custom.py").write_text(USER_CODE)
    dataset, kernel = kk.bundle(
        custom_model, out=tmp_path / "bundle", code=tmp_path / "custom.py", files=[onnx_path], **KAGGLE_NAMES
    )
    shutil.copytree(dataset, tmp_path / "input" / "datasets" / "someone" / "renamed")
    shutil.copytree(competition_directory, tmp_path / "input" / "competitions" / "tagging")

    submission = execute_kernel(kernel / "inference.ipynb", tmp_path, monkeypatch)

    expected = kk.predict(custom_model, competition_directory / "test")
    expected[["hum", "beep"]] = np.sqrt(expected[["hum", "beep"]] * 0.25)
    np.testing.assert_allclose(submission, expected / 2, atol=1e-5)


def test_create_notebook_equals_the_repository_kernel():
    code_file = json.loads((REPOSITORY_ROOT / "kernel-metadata.json").read_text())["code_file"]
    stored = nbformat.read(REPOSITORY_ROOT / code_file, as_version=4)
    assert stored == kaggle_bundle.create_notebook(None, None, None)


def test_repository_kernel_submits_a_bundled_model(model, competition_directory, tmp_path, monkeypatch):
    dataset, _ = kk.bundle(model, out=tmp_path / "bundle", **KAGGLE_NAMES)
    shutil.copytree(dataset, tmp_path / "input" / "weights")
    shutil.copytree(competition_directory, tmp_path / "input" / "tagging")
    submission = execute_kernel(REPOSITORY_ROOT / "notebooks" / "inference.ipynb", tmp_path, monkeypatch)
    np.testing.assert_allclose(submission, kk.predict(model, competition_directory / "test"), atol=1e-5)


def test_bundle_requires_the_time_limit_of_an_unknown_competition(model, tmp_path):
    with pytest.raises(ValueError, match=r"competition='whales' is not known\. Pass time_limit="):
        kk.bundle(model, out=tmp_path, user="someone", competition="whales")


@pytest.mark.parametrize(
    ("competition", "time_limit", "expected_text"),
    [
        ("whales", 1234, "within 1234 s"),
        ("whales", math.inf, "with no time limit"),
        ("birdclef-2027", None, "within the competition's time limit"),
    ],
)
def test_bundle_stores_the_limits_that_its_kernel_states(model, tmp_path, competition, time_limit, expected_text):
    dataset, kernel = kk.bundle(
        model, out=tmp_path, user="someone", competition=competition, time_limit=time_limit, hidden_size=90
    )
    settings = replace(mounts.read_bundle_settings(dataset), out_of_fold_threshold=None, event_thresholds=None)
    assert settings == mounts.BundleSettings(competition, time_limit, 90)
    assert expected_text in (kernel / "inference.ipynb").read_text()


@pytest.mark.parametrize("arguments", [{"time_limit": 5}, {"hidden_size": 0}, {"name": "a b"}, {"name": "a" * 45}])
def test_bundle_names_a_parameter_with_an_invalid_value(tmp_path, arguments):
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))}="):
        kk.bundle("model", out=tmp_path, **KAGGLE_NAMES, **arguments)


@pytest.mark.parametrize("is_working_directory", [False, True])
def test_bundle_replaces_an_earlier_bundle(model, tmp_path, monkeypatch, caplog, is_working_directory):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "notes.txt").touch()
    kk.bundle(model, out="~/bundle", files=["~/notes.txt"], **KAGGLE_NAMES)
    monkeypatch.chdir(tmp_path / "bundle" if is_working_directory else tmp_path)

    dataset, kernel = kk.bundle("~/bundle/dataset", out="~/bundle", name="Second_try", **KAGGLE_NAMES)

    assert json.loads((dataset / "dataset-metadata.json").read_text())["id"] == "someone/second-try-model"
    assert json.loads((kernel / "kernel-metadata.json").read_text())["id"] == "someone/second-try-run"
    assert not (dataset / "notes.txt").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "notes.txt"]
    assert sorted((tmp_path / "bundle").iterdir()) == [dataset, kernel]
    assert Path.cwd().exists()
    assert f"kaggle datasets create -p {dataset}" in caplog.text
    assert f"kaggle datasets version -p {dataset}" in caplog.text


def test_bundle_keeps_the_earlier_bundle_after_a_failure(model, tmp_path):
    kk.bundle(model, out=tmp_path / "bundle", **KAGGLE_NAMES)
    expected = read_files(tmp_path)
    with pytest.raises(FileNotFoundError):
        kk.bundle(model, out=tmp_path / "bundle", files=[tmp_path / "absent.txt"], name="other", **KAGGLE_NAMES)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("name", ["notes.txt", "kernel/notes.txt", "dataset/notes.txt"])
def test_bundle_refuses_to_delete_a_file_that_it_did_not_write(model, tmp_path, name):
    kk.bundle(model, out=tmp_path, **KAGGLE_NAMES)
    (tmp_path / name).touch()
    with pytest.raises(FileExistsError, match=f"would also delete {name}"):
        kk.bundle(model, out=tmp_path, **KAGGLE_NAMES)
    with pytest.raises(FileExistsError, match="is not an earlier bundle"):
        kk.bundle(model, out=tmp_path / "dataset", **KAGGLE_NAMES)


def test_bundle_packs_200_optimized_members_into_50_files(model, tmp_path, downloaded_requirements):
    directory = tmp_path / "large"
    directory.mkdir()
    members = []
    for index in range(200):
        exports = {name: f"member-{index}-{name}.onnx" for name in ("onnx", "int8")}
        for file_name in exports.values():
            (directory / file_name).write_text(file_name)
        members.append(replace(copy_member(model, model.members[0], directory, f"member-{index}"), forms=exports))
    large_model = save_ensemble(
        replace(model, path=directory, members=members, weights=np.ones((200, 6)), attachments={})
    )

    dataset, _ = kk.bundle(large_model, out=tmp_path / "bundle", **KAGGLE_NAMES)

    assert [path.is_file() for path in dataset.iterdir()] == [True] * 50
    assert [requirement.partition("=")[0] for requirement in downloaded_requirements] == ["openvino"]
    packed_model = kk.load(dataset)
    assert packed_model.files == large_model.files
    assert packed_model.read_file("member-199-int8.onnx") == b"member-199-int8.onnx"


def test_bundle_rejects_files_that_leave_no_space_for_the_model(model, tmp_path):
    paths = [tmp_path / f"{index}.txt" for index in range(46)]
    for path in paths:
        path.touch()
    with pytest.raises(ValueError, match="49 files besides the model"):
        kk.bundle(model, out=tmp_path / "bundle", files=paths, **KAGGLE_NAMES)


def test_bundle_adds_pyav_only_for_an_unknown_competition(model, tmp_path, downloaded_requirements):
    pytest.importorskip("av")
    kk.bundle(model, out=tmp_path, **KAGGLE_NAMES)
    assert downloaded_requirements == []
    kk.bundle(model, out=tmp_path, user="someone", competition="whales", time_limit=600)
    assert downloaded_requirements == ["av>=19.2"]


def test_bundle_kernel_imports_the_bundled_timm_for_an_uncommon_backbone(model, tmp_path, monkeypatch):
    common_dataset, _ = kk.bundle(model, out=tmp_path / "common", **KAGGLE_NAMES)
    assert list(common_dataset.glob("timm-*")) == []

    recipe = TINY_RECIPE.replace(backbone="test_resnet.r160_in1k")
    tagged_model = kk.adopt(kk.models.create(recipe, n_classes=1), recipe, ["owl"], out=tmp_path / "model")
    dataset, kernel = kk.bundle(tagged_model, out=tmp_path / "bundle", **KAGGLE_NAMES)
    monkeypatch.setenv("KAGGLEKIT_INPUT", str(dataset))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    install_source = nbformat.read(kernel / "inference.ipynb", as_version=4).cells[1].source
    check_source = "import importlib.util; assert importlib.util.find_spec('timm').origin.startswith(install_directory)"
    subprocess.run([sys.executable, "-c", f"{install_source}\n{check_source}"], check=True)
