"""A training step on an embedding table of a million rows, beside one of ten thousand.

A step is the lookup, its gradient and the optimizer's update. Each takes new random ids, so the
large table's rows come from main memory, as they do in training.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import pullback as pb
from bench import harness
from pullback import nn, optim

SMALL, LARGE = 10_000, 1_000_000
WIDTH, IDS_A_STEP, BATCHES = 64, 1024, 1024
RATE = 0.01
# Each with PyTorch's optimizer for sparse gradients.
OPTIMIZERS = {"SGD": "SGD", "Adagrad": "Adagrad", "Adam": "SparseAdam"}

Step = Callable[[], None]


def _data(rows: int) -> tuple[Any, Any, Any]:
    rng = np.random.default_rng(0)
    table, weights = rng.random((rows, WIDTH), "f"), rng.random((IDS_A_STEP, WIDTH), "f")
    return table, weights, rng.integers(0, rows, (BATCHES, IDS_A_STEP))


def pullback_step(name: str, rows: int, device: str) -> Step:
    start, weights, ids = (pb.asarray(x, device=device) for x in _data(rows))
    table, optimizer = pb.Variable(start), getattr(optim, name)(RATE)
    batches = itertools.cycle(list(ids))

    def step() -> None:
        with pb.Tape() as tape:
            loss = (nn.embedding(table, next(batches)) * weights).sum()
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    return step


def torch_step(torch: Any, name: str, rows: int, device: str) -> Step:
    table, weights, ids = (torch.as_tensor(x, device=device) for x in _data(rows))
    optimizer = getattr(torch.optim, name)([table.requires_grad_()], RATE)
    batches = itertools.cycle(list(ids))

    def step() -> None:
        optimizer.zero_grad()
        found = torch.nn.functional.embedding(next(batches), table, sparse=True)
        (found * weights).sum().backward()
        optimizer.step()

    return step


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    device, torch = options.device, harness.load_torch(options.device)
    rows = []
    for name, theirs in OPTIMIZERS.items():
        steps = {
            "ms, 10,000 rows": pullback_step(name, SMALL, device),
            "ms, 1,000,000 rows": pullback_step(name, LARGE, device),
        }
        if torch:
            steps["PyTorch ms, 1,000,000 rows"] = torch_step(torch, theirs, LARGE, device)
        times = harness.race(steps, device, options.rounds)
        small, large, *_ = times.values()
        milliseconds = {label: 1e3 * seconds for label, seconds in times.items()}
        rows.append({"optimizer": name, "large ÷ small": large / small, **milliseconds})
    facts = {"width": WIDTH, "ids a step": IDS_A_STEP, "torch": torch and torch.__version__}
    harness.report(rows, options, **facts)


if __name__ == "__main__":
    main()
