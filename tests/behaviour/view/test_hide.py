import os
import shutil

import pytest
from support.views import git, make_files, workspace

from governor import Sandbox, SandboxPolicyError

SECRETS = dict.fromkeys((".env", "a/b/.env", ".dot/.env", "[id]/.env", "keys/id", "keys/more/id"), "secret\n")


@pytest.fixture
def repo(work):
    return make_files(work, SECRETS | {"a/b/code": "public\n"})


def hiding(repo, **changes):
    return workspace(repo, hide=[f"{repo}/**/.env", repo / "keys"], **changes)


@pytest.mark.parametrize("place", [None, "/app"])
def test_what_is_hidden_cannot_be_read(shell, repo, place):
    moved = {"bind_at": {repo: place}} if place else {}
    result = shell("grep -rh . .", hiding(repo, **moved))
    assert result.ok and result.stdout == b"public\n" and result.enforced["hide"] == "namespace"
    assert shell("grep -rh . .", workspace(repo, **moved)).stdout.count(b"secret") == len(SECRETS)


def test_what_is_hidden_cannot_be_changed_or_moved(shell, repo):
    attempts = (
        "echo x >.env; chmod 0 .env; rm .env; mv .env b; ln .env c; mv a/b a/c; mv a d; mv keys e; touch keys/new"
    )
    assert not shell(f"{attempts}; echo more >>a/b/code; rm -rf keys .dot", hiding(repo)).ok
    files = {str(path.relative_to(repo)): path.read_text() for path in repo.rglob("*") if path.is_file()}
    assert files == SECRETS | {"a/b/code": "public\nmore\n"}


@pytest.mark.parametrize("pattern", ["[id]/.env", "[[]id]/.env", "*/.e?v", "[id]/**", "link", "a/../[id]/"])
def test_each_way_to_name_a_file_hides_it(shell, repo, pattern):
    (repo / "link").symlink_to("[id]/.env")
    assert shell("cat '[id]/.env' link a/b/code", workspace(repo, hide=[f"{repo}/{pattern}"])).stdout == b"public\n"


def test_a_file_is_hidden_at_every_place_where_it_shows(shell, repo):
    policy = workspace(repo, ro=[repo / "a"], bind_at={repo / "a": "/elsewhere"})
    line = "cat a/b/.env /elsewhere/b/.env"
    assert shell(line, policy.replace(hide=[f"{repo}/**/.env"])).stdout == b""
    assert shell(line, policy).stdout == b"secret\n" * 2


def test_a_loop_of_symlinks_does_not_hold_up_the_search(shell, repo):
    (repo / "a/up").symlink_to("..")
    (repo / "a/.env").symlink_to(".env")
    assert shell("cat a/up/.env", hiding(repo)).stdout == b""


def test_more_files_than_descriptors_can_be_hidden(shell, work):
    make_files(work, {f"{number}.pem": "secret" for number in range(150)})
    assert shell("cat *.pem; ls | wc -l", workspace(work, hide=[f"{work}/*.pem"], nofile=128)).stdout == b"150\n"


def test_tools_that_walk_the_checkout_still_work(shell, repo):
    git(repo, "init", "-q")
    assert shell("git add -A && tar -cf /tmp/all.tar . && cp -r . /tmp/copy", hiding(repo)).ok


def test_a_pattern_outside_every_bind_is_refused(shell, repo):
    assert shell("true", workspace(repo, hide=[f"{repo}/**/absent"])).ok
    with pytest.raises(SandboxPolicyError, match=r"/app/\.env is in none of the binds"):
        shell("true", workspace(repo, bind_at={repo: "/app"}, hide=["/app/.env"]))


@pytest.mark.parametrize("name", [".env", "keys/more/id"])
def test_hiding_what_git_tracks_is_refused_without_running_its_config(shell, repo, on_disk, name):
    git(repo, "init", "-q")
    git(repo, "add", "a/b/code")
    assert shell("true", hiding(repo)).ok
    git(repo, "add", name)
    git(repo, "config", "core.fsmonitor", f"touch {on_disk}/ran")
    if os.geteuid() == 0:
        os.chown(repo, 12345, 12345)
    with pytest.raises(SandboxPolicyError, match=f"git tracks {repo}/{name}"):
        shell("true", hiding(repo))
    assert not (on_disk / "ran").exists()
    assert shell("cat .env", workspace(repo, hide=[repo / ".env", repo / ".git"])).stdout == b""


def save_by_renaming(path):
    path.with_name("new").write_text("secret\n")
    path.with_name("new").replace(path)


def make_again(path):
    path.unlink()
    path.write_text("secret\n")


def move_away_and_write(path):
    path.rename(path.with_name("backup"))
    path.write_text("secret\n")


def replace_its_folder(path):
    shutil.rmtree(path.parent)
    make_files(path.parent, {path.name: "secret\n"})


@pytest.mark.parametrize("save", [save_by_renaming, make_again, move_away_and_write, replace_its_folder])
@pytest.mark.parametrize("name", ["a/b/.env", "keys/id"])
def test_what_the_host_replaces_is_hidden_again(repo, save, name):
    with Sandbox(hiding(repo, bind_at={repo: "/app"}), backend="portable") as box:
        for _ in range(2):
            save(repo / name)
            result = box.run(f"cat {name}; echo x >{name}; rm {name}; mv {os.path.dirname(name)} moved; echo ran")
            assert result.stdout == b"ran\n" and (repo / name).read_text() == "secret\n"
        assert box.run("touch a/made").ok


def test_box_read_does_not_see_what_the_host_has_replaced(repo):
    with Sandbox(hiding(repo), backend="portable") as box:
        save_by_renaming(repo / ".env")
        assert box.read(".env") == b""


def test_a_named_file_is_hidden_though_it_was_absent_or_a_link_at_the_start(work):
    make_files(work, {"real": "secret\n"})
    (work / "link").symlink_to("real")
    with Sandbox(workspace(work, hide=[f"{work}/**/.env", f"{work}/l*"]), backend="portable") as box:
        save_by_renaming(work / "link")
        save_by_renaming(work / ".env")
        result = box.run("cat .env link real")
        assert result.ok and result.stdout == b""


def test_a_read_only_file_that_the_host_replaces_is_read_only_again(repo):
    with Sandbox(workspace(repo, ro=[repo / "a/b/code"]), backend="portable") as box:
        save_by_renaming(repo / "a/b/code")
        assert box.run("echo x >a/b/code; rm a/b/code; cat a/b/code").stdout == b"secret\n"


def test_a_hidden_working_folder_is_an_error(shell, repo):
    with pytest.raises(SandboxPolicyError, match="hidden by the policy"):
        shell("true", hiding(repo), cwd=repo / "keys")
