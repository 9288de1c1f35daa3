"""`optimize`: add ONNX and int8 exports to a model, and keep those that agree with float32 on real windows."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ._messages import logger
from ._storage import PathLike, check_directory_unused, create_directory_atomically, write_file
from ._validation import resolve_path
from .audio_files import AudioSource, require_clips
from .audio_segments import sample_evenly
from .ensemble import (
    Ensemble,
    Member,
    ModelSource,
    Networks,
    copy_member,
    open_model,
    open_trained_model,
)
from .ensemble_copy import save_model_copy
from .inference_autotune import compute_probability_error, is_within_tolerance
from .inference_engines import compile_with_openvino, create_eager_engine
from .inference_pipeline import InferencePipeline
from .inference_predictors import MemberPredictor
from .members import load_network
from .quantization import Int8Quantizer
from .windows import FixedWindowSplitter

_REQUIRED_PACKAGES = ("onnx", "onnxscript", "openvino")
_SAMPLE_WINDOW_COUNT = 128
_MAX_WINDOWS_PER_CLIP = 4
_REFERENCE_BATCH_SIZE = 8
_FLOAT_EXPORT_TOLERANCE = 0.01
# The first layers cost the most accuracy. Each attempt at int8 leaves a larger share of them in float32.
_FLOAT_LAYER_SHARES = (0.0, 0.05, 0.1, 0.2, 0.4)
# An export must pass the check again on other audio, so attempts end only once its errors could grow by this factor.
_INT8_ERROR_MARGIN = 1.3
_INPUT_NAME = "windows"
_METADATA_FIELDS = ("metadata_props", "doc_string")
_MAX_ERROR_TEXT_LENGTH = 200


def optimize(model: ModelSource, data: AudioSource, *, out: PathLike, networks: Networks = None) -> Ensemble:
    """Copy a model, and add ONNX and int8 exports that run faster on a CPU.

    `predict` and `submit` use an export wherever it is the fastest engine. An export that differs from float32 is
    left out, and the log says so. This needs the `fast` extra.

    Parameters
    ----------
    model : Ensemble or path
        A trained model or its directory.
    data : Dataset, path, list of paths, tuple or dict
        Typical audio. Half of a sample of it calibrates int8, and the other half checks each export. No label is used.
    out : path
        A new or empty directory for the result.
    networks : dict, list or callable, optional
        The factories of your own networks, if the model was trained with any.

    Returns
    -------
    Ensemble
        The same members and scores, with their exports.

    Examples
    --------
    >>> fast = kk.optimize("runs/base", data, out="runs/base-fast")  # doctest: +SKIP
    """
    missing_packages = [name for name in _REQUIRED_PACKAGES if not find_spec(name)]
    if missing_packages:
        raise ImportError(f"optimize needs the extra kagglekit[fast]. Run: pip install {' '.join(missing_packages)}")
    model = open_trained_model(model, networks)
    output_directory = resolve_path("out", out)
    check_directory_unused(output_directory)
    clips = list(require_clips(data, "data").values())

    members = []
    with (
        InferencePipeline(clips, durations=[]) as pipeline,
        create_directory_atomically(output_directory) as staging_directory,
    ):
        for index, member in enumerate(model.members):
            stem = f"member-{index}"
            if not member.recipe.has_mel_features:
                logger.info(f"{member.file}: copied unchanged, because an encoder is not exported.")
                members.append(copy_member(model, member, staging_directory, stem))
                continue
            windows = _sample_windows(pipeline, model, member)
            export_files = {}
            for export_name, content in _create_exports(member, load_network(model, member), windows).items():
                export_files[export_name] = f"{stem}-{export_name}.onnx"
                write_file(staging_directory / export_files[export_name], content)
            copied_member = copy_member(model, replace(member, forms={}), staging_directory, stem)
            members.append(replace(copied_member, forms=export_files))
        save_model_copy(model, staging_directory, members)
    return replace(open_model(output_directory, model.networks), metric=model.metric)


def _sample_windows(pipeline: InferencePipeline, model: Ensemble, member: Member) -> Tensor:
    predictor = MemberPredictor(model, member)
    clips = pipeline.sample_features(predictor, _SAMPLE_WINDOW_COUNT, windows_per_clip=_MAX_WINDOWS_PER_CLIP)
    if len(clips) < 2:
        raise ValueError("optimize needs at least two readable clips in data: one to calibrate on, one to check with.")
    splitter = FixedWindowSplitter(replace(member.recipe.window_config, tta=1))
    windows = list(chain.from_iterable(batch.inputs for batch in splitter.split(clips, _SAMPLE_WINDOW_COUNT)))
    return torch.stack(sample_evenly(windows, _SAMPLE_WINDOW_COUNT))


def _create_exports(member: Member, network: nn.Module, windows: Tensor) -> dict[str, bytes]:
    """Return the accurate exports of `network` by name, and log the outcome of each."""
    calibration_windows = windows[::2]
    check_windows = windows[1::2]
    reference = create_eager_engine(network, "fp32", _REFERENCE_BATCH_SIZE).compute_logits(check_windows)
    exports = {}
    outcomes = []

    def record_export(name: str, content: bytes, logits: Tensor, is_accurate: bool) -> None:
        error = compute_probability_error(logits, reference)
        outcomes.append(f"{name} {'kept' if is_accurate else 'rejected'} (mean error {error:.4f})")
        if is_accurate:
            exports[name] = content

    try:
        content = export_to_onnx(network, windows)
        logits = compile_with_openvino(content, "fp32")(check_windows)
        is_close = torch.allclose(logits, reference, atol=_FLOAT_EXPORT_TOLERANCE, rtol=_FLOAT_EXPORT_TOLERANCE)
        record_export("onnx", content, logits, is_close and is_within_tolerance(logits, reference))
        quantizer = Int8Quantizer(content, calibration_windows) if exports else None
        if quantizer and quantizer.layer_count:
            content, logits = _select_int8_export(quantizer, check_windows, reference)
            record_export("int8", content, logits, is_within_tolerance(logits, reference))
    except Exception as error:  # The exporters' errors share no type, and torch can still run the member.
        reason = str(error).strip().partition("\n")[0][:_MAX_ERROR_TEXT_LENGTH]
        outcomes.append(f"no {'int8' if exports else 'onnx'} export ({type(error).__name__}: {reason})")
    logger.info(f"{member.file}: {', '.join(outcomes)}.")
    return exports


def _select_int8_export(quantizer: Int8Quantizer, windows: Tensor, reference: Tensor) -> tuple[bytes, Tensor]:
    """Return the fastest export that is accurate with a margin, or else the last attempt, and its logits."""
    for float_layer_count in sorted({round(share * quantizer.layer_count) for share in _FLOAT_LAYER_SHARES}):
        content = quantizer.export(float_layer_count)
        logits = compile_with_openvino(content, "int8")(windows)
        if is_within_tolerance(reference.lerp(logits, _INT8_ERROR_MARGIN), reference):
            break
    return content, logits


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Temporarily turn off the exporter's usage events, and its warnings about its own internals."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), mock.patch.dict(os.environ, ORT_DISABLE_TELEMETRY="1"):
            yield
    finally:
        logging.disable(disabled_level)


def export_to_onnx(network: nn.Module, example_windows: Tensor) -> bytes:
    """Export `network` with a batch size of one, at which OpenVINO runs fastest."""
    with _silence_exporter():
        program: Any = torch.onnx.export(
            network, (example_windows[:1],), input_names=[_INPUT_NAME], dynamo=True, verbose=False
        )
    model_proto = program.model_proto
    _clear_metadata(model_proto)
    return bytes(model_proto.SerializeToString())


def _clear_metadata(message: Any) -> None:
    """Remove the exporter's debugging metadata from an ONNX message, because its stack traces hold absolute paths."""
    for field, value in message.ListFields():
        if field.name in _METADATA_FIELDS:
            message.ClearField(field.name)
        elif field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _clear_metadata(child)
