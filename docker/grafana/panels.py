"""The few kinds of panel that the dashboards are made of. Queries are given as {legend: PromQL}."""

import itertools
import re

from grafana_foundation_sdk.builders import barchart, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.builders.common import ReduceDataOptions, VizLegendOptions, VizTooltipOptions
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    BigValueGraphMode,
    DataSourceRef,
    LegendDisplayMode,
    LegendPlacement,
    TableAutoCellOptions,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    DataTransformerConfig,
    DynamicConfigValue,
    Threshold,
    ThresholdsMode,
    VariableRefresh,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = stat.Panel | timeseries.Panel | barchart.Panel | table.Panel

_SOURCE = DataSourceRef("prometheus", "${datasource}")


def board(name: str, title: str, rows: dict[str, list[Panel]]) -> dashboard.Dashboard:
    models = dashboard.QueryVariable("model").datasource(_SOURCE).query("label_values(onnstream_model_loaded, model)")
    others = dashboard.DashboardLink("onnstream").type(DashboardLinkType.DASHBOARDS).tags(["onnstream"])
    built = (
        dashboard.Dashboard(title)
        .uid(f"onnstream-{name}")
        .tags(["onnstream"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True).include_vars(True))
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(models.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
        .with_variable(dashboard.TextBoxVariable("name").label("learner's --name (empty for main)").default_value(""))
    )
    for variable in built.build().templating.list_val:
        # The SDK gives every variable these keys of an interval's, which Grafana's schema lacks.
        variable.auto = variable.auto_min = variable.auto_count = None
    ids = itertools.count(1)
    for heading, panels in rows.items():
        built.with_row(dashboard.Row(heading).id(next(ids)))
        for panel in panels:
            built.with_panel(panel.id(next(ids)))
    return built


def figure(title: str, unit: str, how_to_read: str, query: str, good: tuple[float, float] | None = None) -> Panel:
    """One current value: green from the first bound of `good` up to the second, and red outside."""
    steps = [Threshold(None, "text")]
    if good:
        steps = [Threshold(None, "red"), Threshold(good[0], "green"), Threshold(good[1], "red")]
    panel = (
        stat.Panel()
        .span(4)
        .height(4)
        .graph_mode(BigValueGraphMode.NONE)
        .color_mode(BigValueColorMode.VALUE)
        .reduce_options(ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
    )
    return _described(panel, title, unit, how_to_read, [target.instant() for target in _targets({title: query})])


def graph(title: str, unit: str, how_to_read: str, queries: dict[str, str]) -> Panel:
    panel = timeseries.Panel().span(12).height(8).legend(_legend())
    panel.tooltip(VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    return _described(panel, title, unit, how_to_read, [target.range() for target in _targets(queries)])


def bars(title: str, unit: str, how_to_read: str, label: str, queries: dict[str, str]) -> Panel:
    """Current values side by side, in one group for each value of `label`."""
    panel = barchart.Panel().span(12).height(8).legend(_legend()).x_field(label)
    return _described(panel, title, unit, how_to_read, _as_columns(panel, queries, sort_by=label))


def listing(title: str, how_to_read: str, queries: dict[str, str], width: int = 24) -> Panel:
    """Current values, with a row for each set of labels and a column for each query, in the order of the first."""
    panel = table.Panel().span(width).height(9).no_value("-").cell_options(TableAutoCellOptions())
    panel.build().options.footer = None  # the SDK's default, which Grafana's schema lacks
    targets = _as_columns(panel, queries, sort_by="Value #A")
    panel.with_transformation(DataTransformerConfig("organize", options={"excludeByName": {"Time": True}}))
    return _described(panel, title, "none", how_to_read, targets)


def _as_columns(panel: Panel, queries: dict[str, str], sort_by: str) -> list[prometheus.Dataquery]:
    panel.with_transformation(DataTransformerConfig("merge", options={}))
    panel.with_transformation(DataTransformerConfig("sortBy", options={"sort": [{"field": sort_by}]}))
    targets = [target.instant().format(PromQueryFormat.TABLE) for target in _targets(queries)]
    for legend, target in zip(queries, targets, strict=True):
        panel.override_by_name(f"Value #{target.build().ref_id}", [DynamicConfigValue("displayName", legend)])
    return targets


def _described(panel: Panel, title: str, unit: str, how_to_read: str, targets: list[prometheus.Dataquery]) -> Panel:
    return panel.title(title).unit(unit).description(how_to_read).datasource(_SOURCE).targets([*targets])


def _legend() -> VizLegendOptions:
    return VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST).placement(LegendPlacement.BOTTOM)


def _targets(queries: dict[str, str]) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery().ref_id(chr(ord("A") + index)).legend_format(legend).expr(_for_the_chosen_model(query))
        for index, (legend, query) in enumerate(queries.items())
    ]


def _for_the_chosen_model(query: str) -> str:
    def selector(match: re.Match[str]) -> str:
        learner = ',name="$name"' * match[1].startswith("onnstream_learner_")
        return f'{match[1]}{{model="$model"{learner}{"," if match[2] else "}"}'

    return re.sub(r"(onnstream_\w+)(\{)?", selector, query)
