import math

import numpy as np
import pytest

from kagglekit._validation import check_choice, check_count, check_seconds, resolve_path


def test_resolve_path_expands_home_and_relative_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert resolve_path("out", "~/model") == tmp_path / "home" / "model"
    assert resolve_path("out", "model") == tmp_path / "model"
    with pytest.raises(TypeError, match=r"out must be a path, not int \(3\)"):
        resolve_path("out", 3)


def test_check_choice_lists_the_choices():
    check_choice("head", "linear", ["linear", "dense"])
    with pytest.raises(ValueError, match=r"head='mlp' is not known\. Choose from 'linear', 'dense'"):
        check_choice("head", "mlp", ["linear", "dense"])


@pytest.mark.parametrize("value", [0, -5, math.nan, True, "5", None])
def test_check_seconds_rejects_anything_but_a_positive_number(value):
    with pytest.raises(ValueError, match=f"segment_seconds={value!r} must be a number of seconds"):
        check_seconds("segment_seconds", value)


def test_check_seconds_returns_a_float():
    assert repr(check_seconds("time_limit", np.int64(10), minimum=10)) == "10.0"


@pytest.mark.parametrize("value", [0, 1.0, True, "2"])
def test_check_count_rejects_anything_but_a_positive_integer(value):
    check_count("batch_size", np.int32(1))
    with pytest.raises(ValueError, match=f"batch_size={value!r} must be an integer"):
        check_count("batch_size", value)


def test_check_count_accepts_none_only_if_allowed():
    check_count("batch_size", None, allow_none=True)
    with pytest.raises(ValueError, match="width=None must be an integer"):
        check_count("width", None)


def test_check_choice_names_the_parameter_of_an_array():
    with pytest.raises(ValueError, match=r"^method=array"):
        check_choice("method", np.array([1, 2]), ("geometric", "arithmetic"))
