"""Rankers from another library: compressed, served from raw rows, and pruned again."""

from collections.abc import Callable
from functools import partial

from bench.models import rechub
from bench.models.rows import Bench, Row, summary

import secateur
from secateur_compress.export import SAMPLE_ROWS, write_sample
from secateur_compress.latency import measure
from secateur_compress.modules.problem import as_feed, export, first_look


def compressed(architecture: str, bench: Bench) -> Row:
    task = rechub.task(architecture, bench.data, bench.cache)
    result = secateur.compress(task, out=bench.cache / "results")
    result.register(bench.cache / f"home-{architecture}", task=f"bench.models.rechub:{architecture}")
    # The registered parent carries the look-up of the user's indices. This one is the library's model alone.
    (bare, rows), folder = first_look(task), bench.cache / f"bare-{architecture}"
    export(bare, rows, folder)
    write_sample(as_feed(bare, rows[:SAMPLE_ROWS]), folder)
    return summary(result) | {
        "faster_than_bare_export": f"{measure(result.outcome.folder, folder).speedup:.2f}×"
    }


ROWS: dict[str, Callable[[Bench], Row]] = {
    "deepfm": partial(compressed, "deepfm"),
    "widedeep": partial(compressed, "widedeep"),
}
