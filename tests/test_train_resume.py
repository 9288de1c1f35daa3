import errno
import shutil
import time
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import TINY_RECIPE, SmallNetwork, start_python

import kagglekit as kk
from kagglekit import _storage, train_fold
from kagglekit._deadline import Deadline
from kagglekit.serializers import serialize_recipe
from kagglekit.train_resume import get_preset_entry, inherit_stored_recipe, reconcile_signatures


def assert_same_run(first, second):
    pd.testing.assert_frame_equal(first.oof, second.oof, check_exact=True)
    pd.testing.assert_frame_equal(first.history, second.history)


@pytest.fixture(scope="module")
def uninterrupted(data, tmp_path_factory):
    return kk.train(data, TINY_RECIPE, out=tmp_path_factory.mktemp("uninterrupted"))


@pytest.mark.parametrize("variant", ["supervised", "rounds", "ict", "keep_best", "fp16"])
def test_train_loses_nothing_to_repeated_write_failures(data, noisy, tmp_path, monkeypatch, variant):
    keywords = {
        "supervised": {},
        "rounds": {"noisy": noisy, "rounds": 2},
        "ict": {"unlabelled": noisy, "semi": "ict"},
        "keep_best": {"keep_best": 2, "epochs": 3},
        "fp16": {"precision": "fp16"},
    }[variant] | {"network": SmallNetwork}
    expected = kk.train(data, TINY_RECIPE, out=tmp_path / "expected", **keywords)
    monkeypatch.setattr(train_fold, "_MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(train_fold, "_MAX_CHECKPOINT_TIME_SHARE", float("inf"))
    replace_file = Path.replace
    written_paths = []

    def fail_every_sixth_write(path, target):
        written_paths.append(target)
        # A call that only assembles the model writes more than six files, none of which is a fold's.
        if len(written_paths) == 6 and any(written.suffix == ".safetensors" for written in written_paths):
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace_file(path, target)

    monkeypatch.setattr(Path, "replace", fail_every_sixth_write)
    resumed = None
    messages = []
    while resumed is None:
        written_paths.clear()
        try:
            resumed = kk.train(data, TINY_RECIPE, out=tmp_path / "resumed", **keywords)
        except OSError as error:
            messages.append(str(error))
    assert len(messages) > 1
    assert all("disk is full" in message for message in messages)
    assert_same_run(resumed, expected)
    assert not list(resumed.path.glob("unfinished*"))


def test_train_resumes_after_a_kill(data, competition_directory, tmp_path, monkeypatch, request):
    # Rounding depends on the thread configuration, so both processes use one thread.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    code = """
import sys, kagglekit as kk, kagglekit.train_fold, support
kagglekit.train_fold._MIN_CHECKPOINT_INTERVAL_SECONDS = 0
kk.train(kk.read_dataset(sys.argv[1]), support.TINY_RECIPE, out=sys.argv[2], epochs=20)
"""
    process = start_python(code, competition_directory / "train.csv", tmp_path / "killed")
    while not (tmp_path / "killed" / "unfinished-fold-0.safetensors").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    process.kill()
    process.communicate()
    assert_same_run(*(kk.train(data, TINY_RECIPE, out=tmp_path / name, epochs=20) for name in ("killed", "expected")))


def test_train_stops_at_the_time_limit_and_resumes_from_a_copy(
    uninterrupted, data, competition_directory, tmp_path, monkeypatch
):
    optimizer_step = torch.optim.AdamW.step
    steps = []
    with monkeypatch.context() as patch:  # By this clock a step takes 100 s, and a fold has four steps.
        patch.setattr(torch.optim.AdamW, "step", lambda self: steps.append(optimizer_step(self)))
        patch.setattr(Deadline, "from_time_limit", lambda seconds: Deadline.after(seconds, lambda: 100.0 * len(steps)))
        stopped = kk.train(data, TINY_RECIPE, out=tmp_path / "first", time_limit=490)
    assert (len(stopped.members), stopped.finished, len(steps)) == (1, False, 5)

    contents = {path: path.read_bytes() for path in stopped.path.iterdir()}
    moved_data = kk.read_dataset(shutil.copytree(competition_directory, tmp_path / "moved") / "train.csv")
    resumed = kk.train(moved_data, TINY_RECIPE, out=tmp_path / "second", resume_from=stopped.path)
    assert_same_run(resumed, uninterrupted)
    assert {path: path.read_bytes() for path in stopped.path.iterdir()} == contents


def test_train_adds_folds_with_the_stored_keywords(uninterrupted, data, tmp_path):
    kk.train(data, TINY_RECIPE, out=tmp_path, only_folds=1)
    assert_same_run(kk.train(data, out=tmp_path), uninterrupted)


def test_train_refuses_another_run_or_writer(uninterrupted, data, tmp_path):
    with pytest.raises(FileExistsError, match=r"differs in epochs \(2 there\)"):
        kk.train(data, TINY_RECIPE, out=uninterrupted.path, epochs=3)
    with pytest.raises(FileExistsError, match=r"differs in .*\bdata\b"):
        kk.train(data[1:], TINY_RECIPE, out=uninterrupted.path)
    with _storage.lock_directory(tmp_path), pytest.raises(FileExistsError, match="Another process"):
        kk.train(data, TINY_RECIPE, out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="never overwritten"):
        kk.train(data, TINY_RECIPE, out=tmp_path)


def test_train_refuses_a_changed_or_omitted_callable(data, tmp_path):
    def create_loss(scale):
        return lambda logits, targets, mask: scale * kk.losses.bce(logits, targets, mask)

    kk.train(data, TINY_RECIPE, out=tmp_path, loss=create_loss(2), only_folds=0)
    with pytest.raises(FileExistsError, match=r"differs in loss\."):
        kk.train(data, TINY_RECIPE, out=tmp_path, loss=create_loss(3))
    with pytest.raises(FileExistsError, match=r"differs in loss\."):
        kk.train(data, out=tmp_path)
    assert len(kk.train(data, TINY_RECIPE, out=tmp_path, loss=create_loss(2)).members) == 2


def test_inherit_stored_recipe_fills_only_what_the_call_leaves_open():
    stored = serialize_recipe(kk.Recipe(epochs=7, mix=0.1)) | {"pretrained": "False"}
    by_default = inherit_stored_recipe("default", {"gain": 3}, stored)
    assert (by_default.epochs, by_default.mix, by_default.gain, by_default.pretrained) == (7, 0.1, 3, False)
    by_object = inherit_stored_recipe(kk.Recipe(), {}, stored)
    assert (by_object.epochs, by_object.mix, by_object.pretrained) == (7, 0.5, True)
    assert inherit_stored_recipe("plain", {}, stored).epochs == 20


def test_reconcile_signatures_accepts_a_format_1_hash_with_a_warning(caplog):
    signature = {"outputs": [[1.0]], "repeatable": True, "source": None}
    assert reconcile_signatures({"loss": signature}, {"loss": "0123456789abcdef"}) == {"loss": "0123456789abcdef"}
    assert "loss= by a format 1 hash" in caplog.text
    assert reconcile_signatures({"loss": signature}, {"loss": "bce"}) == {"loss": signature}


def test_inherit_stored_recipe_continues_a_named_recipe_only_under_its_name():
    stored = serialize_recipe(kk.get_recipe("plain", dropout=0.33)) | get_preset_entry("plain", None)
    assert inherit_stored_recipe("plain", {}, stored).dropout == 0.33
    assert inherit_stored_recipe("freesound-resnet", {}, stored).dropout == 0.0


def test_inherit_stored_recipe_keeps_a_changed_default_only_for_a_format_1_run():
    stored = serialize_recipe(kk.Recipe(aggregate="mean"))
    assert inherit_stored_recipe(kk.Recipe(), {}, stored).aggregate == "mean"
    assert inherit_stored_recipe(kk.Recipe(), {}, stored | {"split_version": 2}).aggregate == "adaptive"
