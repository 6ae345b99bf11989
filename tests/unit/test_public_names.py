"""What `governor` exports, and the signatures that programs are written against."""

import inspect
import typing
from subprocess import PIPE

import pytest

import governor

NAMES = """
    SANDBOX_DEFAULT SANDBOX_OFF SANDBOX_STRICT SandboxPolicy SandboxResult Outcome LimitHit BudgetWarning Usage
    SandboxKilled SandboxNotAvailable SandboxPolicyError run_sandboxed run_sandboxed_async SandboxedProcess
    AsyncSandboxedProcess Pool load_config run_batch apply_rlimits_in_child detect_isolation_tools wrap_with_bubblewrap
    SANDBOX_WORKSPACE Denial Sandbox AsyncSandbox SandboxGone Shell AsyncShell Held Snapshot Change ApplyConflict
    build_image undo Denied Network AsyncNetwork
""".split()  # noqa: SIM905
RUN_OPTIONS = dict.fromkeys(["stdin", "env", "cwd", "extra_env", "agent", "pool", "backend"])
RUN_OPTIONS |= {"stdout": PIPE, "stderr": PIPE, "pass_fds": (), "keep_changes": True}
REQUIRED = inspect.Parameter.empty


def signature(function):
    """The positional parameters in order, and the keyword-only ones, with their defaults."""
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    return [(each.name, each.default) for each in parameters if each.name not in keywords], keywords


def test_a_star_import_gives_exactly_the_public_names():
    imported = {}
    exec("from governor import *", imported)
    assert imported.keys() - {"__builtins__"} == set(NAMES) == set(dir(governor))
    assert not any(inspect.ismodule(imported[name]) for name in NAMES)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.isupper()])
def test_type_hints_can_be_resolved(name):
    public = getattr(governor, name)
    names = [key for key in dir(public) if key[0] != "_" or key[1] == "_"]
    members = [getattr(member := getattr(public, key), "fget", member) for key in names]
    annotated = [each for each in (public, *filter(inspect.isroutine, members)) if getattr(each, "__annotations__", 0)]
    for each in annotated:
        assert typing.get_type_hints(each).keys() >= each.__annotations__.keys()


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(governor, "run_sandbox")


@pytest.mark.parametrize("name", ["run_sandboxed", "run_sandboxed_async"])
def test_the_signature_of_a_run(name):
    positional = [("argv", REQUIRED), ("policy", governor.SANDBOX_DEFAULT)]
    assert signature(getattr(governor, name)) == (positional, RUN_OPTIONS | {"timeout": None, "on_output": None})


@pytest.mark.parametrize("name", ["SandboxedProcess", "AsyncSandboxedProcess"])
def test_the_signature_and_the_members_of_a_handle(name):
    handle = getattr(governor, name)
    positional = [("argv", REQUIRED), ("policy", REQUIRED)]
    assert signature(handle) == (positional, RUN_OPTIONS | {"pty": False, "on_event": None})
    members = "pid run_id unit cgroup poll wait communicate send_signal terminate kill pause resume update usage"
    assert {member for member in dir(handle) if not member.startswith("_")} == set(members.split())


def test_the_signature_of_a_pool():
    keywords = dict.fromkeys(["memory_bytes", "nproc", "cpu_cores", "max_running"]) | {"overcommit": 1.0}
    keywords |= {"shared_queue": True, "max_hold_seconds": 300}
    assert signature(governor.Pool) == ([("name", REQUIRED)], keywords)


def test_errors_are_caught_by_their_builtin_kinds():
    assert issubclass(governor.SandboxPolicyError, ValueError)
    assert issubclass(governor.SandboxNotAvailable, RuntimeError)


def test_the_tools_are_looked_up_at_the_time_of_the_call(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert governor.detect_isolation_tools() == {"bubblewrap": None, "firejail": None}
    (tmp_path / "bwrap").touch(0o755)
    assert governor.detect_isolation_tools() == {"bubblewrap": str(tmp_path / "bwrap"), "firejail": None}
