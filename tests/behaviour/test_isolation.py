import os
import shlex
import shutil
import signal
import socket

import pytest
from support.callers import GOVERNOR, call, container, script, words
from support.policies import strict
from support.programs import misbehave, sh

from governor import SANDBOX_STRICT, Outcome, SandboxNotAvailable, SandboxPolicyError, run_sandboxed


@pytest.fixture
def home(monkeypatch, on_disk):
    """A made-up HOME with a secret in it. It is outside /tmp, which the sandbox hides in any case."""
    home = on_disk / "home"
    (home / ".ssh").mkdir(parents=True)
    (home / ".ssh/id").write_text("secret")
    monkeypatch.setenv("HOME", str(home))
    return home


def test_the_callers_home_is_neither_seen_nor_touched(run, home):
    read = sh(f"cat ~/.ssh/id || cat {home}/.ssh/id")
    # The guard keeps the control, and a broken sandbox, away from any real home.
    wipe = sh(f"case ~ in {home} | /home/agent) rm -rf ~;; *) exit 9;; esac; rm -rf {home}; true")
    assert run(read, strict()).stdout == b""
    assert run(wipe, strict()).ok
    assert run(read).stdout == b"secret"
    assert run(wipe).ok and not home.exists()


def test_home_and_tmp_are_empty_writable_and_private(run, name):
    for _ in range(2):
        result = run(sh(f"ls -A ~; ls -A /tmp | grep {name}; touch ~/{name} /tmp/{name}"), strict())
        assert result.ok and result.stdout == b""
    assert not os.path.exists(f"/tmp/{name}")


def test_the_callers_secrets_are_in_no_environment_in_view(run, monkeypatch):
    monkeypatch.setenv("MADE_UP_API_KEY", "hunter2")
    assert b"hunter2" not in run(sh("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline"), strict()).stdout
    assert b"hunter2" in run(["env"]).stdout
    assert b"hunter2" in run(["env"], strict(), extra_env={"MADE_UP_API_KEY": "hunter2"}).stdout


def test_nothing_else_of_etc_or_run_is_in_view(run):
    look = sh(
        "ls -d /etc/fstab /etc/shadow /etc/ssh /etc/ssl/private /run/* /var/[!t]* /root; grep ^daemon: /etc/passwd"
    )
    assert run(look, SANDBOX_STRICT).stdout == b""
    assert b"/etc/shadow" in run(look).stdout


def test_the_hosts_processes_are_out_of_view(run):
    look = sh(f"grep -qa pytest /proc/{os.getppid()}/cmdline /proc/{os.getpid()}/cmdline")
    assert not run(look, strict()).ok
    assert run(look).ok


def test_the_agent_has_no_capabilities(run):
    lines = run(["grep", "-E", "^Cap(Prm|Eff|Amb)", "/proc/self/status"], strict()).stdout.splitlines()
    assert [int(line.split()[1], 16) for line in lines] == [0, 0, 0]


@pytest.mark.parametrize("kind", ["tcp", "abstract"])
def test_deny_network_cuts_off_a_listener(run, name, kind):
    with socket.socket(socket.AF_INET if kind == "tcp" else socket.AF_UNIX) as listener:
        listener.bind(("127.0.0.1", 0) if kind == "tcp" else f"\0{name}")
        listener.listen()
        dial = misbehave(f"{kind} {listener.getsockname()[1] if kind == 'tcp' else name}")
        denied = run(dial, strict())
        assert denied.exit_code == 1 and b"connect" in denied.stderr
        assert run(dial, strict(), deny_network=False).ok
        assert run(dial).ok


@pytest.mark.parametrize("order", [1, -1], ids=["outer-first", "inner-first"])
def test_the_innermost_bind_wins(run, tmp_path, order):
    folders = [tmp_path / path for path in ("rw", "rw/ro", "rw/ro/rw", "rw/ro/rw/ro")]
    folders[-1].mkdir(parents=True)
    policy = strict(*folders[0::2][::order])
    policy = policy.replace(bind_ro=(*policy.bind_ro, *folders[1::2][::order]))
    touch = ["touch", *(folder / "file" for folder in folders)]
    assert run(touch, policy).exit_code == 1
    assert [(folder / "file").exists() for folder in folders] == [True, False, True, False]
    assert run(touch).ok


@pytest.mark.verdict
def test_a_signal_is_read_through_bubblewrap(run):
    result = run(misbehave("raise 11"), strict())
    assert (result.outcome, result.exit_code) == (Outcome.SIGNALED, -signal.SIGSEGV)
    assert run(misbehave("exit 1"), strict()).exit_code == 1


@pytest.mark.parametrize("reach", ["program", "symlink", "interpreter"])
def test_a_program_out_of_view_names_the_path_to_bind(run, tmp_path, reach):
    seen, hidden = tmp_path / "seen", tmp_path / "hidden"
    seen.mkdir()
    hidden.mkdir()
    shutil.copy("/bin/sh", hidden / "sh")
    (seen / "symlink").symlink_to(hidden / "sh")
    (seen / "interpreter").write_text(f"#!{hidden}/sh\n")
    (seen / "interpreter").chmod(0o755)
    argv = [hidden / "sh" if reach == "program" else seen / reach]
    with pytest.raises(SandboxPolicyError, match=str(hidden)) as raised:
        run(argv, strict(seen))
    assert isinstance(raised.value, FileNotFoundError)
    assert run(argv, strict(seen, hidden)).ok


def test_a_cwd_out_of_view_is_an_error_and_not_the_agents_exit(run, on_disk):
    with pytest.raises((SandboxPolicyError, FileNotFoundError), match=str(on_disk)):
        run(["true"], strict(), cwd=on_disk)


def test_a_missing_bwrap_is_never_run_around(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxNotAvailable, match=r"(?i)install.*bubblewrap"):
        run_sandboxed(["/usr/bin/touch", tmp_path / "started"], strict(tmp_path))
    assert not (tmp_path / "started").exists()


def test_an_old_bwrap_is_refused_with_its_version(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo bubblewrap 0.4.0 && exit\n'
        'echo "bwrap: Unknown option --size" >&2; exit 1'
    )
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(SandboxNotAvailable, match=r"(?i)0\.7|newer|too old"):
        run_sandboxed(["true"], strict())


@pytest.mark.also_in_guest
def test_refused_user_namespaces_raise_with_the_cause_and_the_fix():
    unprivileged = container("--uid", "1000", "--cap-drop", "ALL")
    caller = script("""
        from governor import SANDBOX_STRICT
        try:
            print(run_sandboxed(["true"], SANDBOX_STRICT).outcome.value)
        except SandboxNotAvailable as error:
            print("refused:", error)
    """)
    assert words([*unprivileged, *caller], "portable") == ["exited"]
    answer = " ".join(words([*unprivileged, "--disable-userns", *caller], "portable"))
    assert answer.startswith("refused:") and "user namespaces" in answer
    assert "sysctl" in answer or "governor doctor" in answer
    assert "user namespaces" in call([*unprivileged, "--disable-userns", *GOVERNOR, "doctor"]).stdout


@pytest.mark.backends("portable")
def test_the_agents_environment_does_not_act_on_bwrap_itself(run, on_disk):
    # The loader writes its trace wherever this says, and the folder is outside the view.
    variables = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": f"{on_disk}/trace", "EMPTY": ""}
    result = run(sh('echo "$LD_DEBUG/${EMPTY-unset}/"'), strict(), extra_env=variables)
    assert b"libs//\n" in result.stdout and not os.listdir(on_disk)
    assert run(sh("true"), extra_env=variables).ok and os.listdir(on_disk)


def test_the_command_lets_only_named_descriptors_into_the_sandbox(on_disk):
    (on_disk / "file").write_text("hidden")

    def read(profile, line):
        command = shlex.join([*GOVERNOR, "run", "--profile", profile, "--"])
        return call(["bash", "-c", f"{command} {line} 7<{on_disk}"], "portable").stdout

    assert read("strict", "cat /proc/self/fd/7/file") == ""
    assert read("default", "cat /proc/self/fd/7/file") == "hidden"
    assert read("strict", "cat <(echo named)") == "named\n"
