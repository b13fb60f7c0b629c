"""The report as HTML: one file, with no script and nothing to fetch."""

import io

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from flatload.doctor.rendering.words import figures, fix_lines, printable
from flatload.doctor.report import Report, Timeline
from flatload.memory.sizes import format_size

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters.update(size=format_size, printable=printable, fix_lines=fix_lines)
_COLOURS = {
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
    return _TEMPLATES.get_template(template).render(report=report, figures=figures(report), chart=chart)


def _chart(timeline: Timeline) -> Markup:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    sizes = [[size / 2**20 for size in part] for part in timeline.parts.values()]
    colours = [_COLOURS.get(name, _TRAINER_COLOURS[i % 4]) for i, name in enumerate(timeline.parts)]
    axes.stackplot(timeline.seconds, sizes, labels=list(timeline.parts), colors=colours)
    axes.set(xlabel="seconds", ylabel="MiB")
    axes.margins(x=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)
    drawing = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = drawing.getvalue()
    return Markup(svg[svg.index("<svg") :])
