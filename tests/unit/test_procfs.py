"""The parsers of kernel files, on real files and processes, against psutil."""

import os
import signal

import psutil
import pytest
from hypothesis import strategies as st
from support.programs import MIB
from support.waiting import until

from governor._linux import descendants, files, procfs
from unit.seeded import for_all

KEYS = [b"oom", b"oom_kill", b"oom_group_kill", b"write_bytes", b"cancelled_write_bytes", b"max"]


@for_all(st.dictionaries(st.sampled_from(KEYS), st.integers(0, 2**64)), st.sampled_from([b" ", b":"]), st.booleans())
def test_a_field_is_found_by_its_whole_key(figures, separator, is_padded):
    form = b"%s%s\t  %d kB\n" if is_padded else b"%s%s%d\n"
    data = b"".join(form % (key, separator, figure) for key, figure in figures.items())
    assert [files.field(data, key + separator) for key in KEYS] == [figures.get(key) for key in KEYS]


def test_an_absent_file_is_none_and_not_zero(tmp_path):
    assert files.read(str(tmp_path / "absent")) is None
    assert files.read(str(tmp_path)) is None
    assert files.field(None, b"max ") is None


@pytest.mark.parametrize("size", [0, 2048, 2049, 4096, 4097, 200_000])
def test_a_file_is_read_whole(tmp_path, size):
    (tmp_path / "file").write_bytes(data := os.urandom(size))
    assert files.read(str(tmp_path / "file")) == data


def test_a_list_that_comes_a_page_at_a_time_is_read_whole():
    with open("/proc/self/smaps", "rb") as file:
        last_mapping = [line for line in file if line.endswith(b"]\n")][-1]
    assert last_mapping in files.read("/proc/self/smaps")


@pytest.mark.parametrize("name", [b"plain", b"a b", b") Z 1 1 1 (", b"((", b"a\nb) R", b"\xff)", b"Uid:\t7"])
def test_no_process_name_misleads_the_parser(spawn, tmp_path, name):
    child = spawn("hog 8 say ready sleep 60", link=os.path.join(os.fsencode(tmp_path), name), start_new_session=True)
    found = procfs.process(child.pid)
    assert (found.parent, found.group, found.session, found.threads) == (os.getpid(), child.pid, child.pid, 1)
    assert found.is_alive and not (found.is_thread or found.fresh_fork or found.discards_children)
    assert int(found.size[0]) == psutil.Process(child.pid).memory_info().vms
    assert procfs.name(child.pid) == name
    assert 7 * MIB < procfs.resident_bytes(child.pid)[0] < 9 * MIB
    assert 7 * MIB < procfs.proportional_bytes(child.pid)[0] < 9 * MIB


def test_threads_cpu_time_and_an_ignored_sigchld(spawn):
    child = spawn(f"ignore {signal.SIGCHLD:d} spin 0.05 threads 3 sleep 60")
    found = procfs.process(child.pid)
    assert found.threads == 4 and found.discards_children
    assert 0.03 <= found.cpu_s <= procfs.cpu_clock_ns(child.pid) / 1e9 < 1
    threads = [thread.id for thread in psutil.Process(child.pid).threads()]
    assert [thread for thread in threads if not procfs.process(thread).is_thread] == [child.pid]


def test_a_zombie_is_not_alive_and_a_reaped_process_is_not_there(spawn):
    child = spawn("say ready")
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert not procfs.process(child.pid).is_alive
    child.wait()
    assert [look(child.pid) for look in (procfs.process, procfs.cpu_clock_ns)] == [None, None]


@pytest.mark.parametrize("lists_children", sorted({False, descendants.HAS_CHILDREN_FILES}))
def test_descendants_are_found_parents_first_with_or_without_the_kernels_list(spawn, monkeypatch, lists_children):
    monkeypatch.setattr(descendants, "HAS_CHILDREN_FILES", lists_children)
    earlier = {child.pid for child in psutil.Process().children()}
    assert descendants.all_below(os.getpid(), skip=earlier) == []
    root = spawn("say ready children 2 children 2 sleep 60", start_new_session=True)
    until(lambda: len(psutil.Process(root.pid).children(recursive=True)) == 6)
    found = descendants.all_below(os.getpid(), skip=earlier)
    pids = [member.pid for member in found]
    assert sorted(pids[1:]) == sorted(child.pid for child in psutil.Process(root.pid).children(recursive=True))
    assert all(member.fresh_fork and member.parent in pids[: pids.index(member.pid)] for member in found[1:])
    assert descendants.all_below(os.getpid(), skip=earlier | {root.pid}) == []
