"""The documentation's code blocks, commands and names, checked against the package."""

import ast
import dataclasses
import inspect
import pkgutil
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from support import FEATURE_SETTINGS

import kagglekit as kk
from kagglekit import cli, presets
from kagglekit._messages import logger
from kagglekit.demo import write_competition

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RECIPE_KEYWORDS = {field.name for field in dataclasses.fields(kk.Recipe)}
TINY_SETTINGS = FEATURE_SETTINGS | {"backbone": "test_resnet", "drop_stages": 2, "epochs": 1}
CODE_BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<skip_reason>[^\n]+) -->\n)?```(?P<language>\w*)\n(?P<source>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
# The program name follows the start of the line, an environment variable, `-m` or a directory.
COMMAND_LINE = re.compile(r"(?:^|=\S+ |-m |/)kagglekit ([^>|&]+)")


def find_code_blocks(page, language):
    return [block for block in CODE_BLOCK.finditer(page.read_text()) if block["language"] == language]


def compile_block(page, block):
    """Compile a block with its line numbers in the page, so that a traceback shows the Markdown line."""
    line_offset = block.string.count("\n", 0, block.start("source"))
    return compile("\n" * line_offset + block["source"], str(page), "exec")


def find_inline_code(page):
    return re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", page.read_text()))


def find_commands(page):
    """Return the arguments of each `kagglekit` command in shell blocks and inline code, except usage patterns."""
    lines = [line for block in find_code_blocks(page, "sh") for line in block["source"].splitlines()]
    lines += [code for code in find_inline_code(page) if not re.search(r"VERB|\.\.\.", code)]
    matches = [COMMAND_LINE.search(line) for line in lines]
    return [shlex.split(match[1], comments=True) for match in matches if match]


def resolve_public_name(dotted_name):
    first_name, *attribute_names = dotted_name.split(".")[1:]
    assert first_name in kk.__all__, f"{dotted_name} is not public"
    value = getattr(kk, first_name)
    for attribute_name in attribute_names:
        value = getattr(value, attribute_name)
    return value


def check_call(call):
    """Bind a call's arguments to the function's signature. `**overrides` takes only recipe and `train` keywords."""
    signature = inspect.signature(resolve_public_name(ast.unparse(call.func)))
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    signature.bind_partial(*call.args, **keywords)
    known_keywords = RECIPE_KEYWORDS | set(signature.parameters)
    if "train_keywords" in signature.parameters:
        known_keywords |= set(inspect.signature(kk.train).parameters)
    unknown_keywords = sorted(set(keywords) - known_keywords)
    assert not unknown_keywords, f"unknown keywords {unknown_keywords} in {ast.unparse(call)}"


def check_api_usage(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"kk(\.\w+)+", ast.unparse(node)):
            resolve_public_name(ast.unparse(node))
        if isinstance(node, ast.Call) and re.fullmatch(r"kk(\.\w+)+", ast.unparse(node.func)):
            check_call(node)


def parametrize_pages(predicate):
    return pytest.mark.parametrize("page", [page for page in PAGES if predicate(page)], ids=lambda page: page.name)


def use_tiny_network(monkeypatch):
    """Make every documented `train` call fit a tiny network for one epoch, with no download."""
    train = kk.train

    def train_tiny_network(*arguments, **keywords):
        return train(*arguments, **keywords | TINY_SETTINGS)

    monkeypatch.setitem(presets.RECIPES, "default", kk.Recipe(**TINY_SETTINGS, pretrained=False, folds=2))
    monkeypatch.setitem(vars(kk), "train", train_tiny_network)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """`demo/` with the layout of `kagglekit demo --out demo`, and `input/` with Freesound's layout."""
    directory = tmp_path_factory.mktemp("examples")
    write_competition(directory / "demo" / "input", n_train=110, n_test=12)
    data = kk.read_dataset(directory / "demo" / "input" / "train.csv")
    kk.train(data, out=directory / "demo" / "model", pretrained=False, folds=2, **TINY_SETTINGS)

    freesound_directory = directory / "input"
    write_competition(freesound_directory, n_train=40, n_test=12, seed=1)
    (freesound_directory / "train").rename(freesound_directory / "train_curated")
    (freesound_directory / "train.csv").rename(freesound_directory / "train_curated.csv")
    noisy_directory = tmp_path_factory.mktemp("noisy")
    write_competition(noisy_directory, n_train=1, n_test=20, seed=2).to_csv(freesound_directory / "train_noisy.csv")
    shutil.make_archive(freesound_directory / "train_noisy", "zip", noisy_directory / "test")
    return directory


@pytest.fixture
def restore_logger():
    level = logger.level
    handlers = set(logger.handlers)
    yield
    logger.setLevel(level)
    for handler in set(logger.handlers) - handlers:
        logger.removeHandler(handler)
        handler.close()


@parametrize_pages(lambda page: find_code_blocks(page, "python"))
def test_python_blocks_run_in_order(page, example_directory, tmp_path, monkeypatch, restore_logger):
    if page.name == "speed.md":
        pytest.importorskip("openvino")
    shutil.copytree(example_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    use_tiny_network(monkeypatch)
    namespace = {"__name__": "__main__"}
    for block in find_code_blocks(page, "python"):
        code = compile_block(page, block)
        if not block["skip_reason"]:
            exec(code, namespace)


@parametrize_pages(lambda page: "kk." in page.read_text())
def test_python_examples_use_existing_names_and_keywords(page):
    for block in find_code_blocks(page, "python"):
        check_api_usage(block["source"])
    for code in find_inline_code(page):
        if re.match(r"kk\.\w", code):
            check_api_usage(code)


@pytest.mark.parametrize(
    ("source", "error_type", "message"),
    [
        ("kk.fit(data)", AssertionError, "kk.fit is not public"),
        ("kk.metrics.absent", AttributeError, "no attribute 'absent'"),
        ("kk.train(data, epoch=3)", AssertionError, r"unknown keywords \['epoch'\]"),
        ("kk.submit(model, epochs=3)", TypeError, "unexpected keyword argument 'epochs'"),
    ],
)
def test_check_api_usage_rejects_wrong_examples(source, error_type, message):
    with pytest.raises(error_type, match=message):
        check_api_usage(source)


@parametrize_pages(find_commands)
def test_shell_commands_parse(page):
    for arguments in find_commands(page):
        try:
            cli.create_parser().parse_args(arguments)
        except SystemExit as parser_exit:  # --help exits with status 0
            assert parser_exit.code == 0, f"invalid command: kagglekit {shlex.join(arguments)}"


def test_code_blocks_name_their_language():
    unlabelled_pages = [page.name for page in PAGES if find_code_blocks(page, "") or find_code_blocks(page, "py")]
    assert unlabelled_pages == []


def test_api_page_lists_every_public_name():
    listed_names = re.findall(r"^\| `kk\.(\w+)`", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed_names) == sorted(set(kk.__all__) - {"__version__"})


def test_generated_pages_cover_every_keyword_and_command():
    pytest.importorskip("mkdocs")
    hooks = runpy.run_path(str(ROOT / "docs" / "hooks.py"))
    keyword_rows = re.findall(r"^\| `(\w+)` \|", hooks["render_recipe_keywords"](), re.MULTILINE)
    assert sorted(keyword_rows) == sorted(RECIPE_KEYWORDS)
    command_headings = re.findall(r"^### (.+)$", hooks["render_commands"](), re.MULTILINE)
    assert command_headings == list(cli.COMMANDS)


def test_recipes_page_lists_every_named_recipe():
    assert set(presets.RECIPES) - set(find_inline_code(ROOT / "docs" / "recipes.md")) == set()


def test_papers_page_points_to_existing_code():
    rows = re.findall(r"^\| \d[^|]* \| ([^|]+) \|", (ROOT / "docs" / "papers.md").read_text(), re.MULTILINE)
    pointers = re.findall(r"`([\w.]+)`", " ".join(rows))
    assert "losses.bce" in pointers
    for pointer in pointers:
        pkgutil.resolve_name(f"kagglekit.{pointer}")
