"""Write the format 1 fixtures. This script runs only against commit ac843d0; README.md has the command.

Importing it has no side effect, because `pytest --doctest-modules` imports every module under tests/.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import operator
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import soundfile
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import kagglekit as kk

FIXTURES = Path(__file__).absolute().parent
CLASSES = ["beep", "chirp", "hiss", "hum", "knock", "siren"]
FEATURE_KEYWORDS = {"sample_rate": 8000, "n_fft": 256, "hop_length": 128, "n_mels": 24, "window_seconds": 0.5}
RECIPE_KEYWORDS = FEATURE_KEYWORDS | {
    "backbone": "test_resnet",
    "backbone_args": {"channels": [8, 8, 8, 8], "stem_width": 8},
    "pretrained": False,
    "drop_stages": 2,
    "epochs": 2,
    "batch_size": 4,
    "folds": 2,
    "precision": "fp32",
}
TRAINED_MODELS = {
    "meanmax": {},
    "linear": {"head": "linear", "drop_stages": 0, "normalize": "window", "channels": "copies", "tta": 2},
    "concat": {"head": "concat", "normalize": "fixed", "aggregate": "max", "mel_scale": "htk", "fmin": 50},
    "attention": {"head": "attention", "normalize": "none", "tta": 3, "win_length": 200, "top_db": 60, "fmax": 3500},
    "hpss": {"channels": "hpss", "normalize": "window", "metric": "auprc"},
    "keep_best": {"keep_best": 2, "epochs": 6},
}
ARCHIVED_MODELS = {
    "dense": ("default", RECIPE_KEYWORDS | {"head": "dense", "channels": "hpss", "normalize": "window"}),
    "crnn": ("freesound-crnn", FEATURE_KEYWORDS | {"n_mels": 40}),
    "vgg": ("freesound-vgg", FEATURE_KEYWORDS),
}
REMAINING_STEP_COUNT = 2
TIME_LIMIT_SECONDS = 100_000

PUBLIC_CALLABLES = {
    "": "read_dataset concat make_folds extract get_recipe Recipe train load adopt blend distill optimize tune "
    "train_freesound predict frame_scores average smooth audit submit Extra write_submission bundle Ensemble.summary",
    "metrics": "lwlrap lrap auprc macro_auc padded_cmap accuracy per_class",
    "sonyc": "read_dataset write_predictions evaluate",
    "plots": "clip batch history class_scores precision_recall cooccurrence",
    "models": "create",
    "features": "FrontEnd",
    "windows": "normalize tile",
    "augment": "mixup spec_augment overlay stretch equalize gain",
    "losses": "bce focal asymmetric ranking graph_laplacian laplacian_term dense_l2",
    "ict": "Teacher Teacher.update consistency ramp",
    "mounts": "find_competition user_code",
}
INTERNAL_PARAMETERS = {
    "features:FrontEnd": "bank",
    "windows:tile": "shifts",
    "augment:mixup": "partner",
    "mounts:user_code": "names",
}
PUBLIC_ATTRIBUTES = {
    "read_dataset": "ids classes targets table clips",
    "load": "classes members weights score selected_score oof oof_truth oof_folds history finished path summary",
    "tune": "best trials finished",
    "submit": "path predictions seconds members_used fallback_ids left_out forecast",
    "sonyc.evaluate": "micro_auprc micro_f1 macro_auprc per_category",
}


def write_json(name, value):
    (FIXTURES / name).write_text(json.dumps(value, indent=1) + "\n")


def write_expected(name, table):
    path = FIXTURES / "expected" / f"{name}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, float_format="%.9g")


def write_audio():
    from kagglekit.demo import RATE, synthesize

    generator = np.random.default_rng(0)

    def write_clip(name, labels, seconds, sample_rate=RATE, channel_count=1):
        path = FIXTURES / "audio" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        channels = [synthesize(labels, seconds, generator) for _ in range(channel_count)]
        soundfile.write(path, np.column_stack(channels), sample_rate)

    for split, clip_count in (("train", 24), ("noisy", 6)):
        rows = []
        for index in range(clip_count):
            labels = sorted({CLASSES[index % 6], str(generator.choice(CLASSES))})
            rows.append({"fname": f"{split}{index:02d}.flac", "labels": ",".join(labels)})
            write_clip(f"{split}/{rows[-1]['fname']}", labels, generator.uniform(0.4, 0.8))
        pd.DataFrame(rows).to_csv(FIXTURES / "audio" / f"{split}.csv", index=False)
    write_clip("unlabelled/first.flac", ["siren"], 2.5)
    write_clip("unlabelled/second.flac", ["knock", "hum"], 2.2)
    write_clip("test/short.flac", ["hum"], 0.2)
    write_clip("test/window.flac", ["beep", "hiss"], 0.5)
    write_clip("test/long.flac", ["chirp", "knock", "siren"], 3.3)
    write_clip("test/stereo.flac", ["siren", "hum"], 2.9, sample_rate=11_025, channel_count=2)
    rows = [
        {"fname": f"{stem}.flac", "start": start, "end": start + 1, "labels": label}
        for stem in ("first", "second")
        for start, label in enumerate(["hum", "siren"])
    ]
    pd.DataFrame(rows).to_csv(FIXTURES / "audio" / "segments.csv", index=False)


def write_predictions(name, model):
    write_expected(f"{name}/files", kk.predict(model, FIXTURES / "audio/test", precision="fp32"))
    if model.oof is not None:
        write_expected(f"{name}/oof", model.oof)


def write_model_outputs(name, model):
    write_predictions(name, model)
    write_expected(f"{name}/segments", kk.predict(model, FIXTURES / "audio/test", precision="fp32", segment_seconds=1))
    has_frame_scores = name not in ("linear", "dense", "custom")
    if has_frame_scores:
        for stem in ("short", "long"):
            write_expected(f"{name}/frames-{stem}", kk.frame_scores(model, FIXTURES / f"audio/test/{stem}.flac"))
    return {
        "score": model.score,
        "selected_score": model.selected_score,
        "member_count": len(model.members),
        "has_frame_scores": has_frame_scores,
    }


def create_compressible_network(recipe):
    """Tile 251 seeded values into each weight matrix, then fit the batch norm statistics to the training audio."""
    torch.manual_seed(0)
    network = kk.models.create(recipe, len(CLASSES))
    with torch.no_grad():
        for parameter in network.parameters():
            values = torch.randn(251)
            values = (values - values.mean()).repeat(parameter.numel() // 251 + 1)[: parameter.numel()]
            if parameter.ndim > 1:
                parameter.copy_(values.view_as(parameter) / parameter[0].numel() ** 0.5)
            else:
                parameter.add_(0.1 * values)
        clips = kk.extract(FIXTURES / "audio/train", recipe).values()
        windows = [torch.tensor(clip[..., : recipe.frames]) for clip in clips if clip.shape[-1] >= recipe.frames]
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.reset_running_stats()
                module.momentum = None
        batch = torch.stack(windows).float()
        network.train()((batch - batch.mean()) / batch.std())
    return network.eval()


def export_without_stack_traces(network, windows):
    """Call the release's exporter, then remove the node metadata, whose stack traces hold absolute paths."""
    import onnx

    model = onnx.load_from_string(import_module("kagglekit.exporting").to_onnx(network, windows))
    for node in model.graph.node:
        node.ClearField("metadata_props")
    return model.SerializeToString()


def reset_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_models(data, custom_network, temporary_directory):
    directory = FIXTURES / "models"
    keywords = RECIPE_KEYWORDS | {"epochs": 20}
    models = {}
    for name, overrides in TRAINED_MODELS.items():
        models[name] = kk.train(data, out=directory / name, **keywords | overrides)
    models["custom"] = kk.train(data, out=directory / "custom", network=custom_network, **keywords)
    table = pd.read_csv(FIXTURES / "audio/train.csv")
    table["labels"] = table["labels"].str.replace("siren", "alarm").str.replace("hiss", "noise")
    renamed_data = kk.read_dataset(table, FIXTURES / "audio/train")
    renamed = kk.train(renamed_data, out=temporary_directory / "renamed", **keywords | {"n_mels": 16})
    models["blend"] = kk.blend([models["meanmax"], renamed], out=directory / "blend", weights=[2, 1])
    models["blend_arithmetic"] = kk.blend(
        [models["concat"], models["attention"]], out=directory / "blend_arithmetic", weights="fit", method="arithmetic"
    )
    with mock.patch("kagglekit.optimization.to_onnx", export_without_stack_traces):
        models["optimized"] = kk.optimize(models["meanmax"], data, out=directory / "optimized")
    assert all(set(member.forms) == {"onnx", "int8"} for member in models["optimized"].members)
    for name, (preset, overrides) in ARCHIVED_MODELS.items():
        recipe = kk.get_recipe(preset, **overrides)
        models[name] = kk.adopt(create_compressible_network(recipe), recipe, CLASSES, out=temporary_directory / name)
        with tarfile.open(directory / f"{name}.tar.xz", "w:xz") as archive:
            archive.add(models[name].path, name, filter=reset_owner)
    return {name: write_model_outputs(name, model) for name, model in models.items()}


def write_interrupted_run(name, run_training, temporary_directory):
    """Stop `run_training` REMAINING_STEP_COUNT optimizer steps before its end, and return the result of resuming."""
    steps = []
    with register_optimizer_step_post_hook(lambda *arguments: steps.append(None)):
        run_training(out=temporary_directory / f"{name}-uninterrupted")
        last_step = len(steps) - REMAINING_STEP_COUNT
        steps.clear()
        read_real_clock = time.monotonic

        def read_clock():
            return read_real_clock() + 2 * TIME_LIMIT_SECONDS * (len(steps) >= last_step)

        directory = FIXTURES / "training" / name
        with mock.patch("time.monotonic", read_clock), mock.patch("time.time", read_clock):
            assert not run_training(out=directory, time_limit=TIME_LIMIT_SECONDS).finished
        steps.clear()
        result = run_training(out=shutil.copytree(directory, temporary_directory / f"{name}-resumed"))
    assert len(steps) == REMAINING_STEP_COUNT
    return result


def write_training_runs(data, custom_network, temporary_directory):
    train = partial(kk.train, data, **RECIPE_KEYWORDS)
    noisy = kk.read_dataset(FIXTURES / "audio/noisy.csv")
    for name, keywords in {
        "plain": {},
        "pseudo_labels": {"noisy": noisy, "unlabelled": FIXTURES / "audio/unlabelled", "rounds": 2, "only_folds": 0},
        "custom_network": {"network": custom_network},
    }.items():
        model = write_interrupted_run(name, partial(train, **keywords), temporary_directory)
        write_predictions(f"resumed_{name}", model)
    space = {"dropout": (0.0, 0.5), "lr": (0.001, 0.01, "log")}
    tune = partial(kk.tune, data, space=space, particles=2, iterations=2, **RECIPE_KEYWORDS)
    write_expected("resumed_search/trials", write_interrupted_run("search", tune, temporary_directory).trials)
    train(out=FIXTURES / "training/only_folds", only_folds=0)
    write_predictions("finished", train(out=FIXTURES / "training/finished", cache=FIXTURES / "cache"))
    train(out=temporary_directory / "cached-hpss", cache=FIXTURES / "cache", channels="hpss")
    segments = kk.read_dataset(FIXTURES / "audio/segments.csv", FIXTURES / "audio/unlabelled")
    kk.train(segments, out=temporary_directory / "cached-segments", cache=FIXTURES / "cache", **RECIPE_KEYWORDS)


def write_kernel(temporary_directory):
    model = kk.blend([FIXTURES / "models/meanmax", FIXTURES / "models/custom"], out=FIXTURES / "kernel/model")
    dataset, kernel = kk.bundle(
        model, out=temporary_directory / "bundle", user="someone", competition="tagging", code=FIXTURES / "user_code.py"
    )
    # The .json suffix keeps formatters from rewriting the notebook.
    notebook = shutil.copy(kernel / "inference.ipynb", FIXTURES / "kernel/inference.ipynb.json")
    cells = json.loads(notebook.read_text())["cells"]
    script = "\n".join(cell["source"] for cell in cells if cell["cell_type"] == "code")
    for layout, row_ids in {
        "clips": ["window.flac", "long.flac", "short.flac", "stereo.flac"],
        "soundscapes": ["long_1", "long_2", "long_3", "stereo_1", "stereo_2"],
    }.items():
        sample = pd.DataFrame(0, pd.Index(row_ids, name="row_id"), [*reversed(CLASSES), "unknown"])
        sample.to_csv(FIXTURES / f"kernel/sample-{layout}.csv")
        directory = temporary_directory / layout
        shutil.copytree(dataset, directory / "input/model")
        shutil.copytree(FIXTURES / "audio/test", directory / "input/tagging/test")
        sample.to_csv(directory / "input/tagging/sample_submission.csv")
        environment = os.environ | {"KAGGLEKIT_INPUT": str(directory / "input")}
        subprocess.run([sys.executable, "-c", script], cwd=directory, env=environment, check=True)
        shutil.copy(directory / "submission.csv", FIXTURES / f"kernel/submission-{layout}.csv")


def describe_parameters(name, function):
    descriptions = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == INTERNAL_PARAMETERS.get(name):
            continue
        description = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            description["position"] = position
        if parameter.default is not parameter.empty:
            description["default"] = repr(parameter.default)
        descriptions.append(description)
    return descriptions


def write_public_api():
    from kagglekit import cli

    signatures = {}
    for module_name, names in PUBLIC_CALLABLES.items():
        module = import_module(f"kagglekit.{module_name}".rstrip("."))
        for name in names.split():
            key = f"{module_name}:{name}"
            signatures[key] = describe_parameters(key, operator.attrgetter(name)(module))
    commands = {}
    for verb in cli.VERBS:
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
            cli.main([verb, "--help"])
        commands[verb] = sorted(set(re.findall(r"--[a-z][a-z0-9-]*", output.getvalue())))
    presets = import_module("kagglekit.presets").RECIPES
    snapshot = {
        "signatures": signatures,
        "attributes": {name: attributes.split() for name, attributes in PUBLIC_ATTRIBUTES.items()},
        "limits": {name: repr(value) for name, value in vars(kk.limits).items() if name.isupper()},
        "recipes": {name: dataclasses.asdict(recipe) for name, recipe in presets.items() if name != "default"},
        "commands": commands,
    }
    write_json("public_api.json", snapshot)


def main():
    if not Path(kk.__file__).with_name("rounds.py").exists():
        raise SystemExit(f"kagglekit was imported from {kk.__file__}. Set PYTHONPATH to a checkout of ac843d0.")
    for name in ("audio", "cache", "expected", "kernel", "models", "training"):
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
    write_public_api()
    with tempfile.TemporaryDirectory() as temporary_name:
        temporary_directory = Path(temporary_name)
        os.environ["KAGGLEKIT_CACHE"] = str(temporary_directory / "cache")
        write_audio()
        data = kk.read_dataset(FIXTURES / "audio/train.csv")
        custom_network = runpy.run_path(str(FIXTURES / "user_code.py"))["CustomNetwork"]
        write_training_runs(data, custom_network, temporary_directory)
        metadata = {
            "python_version": sys.version_info[:2],
            "recipe_keywords": RECIPE_KEYWORDS,
            "remaining_step_count": REMAINING_STEP_COUNT,
            "models": write_models(data, custom_network, temporary_directory),
        }
        write_json("metadata.json", metadata)
        write_kernel(temporary_directory)


if __name__ == "__main__":
    main()
