"""Images for tests: tar files written entry by entry, and folders in the OCI layout."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

from governor import SANDBOX_WORKSPACE
from support.host import CHECKOUT

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
BUSYBOX = CHECKOUT / "build/fixtures/busybox"
DEBIAN = CHECKOUT / "build/images/debian.tar"
_APPLETS = (
    "sh cat chmod chown dd echo env false find grep head httpd id kill ln ls mkdir mkfifo mknod mv printf pwd "
    "readlink rm sleep sort stat su tar test touch tr true wc wget whoami"
)
_KIND = "application/vnd.oci.image."
_COMPRESS = {
    "": lambda data: data,
    "+gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "+zstd": lambda data: subprocess.run(["zstd", "-c"], input=data, capture_output=True, check=True).stdout,
}


def entry(name, content=b"", kind=tarfile.REGTYPE, mode=0o644, owner=0, **fields):
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.uid, member.gid, member.size = kind, mode, owner, owner, len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    return member, content


def folder(name, mode=0o755, owner=0):
    return entry(name, kind=tarfile.DIRTYPE, mode=mode, owner=owner)


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, kind=kind, linkname=str(target))


def tar_of(*entries):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for member, content in entries:
            tar.addfile(member, io.BytesIO(content) if member.size == len(content) else None)
    return data.getvalue()


def busybox_root(*more):
    """It has sh and no bash, the users `app` and `other`, and `misbehave`."""
    passwd = b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\nother:x:1001:1001::/:/bin/sh\n"
    return tar_of(
        *(folder(name) for name in ("bin", "etc", "home", "root", "srv")),
        folder("tmp", 0o1777),
        folder("home/app", 0o700, owner=1000),
        entry("bin/busybox", BUSYBOX.read_bytes(), mode=0o755),
        entry("bin/misbehave", BUSYBOX.with_name("misbehave").read_bytes(), mode=0o755),
        *(link(f"bin/{name}", "busybox") for name in _APPLETS.split()),
        entry("etc/passwd", passwd),
        entry("etc/group", b"root:x:0:\napp:x:1000:\nother:x:1001:\nstaff:x:50:app\n"),
        *more,
    )


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def write_layout(path, layers, compression="+gzip", architecture=ARCHITECTURE, tag="latest", **settings):
    """Gives the image's name for a policy."""
    (blobs := Path(path, "blobs/sha256")).mkdir(parents=True, exist_ok=True)

    def blob(kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (blobs / digest_of(data)[7:]).write_bytes(data)
        return {"mediaType": _KIND + kind, "digest": digest_of(data), "size": len(data)}

    rootfs = {"type": "layers", "diff_ids": list(map(digest_of, layers))}
    config = {"os": "linux", "architecture": architecture, "config": settings, "rootfs": rootfs}
    parts = [blob(f"layer.v1.tar{compression}", _COMPRESS[compression](layer)) for layer in layers]
    manifest = blob("manifest.v1+json", {"schemaVersion": 2, "config": blob("config.v1+json", config), "layers": parts})
    manifest["annotations"] = {"org.opencontainers.image.ref.name": tag}
    Path(path, "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
    Path(path, "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{path}"


def on_image(image, **fields):
    return SANDBOX_WORKSPACE.replace(**{"image": image, "wall_seconds": 240} | fields)
