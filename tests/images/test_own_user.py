"""An image whose own user isn't root, at work in the caller's project."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.images import BUSYBOX, entry, folder, on_image, tar_of
from support.sandboxes import said

from governor import SandboxPolicyError, Snapshot, run_sandboxed

MANY_IDS = pytest.mark.many_ids
COMMIT = "git -c user.name=A -c user.email=a@b.example commit -qam"


def hosts_git():
    git = shutil.which("git", path="/usr/bin")
    libraries = re.findall(r"/\S+", subprocess.run(["ldd", git], capture_output=True, text=True).stdout)
    return tar_of(*(entry(path, Path(path).read_bytes(), mode=0o755) for path in (git, *libraries)))


def owners_and_modes(paths):
    return {path: (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode) for path in paths}


@pytest.fixture(params=["callers", pytest.param("another's", marks=pytest.mark.root)])
def project(request, work):
    subprocess.run(f"git init -q && git add a && {COMMIT} first", shell=True, cwd=work, check=True)
    (work / "a").chmod(0o600)
    work.chmod(0o700)
    if request.param != "callers":
        subprocess.run(["chown", "-R", "4321:4322", work], check=True)
    return work


@pytest.mark.parametrize("bind", ["bind_rw", "bind_cow"])
def test_it_edits_and_commits_and_the_hosts_files_keep_their_owner_and_mode(make_image, open_image, project, bind):
    before = owners_and_modes([project, project / "a", project / ".git", project / ".git/config"])
    box = open_image(make_image(hosts_git(), User="app"), **{bind: [project]})
    edit = f"echo two >>a && mkdir made && echo new >made/b && git add made && {COMMIT} second"
    assert said(box, f"{edit} && id -u && stat -c %U:%G . a") == "1000 app:app app:app"
    box.write("written", "text")
    assert said(box, "id -u; echo root >roots; git log --format=%s", user="root") == "0 second first"
    assert owners_and_modes(before) == before
    box.close()
    if bind == "bind_cow":
        assert (project / "a").read_text() == "one\n"
        Snapshot.get(box.id).apply()
    assert (project / "a").read_text() == "one\ntwo\n" and owners_and_modes(before) == before
    made = [project / name for name in ("made", "made/b", "written", "roots")]
    assert {ids[:2] for ids in owners_and_modes(made).values()} == {before[project][:2]}


@pytest.mark.slow_in_guest
def test_it_does_so_in_a_one_off_run_on_every_backend(make_image, work, backend):
    policy = on_image(make_image(User="app"), bind_rw=[work])
    result = run_sandboxed(["sh", "-c", "echo two >>a && id -u >/proc/1/fd/1"], policy, backend=backend)
    assert result.stdout == b"1000\n" and (work / "a").read_text() == "one\ntwo\n"


def test_it_may_be_a_number_that_the_image_does_not_list(make_image, open_image, work):
    assert said(open_image(make_image(User="4242"), bind_rw=[work]), "touch b; stat -c %u:%g a b") == "4242:0 4242:0"


@MANY_IDS
def test_it_gains_no_right_in_the_image(make_image, open_image, project):
    lower = tar_of(entry("gone"), entry("emptied/old"), entry("others", owner=1001), folder("roots", 0o700))
    upper = tar_of(entry(".wh.gone"), entry("emptied/.wh..wh..opq"), entry("srv/id", BUSYBOX.read_bytes(), mode=0o4755))
    image = make_image(lower, upper, User="app")
    listing = "id; find /bin /emptied /home /others /srv /etc/[hp]* | sort | busybox xargs stat -c '%n %u:%g %a' / /etc"
    box = open_image(image, bind_rw=[project])
    assert said(box, listing, user="root") == said(open_image(image), listing, user="root")
    assert said(box, "ls /gone /emptied/old 2>/dev/null | wc -l") == "0"
    attempts = ("touch /new", "touch /etc/new", "echo >>/etc/hosts", "echo >>/bin/busybox", "ls /roots", "rm /others")
    assert [attempt for attempt in attempts if box.run(attempt).ok] == []
    assert said(box, "touch ~/own /tmp/own; id -G") == "1000 50" and not box.run("cat a", user="other").ok


def test_snapshots_and_forks_keep_who_owns_what(make_image, open_image, work):
    box = open_image(make_image(User="app"), bind_cow=[work])
    assert box.run("echo two >a; echo own >~/note").ok
    snapshot = box.snapshot()
    box.run("echo three >a")
    box.restore(snapshot)
    with box.fork() as fork:
        for each in (box, fork):
            assert said(each, "echo more | cat >>a; cat a ~/note; stat -c %U a ~/note") == "two more own app app"
    with box.start(["sh", "-c", "whoami >/dev/tty; touch a"], pty=True) as process:
        result = process.communicate()
    assert result.ok and b"app" in result.stdout


@MANY_IDS
def test_the_layers_are_copied_once_and_only_for_a_writable_bind(make_image, open_image, work, store):
    image = make_image(User="app")
    plain = open_image(image, bind_ro=[work])
    assert len(os.listdir(store / "layers")) == 2  # The image's, and the sandbox's own.
    assert run_sandboxed(["touch", "a"], on_image(image, bind_rw=[work])).ok
    with_copy = owners_and_modes((store / "layers").iterdir())
    box = open_image(image, bind_rw=[work])
    assert len(with_copy) == 3 and len(set((store / "layers").iterdir()) - with_copy.keys()) == 1
    with pytest.raises(SandboxPolicyError, match="Open a new sandbox from the snapshot"):
        box.restore(plain.snapshot())
