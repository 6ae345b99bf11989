"""From the command's flags to a policy."""

import argparse
import glob
import shlex
import sys

import pytest
from support.programs import GIB, KIB, MIB

from governor import SANDBOX_DEFAULT, SANDBOX_OFF, SANDBOX_STRICT, SANDBOX_WORKSPACE, SandboxPolicyError
from governor.cli import flags

SYSTEM = SANDBOX_STRICT.bind_ro
ISOLATED = {"use_bubblewrap": True, "bind_ro": SYSTEM}
CLOSED = ISOLATED | {"deny_network": True}
CHANGES = {
    "--memory-reserved 256M --priority low": {"memory_reserved_bytes": 256 << 20, "priority": "low"},
    "--read-rate 2M/s --write-rate 1M": {"read_bytes_per_s": 2 << 20, "write_bytes_per_s": 1 << 20},
    "--memory 1G --swap 2G --tmp 3M": {"memory_bytes": GIB, "swap_bytes": 2 * GIB, "tmp_bytes": 3 * MIB},
    "--tasks 5 --cpus 0.5 --open-files 99": {"nproc": 5, "cpu_cores": 0.5, "nofile": 99},
    "--cpu-time 1m --timeout 1h --grace 250ms": {"cpu_seconds": 60, "wall_seconds": 3600, "grace_seconds": 0.25},
    "--write 1k --file-size 2k --output none": {"write_bytes": KIB, "fsize_bytes": 2 * KIB, "output_bytes": None},
    "--address-space 8G --stack 64M": {"address_space_bytes": 8 * GIB, "stack_bytes": 64 * MIB},
    "--core 1M": {"core_size": MIB},
    "--kill-on pids,output --kill-on memory": {"kill_on": ("pids", "output", "memory")},
    "--kill-on none": {"kill_on": ()},
    "--keep-env PATH,'LC_*'": {"keep_env": ("PATH", "LC_*")},
    "--no-new-session --require-cgroup --as-owner": {"new_session": False, "require_cgroup": True, "as_owner": True},
    "--workdir /w --network": {"workdir": "/w"},
    "--isolate": ISOLATED,
    "--no-network": CLOSED,
    "--ro /a --rw /b:/work": ISOLATED | {"bind_ro": (*SYSTEM, "/a"), "bind_rw": ["/b"], "bind_at": {"/b": "/work"}},
    "--hide '/b/**/.env'": ISOLATED | {"hide": ["/b/**/.env"]},
    "--protect-git": ISOLATED | {"protect_git": True},
    "--readonly-root": ISOLATED | {"readonly_root": True},
    "--allow-host example.com,example.net:8443": CLOSED | {"allow_hosts": ["example.com", "example.net:8443"]},
    "--host-port 80 --host-port 11434": CLOSED | {"host_ports": [80, 11434]},
    "--cow /b:/work": ISOLATED | {"bind_ro": SYSTEM, "bind_cow": ["/b"], "bind_at": {"/b": "/work"}},
    "--landlock --rw /b": {"use_landlock": True, "bind_ro": SYSTEM, "bind_rw": ["/b"]},
    "--deny-syscalls bpf,ptrace": ISOLATED | {"deny_syscalls": ("bpf", "ptrace")},
    "--deny-syscalls none": ISOLATED | {"deny_syscalls": ()},
    "--image debian:12": ISOLATED | {"image": "debian:12"},
    "--hostname db": ISOLATED | {"hostname": "db"},
    "--home work": ISOLATED | {"home": "work"},
    "--secret A@a.test,b.test --secret B@b.test": CLOSED | {"secrets": {"A": ["a.test", "b.test"], "B": ["b.test"]}},
    "--landlock --isolate": ISOLATED | {"use_landlock": True},
}


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    """An empty config file."""
    monkeypatch.setenv("GOVERNOR_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.toml").touch()
    return tmp_path / "config.toml"


def policy(line, **options):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    flags.add_policy_flags(parser, **options)
    return flags.policy_from(parser.parse_args(shlex.split(line)))


@pytest.mark.parametrize("line", CHANGES)
def test_a_flag_changes_its_field_and_no_other(line):
    assert policy(f"--profile off {line}") == SANDBOX_OFF.replace(**CHANGES[line])


def test_no_field_lacks_a_flag():
    made = [vars(policy(f"--profile off {line}")) for line in CHANGES]
    unchanged = [name for name, value in vars(SANDBOX_OFF).items() if all(each[name] == value for each in made)]
    assert unchanged == ["env"]  # --env sets the call's variables, which win over the policy's.


def test_flags_undo_what_a_profile_turns_on(config):
    loosened = policy("--profile workspace --network --no-protect-git --no-readonly-root --no-as-owner")
    assert loosened == SANDBOX_WORKSPACE.replace(
        deny_network=False, protect_git=False, readonly_root=False, as_owner=False
    )
    assert policy("--profile workspace --landlock") == SANDBOX_WORKSPACE.replace(use_bubblewrap=False)
    config.write_text("[profiles.a]\nextends = 'strict'\nallow_hosts = ['example.com']")
    assert policy("--profile a --network") == SANDBOX_STRICT.replace(deny_network=False)


def test_flags_add_to_a_profiles_lists_and_keep_its_kind_of_isolation(config):
    config.write_text("[profiles.a]\nuse_landlock = true\nbind_rw = ['/a']\nkeep_env = ['PATH']")
    fields = {"use_landlock": True, "bind_rw": ["/a", "/b"], "keep_env": ["PATH", "CI"]}
    assert policy("--profile a --rw /b --keep-env CI") == SANDBOX_DEFAULT.replace(**fields)


def test_a_files_own_workspace_serves_wherever_that_profile_does(config):
    config.write_text("profiles.workspace.hide = ['/a/.env']")
    own = SANDBOX_WORKSPACE.replace(hide=["/a/.env"])
    for line in ("", f"--config {config}"):
        assert policy(line) == SANDBOX_DEFAULT
        assert policy(line, default_profile="workspace") == policy(f"{line} --profile workspace") == own
        assert policy(f"{line} --rw /a --hide /a/key") == own.replace(bind_rw=["/a"], hide=["/a/.env", "/a/key"])


@pytest.mark.parametrize("line", [line for line, fields in CHANGES.items() if "bind_ro" in fields] + ["--python"])
def test_a_flag_that_needs_isolation_starts_from_the_workspace_profile(line):
    assert policy(line) == policy(f"--profile workspace {line}")


def test_ro_wins_over_a_profiles_writable_bind(config, tmp_path):
    (tmp_path / "link").symlink_to(".")
    config.write_text(f"[profiles.a]\nextends = 'strict'\nbind_rw = ['{tmp_path}/link', '/b']")
    assert policy("--profile a --ro .").bind_rw == ("/b",)


@pytest.mark.parametrize("flag", ["--ro", "--rw"])
@pytest.mark.parametrize("path", ["home", "~", ".", "/", "link", "home/project/..", "home:/work"])
def test_the_home_folder_is_bound_only_when_that_is_meant(tmp_path, monkeypatch, flag, path):
    (tmp_path / "home/project").mkdir(parents=True)
    (tmp_path / "link").symlink_to("home")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(SandboxPolicyError, match="--with-home"):
        policy(f"{flag} {path}")
    assert policy(f"{flag} {path} --with-home") != policy(f"{flag} home/project") != SANDBOX_WORKSPACE


def test_keep_env_adds_to_what_would_be_kept_and_none_empties_that():
    assert policy("--profile default --isolate --keep-env CI").keep_env == (*SANDBOX_STRICT.keep_env, "CI")
    assert policy("--isolate --keep-env none").keep_env == ()


def test_a_path_that_exists_as_typed_is_taken_whole(tmp_path):
    assert policy("--rw a:/b").bind_at == ((f"{tmp_path}/a", "/b"),)
    (tmp_path / "a:/b").mkdir(parents=True)
    assert (policy("--rw a:/b").bind_rw, policy("--rw a:/b").bind_at) == ((f"{tmp_path}/a:/b",), ())
    assert policy("--rw a:/b:/c").bind_at == ((f"{tmp_path}/a:/b", "/c"),)


def test_a_relative_glob_is_not_spoilt_by_the_folders_name(tmp_path, monkeypatch):
    (folder := tmp_path / "[id]").mkdir()
    (folder / "a.env").touch()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    patterns = policy("--hide '*.env' --hide '~/*.env'").hide
    assert {path for pattern in patterns for path in glob.glob(pattern)} == {str(folder / "a.env")}
    assert len(set(patterns)) == 1


def test_python_binds_the_one_on_the_path_or_the_one_named(tmp_path, monkeypatch):
    (tmp_path / "python3").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert policy("--profile strict --python") == SANDBOX_STRICT.with_python(tmp_path / "python3")
    assert policy(f"--profile strict --python {sys.executable}") == SANDBOX_STRICT.with_python()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--rw .:work", "must start with a slash"),
        ("--rw .:/work:ro", "Write --ro .:/work"),
        ("--rw :/work", "empty"),
        ("--ro .:/a --ro .:/b", "two places"),
        ("--hide ''", "empty"),
        ("--network --allow-host example.com", "Drop one"),
        ("--host-port localhost:80", "--host-port: 'localhost:80' is not a number"),
        ("--allow-host ''", "allow_hosts"),
        ("--kill-on disk", "memory, pids, output"),
        ("--stack big", "--stack: 'big' is not a size"),
        ("--grace none", "--grace"),
        ("--python script.py", "not a program"),
        ("--profile ''", "no profile"),
    ],
)
def test_a_mistake_is_named(line, words):
    with pytest.raises(SandboxPolicyError, match=words):
        policy(line)
