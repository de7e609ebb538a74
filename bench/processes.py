"""Timing a fresh Python process."""

import subprocess
import sys
import time
from pathlib import Path

COMMAND = "from secateur.cli.main import main; main()"
_PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"


def timed(code: str, *arguments: object, folder: Path | None = None) -> tuple[float, float]:
    """Its seconds and peak megabytes, start-up included."""
    started = time.perf_counter()
    command = [sys.executable, "-c", _PEAK + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started, int(done.stdout.partition("VmHWM:")[2].split()[0]) / 1000
