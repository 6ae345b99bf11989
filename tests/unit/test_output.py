"""The head and the tail of a stream, against a model that keeps everything."""

import errno
import os
import random
import select
import subprocess
from unittest.mock import Mock

import pytest
from hypothesis import strategies as st
from support.programs import MIB

from governor._client.output import Kept, Output
from governor._client.pump import Pump
from unit.seeded import for_all


def model(stream, limit_bytes):
    if limit_bytes is None or len(stream) <= limit_bytes:
        return stream, 0
    head, dropped = limit_bytes // 2, len(stream) - limit_bytes
    return stream[:head] + b"\n[... %d bytes dropped ...]\n" % dropped + stream[head + dropped :], dropped


@for_all(st.none() | st.integers(1, 24), st.lists(st.integers(0, 5) | st.integers(0, 60), max_size=12), examples=300)
def test_the_ring_keeps_what_the_model_does(limit_bytes, sizes):
    kept, stream, source = Kept(limit_bytes), b"", random.Random(0)
    for chunk in map(source.randbytes, sizes):
        kept.add(chunk)
        stream += chunk
        assert (kept.value(), kept.dropped_bytes) == model(stream, limit_bytes)


@pytest.mark.parametrize("limit_bytes", [MIB, MIB + 12345])
@pytest.mark.parametrize("has_descriptors", [True, False])
def test_a_flood_from_a_pipe_keeps_what_the_model_does(limit_bytes, has_descriptors, tmp_path, monkeypatch):
    stream, output = random.Random(0).randbytes(5 * MIB + 7), Output(limit_bytes, Mock())
    (tmp_path / "stream").write_bytes(stream)
    with subprocess.Popen(["cat", tmp_path / "stream"], stdout=subprocess.PIPE) as writer:
        fd, fds_before = writer.stdout.fileno(), os.listdir("/proc/self/fd")
        if not has_descriptors:
            monkeypatch.setattr(os, "pipe", Mock(side_effect=OSError(errno.EMFILE, "")))
        pump = Pump({1: fd}, memoryview(b""), output)
        while not pump.step(fd):
            select.select([fd], [], [])
        assert os.listdir("/proc/self/fd") == fds_before
    assert (output.streams[1].value(), output.dropped[0]) == model(stream, limit_bytes)


def test_a_flood_in_packets_loses_no_byte():
    packets, output = [b"%999d\n" % number for number in range(3000)], Output(MIB, Mock())
    read_fd, write_fd = os.pipe2(os.O_DIRECT)
    pump = Pump({1: read_fd}, memoryview(b""), output)
    for start in range(0, len(packets), 10):
        for packet in packets[start : start + 10]:
            os.write(write_fd, packet)
        pump.drain()
    os.close(read_fd)
    os.close(write_fd)
    assert (output.streams[1].value(), output.dropped[0]) == model(b"".join(packets), MIB)


def test_the_keeper_is_told_when_the_limit_is_near_when_it_is_passed_and_at_the_end():
    told = []
    output = Output(4 * MIB, lambda *told_of: told.append(told_of))
    for _ in range(7):
        output.add(2, bytes(MIB))
    output.finish()
    assert told == [((0, 0), False), ((0, MIB), False), ((0, 3 * MIB), True)]


def test_a_little_output_costs_no_message():
    told = []
    output = Output(16 * MIB, lambda *message: told.append(message))
    output.add(1, bytes(MIB))
    output.finish()
    assert told == []
