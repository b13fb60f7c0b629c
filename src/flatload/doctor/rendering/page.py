"""The report as HTML: one file, with no script and nothing to fetch."""

from xml.etree import ElementTree

import jinja2
import leather
from markupsafe import Markup

from flatload._errors import printable
from flatload.doctor.rendering.words import figures, fix_parts, stack_title, title
from flatload.doctor.report import Report, Timeline

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters.update(printable=printable, fix_parts=fix_parts, heading=title, stack_title=stack_title)
_CHART_SIZE = 860, 360
_COLOURS = {
    "footprint": "#1c2128",
    "other processes": "#bab0ac",
    "workers, allocated": "#f58518",
    "workers, private": "#f58518",
    "workers, copied": "#d1403f",
    "shared memory": "#54a24b",
}
_TRAINER_COLOURS = ("#4c78a8", "#9ecae9", "#7a6fb0", "#c3bbe6")


def page(report: Report) -> str:
    return _render("page.html", report)


def fragment(report: Report) -> str:
    """For a notebook, whose own page it must leave alone."""
    return _render("report.html", report)


def _render(template: str, report: Report) -> str:
    chart = _chart(report.timeline) if len(report.timeline.seconds) > 1 and report.timeline.parts else None
    return _TEMPLATES.get_template(template).render(
        report=report, figures=figures(report), chart=chart, size=_CHART_SIZE
    )


def _chart(timeline: Timeline) -> Markup:
    chart = leather.Chart()
    chart.add_x_axis(name="seconds")
    chart.add_y_scale(0, max(*timeline.totals(), 1) / 2**20)
    chart.add_y_axis(name="MiB")
    for position, (name, sizes) in enumerate({**timeline.parts, "footprint": timeline.totals()}.items()):
        points = [(second, size / 2**20) for second, size in zip(timeline.seconds, sizes, strict=True)]
        chart.add_line(points, name=name, stroke_color=_COLOURS.get(name, _TRAINER_COLOURS[position % 4]))
    return Markup(ElementTree.tostring(chart.to_svg_group(*_CHART_SIZE), "unicode"))
