"""Building an image from a Dockerfile."""

from __future__ import annotations

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from governor._client.arguments import Path, check_policy, checked_env, checked_path
from governor._state.folder import store_dir
from governor._values.images import checked_name
from governor._values.limits import RANGES
from governor._values.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.policy import SANDBOX_WORKSPACE, SandboxPolicy
from governor.result import SandboxResult
from governor.run import run_sandboxed

if TYPE_CHECKING:
    from governor._protocol.specs import Image
    from governor._store.layout import Holder

_KEPT_FIELDS = (*(name for name in RANGES if name != "tmp_bytes"), "priority", "require_cgroup")
_MOST_DOCKERFILE_BYTES = 1 << 20
_MOST_SHOWN_LINES = 40


def build_image(
    context: Path,
    *,
    dockerfile: Path | None = None,
    tag: str | None = None,
    build_args: Mapping[str, str] | None = None,
    policy: SandboxPolicy = SANDBOX_WORKSPACE,
) -> str:
    """Build a Dockerfile under the policy's limits, and give a name for `image`. Its steps have the host's network.

    A relative `dockerfile` is looked for in the context first. Steps that were built before are taken from a cache.
    """
    check_policy(policy)
    folder = os.path.abspath(os.fsdecode(checked_path("context", context)))
    if not os.path.isdir(folder):
        raise SandboxPolicyError(f"The build's context {printable(folder)} is not a folder.")
    text, name = _read_dockerfile(folder, dockerfile), None if tag is None else checked_name(tag)
    values = {os.fsdecode(key): os.fsdecode(value) for key, value in checked_env("build_args", build_args).items()}
    if sys.platform != "linux":
        raise SandboxNotAvailable("Building an image needs Linux.")
    if not (buildah := shutil.which("buildah")):
        raise SandboxNotAvailable("Building an image takes buildah, which is not on PATH. Install the buildah package.")
    from governor._images import builder, pulling
    from governor._images.dockerfile import with_images_replaced
    from governor._store.layout import Store

    def pulled(word: str) -> str:
        bases.append(pulling.obtain(checked_name(word.removeprefix("docker://"), "FROM")))
        return builder.local_name(bases[-1])

    bases: list[Image] = []
    text = with_images_replaced(text, values, pulled)
    (store := Store(store_dir())).create()
    # Of several callers that build one folder at once, the first fills the cache for the others.
    with store.turn_for("builds", is_shared=True), store.turn_for(folder), pulling.workshop(store) as (holder, _):
        _run_builder(buildah, holder, folder, text, values, bases, policy)
        with pulling.explaining(f"The image built from {printable(folder)}", store):
            return _store_result(holder, name).name


def _read_dockerfile(folder: str, given: Path | None) -> str:
    names = ["Dockerfile", "Containerfile"] if given is None else [os.fsdecode(checked_path("dockerfile", given))]
    paths = [*(os.path.join(folder, name) for name in names), *map(os.path.abspath, names * (given is not None))]
    if not (path := next(filter(os.path.isfile, paths), None)):
        raise SandboxPolicyError(
            f"There is no file {printable(paths[0])}. Name the Dockerfile with dockerfile= (--file)."
        )
    if os.path.getsize(path) > _MOST_DOCKERFILE_BYTES:
        raise SandboxPolicyError(f"{printable(path)} is over 1 MiB, too big for a Dockerfile. Check the path.")
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with open(path, encoding=encoding, errors="surrogateescape") as lines:
        return lines.read()


def _run_builder(
    buildah: str,
    holder: Holder,
    folder: str,
    text: str,
    values: dict[str, str],
    bases: list[Image],
    policy: SandboxPolicy,
) -> None:
    from governor._images import builder, pulling, skopeo
    from governor._isolation.bubblewrap.image import APT_WITH_ONE_ID
    from governor._kernel.user_ids import callers_ids
    from governor._store.all_ids import python_running
    from governor._store.layout import write_whole

    work, stored = holder.path, pulling.stored_images(holder.store)
    skopeo.prepare_layout(work, (digest for image in stored for digest in image.blobs))
    write_whole(f"{work}/Dockerfile", os.fsencode(text))
    arguments = [f"--file={work}/Dockerfile", *(f"--build-arg={name}={value}" for name, value in values.items())]
    if not callers_ids().others:
        write_whole(apt := f"{holder.store.path}/builds/apt.conf", APT_WITH_ONE_ID)
        arguments += [f"--volume={apt}:/etc/apt/apt.conf.d/00-one-id:ro"]
    order = builder.Order(buildah, holder.store.path, work, [*arguments, folder], bases, [one.stamp for one in stored])
    result = run_sandboxed(
        python_running(builder.__name__),
        SandboxPolicy(**{name: getattr(policy, name) for name in _KEPT_FIELDS}),
        stdin=pickle.dumps(order),
        stderr=subprocess.STDOUT,
        on_output=(lambda _, chunk: os.write(2, chunk)) if os.isatty(2) else None,
        agent="governor image build",
    )
    if not result.ok:
        is_hosts = result.retryable or result.outcome == "cancelled" or result.exit_code == builder.OWN_FAILURE
        raise (SandboxNotAvailable if is_hosts else SandboxPolicyError)(_failure(folder, result))


def _failure(folder: str, result: SandboxResult) -> str:
    lines = result.stdout.decode(errors="replace").splitlines()
    at = max((at for at, line in enumerate(lines) if re.match(r"(\[\d+/\d+\] )?STEP \d+", line)), default=None)
    where, output = (" before its first step", lines) if at is None else (f" at {lines[at]}", lines[at + 1 :])
    said = [*output[-_MOST_SHOWN_LINES:], *[result.message] * result.killed]
    said += ["If that is in a here-document, it takes buildah 1.33 or newer."] * ("Unknown instruction" in str(output))
    return "\n".join(printable(line[:1000]) for line in (f"The build of {folder} failed{where}", *said))


def _store_result(holder: Holder, name: str | None) -> Image:
    from governor._images import catalog, pulling
    from governor._images.oci import read_layout

    store = holder.store
    with open(f"{holder.path}/id") as file, open(f"{holder.path}/known") as known:
        image_id, layers = file.read(), json.load(known)
    name = name or f"build:{image_id.removeprefix('sha256:')[:16]}"
    with pulling.turn_of(store, name):
        if same := next((one for one in pulling.stored_images(store) if one.stamp == image_id), None):
            return catalog.save(store, same._replace(name=name))
        image, blobs = read_layout(f"{holder.path}/layout", "", name)
        own = [blob.digest for blob in blobs if blob.content_digest not in layers]
        return pulling.add(holder, image._replace(stamp=image_id, blobs=own), blobs, layers)
