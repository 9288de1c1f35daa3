from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import CLASSES, TINY_RECIPE, SmallNetwork, adopt_networks
from support_blending import TRUTH, TWO_FOLDS, simulate_scores, write_scored_model
from torch import nn

import kagglekit as kk
from kagglekit.ensemble import get_out_of_fold, save_ensemble


def test_blend_predicts_the_weighted_mean_of_its_models(model, competition_directory, tmp_path):
    networks = [SmallNetwork(3) for _ in range(3)]
    adopted = adopt_networks(tmp_path / "adopted", *networks, classes=["zebra", *CLASSES[:2]])
    blended = kk.blend([model, adopted], out=tmp_path / "blend", weights=[0.7, 0.3])
    audio_directory = competition_directory / "test"
    tables = [kk.predict(model, audio_directory), kk.predict(adopted, audio_directory)]
    expected = kk.average(tables, weights=[0.7, 0.3])
    np.testing.assert_allclose(kk.predict(blended, audio_directory), expected, atol=1e-6)
    assert blended.score is None


@pytest.mark.parametrize(("method", "expected"), [("arithmetic", 0.275), ("geometric", 0.1**0.75 * 0.8**0.25)])
def test_blend_averages_out_of_fold_scores(tmp_path, method, expected):
    first = write_scored_model(tmp_path / "first", 0.1)
    second = write_scored_model(tmp_path / "second", 0.8)
    blended = kk.blend([first, second], out=tmp_path / "blend", weights=[3, 1], method=method)
    np.testing.assert_allclose(blended.oof, expected)
    assert blended.weights[:, 0].tolist() == [1.5, 1.5, 0.5, 0.5]


def test_blend_excludes_a_class_without_weight_from_out_of_fold_scores(tmp_path):
    first = write_scored_model(tmp_path / "first", 0.2)
    first = save_ensemble(replace(first, weights=np.array([[1.0, 0.0], [1.0, 1.0]])), get_out_of_fold(first))
    second = write_scored_model(tmp_path / "second", 0.8)
    blended = kk.blend([first, second], out=tmp_path / "blend", method="arithmetic")
    np.testing.assert_allclose(blended.oof["y"], np.where(TWO_FOLDS == 0, 0.8, 0.5))


def test_blend_joins_the_parts_of_a_run(data, competition_directory, tmp_path):
    complete = kk.train(data, TINY_RECIPE, out=tmp_path / "complete", folds=3)
    first_part = kk.train(data, TINY_RECIPE, out=tmp_path / "first", folds=3, only_folds=[0, 2])
    second_part = kk.train(data, TINY_RECIPE, out=tmp_path / "second", folds=3, only_folds=[1])
    joined = kk.blend([first_part, second_part], out=tmp_path / "joined")
    assert joined.score == pytest.approx(complete.score)
    np.testing.assert_allclose(joined.oof.loc[data.ids], complete.oof)
    audio_directory = competition_directory / "test"
    np.testing.assert_allclose(kk.predict(joined, audio_directory), kk.predict(complete, audio_directory))
    with pytest.raises(ValueError, match="same ids and folds"):
        kk.blend([complete, second_part], out=tmp_path / "rejected", weights="fit")


def test_blend_minimizes_log_loss_among_weights_with_an_equal_metric(tmp_path):
    # The loss is minimal at the positive rate of 0.5, which is 0.25 * 0.2 + 0.75 * 0.6.
    models = [write_scored_model(tmp_path / "low", 0.2), write_scored_model(tmp_path / "high", 0.6)]
    blended = kk.blend(models, out=tmp_path / "blend", weights="fit", method="arithmetic")
    np.testing.assert_allclose(blended.weights[:, 0], [0.125, 0.125, 0.375, 0.375], atol=1e-3)


def test_blend_scores_each_fold_with_weights_fitted_on_the_other_folds(tmp_path):
    is_first_fold = TWO_FOLDS == 0
    changed_truth = TRUTH.copy()
    changed_truth[is_first_fold] = 0
    original = write_scored_model(tmp_path / "original", 0.2)
    relabelled = write_scored_model(tmp_path / "relabelled", 0.2, truth=changed_truth)
    other = write_scored_model(tmp_path / "other", 0.6)
    before = kk.blend([original, other], out=tmp_path / "before", weights="fit").oof
    after = kk.blend([relabelled, other], out=tmp_path / "after", weights="fit").oof
    pd.testing.assert_frame_equal(after[is_first_fold], before[is_first_fold])
    np.testing.assert_allclose(before[~is_first_fold], 0.5, atol=0.01)
    np.testing.assert_allclose(after[~is_first_fold], 0.2, atol=0.01)


def test_blend_fits_weights_on_a_single_fold(tmp_path):
    folds = np.zeros(len(TRUTH), dtype=int)
    low = write_scored_model(tmp_path / "low", 0.2, folds=folds)
    high = write_scored_model(tmp_path / "high", 0.6, folds=folds)
    np.testing.assert_allclose(kk.blend([low, high], out=tmp_path / "blend", weights="fit").oof, 0.5, atol=0.01)


def test_blend_renames_different_networks_with_the_same_name(data, competition_directory, tmp_path):
    factories = [
        lambda class_count: nn.Sequential(SmallNetwork(class_count), nn.Identity()),
        lambda class_count: nn.Sequential(SmallNetwork(class_count), nn.Tanh()),
    ]
    models = [
        kk.train(data, TINY_RECIPE, out=tmp_path / str(index), network=factory)
        for index, factory in enumerate(factories)
    ]
    audio_directory = competition_directory / "test"
    expected = kk.average([kk.predict(model, audio_directory) for model in models])
    blended = kk.blend(models, out=tmp_path / "blend")
    np.testing.assert_allclose(kk.predict(blended, audio_directory), expected)
    with pytest.raises(ValueError, match="<lambda>-2"):
        kk.predict(blended.path, audio_directory, networks={"<lambda>": factories[0]})


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"models": "model"}, TypeError, "^models must be a list"),
        ({"models": [3]}, TypeError, "^Each item of models"),
        ({"out": 3}, TypeError, "^out must be a path"),
        ({"weights": ["a"]}, TypeError, "^weights must be a sequence of numbers"),
        ({"weights": "best"}, ValueError, "weights='best'"),
        ({"weights": [1, 2]}, ValueError, r"weights=\[1, 2\]"),
        ({"method": "median"}, ValueError, "method='median'"),
    ],
)
def test_blend_rejects_invalid_arguments(tmp_path, keywords, error_type, message):
    arguments = {"models": [write_scored_model(tmp_path / "model", 0.5)], "out": tmp_path / "blend"}
    with pytest.raises(error_type, match=message):
        kk.blend(**(arguments | keywords))


def test_blend_does_not_overwrite_a_directory(tmp_path):
    model = write_scored_model(tmp_path / "model", 0.5)
    with pytest.raises(FileExistsError):
        kk.blend([model], out=model.path)


def test_blend_falls_back_to_the_best_single_model_for_its_metric(tmp_path):
    # The timid model is always right, but the confident one has the lower log loss.
    truth = np.tile(np.eye(2), (50, 1))
    folds = np.arange(100) // 20
    confident_scores = np.abs(truth - 0.1)
    confident_scores[::10] = 1 - confident_scores[::10]
    keywords = {"truth": truth, "folds": folds, "metric": "accuracy"}
    timid = write_scored_model(tmp_path / "timid", 0.499 + 0.002 * truth, **keywords)
    confident = write_scored_model(tmp_path / "confident", confident_scores, **keywords)
    blended = kk.blend([confident, timid], out=tmp_path / "blend", weights="fit")
    assert blended.score == 1
    assert blended.weights[:5].sum() == 0


def test_blend_averages_ranks_like_average(tmp_path):
    truth, (first_scores, second_scores) = simulate_scores(noises=[1, 1], row_count=400, class_count=2)
    keywords = {"truth": truth, "folds": np.arange(400) % 2, "metric": "macro_auc"}
    first = write_scored_model(tmp_path / "first", first_scores, **keywords)
    second = write_scored_model(tmp_path / "second", second_scores**9, **keywords)
    blended = kk.blend([first, second], out=tmp_path / "blend", weights=[2, 1], method="rank")
    expected = kk.average([first.oof, second.oof], weights=[2, 1], method="rank")
    np.testing.assert_allclose(blended.oof, expected, atol=0.01)
    with pytest.raises(ValueError, match="is a rank blend"):
        kk.blend([blended, first], out=tmp_path / "nested")


def test_blend_ranks_a_file_without_the_other_files(model, data, competition_directory, tmp_path):
    other = kk.train(data, TINY_RECIPE, out=tmp_path / "other")
    blended = kk.blend([model, other], out=tmp_path / "blend", method="rank")
    scores = kk.predict(blended, competition_directory / "test")

    member_ranks = []
    for source in (model, other):
        for index, member in enumerate(source.members):
            single = replace(source, members=[member], weights=source.weights[[index]])
            probabilities = kk.predict(single, competition_directory / "test").to_numpy()
            member_ranks.append((source.oof.to_numpy() < probabilities[:, np.newaxis]).mean(axis=1))
    np.testing.assert_allclose(scores, np.mean(member_ranks, axis=0), atol=0.03)
    alone = kk.predict(blended, [competition_directory / "test" / scores.index[3]])
    np.testing.assert_allclose(alone.iloc[0], scores.iloc[3], atol=1e-3)
    submitted = kk.submit(blended, competition_directory, out=tmp_path / "submission.csv").predictions
    np.testing.assert_allclose(submitted, scores.loc[submitted.index, submitted.columns], atol=1e-3)


def test_blend_rejects_ranks_without_the_out_of_fold_predictions_of_one_run(tmp_path):
    first = write_scored_model(tmp_path / "first", 0.2)
    second = write_scored_model(tmp_path / "second", 0.6)
    with pytest.raises(ValueError, match="which is a blend"):
        kk.blend([kk.blend([first, second], out=tmp_path / "inner"), first], out=tmp_path / "blend", method="rank")
    with pytest.raises(ValueError, match="needs out-of-fold predictions"):
        kk.blend([first, save_ensemble(second)], out=tmp_path / "blend", method="rank")
