import pickle
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from support import FEATURE_SETTINGS, TINY_RECIPE

import kagglekit as kk
from kagglekit._deadline import NO_DEADLINE
from kagglekit.devices import CPU
from kagglekit.members import load_network
from kagglekit.train_data import Role
from kagglekit.train_plan import create_training_plan


def create_task(data, directory, recipe=TINY_RECIPE, teacher=None, **other_inputs):
    inputs = {Role(name): value for name, value in {"data": data, **other_inputs}.items()}
    plan, features = create_training_plan(inputs, recipe, teacher=teacher).load_features(cache=None)
    return plan.create_fold_task(0, features, run_directory=directory, device=CPU, deadline=NO_DEADLINE)


def assign_groups(data, keys):
    return replace(data, groups=np.resize(np.array(keys, dtype=object), len(data)))


@pytest.fixture(scope="module")
def copies(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("copies")
    for index, clip in enumerate(data.clips):
        soundfile.write(directory / f"{index}.ogg", *soundfile.read(clip.file.path))
    return kk.read_dataset(data.table.assign(fname=[f"{index}.ogg" for index in range(len(data))]), directory)


@pytest.fixture(scope="module")
def source_model(data, tmp_path_factory):
    """A model of the first 12 clips, which come from the groups north and south."""
    grouped = assign_groups(data[:12], ["north", "south"])
    return kk.train(grouped, TINY_RECIPE, out=tmp_path_factory.mktemp("source"), folds=1, epochs=1, n_mels=16)


@pytest.mark.parametrize("keyword", ["teacher", "pretrained"])
@pytest.mark.parametrize("relation", ["none", "copy", "group"])
def test_create_fold_task_detects_what_a_source_model_has_seen(keyword, relation, source_model, data, copies, tmp_path):
    valid = {"none": copies[12:14], "copy": copies[:2], "group": assign_groups(copies[12:14], ["south"])}[relation]
    if keyword == "teacher":
        task = create_task(data[20:24], tmp_path, teacher=source_model, valid=valid, noisy=data[30:32])
    else:
        task = create_task(data[20:24], tmp_path, TINY_RECIPE.replace(pretrained=source_model), valid=valid)
    assert task.is_unbiased == (relation == "none")
    assert len(task.seen_arrays["seen_groups"]) == 2
    assert len(task.seen_arrays["seen_audio"]) == len(task.seen_fingerprints) == 16 + len(task.split.noisy)


def test_create_fold_task_reads_the_scores_of_the_member_that_has_not_seen_the_copies(
    model, copies, noisy, competition_directory, tmp_path
):
    classes = ["new", *copies.classes[::-1]]
    folds = 1 - model.oof_folds.fold.to_numpy()
    data = replace(copies, classes=classes, targets=copies.align_targets(classes), folds=folds)
    task = pickle.loads(pickle.dumps(create_task(data, tmp_path, teacher=model, noisy=noisy)))
    assert task.is_unbiased
    assert task.is_teacher_class.tolist() == [False] + [True] * 6
    member = replace(model, members=model.members[1:], weights=model.weights[1:])
    expected = kk.predict(member, competition_directory / "test").reindex(noisy.ids, columns=classes)
    np.testing.assert_allclose(np.asarray(task.teacher_scores), expected, atol=1e-3)


def test_create_training_plan_takes_the_backbone_of_a_warm_start(model, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(model.path.parent))
    classes = ["new", *data.classes[::-1]]
    reordered = replace(data, classes=classes, targets=data.align_targets(classes))
    reordered = replace(reordered, folds=model.oof_folds.fold.to_numpy())
    keywords = {"out": tmp_path, "pretrained": f"~/{model.path.name}", "lr": 0, "epochs": 1}
    kk.train(reordered, only_folds=0, **keywords)
    result = kk.train(reordered, **keywords)
    for source, member in zip(model.members, result.members, strict=True):
        assert member.recipe.network_config == source.recipe.network_config
        weight = load_network(result, member).head.classifier.weight
        assert torch.equal(weight[1:].flip(0), load_network(model, source).head.classifier.weight)


def test_create_training_plan_keeps_an_explicit_backbone(model, data):
    recipe = kk.Recipe(**FEATURE_SETTINGS, backbone="resnet18.a1_in1k", pretrained=model)
    plan = create_training_plan({Role.DATA: data}, recipe, explicit_keywords=["backbone"])
    assert plan.recipe.backbone == recipe.backbone


@pytest.mark.parametrize(
    ("keywords", "message"), [({"semi": "ict"}, "needs unlabelled="), ({"teacher_share": 0.5}, "needs a teacher=")]
)
def test_create_training_plan_rejects_settings_that_lack_their_input(data, keywords, message):
    with pytest.raises(ValueError, match=message):
        create_training_plan({Role.DATA: data}, TINY_RECIPE.replace(**keywords))


@pytest.mark.parametrize("is_leak_free", [False, True])
def test_train_takes_an_extra_as_teacher(data, noisy, tmp_path, is_leak_free):
    def create_teacher(score):
        return kk.Extra(lambda batch: np.full((len(batch), 1), score), 8000, data.classes[:1], 1.0, is_leak_free)

    keywords = {"unlabelled": noisy[:8], "out": tmp_path / "model", "rounds": 1, "only_folds": 0}
    model = kk.train(data, TINY_RECIPE, teacher=create_teacher(0.9), **keywords)
    assert (model.oof is not None) == is_leak_free
    assert kk.train(data, TINY_RECIPE, teacher=create_teacher(0.9), **keywords).files == model.files
    with pytest.raises(FileExistsError, match="differs in extra_teacher"):
        kk.train(data, TINY_RECIPE, teacher=create_teacher(0.1), **keywords)


def test_distill_imitates_an_extra(data, tmp_path):
    teacher = kk.Extra(lambda batch: np.tile([0.9, 0.1], (len(batch), 1)), 8000, data.classes[:2])
    student = kk.distill(teacher, data, recipe=TINY_RECIPE, teacher_share=1, mix=0, epochs=20, out=tmp_path)
    np.testing.assert_allclose(kk.predict(student, data.clips[0].file.path), [[0.9, 0.1]], atol=0.2)


@pytest.mark.parametrize(
    ("is_reachable", "expected"),
    [(True, ("mobilenetv3_large_100.ra_in1k", "softmax_bce", 0.002)), (False, ("resnet18.a1_in1k", "bce", 0.006))],
)
def test_create_training_plan_selects_a_default_backbone_with_weights(
    data, monkeypatch, caplog, is_reachable, expected
):
    monkeypatch.setattr("kagglekit.train_plan.suits_high_resolution", lambda *arguments: True)
    monkeypatch.setattr("kagglekit.train_plan.has_reachable_weights", lambda name: is_reachable)
    recipe = create_training_plan({Role.DATA: data}, kk.Recipe()).recipe
    assert (recipe.backbone, recipe.loss, recipe.lr) == expected
    assert ("cannot be downloaded" in caplog.text) != is_reachable
