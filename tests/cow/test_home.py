"""Lasting homes: the policy's `home`, `--home` and `governor home`."""

import os
import subprocess
from pathlib import Path

import pytest
from support.callers import GOVERNOR, call
from support.checkouts import ran
from support.command import json_of, output_of
from support.cow import cow_policy
from support.images import busybox_root, on_image, write_layout
from support.views import make_files
from support.waiting import until

from governor import (
    SANDBOX_DEFAULT,
    SANDBOX_WORKSPACE,
    Sandbox,
    SandboxPolicyError,
    load_config,
    run_sandboxed,
    wrap_with_bubblewrap,
)
from governor.cli import main


@pytest.fixture(autouse=True)
def no_home_is_left():
    yield
    for home in json_of("home", "list"):
        output_of("home", "rm", home["name"])
    folder = Path(os.environ["GOVERNOR_STATE_DIR"], "homes")
    assert not folder.exists() or not os.listdir(folder)


def printed(line, policy, **options):
    result = run_sandboxed(["sh", "-c", line], policy, **options)
    assert result.ok, (result.stderr, result.message)
    return result.stdout.decode()


def names():
    return [home["name"] for home in json_of("home", "list")]


@pytest.mark.slow_in_guest
def test_a_home_lasts_for_those_that_name_it_and_no_others(work, backend):
    policy = cow_policy("overlay", work, home="work")
    printed("echo kept >~/note", policy, backend=backend)
    assert printed("cat ~/note", policy, backend=backend) == "kept\n"
    assert printed("ls -A ~", policy.replace(home="other"), backend=backend) == ""


def test_without_a_name_nothing_lasts(kind, work):
    for home, expected in ((None, ""), ("work", "note\n")):
        printed("echo kept >~/note", cow_policy(kind, work, home=home))
        assert printed("ls -A ~", cow_policy(kind, work, home=home)) == expected


def test_two_agents_share_a_home_and_it_can_be_removed_only_after_both(open_cow, capsys):
    one, other = open_cow(home="shared"), open_cow(home="shared")
    one.write("~/note", "hello")
    assert ran(other, "cat ~/note") == "hello"
    for box in (one, other):
        assert [home["in_use"] for home in json_of("home", "list")] == [True]
        assert main(["home", "rm", "shared"]) == 1
        assert "in use" in capsys.readouterr().err
        assert ran(box, "cat ~/note") == "hello"
        box.close()
    (home,) = json_of("home", "list")
    assert (home["in_use"], home["size_bytes"]) == (False, 5)
    assert Path(home["path"], "note").read_text() == "hello"
    assert "shared" in output_of("home", "list")
    output_of("home", "rm", "shared")
    assert names() == []


def test_a_home_is_in_no_snapshot(open_cow, store):
    box = open_cow(home="work")
    ran(box, "echo early-login >~/note; echo early-work >a")
    snapshot = box.snapshot()
    ran(box, "echo late >~/note; echo late >a")
    box.restore(snapshot)
    assert ran(box, "cat ~/note a") == "late\nearly-work\n"
    assert ran(open_cow(snapshot=snapshot), "ls -A ~") == ""
    with box.fork() as fork:
        assert ran(fork, "cat ~/note") == "late\n"
    for text, status in (("early-work", 0), ("early-login", 1)):
        assert subprocess.run(["grep", "-rqs", "-D", "skip", text, store / "layers"]).returncode == status


def test_a_killed_caller_lets_go_of_its_home(spawn, work):
    caller = spawn([*GOVERNOR, "run", "--home", "work", "--", "sh", "-c", "touch ~/a; echo up; sleep 60"])
    assert caller.stdout.readline() == "up\n"
    assert json_of("home", "list")[0]["in_use"]
    caller.kill()
    until(lambda: not json_of("home", "list")[0]["in_use"])


def test_rm_takes_what_an_agent_has_locked_and_follows_no_link(work):
    printed(f"mkdir -p ~/a/b; ln -s {work} ~/a/link; chmod 0 ~/a/b ~/a", cow_policy("overlay", work, home="odd"))
    assert names() == ["odd"]
    output_of("home", "rm", "odd")
    assert names() == [] and (work / "a").read_text() == "one\n"


def test_bound_settings_appear_in_it_only_while_they_are_bound(kind, work, on_disk, monkeypatch):
    own = make_files(on_disk / "me", {".config/tool/rc": "mine\n"})
    monkeypatch.setenv("HOME", str(own))
    plain = cow_policy(kind, work, home="work")
    with_settings = plain.with_binds(ro=[own / ".config/tool"])
    for _ in range(2):
        assert printed("touch ~/note; cat ~/.config/tool/rc", with_settings) == "mine\n"
    assert printed("ls -A ~", plain) == "note\n"

    printed(f"ln -s {work} ~/.config", plain)
    printed("true", with_settings)
    assert not os.path.lexists(work / "tool")


@pytest.mark.parametrize("user", ["", "app"])
def test_an_image_shares_a_home_with_the_host(on_disk, work, user):
    image = write_layout(on_disk / "image", [busybox_root()], compression="", User=user)
    in_image = on_image(image, home="work")
    printed("echo one >>~/note; mkdir ~/made", in_image)
    printed("echo two >>~/note; touch ~/made/file", cow_policy("overlay", work, home="work"))
    assert printed("echo three >>~/note; cat ~/note", in_image) == "one\ntwo\nthree\n"
    assert printed("ls ~", in_image.replace(home=None)) == ""
    output_of("image", "rm", image)


@pytest.mark.root
def test_roots_home_belongs_to_whom_the_commands_act_as(work, on_disk):
    os.chown(work, 4321, 4321)
    policy = cow_policy("overlay", work, home="theirs")
    assert printed("touch ~/note; stat -c %u ~ ~/note", policy) == "4321\n4321\n"
    with pytest.raises(SandboxPolicyError, match="belongs to uid 4321"):
        printed("true", policy.replace(bind_cow=()))
    assert printed("ls ~", policy) == "note\n"


def test_a_run_that_never_starts_leaves_no_home(work):
    with pytest.raises(FileNotFoundError):
        run_sandboxed(["no-such-program"], cow_policy("overlay", work, home="typo"))
    until(lambda: names() == [])


@pytest.mark.parametrize("name", ["", "..", ".hidden", "a/b", "~/work", "-x", "a\n", "x" * 101, 5, "\x1b[2J"])
def test_a_bad_name_is_refused(name, work, capsys):
    with pytest.raises(SandboxPolicyError, match="home takes a name"):
        cow_policy("overlay", work, home=name)
    assert main(["home", "rm", "--", str(name)]) == 1
    complaint = capsys.readouterr().err
    assert "There is no home" in complaint and "\x1b" not in complaint


def test_what_cannot_have_a_home_says_so(work):
    policy = cow_policy("overlay", home="work")
    with pytest.raises(SandboxPolicyError, match="home needs isolation"):
        SANDBOX_DEFAULT.replace(home="work")
    with pytest.raises(SandboxPolicyError, match="HOME is given"):
        Sandbox(policy, extra_env={"HOME": "/tmp/mine"})
    with pytest.raises(SandboxPolicyError, match="home needs a keeper"):
        wrap_with_bubblewrap(["true"], policy)


def test_it_is_a_config_key_and_a_flag(on_disk):
    config = on_disk / "config.toml"
    config.write_text('[profiles.mine]\nextends = "workspace"\nhome = "work"\n')
    printed("touch ~/note", load_config(config).profile("mine"))
    profile = ["--config", config, "--profile", "mine"]
    for flags, expected in ((["--home", "work"], "note\n"), (profile, "note\n"), ([*profile, "--home", "none"], "")):
        done = call([*GOVERNOR, "run", *flags, "--", "sh", "-c", "ls ~"])
        assert (done.returncode, done.stdout) == (0, expected), done.stderr


def test_a_home_that_is_a_symlink_to_nothing_is_refused(on_disk):
    link = Path(os.environ["GOVERNOR_STATE_DIR"], "homes", "moved")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(on_disk / "unplugged")
    try:
        done = call([*GOVERNOR, "run", "--home", "moved", "--", "true"])
    finally:
        link.unlink()
    assert done.returncode == 125 and "symlink" in done.stderr


def test_a_bind_that_holds_the_state_folder_shows_no_home():
    state = os.environ["GOVERNOR_STATE_DIR"]
    printed("echo token >~/login", SANDBOX_WORKSPACE.replace(home="other"))
    assert Path(state, "homes/other/files/login").exists()
    policy = SANDBOX_WORKSPACE.replace(home="own").with_binds(ro=[state])
    assert printed(f"ls -d {state}/history; ls -A {state}/homes; touch ~/mine", policy) == f"{state}/history\n"
