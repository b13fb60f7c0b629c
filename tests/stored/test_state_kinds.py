"""Every kind of state that format 2 has had resumes exactly: without a checksum, as 0.1 saved it, and with one."""

import functools
import io
import lzma
from pathlib import Path

import pytest
import torch
from state_kinds import KINDS, interrupted, two_epochs
from support.oracle import assert_same, seed_all
from support.state_machine import set_rng_states

import flatload

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = (
    "The iterable dataset can't save",
    ".*so the epoch was read again",
    ".*It was replaced",
    "The sample at index",
)


@functools.cache
def saved_by(release):
    states = lzma.decompress((FIXTURES / f"state-kinds-{release}.pt.xz").read_bytes())
    return torch.load(io.BytesIO(states), weights_only=True)


@pytest.mark.filterwarnings(*(f"ignore:{words}" for words in EXPECTED))
@pytest.mark.parametrize("name", KINDS)
def test_a_released_state_resumes_as_an_unbroken_run(name, request):
    if "read ahead" in name:
        pytest.importorskip("accelerate")
        request.addfinalizer(flatload.uninstall)
    _, rngs, expected = interrupted(name)
    for release in ("0.1", "0.2"):
        seed_all()
        resumed = KINDS[name].make()
        flatload.load_state_dict(resumed, saved_by(release)[name])
        set_rng_states(rngs)
        assert_same(two_epochs(resumed, resumed), expected, release)
