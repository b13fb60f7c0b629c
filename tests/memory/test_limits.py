"""The cgroup readers, on files that the tests write."""

import sys

import psutil
import pytest

from flatload import FlatloadError
from flatload.memory.limits import Headroom, core_quota, headroom
from flatload.memory.sizes import format_size, parse_size

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.fixture
def root(tmp_path):
    def write(groups, files):
        for name, text in {"proc/self/cgroup": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


def test_v2_takes_the_tightest_ancestor_and_counts_file_cache_as_free(root):
    files = {f"{V2}/job/task/memory.max": "max", f"{V2}/job/task/memory.current": 100}
    files |= {f"{V2}/job/memory.max": 1000, f"{V2}/job/memory.current": 900}
    files |= {f"{V2}/job/memory.stat": "shmem 500\ninactive_file 30\nactive_file 20"}
    assert headroom(root=root("0::/job/task", files)) == Headroom(1000, 150)


def test_v2_counts_the_inodes_of_many_small_files_as_free(root):
    files = {f"{V2}/memory.max": 1000, f"{V2}/memory.current": 950, f"{V2}/memory.stat": "slab_reclaimable 600"}
    assert headroom(root=root("0::/", files)) == Headroom(1000, 650)


def test_v2_memory_high(root):
    files = {f"{V2}/memory.max": "max", f"{V2}/memory.high": 800, f"{V2}/memory.current": 900}
    assert headroom(root=root("0::/", files)) == Headroom(800, 0)


def test_v1_on_a_hybrid_host_in_a_container(root):
    files = {f"{V1}/memory.limit_in_bytes": 2**63 - 4096, f"{V1}/memory.usage_in_bytes": 600, f"{V2}/memory.max": 5}
    files |= {f"{V1}/memory.stat": "inactive_file 1\ntotal_inactive_file 100\nhierarchical_memory_limit 2000"}
    assert headroom(root=root("4:memory:/docker/abc\n0::/", files)) == Headroom(2000, 1500)


@pytest.mark.parametrize("groups", ["", "0::/", "4:memory:/"])
def test_no_limit_means_the_machines_memory(root, groups):
    files = {f"{V2}/memory.max": "max", f"{V1}/memory.limit_in_bytes": 2**63 - 4096}
    assert headroom(root=root(groups, files)).limit == psutil.virtual_memory().total


def test_cpu_quotas(root):
    assert core_quota(root("0::/", {f"{V2}/cpu.max": "50000 100000"})) == 1
    files = {f"{V2}/cpu/cpu.cfs_quota_us": -1, f"{V2}/cpu/cpu.cfs_period_us": 100000}
    assert core_quota(root("3:cpu,cpuacct:/", files)) == sys.maxsize


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4GiB", 4 << 30),
        ("512 MB", 512 * 10**6),
        ("1.5kib", 1536),
        (2e9, 2 * 10**9),
        ("4g", 4 * 10**9),
        (" 7 mb ", 7 * 10**6),
        ("100b", 100),
        ("100", 100),
        ("2TIB", 2 << 40),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, "size") == size


def test_sizes_are_written_in_binary_units():
    sizes = [0, 1000, 1536, 16 << 20, 1.6667 * 2**30]
    assert list(map(format_size, sizes)) == ["0 B", "1000 B", "1.5 KiB", "16 MiB", "1.67 GiB"]


def test_a_percentage_is_of_the_limit():
    assert parse_size("25%", "size") == headroom().limit // 4


@pytest.mark.parametrize("bad", ["", "4 gigs", "-1GB", "0", True, float("nan"), [1]])
def test_malformed_sizes(bad):
    with pytest.raises(FlatloadError, match="size="):
        parse_size(bad, "size")
