"""`load`: open a model directory, and verify its files and its custom networks. Only the latter imports torch."""

import os
from collections.abc import Callable
from dataclasses import replace

from ._storage import PathLike
from ._validation import check_type
from .ensemble import Ensemble, Networks, open_model
from .metrics import METRICS, MetricFunction, get_metric_name


def load(path: PathLike, *, networks: Networks = None, metric: MetricFunction | None = None) -> Ensemble:
    """Open a model directory and verify the size and checksum of each of its files.

    Parameters
    ----------
    path : str or Path
        The `out` directory of `train`, `blend`, `adopt`, `distill` or `optimize`.
    networks : callable, list of callables or dict of str to callable, optional
        Factories of the custom networks that the model was trained with, since code is never stored. Each takes the
        number of classes and returns a `torch.nn.Module`. Factories in a list are matched by `__name__`.
    metric : callable, optional
        Your own function, if the model was trained with one as `metric`. `.score` and predictions do not need it.
        Calls that compute a new score, such as `blend`, do.

    Returns
    -------
    Ensemble
        The model.

    Raises
    ------
    FileNotFoundError
        If `path` is not a model directory.
    ValueError
        If the directory is damaged, or was written by a newer version of kagglekit, or if a factory in `networks`
        builds a network that computes other logits than when it was saved.

    Examples
    --------
    >>> model = kk.load("model")  # doctest: +SKIP
    >>> model = kk.load("custom-model", networks={"MyNetwork": MyNetwork})  # doctest: +SKIP
    """
    check_type("path", path, str | os.PathLike | Ensemble, "the path of a model directory")
    model = open_model(path, networks)
    if metric is not None:
        check_type("metric", metric, Callable, "the function that the model was trained with")
        if get_metric_name(model.metric) in METRICS:
            raise ValueError(
                f"metric= restores your own function, but this model's metric is {model.metric!r}. To score it with "
                "another metric, call evaluate_model(model, data, metric=...)."
            )
        model = replace(model, metric=metric)
    model.verify()
    if any(member.network in model.networks for member in model.members):
        from .members import verify_custom_network  # It imports torch, as the caller's factories already have.

        for member in model.members:
            verify_custom_network(model, member)
    return model
