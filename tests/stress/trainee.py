"""A training run that uses every source of randomness and every large family of kernels."""

import hashlib

import numpy as np

import pullback as pb
from pullback import nn, optim

WIDTH, WORDS, CLASSES = 8, 11, 5


class Network(nn.Module):
    batch_and_side = 64, 6

    def __init__(self):
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.conv = nn.Conv2d(WIDTH, WIDTH, 3, padding="same")
        self.attention = nn.MultiHeadAttention(WIDTH, 2)
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, words):
        x = nn.dropout(self.conv(self.embedding(words)), 0.25)
        x = self.attention(x.reshape((len(x), -1, WIDTH)), causal=True)
        return self.head(self.lstm(pb.moveaxis(x, 0, 1))[1][0])


class Small(nn.Module):
    """It needs few kernels, for tests that are not about them."""

    batch_and_side = 1 << 15, 1

    def __init__(self):
        self.bias = pb.Variable(np.linspace(-1, 1, CLASSES, dtype="f"))

    def forward(self, words):
        return words[:, 0, :1].astype("float32") * self.bias


def train(seed, device="cpu", jit=False, network=Network):
    """A digest of the bits of the losses and the weights, after four steps on tuned kernels."""
    # Enough for a kernel to be shared among threads, but little for the simulator.
    batch, side = (2, 2) if device == "cuda-sim" else network.batch_and_side
    rng = np.random.default_rng(seed)
    data = rng.integers(0, WORDS, (2 * batch, side, side)), rng.integers(0, CLASSES, 2 * batch)
    pb.random.seed(seed)
    with pb.device(device), pb.kernels("tuned"):
        model, optimizer = network(), optim.SGD(0.01, momentum=0.9)

        def step(words, labels):
            variables = model.trainable_variables()
            with pb.Tape() as tape:
                loss = nn.cross_entropy(model(words), labels)
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
            return loss

        run = pb.jit(step) if jit else step
        losses = [run(*each).numpy() for each in pb.io.batches(data, batch, epochs=2)]
        arrays = [*losses, *(x.numpy() for x in model.state().values())]
    assert all(np.isfinite(x).all() for x in arrays)
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()
