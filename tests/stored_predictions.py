"""Models whose out-of-fold predictions a test chooses."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit

from kagglekit.clip_locations import attach_clip_locations
from kagglekit.ensemble import OutOfFold, copy_member, save_ensemble


def store_predictions(model, out, data, scores, *, groups=None, metric="lwlrap", **recipe_keywords):
    """Save a copy of `model` whose out-of-fold scores for `data` are `scores`. The classes take the names of `data`."""
    members = [
        replace(member, recipe=member.recipe.replace(**recipe_keywords), classes=data.classes)
        for member in (copy_member(model, member, out, f"member-{member.fold}") for member in model.members)
    ]
    out_of_fold = OutOfFold(
        scores=pd.DataFrame(scores, data.ids, data.classes),
        truth=pd.DataFrame(data.targets, data.ids, data.classes),
        folds=np.arange(len(data)) % 2,
        groups=np.arange(len(data)) if groups is None else groups,
    )
    copy = replace(model, path=out, classes=data.classes, members=members, metric=metric, attachments={})
    copy = save_ensemble(copy, out_of_fold, model.history)
    return attach_clip_locations(copy, dict(zip(data.ids, data.clips, strict=True)))


def simulate_scores(truth, separation, seed):
    """Return probabilities whose logits are `separation` higher for the positives, plus unit noise."""
    return expit(separation * (np.nan_to_num(truth) - 0.5) + np.random.default_rng(seed).normal(size=truth.shape))
