"""Where records are kept, what else holds them, and how a dataset reads and writes them.

The loader looks at the code that a dataset reaches. So a dataset refers to its own few functions, not to the tables.
"""

import copy
import itertools
import json
import pickle
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, get_worker_info

from support.programs.records import Attrs, Fields, Model, Plain, Slotted, describe, parts
from support.programs.tables import Table

CONTAINERS, HOLDERS, READS, WRITES, CHANGES = Table(), Table(), Table(), Table(), Table()


class Rows(Dataset):
    """`locate(dataset, j)` gives the container and the key of record j. `step` counts the samples of this process."""

    step = 0

    def __init__(self, **attributes):
        self.cache = {}
        vars(self).update(attributes)

    def __len__(self):
        return self.count

    def row(self, j):
        container, key = self.locate(self, j)
        return container[key]

    def is_time_to_scan(self):
        return self.step % self.scan_period == 3

    def __getitem__(self, j):
        self.step += 1
        if self.write and self.step % self.write_period == 0:
            self.write(self, j)
        sample = [j, self.read(self, j)]
        if self.step % 3 == 0:  # Whatever the way of reading, some samples show what the writes have done.
            if self.write:
                sample += describe(self.row(j)), self.pixels[j].tolist(), [*map(describe, self.cache.get(j, ()))]
            if self.other is not None:
                sample += (other := self.other[j]) is self.row(j), describe(other)
        return sample


class Stream(IterableDataset):
    """Each worker goes through the container, and stops at some of its records."""

    def __init__(self, rows, order):
        self.source, self.order = rows, order

    def __iter__(self):
        worker, (container, _) = get_worker_info(), self.source.locate(self.source, 0)
        stride, order = max(len(container) // len(self.order), 1), iter(self.order[worker.id :: worker.num_workers])
        for row in itertools.islice(values(container), stride * worker.id, None, stride * worker.num_workers):
            if (j := next(order, None)) is not None:
                yield [*self.source[j], describe(row)]


def values(container):
    return container.values() if isinstance(container, Mapping) else container


def object_array(records):
    return np.fromiter(records, object, len(records))


# A container's entry gives the dataset's `rows`, and the function that locates a record in them.

ROWS = None


def by_position(self, j):
    return self.rows, j


def by_name(self, j):
    return self.rows, f"key {j}"


def by_number(self, j):
    return self.rows, 1000 + 3 * j


def in_a_column(self, j):
    return self.rows["record"], j


def in_a_partition(self, j):
    return self.rows[j % 3], j // 3


def in_the_global(self, j):
    return ROWS, j


def in_a_closure(self, j):
    return self.rows(), j


def named(records):
    return ((f"key {j}", record) for j, record in enumerate(records))


def as_a_global(records):
    global ROWS
    ROWS = records
    return None, in_the_global


def columns(records):
    return {"record": records, "label": [1000 + j for j in range(len(records))]}


def frame(records):
    import pandas as pd

    return pd.DataFrame(columns(records) | {"record": pd.Series(object_array(records), dtype=object)}), in_a_column


LIST, DICT = "builtin iterable slices assignable list", "builtin iterable mapping assignable"
CONTAINERS.add("list", lambda rows: (rows, by_position), 8, gives=f"{LIST} direct")
CONTAINERS.add("tuple", lambda rows: (tuple(rows), by_position), gives="builtin iterable slices direct")
CONTAINERS.add("dict_by_str", lambda rows: (dict(named(rows)), by_name), 2, gives=f"{DICT} direct")
CONTAINERS.add("dict_by_int", lambda rows: (dict(zip(itertools.count(1000, 3), rows)), by_number), 2, gives=DICT)
CONTAINERS.add("defaultdict", lambda rows: (defaultdict(list, named(rows)), by_name), gives=DICT)
CONTAINERS.add("OrderedDict", lambda rows: (OrderedDict(named(rows)), by_name), gives=DICT)
CONTAINERS.add("deque", lambda rows: (deque(rows), by_position), 0.5, gives="iterable assignable")
CONTAINERS.add("columns", lambda rows: (columns(rows), in_a_column), gives=LIST)
CONTAINERS.add("partitions", lambda rows: ([rows[k::3] for k in range(3)], in_a_partition), gives=LIST)
CONTAINERS.add("object_array", lambda rows: (object_array(rows), by_position), 0.5, gives="iterable slices assignable")
CONTAINERS.add("frame", frame, 0.5, gives="iterable slow_import")
CONTAINERS.add("global", as_a_global, needs="fork", gives=LIST)
CONTAINERS.add("closure", lambda rows: (lambda: rows, in_a_closure), needs="fork", gives=LIST)
CONTAINERS.add("Subset", lambda rows: (Subset(rows, list(range(len(rows)))), by_position))
CONTAINERS.add("ConcatDataset", lambda rows: (ConcatDataset([rows[:300], rows[300:]]), by_position))

# Another holder is made from its own list of all the records, and gives record j. The dataset has the first ones.

HOLDERS.add("none", lambda records: None, 9)
HOLDERS.add("whole_list", lambda records: records, 2, gives="other split")
HOLDERS.add("whole_list_outside", lambda records: records, 2, gives="split outside")
HOLDERS.add("deque", deque, gives="other")
HOLDERS.add("object_array", object_array, gives="other")
HOLDERS.add("deepcopy", copy.deepcopy, 0.5, gives="other slow_to_make")


@HOLDERS(2, gives="other")
class Indexes:
    """As COCO has."""

    def __init__(self, records):
        self.by_id, self.by_image = dict(enumerate(records)), defaultdict(list)
        for j, record in enumerate(records):
            self.by_image[j // 5].append(record)

    def __getitem__(self, j):
        return self.by_id[j] if j % 2 else self.by_image[j // 5][j % 5]


@HOLDERS(gives="other")
class Few:
    def __init__(self, records):
        self.first = records[:8]

    def __getitem__(self, j):
        return self.first[j % 8]


@HOLDERS(needs="fork", gives="other")
class Iterator:
    def __init__(self, records):
        self.records = itertools.cycle(records)

    def __getitem__(self, j):
        return next(self.records)


@HOLDERS(3, needs="fork weakly_referable", avoids="cycles", gives="other")  # When a cycle is freed is left to chance.
class WeakReferences:
    def __init__(self, records):
        self.references = [*map(weakref.ref, records)]

    def __getitem__(self, j):
        return self.references[j]()


def first_field(record):
    if isinstance(record, dict):
        return record.get("a")
    return record[0] if isinstance(record, list | tuple) and record else getattr(record, "a", record)


def find(record, kinds):
    return next((part for part in parts(record) if isinstance(part, kinds)), None)


@READS(6)
def index(self, j):
    return describe(self.row(j))


@READS(2)
def one_field(self, j):
    return describe(first_field(self.row(j)))


@READS(4, needs="mapping")
def get(self, j):
    container, key = self.locate(self, j)
    return describe(container.get(key)), container.get("absent", 0), key in container, len(container)


@READS(3, needs="slices")
def slices(self, j):
    container, key = self.locate(self, j)
    window = container[key : key + 3] if j % 2 else container[key::-1][:2] if key < 9 else container[key - 4 : key : 2]
    return describe([*window, container[key], container[-1]]), type(window).__name__


@READS(2, needs="iterable")
def scan(self, j):
    row, (container, _) = self.row(j), self.locate(self, j)
    if self.is_time_to_scan():
        return [position for position, other in enumerate(values(container)) if other is row][:9], describe(row)
    return describe([row, *itertools.islice(values(container), 2)])


@READS(2)
def identity(self, j):
    pair = self.row(j), self.row(j ^ 1)
    return pair[0] is self.row(j), first_field(pair[0]) is first_field(self.row(j)), describe(pair)


@READS()
def ids(self, j):
    return id(self.row(j)) == id(self.row(j)), len({id(self.row(k)) for k in (j, j ^ 1, j)}), describe(self.row(j))


@READS(0.5, gives="remembers_ids")
def ids_of_earlier_batches(self, j):
    return self.__dict__.setdefault("ids", {}).setdefault(j, id(self.row(j))) == id(self.row(j))


@READS(needs="builtin")
def type_equals(self, j):
    container, key = self.locate(self, j)
    kind, names = type(container), {list: "list", tuple: "tuple", dict: "dict"}
    return kind == list, kind in (dict, tuple), names.get(kind), kind.__name__, describe(container[key])  # noqa: E721


@READS(0.5, needs="builtin")
def type_is(self, j):
    container, key = self.locate(self, j)
    kind = type(container)
    return kind is list, kind is dict, type(container) is not tuple, describe(container[key])


@READS(0.5, needs="direct")
def type_of_attribute_is(self, j):
    return type(self.rows) is list, dict is type(self.rows), describe(self.row(j))


@READS(needs="direct")
def type_of_record_is(self, j):
    row = self.rows[self.locate(self, j)[1]]
    return type(row) is dict, type(row) is list, describe(row)


def matched(value):
    match value:
        case [first, _, *_]:
            return "sequence", describe(first)
        case {"a": first} | {"key 0": first} | Fields(a=first) | Plain(a=first):
            return "field", describe(first)
    return None


@READS()
def match(self, j):
    return matched(self.row(j)), self.is_time_to_scan() and matched(self.locate(self, j)[0])


@READS(avoids="cycles")
def as_json(self, j):
    return json.dumps(self.row(j), default=describe)[:999]


@READS(0.5, needs="small builtin", avoids="cycles")
def container_as_json(self, j):
    whole = self.step == 3 and json.dumps(self.locate(self, j)[0], default=lambda part: type(part).__name__)
    return whole and (len(whole), whole[:99]), describe(self.row(j))


@READS()
def copies(self, j):
    row = self.row(j)
    made = (copy.copy, copy.deepcopy, lambda row: pickle.loads(pickle.dumps(row)))[self.step % 3](row)
    return describe([row, made])


@READS(needs="builtin")
def container_copied(self, j):
    container, key = self.locate(self, j)
    made = copy.copy(container) if self.is_time_to_scan() else container
    return type(made).__name__, describe([made[key], container[key]])


@READS(0.5, needs="small builtin", avoids="tensors")
def container_pickled(self, j):
    container, key = self.locate(self, j)
    made = pickle.loads(pickle.dumps(container)) if self.step == 3 else container
    return type(made).__name__, describe([made[key], container[key]])


@READS(0.5, needs="fork ndarray")
def array_ownership(self, j):
    array = find(self.row(j), np.ndarray)
    return array is not None and (array.flags.owndata, array.base is None, np.shares_memory(array, self.pixels))


@READS(2, gives="collated")
def itself_to_collate(self, j):
    return self.row(j)


# torch pickles a batch in another thread, which a later write would race with.
@READS(2, gives="sent")
def itself(self, j):
    return self.row(j)


def changes(*kinds, weight=1, gives=""):
    """Enter a change to the first part of a record that is one of these kinds. Its name is the trait of having one."""

    def enter(change):
        change.kinds = kinds
        return CHANGES(weight, needs=change.__name__, gives=gives)(change)

    return enter


@changes(dict, weight=3)
def set_item(part, step):
    part["a" if step % 2 else "extra"] = [step]


@changes(dict)
def delete_item(part, step):
    if part.pop("b", None) is None:
        part["b"] = step


@changes(dict)
def equal_but_different(part, step):
    """Neither the order of keys, nor 1 becoming 1.0, shows in `==`."""
    part["a"] = part.pop("a", None)
    part["extra"] = (1, 1.0, True)[step % 3]


@changes(dict)
def set_and_restore(part, step):
    before, part["a"] = part.get("a"), step
    part["a"] = copy.copy(before) if isinstance(before, list | dict) else before


@changes(list, weight=2)
def append(part, step):
    part.append(step) if len(part) % 8 else part.pop()


@changes(list)
def reverse(part, step):
    part.reverse()


@changes(set, weight=4)
def add(part, step):
    part.add(8 * step) if step % 3 else part.discard(next(iter(part), None))


@changes(bytearray, weight=4)
def set_byte(part, step):
    part[0] = step % 256


@changes(Plain, Slotted, Fields, Attrs, Model, weight=5)
def set_attribute(part, step):
    setattr(part, "a" if step % 2 else "extra", [step])


@changes(Plain, Slotted, Fields, weight=2)
def delete_attribute(part, step):
    delattr(part, "b") if hasattr(part, "b") else setattr(part, "b", step)


@changes(np.ndarray, weight=3)
def array_in_place(part, step):
    part += 1


@changes(np.ndarray, weight=3)
def array_metadata(part, step):
    if step % 2:
        part.flags.writeable = False
    else:
        part.shape = part.shape[1:] if part.shape[0] == 1 else (1, *part.shape)


@changes(torch.Tensor, weight=3, gives="writes_tensors")
def tensor_in_place(part, step):
    part.add_(1) if step % 2 else np.add(part.numpy(), 1, out=part.numpy())


@changes(torch.Tensor, weight=3)
def tensor_metadata(part, step):
    if step % 4 == 0:
        part.squeeze_(0) if part.shape[0] == 1 else part.unsqueeze_(0)
    elif step % 4 == 1:
        part.transpose_(0, -1)
    elif step % 4 == 2:
        part.extra = step
    else:
        part.data = part.double()


@changes(torch.Tensor)
def tensor_resized(part, step):
    part.resize_(2) if step % 2 else part.set_(torch.full((3,), float(step)))


def change(self, record):
    if (part := find(record, self.change.kinds)) is not None:
        self.change(part, self.step)


WRITES.add("none", None, 7)


@WRITES(8, needs="changeable", avoids="sent", gives="changes")
def in_place(self, j):
    change(self, self.row(j))


@WRITES(6, needs="changeable other", avoids="sent", gives="changes")
def through_the_other_holder(self, j):
    change(self, self.other[j])


@WRITES(2, needs="changeable", avoids="sent", gives="changes")
def through_a_kept_record(self, j):
    """The record was read in an earlier batch."""
    kept = self.cache.setdefault("kept", deque(maxlen=12))
    kept.append(self.row(j))
    change(self, kept[0])


@WRITES(4, needs="pixels", avoids="sent")
def through_the_base_array(self, j):
    self.pixels[j] += 1


@WRITES(needs="assignable", avoids="sent remembers_ids")
def replace_slot(self, j):
    container, key = self.locate(self, j)
    container[key] = {"a": first_field(container[key]), "b": self.step}


@WRITES(needs="assignable", avoids="sent")
def swap_slots(self, j):
    (one, key), (other, other_key) = self.locate(self, j), self.locate(self, j ^ 1)
    one[key], other[other_key] = other[other_key], one[key]


@WRITES(needs="builtin assignable", avoids="sent stream")
def resize_container(self, j):
    container, key = self.locate(self, j)
    if isinstance(container, dict):
        container[key] = container.pop(key)
    else:
        container.append(container[key]) if self.step % 3 else container.insert(key, container.pop())


@WRITES(avoids="sent")
def cache_records(self, j):
    row = self.row(j)
    self.cache[j] = row, self.cache.setdefault(j, (row,))[0] is row


@WRITES(needs="nested", avoids="sent")
def cache_parts(self, j):
    part = first_field(self.row(j))
    self.cache[j] = part, self.cache.setdefault(j, (part,))[0] is part


@WRITES(3, needs="Data", avoids="sent")
def set_in_a_graph(self, j):
    for part in parts(self.row(j)):
        if type(part).__name__ == "Data":
            part.name = f"{self.step} of {part.num_nodes}"
