import numpy as np
import pandas as pd
import pytest
from support import write_sample_submission

import kagglekit as kk
from kagglekit.kaggle_competition import read_competition
from kagglekit.submission_file import write_submission_csv


@pytest.fixture
def scores(tmp_path, monkeypatch):
    """Scores for a competition in the working directory."""
    monkeypatch.chdir(tmp_path)
    write_sample_submission(tmp_path, ["a.wav", "b.wav"], ["dog", "owl"], "fname")
    return pd.DataFrame({"dog": [0.1, 0.2], "owl": [0.3, 0.4]}, index=pd.Index(["a.wav", "b.wav"], name="fname"))


def test_write_submission_matches_rows_and_classes_by_name_across_chunks(tmp_path):
    rng = np.random.default_rng(0)
    row_ids = pd.Index([f"{index}.wav" for index in range(2345)], name="fname")
    expected = pd.DataFrame(rng.random((len(row_ids), 4)), index=row_ids, columns=list("abcd"))
    write_sample_submission(tmp_path, row_ids, list("abcd"), "fname")
    shuffled = expected.sample(frac=1, random_state=0).iloc[:, ::-1].assign(unused=1.0)
    path = kk.write_submission(shuffled, tmp_path, out=tmp_path / "new" / "out.csv")
    pd.testing.assert_frame_equal(pd.read_csv(path, index_col=0), expected, rtol=1e-10, atol=0)


def test_write_submission_keeps_the_id_position_and_quotes_ids(tmp_path):
    (tmp_path / "sample_submission.csv").write_text('dog,fname,owl\n0,007,0\n0,"a,b",0\n')
    table = pd.DataFrame({"dog": [0.5, 0.25], "owl": [0.75, 0.125]}, index=["007", "a,b"])
    path = kk.write_submission(table, tmp_path, out=tmp_path / "out.csv")
    assert path.read_text().splitlines() == ["dog,fname,owl", "0.5,007,0.75", '0.25,"a,b",0.125']


def test_write_submission_matches_only_unambiguous_file_stems(scores):
    path = kk.write_submission(scores.set_axis(["x/b.ogg", "x/a.ogg"]), ".")
    assert pd.read_csv(path).dog.tolist() == [0.2, 0.1]
    with pytest.raises(ValueError, match="lacks 2 of the sample's rows"):
        kk.write_submission(scores.set_axis(["x/a.ogg", "y/a.ogg"]), ".")


def test_write_submission_fills_a_missing_class_with_zero(scores, caplog):
    path = kk.write_submission(scores[["owl"]], ".")
    assert pd.read_csv(path, index_col=0).to_numpy().tolist() == [[0, 0.3], [0, 0.4]]
    assert "lacks 1 of the sample's classes, which get the score 0: dog" in caplog.text


def test_write_submission_fills_the_rows_of_a_stub_without_audio(scores, tmp_path):
    write_sample_submission(tmp_path, ["absent_5", "absent_10"], ["dog", "owl"])
    path = kk.write_submission(scores.set_axis(["other_5", "absent_10"]), ".")
    assert pd.read_csv(path, index_col=0).to_numpy().tolist() == [[0, 0], [0.2, 0.4]]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table.iloc[1:], r"lacks 1 of the sample's rows: a\.wav"),
        (lambda table: table * np.nan, "NaN"),
        (lambda table: table.add_prefix("other_"), "no class in common"),
    ],
)
def test_write_submission_keeps_the_previous_file_on_an_error(scores, tmp_path, corrupt, message):
    (tmp_path / "submission.csv").write_text("previous")
    with pytest.raises(ValueError, match=message):
        kk.write_submission(corrupt(scores), ".")
    assert (tmp_path / "submission.csv").read_text() == "previous"


@pytest.mark.parametrize("out", [".", "sample_submission.csv"])
def test_write_submission_rejects_an_unsafe_output_path(scores, out):
    with pytest.raises(ValueError, match="is a directory or the sample submission"):
        kk.write_submission(scores, ".", out=out)


def test_write_submission_rejects_a_wrong_output_type(scores):
    with pytest.raises(TypeError, match="out must be a path"):
        kk.write_submission(scores, ".", out=None)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table * np.inf, "The scores for"),
        (lambda table: table.iloc[:, ::-1], "The scores for"),
        (lambda table: table.iloc[::-1], "The ids for"),
    ],
)
def test_write_submission_csv_verifies_the_file_before_replacing(scores, tmp_path, corrupt, message):
    path = tmp_path / "submission.csv"
    path.write_text("previous")
    with pytest.raises(ValueError, match=message):
        write_submission_csv(corrupt(scores), read_competition(tmp_path), path)
    assert path.read_text() == "previous"


@pytest.mark.parametrize(
    ("sample_lines", "expected_lines"),
    [
        (
            ["site,fname,dog,seconds,owl,jay", '"x,y",a.wav,0,05,0,0', "NA,b.wav,0,10,0,0"],
            ["site,fname,dog,seconds,owl,jay", '"x,y",a.wav,0.1,05,0.3,0', "NA,b.wav,0.2,10,0.4,0"],
        ),
        (
            ["fname,dog,jay", "a.wav,-1,-1", "b.wav,-1,-1"],
            ["fname,dog,jay", "a.wav,0.1,0", "b.wav,0.2,0"],
        ),
        (
            ["fname,Usage,birds", "a.wav,Public,dog owl", "b.wav,Private,dog owl"],
            ["fname,Usage,birds", "a.wav,Public,owl dog", "b.wav,Private,owl dog"],
        ),
        (
            ["id,site,p", "a_owl,north,0.5", "b_dog,south,0.5"],
            ["id,site,p", "a_owl,north,0.3", "b_dog,south,0.2"],
        ),
    ],
)
def test_write_submission_copies_metadata_columns(scores, tmp_path, sample_lines, expected_lines):
    (tmp_path / "sample_submission.csv").write_text("\n".join(sample_lines))
    assert kk.write_submission(scores, ".").read_text().splitlines() == expected_lines


def test_write_submission_refuses_two_columns_that_could_hold_labels(scores, tmp_path):
    (tmp_path / "sample_submission.csv").write_text("fname,first,second\na.wav,dog,owl\nb.wav,dog,owl\n")
    with pytest.raises(ValueError, match="needs one answer column"):
        kk.write_submission(scores, ".", layout="one_class")


def test_write_submission_matches_start_seconds_to_the_ids_of_predict(tmp_path):
    rows = ["row_id,filename,owl", "a_0,a.wav,0", "a_5,a.wav,0", "b_0,b.wav,0", "b_5,b.wav,0"]
    (tmp_path / "sample_submission.csv").write_text("\n".join(rows))
    scores = pd.DataFrame({"owl": [0.1, 0.2, 0.3, 0.4]}, index=["a_5", "a_10", "b_5", "b_10"])
    lines = kk.write_submission(scores, tmp_path, out=tmp_path / "out.csv").read_text().splitlines()
    assert lines[1:] == ["a_0,a.wav,0.1", "a_5,a.wav,0.2", "b_0,b.wav,0.3", "b_5,b.wav,0.4"]
