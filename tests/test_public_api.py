"""Every public name is recorded, keeps working as recorded, and says what it does."""

import inspect
import itertools
import pydoc
import re

import pytest

import pullback as pb
from manual import links, record, surface

FIRST_COLUMN = re.findall(r"\n\| (`.*?) \|", (links.ROOT / "docs/reference.md").read_text("utf-8"))
SHARED_ARGUMENTS = set(re.findall(r"\w+", " ".join(FIRST_COLUMN)))


def test_nothing_recorded_is_broken():
    lost = record.broken(record.recorded(), record.promises(inherited=True))
    assert not lost, "\n".join(lost)


def test_everything_public_is_recorded():
    new = sorted(set(record.promises()) - set(record.recorded()))
    assert not new, "\n".join(["If these are to stay, run `python -m manual.record`:", *new])


def test_the_record_sees_each_way_that_a_name_is_made():
    assert {
        "sin(x, /)",  # made at import
        "jit(f)",  # loaded on first use
        "bfloat16",  # outside __all__
        "Variable.sum(axis=None, *, dtype=None, keepdims=False)",  # installed on a private base
        "Tensor.__matmul__",
        "nn.Linear.weight",  # assigned in __init__
        "nn.Linear subclasses nn.Module",
        "nn.init.zeros(shape, dtype=None, *, device=None)",
        "linalg.svd gives U, S, Vh",
        "profile().rows()",
        "ShapeError subclasses ValueError",
        "pullback demo --epochs",
    } <= set(record.promises())


def test_what_is_marked_internal_exists():
    classes = {each.name: each.value for each in surface.entries() if each.kind == "class"}
    for path in surface.INTERNAL:
        name, _, member = path.replace("()", ".__init__").rpartition(".")
        kind = classes[name]
        assert hasattr(kind, member) or member in surface._instance_attributes(kind), path


SIGNATURES = [
    *("()", "(a)", "(b)", "(a=1)", "(a=2)", "(a, /)", "(b, /)", "(*, a)", "(*, a=1)"),
    *("(a, b)", "(b, a)", "(a, b=1)", "(a, *, b=1)", "(a, /, b=1)", "(a, /, *, b=1)", "(a, *c)"),
    *("(a, b=1, c=2)", "(a, c=2, b=1)", "(a, *, b=1, c=2)", "(a, *, c=2, b=1)", "(a, b=1, *c)"),
    *("(b=1, /)", "(a=1, /, *, b=1)", "(b=1)"),
]


def behaves_the_same(old, new):
    """Tries every short call. Each argument must land, and each default lie, where it did."""
    old, new = (inspect.signature(eval(f"lambda {text[1:-1]}: 0")) for text in (old, new))

    def places(signature, args, kwargs):
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, bound.arguments

    keywords = [names for count in range(4) for names in itertools.combinations("abc", count)]
    for count, names in itertools.product(range(5), keywords):
        call = [f"at {i}" for i in range(count)], {name: f"as {name}" for name in names}
        try:
            old_row, old_named = places(old, *call)
        except TypeError:
            continue
        try:
            new_row, new_named = places(new, *call)
        except TypeError:
            return False
        for i, (name, parameter) in enumerate(old.parameters.items()):
            if parameter.kind is parameter.POSITIONAL_ONLY:
                same = new_row[i : i + 1] == old_row[i : i + 1]
            elif parameter.kind is parameter.VAR_POSITIONAL:
                same = old_named[name] in new_named.values()
            else:
                same = new_named.get(name) == old_named[name]
            if not same:
                return False
    return True


def test_a_change_breaks_exactly_if_some_call_notices():
    for old, new in itertools.product(SIGNATURES, repeat=2):
        kept = not record.broken([f"f{old}"], [f"f{new}"])
        assert kept == behaves_the_same(old, new), (old, new)


def test_lost_names_and_lost_options_break():
    old = ["pi", "f(a, **options)", "g()", "A subclasses B"]
    assert len(record.broken(old, ["tau", "f(a)", "g", "A subclasses C"])) == 4


def test_the_command_keeps_a_broken_promise_unless_it_is_unreleased(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "FILE", tmp_path / "api.txt")
    record.FILE.write_text("# header\nsin(x, y)\n")
    with pytest.raises(SystemExit, match=r"sin\(x, y\): is now \(x, /\)"):
        record.main([])
    assert record.recorded() == ["sin(x, y)"]
    record.main(["--unreleased"])
    assert record.recorded() == record.promises()


def unexplained(entry, context=""):
    """`context` is the text around it that may explain an argument: of its package and class."""
    # A layer or a method may leave its arguments to the function that it starts by naming.
    named = re.match(r"`(?:pb\.)?(\w+)`", entry.doc)
    twins = [each.doc for each in surface.entries() if named and each.short_name == named[1]]
    text = "\n\n".join([context or "", entry.doc, *twins])
    if entry.kind in ("function", "class") or isinstance(entry.value, property):
        if not entry.doc:
            yield f"{entry.name} has no docstring"
    elif entry.kind == "attribute" or callable(entry.value) or isinstance(entry.value, dict):
        name = entry.short_name
        if entry.kind != "special" and name not in SHARED_ARGUMENTS and not mentions(text, name):
            yield f"{entry.name} is not named in the docstring of its class or package"
    for name in entry.arguments:
        if name not in (*SHARED_ARGUMENTS, "args", "kwargs") and not mentions(text, name):
            yield f"{entry.name} does not say what `{name}` is"


def mentions(text, name):
    prose = re.sub(r"^>>> .*?(\n\n|\Z)", "", text, flags=re.MULTILINE | re.DOTALL)
    return re.search(rf"\b{name.rstrip('_')}_?\b", prose)


def test_every_name_and_argument_is_explained():
    faults = {}
    for package, entries in surface.packages().items():
        for entry in entries:
            faults |= dict.fromkeys(unexplained(entry, package.__doc__))
            for member in entry.members:
                around = f"{entry.doc}\n\n{inspect.getdoc(member.owner)}\n\n"
                if member.kind == "attribute":  # it may just keep an argument
                    around += " ".join(entry.arguments)
                faults |= dict.fromkeys(unexplained(member, around))
    assert not faults, "\n".join(faults)


def test_help_shows_each_function_with_its_arguments_and_docstring():
    for entry in surface.entries():
        if entry.kind == "function":
            shown = pydoc.plain(pydoc.render_doc(entry.value))
            assert f"\n{entry.short_name}(" in shown, entry.name
            assert all(word in shown for word in (*entry.arguments, entry.doc.split("\n")[0]))
    assert "The sum over these axes" in pydoc.render_doc(pb.Tensor)
