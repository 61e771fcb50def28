"""What a module finds, saves and moves."""

import copy
import functools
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


def test_printing_shows_each_layer_once():
    net = Net()
    net.more = nn.Sequential(pb.jit(nn.Conv2d(1, 2, 3, padding="same", bias=False)), nn.relu).eval()
    assert str(net).splitlines() == [
        "Net(tied (2, 3), count ())",
        "  first: Linear(weight (2, 3), bias (3,))",
        "    owner: Net, as above",
        "  parts.norm.0: BatchNorm(gain (3,), bias (3,), running_mean (3,), running_variance (3,),"
        " eps=1e-05, momentum=0.1)",
        "  parts.7.0: Dropout(rate=0.5)",
        "  parts.7.1: Linear, as above",
        "  more: Sequential(training=False)",
        "    layers.0: Conv2d(weight (3, 3, 1, 2), training=False, stride=1, padding='same',"
        " dilation=1, groups=1)",
        "    layers.1: relu",
    ]


def test_variables_take_their_paths_as_names():
    inner = nn.Linear(2, 3)
    inner.bias.name = "bias"
    inner(pb.ones(2))
    assert inner.weight.name == "weight"
    outer = nn.Sequential()
    outer.layers.append(nn.Sequential(inner))
    assert "layers.0.layers.0.weight" in str(pb.make_graph(outer, pb.Spec((2,))))
    for view in inner, outer[0], outer[:1], outer:
        view.state()
        assert (inner.weight.name, inner.bias.name) == ("layers.0.layers.0.weight", "bias")
    with pytest.raises(pb.ShapeError, match=r"the variable 'layers\.0\.layers\.0\.weight' has"):
        inner.weight.assign([1.0])


def test_exported_weights_have_the_names_of_the_state():
    pytest.importorskip("onnx")
    model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3))
    exported = pb.onnx.export(pb.make_graph(model, pb.Spec((1, 2))))
    assert {each.name for each in exported.graph.initializer} == set(model.state())


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit])
def test_an_error_says_in_which_layer(wrap):
    model = nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 4), wrap(nn.Linear(5, 1))))
    with pytest.raises(pb.ShapeError) as error:
        wrap(model)(pb.ones((1, 2)))
    assert error.value.__notes__ == ["in the layer layers.1.layers.1 (Linear) of Sequential"]


@pytest.mark.parametrize("value", [pb.ones(3), np.ones(3)], ids=["tensor", "array"])
def test_a_plain_value_cannot_take_a_variables_place(value):
    norm = nn.BatchNorm(3)
    for name in norm.named_variables():
        with pytest.raises(TypeError, match=rf"BatchNorm: {name} is a .* \.{name}\.assign"):
            setattr(norm, name, value)
    norm.gain += value
    norm.bias = pb.Variable(value)
    del norm.running_mean
    norm.running_mean = value
    assert values(norm) == {"gain": [2] * 3, "bias": [1] * 3, "running_variance": [1] * 3}


def test_a_layer_is_found_inside_partial():
    layer = nn.MultiHeadAttention(2, 1)
    model = nn.Sequential(pb.checkpoint(functools.partial(layer, causal=True))).eval()
    assert set(model.trainable_variables()) == set(layer.trainable_variables())
    assert not layer.training


def test_an_onnx_model_inside_is_trained_and_saved(tmp_path):
    parser = pytest.importorskip("onnx.parser")
    source = parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        line (float[n, 2] x) => (float[n, 1] y) <float[2, 1] w = {1, 2}> { y = MatMul (x, w) }
    """)
    tuned, fresh = (nn.Sequential(pb.onnx.load(source), lambda ys: ys[0]) for _ in range(2))
    x, sgd = pb.ones((1, 2)), pb.optim.SGD(1.0)
    sgd.apply_gradients(sgd.compute_gradients(lambda: tuned(x), tuned.trainable_variables()))
    assert values(tuned) == {"layers.0.w": [[0], [1]]}
    pb.save(tmp_path / "tuned", tuned)
    fresh.load_state(pb.load(tmp_path / "tuned"))
    assert fresh.to_device("cpu")(x).item() == 1
    fresh[0].device = "cuda"
    with pytest.raises(pb.DeviceError, match=r"layers\.0 was loaded for cuda, and cannot move"):
        fresh.to_device("cpu")


@pytest.mark.parametrize("name", [name for name in nn.__all__ if name.islower() and name != "init"])
def test_a_model_with_any_function_pickles(name):
    assert pickle.loads(pickle.dumps(nn.Sequential(getattr(nn, name))))[0] is getattr(nn, name)
