"""Diagnosing a pause in the batches: whether it is a stall, and who waits for whom."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from flatload.doctor.diagnosis.fixes import say
from flatload.doctor.diagnosis.program import made_by
from flatload.doctor.diagnosis.waits import WaitingProcess, describe_stacks
from flatload.doctor.record import Pause, RunRecord
from flatload.doctor.report import Finding
from flatload.doctor.stacks import StackFrame, is_fetching, is_in_loader, responsible

# How long a wait must last to be a stall, in seconds and as a multiple of the longest usual wait.
_DEADLOCK = 4.0, 2
_SLOW = 10.0, 5
_AT_THE_END = 2.4, 5
# A first batch may need workers to start, a buffer to fill or a connection to open.
_FIRST_WAITING, _FIRST_COMPUTING = (15.0, 5), (60.0, 5)

_COLLECTIVE = re.compile(r"/torch/(distributed/|nn/parallel/|autograd/|cuda/)")
_POOL = re.compile(r"/(concurrent/futures/|multiprocessing/pool\.py)")
_LOCKS = ("Lock", "RLock", "Condition", "Semaphore", "BoundedSemaphore")
_POOLS = ("ThreadPoolExecutor", "ThreadPool", "Pool", "ProcessPoolExecutor")
_LOST = say(
    "Look for a worker's error above. torch only prints one that comes as a batch is sent, such as a batch that can't "
    "be pickled, and then waits for ever. flatload's loader raises it:",
    "from flatload import DataLoader",
)
_DRAIN = (
    "Read the pipe while it is being filled, in a thread if need be. For a subprocess, communicate() and "
    "subprocess.run() do that. Empty a multiprocessing queue before joining a process that writes to it."
)


@dataclass(frozen=True)
class _Cause:
    culprit: str
    evidence: str
    fix: str
    least: tuple[float, int] = _DEADLOCK
    guess: bool = False


def is_unresolved(record: RunRecord) -> bool:
    """Whether the record ends in a pause, and not because the job had finished."""
    ended_well = (record.ending == "exited" and not record.status) or (record.ending == "gone" and record.status == 0)
    return record.pause is not None and (bool(record.error) or not ended_well)


def seconds_in_loaders(record: RunRecord) -> float:
    """Return how long the trainers have waited, together, for batches that haven't come."""
    if record.pause is None or not record.probed or not is_unresolved(record):
        return 0.0
    states = (state for key, state in record.pause.states.items() if record.processes[key].role == "trainer")
    return sum(is_in_loader(state.threads[0].stack) for state in states) * (record.seconds - record.pause.began)


def findings(record: RunRecord) -> Iterator[Finding]:
    pause = record.pause and replace(record.pause, over=not is_unresolved(record))
    is_last = record.ending not in ("running", "nearly-full")
    earlier = record.earlier_pause
    if earlier and not earlier.over and not (pause and not pause.over and pause.began == earlier.began):
        earlier = replace(earlier, over=True)
    for candidate in (earlier, pause) if earlier and not earlier.over else (pause, earlier):
        if candidate and (finding := explain(record, candidate, is_last=is_last)):
            yield finding
            return


def explain(record: RunRecord, pause: Pause, *, is_last: bool) -> Finding | None:
    """Return the finding for a pause that is a stall. `is_last` says that the job won't be watched any longer."""
    processes = [WaitingProcess(record, key, state) for key, state in pause.states.items()]
    trainers = [process for process in processes if process.record.role == "trainer"]
    causes = [cause for trainer in trainers if (cause := _loader_stall(trainer, processes))]
    if not pause.over and not any(trainer.is_loading for trainer in trainers):
        causes += filter(None, [_ranks(trainers), *(_deadlock(trainer, processes) for trainer in trainers)])
    for cause in causes:
        least = cause.least
        if pause.over:
            least = max(least, _SLOW)
        elif is_last and least <= _SLOW:
            least = min(least[0], _AT_THE_END[0]), least[1]
        if pause.seconds >= max(least[0], least[1] * pause.usual):
            seconds = pause.seconds if pause.over else max(pause.seconds, record.seconds - pause.began)
            usual = f", where the longest usual wait was {pause.usual:.2g} s" if pause.usual else ""
            came = f"No batch came for {'at least ' * pause.over}{seconds:.0f} s{usual}."
            evidence = f"{came} {cause.evidence}" + " The job then went on." * pause.over
            stacks = describe_stacks(processes)
            return Finding("stalled", cause.culprit, 0, cause.fix, evidence, False, cause.guess, seconds, stacks)
    return None


def _loader_stall(trainer: WaitingProcess, processes: list[WaitingProcess]) -> _Cause | None:
    """Explain a trainer's wait for its loader."""
    workers = [process for process in processes if process.works_for(trainer)]
    if not (trainer.is_loading if trainer.stack else any(worker.is_blocked for worker in workers)):
        return None
    makers = [p for p in (*workers, trainer) if is_fetching(p.stack) or (not p.stack and p.is_blocked)]
    for maker in sorted(makers, key=lambda maker: not maker.is_blocked):
        alike = [other for other in makers if other.place == maker.place]
        waits = "" if maker is trainer else f"{trainer.title.capitalize()} waits for {_listed(alike)}. "
        cause = _full_pipe(maker, processes) or _inherited(maker, processes)
        if cause is None and (trainer.run.probed or not maker.state.moved):
            cause = _stuck(maker, processes, is_first=trainer.state.between_epochs)
        if cause:
            return replace(cause, evidence=waits + cause.evidence)
    if makers:
        return None
    if not workers:  # `iter()` hasn't returned, so the doctor hasn't been told which processes they are.
        workers = [process for process in trainer.descendants(processes) if process.is_starting]
    if not workers:
        return None
    if not all(worker.stack and is_in_loader(worker.stack) and not worker.is_computing for worker in workers):
        culprit = f"{_listed(workers)}, still starting"
        evidence = f"{trainer.title.capitalize()} waits for them, and they haven't begun to read samples."
        fix = say("Make the dataset quicker to import and unpickle, and keep the workers with persistent_workers=True.")
        is_computing = any(process.is_computing for process in (trainer, *workers))
        return _Cause(culprit, evidence, fix, _FIRST_COMPUTING if is_computing else _FIRST_WAITING, True)
    if trainer.is_computing or not trainer.run.probed:
        return None
    evidence = f"{trainer.title.capitalize()} waits for a batch, while every worker waits for its next request."
    return _Cause(f"a batch that {_listed(workers)} made, which never arrived", evidence, _LOST, _SLOW, True)


def _listed(workers: list[WaitingProcess]) -> str:
    pids = [str(pid) for pid in sorted(worker.record.pid for worker in workers)]
    if len(pids) == 1:
        return workers[0].title
    return f"workers {', '.join(pids[:-1])} and {pids[-1]}" if len(pids) <= 4 else f"{len(pids)} workers"


def _full_pipe(waiter: WaitingProcess, processes: list[WaitingProcess]) -> _Cause | None:
    """Look for a thread that can't write to a pipe, in a process that waits or in one that it has started."""
    for writer in (waiter, *waiter.descendants(processes)):
        for thread in writer.state.threads:
            if thread.wait != "pipe write" or (writer is waiter and thread is not waiter.thread):
                continue
            if writer is not waiter and writer.record.role == "worker" and not is_fetching(thread.stack):
                continue  # Batches wait like this whenever the training loop is busy.
            readers = [p for p in processes if p.record.pid in thread.peers and p is not writer]
            reader = waiter if waiter in readers else next(iter(readers), None)
            if reader and reader.is_computing:
                continue
            frame = writer.frame if thread is writer.thread else responsible(thread.stack)
            place = f" in {frame}" if frame else ""
            evidence = f"{writer.title.capitalize()} waits{place} to write to a full pipe. "
            unread = reader and f"{reader.title.capitalize()} has the other end, but is in {reader.place}."
            evidence += unread or "Nothing in the job reads it."
            return _Cause(f"a full pipe, which holds up {waiter.place}", evidence, _DRAIN)
    return None


def _inherited(worker: WaitingProcess, processes: list[WaitingProcess]) -> _Cause | None:
    """Recognise a forked worker that waits for a thread which exists only in its parent."""
    is_forked = worker.record.forked and worker.record.role == "worker"
    if not is_forked or worker.thread.wait not in ("lock", "timed lock", "unknown"):
        return None
    if worker.has_helpers(processes) or worker.is_computing:
        return None
    frame, stack, who = worker.frame, worker.inner_stack, worker.title.capitalize()
    if frame and any(_POOL.search(inner.file) for inner in stack):
        name = made_by(worker.run, frame, _POOLS, lines=20) or "a pool"
        evidence = f"{who} waits there for {name} to finish a task. A fork copies a pool but none of its threads."
        fix = _renew(name, "concurrent.futures.ThreadPoolExecutor()")
        return _Cause(f"{name}, a thread pool inherited through fork, in {worker.place}", evidence, fix)
    if worker.thread.wait == "timed lock" or (stack and "/multiprocessing/" in stack[0].file):
        return None
    if frame and (name := made_by(worker.run, frame, _LOCKS)):
        evidence = f"{who} waits there for {name}, which was held at the fork by a thread that the fork didn't copy."
        fix = _renew(name, "threading.Lock()")
        return _Cause(f"{name}, a lock inherited through fork, in {worker.place}", evidence, fix)
    if worker.thread.wait == "unknown":
        return None
    return _Cause(
        f"a lock or thread inherited through fork, in {worker.place}",
        f"{who} waits there for another thread, and has none that could answer. A fork copies a library's locks, "
        "queues and thread pools, such as OpenMP's, but none of its threads.",
        say("Start the workers afresh, by giving the loader:", 'multiprocessing_context="spawn"'),
        guess=True,
    )


def _renew(name: str, new: str) -> str:
    owner, _, last = name.removeprefix("a ").rpartition(".")
    renewal = f'setattr({owner}, "{last}", {new})' if owner else f"globals().update({last}={new})"
    sentence = "Give each worker a new one as it is forked. After the line that makes it, add one like this:"
    return say(sentence, f"os.register_at_fork(after_in_child=lambda: {renewal})")


def _stuck(maker: WaitingProcess, processes: list[WaitingProcess], *, is_first: bool) -> _Cause:
    is_computing = maker.is_computing or any(child.is_computing for child in maker.descendants(processes))
    least = (_FIRST_COMPUTING if is_computing else _FIRST_WAITING) if is_first else _SLOW
    if maker.is_blocked and not is_computing and not maker.has_helpers(processes):
        least = _DEADLOCK
    evidence = f"{maker.title.capitalize()} is {maker.activity} in {maker.place}."
    if maker.thread.wait == "stopped":
        return _Cause(maker.title, evidence, say("Let it go on:", f"kill -CONT {maker.record.pid}"), least)
    usual = max(process.record.longest_wait for process in processes)
    fix = "Give that call a timeout, or leave out the sample that it is stuck on."
    if maker.iterator and maker.iterator.workers and not maker.iterator.iterable:
        skip = f'flatload.install(sample_timeout={max(math.ceil(10 * usual), 2)}, on_error="skip")'
        fix = say(f"{fix} flatload's loader does both, with this at the top of the script:", "import flatload", skip)
    return _Cause(maker.place, evidence, fix, least)


def _is_collective(frame: StackFrame) -> bool:
    return frame.origin == "library" and bool(_COLLECTIVE.search(frame.file))


def _waits_for_ranks(trainer: WaitingProcess) -> bool:
    """On a GPU a collective returns at once, and the wait comes at the next line that needs a result."""
    if trainer.stack and _is_collective(trainer.stack[0]):
        return not trainer.is_computing or "/autograd/" not in trainer.stack[0].file or trainer.record.uses_cuda
    is_synchronizing = trainer.record.uses_cuda and bool(re.search(r"\.(item|cpu|tolist)\(\)", trainer.line))
    return is_synchronizing or (trainer.thread.wait in ("lock", "timed lock") and ".wait()" in trainer.line)


def _ranks(trainers: list[WaitingProcess]) -> _Cause | None:
    waiters = [trainer for trainer in trainers if _waits_for_ranks(trainer)]
    if not waiters or len(trainers) < 2:
        return None
    ahead = max(waiters, key=lambda trainer: trainer.state.batches)
    behind = min(trainers, key=lambda trainer: trainer.state.batches)
    has_left = behind in waiters or behind.state.between_epochs
    if behind.state.batches < ahead.state.batches and has_left and not ahead.state.between_epochs:
        counts = ", ".join(f"{trainer.state.batches:,}" for trainer in trainers[:16])
        return _Cause(
            f"ranks with unequal numbers of batches ({counts}), in {ahead.place}",
            f"{ahead.title.capitalize()} has had {ahead.state.batches:,} batches, and waits there for the other ranks. "
            f"{behind.title.capitalize()} ran out after {behind.state.batches:,}, and is in {behind.place}.",
            "Give every rank as many batches, with a DistributedSampler or with shards of equal size. With "
            "DistributedDataParallel you can instead put the loop inside `with model.join():`.",
        )
    if len(waiters) == len(trainers) and len({trainer.place for trainer in trainers}) > 1:
        places = " ".join(f"{trainer.title.capitalize()} waits in {trainer.place}." for trainer in trainers[:4])
        fix = "Have every rank make the same collective calls in the same order. Look for one that only some skip."
        return _Cause(f"ranks that wait for each other in different calls, such as {ahead.place}", places, fix, _SLOW)
    return None


def _deadlock(trainer: WaitingProcess, processes: list[WaitingProcess]) -> _Cause | None:
    """Explain a trainer that waits without a timeout, outside its loader, while nothing else in the job works."""
    if not trainer.is_blocked or _waits_for_ranks(trainer) or trainer.thread.wait == "stopped":
        return None
    if cause := _full_pipe(trainer, processes):
        return cause
    if trainer.thread.wait == "pipe read" and not trainer.thread.peers:
        return None  # It waits for input.
    # Without the probe any process counts as a trainer, and may have nothing to do with loading.
    if not trainer.run.probed or trainer.has_helpers(processes) or any(p.is_computing for p in processes):
        return None
    evidence = f"{trainer.title.capitalize()} is {trainer.activity} there, and nothing else in the job is working."
    fix = "See in the stacks which thread or process should end that wait. If it died, look for its error above."
    return _Cause(trainer.place, evidence, fix, _SLOW, True)
