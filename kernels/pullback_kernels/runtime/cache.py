"""The disk cache of compiled code, and notice of when a compiler runs.

The cache is only ever a shortcut: an entry that is corrupt, or a folder that cannot be written,
costs a compilation and nothing else. Entries appear by rename, so processes can share a folder.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_listeners: list[Callable[[str], None]] = []


def folder() -> Path:
    if chosen := os.environ.get("PULLBACK_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    # With no home, "~" stays as it is, and would name a folder in the working directory.
    default = os.path.expanduser("~/.cache").removeprefix("~")
    return Path(os.environ.get("XDG_CACHE_HOME") or default, "pullback")


def cached(name: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from disk if it was built before. `key` holds all that it depends on."""
    identity = hashlib.sha256(key.encode()).digest()
    path = folder() / f"{name}-{identity.hex()[:24]}"

    def seal(content: bytes) -> bytes:
        """It covers the key too, or a sound entry under another's name would pass."""
        return hashlib.sha256(identity + content).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if seal(content := stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return content
    announce(name)
    content = build()
    with contextlib.suppress(OSError):
        _store(path, seal(content) + content)
    return content


def refusal() -> str | None:
    """Why the folder takes no new entries, or None if it does."""
    probe = folder() / f"probe-{os.urandom(8).hex()}"
    try:
        _store(probe, b"probe")
        probe.unlink()
    except OSError as error:
        return error.strerror
    return None


def announce(name: str) -> None:
    """Tells the listeners that the kernel of this name is about to be compiled."""
    for listener in _listeners:
        listener(name)


def _store(path: Path, content: bytes) -> None:
    # Not by process id, which containers that share a folder have in common.
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def on_compile(listener: Callable[[str], None]) -> Iterator[None]:
    """Calls `listener` with a kernel's name before each compilation."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
