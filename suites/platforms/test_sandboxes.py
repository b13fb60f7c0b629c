"""gVisor, conda's Python, a small /dev/shm and a hidden /proc."""

import json
import os
import shlex
import sys
import sysconfig
from pathlib import Path

import pytest

import flatload

GVISOR = "runsc", "--network=none", "--platform=ptrace", "--ignore-cgroups", "do"
NOBODY = 65534


def holds_the_budget(outcome):
    """It leaks 1,600 MiB under a budget of 200, which leaves out the fork server and what the trainer copies."""
    return outcome["added"] < 260


def test_gvisor(result, jobs):
    outcome = result(*GVISOR, sys.executable, jobs, "features")
    print(outcome)
    # The budget can't see copied pages there, and says so. At worst each of two workers copies the whole process.
    assert any("doesn't show which pages" in text for text in outcome["warnings"])
    assert outcome["added"] < 200 + 2 * outcome["before"]


def test_the_demo_under_gvisor(run):
    output = run(*GVISOR, sys.executable, "-m", "flatload", "demo")
    print(output)
    assert "steps: yes" in output


def test_the_doctor_under_gvisor_says_what_it_can_not_measure(run, jobs):
    output = run(
        *GVISOR, sys.executable, "-m", "flatload", "doctor", "--json", "/dev/stdout", jobs, "leak", "torch", 0.015
    )
    report = json.JSONDecoder().raw_decode(output, output.index('{\n "format"'))[0]
    assert report["findings"][0]["cause"] == "worker-growth"
    assert any("copy-on-write can't be seen" in text for text in report["warnings"])


def test_condas_python(result, run, jobs, downloads):
    python = downloads / "conda/bin/python"
    if not python.exists() or sys.version_info[:2] != (3, 11):
        pytest.skip("needs micromamba, and Python 3.11, whose packages conda's Python then borrows")
    assert run(python, "-c", "import fcntl; print(hasattr(fcntl, 'F_OFD_SETLK'))") == "False\n"
    paths = os.pathsep.join([str(Path(flatload.__file__).parents[1]), sysconfig.get_path("purelib")])
    assert holds_the_budget(result(python, jobs, "features", env=os.environ | {"PYTHONPATH": paths}))


def with_mounts(mounts, *command):
    return "unshare", "--mount", "sh", "-ec", f"{mounts}; exec {shlex.join(map(str, command))}"


def test_dockers_default_shm(result, jobs):
    small = "mount -t tmpfs -o size=64m shm /dev/shm"
    assert not result(*with_mounts(small, sys.executable, jobs, "torchs_large_batches"))["finished"]
    assert holds_the_budget(result(*with_mounts(small, sys.executable, jobs, "features")))


@pytest.mark.parametrize("level", [1, 2])
def test_a_user_who_can_not_see_other_processes(result, jobs, level):
    # The right to read any file lets this user run an interpreter in root's home. It doesn't unhide processes.
    user = f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"
    rights = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
    script = f"! cat /proc/1/stat && exec {shlex.join([sys.executable, jobs, 'features'])}"
    command = with_mounts(f"mount -t proc -o hidepid={level} proc /proc", "setpriv", *user, *rights, "sh", "-c", script)
    assert holds_the_budget(outcome := result(*command)) and outcome["user"] == NOBODY
