import os
import pickle

import pytest
import torch
from support.datasets import Computed, OwnGenerators, image
from support.oracle import assert_same, epochs_of, seed_all
from support.processes import eventually, python, running
from torch.utils.data import DataLoader

import flatload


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
    assert eventually(lambda: not running(workers))


def test_options_reach_every_loader_that_has_none_of_its_own():
    flatload.install(cast={0: torch.float16})
    loaders = DataLoader(Computed(1, image)), flatload.DataLoader(Computed(1, image))
    assert [next(iter(loader))[0].dtype for loader in loaders] == [torch.float16] * 2
    assert next(iter(flatload.DataLoader(Computed(1, image), cast={0: torch.uint8})))[0].dtype == torch.uint8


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
