"""How many workers and threads the container's CPU limit allows."""

import math
import os
from pathlib import Path

from secateur_core.settings.serving import ServeSettings


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The fewer of the cores that this process may run on and its cgroup's quota, rounded up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def worker_count(settings: ServeSettings) -> int:
    # Each worker holds every served model, so a large machine does not get one for each core unasked.
    return settings.workers or min(usable_cpus(), 8)


def threads_per_worker(settings: ServeSettings) -> int:
    return max(usable_cpus() // worker_count(settings), 1)
