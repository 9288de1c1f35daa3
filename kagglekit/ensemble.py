"""The Ensemble type, and reading and writing its model directory. docs/format.md describes the files."""

import html
import io
import json
import math
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import safetensors.numpy

from ._concurrency import map_in_threads
from ._messages import format_count, format_list, logger
from ._storage import UNFINISHED_PREFIX, PathLike, compute_crc32, write_atomically, write_file
from ._validation import check_choice, check_type, resolve_path
from .aggregation import MEAN_METHODS
from .metrics import MetricSource, get_metric_name, resolve_metric
from .recipes import Recipe, get_callable_name
from .serializers import NewerFormatError, deserialize_recipe, serialize_recipe
from .tables import format_csv

MANIFEST_NAME = "kagglekit-model.json"
LEADERBOARD_NAME = "leaderboard.csv"
# Format 2 adds `packs`, encoders and attachments for scoring. A model without them is written in format 1.
FORMAT_VERSION = 2
_UNPACKED_FORMAT_VERSION = 1

_FILE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_MEMBER_KEYS = frozenset({"file", "recipe", "classes", "run", "fold", "network", "layers", "forms"})
_SPLIT_COLUMNS = ["fold", "group"]  # these precede the class columns in the out-of-fold table
_FLOAT64_DIGITS = 17  # significant digits that identify a float64
_MIN_TOTAL_WEIGHT = 1e-30  # prevents division by zero
_READ_BLOCK_BYTES = 1 << 20
_SAFETENSORS_HEADER_SIZE = struct.Struct("<Q")
_HTML_MAX_CLASSES = 12
_HTML_MAX_MEMBERS = 30

type NetworkFactory = Callable[[int], Any]
type Networks = Mapping[str, NetworkFactory] | Sequence[NetworkFactory] | NetworkFactory | None


@dataclass(frozen=True)
class Member:
    """One trained network of an Ensemble.

    Attributes
    ----------
    file : str
        Name of the weights file in the model directory.
    recipe : Recipe
        The fitted recipe that the network was trained with.
    classes : list of str
        Class name of each network output.
    run : str
        Digest of the training run that produced the network.
    fold : int or None
        The fold that was held out during training.
    network : str or None
        Name of the factory that builds the network, if it is a custom one.
    layers : str or None
        Digest of a custom network's layers, which distinguishes networks whose factories have the same name.
    forms : dict of str to str
        File name of each ONNX export, by export type.
    """

    file: str
    recipe: Recipe
    classes: list[str]
    run: str
    fold: int | None = None
    network: str | None = None
    layers: str | None = None
    forms: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """A trained model: networks whose probabilities are averaged, stored in one directory.

    `train`, `blend`, `adopt` and `load` return an Ensemble. Do not construct one directly.

    Parameters
    ----------
    path : Path
        The model directory.
    classes : list of str
        Class names, in the column order of the predictions.
    members : list of Member
        The networks.
    weights : ndarray of shape (members, classes)
        Weight of each member in the mean of each class.
    priors : ndarray of shape (classes,)
        Score of each class when no member provides one.
    method : {"geometric", "logit", "arithmetic", "rank"}
        The mean that combines the members' probabilities.
    metric : str or callable
        The metric of `score`: a name in `kagglekit.metrics`, or your own function. Only a function's name is stored,
        so this is "custom:" and that name unless `load` is given the function.
    score : float or None
        The unbiased out-of-fold score, or None if there is no unbiased estimate.
    selected_score : float or None
        With `keep_best`, the optimistic score on the same clips that selected the epochs.
    valid_score : float or None
        The whole model's score on `valid=`, if it was passed beside `folds=`.
    source_scores : dict of str to float
        The out-of-fold score of each source table, if the training data has several.
    training_seconds : float or None
        The time that training took, or None if it is unknown.
    finished : bool
        False if training stopped before all requested folds were complete.
    identity : dict or None
        The serialized recipe and the input digests of the training run.
    tables : dict of str to str
        File name of each stored table: "oof", "truth" and "history".
    attachments : dict of str to str
        File name of each attachment: data about the whole model, such as its post-processing.
    files : dict of str to list of int
        Size in bytes and CRC-32 of each file.
    packs : dict of str to tuple of (str, int)
        For each file that `bundle` has concatenated with others: the name of that pack, and the offset in bytes.
    networks : mapping of str to callable
        Factories of custom networks, by name. They are not stored.

    Examples
    --------
    >>> model = kk.load("model")  # doctest: +SKIP
    >>> model.score, model.oof.shape  # doctest: +SKIP
    """

    path: Path
    classes: list[str]
    members: list[Member]
    weights: np.ndarray
    priors: np.ndarray
    method: str = "geometric"
    metric: MetricSource = "lwlrap"
    score: float | None = None
    selected_score: float | None = None
    valid_score: float | None = None
    source_scores: dict[str, float] = field(default_factory=dict)
    training_seconds: float | None = None
    finished: bool = True
    identity: dict[str, Any] | None = None
    tables: dict[str, str] = field(default_factory=dict)
    attachments: dict[str, str] = field(default_factory=dict)
    files: dict[str, list[int]] = field(default_factory=dict)
    packs: dict[str, tuple[str, int]] = field(default_factory=dict)
    networks: Mapping[str, NetworkFactory] = field(default_factory=dict)

    @cached_property
    def oof(self) -> pd.DataFrame | None:
        """Out-of-fold probabilities, ids x classes, or None if the model has no unbiased score."""
        if self._out_of_fold_table is None:
            return None
        scores = self._out_of_fold_table.iloc[:, len(_SPLIT_COLUMNS) :]
        return scores.set_axis(self.classes, axis=1).astype(float)

    @property
    def oof_folds(self) -> pd.DataFrame | None:
        """The `fold` index and the `group` index of each row of `oof`."""
        if self._out_of_fold_table is None:
            return None
        split = self._out_of_fold_table.iloc[:, : len(_SPLIT_COLUMNS)]
        return split.set_axis(_SPLIT_COLUMNS, axis=1)

    @cached_property
    def oof_truth(self) -> pd.DataFrame | None:
        """The targets that `oof` was scored against, ids x classes."""
        truth = self._read_id_table("truth")
        if truth is None:
            return None
        return truth.set_axis(self.classes, axis=1).astype(float)

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row per epoch: `fold`, `epoch`, `round`, `loss`, `lr`, `valid_loss` and `valid_score`."""
        if "history" not in self.tables:
            return pd.DataFrame(columns=["fold", "epoch", "loss"])
        return pd.read_csv(io.BytesIO(self.read_file(self.tables["history"])))

    @cached_property
    def leaderboard(self) -> pd.DataFrame | None:
        """One row per candidate that `search_ensemble` tried, or None for any other model."""
        content = self.read_attachment(LEADERBOARD_NAME)
        return None if content is None else pd.read_csv(io.BytesIO(content))

    def summary(self) -> pd.DataFrame:
        """Return a table that describes the members.

        Returns
        -------
        DataFrame
            One row per member: its `network`, `fold`, `input` size, fraction of the total `weight`, and the
            formats that it is stored in (`forms`).

        Examples
        --------
        >>> kk.load("model").summary()  # doctest: +SKIP
        """
        weight_fractions = self.weights.sum(axis=1) / max(self.weights.sum(), _MIN_TOTAL_WEIGHT)
        rows = []
        for member, weight_fraction in zip(self.members, weight_fractions, strict=True):
            recipe = member.recipe
            rows.append(
                {
                    "network": member.network or recipe.network_name,
                    "fold": member.fold,
                    "input": f"{recipe.input_shape[1]} x {recipe.input_shape[2]} at {recipe.sample_rate} Hz",
                    "weight": round(float(weight_fraction), 4),
                    "forms": " ".join(["torch", *member.forms]),
                }
            )
        return pd.DataFrame(rows)

    def verify(self) -> None:
        """Raise ValueError unless every file has its recorded size and CRC-32."""
        list(map_in_threads(self._verify_file, self.files))

    def read_file(self, name: str) -> bytes:
        """Return the content of the file `name`, or raise ValueError unless it has its recorded size and CRC-32."""
        with self._open_file(name) as file:
            content = file.read(self.files[name][0])
        self._check_crc32(name, zlib.crc32(content))
        return content

    def read_attachment(self, name: str) -> bytes | None:
        """Return the verified content of the attachment `name`, or None if the model has none of that name."""
        return self.read_file(self.attachments[name]) if name in self.attachments else None

    def read_array(self, name: str, array_name: str) -> np.ndarray | None:
        """Return one array of the safetensors file `name`, or None if it is absent, without reading the others."""
        try:
            with self._open_file(name) as file:
                return _read_safetensors_array(file, self.files[name][0], array_name)
        except (ValueError, KeyError, TypeError, struct.error, safetensors.SafetensorError):
            self._verify_file(name)  # Raises a more specific error if the file is missing or modified.
            raise

    def _verify_file(self, name: str) -> None:
        size = self.files[name][0]
        checksum = 0
        with self._open_file(name) as file:
            for offset in range(0, size, _READ_BLOCK_BYTES):
                checksum = zlib.crc32(file.read(min(_READ_BLOCK_BYTES, size - offset)), checksum)
        self._check_crc32(name, checksum)

    def _check_crc32(self, name: str, checksum: int) -> None:
        if checksum != self.files[name][1]:
            raise _create_damage_error(self.path, f"{name} has changed since it was written")

    @contextmanager
    def _open_file(self, name: str) -> Iterator[BinaryIO]:
        """Yield a stream at the first byte of the file `name`, after checking its size. In a pack, others follow."""
        stored_name, offset = self.packs.get(name, (name, 0))
        path = self.path / stored_name
        if not path.is_file():
            raise _create_damage_error(self.path, f"{stored_name} is missing")
        if path.resolve().parent != self.path.resolve():
            raise _create_damage_error(self.path, f"{stored_name} is a link to a file outside the directory")
        surplus_bytes = path.stat().st_size - offset - self.files[name][0]
        if surplus_bytes < 0 or (surplus_bytes > 0 and name not in self.packs):
            raise _create_damage_error(self.path, f"{stored_name} has changed since it was written")
        with path.open("rb") as file:
            file.seek(offset)
            yield file

    def get_factory(self, member: Member) -> NetworkFactory | None:
        """Return the factory of a member's custom network, or None if the recipe defines its network."""
        if member.network is None:
            return None
        if member.network not in self.networks:
            raise ValueError(
                f"{self.path} was trained with the custom network {member.network!r}, whose code is not saved. "
                f"Pass it again: networks={{{member.network!r}: factory}}."
            )
        return self.networks[member.network]

    def check_factories(self) -> None:
        """Raise ValueError if any member's factory is missing, so that a caller can fail before it starts work."""
        for member in self.members:
            self.get_factory(member)

    @cached_property
    def _out_of_fold_table(self) -> pd.DataFrame | None:
        return self._read_id_table("oof")

    def _read_id_table(self, table_name: str) -> pd.DataFrame | None:
        if table_name not in self.tables:
            return None
        content = io.BytesIO(self.read_file(self.tables[table_name]))
        # Only the numeric columns have missing values: an id such as "NA" must remain a string.
        numeric_columns = range(1, 1 + len(_SPLIT_COLUMNS) + len(self.classes))
        table = pd.read_csv(
            content,
            # Columns are read by position, because a class may be named "id", "fold" or "group".
            header=None,
            skiprows=1,
            converters={0: str},
            keep_default_na=False,
            na_values={column: ["", "nan"] for column in numeric_columns},
        )
        return table.set_index(0).rename_axis("id")

    def __repr__(self) -> str:
        parts = [format_count(len(self.members), "member"), f"{len(self.classes)} classes"]
        if self.score is None:
            parts.append("no score")
        else:
            parts.append(f"out-of-fold {get_metric_name(self.metric)} {self.score:.4f}")
        if self.valid_score is not None:
            parts.append(f"valid {get_metric_name(self.metric)} {self.valid_score:.4f}")
        if not self.finished:
            parts.append("unfinished")
        return f"Ensemble({', '.join(parts)})"

    def _repr_html_(self) -> str:
        title = html.escape(repr(self))
        class_names = html.escape(format_list(self.classes, _HTML_MAX_CLASSES))
        table = self.summary().to_html(max_rows=_HTML_MAX_MEMBERS)
        return f"<div><p><b>{title}</b><br>{self.method} mean; {class_names}</p>{table}</div>"


type ModelSource = Ensemble | PathLike


@dataclass(frozen=True)
class OutOfFold:
    """Out-of-fold scores and their truth, both ids x classes, with the fold and the group of each row."""

    scores: pd.DataFrame
    truth: pd.DataFrame
    folds: np.ndarray
    groups: np.ndarray

    def compute_score(self, metric: MetricSource, rows: np.ndarray | slice = slice(None)) -> float | None:
        """Return `metric` on the selected `rows`, or None if it is undefined for them."""
        value = resolve_metric(metric)(self.truth.to_numpy()[rows], self.scores.to_numpy()[rows])
        return None if math.isnan(value) else value


def log_encoders(model: Ensemble) -> None:
    """Name the pretrained encoders that the members run or have learned from, because some competitions ban them."""
    recipes = [member.recipe for member in model.members]
    names = {item.name for recipe in recipes for item in (*recipe.encoder_configs, *(recipe.embedding_teacher or ()))}
    if names:
        logger.info(f"This model builds on these pretrained encoders: {', '.join(sorted(names))}.")


def get_out_of_fold(model: Ensemble) -> OutOfFold | None:
    """Return the model's out-of-fold tables, or None if it has none."""
    if model.oof is None or model.oof_truth is None or model.oof_folds is None:
        return None
    return OutOfFold(
        scores=model.oof,
        truth=model.oof_truth,
        folds=model.oof_folds["fold"].to_numpy(),
        groups=model.oof_folds["group"].to_numpy(),
    )


def open_model(model: ModelSource, networks: Networks = None) -> Ensemble:
    """Return `model` as an Ensemble, with the factories in `networks` added.

    Only the manifest of a directory is read. Each other file is verified when it is used.
    """
    check_type("model", model, Ensemble | str | os.PathLike, "an Ensemble or the path of a model directory")
    if not isinstance(model, Ensemble):
        model = _read_manifest(resolve_path("model", model))
    if networks is None:
        return model
    return replace(model, networks={**model.networks, **_index_factories_by_name(networks, model.members)})


def open_trained_model(model: ModelSource, networks: Networks = None) -> Ensemble:
    """Like `open_model`, but raise ValueError if the run has not finished any fold."""
    model = open_model(model, networks)
    if not model.members:
        raise ValueError(f"{model.path} has no finished fold yet. Repeat the call to train to resume it.")
    return model


def _index_factories_by_name(networks: Networks, members: Sequence[Member]) -> Mapping[str, NetworkFactory]:
    if callable(networks):
        required_names = {member.network for member in members if member.network}
        # One factory for one custom network is unambiguous, so the names need not match.
        if len(required_names) == 1:
            return {required_names.pop(): networks}
        return {get_callable_name(networks): networks}
    if isinstance(networks, Mapping):
        factories = dict(networks)
    elif isinstance(networks, Iterable) and not isinstance(networks, str):
        factories = {get_callable_name(factory): factory for factory in networks}
    else:
        raise TypeError(f"networks must be a network factory, or a list or dict of factories, not {networks!r}.")
    for factory in factories.values():
        check_type("Each factory in networks", factory, Callable, "a callable that takes the number of classes")
    return factories


def _read_safetensors_array(file: BinaryIO, file_size: int, array_name: str) -> np.ndarray | None:
    """Read one array from the safetensors data at the stream's position. `safe_open` cannot start at an offset."""
    (header_size,) = _SAFETENSORS_HEADER_SIZE.unpack(file.read(_SAFETENSORS_HEADER_SIZE.size))
    entry = json.loads(file.read(min(header_size, file_size))).get(array_name)
    if entry is None:
        return None
    start, end = entry["data_offsets"]
    if not 0 <= start <= end <= file_size:
        raise ValueError(f"The array {array_name!r} lies outside its file.")
    file.seek(start, os.SEEK_CUR)
    header = json.dumps({array_name: entry | {"data_offsets": [0, end - start]}}).encode()
    content = _SAFETENSORS_HEADER_SIZE.pack(len(header)) + header + file.read(end - start)
    return safetensors.numpy.load(content)[array_name]


def _create_damage_error(directory: Path, reason: str) -> ValueError:
    return ValueError(f"The model directory {directory} is damaged: {reason}. Copy or upload it again.")


def _read_manifest(directory: Path) -> Ensemble:
    manifest_path = directory / MANIFEST_NAME
    if not manifest_path.is_file():
        if any(directory.glob(f"{UNFINISHED_PREFIX}*")):
            raise ValueError(f"{directory} contains an unfinished run. Repeat the call that started it to resume it.")
        raise FileNotFoundError(
            f"{directory} is not a model directory: it has no {MANIFEST_NAME}. Pass the out= directory of train."
        )
    try:
        model = _deserialize_manifest(directory, json.loads(manifest_path.read_bytes()))
        _check_manifest(model)
    except NewerFormatError as error:
        raise NewerFormatError(f"Cannot open {directory}. {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"{MANIFEST_NAME} is not valid ({type(error).__name__}: {error})"
        raise _create_damage_error(directory, reason) from None
    return model


def _deserialize_manifest(directory: Path, manifest: Mapping[str, Any]) -> Ensemble:
    if manifest["format"] > FORMAT_VERSION:
        raise NewerFormatError(
            f"It is in format {manifest['format']}, newer than the supported format {FORMAT_VERSION}. "
            "Upgrade kagglekit."
        )
    classes = list(manifest["classes"])
    members = [_deserialize_member(values) for values in manifest["members"]]
    return Ensemble(
        path=directory,
        classes=classes,
        members=members,
        weights=np.array(manifest["weights"], dtype=float).reshape(len(members), len(classes)),
        priors=np.array(manifest["priors"], dtype=float).reshape(len(classes)),
        method=manifest["method"],
        metric=manifest["metric"],
        score=manifest["score"],
        selected_score=manifest["selected_score"],
        valid_score=manifest.get("valid_score"),
        source_scores=dict(manifest.get("source_scores", {})),
        training_seconds=manifest.get("training_seconds"),
        finished=manifest["finished"],
        identity=manifest["identity"],
        tables=manifest["tables"],
        attachments=dict(manifest.get("attachments", {})),
        files={name: [int(size), int(crc32)] for name, (size, crc32) in manifest["files"].items()},
        packs={name: (pack_name, int(offset)) for name, (pack_name, offset) in manifest.get("packs", {}).items()},
    )


def _deserialize_member(values: Mapping[str, Any]) -> Member:
    unknown_keys = sorted(values.keys() - _MEMBER_KEYS)
    if unknown_keys:
        raise NewerFormatError(
            f"A member has keys that this version does not support: {format_list(unknown_keys)}. Upgrade kagglekit."
        )
    return Member(
        file=values["file"],
        recipe=deserialize_recipe(values["recipe"]),
        classes=values["classes"],
        run=values["run"],
        fold=values.get("fold"),
        network=values.get("network"),
        layers=values.get("layers"),
        forms=values.get("forms", {}),
    )


def _check_manifest(model: Ensemble) -> None:
    """Raise ValueError if the manifest is inconsistent, or refers to anything outside the model directory."""
    for name in [*_list_referenced_files(model), *model.files]:
        if not _FILE_NAME_PATTERN.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a file inside the directory")
        if name not in model.files:
            raise ValueError(f"{name!r} has no recorded size and CRC-32")
    for pack_name, offset in model.packs.values():
        if not _FILE_NAME_PATTERN.fullmatch(pack_name) or offset < 0:
            raise ValueError(f"offset {offset} of {pack_name!r} is not inside a file of the directory")
    for member in model.members:
        _check_member(member, model.classes)
    for name, values in {"weights": model.weights, "priors": model.priors}.items():
        if not np.isfinite(values).all() or (values < 0).any():
            raise ValueError(f"{name} has a negative or non-finite value")
    has_duplicates = len(set(model.classes)) < len(model.classes)
    if has_duplicates or not all(isinstance(name, str) for name in model.classes):
        raise ValueError("classes must be distinct strings")
    check_choice("method", model.method, MEAN_METHODS)


def _check_member(member: Member, model_classes: Sequence[str]) -> None:
    # A prefix such as "hf-hub:" would make timm read from the network or from another directory.
    if ":" in member.recipe.backbone_name:
        raise ValueError(f"{member.file} has the external backbone {member.recipe.backbone!r}")
    if not set(member.classes) <= set(model_classes):
        raise ValueError(f"{member.file} has classes that the model does not have")
    # Each property raises ValueError unless the recipe is fully fitted.
    _ = member.recipe.input_shape
    _ = member.recipe.window_config


def _list_referenced_files(model: Ensemble) -> list[str]:
    names = []
    for member in model.members:
        names.append(member.file)
        names.extend(member.forms.values())
        names.extend(config.file_name for config in member.recipe.frozen_encoders)
    names.extend(model.tables.values())
    names.extend(model.attachments.values())
    return list(dict.fromkeys(names))


def copy_member(model: Ensemble, member: Member, output_directory: Path, stem: str) -> Member:
    """Copy a member's files to `output_directory` under a new file name `stem`, and return the renamed member."""
    weights_name = f"{stem}.safetensors"
    write_file(output_directory / weights_name, model.read_file(member.file))
    for config in member.recipe.frozen_encoders:
        if not (output_directory / config.file_name).exists():  # Its name is a digest of its content.
            write_file(output_directory / config.file_name, model.read_file(config.file_name))
    export_names = {}
    for export_type, source_name in member.forms.items():
        export_names[export_type] = f"{stem}-{export_type}.onnx"
        write_file(output_directory / export_names[export_type], model.read_file(source_name))
    return replace(member, file=weights_name, forms=export_names)


def attach_file(model: Ensemble, name: str, content: bytes) -> Ensemble:
    """Add or replace the attachment `name` of a saved model, and reopen the model.

    A CSV attachment is a table, which a bundle omits. Any other is needed for scoring.
    """
    file_name = _write_named_by_content(model.path, name, content)
    files = {key: value for key, value in model.files.items() if key != model.attachments.get(name)}
    files[file_name] = [len(content), zlib.crc32(content)]
    return _replace_manifest(replace(model, attachments=model.attachments | {name: file_name}, files=files))


def _select_scoring_attachments(model: Ensemble) -> dict[str, str]:
    return {name: file_name for name, file_name in model.attachments.items() if not name.endswith(".csv")}


def copy_for_scoring(model: Ensemble, output_directory: Path, max_file_count: int) -> None:
    """Copy the members and the manifest, without the tables, as at most `max_file_count` files: two or more.

    If there are too many, the files are concatenated into packs. Each keeps its own checksum, so damage stays local.
    """
    model = replace(model, tables={}, attachments=_select_scoring_attachments(model), identity=None)
    names = _list_referenced_files(model)
    available_count = max_file_count - 1  # The manifest is a file too.
    packs = {}
    if len(names) <= available_count:
        for name in names:
            write_file(output_directory / name, model.read_file(name))
    else:
        pack_count = min(available_count, len(model.members))
        for pack_index in range(pack_count):
            pack_name = f"members-{pack_index}.bin"
            pack_model = replace(model, members=model.members[pack_index::pack_count])
            with write_atomically(output_directory / pack_name) as temporary_path, temporary_path.open("wb") as file:
                for name in _list_referenced_files(pack_model):
                    if name not in packs:  # Members share their encoders.
                        packs[name] = (pack_name, file.tell())
                        file.write(model.read_file(name))
    files = {name: model.files[name] for name in names}
    _write_manifest(replace(model, path=output_directory, files=files, packs=packs))


def save_ensemble(
    model: Ensemble,
    out_of_fold: OutOfFold | None = None,
    history: pd.DataFrame | None = None,
    *,
    keep_score: bool = False,
) -> Ensemble:
    """Write the tables and the manifest to `model.path`, which already holds the members' files, and reopen it.

    `keep_score` is for unchanged out-of-fold scores, whose metric may be a function that was not stored.
    """
    model = replace(model, tables=_write_tables(model.path, out_of_fold, history))
    if not keep_score:
        model = replace(model, score=None if out_of_fold is None else out_of_fold.compute_score(model.metric))
    files = {}
    for name in _list_referenced_files(model):
        path = model.path / name
        files[name] = [path.stat().st_size, compute_crc32(path)]
    return _replace_manifest(replace(model, files=files, packs={}))


def _replace_manifest(model: Ensemble) -> Ensemble:
    """Write the manifest, delete the tables and attachments that only the previous one lists, and reopen the model."""
    previous_names = []
    if (model.path / MANIFEST_NAME).exists():
        previous = open_model(model.path)
        previous_names = [*previous.tables.values(), *previous.attachments.values()]
    _write_manifest(model)
    for name in previous_names:
        if name not in model.files:
            (model.path / name).unlink(missing_ok=True)
    return replace(open_model(model.path, model.networks), metric=model.metric)


def _write_named_by_content(directory: Path, name: str, content: bytes) -> str:
    """Write `content` with its checksum added to `name`, so that no file of the previous manifest changes."""
    path = directory / name
    path = path.with_stem(f"{path.stem}-{zlib.crc32(content):08x}")
    write_file(path, content)
    return path.name


def _write_tables(directory: Path, out_of_fold: OutOfFold | None, history: pd.DataFrame | None) -> dict[str, str]:
    """Write the CSV tables, and return the file name of each."""
    contents = {}
    if out_of_fold is not None:
        split = pd.DataFrame({"fold": out_of_fold.folds, "group": out_of_fold.groups}, index=out_of_fold.scores.index)
        contents["oof"] = format_csv(pd.concat([split, out_of_fold.scores], axis=1), digits=_FLOAT64_DIGITS)
        contents["truth"] = format_csv(out_of_fold.truth)
    if history is not None and len(history) > 0:
        contents["history"] = history.to_csv(index=False).encode()
    return {name: _write_named_by_content(directory, f"{name}.csv", content) for name, content in contents.items()}


def _write_manifest(model: Ensemble) -> None:
    write_file(model.path / MANIFEST_NAME, json.dumps(_serialize_manifest(model), allow_nan=False).encode())


def _serialize_manifest(model: Ensemble) -> dict[str, Any]:
    has_encoders = any(member.recipe.encoder or member.recipe.embedding_teacher for member in model.members)
    needs_format_2 = model.packs or has_encoders or _select_scoring_attachments(model) or model.method == "logit"
    manifest = {
        "format": FORMAT_VERSION if needs_format_2 else _UNPACKED_FORMAT_VERSION,
        "classes": model.classes,
        "members": [_serialize_member(member) for member in model.members],
        "weights": model.weights.tolist(),
        "priors": model.priors.tolist(),
        "method": model.method,
        "metric": get_metric_name(model.metric),
        "score": model.score,
        "selected_score": model.selected_score,
        "finished": model.finished,
        "identity": model.identity,
        "tables": model.tables,
        "files": model.files,
    }
    optional_entries = {
        "valid_score": model.valid_score,
        "source_scores": model.source_scores,
        "training_seconds": model.training_seconds,
        "attachments": model.attachments,
        "packs": model.packs,
    }
    return manifest | {key: value for key, value in optional_entries.items() if value not in (None, {})}


def _serialize_member(member: Member) -> dict[str, Any]:
    return {
        "file": member.file,
        "recipe": serialize_recipe(member.recipe),
        "classes": member.classes,
        "run": member.run,
        "fold": member.fold,
        "network": member.network,
        "layers": member.layers,
        "forms": member.forms,
    }
