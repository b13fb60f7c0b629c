"""A text chart of footprints over time, for the doctor's report and the demo."""

from collections.abc import Sequence
from typing import NamedTuple

import plotext
from rich.text import Text


class Curve(NamedTuple):
    seconds: Sequence[float]
    sizes: Sequence[int]
    style: tuple[str, str] | None = None
    """The symbol and colour that distinguish this curve from others."""


def chart(curves: Sequence[Curve], caption: str, width: int, height: int) -> Text:
    peak = max(max(curve.sizes) for curve in curves)
    unit, scale = ("GiB", 2**30) if peak >= 1000 * 2**20 else ("MiB", 2**20)
    figure = plotext.figure
    figure.clear()
    figure.theme("colorless")
    figure.plot_size(width, height)
    for seconds, sizes, style in curves:
        marker = style and plotext.marker(style[0], pixel=plotext.pixel(foreground=style[1]))
        figure.draw(figure.signal(list(seconds), [size / scale for size in sizes], marker=marker).lines())
    figure.ruler("y").lim(0, peak / scale)
    figure.title(f"Footprint in {unit}, {caption}")
    return Text.from_ansi(figure.build().string().rstrip())
