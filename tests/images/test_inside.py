"""What a command sees and may do in an image."""

import asyncio
import os
import stat

import pytest
from support import callers
from support.images import BUSYBOX, entry, folder, link, on_image, tar_of, write_layout
from support.sandboxes import said
from support.waiting import until

from governor import (
    SANDBOX_DEFAULT,
    AsyncSandbox,
    Sandbox,
    SandboxedProcess,
    SandboxNotAvailable,
    SandboxPolicyError,
    Snapshot,
    run_batch,
    run_sandboxed,
    wrap_with_bubblewrap,
)

MANY_IDS = pytest.mark.many_ids


def test_the_image_is_the_root_and_all_of_it_is_writable_and_private(open_image):
    first, second = open_image(), open_image()
    assert (
        said(first, "id -u; test ! -e /usr/bin/python3 && echo x >/bin/new && echo y >/tmp/t && cat /bin/new") == "0 x"
    )
    assert said(second, "ls /bin/new /tmp/t 2>/dev/null | wc -l") == "0"
    enforced = first.run("true").enforced
    assert enforced["image"] == "overlay" and not enforced.keys() & {"readonly_root", "tmp_bytes"}


def test_its_variables_and_its_folder_apply_and_none_of_the_callers(make_image, monkeypatch):
    monkeypatch.setenv("LANG", "callers")
    monkeypatch.setenv("TERM", "vt100")
    policy = on_image(make_image(Env=["A=image", "B=image", "PATH=/bin"], WorkingDir="/made/here"))
    script = ["sh", "-c", "echo $A $B $PATH $HOME $TERM ${LANG-none} $PWD"]
    assert (
        run_sandboxed(script, policy, extra_env={"B": "given"}).stdout
        == b"image given /bin /root vt100 none /made/here\n"
    )
    assert run_sandboxed(["pwd"], policy, cwd="/srv").stdout == b"/srv\n"
    with pytest.raises(SandboxPolicyError, match="/nowhere is not in the image"):
        run_sandboxed(["pwd"], policy, cwd="/nowhere")
    with pytest.raises(FileNotFoundError):
        run_sandboxed(["python3"], policy)


def test_the_command_runs_the_images_own_program_unless_it_is_given_one(make_image):
    run = [*callers.GOVERNOR, "run", "--image", make_image(Entrypoint=["echo", "entry"], Cmd=["own"])]
    assert callers.words(run) == ["entry", "own"]
    assert callers.words([*run, "--", "echo", "given"]) == ["given"]


def test_an_image_needs_no_shell_and_no_folders(on_disk):
    image = write_layout(on_disk / "bare", [tar_of(entry("echo", BUSYBOX.read_bytes(), mode=0o755))])
    with Sandbox(on_image(image)) as box:
        assert box.run(["/echo", "hello"]).stdout == b"hello\n"
        box.write("/tmp/a", "b")
        with pytest.raises(SandboxNotAvailable, match="needs bash or sh"):
            box.run("true")


def test_a_shell_works_without_bash(box):
    shell = box.shell()
    shell.run("cd /srv; export A=kept")
    assert shell.run("echo $PWD $A").stdout == b"/srv kept\n"


@MANY_IDS
def test_each_call_can_act_as_another_user(box):
    assert said(box, "id -u; id -G; echo $HOME >/dev/stdout", user="app") == "1000 1000 50 /home/app"
    assert said(box, "id -u; id -g", user=4242) == "4242 0" and said(box, "id -g", user="app:staff") == "50"
    assert said(box, "id -u; id -G") == "0 0"
    box.write("~/note", "mine", user="app")
    assert said(box, "stat -c %u /home/app/note") == "1000" and box.read("/home/app/note", user="app") == b"mine"
    with pytest.raises(PermissionError):
        box.read("/home/app/note", user="other")
    with pytest.raises(PermissionError):
        box.write("/etc/new", "x", user="app")
    assert not box.run("chown app /etc/passwd", user="app").ok
    assert box.shell(user="app").run("whoami; touch /dev/shm/a").stdout == b"app\n"
    with box.start(["whoami"], user="other", pty=True) as process:
        assert b"other" in process.communicate().stdout
    exec_ = [*callers.GOVERNOR, "exec", box.id, "--user", "app", "--workdir", "~", "--env", "A=b", "--quiet", "--"]
    assert callers.words([*exec_, "sh", "-c", "whoami; pwd; echo $A"]) == ["app", "/home/app", "b"]
    with pytest.raises(SandboxPolicyError, match="no user 'ghost'"):
        box.run("true", user="ghost")


@MANY_IDS
def test_the_images_own_user_applies_and_setuid_programs_work(make_image, open_image):
    box = open_image(make_image(tar_of(entry("srv/su", BUSYBOX.read_bytes(), mode=0o4755)), User="app"))
    assert said(box, "whoami") == "app" and said(box, "whoami", user="root") == "root"
    box.run("echo 'root::0:0::/root:/bin/sh' >/etc/passwd; echo 'app:x:1000:1000::/:/bin/sh' >>/etc/passwd", user=0)
    assert said(box, "/srv/su root -c 'id -u'") == "0" and not box.run("/bin/su root -c true").ok


@pytest.mark.one_id
def test_with_one_id_installers_succeed_and_another_user_raises_with_the_fix(box):
    assert box.run("touch /a && chown 1000:50 /a && mknod /b c 1 3 && mkfifo /c && test -p /c && su app -c true").ok
    with pytest.raises(SandboxNotAvailable, match="usermod --add-subuids"):
        box.run("true", user="app")


def test_only_an_image_has_other_users():
    with Sandbox() as box, pytest.raises(SandboxPolicyError, match="Give its policy an image"):
        box.run("true", user="root")


def test_a_server_can_listen_on_port_80(box):
    assert said(box, "echo served >/srv/index.html; httpd -p 80 -h /srv; wget -qO- http://localhost/") == "served"


def test_its_root_has_no_right_on_the_host(open_image, work):
    box = open_image(bind_ro=[work])
    # Each sets the value that is there already, so it would do no harm if it worked.
    attempts = (
        f"touch {work}/a",
        "chmod 666 /dev/null",
        "chmod 444 /proc/version",
        "cat /proc/sys/vm/swappiness >/proc/sys/vm/swappiness",
        "mknod /disk b 7 0 && head -c1 /disk",
        "busybox mount -t tmpfs none /srv",
    )
    assert [attempt for attempt in attempts if box.run(attempt).ok] == []
    assert box.run(f"cat {work}/a >/dev/null; kill -9 -1; true").ok and box.run("true").ok


@MANY_IDS
def test_what_its_users_leave_in_a_writable_bind_goes_to_the_owner(open_image, work):
    if os.geteuid() == 0:
        os.chown(work, 4321, 4321)
    owner = work.stat().st_uid
    box = open_image(bind_rw=[work])
    assert said(box, "stat -c %u . /bin/busybox /etc/hosts /home/app; touch roots /new; chmod 777 .") == "0 0 0 1000"
    assert box.run("mkdir -m 700 own && touch own/file && chmod 4755 own/file", user="app").ok
    assert (work / "roots").stat().st_uid == owner != (work / "own").stat().st_uid
    box.close()
    assert {path.stat().st_uid for path in (work / "own", work / "own/file")} == {owner}
    assert not (work / "own/file").stat().st_mode & stat.S_ISUID


@MANY_IDS
def test_changes_are_those_of_bind_cow_alone_and_are_applied_as_the_owners(open_image, work):
    box = open_image(bind_cow=[work])
    assert box.run("touch /elsewhere; mkdir -m 700 own; echo new >own/file; chmod 600 own/file; chown -R app own").ok
    assert [change.path for change in box.changes()] == [f"{work}/own/file"]
    box.close()
    kept = Snapshot.get(box.id)
    assert b"+new" in kept.diff()
    kept.apply()
    assert {path.stat().st_uid for path in work.rglob("*")} == {os.geteuid()}


def test_a_bind_may_lie_behind_the_images_links_and_hide_works(make_image, open_image, work):
    (work / "key").write_text("secret")
    image = make_image(tar_of(folder("real"), link("way", "/real")))
    box = open_image(image, bind_cow=[work], bind_at={work: "/way/work"}, hide=[work / "key"])
    before = box.snapshot()
    assert said(box, "cat /real/work/a /way/work/key; echo two >a") == "one"
    box.restore(before)
    (work / "new").write_text("newer")
    os.rename(work / "new", work / "key")
    assert said(box, "cat /real/work/a /way/work/key") == "one"


@pytest.mark.parametrize("has_a_server", [False, True])
def test_snapshots_and_forks_cover_the_image(box, has_a_server):
    box.run("echo kept >/etc/new; chmod 4755 /etc/new; rm /bin/wc" + "; sleep 200 &" * has_a_server)
    snapshot = box.snapshot()
    box.run("rm -rf /*")
    with pytest.raises(FileNotFoundError):
        box.run("true")
    box.restore(snapshot)
    check = "cat /etc/new; stat -c %a /etc/new; test -e /bin/wc || echo gone; head -c1 /dev/zero >/dev/null"
    assert said(box, check) == "kept 4755 gone"
    with box.fork() as fork:
        assert said(fork, check + "; echo forked >/etc/new") == "kept 4755 gone"
    assert box.read("/etc/new") == b"kept\n"


def test_a_snapshot_keeps_its_image_and_fits_no_other(make_image, open_image):
    image = make_image(tar_of(entry("version", b"first")))
    snapshot = open_image(image).snapshot()
    callers.words([*callers.GOVERNOR, "image", "rm", image])
    newer = open_image(make_image(tar_of(entry("version", b"second"))))
    assert newer.read("/version") == b"second" and open_image(image, snapshot=snapshot).read("/version") == b"first"
    with pytest.raises(SandboxPolicyError, match="another version"):
        newer.restore(snapshot)
    with pytest.raises(SandboxPolicyError, match="Give it the same image"):
        Sandbox(snapshot=snapshot)


def test_asyncio_and_batches_take_an_image(make_image):
    image = make_image(WorkingDir="/srv")

    async def main():
        async with AsyncSandbox(on_image(image)) as box:
            return await box.run("pwd", user=0)

    assert asyncio.run(main()).stdout == b"/srv\n"
    jobs = [
        {"id": 1, "argv": ["pwd"], "policy": {"image": image}},
        {"id": 2, "argv": ["cat", "given"], "files": {"given": "text"}, "policy": {"image": image}},
        {"id": 3, "argv": ["pwd"], "policy": {"image": image + ":missing"}},
    ]
    records = {record["id"]: record for record in run_batch(jobs)}
    assert (records[1]["stdout"], records[2]["stdout"]) == ("/srv\n", "text")
    assert "no tag 'missing'" in records[3]["message"]


def test_what_cannot_show_an_image_says_so(make_image):
    with pytest.raises(SandboxNotAvailable, match="An image needs bubblewrap"):
        Sandbox(on_image(make_image(), use_bubblewrap=False))
    with pytest.raises(SandboxPolicyError, match="image needs isolation"):
        SANDBOX_DEFAULT.replace(image="debian")
    with pytest.raises(SandboxPolicyError, match="image needs a keeper"):
        wrap_with_bubblewrap(["true"], on_image("debian"))


@pytest.fixture
def binds(work, on_disk):
    """The policy's fields for `work` as that kind of bind. `discard`, `diff` and `fork` need a `bind_cow` beside it."""
    (other := on_disk / "other-project").mkdir()
    return lambda bind: {"bind_cow": [other], bind: [work]}


@pytest.mark.parametrize("bind", ["bind_rw", "bind_cow"])
@pytest.mark.parametrize(
    "then", ["true", "mkdir -p /made/for/project", "rmdir /made; echo file >/made", "ln -s /srv /made/for"]
)
def test_a_bind_moves_with_its_parent_until_a_restore_puts_it_back(open_image, work, binds, bind, then):
    box = open_image(**binds(bind), bind_at={work: "/made/for/project"}, hide=[hidden := secret_in(work)])
    assert box.run(f"mv /made/for /moved && {then}").ok
    snapshot = box.snapshot("taken")
    with pytest.raises(SandboxPolicyError, match="taken"):
        box.snapshot("taken")
    box.discard()
    assert sees_only_what_it_may(box, "/moved/project", hidden)
    box.restore(snapshot)
    with box.fork() as fork:
        assert all(sees_only_what_it_may(each, "/made/for/project", hidden) for each in (box, fork))
    assert (work / "a").read_text() == "one\n"


@pytest.mark.parametrize("bind", ["bind_rw", "bind_cow"])
def test_a_bind_outlasts_the_link_that_led_to_it(make_image, open_image, work, binds, bind):
    image = make_image(tar_of(folder("real"), link("way", "/real")))
    box = open_image(image, **binds(bind), bind_at={work: "/way/work"}, hide=[hidden := secret_in(work)])
    before = box.snapshot()
    assert sees_only_what_it_may(box, "/way/work", hidden) and box.run("rm /way").ok
    for request in (box.snapshot, box.discard, lambda: box.restore(before)):
        request()
        assert sees_only_what_it_may(box, "/real/work", hidden)
    assert said(box, "cat /way/work/a") == "one"


def test_a_bind_that_a_command_moves_during_a_request_is_still_followed(open_image, work, binds):
    box = open_image(**binds("bind_rw"), bind_at={work: "/made/for/project"}, hide=[hidden := secret_in(work)])
    for number in range(12):
        old, new = f"/made/{number - 1}" if number else "/made/for", f"/made/{number}"
        box.run(f"(sleep 0.00{number % 6}; mv {old} {new}; mkdir -p {old}/project) &", cwd="/")
        until(lambda new=new: not box.diff() and box.run(f"test -d {new}", cwd="/").ok)
        assert sees_only_what_it_may(box, f"{new}/project", hidden)


def test_a_restore_puts_each_bind_back_whatever_the_snapshot_has_in_its_place(open_image, work):
    at = {work / "src": "/m/new/p", work / "docs": "/m/cur/p", work / "a": "/cfg/app/a"}
    for name in ("src", "docs"):
        (work / name).mkdir(exist_ok=True)
        (work / name / "name").write_text(f"{name}\n")
    box = open_image(bind_rw=[work / "src"], bind_ro=[work / "docs", work / "a"], bind_at=at)
    assert box.run("mv /m/cur /m/old && ln -s new /m/cur && mv /cfg/app /cfg/old && mkdir -p /cfg/app/a/b").ok
    box.restore(box.snapshot())
    assert said(box, "cat /m/new/p/name /m/cur/p/name /cfg/app/a") == "src docs one"


def test_one_bind_may_lie_in_another_by_way_of_a_link(make_image, open_image, work, on_disk):
    (inner := on_disk / "inner").mkdir()
    (inner / "b").write_text("two\n")
    image = make_image(tar_of(folder("real"), link("way", "/real")))
    box = open_image(image, bind_rw=[work, inner], bind_at={work: "/real/w", inner: "/way/w/sub"})
    box.restore(box.snapshot())
    assert said(box, "cat /real/w/a /real/w/sub/b") == "one two"


def secret_in(work):
    (work / "key").write_text("secret")
    return work / "key"


def sees_only_what_it_may(box, bound_at, hidden):
    """The host first replaces the hidden file, which takes the mount that hid it away."""
    hidden.unlink()
    hidden.write_text("newer secret")
    return box.run(f"cat {bound_at}/a {bound_at}/key", cwd="/").stdout == b"one\n"


def test_a_bound_file_that_the_host_has_replaced_stays_through_a_snapshot(open_image, work):
    box = open_image(bind_ro=[work / "a"], bind_at={work / "a": "/etc/settings"})
    (work / "a").chmod(0o640)
    (work / "a").unlink()
    for number in range(2):
        assert box.run(f"touch /{number}").ok
        box.restore(box.snapshot())
        assert said(box, "cat /etc/settings; echo two >/etc/settings || echo refused") == "one refused"
        assert said(box, "stat -c %A /etc/settings").endswith("---")


@pytest.mark.parametrize(
    ("source", "point", "words"),
    [
        (".", "/file", "needs a folder at /file, but the image has a file at /file"),
        (".", "/file/below", "needs a folder at /file/below, but the image has a file at /file"),
        ("a", "/file/below", "needs a file at /file/below, but the image has a file at /file"),
        ("a", "/folder", "needs a file at /folder, but the image has a folder at /folder"),
        (".", "/loop/below", "needs a folder at /loop/below, but the image has a symlink at /loop"),
    ],
)
def test_a_bind_that_the_image_has_no_place_for_says_what_is_in_the_way(
    make_image, open_image, work, source, point, words
):
    image = make_image(tar_of(entry("file", b"x"), folder("folder"), link("loop", "loop")))
    with pytest.raises(SandboxPolicyError, match=f"{words}\\. Change .*bind_at"):
        open_image(image, bind_ro=[work / source], bind_at={work / source: point})


def test_a_fork_that_has_no_place_for_a_bind_says_what_is_in_the_way(open_image, work, binds):
    box = open_image(**binds("bind_rw"), bind_at={work: "/made/for/project"})
    assert box.run("mv /made/for /moved && echo file >/made/for").ok
    with pytest.raises(SandboxPolicyError, match="but the snapshot has a file at /made/for\\."):
        box.fork()
    assert said(box, "cat /moved/project/a", cwd="/") == "one"


def test_the_callers_umask_does_not_reach_into_an_image(make_image):
    script = "umask; mkdir /made; stat -c %a / /etc /etc/hosts /made /work /bin/busybox"
    run = [*callers.GOVERNOR, "run", "--image", make_image(WorkingDir="/work"), "--", "sh", "-c", script]
    modes = callers.words(["sh", "-c", 'umask 077; exec "$@"', "-", *run])
    assert modes == ["0022", "755", "755", "644", "755", "755", "755"]


def test_a_missing_workdir_and_the_images_volumes_are_made(make_image, open_image, work):
    image = make_image(
        tar_of(entry("file"), folder("kept", 0o700)), Volumes={"/data/db": {}, "kept": {}, "/file/a": {}}
    )
    assert said(open_image(image, workdir="/not/there"), "pwd; stat -c %a:%u . /data/db /kept") == (
        "/not/there 755:0 755:0 700:0"
    )
    assert run_sandboxed(["pwd"], on_image(image, workdir="/not/there")).stdout == b"/not/there\n"
    for fields in ({"workdir": "/file/below"}, {"workdir": work / "missing", "bind_rw": [work]}):
        with pytest.raises(SandboxPolicyError, match="is not in the image"):
            open_image(image, **fields)
    assert not (work / "missing").exists()


@MANY_IDS
def test_every_user_is_in_its_groups_unless_a_group_is_named(make_image, open_image):
    box = open_image(make_image(tar_of(entry("etc/group", b"wheel:x:10:app,root\r\nstaff:x:50:app\n"))))
    found = [said(box, "id -G", user=user) for user in (None, "0", "1000", "app:wheel", "root:50")]
    assert found == ["0 10", "0 10", "1000 10 50", "10", "50"]


@pytest.mark.parametrize("user", ["root", "app"])
def test_the_streams_of_pid_1_are_those_of_a_one_off_run(make_image, user):
    script = "(echo out >/proc/1/fd/1; echo error >/proc/1/fd/2) >/dev/null 2>&1; true"
    result = run_sandboxed(["sh", "-c", script], on_image(make_image(User=user)))
    assert (result.stdout, result.stderr) == (b"out\n", b"error\n")


def test_in_a_sandbox_they_lead_nowhere_and_the_init_stays_closed(box):
    box.restore(box.snapshot())
    result = box.run("echo out >/proc/1/fd/1 && echo error >>/proc/1/fd/2")
    assert result.ok and result.stdout + result.stderr == b""
    attempts = ("cat /proc/1/environ", "head -c0 </proc/1/mem", "ls /proc/1/root/", "touch /proc/1/fd/3")
    assert [attempt for attempt in attempts if box.run(attempt).ok] == []


def test_a_sandbox_inside_gets_a_proc_of_its_own_unless_the_hosts_entries_are_the_callers(box):
    for _ in range(2):
        assert box.run("busybox unshare -Urpf --mount-proc true").ok == (os.geteuid() != 0)
        box.restore(box.snapshot())


def test_a_command_joins_a_live_run_on_an_image_and_its_snapshot_has_the_images_changes(make_image):
    policy = on_image(make_image())
    with SandboxedProcess(["sleep", "100"], policy) as run, Sandbox.attach(run.run_id) as joined:
        assert joined.run("echo kept >/etc/note").ok
        snapshot = joined.snapshot()
        run.kill()
    with Sandbox(policy, snapshot=snapshot) as box:
        assert box.read("/etc/note") == b"kept\n"
