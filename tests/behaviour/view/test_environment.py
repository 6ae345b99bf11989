"""Variables and settings agree with the view."""

import os
import subprocess

import pytest
from support.views import SYSTEM_PATH, make_files, workspace


@pytest.mark.parametrize("readonly_root", [True, False])
@pytest.mark.parametrize("kind", ["outside", "elsewhere", "read-only", "absent", "a link outside"])
def test_tmpdir_can_always_be_written(shell, work, on_disk, kind, readonly_root):
    (on_disk / "link").symlink_to(work)
    others = {"outside": on_disk / "x", "elsewhere": "/scratch/x", "read-only": "/usr/lib", "absent": work / "absent"}
    variables = dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME"), str(others.get(kind, on_disk / "link")))
    line = 'mktemp && mkdir -p "${XDG_CACHE_HOME:-$HOME/.cache}/tool"'
    assert shell(line, workspace(work, readonly_root=readonly_root), extra_env=variables).ok


def test_a_tmpdir_that_works_is_kept(shell, work):
    assert shell("mktemp", workspace(work), extra_env={"TMPDIR": str(work)}).ok and len(os.listdir(work)) == 1


def test_a_variable_that_would_point_at_nothing_is_left_out(shell, work, warned):
    make_files(work, {"ca.pem": ""})
    variables = {"SSL_CERT_FILE": f"{work}/ca.pem", "MINE": str(work)}
    line = 'echo "${SSL_CERT_FILE-unset} $MINE"'
    assert shell(line, workspace(ro=[work]), extra_env=variables).stdout.decode() == f"{work}/ca.pem {work}\n"
    assert "SSL_CERT_FILE" not in warned.text
    assert shell(line, workspace(), extra_env=variables).stdout.decode() == f"unset {work}\n"
    assert "SSL_CERT_FILE is not passed on" in warned.text


def test_bound_settings_are_also_in_the_private_home(shell, work, monkeypatch):
    files = {"dotfiles/git": "[user]\nname = Bound", ".config/tool/rc": "rc\n", ".cache/tool/kept": "", ".ssh/id": ""}
    monkeypatch.setenv("HOME", str(make_files(work, files)))
    (work / ".gitconfig").symlink_to("dotfiles/git")
    policy = workspace(work / ".cache/tool", ro=[work / ".gitconfig", work / ".config/tool"])
    line = "git config user.name; cat ~/.config/tool/rc; mkdir ~/.config/other && touch ~/.cache/tool/new && ls -A ~"
    assert shell(f"{line}; rm -rf ~/.??*", policy).stdout == b"Bound\nrc\n.cache\n.config\n.gitconfig\n"
    assert sorted(os.listdir(work / ".cache/tool")) == ["kept", "new"]


@pytest.mark.parametrize("is_bound", [False, True], ids=["unbound", "bound-alone"])
def test_an_active_venv_out_of_view_draws_advice_that_works(shell, on_disk, monkeypatch, warned, is_bound):
    venv = on_disk / "venv"
    (on_disk / "python3").symlink_to("/usr/bin/python3")  # As pyenv's and uv's, it is outside both /usr and the venv.
    subprocess.run([on_disk / "python3", "-m", "venv", "--without-pip", venv], check=True)
    (venv / "bin/python3").unlink()
    (venv / "bin/python3").symlink_to(on_disk / "python3")
    monkeypatch.setenv("PATH", f"{venv}/bin:{SYSTEM_PATH['PATH']}")
    policy, line = workspace(ro=[venv] * is_bound), "python3 -c 'import sys; print(sys.prefix)'"
    assert shell(line, policy.with_python(venv / "bin/python3")).stdout.decode() == f"{venv}\n"
    assert shell("true", policy).ok and "with_python" not in warned.text
    assert shell(line, policy).stdout == shell(line, policy).stdout == b"/usr\n"
    assert warned.text.count(f"with_python('{venv}/bin/python3'), or --python") == 1
