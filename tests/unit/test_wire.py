"""Messages, descriptors and errors between processes, over real sockets."""

import errno
import os
from contextlib import closing, contextmanager

import pytest
from hypothesis import strategies as st

from governor import SandboxNotAvailable, SandboxPolicyError, errors
from governor._protocol import wire
from unit.seeded import for_all

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
messages = st.lists(scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.text(), scalars), max_size=3).map(
    tuple
)


@contextmanager
def channels():
    ours, fd = wire.Channel.pair()
    with closing(ours), closing(wire.Channel.adopt(fd)) as theirs:
        yield ours, theirs


@for_all(messages, st.binary(max_size=8), examples=40)
def test_a_message_is_decoded_only_when_whole(message, rest):
    data = wire.encode(message)
    assert wire.decode(data + rest) == (message, rest)
    assert all(wire.decode(data[:end]) == (None, data[:end]) for end in range(len(data)))


@for_all(st.lists(messages, max_size=4), st.integers(1, 40), examples=40)
def test_messages_arrive_however_the_stream_is_cut(sent, step):
    stream, received = b"".join(map(wire.encode, sent)), []
    with channels() as (ours, theirs):
        for start in range(0, len(stream), step):
            ours.socket.send(stream[start : start + step])
            received += theirs.receive()
        assert received == sent and theirs.is_open


def test_a_message_larger_than_the_socket_never_blocks_and_brings_its_descriptors_once(tmp_path):
    large, received = ("run", os.urandom(2 << 20)), []
    with channels() as (ours, theirs), open(tmp_path / "file", "w") as file:
        assert not ours.post(large, [file.fileno()] * wire.MOST_FDS)
        assert not ours.post(("next",))
        while len(received) < 2:
            ours.flush()
            received += theirs.receive(wait=True)
        assert received == [large, ("next",)] and ours.backlog_bytes == 0
        assert len(theirs.fds) == wire.MOST_FDS
        assert all(os.path.sameopenfile(fd, file.fileno()) and not os.get_inheritable(fd) for fd in theirs.fds)


@pytest.mark.parametrize("padding_bytes", [0, 1 << 20], ids=["in the socket", "in the backlog"])
def test_each_of_two_queued_messages_brings_its_own_descriptor(tmp_path, padding_bytes):
    received = []
    with channels() as (ours, theirs):
        ours.post(("padding", bytes(padding_bytes)))
        for name in ("first", "second"):
            with open(tmp_path / name, "w") as file:
                ours.post((name,), [file.fileno()])
        assert bool(ours.backlog_bytes) == bool(padding_bytes)
        while len(received) < 3:
            ours.flush()
            received += theirs.receive(wait=True)
        assert received[1:] == [("first",), ("second",)]
        inodes = [(tmp_path / name).stat().st_ino for name in ("first", "second")]
        assert [os.fstat(fd).st_ino for fd in theirs.fds] == inodes


def test_closing_a_channel_closes_the_descriptors_that_nobody_took():
    before = os.listdir("/proc/self/fd")
    with channels() as (ours, theirs):
        ours.send(("connect",), [ours.fd])
        assert theirs.receive(wait=True) and theirs.fds
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize("was_read", [True, False])
def test_the_end_of_the_stream_tells_whether_the_request_was_read(was_read):
    with channels() as (ours, theirs):
        ours.send(("run",))
        if was_read:
            theirs.receive(wait=True)
        theirs.close()
        assert (ours.receive(wait=True), ours.is_open, ours.was_reset) == ([], False, not was_read)
        with pytest.raises(ConnectionError):
            ours.send(("run",))


@pytest.mark.parametrize(
    "error",
    [
        SandboxPolicyError("bad"),
        SandboxNotAvailable("missing"),
        errors.OutsideViewError("hidden"),
        FileNotFoundError(errno.ENOENT, "No such file", "prog\udcff"),
        OSError(errno.ENOEXEC, "Exec format error"),
        OSError("no number"),
    ],
    ids=ascii,
)
def test_an_error_keeps_its_kind_and_its_words(error):
    arrived = errors.unpack(wire.decode(wire.encode(errors.pack(error)))[0])
    assert (type(arrived), str(arrived)) == (type(error), str(error))
