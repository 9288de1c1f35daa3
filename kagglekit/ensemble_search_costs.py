"""Estimate how long a candidate of `search_ensemble` takes to train: from priors at first, and then from timings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from .encoders import Encoder
from .ensemble_search_candidates import Candidate, Family, get_encoder_prior
from .ensemble_search_timing import EncoderTiming, NetworkTiming

# The priors are times on one CPU core. They order the candidates, and are replaced by timings before one starts.
_PRIOR_WINDOW_SECONDS = 5.0
_PRIOR_ENCODER_LOAD_SECONDS = 2.0
_PRIOR_NETWORK_SECONDS_PER_CLIP = 0.02
_PRIOR_EPOCHS = {Family.NETWORK: 40, Family.FINETUNE: 10}
_TRAINING_COST_FACTOR = 3  # a forward and a backward pass, relative to the forward pass
_GPU_CORE_EQUIVALENT = 100

# These parts are too small or too irregular to time.
_DECODED_AUDIO_SECONDS_PER_CORE_SECOND = 300
_FOLD_OVERHEAD_SECONDS = 1.0
_HEAD_SECONDS_PER_WINDOW = 0.002  # for each encoder and fold
_VALIDATION_COST_FACTOR = 1.1
_STUDENT_COST_FACTOR = 2  # Each step has a second batch.
_PSEUDO_LABEL_EPOCH_FACTOR = 4  # Each labelled window comes with three pseudo-labelled ones.
_LATER_STAGE_EPOCH_SHARE = 0.3
_QUIET_STAGE_EPOCH_FACTOR = 2
_DEFAULT_ROUND_COUNT = 3
_MIN_WINDOW_REMAINDER = 0.1
# `train` notices its time limit between batches: of this much audio for an encoder, and of these clips for a network.
_ENCODER_BATCH_AUDIO_SECONDS = 120
_NETWORK_BATCH_CLIP_COUNT = 128
# A warm cache makes one candidate faster than its estimate, but says nothing about the next.
_CORRECTION_RANGE = (0.8, 4.0)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The size of the data, in seconds per clip, and of the machine. `worker_count` folds are trained at once."""

    labelled_durations: Sequence[float]
    pseudo_label_durations: Sequence[float]
    training_clip_count: int  # of one fold
    fold_count: int
    worker_count: int
    core_count: int
    cpu_sharing_count: int  # the workers among which the cores are divided, whereas a timing has them all
    has_gpu: bool

    @property
    def serial_fold_count(self) -> int:
        """The number of folds that the busiest worker trains."""
        return math.ceil(self.fold_count / self.worker_count)


@dataclass(frozen=True)
class Cost:
    """A candidate's time in seconds. A probe has no `epochs`. `train` may run `overrun_seconds` past its time limit."""

    fixed_seconds: float
    overrun_seconds: float
    epochs: int | None = None
    epoch_seconds: float = 0.0

    def compute_seconds(self, epochs: int | None) -> float:
        """Return the time of all folds with this many epochs."""
        return self.fixed_seconds + (epochs or 0) * self.epoch_seconds


def _count_windows(durations: Sequence[float], window_seconds: float) -> int:
    return sum(max(1, math.ceil(seconds / window_seconds - _MIN_WINDOW_REMAINDER)) for seconds in durations)


@dataclass
class CostModel:
    """The timings so far. `network_timings` are by candidate name, and `corrections` scale a family's estimates."""

    workload: Workload
    encoder_timings: dict[Encoder, EncoderTiming] = field(default_factory=dict)
    network_timings: dict[str, NetworkTiming] = field(default_factory=dict)
    corrections: dict[Family, float] = field(default_factory=dict)

    def list_untimed_encoders(self, candidate: Candidate) -> list[Encoder]:
        """Return the encoders of `candidate` whose cost is only a prior."""
        return [encoder for encoder in candidate.encoders if encoder not in self.encoder_timings]

    def find_untimed_network(self, candidate: Candidate) -> Candidate | None:
        """Return the candidate whose steps must be timed to know the cost of `candidate`, if there is one."""
        network = candidate.base or candidate
        return None if network.family is Family.PROBE or network.name in self.network_timings else network

    def estimate(self, candidate: Candidate) -> Cost:
        """Return the cost of training all folds of `candidate`."""
        if candidate.family is Family.PROBE:
            cost = self._estimate_probe(candidate)
        else:
            cost = self._estimate_network(candidate)
        factor = self.corrections.get(candidate.family, 1.0)
        return Cost(
            factor * cost.fixed_seconds, factor * cost.overrun_seconds, cost.epochs, factor * cost.epoch_seconds
        )

    def correct(self, family: Family, *, estimated_seconds: float, actual_seconds: float) -> None:
        """Scale the family's later estimates by the error of this one."""
        factor = self.corrections.get(family, 1.0) * actual_seconds / estimated_seconds
        self.corrections[family] = min(max(factor, _CORRECTION_RANGE[0]), _CORRECTION_RANGE[1])

    def estimate_embedding_seconds(self, encoder: Encoder, durations: Sequence[float]) -> float:
        """Return the time that `encoder` needs for clips of these durations, once it is loaded."""
        timing = self._get_encoder_timing(encoder)
        return timing.seconds_per_window * _count_windows(durations, timing.window_seconds)

    def _get_speedup(self) -> float:
        return _GPU_CORE_EQUIVALENT if self.workload.has_gpu else self.workload.core_count

    def _get_encoder_timing(self, encoder: Encoder) -> EncoderTiming:
        seconds_per_window = get_encoder_prior(encoder).seconds_per_window / self._get_speedup()
        prior = EncoderTiming(_PRIOR_ENCODER_LOAD_SECONDS, _PRIOR_WINDOW_SECONDS, seconds_per_window)
        return self.encoder_timings.get(encoder, prior)

    def _get_network_timing(self, network: Candidate) -> NetworkTiming:
        seconds_per_clip = _PRIOR_NETWORK_SECONDS_PER_CLIP / self._get_speedup()
        if network.family is Family.FINETUNE:
            seconds_per_clip = _TRAINING_COST_FACTOR * self._get_encoder_timing(network.encoders[0]).seconds_per_window
        prior = NetworkTiming(_PRIOR_EPOCHS[network.family], _PRIOR_WINDOW_SECONDS, seconds_per_clip)
        return self.network_timings.get(network.name, prior)

    def _estimate_load_seconds(self, encoders: Sequence[Encoder]) -> float:
        return sum(self._get_encoder_timing(encoder).load_seconds for encoder in encoders)

    def _estimate_uncached_seconds(self, encoders: Sequence[Encoder], window_seconds: float) -> float:
        """Return the time to embed the labelled clips again, for the encoders whose own probe has another window."""
        return sum(
            self.estimate_embedding_seconds(encoder, self.workload.labelled_durations)
            for encoder in encoders
            if self._get_encoder_timing(encoder).window_seconds != window_seconds
        )

    def _estimate_encoder_overrun_seconds(self, encoders: Sequence[Encoder]) -> float:
        """Return the time to load the encoders, and for every core to finish a batch with the slowest."""
        workload = self.workload
        clip_seconds = sum(workload.labelled_durations) / len(workload.labelled_durations)
        clip_count = math.ceil(_ENCODER_BATCH_AUDIO_SECONDS / clip_seconds) * workload.core_count
        durations = [clip_seconds] * min(clip_count, len(workload.labelled_durations))
        batch_seconds = max((self.estimate_embedding_seconds(encoder, durations) for encoder in encoders), default=0.0)
        return self._estimate_load_seconds(encoders) + batch_seconds

    def _estimate_probe(self, probe: Candidate) -> Cost:
        workload = self.workload
        timed_window_seconds = max(self._get_encoder_timing(encoder).window_seconds for encoder in probe.encoders)
        window_seconds = probe.keywords.get("window_seconds", timed_window_seconds)
        window_count = _count_windows(workload.labelled_durations, window_seconds)
        # This is an upper bound: an encoder with a fixed input takes as long for a shorter window.
        window_factor = window_count / _count_windows(workload.labelled_durations, timed_window_seconds)
        load_seconds = self._estimate_load_seconds(probe.encoders)
        if probe.has_pseudo_labels:
            durations = workload.pseudo_label_durations
            embedding_seconds = sum(self.estimate_embedding_seconds(encoder, durations) for encoder in probe.encoders)
            window_count = 2 * window_count + _count_windows(durations, window_seconds)  # The head is fitted twice.
        elif len(probe.encoders) == 1:
            embedding_seconds = self.estimate_embedding_seconds(probe.encoders[0], workload.labelled_durations)
            embedding_seconds *= window_factor
        else:
            embedding_seconds = 0.0
        embedding_seconds += self._estimate_uncached_seconds(probe.encoders, timed_window_seconds)
        # Linear algebra gains less than linearly from more cores.
        head_seconds = _HEAD_SECONDS_PER_WINDOW * window_count * len(probe.encoders) / math.sqrt(workload.core_count)
        fold_seconds = _FOLD_OVERHEAD_SECONDS + head_seconds
        overrun_seconds = load_seconds + fold_seconds
        if embedding_seconds:
            overrun_seconds = max(
                overrun_seconds, window_factor * self._estimate_encoder_overrun_seconds(probe.encoders)
            )
        return Cost(load_seconds + embedding_seconds + workload.serial_fold_count * fold_seconds, overrun_seconds)

    def _estimate_network(self, candidate: Candidate) -> Cost:
        workload = self.workload
        timing = self._get_network_timing(candidate.base or candidate)
        audio_seconds = sum(workload.labelled_durations)
        fixed_seconds = workload.serial_fold_count * _FOLD_OVERHEAD_SECONDS
        overrun_seconds = _FOLD_OVERHEAD_SECONDS + _NETWORK_BATCH_CLIP_COUNT * timing.seconds_per_clip
        step_factor = _VALIDATION_COST_FACTOR
        if candidate.has_pseudo_labels:
            audio_seconds += sum(workload.pseudo_label_durations)
            step_factor *= _compute_pseudo_label_factor(candidate)
            # Each fold has its own leak-free part of the teacher, which runs the encoders again.
            for encoder in candidate.encoders:
                seconds = self.estimate_embedding_seconds(encoder, workload.pseudo_label_durations)
                fixed_seconds += workload.fold_count * (seconds + self._estimate_load_seconds([encoder]))
        elif candidate.base:
            step_factor *= _STUDENT_COST_FACTOR
            fixed_seconds += self._estimate_uncached_seconds(candidate.encoders, timing.window_seconds)
        fixed_seconds += audio_seconds / (_DECODED_AUDIO_SECONDS_PER_CORE_SECOND * workload.core_count)
        fixed_seconds += self._estimate_load_seconds(candidate.encoders)
        overrun_seconds += self._estimate_encoder_overrun_seconds(candidate.encoders)
        clip_count = workload.serial_fold_count * workload.training_clip_count * workload.cpu_sharing_count
        return Cost(fixed_seconds, overrun_seconds, timing.epochs, step_factor * clip_count * timing.seconds_per_clip)


def _compute_pseudo_label_factor(candidate: Candidate) -> float:
    """Return the steps of all stages of a fold, relative to those of one supervised stage."""
    round_count = candidate.keywords.get("rounds", _DEFAULT_ROUND_COUNT)
    later_round_factor = _LATER_STAGE_EPOCH_SHARE * _PSEUDO_LABEL_EPOCH_FACTOR
    if candidate.teacher:
        return _PSEUDO_LABEL_EPOCH_FACTOR + (round_count - 1) * later_round_factor
    return 1 + _LATER_STAGE_EPOCH_SHARE * _QUIET_STAGE_EPOCH_FACTOR + round_count * later_round_factor
