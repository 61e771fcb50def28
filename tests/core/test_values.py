"""Tensors are values, and variables change only where nothing else can see it."""

import math

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback_kernels.runtime.cpu import memory

LARGE = 1 << 17


def test_assignment_reaches_no_other_tensor(device):
    t = pb.asarray([1.0, 2.0, 3.0])
    others = t[:2], t[:], t.reshape(3), pb.asarray(t), t.astype("float32"), t.to_device(device)
    t[0] = 9
    t += 1
    part = t[1:]
    part[0] = -1
    assert (t.tolist(), part.tolist()) == ([10, 3, 4], [-1, 4])
    assert [other[0].item() for other in others] == [1] * 6


def test_changes_after_an_op_do_not_reach_its_gradient(device):
    array, w = np.array([2.0, 3.0]), pb.Variable([1.0, 1.0])
    t = pb.asarray([5.0, 7.0])
    with pb.Tape() as tape:
        y = w * w * t * array
    array[:], t[:] = 0, 0
    optim.SGD(1).apply_gradients([([9.0, 9.0], w)])
    assert tape.gradient(y, w).tolist() == [20, 42]


def test_in_place_operators_keep_shape_and_dtype():
    t = pb.ones(2)
    t += np.ones(2)
    assert t.dtype == "float32"
    with pytest.raises(pb.ShapeError, match="in-place add"):
        t += pb.ones((2, 2))
    counts = pb.ones(2, "int32")
    with pytest.raises(pb.DtypeError, match="int32 tensor cannot hold"):
        counts /= 2
    assert (t.tolist(), counts.tolist()) == ([2, 2], [1, 1])


def test_exports_are_no_writable_alias():
    t = pb.zeros(2)
    t.numpy()[0] = np.asarray(t)[1] = 1
    assert not np.asarray(t, copy=False).flags.writeable
    assert t.tolist() == [0, 0]


@pytest.mark.parametrize("leak", [math.log, float, np.asarray])
def test_conversions_that_would_drop_a_gradient_raise(leak):
    for differentiate in pb.grad, lambda f: lambda x: pb.jvp(f, (x,), (x,)):
        with pytest.raises(pb.DerivativeError, match="drop its gradient"):
            differentiate(lambda x: x * leak(x))(2.0)
    assert pb.grad(lambda x: x * x.item() if x > 0 else x)(2.0).item() == 2


def test_repr():
    assert (
        repr(pb.asarray([[1, 2]], device="cuda-sim"))
        == "Tensor([[1, 2]], dtype=int64, device='cuda-sim')"
    )
    assert f"{pb.asarray(0.12345):.2f}" == "0.12"


def _address(variable):
    data = variable._value._data
    return memory.address(data) if variable.device == "cpu" else data.data.ptr


def test_an_update_is_in_place_when_it_is_safe(device):
    w, sgd = pb.Variable(np.ones(LARGE, "f")), optim.SGD(1)
    before = _address(w)
    sgd.apply_gradients([(pb.ones(LARGE), w)])
    assert (_address(w), w[-1].item()) == (before, 0)


@pytest.mark.parametrize(
    "hold", [pb.asarray, lambda w: w[5:], lambda w: w.reshape(2, -1).T, pb.Variable]
)
def test_an_update_spares_what_was_read_before(device, hold):
    w = pb.Variable(np.ones(LARGE, "f"))
    held = hold(w)
    optim.SGD(1).apply_gradients([(pb.ones(LARGE), w)])
    assert (held.numpy() == 1).all()
    assert not w.numpy().any()


def test_an_update_spares_borrowed_memory():
    array = np.ones(LARGE, "f")
    w = pb.Variable(pb.asarray(array, copy=False))
    optim.SGD(1).apply_gradients([(pb.ones(LARGE), w)])
    assert (array == 1).all()


def test_leaky_relu_bp_writes_into_a_variable(device):
    x, out = pb.asarray(np.resize([-1.0, 1.0], LARGE), "float32"), pb.Variable(pb.ones(LARGE))
    before = _address(out)
    assert nn.leaky_relu_bp(x, out, 0.5, out=out) is out
    assert (_address(out), out[:2].tolist()) == (before, [0.5, 1])
    with pytest.raises(pb.ShapeError, match="leaky_relu_bp: out has shape"):
        nn.leaky_relu_bp(x[:2], x[:2], out=out)


def test_bad_assignments_change_nothing():
    w, v = pb.Variable([1.0, 2.0], name="w"), pb.Variable([3.0])
    with pytest.raises(pb.ShapeError, match=r"assign: the variable 'w' has shape \(2,\), not \(\)"):
        w.assign(0.0)
    with pytest.raises(pb.DeviceError, match="on cpu, not cuda-sim"):
        w.assign(pb.ones(2, device="cuda-sim"))
    with pytest.raises(pb.DtypeError, match="int64, not float32"):
        pb.Variable([1]).assign([0.5])
    with pytest.raises(pb.ShapeError, match="apply_gradients"):
        optim.Adam().apply_gradients([([1.0, 1.0], w), ([1.0, 1.0], v)])
    assert w.tolist() == [1, 2]


@pytest.mark.parametrize("kernels", ["reference", "tuned"])
def test_a_bad_label_changes_no_variable(device, kernels):
    w, plain, adam = pb.Variable(pb.ones((2, 3))), pb.Variable(0.0), optim.Adam(0.1)

    def step(labels):
        pairs = adam.compute_gradients(lambda: nn.cross_entropy(w, labels), [w])
        adam.apply_gradients(pairs)
        plain.assign(plain + 1)
        return w.numpy()

    with pb.kernels(kernels):
        with pytest.raises(IndexError, match="cross_entropy: label 3 is out of range for 3"):
            step([0, 3])
        assert (w.numpy() == 1).all()
        assert plain.item() == 0
        np.testing.assert_allclose(step([0, 1])[0], [1.1, 0.9, 0.9], 1e-6)  # still a first step


def test_the_largest_unsigned_index_is_out_of_range(device):
    with pytest.raises(IndexError):
        pb.ones(3)[pb.asarray(np.array([2**64 - 1], "uint64"))].numpy()
