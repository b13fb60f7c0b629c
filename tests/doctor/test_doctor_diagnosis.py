"""The diagnosis, on made-up records."""

from dataclasses import replace

import pytest
from doctor_records import BASE, MIB, SECONDS, TIMES, climbing, held, job, leaking, level, stepping, warming

from flatload.doctor.diagnosis import diagnose
from flatload.doctor.diagnosis.trend import trend
from flatload.doctor.record import HeapSnapshot, ProcessRecord, ResourceGauge, UncollectedGarbage


def causes(record):
    return [finding.cause for finding in diagnose(record).findings]


@pytest.mark.parametrize(
    ("values", "growing"),
    [
        (range(12), True),
        ([0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3], True),
        ([0, 3, 2, 5, 7, 9, 8, 11, 13, 15], True),
        ([5] * 12, False),
        ([0] * 10 + [9, 9], False),
        ([0, 3, 6, 9] + [9] * 8, False),
        ([0, 4, 1, 5, 0, 3, 1, 6, 2, 7], False),
        ([0, 1, 2, 3] * 4, False),
    ],
)
def test_only_a_lasting_climb_is_growth(values, growing):
    assert trend(list(enumerate(values))).growing is growing


def test_a_leak_has_its_holder_rate_and_time_left():
    report = diagnose(leaking())
    (finding,) = report.findings
    assert (report.verdict, finding.cause) == ("growing", "main-growth")
    assert finding.culprit == "history (list, in main() in train.py)"
    assert finding.bytes == pytest.approx(400 * MIB, rel=0.05)
    assert report.growth_bytes_per_minute == pytest.approx(1200 * MIB, rel=0.01)
    assert report.seconds_to_limit == 300
    assert report.waiting_share == 0.25


@pytest.mark.parametrize("shape", [level, warming, stepping])
def test_a_level_run_a_warm_up_and_one_allocation_are_healthy(shape):
    report = diagnose(job(shape, holdings=lambda time: [held("buffer", shape(time))]))
    assert (report.verdict, report.findings, report.seconds_to_limit) == ("healthy", (), None)
    assert any("levelled off" in note for note in report.notes) is (shape is warming)
    assert any("Summed RSS" in note for note in report.notes)


def test_an_estimate_that_the_kernel_does_not_bear_out_is_ignored():
    assert causes(job(holdings=lambda time: [held("history", climbing(time))])) == []


def test_the_innermost_holder_is_named_and_findings_are_ranked():
    def holdings(time):
        size = climbing(time)
        return [
            held("trainer", 0, total=size + 50 * MIB),
            held("trainer.log", size // 4, parent=0),
            held("trainer.seen", size * 3 // 4, parent=0, batches=size * 3 // 4),
            held("trainer.model", 50 * MIB, parent=0),
        ]

    found = [(finding.cause, finding.culprit) for finding in diagnose(job(climbing, holdings=holdings)).findings]
    assert found == [("kept-batches", "trainer.seen (list)"), ("main-growth", "trainer.log (list)")]


def test_an_object_that_changes_its_name_has_not_grown():
    def holdings(time):
        return [held(f"name{int(time):02}", 500 * MIB, identity=1)]

    assert causes(job(climbing, holdings=holdings)) == ["native-growth"]


def test_unaccounted_growth_names_no_library():
    (finding,) = diagnose(job(worker=climbing)).findings
    assert (finding.cause, finding.guess) == ("native-growth", True)
    assert finding.culprit == "native memory in 2 workers, such as process 101"


@pytest.mark.parametrize(
    ("native", "count", "cause", "advice"),
    [
        ("av.InputContainer", int, "native-growth", ".close()"),
        ("matplotlib.Figure", int, "main-growth", "plt.close(fig)"),
        ("av.InputContainer", lambda time: min(int(time * 4), 8), "native-growth", "native profiler"),
    ],
)
def test_native_growth_is_tied_to_objects_only_while_their_number_grows(native, count, cause, advice):
    def holdings(time):
        return [held("opened", 0, kind="dict", length=count(time), natives=count(time), native=native)]

    (finding,) = diagnose(job(climbing, holdings=holdings)).findings
    assert finding.cause == cause and advice in finding.fix and ("opened" in finding.culprit) is (count is int)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("DataLoader worker (pid 7) is killed by signal: Killed. ", ["worker-killed"]),
        ("DataLoader worker (pid(s) 7) exited unexpectedly", ["worker-killed"]),
        ("unable to write to file </torch_7_1_0>: No space left on device (28)", ["shared-memory-full"]),
        ("received 0 items of ancdata", ["open-files"]),
        ("No space left on device: 'checkpoint.pt'", []),
    ],
)
def test_the_error_that_ended_a_short_job_is_its_diagnosis(error, expected):
    record = replace(job(), status=1, error="RuntimeError")
    record.processes[0].looped, record.processes[0].waited, record.processes[0].failure = 0.5, 0, error
    assert causes(record) == expected and "Let it run" not in diagnose(record).summary


def test_fragmentation_is_a_cause_only_where_nothing_named_explains_it():
    assert "allocator" in diagnose(job(climbing, idle=climbing)).findings[0].culprit
    pinned = job(climbing, idle=lambda t: climbing(t) * 3 // 4, holdings=lambda t: [held("kept", climbing(t) // 4)])
    assert causes(pinned) == ["main-growth"]


def test_a_graph_is_blamed_only_if_it_grows():
    def graph(nodes):
        return job(climbing, holdings=lambda time: [held("total", 400, kind="torch.Tensor", graph_nodes=nodes(time))])

    assert causes(graph(lambda time: 30 + int(time * 100))) == ["autograd-graph"]
    assert causes(graph(lambda time: 5000)) == ["native-growth"]


def test_a_worker_s_cache_is_measured_from_its_parent_s_snapshot():
    record = job(worker=climbing, holdings=None)
    record.iterators[0].holdings = (held("dataset.table", 900 * MIB),)
    for worker in record.with_role("worker"):
        found = (held("dataset.table", 900 * MIB), held("dataset.memo", climbing(10), kind="dict"))
        worker.snapshots = [HeapSnapshot(10, BASE + climbing(10), found)]
    (finding,) = diagnose(record).findings
    assert (finding.cause, finding.culprit, finding.bytes) == ("worker-growth", "dataset.memo (dict)", 800 * MIB)


def test_garbage_is_named_by_its_types():
    record = job(worker=climbing)
    record.processes[1].garbage = UncollectedGarbage(100 * MIB, ("Video", "Track"), 0.9)
    (finding,) = diagnose(record).findings
    assert (finding.cause, finding.culprit) == ("uncollected-cycles", "Video, Track")


@pytest.mark.parametrize(("size", "expected"), [(200 * MIB, ["copy-on-write"]), (20 * MIB, [])])
def test_copying_matters_only_for_a_large_dataset(size, expected):
    record = job()
    record.iterators[0].holdings = (held("dataset.idle", 900 * MIB), held("dataset.paths", size))
    for worker in record.with_role("worker"):
        worker.copied, worker.copying = {0: 0, 1: size}, [(time, int(size * time / SECONDS)) for time in TIMES]
    assert causes(record) == expected
    assert all(finding.culprit == "dataset.paths (list)" for finding in diagnose(record).findings)


def test_copying_is_named_when_many_datasets_have_equal_parts_in_it():
    record, size = job(), 20 * MIB
    record.iterators[0].holdings = tuple(held(f"dataset.datasets[{i}].paths", size) for i in range(30))
    for worker in record.with_role("worker"):
        worker.copied = dict.fromkeys(range(30), size)
        worker.copying = [(time, int(30 * size * time / SECONDS)) for time in TIMES]
    assert [finding.culprit for finding in diagnose(record).findings] == ["dataset.datasets[0].paths (list)"]


@pytest.mark.parametrize(("waiting", "verdict"), [(640 * MIB, "wasteful"), (20 * MIB, "healthy")])
def test_a_deep_queue_counts_only_when_it_is_full(waiting, verdict):
    report = diagnose(job(shared=lambda _: waiting, depth=16, batch_bytes=20 * MIB))
    assert report.verdict == verdict
    assert [finding.culprit for finding in report.findings] == ["2 workers x 16 batches x 20 MiB"] * (waiting > BASE)


@pytest.mark.parametrize(("fingerprint", "private", "expected"), [(7, 900, ["rank-copies"]), (8, 900, []), (7, 50, [])])
def test_ranks_hold_copies_only_if_the_data_is_the_same_and_their_own(fingerprint, private, expected):
    record = job(workers=0, private=900 * MIB)
    record.iterators[0].holdings = (held("dataset.rows", 500 * MIB, fingerprint=7),)
    record.processes[1] = replace(record.processes[0], pid=101)
    rows = held("dataset.rows", 500 * MIB, fingerprint=fingerprint)
    record.iterators[1] = replace(record.iterators[0], trainer=1, holdings=(rows,), private=private * MIB)
    for sample in record.samples:
        sample.usage[1] = sample.usage[0]
    assert causes(record) == expected


@pytest.mark.parametrize(("life", "expected"), [(SECONDS, ["worker-pileup"]), (1.9, [])])
def test_workers_pile_up_only_if_the_old_ones_stay(life, expected):
    record = job(workers=0)
    for key in range(1, 10):
        born, seen = 2 * key, min(2 * key + life, SECONDS)
        record.iterators[key] = replace(record.iterators[0], workers=1)
        record.processes[key] = ProcessRecord(100 + key, 0, born, seen, "worker", iterator=key)
        for sample in record.samples:
            if born <= sample.time <= seen:
                sample.usage[key] = replace(sample.usage[0], private=10 * MIB, proportional=10 * MIB)
    assert causes(record) == expected


def test_thin_evidence_is_inconclusive():
    record = job()
    record.processes[0].looped = 0.5
    report = diagnose(record)
    assert report.verdict == "inconclusive"
    assert "too thin" in report.summary


def test_a_kernel_that_hides_sharing_is_never_called_healthy():
    report = diagnose(replace(job(), sharing_visible=False))
    assert report.verdict == "inconclusive"
    assert "can't show which pages are shared" in report.warnings[0]
    assert causes(replace(leaking(), sharing_visible=False)) == ["main-growth"]


def test_an_out_of_memory_kill_is_never_called_healthy():
    report = diagnose(replace(job(), ending="out-of-memory", status=-9))
    assert (report.verdict, report.exit_status) == ("inconclusive", 137)
    assert "running out of memory" in report.summary


def gauge(use):
    curve = [(time, use(time)) for time in TIMES]
    return ResourceGauge(1000, curve[-1][1], curve)


@pytest.mark.parametrize("words", ["/dev/shm", "open files"])
def test_a_job_whose_limit_is_near_or_approaching_is_warned_and_not_healthy(words):
    def report(use):
        record = job()
        setattr(*((record, "shm") if words == "/dev/shm" else (record.processes[1], "files")), gauge(use))
        return diagnose(record)

    far, near, approaching = report(lambda time: 400), report(lambda time: 900), report(lambda time: int(time * 20))
    assert (far.verdict, far.warnings) == ("healthy", ())
    assert "healthy" not in (near.verdict, approaching.verdict)
    assert words in near.warnings[0] and "will run out in about 30 seconds" in approaching.warnings[0]


@pytest.mark.parametrize(("rate", "first"), [(20, "main-growth"), (50, "open-files")])
def test_open_files_come_first_once_they_have_run_out(rate, first):
    record = job(climbing, holdings=lambda time: [held("kept", climbing(time), descriptors=int(time * rate))])
    record.processes[0].files = gauge(lambda time: int(time * rate))
    found = {finding.cause: finding.culprit for finding in diagnose(record).findings}
    assert next(iter(found)) == first and found["open-files"] == "kept (list), in the training process 100"


@pytest.mark.parametrize(
    "ending",
    [
        {"status": 1, "error": "KeyError"},
        {"status": -11},
        {"status": None, "error": "KeyError"},
        {"status": None, "ending": "gone"},
        {"status": 3, "ending": "gone"},
    ],
)
def test_a_job_that_may_have_died_is_never_called_healthy(ending):
    assert diagnose(replace(job(), **ending)).verdict == "inconclusive"


@pytest.mark.parametrize("per_minute", [0, 4, 25, 60, 116, 200])
@pytest.mark.parametrize("part", ["main", "worker", "shared"])
def test_the_verdict_agrees_with_the_growth_under_it(part, per_minute):
    each = per_minute * MIB / 60 / (2 if part == "worker" else 1)
    report = diagnose(job(**{part: lambda time: int(time * each)}))
    assert (report.verdict == "healthy") is (per_minute < 20)
    assert report.growth_bytes_per_minute == pytest.approx(per_minute * MIB, abs=5 * MIB)


@pytest.mark.parametrize(("limit", "verdict"), [(1024, "healthy"), (9000, "inconclusive")])
def test_a_flatload_cache_may_fill_if_its_limit_fits(limit, verdict):
    record = job(shared=climbing)
    assert diagnose(record).verdict == "inconclusive"
    record.samples = [replace(sample, caches=sample.shared) for sample in record.samples]
    record.processes[0].cache_limit = limit * MIB
    report = diagnose(record)
    assert (report.verdict, report.findings) == (verdict, ())
    assert (report.growth_bytes_per_minute == 0) is (verdict == "healthy")


@pytest.mark.parametrize(("capacity", "expected"), [(400, []), (10**6, ["main-growth"])])
def test_a_bounded_container_may_fill_if_its_limit_fits(capacity, expected):
    def holdings(time):
        return [held("replay", climbing(time), kind="collections.deque", length=int(time * 10), capacity=capacity)]

    assert causes(job(climbing, holdings=holdings)) == expected


@pytest.mark.parametrize(("budget", "expected"), [(1024, []), (128, ["native-growth"])])
def test_workers_may_grow_as_long_as_a_budget_holds(budget, expected):
    assert causes(job(worker=climbing, engine="flatload", budget=budget * MIB)) == expected


@pytest.mark.parametrize(("shape", "verdict"), [(climbing, "growing"), (warming, "wasteful")])
def test_a_native_cache_is_named_by_what_holds_its_files(shape, verdict):
    record = job(worker=shape)
    readers = {"readers": 4, "native": "openslide.OpenSlide"}
    found = (held("dataset", 0, kind="Slides", **readers), held("dataset.open", 0, parent=0, length=4, **readers))
    for worker in record.with_role("worker"):
        worker.snapshots = [HeapSnapshot(10, BASE + shape(10), found)]
    report = diagnose(record)
    assert report.verdict == verdict
    assert [f.culprit for f in report.findings] == [
        "dataset.open (list), whose open slides have caches that set_cache bounds"
    ]
