"""Pullback's work stays in order with the streams that users bring."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback_kernels.runtime.cuda import streams

N = 1000


@pytest.fixture(params=["non-blocking", "blocking", "per thread"])
def stream(cupy, request):
    kind = request.param
    return cupy.cuda.Stream(non_blocking=kind == "non-blocking", ptds=kind == "per thread")


@pytest.fixture
def side(cupy):
    return cupy.cuda.Stream(non_blocking=True)


def fresh():
    """Values that no earlier test has left in the pool."""
    fresh.count = getattr(fresh, "count", 0) + 1
    return np.arange(N, dtype="f") + fresh.count


def assert_equal(found, expected):
    np.testing.assert_array_equal(found.get() if hasattr(found, "get") else found.numpy(), expected)


def test_made_inside_and_used_after(stream):
    host = fresh()
    with stream:
        y = pb.asarray(host) * 2
    assert_equal(y + 1, 2 * host + 1)


def test_made_before_and_used_inside(stream):
    x = pb.asarray(host := fresh()) * 2
    with stream:
        assert_equal(x + 1, 2 * host + 1)


def test_from_one_stream_to_another_that_outlives_it(cupy, side):
    with cupy.cuda.Stream(non_blocking=True):
        x = pb.asarray(host := fresh()) * 2
    with side:
        assert_equal(pb.sort(-x)[::-1], -2 * host)


def test_the_host_waits_for_none_of_it(cupy, side, stand_in):
    array, before = cupy.asarray(fresh()), stand_in.counts().waits
    x = pb.asarray(array)
    with side:
        y = cupy.from_dlpack(x * pb.asarray(fresh()))
    pb.asarray(y) + 1
    assert stand_in.counts().waits == before


def test_the_users_own_work_comes_before_and_after_an_op(cupy, stream):
    host = fresh()
    with stream:
        array = cupy.zeros(N, "f")
        shared = pb.from_dlpack(array)
        array += cupy.asarray(host)
        y = shared * 2
        array[...] = -1
        stream.synchronize()
    assert_equal(y, 2 * host)


@pytest.mark.parametrize("driver", ["recent", "before CUDA 12.5"])
def test_an_array_from_a_stream_that_pullback_never_saw(cupy, side, driver, monkeypatch):
    if driver != "recent":
        monkeypatch.setattr(streams, "_driver", lambda: None)
    with side:
        array = cupy.asarray(host := fresh()) * 2
    x = pb.asarray(array)
    with side:
        array[...] = -1
    side.synchronize()
    assert_equal(x, 2 * host)


def test_an_array_of_the_default_stream_used_inside(cupy, side):
    array = cupy.asarray(host := fresh()) * 2
    with side:
        assert_equal(pb.add(array, 1), 2 * host + 1)


@pytest.mark.parametrize("born_inside", [False, True])
def test_memory_is_not_reused_while_another_stream_reads_it(cupy, side, born_inside):
    birth, use = (side, cupy.cuda.Stream.null)[:: 1 if born_inside else -1]
    with birth:
        x = pb.asarray(host := fresh())
    with use:
        y = x * 2
    del x
    with birth:
        others = [cupy.full(N, -1, "f") for _ in range(8)]
    birth.synchronize()
    assert_equal(y, 2 * host)
    assert_equal(others[0], -1)


def test_lent_memory_is_not_reused_while_the_borrower_reads_it(cupy, side):
    x = pb.asarray(host := fresh())
    with side:
        doubled = cupy.from_dlpack(x) * 2
    del x
    assert sum(pb.full(N, -1.0) for _ in range(8))[0].item() == -8
    with side:
        assert_equal(doubled, 2 * host)


def test_a_compiled_step_keeps_every_update(cupy, stream):
    total = pb.Variable(np.zeros((8, 8), "f"))

    @pb.jit
    def step(x):
        total.assign(total + nn.softmax(x @ x) @ x)

    x = pb.ones((8, 8))
    for context in contextlib.nullcontext(), stream, contextlib.nullcontext():
        with context:
            for _ in range(3):
                step(x)
    assert_equal(total, 9)


def test_calls_on_two_streams_do_not_share_a_frame(cupy, side):
    chain = pb.jit(lambda x: (x @ x + 1) @ x - (x @ x).T)
    inputs = [np.full((4, 4), i, "f") for i in range(8)]
    results = []
    for i, x in enumerate(inputs):
        with side if i % 2 else contextlib.nullcontext():
            results.append(chain(pb.asarray(x)))
    for x, y in zip(inputs, results, strict=True):
        assert_equal(y, (x @ x + 1) @ x - (x @ x).T)


def train(rounds=6):
    w, sgd = pb.Variable(np.zeros((4, 3), "f"), "cuda"), optim.SGD(0.5)

    @pb.jit
    def step(x, labels):
        with pb.Tape() as tape:
            loss = nn.cross_entropy(x @ w, labels)
        sgd.apply_gradients(zip(tape.gradient(loss, [w]), [w], strict=True))

    data = np.eye(4, dtype="f")[np.arange(8 * rounds) % 4], np.arange(8 * rounds) % 4 % 3
    for batch in pb.io.batches(data, 8, seed=0, device="cuda"):
        step(*batch)
    return w.T.numpy()


def test_a_stream_chosen_with_use_stays_current(cupy, side):
    expected = train()
    try:
        side.use()
        found = train()
        next(pb.io.batches(np.arange(4), 2, prefetch=0))
        assert cupy.cuda.get_current_stream() is side
    finally:
        cupy.cuda.Stream.null.use()
    np.testing.assert_array_equal(found, expected)


def test_the_stream_stays_current_after_an_error(cupy, side):
    def fail(x, y):
        raise ZeroDivisionError

    with side:
        with pytest.raises(ZeroDivisionError):
            pb.Op("fail", lambda x: x, cuda=fail)(pb.ones(1))
        assert cupy.cuda.get_current_stream() is side
    assert cupy.cuda.get_current_stream().ptr == 0


def test_batches_begun_on_one_stream_and_used_on_others(cupy, side):
    host = fresh()
    with side:
        batches = pb.io.batches(host, 100, shuffle=False)
    parts = []
    for batch in batches:
        with cupy.cuda.Stream(non_blocking=True):
            parts.append(batch * 2)
    assert_equal(pb.concat(parts), 2 * host)


def test_threads_with_a_stream_each(cupy):
    def work(_):
        with cupy.cuda.Stream(non_blocking=True):
            return train()

    expected = train()
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(work, range(3)):
            np.testing.assert_array_equal(found, expected)


def test_an_index_out_of_range_is_reported_on_another_stream(side):
    with side:
        y = pb.take(pb.ones(3), pb.asarray([5]))
    with pytest.raises(IndexError, match="index 5 is out of range"):
        y.numpy()


def test_waiting_leaves_another_threads_capture_whole(cupy, side):
    array, x = cupy.zeros(4), pb.ones(4)
    array += 0
    capturing, waited = threading.Event(), threading.Event()

    def capture():
        with side:
            side.begin_capture()
            cupy.add(array, 1, out=array)
            capturing.set()
            waited.wait(60)
            return side.end_capture()

    with ThreadPoolExecutor(1) as pool:
        graph = pool.submit(capture)
        capturing.wait(60)
        try:
            x.device.synchronize()
            with pb.profile():
                assert (x + 1).tolist() == [2] * 4
        finally:
            waited.set()
        graph.result().launch()
    assert array.tolist() == [1] * 4


def test_a_users_graph_may_hold_ops_and_compiled_calls(cupy, side):
    chain, pool = pb.jit(lambda x: (x @ x + 1) @ x - x @ x.T), cupy.cuda.MemoryPool()
    array = cupy.ones((4, 4), "f")
    x = pb.from_dlpack(array)
    with side:
        for _ in range(4):
            chain(x) * 2
        with cupy.cuda.using_allocator(pool.malloc):
            side.begin_capture()
            y = chain(x) * 2
            graph = side.end_capture()
        array[...] = 2
        graph.launch()
        assert_equal(y, 2 * (17 * 8 - 16))


def test_a_compiled_scan(stream):
    host = fresh()[:4]
    x = pb.asarray(host)
    with stream:
        y = pb.jit(lambda xs: pb.scan(lambda total, x: (total + x,) * 2, 0.0, xs)[1])(x)
    assert_equal(y, host.cumsum())


def test_shared_memory_is_not_reused_before_it_is_read(cupy, side):
    results = []
    for i in range(4):
        with side:
            x = pb.from_dlpack(cupy.full(N, i, "f")[::-1] if i % 2 else cupy.full(N, i, "f"))
        results.append(x[1:] + 1)
        del x
    side.synchronize()
    assert [y.numpy().max() for y in results] == [1, 2, 3, 4]
