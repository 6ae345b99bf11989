"""The paths that a Python interpreter needs in order to run.

They are read from the layout of its files. The interpreter is never started, because an agent may have replaced it, or
have left code for it in a `.pth` file.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from glob import glob

from governor._policy.binds import ImportPath, holds, home_within
from governor.errors import SandboxPolicyError

_MOST_BYTES = 1 << 20
_SIGNS_OF_A_PROJECT = (".git", "pyproject.toml", "setup.py")


def paths_needed_by(executable: str, writable: tuple[str, ...]) -> list[str]:
    if getattr(sys, "frozen", False) and executable == sys.executable:
        raise SandboxPolicyError("with_python: this program is frozen, so it is no interpreter. Pass the path of one.")
    found = shutil.which(executable)
    if found is None:
        raise SandboxPolicyError(f"with_python: {executable!r} is not a program. Pass the path of an interpreter.")
    program = os.path.abspath(found)
    if _is_version_managers_shim(program, writable):
        program = _behind_shim(program)
    venv = _venv_of(program)
    settings = _settings_of(venv) if venv else {}
    base = program
    if venv and holds(os.path.realpath(venv), os.path.realpath(program)):  # It is a copy, and not a link.
        names = (os.path.basename(program), "python3", "python")
        base = next(filter(os.path.isfile, (os.path.join(settings.get("home", venv), name) for name in names)), program)
    prefix, library = _installation_of(base, executable)

    sites = _sites(venv, library) if venv else []
    if not venv or settings.get("include-system-site-packages", "").lower() == "true":
        sites += _sites(prefix, library)
    folders = [*([venv] if venv else []), prefix]
    # An interpreter installed straight into HOME or ~/.local must not bring all else there with it.
    folders = [os.path.join(folder, "lib") if _is_personal(folder) else folder for folder in folders]
    if not venv:
        own_sites = _sites(os.path.expanduser("~/.local"), library)
        folders, sites = folders + own_sites, sites + own_sites
    imported = [path for site in sites for path in _named_in_pth_files(site, venv)]
    imported = [path for path in imported if not any(holds(folder, path) for folder in folders)]
    return [*folders, *imported, base, program]  # Binding an interpreter by name brings its whole chain of symlinks.


def _installation_of(program: str, as_given: str) -> tuple[str, str]:
    """The prefix of a real installation, and the name of its standard library's folder, such as `python3.12`."""
    folder, name = os.path.split(os.path.realpath(program))
    prefix = os.path.dirname(folder)
    landmarks = [
        path for lib in ("lib", "lib64") for path in sorted(glob(f"{lib}/py*3*/os.py*", root_dir=prefix), reverse=True)
    ]
    if not (landmarks and os.path.basename(folder) == "bin" and name.startswith(("python", "pypy"))):
        raise SandboxPolicyError(
            f"with_python: {as_given!r} does not lead to an installation of Python 3. Pass the path of an "
            "interpreter, not of a script that starts one. If it is a venv's, make the venv again."
        )
    libraries = [os.path.basename(os.path.dirname(path)) for path in landmarks]
    return prefix, name if name in libraries else libraries[0]


def _venv_of(program: str) -> str | None:
    prefix = os.path.dirname(os.path.dirname(program))
    return prefix if os.path.isfile(os.path.join(prefix, "pyvenv.cfg")) else None


def _settings_of(venv: str) -> dict[str, str]:
    pairs = (line.partition("=") for line in _lines_of(os.path.join(venv, "pyvenv.cfg")))
    return {name.strip().lower(): value.strip() for name, _, value in pairs}


def _sites(prefix: str, library: str) -> list[str]:
    places = (f"lib/{library}/site-packages", f"lib64/{library}/site-packages", f"local/lib/{library}/dist-packages")
    return [site for place in places if os.path.isdir(site := os.path.join(prefix, place))]


def _named_in_pth_files(site: str, venv: str | None) -> Iterator[ImportPath]:
    """An environment inside a project may have been writable in an earlier run, so it can name only that project."""
    where = site if venv is None else os.path.join(os.path.realpath(venv), os.path.relpath(site, venv))
    project = _project_around(where, venv)
    for name in sorted(glob("*.pth", root_dir=site)):
        for line in _lines_of(os.path.join(site, name)):
            path = os.path.normpath(os.path.join(site, line.rstrip()))
            if line.startswith(("#", "import ", "import\t")) or not os.path.exists(path) or _is_personal(path):
                continue
            if project is None or holds(project, os.path.realpath(path)):
                named = ImportPath(path)
                named.sites = (where, os.path.realpath(site))
                yield named


def _project_around(path: str, venv: str | None) -> str | None:
    parent = os.path.realpath(os.path.dirname(venv)) if venv else None
    if parent and not home_within(parent) and any(os.path.lexists(f"{parent}/{sign}") for sign in _SIGNS_OF_A_PROJECT):
        return parent
    try:
        here = os.getcwd()
    except OSError:
        return None
    return here if holds(here, path) and not home_within(here) else None


def _is_personal(folder: str) -> bool:
    return bool(home_within(folder)) or os.path.realpath(folder) == os.path.realpath(os.path.expanduser("~/.local"))


def _lines_of(path: str) -> list[str]:
    if not os.path.isfile(path):  # Opening a named pipe would block.
        return []
    try:
        with open(path, "rb") as file:
            return [os.fsdecode(line) for line in file.read(_MOST_BYTES).splitlines() if b"\0" not in line]
    except OSError:
        return []


def _is_version_managers_shim(program: str, writable: tuple[str, ...]) -> bool:
    """As pyenv, asdf and mise keep them. One that lies where an agent may have written does not count."""
    if os.path.basename(os.path.dirname(program)) != "shims" or _venv_of(program):
        return False
    places = (program, os.path.realpath(program))
    in_writable = any(holds(folder, place) for folder in map(os.path.realpath, writable) for place in places)
    manager = os.path.dirname(os.path.dirname(program))
    has_versions = any(os.path.isdir(os.path.join(manager, name)) for name in ("versions", "installs"))
    return has_versions and not in_writable and not any(_project_around(place, None) for place in places)


def _behind_shim(shim: str) -> str:
    """Only the shim knows which version it stands for. -I and -S keep that from reading any environment's files."""
    question = [shim, "-I", "-S", "-c", "import sys; print('\\n' + sys.executable)"]
    try:
        answer = subprocess.run(
            question, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=120
        )
        return os.fsdecode(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, IndexError) as error:
        raise SandboxPolicyError(
            f"with_python: {shim!r} did not answer as Python 3 does. Pass the path of an interpreter."
        ) from error
