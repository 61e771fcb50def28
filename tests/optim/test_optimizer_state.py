"""Stopping and resuming."""

import copy
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.core import tree

MAKERS = [
    lambda: optim.SGD(0.1, 0.9),
    lambda: optim.AdamW(optim.schedules.cosine(0.1, 6, warmup=2)),
    lambda: optim.RMSprop(momentum=0.5),
    lambda: optim.Adagrad(initial_accumulator_value=0.1),
]


def model():
    rng = np.random.default_rng(0)
    return [pb.Variable(rng.normal(size=shape).astype("f")) for shape in ((4, 3), 3)]


def train(optimizer, weights, steps):
    table, w = weights
    for i in steps:
        with pb.Tape() as tape:
            loss = (nn.embedding(table, [i % 4, 1]) * w * w).sum()
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    return [x.numpy().tobytes() for x in weights]


def plain(state):
    return tree.map_leaves(lambda x: x.tolist() if isinstance(x, pb.Tensor) else x, state)


def on_host(state):
    return tree.map_leaves(lambda x: x.numpy() if isinstance(x, pb.Tensor) else x, state)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("make", MAKERS)
def test_a_resumed_run_gives_the_same_bits(make, listed):
    weights, first = model(), make()
    train(first, weights, range(3))
    first.weight_decay = 0.2
    state, values = first.state(), [x.numpy() for x in weights]
    expected = train(first, weights, range(3, 6))

    copies, fresh = [pb.Variable(x) for x in values], make()
    fresh.load_state(on_host(state), copies if listed else None)
    assert plain(fresh.state()) == plain(state)
    assert train(fresh, copies, range(3, 6)) == expected

    first.load_state(state)
    rewound = [w.assign(x) for w, x in zip(weights, values, strict=True)]
    assert train(first, rewound, range(3, 6)) == expected


def test_loaded_state_goes_to_the_device_of_its_variable(device):
    with pb.device("cpu"):
        w, saved = pb.Variable([0.0]), optim.SGD(1, 0.5)
        saved.apply_gradients([([1.0], w)])
    w, fresh = pb.Variable([0.0]), optim.SGD()
    fresh.load_state(saved.state())
    fresh.apply_gradients([([1.0], w)])
    assert (w.item(), fresh.steps.item(), fresh.steps.device) == (-1.5, 2, device)


def test_loading_keeps_the_slots_that_others_hold():
    weights, adam = model(), optim.Adam()
    unused = adam.state()
    expected = train(adam, weights, range(2))
    mean = adam.slot(weights[0], "mean")
    adam.load_state(unused)
    assert adam.slot(weights[0], "mean") is mean
    rewound = [w.assign(x) for w, x in zip(weights, model(), strict=True)]
    assert train(adam, rewound, range(2)) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.update({"class": "AdamW"}), "from AdamW, not Adam"),
        (lambda s: s.pop("steps"), "has no 'steps'"),
        (lambda s: s["settings"].update(eps=-1), "eps is -1"),
        (lambda s: s["settings"].update(lr="schedule"), "had a schedule"),
        (lambda s: s["variables"]["1"]["slots"].pop("mean"), "variable 1 has no 'mean'"),
        (lambda s: s["variables"]["1"]["slots"].update(mean=pb.ones(2)), "'mean' of variable 1"),
        (lambda s: s["variables"].update({"1": s["variables"]["0"]}), "variable 1 is .*saved"),
    ],
)
def test_a_bad_state_changes_nothing(damage, message):
    weights, adam = model(), optim.Adam()
    train(adam, weights, [0])
    state = adam.state()
    adam.lr = 0.5
    train(adam, weights, [1])
    before = plain(adam.state())
    damage(state)
    with pytest.raises(ValueError, match=message):
        adam.load_state(state)
    assert plain(adam.state()) == before


def test_other_variables_are_refused_before_any_step():
    saved, fresh, table = optim.Adam(), optim.Adam(), model()[0]
    train(saved, model(), [0])
    with pytest.raises(ValueError, match="is for 2 variables, not 1"):
        fresh.load_state(saved.state(), [table])
    fresh.load_state(saved.state())
    with pytest.raises(pb.ShapeError, match="apply_gradients: variable 1 is"):
        fresh.apply_gradients([(table + 0, table), (1.0, pb.Variable(0.0))])
    assert table.tolist() == model()[0].tolist()
    assert plain(fresh.state()) == plain(saved.state())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    "schedule",
    [
        optim.schedules.constant(0.1, warmup=2),
        optim.schedules.linear(0.1, 5),
        optim.schedules.cosine(0.1, 5, warmup=1),
        optim.schedules.exponential(0.1, 0.5, 2, staircase=True),
        optim.schedules.piecewise([2], [0.1, 0.01]),
    ],
    ids=repr,
)
def test_a_copy_with_a_schedule_goes_on_by_itself(schedule, clone):
    def train(w, optimizer):
        for _ in range(2):
            optimizer.apply_gradients([(2 * w, w)])
        return w.tolist()

    adam = pb.distributed.DataParallel(optim.LossScaling(optim.Adam(schedule)))
    original = pb.Variable([1.0, 2.0]), adam
    start = train(*original)
    assert train(*clone(original)) == train(*original) != start
