"""Time one implementation for gpu.py, in its own process: python gpu_peers.py NAME JOB.json

The peer is a well-written GPU notebook: its loader workers only decode, and the mel transform and the networks run on
the GPU, in fp16, `channels_last` and batches of 64. Without a GPU the same code runs on the CPU in float32.

Imports and the CUDA context come before the timer. Loading models and starting workers are timed. The last line of
standard output holds the wall and CPU seconds as JSON, and predicted scores are saved as <scratch>/NAME.npy.

The keys of JOB.json:

audio      the directory of 5 s wav files, whose label table is <audio>.csv
model      the directory of a `plain` model (for prediction)
backbone   the timm architecture
epochs     the training epochs
keywords   further keywords of kagglekit.train; optional
scratch    the directory for output files
"""

import json
import math
import os
import sys
import time
from pathlib import Path
from unittest import mock

import librosa
import numpy as np
import pandas as pd
import soundfile
import timm
import torch
from safetensors.torch import load_file

IMPLEMENTATION_NAME = sys.argv[1]
JOB = json.loads(Path(sys.argv[2]).read_text())
AUDIO_PATHS = sorted(Path(JOB["audio"]).iterdir())
LABEL_TABLE_PATH = Path(JOB["audio"]).with_suffix(".csv")
OUTPUT_DIRECTORY = Path(JOB["scratch"])
USE_GPU = torch.cuda.is_available()
DEVICE = "cuda" if USE_GPU else "cpu"

# The settings of kagglekit's `plain` recipe, except for the batch size.
SAMPLE_RATE = 44_100
N_FFT = 2048
HOP_LENGTH = 1024
N_MELS = 128
DYNAMIC_RANGE_DB = 80
STD_EPSILON = 1e-2
CLASS_COUNT = 10
BATCH_SIZE = 64
LEARNING_RATE = 1e-3
MIXUP_ALPHA = 0.2

if IMPLEMENTATION_NAME.startswith("kagglekit"):
    # Importing these names loads the modules behind them.
    from kagglekit import features, predict, read_dataset, train, train_loop


class WaveformDataset(torch.utils.data.Dataset):
    """Yields the waveform and the index of each of some audio files."""

    def __init__(self, file_indices):
        self.file_indices = file_indices

    def __len__(self):
        return len(self.file_indices)

    def __getitem__(self, index):
        file_index = self.file_indices[index]
        waveform, _ = soundfile.read(AUDIO_PATHS[file_index], dtype="float32")
        return torch.from_numpy(waveform), file_index


def create_loader(file_indices, *, shuffle=False):
    return torch.utils.data.DataLoader(
        WaveformDataset(file_indices),
        batch_size=BATCH_SIZE,
        shuffle=shuffle,
        num_workers=len(os.sched_getaffinity(0)),
        multiprocessing_context="fork",
        pin_memory=USE_GPU,
        persistent_workers=shuffle,
    )


class MelTransform:
    """Converts a batch of waveforms to standardized log-mel spectrograms on the device."""

    def __init__(self):
        mel_filters = librosa.filters.mel(sr=SAMPLE_RATE, n_fft=N_FFT, n_mels=N_MELS)
        self.mel_filters = torch.from_numpy(mel_filters).to(DEVICE)
        self.window = torch.hann_window(N_FFT, device=DEVICE)

    def __call__(self, waveforms):
        waveforms = waveforms.to(DEVICE, non_blocking=True)
        spectrum = torch.stft(
            waveforms, N_FFT, HOP_LENGTH, window=self.window, pad_mode="constant", return_complex=True
        )
        log_mel = 10 * (self.mel_filters @ spectrum.abs().square()).clamp_min(1e-10).log10()
        log_mel = torch.maximum(log_mel, log_mel.amax((1, 2), keepdim=True) - DYNAMIC_RANGE_DB)
        log_mel = (log_mel - log_mel.mean((1, 2), keepdim=True)) / (log_mel.std((1, 2), keepdim=True) + STD_EPSILON)
        return log_mel[:, None].to(memory_format=torch.channels_last)


def create_network():
    network = timm.create_model(JOB["backbone"], in_chans=1, num_classes=CLASS_COUNT)
    return network.to(DEVICE, memory_format=torch.channels_last)


def load_network(path):
    network = create_network()
    tensors = load_file(path)
    state = {name.removeprefix("network."): tensors[name] for name in tensors if name.startswith("network.")}
    network.load_state_dict(state)
    return network.eval()


@torch.inference_mode()
def score_files(networks, file_indices, mel_transform):
    """Return the geometric mean of the networks' probabilities, with one copy to the host at the end."""
    batch_scores = []
    for waveforms, _ in create_loader(file_indices):
        inputs = mel_transform(waveforms)
        with torch.autocast(DEVICE, torch.float16, enabled=USE_GPU):
            logits = torch.stack([network(inputs) for network in networks])
        batch_scores.append(torch.nn.functional.logsigmoid(logits.float()).mean(0).exp())
    return torch.cat(batch_scores).cpu().numpy()


def predict_with_peer():
    networks = [load_network(path) for path in sorted(Path(JOB["model"]).glob("member-*.safetensors"))]
    return score_files(networks, range(len(AUDIO_PATHS)), MelTransform())


def train_peer_fold(file_indices, targets, mel_transform):
    network = create_network()
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE)
    scaler = torch.amp.GradScaler(DEVICE, enabled=USE_GPU)
    step_count = JOB["epochs"] * math.ceil(len(file_indices) / BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=step_count)
    loader = create_loader(file_indices, shuffle=True)
    for _ in range(JOB["epochs"]):
        for waveforms, batch_indices in loader:
            inputs = mel_transform(waveforms)
            batch_targets = targets[batch_indices.to(DEVICE, non_blocking=True)]
            mixup_weight = np.random.beta(MIXUP_ALPHA, MIXUP_ALPHA)
            with torch.autocast(DEVICE, torch.float16, enabled=USE_GPU):
                logits = network(inputs.lerp(inputs.roll(1, 0), mixup_weight))
            mixed_targets = batch_targets.lerp(batch_targets.roll(1, 0), mixup_weight)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), mixed_targets)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
    return network.eval()


def train_with_peer():
    """Return the out-of-fold scores. Each fold is validated only once, after its last epoch."""
    table = pd.read_csv(LABEL_TABLE_PATH)
    targets = torch.tensor(table.labels.str.get_dummies(",").to_numpy("float32"), device=DEVICE)
    mel_transform = MelTransform()
    scores = np.empty(targets.shape)
    for fold in table.fold.unique():
        held_out_indices = np.flatnonzero(table.fold == fold)
        network = train_peer_fold(np.flatnonzero(table.fold != fold), targets, mel_transform)
        scores[held_out_indices] = score_files([network], held_out_indices, mel_transform)
        torch.save(network.state_dict(), OUTPUT_DIRECTORY / f"peer-{fold}.pt")
    return scores


def predict_with_kagglekit():
    return predict(JOB["model"], JOB["audio"]).to_numpy()


def train_with_kagglekit():
    data = read_dataset(LABEL_TABLE_PATH)
    model = train(
        data,
        "plain",
        out=OUTPUT_DIRECTORY / IMPLEMENTATION_NAME,
        backbone=JOB["backbone"],
        epochs=JOB["epochs"],
        pretrained=False,
        **{"batch_size": BATCH_SIZE} | JOB.get("keywords", {}),
    )
    return model.oof.loc[[path.name for path in AUDIO_PATHS]].to_numpy()


# The host's share of the work. What a GPU would compute is left out.


def run_peer_loader():
    """Decode and batch every file once. The peer does this for each prediction and for each epoch."""
    for _ in create_loader(range(len(AUDIO_PATHS))):
        pass


def predict_without_transform():
    """Decode and batch as for a GPU, and replace the mel transform by zeros."""

    def create_zero_features(extractor, padded):
        return torch.zeros(1, extractor.frame_shape[1], extractor.spectrogram.count_frames(len(padded)))

    extractor_type = features.LogMelExtractor
    with (
        mock.patch.object(extractor_type, "extract_clips", extractor_type.extract_clips_in_batches),
        mock.patch.object(extractor_type, "extract_padded", create_zero_features),
    ):
        predict_with_kagglekit()


def train_without_steps():
    """Cache the features and draw the batches, and skip augmentation and the network's passes."""
    with mock.patch.object(train_loop.Trainer, "_run_step", lambda *arguments: torch.zeros(())):
        train_with_kagglekit()


IMPLEMENTATIONS = {
    "peer_predict": predict_with_peer,
    "peer_train": train_with_peer,
    "peer_loader": run_peer_loader,
    "kagglekit_predict": predict_with_kagglekit,
    "kagglekit_train": train_with_kagglekit,
    "kagglekit_predict_without_transform": predict_without_transform,
    "kagglekit_train_without_steps": train_without_steps,
}


def get_cpu_seconds():
    """Return the CPU time of this process and of its finished children."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def main():
    librosa.filters.mel(sr=SAMPLE_RATE, n_fft=N_FFT)  # librosa imports and compiles on first use.
    torch.zeros(1, device=DEVICE)

    start_time = time.perf_counter()
    start_cpu_seconds = get_cpu_seconds()
    scores = IMPLEMENTATIONS[IMPLEMENTATION_NAME]()
    durations = {"seconds": time.perf_counter() - start_time, "cpu_seconds": get_cpu_seconds() - start_cpu_seconds}

    if scores is not None:
        np.save(OUTPUT_DIRECTORY / f"{IMPLEMENTATION_NAME}.npy", scores)
    print(f"\n{json.dumps(durations)}")


if __name__ == "__main__":
    main()
