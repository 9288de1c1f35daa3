"""`evaluate_model`: a model's score on any labelled Dataset, and which of its clips the model was trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ._concurrency import map_in_threads
from ._messages import format_count, format_list, logger
from .audio_files import AudioFile, Clip
from .audio_fingerprints import compute_fingerprints, link_copies, stack_fingerprints
from .audio_index import (
    AudioIndex,
    append_fingerprints,
    get_default_cache_directory,
    index_audio_files,
    read_fingerprints,
)
from .dataset import Dataset, check_dataset
from .devices import Devices
from .ensemble import Ensemble, ModelSource, Networks, open_trained_model
from .inference import predict
from .metrics import MetricSource, resolve_metric
from .prediction_errors import compute_class_scores
from .train_provenance import (
    EMPTY_PROVENANCE,
    Provenance,
    compute_group_id_columns,
    read_provenance,
    unite_provenances,
)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of `evaluate_model`.

    Parameters
    ----------
    score : float or None
        The metric on all clips, or None if it is undefined for them.
    metric : str
        The name of the metric.
    per_class : Series
        The metric for each class, with NaN where it is undefined. For your own function, it is lwlrap.
    predictions, truth : DataFrame
        The probabilities and the targets, ids x the model's classes.
    is_seen : Series of bool
        For each id, whether the model was trained on its file, on a copy of it, or on its group.
    unseen_score : float or None
        The metric on the other clips, or None if there are none.

    Examples
    --------
    >>> result = kk.evaluate_model("runs/base", data)  # doctest: +SKIP
    >>> result.per_class.nsmallest(5)  # doctest: +SKIP
    """

    score: float | None
    metric: str
    per_class: pd.Series
    predictions: pd.DataFrame
    truth: pd.DataFrame
    is_seen: pd.Series
    unseen_score: float | None

    def __repr__(self) -> str:
        text = f"{self.metric} {_format_score(self.score)} on {format_count(len(self.truth), 'clip')}"
        if self.is_seen.any():
            text += f", {self.is_seen.sum():,} of them seen in training"
        return f"Evaluation({text})"


def evaluate_model(
    model: ModelSource,
    data: Dataset,
    *,
    metric: MetricSource | None = None,
    networks: Networks = None,
    skip_bad: bool = False,
    devices: Devices = None,
) -> Evaluation:
    """Score a model on labelled clips or segments, and warn if it was trained on any of them.

    Parameters
    ----------
    model : Ensemble or path
        A trained model or its directory.
    data : Dataset
        The clips and their labels. As for `valid=`, a class that only the model has is negative, and a class that
        only `data` has is ignored.
    metric : str or callable, optional
        A name in `kagglekit.metrics`, or a function of `(truth, scores)`. By default the model's metric.
    networks : dict, list or callable, optional
        The factories of your own networks, if the model was trained with any.
    skip_bad : bool, default False
        Leave out unreadable files with a warning, instead of raising an error that lists them.
    devices : int, str or list, optional
        The devices to use, such as `["cuda:0"]`. By default every GPU, or else the CPU.

    Returns
    -------
    Evaluation
        It has `.score`, `.per_class` and `.predictions`. `.is_seen` marks the clips whose file, a copy of it under
        any name or encoding, or whose group was trained on, and `.unseen_score` is the score without them.

    Examples
    --------
    >>> soundscapes = kk.read_dataset("input/train_soundscapes_labels.csv")  # doctest: +SKIP
    >>> kk.evaluate_model("runs/base", soundscapes, metric="macro_auc").score  # doctest: +SKIP
    """
    model = open_trained_model(model, networks)
    check_dataset("data", data)
    resolved_metric = resolve_metric(model.metric if metric is None else metric)
    _check_classes(model, data)

    predictions = predict(model, data, skip_bad=skip_bad, devices=devices)
    data = data[pd.Index(data.ids).isin(predictions.index)]
    ids = pd.Index(data.ids, name="id")
    predictions = predictions.reindex(ids)  # A Dataset may repeat a row.
    truth = pd.DataFrame(data.align_targets(model.classes), ids, model.classes, dtype=float)
    is_seen = _find_seen_clips(model, data)

    def compute_score(rows: np.ndarray) -> float | None:
        score = resolved_metric(truth[rows], predictions[rows]) if rows.any() else math.nan
        return None if math.isnan(score) else score

    score = compute_score(np.ones(len(ids), bool))
    result = Evaluation(
        score=score,
        metric=resolved_metric.name,
        per_class=compute_class_scores(truth, predictions, resolved_metric),
        predictions=predictions,
        truth=truth,
        is_seen=pd.Series(is_seen, ids, name="is_seen"),
        unseen_score=compute_score(~is_seen) if is_seen.any() else score,
    )
    _log_seen_clips(model, result)
    return result


def _format_score(score: float | None) -> str:
    return "undefined" if score is None else f"{score:.4f}"


def _check_classes(model: Ensemble, data: Dataset) -> None:
    model_classes = set(model.classes)
    unknown_classes = [name for name in data.classes if name not in model_classes]
    if len(unknown_classes) == len(data.classes):
        raise ValueError(
            f"data has no class in common with {model.path}. data has {format_list(data.classes)}, and the model has "
            f"{format_list(model.classes)}. Check label_column= of read_dataset."
        )
    if unknown_classes:
        logger.warning(f"data has classes that the model lacks. They are ignored: {format_list(unknown_classes)}.")


def _log_seen_clips(model: Ensemble, result: Evaluation) -> None:
    seen_ids = result.is_seen.index[result.is_seen]
    if len(seen_ids) == 0:
        return
    message = (
        f"{model.path.name} was trained on {len(seen_ids):,} of these {format_count(len(result.truth), 'clip')}, on "
        f"copies of them or on their groups ({format_list(seen_ids, 3)}), so the score is optimistic."
    )
    if result.unseen_score is not None:
        message += f" The other clips score {result.unseen_score:.4f}."
    elif model.score is not None:
        message += f" Its out-of-fold score is {model.score:.4f}."
    logger.warning(message)


def _find_seen_clips(model: Ensemble, data: Dataset) -> np.ndarray:
    """Return the mask of the clips whose file, copy or group any member is known to have been trained on."""
    provenances = [read_provenance(model, member) for member in model.members]
    known_provenances = [provenance for provenance in provenances if provenance is not None]
    if len(known_provenances) < len(provenances):
        logger.info(f"{model.path.name} has members with no record of their training clips. They are not checked.")
    provenance = unite_provenances([EMPTY_PROVENANCE, *known_provenances])
    assert provenance is not None
    group_ids = np.column_stack(compute_group_id_columns(data, ()))
    return find_seen_files(data.clips, provenance) | np.isin(group_ids, provenance.group_ids).any(axis=1)


def find_seen_files(clips: Sequence[Clip], provenance: Provenance) -> np.ndarray:
    """Return the mask of the readable `clips` whose file, or a copy of it, is in `provenance`."""
    audio_index = index_audio_files(clip.file for clip in clips)
    is_seen = np.isin(audio_index.compute_file_ids(clips), provenance.file_ids)
    other_files = list(dict.fromkeys(clips[row].file for row in np.flatnonzero(~is_seen).tolist()))
    if not other_files or len(provenance.fingerprints) == 0:
        return is_seen
    recordings = link_copies(np.concatenate([_load_fingerprints(other_files, audio_index), provenance.fingerprints]))
    is_copy = np.isin(recordings[: len(other_files)], recordings[len(other_files) :])
    copies = {other_files[index] for index in np.flatnonzero(is_copy)}
    return is_seen | [clip.file in copies for clip in clips]


def _load_fingerprints(files: Sequence[AudioFile], audio_index: AudioIndex) -> np.ndarray:
    """Return one row per file. Only files that the default cache directory does not remember are decoded."""
    cache_directory = get_default_cache_directory()
    fingerprints = read_fingerprints(cache_directory)
    missing_files = [file for file in files if audio_index.digests[file] not in fingerprints]
    new_fingerprints: dict[str, bytes] = {}
    for result in map_in_threads(lambda file: compute_fingerprints({file: ()}, audio_index), missing_files):
        new_fingerprints |= result
    append_fingerprints(cache_directory, new_fingerprints)
    fingerprints |= new_fingerprints
    return stack_fingerprints(fingerprints[audio_index.digests[file]] for file in files)
