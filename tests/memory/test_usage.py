import multiprocessing
import os
import sys

import pytest
from support.processes import MIB

from flatload.memory import usage
from flatload.memory.limits import headroom
from flatload.memory.segment import Segment
from flatload.memory.usage import anonymous_bytes, footprint, private_bytes


def test_a_segment_counts_at_its_allocated_size_though_nobody_maps_it():
    before, segment = footprint().shared, Segment.create("test", 100 * MIB)
    segment.write(b"x" * 8 * MIB, 0)
    assert footprint().shared - before == 8 * MIB


def test_pages_count_once_until_a_child_copies_them():
    data, (ours, theirs) = bytearray(b"x") * 200 * MIB, multiprocessing.Pipe()

    def copy_half():
        theirs.send(theirs.recv())
        theirs.recv()
        data[: 100 * MIB : 4096] = bytes(25600)
        theirs.send(None)
        theirs.recv()

    before, child = footprint().total, multiprocessing.get_context("fork").Process(target=copy_half, daemon=True)
    child.start()
    for copied in (0, 100 * MIB):
        ours.send(None), ours.recv()
        assert footprint(os.getpid()).total - before == pytest.approx(copied, abs=30 * MIB)
        assert private_bytes(child.pid) == pytest.approx(copied, abs=30 * MIB)
    child.kill(), child.join()


def test_a_kernel_without_pss_anon_gives_the_same_footprint(monkeypatch):
    expected, read = footprint(), usage.kernel_text
    monkeypatch.setattr(usage, "kernel_text", lambda pid, file: read(pid, file).replace("Pss_Anon", "Unknown"))
    assert footprint().total == pytest.approx(expected.total, rel=0.1)


def test_processes_that_are_listed_but_can_not_be_read_are_passed_over(monkeypatch):
    """As under hidepid=1."""
    real_open = open

    def guarded(path, *arguments, **options):
        if str(path).startswith("/proc/1/"):
            raise PermissionError(path)
        return real_open(path, *arguments, **options)

    monkeypatch.setattr("builtins.open", guarded)
    assert footprint().anonymous[os.getpid()] > 0


def test_readings_intern_no_strings():
    called = []
    sys.setprofile(lambda frame, event, function: event == "c_call" and called.append(function))
    try:
        footprint(), private_bytes(os.getpid()), anonymous_bytes(os.getpid()), headroom()
    finally:
        sys.setprofile(None)
    assert called and sys.intern not in called
