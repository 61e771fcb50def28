"""IDX files, plain and gzipped, alone and as a folder for the demo."""

import functools
import gzip
import math
import struct

from pullback.cli import images
from pullback.cli.idx import read_idx
from tests.stress.fuzzing.damage import edit_integers, sometimes_damaged

WIDTHS = {0x08: 1, 0x09: 1, 0x0B: 2, 0x0C: 4, 0x0D: 4, 0x0E: 8}
PARTS = [f"{part}-{kind}" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def header(code, shape, ndim=None):
    sizes = [size % (1 << 32) for size in shape]
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape) if ndim is None else ndim, *sizes)


@functools.cache
def bomb():
    """4 GiB of zeros in 4 MB."""
    return gzip.compress(bytes(1 << 22)) * 1024


def content(rng, shape):
    code, ndim = rng.choice([*WIDTHS]), None
    if rng.random() < 0.03:
        return gzip.compress(header(code, rng.choice([shape, [1 << 16, 1 << 16]]))) + bomb()
    if rng.random() < 0.3:
        edit_integers(rng, shape)
    size = math.prod(shape) * WIDTHS[code]
    data = rng.randbytes(size if 0 <= size < 1 << 16 else 100)
    match rng.randrange(10):
        case 0:
            edit_integers(rng, shape)
        case 1:
            code = rng.randrange(256)
        case 2:
            ndim = rng.randrange(256)
    whole = sometimes_damaged(rng, header(code, shape, ndim) + data)
    return sometimes_damaged(rng, gzip.compress(whole, mtime=0)) if rng.random() < 0.5 else whole


def case(rng, path):
    chosen = rng.choice(PARTS)
    for part in PARTS:
        shape = [3, 4, 5] if "images" in part else [3]
        valid = header(0x08, shape) + bytes(math.prod(shape))
        path.with_name(f"{part}-ubyte").write_bytes(
            content(rng, shape) if part == chosen else valid
        )
    if rng.random() < 0.5:
        return lambda: read_idx(path.with_name(f"{chosen}-ubyte"))
    return lambda: images.find(path.parent)


def is_clear(error):
    named = "-ubyte " in str(error) or "differ in size" in str(error)
    return type(error) is ValueError and named
