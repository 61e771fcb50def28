"""Dense steps, schedules and clipping."""

import math

import numpy as np
import pytest

import pullback as pb
from pullback import optim
from pullback.optim import schedules

CONFIGURATIONS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.01, "weight_decay": 0.1, "momentum": 0.5}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]


@pytest.mark.parametrize(
    ("dtype", "kernels", "tolerance"),
    [("f8", "reference", 1e-12), ("f4", "tuned", 1e-5), ("c16", "reference", 1e-12)],
)
@pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)
def test_a_hundred_steps_follow_torch(name, options, dtype, kernels, tolerance):
    torch = pytest.importorskip("torch")
    parts = np.random.default_rng(0).normal(size=(2, 101, 19))
    start, *gradients = (parts[0] + 1j * parts[1] if dtype == "c16" else parts[0]).astype(dtype)
    w, leaf = pb.Variable(start), torch.tensor(start)
    ours, theirs = getattr(optim, name)(**options), getattr(torch.optim, name)([leaf], **options)
    for gradient in gradients:
        with pb.kernels(kernels):
            ours.apply_gradients([(gradient, w)])
        leaf.grad = torch.tensor(gradient)
        theirs.step()
    np.testing.assert_allclose(w.numpy(), leaf.numpy(), rtol=0, atol=tolerance)


def test_an_edited_gradient_moves_the_variable_by_just_the_edit(device):
    rate, (start, push) = 0.03, np.random.default_rng(0).normal(size=(2, 7))

    def stepped(edit):
        w, sgd = pb.Variable(start), optim.SGD(rate)
        pairs = sgd.compute_gradients(lambda: pb.sin(w).sum(), [w])
        sgd.apply_gradients((edit(g), v) for g, v in pairs)
        return w.numpy()

    extra = stepped(lambda g: g - push / rate) - stepped(lambda g: g)
    np.testing.assert_allclose(extra, push, rtol=0, atol=1e-15)


def test_a_variable_listed_twice_takes_one_step():
    w, adam = pb.Variable([0.0, 0.0]), optim.Adam(0.1)
    adam.apply_gradients([([1.0, 1.0], w), ([2.0, -3.0], w)])
    np.testing.assert_allclose(w.numpy(), [-0.1, 0.1], rtol=1e-6)
    ((gradient, _),) = adam.compute_gradients(w.sum, [w, w])
    assert gradient.tolist() == [1, 1]


def test_half_precision_keeps_float32_state(device):
    # In float16 the gradient's square and eps are both zero.
    w, adam = pb.Variable(np.zeros(2, "f2")), optim.Adam(0.125)
    adam.apply_gradients([([1e-4, 0.0], w)])
    assert (w.dtype, w.tolist()) == (pb.float16, [-0.125, 0])
    assert adam.slot(w, "square").dtype == pb.float32
    assert adam.slot(w, "square").tolist()[0] == pytest.approx(1e-11, rel=1e-2, abs=0)


def test_an_infinite_weight_stays_infinite():
    w = pb.Variable([-np.inf])
    optim.Adam().apply_gradients([([0.0], w)])
    assert w.item() == -np.inf


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(-1), "SGD: lr is -1"),
        (lambda: optim.SGD(math.nan), "SGD: lr is nan"),
        (lambda: optim.SGD([pb.Variable(1.0)]), "SGD: lr must be a number, not list"),
        (lambda: optim.SGD(1, nesterov=True), "nesterov needs a momentum"),
        (lambda: optim.AdamW(betas=(0.9, 1)), "AdamW: beta2 is 1"),
        (lambda: setattr(optim.RMSprop(), "alpha", 2), "RMSprop: alpha is 2"),
        (lambda: optim.SGD().apply_gradients([pb.ones(2)]), "takes pairs"),
        (lambda: optim.SGD().compute_gradients(pb.ones(()), []), "takes a function"),
        (lambda: optim.SGD(lambda step: [1, 2]).lr, "must give one number"),
        (lambda: schedules.cosine(1, 5, warmup=5), "cosine: steps is 5, but must be at least 6"),
        (lambda: schedules.piecewise([3, 2], [1, 1, 1]), "do not ascend"),
        (lambda: schedules.piecewise([3], [1]), "need 2 rates"),
        (lambda: optim.clip_by_value([1.0], -1), "clip_by_value: the limit is -1"),
        (lambda: optim.global_norm([pb.Variable(1.0)]), "only variables"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.constant(6, warmup=3), [2, 4, 6, 6, 6]),
        (schedules.linear(8, 5, end=2, warmup=2), [4, 8, 8, 6, 4, 2, 2]),
        (schedules.cosine(5, 3, end=1), [5, 4, 2, 1, 1]),
        (schedules.exponential(8, 0.25, 2), [8, 4, 2, 1]),
        (schedules.exponential(8, 0.25, 2, staircase=True, warmup=1), [8, 8, 8, 2, 2, 0.5]),
        (schedules.piecewise([3, 4], [4, 2, 1], warmup=2), [2, 4, 4, 2, 1, 1]),
        (lambda step: 1 / (1 + step), [1, 1 / 2, 1 / 3]),
    ],
)
def test_a_schedule_sets_each_step(schedule, rates):
    w, v, sgd = pb.Variable(np.zeros(())), pb.Variable(0.0), optim.SGD(schedule)
    for rate in rates:
        assert float(sgd.lr) == pytest.approx(rate, rel=1e-14)
        sgd.apply_gradients([(-1.0, w), (-1.0, v)])
    assert w.item() == pytest.approx(sum(rates), rel=1e-14)
    assert sgd.steps.item() == len(rates)
    sgd.lr = 0.5
    assert sgd.lr == 0.5


def test_a_subclass_reads_a_schedule_beside_each_variable(device):
    class Plain(optim.Optimizer):
        def apply_dense(self, gradient, variable):
            assert self.lr.dtype == variable.dtype
            variable -= self.lr * gradient

    plain = Plain(schedules.constant(2, warmup=2))
    variables = pb.Variable(0.0), pb.Variable(np.zeros(()), device="cpu")
    for _ in range(2):
        plain.apply_gradients((1.0, w) for w in variables)
    assert [w.item() for w in variables] == [-3, -3]


def test_clipping_keeps_containers_and_variables():
    w = pb.Variable([0.0])
    ((gradient, same),) = optim.clip_by_value(zip([pb.asarray([-3.0])], [w], strict=True), 2)
    assert same is w
    assert gradient.tolist() == [-2]
    gradients = {"a": pb.asarray([3.0]), "b": (pb.asarray([4.0], "float16"),)}
    clipped = optim.clip_by_global_norm(gradients, pb.asarray(2.5))
    assert (clipped["a"].item(), clipped["b"][0].item()) == (1.5, 2)
    assert clipped["b"][0].dtype == pb.float16
    assert optim.clip_by_global_norm(gradients, math.inf)["a"].item() == 3


def test_the_norm_neither_overflows_nor_divides_by_zero():
    np.testing.assert_allclose(optim.clip_by_global_norm([3e30, 4e30], 1).numpy(), [0.6, 0.8], 1e-6)
    assert optim.clip_by_global_norm([0.0, 0.0], 1).tolist() == [0, 0]
