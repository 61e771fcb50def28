"""Continues a text with a pretrained DistilGPT-2, or any other GPT-2.

    python examples/distilgpt2.py "The meaning of life is" --length 40

Each step reads one token, and finds the keys and values of the earlier ones in a cache. The cache
has a fixed size and the position is a tensor, so `jit` traces twice in all: for the prompt, and for
a single token. It needs the extra `pretrained`.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer

import pullback as pb
from pullback import nn

MODEL = "distilbert/distilgpt2"

# For each layer, the keys and the values: (batch, place, head, depth).
Cache = list[tuple[pb.Tensor, pb.Tensor]]


def fetch(source: str, name: str) -> Path:
    """A file of a folder, or of a repository on the Hugging Face hub."""
    if Path(source).is_dir():
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


class GPT2:
    def __init__(self, source: str = MODEL) -> None:
        self.config = json.loads(fetch(source, "config.json").read_bytes())
        saved = pb.load(fetch(source, "model.safetensors"))
        self.weights = {name.removeprefix("transformer."): x for name, x in saved.items()}
        self.step = pb.jit(self.forward)

    def empty_cache(self, batch: int, places: int) -> Cache:
        heads = self.config["n_head"]
        shape = batch, places, heads, self.config["n_embd"] // heads
        return [(pb.zeros(shape), pb.zeros(shape)) for _ in range(self.config["n_layer"])]

    def linear(self, name: str, x: pb.Tensor) -> pb.Tensor:
        return nn.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, name: str, x: pb.Tensor) -> pb.Tensor:
        gain, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return nn.layer_norm(x, gain, bias, self.config["layer_norm_epsilon"])

    def forward(self, ids: pb.Tensor, places: pb.Tensor, cache: Cache) -> tuple[pb.Tensor, Cache]:
        """For (batch, time) ids at these places: the logits of the next token, and a new cache."""
        tokens, positions = self.weights["wte.weight"], self.weights["wpe.weight"]
        x = nn.embedding(tokens, ids) + nn.embedding(positions, places)
        new_cache = []
        for number, (keys, values) in enumerate(cache):
            layer = f"h.{number}"
            projected = self.linear(f"{layer}.attn.c_attn", self.norm(f"{layer}.ln_1", x))
            q, k, v = pb.unstack(projected.reshape(*ids.shape, 3, *keys.shape[2:]), axis=2)
            keys[:, places], values[:, places] = k, v
            new_cache.append((keys, values))
            seen = pb.arange(keys.shape[1]) <= places[:, None]
            attended = nn.attention(q, keys, values, mask=seen[None, None]).reshape(x.shape)
            x += self.linear(f"{layer}.attn.c_proj", attended)
            hidden = self.linear(f"{layer}.mlp.c_fc", self.norm(f"{layer}.ln_2", x))
            x += self.linear(f"{layer}.mlp.c_proj", nn.gelu(hidden, approximate=True))
        return self.norm("ln_f", x[:, -1]) @ tokens.T, new_cache

    def generate(self, prompt: list[int], length: int, temperature: float) -> Iterator[int]:
        """Up to `length` more tokens. At a temperature of 0, each is the likeliest."""
        cache = self.empty_cache(1, len(prompt) + length)
        ids, places = pb.asarray([prompt]), pb.arange(len(prompt))
        for _ in range(length):
            logits, cache = self.step(ids, places, cache)
            chosen = (
                pb.random.categorical(logits / temperature) if temperature else logits.argmax(1)
            )
            if (token := int(chosen[0])) == self.config["eos_token_id"]:
                return
            yield token
            ids, places = chosen[:, None], places[-1:] + 1


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--length", type=int, default=40, help="the most tokens to add")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    if args.length < 0 or args.temperature < 0:
        parser.error("--length and --temperature cannot be negative")

    tokenizer = Tokenizer.from_file(str(fetch(args.model, "tokenizer.json"))).compile()
    with pb.device(args.device):
        model = GPT2(args.model)
        prompt = list(tokenizer.encode(args.prompt).ids) or [model.config["bos_token_id"]]
        if (needed := len(prompt) + args.length) > (most := model.config["n_positions"]):
            parser.error(
                f"the prompt and --length make {needed} tokens, but the model takes {most}"
            )
        pb.random.seed(args.seed)
        print(args.prompt, end="", flush=True)
        stream = tokenizer.decode_stream()  # a token may be part of a character
        for token in model.generate(prompt, args.length, args.temperature):
            print(stream.step(token) or "", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
