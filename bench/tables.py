"""How fast `score` runs, and how the work on a log grows with its rows and columns.

python -m bench.tables score DATA --home HOME   # HOME's incumbent is a compressed Frappe model
python -m bench.tables read
python -m bench.tables wide
"""

import os
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
import typer

from bench.processes import COMMAND, timed
from secateur.simulator import MILLION_IDS, Simulator
from secateur_core.logs.log import MOST_COLUMNS

app = typer.Typer()

_READ = """
import pathlib, sys
from secateur_core.settings.data import DataSettings
from secateur_core.logs.splitting import load_splits
load_splits(sys.argv[1], DataSettings(label="click", unit="user"), pathlib.Path(sys.argv[2]))
"""


def _cpu_and_peak(code: str, *arguments: object, folder: Path | None = None) -> tuple[float, float]:
    before = os.times()
    peak = timed(code, *arguments, folder=folder)[1]
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system, peak


@app.command()
def score(data: Path, home: Path = typer.Option(), repeats: int = 3) -> None:  # noqa: B008
    """Frappe's test rows, and its training rows 25 times over in three formats."""
    small = data / "frappe" / "test.csv.gz"
    large = pl.concat([pl.read_csv(data / "frappe" / "train.csv.gz")] * 25)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        large.write_csv(folder / "large.csv")
        large.write_csv(folder / "large.csv.gz", compression="gzip")
        large.write_parquet(folder / "large.parquet")
        files = {small: pl.read_csv(small).height} | dict.fromkeys(sorted(folder.iterdir()), large.height)
        for path, rows in files.items():
            arguments = "score", path, "--home", home, "--out", folder / "scores.csv"
            seconds, peak = map(
                median, zip(*(timed(COMMAND, *arguments) for _ in range(repeats)), strict=True)
            )
            print(f"{path.name}: {rows:,} rows, {seconds:.2f} s, {rows / seconds:,.0f} rows/s, {peak:.0f} MB")


@app.command()
def read() -> None:
    """Simulated logs with the same million ids: infer the columns, convert the rows and split them."""
    for rows in (2_000_000, 20_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            Simulator(MILLION_IDS).write_log(Path(scratch, "log"), rows)
            seconds, peak = _cpu_and_peak(_READ, Path(scratch, "log"), Path(scratch, "work"))
            print(f"{rows:,} rows: {seconds:.1f} s of CPU, {peak:.0f} MB")


@app.command()
def wide(rows: int = 10_000) -> None:
    """Simulated columns, by turns ids and quantities, of which each later one matters less."""
    for count in (200, MOST_COLUMNS - 1):
        random, columns, logits = np.random.default_rng(0), {}, np.zeros(rows)
        for number in range(count):
            ids, quantities = random.zipf(1.5, rows) % 200, random.normal(size=rows).round(3)
            columns[f"c{number}"] = quantities if number % 2 else "a" + pl.Series(ids).cast(str)
            logits += (quantities if number % 2 else random.normal(size=200)[ids]) * 1.5 / (1 + number)
        with tempfile.TemporaryDirectory() as scratch:
            pl.DataFrame(columns | {"click": random.logistic(logits) > 0}).write_csv(Path(scratch, "log.csv"))
            for words in ("train log.csv --label click", "compress --budget 0.5%"):
                seconds, peak = _cpu_and_peak(COMMAND, *words.split(), folder=Path(scratch))
                print(f"{count:,} columns, {words.split()[0]}: {seconds:.0f} s of CPU, {peak:,.0f} MB")


if __name__ == "__main__":
    app()
