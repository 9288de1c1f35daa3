"""The example notebooks, executed in a Jupyter kernel on synthetic competitions.

With KAGGLEKIT_SAVE_NOTEBOOKS=1, each notebook trains for longer, and its outputs are saved in it.
"""

import base64
import io
import json
import os
import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import CLASSES, FEATURE_SETTINGS, write_audio, write_sample_submission
from support_encoders import CLASS_NAMES, write_onnx

import kagglekit as kk

ROOT = Path(__file__).parents[1]
TINY_SETTINGS = FEATURE_SETTINGS | {"backbone": "test_resnet", "pretrained": False, "epochs": 1, "folds": 2}
CELL_TIMEOUT_SECONDS = 300
SAVED_EPOCH_COUNT = 20
SAVED_COLOR_COUNT = 48
MAX_NOTEBOOK_BYTES = 400_000
# This includes tqdm's warning about missing widgets, which holds a local path.
PROGRESS_BAR_LINE = re.compile(r"^.*(\r|%\||tqdm).*\n?", re.MULTILINE)
# inference.ipynb is the kernel that users upload, so it has no outputs.
EXAMPLE_NAMES = sorted({path.name for path in ROOT.glob("notebooks/*.ipynb")} - {"inference.ipynb"})


def reduce_colors(encoded_png):
    buffer = io.BytesIO()
    image = Image.open(io.BytesIO(base64.b64decode(encoded_png))).convert("RGB")
    image.quantize(SAVED_COLOR_COUNT, Image.Quantize.FASTOCTREE).save(buffer, "PNG", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def save_outputs(name, executed, working_directory):
    """Copy the outputs of `executed` into the committed notebook, without progress bars and temporary paths."""
    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    for cell, executed_cell in zip(notebook.cells, executed.cells[:-1], strict=True):
        if cell.cell_type != "code":
            continue
        cell.execution_count = executed_cell.execution_count
        for output in executed_cell.outputs:
            if output.output_type == "stream":
                output.text = PROGRESS_BAR_LINE.sub("", output.text)
            elif "image/png" in output.data:
                output.data["image/png"] = reduce_colors(output.data["image/png"])
        cell.outputs = [output for output in executed_cell.outputs if output.get("text", "display").strip()]
    text = nbformat.writes(notebook).replace(f"{working_directory}/", "")
    (ROOT / "notebooks" / name).write_text(text + "\n")


@pytest.fixture
def execute_notebook(tmp_path, monkeypatch):
    """Return a function that runs a notebook in `tmp_path` and returns its outputs as JSON text."""
    monkeypatch.setenv("KAGGLEKIT_INPUT", str(tmp_path / "input"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)

    def execute_with_settings(name, settings, final_cell="", setup_code=""):
        saves_outputs = os.environ.get("KAGGLEKIT_SAVE_NOTEBOOKS") == "1"
        if saves_outputs and "epochs" in settings:
            settings = settings | {"epochs": SAVED_EPOCH_COUNT}
        notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
        setup_cell = next(cell for cell in notebook.cells if cell.cell_type == "code")
        setup_cell.source += f"\nsettings = {settings!r}\n{setup_code}"
        notebook.cells.append(nbformat.from_dict({**setup_cell, "source": final_cell}))
        resources = {"metadata": {"path": tmp_path}}
        nbclient.NotebookClient(notebook, timeout=CELL_TIMEOUT_SECONDS, resources=resources).execute()
        if saves_outputs:
            save_outputs(name, notebook, tmp_path)
        return json.dumps([cell.get("outputs") for cell in notebook.cells])

    return execute_with_settings


def assert_submission_matches_predict(directory, run_name, audio_directory):
    submission = pd.read_csv(directory / "submission.csv", index_col=0)
    expected = kk.predict(directory / "runs" / run_name, audio_directory)
    np.testing.assert_allclose(submission, expected.loc[submission.index, submission.columns], atol=1e-5)


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_notebook_is_committed_with_small_outputs(name):
    path = ROOT / "notebooks" / name
    code_cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code_cells] == list(range(1, len(code_cells) + 1))
    assert any(cell.outputs for cell in code_cells)
    assert path.stat().st_size < MAX_NOTEBOOK_BYTES


def test_quick_start_notebook_trains_on_two_workers(competition_directory, tmp_path, execute_notebook):
    shutil.copytree(competition_directory, tmp_path / "input")
    # A class that is defined in a notebook cannot be imported by the worker processes.
    final_cell = """
from support import SmallNetwork

class NotebookNetwork(SmallNetwork):
    pass

custom_model = kk.train(data, out="runs/custom", network=NotebookNetwork, **settings)
assert [member.network for member in custom_model.members] == ["NotebookNetwork"] * 2
"""
    outputs = execute_notebook("quick-start.ipynb", TINY_SETTINGS | {"devices": ["cpu", "cpu"]}, final_cell)
    assert outputs.count("image/png") >= 3
    assert_submission_matches_predict(tmp_path, "base", competition_directory / "test")


def test_freesound_notebook_submits_the_blend(competition_directory, tmp_path, execute_notebook):
    directory = shutil.copytree(competition_directory, tmp_path / "input" / "freesound-audio-tagging-2019")
    for subset, table_name, audio_name in (("curated", "train.csv", "train"), ("noisy", "solution.csv", "test")):
        shutil.copy(directory / table_name, directory / f"train_{subset}.csv")
        shutil.make_archive(directory / f"train_{subset}", "zip", directory / audio_name)
    outputs = execute_notebook("freesound-2019.ipynb", TINY_SETTINGS)
    assert "image/png" in outputs
    assert len(kk.load(tmp_path / "runs" / "blend").members) == 4
    assert_submission_matches_predict(tmp_path, "blend", directory / "test")


def test_birdclef_notebook_scores_soundscape_segments(competition_directory, data, tmp_path, execute_notebook):
    directory = tmp_path / "input" / "birdclef-2026"
    write_sample_submission(directory, ["x_5", "x_10", "x_15"], [*CLASSES, "47158son01"])
    shutil.copytree(competition_directory / "train", directory / "train_audio")
    data.table.set_axis(["filename", "primary_label"], axis=1).to_csv(directory / "train.csv", index=False)
    for name in ("train_soundscapes/a", "train_soundscapes/b", "test_soundscapes/c"):
        write_audio(directory / f"{name}.ogg", seconds=20)
    rows = "a.ogg,00:00:00,00:00:05,hum;47158son01\na.ogg,00:00:05,00:00:10,47158son01\n"
    (directory / "train_soundscapes_labels.csv").write_text("filename,start,end,primary_label\n" + 2 * rows)

    outputs = execute_notebook("birdclef.ipynb", TINY_SETTINGS)

    assert "image/png" in outputs
    assert "Forecast for 700 hidden files" in outputs
    assert pd.read_csv(tmp_path / "submission.csv")["row_id"].tolist() == ["c_5", "c_10", "c_15", "c_20"]
    # The class occurs in one recording, so only one of the two folds trains on it.
    model = kk.load(tmp_path / "runs" / "birds")
    assert np.count_nonzero(model.weights[:, model.classes.index("47158son01")]) == 1


def test_perch_notebook_bundles_a_probe(competition_directory, data, tmp_path, execute_notebook):
    directory = tmp_path / "input" / "birdclef-2026"
    write_sample_submission(directory, ["x_5", "x_10"])
    shutil.copytree(competition_directory / "train", directory / "train_audio")
    data.table.set_axis(["filename", "primary_label"], axis=1).to_csv(directory / "train.csv", index=False)
    write_audio(directory / "test_soundscapes" / "c.ogg", seconds=10)
    (directory / "taxonomy.csv").write_text("primary_label,scientific_name\nhum,Low band\nbeep,Unknown\n")
    perch_directory = tmp_path / "input" / "perch"
    perch_directory.mkdir()
    outputs = ("embedding", "spatial_embedding", "spectrogram", "label")
    write_onnx(perch_directory / "perch_v2.onnx", 160_000, outputs, sample_rate=None)
    (perch_directory / "labels.csv").write_text("\n".join(["names", *CLASS_NAMES]))
    mock_download = "import kagglekit.kaggle_bundle; kagglekit.kaggle_bundle.download_wheels = lambda *arguments: None"

    execute_notebook("birdclef-perch.ipynb", {}, setup_code=mock_download)

    assert pd.read_csv(tmp_path / "submission.csv")["row_id"].tolist() == ["c_5", "c_10"]
    assert kk.load(tmp_path / "upload" / "dataset").members[0].recipe.class_map == {"hum": ["Low band"]}


def test_sonyc_notebook_evaluates_the_validation_split(competition_directory, data, tmp_path, execute_notebook):
    directory = tmp_path / "input" / "sonyc-ust"
    shutil.copytree(competition_directory / "train", directory / "train")
    taxonomy = "coarse: {1: tone, 2: noise}\nfine: {1: {1: beep, 2: chirp, X: odd}, 2: {1: hiss}}"
    (directory / "dcase-ust-taxonomy.yaml").write_text(taxonomy)
    beep, chirp, hiss = data.targets.T[:3]
    annotations = {
        "split": ["train", "validate"] * 24,
        "sensor_id": [1, 2] * 24,
        "audio_filename": data.ids,
        "annotator_id": [7, 0] * 24,
        "1-1_beep_presence": beep,
        "1-2_chirp_presence": chirp,
        "1-X_odd_presence": 0,
        "2-1_hiss_presence": hiss,
        "1_tone_presence": np.maximum(beep, chirp),
        "2_noise_presence": hiss,
    }
    pd.DataFrame(annotations).to_csv(directory / "annotations.csv", index=False)

    outputs = execute_notebook("sonyc.ipynb", TINY_SETTINGS | {"batch_size": 8, "folds": 1})

    assert "image/png" in outputs
    assert "micro_auprc" in outputs
    assert sorted(pd.read_csv(tmp_path / "predictions.csv")["audio_filename"]) == sorted(data.ids[1::2])
