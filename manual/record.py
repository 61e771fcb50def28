"""`python -m manual.record` writes the public API to tests/public_api.txt, a promise on each line.

It refuses to drop a promise, since programs written against a release must keep working.
"""

import argparse
import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from manual import surface
from manual.surface import Entry

FILE = Path(__file__).parent.parent / "tests" / "public_api.txt"
HEADER = "# Written by `python -m manual.record`. Each line must stay true in every later release."
CALL = re.compile(r"([\w.]+(?:\(\)\.\w+)?)(\(.*\))")


def promises(inherited: bool = False) -> list[str]:
    """Without `inherited`, a class leaves out what a public base class promises for it."""
    classes = {each.name: each for each in surface.entries() if each.kind == "class"}
    lines: list[str] = []
    for each in surface.entries():
        lines += _lines(each, each.name)
        bases = surface.ancestors(each.value) if each.kind == "class" else []
        lines += [f"{each.name} subclasses {base}" for base in bases]
        given = [classes[base] for base in bases if base in classes and not inherited]
        known = {line for base in given for line in _member_lines(base)}
        prefix = each.name if each.kind == "class" else f"{each.name}()"
        lines += [f"{prefix}.{line}" for line in _member_lines(each) if line not in known]
    for command, parser in surface.commands().items():
        for action in parser._actions:
            lines += [f"{command} {flag}" for flag in action.option_strings]
    return lines


def _member_lines(entry: Entry) -> list[str]:
    return [line for member in entry.members for line in _lines(member, member.short_name)]


def _lines(entry: Entry, name: str) -> Iterator[str]:
    yield f"{name}{entry.signature or ''}"
    if entry.kind == "function" and (fields := surface.result_fields(entry)):
        yield f"{name} gives {', '.join(fields)}"


def recorded() -> list[str]:
    return FILE.read_text("utf-8").splitlines()[1:]


def broken(old: Iterable[str], new: Iterable[str]) -> list[str]:
    """The old promises that the new ones do not keep."""
    present = set(new)
    calls = {call[1]: call[2] for line in present if (call := CALL.fullmatch(line))}
    found = []
    for line in old:
        if line in present:
            continue
        call = CALL.fullmatch(line)
        if not call or call[1] not in calls:
            found.append(f"{line}: is gone")
        elif not _accepts_every_call(_parsed(call[2]), _parsed(calls[call[1]])):
            found.append(f"{line}: is now {calls[call[1]]}")
    return found


class _Parameters(NamedTuple):
    by_position: list[str]
    by_name: set[str]
    defaults: dict[str, str]
    star: bool
    double_star: bool


def _parsed(signature: str) -> _Parameters:
    (function,) = ast.parse(f"def f{signature}: ...").body
    assert isinstance(function, ast.FunctionDef)
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [
        *zip(reversed(positional), reversed(given.defaults), strict=False),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    return _Parameters(
        [each.arg for each in positional],
        {each.arg for each in (*given.args, *given.kwonlyargs)},
        {each.arg: ast.unparse(value) for each, value in defaults if value},
        given.vararg is not None,
        given.kwarg is not None,
    )


def _accepts_every_call(old: _Parameters, new: _Parameters) -> bool:
    """And gives each argument the meaning that it had."""
    added = len(new.by_position) - len(old.by_position)
    if added < 0 or (old.star and (added or not new.star)) or old.double_star > new.double_star:
        return False
    successors = {name: name for name in old.by_name}
    successors |= zip(old.by_position, new.by_position, strict=False)
    taken = set(successors.values())
    return (
        all(successors[name] == name and name in new.by_name for name in old.by_name)
        and len(taken) == len(successors)
        and all(new.defaults.get(successors[name]) == value for name, value in old.defaults.items())
        and {*new.by_position, *new.by_name} - taken <= new.defaults.keys()
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m manual.record", description=__doc__)
    parser.add_argument("--unreleased", action="store_true", help="what breaks was in no release")
    unreleased = parser.parse_args(arguments).unreleased
    if not unreleased and (lost := broken(recorded(), promises(inherited=True))):
        raise SystemExit("\n".join(["Not recorded, since these would break programs:", *lost]))
    FILE.write_text("\n".join([HEADER, *promises(), ""]), "utf-8")


if __name__ == "__main__":
    main()
