import gzip
import os
import re
import struct
import sys

import numpy as np
import pytest

import pullback as pb
from pullback import optim
from pullback.cli import cnn, doctor, images, main
from pullback.cli.idx import read_idx
from pullback_kernels.runtime import sim
from pullback_kernels.runtime.cuda import gpu


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_a_closed_pipe_ends_a_command_quietly(command, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(images, "find", lambda folder: images.digits())
        assert main([command, "--device", "cpu"]) == 141


def test_the_demo_learns_the_digits(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(images, "FASHION_MNIST", tmp_path / "not installed")
    assert main(["demo", "--device", "cpu"]) == 0
    *earlier, last = capsys.readouterr().out.splitlines()
    assert float(re.fullmatch(r"test accuracy (\d\.\d{3})", last)[1]) >= 0.97
    assert re.search(r"(?s)Alpaydin.*device  cpu \(.*images/s", "\n".join(earlier))


def train(device, steps=4):
    data, losses = images.digits().train, []
    weights = [pb.Variable(w, device) for w in cnn.initial_weights(8, 8, 10)]
    x, labels = (
        pb.asarray(a, device=device)
        for a in (data.images[:24, ..., None] / np.float32(16), data.labels[:24])
    )
    adam, reads = optim.Adam(2e-3), sim.transfers
    with pb.kernels("tuned"):
        losses = [cnn.train_step(weights, adam, x, labels) for _ in range(steps)]
    assert sim.transfers == reads, "a step read from the device"
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("order", sim.THREAD_ORDERS)
@pytest.mark.parametrize("device", ["cuda-sim", "cuda"], indirect=True)
def test_training_follows_the_cpus_losses(device, order):
    with sim.thread_order(order):
        losses = train(device)
    np.testing.assert_allclose(losses, train("cpu"), 1e-4)
    assert losses[-1] < losses[0]


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for part in "train", "t10k":
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(idx(rng.integers(0, 255, (5, 9, 6))))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(np.arange(5))))
    return tmp_path


def test_the_demo_reads_a_folder(folder, capsys):
    assert main(["demo", "--data", str(folder), "--epochs", "1", "--device", "cpu"]) == 0
    assert "5 images of 9×6" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no train-images-idx3-ubyte"),
        (b"", "its header needs 4 bytes"),
        (b"<html>", "does not start as one"),
        (idx(np.ones((5, 9, 6)))[:-1], "needs 270 bytes, and there are 269"),
        (idx(np.ones((5, 9, 6))) + b"!", "goes on after"),
        (gzip.compress(idx(np.ones((5, 9, 6))))[:-9], "not a whole IDX file"),
        (struct.pack(">HBB3I", 0, 8, 3, *[2**32 - 1] * 3), "and there are 0"),
        (gzip.compress(struct.pack(">HBB3I", 0, 8, 3, 1025, 1024, 1024)), "over the limit"),
        (idx(np.ones((4, 9, 6))), r"shape \(5,\) for 4 images"),
        (idx(np.ones((5, 8, 8))), "differ in size"),
        (idx(np.ones(5)), "not one or more images"),
    ],
    ids=range(11),
)
def test_bad_data_gets_a_message(folder, capsys, content, message):
    path = folder / "train-images-idx3-ubyte"
    path.unlink() if content is None else path.write_bytes(content)
    assert main(["demo", "--data", str(folder), "--device", "cpu"]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_idx_values_are_big_endian(tmp_path):
    (tmp_path / "f").write_bytes(struct.pack(">HBBI2h", 0, 0x0B, 1, 2, 1, -258))
    assert read_idx(tmp_path / "f").tolist() == [1, -258]


@pytest.mark.skipif(gpu.count() > 0, reason="there is a GPU")
def test_cuda_without_a_gpu_says_what_is_missing(capsys):
    assert main(["demo", "--device", "cuda"]) == 2
    assert re.search("cuda needs .*(pip install|nvidia-smi)", capsys.readouterr().err)


def test_doctor_exits_1_on_a_mismatch(monkeypatch, capsys):
    def wrong(x, y):
        y[...] = x

    ops = {name: op for name, op in doctor.builtin_ops().items() if name in ("exp", "reshape")}
    monkeypatch.setattr(doctor, "builtin_ops", lambda: ops)
    assert main(["doctor", "--device", "cpu"]) == 0
    assert "tuned cpu kernels: exp" in capsys.readouterr().out
    ops["minus"] = pb.Op(
        "minus", lambda x: x, reference=np.negative, cpu=wrong, samples=[np.ones(2)]
    )
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "FAILED minus" in capsys.readouterr().out
