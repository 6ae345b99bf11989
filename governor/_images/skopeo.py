"""Having skopeo copy an image into a folder, with the user's own logins and mirrors."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable

from governor._images.unpacking import Allowance
from governor._policy.images import path_in, split_registry, without_spare_tag
from governor._store import cancelling
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError

RETRY_PAUSES_S = (1, 3, 9)
_LOOK_S = 0.2
# The failures that may be over in a moment: a server's error, and a connection that broke.
_PASSING = re.compile(
    r"(status|code|registry|StatusCode):? 5\d\d\b|\bEOF\b|connection reset|handshake timeout|service unavailable",
    re.IGNORECASE,
)
_REFUSED = ("unauthorized", "authentication required", "denied", "invalid username", "no basic auth")
_UNKNOWN = ("manifest unknown", "name unknown", "no image found in")


def copy(source: str, work: str, stored_blobs: Iterable[str], most_bytes: int, lock_fd: int) -> str:
    """Gives a folder in the OCI layout. It holds `lock_fd`, so that `work` is not swept away under it."""
    layout = prepare_layout(work, stored_blobs)
    options = ["--remove-signatures", "--dest-oci-accept-uncompressed-layers", *["--quiet"] * (not os.isatty(2))]
    if is_on_loopback(source):
        options.append("--src-tls-verify=false")
    progress_fd = 2 if os.isatty(2) else subprocess.DEVNULL
    words = ["copy", *options, _origin(source), "oci:layout:image"]
    _run_patiently(source, words, work, most_bytes, lock_fd, progress_fd)
    return layout


def original_config(source: str, work: str, most_bytes: int, lock_fd: int) -> str:
    """Gives a file with the image's config as its source has it. `copy` turns Docker's format into OCI's."""
    options = ["--tls-verify=false"] if is_on_loopback(source) else []
    with open(f"{work}/config", "wb") as file:
        words = ["inspect", "--config", "--raw", *options, _origin(source)]
        _run_patiently(source, words, work, most_bytes, lock_fd, file.fileno())
    return file.name


def _origin(source: str) -> str:
    return source if path_in(source) else "docker://" + without_spare_tag(source)


def _run_patiently(source: str, words: list[str], work: str, most_bytes: int, lock_fd: int, stdout: int) -> None:
    program = shutil.which("skopeo")
    if not program:
        raise SandboxNotAvailable("That takes skopeo, which is not on PATH. Install the skopeo package.")
    argv = [program, "--tmpdir", work, *words]
    # An older skopeo's own --retry-times leaves out a 503. The blobs that have arrived are not fetched again.
    pauses_s = [] if path_in(source) else list(RETRY_PAUSES_S)
    while True:
        status, errors = _run(argv, work, most_bytes, lock_fd, stdout)
        if not status:
            return
        if not pauses_s or not _PASSING.search(errors):
            raise _explained(source, errors, status)
        time.sleep(pauses_s.pop(0))


def is_on_loopback(source: str) -> bool:
    """Like Docker, Governor asks for no TLS from a registry on this host."""
    host = split_registry(source)[0].partition(":")[0]
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _run(argv: list[str], work: str, most_bytes: int, lock_fd: int, stdout: int) -> tuple[int, str]:
    """Gives skopeo's exit status, and its errors."""
    with open(f"{work}/errors", "w+", errors="replace") as errors:
        process = subprocess.Popen(
            argv, cwd=work, stdin=subprocess.DEVNULL, stdout=stdout, stderr=errors, pass_fds=[lock_fd]
        )
        try:
            while process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_LOOK_S)
                cancelling.check()
                Allowance(most_bytes, 0).spend(_size_of(f"{work}/layout"), 0)
        finally:
            process.kill()
            process.wait()
        errors.seek(0)
        return process.returncode, errors.read()


def prepare_layout(work: str, stored_blobs: Iterable[str]) -> str:
    """A blob that is there already is not fetched, so each one that has been unpacked gets an empty stand-in."""
    os.makedirs(blobs := f"{work}/layout/blobs/sha256")
    for digest in set(stored_blobs):
        os.close(os.open(f"{blobs}/{digest.removeprefix('sha256:')}", os.O_CREAT | os.O_WRONLY, 0o600))
    return f"{work}/layout"


def _size_of(layout: str) -> int:
    """Of the blobs that are on their way, which lie at its top."""
    with contextlib.suppress(OSError), os.scandir(layout) as entries:
        return sum(entry.stat().st_size for entry in entries if entry.is_file())
    return 0


def _explained(source: str, errors: str, status: int) -> Exception:
    last = errors.strip().rpartition("\n")[2]
    said = printable(last.partition('msg="')[2].removesuffix('"').replace('\\"', '"') or last or f"status {status}")[
        -600:
    ]
    if "no space left" in errors or "quota exceeded" in errors:
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if "expected 1 item" in errors:
        return SandboxPolicyError("It holds several images. Add a colon and the name of one, such as :task:latest.")
    if path_in(source) or any(words in errors.lower() for words in _UNKNOWN):
        return SandboxPolicyError(f"skopeo says: {said}. Check its name.")
    if any(words in errors.lower() for words in _REFUSED):
        return SandboxNotAvailable(
            f"The registry refused, as it also does for a name that it doesn't have. Check the name, and log in with "
            f"`skopeo login`. skopeo says: {said}."
        )
    return SandboxNotAvailable(
        f"It is not in the store, and skopeo could not pull it: {said}. "
        "If this host can't reach the registry, store it from a file with `governor image pull FILE --tag NAME`."
    )
