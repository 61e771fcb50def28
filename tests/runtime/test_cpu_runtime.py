"""The thread pool, the memory pool and the cache, under the conditions that users create."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback_kernels.runtime import cache
from pullback_kernels.runtime.cpu import memory

LARGE = 1 << 19


def run_python(code, **env):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done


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


def test_a_fork_after_the_kernels_have_run():
    code = f"""
        import os, pullback as pb
        def works():
            return (pb.ones({LARGE}) + 1).numpy().min() == 2
        assert works()
        if not (child := os.fork()):
            os._exit(0 if works() else 1)
        assert os.waitpid(child, 0)[1] == 0 and works()
    """
    run_python(code, PULLBACK_NUM_THREADS="3")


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


def test_out_of_memory_says_the_size():
    with pytest.raises(MemoryError, match="4,000,000,000,000,000 bytes on cpu"):
        pb.zeros(10**15)


def test_the_cache_survives_corruption_and_a_folder_it_cannot_write(tmp_path, monkeypatch):
    builds = []

    def get():
        return cache.cached("k", "key", lambda: builds.append(1) or b"code")

    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    assert (get(), get(), len(builds)) == (b"code", b"code", 1)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (get(), get(), len(builds)) == (b"code", b"code", 2)
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(entry / "under a file"))
    assert get() == b"code"
