import gc
import weakref

import numpy as np
import pytest

import pullback as pb


def test_gradients_come_in_the_structure_of_the_sources(device):
    w, unused, t = pb.Variable([1.0, 2.0]), pb.Variable(pb.ones((1, 2))), pb.asarray(3.0)
    with pb.Tape() as tape:
        tape.watch(t)
        hidden = w * t
        y = hidden * hidden
    found = tape.gradient(y, {"w": w, "rest": [t, unused, hidden]}, seed=[1, 10])
    assert found["w"].tolist() == [18, 360]
    assert [g.tolist() for g in found["rest"]] == [246, [[0, 0]], [6, 120]]
    assert found["rest"][1].device == device


def test_gradients_cross_devices_and_dtypes():
    x = pb.Variable([1.0, 2.0])
    with pb.Tape() as tape, pb.kernels("reference"):
        y = x.to_device("cuda-sim").astype("float64") ** 2
        gradient = tape.gradient(y, x)
    assert (gradient.tolist(), gradient.dtype, gradient.device) == ([2, 4], "float32", "cpu")


def test_a_variable_that_changes_while_recorded():
    w = pb.Variable(2.0)
    with pb.Tape() as tape:
        y = w * w
        w.assign(y + 1)
        y = y + w * w
    assert tape.gradient(y, w).item() == 2 * 2 + 2 * 5


def test_misuse_is_an_error_and_not_a_zero():
    w, t = pb.Variable(1.0), pb.asarray(1.0)
    with pb.Tape() as tape:
        y = w * t
    with pytest.raises(pb.DerivativeError, match="not watched"):
        tape.gradient(y, t)
    with pytest.raises(pb.DtypeError, match="int64"):
        tape.gradient(y, pb.Variable(1))
    with pytest.raises(TypeError, match="not ndarray"):
        tape.gradient(y, np.ones(1))
    with pytest.raises(pb.DerivativeError, match="not computed inside"):
        tape.gradient(y / 2, w)
    with pytest.raises(pb.ShapeError, match="seed"):
        tape.gradient(y, w, seed=[1.0, 2.0])
    assert tape.gradient(y, w).item() == 1
    with pytest.raises(pb.DerivativeError, match="persistent=True"):
        tape.gradient(y, w)


def test_nested_and_persistent_tapes():
    x = pb.Variable(2.0)
    with pb.Tape(persistent=True) as outer:
        with pb.Tape() as inner:
            y = x**4
        slope = inner.gradient(y, x)
    assert [outer.gradient(each, x).item() for each in (slope, y, slope)] == [48, 32, 48]


def test_memory_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        w = pb.Variable(np.ones(3))
        with pb.Tape() as tape:
            unneeded = w + 1
            needed = unneeded + 1
            y = pb.sin(needed)
        arrays = weakref.ref(unneeded._data), weakref.ref(needed._data)
        del unneeded, needed
        assert [array() is None for array in arrays] == [True, False]
        tape.gradient(y, w)
        assert arrays[1]() is None
    finally:
        gc.enable()


def test_a_long_chain_does_not_recurse():
    def chain(x):
        for _ in range(20_000):
            x = x + 1
        return x

    assert pb.grad(chain)(0.0).item() == 1


def test_grad_arguments():
    def f(params, x, *, scale):
        return params["w"] * x * scale, "aux"

    (value, aux), (dparams, dx) = pb.value_and_grad(f, (0, 1), True)(
        {"w": 2.0}, [1.0, 3.0], scale=2
    )
    assert (value.tolist(), aux, dparams["w"].item(), dx.tolist()) == ([4, 12], "aux", 8, [4, 4])
    x = pb.asarray(3.0)
    assert [g.item() for g in pb.grad(lambda a, b: a * a * b, (0, 1))(x, x)] == [18, 9]
    with pytest.raises(pb.DtypeError, match=r"grad: .*int64.* 1\.0"):
        pb.grad(pb.sin)(1)
    with pytest.raises(pb.DtypeError, match="must return floats"):
        pb.grad(lambda x: x > 0)(1.0)
    with pytest.raises(TypeError, match="argnums is 1"):
        pb.grad(pb.sin, 1)(1.0)


def test_gradients_are_separate_values():
    da, db = pb.grad(pb.add, (0, 1))(1.0, 2.0)
    da += 1
    assert db.item() == 1
