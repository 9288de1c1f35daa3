"""Measure the bootstrap's coverage, and the cost of comparing, inspecting and reporting.

    python benchmarks/reports.py coverage
    python benchmarks/reports.py compare [METRIC]
    python benchmarks/reports.py inspect [LABELS ...]
    python benchmarks/reports.py report MODEL LABELS
    python benchmarks/reports.py classes

LABELS is a label table beside its audio. `report` and `classes` also open their pages in a browser without a network,
play every clip and save screenshots. They need `selenium`, and `chromium` and `chromedriver` on PATH.
"""

import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from common import WORK_DIRECTORY, create_temporary_directory, prepare_audio_files, read_esc10, run_python, scale_count
from scipy.special import expit

import kagglekit as kk
from kagglekit.audio_decoding import read_header, stream_file
from kagglekit.clip_locations import attach_clip_locations
from kagglekit.ensemble import OutOfFold, save_ensemble
from kagglekit.model_comparison import SharedPredictions, compare_scores

CASE_COUNT = 1000
ROW_COUNT = 30_000
CLASS_COUNT = 234
RUN_COUNT = 10
FOLD_COUNT = 5
SOURCE_FILE_COUNT = 400
INSPECTION_REPEAT_COUNT = 2
SCREENSHOT_WIDTH = 1240
MAX_SCREENSHOT_HEIGHT = 9000
BROWSER_TIMEOUT_SECONDS = 600
BROWSER_ARGUMENTS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--autoplay-policy=no-user-gesture-required",
)
# Returns, for each player, the decoded duration and peak, and how far playback has advanced.
PLAYBACK_SCRIPT = """
const context = new OfflineAudioContext(1, 1, 32000);
const results = [];
for (const player of document.querySelectorAll("audio")) {
    const bytes = Uint8Array.from(atob(player.src.split(",")[1]), character => character.charCodeAt(0));
    const decoded = await context.decodeAudioData(bytes.buffer);
    const peak = decoded.getChannelData(0).reduce((maximum, sample) => Math.max(maximum, Math.abs(sample)), 0);
    await player.play();
    while (player.currentTime === 0) await new Promise(resolve => setTimeout(resolve, 20));
    player.pause();
    results.push([decoded.duration, peak, player.currentTime]);
}
return results;
"""
TIMED_CALL = """
import sys, time
start = time.perf_counter()
import kagglekit as kk
result = {call}
print(result.to_string() if hasattr(result, "to_string") else result)
print(f"{{time.process_time():.1f}} CPU s, {{time.perf_counter() - start:.1f}} s elapsed, with imports")
"""


def simulate_truth(rng, group_count, class_count):
    """Return targets and group indices. Groups differ in size, classes in frequency, and a group has one main class."""
    groups = np.repeat(np.arange(group_count), rng.geometric(1 / 8, group_count))
    frequencies = 1 / np.arange(1, class_count + 1)
    main_classes = rng.choice(class_count, group_count, p=frequencies / frequencies.sum())
    truth = rng.random((len(groups), class_count)) < 0.3 / class_count
    truth[np.arange(len(groups)), main_classes[groups]] |= rng.random(len(groups)) < 0.8
    return truth.astype(float), groups


def simulate_scores(rng, truth, groups, model_count):
    """Return the scores of equally good models. Their errors are partly shared, and correlated within a group."""

    def sample_errors():
        group_errors = rng.normal(size=(groups.max() + 1, truth.shape[1]))
        return 0.7 * (group_errors[groups] + rng.normal(size=truth.shape))

    shared_logits = 4 * truth - 3.5 + sample_errors()
    return [expit(shared_logits + sample_errors()) for _ in range(model_count)]


def compute_brier_skill(truth, scores):
    return 1 - np.mean((truth - scores) ** 2) / truth.var()


def measure_coverage():
    """Print how often no model is called worse, among equal models."""
    cases = [(metric, 60, 10, 2) for metric in (*kk.metrics.METRICS, compute_brier_skill)]
    cases += [("lwlrap", 12, 10, 2), ("macro_auc", 12, 10, 2), ("macro_auc", 60, 50, 2), ("lwlrap", 60, 10, 10)]
    for seed, (metric_source, group_count, class_count, model_count) in enumerate(cases):
        metric = kk.metrics.resolve_metric(metric_source)
        rng = np.random.default_rng(seed)
        is_covered = []
        for _ in range(scale_count(CASE_COUNT)):
            truth, groups = simulate_truth(rng, group_count, class_count)
            scores = simulate_scores(rng, truth, groups, model_count)
            tables = {str(index): pd.DataFrame(matrix) for index, matrix in enumerate(scores)}
            table = compare_scores(SharedPredictions(pd.DataFrame(truth), tables, groups, {}), metric)
            is_covered.append(((table["gap_low"] <= 0) & (table["gap_high"] >= 0)).all())
        print(
            f"{metric.name}, {group_count} groups, {class_count} classes, {model_count} models: "
            f"zero is covered in {np.mean(is_covered):.1%} of {len(is_covered):,} cases",
            flush=True,
        )


def write_simulated_runs(directory):
    """Write five-fold runs of 30,000 x 234 with random weights. Each has another window, so each must be timed."""
    rng = np.random.default_rng(0)
    truth, groups = simulate_truth(rng, ROW_COUNT // 7, CLASS_COUNT)
    truth, groups = truth[:ROW_COUNT], groups[:ROW_COUNT]
    ids = pd.Index([f"clip{row:05d}" for row in range(len(truth))])
    classes = [f"species{column:03d}" for column in range(CLASS_COUNT)]
    clips = kk.read_dataset(prepare_audio_files(SOURCE_FILE_COUNT).with_suffix(".csv")).clips
    locations = {clip_id: clips[row % len(clips)] for row, clip_id in enumerate(ids)}
    for index, scores in enumerate(simulate_scores(rng, truth, groups, RUN_COUNT)):
        recipe = kk.get_recipe("plain", pretrained=False, window_seconds=5 + index / 10)
        networks = [kk.models.create(recipe, n_classes=CLASS_COUNT)] * FOLD_COUNT
        model = kk.adopt(networks, recipe, classes, out=Path(directory, f"run{index}"))
        tables = [pd.DataFrame(matrix, ids, classes) for matrix in (scores, truth)]
        model = save_ensemble(replace(model, metric="macro_auc"), OutOfFold(*tables, groups % FOLD_COUNT, groups))
        attach_clip_locations(model, locations)


def prepare_simulated_runs():
    """Return the directories of the simulated runs. The first call writes them, which takes 4 GB."""
    directory = WORK_DIRECTORY / "simulated-runs"
    if not directory.exists():
        with create_temporary_directory() as staging_directory:
            write_simulated_runs(Path(staging_directory, "runs"))
            Path(staging_directory, "runs").rename(directory)
    return sorted(directory.iterdir())


def measure_comparison(metric="macro_auc"):
    call = f"kk.compare_models(sys.argv[1:], metric={metric!r})"
    print(run_python("-c", TIMED_CALL.format(call=call), *prepare_simulated_runs()), end="")


def write_short_files(directory, seconds, sample_rate, extension):
    """Write 30,000 distinct files that mix two of ESC-10's clips, and return their Dataset."""
    table, waveforms = read_esc10(sample_rate)
    rng = np.random.default_rng(0)
    rows = []
    for index in range(scale_count(ROW_COUNT)):
        sources = rng.choice(len(waveforms), 2, replace=False)
        parts = [np.roll(waveforms[source], rng.integers(len(waveforms[source]))) for source in sources]
        waveform = 0.45 * (parts[0] + parts[1])[: seconds * sample_rate]
        noise = 1e-4 * rng.standard_normal(len(waveform), dtype="float32")  # ESC-10 is padded with digital silence.
        rows.append({"fname": f"{index:05d}.{extension}", "labels": table.labels[sources[0]], "author": index % 500})
        soundfile.write(Path(directory, rows[-1]["fname"]), waveform + noise, sample_rate)
    return kk.read_dataset(pd.DataFrame(rows), directory)


def print_inspection_cost(name, data):
    """Compare `inspect_dataset` with decoding each file at its own rate. The best of a few alternating runs counts."""
    rates = {clip.file: read_header(clip.file).sample_rate for clip in data.clips}

    def decode_files():
        for file, sample_rate in rates.items():
            list(stream_file(file, sample_rate))

    def read_with_soundfile():
        for file in rates:
            soundfile.read(file.path, dtype="float32")

    functions = (lambda: kk.inspect_dataset(data), decode_files, read_with_soundfile)
    seconds = np.full(len(functions), np.inf)
    for _ in range(INSPECTION_REPEAT_COUNT):
        for index, function in enumerate(functions):
            start = time.process_time()
            function()
            seconds[index] = min(seconds[index], time.process_time() - start)
    print(
        f"{name}, {len(rates):,} files: inspect_dataset {seconds[0]:.2f} CPU s; "
        f"decoding {seconds[1]:.2f} s (ratio {seconds[0] / seconds[1]:.2f}); "
        f"soundfile.read {seconds[2]:.2f} s (ratio {seconds[0] / seconds[2]:.2f})",
        flush=True,
    )


def measure_inspection(*label_paths):
    for path in label_paths:
        print_inspection_cost(path, kk.read_dataset(path))
    if not label_paths:
        with create_temporary_directory() as directory:
            print_inspection_cost("1 s wav at 16 kHz", write_short_files(directory, 1, 16_000, "wav"))


def check_in_browser(path):
    """Open a report offline, save a screenshot beside it, play every clip, and print the console's messages."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for argument in (*BROWSER_ARGUMENTS, *(["--no-sandbox"] if is_root else [])):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        browser.set_script_timeout(BROWSER_TIMEOUT_SECONDS)
        browser.set_window_size(SCREENSHOT_WIDTH, SCREENSHOT_WIDTH)
        browser.get(path.as_uri())
        height = browser.execute_script("return document.body.scrollHeight + outerHeight - innerHeight")
        browser.set_window_size(SCREENSHOT_WIDTH, min(height, MAX_SCREENSHOT_HEIGHT))
        browser.save_screenshot(path.with_suffix(".png"))
        browser.set_window_size(SCREENSHOT_WIDTH, SCREENSHOT_WIDTH // 4)
        broken_count = browser.execute_script("return [...document.images].filter(image => !image.naturalWidth).length")
        durations, peaks, positions = np.transpose(browser.execute_script(PLAYBACK_SCRIPT))
        messages = browser.get_log("browser")
    print(
        f"{path.name}: {path.stat().st_size / 1e6:.2f} MB; {np.count_nonzero(positions)} of {len(positions)} clips "
        f"play ({durations.sum():.0f} s of audio, {np.count_nonzero(peaks > 0.1)} audible); "
        f"{broken_count} broken images; console messages: {messages}",
        flush=True,
    )


def write_and_check_report(name, subject_code, *arguments):
    path = WORK_DIRECTORY / f"report-{name}.html"
    call = f"kk.write_report({subject_code}, sys.argv[1])"
    print(run_python("-c", TIMED_CALL.format(call=call), path, *arguments), end="")
    check_in_browser(path)


def measure_report(model_directory, label_path):
    write_and_check_report("model", "kk.load(sys.argv[2])", model_directory)
    write_and_check_report("dataset", "kk.read_dataset(sys.argv[2])", label_path)


def measure_many_classes():
    """Report on simulated predictions and labels of 234 classes. The audio is real, and unrelated to them."""
    audio_directory = prepare_audio_files(SOURCE_FILE_COUNT)
    write_and_check_report("234-models", "sys.argv[2:]", *prepare_simulated_runs()[:2])
    with create_temporary_directory() as directory:
        table = pd.read_csv(audio_directory.with_suffix(".csv"))
        table["labels"] = [f"species{row % CLASS_COUNT:03d}" for row in range(len(table))]
        table_path = Path(directory, "labels.csv")
        table.to_csv(table_path, index=False)
        write_and_check_report("234-dataset", "kk.read_dataset(*sys.argv[2:])", table_path, audio_directory)


EXPERIMENTS = {
    "coverage": measure_coverage,
    "compare": measure_comparison,
    "inspect": measure_inspection,
    "report": measure_report,
    "classes": measure_many_classes,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in EXPERIMENTS:
        sys.exit(__doc__)
    EXPERIMENTS[sys.argv[1]](*sys.argv[2:])
