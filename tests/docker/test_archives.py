import io
import socket
import tarfile

import docker
import pytest
from support.images import entry, folder, link, tar_of
from support.waiting import until


def members_of(chunks):
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as tar:
        return {one.name: (one, tar.extractfile(one).read() if one.isfile() else None) for one in tar}


def test_an_archive_goes_in_and_comes_out_with_its_owners_modes_and_links(started):
    container = started()
    archive = tar_of(
        folder("pack", 0o750, owner=1000),
        entry("pack/deep/run", b"echo hello", mode=0o755, owner=1001, mtime=1234),
        link("pack/soft", "deep/run"),
        entry("pack/zhard", kind=tarfile.LNKTYPE, linkname="pack/deep/run", mode=0o755, owner=1001, mtime=1234),
    )
    assert container.put_archive("/srv", archive)
    assert container.exec_run("stat -c '%u %a %h %Y' /srv/pack/deep/run").output == b"1001 755 2 1234\n"

    chunks, status = container.get_archive("/srv/pack")
    found = members_of(chunks)
    assert (status["name"], status["mode"]) == ("pack", 1 << 31 | 0o750)
    assert (found["pack"][0].uid, found["pack/deep/run"][1]) == (1000, b"echo hello")
    assert (found["pack/soft"][0].linkname, found["pack/zhard"][0].linkname) == ("deep/run", "pack/deep/run")


def test_files_can_be_copied_before_a_container_starts_and_after_it_stops(create, cli, tmp_path):
    container = create("mkdir /out; tr a-z A-Z </srv/renamed >/out/answer")
    (tmp_path / "question").write_text("quiet")
    cli("cp", tmp_path / "question", f"{container.id}:/srv/renamed")
    container.start()
    assert container.wait()["StatusCode"] == 0
    cli("cp", f"{container.id}:/out/.", tmp_path)
    assert (tmp_path / "answer").read_text() == "QUIET"
    assert members_of(container.export())["out/answer"][1] == b"QUIET"


def test_an_archive_follows_no_link_out_of_its_container(started, tmp_path):
    (tmp_path / "key").write_text("the host's")
    container = started()
    container.exec_run(["sh", "-c", f"ln -s {tmp_path} /srv/whole; ln -s ../../../../../..{tmp_path} /srv/upward"])
    for name in ("whole", "upward"):
        with pytest.raises(docker.errors.NotFound):
            container.get_archive(f"/srv/{name}/key")
    container.exec_run(["mkdir", "-p", str(tmp_path)])
    container.put_archive("/srv/upward", tar_of(entry("key", b"the container's")))
    assert container.exec_run(["cat", f"{tmp_path}/key"]).output == b"the container's"
    assert (tmp_path / "key").read_text() == "the host's"


def test_an_archive_that_cannot_be_unpacked_is_an_error(started, tmp_path):
    container = started(volumes=[f"{tmp_path}:/given:ro"])
    archive = tar_of(entry("a", b"one"))
    for path, data in (("/given", archive), ("/etc/passwd", archive), ("/srv", b"no tar" * 200)):
        with pytest.raises(docker.errors.APIError):
            container.put_archive(path, data)
    with pytest.raises(docker.errors.NotFound):
        container.put_archive("/missing", archive)
    assert not list(tmp_path.iterdir())


@pytest.mark.governor_only
def test_a_client_that_vanishes_in_an_archive_harms_nothing(started, docker_host):
    container = started()
    archive = tar_of(entry("first", b"one"), entry("big", bytes(8 << 20)))
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(docker_host.removeprefix("unix://"))
        head = f"PUT /containers/{container.id}/archive?path=/srv HTTP/1.1\r\nHost: x\r\n"
        sock.sendall(f"{head}Content-Length: {len(archive)}\r\n\r\n".encode() + archive[: 4 << 20])
        until(lambda: container.exec_run("test -e /srv/big").exit_code == 0)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(docker_host.removeprefix("unix://"))
        sock.sendall(f"GET /containers/{container.id}/archive?path=/ HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        assert sock.recv(12) == b"HTTP/1.1 200"
    container.kill()
    assert members_of(container.get_archive("/srv/first")[0])["first"][1] == b"one"
