"""Package a model for an offline Kaggle run: a dataset with its files and wheels, and a kernel that submits it."""

import json
import math
import re
import shlex
import symtable
from collections.abc import Iterable, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ._deadline import Deadline
from ._messages import format_list, logger
from ._storage import PathLike, copy_file, list_directory, replace_directory_atomically, write_file
from ._validation import check_count, check_seconds, check_type, resolve_path
from .encoders import EncoderFormat
from .ensemble import MANIFEST_NAME, Ensemble, ModelSource, copy_for_scoring, log_encoders, open_model
from .event_settings import find_clip_thresholds
from .kaggle_code import CODE_FILE_NAME, USER_CODE_NAMES, CodeExecution
from .kaggle_competition import MIN_TIME_LIMIT_SECONDS, find_competition_rules
from .kaggle_wheels import download_wheels, write_package_wheel, write_timm_wheel
from .mounts import BUNDLE_SETTINGS_NAME, BundleSettings
from .submission_layouts import LayoutSource, SubmissionLayout, parse_layout
from .submission_thresholds import find_out_of_fold_threshold

NOTEBOOK_NAME = "inference.ipynb"

_DATASET_METADATA_NAME = "dataset-metadata.json"
_KERNEL_METADATA_NAME = "kernel-metadata.json"
_MAX_DATASET_FILE_COUNT = 50
_MIN_MODEL_FILE_COUNT = 2  # The manifest and one pack.
_GENERATED_FILE_NAMES = frozenset({".DS_Store", ".ipynb_checkpoints", "__pycache__"})
_CODE_TIMEOUT_SECONDS = 60.0
_AV_REQUIREMENT = "av>=19.2"

# What each runtime needs beyond Kaggle's image, which has transformers and onnx. The names are those of the wheels.
_RUNTIME_PACKAGES = {
    EncoderFormat.ONNX: ("onnxruntime",),
    EncoderFormat.TFLITE: ("ai_edge_litert", "flatbuffers"),
}
# Common backbones that timm 1.0.26, the oldest on Kaggle, has under exactly these names. Others need a copy of timm.
_KAGGLE_BACKBONES = frozenset(
    {
        "convnext_tiny",
        "densenet121",
        "eca_nfnet_l0",
        "efficientnet_b0",
        "efficientnet_b0.ra_in1k",
        "freesound-crnn",
        "freesound-vgg",
        "mobilenetv3_large_100",
        "mobilenetv3_large_100.ra_in1k",
        "mobilenetv3_small_100",
        "resnet18",
        "resnet18.a1_in1k",
        "resnet34",
        "resnet50",
        "seresnet18",
        "test_resnet",
        "tf_efficientnet_b0",
        "tf_efficientnet_b0.ns_jft_in1k",
        "tf_efficientnetv2_s",
        "tf_efficientnetv2_s.in21k",
        "vgg16",
        "vgg16.tv_in1k",
    }
)

_SLUG_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
# Kaggle limits a title to 50 characters, of which "-model" takes 6.
_MAX_NAME_LENGTH = 44
# On upload, Kaggle renames a file with any other character in its name, and extracts an archive.
_FILE_NAME_PATTERN = re.compile(r"[A-Za-z0-9._-]+")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z")

_INTRODUCTION_CELL_TEMPLATE = """\
# kagglekit inference
The first cell installs the attached wheels offline, without changing the packages of Kaggle's image.
The second writes `submission.csv` {time_limit_text}.
On your own machine, set `KAGGLEKIT_INPUT` to a directory that contains the dataset and the competition."""

_INSTALL_CELL_TEMPLATE = """\
import os
import subprocess
import sys
import tempfile
from pathlib import Path

DATASET = {dataset_slug!r}
MOUNT_PATTERNS = ["", "*/", "datasets/*/*/", "notebooks/*/*/", "models/*/*/*/*/*/"]
input_directory = Path(os.environ.get("KAGGLEKIT_INPUT") or "/kaggle/input")


def find_wheels(patterns):
    return sorted(wheel for pattern in patterns for wheel in input_directory.glob(pattern + "kagglekit-*.whl"))


wheels = find_wheels(MOUNT_PATTERNS) or find_wheels(["*/*/"])
wheels = [wheel for wheel in wheels if wheel.parent.name == DATASET] or wheels
if len(wheels) != 1:
    raise FileNotFoundError(f"Attach one dataset with a kagglekit wheel. {{input_directory}} contains: {{wheels}}")
dataset_directory = wheels[0].parent

install_directory = tempfile.mkdtemp()
pip_options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", install_directory]
pip_install = [sys.executable, "-m", "pip", "install", *pip_options]
subprocess.run([*pip_install, wheels[0]], check=True)
packages = {{wheel.name.split("-")[0] for wheel in dataset_directory.glob("*.whl")}}
for package in sorted(packages - {{"kagglekit"}}):
    # If no wheel is compatible with this Python, whatever does not need that package still runs.
    subprocess.run([*pip_install, "--find-links", dataset_directory, package], check=False)
# The bundled version of a package takes precedence over the image's.
sys.path.insert(0, install_directory)"""

_SUBMIT_CELL_TEMPLATE = """\
import kagglekit
from kagglekit import mounts

model = dataset_directory if (dataset_directory / "{manifest_name}").exists() else None
code_path = dataset_directory / "{code_file_name}"
competition = mounts.find_competition(prefer={competition!r})
kagglekit.submit(model, competition, code=code_path if code_path.exists() else None)"""


def bundle(
    model: ModelSource,
    *,
    out: PathLike,
    user: str,
    competition: str,
    gpu: bool | None = None,
    code: PathLike | None = None,
    files: Sequence[PathLike] = (),
    packages: Sequence[str] = (),
    time_limit: float | None = None,
    hidden_size: int | None = None,
    name: str | None = None,
    layout: LayoutSource = None,
) -> tuple[Path, Path]:
    """Write the Kaggle dataset and kernel that submit a model offline, and log the commands that upload them.

    The dataset holds only what scoring needs, in at most 50 files. It has no out-of-fold tables or history.

    Parameters
    ----------
    model : Ensemble, str or path-like
        A finished model, or its directory.
    out : str or path-like
        The output directory. It must be absent or empty, or hold only an earlier bundle, which is replaced atomically.
    user : str
        Your Kaggle user name, as it appears in your profile's URL.
    competition : str
        The competition's name, as it appears in its URL, such as "birdclef-2026".
    gpu : bool, optional
        Whether the kernel requests a GPU. By default it does, unless the competition is known to allow none.
    code : str or path-like, optional
        A Python file that defines any of `networks`, `extra` and `postprocess`, which the kernel passes to `submit`.
        It is required for a model with a custom network, and if `model` is itself a bundle with code.
    files : sequence of str or path-like, default ()
        Other files to copy into the dataset, next to `code`, whose top level can import those that are modules.
    packages : sequence of str, default ()
        The pip requirements that `code` needs and Kaggle's image lacks. Their dependencies are not included.
        The kernel uses these versions, even of a package that the image has.
    time_limit : float, optional
        The competition's limit for the whole notebook in seconds, or `math.inf` if it has none. It is required unless
        the competition is Freesound 2019, or BirdCLEF 2023 or later.
    hidden_size : int, optional
        The number of files in the hidden test set, for the forecast that the kernel logs.
    name : str, optional
        The dataset is named "<name>-model" and the kernel "<name>-run". The default is "kagglekit-<competition>".
    layout : str or SubmissionLayout, optional
        The layout that the kernel passes to `submit`. By default the kernel infers it from the sample submission.

    Returns
    -------
    dataset_directory : pathlib.Path
        `out`/dataset, for ``kaggle datasets create`` or ``kaggle datasets version``.
    kernel_directory : pathlib.Path
        `out`/kernel, for ``kaggle kernels push``.

    Examples
    --------
    >>> import kagglekit as kk
    >>> kk.bundle("runs/base", out="upload", user="alice", competition="birdclef-2026")  # doctest: +SKIP
    """
    _check_slug("user", user)
    _check_slug("competition", competition)
    _check_collection("files", files, "a list of paths")
    _check_collection("packages", packages, "a list of pip requirements")
    for requirement in packages:
        check_type("each item of packages", requirement, str, "a pip requirement")
    output_directory = resolve_path("out", out)
    code_path = None if code is None else resolve_path("code", code)
    attachment_paths = [resolve_path("each item of files", path) for path in files]

    base_slug = _create_base_slug(name, competition)
    check_count("hidden_size", hidden_size, allow_none=True)
    layout = parse_layout(layout)
    if time_limit is not None:
        time_limit = check_seconds("time_limit", time_limit, MIN_TIME_LIMIT_SECONDS)

    model = open_model(model)
    if not model.finished:
        raise ValueError(f"{model.path} is an unfinished run. Repeat the call to train, which resumes it, then bundle.")
    _check_user_code(model, code_path)
    log_encoders(model)
    if time_limit is None and find_competition_rules(competition) is None:
        raise ValueError(
            f"The time limit of competition={competition!r} is not known. "
            "Pass time_limit= with the seconds that its rules allow a notebook, or math.inf if there is no limit."
        )
    settings = BundleSettings(
        competition=competition,
        time_limit=time_limit,
        hidden_size=hidden_size,
        layout=layout,
        out_of_fold_threshold=find_out_of_fold_threshold(model),
        event_thresholds=find_clip_thresholds(model),
    )
    enable_gpu = _resolve_gpu(gpu, competition)

    dataset_slug = f"{base_slug}-model"
    dataset_metadata = {"id": f"{user}/{dataset_slug}", "title": dataset_slug, "licenses": [{"name": "other"}]}
    kernel_metadata = _create_kernel_metadata(
        user=user,
        kernel_slug=f"{base_slug}-run",
        dataset_slug=dataset_slug,
        competition=competition,
        enable_gpu=enable_gpu,
    )
    notebook = create_notebook(dataset_slug, competition, time_limit)

    with replace_directory_atomically(output_directory, _check_is_bundle) as staging_directory:
        staged_kernel = staging_directory / "kernel"
        staged_kernel.mkdir()
        _write_json(staged_kernel / _KERNEL_METADATA_NAME, kernel_metadata)
        _write_json(staged_kernel / NOTEBOOK_NAME, notebook)

        staged_dataset = staging_directory / "dataset"
        staged_dataset.mkdir()
        _write_json(staged_dataset / _DATASET_METADATA_NAME, dataset_metadata)
        if code_path is not None:
            copy_file(code_path, staged_dataset / CODE_FILE_NAME)
        write_package_wheel(staged_dataset)
        for path in attachment_paths:
            _copy_attachment(path, staged_dataset, model)
        download_wheels(list(packages), staged_dataset)
        _add_required_wheels(model, code_path, competition, staged_dataset)
        _copy_model(model, staged_dataset)
        _write_settings(settings, staged_dataset)

    dataset_directory = output_directory / "dataset"
    kernel_directory = output_directory / "kernel"
    quoted_dataset = shlex.quote(str(dataset_directory))
    logger.info(
        "For a first upload, create the dataset:\n"
        f"  kaggle datasets create -p {quoted_dataset}\n"
        f"If {user}/{dataset_slug} already exists, upload a new version instead:\n"
        f"  kaggle datasets version -p {quoted_dataset} -m 'New model'\n"
        "When Kaggle has processed it, run the kernel:\n"
        f"  kaggle kernels push -p {shlex.quote(str(kernel_directory))}"
    )
    return dataset_directory, kernel_directory


def create_notebook(dataset_slug: str | None, competition: str | None, time_limit: float | None) -> dict[str, Any]:
    """Return the inference notebook as JSON values. The arguments enter its code only as Python literals."""
    if time_limit == math.inf:
        time_limit_text = "with no time limit"
    elif time_limit is not None:
        time_limit_text = f"within {time_limit:.0f} s, the `time_limit` that `bundle` has stored in the dataset"
    elif competition is not None:
        time_limit_text = "within the competition's time limit"
    else:
        time_limit_text = "and logs the time limit that applies, or that none is known"
    introduction = _INTRODUCTION_CELL_TEMPLATE.format(time_limit_text=time_limit_text)
    install_source = _INSTALL_CELL_TEMPLATE.format(dataset_slug=dataset_slug)
    submit_source = _SUBMIT_CELL_TEMPLATE.format(
        manifest_name=MANIFEST_NAME, code_file_name=CODE_FILE_NAME, competition=competition
    )
    cells = [
        {"cell_type": "markdown", "metadata": {}, "source": introduction},
        _create_code_cell(install_source),
        _create_code_cell(submit_source),
    ]
    kernelspec = {"display_name": "Python 3", "language": "python", "name": "python3"}
    return {"cells": cells, "metadata": {"kernelspec": kernelspec}, "nbformat": 4, "nbformat_minor": 4}


def _create_base_slug(name: str | None, competition: str) -> str:
    """Return the common prefix of the dataset's and the kernel's slugs."""
    if name is not None:
        _check_slug("name", name)
        if len(name) > _MAX_NAME_LENGTH:
            raise ValueError(
                f"name={name!r} is too long for a Kaggle title. Use at most {_MAX_NAME_LENGTH} characters."
            )
    text = name or f"kagglekit-{competition}"
    return re.sub(r"[_-]+", "-", text.lower())[:_MAX_NAME_LENGTH].strip("-")


def _check_is_bundle(directory: Path) -> None:
    """Raise FileExistsError unless `directory` holds a bundle and nothing else, so that replacing it loses nothing."""
    dataset_directory = directory / "dataset"
    kernel_directory = directory / "kernel"
    package_wheels = list(dataset_directory.glob("kagglekit-*.whl"))
    if not package_wheels or not (kernel_directory / _KERNEL_METADATA_NAME).is_file():
        raise FileExistsError(f"{directory} is not empty, and is not an earlier bundle. Choose another out=.")

    expected_paths = {dataset_directory, kernel_directory}
    expected_paths.update([kernel_directory / _KERNEL_METADATA_NAME, kernel_directory / NOTEBOOK_NAME])
    paths = [*list_directory(directory), *list_directory(kernel_directory)]
    settings_path = dataset_directory / BUNDLE_SETTINGS_NAME
    if settings_path.is_file():  # Version 0.1.0 did not list the dataset's files.
        expected_paths.add(settings_path)
        expected_paths.update(dataset_directory / name for name in json.loads(settings_path.read_bytes())["files"])
        paths += list_directory(dataset_directory)
    other_paths = [path for path in paths if path not in expected_paths and path.name not in _GENERATED_FILE_NAMES]
    if other_paths:
        other_names = format_list(path.relative_to(directory) for path in other_paths)
        raise FileExistsError(
            f"{directory} holds an earlier bundle, but replacing it would also delete {other_names}. "
            "Move those, or choose another out=."
        )


def _check_slug(parameter: str, value: object) -> None:
    if not isinstance(value, str) or not _SLUG_PATTERN.fullmatch(value):
        raise ValueError(f"{parameter}={value!r} must be the name in its Kaggle URL: letters, digits, - and _.")


def _check_collection(parameter: str, value: object, description: str) -> None:
    """Raise TypeError unless `value` is iterable. A string is rejected, as it would be split into characters."""
    check_type(parameter, value, Iterable, description)
    if isinstance(value, str):
        raise TypeError(f"{parameter} must be {description}, not a single string. Pass {parameter}=[{value!r}].")


def _check_user_code(model: Ensemble, code_path: Path | None) -> None:
    """Raise ValueError unless the kernel can use `code_path`, and that file provides the model's custom networks."""
    required_networks = sorted({member.network for member in model.members if member.network})
    if code_path is None:
        bundled_code_path = model.path / CODE_FILE_NAME
        if bundled_code_path.is_file():
            raise ValueError(
                f"{model.path} is a bundle with code, which the new bundle would lack. "
                f"Pass code={str(bundled_code_path)!r}, and again the files= and packages= that it needs."
            )
        if required_networks:
            raise ValueError(
                f"This model needs the custom network {format_list(required_networks)}. "
                "Pass code=, a Python file that defines networks."
            )
        return

    argument = f"code={str(code_path)!r}"
    # The file is parsed, and executed only if necessary, because it may import packages that only the kernel has.
    try:
        symbol_table = symtable.symtable(code_path.read_text(encoding="utf-8-sig"), str(code_path), "exec")
    except (SyntaxError, UnicodeDecodeError) as error:
        raise ValueError(f"{argument} is not valid Python: {error}") from None
    if set(USER_CODE_NAMES).isdisjoint(symbol_table.get_identifiers()):
        raise ValueError(f"{argument} defines none of {', '.join(USER_CODE_NAMES)}, so the kernel would ignore it.")
    if not required_networks:
        return

    try:
        code_arguments = CodeExecution(code_path).get_result(Deadline.after(_CODE_TIMEOUT_SECONDS))
    except (ImportError, TimeoutError) as error:
        logger.warning(
            f"{argument} does not run here ({type(error).__name__}: {error}), so its networks are not checked. "
            f"If it fails in the kernel too, the members that need {format_list(required_networks)} are left out."
        )
        return
    provided_networks = open_model(model.path, code_arguments.get("networks")).networks
    missing_networks = [name for name in required_networks if name not in provided_networks]
    if missing_networks:
        raise ValueError(
            f"{argument} lacks {format_list(missing_networks)}. "
            f"Add: networks = {{{missing_networks[0]!r}: your_factory}}"
        )


def _resolve_gpu(gpu: bool | None, competition: str) -> bool:
    """Return whether the kernel requests a GPU. Warn if `gpu` conflicts with the competition's rules."""
    rules = find_competition_rules(competition)
    allows_gpu = not competition.startswith("birdclef")
    if rules is not None:
        allows_gpu = rules.gpu_limit is not None
    if gpu is None:
        return allows_gpu
    if gpu and not allows_gpu:
        logger.warning(f"{competition} allows no GPU: Kaggle will run this kernel, but reject it as a submission.")
    return bool(gpu)


def _add_required_wheels(model: Ensemble, code_path: Path | None, competition: str, dataset_directory: Path) -> None:
    """Add the packages that scoring needs and Kaggle's image may lack, unless the user has provided a version."""
    provided_packages = {path.name.partition("-")[0].lower() for path in dataset_directory.glob("*.whl")}
    if "timm" not in provided_packages and _needs_timm_copy(model, code_path):
        write_timm_wheel(dataset_directory)
    if "openvino" not in provided_packages and any(member.forms for member in model.members):
        download_wheels([_pin_installed_version("openvino")], dataset_directory)
    formats = {config.format for member in model.members for config in member.recipe.frozen_encoders}
    for package in sorted(name for file_format in formats for name in _RUNTIME_PACKAGES.get(file_format, ())):
        if package not in provided_packages:
            download_wheels([_pin_installed_version(package)], dataset_directory)
    # The known competitions have only wav and ogg files, which libsndfile decodes.
    if "av" not in provided_packages and find_competition_rules(competition) is None and find_spec("av"):
        try:
            download_wheels([_AV_REQUIREMENT], dataset_directory)
        except OSError as error:
            logger.warning(f"The bundle lacks PyAV, so test files that libsndfile cannot decode get priors. {error}")


def _pin_installed_version(package: str) -> str:
    try:
        return f"{package}=={metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return package


def _needs_timm_copy(model: Ensemble, code_path: Path | None) -> bool:
    """Return whether the kernel may build a network that Kaggle's older timm lacks."""
    if code_path is not None and re.search(rb"\btimm\b", code_path.read_bytes()):
        return True
    recipes = [member.recipe for member in model.members if member.network is None]
    return any(recipe.has_mel_features and recipe.backbone not in _KAGGLE_BACKBONES for recipe in recipes)


def _create_kernel_metadata(
    *, user: str, kernel_slug: str, dataset_slug: str, competition: str, enable_gpu: bool
) -> dict[str, object]:
    """Return the content of kernel-metadata.json."""
    kernel_metadata: dict[str, object] = {
        "id": f"{user}/{kernel_slug}",
        "title": kernel_slug,
        "code_file": NOTEBOOK_NAME,
        "language": "python",
        "kernel_type": "notebook",
        "is_private": True,
        "enable_gpu": enable_gpu,
        "enable_internet": False,  # The Kaggle client's default is True.
        "dataset_sources": [f"{user}/{dataset_slug}"],
        "competition_sources": [competition],
    }
    if enable_gpu:
        kernel_metadata["machine_shape"] = "NvidiaTeslaT4"
    return kernel_metadata


def _create_code_cell(source: str) -> dict[str, object]:
    return {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": [], "source": source}


def _write_json(path: Path, content: object) -> None:
    write_file(path, json.dumps(content, indent=1).encode())


def _serialize_layout(layout: SubmissionLayout) -> dict[str, object]:
    return {
        "kind": layout.kind,
        "top_k": None if layout.top_k is None else int(layout.top_k),
        "threshold": None if layout.threshold is None else float(layout.threshold),
        "none_label": layout.none_label,
        "separator": layout.separator,
    }


def _write_settings(settings: BundleSettings, dataset_directory: Path) -> None:
    """Write `settings`, and the names of the dataset's other files, by which `_check_is_bundle` detects additions."""
    values = {
        "competition": settings.competition,
        "time_limit": "inf" if settings.time_limit == math.inf else settings.time_limit,  # JSON has no infinity.
        "hidden_size": None if settings.hidden_size is None else int(settings.hidden_size),
        "layout": None if settings.layout is None else _serialize_layout(settings.layout),
        "out_of_fold_threshold": settings.out_of_fold_threshold,
        "event_thresholds": settings.event_thresholds,
        "files": [path.name for path in list_directory(dataset_directory)],
    }
    _write_json(dataset_directory / BUNDLE_SETTINGS_NAME, values)


def _copy_model(model: Ensemble, dataset_directory: Path) -> None:
    """Copy what scoring needs of `model`, in as many files as Kaggle's limit leaves for it."""
    other_file_count = len(list_directory(dataset_directory)) + 1  # The settings are written last.
    available_count = _MAX_DATASET_FILE_COUNT - other_file_count
    if available_count < _MIN_MODEL_FILE_COUNT:
        raise ValueError(
            f"With files= and packages=, the dataset has {other_file_count} files besides the model, and Kaggle allows "
            f"{_MAX_DATASET_FILE_COUNT} in total. Pass fewer, or upload them as a separate dataset."
        )
    copy_for_scoring(model, dataset_directory, available_count)


def _copy_attachment(path: Path, dataset_directory: Path, model: Ensemble) -> None:
    """Copy one of the user's `files`, unless it would not reach the kernel under the same name."""
    destination = dataset_directory / path.name
    reserved_names = {MANIFEST_NAME, BUNDLE_SETTINGS_NAME, CODE_FILE_NAME, *model.files}
    is_taken = destination.exists() or path.name in reserved_names or path.match("members-*.bin")
    if not _FILE_NAME_PATTERN.fullmatch(path.name) or path.suffix.lower() in _ARCHIVE_SUFFIXES or is_taken:
        raise ValueError(
            f"files= contains {path}, which an upload would rename, extract or overwrite. "
            "Use a unique name of letters, digits, '.', '-' and '_', without an archive extension."
        )
    copy_file(path, destination)
