"""all-MiniLM-L6-v2, a BERT that embeds sentences: against ONNX Runtime, and fine-tuned."""

import numpy as np
import pytest

import pullback as pb
from hub import downloaded
from pullback import nn, optim

pytest.importorskip("onnx")


@pytest.fixture(scope="module")
def path():
    return downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx") / "onnx/model.onnx"


@pytest.fixture(scope="module")
def model(path):
    return pb.onnx.load(path)


@pytest.fixture(scope="module")
def session(path):
    return pytest.importorskip("onnxruntime").InferenceSession(path)


def sentences(batch, length):
    """Random words. Each sentence has more padding than the one before."""
    rng = np.random.default_rng(length)
    mask = np.arange(length) < np.linspace(length, length // 2, batch)[:, None]
    return {
        "input_ids": rng.integers(1000, 30_000, (batch, length)) * mask,
        "attention_mask": mask.astype("int64"),
        "token_type_ids": (np.arange(length) > length // 3) * mask.astype("int64"),
    }


@pytest.mark.parametrize("size", [(1, 7), (3, 33), (4, 128)], ids=str)
def test_it_matches_onnx_runtime_eager_and_compiled(model, session, size):
    inputs = sentences(*size)
    (expected,) = session.run(None, inputs)
    for run in model, pb.jit(model):
        (found,) = run(**inputs)
        np.testing.assert_allclose(found.numpy(), expected, rtol=0, atol=1e-4)


def test_it_exports_again(model, session):
    inputs = sentences(2, 9)
    given = [inputs[name] for name in model.input_names]
    exported = pb.onnx.export(pb.make_graph(model, *given))
    assert {each.name for each in exported.graph.initializer} == {v.name for v in model.variables}
    again = type(session)(exported.SerializeToString())
    found = again.run(None, {f"x{i}": x for i, x in enumerate(given)})
    np.testing.assert_allclose(found, session.run(None, inputs), rtol=0, atol=1e-4)


def test_fine_tuning_lowers_a_loss(path):
    model, adam, inputs = pb.onnx.load(path), optim.Adam(2e-5), sentences(8, 12)
    before = [variable.numpy().copy() for variable in model.variables]

    def step():
        with pb.Tape() as tape:
            means = (model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(axis=1)
            units = means / pb.linalg.vector_norm(means, axis=1, keepdims=True)
            # Each of the first four sentences should be nearest to its partner among the others.
            loss = nn.cross_entropy(20 * units[:4] @ units[4:].T, np.arange(4))
        gradients = tape.gradient(loss, model.variables)
        adam.apply_gradients(zip(gradients, model.variables, strict=True))
        return loss.item()

    losses = [step() for _ in range(4)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.5 * losses[0]
    pairs = zip(model.variables, before, strict=True)
    assert [variable.name for variable, old in pairs if (variable.numpy() == old).all()] == []
