import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import timm
import torch
from support import CLASSES, FEATURE_SETTINGS, TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit import audio_index, train_data
from kagglekit.members import load_network
from kagglekit.presets import RECIPES


@pytest.fixture(scope="module")
def data_with_copies(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("copies")
    names = [f"{index}.{suffix}" for index, suffix in enumerate(["flac", "ogg", "mp3"] * 4)]
    for name, clip in zip(names, data[:12].clips, strict=True):
        soundfile.write(directory / name, *soundfile.read(clip.file.path))
    copies = kk.read_dataset(data[:12].table.assign(fname=names), directory, classes=data.classes)
    return kk.concat([data[:12], copies])


def test_train_learns_and_reports_its_out_of_fold_score(model, data):
    assert list(model.oof.index) == data.ids
    assert list(model.oof.columns) == model.classes == CLASSES
    assert model.score == pytest.approx(kk.metrics.lwlrap(data.targets, model.oof))
    assert model.score > 0.7


def test_train_scores_each_fold_with_its_own_member(model, competition_directory):
    member = replace(model, members=model.members[:1], weights=model.weights[:1])
    expected = model.oof[model.oof_folds.fold == 0]
    tolerance = 1e-3 if torch.cuda.is_available() else 1e-5  # cuDNN's float32 convolutions may run as TF32.
    scores = kk.predict(member, competition_directory / "train").loc[expected.index]
    np.testing.assert_allclose(scores, expected, atol=tolerance)


@pytest.mark.parametrize("keyword", ["noisy", "unlabelled", "background", "teacher", "pretrained"])
def test_train_never_lets_held_out_labels_reach_their_predictions(data_with_copies, noisy, tmp_path, keyword):
    folds = np.arange(24) % 2
    data = replace(data_with_copies, folds=folds)
    flipped = replace(data, targets=np.where(folds[:, None] == 0, 1 - data.targets, data.targets))
    tables = []
    for name, labelled in (("a", data), ("b", flipped)):
        keywords = {keyword: kk.concat([noisy[:4], labelled[12:]])}
        if keyword in ("teacher", "pretrained"):
            keywords = {keyword: kk.train(labelled[12:], TINY_RECIPE, out=tmp_path / f"{name}0"), "noisy": noisy[:4]}
        tables.append(kk.train(labelled[:12], TINY_RECIPE, out=tmp_path / name, only_folds=0, rounds=1, **keywords).oof)
    assert len(tables[0]) == 6
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_train_keeps_copies_in_one_fold_even_if_a_later_call_links_none(
    data_with_copies, tmp_path, monkeypatch, caplog
):
    kk.train(data_with_copies, TINY_RECIPE, out=tmp_path / "a", only_folds=0)
    assert "Found 12 files with the same audio as another" in caplog.text
    monkeypatch.setattr(train_data, "link_copies", lambda fingerprints: np.arange(len(fingerprints)))
    result = kk.train(data_with_copies, TINY_RECIPE, out=tmp_path / "b", resume_from=tmp_path / "a")
    folds = result.oof_folds.fold.tolist()
    assert folds[:12] == folds[12:]
    repeated = kk.train(data_with_copies, TINY_RECIPE, out=tmp_path / "b")
    pd.testing.assert_frame_equal(repeated.oof_folds, result.oof_folds)


def test_train_has_no_score_if_valid_copies_the_data(data_with_copies, tmp_path, caplog):
    result = kk.train(data_with_copies[:12], TINY_RECIPE, out=tmp_path, valid=data_with_copies[12:])
    assert result.score is None
    assert result.oof is None
    assert "held-out clips share a group or a recording" in caplog.text


def test_train_uses_the_fold_column_and_logs_the_split(competition_directory, tmp_path, caplog):
    table = pd.read_csv(competition_directory / "train.csv")[:8]
    table = table.assign(kfold=[-1, -1, -1, 1, 1, 2, 2, 2], speaker=[*"aaaabcde"])
    result = kk.train(kk.read_dataset(table, competition_directory / "train"), TINY_RECIPE, out=tmp_path, folds=5)
    assert [member.fold for member in result.members] == [1, 2]
    assert list(result.oof.index) == list(table.fname[3:])
    assert "Training 2 folds on 5 to 6 clips, validating on 2 to 3 clips" in caplog.text
    assert "20% of the held-out clips share their speaker" in caplog.text


def test_train_keeps_the_best_epochs_on_valid(data, noisy, tmp_path):
    result = kk.train(data, TINY_RECIPE, out=tmp_path, valid=noisy, epochs=6, keep_best=4, metric="auprc")
    assert list(result.oof.index) == noisy.ids
    assert len(result.members) == 4
    assert (result.weights.sum(axis=0) == 1).all()
    scores = kk.predict(result, [clip.file.path for clip in noisy.clips])
    assert result.selected_score == pytest.approx(kk.metrics.auprc(noisy.targets, scores), abs=1e-4)


def test_train_gives_no_weight_to_a_class_that_neither_labels_nor_teacher_have(model, data, noisy, tmp_path):
    targets = np.column_stack([data.targets, np.arange(len(data)) == 0, np.zeros(len(data))]).astype("float32")
    targets[:, 0] = 0
    extended = replace(data, classes=[*data.classes, "once", "never"], targets=targets)
    result = kk.train(extended, TINY_RECIPE, out=tmp_path, teacher=model, unlabelled=noisy[:4], rounds=1)
    assert result.weights[:, [0, -2, -1]].sum(axis=0).tolist() == [2, 1, 0]


def test_train_expands_the_home_directory(data, competition_directory, tmp_path, monkeypatch):
    shutil.copytree(competition_directory / "test", tmp_path / "audio")
    monkeypatch.setenv("HOME", str(tmp_path))
    keywords = {"cache": "~/cache", "folds": 1, "epochs": 1, "rounds": 1, "background": "~/audio"}
    kk.train(data[:8], TINY_RECIPE, out="~/a", **keywords)
    kk.train(data[:8], TINY_RECIPE, out="~/b", resume_from="~/a", **keywords)
    kk.train(data[:8], TINY_RECIPE, out="~/c", teacher="~/b", unlabelled="~/audio", **keywords)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "audio", "b", "c", "cache"]


def test_train_releases_out_after_a_non_finite_loss(data_with_copies, tmp_path):
    with pytest.raises(FloatingPointError, match="fold 0, epoch 1"):
        kk.train(data_with_copies, TINY_RECIPE, out=tmp_path, loss=lambda logits, *_: logits.sum() * np.nan)
    assert not list(tmp_path.iterdir())


def test_train_reports_missing_files_before_any_work_unless_they_are_skipped(competition_directory, tmp_path):
    shutil.copytree(competition_directory / "train", tmp_path / "train", ignore=shutil.ignore_patterns("*0003.wav"))
    data = kk.read_dataset(competition_directory / "train.csv", tmp_path / "train")
    with pytest.raises(ValueError, match=r"train_0003\.wav: not found"):
        kk.train(data, TINY_RECIPE, out=tmp_path / "model")
    assert not (tmp_path / "model").exists()
    assert len(kk.train(data, TINY_RECIPE, out=tmp_path / "model", skip_bad=True).oof) == 47


def test_train_stops_reading_headers_at_the_time_limit_and_continues(data, tmp_path, monkeypatch):
    read_headers = audio_index.read_headers
    read_files = []

    def record_files(files):
        read_files.extend(files)
        return read_headers(files)

    monkeypatch.setenv("KAGGLEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(audio_index, "read_headers", record_files)
    monkeypatch.setattr(audio_index, "_FILES_PER_DEADLINE_CHECK", 10)
    monkeypatch.setattr(audio_index, "_TIMESTAMP_RESOLUTION_NS", 0)
    for expected_count in (10, 20):
        stopped = kk.train(data, TINY_RECIPE, out=tmp_path / "model", time_limit=1e-9)
        assert (stopped.finished, stopped.members, len(set(read_files))) == (False, [], expected_count)
    assert not (tmp_path / "model").exists()


def test_train_stores_a_custom_network_under_its_name(data, tmp_path):
    result = kk.train(data[:8], TINY_RECIPE, out=tmp_path, network=SmallNetwork, folds=1)
    path = data.clips[0].file.path
    with pytest.raises(ValueError, match=r"networks=\{'SmallNetwork'"):
        kk.predict(tmp_path, path)
    loaded = kk.load(tmp_path, networks={"SmallNetwork": SmallNetwork})
    pd.testing.assert_frame_equal(kk.predict(loaded, path), kk.predict(result, path))


def test_distill_follows_a_teacher_with_another_front_end(model, data, competition_directory, tmp_path):
    audio = competition_directory / "test"
    keywords = {"recipe": TINY_RECIPE, "n_mels": 16, "sample_rate": 6000, "epochs": 12}
    student = kk.distill(model, data, out=tmp_path, unlabelled=audio, **keywords)
    assert len(student.members) == 1
    assert student.score is None
    scores = [kk.predict(ensemble, audio).to_numpy().ravel() for ensemble in (student, model)]
    assert np.corrcoef(scores)[0, 1] > 0.7
    assert not list(tmp_path.glob("unfinished*"))


def test_train_resumes_a_format_1_run_whose_table_now_yields_groups_and_folds(tmp_path):
    fixtures = Path(__file__).with_name("format1_fixtures")
    table = pd.read_csv(fixtures / "audio/train.csv").assign(src_file=np.arange(24) // 4, kfold=np.arange(24) % 3)
    data = kk.read_dataset(table, fixtures / "audio/train")
    directory = shutil.copytree(fixtures / "training/only_folds", tmp_path / "run")
    released = kk.load(fixtures / "training/finished")
    result = kk.train(data, out=directory, devices="cpu")
    assert result.identity == released.identity
    pd.testing.assert_frame_equal(result.oof_folds, released.oof_folds)
    np.testing.assert_allclose(result.oof, released.oof, atol=1e-3)


def test_train_starts_from_a_weights_file_only_if_it_matches_the_network(data, tmp_path):
    state = kk.models.create(TINY_RECIPE, 1000, head="linear", drop_stages=0).state_dict()
    torch.save(state, tmp_path / "matching.pt")
    torch.save(SmallNetwork(3).state_dict(), tmp_path / "other.pt")
    result = kk.train(data[:8], TINY_RECIPE, out=tmp_path / "a", pretrained=tmp_path / "matching.pt", lr=0, folds=1)
    assert torch.equal(load_network(result, result.members[0]).backbone.conv1[0].weight, state["conv1.0.weight"])
    with pytest.raises(ValueError, match="matches only"):
        kk.train(data[:8], TINY_RECIPE, out=tmp_path / "b", pretrained=tmp_path / "other.pt")


def test_train_names_the_extra_that_waveform_augmentation_needs(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "audiomentations", None)
    with pytest.raises(ImportError, match=r"kagglekit\[augment\]"):
        kk.train(data, TINY_RECIPE, out=tmp_path, waveform_augment=True)


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.has_mel_features])
def test_train_lowers_the_loss_of_every_recipe_on_real_audio(digits, tmp_path, name):
    keywords = FEATURE_SETTINGS | {"n_mels": 40, "hop_length": 200, "window_seconds": 0.8, "epochs": 4}
    if name == "sonyc-vgg16":
        digits = digits[::5]
    else:
        keywords["batch_size"] = 6
    if name in ("default", "birdclef"):  # Mixing adds labels, and with it the loss of so few steps is mostly noise.
        keywords |= {"mix": 0, "lr": 1e-3}
    if name == "freesound-ict":
        keywords["unlabelled"] = digits
    history = kk.train(digits, name, out=tmp_path, pretrained=False, folds=2, only_folds=0, **keywords).history
    assert history.loss.iloc[-1] < history.loss.iloc[0]


def test_train_stores_a_local_dir_backbone_as_a_plain_architecture(data, tmp_path):
    network = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(network, tmp_path / "hub", safe_serialization=True)
    backbone = f"local-dir:{tmp_path / 'hub'}"
    model = kk.train(data, TINY_RECIPE, out=tmp_path / "model", backbone=backbone, pretrained=True, lr=0)
    shutil.rmtree(tmp_path / "hub")
    assert model.members[0].recipe.backbone == "test_resnet"
    assert torch.equal(
        load_network(model, model.members[0]).backbone.layer1[0].conv1.weight, network.layer1[0].conv1.weight
    )


def test_train_calls_a_custom_augmentation_and_loss_at_every_step(data, tmp_path):
    calls = []

    def compute_loss(logits, targets, mask):
        calls.append("loss")
        return kk.losses.bce(logits, targets, mask)

    def flip(features, targets, mask):
        calls.append("flip")
        return features.flip(-1), targets, mask

    kk.train(data, TINY_RECIPE, out=tmp_path, loss=compute_loss, augment=flip, devices=1)
    assert calls == ["flip", "loss"] * 8


def test_train_seeds_waveform_augmentation_per_step(data, tmp_path):
    gains = []

    def apply_gain(samples, sample_rate):
        gains.append(np.random.random())
        return samples * gains[-1]

    for name in ("first", "second"):
        kk.train(data, TINY_RECIPE, out=tmp_path / name, waveform_augment=apply_gain, folds=1, devices="cpu")
    assert gains[:96] == gains[96:]
    assert len(set(gains)) == 96


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [{}, {"precision": "fp16"}, {"waveform_augment": lambda samples, rate: -samples}])
def test_train_learns_on_a_gpu(data, noisy, tmp_path, keywords):
    assert kk.train(data, TINY_RECIPE, out=tmp_path, noisy=noisy, epochs=25, devices="cuda:0", **keywords).score > 0.65


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"teacher": 3}, "^teacher must be"),
        ({"unlabelled": 3}, "^unlabelled must be"),
        ({"background": "nope"}, "files as background"),
        ({"folds": 100}, r"\. folds must be an integer"),
    ],
)
def test_train_names_the_invalid_parameter(data, tmp_path, keywords, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        kk.train(data, out=tmp_path, **keywords)
