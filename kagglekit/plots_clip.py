"""`plots.clip`: one recording's spectrogram, and its scores over time from the members that did not train on it."""

import os
from dataclasses import replace

from matplotlib.figure import Figure

from ._messages import format_count, logger
from ._validation import check_count
from .audio_files import AudioFile, AudioSource, Clip, require_single_file
from .clip_locations import read_clip_locations
from .dataset import Dataset, check_dataset
from .ensemble import Ensemble, ModelSource, open_trained_model
from .plots_base import create_figure, draw_spectrogram, format_label

_MAX_POINTS_WITH_MARKERS = 60
_MAX_TITLE_LENGTH = 80


def clip(
    model: ModelSource,
    audio: AudioSource | AudioFile,
    *,
    top: int = 5,
    start: float | None = None,
    end: float | None = None,
    data: Dataset | None = None,
    overlap: bool = False,
) -> Figure:
    """Plot one clip's spectrogram above its scores over time.

    The scores come from the members that were not trained on the file or on a copy of it. If all were, the title
    says so.

    Parameters
    ----------
    model : Ensemble or path
        A trained model or its directory.
    audio : str, path or tuple
        An id of a held-out clip, as in the index of `audit` or `.oof`. Or one audio file, a Dataset's
        `clips[row].file`, or `(samples, sample_rate)`.
    top : int, default 5
        The number of classes to draw, those with the highest peaks in the time range.
    start, end : float, optional
        The time range, in seconds from the start of the file. By default the id's segment, or the whole file.
    data : Dataset, optional
        The clips to look the id up in. By default the audio is read from where it was during training.
    overlap : bool, default False
        As for `frame_scores`. A network without frame outputs needs True.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> kk.plots.clip(model, kk.audit(model, data).index[0])  # doctest: +SKIP
    >>> kk.plots.clip(model, "input/test/0001.wav", start=10, end=20).savefig("clip.png")  # doctest: +SKIP
    """
    from .inference import frame_scores  # The other plots need no torch, which is slow to import.

    check_count("top", top)
    model = open_trained_model(model)
    source = _find_clip(model, audio, data)
    figure, (spectrogram_axes, score_axes) = create_figure(2, 1, size=(10, 5), sharex=True)
    draw_spectrogram(
        spectrogram_axes,
        source.file,
        start=source.start if start is None else start,
        end=source.end if end is None else end,
        sample_rate=max(member.recipe.sample_rate or 0 for member in model.members),
    )
    model, member_text = _select_unseen_members(model, source)
    spectrogram_axes.set_title(f"{format_label(source.file.name, _MAX_TITLE_LENGTH)} ({member_text})")

    scores = frame_scores(model, source.file, overlap=overlap)
    first_index, end_index = scores.index.searchsorted(spectrogram_axes.get_xlim())
    # One frame beyond each end makes the curves span the range, and serves a range that lies between two frames.
    drawn_scores = scores.iloc[max(first_index - 1, 0) : end_index + 1]
    inner_scores = scores.iloc[first_index:end_index] if first_index < end_index else drawn_scores
    top_classes = inner_scores.max().nlargest(top).index
    marker = "." if len(drawn_scores) < _MAX_POINTS_WITH_MARKERS else None
    lines = score_axes.plot(drawn_scores[top_classes], marker=marker)
    score_axes.set(xlabel="time (s)", ylabel="probability", ylim=(-0.03, 1.03))
    score_axes.legend(lines, map(format_label, top_classes), loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _find_clip(model: Ensemble, audio: AudioSource | AudioFile, data: Dataset | None) -> Clip:
    """Return the clip that `audio` denotes. An id takes precedence over a file of that name."""
    if data is None:
        clips_by_id = read_clip_locations(model)
    else:
        check_dataset("data", data)
        clips_by_id = dict(zip(data.ids, data.clips, strict=True))
    if not isinstance(audio, str):
        return Clip(require_single_file(audio))
    source = clips_by_id.get(audio)
    if source and (data is not None or os.path.exists(source.file.root if source.file.is_zipped else source.file.path)):
        return source
    if os.path.exists(os.path.expanduser(audio)):
        return Clip(require_single_file(audio))
    if source:
        reason = f"is no longer at {source.file.path}"
    else:
        reason = f"is neither a file nor an id that {'the model has a location for' if data is None else 'data has'}"
    raise FileNotFoundError(f"audio={audio!r} {reason}. Pass a path, or data=, a Dataset that has this id.")


def _select_unseen_members(model: Ensemble, source: Clip) -> tuple[Ensemble, str]:
    """Return `model` without the members that were trained on `source`, unless all were, and a description."""
    from .model_evaluation import find_seen_files
    from .train_provenance import read_provenance

    indices = []
    for index, member in enumerate(model.members):
        provenance = read_provenance(model, member)
        if provenance is None or not find_seen_files([source], provenance)[0]:
            indices.append(index)
    member_text = format_count(len(model.members), "member")
    if not indices:
        logger.warning(f"Every member was trained on {source.file.name}, so its scores are optimistic.")
        return model, f"{member_text}, trained on it"
    if len(indices) == len(model.members):
        return model, member_text
    subset = replace(model, members=[model.members[index] for index in indices], weights=model.weights[indices])
    return subset, f"{len(indices)} of {member_text}, not trained on it"
