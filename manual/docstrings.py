"""Docstrings as Markdown. They are plain text, in which only `code` is marked up."""

import itertools
import re
import textwrap
from collections.abc import Callable

SECTION = re.compile(r"(Args|Attributes|Raises):\n")
HEADINGS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}

# From the text of a code span to the address of what it names, if it names anything.
Linker = Callable[[str], str | None]


def markdown(doc: str, link: Linker = lambda code: None) -> str:
    blocks = []
    paragraphs = re.split(r"\n\n+(?! )", doc)  # what is indented belongs to the text above
    for paragraph in filter(None, paragraphs):
        if paragraph.startswith(">>>"):
            blocks.append(f"```pycon\n{paragraph}\n```")
        elif section := SECTION.match(paragraph):
            blocks.append(_table(HEADINGS[section[1]], paragraph[section.end() :], link))
        elif "\n\n" in paragraph:
            text, _, code = paragraph.partition("\n\n")
            blocks.append(_prose(re.sub("::$", ":", text), link))
            blocks.append(f"```text\n{textwrap.dedent(code)}\n```")
        else:
            blocks.append(_prose(paragraph, link))
    return "\n\n".join(blocks)


def _table(heading: str, body: str, link: Linker) -> str:
    rows = [f"| {heading} | |", "|---|---|"]
    for item in re.split(r"\n+(?=\S)", textwrap.dedent(body)):
        names, _, meaning = " ".join(item.split()).partition(": ")
        shown = ", ".join(f"`{name}`" for name in names.split(", "))
        rows.append(f"| {shown} | {_prose(meaning, link)} |")
    return "\n".join(rows)


def _prose(text: str, link: Linker) -> str:
    def plain(part: str) -> str:
        part = part.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return re.sub(r"[\\*_\[\]|#+]", r"\\\g<0>", part)

    def code(part: str) -> str:
        address = link(part)
        return f"[`{part}`]({address})" if address else f"`{part}`"

    parts = zip(itertools.cycle([plain, code]), text.split("`"))
    return "".join(style(part) for style, part in parts)
