"""Quantizing, calibrating, training with rounding in mind, and the layers as a user meets them."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, quant
from pullback.quant import Quantization

UNIT = Quantization(1.0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@pytest.mark.parametrize(
    ("real", "expected"),
    [
        (0.25, (1 << 30, -1)),
        (1.5, (3 << 29, 1)),
        (1 - 2**-40, (1 << 30, 1)),
        (0.5 + 2**-32, ((1 << 30) + 1, 0)),
        (2**-32, (1 << 30, -31)),
        (2**-33, (0, 0)),
        (0, (0, 0)),
    ],
)
def test_quantize_multiplier(real, expected):
    assert quant.quantize_multiplier(real) == expected


def test_a_convolution_rounds_twice_and_a_linear_layer_once():
    options = {"input": UNIT, "weights": UNIT, "output": Quantization(4.0)}
    x, w = np.int8([1, 2, -2, -6]), np.int8([[1]])
    conv, linear = quant.Conv2d(w[None, None], **options), quant.Linear(w, **options)
    assert conv(x.reshape(1, 1, 4, 1)).numpy().ravel().tolist() == [1, 1, -1, -2]
    assert linear(x[:, None]).numpy().ravel().tolist() == [0, 1, -1, -2]
    assert conv.accumulators(x.reshape(1, 1, 4, 1)).numpy().ravel().tolist() == x.tolist()
    assert (conv.numbers["multiplier"], conv.numbers["shift"]) == ([1 << 30], [-1])


def test_quantizing_by_channel():
    q = Quantization([0.5, 2.0], [1, 200], "uint8", axis=0)
    x = np.float32([[0.25, -0.25, np.nan, -np.inf], [3, -3, 0.9, np.inf]])
    stored = quant.quantize(x, q)
    assert stored.numpy().tolist() == [[2, 0, 1, 0], [202, 198, 200, 255]]
    assert quant.dequantize(stored, q).numpy().tolist() == [[0.5, -0.5, 0, -0.5], [4, -4, 0, 110]]


def test_a_bias_keeps_all_its_bits():
    found = quant.quantize(np.array([2.0**30 + 1, -1e20]), Quantization(1.0, dtype="int32"))
    assert found.numpy().tolist() == [2**30 + 1, -(2**31)]


def test_fake_quantization_rounds_and_passes_the_gradient_within_its_range():
    q, x = Quantization(0.01, 20), pb.asarray(np.append(normal(500), np.float32([np.inf])))
    expected = quant.dequantize(quant.quantize(x, q), q).numpy()
    inside = (x.numpy() > -1.485) & (x.numpy() < 1.075)
    assert 0.5 < inside.mean() < 0.9
    for f in quant.fake_quantize, pb.jit(quant.fake_quantize):
        np.testing.assert_array_equal(f(x, q).numpy(), expected)
        gradient = pb.grad(lambda x, f=f: 3 * f(x, q).sum())(x)
        np.testing.assert_array_equal(gradient.numpy(), 3 * inside)


def rounded(x):
    return quant.dequantize(quant.quantize(x, UNIT), UNIT).sum()


def scanned(f):
    return lambda x: pb.scan(lambda total, row: (total + f(row), ()), 0.0, x)[0]


AROUND = {
    "eager": lambda f: f,
    "jit": pb.jit,
    "graph": lambda f: pb.make_graph(f, pb.Spec((2,))),
    "jit of vmap": lambda f: pb.jit(lambda x: pb.vmap(f)(x).sum()),
    "vmap of jit": lambda f: lambda x: pb.vmap(pb.jit(f))(x).sum(),
    "checkpoint": lambda f: pb.jit(pb.checkpoint(f)),
    "scan": lambda f: pb.jit(scanned(f)),
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("outer", [AROUND["eager"], pb.jit], ids=["eager", "jit"])
def test_differentiating_through_integers_is_an_error(around, outer):
    def stopped(x):
        return x.sum() * rounded(pb.stop_gradient(x))

    x, f = pb.asarray([1.2, 2.1]), around(rounded)
    with pb.kernels("reference"):
        assert outer(f)(x).item() == 3
        for differentiate in pb.grad(f), lambda x: pb.jvp(f, [x], [x]):
            with pytest.raises(pb.DerivativeError, match=r"quantize: .*fake_quantize"):
                outer(differentiate)(x)
        assert outer(pb.grad(around(stopped)))(x).tolist() in ([3, 3], [1, 2])


def bytes_of(x):
    return quant.quantize(x, UNIT)


INTEGER_BODIES = {
    "checkpoint": lambda q, x: pb.checkpoint(lambda x: q(2 * x))(x),
    "cond": lambda q, x: pb.cond(x[0] > 0, lambda: q(x), lambda: q(-x)),
    "scan": lambda q, x: pb.scan(lambda carry, row: (carry, q(2 * row)), 0, x)[1],
    "carry": lambda q, x: pb.scan(lambda carry, row: (row, q(carry)), 0.0, x)[1],
    "while_loop": lambda q, x: pb.while_loop(
        lambda s: s[0] < 1, lambda s: (s[0] + 1, q(x)), (0, pb.zeros(2, "int8"))
    )[1],
    "nested": lambda q, x: pb.scan(
        lambda carry, row: (carry, pb.cond(row > 0, lambda: q(row), lambda: q(-row))), 0, x
    )[1],
}


@pytest.mark.parametrize("body", INTEGER_BODIES.values(), ids=INTEGER_BODIES)
def test_a_body_that_gives_only_integers_refuses_a_gradient_too(body):
    def refused(x):
        return (body(bytes_of, x) * x).sum()

    def stopped(x):
        return (body(lambda x: bytes_of(pb.stop_gradient(x)), x) * x).sum()

    x = pb.asarray([1.2, 2.1])
    for f in (
        pb.grad(refused),
        pb.jit(pb.grad(refused)),
        lambda x: pb.jvp(pb.jit(refused), [x], [x]),
    ):
        with pytest.raises(pb.DerivativeError, match="fake_quantize"):
            f(x)
    assert pb.jit(refused)(x).item() == pytest.approx(refused(x).item())
    assert pb.jit(pb.grad(stopped))(x).tolist() == body(bytes_of, x).tolist()


def test_training_with_fake_quantization_beats_rounding_afterwards():
    """Correlated inputs let training make up for one weight's rounding with the others."""
    x, coarse = pb.asarray(normal(256, 3) @ normal(3, 24, seed=1)), Quantization(0.5)
    exact = normal(24, 4, seed=2)
    target, w = x @ exact, pb.Variable(exact)
    optimizer = optim.Adam(optim.schedules.cosine(0.02, 300))

    def loss():
        return ((x @ quant.fake_quantize(w, coarse) - target) ** 2).mean()

    @pb.jit
    def step():
        with pb.Tape() as tape:
            found = loss()
        optimizer.apply_gradients([(tape.gradient(found, w), w)])
        return found

    losses = [float(step()) for _ in range(300)]
    assert np.median(losses[-50:]) < losses[0] / 3


def test_calibration_spans_all_batches_and_zero():
    q = quant.calibrate([1.0, 2.0], [5.1], dtype="uint8")
    assert (q.scale, q.zero_point) == (pytest.approx(0.02), 0)
    q = quant.calibrate([[1.0, 0], [-2.54, 0]], [[0.5, 0]], symmetric=True, axis=-1)
    assert (q.scale, q.zero_point) == (pytest.approx((0.02, 1)), (0, 0))


def test_a_percentile_leaves_out_outliers_in_any_order_of_batches():
    x = normal(20, 5000) + 1
    x[3, :4] = 1e6, -1e4, 300, -77
    q = quant.calibrate(*x, percentile=99.5)
    low, high = np.percentile(x, [0.5, 99.5])
    assert q.scale == pytest.approx((high - low) / 255, rel=2e-3)
    assert q.zero_point == round(-128 - low / q.scale)
    assert quant.calibrate(*x[::-1], percentile=99.5) == q
    assert quant.calibrate(*x, percentile=100) == quant.calibrate(x)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_calibrated_network_agrees_with_its_float_original(dtype):
    x, w, b = normal(8, 9, 9, 5), normal(3, 3, 5, 12, seed=1) / 7, normal(12, seed=2)
    w[..., 0] *= 1e-12  # a dead channel, which is all bias
    v = normal(12, 4, seed=3)
    hidden = nn.relu(nn.conv2d(x, w, b, padding="same"))
    pooled = hidden.mean((1, 2))
    qx, qh, qp, qy = (quant.calibrate(t, dtype=dtype) for t in (x, hidden, pooled, pooled @ v))
    conv = quant.Conv2d.from_float(w, b, input=qx, output=qh, padding="same", activation="relu")
    mean, linear = quant.Mean(qh, qp, (1, 2)), quant.Linear.from_float(v, input=qp, output=qy)

    @pb.jit
    def network(x):
        h = conv(quant.quantize(x, qx))
        return quant.dequantize(h, qh), quant.dequantize(linear(mean(h)), qy)

    for found, expected, q in zip(network(x), (hidden, pooled @ v), (qh, qy), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=4 * q.scale)


@pytest.mark.parametrize(
    ("zero", "widths", "joins"),
    [
        (5, [(0, 0), (1, 2), (3, 0), (0, 0)], True),
        (6, [(0, 0), (1, 1), (1, 1), (0, 0)], False),
        (5, [(1, 0), (1, 1), (1, 1), (0, 0)], False),
    ],
)
def test_jit_joins_a_pad_of_zeros_to_a_convolution(zero, widths, joins):
    q = Quantization(0.02, 5)
    conv = quant.Conv2d.from_float(normal(3, 3, 4, 6) / 6, input=q, output=q, padding=1, stride=2)
    pad, x = quant.Pad(Quantization(0.02, zero), widths), quant.quantize(normal(1, 7, 6, 4), q)
    compiled = pb.jit(lambda x: conv(pad(x)))
    np.testing.assert_array_equal(compiled(x).numpy(), conv(pad(x)).numpy())
    with pb.profile() as profile:
        compiled(x)
    assert ("integer_pad" not in [row.name for row in profile.rows()]) == joins


def conv(w=None, bias=None, **options):
    w = np.ones((1, 1, 2, 3), "int8") if w is None else w
    return quant.Conv2d(w, bias, **{"input": UNIT, "weights": UNIT, "output": UNIT, **options})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Quantization(0.0), ValueError, "Quantization: a scale"),
        (lambda: Quantization(1.0, 200), ValueError, "Quantization: a zero point.*200"),
        (lambda: Quantization([1.0, 2.0]), pb.ShapeError, "Quantization: .*axis"),
        (lambda: Quantization(1.0, dtype="int16"), pb.DtypeError, "Quantization: .*int16"),
        (lambda: quant.quantize([1.0], 0.5), TypeError, "quantize: .*Quantization"),
        (lambda: quant.quantize([1], UNIT), pb.DtypeError, "quantize: .*float"),
        (lambda: quant.quantize([1.0], Quantization([1, 2], axis=0)), ValueError, "quantize: 2"),
        (lambda: quant.dequantize(np.uint8([1]), UNIT), pb.DtypeError, "dequantize: .*uint8"),
        (lambda: quant.quantize_multiplier(-1), ValueError, "quantize_multiplier: .*-1"),
        (lambda: quant.calibrate(), ValueError, "Calibrator: no values"),
        (lambda: quant.calibrate([np.nan]), ValueError, "Calibrator: 1 of 1"),
        (lambda: quant.calibrate([1.0], percentile=0.99), ValueError, "Calibrator: .*0.99"),
        (lambda: quant.calibrate([1.0], [1.0, 2.0], axis=0), ValueError, "Calibrator: shape"),
        (lambda: conv(normal(1, 1, 2, 3)), pb.DtypeError, "Conv2d: w is float32"),
        (lambda: conv(bias=np.int32([1])), pb.ShapeError, "Conv2d: bias"),
        (lambda: conv(groups=2), pb.ShapeError, "Conv2d: .*2 groups"),
        (lambda: conv(activation="gelu"), ValueError, "Conv2d: .*gelu"),
        (lambda: conv(output=Quantization(1e-12)), ValueError, "Conv2d: .*overflows"),
        (lambda: conv(weights=Quantization([1, 2], axis=2)), pb.ShapeError, "Conv2d: 2 scales"),
        (lambda: conv()(normal(1, 1, 1, 2)), pb.DtypeError, "Conv2d: .*quantize"),
        (lambda: conv()(np.ones((1, 1, 1, 3), "int8")), pb.ShapeError, "Conv2d: .*2 channels"),
        (lambda: quant.Add(*[UNIT] * 3)(np.int8([1, 2]), np.int8([1] * 3)), ValueError, "Add: "),
        (lambda: quant.Mean(UNIT, UNIT)(np.int8([])), pb.ShapeError, "Mean: .*no values"),
        (lambda: quant.Pad(UNIT, [(1, -1)]), pb.ShapeError, "Pad: .*negative"),
        (lambda: quant.Softmax(UNIT, 0), ValueError, "Softmax: beta"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()
