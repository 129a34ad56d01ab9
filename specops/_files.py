"""Writes a file whole or not at all, and reads a small one of JSON."""

import contextlib
import fcntl
import json
import os
import stat
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

PREFIX = ".specops-"  # of a file that is being written, which its writer keeps locked


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block ends without an error. Links and permissions stay."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(PREFIX + uuid.uuid4().hex)
    try:
        earlier = _status(path)
        remove_abandoned(target.parent)
        with _locked_new_file(partial, earlier) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        if error.errno and error.filename in (None, partial, str(partial)):  # a failed write names no file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def check_replaceable(path: Path, kind: str, read: Callable[[Path], object]) -> None:
    """Refuses to lose a file that `read` does not take."""
    try:
        is_ours = not path.exists() or (path.is_file() and (not path.stat().st_size or read(path)))
    except ValueError:
        is_ours = False
    if not is_ours:
        raise ValueError(f"{path} exists and is not a {kind}, so it is not replaced")


def read_json(path: Path, most_bytes: int) -> Any:
    with path.open("rb") as file:
        try:
            return json.loads(file.read(most_bytes))  # of bytes, so that it finds the encoding
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON of up to {most_bytes >> 20} MB: {error}") from None


def remove_abandoned(folder: Path) -> None:
    """Removes what killed runs left half-written: a lock ends with its process."""
    for partial in folder.glob(PREFIX + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError), open(os.open(partial, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()


def _status(path: Path) -> os.stat_result | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a plain file, so it is not replaced")
    return status


def _locked_new_file(path: Path, earlier: os.stat_result | None) -> BinaryIO:
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if earlier else 0o666)
        with contextlib.suppress(OSError):  # where there are no locks, nothing is taken for abandoned either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.fstat(descriptor).st_nlink:  # or another run removed it before it was locked
            break
        os.close(descriptor)
    if earlier:
        _copy_access(earlier, descriptor)
    return open(descriptor, "wb")


def _copy_access(earlier: os.stat_result, descriptor: int) -> None:
    """As far as this user and file system may. Another group never gets the rights of the earlier one."""
    for owner, group in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    lost = 0 if os.fstat(descriptor).st_gid == earlier.st_gid else stat.S_IRWXG
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(earlier.st_mode) & ~lost)
