"""Typed, resolved settings, which a fitted `Recipe` derives from its keywords."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class FeatureConfig:
    """The settings that determine a clip's features. Members with equal configs share their features.

    `hpss_top_db` is the dynamic range inside the three SONYC channels, or None for a single log-mel channel.
    """

    sample_rate: int
    n_fft: int
    hop_length: int
    n_mels: int
    win_length: int | None
    fmin: float
    fmax: float | None
    mel_scale: str
    hpss_top_db: float | None

    def count_frames(self, seconds: float) -> int:
        """Return the number of frames in `seconds` of audio."""
        return 1 + round(seconds * self.sample_rate) // self.hop_length


@dataclass(frozen=True, kw_only=True)
class SilenceConfig:
    """A window is silent if its loudest frame is under `threshold_db`, in dB relative to full scale (dBFS).

    Adding `band_offsets_db` to the mel bands gives the power of each in dBFS.
    """

    threshold_db: float
    band_offsets_db: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class NormalizationConfig:
    """How a window in dB becomes network input. `method` is the recipe's `normalize`.

    The last `delta_channel_count` channels hold slopes, to which the `top_db` range does not apply. With
    `silence=None`, a window is amplified to full range however faint it is.
    """

    method: str
    top_db: float
    in_channels: int
    delta_channel_count: int
    silence: SilenceConfig | None = None


@dataclass(frozen=True, kw_only=True)
class WindowConfig:
    """How features are cut into windows, and how the windows' scores are combined.

    `frames` is the width of a scoring window, and `crop_frames` that of a training window.
    """

    seconds: float
    frames: int
    crop_frames: int
    tta: int
    aggregate: str
    normalization: NormalizationConfig


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The settings that determine a network's layers.

    `input_size` is (mels, frames), or None if the recipe leaves it to the data. Only some networks depend on it.
    """

    backbone: str
    backbone_args: Mapping[str, Any] = field(hash=False)
    backbone_version: int
    drop_stages: int
    head: str
    dropout: float
    in_channels: int
    input_size: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """The length of a training stage and its learning-rate schedule. `lr_decay=None` selects one cycle."""

    epochs: int
    batch_size: int
    lr: float
    lr_decay: float | None
    lr_decay_epochs: float | None
