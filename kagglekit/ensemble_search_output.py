"""Build the model of a search from its candidates, and replace the one in `out` atomically."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ._deadline import Deadline
from .audio_files import Clip
from .blending import write_blend
from .blending_predictions import stack_run_predictions
from .clip_locations import attach_clip_locations, read_clip_locations
from .ensemble import MANIFEST_NAME, Ensemble, open_model, save_ensemble
from .ensemble_search_selection import allocate_folds, select_blend
from .metrics import resolve_metric
from .postprocessing import Postprocessing, SegmentOrder, save_postprocessing

# A geometric mean lets a network's very low score veto a probe's very high one, but not the reverse.
_METHOD = "logit"


@dataclass(frozen=True)
class BlendPart:
    """A candidate's model, its weight in the previous blend, and the inference time of one of its `units`."""

    model: Ensemble
    previous_weight: float
    unit_seconds: float

    @property
    def units(self) -> list[list[int]]:
        """The member indices of each part that can be dropped."""
        return list_member_units(self.model)


def list_member_units(model: Ensemble) -> list[list[int]]:
    """Return the member indices of each fold. A probe is one unit, because its folds share the encoders' time."""
    indices_by_fold: dict[int | None, list[int]] = {}
    for index, member in enumerate(model.members):
        indices_by_fold.setdefault(None if member.recipe.frozen_encoders else member.fold, []).append(index)
    return list(indices_by_fold.values())


def select_units(model: Ensemble, unit_count: int) -> Ensemble:
    """Return a view of `model` with only its first `unit_count` units."""
    indices = [index for unit in list_member_units(model)[:unit_count] for index in unit]
    members = [model.members[index] for index in indices]
    return replace(model, members=members, weights=model.weights[indices])


def build_model(
    parts: Sequence[BlendPart],
    clips_by_id: Mapping[str, Clip],
    directory: Path,
    *,
    inference_budget: float,
    training_seconds: float,
    deadline: Deadline,
) -> tuple[Ensemble, np.ndarray]:
    """Write the best blend of `parts` to the new `directory`. Return it with the weight of each part."""
    models = [part.model for part in parts]
    predictions = stack_run_predictions(models, np.arange(len(models)), models[0].classes, _METHOD)
    if predictions is None:
        raise ValueError(
            "data has duplicate ids, so the candidates' predictions cannot be aligned. Make them distinct."
        )
    costs = np.array([part.unit_seconds for part in parts])
    selection = select_blend(
        predictions,
        resolve_metric(models[0].metric),
        SegmentOrder.from_clips([clips_by_id[clip_id] for clip_id in predictions.truth.index]),
        costs=costs,
        budget=inference_budget,
        previous_weights=np.array([part.previous_weight for part in parts]),
        deadline=deadline,
    )
    unit_counts = allocate_folds(selection.weights, costs, [len(part.units) for part in parts], inference_budget)
    selected_models = [select_units(model, count) for model, count in zip(models, unit_counts, strict=True) if count]
    deadline.check()
    # `blend` would score the final weights on the clips that selected them.
    model = write_blend(
        directory,
        models=selected_models,
        model_weights=selection.weights[selection.weights > 0],
        classes=models[0].classes,
        method=_METHOD,
        out_of_fold=None,
    )
    out_of_fold = predictions.create_out_of_fold(selection.unprocessed_scores)
    renamed = replace(_name_members_by_content(model), training_seconds=training_seconds)
    model = save_ensemble(renamed, out_of_fold, model.history)
    out_of_fold = predictions.create_out_of_fold(selection.scores)
    if selection.postprocessing != Postprocessing() or not np.allclose(selection.scores, selection.unprocessed_scores):
        model = save_postprocessing(model, selection.postprocessing, out_of_fold)
    return model, selection.weights


def _name_members_by_content(model: Ensemble) -> Ensemble:
    """Rename the members' files, so that none replaces a different file of the previous model."""

    def rename_file(file_name: str) -> str:
        path = model.path / file_name
        _, checksum = model.files[file_name]
        return path.rename(path.with_stem(f"{path.stem}-{checksum:08x}")).name

    members = []
    for member in model.members:
        export_files = {export_name: rename_file(file_name) for export_name, file_name in member.forms.items()}
        members.append(replace(member, file=rename_file(member.file), forms=export_files))
    return replace(model, members=members)


def install_model(model: Ensemble, directory: Path) -> Ensemble:
    """Move `model` into `directory`, which holds a complete model at every moment if it held one before."""
    clips_by_id = read_clip_locations(model)
    previous_names = open_model(directory).files if (directory / MANIFEST_NAME).exists() else {}
    for name in [*model.files, MANIFEST_NAME]:
        (model.path / name).replace(directory / name)
    for name in previous_names.keys() - model.files.keys():
        (directory / name).unlink(missing_ok=True)
    return attach_clip_locations(replace(model, path=directory), clips_by_id)
