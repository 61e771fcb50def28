"""Long chains of ops, and many steps with the cycle collector off."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim

slow = pytest.mark.slow


def chain(x, ops):
    for _ in range(ops // 2):
        x = pb.sin(x) * 1.0001
    return x


def chain_and_slopes(x, ops):
    """The value and its first two derivatives, by hand."""
    first, second = np.ones_like(x), np.zeros_like(x)
    for _ in range(ops // 2):
        second = 1.0001 * (np.cos(x) * second - np.sin(x) * first**2)
        x, first = np.sin(x) * 1.0001, 1.0001 * np.cos(x) * first
    return x, first, second


@pytest.mark.parametrize(
    ("way", "ops"),
    [
        ("grad", 5_000),  # beyond Python's limit on recursion
        *(pytest.param(way, 200_000, marks=slow) for way in ("grad", "tape", "jvp", "jit")),
        pytest.param("second", 50_000, marks=slow),
    ],
)
def test_a_long_chain(way, ops):
    start = np.array([0.01, -0.03])
    x, (_, first, second) = pb.asarray(start), chain_and_slopes(start, ops)
    if way == "tape":
        with pb.Tape(persistent=True) as tape:
            tape.watch(x)
            y = chain(x, ops)
        found = tape.gradient(y, x)
        del tape  # which frees the whole chain at once
    elif way == "jvp":
        found = pb.jvp(lambda x: chain(x, ops), (x,), (pb.ones_like(x),))[1]
    elif way == "jit":
        # Half forward and half backward. Its generated kernels are not what is tested here.
        with pb.kernels("reference"):
            found, first = pb.jit(pb.grad(chain))(x, ops // 2), chain_and_slopes(start, ops // 2)[1]
    else:
        found = (pb.grad(pb.grad(chain)) if way == "second" else pb.grad(chain))(x, ops)
    np.testing.assert_allclose(found.numpy(), second if way == "second" else first, rtol=1e-8)


def training_step():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.BatchNorm(8), nn.Dropout(0.1))
    adam, variables = optim.Adam(), model.trainable_variables()

    def step(ids, rate):
        adam.lr = rate
        with pb.Tape() as tape:
            loss = nn.cross_entropy(pb.checkpoint(nn.gelu)(model(ids)), ids % 8)
        pairs = zip(tape.gradient(loss, variables), variables, strict=True)
        adam.apply_gradients(optim.clip_by_global_norm(pairs, 1.0))
        return loss

    return step


def transforms_step():
    @pb.custom_gradient
    def square(x):
        return x * x, lambda dy: 2 * x * dy

    def step(ids, rate):
        x = ids * rate
        with pb.Tape() as tape:  # whose gradient is never taken
            tape.watch(x)
            y = pb.vmap(pb.checkpoint(pb.checkpoint(square)))(x)
            return pb.jvp(pb.vmap(pb.grad(square)), (y,), (y,))[1].sum()

    return step


@pytest.mark.parametrize("steps", [20, pytest.param(10_000, marks=slow)])
@pytest.mark.parametrize("make", [training_step, transforms_step])
@pytest.mark.parametrize("mode", ["eager", pytest.param("jit", marks=slow)])
def test_memory_is_flat_without_the_cycle_collector(mode, make, steps):
    step = pb.jit(make()) if mode == "jit" else make()
    batches = pb.io.batches(np.arange(50), 10, epochs=None, prefetch=0)
    # Every rate is new, which fills the bounded cache of numbers while it warms up.
    long = steps > 1000
    rates = iter(np.linspace(1e-3, 1e-4 if long else 1e-3, 2 * steps).tolist())

    def memory_after(count):
        """Objects in cycles, Python's blocks, and resident pages, which include native memory."""
        for _ in range(count):
            step(next(batches), next(rates)).item()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        # Collecting also empties Python's lists of free tuples, which count as blocks.
        return gc.collect(), sys.getallocatedblocks(), pages

    gc.disable()
    try:
        _, blocks, pages = memory_after(1200 if long else 5)
        cycles, blocks_after, pages_after = memory_after(steps)
    finally:
        gc.enable()
    assert cycles == 0
    if long:
        assert blocks_after - blocks < steps / 20 and pages_after - pages < steps / 20
