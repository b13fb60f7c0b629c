"""`flatload run`: the command keeps what is its own, and the summary is true."""

import os
import pty
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support.datasets import Computed
from support.processes import eventually, python, running

import flatload
from flatload.integrations import long_waits
from flatload.integrations.summary.peak import PeakFootprint
from flatload.loader import events

RUN = [sys.executable, "-m", "flatload", "run"]


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def finished(folder, *words, under=RUN, **options):
    """The folder and this Python are first on the PATH."""
    paths = [str(folder / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]]
    env = os.environ | {"PATH": os.pathsep.join(paths)}
    return subprocess.run([*under, *words], cwd=folder, env=env, capture_output=True, text=True, **options)


STATE = """#!/bin/sh
read line
echo "$line" "$@"
grep '^Sig[BI]' /proc/self/status
exit 7
"""


@pytest.mark.parametrize("command", ["run", "doctor"])
def test_a_program_has_its_own_arguments_streams_signals_and_status(tmp_path, command):
    (tmp_path / "bin").mkdir(), (tmp_path / "launch").mkdir()
    program(tmp_path / "bin" / "launch", STATE)
    words = ["launch", "--quiet", "a b", "--h", "--", "-m"]
    plain, ours = (finished(tmp_path, *words, under=under, input="hi\n") for under in ([], [*RUN[:-1], command]))
    assert (ours.stdout, ours.returncode) == (plain.stdout, 7)
    assert ("no Python with flatload in it started" if command == "run" else "No DataLoader") in ours.stderr


@pytest.mark.parametrize("command", ["run", "doctor"])
def test_a_schedulers_warning_signal_reaches_the_command(command):
    script = "trap 'exit 5' USR1; echo; while :; do sleep 0.05; done"
    job = python("-m", "flatload", command, "sh", "-c", script)
    job.stdout.readline()
    job.send_signal(signal.SIGUSR1)
    job.communicate()
    assert job.returncode == 5


def test_ctrl_c_at_the_terminal_is_the_commands_and_the_summary_comes_before_its_end():
    ours, theirs = pty.openpty()
    script = "import os, time; os.close(os.open(os.ttyname(0), os.O_RDWR)); print('ready', os.getpid()); time.sleep(99)"
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen([*RUN, sys.executable, "-c", script], start_new_session=True, **streams) as job:
        shown = b""
        while b"\n" not in shown:
            shown += os.read(ours, 4096)
        assert shown.split() == [b"ready", b"%d" % job.pid]
        os.write(ours, b"\x03")
    os.write(theirs, b"prompt")
    while b"prompt" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert job.returncode == -signal.SIGINT
    assert re.search(rb"KeyboardInterrupt.*none was served.\s+A job.*prompt", shown, re.S)


def test_the_monitor_is_small_and_outlives_a_kill_of_the_whole_group():
    job = python(*RUN[1:], sys.executable, "-c", "print(flush=True); input()", stdin=-1, process_group=0)
    job.stdout.readline()

    def monitors():
        commands = ((one, " ".join(one.info["cmdline"] or ())) for one in psutil.process_iter(["cmdline"]))
        return [one for one, command in commands if "summary.monitor" in command and f", {job.pid}, [" in command]

    assert eventually(monitors)
    (monitor,) = monitors()
    assert not [one.path for one in monitor.memory_maps() if re.search("/(torch|numpy)/", one.path)]
    os.killpg(job.pid, signal.SIGKILL)
    assert "ended abruptly" in job.communicate()[1]
    assert eventually(lambda: not running([monitor.pid]))


@pytest.mark.parametrize(("rising", "expected"), [((), {0, 60}), ((7,), {0, 7, 67}), ((7, 8, 9), {0, 10, 70})])
def test_the_peak_is_read_when_memory_has_risen_far_or_levelled_off(monkeypatch, rising, expected):
    now, in_use, readings = 0.0, 1 << 20, []
    monkeypatch.setattr("flatload.integrations.summary.peak._footprint", lambda roots: 1 << 30)
    read_text = flatload.memory.usage.read_text
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(time, "thread_time", lambda: readings.append(now) or 0)
    monkeypatch.setattr(
        "flatload.memory.usage.read_text",
        lambda path: f"AnonPages: {in_use} kB" if path == "/proc/meminfo" else read_text(path),
    )
    peak = PeakFootprint()
    for now in range(100):
        in_use += (1 << 20) // len(rising) ** 2 if now in rising else 0
        peak.look([])
    assert set(readings) == expected and peak.bytes == 1 << 30


def test_a_training_processs_own_peak_needs_no_reading():
    peak = PeakFootprint()
    peak.look([os.getpid()])
    held = bytearray(b"x") * (peak.bytes + (64 << 20) - flatload.memory.usage.anonymous_bytes(os.getpid()))
    expected = peak.bytes + (48 << 20)
    peak.look([os.getpid()])
    assert held and peak.bytes > expected


def slow_at_5(index):
    time.sleep(2.5 * (index == 5))
    return os.getpid()


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_a_long_wait_names_its_worker_and_sample_once(monkeypatch, capfd, method):
    monkeypatch.setattr(long_waits, "LEAST_SECONDS", 1)
    events.wait_watchers.append(long_waits.LongWaits())
    try:
        pids = list(flatload.DataLoader(Computed(8, slow_at_5), 4, num_workers=2, collate_fn=max, worker_method=method))
    finally:
        events.wait_watchers.clear()
    worker = "thread 1" if method == "thread" else f"1 (pid {pids[1]})"
    assert capfd.readouterr().err == (
        f"flatload: no batch has come for 1 s. Worker {worker} is held up while reading the sample at index "
        f"5. To see where it is, run `flatload doctor --pid {os.getpid()} --seconds 45` on {os.uname().nodename}.\n"
    )


def test_a_wait_is_long_only_if_it_is_far_longer_than_those_before(capsys):
    watcher = long_waits.LongWaits()
    for length in (59, 100, 299, 2, 1000):
        for seconds in range(1, length + 1):
            watcher(seconds, str)
    assert re.findall(r"for (\d+) s", capsys.readouterr().err) == ["897"]


SCRIPT = """
import subprocess, sys
print(__name__, sys.argv[1:], "torch" in sys.modules, flush=True)
child = "from torch.utils.data import DataLoader; list(DataLoader([bytes(10**7)], num_workers=1))"
sys.exit(subprocess.run([sys.executable, "-c", child]).returncode + 40)
"""


@pytest.mark.parametrize("how", [["script.py"], pytest.param(["-m", "script"], marks=pytest.mark.slow)])
@pytest.mark.slow
def test_run_serves_a_script_and_what_it_launches(tmp_path, how):
    (tmp_path / "script.py").write_text(SCRIPT)
    run = python("-m", "flatload", "run", "--memory-budget", "1MiB", *how, "--verbose", "a b", cwd=tmp_path)
    output, errors = run.communicate()
    assert (output, run.returncode) == ("__main__ ['--verbose', 'a b'] False\n", 41)
    assert "MemoryBudgetError: memory_budget is 1 MiB" in errors


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.py"], "no script 'absent.py'"),
        ([], "Name a script"),
        (["plain.sh"], "`bash plain.sh`"),
        (["orphan"], "the interpreter on its #! line is missing"),
        (["--memory-budget", "x", "a"], "not a size"),
        (["--sample-timeout", "0", "a"], "above 0"),
    ],
)
def test_run_refuses_bad_arguments(tmp_path, arguments, words):
    (tmp_path / "plain.sh").write_text("#!/bin/sh")
    program(tmp_path / "orphan", "#!/absent/sh")
    run = finished(tmp_path, *arguments)
    assert words in run.stderr and run.returncode == 2 and "Traceback" not in run.stderr


SUMMED_UP = """
import multiprocessing, os, sys, time, numpy, flatload
from torch.utils.data import DataLoader

class Rows:
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if index == 5 and not os.path.exists("died"):
            open("died", "w").close()
            os._exit(1)
        return len(self.rows[index]) * sum(map(len, self.names)) / index

def train():
    Rows.__name__, dataset = "Rows\\x1b[2J", Rows()
    dataset.rows = [{"number": number} for number in range(100_000)]
    dataset.names = numpy.array([str(number) * 40 for number in range(100_000)], object)
    loader = DataLoader(dataset, 2, num_workers=2, multiprocessing_context="fork")
    for _ in loader:
        time.sleep(0.3)
        flatload.stats(loader)
    print(flatload.explain(loader), flush=True)
    list(type("Odd", (DataLoader,), {"__iter__": lambda self: iter(())})(range(1), num_workers=1))
    for _ in range(3):
        list(DataLoader(range(5)))

if sys.argv[1] == "forked":
    (rank := multiprocessing.get_context("fork").Process(target=train)).start()
    rank.join()
else:
    train()
try:
    os.wait()
except ChildProcessError:
    print("no child", flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["forked", "killed"])
def test_the_summary_has_what_each_loader_measured(tmp_path, how):
    (tmp_path / "script.py").write_text(SUMMED_UP)
    run = finished(tmp_path, "--on-error", "skip", "--explain", "script.py", how)
    *report, last = run.stdout.splitlines()
    assert (last, run.returncode) == ("no child", -9 if how == "killed" else 0)
    assert "".join(f"      {line}\n" for line in report) in run.stderr
    summary = " ".join(run.stderr[run.stderr.index("flatload: the sampled") :].split())
    assert float(re.search(r"peak footprint was ([\d.]+) MiB", summary)[1]) > 100
    assert ("abruptly" in summary) == (how == "killed")
    assert "Odd of range (1 sample) with 1 worker: not served. This loader's class makes its batches without" in summary
    added = re.search(r"workers added ([\d.]+ MiB)\.", " ".join(report))[1]
    assert re.search(
        rf"DataLoader of Rows\\x1b\[2J \(8 samples\) with 2 workers: served. Its workers added {added} at their peak. "
        r"They shared dataset.rows, .* By estimate, .* Still copied: about [\d.]+ MiB of dataset.names, .* Call "
        r"flatload.share.* The loop waited for it \d+% of the time, over 4 batches. 1 worker replaced: 0 outgrew the "
        r"budget, and 1 died or hung. 1 bad sample skipped or replaced.",
        summary,
    )
    if how == "forked":
        assert re.search(r"with no workers, 3 of them: served. It started no worker .* over 15 batches.$", summary)


SRUN = """#!/bin/sh
for task in 0 1; do
    SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$task "$@" &
done
wait
"""
RANKS = """
import os, numpy, flatload
from torch.utils.data import DataLoader

class Table:
    def __init__(self, value):
        self.rows = numpy.full((1, 80 << 20), value, "u1")
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return 0

class Shard(Table): pass
class Once(Table): pass

whole = Table(7)
shard = Shard(1 + int(os.environ["SLURM_PROCID"]))
once = flatload.once_per_node(lambda: Once(7))
for dataset in (whole, shard, once):
    list(DataLoader(dataset))
"""


@pytest.mark.slow
def test_a_machines_tasks_get_one_summary_which_finds_the_data_that_each_holds(tmp_path):
    program(tmp_path / "srun", SRUN)
    (tmp_path / "train.py").write_text(RANKS)
    summary = finished(tmp_path, "train.py", under=["./srun", *RUN], check=True).stderr
    assert summary.count("flatload: ") == 1 and summary.count("in 2 processes: served") == 3
    assert re.findall(r"Each of .*? MiB", summary) == ["Each of 2 ranks holds the same dataset.rows, of about 80 MiB"]
    assert "  whole = flatload.once_per_node(lambda: Table(7))  # train.py, line 16\n" in summary


@pytest.mark.slow
def test_a_python_that_inherits_only_the_variables_as_on_another_machine_writes_its_own_summary(tmp_path):
    env = dict(pair.split("=", 1) for pair in finished(tmp_path, "env", "-0").stdout.split("\0")[:-1])
    job = python("-c", "from torch.utils.data import DataLoader; list(DataLoader(range(3)))", env=env)
    assert "DataLoader of range (3 samples) with no workers: served." in job.communicate()[1]


@pytest.mark.parametrize(("flags", "lines"), [([], 3), (["--quiet"], 0)])
def test_quiet_turns_the_summary_off(tmp_path, flags, lines):
    (tmp_path / "script.py").touch()
    assert (
        len(python("-m", "flatload", "run", *flags, "script.py", cwd=tmp_path).communicate()[1].splitlines()) == lines
    )


LEAKING_BRIEFLY = """
import time
from torch.utils.data import DataLoader

class Leaking(list):
    def __getitem__(self, index):
        self.append(bytearray(b"x") * (20 << 20))
        time.sleep(0.15)
        return index

print(open("/proc/self/status").read().split("RssAnon:")[1].split()[0])
list(DataLoader(Leaking(range(20)), num_workers=2))
"""


@pytest.mark.slow
def test_the_peak_includes_workers_that_grow_until_they_end(tmp_path):
    (tmp_path / "script.py").write_text(LEAKING_BRIEFLY)
    run = finished(tmp_path, "script.py")
    added = float(re.search(r"peak footprint was ([\d.]+) MiB", run.stderr)[1]) - int(run.stdout) / 1024
    assert 360 < added < 520
