"""Matrix products."""

from collections.abc import Iterator

from bench.cases.case import Case, call, normal
from pullback import nn


def products(m: int, k: int, n: int) -> Iterator[Case]:
    label, flops = f"{m}×{k}×{n}", 2 * m * k * n
    with_bias = normal((m, k), (k, n), (n,))
    peer = call(lambda torch, x, w, b: torch.addmm(b, x, w))
    yield Case(f"linear {label}", with_bias, call(nn.linear), peer, flops=flops)
    ours, peer = call(lambda dy, w: dy @ w.T), call(lambda _, dy, w: dy @ w.T)
    yield Case(f"linear dx {label}", normal((m, n), (k, n)), ours, peer, flops=flops)
    ours, peer = call(lambda x, dy: x.T @ dy), call(lambda _, x, dy: x.T @ dy)
    yield Case(f"linear dw {label}", normal((m, k), (m, n)), ours, peer, flops=flops)
