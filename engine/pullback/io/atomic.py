"""Replacing a file so that a crash at any moment leaves the old one or the new one, whole."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write. If the block ends well, that file takes the place of `path`."""
    target = Path(os.path.realpath(path))  # a link stays a link
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", str(target.parent))
    if target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "something other than a file is there", str(target))
    # A folder, which also catches any temporary files that the writer makes beside its own.
    with tempfile.TemporaryDirectory(".partial", f".{target.name[:40]}.", target.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()  # to learn the permissions of a new file, which the writer may not keep
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        _flush(draft, os.O_RDWR)
        with contextlib.suppress(PermissionError):  # some file systems have no permissions
            draft.chmod(mode)
        draft.replace(target)
    if os.name == "posix":
        _flush(target.parent, os.O_RDONLY)


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # it cannot, as on some shares
            raise
    finally:
        os.close(descriptor)
