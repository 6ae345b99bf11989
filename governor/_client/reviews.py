"""Asking about the changes of a snapshot, or of a live sandbox's draft. The work is done here, in the caller."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from governor._client.arguments import Path, checked_paths, given_path
from governor._client.steps import Call, Steps, T
from governor._state.location import store_dir
from governor._text.names import quoted
from governor._text.warnings import say
from governor.errors import SandboxGone, SandboxPolicyError
from governor.result import Change

if TYPE_CHECKING:
    from governor._changes.report import Report
    from governor._store.holder import Holder

# Gives the folder of a snapshot. Its argument says whether that must stay as it is, which costs a live sandbox more.
Source = Callable[[bool], Steps[str]]


class Review:
    """`work_id` is that of the sandbox or the snapshot. With `is_draft`, each snapshot is removed after use."""

    def __init__(self, work_id: str, bind_cow: Iterable[str], source: Source, is_draft: bool) -> None:
        self._work_id = work_id
        self._bind_cow = tuple(bind_cow)
        self._source = source
        self._is_draft = is_draft

    def changes(self) -> Steps[list[Change]]:
        return changes_in((yield from self.overview(counts_commits=False)))

    def overview(self, counts_commits: bool = True) -> Steps[Report]:
        return self._ask("changes", lambda review: review.list_changes, counts_commits, is_lasting=False)

    def drift(self) -> Steps[Report]:
        return self._ask("changes", lambda review: review.describe_drift, is_lasting=False)

    def diff(self, bind: Path | None, ignored: bool) -> Steps[bytes]:
        with patch_file() as patch:
            yield from self.write_patch(patch, bind, ignored, "bare")
            content: bytes = yield Call(patch.read)
        return content

    def write_patch(self, patch: IO[bytes], bind: Path | None, ignored: bool, form: str) -> Steps[Report]:
        named = None if bind is None else given_path("bind", bind, self._bind_cow)
        arguments = (named, bool(ignored), patch.name, form)
        return self._ask("diff", lambda review: review.write_patch, *arguments, is_lasting=False)

    def apply(self, paths: Iterable[Path] | None, force: bool, ignored: bool) -> Steps[list[Change]]:
        return changes_in(logged((yield from self.land(paths, force, ignored, is_dry=False))))

    def land(self, paths: Iterable[Path] | None, force: bool, ignored: bool, is_dry: bool) -> Steps[Report]:
        arguments = (checked_paths(paths, self._bind_cow), bool(force), bool(ignored), is_dry)
        return self._write("apply", lambda review: review.apply, *arguments)

    def branch(self, name: str | None) -> Steps[str]:
        if not (name is None or isinstance(name, str)):
            raise SandboxPolicyError(f"A branch's name must be text, not {quoted(name)}.")
        report = yield from self._write("branch", lambda review: review.make_branch, name)
        return logged(report).branch

    def _write(self, action: str, choose: Callable[[Any], Callable[..., Report]], *arguments: object) -> Steps[Report]:
        from governor._changes.room import explaining_full_disks

        with explaining_full_disks(action, store_dir()):
            return (yield from self._ask(action, choose, *arguments, is_lasting=True))

    def _ask(
        self, action: str, choose: Callable[[Any], Callable[..., Report]], *arguments: object, is_lasting: bool
    ) -> Steps[Report]:
        require_cow(action, self._bind_cow)
        folder = yield from self._source(is_lasting)

        def work() -> Report:
            from governor._changes import review
            from governor._store.all_ids import with_all_ids

            holder = holder_at(folder)
            call = partial(choose(review), holder, self._work_id, *arguments)
            return with_all_ids(call) if holder.load().root_ids else call()

        with removing_draft(folder, action) if self._is_draft else contextlib.nullcontext():
            return (yield from cancellable(work))


def require_cow(action: str, bind_cow: Iterable[str]) -> None:
    if not tuple(bind_cow):
        raise SandboxPolicyError(
            f"{action} works on the folders in bind_cow, and this sandbox has none. What a command writes to a bind_rw "
            "is on the host at once. Bind the folder with with_binds(cow=[...]) or --cow."
        )


def changes_in(report: Report) -> list[Change]:
    return [Change(*fields) for fields in report.changes]


def logged(report: Report) -> Report:
    for note in report.notes:
        say(note)
    return report


def cancellable(work: Callable[[], T]) -> Steps[T]:
    """Under asyncio it runs on a thread. Cancelling the task stops it, and waits until it has cleaned up."""

    async def on_a_thread() -> T:
        from governor._store.cancelling import run_on_thread

        return await run_on_thread(work)

    result: T = yield Call(work, on_a_thread)
    return result


@contextlib.contextmanager
def patch_file() -> Iterator[IO[bytes]]:
    """A file in the store's trash, since a patch can be larger than memory, and /tmp may be memory."""
    import tempfile

    from governor._store.store import Store

    store = Store(store_dir())
    store.create()
    with tempfile.NamedTemporaryFile(dir=f"{store.path}/trash", delete=False) as file:
        try:
            yield file
        finally:
            with contextlib.suppress(FileNotFoundError):  # A prune may have emptied the trash.
                os.unlink(file.name)


@contextlib.contextmanager
def removing_draft(folder: str, action: str) -> Iterator[None]:
    """A draft is a snapshot that lies in its sandbox's folder, and so is removed if that sandbox ends."""
    holder = holder_at(folder)
    try:
        yield
    except (SandboxPolicyError, OSError):
        if os.path.exists(folder):
            raise
        raise SandboxGone(f"The sandbox ended in the middle of that {action}.") from None
    finally:
        holder.remove()


def holder_at(folder: str) -> Holder:
    from governor._store.holder import Holder
    from governor._store.store import Store

    parent = os.path.dirname(folder)
    if os.path.basename(folder).startswith("draft-"):
        parent = os.path.dirname(parent)
    return Holder(Store(os.path.dirname(parent)), folder)
