"""Checkpoints with a changed header or tree. Checksums are made to fit, to get behind them."""

import copy
import functools
import json
import struct
import zlib

import numpy as np

import pullback as pb
from tests.stress.fuzzing.damage import EXTREMES, edit, edit_integers, integer, sometimes_damaged

NAMES = {"BOOL": "bool", "U8": "uint8", "I32": "int32", "F32": "float32", "F64": "float64"}
NAMES |= {"BF16": "bfloat16", "C64": "complex64", "F8_E4M3": "", "F4": "", "": ""}
KEYS = ["tensor", "array", "scalar", "bytes", "strings", "shape", "tuple", "dict"]
KEYS += ["float", "complex", "pairs", "crc32"]
VALUES = [None, True, 0.5, "", "nan", "w", "\ud800", "\0", [], {}, [[]], ["1", "2"], *EXTREMES]
DEEP = "deep"


@functools.cache
def original(path):
    tree = {
        "w": pb.asarray([[1.0, 2.0], [3.0, 4.0]]),
        "z": pb.asarray([1 - 2j]),
        7: (None, 2**70, -0.0, 1j, "é", b"\2\xff", pb.asarray([True, False])),
        "more": [np.arange(2, dtype="int32"), np.float64(0.5), np.array([["a", "bc"]]), {}],
    }
    pb.save(path, tree)
    content = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    return json.dumps(json.loads(content[8:end]), sort_keys=True), content[end:]


def containers(node):
    if isinstance(node, list | dict):
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from containers(child)


def change_json(rng, root):
    def new(old):
        if type(old) is int and rng.random() < 0.7:
            return integer(rng, old)
        if rng.random() < 0.05:
            return rng.choice([DEEP, {"strings": ["x" * 100_000, *[""] * 20_000], "shape": [-1]}])
        return copy.deepcopy(rng.choice(rng.choice([VALUES, VALUES, places])))

    places = list(containers(root))
    node = rng.choice(places)
    if isinstance(node, list):
        edit(rng, node, new)
    elif node and rng.random() < 0.5:
        node[rng.choice(KEYS)] = node.pop(rng.choice([*node]))
    else:
        key = rng.choice([*node, rng.choice(KEYS)])
        node[key] = new(node.get(key))


def change_tensor(rng, header, tree, data):
    name = rng.choice([key for key in header if key != "__metadata__"])
    entry = header[name]
    match rng.randrange(4):
        case 0:
            edit_integers(rng, entry[rng.choice(["shape", "data_offsets"])])
        case 1:
            entry["shape"] = rng.choice([entry["shape"][::-1], [*entry["shape"], *[1] * 70]])
        case 2:
            entry["dtype"] = rng.choice([*NAMES])
        case 3:
            name, end = "empty", len(data)
            shape = [0, *rng.choices(EXTREMES, k=rng.randint(0, 2))]
            entry = header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end]}
            tree.append({rng.choice(KEYS[:4]): name, "pairs": rng.random() < 0.3})
    heading = f"{NAMES.get(entry['dtype'])}{entry['shape']}".encode()
    for node in containers(tree):
        if isinstance(node, dict) and name in node.values() and len(entry["data_offsets"]) == 2:
            node["crc32"] = zlib.crc32(heading + data[slice(*entry["data_offsets"])])


def case(rng, path):
    text, data = original(path)
    header = json.loads(text)
    metadata = header["__metadata__"]
    tree = [json.loads(metadata["pullback.tree"])]
    for _ in range(rng.randint(1, 2)):
        change_json(rng, tree) if rng.random() < 0.6 else change_tensor(rng, header, tree, data)
    depth = rng.choice([60, 70, 100_000])
    text = json.dumps(tree).replace(f'"{DEEP}"', "[" * depth + "]" * depth, 1)
    metadata |= {"pullback.tree": text, "pullback.crc32": str(zlib.crc32(text.encode()))}
    match rng.randrange(10):
        case 0:
            metadata["pullback.version"] = rng.choice(["0", "2", "-1", "", "١", "9" * 5000])
        case 1 | 2:
            del header["__metadata__"]  # as another library writes it
        case 3:
            change_json(rng, header)
    raw = json.dumps(header).encode()
    length = integer(rng, len(raw)) if rng.random() < 0.03 else len(raw)
    path.write_bytes(sometimes_damaged(rng, struct.pack("<q", length) + raw + data))
    # What loads must be sound enough to be saved again.
    return lambda: pb.io.structure.encode(pb.load(path), {})


def is_clear(error):
    return type(error) in (ValueError, pb.DtypeError) and str(error).startswith("load: ")
