"""The `kagglekit` command: parse the arguments that cli_verbs.py declares, and run a verb of cli_commands.py."""

import argparse
import contextlib
import os
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import __version__
from ._messages import format_suggestion, logger
from .cli_arguments import Argument, Command, parse_value
from .cli_verbs import COMMANDS, DATASET_OPTIONS
from .recipes import KeywordDescription, describe_keywords

# These errors mean bad input, so they are reported without a traceback.
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError)
# Recipe keywords that accept True, so that the option alone, such as --balanced, is enough.
_FLAG_KEYWORDS = ("balanced", "compile", "normalize", "pretrained", "spec_augment", "waveform_augment")
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


class _HelpFormatter(argparse.HelpFormatter):
    """Wrap help text only at spaces, so that a name such as freesound-vgg-long stays on one line."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)


def create_parser() -> argparse.ArgumentParser:
    """Return the parser of the `kagglekit` command, with one subparser per verb."""
    parser = argparse.ArgumentParser(
        prog="kagglekit",
        description="Multi-label audio tagging for Kaggle.",
        epilog="`kagglekit VERB --help` describes the arguments of a verb.",
    )
    parser.add_argument("--version", action="version", version=__version__, help="Show the version and exit.")
    subparsers = parser.add_subparsers(dest="verb", required=True, metavar="VERB", help="The command to run.")
    for verb, command in COMMANDS.items():
        # With SUPPRESS, an omitted option is not passed on, so the library's own default applies.
        subparser = subparsers.add_parser(
            verb,
            help=command.description,
            description=command.description,
            usage=_format_usage(command),
            prog=f"kagglekit {verb}",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            formatter_class=_HelpFormatter,
        )
        for argument in command.arguments:
            _add_argument(subparser.add_argument, argument)
        for title, options in _group_options(command).items():
            group = subparser.add_argument_group(title)
            for option in options:
                _add_argument(group.add_argument, option)
    return parser


def _format_usage(command: Command) -> str:
    """Return a usage line with only the positional and required arguments. argparse would list up to 80 options."""
    words = ["%(prog)s"]
    for argument in command.arguments:
        if argument.name.startswith("--"):
            if argument.default is None:
                words.append(f"{argument.name} {argument.metavar or argument.name.removeprefix('--').upper()}")
        elif argument.nargs == "+":
            words.append(f"{argument.name} [{argument.name} ...]")
        elif argument.nargs == "?":
            words.append(f"[{argument.name}]")
        else:
            words.append(argument.name)
    return " ".join([*words, "[options]"])


def _group_options(command: Command) -> dict[str, list[Argument]]:
    """Return the dataset and recipe options of `command`, by the title of their section in the help."""
    groups: dict[str, list[Argument]] = {}
    if command.reads_dataset:
        groups["reading label tables"] = list(DATASET_OPTIONS)
    if command.takes_recipe_keywords:
        for keyword in describe_keywords():
            title = f"recipe: {keyword.group.lower()} (defaults are those of the recipe `default`)"
            groups.setdefault(title, []).append(_create_recipe_option(keyword))
    return groups


def _create_recipe_option(keyword: KeywordDescription) -> Argument:
    """Return the option that overrides one recipe keyword."""
    description = keyword.description
    metavar = "NAME" if keyword.choices else "VALUE"
    if keyword.number_range is not None:
        description += f" It must be {keyword.number_range}."
        metavar = "INTEGER" if keyword.number_range.is_integer else "NUMBER"
    return Argument(
        _normalize_option(f"--{keyword.name}"),
        description,
        default=keyword.default,
        choices=keyword.choices,
        metavar=metavar,
        nargs="?" if keyword.name in _FLAG_KEYWORDS else None,
        type=parse_value,
    )


def _add_argument(add_argument: Callable[..., argparse.Action], argument: Argument) -> None:
    """Register `argument` through the `add_argument` method of a parser or of an argument group."""
    settings: dict[str, Any] = {"help": argument.format_help().replace("%", "%%")}
    if argument.is_switch:
        add_argument(argument.name, action=argparse.BooleanOptionalAction, **settings)
        return
    if argument.name.startswith("--"):
        settings["required"] = argument.default is None
        if argument.nargs == "?":
            settings["const"] = True
    elif argument.nargs == "?":
        settings["default"] = None
    add_argument(argument.name, metavar=argument.metavar, nargs=argument.nargs, type=argument.type, **settings)


def _normalize_option(word: str) -> str:
    """Replace the underscores in an option's name, so that --time_limit=60 means --time-limit=60."""
    if not word.startswith("--"):
        return word
    name, separator, value = word.partition("=")
    return name.replace("_", "-") + separator + value


def _parse_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the verb and its arguments by name. An unknown option exits with status 2 and suggests the closest."""
    parser = create_parser()
    namespace, unknown_words = parser.parse_known_args([_normalize_option(word) for word in arguments])
    if unknown_words:
        command = COMMANDS[namespace.verb]
        known_names = [argument.name for argument in command.arguments]
        for options in _group_options(command).values():
            known_names += [option.name for option in options]
        unknown_name = unknown_words[0].partition("=")[0]
        parser.error(f"{namespace.verb} does not take {unknown_name}.{format_suggestion(unknown_name, known_names)}")
    return vars(namespace)


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Send standard output to standard error, so that the user's code and libraries cannot corrupt a table.

    The file descriptor is redirected as well as `sys.stdout`, because subprocesses and native code write to it.
    """
    sys.stdout.flush()
    saved_descriptor = os.dup(_STDOUT_DESCRIPTOR)
    try:
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, _STDOUT_DESCRIPTOR)
        os.close(saved_descriptor)


def _print_output(output: str) -> None:
    """Print `output`. It is not an error if the reader of a pipe, such as `head`, exits early."""
    try:
        print(output, flush=True)
    except BrokenPipeError:
        # Python flushes standard output again at exit, which must not fail too.
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), _STDOUT_DESCRIPTOR)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one verb and return the exit status. `arguments` defaults to the process's command line.

    Bad input is logged without a traceback, and gives status 1.
    """
    options = _parse_arguments(sys.argv[1:] if arguments is None else arguments)
    command = COMMANDS[options.pop("verb")]
    try:
        with _redirect_stdout_to_stderr():
            output = command.run(**options)
        if output is not None:
            _print_output(output)
    except _USER_ERRORS as error:
        logger.error(f"kagglekit: {error}")
        return 1
    return 0
