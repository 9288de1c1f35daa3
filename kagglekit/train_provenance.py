"""What a network was trained on: the record that each member stores, and its comparison with another run's clips."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .audio_fingerprints import FINGERPRINT_BYTES
from .dataset import Dataset
from .ensemble import Ensemble, Member
from .tables import find_column, parse_text_column

NO_GROUP = 0
_FILES_ARRAY_NAME = "seen"
_AUDIO_ARRAY_NAME = "seen_audio"
_GROUPS_ARRAY_NAME = "seen_groups"
# Unrelated columns count from 0 or 1 alike, whereas a longer number is an id, such as Freesound's.
_SMALL_INTEGER_PATTERN = re.compile(r"-?\d{1,4}")
# pandas writes the integers of a column that has a blank cell as floats.
_FLOAT_INTEGER_PATTERN = re.compile(r"(-?\d+)\.0+")


@dataclass(frozen=True)
class Provenance:
    """The clips whose labels shaped a network, as sets of file ids, audio fingerprints and group ids."""

    file_ids: np.ndarray
    fingerprints: np.ndarray
    group_ids: np.ndarray

    def get_content_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a member stores beside `file_ids`, by name."""
        return {_AUDIO_ARRAY_NAME: self.fingerprints, _GROUPS_ARRAY_NAME: self.group_ids}


EMPTY_PROVENANCE = Provenance(np.zeros(0, "int64"), np.zeros((0, FINGERPRINT_BYTES), "uint8"), np.zeros(0, "int64"))


def compute_group_ids(groups: np.ndarray) -> np.ndarray:
    """Return an int64 for each group key, which is the same in every run, or NO_GROUP for an empty key."""
    indices, keys = pd.factorize(groups, use_na_sentinel=False)
    hashes = b"".join(hashlib.sha256(str(key).encode(errors="surrogatepass")).digest()[:8] for key in keys)
    return np.where(keys == "", NO_GROUP, np.frombuffer(hashes, "<i8"))[indices]


def compute_group_id_columns(data: Dataset, group_columns: Sequence[str]) -> list[np.ndarray]:
    """Return the group ids of the clips, once per key column. `group_columns` apply if `data.table` has them."""
    is_inferred = data.is_group_inferred & (data.inferred_groups.to_numpy() == data.groups[:, None]).any(axis=1)
    key_columns = [_normalize_group_keys(np.where(is_inferred, "", data.groups).tolist())]
    for name, keys in data.inferred_groups.items():
        key_columns.append(_normalize_group_keys(keys.tolist(), str(name)))
    for name in dict.fromkeys([*data.group_columns, *group_columns]):
        column = find_column(data.table, [name])
        if column and not data.ignores_groups:
            key_columns.append(_normalize_group_keys(parse_text_column(data.table[column]), name))
    return [compute_group_ids(keys) for keys in key_columns]


def _normalize_group_keys(keys: Sequence[object], column_name: str = "") -> np.ndarray:
    """Return `keys` as text, with "7.0" as "7". A small integer gets `column_name` as a prefix."""
    prefix = re.sub(r"[\W_]", "", column_name).casefold()
    normalized_keys = {}
    for key in set(keys):
        match = _FLOAT_INTEGER_PATTERN.fullmatch(str(key))
        text = match[1] if match else str(key)
        normalized_keys[key] = f"{prefix}={text}" if prefix and _SMALL_INTEGER_PATTERN.fullmatch(text) else text
    return np.array([normalized_keys[key] for key in keys], dtype=object)


def read_provenance(model: Ensemble, member: Member) -> Provenance | None:
    """Return a member's provenance, or None if it is unknown, as for an adopted one. Format 1 stores only file ids."""
    file_ids = model.read_array(member.file, _FILES_ARRAY_NAME)
    if file_ids is None:
        return None
    fingerprints = model.read_array(member.file, _AUDIO_ARRAY_NAME)
    group_ids = model.read_array(member.file, _GROUPS_ARRAY_NAME)
    return Provenance(
        file_ids,
        EMPTY_PROVENANCE.fingerprints if fingerprints is None else fingerprints,
        EMPTY_PROVENANCE.group_ids if group_ids is None else group_ids,
    )


def unite_provenances(provenances: Sequence[Provenance | None]) -> Provenance | None:
    """Return the union, or None if any of `provenances` is unknown."""
    known = [provenance for provenance in provenances if provenance is not None]
    if len(known) < len(provenances):
        return None
    fingerprints = np.concatenate([provenance.fingerprints for provenance in known])
    # Sorting each row as one opaque value is much faster than `np.unique(axis=0)`.
    distinct_fingerprints = np.unique(fingerprints.view(f"V{FINGERPRINT_BYTES}"))
    return Provenance(
        np.unique(np.concatenate([provenance.file_ids for provenance in known])),
        distinct_fingerprints.view("uint8").reshape(-1, FINGERPRINT_BYTES),
        np.setdiff1d(np.concatenate([provenance.group_ids for provenance in known]), [NO_GROUP]),
    )
