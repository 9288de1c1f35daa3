"""The preprocessors of `transformers` audio models as batched torch modules, which run on any device.

Each takes the library's own feature extractor for its settings, and maps waveforms (batch, samples) to the model's
input. The library's versions loop over clips in NumPy, or pad every clip to 30 s.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MIN_POWER = 1e-10
_WHISPER_RANGE_BELS = 8.0
_WHISPER_SCALE_BELS = 4.0
_KALDI_FRAME_SAMPLES = 400
_KALDI_HOP_SAMPLES = 160
_KALDI_FFT_SIZE = 512
_KALDI_PREEMPHASIS = 0.97
_KALDI_MIN_HERTZ = 20
_VARIANCE_EPSILON = 1e-7
_CLAP_FUSION_CHANNEL_COUNT = 4


class _MelPower(nn.Module):
    """The mel power of centred Hann frames, (batch, mels, frames). `mel_filters` is (FFT bins, mels)."""

    window: Tensor
    mel_bank: Tensor

    def __init__(self, mel_filters: np.ndarray, n_fft: int, hop_length: int) -> None:
        super().__init__()
        self.hop_length = hop_length
        self.register_buffer("window", torch.hann_window(n_fft), persistent=False)
        self.register_buffer("mel_bank", torch.tensor(mel_filters.T, dtype=torch.float32), persistent=False)

    def forward(self, waveforms: Tensor) -> Tensor:
        spectrum = torch.stft(waveforms, len(self.window), self.hop_length, window=self.window, return_complex=True)
        return (self.mel_bank @ (spectrum.real.square() + spectrum.imag.square())).clamp_min(_MIN_POWER)


class WhisperFrontEnd(nn.Module):
    """Whisper's log-mel, (batch, mels, frames), without the padding to 30 s."""

    def __init__(self, preprocessor: Any) -> None:
        super().__init__()
        self.mel_power = _MelPower(preprocessor.mel_filters, preprocessor.n_fft, preprocessor.hop_length)

    def forward(self, waveforms: Tensor) -> Tensor:
        bels = self.mel_power(waveforms)[..., :-1].log10()
        bels = torch.maximum(bels, bels.amax(dim=(1, 2), keepdim=True) - _WHISPER_RANGE_BELS)
        return bels / _WHISPER_SCALE_BELS + 1


class KaldiFrontEnd(nn.Module):
    """AST's normalised Kaldi filter bank, (batch, frames, mels), padded to the model's frame count."""

    window: Tensor
    mel_bank: Tensor

    def __init__(self, preprocessor: Any) -> None:
        from transformers.audio_utils import mel_filter_bank

        super().__init__()
        self.frame_count = preprocessor.max_length
        self.mean = preprocessor.mean if preprocessor.do_normalize else 0.0
        self.scale = 2 * preprocessor.std if preprocessor.do_normalize else 1.0
        mel_filters = mel_filter_bank(
            num_frequency_bins=_KALDI_FFT_SIZE // 2 + 1,
            num_mel_filters=preprocessor.num_mel_bins,
            min_frequency=_KALDI_MIN_HERTZ,
            max_frequency=preprocessor.sampling_rate // 2,
            sampling_rate=preprocessor.sampling_rate,
            mel_scale="kaldi",
            triangularize_in_mel_space=True,
        )
        self.register_buffer("window", torch.hann_window(_KALDI_FRAME_SAMPLES, periodic=False), persistent=False)
        self.register_buffer("mel_bank", torch.tensor(mel_filters, dtype=torch.float32), persistent=False)

    @property
    def sample_count(self) -> int:
        """The number of samples that fill every frame."""
        return _KALDI_FRAME_SAMPLES + (self.frame_count - 1) * _KALDI_HOP_SAMPLES

    def forward(self, waveforms: Tensor) -> Tensor:
        frames = waveforms.unfold(-1, _KALDI_FRAME_SAMPLES, _KALDI_HOP_SAMPLES)
        frames = frames - frames.mean(dim=-1, keepdim=True)
        previous_samples = torch.cat([frames[..., :1], frames[..., :-1]], dim=-1)
        spectrum = torch.fft.rfft((frames - _KALDI_PREEMPHASIS * previous_samples) * self.window, _KALDI_FFT_SIZE)
        power = (spectrum.real.square() + spectrum.imag.square()) @ self.mel_bank
        log_power = power.clamp_min(torch.finfo(torch.float32).eps).log()
        padded = F.pad(log_power, (0, 0, 0, self.frame_count - log_power.shape[1]))
        return (padded - self.mean) / self.scale


class ClapFrontEnd(nn.Module):
    """CLAP's log-mel in dB, (batch, channels, frames, mels). A short clip repeats, as its preprocessor specifies."""

    def __init__(self, preprocessor: Any) -> None:
        super().__init__()
        is_fused = preprocessor.truncation == "fusion"
        mel_filters = preprocessor.mel_filters if is_fused else preprocessor.mel_filters_slaney
        self.mel_power = _MelPower(mel_filters, preprocessor.fft_window_size, preprocessor.hop_length)
        self.channel_count = _CLAP_FUSION_CHANNEL_COUNT if is_fused else 1
        self.sample_count = int(preprocessor.nb_max_samples)
        self.padding = preprocessor.padding

    def forward(self, waveforms: Tensor) -> Tensor:
        repeat_count = self.sample_count // waveforms.shape[-1]
        if self.padding == "repeat":
            waveforms = waveforms.repeat(1, repeat_count + 1)
        elif self.padding == "repeatpad":
            waveforms = waveforms.repeat(1, repeat_count)
        waveforms = F.pad(waveforms, (0, self.sample_count - waveforms.shape[-1]))
        db = 10 * self.mel_power(waveforms).log10()
        return db.mT.unsqueeze(1).expand(-1, self.channel_count, -1, -1)


class WaveformFrontEnd(nn.Module):
    """The input of the wav2vec 2.0 family: each waveform, standardised if its preprocessor specifies that."""

    def __init__(self, preprocessor: Any) -> None:
        super().__init__()
        self.is_standardized = preprocessor.do_normalize

    def forward(self, waveforms: Tensor) -> Tensor:
        if not self.is_standardized:
            return waveforms
        variance, mean = torch.var_mean(waveforms, dim=-1, keepdim=True, correction=0)
        return (waveforms - mean) / (variance + _VARIANCE_EPSILON).sqrt()
