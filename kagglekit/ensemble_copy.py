"""Save a copy of a model in another directory, with the same scores, tables and attachments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ._storage import write_file
from .audio_files import Clip
from .clip_locations import CLIP_LOCATIONS_NAME, attach_clip_locations, read_clip_locations
from .ensemble import Ensemble, Member, get_out_of_fold, save_ensemble


def save_model_copy(
    model: Ensemble, output_directory: Path, members: Sequence[Member], new_clips: Mapping[str, Clip] | None = None
) -> Ensemble:
    """Save `model` in `output_directory`, which already holds the files of `members`, and reopen it.

    The clip locations become relative to `output_directory`, and `new_clips` are added to them by id.
    """
    attachments = {name: file_name for name, file_name in model.attachments.items() if name != CLIP_LOCATIONS_NAME}
    for file_name in attachments.values():
        write_file(output_directory / file_name, model.read_file(file_name))
    copied = replace(model, path=output_directory, members=list(members), attachments=attachments, identity=None)
    copied = save_ensemble(copied, get_out_of_fold(model), model.history, keep_score=True)
    return attach_clip_locations(copied, read_clip_locations(model) | dict(new_clips or {}))
