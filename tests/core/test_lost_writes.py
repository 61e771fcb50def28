"""A write that nothing can read is reported, and a copy is out of other libraries' reach."""

import copy
import types
import warnings

import numpy as np
import pytest

import pullback as pb


def add_to_a_named_slice(x):
    row = x[0]
    row += 1


def in_a_loop(x):
    for row in x:
        row *= 2


LOST = [
    lambda x: x[0].__setitem__(1, 5),
    lambda x: np.add(x[0], 1, out=x[1]),
    lambda x: np.add.at(x[0], [0], 1),
    lambda x: np.copyto(x[:, 0], 5),
    lambda x: x.T.__setitem__(0, 5),
    lambda x: x.reshape(-1).__setitem__(0, 5),
    lambda x: np.ravel(x).__setitem__(0, 5),
    add_to_a_named_slice,
    in_a_loop,
    pb.jit(lambda x: x.__setitem__(0, 5)),
    lambda x: pb.jit(lambda p: p.update(w=p["w"] + 1))({"w": x}),
]


@pytest.mark.parametrize("write", LOST)
def test_a_lost_write_is_reported(write):
    x = pb.ones((2, 2))
    with pytest.warns(UserWarning, match="changes nothing") as reports:
        write(x)
    assert reports[0].filename == __file__
    assert x.tolist() == [[1, 1], [1, 1]]


def test_a_write_that_is_read_is_not():
    x = pb.ones((2, 2))
    with warnings.catch_warnings(record=True) as reports:
        warnings.simplefilter("always")
        x[0] += 1
        x[:, 1] *= 3
        row = x[1]
        row += 1
        x[1] = row
        total = x[0]
        total += x[1]
        assert total.tolist() == [4, 10]
        del row, total
    assert not reports


def by_item(state, x):
    state.total[0] = x[0]


def by_operator(state, x):
    state.total += x


def by_replacement(state, x):
    state.total = state.total + x


@pytest.mark.parametrize("write", [by_item, by_operator, by_replacement])
def test_jit_refuses_to_write_to_the_outside_and_harms_nothing(write):
    state = types.SimpleNamespace(total=pb.zeros(2))
    with pytest.raises(TypeError, match=r"pb\.Variable"):
        pb.jit(lambda x: write(state, x))(pb.ones(2))
    assert (state.total + 1).tolist() == [1, 1]


def test_jit_may_write_into_its_own_copy():
    start = pb.zeros(2)

    @pb.jit
    def f(x):
        total = start.copy()
        total += x
        return total

    assert [f(pb.ones(2)).tolist() for _ in range(2)] == [[1, 1]] * 2


COPIES = [
    lambda x: x.copy(),
    lambda x: x[1:].copy(),
    copy.deepcopy,
    lambda x: pb.asarray(x, copy=True),
    lambda x: pb.from_dlpack(x, copy=True),
    lambda x: x.astype(x.dtype),
    pb.Variable,
    lambda x: pb.Variable(pb.zeros_like(x)).assign(x),
]


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize("way", ["imported", "exported"])
def test_a_copy_of_shared_memory_is_its_own(copied, way):
    if way == "imported":
        x = pb.from_dlpack(array := np.zeros(3))
    else:
        array = np.from_dlpack(x := pb.asarray(np.zeros(3)))
    kept = copied(x)
    array += 1
    assert (x.numpy().min(), kept.numpy().max()) == (1, 0)
