import io
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import CLASSES, FEATURE_SETTINGS, start_python, wait_for_output, write_audio

import kagglekit as kk
from kagglekit import cli

TINY_OPTIONS = [f"--{name}={value}" for name, value in FEATURE_SETTINGS.items()]
TINY_OPTIONS += ["--backbone", "test_resnet", "--pretrained", "false", "--epochs", "1"]
PRINTING_CODE = """
import os, sys
print("from print")
print("from the original stream", file=sys.__stdout__)
os.write(1, b"from the descriptor")
"""


def run_command(*words):
    assert cli.main([str(word) for word in words]) == 0


def read_output_table(capsys):
    return pd.read_csv(io.StringIO(capsys.readouterr().out), index_col=0)


def record_calls(monkeypatch, function_name):
    """Replace a public function by a mock, and return the list of the keywords that it receives."""
    calls = []
    monkeypatch.setattr(kk, function_name, lambda **keywords: calls.append(keywords))
    return calls


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_train_to_run_bundle_form_a_workflow(competition_directory, capsys):
    table = competition_directory / "train.csv"
    test_audio = competition_directory / "test"
    run_command("train", table, "--out", "base", "--folds", 2, "--balanced", *TINY_OPTIONS)
    assert [member.recipe.balanced for member in kk.load("base").members] == [True, True]
    run_command("distill", "base", table, "--out", "student", "--unlabelled", test_audio, *TINY_OPTIONS)
    run_command("blend", "base", "student", "--out", "blend", "--weights", 2, 1)
    run_command("predict", "blend", test_audio, "--out", "scores.csv")
    run_command("average", "scores.csv", "scores.csv", "--out", "mean.csv")
    run_command("write-submission", "mean.csv", competition_directory, "--out", "expected.csv")
    run_command("submit", "blend", competition_directory, "--time-limit", 100)
    submission = pd.read_csv("submission.csv", index_col=0)
    np.testing.assert_allclose(submission, pd.read_csv("expected.csv", index_col=0), atol=1e-6)
    run_command("bundle", "blend", "--out", "bundle", "--user", "someone", "--competition", "birdclef-2027", "--no-gpu")
    captured = capsys.readouterr()
    assert captured.out == ""
    assert "kaggle kernels push" in captured.err

    run_command("info", "blend")
    assert "3 members" in capsys.readouterr().out
    run_command("audit", "base", table)
    assert list(read_output_table(capsys).columns) == ["given", "suggested", "doubt"]


@pytest.fixture(scope="module")
def model_directory(competition_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli") / "base"
    run_command("train", competition_directory / "train.csv", "--out", directory, "--folds", 2, *TINY_OPTIONS)
    return directory


def test_run_detect_events_writes_what_run_score_events_reads(model_directory, competition_directory, capsys):
    arguments = ["detect-events", model_directory, competition_directory / "test", "--thresholds", 0.01]
    run_command(*arguments, "--out", "events.csv")
    run_command(*arguments, "--out", "raven", "--format", "raven")
    expected = kk.detect_events(model_directory, competition_directory / "test", thresholds=0.01)
    assert len(expected) > 0
    np.testing.assert_allclose(pd.read_csv("events.csv")["offset"], expected["offset"], atol=1e-6)
    run_command("score-events", "events.csv", "raven", "--segment-seconds", 0.2)
    assert capsys.readouterr().out.split() == ["segment_f1", "1.000000", "event_f1", "1.000000"]


@pytest.mark.parametrize(("out", "event_format"), [("none.csv", "csv"), ("none", "raven")])
def test_run_score_events_scores_no_detections_as_zero(capsys, out, event_format):
    true_events = pd.DataFrame({"file": ["a.wav"], "onset": [1.0], "offset": [2.0], "label": ["owl"]})
    kk.write_events(true_events, "true.csv")
    kk.write_events(true_events[:0], out, format=event_format)
    run_command("score-events", "true.csv", out)
    assert capsys.readouterr().out.split() == ["segment_f1", "0.000000", "event_f1", "0.000000"]


def test_run_evaluate_model_and_run_compare_models_print_scores(model_directory, competition_directory, capsys):
    table = competition_directory / "train.csv"
    expected = kk.evaluate_model(model_directory, kk.read_dataset(table), metric="macro_auc")
    run_command("evaluate-model", model_directory, table, "--metric", "macro_auc")
    assert capsys.readouterr().out.split() == ["macro_auc", f"{expected.score:.6f}"]
    run_command("evaluate-model", model_directory, table, "--metric", "macro_auc", "--per-class")
    np.testing.assert_allclose(read_output_table(capsys)["macro_auc"], expected.per_class, atol=1e-6)
    run_command("fit-postprocessing", model_directory, table, "--out", "fitted", "--steps", "thresholds")
    run_command("compare-models", model_directory, "fitted")
    assert read_output_table(capsys).loc["base", "score"] == pytest.approx(kk.load(model_directory).score)


def test_run_write_report_takes_a_table_or_a_model(model_directory, competition_directory, tmp_path):
    run_command("write-report", competition_directory / "train.csv", "--out", "data.html")
    run_command("write-report", model_directory, "--out", "model.html")
    assert "<title>Dataset" in (tmp_path / "data.html").read_text()
    assert "<title>Model" in (tmp_path / "model.html").read_text()


def test_run_inspect_dataset_lists_a_missing_file(tmp_path, capsys):
    write_audio(tmp_path / "train" / "a.wav")
    (tmp_path / "train.csv").write_text("fname,labels\na.wav,owl\nb.wav,owl\n")
    run_command("inspect-dataset", "train.csv")
    assert read_output_table(capsys).loc["missing", "subject"] == "b.wav"


def test_run_search_ensemble_passes_its_limits_and_encoders(competition_directory, monkeypatch):
    calls = record_calls(monkeypatch, "search_ensemble")
    options = ["--time-limit", 60, "--inference-time-limit", 5, "--encoders", "None", "--inference-devices", "cpu"]
    run_command("search-ensemble", competition_directory / "train.csv", "--out", "search", *options)
    assert calls[0].pop("data").classes == sorted(CLASSES)
    expected = {"time_limit": 60, "inference_time_limit": 5, "encoders": None, "inference_devices": "cpu"}
    assert calls == [expected | {"out": "search"}]


def test_run_tune_searches_the_provided_space(competition_directory):
    search_options = ["--space", '{"lr": [0.01, 0.02, "log"]}', "--particles", 1, "--iterations", 1, "--folds", 2]
    run_command("tune", competition_directory / "train.csv", "--out", "search", *search_options, *TINY_OPTIONS)
    assert pd.read_csv("search/trials.csv")["lr"].between(0.01, 0.02).tolist() == [True]


def test_run_predict_writes_only_the_table_to_standard_output(model, tmp_path):
    write_audio(tmp_path / "audio" / "good.wav")
    (tmp_path / "audio" / "corrupt.wav").write_bytes(b"not audio")
    (tmp_path / "hooks.py").write_text(PRINTING_CODE)
    command = [sys.executable, "-m", "kagglekit", "predict", model.path, "audio", "--skip-bad", "--code", "hooks.py"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    header, row = process.stdout.splitlines()
    assert header.split(",")[1:] == CLASSES
    assert row.startswith("good.wav,")
    for message in ("corrupt.wav", "from print", "from the original stream", "from the descriptor"):
        assert message in process.stderr


def test_run_train_applies_column_options_to_every_table_that_has_them(tmp_path, monkeypatch, capsys):
    calls = record_calls(monkeypatch, "train")
    for role in ("train", "valid", "background"):
        (tmp_path / f"{role}.csv").write_text(f"site,clip,bird,split\nnorth,{role}.wav,owl,3\n")
    (tmp_path / "noisy.csv").write_text("fname,labels\nnoisy.wav,owl\n")
    table_options = ["--valid", "valid.csv", "--noisy", "noisy.csv", "--background", "background.csv"]
    column_options = ["--id-column=clip", "--label-column=bird", "--group-column=site", "--fold-column=split"]
    run_command("train", "train.csv", "--out", "run", *table_options, *column_options)

    (keywords,) = calls
    for role in ("valid", "background"):
        assert keywords[role].ids == [f"{role}.wav"]
        assert keywords[role].classes == ["owl"]
        assert list(keywords[role].groups) == ["north"]
        assert list(keywords[role].folds) == [3]
    assert keywords["noisy"].ids == ["noisy.wav"]
    assert "noisy.csv has no column 'site'" in capsys.readouterr().err


def test_run_train_resolves_code_devices_and_background(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, "train")
    (tmp_path / "train.csv").write_text("fname,labels\na.wav,owl\n")
    (tmp_path / "hooks.py").write_text("loss = abs\npostprocess = abs\n")
    run_command("train", "train.csv", "--out", "run", "--code", "hooks.py", "--devices", 2, "--background", "noise")
    (keywords,) = calls
    assert keywords.pop("data").ids == ["a.wav"]
    assert keywords == {"out": "run", "loss": abs, "devices": 2, "background": "noise"}


def test_run_blend_passes_fit_as_a_string(monkeypatch):
    calls = record_calls(monkeypatch, "blend")
    run_command("blend", "first", "second", "--out", "blend", "--weights", "fit")
    assert calls == [{"models": ["first", "second"], "out": "blend", "weights": "fit"}]


def test_run_folds_honours_the_fold_column(tmp_path, capsys):
    (tmp_path / "train.csv").write_text("fname,labels,split\na.wav,owl,7\nb.wav,owl,7\nc.wav,jay,-1\nd.wav,jay,2\n")
    run_command("folds", "train.csv", "--fold-column", "split")
    assert capsys.readouterr().out.splitlines() == ["id,fold", "a.wav,7", "b.wav,7", "c.wav,-1", "d.wav,2"]


def test_run_folds_keeps_each_group_in_one_fold(tmp_path, capsys):
    rows = [f"{index}.wav,owl,site{index // 2}" for index in range(6)]
    (tmp_path / "train.csv").write_text("\n".join(["fname,labels,site", *rows]))
    run_command("folds", "train.csv", "--group-column", "site", "--folds", 3)
    folds = read_output_table(capsys)["fold"].tolist()
    assert folds[::2] == folds[1::2]
    assert sorted(folds[::2]) == [0, 1, 2]


def test_run_folds_equals_the_folds_of_train(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    rows = ["fname,labels,src_file"]
    for index in range(12):
        write_audio(tmp_path / "train" / f"{index}.wav", seconds=2, seed=index)
        write_audio(tmp_path / "train" / f"copy-{index}.flac", seconds=2, seed=index)
        rows += [f"{index}.wav,{CLASSES[index % 2]},{index // 2}", f"copy-{index}.flac,{CLASSES[index % 2]},"]
    (tmp_path / "train.csv").write_text("\n".join(rows))

    run_command("folds", "~/train.csv", "--folds", 2, "--out", "~/folds.csv")
    run_command("train", "~/train.csv", "--folds", 2, "--out", "~/run", *TINY_OPTIONS)

    folds = pd.read_csv(tmp_path / "folds.csv", index_col=0)["fold"]
    assert folds.to_dict() == kk.load(tmp_path / "run").oof_folds["fold"].to_dict()
    assert np.ptp(folds.to_numpy().reshape(6, 4), axis=1).tolist() == [0] * 6


def test_run_folds_uses_a_detected_fold_column_and_can_ignore_groups(tmp_path, capsys):
    (tmp_path / "train.csv").write_text("fname,labels,kfold\na.wav,owl,4\nb.wav,owl,2\n")
    run_command("folds", "train.csv")
    assert read_output_table(capsys)["fold"].tolist() == [4, 2]
    (tmp_path / "train.csv").write_text("fname,labels,group\na.wav,owl,x\nb.wav,owl,x\n")
    run_command("folds", "train.csv", "--folds", 2, "--group-column", "False")
    assert sorted(read_output_table(capsys)["fold"]) == [0, 1]


def test_run_score_prints_the_metric(tmp_path, capsys):
    (tmp_path / "truth.csv").write_text("fname,labels\na.wav,owl\nb.wav,jay\n")
    (tmp_path / "scores.csv").write_text("fname,jay,owl\na.wav,0.1,0.9\nb.wav,0.2,0.8\n")
    run_command("score", "truth.csv", "scores.csv")
    run_command("score", "truth.csv", "scores.csv", "--metric", "accuracy")
    assert capsys.readouterr().out == "lwlrap 0.750000\naccuracy 0.500000\n"


def test_run_extract_saves_the_features(tmp_path):
    path = write_audio(tmp_path / "clip.wav")
    run_command("extract", path, "--out", "features.npz", *TINY_OPTIONS)
    with np.load("features.npz") as archive:
        np.testing.assert_array_equal(archive["clip.wav"], kk.extract(path, **FEATURE_SETTINGS)["clip.wav"])


def test_run_sonyc_evaluate_prints_the_official_scores(real_data_directory, capsys):
    names = ("predictions_442.csv", "annotations_442.csv", "dcase-ust-taxonomy.yaml")
    run_command("sonyc-evaluate", *[real_data_directory / "sonyc" / name for name in names])
    results = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert float(results["micro_auprc"]) == pytest.approx(0.846360, abs=1e-4)
    assert float(results["macro_auprc"]) == pytest.approx(0.755173, abs=1e-4)
    assert len(results) == 3 + 8


def test_run_demo_learns_the_synthetic_classes(capsys):
    run_command("demo")
    assert float(re.search(r"Test lwlrap (\d\.\d+)", capsys.readouterr().err)[1]) > 0.85


def test_run_folds_accepts_an_event_table(tmp_path, capsys):
    for seed, name in enumerate("ab"):
        write_audio(tmp_path / "train" / f"{name}.wav", seed=seed)
    (tmp_path / "train.csv").write_text("fname,onset,offset,label\na.wav,0.1,0.5,owl\nb.wav,0.2,0.4,owl\n")
    run_command("folds", "train.csv", "--folds", 2)
    assert sorted(read_output_table(capsys)["fold"]) == [0, 1]


def test_run_folds_does_not_import_torch(competition_directory):
    code = "import sys; from kagglekit import cli; print(cli.main(sys.argv[1:]), 'torch' in sys.modules)"
    output = wait_for_output(start_python(code, "folds", competition_directory / "train.csv"))
    assert output.splitlines()[-1] == "0 False"
