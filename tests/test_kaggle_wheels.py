import base64
import csv
import hashlib
import subprocess
import zipfile
from pathlib import Path

import pytest

import kagglekit as kk
from kagglekit import kaggle_wheels

NO_MATCH_ERROR = "ERROR: No matching distribution found for onnx\n"


def test_write_package_wheel_records_every_file(tmp_path):
    record_name = f"kagglekit-{kk.__version__}.dist-info/RECORD"
    with zipfile.ZipFile(kaggle_wheels.write_package_wheel(tmp_path)) as wheel:
        contents = {name: wheel.read(name) for name in wheel.namelist()}
    assert contents["kagglekit/kaggle_wheels.py"] == Path(kaggle_wheels.__file__).read_bytes()
    *rows, last_row = csv.reader(contents.pop(record_name).decode().splitlines())
    assert last_row == [record_name, "", ""]
    assert [row[0] for row in rows] == list(contents)
    for name, digest, size in rows:
        assert base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=") == hashlib.sha256(contents[name]).digest()
        assert int(size) == len(contents[name])


def test_download_wheels_selects_the_newest_wheel_that_kaggle_can_install(tmp_path, monkeypatch):
    wheel_names = []
    for version, platform in (("1", "manylinux_2_27_x86_64"), ("2", "manylinux_2_36_x86_64")):
        tag = f"py3-none-{platform}"
        wheel_names.append(f"example-{version}-{tag}.whl")
        with zipfile.ZipFile(tmp_path / wheel_names[-1], "w") as wheel:
            dist_info = f"example-{version}.dist-info"
            wheel.writestr(f"{dist_info}/METADATA", f"Metadata-Version: 2.1\nName: example\nVersion: {version}\n")
            wheel.writestr(f"{dist_info}/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    kaggle_wheels.download_wheels(["example"], tmp_path / "dataset")
    assert [path.name for path in (tmp_path / "dataset").iterdir()] == wheel_names[:1]


@pytest.mark.parametrize(
    ("error_output", "message"),
    [
        (f"WARNING: Retrying (Retry(total=0)) after connection broken\n{NO_MATCH_ERROR}", "index is unreachable"),
        (NO_MATCH_ERROR, "has no wheel of it for Kaggle"),
        ("python: No module named pip\n", "pip failed.\npython: No module named pip"),
    ],
)
def test_download_wheels_names_the_cause_of_a_failure(tmp_path, monkeypatch, error_output, message):
    failure = subprocess.CompletedProcess([], returncode=1, stderr=error_output)
    monkeypatch.setattr(subprocess, "run", lambda command, **options: failure)
    with pytest.raises(OSError, match=message):
        kaggle_wheels.download_wheels(["onnx"], tmp_path)


def test_download_wheels_warns_if_only_one_python_version_lacks_a_wheel(tmp_path, monkeypatch, caplog):
    def run_pip(command, **options):
        return subprocess.CompletedProcess(command, int("--python-version=3.12" in command), stderr=NO_MATCH_ERROR)

    monkeypatch.setattr(subprocess, "run", run_pip)
    kaggle_wheels.download_wheels(["onnx"], tmp_path)
    assert caplog.messages == ["onnx has no wheel for Python 3.12, so such a kernel will lack it."]
