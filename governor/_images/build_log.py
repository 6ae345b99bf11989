"""Reading what buildah prints: which step it is at, which image it lacks, and why a build failed."""

from __future__ import annotations

import re

from governor._text.names import printable
from governor.result import SandboxResult

NEWER_BUILDAH = (
    "To get a newer one, run `micromamba create -p ~/buildah -c conda-forge buildah`, "
    "and put ~/buildah/bin first on PATH."
)

# It starts in the middle of a line if the step before it has printed no final newline.
_STEP = re.compile(r"(?:\[\d+/\d+\] )?STEP \d+/\d+: (\w+).*")
_MISSING_IMAGE = re.compile(
    r"Error: (?:creating build container: (\S+): image not known|.*from=(\S+): no stage or image found with that name)"
)
# An older buildah takes the lines of a here-document for instructions, and knows fewer options.
_NOT_UNDERSTOOD = re.compile(r"(?i)unknown instruction|only supports the|requires (either|at least|exactly)")
_MOST_SHOWN_LINES = 40


def instruction_in(line: str) -> str | None:
    """The instruction, in capitals, of the step that this line announces."""
    found = _STEP.search(line)
    return found[1].upper() if found else None


def missing_image_in(line: str) -> str | None:
    found = _MISSING_IMAGE.fullmatch(line.strip())
    return (found[1] or found[2]) if found else None


def failure(context: str, result: SandboxResult, old_version: str | None) -> str:
    """`old_version` is buildah's, if it is known to lack parts of the Dockerfile's syntax."""
    output = result.stdout.decode(errors="replace")
    steps = list(_STEP.finditer(output))
    where = "before its first step"
    if steps:
        where = f"at {steps[-1][0]}"
        output = output[steps[-1].end() + 1 :]
    lines = output.splitlines()
    said = [f"The build of {context} failed {where}", *lines[-_MOST_SHOWN_LINES:]]
    if result.killed or result.denied:
        said.append(result.message)
    elif old_version and ("<<" in where or _NOT_UNDERSTOOD.search("\n".join(lines[-2:]))):
        said.append(f"buildah {old_version} may be too old for this, as it is for here-documents and newer options.")
        said.append(NEWER_BUILDAH)
    return "\n".join(printable(line[:1000]) for line in said)
