"""One whole training step of the demo's network (forward, backward, Adam, loss read back).

Each engine runs in its own process, on the same weights and data, and they take turns. The times
count only if their losses agree.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import pullback as pb
from bench import harness
from pullback import optim
from pullback.cli import cnn

BATCH, SIDE, CLASSES, RATE = 128, 28, 10, 1e-3
STEPS_COMPARED, STEPS_A_ROUND = 4, 10

Step = Callable[[], float]


def _batch() -> tuple[Any, Any]:
    rng = np.random.default_rng(1)
    return rng.standard_normal((BATCH, SIDE, SIDE, 1), "f"), rng.integers(0, CLASSES, BATCH)


def pullback_step(device: str) -> Step:
    weights = [pb.Variable(w, device) for w in cnn.initial_weights(SIDE, SIDE, CLASSES)]
    images, labels = (pb.asarray(x, device=device) for x in _batch())
    adam = optim.Adam(RATE)
    return lambda: float(cnn.train_step(weights, adam, images, labels))


def torch_step(device: str) -> Step:
    torch = harness.load_torch(device)
    functional = torch.nn.functional

    def channels_last(x: Any, *order: int) -> Any:
        return x.permute(*order).clone(memory_format=torch.channels_last)

    given = [torch.tensor(w, device=device) for w in cnn.initial_weights(SIDE, SIDE, CLASSES)]
    weights = [(channels_last(w, 3, 2, 0, 1) if w.ndim == 4 else w).requires_grad_() for w in given]
    images, labels = (torch.tensor(x, device=device) for x in _batch())
    images = channels_last(images, 0, 3, 1, 2)
    adam = torch.optim.Adam(weights, RATE, fused=True)

    def step() -> float:
        x = images
        for w, b in weights[:2], weights[2:4]:
            x = functional.leaky_relu(functional.conv2d(x, w, b, padding=1), inplace=True)
            x = functional.max_pool2d(x, 2)
        x = torch.addmm(weights[5], x.permute(0, 2, 3, 1).reshape(BATCH, -1), weights[4])
        x = torch.addmm(weights[7], functional.leaky_relu(x, inplace=True), weights[6])
        loss = functional.cross_entropy(x, labels)
        adam.zero_grad()
        loss.backward()
        adam.step()
        return float(loss.item())

    return step


def _serve(make: Callable[[str], Step], device: str, pipe: Connection) -> None:
    step = make(device)
    pipe.send([step() for _ in range(STEPS_COMPARED)])
    while pipe.recv():
        step()
        start = time.perf_counter()
        for _ in range(STEPS_A_ROUND):
            step()
        pipe.send((time.perf_counter() - start) / STEPS_A_ROUND)


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    engines = {"Pullback": pullback_step}
    if torch := harness.load_torch(options.device):
        engines["PyTorch"] = torch_step
    context, pipes, losses = multiprocessing.get_context("spawn"), {}, {}
    for name, make in engines.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(make, options.device, theirs), daemon=True).start()
        theirs.close()
        losses[name] = pipes[name].recv()
        np.testing.assert_allclose(losses[name], losses["Pullback"], rtol=2e-3)

    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(options.rounds):
        for name, pipe in pipes.items():
            time.sleep(harness.SETTLE_SECONDS)
            pipe.send(True)
            times[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    medians = {name: statistics.median(each) for name, each in times.items()}
    rows = [
        {
            "engine": name,
            "ms a step": 1e3 * median,
            "time ÷ Pullback's": median / medians["Pullback"],
            f"loss at step {STEPS_COMPARED}": f"{losses[name][-1]:.4f}",
        }
        for name, median in medians.items()
    ]
    harness.report(rows, options, torch=torch and torch.__version__)


if __name__ == "__main__":
    main()
