"""Saving a loader's place through the wrappers of Accelerate and Lightning, which may read ahead."""

import copy
import itertools
import random

import pytest
import torch
from support.datasets import OwnGenerators, StatefulStream, Stream
from support.oracle import assert_same, global_draws, seed_all
from torch.utils.data import DataLoader, IterableDataset

import flatload
from flatload.objects import rngs

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:The iterable dataset can't save its place")


def numbers(samples):
    return torch.tensor([[sample[0], sample[3], sample[4], *sample[6:9]] for sample in samples])


def prepared(dataset, **options):
    seed_all()
    accelerator = accelerate.Accelerator(cpu=True)
    loader = DataLoader(dataset, 2, shuffle=not isinstance(dataset, IterableDataset), collate_fn=numbers, **options)
    return accelerator, accelerator.prepare(loader)


def rest(*passes):
    return [(batch, global_draws()) for batches in passes for batch in batches]


@pytest.mark.parametrize("taken", [1, 5, 6])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("dataset", "seeding"),
    [(OwnGenerators(12), "worker"), (OwnGenerators(12), "sample"), (StatefulStream(12), "worker")],
)
def test_the_state_is_as_of_the_batch_that_the_loop_has(dataset, seeding, workers, taken):
    flatload.install(seeding=seeding)
    loader = prepared(copy.deepcopy(dataset), num_workers=workers)[1]
    batches = iter(loader)
    rest(itertools.islice(batches, taken))
    state, saved_rngs = flatload.state_dict(loader), rngs.get_global_states()
    expected = rest(batches) if not state["finished"] else []
    expected += rest(batches, loader)
    resumed = prepared(copy.deepcopy(dataset), num_workers=workers)[1]
    flatload.load_state_dict(resumed, state)
    rngs.set_global_states(saved_rngs)
    assert state["delivered"] == taken
    assert_same(rest(*[resumed] * (1 if state["finished"] else 2)), expected)
    assert flatload.stats(resumed).batches and flatload.explain(resumed).note


def saved_after_two(dataset, folder):
    flatload.install()
    accelerator, loader = prepared(dataset, num_workers=2)
    batches = iter(loader)
    next(batches), next(batches)
    accelerator.save_state(folder)


@pytest.mark.parametrize("skipped", [0, 3])
def test_a_script_that_skips_in_its_own_way_gets_accelerates_batches(tmp_path, skipped):
    def run():
        accelerator, loader = prepared(OwnGenerators(12), num_workers=2)
        accelerator.load_state(tmp_path)
        return rest(accelerator.skip_first_batches(loader, skipped) if skipped else loader)

    saved_after_two(OwnGenerators(12), tmp_path)
    with pytest.warns(flatload.FlatloadWarning, match=r"iterate skip_first_batches\(loader, 2\)"):
        ours = run()
    flatload.uninstall()
    assert_same(ours, run())


class Unseeded(Stream):
    def mine(self):
        return random.SystemRandom().sample(range(10**6), 6)


@pytest.mark.parametrize(
    ("saved", "loaded", "words"),
    [(Unseeded(0), Unseeded(0), "skips 2 batches"), (OwnGenerators(20), OwnGenerators(12), "length was 20")],
)
def test_a_checkpoint_that_cannot_be_restored_only_warns(tmp_path, saved, loaded, words):
    saved_after_two(saved, tmp_path)
    accelerator, loader = prepared(loaded, num_workers=2)
    with pytest.warns(flatload.FlatloadWarning, match=words):
        accelerator.load_state(tmp_path)
        assert len(list(accelerator.skip_first_batches(loader, 2))) == 4


def test_a_checkpoint_from_without_flatload_opens(tmp_path):
    prepared(OwnGenerators(12))[0].save_state(tmp_path)
    flatload.install()
    accelerator, loader = prepared(OwnGenerators(12))
    accelerator.load_state(tmp_path)
    with pytest.warns(flatload.FlatloadWarning, match="saved without flatload"):
        skipping = iter(accelerator.skip_first_batches(loader, 2))
        next(skipping)
    # That pass isn't the loader's own, so a checkpoint mustn't claim to have its place.
    with pytest.warns(flatload.FlatloadWarning, match="lacks the loader's place"):
        accelerator.save_state(tmp_path / "second")
    assert len(list(skipping)) == 3 and len(list(loader)) == 6 and flatload.state_dict(loader)["finished"]


def test_a_checkpoint_without_a_place_does_not_get_that_of_an_earlier_one(tmp_path):
    def run():
        accelerator, loader = prepared(OwnGenerators(12), num_workers=2)
        accelerator.load_state(tmp_path / "with")
        accelerator.load_state(tmp_path / "without")
        return rest(accelerator.skip_first_batches(loader, 2))

    accelerator, _ = prepared(OwnGenerators(12))
    torch.manual_seed(7)
    accelerator.save_state(tmp_path / "without")
    saved_after_two(OwnGenerators(12), tmp_path / "with")
    with pytest.warns(flatload.FlatloadWarning, match="saved without flatload"):
        ours = run()
    flatload.uninstall()
    assert_same(ours, run())


@pytest.mark.parametrize("skips", [True, False])
def test_an_epoch_that_was_left_with_break_goes_on_only_if_the_script_skips(tmp_path, skips):
    def first_run(*, stops):
        accelerator, loader = prepared(OwnGenerators(12), num_workers=2, persistent_workers=True)
        batches = iter(loader)
        next(batches), next(batches)
        if stops:
            batches.close()
        accelerator.save_state(tmp_path)
        return rest(loader if stops else batches)

    flatload.install()
    expected = first_run(stops=not skips)
    first_run(stops=True)
    accelerator, loader = prepared(OwnGenerators(12), num_workers=2, persistent_workers=True)
    accelerator.load_state(tmp_path)
    assert_same(rest(accelerator.skip_first_batches(loader, 2) if skips else loader), expected)


def test_a_peek_at_the_loader_is_not_taken_for_the_loops_place():
    flatload.install()
    loader = prepared(OwnGenerators(12))[1]
    batches = iter(loader)
    next(batches), next(iter(loader))
    for _ in range(2):
        with pytest.raises(flatload.FlatloadError, match="a second time"):
            flatload.state_dict(loader)
        next(batches)


def test_resuming_can_be_turned_off(tmp_path):
    flatload.install(resume=False)
    prepared(OwnGenerators(12))[0].save_state(tmp_path)
    assert not list(tmp_path.glob("flatload*"))


@pytest.mark.slow
def test_lightnings_wrappers():
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.utilities import CombinedLoader

    def make():
        fabrics = lightning.Fabric(accelerator="cpu").setup_dataloaders(DataLoader(range(8), 2))
        return CombinedLoader([fabrics, DataLoader(range(8, 16), 2)])

    flatload.install()
    loader, resumed = make(), make()
    next(iter(loader))
    flatload.load_state_dict(resumed, flatload.state_dict(loader))
    assert [batch.tolist() for batch in next(iter(resumed))[0]] == [[2, 3], [10, 11]]
    assert flatload.stats(loader.flattened[0]).batches == 1
    with pytest.raises(TypeError, match="flattened"):
        flatload.stats(loader)


@pytest.mark.slow
@pytest.mark.parametrize("resume", [True, False])
def test_lightning_makes_again_the_step_that_an_exception_interrupted(tmp_path, resume):
    """With resuming turned off, Lightning still loads the state that it saved of a flatload loader by itself."""
    lightning = pytest.importorskip("lightning")
    seen = []

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            seen.append(batch.item())
            if len(seen) == 4:
                raise LookupError

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])

    def fit(**options):
        callbacks = [lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path, "last")]
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=callbacks)
        trainer.fit(Model(), (DataLoader if resume else flatload.DataLoader)(range(8), shuffle=True), **options)

    flatload.install()
    with pytest.raises(LookupError):
        fit()
    flatload.install(resume=resume)
    fit(ckpt_path=tmp_path / "last.ckpt")
    if resume:
        assert seen[3] == seen.pop(4)
    assert sorted(seen) == list(range(8))
