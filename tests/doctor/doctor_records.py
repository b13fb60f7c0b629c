"""Made-up records, for testing the diagnosis apart from any process."""

from flatload.doctor.record import (
    HeapSnapshot,
    IteratorRecord,
    MemoryHolder,
    MemorySample,
    ProcessRecord,
    ProcessUsage,
    RunRecord,
)

MIB = 2**20
BASE = 300 * MIB
SECONDS = 20
TIMES = [step / 2 for step in range(2 * SECONDS + 1)]


def level(_):
    return 0


def climbing(time):
    return int(time * 20 * MIB)


def warming(time):
    return climbing(min(time, 5) * 4)


def stepping(time):
    return 400 * MIB * (time > 15)


def job(main=level, worker=level, *, workers=2, holdings=None, shared=level, idle=level, **iterator):
    """A run in which the training process and each worker gain what these functions of time say.

    `holdings` gives what the training process's snapshot finds at a time.
    """
    record = RunRecord("train.py", seconds=SECONDS, ending="exited", status=0, limit=8192 * MIB, available=6000 * MIB)
    trainer = record.processes[0] = ProcessRecord(100, None, 0, SECONDS, "trainer", began=0, finished=SECONDS)
    trainer.batches, trainer.waited, trainer.looped = 1000, SECONDS / 4, SECONDS
    trainer.curve = [(time, BASE + main(time)) for time in TIMES]
    trainer.snapshots = [
        HeapSnapshot(time, BASE + main(time), tuple(holdings(time)) if holdings else (), idle_heap=idle(time))
        for time in TIMES[::4]
    ]
    settings = {"workers": workers, "depth": 2, "start_method": "fork", "holdings": (), "private": BASE} | iterator
    record.iterators[0] = IteratorRecord(0, 0, "train.py:7 in main()", **settings)
    for key in range(1, workers + 1):
        process = ProcessRecord(100 + key, 0, 0, SECONDS, "worker", forked=True, iterator=0, began=0, base=BASE)
        process.curve = [(time, BASE + worker(time)) for time in TIMES]
        record.processes[key] = process
    for time in TIMES:
        share = BASE // (workers + 1)
        usage = {
            key: ProcessUsage(BASE + worker(time), share + worker(time), worker(time)) for key in range(1, workers + 1)
        }
        usage[0] = ProcessUsage(BASE + main(time), share + main(time), main(time))
        record.samples.append(MemorySample(time, usage, shared(time), 0, sum(one.anonymous for one in usage.values())))
    return record


def held(path, size, **fields):
    return MemoryHolder(path, **{"kind": "list", "size": size, "total": size, "identity": len(path)} | fields)


def leaking(path="history"):
    return job(
        climbing, holdings=lambda time: [held(path, climbing(time), scope="main() in train.py", length=int(time * 10))]
    )
