"""One run from start to finish: launch, watch, kill what is left, read the evidence, judge, record."""

from __future__ import annotations

import os
import select
import time

from governor._keeper.full_file import SYSTEM_TEMPORARY, find_full_file, is_full, likely_folders
from governor._keeper.plan import Plan
from governor._keeper.watch import Watch
from governor._kernel import procfs, signals
from governor._kernel.tree import new_tree
from governor._limits.base import KILL_WAIT_S, Order
from governor._limits.choice import remove_pool
from governor._state import journal
from governor._state.pools import Membership
from governor._values.limits import CGROUP_LIMITS, in_force
from governor._values.names import command_line, printable
from governor._verdict.evidence import Evidence
from governor._verdict.judge import judge
from governor.errors import EXPECTED, SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any

    from governor._keeper.link import Link
    from governor._limits.base import Backend, Enclosure
else:
    import _signal as signal

_RECORDS_COMMANDS = journal.records_commands()
_OUTPUT_COUNT_WAIT_S = 1
_BWRAP_EXIT_WAIT_S = 30
_KILL_AGAIN_S = 0.02
_OUT_OF_REACH_S = 1


class Run:
    _plan: Plan
    _enclosure: Enclosure

    def __init__(self, request: dict[str, Any], link: Link, history: journal.Journal) -> None:
        self._request = request
        self._link = link
        self._history = history
        self._policy = request["policy"]
        self._tree = new_tree()
        self._undo: list[Callable[[], None]] = []
        self.evidence = Evidence(request["run_id"], request["agent"], request["backend"], in_force(self._policy))
        self.evidence.kill_on = self._policy["kill_on"]
        self._description: dict[str, Any] = {
            "run_id": request["run_id"],
            "agent": request["agent"],
            "pool": request["pool"] and request["pool"]["name"],
            "backend": request["backend"],
            "started_at": time.time(),
            "command": command_line(request["argv"]) if _RECORDS_COMMANDS else None,
            "limits": self.evidence.limits,
            "unit": None,
            "cgroup": None,
            "keeper_pid": os.getpid(),
        }

    def carry_out(self, backend: Backend | Exception, fds: list[int]) -> dict[str, Any]:
        """Returns the report. Raises one of EXPECTED only if the agent never ran."""
        try:
            if isinstance(backend, Exception):
                raise backend
            has_started = self._launch(backend, fds)
        except EXPECTED as error:
            self._give_up(error)
            raise
        watch = Watch(
            self._link, self._plan, self._enclosure, self.evidence, self._description, self._policy["swap_bytes"]
        )
        try:
            if has_started:
                self._announce(backend, watch)
                watch.until_over(backend)
            self._kill_all(watch)
            returncode = self._gather_evidence(watch)
            failure = self._plan.sandbox.failure() if self._plan.sandbox and returncode is None else None
            if failure is None:
                self._clean_up()
                self._await_output_count(watch)
                report = judge(self.evidence)
        except EXPECTED as error:  # it must not reach the caller as "never started"
            raise RuntimeError("The keeper failed in mid-run.") from error
        if failure:
            self._give_up(failure)
        else:
            self._history.append(journal.run_record(self._description, report))
            self._link.post.clear()
        watch.control.close()
        if failure:
            raise failure
        return report

    def _launch(self, backend: Backend, fds: list[int]) -> bool:
        """False if bwrap gave up before the agent's start."""
        request, description, evidence = self._request, self._description, self.evidence
        evidence.backend = description["backend"] = backend.name
        self._plan = plan = Plan(request, evidence.limits, fds)
        if plan.sandbox:
            self._undo.append(plan.sandbox.close)
        place = None
        if ceiling := request["pool"]:
            membership = Membership.join(ceiling, remove_pool)
            self._undo.append(membership.leave)
            if place := backend.pool_place(ceiling["name"]):
                membership.provide(place, lambda: backend.build_pool(ceiling))
            whys = (backend.unenforceable(name) for name in CGROUP_LIMITS if ceiling.get(name) is not None)
            if why := next(filter(None, whys), None):
                plan.unenforced["pool"] = f"A pool queues its runs, but its {why}"
        title = printable(request["agent"]) + (f": {description['command']}" if description["command"] else "")
        order = Order(evidence.run_id, title, evidence.limits, self._policy, place)
        self._enclosure = enclosure = backend.enclose(order, self._tree)
        evidence.pool = ceiling and ceiling | {"helpers": enclosure.helper_tasks}
        description["unit"], description["cgroup"] = enclosure.unit, enclosure.cgroup
        self._link.post.publish(description)  # first, so that a sweep can find whatever we go on to make
        self._undo.append(enclosure.remove)
        try:
            self._tree.plant(enclosure.start(plan.child))
        except FileNotFoundError as error:
            raise plan.explained(error) from None
        self._keep_few(fds)
        if plan.sandbox:
            enclosure.tmpfs_bytes = plan.sandbox.tmpfs_bytes
            return plan.sandbox.attach(self._tree)
        return True

    def _keep_few(self, fds: list[int]) -> None:
        """Close the agent's pipes, so that their other ends see it close them. Keep its files and its folder."""
        self._files: dict[int, int] = {}
        for number, fd in self._plan.child.fds.items():
            if fd in fds and number not in self._request["file_numbers"]:
                fds.remove(fd)
                os.close(fd)
            elif fd in fds:
                self._files[number] = fd

    def _announce(self, backend: Backend, watch: Watch) -> None:
        watch.wants_events = self._request["wants_events"]
        watch.awaits_output_count = self._request["counts_output"]
        facts = {
            "pid": watch.main_pid,
            "unit": self._enclosure.unit,
            "cgroup": self._enclosure.cgroup,
            "enforced": self._enclosure.enforced | self._plan.enforced,
            "unenforced": self._enclosure.unenforced | self._plan.unenforced,
            "fallback": backend.reason if backend.is_fallback else None,
        }
        self._link.tell(("started", facts))

    def _kill_all(self, watch: Watch) -> None:
        tree, sandbox = self._tree, self._plan.sandbox
        if tree.is_empty():
            return
        tree.written_bytes()  # now, since a PID namespace that is torn down takes its figures with it
        self._enclosure.cpu_s()
        if watch.main_has_ended:
            self.evidence.orphans_killed = len(tree.agent_members())
            if sandbox and tree.root_status is None:  # bwrap has yet to pass on the exit code
                if self.evidence.orphans_killed:
                    tree.signal(signal.SIGKILL)
                    self._enclosure.freeze(False)
                sandbox.release()
                self._wait(lambda: tree.is_empty() or tree.root_status is not None, _BWRAP_EXIT_WAIT_S)
        began = time.monotonic()
        self._enclosure.kill()
        while not self._wait(tree.is_empty, _KILL_AGAIN_S):
            waited_s = time.monotonic() - began
            in_reach = tree.kill(thorough=waited_s > 0.2)  # it also finds one that wrote itself out of its cgroup
            if waited_s > (KILL_WAIT_S if in_reach else _OUT_OF_REACH_S):
                self.evidence.survivors = len(tree.agent_members())
                if self.evidence.survivors or waited_s > KILL_WAIT_S:
                    return

    def _wait(self, is_done: Callable[[], bool], timeout_s: float) -> bool:
        """Wait for something that a child's death brings about."""
        poller = select.poll()
        poller.register(self._link.wakeup_fd, select.POLLIN)
        deadline = time.monotonic() + timeout_s
        while not is_done():
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            poller.poll(left_s * 1000)
            signals.drain(self._link.wakeup_fd)
        return True

    def _gather_evidence(self, watch: Watch) -> int | None:
        """Returns the main process's return code; None if bwrap never got to run it and no limit explains that."""
        evidence, enclosure, tree, sandbox = self.evidence, self._enclosure, self._tree, self._plan.sandbox
        returncode: int | None
        returncode = -signal.SIGKILL if tree.root_status is None else os.waitstatus_to_exitcode(tree.root_status)
        if sandbox:
            evidence.may_be_exit_code = returncode > 128
            returncode = sandbox.returncode(returncode)
        evidence.returncode = 1 if returncode is None else returncode
        evidence.duration_s = watch.elapsed_s()
        evidence.usage = watch.usage()
        for hit in enclosure.hits(failed=evidence.returncode != 0):
            watch.note_hit(*hit)
        if evidence.hits or evidence.stopped_for or enclosure.unit:
            enclosure.refresh_limits()
        watch.note_spent_budgets(evidence.usage)
        if "fsize_bytes" in evidence.limits and self._reached_file_size():
            watch.note_hit("file_size")
        interruption = enclosure.interruption(final=True)
        if interruption and not evidence.stopped_for and not any(limit == "memory" for limit, _ in evidence.hits):
            evidence.stopped_for, evidence.stopped_by = interruption, "systemd"
        if -evidence.returncode == signal.SIGPIPE and not evidence.stopped_for and self._is_caller_dying():
            evidence.stopped_for, evidence.stopped_by = "cancelled", "its caller, which died"
        evidence.enforced = enclosure.enforced | self._plan.enforced
        is_explained = evidence.hits or evidence.stopped_for
        never_ran = returncode is None or (sandbox and not sandbox.released_at)
        return None if never_ran and not is_explained else evidence.returncode

    def _is_caller_dying(self) -> bool:
        """Its pipes can close before its socket does. A process gives up its memory before either."""
        caller = procfs.process(self._request["caller_pid"])
        return not self._link.has_caller or (caller.size[0] == b"0" if caller else procfs.IS_THERE)

    def _reached_file_size(self) -> bool:
        size_bytes, since = self.evidence.limits["fsize_bytes"], self._description["started_at"]
        signalled = -self.evidence.returncode == signal.SIGXFSZ or signal.SIGXFSZ in self._tree.fatal_signals
        # Failures are common, so look for the file only after one that wrote enough to fill it.
        if self.evidence.returncode == 0 or (self._tree.passed_to_write_bytes < size_bytes and not signalled):
            return signalled
        for number, fd in self._files.items():
            if is_full(os.fstat(fd), size_bytes, since):
                self.evidence.full_file = {1: "its standard output", 2: "its error output"}.get(number)
                return True
        if self._plan.sandbox:
            folders, shared = self._plan.sandbox.writable_folders(), list(SYSTEM_TEMPORARY)
        else:
            folders, shared = likely_folders(self._request["argv"], self._request["env"], self._plan.child.cwd_fd)
        self.evidence.full_file = find_full_file(folders, shared, size_bytes, since)
        return signalled or self.evidence.full_file is not None

    def _await_output_count(self, watch: Watch) -> None:
        """The caller reads the output, so near `output_bytes` only it can tell whether the last of it was cut."""
        link, deadline = self._link, time.monotonic() + _OUTPUT_COUNT_WAIT_S
        watch.is_cleared_away = True
        link.channel_ready()
        watch.read_inbox()
        while watch.awaits_output_count and link.has_caller and (left_s := deadline - time.monotonic()) > 0:
            poller = select.poll()
            poller.register(link.channel.fd, select.POLLIN)
            poller.poll(left_s * 1000)
            link.channel_ready()
            watch.read_inbox()

    def _clean_up(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _give_up(self, error: Exception) -> None:
        self._clean_up()
        if isinstance(error, SandboxNotAvailable):
            self._history.append(journal.start_failure_record(self._description, error))
        self._link.post.clear()
