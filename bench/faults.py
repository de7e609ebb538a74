"""Commands that are stopped at random moments, or find the disk full. Any fault ends the run with an error.

python -m bench.faults stops
unshare --map-root-user --mount python -m bench.faults full-disk   # mounts a small disk of its own
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import typer

from secateur.monitoring.overview import look
from secateur.simulator import Simulator, World
from secateur_core.files import scratch_folder
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.settings.loop import LoopSettings
from secateur_service.process import free_port

app = typer.Typer()

SETTINGS = {
    "train": {"hidden": [32, 32], "max_epochs": 4},
    "compress": {"trials": 2, "effort": 0.1, "budget": 0.02},
}
WORLD = World(users=300, items=80, click_rate=0.3)
WRITERS = {
    "train": "train ../first.csv --label click",
    "compress": "compress",
    "reprune": "reprune",
    "ingest": "ingest ../first.csv",
    "pick": "pick v2 0",
    "rollout": "rollout split v1=50 v2=50",
    "score": "score ../first.csv --out scores.csv",
    "export": "export v1 exported",
    "journal": "journal --out served.parquet",
}
_UP_SECONDS = 4.0


@dataclass(frozen=True)
class Site:
    """A working folder with a home and a temporary folder."""

    folder: Path
    temporary: Path

    def start(self, words: str) -> subprocess.Popen[str]:
        variables = {f"SECATEUR_{name.upper()}": json.dumps(values) for name, values in SETTINGS.items()}
        return subprocess.Popen(
            [sys.executable, "-m", "secateur", *words.split()],
            cwd=self.folder,
            env=os.environ | variables | {"TMPDIR": str(self.temporary), "SECATEUR_HOME": "home"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, words: str) -> float:
        started, process = time.monotonic(), self.start(words)
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
        return time.monotonic() - started

    def check_home(self) -> None:
        registry = Registry(Store(self.folder / "home"))
        manifests, problems = registry.survey()
        assert not problems, problems
        for manifest in manifests:
            for name in manifest.files:
                registry.file(manifest, name)
        rollout = look(RolloutLog(registry), LoopSettings()).rollout
        assert rollout and {rollout.incumbent, *rollout.rivals} <= {each.version for each in manifests}

    def copy_of(self, model: "Site") -> "Site":
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(model.folder, self.folder)
        self.temporary.mkdir(exist_ok=True)
        return self


def prepared(root: Path) -> Site:
    """A compressed v2 is live, and rows have come in since."""
    site = Site(root / "prepared", root)
    site.folder.mkdir()
    Simulator(WORLD).log(10_000).write_csv(root / "first.csv")
    site.finish("compress ../first.csv --label click")
    Simulator(WORLD).log(10_000, over=0.0).write_csv(root / "later.csv")
    site.finish("ingest ../later.csv")
    return site


def _survivors(session: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _stop(site: Site, words: str, moment: float, how: signal.Signals) -> bool:
    """False if the command finished first. Ctrl-C reaches all its processes, and a kill only the first."""
    process = site.start(words)
    try:
        errors = process.communicate(timeout=moment)[1]
        assert process.returncode == 0, errors
        return False
    except subprocess.TimeoutExpired:
        (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
    errors = process.communicate(timeout=30)[1]
    assert "Traceback" not in errors, f"{words}, {how.name} at {moment:.2f} s:\n{errors}"
    assert not psutil.wait_procs(_survivors(process.pid), timeout=2)[1], f"{words} left a process behind."
    return True


@app.command()
def stops(count: int = 20, seed: int = 0, commands: str = "train,compress,reprune,up") -> None:
    """Each run is a rerun after the stop before it. One that finishes is followed by a fresh home."""
    draw = random.Random(seed)
    every = WRITERS | {"up": f"up --workers 1 --port {free_port()} --control-port {free_port()}"}
    with scratch_folder() as root:
        model = prepared(root)
        for name in commands.split(","):
            site, sent = Site(root / name, root / "tmp"), Counter[str]()
            seconds = _UP_SECONDS if name == "up" else site.copy_of(model).finish(every[name])
            site.copy_of(model)
            while sent.total() < count:
                how = draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
                stopped = _stop(site, every[name], draw.uniform(0.3, seconds), how)
                site.check_home()
                sent[how.name] += stopped
                if not stopped:
                    site.copy_of(model)
            if name != "up":
                site.finish(every[name])
                site.check_home()
            print(f"{name}: stopped within {seconds:.0f} s by {dict(sent)}, and the home stayed whole.")


@app.command()
def full_disk(rooms: int = 5, commands: str = ",".join(WRITERS)) -> None:
    """The home is on the small disk, and in every other run the temporary folder too."""
    with scratch_folder() as root:
        model, disk = prepared(root), root / "disk"
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "small", disk], check=True)
        try:
            shutil.copy(root / "first.csv", disk)
            for name in commands.split(","):
                site, refused = Site(disk / "site", disk / "tmp").copy_of(model), 0
                for turn, room in enumerate(np.geomspace(1_000, 1_500_000, rooms)):
                    (disk / "filler").write_bytes(bytes(max(shutil.disk_usage(disk).free - int(room), 0)))
                    process = Site(site.folder, root if turn % 2 else site.temporary).start(WRITERS[name])
                    errors = process.communicate()[1]
                    (disk / "filler").unlink()
                    site.check_home()
                    if process.returncode == 0:
                        break
                    told = process.returncode == 1 and "No space left" in errors.splitlines()[-1]
                    assert told and "Traceback" not in errors, f"{name}, {room:.0f} bytes free:\n{errors}"
                    refused += 1
                assert refused, f"{name} never found the disk full."
                site.finish(WRITERS[name])
                site.check_home()
                print(f"{name}: {refused} runs said that the disk is full, and a rerun finished.")
        finally:
            subprocess.run(["umount", disk], check=True)


if __name__ == "__main__":
    app()
