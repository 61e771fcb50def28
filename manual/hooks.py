"""What MkDocs calls. It adds the generated pages, and makes the repository's links the site's."""

import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

# MkDocs loads this file by its path, and not as a part of its package.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from manual import links, op_table, reference, surface


def on_config(config: MkDocsConfig) -> None:
    """Fills the two sections of the navigation that depend on the code."""
    sections = {title: item for each in config.nav or () for title, item in each.items()}
    names = sorted(package.__name__ for package in surface.packages())
    sections["Reference"][1:1] = [{name: f"reference/{name}.md"} for name in names]
    scripts = sorted(links.ROOT.glob("examples/*.py"))
    sections["Examples"] += [{script.name: links.place(script)} for script in scripts]


def on_files(files: Files, config: MkDocsConfig) -> None:
    generated = reference.pages() | {"ops": op_table.page(), "commands": reference.commands_page()}
    pages = {f"reference/{name}.md": text for name, text in generated.items()}
    for path, text in links.pages_outside_docs().items():
        pages[links.place(path)] = links.for_site(text, path)
    for place, text in pages.items():
        files.append(File.generated(config, place, content=text))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.generated_by:
        return markdown
    return links.for_site(markdown, links.ROOT / "docs" / page.file.src_uri)
