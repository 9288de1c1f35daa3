import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from stored_predictions import simulate_scores, store_predictions

import kagglekit as kk
from kagglekit.model_comparison import open_named_models


@pytest.fixture(scope="module")
def runs(model, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    return [
        store_predictions(model, directory / "weak", data, simulate_scores(data.targets, 0, seed=0), lr=0.5),
        store_predictions(model, directory / "base", data, simulate_scores(data.targets, 2, seed=1)),
        store_predictions(model, directory / "reseeded", data, simulate_scores(data.targets, 2, seed=2), seed=7),
    ]


def test_compare_models_separates_a_real_gap_from_noise(runs):
    table = kk.compare_models([run.path for run in runs])
    assert table["score"].tolist() == pytest.approx(sorted((run.score for run in runs), reverse=True))
    assert table["is_worse"].to_dict() == {"base": False, "reseeded": False, "weak": True}
    assert table["gap"].between(table["gap_low"], table["gap_high"]).all()
    assert table["keywords"].to_dict() == {"base": "", "reseeded": "seed=7", "weak": "lr=0.5"}
    assert (table["inference_seconds"] > 0).all()


def test_compare_models_blend_gain_matches_blend(runs, tmp_path):
    table = kk.compare_models(runs[1:])
    expected = kk.blend(runs[1:], out=tmp_path / "blend", weights=[1, 1]).score - table["score"].max()
    assert table["blend_gain"].tolist() == pytest.approx([0, expected])
    assert sorted(table["keywords"]) == ["seed=0", "seed=7"]


def test_compare_models_does_not_count_a_group_twice(model, data, runs, tmp_path):
    rows = np.arange(len(data)).repeat(4)
    repeated = replace(data[rows], ids=[str(row) for row in range(len(rows))])
    models = {
        run.path.name: store_predictions(model, tmp_path / run.path.name, repeated, run.oof.values[rows], groups=rows)
        for run in runs[1:]
    }
    columns = ["gap_low", "gap_high"]
    pd.testing.assert_frame_equal(kk.compare_models(models)[columns], kk.compare_models(runs[1:])[columns])


def test_compare_models_uses_the_shared_ids(model, data, runs, tmp_path, caplog):
    subset = store_predictions(model, tmp_path / "subset", data[::-2], runs[1].oof.to_numpy()[::-2])
    table = kk.compare_models([runs[1], subset], metric="macro_auc")
    assert table["score"].tolist() == pytest.approx([kk.metrics.macro_auc(subset.oof_truth, subset.oof)] * 2)
    assert not table["is_worse"].any()
    assert "Comparing the 24 clips that all models held out" in caplog.text


def test_compare_models_gives_no_interval_for_few_groups(model, data, runs, tmp_path, caplog):
    grouped = store_predictions(model, tmp_path, data, runs[0].oof.to_numpy(), groups=np.arange(len(data)) % 3)
    table = kk.compare_models([runs[1], grouped])
    assert table["gap_high"].isna().all()
    assert not table["is_worse"].any()
    assert "3 independent groups, too few" in caplog.text


def test_compare_models_scores_data_and_counts_seen_clips(model, data, noisy):
    mixed = kk.concat([data[:2], noisy])
    table = kk.compare_models({"only": model}, mixed)
    assert table.loc["only", "score"] == pytest.approx(kk.evaluate_model(model, mixed).score)
    assert table.loc["only", "seen_clips"] == 2


def test_compare_models_skips_unreadable_files_on_request(model, noisy):
    missing_clip = replace(noisy.clips[0], file=replace(noisy.clips[0].file, name="absent.wav"))
    table = kk.compare_models([model, model], replace(noisy, clips=[missing_clip, *noisy.clips[1:]]), skip_bad=True)
    assert table["score"].tolist() == pytest.approx([kk.evaluate_model(model, noisy[1:]).score] * 2)


def test_compare_models_rejects_what_it_cannot_compare(model, data, runs, tmp_path):
    with pytest.raises(TypeError, match="models must be a list or dict"):
        kk.compare_models(model)
    with pytest.raises(ValueError, match="models is empty"):
        kk.compare_models([])
    with pytest.raises(ValueError, match=r"no out-of-fold predictions: student\. Pass data="):
        kk.compare_models({"base": model, "student": replace(model, tables={})})
    renamed = replace(data, ids=[f"other-{clip_id}" for clip_id in data.ids])
    with pytest.raises(ValueError, match="No id was held out by all models"):
        kk.compare_models([model, store_predictions(model, tmp_path, renamed, data.targets)])


def test_open_named_models_keeps_names_distinct(model, tmp_path):
    paths = [shutil.copytree(model.path, tmp_path / parent / "run") for parent in "ab"]
    assert list(open_named_models(paths)) == ["a/run", "b/run"]
    assert list(open_named_models([paths[0], paths[0]])) == ["run (0)", "run (1)"]
