"""Messages between two real processes."""

import os

import pytest

from flatload.ipc.channel import Channel, ChannelClosedError
from flatload.memory.segment import FileDescriptor, Segment


@pytest.fixture
def echo():
    """A channel to a child that sends each message back."""
    channel, far = Channel.pair()
    if (pid := os.fork()) == 0:
        try:
            theirs = Channel(far)
            while True:
                theirs.send(theirs.receive())
        finally:
            os._exit(0)
    far.close()
    yield channel
    channel.close()
    os.waitpid(pid, 0)


@pytest.mark.parametrize("segments", [0, 1, 252, 253, 254, 300])
@pytest.mark.parametrize("padding", [0, 100_000])
def test_descriptors_arrive_wherever_they_are_in_a_message(echo, segments, padding):
    sent = [Segment.create("test", size) for size in range(segments)]
    echo.send({"padding": b"x" * padding, "segments": sent, "again": sent[:1]})
    got = echo.receive()
    assert got["padding"] == b"x" * padding and got["again"] == got["segments"][:1]
    assert [os.fstat(one.fd).st_ino for one in got["segments"]] == [os.fstat(one.fd).st_ino for one in sent]


def test_a_descriptor_keeps_its_class(echo):
    echo.send([FileDescriptor(os.open(os.devnull, os.O_RDONLY)), Segment.create("test")])
    assert list(map(type, echo.receive())) == [FileDescriptor, Segment]


def test_a_message_that_cannot_be_pickled_leaves_nothing_for_the_next(echo):
    with pytest.raises(TypeError):
        echo.send([Segment.create("test", 1), (number for number in ())])
    echo.send(Segment.create("test", 2))
    assert echo.receive().size == 2


def test_what_was_sent_is_read_before_the_end_is_noticed():
    channel, far = Channel.pair()
    other = Channel(far)
    channel.send("never read")
    other.send("last words")
    other.close()
    assert channel.receive() == "last words"
    with pytest.raises(ChannelClosedError):
        channel.receive()
