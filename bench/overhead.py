"""What Python costs: tiny eager ops beside PyTorch's, and the time to import."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

import pullback as pb
from bench import harness
from pullback import nn

Calls = dict[str, Callable[[], Any]]

VALUES = np.linspace(-1, 1, 16, dtype="f").reshape(4, 4)


def _forward_calls(x: Any, library: Any, leaky_relu: Any) -> Calls:
    return {
        "x + x": lambda: x + x,
        "x * 2.0": lambda: x * 2.0,
        "sin(x)": lambda: library.sin(x),
        "leaky_relu(x)": lambda: leaky_relu(x),
        "x @ x": lambda: x @ x,
        "x.sum()": lambda: x.sum(),
        "x.reshape(16)": lambda: x.reshape(16),
        "x[1]": lambda: x[1],
    }


def _chain(x: Any, library: Any) -> Any:
    for _ in range(5):
        x = library.tanh(x * x)
    return x.sum()


def our_calls(device: str) -> Calls:
    x = pb.asarray(VALUES, device=device)
    gradient = pb.grad(lambda x: _chain(x, pb))
    return {**_forward_calls(x, pb, nn.leaky_relu), "gradient of 11 ops": lambda: gradient(x)}


def peer_calls(torch: Any, device: str) -> Calls:
    x, leaf = (torch.tensor(VALUES, device=device, requires_grad=flag) for flag in (False, True))
    calls = _forward_calls(x, torch, torch.nn.functional.leaky_relu)
    return {**calls, "gradient of 11 ops": lambda: torch.autograd.grad(_chain(leaf, torch), leaf)}


def import_seconds(module: str, rounds: int) -> float:
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    # With bytecode cached, as in an installed package. The first run writes it.
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", code]
        times = [float(subprocess.check_output(command, env=env)) for _ in range(rounds + 1)]
    return statistics.median(times[1:])


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    torch = harness.load_torch(options.device)
    peers = peer_calls(torch, options.device) if torch else {}
    rows = []
    for name, ours in our_calls(options.device).items():
        row: harness.Row = {"call, on 4×4 floats": name}
        contenders = {"Pullback µs": ours}
        if torch:
            np.testing.assert_allclose(ours().numpy().ravel(), _values(peers[name]()), atol=1e-5)
            contenders["PyTorch µs"] = peers[name]
        times = harness.race(contenders, options.device, options.rounds)
        row |= {label: 1e6 * seconds for label, seconds in times.items()}
        if torch:
            row["× PyTorch"] = times["PyTorch µs"] / times["Pullback µs"]
        rows.append(row)
    imports = {f"import {m}, s": import_seconds(m, options.rounds) for m in ("pullback", "numpy")}
    harness.report(rows, options, **imports)


def _values(result: Any) -> Any:
    return (result[0] if isinstance(result, tuple) else result).cpu().numpy().ravel()


if __name__ == "__main__":
    main()
