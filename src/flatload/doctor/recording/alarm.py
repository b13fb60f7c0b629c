"""Telling when a container is about to run out of memory. Kubernetes then kills all its processes, the doctor too."""

from flatload.memory.limits import Headroom

_NEARLY_FULL = 0.1
_SECONDS_OF_WARNING = 4.0
_HALF_FULL = 0.5


class MemoryAlarm:
    def __init__(self) -> None:
        self._last: tuple[float, int] | None = None
        self._rang_at: int | None = None

    def rings(self, now: float, room: Headroom) -> bool:
        """It rings as memory first runs short, and again each time that what is left has halved."""
        last, self._last = self._last, (now, room.available)
        rate = (last[1] - room.available) / (now - last[0]) if last and now > last[0] else 0.0
        short = max(_NEARLY_FULL * room.limit, min(rate * _SECONDS_OF_WARNING, _HALF_FULL * room.limit))
        if room.available >= short or (self._rang_at is not None and room.available >= self._rang_at / 2):
            return False
        self._rang_at = room.available
        return True
