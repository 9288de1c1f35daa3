"""Run a bundle's kernel in another Python, with no package index and an empty hub cache: python offline.py PYTHON"""

import os
import sys
from pathlib import Path

import pandas as pd
from common import create_temporary_directory, run_python

import kagglekit as kk
from kagglekit.demo import write_competition

# kagglekit scores the small test set in float32, and selects the fastest engine for the large one.
SMALL_CLIP_COUNT = 100
LARGE_CLIP_COUNT = 400

# Prints both output streams of the last cell, so that kagglekit's log is included.
EXECUTE_SCRIPT = """
import nbclient, nbformat, sys
notebook_path, working_directory = sys.argv[1:]
notebook = nbformat.read(notebook_path, as_version=4)
notebook.cells[-1].source += "; print(kagglekit.__file__)"
nbclient.NotebookClient(notebook, resources={"metadata": {"path": working_directory}}).execute()
print(*(output.get("text", "") for output in notebook.cells[-1].outputs))
"""


def execute_kernel(python, kernel_directory, working_directory):
    """Execute the kernel offline with the inputs in `working_directory`/input, and return its submission."""
    environment = {
        "HF_HOME": str(working_directory / "hub"),
        "HF_HUB_OFFLINE": "1",
        "PIP_NO_INDEX": "1",
        "PYTHONPATH": "",
        "KAGGLEKIT_INPUT": str(working_directory / "input"),
        "PATH": f"{Path(python).parent}:{os.environ['PATH']}",
    }
    notebook_path = kernel_directory / "inference.ipynb"
    print(run_python("-c", EXECUTE_SCRIPT, notebook_path, working_directory, python=python, environment=environment))
    return pd.read_csv(working_directory / "submission.csv", index_col=0)


def print_difference(submission, model, audio_directory):
    differences = (submission - kk.predict(model, audio_directory, precision="fp32")).abs().to_numpy()
    print(
        f"RESULT {len(submission)} clips: maximum difference from a direct float32 run {differences.max():.2e}, "
        f"mean {differences.mean():.2e}"
    )


def check_offline_kernel(python, directory):
    competition_directory = directory / "input" / "competitions" / "tagging"
    write_competition(competition_directory, n_test=SMALL_CLIP_COUNT)
    data = kk.read_dataset(competition_directory / "train.csv")
    model = kk.train(data, out=directory / "model", folds=2, epochs=5)
    model = kk.optimize(model, data, out=directory / "optimized")
    dataset_directory, kernel_directory = kk.bundle(
        model, out=directory / "bundle", user="someone", competition="tagging", time_limit=3600
    )
    dataset_directory.rename(directory / "input" / "any-name")
    packages_before = run_python("-m", "pip", "freeze", python=python)

    submission = execute_kernel(python, kernel_directory, directory)
    print_difference(submission, model, competition_directory / "test")

    competition_directory.rename(directory / "small-competition")
    write_competition(competition_directory, n_train=1, n_test=LARGE_CLIP_COUNT)
    submission = execute_kernel(python, kernel_directory, directory)
    print_difference(submission, model, competition_directory / "test")

    packages_after = run_python("-m", "pip", "freeze", python=python)
    print("RESULT installed packages unchanged:", packages_before == packages_after)


if __name__ == "__main__":
    with create_temporary_directory() as temporary_directory:
        check_offline_kernel(sys.argv[1], Path(temporary_directory))
