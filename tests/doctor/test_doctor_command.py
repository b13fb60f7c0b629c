"""The command: it runs a script as `python` does, and reports however that ends."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from doctor_command import DOCTOR, doctor, script
from support.processes import eventually

ECHO = "import json, sys; print(json.dumps([sys.argv, __name__, sys.path, input()])); sys.exit(7)"
WAITS = """
import os, pathlib, sys, time
if os.fork() == 0:
    os.close(1), os.close(2)
    time.sleep(20 if sys.argv[2:] else 0)
    os._exit(0)
try:
    pathlib.Path(sys.argv[1]).touch()
    time.sleep(100)
except KeyboardInterrupt:
    print("cleaning up")
    sys.exit(3)
"""


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_the_script_has_its_own_arguments_streams_and_status(tmp_path, target):
    script(tmp_path, ECHO)
    words = [*target, "--json", "a b", "--h", "--", "-m", "--seconds"]
    plain = subprocess.run([sys.executable, *words], input="hello", cwd=tmp_path, capture_output=True, text=True)
    result, report = doctor(tmp_path, *words, input="hello", cwd=tmp_path)
    assert (result.stdout, result.returncode) == (plain.stdout, 7)
    assert (report["format"], report["verdict"], report["exit_status"]) == (1, "inconclusive", 7)
    assert "No DataLoader delivered a batch" in result.stderr


def test_neither_torch_nor_numpy_is_imported_early_and_sitecustomize_still_runs(tmp_path):
    script(tmp_path, "print('customised')", "sitecustomize.py")
    job = script(tmp_path, "import sys; print({'torch', 'numpy'} & set(sys.modules))")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result, _ = doctor(tmp_path, job, env=os.environ | {"PYTHONPATH": paths})
    assert result.stdout.splitlines() == ["customised", "customised", "set()"]


def test_a_script_that_raises_keeps_its_traceback(tmp_path):
    job = script(tmp_path, "raise KeyError('label')")
    plain = subprocess.run([sys.executable, job], capture_output=True, text=True)
    result, _ = doctor(tmp_path, "--html", tmp_path / "report.html", job)
    assert result.returncode == 1 and result.stderr.startswith(plain.stderr)
    assert "The script raised KeyError" in result.stderr
    assert "The script raised KeyError" in (tmp_path / "report.html").read_text()


def test_there_is_a_report_after_sigkill(tmp_path):
    result, report = doctor(tmp_path, script(tmp_path, "import os; os.kill(os.getpid(), 9)"))
    assert result.returncode == report["exit_status"] == 137
    assert "killed" in report["summary"]


@pytest.mark.parametrize("send", [os.killpg, os.kill])
def test_there_is_a_report_after_an_interrupt(tmp_path, send):
    ready, file = tmp_path / "ready", tmp_path / "report.json"
    with subprocess.Popen(
        [*DOCTOR, "--json", file, script(tmp_path, WAITS), ready],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        assert eventually(ready.exists, 60)
        send(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60)[0] == b"cleaning up\n"
    assert process.returncode == 3
    assert "interrupted" in json.loads(file.read_text())["summary"]


def test_seconds_stops_the_script_and_its_children(tmp_path):
    marker = str(tmp_path / "ready")
    result, report = doctor(tmp_path, "--seconds", 1.5, script(tmp_path, WAITS), marker, "linger")
    assert result.returncode == 0 and "stopped the script" in report["summary"]
    assert not [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or ())]


def test_watching_a_pid_leaves_the_job_running(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as job:
        result, report = doctor(tmp_path, "--pid", job.pid, "--seconds", 0.5)
        assert job.poll() is None
        job.communicate(b"\n")
    assert result.returncode == 0 and f"flatload doctor: {report['verdict']}." in result.stdout
    assert report["peak_bytes"] > 0 and report["exit_status"] is None


def test_a_terminal_shows_a_view_that_updates(tmp_path):
    grows = "import time\nkept = []\nwhile True: kept.append(b'x' * 2**19); time.sleep(0.05)"
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}
    with subprocess.Popen([sys.executable, "-c", grows]) as job:
        command = [*DOCTOR, "--pid", str(job.pid), "--seconds", "60"]
        with subprocess.Popen(command, stdout=theirs, env=environment) as watcher:
            os.close(theirs)
            shown = b""
            try:
                while not re.search(rb"Time left \S*about.*trainer %d" % job.pid, shown, re.DOTALL):
                    shown += os.read(ours, 1 << 16)
            finally:
                job.kill()
                os.close(ours)
                watcher.kill()
    assert len(set(re.findall(rb"Footprint \S*?([\d.]+ [KM]iB) of", shown))) > 1
    assert b"Private" in shown and b"Shared memory" in shown and b"flatload doctor:" not in shown


def catches_sigterm(pid):
    """The doctor does, from just before it starts to watch."""
    return int(re.search(r"SigCgt:\s+(\w+)", Path(f"/proc/{pid}/status").read_text())[1], 16) >> signal.SIGTERM - 1 & 1


def test_a_watched_pid_that_dies_is_not_healthy(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input(); raise SystemExit(3)"], stdin=subprocess.PIPE) as job:
        command = [*DOCTOR, "--pid", str(job.pid)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watcher:
            assert eventually(lambda: catches_sigterm(watcher.pid), 60)
            job.stdin.write(b"\n")
            job.stdin.flush()
            report = watcher.communicate(timeout=60)[0]
    assert watcher.returncode == 0 and "inconclusive" in report and "exit status 3" in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["missing.py"], "There is no script 'missing.py'"),
        (["--pid", 2**22 + 1], "There is no process"),
        (["--pid", 2**22 + 1, "job.py"], "not both"),
        (["--seconds", "nan", "job.py"], "--seconds must be"),
        (["--html", "missing/report.html", "job.py"], "--html can't write"),
        (["--html", "job.py", "job.py"], "would write over"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, words, message):
    script(tmp_path, "print('ran')")
    result, report = doctor(tmp_path, *words, cwd=tmp_path)
    assert (result.returncode, result.stdout, report) == (2, "", None)
    assert message in result.stderr and "Traceback" not in result.stderr
