"""Whole training steps (forward, backward, Adam, the loss read back) beside PyTorch and JAX.

Each engine runs in its own process, on the same weights and data, and they take turns. A time
counts only if that engine's losses agree with Pullback's.
"""

import importlib
import importlib.util
import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from bench import harness
from bench.workloads.models import WORKLOADS

# The module with its layers, and whether it compiles.
ENGINES = {
    "eager": ("pullback", False),
    "jit": ("pullback", True),
    "torch": ("torch", False),
    "torch.compile": ("torch", True),
    "jax": ("jax", True),
}
STEPS_COMPARED = 4
ROUND_SECONDS = 0.15


def make_step(engine: str, workload: str, sizes: dict[str, int], device: str) -> Any:
    library, compiled = ENGINES[engine]
    module = importlib.import_module(f"bench.workloads.in_{library}")
    return module.make_step(WORKLOADS[workload](**sizes), device, compiled)


def _serve(pipe: Connection, *what: Any) -> None:
    try:
        step = make_step(*what)
        pipe.send([step() for _ in range(STEPS_COMPARED)])
    except Exception as error:  # a peer that cannot run a workload is a result too
        pipe.send(f"{type(error).__name__}: {error}".splitlines()[0])
        return
    while pipe.recv():
        step()
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < ROUND_SECONDS or not count:
            step()
            count += 1
        harness.settle()
        pipe.send(elapsed / count)
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)


def race(workload: str, options: Any) -> harness.Row:
    context, pipes, expected = multiprocessing.get_context("spawn"), {}, None
    row: harness.Row = {"workload": workload}
    for engine in options.engines:
        pipe, theirs = context.Pipe()
        what = engine, workload, dict(options.size), options.device
        context.Process(target=_serve, args=(theirs, *what)).start()
        theirs.close()
        losses = pipe.recv()
        if isinstance(losses, str):
            if ENGINES[engine][0] == "pullback":
                raise SystemExit(f"{workload} fails in {engine}: {losses}")
            print(f"{workload} fails in {engine}: {losses}")
            row[f"{engine} ms"] = "fails"
            continue
        expected = expected or losses
        agrees = np.allclose(losses, expected, rtol=5e-3)
        row[f"{engine} ms"], pipes[engine] = None if agrees else "other losses", pipe

    times: dict[str, list[float]] = {e: [] for e in pipes if row[f"{e} ms"] is None}
    for _ in range(options.rounds):
        for engine, each in times.items():
            pipes[engine].send(True)
            each.append(pipes[engine].recv())
    medians = {engine: 1e3 * statistics.median(each) for engine, each in times.items()}
    row |= {f"{engine} ms": median for engine, median in medians.items()}
    peers = [median for engine, median in medians.items() if ENGINES[engine][0] != "pullback"]
    if {"eager", "torch"} <= medians.keys():
        row["torch ÷ eager"] = medians["torch"] / medians["eager"]
    if "jit" in medians and peers:
        row["best peer ÷ jit"] = min(peers) / medians["jit"]
    for engine, pipe in pipes.items():
        pipe.send(False)
        if (megabytes := pipe.recv()) and engine in ("jit", "torch"):
            row[f"{engine} peak MB"] = megabytes
    return row


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    return name, int(value)


def main() -> None:
    installed = [name for name, (module, _) in ENGINES.items() if importlib.util.find_spec(module)]
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=installed)
    parser.add_argument(
        "--size", nargs="+", type=_size, default=[], help="such as batch=100 width=50"
    )
    options = parser.parse_args()
    harness.report([race(workload, options) for workload in options.workloads], options)


if __name__ == "__main__":
    main()
