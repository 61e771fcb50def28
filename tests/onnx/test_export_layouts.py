"""Random chains of ops, since each rule must honor the transposes that earlier ones put off."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def random_step(rng, x):
    axis, keepdims = int(rng.integers(x.ndim)), bool(rng.integers(2))
    size, before = x.shape[axis], (slice(None),) * axis

    def assigned():
        y = x + 0
        y[(*before, slice(None, None, -2))] = x[(*before, slice(None, None, 2))] * 2
        return y

    steps = [
        lambda: pb.permute_dims(x, rng.permutation(x.ndim).tolist()),
        lambda: pb.moveaxis(x, axis, -1),
        lambda: pb.expand_dims(x, axis),
        lambda: pb.squeeze(x),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x + rng.normal(size=x.shape[axis:]).astype("f"),
        lambda: pb.Variable(rng.normal(size=x.shape[axis:]).astype("f")) * x,
        lambda: x - x.mean(axis, keepdims=True) / 2 + x.reshape(-1)[::-1].reshape(x.shape),
        lambda: x.max(axis, keepdims=keepdims),
        lambda: (x > 0.3).argmin(axis, keepdims=keepdims) + x.sum(axis, keepdims=keepdims),
        lambda: nn.softmax(x, axis),
        lambda: pb.cumulative_sum(x, axis=axis),
        lambda: pb.concat([x, pb.tanh(x)], axis=axis),
        lambda: pb.take(x, rng.integers(-size, size, (2, 2)[: rng.integers(3)]), axis=axis),
        lambda: x[(*before, None, slice(None, None, -2))],
        lambda: x[(*before, -1)],
        lambda: pb.broadcast_to(x, (2, *x.shape)),
        lambda: x @ pb.Variable(rng.normal(size=(3, x.shape[-1])).astype("f")).T,
        assigned,
    ]
    y = steps[rng.integers(2) if rng.random() < 0.3 else rng.integers(len(steps))]()
    return y if y.ndim else y[None]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_chain(seed):
    def f(x):
        rng, found = np.random.default_rng(seed), [x]
        for _ in range(10):
            found.append(random_step(rng, found[-1]))
        return found[5::5]

    x = np.random.default_rng(seed).normal(size=(2, 3, 1, 4)).astype("f")
    with pb.kernels("reference"):
        model, expected = pb.onnx.export(pb.make_graph(f, x)), f(pb.asarray(x))
    onnx.checker.check_model(model, full_check=True)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    found = runtime.InferenceSession(model.SerializeToString(), options).run(None, {"x0": x})
    for y, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(y, wanted.numpy(), 1e-4, 1e-5, strict=True)
