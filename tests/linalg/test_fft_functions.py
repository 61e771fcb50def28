"""`pb.fft` against NumPy for values, and PyTorch for gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb

ONE_AXIS = [{}, {"n": 7, "axis": 0, "norm": "ortho"}, {"n": 2, "axis": 1, "norm": "forward"}]
SEVERAL = [{}, {"s": (3, 5), "axes": (2, 0), "norm": "ortho"}, {"axes": (1,), "norm": "forward"}]
every_case = pytest.mark.parametrize(
    ("name", "options"),
    [(name, o) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft") for o in ONE_AXIS]
    + [(name, o) for name in ("fftn", "ifftn", "rfftn", "irfftn") for o in SEVERAL],
    ids=str,
)


def signal(shape, real):
    parts = np.random.default_rng(0).normal(size=(2, *shape))
    return parts[0] if real else parts[0] + 1j * parts[1]


def input_of(name):
    return signal((3, 4, 5), real=name in ("rfft", "rfftn", "ihfft", "fftn"))


@every_case
def test_values_match_numpy(name, options, device):
    found, expected = (getattr(xp.fft, name)(input_of(name), **options) for xp in (pb, np))
    assert_allclose(found.numpy(), expected, atol=1e-12, strict=True)


@every_case
def test_gradients_match_pytorch(name, options):
    torch = pytest.importorskip("torch")
    x = torch.tensor(input_of(name), requires_grad=True)
    renamed = {"dim" if key in ("axis", "axes") else key: value for key, value in options.items()}
    y = getattr(torch.fft, name)(x, **renamed)
    dy = signal(y.shape, real=not y.is_complex())
    y.backward(torch.tensor(dy))
    (found,) = pb.vjp(lambda x: getattr(pb.fft, name)(x, **options), input_of(name))[1](dy)
    assert_allclose(found.numpy(), x.grad.resolve_conj().numpy(), atol=1e-12)


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies_and_shifts(n, device):
    for name in "fftfreq", "rfftfreq":
        found = getattr(pb.fft, name)(n, d=0.1, dtype=pb.float64)
        assert_allclose(found.numpy(), getattr(np.fft, name)(n, d=0.1), rtol=1e-15)
    x = np.arange(3 * n).reshape(3, n)
    for name in "fftshift", "ifftshift":
        for axes in None, -1:
            found, expected = (getattr(xp.fft, name)(x, axes=axes) for xp in (pb, np))
            assert found.tolist() == expected.tolist()


def test_narrow_input_becomes_single_precision():
    for dtype in "int8", "float16", "float32":
        assert pb.fft.rfft(pb.ones(4, dtype)).dtype == pb.complex64


@pytest.mark.parametrize(
    ("name", "x", "options", "error"),
    [
        ("fft", [], {}, pb.ShapeError),
        ("fft", [1.0], {"n": -1}, pb.ShapeError),
        ("ifft", [1.0], {"axis": 1}, pb.AxisError),
        ("hfft", [1.0, 2.0], {"norm": "unit"}, ValueError),
        ("rfft", [1j], {}, pb.DtypeError),
        ("irfft", [1j], {}, pb.ShapeError),
        ("fftn", [[1.0]], {"s": (1, 1), "axes": (0,)}, pb.ShapeError),
        ("rfftn", [1.0], {"axes": ()}, pb.AxisError),
        ("fftfreq", 0, {}, pb.ShapeError),
    ],
)
def test_bad_input(name, x, options, error):
    with pytest.raises(error, match=f"^{name}: "):
        getattr(pb.fft, name)(x, **options)
