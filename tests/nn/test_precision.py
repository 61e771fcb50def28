"""`pb.precision` reaches every product, and stays with it through each transform."""

import contextlib

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback.core import settings
from pullback_kernels.runtime.sim.cublas import rounded

PRECISIONS = ("tf32", "bfloat16", "float16")
PRODUCTS = ("matmul", "conv2d", "conv2d_input_bp", "conv2d_filter_bp")

CASES = {
    "matmul": (lambda a, b: a @ b, (3, 4), (4, 5)),
    "stack": (pb.matmul, (2, 3, 4), (2, 4, 5)),
    "vector": (pb.matmul, (2, 3, 4), (4,)),
    "linear": (lambda x, w: nn.linear(x, w, np.ones(5, "float32")), (2, 3, 4), (4, 5)),
    "einsum": (lambda a, b: pb.einsum("bik,jk->bij", a, b), (2, 3, 4), (5, 4)),
    "conv2d": (lambda x, w: nn.conv2d(x, w, stride=2), (2, 5, 5, 3), (2, 2, 3, 4)),
    "conv1d": (nn.conv1d, (2, 5, 3), (2, 3, 4)),
    "conv_transpose2d": (nn.conv_transpose2d, (2, 3, 3, 3), (2, 2, 3, 4)),
    "conv_transpose1d": (nn.conv_transpose1d, (2, 3, 3), (2, 3, 4)),
}
TRANSFORMS = {
    "grad": lambda f, a, b: pb.grad(f, (0, 1))(a, b),
    "second": lambda f, a, b: pb.grad(lambda a, b: pb.grad(f, 1)(a, b) ** 2, (0, 1))(a, b),
    "jvp": lambda f, a, b: pb.jvp(f, (a, b), (a, b)),
    "vmap": lambda f, a, b: pb.vmap(f)(pb.stack([a, a]), pb.stack([b, b])),
    "vmap of one": lambda f, a, b: pb.vmap(f, (0, None))(pb.stack([a, a]), b),
    "checkpoint": lambda f, a, b: pb.grad(pb.checkpoint(f), (0, 1))(a, b),
    "jit": lambda f, a, b: pb.jit(pb.grad(f, (0, 1)))(a, b),
    "grad of jit": lambda f, a, b: pb.grad(pb.jit(f), (0, 1))(a, b),
}


LINALG = {
    "det": lambda x: pb.grad(lambda x: pb.grad(pb.linalg.det)(x) ** 2)(x),
    "eigh": lambda x: pb.linalg.eigh(x).eigenvectors,
    "full svd": lambda x: pb.linalg.svd(x[:, :2]).U,
    "solve": lambda x: pb.linalg.solve(x, x[0]),
    "wide qr": lambda x: pb.linalg.qr(x[:2]).R,
    **{
        name: getattr(pb.linalg, name)
        for name in ("cholesky", "eigvalsh", "inv", "pinv", "svdvals")
    },
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def at(precision, f):
    def call(*args):
        with pb.precision(precision):
            return f(*args)

    return call


@contextlib.contextmanager
def precisions_seen(names=PRODUCTS):
    seen = set()

    def note(call, run):
        if call.op.name in names:
            seen.add(call.params.get("precision", "full"))
        return run()

    with settings.observing(note), pb.kernels("reference"):
        yield seen


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("inside", "outside"), [("bfloat16", "full"), ("full", "tf32")])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("case", CASES)
def test_derivatives_keep_the_precision_of_their_op(case, transform, inside, outside):
    f, *shapes = CASES[case]
    a, b = (pb.asarray(normal(*shape), device="cuda-sim") for shape in shapes)
    with precisions_seen() as seen, pb.precision(outside):
        TRANSFORMS[transform](at(inside, f), a, b)
    assert seen == {inside}


@pytest.mark.parametrize(("inside", "outside"), [("bfloat16", "full"), ("full", "tf32")])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_an_lstm_keeps_its_precision(transform, inside, outside):
    def f(x, w):
        return nn.lstm(x, w, w, [0.0] * 8)[0]

    x, w = (pb.asarray(normal(*shape), device="cuda-sim") for shape in [(2, 3, 2), (2, 8)])
    with precisions_seen((*PRODUCTS, "lstm", "lstm_bp")) as seen, pb.precision(outside):
        TRANSFORMS[transform](at(inside, f), x, w)
    assert seen == {inside}


@pb.custom_gradient
def custom_product(a, b):
    return a @ b, lambda dy: (dy @ b.mT, a.mT @ dy)


def product_spec(a, b):
    return a.replace((a.shape[0], b.shape[1]))


OWN_PRODUCTS = {
    "custom gradient": custom_product,
    "composition": pb.Op("composed", product_spec, composition=pb.matmul),
}


@pytest.mark.parametrize(("inside", "outside"), [("bfloat16", "full"), ("full", "tf32")])
@pytest.mark.parametrize("transform", ["grad", "second", "jvp", "jit", "grad of jit"])
@pytest.mark.parametrize("case", OWN_PRODUCTS)
def test_a_users_product_keeps_its_precision(case, transform, inside, outside):
    a, b = (pb.asarray(normal(*shape), device="cuda-sim") for shape in [(3, 4), (4, 5)])
    with precisions_seen() as seen, pb.precision(outside):
        TRANSFORMS[transform](at(inside, OWN_PRODUCTS[case]), a, b)
    assert seen == {inside}


RULED = pb.Op(
    "ruled",
    product_spec,
    reference=lambda a, b: a @ b,
    backward=lambda dy, a, b: (dy @ b.T, a.T @ dy),
)


@pytest.mark.parametrize("transform", ["grad", "second", "jvp", "jit", "grad of jit"])
@pytest.mark.parametrize(
    ("f", "shapes"),
    [(RULED, [(3, 4), (4, 5)]), (lambda q, k: nn.attention(q, k, k), [(1, 3, 1, 4)] * 2)],
    ids=["own op", "attention"],
)
def test_a_rule_does_not_take_the_precision_of_the_block_that_it_runs_in(f, shapes, transform):
    a, b = (pb.asarray(normal(*shape), device="cuda-sim") for shape in shapes)
    with precisions_seen() as seen, pb.precision("bfloat16"):
        TRANSFORMS[transform](at("full", f), a, b)
    assert seen <= {"full"}


def test_the_recurrence_rounds_its_weights():
    def f(h, wh):
        x, wi = pb.zeros((1, 3, 1)), pb.zeros((1, 8))
        return nn.lstm(x, wi, wh, wi[0], (h, pb.ones((3, 2))))[0]

    h, wh = normal(3, 2), normal(2, 8)
    with pb.device("cuda-sim"), pb.precision("bfloat16"):
        given, narrow = (pb.value_and_grad(f)(h, w) for w in (wh, rounded(wh, "bfloat16")))
    assert [y.tolist() for y in given] == [y.tolist() for y in narrow]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_a_product_and_its_gradients_round_their_inputs(precision, compiled):
    """Only on the simulator, since the real cuBLAS may keep more than it is asked to."""

    def step(a, b, dy):
        y, pull = pb.vjp(at(precision, pb.matmul), a, b)
        return y, *pull(dy)

    arrays = normal(9, 33), normal(33, 7), normal(9, 7)
    found = (pb.jit(step) if compiled else step)(
        *(pb.asarray(x, device="cuda-sim") for x in arrays)
    )
    a, b, dy = (rounded(x, precision).astype("float64") for x in arrays)
    for got, expected in zip(found, (a @ b, dy @ b.T, a.T @ dy), strict=True):
        assert got.dtype == pb.float32
        np.testing.assert_allclose(got.numpy(), expected, rtol=0, atol=1e-5)


def test_a_convolution_and_its_gradients_round_their_inputs(device):
    def step(x, w, dy):
        y, pull = pb.vjp(at("bfloat16", nn.conv2d), x, w)
        return y, *pull(dy)

    arrays = normal(1, 6, 6, 40), normal(2, 2, 40, 48), normal(1, 5, 5, 48)
    kept = "full" if device == "cpu" else "bfloat16"
    expected = step(*(pb.asarray(rounded(x, kept), pb.float64, "cpu") for x in arrays))
    for got, wanted in zip(pb.jit(step)(*map(pb.asarray, arrays)), expected, strict=True):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_other_dtypes_and_the_cpu_are_left_alone(precision):
    with precisions_seen() as seen, pb.precision(precision):
        for dtype, device in ("float64", "cuda-sim"), ("int32", "cuda-sim"), ("float32", "cpu"):
            x = pb.ones((2, 2), dtype, device=device)
            assert (x @ x).tolist() == [[2, 2], [2, 2]]
    assert seen == {"full"}


def test_a_compiled_function_follows_the_precision_of_each_call():
    x = pb.full((1, 1), 1 + 2**-9, device="cuda-sim")
    f = pb.jit(lambda x: x @ pb.ones_like(x))
    assert [at(p, f)(x).item() for p in ("full", "bfloat16", "tf32")] == [1 + 2**-9, 1, 1 + 2**-9]


def test_how_the_simulator_rounds_ties():
    x = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.inf, 7e4, 1e-8])
    assert rounded(x, "tf32")[:4].tolist() == [1 + 2**-10, -1 - 2**-10, 1, np.inf]
    with np.errstate(over="ignore"):
        assert rounded(x, "float16").tolist() == [1, -1, 1, np.inf, np.inf, 0]


@pytest.mark.parametrize("device", ["cuda-sim", "cuda"], indirect=True)
@pytest.mark.parametrize("f", LINALG.values(), ids=LINALG.keys())
def test_linalg_keeps_full_precision(device, f):
    x = pb.asarray(normal(3, 3) / 4 + np.diag(np.float32([1, 2, 3])))
    with precisions_seen() as seen, pb.precision("bfloat16"):
        pb.grad(lambda x: pb.grad(f)(x) ** 2)(x)
        pb.jvp(f, (x,), (x,))
    assert seen == {"full"}
