from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from kagglekit.ensemble import Ensemble, OutOfFold, get_out_of_fold, save_ensemble
from kagglekit.evaluation import audit, compute_source_scores, log_out_of_fold_scores

SCORES = [[0.9, 0.2, 0.1], [0.8, 0.1, 0.6], [0.1, 0.3, 0.2], [0.1, 0.2, 0.4]]
TRUTH = [[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 0]]


@pytest.fixture
def clips(data):
    return replace(data[:4], ids=list("abcd"), classes=list("xyz"), targets=np.array(TRUTH, dtype="float32"))


@pytest.fixture
def scored_model(tmp_path):
    index = pd.Index(list("abcd"), name="id")
    out_of_fold = OutOfFold(
        scores=pd.DataFrame(SCORES, index=index, columns=list("xyz")),
        truth=pd.DataFrame(TRUTH, index=index, columns=list("xyz")),
        folds=np.array([0, 0, 1, 2]),
        groups=np.arange(4),
    )
    model = Ensemble(path=tmp_path, classes=list("xyz"), members=[], weights=np.ones((0, 3)), priors=np.ones(3))
    return save_ensemble(model, out_of_fold)


def test_audit_ranks_a_swapped_label_first(scored_model, clips):
    report = audit(scored_model.path, clips)
    assert report.index.tolist() == ["b", "c", "d", "a"]
    assert report["given"].tolist() == ["y", "y", "", "x"]
    assert report["suggested"].tolist() == ["x,z", "y", "", "x"]
    np.testing.assert_allclose(report["doubt"], [0.85, 0.45, 0.2, 0.15])


def test_audit_ignores_unknown_targets_and_clips_that_were_not_held_out(scored_model, clips):
    targets = clips.targets.copy()
    targets[1] = [np.nan, 1, 0]
    report = audit(scored_model, replace(clips, ids=["other", "b", "c", "d"], targets=targets))
    assert report["doubt"].to_dict() == pytest.approx({"b": 0.75, "c": 0.45, "d": 0.2})


def test_audit_rejects_invalid_arguments(scored_model, clips):
    with pytest.raises(ValueError, match="has no out-of-fold predictions"):
        audit(replace(scored_model, tables={}), clips)
    with pytest.raises(ValueError, match="No id in data"):
        audit(scored_model, replace(clips, ids=list("efgh")))
    with pytest.raises(TypeError, match=r"^data must be a Dataset"):
        audit(scored_model, "train.csv")
    with pytest.raises(TypeError, match=r"^model must be an Ensemble"):
        audit(clips, scored_model)


def test_log_out_of_fold_scores_reports_folds_sources_and_total(scored_model, caplog):
    caplog.clear()
    source_scores = compute_source_scores(get_out_of_fold(scored_model), "lwlrap", np.array(["curated", "web"] * 2))
    log_out_of_fold_scores(replace(scored_model, selected_score=0.9, source_scores=source_scores))
    assert caplog.messages == [
        "Fold 0: lwlrap 0.6667",
        "Fold 1: lwlrap 1.0000",
        "Fold 2: lwlrap undefined",
        "Source curated: lwlrap 1.0000",
        "Source web: lwlrap 0.3333",
        "Classes with no held-out positives, which macro averages exclude: z.",
        "Out-of-fold lwlrap 0.7778 (0.9000 if the same clips select the epochs)",
    ]


def test_compute_source_scores_omits_a_single_source_and_undefined_scores(scored_model):
    out_of_fold = get_out_of_fold(scored_model)
    assert compute_source_scores(out_of_fold, "lwlrap", np.array(["curated"] * 4)) == {}
    assert compute_source_scores(out_of_fold, "accuracy", np.array([*"aaab"])) == {"a": pytest.approx(2 / 3)}


def test_log_out_of_fold_scores_logs_nothing_without_tables(scored_model, caplog):
    log_out_of_fold_scores(replace(scored_model, tables={}))
    assert caplog.messages == []
