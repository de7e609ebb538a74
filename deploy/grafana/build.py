"""Writes the dashboards' JSON with Grafana's Foundation SDK. Run it with `make dashboards`."""

from pathlib import Path
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, LegendPlacement, TooltipDisplayMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    DynamicConfigValue,
    VariableRefresh,
)

from deploy.grafana.panels import DASHBOARDS, MODELS, ROLLOUT_CHANGES, Chart

FOLDER = Path(__file__).parent / "dashboards"
_SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
_DASHED = DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [8, 8]})
_RED = DynamicConfigValue("color", {"mode": "fixed", "fixedColor": "red"})


def _panel(chart: Chart) -> timeseries.Panel:
    panel = (
        timeseries.Panel()
        .title(chart.title)
        .description(chart.description)
        .unit(chart.unit)
        .datasource(_SOURCE)
        .span(12)
        .height(8)
        .legend(common.VizLegendOptions().show_legend(True).placement(LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
        .override_by_regexp("/ (lower|upper)$/", [_DASHED])
    )
    for letter, (legend, query) in zip(ascii_uppercase, (chart.lines | chart.limits).items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend).range())
        if legend in chart.limits:
            panel.override_by_query(letter, [_DASHED, _RED])
    return panel


def render(name: str) -> str:
    title, start, charts = DASHBOARDS[name]
    models = dashboard.QueryVariable("model").label("Model").datasource(_SOURCE).query(MODELS)
    rollouts = (
        dashboard.AnnotationQuery()
        .name("Rollout changes")
        .datasource(_SOURCE)
        .enable(True)
        .icon_color("blue")
        .expr(ROLLOUT_CHANGES)
        .title_format("Rollout changed")
        .text_format("{{version}} has traffic")
    )
    others = dashboard.DashboardLink("Secateur").type(DashboardLinkType.DASHBOARDS).tags(["secateur"])
    board = (
        dashboard.Dashboard(title)
        .uid(f"secateur-{name}")
        .tags(["secateur"])
        .time(start, "now")
        .refresh("1m")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Source").type("prometheus"))
        .with_variable(models.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
        .annotation(rollouts)
        .link(others.include_vars(True))
    )
    for number, chart in enumerate(charts, 1):
        board.with_panel(_panel(chart).id(number))
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build()) + "\n"


if __name__ == "__main__":
    for name in DASHBOARDS:
        (FOLDER / f"{name}.json").write_text(render(name))
