from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit.audio_files import Clip
from kagglekit.devices import CPU
from kagglekit.train_batches import TrainingStage, iterate_batches
from kagglekit.train_data import Role
from kagglekit.train_plan import create_training_plan

SAMPLE_RATE = 8000
TONE_HERTZ = {"high": 3000, "low": 600}
RECIPE = kk.Recipe(
    sample_rate=SAMPLE_RATE,
    n_fft=128,
    hop_length=64,
    n_mels=16,
    window_seconds=1.0,
    backbone="test_resnet",
    pretrained=False,
    drop_stages=2,
    folds=1,
    epochs=4,
    batch_size=8,
    lr=0.02,
    precision="fp32",
)
# The features stay in dB, so a tone is present wherever its bands exceed TONE_THRESHOLD_DB.
UNAUGMENTED_RECIPE = RECIPE.replace(
    normalize="none",
    top_db=200,
    mix=0,
    time_stretch=0,
    frequency_stretch=0,
    equalizer=0,
    spec_augment=0,
    silence_share=0,
)
TONE_THRESHOLD_DB = -30


def create_event_dataset(directory, durations, event_count=1, seed=0):
    """Write faint noise with tones of 0.15 s. Every recording has `event_count` of each class, at random times."""
    rng = np.random.default_rng(seed)
    events = []
    for index, seconds in enumerate(durations):
        waveform = rng.normal(0, 1e-3, round(seconds * SAMPLE_RATE))
        times = np.arange(len(waveform)) / SAMPLE_RATE
        for label, hertz in TONE_HERTZ.items():
            for onset in rng.uniform(0.05, seconds - 0.2, event_count):
                is_active = (times >= onset) & (times < onset + 0.15)
                waveform[is_active] = waveform[is_active] + 0.1 * np.sin(2 * np.pi * hertz * times[is_active])
                events.append((f"{index}.wav", onset, onset + 0.15, label))
        soundfile.write(directory / f"{index}.wav", waveform, SAMPLE_RATE)
    table = pd.DataFrame({"fname": [f"{index}.wav" for index in range(len(durations))], "labels": "high,low"})
    data = kk.read_dataset(table, directory)
    return replace(data, events=pd.DataFrame(events, columns=["id", "onset", "offset", "label"]))


@pytest.fixture(scope="module")
def event_data(tmp_path_factory):
    return create_event_dataset(tmp_path_factory.mktemp("events"), [0.4, 0.7, 1.0, 1.3, 2.0, 3.0, 4.0, 6.0])


def create_stage(data, recipe):
    plan, features = create_training_plan({Role.DATA: data}, recipe).load_features(cache=None)
    return TrainingStage(
        recipe=plan.recipe,
        features=features,
        clips=plan.data.list_bounded_clips(),
        samples=plan.data.select_roles(Role.DATA),
        epoch_size=16,
        seed=(0,),
    )


def concatenate_batches(stage, first_step=0):
    batches = [batch.augment(stage.recipe)[0] for batch in iterate_batches(stage, first_step, CPU)]
    return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]


def detect_tones(db):
    """Return whether each class is audible in each frame, (batch, classes, frames)."""
    levels_db = torch.stack([db[:, 0, 13:].amax(dim=1), db[:, 0, 2:6].amax(dim=1)], dim=1)
    is_audible = levels_db > TONE_THRESHOLD_DB
    # The click at the edge of a tone lasts under three frames.
    return is_audible & is_audible.roll(1, dims=2) & is_audible.roll(-1, dims=2)


def assert_labels_match_tones(db, targets, mask):
    is_audible = detect_tones(db)[:, :, 1:-1]
    is_labelled = targets[:, :, 2:-1] > 0
    assert mask.all()
    assert is_audible.sum() > 100
    assert (is_audible & ~is_labelled).sum() < 0.02 * is_audible.sum()
    assert (is_audible & is_labelled).sum() > 0.75 * is_labelled.sum()
    assert torch.equal(targets[:, :, 0], targets[:, :, 1:].amax(dim=2))


def keep_waveform(waveform, sample_rate):
    return waveform


@pytest.mark.parametrize(
    "overrides",
    [{}, {"time_stretch": 0.4}, {"mix": 1.0, "time_stretch": 0.2}, {"waveform_augment": keep_waveform}],
    ids=["plain", "stretch", "mix", "waveform"],
)
def test_iterate_batches_moves_frame_targets_with_the_audio(event_data, overrides):
    stage = create_stage(event_data, UNAUGMENTED_RECIPE.replace(**overrides))
    if overrides.get("mix"):  # Mixing equalizes the peaks, which would raise a window without a tone to a tone's level.
        stage = replace(stage, samples=stage.samples.select(slice(3)))
    assert_labels_match_tones(*concatenate_batches(stage))


@pytest.mark.parametrize("pool_name", ["background", "pseudo_labelled"])
def test_iterate_batches_adds_the_events_of_audio_that_is_mixed_in(event_data, pool_name):
    stage = create_stage(event_data, UNAUGMENTED_RECIPE.replace(background_share=1, pseudo_mix=1))
    stage = replace(stage, **{pool_name: stage.samples})
    batch = next(iterate_batches(stage, 0, CPU))
    (_, targets, _), _ = batch.augment(stage.recipe)
    expected = torch.maximum(batch.targets, getattr(batch, f"{pool_name}_targets"))
    assert torch.equal(targets[:, :, 1:], expected[:, :, 1:])
    assert not torch.equal(targets[:, :, 1:], batch.targets[:, :, 1:])


@pytest.mark.parametrize("waveform_augment", [False, keep_waveform])
def test_iterate_batches_aligns_the_events_of_a_segment_that_is_shorter_than_a_window(event_data, waveform_augment):
    data = event_data[[7]]
    event = data.events.iloc[0]
    start = event.onset - 0.04
    data = replace(
        data,
        clips=[Clip(data.clips[0].file, start, start + 0.4)],
        events=data.events.assign(onset=data.events.onset - start, offset=data.events.offset - start),
    )
    stage = create_stage(data, UNAUGMENTED_RECIPE.replace(waveform_augment=waveform_augment))
    assert_labels_match_tones(*concatenate_batches(stage))


def test_iterate_batches_masks_the_frames_of_a_tag(event_data):
    data = replace(event_data, events=event_data.events.query("label == 'high'"))
    _, targets, mask = concatenate_batches(create_stage(data, RECIPE.replace(spec_augment=0)))
    assert targets[:, 1, 0].all()
    assert mask[:, 1, 0].all()
    assert not mask[:, 1, 1:].any()
    assert mask[:, 0].all()


def test_iterate_batches_with_events_depends_only_on_the_seed_and_the_step(event_data):
    stage = create_stage(event_data, RECIPE.replace(mixup=0.4))
    stage = replace(stage, background=stage.samples, is_absent_in_silence=np.ones(2, bool))
    expected = [tensor[3 * 8 :] for tensor in concatenate_batches(stage)]
    torch.testing.assert_close(concatenate_batches(stage, first_step=3), expected, rtol=0, atol=0)


def test_iterate_batches_draws_the_short_events_of_a_long_recording(tmp_path):
    stage = create_stage(create_event_dataset(tmp_path, [60.0]), UNAUGMENTED_RECIPE.replace(epochs=12))
    _, targets, _ = concatenate_batches(stage)
    # Uniform crops would hold each event 2% of the time.
    assert targets[:, :, 0].mean(dim=0).tolist() == pytest.approx([0.38, 0.38], abs=0.1)
    assert len(stage.samples.repeat_long_recordings()) == 6


def test_label_windows_distinguishes_events_tags_negatives_and_masked_classes(event_data):
    events = pd.DataFrame(
        {"id": "7.wav", "onset": [1.0, 2.5, 4.0, 3.0], "offset": [2.0, 3.5, 4.0, 3.2], "label": list("aaab")}
    )
    targets = np.array([1, np.nan, 1, 0, np.nan], "float32")
    data = replace(event_data[[7]], classes=list("abcde"), targets=targets[None], events=events)
    table = create_training_plan({Role.DATA: data}, RECIPE).data.samples.events
    expected = [
        [0, 1, 1, 1, 1, 0],
        [np.nan, np.nan, np.nan, 1, np.nan, np.nan],
        [np.nan] * 6,
        [0] * 6,
        [np.nan] * 6,
    ]
    np.testing.assert_array_equal(table.label_windows(0, targets, np.arange(6.0), 1.0).T, expected)


def test_compute_identity_depends_on_the_events_but_not_on_their_order(event_data):
    def compute_identity(events):
        return create_training_plan({Role.DATA: replace(event_data, events=events)}, RECIPE).compute_identity()

    events = event_data.events
    identity = compute_identity(events)
    assert compute_identity(events[::-1]) == identity
    assert compute_identity(events.assign(offset=events.offset + 0.01))["events"] != identity.pop("events")
    assert compute_identity(None) == identity
    assert compute_identity(events[:0]) == identity


def test_train_learns_the_times_of_events(tmp_path):
    (tmp_path / "test").mkdir()
    data = create_event_dataset(tmp_path, [20.0] * 4, event_count=10)
    test_data = create_event_dataset(tmp_path / "test", [10.0], event_count=5, seed=1)
    # Every recording has both classes, so tags alone could not tell them apart.
    model = kk.train(data, RECIPE, out=tmp_path / "run", epochs=60)
    scores = kk.frame_scores(model, tmp_path / "test" / "0.wav")
    times = scores.index.to_numpy()[:, None]
    for label, events in test_data.events.groupby("label"):
        distances = np.abs(times - (events.onset.to_numpy() + 0.075)).min(axis=1)
        assert scores[label][distances < 0.05].mean() > 0.7
        assert scores[label][distances > 0.2].mean() < 0.2


class FrameNetwork(SmallNetwork):
    def __init__(self, n_classes):
        super().__init__(n_classes)
        self.frame_bias = torch.nn.Parameter(torch.zeros(n_classes))

    def frame_logits(self, features):
        return self.frame_bias.expand(len(features), 4, -1)


def reverse_time(features, targets, mask):
    assert targets.ndim == 2
    return features.flip(3), targets, mask


@pytest.mark.parametrize(
    ("overrides", "expected_shapes"),
    [
        ({"network": FrameNetwork}, {(8, 2), (32, 2)}),
        ({"network": FrameNetwork, "frame_weight": 0}, {(8, 2)}),
        ({"network": FrameNetwork, "augment": reverse_time}, {(8, 2)}),
        ({"network": SmallNetwork}, {(8, 2)}),
    ],
)
def test_train_applies_the_loss_to_frames_only_if_their_targets_are_known(
    event_data, tmp_path, overrides, expected_shapes
):
    shapes = set()

    def record_shape(logits, targets, mask):
        if logits.requires_grad:
            shapes.add(tuple(targets.shape))
        return kk.losses.bce(logits, targets, mask)

    kk.train(event_data, TINY_RECIPE, out=tmp_path, folds=1, epochs=1, batch_size=8, loss=record_shape, **overrides)
    assert {shape for shape in shapes if shape[0] >= 8} == expected_shapes
