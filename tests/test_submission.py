import errno
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import CLASSES, SmallNetwork, adopt_networks, write_audio, write_sample_submission

import kagglekit as kk
from kagglekit import cli, kaggle_competition, mounts, submission
from kagglekit.ensemble import copy_for_scoring
from kagglekit.predictors import ReadTimeout

STUB_IDS = ["absent_5", "absent_10", "absent_15"]
KAGGLE_NAMES = {"user": "someone", "competition": "birdclef-2027"}
HALVING_CODE = "def postprocess(table):\n    return table / 2\n"
CODE_NAME = "kagglekit_user_code.py"


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expected(model, competition_directory):
    return kk.predict(model, competition_directory / "test")


def read_submission():
    return pd.read_csv("submission.csv", index_col=0)


def create_code_bundle(model, source):
    Path("code.py").write_text(source)
    return kk.bundle(model, out="bundle", code="code.py", **KAGGLE_NAMES)[0]


def test_submit_follows_the_sample_and_writes_the_predictions(model, competition_directory, expected, tmp_path, caplog):
    row_ids = [name.removesuffix(".wav") for name in expected.index[::-1]]
    classes = ["unknown", *CLASSES[:0:-1]]
    directory = write_sample_submission(tmp_path / "input", row_ids, classes, "fname")
    shutil.make_archive(directory / "test", "zip", competition_directory / "test")

    report = kk.submit(model.path, directory)

    table = read_submission()
    assert list(table.index) == row_ids
    assert list(table.columns) == classes
    np.testing.assert_allclose(table, expected[::-1].reindex(columns=classes, fill_value=0), atol=1e-6)
    np.testing.assert_allclose(table, report.predictions)
    assert report.members_used == 2
    assert report.fallback_ids == []
    assert "There is no time limit, because the competition's limit is not known" in caplog.text


def test_submit_writes_priors_for_missing_and_undecodable_files(model, competition_directory, expected, tmp_path):
    directory = shutil.copytree(competition_directory, tmp_path / "input")
    (directory / "test" / "test_0001.wav").unlink()
    (directory / "test" / "test_0002.wav").write_text("not audio")
    assert kk.submit(model, directory).fallback_ids == ["test_0001.wav", "test_0002.wav"]
    expected_scores = expected.to_numpy(copy=True)
    expected_scores[1:3] = model.priors
    np.testing.assert_allclose(read_submission(), expected_scores, atol=1e-6)


def test_submit_retries_a_file_whose_header_timed_out(model, competition_directory, expected, monkeypatch):
    read_header = kaggle_competition.read_header

    def read_or_time_out(file):
        if file.name == "test_0003.wav":
            raise ReadTimeout("timed out")
        return read_header(file)

    monkeypatch.setattr(kaggle_competition, "read_header", read_or_time_out)
    np.testing.assert_allclose(kk.submit(model, competition_directory, time_limit=100).predictions, expected, atol=1e-6)


def test_submit_keeps_the_previous_file_if_an_argument_is_invalid(model, competition_directory, tmp_path):
    Path("submission.csv").write_text("previous")
    with pytest.raises(FileNotFoundError, match="2 of the 2 files"):
        kk.submit(model, write_sample_submission(tmp_path / "empty", ["a.wav", "b.wav"], id_column="fname"))
    with pytest.raises(ValueError, match="no class in common"):
        kk.submit(adopt_networks(tmp_path / "other", SmallNetwork(1), classes=["other"]), competition_directory)
    with pytest.raises(ValueError, match="at least 10"):
        kk.submit(model, competition_directory, time_limit=5)
    with pytest.raises(FileNotFoundError, match=r"code=.*absent\.py"):
        kk.submit(model, competition_directory, code="absent.py")
    assert Path("submission.csv").read_text() == "previous"


def test_submit_raises_only_if_every_member_is_damaged(model, competition_directory, tmp_path):
    directory = shutil.copytree(model.path, tmp_path / "copy")
    (directory / model.members[0].file).write_bytes(b"truncated")
    report = kk.submit(directory, competition_directory)
    assert report.members_used == 1
    assert list(report.left_out) == [model.members[0].file]
    (directory / model.members[1].file).unlink()
    with pytest.raises(ValueError, match="No member could run"):
        kk.submit(directory, competition_directory)


@pytest.mark.parametrize("damage", ["header", "weights", "truncation"])
def test_submit_loses_only_the_damaged_member_of_a_pack(model, competition_directory, expected, tmp_path, damage):
    directory = tmp_path / "packed"
    directory.mkdir()
    copy_for_scoring(model, directory, max_file_count=2)
    np.testing.assert_allclose(kk.predict(directory, competition_directory / "test"), expected, atol=1e-6)
    damaged_name = model.members[1].file
    pack_name, offset = kk.load(directory).packs[damaged_name]
    content = bytearray((directory / pack_name).read_bytes())
    if damage == "truncation":
        del content[-1]
    else:
        content[offset + 7 if damage == "header" else -1] ^= 0xFF
    (directory / pack_name).write_bytes(content)

    report = kk.submit(directory, competition_directory)

    assert report.members_used == 1
    assert list(report.left_out) == [damaged_name]
    assert "has changed since it was written" in report.left_out[damaged_name]


def test_submit_works_without_temporary_disk_space(model, competition_directory, expected, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_disk_full)
    np.testing.assert_allclose(kk.submit(model, competition_directory).predictions, expected, atol=1e-6)


def test_submit_derives_the_rows_of_a_stub_from_the_audio(model, tmp_path):
    directory = write_sample_submission(tmp_path / "input", STUB_IDS)
    for seed, name in enumerate(["site1/0600.ogg", "site2/0600.ogg"]):
        write_audio(directory / "test_soundscapes" / name, seconds=10, seed=seed)
    (directory / "test_soundscapes" / "text.ogg").write_text("not audio")
    assert kk.submit(model, directory).fallback_ids == ["text_5", "text_10"]
    expected_table = kk.predict(model, directory / "test_soundscapes", segment_seconds=5, skip_bad=True)
    assert list(read_submission().index[:-2]) == ["site1/0600_5", "site1/0600_10", "site2/0600_5", "site2/0600_10"]
    np.testing.assert_allclose(read_submission()[:-2], expected_table, atol=1e-6)


def test_submit_forecasts_in_a_save_run_with_the_limits_of_the_bundle(model, tmp_path):
    directory = write_sample_submission(tmp_path / "input", STUB_IDS)
    (directory / "test_soundscapes").mkdir()
    for name in ("train_audio/owl", "train_soundscapes", "unlabeled_soundscapes"):
        write_audio(directory / name / "a.ogg", seconds=10)
    dataset, _ = kk.bundle(model, out="bundle", time_limit=5000, hidden_size=90, **KAGGLE_NAMES)

    report = kk.submit(dataset, directory)

    assert list(read_submission().index) == report.fallback_ids == STUB_IDS
    assert report.forecast.hidden_size == 90
    assert report.forecast.members == 2
    assert round(report.forecast.limit, -2) == 5000


def test_submit_writes_priors_and_raises_if_a_stub_has_audio_elsewhere(model, tmp_path):
    directory = write_sample_submission(tmp_path / "input", STUB_IDS)
    write_audio(directory / "recordings" / "a.ogg")
    with pytest.raises(ValueError, match=r"recordings has audio\. If that is the test set"):
        kk.submit(model, directory)
    np.testing.assert_allclose(read_submission(), np.tile(model.priors, (3, 1)))


def test_submit_applies_postprocess_to_a_full_segment_sample(model, tmp_path):
    directory = write_sample_submission(tmp_path / "input", ["b_5", "a_5", "a_10", "a_15", "a_20"])
    write_audio(directory / "test_soundscapes" / "a.ogg", seconds=11)
    write_audio(directory / "test_soundscapes" / "b.ogg", seconds=10)
    plain_report = kk.submit(model, directory, out="plain.csv")
    assert plain_report.fallback_ids == ["a_20"]
    kk.submit(model, directory, postprocess=kk.smooth, time_limit=100)
    np.testing.assert_allclose(read_submission(), kk.smooth(plain_report.predictions), atol=1e-9)


@pytest.mark.parametrize("year", [2025, 2026])
def test_submit_follows_the_real_birdclef_samples(real_data_directory, tmp_path, year):
    sample_path = real_data_directory / "birdclef" / f"sample_submission_{year}.csv"
    header = sample_path.read_text().splitlines()[0]
    write_audio(tmp_path / "input" / "test_soundscapes" / "BC_Test_0002_S05.ogg", seconds=60)
    shutil.copy(sample_path, tmp_path / "input" / "sample_submission.csv")
    classes = header.split(",")[1:]
    kk.submit(adopt_networks(tmp_path / "model", SmallNetwork(len(classes)), classes=classes[::-1]), "input")
    assert Path("submission.csv").read_text().splitlines()[0] == header
    assert list(read_submission().index) == [f"BC_Test_0002_S05_{end}" for end in range(5, 61, 5)]


def test_submit_finds_its_inputs_and_expands_the_home_directory(model, competition_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KAGGLEKIT_INPUT", "~/input")
    shutil.copytree(model.path, tmp_path / "input" / "datasets" / "someone" / "weights")
    shutil.copytree(competition_directory, tmp_path / "input" / "competitions" / "tagging")
    report = kk.submit(out="~/scores.csv")
    assert report.members_used == 2
    assert report.path == tmp_path / "scores.csv"


def test_submit_refuses_a_bundle_whose_code_is_not_passed(model, competition_directory, expected):
    dataset = create_code_bundle(model, HALVING_CODE)
    with pytest.raises(ValueError, match="--code on the command line"):
        kk.submit(dataset, competition_directory)
    assert not Path("submission.csv").exists()
    assert cli.main(["submit", str(dataset), str(competition_directory), "--code", str(dataset / CODE_NAME)]) == 0
    np.testing.assert_allclose(read_submission(), expected / 2, atol=1e-6)
    np.testing.assert_allclose(kk.submit(dataset, competition_directory, extra=[]).predictions, expected, atol=1e-6)


@pytest.mark.parametrize("uses_user_code", [False, True])
@pytest.mark.parametrize(
    ("source", "expected_error"),
    [("import absent_package", "ModuleNotFoundError"), ("while True:\n    pass", "TimeoutError")],
)
def test_submit_runs_the_members_that_do_not_need_failed_code(
    model, competition_directory, expected, monkeypatch, source, expected_error, uses_user_code
):
    monkeypatch.setattr(mounts, "_MAX_CODE_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(submission, "_MAX_CODE_TIMEOUT_SECONDS", 0.5)
    blended_model = kk.blend([model, adopt_networks("custom", SmallNetwork(6))], out="blend")
    dataset = create_code_bundle(blended_model, "from support import SmallNetwork\nnetworks = [SmallNetwork]")
    code_path = dataset / CODE_NAME
    code_path.write_text(f"{HALVING_CODE}{source}")
    arguments = mounts.user_code(code_path) if uses_user_code else {"code": code_path}

    report = kk.submit(dataset, competition_directory, **arguments)

    assert report.code_error.startswith(expected_error)
    assert list(report.left_out) == [blended_model.members[-1].file]
    np.testing.assert_allclose(read_submission(), expected, atol=1e-6)


def test_submit_writes_priors_first_and_waits_for_slow_code(model, competition_directory, expected, monkeypatch):
    monkeypatch.setattr(mounts, "_MAX_CODE_WAIT_SECONDS", 0.01)
    waiting_code = "import os, time\nwhile not os.path.exists('submission.csv'):\n    time.sleep(0.01)\n"
    dataset = create_code_bundle(model, waiting_code + HALVING_CODE)
    report = kk.submit(dataset, competition_directory, **mounts.user_code(dataset / CODE_NAME))
    assert report.code_error is None
    np.testing.assert_allclose(read_submission(), expected / 2, atol=1e-6)


def test_submit_keeps_a_finished_file_if_a_model_with_code_has_other_classes(model, competition_directory):
    kk.submit(model, competition_directory)
    content = Path("submission.csv").read_text()
    Path("halve.py").write_text(HALVING_CODE)
    other_model = adopt_networks("other", SmallNetwork(1), classes=["other"])
    with pytest.raises(ValueError, match="no class in common"):
        kk.submit(other_model, competition_directory, code="halve.py")
    assert Path("submission.csv").read_text() == content


@pytest.mark.parametrize("arguments", [{"networks": [SmallNetwork]}, {"postprocess": kk.smooth}])
def test_submit_refuses_a_bundle_if_other_arguments_replace_its_code(model, competition_directory, arguments):
    with pytest.raises(ValueError, match="is a bundle with code"):
        kk.submit(create_code_bundle(model, HALVING_CODE), competition_directory, **arguments)


@pytest.mark.parametrize(
    ("source", "scale"),
    [
        ("from support import SmallNetwork as networks\npostprocess = None", 1),
        ("networks = {}\ntry:\n    from absent_package import extra\nexcept ImportError:\n    pass", 1),
        ("from halving_module import postprocess", 0.5),
    ],
)
def test_submit_accepts_the_result_of_user_code(model, competition_directory, expected, source, scale):
    Path("mine.py").write_text(source)
    Path("halving_module.py").write_text(HALVING_CODE)
    dataset, _ = kk.bundle(model, out="bundle", code="mine.py", files=["halving_module.py"], **KAGGLE_NAMES)
    Path("halving_module.py").unlink()
    report = kk.submit(dataset, competition_directory, **mounts.user_code(dataset / CODE_NAME))
    np.testing.assert_allclose(report.predictions, expected * scale, atol=1e-6)


def test_submit_accepts_metadata_and_zero_based_ids(model, tmp_path):
    for seed, name in enumerate("ab"):
        write_audio(tmp_path / "test" / f"{name}.wav", seconds=4, seed=seed)
    sample = pd.DataFrame({"row_id": ["a_0", "a_1", "b_0", "b_1"], "site": list("nnss")})
    sample.assign(**dict.fromkeys(model.classes, 0)).to_csv(tmp_path / "sample_submission.csv", index=False)
    written = pd.read_csv(kk.submit(model, tmp_path, out=tmp_path / "out.csv", precision="fp32").path)
    pd.testing.assert_frame_equal(written[["row_id", "site"]], sample)
    expected = kk.predict(model, tmp_path / "test", segment_seconds=2, precision="fp32")
    np.testing.assert_allclose(written[model.classes], expected, atol=1e-5)
