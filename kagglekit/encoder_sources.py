"""Read an encoder's weights as one file: from the user's path, or from a checkpoint in a directory or on the hub."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ._concurrency import call_with_deadline
from ._deadline import Deadline
from ._messages import format_list, logger
from .encoder_transformers import get_family
from .encoders import Encoder, EncoderFormat

_HUB_TIMEOUT_SECONDS = 10
_CONFIG_NAME = "config.json"
_PREPROCESSOR_NAME = "preprocessor_config.json"
_WEIGHTS_NAMES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_HTTP_UNAUTHORIZED = 401
_HTTP_FORBIDDEN = 403
_HTTP_NOT_FOUND = 404


def read_encoder_content(encoder: Encoder) -> bytes:
    """Return the file that a model directory stores. Of a checkpoint, that is only the part that encodes audio."""
    if encoder.format is not EncoderFormat.TRANSFORMERS:
        path = Path(encoder.source).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"The encoder {str(encoder.source)!r} is not a file. Check the path.")
        return path.read_bytes()
    family = get_family(read_transformers_settings(encoder)["model"])
    tensors = family.select_tensors(_read_checkpoint(encoder))
    return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})


def read_transformers_settings(encoder: Encoder) -> dict[str, Any]:
    """Return the `model` and `preprocessor` configurations of a checkpoint."""
    model = json.loads(_require_file(encoder, _CONFIG_NAME).read_bytes())
    get_family(model)  # An unsupported model is reported as such, and not as lacking a preprocessor.
    preprocessor = json.loads(_require_file(encoder, _PREPROCESSOR_NAME).read_bytes())
    return {"model": model, "preprocessor": preprocessor}


def read_class_names(encoder: Encoder) -> list[str]:
    """Return the `class_names` of `encoder` as a list, which is empty if it has none."""
    if encoder.class_names is None or isinstance(encoder.class_names, tuple):
        return list(encoder.class_names or ())
    path = Path(str(encoder.class_names)).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"class_names={str(path)!r} is not a file. Pass a text file or a list of names.")
    return path.read_text(encoding="utf-8-sig").strip().splitlines()


def _read_checkpoint(encoder: Encoder) -> Mapping[str, Tensor]:
    path = next(filter(None, (_find_file(encoder, name) for name in _WEIGHTS_NAMES)), None)
    if path is None:
        raise FileNotFoundError(f"The encoder {encoder.name} has no weights: none of {format_list(_WEIGHTS_NAMES)}.")
    if path.suffix == ".bin":
        return torch.load(path, map_location="cpu", weights_only=True)
    paths = [path]
    if path.suffix == ".json":
        shard_names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        paths = [_require_file(encoder, Path(name).name) for name in shard_names]
    tensors: dict[str, Tensor] = {}
    for shard_path in paths:
        try:
            tensors |= safetensors.torch.load_file(shard_path)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{shard_path} is damaged ({error}). Download or copy it again.") from None
    return tensors


def _require_file(encoder: Encoder, file_name: str) -> Path:
    path = _find_file(encoder, file_name)
    if path is None:
        raise FileNotFoundError(
            f"The encoder {str(encoder.source)!r} has no {file_name}. Pass a transformers model of audio, or an .onnx "
            "or .tflite file."
        )
    return path


def _find_file(encoder: Encoder, file_name: str) -> Path | None:
    """Return the local path of one file of a checkpoint, or None if the checkpoint lacks it."""
    source = str(encoder.source)
    directory = Path(source).expanduser()
    if directory.is_dir():
        return directory / file_name if (directory / file_name).is_file() else None
    if not isinstance(encoder.source, str) or source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise FileNotFoundError(f"The encoder {source!r} is not a directory, an .onnx file or a .tflite file.")
    return _download_file(source, file_name)


def _download_file(repository: str, file_name: str) -> Path | None:
    """Return a file of the hub's local cache, which is used without any request if it holds that file."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, file_name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        # When offline, the download would retry for a minute.
        url = huggingface_hub.hf_hub_url(repository, file_name)
        call_with_deadline(Deadline.after(_HUB_TIMEOUT_SECONDS), lambda: huggingface_hub.get_hf_file_metadata(url))
        logger.info(f"Downloading {file_name} of {repository}.")
        return Path(huggingface_hub.hf_hub_download(repository, file_name))
    except Exception as error:  # The hub's client and its HTTP library raise many types.
        if isinstance(error, errors.EntryNotFoundError) and _get_status_code(error) == _HTTP_NOT_FOUND:
            return None
        raise explain_hub_error(repository, error) from error


def _get_status_code(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def explain_hub_error(repository: str, error: Exception) -> OSError:
    """Return an error that tells a wrong name, a refusal and a missing network apart."""
    from huggingface_hub import errors

    status_code = _get_status_code(error)
    if status_code == _HTTP_FORBIDDEN or isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"The Hugging Face hub refuses access to the encoder {repository!r} (HTTP {status_code}). If it is gated, "
            "accept its terms and run `hf auth login`. If a proxy blocks it, pass a directory with a copy."
        )
    if status_code in (_HTTP_UNAUTHORIZED, _HTTP_NOT_FOUND) or isinstance(error, errors.HFValidationError):
        return FileNotFoundError(
            f"The encoder {repository!r} is neither a local directory nor a model on the Hugging Face hub. Check the "
            "name, which has the form 'openai/whisper-tiny'. For a private model, run `hf auth login`."
        )
    return ConnectionError(
        f"Cannot reach the Hugging Face hub to download the encoder {repository!r} ({type(error).__name__}). With no "
        "internet, download it elsewhere and pass its directory."
    )
