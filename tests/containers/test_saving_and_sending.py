"""Containers are saved by value, and sent to child processes as handles."""

import dataclasses
import io
import multiprocessing
import pickle
import sys
import types
from collections import defaultdict
from multiprocessing.reduction import ForkingPickler
from pathlib import Path, PurePosixPath

import pytest
from support.processes import in_fresh_process

import flatload
from flatload import SharedDict, SharedList, SharedSet
from flatload.containers import base
from flatload.ipc.shared_pickle import SharedPickle

FIXTURE = Path(__file__).parents[1] / "fixtures" / "containers-1.pickle"


def originals():
    import numpy as np
    import pandas as pd
    import torch

    return types.SimpleNamespace(
        ints=list(range(-50, 50)),
        floats=tuple(i / 4 for i in range(70)),
        names=[f"é{i}" for i in range(70)],
        records=[{"path": PurePosixPath(f"a/{i}"), "box": torch.full((2,), i)} for i in range(70)],
        table={("k", i): [i] for i in range(70)},
        groups=defaultdict(list, {str(i): [i] for i in range(70)}),
        members={f"m{i}" for i in range(70)},
        objects=np.array([[str(i), None] for i in range(40)], dtype=object),
        column=pd.Series([[i] for i in range(70)]),
    )


def saved_form():
    """What the fixture was made from. pandas' own pickles are its own concern, so it holds just the column."""
    shared = flatload.share(originals())
    shared.column = shared.column.array
    return pickle.dumps(vars(shared))


@pytest.mark.parametrize("saved", [FIXTURE.read_bytes, saved_form])
def test_saved_containers_open_whole(saved):
    from support.oracle import assert_same

    opened, expected = pickle.loads(saved()), originals()
    assert [type(opened[name]) for name in ("ints", "table", "members")] == [SharedList, SharedDict, SharedSet]
    for name in ("ints", "floats", "names", "table", "groups", "members"):
        assert opened[name] == getattr(expected, name)
    assert opened["table"]["k", 3] == [3] and opened["groups"]["missing"] == []
    assert_same(list(opened["records"]), expected.records)
    assert_same(opened["objects"][:], expected.objects)
    assert list(opened["column"]) == list(expected.column)


def test_torch_save():
    import torch

    torch.save({"names": SharedList(map(str, range(100_000)))}, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)["names"][-1] == "99999"


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(base, "FORMAT", base.FORMAT + 1)
        saved = pickle.dumps(SharedList([1]))
    with pytest.raises(flatload.FlatloadError, match="Upgrade flatload"):
        pickle.loads(saved)


@dataclasses.dataclass(frozen=True)
class Label:
    name: str


def keys():
    return [key for i in range(10_000) for key in (f"k{i}", (f"k{i}", b"b"), Path(f"k{i}"))]


def look_up(table, labels, connection):
    connection.send((hash("seed"), [table[key] for key in keys()], Label("b") in labels))


def test_lookups_in_a_spawned_process_with_another_hash_seed(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    table, labels = SharedDict((key, i) for i, key in enumerate(keys())), SharedSet(map(Label, "abcdefgh"))
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=look_up, args=(table, labels, theirs))
    child.start()
    theirs.close()
    seeded, found, has_label = ours.recv()
    child.join()
    assert seeded != hash("seed")
    assert found == list(range(30_000)) and has_label


def test_a_child_is_sent_a_handle():
    shared = SharedList(map(str, range(200_000)))
    pickled = SharedPickle.dump(shared, ForkingPickler)
    assert pickled.descriptors[-1].size < 1000
    assert pickled.load() == shared


def use_containers():
    return SharedDict({"a": SharedList([1])})["a"][0], "torch" in sys.modules


def test_containers_do_not_import_torch():
    assert in_fresh_process(use_containers) == [1, False]
