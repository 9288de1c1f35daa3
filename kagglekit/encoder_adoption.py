"""`adopt_encoder`: save an encoder's own class scores as a model, with no training."""

from collections.abc import Sequence

import numpy as np
import torch

from ._messages import format_list
from ._storage import PathLike, check_directory_unused, create_directory_atomically
from ._validation import resolve_path
from .encoder_features import write_encoder_files
from .encoder_runtimes import DEFAULT_INPUT_SECONDS, resolve_encoder
from .encoders import ClassMap, EncoderSource, parse_encoder
from .ensemble import Ensemble, Member, open_model, save_ensemble
from .members import list_class_names, write_member
from .models import resolve_network_settings
from .presets import get_recipe
from .probe import NO_COLUMN, ProbeHead, locate_columns, match_classes
from .serializers import compute_digest


def adopt_encoder(
    encoder: EncoderSource, classes: Sequence[str], *, out: PathLike, class_map: ClassMap | None = None
) -> Ensemble:
    """Save an encoder's own class scores as a model, with no training.

    Parameters
    ----------
    encoder : Encoder, str or path
        A model with class scores: an AST classifier, or a file with `class_names`.
    classes : list of str
        The model's classes. Each gets the encoder's score of the same name, whatever its case and with an underscore
        for a space. A class with no match gets a constant score, and no weight in a blend.
    out : str or path
        The directory to create. It must be absent or empty.
    class_map : dict, optional
        The encoder's name for a class, or a list of names, of which the highest score counts.

    Returns
    -------
    Ensemble
        A model with one member, which scores a clip by its best window. Its `score` is None.

    Examples
    --------
    >>> perch = kk.Encoder("perch_v2.onnx", class_names="perch_names.txt")  # doctest: +SKIP
    >>> kk.adopt_encoder(perch, ["tawowl1"], out="runs/perch", class_map={"tawowl1": "Strix aluco"})  # doctest: +SKIP
    """
    source = parse_encoder("encoder", encoder)
    class_names = list_class_names(classes)
    output_directory = resolve_path("out", out)
    check_directory_unused(output_directory)
    recipe = get_recipe("probe", class_map=class_map)
    resolved = resolve_encoder(source)
    config = resolved.config
    if not config.score_count:
        raise ValueError(f"The encoder {config.name} has no class scores. For a file, pass Encoder(..., class_names=).")
    window_seconds = max(DEFAULT_INPUT_SECONDS, config.input_seconds)
    layouts = locate_columns([config], window_seconds)
    score_columns = match_classes(class_names, [resolved.class_names], layouts, recipe.class_map)
    is_matched = score_columns[:, 0] != NO_COLUMN
    if not is_matched.any():
        raise ValueError(
            f"None of classes is among those of {config.name}: {format_list(resolved.class_names)}. Pass class_map=."
        )

    head = ProbeHead(int(is_matched.sum()), layouts)
    head.score_columns = torch.from_numpy(score_columns[is_matched])
    recipe = recipe.replace(encoder=config, sample_rate=config.sample_rate, window_seconds=window_seconds)
    member = Member(
        file="member-0.safetensors",
        recipe=resolve_network_settings(recipe),
        classes=[name for name, matched in zip(class_names, is_matched, strict=True) if matched],
        run=compute_digest(config.digest, class_names, score_columns),
    )
    with create_directory_atomically(output_directory) as staging_directory:
        write_encoder_files([resolved], staging_directory)
        # An encoder counts as having seen no labels, so it is a leak-free teacher of every fold.
        write_member(staging_directory / member.file, head.state_dict(), member.recipe, seen=np.zeros(0, "int64"))
        model = Ensemble(
            path=staging_directory,
            classes=class_names,
            members=[member],
            weights=is_matched[np.newaxis].astype(float),
            priors=np.full(len(class_names), 1 / max(2, len(class_names))),
        )
        save_ensemble(model)
    return open_model(output_directory)
