"""A PyTorch training script and its port, by the rules of docs/migrating.md, step by step."""

import copy
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
from pullback import nn, optim

torch = pytest.importorskip("torch")

WIDTH, TOKENS, CLASSES, BATCH = 8, 5, 4, 6
STEPS, WARMUP, RATE, DECAY, LIMIT, SMOOTHING = 6, 2, 0.01, 0.1, 0.5, 0.1


class Theirs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, WIDTH, 3, padding=1, bias=False)
        self.bn, self.table = torch.nn.BatchNorm2d(WIDTH), torch.nn.Embedding(4, WIDTH)
        self.encoder = torch.nn.TransformerEncoderLayer(WIDTH, 2, 16, 0, "gelu", batch_first=True)
        self.head = torch.nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, images, ids):
        seen = torch.max_pool2d(self.bn(self.conv(images)).relu(), 2).mean((2, 3))
        read = self.encoder(self.table(ids), src_key_padding_mask=ids == 0)[:, 0]
        return self.head(torch.cat([seen, read], 1))


class Encoder(nn.Module):
    def __init__(self):
        self.self_attn = nn.MultiHeadAttention(WIDTH, 2)
        self.linear1, self.linear2 = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, real):
        x = self.norm1(x + self.self_attn(x, mask=real[:, None, None]))
        return self.norm2(x + self.linear2(nn.gelu(self.linear1(x))))


class Ours(nn.Module):
    def __init__(self):
        self.conv = nn.Conv2d(3, WIDTH, 3, padding=1, bias=False)
        self.bn, self.table = nn.BatchNorm(WIDTH), nn.Embedding(4, WIDTH)
        self.encoder, self.head = Encoder(), nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, images, ids):
        seen = nn.relu(self.bn(self.conv(images.transpose(0, 2, 3, 1))))
        read = self.encoder(self.table(ids), ids != 0)[:, 0]
        return self.head(pb.concat([nn.max_pool2d(seen, 2).mean((1, 2)), read], axis=1))


def converted(model):
    state = {}
    for name, value in model.state_dict().items():
        name = name.replace("running_var", "running_variance").replace("out_proj", "output")
        if "in_proj_" in name:
            for part, third in zip(("query", "key", "value"), value.chunk(3), strict=True):
                state[name.replace("in_proj_", f"{part}.")] = third.t()
        elif value.ndim == 4:
            state[name] = value.permute(2, 3, 1, 0)
        elif value.ndim == 2:
            state[name] = value if name == "table.weight" else value.T
        elif value.ndim == 1:
            state[name.replace("weight", "gain")] = value
    return state


def their_run(model, data):
    def factor(step):
        progress = (step - WARMUP) / (STEPS - WARMUP)
        return (step + 1) / WARMUP if step < WARMUP else (1 + math.cos(math.pi * progress)) / 2

    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    adamw, average, losses = torch.optim.AdamW(groups, RATE), copy.deepcopy(model).eval(), []
    schedule = torch.optim.lr_scheduler.LambdaLR(adamw, factor)
    for halves in data:
        adamw.zero_grad()
        for half in halves:
            images, ids, labels = map(torch.tensor, half)
            logits = model(images, ids)
            loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING)
            (loss / 2).backward()
            losses.append(loss.item())
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT) > LIMIT
        adamw.step()
        schedule.step()
        for mean, now in zip(
            average.state_dict().values(), model.state_dict().values(), strict=True
        ):
            if mean.is_floating_point():
                mean.lerp_(now, 0.5)
    return losses, average


class Trainer:
    def __init__(self):
        self.model, rate = Ours(), optim.schedules.cosine(RATE, STEPS, warmup=WARMUP)
        self.average = copy.deepcopy(self.model).eval()
        self.decayed, self.plain = (optim.AdamW(rate, weight_decay=d) for d in (DECAY, 0))

    def step(self, halves):
        variables, losses, parts = self.model.trainable_variables(), [], []
        for images, ids, labels in halves:
            with pb.Tape() as tape:
                logits = self.model(pb.asarray(images), ids)
                losses.append(nn.cross_entropy(logits, labels, label_smoothing=SMOOTHING))
            parts.append(tape.gradient(losses[-1], variables))
        gradients = [(a + b) / 2 for a, b in zip(*parts, strict=True)]
        pairs = list(zip(optim.clip_by_global_norm(gradients, LIMIT), variables, strict=True))
        self.decayed.apply_gradients((g, v) for g, v in pairs if v.ndim > 1)
        self.plain.apply_gradients((g, v) for g, v in pairs if v.ndim == 1)
        now = self.model.state()
        for name, mean in self.average.named_variables().items():
            mean += 0.5 * (now[name] - mean)
        return losses


def batch(rng):
    ids = rng.integers(1, 4, (BATCH, TOKENS))
    ids[np.arange(TOKENS) > rng.integers(0, TOKENS, (BATCH, 1))] = 0
    return rng.standard_normal((BATCH, 3, 4, 4), "f"), ids, rng.integers(0, CLASSES, BATCH)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_port_trains_as_pytorch_does_across_a_checkpoint(compiled, tmp_path):
    torch.manual_seed(0)
    rng, theirs, trainer = np.random.default_rng(0), Theirs(), Trainer()
    data = [(batch(rng), batch(rng)) for _ in range(STEPS)]
    for model in trainer.model, trainer.average:
        model.load_state(converted(theirs))
    wanted, their_average = their_run(theirs, data)

    losses = []
    with pb.kernels("tuned" if compiled else "reference"):
        for part in data[: STEPS // 2], data[STEPS // 2 :]:
            step = pb.jit(trainer.step) if compiled else trainer.step
            losses += [loss.item() for halves in part for loss in step(halves)]
            pb.save(tmp_path / "run", vars(trainer))
            trainer = Trainer()
            for name, state in pb.load(tmp_path / "run").items():
                getattr(trainer, name).load_state(state)
        images, ids, _ = batch(rng)
        values, classes = pb.top_k(trainer.average(pb.asarray(images), ids), 2)
    assert_allclose(losses, wanted, rtol=0, atol=1e-5)
    best = their_average(torch.tensor(images), torch.tensor(ids)).detach().topk(2)
    assert_allclose(values.numpy(), best.values, rtol=0, atol=1e-5)
    assert classes.tolist() == best.indices.tolist()


@pytest.mark.parametrize(
    ("name", "sides", "order"),
    [("Conv1d", (4,), (2, 1, 0)), ("ConvTranspose2d", (4, 5), (2, 3, 0, 1))],
)
def test_the_rules_for_other_filters_and_for_flattening(name, sides, order):
    x, conv = torch.randn(2, 3, *sides), getattr(torch.nn, name)(3, 3, 2, bias=False)
    image = conv(x).shape[1:]
    linear = torch.nn.Linear(math.prod(image), 2, bias=False)
    ours = nn.Sequential(
        getattr(nn, name)(3, 3, 2, bias=False), nn.Flatten(), nn.Linear(math.prod(image), 2)
    )
    rows = linear.weight.reshape(-1, *image).permute(*range(2, x.ndim), 1, 0).flatten(0, -2)
    ours[0].weight.assign(conv.weight.detach().permute(order))
    ours[2].weight.assign(rows.detach())
    assert_allclose(ours(x.movedim(1, -1)).numpy(), linear(conv(x).flatten(1)).detach(), atol=1e-6)
