"""Commands that show and tidy the registry."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from secateur.cli.common import Home, Json, Name, answer, open_home

if TYPE_CHECKING:
    from secateur_core.home.manifest import Figures, Manifest, Verdict

app = typer.Typer()


@app.command()
def versions(
    version: Annotated[str | None, typer.Argument(help="Show this one, with its frontier.")] = None,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """List a model's versions, or show one."""
    _, registry = open_home(home, name)
    if version:
        manifest = registry.manifest(version)
        answer(as_json, _summary(manifest), _describe(manifest))
        return
    manifests, problems = registry.survey()
    listing = _listing(manifests) if manifests else f"Model {registry.name!r} has no versions yet."
    result = {"name": registry.name, "versions": list(map(_summary, manifests)), "problems": problems}
    answer(as_json, result, "\n".join([listing, *problems]))


@app.command()
def pick(
    version: Annotated[str, typer.Argument(help="A compressed version.")],
    point: Annotated[
        int, typer.Argument(help="A point of its frontier, as `versions VERSION` numbers them.")
    ],
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Make another point of a version's frontier a version of its own."""
    _, registry = open_home(home, name)
    manifest = registry.register_point(registry.manifest(version), point)
    certified = bool(manifest.gate and manifest.gate.passed)
    text = f"Point {point} of {version} is now {manifest.version}: {_verdict(manifest.gate)}."
    answer(as_json, _summary(manifest) | {"certified": certified}, text)


@app.command()
def clean(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Delete old versions that no rollout or rollback needs, and rows and records past their age."""
    from secateur.upkeep import retention

    settings, registry = open_home(home, name)
    removed = retention.clean(registry, settings, dry_run=dry_run)
    text = (
        f"{'Would delete' if dry_run else 'Deleted'} {', '.join(removed.versions) or 'no version'}, "
        f"{removed.labelled_files:,} files of labelled rows and "
        f"{removed.journal_segments:,} journal segments: {removed.size / 1e6:,.1f} MB."
    )
    answer(as_json, asdict(removed) | {"dry_run": dry_run}, text)


def _summary(manifest: "Manifest") -> dict[str, object]:
    summary = json.loads(manifest.model_dump_json(exclude={"files", "known_answers", "format"}))
    for shown, point in zip(summary["frontier"], manifest.frontier, strict=True):
        shown["certified"] = point.certified
    return summary


def _listing(manifests: Sequence["Manifest"]) -> str:
    rows = [("version", "created (UTC)", "model", "parent", "test", "faster", "smaller", "size", "gate")]
    for manifest in manifests:
        metric = manifest.gate.metric if manifest.gate else "auc"
        metric = metric if metric in manifest.test else next(iter(manifest.test), "")
        rows.append(
            (
                manifest.version,
                f"{datetime.fromtimestamp(manifest.created, UTC):%Y-%m-%d %H:%M}",
                manifest.architecture,
                manifest.parent or "-",
                f"{metric} {manifest.test[metric]:.4f}" if metric else "-",
                *_gains(manifest.figures),
                _verdict(manifest.gate) if manifest.parent else "dense",
            )
        )
    return _aligned(rows)


def _describe(manifest: "Manifest") -> str:
    source = [f"The dense parent is the {manifest.origin} {manifest.source!r}."] * bool(manifest.source)
    parts = [_listing([manifest]), *source, f"Trained on {manifest.trained_on.rows:,} rows.", *manifest.notes]
    if manifest.frontier:
        rows = [("point", "rate", "parameters cut", "faster", "smaller", "size", "gate")]
        for index, point in enumerate(manifest.frontier):
            number = f"{index} (this)" if point.figures == manifest.figures else str(index)
            rates = f"{point.rate:.1%}", f"{point.parameter_rate:.1%}"
            rows.append((number, *rates, *_gains(point.figures), _verdict(point.gate)))
        parts += ["", _aligned(rows), f"To take another point: secateur pick {manifest.version} POINT"]
    return "\n".join(parts)


def _gains(figures: "Figures") -> tuple[str, str, str]:
    return f"{figures.speedup:.1f}×", f"{figures.size_ratio:.1f}×", f"{figures.onnx_bytes / 1e3:,.0f} kB"


def _verdict(gate: "Verdict | None") -> str:
    if gate is None:
        return "uncertified: the gate did not reach it"
    bound = f"loss at most {gate.upper_bound:.3%} of a budget of {gate.budget:.3%}"
    return f"certified: {bound}" if gate.passed else f"uncertified: {gate.reason.rstrip('.')}"


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
