"""The policy's fields, validation and profiles."""

import dataclasses
import fnmatch
import inspect
import math
import os
import pickle
from pathlib import Path

import pytest
from hypothesis import strategies as st
from support.programs import GIB, MIB

from governor import (
    SANDBOX_DEFAULT,
    SANDBOX_OFF,
    SANDBOX_STRICT,
    SANDBOX_WORKSPACE,
    Pool,
    SandboxPolicy,
    SandboxPolicyError,
    run_sandboxed,
)
from governor._client.updates import checked_update
from unit.seeded import for_all

POSITIONAL = {
    **dict.fromkeys(["cpu_seconds", "memory_bytes", "fsize_bytes", "nproc", "nofile"]),
    "core_size": 0,
    "wall_seconds": None,
    "use_bubblewrap": False,
    "bind_ro": (),
    "bind_rw": (),
    "workdir": None,
    "deny_network": False,
    "new_session": True,
}
KEYWORD_ONLY = {
    "cpu_cores": None,
    "swap_bytes": 0,
    "address_space_bytes": None,
    "write_bytes": None,
    "tmp_bytes": None,
    "output_bytes": 16 * MIB,
    "grace_seconds": 1.0,
    "kill_on": ("memory",),
    "keep_env": None,
    "require_cgroup": False,
    "bind_at": (),
    "hide": (),
    "protect_git": False,
    "readonly_root": False,
    "as_owner": False,
    "stack_bytes": None,
    "use_landlock": False,
    "allow_hosts": (),
    "host_ports": (),
    "deny_syscalls": ("keyring", "bpf", "userfaultfd"),
    "memory_reserved_bytes": None,
    "priority": "normal",
    "read_bytes_per_s": None,
    "write_bytes_per_s": None,
    "bind_cow": (),
    "image": None,
    "home": None,
    "env": (),
    "secrets": (),
    "hostname": None,
}
DEFAULTS = POSITIONAL | KEYWORD_ONLY
WHOLE = [name for name in DEFAULTS if name.endswith("_bytes")] + ["nproc", "nofile", "core_size"]
FRACTIONAL = ["cpu_seconds", "wall_seconds", "grace_seconds", "cpu_cores"]
MAY_BE_ZERO = {"core_size", "swap_bytes", "grace_seconds"}


def test_the_fields_their_order_and_their_defaults():
    parameters = inspect.signature(SandboxPolicy).parameters.values()
    assert [(each.name, each.default) for each in parameters] == list(DEFAULTS.items())
    assert [each.name for each in parameters if each.kind is each.KEYWORD_ONLY] == list(KEYWORD_ONLY)


def test_the_profiles():
    assert vars(SANDBOX_OFF) == DEFAULTS
    assert vars(SANDBOX_DEFAULT) == DEFAULTS | {
        "cpu_seconds": 300,
        "memory_bytes": 2 * GIB,
        "fsize_bytes": GIB,
        "nproc": 64,
        "nofile": 1024,
        "wall_seconds": 900,
        "cpu_cores": 2,
        "write_bytes": 10 * GIB,
    }
    assert vars(SANDBOX_STRICT.replace(keep_env=None)) == DEFAULTS | {
        "cpu_seconds": 120,
        "memory_bytes": 512 * MIB,
        "fsize_bytes": 64 * MIB,
        "nproc": 16,
        "nofile": 256,
        "wall_seconds": 300,
        "cpu_cores": 1,
        "write_bytes": GIB,
        "use_bubblewrap": True,
        "deny_network": True,
        "readonly_root": True,
        "bind_ro": tuple(filter(os.path.exists, ["/usr", "/lib", "/lib64", "/etc/resolv.conf"])),
    }


def test_the_workspace_profile():
    assert vars(SANDBOX_WORKSPACE) == vars(SANDBOX_STRICT) | {
        **dict.fromkeys(["use_landlock", "protect_git", "as_owner"], True),
        "memory_bytes": 4 * GIB,
        "memory_reserved_bytes": 256 * MIB,
        "nproc": 1024,
        "cpu_cores": 4,
        "nofile": 65536,
        "write_bytes": 20 * GIB,
        "wall_seconds": 1800,
        "cpu_seconds": None,
        "fsize_bytes": None,
    }


def test_the_strict_profile_keeps_no_secret():
    names = ["PATH", "OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "SSH_AUTH_SOCK", "LC_TOKEN", "https_proxy"]
    assert [name for pattern in SANDBOX_STRICT.keep_env for name in fnmatch.filter(names, pattern)] == ["PATH"]


@pytest.mark.parametrize("name", WHOLE + FRACTIONAL)
def test_a_bad_number_is_refused_by_name(name):
    bad = [True, False, "lots", "", b"1", [1], 1j, math.nan, math.inf, -math.inf, -1, 1 << 64, 10**400, 10**5000]
    bad += ["1", "1G"] * (name in ("nproc", "nofile", "cpu_cores")) + ["1G"] * name.endswith("_seconds")
    bad += [0] * (name not in MAY_BE_ZERO) + [1.5] * (name in WHOLE)
    bad += [None] * (name in ("core_size", "grace_seconds"))
    for value in bad:
        with pytest.raises(SandboxPolicyError, match=name):
            SandboxPolicy(**{name: value})
    for value in [1, 2.0] + [0] * (name in MAY_BE_ZERO) + [1.5] * (name in FRACTIONAL):
        stored = getattr(SandboxPolicy(**{name: value}), name)
        assert stored == value and (name in FRACTIONAL or type(stored) is int)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"bind_ro": ["data"]}, "absolute"),
        ({"bind_rw": [""]}, "absolute"),
        ({"workdir": "~/work"}, "Did you mean"),
        ({"bind_ro": "/usr"}, r"write \['/usr'\]"),
        ({"bind_ro": Path("/usr")}, "list"),
        ({"bind_rw": None}, "list"),
        ({"bind_rw": [3]}, "paths"),
        ({"bind_ro": ["/a\0b"]}, "NUL"),
        ({"deny_network": True}, "use_bubblewrap=True"),
        ({"use_bubblewrap": "no"}, "True or False"),
        ({"new_session": 1}, "True or False"),
        ({"kill_on": "memory"}, "list"),
        ({"kill_on": ["cpu"]}, "memory, pids, output"),
        ({"keep_env": "PATH"}, "list"),
        ({"keep_env": [""]}, "names"),
        ({"memory_bytes": "5s"}, "memory_bytes: '5s' is not a size"),
        ({"memory_bytes": "0G"}, "at least 1"),
        ({"core_size": "none"}, "core_size must be a whole number"),
        ({"hide": ["/repo/.env"]}, "hide needs isolation"),
        ({"protect_git": True}, "protect_git needs isolation"),
        ({"readonly_root": True}, "readonly_root needs isolation"),
        ({"bind_ro": ["/a"], "bind_at": {"/a": "/b"}}, "bind_at needs isolation"),
        ({"hide": [".env"]}, "absolute"),
        ({"as_owner": "yes"}, "True or False"),
        ({"bind_at": {"/a": "/b"}}, "Add it to bind_ro, bind_rw or bind_cow"),
        ({"bind_ro": ["/a"], "bind_at": {"/a": "b"}}, "absolute"),
        ({"bind_ro": ["/a"], "bind_at": ["/a:/b"]}, "map a host path to a path inside"),
        ({"bind_ro": ["/a"], "bind_at": [("/a", "/b"), ("/a", "/c")]}, "two places"),
        ({"allow_hosts": ["example.com"]}, "deny_network=True"),
        ({"host_ports": [11434]}, "deny_network=True"),
        ({"allow_hosts": "example.com"}, "list"),
        ({"deny_syscalls": ["mount"]}, "keyring, bpf"),
        ({"host_ports": [65536]}, "host_ports"),
        ({"memory": 1}, "Did you mean memory_bytes"),
        ({"zzz": 1}, "The fields are cpu_seconds"),
    ],
)
def test_a_bad_field_is_refused_with_its_fix(fields, words):
    with pytest.raises(SandboxPolicyError, match=words):
        SANDBOX_DEFAULT.replace(**fields)


def test_lists_and_paths_are_stored_as_tuples_of_strings():
    given = [Path("/not/there/yet"), b"/b"]
    policy = SandboxPolicy(bind_ro=given, bind_rw={"/d", "/c"}, workdir=Path("/w"), keep_env=iter(["A*"]), kill_on=[])
    given.clear()
    assert policy == SandboxPolicy(
        bind_ro=("/not/there/yet", "/b"), bind_rw=("/c", "/d"), workdir="/w", keep_env=("A*",), kill_on=()
    )


def test_sizes_and_times_may_be_text_wherever_limits_are_given():
    policy = SANDBOX_DEFAULT.replace(memory_bytes="1G", wall_seconds="10m", core_size="4k", cpu_seconds="none")
    assert policy == SANDBOX_DEFAULT.replace(memory_bytes=GIB, wall_seconds=600, core_size=4096, cpu_seconds=None)
    assert Pool("units", memory_bytes="1.5G").memory_bytes == 3 * GIB // 2
    assert checked_update({"write_bytes": "2M", "grace_seconds": "250ms"}) == {
        "write_bytes": 2 * MIB,
        "grace_seconds": 0.25,
    }


def test_an_error_quotes_a_value_briefly_and_without_its_escapes():
    for fields in ({"wall_seconds": "\x1b[2J" + "1s" * MIB}, {"bind_ro": ["\x1b[2J" * MIB]}, {"\x1b[2J": 1}):
        with pytest.raises(SandboxPolicyError) as caught:
            SANDBOX_DEFAULT.replace(**fields)
        assert str(caught.value).isprintable() and len(str(caught.value)) < 1000


@pytest.mark.parametrize("fields", [{"bind_ro": ["/\x1b[2J"]}, {"workdir": "/\x1b[2J"}])
def test_the_error_for_a_missing_path_spells_out_its_escapes(fields):
    with pytest.raises(SandboxPolicyError, match=r"/\\x1b\[2J"):
        run_sandboxed(["true"], SandboxPolicy(**fields))


def test_bind_at_is_stored_as_pairs():
    policy = SANDBOX_STRICT.replace(bind_rw=["/a/"], bind_at={Path("/a"): Path("/work")})
    assert policy.bind_at == (("/a", "/work"),) and {policy} == {policy.replace(bind_at=[["/a", "/work"]])}


def test_landlock_is_isolation_too():
    assert SandboxPolicy(use_landlock=True, deny_network=True, readonly_root=True).deny_network


def test_with_binds_adds_whole_paths_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/made/up")
    policy = SANDBOX_STRICT.with_binds(ro=["~/data", "/usr"], rw=[Path("repo"), "."]).with_binds(rw=["./repo"])
    assert policy == SANDBOX_STRICT.replace(
        bind_ro=(*SANDBOX_STRICT.bind_ro, "/made/up/data"), bind_rw=(str(tmp_path / "repo"), str(tmp_path))
    )


@pytest.mark.parametrize(("binds", "words"), [({"rw": [""]}, "empty path"), ({"ro": "/usr"}, "list")])
def test_with_binds_refuses_what_would_bind_the_wrong_folder(binds, words):
    with pytest.raises(SandboxPolicyError, match=words):
        SANDBOX_STRICT.with_binds(**binds)


def test_a_policy_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        SandboxPolicy().nproc = 1


paths = st.text(st.characters(exclude_characters="\0"), max_size=5).map("/".__add__)
valid_fields = st.fixed_dictionaries(
    {},
    optional={name: st.integers(1, 10**6) for name in WHOLE}
    | {name: st.floats(1, 10**5) for name in FRACTIONAL}
    | {"bind_ro": st.lists(paths, max_size=2), "workdir": st.none() | paths, "use_bubblewrap": st.booleans()},
)


@for_all(valid_fields, valid_fields)
def test_a_policy_is_a_value(fields, changes):
    policy = SandboxPolicy(**fields)
    changed = policy.replace(**changes)
    assert policy == SandboxPolicy(**fields)
    for twin in (SandboxPolicy(**fields | changes), pickle.loads(pickle.dumps(changed)), changed.replace()):
        assert twin == changed and hash(twin) == hash(changed)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3) | paths


@for_all(st.sampled_from(list(DEFAULTS)), scalars | st.lists(scalars | st.lists(scalars), max_size=2), examples=200)
def test_any_value_is_refused_by_name_or_gives_a_hashable_policy(name, value):
    try:
        policy = SandboxPolicy(**{name: value})
    except SandboxPolicyError as error:
        assert name in str(error)
    else:
        assert {policy} == {policy.replace()}
