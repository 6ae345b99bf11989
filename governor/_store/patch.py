"""A folder's changes as a patch. git makes it, from two commits in a repository of our own."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator

from governor._files.trees import Entry, Tree, ancestors, joined
from governor._git.layout import is_git_folder, path_in
from governor._git.program import git
from governor._store.comparison import Comparison, Step
from governor._store.repositories import NO_PROGRAMS

_COMMIT = b"commit refs/heads/%s\ncommitter governor <> 0 +0000\ndata 0\n"


def patch_of(comparison: Comparison, scratch: str) -> bytes:
    steps = [step for step in comparison.steps if _is_blob(step.on_host) or (step.node and _is_blob(step.node.entry))]
    if not steps:
        return b""
    # In a folder below the top of a repository, `git apply` takes paths from that top.
    top, git_folder = _repository_over(comparison.folder)
    prefix = comparison.folder.removeprefix(top).lstrip("/")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        git("init", "-q", "--bare", "--template=", git_folder=(own := f"{folder}/git"))
        ignored = _ignored(comparison, steps, top, prefix, git_folder or own, f"{folder}/tree")
        steps = [step for step in steps if joined(prefix, step.path) not in ignored]
        old = (_blob(comparison.host, step.path, step.on_host, prefix) for step in steps)
        new = (_blob(step.node.tree, step.path, step.node.entry, prefix) for step in steps if step.node)
        git("fast-import", "--quiet", git_folder=own, given=b"".join((_COMMIT % b"old", *old, _COMMIT % b"new", *new)))
        return git("diff-tree", "-r", "-p", "--binary", "old", "new", git_folder=own)


def _is_blob(entry: Entry | None) -> bool:
    return bool(entry and (entry.is_file or entry.is_link))


def _blob(tree: Tree | None, path: str, entry: Entry | None, prefix: str) -> bytes:
    if not (tree and entry and _is_blob(entry)):
        return b""
    if entry.is_link:
        mode, content = b"120000", os.fsencode(tree.target(path))
    else:
        with tree.open(path) as file:
            mode, content = b"100755" if entry.mode & 0o100 else b"100644", file.read()
    name = b"".join(b"\\%03o" % byte for byte in os.fsencode(joined(prefix, path)))
    return b'M %s inline "%s"\ndata %d\n%s\n' % (mode, name, len(content), content)


def _repository_over(folder: str) -> tuple[str, str | None]:
    """The top of its work tree and its git folder; or the folder itself and None."""
    for top in (folder, *(above or "/" for above in ancestors(folder))):
        git_folder = path_in(f"{top}/.git", prefix="gitdir: ") or f"{top}/.git"
        if is_git_folder(git_folder) or os.path.isfile(f"{git_folder}/commondir"):
            return top, git_folder
    return folder, None


def _ignored(comparison: Comparison, steps: list[Step], top: str, prefix: str, git_folder: str, tree: str) -> set[str]:
    """git is asked in a work tree that holds only the `.gitignore` files, as the sandbox has them."""
    os.mkdir(tree)
    for path, content in _ignore_files(comparison, steps, top, prefix):
        os.makedirs(os.path.dirname(f"{tree}/{path}"), exist_ok=True)
        with open(f"{tree}/{path}", "wb") as file:
            file.write(content)
    env = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
    words = (*NO_PROGRAMS, "-c", "core.bare=false", f"--work-tree={tree}")
    paths = b"".join(os.fsencode(f"./{joined(prefix, step.path)}\0") for step in steps)
    check = ("check-ignore", "--no-index", "-z", "--stdin")
    matched = git(*words, *check, git_folder=git_folder, given=paths, env=env, good_statuses=(0, 1), folder=tree)
    tracked = git(*words, "ls-files", "-z", git_folder=git_folder, env=env, folder=tree) if matched else b""
    ignored = {path.removeprefix(b"./") for path in matched.split(b"\0")} - set(tracked.split(b"\0"))
    return set(map(os.fsdecode, ignored))


def _ignore_files(comparison: Comparison, steps: list[Step], top: str, prefix: str) -> Iterator[tuple[str, bytes]]:
    for folder in {folder for step in steps for folder in ancestors(step.path)}:
        if content := comparison.view.read(path := joined(folder, ".gitignore")):
            yield joined(prefix, path), content
    for path in (joined(folder, ".gitignore") for folder in ancestors(prefix)):
        if os.path.isfile(f"{top}/{path}"):
            with open(f"{top}/{path}", "rb") as file:
                yield path, file.read()
