"""Verifies each tuned kernel, then times it beside PyTorch and this machine's ceiling.

A kernel bound by memory is set against a threaded copy, and a product against a large SGEMM. The
ceiling is timed again in every row, taking turns with the kernel, since a shared machine drifts.
"""

import functools
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import pullback as pb
from bench import harness
from bench.cases import LARGE, Case, Run, all_cases
from pullback import devices
from pullback_kernels.runtime.cpu import host

# The largest error against float64, as a share of the largest value.
TOLERANCE = 2e-5


def copies(device: str, torch: Any) -> tuple[int, dict[str, Run]]:
    """The bytes that a large copy moves, and each way to make it."""
    xp = devices.find(device).xp
    source, target = xp.ones(LARGE, "float32"), xp.ones(LARGE, "float32")
    ways: dict[str, Run] = {"cupy": lambda: xp.copyto(target, source)}
    if device == "cpu":
        pool = ThreadPoolExecutor(host.threads())
        parts = [np.array_split(array, host.threads()) for array in (target, source)]
        ways = {"memcpy": lambda: list(pool.map(np.copyto, *parts))}
    if torch:
        ways["torch"] = functools.partial(
            torch.from_dlpack(target).copy_, torch.from_dlpack(source)
        )
    return 8 * LARGE, ways


def products(device: str, torch: Any, size: int | None) -> tuple[int, dict[str, Run]]:
    """The operations in a large float32 product, and each library's way to do it."""
    xp, n = devices.find(device).xp, size or (1536 if device == "cpu" else 8192)
    a = xp.asarray(np.random.default_rng(0).standard_normal((n, n), "f"))
    b, out = a.copy(), a.copy()
    ways: dict[str, Run] = {xp.__name__: lambda: xp.matmul(a, b, out=out)}
    if torch:
        left, right, result = map(torch.from_dlpack, (a, b, out))
        ways["torch"] = lambda: torch.mm(left, right, out=result)
    return 2 * n**3, ways


def fastest(ceiling: tuple[int, dict[str, Run]], device: str) -> tuple[int, str, Run]:
    work, ways = ceiling
    times = harness.race(ways, device, rounds=5)
    best = min(times, key=times.__getitem__)
    return work, best, ways[best]


def verified(case: Case, inputs: list[Any], device: str) -> Run:
    run = case.ours(*(pb.asarray(x, device=device) for x in inputs))
    wide = (pb.asarray(x, "float64" if x.dtype.kind == "f" else None, device) for x in inputs)
    with pb.kernels("reference"):
        expected = case.ours(*wide)().numpy()
    error = np.abs(run().numpy() - expected).max() / np.abs(expected).max()
    if not error < TOLERANCE:
        raise ArithmeticError(
            f"{case.name} is wrong: it is off by {error:.1e} of the largest value"
        )
    return run


def measure(case: Case, ceiling: tuple[int, str, Run], torch: Any, options: Any) -> harness.Row:
    inputs, work = case.inputs(), case.bytes or case.flops
    contenders: dict[str, Callable[[], Any]] = {"ours": verified(case, inputs, options.device)}
    if torch:
        contenders["peer"] = case.peer(
            torch, *(torch.tensor(x, device=options.device) for x in inputs)
        )
    times = harness.race({**contenders, "ceiling": ceiling[2]}, options.device, options.rounds)
    rate, limit = work / times["ours"] / 1e9, ceiling[0] / times["ceiling"] / 1e9
    return {
        "kernel": case.name,
        "unit": "GB/s" if case.bytes else "GFLOP/s",
        "Pullback": rate,
        "PyTorch": work / times["peer"] / 1e9 if torch else None,
        "ceiling": limit,
        "× PyTorch": times["peer"] / times["ours"] if torch else None,
        "% of ceiling": round(100 * rate / limit),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of rows to run")
    parser.add_argument("--sgemm-size", type=int, help="by default 1536 on a CPU, 8192 on a GPU")
    options = parser.parse_args()
    torch = harness.load_torch(options.device)
    copy = fastest(copies(options.device, torch), options.device)
    sgemm = fastest(products(options.device, torch, options.sgemm_size), options.device)
    rows: list[harness.Row] = []
    for case in all_cases():
        if any(part in case.name for part in options.only):
            try:
                rows.append(measure(case, copy if case.bytes else sgemm, torch, options))
            except Exception as error:  # one broken kernel must not hide the others
                traceback.print_exc()
                rows.append({"kernel": case.name, "FAILED": f"{error}".partition("\n")[0]})
            harness.progress(rows[-1])
    facts = {"torch": torch and torch.__version__, "copy by": copy[1], "SGEMM by": sgemm[1]}
    harness.report(rows, options, **facts)
    if any("FAILED" in row for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
