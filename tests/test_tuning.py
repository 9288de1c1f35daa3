import numpy as np
import pandas as pd
import pytest
import torch
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit import audio_index, tuning
from kagglekit._deadline import Deadline
from kagglekit.tuning import Swarm

SETTINGS = {"particles": 2, "iterations": 2, "network": SmallNetwork, "epochs": 1}


def test_swarm_beats_random_search():
    def compute_cost(positions):
        return ((positions - 0.3) ** 2).sum(axis=1)

    swarm_minima = []
    random_minima = []
    for seed in range(100):
        swarm = Swarm(particle_count=5, dimension_count=4, seed=seed)
        costs = []
        for _ in range(6):
            costs.append(compute_cost(swarm.positions))
            swarm.update(-costs[-1])
        swarm_minima.append(np.min(costs))
        random_minima.append(compute_cost(np.random.default_rng(seed).random((30, 4))).min())
    assert np.median(swarm_minima) < np.median(random_minima)


@pytest.fixture(scope="module")
def finished_search(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    return kk.tune(data, TINY_RECIPE, out=directory / "out", cache=directory / "cache", **SETTINGS), directory


def interrupt_search(data, directory, monkeypatch):
    """Stop a search at its third trial, and return the list that records the trials that start."""
    started = []

    def train_until_interrupted(*arguments, **keywords):
        started.append(keywords["out"].name)
        if len(started) == 3:
            kk.train(*arguments, **keywords, only_folds=0)
            raise KeyboardInterrupt
        return kk.train(*arguments, **keywords)

    monkeypatch.setattr(tuning, "train", train_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        kk.tune(data, TINY_RECIPE, out=directory, **SETTINGS)
    return started


def test_tune_keeps_the_best_trial_and_shares_one_cache(finished_search, data):
    search, directory = finished_search
    best_trial = search.trials.score.idxmax()
    assert list(search.trials.columns) == ["trial", "iteration", "dropout", "l2", "batch_size", "mixup", "score"]
    assert search.best.l2 == search.trials.l2[best_trial]
    assert [path.name for path in (directory / "out").iterdir() if path.is_dir()] == [f"trial-{best_trial}"]
    assert len(list((directory / "cache").glob("*.i16"))) == 1
    with pytest.raises(FileExistsError, match="differs in space"):
        kk.tune(data, TINY_RECIPE, {"lr": (0.001, 0.1)}, out=directory / "out", **SETTINGS)


def test_tune_resumes_from_a_copy(finished_search, data, tmp_path, monkeypatch):
    started = interrupt_search(data, tmp_path / "stopped", monkeypatch)
    resumed = kk.tune(data, TINY_RECIPE, out=tmp_path / "next", resume_from=tmp_path / "stopped", **SETTINGS)
    pd.testing.assert_frame_equal(resumed.trials, finished_search[0].trials)
    assert started == ["trial-0", "trial-1", "trial-2", "trial-2", "trial-3"]


def test_tune_retries_a_trial_with_a_damaged_file(finished_search, data, tmp_path, monkeypatch):
    interrupt_search(data, tmp_path, monkeypatch)
    (tmp_path / "trial-2" / "unfinished-fold-1.safetensors").write_bytes(b"truncated")
    resumed = kk.tune(data, TINY_RECIPE, out=tmp_path, **SETTINGS)
    pd.testing.assert_frame_equal(resumed.trials, finished_search[0].trials)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"lr": (1, 0.1)}, r"space\['lr'\]"),
        ({"lr": (0, 1, "log")}, "low above 0"),
        ({"dropout": (0, 2)}, "dropout=2"),
        ({"rate": (0, 1)}, "'rate' is not a recipe keyword"),
    ],
)
def test_tune_refuses_an_invalid_space(data, tmp_path, space, message):
    with pytest.raises(ValueError, match=message):
        kk.tune(data, TINY_RECIPE, space, out=tmp_path)


def test_tune_resumes_after_an_error_in_a_callback(finished_search, data, tmp_path):
    rows = []

    def reject_row(row):
        rows.append(row)
        raise ValueError("rejected")

    with pytest.raises(RuntimeError, match=r"callbacks= raised ValueError\('rejected'\)"):
        kk.tune(data, TINY_RECIPE, out=tmp_path, callbacks=reject_row, **SETTINGS)
    resumed = kk.tune(data, TINY_RECIPE, out=tmp_path, callbacks=rows.append, **SETTINGS)
    pd.testing.assert_frame_equal(resumed.trials, finished_search[0].trials)
    expected_keys = [[trial, fold] for trial in range(4) for fold in range(2)]
    assert [[row["trial"], row["fold"]] for row in rows] == expected_keys
    assert pd.read_csv(tmp_path / "history.csv")[["trial", "fold"]].to_numpy().tolist() == expected_keys


def test_tune_gives_the_same_trials_and_rows_on_two_workers(data, tmp_path):
    rows = []
    settings = {"particles": 2, "iterations": 1, "epochs": 1, "callbacks": rows.append}
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        one_worker = kk.tune(data, TINY_RECIPE, out=tmp_path / "one", devices=["cpu"], **settings)
        two_workers = kk.tune(data, TINY_RECIPE, out=tmp_path / "two", devices=["cpu", "cpu"], **settings)
    finally:
        torch.set_num_threads(thread_count)
    pd.testing.assert_frame_equal(one_worker.trials, two_workers.trials)
    assert sorted(rows[4:], key=lambda row: row["trial"]) == rows[:4]


def test_tune_stops_at_the_time_limit_while_it_reads_headers(data, tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(audio_index, "_FILES_PER_DEADLINE_CHECK", 8)
    expired_deadline = Deadline(end_time=0.0, clock=lambda: 1.0)
    monkeypatch.setattr(Deadline, "from_time_limit", lambda time_limit: expired_deadline)
    search = kk.tune(data, TINY_RECIPE, {"lr": (1e-4, 1e-2)}, out=tmp_path / "search", time_limit=1, **SETTINGS)
    assert not search.finished
    assert search.trials.to_csv(index=False).split() == ["trial,iteration,lr,score"]
    assert not (tmp_path / "search").exists()
