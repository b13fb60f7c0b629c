"""Frameworks' checkpoints that are saved by each rank, or at an unusual moment."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
from support.oracle import seed_all
from support.processes import output_of, python, torchrun

import flatload


def on_two_ranks(framework, folder):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"needs {framework}")
    output_of(python(*torchrun(2), Path(__file__).parent / "scripts" / "two_ranks.py", framework, cwd=folder))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
def test_accelerates_dispatcher_and_a_rank_without_a_file(tmp_path):
    first, second = on_two_ranks("accelerate", tmp_path)
    for results in (first, second):
        assert [len(results[name]) for name in ("dispatched", "split", "tensor parallel")] == [4, 7, 7]
        for resumed, unbroken in results["dispatched"] + results["split"] + results["tensor parallel"]:
            assert resumed == unbroken
        assert not results["padded"][0] and "pads it" in results["padded"][1][0]
    assert not first["without its file"] and "has no flatload_1.pt" in second["without its file"][0]


@pytest.mark.slow
def test_lightning_with_a_file_for_each_rank(tmp_path):
    first, second = on_two_ranks("lightning", tmp_path)
    for resumed, unbroken in (first["a file for each rank"], second["a file for each rank"]):
        assert resumed == unbroken and len(resumed) == 9
    assert "another rank saved for itself" in first["another's file"][0] and not second["another's file"]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"x": index + torch.rand(1)}


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, x):
        self.seen.append((x.item(), torch.rand(1).item()))
        return {"loss": (self.weight * x).sum()}


def train(folder, event="on_save", step=None, start=None, *, preemptible=True):
    """Three epochs of three steps of two batches. It is preempted at an event after that many steps."""
    transformers = pytest.importorskip("transformers")

    def preempt(self, args, state, control, **_):
        if state.global_step == step and preemptible:  # The handler of SIGTERM does this, three seconds later.
            (callback,) = (one for one in trainer.callback_handler.callbacks if hasattr(one, "jit_manager"))
            callback.jit_manager.is_checkpoint_requested = True
            getattr(callback, event)(args, state, control)
        elif state.global_step == step:
            trainer._save_checkpoint(trainer.model, None)

    seed_all()
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    trainer = transformers.Trainer(
        Network(),
        transformers.TrainingArguments(folder, enable_jit_checkpoint=preemptible, **options),
        train_dataset=Noisy(),
        callbacks=[type("Preempt", (transformers.TrainerCallback,), {event: preempt})],
    )
    trainer.train(start and str(start))
    assert "get_batch_samples" not in vars(trainer)
    return trainer.model.seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "step"),
    [
        *((event, step) for event in ("on_step_begin", "on_pre_optimizer_step") for step in (0, 3, 4, 5)),
        ("on_step_end", 4),
        ("on_step_end", 6),
        ("on_epoch_end", 6),
    ],
)
def test_the_trainers_checkpoint_on_preemption(tmp_path, event, step):
    flatload.install()
    whole = train(tmp_path)
    train(tmp_path, event, step)
    assert train(tmp_path, start=tmp_path / f"checkpoint-{step}") == whole[2 * step :]


@pytest.mark.slow
def test_a_checkpoint_in_the_middle_of_a_step_that_nothing_foretold(tmp_path):
    flatload.install()
    with pytest.warns(flatload.FlatloadWarning, match="lacks the loader's place.*middle of a step"):
        train(tmp_path, "on_step_begin", 4, preemptible=False)
    assert not list(tmp_path.glob("*/flatload*"))
