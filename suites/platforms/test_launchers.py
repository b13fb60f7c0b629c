"""The real mpirun, and a SLURM of one node whose daemons this module starts on the loopback address."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import pytest

CORES = len(os.sched_getaffinity(0))
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs={cores} Sockets=1 CoresPerSocket={cores} ThreadsPerCore=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def assert_one_job(folder, workers):
    ranks = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    assert len(ranks) == 2 and ranks[0]["builder"] == ranks[1]["builder"]
    assert sorted(ranks[0]["shard"] + ranks[1]["shard"]) == list(range(100))
    assert [rank["workers"] for rank in ranks] == [min(workers - (workers > 4), 16)] * 2
    return ranks[0]["builder"]


@pytest.mark.parametrize(("binding", "workers"), [("hwthread", 1), ("none", CORES // 2)])
def test_mpirun(run, jobs, tmp_path, binding, workers):
    options = "--allow-run-as-root", "--use-hwthread-cpus", "--mca", "oob_tcp_if_include", "lo", "--bind-to", binding
    run("mpirun", *options, "-n", 2, sys.executable, jobs, "rank", tmp_path)
    assert_one_job(tmp_path, workers)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    ports = free_port(), free_port()
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, host=host, ports=ports, cores=CORES))
    run("/usr/sbin/mungekey", "--keyfile", folder / "key")
    environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "log", "seed")]
    munged = (
        "/usr/sbin/munged",
        "--foreground",
        "--force",
        f"--socket={folder}/munge",
        f"--key-file={folder}/key",
        *files,
    )
    with contextlib.ExitStack() as daemons, open(folder / "log", "w") as log:
        for command in (munged, ("/usr/sbin/slurmctld", "-D"), ("/usr/sbin/slurmd", "-D")):
            daemon = daemons.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            daemons.callback(daemon.terminate)
            time.sleep(1)
        run("srun", "true", env=environment, timeout=60)
        yield environment


def test_srun_with_bound_cores(run, jobs, tmp_path, slurm):
    options = "--ntasks=2", f"--cpus-per-task={CORES // 2}", "--cpu-bind=cores"
    run("srun", *options, sys.executable, jobs, "rank", tmp_path, env=slurm)
    assert_one_job(tmp_path, CORES // 2)


def test_two_steps_of_one_job_with_a_name_from_the_batch_script(run, jobs, tmp_path, slurm):
    script = "export FLATLOAD_JOB=$SLURM_JOB_ID.$SLURM_STEP_ID\n"
    for step in ("first", "second"):
        (tmp_path / step).mkdir()
        script += f"srun --overlap --cpu-bind=none {sys.executable} {jobs} rank {tmp_path / step} &\n"
    run("sbatch", "--wait", "--ntasks=2", f"--wrap={script}wait", env=slurm, cwd=tmp_path)
    assert assert_one_job(tmp_path / "first", CORES // 2) != assert_one_job(tmp_path / "second", CORES // 2)
