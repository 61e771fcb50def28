"""Bad files and bad arguments get clear errors, and the table can be extended."""

import subprocess
import sys
from typing import Literal

import numpy as np
import pytest

import pullback as pb
from pullback.onnx import ModelError, UnsupportedError

onnx = pytest.importorskip("onnx")

from tests.onnx import builders  # noqa: E402
from tests.onnx.builders import assert_close, model, normal, tokens  # noqa: E402


def test_only_load_needs_the_onnx_package():
    code = "import sys; sys.modules['onnx'] = None; import pullback; pullback.onnx.load('m.onnx')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: onnx.load: needs the onnx package: pip install" in done.stderr


def test_all_that_is_unsupported_is_listed_at_once():
    proto = model(
        """g (string[2] s, float[2] x, bool c) => (float[2] y) {
            a = Frobnicate (x)
            b = Resize <mode = "lanczos"> (a)
            d = Relu <slope = 2> (b)
            y = If (c) <then_branch = t () => (float[2] p) { p = Twiddle (d) },
                        else_branch = e () => (float[2] q) { q = Cast <to = 17> (d) }>
        }"""
    )
    with pytest.raises(UnsupportedError, match=r"Frobnicate.*Twiddle") as caught:
        pb.onnx.load(proto)
    assert caught.value.missing == (
        *("Frobnicate", "Relu with the attribute slope", "Resize with mode='lanczos'", "Twiddle"),
        *("the dtype FLOAT8E4M3FN", "the dtype STRING"),
    )


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_op_of_an_unknown_meaning_is_refused(opset):
    with pytest.raises(UnsupportedError, match=f"Clip of opset {opset}"):
        pb.onnx.load(model("g (float x) => (float y) { y = Clip (x) }", opset))


def test_users_add_ops(monkeypatch):
    def rolled(x, shift: pb.onnx.Host, *, way: Literal["left", "right"] = "right"):
        return pb.roll(x, shift.item() * (-1 if way == "left" else 1))

    monkeypatch.setitem(pb.onnx.OPS, "com.example.Roll", rolled)
    text = 'g (float[3] x) => (float[3] y) { y = com.example.Roll <way = "left"> (x, one) }'
    proto = model(text, one=np.int64(1))
    proto.opset_import.add(domain="com.example", version=1)
    assert_close(pb.jit(pb.onnx.load(proto))(np.float32([1, 2, 3])), [np.float32([2, 3, 1])])


def test_wrong_arguments():
    loaded, (ids, mask) = pb.onnx.load(builders.encoder()), tokens(2, 3)
    for error, message, args, named in [
        (TypeError, "'mask' is missing", [ids], {}),
        (TypeError, "3 are given", [ids, mask, mask], {}),
        (TypeError, "'masks' is not one of them", [ids], {"masks": mask}),
        (TypeError, "'ids' is given twice", [ids, mask], {"ids": ids}),
        (pb.DtypeError, r"mask: int64\[B, T\], but it has dtype float32", [ids, normal(2, 3)], {}),
        (pb.ShapeError, r"ids: int64\[B, T\], but it has shape \(3,\)", [ids[0], mask], {}),
        (pb.ShapeError, "B is 2 in ids", [ids, mask[:1]], {}),
        (IndexError, "onnx: Gather 'x'", [ids + 100, mask], {}),
    ]:
        with pytest.raises(error, match=message):
            loaded(*args, **named)
    assert_close(loaded(ids.tolist(), mask.tolist()), [loaded(ids, mask)[0].numpy()])


def test_wrong_files(tmp_path):
    np.save(tmp_path / "array.npy", normal(9))
    (tmp_path / "empty").touch()
    for path in (tmp_path / "array.npy", tmp_path / "empty", tmp_path):
        with pytest.raises(ModelError, match=r"^onnx\.load: "):
            pb.onnx.load(path)
    with pytest.raises(FileNotFoundError):
        pb.onnx.load(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="not int"):
        pb.onnx.load(3)


def with_external_data(root, **entries):
    """A model in root/inner that adds the last four of eight floats in a file."""
    folder = root / "inner"
    folder.mkdir()
    for place in (root, folder):
        (place / "data").write_bytes(np.arange(8, dtype="f").tobytes())
    (folder / "link").symlink_to(root / "data")
    (folder / "up").symlink_to(root)
    proto = model("g (float[4] x) => (float[4] y) { y = Add (x, w) }")
    w = proto.graph.initializer.add(name="w", dims=[4], data_type=1, data_location=1)
    for key, value in ({"location": "data", "offset": 16, "length": 16} | entries).items():
        w.external_data.add(key=key, value=str(value).format(root=root))
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_external_data(tmp_path):
    path = with_external_data(tmp_path)
    assert_close(pb.onnx.load(path)(np.zeros(4, "f")), [np.float32([4, 5, 6, 7])])
    with pytest.raises(ModelError, match="load the model by its path"):
        pb.onnx.load(path.read_bytes())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        *(("location", name, "outside") for name in ("../data", "{root}/data", "link", "up/data")),
        *(("location", name, "not a file") for name in ("absent", "")),
        *(("offset", offset, "which has 32") for offset in (17, -1, 2**70)),
        *(("length", length, "needs 16 bytes") for length in (15, 2**40)),
        ("offset", "many", "'many'"),
    ],
)
def test_bad_external_data(tmp_path, key, value, message):
    with pytest.raises(ModelError, match=f"onnx.load: the tensor 'w': .*{message}"):
        pb.onnx.load(with_external_data(tmp_path, **{key: value}))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConstantOfShape (big)",
        "y = Expand (x, big)",
        "y = Tile (x, big)",
        "p = Concat <axis = 0> (big, big) y = Pad (x, p)",
        'y = Resize (x, "", "", big)',
        "y = MaxPool <kernel_shape = [1], pads = [0, 9999999999]> (cube)",
        "c = Expand (x, tall) r = Transpose (c) y = Add (c, r)",
    ],
)
def test_a_small_file_cannot_ask_for_a_huge_tensor(nodes):
    sizes = {"big": np.int64([1 << 20, 1 << 20]), "tall": np.int64([1 << 20, 1])}
    proto = model(f"g (float[1, 1] x) => (float[] y) {{ {nodes} }}", cube=(1, 1, 1), **sizes)
    with pytest.raises(ModelError, match="larger than max_elements"):
        pb.onnx.load(proto)(normal(1, 1))


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_an_endless_loop_is_stopped(wrap, device):
    with pb.kernels("reference"):
        doubling = wrap(pb.onnx.load(builders.doubling(), max_steps=50))
        zeros = pb.zeros(2)
        assert doubling(pb.asarray(50), zeros)[0].tolist() == [0, 0]
        for trips in 2**62, pb.asarray(51):
            with pytest.raises(ModelError, match="51 steps are more than max_steps, which is 50"):
                doubling(trips, zeros)


def nested_loops(depth):
    """Each loop takes five steps, and the innermost adds 1 to x."""
    body = f"y{depth} = Add (x{depth}, one)"
    for n in reversed(range(depth)):
        head = f"(int64 i{n}, bool c{n}, float x{n + 1}) => (bool c{n}, float y{n + 1})"
        body = f'y{n} = Loop (five, "", x{n}) <body = b{n} {head} {{ {body} }}>'
    return model(f"g (float x0) => (float y0) {{ {body} }}", five=np.int64(5), one=np.float32(1))


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_loops_within_loops_share_the_steps_of_a_call(wrap):
    with pb.kernels("reference"):
        enough = wrap(pb.onnx.load(nested_loops(3), max_steps=5 + 25 + 125))
        assert [enough(x)[0].item() for x in (0.0, 1.0)] == [125, 126]
        with pytest.raises(ModelError, match="more than max_steps, which is 154"):
            wrap(pb.onnx.load(nested_loops(3), max_steps=154))(0.0)


def test_graphs_nest_only_so_deep():
    with pytest.raises(ModelError, match="nested more than 30 deep"):
        pb.onnx.load(nested_loops(31))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            "s = SequenceConstruct (x) y = Shape (s)",
            "input 0 must be a tensor.*given: a sequence of 1$",
        ),
        ("s = Optional () y = IsInf (s)", "input 0 must be a tensor.*given: nothing$"),
        ("y = SequenceLength (x)", "must be a sequence"),
        ("y = DepthToSpace <blocksize = 0> (x)", r"not fit.*given: float32\[2\], blocksize=0$"),
        ("y = Constant <value_int = 1, value_float = 2.0> ()", "needs one value, and has 2"),
        ("y = CumSum (x, half)", r"axis must be an integer, not 0.5.*float32\[\] = 0.5$"),
    ],
)
def test_an_error_in_a_node_says_what_it_was_given(nodes, message):
    proto = model(f"g (float[2] x) => (float[] y) {{ {nodes} }}", half=np.float32(0.5))
    with pytest.raises(ModelError, match=rf"(?s)^onnx: \w+ 'y': .*{message}"):
        pb.onnx.load(proto)(normal(2))


def test_a_graph_cannot_define_a_name_that_it_has_read_from_outside():
    branch = "b () => (float x) { a = Neg (x) x = Neg (a) }"
    text = f"g (float x, bool c) => (float y) {{ y = If (c) <then_branch = {branch}, "
    with pytest.raises(ModelError, match="'x' is defined twice"):
        pb.onnx.load(model(f"{text} else_branch = {branch}> }}"))


def test_bad_limits():
    with pytest.raises(ValueError, match="max_steps must be a positive number, not None"):
        pb.onnx.load(builders.doubling(), max_steps=None)
