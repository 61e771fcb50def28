"""The kinds of damage that every format shares."""

EXTREMES = [
    *(0, 1, -1, 2, -2, 3, 4, 7, -100, 255, 1024, 1 << 16),
    *((1 << 31) - 1, -(1 << 31), (1 << 32) - 1, 1 << 40, (1 << 63) - 1, -(1 << 63)),
]
FLOATS = [0.0, -1.0, 0.3, 2.5, 1e-45, 1e-30, 1e4, 1e30, 3e38, float("inf"), float("nan")]


def integer(rng, near=0, bits=64):
    """A neighbour of `near`, or an extreme one that fits so many bits with its sign."""
    limit = 1 << (bits - 1)
    found = rng.choice(EXTREMES) if rng.random() < 0.5 else near + rng.choice([-2, -1, 1, 2])
    return min(max(found, -limit), limit - 1)


def edit(rng, items, new):
    """Changes a list in place. `new` gives an item, from one of the list if it has any."""
    if not len(items):
        items.append(new(None))
        return
    i, j, kind = rng.randrange(len(items)), rng.randrange(len(items)), rng.randrange(12)
    if kind == 0:
        del items[i]
    elif kind == 1:
        del items[i:]
    elif kind == 2:
        items.insert(j, new(items[i]))
    elif kind == 3:
        items.extend([items[i]] * rng.choice([1, 2, 70]))
    elif kind == 4:
        items[i], items[j] = items[j], items[i]
    else:
        items[i] = new(items[i])


def edit_integers(rng, numbers, bits=64):
    edit(rng, numbers, lambda old: integer(rng, old or 0, bits))


def damaged(rng, data):
    """Cut short, with a stretch lost or doubled, or with a few bytes changed."""
    data = bytearray(data or b"\0")
    start, end = sorted(rng.randrange(len(data)) for _ in "ab")
    kind = rng.randrange(6)
    if kind == 0:
        del data[end:]
    elif kind == 1:
        data[start:end] = data[start:end] * rng.choice([0, 2])
    else:
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            flipped = data[at] ^ 1 << rng.randrange(8)
            data[at] = rng.choice([flipped, flipped, 0, 255, rng.randrange(256)])
    return bytes(data)


def sometimes_damaged(rng, data):
    return damaged(rng, data) if rng.random() < 0.2 else data
