from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from support import TINY_RECIPE
from support_events import STEP_SECONDS, LoudnessNetwork, adopt_loudness_model, create_bursts, create_events

import kagglekit as kk
from kagglekit import train_event_settings
from kagglekit._deadline import NO_DEADLINE, Deadline
from kagglekit.audio_files import Clip, require_single_file
from kagglekit.devices import CPU
from kagglekit.event_settings import EVENT_SETTINGS_NAME, load_event_settings, save_event_settings
from kagglekit.train_event_settings import AnnotatedExcerpt, attach_event_settings, fit_event_settings

CALLS = [(1.0, 2.0), (5.0, 6.0)]
CLICKS = [(3.0, 3.15), (4.0, 4.15), (7.0, 7.15)]


def create_excerpt(audio, intervals, is_known=True):
    onsets, offsets = np.reshape(intervals, (-1, 2)).T
    return AnnotatedExcerpt(
        clip=Clip(require_single_file(audio)),
        duration=len(audio[0]) / audio[1],
        fold=0,
        onsets=onsets,
        offsets=offsets,
        class_indices=np.zeros(len(onsets), int),
        is_known=np.array([is_known]),
    )


@pytest.fixture(scope="module")
def loudness_model(tmp_path_factory):
    model = adopt_loudness_model(tmp_path_factory.mktemp("loudness"))
    return replace(model, members=[replace(model.members[0], fold=0)])


def test_fit_event_settings_learns_to_ignore_clicks(loudness_model):
    excerpt = create_excerpt(create_bursts(8, CALLS + CLICKS), CALLS)
    audio = create_bursts(4, [(0.5, 0.65), (2.0, 3.0)])
    assert len(kk.detect_events(loudness_model, audio)) == 2
    model = save_event_settings(loudness_model, fit_event_settings(loudness_model, [excerpt], CPU, NO_DEADLINE))
    np.testing.assert_allclose(kk.detect_events(model, audio)[["onset", "offset"]], [(2, 3)], atol=1.5 * STEP_SECONDS)


class CoarseLoudnessNetwork(LoudnessNetwork):
    """Like a network that was trained on events, it marks each of 4 output frames that a burst overlaps."""

    def frame_logits(self, windows):
        return torch.nn.functional.adaptive_max_pool1d(super().frame_logits(windows).mT, 4).mT


def test_fit_event_settings_removes_the_bias_of_coarse_frames(tmp_path):
    recipe = TINY_RECIPE.replace(normalize="fixed")
    model = kk.adopt(CoarseLoudnessNetwork(1), recipe, ["noise"], out=tmp_path, network=CoarseLoudnessNetwork)
    model = replace(model, members=[replace(model.members[0], fold=0)])
    intervals = 2 * np.arange(25)[:, None] + np.random.default_rng(0).uniform([0.3, 1.2], [0.6, 1.5], (25, 2))
    audio = create_bursts(50, intervals)

    def compute_mean_errors(detector):
        return (kk.detect_events(detector, audio)[["onset", "offset"]].to_numpy() - intervals).mean(axis=0)

    assert (np.abs(compute_mean_errors(model)) > 0.1).all()
    settings = fit_event_settings(model, [create_excerpt(audio, intervals)], CPU, NO_DEADLINE)
    np.testing.assert_allclose(compute_mean_errors(save_event_settings(model, settings)), 0, atol=0.05)


def test_fit_event_settings_ignores_a_class_whose_times_are_unknown(loudness_model):
    annotated = create_excerpt(create_bursts(8, CLICKS), CLICKS)
    tagged = create_excerpt(create_bursts(8, [(0, 8)]), [], is_known=False)
    assert fit_event_settings(loudness_model, [tagged], CPU, NO_DEADLINE) is None
    expected = fit_event_settings(loudness_model, [annotated], CPU, NO_DEADLINE)
    actual = fit_event_settings(loudness_model, [annotated, tagged], CPU, NO_DEADLINE)
    np.testing.assert_equal(vars(actual), vars(expected))


def test_train_fits_settings_on_each_folds_held_out_annotations(data, tmp_path, monkeypatch, capsys):
    tags = pd.DataFrame(data.targets, data.ids, data.classes).stack()
    rows = [(clip_id, 0.1, 0.6, label) for clip_id, label in tags[tags == 1].index if clip_id != data.ids[0]]
    data = replace(data, events=create_events(*rows).rename(columns={"file": "id"}))
    folds_by_name = {}
    attach_arguments = []

    class RecordingScorer(train_event_settings.FrameScorer):
        def iterate_scores(self, clips, *arguments):
            (member,) = self._model.members
            folds_by_name.update({clip.file.name: member.fold for clip in clips})
            return super().iterate_scores(clips, *arguments)

    def record_arguments(model, training_data, **keywords):
        attach_arguments.append(training_data)
        return attach_event_settings(model, training_data, **keywords)

    monkeypatch.setattr(train_event_settings, "FrameScorer", RecordingScorer)
    monkeypatch.setattr("kagglekit.training.attach_event_settings", record_arguments)
    model = kk.train(data, TINY_RECIPE, out=tmp_path)
    assert folds_by_name == model.oof_folds["fold"].drop(data.ids[0]).to_dict()
    assert EVENT_SETTINGS_NAME in kk.load(tmp_path).attachments

    folds_by_name.clear()
    repeated = kk.train(data, TINY_RECIPE, out=tmp_path)
    assert folds_by_name == {}
    np.testing.assert_equal(vars(load_event_settings(repeated)), vars(load_event_settings(model)))

    unfitted = replace(model, attachments={})
    assert attach_event_settings(unfitted, attach_arguments[0], device=CPU, deadline=Deadline.after(0)) is unfitted
    assert "before fitting the event thresholds" in capsys.readouterr().err
