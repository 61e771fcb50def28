"""DistilGPT-2 with its cache agrees with PyTorch without one, and is not traced for each token."""

import numpy as np
import pytest

import pullback as pb
from hub import downloaded

pytest.importorskip("tokenizers", minversion="1.0")

from examples import distilgpt2

# "The meaning of life is not the same"
TOKENS = [464, 3616, 286, 1204, 318, 407, 262, 976]
PROMPT = 5


@pytest.fixture(scope="module")
def folder():
    return downloaded(distilgpt2.MODEL, "model.safetensors", "config.json", "tokenizer.json")


def logits_in_torch(folder, ids):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    saved, f = load_file(folder / "model.safetensors"), torch.nn.functional
    w = {name.removeprefix("transformer."): x for name, x in saved.items()}

    def linear(name, x):
        return f.linear(x, w[f"{name}.weight"].T, w[f"{name}.bias"])

    def norm(name, x):
        return f.layer_norm(x, (768,), w[f"{name}.weight"], w[f"{name}.bias"])

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for h in (f"h.{layer}" for layer in range(6)):
        parts = linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)).split(768, dim=-1)
        q, k, v = (part.reshape(-1, 12, 64).transpose(0, 1) for part in parts)
        attended = f.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{h}.attn.c_proj", attended.transpose(0, 1).flatten(1))
        hidden = f.gelu(linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x)), approximate="tanh")
        x = x + linear(f"{h}.mlp.c_proj", hidden)
    return f.linear(norm("ln_f", x), w["wte.weight"]).numpy()


def test_the_logits_match_torch_at_every_step_from_two_traces(folder):
    expected, traced = logits_in_torch(folder, TOKENS), []

    class Counting(distilgpt2.GPT2):
        def forward(self, ids, places, cache):
            traced.append(ids.shape)
            return super().forward(ids, places, cache)

    model = Counting(str(folder))
    cache, start = model.empty_cache(1, 16), 0
    for end in range(PROMPT, len(TOKENS) + 1):
        logits, cache = model.step(pb.asarray([TOKENS[start:end]]), pb.arange(start, end), cache)
        np.testing.assert_allclose(logits.numpy()[0], expected[end - 1], rtol=0, atol=1e-3)
        start = end

    written = TOKENS[:PROMPT] + list(model.generate(TOKENS[:PROMPT], 16 - PROMPT, temperature=0))
    assert written[PROMPT:] == logits_in_torch(folder, written)[PROMPT - 1 : -1].argmax(1).tolist()
    assert len(written) == 16 and traced == [(1, PROMPT), (1, 1)]


def test_the_command_continues_a_text(folder, capsys):
    options = ["--model", str(folder), "--length", "1", "--temperature", "0.1"]
    distilgpt2.main(["The President of the United", *options])
    assert capsys.readouterr().out == "The President of the United States\n"
