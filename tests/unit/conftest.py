import contextlib
import os
import subprocess

import psutil
import pytest
from support.programs import misbehave


@pytest.fixture
def spawn():
    """Start a `misbehave` script without Governor, and await its first line. `link` gives the process another name."""
    children = []

    def spawn(script, link=None, **options):
        argv = misbehave(script)
        if link:
            os.symlink(argv[0], link)
        children.append(subprocess.Popen(argv, executable=link, stdout=subprocess.PIPE, **options))
        assert children[-1].stdout.readline()
        return children[-1]

    yield spawn
    for child in children:
        with child:
            for process in psutil.Process(child.pid).children(recursive=True) if child.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            child.kill()
