"""The LSTM against PyTorch's, against differences, and on padding."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback.errors import DtypeError, ShapeError

both_ways = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])


@pytest.fixture(autouse=True)
def _tuned(device):
    with pb.kernels("tuned"):
        yield


def arguments(steps, batch, features, size):
    """x, wi, wh, b, h and c."""
    rng = np.random.default_rng(0)
    weights = (features, 4 * size), (size, 4 * size), (4 * size,)
    return [
        rng.normal(size=(steps, batch, features)),
        *(rng.normal(size=shape) / size**0.5 for shape in weights),
        *rng.normal(size=(2, batch, size)),
    ]


def flat_lstm(**options):
    def run(x, wi, wh, b, *state):
        outputs, (h, c) = nn.lstm(x, wi, wh, b, state or None, **options)
        return outputs, h, c

    return run


def with_gradients(function, inputs, seeds):
    outputs, pull = pb.vjp(function, *map(pb.asarray, inputs))
    return [t.numpy() for t in (*outputs, *pull(tuple(seeds)))]


def by_torch(inputs, seeds, lengths, reverse):
    """The same, from one direction of a bidirectional layer."""
    torch = pytest.importorskip("torch")
    rnn = torch.nn.utils.rnn
    x, wi, wh, b, h, c = leaves = [torch.tensor(a, requires_grad=True) for a in inputs]
    layer = torch.nn.LSTM(len(wi), len(wh), bidirectional=True).double()
    given = {"weight_ih": wi.T, "weight_hh": wh.T, "bias_ih": b, "bias_hh": 0 * b}
    weights = {f"{k}_l0{side}": w + 0 for k, w in given.items() for side in ("", "_reverse")}
    sequences = x if lengths is None else rnn.pack_padded_sequence(x, lengths, False, False)
    state = h.expand(2, -1, -1), c.expand(2, -1, -1)
    y, (h, c) = torch.func.functional_call(layer, weights, (sequences, state))
    y = y if lengths is None else rnn.pad_packed_sequence(y, total_length=len(x))[0]
    outputs = y.chunk(2, dim=2)[int(reverse)], h[int(reverse)], c[int(reverse)]
    gradients = torch.autograd.grad(outputs, leaves, [torch.tensor(s) for s in seeds])
    return [t.detach().numpy() for t in (*outputs, *gradients)]


@both_ways
@pytest.mark.parametrize("lengths", [None, [5, 1, 3, 4, 2, 5] + [2] * 7], ids=["full", "packed"])
def test_against_torch_with_nan_in_the_padding(reverse, lengths):
    inputs = arguments(6, 13, 5, 83)
    rng = np.random.default_rng(1)
    seeds = [rng.normal(size=(6, 13, 83)), *rng.normal(size=(2, 13, 83))]
    expected = by_torch(inputs, seeds, lengths, reverse)
    if lengths:
        padding = np.arange(6)[:, None] >= lengths
        inputs[0][padding] = seeds[0][padding] = np.nan
    found = with_gradients(flat_lstm(reverse=reverse, lengths=lengths), inputs, seeds)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-12)


# The simulator takes seconds over a whole Jacobian.
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda-sim", marks=pytest.mark.sampled(3)), "cuda"], indirect=True
)
@both_ways
def test_gradient_error(reverse):
    x, *weights = map(pb.asarray, arguments(17, 1, 15, 8)[:4])
    error = pb.gradient_error(lambda x: nn.lstm(x, *weights, reverse=reverse)[0], x)
    assert error < 1e-6


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_second_derivatives_in_both_modes():
    inputs = map(pb.asarray, arguments(4, 2, 1, 1))
    with pb.kernels("reference"):
        pb.check_gradients(flat_lstm(lengths=[4, 2]), *inputs, order=2)


@both_ways
def test_a_sequence_of_no_steps_keeps_its_state(reverse):
    x, *weights, h, c = arguments(3, 2, 2, 3)
    outputs, *state = flat_lstm(reverse=reverse, lengths=[0, 3])(x, *weights, h, c)
    assert not outputs.numpy()[:, 0].any()
    np.testing.assert_array_equal([t.numpy()[0] for t in state], [h[0], c[0]])
    outputs, *state = flat_lstm(reverse=reverse)(x[:0], *weights, h, c)
    assert outputs.shape == (0, 2, 3)
    np.testing.assert_array_equal([t.numpy() for t in state], [h, c])


def test_saturated_gates_stay_finite():
    x, *rest = arguments(3, 2, 2, 3)
    seeds = [np.ones((3, 2, 3)), *np.ones((2, 2, 3))]
    assert all(np.isfinite(t).all() for t in with_gradients(flat_lstm(), [1e6 * x, *rest], seeds))


@pytest.mark.parametrize("length", [-1, 4])
def test_a_bad_length_is_a_fault(length):
    with pytest.raises(IndexError, match=f"lstm: length {length} is out of range"):
        nn.lstm(*arguments(3, 2, 2, 3)[:4], lengths=[2, length])[0].numpy()


def test_bad_arguments():
    x, wi, wh, b, h, c = arguments(3, 2, 2, 3)
    for error, message, args, options in [
        (ShapeError, r"x must be \(time", (x[0], wi, wh, b), {}),
        (ShapeError, "wh must be .* transpose it", (x, wi, wh.T, b), {}),
        (ShapeError, r"wi has shape \(12, 2\)", (x, wi.T, wh, b), {}),
        (ShapeError, r"c has shape \(3,\)", (x, wi, wh, b, (h, c[0])), {}),
        (TypeError, "state must be", (x, wi, wh, b, h), {}),
        (ShapeError, "lengths has shape", (x, wi, wh, b), {"lengths": [1]}),
        (DtypeError, "lengths must be integers", (x, wi, wh, b), {"lengths": [1.0, 2.0]}),
    ]:
        with pytest.raises(error, match=f"^lstm: {message}"):
            nn.lstm(*args, **options)
