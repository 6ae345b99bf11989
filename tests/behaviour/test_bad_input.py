import pytest
from support.callers import GOVERNOR, call
from support.leftovers import footprint, growth, runs_left
from support.waiting import until

from governor import SandboxNotAvailable, SandboxPolicyError, run_sandboxed


def mistakes(folder):
    """For each mistake: argv, keywords, the error, and a word that its text must hold."""
    touch = ["touch", str(folder / "started")]
    gone = str(folder / "gone")
    (folder / "plain").touch()
    (folder / "orphan").write_text("#!/no/such/interpreter\n")
    (folder / "garbage").write_bytes(b"\0\1\2\3")
    (folder / "crlf").write_bytes(b"#!/bin/sh\r\n")
    for program in ("orphan", "garbage", "crlf"):
        (folder / program).chmod(0o755)
    return {
        "empty argv": ([], {}, SandboxPolicyError, "argv"),
        "string for argv": (" ".join(touch), {}, SandboxPolicyError, "list"),
        "number in argv": ([*touch, 3], {}, SandboxPolicyError, "argv"),
        "NUL in argv": ([*touch, "a\0b"], {}, SandboxPolicyError, "NUL"),
        "NUL in env": (touch, {"env": {"A": "a\0b"}}, SandboxPolicyError, "NUL"),
        "NUL in cwd": (touch, {"cwd": "/a\0b"}, SandboxPolicyError, "NUL"),
        "= in a variable's name": (touch, {"extra_env": {"A=B": "c"}}, SandboxPolicyError, "A=B"),
        "number in env": (touch, {"extra_env": {"PORT": 80}}, SandboxPolicyError, "PORT"),
        "a number for stdin": (touch, {"stdin": 5}, SandboxPolicyError, "bytes"),
        "closed descriptor": (touch, {"pass_fds": [999]}, (SandboxPolicyError, OSError), "999"),
        "negative limit": (touch, {"memory_bytes": -1}, SandboxPolicyError, "memory_bytes"),
        "network without bubblewrap": (touch, {"deny_network": True}, SandboxPolicyError, "use_bubblewrap"),
        "missing bind": (touch, {"use_bubblewrap": True, "bind_ro": ["/usr", gone]}, SandboxPolicyError, gone),
        "missing workdir": (touch, {"workdir": gone}, SandboxPolicyError, gone),
        "missing cwd": (touch, {"cwd": gone}, FileNotFoundError, gone),
        "file for cwd": (touch, {"cwd": folder / "plain"}, NotADirectoryError, "plain"),
        "missing program": (["no-such-program"], {}, FileNotFoundError, "no-such-program"),
        "missing interpreter": ([folder / "orphan"], {}, FileNotFoundError, "/no/such/interpreter"),
        "CRLF script": (["./crlf"], {"cwd": folder}, FileNotFoundError, "line endings"),
        "not executable": ([folder / "plain"], {}, PermissionError, "plain"),
        "not a program": ([folder / "garbage"], {}, OSError, "garbage"),
        "unknown pool": (touch, {"pool": "no-such-pool"}, SandboxPolicyError, "no-such-pool"),
    }


def test_each_mistake_gets_a_clear_error_and_leaves_nothing(run, backend, tmp_path, name):
    assert run(["true"]).ok
    baseline = footprint()
    wrong = {}
    for mistake, (argv, keywords, kind, word) in mistakes(tmp_path).items():
        try:
            wrong[mistake] = run(argv, agent=name, **keywords)
        except Exception as error:
            if not isinstance(error, kind) or word not in str(error):
                wrong[mistake] = error
    assert not wrong
    assert not (tmp_path / "started").exists()
    assert run(["touch", tmp_path / "started"]).ok and (tmp_path / "started").exists()
    until(lambda: not runs_left(backend, name) and not growth(baseline))


def test_something_else_for_a_policy_is_refused():
    with pytest.raises(SandboxPolicyError, match="SandboxPolicy"):
        run_sandboxed(["true"], {"memory_bytes": 1 << 20})


def test_an_unknown_backend_is_refused_with_the_choices(monkeypatch):
    with pytest.raises(SandboxPolicyError, match=r"docker.*portable|portable.*docker"):
        run_sandboxed(["true"], backend="docker")
    monkeypatch.setenv("GOVERNOR_BACKEND", "docker")
    with pytest.raises(SandboxPolicyError, match="docker"):
        run_sandboxed(["true"])
    assert run_sandboxed(["true"], backend="portable").ok


@pytest.mark.kernel
@pytest.mark.parametrize("root", [".", "gone"])
def test_a_root_that_is_no_cgroup_is_refused_and_left_alone(monkeypatch, tmp_path, root):
    monkeypatch.setenv("GOVERNOR_CGROUP_ROOT", str(tmp_path / root))
    with pytest.raises(SandboxNotAvailable, match=str(tmp_path)):
        run_sandboxed(["touch", tmp_path / "started"], backend="cgroup")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("config", "\n```toml\n", "line 2: this is a Markdown code fence"),
        ("config", "[profiles.a]\nnproc\xa0= 3\n", "line 2: column 6 has a no-break space"),
        ("config", "[profiles.a]\nnproc = \u201c3\u201d\n", "line 2: column 9 has a left double quotation mark"),
        ("jobs", "\n```json\n", "line 2: this is a Markdown code fence"),
        ("jobs", '\n{"id": 1,\xa0"argv": ["true"]}', "line 2: column 10 has a no-break space"),
        ("jobs", '\n{"id": 1,}', "line 2: "),
    ],
)
def test_text_that_was_pasted_from_a_page_is_named_with_one_line_number(tmp_path, name, text, said):
    (path := tmp_path / name).write_text(text)
    command = ["run", "--config", path, "true"] if name == "config" else ["batch", path, "--out", tmp_path / "out"]
    complaint = call([*GOVERNOR, *command]).stderr.replace(str(path), "")
    assert said in complaint and "line 1" not in complaint
