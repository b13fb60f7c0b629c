"""An integration that doesn't know its framework switches itself off, says so once, and lets the run go on."""

import sys
import warnings
from pathlib import Path

import pytest
import torch

import flatload
from flatload.integrations import frameworks

PAGES = {
    "accelerate": frameworks.ACCELERATE,
    "lightning": frameworks.LIGHTNING,
    "ray": frameworks.RAY,
    "torchdata": frameworks.TORCHDATA,
    "transformers": frameworks.TRANSFORMERS,
}


@pytest.mark.parametrize("page", PAGES)
def test_each_page_gives_the_versions_that_are_served(page):
    assert f"{PAGES[page].versions}`" in (Path(__file__).parents[2] / "docs" / "stacks" / f"{page}.md").read_text()


TRAINERS = {
    "has another version": ("1.9.5", "def fit(self): return 'trained'\n    def save_checkpoint(self): pass"),
    "has no version": ("", "def fit(self): return 'trained'"),
    "has renamed a method": ("2.99", "def fit(self): return 'trained'"),
    "has other insides": ("2.99", "def fit(self): return 'trained'\n    def save_checkpoint(self): pass"),
}


@pytest.mark.parametrize(("version", "methods"), TRAINERS.values(), ids=TRAINERS)
def test_a_framework_that_is_not_as_expected(tmp_path, monkeypatch, version, methods):
    (folder := tmp_path / "pytorch_lightning" / "trainer").mkdir(parents=True)
    (folder.parent / "__init__.py").write_text(version and f"__version__ = {version!r}")
    (folder / "trainer.py").write_text(f"class Trainer:\n    {methods}")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("pytorch_lightning", "pytorch_lightning.trainer", "pytorch_lightning.trainer.trainer"):
        monkeypatch.setitem(sys.modules, name, sys.modules.get(name))
        del sys.modules[name]
    with warnings.catch_warnings(record=True, action="always") as caught:
        flatload.install()
        from pytorch_lightning.trainer.trainer import Trainer

        assert [Trainer().fit(), Trainer().fit()] == ["trained"] * 2
    (warning,) = caught
    assert "pytorch_lightning" in str(warning.message) and "resumes as it would alone" in str(warning.message)
    assert type(iter(torch.utils.data.DataLoader([0]))).__module__.startswith("flatload")


def test_a_hook_that_fails_is_not_called_again():
    integration, calls = frameworks.Integration("it", ">=1", "less works"), []
    hook = integration.hook(lambda trainer: calls.append(trainer) or trainer._combined_loader)
    with pytest.warns(flatload.FlatloadWarning, match="AttributeError.*_combined_loader.*less works"):
        hook(1), hook(2)
    assert calls == [1]


def test_another_torchdata_runs_on_its_own_engine(monkeypatch):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    monkeypatch.setattr(sys.modules["torchdata"], "__version__", "0.12.0")
    flatload.install()
    with pytest.warns(flatload.FlatloadWarning, match="this is torchdata 0.12.0"):
        assert len(list(stateful.StatefulDataLoader(range(4), num_workers=1))) == 4
