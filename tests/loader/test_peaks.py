"""What `stats()` and `explain()` say that workers added, beside the footprint of a fresh process."""

import gc
import itertools
import sys
import time
import types

import pytest
from support.datasets import Holder, records
from support.processes import MIB, in_fresh_process

import flatload
from flatload.loader.budget import peaks
from flatload.memory.usage import footprint
from flatload.sharing import copy_on_read, source

needs_the_extension = pytest.mark.skipif(not copy_on_read.AVAILABLE, reason="needs the C extension")
N = 60_000


def read_scan_and_leak(dataset, index):
    if index == 0:
        dataset.hidden.append(bytearray(b"x") * 200 * MIB)
    if index in (0, 1000):
        for record in itertools.chain(dataset.scanned, dataset.scanned):
            len(record["path"]), sum(record["box"])
    return sum(dataset.flat[index]["box"])


def two_epochs():
    held = {"flat": records(N), "scanned": records(2 * N), "hidden": []}
    weights, seen = bytearray(b"x") * 100 * MIB, {}
    loader = flatload.DataLoader(Holder(N, read_scan_and_leak, **held), 1000, num_workers=2)
    seen["forecast"], before = str(loader.explain()), footprint().total
    for step, _ in enumerate(loader):
        if step == 58:
            weights[::4096] = bytes(25600)
            seen["outside"] = footprint().total - before
            time.sleep(2)  # That earns the look as the workers end.
    loader.close()
    report, stats = loader.explain(), vars(loader.stats())
    seen["rows"] = {row.path: (row.copied / row.size, row.advice) for row in report.rows}
    next(iter(loader))
    shared = [part.path for part in loader.stats().shared]
    return seen | stats | {"report": str(report), "added": report.added, "shared": shared}


@pytest.fixture(scope="module")
def seen():
    return in_fresh_process(two_epochs)


def test_the_peak_outlasts_the_workers_and_has_what_the_training_process_copied(seen):
    assert seen["measured"] and seen["workers"] == 0 and 0 < seen["measuring_share"] < 0.01
    assert seen["added"] == seen["peak_added_bytes"] == pytest.approx(seen["outside"], rel=0.15)
    assert seen["peak_main_copy_bytes"] == pytest.approx(110 * MIB, abs=30 * MIB)
    assert (
        "This is a forecast" in seen["forecast"] and "Measured" in seen["report"] and "forecast" not in seen["report"]
    )


@needs_the_extension
def test_the_attribute_that_was_copied_is_named_whatever_the_forecast(seen):
    rows = seen["rows"]
    assert rows["dataset.scanned"][0] > 1.5 and "instead of searching" in rows["dataset.scanned"][1]
    assert rows["dataset.flat"][0] < 0.2 and not rows["dataset.flat"][1]
    assert "flatload doctor" in seen["report"].replace("\n", " ")  # For what no attribute explains.


@needs_the_extension
def test_copy_on_read_is_switched_off_where_it_lost(seen):
    assert seen["shared"] == ["dataset.flat"]


def change_one(dataset, index):
    dataset.changed.append(index)
    return dataset.records[index]["label"]


def test_packing_is_switched_off_where_it_lost(monkeypatch):
    monkeypatch.setattr(source, "_LEAST_LOSS", 0)
    dataset = Holder(2, change_one, records=records(5000), changed=records(5000))
    loader = flatload.DataLoader(dataset, num_workers=1, multiprocessing_context="forkserver")
    for expected in (["dataset.changed", "dataset.records"], ["dataset.records"]):
        next(batches := iter(loader))
        assert sorted(part.path for part in loader.stats().shared) == expected
        rows = {row.path: row.copied / row.size for row in loader.explain().rows}
        assert rows == {"dataset.records": 0, "dataset.changed": pytest.approx(1, rel=0.1)}
        del batches


def test_brief_epochs_are_measured_rarely(monkeypatch):
    """Even with all the time that they could want. Later ones have no fork server to be compared with."""
    looks, read = [], peaks.PeakMeter._read
    monkeypatch.setattr(peaks, "_SHARE", 1)
    monkeypatch.setattr(peaks.PeakMeter, "_read", lambda *arguments: looks.append(1) or read(*arguments))
    loader = flatload.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    for _ in range(20):
        list(loader)
    assert 0 < len(looks) < 12 and 0 < loader.stats().peak_added_bytes < 100 * MIB


def test_a_look_sets_off_no_collection():
    loader = flatload.DataLoader(records(20_000), 1000, num_workers=2, multiprocessing_context="fork")
    next(batches := iter(loader))
    assert loader.explain().measured
    gc.collect(0)
    before, thresholds = gc.get_stats(), gc.get_threshold()
    gc.set_threshold(200)
    try:
        batches.pipeline.executor.measure()
    finally:
        gc.set_threshold(*thresholds)
    assert gc.get_stats() == before


def test_stats_print_in_readable_units():
    assert " MiB,\n" in str(stats := flatload.DataLoader(range(4)).stats()) and str(stats.footprint) not in str(stats)


SCRIPT = """
rows, used, tables.rows, tables.used = (records(5000) for _ in range(4))
def load(): return rows
class Data:
    def __len__(self): return 1
    def __getitem__(self, i): return self.rows, self.load(), used[i], tables.used[i]
"""


def test_a_global_that_only_has_the_name_of_an_attribute_is_not_listed(monkeypatch):
    script, tables = types.ModuleType("script"), types.ModuleType("tables")
    monkeypatch.setitem(sys.modules, "script", script)
    vars(script).update(records=records, tables=tables)
    exec(SCRIPT, vars(script))
    report = flatload.DataLoader(script.Data(), num_workers=1, multiprocessing_context="fork").explain()
    assert {row.path for row in report.rows} == {"script.used", "tables.used"}
