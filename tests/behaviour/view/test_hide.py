import pytest
from support.views import git, make_files, workspace

from governor import SandboxPolicyError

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


def test_a_pattern_outside_every_bind_draws_a_warning(shell, repo, warned):
    assert shell("true", workspace(repo, hide=[f"{repo}/**/absent"])).ok and "hide" not in warned.text
    assert shell("true", workspace(repo, bind_at={repo: "/app"}, hide=["/app/.env"])).ok
    assert "/app/.env is in none of the binds" in warned.text


def test_a_hidden_working_folder_is_an_error(shell, repo):
    with pytest.raises(SandboxPolicyError, match="hidden by the policy"):
        shell("true", hiding(repo), cwd=repo / "keys")
