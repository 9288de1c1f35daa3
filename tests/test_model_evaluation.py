from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from sklearn.metrics import roc_auc_score
from support import CLASSES, RATE, TINY_RECIPE, write_audio

import kagglekit as kk


def test_evaluate_model_scores_other_clips_without_a_warning(model, noisy, competition_directory, caplog):
    result = kk.evaluate_model(model, noisy, metric="macro_auc")
    expected = kk.predict(model, competition_directory / "test")
    np.testing.assert_allclose(result.predictions, expected.loc[[clip.file.name for clip in noisy.clips]], atol=1e-5)
    truth = noisy.align_targets(model.classes)
    np.testing.assert_allclose(result.per_class, roc_auc_score(truth, result.predictions, average=None))
    assert result.score == pytest.approx(result.per_class.mean())
    assert not result.is_seen.any()
    assert "was trained on" not in caplog.text


def test_evaluate_model_finds_training_files_and_their_copies(model, data, noisy, tmp_path, caplog):
    waveform, _ = soundfile.read(data.clips[0].file.path)
    soundfile.write(tmp_path / "renamed.flac", soxr.resample(waveform, RATE, 22_050) / 2, 22_050)
    copy = kk.read_dataset(pd.DataFrame({"fname": ["renamed.flac"], "labels": CLASSES[:1]}), tmp_path, classes=CLASSES)
    result = kk.evaluate_model(model, kk.concat([copy, data[1:3], noisy]))
    assert result.is_seen.tolist() == [True] * 3 + [False] * len(noisy)
    assert result.unseen_score == pytest.approx(kk.metrics.lwlrap(result.truth[3:], result.predictions[3:]))
    assert f"was trained on 3 of these {len(noisy) + 3} clips" in caplog.text


def test_evaluate_model_finds_training_groups_and_spares_the_held_out_fold(data, noisy, tmp_path):
    grouped = replace(data, groups=np.array([f"site-{row % 4}" for row in range(len(data))], dtype=object))
    model = kk.train(grouped, TINY_RECIPE, out=tmp_path, epochs=1, only_folds=0)
    is_held_out = np.isin(data.ids, model.oof.index)
    assert kk.evaluate_model(model, grouped).is_seen.tolist() == (~is_held_out).tolist()
    other_groups = np.array([grouped.groups[~is_held_out][0], "site-new"], dtype=object)
    assert kk.evaluate_model(model, replace(noisy[:2], groups=other_groups)).is_seen.tolist() == [True, False]


def test_evaluate_model_scores_segments_with_a_function(model, tmp_path):
    write_audio(tmp_path / "long.wav", seconds=3, seed=900)
    data = kk.read_dataset(pd.DataFrame({"row_id": ["long_3", "long_1", "long_2"], "labels": CLASSES[:3]}), tmp_path)
    result = kk.evaluate_model(model, data, metric=lambda truth, scores: (truth * scores).sum())
    expected = kk.predict(model, tmp_path / "long.wav", segment_seconds=1).loc[data.ids]
    np.testing.assert_allclose(result.predictions, expected, atol=1e-5)
    assert result.score == pytest.approx(np.trace(expected[CLASSES[:3]]), abs=1e-4)


def test_evaluate_model_skips_missing_files_only_on_request(model, noisy):
    missing_clip = replace(noisy.clips[0], file=replace(noisy.clips[0].file, name="absent.wav"))
    data = replace(noisy[:4], clips=[missing_clip, *noisy.clips[1:4]])
    with pytest.raises(ValueError, match=r"absent\.wav: not found"):
        kk.evaluate_model(model, data)
    assert kk.evaluate_model(model, data, skip_bad=True).truth.index.tolist() == noisy.ids[1:4]


def test_evaluate_model_rejects_data_with_other_classes(model, noisy):
    with pytest.raises(ValueError, match="data has no class in common"):
        kk.evaluate_model(model, replace(noisy, classes=[f"other {name}" for name in noisy.classes]))
