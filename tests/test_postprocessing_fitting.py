from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
from support import CLASSES, TINY_RECIPE, SmallNetwork, adopt_networks, write_sample_submission

import kagglekit as kk
from kagglekit import postprocessing_fitting
from kagglekit.demo import RATE, synthesize
from kagglekit.ensemble import copy_for_scoring
from kagglekit.postprocessing import read_postprocessing

RECORDING_COUNT = 10
SEGMENT_COUNT = 6


@pytest.fixture(scope="module")
def soundscape_directory(tmp_path_factory):
    """Recordings whose label holds for every segment, although only every other segment has the sound."""
    directory = tmp_path_factory.mktemp("soundscapes")
    (directory / "test").mkdir()
    rng = np.random.default_rng(0)
    rows = []
    for index in range(RECORDING_COUNT):
        label = CLASSES[index % len(CLASSES)]
        parts = [synthesize([label] if second % 2 else [], 1.0, rng) for second in range(SEGMENT_COUNT)]
        soundfile.write(directory / "test" / f"site{index}.wav", np.concatenate(parts), RATE)
        rows += [(f"site{index}.wav", second, second + 1, label) for second in range(SEGMENT_COUNT)]
    table = pd.DataFrame(rows, columns=["filename", "start", "end", "labels"])
    table.to_csv(directory / "labels.csv", index=False)
    return write_sample_submission(directory, table.filename.str.removesuffix(".wav") + "_" + table.end.astype(str))


@pytest.fixture(scope="module")
def soundscapes(soundscape_directory):
    return kk.read_dataset(soundscape_directory / "labels.csv", soundscape_directory / "test")


@pytest.fixture(scope="module")
def fitted(model, soundscapes, tmp_path_factory):
    return kk.fit_postprocessing(model, soundscapes, out=tmp_path_factory.mktemp("fitted"), metric="macro_auc")


def test_fit_postprocessing_improves_predict_on_segments(model, fitted, soundscapes, soundscape_directory):
    truth = soundscapes.align_targets(model.classes)
    before = kk.predict(model, soundscape_directory / "test", segment_seconds=1)
    after = kk.predict(fitted.path, soundscape_directory / "test", segment_seconds=1)
    assert read_postprocessing(fitted).smoothing
    assert kk.metrics.macro_auc(truth, after) > kk.metrics.macro_auc(truth, before) + 0.02
    assert fitted.score == pytest.approx(kk.metrics.macro_auc(truth, after), abs=0.05)
    alone = kk.predict(fitted, [soundscape_directory / "test" / "site3.wav"], segment_seconds=1)
    np.testing.assert_allclose(alone, after.loc[alone.index], atol=1e-5)


def test_fit_postprocessing_applies_in_submit_from_a_packed_copy(fitted, soundscape_directory, tmp_path):
    copy_for_scoring(fitted, tmp_path / "packed", max_file_count=2)
    submitted = kk.submit(tmp_path / "packed", soundscape_directory, out=tmp_path / "submission.csv").predictions
    expected = kk.predict(fitted, soundscape_directory / "test", segment_seconds=1)
    np.testing.assert_allclose(submitted, expected.loc[submitted.index, submitted.columns], atol=1e-5)


def test_fit_postprocessing_scores_training_clips_with_leak_free_members(model, data, tmp_path):
    # Other ids hide the stored out-of-fold scores, so that only the members' records of their audio identify a clip.
    renamed = replace(data, ids=[f"other-{clip_id}" for clip_id in data.ids])
    fitted = kk.fit_postprocessing(model, renamed, out=tmp_path / "fitted", steps=[])
    np.testing.assert_allclose(fitted.oof, model.oof.loc[data.ids], atol=0.02)


def test_fit_postprocessing_compares_the_scores_that_predict_gives(model, soundscape_directory, monkeypatch, tmp_path):
    selectors = []
    selector_type = postprocessing_fitting.PostprocessingSelector

    def record_selector(**keywords):
        selectors.append(selector_type(**keywords))
        return selectors[-1]

    monkeypatch.setattr(postprocessing_fitting, "PostprocessingSelector", record_selector)
    table = pd.DataFrame({"fname": ["site0.wav", "site1.wav"], "labels": CLASSES[:2]})
    recordings = kk.read_dataset(table, soundscape_directory / "test")
    kk.fit_postprocessing(model, recordings, out=tmp_path / "fitted")
    members = [replace(member, recipe=member.recipe.replace(aggregate="max", tta=2)) for member in model.members]
    expected = kk.predict(replace(model, members=members), recordings)
    np.testing.assert_allclose(selectors[0].scores["max", 2], expected, atol=1e-5)


def test_fit_postprocessing_keeps_the_cross_fitted_scores_of_selected_epochs(data, tmp_path):
    model = kk.train(data, TINY_RECIPE, out=tmp_path / "model", epochs=4, keep_best=1)
    fitted = kk.fit_postprocessing(model, data, out=tmp_path / "fitted", steps=[])
    np.testing.assert_allclose(fitted.oof.loc[data.ids], model.oof.loc[data.ids])
    pd.testing.assert_series_equal(fitted.oof_folds["fold"], model.oof_folds["fold"])


def test_fit_postprocessing_rejects_clips_that_every_member_was_trained_on(model, data, tmp_path):
    first_fold = replace(model, members=model.members[:1], weights=model.weights[:1])
    training_clips = data[(model.oof_folds["fold"].loc[data.ids] != model.members[0].fold).to_numpy()]
    with pytest.raises(ValueError, match="every member of model was trained on 24 of them"):
        kk.fit_postprocessing(first_fold, training_clips, out=tmp_path / "fitted")


def test_fit_postprocessing_gives_adopted_members_no_score(data, tmp_path):
    adopted = adopt_networks(tmp_path / "adopted", SmallNetwork(len(CLASSES)))
    assert kk.fit_postprocessing(adopted, data, out=tmp_path / "fitted", steps=["thresholds"]).score is None


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"data": "train.csv"}, TypeError, "^data must be a Dataset"),
        ({"steps": "smoothing"}, TypeError, "^steps must be a list"),
        ({"steps": ["priors"]}, ValueError, "steps='priors'"),
        ({"metric": "recall"}, ValueError, "metric='recall'"),
    ],
)
def test_fit_postprocessing_rejects_invalid_arguments(model, data, tmp_path, keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        kk.fit_postprocessing(**({"model": model, "data": data, "out": tmp_path / "fitted"} | keywords))
