"""Calling Governor from a fork of the test, where starting Python again would take longer than the call."""

import multiprocessing
import subprocess
import sys
import tempfile

from governor.cli import main


def in_a_fork(function, *arguments):
    """Gives its exit code."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def governor_command(*words):
    def run():
        sys.stdout = stdout
        sys.stderr = stderr
        sys.exit(main(list(words)))

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        status = in_a_fork(run)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(words, status, stdout.read(), stderr.read())
