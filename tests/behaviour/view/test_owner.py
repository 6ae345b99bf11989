"""`as_owner`, on every backend, since a command that isn't root must still get into its cgroup."""

import functools
import os
import subprocess
import tarfile

import pytest
from support.views import git, in_one_run, make_files, workspace

from governor import Sandbox, wrap_with_bubblewrap

USER = (4321, 4322)


@pytest.fixture
def checkout(work):
    """A user's, closed to others, inside a folder that only root may enter."""
    git(make_files(work, {"file": "a"}), "init", "-q")
    subprocess.run(["chown", "-R", f"{USER[0]}:{USER[1]}", work], check=True)
    work.chmod(0o700)
    return work


def owner(path):
    return path.stat().st_uid, path.stat().st_gid


@pytest.mark.root
def test_roots_commands_work_in_a_users_checkout_as_that_user(way, backend, checkout):
    shell = functools.partial(way, backend=backend)
    line = "echo b >>file && git add -A && git commit -qm first && touch new ~/a /tmp/a /var/tmp/a /dev/shm/a"
    result = shell(f"{line} && test -O ~ && whoami >/dev/stderr && id -G", workspace(checkout))
    assert result.ok and result.stdout == b"%d\n" % USER[1], result.stderr
    assert {owner(path) for path in checkout.rglob("*")} == {USER}
    assert not shell(f"echo b >>{checkout}/file", workspace(checkout, as_owner=False), cwd="/tmp").ok


@pytest.mark.root
@pytest.mark.parametrize("is_roots", [True, False])
def test_nothing_of_root_is_left_to_the_command(shell, checkout, is_roots):
    if is_roots:
        os.chown(checkout, 0, 0)
    line = "id -u; grep -E '^Cap(Inh|Prm|Eff|Amb)' /proc/self/status | cut -f 2 | sort -u"
    assert shell(line, workspace(checkout)).stdout.split() == [b"1000" if is_roots else b"%d" % USER[0], b"0" * 16]


@pytest.mark.root
@pytest.mark.verdict
def test_a_command_that_root_puts_in_a_cgroup_keeps_none_of_roots_ids(backend, work):
    os.chown(work, *USER)
    with Sandbox(workspace(work), backend=backend) as box:
        lines = box.run(["grep", "-E", "^([UG]id|CapPrm)", "/proc/self/status"]).stdout.decode().splitlines()
    assert [set(line.split()[1:]) for line in lines] == [{str(USER[0])}, {str(USER[1])}, {"0" * 16}]


@pytest.mark.root
def test_root_unpacks_a_tarball_with_owners(shell, work):
    with tarfile.open(work / "all.tar", "w") as tar:
        member = tarfile.TarInfo("theirs")
        member.uid, member.gid = USER
        tar.addfile(member)
    assert not shell("tar -xf all.tar", workspace(work, as_owner=False)).ok
    assert shell("tar -xf all.tar", workspace(work)).ok
    assert owner(work / "theirs") == (0, 0)


@pytest.mark.root
def test_a_sandbox_reads_and_writes_as_the_owner(backend, checkout):
    make_files(checkout, {"roots": "secret"})
    (checkout / "roots").chmod(0o600)
    with Sandbox(workspace(checkout), backend=backend) as box:
        box.write("sub/made", "text")
        assert owner(checkout / "sub") == owner(checkout / "sub/made") == USER
        with pytest.raises(PermissionError):
            box.read("roots")
        with box.start("echo shown >/dev/stderr", pty=True) as terminal:
            assert terminal.wait(60).exit_code == 0


@pytest.mark.root
def test_a_bare_command_line_acts_as_the_owner(checkout):
    subprocess.run(wrap_with_bubblewrap(["sh", "-c", "touch new ~/a /tmp/a"], workspace(checkout)), check=True)
    assert owner(checkout / "new") == USER


@pytest.mark.root
def test_where_root_cannot_be_disguised_that_is_said(checkout, warned):
    result = in_one_run(f"id -u; cat {checkout}/file", workspace(ro=[checkout / "file"]), backend="portable")
    assert result.stdout == b"0\na" and result.enforced["as_owner"] == "none"
    assert f"a bind lies in {checkout}" in warned.text


@pytest.mark.ordinary_user
def test_an_ordinary_caller_stays_itself(shell, work):
    assert shell("id -u", workspace(work)).stdout == b"%d\n" % os.getuid()
