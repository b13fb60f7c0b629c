"""Running a function in a fresh interpreter, and looking at what processes leave behind."""

import json
import os
import socket
import subprocess
import sys
import time

import psutil

MIB = 1024 * 1024

_CALL = """
import importlib, json, multiprocessing, sys
multiprocessing.set_start_method("fork")
module, name, arguments = json.loads(sys.argv[1])
print(json.dumps(getattr(importlib.import_module(module), name)(*arguments)))
"""


def start(function, *arguments, env=None, **options):
    """Calls a test module's function in a new process, which prints its result as JSON."""
    command = [sys.executable, "-c", _CALL, json.dumps([function.__module__, function.__name__, arguments])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(env or {})}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, **options)


def result_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def in_fresh_process(function, *arguments, **options):
    return result_of(start(function, *arguments, **options))


def running(pids):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, pids))


def descendants(pid=None):
    return {child.pid for child in psutil.Process(pid).children(recursive=True)}


def eventually(condition, seconds=30.0):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


DEFAULT_START_METHOD = {"TESTS_KEEP_START_METHOD": "1"}
"""The environment for a script that runs with Python's own default. Others fork, on every version."""


def python(*arguments, env=None, **options):
    """Starts a script or module. Its ranks talk over loopback only."""
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **(env or {})}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def torchrun(ranks, *, port=None, nodes=1, node=0):
    """The arguments to `python` that come before the script."""
    where = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--nnodes", nodes, "--node-rank", node, *where]


def output_of(process):
    """Its stdout and stderr, once it has ended well."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output, errors
