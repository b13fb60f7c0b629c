"""Deciding whether a dead worker should be replaced, and saying what happened."""

import signal
from collections import Counter
from dataclasses import dataclass

from flatload._errors import WorkerCrashError
from flatload.loader.fetch.samples import ALL_SAMPLES, show_index
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, ReadPlan
from flatload.loader.workers.protocol import IDLE
from flatload.memory.sizes import format_size

_STRIKES = 3
_SAMPLE_STRIKES = 2
# A worker that is killed while it starts or waits is probably not at fault, so allow it more deaths.
_INNOCENT_STRIKES = 20

ON_DEVICE = "its batches hold tensors on a device, which are valid only while it lives"
USE_HOST = "Return tensors on the CPU and move them in the training loop"


def forgets(settings: LoaderSettings) -> str:
    if settings.options.seeded:
        return "A replacement forgets anything that the dataset kept, such as a cache."
    return (
        "A replacement gets the old worker's RNG states, the dataset's state_dict() and its small changed attributes, "
        "and is checked against the old one's last batches. It forgets what those don't depend on, such as a cache."
    )


def describe_work(task: BatchTask | None, position: int, settings: LoaderSettings) -> str:
    """Return words such as " while reading the sample at index 7", if anything is known."""
    if task is None or settings.spec.iterable:
        return ""
    if position < 0:
        doing = "reading" if position == ALL_SAMPLES else "collating or sending"
        return f" while {doing} the samples at indices {show_index(task.index)}"
    keys = list(task.index) if settings.spec.batched else [task.index]
    which = "the sample" if position < len(keys) else "a replacement for the sample"
    return f" while reading {which} at index {show_index(keys[position % len(keys)])}"


@dataclass(frozen=True)
class WorkerDeath:
    slot: int
    pid: int
    exit_code: int | None
    status: int
    """The number of the worker's current task, or STARTING, RESTORING or IDLE."""
    position: int
    """That of the sample that it was reading."""
    work: str
    memory: int | None
    timeout: float | None = None
    """The `sample_timeout`, if it was killed for passing that."""
    stack: str = ""

    def __str__(self) -> str:
        # It begins as torch's errors do, since programs look for their words.
        worker, code = f"DataLoader worker (pid {self.pid})", self.exit_code
        if self.timeout is not None:
            return f"{worker} timed out{self.work}: it was stuck for longer than sample_timeout, {self.timeout:g} s."
        if code is None or code >= 0:
            how = "exited unexpectedly" + ("" if code is None else f" with exit code {code}")
        else:
            name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
            how = f"is killed by signal: {signal.strsignal(-code)}. It exited unexpectedly with {name}"
        memory = "never reported" if self.memory is None else f"last {format_size(self.memory)}"
        return f"{worker} {how}{self.work}. It was worker {self.slot}, and its private memory was {memory}."

    @property
    def whereabouts(self) -> str:
        """The end of a message: where a stuck worker was."""
        if self.timeout is None:
            return ""
        if not self.stack:
            return " It gave no stack, so it was probably stopped, or waiting inside the kernel, as for a lost mount."
        return f" It was stuck here (most recent call first):\n{self.stack}"

    @property
    def advice(self) -> str:
        if self.timeout is not None:
            return f"If that is only slow, raise sample_timeout.{self.whereabouts}"
        if self.exit_code == -signal.SIGKILL:
            return "SIGKILL usually means that memory ran out: lower batch_size or num_workers."
        return "Run with num_workers=0 to see the failure in the main process."


def refuse_after_queue(death: WorkerDeath) -> WorkerCrashError:
    return WorkerCrashError(
        f"{death} It can't be replaced without losing samples, because the iterable dataset takes them from a "
        f"queue, and those that it had taken are gone. Neither can state_dict() bring them back. {death.advice}"
    )


def refuse_after_lending(death: WorkerDeath) -> WorkerCrashError:
    return WorkerCrashError(f"{death} It can't be replaced, because {ON_DEVICE}. {USE_HOST}. {death.advice}")


def judge_idle(death: WorkerDeath, strikes: Counter[int]) -> None:
    """Raise unless a worker that had no task should be replaced. `strikes` counts deaths since the last reply."""
    was_killed = death.exit_code in (None, -signal.SIGKILL, -signal.SIGTERM) and death.timeout is None
    strikes[death.status] += 1
    if strikes[death.status] >= (_INNOCENT_STRIKES if was_killed else _STRIKES if (death.exit_code or 0) < 0 else 1):
        doing = "reading a task" if death.status == IDLE else "starting"
        raise WorkerCrashError(f"{death} It died while {doing}; see its own output above. {death.advice}")


def judge_task(death: WorkerDeath, task: BatchTask, settings: LoaderSettings) -> None:
    """Raise unless a task that has ended its worker should be tried again, perhaps without one of its samples."""
    deaths = task.deaths = Counter() if task.deaths is None else task.deaths
    plan = task.plan or ReadPlan(fatal={})
    assert plan.fatal is not None
    position, has_samples = death.position, not settings.spec.iterable
    deaths[position] += 1
    is_stuck = death.timeout is not None
    may_go_on = is_stuck or settings.options.on_error != "raise"
    if has_samples and position == ALL_SAMPLES and deaths[position] == _SAMPLE_STRIKES:
        task.plan, plan.fatal[ALL_SAMPLES] = plan, ""  # Its samples are now tried one by one.
    elif has_samples and position >= 0 and may_go_on:
        if deaths[position] + (ALL_SAMPLES in plan.fatal) >= _SAMPLE_STRIKES:
            task.plan, plan.fatal[position] = plan, f"{death} It was tried twice.{death.whereabouts}"
    elif is_stuck and deaths[position] >= _SAMPLE_STRIKES:
        raise WorkerCrashError(f"{death} It was tried twice. {death.advice}")
    elif (deaths[position] if may_go_on else deaths.total()) >= _STRIKES:
        remedy = ' To go on without such samples, pass on_error="skip".' if has_samples and position >= 0 else ""
        raise WorkerCrashError(
            f"{death} The same batch has now killed its worker {_STRIKES} times. "
            f"Its sample indices are {show_index(task.index)}. {death.advice}{remedy}"
        )
