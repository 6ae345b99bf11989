"""A box's private folders on disk. Their path follows from the box's id, so a sweep needs no record of them."""

from __future__ import annotations

import os

from governor.errors import SandboxNotAvailable

_PARENTS = ("/var/tmp", "/tmp")  # /tmp is often in memory, so it comes second.
_PARTS = ("home", "var-tmp", "work")


def first_choice(box_id: str) -> str:
    """The path that `make` gives, unless no folder can be made there."""
    return os.path.realpath(_paths(box_id)[0])


def make(box_id: str) -> str:
    """A new folder that holds `home`, `var-tmp` and `work`."""
    for path in _paths(box_id):
        try:
            os.mkdir(path, 0o700)
            for part in _PARTS:
                os.mkdir(f"{path}/{part}")
            return os.path.realpath(path)
        except OSError as error:
            failure = error
            remove(box_id)
    raise SandboxNotAvailable(
        f"The sandbox's folders could not be made in {' or '.join(_PARENTS)}: {failure.strerror}. Make room there."
    )


def remove(box_id: str) -> None:
    for path in _paths(box_id):
        try:
            if os.lstat(path).st_uid == os.geteuid() or os.geteuid() == 0:
                _remove(path)
        except OSError:
            pass


def _remove(path: str) -> None:
    try:
        for part in _PARTS:
            os.rmdir(f"{path}/{part}")
        os.rmdir(path)
    except OSError:
        from governor._files.trees import remove_all  # Most keepers never need it.

        remove_all(path)


def _paths(box_id: str) -> list[str]:
    return [f"{parent}/governor-sandbox-{box_id}" for parent in _PARENTS if box_id.isalnum()]
