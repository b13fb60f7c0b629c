"""The report as HTML: one file, with no script and nothing to fetch."""

import jinja2

from flatload._errors import printable
from flatload.doctor.rendering.words import figures, fix_parts, stack_title, title
from flatload.doctor.report import Report, Timeline
from flatload.memory.sizes import format_size

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters.update(printable=printable, fix_parts=fix_parts, heading=title, stack_title=stack_title)
_TEMPLATES.filters.update(size=format_size)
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
    bands = _bands(report.timeline) if len(set(report.timeline.seconds)) > 1 else []
    return _TEMPLATES.get_template(template).render(report=report, figures=figures(report), bands=bands)


def _bands(timeline: Timeline) -> list[tuple[str, str, str]]:
    """Return each part's name, colour and outline, in percent of the chart. Each lies on top of those before it."""
    times, peak = [100 * second / timeline.seconds[-1] for second in timeline.seconds], max([*timeline.totals(), 1])
    bands, below = [], [100.0] * len(times)
    for position, (name, sizes) in enumerate(timeline.parts.items()):
        above = [y - 100 * size / peak for y, size in zip(below, sizes, strict=True)]
        outline = " ".join(f"{x:.2f},{y:.2f}" for x, y in zip(times + times[::-1], above + below[::-1], strict=True))
        bands.append((name, _COLOURS.get(name, _TRAINER_COLOURS[position % 4]), outline))
        below = above
    return bands
