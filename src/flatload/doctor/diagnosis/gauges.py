"""Telling whether something with a fixed limit, such as descriptors or /dev/shm, is running out."""

from flatload.doctor.diagnosis.trend import slope, smoothed, trend
from flatload.doctor.record import ResourceGauge

_NEARLY_FULL = 0.8


def is_nearly_full(gauge: ResourceGauge) -> bool:
    return gauge.peak >= gauge.limit * _NEARLY_FULL > 0


def seconds_left(gauge: ResourceGauge, start: float, end: float, *, least_rise: float = 0) -> float | None:
    """Return when it will run out, if it kept rising between those two times."""
    curve = [point for point in gauge.curve if start <= point[0] <= end]
    rising, rate = trend(smoothed(curve)), slope(curve)
    if not rising.growing or rate <= 0 or rising.rise < least_rise:
        return None
    return max(gauge.limit - gauge.peak, 0) / rate
