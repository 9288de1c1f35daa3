"""Combining several models into one Ensemble with an unbiased out-of-fold score."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from ._messages import logger
from ._storage import PathLike, check_directory_unused, create_directory_atomically
from ._validation import check_choice, check_type, resolve_path
from .aggregation import MEAN_METHODS, WeightedMean, check_weight_types, normalize_class_weights
from .blending_predictions import RunPredictions, align_columns, assign_run_indices, get_folds, stack_run_predictions
from .blending_ranks import QUANTILES_NAME, compute_quantiles, serialize_quantiles
from .blending_weights import fit_weights
from .clip_locations import attach_clip_locations, merge_clip_locations
from .dataset import check_weights, join_classes
from .ensemble import (
    Ensemble,
    Member,
    ModelSource,
    NetworkFactory,
    OutOfFold,
    attach_file,
    copy_member,
    open_model,
    open_trained_model,
    save_ensemble,
)
from .event_settings import blend_event_settings, save_event_settings
from .metrics import resolve_metric
from .postprocessing import POSTPROCESSING_NAME, remove_postprocessing

_MIN_RUN_WEIGHT = 1e-300  # prevents division by zero for a run whose models all have weight 0


def blend(
    models: Sequence[ModelSource],
    *,
    out: PathLike,
    weights: Sequence[float] | str | None = None,
    method: str = "geometric",
) -> Ensemble:
    """Combine models into one Ensemble over the union of their classes.

    Parameters
    ----------
    models : list of Ensemble, str or Path
        The models, or their directories.
    out : str or Path
        A new or empty directory, to which the members' files are copied.
    weights : sequence of float or "fit", optional
        One weight per model, which is divided among its members. By default the models have equal weights, and the
        parts of a run that was split with `only_folds` count as one model. "fit" maximizes the first model's
        metric on the out-of-fold predictions, and takes equal weights or a single model where those do better. Each
        fold is then scored with the choice that the other folds make.
    method : {"geometric", "logit", "arithmetic", "rank"}, default "geometric"
        The mean that combines the members' probabilities. "logit" averages their log odds, so that a score near 1
        counts as much as one near 0. "rank" averages their ranks among each model's out-of-fold predictions of the
        same class, which suits a metric that is computed per class, such as macro AUC.

    Returns
    -------
    Ensemble
        The blend. Its `score` is None unless every model has out-of-fold predictions. The models'
        post-processing is not kept: call `fit_postprocessing` on the blend.

    Examples
    --------
    >>> kk.blend(["resnet", "efficientnet"], out="blend", weights=[0.7, 0.3])  # doctest: +SKIP
    >>> kk.blend(["resnet", "efficientnet"], out="fitted-blend", weights="fit")  # doctest: +SKIP
    """
    check_choice("method", method, MEAN_METHODS)
    check_type("models", models, list | tuple, "a list of Ensembles or model directories")
    for model in models:
        check_type("Each item of models", model, Ensemble | str | os.PathLike, "an Ensemble or a model directory")
    output_directory = resolve_path("out", out)
    if isinstance(weights, str):
        check_choice("weights", weights, ["fit"])
        provided_weights = None
    else:
        check_weight_types(weights)
        provided_weights = weights
    model_weights = check_weights(provided_weights, len(models), "model")
    ensembles = _rename_conflicting_factories([_open_part(model) for model in models])
    check_directory_unused(output_directory)

    classes = join_classes([model.classes for model in ensembles])
    run_indices = assign_run_indices(ensembles)
    predictions = stack_run_predictions(ensembles, run_indices, classes, method)
    quantiles = None
    if method == "rank":
        predictions, quantiles = _convert_to_ranks(ensembles, predictions)
    if provided_weights is None:
        run_weights = np.ones(run_indices.max() + 1)
        fold_counts = np.array([len(get_folds(model)) for model in ensembles])
        run_fractions = _normalize_within_runs(fold_counts, run_indices)
    else:
        run_weights = np.bincount(run_indices, weights=model_weights)
        run_fractions = _normalize_within_runs(model_weights, run_indices)

    out_of_fold = None
    should_fit = isinstance(weights, str)
    if should_fit:
        if predictions is None or not predictions.is_aligned:
            raise ValueError("weights='fit' needs out-of-fold predictions for the same ids and folds in every model.")
        fit_on_rows = partial(fit_weights, predictions, objective=resolve_metric(ensembles[0].metric))
        run_weights = fit_on_rows(np.ones(len(predictions.folds), bool))
        out_of_fold = predictions.create_out_of_fold(predictions.compute_cross_fitted_mean(fit_on_rows))
    elif predictions is not None:
        out_of_fold = predictions.create_out_of_fold(predictions.compute_mean(run_weights))
    model_weights = run_weights[run_indices] * run_fractions
    if should_fit:
        logger.info(f"Fitted weights: {', '.join(f'{weight:.3f}' for weight in model_weights)}")

    blended = write_blend(
        output_directory,
        models=ensembles,
        model_weights=model_weights,
        classes=classes,
        method=method,
        out_of_fold=out_of_fold,
        quantiles=[quantiles[run_index] for run_index in run_indices] if quantiles else None,
    )
    logger.info(repr(blended))
    return blended


def _open_part(source: ModelSource) -> Ensemble:
    """Open one of the models to blend, without the post-processing that only suits its own scores."""
    model = open_trained_model(source)
    if model.method == "rank":
        raise ValueError(f"{model.path} is a rank blend, which cannot be blended again. Pass the models that it joins.")
    if POSTPROCESSING_NAME in model.attachments:
        logger.info(f"The post-processing of {model.path} is not kept. Call fit_postprocessing on the blend.")
    return remove_postprocessing(model)


def _convert_to_ranks(
    models: Sequence[Ensemble], predictions: RunPredictions | None
) -> tuple[RunPredictions, list[np.ndarray]]:
    """Return the predictions as ranks, and each run's quantiles."""
    if predictions is None:
        raise ValueError(
            "method='rank' needs out-of-fold predictions with distinct ids in every model, because it stores their "
            "quantiles. Train with folds or valid=, or pass another method."
        )
    for model in models:
        # Its out-of-fold predictions are means, whose quantiles are not those of any one member.
        if len({member.run for member in model.members}) > 1:
            raise ValueError(
                f"method='rank' cannot rank {model.path}, which is a blend. Pass the models that it joins."
            )
    quantiles = [compute_quantiles(scores) for scores in predictions.scores]
    return predictions.convert_to_ranks(quantiles), quantiles


def write_blend(
    output_directory: Path,
    *,
    models: Sequence[Ensemble],
    model_weights: np.ndarray,
    classes: list[str],
    method: str,
    out_of_fold: OutOfFold | None,
    quantiles: Sequence[np.ndarray] | None = None,
) -> Ensemble:
    """Write a blend whose weights and out-of-fold scores are known. A rank blend needs each model's `quantiles`."""
    member_weights = []
    priors = WeightedMean(1, classes, "arithmetic")
    factories: dict[str, NetworkFactory] = {}
    for model, model_weight in zip(models, model_weights, strict=True):
        class_weights = align_columns(normalize_class_weights(model.weights), model.classes, classes)
        member_weights.append(class_weights * model_weight)
        priors.add(model.priors[np.newaxis], model.classes, model_weight)
        factories.update(model.networks)
    history = pd.concat([model.history.assign(model=index) for index, model in enumerate(models)])
    event_settings = blend_event_settings(models, model_weights, classes)

    with create_directory_atomically(output_directory) as staging_directory:
        blended = Ensemble(
            path=staging_directory,
            classes=classes,
            members=_copy_members(models, staging_directory),
            weights=np.concatenate(member_weights),
            priors=priors.compute()[0],
            method=method,
            metric=models[0].metric,
            finished=all(model.finished for model in models),
        )
        blended = save_ensemble(blended, out_of_fold, history)
        if quantiles:
            blended = attach_file(blended, QUANTILES_NAME, serialize_quantiles(models, quantiles, classes))
        if event_settings is not None:
            blended = save_event_settings(blended, event_settings)
        attach_clip_locations(blended, merge_clip_locations(models))
    return replace(open_model(output_directory, factories), metric=blended.metric)


def _copy_members(models: Sequence[Ensemble], output_directory: Path) -> list[Member]:
    members: list[Member] = []
    for model in models:
        for member in model.members:
            members.append(copy_member(model, member, output_directory, f"member-{len(members)}"))
    return members


def _rename_conflicting_factories(models: Sequence[Ensemble]) -> list[Ensemble]:
    """Add a suffix to each factory name, such as <lambda>, that an earlier member uses for a different network."""
    # The class count is part of the key, because one factory builds different layers for different counts.
    layer_digests_by_key: dict[tuple[str, int], list[str | None]] = {}
    renamed_models = []
    for model in models:
        members = []
        factories = {}
        for member in model.members:
            if not member.network:
                members.append(member)
                continue
            layer_digests = layer_digests_by_key.setdefault((member.network, len(member.classes)), [])
            is_new_network = member.layers not in layer_digests
            if is_new_network:
                layer_digests.append(member.layers)
            network_index = layer_digests.index(member.layers)
            name = member.network
            if network_index > 0:
                name = f"{member.network}-{network_index + 1}"
                if is_new_network:
                    logger.info(f"Renamed the network {member.network!r} of {model.path} to {name!r}: name conflict.")
            if member.network in model.networks:
                factories[name] = model.networks[member.network]
            members.append(replace(member, network=name))
        renamed_models.append(replace(model, members=members, networks=factories))
    return renamed_models


def _normalize_within_runs(model_weights: np.ndarray, run_indices: np.ndarray) -> np.ndarray:
    """Return each model's fraction of the total weight of its run."""
    run_totals = np.maximum(np.bincount(run_indices, weights=model_weights), _MIN_RUN_WEIGHT)
    return model_weights / run_totals[run_indices]
