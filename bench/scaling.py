"""How the compiled step scales on the CPU: with the batch, with threads, and to many cores."""

import inspect
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from bench import harness
from bench.contender import Contender, in_turns, make_step, ratio
from bench.workloads.models import WORKLOADS
from pullback_kernels.runtime.cpu import host, pool

MANY_CORES = 64


def most_speed_up(workload: str) -> float:
    """What the division into tasks allows on many cores, if nothing else held them back.

    The kernels are planned for that many threads, and then timed on one.
    """
    os.environ["PULLBACK_NUM_THREADS"] = "1"
    pool.entry()
    os.environ["PULLBACK_NUM_THREADS"] = str(MANY_CORES)
    host.threads.cache_clear()
    run, launches = pool.run, []

    def timed(function: int, tasks: int, arguments: bytes) -> None:
        start = time.perf_counter()
        run(function, tasks, arguments)
        launches.append((time.perf_counter() - start, tasks))

    pool.run = timed
    for _ in range(2):  # a function's first step launches each kernel from Python
        launches.clear()
        make_step("jit", workload, {}, "cpu")()
    shared = sum(seconds * -(-tasks // MANY_CORES) / tasks for seconds, tasks in launches)
    return sum(seconds for seconds, _ in launches) / shared


def measure(workload: str, options: Any) -> harness.Row:
    batch = inspect.signature(WORKLOADS[workload]).parameters["batch"].default
    contenders = {
        "alone": Contender("jit", workload, {}, "cpu", threads=1),
        "usual": Contender("jit", workload, {}, "cpu", threads=2),
        "large": Contender("jit", workload, {"batch": 10 * batch}, "cpu", threads=2),
    }
    times = in_turns(contenders, options.rounds)
    for each in contenders.values():
        each.finish()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        bound = process.submit(most_speed_up, workload).result()
    return {
        "workload": workload,
        "time for 10× the batch": ratio(times["large"], times["usual"]),
        "speed of 2 threads": ratio(times["alone"], times["usual"]),
        f"most speed on {MANY_CORES} cores": bound,
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    if options.device != "cpu":
        parser.error("this benchmark is for the CPU")
    harness.report([measure(workload, options) for workload in options.workloads], options)


if __name__ == "__main__":
    main()
