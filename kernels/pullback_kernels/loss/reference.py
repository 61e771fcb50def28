"""Softmax cross-entropy of (..., classes) logits against (...) int64 labels, for each example."""

from pullback_kernels.runtime import faults
from pullback_kernels.runtime.arrays import Array, namespace

BAD_LABEL = faults.Check("cross_entropy: label {value} is out of range for {limit} classes")


def cross_entropy(logits: Array, labels: Array) -> Array:
    xp = namespace(logits)
    labels = BAD_LABEL.clamp(labels, 0, logits.shape[-1])
    shifted = logits - logits.max(axis=-1, keepdims=True)
    chosen = xp.take_along_axis(shifted, labels[..., None], -1)[..., 0]
    return xp.log(xp.exp(shifted).sum(axis=-1)) - chosen


def cross_entropy_bp(logits: Array, labels: Array, dy: Array) -> Array:
    """(softmax - one_hot) * dy, and 0 in the rows where `dy` is 0, whatever their logits."""
    xp = namespace(logits)
    weights = xp.exp(logits - logits.max(axis=-1, keepdims=True))
    one_hot = xp.arange(logits.shape[-1]) == labels[..., None]
    slope = weights / weights.sum(axis=-1, keepdims=True) - one_hot.astype(logits.dtype)
    return xp.where(dy[..., None] == 0, 0, slope * dy[..., None])
