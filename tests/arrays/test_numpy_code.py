"""NumPy code gives the same values on tensors, differentiates, and never drops a gradient."""

import copy
import math
import pickle

import numpy as np
import pytest

import pullback as pb

A = np.random.default_rng(0).uniform(0.1, 0.9, (3, 3)) + np.eye(3)

CODE = """np.sum(np.sin(x)); A + x; A @ x; np.float64(2) * x; np.var(x, 0, ddof=1); x.std()
np.add.reduce(x); np.multiply.accumulate(x, 1); np.subtract.outer(x[0], x); np.cumsum(x)
np.concatenate([x, A], 1); np.hstack([x[0], 1.0]); np.vstack([x[0], A]); np.split(x, 3, 1)[1]
np.column_stack([x[0], x]); np.clip(x, 0.3, 0.8); np.transpose(x); np.outer(x, A[0])
np.diag(x[0], 1); np.diag(x[0], -2); np.diag(x, -1); np.trace(x); np.dot(x, np.stack([x, A]))
np.inner(x, x); np.average(x, 0, A[0]); np.linalg.norm(x); np.linalg.norm(x, 1); np.sort(x, None)
np.linalg.norm(x, axis=1); np.linalg.solve(x, A[0]); np.linalg.eigvalsh(x + x.T); np.pad(x, 1)
np.abs(np.fft.rfft2(x)); np.einsum("ij,kj", x, A); np.roll(x, 2); np.tile(x, (2, 1, 2))
np.repeat(x, [1, 0, 2], 1); np.diff(x, 2, prepend=0); np.linspace(x[0], 4.0, 5); x % 0.37
np.angle(np.sign(x + 1j * x.T)); np.logaddexp(x, x.T); np.triu(x, 1); np.unique_values(x)"""


@pytest.mark.parametrize("code", CODE.replace("\n", "; ").split("; "))
def test_values_and_gradients(code):
    def f(x):
        return eval(code, {"np": np, "A": A, "x": x})

    found = f(pb.asarray(A))
    assert isinstance(found, pb.Tensor)
    wanted = np.sort(f(A)) if "unique" in code else f(A)
    np.testing.assert_allclose(found.numpy(), wanted, atol=1e-12, strict=True)
    pb.check_gradients(f, A)


def test_what_we_lack_runs_only_where_nothing_is_lost():
    assert np.median(pb.asarray(A)) == np.median(A)
    with pytest.raises(pb.DerivativeError, match=r"np\.median"):
        pb.grad(np.median)(A)
    with pytest.raises(pb.DerivativeError, match="into a NumPy array"):
        pb.grad(lambda x: np.sin(x, out=np.empty((3, 3))))(A)
    with pytest.raises(pb.DeviceError, match="cuda-sim"):
        np.median(pb.asarray(A, device="cuda-sim"))
    with pytest.raises(ValueError, match="read-only"):
        np.fill_diagonal(pb.asarray(A), 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(clone, device):
    w, t = pb.Variable([1.0], name="w"), pb.ones(2)
    v, u = clone([w, t])
    v.assign([2.0])
    assert (w.item(), v.item(), v.name, v.device) == (1, 2, "w", device)
    assert u.tolist() == [1, 1] and u._id != t._id


def test_dlpack_shares_memory_and_drops_no_gradient():
    assert np.shares_memory(np.from_dlpack(pb.from_dlpack(A)), A)
    assert not np.shares_memory(np.from_dlpack(pb.from_dlpack(A, copy=True)), A)
    with pytest.raises(pb.DerivativeError, match="DLPack"):
        pb.grad(np.from_dlpack)(A)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype, device):
    x = pb.ones(4096, dtype)
    assert x.sum().item() == (x @ x).item() == x.cumsum()[-1].item() == 4096
    assert x.mean().item() == 1 and x.var().item() == 0
    gradient = pb.grad(lambda x: pb.sort(pb.erf(x) * x)[[0, 0]])(x[:1])
    assert gradient.dtype == dtype and gradient.item() == pytest.approx(2.5156, rel=0.02)


@pytest.mark.parametrize("dtype", ["int8", "uint64"])
def test_integer_kernels_at_the_edges(dtype, device):
    info = np.iinfo(dtype)
    x = np.array([n for n in (info.min, -7, -1, 0, 1, 3, 8, 64, info.max) if n >= info.min], dtype)
    for f in np.floor_divide, np.remainder, np.left_shift, np.right_shift:
        with pb.kernels("tuned"), np.errstate(all="ignore"):
            assert f(pb.asarray(x)[:, None], x).tolist() == f(x[:, None], x).tolist(), f


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("which", ["reference", "tuned"])
@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_error_functions_keep_their_tails(name, which, dtype):
    x = np.linspace(-9, 9, 2001, dtype=dtype)
    with pb.kernels(which):
        found = getattr(pb, name)(x).numpy()
    wanted = [getattr(math, name)(each) for each in x.tolist()]
    np.testing.assert_allclose(found, wanted, rtol=8 * np.finfo(dtype).eps)
