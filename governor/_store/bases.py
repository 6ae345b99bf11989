"""Taking a base: a copy in the store of a `bind_cow` folder, as it was at one moment.

The newest base of each folder is cached, with the survey that it was made from. So a later opening surveys the folder,
and adds a layer only for what differs. If the folder changes while it is surveyed or copied, that is done again.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import marshal
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from governor._files.trees import Tree, joined, split
from governor._policy.hidden import HiddenPaths
from governor._policy.quantities import format_size
from governor._store.base_layer import BaseLayer
from governor._store.disk import write_whole
from governor._store.holder import Holder
from governor._store.merged import shortened
from governor._store.store import Store
from governor._store.survey import Survey, packed, unpacked
from governor._text.names import listed_briefly, printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError

_MOST_ROUNDS = 3
_MOST_CACHED = 32
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, from which the kernel takes a file's times.
_SECOND_NS = 10**9
_UNKNOWN_STAMP = (0, 0, 0, 0, 0)  # No file has it, so a file that is listed with it is copied again.
_PROGRESS_EVERY_S = 2


class BaseOrder(NamedTuple):
    folder: str
    covered: Sequence[str]  # The paths in it that have other mounts on them.
    hide: Sequence[str]
    most_bytes: int
    owner_as_shown: tuple[int, int] | None = None  # The ids that its files have in the sandbox, if not their own.


class _Cached(NamedTuple):
    layers: list[str]
    listings: dict[str, bytes]
    unreadable: list[str]  # The files among the listings that are not in the layers.
    owner_as_shown: tuple[int, int] | None = None


def take_base(user: Holder, order: BaseOrder, on_progress: Callable[[str], None]) -> tuple[list[str], list[str]]:
    """Give the base's layers, which `user` then holds, and a sentence for each way in which it isn't the folder."""
    store = user.store
    # Other patterns get another cache, so that no layer of a base has what its sandbox hides.
    key = hashlib.sha256(os.fsencode("\0".join([order.folder, *sorted(order.hide)]))).hexdigest()[:32]
    cache = store.holder("bases", key)
    with store.turn_for(key), Tree(order.folder, may_unlock=False) as host:
        cached = _load(cache, user)
        try:
            base, notes = _brought_up_to_date(user, cached, host, order, on_progress)
            if base is not cached:
                cache.make()
                cache.use(base.layers, of=user)
                write_whole(f"{cache.path}/survey", marshal.dumps(tuple(base)))
                cache.use_only(set(base.layers))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise store.full("has no room for a copy of " + printable(order.folder), "make room there") from None
            raise
        os.utime(cache.path)
    if base is not cached:
        trim_cache(store, order.most_bytes, spared=key)
    return base.layers, notes


def trim_cache(store: Store, most_bytes: int, spared: str | None = None) -> None:
    """Drop the cached bases that were used longest ago. The sandboxes and snapshots that have one keep it."""
    used_at = {}
    for key in store.listed("bases"):
        with contextlib.suppress(FileNotFoundError):
            used_at[key] = os.stat(store.holder("bases", key).path).st_mtime_ns
    size_bytes = 0
    for count, key in enumerate(sorted(used_at, key=used_at.__getitem__, reverse=True), start=1):
        cache = store.holder("bases", key)
        size_bytes += store.size_of(cache.used_layers())
        if key != spared and (size_bytes >= most_bytes or count > _MOST_CACHED):
            with contextlib.suppress(BlockingIOError), store.turn_for(key, waits=False):
                cache.remove()


def _load(cache: Holder, user: Holder) -> _Cached:
    try:
        with open(f"{cache.path}/survey", "rb") as file:
            cached = _Cached(*marshal.loads(file.read()))
    except (FileNotFoundError, EOFError, ValueError, TypeError):
        return _Cached([], {}, [])
    return cached if all(map(user.take, cached.layers)) else _Cached([], {}, [])


def _brought_up_to_date(
    user: Holder, cached: _Cached, host: Tree, order: BaseOrder, on_progress: Callable[[str], None]
) -> tuple[_Cached, list[str]]:
    layers = shortened(user, cached.layers)
    # Files that were joined have new ctimes. git's index has to be told of those, as of another owner.
    if layers != cached.layers or order.owner_as_shown != cached.owner_as_shown:
        indexes = [joined(folder, "index") for folder in cached.listings if split(folder)[1] == ".git"]
        cached = _Cached(layers, _without_stamps(cached.listings, indexes), cached.unreadable, order.owner_as_shown)
    hidden = HiddenPaths(order.hide)
    for attempt in range(_MOST_ROUNDS):
        if attempt:
            time.sleep(time.clock_getres(_FILE_CLOCK))
        began_ns = time.clock_gettime_ns(_FILE_CLOCK)
        survey = Survey(host, order.covered, hidden, began_ns)
        _check_size(survey, order)
        changing = survey.changing
        if survey.listings != cached.listings:
            progress = _Progress(order.folder, sum(survey.bytes_in.values()), on_progress)
            layer = BaseLayer(host, cached.listings, survey.listings, progress.add)
            layers = [*cached.layers, layer.make(user, cached.layers, order.owner_as_shown)]
            changing += layer.changing
            unsure = [*changing, *_too_recent_for_seconds(survey, began_ns)]
            unreadable = [path for path in cached.unreadable if _is_unchanged(path, cached, survey)]
            listings = _without_stamps(survey.listings, unsure)
            cached = _Cached(layers, listings, unreadable + layer.unreadable, order.owner_as_shown)
        if not changing:
            break
    return cached, _notes(order.folder, [*survey.unreadable, *cached.unreadable], changing)


def _is_unchanged(path: str, cached: _Cached, survey: Survey) -> bool:
    folder, name = split(path)
    return unpacked(cached.listings.get(folder)).get(name) == unpacked(survey.listings.get(folder)).get(name)


def _too_recent_for_seconds(survey: Survey, began_ns: int) -> list[str]:
    """Where a file system rounds times down to one or two seconds, a second change may leave a stamp as it is."""
    if unpacked(survey.listings[""])[""][4] % _SECOND_NS:
        return []
    return [
        joined(folder, name)
        for folder, listing in survey.listings.items()
        for name, stamp in unpacked(listing).items()
        if stamp[4] >= began_ns - 2 * _SECOND_NS
    ]


def _without_stamps(listings: dict[str, bytes], paths: Iterable[str]) -> dict[str, bytes]:
    """The listings, changed so that the next survey finds those files to differ."""
    changed = {}
    for folder, name in map(split, paths):
        if folder not in changed:
            changed[folder] = unpacked(listings.get(folder))
        if name in changed[folder] and joined(folder, name) not in listings:
            changed[folder][name] = _UNKNOWN_STAMP
    return listings | {folder: packed(listing) for folder, listing in changed.items() if folder in listings}


def _check_size(survey: Survey, order: BaseOrder) -> None:
    size_bytes = sum(survey.bytes_in.values())
    if size_bytes <= order.most_bytes:
        return
    by_subfolder: Counter[str] = Counter()
    for folder, own_bytes in survey.bytes_in.items():
        by_subfolder[folder.partition("/")[0]] += own_bytes
    del by_subfolder[""]
    advice = "Bind its large files with bind_ro (--ro), which leaves them out of the copy"
    for name, largest_bytes in by_subfolder.most_common(1):
        advice = (
            f"Its largest subfolder is {printable(order.folder)}/{printable(name)}, with {format_size(largest_bytes)}. "
            "Add that to bind_ro (--ro), which leaves it out of the copy"
        )
    raise SandboxPolicyError(
        f"bind_cow: {printable(order.folder)} holds {format_size(size_bytes)}, and a copy-on-write folder may hold "
        f"{format_size(order.most_bytes)}. {advice}, or raise GOVERNOR_BASE_BYTES."
    )


def _notes(folder: str, unreadable: list[str], changing: list[str]) -> list[str]:
    notes = []
    if unreadable:
        notes.append(f"In {printable(folder)}, these can't be read and are left out: {listed_briefly(unreadable)}.")
    files = {path for path in changing if path and not path.endswith("/")}
    if files:
        notes.append(
            f"In {printable(folder)}, these kept changing, and the sandbox has them as they were read: "
            f"{listed_briefly(files)}."
        )
    return notes


class _Progress:
    def __init__(self, folder: str, size_bytes: int, tell: Callable[[str], None]) -> None:
        self._folder = folder
        self._size_bytes = size_bytes
        self._tell = tell
        self._copied_bytes = 0
        self._told_at = time.monotonic()

    def add(self, size_bytes: int) -> None:
        self._copied_bytes += size_bytes
        if time.monotonic() - self._told_at >= _PROGRESS_EVERY_S:
            self._told_at = time.monotonic()
            self._tell(
                f"Copying {printable(self._folder)}: {format_size(self._copied_bytes)} of "
                f"{format_size(self._size_bytes)}. Later sandboxes copy only what has changed."
            )


def check_room(store: Store, most_bytes: int) -> None:
    """Raise if the store is short of room, even without its cache of bases."""
    try:
        store.check_room(most_bytes)
    except SandboxNotAvailable:
        trim_cache(store, 0)
        store.check_room(most_bytes)
