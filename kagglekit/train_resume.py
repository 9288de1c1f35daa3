"""A run's directory: acquire it for one identity, continue the run that it holds, and resume from a copy."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ._messages import format_list, logger
from ._storage import (
    UNFINISHED_PREFIX,
    PathLike,
    copy_file,
    create_directory_atomically,
    list_directory,
    lock_directory,
    write_file,
)
from ._validation import resolve_path
from .ensemble import MANIFEST_NAME, open_model
from .presets import get_recipe
from .recipes import ENCODER_KEYWORDS, KEYWORDS, Recipe
from .serializers import ADDED_RECIPE_KEYWORDS, FORMAT_1_RECIPE_KEYWORDS, find_identity_differences
from .train_callables import is_same_callable, is_signature
from .train_history import HISTORY_NAME, is_history_file

RUN_IDENTITY_NAME = f"{UNFINISHED_PREFIX}run.json"
_DIGEST_PATTERN = re.compile(r"[0-9a-f]{16}")
_NOT_RESTORABLE = object()
_PRESET_KEY = "preset"


def read_stored_identity(directory: Path, identity_name: str = RUN_IDENTITY_NAME) -> Mapping[str, Any] | None:
    """Return the identity of the run in `directory`, or None if it holds none. Any other content is refused."""
    names = {path.name for path in list_directory(directory)}
    if identity_name in names:  # Without it, a file named like the history is the user's.
        names = {name for name in names if not is_history_file(name)}
    if names <= {identity_name}:  # A run that ended before it saved any work has nothing to protect.
        return None
    if identity_name in names:
        identity_path = directory / identity_name
        try:
            return dict(json.loads(identity_path.read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(f"{identity_path} is damaged, so that run cannot resume. Choose another out=.") from None
    identity = open_model(directory).identity if MANIFEST_NAME in names else None
    if identity is None:
        raise FileExistsError(f"{directory} already holds other files, and is never overwritten. Choose another out=.")
    return identity


def inherit_stored_recipe(
    recipe: str | Recipe, overrides: Mapping[str, Any], stored_identity: Mapping[str, Any] | None
) -> Recipe:
    """Return the recipe of a call. What the call leaves open is taken from the run that it continues, if any.

    A run therefore resumes even if a default, or the way in which a value is fitted, has changed since it began.
    """
    requested = get_recipe(recipe, **overrides)
    if stored_identity is None:
        return requested
    default_recipe = Recipe()
    is_format_1_run = "split_version" not in stored_identity
    inherited = {}
    for keyword, original_default in {**FORMAT_1_RECIPE_KEYWORDS, **ADDED_RECIPE_KEYWORDS}.items():
        stored_value = stored_identity.get(keyword, original_default)
        if keyword == "pretrained":  # The identity holds its text, or the digest of the weights.
            stored_value = {"True": True, "False": False}.get(stored_value, _NOT_RESTORABLE)
        value = getattr(requested, keyword)
        is_left_to_fitting = value is None and bool(KEYWORDS[keyword].metadata["fitting"])
        if keyword in overrides:
            is_open = is_left_to_fitting
        elif recipe in ("default", stored_identity.get(_PRESET_KEY)):
            is_open = True
        else:  # A Recipe does not record which keywords were omitted, but a changed default is recognisable.
            has_changed_default = value == getattr(default_recipe, keyword) and stored_value == original_default
            is_open = is_left_to_fitting or (has_changed_default and is_format_1_run and keyword != "pretrained")
        if is_open and _is_restorable(keyword, stored_value, stored_identity):
            inherited[keyword] = stored_value
    if requested.head == "linear" and "head" not in inherited:
        inherited.pop("drop_stages", None)  # That head allows none, whatever head the stored run has.
    try:
        return requested.replace(**inherited)
    except ValueError:  # The call's own keywords contradict the stored ones, so the identity check will refuse it.
        return requested


def _is_restorable(keyword: str, stored_value: object, stored_identity: Mapping[str, Any]) -> bool:
    """Return whether a value of the identity can stand in for the keyword. Code and weights are not stored."""
    if keyword in ENCODER_KEYWORDS:
        return False
    if keyword == "backbone":
        # A name without a tag may have come from `hf-hub:` or `local-dir:`, and would load other weights.
        is_ambiguous = stored_identity.get("pretrained") == "True" and "." not in str(stored_value)
        return "network" not in stored_identity and not is_ambiguous
    return stored_value is not _NOT_RESTORABLE and not is_signature(stored_value) and not _is_digest(stored_value)


def _is_digest(value: object) -> bool:
    return isinstance(value, str) and _DIGEST_PATTERN.fullmatch(value) is not None


def find_stored_identity(
    directory: Path, resume_from: PathLike | None, identity_name: str = RUN_IDENTITY_NAME
) -> Mapping[str, Any] | None:
    """Return the identity of the run that a call continues: the one in `directory`, or else in `resume_from`."""
    if resume_from is not None and not resolve_path("resume_from", resume_from).is_dir():
        raise FileNotFoundError(f"resume_from={str(resume_from)!r} is not a directory. Pass the earlier run's out=.")
    identity = read_stored_identity(directory, identity_name)
    if identity is None and resume_from is not None:
        return read_stored_identity(resolve_path("resume_from", resume_from), identity_name)
    return identity


def get_preset_entry(recipe: str | Recipe, stored_identity: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the identity's entry for the named recipe that began the run. It only decides what is inherited."""
    preset = recipe if stored_identity is None else stored_identity.get(_PRESET_KEY)
    return {_PRESET_KEY: preset} if isinstance(preset, str) and preset != "default" else {}


def reconcile_signatures(identity: Mapping[str, Any], stored_identity: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `identity` with the stored entry of each callable that is the same, so that the two compare exactly."""
    reconciled = dict(identity)
    for keyword, stored_value in (stored_identity or {}).items():
        signature = identity.get(keyword)
        if signature is None or not is_signature(signature):
            continue
        if _is_digest(stored_value):
            logger.warning(
                f"The run identifies {keyword}= by a format 1 hash, which cannot be checked. It is accepted."
            )
            reconciled[keyword] = stored_value
        elif is_signature(stored_value) and is_same_callable(stored_value, signature):
            if not signature["repeatable"]:
                logger.info(f"{keyword}= has state of its own, so only its source and settings could be compared.")
            reconciled[keyword] = stored_value
    return reconciled


def _check_identity(directory: Path, identity_name: str, expected: Mapping[str, Any], hint: str) -> None:
    stored = read_stored_identity(directory, identity_name)
    if stored is None:
        return
    descriptions = []
    for key in find_identity_differences(stored, expected):
        stored_value = stored.get(key)
        is_opaque = stored_value is None or is_signature(stored_value) or _is_digest(stored_value)
        is_opaque = is_opaque or key in (*ENCODER_KEYWORDS, "class_map")
        descriptions.append(key if is_opaque else f"{key} ({stored_value} there)")
    if descriptions:
        raise FileExistsError(
            f"{directory} holds a different run, which differs in {format_list(descriptions)}. {hint}"
        )


@contextmanager
def acquire_run_directory(
    directory: Path, identity: Mapping[str, Any], resume_from: PathLike | None, identity_name: str = RUN_IDENTITY_NAME
) -> Iterator[None]:
    """Lock `directory` for the run with this identity, and copy into it the work that `resume_from` holds."""
    identity = json.loads(json.dumps(identity))  # Compare it as it will be stored: tuples become lists.
    source_directory = None if resume_from is None else resolve_path("resume_from", resume_from)
    if source_directory:
        _check_identity(source_directory, identity_name, identity, "Repeat its call exactly, or omit resume_from=.")
    with lock_directory(directory):
        _check_identity(directory, identity_name, identity, "It is never overwritten: choose another out=.")
        content = json.dumps(identity).encode()
        _delete_other_history(directory, identity_name, content)
        write_file(directory / identity_name, content)
        if source_directory and read_stored_identity(source_directory, identity_name) is not None:
            _copy_missing_work(source_directory, directory)
        try:
            yield
        finally:
            with suppress(OSError):
                _remove_unneeded_identity(directory, identity_name)


def _delete_other_history(directory: Path, identity_name: str, identity_content: bytes) -> None:
    """Delete the history of a different run that ended before it saved any work."""
    identity_path = directory / identity_name
    if not identity_path.exists() or identity_path.read_bytes() == identity_content:
        return
    if read_stored_identity(directory, identity_name) is None:
        for path in list_directory(directory):
            if is_history_file(path.name):
                path.unlink()


def _remove_unneeded_identity(directory: Path, identity_name: str) -> None:
    """Delete the identity file if nothing was saved, or if the manifest covers everything that was."""
    other_names = [path.name for path in list_directory(directory) if path.name != identity_name]
    has_unfinished_files = any(name.startswith(UNFINISHED_PREFIX) for name in other_names)
    if not other_names or (MANIFEST_NAME in other_names and not has_unfinished_files):
        (directory / identity_name).unlink()


def _copy_missing_work(source_directory: Path, directory: Path) -> None:
    if (source_directory / MANIFEST_NAME).exists():
        open_model(source_directory).verify()
    # A fold's result file marks its members as complete, so it is copied last.
    for source in sorted(list_directory(source_directory), key=lambda path: path.name.startswith("fold-")):
        target = directory / source.name
        is_work = source.suffix == ".safetensors" or source.name.startswith("trial-") or source.name == HISTORY_NAME
        if target.exists() or not is_work:
            continue
        if source.is_dir():
            with create_directory_atomically(target) as staging_directory:
                for path in list_directory(source):
                    copy_file(path, staging_directory / path.name)
        else:
            copy_file(source, target)
