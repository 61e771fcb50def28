"""Slips that would leave a training run going, with nothing to show for them."""

import pytest

import pullback as pb
from pullback import distributed, nn, optim

OPTIMIZERS = [
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad),
    lambda: optim.LossScaling(optim.SGD()),
    lambda: distributed.DataParallel(optim.SGD()),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_used_up_iterator(make):
    w, optimizer = pb.Variable(1.0), make()
    pairs, variables = zip([1.0], [w], strict=True), iter([w])
    assert optim.global_norm(pairs).item() == 1 and list(variables)
    for call in [
        lambda: optimizer.apply_gradients(pairs),
        pb.jit(lambda: optimizer.apply_gradients((2 * g, v) for g, v in pairs)),
        lambda: optimizer.compute_gradients(lambda: w * w, variables),
        lambda: optim.global_norm(pairs),
        lambda: optim.clip_by_value(pairs, 1.0),
        lambda: optim.clip_by_global_norm(pairs, 1.0),
    ]:
        with pytest.raises(ValueError, match="empty or used up"):
            call()
    optimizer.apply_gradients([])


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_misspelt_setting_of_an_optimizer(make):
    optimizer = make()
    with pytest.raises(AttributeError, match=r"no setting 'learning_rate'.*Did you mean 'lr'"):
        optimizer.learning_rate = 0.5
    for name in "dampening", "param_groups", "state", "steps", "scale", "growth_interval":
        with pytest.raises(AttributeError, match=name):
            setattr(optimizer, name, 0.5)
    if hasattr(optimizer, "optimizer"):
        with pytest.raises(AttributeError, match=r"on \.optimizer"):
            optimizer.momentum = 0.5
    optimizer.lr = 0.5
    assert optimizer.lr == 0.5


def test_a_misspelt_setting_of_a_layer():
    for layer, name, value, advice in [
        (nn.Dropout(0.1), "p", 0.5, "'rate'"),
        (nn.BatchNorm(1), "running_var", nn.Buffer([1.0]), "'running_variance'"),
        (nn.LayerNorm(1), "weight", pb.Variable([1.0]), "'gain'"),
        (nn.Linear(1, 1), "weights", pb.Variable([[1.0]]), "'weight'"),
        (nn.Conv2d(1, 1, 1), "strides", 2, "'stride'"),
        (nn.MaxPool2d(2), "ceil_mode", True, "It has padding, size, stride"),
        (nn.MultiHeadAttention(2, 1), "dropout", 0.1, "It has heads"),
        (nn.Sequential(), "train", False, "training"),
        (nn.Linear(1, 1), "requires_grad", False, "To freeze"),
    ]:
        with pytest.raises(AttributeError, match=f"no setting '{name}'.*{advice}"):
            setattr(layer, name, value)


def test_every_built_in_layer_checks_its_settings():
    layers = [x for x in vars(nn).values() if isinstance(x, type) and issubclass(x, nn.Module)]
    for kind in {*layers} - {nn.Module}:
        with pytest.raises(AttributeError, match="no setting 'mistake'"):
            kind.__new__(kind).mistake = 1


def test_what_has_an_effect_may_be_set():
    class Own(nn.Linear):
        pass

    class Mine(optim.Adam):
        pass

    Own(1, 1).p = Mine().learning_rate = nn.Module().p = 0.5
    layer = nn.Linear(1, 1)
    del layer.bias
    layer.bias, layer.adapters = pb.zeros(1), [nn.Linear(1, 1, bias=False)]
    assert list(layer.state()) == ["weight", "adapters.0.weight"]
