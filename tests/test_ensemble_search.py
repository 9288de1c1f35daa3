import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import TINY_RECIPE
from support_encoders import write_onnx

import kagglekit as kk
from kagglekit import ensemble_search, ensemble_search_inference, ensemble_search_loop, optimization
from kagglekit.ensemble_search_candidates import EncoderPrior

TIME_LIMIT_SECONDS = 3600  # The candidates run out long before.


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "small.onnx"
    write_onnx(path)
    return path


def run_search(data, out, **keywords):
    return kk.search_ensemble(data, out=out, **{"time_limit": TIME_LIMIT_SECONDS, "recipe": TINY_RECIPE} | keywords)


@pytest.fixture(scope="module")
def searched(data, encoder, tmp_path_factory):
    return run_search(data, tmp_path_factory.mktemp("search"), encoders=[encoder])


@pytest.fixture
def copied_directory(searched, tmp_path):
    return shutil.copytree(searched.path, tmp_path / "copy")


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(ensemble_search_loop, "select_proposal", lambda *arguments, **keywords: None)


def test_search_ensemble_stores_the_blend_that_its_leaderboard_describes(searched, data, competition_directory):
    model = kk.load(searched.path)
    leaderboard = model.leaderboard.set_index("name")
    assert sorted(leaderboard.index) == ["cnn", "cnn distilled", "probe small.onnx"]
    assert leaderboard["score"].is_monotonic_decreasing
    assert model.score == pytest.approx(kk.metrics.lwlrap(data.targets, model.oof.loc[data.ids]))
    assert model.score > leaderboard["score"].min()

    audio_directory = competition_directory / "test"
    candidates = [kk.load(path.parent) for path in model.path.glob("candidates/*/kagglekit-model.json")]
    candidates.sort(key=lambda candidate: -candidate.score)
    tables = [kk.predict(replace(candidate, method="logit"), audio_directory) for candidate in candidates]
    expected = kk.average(tables, weights=leaderboard["weight"], method="logit")
    np.testing.assert_allclose(kk.predict(model, audio_directory), expected, atol=1e-5)
    assert {path.name for path in model.path.iterdir()} == {*model.files, "kagglekit-model.json", "candidates"}


def test_search_ensemble_resumes_from_a_copy_without_training_again(searched, data, encoder, tmp_path, monkeypatch):
    monkeypatch.delattr(ensemble_search_loop, "train")
    resumed = run_search(data, tmp_path / "resumed", encoders=[encoder], resume_from=searched.path)
    pd.testing.assert_frame_equal(resumed.leaderboard, searched.leaderboard)
    assert resumed.score == pytest.approx(searched.score)


def test_search_ensemble_drops_an_encoder_that_is_no_longer_passed(data, copied_directory, forbid_training):
    model = run_search(data, copied_directory, encoders=None)
    assert not any(member.recipe.encoder or member.recipe.embedding_teacher for member in model.members)
    assert not list(copied_directory.glob("encoder-*"))


def test_search_ensemble_drops_candidates_and_folds_for_the_inference_limit(
    data, encoder, copied_directory, forbid_training, monkeypatch
):
    def measure_inference_seconds(model, *arguments, **keywords):
        return 100.0 if model.members[0].recipe.encoder else 6.0

    monkeypatch.setattr(ensemble_search_loop, "measure_inference_seconds", measure_inference_seconds)
    model = run_search(data, copied_directory, encoders=[encoder], inference_time_limit=10)
    assert [member.recipe.encoder for member in model.members] == [None]
    with pytest.raises(ValueError, match=r"No candidate fits inference_time_limit=5 s. .* 8.57 s"):
        run_search(data, copied_directory, encoders=[encoder], inference_time_limit=5)


@pytest.fixture
def slow_networks(monkeypatch):
    """Make a fold of a network take 12 s, or 3 s with exports, and let the small dataset suffice for timing those."""

    def measure_inference_seconds(model, *arguments):
        return 3.0 if model.members[0].forms else 12.0

    monkeypatch.setattr(ensemble_search_loop, "measure_inference_seconds", measure_inference_seconds)
    monkeypatch.setattr(ensemble_search_inference, "MIN_AUTOTUNE_WINDOWS", 8)


def test_search_ensemble_optimizes_a_network_that_exceeds_the_inference_limit(
    data, copied_directory, forbid_training, slow_networks, monkeypatch
):
    monkeypatch.setattr(optimization, "_REQUIRED_PACKAGES", ())
    monkeypatch.setattr(optimization, "_create_exports", lambda member, *arguments: {"int8": member.file.encode()})
    keywords = {"encoders": None, "inference_time_limit": 10, "inference_devices": "cpu"}
    model = run_search(data, copied_directory, **keywords)
    exports = [model.read_file(member.forms["int8"]) for member in model.members]
    assert exports == [b"member-0-0.safetensors", b"member-1-0.safetensors"]
    assert model.leaderboard["inference_seconds"][0] == 3.0

    monkeypatch.delattr(ensemble_search_loop, "optimize")
    assert run_search(data, copied_directory, **keywords).members == model.members


def test_search_ensemble_drops_a_fold_without_the_fast_extra(
    data, copied_directory, forbid_training, slow_networks, monkeypatch, caplog
):
    monkeypatch.setattr(optimization, "_REQUIRED_PACKAGES", ("absent_package",))
    model = run_search(data, copied_directory, encoders=None, inference_time_limit=20, inference_devices="cpu")
    assert [member.forms for member in model.members] == [{}]
    assert "optimize needs the extra" in caplog.text


def test_search_ensemble_skips_an_automatic_encoder_that_cannot_be_loaded(data, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ensemble_search, "AUTO_ENCODERS", {str(tmp_path / "absent"): EncoderPrior(1, 0)})
    model = run_search(data, tmp_path / "search", inference_time_limit=TIME_LIMIT_SECONDS)
    assert model.leaderboard["status"].tolist() == ["finished", "failed"]
    assert model.leaderboard["inference_seconds"][0] > 0
    assert "Skipping probe" in caplog.text


def test_search_ensemble_rejects_a_different_search_and_other_files(searched, model, data, encoder):
    with pytest.raises(FileExistsError, match="differs in metric"):
        run_search(data, searched.path, encoders=[encoder], metric="macro_auc")
    with pytest.raises(FileExistsError, match="holds other files"):
        run_search(data, model.path, encoders=None)


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"time_limit": None}, ValueError, "time_limit=None"),
        ({"time_limit": 0.001}, TimeoutError, "No model was ready"),
        ({"inference_time_limit": -1}, ValueError, "inference_time_limit=-1"),
        ({"encoders": ["absent.onnx"]}, FileNotFoundError, "'absent.onnx' is not a file"),
        ({"encoders": ["a.onnx"], "pretrained": False}, ValueError, "allows no pretrained weights"),
        ({"encoder": "a.onnx"}, ValueError, "encoder= is chosen by the search"),
        ({"epoch": 3}, TypeError, "Did you mean 'epochs'"),
        ({"folds": 1}, ValueError, "folds=1 holds out no clip"),
        ({"recipe": "probe"}, ValueError, "must describe a CNN"),
    ],
)
def test_search_ensemble_rejects_invalid_arguments(data, tmp_path, keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        run_search(data, tmp_path / "search", **{"encoders": None} | keywords)
