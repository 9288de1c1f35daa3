"""One function per command-line verb. Each reads the files that its options name and calls the library.

A function returns the text for standard output, if it has any. pandas and torch are imported on first use, so that
`--help` is fast and `submit` writes its first file before torch loads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

import kagglekit as kk

from ._messages import logger
from ._storage import write_atomically, write_file
from ._validation import check_choice, resolve_path
from .event_formats import EVENT_FORMATS

if TYPE_CHECKING:
    import pandas as pd

# The names that each verb takes from the file of --code.
TRAIN_CODE_NAMES = ("network", "loss", "augment", "waveform_augment")
DISTILL_CODE_NAMES = ("networks", "network")
LOAD_CODE_NAMES = ("networks",)
PREDICT_CODE_NAMES = ("networks", "extra")
SUBMIT_CODE_NAMES = ("networks", "extra", "postprocess")

INSPECTION_TABLES = ("problems", "files", "classes")

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_COLUMN_OPTIONS = (
    "id_column",
    "label_column",
    "group_column",
    "fold_column",
    "weight_column",
    "start_column",
    "end_column",
)
_ALL_TABLE_OPTIONS = ("secondary", "segment_seconds", "label_separator", "missing_targets")
_MAIN_TABLE_OPTIONS = ("table", "audio", "classes", "events", "absences")
_DATASET_OPTIONS = (*_MAIN_TABLE_OPTIONS, *_COLUMN_OPTIONS, *_ALL_TABLE_OPTIONS)


def run_demo(out: str | None = None) -> None:
    """Run the demonstration on synthetic audio."""
    from .demo import demo

    demo(out)


def run_train(**options: Any) -> None:
    """Call `train` on a label table."""
    kk.train(**_read_datasets(_resolve_options(options, TRAIN_CODE_NAMES)))


def run_search_ensemble(**options: Any) -> None:
    """Call `search_ensemble` on a label table."""
    kk.search_ensemble(**_read_datasets(_resolve_options(options, TRAIN_CODE_NAMES)))


def run_tune(**options: Any) -> None:
    """Call `tune` on a label table."""
    kk.tune(**_read_datasets(_resolve_options(options, TRAIN_CODE_NAMES)))


def run_distill(**options: Any) -> None:
    """Call `distill` on a model and a label table."""
    kk.distill(**_read_datasets(_resolve_options(options, DISTILL_CODE_NAMES)))


def run_optimize(**options: Any) -> None:
    """Call `optimize` on a model and a label table."""
    kk.optimize(**_read_datasets(_resolve_options(options, LOAD_CODE_NAMES)))


def run_fit_postprocessing(**options: Any) -> None:
    """Call `fit_postprocessing` on a model and a label table."""
    kk.fit_postprocessing(**_read_datasets(_resolve_options(options, LOAD_CODE_NAMES)))


def run_freesound(**options: Any) -> None:
    """Call `train_freesound`."""
    kk.train_freesound(**_resolve_options(options))


def run_predict(audio: list[str], out: str | None = None, **options: Any) -> str | None:
    """Write or return the table of `predict`."""
    scores = kk.predict(audio=_unwrap_single(audio), **_resolve_options(options, PREDICT_CODE_NAMES))
    return _write_table(scores, out)


def run_detect_events(audio: list[str], out: str, format: str = "csv", **options: Any) -> None:
    """Write the events of `detect_events`, and log the path."""
    check_choice("--format", format, EVENT_FORMATS)  # `write_events` would reject it only after the detection.
    events = kk.detect_events(audio=_unwrap_single(audio), **_resolve_options(options, LOAD_CODE_NAMES))
    path = kk.write_events(events, out, format=format)
    logger.info(f"Wrote {path}")


def run_submit(**options: Any) -> None:
    """Call `submit`, which runs the file of --code itself, after it has written a valid submission."""
    kk.submit(**_resolve_options(options))


def run_write_submission(**options: Any) -> None:
    """Call `write_submission` and log the path."""
    path = kk.write_submission(**options)
    logger.info(f"Wrote {path}")


def run_bundle(**options: Any) -> None:
    """Call `bundle`."""
    kk.bundle(**options)


def run_blend(weights: list[Any] | None = None, **options: Any) -> None:
    """Call `blend`."""
    kk.blend(weights="fit" if weights == ["fit"] else weights, **options)


def run_average(out: str | None = None, **options: Any) -> str | None:
    """Write or return the table of `average`."""
    return _write_table(kk.average(**options), out)


def run_inspect_dataset(show: str = "problems", out: str | None = None, **options: Any) -> str | None:
    """Write or return one table of `inspect_dataset`."""
    check_choice("--show", show, INSPECTION_TABLES)
    inspection = kk.inspect_dataset(kk.read_dataset(**options))
    tables = {
        "problems": inspection.problems.set_index("problem"),
        "files": inspection.files,
        "classes": inspection.classes,
    }
    return _write_table(tables[show], out)


def run_evaluate_model(per_class: bool = False, **options: Any) -> str | None:
    """Return the score of `evaluate_model`, or the table of its scores per class."""
    result = kk.evaluate_model(**_read_datasets(_resolve_options(options, LOAD_CODE_NAMES)))
    if per_class:
        return _write_table(result.per_class.rename_axis("class").to_frame(result.metric), out=None)
    return _format_metrics({result.metric: np.nan if result.score is None else result.score})


def run_compare_models(out: str | None = None, **options: Any) -> str | None:
    """Write or return the table of `compare_models`."""
    return _write_table(kk.compare_models(**_read_scored_data(_resolve_options(options, LOAD_CODE_NAMES))), out)


def run_write_report(subjects: list[str], **options: Any) -> None:
    """Call `write_report` on a label table or on models, and log the path."""
    from .ensemble import MANIFEST_NAME

    keywords = _resolve_options(options, LOAD_CODE_NAMES)
    if len(subjects) > 1 or (resolve_path("subjects", subjects[0]) / MANIFEST_NAME).exists():
        path = kk.write_report(_unwrap_single(subjects), **_read_scored_data(keywords))
    elif "data" in keywords:
        raise ValueError(f"--data applies only to models, and {subjects[0]} is not a model directory.")
    else:
        keywords = _read_datasets(keywords | {"table": subjects[0]})
        path = kk.write_report(keywords.pop("data"), **keywords)
    logger.info(f"Wrote {path}")


def run_audit(out: str | None = None, **options: Any) -> str | None:
    """Write or return the table of `audit`."""
    return _write_table(kk.audit(**_read_datasets(options)), out)


def run_extract(audio: list[str], out: str, **options: Any) -> None:
    """Save the features of `extract` in an .npz file."""
    features: Mapping[str, Any] = kk.extract(_unwrap_single(audio), **options)
    with write_atomically(resolve_path("out", out)) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **features)


def run_extract_embeddings(audio: list[str], out: str | None = None, **options: Any) -> str | None:
    """Write or return the table of `extract_embeddings`."""
    embeddings = kk.extract_embeddings(_unwrap_single(audio), **_resolve_options(options, LOAD_CODE_NAMES))
    return _write_table(embeddings, out)


def run_adopt_encoder(**options: Any) -> None:
    """Call `adopt_encoder`."""
    kk.adopt_encoder(**options)


def run_folds(folds: int = 5, seed: int = 0, out: str | None = None, **options: Any) -> str | None:
    """Write or return the fold that `train` assigns to each clip."""
    import pandas as pd

    data = kk.read_dataset(**options)
    table = pd.DataFrame({"fold": _assign_training_folds(data, folds, seed)}, index=pd.Index(data.ids, name="id"))
    return _write_table(table, out)


def run_score(table: str, predictions: str, metric: str = "lwlrap") -> str:
    """Return the name and value of `metric`, over the union of both tables' classes."""
    import pandas as pd

    from .metrics import METRICS
    from .tables import read_scores

    check_choice("metric", metric, METRICS)
    data = kk.read_dataset(table)
    scores = read_scores(predictions)
    classes = list(dict.fromkeys([*data.classes, *scores.columns]))
    truth = pd.DataFrame(data.align_targets(classes), index=data.ids, columns=classes)
    return _format_metrics({metric: METRICS[metric](truth, scores)})


def run_score_events(annotations: str, detections: str, **options: Any) -> str:
    """Return the micro-averaged segment F1 and event F1."""
    from .dataset_reader import read_events

    true_events = read_events(annotations)
    if true_events.empty:
        raise ValueError(f"{annotations} lists no events, so there is nothing to compare the detections with.")
    events = read_events(detections)
    segment_f1 = kk.metrics.segment_f1(true_events, events, **options)
    return _format_metrics({"segment_f1": segment_f1, "event_f1": kk.metrics.event_f1(true_events, events)})


def run_info(model: str) -> str:
    """Return a description of a model and a table of its members."""
    ensemble = kk.load(model)
    return f"{ensemble!r}\n{ensemble.summary().to_string()}"


def run_sonyc_train(
    annotations: str, taxonomy: str, audio: str, level: str = "coarse", recipe: str = "sonyc-vgg16", **options: Any
) -> None:
    """Call `train` on the train and validate splits of SONYC."""
    data = kk.sonyc.read_dataset(annotations, taxonomy, audio, level=level, split="train")
    valid = kk.sonyc.read_dataset(annotations, taxonomy, audio, level=level, split="validate")
    kk.train(data, recipe, valid=valid, **_resolve_options(options))


def run_sonyc_write(**options: Any) -> None:
    """Call `sonyc.write_predictions` and log the path."""
    path = kk.sonyc.write_predictions(**options)
    logger.info(f"Wrote {path}")


def run_sonyc_evaluate(**options: Any) -> str:
    """Return the overall and per-category results of `sonyc.evaluate`."""
    result = kk.sonyc.evaluate(**options)
    overall = {"micro_auprc": result.micro_auprc, "micro_f1": result.micro_f1, "macro_auprc": result.macro_auprc}
    return _format_metrics({**overall, **result.per_category})


def _assign_training_folds(data: "kk.Dataset", fold_count: int, seed: int) -> np.ndarray:
    """Return the folds of `train`, which keep copies together. If any audio is unusable, only the table is used."""
    from ._concurrency import map_in_threads
    from .audio_fingerprints import compute_fingerprints, stack_fingerprints
    from .folds import assign_folds, find_connected_rows
    from .train_data import Role, check_inputs, create_training_data

    recipe = kk.Recipe(folds=fold_count, seed=seed)
    try:
        # Folds do not depend on event times, which would need a recipe that is fitted to the audio.
        inputs = check_inputs({Role.DATA: replace(data, events=None)}, skip_bad=False)
    except ValueError as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        logger.warning(f"{cause}, so copies of a recording are not detected, and train may assign other folds.")
        groups = find_connected_rows(list(data.groups), [clip.file for clip in data.clips])
        return assign_folds(data, groups, fold_count, seed)
    training_data = create_training_data(inputs, recipe)
    audio_index = inputs.audio_index
    files = training_data.list_files()
    results = map_in_threads(
        lambda file: compute_fingerprints({file: ()}, audio_index)[audio_index.digests[file]], files
    )
    return training_data.link_recordings(stack_fingerprints(results), seed).folds


def _unwrap_single[Value](values: list[Value]) -> Value | list[Value]:
    """Return a single value by itself: it may be a directory or a count, which the library refuses in a list."""
    return values[0] if len(values) == 1 else values


def _resolve_options(options: Mapping[str, Any], code_names: Sequence[str] = ()) -> dict[str, Any]:
    """Return `options` as library keywords, with `code` replaced by what its file defines of `code_names`, if any."""
    keywords = dict(options)
    for name in keywords.keys() & {"devices", "inference_devices", "encoders"}:
        keywords[name] = _unwrap_single(keywords[name])
    if code_names and "code" in keywords:
        from .kaggle_code import execute_code

        code_path = resolve_path("code", keywords.pop("code"))
        keywords.update(execute_code(code_path, code_names))
    return keywords


def _read_datasets(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with each label table read into a Dataset. The main table becomes the keyword `data`."""
    keywords = {name: value for name, value in options.items() if name not in _DATASET_OPTIONS}
    keywords["data"] = kk.read_dataset(**_select_options(options, _DATASET_OPTIONS))
    for role in ("valid", "noisy"):
        if role in options:
            keywords[role] = _read_additional_table(options[role], options)
    if options.get("background", "").lower().endswith(_TABLE_SUFFIXES):
        keywords["background"] = _read_additional_table(options["background"], options)
    return keywords


def _read_scored_data(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with the table of --data, if there is one, read into a Dataset."""
    keywords = dict(options)
    if "data" in keywords:
        keywords["table"] = keywords.pop("data")
        return _read_datasets(keywords)
    table_options = list(_select_options(options, _DATASET_OPTIONS))
    if table_options:
        raise ValueError(f"--{table_options[0].replace('_', '-')} describes the table of --data, which is missing.")
    return keywords


def _read_additional_table(path: str, options: Mapping[str, Any]) -> "kk.Dataset":
    """Read the table of --valid, --noisy or --background, with those of the column options that it has."""
    from .tables import find_column, read_table

    keywords = _select_options(options, _ALL_TABLE_OPTIONS)
    columns = _select_options(options, _COLUMN_OPTIONS)
    if columns and resolve_path("table", path).is_file():  # A directory has no columns.
        table = read_table(path, columns.get("id_column"))
        for option_name, column in columns.items():
            if column is False or find_column(table, [column]) is not None:
                keywords[option_name] = column
            elif option_name == "group_column":
                logger.warning(f"{path} has no column {column!r}, so its clips belong to no group.")
    return kk.read_dataset(path, **keywords)


def _select_options(options: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _write_table(table: "pd.DataFrame", out: str | None) -> str | None:
    """Write `table` to the CSV file `out`. If `out` is None, return the CSV text instead."""
    from .tables import format_csv

    is_score_table = (table.dtypes == "float64").all()
    content = format_csv(table) if is_score_table else table.to_csv().encode()
    if out is None:
        return content.decode().rstrip()
    write_file(resolve_path("out", out), content)
    return None


def _format_metrics(values: Mapping[str, float]) -> str:
    return "\n".join(f"{name} {value:.6f}" for name, value in values.items())
