"""Real launchers, with gloo over loopback."""

import contextlib
import importlib.util
import json
import os
import signal
from pathlib import Path

import pytest
from support.processes import descendants, eventually, free_port, output_of, python, running, torchrun

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parent / "scripts"


def ranks_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]


def test_two_torchrun_agents_are_two_nodes(tmp_path):
    port = free_port()
    agents = [
        python(*torchrun(2, port=port, nodes=2, node=node), SCRIPTS / "under_torchrun.py", tmp_path) for node in (0, 1)
    ]
    list(map(output_of, agents))
    ranks = ranks_in(tmp_path)
    assert len(list(tmp_path.glob("built-*"))) == 2
    for first, second in (ranks[:2], ranks[2:]):
        assert first["builder"] == second["builder"] in (first["pid"], second["pid"])
    for epoch in (0, 1):
        assert sorted(number for rank in ranks for number in rank["epochs"][epoch]) == list(range(1000))


def sockets():
    """The name of each of our sockets on the machine, by what a descriptor of it links to."""
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines() if "@flatload " in line]
    return {f"socket:[{row[6]}]": row[-2] for row in rows}


def sockets_of(pids):
    """Other tests have sockets too."""
    links = set()
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                links.add(os.readlink(descriptor))
    return {name for link, name in sockets().items() if link in links}


def test_a_killed_rank_leaves_nothing_behind(tmp_path):
    agent = python(*torchrun(2), SCRIPTS / "under_torchrun.py", tmp_path, "forever")
    assert eventually((tmp_path / "running").exists, 120)
    processes = descendants(agent.pid)
    names = sockets_of(processes)
    assert len(processes) >= 6
    os.kill(ranks_in(tmp_path)[0]["builder"], signal.SIGKILL)
    agent.communicate()
    assert agent.returncode
    assert eventually(lambda: not running(processes) and names.isdisjoint(sockets().values()), 30)


def lightning(folder, *arguments):
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("needs lightning")
    output_of(python(SCRIPTS / "under_lightning.py", folder, *arguments, cwd=folder))


def assert_built_once_with_our_options(folder):
    assert [len(list(folder.glob(f"built-{where}-*"))) for where in ("at-the-top", "in-setup")] == [1, 1]
    assert [rank["options"] for rank in ranks_in(folder)] == [["DistributedSampler", "1GiB", False, 12]] * 2


def test_lightning_builds_once_and_keeps_our_options(tmp_path):
    lightning(tmp_path, "ddp_spawn")  # examples/lightning_ddp.py runs under "ddp".
    assert_built_once_with_our_options(tmp_path)


def test_lightning_with_forked_ranks_does_too_and_resumes_on_the_right_batch_in_each(tmp_path):
    lightning(tmp_path, "ddp_fork")
    assert_built_once_with_our_options(tmp_path)
    # An epoch has four steps: in the first, in the second, and at the very end of the second.
    steps = 2, 6, 8
    lightning(tmp_path, "ddp_fork", *(tmp_path / f"step={step}.ckpt" for step in steps))
    for step in steps:
        resumed = ranks_in(tmp_path / f"step={step}")
        assert [rank["seen"] for rank in resumed] == [rank["seen"][step:] for rank in ranks_in(tmp_path)], step
