"""A model's scores over time. Recordings go through the pipeline in chunks, so memory does not grow with them."""

import math
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import soundfile
import torch
from scipy.special import expit

from ._deadline import NO_DEADLINE, Deadline
from .aggregation import WeightedMean
from .audio_decoding import read_header, stream_file
from .audio_files import AudioError, AudioFile, Clip, format_file_errors
from .devices import CPU
from .ensemble import Ensemble
from .inference_autotune import Autotuner
from .inference_pipeline import InferencePipeline
from .inference_predictors import ExtraPredictor, FramePredictor
from .predictors import BatchResult, Extra, Predictor, WindowLogits
from .recipes import Recipe
from .windows import create_waveform_splitter

DEFAULT_EXTRA_WINDOW_SECONDS = 5.0

# Adjacent chunks share one window, so a chunk of this many windows adds 3% to the work.
_CHUNK_WINDOW_COUNT = 32
# A file with more chunks than these is decoded to a temporary file first. The pipeline keeps the features of a whole
# zip member in memory, and each seek in an mp3 scans it from the start, which takes quadratic time.
_MAX_ZIPPED_CHUNK_COUNT = 8
_MAX_MP3_CHUNK_COUNT = 32
# A frame may score somewhat higher than its window, which seldom holds an event as fully as a labelled clip does.
_MAX_FRAME_EXCESS_LOGIT = 1.0


@dataclass(frozen=True)
class ChunkScores:
    """The probabilities, (steps, classes), of a part of the recording at `recording_index`.

    Step `i` lasts from `edges[i]` to `edges[i + 1]` seconds, which is `step_seconds` for all but a recording's last.
    The `core` steps of all chunks cover a recording once. The others are context, which an adjacent chunk has too.
    """

    recording_index: int
    edges: np.ndarray
    scores: np.ndarray
    core: slice
    step_seconds: float


@dataclass(frozen=True)
class ChunkError:
    """A part of the recording at `recording_index` cannot be read."""

    recording_index: int
    error: AudioError


@dataclass(frozen=True)
class _Chunk:
    """The audio from `start` to `end` seconds of a recording, which is `clip` of its file."""

    recording_index: int
    clip: Clip
    start: float
    end: float
    is_last: bool


class FrameScorer:
    """Scores recordings in windows that overlap by half, and crossfades between the windows."""

    def __init__(
        self,
        model: Ensemble | Extra,
        *,
        devices: Sequence[torch.device] = (CPU,),
        autotuner: Autotuner | None = None,
        extra_window_seconds: float = DEFAULT_EXTRA_WINDOW_SECONDS,
    ) -> None:
        self._model = model
        self._devices = devices
        self._window_seconds: dict[Predictor, float] = {}
        if isinstance(model, Extra):
            splitter = create_waveform_splitter(extra_window_seconds, int(model.sample_rate))
            self._window_seconds[ExtraPredictor(model, 1, splitter)] = extra_window_seconds
        else:
            for member in model.members:
                predictor = FramePredictor(model, member, autotuner, overlap=True)
                self._window_seconds[predictor] = member.recipe.frames * member.recipe.frame_seconds
        self._predictors = list(self._window_seconds)
        self._is_loaded = False
        self.max_window_seconds = max(self._window_seconds.values())

    def iterate_scores(
        self, recordings: Sequence[Clip], durations: Sequence[float], deadline: Deadline = NO_DEADLINE
    ) -> Generator[ChunkScores | ChunkError]:
        """Yield every chunk of `recordings`, whose `durations` are in seconds, in the order of completion."""
        direct_chunks = []
        copied_chunks = []
        for index, (recording, duration) in enumerate(zip(recordings, durations, strict=True)):
            chunks = _split_into_chunks(index, recording, duration, self.max_window_seconds)
            if _needs_decoded_copy(recording.file, len(chunks)):
                copied_chunks += chunks
            else:
                direct_chunks += chunks
        if direct_chunks:
            yield from self._score_chunks(direct_chunks, sum(durations), deadline)
        for _, file_chunks in groupby(copied_chunks, key=lambda chunk: chunk.clip.file):
            yield from self._score_decoded_copy(list(file_chunks), sum(durations), deadline)

    def _score_decoded_copy(
        self, chunks: Sequence[_Chunk], workload_seconds: float, deadline: Deadline
    ) -> Iterator[ChunkScores | ChunkError]:
        with tempfile.TemporaryDirectory() as directory:
            file = AudioFile(directory, "decoded.w64")
            try:
                _write_decoded_copy(chunks[0].clip.file, file)
            except AudioError as error:
                yield from (ChunkError(chunk.recording_index, error) for chunk in chunks)
                return
            copied_chunks = [replace(chunk, clip=replace(chunk.clip, file=file)) for chunk in chunks]
            yield from self._score_chunks(copied_chunks, workload_seconds, deadline)

    def _score_chunks(
        self, chunks: Sequence[_Chunk], workload_seconds: float, deadline: Deadline
    ) -> Iterator[ChunkScores | ChunkError]:
        clips = [chunk.clip for chunk in chunks]
        durations = [chunk.end - chunk.start for chunk in chunks]
        # Widening a short segment would shift its times.
        with InferencePipeline(clips, durations, self._devices, widen_segments=False) as pipeline:
            if not self._is_loaded:
                pipeline.load(self._predictors, deadline, workload_scale=workload_seconds / sum(durations))
                self._is_loaded = True
            for batch in pipeline.run(self._predictors, deadline):
                for row in batch.rows:
                    error = batch.errors.get(clips[row].file)
                    if error is None:
                        yield self._join_chunk(chunks[row], batch, row)
                    else:
                        yield ChunkError(chunks[row].recording_index, error)

    def _join_chunk(self, chunk: _Chunk, batch: BatchResult, row: int) -> ChunkScores:
        """Resample every predictor's windows to the steps of the finest one, and average them."""
        window_scores = {
            predictor: _select_window_scores(batch.window_logits[predictor], row) for predictor in self._predictors
        }
        # Without frame outputs, the resolution is the hop between windows.
        step_seconds = min(
            self._window_seconds[predictor] / max(scores.shape[1], 2)
            for predictor, (scores, _) in window_scores.items()
        )
        edges, core = _compute_steps(chunk, step_seconds, margin_seconds=self.max_window_seconds / 2)
        times = (edges[:-1] + edges[1:]) / 2 - chunk.start

        def resample(predictor: Predictor) -> np.ndarray:
            scores, start_frames = window_scores[predictor]
            window_seconds = self._window_seconds[predictor]
            last_start = max(chunk.end - chunk.start - window_seconds, 0)
            starts = np.minimum(start_frames / predictor.extractor.frame_rate, last_start)
            return crossfade_windows(scores, starts, window_seconds, times)

        if isinstance(self._model, Extra):
            scores = resample(self._predictors[0])
        else:
            scores = _average_members(self._model, map(resample, self._predictors), len(times))
        return ChunkScores(chunk.recording_index, edges, scores, core, step_seconds)


def _needs_decoded_copy(file: AudioFile, chunk_count: int) -> bool:
    if file.is_zipped:
        return chunk_count > _MAX_ZIPPED_CHUNK_COUNT
    return file.array is None and file.name.lower().endswith(".mp3") and chunk_count > _MAX_MP3_CHUNK_COUNT


def _write_decoded_copy(source: AudioFile, destination: AudioFile) -> None:
    """Write the mono samples of `source` without loss. Unlike WAV, the W64 format can exceed 4 GiB."""
    sample_rate = read_header(source).sample_rate
    with soundfile.SoundFile(destination.path, "w", sample_rate, channels=1, subtype="FLOAT", format="W64") as file:
        for block in stream_file(source, sample_rate):
            file.write(block)


def _split_into_chunks(recording_index: int, recording: Clip, duration: float, window_seconds: float) -> list[_Chunk]:
    """Return chunks that overlap by one window. If there are several, each is longer than a window."""
    stride_seconds = (_CHUNK_WINDOW_COUNT - 1) * window_seconds
    chunk_count = math.ceil((duration - window_seconds) / stride_seconds)
    if chunk_count <= 1 and recording.end is None:
        return [_Chunk(recording_index, recording, 0.0, duration, is_last=True)]
    chunks = []
    for index in range(max(chunk_count, 1)):
        is_last = index >= chunk_count - 1
        start = index * stride_seconds
        end = duration if is_last else start + stride_seconds + window_seconds
        clip = Clip(recording.file, recording.start + start, recording.start + end)
        chunks.append(_Chunk(recording_index, clip, start, end, is_last))
    return chunks


def _compute_steps(chunk: _Chunk, step_seconds: float, margin_seconds: float) -> tuple[np.ndarray, slice]:
    """Return the edges of a chunk's steps, on a grid that starts with the recording, and the slice of its core."""

    def find_step(seconds: float) -> int:
        # A boundary in the middle of a step must round alike in both chunks, despite floating-point error.
        return math.floor(round(seconds / step_seconds, 3) + 0.5)

    first_step = find_step(chunk.start)
    end_step = max(find_step(chunk.end), 1)
    edges = np.arange(first_step, end_step + 1) * step_seconds
    core_start = find_step(chunk.start + margin_seconds) if chunk.start > 0 else 0
    core_end = end_step if chunk.is_last else find_step(chunk.end - margin_seconds)
    if chunk.is_last:
        edges[-1] = chunk.end
    return edges, slice(core_start - first_step, core_end - first_step)


def _select_window_scores(logits: WindowLogits, row: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities, (windows, steps, classes), and the first frames of the windows of one pipeline row."""
    is_selected = logits.clip_indices == logits.rows.index(row)
    step_logits = logits.clip_logits[is_selected, None]
    if logits.frame_logits is not None:
        # Tags calibrate only a window's score. It decides whether a class occurs, and the frames decide when.
        step_logits = np.minimum(step_logits + _MAX_FRAME_EXCESS_LOGIT, logits.frame_logits[is_selected])
    return expit(step_logits), logits.start_frames[is_selected]


def crossfade_windows(scores: np.ndarray, starts: np.ndarray, window_seconds: float, times: np.ndarray) -> np.ndarray:
    """Resample (windows, steps, classes) scores to `times`, fading from each window's centre to the next one's.

    A window scores worst near its edges, where it has least context. There its weight is close to 0.

    >>> scores = np.array([[[0.0], [1.0]], [[0.5], [0.5]]])
    >>> crossfade_windows(scores, np.array([0.0, 1.0]), 2.0, np.array([0.5, 1.5, 2.5])).ravel().tolist()
    [0.0, 0.75, 0.5]
    """
    window_count, step_count, _ = scores.shape
    result = np.zeros((len(times), scores.shape[2]))
    window_positions = np.interp(times, starts + window_seconds / 2, np.arange(window_count))
    for windows, window_weights in _list_neighbours(window_positions, window_count):
        step_positions = (times - starts[windows]) / window_seconds * step_count - 0.5
        for steps, step_weights in _list_neighbours(step_positions, step_count):
            result += scores[windows, steps] * (window_weights * step_weights)[:, None]
    return result


def _list_neighbours(positions: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices below and above fractional `positions`, each with its weights in a linear interpolation."""
    positions = positions.clip(0, count - 1)
    lower_indices = positions.astype(int)
    fractions = positions - lower_indices
    return [(lower_indices, 1 - fractions), (np.minimum(lower_indices + 1, count - 1), fractions)]


def _average_members(model: Ensemble, member_scores: Iterable[np.ndarray], step_count: int) -> np.ndarray:
    mean = WeightedMean(step_count, model.classes, model.method)
    for scores, member, class_weights in zip(member_scores, model.members, model.weights, strict=True):
        mean.add(scores, member.classes, class_weights)
    return mean.compute(model.priors)


def compute_frame_scores(
    model: Ensemble, file: AudioFile, duration: float, overlap: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the step centres of a whole file in seconds, and their probabilities, (steps, classes)."""
    if not overlap:
        return _score_tiled_windows(model, file, duration)
    times = []
    scores = []
    for chunk in FrameScorer(model).iterate_scores([Clip(file)], [duration]):
        if isinstance(chunk, ChunkError):
            raise ValueError(format_file_errors({file: chunk.error}, ""))
        times.append((chunk.edges[:-1] + chunk.edges[1:])[chunk.core] / 2)
        scores.append(chunk.scores[chunk.core])
    order = np.argsort(np.concatenate(times))
    return np.concatenate(times)[order], np.concatenate(scores)[order]


def _score_tiled_windows(model: Ensemble, file: AudioFile, duration: float) -> tuple[np.ndarray, np.ndarray]:
    """Implement `compute_frame_scores` with the networks' unmodified frame outputs, in the windows of `predict`."""
    predictors = [FramePredictor(model, member, overlap=False) for member in model.members]
    with InferencePipeline([Clip(file)], [duration]) as pipeline:
        pipeline.load(predictors)
        (batch,) = pipeline.run(predictors)
    if batch.errors:
        raise ValueError(format_file_errors(batch.errors, ""))
    curves = []
    for predictor, member in zip(predictors, model.members, strict=True):
        if batch.window_logits[predictor].frame_logits is None:
            raise ValueError(
                f"{predictor.name} scores only whole windows. Pass overlap=True for their scores over time, or train "
                "with head='attention' for frame scores."
            )
        curves.append(_concatenate_windows(batch.window_logits[predictor], member.recipe, duration))
    finest_times = max((times for times, _ in curves), key=len)
    resampled = (
        np.column_stack([np.interp(finest_times, times, column) for column in scores.T]) for times, scores in curves
    )
    return finest_times, _average_members(model, resampled, len(finest_times))


def _concatenate_windows(logits: WindowLogits, recipe: Recipe, duration: float) -> tuple[np.ndarray, np.ndarray]:
    """Join the frame logits of one clip's windows. Return the step centres in seconds, and their probabilities."""
    assert logits.frame_logits is not None
    frame_count = recipe.frames_in(duration)
    step_count = logits.frame_logits.shape[1]
    step_offsets = (np.arange(step_count) + 0.5) * recipe.frames / step_count
    centers: list[float] = []
    kept_logits = []
    for start_frame, window_logits in zip(logits.start_frames, logits.frame_logits, strict=True):
        step_centers = start_frame + step_offsets
        is_kept = step_centers < frame_count  # A short clip repeats within its window.
        is_kept[0] = True
        if centers:  # The last window overlaps the previous one.
            is_kept &= step_centers > centers[-1]
        centers += np.minimum(step_centers[is_kept], frame_count).tolist()
        kept_logits.append(window_logits[is_kept])
    probabilities = expit(np.concatenate(kept_logits))
    times = np.array(centers) * recipe.frame_seconds
    if recipe.encoder_mode == "probe":  # Its frames are whole windows, and the last one is aligned with the clip's end.
        times = np.minimum(times, max(duration - recipe.frame_seconds / 2, duration / 2))
    return times, probabilities
