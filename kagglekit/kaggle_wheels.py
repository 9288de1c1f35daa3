"""Write or download the wheels that a bundle's kernel installs offline."""

import base64
import hashlib
import re
import subprocess
import sys
import zipfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from . import __version__
from ._messages import logger

_KAGGLE_PYTHON_VERSIONS = ("3.12", "3.13")
_KAGGLE_GLIBC_MINOR_VERSION = 35
_OLDEST_GLIBC_MINOR_VERSION = 5
# pip does not expand a manylinux_2_N tag to the older ones, so each is listed.
_KAGGLE_PLATFORMS = (
    *(
        f"manylinux_2_{minor_version}_x86_64"
        for minor_version in range(_KAGGLE_GLIBC_MINOR_VERSION, _OLDEST_GLIBC_MINOR_VERSION - 1, -1)
    ),
    "manylinux2014_x86_64",
    "manylinux2010_x86_64",
    "manylinux1_x86_64",
)
# pip ends with "No matching distribution" also when it cannot reach the index. Only its retry warning differs.
_CONNECTION_ERROR_PATTERN = re.compile(r"Retrying \(|Could not fetch URL")
_NO_MATCH_TEXT = "No matching distribution"
_MAX_ERROR_LINE_LENGTH = 400


def write_package_wheel(directory: Path) -> Path:
    """Write the running kagglekit as a wheel in `directory`. This needs no checkout, build tool or network."""
    package_directory = Path(__file__).parent
    source_paths = sorted([*package_directory.glob("*.py"), package_directory / "py.typed"])
    contents = {f"kagglekit/{path.name}": path.read_bytes() for path in source_paths}
    metadata_texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: kagglekit\nVersion: {__version__}\nLicense: MIT\n",
        "entry_points.txt": "[console_scripts]\nkagglekit = kagglekit.cli:main\n",
    }
    return _write_wheel(directory, f"kagglekit-{__version__}", contents, metadata_texts)


def write_timm_wheel(directory: Path) -> Path:
    """Write the installed timm, which is pure Python, as a wheel in `directory`. This needs no network."""
    spec = find_spec("timm")
    if spec is None or spec.origin is None:
        raise ImportError("The bundle needs a copy of timm, which is not installed. Run: pip install timm")
    package_directory = Path(spec.origin).parent
    contents = {}
    for path in sorted(package_directory.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            contents[path.relative_to(package_directory.parent).as_posix()] = path.read_bytes()

    distribution = metadata.distribution("timm")
    version = distribution.version.partition("+")[0]  # Kaggle strips "+" from file names.
    metadata_texts = {"METADATA": f"Metadata-Version: 2.1\nName: timm\nVersion: {version}\nLicense: Apache-2.0\n"}
    license_text = distribution.read_text("licenses/LICENSE") or distribution.read_text("LICENSE")
    if license_text:
        metadata_texts["LICENSE"] = license_text
    return _write_wheel(directory, f"timm-{version}", contents, metadata_texts)


def download_wheels(requirements: Sequence[str], directory: Path) -> None:
    """Download `requirements`, without their dependencies, for each Python version on Kaggle.

    A requirement must have a wheel for at least one of those versions.
    """
    for requirement in requirements:
        unmatched_errors = {}
        for python_version in _KAGGLE_PYTHON_VERSIONS:
            process = _run_pip_download(requirement, python_version, directory)
            if process.returncode == 0:
                continue
            error_lines = [line[:_MAX_ERROR_LINE_LENGTH] for line in process.stderr.strip().splitlines()]
            details = "\n".join(error_lines)
            if _CONNECTION_ERROR_PATTERN.search(process.stderr):
                raise OSError(f"Cannot download {requirement}: the package index is unreachable.\n{details}")
            if _NO_MATCH_TEXT not in process.stderr:
                raise OSError(f"Cannot download {requirement}: pip failed.\n{details}")
            unmatched_errors[python_version] = details
        if len(unmatched_errors) == len(_KAGGLE_PYTHON_VERSIONS):
            raise OSError(
                f"Cannot download {requirement}: the package index has no wheel of it for Kaggle (Linux x86-64, "
                f"glibc 2.{_KAGGLE_GLIBC_MINOR_VERSION}, Python {' or '.join(_KAGGLE_PYTHON_VERSIONS)}). Check the "
                "name and version, or build a wheel and pass it in files=.\n"
                f"{unmatched_errors[_KAGGLE_PYTHON_VERSIONS[-1]]}"
            )
        for python_version in unmatched_errors:
            logger.warning(f"{requirement} has no wheel for Python {python_version}, so such a kernel will lack it.")


def _run_pip_download(requirement: str, python_version: str, directory: Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--retries=1"]
    command.append(f"--dest={directory}")
    command.extend(f"--platform={platform}" for platform in _KAGGLE_PLATFORMS)
    command.extend([f"--python-version={python_version}", "--", requirement])
    return subprocess.run(command, capture_output=True, text=True)


def _write_wheel(
    directory: Path, versioned_name: str, package_contents: Mapping[str, bytes], metadata_texts: Mapping[str, str]
) -> Path:
    """Write a pure Python wheel. `metadata_texts` holds the files of its .dist-info, except WHEEL and RECORD."""
    dist_info = f"{versioned_name}.dist-info"
    wheel_text = "Wheel-Version: 1.0\nGenerator: kagglekit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    contents = dict(package_contents)
    for name, text in {**metadata_texts, "WHEEL": wheel_text}.items():
        contents[f"{dist_info}/{name}"] = text.encode()

    record_lines = [_format_record_line(name, content) for name, content in contents.items()]
    record_lines.append(f"{dist_info}/RECORD,,\n")
    contents[f"{dist_info}/RECORD"] = "".join(record_lines).encode()

    wheel_path = directory / f"{versioned_name}-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in contents.items():
            wheel.writestr(name, content)
    return wheel_path


def _format_record_line(name: str, content: bytes) -> str:
    """Return a file's line in a wheel's RECORD: its name, unpadded base64 digest and size."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(content)}\n"
