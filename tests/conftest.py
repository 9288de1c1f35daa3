import os
from pathlib import Path

import pytest
import torch
from support import TINY_RECIPE

import kagglekit as kk
from kagglekit.demo import write_competition


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KAGGLEKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)
        yield


@pytest.fixture(scope="session")
def real_data_directory():
    directory = Path(os.environ.get("KAGGLEKIT_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not directory.is_dir():
        pytest.skip("needs real data: set KAGGLEKIT_DATA")
    return directory


@pytest.fixture(scope="session")
def competition_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("competition_directory")
    write_competition(directory, n_train=48, n_test=24).to_csv(directory / "solution.csv")
    return directory


@pytest.fixture(scope="session")
def data(competition_directory):
    return kk.read_dataset(competition_directory / "train.csv")


@pytest.fixture(scope="session")
def noisy(competition_directory):
    return kk.read_dataset(competition_directory / "solution.csv", competition_directory / "test")


@pytest.fixture(scope="session")
def model(data, tmp_path_factory):
    return kk.train(data, TINY_RECIPE, out=tmp_path_factory.mktemp("model"), epochs=25)


@pytest.fixture(scope="session")
def digits(real_data_directory):
    """Sixty spoken digits, six of each."""
    data = kk.read_dataset(real_data_directory / "fsdd" / "labels.csv")
    return data[(data.table["take"] == 0).to_numpy()]
