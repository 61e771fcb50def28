"""Common mistakes get an error that says what to write, and lose nothing in silence."""

import warnings

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim

scale = pb.Op("scale", lambda x, by: x, reference=lambda x, by: x * by, backward=lambda a, b, c: a)


class Unwilling:
    def __dlpack__(self, **options):
        raise BufferError("it needs a gradient")


def gradient_by_a_module():
    layer = nn.Linear(1, 1)
    with pb.Tape() as tape:
        y = layer([1.0])
    tape.gradient(y, layer)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: pb.grad(lambda x: np.array([x, x]))(1.0), r"np\.stack"),
        (lambda: pb.jit(lambda x: np.array([x, x]))(pb.ones(2)), r"np\.stack"),
        (
            lambda: pb.jit(lambda x, by: scale(x, by=by))(pb.ones(2), pb.ones(())),
            "parameter by must be",
        ),
        (lambda: scale(pb.ones(2), by=pb.Variable(2.0)), "make it an input"),
        (lambda: pb.grad(lambda x: scale(x, by=2))(1.0), "in the backward rule of scale"),
        (lambda: pb.zeros(2, 3), "A shape is one tuple"),
        (lambda: pb.Tensor([1.0]), r"pb\.asarray"),
        (lambda: pb.asarray(Unwilling()), "asarray: cannot take this Unwilling .* a gradient"),
        (lambda: optim.Adam([pb.Variable(1.0)]), "gets its variables in apply_gradients"),
        (lambda: optim.Adam(nn.Linear(1, 1)), "gets its variables in apply_gradients"),
        (lambda: optim.SGD().compute_gradients(float, nn.Linear(1, 1)), "trainable_variables"),
        (gradient_by_a_module, "trainable_variables"),
        (lambda: optim.SGD().step(), "apply_gradients"),
    ],
)
def test_the_error_says_what_to_write(mistake, advice):
    with pytest.raises((TypeError, AttributeError), match=advice):
        mistake()


def test_assigning_to_a_slice_that_nothing_holds_warns():
    x = pb.zeros((2, 2))
    with pytest.warns(UserWarning, match=r"x\[i, j\] = v"):
        x[0][1] = 5
    with warnings.catch_warnings(action="error"):
        row, rows = x[0], [x[1]]
        row[1], rows[0][0], x[1, 1] = 1, 2, 3
        x[1, 1] += 1
    assert (x.tolist(), row.tolist(), rows[0].tolist()) == ([[0, 0], [0, 4]], [0, 1], [2, 0])


def test_numbers_before_a_tensor_in_nested_lists_keep_their_digits():
    x = pb.asarray(1.0, "float64")
    assert pb.asarray([[0.1, 0.2], [x, 0]]).tolist() == [[0.1, 0.2], [1, 0]]


def test_settings_decorate_and_optimizers_print():
    @pb.kernels("reference")
    def depth(n):
        return depth(n - 1) if n else pb.core.settings.current().kernels

    assert (depth(2), pb.core.settings.current().kernels) == ("reference", "auto")
    assert repr(optim.SGD(0.5)) == "SGD(lr=0.5, momentum=0.0, nesterov=False, weight_decay=0.0)"
