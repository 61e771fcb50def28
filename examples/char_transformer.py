"""Trains a small transformer to predict the next character of a text, then writes some itself.

    python examples/char_transformer.py book.txt --steps 2000 --prompt "Once upon"

The run is saved as it goes. Given the same checkpoint again, it goes on to `--steps`, and ends with
the very weights that it would have had without the break.
"""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pullback as pb
from pullback import nn, optim

WARMUP_STEPS = 20
LARGEST_GRADIENT = 1.0


@dataclasses.dataclass(frozen=True)
class Config:
    """What a checkpoint keeps from the command that began its run."""

    alphabet: str
    context: int = 64
    width: int = 128
    heads: int = 4
    layers: int = 3
    dropout: float = 0.1
    batch: int = 32
    lr: float = 2e-3

    def encode(self, text: str) -> pb.Tensor:
        numbers = {character: i for i, character in enumerate(self.alphabet)}
        if unknown := set(text) - numbers.keys():
            raise SystemExit(f"the model does not know the characters {''.join(sorted(unknown))!r}")
        return pb.asarray([numbers[character] for character in text])


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config.width
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiHeadAttention(width, config.heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.gelu, nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: pb.Tensor) -> pb.Tensor:
        x = x + self.dropout(self.attention(self.norm(x), causal=True))
        return x + self.dropout(self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        small = functools.partial(pb.random.normal, std=0.1)
        self.characters = nn.Embedding(len(config.alphabet), config.width, initializer=small)
        self.positions = pb.Variable(small((config.context, config.width)))
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, len(config.alphabet))

    def forward(self, ids: pb.Tensor) -> pb.Tensor:
        """For each place in (batch, time) ids, the logits of the character after it."""
        x = self.characters(ids) + self.positions[: ids.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def train_step(
    model: Transformer, optimizer: optim.Optimizer, text: pb.Tensor, config: Config
) -> pb.Tensor:
    # Batches come from the same stream as dropout, so its state is all that resuming them needs.
    starts = pb.random.integers(0, len(text) - config.context, (config.batch, 1))
    windows = text[starts + pb.arange(config.context + 1)]
    variables = model.trainable_variables()
    with pb.Tape() as tape:
        loss = nn.cross_entropy(model(windows[:, :-1]), windows[:, 1:])
    gradients = optim.clip_by_global_norm(tape.gradient(loss, variables), LARGEST_GRADIENT)
    optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return loss


def sample(model: Transformer, config: Config, prompt: str, length: int, temperature: float) -> str:
    model.eval()
    for _ in range(length):
        logits = model(config.encode(prompt[-config.context :])[None])[0, -1]
        prompt += config.alphabet[int(pb.random.categorical(logits / temperature))]
    return prompt


def run(args: argparse.Namespace) -> None:
    text = args.text.read_text(encoding="utf-8")
    saved = pb.load(args.checkpoint) if args.checkpoint.exists() else None
    chosen = {name: getattr(args, name) for name in _defaults()}
    config = Config(**saved["config"]) if saved else Config("".join(sorted(set(text))), **chosen)
    if len(text) <= config.context:
        raise SystemExit(f"{args.text} must have more than {config.context} characters")
    ids, prompt = config.encode(text), args.prompt or text[0]
    config.encode(prompt)  # a bad prompt should fail before the training, not after it

    pb.random.seed(args.seed)
    model = Transformer(config)
    optimizer = optim.AdamW(optim.schedules.constant(config.lr, warmup=WARMUP_STEPS))
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "random": pb.random}
    if saved:
        for name, part in parts.items():
            part.load_state(saved[name])
        print(f"resumed at step {int(optimizer.steps)}, with the settings of {args.checkpoint}")

    for step in range(int(optimizer.steps) + 1, args.steps + 1):
        loss = train_step(model, optimizer, ids, config)
        if step % args.save_every == 0 or step == args.steps:
            pb.save(args.checkpoint, {"config": dataclasses.asdict(config), **parts})
            print(f"step {step}  loss {loss:.3f}", flush=True)
    print(sample(model, config, prompt, args.length, args.temperature))


def _defaults() -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(Config)[1:]}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--checkpoint", type=Path, default="char_transformer.safetensors")
    parser.add_argument(
        "--steps", type=int, default=1000, help="in all, with those of earlier runs"
    )
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--prompt", help="how the sample starts")
    parser.add_argument("--length", type=int, default=400, help="of the sample, after the prompt")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    group = parser.add_argument_group("for a new run only")
    for name, default in _defaults().items():
        group.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args(argv)
    if args.save_every < 1 or args.temperature <= 0:
        parser.error("--save-every and --temperature must be positive")
    if not args.text.is_file():
        parser.error(f"there is no file {args.text}")
    with pb.device(args.device):
        run(args)


if __name__ == "__main__":
    main()
