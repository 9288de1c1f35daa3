"""The sections of a report on one model's errors: confused pairs, class scores, and the clips behind them."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd

from ._messages import format_count, format_list
from .audio_files import Clip
from .metrics import POSITIVE_THRESHOLD, Metric, compute_clip_values
from .prediction_errors import (
    compute_class_scores,
    compute_confusion_matrix,
    compute_doubts,
    list_label_outcomes,
    rank_confused_pairs,
)
from .report_clips import MAX_EXCERPT_SECONDS, CardRenderer, ClipCard
from .report_html import (
    create_bar,
    create_confusion_matrix,
    create_element,
    create_section,
    create_table,
    format_number,
)

_LISTED_PAIR_COUNT = 10
_PLAYED_PAIR_COUNT = 3
_MAX_ERRORS_PER_PAIR = 6
_MAX_MATRIX_CLASS_COUNT = 16
_CLIP_COUNT = 8
_CAPTION_CLASS_COUNT = 3


class ErrorSections:
    """Creates the sections for one table of scores. `renderer` knows afterwards which audio was unavailable."""

    def __init__(self, truth: pd.DataFrame, scores: pd.DataFrame, clips: Mapping[str, Clip]) -> None:
        self.renderer = CardRenderer()
        self._truth = truth
        self._scores = scores
        self._clips = clips
        self._classes = truth.columns
        self._outcomes = list_label_outcomes(truth.to_numpy(), scores.to_numpy())

    def create_confusion_section(self) -> Element:
        """Return the most confused pairs, their confusion matrix, and the clips of the first few pairs."""
        pairs = rank_confused_pairs(self._outcomes).head(_LISTED_PAIR_COUNT)
        if pairs.empty:
            return create_section("Most confused classes", "No wrong class ranks above a label in any clip.")
        first_names = self._classes[pairs["first"]]
        second_names = self._classes[pairs["second"]]
        tie_count = (pairs["total"] == pairs["total"][0]).sum() - 1
        finding = create_element(
            "p",
            "The model confuses ",
            create_element("b", first_names[0]),
            " and ",
            create_element("b", second_names[0]),
            f" most: {format_count(pairs['total'][0], 'time')}.",
            " The next pair is confused equally often." if tie_count else "",
            class_="finding",
        )
        columns = {
            "class A": first_names,
            "class B": second_names,
            "A as B": map(str, pairs["forward"]),
            "B as A": map(str, pairs["backward"]),
        }
        matrix = compute_confusion_matrix(self._outcomes, len(self._classes), _MAX_MATRIX_CLASS_COUNT)
        matrix_table = create_confusion_matrix(matrix.to_numpy(), list(self._classes[matrix.index]))
        children = [finding, create_element("div", create_table(columns, ["class B"]), matrix_table, class_="columns")]
        for pair in pairs.head(_PLAYED_PAIR_COUNT).itertuples():
            names = f"{self._classes[pair.first]} and {self._classes[pair.second]}"
            children.append(create_element("h3", f"{names}: {format_count(pair.total, 'confusion')}"))
            children.append(self.renderer.create_grid(self._list_pair_cards(pair.first, pair.second)))
        explanation = (
            "A label is confused with the clip's highest-scoring wrong class if that ranks above it. The matrix has "
            f"the labels in rows and the predictions in columns, for {len(matrix)} of {len(self._classes)} classes."
        )
        return create_section("Most confused classes", explanation, *children)

    def _list_pair_cards(self, first: int, second: int) -> list[ClipCard]:
        """Return the clearest confusions, alternating in direction, and then one correct clip of each class."""
        outcomes = self._outcomes
        outcomes = outcomes[outcomes["label"].isin([first, second]) & outcomes["predicted"].isin([first, second])]
        outcomes = outcomes.sort_values("margin", ascending=False, kind="stable")
        errors = outcomes[outcomes["label"] != outcomes["predicted"]]
        errors = errors.iloc[np.argsort(errors.groupby("label").cumcount(), kind="stable")[:_MAX_ERRORS_PER_PAIR]]
        cards = []
        for error in errors.sort_values("label", ascending=first < second, kind="stable").itertuples():
            title = f"{self._classes[error.label]}, predicted as {self._classes[error.predicted]}"
            cards.append(self._create_card(error.row, title, is_error=True))
        references = outcomes[outcomes["label"] == outcomes["predicted"]].groupby("label").tail(1)
        for reference in references.itertuples():
            cards.append(self._create_card(reference.row, f"{self._classes[reference.label]}, correct, for reference"))
        return cards

    def create_class_section(self, metric: Metric) -> Element:
        """Return every class's score, weakest first."""
        scores = compute_class_scores(self._truth, self._scores, metric)
        errors = self._outcomes[self._outcomes["label"] != self._outcomes["predicted"]]
        rival_texts = [""] * len(scores)
        for label, predicted in errors.groupby("label")["predicted"]:
            counts = predicted.value_counts()
            rival_texts[label] = f"{self._classes[counts.index[0]]} ({counts.iloc[0]})"
        order = np.argsort(scores.to_numpy(), kind="stable")
        positive_counts = np.bincount(self._outcomes["label"], minlength=len(scores))
        columns = {
            "class": self._classes[order],
            "clips": map("{:,}".format, positive_counts[order]),
            str(scores.name): [create_bar(format_number(score, ".3f"), score) for score in scores.iloc[order]],
            "most often mistaken for": [rival_texts[index] for index in order],
        }
        explanation = f"All {len(scores):,} classes, weakest first. A class with no positive clip has no score."
        return create_section("Scores by class", explanation, create_table(columns, ["most often mistaken for"]))

    def create_worst_section(self) -> Element:
        """Return the clips whose labels rank lowest."""
        precisions, _ = compute_clip_values(self._truth, self._scores, "lrap")
        rows = np.argsort(precisions, kind="stable")[:_CLIP_COUNT]
        cards = []
        for row in rows[precisions[rows] < 1]:
            scores = self._scores.iloc[row].to_numpy()
            lowest_score = scores[self._truth.iloc[row] >= POSITIVE_THRESHOLD].min()
            title = f"label at rank {(scores >= lowest_score).sum()} of {len(scores)}"
            cards.append(self._create_card(row, title, is_error=True))
        if not cards:
            return create_section("Worst clips", "Every clip's labels rank first.")
        explanation = (
            f"The clips whose labels rank lowest. A clip longer than {MAX_EXCERPT_SECONDS:g} s is cut to a loud part. "
            "Playback is normalized."
        )
        return create_section("Worst clips", explanation, self.renderer.create_grid(cards))

    def create_doubt_section(self) -> Element:
        """Return the clips that `audit` ranks first."""
        doubts = compute_doubts(self._truth.to_numpy(), self._scores.to_numpy())
        rows = np.argsort(-doubts, kind="stable")[:_CLIP_COUNT]
        cards = [self._create_card(row, f"doubt {doubts[row]:.2f}") for row in rows]
        explanation = "The model contradicts these labels with the most confidence, so they are the first to check."
        return create_section("Most doubtful labels", explanation, self.renderer.create_grid(cards))

    def _create_card(self, row: int, title: str, is_error: bool = False) -> ClipCard:
        scores = self._scores.iloc[row]
        labels = scores[self._truth.iloc[row] >= POSITIVE_THRESHOLD].sort_values()
        details = [
            f"labels: {_format_scores(labels) or 'none'}",
            f"top: {_format_scores(scores.nlargest(_CAPTION_CLASS_COUNT))}",
        ]
        clip_id = self._truth.index[row]
        return ClipCard(clip_id, self._clips.get(clip_id), title, details, is_error=is_error)


def _format_scores(scores: pd.Series) -> str:
    return format_list([f"{name} {score:.2f}" for name, score in scores.items()], _CAPTION_CLASS_COUNT)
