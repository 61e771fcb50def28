"""The Python blocks of each page run in order, as one program, in an empty folder."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pullback_kernels.runtime import sim

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def program(markdown):
    """The blocks, each on its own lines of the page, so that a traceback points into it."""
    code = ""
    for block in BLOCK.finditer(markdown):
        code += "\n" * (markdown.count("\n", 0, block.start(2)) - code.count("\n"))
        code += textwrap.dedent(block[2])
    return code


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {page: code for page in PAGES if (code := program(page.read_text("utf-8")))}


def test_blocks_keep_their_line_numbers():
    page = "# Title\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert program(page) == "\n\na = 1\n" + "\n" * 6 + "b = a\n"


@pytest.mark.parametrize("page", PROGRAMS, ids=lambda page: page.name)
def test_the_blocks_run(page, tmp_path):
    if '"cuda-sim"' in PROGRAMS[page] and sim.compiler() is None:
        pytest.skip("cuda-sim needs a C++ compiler")
    # A process of its own, as a reader has, so that seeds and state reach no other test.
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(PROGRAMS[page], "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr.replace(str(script), str(page))
