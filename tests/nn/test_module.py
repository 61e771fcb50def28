"""What a module finds, saves and moves."""

import copy
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn


class Net(nn.Module):
    def __init__(self):
        self.first = nn.Linear(2, 3)
        self.parts = {"norm": [nn.BatchNorm(3)], 7: (nn.Dropout(0.5), self.first)}
        self.tied = self.first.weight
        self.count = pb.Variable(0)
        self.first.owner = self

    def forward(self, x):
        return self.parts[7][0](self.parts["norm"][0](self.first(x)))


def values(module):
    return {name: x.tolist() for name, x in module.state().items()}


def test_variables_are_found_once_and_in_order():
    net = Net()
    norm = [f"parts.norm.0.{name}" for name in ("gain", "bias", "running_mean", "running_variance")]
    named = net.named_variables()
    assert list(named) == ["first.weight", "first.bias", *norm, "count"]
    assert list(map(id, net.trainable_variables())) == list(map(id, named.values()))[:4]
    assert list(net.named_modules()) == ["", "first", "parts.norm.0", "parts.7.0"]


def test_what_cannot_be_named_is_refused():
    net = Net()
    net.parts["7.0"] = nn.Flatten()
    with pytest.raises(ValueError, match=r"both named 'parts\.7\.0'"):
        net.train()
    net.parts = {nn.Linear(1, 1)}
    with pytest.raises(TypeError, match="parts is a set"):
        net.state()


def test_a_state_is_a_snapshot():
    net, other = Net(), Net()
    state, before = net.state(), values(net)
    adam = pb.optim.Adam(0.1)
    x = pb.random.normal((4, 2))
    adam.apply_gradients(adam.compute_gradients(lambda: net(x), net.trainable_variables()))
    other.load_state(state)
    assert values(other) == before != values(net)


def test_a_state_that_does_not_fit_changes_nothing():
    net, state = Net(), Net().state()
    before = values(net)
    with pytest.raises(TypeError, match=r"Net\.load_state: count: .* int64, not float32"):
        net.load_state({**state, "count": 0.5})
    del state["count"]
    with pytest.raises(ValueError) as error:
        net.load_state({**state, "first.bias": np.zeros(4), "extra": 1})
    assert str(error.value).splitlines()[1:] == [
        "  missing: count",
        "  unexpected: extra",
        "  of the wrong shape: first.bias is (4,), not (3,)",
    ]
    assert values(net) == before


def test_train_and_eval():
    net, x = Net(), pb.random.normal((16, 2))
    assert net(x).tolist() != net(x).tolist()
    before = values(net.eval())
    assert net(x).tolist() == net(x).tolist() and values(net) == before
    assert all(module.training for module in net.train().named_modules().values())


def test_moving_keeps_the_variables(device):
    with pb.device("cpu"):
        net = Net()
    variables, before = net.trainable_variables(), values(net)
    assert values(net.to_device(device)) == before
    net.load_state({name: pb.asarray(x, device="cpu") for name, x in before.items()})
    with pb.Tape() as tape, pb.kernels("reference"):
        y = net(pb.random.normal((4, 2)))
        with pytest.raises(RuntimeError, match="cannot move inside a Tape"):
            net.to_device("cpu")
    with pb.kernels("reference"):
        gradients = tape.gradient(y, variables)
    assert {x.device for x in (*gradients, *net.named_variables().values())} == {device}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_variables_of_its_own(duplicate):
    net = Net().eval()
    twin = duplicate(net)
    assert values(twin) == values(net) and not twin.training
    assert twin.tied is twin.first.weight is not net.first.weight
    assert len(twin.trainable_variables()) == 4
    with pb.Tape() as tape:
        y = net.first([1.0, 1.0])
    assert not tape.gradient(y, twin.tied).numpy().any()


def test_summary():
    assert nn.Sequential(nn.Linear(400, 3, bias=False), nn.BatchNorm(3)).summary().splitlines() == [
        "name                       module     shape     dtype    device   size",
        "layers.0.weight            Linear     (400, 3)  float32  cpu     1,200",
        "layers.1.gain              BatchNorm  (3,)      float32  cpu         3",
        "layers.1.bias              BatchNorm  (3,)      float32  cpu         3",
        "layers.1.running_mean      BatchNorm  (3,)      float32  cpu         3  buffer",
        "layers.1.running_variance  BatchNorm  (3,)      float32  cpu         3  buffer",
        "1,206 trainable values and 6 in buffers, in 4,848 bytes",
    ]
