"""The record of where a model's held-out clips are, which lets reports and plots find their audio by id.

It is a CSV attachment, which a bundle omits. Its paths are relative to the model directory, so it must be attached
again to a model in another directory.
"""

import csv
import io
import os
from collections.abc import Mapping, Sequence

from .audio_files import AudioFile, Clip
from .ensemble import Ensemble, attach_file

CLIP_LOCATIONS_NAME = "clips.csv"
_COLUMNS = ("id", "root", "name", "stored_name", "is_zipped", "start", "end")
_ENCODING_ERRORS = "surrogateescape"  # A path need not be valid UTF-8.


def attach_clip_locations(model: Ensemble, clips_by_id: Mapping[str, Clip]) -> Ensemble:
    """Store the file and the time range of each id with a saved model, and reopen it. Audio in memory is omitted."""
    clips_by_id = {clip_id: clip for clip_id, clip in clips_by_id.items() if clip.file.array is None}
    if not clips_by_id:
        return model
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    roots = {clip.file.root for clip in clips_by_id.values()}
    relative_roots = {root: _make_relative(root, model) for root in roots}
    for clip_id, clip in clips_by_id.items():
        file = clip.file
        root = relative_roots[file.root]
        writer.writerow([clip_id, root, file.name, file.stored_name, int(file.is_zipped), clip.start, clip.end])
    return attach_file(model, CLIP_LOCATIONS_NAME, text.getvalue().encode(errors=_ENCODING_ERRORS))


def _make_relative(path: str, model: Ensemble) -> str:
    try:
        return os.path.relpath(path, model.path.resolve())
    except ValueError:  # Windows has no relative path between two drives.
        return path


def read_clip_locations(model: Ensemble) -> dict[str, Clip]:
    """Return the recorded clip of each held-out id. The result is empty if the model has no such record."""
    content = model.read_attachment(CLIP_LOCATIONS_NAME) or b""
    model_directory = model.path.resolve()
    clips_by_id = {}
    for row in csv.DictReader(io.StringIO(content.decode(errors=_ENCODING_ERRORS), newline="")):
        root = os.path.normpath(model_directory / row["root"])
        file = AudioFile(root, row["name"], row["is_zipped"] == "1", stored_name=row["stored_name"] or None)
        clips_by_id[row["id"]] = Clip(file, float(row["start"]), float(row["end"]) if row["end"] else None)
    return clips_by_id


def merge_clip_locations(models: Sequence[Ensemble]) -> dict[str, Clip]:
    """Return the recorded clips of all `models`. The first model that has an id decides its location."""
    # Sibling models that were trained on the same data have the same record, whose file is named by its checksum.
    distinct_models = {(model.path.parent, model.attachments.get(CLIP_LOCATIONS_NAME)): model for model in models}
    clips_by_id: dict[str, Clip] = {}
    for model in distinct_models.values():
        clips_by_id = read_clip_locations(model) | clips_by_id
    return clips_by_id
