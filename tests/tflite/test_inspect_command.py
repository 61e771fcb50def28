"""`pullback inspect` prints numbers and writes vectors from which a layer can be rebuilt."""

import json

import numpy as np
import pytest

import pullback as pb
from pullback.cli import main
from tests.tflite.tflite_cases import RELU6, Draft, build


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pb.kernels("reference"):
        yield


def test_it_prints_the_derived_numbers(tmp_path, capsys):
    b = Draft("int8", 0)
    x = b.input((1, 2, 2, 1), "int8", 0.5, -3)
    w = b.constant(np.ones((9, 1, 1, 1)), "int8", [0.125, 0.1875, *[1] * 7])
    y = b.tensor((1, 2, 2, 9), "int8", 0.25, 10)
    options = {"stride_h": 1, "stride_w": 1, "fused_activation_function": RELU6}
    b.add("CONV_2D", [x, w, None], y, "Conv2D", **options)
    b.write(tmp_path / "m.tflite")
    assert main(["inspect", "m.tflite"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "layer 0: CONV_2D" and "fused_activation_function=3" in lines[1]
    assert lines[3:6] == [
        "input int8 [1, 2, 2, 1], tensor 0",
        "scale 0.5",
        "zero point -3",
    ]
    assert {"output offset 10", "activation min 10", "activation max 34"} <= set(lines)
    assert "shift -1 -1 2 2 2 2 2 2 ... (9 in all)" in lines
    assert any(line.startswith(f"multiplier {2**30} {3 * 2**29} ") for line in lines)
    assert main(["inspect", "m.tflite", "--all"]) == 0
    assert "-1 -1 2 2 2 2 2 2 2\n" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_vectors_are_enough_to_rebuild_a_layer(tmp_path, dtype):
    np.save("x.npy", *build("classifier", dtype, tmp_path / "m.tflite").examples())
    assert main(["inspect", "m.tflite", "--input", "x.npy", "--dump", "out"]) == 0
    assert len(list((tmp_path / "out").iterdir())) == 11
    folder = tmp_path / "out" / "001_conv_2d"
    n = json.loads((folder / "layer.json").read_text())
    x, w, bias, sums, y = (
        np.load(folder / f"{name}.npy")
        for name in ("input", "weights", "bias", "accumulators", "output")
    )
    np.testing.assert_array_equal(x, np.load("out/000_conv_2d/output.npy"), strict=True)
    assert (sums.dtype, y.dtype) == ("int32", dtype)

    x, w = x.astype(int) + n["input_offset"], w.astype(int) + n["weight_offset"]
    np.testing.assert_array_equal(sums, x @ w[:, 0, 0].T + bias)
    high = (sums * np.array(n["multiplier"]) + 2**30) >> 31
    steps = np.sign(high) * np.floor(abs(high) * 2.0 ** np.array(n["shift"]) + 0.5)
    rebuilt = np.clip(steps + n["output_offset"], n["activation_min"], n["activation_max"])
    np.testing.assert_array_equal(y, rebuilt)


def test_several_inputs(tmp_path):
    a, b = build("mul", "int8", tmp_path / "m.tflite").examples()
    np.save("a.npy", a)
    np.save("b.npy", b)
    assert main(["inspect", "m.tflite", "--input=a.npy", "--input=b.npy", "--dump=out"]) == 0
    np.testing.assert_array_equal(np.load("out/000_mul/input_1.npy"), b)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.tflite", "No such file"),
        ("x.npy", "not a TFLite model"),
        ("m.tflite --input x.npy", "--input and --dump go together"),
        ("m.tflite --input x.npy --dump .", "needs a new or empty folder"),
        ("m.tflite --input m.tflite --dump out", "m.tflite is not a whole .npy file"),
        ("m.tflite --input cut.npy --dump out", "cut.npy is not a whole .npy file"),
        ("m.tflite --input objects.npy --dump out", "objects.npy is not a whole .npy file"),
        ("m.tflite --input floats.npy --dump out", "must be int8, not float64"),
        ("m.tflite --input x.npy --input x.npy --dump out", "2 are given"),
        ("m.tflite --device tpu", "tpu"),
    ],
)
def test_bad_input(tmp_path, capsys, arguments, message):
    (x,) = build("conv", "int8", tmp_path / "m.tflite").examples()
    for name, array in ("x", x), ("floats", x / 2), ("objects", x.astype(object)):
        np.save(name, array)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-9])
    assert main(["inspect", *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert printed.err.startswith("pullback inspect: ") and message in printed.err
    assert not printed.out and not (tmp_path / "out").exists()


def test_an_input_whose_header_lost_a_bracket(tmp_path, capsys):
    (x,) = build("relu", "int8", tmp_path / "m.tflite").examples()
    np.save(path := tmp_path / "x.npy", x)
    path.write_bytes(path.read_bytes().replace(b"}", b" ", 1))
    arguments = [tmp_path / "m.tflite", "--input", path, "--dump", tmp_path / "out"]
    assert main(["inspect", *map(str, arguments)]) == 2
    assert "x.npy is not a whole .npy file" in capsys.readouterr().err
