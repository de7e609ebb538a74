"""Commands that write a version's work to files."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from secateur.cli.common import Home, Json, Name, answer, open_home
from secateur_core.errors import InputError
from secateur_core.files import replacing

RefreshNumber = Annotated[
    int | None,
    typer.Option(min=0, help="Take the version as this refresh left it; 0 is as it was registered."),
]

app = typer.Typer()


@app.command()
def score(
    data: Annotated[str, typer.Argument(help="Raw rows: a file, a folder, a glob or s3://….")],
    out: Annotated[Path, typer.Option(help="The CSV file to write, with the column `score`.")],
    version: Annotated[
        str | None, typer.Option(help="By default the incumbent as it is served, or else the newest.")
    ] = None,
    refresh: RefreshNumber = None,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Score raw rows in their order, through the code that serves them."""
    from secateur.scoring.table import score_table
    from secateur.scoring.unseen import UnseenIds
    from secateur_core.console import say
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
        refresh = rollout.refresh_of(version) if rollout and refresh is None else refresh
    version, number = registry.servable(version).version, refresh or 0
    scorer, manifest = Scorer.from_registry(registry, version, refresh=number), registry.manifest(version)
    unseen = UnseenIds(scorer.schema, registry.splits(manifest).test if manifest.roles else None)
    rows, warnings = score_table(scorer, data, out, settings.data, unseen), unseen.warnings()
    for warning in warnings.values():
        say(warning)
    result = {"version": version, "refresh": number, "rows": rows, "out": str(out), "warnings": warnings}
    answer(as_json, result, f"Scored {rows:,} rows with {_named(version, number)} into {out}.")


def _named(version: str, refresh: int) -> str:
    return f"{version} (refresh {refresh})" if refresh else version


@app.command()
def export(
    version: Annotated[str, typer.Argument(help="Such as v2.")],
    folder: Annotated[Path, typer.Argument(help="Where the files go. It is made if it is missing.")],
    refresh: RefreshNumber = None,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Copy out a version's ONNX model, feature schema, manifest and sample inputs."""
    from secateur_core.home.manifest import MANIFEST, MODEL, REPORT, SAMPLE, SCHEMA
    from secateur_core.home.refreshes import RECORD, RefreshLog
    from secateur_core.home.rollout import RolloutLog

    _, registry = open_home(home, name)
    manifest = registry.servable(version)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to export into.")
    if folder.resolve().is_relative_to(Path(registry.store.home, "models")):
        raise InputError(f"{folder} is inside the registry, whose files never change. Give another folder.")
    wanted = (MODEL, SCHEMA, SAMPLE, REPORT)
    sources = {file: registry.file(manifest, file) for file in wanted if file in manifest.files}
    sources[MANIFEST] = registry.store.path(registry.key(manifest.version, MANIFEST))
    if number := refresh or 0:
        log = RefreshLog(registry)
        log.ranker(manifest, number)
        sources |= {
            file: registry.store.path(log.key(number, manifest.version, file)) for file in (MODEL, SCHEMA)
        }
        sources[RECORD] = registry.store.path(log.key(number, RECORD))
        # Its ids are those of the version's own schema.
        sources.pop(SAMPLE, None)
    folder.mkdir(parents=True, exist_ok=True)
    for file, source in sources.items():
        # Renamed into place, so that whatever is serving an earlier export never sees half a file.
        with replacing(folder / file) as partial:
            shutil.copyfile(source, partial)
    for file in {SAMPLE, RECORD} - sources.keys():
        (folder / file).unlink(missing_ok=True)
    result = {"version": manifest.version, "refresh": number, "folder": str(folder), "files": list(sources)}
    text = f"Exported {_named(manifest.version, number)} to {folder}: {', '.join(sources)}."
    rollout = RolloutLog(registry).latest() if refresh is None else None
    if rollout and (live := rollout.refresh_of(manifest.version)):
        text += f" It is served with newer weights: add --refresh {live} for those."
    answer(as_json, result, text)
