"""Where binds appear, and what can be written beside them."""

import os
import subprocess

import pytest
from support.views import in_one_run, make_files, workspace

from governor import SANDBOX_STRICT, SandboxPolicyError, run_sandboxed, wrap_with_bubblewrap


def test_a_moved_bind_is_only_at_its_new_place(shell, work):
    result = shell(f"pwd; echo made >file; test ! -e {work}", workspace(work, bind_at={work: "/src/app"}))
    assert result.ok and result.stdout == b"/src/app\n" and result.enforced["bind_at"] == "namespace"
    assert (work / "file").read_text() == "made\n"
    assert shell(f"test -e {work}/file", workspace(work)).ok


@pytest.mark.parametrize("named", ["inside", "host", "workdir"])
def test_the_folder_of_a_moved_bind_may_be_named_either_way(shell, work, named):
    (work / "sub").mkdir()
    policy = workspace(work, bind_at={work: "/app"}, workdir="/app/sub" if named == "workdir" else None)
    cwd = {"inside": "/app/sub", "host": work / "sub"}.get(named)
    assert shell("pwd", policy, cwd=cwd).stdout == b"/app/sub\n"
    with pytest.raises((SandboxPolicyError, FileNotFoundError), match="/app/absent"):
        shell("pwd", policy, cwd="/app/absent")


def test_a_program_is_found_in_a_moved_bind(work):
    make_files(work, {"bin/tool": "#!/app/bin/shell\necho ran"})
    (work / "bin/tool").chmod(0o755)
    (work / "bin/shell").symlink_to("/bin/sh")
    policy = workspace(work, bind_at={work: "/app"})
    for name in ("/app/bin/tool", "bin/tool", "tool"):
        assert run_sandboxed([name], policy, extra_env={"PATH": "/app/bin"}).stdout == b"ran\n"
    with pytest.raises(FileNotFoundError, match="bound at /app/bin/tool"):
        run_sandboxed([work / "bin/tool"], policy)


def test_a_bind_moves_into_another_only_over_what_exists(shell, work, on_disk):
    data = make_files(on_disk / "data", {"file": "data"})
    policy = workspace(work, ro=[data], bind_at={data: work / "data"})
    with pytest.raises(SandboxPolicyError, match="must be an existing folder"):
        shell("true", policy)
    assert not os.listdir(work)
    (work / "data").mkdir()
    assert shell("cat data/file && ! touch data/file", policy).stdout == b"data"


def test_two_binds_cannot_share_a_place(work, on_disk):
    with pytest.raises(SandboxPolicyError, match="puts both"):
        in_one_run("true", workspace(work, ro=[on_disk], bind_at={work: "/app", on_disk: "/app/"}))


@pytest.mark.parametrize("parent", ["/tmp", "/var/tmp", "/srv"])
def test_a_write_beside_a_bind_is_refused_and_not_lost(shell, work, parent):
    policy = workspace(work, bind_at={work: f"{parent}/projects/app"})
    refused = shell("echo a > ../notes", policy)
    assert refused.exit_code == 1 and "readonly_root" in refused.message and "projects/notes" in refused.message
    assert shell("echo a > ../notes", policy.replace(readonly_root=False)).ok


def test_a_read_only_root_leaves_the_usual_places_writable(shell, work):
    line = (
        "for f in . /tmp /var/tmp /dev/shm ~ / /etc /home /var /dev /usr; do touch $f/x && echo -n y || echo -n n; done"
    )
    assert shell(line, workspace(work)).stdout == b"yyyyynnnnnn"


def test_without_readonly_root_a_run_can_write_all_over_its_private_root():
    line = "mkdir /opt /var/lib /etc/app && mktemp -p /var/tmp"
    assert in_one_run(line, SANDBOX_STRICT.replace(readonly_root=False)).ok
    assert not in_one_run(line, SANDBOX_STRICT).ok


def test_a_bind_that_adds_nothing_is_not_a_border(shell, work):
    make_files(work, {"inner/file": "a"})
    assert shell(
        "ln inner/file link && sed -i s/a/b/ inner/file", workspace(work, work / "inner", work / "inner/file")
    ).ok
    assert (work / "inner/file").read_text() == "b"


def test_too_many_mounts_are_refused_at_once(work):
    folders = [work / str(number) for number in range(501)]
    for folder in folders:
        folder.mkdir()
    with pytest.raises(SandboxPolicyError, match="may have 500"):
        in_one_run("true", workspace(ro=folders))
    assert in_one_run("true", workspace(ro=[work, *folders])).ok


def test_a_device_in_a_read_only_bind_draws_a_warning(shell, warned):
    assert shell("head -c 1 /dev/zero", workspace("/dev/zero")).stdout == b"\0" and "device" not in warned.text
    assert not shell("head -c 1 /dev/zero", workspace(ro=["/dev/zero"])).ok
    assert "Move /dev/zero to bind_rw" in warned.text


@pytest.mark.parametrize("tight", [{"nofile": 16}, {"fsize_bytes": 1024}, {"tmp_bytes": 4096}], ids=str)
def test_the_systems_files_are_there_under_tight_limits(tight):
    line = "cksum /etc/services /etc/ld.so.cache /etc/os-release"
    assert in_one_run(line, workspace(**tight)).stdout == subprocess.run(line, shell=True, capture_output=True).stdout


def test_a_bare_command_line_holds_the_same_view(work):
    make_files(work, {".env": "secret"})
    policy = workspace(work, bind_at={work: "/app"}, hide=[work / ".env"])
    argv = wrap_with_bubblewrap(["sh", "-c", "cat .env; touch /notes file ~/file; pwd; ls ~ /notes"], policy)
    assert subprocess.run(argv, capture_output=True).stdout == b"/app\n/home/agent:\nfile\n"
    assert (work / "file").exists()
