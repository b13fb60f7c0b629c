"""Deciding whether a dead worker should be replaced, and saying what happened."""

import reprlib
import signal
from collections import Counter
from dataclasses import dataclass
from typing import Any

from flatload._errors import WorkerCrashError
from flatload.loader.workers.protocol import IDLE, RESTORING, STARTING
from flatload.memory.sizes import format_size

_STRIKES = 3
# A worker that is killed while it starts or waits is probably not at fault, so allow it more deaths.
_INNOCENT_STRIKES = 20

FORGETS = (
    "A replacement gets the old worker's RNG states and the dataset's state_dict(), and is checked against the old "
    "one's last batches. It forgets anything that those don't depend on, such as a cache."
)


@dataclass(frozen=True)
class WorkerDeath:
    slot: int
    pid: int
    exit_code: int | None
    status: int
    """The number of the worker's current task, or STARTING, RESTORING or IDLE."""
    index: Any
    memory: int | None

    def __str__(self) -> str:
        if self.exit_code is None or self.exit_code >= 0:
            how = "" if self.exit_code is None else f" with exit code {self.exit_code}"
        else:
            known = -self.exit_code in set(signal.Signals)
            how = f", killed by {signal.Signals(-self.exit_code).name if known else f'signal {-self.exit_code}'}"
        memory = "never reported" if self.memory is None else f"last {format_size(self.memory)}"
        return (
            f"DataLoader worker {self.slot} (pid {self.pid}) exited unexpectedly{how}. Its private memory was {memory}."
        )


def judge(death: WorkerDeath, strikes: Counter[int], *, took_from_queue: bool) -> None:
    """Raise unless the worker should be replaced. `strikes` counts its slot's deaths since the last reply."""
    killed = death.exit_code in (None, -signal.SIGKILL, -signal.SIGTERM)
    advice = (
        "SIGKILL usually means that memory ran out: lower batch_size or num_workers."
        if death.exit_code == -signal.SIGKILL
        else "Run with num_workers=0 to see the failure in the main process."
    )
    if took_from_queue:
        raise WorkerCrashError(
            f"{death} It can't be replaced without losing samples, because the iterable dataset takes them from a "
            f"queue, and those that it had taken are gone. Neither can state_dict() bring them back. {advice}"
        )
    strikes[death.status] += 1
    if death.status not in (STARTING, RESTORING, IDLE):
        if strikes[death.status] >= _STRIKES:
            shown = reprlib.Repr()
            shown.maxlist = shown.maxtuple = 256
            index = death.index.tolist() if hasattr(death.index, "tolist") else death.index
            raise WorkerCrashError(
                f"{death} The same batch has now killed its worker {_STRIKES} times. "
                f"Its sample indices are {shown.repr(index)}. {advice}"
            )
    elif strikes[death.status] >= (_INNOCENT_STRIKES if killed else _STRIKES if (death.exit_code or 0) < 0 else 1):
        doing = "reading a task" if death.status == IDLE else "starting"
        raise WorkerCrashError(f"{death} It died while {doing}; see its own output above. {advice}")
