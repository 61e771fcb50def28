"""The disk cache of compiled code, and notice of when a compiler runs.

The cache is only ever a shortcut: an entry that is corrupt, or a folder that cannot be written,
costs a compilation and nothing else. Entries appear by rename, so processes can share a folder.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_listeners: list[Callable[[str], None]] = []


def folder() -> Path:
    if chosen := os.environ.get("PULLBACK_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pullback")


def cached(name: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from disk if it was built before. `key` holds all that it depends on."""
    path = folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content
    announce(name)
    content = build()
    _store(path, hashlib.sha256(content).digest() + content)
    return content


def announce(name: str) -> None:
    """Tells the listeners that the kernel of this name is about to be compiled."""
    for listener in _listeners:
        listener(name)


def _store(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def on_compile(listener: Callable[[str], None]) -> Iterator[None]:
    """Calls `listener` with a kernel's name before each compilation."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
