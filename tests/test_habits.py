"""What someone who comes from another engine types, and what Pullback answers."""

import functools
import re

import numpy as np
import pytest

import pullback as pb
from pullback import hints, nn, optim

x, images = pb.ones((2, 3)), pb.ones((2, 3, 4, 4))
OWNERS = {
    "tensor": (x, hints.TENSOR),
    "variable": (pb.Variable(x), hints.TENSOR),
    "module": (nn.Flatten(), hints.MODULE),
    "pullback": (pb, hints.PULLBACK),
    "nn": (nn, hints.NN),
}


@pytest.mark.parametrize("kind", OWNERS)
def test_a_foreign_name_is_missing_and_says_what_to_use(kind):
    owner, table = OWNERS[kind]
    assert not set(dir(owner)) & set(table)
    for name, hint in table.items():
        with pytest.raises(AttributeError, match=re.escape(f"has no attribute {name!r}. {hint}")):
            getattr(owner, name)


def test_what_the_hints_name_exists():
    tables = [(pb.Variable(x), hints.TENSOR), (optim.SGD(), hints.OPTIMIZER)]
    for owner, table in *tables, *list(OWNERS.values())[2:]:
        roots = {"pb": pb, "nn": nn, "np": np, "tape": pb.Tape, "x": x, "": owner}
        for root, path in re.findall(r"(\w*)((?:\.[A-Za-z_]+)+)", " ".join(table.values())):
            assert functools.reduce(getattr, path.split(".")[1:], roots[root]) is not None


@pytest.mark.parametrize("name", ["requires_grad", "trainable"])
def test_a_flag_that_would_freeze_nothing_is_refused(name):
    layer = nn.Linear(1, 1)
    for owner in layer, layer.weight:
        with pytest.raises(AttributeError, match="To freeze variables, leave them out"):
            setattr(owner, name, False)


def test_a_module_may_use_those_names_itself():
    class Own(nn.Module):
        trainable = True

        def __init__(self):
            self.parameters, self.trainable = [pb.Variable(1.0)], False

        def to(self):
            return self.trainable

    assert list(Own().state()) == ["parameters.0"] and Own().to() is False
    assert {"parameters", "trainable", "to"} <= set(dir(Own()))


class Bare(nn.Module):
    pass


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: images.transpose(1, 2), "transpose: .* use swapaxes"),
        (lambda: images.flatten(1), r"flatten: .* x\.reshape\(len\(x\), -1\)"),
        (lambda: images.flatten(start_dim=1), "flatten: takes no arguments"),
        (lambda: x.std(dim=0), r"^std\(\) got an unexpected"),
        (lambda: nn.Flatten(2), "Flatten: too many"),
        (lambda: Bare(2), "Bare: takes no arguments"),
        (lambda: nn.Conv2d(3, 8, kernel_size=3), r"^Conv2d: .* It takes \(inputs, outputs, size,"),
        (lambda: nn.BatchNorm(3)(images), r"transpose x to \(0, 2, 3, 1\)"),
        (lambda: nn.cross_entropy(x, x / 3), r"For probabilities, use nn\.kl_div"),
        (lambda: nn.attention(images, images, images, x > 0), r"mask\[:, None, None\]"),
        (lambda: nn.Linear(3, 2, bias=False).load_state({"weight": x}), "need transposing"),
    ],
)
def test_a_mistake_is_answered(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_methods_take_the_axis_where_numpys_do():
    array = np.array([[3, 1, 2], [0, 5, 1]])
    assert pb.asarray(array).take([2, 0], 1).tolist() == array.take([2, 0], 1).tolist()
    assert pb.asarray(array).argsort(0).tolist() == array.argsort(0).tolist()
