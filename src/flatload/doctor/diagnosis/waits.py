"""What one process was doing during a pause, in the terms that a diagnosis needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from flatload.doctor.diagnosis.program import source_line
from flatload.doctor.record import IteratorRecord, ProcessRecord, ProcessState, RunRecord, ThreadState, Wait
from flatload.doctor.report import ThreadStack
from flatload.doctor.stacks import Stack, StackFrame, inside_loader, is_fetching, is_in_loader, responsible

_COMPUTING = 0.05
_ACTIVITIES: dict[Wait, str] = {
    "running": "computing",
    "disk": "waiting for a disk",
    "sleep": "sleeping",
    "lock": "waiting for a lock or another thread",
    "timed lock": "waiting for a lock or another thread",
    "file lock": "waiting for a lock on a file",
    "pipe write": "waiting to write to a full pipe",
    "pipe read": "waiting to read from a pipe",
    "child": "waiting for a child process",
    "stopped": "stopped by a signal",
    "other": "waiting for input or output",
    "unknown": "waiting",
}
_UNTIMED = ("lock", "file lock", "pipe write", "pipe read", "child", "stopped")
_PLUMBING = ("Queue._feed", "_ResourceSharer._serve", "_pin_memory_loop", "TMonitor.run")
_MOST_FRAMES = 12


@dataclass(eq=False)
class WaitingProcess:
    run: RunRecord
    key: int
    state: ProcessState

    @property
    def record(self) -> ProcessRecord:
        return self.run.processes[self.key]

    @property
    def iterator(self) -> IteratorRecord | None:
        return self.run.iterator_of(self.record)

    @property
    def title(self) -> str:
        return self.record.title

    @cached_property
    def thread(self) -> ThreadState:
        """The thread that matters: the main one, unless that waits while another is inside a loader."""
        main = self.state.threads[0]
        if is_in_loader(main.stack) or main.wait not in ("lock", "timed lock"):
            return main
        return next((thread for thread in self.state.threads if is_in_loader(thread.stack)), main)

    @property
    def stack(self) -> Stack:
        return self.thread.stack

    @property
    def is_loading(self) -> bool:
        return is_in_loader(self.stack)

    @property
    def inner_stack(self) -> Stack:
        return inside_loader(self.stack)

    @property
    def frame(self) -> StackFrame | None:
        """The line to blame: inside the loader if that has called the program or a library, and else outside it."""
        called = [frame for frame in self.inner_stack if frame.origin in ("program", "library")]
        return responsible(tuple(called) or self.stack)

    @property
    def place(self) -> str:
        return str(self.frame or "code whose stack couldn't be read")

    @property
    def line(self) -> str:
        return source_line(self.run, self.frame) if self.frame else ""

    @property
    def is_computing(self) -> bool:
        return self.state.busy >= _COMPUTING

    @property
    def is_blocked(self) -> bool:
        """Whether it waits with no timeout."""
        return self.thread.wait in _UNTIMED and not self.is_computing

    @property
    def activity(self) -> str:
        return "computing" if self.state.busy >= 0.5 else _ACTIVITIES[self.thread.wait]

    def works_for(self, trainer: "WaitingProcess") -> bool:
        if self.iterator is not None:
            # A fork server is listed with the iterator's processes too, but runs no loader's worker.
            return self.iterator.trainer == trainer.key and (self.record.role == "worker" or self.is_starting)
        return self.record.parent == trainer.key and (self.record.role == "worker" or self.is_loading)

    @property
    def is_starting(self) -> bool:
        return self.record.role == "other" and not any(p.parent == self.key for p in self.run.processes.values())

    def descendants(self, processes: list["WaitingProcess"]) -> list["WaitingProcess"]:
        found = [self]
        for parent in found:
            found += [process for process in processes if process.record.parent == parent.key]
        return found[1:]

    def has_helpers(self, processes: list["WaitingProcess"]) -> bool:
        """Whether another of its threads, or a process that it started, is at work and so may end its wait."""
        threads = [thread for thread in self.state.threads if thread is not self.thread and not _is_plumbing(thread)]
        for child in self.descendants(processes):
            # Idle workers and multiprocessing's servers wake up now and then, but do nothing.
            if child.record.role != "worker" and (not child.stack or (child.frame and child.frame.origin != "python")):
                threads += child.state.threads
        return any(thread.wait not in _UNTIMED for thread in threads)


def _is_plumbing(thread: ThreadState) -> bool:
    return any(frame.function in _PLUMBING for frame in thread.stack)


def _shown(process: WaitingProcess, stack: Stack) -> tuple[str, ...]:
    """Describe a stack as a traceback does, without the frames that a worker has from its parent."""
    frames = [frame for frame in stack if frame.origin != "doctor" and not frame.function.endswith("comp>")]
    if process.record.role != "trainer":
        forked = (position for position, frame in enumerate(frames) if frame.function.endswith("._bootstrap"))
        frames = frames[: next(forked, len(frames))]
    kept = [frame for position, frame in enumerate(frames) if position < _MOST_FRAMES or frame.origin == "program"]
    return tuple(f"{frame}: {source_line(process.run, frame)}".removesuffix(": ") for frame in reversed(kept))


def describe_stacks(processes: Iterable[WaitingProcess]) -> tuple[ThreadStack, ...]:
    """Return the stacks worth reading. Threads that do the same in several processes are given once."""
    pids: dict[tuple[str, str, str, tuple[str, ...]], list[int]] = {}
    for process in processes:
        for thread in process.state.threads:
            is_own = any(frame.origin == "program" for frame in thread.stack)
            is_loading = process.record.role != "other" or (process.iterator and process.is_starting)
            if (is_loading and thread is process.thread) or is_own or thread.wait == "pipe write":
                doing = _ACTIVITIES[thread.wait]
                is_between_batches = is_in_loader(thread.stack) and not is_fetching(thread.stack)
                if is_between_batches and thread.wait in ("other", "timed lock", "unknown"):
                    doing = "waiting for a batch" if process.record.role == "trainer" else "waiting for a request"
                key = process.record.role, thread.name, doing, _shown(process, thread.stack)
                pids.setdefault(key, []).append(process.record.pid)
    return tuple(ThreadStack(key[0], tuple(sorted(found)), *key[1:]) for key, found in pids.items())
