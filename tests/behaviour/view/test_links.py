"""An agent leaves a symlink in a writable bind, and a later policy names a path that goes through it."""

import os

import pytest
from support.views import make_files, workspace

from governor import SandboxPolicyError

LANDLOCK = {"use_bubblewrap": False, "use_landlock": True}
REFUSAL = "symlink that leads out of a writable bind"


@pytest.fixture(params=[{}, LANDLOCK], ids=["bubblewrap", "landlock"])
def kind(request):
    return request.param


@pytest.fixture
def outside(on_disk, work):
    (work / "data").symlink_to(on_disk / "outside")
    return make_files(on_disk / "outside", {"deep/key": "secret"})


@pytest.mark.parametrize("name", ["data", "data/deep"])
def test_a_bind_is_not_followed_out_of_a_writable_one(shell, kind, work, outside, name):
    for policy in (workspace(work, ro=[work / name], **kind), workspace(work, work / name, **kind)):
        with pytest.raises(SandboxPolicyError, match=REFUSAL):
            shell("true", policy)
    assert shell("cat data/deep/key", workspace(work, ro=[outside], **kind), cwd=work).stdout == b"secret"
    assert shell(f"cat {work}/data/deep/key", workspace(ro=[work, work / name], **kind)).ok


def test_a_link_that_stays_inside_is_followed(shell, kind, work):
    make_files(work, {"real/a": "a"})
    (work / "link").symlink_to("real")
    assert shell("cat a", workspace(work, work / "link", **kind), cwd=work / "link").stdout == b"a"


def test_the_working_folder_and_home_are_not_followed_into_another_bind(shell, kind, work, outside):
    for options in ({"cwd": work / "data"}, {"env": {"HOME": f"{work}/data"}}):
        with pytest.raises(SandboxPolicyError, match=REFUSAL):
            shell("rm -rf ./* ~/*", workspace(work, outside, **kind), **options)
    assert (outside / "deep/key").exists()


def test_bind_at_and_hide_are_not_followed(shell, work, outside, on_disk):
    other = make_files(on_disk / "other", {"a": ""})
    for changes in ({"bind_at": {other: work / "data"}}, {"hide": [work / "data"]}):
        with pytest.raises(SandboxPolicyError, match=REFUSAL):
            shell("true", workspace(work, ro=[outside, other], **changes))
    assert shell("! ls data/deep", workspace(work, hide=[work / "data"])).ok


def test_a_venvs_link_is_followed_only_to_a_python_installation(shell, kind, work, outside):
    make_files(work, {"venv/pyvenv.cfg": "", "venv/bin/activate": ""})
    python = work / "venv/bin/python"
    python.symlink_to(os.path.realpath("/usr/bin/python3"))
    assert shell(f"{python} -c 'print(1)'", workspace(work, ro=[python], **kind)).stdout == b"1\n"
    python.unlink()
    python.symlink_to(outside / "deep/key")
    with pytest.raises(SandboxPolicyError, match=REFUSAL):
        shell("true", workspace(work, ro=[python], **kind))
