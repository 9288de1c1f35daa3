"""`extract_embeddings`: one vector per file or segment, from an encoder or from a trained model."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ._messages import create_progress_bar, logger
from ._storage import PathLike
from ._validation import check_choice, check_seconds
from .audio_files import AudioError, AudioFile, AudioSource, Clip, format_file_errors, require_clips
from .audio_index import AudioIndex, index_audio_files
from .audio_segments import MIN_SEGMENT_SECONDS, select_readable_clips
from .devices import CPU, Devices, resolve_devices
from .encoder_features import EncoderExtractor
from .encoder_runtimes import DEFAULT_INPUT_SECONDS, resolve_encoder
from .encoders import Encoder, EncoderSource, parse_encoder
from .ensemble import MANIFEST_NAME, Ensemble, ModelSource, Networks, log_encoders, open_trained_model
from .feature_cache import FeatureCache
from .inference_pipeline import InferencePipeline
from .inference_predictors import create_embedding_predictors

# The embedding of each readable clip by row, and the errors of the other clips' files.
type _Embeddings = tuple[dict[int, np.ndarray], dict[AudioFile, AudioError]]


def extract_embeddings(
    audio: AudioSource,
    encoder: EncoderSource | ModelSource,
    *,
    segment_seconds: float | None = None,
    cache: PathLike | None = None,
    networks: Networks = None,
    skip_bad: bool = False,
    devices: Devices = None,
) -> pd.DataFrame:
    """Compute one embedding per file or segment, which is the mean over its windows.

    Parameters
    ----------
    audio : path, list of paths, tuple, dict or Dataset
        A directory, a zip, an audio file, a list of audio files, `(samples, sample_rate)`, a dict of such pairs by id,
        or the clips of a Dataset.
    encoder : Encoder, str, path or Ensemble
        A model pretrained on audio, or a trained model. The embeddings of a model's members are concatenated.
    segment_seconds : float, optional
        Embed each file in segments of this duration, with the row ids `<file stem>_<end second>`.
    cache : path, optional
        The feature cache's directory, as for `train`. It may be read-only. An encoder's output is kept there, so a
        repeated or interrupted call computes only what is missing.
    networks : dict, list or callable, optional
        The factories of a model's custom networks. The embedding of such a network is the result of its
        `compute_embeddings` method, or else the input of its last dense layer.
    skip_bad : bool, default False
        Leave out unreadable files with a warning, instead of raising an error that lists them.
    devices : int, str or list, optional
        The devices to use. An encoder runs on the first. By default every GPU, or else the CPU.

    Returns
    -------
    pandas.DataFrame
        float32 values, ids x dimensions.

    Examples
    --------
    >>> embeddings = kk.extract_embeddings("input/test", "openai/whisper-tiny")  # doctest: +SKIP
    >>> embeddings.shape  # doctest: +SKIP
    (1120, 384)
    """
    check_choice("skip_bad", skip_bad, (True, False))
    if segment_seconds is not None:
        check_seconds("segment_seconds", segment_seconds, MIN_SEGMENT_SECONDS)
    source = _open_source(encoder, networks)
    resolved_devices = resolve_devices(devices)
    clips_by_id, audio_index = _list_clips(audio, segment_seconds)
    if audio_index.errors and not (skip_bad and clips_by_id):
        raise ValueError(format_file_errors(audio_index.errors))
    clips = list(clips_by_id.values())
    if isinstance(source, Ensemble):
        embeddings, errors = _embed_with_model(source, clips, audio_index, resolved_devices)
    else:
        embeddings, errors = _embed_with_encoder(
            source, clips, audio_index, window_seconds=segment_seconds, cache=cache, device=resolved_devices[0]
        )
    errors |= audio_index.errors
    if errors and not (skip_bad and embeddings):
        raise ValueError(format_file_errors(errors))
    if errors:
        logger.warning("Skipped. " + format_file_errors(errors, ""))
    rows = sorted(embeddings)
    index = pd.Index(list(clips_by_id), name="id" if segment_seconds is None else "row_id")
    return pd.DataFrame(np.stack([embeddings[row] for row in rows]), index[rows], dtype="float32")


def _open_source(encoder: EncoderSource | ModelSource, networks: Networks) -> Encoder | Ensemble:
    if isinstance(encoder, Ensemble):
        return open_trained_model(encoder, networks)
    if isinstance(encoder, str | os.PathLike) and (Path(encoder).expanduser() / MANIFEST_NAME).is_file():
        return open_trained_model(encoder, networks)
    return parse_encoder("encoder", encoder)


def _list_clips(audio: AudioSource, segment_seconds: float | None) -> tuple[dict[str, Clip], AudioIndex]:
    """Return the clips of the files whose headers are readable, by id."""
    clips_by_id = require_clips(audio)
    audio_index = index_audio_files(clip.file for clip in clips_by_id.values())
    return select_readable_clips(clips_by_id, audio_index.headers, segment_seconds), audio_index


def _embed_with_encoder(
    encoder: Encoder,
    clips: Sequence[Clip],
    audio_index: AudioIndex,
    *,
    window_seconds: float | None,
    cache: PathLike | None,
    device: torch.device,
) -> _Embeddings:
    resolved = resolve_encoder(encoder)
    if window_seconds is None:
        window_seconds = max(DEFAULT_INPUT_SECONDS, resolved.config.input_seconds)
        if all(clip.end is not None for clip in clips):  # A segment would be widened to a longer window.
            window_seconds = min(window_seconds, max(map(audio_index.get_duration, clips)))
    extractor = EncoderExtractor(resolved, window_seconds).to(device)
    features, errors = FeatureCache(extractor, window_seconds, cache).load(clips, audio_index)
    embedding_size = resolved.config.block_sizes[0]
    embeddings = {
        row: features.read_clips([row], CPU)[0][0, :embedding_size].mean(dim=1).numpy()
        for row in range(len(clips))
        if row not in errors
    }
    return embeddings, {clips[row].file: error for row, error in errors.items()}


def _embed_with_model(
    model: Ensemble, clips: Sequence[Clip], audio_index: AudioIndex, devices: Sequence[torch.device]
) -> _Embeddings:
    model.check_factories()
    log_encoders(model)
    predictors = create_embedding_predictors(model)
    embeddings: dict[int, np.ndarray] = {}
    errors: dict[AudioFile, AudioError] = {}
    with (
        InferencePipeline(clips, [audio_index.get_duration(clip) for clip in clips], devices) as pipeline,
        create_progress_bar(len(clips), "Embedding", "row") as progress_bar,
    ):
        pipeline.load(predictors)
        for batch in pipeline.run(predictors):
            errors |= batch.errors
            parts: dict[int, list[np.ndarray]] = {row: [] for row in batch.rows}
            for output in batch.window_logits.values():
                assert output.embeddings is not None
                for clip_index, row in enumerate(output.rows):
                    parts[row].append(output.embeddings[output.clip_indices == clip_index].mean(axis=0))
            embeddings |= {row: np.concatenate(parts[row]) for row in parts if len(parts[row]) == len(predictors)}
            progress_bar.update(len(batch.rows))
    return embeddings, errors
