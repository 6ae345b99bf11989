"""Handing a request to a keeper."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from governor._client import keepers
from governor._client.keepers import KeeperLink
from governor._client.steps import Steps
from governor._client.talking import explained, replies_on, told
from governor._protocol import messages
from governor._protocol.connection import Connection, Message, other_version
from governor._protocol.messages import Crashed, Error, Hold, Ready, Unborn
from governor._text.warnings import say
from governor.errors import SandboxNotAvailable
from governor.policy import SANDBOX_OFF, SandboxPolicy, writable_binds

_TRIES = 4


class Exchange:
    """One request to a keeper. It holds that keeper from `begin` until `close`."""

    def __init__(self, backend: str, policy: SandboxPolicy = SANDBOX_OFF, rlimits: object = None) -> None:
        """Only a keeper that has taken on no hard limits, or these very ones, will do."""
        self._backend = backend
        self._rlimits = rlimits
        self._modules = modules_for(policy)
        self._needs_our_session = not policy.new_session
        self.keeper: KeeperLink | None = None

    def begin(
        self, compose: Callable[[KeeperLink], tuple[Message, Sequence[int]]], sent: Callable[[], None] = lambda: None
    ) -> Steps[list[Message]]:
        """Send a request, and return the first replies: none if the keeper died with it in hand."""
        failures = 0
        while failures < _TRIES:
            self.close(reusable=False)
            try:
                self.keeper = keepers.acquire(self._backend, self._rlimits, self._modules, self._needs_our_session)
                keeper = self.keeper
                if not keeper.is_ready:
                    failures += 1  # Only a new keeper uses up a try, since an idle one may simply have retired.
                    yield from _await_greeting(keeper)
                if not keeper.is_ready:
                    continue
                request, fds = compose(keeper)
                if isinstance(request, messages.Open) or not self._needs_our_session:
                    keeper.is_in_our_session = False  # It leaves when its commands have sessions of their own.
                yield from told(keeper.channel, request, fds)
            except ConnectionError:
                if self.keeper is None:
                    failures += 1
                continue
            except OSError as error:
                raise explained(error) from None
            sent()
            replies = yield from _replies_after_progress(keeper.channel)
            if replies or not keeper.channel.was_reset:  # A reset proves that the request was never read.
                return replies
        raise SandboxNotAvailable(
            "Governor's helper process died as it started. To see why, run: "
            f"{sys.executable} -c 'import governor._keeper.processes.template'"
        )

    def hold(self, pool: dict[str, object] | None) -> Steps[None]:
        """Have a keeper be a member of the pool for us, so that it is left even if this process is killed."""
        try:
            for reply in (yield from self.begin(lambda _: (Hold(pool), ()))):
                if isinstance(reply, Error):
                    raise reply.exception()
        except BaseException:
            self.close(reusable=False)
            raise

    def let_go(self) -> Steps[None]:
        replies = []
        try:
            assert self.keeper
            yield from told(self.keeper.channel, Hold(None))
            replies = yield from replies_on(self.keeper.channel)
        except OSError:
            pass  # It has died, and its template has left the pool for it.
        finally:
            self.close(reusable=bool(replies) and not isinstance(replies[0], Crashed))

    def close(self, reusable: bool) -> None:
        keeper = self.keeper
        self.keeper = None
        if keeper is not None:
            keepers.release(keeper, reusable and keeper.backend is not None)


def modules_for(policy: SandboxPolicy) -> tuple[str, ...]:
    """The parts of Governor that a keeper imports only for such a policy."""
    guards_git = policy.protect_git and writable_binds(policy)
    needs = {
        "governor._isolation.bubblewrap.sandbox": policy.use_bubblewrap,
        "governor._isolation.landlock.sandbox": policy.use_landlock,
        **dict.fromkeys(("governor._git.guard", "governor._git.carried"), guards_git),
        **dict.fromkeys(("governor._network.proxy_link", "governor._network.bridge"), policy.deny_network),
        "governor._keeper.box.volumes": policy.bind_cow or policy.image,
        "governor._keeper.processes.renames": policy.bind_cow or policy.image,
        "governor._isolation.bubblewrap.image": policy.image,
    }
    return tuple(module for module, is_needed in needs.items() if is_needed)


def _replies_after_progress(channel: Connection) -> Steps[list[Message]]:
    while True:
        replies = yield from replies_on(channel)
        others = []
        for reply in replies:
            if isinstance(reply, messages.Progress):
                say(reply.text)
            else:
                others.append(reply)
        if others or not replies:
            return others


def _await_greeting(keeper: KeeperLink) -> Steps[None]:
    """Wait until a new keeper says that it is ready. If it dies first, `is_ready` stays false."""
    replies = yield from replies_on(keeper.channel)
    if not replies:
        return
    reply = replies[0]
    if isinstance(reply, Unborn):
        raise SandboxNotAvailable(
            f"Governor's helper could not fork: {reply.why}. Raise this user's or service's limit on processes."
        )
    if not isinstance(reply, Ready) or reply.version != messages.VERSION:
        raise other_version()
    keeper.backend = reply.backend
    keeper.reason = reply.reason
    keeper.is_ready = True
