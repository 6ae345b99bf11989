"""The root file system of the soak's images."""

from support.images import busybox_root, entry, folder

from soak.sandboxes import trees
from soak.sandboxes.twins import AGENTS

IMAGES_TREE = trees.first_tree(AGENTS)
TREES_PATH = "/srv"


def image_root(*more):
    entries = []
    for path, (mode, content) in IMAGES_TREE.items():
        name = f"{TREES_PATH}/{path}".lstrip("/")
        entries.append(folder(name) if mode[0] == "d" else entry(name, content))
    return busybox_root(*entries, *more)
