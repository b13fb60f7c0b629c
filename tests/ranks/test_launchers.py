"""Real launchers, with gloo over loopback."""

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
    return {line.split()[-2] for line in Path("/proc/net/unix").read_text().splitlines() if "@flatload " in line}


def test_a_killed_rank_leaves_nothing_behind(tmp_path):
    before = sockets()
    agent = python(*torchrun(2), SCRIPTS / "under_torchrun.py", tmp_path, "forever")
    assert eventually((tmp_path / "running").exists, 120)
    processes = descendants(agent.pid)
    assert len(processes) >= 6
    os.kill(ranks_in(tmp_path)[0]["builder"], signal.SIGKILL)
    agent.communicate()
    assert agent.returncode and eventually(lambda: not running(processes) and sockets() <= before)


def lightning(folder, *arguments):
    pytest.importorskip("lightning")
    folder.mkdir(exist_ok=True)
    output_of(python(SCRIPTS / "under_lightning.py", folder, *arguments, cwd=folder))
    return ranks_in(folder)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_lightning_builds_once_and_keeps_our_options(tmp_path, strategy):
    ranks = lightning(tmp_path, strategy)
    assert [len(list(tmp_path.glob(f"built-{where}-*"))) for where in ("at-the-top", "in-setup")] == [1, 1]
    assert [rank["options"] for rank in ranks] == [["DistributedSampler", "1GiB", False, 12]] * 2


def test_lightning_resumes_on_the_right_batch_in_each_rank(tmp_path):
    unbroken = lightning(tmp_path, "ddp_fork")
    # An epoch has four steps: in the first, in the second, and at the very end of the second.
    for step in (2, 6, 8):
        resumed = lightning(tmp_path / str(step), "ddp_fork", tmp_path / f"step={step}.ckpt")
        assert [rank["seen"] for rank in resumed] == [rank["seen"][step:] for rank in unbroken], step
