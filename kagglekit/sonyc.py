"""SONYC urban sound tagging (DCASE 2019, task 5): its annotations, its prediction file and its official metric.

The taxonomy has two levels. Each coarse category, such as 1_engine, has *complete* fine tags, such as
1-1_small-sounding-engine. Most also have an *incomplete* tag, such as 1-X_engine-of-uncertain-size, which means that
the category is present but its fine tag is unknown.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from ._messages import format_list
from ._storage import PathLike, write_file
from ._validation import check_choice, check_type, resolve_path
from .audio_files import AudioSource, Clip
from .dataset import Dataset, create_dataset
from .dataset_reader_audio import create_file_resolver
from .tables import (
    Table,
    describe_table,
    find_first_rows,
    format_csv,
    match_names,
    parse_numeric_columns,
    parse_text_column,
    read_scores,
    read_table,
    require_column,
)

LEVELS = ("coarse", "fine")

_ID_COLUMN = "audio_filename"
_VERIFIED_ANNOTATOR_ID = 0
_VOTE_AGGREGATIONS = {"any": "max", "share": "mean"}
_PRESENCE_VALUES = (-1, 0, 1)  # Not annotated, absent, present.
_FLOAT64_ROUND_TRIP_DIGITS = 17

# Constants of the official metric.
_MIN_THRESHOLD = 0.01
_F1_THRESHOLD = 0.5
_MIN_DENOMINATOR = 0.5  # Makes 0 / 0 equal 0, and changes no other ratio of counts.


@dataclass(frozen=True)
class Evaluation:
    """The challenge's metrics, as returned by `evaluate`.

    Parameters
    ----------
    micro_auprc : float
        The area under the precision-recall curve of all categories together. The challenge ranked by this value.
    micro_f1 : float
        The F1 score of all categories together, at a threshold of 0.5.
    macro_auprc : float
        The mean of `per_category`.
    per_category : dict of str to float
        The area under the precision-recall curve of each coarse category.

    Examples
    --------
    >>> result = evaluate("predictions.csv", "annotations.csv", "dcase-ust-taxonomy.yaml")  # doctest: +SKIP
    >>> result.per_category["1_engine"]  # doctest: +SKIP
    """

    micro_auprc: float
    micro_f1: float
    macro_auprc: float
    per_category: dict[str, float]


@dataclass(frozen=True)
class _Category:
    """A coarse tag and its fine tags."""

    name: str
    complete_tags: list[str]
    incomplete_tag: str | None

    @property
    def fine_tags(self) -> list[str]:
        if self.incomplete_tag is None:
            return self.complete_tags
        return [*self.complete_tags, self.incomplete_tag]


@dataclass(frozen=True)
class _PrecisionRecallCurve:
    """Confusion counts at each of the ascending `thresholds`, the last of which is 1."""

    thresholds: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / np.maximum(self.true_positives + self.false_positives, _MIN_DENOMINATOR)

    @property
    def recall(self) -> np.ndarray:
        return self.true_positives / np.maximum(self.true_positives + self.false_negatives, _MIN_DENOMINATOR)

    def compute_area(self, descending_thresholds: bool) -> float:
        """Return the trapezoidal area. The order of the thresholds breaks ties between equal recalls."""
        precision = self.precision
        recall = self.recall
        if descending_thresholds:
            precision = precision[::-1]
            recall = recall[::-1]
        order = np.argsort(recall, kind="stable")
        precision = np.concatenate([[1], precision[order], [0]])
        recall = np.concatenate([[0], recall[order], [1]])
        return float(np.trapezoid(precision, recall))

    def compute_f1(self) -> float:
        """Return the F1 score at the smallest threshold of at least 0.5."""
        index = np.searchsorted(self.thresholds, _F1_THRESHOLD)
        precision = self.precision[index]
        recall = self.recall[index]
        if precision + recall == 0:
            return 0.0
        return float(2 * precision * recall / (precision + recall))


def read_dataset(
    annotations: Table,
    taxonomy: PathLike,
    audio: AudioSource | None = None,
    *,
    level: str = "coarse",
    split: str = "train",
    votes: str = "any",
) -> Dataset:
    """Read one split of the SONYC annotations as a Dataset that is grouped by sensor.

    A verified annotation (annotator_id 0) overrides the votes of the volunteers.

    Parameters
    ----------
    annotations : pandas.DataFrame, str or path-like
        The challenge's annotations.csv, with one row per clip and annotator.
    taxonomy : str or path-like
        The challenge's dcase-ust-taxonomy.yaml.
    audio : str, path-like or sequence of paths, optional
        The directory, zip or files with the audio. By default it is searched for next to `annotations`.
    level : {"coarse", "fine"}, default "coarse"
        The tags to use as classes. At the fine level an X tag is not a class: where it is present, the targets of
        its category are masked with NaN.
    split : str, default "train"
        The value of the split column to select, such as "train" or "validate".
    votes : {"any", "share"}, default "any"
        With "any" a target is 1 if any volunteer set the tag. With "share" it is the fraction who did.

    Returns
    -------
    Dataset
        One row per clip of the split.

    Examples
    --------
    >>> import kagglekit as kk
    >>> data = kk.sonyc.read_dataset("annotations.csv", "dcase-ust-taxonomy.yaml", level="fine")  # doctest: +SKIP
    >>> len(data.classes)  # doctest: +SKIP
    23
    """
    _check_table_type("annotations", annotations)
    check_type("split", split, str, "a string such as 'train'")
    check_choice("votes", votes, _VOTE_AGGREGATIONS)
    categories = _read_taxonomy(taxonomy)
    labels, sensor_ids = _read_labels(annotations, _list_tags(categories, level), split=split, votes=votes)
    if level == "fine":
        for category in categories:
            if category.incomplete_tag:
                is_incomplete = labels.pop(category.incomplete_tag) > 0
                labels.loc[is_incomplete, category.complete_tags] = np.nan

    ids = list(labels.index)
    resolver = create_file_resolver(annotations, audio, ids)
    return create_dataset(
        ids=ids,
        classes=list(labels.columns),
        targets=labels.to_numpy("float32", copy=True),
        table=pd.DataFrame({_ID_COLUMN: ids, "sensor_id": sensor_ids.to_numpy()}),
        clips=[Clip(resolver.resolve(clip_id)) for clip_id in ids],
        source=split,
        groups=list(sensor_ids),
    )


def write_predictions(table: Table, taxonomy: PathLike, out: PathLike) -> Path:
    """Write scores in the challenge's format, which has a column for every fine and every coarse tag.

    Unless `table` provides them, a coarse tag gets the maximum score of its fine tags, and a fine tag gets 0.

    Parameters
    ----------
    table : pandas.DataFrame, str or path-like
        Scores between 0 and 1, with one row per clip and one column for each tag of at least one level.
    taxonomy : str or path-like
        The challenge's dcase-ust-taxonomy.yaml.
    out : str or path-like
        The CSV file to write.

    Returns
    -------
    pathlib.Path
        The path of the written file.

    Examples
    --------
    >>> import kagglekit as kk
    >>> scores = kk.predict("runs/sonyc", "audio-eval")  # doctest: +SKIP
    >>> kk.sonyc.write_predictions(scores, "dcase-ust-taxonomy.yaml", "predictions.csv")  # doctest: +SKIP
    """
    _check_table_type("table", table)
    check_type("out", out, str | os.PathLike, "a path")
    categories = _read_taxonomy(taxonomy)
    scores = _read_predictions(table, categories).reindex(columns=_list_output_columns(categories), fill_value=0.0)
    path = Path(out).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, format_csv(scores, digits=_FLOAT64_ROUND_TRIP_DIGITS))
    return path


def evaluate(predictions: Table, annotations: Table, taxonomy: PathLike, *, level: str = "coarse") -> Evaluation:
    """Compute the challenge's metrics against the verified annotations of the validate split.

    Parameters
    ----------
    predictions : pandas.DataFrame, str or path-like
        Scores between 0 and 1, with one row for each verified clip. Other rows are ignored.
    annotations : pandas.DataFrame, str or path-like
        The challenge's annotations.csv.
    taxonomy : str or path-like
        The challenge's dcase-ust-taxonomy.yaml.
    level : {"coarse", "fine"}, default "coarse"
        The level to evaluate. Fine scores can be evaluated at either level.

    Returns
    -------
    Evaluation
        The micro and macro AUPRC, the micro F1 score, and the AUPRC of each coarse category.

    Examples
    --------
    >>> import kagglekit as kk
    >>> result = kk.sonyc.evaluate("predictions.csv", "annotations.csv", "dcase-ust-taxonomy.yaml")  # doctest: +SKIP
    >>> result.micro_auprc  # doctest: +SKIP
    """
    _check_table_type("predictions", predictions)
    _check_table_type("annotations", annotations)
    categories = _read_taxonomy(taxonomy)
    tags = _list_tags(categories, level)
    scores = _read_predictions(predictions, categories)
    labels, _ = _read_labels(annotations, tags, split="validate", verified_only=True)
    truth = labels > 0
    if truth.empty:
        raise ValueError(f"{describe_table(annotations)} has no verified rows (annotator_id 0) in its validate split.")
    if tags[0] not in scores:
        raise ValueError(f"{describe_table(predictions)} has only coarse tags. Pass level='coarse'.")
    missing_ids = truth.index.difference(scores.index)
    if len(missing_ids) > 0:
        raise ValueError(
            f"{describe_table(predictions)} must score each verified clip once. It lacks: {format_list(missing_ids)}."
        )
    if scores.index.has_duplicates:
        raise ValueError(
            f"{describe_table(predictions)} must score each verified clip once. "
            f"It repeats: {format_list(scores.index[scores.index.duplicated()].unique())}."
        )
    scores = scores.loc[truth.index]

    curves = {}
    for category in categories:
        if level == "coarse":
            curves[category.name] = _compute_category_curve(truth, scores, [category.name])
        else:
            curves[category.name] = _compute_category_curve(
                truth, scores, category.complete_tags, incomplete_tag=category.incomplete_tag
            )
    # The official metric sorts the thresholds in opposite directions for these two kinds of curve.
    areas = {name: curve.compute_area(descending_thresholds=True) for name, curve in curves.items()}
    micro_curve = _sum_curves(list(curves.values()))
    return Evaluation(
        micro_auprc=micro_curve.compute_area(descending_thresholds=False),
        micro_f1=micro_curve.compute_f1(),
        macro_auprc=float(np.mean(list(areas.values()))),
        per_category=areas,
    )


def _check_table_type(parameter: str, value: object) -> None:
    check_type(parameter, value, pd.DataFrame | str | os.PathLike, "a DataFrame or the path of a CSV file")


def _read_taxonomy(taxonomy: PathLike) -> list[_Category]:
    """Read the categories from the challenge's YAML file."""
    path = resolve_path("taxonomy", taxonomy)
    categories = []
    try:
        document = yaml.safe_load(path.read_bytes())
        for coarse_id, coarse_name in document["coarse"].items():
            tags_by_id = {
                str(fine_id): f"{coarse_id}-{fine_id}_{fine_name}"
                for fine_id, fine_name in document["fine"][coarse_id].items()
            }
            incomplete_tag = tags_by_id.pop("X", None)
            categories.append(_Category(f"{coarse_id}_{coarse_name}", list(tags_by_id.values()), incomplete_tag))
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"taxonomy={str(taxonomy)!r} is not a SONYC taxonomy, with 'coarse' and 'fine' sections: {error!r}"
        ) from None
    return categories


def _list_tags(categories: list[_Category], level: str) -> list[str]:
    """Return the tags of one level, including the incomplete ones."""
    check_choice("level", level, LEVELS)
    if level == "coarse":
        return [category.name for category in categories]
    return [tag for category in categories for tag in category.fine_tags]


def _list_output_columns(categories: list[_Category]) -> list[str]:
    """Return all tags in the order of the challenge's prediction file."""
    return _list_tags(categories, "fine") + _list_tags(categories, "coarse")


def _read_labels(
    annotations: Table, tags: list[str], *, split: str, votes: str = "any", verified_only: bool = False
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the labels (clips x tags, NaN where no annotation exists) and each clip's sensor id, in table order."""
    table_name = describe_table(annotations)
    rows = _select_split(read_table(annotations, _ID_COLUMN), split, table_name)
    ids = parse_text_column(rows[require_column(rows, _ID_COLUMN, table_name)])
    row_sensor_ids = parse_text_column(rows[require_column(rows, "sensor_id", table_name)])
    annotator_column = require_column(rows, "annotator_id", table_name)
    annotator_ids = parse_numeric_columns(rows, [annotator_column], ids, table_name)[:, 0]
    presence = _parse_presence(rows, tags, ids, table_name)
    if "" in ids or np.isnan(annotator_ids).any():
        raise ValueError(f"{table_name} has a row with no audio_filename or annotator_id. Fill it in or delete it.")

    is_verified = annotator_ids == _VERIFIED_ANNOTATOR_ID
    verified = presence[is_verified]
    labels = verified.iloc[find_first_rows(list(verified.index), [verified.to_numpy()], table_name)]
    if not verified_only:
        is_duplicate = presence.assign(id=ids, annotator=annotator_ids).duplicated().to_numpy()
        volunteer_votes = presence[~is_verified & ~is_duplicate]
        volunteer_labels = volunteer_votes.groupby(level=0).agg(_VOTE_AGGREGATIONS[votes])
        labels = labels.combine_first(volunteer_labels)[tags]

    sensor_ids = pd.Series(row_sensor_ids, index=ids).groupby(level=0, sort=False).first()
    sensor_ids = sensor_ids[sensor_ids.index.isin(labels.index)]
    return labels.loc[sensor_ids.index], sensor_ids


def _select_split(rows: pd.DataFrame, split: str, table_name: str) -> pd.DataFrame:
    """Return the rows whose split column, in lower case, equals `split`."""
    split_column = require_column(rows, "split", table_name)
    row_splits = np.char.lower(np.array(parse_text_column(rows[split_column]), dtype=str))
    if split not in row_splits:
        raise ValueError(f"{table_name} has no rows with split={split!r}. It has {format_list(np.unique(row_splits))}.")
    return rows[row_splits == split]


def _parse_presence(rows: pd.DataFrame, tags: list[str], ids: list[str], table_name: str) -> pd.DataFrame:
    """Return the <tag>_presence columns as 0, 1 or NaN (not annotated), indexed by `ids`."""
    columns = [require_column(rows, f"{tag}_presence", table_name) for tag in tags]
    values = parse_numeric_columns(rows, columns, ids, table_name)
    is_invalid = ~np.isin(values, _PRESENCE_VALUES) & ~np.isnan(values)
    if is_invalid.any():
        row_index, tag_index = np.argwhere(is_invalid)[0]
        raise ValueError(
            f"{table_name}: {ids[row_index]} has {values[row_index, tag_index]:g} for {tags[tag_index]}. "
            "Write 1, 0 or -1."
        )
    return pd.DataFrame(np.where(values < 0, np.nan, values), index=pd.Index(ids), columns=tags)


def _read_predictions(table: Table, categories: list[_Category]) -> pd.DataFrame:
    """Return scores by file name and tag. With fine scores, missing incomplete and coarse tags are derived."""
    scores = read_scores(table)
    all_tags = _list_output_columns(categories)
    scores_by_tag = {tag: scores.iloc[:, index] for tag, index in match_names(all_tags, list(scores.columns)).items()}

    complete_tags = [tag for category in categories for tag in category.complete_tags]
    has_fine_scores = any(tag in scores_by_tag for tag in complete_tags)
    required_tags = complete_tags if has_fine_scores else _list_tags(categories, "coarse")
    missing_tags = [tag for tag in required_tags if tag not in scores_by_tag]
    if missing_tags:
        raise ValueError(
            f"{describe_table(table)} has no column for {format_list(missing_tags)}. It needs every tag of one level."
        )

    if has_fine_scores:
        for category in categories:
            if category.incomplete_tag:
                scores_by_tag.setdefault(category.incomplete_tag, pd.Series(0.0, index=scores.index))
            fine_scores = pd.concat([scores_by_tag[tag] for tag in category.fine_tags], axis=1)
            scores_by_tag.setdefault(category.name, fine_scores.max(axis=1))

    predictions = pd.DataFrame({tag: scores_by_tag[tag] for tag in all_tags if tag in scores_by_tag})
    if ((predictions < 0) | (predictions > 1)).any(axis=None):
        raise ValueError(f"{describe_table(table)} has scores outside 0 to 1. The challenge requires probabilities.")
    file_names = [clip_id.rpartition("/")[2] for clip_id in scores.index]
    return predictions.set_axis(pd.Index(file_names, name=_ID_COLUMN))


def _compute_category_curve(
    truth: pd.DataFrame, scores: pd.DataFrame, complete_tags: list[str], incomplete_tag: str | None = None
) -> _PrecisionRecallCurve:
    """Return the official confusion counts of one category at all thresholds at once.

    Each condition of the official metric, such as "some tag is predicted", holds up to a critical score, such as
    the clip's maximum. Counting the critical scores at or above each threshold replaces a loop over thresholds.
    """
    complete_truth = truth[complete_tags].to_numpy()
    complete_scores = scores[complete_tags].to_numpy()
    if incomplete_tag:
        is_incomplete = truth[incomplete_tag].to_numpy()
        incomplete_scores = scores[incomplete_tag].to_numpy()
    else:
        is_incomplete = np.zeros(len(truth), dtype=bool)
        incomplete_scores = np.zeros(len(truth))
    thresholds = np.unique(np.append(complete_scores[complete_scores >= _MIN_THRESHOLD], 1.0))

    def count_predicted(critical_scores: np.ndarray) -> np.ndarray:
        return len(critical_scores) - np.searchsorted(np.sort(critical_scores), thresholds)

    # Complete tags count individually, but none is a false positive in a clip whose truth is incomplete.
    true_positives = count_predicted(complete_scores[complete_truth])
    false_positives = count_predicted(complete_scores[~complete_truth & ~is_incomplete[:, None]])
    false_negatives = complete_truth.sum() - true_positives

    # An incomplete clip adds a true positive if some tag is predicted, unless a true complete tag already counted.
    max_scores = np.maximum(complete_scores.max(axis=1), incomplete_scores)
    max_true_scores = np.where(complete_truth, complete_scores, -np.inf).max(axis=1)
    true_positives += count_predicted(max_scores[is_incomplete]) - count_predicted(max_true_scores[is_incomplete])

    # A negative clip adds a false positive if the incomplete tag is predicted, unless every complete tag is too.
    has_complete_tag = complete_truth.any(axis=1)
    is_negative = ~is_incomplete & ~has_complete_tag
    min_scores = np.minimum(complete_scores.min(axis=1), incomplete_scores)
    false_positives += count_predicted(incomplete_scores[is_negative]) - count_predicted(min_scores[is_negative])

    # A clip with only the incomplete tag adds a false negative if no tag is predicted.
    is_only_incomplete = is_incomplete & ~has_complete_tag
    false_negatives += is_only_incomplete.sum() - count_predicted(max_scores[is_only_incomplete])

    return _PrecisionRecallCurve(thresholds, true_positives, false_positives, false_negatives)


def _sum_curves(curves: list[_PrecisionRecallCurve]) -> _PrecisionRecallCurve:
    """Return the micro-averaged curve. At a threshold that it lacks, a curve contributes its next higher one."""
    thresholds = np.unique(np.concatenate([curve.thresholds for curve in curves]))
    true_positives = np.zeros(len(thresholds), dtype=int)
    false_positives = np.zeros(len(thresholds), dtype=int)
    false_negatives = np.zeros(len(thresholds), dtype=int)
    for curve in curves:
        indices = np.searchsorted(curve.thresholds, thresholds)
        true_positives += curve.true_positives[indices]
        false_positives += curve.false_positives[indices]
        false_negatives += curve.false_negatives[indices]
    return _PrecisionRecallCurve(thresholds, true_positives, false_positives, false_negatives)
