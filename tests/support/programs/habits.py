"""What datasets keep from one sample to the next. A habit is its first attributes, and a step that uses them.

A step gets the object that has the attributes, the sample's index and a threshold, and returns a number.
"""

import collections
import functools
import itertools
import os
import random

import numpy as np
import torch

LENGTH = 192
HABITS = {}


def habit(**first):
    def register(step):
        HABITS[step.__name__] = lambda: {name: make() for name, make in first.items()}, step
        return step

    return register


def decoded(index, size):
    return np.full(size, index + 0.25)


@habit(calls=int)
def warm_up(own, index, threshold):
    own.calls += 1
    return own.calls > threshold


@habit(steps=int, stage=int)
def stages(own, index, threshold):
    own.steps += 1
    if not own.steps % threshold:
        own.stage += 1
    return own.stage * random.random()


@habit(ticks=itertools.count)
def a_counting_iterator(own, index, threshold):
    return next(own.ticks) // threshold


@habit(tally=lambda: {"reads": 0}, clock=lambda: torch.zeros(()))
def counters_in_containers(own, index, threshold):
    own.tally["reads"] += 1
    own.clock += 1
    return (own.tally["reads"] > threshold) + 2 * (own.clock.item() > 2 * threshold)


@habit(seen=set)
def distinct_samples(own, index, threshold):
    own.seen.add(index)
    return len(own.seen) > threshold // 2


@habit(visits=lambda: np.zeros(LENGTH, int))
def visits_of_each_sample(own, index, threshold):
    own.visits[index] += 1
    return own.visits[index] > 2


@habit(mean=float)
def a_running_mean(own, index, threshold):
    own.mean += (index - own.mean) / 8
    return own.mean


@habit(vocabulary=dict)
def a_growing_vocabulary(own, index, threshold):
    return own.vocabulary.setdefault(f"word {index % 50}", len(own.vocabulary))


@habit(uses=int, crop=lambda: abs, crops=lambda: (abs, functools.partial(max, 50)))
def another_transform_later(own, index, threshold):
    own.uses += 1
    if own.uses == threshold:
        own.crop = own.crops[1]
    return own.crop(index)


@habit(leaked=list)
def a_leak(own, index, threshold):
    own.leaked.append(bytes(20_000))
    return 0


@habit(file=lambda: None, is_open=bool)
def a_file_that_is_opened_on_first_use(own, index, threshold):
    if not own.is_open:
        own.file, own.is_open = open(__file__, "rb"), True  # noqa: SIM115
    return os.pread(own.file.fileno(), 1, index)[0]


@habit(descriptors=dict)
def descriptors_by_shard(own, index, threshold):
    if index % 3 not in own.descriptors:
        own.descriptors[index % 3] = os.open(__file__, os.O_RDONLY)
    return os.pread(own.descriptors[index % 3], 1, index)[0]


def _cache(size, make):
    def step(own, index, threshold):
        if index not in own.cache:
            own.cache[index] = make(index), np.ones(size)
        return own.cache[index][0]

    return lambda: {"cache": {}}, step


def _flagged_rows(make):
    def step(own, index, threshold):
        if not own.is_filled[index]:
            own.rows[index], own.is_filled[index] = make(index), True
        return own.rows[index, 0]

    return lambda: {"is_filled": np.zeros(LENGTH, bool), "rows": np.zeros((LENGTH, 500))}, step


def _memoised(make):
    return lambda: {"load": functools.cache(make)}, lambda own, index, threshold: own.load(index)


for _name, _make in {"decoded samples": lambda index: index + 0.25, "random crops": lambda _: random.random()}.items():
    HABITS[f"a small cache of {_name}"] = _cache(1, _make)
    HABITS[f"a large cache of {_name}"] = _cache(4000, _make)
    HABITS[f"flagged rows of {_name}"] = _flagged_rows(_make)
    HABITS[f"memoised {_name}"] = _memoised(_make)


@habit(lru=collections.OrderedDict, hits=int, misses=int, lru_bytes=int)
def an_lru_cache_with_accounts(own, index, threshold):
    if index in own.lru:
        own.hits += 1
        own.lru.move_to_end(index)
    else:
        own.misses += 1
        own.lru[index] = decoded(index, 2000 + 40 * index)
        own.lru_bytes += own.lru[index].nbytes
        while own.lru_bytes > 2_000_000:
            own.lru_bytes -= own.lru.popitem(last=False)[1].nbytes
    return own.lru[index][0]


def _mosaic(size):
    def step(own, index, threshold):
        own.recent.append(decoded(index, size))
        return random.choice(own.recent)[0]

    return lambda: {"recent": collections.deque(maxlen=40)}, step


HABITS |= {"a small mosaic buffer": _mosaic(1), "a large mosaic buffer": _mosaic(4000)}

HARMLESS = [name for name in HABITS if "decoded" in name or name.startswith(("a_leak", "a_file", "descr", "an_lru"))]
"""Those on which no value depends."""
