"""Real libraries, with both loaders. `benchmarks/stacks.py` gives the figures."""

import importlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import running
import torch
from test_docs import FOR_THE_SUITE, run_page

RESUMING = Path(__file__).parents[2] / "tests" / "integrations" / "scripts" / "resuming.py"


def python(*arguments, cwd):
    env = {**os.environ, **running.OFFLINE}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("stack", running.STACKS)
def test_the_same_weights_from_our_engine(stack):
    theirs, ours = running.run(stack)
    assert ours["weights"] == theirs["weights"]
    assert re.search(r"with 4 workers.*: served", ours["errors"]) and "not served" not in ours["errors"]
    assert "FlatloadWarning" not in ours["errors"]


@pytest.mark.parametrize("case", ["map", "stream"])
@pytest.mark.parametrize("framework", ["lightning", "transformers", "accelerate"])
def test_a_run_that_is_killed_in_its_second_epoch_ends_with_an_unbroken_runs_weights(tmp_path, framework, case):
    def train(prefix, folder, *more):
        return python(*prefix, RESUMING, framework, case, "--run", folder, *more, cwd=tmp_path)

    ours = ["-m", "flatload", "run"]
    unbroken, killed, resumed = train([], "whole"), train(ours, "broken", "--kill", "10"), train(ours, "broken")
    assert killed.returncode == -signal.SIGKILL
    weights = [re.search(r"^weights (.*)", run.stdout, re.MULTILINE)[1] for run in (unbroken, resumed)]
    assert weights[0] == weights[1]


def test_ray_train_keeps_our_loader_and_builds_once(tmp_path):
    run = python(running.SCRIPTS / "ray_with_our_loader.py", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert ranks[0]["builder"] == ranks[1]["builder"]
    assert all(rank["is its class"] and rank["dtype"] == "torch.int32" for rank in ranks)
    assert sorted(ranks[0]["numbers"] + ranks[1]["numbers"]) == list(range(10_000))


@pytest.mark.parametrize(("page", "library"), FOR_THE_SUITE.items())
def test_a_class_that_inherits_from_both_loaders_keeps_the_librarys_collating(page, library):
    theirs = importlib.import_module(library).DataLoader
    both = run_page(page, {})["DataLoader"]
    pairs = [[{"x": torch.ones(1) * number}] * 2 for number in range(4)]
    graphs = [importlib.import_module("torch_geometric.data").Data(x=torch.ones(2, 1) * number) for number in range(4)]
    dataset = pairs if library == "monai.data" else graphs
    ours = both(dataset, batch_size=2, num_workers=2, memory_budget="1GiB")
    expected = [batch["x"].tolist() for batch in theirs(dataset, batch_size=2)]
    assert [batch["x"].tolist() for batch in ours] == expected and len(expected[0]) == 4 and ours.stats().batches == 2
