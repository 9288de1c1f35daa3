"""Locate the model, the competition and the user's code among a Kaggle notebook's inputs, without listing audio."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._deadline import Deadline
from ._messages import format_list, logger
from ._storage import PathLike
from ._validation import check_type, resolve_path
from .ensemble import MANIFEST_NAME
from .kaggle_code import USER_CODE_NAMES, CodeExecution, CodeValue, execute_code, mark_code_value
from .submission_layouts import SubmissionLayout

SAMPLE_SUBMISSION_NAME = "sample_submission.csv"
BUNDLE_SETTINGS_NAME = "kagglekit-bundle.json"

_DEFAULT_INPUT_DIRECTORY = "/kaggle/input"
# Where Kaggle mounts each type of input, relative to the input directory.
_MOUNT_PATTERNS = ("*", "competitions/*", "datasets/*/*", "notebooks/*/*", "models/*/*/*/*/*")
# Where a saved notebook output holds its model, relative to its mount point.
_NOTEBOOK_OUTPUT_PATTERNS = ("*", "runs/*")
_MAX_LISTED_DIRECTORIES = 20
# How long `user_code` waits. No submission file exists yet, so `submit` does the rest of the waiting.
_CODE_WAIT_SHARE = 0.1
_MAX_CODE_WAIT_SECONDS = 20.0


@dataclass(frozen=True)
class BundleSettings:
    """The arguments of `bundle` that `submit` applies. They are in the dataset, so that any kernel gets them.

    A bundle omits the model's out-of-fold tables, so it stores what is fitted to them: `out_of_fold_threshold` for
    `submit`, and one of `event_thresholds` per class for `detect_events`.
    """

    competition: str = ""
    time_limit: float | None = None
    hidden_size: int | None = None
    layout: SubmissionLayout | None = None
    out_of_fold_threshold: float | None = None
    event_thresholds: tuple[float, ...] | None = None


def read_bundle_settings(directory: Path) -> BundleSettings:
    """Return the settings of the bundle's dataset `directory`, or the defaults if it has none."""
    path = directory / BUNDLE_SETTINGS_NAME
    if not path.is_file():
        return BundleSettings()
    try:
        values = json.loads(path.read_bytes())
        layout_values = values.get("layout")
        threshold = values.get("out_of_fold_threshold")
        event_thresholds = values.get("event_thresholds")
        return BundleSettings(
            competition=str(values["competition"]),
            time_limit=None if values["time_limit"] is None else float(values["time_limit"]),
            hidden_size=None if values["hidden_size"] is None else int(values["hidden_size"]),
            layout=None if layout_values is None else SubmissionLayout(**layout_values),
            out_of_fold_threshold=None if threshold is None else float(threshold),
            event_thresholds=None if event_thresholds is None else tuple(map(float, event_thresholds)),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        logger.warning(
            f"{path} is damaged ({error}), so the time_limit, hidden_size and layout of bundle do not apply."
        )
        return BundleSettings()


def find_model() -> Path:
    """Return the only model directory under /kaggle/input, or under $KAGGLEKIT_INPUT."""
    return _find_unique_directory("model", MANIFEST_NAME)


def find_competition(prefer: str | None = None) -> Path:
    """Return the competition directory under /kaggle/input, or under $KAGGLEKIT_INPUT if that is set.

    Parameters
    ----------
    prefer : str, optional
        The name of the directory to select when several inputs contain a sample_submission.csv.

    Returns
    -------
    pathlib.Path
        The directory that contains sample_submission.csv.

    Raises
    ------
    FileNotFoundError
        If no input contains a sample submission.
    ValueError
        If several do, and `prefer` does not identify one of them.

    Examples
    --------
    >>> find_competition(prefer="birdclef-2026")  # doctest: +SKIP
    PosixPath('/kaggle/input/competitions/birdclef-2026')
    """
    check_type("prefer", prefer, str | None, "a directory name")
    return _find_unique_directory("competition", SAMPLE_SUBMISSION_NAME, preferred_name=prefer)


def user_code(path: PathLike, names: Sequence[str] = USER_CODE_NAMES) -> dict[str, Any]:
    """Execute a Python file, and return the keyword arguments for `submit` that it defines.

    If the file raises an error or is still running after 20 s, the result is instead a `code` argument. `submit` then
    writes priors, waits for a share of its time limit, and if necessary runs the members that need no code.

    Parameters
    ----------
    path : str or path-like
        The Python file. Its ``if __name__ == "__main__"`` block does not run.
    names : sequence of str, default ("networks", "extra", "postprocess")
        The global variables to return. Those that the file does not define are omitted. With other `names` than the
        default, the result is not for `submit`, so the call waits for the file and raises its errors.

    Returns
    -------
    dict
        The value of each defined variable, by name.

    Examples
    --------
    >>> import kagglekit as kk
    >>> kk.submit(**user_code("my_networks.py"))  # doctest: +SKIP
    """
    code_path = resolve_path("path", path)
    if set(names) != set(USER_CODE_NAMES):
        return execute_code(code_path, names)

    deadline = Deadline.after(_MAX_CODE_WAIT_SECONDS)
    time_limit = read_bundle_settings(code_path.parent).time_limit
    if time_limit is not None:
        deadline = deadline.with_timeout(_CODE_WAIT_SHARE * time_limit)
    execution = CodeExecution(code_path)
    if execution.wait_for_success(deadline):
        values = {name: mark_code_value(name, value) for name, value in execution.get_result(deadline).items()}
        # Without a `CodeValue`, `submit` could not tell that the bundle's code has run.
        if any(isinstance(value, CodeValue) for value in values.values()):
            return values
    return {"code": execution}


def _find_unique_directory(parameter: str, marker_name: str, preferred_name: str | None = None) -> Path:
    """Return the only input that contains the file `marker_name`. Errors suggest passing `parameter` instead."""
    input_directory = Path(os.environ.get("KAGGLEKIT_INPUT") or _DEFAULT_INPUT_DIRECTORY).expanduser().absolute()
    candidates = _find_directories_containing(input_directory, marker_name)
    preferred = [directory for directory in candidates if directory.name == preferred_name]
    if preferred:
        candidates = preferred
    if not candidates:
        raise FileNotFoundError(
            f"No {parameter} was found under {input_directory}: no input contains {marker_name}. "
            f"Attach one, pass {parameter}=, or set KAGGLEKIT_INPUT."
        )
    if len(candidates) > 1:
        raise ValueError(
            f"There are several {parameter}s under {input_directory}: "
            f"{format_list(candidates, _MAX_LISTED_DIRECTORIES)}. Select one with {parameter}=."
        )
    return candidates[0]


def _find_directories_containing(input_directory: Path, marker_name: str) -> list[Path]:
    """Return the mount points that contain the file `marker_name`, or else their subdirectories that do."""
    mount_points = _expand_patterns([input_directory], _MOUNT_PATTERNS)
    matches = [path for path in [input_directory, *mount_points] if (path / marker_name).is_file()]
    # If the input directory is itself a competition, a deeper search would list its audio files.
    if matches or (input_directory / SAMPLE_SUBMISSION_NAME).exists():
        return matches
    subdirectories = _expand_patterns(mount_points, _NOTEBOOK_OUTPUT_PATTERNS)
    return [path for path in subdirectories if (path / marker_name).is_file()]


def _expand_patterns(directories: Iterable[Path], patterns: Sequence[str]) -> list[Path]:
    """Return the distinct paths that match one of the glob `patterns` in one of `directories`."""
    paths: list[Path] = []
    for directory in directories:
        for pattern in patterns:
            paths += sorted(directory.glob(pattern))
    return list(dict.fromkeys(paths))
