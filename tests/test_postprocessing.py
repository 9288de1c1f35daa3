import numpy as np
import pandas as pd
import pytest
from support_blending import write_scored_model

import kagglekit as kk
from kagglekit.audio_files import AudioFile, Clip
from kagglekit.ensemble import attach_file
from kagglekit.postprocessing import (
    POSTPROCESSING_NAME,
    Postprocessing,
    read_postprocessing,
    remove_postprocessing,
    save_postprocessing,
)
from kagglekit.serializers import NewerFormatError


def create_segments(name, end_times):
    return [Clip(AudioFile("root", f"{name}.wav"), end - 5, end) for end in end_times]


def test_apply_smooths_like_smooth_in_any_row_order():
    clips = create_segments("a", [5, 10, 15, 25, 30]) + create_segments("b", [5, 10])
    rng = np.random.default_rng(0)
    clips = [clips[row] for row in rng.permutation(len(clips))]
    table = pd.DataFrame(rng.random((len(clips), 2)), [f"{clip.file.name[0]}_{clip.end}" for clip in clips])
    scores = Postprocessing(smoothing=(1, 2, 5, 2, 1)).apply(table.to_numpy(), clips, ["x", "y"])
    np.testing.assert_allclose(scores, kk.smooth(table, (1, 2, 5, 2, 1)))


def test_apply_scales_by_the_top_score_of_the_same_file():
    clips = [*create_segments("a", [5, 10]), *create_segments("b", [5]), Clip(AudioFile("root", "c.wav"))]
    scores = Postprocessing(file_weight=0.5).apply(np.array([[0.1], [0.4], [0.9], [0.3]]), clips, ["x"])
    np.testing.assert_allclose(scores[:, 0], [0.2, 0.4, 0.9, 0.3])


def test_apply_ignores_the_rows_that_a_partial_pass_has_not_scored():
    postprocessing = Postprocessing(smoothing=(1, 3, 1), file_weight=0.3)
    clips = create_segments("a", [5, 10, 15])
    scores = postprocessing.apply(np.array([[0.1], [0.6], [np.nan]]), clips, ["x"])
    np.testing.assert_allclose(scores[:2], postprocessing.apply(np.array([[0.1], [0.6]]), clips[:2], ["x"]))
    assert np.isnan(scores[2, 0])


def test_apply_centers_only_the_classes_that_have_a_threshold():
    postprocessing = Postprocessing(thresholds={"x": 0.1}, centers_scores=True)
    np.testing.assert_allclose(postprocessing.apply(np.full((1, 2), 0.1), [], ["y", "x"]), [[0.1, 0.5]])
    assert postprocessing.get_thresholds(["y", "x"]).tolist() == [0.5, 0.5]
    assert Postprocessing(thresholds={"x": 0.1}).get_thresholds(["y", "x"]).tolist() == [0.5, 0.1]


def test_save_postprocessing_keeps_the_unprocessed_tables_for_blends(tmp_path):
    postprocessing = Postprocessing(aggregate="max", tta=2, smoothing=(1, 3, 1), file_weight=0.2, thresholds={"x": 0.1})
    save_postprocessing(write_scored_model(tmp_path / "model", 0.25), postprocessing, None)
    model = kk.load(tmp_path / "model")
    assert read_postprocessing(model) == postprocessing
    assert read_postprocessing(remove_postprocessing(model)) == Postprocessing()
    blended = kk.blend([model], out=tmp_path / "blend")
    np.testing.assert_allclose(blended.oof, 0.25)
    assert read_postprocessing(blended) == Postprocessing()


def test_read_postprocessing_rejects_an_unknown_step(tmp_path):
    model = attach_file(write_scored_model(tmp_path / "model", 0.5), POSTPROCESSING_NAME, b'{"site_priors": 1}')
    with pytest.raises(NewerFormatError, match="does not support: site_priors"):
        read_postprocessing(model)
