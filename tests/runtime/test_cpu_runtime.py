"""The pool of threads, the pool of memory and recordings."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback_kernels.runtime.cpu import memory
from stress.fresh_process import run_python

LARGE = 1 << 19


def test_callers_on_many_threads():
    def work(number):
        x = pb.full(LARGE, float(number))
        for step in range(50):
            x = x + 1
            if step % 10 == 0:
                time.sleep(0.003)  # the workers fall asleep
        return np.unique(x.numpy()).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[number + 50] for number in range(8)]


def test_a_first_gradient_needs_no_compiler():
    run_python("""
        import sys, pullback as pb
        from pullback import nn, optim
        assert pb.grad(lambda x: nn.leaky_relu(x @ x))(pb.ones((2, 2))).sum().item() == 16
        assert not {"numba", "llvmlite", "cupy"} & set(sys.modules)
    """)


def test_without_numba_the_reference_serves_with_one_warning():
    done = run_python(f"""
        import sys, warnings
        sys.modules["numba"] = sys.modules["llvmlite"] = None
        warnings.simplefilter("always")
        import pullback as pb
        x = pb.ones(({LARGE} // 512, 512))
        assert pb.grad(lambda x: pb.nn.relu(x @ x.T))(x).max().item() == 2 * len(x)
    """)
    assert done.stderr.count("Numba cannot be imported") == 1


def test_pooled_memory_is_reused_only_when_no_view_is_left():
    array = memory.empty((LARGE,), pb.float32)
    view, address = array[5:].reshape(1, -1), memory.address(array)
    assert address == array.ctypes.data
    assert address % 64 == 0
    del array
    other = memory.empty((LARGE,), pb.float32)
    assert not np.shares_memory(view, other)
    del view
    assert memory.address(memory.empty((LARGE,), pb.float32)) == address


def test_a_recorded_launch_serves_other_arrays_numbers_and_strides():
    rng = np.random.default_rng(0)
    with pb.kernels("tuned"):
        for number in range(12):
            a, b = rng.normal(size=(2, 300, 300))
            x = pb.asarray(a)
            y = (x, pb.asarray(b), pb.asarray(b.T).T)[number % 3]
            b = y.numpy()
            np.testing.assert_array_equal((x * y * float(number)).numpy(), a * b * number)
            np.testing.assert_allclose((x @ y).sum(0).numpy(), (a @ b).sum(0), atol=1e-9)


def test_threads_share_a_recording_but_not_its_workspace():
    def work(number):
        x = pb.full((LARGE // 8, 8), float(number))
        return {total for _ in range(200) for total in x.sum(0).tolist()}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{n * LARGE / 8} for n in range(4)]


def test_a_recording_checks_labels_before_its_later_kernels_run():
    w, sgd = pb.Variable(np.zeros((64, 40), "f")), pb.optim.SGD(0.1)

    def step(labels):
        sgd.apply_gradients(sgd.compute_gradients(lambda: pb.nn.cross_entropy(w, labels), [w]))

    for run in step, pb.jit(step):
        for _ in range(5):
            run(np.arange(64) % 40)
        before = w.numpy()
        with pytest.raises(IndexError, match=r"cross_entropy.* 40"):
            run(np.arange(64))
        np.testing.assert_array_equal(w.numpy(), before)
        run(np.arange(64) % 40)
        assert (w.numpy() != before).all()
