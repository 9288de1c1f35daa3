import os
import random
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit import train_fold
from kagglekit._deadline import Deadline
from kagglekit.train_history import FoldHistory, HistoryMonitor, HistoryWriter

KEYWORDS = {"network": SmallNetwork, "epochs": 6, "precision": "fp32", "devices": "cpu"}
COLUMNS = ["fold", "epoch", "round", "loss", "lr", "valid_loss", "valid_score"]


class StopTraining(Exception):
    pass


def stop_training(row):
    if row["epoch"] == 3:
        raise StopTraining


def read_history_file(directory):
    return pd.read_csv(directory / "history.csv").drop(columns="training_seconds")


def create_monitor(directory, callbacks):
    return HistoryMonitor(directory, callbacks, previous_seconds=0.0, get_call_seconds=lambda: 5.0)


def publish_epochs(writer, epoch_count):
    history = FoldHistory(0, writer, "lwlrap", np.eye(2))
    for epoch in range(epoch_count):
        history.add_epoch(0, loss=float(epoch))
    history.publish()


@pytest.fixture(scope="module")
def live_run(data, tmp_path_factory):
    """A model, the rows that its callback received, and the length of `history.csv` at each call."""
    directory = tmp_path_factory.mktemp("live")
    rows = []
    file_lengths = []

    def record_row(row):
        rows.append(row)
        file_lengths.append(len(read_history_file(directory)))
        random.random(), np.random.random(), torch.rand(1)

    return kk.train(data, TINY_RECIPE, out=directory, callbacks=[record_row], **KEYWORDS), rows, file_lengths


def test_train_gives_each_row_to_the_file_and_the_callbacks_as_its_epoch_ends(live_run):
    model, rows, file_lengths = live_run
    assert list(model.history.columns) == COLUMNS
    pd.testing.assert_frame_equal(pd.DataFrame(rows), model.history)
    pd.testing.assert_frame_equal(read_history_file(model.path), model.history)
    assert file_lengths == list(range(1, 13))
    assert not list(model.path.glob("unfinished*"))


def test_train_validates_less_often_than_every_epoch_if_that_would_be_costly(live_run, data, tmp_path):
    history = live_run[0].history
    assert history.dropna().epoch.tolist() == [4, 6, 4, 6]  # Half of the clips are held out.
    five_folds = kk.train(data, TINY_RECIPE, out=tmp_path, folds=5, only_folds=0, **KEYWORDS)
    assert five_folds.history.dropna().epoch.tolist() == [1, 2, 3, 4, 5, 6]


def test_train_ends_each_fold_with_its_out_of_fold_score_and_loss(live_run):
    model = live_run[0]
    for fold, row in model.history.groupby("fold").last().iterrows():
        is_held_out = model.oof_folds.fold == fold
        truth = model.oof_truth[is_held_out].to_numpy()
        scores = model.oof[is_held_out].to_numpy()
        assert row.valid_score == pytest.approx(kk.metrics.lwlrap(truth, scores))
        assert row.valid_loss == pytest.approx(log_loss(truth.ravel(), scores.ravel()))


@pytest.mark.parametrize("semi", ["pseudo", "ict"])
def test_train_gives_the_same_model_however_often_it_validates(data, noisy, tmp_path, monkeypatch, semi):
    keywords = {"unlabelled": noisy, "semi": semi, "rounds": 1, "epochs": 4, "only_folds": 0}
    models = []
    for interval, callbacks in ((1, [lambda row: torch.rand(1)]), (100, [])):
        monkeypatch.setattr(train_fold, "compute_validation_interval", lambda interval=interval, **_: interval)
        models.append(kk.train(data, TINY_RECIPE, out=tmp_path / str(interval), callbacks=callbacks, **keywords))
    assert models[0].history.valid_score.count() > models[1].history.valid_score.count()
    pd.testing.assert_frame_equal(models[0].oof, models[1].oof, check_exact=True)
    assert models[0].identity == models[1].identity


def test_train_logs_the_score_of_each_round_when_it_ends(data, noisy, tmp_path, caplog):
    last_messages = {}

    def record_message(row):
        last_messages[row["round"]] = caplog.messages[-1]

    keywords = KEYWORDS | {"noisy": noisy, "rounds": 1, "only_folds": 1}
    model = kk.train(data, TINY_RECIPE, out=tmp_path, callbacks=record_message, **keywords)
    first_score, last_score = model.history.groupby("round").valid_score.last()
    assert last_messages == {
        0: f"Fold 1 ended round 0 with lwlrap {first_score:.4f}.",
        1: f"Fold 1 ended with lwlrap {last_score:.4f}, after round 1.",
    }


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_train_repeats_no_row_after_an_interruption(live_run, data, tmp_path, monkeypatch, has_checkpoint):
    rows = []
    with monkeypatch.context() as patch, pytest.raises(StopTraining):
        patch.setattr(train_fold, "_MIN_CHECKPOINT_INTERVAL_SECONDS", -1 if has_checkpoint else np.inf)
        kk.train(data, TINY_RECIPE, out=tmp_path, callbacks=[rows.append, stop_training], **KEYWORDS)
    assert (tmp_path / "unfinished-fold-0.safetensors").exists() == has_checkpoint
    assert len(read_history_file(tmp_path)) == 3
    model = kk.train(data, TINY_RECIPE, out=tmp_path, callbacks=[rows.append], **KEYWORDS)
    pd.testing.assert_frame_equal(pd.DataFrame(rows), live_run[0].history)
    pd.testing.assert_frame_equal(model.oof, live_run[0].oof, check_exact=True)


def test_train_keeps_the_history_and_the_time_of_a_run_stopped_in_its_first_fold(live_run, data, tmp_path, monkeypatch):
    rows = []
    # By this clock an epoch takes 10 s.
    monkeypatch.setattr(Deadline, "from_time_limit", lambda limit: Deadline.after(limit, lambda: 10.0 * len(rows)))
    keywords = KEYWORDS | {"callbacks": [rows.append]}
    stopped = kk.train(data, TINY_RECIPE, out=tmp_path / "first", time_limit=35, **keywords)
    assert (stopped.members, stopped.training_seconds) == ([], 40)
    pd.testing.assert_frame_equal(kk.load(stopped.path).history, live_run[0].history[:4])

    for _ in range(2):  # The second call has nothing to train.
        model = kk.train(
            data, TINY_RECIPE, out=tmp_path / "second", resume_from=stopped.path, time_limit=999, **keywords
        )
        assert model.training_seconds == 120
    pd.testing.assert_frame_equal(pd.DataFrame(rows), live_run[0].history)


def test_train_lets_another_run_replace_one_that_saved_only_history(data, tmp_path, monkeypatch):
    monkeypatch.setattr(train_fold, "_MIN_CHECKPOINT_INTERVAL_SECONDS", np.inf)
    with pytest.raises(StopTraining):
        kk.train(data, TINY_RECIPE, out=tmp_path / "run", callbacks=stop_training, **KEYWORDS)
    (tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "run" / "history.csv", tmp_path / "other")
    model = kk.train(data, TINY_RECIPE, out=tmp_path / "run", lr=1e-4, only_folds=0, **KEYWORDS)
    pd.testing.assert_frame_equal(read_history_file(model.path), model.history)
    with pytest.raises(FileExistsError, match="already holds other files"):
        kk.train(data, TINY_RECIPE, out=tmp_path / "other", **KEYWORDS)


def test_train_rejects_a_callback_that_is_no_function(data, tmp_path):
    with pytest.raises(TypeError, match="Each item of callbacks must be a function"):
        kk.train(data, TINY_RECIPE, out=tmp_path, callbacks=[print, "tensorboard"])


def test_history_monitor_polls_for_the_rows_of_other_processes(tmp_path):
    read_end, write_end = os.pipe()
    with create_monitor(tmp_path, [lambda row: os.write(write_end, b"x")]):
        publish_epochs(HistoryWriter(tmp_path), 1)
        assert os.read(read_end, 1) == b"x"


def test_history_monitor_continues_after_an_incomplete_line(tmp_path):
    rows = []
    with create_monitor(tmp_path, []) as monitor:
        publish_epochs(monitor, 2)
    path = tmp_path / "history.csv"
    path.write_bytes(path.read_bytes()[:-4])
    with create_monitor(tmp_path, [rows.append]) as monitor:
        publish_epochs(monitor, 3)
    assert [row["epoch"] for row in rows] == [2, 3]
    assert pd.read_csv(path)[["loss", "training_seconds"]].to_numpy().tolist() == [[0, 5], [1, 10], [2, 10]]


def test_fold_history_formats_the_latest_measurements(tmp_path):
    history = FoldHistory(0, HistoryWriter(tmp_path), "accuracy", np.eye(2))
    history.add_epoch(0, loss=0.9)
    assert history.format_progress() == "epoch=1, loss=0.9000"
    history.add_validation(np.full((2, 2), 0.5))
    history.add_epoch(0, loss=0.8)
    assert history.format_progress() == "epoch=2, loss=0.8000, valid_loss=0.6931, valid_score=0.5000"
