"""conda-forge builds Python against an old C library and old kernel headers, so it lacks names that others have."""

import ast
import importlib
import os
import sys
import tempfile
from pathlib import Path

from support.host import CHECKOUT

from governor import SANDBOX_WORKSPACE, Sandbox

# What these hold depends on the headers that Python was built with.
SYSTEM_MODULES = ("errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "termios", "time")
# These have the numbers and the calls that stand in for the missing names.
SUBSTITUTES = ("governor/_linux/constants.py", "governor/_linux/prlimit.py")
ONLY_ON_WINDOWS = {("os", "O_BINARY")}


def names_in(source):
    """Each module and name that the code asks for, whether with a dot, an import or `getattr`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id=module), attr=name):
                yield module, name
            case ast.Call(func=ast.Name(id="getattr"), args=[ast.Name(id=module), ast.Constant(value=name), *_]):
                yield module, name
            case ast.ImportFrom(module=module, names=aliases):
                yield from ((module, alias.name) for alias in aliases)


def lacking_in(source):
    names = {(module.removeprefix("_"), name) for module, name in names_in(source)}
    return [
        f"{module}.{name}"
        for module, name in sorted(names - ONLY_ON_WINDOWS)
        if module in SYSTEM_MODULES and not hasattr(importlib.import_module(module), name)
    ]


def test_governor_uses_no_name_that_this_python_lacks():
    assert Path(sys.prefix, "conda-meta").is_dir()
    control = "os.pidfd_open(getattr(socket, 'TCP_NOTSENT_LOWAT', os.O_RDONLY))"
    assert lacking_in(control) == ["os.pidfd_open", "socket.TCP_NOTSENT_LOWAT"]
    sources = {str(path.relative_to(CHECKOUT)): path.read_text() for path in (CHECKOUT / "governor").rglob("*.py")}
    found = [(path, name) for path, source in sources.items() if path not in SUBSTITUTES for name in lacking_in(source)]
    assert not found, f"Take these from {' or '.join(SUBSTITUTES)}."


def test_a_copy_on_write_folder_is_snapshotted_shown_and_applied(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        monkeypatch.setenv("GOVERNOR_STORE_DIR", f"{top}/store")
        (work := Path(top, "work")).mkdir()
        (work / "file").write_text("old\n")
        with Sandbox(SANDBOX_WORKSPACE.with_binds(cow=[work]), keep_changes=False) as box:
            # With a process alive, a snapshot has to copy the files.
            assert box.run("echo new >file; ln -s file link; sleep 60 &").ok
            snapshot = box.snapshot()
            assert box.run("echo newer >file").ok
            box.restore(snapshot)
            assert b"-old\n+new\n" in box.diff() and (work / "file").read_text() == "old\n"
            box.apply()
        snapshot.remove()
        assert ((work / "file").read_text(), os.readlink(work / "link")) == ("new\n", "file")
