"""Choose the thresholds of a submission that lists classes or booleans."""

from collections.abc import Sequence

import numpy as np

from ._messages import logger
from .ensemble import Ensemble
from .metrics import POSITIVE_THRESHOLD
from .mounts import read_bundle_settings
from .postprocessing import DEFAULT_THRESHOLD, read_postprocessing
from .postprocessing_selection import fit_threshold

# With fewer positive labels, the best threshold is mostly noise.
_MIN_POSITIVE_COUNT = 10


def find_out_of_fold_threshold(model: Ensemble) -> float | None:
    """Return the threshold with the best F1 on the model's out-of-fold scores, or None if there are too few.

    A bundle lacks those scores, and stores the result.
    """
    if model.oof is None or model.oof_truth is None:
        return read_bundle_settings(model.path).out_of_fold_threshold
    truth = model.oof_truth.reindex(columns=model.oof.columns).mask(model.oof.isna()).to_numpy(float)
    if np.count_nonzero(truth >= POSITIVE_THRESHOLD) < _MIN_POSITIVE_COUNT:
        return None
    return fit_threshold(truth, model.oof.to_numpy(float))


def select_thresholds(model: Ensemble, classes: Sequence[str]) -> np.ndarray:
    """Return and log the threshold of each of `classes`: stored with the model, fitted out of fold, or the default."""
    postprocessing = read_postprocessing(model)
    if postprocessing.thresholds:
        logger.info("Thresholds: those of the model's post-processing.")
        return postprocessing.get_thresholds(classes)
    threshold = find_out_of_fold_threshold(model)
    if threshold is None:
        threshold = DEFAULT_THRESHOLD
        logger.info(f"Threshold: the default {threshold:g}, as the model has too few out-of-fold scores to fit one.")
    else:
        logger.info(f"Threshold: {threshold:.3g}, which has the best F1 on the model's out-of-fold scores.")
    return np.full(len(classes), threshold)
