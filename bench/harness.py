"""What the benchmarks share: arguments, a fair clock, and the report."""

import argparse
import json
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pullback as pb
from pullback import devices

Row = dict[str, Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--device", default="cpu", type=_timeable, help='"cpu" or "cuda"')
    made.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    made.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    return made


def _timeable(name: str) -> str:
    if name == "cuda-sim":
        raise argparse.ArgumentTypeError("the simulator's times say nothing about a GPU")
    try:
        return str(devices.find(name))
    except pb.DeviceError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def load_torch(device: str) -> Any:
    """PyTorch at the same precision and thread count as Pullback, or None if it cannot run."""
    from pullback_kernels.runtime.cpu import host

    try:
        import torch
    except ImportError:
        return None
    torch.set_num_threads(host.threads())
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch if device == "cpu" or torch.cuda.is_available() else None


def settle() -> None:
    """Waits until the last contender's threads have stopped spinning, or for half a second."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def race(
    contenders: Mapping[str, Callable[[], Any]], device: str, rounds: int, seconds: float = 0.05
) -> dict[str, float]:
    """Seconds for one call of each: the median over rounds, in which they take turns."""
    wait = devices.find(device).synchronize

    def timed(run: Callable[[], Any], calls: int) -> float:
        run()
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        elapsed = time.perf_counter() - start
        settle()
        return elapsed / calls

    calls = {name: max(2, int(seconds / timed(run, 2))) for name, run in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(timed(run, calls[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def machine(device: str) -> dict[str, str]:
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], capture_output=True, text=True, check=False
    )
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return {
        "device": f"{device}: {devices.find(device).describe()}",
        "processor": next(names, platform.processor()),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "commit": commit.stdout.strip() or "unknown",
    }


def progress(row: Row) -> None:
    """Shows a row at once, in case the run is cut short."""
    print(", ".join(f"{name}: {_cell(value)}" for name, value in row.items()), file=sys.stderr)


def report(rows: Sequence[Row], options: argparse.Namespace, **facts: Any) -> None:
    """Prints a Markdown table, and writes the JSON if it was asked for."""
    facts = {**machine(options.device), **facts}
    print(*(f"- {name}: {_cell(value)}" for name, value in facts.items()), "", sep="\n")
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(len(line[i]) for line in table) for i in range(len(columns))]
    table.insert(1, ["-" * width for width in widths])
    for line in table:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")
    if options.json:
        options.json.write_text(json.dumps({**facts, "rows": rows}, indent=2) + "\n")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)
