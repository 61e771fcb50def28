"""Steps under `jit`, in half precision, and after a module has moved."""

import tracemalloc

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim


def eagerly(f):
    return f


class Lazy(optim.Optimizer):
    """Uses all that padded or repeated rows would spoil."""

    def __init__(self, lr):
        super().__init__(lr)
        self.seen = []

    def apply_dense(self, gradient, variable):
        variable.assign(variable - self.lr * gradient)

    def apply_sparse(self, rows, values, variable):
        self.seen.append((rows.tolist(), self.steps.item()))
        mean, visits = self.slot(variable, "mean"), self.slot(variable, "visits", len(variable))
        visits[rows] += 1
        mean[rows] = 0.9 * mean[rows] + values - values.mean()
        table = pb.asarray(variable)
        table[rows] -= self.lr * mean[rows] / len(rows)
        variable.assign(table)


def test_a_subclass_steps_sparsely_under_jit(device):
    compare_with_eager(scheduled=True)


def test_a_subclass_under_jit_sees_the_rate_change():
    compare_with_eager(scheduled=False)


def compare_with_eager(scheduled):
    def run(compile_):
        rng, traces = np.random.default_rng(0), []
        first, w, second = (pb.Variable(rng.normal(size=s)) for s in ((9, 2), 2, (7, 2)))
        lazy = Lazy(optim.schedules.linear(0.1, 9) if scheduled else 0.1)
        pb.random.seed(0)

        def loss(ids):
            return (nn.embedding(first, ids) * w * nn.embedding(second, ids // 2)).sum()

        @compile_
        def step(ids, scale):
            traces.append(0)
            before, noise = first * scale, pb.random.uniform(())
            for _ in range(2):
                lazy.apply_gradients(lazy.compute_gradients(lambda: loss(ids), [first, w, second]))
            return (first - before) * noise, loss(ids), lazy.slot(first, "mean") + lazy.lr

        found = []
        for i, ids in enumerate([[1, 1, 1, 1], [8, 0, 8, 3], [0, 1, 2, 3]]):
            if not scheduled:
                lazy.lr = 0.1 / (1 + i)
            found += step(pb.asarray(ids), 1.0 + i)
        found += [first, w, second, *lazy.state()["variables"]["2"]["slots"].values()]
        return [x.numpy() for x in found], lazy.seen, len(traces)

    (found, seen, traces), (expected, seen_eagerly, _) = run(pb.jit), run(eagerly)
    assert (seen, traces) == (seen_eagerly, 1)
    assert seen[4:6] == [([0, 3, 8], 2), ([0, 1, 4], 2)]
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, 1e-12, 1e-14)


class InPlace(optim.SGD):
    def apply_sparse(self, rows, values, variable):
        super().apply_sparse(rows, 2 * values, variable)


def stepper(optimizer, table):
    def step(ids):
        loss = lambda: nn.embedding(table, ids).sum()  # noqa: E731
        optimizer.apply_gradients(optimizer.compute_gradients(loss, [table]))

    return step


def test_a_subclass_under_jit_copies_no_table_and_a_bad_id_changes_nothing():
    table = pb.Variable(pb.zeros((100_000, 8)))
    step = pb.jit(stepper(InPlace(1.0), table))
    for _ in range(2):
        step(np.array([5, 7, 5]))
    tracemalloc.start()
    step(np.array([5, 5, 5]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.size // 2
    with pytest.raises(IndexError, match="id -1"):
        step(np.array([5, 7, -1]))
    assert table[4:8, 0].tolist() == [0, -14, 0, -4]


def test_where_a_subclass_can_and_cannot_have_its_rows():
    table, ids = pb.Variable(pb.zeros(3)), pb.asarray([2, 2])
    step = stepper(InPlace(1.0), table)
    after = pb.jit(lambda x: step(ids) or x * table)
    assert [pb.grad(after)(1.0).item() for _ in range(2)] == [-4, -8]
    with pytest.raises(pb.NoValueError, match=r"InPlace\.apply_sparse: needs values"):
        pb.make_graph(step, ids)
    with pytest.raises(pb.NoValueError, match=r"InPlace\.apply_sparse: needs values"):
        pb.jit(lambda: pb.scan(lambda c, row: (c, step(row)), 0.0, ids[None]))()


MAKERS = {
    "SGD": lambda: optim.SGD(0.0501, 0.9, weight_decay=0.1),
    "Adam": lambda: optim.Adam(0.0501),
    "AdamW": lambda: optim.AdamW(optim.schedules.cosine(0.0501, 9)),
    "RMSprop": lambda: optim.RMSprop(0.0501, momentum=0.5),
    "Adagrad": lambda: optim.Adagrad(0.0501),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("compile_", [eagerly, pb.jit])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", MAKERS)
def test_a_half_precision_step_is_a_float32_step_rounded_once(name, dtype, compile_):
    rng, narrow, wide = np.random.default_rng(0), MAKERS[name](), MAKERS[name]()
    w = pb.Variable(pb.asarray(rng.normal(size=(4, 3)), dtype))
    twin = pb.Variable(w.astype("float32"))
    step = compile_(lambda g: narrow.apply_gradients([(g, w)]))
    for _ in range(4):
        # In float16, the squares of these would be 0 and infinite.
        g = pb.asarray(rng.normal(size=(4, 3)) * [1e-6, 1, 1e3], dtype)
        step(g)
        wide.apply_gradients([(g.astype("float32"), twin)])
        twin.assign(twin.astype(dtype))
        assert (w.dtype, w.tolist()) == (dtype, twin.tolist())


def test_a_compiled_sparse_step_keeps_a_float64_rate():
    table = pb.Variable(np.zeros(2))
    pb.jit(stepper(optim.SGD(0.1), table))(np.array([1]))
    assert table.tolist() == [0, -0.1]


@pytest.mark.parametrize("compile_", [eagerly, pb.jit])
@pytest.mark.parametrize("device", ["cuda-sim"], indirect=True)
def test_state_follows_a_module_to_another_device(device, compile_):
    def run(places):
        pb.random.seed(0)
        model, adam = nn.Linear(3, 2, device="cpu"), MAKERS["AdamW"]()

        @compile_
        def step(x):
            rate, variables = adam.lr, model.trainable_variables()
            adam.apply_gradients(adam.compute_gradients(lambda: model(x) ** 2, variables))
            return rate

        for i, place in enumerate(places):
            model.to_device(place)
            if i == 3:
                adam.load_state(adam.state())
            step(pb.ones((1, 3), device=place))
            slots = adam.state()["variables"]["0"]["slots"].values()
            assert all(x.device == place for x in (adam.steps, *slots))
        return model.weight.numpy()

    np.testing.assert_allclose(run(["cpu", device, device, "cpu", device]), run(["cpu"] * 5), 1e-5)
