import numpy as np
import pytest

import pullback as pb
from pullback import nn


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "float32"),
        (1, "int64"),
        (True, "bool"),
        (1j, "complex64"),
        ([[1, 2.0]], "float32"),
        ([], "float32"),
        (range(3), "int64"),
        (np.zeros(2), "float64"),
        (np.zeros(2, ">f4"), "float32"),
        (np.float64(1), "float64"),
        ([np.zeros(2), np.ones(2)], "float64"),
        ([pb.ones((), "float64"), 0.1], "float64"),
    ],
)
def test_default_dtypes(value, dtype):
    assert pb.asarray(value).dtype == dtype


@pytest.mark.parametrize(
    ("dtype", "other", "result"),
    [
        ("float32", 0.1, "float32"),
        ("float32", np.float64(0.1), "float32"),
        ("float32", np.ones(1, "int64"), "float32"),
        ("float32", np.ones(1), "float64"),
        ("float16", [1.0], "float16"),
        ("float64", 1j, "complex128"),
        ("int8", 1, "int8"),
        ("int64", 0.5, "float32"),
        ("uint8", np.ones(1, "int8"), "int16"),
        ("bool", 2, "int64"),
    ],
)
def test_promotion(dtype, other, result):
    x = pb.ones(1, dtype)
    assert (x * other).dtype == (other * x).dtype == result


@pytest.mark.parametrize("tenth", [0.1, [0.1]])
def test_python_numbers_lose_nothing_beside_float64(device, tenth):
    x = pb.ones(1, "float64")
    assert (x * tenth).item() == pb.where(x < 0, x, tenth).item() == 0.1


def test_the_sign_of_zero_survives():
    assert [(1 / (pb.ones(()) * zero)).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]


@pytest.mark.parametrize("bad", ["1.0", object(), None, {"a": 1}, [1, "a"], np.array(["a"]), {1}])
def test_other_objects_say_what_is_accepted(bad):
    with pytest.raises(TypeError, match=r"sin: cannot make a tensor from .* may be a tensor"):
        pb.sin(bad)


def test_ragged_lists_and_numbers_that_do_not_fit():
    with pytest.raises(ValueError, match=r"add: the nested lists \[\[1\], \[2, 3\]\] are ragged"):
        pb.add([[1], [2, 3]], 1)
    with pytest.raises(OverflowError, match="add: 300 does not fit in uint8"):
        pb.ones(1, "uint8") + 300
    with pytest.raises(OverflowError):
        pb.asarray([300], "uint8")
    with pytest.raises(TypeError, match="mask"):
        pb.asarray(np.ma.masked_array([1.0], [True]))
    with pytest.raises(pb.DtypeError, match="'float7' is not a dtype"):
        pb.zeros(1, "float7")


def test_arrays_are_copied_unless_asked():
    array = np.zeros(3)
    copied, shared = pb.asarray(array), pb.asarray(array, copy=False)
    array[0] = 1
    assert (copied[0].item(), shared[0].item()) == (0, 1)
    with pytest.raises(ValueError, match="needs a copy"):
        pb.asarray(array, "float32", copy=False)


def test_dlpack_objects():
    class Foreign:
        array = np.arange(3.0)
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert (pb.asarray(Foreign()) + Foreign()).tolist() == [0, 2, 4]


def test_host_data_follows_the_tensors():
    x = pb.ones((2, 2), device="cuda-sim")
    with pb.kernels("reference"):
        results = (
            np.ones(2, "f") + x,
            x @ [1, 2],
            nn.cross_entropy(x, [0, 1]),
            pb.concat([[[1, 2]], x]),
        )
    assert [y.device for y in results] == ["cuda-sim"] * 4


def test_two_devices_are_an_error():
    with pytest.raises(pb.DeviceError, match="add: its tensors are on cpu and cuda-sim"):
        pb.ones(1) + pb.ones(1, device="cuda-sim")
    with pytest.raises(pb.DeviceError, match="unknown device 'gpu'"):
        pb.ones(1, device="gpu")


def test_a_missing_gpu_is_never_replaced():
    with pytest.raises(pb.DeviceError, match=r"cuda needs|there is no cuda:99"):
        pb.ones(1, device="cuda:99")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.ones(2) + pb.ones(3), r"add: the shapes \(2,\) and \(3,\) do not broadcast"),
        (lambda: pb.ones((2, 3)) @ pb.ones((2, 3)), r"matmul: .*\(2, 3\) and \(2, 3\)"),
        (lambda: pb.ones(6).reshape(4, -1), r"reshape: .*\(6,\) into \(4, -1\)"),
        (lambda: pb.ones(6).sum(1), "sum: axis 1 is out of range"),
        (lambda: pb.ones((2, 2)).mean((0, -2)), "mean: .* twice"),
        (lambda: pb.zeros(-1), "negative"),
        (
            lambda: nn.conv2d(pb.ones((8, 3, 9, 9)), pb.ones((3, 3, 3, 4))),
            "conv2d: x has 9 .* NCHW",
        ),
        (
            lambda: nn.conv2d(pb.ones((1, 2, 2, 1)), pb.ones((3, 3, 1, 1))),
            "conv2d: .* does not fit",
        ),
        (lambda: nn.max_pool2d(pb.ones((1, 2, 2, 1)), 2, 0), "max_pool2d: the stride .* not 0"),
        (lambda: nn.max_pool2d(pb.ones((1, 2, 2, 1)), 2, 1, 2), "max_pool2d: .* only padding"),
    ],
)
def test_shape_errors_name_the_op_and_the_values(call, message):
    with pytest.raises(pb.ShapeError, match=message):
        call()


@pytest.mark.parametrize("given", ["float32", "int64", "bool"])
def test_a_tensor_converts_to_float64(given):
    one = pb.ones((), given)
    assert pb.asarray(one, "float64").dtype == pb.full(2, one, dtype="float64").dtype == "float64"


def test_numpy_makes_an_array_on_the_device_of_like(device):
    like = pb.ones(1)
    with pb.device("cpu"):
        assert np.zeros(3, like=like).device == device
