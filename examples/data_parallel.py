"""Trains a convolutional network in several processes, and resumes it after a crash.

    mpiexec -n 2 python examples/data_parallel.py

It needs the extra `mpi`. Without `mpiexec` it runs alone, and on any number of ranks it takes the
same batches. Run it again to go on from its checkpoint. The task is to tell which way stripes lean.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pullback as pb
from pullback import distributed, nn, optim

BATCH, SIDE, ANGLES = 96, 12, 6


def stripes(count: int, seed: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(seed)
    labels, phases = rng.integers(ANGLES, size=count), rng.uniform(0, 7, (count, 1, 1))
    angles, (rows, columns) = labels[:, None, None] * np.pi / ANGLES, np.indices((SIDE, SIDE))
    waves = np.sin(rows * np.cos(angles) + columns * np.sin(angles) + phases)
    return rng.normal(waves)[..., None].astype("float32"), labels


def train(checkpoint: Path, steps: int, save_every: int) -> nn.Module:
    pb.random.seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.relu,
        nn.MaxPool2d(4),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(64, ANGLES),
    )
    variables, adam = model.trainable_variables(), distributed.DataParallel(optim.Adam(1e-2), model)
    parts: dict[str, Any] = {"model": model, "optimizer": adam, "random": pb.random}
    if checkpoint.exists():
        for name, state in pb.load(checkpoint).items():
            parts[name].load_state(state)
        say(f"resumed at step {adam.steps.item()}")

    @pb.jit
    def step(images: pb.Tensor, labels: pb.Tensor) -> pb.Tensor:
        with pb.Tape() as tape:
            loss = nn.cross_entropy(model(images), labels)
        adam.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return distributed.all_reduce(loss) / distributed.size()

    done, data = adam.steps.item(), stripes(50 * BATCH, seed=0)
    batches = pb.io.batches(data, BATCH, seed=0, epochs=None, shard=True, start=done)
    for number in range(done + 1, steps + 1):
        loss = step(*next(batches))
        if distributed.rank() == 0 and (number % save_every == 0 or number == steps):
            pb.save(checkpoint, parts)
            say(f"step {number}  loss {loss:.3f}")
    return model.eval()


def accuracy(model: nn.Module) -> float:
    _, labels = data = stripes(10 * BATCH, seed=1)
    batches = pb.io.batches(data, BATCH, shuffle=False, shard=True)
    right = sum((model(images).argmax(axis=-1) == wanted).sum() for images, wanted in batches)
    return distributed.all_reduce(right).item() / len(labels)


def say(text: str) -> None:
    if distributed.rank() == 0:
        print(text, flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--checkpoint", type=Path, default="data_parallel.safetensors")
    parser.add_argument("--steps", type=int, default=200, help="in all, with those of earlier runs")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--device", default="cpu", help='"cuda" gives each rank its own card')
    args = parser.parse_args(argv)
    if args.save_every < 1:
        parser.error("--save-every must be positive")
    with pb.device(args.device):
        say(f"test accuracy {accuracy(train(args.checkpoint, args.steps, args.save_every)):.3f}")


if __name__ == "__main__":
    main()
