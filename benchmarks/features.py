"""A day's work through the library, asyncio and the command, on a usual project and on one ten times as large.

The project has deep folders, files of many sizes, two large ones and a history. The agent edits, renames, deletes and
commits, while the user edits other lines of some of the same files.
"""

import asyncio
import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

from harness import BACKENDS, MIB, Row, host
from layers import GIT
from support.images import BUSYBOX, busybox_root, write_layout

from governor import SANDBOX_WORKSPACE, AsyncNetwork, AsyncSandbox, Network, Sandbox, build_image, undo
from governor._images.pulling import obtain
from governor._store.disk import remove_folder

BACKEND = BACKENDS[-1]
ROUNDS = {1: 2, 10: 1}  # By the scale of the input. The figures below are those of the usual one.
FILES = 300
COMMITS = 100
LARGE_FILE_BYTES = 2 * MIB
AGENTS_COMMITS = 5
MERGED_FILES = 10
HOSTS = 20
MEMBERS = 2
HOME_FILES = 300
DOCKERFILE = "FROM bench:1\nCOPY src /app\nRUN find /app | wc -l >/count\n"
AGENTS_WORK = f"""
set -e
git ls-files 'src/*0.txt' >/tmp/edited
split -n r/$1 /tmp/edited /tmp/part-
for part in /tmp/part-*; do
    while read -r file; do echo "The agent's line." >>"$file"; done <"$part"
    {" ".join(GIT)} -c gc.auto=0 commit -qam "$part"
done
git ls-files 'src/*11.txt' | xargs rm
git mv docs manual
echo more >>data/0
"""


class Library:
    name = "the library"

    def open(self, folder=None, home=None, allowed=()):
        policy = SANDBOX_WORKSPACE.with_binds(cow=[folder] if folder else []).replace(home=home, allow_hosts=allowed)
        return self.start(policy, backend=BACKEND, keep_changes=False)

    def start(self, policy, **options):
        return Sandbox(policy, **options)

    def ask(self, owner, method, *arguments, **keywords):
        return getattr(owner, method)(*arguments, **keywords)

    def run(self, box, *argv):
        self.ask(box, "run", list(argv)).check_returncode()

    def allow(self, box, hosts):
        self.ask(box, "update", allow_hosts=hosts)

    def network(self):
        return Network()

    def undo(self, folder):
        undo(folder)

    def build(self, folder):
        build_image(folder)


class Asyncio(Library):
    """`undo` and `build_image` are plain functions, which a coroutine calls on a thread."""

    name = "asyncio"

    def __init__(self, runner):
        self._wait = runner.run

    def start(self, policy, **options):
        return self._wait(AsyncSandbox(policy, **options).open())

    def ask(self, owner, method, *arguments, **keywords):
        return self._wait(getattr(owner, method)(*arguments, **keywords))

    def network(self):
        return AsyncNetwork()

    def undo(self, folder):
        self._wait(asyncio.to_thread(undo, folder))

    def build(self, folder):
        self._wait(asyncio.to_thread(build_image, folder))


class Command:
    """A sandbox is its id. The command has no `Network`, and it forks by opening a snapshot."""

    name = "the command"
    network = None

    def open(self, folder=None, home=None, allowed=()):
        flags = {"--cow": folder, "--home": home, "--allow-host": ",".join(allowed)}
        return governor("open", f"--backend={BACKEND}", *(f"{flag}={value}" for flag, value in flags.items() if value))

    def ask(self, box, method, *arguments):
        if method == "fork":
            return governor("open", f"--backend={BACKEND}", "--from", governor("snapshot", box))
        words = {"changes": ["diff", "--stat"], "close": ["kill"]}.get(method, [method])
        return governor(*words, box, *arguments)

    def run(self, box, *argv):
        governor("exec", box, "--", *argv)

    def allow(self, box, hosts):
        governor("set", box, "--allow-host", ",".join(hosts))

    def undo(self, folder):
        governor("undo", folder)

    def build(self, folder):
        governor("image", "build", folder)


def governor(*words):
    done = subprocess.run([sys.executable, "-m", "governor", *words], capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip().decode(errors="replace")


def make_project(folder, scale):
    chance = random.Random(scale)
    folders = [folder / "src"]
    for number in range(FILES * scale // 6):
        folders.append(chance.choice(folders[len(folders) // 2 :]) / f"part{number}")
    paths = [chance.choice(folders) / f"{number}.txt" for number in range(FILES * scale)]
    paths += [folder / f"docs/{number // 10}/{number}.txt" for number in range(FILES * scale // 20)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(chance.randbytes(200 + int(chance.lognormvariate(7, 1.2))).hex("\n", 24) + "\n")
    (folder / "data").mkdir()
    for name in "01":
        (folder / "data" / name).write_bytes(chance.randbytes(LARGE_FILE_BYTES * scale))
    (folder / ".gitignore").write_text("*.log\nbuild/\n")
    (folder / "Dockerfile").write_text(DOCKERFILE)
    commit = "commit refs/heads/main\ncommitter bench <> {0} +0000\ndata 0\nM 644 inline NEWS\ndata 6\n{0:06}\n"
    subprocess.run([*GIT, "init", "-qb", "main"], cwd=folder, check=True)
    history = "".join(map(commit.format, range(COMMITS * scale)))
    subprocess.run([*GIT, "fast-import", "--quiet"], cwd=folder, input=history.encode(), check=True)
    for words in (["add", "-A"], ["commit", "-qm", "all"], ["repack", "-adq", "--window=0"]):
        subprocess.run([*GIT, "-c", "gc.auto=0", *words], cwd=folder, check=True)


def review(way, timing, folder, scale):
    with timing("a first opening"):
        box = way.open(folder)
    way.run(box, "sh", "-c", AGENTS_WORK, "work", str(AGENTS_COMMITS * scale))
    for path in sorted(folder.glob("src/**/*0.txt"))[: MERGED_FILES * scale]:
        path.write_text("The user's line.\n" + path.read_text())
    with timing("a later opening"):
        later = way.open(folder)
    way.ask(later, "close")
    for method in ("changes", "diff", "branch", "apply"):
        with timing(method):
            way.ask(box, method)
    assert (folder / "manual").exists()
    with timing("undo"):
        way.undo(folder)
    assert (folder / "docs").exists()
    with timing("snapshot"):
        snapshot = way.ask(box, "snapshot")
    with timing("fork"):
        fork = way.ask(box, "fork")
    with timing("restore"):
        way.ask(box, "restore", snapshot)
    for each in (fork, box):
        way.ask(each, "close")


def build(way, timing, folder, scale):
    if shutil.which("buildah") and BUSYBOX.exists():
        (folder / "src/new").write_bytes(os.urandom(16))  # No earlier build has had this context.
        for feature in ("a first build", "a build with nothing new"):
            with timing(feature):
                way.build(folder)


def connect(way, timing, folder, scale):
    box = way.open(allowed=["first.test"])
    with timing("allowing hosts"):
        way.allow(box, [f"host{number}.test" for number in range(HOSTS * scale)])
    way.ask(box, "close")
    if way.network:
        members = [way.open() for _ in range(MEMBERS * scale)]
        with timing("making a network"):
            network = way.network()
            for member in members:
                way.ask(network, "connect", member)
        for each in (network, *members):
            way.ask(each, "close")


def come_home(way, timing, folder, scale):
    home = f"bench-{scale}"
    box = way.open(home=home)
    way.run(box, "sh", "-c", f"cd; seq {HOME_FILES * scale} | xargs touch")
    way.ask(box, "close")
    with timing("opening with a home"):
        box = way.open(home=home)
    way.ask(box, "close")


@contextlib.contextmanager
def stopwatch(times):
    began = time.perf_counter()
    yield
    times.append(time.perf_counter() - began)


def measure():
    if host.IN_GUEST:
        return
    times = defaultdict(lambda: defaultdict(list))  # By the feature, and then by the interface and the scale.
    with contextlib.ExitStack() as stack:
        top = Path(tempfile.mkdtemp(dir="/var/tmp"))
        stack.callback(remove_folder, str(top))
        stack.enter_context(mock.patch.dict(os.environ, GOVERNOR_STORE_DIR=str(top / "store")))
        if BUSYBOX.exists():
            obtain(write_layout(top / "base", [busybox_root()]), "bench:1")
        ways = [Library(), Asyncio(stack.enter_context(asyncio.Runner())), Command()]
        for scale, rounds in ROUNDS.items():
            make_project(top / f"project-{scale}", scale)
            for way in ways * rounds:
                _one_day(way, top / f"project-{scale}", scale, times)
    for feature, taken in times.items():
        _report(feature, {key: min(each) for key, each in taken.items()})


def _one_day(way, project, scale, times):
    folder = Path(tempfile.mkdtemp(dir=project.parent))
    subprocess.run(["cp", "-a", f"{project}/.", folder], check=True)
    subprocess.run(["git", "update-index", "--refresh"], cwd=folder, check=True)
    os.sync()
    for part in (review, build, connect, come_home):
        part(way, lambda feature: stopwatch(times[feature][way.name, scale]), folder, scale)


def _report(feature, best_s):
    """Each time is the best of its rounds, since the very first also imports modules and starts helpers."""
    usual_s = best_s[Library.name, 1]
    large_s = best_s[Library.name, 10]
    detail = f"{usual_s * 1000:.0f} ms, then {large_s * 1000:.0f} ms"
    Row(f"{feature}: ten times the input / the usual", large_s / usual_s, "x", detail).report()
    for name in (Asyncio.name, Command.name):
        if (name, 1) in best_s:
            detail = f"{best_s[name, 1] * 1000:.0f} ms; {best_s[name, 10] / large_s:.2f} with ten times the input"
            Row(f"{feature}: {name} / the library", best_s[name, 1] / usual_s, "x", detail).report()
