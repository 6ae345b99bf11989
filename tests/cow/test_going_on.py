"""`governor run --from`, and what a run says about the folder that it starts in."""

import asyncio
import re

import pytest
from support.callers import GOVERNOR, call
from support.checkouts import ran, sh
from support.command import output_of
from support.cow import cow_policy
from support.images import busybox_root, write_layout

from governor import AsyncSandbox, SandboxGone, Snapshot

COMMIT = "git -c user.name=Agent -c user.email=agent@example.org commit -qam"


def run(folder, line, *flags, backend=None, status=0):
    done = call([*GOVERNOR, "run", *flags, "--", "sh", "-c", line], backend, cwd=folder)
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.slow_in_guest
@pytest.mark.backends("portable", "systemd")
def test_a_run_goes_on_from_the_last_ones_files(work, backend):
    run(work, "echo monday >>a", "--cow", ".", backend=backend)
    done = run(work, "echo tuesday >>a; cat a", "--from", "last", backend=backend)
    assert done.stdout == "one\nmonday\ntuesday\n" and "has changed" not in done.stderr
    assert (work / "a").read_text() == "one\n"


@pytest.mark.parametrize("isolation", ["--isolate", "--landlock"])
def test_the_work_of_both_days_lands(repo, isolation):
    first = run(repo, f"echo monday >>a; {COMMIT} Monday", "--cow", ".", isolation)
    first_id = re.search(r"governor diff (\w+)", first.stderr)[1]
    assert run(repo, "cat a", "--cow", ".").stdout == "one\n"
    run(repo, f"echo tuesday >>b; {COMMIT} Tuesday", "--from", first_id, isolation)
    assert call([*GOVERNOR, "apply", "last"], cwd=repo).returncode == 0
    assert (
        sh(repo, "git log --format=%s; git status -s; cat a b") == "Tuesday\nMonday\nfirst\none\nmonday\ntwo\ntuesday\n"
    )


@pytest.mark.parametrize(
    ("users_doing", "named"),
    [
        ("echo mine >src/deep/d", "'src/deep/d'"),
        ("rm b", "'b'"),
        ("mkdir new; touch new/file", "'new'"),
        ("git commit -q --allow-empty -m Mine", "another commit"),
        ("touch a b; git status; mkdir build; touch build/out; cp b copy; mv copy b", None),
    ],
)
def test_it_says_whether_the_users_folder_has_changed(repo, users_doing, named):
    run(repo, "echo monday >>a", "--cow", ".")
    sh(repo, users_doing)
    done = run(repo, "cat b src/deep/d", "--from", "last")
    assert done.stdout == "two\nfour\n"
    said = [line for line in done.stderr.splitlines() if "has changed since" in line]
    assert len(said) == (1 if named else 0), done.stderr
    assert all(named in line for line in said)


def test_a_linked_worktrees_new_commit_is_noticed(repo, on_disk):
    sh(repo, "git worktree add -q ../linked")
    run(on_disk / "linked", "echo monday >>a", "--cow", ".")
    assert "has changed" not in run(on_disk / "linked", "true", "--from", "last").stderr
    sh(on_disk / "linked", "git commit -q --allow-empty -m Mine")
    assert "another commit" in run(on_disk / "linked", "true", "--from", "last").stderr


def test_it_goes_on_from_a_folder_that_is_gone(work, on_disk):
    run(work, "echo monday >>a", "--cow", ".")
    work.rename(on_disk / "moved")
    done = run(on_disk, "cat a", "--from", Snapshot.list()[-1].id)
    assert done.stdout == "one\nmonday\n" and "no longer at" in done.stderr


def test_a_sandboxs_snapshot_brings_its_private_folders(open_cow, work):
    box = open_cow()
    ran(box, "echo work >a; echo home >~/note; echo tmp >${TMPDIR:-/tmp}/note")
    isolation = "--isolate" if box.run("true").isolation == "bubblewrap" else "--landlock"
    box.snapshot("monday")
    done = run(work, "cat a ~/note ${TMPDIR:-/tmp}/note", "--from", "monday", isolation)
    assert done.stdout == "work\nhome\ntmp\n"


def test_a_snapshot_brings_its_image(open_cow, work, on_disk):
    image = write_layout(on_disk / "image", [busybox_root()], compression="")
    box = open_cow(image=image, use_bubblewrap=True)
    ran(box, "echo installed >/srv/tool")
    box.snapshot("monday")
    output_of("image", "rm", image)
    assert run(work, "cat /srv/tool", "--from", "monday").stdout == "installed\n"


def test_what_it_cannot_go_on_from_is_refused_with_the_fix(box, work, on_disk):
    assert "governor snapshot" in run(work, "true", "--from", box.id, status=125).stderr
    assert "governor snapshots" in run(work, "true", "--from", "typo", status=125).stderr
    box.snapshot("monday")
    assert "needs isolation" in run(work, "true", "--from", "monday", "--profile", "off", status=125).stderr
    (on_disk / "other").mkdir()
    assert "same folders" in run(on_disk / "other", "true", "--from", "monday", "--cow", ".", status=125).stderr


@pytest.mark.parametrize("bind", ["--cow", "--rw"])
def test_a_run_in_a_subfolder_names_the_folder_to_start_in(repo, bind):
    done = run(repo / "src", "! git status", bind, ".")
    assert sum(f"start in {repo}." in line for line in done.stderr.splitlines()) == 1
    assert "start in" not in run(repo / "src", "git status", bind, "..").stderr
    assert "start in" not in run(repo, "git status", bind, ".").stderr


def test_async_with_takes_a_fork_a_command_and_an_attached_sandbox(work):
    async def main():
        async with AsyncSandbox(cow_policy("overlay", work)) as box:
            await box.write("a", "parent")
            async with box.fork() as fork:
                assert await fork.read("a") == b"parent"
            with pytest.raises(SandboxGone):
                await fork.run("true")
            for fork in await asyncio.gather(box.fork(), asyncio.create_task(box.fork())):
                async with fork:
                    assert (await fork.run("true")).ok
            async with box.start("sleep 60") as process:
                pass
            assert (await process.wait()).outcome == "cancelled"
            async with AsyncSandbox.attach(box.id) as attached:
                assert await attached.read("a") == b"parent"

    asyncio.run(main())
