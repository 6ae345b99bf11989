"""A handle's command never blocks on a stream that nobody has begun to read, and that output is not lost."""

import asyncio
import os
import subprocess

import pytest

import governor

pytestmark = pytest.mark.backends("portable")
LINES = b"".join(b"%d\n" % number for number in range(1, 100_001))


def by_descriptor(stream):
    fd = stream.fileno()
    return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))


@pytest.mark.parametrize("read", [lambda stream: stream.read(), by_descriptor])
def test_a_late_reader_gets_everything(open_box, read):
    box = open_box()
    with box.start(
        "seq 100000; seq 100000 >&2; touch logged; read -r word; echo $word", stdin=subprocess.PIPE
    ) as server:
        assert box.run("until [ -e logged ]; do sleep 0.01; done", timeout=30).ok
        server.stdin.write(b"last\n")
        server.stdin.flush()
        assert read(server.stdout) == LINES + b"last\n"
        assert server.wait("30s").ok and read(server.stderr) == LINES


def test_what_is_kept_is_bounded(start):
    process = start(["seq", "100000"], output_bytes=1000)
    assert process.wait(30).ok
    result = process.communicate(timeout="30s")
    assert result.stdout.startswith(LINES[:500]) and result.stdout.endswith(LINES[-500:])
    assert result.stdout_dropped == len(LINES) - 1000


def test_a_terminal_does_not_block_either(start):
    process = start(["seq", "100000"], pty=True)
    assert process.wait(60).ok and process.stdout.read().split() == LINES.split()


def test_the_same_with_asyncio(backend):
    async def main():
        argv = ["sh", "-c", "head -c 12M /dev/zero; echo end"]
        async with governor.AsyncSandboxedProcess(argv, governor.SANDBOX_OFF, backend=backend) as process:
            assert (await process.wait("30s")).ok
            assert await process.stdout.read() == bytes(12 << 20) + b"end\n"

    asyncio.run(main())


@pytest.mark.parametrize("timeout", ["soon", [1], float("nan")])
def test_a_bad_timeout_is_named(start, timeout):
    with pytest.raises(governor.SandboxPolicyError, match="timeout"):
        start(["true"]).wait(timeout)
