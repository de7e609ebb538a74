"""Temporary folders that do not outlive a kill for long, and files that appear whole."""

import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = ".secateur-work-"
_SECONDS_TO_LOCK = 10


def lock_folder(folder: Path) -> int | None:
    """A descriptor that owns the folder until it is closed or its process dies. None if it has an owner."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextmanager
def scratch_folder(within: str | Path | None = None) -> Iterator[Path]:
    """Also removes those that killed processes left there, each of which can hold a copy of a whole log."""
    for folder in Path(within or tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            # A folder is without its owner for a moment after it is made.
            settled = folder.stat().st_mtime < time.time() - _SECONDS_TO_LOCK
            if settled and (owner := lock_folder(folder)) is not None:
                shutil.rmtree(folder, ignore_errors=True)
                os.close(owner)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, dir=within)))
        if (owner := lock_folder(folder)) is not None:
            stack.callback(os.close, owner)
        yield folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write the file. It takes the place of `path` if the block succeeds, and otherwise goes."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
