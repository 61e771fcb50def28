"""Saving and loading: what survives, what is refused, and what a crash leaves."""

import json
import os
import signal
import struct
import subprocess
import sys
import tracemalloc
import zlib

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pullback as pb
from pullback import nn, optim
from tests.io.saved_values import DTYPES, described


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def everything():
    return {
        "model": {"w": pb.asarray([[1.0, 2.0], [3.0, 4.0]]), "z": pb.asarray([1 - 2j])},
        7: (None, True, 2**70, -0.0, float("inf"), 1j, "é\n", b"\0\xff"),
        "7": [np.arange(3, dtype="int16"), np.float32(0.5), np.array([["a", "bc"]]), {}, ()],
    }


def write_tree(path, tree, arrays=None, version="1"):
    metadata = {"version": version, "tree": tree, "crc32": str(zlib.crc32(tree.encode()))}
    save_file(arrays or {}, path, {f"pullback.{key}": text for key, text in metadata.items()})


@pytest.mark.parametrize(
    "make",
    [
        everything,
        lambda: None,
        lambda: pb.asarray(1.5),
        lambda: {"a.b": pb.ones(1), "a": {"b": pb.zeros(1)}, "__metadata__": pb.ones(2)},
        lambda: {"": pb.ones(1), "\ud800": pb.ones(2), "nan": float("nan")},
    ],
)
def test_round_trip(path, make):
    pb.save(path, make())
    assert described(pb.load(path)) == described(make())
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_layout(path, dtype):
    values = np.arange(6).reshape(2, 3) * (1 + 2j if "complex" in dtype else 1)
    x = pb.asarray(values.astype(dtype))
    tree = [x, x.T, x[:, ::-2], x[1, 1], x[:0], pb.broadcast_to(x, (2, 2, 3)), x.numpy().T]
    pb.save(path, tree)
    assert described(pb.load(path)) == described(tree)


def test_devices(path, device):
    pb.save(path, [pb.Variable([1.0, 2.0]), np.arange(2, dtype=">i4")])
    (here, array), (host, _) = pb.load(path), pb.load(path, device="cpu")
    assert (here.device, host.device) == (device, "cpu")
    assert here.tolist() == host.tolist() == [1, 2] and array.tolist() == [0, 1]


def test_other_libraries_read_and_write_the_format(path):
    pb.save(path, {"net": nn.Linear(2, 3, initializer=nn.init.ones)})
    assert load_file(path)["net.weight"].tolist() == [[1, 1, 1]] * 2
    save_file({"a.b": np.ones(2, ml_dtypes.bfloat16), "c": np.arange(2)}, path, {"format": "pt"})
    wanted = {"a.b": pb.ones(2, "bfloat16"), "c": pb.arange(2)}
    assert described(pb.load(path)) == described(wanted)
    save_file({"q": np.ones(2, ml_dtypes.float8_e5m2)}, path)
    with pytest.raises(pb.DtypeError, match="'q' has dtype F8_E5M2"):
        pb.load(path)


def test_a_resumed_run_has_the_same_bits(path, device):
    def start(seed):
        pb.random.seed(seed)
        layers = nn.Linear(3, 8), nn.BatchNorm(8), nn.relu, nn.Dropout(0.3), nn.Linear(8, 1)
        return nn.Sequential(*layers), optim.Adam(0.01), pb.random

    def train(net, adam, random, steps):
        for _ in range(steps):
            x = random.normal((16, 3))
            with pb.Tape() as tape:
                loss = ((net(x) - x[:, :1]) ** 2).mean()
            variables = net.trainable_variables()
            adam.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return described([part.state() for part in (net, adam, random)])

    with pb.kernels("auto" if device == "cuda" else "reference"):
        unbroken = train(*start(0), 6)
        halfway = train(*(parts := start(0)), 3)
        pb.save(path, parts)
        for part, state in zip(fresh := start(1), pb.load(path), strict=True):
            part.load_state(state)
        assert train(*fresh, 3) == unbroken != halfway


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_process_killed_while_it_writes_leaves_the_earlier_file(path):
    pb.save(path, everything())
    # The system kills the child at the moment when its file passes the limit.
    program = """if True:
        import resource, signal, sys, numpy, pullback
        save, weights = pullback.save, numpy.ones(1 << 18)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        save(sys.argv[1], weights)
    """
    child = subprocess.run([sys.executable, "-c", program, path], timeout=120)
    assert child.returncode == -signal.SIGXFSZ
    assert list(path.parent.glob(".run.safetensors.*.partial"))
    assert described(pb.load(path)) == described(everything())


@pytest.mark.skipif(os.name != "posix", reason="needs links and permissions")
def test_data_is_flushed_before_the_name_and_the_folder_after(path, monkeypatch):
    link, seen, fsync = path.with_name("latest"), [], os.fsync
    pb.save(path, 1)
    path.chmod(0o640)
    link.symlink_to(path)
    monkeypatch.setattr(os, "fsync", lambda fd: (seen.append(pb.load(path)), fsync(fd)))
    pb.save(link, 2)
    assert seen == [1, 2] and link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_what_cannot_be_saved_leaves_the_earlier_file(path):
    pb.save(path, 1)
    loop = []
    loop.append(loop)
    for tree, message in [
        ({"a": [0, object()]}, r"tree\['a'\]\[1\] is of type object"),
        ({"a": np.array([None])}, r"tree\['a'\]: dtype\('O'\)"),
        ({1.5: 0}, "the key 1.5"),
        (loop, "contains itself"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"save: .*{message}"):
            pb.save(path, tree)
    assert pb.load(path) == 1 and os.listdir(path.parent) == [path.name]


def test_bad_paths(path):
    with pytest.raises(FileNotFoundError, match=r"load: .*run\.safetensors"):
        pb.load(path)
    with pytest.raises(FileNotFoundError, match=r"save: .*no such folder"):
        pb.save(path / "inside", 1)
    with pytest.raises(FileExistsError, match="other than a file"):
        pb.save(path.parent, 1)
    with pytest.raises(TypeError, match="must be a path, not dict"):
        pb.save({}, path)


def test_no_cut_or_flipped_byte_goes_unnoticed(path):
    pb.save(path, {"w": pb.asarray([1.0, 2.0]), "step": 3})
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"load: .*damaged"):
                pb.load(path)


def test_a_header_that_claims_too_much_allocates_nothing(path):
    size = 1 << 33
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    load = pb.load
    for length in len(header), 1 << 26, 1 << 62:
        path.write_bytes(struct.pack("<Q", length) + header + bytes(8))
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match="cut short"):
                load(path)
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        finally:
            tracemalloc.stop()


def test_what_could_not_be_loaded_is_not_saved(path):
    gaps = np.array(["a", np.nan], np.dtypes.StringDType(na_object=np.nan))
    with pytest.raises(TypeError, match=r"save: tree\[0\] is an array of strings with missing"):
        pb.save(path, [gaps])
    with pytest.raises(ValueError, match=r"save: tree\[0\] is an integer of 20,001 bits"):
        pb.save(path, [2**20_000])


def test_bools_are_0_or_1(path):
    save_file({"mask": np.uint8([1, 2]).view(bool)}, path)
    with pytest.raises(ValueError, match="'mask' holds bools that are neither 0 nor 1"):
        pb.load(path)


def test_a_newer_version(path):
    write_tree(path, "anything", version="2")
    with pytest.raises(ValueError, match="format version 2, but this Pullback reads only up to 1"):
        pb.load(path)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        pytest.param("[" * 100 + "]" * 100, "nested more than 64", id="deep"),
        pytest.param("[" * 100_000 + "]" * 100_000, "", id="too deep to parse"),
        ('{"object": "Net"}', "stands for nothing"),
        ('{"dict": [[[], 1]]}', "stands for nothing"),
        ("[W, W]", "'w' is missing, or is used twice"),
        ("[]", "no place for the tensor 'w'"),
    ],
)
def test_malformed_trees(path, tree, message):
    node = json.dumps({"tensor": "w", "crc32": zlib.crc32(b"uint8[1]\0")})
    write_tree(path, tree.replace("W", node), {"w": np.zeros(1, "uint8")})
    with pytest.raises(ValueError, match=f"is damaged: .*{message}"):
        pb.load(path)
