"""Building an image from a Dockerfile."""

from __future__ import annotations

import json
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from governor._client.arguments import Path, checked_env, checked_path
from governor._client.box_arguments import check_policy
from governor._client.settings import environment
from governor._client.steps import drive
from governor._network.variables import callers_proxies, without_proxies
from governor._policy.hosts import EVERYWHERE
from governor._policy.images import checked_name
from governor._policy.limits import RANGES
from governor._protocol.messages import OwnNetwork
from governor._state.location import store_dir
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.policy import SANDBOX_WORKSPACE, SandboxPolicy

if TYPE_CHECKING:
    from governor._images.build_inputs import Inputs
    from governor._images.buildah import BuildahProgram
    from governor._images.builder import BuildReport
    from governor._protocol.specs import Image
    from governor._store.holder import Holder
    from governor._store.store import Store

_KEPT_FIELDS = (*(name for name in RANGES if name != "tmp_bytes"), "priority", "require_cgroup")
_MOST_TEXT_BYTES = 1 << 20


class BuildExtras(NamedTuple):
    """What Docker's clients can ask of a build, beyond the arguments of `build_image`."""

    allow_hosts: tuple[str, ...]  # With none, its steps have no way out.
    target: str | None = None
    labels: tuple[tuple[str, str], ...] = ()
    hosts: tuple[str, ...] = ()  # Each is NAME:ADDRESS, for its steps' /etc/hosts.
    uses_cache: bool = True
    pulls_bases: bool = False  # Whether its bases are pulled again, even if they are stored.
    context_digest: str | None = None  # As `Inputs.digest`.
    on_output: Callable[[bytes], object] | None = None

    def options(self) -> tuple[str, ...]:
        options = [f"--label={name}={value}" for name, value in self.labels]
        options += [f"--add-host={host}" for host in self.hosts]
        if self.target:
            options.append(f"--target={self.target}")
        if not self.uses_cache:
            options.append("--no-cache")
        return tuple(options)


def build_image(
    context: Path,
    *,
    dockerfile: Path | None = None,
    tag: str | None = None,
    build_args: Mapping[str, str] | None = None,
    policy: SandboxPolicy = SANDBOX_WORKSPACE,
) -> str:
    """Build a Dockerfile under the policy's limits, and give a name for `image`.

    Its steps reach the policy's `allow_hosts` and `host_ports`, or every public host if it has no `allow_hosts`.

    A relative `dockerfile` is looked for in the context first. The build sees nothing that the policy hides, and is
    skipped if its context, its arguments and its base images are as they were the last time.
    """
    check_policy(policy)
    return run_build(
        context, dockerfile, tag, build_args, policy, BuildExtras(policy.allow_hosts or (EVERYWHERE,))
    ).name


def run_build(
    context: Path,
    dockerfile: Path | None,
    tag: str | None,
    build_args: Mapping[str, str] | None,
    policy: SandboxPolicy,
    extras: BuildExtras,
) -> Image:
    folder = os.path.abspath(os.fsdecode(checked_path("context", context)))
    if not os.path.isdir(folder):
        raise SandboxPolicyError(f"The build's context {printable(folder)} is not a folder.")
    path = _find_dockerfile(folder, dockerfile)
    text = _read_text(path)
    ignored = _read_ignore_file(folder, path)
    name = None if tag is None else checked_name(tag)
    arguments = {os.fsdecode(key): os.fsdecode(value) for key, value in checked_env("build_args", build_args).items()}
    if sys.platform != "linux":
        raise SandboxNotAvailable("Building an image needs Linux.")
    from governor._images import build_inputs, buildah
    from governor._store.store import Store

    program = buildah.find()
    store = Store(store_dir())
    store.create()
    folder = os.path.realpath(folder)
    # Of several callers that build one folder at once, the first builds for the others.
    with store.turn_for("builds", is_shared=True), store.turn_for(extras.context_digest or folder):
        hidden = build_inputs.hidden_in(folder, policy.hide, store)
        inputs = build_inputs.Inputs(folder, text, ignored, dict(sorted(arguments.items())), hidden)
        inputs = inputs._replace(options=extras.options(), digest=extras.context_digest)
        return _build_unless_built(program, store, inputs, name, policy, extras)


def _find_dockerfile(folder: str, given: Path | None) -> str:
    if given is None:
        paths = [f"{folder}/Dockerfile", f"{folder}/Containerfile"]
    else:
        name = os.fsdecode(checked_path("dockerfile", given))
        paths = [os.path.join(folder, name), os.path.abspath(name)]
    for path in paths:
        if os.path.isfile(path):
            return path
    raise SandboxPolicyError(f"There is no file {printable(paths[0])}. Name the Dockerfile with dockerfile= (--file).")


def _read_ignore_file(folder: str, dockerfile: str) -> str:
    """The first that exists, in buildah's order. buildah itself sees only a copy of the Dockerfile."""
    own = [f"{dockerfile}.dockerignore", f"{dockerfile}.containerignore"]
    for path in (*own, f"{folder}/.containerignore", f"{folder}/.dockerignore"):
        if os.path.isfile(path):
            return _read_text(path)
    return ""


def _read_text(path: str) -> str:
    try:
        if os.path.getsize(path) > _MOST_TEXT_BYTES:
            raise SandboxPolicyError(f"{printable(path)} is over 1 MiB, too big for a build to read. Check the path.")
        with open(path, "rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with open(path, encoding=encoding, errors="surrogateescape") as lines:
            return lines.read()
    except (OSError, UnicodeError) as error:
        raise SandboxPolicyError(f"{printable(path)} can't be read: {printable(str(error))}.") from None


def _build_unless_built(
    program: str, store: Store, inputs: Inputs, name: str | None, policy: SandboxPolicy, extras: BuildExtras
) -> Image:
    from governor._images import build_inputs, buildah, catalog, pulling
    from governor._images.export import key_of

    stamp = build_inputs.stamp_of(inputs, program)
    note = build_inputs.read_note(store, inputs)
    bases = {} if extras.pulls_bases else note.stored_bases()
    if extras.uses_cache and note.image_id and note.holds_for(stamp, bases):
        with store.turn_for(catalog.SHARING, is_shared=True):
            image = _stored_as(store, note.image_id, name)
        if image:
            return image
    with pulling.workshop(store) as (holder, _):
        report = _run_builder(buildah.with_version(program), holder, inputs, bases, policy, extras)
        with pulling.explaining(f"The image built from {printable(inputs.context)}", store):
            image = _stored_as(store, report.image_id, name) or _store_result(holder, report, name)
    keys = {base_name: key_of(base) for base_name, base in report.bases.items()}
    build_inputs.write_note(store, inputs, build_inputs.Note(stamp, keys, report.image_id))
    return image


def _run_builder(
    program: BuildahProgram,
    holder: Holder,
    inputs: Inputs,
    bases: dict[str, Image],
    policy: SandboxPolicy,
    extras: BuildExtras,
) -> BuildReport:
    """It runs once more for each image that has to be pulled. The runs share the policy's time."""
    from governor._client.connected_run import ConnectedRun
    from governor._images import build_log, builder, pulling, skopeo
    from governor._store import cancelling
    from governor._store.all_ids import python_running
    from governor._store.disk import remove_folder

    limits = SandboxPolicy(**{name: getattr(policy, name) for name in _KEPT_FIELDS})
    network = OwnNetwork(extras.allow_hosts, policy.host_ports, callers_proxies(environment()))
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in without_proxies(environment()).items()}

    def show(_: str, chunk: bytes) -> None:
        cancelling.check()
        if extras.on_output:
            extras.on_output(chunk)
        elif os.isatty(2):
            os.write(2, chunk)

    while True:
        stored = pulling.stored_images(holder.store)
        remove_folder(f"{holder.path}/layout")
        skopeo.prepare_layout(holder.path, (digest for image in stored for digest in image.blobs))
        if extras.pulls_bases:
            stored = []
        with ConnectedRun(python_running(builder.__name__), limits, env, "governor image build") as run:
            order = builder.BuildOrder(program, holder.store.path, holder.path, inputs, stored, bases, network, run.fd)
            with cancelling.stopped_by(partial(run.stop, has_grace=False)):
                result = drive(run.run_to_end(memoryview(pickle.dumps(order)), show))
        if not result.ok:
            is_hosts = result.retryable or result.outcome == "cancelled" or result.exit_code == builder.OWN_FAILURE
            message = build_log.failure(inputs.context, result, program.version_text if program.is_old else None)
            raise SandboxNotAvailable(message) if is_hosts else SandboxPolicyError(message)
        with open(f"{holder.path}/report", "rb") as file:
            report: BuildReport = pickle.load(file)
        if not report.to_pull:
            return report
        base = pulling.obtain(checked_name(report.to_pull, "FROM"), should_refresh=extras.pulls_bases)
        bases = report.bases | {report.to_pull: base}
        if limits.wall_seconds:
            limits = limits.replace(wall_seconds=max(limits.wall_seconds - result.duration_s, 0.001))


def _stored_as(store: Store, image_id: str, name: str | None) -> Image | None:
    """If the store has the image that buildah gave this id, see that it has it under this name too."""
    from governor._images import catalog, pulling

    name = name or catalog.name_for_untagged(image_id)
    with pulling.turn_of(store, name):
        image = catalog.find(name)
        if image and image.stamp == image_id:
            return image
        for image in pulling.stored_images(store):
            if image.stamp == image_id:
                return catalog.save(store, image._replace(name=name))
    return None


def _store_result(holder: Holder, report: BuildReport, name: str | None) -> Image:
    from governor._images import catalog, pulling
    from governor._images.oci import read_layout, with_dockers_settings

    name = name or catalog.name_for_untagged(report.image_id)
    with pulling.turn_of(holder.store, name):
        image, blobs = read_layout(f"{holder.path}/layout", "", name)
        own = [blob.digest for blob in blobs if blob.content_digest not in report.known_layers]
        image = with_dockers_settings(image, report.settings)._replace(stamp=report.image_id, blobs=own)
        # buildah isn't told of a base's volumes, since an old one would drop what the steps write to them.
        layers = [report.known_layers.get(blob.content_digest or "") for blob in blobs]
        for base in report.bases.values():
            if layers[: len(base.layers)] == base.layers:
                image = image._replace(volumes=sorted({*base.volumes, *image.volumes}))
        return pulling.add(holder, image, blobs, report.known_layers)
