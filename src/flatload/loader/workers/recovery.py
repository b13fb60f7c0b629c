"""Deciding whether a dead worker should be replaced, and saying what happened."""

import reprlib
import signal
from collections import Counter
from dataclasses import dataclass
from multiprocessing import synchronize
from typing import Any

from flatload._errors import WorkerCrashError
from flatload.loader.settings import FetchSpec
from flatload.loader.workers.protocol import IDLE, STARTING
from flatload.memory.sizes import format_size
from flatload.objects import rngs

_STRIKES = 3
# A worker that is killed while it starts or waits is probably not at fault, so allow it more deaths.
_INNOCENT_STRIKES = 20
_LOCK_SECONDS = 10.0

FORGETS = (
    "A replacement gets the old worker's RNG states and the dataset's state_dict(), but forgets anything else "
    "that the old one had changed, such as a counter or a cache."
)


@dataclass(frozen=True)
class WorkerDeath:
    slot: int
    pid: int
    exit_code: int | None
    status: int
    """The number of the worker's current task, or STARTING or IDLE."""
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


def judge(death: WorkerDeath, strikes: Counter[int], *, replayable: bool) -> None:
    """Raise unless the worker should be replaced. `strikes` counts its slot's deaths since the last reply."""
    killed = death.exit_code in (None, -signal.SIGKILL, -signal.SIGTERM)
    advice = (
        "SIGKILL usually means that memory ran out: lower batch_size or num_workers."
        if death.exit_code == -signal.SIGKILL
        else "Run with num_workers=0 to see the failure in the main process."
    )
    if not replayable:
        raise WorkerCrashError(
            f"{death} It can't be replaced without losing or repeating samples, because the iterable dataset can't "
            f"save its place. Give the dataset state_dict() and load_state_dict()."
        )
    strikes[death.status] += 1
    if death.status not in (STARTING, IDLE):
        if strikes[death.status] >= _STRIKES:
            shown = reprlib.Repr()
            shown.maxlist = shown.maxtuple = 256
            index = death.index.tolist() if hasattr(death.index, "tolist") else death.index
            raise WorkerCrashError(
                f"{death} The same batch has now killed its worker {_STRIKES} times. "
                f"Its sample indices are {shown.repr(index)}. {advice}"
            )
    elif strikes[death.status] >= (_INNOCENT_STRIKES if killed else _STRIKES if (death.exit_code or 0) < 0 else 1):
        doing = "starting" if death.status == STARTING else "reading a task"
        raise WorkerCrashError(f"{death} It died while {doing}; see its own output above. {advice}")


def check_locks(death: WorkerDeath, spec: FetchSpec) -> None:
    """Raise if the worker seems to have died holding one of the dataset's locks, which nobody can then release."""
    if death.status == IDLE:
        return
    for node in rngs.OwnedRngs({"loader": spec}).nodes.values():
        if issubclass(type(node.value), synchronize.Lock | synchronize.RLock):
            if not node.value.acquire(timeout=_LOCK_SECONDS):
                raise WorkerCrashError(
                    f"{death} It can't be replaced, because it seems to have held {node.path}, for which every worker "
                    f"would wait for ever. Use a lock that ends with its holder, such as fcntl.flock on a file."
                )
            node.value.release()
