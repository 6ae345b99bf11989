"""Building a context of 1,000 files for the first time, and again with nothing changed."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from harness import ratio_row, scaled
from layers import timed
from support.images import BUSYBOX, busybox_root, write_layout

from governor import build_image
from governor._images.pulling import obtain
from governor._store.disk import remove_folder

DOCKERFILE = "FROM bench:1\nCOPY . /app\nRUN cat /app/*/* | wc -c >/size\n"


def measure():
    if not (shutil.which("buildah") and BUSYBOX.exists()):
        return
    with contextlib.ExitStack() as stack:
        top = Path(tempfile.mkdtemp(dir="/var/tmp"))
        stack.callback(remove_folder, str(top))
        stack.callback(os.environ.pop, "GOVERNOR_STORE_DIR")
        os.environ["GOVERNOR_STORE_DIR"] = str(top / "store")
        obtain(write_layout(top / "base", [busybox_root()]), "bench:1")
        build_image(_new_context(top))  # Handing the base to buildah is done once, so it counts for no round.
        first, again = [], []
        for _ in range(scaled(9, 2)):
            context = _new_context(top)
            first.append(timed(lambda context=context: build_image(context)))
            again.append(timed(lambda context=context: build_image(context)))
        row = ratio_row("rebuilding 1,000 unchanged files / the first build", again, first, at_most=0.05)
        row.detail += f"; {row.value:.3f}"
        row.report()


def _new_context(top):
    context = Path(tempfile.mkdtemp(dir=top))
    (context / "Dockerfile").write_text(DOCKERFILE)
    for number in range(1000):
        folder = context / str(number % 20)
        folder.mkdir(exist_ok=True)
        (folder / str(number)).write_bytes(os.urandom(4096))
    return context
