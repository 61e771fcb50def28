"""`pb.linalg` against NumPy for values, and PyTorch and finite differences for derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback import linalg

INF = float("inf")
SINGULAR = np.array([[1.0, 2.0], [2.0, 4.0]])
both_kinds = pytest.mark.parametrize("kind", [float, complex])


def normal(kind, *shape):
    parts = np.random.default_rng(shape).normal(size=(2, *shape))
    return parts[0] + 1j * parts[1] if kind is complex else parts[0]


def adjoint(x):
    return pb.conj(x).mT if isinstance(x, pb.Tensor) else x.conj().mT


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert_allclose(found.numpy(), expected, rtol=1e-9, atol=1e-11)


def spectral(vectors, values, inverse):
    return (vectors * (values**3)[..., None, :]) @ inverse


# Functions of a library and a stack of square matrices, whatever its choice of signs and order.
CASES = {
    "cholesky": lambda la, x: la.cholesky(x @ adjoint(x), upper=True),
    "cross": lambda la, x: la.cross(x, x[:1] ** 2),
    "det": lambda la, x: la.det(x),
    "diagonal": lambda la, x: la.diagonal(x[..., :2], offset=-1),
    "eig": lambda la, x: spectral((e := la.eig(x))[1], e[0], la.inv(e[1])),
    "eigvals": lambda la, x: (abs(la.eigvals(x)) ** 3).sum(-1),
    "eigh": lambda la, x: spectral((e := la.eigh(x + adjoint(x)))[1], e[0], adjoint(e[1])),
    "eigvalsh": lambda la, x: la.eigvalsh(x + adjoint(x)),
    "inv": lambda la, x: la.inv(x),
    "matrix_power": lambda la, x: sum(la.matrix_power(x, n) for n in (-2, 0, 1, 5)),
    "pinv": lambda la, x: la.pinv(x[:, :2]),
    "pinv of low rank": lambda la, x: la.pinv(x[..., :2] @ x[:, :2], rtol=1e-9),
    "qr": lambda la, x: abs((f := la.qr(x[:, :2]))[0]) @ abs(f[1]),
    "slogdet": lambda la, x: (d := la.slogdet(x))[0] * d[1],
    "solve": lambda la, x: la.solve(x[0], x[..., :2] ** 2) + la.solve(x, x[0, 0] ** 2)[..., None],
    "svd": lambda la, x: spectral(*la.svd(x[..., :2], full_matrices=False)),
    "svdvals": lambda la, x: la.svdvals(x[:, 1:]),
    **{
        f"vector_norm {p}": lambda la, x, p=p: la.vector_norm(x, axis=(0, 2), ord=p, keepdims=True)
        for p in (1, 2, 3, 4, 0.5, -2, INF, -INF)
    },
    **{
        f"matrix_norm {p}": lambda la, x, p=p: la.matrix_norm(x[:, 1:], ord=p)
        for p in ("fro", "nuc", 1, -1, 2, -2, INF, -INF)
    },
}


@both_kinds
@pytest.mark.parametrize("name", CASES)
def test_values_match_numpy(name, kind, device):
    x = normal(kind, 2, 3, 3)
    expected = CASES[name](np.linalg, x)
    assert_same(CASES[name](linalg, pb.asarray(x)), expected + 0j if name == "eig" else expected)


@both_kinds
@pytest.mark.parametrize("name", [name for name in CASES if name != "diagonal"])
def test_gradients_match_pytorch(name, kind):
    torch = pytest.importorskip("torch")
    x = torch.tensor(normal(kind, 2, 3, 3), requires_grad=True)
    y = CASES[name](torch.linalg, x)
    dy = normal(complex if y.is_complex() else float, *y.shape)
    y.backward(torch.tensor(dy))
    (found,) = pb.vjp(lambda x: CASES[name](linalg, x), x.detach().numpy())[1](dy)
    assert_allclose(found.numpy(), x.grad.resolve_conj().numpy(), rtol=1e-7, atol=1e-8)


@both_kinds
@pytest.mark.parametrize("shape", [(2, 6, 3), (2, 5), (3, 3), (3, 0), (0, 2), (0, 3, 2)])
def test_complete_bases_are_unitary(shape, kind, device):
    for x in normal(kind, *shape), -np.eye(*shape[-2:], dtype=kind)[::-1] * np.ones(shape):
        (q, r), (u, s, vh) = linalg.qr(x, mode="complete"), linalg.svd(x)
        count = min(shape[-2:])
        assert_same(q @ r, x)
        assert_same(pb.tril(r, k=-1), 0 * x)
        assert (linalg.diagonal(r).numpy().real >= 0).all()
        assert_same((u[..., :count] * s[..., None, :]) @ vh[..., :count, :], x)
        for basis in q, u, vh:
            identity = np.broadcast_to(np.eye(basis.shape[-1], dtype=kind), basis.shape)
            assert_same(adjoint(basis) @ basis, identity)


def test_a_large_completion_stays_unitary_in_float32():
    q = linalg.svd(normal(float, 96, 64).astype("float32")).U
    assert_allclose((q.T @ q).numpy(), np.eye(96), atol=4e-6)


@both_kinds
def test_complete_bases_have_derivatives(kind):
    pb.check_gradients(lambda x: tuple(linalg.qr(x, mode="complete")), normal(kind, 4, 2))
    pb.check_gradients(lambda x: tuple(linalg.svd(x)), normal(kind, 1, 3))


def test_signs_do_not_depend_on_the_solver(device):
    half = np.sqrt(0.5)
    x = np.array([[2.0, -1.0], [-1.0, 2.0]])
    assert_same(linalg.eigh(x).eigenvectors, np.array([[half, half], [half, -half]]))
    assert_same(linalg.svd(-x).U, np.array([[half, half], [-half, half]]))
    assert_same(linalg.eigvals(np.array([[0.0, -1.0], [1.0, 0.0]])), np.array([-1j, 1j]))


@pytest.mark.parametrize("x", [np.arange(9.0).reshape(3, 3), np.ones((3, 3)), np.zeros((3, 3))])
def test_two_derivatives_of_det_at_singular_matrices(x):
    def expanded(x):
        return pb.vecdot(x[0], linalg.cross(x[1], x[2]))

    for derivative in pb.grad, pb.hessian:
        assert_same(derivative(linalg.det)(x), derivative(expanded)(x).numpy())


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("inv", linalg.inv),
        ("solve", lambda x: linalg.solve(x, [1.0, 1.0])),
        ("cholesky", linalg.cholesky),
    ],
)
def test_one_singular_matrix_in_a_stack_raises(name, call, device):
    with pytest.raises(linalg.LinAlgError, match=rf"^{name}: a matrix in the stack"):
        call(np.stack([np.eye(2), SINGULAR]))


def test_a_singular_matrix_spoils_only_its_own_gradient_of_slogdet(device):
    x = np.stack([2 * np.eye(2), SINGULAR])
    assert_array_equal(
        pb.grad(lambda x: linalg.slogdet(x).logabsdet)(x).numpy(),
        [np.eye(2) / 2, np.nan * SINGULAR],
    )
    assert not pb.grad(lambda x: linalg.slogdet(x).logabsdet[0])(x).numpy()[1].any()


@pytest.mark.parametrize("name", ["cholesky", "eigvalsh", "eigvals", "svdvals", "pinv"])
def test_a_matrix_that_is_not_finite_gives_nan_for_itself_alone(name, device):
    found = getattr(linalg, name)([np.eye(2), [[1, 0], [0, INF]], [[np.nan, 0], [0, 1]]]).numpy()
    assert np.isfinite(found[0]).all()
    assert np.isnan(found[1:]).all()


def test_repeated_values():
    identity = np.eye(3)
    assert_same(pb.grad(lambda x: linalg.eigh(x).eigenvalues ** 2)(identity), 2 * identity)
    assert_same(pb.grad(lambda x: linalg.svd(x).S)(identity[:, :2]), identity[:, :2])
    assert_same(pb.grad(lambda x: linalg.svd(x).S ** 2)(0 * identity[:2]), 0 * identity[:2])
    pb.check_gradients(linalg.pinv, identity[:2], order=2)
    assert np.isnan(pb.grad(lambda x: linalg.eigh(x).eigenvectors)(identity).numpy()).any()


@pytest.mark.parametrize("kind", ["float32", "complex64"])
def test_norms_at_the_origin(kind, device):
    for f in linalg.vector_norm, lambda x: linalg.vector_norm(x) ** 2:
        assert pb.grad(f)(pb.zeros(2, kind)).tolist() == [0, 0]


def test_a_zero_element_is_no_kink_of_the_norm():
    assert_same(pb.hessian(linalg.vector_norm)(np.array([0.0, 2.0])), np.diag([0.5, 0.0]))


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_norms_neither_overflow_nor_underflow(scale):
    x = pb.asarray([3 * scale, 4 * scale])
    for order in 2, 5, -2:
        expected = (3.0**order + 4.0**order) ** (1 / order) * scale
        assert linalg.vector_norm(x, ord=order).item() == pytest.approx(expected, 1e-6, abs=0)
    assert_allclose(pb.grad(linalg.vector_norm)(x).numpy(), [0.6, 0.8], rtol=1e-6)


def test_norms_of_special_input():
    assert linalg.vector_norm([5, 12]).item() == 13
    assert linalg.vector_norm([INF, 1.0]).item() == INF
    assert linalg.vector_norm([0.0, 2.0, -1.0], ord=0).item() == 2
    assert linalg.vector_norm(pb.full(10_000, 100, dtype="float16")).item() == 10_000
    assert [linalg.vector_norm([], ord=p).item() for p in (2, INF, -INF)] == [0, 0, INF]


def test_rank_with_a_tolerance_for_each_matrix(device):
    x = np.diag([1.0, 1e-3, 0.0])
    assert linalg.matrix_rank(x).item() == 2
    assert linalg.matrix_rank([x, x], rtol=[1e-2, 1e-4]).tolist() == [1, 2]
    assert_same(linalg.pinv(x, rtol=pb.asarray(0.1)), np.diag([1.0, 0.0, 0.0]))


@pytest.mark.parametrize(
    ("name", "args", "options", "error"),
    [
        ("det", [np.ones(3)], {}, pb.ShapeError),
        ("inv", [np.eye(2, dtype="float16")], {}, pb.DtypeError),
        ("solve", [np.eye(2), np.ones(3)], {}, pb.ShapeError),
        ("solve", [np.ones((2, 1, 1)), np.ones((3, 1, 1))], {}, pb.ShapeError),
        ("qr", [np.eye(2)], {"mode": "r"}, ValueError),
        ("pinv", [np.eye(2)], {"rtol": -1.0}, ValueError),
        ("matrix_norm", [np.eye(2)], {"ord": 3}, ValueError),
        ("vector_norm", [np.eye(2)], {"ord": "fro"}, ValueError),
        ("matrix_power", [np.eye(2), 0.5], {}, TypeError),
        ("cross", [np.ones(2), np.ones(2)], {}, pb.ShapeError),
        ("outer", [np.eye(2), np.ones(2)], {}, pb.ShapeError),
    ],
)
def test_bad_input(name, args, options, error):
    with pytest.raises(error, match=f"^{name}: "):
        getattr(linalg, name)(*args, **options)
