"""The controller's Prometheus metrics. A figure that is unknown has no series."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from secateur.labelling.books import GAP_REASONS
from secateur.labelling.feed.watch import FEEDS
from secateur.monitoring.figures import Interval, Snapshot
from secateur.monitoring.limits import drift_figures
from secateur.monitoring.overview import Overview
from secateur.upkeep.reading import FEED, LAG, TICK
from secateur_core.home.rollout import Rollout

HELP = {
    "live_ctr": "Clicks over impressions in the recent periods.",
    "live_auc": "AUC, or the model's own metric in its place, on the version's recent impressions.",
    "live_log_loss": "Log loss on the version's own recent impressions.",
    "live_normalised_entropy": "Log loss over the entropy of the click rate.",
    "compression_gap": "Relative loss of AUC against the dense parent, on the same rows.",
    "staleness": "Relative loss of AUC against a model that is up to date, on the same rows.",
    "calibration": "Predicted over observed clicks, less 1.",
    "feature_drift": "Population stability index against the version's first live periods.",
    "unseen_rate": "Share of impressions whose id is not in the parent's vocabulary.",
    "top_k_agreement": "Share of the rows ranked into view that the dense parent would also show.",
    "paired_auc_loss": "Relative loss of AUC against the incumbent, on the same rows.",
    "paired_log_loss": "Relative rise in log loss against the incumbent, on the same rows.",
    "ctr_change": "CTR over the incumbent's, less 1.",
    "sample_ratio_mismatch": "1 if the arms' numbers of units do not match their shares.",
    "limit": "A threshold from the settings.",
    FEED: "1 while a feedback feed looks broken.",
    LAG: "How far labelling is behind, beyond the attribution window.",
    TICK: "When the controller last finished a tick.",
    "impressions_total": "Matured impressions, by the version that answered.",
    "clicks_total": "Matured clicks, by the version that answered.",
    "cpu_saved_seconds_total": "Rows scored, times the measured time by which the version beats its parent.",
    "feedback_ignored_total": "Rows listed in feedback that changed no label.",
    "acknowledged_impressions": "Impressions that feedback has reported, by what has become of them.",
    "lost_impressions": "Those of them that are lost, by the reason.",
    "journal_gaps": "Stretches of the journal that were found to be missing within the last day.",
    "clock_skew_seconds": "The least by which the clocks of the replicas and the controller differ.",
    "reused_id_share": "The share of recent requests whose id a different request had too.",
    "controller_errors_total": "Ticks of this process that failed.",
    "rollout_revision": "The number of the rollout's latest revision.",
    "rollout_share": "The share of units assigned to a version.",
    "rollout_stage": "The stage of a ramp's candidate; 0 is the shadow.",
    "rollout_paused": "1 while an operator has paused the rollout.",
    "rollout_awaiting_approval": "1 while a candidate waits only for approval.",
    "incumbent": "1 for the incumbent.",
    "refresh": "The number of the refresh that is served; 0 is none.",
    "refresh_auc_loss": "Relative loss of AUC as served, against the incumbent without refreshes.",
    "refresh_failed": "1 if the controller's last attempt at a refresh failed.",
    "refresh_taken_back": "1 if the newest refresh was taken back.",
    "heaviest_unit_share": "The largest share of recent impressions that one capped unit has.",
    "reprune_running": "1 while the re-prune job runs.",
    "reprune_failed": "1 if the job's last run failed or was killed.",
    "reprune_reading_unknown": "1 if the job's last run could not read the drift.",
    "reprune_overdue_seconds": "For how long a scheduled run has been owed.",
    "reprune_next_timestamp_seconds": "When the next scheduled run is, or was, due.",
    "reprune_last_success_timestamp_seconds": "When the job last finished its work.",
}

Sample = tuple[str, dict[str, str], float | Interval | None]


def exposition(views: Sequence[Overview], errors: Mapping[str, int]) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Collector(views, errors))
    return generate_latest(registry)


class _Collector(Collector):
    def __init__(self, views: Sequence[Overview], errors: Mapping[str, int]) -> None:
        self._views, self._errors = views, errors

    def collect(self) -> Iterator[Metric]:
        families = {
            name: Metric(
                f"secateur_{name.removesuffix('_total')}",
                text,
                "counter" if name.endswith("_total") else "gauge",
            )
            for name, text in HELP.items()
        }
        for view in self._views:
            for name, labels, value in _samples(view, self._errors.get(view.name, 0)):
                labels["model"] = view.name
                if isinstance(value, Interval):
                    for bound, number in msgspec.structs.asdict(value).items():
                        families[name].add_sample(f"secateur_{name}", labels | {"bound": bound}, number)
                elif value is not None:
                    families[name].add_sample(f"secateur_{name}", labels, float(value))
        return iter(families.values())


def _samples(view: Overview, errors: int) -> Iterator[Sample]:
    yield "controller_errors_total", {}, errors
    if view.rollout:
        yield from _rollout(view.rollout)
    if view.snapshot:
        yield from _live(view.snapshot)
        yield from _books(view.snapshot)
        yield from _trial(view.snapshot)
    if view.next_run is not None:
        yield "reprune_running", {}, view.job_running
        yield "reprune_failed", {}, view.last_run_failed
        yield "reprune_reading_unknown", {}, bool(view.runs) and view.runs[0].unknown
        yield "reprune_next_timestamp_seconds", {}, view.next_run
        yield "reprune_overdue_seconds", {}, max(view.now - view.next_run, 0)
        done = (run.finished for run in view.runs if run.outcome == "done")
        yield "reprune_last_success_timestamp_seconds", {}, next(done, None)


def _rollout(rollout: Rollout) -> Iterator[Sample]:
    yield "rollout_revision", {}, rollout.revision
    yield "rollout_paused", {}, rollout.paused_at is not None
    yield "refresh", {}, rollout.refreshes.live.number
    yield "refresh_taken_back", {}, rollout.refreshes.newest in rollout.refreshes.taken_back
    yield "incumbent", {"version": rollout.incumbent}, 1
    for version in (rollout.incumbent, *rollout.rivals):
        yield "rollout_share", {"version": version}, rollout.shares.get(version, 0)
    if rollout.ramp:
        yield "rollout_stage", {"version": rollout.ramp.candidate}, rollout.ramp.stage


def _live(snapshot: Snapshot) -> Iterator[Sample]:
    yield TICK, {}, snapshot.time
    yield LAG, {}, snapshot.lag
    yield "refresh_failed", {}, bool(snapshot.refresh_problem)
    if snapshot.refresh and snapshot.refresh.recent:
        yield "refresh_auc_loss", {"version": snapshot.incumbent}, snapshot.refresh.recent.auc
    yield "heaviest_unit_share", {}, max(snapshot.heavy_units.values(), default=0)
    for name, limit in snapshot.limits.items():
        yield "limit", {"name": name}, limit
    for feed in FEEDS:
        yield FEED, {"feed": feed}, snapshot.broken_feed == feed
    for reason, count in snapshot.ignored_feedback.items():
        yield "feedback_ignored_total", {"reason": reason}, count
    for version, totals in snapshot.totals.items():
        for name in ("impressions", "clicks", "cpu_saved_seconds"):
            yield f"{name}_total", {"version": version}, getattr(totals, name)
        if snapshot.quality(version):
            yield "top_k_agreement", {"version": version}, totals.top_k_agreement
    for quality in snapshot.qualities:
        for name in ("ctr", "auc", "log_loss", "normalised_entropy"):
            yield f"live_{name}", {"version": quality.version}, getattr(quality, name)
        for name, figure in drift_figures(quality.drift).items():
            yield name, {"version": quality.version}, figure
        for name in ("feature_drift", "unseen_rate"):
            for feature, value in getattr(quality, name).items():
                yield name, {"version": quality.version, "feature": feature}, value


def _books(snapshot: Snapshot) -> Iterator[Sample]:
    for state, count in snapshot.books.states.items():
        yield "acknowledged_impressions", {"state": state}, count
    for reason, count in snapshot.books.lost.items():
        yield "lost_impressions", {"reason": reason}, count
    for reason in GAP_REASONS:
        yield "journal_gaps", {"reason": reason}, sum(gap.reason == reason for gap in snapshot.gaps)
    yield "clock_skew_seconds", {}, snapshot.clock_skew
    yield "reused_id_share", {}, snapshot.reused_id_share


def _trial(snapshot: Snapshot) -> Iterator[Sample]:
    yield "rollout_awaiting_approval", {}, snapshot.awaiting_approval
    yield "sample_ratio_mismatch", {}, any(seen.sample_ratio_mismatch for seen in snapshot.comparisons)
    for seen in snapshot.comparisons:
        yield "ctr_change", {"version": seen.version}, seen.ctr_change
        if paired := seen.balanced or seen.pooled:
            yield "paired_auc_loss", {"version": seen.version}, paired.auc
            yield "paired_log_loss", {"version": seen.version}, paired.log_loss
