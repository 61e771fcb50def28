"""Data to and from a GPU: host memory, DLPack, and a second card."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim


@pytest.fixture
def pinned(cupy):
    array = np.frombuffer(cupy.cuda.alloc_pinned_memory(64), "f", 16)
    array[...] = np.arange(16)
    return array


@pytest.mark.parametrize("part", [np.s_[:], np.s_[3:9], np.s_[::2], np.s_[5, ...]], ids=str)
def test_a_later_write_to_pinned_memory_does_not_show(pinned, part):
    x = pb.asarray(pinned[part])
    pinned[...] = -1
    np.testing.assert_array_equal(x.numpy(), np.arange(16)[part])


def test_a_pinned_tensor_of_another_library_is_host_data(pinned):
    class Pinned:
        def __dlpack_device__(self):
            return 3, 0

        def __dlpack__(self, **options):
            return pinned.__dlpack__(**options)

    assert pb.from_dlpack(Pinned()).device == "cpu"
    assert pb.asarray(Pinned(), device="cpu").tolist() == [*range(16)]
    assert (pb.ones(16) * Pinned()).device == pb.asarray(Pinned()).device == "cuda"


class Foreign:
    """An array of another library, which offers only the named attributes."""

    def __new__(cls, array, *names):
        members = {name: property(lambda _, name=name: getattr(array, name)) for name in names}
        if "__dlpack__" in names:
            members = {name: staticmethod(getattr(array, name)) for name in names}
        return type("Foreign", (), members)()


@pytest.mark.parametrize(
    "names", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)], ids=repr
)
def test_another_librarys_array_is_copied_or_shared(cupy, names):
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.arange(6.0).reshape(2, 3).T
        copied, shared = (pb.asarray(Foreign(array, *names), copy=c) for c in (None, False))
        array += 1
        assert shared.tolist() == [[1, 4], [2, 5], [3, 6]]
    assert copied.tolist() == [[0, 3], [1, 4], [2, 5]] and copied.device == "cuda"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64"])
def test_export_shares_unless_a_copy_is_asked_for(cupy, dtype):
    x = pb.asarray([[0, 1, 0], [1, 1, 0]]).astype(dtype).T
    for copy in None, False, True:
        array = cupy.from_dlpack(x, copy=copy)
        assert (array.data.ptr == x._data.data.ptr) != bool(copy)
        np.testing.assert_array_equal(array.get(), x.numpy(), strict=True)


def test_a_reversed_view_is_exported_as_a_copy(cupy):
    x = pb.arange(6.0).reshape(2, 3)[::-1, ::-1]
    array = cupy.from_dlpack(x)
    assert min(array.strides) > 0 and array.tolist() == [[5, 4, 3], [2, 1, 0]]
    with pytest.raises(BufferError, match="a reversed view on cuda cannot be shared"):
        cupy.from_dlpack(x, copy=False)


def test_export_to_the_host(cupy):
    x = pb.arange(6.0).reshape(2, 3)[::-1]
    assert np.from_dlpack(x, device="cpu").tolist() == x.tolist()
    with pytest.raises(BufferError, match="cannot be shared with the host"):
        np.from_dlpack(x, device="cpu", copy=False)
    with pytest.raises(IndexError, match="index 9"):
        np.from_dlpack(pb.take(x, pb.asarray([9])), device="cpu")


def test_an_update_leaves_an_exported_value_alone(cupy):
    w, sgd = pb.Variable([1.0, 2.0]), optim.SGD(1.0)
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.from_dlpack(w)
    sgd.apply_gradients([(pb.ones(2), w)])
    assert (array.tolist(), w.tolist()) == ([1, 2], [0, 1])


def test_an_empty_tensor_makes_the_round_trip(cupy):
    assert pb.from_dlpack(cupy.from_dlpack(pb.zeros((0, 3)))).shape == (0, 3)
    assert pb.asarray(np.zeros((2, 0))).numpy().shape == (2, 0)


@pytest.fixture
def second(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("no GPU beside the first")
    return "cuda:1"


def train(device):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(4, 6, 6, 2)).astype("f"), rng.integers(0, 3, 4)
    shapes = (3, 3, 2, 4), (4, 3), (5, 3)
    weights = [pb.Variable(rng.normal(size=shape).astype("f"), device) for shape in shapes]
    adam = optim.Adam(0.1)

    @pb.jit
    def step(x, labels):
        with pb.Tape() as tape:
            pooled = pb.sort(nn.conv2d(x, weights[0]), axis=1).mean((1, 2))
            loss = nn.cross_entropy(pooled @ weights[1] + nn.embedding(weights[2], labels), labels)
        adam.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    batches = pb.io.batches((x, labels), 4, shuffle=False, epochs=5, device=device)
    return [step(*batch).item() for batch in batches]


@pytest.mark.parametrize("current", [0, 1])
def test_training_on_the_card_that_is_not_current(cupy, second, current):
    with cupy.cuda.Device(current), cupy.cuda.Stream(non_blocking=True) as stream:
        found = train(f"cuda:{1 - current}")
        assert (cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()) == (current, stream)
    np.testing.assert_allclose(found, train("cpu"), rtol=1e-4)


def test_values_and_gradients_cross_between_cards(cupy, second):
    def f(x):
        return ((x * x).to_device(second) * 3).sum()

    for transform in (lambda f: f), pb.jit:
        gradient = transform(pb.grad(f))(pb.asarray([1.0, 2.0]))
        assert (gradient.device, gradient.tolist()) == ("cuda", [6, 12])
    with cupy.cuda.Device(1):
        array = cupy.ones(2)
    assert pb.asarray(array).device == second and cupy.from_dlpack(pb.asarray(array)).device.id == 1
    with pytest.raises(pb.DeviceError, match="on cuda and cuda:1"):
        pb.ones(2) + array


def test_each_card_has_its_own_fault(second):
    bad = pb.take(pb.ones(3, device=second), [7])
    assert pb.ones(1).item() == 1
    with pytest.raises(IndexError, match="index 7"):
        bad.item()


def test_debug_nans_looks_on_the_right_card(second):
    with pb.debug_nans(), pytest.raises(FloatingPointError, match="log made a NaN"):
        pb.log(pb.full(2, -1.0, device=second))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_write_to_an_exported_gradient_reaches_no_later_one(cupy, shape):
    gradient = pb.grad(lambda x: (x + 1).sum())
    cupy.from_dlpack(gradient(pb.ones(shape)))[...] = 5
    assert gradient(pb.ones(shape)).numpy().max() == 1


def test_a_copy_of_shared_memory_is_its_own(cupy):
    array = cupy.zeros(3)
    shared = pb.from_dlpack(array)
    kept, variable = shared.copy(), pb.Variable(shared)
    array += 1
    assert [x.numpy().max() for x in (shared, kept, variable)] == [1, 0, 0]


def test_compiled_loops_on_a_card_that_is_not_current(second):
    def f(x):
        sums = pb.scan(lambda total, row: (total + row,) * 2, 0.0, x)[1]
        return pb.while_loop(lambda a: a[0] < 9, lambda a: a * a + 1, sums, max_steps=5).sum()

    host = np.arange(3, dtype="f") / 4
    found = pb.jit(pb.grad(f))(pb.asarray(host, device=second))
    np.testing.assert_allclose(found.numpy(), pb.grad(f)(pb.asarray(host, device="cpu")), rtol=1e-5)
