"""What `search_ensemble` can train, and its record of what it has trained."""

import json
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from ._storage import write_file
from .encoders import Encoder, EncoderFormat
from .recipes import Recipe
from .serializers import compute_digest

_TRIALS_NAME = "trials.json"
_MAX_DIRECTORY_STEM_LENGTH = 60


@dataclass(frozen=True)
class EncoderPrior:
    """What is expected of a probe on an encoder, before it runs: its gain, and its time on one CPU core."""

    gain: float
    seconds_per_window: float


# A gain is a judgement on an arbitrary scale. It only orders the candidates, and never decides what is in the blend.
AUTO_ENCODERS = {
    "openai/whisper-tiny": EncoderPrior(0.5, 0.05),
    "laion/clap-htsat-unfused": EncoderPrior(1.0, 0.3),
    "openai/whisper-base": EncoderPrior(0.5, 0.15),
    "MIT/ast-finetuned-audioset-10-10-0.4593": EncoderPrior(1.2, 2.5),
    "openai/whisper-small": EncoderPrior(0.5, 0.6),
    "facebook/wav2vec2-base-960h": EncoderPrior(0.15, 0.7),
}
_UNKNOWN_ENCODER_PRIOR = EncoderPrior(0.8, 0.1)
# These two add little to a blend of the encoders' own probes, and are proposed again after each further encoder.
_JOINT_PROBE_GAIN = 0.05
_PSEUDO_LABEL_PROBE_GAIN = 0.02
_NETWORK_GAIN = 0.6
_SECOND_NETWORK_GAIN = 0.2
_PSEUDO_LABEL_NETWORK_GAIN = 1.0
_STUDENT_GAIN = 0.4
# These are shares of the gain of the first probe on the same encoder.
_SHORT_WINDOW_GAIN_SHARE = 0.3
_FINETUNE_GAIN_SHARE = 0.5
# An encoder that is too slow for inference can only teach a student, which is then the only way to use it.
_SLOW_ENCODER_GAIN_SHARE = 0.1
_SLOW_ENCODER_STUDENT_GAIN = 2.0

# An embedding mostly describes the loudest sound of its window, so shorter windows reveal other sounds.
_SHORT_WINDOWS_PER_CLIP = 5
_MAX_TYPICAL_CLIP_SECONDS = 5.0
_MIN_SHORT_WINDOW_SECONDS = 0.5

_NETWORK_NAME = "cnn"
_SECOND_BACKBONE = "efficientnet_b0.ra_in1k"
_ARCHITECTURE_KEYWORDS = ("backbone", "backbone_args", "drop_stages", "network")
# Of the keywords of `train`, these apply to every candidate. The others describe the CNNs.
_SHARED_KEYWORDS = ("valid", "only_folds", "devices", "cache", "skip_bad", "callbacks", "folds", "seed", "metric")
_PSEUDO_LABEL_INPUTS = ("unlabelled", "noisy")
_PSEUDO_LABEL_KEYWORDS = (*_PSEUDO_LABEL_INPUTS, "semi")


def get_encoder_prior(encoder: Encoder) -> EncoderPrior:
    """Return the prior of a listed encoder, or a general one."""
    return AUTO_ENCODERS.get(encoder.name, _UNKNOWN_ENCODER_PRIOR)


def compute_encoder_key(encoder: Encoder) -> str:
    """Return the digest that identifies an encoder in the stored trials."""
    return compute_digest(repr(encoder))


def fit_short_window_seconds(durations: Sequence[float]) -> float | None:
    """Return the `window_seconds` of each encoder's second probe, or None if a typical clip has under two of them.

    >>> [fit_short_window_seconds([seconds]) for seconds in (60.0, 4.0, 1.5, 0.8)]
    [1.0, 0.8, 0.5, None]
    """
    clip_seconds = min(statistics.median(durations), _MAX_TYPICAL_CLIP_SECONDS)
    window_seconds = max(round(clip_seconds / _SHORT_WINDOWS_PER_CLIP, 1), _MIN_SHORT_WINDOW_SECONDS)
    return window_seconds if 2 * window_seconds <= clip_seconds else None


class Family(Enum):
    """How a candidate is trained, which determines its cost."""

    PROBE = auto()
    NETWORK = auto()
    FINETUNE = auto()


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A candidate that has been started, with `epochs` unless it is a probe. `weight` is its share of the blend."""

    name: str
    encoder_keys: tuple[str, ...] = ()
    epochs: int | None = None
    seconds: float = 0.0
    is_finished: bool = False
    weight: float = 0.0

    @property
    def directory_name(self) -> str:
        """The name of its model directory, which also identifies it."""
        stem = re.sub(r"[^A-Za-z0-9]+", "-", self.name)[:_MAX_DIRECTORY_STEM_LENGTH]
        return f"{stem}-{compute_digest(self.name, list(self.encoder_keys), self.epochs)[:8]}"


def read_trials(directory: Path) -> list[Trial]:
    """Return the trials of the search whose candidates are in `directory`."""
    path = directory / _TRIALS_NAME
    if not path.exists():
        return []
    return [
        Trial(
            name=values["name"],
            encoder_keys=tuple(values["encoders"]),
            epochs=values["epochs"],
            seconds=values["seconds"],
            is_finished=values["finished"],
            weight=values["weight"],
        )
        for values in json.loads(path.read_bytes())
    ]


def write_trials(directory: Path, trials: Collection[Trial]) -> None:
    """Replace the stored trials."""
    records = [
        {
            "name": trial.name,
            "encoders": trial.encoder_keys,
            "epochs": trial.epochs,
            "seconds": trial.seconds,
            "finished": trial.is_finished,
            "weight": trial.weight,
        }
        for trial in trials
    ]
    write_file(directory / _TRIALS_NAME, json.dumps(records).encode())


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One call of `train`, without its output directory, time limit and epoch count.

    `encoders` are all those that it runs or learns from. A network that adds pseudo-labels or an embedding teacher
    to another candidate has that one as its `base`. `teacher` is the probe that makes its pseudo-labels.
    """

    name: str
    family: Family
    gain: float
    recipe: str | Recipe
    keywords: Mapping[str, Any] = field(default_factory=dict)
    encoders: tuple[Encoder, ...] = ()
    base: "Candidate | None" = None
    teacher: Trial | None = None

    @property
    def has_pseudo_labels(self) -> bool:
        return any(name in self.keywords for name in _PSEUDO_LABEL_INPUTS)

    def create_trial(self, epochs: int | None = None) -> Trial:
        """Return the record of a new run of this candidate."""
        return Trial(name=self.name, encoder_keys=tuple(map(compute_encoder_key, self.encoders)), epochs=epochs)


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """The user's settings: the CNNs' `recipe`, and the other `keywords` of `train`, none of which is None.

    `short_window_seconds` is the result of `fit_short_window_seconds`.
    """

    encoders: Sequence[Encoder]
    pretrained: bool
    recipe: str | Recipe
    keywords: Mapping[str, Any]
    short_window_seconds: float | None = None

    def list_candidates(
        self, trials: Collection[Trial], failed_names: Collection[str], slow_encoders: Collection[Encoder]
    ) -> list[Candidate]:
        """Return every candidate whose prerequisites are among the finished `trials`, and that has not failed."""
        finished = {trial.directory_name: trial for trial in trials if trial.is_finished}

        def find_finished(encoders: Sequence[Encoder]) -> Trial | None:
            return finished.get(self.create_probe(encoders).create_trial().directory_name)

        candidates = []
        for encoder in self.encoders:
            gain_share = _SLOW_ENCODER_GAIN_SHARE if encoder in slow_encoders else 1.0
            candidates.append(self.create_probe([encoder], gain_share * get_encoder_prior(encoder).gain))
        embedded = [encoder for encoder in self.encoders if find_finished([encoder])]
        fast_encoders = [encoder for encoder in embedded if encoder not in slow_encoders]
        if window_seconds := self.short_window_seconds:
            candidates += [self._create_short_window_probe(encoder, window_seconds) for encoder in fast_encoders]
        if len(fast_encoders) > 1:
            candidates.append(self.create_probe(fast_encoders, _JOINT_PROBE_GAIN))
        if fast_encoders and self._has_pseudo_label_inputs:
            candidates.append(self._create_pseudo_label_probe(fast_encoders))
        candidates += [
            self._create_finetuning(encoder)
            for encoder in fast_encoders
            if encoder.format is EncoderFormat.TRANSFORMERS
        ]

        network = self._create_network(self.pretrained and _NETWORK_NAME not in failed_names)
        candidates.append(network)
        if self.recipe == "default" and self.keywords.keys().isdisjoint(_ARCHITECTURE_KEYWORDS):
            keywords = {**network.keywords, "backbone": _SECOND_BACKBONE}
            name = f"{network.name} {_SECOND_BACKBONE}"
            candidates.append(replace(network, name=name, gain=_SECOND_NETWORK_GAIN, keywords=keywords))
        if embedded:
            gain = _STUDENT_GAIN if fast_encoders == embedded else _SLOW_ENCODER_STUDENT_GAIN
            candidates.append(_create_student(network, embedded, gain))
        if self._has_pseudo_label_inputs:
            # The teacher is not chosen by its score, which would let a fold's labels affect its own pseudo-labels.
            teacher = find_finished(fast_encoders) if fast_encoders else None
            candidates.append(self._create_pseudo_label_network(network, teacher, fast_encoders))
        return [candidate for candidate in candidates if candidate.name not in failed_names]

    def create_probe(self, encoders: Sequence[Encoder], gain: float = 0.0) -> Candidate:
        """Return the probe on `encoders`."""
        return Candidate(
            name=f"probe {' + '.join(encoder.name for encoder in encoders)}",
            family=Family.PROBE,
            gain=gain,
            recipe="probe",
            keywords=self._select_keywords(_SHARED_KEYWORDS) | {"encoder": list(encoders)},
            encoders=tuple(encoders),
        )

    @property
    def _has_pseudo_label_inputs(self) -> bool:
        return bool(self._select_keywords(_PSEUDO_LABEL_INPUTS))

    def _select_keywords(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.keywords.items() if name in names}

    def _create_short_window_probe(self, encoder: Encoder, window_seconds: float) -> Candidate:
        probe = self.create_probe([encoder], _SHORT_WINDOW_GAIN_SHARE * get_encoder_prior(encoder).gain)
        keywords = {**probe.keywords, "window_seconds": window_seconds}
        return replace(probe, name=f"{probe.name} with {window_seconds:g} s windows", keywords=keywords)

    def _create_pseudo_label_probe(self, encoders: Sequence[Encoder]) -> Candidate:
        probe = self.create_probe(encoders, _PSEUDO_LABEL_PROBE_GAIN)
        keywords = {**probe.keywords, **self._select_keywords(_PSEUDO_LABEL_INPUTS)}
        return replace(probe, name=f"{probe.name} with pseudo-labels", keywords=keywords)

    def _create_finetuning(self, encoder: Encoder) -> Candidate:
        return Candidate(
            name=f"finetune {encoder.name}",
            family=Family.FINETUNE,
            gain=_FINETUNE_GAIN_SHARE * get_encoder_prior(encoder).gain,
            recipe="finetune",
            keywords=self._select_keywords(_SHARED_KEYWORDS) | {"encoder": encoder},
            encoders=(encoder,),
        )

    def _create_network(self, pretrained: bool) -> Candidate:
        """Return the plain CNN. Without `pretrained` it starts from random weights, whatever its recipe says."""
        keywords = {name: value for name, value in self.keywords.items() if name not in _PSEUDO_LABEL_KEYWORDS}
        return Candidate(
            name=_NETWORK_NAME if pretrained else f"{_NETWORK_NAME} from scratch",
            family=Family.NETWORK,
            gain=_NETWORK_GAIN,
            recipe=self.recipe,
            keywords=keywords if pretrained else keywords | {"pretrained": False},
        )

    def _create_pseudo_label_network(
        self, network: Candidate, teacher: Trial | None, teacher_encoders: Sequence[Encoder]
    ) -> Candidate:
        keywords = {**network.keywords, **self._select_keywords(_PSEUDO_LABEL_KEYWORDS)}
        return replace(
            network,
            name=f"{network.name} with pseudo-labels",
            gain=_PSEUDO_LABEL_NETWORK_GAIN,
            keywords={"rounds": 1} | keywords if teacher else keywords,
            encoders=tuple(teacher_encoders) if teacher else (),
            base=network,
            teacher=teacher,
        )


def _create_student(network: Candidate, encoders: Sequence[Encoder], gain: float) -> Candidate:
    return replace(
        network,
        name=f"{network.name} distilled",
        gain=gain,
        keywords={**network.keywords, "embedding_teacher": list(encoders)},
        encoders=tuple(encoders),
        base=network,
    )
