"""Telling a stall from a pause, and slow samples from a fast loop, on made-up records."""

from dataclasses import replace

import pytest
from doctor_records import SECONDS, job

from flatload.doctor.diagnosis import diagnose
from flatload.doctor.early import EarlyNews
from flatload.doctor.record import Pause, ProcessState, SampleTimes, ThreadState, WorkerProfile
from flatload.doctor.stacks import StackFrame

TORCH, PYTHON = "/env/lib/python3.11/site-packages/torch", "/env/lib/python3.11"
SOURCE = """import threading
LOCK = threading.Lock()
def read(index):
    with LOCK:
        return index
def main(loader):
    for batch in loader:
        step(batch)
"""
READ, LOOP, STEP = (StackFrame(name, "/job/train.py", line) for name, line in (("read", 4), ("main", 7), ("main", 8)))
WORKER_LOOP = StackFrame("_worker_loop", f"{TORCH}/utils/data/_utils/worker.py", 375)
FETCHING = (READ, StackFrame("fetch", f"{TORCH}/utils/data/_utils/fetch.py", 54), WORKER_LOOP, LOOP)
IDLE = (StackFrame("Queue.get", f"{PYTHON}/multiprocessing/queues.py", 113), WORKER_LOOP, LOOP)
ASKING = (StackFrame("__next__", f"{TORCH}/utils/data/dataloader.py", 725), LOOP)
BARRIER = (StackFrame("barrier", f"{TORCH}/distributed/distributed_c10d.py", 1), STEP)


def state(stack, wait="other", *others, **fields):
    return ProcessState((ThreadState("MainThread", stack, wait), *others), **fields)


def paused(trainer, worker, seconds=30, usual=0.1, ending="running"):
    record = replace(job(), ending=ending, status=None, seconds=SECONDS + seconds, sources={"/job/train.py": SOURCE})
    record.pause = Pause(SECONDS, seconds, usual, {0: trainer, 1: worker, 2: worker})
    return record


def culprits(record):
    return [finding.culprit for finding in diagnose(record).findings]


def test_a_stall_says_who_waits_for_whom_and_groups_equal_stacks():
    (finding,) = diagnose(paused(state(ASKING), state(FETCHING, "lock"))).findings
    assert finding.culprit == "LOCK, a lock inherited through fork, in read() at train.py:4"
    assert "The training process 100 waits for workers 101 and 102" in finding.evidence
    assert [(stack.role, stack.pids) for stack in finding.stacks] == [("trainer", (100,)), ("worker", (101, 102))]
    assert finding.stacks[1].frames[-1] == "read() at train.py:4: with LOCK:"


def test_a_lock_is_not_blamed_on_the_fork_if_another_thread_is_at_work():
    worker = state(FETCHING, "lock", ThreadState("Thread-1", (READ,), "sleep"))
    assert culprits(paused(state(ASKING), worker)) == ["read() at train.py:4"]


@pytest.mark.parametrize(
    ("trainer", "worker", "seconds", "usual", "is_stall"),
    [
        (state(ASKING), state(FETCHING, "lock"), 5, 0.1, True),
        (state(ASKING), state(FETCHING, "sleep"), 5, 0.1, False),
        (state(ASKING), state(FETCHING, "sleep"), 30, 0.1, True),
        (state(ASKING), state(FETCHING, "sleep"), 30, 20, False),
        (state(ASKING, between_epochs=True), state(FETCHING, "running", busy=1), 30, 0.1, False),
        (state(ASKING, between_epochs=True), state(FETCHING, "running", busy=1), 90, 0.1, True),
        (state(ASKING), state(IDLE), 30, 0.1, True),
        (state((STEP,), "running", busy=1), state(IDLE), 900, 0.1, False),
        (state((STEP,), "sleep"), state(IDLE), 900, 0.1, False),
        (state((STEP,), "pipe read"), state(IDLE), 900, 0.1, False),
        (state((STEP,), "lock"), state(IDLE), 30, 0.1, True),
        (state((STEP,), "lock", ThreadState("saver", (STEP,), "disk")), state(IDLE), 30, 0.1, False),
    ],
)
def test_what_counts_as_a_stall(trainer, worker, seconds, usual, is_stall):
    record = paused(trainer, worker, seconds, usual)
    assert [finding.cause for finding in diagnose(record).findings] == ["stalled"] * is_stall
    news = EarlyNews()
    assert [news.is_urgent(record), news.is_urgent(record)] == [is_stall, False]


def test_a_job_that_is_stopped_in_a_pause_is_not_healthy_but_one_that_finishes_is():
    record = paused(state((STEP,), "sleep"), state(IDLE), ending="stopped")
    report = diagnose(record)
    assert report.verdict == "inconclusive" and "sleeping in main() at train.py:8" in report.summary
    assert diagnose(replace(record, ending="exited", status=0)).verdict == "healthy"


def test_a_stall_that_ended_is_still_reported():
    record = paused(state(ASKING), state(FETCHING, "disk"))
    record = replace(record, ending="exited", status=0, pause=None, earlier_pause=replace(record.pause, over=True))
    (finding,) = diagnose(record).findings
    assert "waiting for a disk in read()" in finding.evidence and "went on" in finding.evidence


def test_a_stall_is_reported_without_stacks():
    record = replace(paused(state(()), state((), "lock")), stack_error="py-spy may not read the job's memory")
    report = diagnose(record)
    assert report.findings[0].cause == "stalled" and "py-spy may not" in report.warnings[0]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (state((STEP,), "sleep", batches=40, between_epochs=True), ["unequal"]),
        (state((STEP,), "running", busy=1, batches=40), []),
        (state((STEP,), "sleep", batches=90, between_epochs=True), []),
    ],
)
def test_ranks_are_unequal_only_if_the_one_that_is_behind_has_left_its_loop(other, expected):
    record = paused(state(BARRIER, "lock", batches=41), state(IDLE))
    record.processes[3] = replace(record.processes[0], pid=103)
    record.pause.states[3] = other
    findings = diagnose(record).findings
    assert [finding.culprit.split()[2] for finding in findings] == expected


def waiting_job(share=0.9, running=100, cores=2, used=2.0, idle=0):
    record = replace(job(), cores=cores, sources={"/job/train.py": SOURCE})
    record.processes[0].waited = SECONDS * share
    record.processes[1].sample_times = SampleTimes("Rows", 1000, 15.0, ((0.02, "3"), (2.0, "77")))
    record.profile = WorkerProfile({(READ,): 100}, {(READ,): running}, idle, [used])
    return record


@pytest.mark.parametrize(
    ("settings", "kind", "helps"),
    [({}, "computing", False), ({"cores": 16}, "computing", True), ({"running": 3, "used": 0.1}, "waiting", True)],
)
def test_more_workers_are_advised_only_if_they_wait_or_cores_are_free(settings, kind, helps):
    (finding,) = diagnose(waiting_job(**settings)).findings
    assert (finding.cause, finding.culprit) == ("slow-samples", "read() at train.py:4")
    assert finding.details == (
        f"100% {kind} in read() at train.py:4: with LOCK:",
        "The slowest indices of Rows: 77 (2.0 s), 3 (20 ms).",
    )
    assert ("More workers would help" in finding.evidence, "num_workers" in finding.fix) == (helps, helps)


@pytest.mark.parametrize("settings", [{"share": 0.4}, {"idle": 2000}])
def test_samples_are_not_slow_if_the_loop_seldom_waits_or_the_workers_are_idle(settings):
    assert culprits(waiting_job(**settings)) == []


@pytest.mark.parametrize(("cores", "share", "is_crowded"), [(2, 0.9, True), (4, 0.9, False), (2, 0.1, False)])
def test_threads_are_too_many_only_if_they_outnumber_the_cores_and_the_loop_waits(cores, share, is_crowded):
    record = waiting_job(share, cores=cores)
    record.processes[1].pools = {"/env/numpy.libs/libscipy_openblas64_.so": (1, 0.5)}
    assert any("OPENBLAS_NUM_THREADS=1" in finding.fix for finding in diagnose(record).findings[:1]) is is_crowded
