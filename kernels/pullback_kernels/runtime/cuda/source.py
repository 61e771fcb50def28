"""Turning a kernel's source into one self-contained text.

Includes are inlined because both compile caches are keyed on the text alone. `#line` marks keep
the compiler's messages pointing at the author's own files and lines.
"""

import re
from collections.abc import Mapping
from pathlib import Path

_HEADERS = Path(__file__).parent
_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\b")

_PRELUDE = """\
extern __shared__ __align__(16) unsigned char pb_dynamic_shared[];
#define PB_DYNAMIC_SHARED(Type, name) Type* const name = reinterpret_cast<Type*>(pb_dynamic_shared)
"""


def assemble(text: str, label: str, folder: Path | None, defines: Mapping[str, object]) -> str:
    """`text` with its defines and includes. `label` is its file's name in messages."""
    macros = "".join(
        f"#define {name} {int(value) if isinstance(value, bool) else value}\n"
        for name, value in defines.items()
    )
    return _PRELUDE + macros + _inline(text, label, folder, set())


def _inline(text: str, label: str, folder: Path | None, seen: set[Path]) -> str:
    lines = [_line_mark(1, label)]
    for number, line in enumerate(text.split("\n"), start=1):
        include = _INCLUDE.match(line)
        header = _find(include[1], folder) if include else None
        if header is None:
            lines.append("" if _PRAGMA_ONCE.match(line) else line)
            continue
        if header not in seen:
            seen.add(header)
            lines.append(_inline(header.read_text("utf-8"), header.as_posix(), header.parent, seen))
        lines.append(_line_mark(number + 1, label))
    return "\n".join(lines) + "\n"


def _find(name: str, folder: Path | None) -> Path | None:
    """None leaves the include to the compiler, which has the toolkit's headers."""
    candidates = (place / name for place in (folder, _HEADERS) if place is not None)
    return next((path.resolve() for path in candidates if path.is_file()), None)


def _line_mark(number: int, label: str) -> str:
    quoted = label.replace("\\", "\\\\").replace('"', '\\"')
    return f'#line {number} "{quoted}"'
