"""An agent and a user work at the same time, on files and in git, and git's own merge says what is right.

Each story is made from a seed. Its steps also run in two plain clones, where fixed dates give the commits the same ids.
STORIES=500 tries that many stories on each kind of folder.
"""

import contextlib
import io
import os
import random
import re
import shutil
import subprocess
import tarfile
from typing import NamedTuple

import pytest
from support.cow import KINDS, contents, cow_policy
from support.forked import governor_command
from support.git_states import git_state
from support.views import git, make_files

from governor import ApplyConflict, Sandbox, SandboxPolicyError, undo

pytestmark = pytest.mark.native

STORIES = int(os.environ.get("STORIES", "6"))
FILES = ["a", "b", "c", "src/d", "src/e", "src/deep/f"]
NEW_FILES = ["new", "src/new", "lib/new", "lib/g"]
IGNORED_FILES = [".env", "build/out", "src/run.log"]
# Each form has a weight. They are written so that a step which makes no sense just then does nothing.
ON_FILES = {
    "sed -i '{line}s/.*/{word}/' {file}": 10,
    "test -f {file} && echo {word} >>{file}": 2,
    "mkdir -p $(dirname {new}); seq -f '{word} %g' 20 >{new}": 2,
    "rm {file}": 1,
    "chmod +x {file}": 1,
    "touch -c {file}": 1,
    "mkdir -p $(dirname {new}); mv -n {file} {new}": 2,
    "mkdir -p $(dirname {new}); git mv {file} {new}": 1,
    "git mv src/deep moved": 1,
    "mkdir -p $(dirname {ignored}); echo {word} >>{ignored}": 2,
    "git clean -fdx": 1,
}
IN_GIT = {
    "git add -A; git commit -m {word}": 8,
    "git commit -m {word} {file}": 2,
    "git commit -a --amend -m {word}": 1,
    "git add {file}": 1,
    "git switch -c {branch}": 2,
    "git switch {branch}": 2,
    "git switch --detach": 1,
    "git branch -D {branch}": 1,
    "git merge --no-edit {branch}": 1,
    "git tag v{digit}": 1,
    "git stash -u": 2,
    "git stash pop": 1,
    "git reset --soft HEAD~1": 1,
    "git reset --hard HEAD~{digit}": 1,
    "git reflog expire --expire-unreachable=now HEAD; git gc --prune=now": 2,
}
PRELUDE = """\
umask 022
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
export GIT_AUTHOR_NAME={who} GIT_AUTHOR_EMAIL={who}@example.org GIT_AUTHOR_DATE='1700000000 +0000'
export GIT_COMMITTER_NAME={who} GIT_COMMITTER_EMAIL={who}@example.org GIT_COMMITTER_DATE='1700000000 +0000'
"""
# All that a side can see of its checkout, as one text.
VIEW = """\
find . -name .git -prune -o -type f -printf '%p %m\\n' -exec cksum {} + | LC_ALL=C sort
cat .git/HEAD; git for-each-ref; git stash list; git ls-files --stage; git --no-optional-locks status --short
"""


class Story(NamedTuple):
    rounds: list  # Each is a list of turns, and ends with an apply. A turn is the user's script and then the agent's.
    opening: str = ""  # What the user does before the sandbox opens.
    ending: str = ""  # What the user does between the last apply and its undo.
    with_ignored: bool = False


def story_from(seed):
    chance = random.Random(seed)

    def script(most_steps):
        steps = []
        for _ in range(chance.randint(0, most_steps)):
            forms = ON_FILES if chance.random() < 0.55 else IN_GIT
            (form,) = chance.choices(list(forms), list(forms.values()))
            step = form.format(
                file=chance.choice(FILES * 2 + NEW_FILES),
                new=chance.choice(NEW_FILES),
                ignored=chance.choice(IGNORED_FILES),
                line=chance.randint(1, 20),
                word=f"word{chance.randrange(10**6)}",
                branch=chance.choice(["main", "side", "topic", "topic/x"]),
                digit=chance.randint(0, 1),
            )
            steps.append(step)
        return "\n".join(steps)

    rounds = [[(script(3), script(5)) for _ in range(2)] for _ in range(2)]
    return Story(rounds, opening=script(3), ending=script(3), with_ignored=chance.random() < 0.25)


def lines_of(name):
    return "".join(f"{name} line {line}\n" for line in range(20))


def shell(folder, script):
    return subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, text=True).stdout


def is_ignored(path):
    return path in IGNORED_FILES or path.endswith(".log")


def files_in(folder):
    """Whether each file is executable, and its content. That is all that git knows of a work tree."""
    return {path: (mode[3] == "x", content) for path, (mode, content) in contents(folder).items() if mode[0] == "-"}


def without_ignored(files):
    return {path: file for path, file in files.items() if not is_ignored(path)}


def files_of_tree(repository, tree):
    archive = subprocess.check_output(["git", "-C", repository, "-c", "safe.directory=*", "archive", tree])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {each.name: (bool(each.mode & 0o100), tar.extractfile(each).read()) for each in tar if each.isfile()}


def commits_in(folder):
    """Those that a branch, a tag, HEAD or a stash holds."""
    stashes = git(folder, "stash", "list", "--format=%H").split()
    return set(git(folder, "rev-list", "--all", *stashes).split())


def descends(folder, commit, ancestor):
    return ancestor in git(folder, "rev-list", commit).split()


class Referee:
    """A repository of its own, in which git merges and patches whole work trees."""

    def __init__(self, folder):
        self._folder = folder
        git(folder.parent, "init", "-q", "--bare", folder)

    def merged(self, base, one, other):
        """None if they conflict."""
        self._commit(base=base, one=one, other=other)
        try:
            tree = git(self._folder, "-c", "merge.directoryRenames=false", "merge-tree", "--write-tree", "one", "other")
        except subprocess.CalledProcessError as error:
            assert error.returncode == 1
            return None
        return files_of_tree(self._folder, tree.strip())

    def patched(self, base, patch):
        self._commit(base=base)
        git(self._folder, "read-tree", "base")
        subprocess.run(["git", "apply", "--cached", "--allow-empty"], input=patch, cwd=self._folder, check=True)
        return files_of_tree(self._folder, git(self._folder, "write-tree").strip())

    def _commit(self, **branches):
        lines = []
        for name, files in branches.items():
            lines += [f"commit refs/heads/{name}", "committer r <r@example.org> 0 +0000", f"data {len(name)}", name]
            if name != "base":
                lines += ["from refs/heads/base", "deleteall"]
            for path, (is_executable, content) in files.items():
                lines += [f"M {755 if is_executable else 644} inline {path}", f"data {len(content)}", content.decode()]
        stream = "\n".join(lines).encode() + b"\n"
        subprocess.run(["git", "fast-import", "--quiet", "--force"], input=stream, cwd=self._folder, check=True)


class Scene:
    """The user's checkout with a sandbox on it, and a plain clone for each of the two."""

    def __init__(self, top, story):
        self.work = top / "checkout"
        self.users_clone = top / "user"
        self.agents_clone = top / "agent"
        self.referee = Referee(top / "referee")
        self.with_ignored = story.with_ignored
        self.box = None
        make_files(self.work, {name: lines_of(name) for name in FILES})
        make_files(self.work, {".env": "KEY=1\n"})
        first = "printf '.env\\nbuild/\\n*.log\\n' >.gitignore; git init -b main; git add -A; git commit -m first"
        second = "git branch side; echo more >>a; git commit -am second"
        shell(self.work, "\n".join([PRELUDE.format(who="user"), first, second, story.opening]))
        shutil.copytree(self.work, self.agents_clone)
        self.start = git_state(self.work)
        self.first_commit = files_of_tree(self.work, "HEAD")
        self.first_files = without_ignored(files_in(self.work))
        # These three say what the next apply starts from.
        self.base = self.in_scope(files_in(self.work))
        self.known_commits = commits_in(self.work)
        self.branch_tip = self.start.refs.get(self.start.branch)

    def in_scope(self, files):
        return files if self.with_ignored else without_ignored(files)

    def expected(self, base, users, other):
        """The user's files once the change from `base` to `other` is merged into them, or None for a conflict."""
        merged = self.referee.merged(base, self.in_scope(users), other)
        untouched = {path: file for path, file in users.items() if path not in self.in_scope(users)}
        return None if merged is None else merged | untouched

    def play(self, turns):
        """Neither side sees a step of the other's."""
        shutil.rmtree(self.users_clone, ignore_errors=True)
        shutil.copytree(self.work, self.users_clone)
        for users_script, agents_script in turns:
            for folder in (self.work, self.users_clone):
                shell(folder, PRELUDE.format(who="user") + users_script)
            self.box.run(PRELUDE.format(who="agent") + agents_script)
            shell(self.agents_clone, PRELUDE.format(who="agent") + agents_script)
        assert self.box.run(VIEW).stdout.decode() == shell(self.agents_clone, VIEW)
        assert shell(self.work, VIEW) == shell(self.users_clone, VIEW)

    def command(self, *words):
        return governor_command(*words, self.box.id, *(["--ignored"] if self.with_ignored else []))

    def is_unfinished(self):
        return (self.agents_clone / ".git/MERGE_HEAD").exists()

    def check_branch(self, before):
        agents = git_state(self.agents_clone)
        files = without_ignored(files_in(self.agents_clone))
        started = self.first_commit
        committed = files_of_tree(self.agents_clone, agents.head)
        try:
            name = self.box.branch()
        except ApplyConflict:
            assert self.is_unfinished() or started != self.first_files
        except SandboxPolicyError:
            assert files == committed or started != self.first_files
        else:
            assert descends(self.work, name, agents.head)
            on_branch = files_of_tree(self.work, name)
            for path in on_branch.keys() | files.keys():
                if self.first_files.get(path) == started.get(path):
                    assert on_branch.get(path) == files.get(path), path
                elif self.first_files.get(path) == files.get(path):  # It has only the user's uncommitted work.
                    assert on_branch.get(path) == committed.get(path), path
            git(self.work, "branch", "-D", name)  # Or it would hide a commit that the apply loses.
        assert git_state(self.work) == before

    def check_apply(self, before):
        """Gives the state afterwards, or None if there was a conflict."""
        agents_files = self.in_scope(files_in(self.agents_clone))
        diff = self.command("diff")
        assert diff.returncode == 0, diff.stderr
        assert self.referee.patched(self.base, diff.stdout.encode()) == agents_files
        dry_run = self.command("apply", "--dry-run")
        assert git_state(self.work) == before
        expected = self.expected(self.base, files_in(self.work), agents_files)
        if expected is None or self.is_unfinished():
            with pytest.raises(ApplyConflict):
                self.box.apply(ignored=self.with_ignored)
            assert dry_run.returncode != 0 and git_state(self.work) == before
            return None
        users_files = files_in(self.work)
        changes = self.box.apply(ignored=self.with_ignored)
        after = git_state(self.work)
        assert files_in(self.work) == expected
        announced = re.findall(r"(?m)^(added|modified|deleted) +(.+)$", dry_run.stdout)
        assert announced == [(change.kind, change.path) for change in changes]
        listed = {os.path.relpath(change.path, self.work) for change in changes}
        assert differing(users_files, expected) <= listed <= differing(before.files, after.files)
        moved = {name.split("/", 2)[2]: after.refs[name][:7] for name in differing(before.refs, after.refs)}
        for notes in (diff.stderr, dry_run.stderr):
            said = re.findall(r"would (?:fast-forward|make the \w+) (\S+?)(?: to|, at) (\w{7})", notes)
            assert dict(said) == moved
        self.check_repository(before, after)
        return after

    def check_repository(self, before, after):
        assert (after.branch, after.stashes, after.settings) == (before.branch, before.stashes, before.settings)
        moved = {name: after.refs.get(name) for name in before.refs if after.refs.get(name) != before.refs[name]}
        agents_tip = git_state(self.agents_clone).refs.get(self.start.branch)
        has_committed = agents_tip and agents_tip != self.branch_tip
        is_where_it_was = (before.branch, before.head) == (self.start.branch, self.branch_tip)
        is_idle = is_where_it_was and not git(self.users_clone, "diff", "--cached", "--name-only")
        may_move = has_committed and is_idle and descends(self.agents_clone, agents_tip, self.branch_tip)
        if moved or (may_move and agents_tip not in self.known_commits):
            assert may_move and moved == {before.branch: agents_tip}
            assert not git(self.work, "diff", "--cached", "--name-only")
        else:
            assert (after.head, after.index) == (before.head, before.index)
        agents_commits = commits_in(self.agents_clone) - self.known_commits
        assert commits_in(self.users_clone) | agents_commits <= commits_in(self.work)
        git(self.work, "fsck", "--connectivity-only", "--no-dangling")

    def check_undo(self, before, after):
        """The branches that the apply has made stay, and so do the commits of a fast-forward."""
        commits = commits_in(self.work)
        undo(self.work)
        undone = git_state(self.work)
        assert undone._replace(refs={name: undone.refs.get(name) for name in before.refs}) == before
        assert commits <= commits_in(self.work)
        self.box.apply(ignored=self.with_ignored)
        assert git_state(self.work)._replace(refs=None) == after._replace(refs=None)

    def check_late_undo(self, script, files_before):
        """What the user has done since the apply is kept."""
        applied = self.in_scope(files_in(self.work))
        shell(self.work, PRELUDE.format(who="user") + script)
        state = git_state(self.work)
        commits = commits_in(self.work)
        expected = self.expected(applied, files_in(self.work), self.in_scope(files_before))
        if expected is None:
            with pytest.raises(ApplyConflict):
                undo(self.work)
            assert git_state(self.work) == state
        else:
            undo(self.work)
            assert files_in(self.work) == expected
            assert commits <= commits_in(self.work) and git_state(self.work).branch == state.branch

    def note_applied(self, before, after):
        self.base = self.in_scope(files_in(self.agents_clone))
        self.known_commits |= commits_in(self.agents_clone)
        if after.head != before.head:
            self.branch_tip = after.head


def differing(one, other):
    return {key for key in one.keys() | other.keys() if one.get(key) != other.get(key)}


def tell(story, kind, top):
    print(story)
    scene = Scene(top, story)
    with Sandbox(cow_policy(kind, scene.work), backend="portable", keep_changes=False) as scene.box:
        for turns in story.rounds:
            scene.play(turns)
            before = git_state(scene.work)
            files_before = files_in(scene.work)
            scene.check_branch(before)
            after = scene.check_apply(before)
            has_written = after and (after.files, after.head) != (before.files, before.head)
            if has_written:
                scene.check_undo(before, after)
            if after:
                scene.note_applied(before, after)
        if has_written:
            scene.check_late_undo(story.ending, files_before)


@pytest.mark.parametrize("seed", range(2 * STORIES))
def test_an_agent_and_a_user_work_at_once_and_nothing_is_lost(on_disk, seed):
    tell(story_from(seed), KINDS[seed % 2], on_disk)


def edits_from(chance):
    """Few files and many renames, so that the two sides often meet."""
    forms = {
        "sed -i '{line}s/.*/{word}/' {one}": 8,
        "mkdir -p $(dirname {other}); test -f {one} && mv -nT {one} {other}": 4,
        "mkdir -p $(dirname {other}); test -e {other} || seq -f '{word} %g' 20 >{other}": 1,
        "rm -r {one}": 1,
        "test -f {one} && chmod +x {one}": 1,
        "mv -T src lib": 1,
    }
    steps = [
        form.format(
            one=chance.choice(["a", "a", "b", "src/c", "src/c", "new", "lib/c"]),
            other=chance.choice(["a", "new", "new", "src/new", "lib/c", "b/new"]),
            line=chance.randint(1, 20),
            word=f"word{chance.randrange(10**6)}",
        )
        for form in chance.choices(list(forms), list(forms.values()), k=chance.randint(1, 3))
    ]
    return "\n".join(["umask 022", *steps])


def check_merge(referee, folder, base, other, merge):
    users = files_in(folder)
    expected = referee.merged(base, users, other)
    with pytest.raises(ApplyConflict) if expected is None else contextlib.nullcontext():
        merge()
    assert files_in(folder) == (users if expected is None else expected)


def merge_and_undo(top, kind, agents_script, users_script, later_script):
    print(agents_script, users_script, later_script, sep="\n\n")
    work = make_files(top / "folder", {name: lines_of(name) for name in ("a", "b", "src/c")})
    agents_clone = shutil.copytree(work, top / "agent")
    referee = Referee(top / "referee")
    base = files_in(work)
    with Sandbox(cow_policy(kind, work), backend="portable", keep_changes=False) as box:
        box.run(agents_script)
        shell(agents_clone, agents_script)
        shell(work, users_script)
        users = files_in(work)
        check_merge(referee, work, base, files_in(agents_clone), box.apply)
    applied = files_in(work)
    if applied != users:
        shell(work, later_script)
        check_merge(referee, work, applied, users, lambda: undo(work))


@pytest.mark.parametrize("seed", range(4 * STORIES))
def test_apply_and_undo_merge_edits_and_renames_as_git_does(on_disk, seed):
    chance = random.Random(seed)
    merge_and_undo(on_disk, KINDS[seed % 2], edits_from(chance), edits_from(chance), edits_from(chance))


@pytest.mark.parametrize("later_script", ["mv src/c new", "sed -i 15s/.*/user/ src/c; mv src lib", "mv added new"])
def test_undo_sees_that_the_user_has_renamed_a_file(on_disk, later_script):
    merge_and_undo(on_disk, "overlay", "sed -i 3s/.*/agent/ src/c; seq 20 >added", "", later_script)


def test_undo_takes_no_ignored_copy_for_the_renamed_file(repo):
    with Sandbox(cow_policy("overlay", repo), backend="portable") as box:
        box.run("seq 20 >>a")
        box.apply()
    shell(repo, "mkdir build; mv a build")
    before = contents(repo)
    with pytest.raises(ApplyConflict):
        undo(repo)
    assert contents(repo) == before
