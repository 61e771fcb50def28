import sys

import numpy as np
import pytest

import pullback as pb
from pullback import nn


def corner(g):
    g[0, -1] *= 0.5
    return g


FAULTS = {
    "flipped sign": lambda g: -g,
    "one percent": lambda g: 1.01 * g,
    "transposed": lambda g: g.T,
    "one border element": corner,
}


def faulty(spoil, kind):
    def backward(dy, x):
        return spoil(dy * pb.cos(x))

    def planted(x):
        return pb.sin(x), lambda dy: backward(dy, x)

    if kind == "custom":
        return pb.custom_gradient(planted)
    return pb.Op("planted", lambda x: x, reference=np.sin, backward=backward)


def chain(middle, side, dtype):
    """Ten ops, with `middle` the fifth."""
    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=(side, side)).astype(dtype) for _ in range(2))

    def f(x):
        h = middle(pb.tanh((x * 0.7) @ (w / side**0.5) + 0.1))
        return nn.leaky_relu(pb.exp(h * x - 1).T, 0.1)

    return f, x


@pytest.mark.parametrize("kind", ["op", "custom"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_named(device, fault, dtype, kind):
    f, x = chain(faulty(FAULTS[fault], kind), 4, dtype)
    pattern = (
        r"(?s)derivative of output 0 at \[\d, \d\] by input 0 at \[\d, \d\].* by the backward "
        r"rule, but .* by finite differences.*at fault is planted, at .*test_gradient_checker.py"
    )
    with pytest.raises(AssertionError, match=pattern):
        pb.check_gradients(f, x)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_large_jacobian(fault):
    f, x = chain(faulty(FAULTS[fault], "op"), 80, "float32")
    with pytest.raises(AssertionError, match="at fault is planted"):
        pb.check_gradients(f, x)
    assert pb.gradient_error(f, x.astype("f8")) > 1e-4


@pytest.mark.filterwarnings("ignore::pullback.KinkWarning")
@pytest.mark.parametrize("side", [4, 80])
def test_the_sound_chain_passes(side):
    f, x = chain(faulty(lambda g: g, "op"), side, "float32")
    pb.check_gradients(f, x, order=2)


def test_the_wrong_element_is_named():
    f = faulty(corner, "op")
    with pytest.raises(AssertionError, match=r"by input 1\['w'\] at \[0, 69\]"):
        pb.check_gradients(lambda n, p: n * f(p["w"]), 2, {"w": np.zeros((70, 70), "f")})


@pytest.mark.filterwarnings("ignore::pullback.KinkWarning")
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: (x + 1000) - 1000, [0.3, 1.7]),
        (lambda x: pb.sin(200 * x), [0.3, 1.7]),
        (pb.log, [1e-3, 5.0]),
        (pb.exp, [-30.0, 30.0]),
        (lambda x: x * x, [1e-12, 3e-12]),
        (lambda x: x * x, [1e9, 1.0]),
        (lambda x: pb.sum(x**3) + 1e5, [0.1, 2.0]),
        (pb.floor, [1.0, 1.001]),
        (nn.relu, [1e-4, -1e-4, 1e-6]),
        (lambda x: pb.exp(x * 1j) * pb.conj(x + 2j), [0.5 + 1j, -1j]),
    ],
)
def test_awkward_float32_functions_raise_no_alarm(f, x):
    pb.check_gradients(f, x)


def test_a_kink_is_told_from_a_wrong_rule():
    with pytest.warns(pb.KinkWarning, match=r"input 0 at \[1\].* kink between the slopes 0 and 1"):
        pb.check_gradients(nn.relu, [1.0, 0.0])
    too_steep = pb.custom_gradient(lambda x: (nn.relu(x), lambda dy: 5 * dy))
    with pytest.raises(AssertionError, match="is 5 by the backward rule"):
        pb.check_gradients(too_steep, [0.0])


def test_nan_is_a_failure():
    poisoned = faulty(lambda g: g * np.nan, "op")
    with pytest.raises(
        AssertionError, match=r"(?s)gradient of input 0 is NaN.*at fault is planted"
    ):
        pb.check_gradients(lambda x: 2 * poisoned(x), 1.0)
    with pytest.raises(AssertionError, match=r"(?s)output 0 is NaN.*at fault is log"):
        pb.check_gradients(pb.log, -1.0)
    assert pb.gradient_error(poisoned, 1.0) == pb.gradient_error(pb.log, -1.0) == np.inf


def test_faults_beyond_the_first_reverse_derivative():
    frozen = pb.custom_gradient(lambda x: (pb.sin(x), lambda dy: dy * pb.stop_gradient(pb.cos(x))))
    pb.check_gradients(frozen, 1.0)
    with pytest.raises(AssertionError, match="derivative of order 2 is wrong"):
        pb.check_gradients(frozen, 1.0, order=2)
    rules = {"backward": lambda dy, x: dy * pb.cos(x), "jvp": lambda vs, x: vs[0]}
    bad_forward = pb.Op("bad_forward", lambda x: x, reference=np.sin, **rules)
    with pytest.raises(AssertionError, match=r"(?s)is 1 by forward mode, but 0.54.*is bad_forward"):
        pb.check_gradients(bad_forward, 1.0)


def test_a_dropped_gradient_is_explained():
    with pytest.raises(AssertionError, match=r"leaves through \.numpy"):
        pb.check_gradients(lambda x: x * x.item(), 2.0)


def test_gradient_error_is_the_largest_difference():
    f, x = faulty(corner, "op"), np.zeros((2, 2))
    assert pb.gradient_error(lambda a, b: pb.sin(a) + 3 * f(b), x, x) == pytest.approx(1.5)
    assert pb.gradient_error(lambda x: x**3, np.float64(1), delta=0.1) == pytest.approx(0.01)
    with pytest.raises(ValueError, match="lost in the rounding"):
        pb.gradient_error(pb.sin, 1.0, delta=1e-12)


@pytest.mark.parametrize("pool", [nn.max_pool2d, lambda *a: nn.max_pool2d_with_argmax(*a)[0]])
def test_second_derivative_of_max_pool(device, pool, record_property):
    x = np.random.RandomState(0).uniform(-1, 1, (4, 4, 4, 5)).astype("float32")
    gradient = pb.grad(lambda x: pb.sum(pool(x, 3, 2, "same") ** 2))
    with pb.kernels("tuned"):
        error = pb.gradient_error(gradient, x, delta=1e-3)
    record_property("error", error)
    assert error < 1e-3


def test_picture(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    with pytest.raises(AssertionError):
        pb.check_gradients(*chain(faulty(corner, "op"), 4, "f8"), plot=tmp_path / "jacobians.png")
    assert image.imread(tmp_path / "jacobians.png").std() > 0


def test_debug_mode_names_the_op_and_the_line(device):
    x = pb.asarray([4.0, -1.0])
    with pb.debug_nans():
        pb.asarray([np.nan]) + 1  # passes one on, but makes none
        with pytest.raises(FloatingPointError, match=r"log made a NaN .*: 2 \* pb.log\(x \+ 0\)"):
            2 * pb.log(x + 0)
        with pb.Tape() as tape:
            tape.watch(x)
            y, line = (x * 0 - 2) ** x, sys._getframe().f_lineno
        with pytest.raises(
            FloatingPointError, match=rf"in the backward of pow, called at .*py:{line}"
        ):
            tape.gradient(y, x)
