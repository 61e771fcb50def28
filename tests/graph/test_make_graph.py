import json
import tracemalloc

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback.cli import cnn


def test_a_network_and_its_gradients_are_traced_without_data():
    weights = [pb.Variable(w) for w in cnn.initial_weights(28, 28, 10)]
    specs = pb.Spec((1_000_000, 28, 28, 1)), pb.Spec(1_000_000, "int64")
    pb.make_graph(abs, pb.Spec(1))  # imports are not counted
    tracemalloc.start()
    with pb.profile() as ran:
        graph = pb.make_graph(lambda x, y: nn.cross_entropy(cnn.logits(weights, x), y), *specs)
        gradients = graph.gradients([0, *weights])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (ran.rows(), peak < 500_000) == ([], True)
    assert graph.outputs == [pb.Spec(())]
    assert gradients.outputs == [specs[0], *(pb.Spec(w.shape) for w in weights)]
    assert all(
        name in str(gradients) for name in ("conv2d_filter_bp", "leaky_relu_bp", "max_pool2d_bp")
    )


def test_gradients_repeat_and_variables_stay_live(device):
    w = pb.Variable(2.0, name="w")
    graph = pb.make_graph(lambda x, n: {"y": w * x**3, "n": n}, pb.Spec(2), np.int64(0))
    assert graph([1.0, 2.0], 7)["y"].tolist() == [2, 16]
    w.assign(1.0)
    assert graph.gradients().gradients()([1.0, 2.0], 0)[0].tolist() == [6, 12]
    assert graph.gradients().gradients([w])([1.0, 2.0], 0)[0].item() == 15
    assert pb.vmap(pb.grad(lambda x: graph(x, 0)["y"]))([[1.0, 2.0]]).tolist() == [[3, 12]]
    with pytest.raises(pb.ShapeError, match=r"input 0 is Spec\(\(3,\)"):
        graph([1.0, 2.0, 3.0], 0)
    with pytest.raises(pb.DtypeError, match="only floats"):
        graph.gradients([1])


def test_a_custom_gradient_survives_in_a_graph():
    @pb.custom_gradient
    def f(x):
        slope = 10 * x * x
        return x + 1, lambda dy: dy * slope

    graph = pb.make_graph(pb.vmap(f), pb.Spec(2)).gradients()
    assert [g([1.0, 2.0])[0].tolist() for g in (graph, graph.gradients())] == [[10, 40], [20, 40]]


def test_text_and_drawing():
    w = pb.Variable([1.0, 2.0], name='a "w"')
    graph = pb.make_graph(lambda x: w.assign(x * 2).sum(), pb.Spec(2))
    assert str(graph).splitlines()[:2] == [
        'graph(x0: float32[2], a "w": float32[2]):',
        "  %0: float32[2] = multiply(x0, 2.0)",
    ]
    assert r'label="a \"w\""' in graph.to_dot()
    assert graph.to_dot().count("->") == 7


def test_the_profile_has_a_table_and_a_trace(device, tmp_path):
    x = pb.ones(1000)
    with pb.profile() as found:
        (x + x + x).sum()
    assert {row.name: (row.calls, row.bytes) for row in found.rows()} == {
        "add": (2, 24000),
        "sum": (1, 4004),
    }
    assert len(str(found).splitlines()) == 3
    found.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == ["add", "add", "sum"]
    assert events[1]["ts"] >= events[0]["dur"] > 0


def test_examples_never_share_a_graphs_draws():
    noisy = lambda x: x + pb.random.uniform(())  # noqa: E731
    graph = pb.make_graph(noisy, pb.Spec(()))
    for each in graph, graph.gradients():
        with pytest.raises(pb.NoValueError, match="Graph: it draws"):
            pb.vmap(each)(pb.zeros(3))
    assert len(set(pb.make_graph(pb.vmap(noisy), pb.Spec((3,)))(pb.zeros(3)).tolist())) == 3


def test_only_floats_have_gradients():
    specs = pb.Spec((3,)), pb.Spec((), "int64")
    with pytest.raises(pb.DtypeError, match=r"Graph\.gradients: input 1 is int64"):
        pb.make_graph(lambda x, i: x[i], *specs).gradients([1])
    for f in lambda x, i: None, lambda x, i: i:
        with pytest.raises(pb.DtypeError, match=r"Graph\.gradients: the first output"):
            pb.make_graph(f, *specs).gradients()
