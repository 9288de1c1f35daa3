import pickle

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit.audio_decoding import read_header, read_segments, stream_file
from kagglekit.audio_files import AudioError, Clip, list_audio_files, require_clips, require_single_file
from kagglekit.audio_index import index_audio_files

SAMPLE_RATE = 22_050


def create_noise(shape, seed=0):
    return np.random.default_rng(seed).uniform(-0.9, 0.9, shape)


def decode_audio(audio, sample_rate=16_000):
    return np.concatenate(list(stream_file(require_single_file(audio), sample_rate)))


@pytest.mark.parametrize("channel_count", [1, 2, 6])
@pytest.mark.parametrize(
    ("subtype", "dtype"), [("PCM_16", "int16"), ("PCM_24", "int32"), ("FLOAT", "float32"), ("DOUBLE", "float64")]
)
def test_create_audio_array_equals_the_file_in_either_axis_order(tmp_path, subtype, dtype, channel_count):
    path = tmp_path / "clip.wav"
    soundfile.write(path, create_noise((9000, channel_count)), SAMPLE_RATE, subtype)
    samples, _ = soundfile.read(path, dtype=dtype)
    expected = decode_audio(path)
    for variant in (samples, samples.T, torch.from_numpy(samples.T), samples.astype(samples.dtype.newbyteorder())):
        np.testing.assert_array_equal(decode_audio((variant, SAMPLE_RATE)), expected)


def test_create_audio_array_converts_unsigned_pcm_lists_and_tensors_with_gradients():
    expected = [-1.0, 0.0, 0.5]
    tensor = torch.tensor(expected, dtype=torch.bfloat16, requires_grad=True)
    for samples in (np.array([0, 128, 192], "uint8"), expected, tensor, pd.Series(expected)):
        assert decode_audio([samples, 16_000.0]).tolist() == expected


def test_read_segments_gives_the_same_samples_from_memory_as_from_a_recording(real_data_directory):
    path = min(real_data_directory.rglob("*.flac"), default=None) or min(real_data_directory.rglob("*.wav"))
    segments = []
    for audio in (path, soundfile.read(path)):
        file = require_single_file(audio)
        segments.append(list(read_segments([Clip(file, 0.5, 0.9), Clip(file, 0.1, 0.2)], 8000, min_seconds=0.3)))
    assert [len(segment) for segment in segments[1]] == [3200, 2400]
    np.testing.assert_array_equal(np.concatenate(segments[0]), np.concatenate(segments[1]))


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ((16_000, np.zeros(100)), "first item is the number 16000. Swap"),
        ({"a": (16_000, [0.0, 0.1, 0.2])}, r"audio\['a'\] must be .* Swap"),
        (np.zeros(100), "without their rate"),
        (torch.zeros(2, 100), "without their rate"),
        ([0.0, 0.1], "without their rate"),
        ((np.zeros(100), None), "integer rate in Hz, not None"),
        ((np.zeros(100), 16_000.5), "integer rate in Hz, not 16000.5"),
        (("a.wav", 16_000), "path without a sample rate"),
        (([1, 2, 3], 16_000), "int64, which does not tell their bit depth"),
        ((np.zeros(100, complex), 16_000), "real numbers"),
        (([[0.0, 0.1], [0.0]], 16_000), "differ in length"),
        ((np.zeros((32, 100)), 16_000), r"shape \(32, 100\)"),
        ([(np.zeros(100), 16_000)] * 2, "list of pairs"),
        ({"a": np.zeros(100)}, r"audio\['a'\] must be a \(samples, sample_rate\) pair"),
        ({1: ([0.0], 8000), "1": ([0.0], 8000)}, "two keys"),
        ({}, "audio is empty"),
    ],
)
def test_require_clips_rejects_malformed_audio(audio, message):
    with pytest.raises((TypeError, ValueError), match=message):
        require_clips(audio)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (([0.0, np.nan], 16_000), "NaN or infinite"),
        (([0.0, -np.inf], 16_000), "NaN or infinite"),
        (([], 16_000), "no samples"),
        ((np.zeros((2, 0)), 16_000), "no samples"),
        (([0.0], 16), "sample rate of 16 Hz"),
    ],
)
def test_read_header_reports_unusable_samples_like_an_unusable_file(pair, message):
    with pytest.raises(AudioError, match=message):
        read_header(require_single_file(pair))


def test_index_audio_files_keys_arrays_by_content():
    samples = create_noise(1000).astype("float32")
    before = list_audio_files({"a": (samples, 8000), "renamed": (samples, 8000), "faster": (samples, 16_000)})
    first_sample = samples[0]
    samples[0] = 0
    after = list_audio_files({"a": (samples, 8000)})
    digests = index_audio_files([*before.values(), after["a"]]).digests
    assert digests[before["a"]] == digests[before["renamed"]]
    assert len({digests[before["a"]], digests[before["faster"]], digests[after["a"]]}) == 3
    assert next(stream_file(before["a"], 8000))[0] == first_sample
    assert pickle.loads(pickle.dumps(before["a"])) == before["a"]


def test_extract_takes_the_ids_and_segments_of_a_dataset():
    samples = create_noise(3 * 16_000)
    table = pd.DataFrame({"fname": ["a", "a"], "start": [0, 1], "end": [1, 3], "label": ["dog", "owl"]})
    data = kk.read_dataset(table, audio={"a": (samples, 16_000)})
    settings = {"sample_rate": 16_000, "n_fft": 512, "hop_length": 256, "n_mels": 16}
    features = kk.extract(data, **settings)
    assert list(features) == data.ids
    np.testing.assert_array_equal(features[data.ids[1]], kk.extract((samples[16_000:], 16_000), **settings)["audio"])
    with pytest.raises(ValueError, match="Dataset of segments"):
        list_audio_files(data)


def test_train_gives_the_same_model_for_audio_in_memory_as_for_its_files(data, competition_directory, tmp_path):
    paths = sorted((competition_directory / "test").iterdir())[:4]
    pairs = {path.name: soundfile.read(path, dtype="int16") for path in paths}
    scores = []
    for name, audio in (("files", paths), ("memory", pairs)):
        options = {"unlabelled": audio, "background": audio, "network": SmallNetwork, "out": tmp_path / name}
        model = kk.train(data[:16], TINY_RECIPE, **options)
        scores.append(kk.predict(model, audio, precision="fp32", batch_size=4))
    pd.testing.assert_frame_equal(*scores, rtol=0, atol=1e-6)
