"""Deciding when to report before the run has ended."""

from flatload.doctor.record import RunRecord


class EarlyNews:
    def __init__(self) -> None:
        self._reported_pause: float | None = None

    def is_urgent(self, record: RunRecord) -> bool:
        """Whether memory is about to run out, or the job is in a stall that hasn't been reported."""
        if record.ending == "nearly-full":
            return True
        if record.pause is None or record.pause.began == self._reported_pause:
            return False
        from flatload.doctor.diagnosis import stalls  # Not before the script has started, which it would delay.

        if stalls.explain(record, record.pause, is_last=False) is None:
            return False
        self._reported_pause = record.pause.began
        return True
