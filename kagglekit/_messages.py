"""The package logger, progress bars, and the formatting of values inside messages."""

import difflib
import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_INTERACTIVE_REFRESH_SECONDS = 0.5
_BATCH_REFRESH_SECONDS = 30.0


class _ConsoleHandler(logging.Handler):
    """Write records to standard error, above any progress bar, unless the application already prints them."""

    def emit(self, record: logging.LogRecord) -> None:
        if not _is_printed_by_root_logger(record):
            tqdm.write(self.format(record), file=sys.stderr)


def _is_printed_by_root_logger(record: logging.LogRecord) -> bool:
    """Return whether `record` propagates to a console handler, such as the one that `logging.basicConfig` adds."""
    if not logger.propagate:
        return False
    return any(
        getattr(handler, "stream", None) in (sys.stdout, sys.stderr) and record.levelno >= handler.level
        for handler in logging.root.handlers
    )


logger = logging.getLogger("kagglekit")
logger.addHandler(_ConsoleHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def create_progress_bar(total: int, description: str, unit: str, initial: int = 0) -> Any:
    """Return a tqdm bar on standard error. It is hidden when the logger's level is above INFO."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    refresh_seconds = _INTERACTIVE_REFRESH_SECONDS if is_interactive else _BATCH_REFRESH_SECONDS
    return tqdm(
        total=total,
        initial=initial,
        desc=description,
        unit=unit,
        leave=False,
        delay=refresh_seconds,
        mininterval=refresh_seconds,
        maxinterval=2 * _BATCH_REFRESH_SECONDS,
        disable=not logger.isEnabledFor(logging.INFO),
    )


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` items with commas, and count the rest.

    >>> format_list(range(5), max_count=3)
    '0, 1, 2 and 2 more'
    """
    names = [str(item) for item in items]
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or regular plural of `noun`.

    >>> format_count(1, "fold"), format_count(1200, "clip")
    ('1 fold', '1,200 clips')
    """
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `known_names`, or an empty string if none is close."""
    closest = difflib.get_close_matches(name, list(known_names), n=1, cutoff=0.5)
    return f" Did you mean {closest[0]!r}?" if closest else ""
