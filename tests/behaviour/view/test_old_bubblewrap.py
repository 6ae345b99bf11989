"""bubblewrap before 0.7, simulated. `make old-bubblewrap` runs the other view tests with a real 0.4, setuid too."""

import os
import shutil

import pytest
from support.views import git, make_files, workspace

MISSING = {"0.4.0": "--size | --perms | --chmod", "0.6.1": "--size"}


@pytest.fixture(params=MISSING)
def old_bwrap(request, tmp_path, monkeypatch):
    """The installed bwrap, behind a script that gives an old version and refuses the options which that lacked."""
    (tmp_path / "bwrap").write_text(f"""#!/bin/sh
        [ "$1" = --version ] && echo bubblewrap {request.param} && exit
        for word; do case $word in {MISSING[request.param]}) echo "bwrap: Unknown option $word" >&2; exit 1; esac; done
        exec {shutil.which("bwrap")} "$@"
    """)
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return request.param


def test_an_old_bwrap_isolates_and_says_what_it_cannot_bound(shell, old_bwrap, work, warned):
    git(make_files(work, {".env": "secret"}), "init", "-q")
    line = "cat .env; whoami >/dev/null && ! touch /a && ! touch .git/hooks/a && head -c 2M /dev/zero >/tmp/big"
    result = shell(line, workspace(work, hide=[work / ".env"], tmp_bytes="1M"))
    assert result.ok and not result.stdout and not result.hits
    assert (result.enforced["tmp_bytes"], result.enforced["bind_rw"]) == ("none", "namespace")
    assert f"tmp_bytes is not enforced, since bubblewrap {old_bwrap}" in warned.text
