import csv

import numpy as np
import pandas as pd
import pytest

import kagglekit as kk

LABELS = ["owl", "a\tb", "two\nlines", "=SUM(A1)", "'=x", '"quoted', "Bee, wasp", "é", "back\\n", "[noise]", "-1"]
OUTPUTS = [("csv", "events.csv"), ("raven", "tables"), ("raven", "events.txt"), ("audacity", "labels")]


def create_events(files="a.wav", labels=LABELS, seed=0):
    onsets = np.random.default_rng(seed).uniform(0, 5000, len(labels)).round(3)
    return pd.DataFrame(
        {"file": files, "onset": onsets, "offset": (onsets + 0.25).round(3), "label": labels, "score": 0.5}
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("file_format", "name"), OUTPUTS)
def test_write_events_round_trips_through_read_dataset(tmp_path, file_format, name, seed):
    names = ["x/0600.wav", "y/0600.wav", "y/0600.flac", "-take.1.wav"]
    events = create_events(np.random.default_rng(seed).choice(names, len(LABELS)), seed=seed)
    path = kk.write_events(events, tmp_path / name, format=file_format)
    data = kk.read_dataset(path, dict.fromkeys(names, (np.zeros(10), 1000)))
    assert sorted(data.events.to_numpy().tolist()) == sorted(events.drop(columns="score").to_numpy().tolist())
    assert data.classes == sorted(LABELS)


@pytest.mark.parametrize("file_format", ["raven", "audacity"])
def test_write_events_is_read_by_crowsetta(tmp_path, file_format):
    crowsetta = pytest.importorskip("crowsetta")
    events = create_events().sort_values("onset")
    (path,) = kk.write_events(events, tmp_path, format=file_format).iterdir()
    if file_format == "raven":
        boxes = crowsetta.formats.bbox.Raven.from_file(path).to_bbox()
        rows = [(box.onset, box.offset, box.label) for box in boxes]
    else:
        segments = crowsetta.formats.seq.AudSeq.from_file(path).to_seq().segments
        rows = [(segment.onset_s, segment.offset_s, segment.label) for segment in segments]
    escaped = {"a\tb": "a␉b", "two\nlines": "two␊lines"}
    escaped |= {label: f"'{label}" for label in ("=SUM(A1)", "'=x", '"quoted', "-1")}
    assert rows == [(row.onset, row.offset, escaped.get(row.label, row.label)) for row in events.itertuples()]


def test_write_events_writes_no_formula_into_csv(tmp_path):
    path = kk.write_events(create_events("@a.wav", ["=1+1", "a\nb"]), tmp_path / "events.csv")
    with path.open(newline="") as file:
        rows = [(row["file"], row["label"], row["score"]) for row in csv.DictReader(file)]
    assert rows == [("'@a.wav", "'=1+1", "0.500000"), ("'@a.wav", "a\nb", "0.500000")]


@pytest.mark.parametrize(("file_format", "name"), [*OUTPUTS, ("audacity", "a.txt")])
def test_write_events_writes_an_empty_table(tmp_path, file_format, name):
    path = kk.write_events(create_events()[:0], tmp_path / name, format=file_format)
    data = kk.read_dataset(pd.DataFrame({"fname": ["a.wav"], "labels": ["owl"]}), events=path)
    assert repr(data) == "Dataset(1 clips, 1 classes, 0 events, 1 file not found)"


def test_write_events_stays_inside_the_output_directory(tmp_path):
    kk.write_events(create_events(["../a.wav", "/data/b.wav"], ["owl", "jay"]), tmp_path / "out", format="audacity")
    assert sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.txt")) == [
        "out/a.txt",
        "out/data/b.txt",
    ]


def test_write_events_never_overwrites_annotations(tmp_path):
    (tmp_path / "b.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"already has b\.txt"):
        kk.write_events(create_events(["a.wav", "b.wav"], ["owl", "jay"]), tmp_path, format="audacity")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("events", "file_format", "message"),
    [
        (create_events(), "json", "^format='json' is not known"),
        (create_events().drop(columns="offset"), "csv", "^events lacks the columns offset"),
        (create_events().assign(offset=0), "csv", "^events has an invalid row"),
        (create_events(["a", "b"], ["owl", "jay"]), "audacity", "covers 2 recordings. Pass a directory"),
    ],
)
def test_write_events_rejects_invalid_arguments(tmp_path, events, file_format, message):
    with pytest.raises(ValueError, match=message):
        kk.write_events(events, tmp_path / "events.txt", format=file_format)
    assert not list(tmp_path.iterdir())
