"""One connection that has come to a box's gateway: it is checked, and then relayed or turned down."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from governor._network.proxy import plain_http, relay
from governor._network.proxy.heads import Endpoint, Failure, Refusal
from governor._network.proxy.lookups import Answer
from governor._network.proxy.routes import Routes
from governor._network.proxy.secrets import Secrets
from governor._network.proxy.streams import Stream
from governor._protocol.proxying import Refused, Unreached

HTTP_PORT = 80


class Outward:
    """`report` tells the keeper of a failure, and `is_heard` is set whenever the keeper has kept up with those."""

    def __init__(
        self,
        target: Endpoint,
        routes: Routes,
        secrets: Secrets,
        report: Callable[[Refused | Unreached], None],
        is_heard: asyncio.Event,
    ) -> None:
        self._target = target
        self._routes = routes
        self._secrets = secrets
        self._report = report
        self._is_heard = is_heard
        self._answer: Answer | None = None

    def is_allowed(self) -> bool:
        try:
            self._routes.check(self._target, self._answer)
        except Refusal:
            return False
        return True

    async def serve(self, near: Stream) -> None:
        try:
            self._routes.check(self._target, None)  # A name that isn't allowed is never looked up.
            self._answer = await self._routes.lookups.resolve(self._target.host)
            self._routes.check(self._target, self._answer)
            await self._carry(near, self._answer)
        except Failure as failure:
            await self._tell_keeper(failure)
            if self._target.port == HTTP_PORT and failure.is_for_client:
                await near.write(failure.reply())
                await near.linger()
            else:
                near.reset_on_close()

    async def _carry(self, near: Stream, answer: Answer) -> None:
        target = self._target
        upstream = self._routes.upstreams.choose(target.host, target.port)
        if upstream and target.port == HTTP_PORT:  # Few proxies would open a tunnel to this port.
            await plain_http.converse(near, target, upstream, self._routes)
            return
        far, early = await self._routes.connect(target, answer, upstream)
        with far:
            try:
                if self._secrets.names_for(target.host, target.port):
                    from governor._network.proxy.interception import intercept  # It needs the extra `secrets`.

                    await intercept(near, far, early, target, self._secrets, self._tell_keeper)
                else:
                    await near.write(early)
                    await relay.tunnel(near, far)
            except asyncio.CancelledError:
                far.reset_on_close()  # The server must not take what it has so far for all that was to come.
                raise

    async def _tell_keeper(self, failure: Failure) -> None:
        """This comes before the client is told, so that the keeper has it before the command can end."""
        self._report(Refused(failure.host, failure.port) if isinstance(failure, Refusal) else Unreached(str(failure)))
        await self._is_heard.wait()
