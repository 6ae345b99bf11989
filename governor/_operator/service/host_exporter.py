"""The service's work with --all-users: every user's state folders, as metrics with a `user` label.

The totals are kept in root's own state folder. That way they survive when a systemd service's private /var/tmp is
removed, and each user can still run a `governor serve` of their own.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from functools import partial
from glob import glob

from prometheus_client.core import Metric

from governor._operator.service import families
from governor._operator.service.tally import Feed, Tally
from governor._operator.service.totals import Totals, label
from governor._operator.state_folders import remembered
from governor._operator.state_folders.checkpoint import Checkpoint, Claim
from governor._operator.state_folders.delegated import DelegatedFolder
from governor._operator.state_folders.discovery import Discovery
from governor._operator.state_folders.errands import Errands
from governor._operator.state_folders.location import StateLocation
from governor._operator.state_folders.parent import Parent
from governor._state.location import subfolder
from governor._text.names import escaped, printable

_SCRAPE_PATIENCE_S = 1
_CHORE_PATIENCE_S = 0.5
_STALE_S = 15  # A folder's gauges are dropped once its reading has been overdue for this long.
# The search for folders may use this share of a core. So it runs less often on a host with very many processes or
# accounts.
_DISCOVERY_SHARE = 0.05
# The totals of a user who has gone are kept for this long. Most users that DynamicUser= creates soon go.
_TOTALS_KEPT_S = 30 * 86400
_log = logging.getLogger("governor")


class HostExporter:
    """Makes metrics from every user's state folders. It is safe to call from several threads.

    A failure in one folder is reported, and does not affect the others.
    """

    subject = "every user's runs"

    def __init__(self, new_totals: Callable[[], Totals]) -> None:
        self._claim = Claim()
        self._new_totals = new_totals
        self._parent = Parent()
        self._discovery = Discovery()
        self._discover_at = 0.0
        self._remembered = remembered.load()
        self._ledgers: dict[str, Tally] = {}  # The key is the user's name.
        self._feeds: dict[StateLocation, tuple[Tally, Feed]] = {}
        self._scrapes: Errands[StateLocation, None] = Errands(_SCRAPE_PATIENCE_S)
        self._catch_ups: Errands[StateLocation, None] = Errands(_CHORE_PATIENCE_S)
        self._sweeps: Errands[StateLocation, None] = Errands(_CHORE_PATIENCE_S)
        self._overdue_since: dict[StateLocation, float] = {}
        self._troubles: dict[str, list[str]] = {}  # The key is the kind of work that failed.
        self._discover()

    def close(self) -> None:
        for _, feed in self._feeds.values():
            feed.folder.close()
        self._parent.close()
        self._claim.close()

    def sweep(self) -> None:
        self._report("swept", self._sweeps.run({site: feed.folder.sweep for site, (_, feed) in self._feeds.items()}))

    def catch_up(self) -> None:
        if time.monotonic() >= self._discover_at:
            began_s = time.thread_time()
            self._discover()
            self._discover_at = time.monotonic() + (time.thread_time() - began_s) / _DISCOVERY_SHARE
        calls = {site: partial(ledger.catch_up, feed) for site, (ledger, feed) in self._feeds.items()}
        self._report("read for its history", self._catch_ups.run(calls))

    def scrape(self, scraper: str | None = None) -> list[Metric]:
        feeds = self._feeds
        results = self._scrapes.run({site: partial(ledger.refresh, feed) for site, (ledger, feed) in feeds.items()})
        now = time.monotonic()
        overdue_since = {site: self._overdue_since.get(site, now) for site in feeds.keys() - results.keys()}
        self._overdue_since = overdue_since
        for site, (_, feed) in feeds.items():
            if site in results:
                feed.is_current = results[site] is None
            elif now - overdue_since[site] >= _STALE_S:
                feed.is_current = False
        self._report("read", results)
        return families.merged({label(user): ledger.metrics(scraper) for user, ledger in self._ledgers.items()})

    def troubles(self) -> list[str]:
        unsaved = {str(ledger.save_error) for ledger in self._ledgers.values() if ledger.save_error}
        listed = [trouble for troubles in list(self._troubles.values()) for trouble in troubles]
        return [*listed, *(f"saving the totals failed: {error}" for error in unsaved)]

    def _discover(self) -> None:
        """Look for state folders, and update the feeds and ledgers to match.

        The dictionaries are replaced, never changed in place, so that other threads can go on using the old ones.
        """
        found = self._discovery.find(self._remembered)
        self._note("found", list(found.troubles.values()))
        # If the search failed for a user, that user keeps the folders that were found last time.
        unsure = found.troubles.keys() - {site.uid for site in found.sites}
        sites = [*found.sites, *(site for site in self._feeds if site.uid in unsure)]
        ledgers = {user: ledger for user, ledger in self._ledgers.items() if ledger.totals.has_agents}
        feeds = {}
        for site in sites:
            if site.user not in ledgers:
                ledgers[site.user] = self._ledgers.get(site.user) or self._open_ledger(site.user)
            feeds[site] = self._feeds.get(site) or (ledgers[site.user], self._new_feed(site))
        for user, ledger in ledgers.items():
            ledger.feeds = [feed for site, (_, feed) in feeds.items() if site.user == user]
        gone = [feed for site, (_, feed) in self._feeds.items() if site not in feeds]
        self._ledgers, self._feeds = ledgers, feeds
        for feed in gone:
            feed.folder.close()
        self._remembered = remembered.update(self._remembered, sites)

    def _new_feed(self, site: StateLocation) -> Feed:
        feed = Feed(site.key, DelegatedFolder(site, self._parent), site.has_history)
        for old_site, (_, old) in self._feeds.items():
            if (old_site.user, old_site.key) == (site.user, site.key):
                # Both feeds lead to the same history, so they share a lock. Otherwise a record could be counted twice.
                feed.reading = old.reading
        return feed

    def _open_ledger(self, user: str) -> Tally:
        ledger = Tally(self._new_totals(), Checkpoint(f"totals-{escaped(user)}"))
        in_use = {f"totals-{escaped(name)}" for name in (user, *self._ledgers)}
        folder = subfolder("service")
        for name in set(glob("totals-*", root_dir=folder)) - in_use if self._ledgers else ():
            try:
                if os.path.getmtime(f"{folder}/{name}") < time.time() - _TOTALS_KEPT_S:
                    os.unlink(f"{folder}/{name}")
            except OSError:
                pass
        return ledger

    def _report(self, work: str, results: dict[StateLocation, Exception | None]) -> None:
        """Note the folders for which this work failed. A folder that has yet to answer keeps its earlier trouble."""
        troubles = []
        for site in self._feeds:
            start = printable(f"{site.user}'s state folder {site.path} can't be {work}. ")
            if site not in results:
                troubles += [trouble for trouble in self._troubles.get(work, ()) if trouble.startswith(start)]
            elif results[site] is not None:
                troubles.append(start + printable(f"{results[site]}."))
        self._note(work, troubles)

    def _note(self, work: str, troubles: list[str]) -> None:
        for trouble in troubles:
            if trouble not in self._troubles.get(work, ()):
                _log.warning("%s", trouble)
        self._troubles[work] = troubles
