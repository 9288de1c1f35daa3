"""Plots of clips, batches, training and scores. Each function returns a matplotlib Figure."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from . import metrics
from ._validation import check_count, check_type, resolve_path
from .audio_segments import sample_evenly
from .dataset import Dataset, check_dataset
from .ensemble import MANIFEST_NAME, Ensemble, ModelSource, open_model
from .metrics import POSITIVE_THRESHOLD
from .model_comparison import ModelCollection, open_named_models
from .plots_base import create_figure, format_label
from .plots_clip import clip as clip
from .plots_events import events as events
from .prediction_errors import (
    compute_class_scores,
    compute_confusion_matrix,
    list_label_outcomes,
    resolve_display_metric,
)
from .presets import get_recipe
from .recipes import Recipe, RecipeKeywords
from .train_history import HISTORY_NAME, read_history_file

_MAX_COOCCURRENCE_CLASSES = 40
_BATCH_SOURCE_CLIP_COUNT = 64
_BATCH_COLUMN_COUNT = 4
_MIN_DISPLAYED_TARGET = 0.05
_MAX_ANNOTATED_CLASSES = 30
_MAX_BAR_LABEL_COUNT = 60
_HISTORY_AXIS_LABELS = {"loss": "training loss", "valid_loss": "validation loss", "valid_score": "validation score"}
_MAX_POINTS_WITH_MARKERS = 15
_LINE_STYLES = ("-", "--", ":", "-.")
_COLOR_COUNT = 10  # in matplotlib's default cycle


def _load_out_of_fold(model: ModelSource) -> tuple[Ensemble, pd.DataFrame, pd.DataFrame]:
    model = open_model(model)
    if model.oof is None:
        raise ValueError(f"{model.path} has no out-of-fold predictions to plot. Train it with two or more folds.")
    return model, model.oof_truth, model.oof


def batch(
    data: Dataset, recipe: str | Recipe = "default", *, count: int = 8, **overrides: Unpack[RecipeKeywords]
) -> Figure:
    """Plot training windows after augmentation, as the network receives them, with their targets.

    Parameters
    ----------
    data : Dataset
        The clips to draw from.
    recipe : str or Recipe, default "default"
        The recipe whose features and augmentation apply.
    count : int, default 8
        The number of windows.
    **overrides
        Recipe keywords.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> kk.plots.batch(data, spec_augment=0.3)  # doctest: +SKIP
    """
    check_dataset("data", data)
    check_count("count", count)
    recipe = get_recipe(recipe, **overrides).replace(folds=1, semi="none", batch_size=count)
    if not recipe.has_mel_features:
        raise ValueError(f"encoder_mode={recipe.encoder_mode!r} has no log-mel windows to plot. Pass another recipe.")
    windows, targets = _sample_training_batch(data, recipe, count)
    row_count = math.ceil(count / _BATCH_COLUMN_COUNT)
    figure, grid = create_figure(row_count, min(_BATCH_COLUMN_COUNT, count), size=(12, 2.4 * row_count), squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, window, target in zip(grid.flat, windows, targets, strict=False):
        axes.imshow(window[0], origin="lower", aspect="auto", cmap="magma")
        columns = [column for column in np.argsort(-target)[:3] if target[column] >= _MIN_DISPLAYED_TARGET]
        labels = [f"{format_label(data.classes[column])} {target[column]:.2g}" for column in columns]
        axes.set_title("\n".join(labels) or "no label", fontsize=9)
    return figure


def _sample_training_batch(data: Dataset, recipe: Recipe, count: int) -> tuple[np.ndarray, np.ndarray]:
    from ._process_state import fork_random_state
    from .devices import CPU
    from .train_batches import TrainingStage, iterate_batches
    from .train_data import Role
    from .train_plan import create_training_plan

    subset = data[sample_evenly(range(len(data)), _BATCH_SOURCE_CLIP_COUNT)]
    plan, features = create_training_plan({Role.DATA: subset}, recipe).load_features(cache=None)
    stage = TrainingStage(
        recipe=plan.recipe,
        features=features,
        clips=plan.data.list_bounded_clips(),
        samples=plan.data.select_roles(Role.DATA),
        epoch_size=count,
        seed=(recipe.seed,),
    )
    with fork_random_state(CPU):
        (windows, targets, _), _ = next(iterate_batches(stage, 0, CPU)).augment(plan.recipe)
    if targets.ndim == 3:  # With events, the frame targets follow the window's.
        targets = targets[:, :, 0]
    return windows.numpy(), targets.numpy()


def history(model: ModelSource | ModelCollection) -> Figure:
    """Plot the training loss, the validation loss and the validation score by epoch.

    Parameters
    ----------
    model : Ensemble or path, or a list or dict of them
        One model gets a curve per fold. Several runs, or those of a blend, get a curve each: the mean of its folds.
        A single directory may also hold a run that is still training, or that was killed.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> kk.plots.history("runs/base")  # doctest: +SKIP
    >>> kk.plots.history(["runs/base", "runs/mixup"])  # doctest: +SKIP
    """
    tables = _collect_histories(model)
    if not tables:
        raise ValueError("model has no training history: it was adopted, or has finished no epoch.")
    columns = [name for name in _HISTORY_AXIS_LABELS if any(table[name].notna().any() for table in tables.values())]
    figure, grid = create_figure(1, len(columns), size=(2 + 3.5 * len(columns), 3.4), squeeze=False)
    for axes, column in zip(grid.flat, columns, strict=True):
        for index, table in enumerate(tables.values()):
            curve = table[column].dropna()
            axes.plot(
                curve,
                color=f"C{index}",
                linestyle=_LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)],
                marker="." if len(curve) < _MAX_POINTS_WITH_MARKERS else None,
            )
        axes.set(xlabel="epoch", title=_HISTORY_AXIS_LABELS[column])
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.grid(alpha=0.25)
    figure.legend(grid.flat[0].lines, map(format_label, tables), loc="outside right upper")
    return figure


def _read_history(model: ModelSource) -> pd.DataFrame:
    """Return the history of `model`. A run has no manifest until its first call of `train` returns."""
    if not isinstance(model, Ensemble):
        directory = resolve_path("model", model)
        rows = [] if (directory / MANIFEST_NAME).exists() else read_history_file(directory / HISTORY_NAME)
        if rows:
            return pd.DataFrame(rows)
    return open_model(model).history


def _collect_histories(model: ModelSource | ModelCollection) -> dict[str, pd.DataFrame]:
    """Return the table of each curve, indexed by epoch, by its label."""
    if isinstance(model, Ensemble | str | os.PathLike):
        table = _read_history(model)
        key = "model" if "model" in table else "fold"
        tables = {f"{key} {value}": rows for value, rows in table.groupby(key)}
    else:
        tables = {name: item.history for name, item in open_named_models(model).items()}
    curves = {}
    for label, table in tables.items():
        if "score" in table:  # Format 1 has this name for the validation score.
            table = table.assign(valid_score=table.get("valid_score", table["score"]).fillna(table["score"]))
        table = table.reindex(columns=["epoch", *_HISTORY_AXIS_LABELS]).astype(float)
        if table["loss"].notna().any():
            curves[label] = table.groupby("epoch").mean()
    return curves


def class_scores(model: ModelSource, *, worst: int = 30) -> Figure:
    """Plot the out-of-fold scores of the weakest classes in the model's metric, with their clip counts.

    Parameters
    ----------
    model : Ensemble or path
        A model with out-of-fold predictions.
    worst : int, default 30
        The number of classes to name. If there are more, a second panel shows all scores in order.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> kk.plots.class_scores("runs/base", worst=10)  # doctest: +SKIP
    """
    check_count("worst", worst)
    model, truth, scores = _load_out_of_fold(model)
    values = compute_class_scores(truth, scores, resolve_display_metric(model.metric)).dropna().sort_values()
    metric = values.name
    weakest = values.iloc[:worst]
    panel_count = 2 if len(values) > worst else 1
    figure, grid = create_figure(1, panel_count, size=(3 + 4 * panel_count, 1.2 + 0.22 * len(weakest)), squeeze=False)
    labels = [f"{format_label(name)} ({(truth[name] >= POSITIVE_THRESHOLD).sum()})" for name in weakest.index]
    grid[0, 0].barh(range(len(weakest)), weakest, tick_label=labels)
    grid[0, 0].set(xlabel=metric, xlim=(0, 1), ylim=(len(weakest) - 0.4, -0.6), title="Weakest classes (clips)")
    if panel_count == 2:
        grid[0, 1].plot(values.to_numpy())
        grid[0, 1].set(xlabel="classes, weakest first", ylabel=metric, ylim=(0, 1.02), title=f"All {len(values)}")
    return figure


def confusion(model: ModelSource, *, top: int = 20) -> Figure:
    """Plot the out-of-fold confusion matrix.

    A label counts as confused with the clip's highest-scoring wrong class if that ranks above it. With one label per
    clip, this is the usual matrix of the top prediction.

    Parameters
    ----------
    model : Ensemble or path
        A model with out-of-fold predictions.
    top : int, default 20
        The largest number of classes to draw. If there are more, those of the most confused pairs are drawn.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> kk.plots.confusion("runs/base", top=10)  # doctest: +SKIP
    """
    check_count("top", top)
    model, truth, scores = _load_out_of_fold(model)
    outcomes = list_label_outcomes(truth.to_numpy(), scores.to_numpy())
    table = compute_confusion_matrix(outcomes, len(model.classes), top)
    counts = table.to_numpy()
    # The diagonal is left out of the colour scale, which it would otherwise take up.
    error_counts = np.where(np.eye(len(counts), dtype=bool), np.nan, counts)
    max_count = np.nanmax(error_counts, initial=1)
    side_inches = 3 + 0.22 * len(counts)
    figure, axes = create_figure(size=(side_inches + 1, side_inches))
    image = axes.imshow(error_counts, cmap="Reds", vmin=0, vmax=max_count)
    figure.colorbar(image, label="clips", shrink=0.7, ticks=MaxNLocator(integer=True))
    if len(counts) <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(counts):
            color = "white" if error_counts[row, column] > max_count / 2 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=7, color=color)
    _label_matrix(axes, [model.classes[column] for column in table.index], len(model.classes))
    axes.set(xlabel="predicted", ylabel="true")
    return figure


def _label_matrix(axes: Axes, names: Sequence[str], class_count: int) -> None:
    labels = [format_label(name) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90, fontsize=8)
    axes.set_yticks(range(len(names)), labels, fontsize=8)
    axes.set_title(f"{len(names)} of {class_count} classes")


def precision_recall(model: ModelSource, classes: Sequence[str] | None = None) -> Figure:
    """Plot out-of-fold precision against recall, for all classes together and for some on their own.

    Parameters
    ----------
    model : Ensemble or path
        A model with out-of-fold predictions.
    classes : list of str, optional
        The classes that get their own curve. By default the five weakest.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> kk.plots.precision_recall("runs/base", ["Bark", "Meow"])  # doctest: +SKIP
    """
    from sklearn.metrics import precision_recall_curve

    if isinstance(classes, str):
        raise TypeError(f"classes must be a list of class names, such as [{classes!r}].")
    check_type("classes", classes, Iterable | None, "a list of class names")
    model, truth, scores = _load_out_of_fold(model)
    if classes is None:
        areas = pd.Series(metrics.per_class(truth, scores, "auprc"), model.classes)
        classes = list(areas.dropna().nsmallest(5).index)
    figure, axes = create_figure(size=(8, 4.5))
    labels = []

    def draw_curve(label: str, targets: np.ndarray, values: np.ndarray, **style: Any) -> None:
        is_known = ~np.isnan(targets)
        precision, recall, _ = precision_recall_curve(targets[is_known] >= POSITIVE_THRESHOLD, values[is_known])
        axes.plot(recall, precision, **style)
        labels.append(f"{label}: {metrics.auprc(targets, values):.3f}")

    draw_curve("all classes", truth.to_numpy().ravel(), scores.to_numpy().ravel(), color="black", linewidth=2.5)
    for name in classes:
        if name not in model.classes:
            raise ValueError(f"classes= names {name!r}, but the model has no such class.")
        draw_curve(format_label(name), truth[name].to_numpy(), scores[name].to_numpy(), linewidth=1)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.legend(axes.lines, labels, title="AUPRC", loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def cooccurrence(data: Dataset) -> Figure:
    """Plot how many clips contain each pair of classes, for the 40 classes that co-occur most.

    If no clip has two classes, the clip count of each class is drawn instead.

    Parameters
    ----------
    data : Dataset
        The labelled clips.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> kk.plots.cooccurrence(data)  # doctest: +SKIP
    """
    check_dataset("data", data)
    is_positive = (data.targets >= POSITIVE_THRESHOLD).astype("float32")
    other_label_counts = is_positive.sum(axis=1, keepdims=True) - 1
    cooccurrence_totals = (is_positive * other_label_counts).sum(axis=0)
    if not cooccurrence_totals.any():
        return _plot_class_counts(pd.Series(is_positive.sum(axis=0), data.classes))
    columns = np.sort(np.argsort(-cooccurrence_totals, kind="stable")[:_MAX_COOCCURRENCE_CLASSES])
    pair_counts = is_positive[:, columns].T @ is_positive[:, columns]
    np.fill_diagonal(pair_counts, np.nan)
    side_inches = 3.5 + 0.15 * len(columns)
    figure, axes = create_figure(size=(side_inches + 1, side_inches))
    figure.colorbar(axes.imshow(pair_counts, cmap="Blues", vmin=0), label="clips with both", shrink=0.7)
    _label_matrix(axes, [data.classes[column] for column in columns], len(data.classes))
    return figure


def _plot_class_counts(counts: pd.Series) -> Figure:
    counts = counts.sort_values(ascending=False, kind="stable")
    figure, axes = create_figure(size=(9, 4))
    axes.bar(range(len(counts)), counts)
    positions = sample_evenly(range(len(counts)), _MAX_BAR_LABEL_COUNT)
    axes.set_xticks(positions, [format_label(name) for name in counts.index[positions]], rotation=90, fontsize=8)
    axes.set(ylabel="clips", title=f"No clip has two classes: clips in each of {len(counts)} classes")
    return figure
