import inspect
import math
import os
import subprocess
import sys

import pytest
from support import start_python, wait_for_output

import kagglekit as kk
from kagglekit import cli
from kagglekit.aggregation import MEAN_METHODS
from kagglekit.recipes import describe_keywords
from kagglekit.sonyc import LEVELS
from kagglekit.submission_layouts import LAYOUT_KINDS

DATASET = "--audio --id-column --label-column --group-column --fold-column --classes --secondary --segment-seconds"
RUN = "--out --cache --time-limit --resume-from --devices --skip-bad --no-skip-bad --epochs"
TRAIN = f"table {DATASET} {RUN} --recipe --valid --noisy --unlabelled --background --teacher --only-folds --code"
# The positional arguments, in order, and the options of version 0.1.0. --epochs stands for the recipe keywords.
RELEASED_ARGUMENTS = {
    "demo": "--out",
    "train": TRAIN,
    "predict": "model audio --out --segment-seconds --precision --batch-size --skip-bad --devices --code",
    "submit": "model competition --out --time-limit --precision --segment-seconds --hidden-size --devices --code",
    "write-submission": "table competition --out",
    "bundle": "model --out --user --competition --gpu --no-gpu --code --files --packages "
    "--time-limit --hidden-size --name",
    "blend": "models --out --weights --method",
    "average": "tables --out --weights --method",
    "tune": f"{TRAIN} --space --particles --iterations",
    "distill": f"model table {DATASET} {RUN} --recipe --unlabelled --code",
    "optimize": f"model table {DATASET} --out --code",
    "audit": f"model table {DATASET} --out",
    "extract": "audio --out --recipe --epochs",
    "folds": f"table {DATASET} --folds --seed --out",
    "score": "table predictions --metric",
    "info": "model",
    "freesound": f"competition {RUN}",
    "sonyc-train": f"annotations taxonomy audio {RUN} --level --recipe",
    "sonyc-write": "table taxonomy --out",
    "sonyc-evaluate": "predictions annotations taxonomy --level",
}


def get_subparser(verb):
    verb_action = next(action for action in cli.create_parser()._actions if action.dest == "verb")
    return verb_action.choices[verb]


def get_argument(verb, name):
    return next(argument for argument in cli.COMMANDS[verb].arguments if argument.name == name)


def parse_train_options(*words):
    return vars(cli.create_parser().parse_args(["train", "table.csv", "--out", "run", *words]))


@pytest.mark.parametrize("verb", RELEASED_ARGUMENTS)
def test_create_parser_keeps_the_released_arguments(verb):
    actions = get_subparser(verb)._actions
    expected_names = RELEASED_ARGUMENTS[verb].split()
    positional_names = [action.dest for action in actions if not action.option_strings]
    option_names = {name for action in actions for name in action.option_strings}
    assert positional_names == [name for name in expected_names if not name.startswith("--")]
    assert option_names >= {name for name in expected_names if name.startswith("--")}


@pytest.mark.parametrize("verb", cli.COMMANDS)
def test_create_parser_describes_every_argument_and_its_default(verb):
    subparser = get_subparser(verb)
    help_text = " ".join(subparser.format_help().split())
    assert subparser.description.endswith(".")
    for action in subparser._actions:
        if action.dest == "help":
            continue
        description, marker, _ = action.help.partition(" Required." if action.required else " Default: ")
        assert marker, action.dest
        assert description.endswith("."), action.dest
        assert action.help.replace("%%", "%") in help_text


def test_create_parser_lists_every_recipe_keyword_and_its_choices():
    help_by_name = {action.dest: action.help.replace("%%", "%") for action in get_subparser("train")._actions}
    for keyword in describe_keywords():
        assert keyword.description in help_by_name[keyword.name]
        assert ", ".join(keyword.choices) in help_by_name[keyword.name]


def test_commands_list_the_choices_of_the_library():
    assert set(get_argument("blend", "--method").choices) == set(MEAN_METHODS)
    assert set(get_argument("average", "--method").choices) == set(MEAN_METHODS)
    assert set(get_argument("score", "--metric").choices) == set(kk.metrics.METRICS)
    assert set(get_argument("sonyc-train", "--level").choices) == set(LEVELS)
    assert get_argument("submit", "--layout").choices == LAYOUT_KINDS
    assert "bf16" in get_argument("predict", "--precision").choices


@pytest.mark.parametrize(
    "verb", ["train", "tune", "distill", "predict", "submit", "write-submission", "blend", "average"]
)
def test_commands_state_the_defaults_of_the_library(verb):
    parameters = inspect.signature(getattr(kk, verb.replace("-", "_"))).parameters
    documented_defaults = {argument.name: argument.default for argument in cli.COMMANDS[verb].arguments}
    for name, parameter in parameters.items():
        option = "--" + name.replace("_", "-")
        if option in documented_defaults and isinstance(parameter.default, str | int | float):
            assert documented_defaults[option] == str(parameter.default)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], {}),
        (["--balanced", "--spec-augment"], {"balanced": True, "spec_augment": True}),
        (["--pretrained", "false", "--lr-decay-epochs", "None"], {"pretrained": False, "lr_decay_epochs": None}),
        (["--time-limit", "inf", "--lr", "1e-3"], {"time_limit": math.inf, "lr": 0.001}),
        (["--only-folds", "0", "2", "--no-skip-bad"], {"only_folds": [0, 2], "skip_bad": False}),
        (["--backbone-args", '{"depth": 2}'], {"backbone_args": {"depth": 2}}),
        (["--classes", "1", "2", "--secondary", "mask"], {"classes": ["1", "2"], "secondary": "mask"}),
    ],
)
def test_create_parser_passes_only_the_provided_options(words, expected):
    assert parse_train_options(*words) == {"verb": "train", "table": "table.csv", "out": "run", **expected}


def test_main_accepts_underscores_in_option_names(monkeypatch):
    calls = []
    monkeypatch.setattr(kk, "submit", lambda **keywords: calls.append(keywords), raising=False)
    assert cli.main(["submit", "--time_limit=60", "--out=my_file.csv"]) == 0
    assert calls == [{"model": None, "competition": None, "time_limit": 60, "out": "my_file.csv"}]


def test_main_reports_bad_input_without_a_traceback(tmp_path, capsys):
    assert cli.main(["folds", str(tmp_path / "missing.csv")]) == 1
    captured = capsys.readouterr()
    assert captured.out == ""
    assert captured.err.startswith("kagglekit: ")
    assert "missing.csv" in captured.err


def test_main_suggests_the_closest_option(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", "table.csv", "--out", "run", "--epoch", "3"])
    assert "train does not take --epoch. Did you mean '--epochs'?" in capsys.readouterr().err


def test_main_restores_standard_output_after_an_error(tmp_path, capfd):
    assert cli.main(["folds", str(tmp_path / "missing.csv")]) == 1
    os.write(1, b"descriptor\n")
    print("stream")
    assert capfd.readouterr().out.split() == ["descriptor", "stream"]


def test_main_shows_help_without_importing_torch_or_pandas():
    code = """
import contextlib, sys
from kagglekit import cli
with contextlib.suppress(SystemExit):
    cli.main(["train", "--help"])
print("imported:", sorted({"torch", "pandas"} & set(sys.modules)))
"""
    output = wait_for_output(start_python(code))
    assert "--n-mels" in output
    assert "imported: []" in output


def test_main_runs_as_a_module():
    command = [sys.executable, "-m", "kagglekit", "--version"]
    assert subprocess.check_output(command, text=True).strip() == kk.__version__
