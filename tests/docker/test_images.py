import contextlib
import io
import json
import os
import socket
import subprocess

import docker
import pytest
from support.command import json_of
from support.engines import IMAGE
from support.images import busybox_root, entry, tar_of
from support.waiting import until


@pytest.fixture
def name(client):
    """A repository for this test. Ask for it before `started`, so that the containers are removed first."""
    name = f"test-{os.urandom(4).hex()}"
    yield name
    for image in client.images.list(name):
        with contextlib.suppress(docker.errors.NotFound):
            client.images.remove(image.id, force=True)


def imported(client, name, text, *changes):
    root = busybox_root(entry("srv/text", text))
    client.api.import_image_from_data(root, repository=name, changes=["ENV PATH=/bin", *changes])
    return client.images.get(name)


def test_an_image_has_its_settings_and_is_found_by_name_id_and_label(name, client):
    image = imported(client, name, b"", f"LABEL of={name}", "EXPOSE 80", "WORKDIR /srv", "CMD echo hi")
    config = image.attrs["Config"]
    assert (config["Cmd"], config["WorkingDir"]) == (["/bin/sh", "-c", "echo hi"], "/srv")
    assert (config["ExposedPorts"], image.tags) == ({"80/tcp": {}}, [f"{name}:latest"])
    assert client.images.get(image.short_id) == client.images.get(f"docker.io/library/{name}:latest") == image
    assert client.images.list(filters={"label": f"of={name}"}) == [image]
    assert image.history()[0]["Size"] > 0
    with pytest.raises(docker.errors.ImageNotFound):
        client.images.get(f"{name}:other")


def test_an_image_lasts_until_its_last_name_and_its_last_container_are_gone(name, client, create):
    old = imported(client, name, b"old", f"LABEL of={name}")
    old.tag(name, "second")
    assert client.api.remove_image(f"{name}:second") == [{"Untagged": f"{name}:second"}]
    container = create("cat /srv/text", image=name)
    with pytest.raises(docker.errors.APIError, match="conflict"):
        client.images.remove(name)

    assert imported(client, name, b"new") != old
    container.start()
    container.wait()
    assert container.logs() == b"old"
    assert client.images.list(filters={"dangling": True, "label": f"of={name}"}) == [old]
    container.remove()
    assert {"Deleted": old.id} in client.images.prune({"label": f"of={name}"})["ImagesDeleted"]


def test_a_commit_can_be_saved_and_loaded_with_its_changes_and_owners(name, client, started, tmp_path):
    imported(client, name, b"", "USER app")
    container = started(image=name, environment={"KEPT": "yes"}, volumes=[f"{tmp_path}:/given"])
    container.exec_run("touch /home/app/mine")
    container.exec_run(["sh", "-c", "touch /srv/roots; rm /srv/text"], user="root")
    committed = container.commit(name, "changed", message="why", changes="LABEL step=two")
    assert (committed.attrs["Comment"], committed.labels) == ("why", {"step": "two"})
    saved = b"".join(committed.save(named=True))
    client.images.remove(f"{name}:changed")

    assert [image.tags for image in client.images.load(saved)] == [[f"{name}:changed"]]
    script = "echo $KEPT; stat -c '%n %u' /srv/* /home/app/*"
    output = client.containers.run(f"{name}:changed", ["sh", "-c", script], remove=True)
    assert output == b"yes\n/srv/roots 0\n/home/app/mine 1000\n"


def test_what_is_no_saved_image_is_not_loaded(client):
    with pytest.raises((docker.errors.APIError, docker.errors.ImageLoadError)):
        client.images.load(tar_of(entry("manifest.json", b'[{"Config": "../../etc/passwd", "Layers": []}]')))


@pytest.mark.native
def test_a_build_takes_its_target_arguments_and_labels_and_keeps_its_health_check(name, client, cli, tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    (context / "given").write_text("one ")
    (context / "Other").write_text(
        f"FROM {IMAGE} AS wanted\nARG WORD\nCOPY given /srv/\nRUN echo $WORD >>/srv/given\n"
        "EXPOSE 8000\nHEALTHCHECK CMD true\nFROM wanted\nRUN false\n"
    )
    words = ["build", "-q", "-f", context / "Other", "--target=wanted", "--build-arg=WORD=two", "--label=a=b"]
    image_id = cli(*words, "-t", name, "-t", f"{name}:also", context).stdout.strip()
    image = client.images.get(image_id)
    config = image.attrs["Config"]
    assert sorted(image.tags) == [f"{name}:also", f"{name}:latest"]
    assert (config["Labels"]["a"], config["ExposedPorts"]) == ("b", {"8000/tcp": {}})
    assert config["Healthcheck"]["Test"] == ["CMD-SHELL", "true"]
    assert client.containers.run(name, "cat /srv/given", remove=True) == b"one two\n"
    assert cli(*words, context).stdout.strip() == image_id


@pytest.mark.native
def test_a_failed_build_shows_its_output(client):
    dockerfile = io.BytesIO(f"FROM {IMAGE}\nRUN echo $((6 * 7)); false\n".encode())
    with pytest.raises(docker.errors.BuildError) as failure:
        client.images.build(fileobj=dockerfile, forcerm=True)
    assert {"stream": "42\n"} in list(failure.value.build_log)


@pytest.mark.native
@pytest.mark.governor_only
def test_a_build_ends_when_its_client_vanishes(name, client, docker_host):
    marker = f"{name} has begun"
    context = tar_of(entry("Dockerfile", f"FROM {IMAGE}\nRUN echo {name} has 'begun'; sleep 200\n".encode()))
    with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rb") as lines:
        sock.connect(docker_host.removeprefix("unix://"))
        head = f"POST /build?t={name} HTTP/1.0\r\nContent-Length: {len(context)}\r\n\r\n"
        sock.sendall(head.encode() + context)
        assert any(marker.encode() in line for line in lines)
        assert "governor image build" in json.dumps(json_of("ps"))
        imported(client, name, b"").remove()  # A removal doesn't wait for the build.
    until(lambda: "governor image build" not in json.dumps(json_of("ps")))
    assert not client.images.list(name)


@pytest.fixture
def registry(tmp_path):
    """The address of a registry on the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    (tmp_path / "registry.yml").write_text(
        json.dumps({"version": "0.1", "storage": storage, "http": {"addr": address}})
    )
    log = tmp_path / "registry.log"
    argv = ["docker-registry", "serve", tmp_path / "registry.yml"]
    with open(log, "wb") as file, subprocess.Popen(argv, stdout=file, stderr=file) as process:
        try:
            until(lambda: "listening on" in log.read_text())
            yield address
        finally:
            process.kill()


@pytest.mark.native
def test_a_saved_image_can_be_pushed_by_skopeo_and_is_pulled_when_it_is_run(name, client, cli, registry, tmp_path):
    imported(client, name, b"pulled")
    cli("save", "-o", tmp_path / "saved.tar", name)
    remote = f"{registry}/{name}:1"
    copy = ["skopeo", "copy", "-q", "--dest-tls-verify=false", "docker-archive:saved.tar", f"docker://{remote}"]
    subprocess.run(copy, cwd=tmp_path, check=True)
    assert cli("run", "--rm", remote, "cat", "/srv/text").stdout == "pulled"
    assert "up to date" in cli("pull", remote).stdout
    cli("rmi", remote)
    cli("tag", IMAGE, remote)
    cli("build", "--pull", "-t", f"{name}:built", "-", input=f"FROM {remote}\nRUN grep pulled /srv/text\n")
    cli("rmi", f"{name}:built", remote)
    with pytest.raises(docker.errors.NotFound):
        client.images.pull(f"{registry}/{name}:missing")
