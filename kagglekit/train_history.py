"""A run's history while it is being written: from each fold's worker to `history.csv`, the log and the callbacks.

Workers share only the run's directory with the caller, so each fold appends its rows to a file of its own there.
"""

import csv
import io
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.special import xlog1py, xlogy

from ._messages import logger
from ._storage import UNFINISHED_PREFIX, explain_full_disk, write_file
from ._validation import check_type
from .audio_index import format_json_lines, read_json_lines
from .metrics import MetricSource, resolve_metric

type HistoryRow = dict[str, float]
type Callback = Callable[[HistoryRow], object]

HISTORY_NAME = "history.csv"
# The columns of the `history` tensor in a fold's checkpoint and result. Format 1 has only the first four.
STORED_COLUMNS = ("round", "loss", "lr", "score", "valid_loss", "valid_score")

# The integer columns that identify a row of a run, and a row of a search by `tune`.
RUN_KEY_COLUMNS = ("fold", "epoch", "round")
SEARCH_KEY_COLUMNS = ("trial", *RUN_KEY_COLUMNS)

_SECONDS_COLUMN = "training_seconds"
_FLOAT_COLUMNS = ("loss", "lr", "valid_loss", "valid_score", _SECONDS_COLUMN)
_FOLD_FILE_PREFIX = f"{UNFINISHED_PREFIX}history-"
_POLL_SECONDS = 0.5
_MIN_PROBABILITY = 1e-7


def is_history_file(name: str) -> bool:
    """Return whether a file of a run's directory holds only history."""
    return name == HISTORY_NAME or name.startswith(_FOLD_FILE_PREFIX)


def parse_callbacks(callbacks: Callback | Iterable[Callback] | None) -> list[Callback]:
    """Validate `train`'s `callbacks` argument, and return it as a list."""
    description = "a function of one history row, or a list of such functions"
    check_type("callbacks", callbacks, Callable | Iterable | None, description)
    functions = [callbacks] if callable(callbacks) else list(callbacks or ())
    for function in functions:
        check_type("Each item of callbacks", function, Callable, "a function of one history row")
    return functions


def create_history_row(fold: int, epoch: int, stored_values: Sequence[float]) -> HistoryRow:
    """Return one row of `Ensemble.history`. It has a `score` only if the epoch was a candidate for `keep_best`."""
    row: HistoryRow = {"fold": fold, "epoch": epoch}
    row |= dict.fromkeys(STORED_COLUMNS, math.nan) | dict(zip(STORED_COLUMNS, stored_values, strict=False))
    row["round"] = int(row["round"])
    if math.isnan(row["score"]):
        del row["score"]
    return row


def compute_log_loss(targets: np.ndarray, scores: np.ndarray) -> float:
    """Return the mean binary cross-entropy of probabilities, over the targets that are not NaN.

    >>> round(compute_log_loss(np.array([[1, np.nan]]), np.array([[0.5, 0.9]])), 3)
    0.693
    """
    is_known = ~np.isnan(targets)
    known_targets = targets[is_known]
    probabilities = scores[is_known].astype(float).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    losses = -xlogy(known_targets, probabilities) - xlog1py(1 - known_targets, -probabilities)
    return float(losses.mean()) if len(losses) else math.nan


class HistoryWriter:
    """Appends records, each a row and an optional log message, to the file of their fold, or of their trial."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory

    def write(self, task_index: int, records: Sequence[tuple[HistoryRow, str | None]]) -> None:
        # The leading newline ends a line that a killed writer may have left incomplete.
        _append(self._run_directory / f"{_FOLD_FILE_PREFIX}{task_index}.jsonl", b"\n" + format_json_lines(records))


class FoldHistory:
    """One fold's epochs, as `values` in the order of STORED_COLUMNS. `targets` are those of its held-out clips."""

    def __init__(self, fold: int, writer: HistoryWriter, metric: MetricSource, targets: np.ndarray) -> None:
        self.values: list[list[float]] = []
        self._fold = fold
        self._writer = writer
        self._metric = resolve_metric(metric)
        self._targets = targets
        self._published_count = 0

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_last_epoch_validated(self) -> bool:
        return not math.isnan(self.values[-1][STORED_COLUMNS.index("valid_loss")])

    def restore(self, stored_values: Iterable[list[float]]) -> None:
        """Continue from the values of a checkpoint."""
        self.values = [row + [math.nan] * (len(STORED_COLUMNS) - len(row)) for row in stored_values]

    def add_epoch(self, round_index: int, loss: float, learning_rate: float = math.nan) -> None:
        self.values.append([round_index, loss, learning_rate, math.nan, math.nan, math.nan])

    def update_last_epoch(self, column: str, value: float) -> None:
        self.values[-1][STORED_COLUMNS.index(column)] = value

    def add_validation(self, scores: np.ndarray) -> None:
        """Record the loss and the metric of the last epoch's held-out `scores`."""
        if len(scores) and np.isfinite(scores).all():
            self.update_last_epoch("valid_loss", compute_log_loss(self._targets, scores))
            self.update_last_epoch("valid_score", self._metric(self._targets, scores))

    def format_progress(self) -> str:
        """Return the latest value of each measurement, for a progress bar."""
        parts = [f"epoch={len(self)}"]
        for column in ("loss", "valid_loss", "valid_score"):
            values = (row[STORED_COLUMNS.index(column)] for row in reversed(self.values))
            latest_value = next((value for value in values if not math.isnan(value)), None)
            if latest_value is not None:
                parts.append(f"{column}={latest_value:.4f}")
        return ", ".join(parts)

    def publish(self, *, ends_round: bool = False, ends_fold: bool = False) -> None:
        """Send the new rows to the caller, who logs the last one's score if it ends a round or the fold."""
        epochs = range(self._published_count + 1, len(self) + 1)
        rows = [create_history_row(self._fold, epoch, self.values[epoch - 1]) for epoch in epochs]
        if not rows:
            return
        records: list[tuple[HistoryRow, str | None]] = [(row, None) for row in rows]
        if (ends_round or ends_fold) and not math.isnan(rows[-1]["valid_score"]):
            records[-1] = (rows[-1], self._format_message(rows[-1], ends_fold))
        self._published_count = len(self)
        self._writer.write(self._fold, records)

    def _format_message(self, row: HistoryRow, ends_fold: bool) -> str:
        score_text = f"{self._metric.name} {row['valid_score']:.4f}"
        if not ends_fold:
            return f"Fold {self._fold} ended round {row['round']} with {score_text}."
        round_text = f", after round {row['round']}" if row["round"] else ""
        return f"Fold {self._fold} ended with {score_text}{round_text}."


class HistoryMonitor(HistoryWriter):
    """A context in which each new row of any fold is added to `history.csv` and then given to the callbacks.

    A row that the file already holds is skipped: a resumed fold repeats the epochs since its checkpoint. A fold in this
    process delivers its rows itself, between two steps, so a callback cannot disturb the random generators. In any
    other process this object is only a HistoryWriter, and a thread here polls for its rows.

    `previous_seconds` is the training time of earlier calls, and `get_call_seconds` returns that of this one.
    """

    def __init__(
        self,
        run_directory: Path,
        callbacks: Sequence[Callback],
        *,
        previous_seconds: float,
        get_call_seconds: Callable[[], float],
        key_columns: Sequence[str] = RUN_KEY_COLUMNS,
    ) -> None:
        super().__init__(run_directory)
        self._path = run_directory / HISTORY_NAME
        self._callbacks = callbacks
        self._get_call_seconds = get_call_seconds
        self._get_key = itemgetter(*key_columns)
        self._columns = (*key_columns, *_FLOAT_COLUMNS)
        self._rows: dict[tuple[float, ...], HistoryRow] = {}
        # The file may record more time than the manifest, which a killed call does not write.
        self._previous_seconds = previous_seconds
        _remove_incomplete_line(self._path)
        for row in read_history_file(self._path, key_columns):
            self._previous_seconds = max(self._previous_seconds, row.pop(_SECONDS_COLUMN))
            self._rows[self._get_key(row)] = row
        self._file_sizes: dict[Path, int] = {}
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return HistoryWriter, (self._run_directory,)

    def __enter__(self) -> Self:
        self._deliver()  # An earlier call may have ended before it had delivered all rows.
        self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._is_closed.set()
        self._thread.join()
        if error_type is not None:
            return
        if self._error is not None:
            raise self._error
        self._deliver()
        for path in self._file_sizes:
            path.unlink()

    @property
    def rows(self) -> list[HistoryRow]:
        """The rows that this call and earlier ones have delivered."""
        return list(self._rows.values())

    def get_training_seconds(self) -> float:
        """Return the time of all calls so far."""
        return self._previous_seconds + self._get_call_seconds()

    def create_file(self) -> None:
        """Write the header of `history.csv`, unless the file exists."""
        if not self._path.exists():
            write_file(self._path, (",".join(self._columns) + "\n").encode())

    def write(self, task_index: int, records: Sequence[tuple[HistoryRow, str | None]]) -> None:
        with self._lock:
            super().write(task_index, records)
            self._deliver()

    def _poll(self) -> None:
        try:
            while not self._is_closed.wait(_POLL_SECONDS):
                with self._lock:
                    self._deliver()
        except Exception as error:
            logger.error(f"Reporting the history failed with {error!r}. That error is raised once the folds end.")
            self._error = error

    def _deliver(self) -> None:
        for path in sorted(self._run_directory.glob(f"{_FOLD_FILE_PREFIX}*")):
            size = path.stat().st_size
            if size == self._file_sizes.get(path):
                continue
            self._file_sizes[path] = size
            for row, message in read_json_lines(path):
                if self._get_key(row) not in self._rows:
                    self._deliver_row(row, message)

    def _deliver_row(self, row: HistoryRow, message: str | None) -> None:
        self.create_file()
        line = _format_line(row | {_SECONDS_COLUMN: round(self.get_training_seconds(), 3)}, self._columns)
        _append(self._path, line.encode())
        self._rows[self._get_key(row)] = row
        if message:
            logger.info(message)
        for callback in self._callbacks:
            callback(dict(row))


def _append(path: Path, content: bytes) -> None:
    with explain_full_disk(path), path.open("ab") as file:
        file.write(content)


def _format_line(row: Mapping[str, float], columns: Sequence[str]) -> str:
    return ",".join("" if math.isnan(row[column]) else str(row[column]) for column in columns) + "\n"


def _read_complete_lines(path: Path) -> bytes:
    content = path.read_bytes() if path.exists() else b""
    return content[: content.rfind(b"\n") + 1]


def _remove_incomplete_line(path: Path) -> None:
    """Remove a last line that a killed writer left incomplete, because the next row would be appended to it."""
    content = _read_complete_lines(path)
    if path.exists() and len(content) < path.stat().st_size:
        write_file(path, content)


def read_history_file(path: Path, key_columns: Sequence[str] = RUN_KEY_COLUMNS) -> list[HistoryRow]:
    """Return the complete rows of `history.csv`, which another process may be writing, or none if it is missing."""
    rows = []
    for fields in csv.DictReader(io.StringIO(_read_complete_lines(path).decode(errors="replace"))):
        with suppress(KeyError, TypeError, ValueError):  # An edited row must not stop a run from resuming.
            row: HistoryRow = {column: int(float(fields[column])) for column in key_columns}
            rows.append(row | {column: float(fields[column] or "nan") for column in _FLOAT_COLUMNS})
    return rows
