"""Commands that serve a home and read what was served."""

from pathlib import Path
from typing import Annotated

import typer

from secateur.cli.common import Home, Json, Name, answer, open_home
from secateur_core.errors import InputError

Host = Annotated[str | None, typer.Option(help="The address to listen on (127.0.0.1).")]
Port = Annotated[int | None, typer.Option(help="The service's port (3000).")]
Workers = Annotated[int | None, typer.Option(help="Worker processes (one for each CPU, up to 8).")]

app = typer.Typer()


@app.command()
def serve(
    host: Host = None, port: Port = None, workers: Workers = None, home: Home = None, name: Name = None
) -> None:
    """Answer HTTP requests for every model in the home. Those that name none go to --name."""
    from secateur_core.settings import load_settings
    from secateur_service import supervisor

    supervisor.serve(
        load_settings(home=home, name=name, serve={"host": host, "port": port, "workers": workers})
    )


@app.command()
def journal(
    out: Annotated[Path, typer.Option(help="The Parquet file to write.")],
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Write what was served: a row for each scored row, with its feedback and raw features."""
    import polars as pl

    from secateur_core.journal.export import export_journal

    if out.suffix.lower() != ".parquet" or out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out has to be a .parquet file in a folder that exists, and is {out}.")
    settings, registry = open_home(home, name)
    if not registry.manifests():
        raise InputError(
            f"Model {registry.name!r} in {registry.store.home} has no versions, and so no journal."
        )
    damaged = export_journal(registry, out, settings.serve.journal_columns)
    totals = pl.scan_parquet(out, glob=False).select(pl.len().alias("rows"), pl.sum("shown", "clicked"))
    counts = totals.collect().row(0, named=True)
    text = "Wrote {rows:,} rows to {out}: {shown:,} shown, {clicked:,} clicked.".format(out=out, **counts)
    if damaged:
        text += f" Passed over {damaged:,} torn or damaged bytes."
    answer(as_json, {"out": str(out), **counts, "damaged_bytes": damaged}, text)
