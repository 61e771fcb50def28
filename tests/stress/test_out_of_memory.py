"""A MemoryError names the function, the bytes and the device, and the engine goes on."""

import sys

import pytest

import pullback as pb
from stress.fresh_process import run_python

# More than any machine can address; then more than fits the 64 bits that count it.
PETA, BEYOND = 10**15, 2**32


def spread(*shape):
    return pb.broadcast_to(pb.asarray(1.0), shape)


ABSURD = {
    "full": (lambda: pb.zeros(PETA), 4 * PETA),
    "full, wrapping to 0": (lambda: pb.zeros((BEYOND, BEYOND)), 4 * BEYOND**2),
    "full, one long axis": (lambda: pb.ones(10**30), 4 * 10**30),
    "iota": (lambda: pb.arange(PETA), 8 * PETA),
    "add": (lambda: spread(PETA) + 1, 4 * PETA),
    "add, wrapping to 0": (lambda: spread(BEYOND, 1) + spread(BEYOND), 4 * BEYOND**2),
    "matmul": (lambda: spread(1 << 24, 1) @ spread(1, 1 << 25), 4 << 49),
    "random_uniform": (lambda: pb.random.uniform(PETA), 4 * PETA),
}


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("case", ABSURD)
def test_absurd_sizes(device, case, kernels, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # slow beside the objects of all the tests
    (make, size), name = ABSURD[case], case.split(",")[0]
    if device == "cuda":
        message = rf"^{name}: (?=.*on cuda).* [\d,]{{15,}} bytes"
    elif (name, kernels) == ("random_uniform", "reference"):  # it fails at an array of its own
        message = rf"^{name}: cannot allocate [\d,]{{15,}} bytes on {device} "
    else:
        message = f"^{name}: cannot allocate {size:,} bytes on {device} "
    with pb.kernels(kernels), pytest.raises(MemoryError, match=message):
        make()
    assert pb.ones(3).tolist() == [1, 1, 1]


def test_jit_names_itself_and_its_block_of_memory(device):
    @pb.jit
    def outer(x):
        return pb.sort(x[:, None] * x)[0, :2]

    with pytest.raises(
        MemoryError, match=rf"^jit\(outer\): (?=.*on {device}).* [\d,]{{15,}} bytes"
    ):
        outer(pb.broadcast_to(pb.asarray(1.0), (1 << 23,)))


def test_an_error_without_a_size_still_names_the_op():
    def reference(x):
        raise MemoryError

    with pytest.raises(MemoryError, match=r"^greedy: no memory is left on cpu\.$"):
        pb.Op("greedy", lambda x: x, reference=reference)(pb.ones(1))


CAPPED = """
    import contextlib, resource
    import numpy as np
    import pytest
    import pullback as pb
    from pullback_kernels.runtime.cpu import launches, memory, recording

    MB, FLOATS = 1 << 20, 1 << 18

    @contextlib.contextmanager
    def room(megabytes):
        with open("/proc/self/statm") as sizes:
            mapped = int(sizes.read().split()[0]) * resource.getpagesize()
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (mapped + megabytes * MB, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)

    def fails_and_then_works(work, message):
        work()
        memory.release()
        with room(30), pytest.raises(MemoryError, match=message):
            work()
        work()
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on addresses")


@linux
@pytest.mark.slow
def test_a_real_shortage():
    code = """
        x, host = pb.ones(80 * FLOATS), np.ones(80 * FLOATS, "f")
        size = f"cannot allocate {80 * MB:,} bytes on"
        fails_and_then_works(lambda: pb.zeros(x.shape), f"^full: {size} cpu")
        fails_and_then_works(lambda: pb.asarray(host), f"^asarray: {size} cpu")
        with pb.device("cuda-sim"):
            fails_and_then_works(lambda: pb.zeros(x.shape), f"^full: {size} cuda-sim")
        fails_and_then_works(lambda: x + 1, f"^add: {size} cpu")
        with pb.kernels("reference"):
            fails_and_then_works(lambda: x + 1, f"^add: {size} cpu")

        def scratch(x, y):
            launches.workspace((80 * MB,), memory.BYTE)

        op = pb.Op("scratch", lambda x: x, cpu=scratch)
        fails_and_then_works(lambda: op(pb.ones(1)), f"^scratch: {size} cpu")

        square = pb.ones((5120, 1))
        def product(a):
            return (a @ a.T).max()
        message = rf"^jit.product.: cannot allocate 10\\d,\\d{{3}},\\d{{3}} bytes on cpu"
        fails_and_then_works(lambda: pb.jit(product)(square), message)
    """
    run_python(CAPPED, code)


@linux
@pytest.mark.slow
def test_idle_memory_and_garbage_are_given_back_first():
    code = """
        import gc

        x = pb.ones(40 * FLOATS)

        def by_reference():
            with pb.kernels("reference"):
                return x + 1

        works = [
            lambda: x + 1,
            by_reference,
            lambda: x.numpy(),
            lambda: np.array(x),
            lambda: pb.zeros(x.shape, device="cuda-sim"),
        ]
        gc.disable()
        for work in works:
            work()
            for in_a_cycle in False, True:
                memory.release()
                held = [pb.ones(200 * FLOATS)]
                held += [held] * in_a_cycle
                del held
                with room(30):
                    work()
                gc.collect()

        # There is room for the result, but none for the stand-ins that a recording takes.
        x - 1
        memory.release()
        with room(60):
            assert [(x - 1)[-1].item() for _ in range(3)] == [0, 0, 0]
    """
    run_python(CAPPED, code)
