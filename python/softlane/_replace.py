"""The one way in which softlane writes to a path."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` at the end of the block, unless that raises.

    The new file has the old one's permissions, and its owner where the system allows. A symbolic
    link stays, and the file that it points at is replaced. A pipe or a device is written to.
    """
    given, target = Path(path), Path(os.path.realpath(path))
    exists = os.path.lexists(target)
    # A path under /proc may lead to an open file that has no name to replace.
    if (exists or given.exists()) and not target.is_file():
        with given.open("wb") as file:
            yield file
        return
    if exists:
        # A rename would not ask whether the file may be written.
        os.close(os.open(given, os.O_WRONLY))
    try:
        folder = tempfile.TemporaryDirectory(dir=target.parent, prefix=".softlane-")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    with folder:
        draft = Path(folder.name, target.name)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if exists:
            _copy_access(target, draft)
        draft.replace(target)


def _copy_access(old: Path, new: Path) -> None:
    owners, written = old.stat(), new.stat()
    # Anyone may choose among their own groups, but only root may give a file away. Windows
    # has no chown.
    for user, group in ((-1, owners.st_gid), (owners.st_uid, -1)):
        with contextlib.suppress(OSError, AttributeError):
            os.chown(new, user, group)
    # This takes access control lists too, and the times, which must stay those of the new content.
    shutil.copystat(old, new)
    os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))
