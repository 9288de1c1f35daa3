from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit import train_assembly
from kagglekit._deadline import DeadlineExceeded
from kagglekit.ensemble import attach_file
from kagglekit.metrics import UnsavedMetricError

KEYWORDS = {"network": SmallNetwork, "devices": "cpu"}


def compute_negative_error(truth, scores):
    return -np.abs(truth - scores).mean()


def test_train_scores_the_ensemble_of_explicit_folds_on_valid(data, noisy, tmp_path):
    keywords = KEYWORDS | {"valid": noisy, "metric": compute_negative_error}
    kk.train(data, TINY_RECIPE, out=tmp_path, folds=3, only_folds=0, keep_best=2, **keywords)
    model = kk.train(data, out=tmp_path, **keywords)
    assert list(model.oof.index) == data.ids
    assert {member.fold for member in model.members} == {0, 1, 2}
    scores = kk.predict(model, [clip.file.path for clip in noisy.clips], precision="fp32")
    assert model.valid_score == pytest.approx(compute_negative_error(noisy.targets, scores.to_numpy()), abs=1e-5)
    assert kk.load(tmp_path).valid_score == model.valid_score
    assert not list(tmp_path.glob("unfinished*"))


def test_train_never_lets_the_labels_of_valid_or_its_relatives_reach_a_fold(data, noisy, tmp_path):
    valid = kk.concat([noisy[:6], data[:4]])
    is_in_valid = np.arange(len(data))[:, None] < 4
    data = replace(data, folds=np.arange(len(data)) % 2)
    flipped_data = replace(data, targets=np.where(is_in_valid, 1 - data.targets, data.targets))
    flipped_valid = replace(valid, targets=1 - valid.targets)
    first = kk.train(data, TINY_RECIPE, out=tmp_path / "a", valid=valid, folds=2, **KEYWORDS)
    second = kk.train(flipped_data, TINY_RECIPE, out=tmp_path / "b", valid=flipped_valid, folds=2, **KEYWORDS)
    pd.testing.assert_frame_equal(first.oof, second.oof, check_exact=True)
    assert first.valid_score < second.valid_score


@pytest.mark.parametrize("cause", ["copies", "teacher"])
def test_train_has_no_valid_score_if_a_fold_has_seen_valid(data, noisy, tmp_path, caplog, cause):
    keywords = {"valid": data[:40]}
    if cause == "teacher":
        teacher = kk.train(noisy, TINY_RECIPE, out=tmp_path / "teacher", folds=1, **KEYWORDS)
        keywords = {"valid": noisy, "teacher": teacher, "teacher_share": 0.5}
    model = kk.train(data, TINY_RECIPE, out=tmp_path / "model", folds=2, **keywords, **KEYWORDS)
    assert model.valid_score is None
    assert model.score == pytest.approx(kk.metrics.lwlrap(data.targets, model.oof))
    assert "There is no valid_score" in caplog.text


def test_train_is_unfinished_until_it_has_scored_valid(data, noisy, tmp_path, monkeypatch):
    def exceed_deadline(*arguments, **keywords):
        raise DeadlineExceeded

    keywords = KEYWORDS | {"valid": noisy, "folds": 2}
    with monkeypatch.context() as patch:
        patch.setattr(train_assembly, "compute_model_scores", exceed_deadline)
        stopped = kk.train(data, TINY_RECIPE, out=tmp_path, **keywords)
    assert (len(stopped.members), stopped.finished, stopped.valid_score) == (2, False, None)
    model = kk.train(data, TINY_RECIPE, out=tmp_path, **keywords)
    assert model.finished
    assert 0 < model.valid_score < 1


def test_train_stores_the_score_of_each_source(data, noisy, tmp_path):
    kk.train(kk.concat([data, noisy]), TINY_RECIPE, out=tmp_path, metric=kk.metrics.map_at_k, **KEYWORDS)
    model = kk.load(tmp_path)
    assert model.metric == model.members[0].recipe.metric == "map_at_k"
    expected = {part.sources[0]: kk.metrics.map_at_k(part.targets, model.oof.loc[part.ids]) for part in (data, noisy)}
    assert model.source_scores == pytest.approx(expected)


def test_train_keeps_attachments_until_it_adds_a_fold(data, tmp_path):
    attach_file(kk.train(data, TINY_RECIPE, out=tmp_path, only_folds=0, **KEYWORDS), "notes.json", b"{}")
    assert kk.train(data, out=tmp_path, only_folds=0, **KEYWORDS).read_attachment("notes.json") == b"{}"
    assert kk.train(data, out=tmp_path, **KEYWORDS).read_attachment("notes.json") is None


def test_train_stores_only_the_name_of_a_metric_function(data, model, tmp_path):
    path = tmp_path / "model"
    trained = kk.train(data, TINY_RECIPE, out=path, metric=compute_negative_error)
    expected = compute_negative_error(data.targets, trained.oof.to_numpy())
    loaded = kk.load(path)
    assert (loaded.metric, loaded.score) == ("custom:compute_negative_error", pytest.approx(expected))
    with pytest.raises(ValueError, match="Pass metric= again"):
        kk.train(data, out=path)
    with pytest.raises(UnsavedMetricError, match=r"load\(path, metric="):
        kk.blend([loaded, loaded], out=tmp_path / "blend")
    restored = kk.load(path, metric=compute_negative_error)
    assert kk.blend([restored, restored], out=tmp_path / "blend").score == pytest.approx(expected)
    with pytest.raises(ValueError, match="this model's metric is 'lwlrap'"):
        kk.load(model.path, metric=compute_negative_error)
