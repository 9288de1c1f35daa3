import shutil

import librosa
import numpy as np
import pytest
import scipy.ndimage
import torch
from support import start_python, wait_for_output

from kagglekit import hpss
from kagglekit.hpss import compute_hpss_masks, median_filter_columns


@pytest.mark.parametrize("shape", [(1, 1), (16, 3), (31, 128), (70, 130)])
def test_median_filter_columns_matches_scipy_on_values_with_ties(shape):
    values = np.random.default_rng(0).integers(0, 20, shape).astype("float32")
    np.testing.assert_array_equal(median_filter_columns(values), scipy.ndimage.median_filter(values, size=(31, 1)))


def test_median_filter_columns_caches_its_machine_code_outside_the_package(tmp_path):
    package_directory = tmp_path / "site-packages"
    package_directory.mkdir()
    shutil.copy(hpss.__file__, package_directory)
    code = """
import os, sys, numba, numpy
sys.path.insert(0, sys.argv[1])
import hpss
hpss.median_filter_columns(numpy.ones((2, 2), "float32"))
assert not numba.config.CACHE_DIR and not os.environ["NUMBA_CACHE_DIR"]
"""
    environment = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    wait_for_output(start_python(code, package_directory, env=environment | {"PYTHONDONTWRITEBYTECODE": "1"}))
    assert [path.name for path in package_directory.iterdir()] == ["hpss.py"]
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_compute_hpss_masks_matches_librosa():
    spectrum = torch.randn(2, 40, 65, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    expected_masks = librosa.decompose.hpss(spectrum.mT.numpy(), mask=True)
    for mask, expected in zip(compute_hpss_masks(spectrum), expected_masks, strict=True):
        np.testing.assert_allclose(mask.mT, expected, atol=1e-5)


def test_compute_hpss_masks_divides_silence_equally():
    for mask in compute_hpss_masks(torch.zeros(40, 33, dtype=torch.complex64)):
        np.testing.assert_array_equal(mask, 0.5)
