"""The inference time per clip of whole models, measured on a few real clips."""

import math
import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from ._deadline import NO_DEADLINE
from ._messages import logger
from .audio_decoding import read_headers
from .audio_files import Clip
from .audio_segments import sample_evenly
from .devices import resolve_devices
from .ensemble import Ensemble, Member
from .inference_autotune import get_architecture_key
from .inference_pipeline import InferencePipeline
from .inference_predictors import MemberPredictor
from .postprocessing import read_postprocessing

_CPU_CLIP_COUNT = 4
_GPU_CLIP_COUNT = 128  # Fewer would leave the device idle.


def measure_seconds_per_clip(models: Mapping[str, Ensemble], clips: Sequence[Clip]) -> dict[str, float]:
    """Return each model's seconds per clip in eager float32, with decoding and without loading, or NaN if unknown."""
    is_cpu = resolve_devices(None)[0].type == "cpu"
    clips = sample_evenly(clips, _CPU_CLIP_COUNT if is_cpu else _GPU_CLIP_COUNT)
    headers, _ = read_headers(clip.file for clip in clips)
    clips = [clip for clip in clips if clip.file in headers]
    if not clips:
        logger.info("inference_seconds is unknown, because the held-out audio was not found.")
        return dict.fromkeys(models, math.nan)
    durations = [clip.get_duration(headers[clip.file].duration_seconds) for clip in clips]

    # Models of equal cost share one measurement, so that timing noise does not look like a difference.
    seconds_by_cost: dict[Hashable, float] = {}
    seconds_by_name = {}
    for name, model in models.items():
        cost_key = (read_postprocessing(model).tta, *map(_get_cost_key, model.members))
        try:
            if cost_key not in seconds_by_cost:
                seconds_by_cost[cost_key] = _measure_model(model, clips, durations) / len(clips)
        except (ValueError, ImportError) as error:  # A factory or an encoder's runtime is missing.
            logger.info(f"inference_seconds of {name} is unknown. {error}")
        seconds_by_name[name] = seconds_by_cost.get(cost_key, math.nan)
    return seconds_by_name


def _get_cost_key(member: Member) -> Hashable:
    recipe = member.recipe
    return get_architecture_key(member), recipe.sample_rate, recipe.n_fft, recipe.window_seconds


def _measure_model(model: Ensemble, clips: Sequence[Clip], durations: Sequence[float]) -> float:
    """Time one member of each architecture on `clips`, and add the forward passes of the other members."""
    model.check_factories()
    member_counts = Counter(map(_get_cost_key, model.members))
    predictors = {
        key: MemberPredictor(model, member)
        for key, member in {_get_cost_key(member): member for member in model.members}.items()
    }
    with InferencePipeline(clips, durations, resolve_devices(None)) as pipeline:
        pipeline.load(list(predictors.values()))
        repeated_seconds = sum(
            (member_counts[key] - 1) * pipeline.estimate_run_seconds(predictor, NO_DEADLINE)
            for key, predictor in predictors.items()
        )
        start_time = time.perf_counter()
        list(pipeline.run(list(predictors.values())))
        return time.perf_counter() - start_time + repeated_seconds
