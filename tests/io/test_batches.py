"""Batches cover the data in a seeded order, and their thread never outlives them."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest

import pullback as pb
from pullback.io import batches

ROWS = np.arange(10)


def listed(data=ROWS, size=4, **options):
    return [batch.tolist() for batch in batches(data, size, **options)]


def workers():
    return [t for t in threading.enumerate() if t.name.startswith("pullback-prefetch")]


def watched(on_read):
    class Watched(np.ndarray):
        def __getitem__(self, rows):
            on_read(rows)
            return np.asarray(self)[rows]

    return ROWS.view(Watched)


def test_rows_stay_together_across_a_container(device):
    data = {
        "array": ROWS,
        "tensors": (pb.asarray(np.outer(ROWS, [1.0, 2.0])), pb.asarray(ROWS, device="cpu")),
        "text": ROWS.astype(str),
    }
    seen = []
    for batch in batches(data, 4, seed=1, device=device):
        rows, (wide, moved) = batch["array"].tolist(), batch["tensors"]
        assert {batch["array"].device, wide.device, moved.device} == {device}
        assert wide.tolist() == [[row, 2 * row] for row in rows]
        assert moved.tolist() == batch["text"].astype(int).tolist() == rows
        seen.append(rows)
    assert seen == listed(seed=1, device="cpu", prefetch=0)


def test_the_default_device_is_the_callers(device):
    assert next(batches(ROWS, 4)).device == device
    assert next(batches((ROWS, pb.asarray(ROWS, device="cpu")), 4))[0].device == "cpu"


def test_each_epoch_is_a_new_order_of_all_rows():
    found = listed(seed=0, epochs=2)
    assert list(map(len, found)) == [4, 4, 2] * 2
    first, second = np.concatenate(found).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == ROWS.tolist() != first != second
    assert found != listed(seed=1, epochs=2)
    assert listed(shuffle=False, drop_last=True) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert listed(ROWS[:0]) == []


def test_without_a_seed_the_order_follows_the_random_stream():
    runs = []
    for _ in range(2):
        pb.random.seed(3)
        runs.append([listed(), listed()])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize("start", [1, 3, 7, 9, 50])
def test_start_resumes_a_run(start):
    whole = listed(seed=5, epochs=3)
    assert listed(seed=5, epochs=3, start=start) == whole[start:]
    endless = batches(ROWS, 4, seed=5, epochs=None, start=start)
    assert [b.tolist() for b in itertools.islice(endless, len(whole[start:]))] == whole[start:]


def test_gradients_reach_a_tensor():
    gradient = pb.grad(lambda x: sum(pb.sum(b * b) for b in batches(x, 2)))([1.0, 2.0, 3.0])
    assert gradient.tolist() == [2, 4, 6]


def test_works_ahead_in_another_thread_and_no_further():
    readers, ahead = [], threading.Semaphore(0)
    data = watched(lambda rows: (readers.append(threading.current_thread()), ahead.release()))
    stream = batches(data, 1, prefetch=2)
    next(stream)
    assert all(ahead.acquire(timeout=30) for _ in range(3))
    assert not ahead.acquire(timeout=0.05)
    assert set(readers) == set(workers())
    stream.close()
    assert not workers()


def test_the_thread_ends_with_the_loop():
    unused = batches(ROWS, 2)
    assert not workers()
    assert len(list(unused)) == 5
    for _ in batches(ROWS, 2, epochs=None):
        assert workers()
        break
    assert not workers()


@pytest.mark.parametrize("prefetch", [0, 3])
def test_an_error_arrives_at_its_own_batch(prefetch):
    def fail(rows):
        if 4 in rows:
            raise OSError("the disk is gone")

    stream = batches(watched(fail), 2, shuffle=False, prefetch=prefetch)
    assert [next(stream).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="the disk is gone"):
        next(stream)
    assert not workers()


def test_a_program_exits_in_the_middle_of_a_stream():
    code = "import pullback as pb; s = pb.io.batches(pb.ones(9), 2, seed=0, epochs=None); next(s)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": ROWS, "y": ROWS[:3]}, {}, r"data\['x'\] has 10, data\['y'\] has 3"),
        ([1, 2], {}, r"data\[0\] must be an array"),
        ((), {}, "no arrays"),
        (ROWS, {"size": 0}, "size must be 1 or more"),
        (ROWS, {"size": 2.5}, "size must be an integer"),
        (ROWS, {"size": 11, "drop_last": True}, "10 rows do not make one batch of 11"),
        (ROWS[:0], {"epochs": None}, "0 rows"),
    ],
)
def test_bad_arguments_raise_at_the_call(data, options, message):
    with pytest.raises((TypeError, ValueError), match=f"batches: .*{message}"):
        batches(data, **{"size": 2, **options})


@pytest.mark.parametrize(("seed", "length"), [(0, 1), (5, 8), (2**100 + 3, 70_000)])
def test_the_order_is_a_plain_shuffle_by_the_raw_bits_of_pcg64(seed, length):
    for epoch, found in enumerate(pb.io.batches(np.arange(length), length, seed=seed, epochs=2)):
        words = np.random.PCG64([seed, epoch]).random_raw(length + 9).tolist()
        halves = (half for word in words for half in (word & 0xFFFFFFFF, word >> 32))
        order = list(range(length))
        for i in reversed(range(1, length)):
            j = next(j for half in halves if (j := half % (1 << i.bit_length())) <= i)
            order[i], order[j] = order[j], order[i]
        assert found.tolist() == order
