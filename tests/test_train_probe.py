import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import TINY_RECIPE
from support_encoders import CLASS_NAMES, write_checkpoint, write_onnx

import kagglekit as kk
from kagglekit import cli, kaggle_bundle
from kagglekit.encoder_features import EncoderExtractor
from kagglekit.ensemble import MANIFEST_NAME, copy_for_scoring


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoders")
    write_checkpoint(directory / "whisper", "whisper")
    return [kk.Encoder(write_onnx(directory / "bands.onnx", 4000), class_names=CLASS_NAMES), directory / "whisper"]


@pytest.fixture(scope="module")
def probe(data, encoders, tmp_path_factory):
    return kk.train(data, "probe", encoder=encoders[0], folds=2, out=tmp_path_factory.mktemp("probe"))


@pytest.fixture(scope="module")
def joint_probe(data, encoders, tmp_path_factory):
    return kk.train(data, "probe", encoder=encoders, folds=2, out=tmp_path_factory.mktemp("joint"))


@pytest.fixture(scope="module")
def blended(probe, joint_probe, model, tmp_path_factory):
    return kk.blend([probe, joint_probe, model], out=tmp_path_factory.mktemp("blend"))


@pytest.fixture
def encoder_calls(monkeypatch):
    calls = []
    extract_stream = EncoderExtractor.extract_stream

    def count_call(extractor, blocks):
        calls.append(extractor.cache_key)
        return extract_stream(extractor, blocks)

    monkeypatch.setattr(EncoderExtractor, "extract_stream", count_call)
    return calls


def test_train_probe_learns_and_stores_each_encoder_once(joint_probe):
    assert joint_probe.score > 0.85
    assert sorted(path.suffix for path in joint_probe.path.glob("encoder-*")) == [".onnx", ".safetensors"]
    assert json.loads((joint_probe.path / MANIFEST_NAME).read_text())["format"] == 2
    assert kk.load(joint_probe.path).summary()["network"][0] == "probe of bands.onnx + whisper"


def test_predict_reproduces_the_out_of_fold_scores(joint_probe, data):
    rows = np.flatnonzero(joint_probe.oof_folds["fold"] == 0)
    first_fold = replace(joint_probe, members=joint_probe.members[:1], weights=joint_probe.weights[:1])
    scores = kk.predict(first_fold, [data.clips[row].file.path for row in rows])
    np.testing.assert_allclose(scores, joint_probe.oof.iloc[rows], atol=1e-4)


def test_train_probe_ignores_the_held_out_labels(data, encoders, tmp_path):
    folds = np.arange(len(data)) % 2
    scores = []
    for index, targets in enumerate([data.targets, np.where(folds[:, None] == 0, 1 - data.targets, data.targets)]):
        changed = replace(data, targets=targets.astype("float32"), folds=folds)
        scores.append(kk.train(changed, "probe", encoder=encoders[0], only_folds=0, out=tmp_path / str(index)).oof)
    pd.testing.assert_frame_equal(*scores, check_exact=True)


def test_train_probe_resumes_and_refuses_another_encoder(probe, data, encoders, tmp_path, encoder_calls):
    keywords = {"encoder": encoders[0], "folds": 2}
    assert not kk.train(data, "probe", out=tmp_path / "stopped", time_limit=1e-6, **keywords).finished
    kk.train(data, "probe", out=tmp_path / "first", only_folds=0, **keywords)
    resumed = kk.train(data, "probe", out=tmp_path / "second", resume_from=tmp_path / "first", **keywords)
    pd.testing.assert_frame_equal(resumed.oof, probe.oof)
    assert encoder_calls == []
    with pytest.raises(FileExistsError, match="differs in encoder"):
        kk.train(data, "probe", out=tmp_path / "second", encoder=encoders[0].source, folds=2)


@pytest.mark.parametrize("has_teacher", [False, True])
def test_train_probe_learns_from_noisy_and_unlabelled_audio(probe, data, noisy, encoders, tmp_path, has_teacher):
    keywords = {"noisy": noisy[:12], "unlabelled": noisy[12:], "teacher": probe if has_teacher else None}
    rows = []
    model = kk.train(data, "probe", encoder=encoders[0], folds=2, out=tmp_path, callbacks=[rows.append], **keywords)
    pd.testing.assert_frame_equal(pd.DataFrame(rows), model.history)
    assert model.history["valid_score"].notna().all()
    assert model.history["round"].tolist() == ([0, 0] if has_teacher else [0, 1, 0, 1])
    assert model.score > probe.score - 0.05
    assert not np.allclose(model.oof, probe.oof, atol=0.01)


@pytest.mark.parametrize(
    ("recipe", "keywords", "message"),
    [
        ("finetune", {"encoder": "a.onnx"}, "finetune takes one transformers model"),
        ("probe", {}, "The probe recipe needs encoder="),
        ("default", {"encoder": "a.onnx"}, "encoder= needs the recipe 'probe'"),
        ("probe", {"encoder": "a.onnx", "epochs": 3}, "epochs=3 does not apply"),
        ("probe", {"encoder": "a.onnx", "background": "noise"}, "background= needs log-mel features"),
    ],
)
def test_train_rejects_keywords_that_contradict_the_recipe(data, tmp_path, recipe, keywords, message):
    with pytest.raises(ValueError, match=message):
        kk.train(data, recipe, out=tmp_path, **keywords)


def test_predict_runs_a_shared_encoder_once(blended, competition_directory, encoder_calls, caplog):
    scores = kk.predict(blended, competition_directory / "test")
    assert "pretrained encoders: bands.onnx, whisper." in caplog.text
    assert pd.Series(encoder_calls).value_counts().tolist() == [len(scores), len(scores)]
    assert len(list(blended.path.glob("encoder-*"))) == 2
    assert blended.score > 0.85


def test_submit_runs_a_shared_encoder_once(blended, competition_directory, tmp_path, encoder_calls):
    kk.submit(blended, competition_directory, out=tmp_path / "submission.csv", time_limit=300)
    written = pd.read_csv(tmp_path / "submission.csv", index_col=0)
    assert pd.Series(encoder_calls).value_counts().max() < 2 * len(written)  # The surplus is for timing.
    expected = kk.predict(blended, competition_directory / "test")
    np.testing.assert_allclose(written, expected.loc[written.index, written.columns], atol=1e-4)


def test_copy_for_scoring_packs_each_encoder_once(joint_probe, competition_directory, tmp_path):
    copy_for_scoring(joint_probe, tmp_path, max_file_count=3)
    packed = kk.load(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.glob("*.bin")) == sum(size for size, _ in packed.files.values())
    audio = next((competition_directory / "test").iterdir())
    pd.testing.assert_frame_equal(kk.predict(packed, audio), kk.predict(joint_probe, audio))


def test_bundle_carries_the_encoder_and_its_runtime(probe, competition_directory, tmp_path, monkeypatch):
    requirements = []
    monkeypatch.setattr(kaggle_bundle, "download_wheels", lambda names, directory: requirements.extend(names))
    dataset_directory, _ = kk.bundle(probe, out=tmp_path, user="alice", competition="birdclef-2026")
    assert [requirement.partition("==")[0] for requirement in requirements] == ["onnxruntime"]
    audio = competition_directory / "test"
    pd.testing.assert_frame_equal(kk.predict(dataset_directory, audio), kk.predict(probe, audio))


def test_probe_works_in_the_other_verbs(probe, data, encoders, tmp_path):
    audio = data.clips[0].file.path
    scores = kk.predict(probe, audio)
    pd.testing.assert_frame_equal(kk.predict(kk.optimize(probe, data, out=tmp_path / "fast"), audio), scores)
    np.testing.assert_allclose(kk.frame_scores(probe, audio).max(), scores.iloc[0], atol=0.2)
    assert len(kk.audit(probe, data)) == len(data)
    assert kk.extract_embeddings(audio, probe).shape == (1, 50)
    assert kk.distill(probe, data, recipe=TINY_RECIPE, out=tmp_path / "student").classes == probe.classes


def test_main_trains_a_probe_that_outlives_its_source(encoders, competition_directory, tmp_path):
    source = shutil.copy(encoders[0].source, tmp_path / "copy.onnx")
    options = ["--recipe", "probe", "--encoder", json.dumps({"source": str(source), "sample_rate": 8000})]
    table = str(competition_directory / "train.csv")
    assert cli.main(["train", table, *options, "--folds", "2", "--out", str(tmp_path / "model")]) == 0
    source.unlink()
    assert len(kk.predict(tmp_path / "model", competition_directory / "test")) == 24
