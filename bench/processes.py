"""Running and timing a fresh Python process."""

import json
import os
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


def command(*words: object, variables: dict[str, str]) -> dict:
    """What a `secateur` command answers with --json. Its progress stays in view."""
    line = [sys.executable, "-m", "secateur", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(line, env=os.environ | variables))
