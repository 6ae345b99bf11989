"""The pure parts of a launch: the plan, the filter's numbers, the choice of a victim, and the table of mounts."""

import ctypes
import dataclasses
import os
import pickle

import pytest
from hypothesis import strategies as st

from governor import SANDBOX_DEFAULT, SANDBOX_WORKSPACE, SandboxPolicyError
from governor._client.request import policy_record
from governor._isolation.bubblewrap.abilities import Abilities
from governor._isolation.bubblewrap.options import options_for
from governor._isolation.choice import plan_for
from governor._isolation.host import BoxPaths, Host
from governor._isolation.syscalls import MACHINES
from governor._linux import mountinfo
from governor._protocol.specs import BoxSpec
from governor._verdict.victims import Load, who_gives_way
from unit.seeded import for_all

MIB = 1 << 20
BARE = Host(1000, 1000, "here", "x86_64")
HOSTS = {"bubblewrap": BARE._replace(bwrap=Abilities("0.8.0")), "landlock": BARE._replace(landlock_abi=6)}
PATHS = BoxPaths(scratch="/var/tmp/not-made")


def spec(policy=SANDBOX_WORKSPACE, **fields):
    env = {b"HOME": b"/nonexistent", b"PATH": b"/usr/bin"}
    return BoxSpec(policy=policy_record(policy.replace(as_owner=False)), env=env, is_lasting=True, **fields)


@pytest.mark.parametrize("kind", HOSTS)
def test_planning_changes_nothing_and_gives_the_same_plan_each_time(kind, tmp_path):
    for name in ("objects", "refs"):
        (tmp_path / ".git" / name).mkdir(parents=True)
    (tmp_path / ".git/HEAD").write_text("ref: refs/heads/main\n")
    before, asked = sorted(tmp_path.rglob("*")), spec(SANDBOX_WORKSPACE.with_binds(rw=[tmp_path]))
    first, second = (plan_for(asked, HOSTS[kind], PATHS) for _ in range(2))
    assert (first.isolation, first.workdir) == (kind, str(tmp_path))
    assert (first.env, first.enforced, first.files) == (second.env, second.enforced, second.files)
    assert sorted(tmp_path.rglob("*")) == before and not os.path.exists(PATHS.scratch)
    assert asked.env[b"HOME"] == b"/nonexistent" != first.env[b"HOME"]
    assert pickle.loads(pickle.dumps(first)).explain(b"cat: /etc/shadow: No such file, Permission denied", "/")
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.workdir = "/"


def test_a_plan_follows_the_host_that_it_is_given():
    host = HOSTS["bubblewrap"]
    plan = plan_for(spec(), host._replace(uid=4242, name="elsewhere"), PATHS)
    assert b":4242:" in plan.files["/etc/passwd"] and b"elsewhere" in plan.files["/etc/hosts"]
    assert plan.filter and "--size" in options_for(plan, None) and not hasattr(plan.view.mounts, "add")
    old = plan_for(spec(), host._replace(bwrap=Abilities("0.4.1"), machine="riscv64"), PATHS)
    assert not old.filter and "--size" not in options_for(old, None)
    assert {name: old.enforced[name] for name in old.warnings} == {"tmp_bytes": "none", "deny_syscalls": "none"}


def test_without_isolation_a_wish_for_a_filter_is_owned_up_to():
    assert not plan_for(spec(SANDBOX_DEFAULT), BARE, BoxPaths()).warnings
    plan = plan_for(spec(SANDBOX_DEFAULT.replace(deny_syscalls=["ptrace"])), BARE, BoxPaths())
    assert plan.enforced == {"deny_syscalls": "none"} and plan.warnings


@pytest.mark.parametrize("kind", HOSTS)
def test_the_plan_is_where_a_view_is_refused(kind):
    with pytest.raises(SandboxPolicyError, match="outside the sandbox's view"):
        plan_for(spec(folder="/var/log"), HOSTS[kind], PATHS)


@pytest.mark.parametrize(
    "architecture", [one for pair in MACHINES.values() for one in pair], ids=lambda one: hex(one.audit)
)
def test_every_number_of_a_system_call_is_libseccomps(architecture):
    resolve = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name_arch
    known = {name: resolve(ctypes.c_uint32(architecture.audit), name.encode()) for name in architecture.numbers}
    # The installed library may be older than the three newest calls.
    newest = {name for name in ("fchmodat2", "setxattrat", "removexattrat") if known[name] == -1}
    assert {name for name in known if known[name] != architecture.numbers[name]} == newest


loads = st.builds(Load, st.integers(0, 200 * MIB), st.integers(0, 100 * MIB), st.booleans(), st.booleans())


@for_all(st.lists(loads, max_size=6), st.integers(0, 300 * MIB))
def test_nobody_gives_way_for_a_larger_command_of_the_same_kind_or_for_abandoned_files(some, abandoned_bytes):
    all_file_bytes = abandoned_bytes + sum(load.file_bytes for load in some)
    sizes = [load.held + load.file_bytes for load in some]
    chosen = who_gives_way(dict(enumerate(some)), 256 * MIB, all_file_bytes)
    if abandoned_bytes > max(sizes, default=0):
        assert chosen is None or some[chosen].has_grown
    elif any(sizes):
        peers = [
            size for size, load in zip(sizes, some, strict=True) if load.is_waited_for == some[chosen].is_waited_for
        ]
        assert sizes[chosen] == max(peers)


def test_a_server_goes_before_a_waited_for_command_only_if_it_is_larger_by_half_of_the_ceiling():
    assert who_gives_way({"server": Load(70), "build": Load(30, is_waited_for=True)}, 100) == "build"
    assert who_gives_way({"server": Load(80), "build": Load(20, is_waited_for=True)}, 100) == "server"


def test_every_escape_in_the_table_of_mounts_is_read():
    line = b"36 35 0:9 /a\\134x2db.slice /s\\040p\\011t\\012n\\134040 rw shared:1 - cgroup2 none rw,nsdelegate\n"
    paths = ("/a\\x2db.slice", "/s p\tt\nn\\040")
    assert mountinfo.parsed(line) == [(*paths, "cgroup2", ("rw", "nsdelegate"), "0:9", "none")]
