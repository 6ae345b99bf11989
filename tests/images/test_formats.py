"""Images as other tools write them. Wherever skopeo has a say, it is asked too."""

import json
import os
import subprocess
import tarfile

import pytest
from support.command import pull
from support.images import ARCHITECTURE, busybox_root, digest_of, entry, on_image, tar_of, write_layout

from governor import SandboxPolicyError, run_sandboxed

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
ONE_FILE = tar_of(entry("n", b"hello"))
END_OF_ITS_DATA = 512 + len(b"hello")


def read(image):
    return run_sandboxed(["cat", "/n"], on_image(image)).stdout


def skopeo_unpacks(image, folder):
    target = f"containers-storage:[vfs@{folder}/judge+{folder}/judge-run]image"
    return subprocess.run(["unshare", "-m", "skopeo", "copy", "-q", image, target], capture_output=True).returncode == 0


def add_document(layout, kind, value, **fields):
    data = json.dumps(value).encode()
    (layout / "blobs/sha256" / digest_of(data)[7:]).write_bytes(data)
    return {"mediaType": kind, "digest": digest_of(data), "size": len(data), **fields}


def listed_in(layout):
    return json.loads((layout / "index.json").read_text())["manifests"]


def write_index(layout, entries):
    """Gives the layout's name as a folder and as an archive."""
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))
    subprocess.run(["tar", "-cf", f"{layout}.tar", "-C", layout, "."], check=True)
    return f"oci:{layout}", f"oci-archive:{layout}.tar"


@pytest.mark.parametrize("compression", ["", "+gzip"])
@pytest.mark.parametrize(
    ("size", "is_whole"),
    [(0, True), (END_OF_ITS_DATA, True), (700, True), (1024, True), (100, False), (514, False)],
)
def test_a_layer_may_end_anywhere_after_its_last_files_data(on_disk, compression, size, is_whole):
    image = write_layout(on_disk / "image", [ONE_FILE[:size]], compression=compression)
    if os.geteuid() == 0:
        assert skopeo_unpacks(image, on_disk) == is_whole
    if is_whole:
        pull(image)
        (files,) = on_disk.glob("store/layers/*/files")
        assert [path.read_bytes() for path in files.iterdir()] == ([b"hello"] if size else [])
    else:
        with pytest.raises(SandboxPolicyError, match="damaged"):
            read(image)


def test_a_roots_tar_may_end_with_its_last_files_data(on_disk):
    whole = busybox_root(entry("n", b"hello"))
    (on_disk / "root.tar").write_bytes(whole.rstrip(b"\0"))
    assert read(on_disk / "root.tar") == b"hello"


@pytest.mark.parametrize("kind", ["unknown", "sbom", "attestation"])
def test_what_an_index_lists_beside_the_image_is_passed_over(make_image, on_disk, kind):
    make_image(ONE_FILE)
    layout = on_disk / "image"
    [image] = listed_in(layout)
    sbom = {
        "schemaVersion": 2,
        "config": add_document(layout, "application/vnd.oci.empty.v1+json", {}),
        "layers": [add_document(layout, "application/spdx+json", {"packages": []})],
    }
    other = {
        "unknown": add_document(layout, "application/xml", "<a/>"),
        "sbom": add_document(layout, MANIFEST, sbom),
        "attestation": add_document(layout, MANIFEST, sbom, platform={"os": "unknown", "architecture": "unknown"}),
    }[kind]
    assert [read(source) for source in write_index(layout, [other, image])] == [b"hello"] * 2
    image["platform"] = {"os": "linux", "architecture": ARCHITECTURE}
    inner = add_document(layout, INDEX, {"schemaVersion": 2, "mediaType": INDEX, "manifests": [other, image]})
    for source in write_index(layout, [inner]):
        subprocess.run(["skopeo", "copy", "-q", source, f"dir:{on_disk}/copy"], check=True)
        assert read(source) == b"hello"
    with pytest.raises(SandboxPolicyError, match="holds no image"):
        read(write_index(layout, [other])[0])


@pytest.mark.parametrize(
    ("names", "choices"),
    [(["docker.io/library/one:latest", "docker.io/library/two:latest"], ["one:latest", "two"]), ([], ["@0", "@1"])],
)
def test_of_two_images_with_one_tag_neither_is_taken_unasked(make_image, on_disk, names, choices):
    layout = on_disk / "image"
    entries = []
    for content in (b"1", b"2"):
        make_image(tar_of(entry("n", content)))
        entries += listed_in(layout)
    for listed, name in zip(entries, names, strict=False):
        listed["annotations"]["io.containerd.image.name"] = name
    for source in write_index(layout, entries):
        for unclear in (source, f"{source}:latest"):
            with pytest.raises(SandboxPolicyError, match=f"several images.*{', '.join(names or choices)}"):
                read(unclear)
        assert [read(f"{source}:{choice}") for choice in choices] == [b"1", b"2"]


def test_a_docker_archive_of_two_images_asks_which(on_disk):
    config = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": {"diff_ids": [digest_of(ONE_FILE)]}}
    listed = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]} for name in ("a:1", "b:1")]
    parts = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(listed).encode()}
    (on_disk / "two.tar").write_bytes(tar_of(entry("layer.tar", ONE_FILE), *map(entry, parts, parts.values())))
    with pytest.raises(SandboxPolicyError, match=r"several images\. Add a colon"):
        read(f"docker-archive:{on_disk}/two.tar")
    pull(f"docker-archive:{on_disk}/two.tar:b:1")
    assert list(on_disk.glob("store/layers/*/files/*"))


def test_only_the_parts_of_an_image_are_taken_from_an_archive(make_image, on_disk):
    make_image(ONE_FILE)
    layout = on_disk / "image"
    parts = [entry(str(path.relative_to(layout)), path.read_bytes()) for path in layout.rglob("*") if path.is_file()]
    strays = [entry("blobs", kind=tarfile.SYMTYPE, linkname=str(on_disk)), entry("../../../../stray", b"x")]
    (on_disk / "saved.tar").write_bytes(tar_of(*strays, *parts))
    assert read(f"oci-archive:{on_disk}/saved.tar") == b"hello"
    assert {path.name for path in on_disk.iterdir()} == {"image", "saved.tar", "store"}
    (on_disk / "saved.tar").write_bytes(tar_of(*parts)[:100_000])
    with pytest.raises(SandboxPolicyError, match="damaged"):
        read(f"oci-archive:{on_disk}/saved.tar")
