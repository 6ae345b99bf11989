"""Taking an OCI layout out of its tar file. skopeo would choose among the archive's images without asking."""

from __future__ import annotations

import os
import re

from governor._images import tar_stream
from governor._images.unpacking import Allowance

_PART = re.compile(r"index\.json|blobs/sha256/[0-9a-f]{64}")


def extract_layout(archive: str, folder: str, allowance: Allowance) -> None:
    """Only the index and the blobs are taken, so the archive has no say in where anything is written."""
    os.makedirs(f"{folder}/blobs/sha256")
    with tar_stream.opened(archive) as stream:
        for member, chunks in stream.members():
            allowance.spend(max(member.size, 0), 1)
            name = os.path.normpath(member.name)
            if member.isfile() and _PART.fullmatch(name):
                with open(f"{folder}/{name}", "wb") as file:
                    file.writelines(chunks)
        stream.finish()
