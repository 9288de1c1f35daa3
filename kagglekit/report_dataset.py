"""The sections of a Dataset's report: its size, its problems, its classes and examples of each."""

import math
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd

from ._messages import format_count, format_list
from .audio_files import Clip
from .audio_segments import sample_evenly
from .dataset import Dataset
from .dataset_inspection import Inspection, inspect_dataset
from .metrics import POSITIVE_THRESHOLD
from .plots_base import create_figure
from .report_clips import MAX_EXCERPT_SECONDS, CardRenderer, ClipCard
from .report_html import (
    create_bar,
    create_element,
    create_section,
    create_statistics,
    create_table,
    embed_figure,
    format_duration,
)

_MAX_ROWS_PER_PROBLEM = 10
_MAX_PAIR_COUNT = 10
_MAX_EXAMPLES_PER_CLASS = 4
# These bound the size of the page, whatever the number of classes.
_PREFERRED_EXAMPLE_COUNT = 100
_MAX_EXAMPLE_COUNT = 600
_TOTAL_AUDIO_SECONDS = 720.0
_EVENT_LEAD_SECONDS = 0.25
_HISTOGRAM_BIN_COUNT = 40
_MIN_RATIO_FOR_LOG_SCALE = 50


def create_dataset_sections(data: Dataset) -> list[Element]:
    """Inspect `data`, and return the body of its report."""
    inspection = inspect_dataset(data)
    statistics = {
        "clips": f"{len(data):,}",
        "files": f"{len(inspection.files):,}",
        "classes": f"{len(data.classes):,}",
        "of audio": format_duration(inspection.files["seconds"].sum()),
        "clips with no label": f"{(~(data.targets >= POSITIVE_THRESHOLD).any(axis=1)).sum():,}",
        "problem" if len(inspection.problems) == 1 else "problems": f"{len(inspection.problems):,}",
    }
    return [
        create_statistics(statistics),
        _create_problem_section(inspection.problems),
        _create_audio_section(inspection.files),
        _create_class_section(data, inspection.classes),
        _create_example_section(data, inspection),
    ]


def _create_problem_section(problems: pd.DataFrame) -> Element:
    if problems.empty:
        return create_section("Problems", "No problem was found.")
    children = []
    for kind, rows in sorted(problems.groupby("problem"), key=lambda item: len(item[1])):
        first_rows = rows.head(_MAX_ROWS_PER_PROBLEM)
        children.append(create_element("h3", f"{str(kind).capitalize()} ({len(rows):,})"))
        children.append(create_table({"subject": first_rows["subject"], "detail": first_rows["detail"]}, ["detail"]))
    explanation = f"The first {_MAX_ROWS_PER_PROBLEM} of each kind. inspect_dataset(data).problems lists all."
    return create_section("Problems", explanation, *children)


def _create_audio_section(files: pd.DataFrame) -> Element:
    seconds = files["seconds"].dropna()
    if seconds.empty:
        return create_section("Audio", "No file is readable.")
    rate_counts = files["sample_rate"].value_counts()
    rate_table = create_table(
        {"sample rate": [f"{rate:,} Hz" for rate in rate_counts.index], "files": map("{:,}".format, rate_counts)}
    )
    if math.isclose(seconds.min(), seconds.max(), rel_tol=0.001):
        return create_section("Audio", f"Every file lasts {format_duration(seconds.max())}.", rate_table)

    is_logarithmic = seconds.max() > _MIN_RATIO_FOR_LOG_SCALE * seconds.min()
    create_bins = np.geomspace if is_logarithmic else np.linspace
    figure, axes = create_figure(size=(7, 2.6))
    axes.hist(seconds, bins=create_bins(seconds.min(), seconds.max(), _HISTOGRAM_BIN_COUNT + 1))
    axes.set(xlabel="duration (s)", ylabel="files", xscale="log" if is_logarithmic else "linear")
    explanation = (
        f"Files last from {format_duration(seconds.min())} to {format_duration(seconds.max())}, "
        f"with a median of {format_duration(seconds.median())}."
    )
    histogram = embed_figure(figure, "histogram of the files' durations")
    return create_section("Audio", explanation, create_element("div", histogram, rate_table, class_="columns"))


def _create_class_section(data: Dataset, classes: pd.DataFrame) -> Element:
    classes = classes.sort_values("clips", ascending=False, kind="stable")
    max_count = max(classes["clips"].max(), 1)
    columns = {
        "class": classes.index,
        "clips": [create_bar(f"{count:,}", count / max_count) for count in classes["clips"]],
        "groups": map("{:,}".format, classes["groups"]),
        "duration": map(format_duration, classes["seconds"]),
    }
    tables = [create_table(columns)]

    is_positive = data.targets >= POSITIVE_THRESHOLD
    multi_label_rows = is_positive[is_positive.sum(axis=1) > 1].astype("float32")
    if len(multi_label_rows):
        pair_counts = np.triu(multi_label_rows.T @ multi_label_rows, k=1)
        pairs = np.argwhere(pair_counts)
        pairs = pairs[np.argsort(-pair_counts[tuple(pairs.T)], kind="stable")[:_MAX_PAIR_COUNT]]
        pair_columns = {
            "most often together": [f"{data.classes[first]} + {data.classes[second]}" for first, second in pairs],
            "clips": [f"{pair_counts[first, second]:,.0f}" for first, second in pairs],
        }
        tables.append(create_table(pair_columns))
    explanation = "Clips of one recording or group count as one group, because a fold never separates them."
    return create_section("Classes", explanation, create_element("div", *tables, class_="columns"))


def _create_example_section(data: Dataset, inspection: Inspection) -> Element:
    columns = np.flatnonzero(inspection.classes["clips"]).tolist()
    shown_columns = sample_evenly(columns, _MAX_EXAMPLE_COUNT)
    class_count = max(len(shown_columns), 1)
    example_count = min(max(_PREFERRED_EXAMPLE_COUNT // class_count, 1), _MAX_EXAMPLES_PER_CLASS)
    renderer = CardRenderer(min(_TOTAL_AUDIO_SECONDS / (class_count * example_count), MAX_EXCERPT_SECONDS))

    is_positive = data.targets >= POSITIVE_THRESHOLD
    problems = inspection.problems
    unusable_names = set(problems["subject"][problems["problem"].isin(["missing", "unreadable", "silent"])])
    is_unusable = np.array([clip.file.name in unusable_names for clip in data.clips])
    # A clip with few other labels is the best example. Equally good clips are taken in a seeded random order.
    tie_breakers = np.random.default_rng(0).random(len(data))
    preferred_rows = np.lexsort((tie_breakers, is_positive.sum(axis=1), is_unusable))
    cards = []
    for column in shown_columns:
        name = data.classes[column]
        for row in preferred_rows[is_positive[preferred_rows, column]][:example_count]:
            other_names = [data.classes[index] for index in np.flatnonzero(is_positive[row]) if index != column]
            details = [f"also {format_list(other_names, 3)}"] if other_names else []
            cards.append(ClipCard(data.ids[row], _locate_example(data, row, name, renderer.max_seconds), name, details))

    class_text = "each class" if shown_columns == columns else f"{class_count:,} of {len(columns):,} classes"
    explanation = (
        f"Up to {format_count(example_count, 'clip')} of {class_text}. A clip longer than "
        f"{renderer.max_seconds:.2g} s is cut to a loud part. Playback is normalized."
    )
    return create_section("Examples", explanation, renderer.create_grid(cards))


def _locate_example(data: Dataset, row: int, class_name: str, max_seconds: float) -> Clip:
    """Return the clip of `row`, or its part at the first event of the class if `data` has one."""
    clip = data.clips[row]
    if data.events is None:
        return clip
    onsets = data.events["onset"][(data.events["label"] == class_name) & (data.events["id"] == data.ids[row])]
    if onsets.empty:
        return clip
    start = clip.start + max(onsets.min() - _EVENT_LEAD_SECONDS, 0)
    return replace(clip, start=start, end=min(start + max_seconds, clip.end or math.inf))
