"""`write_report`: one self-contained HTML file about a Dataset, a model or several models."""

import html
import os
from collections.abc import Mapping
from pathlib import Path

from ._messages import format_list
from ._storage import PathLike, write_file
from ._validation import check_type, resolve_path
from .dataset import Dataset, check_dataset
from .ensemble import Ensemble, ModelSource, Networks
from .model_comparison import ModelCollection, open_named_models
from .report_dataset import create_dataset_sections
from .report_html import serialize_page
from .report_models import create_model_sections

_SUFFIXES = (".html", ".htm")
_NOTEBOOK_FRAME_STYLE = "width: 100%; height: 760px; border: 1px solid #ccc"


class ReportPath(Path):
    """The path of a report. A notebook displays the report itself."""

    def with_segments(self, *segments: PathLike) -> Path:  # type: ignore[override]
        """Return a plain Path, because a path that is derived from this one, such as its parent, is no report."""
        return Path(*segments)

    def _repr_html_(self) -> str:
        # A frame keeps the styles of the report and the notebook apart.
        content = html.escape(self.read_text(encoding="utf-8"))
        return f'<iframe srcdoc="{content}" style="{_NOTEBOOK_FRAME_STYLE}"></iframe>'


def write_report(
    subject: Dataset | ModelSource | ModelCollection,
    out: PathLike,
    *,
    data: Dataset | None = None,
    networks: Networks = None,
    skip_bad: bool = False,
) -> Path:
    """Write one HTML file that shows a Dataset, a model's errors or a comparison, with spectrograms and audio.

    The file needs no network and runs no script. It contains excerpts of the audio.

    Parameters
    ----------
    subject : Dataset, Ensemble, path, or a list or dict of models
        A Dataset gets the results of `inspect_dataset`, and examples of each class. A model gets its most confused
        classes, its score for each class, its worst and most doubtful clips, and its training curves. Several models
        get the table of `compare_models`, and the errors of the best.
    out : path
        The file to write or replace. Its name must end in `.html`.
    data : Dataset, optional
        For models. By default the report shows the out-of-fold predictions, and reads the audio from where it was
        during training. Pass the training Dataset if that has moved, or other labelled clips to report on those.
    networks : dict, list or callable, optional
        The factories of your own networks, which are needed only to score other clips and to time inference.
    skip_bad : bool, default False
        When scoring `data`, leave out unreadable files with a warning, instead of raising an error that lists them.

    Returns
    -------
    Path
        `out`. As the last value of a notebook cell, it displays the report.

    Examples
    --------
    >>> kk.write_report(data, "data.html")  # doctest: +SKIP
    >>> kk.write_report("runs/base", "errors.html")  # doctest: +SKIP
    >>> kk.write_report(["runs/base", "runs/mixup"], "runs.html")  # doctest: +SKIP
    """
    subject_types = Dataset | Ensemble | str | os.PathLike | list | tuple | Mapping
    check_type("subject", subject, subject_types, "a Dataset, a model, its directory, or a list or dict of models")
    path = resolve_path("out", out)
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ValueError(f"out={str(out)!r} must be the path of a file that ends in .html, such as 'report.html'.")

    if isinstance(subject, Dataset):
        if data is not None:
            raise ValueError("data= applies only to a report on models, but subject is a Dataset. Omit data=.")
        check_dataset("subject", subject)
        title = f"Dataset: {format_list(dict.fromkeys(subject.sources), 3)}"
        sections = create_dataset_sections(subject)
    else:
        if isinstance(subject, str | os.PathLike) and resolve_path("subject", subject).is_file():
            raise ValueError(
                f"subject={str(subject)!r} is a file, not a model directory. "
                "For a label table, pass read_dataset(table)."
            )
        if data is not None:
            check_dataset("data", data)
        collection = [subject] if isinstance(subject, Ensemble | str | os.PathLike) else subject
        models = open_named_models(collection, networks)
        title = f"{'Model' if len(models) == 1 else 'Models'}: {format_list(models, 3)}"
        sections = create_model_sections(models, data, skip_bad=skip_bad)
    write_file(path, serialize_page(title, sections))
    return ReportPath(path)
