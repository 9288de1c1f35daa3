"""Feature extractors: from waveforms to float32 feature tensors of shape (channels, bins, frames), on any device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Unpack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._concurrency import map_in_threads
from ._validation import check_type
from .audio_arrays import INT16_SCALE, concatenate_samples, convert_to_float32
from .audio_decoding import BLOCK_VALUES, read_clips, read_headers
from .audio_files import AudioError, AudioFile, AudioSource, Clip, format_file_errors, require_clips
from .configs import FeatureConfig
from .presets import fit_audio_settings, get_recipe
from .recipes import Recipe, RecipeKeywords
from .serializers import format_feature_cache_key
from .transfers import create_upload_buffer, move_to_device, move_to_host

type Blocks = Iterable[np.ndarray]
# Told of the file before each blocking read, and of None after it.
type ReadObserver = Callable[[AudioFile | None], None]

_MIN_POWER = 1e-10
_BANDS_PER_BLOCK = 16
_CHUNK_SAMPLES = 1 << 19
_GPU_BATCH_SAMPLES = 1 << 22
_GPU_FRAME_MULTIPLE = 1024  # Each new frame count costs cuFFT a new plan.
_DELTA_RADIUS = 4


@dataclass(frozen=True)
class FeatureStorage:
    """How features are kept on disk: multiplied by `scale`, as `dtype`, in the shape (frames, channels, bins)."""

    dtype: torch.dtype
    scale: float

    @property
    def numpy_dtype(self) -> np.dtype:
        return torch.empty(0, dtype=self.dtype).numpy().dtype

    def quantize(self, features: Tensor) -> Tensor:
        """Round `features` in place to the stored precision, so that a score is the same with and without a cache."""
        if self.dtype.is_floating_point:
            return features.copy_(features.to(self.dtype))
        return features.mul_(self.scale).round_().div_(self.scale)

    def encode_clips(self, clips: Sequence[Tensor]) -> list[np.ndarray]:
        """Return each clip's stored array, with one copy to the host."""
        if not clips:
            return []
        values = torch.cat(list(clips), dim=-1).mul_(self.scale)
        if not self.dtype.is_floating_point:
            values = values.round_()
        stored = values.permute(2, 0, 1).to(self.dtype, memory_format=torch.contiguous_format).contiguous()
        return [part.numpy() for part in move_to_host(stored).split([clip.shape[-1] for clip in clips])]

    def decode(self, stored: Tensor) -> Tensor:
        """Convert `stored` (..., frames, channels, bins), possibly in place, to (..., channels, bins, frames)."""
        return stored.movedim(-3, -1).contiguous().float().div_(self.scale)

    def decode_clips(self, stored_clips: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
        """Return each clip's features, with one upload."""
        if not stored_clips:
            return []
        frame_counts = [len(clip) for clip in stored_clips]
        buffer = create_upload_buffer((sum(frame_counts), *stored_clips[0].shape[1:]), self.dtype, device)
        np.concatenate(stored_clips, out=buffer.numpy())
        return list(self.decode(buffer.to(device, non_blocking=True)).split(frame_counts, dim=-1))


DECIBEL_STORAGE = FeatureStorage(torch.int16, scale=100)


class FeatureExtractor(nn.Module, ABC):
    """Computes the features of mono waveforms at `sample_rate`, on the device that the module is on.

    `frame_rate` is in frames per second, and `frame_shape` is (channels, bins). Extractors with equal `cache_key`
    compute equal features. `is_expensive` says that they cost far more than decoding does, as a frozen encoder's do.
    `accepts_int16` says that blocks of samples may be int16 as well as float32.
    """

    sample_rate: int
    frame_rate: float
    frame_shape: tuple[int, int]
    cache_key: str
    storage: FeatureStorage
    is_expensive = False
    accepts_int16 = False

    @property
    def parts(self) -> Sequence["FeatureExtractor"]:
        """The extractors whose features `join_features` combines into this one's. Each is cached and shared alone."""
        return [self]

    @abstractmethod
    def extract_stream(self, blocks: Blocks) -> Tensor:
        """Return one clip's features, (channels, bins, frames), from its consecutive blocks of samples."""

    def extract_clips(
        self, clips: Sequence[Clip], min_segment_seconds: float, observer: ReadObserver | None = None
    ) -> list[Tensor | AudioError]:
        """Decode `clips`, and return each one's features at the stored precision, or its error.

        A segment shorter than `min_segment_seconds` is widened around its centre.
        """

        def extract_clip(blocks: Blocks) -> Tensor:
            return self.storage.quantize(self.extract_stream(blocks))

        return self._read_clips(clips, min_segment_seconds, extract_clip, observer)

    def _read_clips[Result](
        self,
        clips: Sequence[Clip],
        min_segment_seconds: float,
        consume: Callable[[Blocks], Result],
        observer: ReadObserver | None,
    ) -> list[Result | AudioError]:
        if observer is None:
            return read_clips(clips, self.sample_rate, min_segment_seconds, consume, self.accepts_int16)
        results: list[Result | AudioError] = []
        for file, group in groupby(clips, key=lambda clip: clip.file):
            file_clips = list(group)
            read = _ObservedRead(file, observer)
            read.set_reading(True)
            transform = partial(read.pipe, consume)
            try:
                results += read_clips(file_clips, self.sample_rate, min_segment_seconds, transform, self.accepts_int16)
            except Exception as error:  # File systems and decoders raise many types, which concern only this file.
                if not read.is_reading:
                    raise
                results += [AudioError(f"reading it raised {type(error).__name__}: {error}")] * len(file_clips)
        observer(None)
        return results


@dataclass
class _ObservedRead:
    """Tells `observer` whether this thread is reading `file` or computing its features. The two alternate."""

    file: AudioFile
    observer: ReadObserver
    is_reading: bool = False

    def set_reading(self, is_reading: bool) -> None:
        self.is_reading = is_reading
        self.observer(self.file if is_reading else None)

    def pipe[Result](self, consume: Callable[[Blocks], Result], blocks: Blocks) -> Result:
        """Return `consume(blocks)`. Only the time spent waiting for a block counts as reading."""
        result = consume(self._iterate_blocks(blocks))
        self.set_reading(True)
        return result

    def _iterate_blocks(self, blocks: Blocks) -> Iterator[np.ndarray]:
        for block in blocks:
            self.set_reading(False)
            yield block
            self.set_reading(True)
        self.set_reading(False)


class WaveformExtractor(FeatureExtractor):
    """The samples themselves, as (1, 1, samples) on the CPU, for a predictor that has its own front end."""

    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.frame_rate = sample_rate
        self.frame_shape = (1, 1)
        self.cache_key = f"waveform-{sample_rate}"
        self.storage = FeatureStorage(torch.float32, scale=1)

    def extract_stream(self, blocks: Blocks) -> Tensor:
        return torch.from_numpy(np.concatenate(list(blocks)))[None, None]

    def extract_clips(
        self, clips: Sequence[Clip], min_segment_seconds: float, observer: ReadObserver | None = None
    ) -> list[Tensor | AudioError]:
        """Return each clip's samples. A segment that extends past the end of its file is padded with silence."""
        results = super().extract_clips(clips, min_segment_seconds, observer)
        for index, (clip, samples) in enumerate(zip(clips, results, strict=True)):
            if clip.end is not None and isinstance(samples, Tensor):
                sample_count = round((clip.end - clip.start) * self.sample_rate)
                results[index] = F.pad(samples, (0, sample_count - samples.shape[-1]))
        return results


class DeviceWaveformExtractor(FeatureExtractor):
    """The samples, as (1, 1, samples) on the module's device, for a network whose first layer is its front end."""

    _device_marker: Tensor

    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.frame_rate = sample_rate
        self.frame_shape = (1, 1)
        self.cache_key = f"samples-{sample_rate}"
        self.storage = FeatureStorage(torch.float16, scale=1)
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)

    def extract_stream(self, blocks: Blocks) -> Tensor:
        return move_to_device(np.concatenate(list(blocks)), self._device_marker.device)[None, None]


class JoinedExtractor(FeatureExtractor):
    """The bins of several extractors that have one frame rate. Each decodes the audio at its own sample rate."""

    def __init__(self, parts: Sequence[FeatureExtractor]) -> None:
        super().__init__()
        self._parts = list(parts)
        self.sample_rate = parts[0].sample_rate
        self.frame_rate = parts[0].frame_rate
        self.frame_shape = (parts[0].frame_shape[0], sum(part.frame_shape[1] for part in parts))
        self.cache_key = "+".join(part.cache_key for part in parts)
        self.storage = FeatureStorage(torch.float32, scale=1)

    @property
    def parts(self) -> Sequence[FeatureExtractor]:
        return self._parts

    def extract_stream(self, blocks: Blocks) -> Tensor:
        raise TypeError("The parts of a JoinedExtractor have their own sample rates. Run each, then join_features.")


def join_features(parts: Sequence[Tensor | AudioError]) -> Tensor | AudioError:
    """Concatenate the bins of one clip's features. Rounding at another sample rate may add a frame, which is cut."""
    tensors = []
    for part in parts:
        if isinstance(part, AudioError) or len(parts) == 1:
            return part
        tensors.append(part)
    frame_count = min(tensor.shape[-1] for tensor in tensors)
    return torch.cat([tensor[..., :frame_count] for tensor in tensors], dim=1)


def compute_mel_bank(recipe: Recipe) -> np.ndarray:
    """Return librosa's mel filter bank for `recipe`, of shape (mels, FFT bins)."""
    from librosa import filters  # Slow to import. A stored member carries its own bank, so inference never gets here.

    config = recipe.feature_config
    return filters.mel(
        sr=config.sample_rate,
        n_fft=config.n_fft,
        n_mels=config.n_mels,
        fmin=config.fmin,
        fmax=config.fmax,
        htk=config.mel_scale == "htk",
    )


def limit_dynamic_range(db: Tensor, top_db: float) -> Tensor:
    """Raise every value to at least `top_db` under the maximum over the last two dimensions."""
    return torch.maximum(db, db.amax(dim=(-2, -1), keepdim=True) - top_db)


def compute_delta(db: Tensor) -> Tensor:
    """Return the slope of a line fitted to nine frames along the last dimension, as `librosa.feature.delta` does."""
    frame_count = db.shape[-1]
    width = 2 * _DELTA_RADIUS + 1
    if frame_count < width:
        db = torch.cat([db, db[..., -1:].expand(*db.shape[:-1], width - frame_count)], dim=-1)
    inner_count = db.shape[-1] - width + 1
    offsets = range(1, _DELTA_RADIUS + 1)
    denominator = 2 * sum(offset**2 for offset in offsets)
    slope = db.new_zeros(*db.shape[:-1], inner_count)
    for offset in offsets:
        later = db.narrow(-1, _DELTA_RADIUS + offset, inner_count)
        earlier = db.narrow(-1, _DELTA_RADIUS - offset, inner_count)
        slope = slope + offset / denominator * (later - earlier)
    # The frames near either end take the slope of the nearest complete neighbourhood.
    nearest_indices = (torch.arange(frame_count, device=db.device) - _DELTA_RADIUS).clamp(0, inner_count - 1)
    return slope[..., nearest_indices]


class _MelSpectrogram(nn.Module):
    """The short-time Fourier transform and the mel projection that the log-mel and the HPSS extractors share.

    The filter bank is applied in blocks of adjacent bands, each over only the FFT bins that it covers. That is about
    an eighth of the work of a dense matrix product.
    """

    window: Tensor

    def __init__(self, config: FeatureConfig, mel_bank: np.ndarray) -> None:
        super().__init__()
        self.n_fft = config.n_fft
        self.hop_length = config.hop_length
        self.padding = (config.n_fft // 2, config.n_fft - config.n_fft // 2)
        win_length = config.win_length or config.n_fft
        left_margin = (config.n_fft - win_length) // 2
        window = torch.hann_window(win_length, dtype=torch.float64).float()
        window = F.pad(window, (left_margin, config.n_fft - win_length - left_margin))
        self.register_buffer("window", window, persistent=False)
        self._block_bins: list[slice] = []
        for index, first_band in enumerate(range(0, len(mel_bank), _BANDS_PER_BLOCK)):
            bands = mel_bank[first_band : first_band + _BANDS_PER_BLOCK]
            first_bin, last_bin = np.flatnonzero(bands.any(axis=0))[[0, -1]]
            # Each weight is repeated for a bin's squared real and imaginary parts, so that the product sums them too.
            weights = torch.tensor(bands[:, first_bin : last_bin + 1].repeat(2, axis=1))
            self.register_buffer(f"block{index}", weights, persistent=False)
            self._block_bins.append(slice(2 * first_bin, 2 * last_bin + 2))

    def count_frames(self, padded_sample_count: int) -> int:
        """Return the number of complete frames in a padded waveform."""
        return max(0, (padded_sample_count - self.n_fft) // self.hop_length + 1)

    def compute_stft(self, padded: Tensor) -> Tensor:
        """Convert padded waveforms (..., samples), float32 or int16, to a complex spectrum (..., frames, bins)."""
        window = self.window
        if padded.dtype == torch.int16:
            window = window * float(INT16_SCALE)  # A power of two, so the products equal those of float32 samples.
        return torch.fft.rfft(padded.float().unfold(-1, self.n_fft, self.hop_length) * window)

    def compute_centered_stft(self, waveforms: Tensor) -> Tensor:
        """Like `compute_stft`, with frame `k` centred on sample `k * hop_length`."""
        return self.compute_stft(F.pad(waveforms, self.padding))

    def invert_stft(self, spectrum: Tensor, sample_count: int) -> Tensor:
        """Invert `compute_centered_stft`. This is faster than `torch.istft`."""
        frame_count = spectrum.shape[-2]
        frames = torch.fft.irfft(spectrum, self.n_fft).mul_(self.window)
        envelope = self._overlap_add(self.window.square().expand(frame_count, -1), sample_count)
        return self._overlap_add(frames, sample_count) / envelope.clamp_min(1e-30)

    def _overlap_add(self, frames: Tensor, sample_count: int) -> Tensor:
        frame_count = frames.shape[-2]
        columns = frames.split(self.hop_length, dim=-1)
        total = frames.new_zeros(*frames.shape[:-2], frame_count + len(columns), self.hop_length)
        for shift, column in enumerate(columns):
            total[..., shift : shift + frame_count, : column.shape[-1]] += column
        return total.flatten(-2)[..., self.padding[0] : self.padding[0] + sample_count]

    def convert_to_db(self, spectrum: Tensor) -> Tensor:
        """Convert a complex spectrum (..., frames, bins), which is overwritten, to log-mel (..., mels, frames)."""
        parts = torch.view_as_real(spectrum).flatten(-2)
        squares = (parts.square() if parts.requires_grad else parts.square_()).mT
        bands = [getattr(self, f"block{index}") @ squares[..., bins, :] for index, bins in enumerate(self._block_bins)]
        return torch.cat(bands, dim=-2).clamp_min_(_MIN_POWER).log10().mul_(10)


class _MelExtractor(FeatureExtractor):
    def __init__(self, config: FeatureConfig, mel_bank: np.ndarray, channel_count: int) -> None:
        super().__init__()
        self.sample_rate = config.sample_rate
        self.frame_rate = config.sample_rate / config.hop_length
        self.frame_shape = (channel_count, config.n_mels)
        self.cache_key = format_feature_cache_key(config)
        self.storage = DECIBEL_STORAGE
        self.spectrogram = _MelSpectrogram(config, mel_bank)

    @property
    def device(self) -> torch.device:
        return self.spectrogram.window.device


class LogMelExtractor(_MelExtractor):
    """One channel, equal to librosa's `power_to_db(melspectrogram(y), top_db=None)`."""

    accepts_int16 = True

    def __init__(self, config: FeatureConfig, mel_bank: np.ndarray) -> None:
        super().__init__(config, mel_bank, channel_count=1)

    def forward(self, waveforms: Tensor) -> Tensor:
        """Convert waveforms (..., samples) to dB (..., 1, mels, 1 + samples // hop_length)."""
        return self.extract_padded(F.pad(waveforms.float(), self.spectrogram.padding))

    def extract_padded(self, padded: Tensor) -> Tensor:
        """Return the log-mel of every complete frame of waveforms that are already padded."""
        with torch.autocast(padded.device.type, enabled=False):  # The power of a loud bin overflows float16.
            return self.spectrogram.convert_to_db(self.spectrogram.compute_stft(padded)).unsqueeze(-3)

    def iterate_chunks(self, blocks: Blocks) -> Iterator[np.ndarray]:
        """Yield a clip as padded chunks of bounded size, whose frames are consecutive."""
        left_padding, right_padding = self.spectrogram.padding
        buffered = [np.zeros(left_padding, "int16")]  # Joined with float32 samples, it is converted.
        skip_count = 0  # Positive only if the hop is longer than the FFT.
        for block in _limit_block_size(blocks):
            if sum(map(len, buffered)) > _CHUNK_SAMPLES:
                samples = concatenate_samples(buffered)
                frame_count = self.spectrogram.count_frames(len(samples) - skip_count)
                if frame_count:
                    yield samples[skip_count:]
                consumed_count = skip_count + frame_count * self.spectrogram.hop_length
                buffered = [samples[consumed_count:]]
                skip_count = max(0, consumed_count - len(samples))
            buffered.append(block)
        last_chunk = concatenate_samples([*buffered, np.zeros(right_padding, "int16")])[skip_count:]
        if self.spectrogram.count_frames(len(last_chunk)):
            yield last_chunk

    def extract_stream(self, blocks: Blocks) -> Tensor:
        parts = [self.extract_padded(move_to_device(chunk, self.device)) for chunk in self.iterate_chunks(blocks)]
        return _concatenate_frames(parts)

    def extract_clips(
        self, clips: Sequence[Clip], min_segment_seconds: float, observer: ReadObserver | None = None
    ) -> list[Tensor | AudioError]:
        if self.device.type == "cpu":
            return super().extract_clips(clips, min_segment_seconds, observer)
        return self.extract_clips_in_batches(clips, min_segment_seconds, observer)

    def extract_clips_in_batches(
        self, clips: Sequence[Clip], min_segment_seconds: float, observer: ReadObserver | None = None
    ) -> list[Tensor | AudioError]:
        """Implement `extract_clips` with few, large transforms. A CPU is faster with one clip at a time."""
        batcher = FeatureBatcher(self)
        results = self._read_clips(clips, min_segment_seconds, batcher.add_clip, observer)
        batcher.flush()
        return [parts if isinstance(parts, AudioError) else _concatenate_frames(parts) for parts in results]


def _limit_block_size(blocks: Blocks) -> Iterator[np.ndarray]:
    """Split the single block of a long segment, whose spectrum would not fit the CPU's cache."""
    for block in blocks:
        for start in range(0, len(block), BLOCK_VALUES):
            yield block[start : start + BLOCK_VALUES]


def _concatenate_frames(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


@dataclass(frozen=True)
class _QueuedChunk:
    first_frame: int
    samples: np.ndarray
    destination: list[Tensor]


class FeatureBatcher:
    """Computes the log-mel of many clips with one upload and one transform, which a GPU needs to be efficient.

    Padded chunks are concatenated, each starting on a multiple of the hop, so that no frame in use spans two of them.
    If all of them are int16, they are uploaded as such.
    """

    def __init__(self, extractor: LogMelExtractor) -> None:
        self._extractor = extractor
        self._spectrogram = extractor.spectrogram
        self._max_frame_count = _GPU_BATCH_SAMPLES // max(self._spectrogram.hop_length, self._spectrogram.n_fft // 2)
        self._chunks: list[_QueuedChunk] = []
        self._frame_count = 0

    def add_clip(self, blocks: Blocks) -> list[Tensor]:
        """Queue a clip, and return the list that holds the consecutive parts of its features after `flush`."""
        parts: list[Tensor] = []
        hop_length = self._spectrogram.hop_length
        for samples in self._extractor.iterate_chunks(blocks):
            frame_count = math.ceil(len(samples) / hop_length)
            if self._frame_count + frame_count > self._max_frame_count:
                self.flush()
            self._chunks.append(_QueuedChunk(self._frame_count, samples, parts))
            self._frame_count += frame_count
        return parts

    def flush(self) -> None:
        """Compute the features of every queued chunk."""
        if not self._chunks:
            return
        features = self._extractor.extract_padded(self._upload_chunks())
        features = self._extractor.storage.quantize(features)
        for chunk in self._chunks:
            chunk_frame_count = self._spectrogram.count_frames(len(chunk.samples))
            chunk.destination.append(features.narrow(-1, chunk.first_frame, chunk_frame_count))
        self._chunks = []
        self._frame_count = 0

    def _upload_chunks(self) -> Tensor:
        """Return the queued chunks as one waveform on the extractor's device, with zeros between them."""
        hop_length = self._spectrogram.hop_length
        frame_count = math.ceil(self._frame_count / _GPU_FRAME_MULTIPLE) * _GPU_FRAME_MULTIPLE
        is_int16 = all(chunk.samples.dtype == np.int16 for chunk in self._chunks)
        buffer = create_upload_buffer(
            (frame_count * hop_length + self._spectrogram.n_fft,),
            torch.int16 if is_int16 else torch.float32,
            self._extractor.device,
        )
        samples = buffer.numpy()
        end = 0
        for chunk in self._chunks:
            start = chunk.first_frame * hop_length
            samples[end:start] = 0
            end = start + len(chunk.samples)
            samples[start:end] = chunk.samples if is_int16 else convert_to_float32(chunk.samples)
        samples[end:] = 0
        return buffer.to(self._extractor.device, non_blocking=True)


class HpssExtractor(_MelExtractor):
    """Gousseau's three channels: log-mel, the mean log-mel of the harmonic and percussive parts, and the delta."""

    def __init__(self, config: FeatureConfig, mel_bank: np.ndarray, top_db: float) -> None:
        super().__init__(config, mel_bank, channel_count=3)
        self.top_db = top_db

    def forward(self, waveforms: Tensor) -> Tensor:
        """Convert waveforms (..., samples) to (..., 3, mels, 1 + samples // hop_length)."""
        from .hpss import compute_hpss_masks  # Imports numba, which is slow.

        with torch.autocast(waveforms.device.type, enabled=False):
            spectrum = self.spectrogram.compute_centered_stft(waveforms.float())
            components = []
            for mask in compute_hpss_masks(spectrum):
                component = self.spectrogram.invert_stft(spectrum * mask, waveforms.shape[-1])
                components.append(self._convert_to_db(self.spectrogram.compute_centered_stft(component)))
            harmonic, percussive = components
            log_mel = self._convert_to_db(spectrum)
            return torch.stack([log_mel, (harmonic + percussive) / 2, compute_delta(log_mel)], dim=-3)

    def _convert_to_db(self, spectrum: Tensor) -> Tensor:
        return limit_dynamic_range(self.spectrogram.convert_to_db(spectrum), self.top_db)

    def extract_stream(self, blocks: Blocks) -> Tensor:
        # The dynamic range is relative to the clip's maximum, so the whole clip is needed at once.
        return self(move_to_device(np.concatenate(list(blocks)), self.device))


def create_feature_extractor(recipe: Recipe, mel_bank: np.ndarray | None = None) -> FeatureExtractor:
    """Return the extractor of a fitted recipe. A stored member passes the `mel_bank` that it was trained with."""
    config = recipe.feature_config
    if mel_bank is None:
        mel_bank = compute_mel_bank(recipe)
    if config.hpss_top_db is None:
        return LogMelExtractor(config, mel_bank)
    return HpssExtractor(config, mel_bank, config.hpss_top_db)


class FrontEnd(nn.Module):
    """A recipe's feature extractor, as a layer for your own training loop.

    It maps waveforms (..., samples) to dB (..., channels, mels, 1 + samples // hop_length), always in float32. Pass
    its output to `windows.normalize` to get network input.

    Parameters
    ----------
    recipe : Recipe
        A recipe that sets `sample_rate`, `n_fft`, `hop_length` and `n_mels`.

    Examples
    --------
    >>> front_end = FrontEnd(get_recipe("plain"))
    >>> front_end(torch.zeros(2, 44_100)).shape
    torch.Size([2, 1, 128, 44])
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        check_type("recipe", recipe, Recipe, "a Recipe, such as get_recipe('plain')")
        self.extractor = create_feature_extractor(recipe)

    def forward(self, waveforms: Tensor) -> Tensor:
        return self.extractor(waveforms)


def extract(
    audio: AudioSource, recipe: str | Recipe = "default", **overrides: Unpack[RecipeKeywords]
) -> dict[str, np.ndarray]:
    """Compute the log-mel features of audio files, without caching them.

    Parameters
    ----------
    audio : path, list of paths, tuple, dict or Dataset
        A directory, a zip, an audio file, a list of audio files, `(samples, sample_rate)`, a dict of such pairs by
        id, or the clips of a Dataset.
    recipe : str or Recipe, default "default"
        The recipe whose feature settings apply. Settings that it leaves open are fitted to `audio`.
    **overrides
        Recipe keywords, such as `n_mels=128`.

    Returns
    -------
    dict of str to numpy.ndarray
        Each clip's features by id: float32 (channels, mels, frames), in dB and not normalised. They equal librosa's
        `power_to_db(melspectrogram(...))` within 0.01 dB.

    Examples
    --------
    >>> features = kk.extract("input/test", n_mels=128)  # doctest: +SKIP
    """
    recipe = get_recipe(recipe, **overrides)
    if not recipe.has_mel_features:
        raise ValueError(f"encoder_mode={recipe.encoder_mode!r} has no log-mel features. Call extract_embeddings.")
    clips = require_clips(audio)
    if None in (recipe.sample_rate, recipe.n_fft, recipe.hop_length, recipe.n_mels):
        headers, errors = read_headers(clip.file for clip in clips.values())
        _raise_file_errors(errors)
        recipe = fit_audio_settings(recipe, list(clips.values()), headers)
    extractor = create_feature_extractor(recipe)

    def extract_clip(clip: Clip) -> np.ndarray | AudioError:
        (db,) = read_clips([clip], extractor.sample_rate, 0.0, extractor.extract_stream)
        if isinstance(db, AudioError):
            return db
        if isinstance(extractor, LogMelExtractor):
            db = limit_dynamic_range(db, recipe.top_db).expand(recipe.in_channels, -1, -1)
        return db.contiguous().numpy()

    features = {}
    errors = {}
    for (clip_id, clip), result in zip(clips.items(), map_in_threads(extract_clip, clips.values()), strict=True):
        if isinstance(result, AudioError):
            errors[clip.file] = result
        else:
            features[clip_id] = result
    _raise_file_errors(errors)
    return features


def _raise_file_errors(errors: dict[AudioFile, AudioError]) -> None:
    if errors:
        raise ValueError(format_file_errors(errors, "or leave them out"))
