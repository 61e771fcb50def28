"""Losses."""

from typing import Any

import numpy as np

from pullback.autodiff.reverse import stop_gradient
from pullback.core import convert, dtypes
from pullback.core.op import Op
from pullback.core.sample import Sample
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.errors import DtypeError, ShapeError
from pullback.ops import batching
from pullback.ops.arithmetic import strong_multiply
from pullback.ops.creation import arange
from pullback.ops.exponential import exp
from pullback.ops.registry import at_least, builtin, tuned
from pullback_kernels.loss import reference

LEAST_TUNED_SIZE = 1 << 10


def _infer(logits: Spec, labels: Spec) -> Spec:
    dtypes.require("f", logits=logits.dtype)
    if labels.dtype is not dtypes.int64:
        raise DtypeError(f"the labels must be integers, the numbers of classes, not {labels.dtype}")
    if not logits.ndim or labels.shape != logits.shape[:-1] or not logits.shape[-1]:
        raise ShapeError(
            f"logits of shape {logits.shape} need a last axis of classes, and labels of shape "
            f"{logits.shape[:-1]}, not {labels.shape}"
        )
    return Spec.of(labels.shape, logits.dtype)


def _infer_bp(logits: Spec, labels: Spec, dy: Spec) -> Spec:
    if dy is not (losses := _infer(logits, labels)):
        raise ShapeError(f"dy is {dy}, but the losses are {losses}")
    return logits


def _bp_composition(logits: Tensor, labels: Tensor, dy: Tensor) -> Tensor:
    weights = exp(logits - stop_gradient(logits.max(axis=-1, keepdims=True)))
    one_hot = labels[..., None] == arange(logits.shape[-1], device=logits.device)
    return strong_multiply(dy[..., None], weights / weights.sum(axis=-1, keepdims=True) - one_hot)


def _samples(rng: Any, backward: bool = False) -> list[Sample]:
    def sample(logits: Any, labels: Any = None) -> Sample:
        *rows, classes = np.shape(logits)
        labels = rng.integers(0, classes, rows) if labels is None else labels
        return Sample(logits, labels, *[rng.normal(size=rows)] * backward)

    found = [
        sample(rng.normal(size=(4, 5))),
        sample(rng.normal(size=(2, 3, 1))),
        sample(rng.normal(size=3)),
        sample(np.ones((0, 3))),
        sample([[1000.0, 0.0, -np.inf], [-1000.0, -1001.0, -np.inf]], [1, 0]).values_only(),
        sample(3 * rng.normal(size=(37, 1031))).values_only(),
        sample(np.ones((2, 3)), [0]).raises(ShapeError),
    ]
    return found if backward else [*found, sample(np.ones((2, 3)), [0, 3]).raises(IndexError)]


cross_entropy_op: Op = builtin(
    Op(
        "cross_entropy",
        _infer,
        reference=reference.cross_entropy,
        **tuned("loss", "cross_entropy", at_least(LEAST_TUNED_SIZE)),
        backward=[lambda dy, logits, labels: cross_entropy_bp_op(logits, labels, dy)],
        batch=batching.as_leading_axis(lambda: cross_entropy_op),
        samples=_samples,
    )
)
cross_entropy_bp_op: Op = builtin(
    Op(
        "cross_entropy_bp",
        _infer_bp,
        reference=reference.cross_entropy_bp,
        **tuned("loss", "cross_entropy_bp", at_least(LEAST_TUNED_SIZE)),
        composition=_bp_composition,
        batch=batching.as_leading_axis(lambda: cross_entropy_bp_op),
        samples=lambda rng: _samples(rng, backward=True),
    )
)


def cross_entropy(logits: Any, labels: Any) -> Tensor:
    """The mean over examples of `-log(softmax(logits)[label])`, with classes on the last axis.

    >>> cross_entropy([[0.0, 0.0]], [1])
    Tensor(0.6931472, dtype=float32)
    """
    logits, labels = convert.with_indices("cross_entropy", logits, labels)
    return cross_entropy_op(logits, labels).mean()
