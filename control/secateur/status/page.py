"""The status page of one model."""

from collections.abc import Callable, Sequence
from datetime import UTC
from functools import lru_cache
from typing import TYPE_CHECKING

from markupsafe import Markup

from secateur.monitoring.figures import Interval, Quality, Snapshot
from secateur.monitoring.limits import past_limits
from secateur.monitoring.overview import Overview, alarms, doubts, moment
from secateur.status.text import notes, role
from secateur_compress.report.page import AMBER, BLUE, GREEN, GREY, RED, chart, render
from secateur_core.home.manifest import REPORT, Manifest
from secateur_core.settings.loop import LoopSettings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = (BLUE, GREEN, AMBER, "#7a4fb0", "#0e8a9a", GREY)

Series = tuple[tuple[str, tuple[tuple[float, Interval], ...]], ...]
"""For each version, its figure at the start of each period."""


def status_page(
    view: Overview, manifests: Sequence[Manifest], names: Sequence[str], settings: LoopSettings
) -> str:
    versions = [manifest.version for manifest in manifests]
    return render(
        "secateur.status",
        "status.html",
        title=f"Model {view.name}",
        view=view,
        names=names,
        manifests=manifests[::-1],
        alarms=alarms(view, settings),
        doubts=doubts(view),
        notes=notes(view.snapshot) if view.snapshot else [],
        charts=_charts(view.snapshot, tuple(_shown(view.snapshot, versions))) if view.snapshot else [],
        colour=lambda version: _colour(version, _shown(view.snapshot, versions)),
        moment=moment,
        role=role,
        past_limits=past_limits,
        report=REPORT,
    )


def _shown(snapshot: Snapshot | None, versions: Sequence[str]) -> list[str]:
    """The versions that have served, in their order, and then the rest."""
    served = {point.quality.version for point in snapshot.history} if snapshot else set()
    return sorted(served, key=lambda version: int(version[1:])) + [v for v in versions if v not in served]


def _colour(version: str, order: Sequence[str]) -> str:
    return COLOURS[order.index(version) % len(COLOURS)] if version in order else GREY


def _charts(snapshot: Snapshot, order: tuple[str, ...]) -> list[tuple[str, Markup]]:
    limits = snapshot.limits
    figures: list[tuple[str, Callable[[Quality], Interval | float | None], tuple[float, ...], str]] = [
        (f"{snapshot.metric} on what each version showed", lambda each: each.auc, (), "{x:.3f}"),
        ("CTR", lambda each: each.ctr, (), "{x:.1%}"),
        (
            f"Compression gap: {snapshot.metric} lost against the parent",
            lambda each: each.drift.gap,
            (limits["compression_gap"],),
            "{x:.2%}",
        ),
        (
            f"Staleness: {snapshot.metric} lost against an up-to-date model",
            lambda each: each.drift.staleness,
            (limits["staleness"],),
            "{x:.1%}",
        ),
        (
            "Calibration: predicted over observed clicks, less 1",
            lambda each: each.drift.calibration,
            (-limits["calibration"], limits["calibration"]),
            "{x:.0%}",
        ),
        ("Latency in ms, 99th percentile", lambda each: each.latency_ms and each.latency_ms[1], (), "{x:g}"),
    ]
    charts = []
    for caption, figure, lines, pattern in figures:
        points: dict[str, list[tuple[float, Interval]]] = {}
        for point in snapshot.history:
            if (value := figure(point.quality)) is not None:
                bounds = value if isinstance(value, Interval) else Interval(value, value, value)
                points.setdefault(point.quality.version, []).append((point.start, bounds))
        if points:
            series = tuple((version, tuple(values)) for version, values in points.items())
            span = snapshot.history[0].start, snapshot.history[-1].start
            charts.append((caption, _over_time(series, lines, pattern, span, order)))
    return charts


@lru_cache(32)
def _over_time(
    series: Series, limits: tuple[float, ...], pattern: str, span: tuple[float, float], order: tuple[str, ...]
) -> Markup:
    def draw(axes: "Axes") -> None:
        for version, points in series:
            times, colour = [day_number(start) for start, _ in points], _colour(version, order)
            axes.plot(times, [each.estimate for _, each in points], ".-", color=colour, label=version)
            lower, upper = [each.lower for _, each in points], [each.upper for _, each in points]
            axes.fill_between(times, lower, upper, color=colour, alpha=0.15, linewidth=0)
        for index, limit in enumerate(limits):
            axes.axhline(limit, color=RED, linestyle="--", linewidth=1, label=None if index else "limit")
        margin = (span[1] - span[0]) / 30 or 3_600
        axes.set_xlim(day_number(span[0] - margin), day_number(span[1] + margin))
        axes.yaxis.set_major_formatter(pattern)
        date_axis(axes)

    return chart(draw, height=2.6)


def day_number(time: float) -> float:
    """A time as matplotlib counts it."""
    return time / 86_400


def date_axis(axes: "Axes") -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    locator = AutoDateLocator(UTC, minticks=3, maxticks=8)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, UTC))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=7, borderaxespad=0, columnspacing=1)
