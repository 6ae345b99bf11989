"""The folders that root reaches through delegates for the length of one command."""

from __future__ import annotations

from governor._operator.state_folders import remembered
from governor._operator.state_folders.delegated import DelegatedFolder
from governor._operator.state_folders.discovery import Discovery
from governor._operator.state_folders.location import StateLocation, pointed_at
from governor._operator.state_folders.parent import Parent


class OtherFolders:
    def __init__(self, all_users: bool) -> None:
        """Without `all_users`, the only folder is the one that root's environment variables point at."""
        self.by_site: dict[StateLocation, DelegatedFolder] = {}
        self._discovery = Discovery() if all_users else None
        self._parent = Parent()

    @property
    def slowness(self) -> float:
        return self._parent.slowness

    def update(self) -> list[str]:
        """Bring `by_site` up to date with the folders that exist now, and return what went wrong in the search."""
        sites, troubles = [site] if (site := pointed_at()) else [], []
        if self._discovery:
            known = [(site.uid, site.path) for site in (*sites, *self.by_site) if not site.view]
            found = self._discovery.find([*remembered.load(), *known])
            sites, troubles = found.sites, list(found.troubles.values())
        for gone in self.by_site.keys() - set(sites):
            self.by_site.pop(gone).close()
        for site in sites:
            if site not in self.by_site:
                self.by_site[site] = DelegatedFolder(site, self._parent)
                # The delegate is started now, so that Python's start-up time isn't charged to the folder's first
                # answer.
                self.by_site[site].start()
        return troubles

    def close(self) -> None:
        for folder in self.by_site.values():
            folder.close()
        self._parent.close()
