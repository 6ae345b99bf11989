"""Random changes to a plain folder, each with the shell line that makes it elsewhere, and listings to compare.

A **tree** is what `support.cow.contents` gives: each path's type and mode, with a file's bytes or a link's target.
"""

import io
import os
import shutil
import stat
import tarfile
from pathlib import Path

from support.cow import contents
from support.sandboxes import line

from soak.sandboxes.tally import Fault
from soak.sandboxes.visits import busybox

FOLDER = ("drwxr-xr-x", None)
_NAMES = "abcd"  # With so few, a name that was deleted soon comes back, and often as another type.
_DEEPEST = 4
_TYPES = {tarfile.REGTYPE: stat.S_IFREG, tarfile.DIRTYPE: stat.S_IFDIR, tarfile.SYMTYPE: stat.S_IFLNK}


def file_with(text):
    return ("-rw-r--r--", text.encode())


def first_tree(top):
    """A few nested folders below `top`. No two files are alike, so none can be taken for another's new name."""
    tree = {top: FOLDER}
    for folder in ("a", "a/a", "b"):
        tree[f"{top}/{folder}"] = FOLDER
        for name in "cd":
            tree[f"{top}/{folder}/{name}"] = file_with(os.urandom(8).hex() + "\n")
    return tree


def write_tree(folder, tree):
    """Make a folder hold just this tree."""
    shutil.rmtree(folder, ignore_errors=True)
    os.mkdir(folder)
    for name, (mode, detail) in sorted(tree.items()):
        path = Path(folder, name)
        if mode[0] == "l":
            path.symlink_to(detail)
            continue
        if mode[0] == "d":
            path.mkdir()
        else:
            path.write_bytes(detail)
        path.chmod(sum(0o400 >> place for place, letter in enumerate(mode[1:]) if letter != "-"))


def listing_argv(path):
    """`tar` fails at an entry that a folder lists and doesn't have, as a whiteout can be. `*` leaves out `.git`."""
    return busybox("sh", "-ec", f'cd {path}; exec "$0" tar -c *', *busybox())


def tree_in(tar_bytes):
    tree = {}
    with tarfile.open(fileobj=io.BytesIO(tar_bytes)) as tar:
        for member in tar:
            # The store may share one file between two names. Any other type shows as a question mark.
            is_file = member.isfile() or member.islnk()
            mode = stat.filemode(member.mode | (stat.S_IFREG if is_file else _TYPES.get(member.type, 0)))
            detail = tar.extractfile(member).read() if is_file else member.linkname or None
            name = os.path.normpath(member.name)
            if name in tree:
                raise Fault(f"{name} is listed twice")
            tree[name] = (mode, detail)
    return tree


def differing(one, other):
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def require_same(what, found, expected):
    wrong = sorted(differing(found, expected))
    if wrong:
        details = [f"{path} is {found.get(path)}, and should be {expected.get(path)}" for path in wrong[:8]]
        raise Fault(f"{what} differs from the plain folder: {'; '.join(details)}")


class Changer:
    """It changes what is below `top` in a plain folder. `lines` would do the same in another, from its root."""

    def __init__(self, root, top, chance):
        self.lines = []
        self.touched = set()
        self.kinds = []
        self._root = Path(root)
        self._top = top
        self._chance = chance

    def make_some(self):
        changes = [self._write] * 4 + [self._make_folder] * 2 + [self._rename] * 3
        changes += [self._delete, self._delete, self._append, self._link, self._change_mode]
        for change in self._chance.choices(changes, k=self._chance.randint(2, 6)):
            change()
        return self

    def _write(self):
        path = self._cleared_place()
        word = self._chance.randbytes(8).hex()
        (self._root / path).write_text(word + "\n")
        self._note(f"echo {word} >{path}", path)

    def _make_folder(self):
        path = self._cleared_place()
        (self._root / path).mkdir()
        self._note(f"mkdir {path}", path)

    def _link(self):
        path = self._cleared_place()
        target = f"nowhere/{self._chance.randbytes(8).hex()}"
        (self._root / path).symlink_to(target)
        self._note(f"ln -s {target} {path}", path)

    def _append(self):
        for path in self._one_of("-"):
            word = self._chance.randbytes(8).hex()
            with open(self._root / path, "a") as file:
                print(word, file=file)
            self._note(f"echo {word} >>{path}", path)

    def _change_mode(self):
        for path in self._one_of("-d"):
            mode = self._chance.choice([0o755, 0o775])
            (self._root / path).chmod(mode)
            self._note(f"chmod {mode:o} {path}", path)

    def _delete(self):
        for path in self._one_of("-dl"):
            self._remove(path)

    def _rename(self):
        for old in self._one_of(self._chance.choice(["d", "-dl"])):
            new = self._place()
            try:
                os.rename(self._root / old, self._root / new)
            except OSError:  # The new name is below the old one, or something is in the way.
                return
            self._note(line(f"rename {old} {new}"), old, new)
            if (self._root / new).is_dir():
                self.kinds.append("renames of folders")

    def _remove(self, path):
        if (self._root / path).is_dir():
            shutil.rmtree(self._root / path)
        else:
            (self._root / path).unlink()
        self._note(f"rm -r {path}", path)
        self.kinds.append("deletions")

    def _cleared_place(self):
        path = self._place()
        if os.path.lexists(self._root / path):
            self._remove(path)
        return path

    def _place(self):
        folders = [path for path in self._paths("d") if path.count("/") < _DEEPEST]
        return f"{self._chance.choice([self._top, *folders])}/{self._chance.choice(_NAMES)}"

    def _one_of(self, types):
        """A list of one path of these types, or an empty one."""
        paths = self._paths(types)
        return self._chance.sample(paths, min(1, len(paths)))

    def _paths(self, types):
        tree = contents(self._root / self._top)
        return [f"{self._top}/{path}" for path in sorted(tree) if tree[path][0][0] in types]

    def _note(self, shell_line, *paths):
        self.lines.append(shell_line)
        self.touched.update(paths)
