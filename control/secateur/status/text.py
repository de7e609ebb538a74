"""What `secateur status` prints."""

from collections.abc import Iterator
from typing import Any

import msgspec

from secateur.labelling.books import Books
from secateur.monitoring.figures import Snapshot
from secateur.monitoring.overview import Overview, doubts, moment
from secateur_core.home.rollout import Rollout

DECISION_FIELDS = {"revision", "time", "action", "by", "reason", "evidence"}


def rollout_as_json(rollout: Rollout) -> dict[str, Any]:
    return rollout.model_dump(mode="json") | {"shares": rollout.shares}


def as_json(view: Overview, alarms: list[str]) -> dict[str, Any]:
    live = msgspec.to_builtins(view.snapshot)
    if live:
        del live["history"], live["format"]
    return {
        "model": view.name,
        "rollout": rollout_as_json(view.rollout) if view.rollout else None,
        "live": live,
        "alarms": alarms,
        "in_doubt": doubts(view),
        "decisions": [each.model_dump(mode="json", include=DECISION_FIELDS) for each in view.decisions],
        "reprune": {
            "running": view.job_running,
            "next": view.next_run,
            "runs": msgspec.to_builtins(view.runs),
        },
    }


def role(version: str, rollout: Rollout) -> str:
    if rollout.ramp and version == rollout.ramp.candidate:
        ramp = rollout.ramp
        return (
            f"candidate, stage {ramp.stage} of {len(ramp.stages) - 1}"
            if ramp.stage
            else "candidate, in the shadow"
        )
    if version in rollout.shadows:
        return "shadow"
    return {rollout.incumbent: "incumbent", rollout.holdback: "dense holdback"}.get(version, "challenger")


def describe_rollout(rollout: Rollout) -> list[str]:
    ranges = {
        arm.version: ", ".join(f"{start}–{end - 1}" for start, end in arm.ranges) for arm in rollout.arms
    }
    paused = ", paused" if rollout.paused_at is not None else ""
    refresh = f", refresh {number}" if (number := rollout.refreshes.live.number) else ""
    lines = [f"Revision {rollout.revision}{paused}, salt {rollout.salt}{refresh}"]
    for version in (rollout.incumbent, *rollout.rivals):
        buckets = f", buckets {ranges[version]}" if version in ranges else ""
        lines.append(
            f"  {version:<5}{rollout.shares.get(version, 0):>8.2%}  {role(version, rollout)}{buckets}"
        )
    return lines


def describe_qualities(snapshot: Snapshot) -> Iterator[str]:
    for quality in snapshot.qualities:
        auc, drift = "unknown" if quality.auc is None else f"{quality.auc:.4f}", quality.drift
        figures = {"gap": drift.gap, "staleness": drift.staleness, "calibration": drift.calibration}
        yield (
            f"  {quality.version:<5}{quality.impressions:,} impressions, CTR {quality.ctr:.2%}, "
            f"{snapshot.metric} {auc}, log loss {quality.log_loss:.4f}"
        )
        yield " " * 7 + ", ".join(f"{name} {figure or 'unknown'}" for name, figure in figures.items())


def describe_comparisons(snapshot: Snapshot) -> Iterator[str]:
    for seen in snapshot.comparisons:
        paired = seen.balanced or seen.pooled
        yield (
            f"  {seen.version:<5}on {seen.impressions:,} impressions: {snapshot.metric} loss "
            f"{paired.auc if paired else 'unknown'}, CTR change {seen.ctr_change or 'unknown'}"
        )


def notes(snapshot: Snapshot) -> list[str]:
    """What is worth knowing, and no cause for alarm."""
    found = [
        f"The unit {unit[:80]!r} has {share:.0%} of the recent impressions. Its weight is capped."
        for unit, share in snapshot.heavy_units.items()
    ]
    if (effect := snapshot.refresh) and (paired := effect.recent or effect.latest):
        found.append(
            f"Refreshing changes the {snapshot.metric} of {snapshot.incumbent} by {paired.auc.negated()}."
        )
    if snapshot.journal_chance < 1:
        found.append(
            f"The journal keeps the requests of {snapshot.journal_chance * 100:.3g}% of the units, which "
            "are weighted to stand for all. serve.journal_sample and serve.journal_max_size set that share."
        )
    return found + ([describe_books(snapshot.books)] if snapshot.books.acknowledged else [])


def describe_books(books: Books) -> str:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)

    reasons = f" ({listed(books.lost)})" if any(books.lost.values()) else ""
    return f"Feedback has reported {books.acknowledged:,} impressions: {listed(books.states)}{reasons}."


def as_text(view: Overview, alarms: list[str]) -> str:
    if view.rollout is None:
        return f"Model {view.name!r} serves nothing yet. Run `secateur compress DATA --label COLUMN`."
    lines = [f"Model {view.name}", *describe_rollout(view.rollout), *(f"ALARM: {alarm}" for alarm in alarms)]
    if view.snapshot is None:
        lines += ["", "There are no live figures. `secateur up` or `secateur control` measures them."]
    else:
        lines += ["", f"Live quality, labelled up to {moment(view.snapshot.labelled_until)}"]
        lines += [*describe_qualities(view.snapshot)] or ["  No impression has matured lately."]
        lines += [f"  {note}" for note in notes(view.snapshot)]
        if view.snapshot.qualities and (unclear := doubts(view)):
            lines.append(f"  Unknown, or too wide to tell from the limit: {', '.join(unclear)}.")
    if view.current and view.current.comparisons:
        lines += [
            "",
            f"Against {view.rollout.incumbent}",
            *describe_comparisons(view.current),
        ]
        lines += [f"  {view.current.outlook}"] if view.current.outlook else []
    if view.next_run:
        lines += [
            "",
            f"Re-pruning: {'running now' if view.job_running else f'next at {moment(view.next_run)}'}",
        ]
        lines += [
            f"  {moment(run.started)}  {run.outcome}: {run.reason} {run.result}" for run in view.runs[:3]
        ]
    lines += ["", "Decisions"]
    lines += [f"  {moment(each.time)}  {each.action} by {each.by}: {each.reason}" for each in view.decisions]
    return "\n".join(lines)
