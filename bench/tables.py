"""How fast `score` runs, and how reading a log grows with its size.

python -m bench.tables score DATA --home HOME   # HOME's incumbent is a compressed Frappe model
python -m bench.tables read
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import polars as pl
import typer

from secateur.simulator import MILLION_IDS, Simulator

app = typer.Typer()

_READ = """
import pathlib, sys
from secateur_core.settings.data import DataSettings
from secateur_core.tables import load_splits
load_splits(sys.argv[1], DataSettings(label="click", unit="user"), pathlib.Path(sys.argv[2]))
"""
_PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
_COMMAND = "from secateur.cli.main import main; main()"


def _run(code: str, *arguments: object) -> tuple[float, float]:
    """The seconds and the peak megabytes of a fresh process, start-up included."""
    started = time.perf_counter()
    command = [sys.executable, "-c", _PEAK + code, *map(str, arguments)]
    status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - started, int(status.partition("VmHWM:")[2].split()[0]) / 1000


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
                median, zip(*(_run(_COMMAND, *arguments) for _ in range(repeats)), strict=True)
            )
            print(f"{path.name}: {rows:,} rows, {seconds:.2f} s, {rows / seconds:,.0f} rows/s, {peak:.0f} MB")
        for arguments in (["versions"], ["export", "v2", folder / "export"], ["clean", "--dry-run"]):
            seconds = median(_run(_COMMAND, *arguments, "--home", home)[0] for _ in range(repeats))
            print(f"{arguments[0]}: {seconds:.2f} s")


@app.command()
def read() -> None:
    """Simulated logs with the same million ids: infer the columns, convert the rows and split them."""
    for rows in (2_000_000, 20_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            Simulator(MILLION_IDS).write_log(Path(scratch, "log"), rows)
            before = os.times()
            _, peak = _run(_READ, Path(scratch, "log"), Path(scratch, "work"))
            after = os.times()
            seconds = (
                after.children_user + after.children_system - before.children_user - before.children_system
            )
            print(f"{rows:,} rows: {seconds:.1f} s of CPU, {peak:.0f} MB")


if __name__ == "__main__":
    app()
