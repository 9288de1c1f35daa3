import io
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix
from stored_predictions import simulate_scores, store_predictions
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk


def test_plots_draw_200_classes_with_awkward_names(data, tmp_path):
    classes = [f"_class $^{{{index} of a rather long name$" for index in range(200)]
    targets = (np.random.default_rng(0).random((len(data), 200)) < 0.1).astype("float32")
    data = replace(data, classes=classes, targets=targets)
    model = kk.train(data, TINY_RECIPE, out=tmp_path, keep_best=1)
    figures = [
        kk.plots.clip(model, data.clips[0].file),
        kk.plots.batch(data, TINY_RECIPE),
        kk.plots.cooccurrence(data),
        kk.plots.history(model),
        kk.plots.class_scores(model),
        kk.plots.precision_recall(model),
        kk.plots.confusion(model),
        kk.plots.history({classes[0]: model}),
    ]
    for figure in figures:
        figure.savefig(io.BytesIO(), format="png", dpi=30)
        assert figure.axes[0].has_data()
        assert len(figure.axes[0].get_yticks()) <= 40


def test_history_draws_each_folds_loss(model):
    lines = kk.plots.history(model).axes[0].lines
    expected = [rows.loss.tolist() for _, rows in model.history.groupby("fold")]
    assert [line.get_ydata().tolist() for line in lines] == expected


def test_history_draws_a_run_that_is_still_training(data, tmp_path):
    curves = []

    def draw_history(row):
        curves.append(kk.plots.history(tmp_path).axes[0].lines[0].get_ydata().tolist())

    model = kk.train(data, TINY_RECIPE, out=tmp_path, network=SmallNetwork, only_folds=0, callbacks=draw_history)
    assert curves == [pytest.approx(model.history["loss"][:count].tolist()) for count in (1, 2)]


def test_class_scores_draws_the_weakest_classes(model):
    bars = kk.plots.class_scores(model, worst=3).axes[0].patches
    expected = np.sort(kk.metrics.per_class(model.oof_truth, model.oof))[:3]
    np.testing.assert_allclose([bar.get_width() for bar in bars], expected)


def test_cooccurrence_counts_the_clips_with_both_classes(data):
    counts = kk.plots.cooccurrence(data).axes[0].images[0].get_array()
    assert counts[0, 1] == (data.targets[:, :2] == 1).all(axis=1).sum()


def test_cooccurrence_draws_class_counts_for_single_labels(data):
    targets = np.eye(len(data.classes), dtype="float32")[[0, 2, 2]]
    bars = kk.plots.cooccurrence(replace(data[:3], targets=targets)).axes[0].patches
    assert [bar.get_height() for bar in bars[:3]] == [2, 1, 0]


def test_history_draws_the_mean_of_each_run(model):
    figure = kk.plots.history({"first": model, "_second": model.path})
    expected = model.history.groupby("epoch")["loss"].mean()
    np.testing.assert_allclose([line.get_ydata() for line in figure.axes[0].lines], [expected, expected])
    assert [text.get_text() for text in figure.legends[0].texts] == ["first", "_second"]


def test_confusion_and_class_scores_follow_the_top_prediction(model, data, tmp_path):
    labels = np.arange(len(data)) % len(data.classes)
    data = replace(data, targets=np.eye(len(data.classes), dtype="float32")[labels])
    scores = simulate_scores(data.targets, 1, seed=0)
    model = store_predictions(model, tmp_path, data, scores, metric="accuracy")
    expected = confusion_matrix(labels, scores.argmax(axis=1))
    assert [int(text.get_text()) for text in kk.plots.confusion(model).axes[0].texts] == expected[expected > 0].tolist()
    axes = kk.plots.class_scores(model).axes[0]
    np.testing.assert_allclose([bar.get_width() for bar in axes.patches], sorted(expected.diagonal() / expected.sum(1)))
    assert axes.get_xlabel() == "accuracy"
