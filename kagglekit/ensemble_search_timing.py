"""Short measurements on this machine and this audio: of an encoder, and of training steps."""

import tempfile
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ._concurrency import call_with_deadline, get_worker_count, map_in_threads
from ._deadline import Deadline
from .audio_files import Clip
from .audio_segments import sample_evenly
from .dataset import Dataset
from .devices import Devices, map_over_devices
from .encoder_features import EncoderExtractor
from .encoder_runtimes import resolve_encoder
from .encoders import Encoder
from .ensemble_search_candidates import Candidate
from .presets import AUDIO_SETTINGS, fit_audio_settings, get_recipe
from .recipes import KEYWORDS
from .train_data import Role, TrainingData
from .train_plan import create_training_plan
from .training import train

_MIN_ENCODER_TIMING_SECONDS = 1.5
_MAX_ENCODER_ROUND_COUNT = 16
_TRIAL_EPOCHS = 3
_CPU_TRIAL_BATCH_COUNT = 2
_GPU_TRIAL_BATCH_COUNT = 16


@dataclass(frozen=True)
class EncoderTiming:
    """The seconds that loading an encoder takes, and those per window of `window_seconds` with every worker busy."""

    load_seconds: float
    window_seconds: float
    seconds_per_window: float


@dataclass(frozen=True)
class NetworkTiming:
    """The `epochs` of a network's whole schedule, and the seconds that training takes per clip of an epoch."""

    epochs: int
    window_seconds: float
    seconds_per_clip: float


def measure_encoder(encoder: Encoder, data: TrainingData, device: torch.device, deadline: Deadline) -> EncoderTiming:
    """Download and load `encoder`, and time it on the first window of a few labelled clips."""
    resolve_encoder(encoder)  # Only the first call downloads files and imports libraries.
    start_time = time.perf_counter()
    resolved = resolve_encoder(encoder)
    clips = data.datasets[Role.DATA].clips
    recipe = fit_audio_settings(get_recipe("probe", encoder=[resolved.config]), clips, data.audio_index.headers)
    window_seconds = recipe.window_config.seconds
    extractor = EncoderExtractor(resolved, window_seconds).to(device)

    def encode_first_window(clip: Clip) -> None:
        end_seconds = clip.start + min(window_seconds, data.audio_index.get_duration(clip))
        extractor.extract_clips([Clip(clip.file, clip.start, end_seconds)], 0.0)

    encode_first_window(clips[0])
    load_seconds = time.perf_counter() - start_time
    worker_count = get_worker_count()
    sample = sample_evenly(clips, worker_count * _MAX_ENCODER_ROUND_COUNT)
    start_time = time.perf_counter()
    window_count = 0
    for _ in map_in_threads(encode_first_window, sample, deadline):
        window_count += 1
        if window_count % worker_count == 0 and time.perf_counter() - start_time > _MIN_ENCODER_TIMING_SECONDS:
            break
    return EncoderTiming(load_seconds, window_seconds, (time.perf_counter() - start_time) / window_count)


def measure_network(candidate: Candidate, data: Dataset, devices: Devices, deadline: Deadline) -> NetworkTiming:
    """Time a few training steps of `candidate` where its folds will run, which may be a worker of a cluster."""
    (timing,) = map_over_devices(partial(_run_trial_with_deadline, data, deadline), [candidate], devices)
    return timing


def _run_trial_with_deadline(
    data: Dataset, deadline: Deadline, candidate: Candidate, device: torch.device
) -> NetworkTiming:
    # `train` cannot interrupt a download or an import.
    return call_with_deadline(deadline, partial(_run_trial, candidate, data, device, deadline))


def _run_trial(candidate: Candidate, data: Dataset, device: torch.device, deadline: Deadline) -> NetworkTiming:
    """Train on a sample of `data`, with the backbone, the window and the batch size that are fitted to all of it."""
    overrides: dict[str, Any] = {name: value for name, value in candidate.keywords.items() if name in KEYWORDS}
    overrides |= {"folds": 1, "keep_best": 0}
    network = candidate.keywords.get("network")
    skip_bad = candidate.keywords.get("skip_bad", False)
    recipe = get_recipe(candidate.recipe, **overrides)
    fitted = create_training_plan({Role.DATA: data}, recipe, network_factory=network, skip_bad=skip_bad).recipe
    schedule = fitted.schedule_config
    overrides |= {name: getattr(fitted, name) for name in AUDIO_SETTINGS}
    if recipe.backbone is None and network is None and fitted.has_mel_features:
        overrides["backbone"] = fitted.backbone
    overrides |= {"batch_size": schedule.batch_size, "epochs": _TRIAL_EPOCHS}
    batch_count = _CPU_TRIAL_BATCH_COUNT if device.type == "cpu" else _GPU_TRIAL_BATCH_COUNT
    sample = data[sample_evenly(range(len(data)), batch_count * schedule.batch_size)]

    epoch_end_times: list[float] = []
    deadline.check()
    with tempfile.TemporaryDirectory() as directory:
        train(
            sample,
            candidate.recipe,
            out=directory,
            network=network,
            devices=[device],
            cache=candidate.keywords.get("cache"),
            time_limit=deadline.timeout,
            skip_bad=skip_bad,
            callbacks=lambda row: epoch_end_times.append(time.perf_counter()),
            **overrides,
        )
    deadline.check()
    # The first epoch includes one-time initialisation.
    seconds_per_epoch = (epoch_end_times[-1] - epoch_end_times[0]) / (len(epoch_end_times) - 1)
    return NetworkTiming(schedule.epochs, fitted.window_config.seconds, seconds_per_epoch / len(sample))
