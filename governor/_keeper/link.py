"""All that can wake a keeper besides its run: the caller, a child's death, and the control socket."""

from __future__ import annotations

import select

from governor._kernel import signals

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._protocol.wire import Channel, Message
    from governor._state.live import Post


class Link:
    def __init__(self, channel: Channel, caller_ended_fd: int | None, wakeup_fd: int, post: Post) -> None:
        self.channel = channel
        self.wakeup_fd = wakeup_fd
        self.post = post
        self.inbox: list[Message] = []
        self.has_caller = True
        self._caller_ended_fd = caller_ended_fd

    def poller(self) -> select.poll:
        poller = select.poll()
        poller.register(self.wakeup_fd, select.POLLIN)
        if self.has_caller:
            poller.register(self.channel.fd, select.POLLIN | (select.POLLOUT if self.channel.backlog_bytes else 0))
            if self._caller_ended_fd is not None:
                poller.register(self._caller_ended_fd, select.POLLIN)
        if self.post.listener is not None:
            poller.register(self.post.listener, select.POLLIN)
        return poller

    def attend(self, fd: int) -> Channel | None:
        """Handle one of `poller`'s descriptors. Returns a new control connection, if that is what it was."""
        if fd == self.wakeup_fd:
            signals.drain(fd)
        elif fd == self.channel.fd:
            self.channel_ready()
        elif fd == self._caller_ended_fd:
            self.has_caller = False
        else:
            return self.post.accept()
        return None

    def channel_ready(self) -> None:
        self.inbox += self.channel.receive()
        self.has_caller &= self.channel.is_open
        try:
            self.channel.flush()
        except OSError:
            self.has_caller = False

    def tell(self, message: Message) -> None:
        """Never blocks, so a caller that doesn't read can't delay enforcement. What doesn't fit goes out later."""
        try:
            self.channel.post(message)
        except OSError:
            self.has_caller = False
