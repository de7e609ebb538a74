"""How long `secateur refresh` takes on a day of a million simulated rows, and what it costs the served graph.

python -m bench.loop.refresh
"""

import argparse
import json
import secrets
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bench.processes import COMMAND, timed
from secateur.simulation.backtest import Rehearsal
from secateur.simulation.traffic import as_rows
from secateur.simulator import DAY, MILLION_IDS, Simulator, World
from secateur.upkeep.training_rows import ingest
from secateur_compress.pipeline.latency import time_interleaved
from secateur_core.features.scorer import Scorer
from secateur_core.quality.metrics import expected_auc
from secateur_core.settings import load_settings

WORLDS = {"2,300 ids": World(), "a million ids": MILLION_IDS}
FIRST_LOG_ROWS, TIMED_ROWS = 100_000, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    options = parser.parse_args()
    for name, world in WORLDS.items():
        with tempfile.TemporaryDirectory() as folder:
            start = time.time() // DAY * DAY - 3 * DAY
            rehearsal = Rehearsal(
                Path(folder, "home"), load_settings(compress={"budget": 0.005, "trials": 3}), start
            )
            simulator, registry = (
                Simulator(replace(world, seed=options.seed), rehearsal.clock),
                rehearsal.registry,
            )
            version = rehearsal.go_live(as_rows(simulator.log(FIRST_LOG_ROWS)))
            rehearsal.engine.close()
            runs = []
            for _ in range(2):
                rehearsal.clock.now += DAY
                ingest(registry, as_rows(simulator.log(options.rows, over=DAY)).frame)
                runs.append(timed(COMMAND, "refresh", "--home", "home", folder=Path(folder)))
            later = simulator.log(200_000, over=0)
            rows, truth = as_rows(later).frame.collect(), simulator.probability(later)
            own, refreshed = (Scorer.from_registry(registry, version, refresh=number) for number in (0, 2))
            calls = [
                partial(each.session.run, None, each.frame_inputs(rows[:TIMED_ROWS]))
                for each in (own, refreshed)
            ]
            dicts = rows[:TIMED_ROWS].to_dicts()
            calls += [partial(each.score_rows, dicts) for each in (own, refreshed)]
            microseconds = 1e6 * np.median(time_interleaved(calls, 1.0), 0)
            figures = {
                "world": name,
                "seed": options.seed,
                "seconds_and_megabytes": runs,
                "true_auc": [expected_auc(truth, each.score_frame(rows)) for each in (own, refreshed)],
                "graph_microseconds": microseconds[:2].tolist(),
                "from_raw_rows_microseconds": microseconds[2:].tolist(),
            }
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
