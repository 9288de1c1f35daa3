import io

import pytest
import soundfile
from support_events import create_bursts, create_events

import kagglekit as kk

EVENTS = create_events(
    ("site/a.wav", 1.0, 2.0, "owl"),
    ("site/a.wav", 6.0, 9.0, "$wren$"),
    ("other/a.wav", 3.0, 4.0, "frog"),
)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "site").mkdir()
    soundfile.write(tmp_path / "site" / "a.wav", *create_bursts(10, [(1, 2), (6, 9)]))
    return tmp_path / "site" / "a.wav"


def list_bars(figure):
    boxes = [path.get_extents() for collection in figure.axes[1].collections for path in collection.get_paths()]
    return [(box.x0, box.x1, round((box.y0 + box.y1) / 2)) for box in boxes]


def test_events_draws_the_recordings_detections_and_annotations_in_lanes(path):
    figure = kk.plots.events(path, EVENTS, true_events=create_events(("a", 1.5, 2.5, "owl")))
    assert [label.get_text() for label in figure.axes[1].get_yticklabels()] == [r"\$wren\$", "owl"]
    assert list_bars(figure) == [(6, 9, 0), (1, 2, 1), (1.5, 2.5, 1)]
    figure.savefig(io.BytesIO())


def test_events_limits_the_time_and_the_classes(path):
    assert list_bars(kk.plots.events(path, EVENTS, end=5)) == [(1, 2, 0)]
    assert list_bars(kk.plots.events(path, EVENTS, top=1)) == [(6, 9, 0)]
    assert list_bars(kk.plots.events(path, EVENTS[:0])) == []
