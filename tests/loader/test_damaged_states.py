"""A damaged state is refused with our own error, before any batch."""

import copy
import io
import itertools
import lzma
from pathlib import Path

import pytest
import torch
from support.datasets import OwnGenerators, StatefulStream
from support.oracle import assert_same, seed_all

import flatload
from flatload.objects import rngs

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOADERS = {
    "workers": lambda: flatload.DataLoader(OwnGenerators(40), 2, True, num_workers=2),
    "no workers": lambda: flatload.DataLoader(OwnGenerators(40), 2, True),
    "seeded": lambda: flatload.DataLoader(OwnGenerators(40), 2, True, num_workers=1, seeding="sample"),
    "a stream": lambda: flatload.DataLoader(StatefulStream(20), 2, num_workers=2),
}


def variants(value, depth=99):
    """Yields copies of a value that each have one part missing or changed."""
    yield from (other for other in (None, "text", 999) if other != value)
    if type(value) is bool:
        yield not value
    elif type(value) is bytes:
        yield value[:-1]
    elif type(value) is dict and depth:
        for key, item in value.items():
            yield {other: kept for other, kept in value.items() if other != key}
            yield from ({**value, key: changed} for changed in variants(item, depth - 1))
    elif type(value) in (list, tuple) and depth:
        for place in {0, len(value) - 1} if value else ():
            before, after = value[:place], value[place + 1 :]
            yield before + after
            yield from (before + type(value)([changed]) + after for changed in variants(value[place], depth - 1))


def saved(make):
    seed_all()
    batches = iter(loader := make())
    list(itertools.islice(batches, 5))
    return loader.state_dict(), rngs.get_global_states(), list(batches)


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_any_change_is_refused_or_makes_no_difference(make):
    state, generator, expected = saved(make)
    refused = 0
    for damaged in variants(state):
        try:
            (loader := make()).load_state_dict(damaged)
        except flatload.FlatloadError:
            refused += 1
        else:
            rngs.set_global_states(generator)
            assert_same(list(loader), expected)
    assert refused > 300


def test_a_checksum_outlasts_saving_whatever_the_datasets_state_holds():
    class Odd(OwnGenerators):
        def state_dict(self):
            return {
                (1, "a"): {"x", "y", "z"},
                "weights": torch.ones(3),
                "nan": float("nan"),
                5: Path("a"),
                b"": 1j,
                "bits": [1 << 20_000],
            }

        def load_state_dict(self, state):
            pass

    state, _, expected = saved(lambda: flatload.DataLoader(Odd(40), 2, num_workers=1))
    torch.save(state, file := io.BytesIO())
    resumed = flatload.DataLoader(Odd(40), 2, num_workers=1)
    resumed.load_state_dict({**torch.load(io.BytesIO(file.getvalue()), weights_only=False), "unknown": 1})
    assert len(list(resumed)) == len(expected)


@pytest.mark.filterwarnings("ignore:This state was saved by rank")
@pytest.mark.parametrize("version", [1, 2])
def test_a_released_state_without_a_checksum_is_refused_if_it_has_lost_a_part(version):
    states = lzma.decompress((FIXTURES / f"more-loader-states-{version}.pt.xz").read_bytes())
    state = torch.load(io.BytesIO(states), weights_only=True)["distributed"]
    loader = flatload.DataLoader(range(80), 2, sampler=torch.utils.data.DistributedSampler(range(80), 2, 1))
    for damaged in variants(state, depth=2 * version):
        try:
            loader.load_state_dict(damaged)
            iter(loader)
        except flatload.FlatloadError as error:
            assert "state" in str(error) or "resume" in str(error)
    state = copy.deepcopy(torch.load(io.BytesIO(states), weights_only=True)["threads"])
    (state if version == 1 else state["rank 0"][0])["pending"].pop()
    with pytest.raises(flatload.FlatloadError, match="4 batches were pending, but it lists 3"):
        flatload.DataLoader(range(40), 2, True, num_workers=2, worker_method="thread").load_state_dict(state)


def test_a_shuffle_samplers_state_without_its_position():
    state = flatload.ShuffleSampler(9).state_dict()
    del state["position"]
    with pytest.raises(flatload.FlatloadError, match="damaged"):
        flatload.ShuffleSampler(9).load_state_dict(state)
