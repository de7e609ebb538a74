"""Commands that write a version's work to files."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from secateur.cli.common import Home, Json, Name, answer, open_home
from secateur_core.errors import InputError
from secateur_core.files import replacing

app = typer.Typer()


@app.command()
def score(
    data: Annotated[str, typer.Argument(help="Raw rows: a CSV, TSV or Parquet file, a folder or a glob.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write, with the column `score`.")],
    version: Annotated[str | None, typer.Option(help="By default the incumbent, or else the newest.")] = None,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Score raw rows in their order, through the code that serves them."""
    from secateur.scoring import score_table
    from secateur_core.features.scorer import Scorer
    from secateur_core.home.rollout import RolloutLog

    settings, registry = open_home(home, name)
    if version is None:
        rollout, manifests = RolloutLog(registry).latest(), registry.manifests()
        if not manifests:
            raise InputError(
                f"Model {registry.name!r} in {registry.store.home} has no version to score with."
            )
        version = rollout.incumbent if rollout else manifests[-1].version
    version = registry.servable(version).version
    rows = score_table(Scorer.from_registry(registry, version), data, out, settings.data)
    result = {"version": version, "rows": rows, "out": str(out)}
    answer(as_json, result, f"Scored {rows:,} rows with {version} into {out}.")


@app.command()
def export(
    version: Annotated[str, typer.Argument(help="Such as v2.")],
    folder: Annotated[Path, typer.Argument(help="Where the files go. It is made if it is missing.")],
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Copy out a version's ONNX model, feature schema, manifest and sample inputs."""
    from secateur_core.home.manifest import MANIFEST, MODEL, REPORT, SAMPLE, SCHEMA

    _, registry = open_home(home, name)
    manifest = registry.servable(version)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to export into.")
    if folder.resolve().is_relative_to(Path(registry.store.home, "models")):
        raise InputError(f"{folder} is inside the registry, whose files never change. Give another folder.")
    wanted = (MODEL, SCHEMA, SAMPLE, REPORT)
    sources = {file: registry.file(manifest, file) for file in wanted if file in manifest.files}
    sources[MANIFEST] = registry.store.path(registry.key(manifest.version, MANIFEST))
    folder.mkdir(parents=True, exist_ok=True)
    for file, source in sources.items():
        # Renamed into place, so that whatever is serving an earlier export never sees half a file.
        with replacing(folder / file) as partial:
            shutil.copyfile(source, partial)
    result = {"version": manifest.version, "folder": str(folder), "files": list(sources)}
    answer(as_json, result, f"Exported {manifest.version} to {folder}: {', '.join(sources)}.")
