"""Bad files and bad arguments get clear errors, and the table can be extended."""

import subprocess
import sys
import tracemalloc
import warnings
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


def test_an_endless_loop_is_stopped():
    with pytest.raises(ModelError, match="more than max_steps, which is 50"):
        pb.onnx.load(builders.doubling(), max_steps=50)(2**62, [0.0, 0.0])


EXTREMES = [0, 1, -1, 2, 7, -100, 1 << 16, (1 << 31) - 1, 1 << 40, (1 << 63) - 1, -(1 << 63)]


def mutated(proto, rng):
    """A cut, some changed bytes, or an extreme number where an integer was."""
    data, kind = bytearray(proto.SerializeToString()), rng.integers(4)
    if kind == 0:
        return bytes(data[: rng.integers(len(data))])
    if kind == 1:
        for place in rng.integers(len(data), size=rng.integers(1, 4)):
            data[place] = rng.integers(256)
        return bytes(data)
    changed, value = onnx.ModelProto.FromString(bytes(data)), int(rng.choice(EXTREMES))
    attributes = [each for node in changed.graph.node for each in node.attribute]
    lists = [*(each.ints for each in attributes), *(w.dims for w in changed.graph.initializer)]
    if kind == 2 and attributes and not (chosen := attributes[rng.integers(len(attributes))]).ints:
        chosen.i = value
    elif numbers := lists[rng.integers(len(lists))]:
        numbers[rng.integers(len(numbers))] = value
    return changed.SerializeToString()


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (builders.cnn, [normal(1, 3, 4, 4)]),
        (builders.encoder, tokens(2, 3)),
        (builders.doubling, [np.int64(1000), np.ones(2, "f")]),
    ],
)
def test_damaged_files_give_a_result_or_a_clear_error(build, inputs, request):
    proto, rng, outcomes = build(), np.random.default_rng(7), set()
    tracemalloc.start()
    try:
        for _ in range(3000 if request.config.getoption("--full") else 80):
            try:
                with pb.kernels("reference"), warnings.catch_warnings(action="ignore"):
                    pb.onnx.load(mutated(proto, rng), max_elements=1 << 16, max_steps=50)(*inputs)
                outcomes.add("result")
            except (ModelError, pb.ShapeError, pb.DtypeError, IndexError, TypeError) as error:
                assert str(error).startswith("onnx")
                outcomes.add("error")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert outcomes == {"result", "error"}
