import contextlib
import os
import pickle
import re

import pytest
import torch
from support.datasets import Computed, OwnGenerators, image
from support.oracle import assert_same, epochs_of, seed_all
from support.processes import eventually, python, running
from torch.utils.data import DataLoader

import flatload
from flatload.cli import run_summary
from flatload.doctor.recording.note_socket import NoteSocket


def engine_of(loader):
    return type(iter(loader)).__module__.split(".")[0]


class Subclass(DataLoader):
    def __iter__(self):
        self.inner = super().__iter__()
        return self.inner


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return iter(["its own"])


@pytest.mark.parametrize("kind", [DataLoader, Subclass])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_torchs_loaders_give_the_same_batches_on_our_engine(kind, options):
    def run():
        seed_all()
        loader = kind(OwnGenerators(9), 2, shuffle=True, **options)
        return epochs_of(loader), engine_of(loader)

    theirs, before = run()
    flatload.install()
    ours, after = run()
    assert_same(ours, theirs)
    assert (before, after) == ("torch", "flatload")


def test_a_subclass_keeps_an_iterator_of_its_own():
    flatload.install()
    assert list(OwnIterator(range(3))) == ["its own"]


def test_uninstall_hands_loaders_back_and_ends_their_workers():
    original = DataLoader.__iter__
    loader = DataLoader(Computed(1, lambda i: os.getpid()), None, num_workers=1, persistent_workers=True)
    flatload.install(), flatload.install(auto_share=False)
    workers = list(loader)
    flatload.uninstall()
    assert DataLoader.__iter__ is original and engine_of(loader) == "torch"
    assert eventually(lambda: not running(workers), 30)


def test_options_reach_every_loader_that_has_none_of_its_own():
    flatload.install(cast={0: torch.float16})
    loaders = DataLoader(Computed(1, image)), flatload.DataLoader(Computed(1, image))
    assert [next(iter(loader))[0].dtype for loader in loaders] == [torch.float16] * 2
    assert next(iter(flatload.DataLoader(Computed(1, image), cast={0: torch.uint8})))[0].dtype == torch.uint8


def test_a_loaders_own_argument_outranks_installs_even_if_it_is_the_default():
    flatload.install(cast={0: torch.float16})
    given, assigned = flatload.DataLoader(Computed(1, image), cast=None), flatload.DataLoader(Computed(1, image))
    assigned.cast = None
    loaders = given, assigned, pickle.loads(pickle.dumps(given))
    assert [next(iter(loader))[0].dtype for loader in loaders] == [torch.float32] * 3


@pytest.mark.slow
def test_lightning_rebuilds_a_loader_with_just_the_options_that_it_was_given():
    data = pytest.importorskip("lightning.pytorch.utilities.data")
    flatload.install(cast={0: torch.float16})

    class Passing(flatload.DataLoader):
        def __init__(self, dataset, **options):
            super().__init__(dataset, **options)

    loaders = [
        kind(Computed(1, image), **given) for kind in (flatload.DataLoader, Passing) for given in ({}, {"cast": None})
    ]
    rebuilt = [data._update_dataloader(loader, [0]) for loader in loaders]
    assert [next(iter(loader))[0].dtype for loader in rebuilt] == [torch.float16, torch.float32] * 2


def test_a_budget_that_is_too_small_suggests_cast_only_where_it_can_be_passed():
    floats = Computed(1, lambda i: torch.ones(4))
    flatload.install(memory_budget="1MiB")
    with pytest.raises(flatload.MemoryBudgetError, match="or have the dataset return that field as"):
        list(DataLoader(floats, num_workers=1))
    with pytest.raises(flatload.MemoryBudgetError, match="or pass cast= to send that field as"):
        list(flatload.DataLoader(floats, num_workers=1, memory_budget="2MiB"))


@pytest.mark.parametrize("options", [{"memory_budget": "lots"}, {"budget": 1}])
def test_bad_options_install_nothing(options):
    with pytest.raises(flatload.FlatloadError, match="budget"):
        flatload.install(**options)
    assert engine_of(DataLoader(range(1))) == "torch"


def test_a_used_loaders_pickle_does_not_need_flatload():
    flatload.install()
    list(loader := DataLoader(range(1)))
    assert b"flatload" not in pickle.dumps(loader)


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
        (["--memory-budget", "x", "a"], "not a size"),
        (["--sample-timeout", "0", "a"], "above 0"),
    ],
)
def test_run_refuses_bad_arguments(arguments, words):
    run = python("-m", "flatload", "run", *arguments)
    assert words in run.communicate()[1] and run.returncode == 2


SUMMED_UP = """
import os, sys, torch
from torch.utils.data import DataLoader

class Rows:
    rows = None
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if index == 5 and not os.path.exists("died"):
            open("died", "w").close()
            os._exit(1)
        return 1 / index

Rows.__name__, dataset = "Rows\\x1b[2J", Rows()
dataset.rows = [{"number": number} for number in range(100_000)]
list(DataLoader(dataset, 2, num_workers=2))
list(type("Odd", (DataLoader,), {"__iter__": lambda self: iter(())})(range(1), num_workers=1))
try:
    os.wait()
except ChildProcessError:
    print("no child", flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("ending", ["well", pytest.param("killed", marks=pytest.mark.slow)])
def test_run_ends_with_a_summary(tmp_path, ending):
    (tmp_path / "script.py").write_text(SUMMED_UP)
    run = python("-m", "flatload", "run", "--on-error", "skip", "script.py", ending, cwd=tmp_path)
    output, errors = run.communicate()
    assert (output, run.returncode) == ("no child\n", -9 if ending == "killed" else 0)
    peak, odd, rows = errors.splitlines()[-3:]
    assert float(re.search(r"peak footprint was ([\d.]+) MiB", peak)[1]) > 100
    assert ("abruptly" in peak) == (ending == "killed")
    assert odd.startswith("  Odd of range with 1 worker: not served. This loader's class makes its batches without")
    assert re.fullmatch(
        r"  DataLoader of Rows\\x1b\[2J with 2 workers: served. Shared dataset.rows \(.* MiB\). 1 worker replaced: "
        r"0 outgrew the budget, and 1 died or hung. 1 bad sample skipped or replaced.",
        rows,
    )


def test_there_is_a_summary_of_a_script_that_died_before_the_monitor_began():
    (script := python("-c", "")).communicate()
    with contextlib.closing(NoteSocket()) as notes:
        assert "ended abruptly" in next(run_summary._lines(*run_summary._watch(notes, script.pid)))


@pytest.mark.parametrize(("flags", "lines"), [([], 2), (["--quiet"], 0)])
def test_quiet_turns_the_summary_off(tmp_path, flags, lines):
    (tmp_path / "script.py").touch()
    assert (
        len(python("-m", "flatload", "run", *flags, "script.py", cwd=tmp_path).communicate()[1].splitlines()) == lines
    )
