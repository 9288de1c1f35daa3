from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from support import TINY_RECIPE, SmallNetwork, adopt_networks, write_audio
from support_events import LoudnessNetwork

import kagglekit as kk
from kagglekit import features, inference_autotune
from kagglekit.inference_autotune import Autotuner
from kagglekit.inference_engines import EngineKind
from kagglekit.members import load_network

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def selected_specs(monkeypatch):
    """Autotune every workload, and record the engines that are selected."""
    specs = []
    select_engine = Autotuner.select_engine

    def record_engine(*arguments):
        engine = select_engine(*arguments)
        specs.append(engine.spec)
        return engine

    monkeypatch.setattr(inference_autotune, "MIN_AUTOTUNE_WINDOWS", 1)
    monkeypatch.setattr(Autotuner, "select_engine", record_engine)
    return specs


@pytest.fixture(scope="module")
def float32_scores(model, competition_directory):
    return kk.predict(model, competition_directory / "test", precision="fp32", devices="cpu")


def replace_recipe(member, **changes):
    return replace(member, recipe=member.recipe.replace(**changes))


def select_members(model, *members):
    return replace(model, members=list(members), weights=np.ones((len(members), len(model.classes))))


@pytest.mark.parametrize("aggregate", ["mean", "max"])
@pytest.mark.parametrize("tta", [1, 3])
def test_predict_equals_a_manual_forward_pass(model, tmp_path, aggregate, tta):
    path = write_audio(tmp_path / "a.wav", 3.6)
    member = replace_recipe(model.members[0], aggregate=aggregate, tta=tta)
    db = features.FrontEnd(member.recipe)(torch.from_numpy(soundfile.read(path)[0]))
    windows = np.stack(kk.windows.tile(db.permute(2, 0, 1).numpy(), member.recipe.frames, tta))
    inputs = kk.windows.normalize(torch.from_numpy(windows).permute(0, 2, 3, 1), member.recipe)
    window_scores = load_network(model, member)(inputs).sigmoid().detach().numpy()
    expected = getattr(window_scores, aggregate)(axis=0)
    actual = kk.predict(select_members(model, member), path, devices="cpu")
    np.testing.assert_allclose(actual.loc["a.wav"], expected, atol=1e-3)


def test_predict_score_depends_on_no_other_clip(model, tmp_path):
    quiet_path = write_audio(tmp_path / "quiet.wav", gain=1e-4, subtype="FLOAT")
    write_audio(tmp_path / "loud.wav", 7.3, seed=1, gain=2)
    together = kk.predict(model, tmp_path, devices="cpu")
    np.testing.assert_allclose(together.loc[["quiet.wav"]], kk.predict(model, quiet_path, devices="cpu"), atol=1e-6)


def test_predict_scores_a_segment_as_the_same_audio_in_its_own_file(model, tmp_path):
    path = write_audio(tmp_path / "long_one.wav", 6.9)
    soundfile.write(tmp_path / "part.wav", soundfile.read(path)[0][16_000:32_000], 8000)
    scores = kk.predict(model, path, segment_seconds=2, devices="cpu")
    assert list(scores.index) == ["long_one_2", "long_one_4", "long_one_6"]
    expected = kk.predict(model, tmp_path / "part.wav", devices="cpu")
    np.testing.assert_allclose(scores.loc[["long_one_4"]], expected, atol=1e-6)
    dataset = kk.read_dataset(scores, tmp_path)
    assert [(clip.start, clip.end) for clip in dataset.clips] == [(0, 2), (2, 4), (4, 6)]
    np.testing.assert_allclose(dataset.targets, scores, atol=1e-6)


def test_predict_with_a_hop_scores_overlapping_segments(model, tmp_path):
    path = write_audio(tmp_path / "a.wav", 4.1)
    scores = kk.predict(model, path, segment_seconds=2, hop_seconds=0.5)
    assert list(scores.index) == ["a_2", "a_2.5", "a_3", "a_3.5", "a_4"]
    expected = kk.predict(model, (soundfile.read(path)[0][4000:20_000], 8000))
    np.testing.assert_allclose(scores.loc[["a_2.5"]], expected, atol=1e-6)
    with pytest.raises(ValueError, match="Pass segment_seconds too"):
        kk.predict(model, path, hop_seconds=1)


@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 0.01), ("fp32", 1e-5)])
def test_predict_with_selected_engines_agrees_with_float32(
    model, competition_directory, float32_scores, selected_specs, precision, tolerance
):
    scores = kk.predict(model, competition_directory / "test", precision=precision, devices=["cpu"] * 2, batch_size=5)
    assert [spec.kind for spec in selected_specs] == [EngineKind.PACKED] * 2
    assert (scores - float32_scores).abs().mean(axis=None) < tolerance


def test_predict_repeats_its_engine_trials_in_each_call(model, competition_directory, selected_specs, monkeypatch):
    searches = []
    run_trials = inference_autotune._run_trials

    def record_search(*arguments):
        searches.append(arguments)
        return run_trials(*arguments)

    monkeypatch.setattr(inference_autotune, "_run_trials", record_search)
    for _ in range(2):
        kk.predict(model, competition_directory / "test", devices="cpu")
    assert (len(searches), len(selected_specs)) == (2, 4)


def test_predict_reruns_a_half_precision_overflow_in_float32(competition_directory, tmp_path):
    network = SmallNetwork(6)
    network[0].weight.data *= 1e6
    network[-1].weight.data /= 1e6
    model = adopt_networks(tmp_path, network)
    expected = kk.predict(model, competition_directory / "test", precision="fp32")
    pd.testing.assert_frame_equal(kk.predict(model, competition_directory / "test", precision="fp16"), expected)


def test_predict_decodes_once_for_members_with_different_windows(model, competition_directory, monkeypatch):
    members = [model.members[0], replace_recipe(model.members[1], window_seconds=2)]
    first, second = (kk.predict(select_members(model, member), competition_directory / "test") for member in members)
    decoded_clips = []
    read_clips = features.read_clips

    def record_clips(clips, *arguments):
        decoded_clips.extend(clip for clip in clips if clip.end is None)  # Excludes the excerpt of the bandwidth check.
        return read_clips(clips, *arguments)

    monkeypatch.setattr(features, "read_clips", record_clips)
    scores = kk.predict(select_members(model, *members), competition_directory / "test")
    assert len(decoded_clips) == len(scores)
    np.testing.assert_allclose(scores, np.sqrt(first * second), atol=1e-6)


def test_predict_names_an_undecodable_file_or_skips_it(model, tmp_path, capsys):
    write_audio(tmp_path / "a.wav")
    (tmp_path / "b.wav").write_text("not audio")
    with pytest.raises(ValueError, match=r"b\.wav"):
        kk.predict(model, tmp_path)
    assert list(kk.predict(model, tmp_path, skip_bad=True).index) == ["a.wav"]
    output = capsys.readouterr()
    assert output.out == ""
    assert "b.wav" in output.err


@pytest.mark.parametrize(
    ("keyword", "value"), [("segment_seconds", -5), ("precision", "int4"), ("batch_size", 0), ("skip_bad", "yes")]
)
def test_predict_rejects_an_invalid_argument(model, competition_directory, keyword, value):
    with pytest.raises(ValueError, match=f"{keyword}={value!r}"):
        kk.predict(model, competition_directory / "test", **{keyword: value})


@pytest.mark.parametrize("burst_seconds", [0.4, 1.5, 2.35])
def test_frame_scores_locate_a_burst_of_noise(tmp_path, burst_seconds):
    recipe = TINY_RECIPE.replace(normalize="fixed")
    model = kk.adopt(LoudnessNetwork(1), recipe, ["noise"], out=tmp_path / "model", network=LoudnessNetwork)
    waveform = np.random.default_rng(0).normal(0, 1e-3, 20_000)
    center = round(burst_seconds * 8000)
    waveform[center - 100 : center + 100] *= 200
    soundfile.write(tmp_path / "a.wav", waveform, 8000)
    scores = kk.frame_scores(model, tmp_path / "a.wav")
    np.testing.assert_allclose(np.diff(scores.index), 256 / 8000)
    assert len(scores) == 1 + 20_000 // 256
    assert scores["noise"].idxmax() == pytest.approx(burst_seconds, abs=0.04)


def test_frame_scores_reject_a_network_without_frame_logits(tmp_path):
    model = adopt_networks(tmp_path / "model", SmallNetwork(6))
    with pytest.raises(ValueError, match="scores only whole windows"):
        kk.frame_scores(model, write_audio(tmp_path / "a.wav"))


@pytest.mark.gpu
@requires_gpu
def test_predict_on_a_gpu_agrees_with_the_cpu(model, competition_directory, float32_scores, selected_specs):
    scores = kk.predict(model, competition_directory / "test")
    assert {spec.kind for spec in selected_specs} <= {EngineKind.GRAPH, EngineKind.FUSED}
    np.testing.assert_allclose(scores, float32_scores, atol=0.03)


@pytest.mark.gpu
@requires_gpu
def test_submit_on_a_gpu_agrees_with_the_cpu(model, competition_directory, tmp_path, float32_scores, selected_specs):
    report = kk.submit(model, competition_directory, out=tmp_path / "submission.csv")
    assert report.members_used == 2
    assert {spec.kind for spec in selected_specs} <= {EngineKind.GRAPH, EngineKind.FUSED}
    np.testing.assert_allclose(report.predictions, float32_scores, atol=0.03)


def test_predict_names_a_listed_directory_without_suggesting_skip_bad(model, competition_directory):
    with pytest.raises(ValueError, match="is a directory, not a file") as error:
        kk.predict(model, [competition_directory], skip_bad=True)
    assert "skip_bad" not in str(error.value)


def test_predict_averages_extras_as_submit_does(model, competition_directory, tmp_path):
    def score_constant(waveforms):
        return np.tile([0.25, 0.5], (len(waveforms), 1))

    audio = competition_directory / "test"
    extra = kk.Extra(score_constant, 8000, [model.classes[0], "other"], weight=3)
    expected = kk.predict(model, audio).assign(other=0.5)
    expected[model.classes[0]] = (expected[model.classes[0]] * 0.25**3) ** (1 / 4)
    pd.testing.assert_frame_equal(kk.predict(model, audio, extra=[extra]), expected)
    np.testing.assert_allclose(kk.predict(extra, audio), score_constant(expected))
