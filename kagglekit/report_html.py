"""The elements of a report's page. They form a tree whose serializer escapes all text, so no name becomes markup."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

type Content = Element | str

MISSING_TEXT = "\N{EN DASH}"
_FIGURE_DPI = 140
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { --text: #1c2330; --muted: #5d6879; --line: #e1e5ec; --surface: #f5f7fa; --accent: #2f6fd0; --error: #c2372f; }
* { box-sizing: border-box; }
body { margin: 0; background: #fff; color: var(--text); font: 14px/1.45 system-ui, sans-serif; }
main { max-width: 1180px; margin: 0 auto; padding: 28px 24px 56px; }
h1 { margin: 0 0 4px; font-size: 26px; overflow-wrap: anywhere; }
h2 { margin: 38px 0 8px; padding-bottom: 6px; border-bottom: 1px solid var(--line); font-size: 19px; }
h3 { margin: 22px 0 8px; font-size: 15px; overflow-wrap: anywhere; }
p { margin: 6px 0 12px; max-width: 860px; overflow-wrap: anywhere; }
.muted, th, figcaption small { color: var(--muted); }
.finding { font-size: 16px; }
.notice { padding: 10px 14px; border-left: 4px solid #d89a1d; background: #fdf6e6; max-width: none; }
.statistics { display: flex; flex-wrap: wrap; gap: 10px; margin: 16px 0; }
.statistics div { min-width: 120px; padding: 10px 16px; border-radius: 8px; background: var(--surface); }
.statistics b { display: block; font-size: 22px; }
.scroll { width: fit-content; max-width: 100%; max-height: 760px; margin: 8px 0 14px; overflow: auto; }
.columns { display: flex; flex-wrap: wrap; align-items: flex-start; gap: 0 48px; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 12px; border-bottom: 1px solid var(--line); text-align: left; }
td { overflow-wrap: break-word; max-width: 620px; }
thead th { position: sticky; top: 0; background: #fff; font-weight: 600; vertical-align: bottom; }
.number { text-align: right; white-space: nowrap; }
.bar { display: inline-block; width: 160px; height: 9px; margin-left: 10px; border-radius: 3px; background:
  linear-gradient(to right, var(--accent) var(--fraction), var(--line) var(--fraction)); }
.matrix th, .matrix td { padding: 0 4px; border: 1px solid #f0f2f6; font-size: 12px; font-weight: 400; }
.matrix td { width: 28px; min-width: 28px; height: 24px; text-align: center; }
.matrix th { border: 0; color: var(--text); text-align: right; }
.matrix th span { display: inline-block; max-width: 190px; overflow: hidden; text-overflow: ellipsis;
  white-space: nowrap; vertical-align: middle; }
.matrix thead span { max-height: 130px; padding-top: 5px; writing-mode: vertical-rl; rotate: 180deg; text-align: left; }
.matrix .correct { background: #e6ecf5; color: var(--muted); }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); gap: 12px; }
figure { display: flex; flex-direction: column; margin: 0; border: 1px solid var(--line); border-radius: 8px;
  overflow: hidden; }
figure img { width: 100%; height: 104px; background: #000; }
figure audio { width: 100%; height: 34px; background: #f1f3f4; }
figcaption { padding: 8px 10px; font-size: 13px; overflow-wrap: anywhere; }
figcaption * { display: block; }
figcaption .error { color: var(--error); }
.plot { max-width: 100%; }
"""


def create_element(tag: str, *children: Content, **attributes: str) -> Element:
    """Return an element whose string children are text. The attribute `class` is spelled `class_`.

    >>> tostring(create_element("p", "a < ", create_element("b", "b"), "!", class_="muted"), encoding="unicode")
    '<p class="muted">a &lt; <b>b</b>!</p>'
    """
    element = Element(tag, {name.removesuffix("_"): value for name, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def serialize_page(title: str, children: Iterable[Element]) -> bytes:
    """Return a complete document, whose policy forbids scripts and every request."""
    head = create_element(
        "head",
        Element("meta", {"charset": "utf-8"}),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _CONTENT_SECURITY_POLICY}),
        Element("meta", {"name": "viewport", "content": "width=device-width, initial-scale=1"}),
        Element("link", {"rel": "icon", "href": "data:,"}),  # Otherwise a browser requests /favicon.ico.
        create_element("title", title),
        create_element("style", _STYLE),
    )
    body = create_element("body", create_element("main", create_element("h1", title), *children))
    text = tostring(create_element("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{text}\n".encode(errors="replace")


def format_data_url(media_type: str, content: bytes) -> str:
    """Return a URL that holds `content` itself."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def format_number(value: float | None, specification: str = ".4f") -> str:
    """Format a number, or return a dash for a missing one."""
    return MISSING_TEXT if pd.isna(value) else format(value, specification)


def format_duration(seconds: float | None) -> str:
    """Format a duration in a unit that suits it.

    >>> [format_duration(seconds) for seconds in (0.0123, 5, 600, 9000)]
    ['12.3 ms', '5 s', '10 min', '2.5 h']
    """
    if seconds is None or np.isnan(seconds):
        return MISSING_TEXT
    if 0 < seconds < 0.1:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def create_section(title: str, explanation: str, *children: Element) -> Element:
    """Return a section with a heading and one paragraph that says how to read it."""
    heading = create_element("h2", title)
    return create_element("section", heading, create_element("p", explanation, class_="muted"), *children)


def create_notice(text: str) -> Element:
    """Return a paragraph that stands out."""
    return create_element("p", text, class_="notice")


def create_statistics(values: Mapping[str, str]) -> Element:
    """Return a row of large values with their labels."""
    boxes = [create_element("div", create_element("b", value), label) for label, value in values.items()]
    return create_element("div", *boxes, class_="statistics")


def create_bar(text: str, fraction: float) -> Element:
    """Return `text` followed by a bar that is filled to `fraction`."""
    bar = create_element("span", class_="bar", style=f"--fraction: {np.nan_to_num(fraction):.1%}")
    return create_element("span", text, bar)


def create_table(columns: Mapping[str, Iterable[Content]], text_columns: Sequence[str] = ()) -> Element:
    """Return a table of cells by column heading. The first column and `text_columns` are aligned left."""
    styles = ["text" if index == 0 or name in text_columns else "number" for index, name in enumerate(columns)]

    def create_row(tag: str, cells: Iterable[Content]) -> Element:
        elements = [create_element(tag, cell, class_=style) for cell, style in zip(cells, styles, strict=True)]
        return create_element("tr", *elements)

    rows = [create_row("td", cells) for cells in zip(*columns.values(), strict=True)]
    table = create_element("table", create_element("thead", create_row("th", columns)), create_element("tbody", *rows))
    return create_element("div", table, class_="scroll")


def create_confusion_matrix(counts: np.ndarray, names: Sequence[str]) -> Element:
    """Return a table of counts, true x predicted, whose errors are shaded by their count."""
    max_error_count = max((counts - np.diag(counts.diagonal())).max(), 1)

    def create_heading(name: str) -> Element:
        return create_element("th", create_element("span", name), title=name)

    def create_cell(row: int, column: int) -> Element:
        count = counts[row, column]
        if row == column:
            return create_element("td", str(count), class_="correct")
        if count == 0:
            return create_element("td")
        style = f"background: rgb(224 72 58 / {0.08 + 0.72 * count / max_error_count:.2f})"
        return create_element("td", str(count), style=style, title=f"{names[row]} predicted as {names[column]}")

    header = create_element("tr", create_element("th"), *map(create_heading, names))
    rows = [
        create_element("tr", create_heading(name), *(create_cell(row, column) for column in range(len(names))))
        for row, name in enumerate(names)
    ]
    table = create_element("table", create_element("thead", header), create_element("tbody", *rows), class_="matrix")
    return create_element("div", table, class_="scroll")


def embed_figure(figure: Figure, description: str) -> Element:
    """Return a matplotlib figure as an image, at its own size on a screen of 96 pixels per inch."""
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=_FIGURE_DPI)
    url = format_data_url("image/png", content.getvalue())
    return create_element("img", src=url, alt=description, class_="plot", width=f"{figure.get_figwidth() * 96:.0f}")
