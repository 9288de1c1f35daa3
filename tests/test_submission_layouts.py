import numpy as np
import pandas as pd
import pytest
from support import write_audio

import kagglekit as kk
from kagglekit import submission_file
from kagglekit._deadline import Deadline
from kagglekit.kaggle_competition import read_competition
from kagglekit.predictors import WeightedPredictor
from kagglekit.submission_layouts import SubmissionLayout
from kagglekit.submission_writer import SubmissionWriter

SCORES = pd.DataFrame(
    {"owl": [0.6, 0.1], "Bass drum": [0.9, 0.2], "dog": [0.3, 0.4], "cat": [0.0, 0.3]}, index=["a.wav", "b.wav"]
)


def write_sample(directory, answers, ids=("a.wav", "b.wav"), column="label"):
    pd.DataFrame({"row_id": ids, column: answers}).to_csv(directory / "sample_submission.csv", index=False)
    return directory


def read_cells(path):
    return pd.read_csv(path, dtype=object, na_filter=False).iloc[:, 1].tolist()


def write_cells(directory, scores=SCORES, **options):
    return read_cells(kk.write_submission(scores, directory, out=directory / "out.csv", **options))


@pytest.mark.parametrize(
    ("answers", "layout", "expected"),
    [
        ("dog", None, ["Bass drum", "dog"]),
        ("Bass drum", None, ["Bass drum", "dog"]),
        ("Bass_drum", None, ["Bass_drum", "dog"]),
        ("silence", None, ["Bass drum", "dog"]),
        ("OWL dog cat", None, ["Bass_drum owl dog", "dog cat Bass_drum"]),
        (["owl\u00a0dog", "owl dog"], None, ["Bass_drum owl", "dog cat"]),
        ("owl,dog", None, ["Bass drum,owl", "dog,cat"]),
        ("nocall", None, ["Bass_drum owl", "nocall"]),
        (["owl|dog", ""], None, ["Bass drum|owl", ""]),
        (["owl dog", "cat"], None, ["Bass_drum owl", "dog"]),
        ("dog", "top_k", ["Bass_drum owl dog", "dog cat Bass_drum"]),
        ("quiet", "threshold", ["Bass_drum owl", "quiet"]),
        ("nocall", "one_class", ["Bass drum", "dog"]),
        ("nocall", SubmissionLayout("threshold", threshold=0.4), ["Bass_drum owl", "dog"]),
        ("dog", SubmissionLayout("threshold", none_label="NA", separator=";"), ["Bass drum;owl", "NA"]),
        ("", SubmissionLayout("top_k", top_k=9), ["Bass_drum owl dog cat", "dog cat Bass_drum owl"]),
    ],
)
def test_write_submission_writes_class_names(tmp_path, answers, layout, expected):
    assert write_cells(write_sample(tmp_path, answers), layout=layout) == expected


@pytest.mark.parametrize("none_label", ["nocall", "NoCall"])
def test_write_submission_never_lists_the_none_label_beside_a_class(tmp_path, none_label):
    scores = SCORES.assign(nocall=0.95)
    assert write_cells(write_sample(tmp_path, none_label), scores) == ["Bass_drum owl", none_label]


@pytest.mark.parametrize("classes", [["silence", "unknown"], ["_silence_", "_unknown_"]])
def test_write_submission_writes_silence_and_unknown(tmp_path, caplog, classes):
    scores = SCORES.assign(**dict(zip(classes, [[1, 0], [0, 1]], strict=True)))
    assert write_cells(write_sample(tmp_path, "silence"), scores) == ["silence", "unknown"]
    assert "never written" not in caplog.text


def test_write_submission_warns_if_no_class_is_silence_or_unknown(tmp_path, caplog):
    assert write_cells(write_sample(tmp_path, ["silence", "Unknown"])) == ["Bass drum", "dog"]
    assert "'silence', 'Unknown', which are never written" in caplog.text


@pytest.mark.parametrize(
    ("classes", "column", "answer", "layout", "expected"),
    [
        (["1", "0"], "probability", 0, None, ["0.6", "0.1"]),
        (["0", "1"], "target", 0.0, None, ["0.9", "0.2"]),
        (["False", "True"], "label", 0.5, None, ["0.9", "0.2"]),
        (["whale"], "Prediction", 0, None, ["0.6", "0.1"]),
        (["0", "1"], "label", 0, None, ["1", "1"]),
        (["0", "1"], "label", 0, "probabilities", ["0.9", "0.2"]),
    ],
)
def test_write_submission_writes_the_positive_class(tmp_path, classes, column, answer, layout, expected):
    scores = SCORES.iloc[:, : len(classes)].set_axis(classes, axis=1)
    assert write_cells(write_sample(tmp_path, answer, column=column), scores, layout=layout) == expected


def test_write_submission_ignores_ids_that_end_with_a_class_by_chance(tmp_path):
    ids = [f"clip_{number}" for number in range(5)]
    scores = pd.DataFrame({"0": 0.25, "1": 0.75}, index=ids)
    assert write_cells(write_sample(tmp_path, 0.5, ids), scores) == ["0.75"] * 5


def test_read_competition_warns_if_derived_ids_lack_the_site(tmp_path, caplog):
    write_audio(tmp_path / "test_audio/abc.wav", 5)
    competition = read_competition(write_sample(tmp_path, "nocall", ["site_1_xyz_5"]), classes=["owl"])
    assert list(competition.rows) == ["abc_5"]
    assert "start with a site, which the file names lack" in caplog.text


def test_write_submission_writes_classes_that_are_numbers(tmp_path):
    scores = pd.DataFrame([[0.1, 0.9], [0.8, 0.2]], index=["clip_1", "clip_0"], columns=["0", "1"])
    assert write_cells(write_sample(tmp_path, 0, ["clip_0", "clip_1"]), scores) == ["0", "1"]


def test_write_submission_matches_an_underscore_in_a_column_to_a_space(tmp_path):
    (tmp_path / "sample_submission.csv").write_text("fname,Bass_drum,owl\na.wav,0,0\nb.wav,0,0\n")
    assert write_cells(tmp_path) == ["0.9", "0.2"]


@pytest.mark.parametrize(
    ("answer", "layout", "expected"),
    [
        (0.5, None, ["0.2", "0.9", "0.6", "0", "0.1"]),
        ("False", None, ["False", "True", "True", "False", "False"]),
        ("TRUE", None, ["FALSE", "TRUE", "TRUE", "FALSE", "FALSE"]),
        (0, "long_boolean", ["0", "1", "1", "0", "0"]),
    ],
)
@pytest.mark.parametrize("id_format", ["{stem}_{name}_5", "{stem}_5_{name}"])
def test_write_submission_writes_a_row_per_id_and_class(tmp_path, id_format, answer, layout, expected):
    pairs = [("b_2", "Bass_drum"), ("a_1", "Bass_drum"), ("a_1", "owl"), ("a_1", "barn_swallow"), ("b_2", "owl")]
    ids = [id_format.format(stem=stem, name=name) for stem, name in pairs]
    write_sample(tmp_path, answer, ids, "target")
    assert write_cells(tmp_path, SCORES.set_axis(["a_1_5", "b_2_5"]), layout=layout) == expected
    assert pd.read_csv(tmp_path / "out.csv").row_id.tolist() == ids


def test_write_submission_refuses_class_numbers_of_another_count(tmp_path):
    write_sample(tmp_path, 0, ["a.wav_classnumber_1", "a.wav_classnumber_2"], "Probability")
    with pytest.raises(ValueError, match="has 4 classes, but the sample submission numbers 2"):
        write_cells(tmp_path)


@pytest.mark.parametrize(("answer", "level"), [("dog", "WARNING"), ("nocall", "INFO")])
def test_write_submission_logs_the_layout_and_names_the_keyword_if_ambiguous(tmp_path, caplog, answer, level):
    caplog.set_level("INFO", "kagglekit")
    write_cells(write_sample(tmp_path, answer))
    (record,) = [record for record in caplog.records if "inferred from sample_submission.csv" in record.message]
    assert record.levelname == level
    assert ("layout='top_k'" in record.message) == (level == "WARNING")


@pytest.mark.parametrize(
    ("answer", "layout", "message"),
    [
        ("zebra", None, "cannot be inferred.*'zebra'.*pass layout="),
        ("", None, "cannot be inferred"),
        (0.5, None, "no class in common.*pass layout="),
        (0.5, "long_boolean", "contain none of the classes"),
        ("dog", "top3", "layout='top3' is not known"),
        ("dog", SubmissionLayout("top_k", separator="o"), "The class 'owl' contains 'o'"),
    ],
)
def test_write_submission_refuses_an_unknown_layout(tmp_path, answer, layout, message):
    with pytest.raises(ValueError, match=message):
        write_cells(write_sample(tmp_path, answer), layout=layout)
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "one_class", "top_k": 3}, "top_k=3 applies to the layout top_k"),
        ({"kind": "top_k", "top_k": 0}, "top_k=0 must be"),
        ({"kind": "threshold", "threshold": float("nan")}, "threshold=nan must be"),
        ({"kind": "threshold", "separator": ""}, "separator='' would"),
    ],
)
def test_submission_layout_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        SubmissionLayout(**options)


def test_write_submission_verifies_text_before_replacing(tmp_path, monkeypatch):
    expected = write_cells(write_sample(tmp_path, "nocall"))
    write_csv = submission_file._write_text_csv
    monkeypatch.setattr(submission_file, "_write_text_csv", lambda table, *rest: write_csv(table[:1], *rest))
    with pytest.raises(ValueError, match="do not read back unchanged"):
        write_cells(tmp_path, SCORES * 0)
    assert read_cells(tmp_path / "out.csv") == expected


@pytest.mark.parametrize(
    ("ids", "answer", "fallback", "complete", "merged"),
    [
        ("a b c", "dog", "owl owl owl", "dog owl dog", "owl dog dog"),
        ("a b c", "nocall", "nocall nocall nocall", "dog owl dog", "owl dog dog"),
        ("a_dog b_dog c_dog", "False", "False False False", "True False True", "False True True"),
        ("a_dog b_dog c_dog", "0.5", "0.6 0.6 0.6", "0.9 0.1 0.8", "0.1 0.9 0.8"),
    ],
)
def test_submission_writer_falls_back_and_keeps_earlier_answers(tmp_path, ids, answer, fallback, complete, merged):
    priors = pd.Series({"dog": 0.6, "owl": 0.7})
    for name in "abc":
        write_audio(tmp_path / "test" / f"{name}.wav", 0.1)
    competition = read_competition(write_sample(tmp_path, answer, ids.split()), classes=list(priors.index))
    path = tmp_path / "out.csv"
    candidate = WeightedPredictor(kk.Extra(np.zeros, sample_rate=8000, classes=["dog", "owl"]), np.ones(2), "run")

    def write_pass(scores, expected_before):
        writer = SubmissionWriter(
            competition,
            path,
            class_indices={name: priors.index.get_loc(name) for name in competition.classes},
            priors=priors,
            method="arithmetic",
            postprocess=None,
            deadline=Deadline(),
        )
        assert read_cells(path) == expected_before.split()
        writer.set_pass_rows(range(len(scores)))
        writer.add_pass(candidate, np.array(scores), is_complete=True)
        writer.finish()

    write_pass([[0.9, 0.1], [0.1, 0.9], [0.8, 0.2]], expected_before=fallback)
    write_pass([[0.1, 0.9], [0.9, 0.1]], expected_before=complete)
    assert read_cells(path) == merged.split()
