import ast
import dataclasses
import inspect
import operator
import pkgutil
import re
from pathlib import Path

import pytest
from support import start_python, wait_for_output

import kagglekit as kk

REPOSITORY_DIRECTORY = Path(__file__).parents[1]
# The documented members of each public module.
MODULE_MEMBERS = {
    "augment": ["mixup", "spec_augment", "overlay", "stretch", "equalize", "gain"],
    "features": ["FrontEnd"],
    "ict": ["Teacher", "Teacher.update", "consistency", "ramp"],
    "limits": [],
    "losses": ["bce", "focal", "asymmetric", "ranking", "graph_laplacian", "laplacian_term", "dense_l2"],
    "metrics": ["lwlrap", "lrap", "auprc", "macro_auc", "padded_cmap", "accuracy", "per_class"],
    "models": ["create"],
    "plots": ["clip", "batch", "history", "class_scores", "precision_recall", "cooccurrence"],
    "sonyc": ["read_dataset", "write_predictions", "evaluate"],
    "windows": ["normalize", "tile"],
}
TOP_LEVEL_NAMES = [name for name in kk.__all__ if name not in MODULE_MEMBERS]
PUBLIC_NAMES = [
    *TOP_LEVEL_NAMES,
    *(f"{module}.{member}" for module, members in MODULE_MEMBERS.items() for member in members),
    "Ensemble.summary",
    "Recipe.replace",
]


def parse_sections(docstring):
    """Return the body of each numpydoc section by its title."""
    parts = re.split(r"^(\w[\w ]*)\n-{3,}$", docstring, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def parse_entry_names(section):
    """Return the names that a section lists, from unindented lines such as `first, second : int` or `**options`."""
    names = set()
    for line in section.splitlines():
        if line and not line[0].isspace():
            names.update(name.strip(" *\\") for name in line.partition(":")[0].split(","))
    return names


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_docstring_has_every_parameter_and_an_example(name):
    member = operator.attrgetter(name)(kk)
    sections = parse_sections(inspect.cleandoc(member.__doc__ or ""))
    documented_names = parse_entry_names(sections.get("Parameters", ""))
    if dataclasses.is_dataclass(member):
        documented_names |= parse_entry_names(sections.get("Attributes", ""))
    parameter_names = set(inspect.signature(member).parameters) - {"self"}
    assert parameter_names - documented_names == set()
    assert ">>>" in sections.get("Examples", "")


def test_import_loads_neither_numpy_nor_torch():
    code = "import sys, kagglekit; print('imported:', sorted({'numpy', 'torch'} & set(sys.modules)))"
    assert "imported: []" in wait_for_output(start_python(code))


def test_getattr_resolves_every_public_name():
    assert dir(kk) == sorted(kk.__all__)
    for name in TOP_LEVEL_NAMES:
        assert getattr(kk, name).__name__ == name
    for name in MODULE_MEMBERS:
        assert kk.__getattr__(name).__name__ == f"kagglekit.{name}"


def test_getattr_rejects_an_unknown_name():
    with pytest.raises(AttributeError, match="has no attribute 'trian'"):
        _ = kk.trian


def test_no_module_is_named_like_a_public_function():
    # Importing such a module would replace the function of the same name on the package.
    module_names = {module.name for module in pkgutil.iter_modules(kk.__path__)}
    assert module_names & set(TOP_LEVEL_NAMES) == set()


def test_static_imports_equal_the_lazy_imports():
    tree = ast.parse(Path(kk.__file__).read_text())
    static_modules = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            static_modules.update({alias.name: node.module for alias in node.names})
    assert static_modules == {name: kk._DEFINING_MODULES.get(name) for name in kk.__all__}


def test_package_docstring_mentions_every_public_name():
    assert set(kk.__all__) - set(re.findall(r"\w+", kk.__doc__)) == set()


def test_editor_completes_functions_and_keywords():
    jedi = pytest.importorskip("jedi")
    project = jedi.Project(REPOSITORY_DIRECTORY)

    def list_completions(code):
        script = jedi.Script(f"import kagglekit as kk\n{code}", project=project)
        return [completion.name for completion in script.complete()]

    assert "train" in list_completions("kk.trai")
    assert "time_limit=" in list_completions("kk.train(data, time_")
    assert "lwlrap" in list_completions("kk.metrics.l")
