"""A sync can take seconds, and the caller's event loop must go on meanwhile."""

import subprocess
import sys

import pytest

COUNT_TURNS = """
import os, threading, time
from governor._linux.writeback import sync_file_system

syncing = threading.Thread(target=sync_file_system, args=[os.open("/proc", os.O_RDONLY)])
syncing.start()
turns = 0
while syncing.is_alive():
    time.sleep(0.02)
    turns += 1
print(turns)
"""


@pytest.mark.native
@pytest.mark.root
def test_other_threads_go_on_during_a_sync():
    slowed = ["strace", "-f", "--seccomp-bpf", "-e", "trace=syncfs", "-e", "inject=syncfs:delay_enter=1s"]
    done = subprocess.run([*slowed, sys.executable, "-c", COUNT_TURNS], capture_output=True, text=True, check=True)
    assert "DELAYED" in done.stderr
    assert int(done.stdout) > 2
