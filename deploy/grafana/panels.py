"""What each dashboard shows: titles, units and PromQL."""

from dataclasses import dataclass, field

MODEL = 'model="$model"'


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    lines: dict[str, str]
    """Queries by their legends."""
    description: str
    limits: dict[str, str] = field(default_factory=dict)
    """The same for lines that are drawn as thresholds."""


def gauge(name: str, by: str = "", *matchers: str) -> str:
    return f"max by ({by}) (secateur_{name}{{{', '.join((MODEL, *matchers))}}})"


def rate(name: str, by: str = "") -> str:
    return f"sum by ({by}) (rate(secateur_{name}{{{MODEL}}}[$__rate_interval]))"


def limit(name: str) -> dict[str, str]:
    return {"limit": gauge("limit", "", f'name="{name}"')}


def interval(name: str) -> dict[str, str]:
    return {"{{version}} {{bound}}": gauge(name, "version, bound")}


def by_version(name: str) -> dict[str, str]:
    return {"{{version}}": gauge(name, "version")}


def share(part: str, whole: str, by: str = "version") -> str:
    return f"{rate(part, by)} / on (version) group_left {rate(whole, 'version')}"


def latency(quantile: float) -> str:
    return f"histogram_quantile({quantile}, {rate('request_seconds_bucket', 'version, le')})"


SERVING = (
    Chart(
        "Requests",
        "reqps",
        {"{{version}} {{route}}": rate("requests_total", "version, route")},
        "By the version that answered.",
    ),
    Chart(
        "Rows scored",
        "rowsps",
        {"{{version}}": rate("rows_total", "version")},
        "A request can hold many rows.",
    ),
    Chart(
        "Latency",
        "s",
        {"{{version}} p50": latency(0.5), "{{version}} p99": latency(0.99)},
        "Inside the service, without the network.",
        limit("latency_seconds"),
    ),
    Chart(
        "Model errors",
        "percentunit",
        {"{{version}}": share("model_errors_total", "requests_total")},
        "Requests on which a version failed, over those that it answered.",
        limit("error_rate"),
    ),
    Chart(
        "Refused requests",
        "reqps",
        {"{{status}}": "sum by (status) (rate(secateur_refusals_total[$__rate_interval]))"},
        "Every 4xx and 5xx answer, of all models.",
    ),
    Chart(
        "Feedback", "reqps", {"calls": rate("feedback_total")}, "Calls that say what was shown or clicked."
    ),
    Chart(
        "Unseen values for each row",
        "short",
        {"{{version}} {{feature}}": share("unseen_values_total", "rows_total", "version, feature")},
        "Ids that the version has no row for.",
    ),
    Chart(
        "Rollout revision",
        "none",
        {"served by {{instance}}": gauge("served_revision", "instance"), "latest": gauge("rollout_revision")},
        "A replica that stays behind has failed to reload.",
    ),
    Chart(
        "Journal backlog",
        "bytes",
        {"{{instance}}": gauge("journal_backlog_bytes", "instance")},
        "What a replica has not yet handed to the store.",
    ),
    Chart(
        "Share of units journaled",
        "percentunit",
        {"{{instance}}": gauge("journal_chance", "instance")},
        "It falls by itself when the journal could not hold all requests until they are labelled.",
    ),
    Chart(
        "What became of impressions",
        "short",
        {"{{state}}": gauge("acknowledged_impressions", "state")},
        "Every impression that feedback has reported is in one of these.",
    ),
    Chart(
        "Lost impressions",
        "short",
        {"{{reason}}": gauge("lost_impressions", "reason")},
        "Since the model was first served, by the reason.",
    ),
    Chart(
        "Faults",
        "bool_yes_no",
        {
            "reload": gauge("reload_failing"),
            "journal": gauge("journal_failing"),
            "store": "max(secateur_store_failing)",
        },
        "On any replica.",
    ),
)

EXPERIMENT = (
    Chart("Share of units", "percentunit", by_version("rollout_share"), "What the rollout gives each arm."),
    Chart(
        "Impressions",
        "cps",
        {"{{version}}": rate("impressions_total", "version")},
        "Counted when their attribution window closes.",
    ),
    Chart("Click-through rate", "percentunit", by_version("live_ctr"), "By assigned arm."),
    Chart(
        "Change in CTR",
        "percentunit",
        interval("ctr_change"),
        "Against the incumbent. The interval is valid at every look.",
    ),
    Chart(
        "Paired loss of AUC",
        "percentunit",
        interval("paired_auc_loss"),
        "Against the incumbent, on the same rows. A promotion needs the upper bound under the limit.",
        limit("compression_gap"),
    ),
    Chart(
        "Paired rise in log loss",
        "percentunit",
        interval("paired_log_loss"),
        "Against the incumbent, on the same rows.",
    ),
    Chart("AUC", "none", by_version("live_auc"), "On the rows that each version chose to show."),
    Chart(
        "Normalised entropy",
        "none",
        by_version("live_normalised_entropy"),
        "Log loss over that of the base rate. Lower is better.",
    ),
    Chart(
        "CPU saved",
        "none",
        {"{{version}}": rate("cpu_saved_seconds_total", "version")},
        "In cores, against the dense parent.",
    ),
    Chart(
        "Holds",
        "bool_yes_no",
        {
            "sample ratio mismatch": gauge("sample_ratio_mismatch"),
            "{{feed}} feed broken": gauge("feed_broken", "feed"),
            "paused": gauge("rollout_paused"),
            "awaiting approval": gauge("rollout_awaiting_approval"),
        },
        "Any of these stops a ramp from going on.",
    ),
)

DRIFT = (
    Chart(
        "Compression gap",
        "percentunit",
        interval("compression_gap"),
        "AUC lost against the dense parent, on the same rows.",
        limit("compression_gap"),
    ),
    Chart(
        "Staleness",
        "percentunit",
        interval("staleness"),
        "AUC lost against a model that is up to date, on the same rows.",
        limit("staleness"),
    ),
    Chart(
        "Calibration",
        "percentunit",
        interval("calibration"),
        "Predicted over observed clicks, less one.",
        limit("calibration") | {"lower limit": "-" + limit("calibration")["limit"]},
    ),
    Chart(
        "Effect of refreshes",
        "percentunit",
        interval("refresh_auc_loss"),
        "AUC lost against the incumbent's own weights. Below 0, refreshes help.",
    ),
    Chart(
        "Refresh",
        "bool_yes_no",
        {"last attempt failed": gauge("refresh_failed"), "taken back": gauge("refresh_taken_back")},
        "After either, the next refresh comes by itself.",
    ),
    Chart(
        "Busiest unit",
        "percentunit",
        {"share": gauge("heaviest_unit_share")},
        "Its share of impressions, if that is large enough to be capped. The status page names it.",
    ),
    Chart(
        "Feature drift",
        "none",
        {"{{version}} {{feature}}": gauge("feature_drift", "version, feature")},
        "The population stability index against the first live period.",
        limit("feature_drift"),
    ),
    Chart(
        "Unseen ids",
        "percentunit",
        {"{{version}} {{feature}}": gauge("unseen_rate", "version, feature")},
        "Among impressions. A refresh learns them.",
    ),
    Chart(
        "Controller lag",
        "s",
        {"lag": gauge("controller_lag_seconds")},
        "Beyond the attribution window.",
        limit("controller_lag_seconds"),
    ),
    Chart(
        "Re-prune job",
        "bool_yes_no",
        {
            "running": gauge("reprune_running"),
            "last run failed": gauge("reprune_failed"),
            "drift was unknown": gauge("reprune_reading_unknown"),
        },
        "As recorded in the home, wherever the job ran.",
    ),
    Chart(
        "Re-prune schedule",
        "s",
        {
            "since the last success": f"time() - {gauge('reprune_last_success_timestamp_seconds')}",
            "until the next run": f"{gauge('reprune_next_timestamp_seconds')} - time()",
            "overdue": gauge("reprune_overdue_seconds"),
        },
        "Drift can bring a run forward.",
    ),
)

DASHBOARDS = {
    "serving": ("Secateur: serving", "now-6h", SERVING),
    "experiment": ("Secateur: experiment", "now-7d", EXPERIMENT),
    "drift": ("Secateur: drift and re-pruning", "now-90d", DRIFT),
}
"""Each dashboard's title, the start of its time range and its charts, by the name of its file."""

MODELS = "label_values(secateur_served_revision, model)"
_EARLIER_REVISION = f"min(min_over_time(secateur_rollout_revision{{{MODEL}}}[$__rate_interval]))"
ROLLOUT_CHANGES = (
    f"{gauge('rollout_share', 'version')} > 0 and on () {gauge('rollout_revision')} > {_EARLIER_REVISION}"
)
