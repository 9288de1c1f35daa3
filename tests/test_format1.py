"""Files written by commit ac843d0 load, predict and resume as they did. Only the released public API is used."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

import kagglekit as kk
from kagglekit.devices import CPU
from kagglekit.inference_engines import EngineFactory, EngineKind, EngineSpec

FIXTURES = Path(__file__).with_name("format1_fixtures")
AUDIO = FIXTURES / "audio"
METADATA = json.loads((FIXTURES / "metadata.json").read_text())
MODELS = METADATA["models"]
# The changelog's upgrade step for training as version 0.1.0 did.
RELEASED_DEFAULTS = {
    "backbone_version": 1,
    "silence_db": None,
    "event_share": 0,
    "verify_quiet": False,
    "aggregate": "mean",
}
RECIPE_KEYWORDS = METADATA["recipe_keywords"]
REMAINING_STEP_COUNT = METADATA["remaining_step_count"]
STEPS_PER_FOLD = 6  # 2 epochs of 12 clips in batches of 4

PREDICTION_TOLERANCE = 1e-5
# Training rounds differently on other CPUs and thread counts, and AdamW amplifies that in near-zero gradients.
# format1_fixtures/README.md has the measured differences.
TRAINING_TOLERANCE = 1e-4


@pytest.fixture(autouse=True)
def default_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLEKIT_CACHE", str(tmp_path / "default-cache"))
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)
    return tmp_path / "default-cache"


@pytest.fixture
def optimizer_steps():
    """Record each optimizer step. Training is deterministic, so only the count tells a resumed run from a restart."""
    steps = []
    with register_optimizer_step_post_hook(lambda *arguments: steps.append(None)):
        yield steps


@pytest.fixture
def training_data():
    return kk.read_dataset(AUDIO / "train.csv")


def load_networks():
    return runpy.run_path(str(FIXTURES / "user_code.py"))["networks"]


def copy_fixture(relative_path, tmp_path):
    source = FIXTURES / relative_path
    if source.is_dir():
        return shutil.copytree(source, tmp_path / source.name)
    with tarfile.open(source.with_suffix(".tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / source.name


def load_model(name, tmp_path):
    return kk.load(copy_fixture(f"models/{name}", tmp_path), networks=load_networks() if name == "custom" else None)


def read_files(directory, *patterns):
    contents = {path.name: path.read_bytes() for pattern in patterns for path in directory.glob(pattern)}
    assert contents, f"No file in {directory} matches {patterns}."
    return contents


def read_expected(name):
    return pd.read_csv(FIXTURES / "expected" / f"{name}.csv", index_col=0)


def assert_tables_close(actual, expected, tolerance=PREDICTION_TOLERANCE):
    assert list(actual.index) == list(expected.index)
    assert list(actual.columns) == list(expected.columns)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def predict_fp32(model, audio=AUDIO / "test", **keywords):
    return kk.predict(model, audio, precision="fp32", devices=["cpu"], **keywords)


def train_on_cpu(data, **keywords):
    return kk.train(data, devices=["cpu"], **RECIPE_KEYWORDS | keywords)


def assert_matches_released_run(model, name, tolerance=TRAINING_TOLERANCE):
    assert model.finished
    assert_tables_close(predict_fp32(model), read_expected(f"{name}/files"), tolerance)
    assert_tables_close(model.oof, read_expected(f"{name}/oof"), tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_predict_matches_release(name, tmp_path):
    model = load_model(name, tmp_path)
    assert_tables_close(predict_fp32(model), read_expected(f"{name}/files"))
    assert_tables_close(predict_fp32(model, segment_seconds=1), read_expected(f"{name}/segments"))


def test_predict_matches_original_format1_fixture():
    directory = Path(__file__).with_name("format1")
    expected = pd.read_csv(directory / "expected.csv", index_col=0)
    assert_tables_close(predict_fp32(directory / "model", directory / "audio"), expected)


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name]["has_frame_scores"]])
def test_frame_scores_matches_release(name, tmp_path):
    model = load_model(name, tmp_path)
    for stem in ("short", "long"):
        actual = kk.frame_scores(model, AUDIO / f"test/{stem}.flac")
        expected = read_expected(f"{name}/frames-{stem}")
        np.testing.assert_allclose(actual.index, expected.index, rtol=0, atol=1e-6)
        assert_tables_close(actual.set_axis(expected.index), expected)


@pytest.mark.parametrize("name", MODELS)
def test_load_restores_scores_and_members(name, tmp_path):
    model = load_model(name, tmp_path)
    expected = MODELS[name]
    assert model.finished
    assert len(model.members) == expected["member_count"]
    assert model.score == pytest.approx(expected["score"])
    assert model.selected_score == pytest.approx(expected["selected_score"])
    if expected["score"] is None:
        assert model.oof is None
    else:
        assert_tables_close(model.oof, read_expected(f"{name}/oof"))


def test_predict_requires_custom_network_factory(tmp_path):
    with pytest.raises(ValueError, match="CustomNetwork"):
        predict_fp32(copy_fixture("models/custom", tmp_path))


@pytest.mark.skipif(find_spec("openvino") is None, reason="requires openvino")
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_predict_matches_release_when_exports_are_candidates(precision, tmp_path):
    # Jobs under 200 windows run in eager mode. These 40 copies have 280 windows.
    paths = [shutil.copy(AUDIO / "test/long.flac", tmp_path / f"copy{index}.flac") for index in range(40)]
    actual = kk.predict(load_model("optimized", tmp_path), paths, precision=precision, devices=["cpu"])
    errors = (actual - read_expected("optimized/files").loc["long.flac"]).abs().to_numpy()
    if precision == "fp32":
        assert errors.max() <= PREDICTION_TOLERANCE
    else:
        assert errors.mean() <= 0.008  # the documented tolerance of a reduced-precision engine


@pytest.mark.parametrize(("precision", "expected"), [("int8", True), ("fp32", False)])
def test_create_engine_marks_a_released_int8_export_as_saturating(precision, expected, tmp_path):
    pytest.importorskip("openvino")
    model = load_model("optimized", tmp_path)
    engine = EngineFactory(model, model.members[0], CPU).create_engine(EngineSpec(EngineKind.OPENVINO, precision))
    assert engine.may_saturate == expected


def test_blend_preserves_released_exports(tmp_path):
    optimized = load_model("optimized", tmp_path)
    blended = kk.blend([optimized, load_model("concat", tmp_path)], out=tmp_path / "blended")
    expected = read_files(optimized.path, "*-onnx.onnx", "*-int8.onnx")
    assert len(expected) == 4
    assert sorted(read_files(blended.path, "*.onnx").values()) == sorted(expected.values())


@pytest.mark.parametrize("name", ["plain", "custom_network"])
def test_train_resumes_after_finished_fold(name, training_data, optimizer_steps, tmp_path):
    keywords = {}
    if name == "custom_network":
        keywords["network"] = load_networks()["CustomNetwork"]
    directory = copy_fixture(f"training/{name}", tmp_path)
    assert not kk.load(directory).finished
    finished_fold_files = read_files(directory, "fold-0.*", "member-0-*")
    model = train_on_cpu(training_data, out=directory, **keywords)
    assert len(optimizer_steps) == REMAINING_STEP_COUNT
    assert read_files(directory, "fold-0.*", "member-0-*") == finished_fold_files
    assert not list(directory.glob("unfinished-*"))
    assert_matches_released_run(model, f"resumed_{name}")


def test_train_resumes_with_stored_pseudo_labels(training_data, optimizer_steps, tmp_path):
    model = train_on_cpu(
        training_data,
        out=copy_fixture("training/pseudo_labels", tmp_path),
        noisy=kk.read_dataset(AUDIO / "noisy.csv"),
        unlabelled=AUDIO / "unlabelled",
        rounds=2,
        only_folds=0,
    )
    assert len(optimizer_steps) == REMAINING_STEP_COUNT
    assert_matches_released_run(model, "resumed_pseudo_labels")


def test_train_resumes_from_another_directory(training_data, optimizer_steps, tmp_path):
    source = copy_fixture("training/plain", tmp_path)
    source_files = read_files(source, "*")
    model = train_on_cpu(training_data, out=tmp_path / "resumed", resume_from=source)
    assert len(optimizer_steps) == REMAINING_STEP_COUNT
    assert read_files(source, "*") == source_files
    assert_matches_released_run(model, "resumed_plain")


def test_train_returns_finished_run_unchanged(training_data, optimizer_steps, tmp_path):
    directory = copy_fixture("training/finished", tmp_path)
    expected_files = read_files(directory, "*.safetensors", "*.csv")
    expected_score = kk.load(directory).score
    model = train_on_cpu(training_data, out=directory)
    assert not optimizer_steps
    assert read_files(directory, "*.safetensors", "*.csv") == expected_files
    assert model.score == expected_score
    assert_matches_released_run(model, "finished", PREDICTION_TOLERANCE)


@pytest.mark.parametrize("name", ["finished", "plain"])
def test_train_rejects_different_recipe(name, training_data, tmp_path):
    with pytest.raises(FileExistsError, match="weight_decay"):
        train_on_cpu(training_data, out=copy_fixture(f"training/{name}", tmp_path), weight_decay=0.5)


def test_train_adds_missing_fold(training_data, optimizer_steps, tmp_path):
    directory = copy_fixture("training/only_folds", tmp_path)
    finished_fold_files = read_files(directory, "fold-0.*", "member-0-*")
    model = train_on_cpu(training_data, out=directory)
    assert len(optimizer_steps) == STEPS_PER_FOLD
    assert read_files(directory, "fold-0.*", "member-0-*") == finished_fold_files
    assert_matches_released_run(model, "finished")


def test_tune_resumes_unfinished_search(training_data, optimizer_steps, tmp_path):
    directory = copy_fixture("training/search", tmp_path)
    finished_trial_files = read_files(directory, "trial-[012].json")
    space = {"dropout": (0.0, 0.5), "lr": (0.001, 0.01, "log")}
    search = kk.tune(
        training_data, space=space, out=directory, particles=2, iterations=2, devices=["cpu"], **RECIPE_KEYWORDS
    )
    assert search.finished
    assert len(optimizer_steps) == REMAINING_STEP_COUNT
    assert read_files(directory, "trial-[012].json") == finished_trial_files
    expected = read_expected("resumed_search/trials")
    assert_tables_close(search.trials.drop(columns="score"), expected.drop(columns="score"), 1e-8)
    np.testing.assert_allclose(search.trials["score"][:-1], expected["score"][:-1], rtol=0, atol=1e-8)
    # lwlrap depends on ranks: one swapped pair of classes moves it by up to 0.5 / label count.
    assert search.trials["score"].iloc[-1] == pytest.approx(
        expected["score"].iloc[-1], abs=0.5 / float(training_data.targets.sum())
    )


@pytest.mark.parametrize("variant", ["mel", "hpss", "segments"])
def test_train_reuses_read_only_cache(variant, training_data, default_cache_directory, tmp_path):
    if variant == "segments":
        training_data = kk.read_dataset(AUDIO / "segments.csv", AUDIO / "unlabelled")
    cache_directory = copy_fixture("cache", tmp_path)
    cache_files = read_files(cache_directory, "*")
    channels = "hpss" if variant == "hpss" else "mel"
    cache_directory.chmod(0o555)
    try:
        model = train_on_cpu(
            training_data, out=tmp_path / "run", cache=cache_directory, channels=channels, **RELEASED_DEFAULTS
        )
    finally:
        cache_directory.chmod(0o755)
    assert model.finished
    assert read_files(cache_directory, "*") == cache_files
    # files.jsonl holds audio headers and checksums, not features.
    assert {path.name for path in default_cache_directory.rglob("*")} <= {"files.jsonl"}
    if variant == "mel":  # The same features give the released result.
        assert_matches_released_run(model, "finished")


@pytest.mark.parametrize("layout", ["clips", "soundscapes"])
def test_bundle_runs_under_released_kernel(layout, tmp_path):
    dataset_directory, _ = kk.bundle(
        copy_fixture("kernel/model", tmp_path),
        out=tmp_path / "bundle",
        user="someone",
        competition="birdclef-2026",
        code=FIXTURES / "user_code.py",
    )
    input_directory = tmp_path / "input"
    shutil.copytree(dataset_directory, input_directory / "model")
    shutil.copytree(AUDIO / "test", input_directory / "tagging/test")
    shutil.copy(FIXTURES / f"kernel/sample-{layout}.csv", input_directory / "tagging/sample_submission.csv")
    cells = json.loads((FIXTURES / "kernel/inference.ipynb.json").read_text())["cells"]
    sources = [cell["source"] for cell in cells if cell["cell_type"] == "code"]
    # The notebook installs the bundled wheel into `target`.
    sources.append("assert kagglekit.__file__.startswith(target), kagglekit.__file__")
    overrides = {"KAGGLEKIT_INPUT": str(input_directory), "TMPDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, "-c", "\n".join(sources)],
        cwd=tmp_path,
        env=os.environ | overrides,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    actual = pd.read_csv(tmp_path / "submission.csv", index_col=0)
    expected = pd.read_csv(FIXTURES / f"kernel/submission-{layout}.csv", index_col=0)
    assert actual.index.name == expected.index.name
    assert_tables_close(actual, expected)
