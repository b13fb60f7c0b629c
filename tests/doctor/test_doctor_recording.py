"""Keeping the record."""

import dataclasses
import itertools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from doctor_records import held
from doctor_records import job as made_up_job
from support.processes import eventually

from flatload.doctor.record import HeapSnapshot, IteratorRecord, MemorySample, ProcessRecord, ProcessUsage, RunRecord
from flatload.doctor.recording import bounds, kernel, py_spy, threads
from flatload.doctor.recording.alarm import MemoryAlarm
from flatload.doctor.recording.notes import NoteReader
from flatload.doctor.recording.profiles import WorkerProfiler
from flatload.doctor.recording.recorder import Recorder
from flatload.memory import usage
from flatload.memory.limits import Headroom


def test_a_thinned_curve_still_covers_the_whole_run():
    curve = []
    for time in range(10_000):
        bounds.add_point(curve, time, time)
    times = [time for time, _ in curve]
    assert (len(times), times[0], times[-1]) == (bounds.MOST_POINTS, 0, 9999)
    assert max(after - before for before, after in itertools.pairwise(times)) < 3 * 10_000 / bounds.MOST_POINTS


def test_the_record_stops_growing_however_many_workers_come_and_go():
    record, sizes = RunRecord("train.py", processes={0: ProcessRecord(1, None, 0, 0, "trainer")}), []
    for epoch in range(1, 4001):
        holdings = tuple(held(f"dataset.part{i}", epoch) for i in range(5))
        record.iterators[epoch] = IteratorRecord(epoch, 0, "train.py:1", holdings=holdings)
        keys = [2 * epoch, 2 * epoch + 1]
        for key in keys:
            worker = record.processes[key] = ProcessRecord(key, 0, epoch, epoch + 1, "worker", iterator=epoch)
            worker.curve, worker.snapshots = [(epoch, key)], [HeapSnapshot(epoch, key, holdings)]
        sample = MemorySample(epoch, {key: ProcessUsage(key, key) for key in [0, *keys]})
        bounds.append(record.samples, sample, bounds.MOST_SAMPLES, lambda sample: sample.time)
        if epoch % 50 == 0:
            bounds.prune(record, {0, *keys})
            sizes.append(len(pickle.dumps(record)))
    assert max(sizes[40:]) < 1.1 * sizes[19]
    assert all(key in record.processes for sample in record.samples for key in sample.usage)


def test_snapshots_are_bounded_and_an_unreadable_note_is_only_a_fault():
    record = RunRecord("train.py", processes={0: ProcessRecord(1, None, 0, 0)})
    reader = NoteReader(record, 0, lambda pid: 0)
    for time in range(500):
        reader.receive(1, json.dumps({"subject": "snapshot", "time": time, "anonymous": time, "holdings": []}).encode())
        reader.receive(1, b'{"subject": "snapshot", "time": 1, "from_a_later_version": 1, "holdings": []}')
    assert len(record.processes[0].snapshots) == bounds.MOST_SNAPSHOTS
    assert len(record.faults) == 1


def test_the_alarm_rings_before_memory_runs_out_and_again_as_it_halves():
    def rung_at(step):
        alarm, free = MemoryAlarm(), range(1000, 0, -step)
        return [left for moment, left in enumerate(free) if alarm.rings(moment, Headroom(1000, left))]

    assert rung_at(10) == [90, 40, 10]
    assert rung_at(200) == [400]


def test_a_kernel_without_rollups_still_gives_a_record(monkeypatch):
    read = usage.kernel_fields
    monkeypatch.setattr(usage, "kernel_fields", lambda pid, file: {} if file == "smaps_rollup" else read(pid, file))
    recorder = Recorder(RunRecord("a job", probed=False), None)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as job:
        recorder.follow(job.pid, lambda: len(recorder.record.samples) > 1)
        job.communicate(b"\n")
    assert recorder.record.samples[-1].footprint > 0


@pytest.mark.parametrize(
    ("call", "wait"),
    [
        ("lock.acquire()", "lock"),
        ("lock.acquire(timeout=900)", "timed lock"),
        ("time.sleep(900)", "sleep"),
        ("os.write(1, bytes(2**22))", "pipe write"),
        ("os.read(0, 1)", "pipe read"),
    ],
)
def test_a_real_process_s_wait_and_stack_are_read(call, wait):
    code = f"""import os, threading, time
lock = threading.Lock(); lock.acquire()
def stuck(): {call}
print(flush=True); stuck()"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.read(1)
            expected = wait, (os.getpid(),) * wait.startswith("pipe")
            assert eventually(lambda: threads.wait_of(job.pid, job.pid, [os.getpid(), job.pid]) == expected, 60)
            if not Path("/proc/sys/kernel/yama").exists() or os.getuid() == 0:
                assert [(frame.function, frame.line) for frame in py_spy.dump(job.pid)[job.pid][1]] == [
                    ("stuck", 3),
                    ("<module>", 4),
                ]
        finally:
            job.kill()


def test_workers_may_end_just_as_they_are_to_be_sampled():
    record = dataclasses.replace(made_up_job(workers=1), probed=False)
    command = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.read(1)
        sampler, alive = WorkerProfiler(record), {0: worker.pid, 1: worker.pid}
        sampler.look(1, alive)
        worker.communicate(b"\n")
    record.processes[0].waited = record.processes[0].looped = 100
    sampler.look(2, alive)
    sampler.finish(3)
    assert not record.profile.sampled


def test_only_a_new_out_of_memory_kill_counts(monkeypatch):
    monkeypatch.setattr(kernel, "oom_kills", lambda: 4)
    recorder = Recorder(RunRecord("a job"), None)
    assert not recorder.ran_out()
    monkeypatch.setattr(kernel, "oom_kills", lambda: 5)
    assert recorder.ran_out()


def test_sampling_a_process_that_has_ended_is_no_error():
    with subprocess.Popen(["true"]) as ended:
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        sampler = py_spy.StackSampler(ended.pid, 1, only_running=False)
        assert eventually(lambda: sampler.is_done) and sampler.finish() == []
