"""Simulated scores, and models that hold only such scores."""

import numpy as np
import pandas as pd
from scipy.special import expit
from support import TINY_RECIPE

from kagglekit.blending_predictions import RunPredictions
from kagglekit.ensemble import Ensemble, Member, OutOfFold, save_ensemble

TRUTH = np.tile(np.eye(2), (10, 1))
TWO_FOLDS = np.repeat([0, 1], 10)


def simulate_scores(noises, row_count=500, class_count=6, seed=0):
    """Return the truth, and for each noise level the scores of a model that sees the true logits with that noise."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-2, 2, (row_count, class_count))
    truth = (rng.random(logits.shape) < expit(logits)).astype(float)
    return truth, np.stack([expit(logits + rng.normal(0, noise, logits.shape)) for noise in noises])


def create_predictions(truth, scores, method="geometric"):
    return RunPredictions(
        scores=scores,
        has_weight=np.ones(scores.shape, bool),
        truth=pd.DataFrame(truth),
        folds=np.arange(len(truth)) % 5,
        groups=np.arange(len(truth)),
        method=method,
        is_aligned=True,
    )


def write_scored_model(directory, scores, *, truth=TRUTH, folds=TWO_FOLDS, metric="lwlrap"):
    """Write a model with the specified out-of-fold tables and placeholders as weights files."""
    directory.mkdir()
    classes = ["x", "y"]
    members = []
    for fold in np.unique(folds).tolist():
        file_name = f"member-{fold}.safetensors"
        members.append(Member(file=file_name, recipe=TINY_RECIPE, classes=classes, run=directory.name, fold=fold))
        (directory / file_name).write_text(f"{directory.name} {fold}")
    index = pd.Index([f"clip{row}" for row in range(len(truth))], name="id")
    out_of_fold = OutOfFold(
        scores=pd.DataFrame(scores, index=index, columns=classes),
        truth=pd.DataFrame(truth, index=index, columns=classes),
        folds=folds,
        groups=np.arange(len(truth)),
    )
    weights = np.ones((len(members), len(classes)))
    priors = np.full(2, 0.5)
    model = Ensemble(path=directory, classes=classes, members=members, weights=weights, priors=priors, metric=metric)
    return save_ensemble(model, out_of_fold)
