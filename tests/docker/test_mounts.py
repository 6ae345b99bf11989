import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import docker
import pytest
from docker.types import Mount
from support.engines import GOVERNOR_DOCKER, IMAGE, client_of, serving


@pytest.fixture
def volume_name(client):
    name = f"test-{os.urandom(4).hex()}"
    yield name
    with contextlib.suppress(docker.errors.NotFound):
        client.volumes.get(name).remove()


def test_one_folder_can_be_bound_twice_and_a_missing_one_is_made(started, tmp_path):
    shared = tmp_path / "new"
    container = started(volumes=[f"{shared}:/one", f"{shared}:/two:ro"], tmpfs={"/one/scratch": ""})
    assert container.exec_run(["sh", "-c", "echo hello >/one/a; touch /one/scratch/b; cat /two/a"]).output == b"hello\n"
    assert container.exec_run("touch /two/c").exit_code == 1
    assert sorted(path.name for path in shared.rglob("*")) == ["a", "scratch"]
    assert {mount["Destination"]: mount["RW"] for mount in container.attrs["Mounts"]} == {"/one": True, "/two": False}
    assert container.exec_run("pwd").output == b"/\n"


def test_a_tmpfs_has_its_size_and_is_empty_after_a_restart(started):
    container = started(tmpfs={"/scratch": "size=1m"}, read_only=True)
    assert container.exec_run("dd if=/dev/zero of=/scratch/small bs=512k count=1").exit_code == 0
    assert b"No space left" in container.exec_run("dd if=/dev/zero of=/scratch/big bs=512k count=2").output
    assert b"Read-only" in container.exec_run("touch /srv/a").output
    container.restart(timeout=0)
    assert container.exec_run("ls /scratch").output == b""


def test_a_named_volume_is_filled_from_the_image_and_outlasts_its_containers(volume_name, client, started):
    first = started(volumes=[f"{volume_name}:/home"])
    assert first.exec_run("touch /home/app/note", user="app").exit_code == 0
    with pytest.raises(docker.errors.APIError, match="volume is in use"):
        client.volumes.get(volume_name).remove()
    first.remove(force=True, v=True)
    second = started(mounts=[Mount("/data", volume_name)])
    assert second.exec_run("stat -c '%u %a' /data/app /data/app/note").output == b"1000 700\n1000 644\n"
    assert [volume.name for volume in client.volumes.list(filters={"name": volume_name})] == [volume_name]


def test_a_volume_is_filled_when_a_container_is_created_and_not_when_it_starts(volume_name, create):
    sidecar = create("touch /data/early", volumes=[f"{volume_name}:/data"])
    main = create(volumes=[f"{volume_name}:/home"])
    sidecar.start()
    assert sidecar.wait()["StatusCode"] == 0
    main.start()
    assert main.exec_run("ls /home").output == b"app\nearly\n"


def test_an_anonymous_volume_is_shared_by_volumes_from_and_goes_with_its_container(client, started):
    owner = started(volumes=["/data"])
    name = owner.attrs["Mounts"][0]["Name"]
    owner.exec_run("touch /data/a")
    reader = started(volumes_from=[f"{owner.id}:ro"])
    assert reader.exec_run("ls /data").output == b"a\n"
    assert reader.exec_run("touch /data/b").exit_code == 1
    reader.remove(force=True, v=True)
    assert client.volumes.get(name)
    owner.remove(force=True, v=True)
    with pytest.raises(docker.errors.NotFound):
        client.volumes.get(name)


def test_a_prune_takes_only_the_unused_volumes(volume_name, client, create):
    used = client.volumes.create(labels={"of": volume_name})
    unused = client.volumes.create(labels={"of": volume_name})
    container = create(volumes=[f"{used.name}:/data"])
    assert client.volumes.prune({"label": f"of={volume_name}"})["VolumesDeleted"] == [unused.name]
    container.remove()
    used.remove()


def test_capabilities_can_be_added_and_dropped(started):
    container = started(cap_add=["SYS_ADMIN"], cap_drop=["CHOWN"])
    mask = int(container.exec_run("grep CapEff /proc/self/status").output.split()[1], 16)
    assert mask == 0xA80425FB & ~1 | 1 << 21
    assert container.exec_run("chown app /srv").exit_code == 1


@pytest.mark.governor_only
def test_an_added_capability_gives_no_right_over_a_bind(started, tmp_path):
    container = started(cap_add=["ALL"], volumes=[f"{tmp_path}:/given:ro"])
    assert container.exec_run("busybox mount -o remount,bind,rw /given").exit_code != 0
    script = "busybox mount -t tmpfs none /srv && echo mounted; busybox mount -o remount,bind,rw /given; touch /given/a"
    output = container.exec_run(["busybox", "unshare", "-m", "sh", "-c", script]).output
    assert b"mounted" in output
    assert b"Read-only" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.governor_only
def test_a_refused_mount_says_why_and_leaves_no_volume(volume_name, client, docker_host, tmp_path):
    refused = {
        f"{os.path.expanduser('~')}:/a:ro": "the home folder.*--ro",
        f"{os.environ['GOVERNOR_STATE_DIR']}:/a": "the state folder.*--rw",
        f"{docker_host.removeprefix('unix://')}:/a": "the engine's socket",
        f"{os.environ['GOVERNOR_STATE_DIR']}/history:/a": "the state folder",
        f"{tmp_path}/docker.sock:/a": "another engine",
        "../up:/a": "absolute path",
        "/srv:/a:rshared": "rshared",
        "/srv:/data": "Duplicate mount point",
    }
    for bind, reason in refused.items():
        with pytest.raises(docker.errors.APIError, match=reason):
            client.api.create_container(IMAGE, host_config={"Binds": [f"{volume_name}:/data", bind]})
    assert not client.volumes.list(filters={"name": volume_name})


@pytest.mark.governor_only
def test_a_bind_follows_no_link_that_a_container_has_made(started, tmp_path):
    project, outside = tmp_path / "project", tmp_path / "outside"
    for folder in (project / "conf", outside):
        folder.mkdir(parents=True)
    container = started(volumes=[f"{project}:/project", f"{project}/conf:/conf"])
    container.restart(timeout=0)
    assert container.exec_run(["sh", "-c", f"cd /project; mv conf old && ln -s {outside} conf"]).exit_code == 0
    for attempt in (lambda: container.restart(timeout=0), lambda: started(volumes=[f"{project}/conf:/conf:ro"])):
        with pytest.raises(docker.errors.APIError, match="an agent may have made it"):
            attempt()


@pytest.mark.governor_only
def test_a_volume_whose_filling_was_cut_short_is_cleared_once_and_then_keeps_its_files(volume_name, client, started):
    files = Path(client.volumes.create(volume_name).attrs["Mountpoint"])
    (files / "half").touch()
    files.with_name("being-filled").touch()
    started(volumes=[f"{volume_name}:/data:nocopy"]).exec_run("touch /data/kept")
    assert started(volumes=[f"{volume_name}:/data"]).exec_run("ls /data").output == b"kept\n"


@pytest.mark.governor_only
def test_a_commands_named_volumes_last_and_its_anonymous_ones_do_not(volume_name, client):
    script = (
        "import docker; volumes = docker.from_env().volumes; "
        f"[volumes.create(name, labels={{'of': '{volume_name}'}}) for name in ('{volume_name}', None)]"
    )
    subprocess.run([*GOVERNOR_DOCKER, "--", sys.executable, "-c", script], check=True)
    assert [one.name for one in client.volumes.list(filters={"label": f"of={volume_name}"})] == [volume_name]


@pytest.mark.many_ids
@pytest.mark.governor_only
def test_files_in_a_shared_bind_keep_their_owner_until_its_last_container_has_gone(started, tmp_path):
    first = started(volumes=[f"{tmp_path}:/data"])
    assert first.exec_run(["sh", "-c", "mkdir /data/db && chown app /data/db"]).exit_code == 0
    second = started(volumes=[f"{tmp_path}:/data"])
    started(volumes=[f"{tmp_path}:/data"]).remove(force=True)
    first.remove(force=True)
    assert second.exec_run("stat -c %U /data/db").output == b"app\n"
    second.remove(force=True)
    assert (tmp_path / "db").stat().st_uid == os.getuid()


@pytest.mark.governor_only
def test_the_volume_of_a_container_that_a_stopped_engine_keeps_is_not_removed(volume_name, client):
    with tempfile.TemporaryDirectory() as folder:
        with serving(socket_path=f"{folder}/socket") as engine:
            client_of(engine.docker_host).containers.create(IMAGE, name="kept", volumes=[f"{volume_name}:/data"])
        with pytest.raises(docker.errors.APIError, match="in use by the container kept"):
            client.volumes.get(volume_name).remove()
        with serving(socket_path=f"{folder}/socket") as engine:
            client_of(engine.docker_host).containers.get("kept").remove()
    client.volumes.get(volume_name).remove()


@pytest.mark.governor_only
def test_protect_git_covers_a_containers_bind(client, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for flag, has_hook in (("--protect-git", False), ("--no-protect-git", True)):
        with serving(flag) as engine:
            plant = ["sh", "-c", "touch /work/.git/hooks/pre-commit; true"]
            client_of(engine.docker_host).containers.run(IMAGE, plant, volumes=[f"{tmp_path}:/work"], remove=True)
        assert (tmp_path / ".git/hooks/pre-commit").exists() is has_hook
