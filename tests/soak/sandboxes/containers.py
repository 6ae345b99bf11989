"""Containers that live as a harness's do, while the engine or one of its helpers may be killed."""

import contextlib
import threading
import time

import docker
from support.cow import contents
from support.programs import misbehave

from soak import processes
from soak.sandboxes import trees
from soak.sandboxes.commands import FOREVER
from soak.sandboxes.engine import IMAGE, Engine, NotStarted
from soak.sandboxes.images import IMAGES_TREE, TREES_PATH
from soak.sandboxes.tally import Fault, Mishap
from soak.sandboxes.twins import AGENTS
from soak.sandboxes.visits import busybox

_EXECS = [("say hello", 0, b"hello\n"), ("exit 3", 3, b""), ("raise 11", 139, b"")]
_CLIENTS_ERRORS = (Mishap, docker.errors.DockerException, OSError)


class Task:
    """One container's life."""

    def __init__(self, visit, api, plain):
        self.name = f"task-{visit.new_word()}"
        self.is_created = False
        self.is_to_be_removed = False
        self.kept_trees = [IMAGES_TREE]  # If its engine dies now, its files are one of these.
        self._visit = visit
        self._api = api
        self._plain = plain
        trees.write_tree(plain, IMAGES_TREE)

    def create(self):
        argv = misbehave(f"tag {self.name} say started {FOREVER}")
        self._api.create_container(IMAGE, argv, name=self.name, working_dir=TREES_PATH)
        self.is_created = True

    def live(self):
        api = self._api
        chance = self._visit.chance
        self.create()
        api.start(self.name)
        self._work()
        if chance.random() < 0.3:
            api.pause(self.name)
            api.unpause(self.name)
        if chance.random() < 0.6:
            self.kept_trees.append(contents(self._plain))
            api.stop(self.name)
            self._require_state("exited")
            self.kept_trees = [contents(self._plain)]
            api.start(self.name)
            self._work()
        if not api.logs(self.name).startswith(b"started\n"):
            raise Mishap(f"the log of {self.name} lacks its program's words")
        self._require_state("running")
        self.is_to_be_removed = True
        api.remove_container(self.name, force=True)

    def check_with_next_engine(self, api):
        """The engine that listens at the same path has it, stopped, with the files that it last started with."""
        self._api = api
        if not api.containers(all=True, filters={"name": self.name}):
            if self.is_created and not self.is_to_be_removed:
                raise Fault(f"the next engine doesn't have {self.name}")
            return
        if api.inspect_container(self.name)["State"]["Running"]:
            raise Fault(f"the next engine says that {self.name} still runs")
        if not self.is_to_be_removed:
            api.start(self.name)
            found = self._listing()
            if found not in self.kept_trees:
                trees.require_same(f"the listing in {self.name}, after its engine's death,", found, self.kept_trees[-1])
        api.remove_container(self.name, force=True)

    def _work(self):
        for script, exit_code, output in self._visit.chance.choices(_EXECS, k=4):
            if self._exec(misbehave(script), exit_code) != output:
                raise Mishap(f"`{script}` gave the wrong output in {self.name}")
        changer = trees.Changer(self._plain, AGENTS, self._visit.chance).make_some()
        self._exec(busybox("sh", "-ec", "\n".join(changer.lines)))
        trees.require_same(f"the listing in {self.name}", self._listing(), contents(self._plain))

    def _listing(self):
        listing = self._exec(trees.listing_argv("."))
        self._visit.tally.count("listings")
        return trees.tree_in(listing)

    def _exec(self, argv, exit_code=0):
        exec_id = self._api.exec_create(self.name, argv)
        output = self._api.exec_start(exec_id)
        self._visit.tally.count_command()
        self._visit.tally.count("commands by the engine")
        found = self._api.exec_inspect(exec_id)["ExitCode"]
        if found != exit_code:
            raise Mishap(f"{argv} gave {found} in {self.name}, and not {exit_code}: {output!r:.500}")
        return output

    def _require_state(self, status):
        state = self._api.inspect_container(self.name)["State"]
        if state["Status"] != status or state["Error"]:
            raise Mishap(f"{self.name} should be {status}, and is {state}")


class Harness:
    """It has one engine at a time. One lane at a time may use it."""

    def __init__(self, folder, agent, blows):
        self._folder = folder
        self._agent = agent
        self._blows = blows
        self.patience_s = 60
        self._lock = threading.Lock()
        self._task_s = 0.5  # This is how long the last whole task took.
        self.engine = self._new_engine(lasts=True)
        self.engine.store_image()

    def is_free(self, visit):
        return not self._lock.locked()

    def run_task(self, visit):
        with self._lock:
            task = Task(visit, self.engine.api, self._folder / "containers-twin")
            began_at = time.monotonic()
            with self._unless_spoiled(visit, task):
                task.live()
                self._task_s = time.monotonic() - began_at
            if visit.chance.random() < 0.15:
                self._stop()
                self.engine = self._new_engine(lasts=visit.chance.random() < 0.5)
                visit.tally.count("engines stopped")

    def kill_engine(self, visit):
        """The blow comes at a random moment of a task."""
        with self._lock:
            dying = self.engine
            task = Task(visit, dying.api, self._folder / "containers-twin")
            began_at = time.monotonic()
            killer = threading.Timer(visit.chance.random() * self._task_s, dying.kill)
            killer.start()
            try:
                task.live()
            except Fault:
                raise
            except Exception as error:  # docker-py can raise anything for a reply that is cut short.
                if not dying.was_killed and not self._blows.have_hit_engine(dying.process.pid, began_at):
                    raise Fault(f"nothing had been killed, and yet: {error!r}") from error
            finally:
                killer.join()
                dying.process.wait()
                self.engine = self._new_engine(lasts=dying.lasts or visit.chance.random() < 0.3)
            visit.tally.count("killed the engine")
            dying.wait()
            self.require_no_process(task)
            if dying.lasts:
                with self._unless_spoiled(visit, task):
                    task.check_with_next_engine(self.engine.api)

    def close(self):
        left = self.engine.api.containers(all=True)
        self.engine.api.remove_image(IMAGE, force=True)
        self._stop()
        if left:
            raise Fault(f"the engine was left with {left}")

    def _new_engine(self, lasts):
        socket_path = self._folder / "docker.sock" if lasts else None
        began_at = time.monotonic()
        while True:
            try:
                return Engine(self._folder / f"engine-{time.monotonic_ns()}.log", self._agent, socket_path)
            except NotStarted as error:
                pid, said = error.args
                if "Traceback" in said or not self._blows.have_hit_engine(pid, began_at):
                    raise

    def _stop(self):
        self.engine.stop(self._blows.have_hit_engine(self.engine.process.pid, self.engine.started_at))

    @contextlib.contextmanager
    def _unless_spoiled(self, visit, task):
        """A task may go wrong if a helper of the engine's was killed. But then its container has to say so."""
        began_at = time.monotonic()
        try:
            yield
        except _CLIENTS_ERRORS as error:
            if not self._blows.have_hit_engine(self.engine.process.pid, began_at):
                raise Fault(f"no helper of the engine's was killed, and yet: {error!r}") from error
            if not self._wait_for(lambda: self.engine.api.inspect_container(task.name)["State"]["Error"]):
                raise Fault(f"the host spoiled {task.name} in silence: {error!r}") from error
            self.engine.has_spoiled = True
            visit.tally.count("containers spoiled")
        finally:
            with contextlib.suppress(docker.errors.NotFound):
                self.engine.api.remove_container(task.name, force=True)
        self.require_no_process(task)

    def require_no_process(self, task):
        if not self._wait_for(lambda: not processes.marked(task.name)):
            raise Fault(f"the program of {task.name} has outlived its container or its engine")

    def _wait_for(self, condition):
        deadline = time.monotonic() + self.patience_s
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True
