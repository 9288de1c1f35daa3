import errno
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support import CLASSES, start_python, wait_for_output, write_audio, write_sample_submission

import kagglekit as kk
from kagglekit import submission_writer
from kagglekit._deadline import Deadline
from kagglekit.kaggle_competition import read_competition
from kagglekit.predictors import WeightedPredictor
from kagglekit.submission_scheduler import PassScheduler
from kagglekit.submission_writer import SubmissionWriter, lock_submission

PRIORS = pd.Series({"owl": 0.01, "dog": 0.02, "cat": 0.03})
PRIOR_VALUES = np.tile(PRIORS, (4, 1))
FIRST_SCORES = np.linspace(0.1, 0.5, 12).reshape(4, 3)
SECOND_SCORES = FIRST_SCORES + 0.4


class Harness:
    """Creates writers of one path on an injected clock, on which each write takes one second."""

    def __init__(self, directory, monkeypatch):
        for row in range(4):
            write_audio(directory / "test" / f"{row}.wav", 0.1)
        write_sample_submission(directory, [f"{row}.wav" for row in range(4)], list(PRIORS.index), "fname")
        self.competition = read_competition(directory)
        self.path = directory / "submission.csv"
        self.seconds = 0.0
        self.write_error = None
        write_csv = submission_writer.write_submission_csv

        def write_slowly(*arguments):
            self.seconds += 1
            if self.write_error:
                raise self.write_error
            write_csv(*arguments)

        monkeypatch.setattr(submission_writer, "write_submission_csv", write_slowly)

    def create_writer(self, postprocess=None, time_limit=1000, priors=PRIORS):
        writer = SubmissionWriter(
            self.competition,
            self.path,
            class_indices={name: index for index, name in enumerate(priors.index)},
            priors=priors,
            method="arithmetic",
            postprocess=postprocess,
            deadline=Deadline.after(time_limit, clock=lambda: self.seconds),
        )
        writer.set_pass_rows(range(4))
        return writer

    def write_finished_file(self):
        writer = self.create_writer()
        add_pass(writer, FIRST_SCORES)
        writer.finish()

    def assert_file_equals(self, expected):
        np.testing.assert_allclose(pd.read_csv(self.path, index_col=0), expected)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    return Harness(tmp_path, monkeypatch)


def create_candidate(class_count=3):
    return WeightedPredictor(SimpleNamespace(classes=list(PRIORS.index[:class_count])), np.ones(3), "run")


def add_pass(writer, scores, is_complete=True):
    writer.add_pass(create_candidate(scores.shape[1]), scores, is_complete)


def keep_rows(scores, row_count):
    return np.where(np.arange(4)[:, None] < row_count, scores, np.nan)


@pytest.mark.parametrize("content", [None, "", "other,columns\n1,2\n", "fname,owl,dog,cat\n0.wav,1,1,1\n"])
def test_init_writes_priors_over_a_missing_or_invalid_file(harness, content):
    if content is not None:
        harness.path.write_text(content)
    assert not harness.create_writer().has_kept_existing_file
    harness.assert_file_equals(PRIOR_VALUES)


def test_init_replaces_the_priors_of_another_model(harness):
    harness.create_writer(priors=2 * PRIORS)
    assert not harness.create_writer().has_kept_existing_file
    harness.assert_file_equals(PRIOR_VALUES)


def test_add_pass_writes_the_first_pass_at_once_and_limits_later_writes(harness):
    writer = harness.create_writer()
    add_pass(writer, FIRST_SCORES)
    add_pass(writer, SECOND_SCORES)
    harness.assert_file_equals(FIRST_SCORES)
    harness.seconds += 10
    add_pass(writer, SECOND_SCORES)
    harness.assert_file_equals((FIRST_SCORES + 2 * SECOND_SCORES) / 3)


@pytest.mark.parametrize("method_name", ["finish", "flush"])
def test_finish_and_flush_write_a_postponed_pass(harness, method_name):
    writer = harness.create_writer(lambda table: table / 2)
    add_pass(writer, FIRST_SCORES)
    add_pass(writer, SECOND_SCORES)
    getattr(writer, method_name)()
    harness.assert_file_equals((FIRST_SCORES + SECOND_SCORES) / 4)


def test_preview_pass_writes_periodically_without_joining_the_mean(harness):
    writer = harness.create_writer()
    writer.preview_pass(create_candidate(), keep_rows(FIRST_SCORES, 1))
    harness.assert_file_equals(PRIOR_VALUES)
    harness.seconds += 15
    writer.preview_pass(create_candidate(), keep_rows(FIRST_SCORES, 2))
    harness.assert_file_equals(np.vstack([FIRST_SCORES[:2], PRIOR_VALUES[2:]]))
    add_pass(writer, SECOND_SCORES)
    harness.assert_file_equals(SECOND_SCORES)


def test_finish_repeats_a_write_that_failed(harness):
    writer = harness.create_writer()
    harness.write_error = OSError(errno.ENOSPC, "No space left on device")
    add_pass(writer, FIRST_SCORES)
    harness.assert_file_equals(PRIOR_VALUES)
    harness.write_error = None
    writer.finish()
    harness.assert_file_equals(FIRST_SCORES)


@pytest.mark.parametrize(
    ("scores", "is_complete", "method_name"),
    [
        (keep_rows(SECOND_SCORES, 3), False, "finish"),
        (keep_rows(SECOND_SCORES, 1), True, "finish"),
        (SECOND_SCORES[:, :1], True, "finish"),
        (SECOND_SCORES, True, "flush"),
    ],
    ids=["unfinished", "mostly unreadable", "one class", "interrupted"],
)
def test_writer_keeps_an_earlier_file_against_a_worse_result(harness, scores, is_complete, method_name):
    harness.write_finished_file()
    writer = harness.create_writer()
    add_pass(writer, scores, is_complete)
    getattr(writer, method_name)()
    assert writer.has_kept_existing_file
    harness.assert_file_equals(FIRST_SCORES)


@pytest.mark.parametrize("row_count", [3, 4])
def test_finish_replaces_an_earlier_file_but_no_score_with_a_prior(harness, caplog, row_count):
    harness.write_finished_file()
    writer = harness.create_writer()
    add_pass(writer, keep_rows(SECOND_SCORES, row_count))
    harness.assert_file_equals(FIRST_SCORES)
    writer.finish()
    harness.assert_file_equals(np.vstack([SECOND_SCORES[:row_count], FIRST_SCORES[row_count:]]))
    assert ("keeps its earlier scores instead of priors in 1 row" in caplog.text) == (row_count == 3)


def test_add_pass_replaces_an_earlier_file_that_has_fewer_scores(harness):
    add_pass(harness.create_writer(), keep_rows(FIRST_SCORES, 1), is_complete=False)
    add_pass(harness.create_writer(), keep_rows(SECOND_SCORES, 2), is_complete=False)
    harness.assert_file_equals(np.vstack([SECOND_SCORES[:2], PRIOR_VALUES[2:]]))


@pytest.mark.parametrize(("postprocess_seconds", "expected_reserve"), [(0, 0), (20, 60), (400, 500)])
def test_get_pass_deadline_reserves_time_for_the_final_write(harness, postprocess_seconds, expected_reserve):
    def postprocess(table):
        harness.seconds += postprocess_seconds
        return table

    writer = harness.create_writer(postprocess)
    writer.profile_postprocess()
    assert writer.get_pass_deadline().end_time == pytest.approx(1000 - 10.7 - 4 - expected_reserve)


def exit_process(table):
    raise SystemExit


@pytest.mark.parametrize(
    "postprocess", [lambda table: 1 / 0, exit_process, lambda table: table * np.nan, lambda table: table[1:], print]
)
def test_finish_writes_plain_scores_if_postprocess_fails(harness, caplog, postprocess):
    writer = harness.create_writer(postprocess)
    add_pass(writer, FIRST_SCORES)
    writer.finish()
    harness.assert_file_equals(FIRST_SCORES)
    assert "so the file holds the scores without it" in caplog.text


def test_finish_aligns_the_result_of_postprocess_by_name(harness):
    writer = harness.create_writer(lambda table: table.iloc[::-1, ::-1] / 2)
    add_pass(writer, FIRST_SCORES)
    writer.finish()
    harness.assert_file_equals(FIRST_SCORES / 2)


def test_finish_applies_a_postprocess_that_blocked_only_once(harness, monkeypatch):
    release = threading.Event()

    def postprocess(table):
        if table.equals(prior_table):
            release.wait()
        return table / 2

    writer = harness.create_writer(postprocess)
    prior_table = writer.table
    with monkeypatch.context() as patch:
        patch.setattr(submission_writer, "_MAX_POSTPROCESS_TIMEOUT_SECONDS", 0.05)
        writer.profile_postprocess()
    add_pass(writer, FIRST_SCORES)
    writer.finish()
    release.set()
    harness.assert_file_equals(FIRST_SCORES / 2)


# The rest of this file runs `submit` with real members.


@pytest.fixture
def finished_report(model, competition_directory, tmp_path):
    return kk.submit(model, competition_directory, out=tmp_path / "submission.csv")


def test_submit_writes_every_score_if_postprocess_never_returns(
    model, competition_directory, finished_report, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(submission_writer, "_MAX_POSTPROCESS_TIMEOUT_SECONDS", 0.05)
    release = threading.Event()
    path = tmp_path / "blocked.csv"
    kk.submit(model, competition_directory, out=path, postprocess=lambda table: release.wait(), time_limit=1e6)
    release.set()
    np.testing.assert_allclose(pd.read_csv(path, index_col=0), finished_report.predictions, atol=1e-6)
    assert "postprocess timed out" in caplog.text


def interrupt(waveforms):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("keywords", "error_type"),
    [
        ({"devices": "gpu"}, ValueError),
        ({"segment_seconds": -5}, ValueError),
        ({"extra": [kk.Extra(interrupt, 8000, CLASSES)]}, KeyboardInterrupt),
    ],
)
def test_submit_keeps_the_finished_file_if_a_second_call_fails(
    model, competition_directory, finished_report, keywords, error_type
):
    content = finished_report.path.read_bytes()
    with pytest.raises(error_type):
        kk.submit(model, competition_directory, out=finished_report.path, postprocess=np.sqrt, **keywords)
    assert finished_report.path.read_bytes() == content


def test_submit_writes_the_passes_before_an_interrupt(
    model, competition_directory, finished_report, tmp_path, monkeypatch
):
    monkeypatch.setattr(submission_writer, "_MAX_WRITE_TIME_SHARE", 1e-9)  # No write after the first pass is due.
    monkeypatch.setattr(PassScheduler, "_sort_by_priority", lambda self, candidates: candidates)  # The Extra runs last.
    path = tmp_path / "interrupted.csv"
    with pytest.raises(KeyboardInterrupt):
        kk.submit(model, competition_directory, out=path, extra=[kk.Extra(interrupt, 8000, CLASSES, weight=0.01)])
    np.testing.assert_allclose(pd.read_csv(path, index_col=0), finished_report.predictions, atol=1e-6)


def test_submit_refuses_a_concurrent_writer(model, competition_directory, tmp_path):
    path = tmp_path / "submission.csv"
    with lock_submission(path), pytest.raises(FileExistsError, match="Another submit call is writing"):
        kk.submit(model, competition_directory, out=path)
    assert list(tmp_path.iterdir()) == []


def test_submit_writes_priors_and_raises_if_no_file_is_decodable(model, competition_directory, tmp_path):
    directory = shutil.copytree(competition_directory, tmp_path / "input")
    for path in (directory / "test").iterdir():
        path.write_text("not audio")
    with pytest.raises(ValueError, match="No test file is readable"):
        kk.submit(model, directory, out=tmp_path / "submission.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "submission.csv", index_col=0), np.tile(model.priors, (24, 1)))


def test_submit_writes_a_valid_file_before_it_imports_torch(model, competition_directory, tmp_path):
    code = """
import os, sys
sys.addaudithook(lambda event, details: event == "import" and details[0] == "torch" and os._exit(0))
import kagglekit
kagglekit.submit(sys.argv[1], sys.argv[2], out=sys.argv[3])
sys.exit("torch was never imported")
"""
    wait_for_output(start_python(code, model.path, competition_directory, tmp_path / "submission.csv"))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "submission.csv", index_col=0), np.tile(model.priors, (24, 1)))


def test_writer_keeps_an_earlier_file_in_another_order(harness):
    harness.write_finished_file()
    pd.read_csv(harness.path).iloc[::-1, ::-1].to_csv(harness.path, index=False)
    content = harness.path.read_text()
    writer = harness.create_writer()
    assert harness.path.read_text() == content
    assert writer.table.index.name == "fname"
    add_pass(writer, keep_rows(SECOND_SCORES, 3))
    writer.finish()
    harness.assert_file_equals(np.vstack([SECOND_SCORES[:3], FIRST_SCORES[3:]]))


def test_finish_keeps_earlier_scores_only_for_classes_that_the_model_lacks(harness):
    harness.write_finished_file()
    writer = harness.create_writer(priors=PRIORS[:1])
    writer.add_pass(WeightedPredictor(SimpleNamespace(classes=["owl"]), np.ones(1), "run"), SECOND_SCORES[:, :1], True)
    writer.finish()
    harness.assert_file_equals(np.hstack([SECOND_SCORES[:, :1], FIRST_SCORES[:, 1:]]))
