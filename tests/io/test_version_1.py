"""version_1.safetensors holds one of each thing that the format can, and must open for ever.

Never write that file again: a new version of the format, or of a state, gets a file of its own.
It is what `pb.save` wrote for `{"values": values(), "runs": {name: run(name) for name in RUNS}}`.
"""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import pullback as pb
from pullback import nn, optim
from pullback.io.checkpoints import READABLE
from tests.io.saved_values import DTYPES, described

FILE = Path(__file__).with_name("version_1.safetensors")
INF = float("inf")

RUNS = {
    "sgd": lambda: optim.SGD(0.1),
    "nesterov": lambda: optim.SGD(0.1, 0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda: optim.Adam(0.1),
    "adamw": lambda: optim.AdamW(optim.schedules.cosine(0.1, 10)),
    "rmsprop": lambda: optim.RMSprop(0.1, momentum=0.5),
    "adagrad": lambda: optim.Adagrad(0.1, initial_accumulator_value=0.1),
    "half": lambda: optim.LossScaling(optim.Adam(0.1), scale=4.0, growth_interval=3),
}


def values():
    arrays = {}
    for name in DTYPES:
        numbers = np.arange(6).reshape(2, 3) * (1 - 2j if "complex" in name else 21)
        arrays[name] = numbers.astype(pb.zeros((), name).dtype)
    return {
        "tensors": {name: pb.asarray(x) for name, x in arrays.items()},
        "arrays": arrays,
        "scalars": {name: x[1, 2] for name, x in arrays.items()},
        "shapes": [
            pb.asarray(1.5),
            pb.asarray(1j),
            pb.zeros((0, 3)),
            np.array(2),
            np.zeros(0, "F"),
        ],
        "special": pb.asarray([INF, -INF, -0.0, 1e-45, np.nan]),
        "numbers": (
            None,
            True,
            False,
            0,
            -(2**70),
            0.1,
            -0.0,
            5e-324,
            INF,
            np.nan,
            complex(1, -INF),
        ),
        "text": ["", 'é\n"\0😀\ud800', b"", b"\0\xff"],
        "strings": [
            *(np.array(texts, str) for texts in ([["a", "bç"]], "alone", [])),
            np.array(["x" * 1000, *[""] * 100], np.dtypes.StringDType()),
            np.array(["a\0"], np.dtypes.StringDType()),
        ],
        "containers": [[], (), {}, ([{"a": (1,)}],), {7: 0, "7": 1, -1: 2, True: 3, "": 4}],
        "names": {"a.b": pb.ones(1), "a": {"b": pb.zeros(1)}, "\ud800": pb.ones(2)},
        "deep": functools.reduce(lambda inner, _: [inner], range(60), 1),
    }


def parts(name):
    layers = nn.Embedding(8, 3), nn.BatchNorm(3), nn.Dropout(0.25), nn.Linear(3, 1)
    model = nn.Sequential(*layers)
    if name == "half":  # its slots are wider than it is
        model.layers[-1].bias = pb.Variable(pb.zeros(1, "float16"))
    return {"model": model, "optimizer": RUNS[name]()}


def train(model, optimizer, batches):
    """Two steps, from the place that `batches` gives."""
    for _, ids in zip(range(2), pb.io.batches(np.arange(8), 4, epochs=2, **batches), strict=False):
        loss = functools.partial(lambda ids: pb.square(model(ids) - 1).mean(), ids)
        optimizer.apply_gradients(optimizer.compute_gradients(loss, model.trainable_variables()))
    return model.state()


def run(name):
    """A run after two steps, and its model after two more."""
    pb.random.seed(1)
    own, batches = parts(name), {"seed": 5, "start": 2}
    train(**own, batches={"seed": 5})
    saved = {key: part.state() for key, part in (own | {"random": pb.random}).items()}
    return saved | {"batches": batches, "later": train(**own, batches=batches)}


def test_every_value_loads():
    assert described(pb.load(FILE)["values"]) == described(values())


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_run_goes_on_as_it_did(name):
    saved, own = pb.load(FILE)["runs"][name], parts(name)
    for key, part in (own | {"random": pb.random}).items():
        part.load_state(saved[key])
    with pb.kernels("reference"):
        found = train(**own, batches=saved["batches"])
    # Not to the bit, since processors differ. A lost slot, draw or batch changes the first digits.
    tolerance = 2e-3 if name == "half" else 1e-5
    assert list(found) == list(saved["later"])
    for key, value in found.items():
        np.testing.assert_allclose(value.numpy(), saved["later"][key].numpy(), tolerance, tolerance)


def test_the_file_has_every_kind_of_node_and_every_dtype():
    keys = set()
    with safe_open(FILE, "np") as file:
        json.loads(file.metadata()["pullback.tree"], object_hook=keys.update)
        stored = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    kinds = "float complex tuple dict strings shape tensor array scalar bytes pairs crc32"
    assert keys == set(kinds.split())
    assert stored == READABLE - {"C64"}  # only other libraries write that one
