"""A box as its caller asks for it: the checked arguments, this process's state at the time, and its turn in a pool."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from governor._client.box_arguments import Arguments, BoxArguments
from governor._client.exchange import Exchange
from governor._client.settings import own_rlimits
from governor._client.steps import Call, Steps
from governor._isolation.tools import bwrap_for
from governor._linux import files
from governor._policy.binds import ProfilePattern
from governor._policy.limits import Limits
from governor._pool.admission import Admission, Ticket
from governor._protocol.specs import BoxSpec, Image, Policy
from governor._state.location import base_bytes, store_bytes, store_dir
from governor.errors import SandboxNotAvailable
from governor.policy import SandboxPolicy, writable_binds

if TYPE_CHECKING:
    from governor._pool.request import PoolRequest

# A crowd of tasks launches a few at a time. That bounds the descriptors in flight, and the connections to systemd.
_LAUNCHES: Admission[Ticket] = Admission((32,))
_last_policy: tuple[SandboxPolicy | None, Policy | None] = (None, None)


class BoxRequest:
    def __init__(self, arguments: BoxArguments, pool: PoolRequest | None) -> None:
        self.arguments = arguments
        self.policy = arguments.policy  # This follows live changes.
        self.id = os.urandom(8).hex()
        self._bwrap = bwrap_for(self.policy)
        self._pool = pool
        self.is_admitted = False  # A caller that has waited for the ticket itself sets this.
        argv = arguments.argv if isinstance(arguments, Arguments) else []
        self.ticket = pool.ticket(self.policy, self.id, arguments.agent, argv) if pool else None

    def new_exchange(self, hard_limits: object = None) -> Exchange:
        return Exchange(self.arguments.backend, self.policy, hard_limits)

    def admitted(self, launch: Steps[None]) -> Steps[None]:
        """Pull the box's image, wait for its turn, and then launch it."""
        if self.policy.image and not self.arguments.image:
            from governor._images import catalog

            image = catalog.find(self.policy.image)
            if not image:
                image = yield Call(partial(image_named, self.policy.image))
            if image.user:
                from governor._images.own_user import with_user_as_owner

                furnishing = self.arguments.furnishing
                writes_to_host = bool(
                    writable_binds(self.policy) or self.policy.home or (furnishing and furnishing.bind_rw)
                )
                image = yield Call(partial(with_user_as_owner, image, writes_to_host))
            self.arguments.image = image._replace(details={})._asdict()
        if self.ticket and not self.is_admitted:
            yield Call(self.ticket.wait, self.ticket.wait_async)
        turn = Ticket(_LAUNCHES, (1,))
        try:
            yield Call(lambda: None, turn.wait_async)  # Threads are few enough as it is.
            yield from launch
        finally:
            if turn.entered_at:
                turn.leave()

    def spec(self, is_lasting: bool = False, idle_seconds: float | None = None) -> BoxSpec:
        arguments = self.arguments
        folder = arguments.folder
        needs_store = is_lasting or self.policy.bind_cow or self.policy.image or arguments.snapshot
        return BoxSpec(
            policy=_as_record(self.policy),
            env=arguments.env,
            id=self.id,
            agent=arguments.agent,
            backend=arguments.backend,
            pool=self._pool.ceiling if self._pool else None,
            overcommit=self.ticket.overcommit if self.ticket else 1.0,
            max_hold_seconds=self.ticket.max_hold_seconds if self.ticket else None,
            home_is_given=arguments.home_is_given,
            folder=folder and os.path.abspath(folder),
            callers_folder=_current_folder(among=writable_binds(self.policy) if is_lasting else None),
            umask=0o022 if self.policy.image else _umask(),  # The caller's could shut out an image's other users.
            rlimits=own_rlimits(),
            caller_pid=os.getpid(),
            process_group=os.getpgrp(),
            bwrap=self._bwrap,
            is_lasting=is_lasting,
            idle_seconds=idle_seconds,
            callers_proxies=arguments.callers_proxies,
            waited_s=self.ticket.waited_s if self.ticket else None,
            store=store_dir() if needs_store else None,
            store_bytes=store_bytes() if needs_store else 0,
            base_bytes=base_bytes() if needs_store else 0,
            snapshot=arguments.snapshot,
            keeps_changes=arguments.keeps_changes,
            published=arguments.published,
            image=arguments.image,
            certificates=arguments.bundles(),
            secrets=arguments.secrets,
            authority=arguments.authority,
            trusted=arguments.trusted,
            furnishing=arguments.furnishing.as_fields() if arguments.furnishing else None,
        )

    def updated(self, changes: Limits, update: Steps[Any]) -> Steps[None]:
        """Make a live change, if it fits in the pool, and take up that much of the pool."""
        policy = self.policy.replace(**changes)
        if self._pool:
            self._pool.check(policy)
        yield from update
        self.policy = policy
        if self.ticket:
            self.ticket.follow(policy)

    def note_start(self) -> None:
        if self.ticket:
            self.ticket.note_start()

    def leave(self) -> None:
        if self.ticket:
            self.ticket.leave()


def image_named(name: str) -> Image:
    """Return the image, and pull it first unless the store has it."""
    if sys.platform != "linux":
        raise SandboxNotAvailable("An image needs Linux.")
    from governor._images.pulling import obtain

    return obtain(name)


def policy_record(policy: SandboxPolicy) -> Policy:
    """Only plain strings can be sent to a keeper, so what a path remembers of its source gets a field of its own."""
    plain = {
        "bind_ro": tuple(map(str, policy.bind_ro)),
        "hide": tuple(map(str, policy.hide)),
        "hide_if_bound": tuple(str(pattern) for pattern in policy.hide if isinstance(pattern, ProfilePattern)),
    }
    fields: dict[str, Any] = vars(policy) | plain
    return Policy(**{name: fields[name] for name in Policy._fields})


def _as_record(policy: SandboxPolicy) -> Policy:
    global _last_policy
    source, record = _last_policy
    if source is not policy or record is None:
        record = policy_record(policy)
        _last_policy = (policy, record)
    return record


def _umask() -> int:
    status = files.read("/proc/self/status") or b""
    _, _, rest = status.partition(b"\nUmask:")
    words = rest[:8].split()
    if words:
        return int(words[0], 8)
    umask = os.umask(0o077)  # This is not safe beside other threads, so it is only for where we can't ask.
    os.umask(umask)
    return umask


def _current_folder(among: tuple[str, ...] | None) -> str | None:
    """A sandbox is a place to work in, so it starts where we are only if that is among its writable binds."""
    try:
        folder = os.getcwd()
    except OSError:
        return None
    is_among = among is None or any(
        (folder + "/").startswith(os.path.realpath(path).rstrip("/") + "/") for path in among
    )
    return folder if is_among else None
