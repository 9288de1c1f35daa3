from unittest.mock import Mock

import librosa
import numpy as np
import pytest
import soundfile
import torch
from support import TINY_RECIPE, write_audio

import kagglekit as kk
from kagglekit import features
from kagglekit.audio_files import AudioError, AudioFile, Clip
from kagglekit.devices import CPU
from kagglekit.features import DECIBEL_STORAGE, FeatureBatcher, FrontEnd, WaveformExtractor, create_feature_extractor

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
STORAGE_STEP_DB = 0.0101


def compute_librosa_log_mel(waveform, recipe):
    settings = {name: getattr(recipe, name) for name in ("n_fft", "hop_length", "win_length", "n_mels", "fmin", "fmax")}
    is_htk = recipe.mel_scale == "htk"
    power = librosa.feature.melspectrogram(y=waveform, sr=recipe.sample_rate, htk=is_htk, **settings)
    return librosa.power_to_db(power)


def create_clip(path, start=0.0, end=None):
    return Clip(AudioFile(str(path.parent), path.name), start, end)


@pytest.mark.parametrize(
    "changes",
    [{}, {"sample_rate": 32_000, "fmin": 50, "fmax": 14_000, "mel_scale": "htk"}, {"n_fft": 1764, "win_length": 1001}],
)
def test_extract_equals_librosa_on_real_audio(real_data_directory, changes):
    recipe = kk.get_recipe("plain", **changes)
    paths = sorted((real_data_directory / "esc10" / "audio").iterdir())[::100]
    for path, actual in zip(paths, kk.extract(paths, recipe).values(), strict=True):
        expected = compute_librosa_log_mel(librosa.load(path, sr=recipe.sample_rate)[0], recipe)
        np.testing.assert_allclose(actual[0], expected, atol=0.01)


@pytest.mark.parametrize("hop_length", [100, 400])
def test_extract_equals_librosa_across_chunk_boundaries(tmp_path, hop_length):
    path = write_audio(tmp_path / "long.wav", 300)
    recipe = TINY_RECIPE.replace(hop_length=hop_length)
    expected = compute_librosa_log_mel(soundfile.read(path)[0], recipe)
    np.testing.assert_allclose(kk.extract(path, recipe)["long.wav"][0], expected, atol=0.01)


def test_extract_equals_librosa_for_the_hpss_channels(tmp_path):
    path = write_audio(tmp_path / "a.wav", 3)
    recipe = kk.get_recipe("sonyc-vgg16", sample_rate=8000)
    waveform = soundfile.read(path, dtype="float32")[0]
    log_mel = compute_librosa_log_mel(waveform, recipe)
    harmonic, percussive = (compute_librosa_log_mel(part, recipe) for part in librosa.effects.hpss(waveform))
    expected = np.stack([log_mel, (harmonic + percussive) / 2, librosa.feature.delta(log_mel)])
    np.testing.assert_allclose(kk.extract(path, recipe)["a.wav"], expected, atol=0.1)


@pytest.mark.parametrize("recipe", ["default", "plain", "sonyc-vgg16"])
@pytest.mark.parametrize("waveform", [np.zeros(8000), np.full(100, 0.5), np.ones(1)])
def test_extract_is_finite_for_silent_and_very_short_clips(tmp_path, recipe, waveform):
    soundfile.write(tmp_path / "a.wav", waveform, 48_000)
    assert np.isfinite(kk.extract(tmp_path, recipe)["a.wav"]).all()


def test_extract_names_an_undecodable_file(tmp_path):
    write_audio(tmp_path / "a.wav")
    (tmp_path / "b.wav").write_text("not audio")
    with pytest.raises(ValueError, match=r"b\.wav"):
        kk.extract(tmp_path, TINY_RECIPE)


@pytest.mark.parametrize(("n_fft", "hop_length"), [(256, 100), (256, 256), (255, 700)])
def test_feature_batcher_equals_per_clip_extraction(n_fft, hop_length):
    extractor = create_feature_extractor(TINY_RECIPE.replace(n_fft=n_fft, hop_length=hop_length))
    rng = np.random.default_rng(0)
    # The longest clip exceeds one batch, so that a flush happens in the middle of it.
    block_lengths = [[1], [hop_length], [3 * hop_length - 1], [900_000] * 6, [8000], [5]]
    clips = [
        [rng.normal(0, 10.0 ** -rng.integers(4), length).astype("float32") for length in lengths]
        for lengths in block_lengths
    ]
    batcher = FeatureBatcher(extractor)
    clip_parts = [batcher.add_clip(blocks) for blocks in clips]
    batcher.flush()
    for parts, blocks in zip(clip_parts, clips, strict=True):
        expected = extractor(torch.from_numpy(np.concatenate(blocks)))
        torch.testing.assert_close(torch.cat(parts, dim=-1), expected, atol=STORAGE_STEP_DB, rtol=0)


@pytest.mark.parametrize("has_float_clip", [False, True])
def test_extract_clips_in_batches_uploads_int16_if_every_clip_is(tmp_path, monkeypatch, has_float_clip):
    clips = [create_clip(write_audio(tmp_path / f"{seconds}.wav", seconds)) for seconds in (0.3, 2, 7)]
    clips.append(create_clip(tmp_path / "7.wav", 1.0, 3.0))
    if has_float_clip:
        clips.insert(1, create_clip(write_audio(tmp_path / "float.wav", subtype="FLOAT")))
    extractor = create_feature_extractor(TINY_RECIPE)
    expected = extractor.extract_clips(clips, 0.0)
    extract_padded = Mock(wraps=extractor.extract_padded)
    monkeypatch.setattr(extractor, "extract_padded", extract_padded)
    actual = extractor.extract_clips_in_batches(clips, 0.0)
    torch.testing.assert_close(actual, expected, atol=1.01 * STORAGE_STEP_DB, rtol=0)
    assert [call.args[0].dtype for call in extract_padded.mock_calls] == [
        torch.float32 if has_float_clip else torch.int16
    ]


@pytest.mark.parametrize("method", ["extract_clips", "extract_clips_in_batches"])
def test_extract_clips_gives_identical_features_from_int16_and_float32_samples(tmp_path, monkeypatch, method):
    long_path = write_audio(tmp_path / "long.flac", 140)  # Spans two blocks and several chunks.
    clips = [create_clip(write_audio(tmp_path / "a.wav")), create_clip(long_path)]
    clips += [create_clip(long_path, start, start + 2) for start in (0.0, 1.0, 139.0)]
    extractor = create_feature_extractor(TINY_RECIPE)
    actual = getattr(extractor, method)(clips, 0.0)
    monkeypatch.setattr(extractor, "accepts_int16", False)
    torch.testing.assert_close(actual, getattr(extractor, method)(clips, 0.0), atol=0, rtol=0)


def test_extract_stream_scales_int16_blocks_that_float32_blocks_follow():
    samples = np.random.default_rng(0).integers(-32768, 32768, 5000, dtype="int16")
    scaled = samples.astype("float32") / 32768
    extractor = create_feature_extractor(TINY_RECIPE)
    assert torch.equal(extractor.extract_stream([samples[:2000], scaled[2000:]]), extractor.extract_stream([scaled]))


def test_feature_storage_round_trip_equals_quantize():
    generator = torch.Generator().manual_seed(0)
    clips = [40 * torch.randn(3, 4, frame_count, generator=generator) for frame_count in (1, 7, 2)]
    stored = DECIBEL_STORAGE.encode_clips(clips)
    assert [(array.shape, array.dtype) for array in stored] == [((count, 3, 4), np.int16) for count in (1, 7, 2)]
    for decoded, clip in zip(DECIBEL_STORAGE.decode_clips(stored, CPU), clips, strict=True):
        assert torch.equal(decoded, DECIBEL_STORAGE.quantize(clip.clone()))
        torch.testing.assert_close(decoded, clip, atol=STORAGE_STEP_DB / 2, rtol=0)


def test_extract_clips_reports_no_read_while_it_computes(tmp_path, monkeypatch):
    extractor = create_feature_extractor(TINY_RECIPE)
    clips = [create_clip(write_audio(tmp_path / name)) for name in ("a.wav", "b.wav")]
    observed_files = []
    files_while_computing = []
    extract_padded = extractor.extract_padded

    def record_state(padded):
        files_while_computing.append(observed_files[-1])
        return extract_padded(padded)

    monkeypatch.setattr(extractor, "extract_padded", record_state)
    extractor.extract_clips(clips, 0.0, observed_files.append)
    assert files_while_computing == [None, None]
    assert list(dict.fromkeys(observed_files)) == [clips[0].file, None, clips[1].file]
    assert observed_files[-1] is None


def test_extract_clips_limits_a_read_exception_to_its_file(tmp_path, monkeypatch):
    clips = [create_clip(write_audio(tmp_path / name)) for name in ("a.wav", "b.wav")]
    read_clips = features.read_clips

    def fail_on_first_file(file_clips, *arguments):
        if file_clips[0] == clips[0]:
            raise OSError("device error")
        return read_clips(file_clips, *arguments)

    monkeypatch.setattr(features, "read_clips", fail_on_first_file)
    error, tensor = create_feature_extractor(TINY_RECIPE).extract_clips(clips, 0.0, lambda file: None)
    assert isinstance(error, AudioError)
    assert "OSError: device error" in str(error)
    assert tensor.shape == (1, 24, 32)


def test_extract_clips_does_not_attribute_a_compute_error_to_the_file(tmp_path, monkeypatch):
    def fail(padded):
        raise torch.OutOfMemoryError

    extractor = create_feature_extractor(TINY_RECIPE)
    monkeypatch.setattr(extractor, "extract_padded", fail)
    with pytest.raises(torch.OutOfMemoryError):
        extractor.extract_clips([create_clip(write_audio(tmp_path / "a.wav"))], 0.0, lambda file: None)


def test_waveform_extractor_pads_a_segment_with_silence(tmp_path):
    path = write_audio(tmp_path / "a.wav", 1.5)
    (samples,) = WaveformExtractor(8000).extract_clips([create_clip(path, 1.0, 2.0)], 0.0)
    np.testing.assert_array_equal(samples[0, 0], np.pad(soundfile.read(path)[0][8000:], (0, 4000)))


def test_front_end_ignores_autocast():
    front_end = FrontEnd(kk.get_recipe("plain"))
    full_scale_sine = torch.arange(44_100).mul(0.1).sin()
    with torch.autocast("cpu", torch.float16):
        db = front_end(full_scale_sine)
    assert db.isfinite().all()
    assert torch.equal(db, front_end(full_scale_sine))


def test_front_end_rejects_a_recipe_name():
    with pytest.raises(TypeError, match="recipe must be a Recipe"):
        FrontEnd("plain")


@pytest.mark.gpu
@requires_gpu
@pytest.mark.parametrize("channels", ["mel", "hpss"])
def test_front_end_on_a_gpu_equals_the_cpu(channels):
    front_end = FrontEnd(TINY_RECIPE.replace(channels=channels))
    waveforms = torch.randn(3, 8000, generator=torch.Generator().manual_seed(0))
    expected = front_end(waveforms)
    torch.testing.assert_close(front_end.cuda()(waveforms.cuda()).cpu(), expected, atol=0.02, rtol=0)


@pytest.mark.gpu
@requires_gpu
def test_extract_clips_on_a_gpu_equals_the_cpu(tmp_path):
    clips = [create_clip(write_audio(tmp_path / f"{seconds}.wav", seconds)) for seconds in (0.3, 2, 7)]
    extractor = create_feature_extractor(TINY_RECIPE)
    expected = extractor.extract_clips(clips, 0.0)
    actual = extractor.cuda().extract_clips(clips, 0.0, lambda file: None)
    assert all(tensor.is_cuda for tensor in actual)
    torch.testing.assert_close([tensor.cpu() for tensor in actual], expected, atol=0.05, rtol=0)
