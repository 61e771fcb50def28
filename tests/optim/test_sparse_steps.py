"""An embedding's gradient, from the tape to the rows that an optimizer writes."""

import tracemalloc

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback_kernels.runtime import sim

MAKERS = {
    "SGD": lambda: optim.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1),
    "Adam": lambda: optim.Adam(0.1),
    "AdamW": lambda: optim.AdamW(optim.schedules.cosine(0.1, 9, warmup=2)),
    "RMSprop": lambda: optim.RMSprop(momentum=0.5),
    "Adagrad": lambda: optim.Adagrad(0.1),
}


def gradient_of(table, *lookups, weight=1.0):
    with pb.Tape() as tape:
        loss = sum((nn.embedding(table, ids) * weight).sum() for ids in lookups)
    return tape.gradient(loss, table)


def step(optimizer, table, *lookups, **options):
    optimizer.apply_gradients([(gradient_of(table, *lookups, **options), table)])


def test_the_gradient_turns_dense_in_arithmetic():
    table = pb.Variable(pb.zeros((3, 1)))
    gradient = gradient_of(table, [1, 1], [[0]])
    assert gradient.parts is not None
    assert (gradient + 1).tolist() == [[2], [3], [1]]
    gradient += 1
    optim.SGD(1).apply_gradients([(gradient, table)])
    assert table.tolist() == [[-2], [-3], [-1]]


def test_second_derivatives_and_gradients_for_each_example():
    def loss(table, ids):
        return (nn.embedding(table, ids) ** 3).sum()

    table = pb.asarray([1.0, 2.0, 3.0])
    assert pb.hessian(loss)(table, [2, 0, 2]).tolist() == np.diag([6, 0, 36]).tolist()
    each = pb.vmap(pb.grad(loss), (None, 0))(table, pb.asarray([[0, 0], [1, 2]]))
    assert each.tolist() == [[6, 0, 0], [0, 12, 27]]
    with pytest.raises(IndexError, match="embedding: id -1 is out of range for a table of 3 rows"):
        pb.vmap(nn.embedding)(pb.ones((2, 3)), pb.asarray([0, -1]))


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_a_row_used_twice_moves_by_the_rate(name, device):
    table = pb.Variable(pb.zeros((3, 2)))
    step(MAKERS[name](), table, [1, 1])
    np.testing.assert_allclose(table.numpy(), [[0, 0], [-0.1, -0.1], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f8", "f2"])
@pytest.mark.parametrize("name", MAKERS)
def test_used_rows_step_as_dense_ones_and_others_stay(name, dtype):
    start = np.random.default_rng(0).normal(size=(5, 3)).astype(dtype)
    table, twin = pb.Variable(start), pb.Variable(start)
    lazy, dense = MAKERS[name](), MAKERS[name]()
    for weight in 1.0, -2.0, 0.5:
        step(lazy, table, [3, 1, 3], [[3]], weight=weight)
        dense.apply_gradients([(gradient_of(twin, [3, 1, 3], [[3]], weight=weight) + 0, twin)])
    np.testing.assert_array_equal(table.numpy()[[1, 3]], twin.numpy()[[1, 3]])
    np.testing.assert_array_equal(table.numpy()[::2], start[::2])

    def arrays():
        slots = lazy.state()["variables"]["0"]["slots"].values()
        return np.stack([table.numpy(), *(x.numpy() for x in slots if x.ndim)])

    before = arrays()
    step(lazy, table, [0])
    step(lazy, table, [])
    np.testing.assert_array_equal(arrays()[:, 1:], before[:, 1:])


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_step_copies_no_table_and_changes_no_earlier_value(dtype):
    table, adam = pb.Variable(np.zeros((100_000, 8), dtype)), optim.Adam()
    earlier = pb.asarray(table)
    step(adam, table, [5, 7, 5])
    assert not earlier.numpy().any()
    address = table._value._data.ctypes.data
    tracemalloc.start()
    pairs = [(gradient_of(table, [5, 7]), table), (gradient_of(table, [5]), table)]
    adam.apply_gradients(optim.clip_by_value(optim.clip_by_global_norm(pairs, 1), 0.1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.size // 2
    assert table._value._data.ctypes.data == address


@pytest.mark.parametrize("device", ["cuda-sim"], indirect=True)
def test_a_step_reads_nothing_back(device):
    table, adamw, reads = pb.Variable(pb.zeros((3, 2))), MAKERS["AdamW"](), sim.transfers
    adamw.apply_gradients(optim.clip_by_global_norm([(gradient_of(table, [1, 1]), table)], 1))
    assert sim.transfers == reads


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_bad_id_changes_nothing(device, bad):
    table, adam = pb.Variable(pb.ones((3, 2))), optim.Adam()
    step(adam, table, [0, 1])

    def everything():
        slots = adam.state()["variables"]["0"]["slots"].values()
        return [x.tolist() for x in (table, adam.steps, *slots)]

    before = everything()
    with pytest.raises(IndexError, match=f"embedding: id {bad} "):
        step(adam, table, [0, bad])
        table.numpy()
    with pytest.raises(IndexError, match=f"write_rows: row {bad} "):
        optim.write_rows(table, [0, bad], pb.zeros((2, 2)))
        table.numpy()
    assert everything() == before


@pytest.mark.parametrize("base", [optim.Optimizer, optim.Adam])
def test_what_a_subclass_is_given(base):
    seen = []

    class Dense(base):
        def apply_dense(self, gradient, variable):
            seen.append((type(gradient), gradient.tolist()))

    class Both(Dense):
        def apply_sparse(self, rows, values, variable):
            seen.append((rows.tolist(), values.tolist()))

    class DenseAgain(Both):
        apply_dense = Dense.apply_dense

    for kind in Dense, Both, DenseAgain:
        step(kind(0.1), pb.Variable(pb.zeros(3)), [2, 0, 2])
    assert seen == [(pb.Tensor, [1, 0, 2]), ([0, 2], [1, 2]), (pb.Tensor, [1, 0, 2])]


def test_clipping_sums_duplicates_first():
    table = pb.Variable(pb.zeros(3))
    gradient = gradient_of(table, [2, 0, 2, 2, 0, 0, 2])
    assert optim.global_norm([gradient]).item() == 5
    by_norm, by_value = optim.clip_by_global_norm(gradient, 2.5), optim.clip_by_value(gradient, 3.5)
    assert all(each.parts for each in (gradient, by_norm, by_value))
    assert (by_norm.tolist(), by_value.tolist()) == ([1.5, 0, 2], [3, 0, 3.5])


@pytest.mark.parametrize("compile_", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_a_table_may_be_written_with_its_own_rows(device, compile_):
    table = pb.Variable(np.arange(600.0).reshape(300, 2))
    mirror = compile_(lambda: optim.write_rows(table, np.arange(300)[::-1], table))
    for _ in range(3):
        mirror()
    assert table.tolist() == np.arange(600.0).reshape(300, 2)[::-1].tolist()
