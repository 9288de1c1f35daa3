"""Train and blend the 27 members of Hong & Liu's submission to Freesound Audio Tagging 2019."""

from pathlib import Path
from typing import Any

from ._deadline import Deadline
from ._messages import logger
from ._storage import PathLike
from ._validation import resolve_path
from .blending import blend
from .dataset_reader import read_dataset
from .ensemble import MANIFEST_NAME, Ensemble
from .loading import load
from .training import train

# Each name selects the preset "freesound-<name>", and is the subdirectory of its run.
CNN_NAMES = ("vgg", "vgg-long", "resnet", "densenet", "seresnet")
RUN_NAMES = (*CNN_NAMES, "crnn", "ict")

# The weight of one member in equation 8 of the report. The ICT member counts as a CNN.
_CNN_MEMBER_WEIGHT = 0.6
_CRNN_MEMBER_WEIGHT = 0.4
# `train` needs a positive time limit. With this one it only loads a finished run, or returns an unfinished one.
_MIN_TIME_LIMIT_SECONDS = 1e-3


def train_freesound(
    competition: PathLike,
    *,
    out: PathLike,
    time_limit: float | None = None,
    resume_from: PathLike | None = None,
    **train_keywords: Any,
) -> Ensemble:
    """Train five folds of five CNNs and one fold each of the CRNN and ICT recipes, then blend them.

    The blend has the weights of equation 8 in Hong & Liu's report. Repeating the call resumes it.

    Parameters
    ----------
    competition : str or path-like
        The competition directory, with train_curated.csv, train_noisy.csv and their audio.
    out : str or path-like
        The output directory. Each recipe is trained into a subdirectory, and the result is written to `out`/blend.
    time_limit : float, optional
        The limit in seconds for all seven recipes together. By default there is none.
    resume_from : str or path-like, optional
        The `out` directory of an earlier call to continue from, such as a read-only notebook output.
    **train_keywords
        Keyword arguments for every call to `train`.

    Returns
    -------
    Ensemble
        The blend. If the time limit expires first, the run that was interrupted, whose `finished` is False.

    Examples
    --------
    >>> import kagglekit as kk
    >>> model = kk.train_freesound("input", out="runs/freesound", time_limit=11 * 3600)  # doctest: +SKIP
    >>> len(model.members)  # doctest: +SKIP
    27
    """
    deadline = Deadline.from_time_limit(time_limit)
    competition_directory = resolve_path("competition", competition)
    output_directory = resolve_path("out", out)
    resume_directory = None if resume_from is None else resolve_path("resume_from", resume_from)
    if resume_directory is not None and not resume_directory.is_dir():
        raise FileNotFoundError(f"resume_from={str(resume_from)!r} is not a directory. Pass the earlier call's out=.")
    curated = read_dataset(competition_directory / "train_curated.csv")
    noisy = read_dataset(competition_directory / "train_noisy.csv")

    models: dict[str, Ensemble] = {}
    for name in RUN_NAMES:
        keywords: dict[str, Any] = {"unlabelled": noisy} if name == "ict" else {"noisy": noisy}
        if name not in CNN_NAMES:
            keywords["only_folds"] = models[CNN_NAMES[0]].members[0].fold
        if resume_directory is not None and (resume_directory / name).is_dir():
            keywords["resume_from"] = resume_directory / name
        if deadline.is_finite:
            keywords["time_limit"] = max(deadline.remaining_seconds, _MIN_TIME_LIMIT_SECONDS)
        keywords.update(train_keywords)

        logger.info(f"== freesound-{name}")
        model = train(curated, f"freesound-{name}", out=output_directory / name, **keywords)
        if not model.finished:
            return model
        models[name] = model
    return _load_or_create_blend(models, output_directory / "blend")


def _load_or_create_blend(models: dict[str, Ensemble], blend_directory: Path) -> Ensemble:
    """Return the blend of `models`, reusing the one in `blend_directory` if it has the same member files."""
    if (blend_directory / MANIFEST_NAME).exists():
        stored_blend = load(blend_directory, networks=models[CNN_NAMES[0]].networks)
        expected_checksums = [model.files[member.file] for model in models.values() for member in model.members]
        stored_checksums = [stored_blend.files[member.file] for member in stored_blend.members]
        if stored_checksums == expected_checksums:
            return stored_blend

    # `blend` divides a model's weight among its members.
    model_weights = []
    for name, model in models.items():
        member_weight = _CRNN_MEMBER_WEIGHT if name == "crnn" else _CNN_MEMBER_WEIGHT
        model_weights.append(member_weight * len(model.members))
    return blend(list(models.values()), out=blend_directory, weights=model_weights)
