"""Telling growth from a step, from noise, and from a warm-up that levels off."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from flatload.doctor.record import ResourceGauge

Points = Sequence[tuple[float, float]]

_NOTICEABLE = 0.02
_NEARLY_ALL = 0.94
_BINS = 10
_NEARLY_FULL = 0.8


@dataclass(frozen=True)
class Trend:
    rise: float = 0.0
    """The increase from the lowest value before the peak to the peak."""
    steady: bool = False
    """It rose several times, and far more often than it fell."""
    levelled: bool = False
    """It has stayed at or below its peak for a good part of the time, and longer than it ever paused before."""
    recurring: bool = False
    """It fell most of the way back, and climbed again."""

    @property
    def growing(self) -> bool:
        return self.steady and not self.levelled


def trend(points: Points, least_rises: int = 3) -> Trend:
    if len(points) < 2:
        return Trend()
    times, values = zip(*points, strict=True)
    top = values.index(max(values))
    low = min(values[: top + 1])
    rise = values[top] - low
    if rise <= 0:
        return Trend(levelled=True)
    steps = [after - before for before, after in itertools.pairwise(values)]
    ups = sum(step > rise * min(_NOTICEABLE, 0.5 / len(steps)) for step in steps)
    downs = sum(step < -rise * _NOTICEABLE * 2 for step in steps)
    # One jump with a little drift around it is still one jump.
    climbed = sum(step for step in steps if step > 0)
    gradual = climbed - max(steps) >= rise * (0.3 if least_rises > 2 else 0.1)

    peaks = list(itertools.accumulate(values, max))
    reached = next(time for time, peak in zip(times, peaks, strict=True) if peak >= low + rise * _NEARLY_ALL)
    gains = [times[i] for i in range(1, len(times)) if peaks[i] > peaks[i - 1] and times[i] <= reached]
    pause = max((after - before for before, after in itertools.pairwise(gains)), default=0.0)
    rest = times[-1] - reached
    return Trend(
        rise=rise,
        steady=ups >= least_rises and ups >= 2 * downs and gradual,
        levelled=rest >= (times[-1] - times[0]) * 0.3 and rest > pause * 1.5,
        recurring=climbed >= rise * 1.6 and min(steps) <= -rise / 2,
    )


def smoothed(points: Points) -> list[tuple[float, float]]:
    """Return the median of each of a few time bins, which removes what one step allocates and frees."""
    if len(points) < 2 * _BINS:
        return list(points)
    edges = [round(i * len(points) / _BINS) for i in range(_BINS + 1)]
    stretches = [points[start:stop] for start, stop in itertools.pairwise(edges)]
    return [(stretch[len(stretch) // 2][0], statistics.median(value for _, value in stretch)) for stretch in stretches]


def value_at(points: Points, time: float) -> float:
    """Interpolate linearly between the two nearest points. Outside their range, return the nearest value."""
    for (before, low), (after, high) in itertools.pairwise(points):
        if time <= after and after > before:
            return low + (high - low) * max(time - before, 0) / (after - before)
    return points[-1][1] if points else 0.0


def slope(points: Points) -> float:
    """Return the median slope per second, which a few outliers don't affect."""
    half = (len(points) + 1) // 2
    pairs = zip(points, points[half:], strict=False)
    slopes = [(later - earlier) / (then - now) for (now, earlier), (then, later) in pairs if then > now]
    return statistics.median(slopes) if slopes else 0.0


def is_nearly_full(gauge: ResourceGauge) -> bool:
    return gauge.peak >= gauge.limit * _NEARLY_FULL > 0


def seconds_left(gauge: ResourceGauge, start: float, end: float, *, least_rise: float = 0) -> float | None:
    """Return when it will run out, if it kept rising between those two times."""
    curve = [point for point in gauge.curve if start <= point[0] <= end]
    rising, rate = trend(smoothed(curve)), slope(curve)
    if not rising.growing or rate <= 0 or rising.rise < least_rise:
        return None
    return max(gauge.limit - gauge.peak, 0) / rate
