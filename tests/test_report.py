import base64
import io
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from stored_predictions import simulate_scores, store_predictions

import kagglekit as kk
from kagglekit.clip_locations import attach_clip_locations

MARKUP_NAMES = ["<script>alert(1)</script>", '"><img src=x>', "$^{a$ & b", "</style>", "フクロウ"]


class Page(HTMLParser):
    """The tags and the text of a document."""

    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(source if isinstance(source, str) else source.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def list_sources(self, *tags):
        return [attributes["src"] for tag, attributes in self.tags if tag in tags]


def decode_audio(url):
    return soundfile.read(io.BytesIO(base64.b64decode(url.removeprefix("data:audio/mpeg;base64,"))))


@pytest.fixture(scope="module")
def single_label_data(data):
    targets = np.eye(len(data.classes), dtype="float32")[np.arange(len(data)) % len(data.classes)]
    classes = [*MARKUP_NAMES, *data.classes[len(MARKUP_NAMES) :]]
    return replace(data, classes=classes, targets=targets, ids=[f"<i>{clip_id}" for clip_id in data.ids])


@pytest.fixture(scope="module")
def confused_model(model, single_label_data, tmp_path_factory):
    """Two clips of class 1 are predicted as class 2, row 1 most clearly, and one clip of class 0 as class 3."""
    scores = single_label_data.targets * 0.5
    scores[[1, 1 + len(single_label_data.classes), 0], [2, 2, 3]] = [0.9, 0.6, 0.7]
    return store_predictions(model, tmp_path_factory.mktemp("run") / "$^{run$", single_label_data, scores)


@pytest.fixture(scope="module")
def report_path(confused_model, tmp_path_factory):
    return kk.write_report(kk.load(confused_model.path), tmp_path_factory.mktemp("report") / "new" / "report.html")


def test_write_report_names_and_plays_the_most_confused_pair(report_path, data):
    page = Page(report_path)
    assert f"confuses {MARKUP_NAMES[1]} and {MARKUP_NAMES[2]} most: 2 times" in page.text
    played, played_rate = decode_audio(page.list_sources("audio")[0])
    expected, expected_rate = soundfile.read(data.clips[1].file.path)
    expected = soxr.resample(expected, expected_rate, played_rate)
    assert np.corrcoef(played[: len(expected)], expected)[0, 1] > 0.9


def test_write_report_keeps_names_as_text_and_needs_no_other_file(report_path, single_label_data):
    page = Page(report_path)
    assert all(name in page.text for name in [*MARKUP_NAMES, single_label_data.ids[1]])
    assert not {"script", "i"} & {tag for tag, _ in page.tags}
    urls = [attributes[key] for _, attributes in page.tags for key in ("src", "href") if key in attributes]
    assert {url.split(":")[0] for url in urls} == {"data"}


def test_write_report_result_is_a_path_that_a_notebook_displays(report_path):
    ((tag, attributes),) = Page(report_path._repr_html_()).tags
    assert (tag, attributes["srcdoc"]) == ("iframe", report_path.read_text(encoding="utf-8"))
    assert report_path == Path(str(report_path))
    assert not hasattr(report_path.parent, "_repr_html_")


def test_write_report_says_that_audio_has_moved_and_takes_data(model, single_label_data, tmp_path):
    data = single_label_data
    moved_clips = [replace(clip, file=replace(clip.file, root=str(tmp_path / "old"))) for clip in data.clips]
    moved_model = store_predictions(model, tmp_path / "run", data, data.targets)
    moved_model = attach_clip_locations(moved_model, dict(zip(data.ids, moved_clips, strict=True)))
    page = Page(kk.write_report(moved_model, tmp_path / "report.html"))
    assert "write_report(model, out, data=data)" in page.text
    assert page.list_sources("audio") == []
    page = Page(kk.write_report(moved_model, tmp_path / "report.html", data=data))
    assert "Out-of-fold predictions" in page.text
    assert "unavailable" not in page.text
    assert len(page.list_sources("audio")) == 8


def test_write_report_scores_other_clips_even_if_their_ids_are_the_same(model, data, noisy, tmp_path):
    page = Page(kk.write_report(model, tmp_path / "report.html", data=replace(noisy, ids=data.ids[: len(noisy)])))
    assert f"{kk.evaluate_model(model, noisy).score:.4f}lwlrap{len(noisy)}clips" in page.text


def test_write_report_explains_a_model_without_predictions(model, tmp_path):
    assert "pass data=" in Page(kk.write_report(replace(model, tables={}), tmp_path / "report.html")).text


def test_write_report_draws_the_curves_of_a_run_with_no_finished_fold(model, tmp_path):
    stopped_model = replace(model, members=[], tables={"history": model.tables["history"]}, finished=False)
    page = Page(kk.write_report(stopped_model, tmp_path / "report.html"))
    assert "This run has no finished fold" in page.text
    assert [attributes["alt"] for tag, attributes in page.tags if tag == "img"] == ["training curves"]
    with pytest.raises(ValueError, match="has no finished fold yet"):
        kk.write_report([model, stopped_model], tmp_path / "report.html")


def test_write_report_compares_models_and_shows_the_best(model, confused_model, single_label_data, tmp_path):
    scores = simulate_scores(single_label_data.targets, 0, seed=0)
    weak_model = store_predictions(model, tmp_path / "weak", single_label_data, scores, lr=0.5)
    text = Page(kk.write_report([weak_model, confused_model], tmp_path / "report.html")).text
    assert "the best model, $^{run$" in text
    assert f"weak{weak_model.score:.4f}{weak_model.score - confused_model.score:+.4f}" in text
    assert "lr=0.5" in text


def test_write_report_plays_each_class_of_real_audio(digits, tmp_path):
    page = Page(kk.write_report(digits, tmp_path / "report.html"))
    assert len(page.list_sources("audio")) == 40
    assert "group_column='speaker'" in page.text


def test_write_report_plays_a_class_at_its_event(tmp_path):
    waveform = np.random.default_rng(0).normal(scale=0.1, size=60 * 8000)
    events = pd.DataFrame({"filename": ["night.wav"], "onset": 45.05, "offset": 46.0, "event_label": "owl"})
    data = kk.read_dataset(events, {"night.wav": (waveform, 8000)})
    assert "44.8 to 54.8 s" in Page(kk.write_report(data, tmp_path / "report.html")).text


def test_write_report_describes_a_dataset_without_audio(tmp_path):
    data = kk.read_dataset(pd.DataFrame({"fname": ["a.wav", "b.wav"], "labels": ["dog", "dog,owl"]}))
    text = Page(kk.write_report(data, tmp_path / "report.html")).text
    assert "Missing (2)" in text
    assert "dog + owl" in text


def test_write_report_replaces_only_html_files(data, tmp_path):
    (tmp_path / "train.csv").write_text("labels")
    with pytest.raises(ValueError, match=r"must be the path of a file that ends in \.html"):
        kk.write_report(data, tmp_path / "train.csv")
    assert (tmp_path / "train.csv").read_text() == "labels"
    with pytest.raises(ValueError, match="For a label table, pass read_dataset"):
        kk.write_report(tmp_path / "train.csv", tmp_path / "report.html")
    with pytest.raises(TypeError, match="subject must be a Dataset"):
        kk.write_report(data.table, tmp_path / "report.html")
