"""Time one implementation for speed.py, in its own process: python peers.py NAME JOB.json

Every implementation is imported before the timer starts. Loading its models is timed. The last line of standard
output is the duration in seconds, and predicted scores are saved as <scratch>/NAME.npy.

The keys of JOB.json:

audio             the directory of audio files, whose label table is <audio>.csv
table, encoder    another label table with a `fold` column, and the keywords of a probe's Encoder (for validation)
rate, backbone    the sample rate and the timm architecture
model, optimized  the directories of a five-fold `plain` model and its optimized copy (for prediction)
segment_seconds   passed to kagglekit.predict
pretrained        whether training starts from pretrained weights
epochs            the training epochs; optional, with a default of 8
workers           OpenSoundscape's loader processes
scratch           the directory for output files
"""

import json
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import librosa
import numpy as np
import pandas as pd
import soundfile
import timm
import torch
from safetensors.torch import load_file

IMPLEMENTATION_NAME = sys.argv[1]
JOB = json.loads(Path(sys.argv[2]).read_text())
LABEL_TABLE_PATH = Path(JOB.get("table") or Path(JOB["audio"]).with_suffix(".csv"))
LABEL_TABLE = pd.read_csv(LABEL_TABLE_PATH)
AUDIO_PATHS = [Path(JOB["audio"], name) for name in LABEL_TABLE.fname]
OUTPUT_DIRECTORY = Path(JOB["scratch"])
SAMPLE_RATE = JOB["rate"]
EPOCHS = JOB.get("epochs", 8)

# The settings of kagglekit's `plain` recipe.
WINDOW_SECONDS = 5
WINDOW_SAMPLES = WINDOW_SECONDS * SAMPLE_RATE
N_FFT = 2048
HOP_LENGTH = 1024
N_MELS = 128
DYNAMIC_RANGE_DB = 80
STD_EPSILON = 1e-2
CLASS_COUNT = 10
BATCH_SIZE = 16
LEARNING_RATE = 1e-3
MIXUP_ALPHA = 0.2
VALIDATION_FOLD = 1

# Importing OpenVINO's model converter sends a usage event. No implementation needs the converter.
OPENVINO_TELEMETRY_MODULES = ("openvino.tools.ovc", "openvino_telemetry")

if IMPLEMENTATION_NAME.startswith("opensoundscape"):
    import opensoundscape
elif IMPLEMENTATION_NAME.startswith("kagglekit"):
    # Importing these names loads the modules behind them.
    from kagglekit import Encoder, predict, read_dataset, train

    if "encoder" in JOB:
        from transformers import WhisperModel  # noqa: F401


def split_into_windows(waveform):
    window_count = len(waveform) // WINDOW_SAMPLES
    return waveform[: window_count * WINDOW_SAMPLES].reshape(-1, WINDOW_SAMPLES)


def compute_librosa_features(path):
    """Return a file's standardized log-mel spectrograms, windows x 1 x mels x frames."""
    waveform, _ = librosa.load(path, sr=SAMPLE_RATE)
    features = []
    for window in split_into_windows(waveform):
        mel = librosa.feature.melspectrogram(
            y=window, sr=SAMPLE_RATE, n_fft=N_FFT, hop_length=HOP_LENGTH, n_mels=N_MELS
        )
        log_mel = librosa.power_to_db(mel)
        features.append((log_mel - log_mel.mean()) / (log_mel.std() + STD_EPSILON))
    return np.stack(features)[:, None]


def compute_all_features():
    return torch.from_numpy(np.concatenate([compute_librosa_features(path) for path in AUDIO_PATHS]))


def read_labels():
    """Return the labels as 0 or 1, audio paths x classes."""
    return LABEL_TABLE.labels.str.get_dummies(",").set_axis(map(str, AUDIO_PATHS))


def load_networks():
    """Yield each member of the kagglekit model as a plain timm network."""
    for path in sorted(Path(JOB["model"]).glob("member-*.safetensors")):
        network = timm.create_model(JOB["backbone"], in_chans=1, num_classes=CLASS_COUNT)
        tensors = load_file(path)
        state = {name.removeprefix("network."): tensors[name] for name in tensors if name.startswith("network.")}
        network.load_state_dict(state)
        yield network.eval()


def compute_geometric_mean(member_logits):
    """Return the geometric mean of the members' probabilities."""
    return torch.nn.functional.logsigmoid(torch.stack(member_logits).float()).mean(0).exp().numpy()


def predict_with_torch():
    features = compute_all_features()
    member_logits = []
    with torch.inference_mode():
        for network in load_networks():
            member_logits.append(torch.cat([network(batch) for batch in features.split(BATCH_SIZE)]))
        return compute_geometric_mean(member_logits)


def fit_network(features, targets):
    network = timm.create_model(JOB["backbone"], pretrained=JOB["pretrained"], in_chans=1, num_classes=targets.shape[1])
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE)
    step_count = EPOCHS * math.ceil(len(features) / BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=step_count)
    for _ in range(EPOCHS):
        for indices in torch.randperm(len(features)).split(BATCH_SIZE):
            batch_features = features[indices]
            batch_targets = targets[indices]
            mixup_weight = np.random.beta(MIXUP_ALPHA, MIXUP_ALPHA)
            logits = network(batch_features.lerp(batch_features.roll(1, 0), mixup_weight))
            mixed_targets = batch_targets.lerp(batch_targets.roll(1, 0), mixup_weight)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, mixed_targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    torch.save(network.state_dict(), OUTPUT_DIRECTORY / "plain.pt")
    return network


def train_with_torch():
    fit_network(compute_all_features(), torch.tensor(read_labels().to_numpy("float32")))


def validate_with_torch():
    features = compute_all_features()
    targets = torch.tensor(read_labels().to_numpy("float32"))
    is_held_out = torch.tensor(LABEL_TABLE.fold.to_numpy() == VALIDATION_FOLD)
    network = fit_network(features[~is_held_out], targets[~is_held_out]).eval()
    with torch.inference_mode():
        logits = torch.cat([network(batch) for batch in features[is_held_out].split(BATCH_SIZE)])
    print(f"accuracy {(logits.argmax(1) == targets[is_held_out].argmax(1)).float().mean():.4f}")


@cache
def get_openvino_core():
    """Import OpenVINO without its telemetry, and return its runtime."""
    for name in OPENVINO_TELEMETRY_MODULES:
        sys.modules.setdefault(name, None)
    import openvino

    return openvino.Core()


def export_for_openvino():
    """Export the networks to ONNX. This happens before a submission, so it is not part of any result."""
    example = torch.zeros(BATCH_SIZE, 1, N_MELS, 1 + WINDOW_SAMPLES // HOP_LENGTH)
    for index, network in enumerate(load_networks()):
        torch.onnx.export(network, (example,), OUTPUT_DIRECTORY / f"{index}.onnx", dynamo=False)


def read_windows(path):
    waveform, _ = soundfile.read(path, dtype="float32")
    return split_into_windows(waveform)


def predict_with_openvino():
    # Limited to AVX2, OpenVINO still defaults to this chip's bf16 and fails. A real AVX2 chip defaults to float32.
    config = {"INFERENCE_PRECISION_HINT": "f32"} if "ONEDNN_MAX_CPU_ISA" in os.environ else {}
    onnx_paths = sorted(OUTPUT_DIRECTORY.glob("*.onnx"))
    models = [get_openvino_core().compile_model(path, "CPU", config) for path in onnx_paths]
    mel_filters = torch.from_numpy(librosa.filters.mel(sr=SAMPLE_RATE, n_fft=N_FFT, n_mels=N_MELS))
    hann_window = torch.hann_window(N_FFT)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        windows = np.concatenate(list(pool.map(read_windows, AUDIO_PATHS)))

    batch_scores = []
    for batch in torch.from_numpy(windows).split(BATCH_SIZE):
        spectrum = torch.stft(batch, N_FFT, HOP_LENGTH, window=hann_window, pad_mode="constant", return_complex=True)
        mel = mel_filters @ (spectrum.real.square() + spectrum.imag.square())
        log_mel = 10 * mel.clamp_min(1e-10).log10()
        log_mel = torch.maximum(log_mel, log_mel.amax((1, 2), keepdim=True) - DYNAMIC_RANGE_DB)
        features = (log_mel - log_mel.mean((1, 2), keepdim=True)) / (log_mel.std((1, 2), keepdim=True) + STD_EPSILON)
        member_logits = [torch.from_numpy(model(features[:, None].numpy())[0]) for model in models]
        batch_scores.append(compute_geometric_mean(member_logits))
    return np.concatenate(batch_scores)


class MeanEnsemble(torch.nn.ModuleList):
    def forward(self, features):
        return torch.stack([network(features) for network in self]).mean(0)


def create_opensoundscape_model():
    """Return a model with the same features as the other implementations, and no augmentation that they lack."""
    classes = list(read_labels().columns)
    model = opensoundscape.CNN(
        "resnet18", classes, sample_duration=WINDOW_SECONDS, sample_rate=SAMPLE_RATE, arch_weights=None
    )
    pipeline = model.preprocessor.pipeline
    action_type = type(pipeline["to_spec"])
    pipeline["to_spec"] = action_type(
        opensoundscape.MelSpectrogram.from_audio, window_samples=N_FFT, hop_samples=HOP_LENGTH, n_mels=N_MELS
    )
    for action in pipeline:
        if action is not None and action.is_augmentation:
            action.bypass = True
    return model


def predict_with_opensoundscape():
    """Share the preprocessing between the five networks, which is OpenSoundscape's fastest way to run an ensemble."""
    model = create_opensoundscape_model()
    model.network = MeanEnsemble(load_networks())
    scores = model.predict(AUDIO_PATHS, batch_size=BATCH_SIZE, num_workers=JOB["workers"], activation_layer="sigmoid")
    return scores.to_numpy()


def train_with_opensoundscape():
    model = create_opensoundscape_model()
    labels = read_labels()
    model.train(
        labels,
        steps=EPOCHS * len(labels) // BATCH_SIZE,
        batch_size=BATCH_SIZE,
        num_workers=JOB["workers"],
        save_path=str(OUTPUT_DIRECTORY),
        invalid_samples_log=str(OUTPUT_DIRECTORY / "invalid.log"),
    )


def predict_with_kagglekit():
    return predict(JOB["model"], JOB["audio"], segment_seconds=JOB["segment_seconds"]).to_numpy()


def predict_with_optimized_kagglekit():
    return predict(JOB["optimized"], JOB["audio"], segment_seconds=JOB["segment_seconds"]).to_numpy()


def train_with_kagglekit():
    data = read_dataset(LABEL_TABLE_PATH)
    # A new directory for each run, because `train` would only load a finished one.
    run_directory = OUTPUT_DIRECTORY / str(time.time_ns())
    train(data, "plain", out=run_directory, folds=1, epochs=EPOCHS, pretrained=JOB["pretrained"])


def validate_with_kagglekit():
    data = read_dataset(LABEL_TABLE_PATH, JOB["audio"])
    run_directory = OUTPUT_DIRECTORY / str(time.time_ns())
    model = train(data, "probe", encoder=Encoder(**JOB["encoder"]), out=run_directory, only_folds=VALIDATION_FOLD)
    print(f"accuracy {(model.oof.idxmax(axis=1) == model.oof_truth.idxmax(axis=1)).mean():.4f}")


IMPLEMENTATIONS = {
    "plain_predict": predict_with_torch,
    "plain_train": train_with_torch,
    "plain_validate": validate_with_torch,
    "openvino_export": export_for_openvino,
    "openvino_predict": predict_with_openvino,
    "opensoundscape_predict": predict_with_opensoundscape,
    "opensoundscape_train": train_with_opensoundscape,
    "kagglekit_predict": predict_with_kagglekit,
    "kagglekit_optimized": predict_with_optimized_kagglekit,
    "kagglekit_train": train_with_kagglekit,
    "kagglekit_validate": validate_with_kagglekit,
}


def main():
    if IMPLEMENTATION_NAME in ("openvino_predict", "kagglekit_optimized"):
        get_openvino_core()
    compute_librosa_features(AUDIO_PATHS[0])  # librosa imports and compiles on first use.

    start_time = time.perf_counter()
    scores = IMPLEMENTATIONS[IMPLEMENTATION_NAME]()
    elapsed_seconds = time.perf_counter() - start_time

    if scores is not None:
        np.save(OUTPUT_DIRECTORY / f"{IMPLEMENTATION_NAME}.npy", scores)
    print(f"\n{elapsed_seconds}")


if __name__ == "__main__":
    main()
