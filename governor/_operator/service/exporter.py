"""The service's work for one user: this process's own state folder, as metrics."""

from __future__ import annotations

from prometheus_client.core import Metric

from governor._operator.service.tally import OWN, Feed, Tally
from governor._operator.service.totals import Totals
from governor._operator.state_folders.checkpoint import Checkpoint, Claim
from governor._operator.state_folders.own import OwnFolder
from governor._state.location import state_dir


class Exporter:
    """Makes metrics from this process's own state folder. It is safe to call from several threads."""

    def __init__(self, totals: Totals) -> None:
        self.subject = f"the runs in {state_dir()}"
        self._claim = Claim()
        self._feed = Feed(OWN, OwnFolder())
        # Stale gauges are never shown here, because a scrape fails if it can't refresh the feed.
        self._feed.is_current = True
        self._ledger = Tally(totals, Checkpoint("totals"))
        self._ledger.feeds = [self._feed]

    def close(self) -> None:
        self._claim.close()

    def sweep(self) -> None:
        self._feed.folder.sweep()

    def catch_up(self) -> None:
        self._ledger.catch_up(self._feed)

    def scrape(self, scraper: str | None = None) -> list[Metric]:
        self._ledger.refresh(self._feed)
        return self._ledger.metrics(scraper)

    def troubles(self) -> list[str]:
        return [f"saving the totals failed: {error}"] if (error := self._ledger.save_error) else []
