"""MkDocs hooks that generate the reference pages and convert the repository's links for the site.

The Markdown files are written to be read in the repository. These hooks add what only a build can provide.
"""

import argparse
import inspect
import itertools
import json
import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from kagglekit.cli import create_parser
from kagglekit.recipes import Recipe, describe_keywords

ROOT = Path(__file__).parents[1]
# Pages outside docs/: the path in the repository, and the path in the site.
ROOT_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
RELATIVE_LINK_TARGET = re.compile(r"(?<=\]\()[^):#]+(?=[)#])")
API_TABLE_ROW = re.compile(r"^\| `kk\.(?P<name>\w+)` \|(?P<purpose>[^|\n]+)\|(?P<members>[^\n]*)$", re.MULTILINE)


class RecipeDocstring(griffe.Extension):
    """Give mkdocstrings the docstring of `Recipe`, whose Parameters section is only filled in at import time."""

    def on_class_instance(self, *, cls: griffe.Class, **kwargs: object) -> None:
        if cls.path == "kagglekit.recipes.Recipe" and cls.docstring is not None:
            cls.docstring.value = inspect.getdoc(Recipe) or ""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages outside docs/, the API reference, and the repository files that pages link to."""
    for repository_path, site_path in ROOT_PAGES.items():
        files.append(File.generated(config, site_path, abs_src_path=str(ROOT / repository_path)))
    for site_path, content in render_api_pages().items():
        files.append(File.generated(config, site_path, content=content))
    for page_file in files.documentation_pages():
        for target in RELATIVE_LINK_TARGET.findall(page_file.content_string):
            repository_path = resolve_link(page_file.src_uri, target)
            site_path = get_site_path(repository_path)
            if files.get_file_from_path(site_path) is None and (ROOT / repository_path).is_file():
                files.append(File.generated(config, site_path, abs_src_path=str(ROOT / repository_path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Convert a page's links, and replace its `generated` comments with their content."""
    page_path = page.file.src_uri

    def convert_link(match: re.Match[str]) -> str:
        site_path = get_site_path(resolve_link(page_path, match[0]))
        return posixpath.relpath(site_path, start=posixpath.dirname(page_path) or ".")

    markdown = RELATIVE_LINK_TARGET.sub(convert_link, markdown)
    if page_path == "api.md":
        return re.sub(r"^\| `kk\.(\w+)`", r"| [`kk.\1`][kagglekit.\1]", markdown, flags=re.MULTILINE)
    renderers = {"recipe-keywords": render_recipe_keywords, "commands": render_commands}
    return re.sub(r"<!-- generated: ([\w-]+) -->", lambda match: renderers[match[1]](), markdown)


def resolve_link(page_path: str, target: str) -> str:
    """Return the repository path of `target`, a relative link in the site page `page_path`."""
    if page_path in ROOT_PAGES.values():
        return posixpath.normpath(target)
    return posixpath.normpath(posixpath.join("docs", posixpath.dirname(page_path), target))


def get_site_path(repository_path: str) -> str:
    """Return the path that a repository file has in the site."""
    return ROOT_PAGES.get(repository_path, repository_path.removeprefix("docs/"))


def render_api_pages() -> dict[str, str]:
    """Return one page of mkdocstrings directives for each section of api.md, which lists the public names."""
    pages = {}
    for section in (ROOT / "docs" / "api.md").read_text(encoding="utf-8").split("\n## ")[1:]:
        title = section.splitlines()[0]
        blocks = [f"# {title}"]
        for row in API_TABLE_ROW.finditer(section):
            blocks.append(render_api_directive(row))
        pages[f"reference/{title.lower().replace(' ', '-')}.md"] = "\n\n".join(blocks)
    return pages


def render_api_directive(row: re.Match[str]) -> str:
    """Return the mkdocstrings directive for a row of api.md, limited to the members that the row names."""
    name = row["name"]
    if name[0].isupper():
        member_names = re.findall(r"`\.(\w+)", row["purpose"])
        options = {"members": member_names or False}
    elif member_names := re.findall(r"`(\w+)`", row["members"]):
        options = {"members": member_names}
    else:
        options = {"show_if_no_docstring": True}  # a module's constants have no docstrings
    return f"::: kagglekit.{name}\n    options: {json.dumps(options)}"


def render_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table."""
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, separator, *rows])


def render_recipe_keywords() -> str:
    """Return one table for each group of recipe keywords."""
    blocks = []
    for group, keywords in itertools.groupby(describe_keywords(), key=lambda keyword: keyword.group):
        rows = []
        for keyword in keywords:
            description = keyword.description
            if keyword.choices:
                description += f" Choices: {', '.join(f'`{choice}`' for choice in keyword.choices)}."
            rows.append([f"`{keyword.name}`", keyword.default, description])
        blocks += [f"### {group}", render_table(["Keyword", "Default", "Description"], rows)]
    return "\n\n".join(blocks)


def render_commands() -> str:
    """Return a section for each command of the parser."""
    # argparse has no public way to list a parser's arguments.
    subparsers = next(action for action in create_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return "\n\n".join(render_command(name, parser) for name, parser in subparsers.choices.items())


def render_command(name: str, parser: argparse.ArgumentParser) -> str:
    """Return a command's description, usage and arguments. Recipe keywords are linked to instead of repeated."""
    actions = [action for action in parser._actions if action.dest != "help"]
    keyword_names = {keyword.name for keyword in describe_keywords()}
    blocks = [f"### {name}", parser.description or "", f"```text\n{parser.format_usage()}```"]
    if keyword_names <= {action.dest for action in actions}:
        actions = [action for action in actions if action.dest not in keyword_names]
        blocks.append("This command also takes every [recipe keyword](recipes.md#keywords) as an option.")
    rows = []
    for action in actions:
        names = ", ".join(f"`{option}`" for option in action.option_strings or [action.dest])
        description = (action.help or "").replace("%%", "%").replace("<", "&lt;")
        rows.append([names, description])
    blocks.append(render_table(["Argument", "Description"], rows))
    return "\n\n".join(blocks)
