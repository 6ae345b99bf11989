"""The service's process: HTTP, the chores between scrapes, and readiness for systemd."""

from __future__ import annotations

import io
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import Metric

from governor._operator.service.address import format_address
from governor._operator.service.listener import Acceptor, listen

if TYPE_CHECKING:
    from governor._operator.service.exporter import Exporter
    from governor._operator.service.host_exporter import HostExporter

_CATCH_UP_S = 2
_SWEEP_S = 5
_STUCK_S = 120
_log = logging.getLogger("governor")


def serve(host: str, port: int, open_exporter: Callable[[], Exporter | HostExporter]) -> None:
    """Serve until SIGTERM or SIGINT. Nothing needs saving then, because values are saved before they are shown."""
    with listen(host, port) as listener, closing(open_exporter()) as exporter:
        chores = [
            _Chore("reading the history", exporter.catch_up, _CATCH_UP_S),
            _Chore("sweeping", exporter.sweep, _SWEEP_S),
        ]
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            _log.info("Serving %s at http://%s/metrics", exporter.subject, format_address(*listener.getsockname()[:2]))
            _notify_ready()
            for chore in chores:
                chore.start()
            Acceptor(listener, partial(_Handler, exporter, chores)).run()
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


class _Scraped:
    """A collector for one scrape."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


class _Handler(MetricsHandler):
    timeout = 10  # Without a timeout, a client that doesn't read its answer would hold a thread for ever.

    def __init__(
        self,
        exporter: Exporter | HostExporter,
        chores: list[_Chore],
        connection: socket.socket,
        address: Any,
        request: bytes,
    ) -> None:
        self._request = request
        self._exporter = exporter
        self._chores = chores
        super().__init__(connection, address, None)  # type: ignore[arg-type]

    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self.rfile = io.BytesIO(self._request)

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._send_metrics()
        elif path == "/healthz":
            troubles = [trouble for chore in self._chores if (trouble := chore.trouble())]
            troubles += self._exporter.troubles()
            self._send_text(HTTPStatus.SERVICE_UNAVAILABLE if troubles else HTTPStatus.OK, "\n".join(troubles) or "ok")
        else:
            self._send_text(HTTPStatus.NOT_FOUND, "Governor serves /metrics and /healthz.")

    def _send_metrics(self) -> None:
        # Only Prometheus and compatible scrapers send this header. Each of them must see a new counter at 0 first (see
        # `Totals.show`), and naming them keeps a request from curl from using up that first showing.
        is_scraper = "X-Prometheus-Scrape-Timeout-Seconds" in self.headers
        scraper = f"{self.client_address[0]} {self.headers.get('User-Agent', '')[:100]}" if is_scraper else None
        try:
            metrics = self._exporter.scrape(scraper)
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


def _notify_ready() -> None:
    """Tell systemd that the service is ready, as sd_notify(3) does.

    NOTIFY_SOCKET is removed so that the programs that a sweep starts don't report to systemd too.
    """
    if path := os.environ.pop("NOTIFY_SOCKET", ""):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            try:
                manager.sendto(b"READY=1", "\0" + path[1:] if path.startswith("@") else path)
            except OSError as error:
                _log.warning("systemd can't be told that the service is ready: %s", error)
