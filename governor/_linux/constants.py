"""Linux's numbers that Python may have no name for.

conda's and uv's Pythons are built against the headers of an old kernel, so they lack names that the running kernel has.
"""

import os
import sys

_IS_LINUX = sys.platform == "linux"

# These two are 0 on other systems, which makes an `open` an ordinary one for reading.
O_PATH: int = getattr(os, "O_PATH", 0o10000000 if _IS_LINUX else 0)
O_TMPFILE: int = getattr(os, "O_TMPFILE", 0o20000000 | getattr(os, "O_DIRECTORY", 0) if _IS_LINUX else 0)

SEEK_DATA: int = getattr(os, "SEEK_DATA", 3)
SEEK_HOLE: int = getattr(os, "SEEK_HOLE", 4)
F_SETPIPE_SZ = 1031
F_GETPIPE_SZ = 1032
TCP_NOTSENT_LOWAT = 25
IP_PKTINFO = 8
IP_TRANSPARENT = 19
