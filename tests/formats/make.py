"""python -m tests.formats.make N: store a small home of simulated traffic as the fixture of format N.

Run it once, in the release that introduces a format. A fixture is never made again.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import msgspec

from secateur.labelling.exclusions import Exclusion, add_exclusion
from secateur.rollouts import transitions
from secateur.simulation.backtest import Rehearsal
from secateur.simulation.traffic import as_rows
from secateur.simulator import FEATURES, Simulator, World
from secateur.upkeep.reprune import reprune
from secateur.upkeep.training_rows import ingest
from secateur_compress import jobs
from secateur_core.settings import load_settings
from tests.formats.contents import SETTINGS, START, contents


def fill(home):
    settings = load_settings(**SETTINGS)
    rehearsal = Rehearsal(home, settings, START)
    registry, simulator = (
        rehearsal.registry,
        Simulator(World(users=30, items=20, click_rate=0.3), rehearsal.clock),
    )
    rehearsal.go_live(as_rows(simulator.log(3000, over=100.0)))
    sparse = load_settings(**SETTINGS | {"compress": {"rate": 0.5}, "prune": {"method": "unstructured"}})
    jobs.compress(registry, registry.manifest("v1"), sparse)
    rehearsal.log.change(
        lambda current: transitions.start(current, "v3", "operator", "A trial.", settings.loop, START)
    )
    rehearsal.engine.refresh()
    for row in simulator.log(200, over=1.0).iter_rows(named=True):
        rehearsal.clock.now += 0.5
        request = {"unit": row["user"], "rows": [{name: row[name] for name in FEATURES}]}
        answer = rehearsal.engine.predict(msgspec.json.encode(request))
        feedback = {"request_id": answer.request_id, "shown": [0], "clicked": [0] * row["click"]}
        rehearsal.engine.feedback(msgspec.json.encode(feedback))
    rehearsal.tick(START + 400)
    ingest(registry, as_rows(simulator.log(50, over=1.0)).frame)
    add_exclusion(registry, Exclusion(START, START + 5))
    reprune(registry, settings)
    rehearsal.engine.close()


if __name__ == "__main__":
    target = Path(__file__).with_name(f"home-{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch, "home")
        fill(home)
        for of_this_machine in ("local", "models/default/loop/leases"):
            shutil.rmtree(home / of_this_machine)
        with tarfile.open(target, "x:xz") as archive:
            archive.add(
                home, "home", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
            )
        target.with_name(f"home-{sys.argv[1]}.json").write_text(json.dumps(contents(home), indent=1) + "\n")
