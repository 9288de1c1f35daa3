"""`write_events`: write sound events as CSV, as Raven selection tables or as Audacity label files."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from ._messages import format_count, format_list
from ._storage import PathLike, write_file
from ._validation import check_choice, check_type, resolve_path
from .audio_files import strip_audio_suffix
from .event_formats import EVENT_FORMATS, FILE_NAME_SUFFIXES
from .event_tables import EVENT_FILE_COLUMNS, escape_field, escape_formula
from .tables import parse_numeric_columns, parse_text_column

_SINGLE_FILE_SUFFIXES = (".txt", ".tsv")
_NUMBER_FORMAT = "%.6f"
# A Raven selection needs a frequency range, which an event does not have. This one covers 48 kHz audio.
_RAVEN_LOW_FREQUENCY_HZ = 0.0
_RAVEN_HIGH_FREQUENCY_HZ = 24_000.0
_RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)", "Begin File",
    "File Offset (s)", "Annotation",
)  # fmt: skip


def write_events(events: pd.DataFrame, out: PathLike, *, format: str = "csv") -> Path:
    """Write sound events for a spreadsheet, Raven or Audacity. `read_dataset` reads all three formats back.

    A label always stays one text field. If it starts like a formula, it gets a leading apostrophe. In Raven and
    Audacity files, a tab or a line break is written as its Unicode symbol.

    Parameters
    ----------
    events : pandas.DataFrame
        The columns ``file``, ``onset``, ``offset`` and ``label``, and optionally ``score``, as `detect_events` returns
        them. ``id`` may replace ``file``, as in ``Dataset.events``. Times are in seconds.
    out : str or path-like
        For "csv", a file, which is replaced. For the other formats, a directory that gets one file per recording,
        none of which may exist yet. If the name ends with ``.txt``, it is one file instead, which is replaced. One
        Audacity file holds only one recording.
    format : {"csv", "raven", "audacity"}, default "csv"
        The file format. Audacity's has no scores.

    Returns
    -------
    pathlib.Path
        The absolute path of `out`.

    Examples
    --------
    >>> import tempfile
    >>> events = pd.DataFrame({"file": ["dawn.wav"], "onset": [1.5], "offset": [2.0], "label": ["owl"]})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_events(events, directory, format="audacity").joinpath("dawn.txt").read_text().split()
    ['1.500000', '2.000000', 'owl']
    """
    check_choice("format", format, EVENT_FORMATS)
    table = _normalize_events(events)
    path = resolve_path("out", out)
    if format == "csv":
        if path.is_dir():
            raise IsADirectoryError(f"out={str(out)!r} is a directory. With format='csv', pass the path of a file.")
        write_file(path, _format_csv(table))
        return path

    format_events = _format_raven if format == "raven" else _format_audacity
    tables = {str(name): rows for name, rows in table.groupby("file", sort=False)}
    if path.suffix.lower() in _SINGLE_FILE_SUFFIXES and not path.is_dir():
        if format == "audacity" and len(tables) > 1:
            raise ValueError(
                f"out={str(out)!r} is one Audacity file, but events covers {format_count(len(tables), 'recording')}. "
                "Pass a directory, which gets one file per recording."
            )
        write_file(path, format_events(table))
        return path

    file_paths = [path / name for name in _create_file_names(list(tables), FILE_NAME_SUFFIXES[format])]
    _check_paths_unused(path, file_paths)
    path.mkdir(parents=True, exist_ok=True)
    for file_path, rows in zip(file_paths, tables.values(), strict=True):
        write_file(file_path, format_events(rows))
    return path


def _normalize_events(events: pd.DataFrame) -> pd.DataFrame:
    """Return the columns to write, as text and numbers, or raise an error that names the invalid event."""
    check_type("events", events, pd.DataFrame, "a DataFrame, such as the result of detect_events")
    if "file" not in events.columns:
        events = events.rename(columns={"id": "file"})
    missing_columns = [name for name in EVENT_FILE_COLUMNS if name not in events.columns]
    if missing_columns:
        raise ValueError(
            f"events lacks the columns {format_list(missing_columns)}. It has {format_list(events.columns)}."
        )

    names = parse_text_column(events["file"])
    numeric_columns = ["onset", "offset", "score"] if "score" in events.columns else ["onset", "offset"]
    table = pd.DataFrame(parse_numeric_columns(events, numeric_columns, names, "events"), columns=numeric_columns)
    table.insert(0, "file", pd.Series(names, dtype=object))
    table.insert(3, "label", pd.Series(parse_text_column(events["label"]), dtype=object))
    has_valid_times = (table["onset"] >= 0) & (table["onset"] <= table["offset"]) & np.isfinite(table["offset"])
    is_valid = has_valid_times & (table["file"] != "") & (table["label"] != "")
    if not is_valid.all():
        raise ValueError(
            f"events has an invalid row: {table[~is_valid].iloc[0].to_dict()}. "
            "Each needs a file, a label, and finite times with 0 <= onset <= offset."
        )
    return table


def _create_file_names(recordings: Sequence[str], suffix: str) -> list[str]:
    """Return a distinct relative path for each recording. It keeps the audio extension only where it has to."""
    relative_names = []
    for recording in recordings:
        path = PureWindowsPath(recording)  # It parses both kinds of separator.
        # Without its root and "..", a path stays inside the output directory.
        relative_names.append("/".join(part for part in path.parts if part not in (path.anchor, "..")))
    stem_counts = Counter(strip_audio_suffix(name).casefold() for name in relative_names)
    stems = [
        name if stem_counts[strip_audio_suffix(name).casefold()] > 1 else strip_audio_suffix(name)
        for name in relative_names
    ]
    name_counts = Counter(stems)
    conflicts = [
        recording for recording, stem in zip(recordings, stems, strict=True) if name_counts[stem] > 1 or not stem
    ]
    if conflicts:
        raise ValueError(f"events has recordings with no distinct file name: {format_list(conflicts)}. Rename them.")
    return [stem + suffix for stem in stems]


def _check_paths_unused(directory: Path, paths: Sequence[Path]) -> None:
    """Raise FileExistsError if a file exists. Annotation programs save under the same names, so it may be a user's."""
    if directory.is_file():
        raise FileExistsError(f"{directory} is a file. Pass a directory, or a name that ends with .txt, as out=.")
    existing_names = [path.relative_to(directory) for path in paths if path.exists()]
    if existing_names:
        raise FileExistsError(
            f"{directory} already has {format_list(existing_names, 3)}, and annotations are never overwritten. "
            "Delete them, or choose another out=."
        )


def _format_csv(table: pd.DataFrame) -> bytes:
    escaped = table.assign(file=table["file"].map(escape_formula), label=table["label"].map(escape_formula))
    return str(escaped.to_csv(index=False, float_format=_NUMBER_FORMAT, lineterminator="\r\n")).encode()


def _format_lines(rows: Sequence[Sequence[object]]) -> bytes:
    lines = []
    for row in rows:
        fields = [_NUMBER_FORMAT % value if isinstance(value, float) else escape_field(str(value)) for value in row]
        lines.append("\t".join(fields) + "\n")
    return "".join(lines).encode()


def _format_audacity(table: pd.DataFrame) -> bytes:
    return _format_lines(list(table[["onset", "offset", "label"]].itertuples(index=False, name=None)))


def _format_raven(table: pd.DataFrame) -> bytes:
    rows: list[Sequence[object]] = [[*_RAVEN_COLUMNS, "Score"] if "score" in table.columns else _RAVEN_COLUMNS]
    frequencies = (_RAVEN_LOW_FREQUENCY_HZ, _RAVEN_HIGH_FREQUENCY_HZ)
    for number, (file, onset, offset, label, *score) in enumerate(table.itertuples(index=False, name=None), start=1):
        rows.append([number, "Spectrogram 1", 1, onset, offset, *frequencies, file, onset, label, *score])
    return _format_lines(rows)
