"""The service's process: HTTP, the chores between scrapes, and readiness for systemd."""

from __future__ import annotations

import errno
import logging
import os
import signal
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import Metric

from governor._service.address import format_address
from governor._service.exporter import Exporter
from governor._service.totals import Totals
from governor._state.folder import state_dir
from governor.errors import SandboxNotAvailable

_CATCH_UP_S = 2
_SWEEP_S = 5
_STUCK_S = 120
_log = logging.getLogger("governor")


def serve(host: str, port: int, totals: Totals) -> None:
    """Until SIGTERM or SIGINT. What has been shown is saved already, so there is nothing to finish."""
    with _listen(host, port) as server, closing(Exporter(totals)) as exporter:
        server.exporter = exporter
        server.chores = [
            _Chore("reading the history", exporter.catch_up, _CATCH_UP_S),
            _Chore("sweeping", exporter.sweep, _SWEEP_S),
        ]
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            address = format_address(*server.socket.getsockname()[:2])
            _log.info("Serving the runs in %s at http://%s/metrics", state_dir(), address)
            _notify_ready()
            for chore in server.chores:
                chore.start()
            server.serve_forever(poll_interval=60)
        except KeyboardInterrupt:
            pass


class _Chore(threading.Thread):
    def __init__(self, name: str, work: Callable[[], None], interval_s: float) -> None:
        super().__init__(name=name, daemon=True)
        self._work = work
        self._interval_s = interval_s
        self._done_at = time.monotonic()
        self._failure: str | None = None

    def run(self) -> None:
        while True:
            try:
                self._work()
                self._failure = None
            except Exception as error:
                if self._failure is None:
                    _log.error("%s failed: %s", self.name, error, exc_info=not isinstance(error, OSError))
                self._failure = f"{self.name} failed: {error}"
            self._done_at = time.monotonic()
            time.sleep(self._interval_s)

    def trouble(self) -> str | None:
        return f"{self.name} is stuck" if time.monotonic() - self._done_at > _STUCK_S else self._failure


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64
    exporter: Exporter
    chores: list[_Chore]

    def __init__(self, family: socket.AddressFamily, address: Any) -> None:
        self.address_family = family
        super().__init__(address, _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), (ConnectionError, TimeoutError)):
            _log.exception("A request failed.")


class _Scraped:
    """A collector for one scrape."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


class _Handler(MetricsHandler):
    server: _Server
    timeout = 10  # a client that says nothing gives its thread back

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._send_metrics()
        elif path == "/healthz":
            troubles = [trouble for chore in self.server.chores if (trouble := chore.trouble())]
            if error := self.server.exporter.save_error:
                troubles.append(f"saving the totals failed: {error}")
            self._send_text(HTTPStatus.SERVICE_UNAVAILABLE if troubles else HTTPStatus.OK, "\n".join(troubles) or "ok")
        else:
            self._send_text(HTTPStatus.NOT_FOUND, "Governor serves /metrics and /healthz.")

    def _send_metrics(self) -> None:
        # Only Prometheus and its kin send this header. Telling them apart keeps a curl from using up their zeros.
        is_scraper = "X-Prometheus-Scrape-Timeout-Seconds" in self.headers
        scraper = f"{self.client_address[0]} {self.headers.get('User-Agent', '')[:100]}" if is_scraper else None
        try:
            metrics = self.server.exporter.scrape(scraper)
        except OSError as error:
            self._send_text(HTTPStatus.INTERNAL_SERVER_ERROR, f"The state folder can't be read: {error}")
            return
        self.registry = CollectorRegistry(auto_describe=True)
        self.registry.register(_Scraped(metrics))  # type: ignore[arg-type, unused-ignore]
        super().do_GET()

    def _send_text(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(text.encode(errors="backslashreplace") + b"\n")


def _listen(host: str, port: int) -> _Server:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return _Server(family, address)
    except (OSError, UnicodeError) as error:
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        raise SandboxNotAvailable(
            f"Can't listen on {format_address(host, port)}: {getattr(error, 'strerror', error)}. "
            f"{'Each user needs a port of their own: choose' if taken else 'Choose'} another with --listen."
        ) from None


def _notify_ready() -> None:
    """sd_notify(3). The variable is removed so that the programs that a sweep starts don't report too."""
    if path := os.environ.pop("NOTIFY_SOCKET", ""):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            try:
                manager.sendto(b"READY=1", "\0" + path[1:] if path.startswith("@") else path)
            except OSError as error:
                _log.warning("systemd can't be told that the service is ready: %s", error)
