"""Naming a process so that others can tell whether it still runs."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil


class Process(msgspec.Struct, frozen=True):
    host: str
    pid: int
    born: float
    """When it started, since a pid is used again."""

    @property
    def is_running(self) -> bool | None:
        """None for one that cannot be seen from here."""
        if self.host != this_host():
            return None
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.born) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


def this_process() -> Process:
    return Process(this_host(), os.getpid(), psutil.Process().create_time())


def this_host() -> str:
    """Containers can share a host name and still not see each other's processes."""
    with suppress(OSError):
        return f"{socket.gethostname()}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return socket.gethostname()


def this_machine() -> str:
    """Processes that agree on this see each other's file locks. Cloned machines can share a host name."""
    with suppress(OSError):
        return f"{socket.gethostname()}/{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()
