"""Layer, RMS and batch norm: against PyTorch and float64, and where their sums are delicate."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn

NORMS = {
    "layer": nn.layer_norm,
    "rms": lambda x, gain, bias, **options: nn.rms_norm(x, gain, **options) + bias,
    "batch": nn.batch_norm,
}
every_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS.keys())


@pytest.fixture(params=["reference", "tuned"])
def kernels(request, device):
    with pb.kernels(request.param):
        yield


def arguments(*shape, mean=0.0, dtype="float64"):
    """x, gain, bias and dy."""
    rng = np.random.default_rng(0)
    arrays = rng.normal(mean, size=shape), *rng.normal(size=(2, shape[-1])), rng.normal(size=shape)
    return [x.astype(dtype) for x in arrays]


def value_and_gradients(f, *inputs):
    y, pull = pb.vjp(f, *inputs[:-1])
    return [each.numpy() for each in (y, *pull(inputs[-1]))]


def assert_as_in_float64(norm, inputs):
    found = value_and_gradients(norm, *inputs)
    with pb.device("cpu"), pb.kernels("reference"):
        wanted = value_and_gradients(norm, *(x.astype("float64") for x in inputs))
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-6 * np.abs(b).max())


@pytest.mark.parametrize("name", NORMS)
def test_against_torch(name):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    *inputs, dy = arguments(12, 7)
    x, gain, bias = leaves = [torch.tensor(each, requires_grad=True) for each in inputs]
    y = {
        "layer": functional.layer_norm(x, (7,), gain, bias),
        "rms": functional.rms_norm(x, (7,), gain, 1e-6) + bias,
        "batch": functional.batch_norm(x, None, None, gain, bias, training=True),
    }[name]
    wanted = y, *torch.autograd.grad(y, leaves, torch.tensor(dy))
    for a, b in zip(value_and_gradients(NORMS[name], *inputs, dy), wanted, strict=True):
        np.testing.assert_allclose(a, b.detach(), 1e-11, 1e-13)


def test_running_statistics_follow_torch(kernels):
    torch = pytest.importorskip("torch")
    x, gain, bias, _ = arguments(3, 2, 2, 5, mean=2, dtype="float32")
    ours = pb.Variable(pb.zeros(5)), pb.Variable(pb.ones(5))
    theirs = torch.zeros(5), torch.ones(5)
    for batch, training in (x, True), (3 * x, True), (x, False):
        with pb.Tape():
            y = nn.batch_norm(batch, gain, bias, running=ours, training=training, momentum=0.3)
        rows, *vectors = map(torch.tensor, (batch.reshape(-1, 5), gain, bias))
        wanted = torch.nn.functional.batch_norm(rows, *theirs, *vectors, training, 0.3)
        for a, b in zip((y.reshape(-1, 5), *ours), (wanted, *theirs), strict=True):
            np.testing.assert_allclose(a.numpy(), b, 1e-5, 1e-6)


def test_large_neighbours_do_not_cancel(kernels):
    x, wanted = pb.asarray([10000.0, 10001, 10002, 10003]), [-1.3416, -0.4472, 0.4472, 1.3416]
    across = nn.layer_norm(x, pb.ones(4), pb.zeros(4))
    down = nn.batch_norm(x[:, None], [1.0], [0.0])[:, 0]
    np.testing.assert_allclose([across.numpy(), down.numpy()], [wanted] * 2, atol=5e-5)


@every_norm
def test_a_mean_far_above_the_spread(norm, kernels):
    assert_as_in_float64(norm, arguments(70, 45, mean=1e5, dtype="float32"))


def test_a_first_row_far_from_the_others(kernels):
    inputs = arguments(5000, 4, dtype="float32")
    inputs[0][0] = 1e4
    assert_as_in_float64(nn.batch_norm, inputs)


@pytest.mark.parametrize("norm", [nn.layer_norm, nn.batch_norm])
@pytest.mark.parametrize("shape", [(200_003, 3), (3, 200_004)], ids=str)
def test_long_sums(norm, shape):
    x, gain, bias, _ = arguments(*shape, mean=3, dtype="float32")
    # Rounding builds up fastest where the same few numbers are added over and over.
    assert_as_in_float64(lambda *xs: norm(*xs, eps=1.0), [x, gain, bias, 0.1 * x.round()])


def test_rows_longer_than_a_block_holds(device):
    with pb.kernels("tuned"):
        assert_as_in_float64(nn.layer_norm, arguments(19, 8300, dtype="float32"))


@pytest.mark.parametrize("name", ["layer", "rms"])
def test_an_unused_row_leaks_nothing(name, kernels):
    x, gain, bias, dy = arguments(3, 5, dtype="float32")
    x[2], dy[2] = np.nan, 0
    _, dx, *found = value_and_gradients(NORMS[name], x, gain, bias, dy)
    _, _, *wanted = value_and_gradients(NORMS[name], x[:2], gain, bias, dy[:2])
    assert not dx[2].any()
    np.testing.assert_allclose(found, wanted, 1e-6, equal_nan=False)


def test_an_empty_batch_changes_nothing_and_one_row_is_an_error(kernels):
    running = pb.Variable([3.0]), pb.Variable([4.0])
    y, pull = pb.vjp(lambda g: nn.batch_norm(pb.ones((0, 1)), g, g, running=running), pb.ones(1))
    assert (y.shape, pull(y)[0].tolist()) == ((0, 1), [0])
    with pytest.raises(ValueError, match=r"batch_norm: x has shape \(1, 1\), and one row"):
        nn.batch_norm([[7.0]], [1.0], [0.0], running=running)
    assert [each.item() for each in running] == [3, 4]
    assert nn.batch_norm([[7.0]], [1.0], [0.0], 0, running, training=False).item() == 2


@every_norm
def test_eps_may_be_a_tensor(norm):
    *inputs, _ = arguments(4, 3)
    found = norm(*inputs, eps=pb.asarray(0.5))
    np.testing.assert_allclose(found.numpy(), norm(*inputs, eps=0.5).numpy(), 1e-12)
    pb.check_gradients(lambda eps: norm(*inputs, eps=eps), np.float64(0.5))


def test_momentum_may_be_a_tensor():
    running = pb.Variable([0.0]), pb.Variable([1.0])
    nn.batch_norm(np.array([[1.0], [3.0]]), [1], [0], running=running, momentum=pb.asarray(0.5))
    assert [each.item() for each in running] == [1, 1.5]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("norm", [nn.layer_norm, nn.batch_norm, lambda x, g, b: nn.rms_norm(x, g)])
def test_half_precision_rounds_once(norm, dtype):
    x, gain, bias, _ = arguments(6, 5)
    inputs = [pb.asarray(each, dtype) for each in (1000 * x, gain, bias)]
    found, wide = norm(*inputs), norm(*(each.astype("float32") for each in inputs))
    assert found.dtype == inputs[0].dtype
    assert found.tolist() == wide.astype(dtype).tolist()


def test_bad_arguments():
    x, gain, bias, _ = arguments(4, 3)
    one = pb.Variable(gain)
    for error, message, options in [
        (ValueError, "eps must be from 0", {"eps": -1}),
        (TypeError, "eps must be a number", {"eps": "small"}),
        (ValueError, "momentum must be from 0 to 1, not 2", {"momentum": 2}),
        (ValueError, "with training=False it needs running", {"training": False}),
        (TypeError, "running must be two variables", {"running": (gain, gain)}),
        (ValueError, "the running variance has shape", {"running": (one, pb.Variable([1.0]))}),
    ]:
        with pytest.raises(error, match=f"^batch_norm: {message}"):
            nn.batch_norm(x, gain, bias, **options)
    with pytest.raises(ValueError, match=r"^layer_norm: bias has shape \(1,\), but must have \(3,"):
        nn.layer_norm(x, gain, [0.0])
