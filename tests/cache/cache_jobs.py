"""Cached functions and classes that other processes import, and the jobs that those processes run."""

import pickle
import time
from multiprocessing import reduction

from cache_support import note

import flatload
from flatload.ipc.shared_pickle import SharedPickle
from flatload.memory.segment import FileDescriptor


@flatload.shared_cache
def square(log, number, seconds=0.0):
    note(log, number)
    time.sleep(seconds)
    return number * number


def uncached_square(log, number):
    return square.__wrapped__(log, number)


def _multiplier(factor):
    @flatload.shared_cache("1MiB")
    def multiply(log, number):
        note(log, f"{factor}x{number}")
        return factor * number

    return multiply


MULTIPLIERS = [_multiplier(factor) for factor in (2, 3)]


class Scaled:
    def __init__(self, log, factor, length=8):
        self.log, self.factor, self.length = log, factor, length

    def __len__(self):
        return self.length

    @flatload.shared_cache()
    def __getitem__(self, index):
        note(self.log, f"{self.factor}x{index}")
        return self.factor * index


class Squares:
    """Nothing that it holds mentions the cached function."""

    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return square(self.log, index % 8)


def read_squares(log, barrier=None, seconds=0.0):
    if barrier:
        barrier.wait(30)
    assert [square(log, number, seconds) for number in range(4)] == [0, 1, 4, 9]


def read_multipliers(log):
    assert [multiply(log, 5) for multiply in MULTIPLIERS] == [10, 15]


def read_scaled(*datasets):
    for dataset in datasets:
        assert [dataset[index] for index in range(4)] == [dataset.factor * index for index in range(4)]


def clear_squares():
    square.cache_clear()


def send(connection, value, how):
    if how == "pickler":
        connection.send(value)
        return
    handles = SharedPickle.dump(value).descriptors
    connection.send_bytes(pickle.dumps(len(handles)))
    for handle in handles:
        reduction.send_handle(connection, handle.fd, None)


def receive(connection, how):
    message = connection.recv()
    if how == "pickler":
        return message
    return SharedPickle([FileDescriptor(reduction.recv_handle(connection)) for _ in range(message)]).load()
