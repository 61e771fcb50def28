"""An estimate, from bytes and arithmetic alone, of data-parallel training on H100s."""

import math
from typing import NamedTuple

from pullback.distributed.averaging import BUCKET_BYTES

# Assumptions, each for one card. A step gets 40% of the 800 TFLOP/s of large bfloat16 products.
FLOPS, MEMORY = 0.4 * 800e12, 3e12
CARDS_IN_A_MACHINE = 8
# Bytes a second in each direction: NVLink, and an adapter of 400 Gb/s. Messages reach 80% of it.
LINK, NETWORK = 0.8 * 450e9, 0.8 * 50e9
# Seconds for each bucket, whatever its size.
LATENCY = {8: 50e-6, 64: 150e-6}


class Model(NamedTuple):
    name: str
    weights: float
    # Of the forward pass over one card's batch. The backward pass has twice as many.
    multiply_adds: float


MODELS = [
    Model("cnn, 128 images", 0.42e6, 128 * 4.2e6),
    Model("ResNet-18, 256 images of 224×224", 11.7e6, 256 * 1.8e9),
    Model("DistilGPT-2, 16,384 tokens", 82e6, 16_384 * 82e6),
]


def ring(size: float, members: int, rate: float) -> float:
    return 2 * (members - 1) / members * size / rate


def gain(model: Model, cards: int) -> float:
    size, step = 4 * model.weights, 6 * model.multiply_adds / FLOPS
    # A machine sums within itself, and then each card takes its share to the other machines.
    inside = ring(size, CARDS_IN_A_MACHINE, LINK)
    between = ring(size / CARDS_IN_A_MACHINE, cards // CARDS_IN_A_MACHINE, NETWORK)
    packing_and_dividing = 4 * size / MEMORY
    latency = math.ceil(size / BUCKET_BYTES) * LATENCY[cards]
    return cards * step / (step + inside + between + packing_and_dividing + latency)


def main() -> None:
    print("| model, and each card's batch | gradients, MB | GFLOP | 8 GPUs | 64 GPUs |")
    print("|---|---|---|---|---|")
    for model in MODELS:
        sizes = f"{4 * model.weights / 1e6:,.0f} | {6 * model.multiply_adds / 1e9:,.0f}"
        print(f"| {model.name} | {sizes} | {gain(model, 8):.1f} | {gain(model, 64):.0f} |")


if __name__ == "__main__":
    main()
