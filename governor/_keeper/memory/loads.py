"""Reading what each command holds. This is the one source of input for `who_gives_way`.

A reading is either fresh or sampled. A fresh one asks the backend for the figure that its ceiling counts, and on
`portable` that means reading /proc again. A sampled one reuses the last sample where there is one, and it leaves out
the page cache.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from governor._keeper.command.command import Command
from governor._keeper.memory.tmpfs import TmpfsLedger
from governor._linux.process_tree import ProcessTree
from governor._verdict.victims import Load


def memory_loads(
    commands: Iterable[Command], tmpfs: TmpfsLedger | None, *, is_fresh: bool, grown: Collection[Command] = ()
) -> dict[Command, Load]:
    """Return the bytes that each command holds. `grown` has those whose processes are known to have grown."""
    loads = {}
    for command in commands:
        enclosure = command.enclosure
        size_bytes = (enclosure.current()[0] or 0) if is_fresh else enclosure.memory_use()[0]
        loads[command] = memory_load(command, size_bytes, tmpfs, has_grown=command in grown)
    return loads


def memory_load(command: Command, size_bytes: int, tmpfs: TmpfsLedger | None, has_grown: bool) -> Load:
    """Divide the size that its enclosure gives between processes and files. With no `tmpfs`, no file is told apart."""
    file_bytes = tmpfs.file_bytes_of(command) if tmpfs else 0
    is_writing = tmpfs is not None and command in tmpfs.writers
    # A cgroup is charged for the tmpfs files that it wrote, and a whole box counts them too. Only the size of a
    # sandbox's command on `portable` lacks them, because /proc doesn't show them.
    if command.enclosure.cgroup or not command.enclosure.box:
        file_bytes = min(file_bytes, size_bytes)
        size_bytes -= file_bytes
    return Load(size_bytes, file_bytes, command.is_waited_for, has_grown or is_writing)


def task_loads(commands: Iterable[Command], *, is_fresh: bool) -> dict[Command, Load]:
    """Return the tasks that each command holds."""
    loads = {}
    for command in commands:
        tasks = (command.enclosure.current()[1] or 0) if is_fresh else sampled_tasks(command.tree)
        loads[command] = Load(tasks, is_waited_for=command.is_waited_for)
    return loads


def sampled_tasks(tree: ProcessTree) -> int:
    return sum(process.threads for process in tree.processes)
