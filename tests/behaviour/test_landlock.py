"""Landlock as a kind of isolation, the promises that it shares with bubblewrap, and the fall-back to it."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest
from support import host
from support.callers import GOVERNOR, call, container, script, words
from support.host import landlock_abi
from support.places import READING, WRITING, Places, expected_under_landlock
from support.policies import strict
from support.programs import misbehave, sh

from governor import SANDBOX_WORKSPACE, Outcome, Sandbox, SandboxNotAvailable, SandboxPolicyError, run_batch

PORTABLE = pytest.mark.backends("portable")
WORKSPACE = SANDBOX_WORKSPACE.replace(use_bubblewrap=False)
PROJECT = [sys.executable, host.CHECKOUT / "tests/support/project.py"]


def landlock(*writable):
    return strict(*writable).replace(use_bubblewrap=False, use_landlock=True)


@pytest.fixture(params=["bubblewrap", "landlock"])
def isolated(request):
    return strict if request.param == "bubblewrap" else landlock


@pytest.fixture(params=["run", "sandbox"])
def either(request, run, backend):
    """Run one command, alone and then in a sandbox."""

    def in_a_sandbox(argv, policy, **options):
        with Sandbox(policy, backend=backend) as box:
            return box.run(argv, **options)

    return run if request.param == "run" else in_a_sandbox


@pytest.mark.verdict
@pytest.mark.slow_in_guest
@pytest.mark.parametrize("deny_network", [True, False])
def test_exactly_what_this_kernels_abi_allows_works(either, on_disk, deny_network):
    with Places(on_disk) as places:
        policy = landlock(places.writable).with_binds(ro=[places.read_only]).replace(deny_network=deny_network)
        result = either(places.argv, policy)
        assert set(result.stdout.decode().split()) == expected_under_landlock(landlock_abi(), deny_network), result
        assert places.are_untouched()
    assert (result.isolation, result.enforced["bind_rw"]) == ("landlock", "landlock")


@PORTABLE
def test_bubblewrap_refuses_the_same(either, on_disk):
    with Places(on_disk) as places:
        result = either(places.argv, strict(places.writable).with_binds(ro=[places.read_only]))
        worked = set(result.stdout.decode().split())
        assert worked >= READING | WRITING and not worked & {"tcp", "bus", "abstract", "symlink", "outside:read"}
        assert places.are_untouched()


@PORTABLE
def test_home_and_tmpdir_are_private_and_go_at_the_end(either, isolated, on_disk, monkeypatch):
    (on_disk / "secret").write_text("secret")
    monkeypatch.setenv("HOME", str(on_disk))
    line = f'cat {on_disk}/secret; ls -A ~; touch ~/a && echo "$HOME" "$(mktemp)"'
    home, temporary = either(sh(line), isolated()).stdout.decode().split()
    assert not os.path.exists(home) and not os.path.exists(temporary)
    assert os.listdir(on_disk) == ["secret"]


@PORTABLE
def test_no_capability_and_no_other_process_s_environment(either, isolated, spawn):
    neighbour = spawn(misbehave("read"), MADE_UP_API_KEY="hunter2")
    look = sh(f"grep -E '^Cap(Prm|Eff|Amb)' /proc/self/status; cat /proc/{neighbour.pid}/environ /proc/$PPID/environ")
    printed = either(look, isolated()).stdout
    assert printed.split()[1:6:2] == [b"0" * 16] * 3 and b"hunter2" not in printed and b"GOVERNOR" not in printed
    assert b"hunter2" in subprocess.run(["cat", f"/proc/{neighbour.pid}/environ"], capture_output=True).stdout


@PORTABLE
def test_a_program_or_folder_out_of_view_names_the_path_to_bind(either, on_disk, monkeypatch):
    (on_disk / "tool").write_text("#!/bin/sh\n")
    (on_disk / "tool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{on_disk}:/usr/bin:/bin")
    for program in (str(on_disk / "tool"), "tool"):
        with pytest.raises(SandboxPolicyError, match=f"Bind {on_disk}"):
            either([program], landlock())
        assert either([program], landlock(on_disk)).ok
    with pytest.raises(SandboxPolicyError, match=f"Bind {on_disk}"):
        either(["true"], landlock().replace(workdir=on_disk))


@PORTABLE
def test_a_shell_passes_over_a_program_on_path_that_is_out_of_view(either, on_disk, monkeypatch):
    (on_disk / "id").write_text("#!/bin/sh\nexit 9\n")
    (on_disk / "id").chmod(0o755)
    monkeypatch.setenv("PATH", f"{on_disk}:/usr/bin:/bin")
    assert either(["bash", "-c", "id"], landlock()).ok
    assert either(["bash", "-c", "id"], landlock(on_disk)).exit_code == 9


@PORTABLE
@pytest.mark.parametrize(
    "change",
    [{"hide": ["/usr/share"]}, {"bind_at": {"/usr": "/other"}}, {"allow_hosts": ["example.com"]}, {"host_ports": [80]}],
    ids=lambda change: next(iter(change)),
)
def test_what_needs_a_namespace_raises(either, change):
    with pytest.raises(SandboxNotAvailable, match=f"{next(iter(change))} needs bubblewrap"):
        either(["true"], landlock().replace(**change))


@PORTABLE
def test_a_read_only_bind_inside_a_writable_one_raises(either, on_disk):
    (on_disk / "inner").mkdir()
    with pytest.raises(SandboxNotAvailable, match="read-only inside"):
        either(["true"], landlock(on_disk).with_binds(ro=[on_disk / "inner"]))
    both = landlock(on_disk, on_disk / "inner")
    assert either(["touch", "inner/a"], both.replace(bind_ro=[*both.bind_ro, on_disk / "inner"])).ok


@PORTABLE
@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("echo >/tmp/governor-never-made", "$TMPDIR"),
        ("cat /etc/debian_version /var/lib/dpkg/status >/dev/null", "/var/lib/dpkg/status is outside"),
        ("python3 -SIc 'import socket; socket.create_server((\"127.0.0.1\", 0))'", "deny_network=False"),
        ("exit 1", None),
    ],
)
def test_the_message_says_what_landlock_refused(either, line, advice):
    result = either(["sh", "-c", line], landlock())
    assert not result.ok and (advice in result.message if advice else "Landlock" not in result.message), result


@PORTABLE
def test_git_commits_with_the_callers_settings_or_with_none(either, on_disk, monkeypatch):
    (work := on_disk / "work").mkdir()
    (settings := on_disk / ".gitconfig").write_text("[user]\nname = Bound\n")
    monkeypatch.setenv("HOME", str(on_disk))
    commit = ["sh", "-c", "git init -q && git commit -q --allow-empty -m x && git log -1 --format=%an"]
    assert either(commit, WORKSPACE.with_binds(rw=[work])).ok
    assert either(commit, WORKSPACE.with_binds(rw=[work], ro=[settings])).stdout == b"Bound\n"


@pytest.mark.root
def test_root_acts_as_the_owner_of_the_bind(either, on_disk):
    (work := on_disk / "work").mkdir()
    os.chown(work, 4321, 4321)
    with pytest.raises(SandboxNotAvailable, match=rf"chmod o\+x {on_disk}"):
        either(["true"], WORKSPACE.with_binds(rw=[work]))
    on_disk.chmod(0o755)
    result = either(["sh", "-c", "touch new ~/new $TMPDIR/new && id -u >/dev/stderr"], WORKSPACE.with_binds(rw=[work]))
    assert result.stderr == b"4321\n" and (work / "new").stat().st_uid == 4321


@PORTABLE
def test_streams_can_be_opened_by_name_and_a_terminal_works(run, start, on_disk):
    with open(on_disk / "log", "wb") as log:
        assert run(sh("echo out >/dev/stdout"), landlock(), stdout=log).ok
    assert (on_disk / "log").read_text() == "out\n"
    agent = start(sh("echo tty >/dev/tty"), landlock(), pty=True)
    assert agent.communicate().ok


@pytest.mark.slow_in_guest
def test_a_sandbox_keeps_its_files_its_limits_and_its_true_signals(backend, on_disk):
    (on_disk / "secret").write_text("secret")
    with Sandbox(landlock().replace(memory_bytes="32M"), backend=backend) as box:
        box.write("notes/a", "kept")
        assert box.run("cat notes/a").stdout == box.read("notes/a") == b"kept"
        for use in (box.read, lambda path: box.write(path, "")):
            with pytest.raises(PermissionError):
                use(on_disk / "secret")
        assert box.run(misbehave("hog 64 sleep 60")).outcome is Outcome.MEMORY
        assert box.run("exit 137").outcome is Outcome.EXITED
        assert box.run("kill -9 $$").exit_code == -signal.SIGKILL
        with pytest.raises(SandboxNotAvailable):
            box.publish(8000)
    assert not os.path.exists(box.workdir) and (on_disk / "secret").read_text() == "secret"


@pytest.mark.backends("portable", "cgroup")
def test_a_sandbox_works_where_clone3_is_refused(backend):
    caller = script("""
        from governor import SANDBOX_WORKSPACE, Sandbox
        with Sandbox(SANDBOX_WORKSPACE.replace(use_bubblewrap=False)) as box:
            box.write("a", "b")
            result = box.run("cat a; echo; grep ^0:: /proc/self/cgroup")
            content, cgroup = result.stdout.decode().splitlines()
            print(content, result.backend == "portable" or result.run_id in cgroup)
    """)
    assert words([*misbehave("refuse 435 exec"), *caller], backend) == ["b", "True"]


@pytest.mark.also_in_guest
def test_a_command_cannot_kill_its_helpers_or_every_process():
    caller = script("""
        from governor import SANDBOX_WORKSPACE, Sandbox
        policy, line = SANDBOX_WORKSPACE.replace(use_bubblewrap=False), "kill -9 $PPID; kill -9 -1; exit 3"
        print(run_sandboxed(["sh", "-c", line], policy).exit_code)
        with Sandbox(policy) as box:
            print(box.run(line).exit_code, box.run("true").exit_code)
    """)
    # In a PID namespace of its own, so that a failure can end nothing else.
    assert words([*container("--unshare-pid", "--proc", "/proc"), *caller], "portable") == ["3", "3", "0"]


SIGNALS_BY_EVERY_CALL = """
import ctypes, fcntl, os, signal, subprocess, sys

def reaches(send, *arguments):
    try:
        return send(*arguments) != -1
    except OSError:
        return False

def by_pidfd(pid):
    return ctypes.CDLL(None).syscall(424, os.open(f"/proc/{pid}", os.O_RDONLY), signal.SIGCONT, None, 0)

def name_of(pid):
    return open(f"/proc/{pid}/comm").read()

caller = int(sys.argv[1])
helpers = [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and name_of(pid).startswith("governor-")]
assert len(helpers) >= 2
for pid in (*map(int, os.listdir(f"/proc/{caller}/task")), *helpers):
    ways = {"kill": (os.kill, pid, signal.SIGCONT), "pidfd": (by_pidfd, pid)}
    ways["group"] = (os.killpg, os.getpgid(pid), signal.SIGCONT)
    print(*(f"{way}:{name_of(pid)}" for way, call in ways.items() if reaches(*call)))
child = subprocess.Popen(["sleep", "60"])
child.terminate()
leader = subprocess.Popen(["sleep", "60"], start_new_session=True)
os.killpg(leader.pid, signal.SIGKILL)
print(child.wait(), leader.wait(), subprocess.call(["timeout", "0.1", "sleep", "60"]))
"""


@pytest.mark.also_in_guest
def test_no_signal_reaches_the_caller_or_a_helper_but_a_command_can_signal_its_children():
    caller = script(f"""
        import os, threading
        from governor import SANDBOX_WORKSPACE, Sandbox
        os.setsid()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        policy = SANDBOX_WORKSPACE.replace(use_bubblewrap=False)
        argv = ["/usr/bin/python3", "-c", {SIGNALS_BY_EVERY_CALL!r}, str(os.getpid())]
        print(run_sandboxed(argv, policy).stdout.decode())
        with Sandbox(policy) as box:
            print(box.run(argv).stdout.decode())
    """)
    assert words([*container("--unshare-pid", "--proc", "/proc"), *caller], "portable") == ["-15", "-9", "124"] * 2


def test_a_batch_runs_under_landlock(on_disk):
    jobs = [{"id": "in", "argv": ["sh", "-c", "touch $TMPDIR/a"]}, {"id": "out", "argv": ["touch", f"{on_disk}/a"]}]
    results = {job["id"]: job for job in run_batch(jobs, landlock(), backend="portable")}
    assert [results["in"]["ok"], results["out"]["exit_code"], results["out"]["isolation"]] == [True, 1, "landlock"]


@pytest.fixture(params=["no bwrap", "no user namespaces"])
def poor_host(request, tmp_path):
    """A command prefix and variables."""
    if request.param == "no user namespaces":
        return container("--uid", "1000", "--cap-drop", "ALL", "--disable-userns"), {}
    return container("--ro-bind", "/dev/null", os.path.realpath("/usr/bin/bwrap")), {"PATH": "/usr/bin"}


def test_a_project_builds_unchanged_with_one_warning(poor_host):
    prefix, env = poor_host
    done = call([*prefix, *PROJECT], "portable", env=env)
    assert done.stdout == "landlock portable\n", done.stderr
    (warning,) = [line for line in done.stderr.splitlines() if "cpu_cores" not in line]
    assert "Landlock" in warning and "protect_git" not in warning and "governor doctor" in warning


def test_bubblewrap_is_preferred_where_it_works():
    assert words(PROJECT, "portable") == ["bubblewrap", "portable"]


def test_use_bubblewrap_alone_never_falls_back(poor_host):
    prefix, env = poor_host
    done = call([*prefix, *GOVERNOR, "run", "--profile", "strict", "--", "echo", "ran"], "portable", env=env)
    assert done.stdout == "" and "bubblewrap" in done.stderr


def test_with_neither_kind_nothing_runs_and_both_causes_are_named(tmp_path):
    run_workspace = [*GOVERNOR, "run", "--profile", "workspace", "--", "/bin/echo", "ran"]
    done = call([*misbehave("refuse 444 exec"), *run_workspace], "portable", env={"PATH": tmp_path})
    assert done.stdout == "" and "bwrap is not on PATH" in done.stderr and os.strerror(errno.ENOSYS) in done.stderr


@PORTABLE
def test_what_is_not_enforced_is_owned_up_to(run):
    enforced = run(["true"], WORKSPACE, tmp_bytes="1M").enforced
    assert [enforced[name] for name in ("protect_git", "tmp_bytes", "deny_network")] == ["guard", "none", "landlock"]


def test_doctor_says_which_kind_the_workspace_gets_and_how_to_get_the_better_one(poor_host):
    prefix, env = poor_host
    checks = json.loads(call([*prefix, *GOVERNOR, "doctor", "--json"], env=env).stdout)["checks"]
    bubblewrap, landlock, workspace = (
        next(check for check in checks if check["name"] == name)
        for name in ("bubblewrap", "landlock", "workspace profile")
    )
    assert (bubblewrap["ok"], landlock["ok"], workspace["detail"]) == (False, True, "It gets Landlock.")
    assert f"ABI {landlock_abi()}" in landlock["detail"] and "which paths exist" in landlock["detail"]
    assert bubblewrap["fix"] in workspace["fix"]
