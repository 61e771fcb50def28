"""Softmax cross-entropy, a row at a time, so that the later passes over a row hit the cache."""

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from pullback_kernels.loss.reference import BAD_LABEL
from pullback_kernels.runtime.cpu import host, pool, simd
from pullback_kernels.runtime.cpu.kernel import share, specialized
from pullback_kernels.runtime.cpu.pointers import load, prefetch, store
from pullback_kernels.runtime.cpu.simd import lane_sum, splat
from pullback_kernels.runtime.cpu.vector_math import exp, log

Array = NDArray[Any]

LEAST_WORK = 1 << 13


def cross_entropy(logits: Array, labels: Array, losses: Array) -> None:
    BAD_LABEL.clamp(labels, 0, logits.shape[-1])
    _launch(_forward, logits, labels, losses)


def cross_entropy_bp(logits: Array, labels: Array, dy: Array, dlogits: Array) -> None:
    _launch(_backward, logits, labels, dy, dlogits)


def _launch(kernel: Any, logits: Array, labels: Array, *rest: Array) -> None:
    tasks = pool.task_count(logits.size, LEAST_WORK)
    sizes = tasks, labels.size, logits.shape[-1]
    kernel(host.lanes(logits.itemsize))(tasks, *sizes, logits, labels, *rest)


@simd.primitive
def row_max(row: Any, length: Any, lanes: int) -> Any:
    top = simd.Local(simd.constant(-math.inf, row.dtype, lanes))
    for j in simd.loop(0, length, lanes):
        top.value = simd.maximum(top.value, load(row + j, lanes, length - j, -math.inf))
    return simd.lane_max(top.value)


@specialized
def _forward(lanes: int) -> Callable[..., None]:
    def cross_entropy(
        task: int, scratch: Any, tasks: int, rows: int, n: int, logits: Any, labels: Any, out: Any
    ) -> None:
        first, end = share(task, tasks, rows)
        for i in range(first, end):
            row = logits + i * n
            top = row_max(row, n, lanes)
            total = exp(load(row, lanes, n, -math.inf) - top)
            for j in range(lanes, n, lanes):
                prefetch(row + n + j, 2)  # the next row arrives while this one computes
                total += exp(load(row + j, lanes, n - j, -math.inf) - top)
            out[i] = log(lane_sum(total)) - (row[labels[i]] - top)

    return cross_entropy


@specialized
def _backward(lanes: int) -> Callable[..., None]:
    def cross_entropy_bp(
        task: int,
        scratch: Any,
        tasks: int,
        rows: int,
        n: int,
        logits: Any,
        labels: Any,
        dy: Any,
        dlogits: Any,
    ) -> None:
        first, end = share(task, tasks, rows)
        for i in range(first, end):
            row, out = logits + i * n, dlogits + i * n
            if dy[i] == 0:
                for j in range(0, n, lanes):
                    store(out + j, splat(0, lanes), n - j)
                continue
            top = row_max(row, n, lanes)
            total = exp(load(row, lanes, n, -math.inf) - top)
            store(out, total, n)
            for j in range(lanes, n, lanes):
                prefetch(row + n + j, 2)
                weight = exp(load(row + j, lanes, n - j, -math.inf) - top)
                store(out + j, weight, n - j)
                total += weight
            scale = dy[i] / lane_sum(total)
            for j in range(0, n, lanes):
                store(out + j, load(out + j, lanes, n - j) * scale, n - j)
            if 0 <= labels[i] < n:
                out[labels[i]] -= dy[i]

    return cross_entropy_bp
